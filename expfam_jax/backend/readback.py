"""Checks of concrete arrays that read only a reduced result from the device."""

import functools
import operator
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from .placement import AnyArray
from .platforms import find_platform
from .trees import Tree

# A function of NumPy or `jax.numpy`, and then of arrays. It is a cache key, so define it only once.
type Reduction = Callable[..., Tree]


def is_readable(array: object) -> bool:
    """Whether this process can read all of the array now."""
    if not isinstance(array, jax.Array):
        return True
    return not isinstance(array, jax.core.Tracer) and (
        array.is_fully_addressable or array.is_fully_replicated
    )


@functools.partial(jax.jit, static_argnums=0)
def _reduce_on_device(reduction: Reduction, *arrays: AnyArray | float) -> Tree:
    return reduction(jnp, *arrays)


def _get_device_size(array: AnyArray | float) -> int:
    return array.size if isinstance(array, jax.Array) else 0


def read_reduction(reduction: Reduction, *arrays: AnyArray | float) -> Tree:
    """Compute `reduction(module, *arrays)` where the concrete arrays are, as NumPy values.

    `module` is NumPy where the host can read the arrays at no cost. Otherwise it is `jax.numpy`,
    and only the result leaves the device.
    """
    if find_platform(arrays).tuning.readback_entries >= max(map(_get_device_size, arrays)):
        return reduction(np, *map(np.asarray, arrays))
    # The arrays may be constants of a program that is being traced.
    with jax.core.eval_context():
        return jax.tree.map(np.asarray, _reduce_on_device(reduction, *arrays))


def _contains_nan(module: ModuleType, *arrays: AnyArray) -> Tree:
    return functools.reduce(operator.or_, (module.isnan(array.max(initial=0)) for array in arrays))


def has_nan(*arrays: AnyArray) -> bool:
    return bool(read_reduction(_contains_nan, *arrays))


def _reduce_all(_: ModuleType, flags: AnyArray) -> Tree:
    return flags.all()


def _find_argmin(_: ModuleType, flags: AnyArray) -> Tree:
    return flags.argmin()


def find_first_false(flags: AnyArray | bool) -> tuple[int, ...] | None:
    """Return the index of the first false flag, or None."""
    if read_reduction(_reduce_all, flags):
        return None
    return tuple(map(int, np.unravel_index(read_reduction(_find_argmin, flags), np.shape(flags))))
