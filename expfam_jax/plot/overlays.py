"""The models that one plot compares, and their names in its legend."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..estimation.formatting import format_label
from ..solver.status import is_usable_status
from ..studies.ranking import Ranking
from .canvas import Axes, LegendEntry
from .reading import FitOrModel, ScalarModel, read_scalar_model

type Models = FitOrModel | Sequence[FitOrModel] | Mapping[Any, FitOrModel] | Ranking

# Matplotlib's colours repeat after this many curves, so the line style then changes.
_COLOR_COUNT = 10
_LINE_STYLES = "-", "--", ":", "-."


class Overlay(NamedTuple):
    """At least one model. `omitted_labels` name the ranked families that have no fit to draw."""

    models: list[ScalarModel]
    labels: list[str]
    omitted_labels: Sequence[str] = ()

    @property
    def support(self) -> tuple[float, float]:
        """The hull of the models' supports."""
        lows, highs = zip(*(model.support for model in self.models), strict=True)
        return min(lows), max(highs)

    def list_omitted_entries(self, ax: Axes) -> list[LegendEntry]:
        return [(ax.plot([], [], color="none")[0], label) for label in self.omitted_labels]


def get_line_style(index: int) -> str:
    return _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]


def _label_distinctly(models: list[ScalarModel]) -> list[str]:
    """Name each model by its family, and add its parameters if another has the same family."""
    counts = collections.Counter(model.name for model in models)
    return [m.describe_parameters() if counts[m.name] > 1 else m.name for m in models]


def _read_ranking(ranking: Ranking) -> Overlay:
    if batch_shape := ranking.scores.shape[1:]:
        raise ValueError(
            f"This ranking is of a batch of shape {batch_shape}, and a plot shows one data set. "
            "Pass {name: fit[0] for name, fit in ranking.fits.items()}, or rank that data set."
        )
    fits, differences = ranking.fits, np.asarray(ranking.differences)
    overlay, omitted = Overlay([], []), []
    for i in np.argsort(differences, stable=True):
        name, label = ranking.names[i], format_label(ranking.names[i])
        if is_usable_status(np.asarray(fits[name].status)):
            overlay.models.append(read_scalar_model(fits[name]))
            overlay.labels.append(f"{label} (Δ{ranking.criterion.upper()} {differences[i]:,.1f})")
        else:
            omitted.append(f"{label} (no fit)")
    return overlay._replace(omitted_labels=omitted)


def _read_named(models: Mapping[Hashable, object]) -> list[ScalarModel]:
    result = []
    for name, model in models.items():
        try:
            result.append(read_scalar_model(model))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the model {name!r}: {error}") from None
    return result


def read_overlay(models: object) -> Overlay:
    """Read one model, a list or a dict of them, or a ranking."""
    if isinstance(models, Ranking):
        overlay = _read_ranking(models)
    elif isinstance(models, Mapping):
        overlay = Overlay(_read_named(models), [*map(format_label, models)])
    else:
        if isinstance(models, list | tuple):
            items = _read_named(dict(enumerate(models)))
        else:
            items = [read_scalar_model(models)]
        overlay = Overlay(items, _label_distinctly(items))
    if not overlay.models:
        raise ValueError("There is no model to draw. Pass a distribution, or a fit that succeeded.")
    if len({(model.is_discrete, model.is_circular) for model in overlay.models}) > 1:
        raise ValueError(
            "The models of one plot must all be of counts, all of real numbers, or all of angles."
        )
    return overlay
