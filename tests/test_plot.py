"""What each plot draws, against SciPy."""

import dataclasses
import subprocess
import sys

import jax
import matplotlib as mpl
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

mpl.use("Agg")

NORMAL = ef.Normal(0.0, 1.0)


def create_axes():
    return FigureCanvasAgg(Figure()).figure.subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_bar_geometry(ax):
    """Centres, bottoms, widths and heights."""
    return np.transpose(
        [(b.get_center()[0], b.get_y(), b.get_width(), b.get_height()) for b in ax.patches]
    )


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y, weights = rng.poisson(np.exp(1 + x / 2)), np.r_[0, rng.integers(1, 4, 199)]
    regression = ef.glm(ef.Poisson, x, y, weights=weights)
    intercept, slope = np.asarray(regression.coef)
    return regression, y, weights, np.exp(intercept + slope * x)


def test_matplotlib_is_imported_late():
    script = "import sys, expfam_jax as ef; ef.plot.fit; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_density_and_weighted_histogram_match_scipy(rng):
    import matplotlib.pyplot as plt

    x, weights = rng.normal(size=300), rng.integers(1, 4, 300)
    plt.get_backend()
    before = dict(mpl.rcParams)
    ax = ef.plot.fit(NORMAL, list(x), weights=weights, bins=12)
    plt.close(ax.figure)
    grid, density = ax.lines[0].get_data()
    assert_allclose(density, stats.norm.pdf(grid))
    assert_allclose(get_bar_geometry(ax)[3], np.histogram(x, 12, ax.get_xlim(), True, weights)[0])
    assert dict(mpl.rcParams) == before


def test_legend_counts_outliers_and_missing_values(rng):
    ax = ef.plot.fit(NORMAL, np.r_[rng.normal(size=999_999), 1e9, np.nan], ax=create_axes())
    _, _, widths, heights = get_bar_geometry(ax)
    assert ax.get_xlim()[1] < 8
    assert_allclose(widths @ heights, 0.999999, 1e-9)
    assert get_legend_labels(ax) == ["data (1 off the axis, 1 missing)", "Normal"]


def test_long_tail_gets_a_log_axis_and_a_pole_is_clipped(rng):
    x = rng.gamma(0.2, size=1000)
    ax = ef.plot.fit(ef.Gamma(0.2, 1.0), x, ax=create_axes())
    grid, density = ax.lines[0].get_data()
    assert ax.get_xscale() == "log"
    assert_allclose(density, stats.gamma(0.2).pdf(grid) * grid * np.log(10))
    ax = ef.plot.fit(ef.Gamma(0.2, 1.0), x, log=False, ax=create_axes())
    assert ax.get_xlim()[0] == 0 and ax.get_ylim()[1] < 2 * get_bar_geometry(ax)[3].max()


@pytest.mark.parametrize("rate", [3.0, 1e6])
def test_masses_match_the_cdf_in_each_bin(rate, rng):
    x = rng.poisson(rate, 500)
    ax = ef.plot.fit(ef.Poisson(rate), x, ax=create_axes())
    k, mass = ax.lines[0].get_data()
    width = k[1] - k[0]
    edges = np.r_[k - width / 2, k[-1] + width / 2]
    assert len(k) <= 50
    assert_allclose(mass * width, np.diff(stats.poisson(rate).cdf(edges)), 1e-6)
    assert_allclose(get_bar_geometry(ax)[3], np.histogram(x, edges, density=True)[0])


@pytest.mark.parametrize("column", [lambda x, name: pd.Series(x, name=name), None])
def test_names_are_not_parsed_as_markup(column):
    name, x = r"$\nonsense_1$", [0.1, 0.5, 2.0]
    ax = ef.plot.fit(NORMAL, column(x, name) if column else pl.Series(name, x), ax=create_axes())
    ef.plot.fit(ef.Gamma(2.0, 1.0), x, ax=ax).set_xlabel(name)
    ax.figure.canvas.draw()  # As mathtext, the name would raise.
    assert get_legend_labels(ax) == ["data", "Normal", "Gamma"]
    assert ef.plot.fit(NORMAL, pl.DataFrame({name: x}), ax=create_axes()).get_xlabel() == name


