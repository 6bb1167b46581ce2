"""The EM driver: restarts, acceleration, collapse handling and termination, for any `EmModel`.

An EM step is the gradient times an approximate inverse Hessian. L-BFGS corrects that approximation
(Jamshidian and Jennrich, 1997). Unlike a root finder, it is not attracted to saddle points.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...backend.branches import unvmap_any
from ...backend.platforms import get_tuning
from ...backend.precision import EPSILON
from ...backend.reductions import compute_dot
from ...backend.trees import Tree, concatenate_leaves, select_tree

_HISTORY_LENGTH = 8
# The first steps are unaccelerated, so that a restart stays in the basin where it was seeded.
_PLAIN_STEPS = 2
# Each rejection quarters the acceleration. Below this scale the history is discarded.
_MIN_ACCELERATION = 0.05
# The objective's rounding error, relative to the terms that cancel in it.
_ROUNDING = 8 * EPSILON
# Only an inexact M-step lowers the objective. This decrease, and 100 rounding errors, are allowed.
_MAX_PLAIN_DECREASE = 1e-10
# Twice the improvement, per unit weight, that remains at convergence.
_TOLERANCE = 1e-17
# The same, for a run that only checks whether it can exceed an earlier result.
_CHECK_TOLERANCE = 1e-13
# A run has converged if, below this decrement, rounding hides its progress for so many steps.
_STALL_DECREMENT, _STALL_STEPS = 1e-10, 10
# A coordinate that moves this far from its boundary in one step has not converged.
_MIN_BOUNDARY_STEP = 0.01
# A run is assumed to gain at most this multiple of its recent improvement.
_FORECAST_STEPS = 50
# A restart that cannot beat a converged one by this much log-likelihood is stopped.
_NEGLIGIBLE_GAIN = 1e-4
# Runs coincide if they are within this log-likelihood, and this relative distance.
_DUPLICATE_GAP, _DUPLICATE_DISTANCE = 0.5, 0.03
# In standardised coordinates. The first stays in the basin of an isolated maximum. The second is
# used where EM does not return from the first, because the objective is flat to second order.
_SMALL_PERTURBATION, _LARGE_PERTURBATION = 1e-3, 0.3
# EM has returned if this share of the coordinates is within this share of its perturbation.
_RETURNED_SHARE, _RETURN_DISTANCE = 0.9, 0.1
# Relative to the objective, an improvement below this may be rounding error.
_MIN_IMPROVEMENT = 1e-12
# A small `max_steps` must not leave a saddle check too few steps to find the ascent.
_MIN_CHECK_STEPS = 200


class Expectation(NamedTuple):
    """The result of an E-step."""

    value: Array  # The objective per unit weight.
    magnitude: Array  # Of the terms that cancel in `value`.
    statistics: Tree


class Maximization(NamedTuple):
    """The result of an M-step."""

    point: Tree
    gradient: Tree  # Of the objective, at the point that the step started from.
    has_estimate: Array
    is_partial: Array | bool  # Whether `point` is only a step towards the maximum.


class EmModel(Protocol):
    """What the driver needs of a model. A point is a pytree of unconstrained coordinates."""

    @property
    def total_weight(self) -> Array: ...

    @property
    def row_count(self) -> int: ...

    @property
    def is_smooth(self) -> bool:
        """Whether the objective is differentiable in every coordinate."""

    def run_e_step(self, point: Tree, is_active: Array | bool = True) -> Expectation:
        """The result may be inaccurate unless `is_active`."""

    def guess_point(self, statistics: Tree, accelerate: bool) -> Tree:
        """The point that the first M-step starts from. It may be NaN."""

    def run_m_step(
        self,
        point: Tree,
        statistics: Tree,
        is_active: Array,
        allows_partial: Array,
        accelerate: bool,
    ) -> Maximization:
        """The step from the `point` whose E-step gave `statistics`; arbitrary unless `is_active`.

        It is exact unless both `allows_partial` and `accelerate`.
        """

    def subtract_points(self, end: Tree, start: Tree) -> Tree: ...

    def perturb_point(self, point: Tree, noise: Tree) -> Tree:
        """Add `noise`, which is in standardised coordinates."""

    def mark_log_coordinates(self, point: Tree) -> Tree:
        """A mask of the logarithms, which acceleration moves by at most 1 in a step."""

    def mark_boundary_coordinates(self, point: Tree) -> Tree:
        """A mask of the coordinates that reach an attainable boundary at infinity."""


class Penalty(Protocol):
    """Subtracted from a restart's total objective when the best one is chosen."""

    def estimate_max(self, statistics: Tree) -> Array:
        """An approximate upper bound for each restart, with no pass over the data."""

    def compute_value(self, point: Tree, statistics: Tree) -> Array: ...


