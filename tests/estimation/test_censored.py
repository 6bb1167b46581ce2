"""Fits to censored, binned and truncated rows."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from tests.censoring import (
    INF,
    compute_row_terms,
    maximize_likelihood,
    simulate_lifetimes,
    simulate_mixed_rows,
)

slow = pytest.mark.slow


def create_weibull(scale, concentration):
    return stats.weibull_min(concentration, scale=scale)


def get_vector(values):
    return np.array(list(values.values()))


UserExponential = ef.Family(
    name="UserExponential",
    log_partition=lambda eta: -jnp.log(-eta),
    sufficient_statistic=lambda x: x,
    support=ef.support.positive,
)
CASES = [
    (ef.Weibull, create_weibull, [3.0, 1.5]),
    (ef.Normal, stats.norm, [-3.0, 1.5]),
    (ef.Poisson, stats.poisson, [6.5]),
    pytest.param(ef.Gamma, lambda a, rate: stats.gamma(a, scale=1 / rate), [2.5, 4], marks=slow),
    pytest.param(ef.Beta, stats.beta, [1.5, 6.0], marks=slow),
    pytest.param(ef.LogNormal, lambda m, s: stats.lognorm(s, 0, np.exp(m)), [1, 0.5], marks=slow),
    pytest.param(ef.Gumbel, stats.gumbel_r, [1.5, 0.75], marks=slow),
    pytest.param(
        ef.NegativeBinomial, lambda m, r: stats.nbinom(r, r / (r + m)), [9.0, 2.0], marks=slow
    ),
    pytest.param(UserExponential, lambda eta: stats.expon(scale=-1 / eta), [-0.5], marks=slow),
]


@pytest.mark.parametrize(("family", "create_oracle", "truth"), CASES)
def test_mixed_censoring_matches_direct_maximization(family, create_oracle, truth, rng):
    x = simulate_mixed_rows(create_oracle(*truth), rng)
    expected, log_likelihood = maximize_likelihood(create_oracle, x, truth)
    fit = ef.fit(family, x)
    assert fit.converged
    assert_allclose(get_vector(fit.params), expected, 2e-6)
    assert_allclose(fit.log_likelihood, log_likelihood, 1e-11)


@slow
@pytest.mark.parametrize(
    ("family", "create_oracle", "truth"),
    [
        (ef.Laplace, stats.laplace, [1.0, 2.0]),
        (ef.Pareto, lambda scale, alpha: stats.pareto(alpha, scale=scale), [2.0, 3.0]),
    ],
)
def test_nonsmooth_parameter_reaches_the_maximum(family, create_oracle, truth, rng):
    x = simulate_mixed_rows(create_oracle(*truth), rng)
    fit = ef.fit(family, x)
    terms = compute_row_terms(create_oracle(*get_vector(fit.params)), x)
    assert fit.converged
    assert_allclose(fit.log_likelihood, terms.sum(), 1e-11)
    assert fit.log_likelihood >= maximize_likelihood(create_oracle, x, truth)[1] - 1e-9


def test_log_prob_matches_scipy_in_far_tails_and_narrow_intervals():
    x = ef.Censored([0.5, 2, -INF, 30, -31, -INF], [0.5, INF, -1, 31, -30, INF])
    assert_allclose(ef.Normal(0.0, 1.0).log_prob(x), compute_row_terms(stats.norm(), x), 1e-13)
    low = np.array([0.5, 2, -1, 30, -31, 200])
    high = low + np.array([1e-14, 1e-10, 1e-7, 1e-9, 1e-12, 1e-11])
    expected = stats.norm.logpdf((low + high) / 2) + np.log(high - low)
    assert_allclose(ef.Normal(0.0, 1.0).log_prob(ef.Censored(low, high)), expected, 1e-13)


def test_open_ends_of_counts_follow_histograms_and_survival_data(rng):
    counts, edges = np.arange(30), [0, 1, 3, 5]
    expected = np.histogram(counts, edges, weights=stats.poisson(3).pmf(counts))[0]
    assert_allclose(np.exp(ef.Poisson(3.0).log_prob(ef.Censored.from_bins(edges))), expected)
    actual = ef.Poisson(3.0).log_prob(ef.Censored.from_events([2, 2, 0], [1, 0, 0]))
    assert_allclose(actual, [stats.poisson(3).logpmf(2), *stats.poisson(3).logsf([2, 0])])


@slow
def test_arc_may_contain_the_point_opposite_the_mean():
    low, high = np.array([-1.0, 2.5, 0.5, -4.0]), np.array([0.5, 4.0, 6.0, 4.0])
    expected = np.minimum(stats.vonmises(2).cdf(high) - stats.vonmises(2).cdf(low), 1)
    assert_allclose(np.exp(ef.VonMises(0.0, 2.0).log_prob(ef.Censored(low, high))), expected)


def test_exact_rows_give_the_plain_fit(rng):
    time, _ = simulate_lifetimes(rng)
    expected = get_vector(ef.fit(ef.Weibull, time).params)
    assert_array_equal(get_vector(ef.fit(ef.Weibull, ef.Censored(time, time)).params), expected)
    actual = ef.fit(ef.Weibull, ef.Censored(time, time, truncation=(0, INF))).params
    assert_allclose(get_vector(actual), expected, 1e-12)


def test_exponential_estimate_and_errors_match_closed_forms(rng, dtype):
    time, event = simulate_lifetimes(rng)
    fit = ef.fit(ef.Exponential, ef.Censored.from_events(time, event), errors="sandwich")
    rate, tolerance = event.sum() / time.sum(), 100 * np.finfo(dtype).eps
    assert fit.params["rate"].dtype == dtype
    assert_allclose(fit.params["rate"], rate, tolerance)
    sandwich = np.linalg.norm(event / rate - time) * rate**2 / event.sum()
    assert_allclose(fit.stderr["rate"], sandwich, tolerance)


def test_gradients_in_bounds_and_weights_match_closed_forms(rng):
    time, event = simulate_lifetimes(rng)

    def estimate_rate(time, entry, weights):
        x = ef.Censored.from_events(time, event, truncation=(entry, INF))
        return ef.fit(ef.Exponential, x, weights=weights).params["rate"]

    def compute_expected(time, entry, weights):
        return weights @ event / (weights @ (time - entry))

    args = time, time * rng.random(60), rng.integers(3, size=60).astype(float)
    actual, expected = (jax.grad(f, (0, 1, 2))(*args) for f in (estimate_rate, compute_expected))
    assert_allclose(actual, expected, 1e-10, 1e-15)


@slow
def test_gradient_in_bin_edges_matches_differences():
    edges, counts = np.array([-INF, -1, 0, 0.5, 2, INF]), np.array([4, 9, 0, 11, 3])

    @jax.jit
    def estimate_scale(edges):
        return ef.fit(ef.Normal, ef.Censored.from_bins(edges), weights=counts).params["scale"]

    steps = 1e-5 * np.eye(6)
    expected = [(estimate_scale(edges + h) - estimate_scale(edges - h)) / 2e-5 for h in steps]
    assert_allclose(jax.grad(estimate_scale)(edges), expected, 1e-7, 1e-10)


@slow
def test_groups_of_any_size_match_separate_fits(rng):
    time, event = simulate_lifetimes(rng, (1700,))
    labels = np.array(["large"] * 900 + [f"small {i}" for i in range(400) for _ in range(2)])
    x = ef.Censored.from_events(time, event | (np.arange(1700) % 2 == 0))
    fit = ef.fit(ef.Exponential, x, groups=labels, errors="sandwich")
    for label in ("large", "small 7"):
        expected = ef.fit(ef.Exponential, x[labels == label], errors="sandwich")
        assert_allclose(fit[label].params["rate"], expected.params["rate"], 1e-12)
        assert_allclose(fit[label].stderr["rate"], expected.stderr["rate"], 1e-10)


@slow
def test_prior_gives_the_conjugate_mode_and_laplace_posterior(rng):
    time, event = simulate_lifetimes(rng)
    x, prior = ef.Censored.from_events(time, event), ef.Gamma(3.0, 2.0)
    mode = (event.sum() + 2) / (time.sum() + 2)
    posterior = ef.posterior(ef.Exponential, x, prior=prior, method="laplace")
    assert_allclose(posterior.dist.loc, mode, 1e-12)
    assert_allclose(posterior.dist.scale, mode / np.sqrt(event.sum() + 2), 1e-10)
    assert_allclose(posterior.predictive().mean(), (time.sum() + 2) / (event.sum() + 2), 0.05)
    with pytest.raises(ValueError, match="laplace"):
        ef.posterior(ef.Exponential, x, prior=prior)


def test_data_without_a_maximum_get_a_status_and_spoil_no_other_fit(rng):
    time, event = simulate_lifetimes(rng, (60, 5))
    low, high = time.copy(), np.where(event, time, INF)
    high[:, 1] = INF  # All right-censored.
    low[:, 2], high[:, 2] = -INF, time[:, 2]  # All left-censored.
    low[:, 3], high[:, 3] = np.where(event[:, 3], 0, 1), np.where(event[:, 3], 1, INF)  # A ridge.
    low[3, 4] = 100.0
    high[3, 4] = 1.0
    fit = jax.jit(lambda low, high: ef.fit(ef.Weibull, ef.Censored(low, high)))(low, high)
    expected = [ef.Status.CONVERGED, *[ef.Status.NO_MLE] * 3, ef.Status.INVALID_DATA]
    assert fit.status.tolist() == expected
    x = ef.Censored(low[:, 0], high[:, 0])
    expected = maximize_likelihood(create_weibull, x, [3, 1.5])[0]
    assert_allclose(get_vector(fit.params)[:, 0], expected, 1e-6)


def test_counts_reach_a_boundary_only_if_the_limit_is_a_distribution():
    low, high = np.array([[0, 0, 0], [1, 1, 1], [2, 3, 4]]).T, np.array([[0, 2, 1], [1, 1, 1]]).T
    x = ef.Censored(low, np.c_[high, [INF] * 3], truncation=([0, 1, 0], INF))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        fit = ef.fit(ef.Poisson, x)
    assert fit.status.tolist() == [ef.Status.BOUNDARY, ef.Status.BOUNDARY, ef.Status.NO_MLE]
    assert_allclose(fit.params["rate"], [0, 0, np.nan])
    assert_allclose(fit.log_likelihood[:2], 0, atol=1e-12)


def test_series_are_matched_by_label_and_scipy_data_are_read(rng):
    time, event = simulate_lifetimes(rng)
    frame = pd.DataFrame({"time": time, "event": event, "weight": rng.integers(1, 4, 60)})
    frame["event"] = frame["event"].astype("boolean")
    first, second = (frame.sample(frac=1, random_state=seed) for seed in range(2))
    x = ef.Censored.from_events(first["time"], second["event"])
    actual = ef.fit(ef.Exponential, x, weights=frame["weight"]).params["rate"]
    assert_allclose(actual, frame["weight"] @ event / (frame["weight"] @ time), 1e-12)
    data = stats.CensoredData.right_censored(time, ~event)
    assert_allclose(ef.fit(ef.Exponential, data).params["rate"], event.sum() / time.sum(), 1e-12)
    with pytest.raises(ValueError, match="order of its rows"):
        ef.fit(ef.Exponential, data, weights=frame["weight"])


def test_product_ranking_and_pickle_take_censored_data(rng):
    time, event = simulate_lifetimes(rng)
    x, family = ef.Censored.from_events(time, event), ef.product(t=ef.Exponential, n=ef.Poisson)
    fit = ef.fit(family, {"n": event, "t": x})
    assert_allclose(get_vector(fit.params), [event.sum() / time.sum(), event.mean()], 1e-12)
    ranking = pickle.loads(pickle.dumps(ef.rank([ef.Exponential, ef.Weibull], x)))
    expected = maximize_likelihood(create_weibull, x, [3, 1.5])[1]
    assert_allclose(ranking.scores[1], 4 - 2 * expected, 1e-10)
    weibull = ranking.fits["Weibull"]
    assert_allclose(weibull.log_likelihood_at(weibull.dist), expected, 1e-10)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ef.Censored([1, 3], [2, 2]), "are 3 and 2 at index 1"),
        (lambda: ef.Censored([1, 2], [1, 2], (1.5, INF)), "index 0 is outside its truncation"),
        (lambda: ef.Censored([1, 2], [1, 2, 3]), "do not broadcast"),
        (lambda: ef.Censored.from_events([1, 2], [1, 2]), "is 2 at index 1"),
        (lambda: ef.Censored.from_bins([0, 2, 1]), "2 at index 1 is followed by 1"),
        (lambda: ef.Censored.from_events([1, 2], [None, 0]), "index 0 has an end, an event"),
        (lambda: ef.Censored.from_events([1, -2], [0, 1]), "-2. at index 1 is outside the support"),
        (lambda: ef.Censored([1, -3], [2, -1]), r"\[-3, -1\] at index 1 has no probability"),
    ],
)
def test_invalid_row_is_named(create, message):
    with pytest.raises(ValueError, match=message):
        ef.fit(ef.Exponential, create())


def test_functions_without_censoring_refuse_it():
    x = ef.Censored([1, 2], [1, INF])
    with pytest.raises(ValueError, match="no summary"):
        ef.summarize(ef.Exponential, x)
    with pytest.raises(TypeError, match="not censored data"):
        ef.Normal(0.0, 1.0).cdf(x)
    with pytest.raises(ValueError, match="real scalar"):
        ef.fit(ef.Dirichlet, x)
    with pytest.raises(ValueError, match="censoring"):
        ef.goodness_of_fit(jax.random.key(0), ef.Exponential, x)


@slow
def test_bootstrap_matches_the_sandwich_error(rng):
    x = ef.Censored.from_events(*simulate_lifetimes(rng, (400,)))
    result = ef.bootstrap(jax.random.key(0), ef.Exponential, x)
    fit = ef.fit(ef.Exponential, x, errors="sandwich")
    assert_allclose(result.stderr["rate"], fit.stderr["rate"], 0.06)
    assert_allclose(result.confint()["rate"], fit.confint()["rate"], 0.02)


@slow
def test_study_of_censored_fits_has_nominal_coverage():
    def fit_censored(x):
        return ef.fit(ef.Exponential, ef.Censored.from_events(jnp.minimum(x, 1.0), x < 1))

    study = ef.monte_carlo(jax.random.key(0), ef.Exponential(1.0), 200, 4000, {"a": fit_censored})
    assert_allclose(study.coverage["a"]["rate"], 0.95, atol=0.012)
    assert_allclose(study.variance["a"]["rate"], 1 / (200 * (1 - np.exp(-1))), 0.08)


def test_value_that_every_interval_contains_leaves_no_maximum():
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ef.fit(ef.Weibull, ef.Censored.from_events([1, 2, 3, 4], [0, 0, 0, 1]))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ef.fit(ef.Normal, ef.Censored.from_bins([70, 80, 90]), weights=[3, 7])


@slow
def test_prior_gives_a_mode_with_no_event():
    x = ef.Censored.from_events([1000, 2000, 3000, 4000], [0] * 4)
    prior = {"scale": ef.LogNormal(8.0, 1.0), "concentration": ef.Gamma(8.0, 4.0)}

    def compute_log_prior(scale, concentration):
        log_density = stats.lognorm.logpdf(scale, 1, 0, np.exp(8))
        return log_density + stats.gamma.logpdf(concentration, 8, 0, 0.25)

    expected = maximize_likelihood(create_weibull, x, [5e3, 2], log_prior=compute_log_prior)[0]
    assert_allclose(get_vector(ef.fit(ef.Weibull, x, prior=prior).params), expected, 1e-6)


@slow
def test_huge_bound_acts_as_an_open_end(rng):
    value = rng.gumbel(size=60)
    high = np.where(value < 1, value, np.array([[1e30], [INF]])).T
    fit = ef.fit(ef.Gumbel, ef.Censored(np.minimum(value, 1)[:, None], high))
    assert_allclose(*get_vector(fit.params).T, 1e-10)


@slow
def test_interval_on_a_flat_boundary_is_the_likelihood_ratio_interval():
    low, high = ef.fit(ef.Poisson, ef.Censored(np.zeros(100), 2)).confint()["rate"]
    assert low == 0
    assert_allclose(-200 * stats.poisson.logcdf(2, high), stats.chi2.ppf(0.95, 1), 1e-6)


@slow
def test_bias_reduction_keeps_the_relative_error_of_few_events():
    x = ef.Censored.from_events(np.r_[3.7, 8.9, np.full(98, 9.3)], np.arange(100) < 2)
    fit = ef.fit(ef.Weibull, x, bias_reduction=True)
    assert_allclose(fit.stderr["concentration"] / fit.params["concentration"], 0.5**0.5, 0.01)


@slow
def test_adjusted_intervals_nest_under_heavy_censoring():
    x = ef.Censored.from_events(np.r_[3.7, 8.9, np.full(98, 9.3)], np.arange(100) < 2)
    quantity = ef.fit(ef.Weibull, x).estimate_quantity(lambda dist: dist.icdf(0.1))
    ends = np.array([quantity.confint(level, "adjusted") for level in np.arange(85, 96) / 100])
    assert np.all(np.diff(ends[:, 0]) < 0)
    assert np.all(np.diff(ends[:, 1]) > 0)


def test_counts_of_unsorted_bins_are_refused():
    counts = pd.cut(pd.Series([0.5, 1.5, 1.6]), [0, 1, 2]).value_counts()
    with pytest.raises(ValueError, match="sort_index"):
        ef.fit(ef.Exponential, ef.Censored.from_bins([0, 1, 2]), weights=counts)


@slow
def test_regression_ignores_a_row_at_zero_and_reports_an_infinite_mean():
    group = np.arange(8) % 2
    frame = pd.DataFrame({"time": np.arange(8.0), "event": [0, 1, 1, 0, 1, 1, 0, 1], "g": group})

    def fit_frame(frame):
        y = ef.Censored.from_events(frame["time"], frame["event"])
        return ef.fit_regression(ef.Weibull, y, {"scale": "."}, data=frame)

    expected = fit_frame(frame.assign(time=frame["time"] + 1e-12)).coef["scale"]
    assert expected.shape == (2,)
    assert_allclose(fit_frame(frame).coef["scale"], expected, 1e-8)
    mean = fit_frame(frame.assign(time=frame["time"] + 1, event=group)).predict()
    assert_array_equal(np.isposinf(mean), group == 0)
