"""Priors whose weight depends on an estimated dispersion, and priors with a mode of their own."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn import linear_model

import expfam_jax as ef

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(3)
X = RNG.normal(size=(40, 3))
DESIGN, SIGNAL, NOISE = sm.add_constant(X), X @ [1.0, -0.5, 0.0], RNG.normal(size=40)
Y = 1 + SIGNAL + NOISE


def find_ridge_mode(y, prior_scale):
    """The global joint mode, by a search along the ridge path."""
    penalty = np.diag([0, 1, 1, 1]) / prior_scale**2

    def solve_ridge(log_variance):
        return np.linalg.solve(DESIGN.T @ DESIGN + np.exp(log_variance) * penalty, DESIGN.T @ y)

    def compute_score(log_variance):
        return log_variance - np.log(np.mean((y - DESIGN @ solve_ridge(log_variance)) ** 2))

    def compute_loss(log_variance):
        coef = solve_ridge(log_variance)
        return 40 * (log_variance + np.exp(-compute_score(log_variance))) + coef @ penalty @ coef

    nearest = min(np.arange(-30, 5, 0.02), key=compute_loss)
    log_variance = optimize.brentq(compute_score, nearest - 0.04, nearest + 0.04, xtol=1e-14)
    variance = np.exp(log_variance)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / variance + penalty)
    return solve_ridge(log_variance), variance, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize(
    ("noise", "prior_scale"), [(1.0, 0.3), (1.0, 0.01), (1e-2, 0.08), (1e-2, 0.03), (1e-5, 1.0)]
)
def test_ridge_is_the_global_joint_mode_in_any_units(noise, prior_scale):
    y, units = 1 + SIGNAL + noise * NOISE, np.array([1, 1e-40, 1e40])
    fit = ef.glm(
        ef.Normal, X, np.outer(y, units), prior=ef.Normal(0.0, prior_scale * units[:, None])
    )
    coef, variance, stderr = find_ridge_mode(y, prior_scale)
    assert fit.converged.all()
    assert_allclose(fit.coef / units[:, None], [coef] * 3, 1e-8, 1e-12)
    assert_allclose(fit.stderr / units[:, None], [stderr] * 3, 1e-8)
    assert_allclose(fit.params["scale"] / units, variance**0.5, 1e-8)


def test_lasso_is_scikit_learns_at_the_estimated_variance():
    fit = ef.glm(ef.Normal, X, Y, prior=ef.Laplace(0.0, 0.08))
    variance = np.mean((Y - DESIGN @ fit.coef) ** 2)
    expected = linear_model.Lasso(float(variance) / (40 * 0.08), tol=1e-14).fit(X, Y)
    assert fit.converged and fit.coef[3] == 0 and fit.coef[1] > 0
    assert_allclose(fit.coef, [expected.intercept_, *expected.coef_], 0, 1e-11)
    assert_allclose(fit.dispersion, variance, 1e-12)


def test_gamma_concentration_is_estimated_jointly():
    y = np.random.default_rng(0).gamma(1.5, np.exp(SIGNAL / 2))
    fit = ef.glm(ef.Gamma, X, y, "log", prior=ef.Normal(0.0, 0.2))

    def compute_log_likelihood(point):
        shape = np.exp(point[-1])
        return stats.gamma.logpdf(y, shape, scale=np.exp(DESIGN @ point[:4]) / shape).sum()

    def compute_loss(point):
        return -compute_log_likelihood(point) - stats.norm.logpdf(point[1:4], 0, 0.2).sum()

    actual = np.r_[fit.coef, np.log(fit.params["concentration"])]
    assert_allclose(
        actual, optimize.minimize(compute_loss, np.zeros(5), jac="3-point", tol=1e-9).x, 0, 1e-7
    )
    assert_allclose(fit.log_likelihood, compute_log_likelihood(actual), 1e-12)


def test_sandwich_is_the_sum_of_squared_influences():
    """That holds only if both include the effect of each weight on the dispersion."""

    def fit_ridge(weights):
        fit = ef.glm(ef.Normal, X, Y, weights=weights, prior=ef.Normal(0.0, 0.2), errors="sandwich")
        return fit.coef[1], fit.stderr[1]

    weights, step = np.ones(40), 1e-6 * np.eye(40)[7]
    influence, stderr = jax.grad(fit_ridge, has_aux=True)(weights)
    difference = fit_ridge(weights + step)[0] - fit_ridge(weights - step)[0]
    assert_allclose(influence[7], difference / 2e-6, 1e-6)
    assert_allclose(stderr, np.linalg.norm(influence), 1e-10)


def test_columns_that_interpolate_leave_no_mode():
    with pytest.warns(ef.FitWarning, match=r"NO_MLE.*given\(scale=1.0\)"):
        fit = ef.glm(ef.Normal, X[:3], Y[:3], prior=ef.Normal(0.0, 10.0))
    assert_allclose(DESIGN[:3] @ fit.coef, Y[:3], 1e-6)
    assert_array_equal(fit.stderr, np.nan)


@pytest.mark.parametrize("prior_scale", [2e-2, 1e-4])
def test_heavy_tailed_prior_gives_the_global_mode(prior_scale):
    x = X[:, 0] - X[:, 0].mean()
    fit = ef.glm(ef.Normal.given(scale=1.0), x, x, prior=ef.StudentT(3.0, 0.0, prior_scale))
    grid = np.linspace(-0.1, 1.1, 120_001)
    loss = x @ x * (grid - 1) ** 2 / 2 - stats.t.logpdf(grid, 3, 0, prior_scale)
    assert_allclose(fit.coef[1], grid[loss.argmin()], 0, 1e-5)
