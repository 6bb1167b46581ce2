"""Divergences between Gaussian vectors whose covariances have different structures.

log q is quadratic, so its expectation needs only the mean and the covariance of p. If either has
independent entries, only the diagonals of that covariance and of the precision of q are needed.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..backend.precision import jit_in_float64
from ..core.bound_distribution import BoundDistribution, compute_full_natural
from ..derived.evaluation import evaluate_batch
from ..derived.gaussians import has_full_covariance, is_gaussian
from .base import Independent
from .distribution import Distribution

type GaussianVector = Distribution | Independent


def is_gaussian_vector(distribution: object) -> bool:
    base = distribution.base if isinstance(distribution, Independent) else distribution
    if not (
        isinstance(distribution, Distribution | Independent) and isinstance(base, Distribution)
    ):
        return False
    return len(distribution.event_shape) == 1 and is_gaussian(base.family._bound)


def _has_full_covariance(distribution: GaussianVector) -> bool:
    return isinstance(distribution, Distribution) and has_full_covariance(
        distribution.family._bound
    )


def _compute_precision(dist: BoundDistribution) -> Array:
    return -2 * compute_full_natural(dist)[1]


def _compute_cross_entropy(p: GaussianVector, q: GaussianVector) -> Array:
    if not (isinstance(q, Distribution) and _has_full_covariance(q)):
        trace = jnp.sum(p.variance() / q.variance(), -1)
    elif _has_full_covariance(p):
        trace = jnp.sum(evaluate_batch(_compute_precision, [q._bound]) * p.covariance(), (-2, -1))
    else:
        diagonal = jnp.diagonal(evaluate_batch(_compute_precision, [q._bound]), 0, -2, -1)
        trace = jnp.sum(diagonal * p.variance(), -1)
    return trace / 2 - q.log_prob(p.mean())


compute_gaussian_cross_entropy = jit_in_float64(_compute_cross_entropy)


@jit_in_float64
def compute_gaussian_divergence(p: GaussianVector, q: GaussianVector) -> Array:
    value = _compute_cross_entropy(p, q) - p.entropy()
    return value - lax.stop_gradient(jnp.where(value < 0, value, 0.0))
