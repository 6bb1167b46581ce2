"""Priors on a precision, against closed forms and the equivalent priors on a variance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

X = np.random.default_rng(0).normal([1.0, -2.0], [2.0, 0.5], (12, 2))
LOC, SCALE = np.array([0.5, -1.0]), np.array([[2.0, 0.6], [0.6, 1.0]])


def test_gamma_prior_is_on_the_precision_in_posterior_and_fit():
    family, prior, x = ef.Normal.given(loc=1.0), ef.Gamma(2.0, 3.0), X[:, 0]
    post, rate = ef.posterior(family, x, prior=prior), 3 + np.sum((x - 1) ** 2) / 2
    assert_allclose([post.dist.concentration, post.dist.rate], [8, rate], 1e-12)
    marginal = stats.multivariate_t(np.ones(12), 1.5 * np.eye(12), 4)
    assert_allclose(post.log_evidence, marginal.logpdf(x), 1e-12)
    assert_allclose(ef.fit(family, x, prior=prior).params["scale"], np.sqrt(rate / 8.5), 1e-9)


def test_prior_in_a_dict_is_on_the_named_parameter():
    with pytest.raises(ValueError, match="not in a form that is conjugate"):
        ef.posterior(ef.Normal.given(loc=0.0), X, prior={"scale": ef.Gamma(2.0, 3.0)})
    family, prior = ef.MultivariateNormal.given(loc=LOC), ef.Wishart(4.0, SCALE)
    with pytest.raises(ValueError, match="not in a form that is conjugate"):
        ef.posterior(family, X, prior={"covariance_matrix": prior})


@pytest.mark.slow
def test_wishart_posterior_adds_the_scatter_to_the_rate():
    family, prior = ef.MultivariateNormal.given(loc=LOC), ef.Wishart(4.0, rate_matrix=SCALE)
    post, rate = ef.posterior(family, X, prior=prior), SCALE + (X - LOC).T @ (X - LOC)
    assert_allclose(post.dist.rate_matrix, rate, 1e-12)
    # Bayes' rule at the identity gives the evidence.
    densities = [
        stats.wishart(*a).logpdf(np.eye(2))
        for a in ((4, np.linalg.inv(SCALE)), (16, np.linalg.inv(rate)))
    ]
    expected = stats.norm(LOC).logpdf(X).sum() + densities[0] - densities[1]
    assert_allclose(post.log_evidence, expected, 1e-12)
    assert_allclose(ef.fit(family, X, prior=prior).params["covariance_matrix"], rate / 19, 1e-8)


@pytest.mark.slow
def test_normal_wishart_posterior_matches_the_closed_form():
    prior = ef.NormalWishart(LOC, 2.0, 4.0, SCALE)
    post, offset = ef.posterior(ef.MultivariateNormal, X, prior=prior), X.mean(0) - LOC
    rate = np.linalg.inv(SCALE) + 11 * np.cov(X.T) + 24 / 14 * np.outer(offset, offset)
    assert_allclose(post.dist.loc, LOC + 12 / 14 * offset, 1e-12)
    assert_allclose(post.dist.scale_matrix, np.linalg.inv(rate), 1e-11)
    fit = ef.fit(ef.MultivariateNormal, X, prior=prior)
    assert_allclose(fit.params["covariance_matrix"], rate / 20, 1e-8)


def test_normal_gamma_evidence_is_a_student_density_far_from_the_origin():
    x = np.round(X[:, 0] * 64) / 64
    post = ef.posterior(ef.Normal, x + 1e9, prior=ef.NormalGamma(1e9, 0.5, 2.0, 3.0))
    marginal = stats.multivariate_t(np.zeros(12), 1.5 * (np.eye(12) + 2), 4)
    assert_allclose(post.log_evidence, marginal.logpdf(x), 1e-12)


@pytest.mark.slow
def test_diagonal_fit_has_the_modes_of_its_entries():
    fit = ef.fit(ef.DiagonalNormal, X, prior=ef.NormalGamma(LOC, 2.0, 3.0, 1.0))
    rate = 1 + (12 * X.var(0) + 24 / 14 * (X.mean(0) - LOC) ** 2) / 2
    assert_allclose(fit.params["loc"], (X.sum(0) + 2 * LOC) / 14, 1e-9)
    assert_allclose(fit.params["scale"], np.sqrt(rate / 10), 1e-9)
