"""The parts of a log-ratio of Student's t densities that a fixed quadrature rule would miss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core.bound_distribution import BoundDistribution, compute_parameter
from ..numerics import student

# With more degrees of freedom, the mass beyond a quadrature rule's nodes is negligible.
_MAX_HEAVY_DF = 0.25
# In units of a peak's width. The rule resolves two decades of a logarithm between two of these.
_PEAK_OFFSETS = -1e4, -1e2, 0.0, 1e2, 1e4


class RatioAsymptote(NamedTuple):
    """log p − log q tends to `slope` · log p + `intercept`, beyond `radius` from `center`.

    The mean of that under p follows from the entropy, so only the remainder needs an integral.
    """

    slope: Array
    intercept: Array
    center: Array
    radius: Array

    def compute_remainder(self, x: Array, log_p: Array, ratio: Array) -> Array:
        remainder = ratio - self.slope * log_p - self.intercept
        return jnp.where(jnp.abs(x - self.center) > self.radius, 0.0, remainder)


def _is_scalar_student(dist: BoundDistribution) -> bool:
    spec = dist.family.spec
    is_modified = spec.is_truncated or spec.is_transformed or spec.variant.zero_modifier
    return spec.is_scale_mixture and not (dist.family.event_shape or is_modified)


def list_peak_panels(q: BoundDistribution) -> list[Array]:
    """Panel ends around the peak of a t density, whose log is nearly singular if it is narrow."""
    if not _is_scalar_student(q):
        return []
    df, loc, scale = (compute_parameter(q, name) for name in ("df", "loc", "scale"))
    return [loc + offset * scale * jnp.sqrt(jnp.minimum(df, 1.0)) for offset in _PEAK_OFFSETS]


def find_ratio_asymptote(p: BoundDistribution, q: BoundDistribution) -> RatioAsymptote | None:
    """None unless these are scalar t distributions. It is 0 where quadrature alone suffices."""
    if not _is_scalar_student(p):
        return None
    dfs = jnp.stack([compute_parameter(dist, "df") for dist in (p, q)])
    scales = jnp.stack([compute_parameter(dist, "scale") for dist in (p, q)])
    is_needed = (dfs[0] < _MAX_HEAVY_DF) & (dfs[1] < student.MAX_DF)
    dfs = jnp.where(is_needed, dfs, 1.0)
    intercepts = student.compute_tail_intercept(dfs) + dfs * jnp.log(scales)
    slope = (dfs[0] - dfs[1]) / (dfs[0] + 1)
    return RatioAsymptote(
        slope,
        jnp.where(is_needed, (1 - slope) * intercepts[0] - intercepts[1], 0.0),
        compute_parameter(p, "loc"),
        jnp.where(is_needed, student.POWER_DISTANCE * scales[0], jnp.inf),
    )
