"""The Newton searches of one fit. Most fits take one; boundaries and priors can call for more."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.branches import compute_if_any
from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, select_tree
from ..core.bound_family import BoundFamily
from ..core.extended_domains import ExtendedCoordinate
from ..core.parameterization import NamedParameterization
from ..domains.symmetries import Values
from ..numerics import newton
from ..numerics.hessian_solvers import count_entries
from ..numerics.l1_breakpoints import L1Breakpoints
from ..numerics.newton import Attempt, Outcome, Solution, create_placeholder, run_with_restarts
from ..numerics.optax_minimizer import minimize_with_optax
from .initialization import release_boundary
from .objective import LogPrior, Problem, is_interior
from .score_adjustments import ScoreAdjustment
from .shape_grid import GridSearch, ShapeGrid, create_shape_grid
from .shape_limits import restrict_shape_coordinate

if TYPE_CHECKING:
    import optax

_MAX_NEWTON_STEPS, _MAX_OPTAX_STEPS = 500, 20_000
# Newton's method only confirms and polishes what an optax optimiser found.
_POLISHING_STEPS = 3
# Two values of the objective that differ by less are equal to rounding.
_VALUE_TOLERANCE = 1e-9
# A failed search whose last step towards a boundary was larger is approaching that boundary.
_MIN_BOUNDARY_STEP = 1e-3
# An entry that still moves outwards beyond this logarithm approaches an end of its domain.
_MIN_ESCAPED_COORDINATE = 15.0
# So is one that has come within this fraction of its initial distance from an open end.
_MAX_END_DISTANCE = 1e-3
# An entry is blocked if it would cross 0 within this fraction of its step.
_BLOCKED_FRACTION = 1e-5
_MAX_CONSTRAINED_RESTARTS = 12
# The likelihood's power in the search for the prior's mode. It is too small to hold the search
# near the data, and still determines the parameters that the prior ignores.
_TEMPERING = 1e-3
# A later mode wins by at least this relative margin, so that rounding decides nothing.
_MODE_MARGIN = 1e-10
# Solutions that are this close in every coordinate are one mode.
_SAME_MODE_DISTANCE = 1e-4
# Combining two modes takes one evaluation of the objective for each entry.
_MAX_COMBINED_ENTRIES = 4096
# The searches: from the data's start; to the prior's mode; and from there. Any others follow.
_FROM_DATA, _TO_PRIOR, _FROM_PRIOR = range(3)


class SolverOptions(NamedTuple):
    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None
    is_differentiable: bool = True
    # Whether the errors may use the search's last Hessian, which has no derivatives.
    keeps_hessian: bool = False
    # If given, the estimate is the root of the score plus this term.
    adjustment: ScoreAdjustment | None = None
    # Whether a truncated family's estimate may lie outside the untruncated family's domains.
    extends_ranges: bool = True
    # Whether the search is repeated from the family's grid of shape parameters, if it has one.
    uses_shape_grid: bool = True


class SearchResult(NamedTuple):
    solution: Solution
    boundary: Values
    free: Tree
    units: Values | None = None  # For `Problem.with_extended_ranges`.

    @property
    def is_on_boundary(self) -> Array:
        flags = [(u < 0) & (self.solution.point[n] == 0) for n, u in (self.units or {}).items()]
        return functools.reduce(jnp.logical_or, flags, ~is_interior(self.boundary))


def find_minimum(
    problem: Problem, start: Tree, is_solvable: Array, options: SolverOptions
) -> SearchResult:
    """The lowest minimum that is found. Where not `is_solvable`, each search stops at once."""
    family, prior = problem.family, problem.prior

    def search_from(problem: Problem, start: Tree) -> SearchResult:
        search = functools.partial(search_locally, problem)
        if options.uses_shape_grid and family.spec.shape_grid and family.has_free_shape_parameter:
            return _create_grid_search(problem).find_minimum(search, start)
        return search(start)

    def search_locally(problem: Problem, start: Tree) -> SearchResult:
        free, start = problem.find_free_coordinates(start), fill_nan_unless(is_solvable, start)
        if problem.boundary and problem.can_converge_to_boundary:
            return _search_to_boundary(problem, start, options)
        if prior is None and _can_have_domain_constraint(family):
            solution = _search_along_constraints(problem, start, free, options)
        elif prior is None:
            solution = _search_once(problem, start, free, options, options.keeps_hessian)
        else:
            solution = _search_each_scale(problem, start, free, options)
        return SearchResult(solution, problem.boundary, free)

    if prior is not None and prior.can_add_mode(family):
        return _search_each_mode(search_from, problem, prior, start)
    names = [name for name in family.free_names if name in family.extended_domains]
    if names and prior is None and options.extends_ranges:
        return _search_extended_ranges(search_from, problem, start, names, is_solvable)
    return search_from(problem, start)


def _create_grid_search(problem: Problem) -> GridSearch:
    coordinates = problem.parameterization

    def create_grid(point: Tree) -> ShapeGrid:
        estimate = coordinates.unstandardize_parameters(coordinates.to_values(point))
        return create_shape_grid(problem.family, estimate, problem.summary.weight)

    def replace_shapes(point: Tree, shapes: Values) -> Tree:
        values = coordinates.to_values(point) | coordinates.standardize_parameters(shapes)
        moved = coordinates.to_point(values)
        return point | {name: moved[name] for name in shapes}

    return GridSearch(problem.compute_value, problem.divisor, create_grid, replace_shapes)


class _Ranges(NamedTuple):
    units: Values
    start_values: Values


def _search_extended_ranges(
    search_from: Callable[[Problem, Tree], SearchResult],
    problem: Problem,
    start: Tree,
    names: list[str],
    is_solvable: Array,
) -> SearchResult:
    """If the search diverges towards an open end, search again on it or past it, as A allows.

    The usual coordinates come first, since they keep the digits of an estimate near that end.
    """
    usual, standardization = problem.parameterization, problem.standardization
    initial = _Ranges(dict.fromkeys(names, jnp.zeros(())), usual.to_values(start))

    def get_charts(units: Values) -> dict[str, ExtendedCoordinate]:
        return NamedParameterization(problem.family, standardization, units).extensions

    @jax.jit  # The placeholder and the loop share one trace.
    def search_in_ranges(ranges: _Ranges) -> tuple[SearchResult, Values]:
        current, charts = problem.with_extended_ranges(ranges.units), get_charts(ranges.units)
        point = current.parameterization.to_point(ranges.start_values)
        point = {n: jnp.where(ranges.units[n] != 0, point[n], start[n]) for n in names}
        solution, boundary, free, _ = search_from(current, start | point)
        point = dict(solution.point)
        point |= {n: jnp.where(charts[n].is_on_end(point[n]), 0.0, point[n]) for n in names}
        result = SearchResult(solution._replace(point=point), boundary, free, ranges.units)
        return result, current.parameterization.to_values(point)

    def run_attempt(_: Array, ranges: _Ranges, __: SearchResult) -> Attempt[SearchResult, _Ranges]:
        result, values = search_in_ranges(ranges)
        is_minimum = result.solution.outcome == Outcome.MINIMUM
        # A fixed parameter outside its domain may leave no finite A inside the others' domains.
        has_no_start = result.solution.outcome == Outcome.NO_START
        family = problem.family.bind_fixed_params(values).with_standardization(standardization)
        units, start_values = map(dict, ranges)
        for name, chart in get_charts(ranges.units).items():
            value = initial.start_values[name]
            unit, reflected = chart.measure_distance(value), chart.reflect_value(value)
            can_pass = family.has_finite_mass(usual.to_natural(values | {name: reflected}))
            can_pass |= has_no_start | (len(chart.ends) > 1)
            is_approaching = chart.measure_distance(values[name]) < _MAX_END_DISTANCE * unit
            is_switched = (units[name] == 0) & (is_approaching | has_no_start)
            units[name] = jnp.where(is_switched, jnp.where(can_pass, unit, -unit), units[name])
            start_values[name] = jnp.where(has_no_start, reflected, start_values[name])
        changes = concatenate_leaves(units) - concatenate_leaves(ranges.units)
        needs_restart = is_solvable & ~is_minimum & jnp.any(jnp.abs(changes) > 0)
        return Attempt(result, is_minimum, _Ranges(units, start_values), needs_restart)

    placeholder = jax.tree.map(jnp.zeros_like, search_in_ranges.eval_shape(initial)[0])
    return run_with_restarts(run_attempt, initial, placeholder)


def _search_once(
    problem: Problem, start: Tree, free: Tree, options: SolverOptions, keeps_factors: bool = False
) -> Solution:
    breakpoints, max_steps = None, options.max_steps or _MAX_NEWTON_STEPS
    if problem.prior is not None and problem.prior.l1_names:
        trees = problem.l1_penalty.compute_breakpoints(problem.divisor)
        breakpoints = L1Breakpoints(*map(concatenate_leaves, trees))
    if options.optimizer is not None:
        step_count, max_steps = options.max_steps or _MAX_OPTAX_STEPS, _POLISHING_STEPS
        start = minimize_with_optax(
            problem.compute_value, start, free, options.optimizer, step_count
        )

    def evaluate_objective(point: Tree) -> tuple[Array, Array]:
        for name in problem.family.free_shape_names if problem.family.spec.shape_guess else ():
            domain = problem.family.get_domain(name)
            point = point | {name: restrict_shape_coordinate(domain, point[name])}
        return problem.evaluate_objective(point)

    return newton.minimize_objective(
        evaluate_objective,
        start,
        free,
        problem.hessian_solver,
        max_steps=max_steps,
        convex=problem.prior is None and not problem.family.spec.has_named_parameters,
        breakpoints=breakpoints,
        keeps_factors=keeps_factors,
    )


def _search_each_scale(
    problem: Problem, start: Tree, free: Tree, options: SolverOptions
) -> Solution:
    """Search again from a large scale, if there is a prior on the location.

    Where that prior disagrees with the data, a second mode has its location and a large scale.
    """
    symmetry, prior = problem.family.spec.symmetry, problem.prior
    location = symmetry.center
    if (
        prior is None
        or prior.is_conjugate_pair
        or location not in problem.family.free_names
        or len(free) < 2
        or not prior.uses_parameter(location)
    ):
        return _search_once(problem, start, free, options)
    coordinates = problem.parameterization
    diffuse_start = coordinates.to_point(symmetry.make_diffuse(coordinates.to_values(start)))
    # After the usual search, move the location from the diffuse start, then the rest, then both.
    masks = {
        name: jnp.stack([mask, mask & (name == location), mask & (name != location), mask])
        for name, mask in free.items()
    }

    def run_attempt(index: Array, point: Tree, best: Solution) -> Attempt[Solution, Tree]:
        solution = _search_once(problem, point, {n: m[index] for n, m in masks.items()}, options)
        is_last = index == len(masks[location]) - 1
        are_minima = (best.outcome == Outcome.MINIMUM) & (solution.outcome == Outcome.MINIMUM)
        is_better = is_last & are_minima & (solution.value < best.value - _VALUE_TOLERANCE)
        next_start = select_tree(index == 0, diffuse_start, solution.point)
        return Attempt(solution, is_better, next_start, ~is_last)

    return run_with_restarts(run_attempt, start, create_placeholder(start))


def _search_to_boundary(problem: Problem, start: Tree, options: SolverOptions) -> SearchResult:
    """If the search diverges towards a boundary, search again with that entry held on it."""

    def run_attempt(
        index: Array, state: tuple[Tree, Values], best: SearchResult
    ) -> Attempt[SearchResult, tuple[Tree, Values]]:
        point, boundary = state
        current = problem.with_boundary(boundary)
        free = current.find_free_coordinates(point)
        solution = _search_each_scale(current, point, free, options)
        is_minimum = solution.outcome == Outcome.MINIMUM
        tolerance = _VALUE_TOLERANCE * (1 + jnp.abs(solution.value))
        values, next_boundary = current.compute_values(solution.point, 0.0), {}
        is_escaping = jnp.array(False)
        for name, side in boundary.items():
            nearest = problem.family.get_domain(name).find_nearest_boundary(values[name])
            is_approaching = solution.step[name] * nearest > _MIN_BOUNDARY_STEP
            next_boundary[name] = jnp.where(is_approaching, nearest, side)
            # A limit may depend on the ratio of an entry to another that nears an excluded end.
            is_distant = solution.point[name] * nearest < -_MIN_ESCAPED_COORDINATE
            is_receding = solution.step[name] * nearest < -_MIN_BOUNDARY_STEP
            is_escaping |= jnp.any(is_distant & is_receding)
        is_changed = jnp.any(concatenate_leaves(boundary) != concatenate_leaves(next_boundary))
        return Attempt(
            SearchResult(solution, boundary, free),
            is_better=is_minimum & (solution.value <= best.solution.value + tolerance),
            state=(solution.point, next_boundary),
            needs_restart=is_changed & ~is_minimum & ~is_escaping & (index == 0),
        )

    return run_with_restarts(
        run_attempt, (start, problem.boundary), _create_placeholder_result(problem, start)
    )


def _create_placeholder_result(problem: Problem, start: Tree) -> SearchResult:
    free = problem.find_free_coordinates(start)
    return SearchResult(create_placeholder(start), problem.boundary, free)


def _can_have_domain_constraint(family: BoundFamily) -> bool:
    """Whether a numerical A may stay finite where its domain ends, and so not repel a search."""
    spec = family.spec
    return (
        spec.has_numerical_log_partition
        and not spec.has_named_parameters
        and not spec.is_bounded
        and count_entries(family.get_natural_shapes()) > 1
    )


class _ConstraintState(NamedTuple):
    point: Tree
    active_set: Tree
    release_count: Array


def _search_along_constraints(
    problem: Problem, start: Tree, free: Tree, options: SolverOptions
) -> Solution:
    """If such a constraint blocks the search, fix the blocked entries and solve for the rest.

    Once they are released, the search either turns inwards or is blocked again, in which case there
    is no estimate. A constraint lies where the entry of η that makes a tail integrable is 0.
    """
    empty_set = jax.tree.map(jnp.zeros_like, free)

    def run_attempt(
        index: Array, state: _ConstraintState, _: Solution
    ) -> Attempt[Solution, _ConstraintState]:
        moving = jax.tree.map(lambda mask, is_active: mask & ~is_active, free, state.active_set)
        solution = _search_once(problem, state.point, moving, options)
        blocked = jax.tree.map(
            lambda at, step: (at * step < 0) & (jnp.abs(at) < _BLOCKED_FRACTION * jnp.abs(step)),
            solution.point,
            solution.step,
        )
        is_minimum = solution.outcome == Outcome.MINIMUM
        has_active = ~is_true_for_all(jnp.logical_not, state.active_set)
        is_blocked = ~is_minimum & ~is_true_for_all(jnp.logical_not, blocked)
        needs_restart = jnp.where(is_minimum, has_active, is_blocked & (state.release_count < 2))
        outcome = jnp.where(has_active & is_minimum, Outcome.NOT_CONVERGED, solution.outcome)
        outcome = jnp.where(is_blocked, Outcome.UNBOUNDED, outcome).astype(jnp.int32)
        extended_set = jax.tree.map(jnp.logical_or, state.active_set, blocked)
        active_set = select_tree(is_minimum, empty_set, extended_set)
        return Attempt(
            solution._replace(outcome=outcome),
            is_better=True,
            state=_ConstraintState(solution.point, active_set, state.release_count + is_minimum),
            needs_restart=needs_restart & (index < _MAX_CONSTRAINED_RESTARTS),
        )

    initial = _ConstraintState(start, empty_set, jnp.int32(0))
    return run_with_restarts(run_attempt, initial, create_placeholder(start))


class _Modes(NamedTuple):
    near_data: Tree
    near_prior: Tree


def _search_each_mode(
    search_from: Callable[[Problem, Tree], SearchResult],
    problem: Problem,
    prior: LogPrior,
    start: Tree,
) -> SearchResult:
    """The best of several searches, for a posterior with modes near the data and near the prior."""
    inside, coordinates = release_boundary(problem, start), problem.parameterization
    unheld = problem.with_boundary(jax.tree.map(jnp.zeros_like, problem.boundary))
    guesses = [
        coordinates.to_point(
            coordinates.to_values(inside) | coordinates.standardize_parameters({name: guess})
        )
        for name, modes in prior.mode_guesses.items()
        for guess in modes
    ]
    start_functions: list[Callable[[_Modes, Solution], Tree]] = [
        lambda *_: start,
        lambda *_: inside,
        lambda modes, _: modes.near_prior,
        *(lambda *_, point=point: point for point in guesses),
    ]
    if 1 < count_entries(start) <= _MAX_COMBINED_ENTRIES:
        start_functions.append(lambda modes, best: _combine_modes(unheld, modes, best))

    def run_attempt(
        index: Array, modes: _Modes, best: SearchResult
    ) -> Attempt[SearchResult, _Modes]:
        boundary = select_tree(index == _FROM_DATA, problem.boundary, unheld.boundary)
        power = jnp.where(index == _TO_PRIOR, _TEMPERING, 1.0)
        result = search_from(
            problem.with_boundary(boundary).with_tempered_likelihood(power),
            lax.switch(index, start_functions, modes, best.solution),
        )
        solution = result.solution
        margin = _MODE_MARGIN * (1 + jnp.abs(solution.value))
        is_lower = solution.value + margin < best.solution.value
        return Attempt(
            result,
            is_better=(solution.outcome == Outcome.MINIMUM) & is_lower & (index != _TO_PRIOR),
            state=_Modes(
                select_tree(index == _FROM_DATA, solution.point, modes.near_data),
                select_tree(index <= _FROM_PRIOR, solution.point, modes.near_prior),
            ),
            needs_restart=index + 1 < len(start_functions),
        )

    placeholder = _create_placeholder_result(problem, start)
    return run_with_restarts(run_attempt, _Modes(start, start), placeholder)


def _combine_modes(problem: Problem, modes: _Modes, best: Solution) -> Tree:
    """The best point, with each entry taken from the other mode where that lowers the objective.

    Under independent priors each entry has its own two modes. It is NaN if no entry changes.
    """
    point, unravel = ravel_pytree(best.point)
    near_data, near_prior = map(concatenate_leaves, modes)
    is_near_data = jnp.abs(point - near_data) < jnp.abs(point - near_prior)
    other = jnp.where(is_near_data, near_prior, near_data)

    def try_entry(index: Array, current: tuple[Array, Array]) -> tuple[Array, Array]:
        current_value, current_point = current
        trial = current_point.at[index].set(other[index])
        value = problem.compute_value(unravel(trial))
        return select_tree(value < current_value, (value, trial), current)

    def is_distinct(candidate: Array) -> Array:
        return jnp.any(jnp.abs(candidate - point) > _SAME_MODE_DISTANCE)

    combined = compute_if_any(
        is_distinct(other),
        lambda: lax.fori_loop(0, len(point), try_entry, (best.value, point))[1],
        point,
    )
    return unravel(fill_nan_unless(is_distinct(combined), combined))
