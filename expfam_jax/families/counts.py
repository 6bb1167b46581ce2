"""Unbounded counts: the Poisson, and families with more or less dispersion."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import support
from ..backend.batching import Shape
from ..backend.branches import compute_if_any
from ..backend.trees import select_tree
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..domains.symmetries import Average
from ..numerics import random
from ..numerics.elementary import evaluate_polynomial
from ..numerics.exponential_sums import sum_exponentials
from ..numerics.quadrature import build_graded_rule, find_decay_distance
from ..numerics.special import log1mexp, log_beta, log_gamma, log_rising, logit
from ..numerics.tail_probabilities import Tail, compute_beta_tails, integrate_gamma_tails
from .gamma import compute_exponential_quantile

type _Pair = tuple[Array, Array]

# A variance that exceeds the mean by less than this fraction does so only by rounding.
_MIN_OVERDISPERSION = 1e-12
# Below this η, probs is at most about 0.01, and ten terms of the Logarithmic's series are exact.
_MAX_SERIES_ETA = -4.6
# The Conway-Maxwell-Poisson's A is first summed from a table, over this many counts.
_SHORT_TERM_COUNT = 128
_LOG_FACTORIALS = np.array([math.log(math.factorial(k)) for k in range(512)])
# A larger ν log mode! would amplify that table's rounding error.
_MAX_TABLE_MAGNITUDE = 512.0
# A peak beyond the table is a sum of this many terms,
_PEAK_TERM_COUNT = 64
# which span this decrease in log-probability on each side of the mode.
_LOG_MASS_RANGE = 42.0
# Above this mode, float64 cannot represent the offsets of those terms.
_MAX_MODE = 2.0**50
# Replaces an infinite entry of η in the sampler, so that 0 · ∞ is 0.
_MAX_ETA = 1e30

Poisson = Family(
    name="Poisson",
    log_partition=jnp.exp,
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: -log_gamma(x + 1),
    support=support.counts,
    parameters={"rate": support.nonnegative},
    to_natural=lambda rate: jnp.log(rate),
    to_parameters=jnp.exp,
    start=lambda mean: mean,
    sampler=lambda key, shape, rate: random.draw_poisson(random.create_seeds(key, shape), rate),
    tails=lambda x, rate: integrate_gamma_tails(x + 1, rate).mirrored,
)
"""The count of independent events, with P(x) = λˣ exp(−λ)/x! for x = 0, 1, …

`rate` is the mean λ ≥ 0. x and `rate` are scalars.
"""


Geometric = Family(
    name="Geometric",
    log_partition=lambda eta: -log1mexp(eta),
    sufficient_statistic=lambda x: x,
    support=support.counts,
    parameters={"probs": support.interval(0, 1, closed=(False, True))},
    to_natural=lambda probs: jnp.log1p(-probs),
    to_parameters=lambda eta: -jnp.expm1(eta),
    alternatives={"logits": ("probs", support.real, jax.nn.sigmoid, logit)},
    start=lambda mean: 1 / (1 + mean),
    sampler=lambda key, shape, probs: jnp.floor(
        random.draw_exponential(random.create_seeds(key, shape)) / -jnp.log1p(-probs)
    ),
    tails=lambda x, probs: Tail((x + 1) * jnp.log1p(-probs), True),
    quantile=lambda below, above, probs: jnp.floor(
        compute_exponential_quantile(below, above) / -jnp.log1p(-probs)
    ),
    link="log",
)
"""The failures before the first success, with P(x) = p (1 − p)ˣ for x = 0, 1, …

`probs` is p, in (0, 1], and may be passed as `logits`. x and `probs` are scalars.
"""


def _estimate_concentration(average: Average) -> Array:
    """Match moments. The estimate is infinite if and only if the variance is at most the mean."""
    mean = average(lambda x: x)
    excess = average(lambda x: (x - mean) ** 2) - mean
    return jnp.where(excess > _MIN_OVERDISPERSION * mean, mean**2 / excess, jnp.inf)


def _sample_negative_binomial(key: Array, shape: Shape, loc: Array, concentration: Array) -> Array:
    gamma = random.draw_gamma(random.create_seeds(key, shape, 1), concentration)
    return random.draw_poisson(random.create_seeds(key, shape), loc / concentration * gamma)


NegativeBinomial = Family(
    name="NegativeBinomial",
    log_partition=lambda eta, concentration: -concentration * log1mexp(eta),
    sufficient_statistic=lambda x: x,
    # It is exactly 0 at x = 0, so that a probability of 0 near 1 keeps its complement.
    log_base_measure=lambda x, concentration: jnp.where(
        x == 0, 0.0, -log_beta(concentration, x + 1) - jnp.log(concentration + x)
    ),
    support=support.counts,
    parameters={
        "loc": support.nonnegative,
        "concentration": support.interval(0, math.inf, closed=(False, True)),
    },
    constants=["concentration"],
    search=("concentration", _estimate_concentration),
    to_natural=lambda loc, concentration: -jnp.log1p(concentration / loc),
    to_parameters=lambda eta, concentration: concentration / jnp.expm1(-eta),
    start=lambda mean: mean,
    sampler=_sample_negative_binomial,
    tails=lambda x, loc, concentration: compute_beta_tails(
        concentration, x + 1, concentration / (concentration + loc), loc / (concentration + loc)
    ),
    link="log",
)
"""Overdispersed counts, with P(x) ∝ Γ(x + r)/x! · (μ/(μ + r))ˣ for x = 0, 1, …

