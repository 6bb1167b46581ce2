"""The fast paths agree with direct computations, and detect when they do not apply."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.numerics import quadrature, special
from expfam_jax.numerics.differences import compute_forward_differences


@mp.workdps(60)
def test_forward_differences_do_not_cancel():
    def evaluate_function(t, x, step, gamma=special.log_gamma, log=jnp.log):
        return gamma(x + step * t) - 3 * log(2 * x - t / 4) + (t / x) ** 2 - x * t / 1e12

    def compute_expected(x, step):
        f = [evaluate_function(mp.mpf(t), mp.mpf(x), step, mp.loggamma, mp.log) for t in range(3)]
        return float(f[1] - f[0]), float(mp.expm1(f[2] - 2 * f[1] + f[0]))

    x, step = np.array([[0.3, 1], [1e12, 1], [2.5, -1], [1e9, -1], [7, 0], [3, 0.5]]).T
    actual = jax.jit(
        jax.vmap(
            lambda x, step: compute_forward_differences(
                lambda t: evaluate_function(t, x, step), True
            )
        )
    )(x, step)
    first, excess = np.transpose([*map(compute_expected, x, step, strict=True)])
    assert_allclose(actual.first, first, 1e-14)
    assert_allclose(actual.ratio * np.exp(actual.exponent), np.exp(first), 1e-14)
    assert_allclose(actual.excess, excess, 1e-13)


def test_forward_differences_reject_unsupported_functions():
    for function in (jnp.exp, lambda t: t**3, lambda t: t * jnp.log(t + 1), lambda t: jnp.abs(t)):
        assert jax.eval_shape(lambda f=function: compute_forward_differences(f)) is None


def test_unit_step_keeps_its_derivative():
    slope = jax.jit(jax.grad(lambda k: ef.Weibull(2.0, k).mean()))(1.0)
    assert_allclose(slope, -2 * (1 - np.euler_gamma), 1e-13)


def test_trapezoid_rule_reports_failure_on_nonsmooth_densities():
    @jax.vmap
    def compute_second_moment(power):
        def compute_log_density(x):
            return -(jnp.abs(x - 0.3) ** power) - jnp.log(2.0) - special.log_gamma(1 + 1 / power)

        grid = quadrature.create_line_grid(compute_log_density, jnp.zeros(()))
        return quadrature.compute_trapezoid_mean(
            lambda x: (jnp.exp(compute_log_density(x)), x * x), grid, 1e-15
        )

    value, is_accurate = jax.jit(compute_second_moment)(np.array([2.0, 4.0, 1.0, 2.5]))
    assert is_accurate.tolist() == [True, True, False, False]
    assert_allclose(value[:2], stats.gennorm([2, 4]).var() + 0.09, 1e-14)


@pytest.mark.slow
def test_entropy_is_accurate_when_part_of_a_batch_needs_the_fallback_rule():
    loc, k = np.array([3.0, 400.0, 2000.0]), np.array([2.0, 300.0, 0.7])
    mass = stats.nbinom(k, k / (k + loc)).logpmf(np.arange(200_000)[:, None])
    assert_allclose(ef.NegativeBinomial(loc, k).entropy(), -(np.exp(mass) * mass).sum(0), 1e-11)


def test_logsumexp_is_accurate_with_ties():
    x = np.array([[2.0, 2.0, -1.0], [0.0, -80.0, -np.inf]])
    assert_allclose(special.logsumexp(x), [np.log(2 * np.e**2 + 1 / np.e), np.exp(-80)], 1e-15)
