"""The solver's starting point, and the entries that it holds on a boundary of their domain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree, select_tree
from ..core.variants import ZERO_PROBS
from ..domains.symmetries import Values
from ..numerics.starting_points import select_best_start
from .objective import BOUNDARY_OFFSET, Problem, is_interior

# An entry that is not held on its boundary starts this far inside it.
_RELEASE_DISTANCE = 1e-2


class Start(NamedTuple):
    point: Tree
    boundary: Values
    has_estimate: Array  # False where it is already clear that there is no estimate.


def _is_hint_applicable(problem: Problem) -> bool:
    """Whether the family's `start` hint addresses this very problem."""
    return not (
        problem.prior is not None or problem.family.is_restricted or problem.is_hint_approximate
    )


def _is_boundary_known(problem: Problem, name: str) -> bool:
    """Whether the estimate of `name` is on a boundary if its hint is."""
    if not (name == ZERO_PROBS and problem.family.spec.variant.zero_modifier):
        return _is_hint_applicable(problem)
    # Data with no zeros, or only zeros, decide that whatever the other parameters are.
    has_prior = problem.prior is not None and problem.prior.uses_parameter(name)
    return problem.likelihood.completeness.infer_from_summary(lambda: not has_prior)


def choose_start(problem: Problem, hint: Values | None) -> Start:
    """`hint` approximates the estimate with no prior and no fixed parameters."""
    family, coordinates, prior = problem.family, problem.parameterization, problem.prior
    has_estimate = jnp.asarray(
        prior is not None or (problem.summary.weight > 0) & problem.has_full_rank
    )
    if hint is None:
        point = coordinates.get_origin()
        if prior is not None:
            point = select_best_start(problem.compute_value, [point])
        return Start(point, {}, has_estimate)
    if prior is not None and (mode := prior.compute_start(family, problem.summary)):
        return Start(
            coordinates.to_point(coordinates.standardize_parameters(mode)), {}, has_estimate
        )
    hint = {name: hint[name] for name in family.free_names}
    point, boundary, is_valid = _convert_hint(problem, hint)
    if _is_hint_applicable(problem):
        return Start(point, boundary, has_estimate & is_valid)
    # Data that are degenerate for a family are degenerate for its truncation too.
    has_estimate &= is_valid | (prior is not None or family.is_restricted)
    if prior is None and not (family.is_restricted or family.spec.is_truncated):
        # Only the data are approximate, so the hint is a valid start.
        return Start(point, boundary, has_estimate)
    guesses = [point, coordinates.get_origin()]
    if prior is not None:
        inside = coordinates.standardize_parameters(prior.get_example_values(hint))
        guesses.append(coordinates.to_point(coordinates.to_values(point) | inside))
    is_on_boundary = is_true_for_all(jnp.isfinite, point) & ~is_interior(boundary)

    def score_guess(guess: Tree) -> Array:
        # Where the prior gets a start of its own, the first valid guess is the nearest to the data.
        value = problem.compute_value(guess)
        return 0 * value if prior is not None and prior.can_add_mode(family) else value

    point = select_tree(is_on_boundary, point, select_best_start(score_guess, guesses))
    return Start(point, jax.tree.map(lambda side: side * is_on_boundary, boundary), has_estimate)


def release_boundary(problem: Problem, point: Tree) -> Tree:
    """`point`, with each entry that `problem` holds on a boundary moved inside it."""
    if not problem.boundary:
        return point
    return problem.parameterization.to_point(problem.compute_values(point, _RELEASE_DISTANCE))


def _convert_hint(problem: Problem, hint: Values) -> Start:
    """The hint as a point, with the entries to hold on a boundary, and whether it is valid."""
    family, to_point = problem.family, problem.parameterization.to_point
    domains = {name: domain for name, domain in family.free_domains.items() if domain.has_boundary}

    def move_inside(values: Values, sides: Values, distance: float = BOUNDARY_OFFSET) -> Values:
        return values | {
            n: d.move_inside(values[n], sides[n], distance) for n, d in domains.items()
        }

    sides = {name: domain.get_boundary_side(hint[name]) for name, domain in domains.items()}
    released = move_inside(hint, sides, _RELEASE_DISTANCE)
    is_valid = family.is_valid(move_inside(hint, sides))
    is_valid &= is_true_for_all(jnp.isfinite, to_point(released))
    if not domains:
        return Start(to_point(hint), {}, is_valid)
    if problem.can_converge_to_boundary:
        # A hint for another problem says nothing of the boundary, which the search must then find.
        boundary = {name: side * _is_boundary_known(problem, name) for name, side in sides.items()}
        return Start(to_point(move_inside(released, boundary)), boundary, is_valid)
    if problem.prior is not None:
        # A prior that is infinite on a boundary can attract any entry to it.
        sides = {name: domain.find_nearest_boundary(hint[name]) for name, domain in domains.items()}
    # An entry is held on its boundary if the objective decreases towards it.
    value, gradient = jax.value_and_grad(problem.compute_value)(to_point(move_inside(hint, sides)))
    # Without a prior the hint is on that boundary, and a gradient of 0 there has underflowed.
    decreases = jnp.less_equal if problem.prior is None else jnp.less
    boundary = {
        name: side * (jnp.isfinite(value) & decreases(gradient[name] * side, 0))
        for name, side in sides.items()
    }
    return Start(to_point(move_inside(released, boundary)), boundary, is_valid)
