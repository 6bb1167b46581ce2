"""Conversion of users' arguments to arrays and integers, with errors that name the cause."""

import contextlib
import datetime
import importlib
import importlib.util
import itertools
import operator
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from types import ModuleType
from typing import Any, Protocol, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..backend.padding import can_use_host, wrap_host_array
from ..backend.precision import FLOAT32, get_result_dtype
from ..backend.trees import Tree, is_traced, is_transformed
from ..core.spec import FamilySpec
from ..domains.kronecker import MatrixSize, RealMatrices
from ..domains.supports import Support
from . import dataframes
from .messages import describe_index

# A count is an int32, and this leaves room to round it up to a whole number of chunks.
_MAX_COUNT = 2**31 - 2**26
# The most groups or categories. A fit stores several float64 arrays of this length, of 128 MB each.
MAX_LABEL_COUNT = 2**24
_NATIVE_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQfd"))
_REAL_TYPES = frozenset([float, int, bool, type(None), Decimal])
_DATE_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_DATE_REMEDY = "Convert dates and times to numbers first, for example to days since a start date."
_MAPPING_REMEDY = "Convert a dict of columns, or a list of records, with pandas.DataFrame first."
_LABEL_REMEDY = (
    "Encode labels as integers first, for example with numpy.unique(..., return_inverse=True)."
)


class SupportsArray(Protocol):
    """A series or a frame of pandas, polars or pyarrow, or another container that NumPy reads."""

    def __len__(self) -> int: ...

    def __array__(self) -> np.ndarray: ...


# What users may pass as numbers. The items of a sequence are unconstrained, because a type checker
# infers `list[object]` for nested lists of mixed types. `as_numbers` validates them.
type DataLike = ArrayLike | Decimal | SupportsArray | Sequence[object]
# Rows may also be a mapping from column names to columns.
type RowsLike = DataLike | Mapping[str, DataLike]


