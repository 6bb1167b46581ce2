"""Expectations by sums or quadrature."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.branches import compute_if_any, run_fallback
from ..backend.jaxprs import convert_closure, differentiate_as
from ..backend.precision import EPSILON
from ..backend.reductions import compute_absolute_dot
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, stop_gradient_unless
from ..core.bijectors import Transform
from ..core.bound_distribution import BoundDistribution, clamp_infinite, find_base_distribution
from ..core.bound_family import BoundFamily
from ..core.normalizer import compute_total, count_outcomes
from ..domains.manifolds import Manifold, can_integrate_manifold
from ..domains.supports import Line
from ..numerics import quadrature
from ..numerics.divergence import LOG_MAX_DISTANCE, PROBE_COUNT, Ray
from ..numerics.elementary import LOG_ZERO
from ..numerics.integral import Term, normalize_factor
from ..numerics.tail_remainders import LineRule, add_remainders
from .anchoring import StandardForm, estimate_center, standardize_at_anchor
from .cancellation import can_cancel, compute_concentrated_mean, refine_value
from .density import build_frozen_log_density, compute_log_density
from .zero_mixture import ZeroMixture, find_zero_mixture

# A function of x and log p, where p is the density of the standardized base variable.
type Integrand = Callable[[Array, Array], Tree]
# A quantity that is computed from one or more expectations.
type Computation = Callable[[Integrator], Tree]

# This `floor` requests a small relative error, however small the integrand is.
MIN_FLOOR = 1e-290
# An integral is NaN, or is recomputed, if rounding leaves a larger error in the log-density.
_MAX_ERROR = 1e-6
# The trapezoid rule has too few nodes to average away a larger error in the log-density.
_MAX_TRAPEZOID_ERROR = 1e-8
# A bijector may be nonlinear within one unit of a cut. Nodes further apart could all miss that.
_MAX_SPACING_AT_CUT = 16.0
# Beyond the first magnitude an integrand has overflowed. The second is the error then reported.
_OVERFLOW, _OVERFLOW_ERROR = 1e300, 1e6
# The fixed rule drops a node whose mass underflows, or is negligible while its value is so large
# that a derivative could overflow.
_MIN_LOG_MASS, _NEGLIGIBLE_LOG_MASS, _MAX_SAFE_VALUE = -700, -70, 1e250
# Beyond this, the derivatives of a Student's t density in a small df overflow.
_MAX_STUDENT_NODE = 1e140
# The fixed rule's masses must sum to 1 within this tolerance, plus a bounded rounding error.
_MASS_TOLERANCE, _MAX_MASS_ROUNDING = 1e-7, 1e-3
# Where the logs of a function and of the density are powers of the distance that differ by less
# than this, an extrapolation cannot compare them, and the nodes decide.
_ORDER_MARGIN = 0.1


class Integrator(Protocol):
    def __call__(self, function: Integrand, floor: Array | float = 1.0) -> Tree:
        """The expectation of `function`, with an error relative to the larger of it and `floor`."""


def compute_expectation(
    dist: BoundDistribution,
    function: Integrand,
    remedy: str = "",
    cuts: Sequence[Array] = (),
    panel_ends: Sequence[Array] = (),
) -> Tree:
    """E[function(x, log p)], for a `function` that is differentiable in x except at the `cuts`."""
    return run_integration(
        dist, lambda mean: mean(function), remedy, cuts, is_smooth=not cuts, panel_ends=panel_ends
    )


def run_integration(
    dist: BoundDistribution,
    compute: Computation,
    remedy: str = "",
    cuts: Sequence[Array] = (),
    is_standardized: bool = False,
    is_smooth: bool = True,
    is_moment: bool = False,
    panel_ends: Sequence[Array] = (),
) -> Tree:
    """Call `compute` with an integrator for `dist`.

    An expectation is infinite if its integrand grows, and NaN if the nodes miss part of it.

    Args:
        remedy: the advice in the error that is raised if the support has no quadrature rule.
        cuts: the values of x near which an integrand changes rapidly.
        is_standardized: whether the integrands take the standardized z in place of x.
        is_smooth: False if an integrand is not differentiable at the `cuts`.
        is_moment: whether a sum may diverge, and so must adapt to its own terms. A density whose
            terms cancel is then evaluated in double-double arithmetic.
        panel_ends: further cuts for the long rule alone, which does not check its own error. They
            apply only if `dist` has no base distribution or parent.
    """
    if (source := find_base_distribution(dist)) is not None:
        base, bijector = source
        if bijector is not None:
            compute = _transform_variable(bijector.forward, compute)
            cuts = [bijector.inverse(cut) for cut in cuts]
        return run_integration(base, compute, remedy, cuts, False, is_smooth, is_moment)
    if (mixture := find_zero_mixture(dist)) is not None:
        compute = _add_zeros(mixture, compute)
        return run_integration(mixture.parent, compute, remedy, cuts, False, is_smooth, is_moment)
    form = standardize_at_anchor(dist)
    family, eta, support = form.family, form.eta, form.family.support
    compute = compute if is_standardized else _transform_variable(form.from_standard, compute)
    cuts = [form.to_standard(cut) for cut in cuts]
    is_line = not (support.ndim or count_outcomes(support))
    is_numerical = family.spec.has_numerical_log_partition
    if is_moment and cuts and isinstance(support, Line) and not support.is_discrete:
        compute = _detect_divergence(form, compute)

    def run_general_rule() -> Tree:
        if can_integrate_manifold(support):
            return compute(_build_manifold_integrator(support, family, eta))
        if is_line and (is_numerical or (is_moment and support.is_discrete)):
            zero = jnp.zeros(())
            origin = zero if is_standardized else form.standardization.to_standard(zero)
            return compute(build_adaptive_integrator(family, eta, origin))
        ends = [lax.stop_gradient(form.to_standard(end)) for end in panel_ends]
        integrator = _build_fixed_integrator(family, eta, remedy, [*cuts, *ends])
        if is_line and is_moment and can_cancel(family.spec) and not support.has_atom:
            integrator = _add_extended_fallback(integrator, family, eta)
        return compute(integrator)

    if is_numerical or support.has_atom or not (is_line and is_smooth):
        return run_general_rule()
    run_pure, captured = convert_closure(lambda: _run_trapezoid_rule(form, compute, cuts))
    value, is_accurate = run_pure(lax.stop_gradient(captured))
    # Where the trapezoid rule failed, its NaNs must not reach a derivative.
    value = differentiate_as(
        lambda _: value, lambda c: run_pure(stop_gradient_unless(is_accurate, c))[0], captured
    )
    return run_fallback(~is_accurate, run_general_rule, value)


def _transform_variable(forward: Transform, compute: Computation) -> Computation:
    """Adapt `compute`, whose integrands take `forward(y)`, to an integrator over y."""

    def wrap_integrator(mean: Integrator) -> Integrator:
        return lambda function, floor=1.0: mean(lambda y, log_p: function(forward(y), log_p), floor)

    return lambda mean: compute(wrap_integrator(mean))


def _add_zeros(mixture: ZeroMixture, compute: Computation) -> Computation:
    """Adapt `compute`, whose expectations are under `mixture`, to an integrator for its parent."""

    def wrap_integrator(mean: Integrator) -> Integrator:
        def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Tree:
            floor = floor * jnp.exp(-jnp.maximum(mixture.log_weight, 0.0))
            return mixture.compute_expectation(lambda nonzero: mean(nonzero, floor), function)

        return compute_mean

    return lambda mean: compute(wrap_integrator(mean))


def _detect_divergence(form: StandardForm, compute: Computation) -> Computation:
    """Make an expectation infinite if its function overflows, and outgrows the density's decay.

    That can happen far beyond any node, as for the exponential of a Student's t with a large df.
    """
    family, eta = lax.stop_gradient((form.family, form.eta))
    line, spacing = family.support, LOG_MAX_DISTANCE / PROBE_COUNT
    assert isinstance(line, Line)
    log_density = line.transform_log_density(build_frozen_log_density(family, eta))
    probes = jnp.asarray(np.outer([-spacing, spacing], np.arange(PROBE_COUNT + 1)))

    def find_limit(values: Array, mass_growth: Array) -> Array:
        """The integral along one ray if it diverges, and otherwise 0."""
        ray = Ray(values, spacing, mass_growth)
        is_divergent = jnp.isinf(values[-1]) & ray.is_divergent(_ORDER_MARGIN)
        return jnp.where(is_divergent, values[-1], 0.0)

    def wrap_integrator(mean: Integrator) -> Integrator:
        def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Array:
            def evaluate_function(t: Array) -> Array:
                return lax.stop_gradient(function(line.from_line(t)[0], jnp.zeros(())))

            def sum_limits(t: Array) -> Array:
                values = jax.vmap(evaluate_function, out_axes=-1)(t)
                mass_growth = jnp.diff(jax.vmap(log_density)(t[-2:]))[0]
                return jnp.vectorize(find_limit, signature="(n),()->()")(values, mass_growth)

            value = mean(function, floor)
            overflows = jnp.isinf(jax.vmap(evaluate_function)(probes[:, -1])).any(0)
            zeros = jnp.zeros_like(value)
            limit = compute_if_any(overflows, lambda: jax.vmap(sum_limits)(probes).sum(0), zeros)
            return jnp.where(limit == 0, value, limit)

        return compute_mean

    return lambda mean: compute(wrap_integrator(mean))


def _estimate_rounding_error(family: BoundFamily, eta: Tree) -> tuple[Array, Tree]:
    """The error of a log-density in the bulk, and the mean of T."""
    family, eta = lax.stop_gradient((family, clamp_infinite(eta)))
    log_partition, mean = jax.value_and_grad(family.compute_log_partition)(eta)
    return 8 * EPSILON * (jnp.abs(log_partition) + compute_absolute_dot(eta, mean)), mean


def _run_trapezoid_rule(
    form: StandardForm, compute: Computation, cuts: Sequence[Array]
) -> tuple[Tree, Array]:
    """The result of a short rule that suits most distributions, and whether it is accurate."""
    family, eta, frozen = form.family, form.eta, lax.stop_gradient(form.family)
    support, log_density = frozen.support, build_frozen_log_density(family, eta)
    rounding_error, mean_statistic = _estimate_rounding_error(family, eta)
    center = estimate_center(frozen, mean_statistic)
    checks = [rounding_error < _MAX_TRAPEZOID_ERROR]
    line = support if isinstance(support, Line) and not support.is_discrete else None
    if line is None:
        center = jnp.round(center)
        grid = quadrature.create_integer_grid(log_density, center)
    else:
        log_density = line.transform_log_density(log_density)
        grid = quadrature.create_line_grid(log_density, line.to_line(center))
        for t in map(line.to_line, lax.stop_gradient(cuts)):
            spacing = grid.compute_spacing(t) * jnp.exp(line.from_line(t)[1])
            checks.append(~(form.standardization.apply_scale(spacing) > _MAX_SPACING_AT_CUT))

    def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Tree:
        def compute_term(t: Array) -> tuple[Array, Tree]:
            z, log_jacobian = (t, 0.0) if line is None else line.from_line(t)
            z = jnp.where(is_inside := support.contains_in_closure(z), z, center)
            log_p = compute_log_density(family, eta, z)
            log_p = jnp.where(log_p < LOG_ZERO, LOG_ZERO, log_p)
            return jnp.where(is_inside, jnp.exp(log_p + log_jacobian), 0.0), function(z, log_p)

        value, is_accurate = quadrature.compute_trapezoid_mean(compute_term, grid, rounding_error)
        checks.append(is_accurate)
        return value

    return compute(compute_mean), functools.reduce(jnp.logical_and, checks)


def build_adaptive_integrator(family: BoundFamily, eta: Tree, origin: Array) -> Integrator:
    """For integrands in z that are computed from a rounded x, which is 0 at z = `origin`."""
    integrand, log_partition = family.create_integrand(eta), family.compute_log_partition(eta)
    offset = lax.stop_gradient(jnp.abs(origin))

    def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Tree:
        floor = lax.stop_gradient(jnp.clip(floor, MIN_FLOOR, 1 / MIN_FLOOR))

        def compute_term(z: Array) -> Term:
            log_value, magnitude, _ = integrand(z)
            log_p = jnp.maximum(log_value - log_partition, LOG_ZERO)
            # The slope measures how much the rounding error in x changes the function.
            values, slopes = jax.jvp(lambda z: function(z, log_p), (z,), (jnp.abs(z) + offset,))
            largest, slope = (
                jnp.abs(lax.stop_gradient(concatenate_leaves(v))).max() for v in (values, slopes)
            )
            noise = jnp.nan_to_num(slope / jnp.maximum(largest, floor), posinf=0.0)
            term = normalize_factor(Term(log_value, magnitude + noise, values), floor)
            # Where the function overflows, the rest of the integral is unknown, and may diverge.
            error = jnp.minimum(EPSILON * magnitude, 1.0)
            error = jnp.where(largest < _OVERFLOW, error, _OVERFLOW_ERROR)
            return term._replace(factor=(term.factor, lax.stop_gradient(error)))

        log_total, (factors, error) = compute_total(family.support, compute_term)
        is_unknown = (error > _MAX_ERROR) & (log_total < jnp.inf)
        scale = jnp.where(is_unknown, jnp.nan, jnp.exp(log_total - log_partition))
        return jax.tree.map(lambda factor: scale * factor, factors)

    return compute_mean


def _build_manifold_integrator(support: Manifold, family: BoundFamily, eta: Tree) -> Integrator:
    integrand, log_partition = family.create_integrand(eta), family.compute_log_partition(eta)

    def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Tree:
        def compute_term(z: Array) -> Term:
            term = integrand(z)
            log_p = jnp.maximum(term.log_value - log_partition, LOG_ZERO)
            return term._replace(factor=function(z, log_p))

        return support.compute_mean(compute_term).factor

    return compute_mean


def _build_fixed_integrator(
    family: BoundFamily, eta: Tree, remedy: str, cuts: Sequence[Array]
) -> Integrator:
    """The support's own rule: a list of its outcomes, or a long quadrature rule."""
    log_density, support = build_frozen_log_density(family, eta), lax.stop_gradient(family).support
    # The nodes move with the cuts, so that a moving breakpoint enters the second derivative.
    if (rule := support.build_quadrature_rule(log_density, cuts)) is None:
        raise NotImplementedError(
            f"This needs a multidimensional integral over {support.description}. {remedy}"
        )
    nodes, weights = rule
    log_masses = lax.stop_gradient(jax.vmap(log_density)(nodes) + jnp.log(weights))
    has_mass = jnp.isfinite(log_masses) & (log_masses > _MIN_LOG_MASS)
    if family.spec.is_scale_mixture:
        has_mass &= jnp.abs(nodes) < _MAX_STUDENT_NODE
    mode = nodes[jnp.argmax(jnp.nan_to_num(log_masses, nan=-jnp.inf, posinf=-jnp.inf))]
    select_rows = jax.vmap(jnp.where, (0, 0, None))
    nodes = select_rows(has_mass, nodes, mode)
    log_p = jax.vmap(lambda z: compute_log_density(family, eta, z))(nodes)
    log_weights = jnp.log(jnp.where(has_mass, weights, 1.0))
    masses = jnp.where(has_mass, jnp.exp(log_p + log_weights), 0.0)
    rounding_error = jnp.minimum(_estimate_rounding_error(family, eta)[0], _MAX_MASS_ROUNDING)
    bounds = jnp.array([support.low, support.high], float)
    total_mass = masses.sum()
    if family.spec.is_scale_mixture:
        # At a small df, much of the mass lies beyond the nodes.
        total_mass = add_remainders(total_mass, masses, LineRule(nodes, weights, has_mass, bounds))
    is_complete = jnp.abs(total_mass - 1) < _MASS_TOLERANCE + rounding_error

    def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Tree:
        # In a far tail x may overflow or underflow. Such nodes are dropped before any derivative.
        trial = jax.tree.leaves(lax.stop_gradient(jax.vmap(function)(nodes, log_p)))
        is_safe = [(jnp.abs(v) < _MAX_SAFE_VALUE).reshape(len(nodes), -1).all(1) for v in trial]
        mask = has_mass & (jnp.all(jnp.array(is_safe), 0) | (log_masses > _NEGLIGIBLE_LOG_MASS))
        values = jax.vmap(function)(select_rows(mask, nodes, mode), log_p)
        probabilities = jnp.where(mask, masses, 0.0) / total_mass
        line_rule = None if support.is_discrete else LineRule(nodes, weights, mask, bounds)
        totals = jax.tree.map(lambda leaf: _sum_nodes(leaf, probabilities, mask, line_rule), values)
        # Mass that the nodes miss cannot make a divergent integral finite.
        return jax.tree.map(lambda t: fill_nan_unless(is_complete | jnp.isinf(t), t), totals)

    return compute_mean


def _sum_nodes(values: Array, weights: Array, mask: Array, rule: LineRule | None) -> Array:
    """The weighted sum, and the remainder beyond the nodes of a continuous `rule`."""
    terms = jax.vmap(lambda v, w, is_used: jnp.where(is_used, v * w, 0.0))(values, weights, mask)
    total = quadrature.snap_cancelled_sum(terms.sum(0), jnp.abs(terms).sum(0))
    return total if rule is None else add_remainders(total, terms, rule)


def _add_extended_fallback(integrator: Integrator, family: BoundFamily, eta: Tree) -> Integrator:
    is_inaccurate = _estimate_rounding_error(family, eta)[0] > _MAX_ERROR
    family, eta = lax.stop_gradient((family, eta))

    def compute_mean(function: Integrand, floor: Array | float = 1.0) -> Array:
        run_pure, captured = convert_closure(function, jnp.zeros(()), jnp.zeros(()))
        frozen = functools.partial(run_pure, lax.stop_gradient(captured))
        recompute = functools.partial(compute_concentrated_mean, family, eta, frozen)
        return refine_value(integrator(function, floor), is_inaccurate, recompute)

    return compute_mean
