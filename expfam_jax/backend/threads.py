"""Running independent calls on a CPU's threads. JAX releases the GIL to compile and to compute."""

import collections
import contextvars
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from .modes import has_strict_modes
from .placement import is_sharded
from .platforms import count_cores, get_platform, use_platform
from .trees import Tree, is_transformed


def can_use_threads(inputs: Tree) -> bool:
    """Whether a JAX function of `inputs` may run on another thread.

    A transformation, a mesh and a debugging mode each belong to the thread that entered them.
    Programs for several devices must start in the same order on each.
    """
    has_mesh = not jax.sharding.get_abstract_mesh().empty or is_sharded(inputs)
    return not (is_transformed() or has_mesh or has_strict_modes())


def bind_thread_settings[Item, Result](
    function: Callable[[Item], Result],
) -> Callable[[Item], Result]:
    """Give `function` this thread's JAX settings and context variables, on whichever it runs."""
    is_x64, device, platform = jax.enable_x64.value, jax.default_device.value, get_platform()
    context = contextvars.copy_context()

    def call_with_settings(item: Item) -> Result:
        with jax.enable_x64(is_x64), jax.default_device(device), use_platform(platform):
            return context.copy().run(function, item)

    return call_with_settings


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order.

    Few calls are queued, so that an error or an interrupt takes effect promptly.
    """
    if thread_count < 2:
        yield from map(function, items)
        return
    call_with_settings = bind_thread_settings(function)
    pool = ThreadPoolExecutor(thread_count)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(call_with_settings, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def call_concurrently(calls: Iterable[Callable[[], Tree]], inputs: Tree) -> list[Tree]:
    """Make calls that read `inputs`, so that one is traced while another is compiled."""
    calls = list(calls)
    # One more thread than cores keeps them busy while a thread waits for the GIL.
    thread_count = min(len(calls), count_cores() + 1) if can_use_threads(inputs) else 1
    return list(map_in_threads(operator.call, calls, thread_count))
