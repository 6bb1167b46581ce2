"""The censored data of a plot: as a histogram if they are binned, and as a survival function."""

from typing import NamedTuple

import numpy as np

from ..distributions.censored import Censored, convert_scipy_data, list_source_names
from ..inputs.conversion import DataLike
from .canvas import Range
from .nonparametric import Ranges, estimate_kaplan_meier, estimate_turnbull
from .reading import (
    UNBOUNDED,
    Sample,
    ScalarModel,
    check_not_empty,
    format_label_notes,
    read_sample,
    read_weights,
)

# Data with more distinct intervals are not drawn as a histogram.
_MAX_BIN_COUNT = 1000


class SurvivalCurve(NamedTuple):
    """A nonparametric estimate, which decreases only between each `left` and its `right`.

    Attributes:
        survival, log_variance: as in `StepEstimate`.
    """

    name: str
    left: np.ndarray
    right: np.ndarray
    survival: np.ndarray
    log_variance: np.ndarray | None

    @property
    def previous_survival(self) -> np.ndarray:
        return np.r_[1.0, self.survival][:-1]


class CensoredSample(NamedTuple):
    """Rows of positive weight, as ranges of the cells that `nonparametric.py` describes.

    Attributes:
        ends: the distinct ends, in increasing order from −∞ to ∞.
        conditioning: the half-open range (low, high] that contains every window.
    """

    ends: np.ndarray
    rows: Ranges
    windows: Ranges
    weights: np.ndarray
    conditioning: Range
    name: str
    missing_weight: float

    def get_bounds(self, cells: Ranges) -> tuple[np.ndarray, np.ndarray]:
        return self.ends[cells.first // 2], self.ends[(cells.last + 1) // 2]

    def list_finite_ends(self) -> np.ndarray:
        ends = np.concatenate(self.get_bounds(self.rows))
        return ends[np.isfinite(ends)]

    def format_label(self, label: str) -> str:
        return format_label_notes(label, {"missing": self.missing_weight})

    def estimate_survival(self) -> SurvivalCurve:
        (first, last), last_cell = self.rows, 2 * len(self.ends) - 3
        is_exact, is_right_censored = (first == last) & (first % 2 == 0), last == last_cell
        if np.all((is_exact | is_right_censored) & (self.windows.last == last_cell)):
            estimate = estimate_kaplan_meier(first, is_exact, self.windows.first, self.weights)
            name = (
                "Kaplan-Meier" if is_right_censored.any() or np.ptp(self.windows.first) else "data"
            )
        else:
            estimate, name = estimate_turnbull(self.rows, self.windows, self.weights), "Turnbull"
        return SurvivalCurve(name, *self.get_bounds(estimate.cells), *estimate[1:])

    def to_histogram(self, model: ScalarModel) -> Sample | None:
        """A sample with fixed edges, if the rows are disjoint bins that share one window."""
        if model.has_atom:
            return None  # A bar cannot separate a point mass from a density.
        size = 2 * len(self.ends)
        codes, inverse = np.unique(self.rows.first * size + self.rows.last, return_inverse=True)
        bins = Ranges(*np.divmod(codes, size))
        low, high = self.get_bounds(bins)
        if model.is_discrete:
            low, high = np.maximum(low, model.support[0]), np.minimum(high, model.support[1])
            low, high = low - 0.5, high + 0.5
        elif not model.is_circular:
            low = np.where(low == -np.inf, min(model.support[0], high[0]), low)
            high = np.where(high == np.inf, max(model.support[1], low[-1]), high)
        is_finite = np.isfinite(high - low)
        is_disjoint = np.all(bins.last[:-1] < bins.first[1:]) and np.all(low < high)
        has_one_window = not np.ptp(self.windows, axis=1).any()
        if not (
            is_disjoint and has_one_window and is_finite.any() and len(codes) <= _MAX_BIN_COUNT
        ):
            return None
        edges = np.union1d(low[is_finite], high[is_finite])
        fields = np.bincount(inverse, self.weights), self.name, self.missing_weight
        return Sample((low + high) / 2, *fields, edges=edges, conditioning=self.conditioning)


class _Intervals(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    includes_low: np.ndarray
    includes_high: np.ndarray

    @classmethod
    def from_bounds(
        cls, model: ScalarModel, low: np.ndarray, high: np.ndarray, open_side: np.ndarray | float
    ) -> _Intervals:
        """An interval excludes its lower end unless the model has a point mass there.

        A row that is censored at t is thus at risk at t, and one that enters at t is not.
        """
        if model.is_discrete:
            low = np.where(open_side < 0, np.floor(low) + 1, np.ceil(low))
            high = np.where(open_side > 0, np.ceil(high) - 1, np.floor(high))
            return cls(low, high, np.isfinite(low), np.isfinite(high))
        includes_low = (low == high) | (model.has_atom & (low == 0) & (open_side >= 0))
        excludes_high = np.isinf(high) | (model.has_atom & (high == 0) & (open_side > 0))
        return cls(low, high, includes_low, ~excludes_high)

    def find_cells(self, ends: np.ndarray) -> Ranges:
        first, last = (2 * np.searchsorted(ends, end) for end in (self.low, self.high))
        return Ranges(first + ~self.includes_low, last - ~self.includes_high)


def _build_sample(
    model: ScalarModel,
    columns: np.ndarray,
    weights: np.ndarray,
    name: str,
    missing_weight: float,
) -> CensoredSample:
    """`columns` stacks the rows' two ends and open sides, and then their windows' two ends."""
    low, high, open_side, window_low, window_high = columns
    intervals = _Intervals.from_bounds(model, low, high, open_side)
    limits = _Intervals.from_bounds(model, window_low, window_high, 0.0)
    ends = np.unique(np.concatenate([*intervals[:2], *limits[:2], UNBOUNDED]))
    rows, windows = intervals.find_cells(ends), limits.find_cells(ends)
    # An exact value on the lower end of its own window is inside it.
    windows = windows._replace(
        first=np.where(low == high, np.minimum(windows.first, rows.first), windows.first)
    )
    rows = Ranges(np.maximum(rows.first, windows.first), np.minimum(rows.last, windows.last))
    if np.any(is_empty := (rows.first > rows.last) | (low == np.inf) | (high == -np.inf)):
        i = is_empty.argmax()
        raise ValueError(
            f"The row [{low[i]:g}, {high[i]:g}] holds no value that a {model.name} can take within "
            "its window. Leave it out, or give it a weight of 0."
        )
    least = limits.low.min()
    if np.any(limits.includes_low & (limits.low == least)):
        least -= 1
    conditioning = least, limits.high.max()
    return CensoredSample(ends, rows, windows, weights, conditioning, name, missing_weight)


def convert_sample(sample: Sample, model: ScalarModel) -> CensoredSample:
    """The same observations, as exact rows."""
    columns = np.array(np.broadcast_arrays(sample.x, sample.x, 0.0, *UNBOUNDED))
    return _build_sample(model, columns, sample.weights, sample.name, sample.missing_weight)


def read_data(x: object, weights: DataLike | None, model: ScalarModel) -> Sample | CensoredSample:
    """The data of a plot, which are a plain `Sample` unless a row is censored or truncated."""
    if not isinstance(data := convert_scipy_data(x), Censored):
        return read_sample(x, weights, model.is_discrete)
    if not data.ndim or data.shape[1:] not in ((), (1,)):
        raise ValueError(f"The data must be one column, but have shape {data.shape}. Pick one.")
    model.check_integers()
    open_side = data._value.open_side
    arrays = data.low, data.high, 0.0 if open_side is None else open_side
    columns = np.array(np.broadcast_arrays(*arrays, *(data.truncation or UNBOUNDED)), float)
    columns, frequencies = columns.reshape(5, -1), read_weights(weights, x, len(data))
    is_missing = np.isnan(columns).any(0)
    if data.truncation is None and np.all(is_missing | (columns[0] == columns[1])):
        return read_sample(np.where(is_missing, np.nan, columns[0]), frequencies, model.is_discrete)
    check_not_empty(is_kept := ~is_missing & (frequencies > 0))
    name = str(next(iter(list_source_names(data)), "x"))
    args = columns[:, is_kept], frequencies[is_kept], name, frequencies[is_missing].sum()
    return _build_sample(model, *args)
