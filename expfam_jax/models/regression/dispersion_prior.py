"""The prior of many responses' log-dispersions, estimated by its marginal likelihood.

It is normal, with one scale, about a spline in the logarithm of each response's mean.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Scalars, Vectors
from ...numerics import newton
from ...numerics.hessian_solvers import DenseSolver
from ...numerics.implicit import attach_minimizer_jvp

# The log-dispersions over which the marginal likelihood is summed.
GRID = np.linspace(-16.0, 5.0, 48)
# The sum over `GRID` is smooth in the trend only for a prior that is at least this wide.
_MIN_SCALE = 0.25
_SPLINE_SIZE = 8
# The spline's domain spans at least this much of the log-mean.
_MIN_SPAN = 1.0
# Weak hyperpriors, which decide only where the responses are few or have no overdispersion. These
# are the standard deviations of the spline's coefficients, and of their first two differences.
_COEF_SPREADS = (20.0, 2.0, 0.3)
_TYPICAL_LOG_DISPERSION, _TYPICAL_EXCESS_SCALE = math.log(0.1), 0.3
_MAX_STEPS = 100


class DispersionPrior(NamedTuple):
    coef: Vectors  # Of uniform cubic B-splines.
    low: Scalars  # The trend is constant outside [low, low + span].
    span: Scalars
    scale: Scalars

    def compute_center(self, log_means: Array) -> Array:
        return _evaluate_basis(log_means, self.low, self.span) @ self.coef


def _evaluate_basis(log_means: Array, low: Array, span: Array) -> Array:
    positions = 1 + (_SPLINE_SIZE - 3) * jnp.clip((log_means - low) / span, 0.0, 1.0)
    distances = jnp.abs(positions[..., None] - jnp.arange(_SPLINE_SIZE))
    return (jax.nn.relu(2 - distances) ** 3 - 4 * jax.nn.relu(1 - distances) ** 3) / 6


def _to_scale(coordinate: Array) -> Array:
    return _MIN_SCALE + _TYPICAL_EXCESS_SCALE * jnp.exp(coordinate)


def fit_dispersion_prior(
    log_likelihoods: Array, log_means: Array, is_used: Array
) -> tuple[DispersionPrior, Array]:
    """The prior, and whether its search converged.

    Args:
        log_likelihoods: each response's, at each point of `GRID`.
        log_means: the logarithm of each response's mean.
        is_used: which responses count. The others' entries may hold anything.
    """
    count = jnp.maximum(is_used.sum(), 1)
    low = jnp.where(is_used.any(), jnp.where(is_used, log_means, jnp.inf).min(), 0.0)
    span = jnp.maximum(jnp.where(is_used, log_means - low, 0.0).max(), _MIN_SPAN)
    basis = _evaluate_basis(jnp.where(is_used, log_means, low), low, span)
    log_likelihoods = jnp.where(is_used[:, None], log_likelihoods, 0.0)
    log_likelihoods -= jax.lax.stop_gradient(log_likelihoods.max(1, keepdims=True))

    def compute_objective(point: Array) -> tuple[Array, Array]:
        coef, coordinate = point[:-1], point[-1]
        centers = _TYPICAL_LOG_DISPERSION + basis @ coef
        log_priors = -(((GRID - centers[:, None]) / _to_scale(coordinate)) ** 2) / 2
        terms = jax.nn.logsumexp(log_priors, 1) - jax.nn.logsumexp(log_priors + log_likelihoods, 1)
        squares = (jnp.sum((jnp.diff(coef, n) / s) ** 2) for n, s in enumerate(_COEF_SPREADS))
        value = (terms.sum() + (sum(squares) + coordinate**2) / 2) / count
        return value, 1 + value

    start, free = jnp.zeros(_SPLINE_SIZE + 1), jnp.ones(_SPLINE_SIZE + 1, bool)
    solution = newton.minimize_objective(
        compute_objective, start, free, DenseSolver, max_steps=_MAX_STEPS, convex=False
    )
    point = attach_minimizer_jvp(
        lambda p: compute_objective(p)[0], solution.point, free, DenseSolver
    )
    prior = DispersionPrior(_TYPICAL_LOG_DISPERSION + point[:-1], low, span, _to_scale(point[-1]))
    return prior, solution.outcome == newton.Outcome.MINIMUM
