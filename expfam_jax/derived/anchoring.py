"""The standardized coordinates in which every derived quantity is computed.

The mass of a truncated distribution may lie very close to one point, its anchor. In a far tail or a
narrow interval, neither x nor ⟨η, T(x)⟩ has enough digits to resolve it. T and log h are then
replaced by their differences from the anchor, which adds a linear function to A and preserves the
density. If the anchor is a bound, the variable z ≥ 0 is the distance from it.
"""

from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.platforms import prevent_recompute
from ..backend.precision import EPSILON
from ..backend.reductions import compute_absolute_dot, compute_dot
from ..backend.trees import Tree, pytree, select_tree
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    compute_standard_form,
    compute_standardized_natural,
    standardize_distribution,
)
from ..core.bound_family import BoundFamily, StandardizedFamily
from ..core.inspection import find_statistic_leaves
from ..core.normalizer import count_outcomes
from ..domains.symmetries import Standardization
from ..domains.truncated_support import ShiftedSupport, TruncatedSupport
from ..numerics.implicit import evaluate_with_slope
from ..numerics.integral import Integrand, Term

# A point is an anchor if the mass lies within this fraction of its magnitude.
_MAX_ANCHOR_WIDTH = 2.0**-6
# Within this fraction, rounding x costs over 1e-11, so z is the distance from the bound.
_MAX_SHIFT_WIDTH = 2.0**-12
# The mass is negligible where the log-density has decreased by this much.
_LOG_DENSITY_RANGE = 50.0


@pytree
class StandardForm:
    """A distribution's η and family in the coordinate z that `standardization` defines."""

    standardization: Standardization
    eta: Tree
    family: BoundFamily

    @property
    def direction(self) -> Array | float:
        """−1 where z decreases as x increases, and otherwise 1."""
        return 1.0

    @property
    def log_jacobian(self) -> Array | float:
        return self.family.compute_log_jacobian(self.standardization)

    def to_standard(self, x: Array) -> Array:
        return self.family.standardize_observation(self.standardization, x)

    def from_standard(self, z: Array) -> Array:
        return self.family.spec.symmetry.unstandardize_observation(self.standardization, z)

    def from_statistic(self, leaf: Array) -> Array:
        """Return x, given the leaf of the family's T that is the identity."""
        return self.from_standard(leaf)

    def restore_statistic(self, statistic: Tree) -> Tree:
        """Convert the family's T to the coordinates of `get_parameter_standardization`."""
        return statistic


class Anchor(NamedTuple):
    """In the coordinates of `get_parameter_standardization`, x is `origin + direction * z`.

    An element of a batch that has no anchor has a direction of 1, and zeros in the other fields.
    """

    point: Array
    origin: Array
    direction: Array
    # These hold the value and three derivatives at `point`.
    statistic: list[Tree]
    log_base: list[Array]

    def subtract_from(
        self, function: Callable[[Array], Tree], derivatives: list[Tree], z: Array
    ) -> tuple[Tree, Tree]:
        """The change in `function` from the anchor to z, and the magnitude that sets its error."""
        step = (self.origin - self.point) + self.direction * z

        def subtract_leaf(
            end: Array, start: Array, slope: Array, second: Array, third: Array
        ) -> tuple[Array, Array]:
            direct, series = end - start, step * (slope + step * (second + step * third / 3) / 2)
            size = lax.stop_gradient(jnp.abs(end) + jnp.abs(start) + jnp.abs(self.point * slope))
            # The series is used only where it is within the rounding error of the difference.
            agrees = (self.point != 0) & (jnp.abs(series - direct) < 4 * EPSILON * size)
            return jnp.where(agrees, series, direct), jnp.where(agrees, jnp.abs(series), size)

        values = function(self.origin + self.direction * z)
        pairs = jax.tree.map(subtract_leaf, values, *derivatives)
        return jax.tree.transpose(jax.tree.structure(values), jax.tree.structure((0, 0)), pairs)


