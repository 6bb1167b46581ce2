"""Plots over time: the states of a sequence model, and its forecasts."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..estimation.formatting import format_label
from ..estimation.uncertainty import check_level
from ..inputs.conversion import DataLike, read_count
from ..models.markov.distribution import HiddenMarkovModel
from ..models.markov.result import HiddenMarkovFit
from ..models.state_space.mle.result import StateSpaceFit
from ..models.state_space.model import LinearGaussianModel
from ..solver.status import Status
from . import canvas
from .canvas import Axes
from .gaussian_sequences import GaussianSequenceModel
from .markov_sequences import MarkovSequenceModel
from .reading import check_drawable, check_unbatched
from .sequence_models import Band, SequenceModel, StateOptions, create_band_entry, draw_band

type SequenceFitOrModel = StateSpaceFit | LinearGaussianModel | HiddenMarkovFit | HiddenMarkovModel

# The opacity of each band of a forecast. The inner ones overlap the outer ones.
_BAND_OPACITY = 0.2


def _read_model(
    model: SequenceFitOrModel,
    y: DataLike,
    inputs: DataLike | None,
    where: DataLike | None,
    step_count: int = 0,
) -> SequenceModel:
    if isinstance(model, StateSpaceFit | HiddenMarkovFit):
        check_drawable(model.status, "fit", Status.NOT_IDENTIFIED)
        model = model.dist
    if not isinstance(model, LinearGaussianModel | HiddenMarkovModel):
        raise TypeError(
            "This needs an ef.LinearGaussianModel, an ef.HiddenMarkovModel or a fit of one, not a "
            f"{type(model).__name__}."
        )
    check_unbatched(model.batch_shape, "model")
    if isinstance(model, LinearGaussianModel):
        return GaussianSequenceModel(model, y, inputs, where, step_count)
    if inputs is not None:
        raise ValueError("inputs applies only to a linear Gaussian model. Leave it out.")
    return MarkovSequenceModel(model, y, where)


def states(
    model: SequenceFitOrModel,
    y: DataLike,
    *,
    kind: str = "smoothed",
    states: Hashable | Iterable[Hashable] | None = None,
    column: Hashable | None = None,
    level: float = 0.95,
    inputs: DataLike | None = None,
    where: DataLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the hidden states of one sequence against time.

    For a hidden Markov model, the data lie over a background of the states' probabilities. For a
    linear Gaussian model, each state has its mean and a pointwise band.

    Args:
        model: a `HiddenMarkovModel`, a `LinearGaussianModel`, or a fit of either.
        y: one sequence. A pandas index gives the time axis.
        kind: "smoothed" conditions on all of y, and "filtered" on y up to each step. For a hidden
            Markov model, "decoded" shows the most probable path.
        states: the index or name of a linear Gaussian model's state, or a list of them. The default
            is the first.
        column: the name or index of the column of y to draw. The default is the first; or for a
            linear Gaussian model, any column that the first state accounts for.
        level: the probability of a band.
        inputs: a linear Gaussian model's inputs.
        where: which observations count, as for the model's methods.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    check_level(level)
    sequence = _read_model(model, y, inputs, where)
    if kind not in sequence.KINDS:
        raise ValueError(
            f"kind must be one of {', '.join(map(repr, sequence.KINDS))}, not {kind!r}."
        )
    return sequence.draw_states(ax, StateOptions(kind, states, column, level))


def forecast(
    model: SequenceFitOrModel,
    y: DataLike,
    step_count: int,
    *,
    column: Hashable | None = None,
    level: float | Sequence[float] = (0.8, 0.95),
    history: int | None = None,
    inputs: DataLike | None = None,
    where: DataLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one column of a sequence, and then the mean and pointwise bands of its forecast.

    Args:
        model: a `HiddenMarkovModel`, a `LinearGaussianModel`, or a fit of either.
        y: one sequence. A pandas index gives the time axis, which continues at its frequency.
        step_count: the number of steps to forecast.
        column: the name or index of the column of y to draw. The default is the first.
        level: the probability of a band, or a list with one for each band.
        history: how many of the last steps of y to draw. The forecast always uses them all.
        inputs: a linear Gaussian model's inputs, with `len(y) + step_count` rows.
        where: which observations count, as for the model's methods.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    levels, step_count = np.unique(np.asarray(level, float)), read_count(step_count, "step_count")
    for probability in levels:
        check_level(probability)
    sequence = _read_model(model, y, inputs, where, step_count)
    index, length = sequence.find_column(column), len(sequence.values)
    first_step = 0 if history is None else max(length - read_count(history, "history"), 0)
    mean, lows, highs = sequence.compute_forecast(index, step_count, (1 - levels) / 2)
    ax, times = canvas.get_axes(ax), sequence.timeline.extend_times(step_count)[length:]
    entries = [sequence.draw_data(ax, index, first_step)]
    (line,) = ax.plot(times, mean, marker="o" if step_count == 1 else None)
    entries.append((line, "forecast mean"))
    for rank, (probability, low, high) in enumerate(zip(levels, lows, highs, strict=True)):
        draw_band(ax, times, Band(mean, low, high), line.get_color(), _BAND_OPACITY)
        # The legend shows the colour of all the bands that cover this one.
        opacity = 1 - (1 - _BAND_OPACITY) ** (len(levels) - rank)
        entries.append(create_band_entry(probability, line.get_color(), opacity))
    return sequence.timeline.label_axes(ax, format_label(sequence.names[index]), entries)
