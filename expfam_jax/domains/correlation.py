"""The set of correlation matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.reductions import reduce_all
from ..numerics import linalg
from .array_supports import CONSTRAINT_TOLERANCE, PositiveDefinite


def to_correlation(matrix: Array) -> Array:
    """Scale a batch of positive definite matrices to a diagonal of exactly 1."""
    scales = lax.rsqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    products = scales[..., None] * scales[..., None, :]
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), 1.0, matrix * products)


class CorrelationMatrices(PositiveDefinite):
    """The coordinates are the Cholesky factor, with each row divided by its diagonal entry."""

    description = "the correlation matrices"

    def infer_event_size(self, shape: Shape) -> int:
        self.with_event_size(shape[-1])
        return shape[-1]

    def with_event_size(self, size: int | None) -> CorrelationMatrices:
        if size == 1:
            raise ValueError("A correlation matrix needs a dimension of at least 2, but has 1.")
        return self

    def contains_value(self, x: Array) -> Array:
        has_unit_diagonal = reduce_all(jnp.abs(linalg.get_diagonal(x) - 1) <= CONSTRAINT_TOLERANCE)
        return has_unit_diagonal & super().contains_value(x)

    def to_argument(self, x: Array) -> Array:
        # A high concentration would magnify the rounding error in the diagonal.
        return to_correlation(x)

    def from_unconstrained(self, u: Array) -> Array:
        factor = jnp.tril(u, -1) + np.eye(len(u))
        return to_correlation(factor @ factor.T)

    def to_unconstrained(self, x: Array) -> Array:
        factor = linalg.compute_cholesky(x)
        return jnp.tril(factor / linalg.get_diagonal(factor)[:, None], -1)

    def get_independent_mask(self, u: Array) -> Array:
        return jnp.tri(len(u), k=-1, dtype=bool)

    def get_bounds(self, size: int | None) -> tuple[float, float]:
        return -1.0, 1.0

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        return to_correlation(super().round_inward(x, dtype))
