"""Gaussians with a full covariance: real vectors, complex numbers and circular complex vectors."""

import math

import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape, broadcast_map
from ..backend.reductions import compute_dot
from ..core.spec import MIN_DISPERSION, Alternative
from ..distributions.family import Family
from ..numerics import linalg, random
from ..symmetry import Affine, ComplexAffine, LocationScale

type _Pair = tuple[Array, Array]


def invert_matrix(matrix: Array) -> Array:
    return linalg.invert_with_log_det(matrix)[0]


def create_matrix_alternatives(usual: str, inverse: str) -> dict[str, Alternative]:
    """Declare the Cholesky factor and the inverse of the matrix `usual` as its alternatives."""
    return {
        "scale_tril": Alternative(
            usual, support.lower_cholesky, lambda f: f @ f.T, linalg.compute_cholesky
        ),
        inverse: Alternative(usual, support.positive_definite, invert_matrix, invert_matrix),
    }


def compute_gaussian_log_partition(eta: _Pair) -> Array:
    """`η₀ᵀ(−4η₁)⁻¹η₀ − ½ log det(−η₁/π)`"""
    covariance, log_det = linalg.invert_with_log_det(-2 * eta[1])
    return 0.5 * (eta[0] @ covariance @ eta[0] + len(eta[0]) * math.log(2 * math.pi) - log_det)


def to_gaussian_natural(loc: Array, covariance_matrix: Array) -> _Pair:
    """`(Σ⁻¹ loc, −Σ⁻¹/2)`, for the covariance Σ."""
    precision = invert_matrix(covariance_matrix)
    return precision @ loc, -0.5 * precision


def _to_parameters(eta: _Pair) -> _Pair:
    covariance = invert_matrix(-2 * eta[1])
    return covariance @ eta[0], covariance


def _sample_vector(key: Array, shape: Shape, loc: Array, scale_tril: Array) -> Array:
    noise = random.draw_normal(random.create_seeds(key, (*shape, loc.shape[-1])))
    return loc + broadcast_map(linalg.multiply_vector, (scale_tril, noise), (2, 1))


MultivariateNormal = Family(
    name="MultivariateNormal",
    log_partition=compute_gaussian_log_partition,
    sufficient_statistic=lambda x: (x, jnp.outer(x, x)),
    support=support.real_vector,
    parameters={"loc": support.real_vector, "covariance_matrix": support.positive_definite},
    to_natural=to_gaussian_natural,
    to_parameters=_to_parameters,
    alternatives=create_matrix_alternatives("covariance_matrix", "precision_matrix"),
    start=lambda mean: (mean[0], mean[1] - jnp.outer(mean[0], mean[0])),
    symmetry=Affine("loc", "covariance_matrix"),
    inner=lambda eta, x: compute_dot(eta[0] + linalg.multiply_vector(eta[1], x), x),
    sampler=_sample_vector,
)
"""A Gaussian vector, with p(x) = exp(−(x − μ)ᵀΣ⁻¹(x − μ)/2)/√det(2πΣ).

x and `loc`, which is μ, have shape (d,). `covariance_matrix` is Σ, which is positive definite and
has shape (d, d). It may be passed as `scale_tril` or `precision_matrix`.
"""


def _compute_circular_square(x: Array) -> Array:
    return linalg.extract_circular_part(jnp.outer(x, x))


# These functions receive complex values as interleaved real and imaginary parts.
ComplexMultivariateNormal = Family(
    name="ComplexMultivariateNormal",
    log_partition=compute_gaussian_log_partition,
    sufficient_statistic=lambda x: (x, _compute_circular_square(x)),
    support=support.complex_vector,
    parameters={"loc": support.complex_vector, "covariance_matrix": support.hermitian},
    to_natural=to_gaussian_natural,
    to_parameters=_to_parameters,
    start=lambda mean: (mean[0], mean[1] - _compute_circular_square(mean[0])),
    symmetry=ComplexAffine("loc", "covariance_matrix"),
    inner=lambda eta, x: (eta[0] + x @ linalg.extract_circular_part(eta[1])) @ x,
    source=lambda loc, covariance_matrix: MultivariateNormal(loc, covariance_matrix),
)
"""A circular complex Gaussian vector, with p(x) = exp(−(x − μ)ᴴΣ⁻¹(x − μ))/det(πΣ).

x and `loc`, which is μ, are complex and have shape (d,). `covariance_matrix` is Σ, which is
Hermitian positive definite and has shape (d, d).
"""


def _build_covariance(scale: Array, noncircularity: Array) -> Array:
    real, imaginary = noncircularity
    return scale**2 / 2 * jnp.array([[1 + real, imaginary], [imaginary, 1 - real]])


def _to_complex_parameters(loc: Array, covariance: Array) -> tuple[Array, Array, Array]:
    (first, cross), (_, second) = covariance
    return loc, jnp.sqrt(first + second), jnp.stack([first - second, 2 * cross]) / (first + second)


def _estimate_complex(mean: _Pair) -> tuple[Array, Array, Array]:
    loc, scale, ratio = _to_complex_parameters(mean[0], mean[1] - jnp.outer(mean[0], mean[0]))
    return loc, scale, jnp.where(ratio @ ratio < 1 - MIN_DISPERSION, ratio, jnp.nan)


ComplexNormal = Family(
    name="ComplexNormal",
    log_partition=compute_gaussian_log_partition,
    sufficient_statistic=lambda x: (x, jnp.outer(x, x)),
    support=support.complex_plane,
    parameters={
        "loc": support.complex_plane,
        "scale": support.positive,
        "noncircularity": support.unit_disc,
    },
    defaults={"noncircularity": 0.0},
    to_natural=lambda loc, scale, noncircularity: to_gaussian_natural(
        loc, _build_covariance(scale, noncircularity)
    ),
    to_parameters=lambda eta: _to_complex_parameters(*_to_parameters(eta)),
    start=_estimate_complex,
    symmetry=LocationScale("loc", "scale"),
    source=lambda loc, **parameters: MultivariateNormal(loc, _build_covariance(**parameters)),
)
"""A complex scalar whose real and imaginary parts are jointly Gaussian.

`loc` is the complex mean μ, and `scale` is σ > 0, where σ² is the mean squared modulus of x − μ.
`noncircularity` is ρ = E[(x − μ)²]/σ², of modulus below 1. At its default of 0 the density is
exp(−abs(x − μ)²/σ²)/πσ². The parameters are scalars.
"""
