"""Nonparametric maximum-likelihood estimates of a distribution, from censored and truncated rows.

The distinct ends of the rows cut the line into cells: cell 2i is the i-th end, and cell 2i + 1 is
the open interval after it. Each row and each window is then a range of cells, whichever of its
ends it includes.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import isotonic_regression

# The iteration stops once no value of the cdf changes by more, which is far below one pixel.
_CDF_TOLERANCE = 1e-9
_MAX_ITERATIONS = 2000
_MAX_STEP_HALVINGS = 8


class Ranges(NamedTuple):
    """The first and the last index of each range, both included."""

    first: np.ndarray
    last: np.ndarray

    def sum_covering(self, values: np.ndarray, size: int) -> np.ndarray:
        """For each index below `size`, the total of `values` over the ranges that contain it."""
        starts = np.bincount(self.first, values, size + 1)
        return np.cumsum(starts - np.bincount(self.last + 1, values, size + 1))[:-1]

    def sum_masses(self, cdf: np.ndarray) -> np.ndarray:
        """The mass in each range, where `cdf[i]` is the mass before index i."""
        return cdf[self.last + 1] - cdf[self.first]


class StepEstimate(NamedTuple):
    """A survival function that decreases only in the disjoint ranges `cells`.

    Attributes:
        survival: its value after each range.
        log_variance: Greenwood's variance of the log of `survival`; None for Turnbull's estimate.
    """

    cells: Ranges
    survival: np.ndarray
    log_variance: np.ndarray | None


def estimate_kaplan_meier(
    firsts: np.ndarray, is_event: np.ndarray, entries: np.ndarray, weights: np.ndarray
) -> StepEstimate:
    """Each row lies in its cell in `firsts` if it is an event, and otherwise there or later."""
    size = firsts.max() + 1
    at_risk = Ranges(entries, firsts - ~is_event).sum_covering(weights, size)
    events = np.bincount(firsts, weights * is_event, size)
    (cells,) = np.nonzero(events)
    hazards = np.minimum(events[cells] / at_risk[cells], 1.0)
    with np.errstate(divide="ignore"):
        log_variance = np.cumsum(hazards / (1 - hazards) / at_risk[cells])
    return StepEstimate(Ranges(cells, cells), np.cumprod(1 - hazards), log_variance)


def _find_innermost(rows: Ranges, windows: Ranges) -> Ranges:
    """The ranges outside which moving mass would only raise the likelihood."""
    firsts = np.unique(np.r_[rows.first, windows.last + 1])
    lasts = np.unique(np.r_[rows.last, windows.first - 1])
    firsts = firsts[firsts <= lasts[-1]]
    ends = lasts[np.searchsorted(lasts, firsts)]
    is_innermost = np.append(ends[:-1] < firsts[1:], True)
    is_innermost &= rows.sum_covering(np.ones(len(rows.first)), lasts[-1] + 1)[firsts] > 0
    return Ranges(firsts[is_innermost], ends[is_innermost])


class _WeightedRanges(NamedTuple):
    """Distinct ranges of the innermost intervals, and the total weight of each."""

    ranges: Ranges
    weights: np.ndarray

    @classmethod
    def from_cells(cls, cells: Ranges, weights: np.ndarray, innermost: Ranges) -> _WeightedRanges:
        size = len(innermost.first)
        first = np.searchsorted(innermost.first, cells.first)
        last = np.searchsorted(innermost.last, cells.last, "right") - 1
        codes, inverse = np.unique(first * size + last, return_inverse=True)
        return cls(Ranges(*np.divmod(codes, size)), np.bincount(inverse, weights))

    def sum_logs(self, cdf: np.ndarray) -> float:
        return self.weights @ np.log(self.ranges.sum_masses(cdf))

    def compute_mass_gradient(self, cdf: np.ndarray) -> np.ndarray:
        return self.ranges.sum_covering(self.weights / self.ranges.sum_masses(cdf), len(cdf) - 1)

    def compute_cdf_curvature(self, cdf: np.ndarray) -> np.ndarray:
        terms, (first, last) = self.weights / self.ranges.sum_masses(cdf) ** 2, self.ranges
        return (np.bincount(first, terms, len(cdf)) + np.bincount(last + 1, terms, len(cdf)))[1:-1]


def _take_em_step(cdf: np.ndarray, rows: _WeightedRanges, windows: _WeightedRanges) -> np.ndarray:
    ratios = rows.compute_mass_gradient(cdf) / windows.compute_mass_gradient(cdf)
    totals = np.cumsum(np.r_[0, np.diff(cdf) * np.maximum(ratios, 0)])
    return totals / totals[-1]


def _take_isotonic_step(
    cdf: np.ndarray, rows: _WeightedRanges, windows: _WeightedRanges
) -> np.ndarray:
    """A diagonal Newton step, projected onto increasing functions. EM alone converges slowly."""
    gradient = -np.diff(rows.compute_mass_gradient(cdf) - windows.compute_mass_gradient(cdf))
    curvature = rows.compute_cdf_curvature(cdf) + windows.compute_cdf_curvature(cdf)
    if not np.all(np.isfinite(curvature) & (curvature > 0)):
        return cdf
    target = isotonic_regression(cdf[1:-1] + gradient / curvature, weights=curvature).x
    trial, value = np.r_[0, target.clip(0, 1), 1], rows.sum_logs(cdf) - windows.sum_logs(cdf)
    for _ in range(_MAX_STEP_HALVINGS):
        if np.inf > rows.sum_logs(trial) - windows.sum_logs(trial) >= value:
            return trial
        trial = (trial + cdf) / 2
    return cdf


def estimate_turnbull(rows: Ranges, windows: Ranges, weights: np.ndarray) -> StepEstimate:
    """Maximise Σ w log(P(row) / P(window)). Each row must lie within its window."""
    innermost = _find_innermost(rows, windows)
    terms = [_WeightedRanges.from_cells(part, weights, innermost) for part in (rows, windows)]
    cdf = np.linspace(0, 1, len(innermost.first) + 1)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_ITERATIONS if len(cdf) > 2 else 0):
            new = _take_em_step(_take_isotonic_step(cdf, *terms), *terms)
            # Under truncation, the mass in a window may tend to 0, and eventually underflow.
            if not (change := np.abs(new - cdf).max()) < np.inf:
                break
            cdf = new
            if change < _CDF_TOLERANCE:
                break
    return StepEstimate(innermost, 1 - cdf[1:], None)
