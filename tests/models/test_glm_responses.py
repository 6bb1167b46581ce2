"""Quasi-likelihoods, rows with no trials, custom log-partitions and shape parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef

RNG = np.random.default_rng(2)
X = RNG.normal(size=(200, 2))
DESIGN, GROUP = sm.add_constant(X), np.repeat([0.0, 1.0], 5)
COUNTS = 1.0 * RNG.negative_binomial(2, 2 / (2 + np.exp(1 + X @ [0.5, -0.3])))
PROPORTIONS = special.expit(X @ [0.5, -0.3] + RNG.normal(size=200))


def test_fractional_poisson_responses_match_statsmodels():
    y = COUNTS * PROPORTIONS
    actual = ef.glm(ef.Poisson, X, y)
    expected = sm.GLM(y, DESIGN, sm.families.Poisson()).fit(tol=1e-13)
    assert_allclose([actual.coef, actual.stderr], [expected.params, expected.bse], 1e-8)
    assert_allclose([actual.log_likelihood, actual.deviance], [expected.llf, expected.deviance])


@pytest.mark.slow
def test_proportions_give_the_fractional_logit_and_its_gradient():
    actual = ef.glm(ef.Bernoulli, X, PROPORTIONS)
    expected = sm.Logit(PROPORTIONS, DESIGN).fit(disp=0)
    mean = expected.predict()
    assert_allclose(actual.coef, expected.params, 1e-9)
    terms = special.xlogy(PROPORTIONS, mean) + special.xlogy(1 - PROPORTIONS, 1 - mean)
    assert_allclose(actual.log_likelihood, terms.sum(), 1e-12)
    gradient = jax.grad(lambda y: ef.glm(ef.Bernoulli, X, y).coef[1])(PROPORTIONS)
    assert_allclose(gradient, DESIGN @ expected.cov_params()[1], 1e-7)


@pytest.mark.slow
def test_rows_of_proportions_are_a_multinomial_response():
    y = np.random.default_rng(0).dirichlet([1, 2, 3], 10)
    fit = ef.glm(ef.Multinomial, GROUP, y)
    assert_allclose(fit.predict([0, 1]), [y[:5].mean(0), y[5:].mean(0)], 1e-10)


@pytest.mark.slow
def test_fractional_negative_binomial_responses_match_statsmodels():
    y = COUNTS * 0.9
    actual = ef.glm(ef.NegativeBinomial, X, y)
    expected = sm.NegativeBinomial(y, DESIGN).fit(disp=0, method="newton", tol=1e-12)
    assert_allclose([*actual.coef, 1 / actual.params["concentration"]], expected.params, 1e-7)
    assert_allclose(actual.log_likelihood, expected.llf, 1e-10)


def test_rows_with_no_trials_are_not_observations():
    family = ef.Binomial.given(total_count=np.array([4, 4, 0, 5, 5]))
    fit = ef.glm(family, [0.0, 0, 1, 1, 1], [1, 2, 0, 4, 3])
    assert_allclose([fit.count, fit.df_residual, fit.bic], [4, 2, 11.39473290231318], 1e-12)
    with pytest.raises(ValueError, match="index 2"):
        ef.glm(family, [0.0, 0, 1, 1, 1], [1, 2, 1, 4, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_partition", "link"),
    [(lambda eta: -4 / eta, "log"), (lambda eta: eta**-2, None)],
)
def test_log_partition_that_is_finite_outside_its_domain_gives_group_means(log_partition, link):
    family = ef.Family(log_partition, lambda x: x, support=ef.support.nonnegative)
    y = np.array([0, 0, 0, 1, 3, 0, 0, 2, 8, 10.0])[:, None] * [1e-3, 5, 1e4]
    fit = ef.glm(family, GROUP, y, link=link)
    assert fit.converged.all()
    assert_allclose(fit.predict(jnp.array([0, 1])), [y[:5].mean(0), y[5:].mean(0)], 1e-8)


@pytest.mark.slow
def test_zero_truncated_negative_binomial_on_many_rows_reaches_the_optimum():
    x, y = np.tile([0.0, 0, 0, 0, 1, 1, 1, 1], 25), np.tile([1, 1, 2, 9, 1, 4, 7, 20], 25)
    fit = ef.glm(ef.NegativeBinomial.truncated(low=1), x, y)
    actual = [fit.params["concentration"], fit.log_likelihood]
    assert_allclose(actual, [0.2796019815735, -493.817381378617], 1e-6)


@pytest.mark.slow
def test_sandwich_covers_the_negative_binomial_concentration():
    fit = ef.glm(ef.NegativeBinomial, X, COUNTS, errors="sandwich")
    model = sm.NegativeBinomial(COUNTS, DESIGN)
    expected = model.fit(disp=0, method="newton", tol=1e-12, cov_type="HC0")
    actual = [*fit.stderr, fit.params_stderr["concentration"] * expected.params[-1] ** 2]
    assert_allclose(actual, expected.bse, 1e-6)


@pytest.mark.slow
def test_statsmodels_scores_differ_as_documented_under_an_estimated_dispersion():
    y, peer_family = 1 + COUNTS, sm.families.Gamma(sm.families.links.Log())
    fit, model = ef.glm(ef.Gamma, X, y, "log"), sm.GLM(y, DESIGN, peer_family)
    expected = model.fit(tol=1e-13, tol_criterion="params", use_t=True)
    assert_allclose(fit.distribution().log_prob(y).sum(), expected.llf, 1e-10)
    assert_allclose(fit.log_likelihood, expected.llf_scaled(expected.deviance / 200), 1e-10)
    gain = fit.log_likelihood - expected.llf
    assert_allclose(fit.bic, expected.bic_llf - 2 * gain + np.log(200), 1e-10)
    assert_allclose(fit.aic, expected.aic - 2 * gain + 2, 1e-10)
    assert_allclose(fit.confint(0.9), expected.conf_int(0.1).T, 1e-8)
    assert not np.allclose(fit.confint(0.9), model.fit().conf_int(0.1).T, 1e-5)
