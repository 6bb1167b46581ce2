"""From the data arguments of `fit_hmm` to rows in which the sequences follow one another."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...backend.placement import AnyArray, get_array_module
from ...backend.readback import has_nan
from ...backend.trees import Tree, is_float, is_traced
from ...core.bound_family import BoundFamily
from ...data.dataset import read_dataset
from ...data.observations import Observations
from ...derived.censoring import CensoredValue
from ...distributions.censored import Censored
from ...distributions.product import FamilyLike
from ...inputs.conversion import as_numbers
from ...inputs.dataframes import check_time_order, concatenate_frames, get_column_names
from ...inputs.labels import select_columns
from ..latent import reading
from ..latent.distribution import Mixture
from ..latent.emissions import Emission
from ..latent.missing import bind_total, supports_missing_entries
from ..latent.model import LatentData
from ..latent.reading import Factor, ParsedInputs
from .filters import Filter
from .states import MarkovStates


def mark_observed_steps(
    families: Sequence[BoundFamily], columns: Sequence[Tree], masks: Sequence[AnyArray | None]
) -> AnyArray | None:
    """Whether any factor is observed at each step; None if that is known to hold at every step."""
    flags = []
    for family, x, mask in zip(families, columns, masks, strict=True):
        if isinstance(x, CensoredValue) and x.window is not None:
            raise ValueError(
                "A hidden Markov model takes no truncation windows. For a window that all steps "
                "share, use the family's truncate method."
            )
        is_entrywise, values = supports_missing_entries(family.spec), jax.tree.leaves(x)[0]
        if mask is not None:
            flags.append(mask.any(-1) if is_entrywise else mask)
        elif is_float(values) and (is_traced(values) or has_nan(values)):
            is_number, axes = values == values, tuple(range(-len(family.event_shape), 0))
            flags.append(is_number.any(axes) if is_entrywise else is_number.all(axes))
    return functools.reduce(operator.or_, flags) if len(flags) == len(columns) else None


def _concatenate_steps(sequences: Sequence[Any], name: str) -> Any:
    first = sequences[0]
    if isinstance(first, Censored):
        # Indexing drops the labels, which may differ.
        items = [item[:] if isinstance(item, Censored) else item for item in sequences]
        if len({jax.tree.structure(item) for item in items}) > 1:
            raise ValueError(
                f"The sequences of {name} must all be censored in the same way. Create one "
                "ef.Censored, and index it to get the sequences."
            )
        return jax.tree.map(lambda *ends: _concatenate_steps(ends, name), *items)
    if isinstance(first, Mapping):
        sequences = [select_columns(item, [*first], name) for item in sequences]
        return {key: _concatenate_steps([item[key] for item in sequences], name) for key in first}
    if (names := get_column_names(first)) is not None:
        return concatenate_frames([select_columns(item, names, name) for item in sequences], name)
    arrays = [as_numbers(item, f"{name}[{i}]") for i, item in enumerate(sequences)]
    shapes = {np.shape(array)[1:] if np.ndim(array) else None for array in arrays}
    if len(shapes) > 1 or None in shapes:
        raise ValueError(
            f"With sequence_axis=0, each item of {name} must be a sequence, and their shapes may "
            "differ only in the first axis, which is time."
        )
    # A device would compile a program for each set of lengths.
    return (jnp if is_traced(arrays) else np).concatenate(arrays)


def _count_steps(sequence: Any) -> int:
    return len(next(iter(sequence.values())) if isinstance(sequence, Mapping) else sequence)


def _join_sequences(sequences: Sequence[Any], where: Any) -> tuple[Any, Any, np.ndarray]:
    """The concatenated data and masks, and the index at which each sequence starts."""
    if not sequences:
        raise ValueError("x has no sequences.")
    for index, sequence in enumerate(sequences):
        check_time_order(sequence, f"x[{index}]")
    if where is not None:
        if not isinstance(where, list | tuple) or len(where) != len(sequences):
            raise ValueError("x is a list of sequences, so where must list a mask for each one.")
        pairs = zip(sequences, where, strict=True)
        masks = [read_dataset(None, sequence, where=mask).mask for sequence, mask in pairs]
        where = _concatenate_steps(masks, "where")
        _check_mask_lengths(sequences, masks)
    x = _concatenate_steps(sequences, "x")
    return x, where, np.cumsum([0, *map(_count_steps, sequences[:-1])])


def _check_mask_lengths(sequences: Sequence[Any], masks: Sequence[Any]) -> None:
    for index, pair in enumerate(zip(sequences, masks, strict=True)):
        step_count, mask_length = map(_count_steps, pair)
        if mask_length != step_count:
            raise ValueError(f"where[{index}] has {mask_length} entries for {step_count} steps.")


def check_rectangular(x: Any, remedy: str) -> None:
    """Refuse a list of sequences of unequal length, where an array is needed."""
    is_nested = isinstance(x, list | tuple) and x and getattr(x[0], "ndim", isinstance(x[0], list))
    if is_nested and len({len(item) for item in x if isinstance(item, Sized)}) > 1:
        raise ValueError(f"x is a list of sequences of different lengths. {remedy}")


def _mask_missing_steps(factors: list[Factor]) -> list[Factor]:
    is_observed = mark_observed_steps(
        *zip(*((f.family._bound, f.rows.x, f.mask) for f in factors), strict=True)
    )
    if is_observed is None:
        return factors

    def mask_rows(rows: Observations) -> Observations:
        return rows._replace(mask=is_observed if rows.mask is None else rows.mask & is_observed)

    return [factor._replace(rows=mask_rows(factor.rows)) for factor in factors]


def _find_batch_axis(factor: Factor, sequence_axis: int) -> int:
    """The position of the sequences among the batch axes, counted from the right."""
    shape = factor.rows.get_outer_shape(len(factor.family._bound.event_shape))
    if len(shape) < 2 or not 0 <= sequence_axis < len(shape):
        raise ValueError(
            f"sequence_axis={sequence_axis} is not an axis of sequences in data whose shape is "
            f"{shape} before any event axes. It counts from the left, and time takes another axis."
        )
    return max(sequence_axis, 1) - len(shape)


def _merge_sequences(data: LatentData, axis: int) -> LatentData:
    """Concatenate the sequences on the batch `axis` along the rows."""
    emission_shapes = [e.x.shape[: -2 - len(e.family.event_shape)] for e in data.emissions]
    batch_shape = np.broadcast_shapes(data.weights.shape[:-1], *emission_shapes)

    def merge_array(array: AnyArray, factor_ndim: int, event_ndim: int) -> Tree:
        module, inner_ndim = get_array_module(array), factor_ndim + 1 + event_ndim
        shape = [1] * (len(batch_shape) + inner_ndim - array.ndim) + [*array.shape]
        shape[axis - inner_ndim] = batch_shape[axis]
        time_axis = len(shape) - 1 - event_ndim
        array = module.moveaxis(module.broadcast_to(array, shape), axis - inner_ndim, time_axis - 1)
        return array.reshape(*array.shape[: time_axis - 1], -1, *array.shape[time_axis + 1 :])

    def merge_emission(emission: Emission) -> Emission:
        family = emission.family
        x = jax.tree.map(lambda a: merge_array(a, 1, len(family.event_shape)), emission.x)
        mask = jax.tree.map(
            lambda a: merge_array(a, 1, emission.has_missing_entries), emission.mask
        )
        if emission.has_free_total:
            family = bind_total(family, family.fixed_params["total_count"].max(axis))
        return dataclasses.replace(emission, family=family, x=x, mask=mask)

    weights = merge_array(data.weights, 0, 0)
    return data._replace(emissions=data.map_emissions(merge_emission), weights=weights)


def read_sequences(
    family: FamilyLike,
    x: object,
    where: object,
    sequence_axis: int | None,
    prior: object,
    start: Mixture | None,
    method: Filter,
) -> ParsedInputs:
    """`start` gives the order of labelled columns."""
    first_steps = np.zeros(1, int)
    if sequence_axis == 0 and isinstance(x, list | tuple):
        (x, where, first_steps), sequence_axis = _join_sequences(x, where), None
    check_rectangular(x, "To fit one model to them all, pass sequence_axis=0.")
    if sequence_axis != 0:
        check_time_order(x, "x")
    elif getattr(x, "ndim", 2) < 2:
        raise ValueError("With sequence_axis=0, x needs an axis of sequences and then one of time.")
    dataset = reading.read_arguments(family, x, int(sequence_axis == 0), None, where, start=start)
    factors = _mask_missing_steps([*reading.read_factors(family, dataset, prior)])
    inputs = reading.join_inputs(family, factors)
    data, labels = reading.pad_data(inputs.data), inputs.labels
    lane_length, row_count = data.weights.shape[-1], inputs.row_count
    if sequence_axis is not None:
        data = _merge_sequences(data, _find_batch_axis(factors[-1], sequence_axis))
        row_count *= data.weights.shape[-1] // lane_length
        # A frame's only batch axis is now gone.
        axis_labels = (a and a._replace(batch=()).to_canonical() for a in labels.axis_labels)
        labels = labels._replace(axis_labels=tuple(axis_labels))
    is_first: Tree = np.zeros(data.weights.shape[-1], bool)
    is_first[::lane_length] = is_first[first_steps[first_steps < inputs.row_count]] = True
    data = data._replace(states=MarkovStates(is_first, lane_length, method))
    return inputs._replace(data=data, labels=labels, row_count=row_count)
