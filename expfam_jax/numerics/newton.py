"""The damped Newton solver, and the loop that restarts it."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.jaxprs import convert_closure
from ..backend.platforms import create_distinct_zeros, prevent_recompute
from ..backend.precision import EPSILON
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, add_scaled, select_tree
from .hessian_solvers import DenseSolver, HessianSolver, Vector
from .l1_breakpoints import L1Breakpoints, compute_l1_step

# Maps a point to the objective, and to the magnitude of the terms that cancel in it.
Objective = Callable[[Tree], tuple[Array, Array]]

# A Newton step squares the error, so only rounding error remains after a step this small.
_STEP_TOLERANCE = 1e-7
# The Hessian before a step this small is that at the minimum, to rounding.
_NEGLIGIBLE_STEP = 1e-14
# Once the value is flat to rounding, a larger relative step means that the point is diverging.
_MIN_DIVERGING_STEP = 1e-3
# A minimum that rounding alone would move this far, in the Hessian's norm, is an artefact.
_MAX_ROUNDING_STEP = 3e-3
# A diverging point with a smaller decrement approaches a finite infimum.
_MAX_LIMIT_DECREMENT = 1e-6
# The fraction of the predicted decrease that a step must achieve (Armijo's condition).
_SUFFICIENT_DECREASE = 1e-4
# Below this decrement a shrinking gradient is progress, even if the value rises by up to _MAX_RISE.
_LOCAL_DECREMENT, _MAX_RISE = 1e-2, 1e-3
# A step whose predicted decrease is this fraction of the value's rounding error is futile.
_MIN_USEFUL_DECREASE = 1e-3
# No regular problem ends below this value, with at least this decrement, after this many steps.
_UNBOUNDED_VALUE, _UNBOUNDED_DECREMENT, _UNBOUNDED_STEP_COUNT = -100, 1e-3, 20
# Keeps the tolerance positive where the objective and all its terms are 0.
_MIN_VALUE_TOLERANCE = 1e-24


class Outcome(enum.IntEnum):
    FINISHING = -1  # The next point is the minimum, where the model is evaluated once more.
    RUNNING = 0
    MINIMUM = 1
    LIMIT = 2  # The objective approaches a finite infimum along a path to infinity.
    UNBOUNDED = 3  # The objective is unbounded below, as far as rounding can tell.
    NOT_CONVERGED = 4
    NO_START = 5  # The objective is not finite at the start.


class Solution(NamedTuple):
    point: Tree
    step: Tree
    gradient: Tree
    value: Array
    outcome: Array
    factors: Tree = (
        None  # Of the Hessian at `point`, if they were requested and the solver has any.
    )


def create_placeholder(point: Tree) -> Solution:
    """A solution with the structure of `point`, to initialise a loop's state."""
    return Solution(point, point, point, jnp.zeros(()), jnp.int32(Outcome.RUNNING))


class QuadraticModel(NamedTuple):
    """The objective near a point, and the step to the minimum of its quadratic model."""

    value: Array
    rounding_error: Array  # Of the terms that cancel in the value.
    gradient: Vector
    step: Vector
    decrement: Array  # gᵀH⁻¹g: twice the decrease that a full step predicts, in any units.
    is_definite: Array
    is_ill_conditioned: Array  # Whether rounding alone decides where the minimum lies.
    memo: Tree = None  # Passed to the next evaluation of the model.
    factors: Tree = None


class _State(NamedTuple):
    point: Vector
    step: Vector
    gradient: Vector
    value: Array
    decrement: Array
    relative_step: Array
    value_tolerance: Array  # The rounding error of the value.
    step_length: Array  # The fraction of the step to try next.
    radius: Array  # The trust radius, in the Hessian's norm.
    outcome: Array
    step_count: Array
    memo: Tree
    factors: Tree


