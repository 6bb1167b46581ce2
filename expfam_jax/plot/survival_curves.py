"""Survival functions, against the Kaplan-Meier or the Turnbull estimate."""

from statistics import NormalDist

import numpy as np

from ..distributions.censored import Censored
from ..estimation.uncertainty import check_level
from ..inputs.conversion import DataLike
from . import canvas
from .canvas import Axes, LegendEntry, Range
from .censored import CensoredSample, SurvivalCurve, convert_sample, read_data
from .overlays import Models, Overlay, get_line_style, read_overlay
from .reading import Sample

_GRID_SIZE = 512
# More marks of censored rows than this would hide the curve.
_MAX_CENSOR_MARKS = 300
# A step function with more steps is drawn through this many evenly spaced ones.
_MAX_STEPS = 20_000
# The margin beyond the data, as a fraction of their range.
_MARGIN = 0.03
# Curves that span a smaller range are constant to rounding.
_MIN_PROBABILITY_RANGE = 1e-12


def survival(
    fit_or_dist: Models,
    x: DataLike | Censored,
    *,
    weights: DataLike | None = None,
    level: float = 0.95,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot P(X > x) under each model, against its nonparametric estimate from the data.

    That is Kaplan and Meier's for right censoring and delayed entry, and otherwise Turnbull's.
    Truncated data say nothing about values outside every window, so all curves are conditional on
    the range that the windows span.

    Args:
        fit_or_dist: a fit, distribution or mixture of real scalars; a list or a dict of them; or a
            `Ranking`.
        x: the observations or a `Censored`, of shape `(n,)`.
        weights: a frequency for each row.
        level: the coverage of the pointwise band around a Kaplan-Meier estimate.
        log: whether the x axis is logarithmic. By default it is for positive, continuous data with
            a very long tail.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    check_level(level)
    overlay = read_overlay(fit_or_dist)
    data = read_data(x, weights, overlay.models[0])
    sample = convert_sample(data, overlay.models[0]) if isinstance(data, Sample) else data
    return plot_survival(overlay, sample, log, ax, level)


def plot_survival(
    overlay: Overlay, sample: CensoredSample, log: bool | None, ax: Axes | None, level: float = 0.95
) -> Axes:
    if overlay.models[0].is_circular:
        raise ValueError("An angle has no survival function. Plot its bins with ef.plot.fit.")
    if not len(ends := sample.list_finite_ends()):
        raise ValueError("There is nothing to draw, since no row has a finite end.")
    is_discrete = overlay.models[0].is_discrete
    # A lifetime's first interval may start at 0, which a logarithmic axis omits.
    has_log_axis = not is_discrete and ends.min() >= 0 and ends.max() > 0
    if log and not has_log_axis:
        raise ValueError("log=True needs positive, continuous values. Leave it out.")
    if log is None and has_log_axis and overlay.support[0] >= 0:
        log = canvas.needs_log_scale(lambda q: np.quantile(ends[ends > 0], np.asarray(q)))
    limits = _choose_limits(overlay, sample, ends, bool(log))
    grid = np.geomspace(*limits, _GRID_SIZE) if log else np.linspace(*limits, _GRID_SIZE)
    grid = np.unique(np.r_[limits[0], np.ceil(grid[:-1]), limits[1]]) if is_discrete else grid
    curves = [model.compute_survival(grid, sample.conditioning) for model in overlay.models]

    ax = canvas.get_axes(ax)
    entries = _draw_estimate(ax, sample, limits, level)
    drawstyle = "steps-post" if is_discrete else "default"
    for i, (curve, label) in enumerate(zip(curves, overlay.labels, strict=True)):
        entries.append((ax.plot(grid, curve, ls=get_line_style(i), ds=drawstyle)[0], label))
    ax.set(xscale="log" if log else "linear", xlim=limits, ylim=_choose_probability_limits(ax))
    if is_discrete:
        canvas.set_integer_ticks(ax)
    y_label = f"P(X > x{_describe_conditioning(sample.conditioning, overlay.support)})"
    return canvas.label_axes(ax, sample.name, y_label, entries + overlay.list_omitted_entries(ax))


def _choose_limits(overlay: Overlay, sample: CensoredSample, ends: np.ndarray, log: bool) -> Range:
    if log:
        low, high = ends[ends > 0].min(), ends.max()
        factor = (high / low) ** _MARGIN if high > low else 2.0
        return low / factor, high * factor
    low, high = ends.min(), ends.max()
    margin = _MARGIN * (high - low or abs(high) or 1)
    if overlay.models[0].is_discrete:
        margin = max(margin, 0.5)
    # A lifetime's axis starts where its curve does, unless that would leave most of it empty.
    start = max(overlay.support[0], sample.conditioning[0])
    has_step_at_start = overlay.models[0].is_discrete or overlay.models[0].has_atom
    is_near = 0 <= low - start <= (high - low or abs(high)) and not has_step_at_start
    return start if is_near else low - margin, high + margin


def _choose_probability_limits(ax: Axes) -> Range:
    """The range of all the curves and bands on `ax`, including those of earlier calls."""
    low, high = ax.dataLim.intervaly
    margin = _MARGIN * (high - low if high - low > _MIN_PROBABILITY_RANGE else 1.0)
    return max(low - margin, 0.0), high + margin


def _describe_conditioning(conditioning: Range, support: Range) -> str:
    low, high = conditioning
    if low > support[0] or (low == support[0] > -np.inf and low != 0):
        return f" | {low:.4g} < X ≤ {high:.4g}" if high < support[1] else f" | X > {low:.4g}"
    return f" | X ≤ {high:.4g}" if high < support[1] else ""


def _trace_steps(curve: SurvivalCurve, values: np.ndarray, limits: Range) -> np.ndarray:
    """The vertices of a path that is flat between the curve's ranges, and linear across them."""
    x, y = np.c_[curve.left, curve.right].ravel(), np.r_[1.0, values].repeat(2)[1:-1]
    vertices = np.c_[np.r_[-np.inf, x, np.inf], np.r_[1.0, y, y[-1] if len(y) else 1.0]]
    # The estimate does not say where the mass of an unbounded range lies.
    vertices = vertices[2 * (x[:1] == -np.inf).any() : len(vertices) - 2 * (x[-1:] == np.inf).any()]
    if len(vertices) > _MAX_STEPS:
        vertices = vertices[np.linspace(0, len(vertices) - 1, _MAX_STEPS).astype(int)]
    return np.array([vertices[:, 0].clip(*limits), vertices[:, 1]])


def _compute_band(curve: SurvivalCurve, level: float) -> np.ndarray:
    """Greenwood's pointwise interval, on the scale of log(−log S)."""
    assert curve.log_variance is not None
    z = NormalDist().inv_cdf((1 + level) / 2)
    with np.errstate(all="ignore"):
        radius = z * np.sqrt(curve.log_variance) / -np.log(curve.survival)
        return np.where(curve.survival > 0, curve.survival ** np.exp([radius, -radius]), 0.0)


def _draw_estimate(
    ax: Axes, sample: CensoredSample, limits: Range, level: float
) -> list[LegendEntry]:
    curve, (low, high) = sample.estimate_survival(), sample.get_bounds(sample.rows)
    # After the last censored row, a Kaplan-Meier estimate is undefined.
    is_defined = curve.log_variance is None or (curve.survival[-1:] == 0).any()
    limits = limits if is_defined else (limits[0], low.max())
    x, y = _trace_steps(curve, curve.survival, limits)
    (line,) = ax.plot(x, y, color=canvas.GUIDE_COLOR, lw=1.2)
    entries: list[LegendEntry] = [(line, sample.format_label(curve.name))]
    if curve.log_variance is None:
        return entries
    ends = (_trace_steps(curve, end, limits)[1] for end in _compute_band(curve, level))
    band = ax.fill_between(x, *ends, color=canvas.BAND_COLOR, lw=0)
    entries.append((band, f"{100 * level:g}% pointwise band"))
    times = np.unique(low[high == np.inf]).clip(limits[0])
    if 0 < len(times) <= _MAX_CENSOR_MARKS:
        heights = np.r_[1.0, curve.survival][np.searchsorted(curve.right, times, "right")]
        entries.append((ax.plot(times, heights, "|", color=canvas.GUIDE_COLOR)[0], "censored"))
    return entries
