"""Densities, tails and draws, in programs that eager calls share among lengths and dtypes."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import tree_flatten, tree_unflatten

from ..backend.batching import Shape
from ..backend.chunking import AUTO_CHUNK_SIZE
from ..backend.event_ndims import get_event_ndims
from ..backend.padding import (
    Padding,
    can_use_host,
    choose_capacity,
    pad_leaves,
    plan_padding,
    wrap_host_array,
)
from ..backend.precision import get_result_dtype
from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution
from ..core.inspection import get_series_chunk_size
from ..core.spec import FamilySpec
from .evaluation import ElementFunction, evaluate_batch
from .sampling import draw_samples

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_PACKAGE = __name__.partition(".")[0]


@functools.lru_cache(1024)
def _plan_padding(structure: Tree, *shapes: Shape) -> Padding | None:
    """`shapes` are those of a distribution's leaves, and then that of any x."""
    dist = tree_unflatten(structure, [0] * structure.num_leaves)
    ndims = get_event_ndims(dist)
    point_ndims = [len(dist.event_shape)] * (len(shapes) - len(ndims))
    padding = plan_padding(shapes, ndims + point_ndims)
    # Padding the parameters would repeat A, which is too slow if that is a long sum.
    is_slow = padding and padding.indices[0] < len(ndims) and get_series_chunk_size(dist.family)
    return None if is_slow else padding


def get_integer_dtype() -> np.dtype:
    return _INT64 if jax.enable_x64.value else _INT32


def _are_scalars(leaves: list[Tree]) -> bool:
    return not any(getattr(leaf, "ndim", 0) for leaf in leaves)


def evaluate_points(
    function: ElementFunction, dist: BoundDistribution, x: Tree, is_padded: bool, **options: Any
) -> Array:
    """`evaluate_batch` for a scalar `function` of `dist` and `x`.

    Without `is_padded`, which suits a slow `function`, only dtypes share a program.
    """
    leaves, structure = tree_flatten(dist)
    leaves.append(x)
    if (type(x) is float and _are_scalars(leaves)) or not can_use_host(leaves):
        return evaluate_batch(function, [dist], x, chunk_size=AUTO_CHUNK_SIZE, **options)
    dtype, shapes = get_result_dtype(leaves), [getattr(leaf, "shape", ()) for leaf in leaves]
    if padding := _plan_padding(structure, *shapes) if is_padded else None:
        *leaves, x = pad_leaves(leaves, padding)
        dist = tree_unflatten(structure, leaves) if padding.indices[0] < len(leaves) else dist
    x = np.asarray(x, float) if shapes[-1] else float(x)
    # In JAX's default dtype, whatever that of the inputs.
    result = evaluate_batch(
        function, [dist], x, chunk_size=AUTO_CHUNK_SIZE, dtype=get_result_dtype(), **options
    )
    if padding is None and result.dtype == dtype:
        return result
    values = np.asarray(result)[: padding.length] if padding else np.asarray(result)
    if values.dtype != dtype:
        with np.errstate(over="ignore"):
            values = values.astype(dtype)
    return wrap_host_array(values)


@functools.lru_cache(256)
def _has_stable_draws(spec: FamilySpec) -> bool:
    """Whether more draws begin with the same ones. A user's sampler need not ensure that."""
    hints = filter(None, (spec.hinted_spec.sampler, spec.hinted_spec.source))
    return all(str(getattr(hint, "__module__", "")).startswith(f"{_PACKAGE}.") for hint in hints)


def draw_padded(dist: BoundDistribution, key: Array, shape: Shape) -> Any:
    """`draw_samples` in the caller's dtypes. Draws that were padded are a NumPy array."""
    leaves, structure = tree_flatten(dist)
    draw = functools.partial(
        draw_samples,
        float_dtype=(dtype := get_result_dtype(leaves)),
        integer_dtype=get_integer_dtype(),
        dtype=dtype,
    )
    is_single = not shape and _are_scalars(leaves)
    if is_single or not (_has_stable_draws(dist.family.spec) and can_use_host([*leaves, key])):
        return draw(dist, key, shape=shape)
    if shape:
        capacity = choose_capacity((*shape, max(map(np.size, leaves), default=1)))
        return np.asarray(draw(dist, key, shape=(capacity, *shape[1:])))[: shape[0]]
    if not (padding := _plan_padding(structure, *map(np.shape, leaves))):
        return draw(dist, key, shape=shape)
    padded = tree_unflatten(structure, pad_leaves(leaves, padding))
    return np.asarray(draw(padded, key, shape=shape))[: padding.length]
