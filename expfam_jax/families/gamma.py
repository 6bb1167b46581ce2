"""Waiting times and sizes: the Gamma, the Exponential, and their transformations."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .. import support
from ..backend.batching import Shape
from ..core.bijectors import Transform
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..domains.symmetries import Average
from ..numerics import random
from ..numerics.elementary import evaluate_polynomial, log
from ..numerics.special import log_gamma
from ..numerics.tail_probabilities import Tail, compute_gamma_tails
from ..symmetry import Scale

# A minimax rational fit of α·s as a function of s = log α − ψ(α). For α above 1e-3 it is within
# 8e-8, which is the solver's tolerance, so that one Newton step completes the fit.
_NUMERATOR = (
    9.2824739491725e-09, 1.000846655951e-05, 0.0017808857396839, 0.075397806972049,
    0.89116742219699, 3.2280184878195, 3.9306203957036, 2.0050251914053, 0.5,
)  # fmt: skip
_DENOMINATOR = (
    9.2847376173233e-09, 1.0078889138068e-05, 0.001835120137037, 0.082325718516157,
    1.0901373592179, 4.6744823910625, 6.746689011672, 3.6767225493892, 1.0,
)  # fmt: skip
# A Gumbel variable's initial 1/scale is at most this, over the L8 norm of its deviations.
_MAX_EXPONENT = 20


def estimate_gamma(mean: tuple[Array, Array]) -> tuple[Array, Array]:
    """Estimate the concentration and the rate from E[log x] and E[x]."""
    log_ratio = jnp.log(mean[1]) - mean[0]
    concentration = evaluate_polynomial(log_ratio, _NUMERATOR) / (
        log_ratio * evaluate_polynomial(log_ratio, _DENOMINATOR)
    )
    return concentration, concentration / mean[1]


def _sample_statistic(
    key: Array, shape: Shape, concentration: Array, rate: Array
) -> tuple[Array, tuple[Array, Array]]:
    log_x = random.draw_log_gamma(random.create_seeds(key, shape), concentration) - jnp.log(rate)
    return (x := jnp.exp(log_x)), (log_x, x)


Gamma = Family(
    name="Gamma",
    log_partition=lambda eta: log_gamma(eta[0]) - eta[0] * jnp.log(-eta[1]),
    sufficient_statistic=lambda x: (jnp.log(x), x),
    offset=(-1, 0),  # h = 1/x, so that a small concentration keeps its digits in η.
    support=support.positive,
    parameters={"concentration": support.positive, "rate": support.positive},
    to_natural=lambda concentration, rate: (concentration, -rate),
    to_parameters=lambda eta: (eta[0], -eta[1]),
    start=estimate_gamma,
    sampler=lambda key, shape, concentration, rate: (
        random.draw_gamma(random.create_seeds(key, shape), concentration) / rate
    ),
    statistic_sampler=_sample_statistic,
    tails=lambda x, concentration, rate: compute_gamma_tails(concentration, rate * x),
    link="inverse",
)
"""The Gamma distribution, with p(x) = β^α x^(α − 1) exp(−βx)/Γ(α) for x > 0.

`concentration` is α > 0, and `rate` is β > 0. x and the parameters are scalars.
"""


InverseGamma = Gamma.transformed(
    jnp.reciprocal,
    jnp.reciprocal,
    support=support.positive,
    log_jacobian=lambda y: -2 * jnp.log(y),
    name="InverseGamma",
)
"""The reciprocal of a Gamma, with p(x) = β^α x^(−α − 1) exp(−β/x)/Γ(α) for x > 0.

`concentration` is α > 0, and `rate` is β > 0, the scale of x. x and the parameters are scalars.
"""


def compute_exponential_quantile(below: Array, above: Array) -> Array:
    """Return the quantile of an Exponential of rate 1, from the probability on each side."""
    # The second term restores the digits of `below` that rounding removed from `above`.
    return -jnp.log(above) + lax.stop_gradient((below - (1 - above)) / above)


def _create_exponential_family(rate: str) -> Family:
    """Create the Exponential, with `rate` as the name of its parameter."""
    return Family(
        name="Exponential",
        log_partition=lambda eta: -jnp.log(-eta),
        sufficient_statistic=lambda x: x,
        support=support.nonnegative,
        parameters={rate: support.positive},
        to_natural=lambda **values: -values[rate],
        to_parameters=lambda eta: -eta,
        start=lambda mean: 1 / mean,
        sampler=lambda key, shape, **values: (
            random.draw_exponential(random.create_seeds(key, shape)) / values[rate]
        ),
        tails=lambda x, **values: Tail(-values[rate] * x, True),
        quantile=lambda below, above, **values: (
            compute_exponential_quantile(below, above) / values[rate]
        ),
        link="inverse",
    )


Exponential = _create_exponential_family("rate")
"""A waiting time, with p(x) = λ exp(−λx) for x ≥ 0.

