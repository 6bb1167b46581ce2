"""Whether an integral diverges far beyond its mass, where no quadrature rule has a node.

The integrand is a density times a function. Both are evaluated at probes along a ray, which are
evenly spaced in the log of the distance, and so reach the end of the support.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .elementary import TINY

# A ray has this many intervals between its probes, and ends at this log-distance.
PROBE_COUNT, LOG_MAX_DISTANCE = 128, 40.0
# This applies to the log of the integrand, per unit of log-distance. A slope of 0 is a logarithmic
# divergence.
_SLOPE_TOLERANCE = 1e-3


class Ray(NamedTuple):
    """The values of a function at the `PROBE_COUNT` + 1 probes of one ray."""

    values: Array
    spacing: Array | float  # Of the probes' log-distances.
    mass_growth: Array  # The change in the log of the mass between the last two probes.

    def find_last_finite(self) -> Array:
        """The index of the probe before the first value that is not finite."""
        is_finite = jnp.isfinite(self.values)
        return jnp.where(is_finite.all(), PROBE_COUNT, jnp.argmin(is_finite) - 1)

    def is_divergent(self, order_margin: float = 0.0) -> Array:
        """Whether the function grows at least as fast as the mass decreases, at the last probe.

        Past an overflow, the log of the function is assumed to remain a power of the distance.
        `order_margin` is subtracted from that power.
        """
        last, spacing = self.find_last_finite(), jnp.abs(self.spacing)
        values = lax.dynamic_slice_in_dim(self.values, jnp.maximum(last - 2, 0), 3)
        previous, growth = jnp.diff(jnp.log(jnp.maximum(jnp.abs(values), TINY)))
        ratio = growth / previous * jnp.exp(-order_margin * spacing)
        growth *= jnp.maximum(ratio, 1.0) ** (PROBE_COUNT - last)
        tolerance = _SLOPE_TOLERANCE * spacing
        return (growth > tolerance) & (growth + self.mass_growth > -tolerance)
