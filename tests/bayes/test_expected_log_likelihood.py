"""A posterior's expected log-likelihood, against closed forms, quadrature and the evidence."""

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import digamma

import expfam_jax as ef

COUNTS, POSITIVE = np.array([3.0, 1.0, 0.0, 2.0]), np.array([1.3, 2.5, 1.1, 4.0])
VECTORS = np.array([[0.5, -1.0], [2.0, 0.0], [1.0, 3.0], [-1.0, 0.5]])
SCALE = np.array([[2.0, 0.6], [0.6, 0.5]])
PAIRS = {
    "Categorical": (ef.Categorical, COUNTS, lambda: ef.Dirichlet([0.5, 1.0, 2.0, 0.01])),
    "Gamma": (ef.Gamma.given(concentration=2.5), POSITIVE, lambda: ef.Gamma(2.0, 1.0)),
    "LogNormal": (ef.LogNormal, POSITIVE, lambda: ef.NormalGamma(0.5, 2.0, 3.0, 1.0)),
    "known covariance": (
        ef.MultivariateNormal.given(covariance_matrix=SCALE),
        VECTORS,
        lambda: ef.MultivariateNormal([1.0, 2.0], np.eye(2)),
    ),
    "conjugate_prior": (ef.Rayleigh, POSITIVE, lambda: ef.conjugate_prior(ef.Rayleigh, 8.0, 2.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_lower_bound_at_the_exact_posterior_is_the_evidence(name):
    family, x, create_prior = PAIRS[name]
    post = ef.posterior(family, x, prior=(prior := create_prior()))
    rows = post.compute_expected_log_likelihood(x)
    assert_allclose(rows.sum() - post.compute_kl_divergence(prior), post.log_evidence, rtol=1e-9)
    products = jax.tree.map(
        lambda t, eta: np.tensordot(t, eta, np.ndim(eta)),
        post.family.sufficient_statistic(x),
        post.compute_expected_natural(),
    )
    actual = sum(jax.tree.leaves(products)) - post.compute_expected_log_partition()
    assert_allclose(actual + post.family.log_base_measure(x), rows, rtol=1e-9)


def compute_gaussian_expectation(dist, x):
    """The closed form under a NormalInverseWishart."""
    loc, kappa, df, scale = (np.asarray(value, float) for value in dist.params.values())
    size, offset = len(loc), x - loc
    log_det = digamma((df - np.arange(size)) / 2).sum() - np.linalg.slogdet(scale / 2)[1]
    distance = df * np.sum(offset * np.linalg.solve(scale, offset.T).T, 1) + size / kappa
    return (log_det - size * np.log(2 * np.pi) - distance) / 2


@pytest.mark.slow
def test_distant_gaussians_score_every_row(rng):
    size, row_count = 17, 9001  # A matrix product, in several chunks.
    centers = np.array([0.0, 1e8])[:, None] * np.ones(size)
    prior = ef.NormalInverseWishart(centers, 1.0, size + 1.0, np.eye(size))
    x = centers[np.arange(row_count) % 2] + rng.normal(size=(row_count, size))
    post = ef.posterior(ef.MultivariateNormal, x[:20].reshape(10, 2, size), prior=prior)
    expected = np.stack([compute_gaussian_expectation(dist, x) for dist in post.dist], 1)
    assert_allclose(post.compute_expected_log_likelihood(x[:, None]), expected, rtol=1e-10)


@pytest.mark.slow
def test_large_counts_keep_their_digits():
    post = ef.posterior(ef.Poisson, [1e13], prior=ef.Gamma(1.0, 2.0**-40))
    with mpmath.workdps(40):
        shape, rate = (mpmath.mpf(float(value)) for value in post.dist.params.values())
        log_rate = mpmath.digamma(shape) - mpmath.log(rate)
        expected = float(10**13 * log_rate - shape / rate - mpmath.loggamma(10**13 + 1))
    assert_allclose(post.compute_expected_log_likelihood(1e13), expected, rtol=1e-9)


def test_invalid_rows_and_posteriors_spoil_only_their_own_values(dtype):
    @jax.jit
    def score_rows(rate, x):
        post = ef.posterior(ef.Exponential, np.ones(1), prior=ef.Gamma(1.0, rate))
        return post.compute_expected_log_likelihood(x[:, None])

    actual = score_rows(np.array([1, -5], dtype), np.array([3, -1, np.nan], dtype))
    expected = [[digamma(2) - np.log(2) - 3, np.nan], [-np.inf, np.nan], [np.nan, np.nan]]
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=1e-6)


def test_gradient_matches_the_closed_form():
    def compute_total(loc, x):
        post = ef.posterior(ef.Normal.given(scale=2.0), [], prior=ef.Normal(loc, 1.0))
        return post.compute_expected_log_likelihood(x).sum()

    loc_gradient, x_gradient = jax.jit(jax.grad(compute_total, (0, 1)))(1.0, POSITIVE)
    assert_allclose(x_gradient, (1 - POSITIVE) / 4, rtol=1e-12)
    assert_allclose(loc_gradient, -x_gradient.sum(), rtol=1e-12)


@pytest.mark.slow
def test_frames_and_summaries_are_matched_by_column_name():
    frame = pd.DataFrame(VECTORS, columns=["a", "b"])
    family, _, create_prior = PAIRS["known covariance"]
    post = ef.posterior(family, frame, prior=create_prior())
    expected = stats.multivariate_normal(post.dist.loc, SCALE).logpdf(VECTORS)
    expected -= np.trace(np.linalg.solve(SCALE, post.dist.covariance_matrix)) / 2
    assert_allclose(post.compute_expected_log_likelihood(frame[["b", "a"]]), expected, rtol=1e-12)
    summary = 0.5 * ef.summarize(ef.MultivariateNormal, frame[["b", "a"]])
    assert_allclose(post.compute_expected_log_likelihood(summary), expected.sum() / 2, rtol=1e-12)
    with pytest.raises(ValueError, match="cannot serve another family"):
        post.compute_expected_log_likelihood(ef.summarize(ef.Poisson, COUNTS))


@pytest.mark.slow
def test_laplace_posterior_averages_over_its_gaussian():
    family = ef.Normal.given(scale=2.0)
    post = ef.posterior(family, POSITIVE, prior=ef.StudentT(3.0, 0.0, 1.0), method="laplace")
    expected = stats.norm(post.dist.loc, 2).logpdf(POSITIVE) - post.dist.scale**2 / 8
    assert_allclose(post.compute_expected_log_likelihood(POSITIVE), expected, rtol=1e-10)
    total = post.compute_expected_log_likelihood(ef.summarize(family, POSITIVE))
    assert_allclose(total, expected.sum(), rtol=1e-10)
    assert_allclose(post.compute_expected_natural(), post.dist.loc / 4, rtol=1e-10)
    with pytest.raises(ValueError, match="needs an exact posterior"):
        post.compute_kl_divergence(None)
