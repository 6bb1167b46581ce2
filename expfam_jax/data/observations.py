"""Observations, weights and masks as arrays: checking that their shapes agree, and padding them."""

import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map, map_leaves
from ..backend.placement import AnyArray, get_array_module, is_sharded, pad_axis
from ..backend.platforms import Platform
from ..backend.precision import jit_in_float64
from ..backend.readback import read_reduction
from ..backend.trees import Tree, is_traced, is_tracing
from ..distributions.family import Family
from ..inputs.conversion import MAX_LABEL_COUNT, as_numbers
from ..inputs.validation import check_bijector

# A matrix of this dimension takes 128 MB, and a fit holds several.
_MAX_WIDE_DIMENSION = 4096
# Up to this dimension, a fit to too few rows is quick to end with the status NO_MLE.
_MIN_CHECKED_DIMENSION = 512
_MAX_ASPECT_RATIO = 16
# An array of this many float64 values takes 4 GB.
_MAX_GROUPED_ENTRIES = 2**29
# Data with fewer entries are padded to this size, at which a call's overhead still dominates.
_MIN_BUCKET_ENTRIES = 1024
# A model that keeps its rows pads them to at least this many.
_MIN_PADDED_ROWS = 32


class Observations(NamedTuple):
    """The data of a batch of fits, as NumPy or JAX arrays.

    The weights, the mask and the group codes may be None. Otherwise each has an axis for every
    axis of `x` that is not an event axis.
    """

    x: Any
    weights: Any
    mask: Any
    groups: Any = None

    @property
    def row_arrays(self) -> tuple[AnyArray | None, ...]:
        return self.weights, self.mask, self.groups

    def get_outer_shape(self, event_ndim: int) -> Shape:
        """The broadcast shape of the arrays, without the event axes of `x`."""
        others = (array.shape for array in self.row_arrays if array is not None)
        return np.broadcast_shapes(self.x.shape[: self.x.ndim - event_ndim], *others)


def read_axis(family: Family, shape: Shape, axis: int) -> int:
    """The axis of observations in data of this shape, counted from the left."""
    support = family.spec.static_support
    if len(shape) <= (event_ndim := support.ndim):
        event = f", followed by {event_ndim} for each observation" if event_ndim else ""
        raise ValueError(
            f"{family!r} needs data with an axis of observations{event}, but got shape {shape}."
        )
    outer_ndim = len(shape) - event_ndim
    public_ndim = outer_ndim + len(support.get_public_shape(1))
    index = operator.index(axis) + (public_ndim if axis < 0 else 0)
    if not 0 <= index < outer_ndim:
        event = f", whose last {event_ndim} hold one observation" if event_ndim else ""
        raise ValueError(
            f"axis={axis} is not an axis of observations in data of shape {shape}{event}."
        )
    return index


def _as_array(value: object, name: str) -> AnyArray:
    array = as_numbers(value, name)
    return np.asarray(array) if isinstance(array, float) else array


def align_row_array(value: object, name: str, outer_shape: Shape, axis: int) -> Any:
    """`value` with an axis for each in `outer_shape`, or None. A vector is aligned with `axis`."""
    if value is None:
        return None
    array, ndim = _as_array(value, name), len(outer_shape)
    if array.ndim == 1:
        shape = tuple(len(array) if i == axis else 1 for i in range(ndim))
    else:
        shape = (1,) * (ndim - array.ndim) + array.shape
    if (
        len(shape) > ndim
        or shape[axis] not in (1, outer_shape[axis])
        or any(1 not in (a, b) and a != b for a, b in zip(shape, outer_shape, strict=True))
    ):
        alternative = f", or one that broadcasts to {outer_shape}" if ndim > 1 else ""
        raise ValueError(
            f"{name} has shape {array.shape}, but needs one entry for each observation: shape "
            f"({outer_shape[axis]},){alternative}."
        )
    return array.reshape(shape)


def _is_binary(module: ModuleType, mask: AnyArray) -> AnyArray:
    return module.all((mask == 0) | (mask == 1))


def read_mask(where: object) -> Any:
    """`where` as a Boolean array of the same shape, or None. A missing entry is an error."""
    if where is None:
        return None
    if (mask := _as_array(where, "where")).dtype == bool:
        return mask
    if not is_traced(mask) and not read_reduction(_is_binary, mask):
        raise ValueError("where must hold only True and False, with no missing or masked values.")
    return mask != 0


