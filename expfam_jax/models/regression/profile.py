"""Profile-likelihood intervals for the coefficients of any regression."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.precision import EPSILON
from ...backend.trees import fill_nan_unless, select_tree
from ...numerics.linalg import get_diagonal, invert_free_block
from ...numerics.profile import Expansion, Optimum, find_profile_intervals
from .objective import Objective, Sums
from .solver import regularize_hessian

# Each end takes several Hessians, so the time grows as the fourth power of the coefficient count.
_MAX_COEFFICIENTS = 512
# A minimum at infinity or on a boundary is replaced by a point whose value is higher by about this.
_START_EXCESS = 0.05
_MAX_BISECTIONS = 40
# The largest such move of a coordinate from its boundary at 0.
_MAX_BOUNDARY_SHIFT = 0.3


class ProfileCenter(NamedTuple):
    """The minimum of one objective."""

    point: Array  # For a minimum at infinity, one at which the value has reached that to rounding.
    direction: Array  # In which the minimum lies at infinity, or 0.
    is_solved: Array


def check_profile_size(coefficient_count: int) -> None:
    if coefficient_count > _MAX_COEFFICIENTS:
        raise ValueError(
            f"Profile intervals take at most {_MAX_COEFFICIENTS} coefficients, not "
            f'{coefficient_count:,}. Use method="wald".'
        )


def _backtrack_from_limit(compute_excess: Callable[[Array], Array], center: ProfileCenter) -> Array:
    """Go back against any direction of divergence, to where the objective is no longer flat."""
    point, step = center.point, center.direction
    is_limit = center.is_solved & (step != 0).any()
    step = jnp.where(is_limit, step * jnp.abs(point).max() / jnp.abs(step).max(), 0.0)

    def bisect_length(
        state: tuple[Array, Array, Array, Array],
    ) -> tuple[Array, Array, Array, Array]:
        short, long, count, is_running = state
        middle = (short + long) / 2
        excess = compute_excess(point - middle * step)
        bracket = select_tree(excess < _START_EXCESS, (middle, long), (short, middle))
        short, long = select_tree(is_running, bracket, (short, long))
        is_running &= ~((excess < _START_EXCESS) & (excess > _START_EXCESS / 4))
        return short, long, count + 1, is_running

    initial = jnp.zeros(()), jnp.full((), 2.0), jnp.zeros((), int), is_limit
    final = lax.while_loop(
        lambda s: unvmap_any(s[3]) & (s[2] < _MAX_BISECTIONS), bisect_length, initial
    )
    return point - final[0] * step


def find_profile_ends(
    objective: Objective,
    center: ProfileCenter,
    to_coef: Callable[[Array], Array],
    coef: Array,
    critical: Array,
    dispersion: Array | float = 1.0,
) -> Array:
    """The lower and the upper ends for one fit, stacked. An end is NaN where `coef` is.

    Args:
        objective: the whole objective, which has no L1 term.
        center: its minimum.
        to_coef: maps a point to the flattened coefficients.
        coef: the flattened coefficients that the fit reports, which may be infinite.
        critical: the critical value of the signed root.
        dispersion: divides the objective.
    """
    (minimum, _, is_solved), free = center, objective.find_free_coordinates()
    objective = objective.clear_unless(is_solved)
    factor = objective.prior_divisor / jnp.where(is_solved, dispersion, 1.0)

    def sum_objective(objective: Objective, point: Array, with_hessians: bool = True) -> Sums:
        sums = objective.sum_likelihood(point, with_hessians=with_hessians)
        return objective.add_prior(sums, point, with_hessians=with_hessians)

    def expand_objective(point: list[Array]) -> Expansion:
        sums = jax.tree.map(lambda part: factor * part, sum_objective(objective, point[0]))
        return Expansion(sums.value, [sums.gradient], [[sums.observed]], EPSILON * sums.magnitude)

    sums = sum_objective(objective, minimum, with_hessians=False)
    value, rounding_error = factor * sums.value, EPSILON * factor * sums.magnitude
    frozen, center, scale, floor = lax.stop_gradient((objective, center, factor, sums.value))
    sum_frozen = functools.partial(sum_objective, frozen)
    start = _backtrack_from_limit(lambda p: scale * (sum_frozen(p, False).value - floor), center)
    sums = sum_frozen(start)
    is_definite = ~jnp.isnan(invert_free_block(regularize_hessian(sums.observed), free)).any()
    metric = scale * regularize_hessian(jnp.where(is_definite, sums.observed, sums.expected))
    if objective.response.has_boundary_at_zero:
        # The coordinate has no gradient on its boundary, and so could never leave it.
        shift = jnp.fmin(
            jnp.sqrt(2 * _START_EXCESS / get_diagonal(metric)[-1]), _MAX_BOUNDARY_SHIFT
        )
        start = start.at[-1].set(jnp.maximum(jnp.abs(start[-1]), shift))
    optimum = Optimum(
        [start], fill_nan_unless(is_solved, value), [[metric]], [free], rounding_error
    )
    estimates = jnp.where(jnp.isinf(coef), coef, to_coef(minimum))
    ends, _ = find_profile_intervals(
        expand_objective,
        lambda point: to_coef(point[0]),
        optimum,
        critical,
        estimates=estimates,
        may_have_several_ridges=frozen.may_have_several_modes(start),
    )
    # An infinite estimate is one end of its own interval.
    ends = jnp.where(coef == jnp.array([[-jnp.inf], [jnp.inf]]), coef, ends)
    return fill_nan_unless(~jnp.isnan(coef), ends)
