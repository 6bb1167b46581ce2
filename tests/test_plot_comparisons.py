"""Plots of several models, and of censored data against independent nonparametric estimates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.isotonic import IsotonicRegression
from statsmodels.duration.survfunc import SurvfuncRight

import expfam_jax as ef
from tests.test_plot import create_axes, get_bar_geometry, get_legend_labels

MODEL, ORACLE = ef.Exponential(0.5), stats.expon(scale=2)
POISSON = ef.Poisson(3.0)


def draw_plot(function, *args, **options):
    ax = function(*args, ax=create_axes(), **options)
    ax.figure.canvas.draw()
    return ax


def evaluate_estimate(ax, x):
    """The first line, just after each x."""
    return np.interp(np.asarray(x) + 1e-9, *ax.lines[0].get_data())


def test_ranking_is_drawn_in_order_with_its_failures(rng):
    x = rng.exponential(size=50)
    with pytest.warns(ef.FitWarning, match="leaves out Beta"):
        ranking = ef.rank([ef.Normal, ef.Beta, ef.Exponential], x)
    ax = draw_plot(ef.plot.fit, ranking, x)
    assert get_legend_labels(ax) == [
        "data",
        "Exponential (ΔAIC 0.0)",
        f"Normal (ΔAIC {ranking.differences[0]:.1f})",
        "Beta (no fit)",
    ]
    oracles = stats.expon(scale=x.mean()), stats.norm(x.mean(), x.std())
    for line, handle, oracle in zip(
        ax.lines, ax.get_legend().legend_handles[1:], oracles, strict=False
    ):
        assert_allclose(line.get_ydata(), oracle.pdf(line.get_xdata()))
        assert line.get_color() == handle.get_color()
    centers, _, widths, heights = get_bar_geometry(ax)
    assert_allclose(widths @ heights, 1)
    assert not heights[centers - widths / 2 < -1e-9].any()


@pytest.mark.parametrize("function", [ef.plot.fit, ef.plot.qq, ef.plot.survival])
def test_each_model_has_a_distinct_label(function):
    x, models = [0.2, 1.0, 3.0], [MODEL, ef.Exponential(2.0)]
    labels = get_legend_labels(draw_plot(function, models, x))
    assert labels[-2:] == ["Exponential(rate=0.5)", "Exponential(rate=2)"]
    ax = draw_plot(function, {r"$\bad$": models[0], 7: models[1]}, x)
    assert get_legend_labels(ax)[-2:] == [r"$\bad$", "7"]
    ax = draw_plot(function, models[0], x)
    bar_count = len(ax.patches)
    assert get_legend_labels(function(models[1], x, ax=ax))[-1] == "Exponential (2)"
    assert len(ax.patches) == bar_count


def test_survival_axis_spans_the_curves_of_every_call():
    time, event = np.linspace(0.01, 0.05, 500), np.arange(500) % 100 == 0
    x = ef.Censored.from_events(time, event)
    ax = draw_plot(ef.plot.survival, MODEL, x)
    low = min(ax.collections[0].get_paths()[0].vertices[:, 1].min(), ORACLE.sf(ax.get_xlim()[1]))
    assert_allclose(ax.get_ylim(), [low - 0.03 * (1 - low), 1 + 0.03 * (1 - low)])
    assert low > 0.9
    ef.plot.survival(ef.Exponential(500.0), x, ax=ax)
    assert ef.plot.survival(MODEL, x, ax=ax).get_ylim()[0] == 0


def test_kaplan_meier_estimate_and_band_match_scipy(rng):
    time, event = np.ceil(4 * rng.exponential(2, 60)) / 4, rng.random(60) < 0.7
    data = stats.CensoredData.right_censored(time, ~event)
    expected, times = stats.ecdf(data).sf, np.unique(time)[:-1]
    ax = draw_plot(ef.plot.survival, MODEL, data, level=0.9)
    assert_allclose(evaluate_estimate(ax, times), expected.evaluate(times))
    assert_allclose(ax.lines[-1].get_ydata(), ORACLE.sf(ax.lines[-1].get_xdata()))
    assert_allclose(ax.lines[1].get_xdata(), np.unique(time[~event]))
    with np.errstate(all="ignore"):
        band = expected.confidence_interval(0.9, method="log-log")
    ends = np.r_[band.low.evaluate(times), band.high.evaluate(times)]
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert np.nanmax(np.abs(ends[:, None] - heights).min(1)) < 1e-12


def test_delayed_entry_and_labelled_weights_match_statsmodels(rng):
    entry = rng.uniform(1, 2, 80)
    time, event, weights = (
        entry + rng.exponential(2, 80),
        rng.random(80) < 0.7,
        rng.integers(0, 3, 80),
    )
    data = ef.Censored.from_events(pd.Series(time), event, (entry, np.inf))
    ax = draw_plot(ef.plot.fit, MODEL, data, weights=pd.Series(weights)[::-1])
    expected = SurvfuncRight(time.repeat(weights), event.repeat(weights), entry.repeat(weights))
    assert_allclose(evaluate_estimate(ax, expected.surv_times[:-1]), expected.surv_prob[:-1])
    (grid, curve), first = ax.lines[-1].get_data(), entry[weights > 0].min()
    assert_allclose(curve, ORACLE.sf(grid - first))
    assert ax.get_ylabel() == f"P(X > x | X > {first:.4g})"


def test_current_status_estimate_is_the_isotonic_regression(rng):
    visit = np.sort(rng.uniform(0, 4, 300))
    has_failed = rng.exponential(2, 300) < visit
    data = ef.Censored(np.where(has_failed, -np.inf, visit), np.where(has_failed, visit, np.inf))
    ax = draw_plot(ef.plot.fit, MODEL, data)
    expected = 1 - IsotonicRegression().fit_transform(visit, has_failed)
    assert get_legend_labels(ax) == ["Turnbull", "Exponential"]
    assert_allclose(evaluate_estimate(ax, visit), expected, atol=1e-5)


def test_truncated_intervals_maximize_the_multinomial_likelihood(rng):
    values, outcomes = rng.integers(0, 6, 200), np.arange(6)
    low, high = values - rng.integers(0, 2, 200), values + rng.integers(0, 2, 200)
    window = values - rng.integers(0, 4, 200), values + rng.integers(0, 4, 200)
    low, high, *window = np.clip([low, high, *window], 0, 5)
    in_window = (window[0][:, None] <= outcomes) & (outcomes <= window[1][:, None])
    in_row = (low[:, None] <= outcomes) & (outcomes <= high[:, None]) & in_window

    def compute_loss(logits):
        return np.log(in_window @ np.exp(logits) / (in_row @ np.exp(logits))).sum()

    masses = np.exp(optimize.minimize(compute_loss, np.zeros(6), tol=1e-9).x)
    ax = draw_plot(ef.plot.fit, POISSON, ef.Censored(low, high, window))
    assert_allclose(evaluate_estimate(ax, outcomes), 1 - masses.cumsum() / masses.sum(), atol=1e-5)
    grid, curve = ax.lines[-1].get_data()
    assert_allclose(
        curve, 1 - stats.poisson(3).cdf(grid.clip(max=5)) / stats.poisson(3).cdf(5), atol=1e-12
    )


def test_binned_data_keep_their_bins():
    edges, counts = np.array([-np.inf, 1, 2, 4, np.inf]), np.array([40, 25, 20, 15])
    ax = draw_plot(ef.plot.fit, MODEL, ef.Censored.from_bins(edges), weights=counts)
    assert_allclose(get_bar_geometry(ax)[2:], [[1, 1, 2], [0.4, 0.25, 0.1]])
    assert get_legend_labels(ax) == ["data (15 off the axis)", "Exponential"]
    points = draw_plot(ef.plot.qq, MODEL, ef.Censored.from_bins(edges), weights=counts).lines[0]
    assert_allclose(points.get_data(), [ORACLE.ppf([0.4, 0.65, 0.85]), [1, 2, 4]])
    truncated = ef.Censored.from_bins([1, 2, 4], truncation=(1, 4))
    mixture = ef.Mixture([0.5, 0.5], ef.Exponential([0.5, 0.5]))
    grid, density = (
        draw_plot(ef.plot.mixture, mixture, truncated, weights=[25, 20]).lines[-1].get_data()
    )
    assert_allclose(density, ORACLE.pdf(grid) / (ORACLE.cdf(4) - ORACLE.cdf(1)))


def test_rootogram_of_binned_counts_has_their_expected_frequencies():
    data, counts = ef.Censored.from_bins([0, 1, 3, 6, np.inf]), np.array([5, 40, 45, 10])
    _, bottoms, _, heights = get_bar_geometry(
        draw_plot(ef.plot.rootogram, POISSON, data, weights=counts)
    )
    assert_allclose(heights**2, counts[:3])
    assert_allclose((bottoms + heights) ** 2, 100 * np.diff(stats.poisson(3).cdf([-1, 0, 2, 5])))


def test_qq_of_right_censored_data_uses_the_middle_of_each_step():
    data = ef.Censored.from_events([1, 2, 3, 4, np.nan], [1, 0, 1, 0, 1])
    ax = draw_plot(ef.plot.qq, MODEL, data)
    assert_allclose(ax.lines[0].get_data(), [ORACLE.isf([7 / 8, 9 / 16]), [1, 3]])
    assert get_legend_labels(ax) == ["Exponential (1 missing)"]


def test_point_mass_is_in_the_legend_and_not_in_the_histogram():
    model = ef.Exponential.hurdle()(rate=0.5, zero_probs=0.3)
    ax = draw_plot(ef.plot.fit, model, [0, 0.5, 1, 2])
    _, _, widths, heights = get_bar_geometry(ax)
    assert_allclose(widths @ heights, 0.75)
    assert [label.split(" (")[1] for label in get_legend_labels(ax)] == ["25% at 0)", "30% at 0)"]


@pytest.mark.parametrize(
    ("data", "last_height"),
    [
        (ef.Censored.from_events([1, 2], [0, 0]), 1),
        (ef.Censored([1.0], [2.0]), 0),
        (ef.Censored([-np.inf, 1.0], [1.0, np.inf]), 0.5),
        (ef.Censored([1.0, 2.0], [1.0, 2.0], ([1.0, 0.0], np.inf)), 0),
    ],
)
def test_degenerate_censored_data_are_drawn(data, last_height):
    assert draw_plot(ef.plot.survival, MODEL, data).lines[0].get_ydata()[-1] == last_height


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.plot.fit([], [1.0]), "no model"),
        (lambda: ef.plot.fit([MODEL, POISSON], [1.0]), "all be of counts"),
        (lambda: ef.plot.fit({"a": ef.Normal}, [1.0]), "In the model 'a'"),
        (lambda: ef.plot.rootogram([POISSON, POISSON], [1]), "one model"),
        (lambda: ef.plot.rootogram(POISSON, ef.Censored([0, 1], [2, 3])), "disjoint bins"),
        (lambda: ef.plot.fit(MODEL, ef.Censored([0, 1], [2, 3]), bins=3), "binned again"),
        (lambda: ef.plot.fit(MODEL, ef.Censored(np.zeros((3, 2)), 1.0)), "one column"),
        (lambda: ef.plot.fit(POISSON, ef.Censored([0.2], [0.8])), "holds no value"),
        (lambda: ef.plot.qq(MODEL, ef.Censored.from_events([1], [0])), "no quantile"),
    ],
)
def test_invalid_comparison_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
