"""The Laplace, or two-sided exponential."""

import math

import jax.numpy as jnp
from jax import Array

from .. import support
from ..distributions.family import Family
from ..numerics.tail_probabilities import Tail
from ..symmetry import Scale


def _compute_quantile(below: Array, above: Array, scale: Array) -> Array:
    is_lower = below < above
    return jnp.where(is_lower, scale, -scale) * jnp.log(2 * jnp.where(is_lower, below, above))


Laplace = Family(
    log_partition=lambda eta: jnp.log(-2 / eta),
    sufficient_statistic=jnp.abs,
    parameters={"scale": support.positive},
    to_natural=lambda scale: -1 / scale,
    to_parameters=lambda eta: -1 / eta,
    start=lambda mean: mean,
    symmetry=Scale("scale"),
    tails=lambda x, scale: Tail(jnp.where(x > 0, -x, x) / scale - math.log(2), x > 0),
    quantile=_compute_quantile,
).transformed(
    lambda y, loc: loc + y,
    lambda x, loc: x - loc,
    support=support.real,
    name="Laplace",
    constants={"loc": support.real},
    search=("loc", "median"),
)
"""The two-sided exponential, with p(x) = exp(−abs(x − μ)/b)/2b for a real x.

`loc` is μ, and `scale` is b > 0. Unless μ is given, a fit estimates it by the median. x and the
parameters are scalars.
"""
