"""Order statistics that estimate a shape parameter in which the likelihood is not smooth."""

import abc

import jax.numpy as jnp
from jax import Array

from ..numerics.median import compute_weighted_median


class OrderStatistic(abc.ABC):
    """A `search` hint whose estimate is one of the observations."""

    # Where the likelihood has a flat maximum, the estimate is the mean of these ends of it.
    plateau_ends: tuple[float, ...]
    is_superefficient = (
        False  # Whether its error is of order 1/n, and so affects no other estimate.
    )

    @abc.abstractmethod
    def select_value(self, y: Array, weights: Array) -> Array: ...

    @abc.abstractmethod
    def compute_information(self, scores: Array, weights: Array) -> Array:
        """The reciprocal of the estimate's variance, from each row's score."""


class Median(OrderStatistic):
    """The log-density has a breakpoint where x equals the parameter."""

    plateau_ends = (-1.0, 1.0)

    def select_value(self, y: Array, weights: Array) -> Array:
        return compute_weighted_median(y, weights)

    def compute_information(self, scores: Array, weights: Array) -> Array:
        return weights @ scores**2


class Minimum(OrderStatistic):
    """The parameter is the lower end of the support, so the estimate's error is exponential."""

    plateau_ends, is_superefficient = (1.0,), True

    def select_value(self, y: Array, weights: Array) -> Array:
        return y[jnp.argmin(jnp.where(weights != 0, y, jnp.inf))]

    def compute_information(self, scores: Array, weights: Array) -> Array:
        return (weights @ scores) ** 2


MEDIAN, MINIMUM = Median(), Minimum()
ORDER_STATISTICS: dict[object, OrderStatistic] = {"median": MEDIAN, "minimum": MINIMUM}
