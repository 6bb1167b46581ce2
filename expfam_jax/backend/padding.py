"""Padding an eager call's batch on the host, so that a new length or dtype compiles nothing."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax._src.interpreters import pxla
from jax.core import ShapedArray
from jax.sharding import make_single_device_sharding

from .batching import Shape
from .placement import AnyArray, pad_axis
from .platforms import get_tuning
from .trees import Tree, is_transformed

# A batch has room for at least the first number of elements. Up to the second its length is a power
# of two, and beyond that it is at most a quarter longer than needed.
_MIN_CAPACITY, _MAX_DOUBLED_SIZE = 16, 4096


class Padding(NamedTuple):
    """The leaves at `indices` grow from `length` rows to `capacity`."""

    length: int
    capacity: int
    indices: tuple[int, ...]


def can_use_host(leaves: Sequence[Tree]) -> bool:
    """Whether this is an eager call on arrays that NumPy reads at no cost, and of bounded size."""
    if is_transformed() or not jax.sharding.get_abstract_mesh().empty:
        return False
    if jax.config.jax_transfer_guard_host_to_device not in (None, "allow"):
        return False
    tuning = get_tuning()
    device_limit = min(tuning.host_entries, tuning.readback_entries)
    for leaf in leaves:
        # JAX would copy a host array anyway, so a larger one is worth padding.
        is_committed = getattr(leaf, "committed", None)
        limit = tuning.padded_batch_entries if is_committed is None else device_limit
        if is_committed or getattr(leaf, "size", 1) > limit:
            return False
    return True


def choose_capacity(shape: Shape) -> int:
    """Round the first axis of a batch of this shape up to one of a few lengths."""
    length, row_size = shape[0], math.prod(shape[1:])
    if length * row_size <= 0:
        return length
    if length * row_size <= _MAX_DOUBLED_SIZE:
        return 1 << (max(length, _MIN_CAPACITY // row_size) - 1).bit_length()
    step = 1 << max(length.bit_length() - 3, 0)
    return -(-length // step) * step


def plan_padding(shapes: Sequence[Shape], event_ndims: Sequence[int]) -> Padding | None:
    """Plan to pad the first batch axis. Returns None for no batch, or if it does not broadcast."""
    shapes = [s[: len(s) - ndim] for s, ndim in zip(shapes, event_ndims, strict=True)]
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        return None
    indices = (i for i, s in enumerate(shapes) if len(s) == len(batch) and s[:1] == batch[:1])
    return Padding(batch[0], choose_capacity(batch), tuple(indices)) if batch else None


def pad_leaves(leaves: Sequence[Tree], padding: Padding) -> list[Tree]:
    """Widen to float64, and pad with copies of the last row, which need no additional fallback."""
    padded = list(leaves)
    for index in padding.indices:
        padded[index] = rows = np.asarray(leaves[index], float)
        if rows.size < _MAX_DOUBLED_SIZE:
            padded[index] = rows.take(np.arange(padding.capacity), 0, mode="clip")
        elif padding.capacity > padding.length:
            buffer: Tree = pad_axis(rows, 0, padding.capacity)
            buffer[padding.length :], padded[index] = rows[-1], buffer
    return padded


@functools.lru_cache(256)
def _describe_array(shape: Shape, dtype: np.dtype, is_weak: bool, device: Tree) -> Tree:
    return ShapedArray(shape, dtype, weak_type=is_weak), make_single_device_sharding(device)


def wrap_host_array(array: AnyArray, is_weak: bool = False) -> Array:
    """Convert a NumPy array that nothing will modify, whose dtype JAX's settings allow.

    `jnp.asarray` compiles a program, and `jax.device_put` takes longer than a whole small call.
    """
    if isinstance(array, jax.Array):
        return array
    device = pxla.get_default_device()
    aval, sharding = _describe_array(array.shape, array.dtype, is_weak, device)
    return pxla.batched_device_put(aval, sharding, [array], [device], committed=False)
