"""The mean, variance and covariance of x, or of a function of x.

If that quantity is a leaf of T, its moments are derivatives of A. If its log is affine in T, they
are differences of A. Otherwise they are integrals.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.branches import compute_if_any, run_fallback
from ..backend.chunking import map_unit_arrays
from ..backend.forms import Form, classify_form
from ..backend.jaxprs import differentiate_as
from ..backend.reductions import is_unrolled
from ..backend.trees import Tree
from ..core.bijectors import Transform
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_natural,
    clip_to_bounds,
    compute_parameter,
    find_base_distribution,
    get_hint_arguments,
    standardize_distribution,
)
from ..core.bound_family import BoundFamily
from ..core.convergence import has_finite_total
from ..core.inspection import EvenLeaf, find_even_leaf, find_statistic_leaves
from ..core.normalizer import count_outcomes
from ..core.spec import ENTRYWISE, ISOTROPIC, RANK_ONE
from ..domains.supports import Circle
from ..domains.symmetries import Values
from ..numerics import linalg
from ..numerics.differences import compute_increment
from ..numerics.hessian_solvers import extract_rank_one
from ..numerics.implicit import evaluate_with_slope
from ..numerics.integral import Term
from ..numerics.starting_points import generate_irregular_values
from .anchoring import StandardForm, get_parameter_standardization, standardize_at_anchor
from .integration import MIN_FLOOR, Computation, Integrator, run_integration
from .shifts import AffineLog, LogLinearMoments, build_shifter
from .zero_mixture import find_zero_mixture

_REMEDY = "Moments are derived exactly if x, or jnp.log(x), is one of the arrays that T returns."
# Below this ratio of standard deviation to mean, rounding a function's values affects its variance.
_MIN_RELATIVE_DEVIATION = 1e-5
# Beyond this distance from 0, a bijector such as the sigmoid has reached its asymptote.
_SATURATION_DISTANCE = 40.0
# On the boundary of its domain, A may mark an infinite derivative by one larger than this.
_MAX_DERIVATIVE = 1e290
# A power within this relative distance of a half-integer is one. Otherwise its rounding error would
# decide whether a moment at the threshold of divergence is finite.
_POWER_TOLERANCE = 1e-15
# A numerical A omits a mass of about e⁻⁵⁰. That holds under 1e-9 of a moment if one of this many
# times its order is finite.
_MIN_TAIL_RATIO = 1.75


def compute_mean(dist: BoundDistribution, function: Transform | None = None) -> Array:
    """E[function(x)], or E[x] if there is no `function`."""
    mean = _compute_mean(dist, function)
    return clip_to_bounds(dist, mean) if function is None else mean


def compute_variance(dist: BoundDistribution, function: Transform | None = None) -> Array:
    return _compute_covariance(dist, function, is_diagonal=True)


def compute_covariance(dist: BoundDistribution) -> Array:
    return _compute_covariance(dist, None, is_diagonal=not dist.family.event_shape)


def _compute_mean(dist: BoundDistribution, function: Transform | None) -> Array:
    kinds = _classify_function(dist, function) if function else Form(0)
    if function and Form.AFFINE in kinds:
        return function(compute_mean(dist))
    if (source := _compose_with_base(dist, function)) is not None:
        return compute_mean(*source)
    if function is None and (hint := dist.family.spec.moments):
        return hint(**get_hint_arguments(hint, dist))[0]
    if function is None and (mixture := find_zero_mixture(dist)) is not None:
        return mixture.compute_mean(compute_mean(mixture.parent))
    form = standardize_at_anchor(dist)

    def compute_mean_statistic() -> Tree:
        return jax.grad(form.family.compute_log_partition)(clamp_natural(form.family, form.eta))

    if function is None and (leaf := _find_identity_leaf(form.family)) is not None:
        mean = _restore_infinite_derivative(jax.tree.leaves(compute_mean_statistic())[leaf])
        direct = dist.family.spec.symmetry.compute_observation_mean(_get_matrix_values(dist), mean)
        return _mark_power_tail(dist, form.from_statistic(mean) if direct is None else direct, 1)
    if function and Form.LOGARITHMIC in kinds and (log_x := _find_affine_log(dist, form)):
        return _evaluate_affine(lambda u: function(jnp.exp(u)), log_x(compute_mean_statistic()))
    if (log_linear := _find_log_linear_moments(dist, function, form)) is not None:
        moments, sign = log_linear
        return sign * moments.compute_mean()
    if function is not None:
        return _integrate_mean(dist, function)
    if find_even_leaf(form.family.spec, form.family.event_size):
        return form.from_standard(jnp.zeros(()))
    if isinstance(dist.bound_family.support, Circle):
        return form.from_standard(differentiate_as(_compute_mean_angle, _integrate_mean, dist))
    return form.from_standard(_integrate_mean(dist))


def _compute_covariance(
    dist: BoundDistribution, function: Transform | None, is_diagonal: bool
) -> Array:
    """The covariance of function(x); or, with `is_diagonal`, the variance of each entry."""
    event_shape = dist.family.event_shape
    kinds = _classify_function(dist, function) if function else Form(0)
    if function and Form.AFFINE in kinds:
        covariance = compute_covariance(dist)
        return _transform_covariance(function, covariance, event_shape, is_diagonal)
    if (source := _compose_with_base(dist, function)) is not None:
        return _compute_covariance(*source, is_diagonal)
    if function is None and (hint := dist.family.spec.moments):
        return hint(**get_hint_arguments(hint, dist))[1 if is_diagonal else 2]
    if function is None and (mixture := find_zero_mixture(dist)) is not None:
        parent = mixture.parent
        return mixture.compute_variance(compute_mean(parent), compute_variance(parent))
    form = standardize_at_anchor(dist)
    if function is None and (leaf := _find_identity_leaf(form.family)) is not None:
        value = _compute_hessian_block(form, _get_matrix_values(dist), leaf, is_diagonal)
        return _mark_power_tail(dist, value, 2)
    if function is None and (even := find_even_leaf(form.family.spec, form.family.event_size)):
        return form.standardization.unstandardize_covariance(_compute_mean_square(form, even))
    is_logarithm = not event_shape and Form.LOGARITHMIC in kinds
    if function and is_logarithm and (log_x := _find_affine_log(dist, form)):
        return _compute_log_variance(form, function, log_x)
    multiply = jnp.multiply if is_diagonal else lambda a, b: jnp.tensordot(a, b, 0)
    if (log_linear := _find_log_linear_moments(dist, function, form)) is not None:
        moments, sign = log_linear
        value = moments.compute_variance() if is_diagonal else moments.compute_covariance()
        return multiply(sign, sign) * value
    quantity = function or jnp.asarray

    def integrate_deviations(mean: Integrator) -> tuple[Array, Array]:
        center = mean(lambda x, _: quantity(x), MIN_FLOOR)
        origin = jnp.where(jnp.isfinite(center), center, 0.0)
        floor = (_MIN_RELATIVE_DEVIATION * jnp.abs(origin).max()) ** 2
        return mean(lambda x, _: multiply(quantity(x) - origin, quantity(x) - origin), floor), floor

    value, floor = _integrate_moment(dist, function, integrate_deviations)
    if function is None:
        return form.standardization.unstandardize_covariance(value)
    if event_shape or form.family.support.is_discrete:
        return value
    return run_fallback(value < floor, lambda: _integrate_increments(dist, function), value)


def _classify_function(dist: BoundDistribution, function: Transform) -> Form:
    return classify_form(function, jnp.zeros(dist.family.event_shape))


def _compose_with_base(
    dist: BoundDistribution, function: Transform | None
) -> tuple[BoundDistribution, Transform | None] | None:
    """The base distribution, if there is one, and the same quantity in terms of its variable."""
    if (source := find_base_distribution(dist)) is None:
        return None
    base, bijector = source
    if bijector is None or function is None:
        return base, function if bijector is None else bijector.forward
    return base, lambda y: function(bijector.forward(y))


def _find_identity_leaf(family: BoundFamily) -> int | None:
    """The index of x in T, if derivatives of A give its moments.

    A numerical A of an unbounded x may be finite on the boundary of its domain, where x has a power
    tail. The nodes that suffice for A then miss part of a moment, which may not even exist.
    """
    spec = family.spec.untruncated_spec
    is_unreliable = spec.has_numerical_log_partition and not spec.is_bounded
    return None if is_unreliable else find_statistic_leaves(family).identity


def _mark_power_tail(dist: BoundDistribution, moment: Array, order: int) -> Array:
    """Correct a derivative of a truncated family's A, where the coefficient of x may be exactly 0.

    The moment is then infinite if it diverges, and NaN if it converges beyond the nodes of A.
    """
    if not dist.family.extended_domains or dist.family.spec.is_bounded:
        return moment
    _, eta, family = standardize_distribution(lax.stop_gradient(dist))
    integrand = family.create_integrand(clamp_natural(family, eta))

    def has_moment(power: Array) -> Array:
        def compute_term(z: Array) -> Term:
            return Term(integrand(z).log_value + power * jnp.log1p(jnp.abs(z)), jnp.zeros(()))

        return has_finite_total(family.support, compute_term)

    is_finite, is_accurate = jax.vmap(has_moment)(order * jnp.array([1.0, _MIN_TAIL_RATIO]))
    return jnp.where(is_accurate, moment, jnp.where(is_finite, jnp.nan, jnp.inf))


def _restore_infinite_derivative(value: Array) -> Array:
    return jnp.where(jnp.abs(value) > _MAX_DERIVATIVE, lax.stop_gradient(value) * jnp.inf, value)


def _get_matrix_values(dist: BoundDistribution) -> Values:
    """The parameters that a matrix symmetry transforms. There are none for any other symmetry."""
    names = dist.family.spec.symmetry.matrix_parameter_names
    return {name: compute_parameter(dist, name) for name in sorted(names)}


def _compute_hessian_block(
    form: StandardForm, values: Values, leaf: int, is_diagonal: bool
) -> Array:
    """The covariance of x, which is the block of ∇²A for the `leaf` of T."""
    family, spec, shape = form.family, form.family.spec, form.family.event_shape
    shift_eta = build_shifter(family, form.eta, lambda t: jax.tree.leaves(t)[leaf])

    def compute_log_partition(shift: Array) -> Array:
        return family.compute_log_partition(shift_eta(shift))

    gradient, zero = jax.grad(compute_log_partition), jnp.zeros(shape)

    def compute_entry(*indices: int) -> Array:
        # In forward mode, a batch needs no array of the shape of x.
        row, column = (jnp.asarray(np.eye(1, zero.size, i).reshape(shape)) for i in indices)

        def compute_slope(shift: Array) -> Array:
            return jax.jvp(compute_log_partition, (shift,), (row,))[1]

        return _restore_infinite_derivative(jax.jvp(compute_slope, (zero,), (column,))[1])

    def apply_hessian(direction: Array) -> Array:
        return _restore_infinite_derivative(jax.jvp(gradient, (zero,), (direction,))[1])

    if is_diagonal:
        compute_variances = spec.symmetry.compute_observation_variances
        if (variance := compute_variances(values, compute_entry)) is not None:
            return variance
    if not is_diagonal or form.standardization.is_matrix:
        hessian = map_unit_arrays(apply_hessian, shape)
        return _transform_covariance(form.from_standard, hessian, shape, is_diagonal)
    if spec.hessian == ENTRYWISE:
        variance = apply_hessian(jnp.ones(shape))
    elif spec.hessian in (RANK_ONE, ISOTROPIC) and not is_unrolled(math.prod(shape)):
        variance = extract_rank_one(apply_hessian, jnp.abs(gradient(zero)))[0]
    else:
        variance = map_unit_arrays(lambda unit: jnp.sum(apply_hessian(unit) * unit), shape)
    return form.standardization.unstandardize_covariance(variance)


def _compute_log_variance(form: StandardForm, function: Transform, log_x: AffineLog) -> Array:
    """The variance of a scalar function that is affine in log x, as a second derivative of A."""
    shift_eta, zero = build_shifter(form.family, form.eta, log_x), jnp.zeros(())
    compute_slope = jax.grad(lambda shift: form.family.compute_log_partition(shift_eta(shift)))
    _, factor = evaluate_with_slope(lambda u: function(jnp.exp(u)), zero)
    return factor**2 * evaluate_with_slope(compute_slope, zero)[1]


def _compute_mean_square(form: StandardForm, leaf: EvenLeaf) -> Array:
    """E[z²], from the derivatives of A in the entry of η that multiplies |z| or z²."""
    family = form.family
    shift_eta = build_shifter(family, form.eta, lambda t: jax.tree.leaves(t)[leaf.leaf_index])
    compute_slope = jax.grad(lambda shift: family.compute_log_partition(shift_eta(shift)))
    mean, variance = map(
        _restore_infinite_derivative, evaluate_with_slope(compute_slope, jnp.zeros(()))
    )
    return mean if leaf.power == 2 else variance + mean**2


def _transform_covariance(
    affine: Transform, covariance: Array, shape: Shape, is_diagonal: bool
) -> Array:
    """The covariance of affine(x), from that of x, whose event shape is `shape`."""

    @jax.vmap
    def transform_rows(row: Array) -> Array:
        return jax.jvp(affine, (jnp.zeros(shape),), (row.reshape(shape),))[1].ravel()

    size = math.prod(shape)
    matrix = transform_rows(transform_rows(covariance.reshape(size, size)).T)
    if is_diagonal:
        return linalg.get_diagonal(matrix).reshape(shape)
    return ((matrix + matrix.T) / 2).reshape(shape * 2)


def _evaluate_affine(affine: Transform, u: Array) -> Array:
    """Evaluate an affine function from its tangent at 0, where none of its steps overflows."""
    if jnp.ndim(u):
        return jnp.add(*jax.jvp(affine, (jnp.zeros_like(u),), (u,)))
    value, slope = jax.jvp(affine, (jnp.zeros(()),), (jnp.ones(()),))
    error = lax.stop_gradient(slope - jnp.round(2 * slope) / 2)
    is_rounding = jnp.abs(error) < _POWER_TOLERANCE * jnp.abs(slope)
    return value + (slope - jnp.where(is_rounding, error, 0.0)) * u


def _find_affine_log(dist: BoundDistribution, form: StandardForm) -> AffineLog | None:
    """log x as an affine function of the T of `form`, if it is one."""
    family, standardization = form.family, get_parameter_standardization(dist)
    leaf, hint = find_statistic_leaves(family).logarithm, family.spec.log_observation
    is_scaling = standardization.shift is None and not standardization.is_matrix
    if not is_scaling or (leaf is None and hint is None):
        return None
    log_scale = 0.0 if standardization.scale is None else jnp.log(standardization.scale)

    def compute_log(statistic: Tree) -> Array:
        t = form.restore_statistic(statistic)
        log_z = family.call_with_constants(hint, t) if hint else jax.tree.leaves(t)[leaf or 0]
        return log_scale + log_z

    return compute_log


def _find_log_linear_moments(
    dist: BoundDistribution, function: Transform | None, form: StandardForm
) -> tuple[LogLinearMoments, Array] | None:
    """The moments of |function(x)|, if its log is affine in T; and the sign of function(x)."""
    family = form.family
    if family.spec.has_numerical_log_partition and count_outcomes(family.support):
        return None
    log_x, ones = _find_affine_log(dist, form), jnp.ones(family.event_shape)
    if function is None:
        return log_x and (LogLinearMoments(family, form.eta, log_x, is_observation=True), ones)
    kinds, leaf = _classify_function(dist, function), find_statistic_leaves(family).identity

    def compute_log_value(x: Array) -> Array:
        return jnp.log(jnp.abs(function(x)))

    def compute_log_power(statistic: Tree) -> Array:
        assert log_x is not None
        return _evaluate_affine(lambda u: compute_log_value(jnp.exp(u)), log_x(statistic))

    def compute_exponent(statistic: Tree) -> Array:
        x = form.from_statistic(jax.tree.leaves(statistic)[leaf or 0])
        return _evaluate_affine(compute_log_value, x)

    if Form.POWER in kinds and log_x:
        return LogLinearMoments(family, form.eta, compute_log_power), jnp.sign(function(ones))
    if Form.EXPONENTIAL in kinds and leaf is not None:
        return LogLinearMoments(family, form.eta, compute_exponent), jnp.sign(function(0 * ones))
    return None


def _list_cuts(dist: BoundDistribution) -> list[Array]:
    """A bijector such as the sigmoid is nonlinear near the middle of the support, at any mean."""
    support, middle = dist.family.spec.static_support, dist.bound_family.get_example()
    has_bound = math.isfinite(support.low) or math.isfinite(support.high)
    if support.ndim or support.is_discrete or has_bound:
        return [middle]
    return [middle, middle - _SATURATION_DISTANCE, middle + _SATURATION_DISTANCE]


def _integrate_moment(
    dist: BoundDistribution, function: Transform | None, compute: Computation
) -> Tree:
    """With no `function` the integral is over z, where a batch may share one integral."""
    cuts = [] if function is None else _list_cuts(dist)
    return run_integration(dist, compute, _REMEDY, cuts, function is None, is_moment=True)


def _integrate_mean(dist: BoundDistribution, function: Transform | None = None) -> Array:
    """E[function(x)], or the standardized E[z] if there is no `function`."""
    quantity = function or jnp.asarray
    return _integrate_moment(dist, function, lambda mean: mean(lambda x, _: quantity(x), MIN_FLOOR))


def _compute_mean_angle(dist: BoundDistribution) -> Array:
    """E[z] for an angle. It is 0, with no integral, if the density is even about its center."""
    _, eta, family = standardize_distribution(dist)
    integrand = jax.vmap(family.create_integrand(eta))
    points = jnp.asarray(generate_irregular_values(4))
    left, right = (integrand(sign * points).log_value for sign in (-1, 1))
    return compute_if_any(jnp.any(left != right), lambda: _integrate_mean(dist), jnp.zeros(()))


def _integrate_increments(dist: BoundDistribution, function: Transform) -> Array:
    """The variance of a function whose values round to a few floats, from its slope."""
    standardization = standardize_at_anchor(dist).standardization

    def integrate_deviations(mean: Integrator) -> Array:
        center = lax.stop_gradient(mean(lambda z, _: z, MIN_FLOOR))

        def compute_change(z: Array) -> Array:
            step = standardization.apply_scale(z - center)
            return compute_increment(function, standardization.from_standard(center), step)

        offset = mean(lambda z, _: compute_change(z), MIN_FLOOR)
        return mean(lambda z, _: (compute_change(z) - offset) ** 2, MIN_FLOOR)

    args = dist, integrate_deviations, _REMEDY, _list_cuts(dist)
    return run_integration(*args, is_standardized=True, is_smooth=False, is_moment=True)
