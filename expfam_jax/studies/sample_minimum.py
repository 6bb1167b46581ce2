"""The error of a parameter that the smallest observation estimates, for the bootstrap."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..core.bound_family import BoundFamily
from ..data.observations import Observations
from ..estimation.nonsmooth import undo_later_maps

# The lowest n^(2/3) observations balance the bias and the variance of a density at a boundary.
_SPACING_EXPONENT = 2 / 3


class SampleMinimum(NamedTuple):
    """A parameter that is estimated by the smallest observation.

    That estimate always exceeds the true value, and so do all its refits, so no quantile of them
    covers it. Its error is asymptotically exponential. The error is measured on the log scale if
    the parameter has a finite `lower_bound`, which makes the results exact for a Pareto.
    """

    name: str
    lower_bound: float

    def measure_error(self, value: Array, reference: Array) -> Array:
        error, bound = value - reference, self.lower_bound
        return jnp.log1p(error / (reference - bound)) if math.isfinite(bound) else error

    def subtract_error(self, value: Array, error: Array) -> Array:
        bound = self.lower_bound
        return bound + (value - bound) * jnp.exp(-error) if math.isfinite(bound) else value - error

    def get_unit(self, value: Array) -> Array:
        """Return the change in the parameter at `value` for each unit of a small error."""
        return value - self.lower_bound if math.isfinite(self.lower_bound) else jnp.ones_like(value)

    def compute_pivot(self, estimate: Array, stderr: Array, truth: Array) -> Array:
        return self.measure_error(estimate, truth) * self.get_unit(estimate) / stderr

    def measure_spacings(self, family: BoundFamily, data: Observations) -> tuple[Array, Array]:
        """Return the total and the count of the spacings of each data set's lowest observations.

        Their ratio estimates the mean error of the minimum.
        """

        def measure_data_set(family: BoundFamily, x: Array, weights: Array) -> tuple[Array, Array]:
            y = jnp.where(weights > 0, jax.vmap(lambda x: undo_later_maps(family, x))(x), jnp.inf)
            order, size = jnp.argsort(y), weights.sum()
            y, weights = y[order], weights[order]
            above = jnp.cumsum(jnp.where(y > y[0], weights, 0.0))
            threshold = y[jnp.argmax(above >= jnp.minimum(size**_SPACING_EXPONENT, above[-1]))]
            # By Rényi's representation, this total is a sum of independent exponential variables.
            distances = self.measure_error(jnp.minimum(y, threshold), y[0])
            return weights @ distances / size, jnp.sum(weights, where=y <= threshold) - 1

        weights = jnp.ones(len(data.x)) if data.weights is None else data.weights
        arrays = (jnp.moveaxis(array, 0, -1) for array in (data.x, weights))
        return broadcast_map(measure_data_set, (family, *arrays), [*get_event_ndims(family), 1, 1])


def find_sample_minimum(family: BoundFamily) -> SampleMinimum | None:
    name = family.minimum_parameter
    return SampleMinimum(name, float(family.get_domain(name).low)) if name else None