class Outcome(enum.IntEnum):
    """The state of a run, from best to worst."""

    CONVERGED = 0
    RUNNING = 1
    STOPPED = 2  # The objective decreased, or the run is too far behind another.
    COLLAPSED = 3
    DUPLICATE = 4  # Another run continues from nearly the same point.


class EmOptions(NamedTuple):
    max_steps: int  # Also sets the length of the trace.
    accelerate: bool
    step_limit: Array | None = None  # A traced limit that overrides `max_steps`.
    value_to_beat: Array | None = None  # Below this objective, the tolerance is looser.


class EmResult(NamedTuple):
    """The best run."""

    point: Tree
    value: Array
    statistics: Tree  # From the E-step at `point`.
    outcome: Array
    step_count: Array
    trace: Array  # The objective at the start and after each step.
    penalty: Array  # 0 if there was only one run.


class Starts(NamedTuple):
    """The initial state of each restart. `points` and `statistics` have a first axis of them."""

    template: Tree  # Has the structure of one point.
    points: Array
    statistics: Tree
    first_step: int  # −1 if the runs begin with an M-step, and 0 if with an E-step.


def start_from_statistics(model: EmModel, statistics: Tree, options: EmOptions) -> Starts:
    accelerate = options.accelerate and model.is_smooth
    points = jax.vmap(lambda s: model.guess_point(s, accelerate))(statistics)
    template = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:]), points)
    return Starts(template, jax.vmap(concatenate_leaves)(points), statistics, -1)


def _start_from_point(point: Tree, statistics: Tree) -> Starts:
    """Only the shapes of `statistics` matter, since the run begins with an E-step."""
    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf)[None], statistics)
    return Starts(point, concatenate_leaves(point)[None], zeros, 0)


def create_noise(size: int) -> Array:
    """Fixed numbers of magnitude 0.5 to 1, in no pattern that data or a start could share."""
    wave = jnp.sin(jnp.arange(1.0, size + 1) ** 2)
    return (wave + jnp.sign(wave)) / 2


class _Iterate(NamedTuple):
    """Flat vectors at one point, or their changes between two."""

    point: Array
    gradient: Array
    em_step: Array


class _Run(NamedTuple):
    point: Array  # The best so far.
    value: Array
    statistics: Tree
    outcome: Array
    step_count: Array
    proposal: Array
    is_plain: Array  # Whether `proposal` is an unaccelerated EM step.
    is_partial: Array  # Whether that EM step is partial, so that it may lower the objective.
    acceleration: Array  # The share of the correction to apply; above 1 where it is not concave.
    previous: _Iterate
    history: _Iterate  # The changes between iterates, newest first.
    recent_improvement: Array  # Decaying sum of the actual and the predicted improvements.
    stall_count: Array


class _LoopState(NamedTuple):
    runs: _Run
    trace: Array
    step: Array


def _compute_direction(history: _Iterate, current: _Iterate) -> Array:
    """The two loops of L-BFGS. The initial inverse Hessian is known only through its EM steps."""

    def remove_change(residuals: Tree, change: _Iterate) -> Tree:
        gradient, em_step = residuals
        curvature = compute_dot(change.point, change.gradient)
        inverse = jnp.where(curvature > 0, 1 / curvature, 0.0)
        alpha = inverse * compute_dot(change.point, gradient)
        residuals = gradient - alpha * change.gradient, em_step - alpha * change.em_step
        return residuals, (alpha, inverse)

    def add_change(direction: Array, inputs: Tree) -> tuple[Array, None]:
        change, (alpha, inverse) = inputs
        beta = inverse * compute_dot(change.gradient, direction)
        return direction + (alpha - beta) * change.point, None

    residuals = current.gradient, current.em_step
    (_, direction), coefficients = lax.scan(remove_change, residuals, history)
    return lax.scan(add_change, direction, (history, coefficients), reverse=True)[0]


