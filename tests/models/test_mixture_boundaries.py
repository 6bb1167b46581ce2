"""Mixtures with a weight or a parameter on its boundary, against exact algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef

KEY, LOC = jax.random.key(0), np.array([-1.0, 2.0])
X = np.array([-1.5, -0.4, 0.3, 1.1, 2.4, 3.0])


def make_mixture(weight, components):
    return ef.Mixture(jnp.stack([1 - weight, weight]), components)


def test_derivatives_in_a_zero_weight_are_one_sided():
    def compute_outputs(weight):
        mixture = make_mixture(weight, ef.Normal(LOC, 1.0))
        return jnp.stack(
            [
                mixture.log_prob(1.5),
                mixture.responsibilities(1.5)[1],
                mixture.cdf(1.5),
                mixture.log_survival(1.5),
                mixture.mean(),
                mixture.variance(),
            ]
        )

    parts = stats.norm(LOC)
    density, cdf, survival = parts.pdf(1.5), parts.cdf(1.5), parts.sf(1.5)
    ratio = density[1] / density[0]
    expected = [ratio - 1, ratio, cdf[1] - cdf[0], survival[1] / survival[0] - 1, 3, 9]
    assert_allclose(jax.jit(jax.jacrev(compute_outputs))(0.0), expected, 1e-12)
    second = jax.jit(jax.hessian(lambda weight: compute_outputs(weight)[0]))(0.0)
    assert_allclose(second, -((ratio - 1) ** 2), 1e-12)


@pytest.mark.slow
def test_quantile_derivative_in_a_zero_weight_is_one_sided():
    derivative = jax.jit(jax.grad(lambda w: make_mixture(w, ef.Normal(LOC, 1.0)).icdf(0.5)))(0.0)
    assert_allclose(derivative, (0.5 - stats.norm.cdf(-3)) / stats.norm.pdf(0), 1e-10)


def test_zero_weight_cancels_an_infinite_density():
    def compute_log_prob(weight, second):
        return make_mixture(weight, ef.Beta(jnp.array([1.0, 0.5]), second)).log_prob(0.0)

    value, gradient = jax.jit(jax.value_and_grad(compute_log_prob, (0, 1)))(0.0, 2.0)
    assert_allclose([value, *gradient], [np.log(2), np.inf, 0.5], 1e-12)
    mixture = ef.Mixture([[1.0, 0.0], [0.5, 0.5]], ef.Beta([1.0, 0.5], 2.0))
    assert_array_equal(mixture.responsibilities(0.0), [[1, 0], [0, 1]])


@pytest.mark.slow
def test_zero_weight_cancels_an_infinite_moment():
    def compute_moments(weight, scale):
        mixture = make_mixture(weight, ef.InverseGamma(jnp.array([3.0, 0.5]), scale))
        return jnp.stack([mixture.mean(), mixture.variance()])

    assert_allclose(jax.jit(compute_moments)(0.0, 4.0), [2, 4], 1e-12)
    in_weight, in_scale = jax.jit(jax.jacrev(compute_moments, (0, 1)))(0.0, 4.0)
    assert_allclose([in_weight, in_scale], [[np.inf, np.inf], [0.5, 2]], 1e-12)
    tiny = ef.Mixture(logits=[0.0, -1000.0], components=ef.InverseGamma([3.0, 0.5], 4.0))
    assert tiny.mean() == tiny.variance() == np.inf


@pytest.mark.parametrize("logit", [-90.0, -1000.0, -np.inf])
def test_logits_are_exact_in_float32(logit):
    with jax.enable_x64(False):
        components = ef.Normal(jnp.array([0.0, 60.0]), 1.0)
        mixture = ef.Mixture(logits=[0.0, logit], components=components)
        value, gradient = jax.value_and_grad(ef.Mixture.log_prob)(mixture, 60.0)
        assert_allclose(value, stats.norm.logpdf(0) + max(logit, -1800), 1e-7)
        assert_allclose(gradient.logits, np.isfinite(logit) * np.array([-1, 1]), 1e-6)
        assert_array_equal(mixture.logits, [0, logit])
        assert_allclose(mixture.weights, [1, 0], atol=1e-30)


def test_infinite_logit_takes_all_the_weight():
    mixture = ef.Mixture(logits=[[0.0, np.inf], [-np.inf, 3.0]], components=ef.Poisson([0.0, 99.0]))
    assert_array_equal(mixture.weights, [[0, 1], [0, 1]])
    assert jax.tree.structure(mixture[0]) == jax.tree.structure(mixture)
    assert_array_equal(ef.Mixture([0.0, 1.0], mixture.components).logits, [-np.inf, 0])


@pytest.mark.parametrize("logits", [[np.inf, np.inf], [-np.inf, -np.inf], [0.0, np.nan]])
def test_logits_that_give_no_weights_are_refused(logits):
    with pytest.raises(ValueError, match="logits must"):
        ef.Mixture(logits=logits, components=ef.Poisson([1.0, 2.0]))


@pytest.mark.slow
def test_derivatives_in_a_zero_rate_are_one_sided():
    counts = np.arange(3)

    def compute_outputs(rate):
        mixture = ef.Mixture([0.25, 0.75], ef.Poisson(jnp.stack([rate, 3.0])))
        shares = mixture.responsibilities(counts)[:, 0]
        return jnp.stack([mixture.log_prob(counts), shares, mixture.log_survival(counts)])

    other = 0.75 * stats.poisson.pmf(counts, 3)
    derivative, mass = 0.25 * np.array([-1, 1, 0]), 0.25 * (counts == 0) + other
    tail_derivative = 0.25 * (counts == 0) / (0.75 * stats.poisson.sf(counts, 3))
    expected = [derivative / mass, derivative * other / mass**2, tail_derivative]
    assert_allclose(jax.jit(jax.jacrev(compute_outputs))(0.0), expected, 1e-8, 1e-9)


@pytest.mark.slow
def test_derivative_in_a_probability_of_one_in_a_product():
    x = np.array([[0, 1.0], [0, np.nan], [np.nan, 1.0], [1, 0.0]])

    def compute_log_prob(probs):
        bits = ef.Bernoulli(jnp.stack([probs, 0.5]))
        return ef.Mixture([0.25, 0.75], ef.product(bits, ef.Normal(LOC, 1.0))).log_prob(x)

    terms = np.nan_to_num(stats.norm.pdf(x[:, 1:], LOC), nan=1.0) * [0.25, 0.75]
    mass = (terms * [[0, 0.5], [0, 0.5], [1, 1], [1, 0.5]]).sum(1)
    expected = terms[:, 0] * [-1, -1, 0, 1] / mass
    assert_allclose(jax.jit(jax.jacrev(compute_log_prob))(1.0), expected, 1e-8, 1e-9)


def compute_reference_step(weights, row_weights):
    """The next weights, the next means and the log-likelihood, for Normals at `LOC`."""
    joint = weights * stats.norm.pdf(X[:, None], LOC)
    shares = row_weights[:, None] * joint / joint.sum(1, keepdims=True)
    counts = shares.sum(0)
    return counts / counts.sum(), X @ shares / counts, row_weights @ jnp.log(joint.sum(1))


@pytest.mark.slow
def test_em_step_derivatives_in_zero_weights_are_one_sided():
    def compute_step(weights, row_weights):
        start = ef.Mixture(weights, ef.Normal(LOC, 1.0))
        after, objective = ef.em_step(start, X, weights=row_weights)
        return after.weights, after.components.loc, objective

    differentiate = jax.jit(jax.jacfwd(compute_step, (0, 1)))
    arguments = np.array([0.4, 0.6]), np.array([1.0, 2, 0, 1, 0, 1])
    expected = jax.jacfwd(compute_reference_step, (0, 1))(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-9), differentiate(*arguments), expected)

    arguments = np.array([1.0, 0.0]), arguments[1]
    actual, expected = differentiate(*arguments), jax.jacfwd(compute_reference_step)(*arguments)
    assert_allclose(actual[0][0], expected[0], 1e-9, 1e-12)
    assert_allclose(actual[2][0], expected[2], 1e-9)


def test_em_step_keeps_a_component_of_zero_weight():
    after, objective = ef.em_step(ef.Mixture([0.0, 1.0], ef.Normal([0.0, 50.0], 1.0)), X)
    assert_array_equal(after.weights, [0, 1])
    assert_allclose([after.components.loc, after.components.scale], [[0, X.mean()], [1, X.std()]])
    assert_allclose(objective, stats.norm.logpdf(X, 50).sum(), 1e-12)


@pytest.mark.slow
def test_em_step_is_exact_for_a_logit_that_underflows():
    start = ef.Mixture(logits=[0.0, -1000.0], components=ef.Normal(LOC, 1.0))
    after, _ = ef.em_step(start, X)
    ratio = stats.norm.pdf(X, LOC[1]) / stats.norm.pdf(X, LOC[0])
    assert_allclose(after.logits, [0, np.log(ratio.mean()) - 1000], 1e-13, 1e-13)
    assert_allclose(after.components.loc, [X.mean(), ratio @ X / ratio.sum()], 1e-10)


@pytest.mark.slow
def test_mixture_is_a_scan_carry_in_any_form():
    counts = np.array([0, 1, 1, 2, 8, 9, 9, 10])
    start = ef.Mixture(logits=[0.0, 0.0], components=ef.Binomial(10, logits=[-1.0, 1.0]))
    final, trace = jax.lax.scan(lambda mixture, _: ef.em_step(mixture, counts), start, length=9)
    assert np.diff(trace).min() > -1e-12
    assert_allclose(final.components.probs, [0.1, 0.9], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [ef.Normal, ef.Weibull], ids=repr)
def test_fit_derivative_in_a_zero_observation_weight(family, rng):
    x = np.r_[2.5, rng.weibull(3, 30), 5 + rng.weibull(3, 30)]

    def compute_estimates(weight):
        weights = jnp.ones(len(x)).at[0].set(weight)
        fit = ef.fit_mixture(KEY, family, x, 2, restarts=1, weights=weights)
        return jnp.r_[fit.log_likelihood, jnp.sort(fit.params["scale"])]

    x[0], differentiate = 1.3, jax.jit(lambda w: jax.jvp(compute_estimates, (w,), (1.0,)))
    (start, derivative), (middle, _), (end, _) = map(differentiate, (0.0, 1e-3, 2e-3))
    assert_allclose(derivative, (4 * middle - 3 * start - end) / 2e-3, 1e-4, 1e-6)


@pytest.mark.slow
def test_classifier_derivative_at_a_boundary_estimate():
    def estimate_probs(weights):
        labels = [0, 0, 0, 0, 1, 1]
        classifier = ef.fit_classifier(ef.Bernoulli, [1, 1, 1, 0, 0, 1], labels, weights=weights)
        return classifier.fit.params["probs"]

    actual = jax.jit(jax.jacfwd(estimate_probs))(np.array([1.0, 1, 1, 0, 1, 1]))
    assert_allclose(actual, [[0, 0, 0, -1 / 3, 0, 0], [0, 0, 0, 0, -0.25, 0.25]], atol=1e-8)
