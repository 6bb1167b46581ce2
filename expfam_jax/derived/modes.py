"""The mode: the highest point of the density of x."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.chunking import AUTO_CHUNK_SIZE, choose_chunk_size, map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.trees import attach_derivative, stop_gradient_unless
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_natural,
    clip_to_bounds,
    compute_parameter,
    find_base_distribution,
    is_valid,
)
from ..core.inspection import find_statistic_leaves, has_flat_base
from ..domains.array_supports import Compositions, Simplex, Sphere
from ..domains.manifolds import Torus
from ..domains.matrix_symmetries import Congruence
from ..domains.supports import Circle, Domain, Finite, Interval, Support
from ..numerics.quadrature import LogDensity
from ..numerics.scalar_maximum import (
    maximize_over_integers,
    maximize_over_interval,
    maximize_over_outcomes,
)
from . import vector_maximum
from .anchoring import StandardForm, standardize_at_anchor
from .density import compute_log_density, compute_log_prob
from .gaussians import is_gaussian
from .moments import compute_mean
from .sampling import mark_invalid
from .zero_mixture import ZeroMixture, find_zero_mixture

_ANGLES = Interval(-np.inf, np.inf, ndim=1)

# Maps an outcome to whether the search must pass over it.
type _Exclusion = Callable[[Array], Array | bool]


@jit_in_float64
def compute_modes(dist: BoundDistribution, *, integer_dtype: np.dtype) -> Array:
    """The mode of each element, in the dtype of its draws and with their marks for invalid ones."""

    @jax.jit
    def evaluate_element(dist: BoundDistribution) -> Array:
        valid = is_valid(dist)
        mode = compute_mode(stop_gradient_unless(valid, dist))
        return mark_invalid(dist.family.spec, mode, valid, integer_dtype)

    ndims = get_event_ndims(dist)
    chunk_size = choose_chunk_size(evaluate_element, (dist,), ndims, AUTO_CHUNK_SIZE)
    return map_in_chunks(evaluate_element, (dist,), ndims, chunk_size)


def compute_mode(dist: BoundDistribution) -> Array:
    support = dist.family.spec.static_support
    if support.is_discrete:
        return _compute_discrete_mode(dist, lambda _: False)
    if (mixture := find_zero_mixture(dist)) is not None:
        return jnp.where(mixture.log_zero > -jnp.inf, 0.0, compute_mode(mixture.parent))
    if support.has_atom:
        return _compute_mode_beside_atom(dist)
    if is_gaussian(dist.family):
        return compute_mean(dist)
    return _compute_vector_mode(dist) if support.ndim else _compute_scalar_mode(dist)


def _build_log_density(dist: BoundDistribution, form: StandardForm) -> LogDensity:
    """The log-density of x, up to a constant, as a function of the standardized argument of T."""
    integrand = form.family.create_integrand(clamp_natural(form.family, form.eta))

    def evaluate_point(z: Array) -> Array:
        if dist.family.spec.is_scale_mixture:
            value = compute_log_density(form.family, form.eta, z)
        else:
            value = integrand(z).log_value
        y = form.from_standard(z)
        for family in dist.bound_family.list_transformed_families():
            value -= family.bijector.compute_log_jacobian(y)
            y = family.bijector.forward(y)
        return value

    return evaluate_point


def maximize_over_discrete(
    function: LogDensity, support: Support, seeds: Array | None = None
) -> Array:
    """The outcome with the highest value, in a finite set or a range of integers."""
    outcomes = (
        support.table.astype(float) if isinstance(support, Finite) else support.list_outcomes()
    )
    if outcomes is not None:
        return maximize_over_outcomes(function, outcomes)
    low, high = (jnp.asarray(end, float) for end in (support.low, support.high))
    return maximize_over_integers(function, low, high, seeds)


def _compute_discrete_mode(dist: BoundDistribution, is_excluded: _Exclusion) -> Array:
    if dist.family.spec.is_transformed:
        base, forward = find_base_distribution(dist), dist.bound_family.bijector.forward
        assert base is not None
        return forward(_compute_discrete_mode(base[0], lambda y: is_excluded(forward(y))))
    if (mixture := find_zero_mixture(dist)) is not None:
        return _compute_mode_with_zeros(mixture)
    form = standardize_at_anchor(dist := lax.stop_gradient(dist))
    support = form.family.support
    integrand = form.family.create_integrand(clamp_natural(form.family, form.eta))
    if isinstance(support, Compositions):
        return vector_maximum.maximize_over_compositions(
            lambda x: integrand(x).log_value, compute_mean(dist), support.high
        )

    def compute_log_mass(z: Array) -> Array:
        is_allowed = jnp.logical_not(is_excluded(form.from_standard(z)))
        if support.list_outcomes() is not None:
            is_allowed &= support.contains_value(z)
        return jnp.where(is_allowed, integrand(z).log_value, -jnp.inf)

    return form.from_standard(maximize_over_discrete(compute_log_mass, support))


def _compute_mode_with_zeros(mixture: ZeroMixture) -> Array:
    nonzero = _compute_discrete_mode(mixture.parent, lambda x: x == 0)
    log_mass = mixture.compute_log_prob(nonzero, compute_log_prob(mixture.parent, nonzero))
    return jnp.where(log_mass > mixture.log_zero, nonzero, 0.0)


def _compute_mode_beside_atom(dist: BoundDistribution) -> Array:
    """A point mass outweighs any density, unless a truncation has removed it."""
    if not dist.family.spec.is_truncated:
        return jnp.zeros(())
    has_atom = dist.bound_family.support.contains_value(jnp.zeros(()))
    return jnp.where(has_atom, 0.0, _compute_scalar_mode(dist))


def _compute_scalar_mode(dist: BoundDistribution) -> Array:
    form, family = standardize_at_anchor(dist), dist.bound_family
    low, high = (
        jnp.asarray(end, float) for end in (form.family.support.low, form.family.support.high)
    )
    z, side = maximize_over_interval(_build_log_density(dist, form), low, high)
    is_finite = jnp.isfinite(z)
    finite = jnp.where(
        is_finite, z, lax.stop_gradient(form.to_standard(family.support.get_example(None)))
    )
    x = family.transform_forward(form.from_standard(finite))
    if not (family.spec.is_transformed or family.spec.is_truncated):
        return x
    # An end is taken from the support, since the maps would round it or give NaN at infinity.
    side *= form.direction
    for transformed in family.list_transformed_families():
        base = transformed.base_family.observed_support
        first, last = transformed.bijector.map_endpoints(base.low, base.high)
        side *= jnp.where(first < last, 1, -1)
    ends = family.observed_support
    value = jnp.where(side < 0, ends.low, jnp.where(side > 0, ends.high, x))
    moving = jnp.where(is_finite, x, 0.0)
    return clip_to_bounds(dist, attach_derivative(lax.stop_gradient(value), moving))


def _compute_vector_mode(dist: BoundDistribution) -> Array:
    spec = dist.family.spec
    if not spec.is_transformed:
        if (source := find_base_distribution(dist)) is not None and source[1] is None:
            return compute_mode(source[0])
        if spec.symmetry.is_quadratic:
            return compute_parameter(dist, spec.symmetry.location)
    form = standardize_at_anchor(dist)
    z = _find_standard_mode(dist, form)
    return dist.bound_family.transform_forward(form.from_standard(z))


def _find_standard_mode(dist: BoundDistribution, form: StandardForm) -> Array:
    family, spec, support = form.family, form.family.spec, form.family.support
    log_density, leaves = _build_log_density(dist, form), find_statistic_leaves(family)
    exponents = jax.tree.leaves(family.add_offset(form.eta))
    if not spec.is_transformed:
        if isinstance(spec.symmetry, Congruence):
            # z is invariant under rotation, so its mode is a multiple of the identity.
            unit, ends = support.get_example(family.event_size), jnp.array([0.0, jnp.inf])
            return maximize_over_interval(lambda c: log_density(c * unit), *ends).location * unit
        if len(exponents) == 1 and has_flat_base(family):
            if isinstance(support, Simplex) and leaves.logarithm is not None:
                return vector_maximum.maximize_product_of_powers(*exponents)
            if isinstance(support, Sphere) and leaves.identity is not None:
                return vector_maximum.maximize_projection(*exponents)
    if isinstance(support, Torus):
        angles = vector_maximum.maximize_over_domain(log_density, _ANGLES, family.event_shape[0])
        return Circle().wrap_angle(angles)
    if not isinstance(support, Domain):
        raise NotImplementedError(f"A mode cannot be searched for in {support.description}.")
    return vector_maximum.maximize_over_domain(log_density, support, family.event_size)
