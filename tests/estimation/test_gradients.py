"""Implicit derivatives of fits, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import expfam_jax as ef
from tests.catalogue import PlainGamma

X = np.array([0.7, 1.9, 0.4, 3.1, 1.2])
WEIGHTS = np.array([1.0, 2.0, 0.5, 1.5, 1.0])


def estimate_shape(x, weights):
    return ef.fit(ef.Gamma, x, weights=weights).params["concentration"]


def compute_central_differences(function, point, step=1e-5):
    steps = step * np.eye(len(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in steps])


@pytest.mark.slow
def test_second_derivatives_match_differences_in_every_mode_and_precision(dtype):
    def estimate_parameter(v):
        return estimate_shape(v[:5], v[5:])

    point = np.r_[X, WEIGHTS]
    with jax.enable_x64(True):
        gradient = compute_central_differences(estimate_parameter, point)
        hessian = compute_central_differences(jax.jit(jax.grad(estimate_parameter)), point)
    point, atol = jnp.asarray(point, dtype), 1e-7 if dtype is np.float64 else 3e-5
    for inner in (jax.jacfwd, jax.jacrev):
        assert_allclose(inner(estimate_parameter)(point), gradient, atol=atol)
        for outer in (jax.jacfwd, jax.jacrev):
            assert_allclose(jax.jit(outer(inner(estimate_parameter)))(point), hessian, atol=atol)


def test_third_derivative_matches_closed_form():
    third = jax.grad(jax.grad(jax.grad(lambda t: ef.fit(ef.Exponential, X + t).params["rate"])))
    assert_allclose(jax.jit(third)(0.0), -6 / X.mean() ** 4, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "to_observations"),
    [
        (PlainGamma, lambda v: jnp.exp(v[:, 0])),
        (ef.Normal, lambda v: v[:, 0]),
        (ef.Dirichlet, jax.nn.softmax),
        (ef.MultivariateNormal, lambda v: v),
    ],
    ids=["plain", "Normal", "Dirichlet", "MultivariateNormal"],
)
def test_gradients_of_all_outputs_match_differences_for_each_hessian_solver(
    family, to_observations, rng
):
    @jax.jit
    def compute_outputs(v, weights):
        fit = ef.fit(family, to_observations(v), weights=weights)
        return fit.params, fit.stderr, fit.log_likelihood

    check_grads(
        compute_outputs, (rng.normal(size=(12, 5)), rng.uniform(1, 2, 12)), 1, ["rev"], eps=1e-6
    )


@pytest.mark.slow
def test_second_derivative_through_conjugate_gradients_matches_closed_form(rng):
    x = rng.normal(size=(9, 2))

    def sum_covariance(t):
        return ef.fit(ef.MultivariateNormal, t * x).params["covariance_matrix"].sum()

    assert_allclose(
        jax.jit(jax.grad(jax.grad(sum_covariance)))(1.5), 2 * np.cov(x.T, bias=True).sum(), 1e-10
    )


@pytest.mark.slow
def test_derivatives_in_fixed_params_and_priors_match_closed_forms(dtype):
    def estimate_parameter(v):
        family = ef.Gamma.given(concentration=v[0])
        return ef.fit(family, X, prior=ef.Gamma(v[1], v[2])).params["rate"]

    def compute_closed_form(v):
        return (5 * v[0] + v[1] - 1) / (X.sum() + v[2])

    point = jnp.array([2.0, 3.0, 0.5])
    assert_allclose(
        jax.jit(jax.hessian(estimate_parameter))(point),
        jax.hessian(compute_closed_form)(point),
        1e-5,
        1e-7,
    )
    derivative = jax.grad(
        lambda n: ef.fit(ef.Binomial.given(total_count=n), [2, 4]).params["probs"]
    )(10.0)
    assert_allclose(derivative, -0.03, 1e-6)


def test_gradient_reaches_the_closure_of_a_prior_function(dtype):
    def estimate_parameter(penalty):
        return ef.fit(ef.Poisson, [4, 2], prior=lambda p: -penalty * p["rate"]).params["rate"]

    assert_allclose(
        jax.vmap(jax.grad(estimate_parameter))(jnp.array([1.0, 2.0])), [-6 / 9, -6 / 16], 1e-6
    )


@pytest.mark.parametrize("family", [ef.Gamma, ef.Normal])
def test_invalid_elements_and_masked_entries_do_not_affect_gradients(family, dtype):
    invalid = np.c_[X, np.r_[np.nan, X[1:]], np.r_[0, X[1:]], np.r_[np.inf, X[1:]], np.ones(5)]
    x = jnp.asarray(np.r_[invalid, np.full((1, 5), np.nan)], dtype)
    weights, mask = jnp.asarray(np.r_[WEIGHTS, 1], dtype), np.arange(6) < 5

    def sum_first_fit(x, weights, mask):
        fit = ef.fit(family, x, weights=weights, where=mask)
        return sum(
            leaf[0] for leaf in jax.tree.leaves((fit.params, fit.stderr, fit.log_likelihood))
        )

    gradient = jax.jit(jax.grad(sum_first_fit, (0, 1)))
    x_gradient, weight_gradient = gradient(x, weights, mask)
    clean_x, clean_weights = gradient(jnp.nan_to_num(x[:, [0] * 5]), weights, mask)
    assert np.isfinite(x_gradient).all()
    assert np.isfinite(weight_gradient).all()
    assert_allclose(x_gradient, clean_x, 1e-6)
    assert_allclose(weight_gradient, clean_weights, 1e-6)
    assert not x_gradient[5].any()


def test_gradient_is_exact_at_a_zero_weight_and_on_the_boundary():
    derivative = jax.grad(
        lambda w: ef.fit(ef.Poisson, [[1, 0], [4, 0]], weights=w).params["rate"].sum()
    )
    assert_allclose(derivative(jnp.array([2.0, 0.0])), [0, 1.5], atol=1e-14)


@pytest.mark.slow
def test_interval_gradient_is_unaffected_by_an_element_on_the_boundary():
    def compute_lower_end(weights, x):
        fit = ef.fit(ef.Poisson, x, weights=weights)
        return fit.confint()["rate"][0][0] + fit.log_likelihood[0]

    x = np.array([[1, 0], [2, 0], [0, 0]])
    expected = compute_central_differences(
        lambda weights: compute_lower_end(weights, x), np.ones(3)
    )
    assert_allclose(jax.jit(jax.grad(compute_lower_end))(jnp.ones(3), x), expected, 1e-7)


def test_vmap_and_scan_match_the_batch(dtype, rng):
    x = jnp.asarray(rng.gamma(2.0, size=(3, 20)), dtype)
    expected = ef.fit(ef.Gamma, x, axis=1)
    mapped = jax.vmap(lambda row: ef.fit(ef.Gamma, row))(x)
    scanned = jax.lax.map(lambda row: ef.fit(ef.Gamma, row), x)
    for fit in (mapped, scanned):
        assert_allclose(fit.params["rate"], expected.params["rate"], 1e-6)
        assert_allclose(fit.bic, expected.bic, 1e-6)
        assert_allclose(fit.covariance, expected.covariance, 1e-6)
