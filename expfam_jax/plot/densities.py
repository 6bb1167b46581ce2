"""Densities over the data: of a scalar over a histogram, and of a mixture in a plane."""

from collections.abc import Hashable, Iterable

import jax
import numpy as np

from ..distributions.censored import Censored
from ..distributions.product import (
    DistributionLike,
    get_factor_labels,
    get_factors,
    order_columns,
    split_columns,
)
from ..domains.supports import Interval
from ..inputs.conversion import DataLike, RowsLike, as_numbers
from ..inputs.dataframes import get_column_names
from ..inputs.labels import select_columns
from ..models.latent.distribution import Mixture
from ..models.latent.result import MixtureFit
from . import canvas
from .canvas import Axes, LegendEntry, Range
from .censored import CensoredSample, read_data
from .histograms import label_component, plot_histogram
from .overlays import Models, Overlay, read_overlay
from .reading import (
    evaluate_padded,
    read_model,
    read_sample,
    read_weights,
)
from .survival_curves import plot_survival

# The probability inside each of a component's outlines, and their line widths.
_OUTLINE_PROBABILITIES, _OUTLINE_WIDTHS = np.array([0.9, 0.5]), (1, 1.8)
_GRID_SIZE = 128
# Stands in for an infinite log-density on a contour's grid.
_MAX_LOG_DENSITY = 1e30


