"""Priors under which the posterior has several modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from expfam_jax.priors.prior import read_prior

HEAVY_TAILED = ef.StudentT(3.0, 5.0, 0.1)
UNIT_NORMAL = ef.Normal.given(scale=1.0)


def find_global_mode(log_density, low, high):
    grid = np.linspace(low, high, 20_001)
    index = np.argmax(log_density(grid))
    bounds = grid[[max(index - 1, 0), index + 1]]
    options = {"xatol": 1e-11}
    return optimize.minimize_scalar(lambda t: -log_density(t), bounds=bounds, options=options).x


def find_rate_mode(count):
    prior = stats.t(3, 5, 0.1)
    return find_global_mode(lambda r: stats.poisson.logpmf(count, r) + prior.logpdf(r), 1e-9, 99)


def test_each_element_of_a_batch_gets_its_global_mode():
    """A count of 0 has a local mode on the boundary, and 60 has its global mode near the data."""
    counts = np.array([[0, 20, 60, -1]])
    fit = jax.jit(lambda x: ef.fit(ef.Poisson, x, prior=HEAVY_TAILED))(counts)
    assert fit.status.tolist() == [ef.Status.CONVERGED] * 3 + [ef.Status.INVALID_DATA]
    assert_allclose(fit.params["rate"][:3], [*map(find_rate_mode, counts[0, :3])], 1e-6)


@pytest.mark.slow
def test_laplace_posterior_is_centred_on_the_global_mode_of_a_function_prior():
    def compute_log_prior(params):
        return jax.scipy.stats.t.logpdf(params["rate"], 3, 5, 0.1)

    posterior = ef.posterior(ef.Poisson, [20], prior=compute_log_prior, method="laplace")
    assert_allclose(posterior.dist.loc, find_rate_mode(20), 1e-6)


@pytest.mark.slow
def test_each_entry_of_a_vector_chooses_its_own_mode():
    x, prior = np.array([4.0, 12.0, -4.5]), stats.t(1, 0, 0.01)
    family = ef.DiagonalNormal.given(scale=np.ones(3))
    expected = [
        find_global_mode(lambda m, y=y: prior.logpdf(m) - (y - m) ** 2 / 2, -20, 20) for y in x
    ]
    actual = ef.fit(family, x[None], prior=ef.StudentT(1.0, 0.0, 0.01)).params["loc"]
    assert_allclose(actual, expected, 1e-5)


@pytest.mark.slow
def test_mixture_prior_starts_at_each_component():
    prior = ef.Mixture([0.5, 0.5], ef.Normal(jnp.array([-20.0, 3.0]), jnp.array([30.0, 0.01])))
    fit = ef.fit(UNIT_NORMAL, [0.0], prior=prior)
    assert_allclose(fit.params["loc"], 3 / (1 + 1e-4), 1e-6)


@pytest.mark.parametrize(
    ("family", "prior"),
    [
        (ef.Bernoulli, ef.Beta(0.5, 0.5)),
        (ef.Bernoulli, {"logits": ef.Laplace(0.0, 1.0)}),
        (ef.Poisson, ef.LogNormal(0.0, 1.0)),
        (ef.Normal, {"loc": ef.Normal(0.0, 1.0), "scale": ef.HalfNormal(1.0)}),
        (ef.Normal, ef.NormalInverseGamma(0.0, 1.0, 2.0, 2.0)),
    ],
)
def test_convex_problems_get_one_start(family, prior):
    assert not read_prior(family._bound, prior).can_add_mode(family._bound)
