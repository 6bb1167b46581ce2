"""The shapes that a fit is compiled for: its padded length, and its chunks of the batch."""

import math

import jax
import numpy as np

from ....backend.padding import can_use_host, choose_capacity
from ....backend.platforms import find_platform
from ..model import LinearGaussianModel
from ..series import Series
from .objective import Sequences
from .parameters import FreeParameters

# With a larger eigenvalue, the variance of unobserved steps could overflow.
_MAX_PADDED_EIGENVALUE = 1.01


def _count_step_entries(model: LinearGaussianModel, parameters: FreeParameters) -> int:
    """A Hessian stores each step's joint covariance, and its derivative in each free entry."""
    return (model.state_size + model.observation_size) ** 2 * (len(parameters.get_kinds()) + 1)


def pad_series(model: LinearGaussianModel, parameters: FreeParameters, series: Series) -> Series:
    """Append missing steps on the host, so that most lengths, masks and dtypes share a program."""
    if model.time_varying or not can_use_host(jax.tree.leaves((series, model))):
        return series
    transitions = np.nan_to_num(np.asarray(model.transition_matrix))
    if np.any(np.abs(np.linalg.eigvals(transitions)) > _MAX_PADDED_EIGENVALUE):
        return series
    values = np.asarray(series.values, float)
    if series.is_observed is not None:
        values = np.where(series.is_observed, values, np.nan)
    length, width = values.shape[-2], _count_step_entries(model, parameters)
    padding = choose_capacity((length, *values.shape[:-2], width)) - length

    def pad_steps(array: np.ndarray, fill: float) -> jax.Array:
        widths = [(0, 0)] * (array.ndim - 2) + [(0, padding), (0, 0)]
        return np.pad(array, widths, constant_values=fill)  # type: ignore[return-value]

    inputs = None if series.inputs is None else pad_steps(np.asarray(series.inputs, float), 0.0)
    return Series(pad_steps(values, np.nan), None, inputs)


def choose_fit_count(
    model: LinearGaussianModel, parameters: FreeParameters, sequences: Sequences
) -> int:
    tuning = find_platform(jax.tree.leaves((parameters, sequences))).tuning
    step_count = math.prod(sequences.series.values.shape[-3:-1])
    width = _count_step_entries(model, parameters)
    return max(tuning.sequence_fit_entries // max(step_count * width, 1), 1)
