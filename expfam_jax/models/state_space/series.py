"""One observed sequence as arrays, and reading it from a user's arguments."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Matrices
from ...backend.trees import is_traced
from ...data.observations import read_mask
from ...inputs import dataframes
from ...inputs.conversion import as_numbers
from ...inputs.covariances import check_finite
from ...inputs.labels import Names, select_columns


class Series(NamedTuple):
    """Observations of shape `(..., T, m)`, and inputs of shape `(..., T, k)`."""

    values: Matrices
    is_observed: Matrices | None = None
    inputs: Matrices | None = None

    @property
    def length(self) -> int:
        return self.values.shape[-2]

    @property
    def mask(self) -> Array:
        """Whether each entry counts: it is not NaN, and `is_observed` does not exclude it."""
        is_number = ~jnp.isnan(self.values)
        return is_number if self.is_observed is None else is_number & self.is_observed

    def append_missing(self, step_count: int) -> Series:
        """Add unobserved steps. `inputs` must cover them already."""
        padding = jnp.full((step_count, self.values.shape[1]), jnp.nan)
        values = jnp.concatenate([jnp.where(self.mask, self.values, jnp.nan), padding])
        return Series(values, None, self.inputs)


def read_steps(value: object, size: int, names: Names | None, name: str) -> Any:
    """Convert a sequence of vectors of length `size` to an array of shape `(time, ..., size)`."""
    dataframes.check_time_order(value, name)
    if dataframes.is_frame(value):
        value = select_columns(value, names, name)
    array = as_numbers(value, name)
    if np.ndim(array) == 1 and size == 1:
        array = array[:, None]
    if np.ndim(array) < 2 or array.shape[-1] != size or not len(array):
        scalars = f" For a batch of scalar series, pass numpy.asarray({name})[..., None]."
        raise ValueError(
            f"{name} must have shape (time, ..., {size}), with at least one step, but has shape "
            f"{np.shape(array)}.{scalars if size == 1 and np.ndim(array) > 1 else ''}"
        )
    return array


def read_step_mask(where: object, shape: tuple[int, ...], names: Names | None) -> Any:
    """Convert `where` to a Boolean array, whose axes are the leading ones of y's `shape`."""
    flags = read_mask(
        select_columns(where, names, "where") if dataframes.is_frame(where) else where
    )
    pairs = zip(flags.shape, shape, strict=False)
    if flags.ndim > len(shape) or any(length not in (1, expected) for length, expected in pairs):
        raise ValueError(
            f"where must have the leading axes of y, whose shape is {shape}, but has shape "
            f"{flags.shape}."
        )
    flags = flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim))
    module = np if isinstance(flags, np.ndarray) else jnp
    return module.broadcast_to(flags, (shape[0], *flags.shape[1:-1], shape[-1]))


def check_observations(values: Any, is_observed: Any) -> None:
    if is_traced((values, is_observed)) or not np.isinf(host := np.asarray(values)).any():
        return
    is_ignored = (
        np.isnan(host) if is_observed is None else np.isnan(host) | ~np.asarray(is_observed)
    )
    check_finite(host, "y", is_ignored, " Mark a missing entry with NaN, or with where=.")
