"""Labels and the constants of formulas, as JSON that keeps their Python types."""

import datetime
import decimal
import functools
import math
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from narwhals import dependencies

from ..inputs import dataframes
from ..inputs.conversion import import_optional
from .archive import PLAIN_KINDS, Node
from .codec import LoadError, Reader, Writer, look_up

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# These types are written with `str`.
_TEXT_TYPES: dict[type, tuple[str, Callable[[str], object]]] = {
    float: ("float", float),
    complex: ("complex", complex),
    decimal.Decimal: ("decimal", decimal.Decimal),
    uuid.UUID: ("uuid", uuid.UUID),
    datetime.date: ("date", datetime.date.fromisoformat),
    datetime.time: ("time", datetime.time.fromisoformat),
}


class UnsupportedValueError(TypeError):
    """A value has a type that the format does not hold."""


def write_value(value: Any, writer: Writer) -> Node:
    """JSON's own scalars are written as they are, and any other value as an object with a type."""
    cls = type(value)
    if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
        return value
    if cls in _TEXT_TYPES:
        return {"type": _TEXT_TYPES[cls][0], "value": str(value)}
    if cls in _COLLECTIONS.values() or isinstance(value, tuple):
        name = "tuple" if isinstance(value, tuple) else cls.__name__
        return {"type": name, "items": [write_value(item, writer) for item in value]}
    match value:
        case dict():
            items = [[write_value(part, writer) for part in item] for item in value.items()]
            return {"type": "dict", "items": items}
        case np.generic() if value.dtype.kind in PLAIN_KINDS and value.dtype.char not in "gG":
            item = value.astype(np.int64).item() if value.dtype.kind in "mM" else value.item()
            return {"type": "scalar", "dtype": value.dtype.str, "value": write_value(item, writer)}
        case np.ndarray() | jax.Array():
            return _write_array(np.asarray(value), writer)
        case bytes():
            return {"type": "bytes", "value": value.hex()}
        case range():
            return {"type": "range", "start": value.start, "stop": value.stop, "step": value.step}
        case datetime.datetime() if cls is datetime.datetime:
            return {"type": "datetime", "value": value.isoformat(), "zone": _get_zone_key(value)}
        case datetime.timedelta() if cls is datetime.timedelta:
            return {"type": "timedelta", "microseconds": value // datetime.timedelta.resolution}
    if (pandas := dependencies.get_pandas()) and (node := _write_pandas(value, pandas, writer)):
        return node
    raise UnsupportedValueError(
        f"ef.save cannot store the label or constant {value!r}, of type {cls.__name__}. Use text, "
        "numbers, dates or tuples of them."
    )


def _write_array(array: np.ndarray, writer: Writer) -> Node:
    if array.dtype.kind in PLAIN_KINDS:
        return {"type": "array", "value": writer.write_array(array)}
    return {
        "type": "strings" if array.dtype.kind == "T" else "objects",
        "shape": array.shape,
        "items": [write_value(item, writer) for item in array.flat],
    }


def _get_zone_key(time: datetime.datetime) -> str | None:
    return getattr(time.tzinfo, "key", None)


def _write_pandas(value: Any, pandas: Any, writer: Writer) -> Node:
    """Return None unless `value` is one of the supported pandas types."""

    def create_node(name: str, /, **fields: object) -> Node:
        return {"type": name} | {key: write_value(field, writer) for key, field in fields.items()}

    match value:
        case _ if value is pandas.NA or value is pandas.NaT:
            return create_node("missing", is_time=value is pandas.NaT)
        case pandas.Timestamp():
            zone = _get_zone_key(value)
            return create_node("timestamp", value=value.isoformat(), unit=value.unit, zone=zone)
        case pandas.Timedelta():
            return create_node("duration", value=value.to_timedelta64())
        case pandas.Period():
            return create_node("period", ordinal=value.ordinal, frequency=value.freqstr)
        case pandas.Interval():
            return create_node("interval", left=value.left, right=value.right, closed=value.closed)
        case pandas.Series():
            return create_node("series", index=value.index, values=pandas.Index(value))
        case pandas.MultiIndex():
            levels = [value.get_level_values(i) for i in range(value.nlevels)]
            return create_node("multi_index", levels=levels)
        case pandas.CategoricalIndex():
            fields = {"codes": value.codes, "categories": value.categories, "name": value.name}
            return create_node("categorical_index", ordered=bool(value.ordered), **fields)
        case pandas.RangeIndex():
            values = range(value.start, value.stop, value.step)
            return create_node("index", values=values, name=value.name)
        case _ if dataframes.is_index(value):
            is_plain = isinstance(value.dtype, np.dtype)
            entries = value.to_numpy() if is_plain else value.tolist()
            return create_node("index", values=entries, name=value.name)
    return None


def read_value(node: Node, reader: Reader) -> Any:
    """Invert `write_value`."""
    if not isinstance(node, dict):
        return node
    name, read = node["type"], functools.partial(read_value, reader=reader)
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(read, node["items"]))
    if parse := dict(_TEXT_TYPES.values()).get(name):
        return parse(node["value"])
    match name:
        case "dict":
            return {read(key): read(value) for key, value in node["items"]}
        case "scalar":
            if (dtype := np.dtype(node["dtype"])).kind not in PLAIN_KINDS:
                raise ValueError(f"a scalar has the dtype {dtype}")
            return np.array(read(node["value"]), dtype)[()]
        case "array":
            return reader.read_host_array(node["value"])
        case "objects" | "strings":
            array = np.fromiter(map(read, node["items"]), object).reshape(node["shape"])
            return array.astype(np.dtypes.StringDType()) if name == "strings" else array
        case "bytes":
            return bytes.fromhex(node["value"])
        case "range":
            return range(node["start"], node["stop"], node["step"])
        case "datetime":
            return _convert_zone(datetime.datetime.fromisoformat(node["value"]), node["zone"])
        case "timedelta":
            return datetime.timedelta(microseconds=node["microseconds"])
    create = look_up(_PANDAS_READERS, name, "type of label")
    fields = {key: read(field) for key, field in node.items() if key != "type"}
    return create(import_optional("pandas", "frames"), **fields)


