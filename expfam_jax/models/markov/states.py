"""The `LatentStates` of a Markov chain, and a Dirichlet prior on its probabilities."""

import math
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.event_ndims import Matrices, Vectors
from ...backend.platforms import get_tuning, insert_barrier
from ...backend.trees import concatenate_leaves, pytree, static_field
from ...numerics.elementary import log
from ...numerics.recursions import Schedule
from ...numerics.roots import TINY
from ...numerics.schedules import choose_schedule
from ...numerics.simd_schedules import SimdSchedule, deinterleave_lanes, interleave_lanes
from ...solver.objective import BOUNDARY_OFFSET
from ..latent.coordinates import ResolvedPoint
from ..latent.states import (
    MIN_PROBABILITY,
    LatentStates,
    PosteriorSolver,
    StatePosterior,
    StatePrior,
    StateStatistics,
    estimate_logits,
    resolve_logits,
)
from .chain import Chain, Links, Potentials, create_chain, create_links, mark_active_steps
from .filters import Filter

# The logit of a probability that is fixed at 0. The driver needs it to be finite, and no estimate
# is lower than log(BOUNDARY_OFFSET).
_EXCLUDED_LOGIT = -1e4
# The restarts take these numbers of smoothing passes in turn. Averaging over time reveals states
# that persist, even where their emissions overlap.
_SMOOTHING_PASSES = (0, 8, 0, 60, 0, 2, 0, 20, 0, 200)
# The share of a feature that one pass takes from its neighbours. With no smoothing, a trace of them
# still separates equal observations, as a chain with more states than outcomes needs.
_SMOOTHING_SHARE, _TIE_BREAKING_SHARE = 0.5, 1e-3
# Of that share, the part from the previous step. Unequal parts tell a rise from a fall.
_PREVIOUS_SHARE = 0.6
# In a start, this share of the transitions is uniform, since EM raises a rare one slowly.
_UNIFORM_SHARE = 0.1
# The arrays of matrices that an associative scan holds at once.
_SCANNED_ARRAY_COUNT = 6


class ChainArrays(NamedTuple):
    """A number for each initial probability and each transition."""

    initial_probs: Vectors
    transition_matrix: Matrices


class _ChainCounts(NamedTuple):
    expected: ChainArrays
    is_estimated: ChainArrays  # Positive unless the probability is fixed at 0.


def convert_to_logits(probs: Array) -> Array:
    """A point's entries. A probability of exactly 0 stays there throughout EM."""
    return jnp.where(probs == 0, _EXCLUDED_LOGIT, log(jnp.maximum(probs, BOUNDARY_OFFSET)))


def _mark_estimated(point: ChainArrays) -> ChainArrays:
    return jax.tree.map(lambda logits: 1.0 * (logits > _EXCLUDED_LOGIT / 2), point)


def _sum_log_probs(point: ChainArrays, counts: ChainArrays) -> Array:
    return concatenate_leaves(counts) @ concatenate_leaves(jax.tree.map(jax.nn.log_softmax, point))


@pytree
class ChainPrior(StatePrior):
    """Each Dirichlet concentration less 1."""

    counts: ChainArrays

    @override
    def is_valid(self) -> Array:
        counts = concatenate_leaves(self.counts)
        return jnp.all((counts >= 0) & (counts < jnp.inf))

    @override
    def add_counts(self, statistics: StateStatistics) -> StateStatistics:
        expected = jax.tree.map(
            lambda count, extra, flag: count + extra * (flag > 0),
            statistics.others.expected,
            self.counts,
            statistics.others.is_estimated,
        )
        return statistics._replace(others=statistics.others._replace(expected=expected))

    @override
    def compute_log_density(self, point: ChainArrays) -> Array:
        return _sum_log_probs(
            point, jax.tree.map(jnp.multiply, self.counts, _mark_estimated(point))
        )


def _create_chain(point: ChainArrays, scores: Array, weights: Array, links: Links) -> Chain:
    initial, transitions = (
        Potentials.from_logs(jnp.where(flags > 0, jax.nn.log_softmax(logits), -jnp.inf))
        for logits, flags in zip(point, _mark_estimated(point), strict=True)
    )
    evidence = Potentials.from_logs(jnp.where(weights > 0, scores, 0.0))
    return create_chain(initial, transitions, evidence, links)


@pytree
class ChainPosteriorSolver(PosteriorSolver):
    """The forward and backward recursions, on a chunk of rows in the order of `schedule`."""

    links: Links
    row_count: int = static_field()
    schedule: Schedule = static_field()
    method: Filter = static_field()

    @override
    def arrange_rows(self, array: Array, padding_mode: str = "edge") -> Array:
        return interleave_lanes(array, self.schedule.lane_count, padding_mode)

    @override
    def restore_rows(self, array: Array) -> Array:
        return deinterleave_lanes(array, self.schedule.lane_count, self.row_count)

    @override
    def compute_posterior(
        self, point: ChainArrays, scores: Array, weights: Array
    ) -> StatePosterior:
        chain = _create_chain(point, scores, weights, self.links)
        value, probs, transitions = self.method.smooth_chain(chain, self.schedule)
        # Each use would otherwise repeat any transposition from the order of the loop.
        probs = insert_barrier(probs)
        expected = ChainArrays(probs @ (1.0 * self.links.is_first), transitions)
        statistics = StateStatistics(
            probs @ weights, _ChainCounts(expected, _mark_estimated(point))
        )
        return StatePosterior(value, probs * weights, statistics)


