"""Observed against expected: quantiles, frequencies of counts, and a regression's residuals."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..distributions.censored import Censored
from ..distributions.distribution import Distribution
from ..estimation.uncertainty import check_level
from ..families.dirichlet import Beta
from ..inputs.conversion import DataLike
from ..inputs.dataframes import has_index, take_indices
from ..inputs.labels import AxisLabels, Names, match_rows
from ..inputs.relabelling import get_alignment_labels
from ..models.regression.distributional.result import DistributionalRegression
from ..models.regression.result import Regression
from ..solver.status import Status
from . import canvas
from .canvas import Axes, LegendEntry
from .censored import CensoredSample, SurvivalCurve, read_data
from .overlays import Models, read_overlay
from .reading import (
    FitOrModel,
    Sample,
    ScalarModel,
    check_drawable,
    read_column,
    read_sample,
    read_weights,
)

_MAX_RANKS = 512
# A smaller step of Turnbull's estimate is what its iteration left of a mass of 0.
_MIN_STEP = 1e-8
# A long regression's rows are pooled into about this many groups.
_GROUP_COUNT = 4096
# The number of largest residuals that are always drawn.
_EXTREME_COUNT = 50
# A response this close to its mean has a residual whose sign may be rounding error.
_RESIDUAL_TOLERANCE = 1e-3
# The relative error of a regression's total weight, which may have been rounded to float32.
_WEIGHT_TOLERANCE = 1e-4


def qq(
    fit_or_dist: Models,
    x: DataLike | Censored,
    *,
    weights: DataLike | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the k-th least of n observations against the distribution's quantile at (k − ½)/n.

    Past 512 observations the ranks are thinned, least in the tails. Censored data get a point for
    each step of their Kaplan-Meier or Turnbull estimate. The band is drawn only for uncensored data
    and one model.

    Args:
        fit_or_dist: a fit, distribution or mixture of real scalars; a list or a dict of them; or a
            `Ranking`.
        x: the observations or a `Censored`, of shape `(n,)`.
        weights: a frequency for each observation.
        level: the probability that the band holds each point, if the distribution is the true one.
            The band is conservative for counts, and for a distribution fitted to these data.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    check_level(level)
    overlay = read_overlay(fit_or_dist)
    data = read_data(x, weights, overlay.models[0])
    if isinstance(data, Sample):
        points = [_match_order_statistics(model, data) for model in overlay.models]
    else:
        curve = data.estimate_survival()
        points = [_match_estimate(model, data, curve) for model in overlay.models]
    expected, observed = (np.concatenate([p[i] for p in points]) for i in (0, 1))

    ax = canvas.get_axes(ax)
    is_alone = len(points) == 1 and not ax.has_data()
    _set_quantile_scales(ax, expected, observed)
    size = canvas.choose_marker_area(len(points[0].observed)) ** 0.5
    entries: list[LegendEntry] = []
    for point, label in zip(points, overlay.labels, strict=True):
        (markers,) = ax.plot(*point[:2], "o", markersize=size, mew=0, zorder=3)
        entries.append((markers, data.format_label(label=label)))
    diagonal = np.sort(expected)
    ax.plot(diagonal, diagonal, color=canvas.GUIDE_COLOR, lw=1)
    if is_alone and isinstance(data, Sample):
        entries.append(_draw_band(ax, overlay.models[0], data, expected, level))
    x_label = f"{overlay.models[0].name if is_alone else 'model'} quantile"
    return canvas.label_axes(ax, x_label, data.name, entries + overlay.list_omitted_entries(ax))


class _Quantiles(NamedTuple):
    expected: np.ndarray
    observed: np.ndarray


def _count_observations(sample: Sample) -> float:
    if (count := np.round(total_weight := sample.weights.sum())) < 2:
        raise ValueError(
            f"This needs two observations or more, but has {total_weight:g}. Weights are "
            "frequencies, so scale them to sum to the sample's size."
        )
    return count


def _match_order_statistics(model: ScalarModel, sample: Sample) -> _Quantiles:
    if model.is_circular:
        sample = sample.wrap_angles(model.get_circle_start())
    n = _count_observations(sample)
    levels = (_choose_ranks(n) - 0.5) / n
    return _Quantiles(model.compute_quantiles(levels), sample.compute_quantiles(levels))


def _match_estimate(model: ScalarModel, sample: CensoredSample, curve: SurvivalCurve) -> _Quantiles:
    """A point for each step of the estimate: its middle, or after an interval the flat part."""
    if model.is_circular:
        raise ValueError("Censored angles have no quantiles. Plot their bins with ef.plot.fit.")
    is_point = curve.left == curve.right
    levels = np.where(is_point, (curve.previous_survival + curve.survival) / 2, curve.survival)
    gaps = np.r_[curve.left[1:] - curve.right[:-1], 0.0][: len(levels)]
    observed = curve.right + np.where(is_point | model.is_discrete, 0.0, gaps / 2)
    is_step = curve.previous_survival - curve.survival > _MIN_STEP
    (steps,) = np.nonzero(is_step & (levels > 0) & np.isfinite(curve.right))
    if not len(steps):
        raise ValueError("These censored data determine no quantile. Use ef.plot.survival.")
    steps = steps[_choose_ranks(len(steps)).astype(int) - 1]
    return _Quantiles(model.invert_survival(levels[steps], sample.conditioning), observed[steps])


def _draw_band(
    ax: Axes, model: ScalarModel, sample: Sample, expected: np.ndarray, level: float
) -> LegendEntry:
    n = _count_observations(sample)
    padded = np.resize(_choose_ranks(n), _MAX_RANKS)
    with jax.enable_x64(True):
        ends = Beta(padded, n + 1 - padded).icdf(np.array([[1 - level], [1 + level]]) / 2)
    low, high = map(model.compute_quantiles, np.asarray(ends)[:, : len(expected)])
    # The band's ends can lie far beyond every point, so they do not set the limits.
    ax.set_ylim(ax.get_ylim())
    # Ranks that expect the same count share one segment of the band.
    distinct, starts = np.unique(expected, return_index=True)
    low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
    band = ax.fill_between(distinct, low, high, color=canvas.BAR_COLOR, alpha=0.7, lw=0)
    return band, f"{100 * level:g}% pointwise band"


def _choose_ranks(n: float) -> np.ndarray:
    if n <= _MAX_RANKS:
        return np.arange(1, n + 1)
    tail = np.r_[1:33, np.geomspace(33, n / 2, 96)]
    return np.unique(np.round(np.r_[tail, n + 1 - tail, np.linspace(1, n, _MAX_RANKS // 2)]))


def _set_quantile_scales(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    def compute_quantiles(q: ArrayLike) -> np.ndarray:
        return np.quantile(y, np.asarray(q), method="inverted_cdf")

    finite = np.r_[x[np.isfinite(x)], y]
    bulk_size = np.abs(compute_quantiles([0.1, 0.9])).max()
    if finite.min() > 0 and canvas.needs_log_scale(compute_quantiles):
        ax.set(xscale="log", yscale="log")
    elif np.abs(finite).max() > 30 * bulk_size > 0:
        # Linear in the bulk, and logarithmic in the tails.
        threshold = 10 ** np.ceil(np.log10(bulk_size))
        for name, values in {"x": x, "y": y}.items():
            if np.abs(values).max() > threshold:
                getattr(ax, f"set_{name}scale")("symlog", linthresh=threshold, linscale=2)
                getattr(ax, f"{name}axis").get_major_locator().set_params(numticks=5)


class _Frequencies(NamedTuple):
    sample: Sample
    edges: np.ndarray
    expected: np.ndarray
    model_name: str


def rootogram(
    fit_or_dist: FitOrModel | Regression | DistributionalRegression,
    x: DataLike | Censored,
    *,
    weights: DataLike | None = None,
    bins: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot bars of height √observed, hung from the curve of √expected frequencies.

    A bar that ends below 0 marks a count that is more common than the model predicts. The standard
    error of an end is about ½.

    Args:
        fit_or_dist: one fit, distribution, mixture or regression, of counts.
        x: the counts, of shape `(n,)`. For a regression, its response. A `Censored` must
            consist of disjoint bins.
        weights: a frequency for each observation. For a regression, those that it was given.
        bins: the largest number of bars. Neighbouring counts share a bar if there are more.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    canvas.check_bins(bins)
    if isinstance(fit_or_dist, Regression | DistributionalRegression):
        sample, edges, expected, name = _predict_frequencies(fit_or_dist, x, weights, bins)
    else:
        sample, edges, expected, name = _compute_frequencies(fit_or_dist, x, weights, bins)
    observed, hidden_weight = sample.compute_histogram(edges)
    widths, roots = np.diff(edges), np.sqrt(expected)
    centers, lengths = edges[:-1] + widths / 2, np.sqrt(observed)

    ax = canvas.get_axes(ax)
    bars = ax.bar(
        centers, lengths, widths - 0.2 * widths.min(), roots - lengths, color=canvas.BAR_COLOR
    )
    for bar in bars:
        bar.sticky_edges.y.clear()  # Otherwise the lowest bar would touch the border.
    (line,) = ax.plot(centers, roots, marker="o", markersize=3.5, lw=1)
    ax.axhline(0, color=canvas.GUIDE_COLOR, lw=1)
    canvas.set_integer_ticks(ax)
    has_bins = widths[0] > 1 and not np.ptp(widths)
    y_label = f"√frequency, in bins of {widths[0]:,.0f}" if has_bins else "√frequency"
    entries = [(bars[0], sample.format_label(hidden_weight)), (line, name)]
    return canvas.label_axes(ax, sample.name, y_label, entries)


def _check_counts(is_count: bool, name: str, alternative: str) -> None:
    if not is_count:
        raise ValueError(f"A rootogram is for scalar counts, unlike {name}'s. Use {alternative}.")


def _compute_frequencies(
    fit_or_dist: FitOrModel, x: object, weights: DataLike | None, bins: int | None
) -> _Frequencies:
    (model, *others), (label, *_), _ = read_overlay(fit_or_dist)
    if others:
        raise ValueError("A rootogram's bars hang from one model. For several, use ef.plot.fit.")
    _check_counts(model.is_discrete, model.name, "ef.plot.fit or ef.plot.qq")
    data = read_data(x, weights, model)
    sample = data if isinstance(data, Sample) else data.to_histogram(model)
    if sample is None or (sample.edges is not None and bins is not None):
        raise ValueError(
            "A rootogram of censored counts needs disjoint bins with one window, and no bins "
            "argument. For other censored counts, use ef.plot.survival."
        )
    if (edges := sample.edges) is None:
        edges = canvas.create_integer_edges(model.choose_window(sample), bins)
    total = sample.weights.sum() / model.compute_probability(sample.conditioning)
    return _Frequencies(sample, edges, total * model.compute_masses(edges).sum(1), label)


def _align_with_rows[T](value: T, name: str, dist: Distribution) -> T:
    """Put a pandas `value` in the order of the regression's rows, which label `dist`."""
    rows = (get_alignment_labels(dist) or AxisLabels()).get_batch_names(-1)
    if rows is None or not has_index(value):
        return value
    return take_indices(value, match_rows(Names(value.index), rows, name, "the regression"), 0)


