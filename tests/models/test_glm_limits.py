"""Separation, far entries of X and collinearity.

Cases of one family share a shape after padding, and so share the compiled refit.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import expfam_jax as ef

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")]
LEVELS = np.c_[[0.0, 0, 1, 1, 0, 0], [0.0, 0, 0, 0, 1, 1]]
COUNTS = np.array([2.0, 4, 10, 14, 0, 0])
INF, NAN = np.inf, np.nan


def test_all_zero_level_gives_the_limit():
    with pytest.warns(ef.FitWarning, match="NO_MLE.*infinite coefficients for 'x1',"):
        fit = ef.glm(ef.Poisson, LEVELS, COUNTS)
    mean = np.array([3, 3, 12, 12, 0, 0])
    assert fit.status == ef.Status.NO_MLE
    assert_allclose(fit.coef, [np.log(3), np.log(4), -INF], 1e-12)
    assert_allclose(fit.stderr, [6**-0.5, (1 / 6 + 1 / 24) ** 0.5, NAN], 1e-10)
    assert_allclose([fit.predict(), fit.predict(LEVELS), fit.distribution().rate], [mean] * 3)
    assert_allclose(fit.predict(kind="link")[3:], [np.log(12), -INF, -INF])
    assert_allclose(fit.log_likelihood, stats.poisson.logpmf(COUNTS, mean).sum(), 1e-12)
    assert_allclose(fit.deviance, 2 * special.xlogy(COUNTS[:4], COUNTS[:4] / mean[:4]).sum())
    assert_allclose(fit.residuals("pearson"), (COUNTS - mean) / np.sqrt(np.maximum(mean, 1)))
    assert_array_equal([fit.count, fit.df_residual], [6, 3])
    test = ef.likelihood_ratio_test(ef.glm(ef.Poisson, LEVELS[:, :0], COUNTS), fit)
    assert_allclose([test.statistic, test.df], [fit.null_deviance - fit.deviance, 2])


def test_all_zero_reference_level_keeps_the_other_predictions():
    fit = ef.glm(ef.Poisson, LEVELS, COUNTS[::-1])
    assert_array_equal(fit.coef, [-INF, INF, INF])
    assert_allclose(fit.predict(LEVELS), [0, 0, 12, 12, 3, 3], 1e-12)
    low, high = fit.predict_interval(LEVELS)
    assert_allclose(np.log(high / low)[1:3], [NAN, 2 * stats.norm.isf(0.025) / 24**0.5])


def test_all_zero_response_has_no_deviance():
    fit = ef.glm(ef.Poisson, LEVELS, 0 * COUNTS)
    assert_array_equal(fit.coef, [-INF, NAN, NAN])
    assert_array_equal([fit.deviance, fit.null_deviance, fit.log_likelihood, *fit.predict()], 0)


def test_traced_batch_gives_limits_and_their_gradients():
    y = np.c_[COUNTS, COUNTS + 1, -COUNTS]

    def compute_slopes(weights):
        fit = ef.glm(ef.Poisson, LEVELS, y, weights=weights)
        return fit.coef[:2, 1].sum(), fit

    def compute_exact_slopes(weights):
        means = (weights[:, None] * y[:, :2]).reshape(3, 2, 2).sum(1)[:2]
        return jnp.diff(jnp.log(means / weights.reshape(3, 2).sum(1)[:2, None]), axis=0).sum()

    gradient, fit = jax.jit(jax.grad(compute_slopes, has_aux=True))(np.ones(6))
    assert fit.status.tolist() == [ef.Status.NO_MLE, ef.Status.CONVERGED, ef.Status.INVALID_DATA]
    assert fit.count.tolist() == [6, 6, 6]
    assert_allclose(fit.coef[:, 2], [-INF, -np.log(4), NAN])
    assert_allclose(gradient, jax.grad(compute_exact_slopes)(jnp.ones(6)), 0, 1e-12)


def test_separated_rows_agree_with_a_linear_programme(rng):
    x = rng.integers(-2, 3, (300, 14, 3)) * [1.0, 1e4, 1e-3]
    y = rng.random((300, 14)) < special.expit(x[..., 0])
    fit = ef.glm(ef.Bernoulli, x, y, axis=1)
    status, actual = np.asarray(fit.status), np.asarray(fit.predict(kind="link"))
    for index in range(300):
        design, signs = sm.add_constant(x[index] / [1, 1e4, 1e-3]), np.where(y[index], 1, -1)
        # Each row's slack is 1 if some direction separates it.
        constraints = np.c_[-signs[:, None] * design, np.eye(14)]
        bounds = [(None, None)] * 4 + [(0, 1)] * 14
        optimum = optimize.linprog(
            np.repeat([0, -1], [4, 14]), constraints, np.zeros(14), bounds=bounds
        )
        is_separated = optimum.x[4:] > 0.5
        assert status[index] == (ef.Status.NO_MLE if is_separated.any() else ef.Status.CONVERGED)
        assert_array_equal(actual[index, is_separated], signs[is_separated] * INF)
        assert np.isfinite(actual[index, ~is_separated]).all()
        assert_allclose((y[index] - special.expit(actual[index])) @ design, 0, 0, 1e-9)


@pytest.mark.parametrize("distance", [1e6, 1e10, 1e30])
def test_far_entry_is_not_separation(distance):
    x, y = np.array([0.0, 1, 2, 3, 4, 5, 6, 7, distance]), np.array([0, 0, 1, 0, 1, 0, 1, 1, 1])
    fit, expected = ef.glm(ef.Bernoulli, x, y), sm.Logit(y[:8], sm.add_constant(x[:8])).fit(disp=0)
    assert fit.converged and fit.count == 9
    assert_allclose([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-8)
    assert_allclose(fit.predict(), [*expected.predict(), 1], 1e-8)
    assert_allclose(fit.log_likelihood, expected.llf, 1e-12)

    # On the other side it holds the slope near 0, where its score balances the others'.
    fit = ef.glm(ef.Bernoulli, x, np.r_[y[:8], 0])
    assert fit.converged
    assert_allclose(fit.coef[1] * distance, special.logit((y[:8] - 0.5) @ x[:8] / distance), 1e-3)


def test_far_row_is_not_collinearity():
    x = np.c_[[0.0, 1, 2, 3, 4, 1e10], [1.0, 0, 2, 1, 0, 1e10]]
    y = np.array([20.0, 9, 2, 3, 1, 0])
    fit = ef.glm(ef.Poisson, x, y)
    expected = sm.GLM(y[:5], sm.add_constant(x[:5]), sm.families.Poisson()).fit(tol=1e-13)
    assert fit.converged
    assert_allclose([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-8)


def test_class_that_one_level_lacks_has_probability_zero():
    x, y = np.repeat([0.0, 1.0], 6), np.array([0, 0, 1, 1, 1, 2, 0, 0, 1, 1, 1, 1])
    with pytest.warns(ef.FitWarning, match="'2: x0'"):
        fit = ef.glm(ef.Categorical, x, y)
    assert_allclose(fit.coef, [[0, 0], np.log([3 / 2, 4 / 3]), [-np.log(2), -INF]], 1e-10)
    assert_allclose(fit.stderr[1], np.sqrt([1 / 2 + 1 / 3, 1 + 1 / 3 + 1 / 4]), 1e-10)
    probabilities = np.array([[2, 3, 1], [2, 4, 0]]) / 6
    assert_allclose(fit.predict([0, 1]), probabilities, 1e-10)
    assert_allclose(fit.log_likelihood, special.xlogy(6 * probabilities, probabilities).sum())


def test_predictions_outside_the_span_of_collinear_columns_are_nan():
    x, y = np.c_[LEVELS[:, 0], 2 * LEVELS[:, 0] + 1], COUNTS + 1
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED.*'x1'"):
        fit = ef.glm(ef.Poisson, x, y)
    rows = np.array([[0, 1], [1, 3], [2, 5], [0, 3], [1, 3.01], [1, 1]])
    assert_allclose(fit.predict(rows), [2.5, 13, 13**2 / 2.5, NAN, NAN, NAN], 1e-10)
    fit = ef.glm(ef.Poisson, x * [1, 0], y)
    assert_allclose(
        fit.predict(rows * [1, 1e-9] * (rows[:, :1] > 0)), [2.5, NAN, NAN, 2.5, NAN, NAN]
    )


def test_rate_of_zero_has_a_gradient():
    x, y = np.arange(6.0), np.array([0, 0, 0, 2, 5, 9.0])
    gradient = jax.grad(lambda w: ef.glm(ef.Poisson, x, y, "identity", weights=w).coef[1])
    assert_allclose(gradient(np.ones(6)), jax.grad(lambda w: w @ y / (w @ x))(jnp.ones(6)), 0, 1e-6)
