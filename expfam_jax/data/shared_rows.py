"""The statistics of Gaussian rows under many columns of weights, such as responsibilities.

About one center, T is the same for every column, so all the sums are one matrix product.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.platforms import get_platform, get_tuning
from ..backend.summation import SlicedChunks, sum_in_chunks
from ..core.bound_family import BoundFamily
from ..domains.symmetries import Standardization
from ..solver.likelihood import MeanStatistics
from .observations import Observations

# A second moment about the shared center may be this many times the variance, which then has a
# relative error of about 1e-11.
_MAX_MOMENT_RATIO = 2.0**16


def has_shared_rows(family: BoundFamily, data: Observations) -> bool:
    """Whether `summarize_shared_rows` applies to these data, and is worth compiling."""
    spec, tuning = family.spec, get_tuning()
    is_gaussian = spec.symmetry.has_outer_product and not spec.log_base_measure
    if not is_gaussian or spec.is_transformed or family.fixed_params:
        return False
    if data.weights is None or data.mask is not None or len(data.weights) != len(data.x):
        return False
    size, column_count = data.x.shape[-1], math.prod(data.weights.shape[1:])
    return (
        math.prod(data.x.shape[1:-1]) == 1
        and data.weights.size >= tuning.min_shared_row_weights
        and max(size / tuning.shared_row_size_ratio, 2) <= column_count
        and size <= tuning.max_shared_row_size
    )


def _multiply_pairs(columns: Array) -> Array:
    """The product of each pair of the m rows of `columns`: of i and (i + s) mod m, at s·m + i."""
    size = len(columns)
    # Slices of equal length fuse into one vectorized loop, unlike the rows of a triangle.
    repeated = get_platform().insert_barrier(jnp.concatenate([columns, columns]))
    return jnp.concatenate([repeated[:size] * repeated[s : s + size] for s in range(size // 2 + 1)])


def _find_pair_indices(size: int) -> np.ndarray:
    """The symmetric matrix of each pair's index in the result of `_multiply_pairs`."""
    i, j = np.indices((size, size))
    shift = (j - i) % size
    indices = np.where(shift <= size // 2, shift * size + i, (size - shift) * size + j)
    return np.minimum(indices, indices.T)


def summarize_shared_rows(data: Observations, length: Array) -> tuple[MeanStatistics, Array]:
    """The statistics of the first `length` rows, and whether they are all valid and accurate."""
    size, batch = data.x.shape[-1], data.weights.shape[1:]
    x, weights = data.x.reshape(-1, size), data.weights.reshape(len(data.x), -1)
    center, indices = x[0].astype(float), _find_pair_indices(size + 1)

    def sum_chunk(chunk: tuple[Array, Array], row_mask: Array) -> Array:
        x, weights = (array.astype(float) for array in chunk)
        columns = jnp.concatenate([jnp.ones((1, len(x))), (x - center).T])
        weights = jnp.where(row_mask[:, None], jnp.where(weights >= 0, weights, jnp.nan), 0.0)
        return _multiply_pairs(columns) @ weights

    def center_moments(totals: Array) -> tuple[MeanStatistics, Array]:
        weight, moments = totals[0], totals[indices] / jnp.where(totals[0] > 0, totals[0], 1.0)
        first, second = moments[0, 1:], moments[1:, 1:]
        shift, covariance = center + first, second - jnp.outer(first, first)
        residual = first - (shift - center)
        mean = residual, covariance + jnp.outer(residual, residual)
        is_accurate = jnp.diag(second) <= _MAX_MOMENT_RATIO * jnp.diag(covariance)
        summary = MeanStatistics(weight, mean, jnp.zeros(()), Standardization(shift))
        return summary, is_accurate.all() & jnp.isfinite(totals).all()

    row_count = get_platform().round_chunk_size(get_tuning().shared_row_entries // indices.max())
    totals = sum_in_chunks(sum_chunk, SlicedChunks((x, weights), 0, length, int(row_count)))
    summary, is_accurate = jax.vmap(center_moments, 1)(totals)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), summary), is_accurate.all()
