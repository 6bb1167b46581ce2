"""Regressions of a Tweedie, whose dispersion and power are constants of the family."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import expfam_jax as ef
from tests.oracles import build_tweedie, draw_tweedie

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(3)
X, EXPOSURES = RNG.normal(size=(200, 2)), RNG.uniform(0.5, 2, 200)
DESIGN = sm.add_constant(X)
Y = draw_tweedie(RNG, np.exp(DESIGN @ [0.5, 0.5, -0.3]), 2 / EXPOSURES, 1.5)


def fit_statsmodels(power, design=DESIGN, rows=slice(None)):
    family = sm.families.Tweedie(var_power=power)
    return sm.GLM(Y[rows], design[rows], family, var_weights=EXPOSURES[rows]).fit(tol=1e-14)


def compute_log_likelihood(coef, dispersion, power):
    return build_tweedie(np.exp(DESIGN @ coef), dispersion / EXPOSURES, power, 60).logpdf(Y).sum()


@pytest.mark.parametrize("power", [1.1, 1.5, 1.97])
def test_given_power_matches_statsmodels(power):
    actual = ef.glm(ef.Tweedie.given(power=power), X, Y, precision_weights=EXPOSURES)
    expected = fit_statsmodels(power)
    assert_allclose([actual.coef, actual.stderr], [expected.params, expected.bse], 1e-7)
    assert_allclose([actual.dispersion, actual.params["dispersion"]], expected.scale, 1e-7)
    assert_allclose(actual.deviance, expected.deviance, 1e-11)
    assert_allclose(actual.null_deviance, expected.null_deviance, 1e-11)
    assert_allclose(actual.residuals("pearson"), expected.resid_pearson, 1e-6)
    mean, dispersion = np.exp(DESIGN @ actual.coef), float(actual.dispersion) / EXPOSURES
    oracle = build_tweedie(mean, dispersion, power)
    assert_allclose(actual.log_likelihood, oracle.logpdf(Y).sum(), 1e-11)
    assert_allclose(actual.distribution().variance(), oracle.var(), 1e-11)


def test_estimated_power_and_dispersion_maximize_the_likelihood():
    actual = ef.glm(ef.Tweedie, X, Y, precision_weights=EXPOSURES)
    point = np.array([*actual.coef, actual.params["dispersion"], actual.params["power"]])

    def compute_value(point):
        return compute_log_likelihood(point[:3], *point[3:])

    assert actual.converged
    assert_allclose(actual.log_likelihood, compute_value(point), 1e-12)
    assert_allclose(approx_fprime(point, compute_value, centered=True), 0, 0, 1e-6)
    covariance = np.linalg.inv(-approx_hess3(point, compute_value)[3:, 3:])
    errors = [actual.params_stderr[name] for name in ("dispersion", "power")]
    assert_allclose(errors, np.sqrt(np.diag(covariance)), 1e-5)
    expected = fit_statsmodels(point[4])
    assert_allclose(actual.stderr, expected.bse * np.sqrt(point[3] / expected.scale), 1e-7)
    assert_allclose([actual.deviance, actual.dispersion], [expected.deviance, point[3]], 1e-11)


def test_power_near_1_reaches_the_highest_maximum():
    mean = np.exp(DESIGN @ [0.5, 0.5, -0.3])
    y = draw_tweedie(np.random.default_rng(0), mean, 0.4 / EXPOSURES, 1.015)
    actual = ef.glm(ef.Tweedie, X, y, precision_weights=EXPOSURES)
    assert actual.converged
    assert actual.log_likelihood > build_tweedie(mean, 0.4 / EXPOSURES, 1.015).logpdf(y).sum()
    assert_allclose([actual.params["dispersion"], actual.params["power"]], [0.4, 1.015], 0.02)


@pytest.mark.parametrize("seed", range(10))
def test_distributional_regression_near_a_power_of_1_reaches_the_highest_maximum(seed):
    mean, dispersion = np.exp(DESIGN @ [0.5, 0.5, -0.3]), 0.4 * np.exp(0.3 * X[:, 0])
    y = draw_tweedie(np.random.default_rng(seed), mean, dispersion, 1.005)
    actual = ef.fit_regression(ef.Tweedie, y, {"loc": X, "dispersion": X[:, :1]})
    assert actual.converged
    assert actual.log_likelihood > build_tweedie(mean, dispersion, 1.005).logpdf(y).sum()
    assert_allclose(actual.coef["dispersion"], [np.log(0.4), 0.3], atol=0.01)


def test_dispersion_is_estimated_jointly_under_a_prior():
    family = ef.Tweedie.given(power=1.5)
    actual = ef.glm(family, X, Y, prior=ef.Normal(0.0, 0.1), precision_weights=EXPOSURES)

    def compute_value(point):
        return compute_log_likelihood(point[:3], point[3], 1.5) - point[1:3] @ point[1:3] / 0.02

    point = np.array([*actual.coef, actual.dispersion])
    assert_allclose(approx_fprime(point, compute_value, centered=True), 0, 0, 1e-6)


def test_group_of_zeros_has_an_infinite_coefficient():
    is_separated = (Y == 0) & (np.arange(200) < 60)
    x = np.column_stack([X[:, 0], is_separated])
    with pytest.warns(ef.FitWarning, match="infinite coefficients"):
        actual = ef.glm(ef.Tweedie.given(power=1.9), x, Y, precision_weights=EXPOSURES)
    expected = fit_statsmodels(1.9, DESIGN[:, :2], ~is_separated)
    assert_allclose(actual.coef, [*expected.params, -np.inf], 1e-7)
    assert_allclose(actual.deviance, expected.deviance, 1e-8)
    assert_allclose(actual.dispersion * actual.df_residual, expected.pearson_chi2, 1e-7)
    assert np.isfinite(actual.log_likelihood)
