"""The states and forecasts of a linear Gaussian model, for the plots over time."""

from collections.abc import Hashable
from statistics import NormalDist
from typing import override

import numpy as np

from ..distributions.distribution import Distribution
from ..estimation.formatting import format_label
from ..inputs.conversion import DataLike
from ..models.state_space.model import LinearGaussianModel
from . import canvas
from .canvas import Axes
from .sequence_models import (
    Band,
    SequenceModel,
    StateOptions,
    check_one_sequence,
    create_band_entry,
    draw_band,
    find_index,
)

# A band that is wider than this multiple of its median width is clipped, as after a diffuse start.
_MAX_BAND_RATIO = 4
_BAND_OPACITY = 0.25
# A column shares a state's axis if their mean squared difference is below this times its variance.
_MAX_ERROR_RATIO = 2


def _compute_gaussian_band(dist: Distribution, index: int, tails: np.ndarray | float) -> Band:
    mean = np.asarray(dist.params["loc"], float)[:, index]
    variance = np.asarray(dist.params["covariance_matrix"], float)[:, index, index]
    radius = np.multiply.outer(-np.vectorize(NormalDist().inv_cdf)(tails), np.sqrt(variance))
    return Band(mean, mean - radius, mean + radius)


def _limit_to_bulk(ax: Axes, bands: list[Band], data: np.ndarray) -> None:
    """Leave out the first steps after a diffuse start, whose bands would hide the others."""
    ends, has_clipped = [data[np.isfinite(data)]], False
    for band in bands:
        width = band.high - band.low
        is_clipped = np.logical_and.accumulate(width > _MAX_BAND_RATIO * np.median(width))
        ends += [band.low[~is_clipped], band.high[~is_clipped]]
        has_clipped |= is_clipped.any()
    values = np.concatenate(ends)
    if has_clipped and (margin := ax.get_ymargin() * np.ptp(values)) > 0:
        ax.set_ylim(values.min() - margin, values.max() + margin)


class GaussianSequenceModel(SequenceModel):
    def __init__(
        self,
        model: LinearGaussianModel,
        y: DataLike,
        inputs: DataLike | None,
        where: DataLike | None,
        step_count: int,
    ) -> None:
        series, labels = model._read_series(y, inputs, where, step_count)
        check_one_sequence(series.values.shape[:-2])
        values = np.where(series.mask, np.asarray(series.values, float), np.nan)
        super().__init__(y, values, labels and labels.event)
        self.model, self.options = model, {"inputs": inputs, "where": where}

    def _find_explained_column(self, state: int, mean: np.ndarray) -> int | None:
        """A column that is mostly this state, and so shares its axis."""
        matrices = np.asarray(self.model.observation_matrix)[..., state]
        for column in np.flatnonzero((matrices.reshape(-1, len(self.names)) == 1).all(0)).tolist():
            is_observed = ~np.isnan(values := self.values[:, column])
            errors = (values - mean)[is_observed]
            if len(errors) and np.mean(errors**2) < _MAX_ERROR_RATIO * np.var(values[is_observed]):
                return column
        return None

    @override
    def draw_states(self, ax: Axes | None, options: StateOptions) -> Axes:
        model, keys = self.model, 0 if options.states is None else options.states
        names: list[Hashable] = [*(model.state_names or range(model.state_size))]
        keys = keys if isinstance(keys, list | tuple | range | np.ndarray) else [keys]
        if not (indices := [find_index(key, names, "states") for key in keys]):
            raise ValueError("states must select at least one state.")
        infer = model.smooth_states if options.kind == "smoothed" else model.filter_states
        dist, tail = infer(self.y, **self.options), (1 - options.level) / 2
        bands = [_compute_gaussian_band(dist, index, tail) for index in indices]
        labels = [format_label(names[i]) if model.state_names else f"state {i}" for i in indices]
        if options.column is None:
            column = self._find_explained_column(indices[0], bands[0].center)
        else:
            column = self.find_column(options.column)
        ax, times = canvas.get_axes(ax), self.timeline.times
        entries = [] if column is None else [self.draw_data(ax, column)]
        for band, label in zip(bands, labels, strict=True):
            (line,) = ax.plot(times, band.center)
            entries.append((line, f"{label}, {options.kind}"))
            draw_band(ax, times, band, color := line.get_color(), _BAND_OPACITY)
        color = color if len(bands) == 1 else canvas.GUIDE_COLOR
        entries.append(create_band_entry(options.level, color, _BAND_OPACITY))
        _limit_to_bulk(ax, bands, np.zeros(0) if column is None else self.values[:, column])
        y_label = labels[0] if len(labels) == 1 else "state"
        y_label = y_label if column is None else format_label(self.names[column])
        return self.timeline.label_axes(ax, y_label, entries)

    @override
    def compute_forecast(self, column: int, step_count: int, tails: np.ndarray) -> Band:
        dist = self.model.forecast_observations(self.y, step_count, **self.options)
        return _compute_gaussian_band(dist, column, tails)
