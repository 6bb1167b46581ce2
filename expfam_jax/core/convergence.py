"""Whether exp f has a finite total between two bounds, from how f behaves near each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..domains.supports import Support
from ..numerics.integral import Integrand

# A function's growth is measured between these distances from an endpoint at 0, or between these
# fractions of any other endpoint.
_ABSOLUTE_DISTANCES, _RELATIVE_DISTANCES = 2.0 ** -np.array([[500, 400], [48, 36]])
# The smooth factors of an integrand may change its log by this much between those points.
_MIN_DECAY = 1e-6


def get_probe_distances(end: Array | float) -> Array:
    """Return a nearer and a farther distance from a finite `end`, where a power dominates."""
    return jnp.where(end == 0, _ABSOLUTE_DISTANCES, jnp.abs(end) * _RELATIVE_DISTANCES)


def has_finite_total(support: Support, integrand: Integrand) -> Array:
    """Return whether the mass in each factor of distance decreases towards both ends.

    The integrand must be finite between the ends, as an exponential family's is at any η.
    """

    def is_integrable(end: Array, inward: Array) -> Array:
        is_finite = jnp.isfinite(end)
        distances = jnp.where(is_finite, get_probe_distances(end), 1 / _ABSOLUTE_DISTANCES)
        points = jnp.where(is_finite, end + inward * distances, -inward * distances)
        logs = jax.vmap(integrand)(jnp.append(points, end)).log_value
        near, far = logs[:2] + jnp.log(distances)
        is_regular = is_finite & (support.is_discrete | (logs[2] < jnp.inf))
        return is_regular | (near == -jnp.inf) | (near < far - _MIN_DECAY)

    ends = jnp.array([support.low, support.high], float)
    return jax.vmap(is_integrable)(ends, jnp.array([1.0, -1.0])).all()
