"""The log-density."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.branches import checkpoint_if_any, run_fallback
from ..backend.event_ndims import Scalars
from ..backend.platforms import prevent_recompute
from ..backend.reductions import (
    compute_absolute_dot,
    compute_dot,
    is_true_for_all,
    reduce_all,
    sum_entries,
)
from ..backend.trees import Tree, substitute_safe_input
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_natural,
    compute_full_natural,
    find_base_distribution,
    restore_infinity,
    restore_limit,
)
from ..core.bound_family import BoundFamily
from ..core.convergence import get_probe_distances
from ..domains.supports import Interval, Support
from ..domains.symmetries import Values
from ..numerics import student
from ..numerics.quadrature import LogDensity
from .anchoring import StandardForm, standardize_at_anchor
from .asymptotes import find_endpoint
from .zero_mixture import find_zero_mixture

type Deferred = Callable[[], Array]

# A numerical A has no double-double form. Terms this many times their sum leave under six digits.
_MAX_NUMERICAL_CANCELLATION = 2.0**33
# Infinite terms cancel if their weighted growth is below this rounding error.
_GROWTH_TOLERANCE = 1e-13


class SumWithMagnitude(NamedTuple):
    """A sum, and the total magnitude of its terms, which bounds its rounding error."""

    value: Scalars
    magnitude: Scalars


class ExponentialDensity:
    """The density of a standardized exponential family. Its entropy and KL are derived from A."""

    def compute_terms(
        self, family: BoundFamily, eta: Tree, z: Array, normalized: bool = False
    ) -> SumWithMagnitude:
        """The log-density, for z in the closed support. `normalized` says that A(η) is 0."""
        clamped = clamp_natural(family, eta)
        log_partition = jnp.zeros(()) if normalized else family.compute_log_partition(clamped)
        value, magnitude = self._sum_terms(family, family.add_offset(clamped), log_partition, z)
        value = restore_infinity(value, eta) if family.spec.allows_infinite_natural else value
        return SumWithMagnitude(value, magnitude)

    def compute_interior_terms(
        self, family: BoundFamily, eta: Tree, z: Array, normalized: bool
    ) -> SumWithMagnitude:
        """`compute_terms` with no branches. It is not finite where η or z is on a boundary."""
        log_partition = jnp.zeros(()) if normalized else family.compute_log_partition(eta)
        terms = compute_statistic_and_base(family, z)
        return _sum_weighted_terms(family.add_offset(eta), terms, log_partition)

    def _sum_terms(
        self, family: BoundFamily, exponents: Tree, log_partition: Array, z: Array
    ) -> SumWithMagnitude:
        return _sum_density_terms(family, exponents, log_partition, z)

    def compute_entropy(self, family: BoundFamily, derive: Deferred) -> Array:
        """The standardized entropy. `derive` computes it from A, T and h."""
        return derive()

    def compute_divergence(self, derive: Deferred, integrate: Deferred) -> Array:
        """A KL divergence. `derive` computes it from A, and `integrate` from the densities."""
        return derive()


class FormulaDensity(ExponentialDensity):
    """A density whose `inner` hint gives ⟨η, T(z)⟩ with no separate terms, and so no branches."""

    @override
    def compute_interior_terms(
        self, family: BoundFamily, eta: Tree, z: Array, normalized: bool
    ) -> SumWithMagnitude:
        value = self.compute_terms(family, eta, z, normalized).value
        value += jnp.where(is_true_for_all(jnp.isfinite, eta), 0.0, jnp.nan)
        return SumWithMagnitude(value, jnp.zeros(()))

    @override
    def _sum_terms(
        self, family: BoundFamily, exponents: Tree, log_partition: Array, z: Array
    ) -> SumWithMagnitude:
        exponents, log_partition = jax.tree.map(prevent_recompute, (exponents, log_partition))
        value = family.compute_inner_product(exponents, z) - log_partition
        return SumWithMagnitude(value + family.compute_log_base(z), jnp.abs(log_partition))


class ScaleMixtureDensity(FormulaDensity):
    """Student's t, which is no exponential family. Its standardized density depends on df alone."""

    @override
    def compute_terms(
        self, family: BoundFamily, eta: Tree, z: Array, normalized: bool = False
    ) -> SumWithMagnitude:
        df = family.get_constants()["df"]
        value = student.compute_log_density(df, sum_entries(z * z), z.size)
        return SumWithMagnitude(value, jnp.abs(value))

    @override
    def compute_entropy(self, family: BoundFamily, derive: Deferred) -> Array:
        return student.compute_entropy(family.get_constants()["df"], family.event_size or 1)

    @override
    def compute_divergence(self, derive: Deferred, integrate: Deferred) -> Array:
        return integrate()


