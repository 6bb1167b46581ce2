"""The inverse Gaussian, and its generalisation, whose limits are the Gamma and its inverse."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import support
from ..backend.batching import Shape
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..numerics import random
from ..numerics.exponential_sums import sum_exponentials
from ..numerics.quadrature import find_decay_distance
from ..numerics.special import log_gamma
from ..numerics.tail_probabilities import compute_inverse_gaussian_tails
from .gamma import estimate_gamma

type _Triple = tuple[Array, Array, Array]

# The generalised family's A is a trapezoid rule with this many nodes,
_NODE_COUNT = 128
# which span this decrease in log-density on each side of the mode.
_LOG_DENSITY_RANGE = 38.0
# The exponential of a larger number is near overflow.
_MAX_EXPONENT = 700
# Below this product of the two rates, the series for A is exact to rounding error.
_MAX_SERIES_PRODUCT = 1e-24
# Marks a derivative of A as infinite, where infinity itself would make 0 · ∞.
_MAX_DERIVATIVE = 1e300
# The weights that keep an interior initial estimate away from the two limits.
_WEIGHT_RANGE = (0.001, 0.999)
# A limit is the initial estimate only by this margin, which exceeds the error of `estimate_gamma`.
_LIMIT_MARGIN = 1e-4

InverseGaussian = Family(
    name="InverseGaussian",
    log_partition=lambda eta: -2 * jnp.sqrt(eta[0] * eta[1]) - 0.5 * jnp.log(-eta[1] / math.pi),
    sufficient_statistic=lambda x: (x, 1 / x),
    log_base_measure=lambda x: -1.5 * jnp.log(x),
    support=support.positive,
    parameters={"loc": support.positive, "concentration": support.positive},
    to_natural=lambda loc, concentration: (-0.5 * concentration / loc**2, -0.5 * concentration),
    to_parameters=lambda eta: (jnp.sqrt(eta[1] / eta[0]), -2 * eta[1]),
    start=lambda mean: (mean[0], 1 / (mean[1] - 1 / mean[0])),
    sampler=lambda key, shape, loc, concentration: (
        loc * random.draw_inverse_gaussian(random.create_seeds(key, shape), concentration / loc)
    ),
    tails=lambda x, loc, concentration: compute_inverse_gaussian_tails(
        concentration / loc, x / loc
    ),
    link="inverse_square",
)
"""A first-passage time, with p(x) = √(λ/2πx³) exp(−λ(x − μ)²/2μ²x) for x > 0.

`loc` is the mean μ > 0, and `concentration` is λ > 0. x and the parameters are scalars.
"""


def _center_at_mode(order: Array, rate: Array, inverse_rate: Array) -> _Triple:
    """Return the mode m of the density of log x, and the coefficients of x/m and m/x."""
    root = jnp.abs(order) + jnp.hypot(order, 2 * jnp.sqrt(rate) * jnp.sqrt(inverse_rate))
    mode = lax.stop_gradient(jnp.where(order > 0, root / (2 * rate), 2 * inverse_rate / root))
    return mode, rate * mode, inverse_rate / mode


def _compute_statistic_change(offset: Array) -> _Triple:
    """Return T at log x = `offset`, minus T at 0."""
    growth = jnp.expm1(jnp.minimum(jnp.abs(offset), _MAX_EXPONENT))
    decay = -growth / (1 + growth)
    return offset, jnp.where(offset > 0, growth, decay), jnp.where(offset > 0, decay, growth)


def _compute_log_ratio(offset: Array, order: Array, rate: Array, inverse_rate: Array) -> Array:
    """Return the log-density of log x at `offset`, minus that at 0."""
    exponent = jnp.clip(offset, -_MAX_EXPONENT, _MAX_EXPONENT)
    return order * offset - rate * jnp.expm1(exponent) - inverse_rate * jnp.expm1(-exponent)


def _integrate_log_partition(order: Array, rate: Array, inverse_rate: Array) -> Array:
    """Compute A by the trapezoid rule in log x."""
    mode, rate, inverse_rate = _center_at_mode(order, rate, inverse_rate)
    signs, frozen = jnp.array([-1.0, 1.0]), lax.stop_gradient((order, rate, inverse_rate))
    # The term 2d extends the range to the second moments of x and 1/x.
    below, above = find_decay_distance(
        lambda d: _compute_log_ratio(signs * d, *frozen) + 2 * d, _LOG_DENSITY_RANGE, signs
    )
    step = (below + above) / (_NODE_COUNT - 1)
    statistics = _compute_statistic_change(step * np.arange(_NODE_COUNT) - below)
    total = step * sum_exponentials((order, -rate, -inverse_rate), statistics)
    return order * jnp.log(mode) - rate - inverse_rate + jnp.log(total)


def _expand_log_partition(shape: Array, rate: Array, product: Array) -> Array:
    """Compute a Gamma's A, plus two terms of the series in the `product` of the two rates."""
    infinity = jnp.where(product == 0, _MAX_DERIVATIVE, 0.0)
    first = jnp.where(shape > 1, 1 / jnp.where(shape > 1, shape - 1, 1.0), infinity)
    second = jnp.where(shape > 2, first**2 / jnp.where(shape > 2, shape - 2, 1.0), infinity)
    return log_gamma(shape) - shape * jnp.log(rate) + product * (product * second / 2 - first)


