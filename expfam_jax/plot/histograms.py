"""Densities or masses of scalars, over a histogram of the data."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..numerics.roots import TINY
from . import canvas
from .canvas import Axes, LegendEntry, Range
from .overlays import Overlay, get_line_style
from .reading import UNBOUNDED, Sample, ScalarModel, format_label_notes

# Powers of 10 are rounded. The outer bin edges move out by this, to keep the extreme observations.
_EDGE_ROUNDING = 1e-12


class _Bins(NamedTuple):
    """`edges` are in the units that the density is per, which are decades if `is_log`."""

    edges: np.ndarray
    is_log: bool

    def get_data_edges(self) -> np.ndarray:
        if not self.is_log:
            return self.edges
        margins = np.r_[-_EDGE_ROUNDING, np.zeros(len(self.edges) - 2), _EDGE_ROUNDING]
        return 10**self.edges * (1 + margins)


class _Curves(NamedTuple):
    x: np.ndarray
    densities: np.ndarray  # Of each component at x, times its weight.
    peak: float


# The histogram on each axes. A later model for the same data is drawn over the same bars.
_histograms: weakref.WeakKeyDictionary[Axes, tuple[Sample, _Bins]] = weakref.WeakKeyDictionary()


def label_component(index: int, weight: float) -> str:
    return f"component {index} ({100 * weight:.3g}%)"


def plot_histogram(
    overlay: Overlay,
    sample: Sample | None,
    bin_count: int | None,
    log: bool | None,
    ax: Axes | None,
    *,
    shows_components: bool,
) -> Axes:
    first = overlay.models[0]
    for model in overlay.models:
        model.check_integers()
    if sample is not None and any(model.has_atom for model in overlay.models):
        sample = sample.remove_zeros()
    if sample is not None and first.is_circular and sample.edges is None:
        sample = sample.wrap_angles(_choose_turn(sample)[0])
    drawn_bins = _find_drawn_bins(ax, sample) if bin_count is None and log is None else None
    bins = drawn_bins or _choose_bins(overlay, sample, bin_count, log)
    compute_curves = _compute_mass_curves if first.is_discrete else _compute_density_curves
    curves = [compute_curves(model, bins) for model in overlay.models]
    conditioning = UNBOUNDED if sample is None else sample.conditioning
    totals = [model.compute_probability(conditioning) for model in overlay.models]

    ax = canvas.get_axes(ax)
    top = max(curve.peak / total for curve, total in zip(curves, totals, strict=True))
    previous_top = ax.get_ylim()[1] if ax.has_data() else 0.0
    entries: list[LegendEntry] = []
    if sample is not None and drawn_bins is None:
        entry, height = _draw_bars(ax, sample, bins, first.is_discrete)
        entries, top, _histograms[ax] = [entry], max(top, height), (sample, bins)
    for i, (model, label) in enumerate(zip(overlay.models, overlay.labels, strict=True)):
        style: dict[str, Any] = {"ls": get_line_style(i)}
        style |= {"marker": "o", "markersize": 3.5, "lw": 1} if model.is_discrete else {}
        x, densities, _ = curves[i]
        densities = np.where(np.isfinite(densities), densities / totals[i], np.nan)
        if shows_components:
            for j, density in enumerate(densities.T):
                (line,) = ax.plot(x, density, color=f"C{j}", **style)
                ax.fill_between(x, density, color=f"C{j}", alpha=0.2, lw=0)
                entries.append((line, label_component(j, model.weights[j])))
            style = {"color": "0.1", "ls": "--", "lw": 1.2}
        atom_probability = model.compute_densities([0]).sum() if model.has_atom else 0
        (line,) = ax.plot(x, densities.sum(1), **style)
        entries.append((line, format_label_notes(label, {}, atom_probability)))
    if bins.is_log:
        ax.set_xscale("log")
    edges = bins.get_data_edges()
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, max(canvas.HEADROOM * top, previous_top) or 1))
    if first.is_discrete:
        canvas.set_integer_ticks(ax)
    y_label = "probability" if first.is_discrete else "density" + " per decade" * bins.is_log
    entries += overlay.list_omitted_entries(ax)
    return canvas.label_axes(ax, "x" if sample is None else sample.name, y_label, entries)


def _find_drawn_bins(ax: Axes | None, sample: Sample | None) -> _Bins | None:
    if sample is None or ax is None or not getattr(ax, "patches", None) or ax not in _histograms:
        return None
    drawn, bins = _histograms[ax]
    is_same = np.array_equal(drawn.x, sample.x) and np.array_equal(drawn.weights, sample.weights)
    return bins if is_same else None


def _draw_bars(
    ax: Axes, sample: Sample, bins: _Bins, is_discrete: bool
) -> tuple[LegendEntry, float]:
    """Returns the legend's entry, and the greatest height."""
    edges = bins.get_data_edges()
    totals, hidden_weight = sample.compute_histogram(edges)
    heights = totals / (sample.weights.sum() + sample.atom_weight) / np.diff(bins.edges)
    margin = 0.1 * np.diff(edges).min() * is_discrete
    widths = np.diff(edges) - 2 * margin
    bars = ax.bar(edges[:-1] + margin, heights, widths, align="edge", color=canvas.BAR_COLOR)
    return (bars[0], sample.format_label(hidden_weight)), heights.max()


