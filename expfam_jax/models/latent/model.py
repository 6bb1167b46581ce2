"""A latent-state model: its data, its objective, and the two steps that the EM driver runs."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.chunking import stack_chunks
from ...backend.event_ndims import Vectors
from ...backend.platforms import get_tuning
from ...backend.summation import StackedChunks, sum_in_chunks
from ...backend.trees import Tree, concatenate_leaves, select_tree, stop_gradient_unless, sum_terms
from ...domains.symmetries import Standardization, Values
from ...solver.search import SolverOptions
from .accumulation import create_accumulator
from .em import Expectation, Maximization
from .emissions import Emission
from .maximization import Maximizer, create_maximizer
from .states import LatentStates, PosteriorSolver, StatePrior, StateStatistics, reduce_first_axis

# Past this squared distance from the shared centre, in standard deviations, a state's scores would
# lose too many digits, so each state is given its own centre.
_MAX_SHARED_DISTANCE = 1e5


class Point(NamedTuple):
    """Unconstrained coordinates. Each emission's have an axis of factors, then one of states."""

    states: Tree
    emissions: tuple[Tree, ...]


class Statistics(NamedTuple):
    states: StateStatistics
    emissions: tuple[Tree, ...]  # From each emission's accumulator.


class RowChunk[States](NamedTuple):
    """The arrays that have an axis of rows."""

    columns: list[tuple[Array, Array | None]]  # Each emission's observations and mask.
    weights: Array
    states: States


def _replace_rows(x: Tree, is_kept: Array) -> Tree:
    substitute = lax.stop_gradient(x[jnp.argmax(is_kept)])
    return jax.vmap(select_tree, (0, 0, None))(is_kept, x, substitute)


