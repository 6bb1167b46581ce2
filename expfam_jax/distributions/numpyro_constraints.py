"""NumPyro constraints for supports, and their maps from unconstrained space.

A support takes NumPyro's own constraint where there is one, since its tools recognise those.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints, transforms

from ..backend.batching import Shape, broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.trees import Tree, is_traced
from ..core.bound_family import BoundFamily, create_example_family
from ..domains import array_supports
from ..domains.correlation import CorrelationMatrices
from ..domains.manifolds import Torus
from ..domains.supports import Circle, Domain, Integers, Interval
from .support_sets import FamilySupport, IndependentSupport, SupportSet, UnionSupport

_OWN_CONSTRAINTS: dict[type, constraints.Constraint] = {
    Circle: constraints.circular,
    Torus: constraints.independent(constraints.circular, 1),
    CorrelationMatrices: constraints.corr_matrix,
    array_supports.Simplex: constraints.simplex,
    array_supports.PositiveDefinite: constraints.positive_definite,
    array_supports.LowerCholesky: constraints.lower_cholesky,
}


class _Node:
    """Flattens the attributes in `_leaf_names`, as the `tree_unflatten` of NumPyro expects."""

    _leaf_names: tuple[str, ...] = ()

    def tree_flatten(self) -> Tree:
        names = self._leaf_names
        static = {n: v for n, v in vars(self).items() if n not in (*names, "_inv")}
        return tuple(getattr(self, name) for name in names), (names, static)


class SupportConstraint(_Node, constraints.Constraint):
    """Any support. `transform` maps unconstrained space onto it, or is None if nothing can."""

    _leaf_names = ("support", "transform")

    def __init__(
        self, support: SupportSet, event_dim: int, transform: transforms.Transform | None = None
    ) -> None:
        self.support, self.transform = support, transform
        self.event_dim, self.is_discrete = event_dim, support.is_discrete

    def __call__(self, x: Array) -> Array:
        return self.support.contains_value(x)

    def __repr__(self) -> str:
        return repr(self.support)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.support._get_example(), jnp.shape(prototype))


@transforms.biject_to.register(SupportConstraint)
def _get_transform(constraint: SupportConstraint) -> transforms.Transform:
    if constraint.transform is None:
        raise ValueError(
            f"A latent site in {constraint.support.description} has no unconstrained coordinates, "
            "which gradient-based inference needs. Observe it, or give each part its own site."
        )
    return constraint.transform


class _BoundsTransform(_Node, transforms.Transform):
    """The maps that NumPyro uses for intervals, where it is unknown which bounds are infinite."""

    _leaf_names = ("low", "high")
    sign = 1

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = low, high

    def _get_finite_bounds(self) -> tuple[Array, Array, Array, Array]:
        has_low, has_high = self.low > -jnp.inf, self.high < jnp.inf
        return jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0), has_low, has_high

    def __call__(self, u: Array) -> Array:
        low, high, has_low, has_high = self._get_finite_bounds()
        distance = jnp.exp(jnp.where(has_low ^ has_high, u, 0))
        from_low = low + jnp.where(has_high, (high - low) * jax.nn.sigmoid(u), distance)
        x = jnp.where(has_low, from_low, jnp.where(has_high, high - distance, u))
        return jnp.where(x > self.high, self.high, x)

    def _inverse(self, x: Array) -> Array:
        low, high, has_low, has_high = self._get_finite_bounds()
        below, above = (
            jnp.log(jnp.where(has_low, x - low, 1)),
            jnp.log(jnp.where(has_high, high - x, 1)),
        )
        return jnp.where(has_low, below - above, jnp.where(has_high, above, x))

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: Tree = None) -> Array:
        low, high, has_low, has_high = self._get_finite_bounds()
        log_width = jnp.log(jnp.where(has_low & has_high, high - low, 1))
        between = log_width + u - 2 * jax.nn.softplus(u)
        return jnp.where(has_low & has_high, between, jnp.where(has_low | has_high, u, 0))


class _StereographicTransform(_Node, transforms.Transform):
    """The projection of d − 1 coordinates onto the unit sphere, from its last axis."""

    domain, codomain = constraints.real_vector, constraints.sphere

    def __call__(self, u: Array) -> Array:
        square = jnp.sum(u * u, -1, keepdims=True)
        return jnp.concatenate([2 * u, square - 1], -1) / (square + 1)

    def _inverse(self, x: Array) -> Array:
        return x[..., :-1] / (1 - x[..., -1:])

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: Tree = None) -> Array:
        return u.shape[-1] * (math.log(2) - jnp.log1p(jnp.sum(u * u, -1)))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


@functools.lru_cache(1024)
def _list_independent_entries(domain: Domain, size: int | None) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.flatnonzero(domain.get_independent_mask(jnp.zeros(domain.get_shape(size))))


def _fill_domain(u: Array, domain: Domain, size: int | None) -> Array:
    shape = domain.get_shape(size)
    entries = jnp.zeros(math.prod(shape)).at[_list_independent_entries(domain, size)].set(u)
    return domain.from_unconstrained(entries.reshape(shape))


def _extract_coordinates(x: Array, domain: Domain, size: int | None) -> Array:
    return domain.to_unconstrained(x).ravel()[_list_independent_entries(domain, size)]


def _compute_log_volume(u: Array, domain: Domain, size: int | None) -> Array:
    """The log-Jacobian of the entries of x that lie where the independent coordinates do."""
    jacobian = jax.jacfwd(_fill_domain)(u, domain, size).reshape(-1, len(u))
    return jnp.linalg.slogdet(jacobian[_list_independent_entries(domain, size)])[1]


@jit_in_float64
def _map_domain(
    values: Array, *, function: Any, ndim: int, domain: Domain, size: int | None
) -> Array:
    return broadcast_map(lambda value: function(value, domain, size), (values,), [ndim])


class _DomainTransform(_Node, transforms.Transform):
    """A `Domain`'s own coordinates, as a vector of the independent ones."""

    domain = constraints.real_vector

    def __init__(self, values: Domain, size: int | None) -> None:
        self.values, self.size = values, size

    @property
    def codomain(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.values.ndim)

    def _apply_function(self, function: Any, array: Array, ndim: int) -> Array:
        return _map_domain(array, function=function, ndim=ndim, domain=self.values, size=self.size)

    def __call__(self, u: Array) -> Array:
        return self._apply_function(_fill_domain, u, 1)

    def _inverse(self, x: Array) -> Array:
        return self._apply_function(_extract_coordinates, x, self.values.ndim)

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: Tree = None) -> Array:
        return self._apply_function(_compute_log_volume, u, 1)

    def forward_shape(self, shape: Shape) -> Shape:
        return shape[:-1] + self.values.get_shape(self.size)

    def inverse_shape(self, shape: Shape) -> Shape:
        count = len(_list_independent_entries(self.values, self.size))
        return (*shape[: len(shape) - self.values.ndim], count)


