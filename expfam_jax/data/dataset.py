"""The one reader of a call's data arguments, which aligns them by label and validates them."""

from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np

from ..distributions.censored import Censored, convert_scipy_data, is_scipy_data, read_rows
from ..distributions.family import Family
from ..distributions.product import FamilyLike, order_columns
from ..inputs import dataframes
from ..inputs.conversion import as_numbers
from ..inputs.labels import (
    AxisLabels,
    LabelError,
    Names,
    get_axis_names,
    is_broadcast,
    match_columns,
    match_rows,
    select_columns,
)
from ..inputs.relabelling import align_parameters, permute_batch_by_index
from ..inputs.validation import check_broadcast
from .groups import Grouping, check_codes, cross_groupings, read_groups
from .observations import (
    Observations,
    align_row_array,
    check_dimension,
    infer_constants,
    read_axis,
    read_mask,
)

_NO_EXTRAS: Mapping[str, object] = MappingProxyType({})


class Dataset(NamedTuple):
    """The data arguments of one call, with their rows and columns in one order.

    Each keeps its container, since a frame may hold text that only some models can read.

    Attributes:
        x: the observations, a regression's response, a summary or a stream.
        axis: the axis of `x` that holds the observations.
        mask: the argument `where`.
        design: a regression's X, which has its rows first and columns of its own.
        extras: other arguments with an entry for each observation, such as `offset` and `labels`.
        row_index: the labels of the observations, if any argument has them.
        column_names: the labels along the other axis of `x`, if it is a frame.
        name: the name of `x` in error messages.
        is_chunk: whether these data are to be summarised, and so may be pooled with others.
    """

    x: Any
    axis: int = 0
    weights: Any = None
    mask: Any = None
    groups: Grouping | None = None
    design: Any = None
    extras: Mapping[str, Any] = _NO_EXTRAS
    row_index: Names | None = None
    column_names: Names | None = None
    name: str = "x"
    is_chunk: bool = False

    @property
    def group_count(self) -> int:
        """The number of groups, or 0 if the data are not grouped."""
        return 0 if self.groups is None else len(self.groups.labels)

    def read_observations(self, family: Family) -> tuple[Family, Observations, int]:
        """The family at the data's dimension, the data as arrays, and `axis` from the left."""
        support = family.spec.static_support
        x = read_rows(family._bound, self.x, "The data" if self.name == "x" else self.name)
        shape = np.shape(x)
        axis, outer_shape = read_axis(family, shape, self.axis), shape[: len(shape) - support.ndim]
        if support.ndim:
            is_inferred = family.event_size is None
            family = family._with_shape(support, shape, "Each observation")
            if is_inferred:
                check_dimension(family, shape, axis, self.name, self.is_chunk)
        weights = align_row_array(self.weights, "weights", outer_shape, axis)
        mask = align_row_array(read_mask(self.mask), "where", outer_shape, axis)
        if weights is not None and mask is not None:
            check_broadcast((weights, mask), [0, 0], "weights and where")
        codes = None
        if self.groups is not None:
            if (label_count := len(self.groups.codes)) != shape[axis]:
                raise ValueError(f"groups has {label_count} labels for {shape[axis]} observations.")
            codes = align_row_array(self.groups.codes, "groups", outer_shape, axis)
            check_codes(codes, self.group_count, mask)
        data = Observations(x, weights, mask, codes)
        return infer_constants(family, data, axis, self.group_count), data, axis

    def get_axis_labels(self, family: Family) -> AxisLabels | None:
        """The labels of the batch and event axes of a fit of `family`, except the groups."""
        if self.column_names is None:
            return None
        if family.spec.static_support.get_public_shape(1) or len(get_axis_names(self.x)) < 2:
            return AxisLabels((), self.column_names)
        return AxisLabels((self.column_names,))

    def align_fixed_params_by_row(self, family: Family) -> Family:
        """`family`, with each fixed parameter that was given by row in the order of the rows.

        A series is aligned with the rows if it has their length, and otherwise with the columns.
        """
        if family._axis_labels is None:
            return family
        rows, columns, batch = self.row_index, self.column_names, family._axis_labels.batch
        name = f"the known parameter {' or '.join(family.fixed_params)}"
        if len(batch) == 2:
            row_axis = -1 if self.axis in (1, -1) else -2
        elif batch and batch[0] and rows and (not columns or len(batch[0]) == len(rows)):
            row_axis = -1
        else:
            return align_parameters(family, [columns], name=name)
        is_indexed = dataframes.has_index(self.design) or dataframes.has_index(self.x)
        if rows and not is_indexed and (actual := batch[row_axis]):
            _check_same_order(actual, rows, name, "weights, where or offset")
        family = permute_batch_by_index(family, row_axis, rows, name, "the data")
        axes = [columns, None] if row_axis == -1 else [None, columns]
        return align_parameters(family, axes, name=name)