def check_dimension(family: Family, shape: Shape, axis: int, name: str, is_chunk: bool) -> None:
    """Reject transposed data, whose statistic would exhaust memory or take minutes to fit.

    A chunk of a larger data set may have few rows, so only memory limits its dimension.
    """
    size, row_count = family.event_size or 0, shape[axis]
    is_oversized = size > max(_MAX_WIDE_DIMENSION, row_count)
    is_degenerate = size > max(_MIN_CHECKED_DIMENSION, _MAX_ASPECT_RATIO * row_count)
    if not is_oversized and (is_chunk or not is_degenerate):
        return
    if any(leaf.size >= size**2 for leaf in jax.tree.leaves(family._bound.get_natural_shapes())):
        support = family.spec.static_support
        shape = shape[: len(shape) - support.ndim] + support.get_public_shape(size)
        raise ValueError(
            f"{name} has shape {shape}, which is {row_count:,} observations of dimension "
            f"{size:,}. That is too few for {family!r}, which estimates a square matrix. If each "
            f"column is an observation, transpose the data: pass {name}.T."
        )


def infer_dimension_from_prior(family: Family, prior: object) -> Family:
    """The family at a prior's dimension, if that shows that wide data are not transposed."""
    if prior is None or family.event_size is not None or not family.spec.static_support.ndim:
        return family
    factors = prior.values() if isinstance(prior, Mapping) else [prior]
    families = [getattr(factor, "family", None) for factor in factors]
    size = max(
        (other.event_size or 0 for other in families if isinstance(other, Family)), default=0
    )
    return family._with_event_size(size, "The prior") if size > _MIN_CHECKED_DIMENSION else family


def infer_constants(family: Family, data: Observations, axis: int, group_count: int) -> Family:
    """The family with the number of classes, and each constant that the data imply."""
    spec = family.spec
    if spec.dimension and family.event_size is None:
        family = family._with_event_size(_count_classes(family, data), "The data")
    for name, function in spec.defaults.items():
        if callable(function) and name not in family.fixed_params:
            event_ndim = spec.static_support.ndim
            value = _infer_constant(
                data, function=function, event_ndim=event_ndim, axis=axis, group_count=group_count
            )
            family = family.given(**{name: value})
    check_bijector(family._bound)
    family = family._require_constants(fitting=True)
    if spec.dimension and group_count * (family.event_size or 0) > _MAX_GROUPED_ENTRIES:
        raise ValueError(
            f"groups has {group_count:,} labels and {spec.dimension} is {family.event_size:,}, "
            f"which makes over {_MAX_GROUPED_ENTRIES:,} parameters. Fit fewer groups in each call."
        )
    return family


@jit_in_float64
def _infer_constant(
    data: Observations,
    *,
    function: Callable[[Array], Array],
    event_ndim: int,
    axis: int,
    group_count: int,
) -> Array:
    """The largest `function(x)` in each fit. A row with another value is outside the support."""
    values = broadcast_map(function, (data.x.astype(float),), [event_ndim])
    for is_used in (data.weights, data.mask):
        values = values if is_used is None else jnp.where(is_used != 0, values, 0)
    values = jnp.where(jnp.isfinite(values), values, 0).astype(int)
    if not group_count:
        return values.max(axis, initial=0)
    values, codes = jnp.moveaxis(values, axis, 0), data.groups.ravel().astype(int)
    return jnp.maximum(jax.ops.segment_max(values, codes, group_count), 0)


def _find_maximum(module: ModuleType, x: AnyArray, mask: AnyArray) -> AnyArray:
    is_used = module.isfinite(x) & mask
    return module.max(module.broadcast_to(x, is_used.shape), where=is_used, initial=0)


def _count_classes(family: Family, data: Observations) -> int:
    if is_traced((data.x, data.mask)):
        raise ValueError(
            "The number of classes cannot be read from traced data. "
            f"Use {family!r}.given({family.spec.dimension}=...)."
        )
    mask, leaves = True if data.mask is None else data.mask, jax.tree.leaves(data.x)
    largest = max(int(read_reduction(_find_maximum, leaf, mask)) for leaf in leaves)
    if largest >= MAX_LABEL_COUNT:
        raise ValueError(
            f"The label {largest} in the data implies that {family.spec.dimension} is over "
            f"{MAX_LABEL_COUNT:,}. Number them from 0, for example with "
            "numpy.unique(..., return_inverse=True)."
        )
    return largest + 1


def mask_weights(weights: Any, mask: Any) -> Any:
    """Weights that are zero where the mask is false. Either argument may be None."""
    if weights is None or mask is None:
        return mask if weights is None else weights
    return get_array_module(weights, mask).where(mask, weights, 0)


def insert_batch_axes(array: Tree, batch_ndim: int, event_ndim: int = 0) -> Tree:
    """Insert axes of length 1 after the axis of rows, until there are `batch_ndim` batch axes."""
    axes = tuple(range(1, 2 + batch_ndim + event_ndim - array.ndim))
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axes), array)


