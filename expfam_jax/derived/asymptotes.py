"""Extrapolation for an x = forward(y) whose y is too near an endpoint for float64 to represent.

Examples are the log of a Gamma below −708, and the logit of a Beta above 36. Near the endpoint the
density of y is usually a power, so a log-density or a log tail probability is linear in x, or in
log |x|. It is extrapolated from three nodes, and is NaN unless their values lie on such a line.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.forms import can_saturate
from ..backend.trees import select_tree
from ..core.bijectors import Bijector, Transform
from ..core.bound_distribution import BoundDistribution

# The distances of the nodes from an endpoint at 0. An infinite endpoint uses their reciprocals.
_ABSOLUTE_DISTANCES = 2.0 ** -np.array([900, 800, 700])
# The distances from any other endpoint, as fractions of it.
_RELATIVE_DISTANCES = 2.0 ** -np.array([50, 47, 44])
# Nearer than this fraction of such an endpoint, rounding y costs more than 1e-10.
_MIN_RELATIVE_DISTANCE = 2.0**-20
# The nodes lie on a line if the two slopes between them agree to this relative tolerance.
_SLOPE_TOLERANCE = 1e-7
# A log-value this low decreases faster than any power, and so has overflowed further out.
_MIN_LOG_VALUE = -1e100
# Distinct interior nodes keep NaN out of the derivatives of an element that is near no endpoint.
_SAFE_OFFSETS = 1e-9 * np.arange(4.0)


class Asymptote(NamedTuple):
    """The line through (`x`, `log_value`), in x or in log |x|. With no line, `slope` is NaN."""

    x: Array
    log_value: Array
    slope: Array
    is_logarithmic: Array

    def compute_log_value(self, x: Array) -> Array:
        ratio = jnp.where(self.is_logarithmic, x / self.x, 1.0)
        step = jnp.where(self.is_logarithmic, jnp.log(ratio), x - self.x)
        value = self.log_value + self.slope * step
        return jnp.where(self.log_value < _MIN_LOG_VALUE, -jnp.inf, value)

    def compute_x(self, log_value: Array) -> Array:
        step = (log_value - self.log_value) / self.slope
        growth = jnp.exp(jnp.where(self.is_logarithmic, step, 0.0))
        return jnp.where(self.is_logarithmic, self.x * growth, self.x + step)


class Endpoint(NamedTuple):
    """The endpoint of the base distribution's support that is nearest to one y."""

    is_near: Array  # Whether y has lost digits.
    is_reached: Array  # Whether y has lost all of them.
    is_upper: Array
    image: Array  # The x of the endpoint.
    nodes: Array  # The nearest usable y, followed by the three nodes.

    def fit_asymptote(self, bijector: Bijector, compute_log_value: Transform) -> Asymptote:
        x, values = jax.vmap(bijector.forward)(self.nodes), jax.vmap(compute_log_value)(self.nodes)

        def fit_line(coordinates: Array) -> tuple[Array, Array]:
            first, second = jnp.diff(values[1:]) / jnp.diff(coordinates[1:])
            return first, jnp.abs(first - second) <= _SLOPE_TOLERANCE * jnp.abs(first)

        slope, is_linear = fit_line(x)
        logarithmic = fit_line(jnp.log(jnp.abs(jnp.where(x == 0, 1.0, x))))
        slope, has_line = select_tree(is_linear, (slope, is_linear), logarithmic)
        return Asymptote(x[0], values[0], jnp.where(has_line, slope, jnp.nan), ~is_linear)


def find_endpoint(base: BoundDistribution, bijector: Bijector, y: Array) -> Endpoint | None:
    """The endpoint nearest to y, or None if `bijector.inverse` keeps every ordinary x in range."""
    support = base.family.spec.static_support
    if support.ndim or support.is_discrete or not can_saturate(bijector.inverse, jnp.zeros(())):
        return None
    family, y = lax.stop_gradient((base.bound_family, y))
    ends = jnp.array([family.observed_support.low, family.observed_support.high], float)[:, None]
    images, inward = bijector.map_endpoints(*ends[:, 0]), jnp.array([[1.0], [-1.0]])
    fractions = np.append(_MIN_RELATIVE_DISTANCE, _RELATIVE_DISTANCES)
    relative = ends + inward * jnp.abs(ends) * fractions
    absolute = inward * np.append(_ABSOLUTE_DISTANCES[0], _ABSOLUTE_DISTANCES)
    # Each endpoint's row holds the y at which digits start to be lost, and the three nodes.
    table = jnp.where(ends == 0, absolute, jnp.where(jnp.isinf(ends), -1 / absolute, relative))
    is_beyond = inward * y <= inward * table
    is_near = is_beyond[:, 0] & (jnp.isinf(images) | (ends[:, 0] == 0) | jnp.isinf(ends[:, 0]))
    row, is_reached, image = (
        jnp.where(is_near[1], pair[1], pair[0]) for pair in (table, is_beyond[:, 1], images)
    )
    nodes = row.at[0].set(jnp.where(is_reached, row[1], y))
    nodes = jnp.where(is_near.any(), nodes, family.get_example() + _SAFE_OFFSETS)
    return Endpoint(is_near.any(), is_near.any() & is_reached, is_near[1], image, nodes)