@pytree
class MarkovStates(LatentStates):
    """Sequences that follow one another along the rows. The point is `ChainArrays` of logits.

    A row of weight 0 is a missing observation, or padding if no later row of its lane has weight.
    """

    seed_run_length: ClassVar[int] = 128

    is_first: Vectors  # Whether a row starts a sequence.
    lane_length: int = static_field()  # A sequence starts at each multiple of this.
    method: Filter = static_field()

    @property
    @override
    def row_group_size(self) -> int:
        return self.lane_length

    @property
    @override
    def min_chunk_rows(self) -> int:
        return get_tuning().chunk_sequences * self.lane_length

    @override
    def count_extra_arrays(self, state_count: int) -> int:
        schedule = choose_schedule(state_count, self.lane_length)
        return _SCANNED_ARRAY_COUNT * (schedule.count_state_copies(state_count) - 1)

    def _mark_active_rows(self, weights: Array) -> Array:
        return mark_active_steps(weights.reshape(-1, self.lane_length) > 0).ravel()

    @override
    def prepare_chunk(self, weights: Array, state_count: int) -> ChainPosteriorSolver:
        schedule = self.method.refine_schedule(
            choose_schedule(state_count, self.lane_length), len(weights)
        )
        if (count := len(weights) // self.lane_length) >= get_tuning().min_simd_sequences:
            schedule = SimdSchedule(count)
        padding = 0, -len(weights) % schedule.lane_count
        links = create_links(
            jnp.pad(self.is_first, padding), jnp.pad(self._mark_active_rows(weights), padding)
        )
        links = jax.tree.map(lambda a: interleave_lanes(a, schedule.lane_count), links)
        return ChainPosteriorSolver(links, len(weights), schedule, self.method)

    @override
    def compute_log_likelihood(
        self, point: ChainArrays, row_scores: Array, weights: Array
    ) -> Array:
        links = create_links(self.is_first, self._mark_active_rows(weights))
        chain = _create_chain(point, row_scores.T, weights, links)
        schedule = choose_schedule(row_scores.shape[1], self.lane_length)
        return self.method.filter_chain(chain, schedule).log_normalizer

    @override
    def create_statistics(self, responsibilities: Array) -> StateStatistics:
        pairs = (responsibilities[:-1] * ~self.is_first[1:, None]).T @ responsibilities[1:]
        pairs += _UNIFORM_SHARE * pairs.mean(1, keepdims=True)
        expected = ChainArrays(counts := responsibilities.sum(0), pairs)
        return StateStatistics(
            counts, _ChainCounts(expected, jax.tree.map(jnp.ones_like, expected))
        )

    @override
    def transform_features(self, features: Array, restart: Array) -> Array:
        pass_count = jnp.array(_SMOOTHING_PASSES)[restart % len(_SMOOTHING_PASSES)]
        share = jnp.where(pass_count > 0, _SMOOTHING_SHARE, _TIE_BREAKING_SHARE)

        def smooth_features(_: Array, features: Array) -> Array:
            earlier, later = jnp.roll(features, 1, 1), jnp.roll(features, -1, 1)
            neighbours = _PREVIOUS_SHARE * earlier + (1 - _PREVIOUS_SHARE) * later
            return features + share * (neighbours - features)

        # Smoothing spreads over √passes steps, and a short sequence must keep several regimes.
        limit = math.ceil((features.shape[1] / 16) ** 2)
        return lax.fori_loop(0, jnp.clip(pass_count, 1, limit), smooth_features, features)

    @override
    def estimate_point(self, statistics: StateStatistics) -> ChainArrays:
        def estimate_rows(counts: Array, is_estimated: Array) -> Array:
            # A state that is never left gets uniform transitions.
            logits = estimate_logits(jnp.where(is_estimated > 0, counts + TINY, 0.0))
            return jnp.where(is_estimated > 0, logits, _EXCLUDED_LOGIT)

        return jax.tree.map(estimate_rows, *statistics.others)

    @override
    def compute_expected_log_prob(self, point: ChainArrays, statistics: StateStatistics) -> Array:
        return _sum_log_probs(point, statistics.others.expected)

    @override
    def estimate_log_weights(self, point: ChainArrays, counts: Array) -> Array:
        return log(counts)

    @override
    def resolve_point(self, point: ChainArrays, statistics: StateStatistics) -> ResolvedPoint:
        initial = resolve_logits(point.initial_probs)
        rows = jax.vmap(resolve_logits)(point.transition_matrix)
        departures = statistics.others.expected.transition_matrix.sum(1, keepdims=True)
        is_estimated = _mark_estimated(point).transition_matrix > 0
        return ResolvedPoint(
            ChainArrays(initial.values, rows.values)._asdict(),
            # One sequence always puts the initial probabilities on a boundary, so that is no news.
            ChainArrays(jnp.zeros_like(initial.is_free), rows.is_on_boundary & is_estimated),
            ChainArrays(
                initial.is_free, rows.is_free & (departures > MIN_PROBABILITY * departures.sum())
            ),
        )

    @override
    def count_parameters(self, point: ChainArrays) -> Array:
        return concatenate_leaves(_mark_estimated(point)).sum() - 1 - len(point.initial_probs)
