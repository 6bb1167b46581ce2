"""Results as text tables and as pandas frames."""

import itertools
import math
import operator
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from ..backend.trees import Tree, is_traced
from ..inputs.conversion import import_optional
from ..inputs.labels import Names
from ..solver.status import Status, is_usable_status

if TYPE_CHECKING:
    import pandas

# The alias is evaluated lazily, so signatures can be inspected without the optional pandas.
type DataFrame = pandas.DataFrame
type NamedIntervals = dict[str, tuple[Array, Array]]
# For each parameter that has any, the labels along each of its last axes.
type EntryLabels = Mapping[str, tuple[Names | None, ...]]

# The most entries of one parameter, or fits of one batch, that are printed.
_MAX_ROWS = 16
# A batch whose fits have more entries than this is printed as a range and not fit by fit.
_MAX_LISTED_ENTRIES = 4
# The most labels that one line lists.
_MAX_LISTED_LABELS = 8
# A longer label is shortened in the middle, and keeps `_LABEL_SUFFIX_LENGTH` last characters.
_MAX_LABEL_LENGTH, _LABEL_SUFFIX_LENGTH = 60, 19


def is_printable(result: Tree, leaf: object) -> bool:
    """Whether a result holds numbers. JAX may put tracers, shapes or axes in its leaves."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(result)


def format_label(value: object) -> str:
    """Format a user's label as plain text on one line, of a bounded length."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    text = f"({', '.join(map(format_label, value))})" if isinstance(value, tuple) else str(value)
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    return f"{text[: _MAX_LABEL_LENGTH - _LABEL_SUFFIX_LENGTH - 1]}…{text[-_LABEL_SUFFIX_LENGTH:]}"


def format_label_line(noun: str, labels: Level | Names | None) -> list[str]:
    """A line that lists the first few labels, or no line if there are none."""
    if labels is None:
        return []
    names = ", ".join(map(format_label, itertools.islice(labels, _MAX_LISTED_LABELS)))
    return [f"{noun} {names}{', ...' * (len(labels) > _MAX_LISTED_LABELS)}"]


def _measure_width(text: str) -> int:
    """The number of terminal columns that `text` occupies."""
    wide_count = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide_count - sum(unicodedata.combining(c) > 0 for c in text)


def format_table(header: list[str], rows: list[list[str]], hidden_count: int = 0) -> list[str]:
    """Align cells in lines of text: the first column to the left, and the others to the right.

    A last line reports `hidden_count`, the number of entries left out, if it is positive.
    """
    cells = [[*map(format_label, row)] for row in (header, *rows)]
    widths = [max(map(_measure_width, column)) for column in zip(*cells, strict=True)]

    def format_row(row: list[str]) -> str:
        pads = [" " * (w - _measure_width(cell)) for cell, w in zip(row, widths, strict=True)]
        return "  ".join([row[0] + pads[0], *map(operator.add, pads[1:], row[1:], strict=True)])

    footer = [f"... and {hidden_count:,} more entries"] if hidden_count > 0 else []
    return [*map(format_row, cells), *footer]


def format_subscript(index: tuple[int, ...], axes: tuple[Names | None, ...]) -> str:
    pairs = zip(index, (None,) * (len(index) - len(axes)) + axes, strict=True)
    labels = [i if names is None else names.get_label(i) for i, names in pairs]
    return f"[{', '.join(map(str, labels))}]" if labels else ""