class NonNumericError(ValueError):
    """An argument holds text, dates or other entries that are not numbers.

    Attributes:
        cause: the message without its remedy, and without a full stop.
        entry: the first such entry, or None if the dtype itself is not numeric.
        column: the name of its column, if the argument is a frame.
    """

    def __init__(self, cause: str, remedy: str, entry: object = None) -> None:
        super().__init__(cause, remedy, entry)
        self.cause, self.remedy, self.entry = cause, remedy, entry
        self.column: Hashable | None = None

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the `extra` to install."""
    if importlib.util.find_spec(package := module.partition(".")[0]) is None:
        raise ImportError(f'This needs {package}: pip install "expfam_jax[{extra}]".')
    return importlib.import_module(module)


def as_observations(spec: FamilySpec, value: object, name: str) -> Any:
    """Convert observations of the family `spec`, as `as_values` does."""
    x = as_values(spec.static_support, value, name)
    # A boundary parameter is stored in JAX's default dtype, so an equal x must be rounded alike.
    if spec.has_moving_boundary and get_result_dtype() == FLOAT32 and not isinstance(x, jax.Array):
        return np.asarray(x, FLOAT32)
    return x


def as_values(support: Support, value: object, name: str) -> Any:
    """Convert elements of `support` with `as_numbers`, and encode complex ones as real pairs."""
    if not support.is_complex:
        array, dtype = as_numbers(value, name), getattr(value, "dtype", None)
        is_half = support.ndim and dtype in (np.float16, jnp.bfloat16)
        return support.repair_rounding(array, float(jnp.finfo(dtype).eps)) if is_half else array
    array = as_numbers(value, name, allow_complex=True)
    array = np.asarray(array) if isinstance(array, float) else array
    with jax.numpy_dtype_promotion("standard"):
        return support.encode_value(array if array.dtype.kind == "c" else array * 1.0)


def as_numbers(value: object, name: str, *, allow_complex: bool = False) -> Any:
    """Convert `value` to a NumPy or JAX array; or a Python number to a weakly typed float.

    Missing and masked values become NaN. Host data stay on the host, and are not rounded.

    Raises:
        NonNumericError: for text, dates and other entries that are not numbers.
    """
    if type(value) is np.ndarray and value.dtype in _NATIVE_DTYPES:
        return value
    if isinstance(value, jax.Array) and (allow_complex or not jnp.iscomplexobj(value)):
        return value
    if type(value) is float or type(value) is int or type(value) is bool:
        return float(value)
    if isinstance(value, list | tuple):
        if contains_masked_array(value) or dataframes.is_table_list(value):
            value = [as_numbers(item, name, allow_complex=allow_complex) for item in value]
        if value and is_traced(value[0]):
            return jnp.asarray(value)
    elif dataframes.is_frame(value):
        return _read_frame(value, name, allow_complex)
    elif dataframes.is_series(value):
        value = dataframes.read_series(value)
    elif dataframes.is_lazy_frame(value):
        raise TypeError(f"{name} must be in memory, and not a lazy frame. Call .collect() first.")
    try:
        array = np.asanyarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths. "
            "Pad them, and mark the real entries with where=."
        ) from error
    return _convert_array(array, name, allow_complex)


def contains_masked_array(items: Sequence[object]) -> bool:
    """Whether nested lists hold a masked array, whose mask NumPy would drop in stacking them."""
    types = set(map(type, items))
    if any(issubclass(cls, np.ma.MaskedArray) for cls in types):
        return True
    if not any(issubclass(cls, list | tuple) for cls in types):
        return False
    nested = (item for item in items if isinstance(item, (list, tuple)))
    return contains_masked_array(list(itertools.chain.from_iterable(nested)))


def _read_frame(frame: Any, name: str, allow_complex: bool) -> np.ndarray:
    if (array := dataframes.read_uniform_frame(frame)) is not None:
        return _convert_array(array, name, allow_complex)
    columns = []
    for index, column_name in enumerate(dataframes.get_column_names(frame) or ()):
        subject = f"Column {column_name!r} of {name.replace('The ', 'the ', 1)}"
        try:
            column = dataframes.get_column(frame, index)
            columns.append(as_numbers(column, subject, allow_complex=allow_complex))
        except NonNumericError as error:
            error.column = column_name
            raise
    return np.moveaxis(np.stack(columns), 0, 1) if columns else np.empty((len(frame), 0))


def _convert_array(array: np.ndarray, name: str, allow_complex: bool) -> np.ndarray:
    kind = array.dtype.kind
    if kind in "mM":
        raise NonNumericError(f"{name} must hold real numbers, not {array.dtype}", _DATE_REMEDY)
    if kind in "OUST":
        return _convert_objects(array, name, allow_complex)
    if kind not in "biuf" and not (kind == "c" and allow_complex):
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"{name} must hold real numbers, not {array.dtype}. Convert it first.")
        kind = "f"  # Such as bfloat16, which NumPy does not class as a float.
    if array.dtype not in _NATIVE_DTYPES and kind != "c":
        array = array.astype(np.float32 if kind == "f" and array.itemsize <= 4 else float)
    if np.ma.is_masked(array):
        return np.ma.filled(array if kind in "fc" else array.astype(float), np.nan)
    return np.asarray(array)


def _convert_objects(array: np.ndarray, name: str, allow_complex: bool) -> np.ndarray:
    entries = np.where(np.ma.getmaskarray(array), None, np.asarray(array, object))  # type: ignore[call-overload]
    if set(map(type, entries.flat)) <= _REAL_TYPES:
        return entries.astype(float)
    values: list[complex] = []
    for entry in entries.flat:
        is_date = isinstance(entry, _DATE_TYPES)
        if isinstance(entry, complex | np.complexfloating):
            value = complex(entry) if allow_complex else None
        elif is_date or isinstance(entry, str | bytes) or getattr(entry, "shape", ()) != ():
            value = None
        elif dataframes.is_missing(entry):
            value = np.nan
        else:
            value = float(entry) if hasattr(entry, "__float__") else None
        if value is None:
            index = tuple(map(int, np.unravel_index(len(values), array.shape)))
            cause = (
                f"{name} must hold numbers, but has {reprlib.repr(entry)}{describe_index(index)}"
            )
            remedy = _MAPPING_REMEDY if isinstance(entry, Mapping) else _LABEL_REMEDY
            raise NonNumericError(cause, _DATE_REMEDY if is_date else remedy, entry)
        values.append(value)
    return np.array(values).reshape(array.shape)


def as_shape(shape: SupportsIndex | Sequence[SupportsIndex]) -> tuple[int, ...]:
    """Convert the `shape` of draws, which may be a single length."""
    lengths = shape if isinstance(shape, Sequence) else [shape]
    try:
        result = tuple(map(operator.index, lengths))
    except TypeError as error:
        raise TypeError(
            f"shape must be an integer or a tuple of integers that are not traced, not {shape!r}."
        ) from error
    if min(result, default=0) < 0:
        raise ValueError(f"shape cannot have a negative length, but is {shape}.")
    return result


def read_count(value: SupportsIndex | float, name: str) -> int:
    """Convert a positive integer, which may be written as a float such as 1e6."""
    if isinstance(value, float) and not value.is_integer():
        raise TypeError(f"{name} must be an integer, but is {value}.")
    count = int(value) if isinstance(value, float) else operator.index(value)
    if not 1 <= count <= _MAX_COUNT:
        raise ValueError(f"{name} must be from 1 to {_MAX_COUNT:,}, but is {value}.")
    return count


def read_dimension(value: int, name: str) -> int:
    """Convert a number of categories, or the length of a vector."""
    if value > MAX_LABEL_COUNT:
        raise ValueError(f"{name} must be at most {MAX_LABEL_COUNT:,}, but is {value:,.0f}.")
    return operator.index(value)


def _copy_to_device(array: np.ndarray, is_weak: bool = False) -> Array:
    if can_use_host([array]):
        return wrap_host_array(array, is_weak)
    return jnp.asarray(array.item() if is_weak and not array.ndim else array)


def as_parameter(argument: object, name: str, is_integer: bool) -> Array:
    """Convert to a JAX array of at least float32; or of integers, where `is_integer` allows."""
    value = as_numbers(argument, name)
    if not isinstance(value, jax.Array):
        # As floats, counts above 2²⁴ would be rounded in a float32 program.
        array = np.asarray(value)
        is_count = is_integer and (isinstance(argument, int) or array.dtype.kind != "f")
        if is_count and np.all(np.abs(array) < 2**31):
            # A constant count stays concrete under `jit`, so that its support can be enumerated.
            with jax.ensure_compile_time_eval() if is_transformed() else contextlib.nullcontext():
                return _copy_to_device(array.astype(np.int32))
        is_weak = isinstance(value, float) or (array.dtype.kind != "f" and array.itemsize <= 4)
        with np.errstate(over="ignore"):
            return _copy_to_device(array.astype(get_result_dtype(value)), is_weak)
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value if value.dtype.itemsize >= 4 else value.astype(np.float32)
    with jax.numpy_dtype_promotion("standard"):
        return value if is_integer else value * 1.0


def convert_to_shapes(shapes: Tree, tree: Tree, name: str) -> Tree | None:
    """Convert `tree` to arrays whose shapes end in `shapes`. Returns None if they do not."""
    if isinstance(shapes, tuple) and isinstance(tree, list):
        tree = tuple(tree)
    structure: Any = jax.tree.structure(shapes)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError:
        return None
    arrays = [as_parameter(part, name, False) for part in parts]
    pairs = zip(arrays, jax.tree.leaves(shapes), strict=True)
    if all(a.ndim >= s.ndim and a.shape[a.ndim - s.ndim :] == s.shape for a, s in pairs):
        return jax.tree.unflatten(structure, arrays)
    return None


def list_implied_sizes(eta: Tree, support: Support) -> list[int]:
    """List the event sizes to which `eta` could belong.

    A reference class adds one to its length, and a complex entry takes two real ones.
    """
    parts = eta if isinstance(eta, tuple) else eta.values() if isinstance(eta, dict) else [eta]
    if isinstance(support, RealMatrices):
        return [MatrixSize(*np.shape(part)[-2:]) for part in parts if np.ndim(part) > 1] or [1]
    lengths = [length for part in parts for length in np.shape(part)[-1:]]
    return [*lengths, *(n + 1 for n in lengths), *(n // 2 for n in lengths if n > 1)] or [1]


def check_key(key: object, function_name: str) -> None:
    """Raise unless `key` is a single PRNG key, either typed or in the raw uint32 form."""
    expected = f"{function_name} takes a key first, such as jax.random.key(0)"
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"{expected}, not {key!r}.")
    is_raw = key.dtype == np.uint32 and key.ndim > 0
    if not (is_raw or jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"{expected}, not an array of {key.dtype}.")
    if batch_shape := key.shape[:-1] if is_raw else key.shape:
        raise ValueError(
            f"{function_name} takes one key, but got a batch of keys of shape {batch_shape}. "
            "Pass one of them, or use jax.vmap over the keys."
        )
