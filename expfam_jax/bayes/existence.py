"""Whether a predictive distribution has a mean and a variance.

A moment is ∫ E[xᵏ | θ] p(θ) dθ. It can diverge where the posterior has too little mass for a
quadrature to detect: a Pareto's alpha below 1, or a LogNormal's scale near infinity. So the
integrand is evaluated from the posterior's center, along each parameter, to the end of its support.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution, compute_standard_form, is_valid
from ..derived import moments
from ..numerics.divergence import LOG_MAX_DISTANCE, PROBE_COUNT, Ray
from ..numerics.roots import bisect_interval

# A ray ends exp(−20) of the distance short of a boundary, which is located to 1e-13 of it.
_LOG_BOUNDARY_MARGIN, _BISECTION_COUNT = 20.0, 50
# A mean that jumps to infinity from below this has a pole. From above it has overflowed.
_MAX_BEFORE_POLE = math.exp(200)
# Larger parameters get no rays, since one for each entry would cost more than the mean itself.
_MAX_PARAMETER_SIZE = 4


def find_divergent_moments(
    create_dist: Callable[[Tree], BoundDistribution],
    log_density: Callable[[Tree], Array],
    center: Tree,
    spread: Tree,
    order: int,
) -> Array:
    """Whether each entry's integral diverges, with a first axis for each moment up to `order`.

    Args:
        create_dist: the distribution of x at a value θ of the posterior's variable.
        log_density: the log-density of the posterior at θ, up to a constant.
        center: a θ where the posterior has mass.
        spread: for each entry of θ, roughly its standard deviation.
        order: 1 for the mean, or 2 for the variance too.
    """
    origin, unravel = ravel_pytree(lax.stop_gradient(center))
    has_ray = np.concatenate(
        [np.full(leaf.size, leaf.size <= _MAX_PARAMETER_SIZE) for leaf in jax.tree.leaves(center)]
    )
    family = create_dist(center).bound_family
    support = family.spec.static_observed_support
    if not has_ray.any() or (support is not None and math.isfinite(support.high - support.low)):
        return jnp.zeros((order, *family.event_shape), bool)
    # With the entry itself as the step, a positive one grows or shrinks geometrically.
    steps = jnp.maximum(jnp.abs(origin), ravel_pytree(spread)[0])
    axes = np.eye(len(origin))[has_ray]

    def check_ray(step: Array) -> Array:
        return _is_divergent(
            lambda distance: create_dist(unravel(origin + distance * step)),
            lambda distance: log_density(unravel(origin + distance * step)),
            order,
        )

    rays = lax.stop_gradient(steps * np.concatenate([axes, -axes]))
    return jax.vmap(check_ray)(rays).any(0)


def _estimate_absolute_mean(dist: BoundDistribution) -> Array:
    """E|x| within a constant factor: |E x|, or |x| one scale from the center if that is larger."""
    family, standardization = dist.bound_family, compute_standard_form(dist)[0]
    size = jnp.abs(moments.compute_mean(dist))
    if standardization.scale is None or family.spec.static_support.is_discrete:
        return size
    unit = jnp.eye(family.event_size or 1) if len(family.event_shape) == 2 else jnp.ones(size.shape)
    for z in (unit, -unit):
        x = family.transform_forward(
            family.spec.symmetry.unstandardize_observation(standardization, z)
        )
        size = jnp.maximum(
            size, jnp.where(family.observed_support.contains_in_closure(x), jnp.abs(x), 0.0)
        )
    return size


def _estimate_absolute_moments(dist: BoundDistribution, order: int) -> Array:
    size = _estimate_absolute_mean(dist)
    if order == 1:
        return size[None]
    return jnp.stack([size, jnp.maximum(size**2, moments.compute_variance(dist))])


def _is_divergent(
    create_dist: Callable[[Array], BoundDistribution],
    log_density: Callable[[Array], Array],
    order: int,
) -> Array:
    """Whether each entry's moments diverge along one ray. Both functions take a distance on it."""

    def is_inside(log_distance: Array) -> Array:
        distance = jnp.expm1(log_distance)
        return is_valid(create_dist(distance)) & jnp.isfinite(log_density(distance))

    bracket = bisect_interval(is_inside, jnp.zeros(()), LOG_MAX_DISTANCE, _BISECTION_COUNT)
    has_boundary = bracket.high < LOG_MAX_DISTANCE
    # The probes are evenly spaced in the log of the distance from the center, or to the boundary.
    spacing = jnp.where(has_boundary, -_LOG_BOUNDARY_MARGIN, LOG_MAX_DISTANCE) / PROBE_COUNT
    distances = jnp.expm1(spacing * np.arange(PROBE_COUNT + 1.0))
    distances = lax.stop_gradient(distances * jnp.where(has_boundary, -jnp.expm1(bracket.low), 1.0))
    mass_growth = jnp.diff(jax.vmap(log_density)(distances[-2:]))[0] + spacing
    sizes = lax.stop_gradient(
        jax.vmap(lambda d: _estimate_absolute_moments(create_dist(d), order))(distances)
    )
    # Without a formula for the moments, NaN may be an integral that failed at an extreme θ.
    is_nan_exact = create_dist(distances[0]).family.spec.moments is not None

    def check_entry(sizes: Array) -> Array:
        ray = Ray(sizes, spacing, mass_growth)
        last = ray.find_last_finite()
        beyond = sizes[jnp.minimum(last + 1, PROBE_COUNT)]
        has_pole = (last < 2) | (sizes[last] < _MAX_BEFORE_POLE)
        is_divergent = (jnp.isinf(beyond) & has_pole) | ray.is_divergent()
        return jnp.where(jnp.isnan(beyond), is_nan_exact, is_divergent)

    return jnp.vectorize(check_entry, signature="(n)->()")(jnp.moveaxis(sizes, 0, -1))
