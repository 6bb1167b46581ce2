import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.numerics import special
from expfam_jax.numerics.elementary import log_p, log_rising_p, sine_p

mp.mp.dps = 60
GRID = np.r_[np.geomspace(1e-8, 1e12, 60), 1, 2, 9.999, 10, 10.001]


def differentiate_log_gamma(order, x):
    return mp.loggamma(x) if order == 0 else mp.polygamma(order - 1, x)


def test_log_matches_numpy_on_every_kind_of_number(rng):
    x = np.r_[np.exp(rng.uniform(-744, 709, 5000)), 1 + rng.normal(size=1000) * 1e-3, 5e-324, 1]
    assert_allclose(jax.jit(log_p.bind)(x), np.log(x), 4e-16)
    special_values = np.array([0.0, -0.0, -1.0, np.inf, -np.inf, np.nan])
    assert_array_equal(
        jax.jit(log_p.bind)(special_values), [-np.inf, -np.inf, np.nan, np.inf, np.nan, np.nan]
    )


@pytest.mark.parametrize("order", range(6))
def test_log_gamma_and_its_derivatives_match_mpmath(order):
    function = special.log_gamma
    for _ in range(order):
        function = jax.grad(function)
    expected = [float(differentiate_log_gamma(order, mp.mpf(x))) for x in GRID]
    assert_allclose(
        jax.jit(jax.vmap(function))(GRID), expected, 1e-14 * 4**order, 1e-14 * (order < 2)
    )


@pytest.mark.parametrize("order", range(4))
def test_log_rising_does_not_cancel(order):
    x = np.geomspace(10, 1e14, 30)
    expected = [
        float(
            differentiate_log_gamma(order, mp.mpf(v) + 0.25)
            - differentiate_log_gamma(order, mp.mpf(v))
        )
        for v in x
    ]
    assert_allclose(
        log_rising_p.bind(jnp.asarray(x), jnp.full(30, 0.25), order=order), expected, 1e-12
    )


def test_log_multivariate_beta_is_accurate_with_and_without_a_dominant_entry():
    alpha = np.array([[1e12, 2.0, 0.5], [3.0, 3.0, 3.0], [1e-5, 40.0, 1e-3]])
    expected = [mp.fsum(map(mp.loggamma, row)) - mp.loggamma(mp.fsum(row)) for row in alpha]
    assert_allclose(special.log_multivariate_beta(alpha), np.array(expected, float), 1e-14)


def test_hessians_are_accurate_in_the_tails():
    tiny = np.exp(-50)
    assert_allclose(
        jax.vmap(jax.hessian(special.softplus))(jnp.array([-50.0, 0, 50])), [tiny, 0.25, tiny]
    )
    assert_allclose(
        jax.hessian(special.logsumexp)(jnp.array([50.0, 0])), [[tiny, -tiny], [-tiny, tiny]]
    )


def test_sine_and_its_derivative_match_numpy(rng):
    x = rng.normal(size=500) * 10 ** rng.uniform(-3, 7, 500)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(sine_p.bind)))(x)
    assert_allclose([value, slope], [np.sin(x), np.cos(x)], 0, 4e-16)


def test_log_rising_is_accurate_for_steps_of_either_sign():
    x, step = np.array([30.0, 30.0, 3.0]), np.array([-25.0, -5.0, 20.0])
    expected = [float(mp.loggamma(a + b) - mp.loggamma(a)) for a, b in zip(x, step, strict=True)]
    assert_allclose(special.log_rising(x, step), expected, 1e-14)
