"""The columns that a formula reads, and the types that new data are converted to."""

import dataclasses
import datetime
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ...inputs import dataframes
from ...inputs.conversion import as_numbers
from ...inputs.labels import align_mapping
from ..dataset import RowAligner

_REAL_TYPES = ("floating", "decimal", "mixed-integer-float", "empty")
_VECTOR_TYPES = (np.ndarray, jax.Array, list, tuple, range, pd.Categorical, pd.Index)

type Column = pd.Series | pd.DataFrame | np.ndarray


class Variables:
    """The columns of a frame or a dict, each converted to pandas when it is first read.

    Attributes:
        names: each column's name as text, with its keys in the frame or the dict.
        scope: the caller's variables, which a formula may also read.
        indexed: the frame, or a column of the dict, if it has row labels.
    """

    def __init__(self, frame: Any, scope: Mapping[str, object]) -> None:
        self.scope, self._aligner = scope, RowAligner(0)
        self.names: dict[str, list[Any]] = {}
        self._columns: dict[str, Column] = {}
        if isinstance(frame, Mapping):
            self._frame = align_mapping(frame)
            keys = [(name, name) for name in frame]
            vectors = {n: v for n, v in self._frame.items() if not is_scalar(v)}
            self.row_count = _count_rows(vectors)
            self.indexed = next(filter(dataframes.has_index, vectors.values()), None)
        else:
            self._frame, self.row_count = frame, len(frame)
            keys = [(name, i) for i, name in enumerate(dataframes.get_column_names(frame) or ())]
            self.indexed = frame if dataframes.has_index(frame) else None
        self._aligner.align_rows(self.indexed, "the data")
        self._aligner.finalize_order()
        for name, key in keys:
            self.names.setdefault(str(name), []).append(key)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            key, *duplicates = self.names[name]
            if duplicates:
                raise ValueError(f"The data have more than one column named {name!r}.")
            is_dict = isinstance(self._frame, dict)
            column = self._frame[key] if is_dict else dataframes.get_column(self._frame, key)
            if is_scalar(column):
                column = [column] * self.row_count
            self._columns[name] = _convert_column(column, name)
        return self._columns[name]

    def is_vector(self, value: Any) -> bool:
        """Whether a value from the scope has an entry for each row."""
        if dataframes.is_series(value) or isinstance(value, pd.DataFrame):
            return len(value) == self.row_count
        has_length = isinstance(value, _VECTOR_TYPES) and getattr(value, "ndim", 1) > 0
        return has_length and len(value) == self.row_count

    def add_vector(self, name: str, value: object) -> bool:
        """Make `value` a column, in the order of the rows, if it has an entry for each."""
        if is_vector := self.is_vector(value):
            self._columns[name] = _convert_column(self._aligner.align_rows(value, name), name)
        return is_vector


def _count_rows(vectors: Mapping[Hashable, Sized]) -> int:
    lengths = {len(vector): name for name, vector in vectors.items()}
    if len(lengths) > 1:
        counts = " and ".join(f"{name!r} has {count:,}" for count, name in lengths.items())
        raise ValueError(f"Each column needs the same number of rows, but {counts}.")
    return next(iter(lengths), 1)


def _convert_column(column: Any, name: str) -> Column:
    """Convert to pandas or NumPy. Nulls are kept, and integers and Booleans stay as they are."""
    if isinstance(column, pd.Series) and isinstance(column.dtype, pd.ArrowDtype):
        column = column.array.__arrow_array__()
    if isinstance(column, pd.Series | pd.DataFrame):
        return column
    if isinstance(column, pd.Categorical | pd.Index):
        return pd.Series(column)
    if dataframes.is_series(column):
        return _convert_series(dataframes.to_native(column), name)
    if isinstance(column, list | tuple) and not any(map(np.ndim, column[:1])):
        return pd.Series([None if entry is np.ma.masked else entry for entry in column], None, "O")
    array = np.asanyarray(column)
    if array.ndim > 1 or array.dtype.kind in "fV":
        array = np.asarray(as_numbers(column, f"Column {name!r}"))
    elif np.ma.is_masked(array) or array.dtype.kind == "S":
        array = np.array(array.tolist(), object)
    return array if array.ndim > 1 else pd.Series(np.asarray(array))


def _convert_series(column: Any, name: str) -> pd.Series:
    """Convert a polars or pyarrow column."""
    if (categories := dataframes.read_categories(column)) is not None:
        return pd.Series(pd.Categorical.from_codes(*categories, ordered=True))
    series = nw.from_native(column, series_only=True)
    dtype = series.dtype
    if dtype.is_nested():
        raise ValueError(f"Column {name!r} must hold numbers or text, not {dtype}.")
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        # The order of an unordered dictionary is that of first appearance.
        values = column.to_pandas()
        return values if values.cat.ordered else values.astype(object).astype("category")
    if series.null_count() and (dtype.is_integer() or dtype == nw.Boolean):
        return pd.Series(series.to_list(), dtype=object)
    values = pd.Series(dataframes.read_series(column))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return values.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return values