def minimize_objective(
    objective: Objective,
    start: Tree,
    free: Tree,
    hessian_solver: type[HessianSolver],
    *,
    max_steps: int,
    convex: bool,
    breakpoints: L1Breakpoints | None = None,
    keeps_factors: bool = False,
) -> Solution:
    """Minimise over the `free` coordinates. The result has no derivative; `implicit` attaches one.

    A point where the objective is not finite is outside the domain. For a `convex` objective, so
    is one where the Hessian is not positive definite. `breakpoints` require the `DenseSolver`.
    """
    pure_objective, captured = convert_closure(objective, start)
    captured, start = lax.stop_gradient((captured, start))
    mask = hessian_solver.pack_tree(free)

    def evaluate_objective(point: Vector) -> tuple[Array, Array]:
        return pure_objective(captured, hessian_solver.unpack_vector(point, start))

    def compute_gradient(point: Vector) -> tuple[Vector, Tree]:
        return jax.value_and_grad(evaluate_objective, has_aux=True)(point)[::-1]

    def evaluate_model(point: Vector, _: None) -> QuadraticModel:
        gradient, product, (value, magnitude) = jax.linearize(compute_gradient, point, has_aux=True)
        error = EPSILON * magnitude
        noise = jax.grad(lambda p: EPSILON * evaluate_objective(p)[1])(point)
        hessian = hessian_solver(product, point, mask)
        step, is_definite = hessian.solve_linear([-entry for entry in gradient])
        is_ill_conditioned = hessian.estimate_noise_step(noise) > _MAX_ROUNDING_STEP**2
        decrement = compute_dot(gradient, step)
        if breakpoints is not None:
            assert isinstance(hessian, DenseSolver)
            l1_step, decrement = compute_l1_step(
                hessian.get_definite_matrix(), gradient[0], point[0], breakpoints, mask[0]
            )
            is_inactive = mask[0] & ~breakpoints.find_active_set(point[0] + l1_step)
            step, is_definite = [l1_step], hessian.is_definite(is_inactive)
        factors = hessian.get_factors() if keeps_factors else None
        return QuadraticModel(
            value, error, gradient, step, decrement, is_definite, is_ill_conditioned, None, factors
        )

    # With `jit`, the loop reuses the trace that gives the shapes of the factors.
    traced, point = jax.jit(evaluate_model), hessian_solver.pack_tree(start)
    point = [jnp.asarray(entry, float) for entry in point]
    factors = jax.tree.map(jnp.zeros_like, traced.eval_shape(point, None).factors)
    packed = run_newton(traced, point, max_steps=max_steps, convex=convex, factors=factors)
    point, step, gradient = (
        hessian_solver.unpack_vector(vector, start)
        for vector in (packed.point, packed.step, packed.gradient)
    )
    return Solution(point, step, gradient, packed.value, packed.outcome, packed.factors)


def run_newton(
    evaluate_model: Callable[[Vector, Tree], QuadraticModel],
    point: Vector,
    *,
    max_steps: Array | int,
    convex: bool,
    radius: Array | float = 1.0,
    memo: Tree = None,
    factors: Tree = None,
) -> Solution:
    """Iterate from `point`. `radius` is the initial trust radius, in the Hessian's norm.

    `factors` is a placeholder for the model's. With one, the last evaluation is at the minimum
    itself, so that a caller who needs the Hessian there does not compile it again.
    """

    def try_step(old: _State) -> _State:
        # One trial per iteration keeps a batch in lockstep, and compiles the derivatives once.
        point = add_scaled(old.point, old.step_length, old.step)
        model = evaluate_model(point, old.memo)
        value, is_definite = prevent_recompute(model.value), prevent_recompute(model.is_definite)
        ratios = (jnp.max(abs(s) / (1 + abs(p))) for s, p in zip(model.step, point, strict=True))
        new = old._replace(
            point=point,
            step=model.step,
            gradient=model.gradient,
            value=value,
            decrement=prevent_recompute(jnp.abs(model.decrement)),
            relative_step=functools.reduce(jnp.maximum, ratios),
            value_tolerance=16 * (model.rounding_error + EPSILON * jnp.abs(value))
            + _MIN_VALUE_TOLERANCE,
            factors=model.factors,
        )
        is_accepted = jnp.isfinite(new.value + new.decrement) & _is_progress(old, new, is_definite)
        is_accepted &= is_definite | (not convex)
        is_finishing = factors is not None and old.outcome == Outcome.FINISHING
        is_accepted = prevent_recompute(is_accepted | is_finishing)
        state = select_tree(is_accepted, new, old)
        step_length, radius = _choose_step_length(old, new, is_accepted)
        outcome = _check_termination(
            old, state, is_accepted, is_definite, model.is_ill_conditioned, max_steps
        )
        if factors is not None:
            is_last_step = (outcome == Outcome.MINIMUM) & (new.relative_step > _NEGLIGIBLE_STEP)
            outcome = jnp.where(is_last_step, jnp.int32(Outcome.FINISHING), outcome)
            outcome = jnp.where(is_finishing, jnp.int32(Outcome.MINIMUM), outcome)
            step_length = jnp.where(is_last_step, 1.0, step_length)
            state = state._replace(step=[jnp.where(is_finishing, 0.0, s) for s in state.step])
        return state._replace(
            step_length=step_length,
            radius=radius,
            outcome=outcome,
            step_count=old.step_count + 1,
            memo=model.memo,
        )

    # With a step of 0, the first iteration evaluates the start, and accepts it if it is finite.
    zeros = create_distinct_zeros([jnp.zeros((), float)] * 6 + point, point[0].ravel()[0])
    value, decrement, relative_step, value_tolerance, step_length, excess_radius, *step = zeros
    initial = _State(
        point=point,
        step=step,
        gradient=[jnp.zeros_like(entry) for entry in point],
        value=value + jnp.inf,
        decrement=decrement,
        relative_step=relative_step,
        value_tolerance=value_tolerance,
        step_length=step_length,
        radius=radius + excess_radius,
        outcome=jnp.int32(Outcome.RUNNING),
        step_count=jnp.int32(0),
        memo=memo,
        factors=factors,
    )
    final = lax.while_loop(lambda state: state.outcome <= Outcome.RUNNING, try_step, initial)
    point = add_scaled(final.point, final.outcome == Outcome.MINIMUM, final.step)
    return Solution(point, final.step, final.gradient, final.value, final.outcome, final.factors)


