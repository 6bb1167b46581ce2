"""The best maximum of a likelihood that may have several, from a start that may be poor."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.trees import select_tree
from ....numerics.newton import Attempt, Outcome, QuadraticModel, run_newton, run_with_restarts
from .blocks import Kind
from .curvature import Spectrum, Step, add_safe_curvature, compute_step, decompose_hessian
from .objective import Expansion, Objective
from .starts import Starts

# A further start reduces some standard deviations by this factor.
_SMALL_SCALE = 0.02
# The longest relative step along one direction, so that a flat one does not shorten the others.
_MAX_RELATIVE_STEP = 2.0
# A coordinate has lost its effect if repeating its whole move would change the log-likelihood by
# less than this.
_MAX_SATURATED_CHANGE = 1e-4
# The trust radius where the loss is quadratic.
_UNLIMITED_RADIUS = 1e30
# A search that rounding error stops has converged if the log-likelihood can gain at most this.
_MAX_REMAINING_GAIN = 1e-8
# A later start must improve the log-likelihood by this, so that the user's wins a tie.
_MIN_IMPROVEMENT = 1e-6
# A search that did not converge refutes a maximum whose log-likelihood is lower by more than this.
_MAX_UNFINISHED_GAIN = 1e-2
# If each variance's square root has a smaller relative standard error, no other start is tried.
_MAX_DECISIVE_ERROR = 0.1
# A search that fails with a standard deviation below this many units is following it to 0, if the
# log-likelihood still has this curvature in its logarithm.
_COLLAPSED_SCALE, _MIN_COLLAPSE_EFFECT = 1e-5, 0.1


class SearchOptions(NamedTuple):
    """Arrays, so that other values compile nothing."""

    max_steps: Array | np.integer
    tries_further_starts: Array | np.bool_


class Candidate(NamedTuple):
    """The end of one search."""

    point: Array
    expansion: Expansion
    spectrum: Spectrum
    step: Step
    outcome: Array

    @property
    def is_solved(self) -> Array:
        return self.outcome == Outcome.MINIMUM


class _State(NamedTuple):
    start_index: Array  # −1 for the search over the means, and then 0 for the user's start.
    base: Array  # The user's start, with the means from that search.
    point: Array  # The start of the next search.
    is_repeat: Array  # Whether that resumes the search before it.


def _choose_start(starts: Starts, base: Array, start_index: Array, is_root: np.ndarray) -> Array:
    """Maxima differ in which variances are 0, so each further start makes others small.

    The first has none small. Each later pair splits the variances by one bit of their indices.
    """
    pair_index, side = jnp.divmod(start_index - 2, 2)
    ranks = jnp.cumsum(starts.is_scale & is_root) - 1
    is_small = (start_index > 1) & ((ranks >> pair_index) % 2 == side)
    varied = is_root * jnp.where(is_small, _SMALL_SCALE, 1.0)
    return jnp.where(starts.is_scale & (start_index > 0), varied, base)


def _count_starts(variance_count: Array) -> Array:
    bit_count = jnp.ceil(jnp.log2(jnp.maximum(variance_count, 1)))
    return jnp.where(variance_count > 0, 2 + 2 * bit_count, 1)


def _create_placeholder(starts: Starts) -> Candidate:
    size = len(starts.point)
    zero, vector, matrix = jnp.zeros(()), jnp.zeros(size), jnp.zeros((size, size))
    return Candidate(
        starts.point,
        Expansion(zero, vector, matrix, zero, starts.min_variances),
        Spectrum(jnp.zeros(size, bool), vector, vector, matrix, vector, zero),
        Step(vector, zero, jnp.array(True)),
        jnp.int32(Outcome.NO_START),
    )


def _run_search(
    objective: Objective, starts: Starts, point: Array, fits_means: Array, options: SearchOptions
) -> Candidate:
    is_free, placeholder = starts.is_mean | ~fits_means, _create_placeholder(starts)
    is_root = objective.parameters.get_kinds() == Kind.ROOT

    def evaluate_model(vector: list[Array], least_count: Array) -> QuadraticModel:
        (point,) = vector
        expansion = objective.expand_loss(point)
        # The filter omits an entry whose variance is 0, so such a loss is not comparable.
        exact_count = jnp.fmin(least_count, expansion.exact_count)
        limits = _MAX_RELATIVE_STEP * (starts.step_scales + jnp.abs(point))
        safe_expansion = add_safe_curvature(expansion, point, limits, is_root)
        spectrum = decompose_hessian(safe_expansion, point, is_free)
        step = compute_step(spectrum, limits, objective.entry_count)
        # A step of 0 ends the search, which would otherwise continue until it underflows.
        reproduces_data = (expansion.least_variances < starts.min_variances).any()
        step = select_tree(reproduces_data, placeholder.step, step)
        return QuadraticModel(
            value=jnp.where(expansion.exact_count > exact_count, jnp.inf, expansion.value),
            rounding_error=starts.rounding_error,
            gradient=[expansion.gradient],
            step=[step.change],
            decrement=step.decrement,
            is_definite=step.is_convex,
            is_ill_conditioned=jnp.array(False),
            memo=exact_count,
            factors=(expansion, spectrum, step),
        )

    solution = run_newton(
        evaluate_model,
        [point],
        max_steps=jnp.asarray(options.max_steps),
        convex=False,
        radius=jnp.where(fits_means, _UNLIMITED_RADIUS, 1.0),
        memo=jnp.array(jnp.inf, float),
        factors=(placeholder.expansion, placeholder.spectrum, placeholder.step),
    )
    (point,), (expansion, spectrum, step) = solution.point, solution.factors
    is_stationary = step.is_convex & (objective.entry_count * step.decrement < _MAX_REMAINING_GAIN)
    is_small = starts.is_scale & (jnp.abs(point) < _COLLAPSED_SCALE)
    has_effect = point**2 * jnp.abs(objective.measure_information(expansion)) > _MIN_COLLAPSE_EFFECT
    outcome = jnp.select(
        [
            solution.outcome == Outcome.NO_START,
            (expansion.least_variances < starts.min_variances).any(),
            is_stationary,
            (is_small & has_effect).any(),
        ],
        [Outcome.NO_START, Outcome.UNBOUNDED, Outcome.MINIMUM, Outcome.UNBOUNDED],
        Outcome.NOT_CONVERGED,
    ).astype(jnp.int32)
    return Candidate(point, expansion, spectrum, step, outcome)


def find_saturated(objective: Objective, candidate: Candidate, starts: Starts) -> Array:
    """Which coordinates have moved to where the likelihood no longer depends on them."""
    move = jnp.abs(candidate.point - starts.point)
    information = jnp.abs(objective.measure_information(candidate.expansion))
    is_flat = information * jnp.maximum(move, starts.step_scales) ** 2 < _MAX_SATURATED_CHANGE
    return candidate.is_solved & (move > 0) & is_flat


def _is_better(candidate: Candidate, best: Candidate, objective: Objective) -> Array:
    """A maximum beats an unbounded likelihood, but not a clearly higher point that is bounded."""
    gain = objective.entry_count * (best.expansion.value - candidate.expansion.value)
    is_higher = (gain > _MIN_IMPROVEMENT) & (candidate.outcome != Outcome.NO_START)
    is_higher |= best.outcome == Outcome.NO_START
    is_unfinished = (jnp.stack([candidate.outcome, best.outcome]) == Outcome.NOT_CONVERGED).any()
    can_refute = objective.parameters.can_refute_maximum(is_unfinished)
    uses_value = candidate.is_solved == best.is_solved
    uses_value |= can_refute & (jnp.abs(gain) > _MAX_UNFINISHED_GAIN)
    return jnp.where(uses_value, is_higher, candidate.is_solved)


def _is_decisive(best: Candidate, is_variance: Array, objective: Objective) -> Array:
    information = best.point**2 * objective.measure_information(best.expansion)
    return best.is_solved & jnp.all(~is_variance | (information * _MAX_DECISIVE_ERROR**2 > 1))


def find_maximum(objective: Objective, starts: Starts, options: SearchOptions) -> Candidate:
    """The best candidate. It has no derivatives."""
    objective, starts = lax.stop_gradient((objective, starts))
    is_root = objective.parameters.get_kinds() == Kind.ROOT
    is_variance = starts.is_scale & is_root
    start_count = jnp.where(options.tries_further_starts, _count_starts(is_variance.sum()), 1)

    def run_attempt(_: Array, state: _State, best: Candidate) -> Attempt:
        # Otherwise a transition of 1 or a large variance could stand in for a poor mean.
        fits_means = state.start_index < 0
        candidate = _run_search(objective, starts, state.point, fits_means, options)
        is_better = _is_better(candidate, best, objective)
        is_better |= (state.start_index == 0) & ~state.is_repeat
        best = select_tree(is_better, candidate, best)

        base = jnp.where(fits_means & starts.is_mean, candidate.point, state.base)
        index = state.start_index + 1
        next_start = _State(
            index, base, _choose_start(starts, base, index, is_root), jnp.array(False)
        )
        needs_start = fits_means | ~_is_decisive(best, is_variance, objective)
        needs_start &= index < start_count
        # A log-variance cannot return from a plateau to which the others' early values sent it.
        is_saturated = find_saturated(objective, candidate, starts._replace(point=state.point))
        needs_repeat = is_saturated.any() & ~(fits_means | state.is_repeat)
        repeat = state._replace(
            point=jnp.where(is_saturated, state.point, candidate.point), is_repeat=jnp.array(True)
        )
        state = select_tree(needs_repeat, repeat, next_start)
        return Attempt(candidate, is_better, state, needs_repeat | needs_start)

    first_index = -starts.is_mean.any().astype(jnp.int32)
    initial = _State(first_index, starts.point, starts.point, jnp.array(False))
    return run_with_restarts(run_attempt, initial, _create_placeholder(starts))