@pytree
class AnchoredFamily(StandardizedFamily):
    """A family in z, whose T and log h are differences from its anchor."""

    anchor: Anchor

    @property
    def support(self) -> TruncatedSupport:
        support, direction = self.unstandardized_support, self.anchor.direction

        def standardize_bound(bound: Array) -> Array:
            # An infinite bound would give an undefined derivative.
            is_finite = jnp.isfinite(bound)
            z = self.standardization.to_standard(jnp.where(is_finite, bound, 0.0))
            return jnp.where(is_finite, z, direction * lax.stop_gradient(bound))

        bounds = [standardize_bound(jnp.asarray(b, float)) for b in (support.low, support.high)]
        return ShiftedSupport(support, *select_tree(direction > 0, bounds, bounds[::-1]))

    def _compute_statistic_terms(self, z: Array) -> tuple[Tree, Tree]:
        return self.anchor.subtract_from(super().compute_statistic, self.anchor.statistic, z)

    def _compute_log_base_terms(self, z: Array) -> tuple[Array, Array]:
        return self.anchor.subtract_from(super().compute_log_base, self.anchor.log_base, z)

    @override
    def compute_statistic(self, x: Array) -> Tree:
        return self._compute_statistic_terms(x)[0]

    @override
    def compute_log_base(self, x: Array) -> Array:
        return self._compute_log_base_terms(x)[0]

    @override
    def create_integrand(self, eta: Tree) -> Integrand:
        exponents = self.add_offset(eta)

        def compute_term(z: Array) -> Term:
            statistic, magnitudes = self._compute_statistic_terms(z)
            log_base, base_magnitude = self._compute_log_base_terms(z)
            value = compute_dot(exponents, jax.tree.map(prevent_recompute, statistic)) + log_base
            return Term(value, compute_absolute_dot(exponents, magnitudes) + base_magnitude)

        return compute_term


@pytree
class AnchoredForm(StandardForm):
    """The standard form about an anchor."""

    family: AnchoredFamily
    statistic_standardization: Standardization

    @property
    def direction(self) -> Array:
        return self.family.anchor.direction

    @override
    def from_statistic(self, leaf: Array) -> Array:
        return self.statistic_standardization.from_standard(leaf)

    @override
    def restore_statistic(self, statistic: Tree) -> Tree:
        return jax.tree.map(jnp.add, statistic, self.family.anchor.statistic[0])


def get_parameter_standardization(dist: BoundDistribution) -> Standardization:
    """The standardization in which `standardize_at_anchor` gives η."""
    standardization = compute_standard_form(dist)[0]
    # Derivatives then pass through η. Through a truncation's bounds they cancel in a far tail.
    return lax.stop_gradient(standardization) if dist.family.spec.is_truncated else standardization


def standardize_at_anchor(dist: BoundDistribution) -> StandardForm:
    """The standard form of `dist`, about its anchor if it is truncated and has one."""
    if not dist.family.spec.is_truncated:
        return StandardForm(*standardize_distribution(dist))
    standardization = get_parameter_standardization(dist)
    eta = compute_standardized_natural(standardization, dist)
    return attach_anchor(dist.bound_family, standardization, eta)


def attach_anchor(family: BoundFamily, standardization: Standardization, eta: Tree) -> StandardForm:
    """The form about the anchor, for an η in a `standardization` that preserves the order of x."""
    spec, standard = family.spec, family.with_standardization(standardization)
    has_atom = spec.static_support.has_atom or spec.variant.zero_modifier
    if spec.inner or has_atom or count_outcomes(spec.static_support):
        return StandardForm(standardization, eta, standard)
    shift = 0.0 if standardization.shift is None else standardization.shift
    scale = 1.0 if standardization.scale is None else standardization.scale
    frozen, bounds = lax.stop_gradient(standard), lax.stop_gradient(family).support
    width = (bounds.high - bounds.low) / scale
    point, side = _choose_anchor(frozen, lax.stop_gradient(clamp_infinite(eta)), width)
    safe_point = jnp.where(point != 0, point, frozen.support.get_example(None))
    functions = standard.compute_statistic, standard.compute_log_base
    derivatives = [_list_derivatives(function, safe_point, 3) for function in functions]
    derivatives = jax.tree.map(lambda value: jnp.where(point != 0, value, 0.0), derivatives)
    is_shifted, direction = side != 0, jnp.where(side < 0, -1.0, 1.0)
    anchor = Anchor(point, jnp.where(is_shifted, point, 0.0), direction, *derivatives)
    bound = jnp.where(side < 0, bounds.high, bounds.low)
    local = Standardization(jnp.where(is_shifted, bound, shift), direction * scale)
    anchored = AnchoredFamily(spec, family.event_size, family.fixed_params, local, anchor)
    anchor_x = jnp.where(is_shifted, bound, standardization.from_standard(point))
    return AnchoredForm(local, eta, anchored, Standardization(anchor_x, standardization.scale))