def fit(
    fit_or_dist: Models,
    x: DataLike | Censored,
    *,
    weights: DataLike | None = None,
    bins: int | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the density over a histogram of x; or for counts, the masses over bars.

    Far outliers are left off the axis, and the legend counts them. Binned data keep their bins.
    Other censored data have no histogram, so they get the plot that `survival` draws.

    Args:
        fit_or_dist: a fit, distribution or mixture of real scalars; a list or a dict of them; or a
            `Ranking`.
        x: the observations or a `Censored`, of shape `(n,)`.
        weights: a frequency for each observation.
        bins: the number of bars; for counts, the largest number.
        log: whether the x axis is logarithmic, and the density is per decade. By default it is
            for positive, continuous data with a very long tail.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    return _plot_scalar(
        read_overlay(fit_or_dist), x, weights, bins, log, ax, shows_components=False
    )


def mixture(
    fit_or_mixture: MixtureFit | Mixture,
    x: RowsLike | Censored | None = None,
    *,
    weights: DataLike | None = None,
    columns: Iterable[Hashable] | None = None,
    bins: int | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a mixture's components, along one column or in the plane of two.

    For scalars, the weighted components and their sum are drawn over a histogram of any x. For
    vectors, each point has the colour of its likeliest component given all the columns. Outlines
    hold 50% and 90% of each component: contours of its density where that is known in the plane,
    and otherwise the ellipses of a Gaussian with its covariance.

    Args:
        fit_or_mixture: one mixture, or a fit of one.
        x: the observations, of shape `(n,)` or `(n, columns)`. Scalars may be censored.
        weights: a frequency for each observation. In the plane it sets a point's area.
        columns: the indices or names of two columns. By default they are the first two.
        bins, log, ax: as in `fit`. `bins` and `log` apply only to scalars.

    Returns:
        The axes.
    """
    dist = read_model(fit_or_mixture)
    if not isinstance(dist, Mixture):
        raise TypeError("This needs an ef.Mixture, or a fit of one. For others, use ef.plot.fit.")
    if x is None and weights is not None:
        raise ValueError("weights need the observations x that they are for.")
    if not dist.event_shape:
        if columns is not None:
            raise ValueError("This mixture is of scalars, so leave out columns.")
        return _plot_scalar(read_overlay(dist), x, weights, bins, log, ax, shows_components=True)
    is_complex = any(f.family.spec.static_support.is_complex for f in get_factors(dist.components))
    if len(dist.event_shape) > 1 or dist.event_shape[0] < 2 or is_complex:
        raise ValueError(
            "This needs real scalars, or real vectors of two entries or more. "
            "For other mixtures, plot dist.responsibilities(x)."
        )
    if bins is not None or log is not None:
        raise ValueError("bins and log are for a mixture of scalars. Leave them out.")
    return _plot_plane(dist, x, weights, columns, ax)


def _plot_scalar(
    overlay: Overlay,
    x: object,
    weights: DataLike | None,
    bins: int | None,
    log: bool | None,
    ax: Axes | None,
    *,
    shows_components: bool,
) -> Axes:
    canvas.check_bins(bins)
    data = None if x is None and shows_components else read_data(x, weights, overlay.models[0])
    if not isinstance(data, CensoredSample):
        return plot_histogram(overlay, data, bins, log, ax, shows_components=shows_components)
    if bins is not None:
        raise ValueError("Censored data cannot be binned again. Leave out bins.")
    if (sample := data.to_histogram(overlay.models[0])) is None:
        return plot_survival(overlay, data, log, ax)
    return plot_histogram(overlay, sample, None, log, ax, shows_components=shows_components)


def _read_rows(dist: Mixture, x: object) -> tuple[np.ndarray | None, list[Hashable]]:
    """The rows of any x, and the names of the columns."""
    family, (size,) = dist.components.family, dist.event_shape
    x = order_columns(family, select_columns(x, dist.column_names, "x"))
    names = [*(dist.column_names or get_column_names(x) or (f"x[{i}]" for i in range(size)))]
    if x is None:
        return None, names
    blocks = [np.asarray(as_numbers(b, "The data"), float) for b in split_columns(family, x)]
    rows = np.column_stack(blocks) if len(blocks) > 1 else blocks[0]
    if rows.shape[1:] != (size,):
        raise ValueError(f"The data must have shape (n, {size}), not {rows.shape}.")
    return rows, names


def _find_columns(columns: Iterable[Hashable] | None, names: list[Hashable]) -> list[int]:
    if columns is None:
        return [0, 1]
    index_by_key = {key: i for keys in (range(len(names)), names) for i, key in enumerate(keys)}
    indices = [index_by_key.get(column, -1) for column in columns] if np.iterable(columns) else []
    if len(set(indices)) != 2 or len(indices) != 2 or -1 in indices:
        raise ValueError(f"columns must be two of {names}, or their indices, not {columns!r}.")
    return indices


def _pad_range(ranges: list[Range]) -> Range:
    low, high = np.min(ranges), np.max(ranges)
    margin = 0.05 * (high - low) or 0.5
    return low - margin, high + margin


def _plot_plane(
    dist: Mixture,
    x: object,
    weights: DataLike | None,
    columns: Iterable[Hashable] | None,
    ax: Axes | None,
) -> Axes:
    rows, names = _read_rows(dist, x)
    pair, mixing_weights = _find_columns(columns, names), np.asarray(dist.weights, float)
    if rows is not None:
        frequencies = read_weights(weights, x, len(rows))
        if not np.any((frequencies > 0) & np.isfinite(rows[:, pair]).all(1)):
            raise ValueError("No row has a positive weight, and a value in both columns.")
    ax = canvas.get_axes(ax)
    draw_outlines = _draw_contours if _needs_contours(dist.components, pair) else _draw_ellipses
    entries: list[LegendEntry] = []
    outlines = []
    for j in np.flatnonzero(mixing_weights).tolist():
        outlines += draw_outlines(ax, dist.components, j, pair)
        entries.append((ax.plot([], [], color=f"C{j}")[0], label_component(j, mixing_weights[j])))
    extents = [[(line[:, i].min(), line[:, i].max()) for line in outlines] for i in range(2)]
    if rows is not None:
        for extent, column in zip(extents, pair, strict=True):
            extent.append(read_sample(rows[:, column], frequencies, False).find_range(*extent))
    elif not outlines:
        raise ValueError("These components have no finite covariance to draw. Pass the data x.")
    limits = [*map(_pad_range, extents)]
    if rows is not None:
        entries += _draw_points(ax, dist, rows, frequencies, pair, limits)
    ax.set(xlim=limits[0], ylim=limits[1])
    return canvas.label_axes(ax, str(names[pair[0]]), str(names[pair[1]]), entries)


def _draw_points(
    ax: Axes,
    dist: Mixture,
    rows: np.ndarray,
    weights: np.ndarray,
    pair: list[int],
    limits: list[Range],
) -> list[LegendEntry]:
    """Draw the rows within `limits`. The legend gets an entry if any are left out."""
    points, (low, high) = rows[:, pair], np.transpose(limits)
    inside = np.flatnonzero((weights > 0) & ((points >= low) & (points <= high)).all(1))
    drawn = inside[canvas.sample_rows(len(inside))]
    if len(drawn):
        labels = evaluate_padded(dist.responsibilities, rows[drawn]).argmax(1)
        areas = canvas.choose_marker_area(len(drawn)) * weights[drawn] / weights[drawn].mean()
        x, y = points[drawn].T
        ax.scatter(x, y, np.minimum(areas, 400), [f"C{j}" for j in labels], alpha=0.45, lw=0)
    if len(drawn) == (count := np.count_nonzero(weights)):
        return []
    (marker,) = ax.plot([], [], ".", color=canvas.GUIDE_COLOR)
    return [(marker, f"{len(drawn):,} of {count:,} rows")]


def _needs_contours(components: DistributionLike, pair: list[int]) -> bool:
    """Whether the density in the plane is known, and is not a Gaussian's."""
    specs = [factor.family.spec for factor in get_factors(components)]
    supports = [spec.static_support for spec in specs]
    if get_factor_labels(components):
        # A product integrates out its other columns.
        return not any(s.ndim for s in supports) and not any(supports[i].is_discrete for i in pair)
    is_box = isinstance(supports[0], Interval) and components.event_shape == (2,)
    return is_box and not specs[0].is_gaussian_vector


def _draw_ellipses(
    ax: Axes, components: DistributionLike, j: int, pair: list[int]
) -> list[np.ndarray]:
    center = np.asarray(components.mean(), float)[j, pair]
    covariance = np.asarray(components.covariance(), float)[j][np.ix_(pair, pair)]
    if not np.isfinite(covariance).all():
        return []
    variances, directions = np.linalg.eigh(covariance)
    angles = np.linspace(0, 2 * np.pi, 121)
    unit = np.c_[np.cos(angles), np.sin(angles)] * np.sqrt(np.maximum(variances, 0)) @ directions.T
    lines = [center + radius * unit for radius in np.sqrt(-2 * np.log1p(-_OUTLINE_PROBABILITIES))]
    for line, width in zip(lines, _OUTLINE_WIDTHS, strict=True):
        canvas.add_halo(ax.plot(*line.T, color=f"C{j}", lw=width)[0])
    return lines


def _draw_contours(
    ax: Axes, components: DistributionLike, j: int, pair: list[int]
) -> list[np.ndarray]:
    component = Mixture([1.0], components[np.array([j])])

    def compute_log_density(points: np.ndarray) -> np.ndarray:
        rows = np.full((len(points), *component.event_shape), np.nan)
        rows[:, pair] = points
        logs, limit = evaluate_padded(component.log_prob, rows), _MAX_LOG_DENSITY
        return np.nan_to_num(logs, nan=-limit, neginf=-limit, posinf=limit)

    # The contour that holds a share of the mass has that share of the draws inside it.
    draws = np.asarray(component.sample(jax.random.key(0), _GRID_SIZE**2), float)[:, pair]
    heights = compute_log_density(draws)
    levels = np.quantile(heights, 1 - _OUTLINE_PROBABILITIES)
    inside = draws[heights >= levels[0]]
    ranges = (_pad_range([(column.min(), column.max())]) for column in inside.T)
    grid = np.meshgrid(*(np.linspace(low, high, _GRID_SIZE) for low, high in ranges))
    surface = compute_log_density(np.reshape(grid, (2, -1)).T).reshape(_GRID_SIZE, _GRID_SIZE)
    surface = np.clip(surface, levels[0] - 10, levels[1] + 10)
    canvas.add_halo(
        ax.contour(
            *grid, surface, levels, colors=f"C{j}", linewidths=_OUTLINE_WIDTHS, linestyles="-"
        )
    )
    return [inside]