def iterate_entries(
    values: Mapping[str, Tree],
    batch_ndim: int,
    limit: int | None = _MAX_ROWS,
    labels: EntryLabels | None = None,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the first `limit` scalar entries of each parameter, with labels such as `loc[0]`."""
    for name, tree in values.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            array = np.asarray(leaf)
            parts = {"": array}
            if np.iscomplexobj(array):
                parts = {".real": array.real, ".imag": array.imag}
            for index in itertools.islice(np.ndindex(array.shape[batch_ndim:]), limit):
                subscript = format_subscript(index, (labels or {}).get(name, ()))
                label = name + jax.tree_util.keystr(path) + subscript
                for suffix, part in parts.items():
                    yield label + suffix, part[(..., *index)]


def _count_hidden_entries(params: Mapping[str, Tree], batch_ndim: int) -> int:
    sizes = (math.prod(leaf.shape[batch_ndim:]) for leaf in jax.tree.leaves(params))
    return sum(max(size - _MAX_ROWS, 0) for size in sizes)


def split_intervals(intervals: NamedIntervals) -> list[dict[str, Array]]:
    return [{name: ends[i] for name, ends in intervals.items()} for i in (0, 1)]


def describe_statuses(status: np.ndarray) -> str:
    codes, counts = np.unique(status, return_counts=True)
    parts = (f"{n:,} {Status(code).name}" for code, n in zip(codes, counts, strict=True))
    return f"in a batch of shape {status.shape}: {', '.join(parts)}"


def describe_count(count: Array) -> str:
    # The shortest decimal form keeps a float32 count from printing its rounding error.
    return f"{float(str(np.asarray(count))):,.10g} observations"


def format_interval_table(
    columns: Mapping[str, Mapping[str, Tree]],
    intervals: NamedIntervals,
    prefix: str = "",
    labels: EntryLabels | None = None,
) -> list[str]:
    """Format a row for each entry of one fit's parameters, which ends in its 95% interval."""
    low, high = split_intervals(intervals)
    columns = {**columns, f"{prefix}2.5%": low, "97.5%": high}
    cells = zip(
        *(iterate_entries(tree, 0, labels=labels) for tree in columns.values()), strict=True
    )
    rows = [[row[0][0], *(f"{value:.6g}" for _, value in row)] for row in cells]
    return format_table(["", *columns], rows, _count_hidden_entries(low, 0))


def format_spread_table(
    entries: Sequence[tuple[str, np.ndarray, np.ndarray]], is_usable: np.ndarray, hidden_count: int
) -> list[str]:
    """Format the range of each `(label, estimates, standard errors)` over the usable fits."""
    if not is_usable.any():
        return []
    rows = []
    for label, *arrays in entries:
        values, errors = (array[is_usable & ~np.isnan(array)] for array in arrays)
        with np.errstate(invalid="ignore"):  # The middle estimates may be −inf and inf.
            spread = [f(values) if values.size else np.nan for f in (np.min, np.median, np.max)]
        median_error = np.median(errors) if errors.size else np.nan
        rows.append([label, *(f"{value:.6g}" for value in (*spread, median_error))])
    return format_table(["", "min", "median", "max", "median std. error"], rows, hidden_count)


def format_batch_table(
    params: Mapping[str, Tree],
    stderr: Mapping[str, Tree],
    status: np.ndarray,
    groups: np.ndarray | None,
    column_names: Names | None,
    entry_labels: EntryLabels | None = None,
) -> list[str]:
    """Format a row for each fit of a small batch, and otherwise the range of each estimate."""
    iterators = (iterate_entries(t, status.ndim, labels=entry_labels) for t in (params, stderr))
    pairs = zip(*iterators, strict=True)
    entries = [(label, values, errors) for (label, values), (_, errors) in pairs]
    entry_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    if status.size > _MAX_ROWS or entry_count > _MAX_LISTED_ENTRIES * status.size:
        hidden_count = _count_hidden_entries(params, status.ndim)
        table = format_spread_table(entries, is_usable_status(status), hidden_count)
        return [*table, *format_label_line("columns", column_names)]

    def format_index(index: tuple[int, ...]) -> str:
        if groups is None and column_names is None:
            return str(list(index))
        labels: list[Hashable] = [*index]
        if column_names is not None:
            labels[-1] = column_names.get_label(index[-1])
        if groups is not None:
            labels[0] = groups[index[0]]
        return " ".join(map(format_label, labels))

    rows = [
        [
            format_index(index),
            *(f"{values[index]:.6g} ± {errors[index]:.3g}" for _, values, errors in entries),
            Status(int(status[index])).name,
        ]
        for index in np.ndindex(status.shape)
    ]
    return format_table(["", *(label for label, _, _ in entries), "status"], rows)


type Level = Sequence[Hashable] | np.ndarray


class FrameContents(NamedTuple):
    """The rows and columns that each fit contributes to a long frame.

    Attributes:
        levels: the labels along each axis that follows the batch axes, by column name.
        columns: arrays of shape `(*batch, *levels)`, by column name.
        groups: the labels of the first batch axis, if the data were grouped.
        column_names: the labels of the last batch axis, if the data were a frame.
    """

    levels: Mapping[str, Level]
    columns: Mapping[str, Array | np.ndarray]
    groups: np.ndarray | None = None
    column_names: Names | None = None


def build_frame_contents(
    params: Mapping[str, Tree],
    stderr: Mapping[str, Tree],
    intervals: NamedIntervals,
    batch_ndim: int,
    labels: EntryLabels | None = None,
) -> FrameContents:
    """Arrange named estimates with a row for each scalar entry."""
    low, high = split_intervals(intervals)
    trees = {"estimate": params, "stderr": stderr, "low": low, "high": high}
    return tabulate_entries(trees, batch_ndim, labels)


def tabulate_entries(
    trees: Mapping[str, Mapping[str, Tree]], batch_ndim: int, labels: EntryLabels | None
) -> FrameContents:
    """Arrange a column for each of `trees`, which have the structure of `trees["estimate"]`."""
    entries = {name: [*iterate_entries(t, batch_ndim, None, labels)] for name, t in trees.items()}
    columns = {name: np.stack([a for _, a in pairs], -1) for name, pairs in entries.items()}
    return FrameContents({"parameter": [label for label, _ in entries["estimate"]]}, columns)


def build_long_frame(status: Array | np.ndarray, contents: FrameContents) -> DataFrame:
    """Build a row for each fit and each combination of levels, which ends in the fit's status."""
    levels, columns, groups, column_names = contents
    pandas = import_optional("pandas", "frames")
    axes: dict[str, Level] = {f"batch_{i}": range(n) for i, n in enumerate(status.shape)}
    if groups is not None:
        axes = {"group": groups} | dict([*axes.items()][1:])
    axes.update(levels)
    index = pandas.MultiIndex.from_product([*axes.values()], names=[*axes])
    frame = pandas.DataFrame({name: np.ravel(array) for name, array in columns.items()}, index)
    codes = np.repeat(np.ravel(status), len(index) // max(status.size, 1))
    frame = frame.assign(status=np.array([code.name for code in Status])[codes]).reset_index()
    if column_names is not None and not column_names.is_default:
        names = np.fromiter(column_names, object)[index.codes[status.ndim - 1]]
        frame.insert(status.ndim, "column", names)
    return frame
