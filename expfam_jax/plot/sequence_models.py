"""A sequence model and its data, as the plots over time need them."""

import abc
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..inputs.conversion import import_optional
from ..inputs.dataframes import get_series_name
from .canvas import Axes, LegendEntry
from .timelines import read_timeline

DATA_COLOR = "0.25"
# A longer series is drawn as a line only.
_MAX_MARKED_STEPS = 200
# The width in points of a band of one step.
_BAR_WIDTH = 8


class Band(NamedTuple):
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray


class StateOptions(NamedTuple):
    """The arguments of `states`."""

    kind: str
    states: Any  # One name or index, a list of them, or None.
    column: Hashable | None
    level: float


def find_index(key: object, names: list[Hashable], argument: str) -> int:
    """The index of a name, or else `key` itself if it is a valid index."""
    if key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    listed = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
    raise ValueError(f"{argument} must be one of {listed}, or an index, not {key!r}.")


def check_one_sequence(batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(
            f"y has batch axes of shape {batch_shape}, and a plot shows one sequence. Index it "
            f"first, as in y[:, {', '.join('0' * len(batch_shape))}]."
        )


def draw_band(ax: Axes, times: Any, band: Band, color: Any, opacity: float) -> None:
    if len(times) == 1:
        ax.vlines(times, band.low, band.high, color, alpha=opacity, lw=_BAR_WIDTH)
    else:
        ax.fill_between(times, band.low, band.high, color=color, alpha=opacity, lw=0)


def create_patch(color: Any, opacity: float) -> Any:
    return import_optional("matplotlib.patches", "plots").Patch(color=color, alpha=opacity, lw=0)


def create_band_entry(level: float, color: Any, opacity: float) -> LegendEntry:
    return create_patch(color, opacity), f"{100 * level:g}% band"


class SequenceModel(abc.ABC):
    """One model and one sequence.

    Attributes:
        values: the data, of shape `(time, column)`, with NaN for those that do not count.
    """

    KINDS: tuple[str, ...] = ("smoothed", "filtered")

    def __init__(self, y: Any, values: np.ndarray, names: Iterable[Hashable] | None) -> None:
        self.y, self.values, self.timeline = y, values, read_timeline(y, len(values))
        if names is None:
            name, size = get_series_name(y), values.shape[1]
            names = (
                [f"y[{i}]" for i in range(size)] if size > 1 else ["y" if name is None else name]
            )
        self.names = [*names]

    def find_column(self, column: Hashable | None) -> int:
        return 0 if column is None else find_index(column, self.names, "column")

    def draw_data(self, ax: Axes, column: int, first_step: int = 0) -> LegendEntry:
        times, values = self.timeline.times[first_step:], self.values[first_step:, column]
        # A line does not show an observation between two missing ones.
        is_missing = np.isnan(np.pad(values, 1, constant_values=np.nan))
        is_marked = (is_missing[:-2] & is_missing[2:]) | (len(values) <= _MAX_MARKED_STEPS)
        (line,) = ax.plot(times, values, ".-", color=DATA_COLOR, lw=0.7, ms=3, markevery=is_marked)
        return line, "data"

    @abc.abstractmethod
    def draw_states(self, ax: Axes | None, options: StateOptions) -> Axes: ...

    @abc.abstractmethod
    def compute_forecast(self, column: int, step_count: int, tails: np.ndarray) -> Band:
        """The means, and for each probability in `tails` a row of lower and of upper quantiles."""
