"""Covariance and precision matrices: the Wishart and its inverse."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import support
from ..backend.batching import Shape, broadcast_map
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..numerics import linalg, random
from ..numerics.special import log_multivariate_gamma
from ..symmetry import Congruence
from .multivariate_normal import create_matrix_alternatives

# Keeps a Bartlett factor invertible where a small df makes a Gamma draw underflow.
_MIN_SQUARED_PIVOT = 1e-200


def compute_wishart_log_partition(half_df: Array, half_rate: Array) -> Array:
    return (
        log_multivariate_gamma(half_df, len(half_rate))
        - half_df * linalg.invert_with_log_det(half_rate)[1]
    )


def estimate_df(mean_log_det: Array, mean: Array) -> Array:
    """Invert log det E[x] − E[log det x], which is d(d + 1)/2ν for a large ν."""
    size, excess = len(mean), linalg.invert_with_log_det(mean)[1] - mean_log_det
    weight = 2 + (size * (size + 1) / 2 - 2) / (1 + excess / size + (excess / size) ** 2 * size)
    return jnp.where(excess > MIN_DISPERSION * size, size - 1 + weight / excess, jnp.nan)


class MatrixRoots(NamedTuple):
    """A drawn matrix X as `root @ root.T`, the same for X⁻¹, and log det X."""

    root: Array
    inverse_root: Array  # The transposed inverse of `root`.
    log_det: Array  # It is exact even where X is singular to rounding.


def _sample_bartlett_factor(key: Array, shape: Shape, df: Array, size: int) -> tuple[Array, Array]:
    """Draw the Cholesky factor and the log-determinant of a Wishart whose scale is the identity."""
    shapes = (df[..., None] - np.arange(size)) / 2
    logs = math.log(2) + random.draw_log_gamma(random.create_seeds(key, (*shape, size)), shapes)
    pivots = jnp.exp(jnp.maximum(logs, math.log(_MIN_SQUARED_PIVOT)) / 2)
    below = jnp.tril(random.draw_normal(random.create_seeds(key, (*shape, size, size), 1)), -1)
    return below + pivots[..., None] * np.eye(size), logs.sum(-1)


def compute_gram(root: Array) -> Array:
    return root @ root.mT


def _invert_factors(factors: Array) -> Array:
    """The transposed inverse of each lower triangular matrix."""
    identity = jnp.eye(factors.shape[-1])
    return broadcast_map(lambda factor: linalg.solve_lower(factor, identity).T, (factors,), (2,))


def _compute_scale_log_det(scale_tril: Array) -> Array:
    return 2 * broadcast_map(linalg.compute_triangular_log_det, (scale_tril,), (2,))


def sample_wishart_roots(key: Array, shape: Shape, df: Array, scale_tril: Array) -> MatrixRoots:
    factors, log_det = _sample_bartlett_factor(key, shape, df, scale_tril.shape[-1])
    root = scale_tril @ factors
    return MatrixRoots(root, _invert_factors(root), _compute_scale_log_det(scale_tril) + log_det)


def sample_inverse_roots(key: Array, shape: Shape, df: Array, scale_tril: Array) -> MatrixRoots:
    """Draw inverse Wishart matrices."""
    factors, log_det = _sample_bartlett_factor(key, shape, df, scale_tril.shape[-1])
    root = broadcast_map(lambda f, s: linalg.solve_lower(f, s.T).T, (factors, scale_tril), (2, 2))
    inverse_root = _invert_factors(scale_tril) @ factors
    return MatrixRoots(root, inverse_root, _compute_scale_log_det(scale_tril) - log_det)


def _sample_wishart(
    key: Array, shape: Shape, concentration: Array, scale_tril: Array
) -> tuple[Array, tuple[Array, Array]]:
    roots = sample_wishart_roots(key, shape, concentration, scale_tril)
    return (x := compute_gram(roots.root)), (roots.log_det, x)


def _sample_inverse_wishart(
    key: Array, shape: Shape, concentration: Array, scale_tril: Array
) -> tuple[Array, tuple[Array, Array]]:
    roots = sample_inverse_roots(key, shape, concentration, scale_tril)
    return compute_gram(roots.root), (roots.log_det, compute_gram(roots.inverse_root))


def compute_inverse_moments(
    concentration: Array, scale_matrix: Array
) -> tuple[Array, Array, Array]:
    """Return the moments by formula: T has neither x nor log x, and no quadrature is feasible."""
    excess_df, psi = concentration - len(scale_matrix), scale_matrix
    divisor = jnp.where(excess_df > 3, excess_df * (excess_df - 1) ** 2 * (excess_df - 3), 0.0)
    weight = jnp.maximum(excess_df - 1, 0.0)

    def compute_covariance(*indices: np.ndarray) -> Array:
        i, j, k, m = indices
        return (
            2 * psi[i, j] * psi[k, m] + weight * (psi[i, k] * psi[j, m] + psi[i, m] * psi[j, k])
        ) / divisor

    entries = np.indices(psi.shape, sparse=True)
    pairs = np.indices(psi.shape * 2, sparse=True)
    return psi / weight, compute_covariance(*entries, *entries), compute_covariance(*pairs)


def _create_matrix_family(**hints: Any) -> Family:
    return Family(
        support=support.positive_definite,
        parameters={
            "concentration": support.degrees_of_freedom,
            "scale_matrix": support.positive_definite,
        },
        dimension="dimension",
        offset=lambda dimension: (-(dimension + 1) / 2, 0),
        alternatives=create_matrix_alternatives("scale_matrix", "rate_matrix"),
        **hints,
    )


Wishart = _create_matrix_family(
    name="Wishart",
    log_partition=lambda eta: compute_wishart_log_partition(eta[0], -eta[1]),
    sufficient_statistic=lambda x: (
        2 * linalg.compute_triangular_log_det(linalg.compute_cholesky(x)),
        x,
    ),
    to_natural=lambda concentration, scale_matrix: (
        concentration / 2,
        -linalg.invert_with_log_det(scale_matrix)[0] / 2,
    ),
    to_parameters=lambda eta: (2 * eta[0], linalg.invert_with_log_det(-2 * eta[1])[0]),
    start=lambda mean: (df := estimate_df(*mean), mean[1] / df),
    symmetry=Congruence("scale_matrix"),
    statistic_sampler=_sample_wishart,
)
"""A positive definite matrix, with p(X) ∝ det(X)^((ν − d − 1)/2) exp(−tr(Ψ⁻¹X)/2).

