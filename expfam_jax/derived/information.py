"""Entropy and divergences."""

import functools
from collections.abc import Callable, Sequence
from typing import override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.branches import compute_if_any, run_fallback
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.jaxprs import differentiate_as
from ..backend.platforms import get_tuning
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, attach_derivative, fill_nan_unless
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    compute_exact_natural,
    compute_full_natural,
    compute_standardized_natural,
    find_base_distribution,
    get_hint_arguments,
    standardize_distribution,
)
from ..core.inspection import has_flat_base
from ..core.order_statistics import MEDIAN
from ..core.stand_in import compute_infinite_signs
from ..core.zero_masses import can_be_zero
from ..numerics.extended import evaluate_extended
from . import cancellation, moments
from .anchoring import StandardForm, get_parameter_standardization, standardize_at_anchor
from .density import compute_log_prob, select_density
from .integration import Integrand, compute_expectation
from .student_ratios import find_ratio_asymptote, list_peak_panels
from .zero_mixture import find_zero_mixture

# The absolute error of a mean of log p − log q.
_LOG_RATIO_ERROR = 1e-13
# The relative error of a mean of T at the finite substitute for an infinite η.
_MEAN_ERROR = 1e-11
# Below this, a difference of log-gammas has fewer digits than the integral of the Hessian.
_MIN_EXTENDED_DIVERGENCE = 1e-5
# Larger terms come from the finite substitute for an infinite η.
_MAX_MAGNITUDE = 1e30
# Equal breakpoints are separated by these fractions of the scale and of their position. The second
# is a few units in the last place, so that the sum does not round back.
_SCALE_SEPARATION, _POSITION_SEPARATION = 1e-10, 1e-15


