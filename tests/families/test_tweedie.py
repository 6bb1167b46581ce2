"""The Tweedie, against its defining series in mpmath and SciPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import expfam_jax as ef
from tests.oracles import build_tweedie, draw_tweedie

pytestmark = pytest.mark.slow

RTOL = 1e-9  # The library's stated accuracy for a log-density.
POWERS, DISPERSIONS = (1.001, 1.1, 1.5, 1.9, 1.999), (0.01, 0.3, 100.0)


def sum_series(compute_factor, x, loc, dispersion, power):
    """Σ P(N = j) compute_factor(j α, β x), outwards from the largest term of the density."""
    x, loc, dispersion, power = map(mpmath.mpf, (x, loc, dispersion, power))
    rate, mode = (value ** (2 - power) / ((2 - power) * dispersion) for value in (loc, x))
    shape, total = (2 - power) / (power - 1), 0
    for indices in (itertools.count(int(mode) + 1), range(int(mode), 0, -1)):
        for j in indices:
            mass = mpmath.exp(j * mpmath.log(rate) - rate - mpmath.loggamma(j + 1))
            term = mass * compute_factor(j * shape, rate * shape * x / loc)
            total += term
            if term < 1e-25 * total:
                break
    return total


def compute_exact_log_prob(x, *params):
    def compute_kernel(a, y):
        return mpmath.exp(a * mpmath.log(y) - y - mpmath.loggamma(a))

    return mpmath.log(sum_series(compute_kernel, x, *params) / x)


def test_density_matches_the_series():
    cases = np.array([*itertools.product((1e-30, 0.7, 2.0, 40.0), [2.0], DISPERSIONS, POWERS)])
    with mpmath.workdps(35):
        expected = [float(compute_exact_log_prob(*case)) for case in cases]
    assert_allclose(ef.Tweedie(*cases.T[1:]).log_prob(cases[:, 0]), expected, RTOL, RTOL)


@pytest.mark.parametrize("power", [1.2, 1.999])
def test_density_tends_to_the_saddlepoint_at_small_dispersions(power):
    dispersion = np.geomspace(1e-15, 1e-5, 60)
    correction = dispersion * power * (3 - power) / 24
    expected = -np.log(2 * np.pi * dispersion) / 2 - correction
    ones = np.ones(60)
    assert_allclose(ef.Tweedie(ones, dispersion, power * ones).log_prob(ones), expected, RTOL)


def test_density_has_two_accurate_derivatives():
    def compute_log_prob(params):
        return ef.Tweedie(*params).log_prob(1.7)

    points = np.array([[2.0, 1.5, 1.4], [2.0, 0.02, 1.8]])
    differentiate = jax.jit(jax.vmap(jax.jacfwd(jax.value_and_grad(compute_log_prob))))
    units = np.eye(3, dtype=int)
    for point, gradient, hessian in zip(points, *differentiate(points), strict=True):

        def compute_exact(orders, point=point):
            with mpmath.workdps(40):
                function = functools.partial(compute_exact_log_prob, 1.7)
                return float(mpmath.diff(function, [*point], [*map(int, orders)], h=1e-9))

        assert_allclose(gradient, [compute_exact(i) for i in units], 1e-9)
        assert_allclose(hessian, [[compute_exact(i + j) for i in units] for j in units], 1e-8)


def test_tails_match_the_series():
    powers = (1.01, 1.5, 1.99)
    cases = np.array([*itertools.product((1e-9, 1.9, 9.0), [2.0], (0.05, 1.0, 1e6), powers)])

    def compute_exact_logs(x, loc, dispersion, power):
        args = x, loc, dispersion, power
        atom = mpmath.exp(-(mpmath.mpf(loc) ** (2 - power)) / ((2 - power) * dispersion))
        if x > loc:
            upper = sum_series(lambda a, y: mpmath.gammainc(a, y, regularized=True), *args)
            return float(mpmath.log1p(-upper)), float(mpmath.log(upper))
        lower = atom + sum_series(lambda a, y: mpmath.gammainc(a, 0, y, regularized=True), *args)
        return float(mpmath.log(lower)), float(mpmath.log1p(-lower))

    with mpmath.workdps(35):
        expected = np.array([compute_exact_logs(*case) for case in cases])
    assert_allclose(ef.Tweedie(*cases.T[1:]).log_cdf(cases[:, 0]), expected[:, 0], 1e-10)


def test_quantiles_invert_the_cdf_above_the_atom():
    oracle, levels = build_tweedie(2.0, 3.0, 1.6), np.array([0.1, 0.3, 0.35, 0.6, 0.999])
    x = np.asarray(ef.Tweedie(2.0, 3.0, 1.6).icdf(levels))
    assert_array_equal(x[:2], 0)
    assert_allclose(oracle.cdf(x[2:]), levels[2:], 1e-11)


def test_draws_have_unbiased_gradients():
    def compute_moments(params):
        x = ef.Tweedie(*params).sample(jax.random.key(0), 20_000)
        return jnp.stack([x.mean(), x.var()])

    loc, dispersion, power = params = np.array([2.0, 1.25, 1.375])
    variance = dispersion * loc**power
    expected = [[1, 0, 0], variance * np.array([power / loc, 1 / dispersion, np.log(loc)])]
    assert_allclose(jax.jacfwd(compute_moments)(params), expected, 0.08, 0.03)


@pytest.mark.parametrize("params", [(2.0, 1.5, 1.5), (3e6, 4e5, 1.1), (1e-4, 2.0, 1.85)])
def test_fit_maximizes_the_likelihood(params, rng):
    x = draw_tweedie(rng, *params, 300)
    fit = ef.fit(ef.Tweedie, x)

    def compute_loss(point):
        return -build_tweedie(x.mean(), np.exp(point[0]), point[1], 60).logpdf(x).sum()

    start = [np.log(fit.params["dispersion"]) + 0.01, float(fit.params["power"])]
    best = optimize.minimize(compute_loss, start, method="Nelder-Mead", tol=1e-7)
    assert fit.converged
    assert_allclose([*fit.params.values()], [x.mean(), np.exp(best.x[0]), best.x[1]], 1e-5)
    assert_allclose(fit.log_likelihood, -best.fun, 1e-11)


@pytest.mark.parametrize(("loc", "dispersion", "power"), [(2.0, 0.4, 1.02), (3e4, 3e3, 1.008)])
def test_fit_near_a_power_of_1_reaches_the_highest_maximum(loc, dispersion, power, rng):
    x = draw_tweedie(rng, loc, dispersion, power, 300)
    fit = ef.fit(ef.Tweedie, x)

    def compute_loss(logs):
        oracle = build_tweedie(x.mean(), dispersion * np.exp(logs[0]), 1 + np.exp(logs[1]), 40)
        return -oracle.logpdf(x).sum()

    best = optimize.minimize(compute_loss, [0, np.log(power - 1)], method="Nelder-Mead", tol=1e-7)
    assert fit.converged
    assert_allclose(fit.log_likelihood, -best.fun, 1e-10)


@pytest.mark.parametrize(
    "x",
    [np.zeros(300), np.full(300, 2.5), stats.lognorm(1).ppf((np.arange(300) + 0.5) / 300)],
    ids=["zeros", "constant", "power of 2"],
)
def test_fit_reports_data_without_an_estimate(x):
    with pytest.warns(ef.FitWarning):
        assert ef.fit(ef.Tweedie, x).status == ef.Status.NO_MLE