`concentration` is the scalar ν > d − 1. X and `scale_matrix`, which is Ψ, have shape (d, d). Ψ may
be passed as `scale_tril`, or its inverse as `rate_matrix`.
"""


InverseWishart = _create_matrix_family(
    name="InverseWishart",
    log_partition=lambda eta: compute_wishart_log_partition(-eta[0], -eta[1]),
    sufficient_statistic=lambda x: linalg.invert_with_log_det(x)[::-1],
    to_natural=lambda concentration, scale_matrix: (-concentration / 2, -scale_matrix / 2),
    to_parameters=lambda eta: (-2 * eta[0], -2 * eta[1]),
    start=lambda mean: (
        df := estimate_df(-mean[0], mean[1]),
        df * linalg.invert_with_log_det(mean[1])[0],
    ),
    symmetry=Congruence("scale_matrix", inverse=True),
    moments=compute_inverse_moments,
    statistic_sampler=_sample_inverse_wishart,
)
"""The inverse of a Wishart, with p(X) ∝ det(X)^(−(ν + d + 1)/2) exp(−tr(ΨX⁻¹)/2).

`concentration` is the scalar ν > d − 1. X and `scale_matrix`, which is Ψ, have shape (d, d). Ψ may
be passed as `scale_tril`, or its inverse as `rate_matrix`.
"""
