"""Labels along the axes of frames, series and distributions, and matching them by name."""

import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend.trees import Tree, is_traced
from . import dataframes


class LabelError(ValueError):
    """The row labels or column names of two arguments cannot be matched."""


class Names:
    """The labels along one axis. They are hashable, and so can be a static field of a pytree.

    A pandas index or an array is kept as it is, since it compares labels without boxing them.
    """

    def __init__(self, values: Iterable[Hashable]) -> None:
        values = values.values if isinstance(values, Names) else values
        self.values: Any = values if _is_array(values) else tuple(values)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.values)

    def __hash__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Names) or len(self) != len(other):
            return False
        if dataframes.is_index(self.values) and dataframes.is_index(other.values):
            return bool(self.values.equals(other.values))
        if isinstance(self.values, np.ndarray) and isinstance(other.values, np.ndarray):
            return np.array_equal(self.values, other.values)
        return tuple(self) == tuple(other)

    def __repr__(self) -> str:
        first = [name.item() if isinstance(name, np.generic) else name for name in self.values[:8]]
        return f"[{', '.join(map(repr, first))}{', ...' * (len(self) > 8)}]"

    def get_label(self, index: int) -> Hashable:
        label = self.values[index]
        return label.item() if isinstance(label, np.number | np.str_) else label

    def take_indices(self, indices: np.ndarray) -> Names:
        if _is_array(self.values):
            return Names(self.values.take(indices))
        return Names(self.values[index] for index in indices)

    @property
    def is_unique(self) -> bool:
        is_index = dataframes.is_index(self.values)
        return self.values.is_unique if is_index else len(set(self.values)) == len(self)

    @property
    def is_default(self) -> bool:
        """Whether these are 0, 1, 2, ..., which pandas gives to an axis that has no labels."""
        return self.has_integers and np.array_equal(self.values, np.arange(len(self)))

    @property
    def has_integers(self) -> bool:
        return len(self) > 0 and isinstance(self.values[0], numbers.Integral)

    def find_indices(self, names: Names) -> np.ndarray:
        """Find the index of each of `names` among these unique labels; −1 where it is absent."""
        if dataframes.is_index(self.values):
            is_index = dataframes.is_index(names.values)
            return np.asarray(self.values.get_indexer(names.values if is_index else list(names)))
        lookup = {name: index for index, name in enumerate(self.values)}
        return np.array([lookup.get(name, -1) for name in names], int)


def _is_array(values: object) -> bool:
    return isinstance(values, np.ndarray) or dataframes.is_index(values)


def as_names(values: Iterable[Hashable] | None) -> Names | None:
    return values if values is None or isinstance(values, Names) else Names(values)


def get_axis_names(value: object) -> tuple[Names | None, ...]:
    """Return the labels along each axis of a frame or a series; empty if `value` has none."""
    if isinstance(value, dataframes.LabelledData):
        return value._get_axis_names()
    if dataframes.has_index(value):
        return tuple(map(Names, value.axes))
    names = dataframes.get_column_names(value)
    return () if names is None else (None, Names(names))


def match_rows(actual: Names, expected: Names, name: str, reference: str) -> np.ndarray | None:
    """Find the indices that order the rows of `name` like `reference`; None if none moves."""
    if actual == expected:
        return None
    if len(actual) != len(expected):
        cause = f"they have {len(actual):,} and {len(expected):,} labels"
    elif not (actual.is_unique and expected.is_unique):
        cause = "a label is repeated"
    elif (indices := actual.find_indices(expected)).min() < 0:
        cause = f"{name} has no label {expected.get_label(int(indices.argmin()))!r}"
    else:
        return indices
    raise LabelError(
        f"The index of {name} differs from the index of {reference}, and they cannot be aligned: "
        f"{cause}. Give both the same index, or pass .to_numpy() to match rows by position."
    )


def match_columns(
    actual: Names, expected: Names, name: str, *, allow_extra: bool = False
) -> np.ndarray | None:
    """Find the indices of the `expected` columns in the argument `name`; None if none moves."""
    if actual == expected:
        return None
    # The default labels 0, 1, 2, ... say nothing about the order of names of another type.
    is_positional = actual.has_integers != expected.has_integers and (
        actual.is_default or expected.is_default
    )
    if is_positional and len(actual) == len(expected):
        return None
    if not (actual.is_unique and expected.is_unique):
        cause = "repeats a column name, so it cannot be reordered"
    elif (indices := actual.find_indices(expected)).min(initial=0) < 0:
        cause = f"has no column {expected.get_label(int(indices.argmin()))!r}"
    elif len(actual) > len(expected) and not allow_extra:
        extra = np.setdiff1d(np.arange(len(actual)), indices)[0]
        cause = f"has the unexpected column {actual.get_label(extra)!r}"
    else:
        return indices
    raise LabelError(
        f"{name} {cause}. Its columns or index labels are {actual}, and {expected} are expected. "
        "Rename them, or pass .to_numpy() to match by position."
    )


