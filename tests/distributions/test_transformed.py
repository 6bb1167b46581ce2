"""Transformed families, products, and a Gaussian's marginals, conditionals and affine maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.backend.forms import Form, classify_form


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (lambda y: 3 - y / 2, Form.AFFINE),
        (lambda y: 2 / jnp.sqrt(y) * y**2.5, Form.POWER),
        (lambda y: 3 * 10 ** (y + 1), Form.EXPONENTIAL),
        (lambda y: jnp.log(2 * y * y) + 1, Form.LOGARITHMIC),
        (lambda y: jnp.exp(y) + 1, Form(0)),
        (lambda y: jnp.where(y > 1e9, 2 * y, y), Form(0)),
        (lambda y: y * jnp.exp(y), Form(0)),
    ],
)
def test_traced_form_of_a_map_is_classified(function, form):
    assert classify_form(function, jnp.ones(())) == form


@pytest.mark.slow
def test_decreasing_map_of_a_weibull_matches_the_gumbel(rng):
    gumbel = ef.Weibull.transformed(lambda y: -jnp.log(y), lambda x: jnp.exp(-x))
    d, oracle, x = gumbel(np.exp(-1), 0.5), stats.gumbel_r(1, 2), rng.gumbel(1, 2, 30)
    assert_allclose(d.log_prob(x), oracle.logpdf(x), 1e-12)
    assert_allclose(d.cdf(x), oracle.cdf(x), 1e-12)
    assert_allclose(d.icdf(0.9), oracle.ppf(0.9), 1e-12)
    assert_allclose(
        [d.mean(), d.variance(), d.entropy()], [*oracle.stats(), oracle.entropy()], 1e-11
    )
    assert_allclose(1 / ef.fit(gumbel, x).params["concentration"], stats.gumbel_r.fit(x)[1], 1e-9)


def test_support_is_inferred_from_the_map():
    root = ef.Gamma.transformed(jnp.sqrt, jnp.square)
    assert_allclose(root(2.0, 1.0).log_prob([-1, 1]), [-np.inf, np.log(2) - 1], 1e-14)
    with pytest.raises(ValueError, match="index 1 is outside"):
        ef.fit(root, [1.0, -2.0])


def test_decreasing_map_of_counts_reverses_the_cdf():
    d = ef.Geometric.transformed(lambda y: -0.1 * y, lambda x: -x / 0.1)(0.5)
    assert_allclose(d.log_prob([-0.3, -0.25, 0.1]), [np.log(1 / 16), -np.inf, -np.inf], 1e-14)
    assert_allclose(d.cdf([-0.3, -0.25, 0]), [1 / 8, 1 / 8, 1], 1e-14)
    assert_allclose(d.icdf([0.125, 0.13]), [-0.3, -0.2], 1e-14)


@pytest.mark.slow
def test_log_normal_vector_matches_its_formulas():
    loc, sigma = np.array([0.0, 1.0]), np.array([[0.5, 0.1], [0.1, 0.2]])
    d, base = (
        ef.MultivariateNormal.transformed(jnp.exp, jnp.log)(loc, sigma),
        stats.multivariate_normal(loc, sigma),
    )
    mean = np.exp(loc + np.diag(sigma) / 2)
    assert_allclose(d.covariance(), np.outer(mean, mean) * np.expm1(sigma), 1e-12)
    assert_allclose(d.entropy(), base.entropy() + 1, 1e-13)
    assert_allclose(d.log_prob([[1, np.e], [-1, 1]]), [base.logpdf([0, 1]) - 1, -np.inf], 1e-13)


def test_wrong_inverse_or_jacobian_is_detected():
    with pytest.raises(ValueError, match="one-to-one"):
        jax.jit(lambda loc: ef.Normal.transformed(jnp.square, jnp.sqrt)(loc, 1.0).mean())(0.0)
    family = ef.Normal.transformed(jnp.exp, jnp.log, log_jacobian=jnp.negative)
    with pytest.raises(AssertionError, match="inverse and Jacobian"):
        ef.testing.check_family(family, (0.0, -0.5))


@pytest.mark.slow
def test_entropy_of_a_tanh_gaussian_matches_quadrature():
    family, z = ef.Normal.transformed(jnp.tanh, jnp.arctanh), np.linspace(-12, 12, 4001)
    log_jacobians = -2 * np.log(np.cosh(5 * z))
    expected = stats.norm(0, 5).entropy() + np.average(log_jacobians, weights=stats.norm.pdf(z))
    value, gradient = jax.jit(jax.value_and_grad(lambda s: family(0.0, s).entropy()))(5.0)
    assert_allclose(value, expected, 1e-11)
    assert_allclose(
        gradient, 0.2 - np.average(2 * z * np.tanh(5 * z), weights=stats.norm.pdf(z)), 1e-10
    )


@pytest.mark.slow
def test_product_fits_columns_by_name():
    family = ef.product(height=ef.Normal, visits=ef.Poisson)
    frame = pd.DataFrame({"visits": [1, 2, 6], "name": list("abc"), "height": [1.0, 2.0, 6.0]})
    fit = ef.fit(family, frame, prior={"visits_rate": ef.Gamma(2.0, 2.0)})
    assert_allclose([*fit.params.values()], [3, np.sqrt(14 / 3), 2], 1e-12)
    expected = stats.norm(3, np.sqrt(14 / 3)).logpdf(frame.height) + stats.poisson(2).logpmf(
        frame.visits
    )
    assert_allclose(fit.dist.log_prob(frame), expected, 1e-12)
    assert_allclose(fit.aic, 6 - 2 * expected.sum(), 1e-12)
    assert_allclose(np.diag(fit.covariance), np.square([*fit.stderr.values()]), 1e-12)
    assert "visits_rate" in repr(fit)
    with pytest.raises(ValueError, match=r"In factor 'visits'.*index 0"):
        ef.fit(family, frame.assign(visits=[-1, 2, 3]))
    with pytest.raises(ValueError, match="no column 'height'"):
        ef.fit(family, frame[["visits"]])


def test_product_fits_missing_entries_and_a_fixed_factor():
    frame = pd.DataFrame({"a": [1.0, np.nan, 3.0], "b": [np.nan, 1, 4]})
    fit = ef.fit(
        ef.product(a=ef.Exponential, b=ef.Poisson.given(rate=2.0)), frame, where=frame.notna()
    )
    assert fit.params == pytest.approx({"a_rate": 0.5})
    assert_allclose(fit.log_likelihood, 2 * np.log(0.5) - 2 + stats.poisson(2).logpmf([1, 4]).sum())


@pytest.mark.slow
def test_product_gives_a_vector_factor_several_columns():
    d = ef.product(ef.Exponential([1.0, 2.0]), ef.Dirichlet([2.0, 3.0, 5.0]))
    x = d.sample(jax.random.key(0), 4000)
    assert (x.shape, d.batch_shape, d.event_shape) == ((4000, 2, 4), (2,), (4,))
    assert_allclose(d[1].mean(), [0.5, 0.2, 0.3, 0.5], 1e-12)
    assert_allclose(ef.kl_divergence(d[0], d[1]), 1 - np.log(2), 1e-12)
    family = ef.product(ef.Exponential, ef.Dirichlet)
    fit = jax.jit(lambda x: ef.fit(family, x))(x.at[0, 0, 0].set(-1.0))
    assert fit.status.tolist() == [ef.Status.INVALID_DATA, ef.Status.CONVERGED]
    assert_allclose(fit[1].params["concentration_1"], [2, 3, 5], 0.1)


def test_gaussian_conditionals_marginals_and_maps_match_their_formulas(rng, dtype):
    root, loc = rng.normal(size=(4, 6)), rng.normal(size=4)
    sigma, rtol = root @ root.T, 1e-11 if dtype is np.float64 else 1e-4
    d = ef.MultivariateNormal(loc, precision_matrix=np.linalg.inv(sigma))
    observed, others, values = [3, 1], [0, 2], rng.normal(size=(5, 2))
    gain = np.linalg.solve(sigma[np.ix_(observed, observed)], sigma[np.ix_(observed, others)])
    given = d.condition(observed, values)
    assert_allclose(given.loc, loc[others] + (values - loc[observed]) @ gain, rtol)
    expected = sigma[np.ix_(others, others)] - sigma[np.ix_(others, observed)] @ gain
    assert_allclose(given.covariance_matrix[0], expected, rtol)
    assert_allclose(d.marginal([-1, 1]).covariance_matrix, sigma[np.ix_(observed, observed)], rtol)
    image = d.affine(values.T[:, :4], [1, 2])
    assert_allclose(image.loc, values.T[:, :4] @ loc + [1, 2], rtol)
    assert_allclose(
        image.scale_tril, np.linalg.cholesky(values.T[:, :4] @ sigma @ values[:4]), rtol
    )
    with pytest.raises(ValueError, match="independent rows"):
        d.affine(np.ones((2, 4)), [1, 2])
    with pytest.raises(ValueError, match="distinct"):
        d.marginal([1, -3])


def test_a_cholesky_factor_is_never_squared():
    factor = np.array([[1, 0], [1, 1e-12]])
    d = ef.MultivariateNormal([0.0, 0.0], scale_tril=factor)
    assert_allclose(d.log_prob([0.5, 0.5]), -0.125 - np.log(2e-12 * np.pi), 1e-14)
    x = np.asarray(d.sample(jax.random.key(0), 5000))
    assert_allclose(np.std(x[:, 1] - x[:, 0]), 1e-12, 0.05)