`loc` is the mean μ ≥ 0, and `concentration` is r > 0, so the variance is μ + μ²/r. An infinite r
gives the Poisson. A fit estimates r unless it is given. x and the parameters are scalars.
"""


def _compute_logarithmic_log_partition(eta: Array) -> Array:
    """`log(−log(1 − exp(η)))`, with the first term of its series factored out if that is small."""
    is_small = eta < _MAX_SERIES_ETA
    remainder = evaluate_polynomial(jnp.exp(eta), [*(1 / k for k in range(10, 1, -1)), 0.0])
    return jnp.where(
        is_small, eta + jnp.log1p(remainder), jnp.log(-log1mexp(jnp.where(is_small, -1.0, eta)))
    )


def _estimate_logarithmic(mean: Array) -> Array:
    """Approximately invert the mean, which is (eᴸ − 1)/L at L = −log(1 − p)."""
    return -jnp.expm1(-jnp.log1p(mean * jnp.log(mean * (1 + jnp.log(mean)))))


def _sample_logarithmic(key: Array, shape: Shape, probs: Array) -> Array:
    """Draw from a Geometric whose own probability is random (Kemp, 1981)."""
    seeds = random.create_seeds(key, shape)
    rate = -log1mexp(random.draw_uniform(seeds, 1) * jnp.log1p(-probs))
    return jnp.floor(1 + random.draw_exponential(seeds) / rate)


Logarithmic = Family(
    name="Logarithmic",
    log_partition=_compute_logarithmic_log_partition,
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x: -jnp.log(x),
    support=support.integers(1, math.inf, "the whole numbers from 1"),
    parameters={"probs": support.interval(0, 1, closed=(True, False))},
    to_natural=lambda probs: jnp.log(probs),
    to_parameters=jnp.exp,
    start=_estimate_logarithmic,
    sampler=_sample_logarithmic,
)
"""The log-series distribution, with P(x) = −pˣ/(x log(1 − p)) for x = 1, 2, …

`probs` is p, in [0, 1). x and `probs` are scalars.
"""


def _find_conway_mode(eta: _Pair) -> Array:
    return lax.stop_gradient(jnp.where(eta[0] > 0, jnp.floor(jnp.exp(eta[0] / -eta[1])), 0.0))


def _compute_factorial_ratio(offset: Array, mode: Array) -> Array:
    """Return log (mode + offset)! − log mode!, which is exact if both are 0 or `offset` is."""
    ratio = jnp.where(mode + offset <= 1, -log_gamma(mode + 1), log_rising(mode + 1, offset))
    return jnp.where(offset == 0, 0.0, ratio)


def _compute_conway_log_ratio(offset: Array, mode: Array, *eta: Array) -> Array:
    """Return the log-probability at mode + offset, minus that at the mode."""
    is_inside = offset >= -mode
    offset = jnp.where(is_inside, offset, 0.0)
    value = eta[0] * offset + eta[1] * _compute_factorial_ratio(offset, mode)
    return jnp.where(is_inside, value, -jnp.inf)


def _sum_conway_table(eta: _Pair, mode: Array, count: int) -> _Pair:
    """The log-sum of the first `count` terms over the mode's, and whether it is inaccurate."""
    offsets, log_factorial = jnp.arange(count) - mode, log_gamma(mode + 1)
    ratios = jnp.where(offsets == 0, 0.0, _LOG_FACTORIALS[:count] - log_factorial)
    last = eta[0] * offsets[-1] + eta[1] * ratios[-1]
    is_inaccurate = (last > -_LOG_MASS_RANGE) | (mode >= count)
    is_inaccurate |= -eta[1] * log_factorial > _MAX_TABLE_MAGNITUDE
    safe_eta = select_tree(is_inaccurate, (0.0, 0.0), tuple(eta))
    # The mode's own term is 1, beside which the others could lose their digits.
    return jnp.log1p(sum_exponentials(safe_eta, (offsets, ratios), offsets != 0)), is_inaccurate


