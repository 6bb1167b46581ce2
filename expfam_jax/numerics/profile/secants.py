"""Linear surrogates for the entries of a quantity that are step functions of the point."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...backend.trees import concatenate_leaves
from ..hessian_solvers import Vector
from .model import Optimum

# The secants extend this many standard errors each way, and so span a typical interval.
_SECANT_RADIUS = 2.0


class Steps(NamedTuple):
    surrogate: Callable[[Vector], Array]  # The quantity, with each step entry made linear.
    is_step: Array  # Whether an entry has no gradient at the optimum, and yet varies near it.
    stderr: Array  # Of the linear entries.


def linearize_steps(quantity: Callable[[Vector], Array], optimum: Optimum) -> Steps:
    """Take secants along directions that are orthonormal in the optimum's Hessian."""
    center, unravel = ravel_pytree(lax.stop_gradient(optimum.point))
    factor, directions = optimum.compute_whitening()

    def evaluate_along(direction: Array, distance: Array) -> tuple[Array, Array]:
        point = center + distance * direction
        return jax.jvp(lambda flat: quantity(unravel(flat)), (point,), (direction,))

    evaluate_all = jax.vmap(jax.vmap(evaluate_along, (0, None)), (None, 0))
    distances = _SECANT_RADIUS * jnp.array([-1.0, 0.0, 1.0])
    (below, values, above), slopes = lax.stop_gradient(evaluate_all(directions, distances))
    secants = (above - below) / (2 * _SECANT_RADIUS)
    is_step = jnp.all(slopes[1] == 0, 0) & jnp.any(secants != 0, 0)
    secants = jnp.where(is_step, secants, 0.0)
    gradients = factor @ secants

    def compute_surrogate(point: Vector) -> Array:
        linear = values[0] + (concatenate_leaves(point) - center) @ gradients
        return jnp.where(is_step, linear, quantity(point))

    return Steps(compute_surrogate, is_step, jnp.linalg.norm(secants, axis=0))
