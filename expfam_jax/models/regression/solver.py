"""The minimum of a regression's objective: Newton steps, restarts, the status and derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import compute_if_any, unvmap_any
from ...backend.platforms import get_tuning
from ...backend.precision import EPSILON
from ...backend.trees import Tree, fill_nan_unless, select_tree
from ...numerics import newton
from ...numerics.block_elimination import Block, invert_definite, solve_definite
from ...numerics.implicit import attach_implicit_jvp
from ...numerics.l1_breakpoints import L1Breakpoints, compute_l1_step
from ...numerics.linalg import get_diagonal, invert_free_block, restrict_to_free
from ...numerics.newton import Attempt, Outcome, QuadraticModel, run_with_restarts
from ...solver.shape_grid import GridSearch
from ...solver.status import Status, classify_outcome, is_usable_status
from .objective import BOUNDARY_TOLERANCE, Objective, Sums, make_semidefinite
from .response_variants import ShapeResponse
from .working_set import WorkingSet, apply_to_free, search_working_sets, uses_working_set

# A Hessian with a direction this much weaker than its diagonal is singular to rounding.
_MAX_CONDITION = 1e13
# A floor on the value's rounding error, so that divergence is detected while the Hessian shows it.
_MIN_ROUNDING_ERROR = 1e-14
# A Hessian from within this distance leaves about this fraction of the error after each step.
_MAX_HESSIAN_DISTANCE = 3e-3
# With fewer coordinates, reusing a Hessian saves too little.
_MIN_REUSED_SIZE = 16
# Above this decrement, Fisher scoring takes better steps than Newton's method.
_MAX_NEWTON_DECREMENT = 0.02
# The null model's decrement is near 1 in standardised coordinates, so a full step is usually right.
_TRUST_RADIUS = 4.0
# The most steps on a sample of the rows, and without a barrier where one may be needed.
_MAX_SAMPLE_STEPS, _MAX_STEPS_WITHOUT_BARRIER = 12, 50
# The successive fractions by which a barrier moves the data towards their mean.
_BARRIER_STRENGTHS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9)
# Weights of the log-prior at which a search ends near the likelihood's mode, or near the prior's.
_WEAK_PRIOR, _STRONG_PRIOR = 1e-8, 1e3
# Another mode replaces the best one only if its value is lower by this.
MIN_IMPROVEMENT = 1e-9


def regularize_hessian(hessian: Array) -> Array:
    return hessian + jnp.diag(get_diagonal(hessian) / (10 * _MAX_CONDITION) + 1e-100)


def _compute_newton_step(
    hessian: Array, gradient: Array, free: Array, block: Block = None
) -> tuple[Array, Array]:
    """The step, which is NaN unless `hessian` is definite, and whether that is ill-conditioned."""
    solution, variances = solve_definite(
        hessian := regularize_hessian(hessian), free, gradient, block
    )
    return -solution, ~((variances * get_diagonal(hessian)).max() < _MAX_CONDITION)


def sum_free_likelihood(objective: Objective, point: Array, free: Array) -> Sums:
    """The likelihood's sums, which are right at least among the `free` coordinates."""
    if not uses_working_set(objective):
        return objective.sum_likelihood(point)

    def sum_subset(subset: WorkingSet) -> Sums:
        sums = subset.objective.sum_likelihood(point[subset.indices])
        return sums._replace(
            gradient=subset.expand_vector(sums.gradient, jnp.zeros_like(point)),
            observed=subset.expand_matrix(sums.observed, len(point)),
            expected=subset.expand_matrix(sums.expected, len(point)),
        )

    return apply_to_free(sum_subset, objective, point, free)


class _HessianCache(NamedTuple):
    observed: Array
    expected: Array
    point: Array  # Where the Hessians were computed.
    step_size: Array  # Of the last step.
    is_converging: Array  # Whether that step was far shorter than the one before.


def _sum_with_cache(
    objective: Objective, point: Array, stride: Array | None, cache: _HessianCache
) -> tuple[Sums, _HessianCache]:
    """Over many rows the Hessians dominate the cost, so the last short steps reuse them."""

    def recompute_hessians() -> tuple[Sums, _HessianCache]:
        sums = objective.sum_likelihood(point, stride=stride)
        return sums, cache._replace(observed=sums.observed, expected=sums.expected, point=point)

    def use_cache() -> tuple[Sums, _HessianCache]:
        sums = objective.sum_likelihood(point, stride=stride, with_hessians=False)
        return sums._replace(observed=cache.observed, expected=cache.expected), cache

    is_near = cache.is_converging & (jnp.abs(point - cache.point).max() < _MAX_HESSIAN_DISTANCE)
    return lax.cond(unvmap_any(~is_near), recompute_hessians, use_cache)