def _accelerate_step(
    run: _Run, current: _Iterate, displacement: Array, is_accepted: Array, step: Array
) -> tuple[Array, _Iterate, Array]:
    """The quasi-Newton direction, and the run's next `history` and `acceleration`."""
    previous = run.previous
    change = _Iterate(
        displacement, previous.gradient - current.gradient, previous.em_step - current.em_step
    )
    is_concave = compute_dot(change.point, change.gradient) > 0
    extended = jax.tree.map(
        lambda new, old: jnp.concatenate([new[None], old[:-1]]), change, run.history
    )
    history = select_tree(is_accepted & is_concave & (step > 0), extended, run.history)
    scale = jnp.where(
        is_accepted,
        jnp.where(is_concave, 1.0, 2 * jnp.maximum(run.acceleration, 1)),
        jnp.minimum(run.acceleration, 1) / 4,
    )
    direction = _compute_direction(history, current)
    is_ascent = compute_dot(current.gradient, direction) > 0
    is_valid = is_ascent & (scale > _MIN_ACCELERATION) & (step >= 0)
    history = select_tree(is_valid, history, jax.tree.map(jnp.zeros_like, history))
    is_used = is_valid & (step >= _PLAIN_STEPS)
    return jnp.where(is_used, direction, current.em_step), history, jnp.where(is_used, scale, 0.0)


def _advance_run(
    model: EmModel, template: Tree, run: _Run, step: Array, options: EmOptions
) -> _Run:
    """Evaluate the run's proposal, take an M-step, test for convergence, and propose again."""
    unravel, is_running = ravel_pytree(template)[1], run.outcome == Outcome.RUNNING

    def subtract_vectors(end: Array, start: Array) -> Array:
        return concatenate_leaves(model.subtract_points(unravel(end), unravel(start)))

    value, magnitude, statistics = lax.cond(
        step >= 0,
        lambda: model.run_e_step(unravel(run.proposal), is_running),
        lambda: Expectation(run.value, run.value, run.statistics),
    )
    rounding = _ROUNDING * (1 + magnitude)
    max_decrease = jnp.where(run.is_plain, _MAX_PLAIN_DECREASE + 100 * rounding, rounding)
    is_accepted = is_running & (step >= 0) & jnp.isfinite(value)
    is_accepted &= value >= run.value - max_decrease
    improvement = jnp.where(is_accepted & (step > 0), value - run.value, 0.0)
    point, value, statistics = select_tree(
        is_accepted, (run.proposal, value, statistics), (run.point, run.value, run.statistics)
    )

    has_decreased = run.is_plain & ~is_accepted & (step >= 0)
    estimate, gradient, has_estimate, is_partial = model.run_m_step(
        unravel(point), statistics, is_running, ~has_decreased, options.accelerate
    )
    target, gradient = concatenate_leaves(estimate), concatenate_leaves(gradient)
    em_step = subtract_vectors(target, point)
    current = _Iterate(point, gradient, em_step)
    direction, history, scale = em_step, run.history, run.acceleration
    if options.accelerate:
        displacement = subtract_vectors(point, run.previous.point)
        direction, history, scale = _accelerate_step(run, current, displacement, is_accepted, step)
    correction = jnp.where(scale > 1, scale * direction - em_step, scale * (direction - em_step))
    is_log = concatenate_leaves(model.mark_log_coordinates(template))
    correction /= jnp.maximum(jnp.where(is_log, jnp.abs(correction), 0.0).max(), 1.0)
    is_plain = (scale == 0) | (not options.accelerate)

    decrement, predicted = (jnp.abs(compute_dot(gradient, move)) for move in (em_step, direction))
    # Near a boundary the improvement is tiny even while EM is moving away from it.
    has_boundary = concatenate_leaves(model.mark_boundary_coordinates(template))
    is_leaving = (has_boundary & (em_step * jnp.sign(point) < -_MIN_BOUNDARY_STEP)).any()
    has_stalled = (decrement < _STALL_DECREMENT) & (improvement <= rounding) & ~is_leaving
    stall_count = jnp.where(has_stalled, run.stall_count + 1, 0)
    tolerance: float | Array = _TOLERANCE
    if options.value_to_beat is not None:
        tolerance = jnp.where(value > options.value_to_beat, _TOLERANCE, _CHECK_TOLERANCE)
    is_stationary = (decrement < tolerance) & (predicted < 100 * tolerance) & ~is_leaving
    if not model.is_smooth:
        is_stationary &= (step > 0) & (improvement <= rounding)
    has_converged = (step >= 0) & (is_stationary | (stall_count >= _STALL_STEPS))
    outcome = jnp.where(has_converged, Outcome.CONVERGED, Outcome.RUNNING)
    outcome = jnp.where(has_decreased & ~run.is_partial, Outcome.STOPPED, outcome)
    outcome = jnp.where(has_estimate, outcome, Outcome.COLLAPSED)
    outcome = jnp.where(is_running, outcome, run.outcome)

    proposal = jnp.where(is_plain, target, target + correction)
    recent = run.recent_improvement / 2 + improvement + predicted
    return _Run(
        point=point,
        value=value,
        statistics=statistics,
        outcome=outcome.astype(jnp.int32),
        step_count=jnp.where(is_running, jnp.maximum(step, 0), run.step_count),
        proposal=jnp.where(outcome == Outcome.RUNNING, proposal, point),
        is_plain=is_plain,
        is_partial=jnp.asarray(is_partial),
        acceleration=scale,
        previous=current,
        history=history,
        recent_improvement=jnp.nan_to_num(jnp.where(is_accepted, recent, run.recent_improvement)),
        stall_count=stall_count,
    )


