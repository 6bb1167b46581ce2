"""The log-logistic, in which log(1 + (x/α)^β) is an Exponential of rate 1."""

import math

import jax.numpy as jnp
from jax import Array

from .. import support
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..domains.symmetries import Average
from ..numerics.elementary import log
from ..numerics.special import softplus
from ..numerics.tail_probabilities import Tail
from .dirichlet import BetaPrime
from .gamma import compute_log_power_slope, create_power_map


def _compute_log_odds(x: Array, scale: Array, concentration: Array) -> Array:
    """The logit of the cdf. At x = 0 it is −∞, with derivatives of 0."""
    return jnp.where(x > 0, concentration * jnp.where(x > 0, log(x / scale), 0.0), -jnp.inf)


def _estimate_parameters(average: Average, scale: Array | None = None) -> tuple[Array, Array]:
    """Match the mean and the mean absolute deviation of log x, which is log 4/β."""
    center = average(jnp.log) if scale is None else jnp.log(scale)
    deviation = average(lambda x: jnp.abs(jnp.log(x) - center))
    has_spread = deviation > MIN_DISPERSION * (1 + jnp.abs(center))
    return jnp.exp(center), jnp.where(has_spread, math.log(4) / deviation, jnp.nan)


def _compute_tails(x: Array, scale: Array, concentration: Array) -> Tail:
    z = _compute_log_odds(x, scale, concentration)
    return Tail(-softplus(jnp.where(z > 0, z, -z)), z > 0)


LogLogistic = Family(
    name="LogLogistic",
    log_partition=lambda eta: -jnp.log(-eta),
    sufficient_statistic=lambda x, scale, concentration: softplus(
        _compute_log_odds(x, scale, concentration)
    ),
    log_base_measure=lambda x, scale, concentration: (
        compute_log_power_slope(x / scale, concentration) - jnp.log(scale)
    ),
    offset=-1,
    support=support.nonnegative,
    parameters={"scale": support.positive, "concentration": support.positive},
    constants=["scale", "concentration"],
    search=(("scale", "concentration"), _estimate_parameters),
    to_natural=lambda: -1.0,
    to_parameters=lambda eta: (),
    start=lambda mean: (),
    source=lambda scale, concentration: (
        BetaPrime(1.0, 1.0),
        *create_power_map(scale, concentration),
    ),
    tails=_compute_tails,
    quantile=lambda below, above, scale, concentration: (
        scale * jnp.exp((log(below) - log(above)) / concentration)
    ),
)
"""A lifetime with a power tail, with P(X ≤ x) = 1/(1 + (x/α)^(−β)) for x ≥ 0.

`scale` is the median α > 0, and `concentration` is β > 0. Moments of order β and above are
infinite. A fit estimates each parameter unless it is given. x and the parameters are scalars.
"""
