"""The joint distributions of a Gaussian's mean and its covariance or its precision."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape
from ..core.bound_distribution import BoundDistribution
from ..core.spec import MIN_DISPERSION
from ..derived import moments
from ..distributions.family import Family
from ..domains.joint_precision import (
    MeanAndPrecision,
    PrecisionCongruence,
    PrecisionScaleCongruence,
)
from ..numerics import linalg, random
from ..symmetry import Congruence
from .multivariate_normal import create_matrix_alternatives
from .wishart import (
    MatrixRoots,
    Wishart,
    compute_gram,
    compute_inverse_moments,
    compute_wishart_log_partition,
    estimate_df,
    sample_inverse_roots,
    sample_wishart_roots,
)

type _Components = tuple[Array, ...]


def _compute_joint_statistic(x: Array) -> _Components:
    """`(Σ⁻¹μ, μᵀΣ⁻¹μ, log det Σ, Σ⁻¹), x = (μ, Σ)`"""
    precision, log_det = linalg.invert_with_log_det(x[1:])
    return precision @ x[0], x[0] @ precision @ x[0], log_det, precision


def _to_joint_natural(
    loc: Array, mean_concentration: Array, concentration: Array, scale_matrix: Array
) -> _Components:
    """`(κ loc, −κ/2, −ν/2, −(Ψ + κ loc locᵀ)/2)`"""
    second = scale_matrix + mean_concentration * jnp.outer(loc, loc)
    return mean_concentration * loc, -mean_concentration / 2, -concentration / 2, -second / 2


def _to_joint_parameters(eta: _Components) -> _Components:
    loc = eta[0] / (-2 * eta[1])
    return loc, -2 * eta[1], -2 * eta[2], -2 * eta[3] - jnp.outer(eta[0], loc)


def _compute_joint_log_partition(eta: _Components) -> Array:
    """`log Γ_d(ν/2) − (ν/2) log det(Ψ/2) + (d/2) log(2π/κ)`, at the κ, ν and Ψ of η."""
    loc, kappa, df, scale = _to_joint_parameters(eta)
    return compute_wishart_log_partition(df / 2, scale / 2) + len(loc) / 2 * jnp.log(
        2 * math.pi / kappa
    )


def _estimate_joint(mean: _Components) -> _Components:
    covariance, df = linalg.invert_with_log_det(mean[3])[0], estimate_df(-mean[2], mean[3])
    loc = covariance @ mean[0]
    dispersion = mean[1] - loc @ mean[0]
    kappa = jnp.where(dispersion > MIN_DISPERSION * mean[1], len(loc) / dispersion, jnp.nan)
    return loc, kappa, df, df * covariance


def _stack_draws(
    key: Array,
    loc: Array,
    mean_concentration: Array,
    matrix: MatrixRoots,
    covariance_root: Array,
    precision_root: Array,
) -> tuple[Array, _Components]:
    """Draw μ given the roots of its covariance and precision. Return it above `matrix`, and T."""
    shape = (*matrix.log_det.shape, 1, loc.shape[-1])
    noise = random.draw_normal(random.create_seeds(key, shape, 2))
    noise /= jnp.sqrt(mean_concentration)[..., None, None]
    mean = loc[..., None, :] + noise @ covariance_root.mT
    whitened = loc[..., None, :] @ precision_root + noise
    products = (whitened @ precision_root.mT)[..., 0, :], jnp.sum(whitened**2, (-2, -1))
    statistic = *products, matrix.log_det, compute_gram(precision_root)
    return jnp.concatenate([mean, compute_gram(matrix.root)], -2), statistic


def _sample_joint(
    key: Array,
    shape: Shape,
    loc: Array,
    mean_concentration: Array,
    concentration: Array,
    scale_tril: Array,
) -> tuple[Array, _Components]:
    matrix = sample_inverse_roots(key, shape, concentration, scale_tril)
    return _stack_draws(key, loc, mean_concentration, matrix, matrix.root, matrix.inverse_root)


def _stack_moments(
    loc: Array, concentration: Array, loc_covariance: Array, matrix_moments: _Components
) -> _Components:
    """Return the moments of μ above a matrix, with which it is uncorrelated."""
    mean, variance, covariance = matrix_moments
    center = jnp.where(concentration > len(loc), loc, jnp.nan)
    covariance = jnp.pad(covariance, [(1, 0), (0, 0)] * 2).at[0, :, 0].set(loc_covariance)
    return jnp.vstack([center, mean]), jnp.vstack([jnp.diag(loc_covariance), variance]), covariance


def _compute_joint_moments(
    loc: Array, mean_concentration: Array, concentration: Array, scale_matrix: Array
) -> _Components:
    matrix_moments = compute_inverse_moments(concentration, scale_matrix)
    loc_covariance = matrix_moments[0] / mean_concentration
    return _stack_moments(loc, concentration, loc_covariance, matrix_moments)


def _create_matrix_family(**hints: Any) -> Family:
    return Family(
        dimension="dimension",
        parameters={
            "loc": support.real_vector,
            "mean_concentration": support.positive,
            "concentration": support.degrees_of_freedom,
            "scale_matrix": support.positive_definite,
        },
        alternatives=create_matrix_alternatives("scale_matrix", "rate_matrix"),
        **hints,
    )


NormalInverseWishart = _create_matrix_family(
    name="NormalInverseWishart",
    log_partition=_compute_joint_log_partition,
    sufficient_statistic=_compute_joint_statistic,
    offset=lambda dimension: (0, 0, -(dimension + 2) / 2, 0),
    support=support.mean_and_covariance,
    to_natural=_to_joint_natural,
    to_parameters=_to_joint_parameters,
    start=_estimate_joint,
    symmetry=Congruence("scale_matrix", "loc", inverse=True),
    moments=_compute_joint_moments,
    statistic_sampler=_sample_joint,
)
"""A mean and covariance, with p(μ, Σ) = MultivariateNormal(μ; m, Σ/κ) InverseWishart(Σ; ν, Ψ).

