"""The horizontal axis of a plot over time, from a pandas index where the data have one."""

from typing import Any, override

import numpy as np

from ..estimation.formatting import format_label
from ..inputs.conversion import import_optional
from ..inputs.dataframes import has_index
from . import canvas
from .canvas import Axes, LegendEntry

# The most ticks that show text labels.
_MAX_LABELLED_TICKS = 5
# The legend's height as a fraction of the data's range, and its most entries in one row.
_LEGEND_HEIGHT, _LEGEND_COLUMN_COUNT = 0.1, 4


class Timeline:
    """Increasing numbers, one for each step."""

    def __init__(self, times: Any, name: object = None) -> None:
        self.times = times
        self.label = "time" if name is None else format_label(name)

    def extend_times(self, step_count: int) -> Any:
        """The times of the data, and then of `step_count` more steps at the typical spacing."""
        spacing = np.median(np.diff(self.times)) if len(self.times) > 1 else 1
        return np.append(self.times, self.times[-1] + spacing * np.arange(1, step_count + 1))

    def compute_edges(self) -> Any:
        """The times between the steps, and half a step before and after them all."""
        times = self.extend_times(1)
        halves = (times[1:] - times[:-1]) / 2
        indices = np.append(0, np.arange(len(halves)))
        return times[indices] + halves[indices] * np.append(-1, np.ones(len(halves), int))

    def label_axes(self, ax: Axes, y_label: str, entries: list[LegendEntry]) -> Axes:
        self._format_ticks(ax)
        # A series fills the whole width, so the legend gets a row above it.
        low, high = ax.get_ylim()
        ax.set_ylim(low, high + _LEGEND_HEIGHT * (high - low), auto=None)
        canvas.label_axes(ax, self.label, y_label, entries, _LEGEND_COLUMN_COUNT)
        if legend := ax.get_legend():
            legend.set_loc("upper left")
        return ax

    def _format_ticks(self, ax: Axes) -> None:
        if np.all(self.times % 1 == 0):
            canvas.set_integer_ticks(ax)


class DateTimeline(Timeline):
    """An increasing `DatetimeIndex`."""

    @override
    def extend_times(self, step_count: int) -> Any:
        pandas, times = import_optional("pandas", "frames"), self.times
        frequency = times.freq or pandas.DatetimeIndex(times, freq="infer").freq
        if frequency is None:
            frequency = times.diff()[1:].median() if len(times) > 1 else "D"
        return times.append(
            pandas.date_range(times[-1], periods=step_count + 1, freq=frequency)[1:]
        )

    @override
    def _format_ticks(self, ax: Axes) -> None:
        dates = import_optional("matplotlib.dates", "plots")
        locator = dates.AutoDateLocator(self.times.tz, minticks=3, maxticks=8)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, self.times.tz))


class PeriodTimeline(DateTimeline):
    """An increasing `PeriodIndex`. Each period is drawn at its start."""

    def __init__(self, periods: Any) -> None:
        super().__init__(periods.to_timestamp(), periods.name)
        self.last_period = periods[-1]

    @override
    def extend_times(self, step_count: int) -> Any:
        pandas = import_optional("pandas", "frames")
        future = pandas.period_range(self.last_period + 1, periods=step_count)
        return self.times.append(future.to_timestamp())


class LabelledTimeline(Timeline):
    """Equally spaced steps, whose ticks show the labels of any other index."""

    def __init__(self, index: Any) -> None:
        super().__init__(np.arange(len(index)), index.name)
        self.index = index

    @override
    def _format_ticks(self, ax: Axes) -> None:
        ticks = np.unique(np.linspace(0, len(self.index) - 1, _MAX_LABELLED_TICKS).astype(int))
        labels = [format_label(label) for label in self.index[ticks]]
        ax.set_xticks(ticks, labels, parse_math=False, usetex=False)


def read_timeline(data: object, length: int) -> Timeline:
    """The timeline of `length` steps of `data`, which are in order of time whatever their index."""
    if not has_index(data):
        return Timeline(np.arange(length))
    pandas, index = import_optional("pandas", "frames"), data.index
    if index.inferred_type == "date":
        index = pandas.to_datetime(index)
    if index.is_monotonic_increasing and index.is_unique:
        if isinstance(index, pandas.PeriodIndex):
            return PeriodTimeline(index)
        if isinstance(index, pandas.DatetimeIndex):
            return DateTimeline(index, index.name)
        if index.dtype.kind in "iuf":
            return Timeline(index.to_numpy(float), index.name)
    return LabelledTimeline(index)