def _advance_in_sequence(advance: Callable[[_Run], _Run], runs: _Run) -> _Run:
    """`vmap(advance)(runs)`, with no work for the runs that have finished."""

    def advance_first(state: tuple[_Run, Array]) -> tuple[_Run, Array]:
        runs, is_pending = state
        index = jnp.argmax(is_pending)
        run = jax.tree.map(lambda leaf: leaf[index], runs)
        # In a batch, another data set may have more runs pending.
        run = select_tree(is_pending[index], advance(run), run)
        runs = jax.tree.map(lambda leaf, new: leaf.at[index].set(new), runs, run)
        return runs, is_pending.at[index].set(False)

    initial = runs, runs.outcome == Outcome.RUNNING
    return lax.while_loop(lambda state: unvmap_any(state[1]), advance_first, initial)[0]


def _stop_dominated_runs(model: EmModel, runs: _Run, penalty: Penalty | None) -> _Run:
    """Stop the runs that cannot overtake a converged one, even if it has the largest penalty."""
    max_penalty = 0.0 if penalty is None else penalty.estimate_max(runs.statistics)
    scores = runs.value - max_penalty / model.total_weight
    best_score = jnp.where(runs.outcome == Outcome.CONVERGED, scores, -jnp.inf).max()
    forecast = runs.value + _FORECAST_STEPS * runs.recent_improvement
    is_dominated = forecast < best_score + _NEGLIGIBLE_GAIN / model.row_count
    should_stop = (runs.outcome == Outcome.RUNNING) & is_dominated
    return runs._replace(outcome=jnp.where(should_stop, jnp.int32(Outcome.STOPPED), runs.outcome))


