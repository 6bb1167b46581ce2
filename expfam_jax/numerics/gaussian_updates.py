"""The two updates of a Kalman filter: a noisy linear map of a Gaussian, and conditioning on one.

Values come from square-root factors, which have no derivative where a covariance is singular.
Derivatives come from the covariances, by formulas that stay exact there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.event_ndims import Matrices, Scalars, Vectors
from ..backend.precision import EPSILON
from ..backend.trees import Tree, attach_derivative
from .covariance_factors import (
    Factor,
    create_zero_factor,
    factorize_covariances,
    invert_unit_lower,
    invert_weights,
    stack_independent,
    symmetrize_matrix,
    transform_factor,
)
from .linalg import whiten_matrix

# The relative error, for each row, that a Cholesky factorisation in float64 may add to a variance.
_FACTORIZATION_ERROR = 8 * EPSILON
# The variance that stands for 0 in float64. Its square and its reciprocal are still in range.
_MIN_VARIANCE = 1e-100
# An observation of variance 0 equals its prediction within this relative error, which allows for
# data in float32.
_MATCH_TOLERANCE = 1e-6


class Covariance(NamedTuple):
    """A matrix that carries the derivatives, and its factor, which carries none."""

    matrix: Matrices
    factor: Factor


class Gain(NamedTuple):
    """What conditioning x on y = H x + noise gives, whatever the value of y.

    An entry of y that the earlier ones determine is left out of every field.
    """

    matrix: Matrices  # K, which maps the error in the prediction of y to the change in x's mean.
    covariance: Matrices  # Of x given y.
    precision: Matrices  # The inverse of y's covariance.
    log_det: Scalars  # Of y's covariance.


class Gaussian(NamedTuple):
    mean: Vectors
    covariance: Matrices


def transform_covariance(covariance: Covariance, matrix: Array, noise: Covariance) -> Array:
    """The covariance of `matrix @ x + noise`. Leading axes broadcast."""
    image = Factor(lax.stop_gradient(matrix) @ covariance.factor.columns, covariance.factor.weights)
    return attach_derivative(
        image.compute_covariance() + noise.factor.compute_covariance(),
        matrix @ covariance.matrix @ matrix.mT + noise.matrix,
    )


def factorize_joint(factor: Factor, matrix: Array, noise: Factor) -> Factor:
    """The triangular factor of y = `matrix @ x + noise`, followed by x."""
    size = matrix.shape[1]
    noise = stack_independent(noise, create_zero_factor(size))
    return transform_factor(factor, jnp.concatenate([matrix, jnp.eye(size)]), noise)


@jax.custom_jvp
def compute_gain(covariance: Array, matrix: Array, noise_covariance: Array, joint: Factor) -> Gain:
    """Read the gain from `factorize_joint`. The other arguments only give it derivatives.

    Leading axes broadcast against those of `joint`.
    """
    size = matrix.shape[-2]
    whitening, pivots = (
        invert_unit_lower(joint.columns[..., :size, :size]),
        joint.weights[..., :size],
    )
    return Gain(
        joint.columns[..., size:, :size] @ whitening,
        joint.drop_leading(size).compute_covariance(),
        Factor(whitening.mT, invert_weights(pivots)).compute_covariance(),
        jnp.log(jnp.where(pivots == 0, 1.0, pivots)).sum(-1),
    )


def _differentiate_gain(primals: Tree, tangents: Tree) -> tuple[Gain, Gain]:
    """In Joseph's form, whose terms do not cancel when the covariance of x is large."""
    gain, matrix = compute_gain(*primals), primals[1]
    is_perturbed = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents[:3]]
    terms = [jax.tree.map(jnp.zeros_like, gain)]

    def add_variance_terms(of_x: Array, cross: Array, of_y: Array) -> None:
        precision = gain.precision
        log_det = jnp.sum(precision * of_y, (-2, -1))
        terms.append(Gain(cross @ precision, of_x, -precision @ of_y @ precision, log_det))

    if is_perturbed[0]:
        change = symmetrize_matrix(tangents[0])
        residual = jnp.eye(matrix.shape[-1]) - gain.matrix @ matrix
        product = residual @ change
        add_variance_terms(product @ residual.mT, product @ matrix.mT, matrix @ change @ matrix.mT)
    if is_perturbed[1]:
        cross, product = gain.covariance @ tangents[1].mT, tangents[1] @ gain.matrix
        terms.append(
            Gain(
                cross @ gain.precision - gain.matrix @ product,
                -2 * symmetrize_matrix(cross @ gain.matrix.mT),
                -2 * symmetrize_matrix(gain.precision @ product),
                2 * jnp.sum(tangents[1] * gain.matrix.mT, (-2, -1)),
            )
        )
    if is_perturbed[2]:
        product = gain.matrix @ (change := symmetrize_matrix(tangents[2]))
        add_variance_terms(product @ gain.matrix.mT, -product, change)
    return gain, jax.tree.map(lambda zero, *parts: sum(parts, zero), *terms)