_list_zone_keys = functools.cache(zoneinfo.available_timezones)


def _convert_zone(time: datetime.datetime, key: str | None) -> datetime.datetime:
    if key is None:
        return time
    # zoneinfo would search files and packages for any other key.
    if key not in _list_zone_keys():
        raise LoadError(f"A label has the unknown time zone {key!r}. Install or upgrade tzdata.")
    return time.astimezone(zoneinfo.ZoneInfo(key))


def _create_index(pandas: Any, values: Any, name: Any) -> Any:
    dtype = object if getattr(values, "dtype", None) == np.dtype(object) else None
    return pandas.Index(values, dtype, name=name, tupleize_cols=False)


# Each takes the pandas module, and the decoded fields of its node.
_PANDAS_READERS: dict[str, Callable[..., object]] = {
    "missing": lambda pandas, is_time: pandas.NaT if is_time else pandas.NA,
    "timestamp": lambda pandas, value, unit, zone: _convert_zone(
        pandas.Timestamp(value).as_unit(unit), zone
    ),
    "duration": lambda pandas, value: pandas.Timedelta(value),
    "period": lambda pandas, ordinal, frequency: pandas.Period(ordinal=ordinal, freq=frequency),
    "interval": lambda pandas, left, right, closed: pandas.Interval(left, right, closed),
    "series": lambda pandas, index, values: pandas.Series(values, index),
    "multi_index": lambda pandas, levels: pandas.MultiIndex.from_arrays(levels),
    "categorical_index": lambda pandas, codes, categories, ordered, name: pandas.Index(
        pandas.Categorical.from_codes(codes, categories, ordered), name=name
    ),
    "index": _create_index,
}