def _stop_duplicate_runs(model: EmModel, runs: _Run) -> _Run:
    """Stop each run that nearly coincides with a better one, up to the order of the states."""
    ranking = jnp.argsort(jnp.where(runs.outcome <= Outcome.RUNNING, -runs.value, jnp.inf))
    values, points = runs.value[ranking], jnp.sort(runs.point[ranking])
    is_near = abs(points[1:] - points[:-1]) < _DUPLICATE_DISTANCE * (1 + abs(points[1:]))
    is_duplicate = is_near.all(1) & (values[:-1] - values[1:] < _DUPLICATE_GAP / model.row_count)
    is_duplicate = jnp.zeros(len(ranking), bool).at[ranking[1:]].set(is_duplicate)
    should_stop = (runs.outcome == Outcome.RUNNING) & is_duplicate
    return runs._replace(outcome=jnp.where(should_stop, jnp.int32(Outcome.DUPLICATE), runs.outcome))


def _choose_best_run(
    model: EmModel, template: Tree, runs: _Run, penalty: Penalty | None
) -> tuple[Array, Array]:
    """The index of the run with the best outcome and penalised objective, and its penalty."""
    tier = jnp.where(runs.outcome == Outcome.STOPPED, Outcome.RUNNING, runs.outcome)
    tier = jnp.where(runs.value > -jnp.inf, tier, len(Outcome))
    values = jnp.where(tier == tier.min(), runs.value, -jnp.inf)
    if penalty is None:
        return jnp.argmax(values), jnp.zeros(())

    def find_leader(penalties: Array) -> Array:
        return jnp.argmax(values - jnp.nan_to_num(penalties) / model.total_weight)

    def is_pending(penalties: Array) -> Array:
        return unvmap_any(jnp.isnan(penalties[find_leader(penalties)]))

    def compute_leader_penalty(penalties: Array) -> Array:
        index = find_leader(penalties)
        run = jax.tree.map(lambda leaf: leaf[index], runs)
        value = penalty.compute_value(ravel_pytree(template)[1](run.point), run.statistics)
        is_new = (jnp.arange(len(penalties)) == index) & jnp.isnan(penalties)
        return jnp.where(is_new, jnp.nan_to_num(value), penalties)

    # NaN marks a penalty that is still to be computed. Only a leader's is needed, and the usual
    # leader has none, so that the usual fit makes no further pass over the data.
    initial = jnp.where(penalty.estimate_max(runs.statistics) > 0, jnp.nan, 0.0)
    penalties = lax.while_loop(is_pending, compute_leader_penalty, initial)
    best = find_leader(penalties)
    return best, penalties[best]


def _create_run(point: Array, statistics: Tree, is_viable: Array, accelerate: bool) -> _Run:
    zero, zero_count = jnp.zeros(()), jnp.zeros((), int)
    history = jnp.zeros((min(_HISTORY_LENGTH, len(point) - 1) * accelerate, len(point)))
    return _Run(
        point=point,
        value=zero - jnp.inf,
        statistics=statistics,
        outcome=jnp.where(is_viable, Outcome.RUNNING, Outcome.COLLAPSED).astype(jnp.int32),
        step_count=zero_count,
        proposal=point,
        is_plain=jnp.array(True),
        is_partial=jnp.array(False),
        acceleration=zero,
        previous=_Iterate(point, point, point),
        history=_Iterate(history, history, history),
        recent_improvement=zero,
        stall_count=zero_count,
    )


def run_em(
    model: EmModel,
    starts: Starts,
    is_viable: Array,
    options: EmOptions,
    penalty: Penalty | None = None,
) -> EmResult:
    """Run all the restarts at once, and return the best. `is_viable` has a flag for each."""
    options = options._replace(accelerate=options.accelerate and model.is_smooth)
    template, run_count, max_steps = starts.template, len(is_viable), options.max_steps
    step_limit = max_steps if options.step_limit is None else options.step_limit

    def advance_runs(state: _LoopState) -> _LoopState:
        advance = functools.partial(_advance_run, model, template, step=state.step, options=options)
        if get_tuning().runs_restarts_in_sequence and run_count > 1:
            runs = _stop_duplicate_runs(model, _advance_in_sequence(advance, state.runs))
        else:
            runs = jax.vmap(advance)(state.runs)
        if run_count > 1:
            runs = _stop_dominated_runs(model, runs, penalty)
        trace = state.trace.at[jnp.maximum(state.step, 0)].set(runs.value)
        return _LoopState(runs, trace, state.step + 1)

    def is_unfinished(state: _LoopState) -> Array:
        return unvmap_any(state.runs.outcome == Outcome.RUNNING) & (state.step <= step_limit)

    create_runs = jax.vmap(functools.partial(_create_run, accelerate=options.accelerate))
    initial = _LoopState(
        create_runs(starts.points, starts.statistics, is_viable),
        jnp.zeros((max_steps + 1, run_count)),
        jnp.asarray(starts.first_step, int),
    )
    final = lax.while_loop(is_unfinished, advance_runs, initial)
    best, best_penalty = (
        _choose_best_run(model, template, final.runs, penalty)
        if run_count > 1
        else (0, jnp.zeros(()))
    )
    run = jax.tree.map(lambda leaf: leaf[best], final.runs)
    trace = jnp.where(jnp.arange(max_steps + 1) <= run.step_count, final.trace[:, best], run.value)
    point = ravel_pytree(template)[1](run.point)
    return EmResult(
        point, run.value, run.statistics, run.outcome, run.step_count, trace, best_penalty
    )