def estimate_center(family: BoundFamily, mean_statistic: Tree) -> Array:
    """E[z] or exp E[log z], if T has such a leaf; and otherwise any point of the support."""
    leaves, means = find_statistic_leaves(family), jax.tree.leaves(mean_statistic)
    if leaves.identity is not None:
        return means[leaves.identity]
    if leaves.logarithm is not None:
        return jnp.exp(means[leaves.logarithm])
    return family.support.get_example(None)


def _list_derivatives(function: Callable[[Array], Tree], x: Array, order: int) -> list[Tree]:
    """The value of `function` at x, followed by its derivatives up to `order`."""
    if not order:
        return [function(x)]
    values, slopes = evaluate_with_slope(lambda x: _list_derivatives(function, x, order - 1), x)
    return [*values, slopes[-1]]


def _estimate_mode(family: BoundFamily, eta: Tree) -> Array:
    """A point in the bulk of the untruncated distribution, or NaN if its A does not give one."""
    spec = family.spec.root_spec
    if spec.has_numerical_log_partition or find_statistic_leaves(family) == (None, None):
        return jnp.full((), jnp.nan)
    untruncated = family.with_spec(spec, family.fixed_params)
    mode = estimate_center(family, jax.grad(untruncated.compute_log_partition)(eta))
    return jnp.round(mode) if family.support.is_discrete else mode


def _choose_anchor(family: BoundFamily, eta: Tree, width: Array | float) -> tuple[Array, Array]:
    """The anchor, or 0; and 1 or −1 if z is the distance from the lower or upper bound, or 0."""
    support, integrand = family.support, family.create_integrand(eta)

    def score_point(point: Array, inward: Array) -> tuple[Array, Array]:
        value, slope, curvature = _list_derivatives(lambda x: integrand(x).log_value, point, 2)
        slope, concavity = inward * slope, jnp.maximum(-curvature, 0.0)
        # At `radius` the quadratic model has decreased by _LOG_DENSITY_RANGE.
        root = jnp.hypot(slope, jnp.sqrt(2 * _LOG_DENSITY_RANGE * concavity))
        radius = jnp.minimum(2 * _LOG_DENSITY_RANGE / (root - slope), width)
        radius = jnp.ceil(radius) if support.is_discrete else radius
        end = integrand(point + inward * radius)
        error = end.log_value - value - radius * (slope + radius * curvature / 2)
        # Near a singularity of T the model fails, and says nothing about where the mass lies.
        is_smooth = jnp.abs(error) < 1 + 16 * EPSILON * (end.size + jnp.abs(point * slope))
        is_narrow = radius < _MAX_ANCHOR_WIDTH * jnp.abs(point)
        is_anchor = is_narrow & is_smooth & jnp.isfinite(point)
        is_anchor &= (point >= support.low) & (point <= support.high)
        return jnp.where(is_anchor, value, -jnp.inf), radius < _MAX_SHIFT_WIDTH * jnp.abs(point)

    points = jnp.array([support.low, support.high, _estimate_mode(family, eta)], float)
    scores, needs_shift = jax.vmap(score_point)(points, jnp.array([1.0, -1.0, 1.0]))
    # A bound that is an anchor is near enough to any mode, and preserves more digits.
    index = jnp.where(scores[:2].max() > -jnp.inf, jnp.argmax(scores[:2]), 2)
    is_chosen = (jnp.arange(3) == index) & (scores > -jnp.inf)
    sides = jnp.where(is_chosen & needs_shift, jnp.array([1.0, -1.0, 0.0]), 0.0)
    return jnp.where(is_chosen, points, 0.0).sum(), sides.sum()