def test_qq_points_and_band_match_order_statistics(rng):
    x, weights = rng.normal(size=20), rng.integers(1, 4, 20)
    ax = ef.plot.qq(NORMAL, x, weights=weights, level=0.9, ax=create_axes())
    k = np.arange(1, (n := weights.sum()) + 1)
    expected = stats.norm.ppf((k - 0.5) / n)
    assert_allclose(ax.lines[0].get_data(), [expected, np.sort(x.repeat(weights))], atol=1e-9)
    band = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
    ends = stats.norm.ppf(stats.beta(k, n + 1 - k).ppf([[0.05], [0.95]]))
    assert_allclose(band, np.sort(ends, None), atol=1e-8)


def test_qq_of_a_mixture_keeps_the_extremes(rng):
    x = rng.normal(size=100_000)
    mixture = ef.Mixture([0.3, 0.7], ef.Normal([-2.0, 3.0], 1.0))
    expected, observed = ef.plot.qq(mixture, x, ax=create_axes()).lines[0].get_data()
    assert len(observed) <= 512 and (observed[0], observed[-1]) == (x.min(), x.max())
    shares = 0.3 * stats.norm.cdf(expected + 2) + 0.7 * stats.norm.cdf(expected - 3)
    assert_allclose(shares, (np.searchsorted(np.sort(x), observed) + 0.5) / len(x), 1e-8)


def test_rootogram_matches_expected_frequencies(counts):
    regression, y, weights, means = counts
    for model, rates in [(ef.Poisson(3.0), np.full(200, 3.0)), (regression, means)]:
        k, bottoms, _, heights = get_bar_geometry(
            ef.plot.rootogram(model, y, weights=weights, ax=create_axes())
        )
        k = np.round(k).astype(int)
        assert_allclose((bottoms + heights) ** 2, stats.poisson.pmf(k[:, None], rates) @ weights)
        assert_allclose(heights**2, np.bincount(y, weights, k[-1] + 1)[k], atol=1e-9)
    with pytest.raises(ValueError, match="Pass the same ones"):
        ef.plot.rootogram(regression, y)


def test_residuals_are_sorted_by_fitted_mean(counts):
    regression, y, weights, means = counts
    ax = ef.plot.residuals(regression, "pearson", ax=create_axes())
    expected = np.c_[means, (y - means) * np.sqrt(weights / means)][1:]
    assert_allclose(ax.collections[0].get_offsets(), expected[np.argsort(means[1:])])


def test_conjugate_prior_and_posterior_are_exact():
    prior = ef.Gamma(2.0, 1.0)
    post = ef.posterior(ef.Poisson, [3, 1, 4], prior=prior)
    ax = ef.plot.posterior(post, prior, ax=create_axes())
    for line, exact in zip(ax.lines, [stats.gamma(2), stats.gamma(10, scale=0.25)], strict=True):
        assert_allclose(line.get_ydata(), exact.pdf(line.get_xdata()))
    assert ax.get_xlabel() == "rate"
    with pytest.raises(ValueError, match="one of 'rate'"):
        ef.plot.posterior(post, prior, "scale")
    with pytest.raises(TypeError, match="Leave it out"):
        ef.plot.posterior(post, lambda p: 0.0)


def test_simulated_marginal_matches_the_exact_one():
    prior = ef.Dirichlet([2.0, 2.0, 2.0])
    post = ef.posterior(ef.Categorical, [0, 1, 1, 2, 1], prior=prior)
    ax = ef.plot.posterior(post, prior, "probs[1]", ax=create_axes())
    for line, exact in zip(ax.lines, [stats.beta(2, 4), stats.beta(5, 6)], strict=True):
        assert_allclose(line.get_ydata(), exact.pdf(line.get_xdata()), atol=0.12)


def test_error_and_coverage_curves_match_the_study():
    study = ef.monte_carlo(
        jax.random.key(0),
        ef.Normal([0.0, 1.0], [1.0, 2.0]),
        n=[20, 5],
        replications=2000,
        estimators={"_a $x$": lambda x: {"loc": x.mean()}},
    )
    ax = ef.plot.error(study, scenario=1, ax=create_axes())
    n, mse = np.asarray(ax.lines[0].get_data(), float)
    radius = np.ptp(np.array(ax.collections[0].get_segments())[..., 1], axis=1) / 2
    assert_allclose(mse, 4 / n, 0.12)
    assert_allclose(radius, 1.96 * 4 / n * np.sqrt(2 / 2000), 0.2)
    assert (
        get_legend_labels(ax) == ["_a $x$"] and not ax.get_legend().get_texts()[0].get_parse_math()
    )
    with pytest.raises(ValueError, match="scenario=0"):
        ef.plot.error(study)
    with pytest.raises(ValueError, match="returns a fit"):
        ef.plot.coverage(study, scenario=0)

    def replace_coverage(measures, values):
        return measures._replace(coverage={"_a $x$": {"loc": np.array(values)}})

    study = dataclasses.replace(
        study,
        measures=replace_coverage(study.measures, [[0.94, 0.5], [0.88, 0.5]]),
        stderr=replace_coverage(study.stderr, [[0.01, 0.1], [0.02, 0.1]]),
    )
    ax = ef.plot.coverage(study, scenario=0, ax=create_axes())
    assert_allclose(np.asarray(ax.lines[0].get_data(), float), [[5, 20], [0.88, 0.94]])
    assert_allclose(ax.lines[-1].get_ydata(), 0.95)


