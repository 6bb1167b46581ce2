"""The logarithm of the zeta function, and the tails and draws of the distribution that it sums."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .random import draw_exponential, draw_uniform
from .random.rejection import draw_until_accepted
from .tail_probabilities import Tail

# This many terms are summed before the Euler-Maclaurin formula takes over.
_TERM_COUNT = 10
# B₂ⱼ/(2j)! for j from 1, which are that formula's coefficients.
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_COEFFICIENTS = [b / math.factorial(2 * j) for j, b in enumerate(_BERNOULLI_NUMBERS, 1)]
# Above this ratio of the exponent to the formula's first count, its whole remainder underflows.
_MAX_RATIO = 100.0
# Below this exponent, a tail is computed without the pole that would cancel in it.
_MAX_POLE_EXPONENT = 1.5
# A larger draw would overflow. It exceeds every integer type anyway.
_MAX_LOG_DRAW = 690.0


def _split_sum(exponent: Array, start: Array | float) -> tuple[Array, Array]:
    """Return a and b in Σ (k/start)⁻ˢ = 1 + a + b/(s − 1), over the counts k from `start`."""
    end = start + _TERM_COUNT
    logs = jnp.log1p(np.arange(1, _TERM_COUNT + 1) / jnp.asarray(start)[..., None])
    terms = jnp.exp(-exponent[..., None] * logs)
    ratio = jnp.minimum(exponent / end, _MAX_RATIO)
    series = jnp.zeros_like(ratio)
    for j, coefficient in reversed([*enumerate(_COEFFICIENTS)]):
        series = coefficient + series * (ratio + (2 * j + 1) / end) * (ratio + (2 * j + 2) / end)
    last = terms[..., -1]
    return terms[..., :-1].sum(-1) + last * (0.5 + ratio * series), last * end


def _compute_scaled_log_sum(exponent: Array, start: Array | float) -> Array:
    regular, pole = _split_sum(exponent, start)
    return jnp.log1p(regular + pole / (exponent - 1))


def log_zeta(exponent: Array) -> Array:
    """log ζ(s), with a small relative error in it and its derivatives. It is NaN for s < 1."""
    exponent = jnp.asarray(exponent)
    # As a factor, the NaN reaches the derivatives too, which a select would make 0.
    return jnp.where(exponent >= 1, 1.0, jnp.nan) * _compute_scaled_log_sum(exponent, 1.0)


def _compute_log_sum_without_pole(exponent: Array, start: Array | float) -> Array:
    """log of (s − 1) Σ k⁻ˢ over the counts from `start`, which is proportional to s − 1 near 1."""
    regular, pole = _split_sum(exponent, start)
    excess = exponent - 1
    return jnp.log1p(excess * (1 + regular) / pole) - excess * jnp.log(start + _TERM_COUNT)


def compute_zeta_tail(x: Array, exponent: Array) -> Tail:
    """The probability of a count above x, where the mass at k ≥ 1 is proportional to k⁻ˢ."""
    is_near_pole = exponent < _MAX_POLE_EXPONENT
    small = jnp.where(is_near_pole, exponent, _MAX_POLE_EXPONENT)
    near = _compute_log_sum_without_pole(small, x + 1) - _compute_log_sum_without_pole(small, 1.0)
    far = _compute_scaled_log_sum(exponent, x + 1) - exponent * jnp.log1p(x) - log_zeta(exponent)
    value = jnp.where(is_near_pole, near, far)
    return Tail(jnp.where(exponent == jnp.inf, -jnp.inf, value), True)


def estimate_zeta_quantile(log_above: Array, exponent: Array) -> Array:
    """Approximately invert `compute_zeta_tail`, by integrating the mass from x + ½."""
    log_scale = log_zeta(exponent) + jnp.log(exponent - 1)
    x = jnp.ceil(jnp.exp(-(log_above + log_scale) / (exponent - 1)) - 0.5)
    return jnp.where(x > 1, x, 1.0)


def _try_zeta(seeds: Array, exponent: Array) -> Array:
    """Round a Pareto draw down, and correct it by rejection (Devroye, 1986)."""
    excess = exponent - 1
    x = jnp.floor(jnp.exp(jnp.minimum(draw_exponential(seeds) / excess, _MAX_LOG_DRAW)))
    ratio = x * jnp.expm1(-excess * jnp.log1p(1 / x)) / jnp.expm1(-excess * math.log(2))
    return jnp.where(draw_uniform(seeds, 1) * ratio <= 1, x, jnp.nan)


def draw_zeta(seeds: Array, exponent: Array) -> Array:
    return draw_until_accepted(_try_zeta, seeds, exponent)
