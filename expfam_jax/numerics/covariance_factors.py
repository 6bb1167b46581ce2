"""Square-root factors of positive semidefinite matrices, which may be singular.

A factor keeps its weights apart from its columns, so no step takes a square root. A variance that
is 10ᵏ times the others then costs about k − 16 digits, where the covariance itself would lose k.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import broadcast_map
from ..backend.event_ndims import Matrices, Vectors
from ..backend.reductions import mark_argmax

# A standard deviation below this fraction of the terms that cancelled in it is rounding error.
_DEVIATION_TOLERANCE = 1e-14
# The same for a variance, where the matrix itself is factorised.
_VARIANCE_TOLERANCE = 2e-15
# How far rounding to float32 may take a singular matrix's correlations from a semidefinite one's.
SEMIDEFINITE_TOLERANCE = 1e-5
# A pivot may be this fraction of the best one. A well-conditioned matrix then keeps its order, so
# that its factor is a smooth function.
_PIVOT_RATIO = 0.01


class Factor(NamedTuple):
    """The matrix `columns @ diag(weights) @ columns.T`, whose weights are not negative."""

    columns: Matrices
    weights: Vectors

    def compute_covariance(self) -> Array:
        return (self.columns * self.weights[..., None, :]) @ self.columns.mT

    def compute_variances(self) -> Array:
        return jnp.sum(self.columns**2 * self.weights[..., None, :], -1)

    def compute_square_root(self) -> Array:
        """A matrix C with C Cᵀ equal to the covariance. A weight of 0 has no derivative in it."""
        is_zero = self.weights == 0
        scales = jnp.where(is_zero, 0.0, jnp.sqrt(jnp.where(is_zero, 1.0, self.weights)))
        return self.columns * scales[..., None, :]

    def drop_leading(self, count: int) -> Factor:
        """Of a triangular factor, that of the other variables given the first `count`."""
        return Factor(self.columns[..., count:, count:], self.weights[..., count:])


def symmetrize_matrix(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def invert_weights(weights: Array) -> Array:
    """The reciprocal of each weight, or 0 for a weight of 0."""
    return jnp.where(weights == 0, 0.0, 1 / jnp.where(weights == 0, 1.0, weights))


def get_entry(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def invert_unit_lower(matrix: Array) -> Array:
    """Invert unit lower triangular matrices, with no library call to interrupt a kernel."""
    size, ndim = matrix.shape[-1], matrix.ndim
    identity = jnp.broadcast_to(jnp.eye(size), matrix.shape)
    lower = jnp.where(jnp.tri(size, k=-1, dtype=bool), matrix, 0.0)

    def eliminate_column(inverse: Array, j: Array) -> tuple[Array, None]:
        column, row = get_entry(lower, j, ndim - 1), get_entry(inverse, j, ndim - 2)
        return inverse - column[..., None] * row[..., None, :], None

    return lax.scan(eliminate_column, identity, jnp.arange(size - 1))[0] if size > 1 else identity


def factorize_semidefinite(matrix: Array) -> Factor:
    """Factorise the symmetric part by pivoted elimination. NaN unless it is semidefinite."""
    matrix = symmetrize_matrix(matrix)
    identity = jnp.eye(len(matrix), dtype=bool)
    variances = lax.stop_gradient(jnp.where(identity, matrix, 0.0).sum(0))
    inverse_variances = invert_weights(variances)

    def eliminate_variable(rest: Array, _: None) -> tuple[Array, Factor]:
        ratios = lax.stop_gradient(jnp.where(identity, rest, 0.0).sum(0)) * inverse_variances
        is_pivot = mark_argmax((ratios >= _PIVOT_RATIO * ratios.max()).astype(float))
        is_pivot &= ratios > _VARIANCE_TOLERANCE
        products = jnp.where(is_pivot, rest, 0.0).sum(1)
        pivot = jnp.where(is_pivot, products, 0.0).sum()
        column = jnp.where(is_pivot, 1.0, products * invert_weights(pivot))
        rest = jnp.where(is_pivot | is_pivot[:, None], 0.0, rest - column[:, None] * products)
        return rest, Factor(column, pivot)

    rest, (rows, weights) = lax.scan(eliminate_variable, matrix, length=len(matrix))
    scales = jnp.sqrt(variances)
    is_valid = jnp.all(jnp.abs(rest) <= SEMIDEFINITE_TOLERANCE * jnp.outer(scales, scales))
    is_valid &= jnp.all(jnp.isfinite(matrix))
    return Factor(rows.T, jnp.where(is_valid, weights, jnp.nan))


def factorize_covariances(matrices: Array) -> Factor:
    return broadcast_map(factorize_semidefinite, (matrices,), [2])


def stack_independent(*factors: Factor) -> Factor:
    """The block-diagonal factor of the concatenation of independent vectors."""
    blocks = [
        [
            factor.columns if i == j else jnp.zeros((len(factor.columns), len(other.weights)))
            for j, other in enumerate(factors)
        ]
        for i, factor in enumerate(factors)
    ]
    return Factor(jnp.block(blocks), jnp.concatenate([factor.weights for factor in factors]))


def create_zero_factor(size: int) -> Factor:
    return Factor(jnp.zeros((size, 0)), jnp.zeros(0))


def transform_factor(factor: Factor, matrix: Array, noise: Factor) -> Factor:
    """The unit lower triangular factor of `matrix @ x + noise`, by weighted Gram-Schmidt.

    Weight i is the variance of entry i given the earlier entries. Where that is rounding error it
    is exactly 0, and so is the column below it. Derivatives are wrong there, so take none.
    """
    rows = jnp.concatenate([matrix @ factor.columns, noise.columns], 1)
    weights = jnp.concatenate([factor.weights, noise.weights])
    magnitudes = matrix**2 @ factor.compute_variances() + noise.compute_variances()
    floors, index = _DEVIATION_TOLERANCE**2 * magnitudes, jnp.arange(len(rows))

    def eliminate_row(rows: Array, i: Array) -> tuple[Array, Factor]:
        row = get_entry(rows, i)
        products = rows @ (row * weights)
        is_zero = (pivot := get_entry(products, i)) <= get_entry(floors, i)
        column = products * (1 / pivot)
        column = jnp.where((index <= i) | is_zero | (column * products <= floors), 0.0, column)
        result = Factor(jnp.where(index == i, 1.0, column), jnp.where(is_zero, 0.0, pivot))
        return rows - column[:, None] * row, result

    columns, pivots = lax.scan(eliminate_row, rows, index)[1]
    return Factor(columns.T, pivots)
