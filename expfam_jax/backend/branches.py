"""Conditionals that skip their work under `vmap` too, where `lax.cond` would become a select."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .primitives import create_primitive
from .trees import Tree, fill_nan_unless, select_tree

# Whether a flag is set in any element of the batch. The result is not batched, even under `vmap`.
_unvmap_any_p = create_primitive(
    "unvmap_any",
    jnp.any,
    lambda flags: flags.update(shape=(), sharding=None),
    lambda _, inputs, __: (unvmap_any(*inputs), None),
)
unvmap_any: Callable[[Array], Array] = _unvmap_any_p.bind


def compute_if_any(flags: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Return `where(flags, compute(), otherwise)`, and skip `compute` if no flag is set."""
    return lax.cond(
        unvmap_any(flags), lambda: select_tree(flags, compute(), otherwise), lambda: otherwise
    )


def checkpoint_if_any(flags: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Like `compute_if_any`, but a gradient recomputes the intermediate arrays of `compute`."""
    return compute_if_any(flags, jax.checkpoint(compute, prevent_cse=False), otherwise)


_deferred: ContextVar[list[None] | None] = ContextVar("deferred_fallbacks", default=None)
# Under `omit_fallbacks(True)`, flagged results are NaN. It is part of JAX's cache key, so it also
# applies inside nested compiled functions. The caller must check the result.
omit_fallbacks = jax.make_user_context(False)


def run_fallback(flags: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Like `checkpoint_if_any`, for a rare computation that is slow to compile.

    Under `defer_fallbacks` it is left out of the program, and the flagged results are NaN.
    """
    if (record := _deferred.get()) is not None:
        record.append(None)
    elif not omit_fallbacks.value:
        return checkpoint_if_any(flags, compute, otherwise)
    return fill_nan_unless(~flags, otherwise)


@contextlib.contextmanager
def defer_fallbacks(is_active: bool) -> Iterator[list[None] | None]:
    """Leave fallbacks out of a traced program. Yields a list with an entry for each omitted one."""
    token = _deferred.set([] if is_active else None)
    try:
        yield _deferred.get()
    finally:
        _deferred.reset(token)
