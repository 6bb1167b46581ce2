"""The search for the greatest value of a quantity g at which r, or r*, equals a critical value.

Each iteration evaluates one point, and takes a Newton step that moves to the ridge and along it
at once (Venzon and Moolgavkar, 1988). A step is halved until it makes progress, and a point far
from the ridge first returns to it. Lengths are in the norm of the optimum's Hessian, so their unit
is a standard error.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...backend.trees import add_scaled, select_tree
from ..hessian_solvers import Vector
from ..newton import Attempt, run_with_restarts
from .expansions import compute_quadratic_form
from .model import (
    ROUNDING_MARGIN,
    Adjustment,
    Optimum,
    ProfileModel,
    compute_root_shift,
    store_tree,
)
from .restarts import Restarts

# The error in r, and the distance to the ridge, before the last Newton step.
_TOLERANCE = 1e-5
# The same error, in a search that rounding has stopped.
_STALLED_TOLERANCE = 1e-3
_MIN_RADIUS = 1e-7
_MAX_STEP_COUNT, _MAX_ADJUSTED_STEP_COUNT, _MAX_RESTART_STEP_COUNT = 300, 150, 40
# With a larger decrement, a point is too far from the ridge to say where the endpoint is.
_MAX_RIDGE_DECREMENT = 0.25
# With a smaller one, a restart stops if its next step would end short of the best endpoint.
_MAX_ABANDONED_DECREMENT = 1e-3
# A restart that reaches a ridge within this distance of the best endpoint has returned to it.
_MIN_RIDGE_SEPARATION = 0.5
# A smaller decrement makes the Hessian's definiteness a matter of rounding.
_NEGLIGIBLE_DECREMENT = 1e-10
# The fraction of the error that a full step must remove, unless it stays on one side of the root.
_SUFFICIENT_DECREASE = 0.3
# r has a limit if, at its current slope, doubling the distance removes less of the error than this.
_MAX_FLAT_GAIN, _MAX_FLAT_DECREMENT = 1e-4, 1e-6
_MAX_LEAVING_ROOT = 1e-2
# It also has one if the search is this far from the optimum when it runs out of steps.
_MIN_PERIODIC_DISTANCE = 50.0
# g has a limit if it has at most this fraction of its change so far still to go.
_MAX_LIMIT_REMAINDER = 0.25
# A point is unusable if f has more rounding error than this, and far more than at the optimum.
_MAX_ROUNDING_ERROR, _MAX_ROUNDING_GROWTH = 1e-4, 1e3
# r* − r is 0/0 at the optimum. Within this r of it, that is extrapolated from earlier points.
_MIN_ADJUSTED_ROOT = 1e-3
# It is also extrapolated where the decrement exceeds this fraction of r².
_MAX_ADJUSTED_DECREMENT = 0.05
# The range of its secant slope in r.
_SHIFT_SLOPE_RANGE = -0.7, 2.0
# A nuisance parameter is running to its boundary, where r* does not exist, if its step is this long
# while its curvature is this small a fraction of that at the optimum.
_MIN_DIVERGING_LENGTH, _MAX_DIVERGING_CURVATURE = 0.05, 1e-3


class Termination(enum.IntEnum):
    RUNNING = 0
    ROOT = 1
    EXTREMUM = 2  # g has a maximum, or the domain ends, before r reaches the critical value.
    LIMIT = 3  # r stays below the critical value along a path on which g approaches its supremum.
    FAILED = 4


class Endpoint(NamedTuple):
    point: Vector
    quantity: Array  # g at `point`.
    termination: Array
    limit: Array  # The supremum of g, at a `LIMIT`.
    is_adjusted: Array  # False if r* failed, so that the endpoint is that of r.
    has_other_ridge: Array  # Whether a restart reached a second ridge, even a shorter one.


class _Shift(NamedTuple):
    """A linear model of r* − r as a function of r."""

    root: Array  # NaN before the first evaluation.
    value: Array
    slope: Array
    is_active: Array

    def predict_value(self, root: Array) -> Array:
        return self.value + self.slope * jnp.where(jnp.isnan(self.root), 0.0, root - self.root)


class _Iterate(NamedTuple):
    """The last accepted point, and the step from it."""

    point: Vector
    step: Vector
    step_norm: Array
    change: Array  # Of g, to first order in the step.
    quantity: Array
    excess: Array
    multiplier: Array
    residual: Array  # r, or r*, minus the critical value.
    decrement: Array
    is_on_ridge: Array
    shift: _Shift


class _State(NamedTuple):
    iterate: _Iterate
    step_length: Array  # The fraction of the step to try next.
    radius: Array
    limit: Array
    termination: Array
    step_count: Array


class _RestartState(NamedTuple):
    search: _State
    best: Endpoint
    restart_count: Array


def _get_endpoint(state: _State) -> Endpoint:
    last = state.iterate
    length = jnp.where(state.termination == Termination.ROOT, state.step_length, 0.0)
    point, quantity = (
        add_scaled(last.point, length, last.step),
        last.quantity + length * last.change,
    )
    return Endpoint(
        point, quantity, state.termination, state.limit, last.shift.is_active, jnp.array(False)
    )


def _deactivate_shift(state: _State) -> _State:
    shift = state.iterate.shift._replace(is_active=jnp.array(False))
    return state._replace(iterate=state.iterate._replace(shift=shift))


class EndpointSearch(NamedTuple):
    """The inputs of one search. None of them has a derivative.

    Attributes:
        start_quantity: g at `optimum.point`.
        bound: the search ends at any point where g has reached this and r is below `critical`.
        coordinate_scale: no step changes a coordinate by more than this plus half its magnitude.
        restarts: the search is repeated from each of these, and the greatest g is kept.
    """

    evaluate_model: Callable[[Vector], ProfileModel]
    adjustment: Adjustment | None
    optimum: Optimum
    start_quantity: Array
    bound: Array
    critical: Array
    coordinate_scale: float
    restarts: Restarts | None

    def find_endpoint(self, wald_direction: Vector) -> Endpoint:
        """Start at the Wald endpoint. `wald_direction` has length 1, or is NaN for no search."""
        initial = self._create_initial_state(wald_direction)
        if self.restarts is not None:
            return self._run_restarts(initial, self.restarts, wald_direction)
        if self.adjustment is None:
            return self._run_search(initial)

        def run_attempt(index: Array, state: _State, _: Endpoint) -> Attempt[Endpoint, _State]:
            """If r* has no root that the search can reach, the endpoint is that of r."""
            endpoint = self._run_search(state)
            has_failed = (index == 0) & (endpoint.termination == Termination.FAILED)
            return Attempt(endpoint, True, _deactivate_shift(initial), has_failed)

        return run_with_restarts(run_attempt, initial, _get_endpoint(initial))

    def _create_initial_state(self, wald_direction: Vector) -> _State:
        zero, true = jnp.zeros(()), jnp.array(True)
        point, step = self.optimum.point, [self.critical * entry for entry in wald_direction]
        shift = _Shift(zero + jnp.nan, zero, zero, jnp.array(self.adjustment is not None))
        start = _Iterate(
            point=point,
            step=step,
            step_norm=self.critical,
            change=zero,
            quantity=self.start_quantity,
            excess=zero,
            multiplier=zero,
            residual=-self.critical,
            decrement=zero,
            is_on_ridge=true,
            shift=shift,
        )
        is_solvable = jnp.isfinite(self._measure_length(step) + self.optimum.value)
        return _State(
            start,
            self._limit_step_length(point, step),
            jnp.maximum(self.critical, 1.0),
            zero,
            jnp.where(is_solvable, Termination.RUNNING, Termination.FAILED).astype(jnp.int32),
            jnp.int32(0),
        )

    def _move_start(self, initial: _State, endpoint: Endpoint, step: Vector) -> _State:
        """A state that accepts the first finite point along `step` from `endpoint`."""
        iterate = initial.iterate._replace(
            point=endpoint.point,
            step=step,
            step_norm=self._measure_length(step),
            quantity=endpoint.quantity,
            excess=jnp.full((), jnp.inf, float),
            is_on_ridge=jnp.array(False),
        )
        step_count = jnp.int32(_MAX_STEP_COUNT - _MAX_RESTART_STEP_COUNT)
        return initial._replace(iterate=iterate, step_count=step_count)

    def _run_search(self, initial: _State) -> Endpoint:
        return _get_endpoint(
            lax.while_loop(lambda s: s.termination == Termination.RUNNING, self._try_step, initial)
        )

    def _run_restarts(
        self, initial: _State, restarts: Restarts, wald_direction: Vector
    ) -> Endpoint:
        """One loop holds all the searches, so that none waits for the slowest of its batch."""

        def advance_search(carry: _RestartState) -> _RestartState:
            state, best, index = carry
            state = self._try_step(state)
            endpoint, last = _get_endpoint(state), state.iterate
            has_ridge = (index > 0) & last.is_on_ridge & (last.decrement < _MAX_ABANDONED_DECREMENT)
            is_shorter = has_ridge & (last.quantity + last.change < best.quantity)
            is_better = (state.termination == Termination.ROOT) & (
                endpoint.quantity > best.quantity
            )
            separation = self._measure_length(add_scaled(last.point, -1.0, best.point))
            is_other = best.has_other_ridge | has_ridge & (separation > _MIN_RIDGE_SEPARATION)
            best = select_tree((index == 0) | is_better, endpoint, best)
            best = best._replace(has_other_ridge=is_other)
            needs_restart = is_shorter | (state.termination != Termination.RUNNING)
            needs_restart &= (best.termination == Termination.ROOT) & (index < restarts.step_count)
            moved = self._move_start(initial, best, restarts.compute_step(index, wald_direction))
            state = select_tree(needs_restart, moved, state)
            return _RestartState(state, best, index + needs_restart)

        return lax.while_loop(
            lambda carry: carry.search.termination == Termination.RUNNING,
            advance_search,
            _RestartState(initial, _get_endpoint(initial), jnp.int32(0)),
        ).best

    def _measure_length(self, vector: Vector) -> Array:
        return jnp.sqrt(compute_quadratic_form(self.optimum.hessian, vector))

    def _measure_distance(self, point: Vector) -> Array:
        return self._measure_length(add_scaled(point, -1.0, self.optimum.point))

    def _limit_step_length(self, point: Vector, step: Vector) -> Array:
        pairs = zip(step, point, strict=True)
        ratios = (jnp.max(abs(s) / (self.coordinate_scale + abs(p) / 2)) for s, p in pairs)
        return 1 / functools.reduce(jnp.maximum, ratios, jnp.ones(()))

    def _try_step(self, state: _State) -> _State:
        old, noise = state.iterate, self.optimum.rounding_error
        point = add_scaled(old.point, state.step_length, old.step)
        model = self.evaluate_model(point)
        max_error = jnp.maximum(_MAX_ROUNDING_ERROR, _MAX_ROUNDING_GROWTH * noise)
        has_objective = jnp.isfinite(model.excess) & (model.rounding_error <= max_error)
        is_finite = has_objective & jnp.isfinite(model.quantity + model.decrement)
        distance = state.step_length * old.step_norm
        radius = jnp.maximum(state.radius, 2 * distance)
        new = store_tree(self._plan_step(point, model, old.shift, radius, state.step_count))
        has_converged = self._has_converged(new, model)
        # r* may fail only because the step was too long.
        is_finite &= (new.shift.is_active == old.shift.is_active) | (
            distance < _MIN_DIVERGING_LENGTH
        )
        is_accepted = store_tree(is_finite & (has_converged | self._is_progress(state, new, model)))
        iterate = select_tree(is_accepted, new, old)
        radius = jnp.where(is_accepted, radius, distance / 2)

        is_inside = has_objective & (2 * model.excess < (self.critical - old.shift.value) ** 2)
        is_exhausted = state.step_count >= _MAX_STEP_COUNT
        is_flat = is_accepted & self._is_flat(new, model)
        # A periodic profile never becomes flat.
        is_flat |= is_exhausted & (self._measure_distance(iterate.point) > _MIN_PERIODIC_DISTANCE)
        has_stalled = ~is_accepted & (radius < _MIN_RADIUS)
        is_close = jnp.abs(old.residual) + jnp.sqrt(old.decrement) < _STALLED_TOLERANCE
        # With a nuisance parameter, the ridge might continue along the edge of the domain.
        is_alone = sum(map(jnp.sum, self.optimum.free)) == 1
        rules = [
            (is_accepted & has_converged | has_stalled & is_close, Termination.ROOT),
            (is_flat | is_inside & (model.quantity >= self.bound), Termination.LIMIT),
            (has_stalled & (old.residual < 0) & (has_objective | is_alone), Termination.EXTREMUM),
            (has_stalled | is_exhausted, Termination.FAILED),
        ]
        termination = jnp.int32(Termination.RUNNING)
        for condition, outcome in reversed(rules):
            termination = jnp.where(condition, jnp.int32(outcome), termination)
        return _State(
            iterate,
            jnp.where(is_accepted, self._limit_step_length(point, new.step), state.step_length / 2),
            radius,
            self._extrapolate_quantity(model),
            termination,
            state.step_count + 1,
        )

    def _update_shift(
        self, old: _Shift, point: Vector, model: ProfileModel, is_on_ridge: Array, step_count: Array
    ) -> _Shift:
        if self.adjustment is None:
            return old
        root, decrement = model.root, model.decrement
        value = compute_root_shift(root, self.adjustment(point, model.constraint))
        is_measured = is_on_ridge & (jnp.abs(root) > _MIN_ADJUSTED_ROOT)
        is_measured &= decrement < _MAX_ADJUSTED_DECREMENT * root**2
        secant = jnp.clip((value - old.value) / (root - old.root), *_SHIFT_SLOPE_RANGE)
        slope = jnp.where(jnp.abs(root - old.root) > _TOLERANCE, secant, old.slope)
        shift = select_tree(is_measured, _Shift(root, value, slope, old.is_active), old)
        squared_length = compute_quadratic_form(self.optimum.hessian, model.nuisance_step)
        is_diverging = (squared_length > _MIN_DIVERGING_LENGTH**2) & (
            decrement < _MAX_DIVERGING_CURVATURE * jnp.minimum(squared_length, 1.0)
        )
        is_active = old.is_active & jnp.isfinite(shift.value) & ~is_diverging
        is_active &= step_count < _MAX_ADJUSTED_STEP_COUNT
        value, slope = (jnp.where(is_active, entry, 0.0) for entry in (shift.value, shift.slope))
        return _Shift(shift.root, value, slope, is_active)

    def _plan_step(
        self, point: Vector, model: ProfileModel, shift: _Shift, radius: Array, step_count: Array
    ) -> _Iterate:
        is_on_ridge = model.is_definite & (model.decrement < _MAX_RIDGE_DECREMENT)
        is_on_ridge |= model.decrement < _NEGLIGIBLE_DECREMENT
        shift = store_tree(self._update_shift(shift, point, model, is_on_ridge, step_count))
        residual = model.root + shift.predict_value(model.root) - self.critical
        max_change = radius / self._measure_length(model.tangent)
        slope = model.root_slope * (1 + shift.slope)
        change = jnp.where(
            slope > 0, jnp.clip(-residual / slope, -max_change, max_change), max_change
        )
        fraction = radius / jnp.maximum(self._measure_length(model.nuisance_step), radius)
        step = [fraction * entry for entry in model.nuisance_step]
        change = jnp.where(is_on_ridge, change, 0.0)
        step = add_scaled(step, change, model.tangent)
        return _Iterate(
            point,
            step,
            self._measure_length(step),
            change,
            model.quantity,
            model.excess,
            model.constraint.multiplier,
            residual,
            model.decrement,
            is_on_ridge,
            shift,
        )

    def _has_converged(self, new: _Iterate, model: ProfileModel) -> Array:
        noise = ROUNDING_MARGIN * self.optimum.rounding_error
        is_close = jnp.abs(new.residual) < _TOLERANCE + noise
        return (
            is_close
            & (new.decrement < _TOLERANCE**2 + noise)
            & (model.root_slope > 0)
            & new.is_on_ridge
        )

    def _is_progress(self, state: _State, new: _Iterate, model: ProfileModel) -> Array:
        old = state.iterate
        # The step is judged by the model of r* that chose it.
        shift = old.shift.predict_value(model.root) - self.critical
        residual, is_rising = model.root + shift, model.root_slope > 0
        old_error = jnp.abs(old.residual) + jnp.sqrt(old.decrement)
        max_error = (1 - _SUFFICIENT_DECREASE * state.step_length) * old_error
        is_smaller = jnp.abs(residual) + jnp.sqrt(new.decrement) < max_error
        change = new.quantity - old.quantity
        # Off the ridge, r is known only to be below its value at the point itself.
        upper_residual = jnp.sqrt(2 * jnp.maximum(new.excess, 0.0)) + shift
        is_short = jnp.where(
            new.is_on_ridge,
            (residual * old.residual > 0) & (is_rising | (residual < 0)),
            upper_residual < jnp.maximum(old.residual, 1.0),
        )
        advances = is_short & (change * old.residual < 0)
        converges = is_smaller & is_rising & new.is_on_ridge
        rise = new.excess - old.excess
        descends = rise - old.multiplier * change < ROUNDING_MARGIN * self.optimum.rounding_error
        is_correcting = ~old.is_on_ridge | (old.decrement > old.residual**2)
        return old.is_on_ridge & (advances | converges) | is_correcting & descends & (rise < 1)

    def _is_flat(self, new: _Iterate, model: ProfileModel) -> Array:
        distance = 1 + self._measure_distance(new.point)
        gain = jnp.abs(model.root_slope) * distance / self._measure_length(model.tangent)
        # Leaving a minimum at infinity, f is also flat at first, but it grows exponentially.
        is_leaving = (new.multiplier > 0) & (model.objective_curvature > 0)
        is_leaving &= model.root < _MAX_LEAVING_ROOT
        return (
            (gain < -_MAX_FLAT_GAIN * new.residual)
            & (new.decrement < _MAX_FLAT_DECREMENT)
            & ~is_leaving
        )

    def _extrapolate_quantity(self, model: ProfileModel) -> Array:
        """The limit of g along the ridge, which is exact if g approaches it exponentially."""
        remainder = -1 / model.quantity_curvature
        max_remainder = _MAX_LIMIT_REMAINDER * (model.quantity - self.start_quantity)
        has_limit = (remainder >= 0) & (remainder < max_remainder)
        return jnp.where(has_limit, model.quantity + remainder, jnp.inf)
