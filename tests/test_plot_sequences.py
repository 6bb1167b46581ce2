"""What the plots over time draw, against closed forms and SciPy."""

import datetime

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.plot.timelines import read_timeline
from tests.test_plot import create_axes, get_legend_labels

COUNTS = pd.Series(
    [0, 2, np.nan, 11, 8], pd.date_range("2020-01-31", periods=5, freq="ME"), name="$n$"
)
# A constant level with a standard normal prior, and noise of variance 1.
LEVEL = ef.LinearGaussianModel(ef.Normal(0.0, 1.0), 1.0, 0.0, 1.0, 1.0)
# Each state is independent of the one before.
CHAIN = ef.HiddenMarkovModel([0.3, 0.7], [[0.3, 0.7]] * 2, ef.Poisson([1.0, 9.0]))


def get_band(collection, x):
    """The least and the greatest height of a filled area at each x."""
    vertices = collection.get_paths()[0].vertices
    heights = [vertices[np.isclose(vertices[:, 0], value, 1e-12), 1] for value in x]
    return np.transpose([(values.min(), values.max()) for values in heights])


def test_filtered_state_has_the_conjugate_mean_and_band():
    ax = ef.plot.states(LEVEL, COUNTS, kind="filtered", column=0, level=0.9, ax=create_axes())
    precision = 1 + COUNTS.notna().cumsum()
    expected = stats.norm(COUNTS.fillna(0).cumsum() / precision, precision**-0.5)
    data, mean = ax.lines
    assert_allclose(data.get_xydata(), np.c_[dates.date2num(COUNTS.index), COUNTS])
    assert_allclose(mean.get_ydata(), expected.mean())
    assert_allclose(get_band(*ax.collections, mean.get_xydata()[:, 0]), expected.interval(0.9))
    assert get_legend_labels(ax) == ["data", "state 0, filtered", "90% band"]
    assert ax.get_ylabel() == "$n$"


@pytest.mark.parametrize("model", [LEVEL, CHAIN], ids=["gaussian", "markov"])
def test_forecast_continues_the_dates_with_each_band(model):
    ax = ef.plot.forecast(model, COUNTS, 2, history=3, ax=create_axes())
    data, line = ax.lines
    times = dates.date2num(pd.to_datetime(["2020-06-30", "2020-07-31"]))
    assert_allclose(line.get_xydata(), np.c_[times, [21 / 5 if model is LEVEL else 6.6] * 2])
    assert len(data.get_xdata()) == 3
    cdf = stats.poisson.cdf(np.arange(30)[:, None], [1, 9]) @ [0.3, 0.7]
    for band, level in zip(ax.collections, [0.8, 0.95], strict=True):
        expected = np.searchsorted(cdf, [(1 - level) / 2, (1 + level) / 2])
        if model is LEVEL:
            expected = stats.norm(21 / 5, 1.2**0.5).interval(level)
        assert_allclose(get_band(band, times).T, [expected] * 2)


@pytest.mark.parametrize("kind", ["smoothed", "decoded"])
def test_background_stacks_the_state_probabilities(kind):
    ax = ef.plot.states(CHAIN, COUNTS.to_numpy(), kind=kind, ax=create_axes())
    joint = np.nan_to_num(stats.poisson.pmf(COUNTS.to_numpy()[:, None], [1, 9]), nan=1) * [0.3, 0.7]
    heights = joint[:, 0] / joint.sum(1)
    heights = heights.round() if kind == "decoded" else heights
    first, second = (collection.get_paths()[0] for collection in ax.collections)
    for step, height in enumerate(heights):
        assert height < 0.001 or first.contains_point((step, height - 0.001))
        assert height > 0.999 or second.contains_point((step, height + 0.001))
    assert get_legend_labels(ax) == ["data", "state 0", "state 1"]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index([1990, 1995, 2000]), 2005),
        (pd.period_range("2020Q2", periods=3, freq="Q"), pd.Timestamp("2021-01-01")),
        (pd.Index([datetime.date(2020, m, 1) for m in (1, 2, 3)]), pd.Timestamp("2020-04-01")),
        (pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05"]), pd.Timestamp("2020-01-07")),
        (
            pd.date_range("2020", periods=3, tz="Asia/Tokyo"),
            pd.Timestamp("2020-01-04", tz="Asia/Tokyo"),
        ),
        (pd.Index(["c", "$a", "b"]), 3),
    ],
)
def test_timeline_continues_each_kind_of_index(index, expected):
    timeline = read_timeline(pd.Series(0.0, index), 3)
    assert timeline.extend_times(1)[-1] == expected
    edges = timeline.compute_edges()
    assert all(edges[:-1] < timeline.times) and all(timeline.times < edges[1:])
    timeline.label_axes(ax := create_axes(), "y", [(*ax.plot(timeline.times, [1, 2, 3]), "y")])
    ax.figure.canvas.draw()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ef.Normal(0.0, 1.0), {}, "needs an ef.LinearGaussianModel"),
        (LEVEL, {"kind": "decoded"}, "kind must be one of"),
        (LEVEL, {"states": "level"}, "states must be one of"),
        (LEVEL, {"y": np.zeros((5, 2, 1))}, r"as in y\[:, 0\]"),
        (CHAIN, {"y": np.zeros((5, 2))}, r"as in y\[:, 0\]"),
        (CHAIN, {"column": "x"}, "column must be one of"),
        (CHAIN, {"inputs": np.zeros(5)}, "only to a linear Gaussian"),
    ],
)
def test_invalid_argument_names_its_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.plot.states(model, **{"y": COUNTS} | options)