def _compute_log_partition(eta: _Triple) -> Array:
    """`log 2K(η₀, 2√(η₁η₂)) + (η₀/2) log(η₂/η₁)`, by a series where η₁η₂ is negligible."""
    order, rate, inverse_rate = eta[0], -eta[1], -eta[2]
    product = rate * inverse_rate
    is_limit = (product == 0) | (product < _MAX_SERIES_PRODUCT) & (jnp.abs(order) > 1)
    safe_rates = (jnp.where(is_limit, 1.0, value) for value in (rate, inverse_rate))
    integral = _integrate_log_partition(order, *safe_rates)
    arguments = jnp.abs(order), jnp.where(order > 0, rate, inverse_rate), product
    series = _expand_log_partition(*(jnp.where(is_limit, value, 1.0) for value in arguments))
    return jnp.where(is_limit, series, integral)


def _estimate_parameters(mean: _Triple) -> _Triple:
    """Interpolate between the η of a fitted Gamma and of a fitted inverse Gamma.

    One of those limits is itself the estimate if the data's other tail is heavier than its own.
    """
    shape, rate = estimate_gamma((mean[0], mean[1]))
    inverse_shape, inverse_rate = estimate_gamma((-mean[0], mean[2]))
    # Each ratio is a limit's E[x]·E[1/x] − 1 over the data's. Below 1, that limit is the estimate.
    dispersion = mean[1] * mean[2] - 1
    ratios = [jnp.where(a > 1, 1 / ((a - 1) * dispersion), jnp.inf) for a in (shape, inverse_shape)]
    weight = jnp.clip((1 - 1 / ratios[0]) / (2 - 1 / ratios[0] - 1 / ratios[1]), *_WEIGHT_RANGE)
    order = (1 - weight) * shape - weight * inverse_shape
    interior = order, (1 - weight) * rate, weight * inverse_rate
    is_gamma, is_inverse = (ratio < 1 - _LIMIT_MARGIN for ratio in ratios)
    limit = jnp.where(
        is_gamma, jnp.array([shape, rate, 0]), jnp.array([-inverse_shape, 0, inverse_rate])
    )
    values = jnp.where(is_gamma | is_inverse, limit, jnp.array(interior))
    order, rate, inverse_rate = jnp.where(dispersion > MIN_DISPERSION, values, jnp.nan)
    return order, rate, inverse_rate


def _sample_generalized(
    key: Array, shape: Shape, order: Array, rate: Array, inverse_rate: Array
) -> Array:
    mode, *rates = _center_at_mode(order, rate, inverse_rate)
    seeds = random.create_seeds(key, shape)
    return mode * jnp.exp(random.draw_log_concave(seeds, _compute_log_ratio, order, *rates))


GeneralizedInverseGaussian = Family(
    name="GeneralizedInverseGaussian",
    log_partition=_compute_log_partition,
    sufficient_statistic=lambda x: (jnp.log(x), x, 1 / x),
    offset=(-1, 0, 0),
    support=support.positive,
    parameters={
        "order": support.real,
        "rate": support.nonnegative,
        "inverse_rate": support.nonnegative,
    },
    to_natural=lambda order, rate, inverse_rate: (order, -rate, -inverse_rate),
    to_parameters=lambda eta: (eta[0], -eta[1], -eta[2]),
    domain=lambda eta: (
        ((eta[1] < 0) | (eta[0] < 0))
        & ((eta[2] < 0) | (eta[0] > 0))
        & (eta[1] <= 0)
        & (eta[2] <= 0)
    ),
    start=_estimate_parameters,
    sampler=_sample_generalized,
)
"""The generalised inverse Gaussian, with p(x) ∝ x^(p − 1) exp(−ax − b/x) for x > 0.

`order` is p, `rate` is a ≥ 0, and `inverse_rate` is b ≥ 0. b = 0 gives the Gamma and needs p > 0,
and a = 0 gives the InverseGamma and needs p < 0. x and the parameters are scalars.
"""
