"""Student's t against SciPy and mpmath."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import expfam_jax as ef

DF, KEY = np.array([0.3, 1.5, 4.5, 1e4, np.inf]), jax.random.key(0)


@pytest.mark.slow
def test_methods_match_scipy():
    dist, reference = ef.StudentT(DF, 1.0, 2.0), stats.t(DF, 1, 2)
    x, q = (
        np.array([[-1e8], [-3], [1], [1.0000001], [40]]),
        np.array([[1e-9], [0.3], [0.5], [0.99]]),
    )
    assert_allclose(dist.log_prob(x), reference.logpdf(x), 1e-11)
    assert_allclose(dist.cdf(x), reference.cdf(x), 1e-11)
    assert_allclose(dist.icdf(q), reference.ppf(q), 1e-10)
    assert_allclose(dist.log_cdf(dist.icdf(1e-60)), np.log(1e-60), 1e-12)
    assert_allclose(dist.entropy(), reference.entropy(), 1e-12)
    assert_allclose(dist.variance(), reference.var(), 1e-13)
    for df, draws in zip(DF, dist.sample(KEY, 3000).T, strict=True):
        assert stats.kstest(draws, stats.t(df, 1, 2).cdf).pvalue > 0.01
    with pytest.raises(TypeError, match="exponential family"):
        dist.expectation()


def test_draws_at_a_tiny_df_reach_the_largest_floats():
    df, limits = 1e-3, np.array([1e100, 1e200, 1e300])
    draws = np.asarray(ef.StudentT(df).sample(KEY, 20_000))
    # P(|t| > x) is a power of x this far out.
    expected = 2 * stats.t.sf(1e50, df) * (limits / 1e50) ** -df
    assert np.isfinite(draws).all()
    assert_allclose((np.abs(draws)[:, None] > limits).mean(0), expected, atol=0.015)


@pytest.mark.slow
def test_fits_are_at_least_as_likely_as_scipys(rng):
    x = rng.standard_t(10 ** rng.uniform(-0.3, 2, 40), (40, 40))
    x[:, 2] = rng.standard_t(0.15, 40)
    x[:, 0], x[0, 1] = rng.uniform(size=40), 1e9
    fit = ef.fit(ef.StudentT, 1e3 + 1e-4 * x)
    assert fit.status[0] == ef.Status.BOUNDARY and fit.params["df"][0] == np.inf
    assert_allclose(fit.params["scale"][0], 1e-4 * x[:, 0].std(), 1e-7)
    assert set(fit.status.tolist()) == {0, 1}
    for column, actual in zip(x.T, fit.log_likelihood + 40 * np.log(1e-4), strict=True):
        assert actual > stats.t.logpdf(column, *stats.t.fit(column)).sum() - 1e-6


def test_fit_with_a_fixed_df_solves_the_score_equations(rng):
    x = rng.standard_cauchy(100)
    loc, scale = ef.fit(ef.StudentT.given(df=1.0), x).params.values()
    z = (x - loc) / scale
    assert_allclose([np.mean(z / (1 + z**2)), np.mean(1 / (1 + z**2))], [0, 0.5], 0, 1e-13)


@pytest.mark.slow
def test_multivariate_fit_maximizes_the_likelihood():
    truth = ef.MultivariateStudentT(4.0, [1.0, 2.0], np.eye(2) + 0.5)
    x = np.asarray(truth.sample(KEY, 2000))
    fit = ef.fit(ef.MultivariateStudentT, x)
    df, loc, matrix = map(np.asarray, fit.params.values())

    def compute_log_likelihood(df):
        return stats.multivariate_t(loc, matrix, df).logpdf(x).sum()

    assert fit.converged and abs(df - 4) < 3 * fit.stderr["df"]
    assert_allclose(fit.log_likelihood, compute_log_likelihood(df), 1e-12)
    assert abs(compute_log_likelihood(df + 1e-4) - compute_log_likelihood(df - 1e-4)) < 1e-9
    weights = (df + 2) / (df + np.sum((x - loc) @ np.linalg.inv(matrix) * (x - loc), 1))
    assert_allclose(weights * (x - loc).T @ (x - loc) / 2000, matrix, 1e-10)
    assert_allclose(fit.dist.entropy(), stats.multivariate_t(loc, matrix, df).entropy(), 1e-12)
    assert_allclose(truth.covariance(), 2 * (np.eye(2) + 0.5))


def integrate_student_divergence(df, other_df, loc, scale):
    """KL(t(df, 0, 1) ‖ t(other_df, loc, scale)), as an integral over u = log |x|."""

    def compute_log_density(df, log_distance):
        exponent = (df + 1) / 2 * np.logaddexp(0, 2 * log_distance - np.log(df))
        return -special.betaln(df / 2, 0.5) - np.log(df) / 2 - exponent

    def compute_term(u, sign):
        log_distance = np.log(abs(sign * np.exp(u) - loc)) if u < 300 else u
        log_q = compute_log_density(other_df, log_distance - np.log(scale)) - np.log(scale)
        return np.exp((log_p := compute_log_density(df, u)) + u) * (log_p - log_q)

    offsets = np.geomspace(1e-6, 80 + 60 / df, 30)
    ends = np.log(loc) + np.r_[-60, -offsets[offsets < 40][::-1], 0, offsets]
    return sum(
        integrate.quad(compute_term, low, high, (sign,), epsabs=1e-14, epsrel=1e-12)[0]
        for low, high in itertools.pairwise(ends)
        for sign in (-1, 1)
    )


@pytest.mark.slow
def test_divergence_is_accurate_for_heavy_tails_and_narrow_peaks():
    cases = np.array(
        [(1e-3, 5, 1, 2), (0.01, 0.02, 1, 2), (0.05, 0.01, 30, 1), (0.3, 3, 1, 2), (3, 3, 1, 1e-3)]
    )
    df, *others = cases.T
    actual = ef.kl_divergence(ef.StudentT(df), ef.StudentT(*others))
    assert_allclose(actual, [integrate_student_divergence(*case) for case in cases], 1e-10)
