"""The support and the symmetries of x = (μ, Λ), a Gaussian's mean above its precision."""

import dataclasses
from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..numerics import linalg
from .array_supports import MeanAndCovariance, PositiveDefinite
from .matrix_symmetries import Congruence
from .symmetries import Standardization, Values


class MeanAndPrecision(MeanAndCovariance):
    @override
    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        precision = x[1:].reshape(len(x) - 1, -1)
        rounded = PositiveDefinite().round_inward(precision, dtype)
        # The mean shrinks with a precision that underflows, or it would be out of range itself.
        ratio = (jnp.diag(precision) / jnp.diag(rounded)).min()
        mean = x[:1].reshape(1, -1) * jnp.sqrt(jnp.where(ratio < 0.5, ratio, 1.0))
        return jnp.concatenate([mean, rounded]).reshape(x.shape)


def _unstandardize_precision(standardization: Standardization, precision: Array) -> Array:
    """B⁻ᵀΛB⁻¹."""
    if (factor := standardization.scale) is None:
        return precision
    inverse = linalg.solve_lower(factor, jnp.eye(len(factor)))
    product = inverse.T @ precision @ inverse
    return (product + product.T) / 2


@dataclasses.dataclass(frozen=True)
class PrecisionCongruence(Congruence):
    """The family is closed under (μ, Λ) → (a + Bμ, B⁻ᵀΛB⁻¹). `covariance` scales as Λ⁻¹ does."""

    inverse: bool = True

    @override
    def _compute_standard_root(self, factor: Array, matrix: Array) -> Array:
        return factor.T @ linalg.compute_cholesky(matrix[::-1, ::-1])[::-1, ::-1]

    @override
    def _compute_matrix_statistic(self, matrix: Array) -> Array:
        return matrix

    @override
    def unstandardize_observation(self, standardization: Standardization, z: Array) -> Array:
        return self._map_observation(
            z, standardization.from_standard, lambda m: _unstandardize_precision(standardization, m)
        )

    @override
    def compute_log_jacobian(
        self, standardization: Standardization, event_shape: Shape
    ) -> Array | float:
        factor, size = standardization.scale, event_shape[0] - 1
        return 0.0 if factor is None else -size * linalg.compute_triangular_log_det(factor)


class PrecisionScaleCongruence(PrecisionCongruence):
    """`PrecisionCongruence`, where the parameter `covariance` scales as Λ itself does."""

    @override
    def _compute_factor(self, values: Values) -> Array:
        return linalg.compute_lower_whitening(values[self.covariance])

    @override
    def _standardize_matrix(self, factor: Array, values: Values) -> Array:
        return factor.T @ values[self.covariance] @ factor

    @override
    def _unstandardize_matrix(self, standardization: Standardization, matrix: Array) -> Array:
        return _unstandardize_precision(standardization, matrix)

    @override
    def _compute_location_variances(self, sigma: Array) -> Array:
        return jnp.diag(linalg.invert_with_log_det(sigma)[0])
