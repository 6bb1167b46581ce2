"""The moments of a predictive distribution that is an average over the parameters θ."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution
from ..derived import moments
from .existence import find_divergent_moments

type Moment = Callable[[BoundDistribution], Array]


class Compound(NamedTuple):
    """The distribution of x given θ, and the posterior of θ."""

    # The posterior mean of a function of the distribution of x.
    average_moment: Callable[[Moment], Array]
    create_dist: Callable[[Tree], BoundDistribution]
    log_density: Callable[[Tree], Array]  # Of the posterior, up to a constant.
    center: Tree  # A θ where the posterior has mass.
    spread: Tree  # For each entry of θ, roughly its standard deviation.

    def _find_divergence(self, order: int) -> tuple[Array, Array]:
        """Whether each moment up to `order` diverges, and the value of a mean that does."""
        args = self.create_dist, self.log_density, self.center, self.spread
        support = self.create_dist(self.center).bound_family.observed_support
        has_low, has_high = jnp.isfinite(support.low), jnp.isfinite(support.high)
        limit = jnp.where(has_low, jnp.inf, jnp.where(has_high, -jnp.inf, jnp.nan))
        return find_divergent_moments(*args, order) & ~(has_low & has_high), limit

    def compute_mean(self) -> Array:
        """E[x]. An entry whose integral diverges is infinite, or NaN if it has no sign."""
        mean = self.average_moment(moments.compute_mean)
        (is_divergent,), limit = self._find_divergence(1)
        return jnp.where(is_divergent, limit, mean)

    def compute_variance(self) -> Array:
        """The mean of the conditional variance, plus the variance of the conditional mean."""
        mean = self.average_moment(moments.compute_mean)
        center = jnp.where(jnp.isfinite(mean), mean, 0.0)
        variance = self.average_moment(
            lambda dist: moments.compute_variance(dist) + (moments.compute_mean(dist) - center) ** 2
        )
        (has_no_mean, is_infinite), limit = self._find_divergence(2)
        return jnp.where(has_no_mean, jnp.abs(limit), jnp.where(is_infinite, jnp.inf, variance))
