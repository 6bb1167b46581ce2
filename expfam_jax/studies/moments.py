"""The moments of a stream of values, which merge from chunk to chunk."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Estimate(NamedTuple):
    """A Monte Carlo estimate and its standard error."""

    value: Array
    stderr: Array


class RunningMoments(NamedTuple):
    """A summary of many values, as NumPy or JAX arrays of one shape. Zeros summarise no values."""

    finite_count: Array  # The moments are those of the finite values.
    mean: Array
    central_sums: tuple[Array, ...]  # The sums of the 2nd and higher powers about the mean.
    infinite_counts: tuple[Array, ...]  # How many values are −∞, and how many +∞.

    @classmethod
    def from_values(cls, values: Array, max_power: int) -> RunningMoments:
        """Summarise along the last axis, without the values that are NaN."""
        is_finite = jnp.isfinite(values)
        finite_values = jnp.where(is_finite, values, 0.0)
        terms = is_finite, finite_values, values == -jnp.inf, values == jnp.inf
        # Stacked terms share one reduction, which compiles sooner than several.
        count, total, *infinite_counts = jnp.stack(terms, dtype=float).sum(-1)
        mean = total / jnp.maximum(count, 1)
        deviations = jnp.where(is_finite, finite_values - mean[..., None], 0.0)
        sums = jnp.stack([deviations**power for power in range(2, max_power + 1)]).sum(-1)
        return cls(count, mean, tuple(sums), tuple(infinite_counts))

    def _shift_sum(self, center: Array, power: int) -> Array:
        """Sum this power of the deviations from `center`, by the binomial theorem."""
        count, shift = self.finite_count, self.mean - center
        sums = (count, 0 * count, *self.central_sums)
        terms = (math.comb(power, p) * sums[p] * shift ** (power - p) for p in range(1, power + 1))
        return sum(terms, count * shift**power)

    def merge_stack(self) -> RunningMoments:
        """Merge the summaries that lie along the first axis."""
        count = self.finite_count.sum(0)
        mean = (self.finite_count * self.mean).sum(0) / count.clip(1)
        powers = range(2, len(self.central_sums) + 2)
        sums = tuple(self._shift_sum(mean, power).sum(0) for power in powers)
        return RunningMoments(count, mean, sums, tuple(c.sum(0) for c in self.infinite_counts))

    def count_values(self) -> Array:
        return sum(self.infinite_counts, self.finite_count)

    def _mark_infinite(self, value: Array) -> Array:
        return jnp.where(self.count_values() > self.finite_count, jnp.inf, value)

    def _compute_stderr(self, variance: Array) -> Array:
        return self._mark_infinite(jnp.sqrt(jnp.maximum(variance, 0.0) / self.finite_count))

    def _compute_variance(self) -> Array:
        count = self.finite_count
        return self.central_sums[0] / jnp.where(count > 1, count - 1, jnp.nan)

    def estimate_mean(self) -> Estimate:
        negative, positive = self.infinite_counts
        infinite = jnp.where(negative > 0, -jnp.inf, 0.0) + jnp.where(positive > 0, jnp.inf, 0.0)
        mean = jnp.where(self.count_values() > 0, infinite + self.mean, jnp.nan)
        return Estimate(mean, self._compute_stderr(self._compute_variance()))

    def estimate_proportion(self) -> Estimate:
        """Estimate the mean of values that are 0 or 1, with the binomial standard error."""
        count = self.finite_count
        proportion = jnp.round(self.mean * count) / count
        return Estimate(proportion, jnp.sqrt(proportion * (1 - proportion) / count))

    def estimate_variance(self) -> Estimate:
        count, variance = self.finite_count, self._compute_variance()
        spread = self.central_sums[2] / count - variance**2 * (count - 3) / (count - 1)
        return Estimate(self._mark_infinite(variance), self._compute_stderr(spread))

    def estimate_mean_square(self) -> Estimate:
        count, mean = self.finite_count, self.mean
        second, third, fourth = (total / count for total in self.central_sums)
        # The variance of the square, expanded so that a large mean does not cancel.
        variance = fourth - second**2 + 4 * mean * (third + mean * second)
        stderr = self._compute_stderr(variance * count / (count - 1))
        return Estimate(self._mark_infinite(second + mean**2), stderr)
