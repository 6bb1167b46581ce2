"""Fits whose sufficient statistics cancel, against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef


def fit_gamma_exactly(x, weights):
    """Compute the shape and the log-likelihood with 60 digits."""
    with mp.workdps(60):
        count = mp.fsum(weights)
        mean, mean_log = (mp.fdot(weights, terms) / count for terms in (x, map(mp.log, x)))
        log_ratio = mp.log(mean) - mean_log
        shape = mp.findroot(
            lambda a: (mp.log(a) - mp.psi(0, a)) / log_ratio - 1, (0.5 / log_ratio, 0.6 / log_ratio)
        )
        value = shape * (mp.log(shape) - log_ratio - 1) - mean_log - mp.loggamma(shape)
        return float(shape), float(count * value)


@pytest.mark.slow
def test_large_shapes_keep_their_digits_in_groups_with_weights(rng):
    shapes = np.repeat([3.0, 1e6, 1e10], 20)
    x, weights = rng.gamma(shapes, 1e-3), rng.integers(0, 3, 60).astype(float)
    fit = ef.fit(ef.Gamma, x, weights=weights, groups=shapes)
    expected = [
        fit_gamma_exactly(*pair)
        for pair in np.stack([x, weights]).reshape(2, 3, 20).swapaxes(0, 1).tolist()
    ]
    assert fit.converged.all()
    assert_allclose(np.c_[fit.params["concentration"], fit.log_likelihood], expected, rtol=1e-11)


@pytest.mark.slow
def test_log_likelihood_of_huge_counts_matches_mpmath(rng):
    x = np.round(rng.normal(1e14, 1e7, 20))
    with mp.workdps(60):
        rate = mp.fsum(x) / len(x)
        expected = mp.fsum(k * mp.log(rate) - rate - mp.loggamma(k + 1) for k in x)
    assert_allclose(ef.fit(ef.Poisson, x).log_likelihood, float(expected), rtol=1e-11)


def test_summary_that_has_lost_digits_gives_a_status_or_nan(rng):
    summary = ef.summarize(ef.Gamma, rng.gamma(1e10, size=20))
    with pytest.warns(ef.FitWarning, match="six digits"):
        fit = ef.fit(ef.Gamma, summary)
    assert fit.status == ef.Status.NOT_CONVERGED and np.isnan(fit.log_likelihood)
    counts = jax.jit(lambda x: ef.fit(ef.Poisson, x))(np.array([1e14, 1e14 + 2e7]))
    assert counts.converged and np.isnan(counts.log_likelihood)


def test_location_that_float32_cannot_hold_gives_a_status():
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="x64"):
        fit = ef.fit(ef.Normal, np.linspace(-10, 10, 101)[:, None] + np.array([60, 1.7e9 + 60]))
    assert fit.status.tolist() == [ef.Status.CONVERGED, ef.Status.NOT_CONVERGED]


@pytest.mark.slow
def test_mixture_with_large_rounding_error_has_a_status(rng):
    key, clusters = jax.random.key(0), rng.normal(np.repeat([0, 9], 30))
    with pytest.warns(ef.FitWarning, match="rounding"):
        fit = ef.fit_mixture(key, ef.Poisson, np.round(1e12 + 1e6 * clusters), 2)
    assert np.isnan(fit.log_likelihood)
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="x64"):
        assert not ef.fit_mixture(key, ef.Normal, 1.7e9 + 10 * clusters, 2).converged


@pytest.mark.slow
def test_regression_log_likelihood_of_huge_counts_matches_mpmath(rng):
    y = np.round(rng.normal(1e12, 1e6, 20))
    result = ef.glm(ef.Poisson, np.repeat([0.0, 1.0], 10), y)
    with mp.workdps(60):
        rates = [mp.fsum(half) / 10 for half in y.reshape(2, 10) for _ in half]
        pairs = zip(y, rates, strict=True)
        expected = float(mp.fsum(k * mp.log(r) - r - mp.loggamma(k + 1) for k, r in pairs))
    traced = jax.jit(lambda result: result.log_likelihood)(result)
    assert_allclose([result.log_likelihood, traced], expected, rtol=1e-9)
