import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.distributions import biject_to, constraints, kl_divergence
from numpyro.infer import Predictive, TraceMeanField_ELBO
from numpyro.infer.util import log_density
from scipy import stats

import expfam_jax as ef

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def test_supports_become_numpyro_constraints():
    decay = ef.Exponential.transformed(lambda y: 3 - y, lambda x: 3 - x)
    cases = [
        (ef.Gamma(2.0, 1.0), constraints.positive),
        (ef.Normal.truncated(-1.0, 2.0)(0.0, 1.0), constraints.interval(-1.0, 2.0)),
        (ef.Pareto(2.0, 1.0), constraints.greater_than_eq(2.0)),
        (decay(1.0), constraints.less_than_eq(3.0)),
        (ef.Binomial(5, 0.5), constraints.integer_interval(0, 5)),
        (ef.Poisson.truncated(low=1)(2.0), constraints.integer_greater_than(1)),
        (ef.Mixture([0.5, 0.5], ef.Dirichlet(np.ones((2, 3)))), constraints.simplex),
        (ef.LKJ(2.0, dimension=3), constraints.corr_matrix),
        (
            ef.Beta([1.0], 2.0).to_independent(1),
            constraints.independent(constraints.unit_interval, 1),
        ),
    ]
    for distribution, expected in cases:
        assert distribution.to_numpyro().support == expected, distribution
    with pytest.raises(ValueError, match="no unconstrained coordinates"):
        biject_to(ef.Gamma.hurdle()(2.0, 1.0, 0.5).to_numpyro().support)


@pytest.mark.parametrize(
    "create_distribution",
    [
        lambda a: ef.Normal.truncated(
            a * jnp.array([1, -np.inf, 1, -np.inf]), np.array([3, 3, np.inf, np.inf])
        )(0.0, 1.0),
        lambda a: ef.VonMisesFisher(np.array([0.6, 0.8, 0.0]), a),
        lambda a: ef.NormalInverseGamma(0.0, a, 2.0, 2.0),
        lambda a: ef.DiagonalNormal.transformed(jnp.exp, jnp.log)(a * jnp.ones(3), np.ones(3)),
    ],
    ids=["traced bounds", "sphere", "joint", "transformed vector"],
)
def test_transform_reaches_the_support_with_its_true_jacobian(create_distribution):
    @jax.jit
    def apply_transform(a):
        site = create_distribution(a).to_numpyro()
        transform = biject_to(site.support)
        u = jnp.linspace(-1, 0.5, transform.inverse_shape(site.shape())[0])
        x, jacobian = transform(u), jax.jacfwd(transform)(u)
        log_jacobian = transform.log_abs_det_jacobian(u, x).sum()
        return site.support(x), transform.inv(x) - u, log_jacobian, jacobian

    is_inside, error, log_jacobian, jacobian = apply_transform(1.5)
    assert np.all(is_inside)
    assert_allclose(error, 0, atol=1e-12)
    assert_allclose(log_jacobian, np.linalg.slogdet(jacobian.T @ jacobian)[1] / 2)


def run_model(y=None, mask=True):
    with numpyro.plate("groups", 2, dim=-1):
        loc = numpyro.sample("loc", ef.Normal(0.0, 3.0).to_numpyro())
        with numpyro.plate("rows", 3, dim=-2), handlers.mask(mask=mask):
            numpyro.sample("y", ef.Normal(loc, 0.5).to_numpyro(), obs=y)


def test_masked_rows_add_nothing_to_the_density_or_its_gradient():
    y, loc = np.array([[1, 2], [np.nan, 0], [3, np.nan]]), np.array([0.5, -1.0])

    @jax.jit
    @jax.value_and_grad
    def compute_density(loc):
        return log_density(run_model, (y, ~np.isnan(y)), {}, {"loc": loc})[0]

    value, gradient = compute_density(loc)
    expected = np.nansum(stats.norm.logpdf(y, loc, 0.5)) + stats.norm.logpdf(loc, 0, 3).sum()
    assert_allclose(value, expected)
    assert_allclose(gradient, 4 * np.nansum(y - loc, 0) - loc / 9)


def test_predictive_draws_independently_in_each_plate():
    y = np.asarray(Predictive(run_model, num_samples=4000)(KEY)["y"])
    assert y.shape == (4000, 3, 2)
    expected = 9 * np.tile(np.eye(2), (3, 3)) + 0.25 * np.eye(6)
    assert_allclose(np.cov(y.reshape(-1, 6).T), expected, atol=0.8)
    assert_allclose(np.var(y[:, 0] - y[:, 1]), 0.5, 0.1)


def test_guide_is_reparameterized_and_uses_the_analytic_divergence():
    def run_guide(loc):
        with numpyro.plate("groups", 2, dim=-1):
            numpyro.sample("loc", ef.Normal(loc, 1e-9).to_numpyro())

    @jax.jit
    @jax.grad
    def compute_gradient(loc):
        model = handlers.condition(run_model, {"y": np.ones((3, 2))})
        return TraceMeanField_ELBO().loss(KEY, {}, model, lambda: run_guide(loc))

    assert_allclose(compute_gradient(0.5), 2 * (0.5 / 9 + 3 * 4 * (0.5 - 1)), 1e-6)
    with pytest.raises(NotImplementedError):
        kl_divergence(ef.LogNormal(0.0, 1.0).to_numpyro(), ef.Gamma(1.0, 1.0).to_numpyro())


def test_bounded_counts_are_enumerated_from_zero():
    site = ef.Binomial([1, 3], 0.5).to_numpyro()
    assert_array_equal(site.enumerate_support(expand=False), np.arange(4)[:, None])
    assert not (ef.Poisson(1.0).to_numpyro().has_enumerate_support or site.has_rsample)
    flags = []
    jax.eval_shape(
        lambda p: flags.append(ef.Binomial(3, p).to_numpyro().has_enumerate_support), 0.5
    )
    assert flags == [True]


@pytest.mark.parametrize(
    ("rate", "x"), [(3.0, 2), (3e7, 30_000_000), (0.0, 0), (3.0, -1), (-1.0, 2)]
)
def test_float32_site_falls_back_where_the_plain_formula_fails(rate, x):
    with jax.enable_x64(False):
        value, slope = compute_poisson_site(np.float32(rate), np.int32(x))
    assert_allclose(value, stats.poisson.logpmf(x, rate), 1e-6, 1e-7)
    if np.isfinite(value):
        assert_allclose(slope, (x and x / rate) - 1, atol=1e-6)


@jax.jit
@jax.value_and_grad
def compute_poisson_site(rate, x):
    return ef.Poisson(rate).to_numpyro().log_prob(x)
