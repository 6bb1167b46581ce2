"""From a likelihood and a prior to an estimate and its status, for one element of a batch.

Every fit, M-step and `from_expectation` goes through `solve_likelihood`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.platforms import prevent_recompute
from ..backend.reductions import is_true_for_all
from ..backend.trees import (
    Tree,
    attach_derivative,
    concatenate_leaves,
    fill_nan_unless,
    stop_gradient_unless,
    sum_terms,
)
from ..core.bound_family import BoundFamily
from ..core.spec import ETA
from ..core.zero_masses import can_be_zero
from ..derived.boundary import BOUNDARY_DISTANCE
from ..domains.supports import Domain
from ..domains.symmetries import Standardization, Values
from ..numerics.implicit import attach_minimizer_jvp, build_inverse_hessian
from ..numerics.l1_breakpoints import L1Breakpoints
from ..numerics.newton import Outcome, Solution
from ..solver.status import is_usable_status
from .adjusted_score import attach_adjusted_jvp, evaluate_adjusted_score, solve_adjusted_score
from .initialization import choose_start
from .likelihood import Likelihood, SummaryLikelihood
from .objective import LogPrior, Problem
from .search import SearchResult, SolverOptions, find_minimum
from .shape_limits import is_shape_at_limit
from .status import Status, classify_outcome

# Exceeds the relative rounding error of a mean of T, in any order of summation that is used.
_MEAN_ROUNDING = 1e-12
# Just inside a boundary that nothing pushes against, the gradient is about the distance to it.
_MAX_RELEASED_GRADIENT = 1e4 * BOUNDARY_DISTANCE
# At the minimum, a larger relative gradient in a redundant entry means that no η has this mean.
_MAX_REDUNDANT_GRADIENT = 1e-5
# An entry of η whose last step was larger is diverging.
_MIN_DIVERGING_STEP = 1e-2


class NonsmoothEstimate(NamedTuple):
    """The estimate of a parameter that the Newton search holds fixed."""

    value: Array
    variance: Array
    slopes: Values  # Of the other estimates in this one. It is empty if they are independent.


class SolverResult(NamedTuple):
    problem: Problem
    point: Tree
    free: Tree  # A mask of the coordinates that are neither redundant nor held.
    values: Values  # The standardised free parameters.
    status: Array
    order_statistics: dict[str, NonsmoothEstimate]
    active_set: Values | None = None  # The entries that lie on a prior's L1 breakpoints.
    # `values` again, with derivatives that let an entry leave its boundary.
    one_sided_values: Values | None = None
    hessian_factors: Tree = None  # Those at `point`, if the search kept them.
    # For an adjusted score, the matrix that replaces the inverse Hessian.
    inverse_information: Array | None = None

    @property
    def is_usable(self) -> Array:
        return is_usable_status(self.status)

    def compute_params(self) -> Values:
        """The free parameters in the data's units, or NaN if the status leaves no estimate."""
        has_values = self.is_usable | (self.status == Status.NOT_CONVERGED)
        values = self.one_sided_values or self.values
        values = self.problem.parameterization.unstandardize_parameters(values)
        values = values | {name: estimate.value for name, estimate in self.order_statistics.items()}
        if self.active_set:
            values = self.problem.l1_penalty.snap_values(values, self.active_set)
        return fill_nan_unless(has_values, values)

    def build_inverse_hessian(self) -> Callable[[Tree], Tree]:
        """The map v → H⁻¹v, for the objective's Hessian in the free coordinates."""
        problem, solver = self.problem, self.problem.hessian_solver
        if (inverse := self.inverse_information) is not None:
            unravel = ravel_pytree(self.point)[1]
            return lambda vector: unravel(inverse @ concatenate_leaves(vector))
        if self.hessian_factors is None:
            return build_inverse_hessian(problem.compute_value, self.point, self.free, solver)
        return solver.from_factors(self.hessian_factors, solver.pack_tree(self.free)).solve_tree

    def count_degrees_of_freedom(self) -> Array:
        masks = jax.tree.leaves(self.problem.parameterization.get_independent_mask(self.point))
        return sum_terms([jnp.array(len(self.order_statistics)), *map(jnp.sum, masks)])


