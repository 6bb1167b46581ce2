"""Accurate fallbacks for sums whose terms, ⟨η, T⟩, A and log h, are far larger than the result.

That happens at large counts, shapes and concentrations, and in a divergence between near
distributions. A double-double fallback keeps the derivatives of the float64 form.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.branches import checkpoint_if_any, run_fallback
from ..backend.platforms import prevent_recompute
from ..backend.precision import EPSILON
from ..backend.reductions import compute_absolute_dot, compute_dot, is_true_for_all, reduce_all
from ..backend.trees import Tree, add_scaled, attach_derivative, fill_nan_unless
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    clamp_natural,
    restore_infinity,
    standardize_distribution,
)
from ..core.bound_family import BoundFamily
from ..core.normalizer import count_outcomes
from ..core.spec import FamilySpec
from ..core.stand_in import zero_infinite
from ..numerics.elementary import evaluate_polynomial
from ..numerics.extended import evaluate_extended
from ..numerics.hessian_solvers import count_entries
from ..numerics.implicit import evaluate_with_slope
from .anchoring import StandardForm, estimate_center
from .density import Deferred, compute_log_prob_terms, compute_statistic_and_base
from .zero_mixture import find_zero_mixture

# Terms this many times their sum leave it a relative error of about 2e-10.
MAX_CANCELLATION = 2.0**20
# The largest relative error that rounding may leave in a value with no fallback.
MAX_ROUNDING_ERROR = 1e-6
# The unit is a quarter of a standard deviation, or 1 for counts whose quarter is smaller.
_TRAPEZOID_NODES = np.arange(-64.0, 65.0)
# The trapezoid rule is complete if its two outermost nodes hold less mass than this.
_NEGLIGIBLE_MASS = 1e-14
# A divergence below this fraction of its terms is recomputed without their difference.
_MIN_DIVERGENCE_RATIO = 1e-3
# Lobatto's rule has a node at each end, which detects an outcome that is rare at only one end.
_LEGENDRE = np.polynomial.Legendre.basis(7)
_LOBATTO_NODES = np.array([-1.0, *_LEGENDRE.deriv().roots().real, 1.0])
_LOBATTO_WEIGHTS = 2 / (7 * 8 * _LEGENDRE(_LOBATTO_NODES) ** 2)
# That rule is exact to rounding if the curvature varies by less than this ratio.
_MAX_CURVATURE_RATIO = 1.05
# The series of (eᵘ − 1 − u) / u², which is exact to rounding for |u| < 0.5.
_EXCESS_SERIES = [1 / math.factorial(k) for k in range(15, 1, -1)]
# The exponential of this number leaves room for a sum below float64's maximum.
_MAX_EXPONENT = 500


@functools.lru_cache(1024)
def can_cancel(spec: FamilySpec) -> bool:
    """False if standardization, or a small support, bounds the terms at all parameters."""
    spec = spec.hinted_spec
    return not (
        set(spec.estimable_names) <= spec.symmetry.parameter_names
        or spec.has_numerical_log_partition
        or spec.inner is not None
        or (not spec.constants and count_outcomes(spec.static_support))
    )


def has_cancelled(value: Array, magnitude: Array) -> Array:
    """Whether `value`, a sum of terms of total `magnitude`, has lost too many digits."""
    return magnitude > MAX_CANCELLATION * jnp.maximum(jnp.abs(value), 1.0)


def measure_terms(family: BoundFamily, eta: Tree) -> Array:
    """The magnitude of the terms of a typical log-density."""
    eta = clamp_natural(family, eta)
    log_partition, mean = jax.value_and_grad(family.compute_log_partition)(eta)
    return jnp.abs(log_partition) + compute_absolute_dot(eta, mean)


def measure_distribution(dist: BoundDistribution) -> Array:
    """`measure_terms` in standardized coordinates, with no derivative."""
    _, eta, family = standardize_distribution(lax.stop_gradient(dist))
    return measure_terms(family, eta)


def has_lost_digits(value: Array, dist: BoundDistribution) -> Array:
    """Whether under six digits are left in a `value` that is computed from the terms of `dist`."""
    return has_cancelled(value, measure_distribution(dist) * 2.0**-12)


def discard_inaccurate(value: Array, magnitude: Array, floor: Array | float = 1.0) -> Array:
    """Replace `value` by NaN where rounding terms of total `magnitude` leaves too large an error.

    The error is relative to `value`, or to `floor` if that is larger.
    """
    is_inaccurate = EPSILON * magnitude > MAX_ROUNDING_ERROR * jnp.maximum(jnp.abs(value), floor)
    return fill_nan_unless(~is_inaccurate, value)


def refine_value(value: Array, is_inaccurate: Array, recompute: Deferred) -> Array:
    """Replace `value` by `recompute()` where it `is_inaccurate`, and keep its derivatives."""
    accurate = run_fallback(is_inaccurate, recompute, lax.stop_gradient(value))
    return attach_derivative(accurate, value)


def _compute_interior_integrand(family: BoundFamily, eta: Tree, z: Array) -> Array:
    """log h + ⟨η, T⟩, at a z where it is finite, so that any infinite terms have cancelled."""
    finite_terms = zero_infinite(compute_statistic_and_base(family, z))
    return compute_dot((family.add_offset(eta), 1.0), finite_terms)


def compute_interior_log_prob(dist: BoundDistribution, x: Array) -> Array:
    """`compute_log_prob` where that is finite, as a program with no branches."""
    if (mixture := find_zero_mixture(dist)) is not None:
        value = compute_interior_log_prob(mixture.parent, mixture.get_parent_argument(x))
        return mixture.compute_log_prob(x, value)
    form = StandardForm(*standardize_distribution(dist))
    family, eta = form.family, clamp_natural(form.family, form.eta)
    y, log_jacobian, _ = family.transform_inverse(x)
    value = _compute_interior_integrand(family, eta, form.to_standard(y))
    return value - family.compute_log_partition(eta) - form.log_jacobian - log_jacobian


def mark_cancelled_log_prob(dist: BoundDistribution, x: Array) -> Array:
    """`compute_log_prob`, but +∞ where `compute_accurate_log_prob` differs from it."""
    value, magnitude = compute_log_prob_terms(dist, x)
    return value + jnp.where(has_cancelled(value, magnitude), jnp.inf, 0.0)


def compute_accurate_log_prob(dist: BoundDistribution, x: Array) -> Array:
    value, magnitude = compute_log_prob_terms(dist, x)
    extended = evaluate_extended(compute_interior_log_prob, dist, x)
    return attach_derivative(jnp.where(has_cancelled(value, magnitude), extended, value), value)


def compute_concentrated_mean(
    family: BoundFamily, eta: Tree, function: Callable[[Array, Array], Array]
) -> Array:
    """E[function(z, log p)] for a standardized scalar z, in double-double arithmetic.

    Terms cancel only where a distribution is nearly Gaussian, so a trapezoid rule about its center
    is exact to rounding. The result is NaN if the mass reaches the outermost nodes.
    """
    support, eta = family.support, clamp_natural(family, eta)
    center = estimate_center(family, jax.grad(family.compute_log_partition)(eta))
    integrand = functools.partial(_compute_interior_integrand, family, eta)
    step = lax.rsqrt(-jax.jacfwd(jax.jacfwd(integrand))(center)) / 4
    if support.is_discrete:
        center, step = jnp.round(center), jnp.where(step > 1, jnp.floor(step), 1.0)
    nodes = center + step * _TRAPEZOID_NODES
    is_inside = jax.vmap(support.contains_value)(nodes)

    def compute_mean(nodes: Array) -> tuple[Array, Array]:
        log_masses = jax.vmap(integrand)(nodes)
        log_masses -= log_masses[len(nodes) // 2]
        masses = jnp.where(is_inside, jnp.exp(log_masses), 0.0)
        values = jax.vmap(function)(nodes, log_masses - jnp.log(step * masses.sum()))
        weights = masses / masses.sum()
        return jnp.where(weights > 0, weights * values, 0.0).sum(), weights[0] + weights[-1]

    mean, outer_mass = evaluate_extended(compute_mean, jnp.where(is_inside, nodes, center))
    return fill_nan_unless(outer_mass < _NEGLIGIBLE_MASS, mean)


def compute_bregman_divergence(family: BoundFamily, eta: Tree, other: Tree) -> Array:
    """A(η′) − A(η) − ⟨η′ − η, ∇A(η)⟩, which is KL(η ‖ η′) for η′ = `other`.

    That difference cancels if η′ is near η. It is then replaced by a sum over the outcomes, if
    there are few, or else by an integral of the Hessian.
    """
    start, end = clamp_infinite(eta), clamp_infinite(other)
    log_partition, mean = jax.value_and_grad(family.compute_log_partition)(start)
    other_log_partition, magnitude = family.compute_log_partition_and_terms(end)
    entropy = log_partition - compute_dot(start, mean)
    cross_entropy = other_log_partition - compute_dot(end, mean)
    finite = zero_infinite((eta, other))
    magnitude = magnitude + jnp.abs(entropy) + jnp.abs(cross_entropy)
    magnitude += compute_absolute_dot(finite, (mean, mean))
    delta = jax.tree.map(jnp.subtract, finite[1], finite[0])
    value = restore_infinity(cross_entropy - entropy, eta, other)

    def compute_without_cancellation() -> Array:
        is_numerical = family.spec.has_numerical_log_partition
        outcomes = None if is_numerical else family.support.list_outcomes()
        if outcomes is not None and len(outcomes) <= count_entries(eta) + 1:
            result, is_accurate = _sum_divergence(family, outcomes, start, delta, log_partition)
        else:
            result, is_accurate = _integrate_divergence(family, start, delta)
        is_accurate |= jnp.abs(result - value) <= 32 * EPSILON * magnitude
        return jnp.where(is_accurate, result, value)

    is_near = jnp.abs(value) < _MIN_DIVERGENCE_RATIO * jnp.maximum(magnitude, 1.0)
    # No line joins η to η′ if only one of them excludes an outcome.
    matches = jax.tree.map(lambda a, b: jnp.isinf(a) == jnp.isinf(b), eta, other)
    is_near &= is_true_for_all(lambda match: match, matches)
    return checkpoint_if_any(is_near, compute_without_cancellation, value)


def _sum_divergence(
    family: BoundFamily, outcomes: Array, eta: Tree, delta: Tree, log_partition: Array
) -> tuple[Array, Array]:
    """log E[eᵘ] for u = ⟨Δ, T − E T⟩, as a sum of positive terms; and whether none overflows."""

    def compute_log_masses(eta: Tree) -> Array:
        return jax.vmap(family.create_integrand(eta))(outcomes).log_value

    log_masses, changes = jax.jvp(compute_log_masses, (eta,), (delta,))
    masses = jnp.exp(log_masses - log_partition)
    u = changes - compute_dot(masses, changes)
    is_finite, u = reduce_all(u < _MAX_EXPONENT), jnp.minimum(u, _MAX_EXPONENT)
    is_small = jnp.abs(u) < 0.5
    series = u * u * evaluate_polynomial(jnp.where(is_small, u, 0.0), _EXCESS_SERIES)
    return jnp.log1p(compute_dot(masses, jnp.where(is_small, series, jnp.expm1(u) - u))), is_finite


class _CurvatureIntegral(NamedTuple):
    total: Array
    minimum: Array
    maximum: Array


def _integrate_divergence(family: BoundFamily, eta: Tree, delta: Tree) -> tuple[Array, Array]:
    """∫₀¹ (1 − t) Δᵀ∇²A(η + tΔ)Δ dt, and whether the curvature in it is nearly constant."""

    def compute_slope(t: Array) -> Array:
        return jax.jvp(family.compute_log_partition, (add_scaled(eta, t, delta),), (delta,))[1]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_node(state: _CurvatureIntegral, node: Tree) -> tuple[_CurvatureIntegral, None]:
        t, weight = node
        curvature = prevent_recompute(evaluate_with_slope(compute_slope, t)[1])
        frozen = lax.stop_gradient(curvature)
        extremes = jnp.minimum(state.minimum, frozen), jnp.maximum(state.maximum, frozen)
        return _CurvatureIntegral(state.total + weight * (1 - t) * curvature, *extremes), None

    start = _CurvatureIntegral(jnp.zeros(()), jnp.full((), jnp.inf), jnp.zeros(()))
    result, _ = lax.scan(add_node, start, ((_LOBATTO_NODES + 1) / 2, _LOBATTO_WEIGHTS / 2))
    return result.total, result.maximum < _MAX_CURVATURE_RATIO * result.minimum