def read_dataset(
    family: FamilyLike | None,
    x: object,
    axis: int = 0,
    weights: object = None,
    where: object = None,
    groups: object = None,
    num_groups: int | None = None,
    *,
    design: object = None,
    extras: Mapping[str, object] = _NO_EXTRAS,
    columns: Sequence[Hashable] | Names | None = None,
    name: str = "x",
) -> Dataset:
    """Align the labelled arguments of a call to the first of them: `design`, then `x`, and so on.

    Args:
        family: if it is a product, its keywords select the columns of `x`.
        columns: the columns of `x` to select, such as those of an earlier fit.

    Raises:
        LabelError: if the indexes or the columns of two arguments cannot be matched, or if
            they differ in order and neither `design` nor `x` has an index.
    """
    x = _align_table_list(x) if dataframes.is_table_list(x) else x
    arguments = (x, weights, where, groups, design, *extras.values())
    if is_scipy_data(x) and any(argument is not None for argument in arguments[1:]):
        raise ValueError(
            "A scipy.stats.CensoredData does not keep the order of its rows, so they cannot be "
            "matched with weights, where, groups or predictors. Use ef.Censored."
        )
    x = convert_scipy_data(x)
    if isinstance(x, Censored) and not get_axis_names(x) and _has_unsorted_bins(weights):
        raise LabelError("The index of weights holds unsorted bins. Pass weights.sort_index().")
    if all(map(dataframes.is_unlabelled, arguments)) and not dataframes.is_table_list(groups):
        grouping = read_groups(groups, num_groups)
        return Dataset(x, axis, weights, where, grouping, design, extras, name=name)
    if axis not in (1, -1) and (dataframes.is_frame(x) or isinstance(x, Mapping)):
        x = order_columns(family, select_columns(x, columns, name))
    aligner = RowAligner(int(axis in (1, -1)))
    design = aligner.align_rows(design, "X")
    if isinstance(x, Mapping):
        x = {key: aligner.align_rows(value, f"{name}[{key!r}]") for key, value in x.items()}
    else:
        x = aligner.align(x, name)
    aligner.finalize_order()
    column_names = aligner.column_names
    weights, where = aligner.align(weights, "weights"), aligner.align(where, "where")
    grouping = _read_aligned_groups(groups, num_groups, aligner)
    extras = {key: aligner.align(value, key) for key, value in extras.items()}
    return Dataset(
        x, axis, weights, where, grouping, design, extras, aligner.row_index, column_names, name
    )


def _read_aligned_groups(groups: object, count: int | None, aligner: RowAligner) -> Grouping | None:
    """Encode one column of labels, or the combinations of a frame's or a list's columns."""
    if (names := dataframes.get_column_names(groups)) is not None:
        columns = [dataframes.get_column(groups, index) for index in range(len(names))]
    elif dataframes.is_table_list(groups):
        columns = list(groups)
    else:
        return read_groups(aligner.align(groups, "groups"), count)
    if count is not None and len(columns) > 1:
        raise ValueError(f"With num_groups, groups must be one column, not {len(columns)}.")
    if not columns or any(column is None for column in columns):
        raise ValueError("groups needs at least one column, and none of them may be None.")
    aligned = (aligner.align_rows(c, f"column {i} of groups") for i, c in enumerate(columns))
    return cross_groupings([cast(Grouping, read_groups(column, count)) for column in aligned])


