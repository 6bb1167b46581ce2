import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

KEY = jax.random.key(0)


@pytest.mark.slow
def test_bootstrap_intervals_match_scipy(rng):
    x = rng.exponential(size=60)
    result = ef.bootstrap(KEY, ef.Exponential, x, 40_000)
    for method in ("bca", "percentile"):
        reference = stats.bootstrap(
            (x,), lambda x, axis: 1 / x.mean(axis), n_resamples=40_000, method=method, rng=rng
        )
        assert_allclose(result.confint(0.95, method)["rate"], reference.confidence_interval, 1e-2)
    assert_allclose(result.stderr["rate"], reference.standard_error, 3e-2)
    assert "40,000 replications, 0 failed" in repr(result)


@pytest.mark.slow
def test_parametric_bca_interval_approximates_the_exact_interval(rng):
    x = rng.exponential(size=(15, 2))
    result = ef.bootstrap(KEY, ef.Exponential, x, 40_000, parametric=True)
    exact = stats.gamma(15, scale=1 / x.sum(0)).ppf([[0.05], [0.95]])
    assert_allclose(result.confint(0.9)["rate"], exact, 2e-2)


@pytest.mark.slow
def test_weights_are_frequencies_in_a_bootstrap():
    values, counts = np.array([0, 1, 2, np.nan]), np.array([10, 20, 5, 3])
    result = ef.bootstrap(KEY, ef.Poisson, values, 20_000, weights=counts, where=values >= 0)
    assert_allclose(result.stderr["rate"], np.repeat(values, counts)[:35].std() / np.sqrt(35), 3e-2)


@pytest.mark.slow
def test_sandwich_covariance_matches_the_influence_function(rng):
    x = rng.gamma(2.0, size=(60, 2))
    deviations = x - x.mean(0)
    influence = np.stack([deviations, (deviations**2 - x.var(0)) / (2 * x.std(0))], -1) / 60
    fit = ef.fit(ef.Normal, x, errors="sandwich")
    assert_allclose(fit.covariance, np.einsum("nbi,nbj->bij", influence, influence), 1e-10)
    assert_allclose(fit.stderr["scale"], np.linalg.norm(influence[..., 1], axis=0), 1e-10)
    counts = rng.geometric(0.2, 60)
    fit = ef.fit(ef.Poisson, counts, groups=np.arange(60) % 2, errors="sandwich")
    assert_allclose(fit.stderr["rate"], counts.reshape(30, 2).std(0) / np.sqrt(30), 1e-10)


def test_likelihood_ratio_pvalues_match_chi_squared(rng):
    x = rng.gamma(1.3, size=60)
    full = stats.gamma.logpdf(x, *stats.gamma.fit(x, floc=0)).sum()
    null, alternative = ef.fit(ef.Exponential, x), ef.fit(ef.Gamma, x)
    statistic = 2 * (full - stats.expon.logpdf(x, 0, x.mean()).sum())
    assert_allclose(
        ef.likelihood_ratio_test(null, alternative).pvalue, stats.chi2(1).sf(statistic), 1e-8
    )
    halved = ef.likelihood_ratio_test(null, alternative, boundary=True)
    assert_allclose(halved.pvalue, stats.chi2(1).sf(statistic) / 2, 1e-8)
    simple = ef.likelihood_ratio_test(ef.Gamma(1.0, 1.0), alternative)
    assert_allclose(simple.pvalue, stats.chi2(2).sf(2 * (full + x.sum())), 1e-8)
    with pytest.raises(ValueError, match="special case"):
        ef.likelihood_ratio_test(alternative, null)
    with pytest.raises(ValueError, match="same data"):
        ef.likelihood_ratio_test(ef.fit(ef.Exponential, x[1:]), alternative)


@pytest.mark.slow
def test_overdispersed_counts_are_rejected():
    x = [39] + [0] * 9
    assert_allclose(ef.fit(ef.Poisson, x).params["rate"], 3.9)
    test = ef.goodness_of_fit(KEY, ef.Poisson, x)
    assert_allclose(test.statistic, np.var(x) / 3.9)
    assert test.pvalue < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Poisson", "Normal"])
