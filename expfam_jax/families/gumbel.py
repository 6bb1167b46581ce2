"""The Gumbel, which is the negative logarithm of a Weibull."""

import math

import jax.numpy as jnp
from jax import Array

from .. import support
from ..distributions.family import Family
from ..domains.symmetries import Average
from ..numerics.elementary import evaluate_polynomial
from ..numerics.tail_probabilities import Tail
from ..symmetry import Location
from .gamma import Gamma, compute_exponential_quantile, estimate_gumbel_precision

# Beyond this z, the upper tail is a series in t = exp(−z). The complement of the lower tail would
# underflow, and its second derivative would cancel.
_SERIES_START = math.log(10)
# log(sinh(t/2)/(t/2)) as a polynomial in t², which is exact to rounding for t up to 0.1.
_LOG_SINH_SERIES = (-1 / 9676800, 1 / 181440, -1 / 2880, 1 / 24, 0.0)


def _estimate_scale(average: Average, loc: Array | None = None) -> Array:
    """The unit keeps the powers of the data in range."""
    center = average(lambda x: x) if loc is None else loc
    unit = average(lambda x: jnp.abs(x - center))
    precision = estimate_gumbel_precision(average, lambda x: (x - center) / unit, center / unit)
    return unit / precision


def _compute_tails(x: Array, loc: Array, scale: Array) -> Tail:
    z = (x - loc) / scale
    t, is_upper = jnp.exp(-z), z > _SERIES_START
    small = jnp.where(is_upper, t, 0.0)
    upper = evaluate_polynomial(small * small, _LOG_SINH_SERIES) - small / 2 - z
    return Tail(jnp.where(is_upper, upper, -t), is_upper)


Gumbel = Family(
    name="Gumbel",
    log_partition=lambda eta: -jnp.log(-eta),
    sufficient_statistic=lambda x, scale: jnp.exp(-x / scale),
    log_base_measure=lambda x, scale: -x / scale - jnp.log(scale),
    parameters={"loc": support.real, "scale": support.positive},
    constants=["scale"],
    search=("scale", _estimate_scale),
    to_natural=lambda loc, scale: -jnp.exp(loc / scale),
    to_parameters=lambda eta, scale: scale * jnp.log(-eta),
    start=lambda mean, scale: -scale * jnp.log(mean),
    symmetry=Location("loc"),
    source=lambda loc, scale: (
        Gamma(1.0, 1.0),
        lambda y: loc - scale * jnp.log(y),
        lambda x: jnp.exp((loc - x) / scale),
        lambda y: jnp.log(scale) - jnp.log(y),
    ),
    tails=_compute_tails,
    quantile=lambda below, above, loc, scale: (
        loc - scale * jnp.log(compute_exponential_quantile(above, below))
    ),
)
"""The maximum of many values, with P(X ≤ x) = exp(−exp(−(x − μ)/β)) for a real x.

`loc` is the mode μ, and `scale` is β > 0. A fit estimates β unless it is given. x and the
parameters are scalars.
"""
