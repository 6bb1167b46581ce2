"""Fits that also estimate a constant."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef


@pytest.mark.slow
def test_weibull_solves_its_score_equation_at_any_scale(rng):
    shapes, scales = 10 ** rng.uniform(-1, 3, 30), 10 ** rng.uniform(-9, 9, 30)
    x = scales * rng.weibull(shapes, (8, 30))
    x[:, 0] = 2.5
    with pytest.warns(ef.FitWarning, match="1 of 30"):
        fit = ef.fit(ef.Weibull, x)
    assert fit.status[0] == ef.Status.NO_MLE
    for logs, k in zip(np.log(x.T[1:]), np.asarray(fit.params["concentration"])[1:], strict=True):
        logs = logs - logs.mean()
        expected = optimize.brentq(lambda k, t=logs: special.softmax(k * t) @ t - 1 / k, 1e-3, 1e5)
        assert_allclose(k, expected, 1e-9)


@pytest.mark.slow
def test_negative_binomial_inside_and_on_the_boundary():
    x = np.c_[[0, 5, 1, 9, 2, 14], [2, 3, 3, 3, 4, 3], [0] * 6]
    fit = ef.fit(ef.NegativeBinomial, x)
    assert fit.status.tolist() == [ef.Status.CONVERGED, ef.Status.BOUNDARY, ef.Status.BOUNDARY]

    def compute_score(r):
        return np.mean(special.digamma(x[:, 0] + r) - special.digamma(r)) - np.log1p(31 / 6 / r)

    assert_allclose(fit.params["loc"], [31 / 6, 3, 0], 1e-12)
    assert_allclose(
        fit.params["concentration"],
        [optimize.brentq(compute_score, 0.01, 99), np.inf, np.inf],
        1e-9,
    )
    assert_allclose(fit.log_likelihood[1], -9.263217691794, 1e-12)
    assert_allclose(fit.dist.cdf(2)[1], stats.poisson(3).cdf(2), 1e-12)
    # The likelihood's slope in 1/concentration is n(mean − variance)/2 there.
    assert_allclose(fit.confint()["concentration"][0][1], 2 * 8 / stats.norm.ppf(0.975) ** 2, 1e-3)


@pytest.mark.slow
def test_the_solver_finds_the_boundary_without_a_hint():
    fit = ef.fit(ef.NegativeBinomial.given(loc=3.0), [2, 3, 3, 3, 4, 3])
    assert (fit.status, fit.params["concentration"]) == (ef.Status.BOUNDARY, np.inf)


@pytest.mark.slow
def test_a_prior_on_the_constant():
    x = np.array([2, 3, 3, 3, 4, 3])
    fit = ef.fit(ef.NegativeBinomial, x, prior={"concentration": ef.Gamma(2.0, 0.1)})

    def compute_slope(r):
        return np.sum(special.digamma(x + r) - special.digamma(r) - np.log1p(3 / r)) + 1 / r - 0.1

    assert_allclose(fit.params["concentration"], optimize.brentq(compute_slope, 1, 99), 1e-9)


@pytest.mark.slow
def test_gradients_pass_a_failed_neighbour(rng):
    x = np.c_[rng.weibull(2.0, 8), np.full(8, np.nan)]

    def total(x):
        fit = ef.fit(ef.Weibull, x)
        return fit.params["concentration"][0] + fit.stderr["scale"][0]

    value, step = jax.jit(jax.value_and_grad(total)), np.c_[rng.normal(size=8), np.zeros(8)] * 1e-6
    compute_slope = np.asarray(value(x)[1])
    assert np.all(compute_slope[:, 1] == 0)
    assert_allclose(
        np.sum(compute_slope * step), (value(x + step)[0] - value(x - step)[0]) / 2, 1e-6
    )


def test_laplace_is_the_weighted_median(rng):
    x, weights = np.round(rng.normal(size=(9, 200)) * 4) ** 5, rng.integers(0, 4, (9, 200))
    weights[:2], x[0], x[1] = 1, -1e-3, 1e12
    fit = ef.fit(ef.Laplace, np.where(weights, x, np.nan), weights=weights)
    expected = np.array(
        [stats.laplace.fit(np.repeat(*pair)) for pair in zip(x.T, weights.T, strict=True)]
    )
    assert_allclose([*fit.params.values()], expected.T, 1e-12)
    assert_allclose(fit.stderr["loc"], expected[:, 1] / np.sqrt(weights.sum(0)), 1e-12)


def test_pareto_starts_at_the_least_observation():
    x = np.array([3.0, 2.0, 5.0, 9.0])
    fit, alpha = ef.fit(ef.Pareto, x), 4 / np.log(x / 2).sum()
    assert_allclose([*fit.params.values()], [2, alpha], 1e-14)
    assert_allclose(fit.confint(0.9)["scale"], [2 * 0.1 ** (1 / (4 * alpha)), 2], 1e-12)
    compute_slope = jax.jit(jax.grad(lambda x: ef.fit(ef.Pareto, x).params["alpha"]))(x)
    assert_allclose(compute_slope, -(alpha**2) / 4 * (1 / x - 2 * (x == 2)), 1e-12)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="index 1 is outside the support of Pareto"):
        ef.fit(ef.Pareto, [3.0, -2.0, 5.0, 9.0])
    with pytest.raises(ValueError, match="not smooth in loc"):
        ef.fit(ef.Laplace, [1.0, 2.0], prior={"loc": ef.Normal(0.0, 1.0)})
    x = np.ones((8, 30))
    x[3, 4] = 0
    with pytest.raises(ValueError, match=r"index \(3, 4\) makes"):
        ef.fit(ef.Weibull, x)


@pytest.mark.slow
def test_divergences_across_constants():
    got = ef.kl_divergence(ef.Laplace(0.0, 1.0), ef.Laplace([0.0, 1.5], 2.0))
    assert_allclose(got, np.log(2) - 1 + (np.array([0, 1.5]) + np.exp([0, -1.5])) / 2, 1e-12)
    got = ef.kl_divergence(ef.Pareto(2.0, 3.0), ef.Pareto([1.0, 2.001], 2.0))
    assert_allclose(got, [np.log(6) - 1 / 3, np.inf], 1e-12)

    def compute_divergence(k):
        return (
            np.log(2 / k)
            + k * np.log(2)
            - (2 - k) * np.euler_gamma / 2
            + special.gamma(1 + k / 2) / 2**k
            - 1
        )

    ours = jax.jit(
        jax.value_and_grad(lambda k: ef.kl_divergence(ef.Weibull(1.0, 2.0), ef.Weibull(2.0, k)))
    )
    for k in (2.0, 3.0):
        compute_slope = (compute_divergence(k + 1e-5) - compute_divergence(k - 1e-5)) / 2e-5
        assert_allclose(ours(k), [compute_divergence(k), compute_slope], 1e-9)


@pytest.mark.slow
def test_the_curvature_of_a_laplace_divergence():
    bend = jax.jit(
        jax.hessian(lambda m: ef.kl_divergence(ef.Laplace(0.0, 1.0), ef.Laplace(m, 1.0)))
    )
    assert_allclose([bend(0.5), bend(0.0)], np.exp([-0.5, 0]), 1e-8)


def test_a_pareto_holds_its_own_minimum_in_float32():
    x = [1.1, 2.3, 1.7, 5.0]
    with jax.enable_x64(False):
        fit = ef.fit(ef.Pareto.given(alpha=2.0), x)
        assert_allclose(fit.dist.log_prob(x), stats.pareto(2, scale=1.1).logpdf(x), 1e-5)
        assert_allclose(fit.covariance, [[(1.1 / 8) ** 2]], 1e-6)


def test_a_missing_value_leaves_other_order_statistics_their_gradients():
    x = np.array([[1.0, 2], [2, np.nan], [4, 3]])
    compute_slope = jax.jit(jax.grad(lambda x: ef.fit(ef.Pareto, x).params["alpha"][0]))(x)
    assert compute_slope[:, 1].tolist() == [0, 0, 0]