@jit_in_float64
def _map_bijector(family: BoundFamily, values: Array, *, method: str) -> Array:
    ndims = [*get_event_ndims(family), len(family.event_shape)]
    return broadcast_map(
        lambda f, value: getattr(f.bijector, method)(value), (family, values), ndims
    )


class _BijectorTransform(_Node, transforms.Transform):
    """The map of a transformed family of vectors or matrices."""

    _leaf_names = ("family",)

    def __init__(self, family: BoundFamily) -> None:
        self.family = family

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.family.event_shape))

    @property
    def codomain(self) -> constraints.Constraint:
        return self.domain

    def __call__(self, y: Array) -> Array:
        return _map_bijector(self.family, y, method="forward")

    def _inverse(self, x: Array) -> Array:
        return _map_bijector(self.family, x, method="inverse")

    def log_abs_det_jacobian(self, y: Array, x: Array, intermediates: Tree = None) -> Array:
        return _map_bijector(self.family, y, method="compute_log_jacobian")


def _to_scalar(bound: Array) -> Any:
    """A concrete bound as a number if all its entries are equal, and otherwise as a host array."""
    values = np.asarray(bound)
    return values.flat[0].item() if values.size and np.all(values == values.flat[0]) else values


def _constrain_integers(low: Any, high: Any) -> constraints.Constraint | None:
    if np.all(np.isfinite(low)) and np.all(np.isfinite(high)):
        ends = np.asarray(low, int)[()], np.asarray(high, int)[()]
        is_boolean = np.all(low == 0) and np.all(high == 1)
        return constraints.boolean if is_boolean else constraints.integer_interval(*ends)
    if np.all(np.isfinite(low)) and np.all(np.isinf(high)):
        is_count = np.all(low == 0)
        return (
            constraints.nonnegative_integer if is_count else constraints.integer_greater_than(low)
        )
    return None