def normalize_column(values: pd.Series) -> pd.Series:
    """The same values with a NumPy dtype, or as text or a categorical. Objects may remain.

    Integers and Booleans become floats only if some are missing.
    """
    dtype = values.dtype
    if dtype == np.float16:  # pandas cannot index by it.
        return values.astype(np.float32)
    if isinstance(dtype, pd.CategoricalDtype) or dtype.kind in "mM":
        return values
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return values
    inferred = infer_dtype(values)
    if inferred == "string":
        return values.astype("str")
    if inferred in ("date", "datetime"):
        return pd.to_datetime(values)
    if inferred in ("boolean", "integer") and not values.hasnans:
        array = np.asarray(values.tolist()) if isinstance(dtype, np.dtype) else values.to_numpy()
        return pd.Series(array.astype(float) if array.dtype.kind == "O" else array)
    is_mixed = inferred in ("mixed", "mixed-integer") and all(map(_is_number, values.dropna()))
    if is_mixed or inferred in ("boolean", "integer", *_REAL_TYPES):
        is_float32 = dtype.kind == "f" and dtype.itemsize == 4
        return pd.Series(values.to_numpy(np.float32 if is_float32 else float, na_value=np.nan))
    return values


def is_scalar(value: object) -> bool:
    """pandas' own test is true of the proxy in which formulaic wraps a transform's result."""
    is_time = isinstance(value, datetime.date | datetime.timedelta)
    return np.isscalar(value) or is_time or value is None or value is pd.NA


def is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "biuf"


def is_labelled(values: pd.Series) -> bool:
    """Whether a normalised column holds text or a categorical."""
    is_bytes = values.dtype == object and infer_dtype(values) == "bytes"
    return isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype) or is_bytes


def factorize_column(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Codes, with −1 for a missing value, and the labels that occur.

    A categorical's labels keep its order. Others are in no particular order.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, labels = values.array.codes.astype(int), values.dtype.categories
        is_used = np.bincount(codes + 1, minlength=len(labels) + 1)[1:] > 0
        if not is_used.all():
            codes, labels = np.append(np.cumsum(is_used) - 1, -1)[codes], labels[is_used]
    else:
        codes, labels = pd.factorize(values)
    if labels.dtype == np.float32:
        # Through the shortest decimal, so that the float32 0.1 is the label 0.1.
        labels = pd.Index(labels.to_numpy().astype(str).astype(float))
    return codes, labels


def match_levels(values: pd.Series, levels: Sequence[Hashable]) -> np.ndarray:
    """The index in `levels` of each value, or −1. The values 1, 1.0 and "1" are one level."""
    codes, labels = factorize_column(values)
    by_value = {level: index for index, level in enumerate(levels)}
    by_text = {_format_label(level): index for level, index in by_value.items()}
    indices = [by_value.get(label, by_text.get(_format_label(label), -1)) for label in labels]
    return np.array([*indices, -1])[codes]


def _format_label(label: Hashable) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


class ColumnType:
    """How a column was read at the fit. The base class leaves other objects as they are."""

    description = "objects"

    def convert_values(self, values: pd.Series) -> pd.Series:
        """A normalised column as this type, with a null for each value that has no such form."""
        return values


class NumericType(ColumnType):
    description = "numbers"

    def convert_values(self, values: pd.Series) -> pd.Series:
        if is_numeric(values):
            return values
        codes, labels = factorize_column(values)
        numbers = [label if _is_number(label) else None for label in labels]
        return normalize_column(pd.Series(np.array([*numbers, None], object)[codes]))


def _is_number(value: object) -> bool:
    return infer_dtype([value]) in ("boolean", "integer", "floating", "decimal")


class BooleanType(NumericType):
    def convert_values(self, values: pd.Series) -> pd.Series:
        # `~` must negate a 0 or a 1, and not flip its bits.
        values = super().convert_values(values)
        return values.astype(bool if values.isin([0, 1]).all() else float)


class TextType(ColumnType):
    description = "text"

    def convert_values(self, values: pd.Series) -> pd.Series:
        codes, labels = factorize_column(values)
        texts = np.array([*map(_format_label, labels), None], object)
        return pd.Series(texts[codes], dtype="str")


@dataclasses.dataclass(frozen=True)
class CategoricalType(ColumnType):
    dtype: pd.CategoricalDtype
    description = "an ordered categorical with other levels"

    def convert_values(self, values: pd.Series) -> pd.Series:
        codes, categories = match_levels(values, self.dtype.categories), self.dtype.categories
        is_new = (codes < 0) & values.notna().to_numpy()
        if is_new.any() and not self.dtype.ordered:
            # A new level is valid in `site == "a"`. A factor rejects it later.
            new_codes, labels = factorize_column(values[is_new])
            codes[is_new], categories = len(categories) + new_codes, categories.append(labels)
        return pd.Series(pd.Categorical.from_codes(codes, categories, self.dtype.ordered))


def infer_column_type(values: pd.Series) -> ColumnType:
    """The type of a normalised column."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return CategoricalType(values.dtype)
    if isinstance(values.dtype, pd.StringDtype):
        return TextType()
    if values.dtype == bool:
        return BooleanType()
    return NumericType() if is_numeric(values) else ColumnType()


def take_rows(values: Column, rows: np.ndarray) -> Column:
    """Select `rows` of a matrix or a frame, or of a single column, which is then normalised."""
    if isinstance(values, np.ndarray):
        return values[rows]
    is_identity = len(rows) == len(values) and bool(np.all(rows[:-1] < rows[1:]))
    values = values if is_identity else values.iloc[rows]
    values = values.reset_index(drop=True)
    return normalize_column(values) if isinstance(values, pd.Series) else values


def find_null_rows(values: Column) -> np.ndarray:
    """Nulls in a matrix or a frame are left to show as NaN in the terms that read them."""
    return np.asarray(pd.isna(values)) if values.ndim == 1 else np.zeros(len(values), bool)
