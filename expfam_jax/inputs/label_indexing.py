"""Indexing a batch by the text labels of its groups or columns."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ..backend.batching import Shape
from .labels import AxisLabels, LabelError, Names

_REPEATED = -1


def resolve_labels(index: object, labels: AxisLabels | None, batch_shape: Shape) -> object:
    """Replace each string in `index`, and each vector of strings, with its positions.

    In a tuple, each part refers to its own axis. Otherwise the labels select along the first axis
    that has all of them.

    Raises:
        KeyError: if no such axis has a label.
    """
    parts = index if isinstance(index, tuple) else (index,)
    requests = [_read_labels(part) for part in parts]
    if not any(requests):
        return index
    labels, ndim = (labels or AxisLabels()).restrict_to_batch(batch_shape), len(batch_shape)
    axes = {axis: names for axis in range(ndim) if (names := labels.get_batch_names(axis - ndim))}
    if not isinstance(index, tuple):
        axis, positions = _find_positions(index, requests[0], axes)
        return (*[slice(None)] * axis, positions) if axis else positions
    resolved = list(parts)
    for i, request in enumerate(requests):
        if request:
            axis = _find_axis(parts, i, ndim)
            own_axis = {axis: axes[axis]} if axis in axes else {}
            _, resolved[i] = _find_positions(parts[i], request, own_axis)
    return tuple(resolved)


def _read_labels(part: object) -> list[Hashable]:
    """The entries of one part of an index if it holds text, and otherwise an empty list."""
    if isinstance(part, str):
        return [part]
    if hasattr(part, "__array__") and not isinstance(part, jax.Array):
        array = np.asarray(part)
        part = array.tolist() if array.dtype.kind in "OTU" else None
    return part if isinstance(part, list) and any(isinstance(entry, str) for entry in part) else []


def _find_axis(parts: tuple[Any, ...], index: int, ndim: int) -> int:
    """The batch axis that `parts[index]` indexes."""

    def count_axes(part: Any) -> int:
        if part is None:
            return 0
        array = part if isinstance(part, jax.Array) else np.asarray(part)
        return array.ndim if array.dtype == bool else 1

    if any(part is Ellipsis for part in parts[:index]):
        return ndim - sum(map(count_axes, parts[index:]))
    return sum(map(count_axes, parts[:index]))


def _find_positions(
    part: object, request: list[Hashable], axes: dict[int, Names]
) -> tuple[int, int | np.ndarray]:
    """The first of `axes` that has every label in `request`, and their positions along it."""
    missing: list[Hashable] = request
    for axis, names in axes.items():
        positions = _look_up_labels(request, names)
        if _REPEATED in positions:
            label = request[positions.index(_REPEATED)]
            raise LabelError(f"The label {label!r} is repeated, so index by position instead.")
        if None not in positions:
            array = np.array(positions)
            return axis, array.item() if isinstance(part, str) else array
        pairs = zip(request, positions, strict=True)
        missing = min(missing, [label for label, position in pairs if position is None], key=len)
    known = " and ".join(map(repr, axes.values()))
    detail = f"The labels are {known}" if axes else "The indexed batch axes have no labels"
    raise KeyError(f"No group or column has the label {missing[0]!r}. {detail}.")


def _look_up_labels(request: list[Hashable], names: Names) -> list[int | None]:
    """The position of each label in `names`: None if it is absent, or else perhaps `_REPEATED`."""
    values = names.values
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        with contextlib.suppress(ValueError):
            request = [*np.array(request, "M")]
    elif not isinstance(values, tuple):
        values = values.tolist()
    positions: dict[Hashable, int | None] = dict.fromkeys(request)
    for position, label in enumerate(values):
        if label in positions:
            positions[label] = position if positions[label] is None else _REPEATED
    return [positions[label] for label in request]
