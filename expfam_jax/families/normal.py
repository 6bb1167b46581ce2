"""The Gaussian, vectors of independent Gaussians, and functions of one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from .. import support
from ..backend.batching import Shape
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..numerics import random
from ..numerics.special import log1mexp, logit, softplus
from ..numerics.tail_probabilities import compute_normal_tails
from ..symmetry import LocationScale


def _create_independent_family(name: str, is_vector: bool, **hints: Any) -> Family:
    """Create the Normal, or the family of vectors of Normals that each have their own scale."""

    def sample_normal(key: Array, shape: Shape, loc: Array, scale: Array) -> Array:
        shape += loc.shape[-1:] if is_vector else ()
        return loc + scale * random.draw_normal(random.create_seeds(key, shape))

    real = support.real_vector if is_vector else support.real
    return Family(
        name=name,
        log_partition=lambda eta: jnp.sum(
            -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-eta[1] / math.pi)
        ),
        sufficient_statistic=lambda x: (x, x * x),
        support=real,
        parameters={
            "loc": real,
            "scale": support.positive_vector if is_vector else support.positive,
        },
        to_natural=lambda loc, scale: (loc / scale**2, -0.5 / scale**2),
        to_parameters=lambda eta: (-0.5 * eta[0] / eta[1], jnp.sqrt(-0.5 / eta[1])),
        start=lambda mean: (mean[0], jnp.sqrt(mean[1] - mean[0] ** 2)),
        symmetry=LocationScale("loc", "scale"),
        sampler=sample_normal,
        **hints,
    )


def _compute_quantile(below: Array, above: Array, loc: Array, scale: Array) -> Array:
    is_lower = below < above
    return loc + jnp.where(is_lower, scale, -scale) * ndtri(jnp.where(is_lower, below, above))


Normal = _create_independent_family(
    "Normal",
    is_vector=False,
    tails=lambda x, loc, scale: compute_normal_tails((x - loc) / scale),
    quantile=_compute_quantile,
)
"""The Gaussian, with p(x) = exp(−(x − μ)²/2σ²)/√(2πσ²) for a real x.

`loc` is the mean μ, and `scale` is the standard deviation σ > 0. x and the parameters are scalars.
"""

DiagonalNormal = _create_independent_family("DiagonalNormal", is_vector=True, hessian="entrywise")
"""A vector of independent Gaussians, with p(x) = ∏ Normal(xᵢ; μᵢ, σᵢ).

`loc` is μ, and `scale` is σ > 0. x and both parameters have shape (d,).
"""


def _estimate_isotropic(mean: tuple[Array, Array]) -> tuple[Array, Array]:
    total_variance = mean[1] - mean[0] @ mean[0]
    total_variance = jnp.where(total_variance > MIN_DISPERSION * mean[1], total_variance, jnp.nan)
    return mean[0], jnp.sqrt(total_variance / len(mean[0]))


IsotropicNormal = Family(
    name="IsotropicNormal",
    log_partition=lambda eta: (
        -jnp.sum(eta[0] ** 2) / (4 * eta[1]) - len(eta[0]) / 2 * jnp.log(-eta[1] / math.pi)
    ),
    sufficient_statistic=lambda x: (x, jnp.sum(x * x)),
    support=support.real_vector,
    parameters={"loc": support.real_vector, "scale": support.positive},
    to_natural=Normal.spec.to_natural,
    to_parameters=Normal.spec.to_parameters,
    start=_estimate_isotropic,
    symmetry=LocationScale("loc", "scale"),
    hessian="isotropic",
    source=lambda loc, scale: DiagonalNormal(loc, jnp.broadcast_to(scale, loc.shape)),
)
"""A vector of independent Gaussians of one scale, with p(x) = ∏ Normal(xᵢ; μᵢ, σ).

x and `loc`, which is μ, have shape (d,). `scale` is the scalar σ > 0.
"""


LogNormal = Normal.transformed(
    jnp.exp, jnp.log, support=support.positive, log_jacobian=lambda y: y, name="LogNormal"
)
"""The exponential of a Gaussian, with p(x) = Normal(log x; μ, σ)/x for x > 0.

`loc` is μ and `scale` is σ > 0, the mean and standard deviation of log x. x and the parameters are
scalars.
"""


LogitNormal = Normal.transformed(
    jax.nn.sigmoid,
    logit,
    support=support.unit_interval,
    log_jacobian=lambda y: y - 2 * softplus(y),
    name="LogitNormal",
)
"""The sigmoid of a Gaussian, with p(x) = Normal(logit x; μ, σ)/(x (1 − x)) for x in (0, 1).

`loc` is μ and `scale` is σ > 0, the mean and standard deviation of logit x. x and the parameters
are scalars.
"""


SoftplusNormal = Normal.transformed(
    softplus,
    lambda x: x + log1mexp(-x),
    support=support.positive,
    log_jacobian=lambda y: -softplus(-y),
    name="SoftplusNormal",
)
"""The softplus of a Gaussian, with p(x) = Normal(y; μ, σ)/(1 − e⁻ˣ) for x > 0.

`loc` is μ and `scale` is σ > 0, the mean and standard deviation of y = log(eˣ − 1). x and the
parameters are scalars.
"""