class _Float64Arithmetic:
    def evaluate_function(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        return function(*args)

    def compute_expectation(self, dist: BoundDistribution, function: Integrand) -> Array:
        remedy = "If log h is linear in T, pass it to the family as `offset` instead."
        return compute_expectation(dist, function, remedy)


class _ExtendedArithmetic(_Float64Arithmetic):
    """Double-double arithmetic, with no derivatives."""

    @override
    def evaluate_function(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        return evaluate_extended(function, *args)

    @override
    def compute_expectation(self, dist: BoundDistribution, function: Integrand) -> Array:
        form = StandardForm(*standardize_distribution(dist))
        return cancellation.compute_concentrated_mean(
            form.family, form.eta, lambda z, log_p: function(form.from_standard(z), log_p)
        )


def compute_entropy(dist: BoundDistribution) -> Array:
    if (source := find_base_distribution(dist)) is not None:
        base, bijector = source
        change = moments.compute_mean(base, bijector.compute_log_jacobian) if bijector else 0.0
        return compute_entropy(base) + change
    if (mixture := find_zero_mixture(dist)) is not None:
        return mixture.compute_entropy(compute_entropy(mixture.parent))
    form = standardize_at_anchor(dist)

    def derive_entropy() -> Array:
        value = _compute_standard_entropy(dist, _Float64Arithmetic())
        if not cancellation.can_cancel(dist.family.spec):
            return value
        frozen, frozen_form, frozen_value = lax.stop_gradient((dist, form, value))
        magnitude = cancellation.measure_terms(frozen_form.family, frozen_form.eta)
        # An integral is NaN if rounding has made it inaccurate.
        is_inaccurate = cancellation.has_cancelled(jnp.nan_to_num(frozen_value), magnitude)
        recompute = functools.partial(_compute_standard_entropy, frozen, _ExtendedArithmetic())
        return cancellation.refine_value(value, is_inaccurate, recompute)

    entropy = select_density(form.family).compute_entropy(form.family, derive_entropy)
    return entropy + form.log_jacobian


def _compute_standard_entropy(dist: BoundDistribution, arithmetic: _Float64Arithmetic) -> Array:
    """The entropy in standardized coordinates."""
    is_flat, hint = has_flat_base(dist.bound_family), dist.family.spec.marginals
    if not is_flat and hint is None:
        return arithmetic.compute_expectation(dist, lambda _, log_p: -log_p)

    def compute_at_center(dist: BoundDistribution) -> Array:
        form = standardize_at_anchor(dist)
        family, eta = form.family, clamp_infinite(form.eta)
        center = (
            family.support.get_example(family.event_size) if is_flat else moments.compute_mean(dist)
        )
        log_partition, mean = jax.value_and_grad(family.compute_log_partition)(eta)
        value = log_partition - compute_dot(family.add_offset(eta), mean)
        return value - family.compute_log_base(center)

    value = arithmetic.evaluate_function(compute_at_center, dist)
    return value if is_flat else value - _compute_base_remainder(dist, arithmetic)


def _compute_base_remainder(dist: BoundDistribution, arithmetic: _Float64Arithmetic) -> Array:
    """E[log h(x)] − log h(E x), for a sum over entries. Each is integrated minus its tangent."""
    family, hint = dist.bound_family, dist.family.spec.marginals
    assert hint is not None

    def integrate_entry(marginal: BoundDistribution, center: Array) -> Array:
        def subtract_tangent(x: Array, _: Array) -> Array:
            value, slope = jax.value_and_grad(lambda x: family.compute_log_base(x[None]))(center)
            return family.compute_log_base(x[None]) - value - slope * (x - center)

        return arithmetic.compute_expectation(marginal, subtract_tangent)

    marginals = hint(**get_hint_arguments(hint, dist))._bound
    args, chunk_size = (marginals, moments.compute_mean(dist)), get_tuning().nested_integral_count
    return map_in_chunks(integrate_entry, args, [*get_event_ndims(marginals), 0], chunk_size).sum()


def compute_cross_entropy(p: BoundDistribution, q: BoundDistribution) -> Array:
    return compute_entropy(p) + compute_kl_divergence(p, q)


def compute_kl_divergence(p: BoundDistribution, q: BoundDistribution) -> Array:
    if (first := find_zero_mixture(p)) is not None and (second := find_zero_mixture(q)) is not None:
        divergence = compute_kl_divergence(first.parent, second.parent)
        value = first.compute_kl_divergence(second, divergence)
        if not can_be_zero(first.parent.family.spec):
            return value
        return run_fallback(jnp.isnan(value), lambda: _integrate_log_ratio(p, q), value)
    return select_density(p.family).compute_divergence(
        derive=lambda: _derive_divergence(p, q), integrate=lambda: _integrate_log_ratio(p, q)
    )


def _derive_divergence(p: BoundDistribution, q: BoundDistribution) -> Array:
    """The Bregman divergence of A where p and q have equal constants, and otherwise an integral."""
    spec, form = p.family.spec, standardize_at_anchor(p)
    other = compute_standardized_natural(get_parameter_standardization(p), q)
    value = cancellation.compute_bregman_divergence(form.family, form.eta, other)
    if form.family.needs_stand_in:
        value = jnp.where(_has_excluded_mass(*lax.stop_gradient((p, q))), jnp.inf, value)
    if cancellation.can_cancel(spec):
        value = _refine_divergence(p, q, value)
    if not spec.constants:
        return value
    is_equal = has_equal_constants(p, q, spec.constants)

    def integrate_unequal(p: BoundDistribution, q: BoundDistribution, value: Array) -> Array:
        return compute_if_any(~is_equal, lambda: _integrate_log_ratio(p, q), value)

    def integrate_all(p: BoundDistribution, q: BoundDistribution, _: Array) -> Array:
        return _integrate_log_ratio(p, _shift_equal_breakpoint(p, q))

    if spec.shape_parameters:
        # Only the integral describes how the divergence changes with the shape parameter.
        return differentiate_as(integrate_unequal, integrate_all, p, q, value)
    if not spec.static_support.ndim:
        return run_fallback(~is_equal, lambda: _integrate_log_ratio(p, q), value)
    # Vectors have no integral, but those with different totals have no outcome in common.
    overlaps = q.bound_family.observed_support.contains_value(p.bound_family.get_example())
    return jnp.where(is_equal, value, jnp.where(overlaps, jnp.nan, jnp.inf))


def _refine_divergence(p: BoundDistribution, q: BoundDistribution, value: Array) -> Array:
    """Recompute `value` in double-double arithmetic where the terms of p are large."""

    def compute_difference(p: BoundDistribution, q: BoundDistribution) -> Array:
        standardization, eta, family = standardize_distribution(p)
        start, end = clamp_infinite((eta, compute_standardized_natural(standardization, q)))
        change = jax.tree.map(jnp.subtract, end, start)
        log_partition, mean = jax.value_and_grad(family.compute_log_partition)(start)
        return family.compute_log_partition(end) - log_partition - compute_dot(change, mean)

    def recompute_divergence() -> Array:
        extended = evaluate_extended(compute_difference, p, q)
        return jnp.where(extended > _MIN_EXTENDED_DIVERGENCE, extended, frozen)

    frozen, magnitude = lax.stop_gradient(value), cancellation.measure_distribution(p)
    # A divergence needs a small relative error even below 1.
    is_inaccurate = cancellation.has_cancelled(frozen, 16 * magnitude)
    is_inaccurate &= magnitude < _MAX_MAGNITUDE
    return cancellation.refine_value(value, is_inaccurate, recompute_divergence)


def _has_excluded_mass(p: BoundDistribution, q: BoundDistribution) -> Array:
    """Whether p has mass on an outcome that an infinite entry of q's η excludes."""
    signs, family = compute_infinite_signs(compute_exact_natural(q)), p.bound_family
    p_mean, q_mean = (
        jax.jvp(family.compute_log_partition, (compute_full_natural(dist),), (signs,))[1]
        for dist in (p, q)
    )
    return q_mean - p_mean > _MEAN_ERROR * jnp.abs(q_mean)


def _get_breakpoints(dist: BoundDistribution) -> dict[str, Array]:
    """The constant, if any, at whose value the log-density is not differentiable in x."""
    spec = dist.family.spec
    names = spec.shape_parameters if spec.order_statistic is MEDIAN else ()
    return {name: dist.bound_family.fixed_params[name] for name in names}


def _shift_equal_breakpoint(p: BoundDistribution, q: BoundDistribution) -> BoundDistribution:
    """Move q's breakpoint slightly if it equals p's, where the integrand has no derivatives."""
    for name, position in _get_breakpoints(p).items():
        fixed_params, scale = q.bound_family.fixed_params, jnp.exp(compute_entropy(_unwrap_base(p)))
        separation = _SCALE_SEPARATION * scale + _POSITION_SEPARATION * jnp.abs(position)
        offset = lax.stop_gradient(jnp.where(fixed_params[name] == position, separation, 0.0))
        fixed_params = fixed_params | {name: fixed_params[name] + offset}
        values = {key: value for key, value in q.values.items() if key != name}
        q = BoundDistribution(q.family.with_spec(q.family.spec, fixed_params), values)
    return q


def _unwrap_base(dist: BoundDistribution) -> BoundDistribution:
    """Remove each bijector that was applied after the shape parameter was declared."""
    source = find_base_distribution(dist) if dist.family.spec.inherits_search else None
    return dist if source is None else _unwrap_base(source[0])


def _integrate_log_ratio(p: BoundDistribution, q: BoundDistribution) -> Array:
    """KL(p ‖ q) as E[log p − log q], which also holds if their T, h or supports differ."""
    if not list_fixed_constants(p):
        p, q = _unwrap_base(p), _unwrap_base(q)
    support, other = p.bound_family.observed_support, q.bound_family.observed_support
    asymptote = find_ratio_asymptote(p, q)

    def compute_terms(x: Array, _: Array) -> tuple[Array, Array]:
        ratio = (log_p := compute_log_prob(p, x)) - compute_log_prob(q, x)
        remainder = ratio if asymptote is None else asymptote.compute_remainder(x, log_p, ratio)
        # E[q/p − 1] is 0 on a common support. Adding it leaves terms that do not cancel.
        return remainder, jnp.expm1(-jnp.maximum(ratio, -1.0)) + jnp.maximum(ratio, -1.0)

    cuts, panel_ends = [*_get_breakpoints(q).values()], list_peak_panels(q)
    value, excess = compute_expectation(p, compute_terms, cuts=cuts, panel_ends=panel_ends)
    if asymptote is not None:
        value += asymptote.intercept - asymptote.slope * compute_entropy(p)
    is_same_support = (support.low == other.low) & (support.high == other.high)
    is_near = is_same_support & (jnp.abs(value - excess) < _LOG_RATIO_ERROR)
    frozen = lax.stop_gradient(jnp.where(is_near, excess, jnp.maximum(value, 0.0)))
    if cancellation.can_cancel(p.family.spec):
        frozen = fill_nan_unless(~cancellation.has_lost_digits(frozen, p), frozen)
    # Every point of a continuous support has positive density, however far in a tail.
    is_covered = (support.low >= other.low) & (support.high <= other.high)
    if p.family.spec.static_support.is_discrete:
        # A count with a parameter on a boundary, such as a rate of 0, has all its mass at its mean.
        mean = lax.stop_gradient(moments.compute_mean(p))
        is_point_mass = lax.stop_gradient(compute_log_prob(p, mean)) == 0
        is_covered |= is_point_mass & (mean >= other.low) & (mean <= other.high)
    return jnp.where(is_covered, attach_derivative(frozen, value), jnp.inf)


def list_fixed_constants(dist: BoundDistribution) -> list[str]:
    """The names of the constants that no fit estimates."""
    spec = dist.family.spec
    return [name for name in spec.constants if name not in spec.shape_parameters]


def has_equal_constants(p: BoundDistribution, q: BoundDistribution, names: Sequence[str]) -> Array:
    first, second = p.bound_family.fixed_params, q.bound_family.fixed_params
    return jnp.all(jnp.array([jnp.all(first[name] == second[name]) for name in names]))
