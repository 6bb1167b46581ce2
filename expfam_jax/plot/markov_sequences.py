"""The states and forecasts of a hidden Markov model, for the plots over time."""

from typing import Any, override

import jax
import numpy as np
from jax.typing import ArrayLike

from ..derived.censoring import CensoredValue
from ..distributions.product import get_factors
from ..estimation.formatting import format_label
from ..families.normal import Normal
from ..inputs.conversion import RowsLike, import_optional
from ..inputs.dataframes import get_column_names
from ..inputs.labels import AxisLabels
from ..inputs.relabelling import get_labels
from ..models.latent.distribution import Mixture
from ..models.markov.distribution import HiddenMarkovModel
from . import canvas
from .canvas import Axes, LegendEntry
from .sequence_models import Band, SequenceModel, StateOptions, check_one_sequence, create_patch

_BACKGROUND_OPACITY = 0.3
# A longer sequence's probabilities are averaged over blocks of steps, which no screen resolves.
_MAX_DRAWN_STEPS = 4000
# The colour cycle has this many colours. More states share a colour map.
_MAX_CYCLED_STATES = 10
# The draws that give a quantile of an entry whose marginal distribution is not known.
_DRAW_COUNT = 4000


def _select_marginal(dist: Mixture, column: int) -> Mixture | None:
    """The mixture of one column, if that is a scalar factor or an entry of a Gaussian."""
    for factor in get_factors(dist.components):
        if column < (size := int(np.prod(factor.event_shape))):
            break
        column -= size
    if not factor.event_shape:
        return Mixture(dist.weights, factor.drop_labels())
    if not factor.family.spec.is_gaussian_vector:
        return None
    return Mixture(dist.weights, Normal(factor.mean()[..., column], factor.stddev()[..., column]))


def _list_colors(count: int) -> list[Any]:
    if count <= _MAX_CYCLED_STATES:
        return [f"C{state}" for state in range(count)]
    return [*import_optional("matplotlib", "plots").colormaps["turbo"](np.linspace(0, 1, count))]


class MarkovSequenceModel(SequenceModel):
    KINDS = ("smoothed", "filtered", "decoded")

    def __init__(self, model: HiddenMarkovModel, y: RowsLike, where: RowsLike | None) -> None:
        series, batch_shape = model._read_series(y, where)
        check_one_sequence(batch_shape)
        factors = get_factors(model.emissions)
        if len(model.event_shape) > 1 or any(
            f.family.spec.static_support.is_complex for f in factors
        ):
            raise ValueError("This plot needs emissions that are real scalars or real vectors.")
        columns = []
        for column, mask in zip(series.columns, series.masks, strict=True):
            if isinstance(column, CensoredValue):
                raise ValueError("This plot needs exact observations, and not censored ones.")
            values = np.asarray(column, float).reshape(len(column), -1)
            is_observed = True if mask is None else np.reshape(mask, (len(column), -1))
            columns.append(np.where(is_observed, values, np.nan))
        values = np.hstack(columns)
        for mask in series.step_masks:
            values[~np.asarray(mask, bool)] = np.nan
        super().__init__(y, values, model.column_names or get_column_names(y))
        self.model, self.where = model, where

    def _compute_probs(self, kind: str) -> np.ndarray:
        model, args = self.model, (self.y, self.where)
        if kind == "decoded":
            return 1.0 * (
                np.asarray(model.decode_states(*args))[:, None] == range(model.state_count)
            )
        infer = model.smooth_states if kind == "smoothed" else model.filter_states
        return np.asarray(infer(*args), float)

    def _draw_background(self, ax: Axes, probs: np.ndarray) -> list[LegendEntry]:
        """Stack the probabilities over the whole height of the axes."""
        starts = np.arange(0, len(probs), -(-len(probs) // _MAX_DRAWN_STEPS))
        means = np.add.reduceat(probs, starts) / np.diff(starts, append=len(probs))[:, None]
        edges = self.timeline.compute_edges()[np.append(starts, len(probs))]
        tops = np.pad(np.cumsum(means, 1), [(0, 1), (0, 0)], "edge")
        bottoms = np.pad(tops[:, :-1], [(0, 0), (1, 0)])
        names = (get_labels(self.model.emissions) or AxisLabels()).get_batch_names(-1)
        style: dict[str, Any] = {
            "alpha": _BACKGROUND_OPACITY,
            "lw": 0,
            "transform": ax.get_xaxis_transform(),
        }
        entries: list[LegendEntry] = []
        for state, color in enumerate(_list_colors(probs.shape[1])):
            ax.fill_between(
                edges, bottoms[:, state], tops[:, state], step="post", color=color, **style
            )
            label = f"state {state}" if names is None else format_label(names.get_label(state))
            entries.append((create_patch(color, _BACKGROUND_OPACITY), label))
        ax.set_xlim(edges[0], edges[-1])
        return entries

    @override
    def draw_states(self, ax: Axes | None, options: StateOptions) -> Axes:
        if options.states is not None:
            raise ValueError("states applies only to a linear Gaussian model. Leave it out.")
        column, probs = self.find_column(options.column), self._compute_probs(options.kind)
        if not np.nansum(probs[0]):
            raise ValueError("y is impossible under this model, so it has no states to draw.")
        ax = canvas.get_axes(ax)
        entries = [self.draw_data(ax, column), *self._draw_background(ax, probs)]
        if options.kind != "decoded":
            _add_probability_axis(ax, f"{options.kind} probability, stacked")
        return self.timeline.label_axes(ax, format_label(self.names[column]), entries)

    @override
    def compute_forecast(self, column: int, step_count: int, tails: np.ndarray) -> Band:
        dist = self.model.forecast_observations(self.y, step_count, self.where).drop_labels()
        if np.isnan(np.asarray(dist.weights)).any():
            raise ValueError("y is impossible under this model, so it has no forecast.")
        levels = np.append(tails, 1 - tails)
        quantiles: ArrayLike
        if (marginal := _select_marginal(dist, column)) is not None:
            mean, quantiles = marginal.mean(), marginal.icdf(levels[:, None])
        else:
            draws = np.asarray(dist.sample(jax.random.key(0), _DRAW_COUNT), float)[..., column]
            mean, quantiles = dist.mean()[:, column], np.quantile(draws, levels, 0)
        return Band(np.asarray(mean, float), *np.split(np.asarray(quantiles, float), 2))


def _add_probability_axis(ax: Axes, label: str) -> None:
    """Label the right side from 0 to 1, whatever the limits of the data's axis become."""

    def to_fraction(values: Any) -> Any:
        low, high = ax.get_ylim()
        return (values - low) / (high - low)

    def from_fraction(fractions: Any) -> Any:
        low, high = ax.get_ylim()
        return low + fractions * (high - low)

    ax.secondary_yaxis("right", (to_fraction, from_fraction)).set_ylabel(label)
