"""Draws of paths from one model, and from its posterior given one sequence."""

import jax
import jax.numpy as jnp
from jax import Array

from ...numerics.covariance_factors import factorize_covariances
from ...numerics.prefix_scan import run_linear_recursion
from .estimators import run_smoother
from .series import Series
from .system import SHIFT_SUFFIXES, System


def transform_noise(system: System, inputs: Array | None, noise: Array) -> tuple[Array, Array]:
    """Convert standard normal `noise`, of shape `(T, n + m)`, to states and observations."""
    length, size = len(noise), len(system.values["initial_loc"])

    def scale_noise(part: str, noise: Array) -> Array:
        factor = factorize_covariances(system.get_steps(f"{part}_covariance", length))
        return jnp.matvec(factor.compute_square_root(), noise)

    def compute_offsets(part: str, noise: Array) -> Array:
        return system.compute_shifts(part, length, inputs) + scale_noise(part, noise)

    states = run_linear_recursion(
        system.values["initial_loc"] + scale_noise("initial", noise[0, :size]),
        system.get_steps("transition_matrix", length),
        compute_offsets("transition", jnp.roll(noise[:, :size], -1, 0)),
    )[:-1]
    signals = jnp.matvec(system.get_steps("observation_matrix", length), states)
    return states, signals + compute_offsets("observation", noise[:, size:])


def draw_paths(system: System, inputs: Array | None, noise: Array) -> tuple[Array, Array]:
    """`noise` has a first axis of draws."""
    return jax.vmap(transform_noise, (None, None, 0))(system, inputs, noise)


def draw_posterior_paths(system: System, series: Series, noise: Array) -> Array:
    """Correct each prior draw by its smoothed error (Durbin and Koopman, 2002)."""
    mask, values = series.mask, system.values
    centered = {name: a for name, a in values.items() if not name.endswith(SHIFT_SUFFIXES)}
    centered["initial_loc"] = jnp.zeros_like(values["initial_loc"])

    def correct_path(states: Array, observations: Array) -> Array:
        # The draws share one mask, and therefore one recursion of covariances.
        errors = Series(series.values - observations)
        return states + run_smoother(System(centered, system.time_varying), errors, mask).mean

    return jax.vmap(correct_path)(*draw_paths(system, series.inputs, noise))
