"""Access to data frames and series of any library that narwhals supports.

Only pandas and its clones have a row index, or allow repeated column names, which narwhals
rejects. Those are read through their own interface.
"""

import abc
import functools
import itertools
import json
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from ..backend.platforms import count_cores
from ..backend.threads import map_in_threads

if TYPE_CHECKING:
    import pandas as pd

_UNLABELLED = (np.ndarray, type(None), float, int, list, tuple, jax.Array)
# Fewer rows of text are hashed in less time than it takes to start a thread.
_MIN_THREAD_ROWS = 2**16


class LabelledData(abc.ABC):
    """A container of this library that keeps the labels of the frames that it was built from."""

    @abc.abstractmethod
    def _get_axis_names(self) -> tuple[Any, ...]:
        """As `labels.get_axis_names` returns them."""

    @abc.abstractmethod
    def _take_indices(self, indices: np.ndarray, axis: int) -> Self: ...


def is_unlabelled(value: object) -> bool:
    """Whether `value` is None, a number, a list or an array. This test never calls narwhals."""
    return isinstance(value, _UNLABELLED)


def to_native(value: object) -> Any:
    """Unwrap a narwhals object, and convert a pyarrow array or batch to its chunked form."""
    if is_unlabelled(value):
        return value
    if (pyarrow := dependencies.get_pyarrow()) is not None:
        if isinstance(value, pyarrow.Array):
            return pyarrow.chunked_array([value])
        if isinstance(value, pyarrow.RecordBatch):
            return pyarrow.Table.from_batches([value])
    return nw.to_native(value, pass_through=True)


def is_frame(value: object) -> bool:
    return not is_unlabelled(value) and dependencies.is_into_dataframe(to_native(value))


def is_series(value: object) -> bool:
    return not is_unlabelled(value) and dependencies.is_into_series(to_native(value))


def is_table_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether `value` is a list or a tuple that starts with a frame or a series."""
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return is_frame(value[0]) or is_series(value[0])


def is_lazy_frame(value: object) -> bool:
    return not is_unlabelled(value) and dependencies.is_into_lazyframe(value)


def has_index(value: object) -> TypeGuard[pd.DataFrame | pd.Series]:
    """Whether `value` is a frame or a series with row labels, as in pandas."""
    return not is_unlabelled(value) and (
        dependencies.is_pandas_like_dataframe(value) or dependencies.is_pandas_like_series(value)
    )


def is_sparse_frame(value: object) -> bool:
    """Whether `value` is a pandas frame whose columns all omit their zeros."""
    if not (has_index(value) and value.ndim == 2 and value.shape[1]):
        return False
    fill_values = [getattr(dtype, "fill_value", None) for dtype in set(value.dtypes)]
    return all(not is_missing(fill_value) and fill_value == 0 for fill_value in fill_values)


def has_categorical_column(value: object) -> bool:
    """Whether `value` is a series with a categorical dtype, or a frame with such a column."""
    if has_index(value):
        dtypes = set(value.dtypes) if value.ndim == 2 else [value.dtype]
        return any(dtype.name == "category" for dtype in dtypes)
    if is_series(value):
        return _wrap_series(value).dtype in (nw.Categorical, nw.Enum)
    dtypes = _wrap_frame(value).schema.dtypes() if is_frame(value) else []
    return any(dtype in (nw.Categorical, nw.Enum) for dtype in dtypes)


def is_index(value: object) -> TypeGuard[pd.Index]:
    return not is_unlabelled(value) and dependencies.is_pandas_like_index(value)


def is_missing(entry: object) -> bool:
    """Whether a scalar is None, `pandas.NA`, a masked entry, NaN or NaT."""
    pandas = dependencies.get_pandas()
    is_null = entry is None or entry is np.ma.masked or (pandas is not None and entry is pandas.NA)
    return is_null or bool(entry != entry)


def _wrap_frame(frame: object) -> nw.DataFrame:
    """Wrap `frame`, without the columns in which a pyarrow table stores a pandas index."""
    native = to_native(frame)
    is_table = dependencies.is_pyarrow_table(native)
    if is_table and (metadata := (native.schema.metadata or {}).get(b"pandas")) is not None:
        names = _parse_index_names(metadata)
        native = native.drop_columns([name for name in names if name in native.column_names])
    return nw.from_native(native, eager_only=True)


@functools.lru_cache(1)  # A table is wrapped once for each of its columns.
def _parse_index_names(metadata: bytes) -> tuple[str, ...]:
    """A RangeIndex is described by a dict, and has no column."""
    entries = json.loads(metadata).get("index_columns", ())
    return tuple(entry for entry in entries if isinstance(entry, str))


def _wrap_series(series: object) -> nw.Series:
    return nw.from_native(to_native(series), series_only=True)


def get_column_names(value: object) -> tuple[Hashable, ...] | None:
    """Return the column names of a frame; None for any other `value`."""
    if not is_frame(value):
        return None
    return tuple(value.columns if has_index(value) else _wrap_frame(value).columns)


def get_series_name(value: object) -> Hashable | None:
    """Return the name of a series; None if it has none, or for any other `value`."""
    if not is_series(value):
        return None
    name = value.name if has_index(value) else _wrap_series(value).name
    return None if name == "" else name


def get_column(frame: object, index: int) -> Any:
    """Return the column at `index`, as a series."""
    return frame.iloc[:, index] if has_index(frame) else _wrap_frame(frame)[:, index].to_native()


def check_time_order(value: object, name: str) -> None:
    """Refuse rows of time steps whose index of numbers or dates is out of order."""
    if not has_index(value):
        return
    index = value.index
    is_ordered_type = index.dtype.kind in "iufmM" or index.dtype.name.startswith("period")
    if is_ordered_type and not index.is_monotonic_increasing:
        raise ValueError(
            f"The rows of {name} are time steps, but its index is not increasing. Call "
            ".sort_index(), or .reset_index(drop=True) to keep the order of the rows."
        )


def concatenate_frames(frames: Sequence[Any], name: str) -> Any:
    """Stack frames that have the same columns in the same order, and discard any index."""
    if len({type(to_native(frame)) for frame in frames}) > 1:
        raise TypeError(f"{name} lists frames of several libraries. Convert them to one type.")
    return nw.maybe_reset_index(nw.concat(map(_wrap_frame, frames))).to_native()


def take_indices[T](value: T, indices: np.ndarray | None, axis: int) -> T:
    """Select the rows (`axis` 0) or columns (1) at `indices`; all of them if that is None."""
    if indices is None:
        return value
    if isinstance(value, LabelledData):
        return value._take_indices(indices, axis)
    if has_index(value):
        return value.take(indices, axis=axis)
    frame = _wrap_frame(value)
    return (frame[:, indices.tolist()] if axis else frame[indices.tolist(), :]).to_native()


def read_uniform_frame(frame: object) -> np.ndarray | None:
    """Convert a frame to one array if its library does so exactly, and otherwise return None.

    polars would convert a date beside numbers to a count of days.
    """
    if has_index(frame):
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in set(frame.dtypes)}
        return np.asarray(frame) if kinds == {"b"} or kinds <= set("iuf") else None
    wrapped = _wrap_frame(frame)
    dtypes = set(wrapped.schema.dtypes())
    return wrapped.to_numpy() if len(dtypes) == 1 and dtypes.pop().is_float() else None


def read_series(series: object) -> np.ndarray:
    """Convert a series to an array. A null becomes NaN, NaT, None or `pandas.NA`, by dtype."""
    if has_index(series):
        return np.asarray(series)
    wrapped = _wrap_series(series)
    dtype, has_nulls = wrapped.dtype, wrapped.null_count() > 0
    if dtype in (nw.Int128, nw.UInt128) or (
        has_nulls and (dtype.is_integer() or dtype == nw.Boolean)
    ):
        return wrapped.cast(nw.Float64).to_numpy()
    if has_nulls and dtype == nw.Categorical:
        # pyarrow's conversion to NumPy replaces each null in a dictionary array with a category.
        return np.array(wrapped.to_list(), object)
    return wrapped.to_numpy()


def read_label_series(series: object) -> np.ndarray:
    """Like `read_series`, but integers and booleans beside a null stay exact, as objects."""
    values = read_series(series)
    if values.dtype.kind != "f":
        return values
    wrapped = _wrap_series(series)
    is_converted = wrapped.dtype.is_integer() or wrapped.dtype == nw.Boolean
    return np.array(wrapped.to_list(), object) if is_converted else values


def read_categories(column: object) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the codes and labels of a pandas categorical or a polars Enum. A null has code −1."""
    if is_unlabelled(column):
        return None
    pandas = dependencies.get_pandas()
    if pandas is not None and isinstance(getattr(column, "dtype", None), pandas.CategoricalDtype):
        categorical = pandas.Categorical(column)
        return categorical.codes, np.asarray(categorical.categories)
    native = to_native(column)
    is_polars = dependencies.is_polars_series(native)
    if is_polars and _wrap_series(native).dtype == nw.Enum:
        codes = native.to_physical().cast(int).fill_null(-1)
        return np.asarray(codes), np.array(native.dtype.categories.to_list(), object)
    return None


