"""The error and the coverage of a study's estimators, against the sample size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..studies.study import Study
from . import canvas
from .canvas import Axes, LegendEntry
from .reading import choose_parameter

type Scenario = int | Sequence[int] | None

_MEASURES = {
    "mse": "mean squared error",
    "bias": "bias",
    "median_bias": "median bias",
    "variance": "variance",
    "interval_width": "interval width",
}
_MARKERS = "os^Dv"
# The error bars are 95% intervals.
_NORMAL_QUANTILE = 1.96


class Curve(NamedTuple):
    """One estimator's measure at each point, and its Monte Carlo standard error."""

    values: np.ndarray
    errors: np.ndarray


def error(
    study: Study,
    parameter: str | None = None,
    *,
    measure: str = "mse",
    scenario: Scenario = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each estimator's error against n, ± 1.96 Monte Carlo standard errors.

    Args:
        study: the result of `ef.monte_carlo`.
        parameter: a name such as "rate", or an entry such as "loc[1]". By default the first.
        measure: "mse", "bias", "median_bias", "variance" or "interval_width".
        scenario: an index into the study's scenarios, if it has several.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    if measure not in _MEASURES:
        raise ValueError(f"measure must be one of {list(_MEASURES)}, not {measure!r}.")
    parameter, curves = _read_curves(study, measure, parameter, scenario)
    ax = canvas.get_axes(ax)
    entries = _draw_curves(ax, study, curves, scenario)
    if measure in ("bias", "median_bias"):
        ax.axhline(0, color=canvas.GUIDE_COLOR, lw=1)
    elif np.size(study.n) > 1 and not any((curve.values <= 0).any() for curve in curves.values()):
        ax.set_yscale("log")
    return canvas.label_axes(ax, "sample size n", f"{_MEASURES[measure]} of {parameter}", entries)


def coverage(
    study: Study, parameter: str | None = None, *, scenario: Scenario = None, ax: Axes | None = None
) -> Axes:
    """Plot how often each estimator's interval holds the true value, against n.

    A dashed line marks the nominal level. Estimators without intervals are left out.

    Args:
        study, parameter, scenario, ax: as in `error`, whose error bars this plot has too.

    Returns:
        The axes.
    """
    parameter, curves = _read_curves(study, "coverage", parameter, scenario)
    curves = {name: curve for name, curve in curves.items() if np.isfinite(curve.values).any()}
    ax = canvas.get_axes(ax)
    entries = _draw_curves(ax, study, curves, scenario)
    nominal = ax.axhline(study.level, color=canvas.GUIDE_COLOR, lw=1, ls="--")
    entries.append((nominal, f"nominal {100 * study.level:g}%"))
    return canvas.label_axes(ax, "sample size n", f"coverage of {parameter}", entries)


def check_study(study: object) -> None:
    if not isinstance(study, Study):
        raise TypeError(f"This needs the result of ef.monte_carlo, not a {type(study).__name__}.")


def _select_scenario(study: Study, values: ArrayLike, scenario: Scenario) -> np.ndarray:
    """One value for each sample size."""
    values = np.asarray(values, float).reshape(-1, *study.batch_shape)
    return values if scenario is None else values[(slice(None), *np.atleast_1d(scenario))]


def _read_curves(
    study: Study, measure: str, parameter: str | None, scenario: Scenario
) -> tuple[str, dict[str, Curve]]:
    """The chosen parameter, and its curve for each estimator."""
    check_study(study)
    batch, index = study.batch_shape, () if scenario is None else np.atleast_1d(scenario)
    if len(index) != len(batch) or not all(-n <= i < n for i, n in zip(index, batch, strict=True)):
        example = (0,) * len(batch) if len(batch) > 1 else 0 if batch else None
        raise ValueError(
            f"This study's truth has batch shape {batch}, and a plot shows one scenario. "
            f"Pass an index into it, as in scenario={example}."
        )
    batch_ndim = np.ndim(study.n) + len(batch)

    def split_entries(source: object) -> dict[str, dict[str, np.ndarray]]:
        trees = getattr(source, measure)
        return {
            name: {
                label: entry
                for p in parameters
                for label, entry in p.iterate_entries(trees[name][p.name], batch_ndim)
            }
            for name, parameters, *_ in study._layout.estimators
        }

    values, errors = split_entries(study), split_entries(study.stderr)
    names = [*dict.fromkeys(entry for entries in values.values() for entry in entries)]
    if not names:
        raise ValueError("The study has only tests, which ef.plot.power draws.")
    parameter = choose_parameter(parameter, names)
    curves = {
        name: Curve(
            *(_select_scenario(study, t[name][parameter], scenario) for t in (values, errors))
        )
        for name in values
        if parameter in values[name]
    }
    if not any(np.isfinite(curve.values).any() for curve in curves.values()):
        hint = "Intervals need an estimator that returns a fit or an Interval. "
        hint *= measure in ("coverage", "interval_width")
        raise ValueError(
            f"No estimator has a finite {measure} for {parameter}. {hint}"
            "Print the study to see its failures."
        )
    return parameter, curves


def draw_curve(
    ax: Axes, x: np.ndarray, curve: Curve, style: int, label: str, failure_rate: float, *notes: str
) -> LegendEntry:
    """Draw a curve with error bars, in the colour and marker of index `style`."""
    order, marker = np.argsort(x), _MARKERS[style % len(_MARKERS)]
    y, radius = (
        np.where(np.isfinite(curve.values) & np.isfinite(v), v, np.nan)[order]
        for v in (curve.values, _NORMAL_QUANTILE * curve.errors)
    )
    bars = ax.errorbar(x[order], y, radius, color=f"C{style}", marker=marker, ms=4, capsize=2)
    notes = (f"up to {100 * failure_rate:.3g}% failed",) * bool(failure_rate) + notes
    return bars.lines[0], f"{label} ({'; '.join(notes)})" if notes else label


def set_size_ticks(ax: Axes, sizes: np.ndarray) -> None:
    ax.set_xscale("log")
    if len(sizes) <= 8:
        ax.set_xticks(sizes, [f"{n:,}" for n in sizes])
        ax.set_xticks([], minor=True)


def _draw_curves(
    ax: Axes, study: Study, curves: dict[str, Curve], scenario: Scenario
) -> list[LegendEntry]:
    sizes, names = np.atleast_1d(study.n), [name for name, _ in study.names]
    # The estimators are offset horizontally, so that one's bars do not hide another's.
    offset = 0.012 * np.log(sizes.max() / sizes.min()) or 0.1
    entries: list[LegendEntry] = []
    for index, (name, curve) in enumerate(curves.items()):
        x = sizes * np.exp(offset * (index - (len(curves) - 1) / 2))
        failure_rate = (
            _select_scenario(study, study.failures[name], scenario).max() / study.replications
        )
        is_finite = np.isfinite(curve.values)
        notes = [] if is_finite.all() else [f"not finite at n = {sizes[~is_finite].max()}"]
        entries.append(draw_curve(ax, x, curve, names.index(name), str(name), failure_rate, *notes))
    set_size_ticks(ax, sizes)
    if len(sizes) == 1:
        ax.set_xlim(sizes[0] * np.exp(offset * len(curves) * np.array([-1, 1])))
    return entries