def _has_unsorted_bins(weights: object) -> bool:
    """Whether these are counts by pandas interval, which `value_counts` orders by size."""
    if not dataframes.has_index(weights) or not len(weights):
        return False
    return hasattr(weights.index[0], "left") and not weights.index.is_monotonic_increasing


class RowAligner:
    """Reorders each argument to the labels of the first labelled one, or raises `LabelError`.

    Args:
        frame_axis: the axis of a frame that holds the observations. A series is aligned with it.
    """

    def __init__(self, frame_axis: int) -> None:
        self.frame_axis = frame_axis
        self.row_index: Names | None = None
        self.column_names: Names | None = None
        self._reference = ""  # The name of the argument that gave `row_index`.
        self._can_reorder_rows = self._can_reorder_columns = True

    def finalize_order(self) -> None:
        """Call this after the data. An axis that they leave unlabelled is then never reordered."""
        self._can_reorder_rows = self.row_index is not None
        self._can_reorder_columns = self.column_names is not None

    def align_rows[T](self, value: T, name: str, axis: int = 0) -> T:
        """Reorder the observations of `value`, which lie along `axis`."""
        axes = get_axis_names(value)
        if not axes or (index := axes[axis]) is None:
            return value
        if self.row_index is None:
            self.row_index, self._reference = index, name
            return value
        if not self._can_reorder_rows:
            _check_same_order(index, self.row_index, name, self._reference)
        indices = match_rows(index, self.row_index, name, self._reference)
        return dataframes.take_indices(value, indices, axis)

    def align[T](self, value: T, name: str) -> T:
        """Reorder both axes of `value`, which broadcasts against the data."""
        if len(axes := get_axis_names(value)) < 2:
            return self.align_rows(value, name)
        value, other_axis = self.align_rows(value, name, self.frame_axis), 1 - self.frame_axis
        actual, expected = axes[other_axis], self.column_names
        if expected is None:
            self.column_names = actual
        if actual is None or expected is None or is_broadcast(actual, expected):
            return value
        if not self._can_reorder_columns:
            _check_same_order(actual, expected, name, "an earlier argument")
        if self.frame_axis:
            indices = match_rows(actual, expected, name, self._reference)
        else:
            indices = match_columns(actual, expected, name, allow_extra=True)
        return dataframes.take_indices(value, indices, other_axis)


def _check_same_order(actual: Names, expected: Names, name: str, reference: str) -> None:
    """With unlabelled data, neither of two orders is known to be that of the observations."""
    if actual != expected:
        raise LabelError(
            f"The index or columns of {name} differ from those of {reference} in order or in "
            "labels, and the data have no labels to align them to. Pass the data with an index, "
            "give both the same index, or pass .to_numpy() to match by position."
        )


def _align_table_list(tables: Any) -> object:
    """Order the columns of a list of frames like the first, or stack pandas series into a frame.

    Series with unrelated labels, such as the groups of a frame, are matched by position instead.
    """
    if (names := dataframes.get_column_names(tables[0])) is not None:
        return [select_columns(frame, names, f"x[{i}]") for i, frame in enumerate(tables)]
    if not all(dataframes.has_index(series) and series.ndim == 1 for series in tables):
        return tables
    expected = Names(tables[0].index)
    try:
        orders = [match_rows(Names(series.index), expected, "x", "x") for series in tables]
    except LabelError:
        return tables
    rows = [
        as_numbers(dataframes.take_indices(series, order, 0), "x")
        for series, order in zip(tables, orders, strict=True)
    ]
    return type(tables[0].to_frame())(np.stack(rows), columns=tables[0].index)