def solve_likelihood(
    family: BoundFamily, likelihood: Likelihood, prior: LogPrior | None, *, options: SolverOptions
) -> SolverResult:
    """The maximum of the likelihood, or of the posterior, with derivatives in every input."""
    if not family.free_names:
        return _create_empty_result(family, likelihood)
    frozen = Problem(*lax.stop_gradient((family, likelihood.prepare_search(), prior)), boundary={})
    adjustment, options = options.adjustment, options._replace(adjustment=None)
    maximum, maximum_status = result, status = _search_and_classify(frozen, options)
    frozen = frozen.with_extended_ranges(units := result.units)
    if adjustment is not None:
        result, status = solve_adjusted_score(adjustment, frozen, result, status, options.max_steps)
    solution, boundary, free, _ = result

    # The search has no derivatives. They come from the implicit function theorem, on a problem
    # that sees the inputs of a usable fit only, so that a failure's NaN reaches no shared input.
    is_named = family.spec.has_named_parameters
    problem = frozen.with_boundary(boundary)
    if options.is_differentiable:
        problem = Problem(
            *stop_gradient_unless(is_usable_status(status), (family, likelihood, prior)),
            boundary=boundary,
            # Coordinates in η have no derivatives of their own, and are costly to find again.
            parameterization=None if is_named else frozen.parameterization,
        ).with_extended_ranges(units)
    active_set = {}
    if prior is not None and prior.l1_names:
        active_set = jax.tree.map(
            lambda point, *breakpoints: L1Breakpoints(*breakpoints).find_active_set(point),
            solution.point,
            *problem.l1_penalty.compute_breakpoints(problem.divisor),
        )
        free = jax.tree.map(lambda mask, is_active: mask & ~is_active, free, active_set)

    def snap_point(point: Tree) -> Tree:
        return problem.l1_penalty.snap_point(point, active_set) if active_set else point

    def attach_jvp(problem: Problem, point: Tree, free: Tree) -> Tree:
        if adjustment is not None:
            return attach_adjusted_jvp(adjustment, problem, point, free)
        return attach_minimizer_jvp(
            lambda at: problem.compute_value(snap_point(at)), point, free, problem.hessian_solver
        )

    point, one_sided = solution.point, None
    if options.is_differentiable:
        point = attach_jvp(problem, point, free)
        if boundary and can_be_zero(family.spec) and not active_set:
            one_sided = _attach_one_sided_derivatives(problem, point, free, attach_jvp)
    point = snap_point(point)
    values = problem.compute_values(point, 0.0)
    if not is_named:
        values[ETA] = _set_diverging_entry(values[ETA], solution)
    fields = problem, point, free, values, status
    if adjustment is None:
        return SolverResult(*fields, {}, active_set, one_sided, solution.factors)
    inverse = solution.factors
    if options.is_differentiable:
        inverse = evaluate_adjusted_score(adjustment, problem, point, free).preconditioner

    def compute_inverse_at_maximum() -> Array:
        center = maximum.solution.point
        if options.is_differentiable:
            center = attach_minimizer_jvp(
                problem.compute_value, center, free, problem.hessian_solver
            )
        return evaluate_adjusted_score(adjustment, problem, center, free).preconditioner

    inverse = likelihood.completeness.select_inverse_information(
        inverse, compute_inverse_at_maximum, maximum_status == Status.CONVERGED
    )
    return SolverResult(*fields, {}, active_set, one_sided, inverse_information=inverse)


def _has_valid_inputs(family: BoundFamily, likelihood: Likelihood) -> Array:
    summary = likelihood.summary
    is_finite = is_true_for_all(jnp.isfinite, (summary.weight, summary.mean, summary.log_base))
    return is_finite & family.is_valid({})