`rate` is λ > 0. x and `rate` are scalars.
"""


Pareto = _create_exponential_family("alpha").transformed(
    lambda y, scale: scale * jnp.exp(y),
    lambda x, scale: jnp.log1p((x - scale) / scale),
    support=lambda scale: support.interval(scale, math.inf, "the positive numbers from scale"),
    log_jacobian=lambda y, scale: y + jnp.log(scale),
    name="Pareto",
    constants={"scale": support.positive},
    search=("scale", "minimum"),
)
"""A power law, with p(x) = α s^α/x^(α + 1) for x ≥ s.

`scale` is s > 0, and `alpha` is α > 0. Unless s is given, a fit estimates it by the smallest
observation. x and the parameters are scalars.
"""


def _compute_power(x: Array, k: Array) -> Array:
    """Return xᵏ. At x = 0 both the value and its derivative in k are exactly 0."""
    return jnp.where(x > 0, jnp.exp(k * jnp.where(x > 0, log(x), 0.0)), 0.0)


def compute_log_power_slope(x: Array, k: Array) -> Array:
    """Return the log of k xᵏ⁻¹, which is 0 at x = 0 if k is 1."""
    return jnp.log(k) + (k - 1) * jnp.where((x == 0) & (k == 1), 0.0, log(x))


def create_power_map(scale: Array, concentration: Array) -> tuple[Transform, Transform, Transform]:
    """Return y ↦ scale · y^(1/concentration), its inverse, and the log of its slope."""
    return (
        lambda y: scale * y ** (1 / concentration),
        lambda x: (x / scale) ** concentration,
        lambda y: jnp.log(scale / concentration) + (1 / concentration - 1) * jnp.log(y),
    )


def estimate_gumbel_precision(average: Average, deviation: Transform, magnitude: Array) -> Array:
    """Estimate 1/scale for a Gumbel variable, from the second moment of its `deviation`.

    The eighth moment keeps an outlier's exponential in range. The result is NaN if the deviations
    are the rounding error of values of this `magnitude`.
    """
    second, eighth = average(lambda x: tuple(deviation(x) ** n for n in (2, 8)))
    estimate = jnp.minimum(math.pi / jnp.sqrt(6 * second), _MAX_EXPONENT / eighth**0.125)
    return jnp.where(estimate * (1 + jnp.abs(magnitude)) < 1 / MIN_DISPERSION, estimate, jnp.nan)


def _estimate_concentration(average: Average) -> Array:
    mean_log = average(jnp.log)
    return estimate_gumbel_precision(average, lambda x: jnp.log(x) - mean_log, mean_log)


Weibull = Family(
    name="Weibull",
    log_partition=lambda eta: -jnp.log(-eta),
    sufficient_statistic=lambda x, concentration: _compute_power(x, concentration),
    log_base_measure=lambda x, concentration: compute_log_power_slope(x, concentration),
    support=support.nonnegative,
    parameters={"scale": support.positive, "concentration": support.positive},
    constants=["concentration"],
    search=("concentration", _estimate_concentration),
    to_natural=lambda scale, concentration: -jnp.exp(-concentration * jnp.log(scale)),
    to_parameters=lambda eta, concentration: _compute_power(-eta, -1 / concentration),
    start=lambda mean, concentration: _compute_power(mean, 1 / concentration),
    symmetry=Scale("scale"),
    source=lambda scale, concentration: (Gamma(1.0, 1.0), *create_power_map(scale, concentration)),
    tails=lambda x, scale, concentration: Tail(-_compute_power(x / scale, concentration), True),
    quantile=lambda below, above, scale, concentration: (
        scale * _compute_power(compute_exponential_quantile(below, above), 1 / concentration)
    ),
)
"""A lifetime, with p(x) = (k/λ) (x/λ)^(k − 1) exp(−(x/λ)ᵏ) for x ≥ 0.

`scale` is λ > 0, and `concentration` is k > 0. A fit estimates k unless it is given. x and the
parameters are scalars.
"""