def _sum_conway_peak(eta: _Pair, mode: Array, is_needed: Array) -> Array:
    """The log-sum of all terms over the mode's. A wide, smooth peak needs only every m-th term."""
    signs, frozen = jnp.array([-1.0, 1.0]), lax.stop_gradient(eta)
    below, above = jnp.ceil(
        find_decay_distance(
            lambda d: _compute_conway_log_ratio(signs * d, mode, *frozen), _LOG_MASS_RANGE, signs
        )
    )
    below = jnp.minimum(below, mode)
    stride = jnp.ceil((below + above + 1) / _PEAK_TERM_COUNT)
    # A peak that reaches 0 is not smooth there, so it needs every term or a graded rule.
    is_cut_off = is_needed & (stride > 1) & (below == mode)
    nodes, weights = build_graded_rule()

    def sum_terms(offsets: Array, weights: Array | np.ndarray) -> Array:
        statistics = offsets, _compute_factorial_ratio(offsets, mode)
        return jnp.log(sum_exponentials(eta, statistics, weights))

    def sum_from_zero() -> Array:
        total, is_inaccurate = _sum_conway_table(eta, mode, len(_LOG_FACTORIALS))
        offsets = jnp.asarray(nodes[weights > 0]) - is_cut_off * mode
        sum_graded = functools.partial(sum_terms, offsets, weights[weights > 0])
        return compute_if_any(is_cut_off & is_inaccurate, sum_graded, total)

    total = sum_terms(stride * jnp.arange(_PEAK_TERM_COUNT) - below, stride)
    total = compute_if_any(is_cut_off, sum_from_zero, total)
    is_covered = jnp.where(is_cut_off, above < nodes.max() / 4, mode < _MAX_MODE)
    # As a factor, the NaN reaches the derivatives too, which a select would make 0.
    return jnp.where(is_covered, 1.0, jnp.nan) * total


def _compute_conway_log_partition(eta: _Pair) -> Array:
    """`log Σₖ exp(η₀k + η₁ log k!)`, by the cheapest rule that holds all the mass."""
    mode = _find_conway_mode(eta)
    total, is_inaccurate = _sum_conway_table(eta, mode, _SHORT_TERM_COUNT)
    sum_peak = functools.partial(_sum_conway_peak, eta, mode, is_inaccurate)
    total = compute_if_any(is_inaccurate, sum_peak, total)
    return total + eta[0] * mode + eta[1] * log_gamma(mode + 1)


def _estimate_conway(mean: _Pair) -> _Pair:
    """Use E[log x!] − log E[x]! ≈ 1/2ν. If no count exceeds 1, the decay ν is infinite."""
    decay = 0.5 * jnp.minimum(mean[0], 1.0) ** 1.5 / (mean[1] - log_gamma(mean[0] + 1))
    rate = jnp.where(
        mean[0] < 1, mean[0], mean[0] ** decay * mean[0] / (mean[0] + 1 / (1 + decay) - 0.5)
    )
    # Data on two adjacent counts minimise E[log x!], and have no estimate.
    count = jnp.floor(mean[0])
    min_mean = log_gamma(count + 1) + (mean[0] - count) * jnp.log1p(count)
    rate = jnp.where(mean[1] > min_mean * (1 + MIN_DISPERSION), rate, jnp.nan)
    rate = jnp.where(mean[1] == 0, mean[0] / (1 - mean[0]), rate)
    return rate, jnp.where(mean[1] == 0, jnp.inf, decay)


def _sample_conway(key: Array, shape: Shape, rate: Array, decay: Array) -> Array:
    eta = jnp.maximum(jnp.log(rate), -_MAX_ETA), -jnp.minimum(decay, _MAX_ETA)
    mode, seeds = _find_conway_mode(eta), random.create_seeds(key, shape)
    return mode + random.draw_log_concave_integer(seeds, _compute_conway_log_ratio, mode, *eta)


ConwayMaxwellPoisson = Family(
    name="ConwayMaxwellPoisson",
    log_partition=_compute_conway_log_partition,
    sufficient_statistic=lambda x: (x, log_gamma(x + 1)),
    support=support.counts,
    parameters={
        "rate": support.nonnegative,
        "decay": support.interval(0, math.inf, closed=(True, True)),
    },
    to_natural=lambda rate, decay: (jnp.log(rate), -decay),
    to_parameters=lambda eta: (jnp.exp(eta[0]), -eta[1]),
    domain=lambda eta: (eta[1] < 0) | (eta[1] == 0) & (eta[0] < 0),
    start=_estimate_conway,
    sampler=_sample_conway,
)
"""Counts with any dispersion, with P(x) ∝ λˣ/(x!)^ν for x = 0, 1, …

`rate` is λ ≥ 0, and `decay` is ν ≥ 0. ν = 1 gives the Poisson, ν = ∞ the Bernoulli, and ν = 0 the
Geometric, which needs λ < 1. x and the parameters are scalars.
"""