def _create_empty_result(family: BoundFamily, likelihood: Likelihood) -> SolverResult:
    """The result for a family whose parameters are all fixed."""
    status = classify_outcome(
        jnp.int32(Outcome.MINIMUM),
        is_valid=_has_valid_inputs(family, likelihood),
        has_estimate=likelihood.summary.weight > 0,
    )
    inputs = stop_gradient_unless(status == Status.CONVERGED, (family, likelihood, None))
    return SolverResult(Problem(*inputs, boundary={}), {}, {}, {}, status, {})


def _search_and_classify(problem: Problem, options: SolverOptions) -> tuple[SearchResult, Array]:
    family, spec, prior = problem.family, problem.family.spec, problem.prior
    hint = _compute_hint(problem, problem.context.mean, options)
    start, boundary, has_estimate = choose_start(problem, hint)
    if spec.is_truncated:
        has_estimate &= ~_is_degenerate(problem, options)
    if prior is None:
        has_estimate &= problem.likelihood.can_identify(family)
    is_valid = _has_valid_inputs(family, problem.likelihood) & (prior is None or prior.is_valid())
    is_valid, has_estimate = prevent_recompute(is_valid), prevent_recompute(has_estimate)
    result = find_minimum(problem.with_boundary(boundary), start, is_valid & has_estimate, options)
    solution, problem = result.solution, problem.with_boundary(result.boundary)
    if prior is not None:
        # With no data, a prior may have no mode, or hold every class at a probability of 0.
        values = problem.compute_values(solution.point, 0.0) if result.boundary else {}
        has_mode = (solution.outcome <= Outcome.LIMIT) & family.is_valid(values)
        has_estimate &= (problem.summary.weight > 0) | has_mode
    elif not spec.has_named_parameters:
        is_unattainable = problem.likelihood.completeness.infer_from_summary(
            lambda: ~_is_mean_attainable(problem, solution, result.free)
        )
        has_estimate &= jnp.logical_not(is_unattainable)
    for name in family.free_shape_names if spec.shape_guess else ():
        has_estimate &= ~is_shape_at_limit(family.get_domain(name), solution.point[name])
    # A diverging sequence of densities has no density as its limit. Nor is the limit of a
    # truncated or censored fit one of the family's, unless an entry was held on a boundary.
    has_limit = spec.static_support.is_discrete and not (
        problem.is_hint_approximate and spec.has_named_parameters
    )
    return result, classify_outcome(
        solution.outcome,
        is_valid=is_valid,
        has_estimate=has_estimate,
        is_on_boundary=result.is_on_boundary,
        limit_status=Status.BOUNDARY if has_limit else Status.NO_MLE,
    )


def _compute_hint(problem: Problem, mean: Tree, options: SolverOptions) -> Values | None:
    """The family's `start` hint or, for named parameters, the fit in η, which is convex."""
    family = problem.family
    if guess := problem.likelihood.get_start_values():
        family = family.bind_fixed_params(replace_invalid_guess(family, guess))
    if not (family.spec.start or family.spec.has_named_parameters):
        return None

    def estimate_values(family: BoundFamily, mean: Tree) -> Values:
        spec = family.spec
        if spec.start is not None:
            return family.compute_start_hint(mean)
        if modifier := spec.variant.zero_modifier:
            parent = modifier.get_parent_family(family)
            return modifier.estimate_start(parent, mean, functools.partial(estimate_values, parent))
        constants = {name: family.fixed_params[name] for name in spec.constants}
        natural = family.with_spec(spec.natural_spec, constants)
        summary = problem.summary._replace(mean=mean, standardization=Standardization())
        result = solve_likelihood(natural, SummaryLikelihood(summary), None, options=options)
        return lax.stop_gradient(family.to_parameters(result.compute_params()[ETA]))

    return estimate_values(family, mean) | guess


def get_generic_value(domain: Domain) -> Array:
    """A value of a constant at which nothing special happens, as it may at 0 or 1."""
    return domain.from_unconstrained(jnp.array(0.5))


def get_generic_shape_params(family: BoundFamily) -> Values:
    """A valid value for each free shape parameter."""
    return {name: get_generic_value(family.get_domain(name)) for name in family.free_shape_names}