x has shape (d + 1, d), with μ as its first row and Σ below it. `loc` is m, of shape (d,), and
`scale_matrix` is Ψ, of shape (d, d). The scalars `mean_concentration` and `concentration` are κ > 0
and ν > d − 1.
"""


def _negate_log_det(components: _Components) -> _Components:
    """Convert T or η between the variables (μ, Σ) and (μ, Λ), since log det Λ = −log det Σ."""
    return components[0], components[1], -components[2], components[3]


def _invert_scale(parameters: _Components) -> _Components:
    """Convert the parameters between those two variables."""
    return *parameters[:3], linalg.invert_with_log_det(parameters[3])[0]


def _compute_precision_statistic(x: Array) -> _Components:
    """`(Λμ, μᵀΛμ, log det Λ, Λ), x = (μ, Λ)`"""
    log_det = 2 * linalg.compute_triangular_log_det(linalg.compute_cholesky(x[1:]))
    return x[1:] @ x[0], x[0] @ x[1:] @ x[0], log_det, x[1:]


def _to_precision_natural(
    loc: Array, mean_concentration: Array, concentration: Array, scale_matrix: Array
) -> _Components:
    """`(κ loc, −κ/2, ν/2, −(inv(Ψ) + κ loc locᵀ)/2)`"""
    parameters = _invert_scale((loc, mean_concentration, concentration, scale_matrix))
    return _negate_log_det(_to_joint_natural(*parameters))


def _compute_precision_log_partition(eta: _Components) -> Array:
    """`log Γ_d(ν/2) + (ν/2) log det(2Ψ) + (d/2) log(2π/κ)`, at the κ, ν and Ψ of η."""
    return _compute_joint_log_partition(_negate_log_det(eta))


def _sample_precision(
    key: Array,
    shape: Shape,
    loc: Array,
    mean_concentration: Array,
    concentration: Array,
    scale_tril: Array,
) -> tuple[Array, _Components]:
    matrix = sample_wishart_roots(key, shape, concentration, scale_tril)
    return _stack_draws(key, loc, mean_concentration, matrix, matrix.inverse_root, matrix.root)


def _compute_precision_moments(
    loc: Array, mean_concentration: Array, concentration: Array, scale_matrix: Array
) -> _Components:
    values = {"concentration": concentration, "scale_matrix": scale_matrix}
    precision = BoundDistribution(Wishart._with_event_size(len(loc), "")._bound, values)
    functions = moments.compute_mean, moments.compute_variance, moments.compute_covariance
    inverse_scale = linalg.invert_with_log_det(scale_matrix)[0]
    loc_covariance = compute_inverse_moments(concentration, inverse_scale)[0] / mean_concentration
    return _stack_moments(
        loc, concentration, loc_covariance, tuple(f(precision) for f in functions)
    )


NormalWishart = _create_matrix_family(
    name="NormalWishart",
    log_partition=_compute_precision_log_partition,
    sufficient_statistic=_compute_precision_statistic,
    offset=lambda dimension: (0, 0, -dimension / 2, 0),
    support=MeanAndPrecision(ndim=2),
    to_natural=_to_precision_natural,
    to_parameters=lambda eta: _invert_scale(_to_joint_parameters(_negate_log_det(eta))),
    start=lambda mean: _invert_scale(_estimate_joint(_negate_log_det(mean))),
    symmetry=PrecisionScaleCongruence("scale_matrix", "loc"),
    moments=_compute_precision_moments,
    statistic_sampler=_sample_precision,
)
"""A mean and precision, with p(μ, Λ) = MultivariateNormal(μ; m, (κΛ)⁻¹) Wishart(Λ; ν, Ψ).