def _refine_l1_step(
    sums: Sums, point: Array, breakpoints: L1Breakpoints, free: Array, scoring: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Newton's step and decrement among the nonzero coefficients, once `scoring` changes no sign.

    With the dispersion profiled out, the Hessian may be definite only among those.
    """

    def compute_signs(point: Array) -> Array:
        signs = jnp.sign(breakpoints.strength * (point - breakpoints.position))
        return jnp.where(breakpoints.find_active_set(point), 0.0, signs)

    is_nonzero = free & ~breakpoints.find_active_set(point)
    step, _ = _compute_newton_step(sums.observed, sums.gradient, is_nonzero)
    decrement, signs = sums.gradient @ step, compute_signs(point)
    keeps_signs = compute_signs(point + scoring[0]) == signs
    keeps_signs &= compute_signs(point + step) == signs
    is_accepted = keeps_signs.all() & (-decrement < _MAX_NEWTON_DECREMENT)
    return select_tree(is_accepted, (step, decrement), scoring)


def _choose_step(
    sums: Sums, gradient: Array, free: Array, block: Block
) -> tuple[Array, Array, Array]:
    """Newton's step near a minimum, or else Fisher scoring's; whether its Hessian is
    ill-conditioned; and whether it is Newton's.
    """
    compute_step = functools.partial(
        _compute_newton_step, gradient=gradient, free=free, block=block
    )
    if len(gradient) <= get_tuning().eliminated_matrix_size:
        # One elimination gives both steps, in less time than a conditional takes.
        steps, flags = jax.vmap(compute_step)(jnp.stack([sums.observed, sums.expected]))
        is_newton = -(gradient * steps[0]).sum() < _MAX_NEWTON_DECREMENT
        step, flag = select_tree(is_newton, (steps[0], flags[0]), (steps[1], flags[1]))
        return step, flag, is_newton
    result = compute_step(sums.observed)
    is_newton = -(gradient * result[0]).sum() < _MAX_NEWTON_DECREMENT
    needs_scoring = ~is_newton & jnp.isfinite(sums.value)
    step, flag = compute_if_any(needs_scoring, lambda: compute_step(sums.expected), result)
    return step, flag, is_newton


def _choose_observed_step(
    sums: Sums, gradient: Array, free: Array, block: Block
) -> tuple[Array, Array, Array]:
    """Like `_choose_step`, with the Hessian made definite in place of the Fisher information."""
    compute_step = functools.partial(
        _compute_newton_step, gradient=gradient, free=free, block=block
    )
    result = compute_step(sums.observed)
    is_definite = ~jnp.isnan(result[0]).any()
    step, flag = compute_if_any(
        ~is_definite & jnp.isfinite(sums.value),
        lambda: compute_step(make_semidefinite(restrict_to_free(sums.observed, free))),
        result,
    )
    return step, flag, is_definite


def _build_model(objective: Objective, sums: Sums, point: Array, free: Array) -> QuadraticModel:
    """The quadratic model, from the `sums` of the whole objective."""
    gradient, block = jnp.where(free, sums.gradient, 0.0), objective.layout.diagonal_block
    is_definite, is_ill_conditioned = jnp.array(True), jnp.array(False)
    if objective.has_l1:
        breakpoints, hessian = objective.compute_breakpoints(), sums.expected
        if not objective.response.has_fisher_information:
            hessian = regularize_hessian(make_semidefinite(restrict_to_free(hessian, free)))
        if not objective.response.is_hessian_expected:
            inverse = invert_definite(regularize_hessian(sums.observed), free, block)
            hessian = jnp.where(jnp.isnan(inverse).any(), hessian, sums.observed)
        step, decrement = compute_l1_step(hessian, gradient, point, breakpoints, free)
        if objective.has_joint_dispersion:
            step, decrement = _refine_l1_step(sums, point, breakpoints, free, (step, decrement))
    else:
        if objective.is_hessian_expected:
            step, is_ill_conditioned = _compute_newton_step(sums.expected, gradient, free, block)
        elif objective.response.has_fisher_information:
            step, is_ill_conditioned, is_definite = _choose_step(sums, gradient, free, block)
        else:
            step, is_ill_conditioned, is_definite = _choose_observed_step(
                sums, gradient, free, block
            )
        decrement = (gradient * step).sum()
    error = EPSILON * sums.magnitude + _MIN_ROUNDING_ERROR
    return QuadraticModel(
        sums.value, error, [gradient], [step], decrement, is_definite, is_ill_conditioned
    )


def _run_dense_newton(
    objective: Objective,
    start: Array,
    free: Array,
    max_steps: Array | int,
    stride: Array | None = None,
) -> newton.Solution:
    """One run of the Newton loop; with a `stride`, on a sample of the rows."""
    cache = None
    if objective.layout.chunk_size and len(start) >= _MIN_REUSED_SIZE:
        zeros = jnp.zeros((len(start), len(start)))
        cache = _HessianCache(zeros, zeros, start, jnp.ones(()), jnp.array(False))

    def evaluate_model(vector: list[Array], cache: _HessianCache | None) -> QuadraticModel:
        point = vector[0]
        if cache is None:
            sums = objective.sum_likelihood(point, stride=stride)
        else:
            sums, cache = _sum_with_cache(objective, point, stride, cache)
        model = _build_model(objective, objective.add_prior(sums, point), point, free)
        if cache is not None:
            size = jnp.abs(model.step[0]).max()
            cache = cache._replace(step_size=size, is_converging=size < cache.step_size / 5)
        return model._replace(memo=cache)

    return newton.run_newton(
        evaluate_model, [start], max_steps=max_steps, convex=False, radius=_TRUST_RADIUS, memo=cache
    )


def _run_newton(
    objective: Objective, start: Array, free: Array, max_steps: Array | int
) -> newton.Solution:
    search = functools.partial(_run_dense_newton, max_steps=max_steps)
    if uses_working_set(objective):
        return search_working_sets(search, objective, start, free)
    return search(objective, start, free)


def reset_boundary_coordinate(objective: Objective, point: Array, start: Array) -> Array:
    """A coordinate has no gradient on its boundary, so a restart takes it from `start`."""
    return point.at[-1].set(start[-1]) if objective.response.has_boundary_at_zero else point


def _find_minimum(
    objective: Objective, start: Array, free: Array, max_steps: Array | int
) -> newton.Solution:
    layout, response = objective.layout, objective.response

    def try_boundary(index: Array, point: Array, best: newton.Solution) -> Attempt:
        """The boundary can hold a better mode, if the rows are few or the first mode is near it."""
        result = _run_newton(objective, point, free.at[-1].set(free[-1] & (index == 0)), max_steps)
        is_minimum, distance = result.outcome == Outcome.MINIMUM, result.point[0][-1] ** 2
        is_doubtful = objective.weight < 12 * objective.main.size
        is_doubtful |= distance * jnp.sqrt(objective.weight) < 1.5
        return Attempt(
            result,
            is_better=is_minimum & (result.value < best.value - MIN_IMPROVEMENT),
            state=result.point[0].at[-1].set(0.0),
            needs_restart=(index == 0) & is_minimum & (distance > BOUNDARY_TOLERANCE) & is_doubtful,
        )

    def try_sample_first(index: Array, point: Array, _: newton.Solution) -> Attempt:
        is_sample = index == 0
        stride = jnp.where(is_sample, layout.sample_stride, 1)
        step_limit = jnp.where(is_sample, _MAX_SAMPLE_STEPS, max_steps)
        result = _run_dense_newton(objective, point, free, step_limit, stride)
        improved = reset_boundary_coordinate(objective, result.point[0], point)
        point = jnp.where(result.outcome == Outcome.MINIMUM, improved, point)
        return Attempt(result, True, point, is_sample)

    if response.has_boundary_at_zero and not layout.chunk_size:
        return run_with_restarts(try_boundary, start, newton.create_placeholder([start]))
    # A sample's estimate could be outside the domain of the other rows.
    if layout.sample_stride == 1 or uses_working_set(objective) or response.has_domain_constraints:
        return _run_newton(objective, start, free, max_steps)
    return run_with_restarts(try_sample_first, start, newton.create_placeholder([start]))


class SearchResult(NamedTuple):
    solution: newton.Solution
    uses_barrier: Array  # If so, the minimum lies on a domain constraint.


def create_search_placeholder(point: Array) -> SearchResult:
    return SearchResult(newton.create_placeholder([point]), jnp.array(False))


def _apply_barrier(objective: Objective, strength: Array) -> Objective:
    return dataclasses.replace(objective, response=objective.response.with_barrier(strength))


def _search_domain(objective: Objective, start: Array, free: Array, max_steps: int) -> SearchResult:
    """A count of 0 does not repel its rate from 0, so a search can stall at that constraint.

    If it does, a barrier is applied, and then reduced.
    """
    if not objective.response.needs_barrier:
        return SearchResult(_find_minimum(objective, start, free, max_steps), jnp.array(False))
    strengths = jnp.array([0.0, *_BARRIER_STRENGTHS, 0.0])

    def run_stage(index: Array, point: Array, best: SearchResult) -> Attempt:
        has_barrier = strengths[index] > 0
        step_limit = jnp.where(has_barrier, max_steps, min(max_steps, _MAX_STEPS_WITHOUT_BARRIER))
        result = _find_minimum(_apply_barrier(objective, strengths[index]), point, free, step_limit)
        is_final = (result.outcome == Outcome.MINIMUM) | (result.outcome == Outcome.NO_START)
        is_final &= ~has_barrier
        # A coordinate that still moves as the barrier vanishes is diverging.
        step = jnp.where(has_barrier, result.point[0] - point, result.step[0])
        return Attempt(
            SearchResult(result._replace(step=[step]), ~is_final),
            is_better=is_final | has_barrier,
            state=jnp.where(index == 0, start, result.point[0]),
            needs_restart=~is_final & (index + 1 < len(strengths)),
        )

    return run_with_restarts(run_stage, start, create_search_placeholder(start))


class _ModeState(NamedTuple):
    stage: Array
    point: Array


def _search_modes(
    search: Callable[[Objective, Array], SearchResult],
    objective: Objective,
    start: Array,
    stage_count: int,
) -> SearchResult:
    """The best result of `search` from `start`, from the likelihood's mode and from the prior's.

    A joint dispersion can be small with large slopes, or large with slopes near the prior's mode.
    """
    weights = jnp.array([1.0, _WEAK_PRIOR, 1.0, _STRONG_PRIOR, 1.0])

    def run_stage(_: Array, state: _ModeState, best: SearchResult) -> Attempt:
        stage, point = state
        result = search(dataclasses.replace(objective, prior_weight=weights[stage]), point)
        solution = result.solution
        is_lower = solution.value < best.solution.value - MIN_IMPROVEMENT
        is_lower |= best.solution.outcome != Outcome.MINIMUM
        is_better = (weights[stage] == 1) & (solution.outcome == Outcome.MINIMUM) & is_lower
        point = reset_boundary_coordinate(
            objective, jnp.where(stage == 2, start, solution.point[0]), start
        )
        stage = jnp.where((stage == 0) & objective.is_likelihood_unbounded, 3, stage + 1)
        return Attempt(result, is_better, _ModeState(stage, point), stage < stage_count)

    initial = _ModeState(jnp.zeros((), int), start)
    return run_with_restarts(run_stage, initial, create_search_placeholder(start))


def _search_shape_grid(
    objective: Objective, start: Array, free: Array, max_steps: int
) -> SearchResult:
    """`_search_domain`, from `start` and from any grid of shape parameters that the family has."""
    response, size = objective.response, objective.main.size
    if not (isinstance(response, ShapeResponse) and response.spec.shape_grid):
        return _search_domain(objective, start, free, max_steps)
    typical = response.bind_params(objective.safe_row.fixed_params)
    return GridSearch(
        lambda point: objective.compute_value(point[0]),
        objective.divisor,
        lambda point: typical.create_shape_grid(point[0][size:], objective.weight),
        lambda point, shapes: [jnp.hstack([point[0][:size], *typical.to_shape_predictors(shapes)])],
    ).find_minimum(lambda point: _search_domain(objective, point[0], free, max_steps), [start])


def run_search(objective: Objective, start: Array, free: Array, max_steps: int) -> SearchResult:
    """The minimum from `start`, for an `objective` without derivatives."""
    search = functools.partial(_search_shape_grid, free=free, max_steps=max_steps)
    is_log_concave = objective.has_log_concave_prior
    if is_log_concave and not objective.has_joint_dispersion:
        return search(objective, start)
    return _search_modes(search, objective, start, 3 if is_log_concave else 5)


class Solution(NamedTuple):
    objective: Objective  # With no rows, if the fit failed.
    point: Array
    free: Array  # Not aliased, not a reference, and not on an L1 breakpoint or a boundary.
    last_point: Array  # Of the search, even if that failed. It has no derivative.
    last_step: Array
    weight: Array  # The total weight of the rows, even if the fit failed.
    status: Array
    has_point: Array  # Whether `point` is worth reporting.


def _compute_gradient(args: tuple[Objective, Array], point: Array) -> Array:
    objective, free = args
    if objective.has_l1:
        # A coefficient on its breakpoint moves with that.
        position = objective.compute_breakpoints().position
        point += jnp.where(free, 0.0, position - lax.stop_gradient(position))
    sums = objective.sum_likelihood(point, with_hessians=False)
    return jnp.where(free, objective.add_prior(sums, point, with_hessians=False).gradient, 0.0)


def _solve_hessian(args: tuple[Objective, Array], point: Array, vector: Array) -> Array:
    objective, free = args

    def solve_subset(subset: WorkingSet) -> Array:
        part, indices = subset
        hessian = part.add_prior(part.sum_likelihood(point[indices]), point[indices]).observed
        solution = invert_free_block(hessian, free[indices]) @ vector[indices]
        return subset.expand_vector(solution, jnp.zeros_like(vector))

    if uses_working_set(objective):
        return apply_to_free(solve_subset, objective, point, free)
    sums = objective.add_prior(objective.sum_likelihood(point), point)
    return invert_definite(sums.observed, free, objective.layout.diagonal_block) @ vector


_attach_minimum_jvp = functools.partial(attach_implicit_jvp, _compute_gradient, _solve_hessian)


def finalize_search(
    objective: Objective,
    result: SearchResult,
    free: Array,
    is_valid: Array,
    has_estimate: Array,
    attach_derivatives: Callable[[Array, Tree], Array] = _attach_minimum_jvp,
) -> Solution:
    """The status of a search, and its point with `attach_derivatives(point, (objective, free))`."""
    response, is_on_boundary = objective.response, result.uses_barrier
    point, outcome = result.solution.point[0], result.solution.outcome
    if response.has_boundary_at_zero:
        is_infinite = (outcome == Outcome.MINIMUM) & (point[-1] ** 2 < BOUNDARY_TOLERANCE)
        is_on_boundary |= is_infinite
        free = free.at[-1].set(free[-1] & ~is_infinite)
    if objective.has_l1:
        free &= ~lax.stop_gradient(objective).compute_breakpoints().find_active_set(point)
    status = classify_outcome(
        outcome, is_valid=is_valid, has_estimate=has_estimate, is_on_boundary=is_on_boundary
    )
    is_solved = is_usable_status(status)
    has_point = is_solved | ((status == Status.NOT_CONVERGED) & (outcome != Outcome.NO_START))
    weight = objective.weight
    objective, point = objective.clear_unless(has_point), jnp.where(has_point, point, 0.0)
    minimized = objective
    if response.needs_barrier:
        # On a domain constraint, the point is the minimum under the last barrier.
        strength = jnp.where(result.uses_barrier, _BARRIER_STRENGTHS[-1], 0.0)
        minimized = _apply_barrier(objective, strength)
    point = attach_derivatives(point, (minimized, free & is_solved))
    last_point, last_step = result.solution.point[0], result.solution.step[0]
    return Solution(
        objective, point, free & has_point, last_point, last_step, weight, status, has_point
    )


def solve_objective(
    objective: Objective, start: Array, max_steps: int, is_valid: Array, has_estimate: Array
) -> Solution:
    """Minimise `objective`, unless the data are invalid or are known to have no estimate."""
    (frozen, start), free = lax.stop_gradient((objective, start)), objective.find_free_coordinates()
    result = run_search(frozen, fill_nan_unless(is_valid & has_estimate, start), free, max_steps)
    return finalize_search(objective, result, free, is_valid, has_estimate)
