"""Newton steps and generalised inverses, for a Hessian that may be indefinite or singular."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....numerics.linalg import get_diagonal, invert_free_block, restrict_to_free
from .objective import Expansion

# A coordinate has no effect if doubling it changes the mean loss by less, to second order.
_FLAT_CHANGE = 1e-12
# The least eigenvalue that the Hessian resolves, once its diagonal is scaled to 1.
_MIN_EIGENVALUE = 1e-12
# With a larger error in its eigenvalues, the Hessian cannot certify a minimum.
_MAX_RESOLUTION = 1e-3
# The error of an eigenvalue is at most this multiple of the Hessian's asymmetry. Along a curved
# ridge, it is this multiple of the gradient.
_ERROR_RATIO = 100
# A negative eigenvalue of a smaller magnitude is a ridge, and not a saddle.
_MIN_SADDLE_EIGENVALUE = 1e-6
# A step is limited along an eigenvector whose eigenvalue is below this. Those near 1 are tied, so
# their vectors are arbitrary.
_MAX_LIMITED_EIGENVALUE = 0.1
# Where a variance's square root has less than the first fraction of the curvature that would take
# it to 0 in one step, it gets the second multiple of that curvature.
_MIN_ROOT_CURVATURE, _SAFE_ROOT_CURVATURE = 0.5, 1.5


class Spectrum(NamedTuple):
    """The eigenvalues of the Hessian of the active coordinates, scaled to a unit diagonal."""

    is_active: Array
    scale: Array  # The coordinates' change for a unit change in the scaled ones.
    eigenvalues: Array
    eigenvectors: Array
    slopes: Array  # The gradient along each eigenvector.
    resolution: Array  # The rounding error of the eigenvalues.

    @property
    def tolerance(self) -> Array:
        """The largest eigenvalue that a ridge near this point can have."""
        return self.resolution + _ERROR_RATIO * jnp.abs(self.slopes).max()

    def find_null_vectors(self) -> Array:
        """The eigenvectors along ridges, as columns. The other columns are 0."""
        return jnp.where(self.eigenvalues < self.tolerance, self.eigenvectors, 0.0)

    def regularize_hessian(self, hessian: Array) -> Array:
        """`hessian`, with curvature added along each ridge and nowhere else."""
        null_vectors = self.find_null_vectors() / self.scale[:, None]
        return (hessian + hessian.T) / 2 + null_vectors @ null_vectors.T

    def invert_hessian(self, hessian: Array) -> Array:
        """A generalised inverse, which is 0 for inactive coordinates. It has derivatives."""
        return invert_free_block(self.regularize_hessian(hessian), self.is_active)


def add_safe_curvature(
    expansion: Expansion, point: Array, limits: Array, is_root: np.ndarray
) -> Expansion:
    """Raise the diagonal where a coordinate's step would exceed `limits`, or overshoot a root's 0.

    That changes nothing near a minimum.
    """
    curvature, secant = get_diagonal(expansion.hessian), expansion.gradient / point
    least = jnp.abs(expansion.gradient) / limits
    safe = jnp.where(jnp.abs(curvature) < least, least, curvature)
    is_concave = is_root & (point != 0) & (secant > 0) & (curvature < _MIN_ROOT_CURVATURE * secant)
    safe = jnp.where(is_concave, _SAFE_ROOT_CURVATURE * secant, safe)
    return expansion._replace(hessian=expansion.hessian + jnp.diag(safe - curvature))


def _find_flat_coordinates(expansion: Expansion, point: Array) -> Array:
    size = 1 + jnp.abs(point)
    curvature = jnp.abs(get_diagonal(expansion.hessian))
    return size * (jnp.abs(expansion.gradient) + size * curvature) < _FLAT_CHANGE


def decompose_hessian(expansion: Expansion, point: Array, is_free: Array) -> Spectrum:
    is_active = is_free & ~_find_flat_coordinates(expansion, point)
    floor = _FLAT_CHANGE / (1 + jnp.abs(point)) ** 2
    scale = jnp.maximum(jnp.abs(get_diagonal(expansion.hessian)), floor) ** -0.5
    matrix = restrict_to_free(scale * expansion.hessian * scale[:, None], is_active)
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
    slopes = jnp.where(is_active, scale * expansion.gradient, 0.0) @ eigenvectors
    resolution = _MIN_EIGENVALUE + _ERROR_RATIO * jnp.abs(matrix - matrix.T).max()
    return Spectrum(is_active, scale, eigenvalues, eigenvectors, slopes, resolution)


class Step(NamedTuple):
    change: Array
    decrement: Array  # Twice the decrease that the step predicts.
    is_convex: Array  # Whether the eigenvalues are accurate, and none is clearly negative.


def compute_step(spectrum: Spectrum, limits: Array, entry_count: Array) -> Step:
    """Newton's step for the absolute eigenvalues, which also leaves a saddle point.

    A variance of 0 is such a point whenever a larger one is better.
    """
    eigenvalues, slopes = spectrum.eigenvalues, jnp.abs(spectrum.slopes)
    curvatures = jnp.maximum(jnp.abs(eigenvalues), spectrum.resolution)
    is_converged_ridge = jnp.maximum(jnp.abs(eigenvalues), slopes) < spectrum.resolution
    # A ridge has a spurious curvature until the stiffer directions converge, so it waits for those.
    stiffer_slopes = jnp.where(curvatures > curvatures[:, None], slopes, 0.0).max(1)
    damping = jnp.minimum(stiffer_slopes, _MAX_LIMITED_EIGENVALUE)
    lengths = jnp.where(is_converged_ridge, 0.0, slopes / jnp.maximum(curvatures, damping))
    directions = (spectrum.is_active * spectrum.scale)[:, None] * spectrum.eigenvectors
    max_lengths = 1 / (jnp.abs(directions) / limits[:, None]).max(0)
    lengths = jnp.where(
        curvatures < _MAX_LIMITED_EIGENVALUE, jnp.minimum(lengths, max_lengths), lengths
    )
    # The step away from a saddle is as long as a standard error.
    is_saddle = eigenvalues < -(_MIN_SADDLE_EIGENVALUE + spectrum.tolerance)
    escapes = jnp.minimum((entry_count * curvatures) ** -0.5, max_lengths)
    lengths = jnp.maximum(lengths, is_saddle * escapes)
    return Step(
        change=directions @ jnp.where(spectrum.slopes > 0, -lengths, lengths),
        decrement=jnp.sum(lengths * jnp.maximum(slopes, is_saddle * curvatures * lengths)),
        is_convex=(eigenvalues[0] > -(_MIN_SADDLE_EIGENVALUE + spectrum.resolution))
        & (spectrum.resolution < _MAX_RESOLUTION),
    )