x has shape (d + 1, d), with μ as its first row and Λ below it. `loc` is m, of shape (d,), and
`scale_matrix` is Ψ, of shape (d, d), so E[Λ] is νΨ. Ψ may be passed as `scale_tril`, or its inverse
as `rate_matrix`. The scalars `mean_concentration` and `concentration` are κ > 0 and ν > d − 1.
"""


def _add_unit_axes(components: _Components) -> _Components:
    """Convert the components of a scalar family to a vector and a matrix of size 1."""
    return components[0][..., None], components[1], components[2], components[3][..., None, None]


def _drop_unit_axes(components: _Components) -> _Components:
    return tuple(map(jnp.squeeze, components))


def _as_wishart(
    loc: Array, mean_concentration: Array, concentration: Array, rate: Array
) -> _Components:
    return _add_unit_axes((loc, mean_concentration, 2 * concentration, 2 * rate))


def _as_gamma(parameters: _Components) -> _Components:
    loc, kappa, df, scale = _drop_unit_axes(parameters)
    return loc, kappa, df / 2, scale / 2


def _as_precision_wishart(**parameters: Array) -> _Components:
    *others, scale = _as_wishart(**parameters)
    return *others, 1 / scale


def _create_scalar_family(
    to_matrix_parameters: Callable[..., _Components],
    sample_matrix: Callable[..., tuple[Array, _Components]],
    compute_matrix_moments: Callable[..., _Components],
    **hints: Any,
) -> Family:
    """Create a family whose draws and moments are those of a matrix family at d = 1."""

    def sample_pair(key: Array, shape: Shape, **parameters: Array) -> tuple[Array, _Components]:
        *others, scale = to_matrix_parameters(**parameters)
        x, statistic = sample_matrix(key, shape, *others, jnp.sqrt(scale))
        return x[..., 0], tuple(leaf.reshape(shape) for leaf in statistic)

    return Family(
        parameters={
            "loc": support.real,
            "mean_concentration": support.positive,
            "concentration": support.positive,
            "rate": support.positive,
        },
        moments=lambda **parameters: _drop_unit_axes(
            compute_matrix_moments(*to_matrix_parameters(**parameters))
        ),
        statistic_sampler=sample_pair,
        **hints,
    )


NormalInverseGamma = _create_scalar_family(
    _as_wishart,
    _sample_joint,
    _compute_joint_moments,
    name="NormalInverseGamma",
    log_partition=lambda eta: _compute_joint_log_partition(_add_unit_axes(eta)),
    sufficient_statistic=lambda x: _drop_unit_axes(_compute_joint_statistic(x[:, None])),
    offset=(0, 0, -1.5, 0),
    support=support.mean_and_variance,
    to_natural=lambda **parameters: _drop_unit_axes(_to_joint_natural(*_as_wishart(**parameters))),
    to_parameters=lambda eta: _as_gamma(_to_joint_parameters(_add_unit_axes(eta))),
    start=lambda mean: _as_gamma(_estimate_joint(_add_unit_axes(mean))),
    symmetry=Congruence("rate", "loc", inverse=True),
)
"""A mean and variance, with p(μ, σ²) = Normal(μ; m, σ/√κ) InverseGamma(σ²; α, β).

x is the pair (μ, σ²), of shape (2,). The scalars `loc`, `mean_concentration`, `concentration` and
`rate` are m, κ > 0, α > 0 and β > 0.
"""


def _to_gamma_natural(**parameters: Array) -> _Components:
    """`(κ loc, −κ/2, concentration, −rate − κ loc²/2)`"""
    return _negate_log_det(_drop_unit_axes(_to_joint_natural(*_as_wishart(**parameters))))


NormalGamma = _create_scalar_family(
    _as_precision_wishart,
    _sample_precision,
    _compute_precision_moments,
    name="NormalGamma",
    log_partition=lambda eta: _compute_precision_log_partition(_add_unit_axes(eta)),
    sufficient_statistic=lambda x: _drop_unit_axes(_compute_precision_statistic(x[:, None])),
    offset=(0, 0, -0.5, 0),
    support=MeanAndPrecision(ndim=1),
    to_natural=_to_gamma_natural,
    to_parameters=lambda eta: _as_gamma(_to_joint_parameters(_add_unit_axes(_negate_log_det(eta)))),
    start=lambda mean: _as_gamma(_estimate_joint(_add_unit_axes(_negate_log_det(mean)))),
    symmetry=PrecisionCongruence("rate", "loc"),
)
"""A mean and precision, with p(μ, τ) = Normal(μ; m, 1/√(κτ)) Gamma(τ; α, β).

x is the pair (μ, τ), of shape (2,). The scalars `loc`, `mean_concentration`, `concentration` and
`rate` are m, κ > 0, α > 0 and β > 0.
"""
