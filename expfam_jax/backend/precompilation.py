"""Compiling the second of two programs while the first is being compiled.

Tracing holds the GIL and XLA does not, so the two overlap. The second program needs only the types
of the first one's results, which are known as soon as that is traced.
"""

import contextlib
import threading
from collections.abc import Callable
from contextvars import ContextVar

import jax
import numpy as np

from .threads import bind_thread_settings, can_use_threads
from .trees import Tree

# Receives the results of the next outermost trace.
_trace_listener: ContextVar[Callable[[Tree], None] | None] = ContextVar("listener", default=None)
_is_dry_run: ContextVar[bool] = ContextVar("is_dry_run", default=False)


class _DryRunFinished(Exception):
    """Unwinds a dry run, whose program has no results to return."""


def call_and_precompile(
    function: Callable[[], Tree], successor: Callable[[Tree], object], inputs: Tree
) -> Tree:
    """Return `function()`, which is one call of a `jit_in_float64` function of `inputs`.

    If that call is traced, another thread passes zeros in place of its result to `successor`, which
    should call `compile_first_program`.
    """
    # Zeros on the host would give the program for another device or sharding.
    is_committed = (getattr(leaf, "committed", False) for leaf in jax.tree.leaves(inputs))
    if not can_use_threads(()) or any(is_committed):
        return function()
    call_successor, threads = bind_thread_settings(successor), []

    def run_successor(types: Tree) -> None:
        # The caller meets any error again when it passes the actual result.
        with contextlib.suppress(Exception):
            call_successor(jax.tree.map(_create_zeros, types))

    def start_successor(outputs: Tree) -> None:
        types = jax.tree.map(jax.typeof, outputs)
        threads.append(threading.Thread(target=run_successor, args=(types,)))
        threads[-1].start()

    token = _trace_listener.set(start_successor)
    try:
        result = function()
    finally:
        _trace_listener.reset(token)
    for thread in threads:
        thread.join()
    return result


def _create_zeros(aval: jax.core.ShapedArray) -> np.ndarray:
    return np.broadcast_to(np.zeros((), aval.dtype), aval.shape)


def compile_first_program(function: Callable[[], object]) -> None:
    """Run `function` up to its first call of a `jit_in_float64` function, and only compile that."""
    token = _is_dry_run.set(True)
    try:
        with contextlib.suppress(_DryRunFinished):
            function()
    finally:
        _is_dry_run.reset(token)


def call_jitted(jitted: jax.stages.Wrapped, *args: Tree) -> Tree:
    """Return `jitted(*args)`, or end the current `compile_first_program`."""
    if not _is_dry_run.get():
        return jitted(*args)
    _is_dry_run.set(False)  # The calls inside the program are traced as usual.
    jitted.lower(*args).compile()
    raise _DryRunFinished


def report_trace(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Trace `function(*args)`, and pass its results to the current `call_and_precompile`."""
    if (listener := _trace_listener.get()) is None:
        return function(*args)
    _trace_listener.set(None)
    outputs = function(*args)
    listener(outputs)
    return outputs
