"""The root of an adjusted score, which is searched for from the maximum-likelihood estimate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..backend.jaxprs import convert_closure
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, select_tree
from ..domains.supports import Interval
from ..domains.symmetries import Values
from ..numerics.broyden import Equations, solve_equations
from ..numerics.implicit import attach_implicit_jvp
from ..numerics.newton import Attempt, Outcome, Solution, create_placeholder, run_with_restarts
from .initialization import release_boundary
from .objective import BOUNDARY_OFFSET, Problem, is_interior
from .score_adjustments import ScoreAdjustment
from .search import SearchResult
from .status import Status, classify_outcome

_MAX_STEPS = 200
# A search diverges once a coordinate has moved by this many units plus log n. A unit is at most a
# factor of e in a positive parameter.
_MAX_DISTANCE = 25.0
# A failed search that moved an entry this far towards a boundary is approaching that boundary.
_MIN_BOUNDARY_DISTANCE = 5.0


def _find_max_units(problem: Problem, point: Tree) -> Array:
    """1 for a log or logit coordinate, and infinity for one that has the parameter's own units."""
    units = jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.inf), point)
    for name, domain in problem.family.free_domains.items():
        if not isinstance(domain, Interval) or any(domain.bounded):
            units[name] = jnp.ones(point[name].shape)
    return concatenate_leaves(units)


def evaluate_adjusted_score(
    adjustment: ScoreAdjustment, problem: Problem, point: Tree, free: Tree
) -> Equations:
    """The negative adjusted score per observation, in the flattened coordinates."""
    mask = concatenate_leaves(free)
    inverse, term = adjustment(problem, point, mask)
    value, gradient = jax.value_and_grad(problem.compute_value)(point)
    residual = fill_nan_unless(~jnp.isnan(value), concatenate_leaves(gradient))
    residual = jnp.where(mask, residual - term / problem.divisor, 0.0)
    unit = jnp.minimum(jnp.sqrt(jnp.diag(inverse)), _find_max_units(problem, point))
    return Equations(residual, inverse, jnp.where(mask, unit, 1.0))


class _Restart(NamedTuple):
    point: Tree
    boundary: Values
    is_last: Array


def _find_approached_boundary(problem: Problem, point: Tree, displacement: Tree) -> Values:
    """`problem.boundary`, and the entries that a search has moved far towards theirs."""
    values, boundary = problem.compute_values(point, 0.0), {}
    for name, side in problem.boundary.items():
        nearest = problem.family.get_domain(name).find_nearest_boundary(values[name])
        boundary[name] = jnp.where(
            displacement[name] * nearest > _MIN_BOUNDARY_DISTANCE, nearest, side
        )
    return boundary


def _project_to_boundary(problem: Problem, point: Tree) -> Tree:
    """`point`, at which the held entries of a simplex have no share of its total."""
    moved = problem.parameterization.to_point(problem.compute_values(point, BOUNDARY_OFFSET))
    return point | {
        name: jnp.where(side != 0, moved[name], point[name])
        for name, side in problem.boundary.items()
        if side.ndim
    }


def solve_adjusted_score(
    adjustment: ScoreAdjustment,
    problem: Problem,
    maximum: SearchResult,
    status: Array,
    max_steps: int | None,
) -> tuple[SearchResult, Array]:
    """The root and its status, given the search for the likelihood's `maximum` and its `status`.

    The first search holds no entry on a boundary, since the adjustment may move it inside. After a
    failure, the next one holds the entries that diverged, and the last those that `maximum` held.
    The solution's `factors` are the inverse information.
    """
    held = problem.with_boundary(maximum.boundary)
    is_held = (status == Status.BOUNDARY) & ~is_interior(maximum.boundary)
    has_start = is_held | (status == Status.CONVERGED) | (status == Status.NOT_CONVERGED)
    start = release_boundary(held, maximum.solution.point)
    start = select_tree(has_start, start, problem.parameterization.get_origin())
    has_data = (status != Status.INVALID_DATA) & (problem.divisor > 0)
    has_data &= problem.likelihood.completeness.can_adjust_score(has_start)
    start = fill_nan_unless(has_data, start)
    unravel, max_distance = ravel_pytree(start)[1], _MAX_DISTANCE + jnp.log1p(problem.divisor)

    def run_attempt(_: Array, state: _Restart, __: SearchResult) -> Attempt[SearchResult, _Restart]:
        current = problem.with_boundary(state.boundary)
        point = _project_to_boundary(current, state.point) if state.boundary else state.point
        free = current.find_free_coordinates(point)
        search = solve_equations(
            lambda vector: evaluate_adjusted_score(adjustment, current, unravel(vector), free),
            concatenate_leaves(point),
            max_steps or _MAX_STEPS,
            max_distance,
        )
        point, is_root = unravel(search.point + search.step), search.outcome == Outcome.MINIMUM
        step, residual = unravel(search.step), unravel(search.equations.residual)
        inverse = search.equations.preconditioner
        solution = Solution(point, step, residual, jnp.zeros(()), search.outcome, inverse)
        result = SearchResult(solution, state.boundary, free)
        if not state.boundary:
            return Attempt(result, is_root, state, False)
        boundary = _find_approached_boundary(current, point, unravel(search.displacement))
        is_changed = jnp.any(concatenate_leaves(boundary) != concatenate_leaves(state.boundary))
        restart = select_tree(
            is_changed,
            _Restart(start, boundary, jnp.array(False)),
            _Restart(maximum.solution.point, maximum.boundary, jnp.array(True)),
        )
        return Attempt(result, is_root, restart, ~is_root & ~state.is_last & (is_changed | is_held))

    released = jax.tree.map(jnp.zeros_like, maximum.boundary)
    size = len(concatenate_leaves(start))
    solution = create_placeholder(start)._replace(factors=jnp.zeros((size, size)))
    result = run_with_restarts(
        run_attempt,
        _Restart(start, released, jnp.array(False)),
        SearchResult(solution, released, maximum.free),
    )
    outcome = result.solution.outcome
    return result, classify_outcome(
        outcome,
        is_valid=status != Status.INVALID_DATA,
        has_estimate=has_data & ((status != Status.NO_MLE) | (outcome == Outcome.MINIMUM)),
        is_on_boundary=~is_interior(result.boundary),
    )


def attach_adjusted_jvp(
    adjustment: ScoreAdjustment, problem: Problem, root: Tree, free: Tree
) -> Tree:
    """`root`, with derivatives of any order in the arrays of `problem`."""
    vector, unravel = ravel_pytree(root)
    compute_residual, captured = convert_closure(
        lambda v: evaluate_adjusted_score(adjustment, problem, unravel(v), free).residual, vector
    )

    def solve_linear(args: Tree, vector: Array, shift: Array) -> Array:
        captured, mask = args
        jacobian = jax.jacfwd(compute_residual, 1)(captured, vector)
        jacobian = jnp.where(jnp.outer(mask, mask), jacobian, jnp.eye(len(mask)))
        return jnp.linalg.inv(jacobian) @ shift

    args = captured, concatenate_leaves(free)
    return unravel(
        attach_implicit_jvp(lambda a, v: compute_residual(a[0], v), solve_linear, vector, args)
    )
