"""Both endpoints for each entry of a quantity, with derivatives from their defining equations."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...backend.jaxprs import convert_closure
from ...backend.platforms import get_tuning
from ...backend.reductions import compute_dot, is_true_for_all, take_entry
from ...backend.trees import (
    Tree,
    add_scaled,
    attach_derivative,
    concatenate_leaves,
    fill_nan_unless,
    select_tree,
    stop_gradient_unless,
)
from ..hessian_solvers import Vector
from ..implicit import attach_implicit_jvp
from .expansions import Expansion, expand_function, factorize_symmetric, mask_vector
from .model import Adjustment, Optimum, ProfileModel, build_profile_model, compute_root_shift
from .restarts import Restarts, plan_restarts
from .search import Endpoint, EndpointSearch, Termination
from .secants import linearize_steps


class ProfileIntervals(NamedTuple):
    """Each array has a first axis for the lower and upper end, and a second for the entries."""

    ends: Array
    is_limit: Array  # Whether the end is the quantity's limit, since no root exists.


class _End(NamedTuple):
    value: Array
    is_limit: Array
    has_other_ridge: Array


class _Converted(NamedTuple):
    """The results of `convert_closure`."""

    function: Callable[..., Tree]
    captured: list[Array]

    def stop_gradients(self) -> Callable[..., Tree]:
        captured = lax.stop_gradient(self.captured)
        return lambda *args: self.function(captured, *args)


def find_profile_intervals(
    objective: Callable[[Vector], Expansion],
    quantity: Callable[[Vector], Array],
    optimum: Optimum,
    critical: Array,
    *,
    estimates: Array | None = None,
    bounds: Array | None = None,
    adjustment: Adjustment | None = None,
    coordinate_scale: float = math.inf,
    may_have_steps: bool = False,
    may_have_several_ridges: Array | bool = False,
) -> ProfileIntervals:
    """Find the range of each entry of `quantity` over which |r| is at most `critical`.

    An end is NaN if its search fails, which it does at once if `optimum.value` is NaN. The ends
    have derivatives in the arguments, and in the arrays that the functions close over.

    Args:
        objective: the negative log-likelihood, as a total. It is NaN outside its domain.
        quantity: maps a point to a 1-D array.
        optimum: the minimum of `objective`.
        critical: the critical value of r, such as 1.96. It may have one value for each entry.
        estimates: `quantity` at the minimum, if that is not at `optimum.point`.
        bounds: the range of each entry, shaped like `ends`. An end with no root is that bound.
            Without them, it is the limit that the quantity is seen to approach.
        adjustment: replaces r with r*.
        coordinate_scale: no step changes a coordinate by more than this plus half its magnitude.
        may_have_steps: whether to look for step functions, whose search follows their secants.
        may_have_several_ridges: whether to repeat each search for r from distant starts.
    """
    steps = linearize_steps(quantity, optimum) if may_have_steps else None
    restarts = plan_restarts(optimum, may_have_several_ridges)
    metric = factorize_symmetric(optimum.hessian, optimum.free)
    entry_count = jax.eval_shape(quantity, optimum.point).size

    def find_end(index: Array, restarts: Restarts | None, is_needed: Array | bool = True) -> _End:
        sign = jnp.where(index < entry_count, -1.0, 1.0)

        def select_entry(entries: Array) -> Array:
            return sign * take_entry(entries, index % entry_count)

        def compute_entry(point: Vector) -> Array:
            return select_entry((steps.surrogate if steps else quantity)(point))

        start_quantity, normal = jax.value_and_grad(compute_entry)(optimum.point)
        estimate = start_quantity if estimates is None else select_entry(estimates)
        target = (
            sign * select_entry(critical) if jnp.ndim(critical) else jnp.asarray(critical, float)
        )
        bound = jnp.asarray(jnp.inf, float)
        if bounds is not None:
            bound = select_entry(jnp.where(sign < 0, bounds[0], bounds[1]))

        def evaluate_model(point: Vector) -> ProfileModel:
            entry = expand_function(lambda p: (compute_entry(p), 0.0), point)
            return build_profile_model(optimum, metric, estimate, point, objective(point), entry)

        model = _Converted(*convert_closure(evaluate_model, optimum.point))
        adjust = None
        if adjustment is not None:
            example = jax.eval_shape(model.function, model.captured, optimum.point).constraint
            adjust = _Converted(*convert_closure(adjustment, optimum.point, example))
        normal = mask_vector(normal, optimum.free)
        direction = metric.solve_linear(normal)[0]
        direction = [entry * lax.rsqrt(compute_dot(normal, direction)) for entry in direction]
        search = EndpointSearch(
            model.stop_gradients(),
            adjust and adjust.stop_gradients(),
            *lax.stop_gradient((optimum, start_quantity, bound, target)),
            coordinate_scale,
            restarts,
        )
        endpoint = search.find_endpoint(
            fill_nan_unless(jnp.asarray(is_needed), lax.stop_gradient(direction))
        )
        is_limit = endpoint.termination == Termination.LIMIT
        if bounds is not None:
            # From an estimate on its bound, the search could only underflow.
            is_limit |= (estimate >= bound) & ~jnp.isnan(optimum.value)
        has_point = ~is_limit & (endpoint.termination != Termination.FAILED)
        point = _attach_endpoint_jvp(endpoint, model, adjust, target, optimum.free)
        point = select_tree(has_point, point, lax.stop_gradient(optimum.point))
        # The quantity is compiled again only if it is differentiated.
        value = attach_derivative(endpoint.quantity, compute_entry(point))
        limit = jnp.maximum(endpoint.limit, lax.stop_gradient(estimate))
        if steps:
            last = lax.stop_gradient(select_entry(quantity(endpoint.point)))
            is_step = select_entry(1.0 * steps.is_step) != 0
            value, limit = select_tree(is_step, (last, last), (value, limit))
        is_constant = is_true_for_all(lambda entry: entry == 0, normal) & ~jnp.isnan(optimum.value)
        value = jnp.where(has_point, value, jnp.where(is_constant, estimate, jnp.nan))
        end = jnp.where(is_limit, limit if bounds is None else bound, jnp.minimum(value, bound))
        return _End(sign * end, is_limit, endpoint.has_other_ridge)

    indices = jnp.arange(2 * entry_count)
    find_with_restarts = functools.partial(find_end, restarts=restarts)
    if restarts is not None and restarts.trial_count < len(restarts.steps):
        ends = _sweep_twice(find_end, indices, restarts)
    elif len(indices) <= get_tuning().unrolled_loop_length:
        ends = jax.vmap(find_with_restarts)(indices)
    else:
        ends = lax.map(find_with_restarts, indices)
    return ProfileIntervals(ends.value.reshape(2, -1), ends.is_limit.reshape(2, -1))


def _sweep_twice(find_end: Callable[..., _End], indices: Array, restarts: Restarts) -> _End:
    """Give each end a few restarts, and then all of them if any found a second ridge."""
    end_count = len(indices)

    def visit_end(first_complete: Array, step: Array) -> tuple[Array, Tree]:
        """`first_complete` is the first step with every restart. The second sweep stops there."""
        index, is_complete = step % end_count, step >= first_complete
        is_needed = (step < end_count) | is_complete & (index < first_complete)
        end = find_end(index, restarts.select_trial(index, is_complete), is_needed)
        first_complete = jnp.where(end.has_other_ridge & ~is_complete, step + 1, first_complete)
        return first_complete, (end, is_needed)

    steps = jnp.arange(2 * end_count)
    _, (ends, is_needed) = lax.scan(visit_end, jnp.full((), len(steps), steps.dtype), steps)
    is_repeated = is_needed[end_count:]
    return jax.tree.map(lambda a: jnp.where(is_repeated, a[end_count:], a[:end_count]), ends)


def _attach_endpoint_jvp(
    endpoint: Endpoint, model: _Converted, adjust: _Converted | None, critical: Array, free: Vector
) -> Vector:
    """The endpoint's point, with the derivatives that keep it on the ridge and r* constant."""
    start, unravel = ravel_pytree(endpoint.point)

    def compute_residual(args: Tree, flat: Array) -> Array:
        model_captured, adjust_captured, critical, is_adjusted, is_free = args
        point = unravel(flat)
        local: ProfileModel = model.function(model_captured, point)
        root = local.side * jnp.sqrt(2 * local.excess)
        if adjust is not None:
            inputs = root, adjust_captured, point, local.constraint
            safe_root, *safe_args = stop_gradient_unless(is_adjusted, inputs)
            shift = compute_root_shift(safe_root, adjust.function(*safe_args))
            root += jnp.where(is_adjusted, shift, 0.0)
        # The nuisance gradient has no component along the normal, so one vector holds both errors.
        scale = lax.rsqrt(lax.stop_gradient(local.constraint.variance))
        errors = add_scaled(
            local.nuisance_gradient, (root - critical) * scale, local.constraint.normal
        )
        return jnp.where(is_free, concatenate_leaves(errors), flat)

    def solve_linear(args: Tree, flat: Array, vector: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(compute_residual, 1)(args, flat), vector)

    is_root = endpoint.termination == Termination.ROOT
    inputs = model.captured, adjust.captured if adjust else [], critical
    args = *stop_gradient_unless(is_root, inputs), endpoint.is_adjusted, concatenate_leaves(free)
    flat = attach_implicit_jvp(compute_residual, solve_linear, start, args)
    return unravel(stop_gradient_unless(is_root, flat))