def _check_row_order(y: np.ndarray, means: np.ndarray, residuals: np.ndarray) -> None:
    """Unequal weights must multiply the fitted distributions of their own rows.

    Only signs are compared, since a Binomial's residuals are proportions.
    """
    is_distinct = ~np.isclose(y, means, rtol=_RESIDUAL_TOLERANCE, atol=_RESIDUAL_TOLERANCE)
    if np.any(is_distinct & ((y - means) * residuals < 0)):
        raise ValueError(
            "y differs from the regression's response, or its rows are in another order. "
            "Pass it with its rows in the order of X."
        )


def _pool_rows(predictor: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups of rows with nearly one distribution: the middle row of each, and its total weight.

    A cdf for each of a million rows would take minutes. Groups shrink to single rows in the tails.
    """
    order, n = np.argsort(predictor), len(predictor)
    tail = np.geomspace(1, n / 2, _GROUP_COUNT // 4)
    cuts = np.unique(np.r_[np.linspace(0, n, _GROUP_COUNT), tail, n - tail].astype(int))
    return order[(cuts[:-1] + cuts[1:]) // 2], np.add.reduceat(weights[order], cuts[:-1])


def _predict_frequencies(
    regression: Regression | DistributionalRegression,
    y: object,
    weights: DataLike | None,
    bins: int | None,
) -> _Frequencies:
    check_drawable(regression.status, "regression", Status.NOT_IDENTIFIED)
    dist = regression.distribution()
    name, support = dist.family.spec.name, dist.family.spec.static_support
    _check_counts(support.is_discrete and not support.ndim, name, "ef.plot.residuals")
    y, weights = _align_with_rows(y, "y", dist), _align_with_rows(weights, "weights", dist)
    residuals, (values, _) = np.asarray(regression.residuals("response")), read_column(y)
    is_used = ~np.isnan(residuals.reshape(len(residuals), -1)).any(1)
    if len(values) != len(is_used):
        raise ValueError(f"Pass the regression's own y, of {len(is_used)} rows, not {len(values)}.")
    frequencies = read_weights(weights, y, len(is_used)) * is_used
    if not np.isclose(frequencies.sum(), float(regression.count), rtol=_WEIGHT_TOLERANCE):
        raise ValueError(
            f"The regression's weights sum to {float(regression.count):g}, and these to "
            f"{frequencies.sum():g}. Pass the same ones, as weights=."
        )
    if np.ptp(frequencies) and residuals.ndim == 1:
        is_counted, means = frequencies > 0, np.asarray(dist.mean(), float)
        _check_row_order(values[is_counted], means[is_counted], residuals[is_counted])
    sample = read_sample(y, frequencies, True, "y")
    edges = canvas.create_integer_edges(sample.find_range(is_discrete=True), bins)
    rows = np.flatnonzero(np.where(np.isnan(values), 0, frequencies))
    frequencies = frequencies[rows]
    has_varying_constant = any(np.ptp(np.asarray(v)) for v in dist.family.fixed_params.values())
    has_one_predictor = isinstance(regression, Regression) and regression.coef.ndim == 1
    if len(rows) > 4 * _GROUP_COUNT and has_one_predictor and not has_varying_constant:
        predictor = np.asarray(regression.predict(kind="link"))[rows]
        middles, frequencies = _pool_rows(predictor, frequencies)
        dist, rows = dist[rows[middles]], np.arange(len(middles))

    def sum_rows(terms: ArrayLike) -> float:
        return np.asarray(terms, float)[rows] @ frequencies

    # One count at a time, so that the memory is that of a column.
    with jax.enable_x64(True):
        if edges[1] - edges[0] == 1:
            expected = np.array([sum_rows(np.exp(dist.log_prob(k))) for k in edges[1:] - 0.5])
        else:
            expected = np.maximum(np.diff([sum_rows(dist.cdf(k)) for k in edges - 0.5]), 0)
    return _Frequencies(sample, edges, expected, f"{name} regression")


def residuals(
    regression: Regression | DistributionalRegression,
    kind: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot residuals against fitted means, with their average in groups of neighbouring rows.

    Of more than 5,000 rows, a random subset and the most extreme are drawn. The averages use all.

    Args:
        regression: one result of `ef.glm` or `ef.fit_regression`.
        kind: any that its `residuals` takes. The default is "deviance" for `ef.glm`, and "quantile"
            for `ef.fit_regression`.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    if not isinstance(regression, Regression | DistributionalRegression):
        raise TypeError(
            "This needs the result of ef.glm or ef.fit_regression, not a "
            f"{type(regression).__name__}."
        )
    kind = kind or ("deviance" if isinstance(regression, Regression) else "quantile")
    check_drawable(regression.status, "regression", Status.NOT_IDENTIFIED)
    if (x := np.asarray(regression.predict(), float)).ndim > 1:
        raise ValueError(
            "A regression on classes or vectors has no single fitted value in each row. Plot a "
            "column of its residuals('response') against the same column of predict()."
        )
    y = np.asarray(regression.residuals(kind), float)
    finite = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    order = finite[np.argsort(x[finite], kind="stable")]
    x, y, count = x[order], y[order], len(order)
    if not count:
        raise ValueError(f"No {kind} residual is finite. Try kind='response'.")
    rows, label = canvas.sample_rows(count), "rows"
    if len(rows) < count:
        rows = np.union1d(rows, np.r_[0, count - 1, np.argsort(np.abs(y))[-_EXTREME_COUNT:]])
        label = f"{len(rows):,} of {count:,} rows"

    ax, area = canvas.get_axes(ax), canvas.choose_marker_area(len(rows))
    entries: list[LegendEntry] = [
        (ax.scatter(x[rows], y[rows], area, "C0", alpha=0.5, lw=0), label)
    ]
    ax.axhline(0, color=canvas.GUIDE_COLOR, lw=1)
    # Rows with one fitted value stay in one group, since their order is arbitrary.
    group_count = min(count // 50, 20)
    starts = np.unique(np.searchsorted(x, x[np.arange(group_count) * count // max(group_count, 1)]))
    if len(starts) > 1:
        means = (np.add.reduceat(v, starts) / np.diff(starts, append=count) for v in (x, y))
        entries.append((ax.plot(*means, color="C1")[0], "local mean"))
    if canvas.needs_log_scale(lambda q: np.quantile(x, np.asarray(q))) and x[-1] > 1:
        ax.set_xscale("log")
    return canvas.label_axes(ax, "fitted mean", f"{kind} residual", entries)