def test_a_narrow_component_is_resolved():
    mixture = ef.Mixture([0.99, 0.01], ef.Normal([0.0, 50.0], [1.0, 0.001]))
    (x, wide), (_, narrow), (_, total) = (
        line.get_data() for line in ef.plot.mixture(mixture, ax=create_axes()).lines
    )
    assert_allclose(wide, 0.99 * stats.norm.pdf(x), atol=1e-12)
    assert_allclose(narrow.max(), 0.01 * stats.norm.pdf(0, scale=0.001))
    assert_allclose(total, wide + narrow)


def test_ellipses_hold_their_mass_and_points_have_their_component_colour(rng):
    centres, covariance = np.array([[0.0, 0, 0], [3, 1, 2]]), np.eye(3) + 0.5
    mixture = ef.Mixture([0.5, 0.5], ef.MultivariateNormal(centres, covariance))
    x = rng.normal(size=(60, 3)) + centres[rng.integers(2, size=60)]
    frame = pd.DataFrame(x, columns=["a", "b", "c"])
    ax = ef.plot.mixture(mixture, frame, columns=["c", 0], ax=create_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    outline = ax.lines[0].get_xydata()
    distances = np.sum(outline @ np.linalg.inv(covariance[:2, :2]) * outline, 1)
    assert_allclose(distances, stats.chi2(2).ppf(0.9))
    best = np.argmax([stats.multivariate_normal(c, covariance).pdf(x) for c in centres], 0)
    assert_allclose(ax.collections[0].get_offsets(), x[:, [2, 0]])
    assert_allclose(
        ax.collections[0].get_facecolors()[:, :3], [mpl.colors.to_rgb(f"C{j}") for j in best]
    )
    with pytest.raises(ValueError, match="columns must be two of"):
        ef.plot.mixture(mixture, frame, columns=["a", "z"])


def test_contours_hold_their_mass():
    columns = ef.product(a=ef.Normal([0.0, 9.0], 1.0), b=ef.Normal([0.0, 9.0], 1.0))
    ax = ef.plot.mixture(ef.Mixture([0.5, 0.5], columns), ax=create_axes())
    for path, share in zip(ax.collections[0].get_paths(), [0.9, 0.5], strict=True):
        assert_allclose((path.vertices**2).sum(1), stats.chi2(2).ppf(share), 0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.plot.fit(ef.Normal([0.0, 1.0], 1.0), [1.0]), r"dist\[0\]"),
        (lambda: ef.plot.fit(ef.Normal, [1.0]), "a fit or a distribution"),
        (lambda: ef.plot.fit(ef.Dirichlet([1.0, 1.0, 1.0]), [1.0]), "real scalars"),
        (lambda: ef.plot.fit(NORMAL, np.ones((3, 2))), "one column"),
        (lambda: ef.plot.fit(NORMAL, []), "nothing to draw"),
        (lambda: ef.plot.fit(NORMAL, [1.0], weights=[-1]), "not negative"),
        (lambda: ef.plot.fit(ef.Poisson(3.0), [1.5]), "for integers"),
        (lambda: ef.plot.qq(NORMAL, [1, 2], weights=[0.5, 0.5]), "frequencies"),
        (lambda: ef.plot.rootogram(NORMAL, [1]), "ef.plot.qq"),
        (lambda: ef.plot.mixture(NORMAL), "ef.plot.fit"),
        (lambda: ef.plot.residuals(NORMAL), "ef.glm"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_failed_fit_is_refused():
    with pytest.warns(ef.FitWarning):
        fit = ef.fit(ef.Normal, [1.0, 1.0])
    with pytest.raises(ValueError, match="NO_MLE"):
        ef.plot.fit(fit, [1.0, 1.0])