def select_columns(value: object, names: Sequence[Hashable] | Names | None, name: str) -> Any:
    """Select, in order, the columns `names` of a frame, or those entries of a series.

    Other columns are dropped. A dict of columns is treated as a frame, and an unlabelled
    `value` is returned as it is.
    """
    if names is None:
        return value
    if dataframes.is_table_list(value):
        return [select_columns(item, names, name) for item in value]
    if isinstance(value, Mapping):
        keys = list(value)
        indices = match_columns(Names(keys), Names(names), name, allow_extra=True)
        return value if indices is None else {keys[i]: value[keys[i]] for i in indices}
    if not (axes := get_axis_names(value)):
        return value
    assert axes[-1] is not None
    indices = match_columns(axes[-1], Names(names), name, allow_extra=True)
    return dataframes.take_indices(value, indices, len(axes) - 1)


def align_mapping[Key, Column](columns: Mapping[Key, Column]) -> dict[Key, Column]:
    """Put each series in a dict of columns in the row order of the first."""
    aligned = dict(columns)
    rows = [(key, Names(c.index)) for key, c in aligned.items() if dataframes.has_index(c)]
    for key, actual in rows[1:]:
        first_key, expected = rows[0]
        indices = match_rows(actual, expected, f"column {key!r}", f"column {first_key!r}")
        aligned[key] = dataframes.take_indices(aligned[key], indices, 0)
    return aligned


class AxisLabels(NamedTuple):
    """The labels of a distribution, a fit or a summary.

    Attributes:
        batch: those of the last batch axes, aligned from the right as in broadcasting.
        event: those of the entries of a vector, and of both axes of a matrix. For a scalar factor
            of a product, the name of its column.
    """

    batch: tuple[Names | None, ...] = ()
    event: Names | None = None

    def get_batch_names(self, axis: int) -> Names | None:
        """Return the labels along a negative batch `axis`."""
        return self.batch[axis] if -axis <= len(self.batch) else None

    def merge_with(self, other: AxisLabels | None) -> AxisLabels:
        """Take the labels of `other` along each axis that has none here, or is broadcast."""
        if other is None:
            return self
        axes = range(-max(len(self.batch), len(other.batch)), 0)
        batch = tuple(
            _choose_names(self.get_batch_names(a), other.get_batch_names(a)) for a in axes
        )
        return AxisLabels(batch, self.event or other.event)

    def to_canonical(self) -> AxisLabels | None:
        """Return the canonical form, so that equal labels give equal pytree structures."""
        batch = self.batch
        while batch and batch[0] is None:
            batch = batch[1:]
        return AxisLabels(batch, self.event) if batch or self.event else None

    def drop_default_batch(self) -> AxisLabels:
        """Drop the batch labels that are 0, 1, 2, ..."""
        batch = (None if names is None or names.is_default else names for names in self.batch)
        return AxisLabels(tuple(batch), self.event)

    def drop_event(self) -> AxisLabels | None:
        return AxisLabels(self.batch).to_canonical()

    def restrict_to_batch(self, batch_shape: tuple[int, ...]) -> AxisLabels:
        """Drop the labels that do not fit `batch_shape`, as after `vmap` removes an axis."""
        pairs = zip(self.batch[::-1], batch_shape[::-1], strict=False)
        batch = [names if names and len(names) == size else None for names, size in pairs]
        return AxisLabels(tuple(batch[::-1]), self.event)


def _choose_names(first: Names | None, second: Names | None) -> Names | None:
    return second if first is None or (second and len(first) == 1 < len(second)) else first


def match_broadcast(
    actual: Names | None, expected: Names | None, name: str, *, allow_extra: bool = False
) -> np.ndarray | None:
    """Like `match_columns`, for an axis that may have no labels or may broadcast from length 1."""
    if actual is None or expected is None or is_broadcast(actual, expected):
        return None
    return match_columns(actual, expected, name, allow_extra=allow_extra)


def is_broadcast(first: Names, second: Names) -> bool:
    """Whether one axis has length 1, and its label does not name an entry of the other."""
    single, other = sorted((first, second), key=len)
    return len(single) == 1 and (single.is_default or single.get_label(0) not in other.values)


