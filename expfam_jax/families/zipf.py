"""Ranks and sizes whose probabilities follow a power law."""

import math

import jax.numpy as jnp
from jax import Array

from .. import support
from ..distributions.family import Family
from ..numerics import random
from ..numerics.zeta import compute_zeta_tail, draw_zeta, estimate_zeta_quantile, log_zeta
from .gamma import compute_exponential_quantile


def _estimate_exponent(mean: Array) -> Array:
    """Invert E[log x], which is 1/(s − 1) near s = 1, and 2⁻ˢ log 2 for a large s."""
    return 1 + jnp.log2(1 + math.log(2) / (mean * (2 - mean / (1 + mean))))


Zipf = Family(
    name="Zipf",
    log_partition=lambda eta: log_zeta(-eta),
    sufficient_statistic=jnp.log,
    support=support.integers(1, math.inf, "the whole numbers from 1"),
    parameters={"exponent": support.interval(1, math.inf, closed=(False, True))},
    to_natural=lambda exponent: -exponent,
    to_parameters=lambda eta: -eta,
    start=_estimate_exponent,
    sampler=lambda key, shape, exponent: draw_zeta(random.create_seeds(key, shape), exponent),
    tails=compute_zeta_tail,
    quantile=lambda below, above, exponent: estimate_zeta_quantile(
        -compute_exponential_quantile(below, above), exponent
    ),
)
"""The zeta distribution, with P(x) = x⁻ˢ/ζ(s) for x = 1, 2, …

`exponent` is s > 1. The mean is infinite for s ≤ 2, and the variance for s ≤ 3. An infinite s puts
all the mass at 1. x and `exponent` are scalars.
"""