def select_density(family: BoundFamily) -> ExponentialDensity:
    if family.spec.is_scale_mixture:
        return ScaleMixtureDensity()
    return ExponentialDensity() if family.spec.inner is None else FormulaDensity()


class StandardPoint(NamedTuple):
    """An observation, and the distribution, in the standardized coordinates of the base family."""

    arguments: tuple[BoundFamily, Tree, Array, bool]  # Those of `compute_terms`.
    log_jacobian: Array | float  # Of any bijector.
    is_inside: Array


def standardize_point(
    dist: BoundDistribution, form: StandardForm, x: Array, values: Values | None = None
) -> StandardPoint:
    """`values` is as in `BoundFamily.transform_inverse`."""
    y, log_jacobian, is_inside = form.family.transform_inverse(x, values)
    normalized = form.family.spec.symmetry.normalized and not dist.holds_natural
    eta = compute_full_natural(dist) if normalized else form.eta
    return StandardPoint(
        (form.family, eta, form.to_standard(y), normalized), log_jacobian, is_inside
    )


def compute_log_prob(dist: BoundDistribution, x: Array) -> Array:
    return compute_log_prob_terms(dist, x).value


def compute_log_prob_terms(dist: BoundDistribution, x: Array) -> SumWithMagnitude:
    if (mixture := find_zero_mixture(dist)) is not None:
        value, magnitude = compute_log_prob_terms(mixture.parent, mixture.get_parent_argument(x))
        return SumWithMagnitude(mixture.compute_log_prob(x, value), magnitude * (x != 0))
    form = standardize_at_anchor(dist)
    family, spec = form.family, form.family.spec
    arguments, log_jacobian, is_inside = standardize_point(dist, form, x, dist.values)
    value, magnitude = select_density(family).compute_terms(*arguments)
    value = restore_limit(value, dist) if family.needs_stand_in else value
    value -= form.log_jacobian
    if spec.is_transformed:
        # On the boundary the Jacobian may be infinite too, and the limit is then undetermined.
        value = jnp.where(jnp.isnan(value - log_jacobian), -jnp.inf, value - log_jacobian)
    if spec.has_numerical_log_partition:
        is_lost = magnitude > _MAX_NUMERICAL_CANCELLATION * jnp.maximum(jnp.abs(value), 1.0)
        value = jnp.where(is_lost, jnp.nan, value)
    # The minimum is NaN if x is NaN, and otherwise −∞.
    value = jnp.where(is_inside, value, lax.stop_gradient(sum_entries(jnp.minimum(x, -jnp.inf))))
    for is_near, extrapolate in _list_extrapolations(dist, x):
        is_near &= dist.bound_family.observed_support.contains_in_closure(x)
        value = run_fallback(is_near, extrapolate, value)
    return SumWithMagnitude(value, magnitude)


def compute_log_density(family: BoundFamily, eta: Tree, x: Array) -> Array:
    """⟨η, T(x)⟩ − A(η) + log h(x), for x in the support or on its boundary."""
    return select_density(family).compute_terms(family, eta, x).value


def build_frozen_log_density(family: BoundFamily, eta: Tree) -> LogDensity:
    """The log-density, which is −∞ outside the support, with no derivative in `family` or η."""
    family, eta = lax.stop_gradient((family, eta))
    support = family.support
    return lambda x: jnp.where(
        support.contains_in_closure(x), compute_log_density(family, eta, x), -jnp.inf
    )