def test_p_values_are_uniform_under_the_null(name, rng):
    x = rng.poisson(1.5, (12, 1500)) if name == "Poisson" else rng.normal(3, 2, (12, 1500))
    test = ef.goodness_of_fit(KEY, getattr(ef, name), x, 199, where=np.arange(12) > 0)
    assert stats.chisquare(np.histogram(test.pvalue - 1e-9, 10, (0, 1))[0]).pvalue > 1e-3
    if name == "Normal":
        z, i = stats.norm.cdf(np.sort(stats.zscore(x[1:, 0]))), np.arange(1, 12)
        assert_allclose(
            test.statistic[0], -11 - np.mean((2 * i - 1) * np.log(z * (1 - z[::-1]))), 1e-10
        )


def test_ranking_orders_families_by_bic(rng):
    x = np.stack([rng.gamma(1.5, size=300), rng.normal(size=300)], 1)
    message = r"(?s)out Gamma for 1 of 2 data sets.*outside the support.*out Exponential"
    with pytest.warns(ef.FitWarning, match=message):
        ranking = ef.rank([ef.Normal, ef.Gamma, ef.Exponential], x, "bic")
    assert ranking.best.tolist() == ["Gamma", "Normal"]
    assert_allclose(
        ranking.scores[0], 2 * np.log(300) - 2 * stats.norm.logpdf(x, x.mean(0), x.std(0)).sum(0)
    )
    assert_allclose(ranking.weights[:, 1], [1, 0, 0])
    with pytest.raises(ValueError, match="all be of counts"):
        ef.rank([ef.Normal, ef.Poisson], [1, 2, 3])


def test_ratio_of_large_likelihoods_is_accurate(dtype):
    counts = np.array([5e7 - 12_000, 5e7 + 12_000])
    statistic = 2 * counts @ np.log(counts / 5e7)
    fit = ef.fit(ef.Bernoulli, [0, 1], weights=counts)
    assert_allclose(ef.likelihood_ratio_test(ef.Bernoulli(0.5), fit).statistic, statistic, 1e-5)
    # Two mirrored groups, and an empty one.
    data = {"x": [0, 1, 1, 0], "weights": np.tile(counts, 2)}
    with pytest.warns(ef.FitWarning):
        grouped = ef.fit(ef.Bernoulli, **data, groups=[0, 0, 2, 2], num_groups=3)
    test = ef.likelihood_ratio_test(ef.fit(ef.Bernoulli, **data), grouped)
    assert_allclose([test.statistic, test.df], [2 * statistic, 1], 1e-5)


def test_product_is_nested_in_a_vector_family(rng):
    x = rng.normal(size=(20, 2))
    null, alternative = (
        ef.fit(ef.product(ef.Normal, ef.Normal), x),
        ef.fit(ef.MultivariateNormal, x),
    )
    test = ef.likelihood_ratio_test(null, alternative)
    assert_allclose(test.statistic, -20 * np.log1p(-(np.corrcoef(x.T)[0, 1] ** 2)), 1e-8)
    assert test.df == 1
    with pytest.raises(TypeError, match="fit of a product"):
        ef.likelihood_ratio_test(ef.Normal(0.0, 1.0), null)


def test_nested_regressions_match_statsmodels(rng):
    x, y = rng.normal(size=(50, 2)), rng.poisson(3.0, 50)
    small, large = ef.glm(ef.Poisson, x[:, :1], y), ef.glm(ef.Poisson, x, y)
    fits = [sm.Poisson(y, sm.add_constant(part)).fit(disp=0) for part in (x[:, :1], x)]
    expected = stats.chi2(1).sf(2 * (fits[1].llf - fits[0].llf))
    assert_allclose(ef.likelihood_ratio_test(small, large).pvalue, expected, 1e-9)
    with pytest.raises(TypeError, match="two results"):
        ef.likelihood_ratio_test(ef.fit(ef.Poisson, y), large)


def test_sandwich_error_of_an_infinite_estimate_is_infinite():
    counts = np.array([[2, 3, 2, 3, 2, 3, 3, 2], [0, 9, 1, 14, 2, 0, 7, 3.0]]).T
    fit = ef.fit(ef.NegativeBinomial, counts, errors="sandwich")
    assert list(np.isinf(fit.stderr["concentration"])) == [True, False]
    assert_allclose(fit.stderr["loc"], counts.std(0) / np.sqrt(8), 1e-6)
    assert not np.isnan(fit.covariance).any()
