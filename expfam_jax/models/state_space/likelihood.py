"""The log-likelihoods of a batch of sequences, by the fastest method that the caller allows."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_batch, get_batch_shape, map_leaves
from ...backend.chunking import map_row_chunks
from ...backend.event_ndims import get_event_ndims
from ...backend.jaxprs import call_unless_differentiated
from ...backend.platforms import get_tuning
from ...backend.precision import FLOAT64
from ...backend.primitives import create_primitive
from ...backend.trees import Tree
from .diffuse import augment_derivatives, compute_augmented_likelihood
from .filtering import Likelihood, run_filter
from .series import Series
from .streaming import COVARIANCE_INPUTS, CovarianceFilter, StreamingFilter
from .system import System, map_sequences


def _compute_plain_likelihood(system: System, series: Series) -> Likelihood:
    output = run_filter(system, series)
    terms = output.log_normalizers - 0.5 * output.squared_errors
    return Likelihood(terms.sum(), output.innovation_variances)


# Of one sequence, with derivatives of every order.
compute_likelihood = augment_derivatives(_compute_plain_likelihood, compute_augmented_likelihood)


def _map_log_likelihood(system: System, series: Series) -> Array:
    def compute_log_likelihood(system: System, series: Series) -> Array:
        return compute_likelihood(system, series).log_likelihood

    args = system, series
    return map_sequences(compute_log_likelihood, args, get_event_ndims(args), series.length)


def _stream_batch(*leaves: Array, structure: Tree, event_ndims: tuple[int, ...]) -> Array:
    batch_shape, tuning = get_batch_shape(leaves, event_ndims), get_tuning()
    if not (size := math.prod(batch_shape)):
        return jnp.zeros(batch_shape)
    shared, mapped = {}, {}
    for i, (leaf, ndim) in enumerate(zip(leaves, event_ndims, strict=True)):
        event_shape = leaf.shape[leaf.ndim - ndim :]
        if leaf.size == math.prod(event_shape):
            shared[i] = leaf.reshape(event_shape)
        else:
            mapped[i] = broadcast_batch(leaf, [ndim], batch_shape).reshape(size, *event_shape)

    def assemble_arguments(chunks: Sequence[Array]) -> tuple[System, Series]:
        arrays = shared | dict(zip(mapped, chunks, strict=True))
        return jax.tree.unflatten(structure, [arrays[i] for i in range(len(leaves))])

    system, series = assemble_arguments(arrays := [*mapped.values()])
    is_large = size * series.length >= tuning.min_unrolled_filter_steps
    is_small_step = system.state_size + system.observation_size <= tuning.unrolled_filter_size
    streaming = StreamingFilter(is_unrolled=is_large and is_small_step)
    streaming = CovarianceFilter() if is_large and not is_small_step else streaming

    def map_lanes(function: Callable[..., Array], arrays: list[Array], lane_count: int) -> Array:
        return map_row_chunks(lambda *a: function(*assemble_arguments(a)), arrays, lane_count)

    def stream_separately() -> Array:
        lane_count = tuning.filter_lanes if streaming.is_unrolled else 1
        return map_lanes(streaming.compute_log_likelihoods, arrays, lane_count)

    if not arrays:
        return streaming.compute_log_likelihoods(system, series).reshape(batch_shape)
    inputs = system.select_arrays(n for n in system.values if n.endswith(COVARIANCE_INPUTS))
    mask = (
        jnp.ones(series.values.shape[-2:], bool)
        if series.is_observed is None
        else series.is_observed
    )
    if not is_large or get_batch_shape(inputs, get_event_ndims(inputs)) or mask.ndim > 2:
        return stream_separately().reshape(batch_shape)
    # The sequences share their covariances unless one has a NaN, which then reaches its result.
    gains = streaming.compute_shared_gains(system, mask)
    apply_gains = functools.partial(streaming.apply_shared_gains, gains)
    results = map_lanes(apply_gains, arrays, tuning.shared_filter_lanes)
    results = lax.cond(jnp.isnan(results).any(), stream_separately, lambda: results)
    return results.reshape(batch_shape)


def _infer_type(*types: Tree, structure: Tree, event_ndims: tuple[int, ...]) -> Tree:
    return jax.core.ShapedArray(get_batch_shape(types, event_ndims), FLOAT64)


def _add_batch_axis(
    _: int, leaves: Sequence[Array], axes: Tree, *, structure: Tree, event_ndims: tuple[int, ...]
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _stream_p.bind(*leaves, structure=structure, event_ndims=event_ndims), None
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    depth = max(leaf.ndim - 1 - ndim for leaf, ndim in zip(leaves, event_ndims, strict=True))

    def align_axes(leaf: Array, ndim: int) -> Array:
        return jnp.expand_dims(leaf, tuple(range(1, 2 + depth + ndim - leaf.ndim)))

    leaves = map_leaves(align_axes, leaves, event_ndims)
    return _stream_p.bind(*leaves, structure=structure, event_ndims=event_ndims), 0


# As a primitive, it receives the whole batch under `vmap`.
_stream_p = create_primitive("stream_log_likelihoods", _stream_batch, _infer_type, _add_batch_axis)


def _bind_stream(system: System, series: Series) -> Array:
    leaves, structure = jax.tree.flatten(args := (system, series))
    return _stream_p.bind(*leaves, structure=structure, event_ndims=tuple(get_event_ndims(args)))


def compute_log_likelihoods(system: System, series: Series) -> Array:
    """Of each sequence in the broadcast batch."""
    if not get_tuning().filter_lanes:
        return _map_log_likelihood(system, series)
    return call_unless_differentiated(_bind_stream, _map_log_likelihood, system, series)