def replace_invalid_guess(family: BoundFamily, guess: Values) -> Values:
    """An invalid guess means that there is no estimate, but the data must still be validated."""
    domains = {name: family.get_domain(name) for name in guess}
    return {
        name: jnp.where(domain.contains_value(guess[name]), guess[name], get_generic_value(domain))
        for name, domain in domains.items()
    }


def _is_degenerate(problem: Problem, options: SolverOptions) -> Array:
    """Whether an error of `_MEAN_ROUNDING` in the mean of T makes the `start` hint invalid.

    Constant data have no estimate, but rounding can give them a huge one, at which a numerical A
    is too inaccurate for the solver to detect that.
    """
    family, spec = problem.family, problem.family.spec
    has_hint = spec.start is not None and problem.prior is None and not family.is_restricted
    # A count's estimate may lie on a boundary, where any error would leave the domain.
    if not has_hint or spec.static_support.is_discrete:
        return jnp.array(False)
    mean, unravel = ravel_pytree(problem.context.mean)

    def has_estimate(change: Array) -> Array:
        hint = _compute_hint(problem, unravel(mean * (1 + _MEAN_ROUNDING * change)), options)
        return family.is_valid(hint or {})

    return ~jax.vmap(has_estimate)(jnp.vstack([jnp.eye(len(mean)), -jnp.eye(len(mean))])).all()


def _is_mean_attainable(problem: Problem, solution: Solution, free: Tree) -> Array:
    """Whether the mean obeys the linear constraints among T's entries, as every E[T] does."""
    coordinates, mean = problem.parameterization, problem.context.mean
    scales = coordinates.to_natural(coordinates.to_values(jax.tree.map(jnp.abs, mean)))

    def is_consistent(gradient: Array, scale: Array, is_free: Array) -> Array:
        return is_free | (jnp.abs(gradient) < _MAX_REDUNDANT_GRADIENT * (1 + scale))

    flags = jax.tree.map(is_consistent, solution.gradient, scales, free)
    return is_true_for_all(lambda flag: flag, flags) | (solution.outcome > Outcome.LIMIT)


def _set_diverging_entry(eta: Tree, solution: Solution) -> Tree:
    """Make a single diverging entry infinite. Several stay, since their differences matter."""
    is_diverging = jax.tree.map(lambda step: jnp.abs(step) > _MIN_DIVERGING_STEP, solution.step)
    is_single = sum_terms(map(jnp.sum, jax.tree.leaves(is_diverging))) == 1
    is_limit = is_single & (solution.outcome == Outcome.LIMIT)
    return jax.tree.map(
        lambda entry, step, flag: jnp.where(is_limit & flag, step * jnp.inf, entry),
        eta,
        solution.step,
        is_diverging,
    )


def _attach_one_sided_derivatives(
    problem: Problem, point: Tree, free: Tree, attach_jvp: Callable[[Problem, Tree, Tree], Tree]
) -> Values:
    """The estimate, with the derivatives that it has just inside its boundary.

    Counts hold an entry on a boundary only while no observation lies beyond it, so any weight
    there moves the entry. A shape parameter stays, as does an entry that a prior pushes outwards.
    """
    point, boundary = lax.stop_gradient(point), problem.boundary
    inside = problem.parameterization.to_point(problem.compute_values(point, BOUNDARY_DISTANCE))
    start = {n: jnp.where(boundary.get(n, 0) != 0, inside[n], point[n]) for n in point}
    if problem.prior is None:
        gradient = jax.tree.map(jnp.zeros_like, start)
    else:
        gradient = lax.stop_gradient(jax.grad(problem.with_boundary({}).compute_value)(start))
    retained = {
        name: side
        if name in problem.likelihood.get_start_values()
        else side * (jnp.abs(gradient[name]) > _MAX_RELEASED_GRADIENT)
        for name, side in boundary.items()
    }
    released = problem.with_boundary(retained)
    free = free | {name: free[name] | (side != boundary[name]) for name, side in retained.items()}
    moving = attach_jvp(released, start, free)
    return attach_derivative(
        problem.compute_values(point, 0.0), released.compute_values(moving, 0.0)
    )