def _constrain_reals(low: Any, high: Any) -> constraints.Constraint | None:
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    if has_low.any() != has_low.all() or has_high.any() != has_high.all():
        return None
    if has_low.all() and has_high.all():
        is_unit = np.all(low == 0) and np.all(high == 1)
        return constraints.unit_interval if is_unit else constraints.interval(low, high)
    if has_low.all():
        return constraints.positive if np.all(low == 0) else constraints.greater_than_eq(low)
    return constraints.less_than_eq(high) if has_high.all() else constraints.real


def _constrain_entries(support: SupportSet, event_dim: int) -> constraints.Constraint:
    """For a set that only bounds each entry, among either the integers or the reals."""
    bounds, is_discrete = support._get_bounds(), support.is_discrete
    if not is_traced(bounds):
        constrain = _constrain_integers if is_discrete else _constrain_reals
        if (constraint := constrain(*map(_to_scalar, bounds))) is not None:
            return constraints.independent(constraint, event_dim) if event_dim else constraint
    if is_discrete:
        return SupportConstraint(support, event_dim)
    transform = transforms.IndependentTransform(_BoundsTransform(*bounds), event_dim)
    return SupportConstraint(support, event_dim, transform)


def _is_bounded_entrywise(part: FamilySupport) -> bool:
    """Whether bounds on each entry describe the set, among either the integers or the reals."""
    spec = part.family.spec
    base, declared = spec.static_support, spec.static_observed_support
    if base.is_discrete:
        return isinstance(declared, Integers)
    if base.has_atom or base.is_complex:
        return False
    if isinstance(declared or base, Circle):
        return spec.is_truncated or spec.is_transformed
    return isinstance(declared, Interval) or not base.ndim


def _create_transform(family: BoundFamily) -> transforms.Transform | None:
    """The map onto a continuous set for which NumPyro has no constraint."""
    spec, kind = family.spec, family.spec.static_support
    if kind.is_discrete or kind.has_atom or kind.is_complex:
        return None
    if spec.is_transformed:
        base = create_constraint(FamilySupport(family.base_family), kind.ndim)
        return transforms.ComposeTransform([transforms.biject_to(base), _BijectorTransform(family)])
    if isinstance(kind, array_supports.Sphere):
        return _StereographicTransform()
    is_static = isinstance(spec.support, Domain)
    return (
        _DomainTransform(kind, family.event_size)
        if is_static and isinstance(kind, Domain)
        else None
    )


def create_constraint(support: SupportSet, event_dim: int) -> constraints.Constraint:
    """The constraint on observations with `event_dim` axes."""
    if isinstance(support, IndependentSupport):
        ndim = len(support.shape)
        return constraints.independent(create_constraint(support.base, event_dim - ndim), ndim)
    if all(map(_is_bounded_entrywise, support._parts)) and not support.has_atom:
        return _constrain_entries(support, event_dim)
    if isinstance(support, UnionSupport) and isinstance(support.base, FamilySupport):
        family = support.base.family
        if support.base._static_set and not family.spec.is_transformed:
            # Every component has this set, whatever its constants.
            support = FamilySupport(create_example_family(family.spec, family.event_size))
    if not isinstance(support, FamilySupport):
        return SupportConstraint(support, event_dim)
    spec = support.family.spec
    if (own := _OWN_CONSTRAINTS.get(type(spec.static_observed_support))) is not None:
        return own
    if type(spec.static_support) is array_supports.Complex:
        return (
            constraints.independent(constraints.complex, event_dim)
            if event_dim
            else constraints.complex
        )
    return SupportConstraint(support, event_dim, _create_transform(support.family))