def encode_text(column: object) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the codes and sorted labels of text in Arrow's format; None for any other `column`.

    A null has code −1. Only the distinct labels become Python strings.
    """
    if is_unlabelled(column):
        return None
    native, pyarrow = to_native(column), dependencies.get_pyarrow()
    if dependencies.is_polars_series(native):
        if _wrap_series(native).dtype not in (nw.String, nw.Categorical):
            return None
        enum = dependencies.get_polars().Enum(native.unique().drop_nulls().cast(str).sort())
        return read_categories(native.cast(enum))
    if getattr(getattr(native, "dtype", None), "storage", None) == "pyarrow":
        native = to_native(pyarrow.array(native))
    return _encode_arrow_text(native) if dependencies.is_pyarrow_chunked_array(native) else None


def _encode_arrow_text(column: Any) -> tuple[np.ndarray, np.ndarray] | None:
    pyarrow = dependencies.get_pyarrow()
    is_dictionary = pyarrow.types.is_dictionary(column.type)
    text_type = column.type.value_type if is_dictionary else column.type
    if text_type not in (pyarrow.string(), pyarrow.large_string()) or not len(column):
        return None
    thread_count = min(count_cores(), len(column) // _MIN_THREAD_ROWS + 1)
    length = -(-len(column) // thread_count)

    def encode_rows(start: int) -> list[Any]:
        # A dictionary is decoded, since it may hold unused or repeated entries.
        return column.slice(start, length).cast(pyarrow.large_string()).dictionary_encode().chunks

    parts = map_in_threads(encode_rows, range(0, len(column), length), thread_count)
    encoded = pyarrow.chunked_array(itertools.chain.from_iterable(parts)).combine_chunks()
    labels = to_native(encoded.dictionary)
    ranks = _wrap_series(labels).rank("ordinal").to_numpy().astype(np.int32) - 1
    sorted_labels = np.empty(len(labels), object)
    sorted_labels[ranks] = labels.to_numpy()
    codes = pyarrow.array(ranks).take(encoded.indices).fill_null(-1)
    return np.asarray(codes), sorted_labels
