"""Tiny shapes, huge counts, and bijectors whose values or inverses leave the range of float64."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from tests.exact import evaluate_exactly

LogGamma = ef.Gamma.transformed(jnp.log, jnp.exp)
LogitBeta = ef.Beta.transformed(ef.special.logit, jax.nn.sigmoid)


def test_gamma_upper_tail_with_tiny_shape_matches_mpmath():
    shape, x = np.array([[1e-15, 0.5], [1e-9, 1e-30], [1e-5, 1], [1e-12, 3], [2, 0.5]]).T
    expected = evaluate_exactly(lambda a, x: mp.log(mp.gammainc(a, x, regularized=True)), shape, x)
    assert_allclose(ef.Gamma(shape, 1.0).log_survival(x), expected, 1e-13)


def test_beta_tails_with_tiny_shape_match_mpmath():
    rows = [[1e-12, 3, 0.1], [1e-9, 1e-4, 0.45], [1e-7, 1e6, 5e-7], [2, 1e-13, 0.9], [2, 3, 0.3]]
    a, b, x = np.transpose(rows)
    lower = lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True)  # noqa: E731
    dist = ef.Beta(a, b)
    assert_allclose(
        dist.log_cdf(x), evaluate_exactly(lambda *row: mp.log(lower(*row)), a, b, x), 1e-12
    )
    expected = evaluate_exactly(lambda *row: mp.log1p(-lower(*row)), a, b, x)
    assert_allclose(dist.log_survival(x), expected, 1e-12)


@pytest.mark.slow
def test_log_gamma_tails_are_accurate_below_float64_range():
    dist, x = LogGamma(1e-3, 1.0), np.array([-5000.0, -800.0, -720.0, -100.0])
    expected = 1e-3 * x - special.gammaln(1 + 1e-3)
    assert_allclose(dist.log_cdf(x), expected, 1e-11)
    assert_allclose(dist.icdf(np.exp(expected)), x, 1e-9)
    assert dist.cdf(np.full(4, 800.0)).tolist() == [1] * 4


@pytest.mark.slow
def test_logit_beta_tail_is_accurate_where_y_rounds_to_one():
    x = np.array([15.0, 30.0, 36.0, 500.0])
    expected = np.log(stats.beta(0.1, 2).cdf(special.expit(-x)))
    assert_allclose(LogitBeta(2.0, 0.1).log_survival(x), expected, 1e-9)


def test_log_prob_is_accurate_where_y_leaves_float64_range():
    x = np.array([-5000.0, -720.0, 1.0, 800.0])
    expected = [*(1e-3 * x[:3] - np.exp(x[:3]) - special.gammaln(1e-3)), -np.inf]
    assert_allclose(LogGamma(1e-3, 1.0).log_prob(x), expected, 1e-11)
    x = np.array([-900.0, 15.0, 36.0, 500.0])
    expected = 2 * x - 2.1 * np.logaddexp(0, x) - special.betaln(2, 0.1)
    assert_allclose(LogitBeta(2.0, 0.1).log_prob(x), expected, 1e-9)


@pytest.mark.slow
def test_log_gamma_draws_follow_the_cdf_below_float64_range():
    draws = np.asarray(LogGamma(1e-3, 1.0).sample(jax.random.key(0), 4000))
    assert stats.kstest(draws, stats.loggamma(1e-3).cdf).pvalue > 1e-3


def test_conway_maxwell_poisson_moments_are_accurate_or_nan():
    mode = np.array([1e8, 1e14, 1e16, 1e20])
    dist = ef.ConwayMaxwellPoisson(mode**2, 2.0)
    assert_allclose(dist.mean(), [*(mode[:2] - 0.25), np.nan, np.nan], 1e-13)
    assert_allclose(dist.variance(), [*(mode[:2] / 2), np.nan, np.nan], 1e-7)


@pytest.mark.slow
def test_conway_maxwell_poisson_cdf_matches_poisson_at_huge_counts():
    """With a decay of 1 it is a Poisson."""
    rate = np.array([1e8, 1e10, 1e12, 1e14])
    x = rate - np.sqrt(rate)
    assert_allclose(ef.ConwayMaxwellPoisson(rate, 1.0).cdf(x), stats.poisson(rate).cdf(x), 1e-6)


@pytest.mark.slow
def test_mean_of_exponentiated_counts_is_not_a_partial_sum():
    probs = np.array([0.9, 0.7, 0.6, 0.1])
    mean = ef.Geometric.transformed(jnp.expm1, jnp.log1p)(probs).mean()
    assert_allclose(mean[:2], probs[:2] / (1 - (1 - probs[:2]) * np.e) - 1, 1e-11)
    assert not np.isfinite(mean[2:]).any()


@pytest.mark.slow
def test_von_mises_variance_matches_its_asymptote_at_huge_concentration():
    concentration = np.array([1e9, 1e12, 1e15])
    expected = (1 + 0.5 / concentration) / concentration
    assert_allclose(ef.VonMises(0.0, concentration).variance(), expected, 1e-9)


@pytest.mark.slow
def test_truncated_log_survival_is_accurate_where_the_tail_spans_under_one_float():
    x = np.array([1e3, 1e9, 1e10, 1e14, 1e100])
    expected = np.log1p(4 * x) - 4 * x - (np.log1p(2.0) - 2)
    assert_allclose(ef.Gamma.truncated(0.5)(2.0, 4.0).log_survival(x), expected, 1e-12)


def test_cdf_of_counts_under_two_decreasing_bijectors_includes_the_outcome():
    halving = ef.Geometric.transformed(lambda y: 2.0**-y, lambda x: -jnp.log2(x))
    dist = halving.transformed(jnp.negative, jnp.negative)(0.5)
    assert_allclose(dist.cdf([-1.0, -0.6, -0.5, -0.25]), [0.5, 0.5, 0.75, 0.875], 1e-14)
