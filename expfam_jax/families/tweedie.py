"""The Tweedie with a power between 1 and 2: a Poisson number of Gamma variables, summed."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import support
from ..backend.batching import Shape
from ..backend.trees import fill_nan_unless
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..domains.symmetries import Average, Values
from ..numerics import random
from ..numerics.compound_poisson import compute_compound_poisson_tails, compute_log_density_at_mean
from ..numerics.elementary import TINY
from ..numerics.implicit import attach_root_jvp
from ..numerics.tail_probabilities import Tail

# The initial power stays this far from 1, near which the likelihood has many maxima, and from 2.
_POWER_MARGIN = 0.2
# Further starts have these powers. Each halves the variance of a peak of the density.
_GRID_POWERS = 1 + 0.128 / 2.0 ** np.arange(6)
# Their log-dispersions lie within this radius plus this many standard errors of the estimate's.
_MIN_GRID_RADIUS, _GRID_STDERR_COUNT, _GRID_LENGTH = 0.1, 3.0, 64


class _Compound(NamedTuple):
    """The mean of the Poisson count, and the shape and rate of each Gamma variable."""

    count_rate: Array
    shape: Array
    rate: Array


def _compute_shape(power: Array) -> Array:
    return (2 - power) / (power - 1)


def _compute_log_count_rate(log_mean: Array, dispersion: Array, power: Array) -> Array:
    return (2 - power) * log_mean - jnp.log((2 - power) * dispersion)


def _compute_natural(loc: Array, dispersion: Array, power: Array) -> Array:
    return jnp.exp((1 - power) * jnp.log(loc)) / ((1 - power) * dispersion)


def _compute_log_mean(eta: Array, dispersion: Array, power: Array) -> Array:
    return jnp.log((1 - power) * dispersion * eta) / (1 - power)


def _compute_log_partition(eta: Array, dispersion: Array, power: Array) -> Array:
    """`loc^(2 − power)/((2 − power) * dispersion)`"""
    log_mean = _compute_log_mean(eta, dispersion, power)
    return jnp.exp((2 - power) * log_mean) / ((2 - power) * dispersion)


def _compute_log_base(x: Array, dispersion: Array, power: Array) -> Array:
    """`log(Σⱼ zʲ/(j! Γ(jα) x)), or 0 at x = 0`, with the α and z of docs/catalogue.md.

    The large term is a formula, so that double-double arithmetic can cancel it against A.
    """
    log_x = jnp.log(jnp.where(x > 0, x, 1.0))
    log_mode = _compute_log_count_rate(log_x, dispersion, power)
    remainder = compute_log_density_at_mean(log_mode, _compute_shape(power)) - log_x
    return jnp.where(x > 0, jnp.exp(log_mode) / (power - 1) + remainder, 0.0)


def _to_compound(loc: Array, dispersion: Array, power: Array) -> _Compound:
    count_rate, shape = loc ** (2 - power) / ((2 - power) * dispersion), _compute_shape(power)
    return _Compound(count_rate, shape, count_rate * shape / loc)


def _compute_tails(x: Array, loc: Array, dispersion: Array, power: Array) -> Tail:
    count_rate, shape, rate = _to_compound(loc, dispersion, power)
    return compute_compound_poisson_tails(count_rate, shape, rate * x)


def _sample_tweedie(key: Array, shape: Shape, loc: Array, dispersion: Array, power: Array) -> Array:
    compound = lax.stop_gradient(_to_compound(loc, dispersion, power))
    count = random.draw_poisson(random.create_seeds(key, shape), compound.count_rate)
    seeds = random.create_seeds(key, shape, 1)
    x = random.draw_gamma(seeds, jnp.maximum(count, 1) * compound.shape) / compound.rate
    # The count has no derivative, so one through the Gamma variable alone would be biased.
    compute_tail = jnp.vectorize(lambda *args: _compute_tails(*args).log_value)
    is_positive = count > 0
    safe_x = jnp.where(is_positive, jnp.maximum(x, TINY), loc)
    x = attach_root_jvp(compute_tail, safe_x, loc, dispersion, power)
    return jnp.where(is_positive, x, 0.0)


def _estimate_shapes(average: Average, power: Array | None = None) -> tuple[Array, Array]:
    """Match the variance, and the probability of 0, which is exp(−μ²/((2 − p) σ²))."""
    mean, zero_fraction = average(lambda x: (x, 1.0 * (x == 0)))
    relative_variance = average(lambda x: (x / mean - 1) ** 2)
    if power is None:
        matched = 2 + 1 / (relative_variance * jnp.log(zero_fraction))
        power = jnp.clip(matched, 1 + _POWER_MARGIN, 2 - _POWER_MARGIN)
    has_spread = relative_variance > MIN_DISPERSION**2
    return jnp.where(has_spread, relative_variance * mean ** (2 - power), jnp.nan), power


def _create_shape_grid(
    estimate: Values, count: Array, power: Array | None = None
) -> tuple[Values, Values]:
    """A probe at the highest power with several maxima, and starts with about the same variance.

    Near a power of 1, x lies near the multiples of one Gamma variable's mean. The likelihood then
    has a maximum at each dispersion that aligns those multiples with the data.
    """

    def match_variance(power: Array, log_ratio: Array | float) -> Values:
        log_ratio += (estimate["power"] - power) * jnp.log(estimate["loc"])
        dispersion = estimate["dispersion"] * jnp.exp(log_ratio)
        return {"dispersion": dispersion, "power": jnp.broadcast_to(power, dispersion.shape)}

    probe_power = jnp.minimum(estimate["power"], 1 + _POWER_MARGIN)
    if power is not None:
        probe_power = fill_nan_unless(power < 1 + _POWER_MARGIN, power)
    radius = _MIN_GRID_RADIUS + _GRID_STDERR_COUNT * jnp.sqrt(2 / count)
    powers = jnp.reshape(_GRID_POWERS if power is None else power, (-1, 1))
    log_ratios = jnp.linspace(-radius, radius, _GRID_LENGTH)
    return match_variance(probe_power, 0.0), match_variance(powers, log_ratios)


Tweedie = Family(
    name="Tweedie",
    log_partition=_compute_log_partition,
    sufficient_statistic=lambda x: x,
    log_base_measure=_compute_log_base,
    support=support.with_zero(support.positive),
    parameters={
        "loc": support.positive,
        "dispersion": support.positive,
        "power": support.interval(1, 2, closed=(False, False)),
    },
    constants=["dispersion", "power"],
    search=(("dispersion", "power"), _estimate_shapes, _create_shape_grid),
    to_natural=_compute_natural,
    to_parameters=lambda eta, dispersion, power: jnp.exp(_compute_log_mean(eta, dispersion, power)),
    start=lambda mean: mean,
    sampler=_sample_tweedie,
    tails=_compute_tails,
    link="log",
)
"""A total of claims or of rainfall: exactly 0, or a positive number, with variance φμᵖ.

`loc` is the mean μ > 0, `dispersion` is φ > 0, and `power` is p, in (1, 2). x is a sum of a Poisson
number of Gamma variables, and is 0 with probability exp(−μ^(2 − p)/((2 − p)φ)). A fit estimates
φ and p unless they are given. x and the parameters are scalars.
"""
