"""Pytree structure under algebra, conversion among forms, rounding of inputs, and pickling."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

SIGMA = np.array([[2.0, 0.5], [0.5, 1.0]])
TIMESTAMP = 1.7e9 + 60
GAUSSIANS = {
    "covariance": lambda: ef.MultivariateNormal(np.ones(2), SIGMA),
    "factor": lambda: ef.MultivariateNormal(np.ones(2), scale_tril=np.linalg.cholesky(SIGMA)),
    "precision": lambda: ef.MultivariateNormal(np.ones(2), precision_matrix=np.linalg.inv(SIGMA)),
    "fixed": lambda: ef.MultivariateNormal.given(covariance_matrix=SIGMA)(np.ones(2)),
}


@pytest.mark.parametrize("name", GAUSSIANS)
def test_gaussian_is_a_stable_scan_carry(name):
    def update_carry(dist, _):
        dist = dist.affine(2 * jnp.eye(2))
        return dist * dist, None

    final, _ = jax.lax.scan(update_carry, GAUSSIANS[name](), length=2)
    assert_allclose(final.covariance_matrix, 4 * SIGMA, rtol=1e-12)
    assert_allclose(final.loc, [4, 4], rtol=1e-12)
    assert final.condition([0], [1.0])._values.keys() == final._values.keys()


@pytest.mark.parametrize(
    ("create", "name", "expected"),
    [
        (lambda: ef.Bernoulli(0.75), "probs", 0.9),
        (lambda: ef.Bernoulli(logits=1.0), "logits", 2.0),
        (lambda: ef.Geometric(logits=0.0), "probs", 0.75),
        (lambda: ef.Laplace(1.0, 3.0), "scale", 1.5),
        (lambda: ef.Normal.given(scale=2.0)(1.0), "scale", np.sqrt(2)),
    ],
)
def test_product_of_densities_keeps_its_structure(create, name, expected):
    dist = create()
    square = dist * dist
    assert jax.tree.structure(square) == jax.tree.structure(dist)
    assert_allclose(getattr(square, name), expected, rtol=1e-12)


def test_convert_to_changes_the_leaves():
    dist = ef.Binomial(5, 0.75).convert_to("logits")
    assert_allclose(dist._values["logits"], np.log(3), rtol=1e-12)
    assert jax.tree.structure(dist.convert_to()) == jax.tree.structure(ef.Binomial(5, 0.75))
    precision = GAUSSIANS["factor"]().convert_to("precision_matrix")._values["precision_matrix"]
    assert_allclose(precision, np.linalg.inv(SIGMA), rtol=1e-12)
    with pytest.raises(ValueError, match="among probs, logits"):
        dist.convert_to("rate")


@pytest.mark.parametrize(
    "create",
    [
        lambda: ef.Normal(TIMESTAMP, 10.0),
        lambda: ef.Normal(np.array([1, 1_700_000_000_060]), 10.0),
        lambda: jax.jit(lambda scale: ef.Normal(TIMESTAMP, scale).mean())(10.0),
        lambda: ef.Normal.given(loc=TIMESTAMP),
        lambda: ef.Exponential.truncated(low=TIMESTAMP),
        lambda: ef.Poisson(1e15),
        lambda: ef.Poisson(1e-50),
        lambda: ef.Bernoulli(1 - 1e-9),
        lambda: ef.Gamma(2.0, 1e50),
        lambda: ef.Binomial(10**10 + 1, 0.5),
    ],
)
def test_parameter_that_float32_cannot_hold_is_refused(create):
    with jax.enable_x64(False), pytest.raises(ValueError, match="x64"):
        create()


def test_harmless_rounding_is_accepted():
    with jax.enable_x64(False):
        assert_allclose(ef.Normal(TIMESTAMP, 1e6).mean(), TIMESTAMP, rtol=1e-7)
        assert_allclose(ef.Normal(np.float32(TIMESTAMP), 10.0).mean(), TIMESTAMP, rtol=1e-7)
        assert_allclose(ef.Bernoulli(1 - 1e-7).mean(), 1, rtol=1e-6)
        assert ef.Binomial(2**24 + 1, 0.5).total_count == 2**24 + 1


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_half_precision_constraints_have_a_matching_tolerance(half, rng):
    logits = jnp.asarray(rng.normal(size=(100, 5)), half)
    probs, directions = jax.nn.softmax(logits), logits / jnp.linalg.norm(logits, axis=1)[:, None]
    expected = jax.nn.log_softmax(logits.astype(float))[:, 0]
    assert_allclose(jax.jit(lambda p: ef.Categorical(p).log_prob(0))(probs), expected, atol=0.05)
    assert np.isfinite(ef.VonMisesFisher(directions, 2.0).log_prob(np.asarray(directions))).all()
    with pytest.raises(ValueError, match="sum to 1"):
        ef.Categorical(probs * 1.05)


@pytest.mark.parametrize("create_keys", [jax.random.key, jax.random.PRNGKey])
def test_batch_of_keys_is_refused(create_keys):
    for dist in (ef.Gamma(2.0, 1.0), ef.product(ef.Gamma(2.0, 1.0), ef.Poisson(1.0))):
        with pytest.raises(ValueError, match="batch of keys"):
            dist.sample(jax.random.split(create_keys(0), 2))


def test_transformed_family_is_the_same_family_after_pickling():
    dist = ef.Gamma.transformed(jnp.exp, jnp.log).truncated(high=9.0)(2.0, 3.0)
    assert pickle.loads(pickle.dumps(dist)).family == dist.family


@pytest.mark.slow
def test_transformed_family_loads_in_another_process():
    dist = ef.Gamma.transformed(lambda y: jnp.exp(y), jnp.log, support=ef.support.positive)(
        2.0, 3.0
    )
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).log_prob(2.0))"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(dist))
    assert_allclose(float(output), np.log(9 * np.log(2) / 16), rtol=1e-6)


def test_result_that_its_form_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="logits"):
        ef.Bernoulli(logits=50.0).convert_to("probs")
    with jax.enable_x64(False):
        assert np.isnan(jax.jit(lambda dist: (dist**4).log_prob(0))(ef.Bernoulli(0.99)))
        assert_allclose((ef.Bernoulli(0.99).convert_to("logits") ** 4).log_prob(0), -18.3805, 1e-5)
        with pytest.raises(ValueError, match="x64"):
            ef.Normal(1.7e9, 10.0) * ef.Normal(1.7e9 + 128, 10.0)
        with pytest.raises(ValueError, match="x64"):
            ef.Normal(np.int32(TIMESTAMP), 10.0)
        with pytest.warns(ef.FitWarning, match="x64"):
            ef.fit(ef.Bernoulli, [1, 0], weights=[1e8, 1.0])
