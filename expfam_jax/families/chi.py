"""Powers of a Gamma variable: the norms and squared norms of Gaussian vectors, and the Lévy."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from .. import support
from ..core.spec import Function
from ..distributions.family import Family
from ..numerics.special import log_gamma, softplus
from ..numerics.tail_probabilities import Tail, compute_half_normal_tails
from .gamma import Gamma, InverseGamma, compute_exponential_quantile, estimate_gamma

_LOG_2 = math.log(2)


def _estimate_df(mean_log: Array) -> Array:
    """Invert E[log χ²] = log 2 + ψ(df/2), where ψ⁻¹(y) is near 1/log(1 + e⁻ʸ)."""
    return 2 / softplus(_LOG_2 - mean_log)


ChiSquared = Family(
    name="ChiSquared",
    log_partition=lambda eta: log_gamma(eta) + eta * _LOG_2,
    sufficient_statistic=jnp.log,
    log_base_measure=lambda x: -x / 2,
    offset=-1,
    support=support.positive,
    parameters={"df": support.positive},
    to_natural=lambda df: df / 2,
    to_parameters=lambda eta: 2 * eta,
    start=_estimate_df,
    source=lambda df: Gamma(df / 2, 0.5),
)
"""The sum of k squared standard Gaussians, with p(x) ∝ x^(k/2 − 1) exp(−x/2) for x > 0.

`df` is k, which may be any positive number. x and `df` are scalars.
"""


Chi = Family(
    name="Chi",
    log_partition=lambda eta: log_gamma(eta / 2) + (eta / 2 - 1) * _LOG_2,
    sufficient_statistic=jnp.log,
    log_base_measure=lambda x: -(x**2) / 2,
    offset=-1,
    support=support.positive,
    parameters={"df": support.positive},
    to_natural=lambda df: df,
    to_parameters=lambda eta: eta,
    start=lambda mean: _estimate_df(2 * mean),
    source=lambda df: (Gamma(df / 2, 0.5), jnp.sqrt, jnp.square),
)
"""The square root of a ChiSquared, with p(x) ∝ x^(k − 1) exp(−x²/2) for x > 0.

`df` is k, which may be any positive number. x and `df` are scalars.
"""


Nakagami = Family(
    name="Nakagami",
    log_partition=lambda eta: log_gamma(eta[0] / 2) - eta[0] / 2 * jnp.log(-eta[1]) - _LOG_2,
    sufficient_statistic=lambda x: (jnp.log(x), x**2),
    offset=(-1, 0),
    support=support.positive,
    parameters={"concentration": support.positive, "spread": support.positive},
    to_natural=lambda concentration, spread: (2 * concentration, -concentration / spread),
    to_parameters=lambda eta: (eta[0] / 2, -eta[0] / (2 * eta[1])),
    start=lambda mean: (estimate_gamma((2 * mean[0], mean[1]))[0], mean[1]),
    source=lambda concentration, spread: (
        Gamma(concentration, concentration / spread),
        jnp.sqrt,
        jnp.square,
    ),
)
"""The square root of a Gamma, with p(x) ∝ x^(2m − 1) exp(−m x²/Ω) for x > 0.

`concentration` is m > 0, and `spread` is Ω = E[x²]. x and the parameters are scalars.
"""


def _compute_half_normal_quantile(below: Array, above: Array) -> Array:
    is_lower = below < above
    lower = math.sqrt(2) * lax.erf_inv(jnp.where(is_lower, below, 0.5))
    return jnp.where(is_lower, lower, -ndtri(above / 2))


def _create_norm_family(
    name: str, df: int, tails: Function | None = None, quantile: Function | None = None
) -> Family:
    """Create the family of the norm of a vector of `df` independent, centred Gaussians."""
    return Family(
        name=name,
        log_partition=lambda eta: math.lgamma(df / 2) - _LOG_2 - df / 2 * jnp.log(-eta),
        sufficient_statistic=jnp.square,
        log_base_measure=(lambda x: (df - 1) * jnp.log(x)) if df > 1 else None,
        support=support.nonnegative,
        parameters={"scale": support.positive},
        to_natural=lambda scale: -0.5 / scale**2,
        to_parameters=lambda eta: jnp.sqrt(-0.5 / eta),
        start=lambda mean: jnp.sqrt(mean / df),
        source=lambda scale: (Chi(float(df)), lambda y: scale * y, lambda x: x / scale),
        tails=tails,
        quantile=quantile,
    )


HalfNormal = _create_norm_family(
    "HalfNormal",
    1,
    tails=lambda x, scale: compute_half_normal_tails(x / scale),
    quantile=lambda below, above, scale: scale * _compute_half_normal_quantile(below, above),
)
"""The magnitude of a centred Gaussian, with p(x) = √(2/π) exp(−x²/2σ²)/σ for x ≥ 0.

`scale` is σ > 0. x and `scale` are scalars.
"""

Rayleigh = _create_norm_family(
    "Rayleigh",
    2,
    tails=lambda x, scale: Tail(-((x / scale) ** 2) / 2, True),
    quantile=lambda below, above, scale: (
        scale * jnp.sqrt(2 * compute_exponential_quantile(below, above))
    ),
)
"""The norm of two centred Gaussians, with p(x) = x exp(−x²/2σ²)/σ² for x ≥ 0.

`scale` is σ > 0. x and `scale` are scalars.
"""

Maxwell = _create_norm_family("Maxwell", 3)
"""The norm of three centred Gaussians, with p(x) = √(2/π) x² exp(−x²/2σ²)/σ³ for x ≥ 0.

`scale` is σ > 0. x and `scale` are scalars.
"""


Levy = Family(
    log_partition=lambda eta: -0.5 * jnp.log(-eta / math.pi),
    sufficient_statistic=jnp.reciprocal,
    log_base_measure=lambda x: -1.5 * jnp.log(x),
    support=support.positive,
    parameters={"scale": support.positive},
    to_natural=lambda scale: -scale / 2,
    to_parameters=lambda eta: -2 * eta,
    start=lambda mean: 1 / mean,
    source=lambda scale: (InverseGamma(0.5, 0.5), lambda y: scale * y, lambda x: x / scale),
    tails=lambda x, scale: compute_half_normal_tails(jnp.sqrt(scale / x)).mirrored,
    quantile=lambda below, above, scale: scale / _compute_half_normal_quantile(above, below) ** 2,
).transformed(
    lambda y, loc: loc + y,
    lambda x, loc: x - loc,
    support=lambda loc: support.interval(loc, math.inf, "the numbers above loc"),
    name="Levy",
    constants={"loc": support.real},
    defaults={"loc": 0.0},
)
"""The Lévy distribution, with p(x) = √(c/2π) y^(−3/2) exp(−c/2y) for y = x − μ > 0.

The constant `loc` is μ, which is 0 by default, and `scale` is c > 0. x and the parameters are
scalars.
"""
