"""Finding and describing the invalid observation behind a status of INVALID_DATA."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..backend.batching import broadcast_map, get_batch_shape
from ..backend.chunking import dispatch_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.tuning import UNLIMITED
from ..core.bound_family import BoundFamily
from ..core.variants import BOUNDS
from ..derived.censoring import CensoredValue
from ..inputs.messages import describe_index, find_first_true
from ..inputs.validation import format_array
from .observations import Observations
from .statistics import classify_observation, take_group_values


class Diagnosis(NamedTuple):
    """Why a fit has the status INVALID_DATA.

    Attributes:
        first_index: the index of the first invalid observation or weight; None if all are valid,
            so that the cause is a fixed parameter, the prior or an overflow.
    """

    message: str
    first_index: tuple[int, ...] | None


def describe_invalid_data(family: BoundFamily, data: Observations, axis: int | None) -> Diagnosis:
    """Find why a fit to `data` has the status INVALID_DATA.

    If `axis` is None, the fixed parameters broadcast against the observations.
    """
    x, weights, mask, codes = jax.tree.map(np.asarray, data)
    outer_shape, name = data.get_outer_shape(len(family.event_shape)), family.spec.name
    x = jax.tree.map(lambda leaf: np.broadcast_to(leaf, outer_shape + family.event_shape), x)
    is_used = np.broadcast_to(True if mask is None else mask, outer_shape)
    if weights is not None:
        weights = np.broadcast_to(weights, outer_shape)
        if np.any(is_invalid := is_used & ~(np.isfinite(weights) & (weights >= 0))):
            index = find_first_true(is_invalid)
            return Diagnosis(
                f"weights must be finite and not negative, but one is {weights[index]}"
                f"{describe_index(index)}. A null or masked weight is NaN. Correct it, or leave "
                "the observation out with where=.",
                index,
            )
        is_used = is_used & (weights != 0)

    flags = _classify_batch(family, x) if axis is None else _classify_rows(family, x, axis, codes)
    is_inside, is_usable = flags
    if not np.any(is_invalid := is_used & ~is_usable):
        return Diagnosis(
            f"A known parameter or the prior is invalid, or sums of {name}'s statistic overflow. "
            "Check those, or rescale the data.",
            None,
        )
    index = find_first_true(is_invalid)
    row = x[index]
    if isinstance(row, CensoredValue):
        if (message := _describe_interval(family, row, describe_index(index))) is not None:
            return Diagnosis(message, index)
        row = row.bounds.low
    if np.isnan(row).any():
        cause = (
            "is NaN or missing. Drop NaN, null and masked values, or leave them out with where=."
        )
    elif not is_inside[index]:
        cause = (
            f"is outside the support of {name}, which is {_describe_support(family)}. "
            "Correct it, leave it out with where=, or choose another family."
        )
    else:
        cause = (
            f"makes {name}'s statistic or base measure infinite, as on the boundary of its "
            f"support, {_describe_support(family)}. Move it inside, leave it out with where=, or "
            "choose another family."
        )
    value = format_array(family.spec.static_support.decode_value(row))
    return Diagnosis(f"The observation {value}{describe_index(index)} {cause}", index)


def _describe_interval(family: BoundFamily, x: CensoredValue, location: str) -> str | None:
    """Why a censored row is invalid; None if the cause is its exact value."""
    subject = f"The interval [{x.bounds.low:g}, {x.bounds.high:g}]{location}"
    if np.isnan(jax.tree.leaves(x)).any():
        return (
            f"{subject} has an end, an event or a window that is NaN or missing. Use -inf or inf "
            "for an open end, or leave the row out with where=."
        )
    if x.is_exact and (x.window is None or x.window.low < x.window.high):
        return None
    window = "" if x.window is None else f" within its window [{x.window.low:g}, {x.window.high:g}]"
    return (
        f"{subject} has no probability{window} under {family.spec.name}, whose support is "
        f"{_describe_support(family)}. Correct it, or leave it out with where=."
    )


def _describe_support(family: BoundFamily) -> str:
    """The support's description, with the value of each scalar constant that it names."""
    spec, observed = family.spec, family.spec.static_observed_support
    text = observed.description if observed else f"the image of {spec.static_support.description}"
    bounds = BOUNDS if spec.is_truncated else ()
    constants = {n: v for n, v in family.fixed_params.items() if n in spec.constants and not v.ndim}
    names = [name for name in constants if name in text and name not in bounds]
    text += "".join(f", with {name} = {format_array(constants[name])}" for name in names)
    if not bounds:
        return text
    low, high = (f"{constants[name]:g}" if name in constants else name for name in bounds)
    return f"{text}, truncated to [{low}, {high}]"


@jit_in_float64
def _classify_chunk(family: BoundFamily, x: Array) -> tuple[Array, Array]:
    ndims = [*get_event_ndims(family), *[len(family.event_shape)] * len(jax.tree.leaves(x))]
    return broadcast_map(classify_observation, (family, x.astype(float)), ndims)


def _classify_batch(family: BoundFamily, x: np.ndarray) -> list[np.ndarray]:
    """The two flags of `classify_observation`, where the family broadcasts against `x`."""
    ndims = [*get_event_ndims(family), *[len(family.event_shape)] * len(jax.tree.leaves(x))]
    flags = dispatch_in_chunks(_classify_chunk, (family, x), ndims, lambda _: [0, 0], UNLIMITED)
    return [np.asarray(flag) for flag in flags]


def _classify_rows(
    family: BoundFamily, x: np.ndarray, axis: int, codes: np.ndarray | None
) -> list[np.ndarray]:
    """For each observation, whether it is in the support and usable in every fit that has it."""
    rows, ndims = jax.tree.map(lambda leaf: np.moveaxis(leaf, axis, 0), x), get_event_ndims(family)
    batch_ndim = x.ndim - len(family.event_shape) - 1
    if codes is not None:
        family = take_group_values(family, ndims, batch_ndim, codes.ravel())
        return [np.moveaxis(flag, 0, axis) for flag in _classify_batch(family, rows)]
    new_axes = tuple(range(1, 1 + len(get_batch_shape(family, ndims)) - batch_ndim))
    rows = jax.tree.map(lambda leaf: np.expand_dims(leaf, new_axes), rows)
    shared_axes = tuple(i for i in range(1, 1 + len(new_axes) + batch_ndim) if rows.shape[i] == 1)
    flags = (flag.all(shared_axes, keepdims=True) for flag in _classify_batch(family, rows))
    return [np.moveaxis(flag.squeeze(new_axes), 0, axis) for flag in flags]
