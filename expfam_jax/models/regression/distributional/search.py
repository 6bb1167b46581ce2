"""The best maximum from several starts, of a likelihood that need not be concave."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....backend.branches import compute_if_any
from ....backend.precision import EPSILON
from ....backend.trees import select_tree
from ....numerics.linalg import get_diagonal, invert_free_block
from ....numerics.newton import Attempt, Outcome, run_with_restarts
from ..objective import Objective, Sums
from ..solver import MIN_IMPROVEMENT, SearchResult, create_search_placeholder, run_search
from .limits import Recession, find_recession
from .parameters import Model
from .shape_grid import search_shape_grid
from .starts import Start, list_variations

# The most searches from one start, each of which holds the flat directions of the one before.
_MAX_ROUNDS = 3
# If every standard error is below this, in standardised coordinates, no other start is tried.
_MAX_DECISIVE_ERROR = 0.1
# With a larger rounding error in the total log-likelihood, the fit interpolates some rows.
_MAX_ROUNDING_ERROR = 1e-3


class Candidate(NamedTuple):
    """The end of one search. Its outcome is `MINIMUM` only if it is a maximum or a supremum."""

    search: SearchResult
    likelihood: Sums
    recession: Recession
    is_decisive: Array  # Whether the likelihood is so nearly quadratic that it has no other mode.

    @property
    def point(self) -> Array:
        return self.search.solution.point[0]

    @property
    def is_solved(self) -> Array:
        return self.search.solution.outcome == Outcome.MINIMUM


class _State(NamedTuple):
    point: Array
    is_held: Array
    flat_curvature: Array
    is_partial: Array  # Whether the held coordinates are the optional ones, for one search.
    round_count: Array
    start_count: Array  # Of the further starts that have begun.


def _search_once(
    objective: Objective, state: _State, free: Array, max_steps: int
) -> tuple[Candidate, Array]:
    """The candidate, and the curvature that counted as flat."""
    is_moving = free & ~state.is_held
    search = functools.partial(run_search, objective, free=is_moving, max_steps=max_steps)
    result = search_shape_grid(search, objective, state.point, is_moving)
    (point,), (step,), *_ = solution = result.solution
    likelihood = objective.sum_likelihood(point)
    sums = objective.add_prior(likelihood, point)
    if objective.has_l1:
        free &= ~objective.compute_breakpoints().find_active_set(point)
    recession, curvature = find_recession(objective, sums, point, step, free, state.flat_curvature)

    is_consistent = (recession.is_held == state.is_held).all() & recession.is_stationary
    is_consistent &= ~state.is_partial
    is_interpolating = EPSILON * sums.magnitude > _MAX_ROUNDING_ERROR
    outcome = solution.outcome
    outcome = jnp.where(
        (outcome == Outcome.MINIMUM) & ~is_consistent, Outcome.NOT_CONVERGED, outcome
    )
    is_unbounded = (recession.is_unbounded | is_interpolating) & (outcome != Outcome.NO_START)
    outcome = jnp.where(is_unbounded, Outcome.UNBOUNDED, outcome).astype(jnp.int32)
    result = result._replace(solution=solution._replace(value=sums.value, outcome=outcome))

    variances = get_diagonal(invert_free_block(sums.observed, free)) / objective.weight
    is_decisive = (variances.max() < _MAX_DECISIVE_ERROR**2) & (outcome == Outcome.MINIMUM)
    return Candidate(result, likelihood, recession, is_decisive), curvature


def find_supremum(
    objective: Objective, model: Model, start: Array, free: Array, max_steps: int
) -> Candidate:
    """The best candidate, for an `objective` without derivatives."""
    variations = list_variations(objective, model)

    def choose_start(count: Array, best: Candidate, is_needed: Array) -> _State:
        base = jnp.where(best.is_solved, best.point, start)
        result = Start(start, initial.is_held)
        for index, variation in enumerate(variations):
            choose = functools.partial(
                variation.choose_start, objective, model.optional_indices, base
            )
            result = compute_if_any(is_needed & (count == index), choose, result)
        return initial._replace(
            point=jnp.where(free, result.point, start),
            is_held=result.is_held,
            is_partial=result.is_held.any(),
            start_count=count + 1,
        )

    def run_attempt(index: Array, state: _State, best: Candidate) -> Attempt:
        candidate, curvature = _search_once(objective, state, free, max_steps)
        recession, solution = candidate.recession, candidate.search.solution
        # The first further start also wins a tie.
        margin = jnp.where(state.start_count == 1, -MIN_IMPROVEMENT, MIN_IMPROVEMENT)
        is_lower = solution.value < best.search.solution.value - margin
        is_better = candidate.is_solved & (is_lower | ~best.is_solved)
        best = select_tree((index == 0) | is_better, candidate, best)

        needs_round = (recession.is_held != state.is_held).any() & recession.is_stationary
        needs_round = state.is_partial | (needs_round & (state.round_count + 1 < _MAX_ROUNDS))
        needs_round &= solution.outcome != Outcome.NO_START
        next_round = state._replace(
            point=candidate.point,
            is_held=recession.is_held & ~state.is_partial,
            flat_curvature=curvature * ~state.is_partial,
            is_partial=false,
            round_count=state.round_count + ~state.is_partial,
        )
        needs_start = ~best.is_decisive & (state.start_count < len(variations))
        needs_start &= jnp.isfinite(start).all()
        state = select_tree(
            needs_round,
            next_round,
            choose_start(state.start_count, best, needs_start & ~needs_round),
        )
        return Attempt(candidate, is_better, state, needs_round | needs_start)

    zero, false, size = jnp.zeros(()), jnp.array(False), len(start)
    initial = _State(start, jnp.zeros(size, bool), zero, false, jnp.int32(0), jnp.int32(0))
    vector, matrix = jnp.zeros(size), jnp.zeros((size, size))
    placeholder = Candidate(
        create_search_placeholder(start),
        Sums(zero, zero, vector, matrix, matrix),
        Recession(initial.is_held, vector, vector, zero, false),
        false,
    )
    return jax.lax.stop_gradient(run_with_restarts(run_attempt, initial, placeholder))
