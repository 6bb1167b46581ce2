"""The public `Censored`, and its conversion for a family."""

import dataclasses
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.placement import AnyArray
from ..backend.readback import is_readable, read_reduction
from ..backend.trees import is_traced
from ..core.bound_family import BoundFamily
from ..derived.censoring import (
    Bounds,
    CensoredValue,
    LowerBound,
    OneBound,
    TwoBounds,
    has_point_masses,
)
from ..domains.supports import Circle
from ..inputs import dataframes
from ..inputs.conversion import DataLike, as_numbers, as_observations
from ..inputs.labels import Names, get_axis_names, match_columns, match_rows
from ..inputs.messages import describe_index
from ..inputs.validation import find_first_failure, format_tree

type _AxisNames = tuple[Names | None, ...]
type _Pair = tuple[DataLike, DataLike]


class _Labels(NamedTuple):
    axes: _AxisNames
    source_names: tuple[Hashable | None, ...]  # Of each argument that was a named series.


@jax.tree_util.register_pytree_node_class
class Censored(dataframes.LabelledData):
    """Observations that are known only to lie in intervals, which take the place of an array `x`.

    The arguments broadcast against each other, and pandas arguments are matched by their labels.

    >>> import math, expfam_jax as ef
    >>> x = ef.Censored([1.0, 2.0, 3.0, 4.0], [1.0, 2.0, math.inf, math.inf])
    >>> round(float(ef.fit(ef.Exponential, x).params["rate"]), 6)
    0.2

    Args:
        low: the least possible value of each observation; −inf if it is left-censored.
        high: the greatest; inf if it is right-censored, and `low` if it is exact.
        truncation: a pair `(low, high)` of the window in which each row could be observed, such as
            `(entry_time, inf)`. Each interval is intersected with its window. A window includes its
            ends, as an interval does.

    Raises:
        ValueError: if `low > high`, or a row is outside its window. Under a JAX transformation
            such a row gives a fit the status INVALID_DATA.
    """

    _value: CensoredValue
    _labels: _Labels

    def __init__(self, low: DataLike, high: DataLike, truncation: _Pair | None = None) -> None:
        arrays, window, names = _read_arguments({"low": low, "high": high}, truncation)
        self._initialize(_choose_kind(*arrays), arrays, window, None, names)

    @classmethod
    def from_events(cls, time: DataLike, event: DataLike, truncation: _Pair | None = None) -> Self:
        """Create right-censored data from follow-up times.

        >>> import expfam_jax as ef
        >>> ef.Censored.from_events([5.0, 8.0], [True, False])
        Censored(low=[5., 8.], high=[ 5., inf])

        Args:
            time: the time of each event, or of the last follow-up.
            event: True or 1 if the value is `time`, and False or 0 if it is greater.
            truncation: as for `Censored`.
        """
        arrays, window, names = _read_arguments({"time": time, "event": event}, truncation)
        times, events = arrays
        open_side = events - 1
        # This is false for a missing event, whose row `where` may yet exclude.
        is_invalid = abs(events * open_side) > 0
        if (index := find_first_failure(~is_invalid)) is not None:
            raise ValueError(
                "event must be 1 or True for an observed event, and 0 or False for a censored row, "
                f"but is {events[index]:g}{describe_index(index)}."
            )
        # Arithmetic is several times faster than a select with no pattern.
        with np.errstate(all="ignore"):
            high = times - open_side / events
        high = jnp.where(is_invalid, np.nan, high) if is_traced(events) else high
        result = object.__new__(cls)
        result._initialize(LowerBound, [times, high], window, open_side, names)
        return result

    @classmethod
    def from_bins(cls, edges: DataLike, truncation: _Pair | None = None) -> Self:
        """Create a row for each bin of a histogram. Pass the counts as `weights`.

        As in `numpy.histogram`, each bin but the last excludes its upper edge.

        >>> import math, expfam_jax as ef
        >>> x = ef.Censored.from_bins([0.0, 1.0, math.inf])
        >>> round(float(ef.fit(ef.Exponential, x, weights=[5, 5]).params["rate"]), 4)
        0.6931

        Args:
            edges: increasing edges along the first axis. The outer ones may be infinite.
            truncation: as for `Censored`. Without it, no observation lay outside the edges. If
                those were dropped, pass `(edges[0], edges[-1])`.
        """
        edges = as_numbers(edges, "edges")
        if not np.ndim(edges) or len(edges) < 2:
            raise ValueError(f"edges needs at least 2 entries, but has shape {np.shape(edges)}.")
        if (index := find_first_failure(edges[:-1] < edges[1:])) is not None:
            raise ValueError(
                f"edges must increase, but {edges[index]:g}{describe_index(index)} is followed by "
                f"{edges[1:][index]:g}."
            )
        is_open = (np.arange(len(edges) - 1) < len(edges) - 2).reshape(-1, *[1] * (edges.ndim - 1))
        arguments = {"low": edges[:-1], "high": edges[1:], "edges": is_open}
        (*ends, open_side), window, names = _read_arguments(arguments, truncation)
        result = object.__new__(cls)
        result._initialize(TwoBounds, ends, window, open_side, names)
        return result

    def _initialize(
        self,
        kind: type[Bounds],
        ends: list[Any],
        window: Bounds | None,
        open_side: Any,
        labels: _Labels,
    ) -> None:
        self._value, self._labels = CensoredValue(kind(*ends), window, open_side), labels
        _check_order(self._value)

    @property
    def low(self) -> Array:
        """The lower end of each interval."""
        return self._value.bounds.low

    @property
    def high(self) -> Array:
        """The upper end of each interval."""
        return self._value.bounds.high

    @property
    def truncation(self) -> tuple[Array, Array] | None:
        """The ends of each window, or None."""
        window = self._value.window
        return None if window is None else (window.low, window.high)

    @property
    def shape(self) -> Shape:
        """The shape of `low` and `high`."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim

    def __len__(self) -> int:
        return len(self._value)

    def __getitem__(self, index: object) -> Self:
        """Index the rows by position, as NumPy would. The result has no index."""
        is_series = dataframes.is_series(index)
        return self.tree_unflatten(
            self._labels._replace(axes=()), [self._value[np.asarray(index) if is_series else index]]
        )

    def __repr__(self) -> str:
        fields = {"low": self.low, "high": self.high, "truncation": self.truncation}
        parts = (f"{name}={format_tree(v)}" for name, v in fields.items() if v is not None)
        return f"Censored({', '.join(parts)})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "This takes an array, and not censored data. Pass those directly, outside any formula, "
            "to fit, fit_regression, log_prob, rank, bootstrap, posterior or fit_mixture."
        )

    def _get_axis_names(self) -> _AxisNames:
        # Under `vmap` the labels may describe axes that are gone.
        return self._labels.axes if len(self._labels.axes) == self.ndim else ()

    def _take_indices(self, indices: np.ndarray, axis: int) -> Self:
        names = list(self._labels.axes)
        names[axis] = (labels := names[axis]) and labels.take_indices(indices)
        return self.tree_unflatten(
            self._labels._replace(axes=tuple(names)),
            [self._value[(slice(None),) * axis + (indices,)]],
        )

    def tree_flatten(self) -> tuple[list[CensoredValue], _Labels]:
        return [self._value], self._labels

    @classmethod
    def tree_unflatten(cls, labels: _Labels, children: Any) -> Self:
        result = object.__new__(cls)
        (result._value,), result._labels = children, labels
        return result


def _get_module(*arrays: object) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _align_labels(arguments: Mapping[str, object]) -> tuple[dict[str, object], _AxisNames]:
    """Order each labelled argument like the first of the widest. A series runs along the rows."""
    reference = max(arguments, key=lambda name: len(get_axis_names(arguments[name])))
    expected, aligned = get_axis_names(arguments[reference]), {}
    for name, value in arguments.items():
        axes = get_axis_names(value)
        for axis, (actual, names) in enumerate(zip(axes, expected, strict=False)):
            if actual is not None and names is not None:
                args = actual, names, name
                indices = match_columns(*args) if axis else match_rows(*args, reference)
                value = dataframes.take_indices(value, indices, axis)
        is_column = dataframes.is_series(value) and len(expected) == 2
        aligned[name] = as_numbers(value, name)[:, None] if is_column else value
    return aligned, expected


def _read_arguments(
    arguments: Mapping[str, object], truncation: _Pair | None
) -> tuple[list[Any], Bounds | None, _Labels]:
    """The arguments and the window as floats of one shape, and the labels of its axes."""
    count = len(arguments)
    if truncation is not None:
        if not isinstance(truncation, tuple | list) or len(truncation) != 2:
            raise TypeError("truncation must be a pair (low, high), such as (entry, numpy.inf).")
        arguments = {**arguments, "truncation[0]": truncation[0], "truncation[1]": truncation[1]}
    if empty := [name for name, value in arguments.items() if value is None]:
        raise TypeError(f"{empty[0]} is None. Use -numpy.inf or numpy.inf for an open end.")
    source_names = map(dataframes.get_series_name, list(arguments.values()))
    arguments, axis_names = _align_labels(arguments)
    arrays = [as_numbers(value, name) for name, value in arguments.items()]
    try:
        shape = np.broadcast_shapes(*map(np.shape, arrays))
    except ValueError:
        shapes = (f"{name} {np.shape(a)}" for name, a in zip(arguments, arrays, strict=True))
        raise ValueError(f"These shapes do not broadcast: {', '.join(shapes)}.") from None
    module = _get_module(*arrays)
    floats = [a.dtype for a in arrays if not isinstance(a, float) and a.dtype.kind == "f"]
    dtype = np.result_type(*floats or [float])
    dtype = jax.dtypes.canonicalize_dtype(dtype) if module is jnp else dtype
    values = [module.broadcast_to(module.asarray(array, dtype), shape) for array in arrays]
    window = _choose_window_kind(arrays[-1])(*values[count:]) if truncation else None
    axis_names = axis_names if len(axis_names) == len(shape) else ()
    return values[:count], window, _Labels(axis_names, tuple(source_names))


def _classify_ends(module: ModuleType, low: AnyArray, high: AnyArray) -> tuple[Array, Array]:
    has_high = (low < high) & (high < np.inf)
    return module.any(has_high), module.any(has_high & (low > -np.inf))


def _choose_window_kind(high: Any) -> type[Bounds]:
    return TwoBounds if is_traced(high) or np.any(np.asarray(high) != np.inf) else LowerBound


def _choose_kind(low: Any, high: Any) -> type[Bounds]:
    """The cheapest class of bounds that is known to describe every row."""
    if is_traced((low, high)):
        return TwoBounds
    has_high, has_both = read_reduction(_classify_ends, low, high)
    return TwoBounds if has_both else OneBound if has_high else LowerBound


def _check_order(x: CensoredValue) -> None:
    """A NaN passes, since `where` may yet exclude its row."""
    low, high, window = x.bounds.low, x.bounds.high, x.window
    if is_traced(x):
        return
    if (index := find_first_failure(~(low > high))) is not None:
        raise ValueError(
            f"low must not exceed high, but they are {low[index]:g} and {high[index]:g}"
            f"{describe_index(index)}."
        )
    if window is None:
        return
    is_outside = (low > window.high) | (high < window.low) | (window.low > window.high)
    if (index := find_first_failure(~is_outside)) is not None:
        raise ValueError(
            f"The row [{low[index]:g}, {high[index]:g}]{describe_index(index)} is outside its "
            f"truncation window [{window.low[index]:g}, {window.high[index]:g}], so it could not "
            "have been observed."
        )


def list_source_names(x: object) -> list[Hashable]:
    """The names of the columns that a series or a `Censored` came from."""
    names = x._labels.source_names if isinstance(x, Censored) else [dataframes.get_series_name(x)]
    return [name for name in names if name is not None]


def is_scipy_data(x: object) -> bool:
    """Whether `x` is a `scipy.stats.CensoredData`. Importing that class would take too long."""
    return hasattr(type(x), "num_censored")


def convert_scipy_data(x: Any) -> Any:
    """A `Censored` for a `CensoredData`, in the order of its four arguments; or else `x`."""
    if not is_scipy_data(x):
        return x
    left, right = x._left, x._right
    low = [x._uncensored, np.full(len(left), -np.inf), right, x._interval[:, 0]]
    high = [x._uncensored, left, np.full(len(right), np.inf), x._interval[:, 1]]
    return Censored(np.concatenate(low), np.concatenate(high))


def _is_exact(module: ModuleType, low: AnyArray, high: AnyArray) -> Array:
    return module.all(low == high)


def read_censored(family: BoundFamily, x: Censored, name: str) -> Any:
    """The engine's form of `x`, which is a plain array if every row is known to be exact."""
    spec, value = family.spec, x._value
    if (support := spec.static_support).ndim:
        raise ValueError(
            f"Censoring needs a real scalar x, and {spec.name}'s lies in {support.description}."
        )
    if not has_point_masses(family):
        value = dataclasses.replace(value, open_side=None)
    value = jax.tree.map(lambda leaf: as_observations(spec, leaf, name), value)
    low, high = value.bounds.low, value.bounds.high
    is_known = is_readable(low) and is_readable(high)
    if value.window is None and is_known and read_reduction(_is_exact, low, high):
        return low
    is_angle = isinstance(spec.static_observed_support, Circle) and not spec.is_truncated
    if is_angle and {type(value.bounds), type(value.window or value.bounds)} != {TwoBounds}:
        raise ValueError(f"{spec.name} is an angle, so each interval needs two finite ends.")
    return value


def read_rows(family: BoundFamily, x: object, name: str) -> Any:
    """`as_observations`, for an argument that may be censored."""
    if isinstance(x := convert_scipy_data(x), Censored):
        return read_censored(family, x, name)
    return as_observations(family.spec, x, name)