class _SaddleSearch(NamedTuple):
    best: EmResult
    perturbation: Array  # Of the next start; 0 for the given one.
    is_active: Array


def _concatenate_results(first: EmResult, second: EmResult) -> EmResult:
    """`second`, with its steps and its trace continuing those of `first`."""
    index, start = jnp.arange(len(first.trace)), first.step_count + 1
    count = jnp.minimum(start + second.step_count, len(index) - 1)
    later = jnp.maximum(jnp.roll(second.trace, start), first.value)
    trace = jnp.where(index < start, first.trace, later)
    return second._replace(step_count=count, trace=jnp.where(index < count, trace, second.value))


def run_em_past_saddles(
    model: EmModel, start: Tree, is_viable: Array, options: EmOptions
) -> EmResult:
    """`run_em` from the point `start`, repeated until no perturbation of the result improves it.

    A Hessian would not suffice to detect a saddle. With two identical Gaussian states it can be
    semidefinite, and the ascent is then of fourth order.
    """
    max_steps, (vector, unravel) = options.max_steps, ravel_pytree(start)

    def refit_perturbed(search: _SaddleSearch) -> _SaddleSearch:
        best, is_first = search.best, search.perturbation == 0
        noise = unravel(search.perturbation * create_noise(len(vector)))
        start = select_tree(is_first, best.point, model.perturb_point(best.point, noise))
        margin = _MIN_IMPROVEMENT * (1 + abs(best.value))
        threshold = jnp.where(is_first, -jnp.inf, best.value + margin)
        step_limit = jnp.where(unvmap_any(is_first), max_steps, max(max_steps, _MIN_CHECK_STEPS))
        result = run_em(
            model,
            _start_from_point(start, best.statistics),
            (is_viable & search.is_active)[None],
            options._replace(step_limit=step_limit, value_to_beat=threshold),
        )
        is_better = search.is_active & (is_first | (result.value > threshold))
        before, after = (
            abs(concatenate_leaves(model.subtract_points(point, best.point)))
            for point in (start, result.point)
        )
        has_returned = (after <= _RETURN_DISTANCE * before).mean() > _RETURNED_SHARE
        is_flat = ~has_returned & (search.perturbation < _LARGE_PERTURBATION)
        continued = select_tree(is_first, result, _concatenate_results(best, result))
        return _SaddleSearch(
            select_tree(is_better, continued, best),
            jnp.where(is_better, _SMALL_PERTURBATION, _LARGE_PERTURBATION),
            search.is_active & (result.outcome == Outcome.CONVERGED) & (is_better | is_flat),
        )

    zero, trace = jnp.zeros(()), jnp.zeros(max_steps + 1)
    shapes = jax.eval_shape(lambda: model.run_e_step(start).statistics)
    statistics = jax.tree.map(jnp.zeros_like, shapes)
    empty = EmResult(start, zero, statistics, jnp.int32(0), jnp.zeros((), int), trace, zero)
    initial = _SaddleSearch(empty, zero, jnp.array(True))
    return lax.while_loop(lambda s: unvmap_any(s.is_active), refit_perturbed, initial).best