compute_gain.defjvp(_differentiate_gain, symbolic_zeros=True)


def create_covariance(matrix: Array) -> Covariance:
    """Factorise semidefinite matrices, which may have leading axes."""
    matrix = symmetrize_matrix(matrix)
    return Covariance(matrix, factorize_covariances(lax.stop_gradient(matrix)))


def mask_factor_rows(factor: Factor, mask: Array) -> Factor:
    return factor._replace(columns=jnp.where(mask[..., None], factor.columns, 0.0))


def transform_with_noise(
    mean: Array, covariance: Covariance, matrix: Array, shift: Array, noise: Covariance
) -> tuple[Array, Covariance]:
    """The distribution of `matrix @ x + shift + noise`, with a triangular factor."""
    factor = transform_factor(covariance.factor, lax.stop_gradient(matrix), noise.factor)
    return matrix @ mean + shift, Covariance(
        transform_covariance(covariance, matrix, noise), factor
    )


def measure_error_terms(targets: Array, shifts: Array, matrix: Array, mean: Array) -> Array:
    """Sum the magnitudes of the terms that cancel in the error of a predicted observation."""
    return jnp.abs(targets) + jnp.abs(shifts) + jnp.sum(jnp.abs(matrix * mean[..., None, :]), -1)


def is_contradicted(innovations: Array, variances: Array, magnitudes: Array) -> Array:
    """Whether each entry has variance 0, and yet differs from its prediction."""
    return (variances == 0) & (jnp.abs(innovations) > _MATCH_TOLERANCE * magnitudes)


def condition_on_linear(
    mean: Array, covariance: Covariance, matrix: Array, y: Array, noise: Covariance
) -> tuple[Array, Covariance]:
    """The distribution of x given `matrix @ x + noise = y`, where a NaN in y is missing.

    It is NaN if y is impossible.
    """
    mask = ~jnp.isnan(y := jnp.atleast_1d(y))
    matrix, noise_factor = (
        jnp.where(mask[:, None], matrix, 0.0),
        mask_factor_rows(noise.factor, mask),
    )
    joint = factorize_joint(covariance.factor, lax.stop_gradient(matrix), noise_factor)
    gain = compute_gain(covariance.matrix, matrix, noise.matrix, joint)
    size, targets = len(y), jnp.where(mask, y, 0.0)
    errors, whitening = targets - matrix @ mean, invert_unit_lower(joint.columns[:size, :size])
    magnitudes = jnp.abs(whitening) @ measure_error_terms(targets, jnp.zeros(()), matrix, mean)
    is_impossible = is_contradicted(whitening @ errors, joint.weights[:size], magnitudes).any()
    mean = jnp.where(is_impossible, jnp.nan, mean + gain.matrix @ errors)
    return mean, Covariance(gain.covariance, joint.drop_leading(size))


@jax.custom_jvp
def _attach_cholesky_jvp(covariance: Array, lower: Array) -> Array:
    return lower


@_attach_cholesky_jvp.defjvp
def _differentiate_cholesky(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    lower = _attach_cholesky_jvp(*primals)
    change = whiten_matrix(lower, symmetrize_matrix(tangents[0]))
    return lower, lower @ (change * (np.tri(len(lower)) - np.eye(len(lower)) / 2))


def compute_definite_cholesky(covariance: Covariance, float_dtype: np.dtype) -> Array:
    """Convert a triangular factor, and raise each weight of 0 as `make_definite` does."""
    columns, weights = covariance.factor
    increase = _compute_increase(covariance.factor.compute_variances(), len(weights), float_dtype)
    lower = columns * jnp.sqrt(jnp.where(weights == 0, increase, weights))
    return _attach_cholesky_jvp(covariance.matrix, lower)


def _compute_increase(variances: Array, size: int, float_dtype: np.dtype) -> Array:
    limits = np.finfo(float_dtype)
    floor = max(float(limits.tiny), _MIN_VARIANCE)
    ratio = (size - 1) * max(float(limits.eps), _FACTORIZATION_ERROR)
    return jnp.where(variances < floor, floor, ratio * variances)


def make_definite(covariance: Array, float_dtype: np.dtype) -> Array:
    """Raise the variances by their rounding error in `float_dtype`, and from 0 to a tiny number.

    A semidefinite matrix is then positive definite, even after it is rounded.
    """
    size = covariance.shape[-1]
    increase = _compute_increase(lax.stop_gradient(covariance), size, float_dtype)
    return symmetrize_matrix(covariance) + jnp.where(jnp.eye(size, dtype=bool), increase, 0.0)
