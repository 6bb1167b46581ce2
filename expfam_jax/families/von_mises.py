"""Directions: angles on the circle, and unit vectors in any dimension."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape
from ..backend.reductions import compute_dot
from ..backend.trees import attach_derivative
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..numerics import random
from ..numerics.special import log_hyp0f1
from ..numerics.tail_probabilities import compute_von_mises_tails
from ..symmetry import Rotation

# Below this concentration a draw's gradient is that at 0, with a bias of about this size.
_MIN_CONCENTRATION = 1e-4


def _compute_log_partition(squared_norm: Array, size: int) -> Array:
    """`log ₀F₁(; d/2; ‖η‖²/4) + log(area of the sphere)`, which is smooth in ‖η‖² even at 0."""
    log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    return log_hyp0f1(size / 2, squared_norm / 4) + log_area


def _to_polar(vector: Array) -> tuple[Array, Array]:
    """Return the direction and the length. The zero vector's direction is the first axis."""
    squared_norm = compute_dot(vector, vector)
    length = jnp.sqrt(jnp.where(squared_norm > 0, squared_norm, 1.0))
    direction = jnp.where(squared_norm > 0, vector / length, jnp.arange(len(vector)) == 0)
    return direction, length * (squared_norm > 0)


def _estimate_concentration(squared_norm: Array, size: int) -> Array:
    """Invert the mean's squared norm, to first order at 0 and 1. At 1 there is no estimate."""
    estimate = jnp.sqrt(squared_norm) * (size - squared_norm) / (1 - squared_norm)
    return jnp.where(squared_norm < 1 - MIN_DISPERSION, estimate, jnp.nan)


def _sample_angle(key: Array, shape: Shape, loc: Array, concentration: Array) -> Array:
    tangent = random.draw_polar_angle(random.create_seeds(key, shape), concentration, 2)
    angle = 2 * jnp.arctan(tangent)
    is_negative = random.draw_uniform(random.create_seeds(key, shape, 1)) < 0.5
    return loc + jnp.where(is_negative, -angle, angle)


def _transport_uniform(draws: Array, eta: Array) -> Array:
    """Give draws a derivative near η = 0, where that of the mean direction is unbounded.

    The velocity (I − xxᵀ) dη/(d − 1) solves the continuity equation of the uniform density.
    """
    x, change = jax.lax.stop_gradient(draws), eta - jax.lax.stop_gradient(eta)
    moved = x + (change - x * jnp.sum(x * change, -1, keepdims=True)) / (x.shape[-1] - 1)
    return jnp.where(jnp.sum(eta * eta, -1, keepdims=True) < _MIN_CONCENTRATION**2, moved, draws)


def _sample_vector(
    key: Array, shape: Shape, mean_direction: Array, concentration: Array, weighted_direction: Array
) -> Array:
    size = mean_direction.shape[-1]
    pole = mean_direction / jnp.linalg.norm(mean_direction, axis=-1, keepdims=True)
    tangent = random.draw_polar_angle(random.create_seeds(key, shape), concentration, size)
    tangent = tangent[..., None]
    orthogonal = random.draw_normal(random.create_seeds(key, (*shape, size), 1))
    orthogonal -= pole * jnp.sum(pole * orthogonal, -1, keepdims=True)
    orthogonal /= jnp.linalg.norm(orthogonal, axis=-1, keepdims=True)
    draws = ((1 - tangent**2) * pole + 2 * tangent * orthogonal) / (1 + tangent**2)
    return attach_derivative(draws, _transport_uniform(draws, weighted_direction))


VonMises = Family(
    name="VonMises",
    log_partition=lambda eta: _compute_log_partition(compute_dot(eta, eta), 2),
    sufficient_statistic=lambda x: (jnp.cos(x), jnp.sin(x)),
    support=support.circle,
    parameters={"loc": support.real, "concentration": support.nonnegative},
    to_natural=lambda loc, concentration: (
        concentration * jnp.cos(loc),
        concentration * jnp.sin(loc),
    ),
    to_parameters=lambda eta: (jnp.arctan2(eta[1], eta[0]), jnp.hypot(*eta)),
    start=lambda mean: (
        jnp.arctan2(mean[1], mean[0]),
        _estimate_concentration(compute_dot(mean, mean), 2),
    ),
    symmetry=Rotation("loc"),
    sampler=_sample_angle,
    tails=lambda x, loc, concentration: compute_von_mises_tails(concentration, x - loc),
)
"""An angle in radians, with p(x) = exp(κ cos(x − μ))/(2π I₀(κ)).

`loc` is the mean direction μ, and `concentration` is κ ≥ 0. x and the parameters are scalars.
"""


VonMisesFisher = Family(
    name="VonMisesFisher",
    log_partition=lambda eta: _compute_log_partition(compute_dot(eta, eta), len(eta)),
    sufficient_statistic=lambda x: x,
    support=support.sphere,
    parameters={"mean_direction": support.sphere, "concentration": support.nonnegative},
    to_natural=lambda mean_direction, concentration: (
        concentration * mean_direction / jnp.linalg.norm(mean_direction)
    ),
    to_parameters=_to_polar,
    natural_name="weighted_direction",
    start=lambda mean: (
        _to_polar(mean)[0],
        _estimate_concentration(compute_dot(mean, mean), len(mean)),
    ),
    hessian="isotropic",
    sampler=_sample_vector,
)
"""A unit vector, with p(x) ∝ exp(κ μᵀx) with respect to the area of the sphere.

x and `mean_direction`, which is μ, have length 1 and shape (d,). `concentration` is the scalar
κ ≥ 0. The product κμ may be passed as `weighted_direction`, in place of both.
"""
