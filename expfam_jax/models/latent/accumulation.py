"""The accumulation of statistics: from responsibilities to the data that the solver fits."""

import dataclasses
import functools
from typing import Any, Protocol, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.reductions import compute_dot
from ...backend.trees import Tree
from ...data.observations import Observations
from ...data.statistics import RowLayout, compute_sufficient_statistics
from ...domains.symmetries import Standardization
from ...solver.likelihood import MeanStatistics, Rows
from .emissions import (
    ChunkScores,
    CompleteEmission,
    Emission,
    FreeTotalEmission,
    MissingEntriesEmission,
    RowEmission,
    Scorer,
)


class Accumulator(Protocol):
    """Reduces an emission's rows to statistics, with an axis of factors and one of states."""

    def accumulate_chunk(self, scores: ChunkScores, responsibilities: Array) -> tuple[Tree, Tree]:
        """What to sum over the chunks, and what to stack. `responsibilities` is like `scores`."""

    def finalize_statistics(self, sums: Tree, stacks: Tree, counts: Array, scorer: Scorer) -> Tree:
        """`counts` is each state's total responsibility, including the rows that are masked."""

    def summarize_factor(
        self, x: Array, mask: Array | None, responsibilities: Array, weights: Array
    ) -> Tree:
        """One factor's statistics with no E-step, for `responsibilities` shaped (rows, states)."""

    def to_solver_data(self, x: Array, statistics: Tree) -> MeanStatistics | Rows:
        """For one factor and state."""

    def compute_expected_log_prob(self, point: Tree, statistics: Tree, x: Array) -> Array:
        """For one factor and state: the expected complete-data log-likelihood, up to a constant."""


@jax.custom_jvp
def _divide_total(total: Array, weight: Array) -> Array:
    """JAX's rule for division squares `weight`, which underflows for a nearly empty state."""
    return total / weight


@_divide_total.defjvp
def _divide_total_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    mean, weight = _divide_total(*primals), primals[1]
    return mean, (tangents[0] - mean * tangents[1]) / weight


@dataclasses.dataclass(frozen=True)
class SummaryAccumulator(Accumulator):
    """The weighted mean of T for each state."""

    emission: CompleteEmission

    def _create_summary(
        self, weight: Array, totals: Tree, standardization: Standardization
    ) -> MeanStatistics:
        divisor = jnp.where(weight > 0, weight, 1.0)
        mean = jax.tree.map(lambda total: _divide_total(total, divisor), totals)
        mean = self.emission.family.spec.symmetry.project_statistic(mean)
        return MeanStatistics(weight, mean, jnp.zeros(()), standardization)

    @override
    def accumulate_chunk(self, scores: ChunkScores, responsibilities: Array) -> tuple[Tree, None]:
        assert scores.sum_statistic is not None
        ones = jnp.ones(responsibilities.shape[-1])
        observed_counts = None if scores.mask is None else responsibilities @ ones
        return (observed_counts, scores.sum_statistic(responsibilities)), None

    @override
    def finalize_statistics(self, sums: Tree, stacks: None, counts: Array, scorer: Scorer) -> Tree:
        observed_counts, totals = sums
        if observed_counts is None:
            observed_counts = jnp.broadcast_to(counts, scorer.log_partition.shape)
        return self.emission.map_states(
            self._create_summary, observed_counts, totals, scorer.standardization
        )

    @override
    def summarize_factor(
        self, x: Array, mask: Array | None, responsibilities: Array, weights: Array
    ) -> MeanStatistics:
        rows = Observations(x[:, None], responsibilities, None)
        summary = compute_sufficient_statistics(
            self.emission.bound_family, rows, len(x), RowLayout()
        )
        return summary._replace(log_base=jnp.zeros(responsibilities.shape[1]))

    @override
    def to_solver_data(self, x: Array, statistics: MeanStatistics) -> MeanStatistics:
        return statistics

    @override
    def compute_expected_log_prob(self, point: Tree, statistics: MeanStatistics, x: Array) -> Array:
        eta, log_partition = self.emission.compute_coefficients(statistics.standardization, point)
        return statistics.weight * (compute_dot(eta, statistics.mean) - log_partition)


class TrialAccumulator(SummaryAccumulator):
    """For a Multinomial with free totals, whose weight is its number of trials."""

    @override
    def _create_summary(
        self, weight: Array, totals: Tree, standardization: Standardization
    ) -> MeanStatistics:
        return super()._create_summary(totals.sum(), totals, standardization)

    @override
    def summarize_factor(
        self, x: Array, mask: Array | None, responsibilities: Array, weights: Array
    ) -> MeanStatistics:
        totals = responsibilities.T @ x
        return jax.vmap(self._create_summary)(totals, totals, Standardization())


class ImputingAccumulator(SummaryAccumulator):
    """Before the first E-step, a missing entry is taken to be the mean of the observed ones."""

    @override
    def summarize_factor(
        self, x: Array, mask: Any, responsibilities: Array, weights: Array
    ) -> MeanStatistics:
        x = jnp.where(mask, x, weights @ x / (weights @ mask))
        return super().summarize_factor(x, mask, responsibilities, weights)


@dataclasses.dataclass(frozen=True)
class RowAccumulator(Accumulator):
    """The responsibilities themselves, which the solver takes as the rows' weights."""

    emission: RowEmission

    @override
    def accumulate_chunk(self, scores: ChunkScores, responsibilities: Array) -> tuple[None, Array]:
        return None, responsibilities

    @override
    def finalize_statistics(
        self, sums: None, stacks: Array, counts: Array, scorer: Scorer
    ) -> Array:
        padded = jnp.moveaxis(stacks, 0, -2).reshape(*stacks.shape[1:-1], -1)
        return padded[..., : self.emission.x.shape[1]]

    @override
    def summarize_factor(
        self, x: Array, mask: Array | None, responsibilities: Array, weights: Array
    ) -> Array:
        return responsibilities.T

    @override
    def to_solver_data(self, x: Array, statistics: Array) -> Rows:
        return Rows(x, statistics)

    @override
    def compute_expected_log_prob(self, point: Tree, statistics: Array, x: Array) -> Array:
        log_probs = self.emission.compute_log_probs(point, x)
        # Over the states this is one matrix product, which a CPU runs faster than a reduction.
        return jnp.where(statistics > 0, statistics * log_probs, 0.0) @ jnp.ones(len(x))


@functools.singledispatch
def create_accumulator(emission: Emission) -> Accumulator:
    raise TypeError(f"No accumulator is registered for {type(emission).__name__}.")


create_accumulator.register(CompleteEmission, SummaryAccumulator)
create_accumulator.register(FreeTotalEmission, TrialAccumulator)
create_accumulator.register(MissingEntriesEmission, ImputingAccumulator)
create_accumulator.register(RowEmission, RowAccumulator)
