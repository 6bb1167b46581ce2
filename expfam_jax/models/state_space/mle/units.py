"""The typical size of each free entry, from the data's spread and the model's structure."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....numerics.linalg import get_diagonal
from .objective import Sequences
from .parameters import FreeParameters, Params


class DataScales(NamedTuple):
    """Positive root mean squares, for each column."""

    spread: Array  # Of the differences between consecutive observations.
    magnitude: Array  # Of the observations.
    inputs: Array
    level: Array  # No root mean square, but the mean of the sequences' first observations.


class Effects(NamedTuple):
    """For each free entry, the largest derivative of a part of the model, in that part's units."""

    means: Array  # The log-likelihood is quadratic in the initial mean, offsets and input matrices.
    covariances: Array
    matrices: Array

    @property
    def largest(self) -> Array:
        return jnp.maximum(jnp.maximum(self.means, self.covariances), self.matrices)


def replace_unless_positive(values: Array, fallback: Array | float) -> Array:
    return jnp.where((values > 0) & (values < jnp.inf), values, fallback)


def _compute_root_mean_square(values: Array, mask: Array) -> Array:
    return jnp.sqrt(jnp.where(mask, values**2, 0.0).sum((0, 1)) / mask.sum((0, 1)))


def measure_data(sequences: Sequences) -> DataScales:
    values, inputs, mask = sequences.series.values, sequences.series.inputs, sequences.mask
    magnitude = replace_unless_positive(_compute_root_mean_square(values, mask), 1.0)
    spread = _compute_root_mean_square(jnp.diff(values, axis=1), mask[:, 1:] & mask[:, :-1])
    input_scales = jnp.ones(1)
    if inputs is not None:
        input_scales = _compute_root_mean_square(inputs, jnp.isfinite(inputs))
    is_first = mask & (jnp.arange(mask.shape[1])[:, None] == mask.argmax(1, keepdims=True))
    return DataScales(
        replace_unless_positive(spread, magnitude),
        magnitude,
        replace_unless_positive(input_scales, 1.0),
        jnp.where(is_first, values, 0.0).sum((0, 1)) / jnp.maximum(is_first.sum((0, 1)), 1),
    )


def _maximize_over_time(matrices: Array) -> Array:
    return jnp.abs(matrices).reshape(-1, *matrices.shape[-2:]).max(0)


def _find_state_scales(values: Params, is_free_loading: Array, spread: Array) -> Array:
    """The size at which each state would explain the spread of the first column that it reaches.

    A state that only free loadings reveal has the scale of its own noise.
    """
    loadings = _maximize_over_time(jnp.where(is_free_loading, 0.0, values["observation_matrix"]))
    transition = _maximize_over_time(values["transition_matrix"])

    def extend_by_one_step(_: Array, gains: Array) -> Array:
        return jnp.where(gains > 0, gains, (gains[:, None] * transition).max(0))

    gains = (loadings / spread[:, None]).max(0)
    gains = lax.fori_loop(0, len(gains) - 1, extend_by_one_step, gains)
    noise = jnp.sqrt(get_diagonal(_maximize_over_time(values["transition_covariance"])))
    return replace_unless_positive(1 / gains, replace_unless_positive(noise, 1.0))


def measure_effects(parameters: FreeParameters, entries: Array, scales: DataScales) -> Effects:
    """How strongly the model depends on each of its free `entries`."""

    def build_values(entries: Array) -> tuple[Params, Params]:
        params = parameters.to_params(entries)
        return parameters.build_changed_values(params), parameters.build_system(params).values

    jacobians, values = jax.jacfwd(build_values, has_aux=True)(entries)
    is_free_loading = (jacobians.get("observation_matrix", jnp.zeros(1)) != 0).any(-1)
    state = _find_state_scales(values, is_free_loading, scales.spread)
    state_mean = state * (scales.magnitude / scales.spread).max()

    def find_largest(**units: Array) -> Array:
        ratios = [
            jnp.abs(jacobians[name] / unit[..., None]).reshape(-1, len(entries))
            for name, unit in units.items()
            if name in jacobians
        ]
        return jnp.concatenate([jnp.zeros((1, len(entries))), *ratios]).max(0)

    return Effects(
        means=find_largest(
            initial_loc=state_mean,
            transition_offset=state_mean,
            observation_offset=scales.magnitude,
            transition_input_matrix=state_mean[:, None] / scales.inputs,
            observation_input_matrix=scales.magnitude[:, None] / scales.inputs,
        ),
        covariances=find_largest(
            initial_covariance=jnp.outer(state, state),
            transition_covariance=jnp.outer(state, state),
            observation_covariance=jnp.outer(scales.spread, scales.spread),
        ),
        matrices=find_largest(
            transition_matrix=state[:, None] / state,
            observation_matrix=scales.spread[:, None] / state,
        ),
    )
