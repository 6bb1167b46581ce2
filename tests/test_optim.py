"""Natural gradients, and products and powers of densities."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef


def take_step(optimizer, loss, params):
    updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params), params)
    return optax.apply_updates(params, updates)


def test_one_step_on_a_conjugate_elbo_lands_on_the_posterior(dtype):
    x, prior = np.array([3, 1, 4]), ef.Gamma(2.0, 1.0)

    def loss(eta):
        q = ef.Gamma.from_natural(eta)
        log_rate, rate = q.expectation()
        return ef.kl_divergence(q, prior) - (x.sum() * log_rate - len(x) * rate)

    move = jax.jit(lambda eta: take_step(ef.optim.natural_gradient(ef.Gamma), loss, eta))
    assert_allclose(
        move(ef.Gamma(0.5, 7.0).natural()), (10, -4), 1e-5 if dtype is np.float32 else 1e-11
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MultivariateNormal", "Dirichlet", "Categorical"])
def test_large_fisher_matrices_are_never_formed(name, rng):
    """These would take 80 GB or more."""
    if name == "MultivariateNormal":
        root = rng.normal(size=(320, 640))
        p = ef.MultivariateNormal(np.zeros(320), np.diag(np.geomspace(1e-2, 1e2, 320)))
        q = ef.MultivariateNormal(rng.normal(size=320), root @ root.T / 640)
    else:
        values = rng.uniform(1, 5, (2, 100_000))
        p, q = map(
            getattr(ef, name),
            values if name == "Dirichlet" else values / values.sum(1, keepdims=True),
        )
    family = getattr(ef, name)
    eta = take_step(
        ef.optim.natural_gradient(family),
        lambda e: ef.kl_divergence(family.from_natural(e), q),
        p.natural(),
    )
    assert_allclose(ef.kl_divergence(family.from_natural(eta), q), 0, atol=1e-7)


def test_chains_keep_each_member_in_the_domain():
    families = {"q": ef.Exponential, "other": None}
    params = {"q": jnp.array([-1.0, -1.0, -1.0]), "other": jnp.array(0.0)}
    optimizer = optax.chain(optax.clip(50.0), ef.optim.natural_gradient(families, 0.5))
    slopes = jnp.array([1.0, -1e3, jnp.nan])
    moved = take_step(optimizer, lambda p: p["q"] @ slopes + p["other"], params)
    assert moved["q"][0] == -1.5 and -1 < moved["q"][1] < 0 and moved["q"][2] == -1
    assert moved["other"] == -0.5
    with pytest.raises(ValueError, match="needs η"):
        optimizer.update(params, optimizer.init(params))


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (ef.Normal(0.0, 1.0), ef.Normal(1.0, 3.0)),
        (ef.Beta(2.0, 3.0), ef.Beta(1.5, 0.5)),
        (ef.LogNormal(0.0, 1.0), ef.LogNormal(1.0, 2.0)),
    ],
    ids=["Normal", "Beta", "LogNormal"],
)
def test_products_quotients_and_powers_are_those_of_the_densities(p, q):
    x = np.array([0.1, 0.5, 0.8])
    a, b = p.log_prob(x), q.log_prob(x)
    for actual, logs in [(p * q, a + b), (p / q, a - b), (p**0.3, 0.3 * a)]:
        assert_allclose(np.diff(actual.log_prob(x) - logs), 0, atol=1e-12)


def test_a_quotient_outside_the_family_is_refused():
    with pytest.raises(ValueError, match="infinite"):
        ef.Normal(0.0, 3.0) / ef.Normal(0.0, 1.0)