def _choose_turn(sample: Sample | None) -> Range:
    starts_at_zero = sample is not None and sample.x[0] >= 0 and sample.x[-1] > np.pi
    return (0.0, 2 * np.pi) if starts_at_zero else (-np.pi, np.pi)


def _to_axis(x: ArrayLike, is_log: bool) -> np.ndarray:
    return np.log10(np.maximum(x, TINY)) if is_log else np.asarray(x)


def _choose_bins(
    overlay: Overlay, sample: Sample | None, bin_count: int | None, log: bool | None
) -> _Bins:
    model = overlay.models[0]
    quantile = model.compute_component_quantiles if sample is None else sample.compute_quantiles
    edges = None if sample is None else sample.edges
    least = quantile([canvas.MIN_LEVEL if sample is None else 0]) if edges is None else edges
    if log and (model.is_discrete or model.is_circular or least.min() <= 0):
        raise ValueError("log=True needs positive, continuous values. Leave it out.")
    if edges is not None:
        return _Bins(_to_axis(edges, bool(log)), bool(log))
    if model.is_discrete:
        windows = [model.choose_window(sample) for model in overlay.models]
        window = np.min(windows), np.max(windows)
        return _Bins(canvas.create_integer_edges(window, bin_count), False)
    if log is None:
        is_positive = (m.support[0] >= 0 and m.support[1] == np.inf for m in overlay.models)
        log = any(is_positive) and canvas.needs_log_scale(quantile)
    sample = None if sample is None else sample._replace(x=_to_axis(sample.x, log))
    low, high = _choose_turn(sample) if model.is_circular else _choose_range(overlay, sample, log)
    bin_count = bin_count or (1 if sample is None else sample.choose_bin_count((low, high)))
    edges = np.linspace(low, high, bin_count + 1)
    is_linear = len(overlay.models) > 1 and not (log or model.is_circular)
    # One model's support may start inside the range that another needs. No bar straddles that.
    if starts := [m.support[0] for m in overlay.models if low < m.support[0] < high and is_linear]:
        start, width = max(starts), edges[1] - edges[0]
        edges = start + width * np.arange((low - start) // width, (high - start) // width + 2)
    return _Bins(edges, bool(log))


def _choose_range(overlay: Overlay, sample: Sample | None, is_log: bool) -> Range:
    def choose_window(model: ScalarModel) -> Range:
        return model.choose_window(
            sample, lambda q: _to_axis(model.compute_component_quantiles(q), is_log)
        )

    windows = [*map(choose_window, overlay.models)]
    low, high = np.min(windows), np.max(windows)
    # A bar that straddled a boundary of the support would be too low.
    margin, (first, last) = 0.05 * (high - low), _to_axis(overlay.support, is_log)
    return first if 0 < low - first < margin else low, last if 0 < last - high < margin else high


def _compute_mass_curves(model: ScalarModel, bins: _Bins) -> _Curves:
    widths = np.diff(bins.edges)
    densities = model.compute_masses(bins.edges) / widths[:, None]
    return _Curves(bins.edges[:-1] + widths / 2, densities, densities.sum(1).max())


def _compute_density_curves(model: ScalarModel, bins: _Bins) -> _Curves:
    (low, *_, high), is_log = bins
    # Quantiles among the grid points resolve a component that is narrower than their spacing.
    levels = 1 / (1 + np.exp(np.linspace(-9, 9, 101)))
    quantiles = np.clip(_to_axis(model.compute_component_quantiles(levels), is_log), low, high)
    grid = np.union1d(np.linspace(low, high, 401), quantiles)
    x = 10**grid if is_log else grid
    densities = model.compute_densities(x) * (np.log(10) * x[:, None] if is_log else 1)
    densities[model.has_atom & (x == 0)] = np.nan
    first, last = UNBOUNDED if model.is_circular else _to_axis(model.support, is_log)
    return _Curves(x, densities, canvas.find_peak(grid, densities.sum(1), (first, last)))