def _list_extrapolations(dist: BoundDistribution, x: Array) -> list[tuple[Array, Deferred]]:
    """For each bijector that can saturate, innermost first: where it does, and the log-density."""
    if not dist.family.spec.is_transformed or (source := find_base_distribution(dist)) is None:
        return []
    base, bijector = source[0], dist.bound_family.bijector
    y = bijector.inverse(x)

    def add_jacobian(compute: Deferred) -> Deferred:
        return lambda: compute() - bijector.compute_log_jacobian(y)

    inner = [(is_near, add_jacobian(compute)) for is_near, compute in _list_extrapolations(base, y)]
    if (endpoint := find_endpoint(base, bijector, y)) is None:
        return inner

    def compute_at_node(y: Array) -> Array:
        return compute_log_prob(base, y) - bijector.compute_log_jacobian(y)

    def evaluate_asymptote() -> Array:
        return endpoint.fit_asymptote(bijector, compute_at_node).compute_log_value(x)

    return [*inner, (endpoint.is_near & (x != endpoint.image), evaluate_asymptote)]


def compute_statistic_and_base(family: BoundFamily, x: Array) -> tuple[Tree, Array]:
    """T(x) and log h(x), which are the terms of a log-density that depend on x."""
    return family.compute_statistic(x), family.compute_log_base(x)


def _can_entries_be_zero(support: Support) -> bool:
    return bool(support.ndim) and not support.is_discrete and bool(support.low == 0)


def _sum_weighted_terms(exponents: Tree, terms: Tree, log_partition: Array) -> SumWithMagnitude:
    """`terms` are T and log h. If A cancels them, it is no larger than they are."""
    weights = (exponents, 1.0)
    value = compute_dot(weights, terms) - log_partition
    return SumWithMagnitude(value, compute_absolute_dot(weights, terms))


def _sum_density_terms(
    family: BoundFamily, exponents: Tree, log_partition: Array, x: Array
) -> SumWithMagnitude:
    def sum_with_boundaries() -> SumWithMagnitude:
        # On a boundary T or log h may be infinite. The log-density is then infinite too, unless
        # those terms cancel, as in 0 · log 0.
        terms, offset = compute_statistic_and_base(family, x), log_partition
        for is_on_boundary, growth in _measure_boundary_growth(family, x, terms):
            terms = jax.tree.map(
                lambda t, g, on=is_on_boundary: jnp.where(on & (g != 0), 0.0, t), terms, growth
            )
            total = lax.stop_gradient(compute_dot((exponents, 1.0), growth))
            is_infinite = is_on_boundary & (jnp.abs(total) > _GROWTH_TOLERANCE)
            offset -= jnp.where(is_infinite, total * jnp.inf, 0.0)
        return _sum_weighted_terms(exponents, terms, offset)

    if not _can_entries_be_zero(support := family.support.untruncated):
        return sum_with_boundaries()
    is_interior, example = reduce_all(x > 0), support.get_example(family.event_size)
    safe_x = substitute_safe_input(is_interior, x, example, (exponents, log_partition))
    interior = _sum_weighted_terms(
        exponents, compute_statistic_and_base(family, safe_x), log_partition
    )
    return checkpoint_if_any(~is_interior, sum_with_boundaries, interior)


def _measure_boundary_growth(
    family: BoundFamily, x: Array, terms: Tree
) -> Iterator[tuple[Array | bool, Tree]]:
    """For each boundary: whether x is on it, and how fast each infinite term grows there."""
    family = lax.stop_gradient(family)
    support = family.support.untruncated
    if _can_entries_be_zero(support):
        yield True, jax.tree.map(lambda t: jnp.where(jnp.isinf(t), jnp.sign(t), 0.0), terms)
    if support.ndim or not isinstance(support, Interval):
        return

    def measure_growth(limit: Array, near: Array, far: Array) -> Array:
        return jnp.where(jnp.isinf(limit), jnp.nan_to_num(near - far, nan=near), 0.0)

    ends = zip((support.low, support.high), (1, -1), support.bounded, strict=True)
    for end, inward, is_bounded in ends:
        if is_bounded:
            steps = get_probe_distances(end)
            points = [end + inward * step for step in (0 * steps[0], *steps)]
            samples = [compute_statistic_and_base(family, point) for point in points]
            # XLA's comparisons treat a subnormal number as zero, but this library's log does not.
            is_on_boundary = (x == end) & ~is_true_for_all(jnp.isfinite, terms)
            yield is_on_boundary, jax.tree.map(measure_growth, *samples)
