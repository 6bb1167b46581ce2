"""The region of parameters that a likelihood-ratio test accepts, for one element of a batch.

An interval is the range of a quantity over that region. The region of a product has the
coordinates of all its factors, and a plain fit is a product of one factor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.precision import EPSILON
from ..backend.reductions import compute_dot
from ..backend.trees import (
    Tree,
    concatenate_leaves,
    fill_nan_unless,
    select_tree,
    stop_gradient_unless,
    sum_terms,
)
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import Vector
from ..numerics.profile import Expansion, Optimum, expand_function, pack_point
from ..numerics.profile.adjustments import create_posterior_adjustment, create_tangent_adjustment
from ..numerics.profile.expansions import Matrix, linearize_map, multiply_blocks
from ..numerics.profile.intervals import find_profile_intervals
from ..numerics.profile.model import Adjustment, Constraint
from ..numerics.starting_points import generate_irregular_values
from ..solver.likelihood import SummaryLikelihood
from ..solver.objective import Problem
from ..solver.solve import SolverResult
from ..solver.status import Status
from .canonical import create_pairing
from .uncertainty import compute_boundary_gradients, compute_critical_value

# The coordinates are logarithms or standardised locations, so a longer step could overflow.
_COORDINATE_SCALE = 3.0
# The search from a boundary starts where the log-likelihood has decreased by about this much.
_BOUNDARY_DECREASE = 0.1
# The curvature that sets the first step from a diverging η, where the Hessian has vanished.
_LIMIT_CURVATURE = 1e-2


class _Factor(NamedTuple):
    """A solution, whose entries are all released from their boundaries."""

    problem: Problem
    start: Tree
    free: Tree
    is_held: Tree  # The coordinates in which `start` is not the estimate.
    added_curvature: Tree  # What the metric needs there, beyond the Hessian.


def _release_solution(result: SolverResult) -> _Factor:
    problem, start = result.problem.with_boundary({}), result.point
    if result.problem.boundary:
        rates = concatenate_leaves(compute_boundary_gradients(result))
        # The second term bounds the distance where the log-likelihood is quadratic.
        rate = jnp.where(jnp.isfinite(rates), rates, 0.0).sum()
        rate += (problem.family.event_size or 1) * jnp.sqrt(1 + problem.summary.weight)
        values = result.problem.compute_values(start, _BOUNDARY_DECREASE / rate)
        inside = lax.stop_gradient(problem.parameterization.to_point(values))
        start = select_tree(result.status == Status.BOUNDARY, inside, start)
    free = problem.find_free_coordinates(start)
    is_held = jax.tree.map(lambda new, old: new & ~old, free, result.free)
    is_limit = (result.status == Status.BOUNDARY) & (not result.problem.boundary)
    curvature = jax.tree.map(
        lambda flag: jnp.where(is_limit, _LIMIT_CURVATURE, 1.0 * flag), is_held
    )
    return _Factor(problem, start, free, is_held, curvature)


def _build_metric(hessian: Matrix, is_held: Vector, added_curvature: Vector) -> Matrix:
    """`hessian` without the rows and columns that are held, plus a diagonal."""
    if is_held[0].ndim:
        is_unused = is_held[0][:, None] | is_held[0]
        return [[jnp.where(is_unused, 0.0, hessian[0][0]) + jnp.diag(added_curvature[0])]]
    return [
        [
            jnp.where(is_held[i] | is_held[j], 0.0, entry) + (added_curvature[i] if i == j else 0)
            for j, entry in enumerate(row)
        ]
        for i, row in enumerate(hessian)
    ]


class LikelihoodRegion:
    """The likelihood, times any prior, as a function of one packed point.

    A parameter in which it is not smooth stays at its estimate. Where a fit failed, or
    `is_needed` is false, no search runs and each end is NaN.
    """

    def __init__(self, results: Sequence[SolverResult], is_needed: Array | bool = True) -> None:
        self._results, self._factors = results, [_release_solution(r) for r in results]
        point, self._unpack = pack_point([factor.start for factor in self._factors])
        free, is_held, curvature = (
            pack_point([getattr(factor, name) for factor in self._factors])[0]
            for name in ("free", "is_held", "added_curvature")
        )
        value, _, hessian, rounding_error = self._expand_objective(point)
        if any(result.problem.boundary for result in results):
            value = sum_terms(r.problem.divisor * r.problem.compute_value(r.point) for r in results)
        status = functools.reduce(jnp.maximum, [result.status for result in results])
        self._is_interior = status == Status.CONVERGED
        value = fill_nan_unless((status <= Status.BOUNDARY) & is_needed, value)
        metric = _build_metric(hessian, is_held, curvature)
        self.optimum = Optimum(point, value, metric, free, rounding_error)

    def _compute_values(self, point: Vector) -> list[Values]:
        pairs = zip(self._factors, self._unpack(point), strict=True)
        return [factor.problem.parameterization.to_values(part) for factor, part in pairs]

    def compute_params(self, point: Vector) -> list[Values]:
        """The free parameters of each factor, in the data's units."""
        return [
            result.problem.parameterization.unstandardize_parameters(values)
            | {name: estimate.value for name, estimate in result.order_statistics.items()}
            for result, values in zip(self._results, self._compute_values(point), strict=True)
        ]

    def _expand_objective(self, point: Vector) -> Expansion:
        def evaluate_objective(point: Vector) -> tuple[Array, Array]:
            values, magnitudes = [], []
            for factor, part in zip(self._factors, self._unpack(point), strict=True):
                value, magnitude = factor.problem.evaluate_objective(part)
                values.append(factor.problem.divisor * value)
                magnitudes.append(factor.problem.divisor * (magnitude + jnp.abs(value)))
            return sum_terms(values), lax.stop_gradient(EPSILON * sum_terms(magnitudes))

        return expand_function(evaluate_objective, point)

    def _create_adjustment(self) -> Adjustment:
        """r* does not exist for an estimate on a boundary, where the statistic is NaN."""
        optimum = stop_gradient_unless(self._is_interior, self.optimum)
        if any(factor.problem.prior is not None for factor in self._factors):
            adjustment = create_posterior_adjustment(
                lambda point: concatenate_leaves(self._compute_values(point)), optimum
            )
        else:
            adjustment = create_tangent_adjustment(self._create_canonical(optimum.point), optimum)

        def compute_statistic(point: Vector, constraint: Constraint) -> Array:
            return fill_nan_unless(self._is_interior, adjustment(point, constraint))

        return compute_statistic

    def _create_canonical(self, center: Vector) -> Callable[[Vector], Vector]:
        pairings = [
            create_pairing(factor.problem.likelihood, factor.problem, values)
            for factor, values in zip(self._factors, self._compute_values(center), strict=True)
        ]

        def evaluate_side(side: int, point: Vector) -> Vector:
            pairs = zip(pairings, self._compute_values(point), strict=True)
            leaves = jax.tree.leaves([pairing[side](values) for pairing, values in pairs])
            return [concatenate_leaves(leaves)] if center[0].ndim else leaves

        origin = evaluate_side(0, center)
        _, jacobian, _ = linearize_map(lambda point: (evaluate_side(1, point), None), center)

        def compute_canonical(point: Vector) -> Vector:
            change = jax.tree.map(jnp.subtract, evaluate_side(0, point), origin)
            if center[0].ndim:
                return multiply_blocks([[jacobian[0][0].T]], change)
            return [compute_dot(column, change) for column in zip(*jacobian, strict=True)]

        return compute_canonical

    def _find_extreme_entries(self, quantity: Callable[[list[Values]], Array]) -> Array | bool:
        """Whether an entry is on its boundary because the counts are as extreme as they can be."""
        (result, *others), problem = self._results, self._results[0].problem
        is_count_summary = isinstance(problem.likelihood, SummaryLikelihood)
        is_count_summary &= problem.family.spec.static_support.is_discrete
        if others or not is_count_summary or problem.prior is not None:
            return False
        if problem.family.count_free_entries() == 1:
            return result.status == Status.BOUNDARY
        if not problem.boundary:
            return False

        def compute_entries(point: Tree) -> Array:
            values = problem.compute_values(point, 0.0)
            return quantity([problem.parameterization.unstandardize_parameters(values)])

        free, unravel = ravel_pytree(jax.tree.map(lambda mask: 1.0 * mask, result.free))
        direction = unravel(free * generate_irregular_values(len(free)))
        _, slopes = jax.jvp(compute_entries, (result.point,), (direction,))
        return (result.status == Status.BOUNDARY) & (slopes == 0)

    def find_ends(
        self,
        quantity: Callable[[list[Values]], Array],
        level: Array,
        *,
        is_adjusted: bool,
        bounds: Array | None = None,
        may_have_steps: bool = False,
    ) -> Array:
        """The ends, of shape (2, m), for a `quantity` of the parameters that has m entries."""
        critical = compute_critical_value(level)
        if is_adjusted:
            # r* approximates a mid-p value, which for the most extreme data is half the likelihood.
            is_extreme = self._find_extreme_entries(quantity)
            critical = jnp.where(is_extreme, jnp.sqrt(-2 * jnp.log1p(-level)), critical)

        def compute_entries(point: Vector) -> Array:
            return quantity(self.compute_params(point))

        has_boundary = any(result.problem.boundary for result in self._results)
        return find_profile_intervals(
            self._expand_objective,
            compute_entries,
            self.optimum,
            critical,
            estimates=quantity([r.compute_params() for r in self._results])
            if has_boundary
            else None,
            bounds=bounds,
            adjustment=self._create_adjustment() if is_adjusted else None,
            coordinate_scale=_COORDINATE_SCALE,
            may_have_steps=may_have_steps,
        ).ends
