"""Plots of shrunk estimates: a lasso's path and cross-validation, and shrunk dispersions."""

import numpy as np

from ..estimation.formatting import format_label
from ..models.regression.path_result import LassoPath
from ..models.regression.shrinkage import ShrunkRegression
from . import canvas
from .canvas import Axes, LegendEntry

# The most slopes that get a colour and an entry in the legend, and that are drawn at all.
_MAX_LABELLED_COUNT, _MAX_CURVE_COUNT = 8, 1000
_SCALE_LABEL = "scale of the prior, 1 / penalty"
# The y axis of a cross-validation ends at this multiple of the deviance at the smallest scale.
_MAX_DEVIANCE_RATIO = 2.0


def _order_scales(path: LassoPath) -> tuple[np.ndarray, np.ndarray]:
    """The scales of one path in increasing order, and their indices."""
    if not isinstance(path, LassoPath):
        raise TypeError(f"This needs the result of ef.fit_lasso_path, not a {type(path).__name__}.")
    if batch_shape := path.status.shape[:-1]:
        raise ValueError(
            f"This is a batch of paths of shape {batch_shape}, and a plot shows one. Index it, as "
            f"in path[{', '.join('0' * len(batch_shape))}]."
        )
    order = np.argsort(scales := np.asarray(path.scales))
    return scales[order], order


def _mark_choices(ax: Axes, path: LassoPath) -> list[LegendEntry]:
    """Vertical lines at the scales that any cross-validation chose."""
    scales = np.asarray(path.scales)
    entries: list[LegendEntry] = []
    for (label, index), style in zip(path._get_choices().items(), ("--", ":"), strict=False):
        line = ax.axvline(scales[index], color=canvas.GUIDE_COLOR, lw=1, ls=style)
        entries.append((line, f"{label}: {int(path.nonzero_count[index]):,} nonzero"))
    return entries


def lasso_path(path: LassoPath, *, ax: Axes | None = None) -> Axes:
    """Plot each slope against the scale of its prior. The legend names the first to be nonzero.

    Args:
        path: one path from `ef.fit_lasso_path`.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    scales, order = _order_scales(path)
    first, levels = int(path._model.has_intercept), path._get_levels()
    slopes = np.asarray(path.coef)[order][..., first:].reshape(len(order), -1)
    prefixes = [f"{format_label(label)}: " for label in levels.get("class", ())] or [""]
    is_nonzero = np.abs(slopes) > 0
    entry_indices = is_nonzero.argmax(0)
    entry_sizes = np.abs(slopes[entry_indices, np.arange(slopes.shape[1])])
    ranking = np.lexsort((-entry_sizes, entry_indices))
    ranking = ranking[is_nonzero.any(0)[ranking]][:_MAX_CURVE_COUNT]
    ax, entries = canvas.get_axes(ax), list[LegendEntry]()
    if len(others := ranking[_MAX_LABELLED_COUNT:]):
        ax.plot(scales, slopes[:, others], color=canvas.BAR_COLOR, lw=0.8)
    for rank, index in enumerate(ranking[:_MAX_LABELLED_COUNT].tolist()):
        class_index, column = divmod(index, slopes.shape[1] // len(prefixes))
        (line,) = ax.plot(scales, slopes[:, index], color=f"C{rank}")
        entries.append((line, prefixes[class_index] + format_label(path.names[first + column])))
    ax.axhline(0, color=canvas.GUIDE_COLOR, lw=0.8)
    ax.set_xscale("log")
    return canvas.label_axes(ax, _SCALE_LABEL, "slope", entries + _mark_choices(ax, path))


def cross_validation(path: LassoPath, *, ax: Axes | None = None) -> Axes:
    """Plot a path's held-out deviance against the scale of its prior, ± 1 standard error.

    Args:
        path: one path from `ef.fit_lasso_path`, with cross-validation.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    scales, order = _order_scales(path)
    mean, stderr = (np.asarray(values)[order] for values in (path.cv_deviance, path.cv_stderr))
    mean, ax = np.where(np.isfinite(mean), mean, np.nan), canvas.get_axes(ax)
    (line,) = ax.plot(scales, mean, marker=".", ms=4)
    band = ax.fill_between(
        scales, mean - stderr, mean + stderr, color=line.get_color(), alpha=0.2, lw=0
    )
    ax.set_xscale("log")
    if (top := _MAX_DEVIANCE_RATIO * mean[0]) < ax.get_ylim()[1]:
        ax.set_ylim(max(np.nanmin(mean) - top / 10, 0), top)
    entries = [(line, "mean"), (band, "± 1 standard error"), *_mark_choices(ax, path)]
    return canvas.label_axes(ax, _SCALE_LABEL, "held-out deviance for each observation", entries)


def dispersion(regression: ShrunkRegression, *, ax: Axes | None = None) -> Axes:
    """Plot each response's dispersion, 1 / concentration, against its mean, and their trend.

    Args:
        regression: the result of `ef.shrink_dispersion`. At most 5,000 responses are drawn.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    if not isinstance(regression, ShrunkRegression):
        kind = type(regression).__name__
        raise TypeError(f"This needs the result of ef.shrink_dispersion, not a {kind}.")
    means = np.ravel(regression.response_mean)
    indices = np.flatnonzero(means > 0)
    if not len(indices):
        raise ValueError("Every response is all 0, so there is no dispersion to plot.")
    indices = indices[canvas.sample_rows(len(indices))]
    indices = indices[np.argsort(means[indices])]
    means, area = means[indices], canvas.choose_marker_area(len(indices))
    concentrations = (
        regression.unshrunk_concentration,
        regression.concentration,
        regression.trend_concentration,
    )
    with np.errstate(divide="ignore"):
        unshrunk, shrunk, trend = (1 / np.ravel(values)[indices] for values in concentrations)
    # An estimate of 0 has no logarithm, so the lowest ones are drawn at a floor.
    floor = min(shrunk.min(), trend.min()) / 100
    ax = canvas.get_axes(ax)
    points = [
        ax.scatter(means, np.maximum(values, floor), area, color, lw=0)
        for values, color in [(unshrunk, "0.6"), (shrunk, "C0")]
    ]
    (line,) = ax.plot(means, trend, color="C1")
    canvas.add_halo(line)
    ax.set(xscale="log", yscale="log")
    labels = (f"unshrunk, raised to at least {floor:.1g}", "shrunk", "trend")
    entries: list[LegendEntry] = [*zip([*points, line], labels, strict=True)]
    return canvas.label_axes(ax, "mean of the response", "dispersion, 1 / concentration", entries)