def _is_progress(old: _State, new: _State, is_definite: Array) -> Array:
    decreases = new.value <= (
        old.value - _SUFFICIENT_DECREASE * old.step_length * old.decrement + old.value_tolerance
    )
    # Near the minimum, rounding error dominates the value long before it dominates the gradient.
    converges = (
        is_definite & (old.decrement < _LOCAL_DECREMENT) & (new.decrement < old.decrement / 4)
    )
    return decreases | (converges & (new.value < old.value + _MAX_RISE))


def _choose_step_length(old: _State, new: _State, is_accepted: Array) -> tuple[Array, Array]:
    """The next step length and trust radius r.

    The length is 1/(1 + λ/r), where λ² is the decrement. With r = 1 that is the exact step for a
    log barrier, at any scale.
    """
    is_as_predicted = old.value - new.value >= 0.7 * old.step_length * old.decrement
    radius = jnp.where(is_as_predicted & (old.step_count > 0), 2 * old.radius, old.radius)
    ratio = jnp.sqrt(new.decrement) / radius
    length = 1 / jnp.maximum(jnp.where(ratio < 0.5, 1.0, 1 + ratio), new.relative_step / 4)
    if_rejected = (old.step_length / 3, jnp.maximum(old.radius / 16, 1.0))
    return select_tree(is_accepted, (length, radius), if_rejected)


def _check_termination(
    old: _State,
    state: _State,
    is_accepted: Array,
    is_definite: Array,
    is_ill_conditioned: Array,
    max_steps: Array | int,
) -> Array:
    step = state.relative_step
    is_flat = state.decrement <= state.value_tolerance
    is_small = (step <= _STEP_TOLERANCE) & (state.decrement <= _STEP_TOLERANCE**2)
    has_stalled = is_flat & (
        ~is_accepted | ((old.step_length == 1) & (step > 0.7 * old.relative_step))
    )
    has_converged = (
        is_accepted & is_definite & (is_small | (has_stalled & (step < _MIN_DIVERGING_STEP)))
    )
    is_diverging = has_stalled & (step >= _MIN_DIVERGING_STEP)
    has_failed = (old.step_count + 1 >= max_steps) | (
        ~is_accepted
        & (old.step_length * old.decrement < _MIN_USEFUL_DECREASE * old.value_tolerance)
    )
    is_still_decreasing = (
        (state.value < _UNBOUNDED_VALUE)
        & (state.decrement > _UNBOUNDED_DECREMENT)
        & (old.step_count > _UNBOUNDED_STEP_COUNT)
    )
    rules = [
        (state.value == jnp.inf, Outcome.NO_START),
        (is_ill_conditioned & (has_converged | is_diverging | has_failed), Outcome.UNBOUNDED),
        (has_converged, Outcome.MINIMUM),
        (is_diverging & (state.decrement < _MAX_LIMIT_DECREMENT), Outcome.LIMIT),
        (is_diverging | (has_failed & is_still_decreasing), Outcome.UNBOUNDED),
        (has_failed, Outcome.NOT_CONVERGED),
    ]
    outcome = jnp.asarray(Outcome.RUNNING, jnp.int32)
    for condition, rule_outcome in reversed(rules):
        outcome = jnp.where(condition, jnp.int32(rule_outcome), outcome)
    return outcome


class Attempt[Result, State](NamedTuple):
    """What one search reports to `run_with_restarts`."""

    result: Result
    is_better: Array | bool  # Whether `result` replaces the best one. The first always does.
    state: State  # Passed to the next attempt, usually with its start.
    needs_restart: Array | bool


def run_with_restarts[Result, State](
    run_attempt: Callable[[Array, State, Result], Attempt[Result, State]],
    state: State,
    placeholder: Result,
) -> Result:
    """The best result of `run_attempt(index, state, best)`, which is compiled only once.

    `placeholder` has the structure of a result, and is the `best` that the first attempt sees.
    The result has no derivative.
    """

    def advance_attempt(carry: tuple[Array, Attempt[Result, State]]) -> Tree:
        index, last = carry
        attempt = run_attempt(index, last.state, last.result)
        best = select_tree((index == 0) | attempt.is_better, attempt.result, last.result)
        return index + 1, Attempt(best, False, attempt.state, attempt.needs_restart)

    initial = jnp.int32(0), lax.stop_gradient(Attempt(placeholder, False, state, True))
    _, final = lax.while_loop(lambda carry: carry[1].needs_restart, advance_attempt, initial)
    return lax.stop_gradient(final.result)
