"""Shape parameters that run to an open end of a bounded interval, as a Tweedie's power can.

A and h are singular there, so their rounding error can stop a search as a minimum would.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..domains.supports import Domain, Interval

# Beyond this logit, a shape parameter is within 1e-6 of an end of its interval.
_LIMIT_LOGIT = 14.0
# Beyond this one, rounding error could make the objective lower than at any true minimum.
_MAX_LOGIT = 16.0


def _has_singular_ends(domain: Domain) -> bool:
    return isinstance(domain, Interval) and all(domain.bounded) and not domain.has_boundary


def is_shape_at_limit(domain: Domain, coordinate: Array) -> Array | np.bool:
    return jnp.abs(coordinate) > _LIMIT_LOGIT if _has_singular_ends(domain) else np.False_


def restrict_shape_coordinate(domain: Domain, coordinate: Array) -> Array:
    """`coordinate`, or NaN where it is so far past its limit that a search must reject it."""
    if not _has_singular_ends(domain):
        return coordinate
    return coordinate + jnp.where(jnp.abs(coordinate) > _MAX_LOGIT, jnp.nan, 0.0)
