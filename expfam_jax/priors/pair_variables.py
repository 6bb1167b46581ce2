"""The functions of a parameter over which a conjugate prior may be a distribution."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..numerics import linalg


class Variable(NamedTuple):
    to_parameter: Callable[[Array], Array]
    # The variable at a parameter, and the log of its Jacobian.
    from_parameter: Callable[[Array], tuple[Array, Array | float]]


def _invert_covariance(covariance: Array) -> tuple[Array, Array]:
    precision, log_det = linalg.invert_with_log_det(covariance)
    return precision, -(len(covariance) + 1) * log_det


IDENTITY = Variable(lambda theta: theta, lambda value: (value, 0.0))
VARIANCE = Variable(jnp.sqrt, lambda scale: (scale**2, jnp.log(2 * scale)))
PRECISION = Variable(
    lambda precision: precision**-0.5, lambda scale: (scale**-2, jnp.log(2.0) - 3 * jnp.log(scale))
)
PRECISION_MATRIX = Variable(lambda precision: _invert_covariance(precision)[0], _invert_covariance)
