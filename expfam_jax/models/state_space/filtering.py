"""The Kalman filter of one sequence, with derivatives of every order."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...backend.trees import attach_derivative
from ...numerics.covariance_factors import invert_unit_lower, invert_weights
from ...numerics.gaussian_updates import (
    Covariance,
    Gain,
    Gaussian,
    is_contradicted,
    measure_error_terms,
)
from ...numerics.prefix_scan import run_linear_recursion
from . import riccati
from .series import Series
from .system import LinearMap, System

LOG_TWO_PI = math.log(2 * math.pi)


class FilterOutput(NamedTuple):
    """Each array has a first axis of time steps, which those of `transition` may lack."""

    predicted: Gaussian  # The state, given the earlier observations.
    filtered: Gaussian  # The state, given those and the current one.
    log_normalizers: Array  # The log-density at the predicted observation; −inf if y is impossible.
    squared_errors: Array  # The squared Mahalanobis norm of `errors`.
    # The variance of each entry given all earlier entries, or 0 if it is missing. No derivative.
    innovation_variances: Array
    errors: Array  # Each observation minus its prediction, or 0 if it is missing.
    whitening: Array  # From `errors` to independent innovations. No derivative.
    gain: Gain
    factors: riccati.Factors
    transition: LinearMap
    observation: LinearMap  # With rows of zeros for the missing entries.


class Likelihood(NamedTuple):
    log_likelihood: Array
    innovation_variances: Array  # As in `FilterOutput`.


def run_filter(
    system: System, series: Series, mask: Array | None = None, initial: Covariance | None = None
) -> FilterOutput:
    """Filter one sequence. `mask` replaces `series.mask`, and `initial` the first covariance."""
    (length, size), mask = series.values.shape, series.mask if mask is None else mask
    initial = system.build_covariance("initial", 0) if initial is None else initial
    transition = system.build_map("transition", length)
    observation = system.build_map("observation", length).mask_rows(mask)
    factors = riccati.compute_factors(initial.factor, transition, observation)
    covariances = riccati.compute_predicted_covariances(initial, transition, observation, factors)
    gain = riccati.compute_step_gains(covariances, observation, factors)

    shifts = system.compute_shifts("observation", length, series.inputs)
    targets = jnp.where(mask, series.values - shifts, 0.0)
    offsets = jnp.matvec(transition.matrix, jnp.matvec(gain.matrix, targets))
    means = run_linear_recursion(
        system.values["initial_loc"],
        riccati.compute_error_transitions(transition, observation, gain),
        offsets + system.compute_shifts("transition", length, series.inputs),
    )[:-1]
    errors = targets - jnp.matvec(observation.matrix, means)

    whitening = invert_unit_lower(factors.joint.columns[:, :size, :size])
    innovations = jnp.matvec(whitening, lax.stop_gradient(errors))
    variances = factors.joint.weights[:, :size]
    squares = attach_derivative(
        jnp.sum(innovations**2 * invert_weights(variances), -1),
        jnp.sum(errors * jnp.matvec(gain.precision, errors), -1),
    )
    normalizers = -0.5 * (gain.log_det + LOG_TWO_PI * jnp.sum(variances != 0, -1))
    magnitudes = measure_error_terms(targets, shifts, observation.matrix, means)
    magnitudes = jnp.matvec(jnp.abs(whitening), jnp.where(mask, magnitudes, 0.0))
    is_impossible = is_contradicted(innovations, variances, magnitudes).any(-1)
    return FilterOutput(
        predicted=Gaussian(means, covariances),
        filtered=Gaussian(means + jnp.matvec(gain.matrix, errors), gain.covariance),
        log_normalizers=jnp.where(is_impossible, -jnp.inf, normalizers),
        squared_errors=squares,
        innovation_variances=variances,
        errors=errors,
        whitening=whitening,
        gain=gain,
        factors=factors,
        transition=transition,
        observation=observation,
    )
