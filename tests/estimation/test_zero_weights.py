"""One-sided derivatives in the weights, where a fit or a summary has a total weight of 0."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

X, ZEROS = np.array([4.0, 6.0]), np.zeros(2)


def test_map_gradient_at_zero_weights_matches_closed_form():
    def fit_rate(weights):
        result = ef.fit(ef.Poisson, X, weights=weights, prior=ef.Gamma(2.0, 1.0))
        return result.params["rate"], result.log_likelihood

    expected = [X - 1, stats.poisson.logpmf(X, 1.0)]
    assert_allclose(jax.jacrev(fit_rate)(ZEROS), expected, 1e-9)


def test_posterior_gradient_at_zero_weights_matches_closed_form(dtype):
    def update_posterior(weights):
        result = ef.posterior(ef.Poisson, X, weights=weights, prior=ef.Gamma(1.0, 1.0))
        return result.dist.concentration, result.log_evidence

    # The derivative of the evidence is the prior's expectation of the log-likelihood.
    expected = [X, stats.poisson.logpmf(X, 1.0) - np.euler_gamma * X]
    assert_allclose(jax.jacrev(update_posterior)(ZEROS), expected, 1e3 * np.finfo(dtype).eps)


def test_normal_posterior_gradient_at_zero_weights_matches_closed_form():
    def update_posterior(weights, scale):
        family = ef.Normal.given(scale=scale)
        return ef.posterior(family, X, weights=weights, prior=ef.Normal(1.0, 3.0)).dist.loc

    weight_gradient, scale_gradient = jax.grad(update_posterior, (0, 1))(ZEROS, 2.0)
    assert_allclose(weight_gradient, (X - 1) * 9 / 4, 1e-12)
    assert_allclose(scale_gradient, 0, atol=1e-12)


def test_natural_posterior_gradient_at_zero_weights_matches_closed_form():
    prior = ef.conjugate_prior(ef.Normal, chi=(0.0, 2.0), nu=2.0)
    jacobian = jax.jacfwd(lambda w: ef.posterior(ef.Normal, X, weights=w, prior=prior).dist.chi)
    assert_allclose(jacobian(ZEROS), [X, X**2], 1e-12)


@pytest.mark.slow
def test_multivariate_map_gradient_at_zero_weights_matches_closed_form():
    x, family = np.array([[4.0, 1.0], [6.0, -2.0]]), ef.MultivariateNormal
    prior = family(jnp.ones(2), jnp.eye(2))

    def fit_location(weights):
        fixed_family = family.given(covariance_matrix=2 * np.eye(2))
        return ef.fit(fixed_family, x, weights=weights, prior=prior).params["loc"]

    assert_allclose(jax.jacfwd(fit_location)(ZEROS), (x.T - 1) / 2, 1e-9)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_gradient_through_empty_summaries_matches_closed_form(order):
    def fit_normal(weights):
        summarize = functools.partial(ef.summarize, ef.Normal)
        parts = summarize([1.0, 3.0]), summarize(X, weights=weights[0])
        parts += (summarize(-X, weights=weights[1]),)
        params = ef.fit(ef.Normal, sum(parts[i] for i in order)).params
        return params["loc"], params["scale"]

    residuals = np.array([X, -X]) - 2
    expected = [residuals / 2, (residuals**2 - 1) / 4]
    assert_allclose(jax.jacfwd(fit_normal)(np.zeros((2, 2))), expected, 1e-9)


def test_absent_group_has_no_gradient():
    def fit_rates(weights):
        first = ef.summarize(ef.Poisson, X, weights=weights, groups=["a", "a"])
        second = ef.summarize(ef.Poisson, X, groups=["b", "b"])
        return ef.fit(ef.Poisson, first + second).params["rate"]

    assert_allclose(jax.jacfwd(fit_rates)(np.ones(2)), [(X - 5) / 2, ZEROS], atol=1e-12)