def move_rows_last(array: Tree, axis: int, event_ndim: int) -> Tree:
    """Move the rows from `axis` to between the batch axes and the event axes."""
    if axis == array.ndim - event_ndim - 1:
        return array
    return jax.tree.map(lambda a: get_array_module(a).moveaxis(a, axis, -event_ndim - 1), array)


def slice_rows(data: Observations, axis: int, start: int, stop: int) -> Observations:
    index = (slice(None),) * axis + (slice(start, stop),)
    return jax.tree.map(lambda array: array if array.shape[axis] == 1 else array[index], data)


def split_host_data(data: Observations, axis: int, limit: int) -> list[Observations]:
    """Views of large host data, each with at most `limit` entries unless one row has more."""
    length, size = data.x.shape[axis], data.x.size
    if size <= limit or not isinstance(data.x, np.ndarray) or is_traced(data) or is_tracing():
        return [data]
    # A power of 2 needs no padding.
    row_count = 1 << (max(limit * length // size, 1).bit_length() - 1)
    return [slice_rows(data, axis, i, i + row_count) for i in range(0, length, row_count)]


def pad_to_bucket(
    data: Observations, axis: int, platform: Platform, coarse_limit: int | None = None
) -> Observations:
    """Pad the observations to one of a few lengths, so that a new length rarely compiles.

    Host arrays are copied. A summary never reads past the true length, but a fit to rows does so
    in each iteration. It therefore passes a lower `coarse_limit`, above which data are padded less.
    """
    length, size = data.x.shape[axis], data.x.size
    limit = platform.tuning.padded_entries
    on_device = [a for a in jax.tree.leaves(data) if not isinstance(a, np.ndarray)]
    is_unpadded = on_device and (is_traced(on_device) or size > limit or is_sharded(on_device))
    coarse_limit = limit if coarse_limit is None else coarse_limit
    capacity = max(length, 1) if is_unpadded else _choose_capacity(length, size, coarse_limit)

    def pad_array(array: AnyArray) -> AnyArray:
        is_large_host_array = isinstance(array, np.ndarray) and array.size > limit
        if is_large_host_array and capacity == length and not is_tracing():
            return platform.load_host_array(np.asarray(array))
        return pad_axis(array, axis, capacity)

    def widen_array(array: Any) -> Any:
        """Give every dtype one program, where the conversion costs less than compiling."""
        is_small = isinstance(array, np.ndarray) and array.size <= limit
        return array.astype(float, copy=False) if is_small else array

    data = data._replace(x=jax.tree.map(widen_array, data.x), weights=widen_array(data.weights))
    others = (a if a is None or a.shape[axis] == 1 else pad_array(a) for a in data.row_arrays)
    return Observations(jax.tree.map(pad_array, data.x), *others)


def _choose_capacity(length: int, size: int, limit: int) -> int:
    """A power of 4 for tiny data, of 2 up to `limit` entries, and else at most an eighth more."""
    if size > limit:
        step = 1 << (length.bit_length() - 4) if length > 1024 else 1
        return -(-length // step) * step
    bits = (max(length, _MIN_BUCKET_ENTRIES * length // max(size, 1), 8) - 1).bit_length()
    return 1 << (bits + bits % 2 if size <= limit // 64 else bits)


def pad_rows(
    weights: AnyArray, arrays: Tree, event_ndims: list[int], length: int, max_entries: int
) -> tuple[Any, Tree]:
    """Copy host arrays for a model that keeps its rows. `event_ndims` include the axis of rows.

    Arrays of at most `max_entries` numbers get rows of zero weight, up to a power of 2, which
    costs less than compiling for each length.
    """
    inputs, capacity = [weights, *jax.tree.leaves(arrays)], max(length, 1)
    is_unpadded = length == 1 or is_traced(inputs) or is_sharded(inputs)
    if max(array.size for array in inputs) <= max_entries and not is_unpadded:
        capacity = 1 << (max(length, _MIN_PADDED_ROWS) - 1).bit_length()
        weights = get_array_module(weights).broadcast_to(weights, (*weights.shape[:-1], length))

    def pad_array(array: AnyArray, event_ndim: int, zero_fill: bool = False) -> AnyArray:
        row_count = capacity if array.shape[-event_ndim] == length else array.shape[-event_ndim]
        return pad_axis(array, array.ndim - event_ndim, row_count, zero_fill=zero_fill)

    return pad_array(weights, 1, capacity > length), map_leaves(pad_array, arrays, event_ndims)
