"""Statuses for results that rounding changes, and the parameter forms of a posterior."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from expfam_jax.models.regression import recovery

TIMESTAMP = 1.7e9 + 60
EXPECTED_STATUS = [ef.Status.NOT_CONVERGED, ef.Status.CONVERGED]


@pytest.mark.parametrize("method", ["exact", "laplace"])
def test_float32_posterior_is_flagged_only_if_shifted(method):
    x = np.array([TIMESTAMP, 100.1]) + np.linspace(-9, 9, 50)[:, None]
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="1 of 2.*x64"):
        family = ef.Normal.given(scale=np.array([10.0, 0.007]))
        prior = ef.Normal(np.array([1.7e9, 0.0]), 1e6)
        assert_array_equal(
            ef.posterior(family, x, prior=prior, method=method).status, EXPECTED_STATUS
        )


def test_float32_posterior_is_flagged_at_huge_counts():
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="x64"):
        result = ef.posterior(ef.Poisson, np.array([[1e16, 1e9]]), prior=ef.Gamma(2.0, 1.0))
    assert_array_equal(result.status, EXPECTED_STATUS)


@pytest.mark.slow
def test_float32_regression_is_flagged_without_a_refit(monkeypatch):
    monkeypatch.setattr(recovery, "_recover_compiled", None)
    x, noise = np.linspace(-1, 1, 50), np.sin(np.arange(50))
    y = np.column_stack([TIMESTAMP + noise, 100.1 + noise, 0.1 + 0.3 * x])
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="1 of 3.*x64"):
        result = ef.glm(ef.Normal, x, y)
    assert_array_equal(result.status, [*EXPECTED_STATUS, ef.Status.CONVERGED])
    assert_allclose(result.coef, np.polyfit(x, y, 1)[::-1].T, 1e-4)
    assert np.isfinite(result.stderr).all()


def test_posterior_is_a_scan_carry(dtype):
    family = ef.MultivariateNormal.given(covariance_matrix=np.eye(2, dtype=dtype))
    factor, x = np.array([[2, 0], [1, 1]], dtype), np.arange(6, dtype=dtype).reshape(3, 1, 2)
    prior = ef.MultivariateNormal(np.zeros(2, dtype), scale_tril=factor)

    def update_posterior(dist, rows):
        result = ef.posterior(family, rows, prior=dist)
        return result.dist, result.status

    actual, status = jax.lax.scan(update_posterior, prior, x)
    covariance = np.linalg.inv(np.linalg.inv(factor @ factor.T) + 3 * np.eye(2))
    assert_array_equal(status, 0)
    assert_allclose(actual.scale_tril, np.linalg.cholesky(covariance), 1e-5)
    assert_allclose(actual.loc, covariance @ x.sum((0, 1)), 1e-5)


@pytest.mark.slow
def test_binomial_log_likelihood_at_huge_counts_matches_scipy():
    x = 5e11 + np.array([-4e5, 1e5, 3e5])
    result = ef.fit(ef.Binomial.given(total_count=1e12), x)
    assert_allclose(result.log_likelihood, np.log(stats.binom.pmf(x, 1e12, 0.5)).sum(), 1e-8)
