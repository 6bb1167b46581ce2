"""The distribution of each state given the whole sequence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...backend.event_ndims import Matrices, Vectors, get_event_ndims
from ...backend.scans import map_steps
from ...backend.trees import attach_derivative
from ...numerics.covariance_factors import (
    Factor,
    create_zero_factor,
    invert_unit_lower,
    stack_independent,
    symmetrize_matrix,
    transform_factor,
)
from ...numerics.prefix_scan import run_linear_recursion
from .filtering import FilterOutput
from .riccati import compute_error_transitions
from .system import LinearMap

# Where smoothing divides a variance by more than this, subtracting from it would lose 8 digits of
# the derivative.
_MAX_VARIANCE_RATIO = 1e4


class SmootherOutput(NamedTuple):
    mean: Vectors
    covariance: Matrices
    cross_covariance: Matrices  # Of state t + 1 with state t, for each step except the last.


def _factorize_step(state: Factor, transition: LinearMap, observation: LinearMap) -> Factor:
    """The factor of the observation, then the next state, then this state's standardised error."""
    size, root = len(state.weights), state.compute_square_root()
    matrix = jnp.concatenate([observation.matrix @ root, transition.matrix @ root, jnp.eye(size)])
    noise = stack_independent(
        observation.noise.factor, transition.noise.factor, create_zero_factor(size)
    )
    return transform_factor(Factor(jnp.eye(size), jnp.ones(size)), matrix, noise)


def _compute_moments(output: FilterOutput) -> tuple[SmootherOutput, Array]:
    """Smooth the standardised errors of the predicted states. Also returns Rauch's gains.

    That recursion is a contraction whose covariances only add. It therefore stays accurate where a
    predicted covariance is very large, or nearly singular.
    """
    steps = output.factors.state, output.transition, output.observation
    joint = map_steps(_factorize_step, steps, get_event_ndims(steps))
    size = output.predicted.mean.shape[1]
    observed, following = slice(None, -2 * size), slice(-2 * size, -size)
    whitening = invert_unit_lower(joint.columns[:, observed, observed])
    innovations = jnp.matvec(whitening, output.errors)
    coefficients = joint.columns[:, -size:, following]
    matrices = coefficients * jnp.sqrt(joint.weights[:, None, following])
    offsets = jnp.matvec(joint.columns[:, -size:, observed], innovations)
    noise = joint.drop_leading(joint.weights.shape[1] - size).compute_covariance()
    means = run_linear_recursion(jnp.zeros(size), matrices, offsets, reverse=True)[:-1]
    covariances = run_linear_recursion(jnp.eye(size), matrices, noise, reverse=True)[:-1]
    roots = output.factors.state.compute_square_root()
    products = roots @ covariances
    moments = SmootherOutput(
        output.predicted.mean + jnp.matvec(roots, means),
        products @ roots.mT,
        products[1:] @ (roots @ matrices)[:-1].mT,
    )
    return moments, roots @ coefficients @ invert_unit_lower(joint.columns[:, following, following])


def _compute_differentiable_moments(
    output: FilterOutput, gains: Array, is_used: Array
) -> SmootherOutput:
    """The same moments by formulas that invert no state covariance, and so have derivatives.

    They are exact for any gains. At 0 they are Bryson and Frazier's, which cancel where
    a covariance is large. At Rauch's gains they are his, which can amplify errors at each step.
    Each step therefore takes his `gains` only if `is_used`.
    """
    transition, observation = output.transition, output.observation
    size = output.predicted.mean.shape[1]
    zero, identity = jnp.zeros((size, size)), jnp.eye(size)
    adjoints = compute_error_transitions(transition, observation, output.gain).mT
    weighted = observation.matrix.mT @ output.gain.precision
    # The gradient and the negated Hessian of the later terms, in the next predicted mean.
    scores = jnp.matvec(weighted, output.errors)
    scores = run_linear_recursion(zero[0], adjoints, scores, reverse=True)[1:]
    information = weighted @ observation.matrix
    curvatures = run_linear_recursion(zero, adjoints, information, reverse=True)[1:]

    means, covariances = output.filtered
    next_means, next_covariances = (jnp.roll(a, -1, 0) for a in output.predicted)
    propagated = covariances @ transition.matrix.mT
    # Each correction gives the gains one more of the derivatives of Rauch's, so that less cancels.
    for _ in range(2):
        gains += (propagated - gains @ next_covariances) @ lax.stop_gradient(curvatures)
    gains = jnp.where(is_used, gains, 0.0)
    residuals, noise = identity - gains @ transition.matrix, gains @ transition.noise.matrix
    products = residuals @ covariances
    # The covariance of the next state with what the gains leave unexplained of this one.
    unexplained = residuals @ propagated - noise
    cross = unexplained @ (identity - curvatures @ next_covariances)
    offsets = means - jnp.matvec(gains, next_means) + jnp.matvec(unexplained, scores)
    sources = products @ residuals.mT + noise @ gains.mT + 2 * symmetrize_matrix(cross @ gains.mT)
    sources -= unexplained @ curvatures @ unexplained.mT
    smoothed = run_linear_recursion(zero, gains, sources, reverse=True)
    return SmootherOutput(
        run_linear_recursion(zero[0], gains, offsets, reverse=True)[:-1],
        smoothed[:-1],
        (gains @ smoothed[1:] + cross)[:-1].mT,
    )


def smooth_filter_output(output: FilterOutput) -> SmootherOutput:
    moments, gains = _compute_moments(lax.stop_gradient(output))
    is_reduced = output.filtered.covariance > _MAX_VARIANCE_RATIO * moments.covariance
    is_reduced = jnp.any(is_reduced & jnp.eye(gains.shape[1], dtype=bool), (1, 2), keepdims=True)
    is_reduced = is_reduced.at[-1].set(False)
    return attach_derivative(moments, _compute_differentiable_moments(output, gains, is_reduced))