def index_labels(
    labels: AxisLabels | None, batch_shape: tuple[int, ...], index: Tree
) -> AxisLabels | None:
    """Return the labels that remain when a batch of shape `batch_shape` is indexed."""
    if labels is None or not labels.batch:
        return labels
    remaining = AxisLabels((), labels.event)
    if is_traced(index):
        return remaining.to_canonical()
    for axis, names in enumerate(labels.restrict_to_batch(batch_shape).batch[::-1]):
        if names is None:
            continue
        indices = np.arange(len(names)).reshape(-1, *[1] * axis)
        taken = np.broadcast_to(indices, batch_shape)[index]
        # Labels remain if they vary along exactly one axis of the result.
        varying = [a for a in range(taken.ndim) if taken.size and np.ptp(taken, a).any()]
        if len(varying) == 1:
            line = np.moveaxis(taken, varying[0], 0).reshape(taken.shape[varying[0]], -1)[:, 0]
            if len(line) > len(names) or np.bincount(line).max() > 1:
                continue  # As in `dist[codes]`, whose entries are rows and no longer groups.
            batch = (names.take_indices(line), *[None] * (taken.ndim - varying[0] - 1))
            remaining = remaining.merge_with(AxisLabels(batch))
    return remaining.to_canonical()


def align_value(value: object, event_ndim: int, expected: AxisLabels | None, name: str) -> Any:
    """Reorder a frame or series that a distribution evaluates, to match its `expected` labels."""
    if expected is None:
        return value
    if dataframes.is_table_list(value):
        return [align_value(item, event_ndim, expected, name) for item in value]
    axes = get_axis_names(value)
    for axis, actual in enumerate(axes):
        batch_axis = axis - len(axes) + event_ndim
        names = expected.event if batch_axis >= 0 else expected.get_batch_names(batch_axis)
        if actual is None or names is None:
            continue
        # A frame of several columns must have the one that was fitted, and a series need not.
        may_broadcast = batch_axis < 0 and (axis == 0 or len(actual) == 1 < len(names))
        # An integer name may equal a row label by accident.
        if may_broadcast and (
            is_broadcast(actual, names) or (len(names) == 1 and names.has_integers)
        ):
            continue
        indices = match_columns(actual, names, name, allow_extra=True)
        value = dataframes.take_indices(value, indices, axis)
    return value


def align_arguments[T](
    arguments: dict[str, T], event_ndims: dict[str, int], labels: AxisLabels | None
) -> tuple[dict[str, T], AxisLabels | None]:
    """Reorder parameters to match `labels`, or else the first of them that is labelled.

    `event_ndims` gives the number of axes of one value of each parameter. Returns the parameters
    and their common labels.
    """
    aligned, merged = {}, labels or AxisLabels()
    for name, value in arguments.items():
        axes = get_axis_names(value)
        batch_ndim = max(len(axes) - event_ndims[name], 0)
        merged = merged.merge_with(AxisLabels(axes[:batch_ndim], (*axes[batch_ndim:], None)[0]))
        for axis, actual in enumerate(axes):
            is_event = axis >= batch_ndim
            if is_event and merged.event is None:
                merged = merged._replace(event=actual)
            expected = merged.event if is_event else merged.get_batch_names(axis - batch_ndim)
            value = dataframes.take_indices(value, match_broadcast(actual, expected, name), axis)
        aligned[name] = value
    return aligned, merged.to_canonical()


def find_column_indices(indices: Tree, labels: AxisLabels | None) -> Tree:
    """Replace each string in `indices` with the index of the column of that name."""
    if isinstance(indices, list | tuple):
        return [find_column_indices(index, labels) for index in indices]
    if not isinstance(indices, str):
        return indices
    names = list(labels.event or ()) if labels else []
    if indices not in names:
        raise LabelError(f"This distribution has no column {indices!r}. It has {Names(names)}.")
    return names.index(indices)


def take_event_labels(
    labels: AxisLabels | None, indices: Tree, complement: bool = False
) -> AxisLabels | None:
    """Return the labels of the entries at `indices`, or with `complement` of all the others."""
    if labels is None or labels.event is None:
        return labels
    if is_traced(indices):
        return labels.drop_event()
    if complement:
        indices = np.setdiff1d(np.arange(len(labels.event)), indices)
    return AxisLabels(labels.batch, labels.event.take_indices(indices)).to_canonical()


def align_affine_map(
    matrix: object, shift: object, labels: AxisLabels | None
) -> tuple[Any, Any, AxisLabels | None]:
    """Reorder `matrix` and `shift` to match `labels`, and find the labels of the image.

    A frame's index names the new entries. A square array keeps the old names, so that the result
    has the pytree structure of its input.
    """
    batch, names = labels or AxisLabels()
    aligned = select_columns(matrix, names, "matrix")
    if (axes := get_axis_names(aligned)) and axes[0] is not None and not axes[0].is_default:
        names = axes[0]
    elif names is not None and np.shape(aligned)[-2:-1] != (len(names),):
        names = None
    return aligned, select_columns(shift, names, "shift"), AxisLabels(batch, names).to_canonical()