class LatentData(NamedTuple):
    """One data set, divided among its emissions."""

    emissions: tuple[Emission, ...]
    weights: Vectors  # Zero for a row that does not count.
    states: LatentStates
    state_prior: StatePrior | None = None

    def add_prior_counts(self, statistics: StateStatistics) -> StateStatistics:
        return statistics if self.state_prior is None else self.state_prior.add_counts(statistics)

    def map_emissions(self, function: Callable[..., Tree], *args: Tree) -> tuple[Tree, ...]:
        return tuple(map(function, self.emissions, *args, strict=True))

    def list_factor_emissions(self) -> list[Emission]:
        """The emission that holds each factor, in the order of the factors."""
        by_factor = {i: emission for emission in self.emissions for i in emission.factor_indices}
        return [by_factor[factor] for factor in sorted(by_factor)]

    def split_by_factor(self, trees: Tree) -> tuple[Tree, ...]:
        """From a tree for each emission, with a first axis of factors, to one for each factor."""
        by_factor = {
            factor: jax.tree.map(lambda leaf, i=i: leaf[i], tree)
            for emission, tree in zip(self.emissions, trees, strict=True)
            for i, factor in enumerate(emission.factor_indices)
        }
        return tuple(by_factor[factor] for factor in sorted(by_factor))

    def clean_rows(self) -> tuple[LatentData, Array]:
        """The data with every invalid row replaced, and whether all that count were valid."""
        weights, emissions = self.weights.astype(float), []
        is_counted, is_original = weights != 0, self.states.mark_valid_rows()
        is_valid = jnp.all((weights >= 0) & (weights < jnp.inf) & (is_original | ~is_counted))
        for emission in self.emissions:
            x, mask, prior = emission.x.astype(float), emission.mask, emission.prior
            x, is_valid_row = emission.map_states(emission.check_row, x, mask)
            is_observed = True if (row_mask := emission.get_row_mask(mask)) is None else row_mask
            is_original &= (is_valid_row | jnp.logical_not(is_observed)).all(0)
            is_valid &= jnp.all(is_valid_row | ~(is_counted & is_observed))
            is_valid &= emission.bound_family.is_valid({}) & (not prior or prior.is_valid())
            is_kept = emission.mark_kept_rows(is_valid_row, is_observed, weights)
            x = emission.map_factors(_replace_rows, x, is_kept)
            emissions.append(dataclasses.replace(emission, x=x))
        # The derivative in a replaced row's weight would be that of its replacement.
        weights = stop_gradient_unless(is_original, weights)
        states = self.states.exclude_rows(is_original)
        if self.state_prior is not None:
            is_valid &= self.state_prior.is_valid()
        return self._replace(emissions=tuple(emissions), weights=weights, states=states), is_valid

    def stack_rows(self, row_limit: int) -> StackedChunks:
        """`RowChunk`s of about `row_limit` rows. The last is padded with rows of weight 0."""
        length = len(self.weights)
        group_size, chunk_count = self.states.row_group_size, -(-length // row_limit)
        multiple = max(get_tuning().min_vectorized_length // group_size, 1) * group_size
        size = length if chunk_count == 1 else -(-length // (multiple * chunk_count)) * multiple
        columns = jax.tree.map(lambda a: a.swapaxes(0, 1), [(e.x, e.mask) for e in self.emissions])
        columns, states = jax.tree.map(lambda a: stack_chunks(a, size), (columns, self.states))
        return StackedChunks(RowChunk(columns, stack_chunks(self.weights, size, 0.0), states))

    def sum_over_log_probs(
        self, function: Callable[[Array, RowChunk[LatentStates]], Tree], point: Point
    ) -> Tree:
        """The total of `function(log_probs, chunk)`, for `log_probs` of shape (rows, states)."""

        def score_row(columns: Tree) -> Array:
            score = Emission.compute_row_log_probs
            return sum_terms(
                self.map_emissions(score, point.emissions, *zip(*columns, strict=True))
            )

        def sum_chunk(chunk: RowChunk[LatentStates]) -> tuple[Tree, None]:
            return function(jax.vmap(score_row)(chunk.columns), chunk), None

        tuning, state_count = get_tuning(), jax.tree.leaves(point.emissions)[0].shape[1]
        width = state_count * sum(emission.row_size for emission in self.emissions)
        row_limit = max(tuning.likelihood_entries // width, 8 * tuning.min_chunk_size)
        return sum_in_chunks(sum_chunk, self.stack_rows(row_limit))[0]

    def compute_log_likelihood(self, point: Point) -> Array:
        """A plain function of `point`, for derivatives and standard errors."""

        def score_chunk(log_probs: Array, chunk: RowChunk[LatentStates]) -> Array:
            return chunk.states.compute_log_likelihood(point.states, log_probs, chunk.weights)

        return self.sum_over_log_probs(score_chunk, point)

    def compute_log_prior(self, point: Point) -> Array:
        terms = self.map_emissions(
            lambda e, u: e.map_states(e.compute_log_prior, u).sum(), point.emissions
        )
        if self.state_prior is not None:
            terms += (self.state_prior.compute_log_density(point.states),)
        return sum_terms(terms)

    def count_emission_parameters(self, point: Point) -> Array:
        masks = self.map_emissions(
            lambda e, u: e.map_states(e.coordinates.get_independent_mask, u), point.emissions
        )
        return concatenate_leaves(masks).sum()

    def summarize_rows(self, responsibilities: Array) -> Statistics:
        """The statistics for given `responsibilities`, which are weighted and (rows, states)."""

        def summarize_factor(emission: Emission, x: Array, mask: Array | None) -> Tree:
            row_mask = emission.get_row_mask(mask)
            observed = (
                responsibilities if row_mask is None else responsibilities * row_mask[:, None]
            )
            return create_accumulator(emission).summarize_factor(x, mask, observed, self.weights)

        emissions = self.map_emissions(
            lambda e: e.map_factors(functools.partial(summarize_factor, e), e.x, e.mask)
        )
        return Statistics(self.states.create_statistics(responsibilities), emissions)

    def estimate_values(self, statistics: Statistics) -> tuple[Values, ...]:
        """The solver's estimates for each emission; NaN for a state that has none."""
        return self.map_emissions(
            lambda e, s: Maximizer(e).estimate_values(s, SolverOptions()), statistics.emissions
        )


class LatentModel(NamedTuple):
    """The `EmModel` of clean data. `create_model` builds it."""

    data: LatentData
    chunks: StackedChunks  # Of `RowChunk`s, in which the axis of rows is last.
    standardizations: tuple[Standardization, ...]  # Shared by the states.
    constant: Array  # The part of the log-likelihood that the scores omit.
    total_weight: Array

    @property
    def row_count(self) -> int:
        return len(self.data.weights)

    @property
    def is_smooth(self) -> bool:
        return all(emission.is_smooth for emission in self.data.emissions)

    def _run_pass(self, point: Point, is_shared: bool) -> Expectation:
        """Score, condition and accumulate in one pass. The result is a total, with no prior."""
        data = self.data
        accumulators = data.map_emissions(create_accumulator)
        scorers = data.map_emissions(
            lambda e, u, s: e.create_scorer(u, s, is_shared), point.emissions, self.standardizations
        )

        def process_chunk(chunk: RowChunk[PosteriorSolver]) -> tuple[Tree, Tree]:
            pairs = zip(scorers, chunk.columns, strict=True)
            scores = [scorer.score_chunk(*column) for scorer, column in pairs]
            total = sum_terms(reduce_first_axis(jnp.add, jnp.sum, s.values) for s in scores)
            posterior = chunk.states.compute_posterior(point.states, total, chunk.weights)
            outputs = []
            for accumulator, score in zip(accumulators, scores, strict=True):
                weights = posterior.responsibilities
                weights = weights if score.mask is None else jnp.where(score.mask, weights, 0.0)
                weights = jnp.broadcast_to(weights, score.values.shape)
                outputs.append(accumulator.accumulate_chunk(score, weights))
            sums, stacks = zip(*outputs, strict=True)
            stacks = jax.tree.map(chunk.states.restore_rows, stacks)
            return (posterior.log_likelihood, posterior.statistics, sums), stacks

        (value, states, sums), stacks = sum_in_chunks(process_chunk, self.chunks)
        emissions = tuple(
            accumulator.finalize_statistics(total, stack, states.counts, scorer)
            for accumulator, total, stack, scorer in zip(
                accumulators, sums, stacks, scorers, strict=True
            )
        )
        magnitude = sum_terms(jnp.abs(s.log_partition).sum(0) for s in scorers) @ states.counts
        return Expectation(
            value + self.constant, magnitude + jnp.abs(value), Statistics(states, emissions)
        )

    def run_e_step(self, point: Point, is_active: Array | bool = True) -> Expectation:
        distances = self.data.map_emissions(
            lambda e, u, s: e.measure_distance(u, s), point.emissions, self.standardizations
        )
        if is_far := [d > _MAX_SHARED_DISTANCE for d in distances if d is not None]:
            value, magnitude, statistics = lax.cond(
                unvmap_any(jnp.any(jnp.array(is_far)) & is_active),
                lambda: self._run_pass(point, is_shared=False),
                lambda: self._run_pass(point, is_shared=True),
            )
        else:
            value, magnitude, statistics = self._run_pass(point, is_shared=True)
        log_prior = self.data.compute_log_prior(point)
        magnitude = (magnitude + jnp.abs(log_prior) + jnp.abs(self.constant)) / self.total_weight
        return Expectation((value + log_prior) / self.total_weight, magnitude, statistics)

    def guess_point(self, statistics: Statistics, accelerate: bool) -> Point:
        count = len(statistics.states.counts)
        emissions = self.data.map_emissions(
            lambda e, s: create_maximizer(e, accelerate).guess_point(s, count), statistics.emissions
        )
        return Point(self.data.states.estimate_point(statistics.states), emissions)

    def run_m_step(
        self,
        point: Point,
        statistics: Statistics,
        is_active: Array,
        allows_partial: Array,
        accelerate: bool,
    ) -> Maximization:
        """By Fisher's identity, the gradient is that of the expected complete-data objective."""
        states = self.data.states
        steps = self.data.map_emissions(
            lambda e, u, s: create_maximizer(e, accelerate).run_step(
                u, s, is_active, allows_partial
            ),
            point.emissions,
            statistics.emissions,
        )
        emissions, gradients, flags = zip(*steps, strict=True)
        counts = self.data.add_prior_counts(statistics.states)
        gradient = jax.grad(states.compute_expected_log_prob)(point.states, counts)
        return Maximization(
            Point(states.estimate_point(counts), emissions),
            jax.tree.map(lambda total: total / self.total_weight, Point(gradient, gradients)),
            has_estimate=jnp.isfinite(concatenate_leaves(emissions)).all(),
            is_partial=functools.reduce(operator.or_, flags),
        )

    def subtract_points(self, end: Point, start: Point) -> Point:
        emissions = self.data.map_emissions(
            Emission.subtract_points, end.emissions, start.emissions
        )
        return Point(jax.tree.map(jnp.subtract, end.states, start.states), emissions)

    def perturb_point(self, point: Point, noise: Point) -> Point:
        emissions = self.data.map_emissions(
            lambda e, u, n: e.perturb_point(u, n), point.emissions, noise.emissions
        )
        return Point(jax.tree.map(jnp.add, point.states, noise.states), emissions)

    def _mark_coordinates(self, point: Point, mark: Callable[[Emission, Tree], Tree]) -> Point:
        """Every coordinate of the states is a logit, and so is marked."""
        states = jax.tree.map(lambda logits: jnp.ones(logits.shape, bool), point.states)
        return Point(states, self.data.map_emissions(mark, point.emissions))

    def mark_log_coordinates(self, point: Point) -> Point:
        return self._mark_coordinates(point, lambda e, u: e.coordinates.mark_log_coordinates(u))

    def mark_boundary_coordinates(self, point: Point) -> Point:
        return self._mark_coordinates(
            point, lambda e, u: e.coordinates.mark_boundary_coordinates(u)
        )


def _prepare_chunk(chunk: RowChunk[LatentStates], state_count: int) -> RowChunk[PosteriorSolver]:
    solver = chunk.states.prepare_chunk(chunk.weights, state_count)
    columns = jax.tree.map(lambda a: solver.arrange_rows(jnp.moveaxis(a, 0, -1)), chunk.columns)
    return RowChunk(columns, solver.arrange_rows(chunk.weights, "constant"), solver)


def create_model(data: LatentData, state_count: int, restart_count: int) -> LatentModel:
    """Do the work on the rows that no step repeats, and cut them into chunks."""
    scored_count, tuning = state_count * restart_count, get_tuning()
    emissions, standardizations, constant = [], [], jnp.zeros(())
    for emission in data.emissions:
        prepare_factor = functools.partial(emission.prepare_factor, weights=data.weights)
        y, standardization, terms = emission.map_factors(prepare_factor, emission.x, emission.mask)
        emissions.append(dataclasses.replace(emission, x=y))
        standardizations.append(standardization)
        constant += terms.sum()
    # The posterior holds about three arrays with an entry for each state and row.
    width = (3 + data.states.count_extra_arrays(state_count)) * scored_count
    width += sum(e.estimate_row_width(scored_count) for e in emissions)
    # Short chunks make a matrix product slow, but missing entries cost a matrix for each row.
    min_rows, max_rows = tuning.e_step_rows
    min_rows //= 8 if any(emission.has_missing_entries for emission in emissions) else 1
    row_limit = min(max(tuning.e_step_entries // width, min_rows), max_rows)
    row_limit = max(row_limit, data.states.min_chunk_rows)
    chunks = data._replace(emissions=tuple(emissions)).stack_rows(row_limit)
    stacks = jax.vmap(functools.partial(_prepare_chunk, state_count=state_count))(chunks.stacks)
    total_weight = data.weights.sum()
    return LatentModel(data, StackedChunks(stacks), tuple(standardizations), constant, total_weight)
