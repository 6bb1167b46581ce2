import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef


def test_parameters_broadcast_and_index():
    d = ef.Gamma([[1.0], [2.0]], rate=[1, 2, 4])
    assert d.batch_shape == (2, 3)
    assert list(d.params) == ["concentration", "rate"]
    assert_allclose(d.mean(), [[1, 0.5, 0.25], [2, 1, 0.5]])
    assert (d[1, 2].concentration, d[1, 2].rate) == (2, 4)
    assert d[..., 1:].batch_shape == (2, 2)
    assert [row.batch_shape for row in d] == [(3,), (3,)]
    assert ef.Dirichlet(np.ones((4, 3)))[[0, 2]].concentration.shape == (2, 3)
    with pytest.raises(IndexError):
        d[2]


def test_distribution_passes_through_jax_transformations(dtype):
    d = jax.vmap(lambda loc: ef.Normal(loc, 2.0))(jnp.arange(3.0))
    assert d.batch_shape == (3,)
    gradient = jax.jit(jax.grad(lambda d: d.log_prob(1.0).sum()))(d)
    assert_allclose(gradient.loc, [0.25, 0, -0.25])
    total, _ = jax.lax.scan(lambda total, d: (total + d.mean(), None), dtype(0), d)
    assert total == 3
    hessian = jax.hessian(lambda p: ef.Normal(p[0], p[1]).log_prob(1.0))(jnp.array([1.0, 2.0]))
    assert_allclose(hessian, [[-0.25, 0], [0, 0.25]], atol=1e-7)


def test_results_follow_the_input_type():
    values_float32 = np.float32([1, 2])
    assert ef.Normal(0.0, 1.0).log_prob(values_float32).dtype == np.float32
    assert ef.Normal(values_float32, 1).entropy().dtype == np.float32
    assert ef.Normal(values_float32, 1).log_prob(np.zeros(2)).dtype == np.float64
    assert ef.fit(ef.Gamma, values_float32).params["rate"].dtype == np.float32


def test_logits_and_probs_are_both_available():
    assert_allclose(ef.Bernoulli(logits=np.log(3)).params["probs"], 0.75)
    assert_allclose(ef.Binomial(4, 0.75).logits, np.log(3))
    assert list(ef.Binomial(4, logits=0.0).params) == ["total_count", "probs"]


def test_poisson_log_partition_and_its_derivatives_equal_the_rate():
    d = ef.Poisson(3.9)
    assert_allclose([d.log_partition(), d.expectation(), d.fisher_information()[0, 0]], 3.9)
    assert_allclose(d.fisher_information("params"), [[1 / 3.9]])


def test_fisher_information_is_accurate_at_a_large_location():
    m, d = 1e6, ef.Normal(1e6, 1.0)
    assert_allclose(d.fisher_information("params"), [[1, 0], [0, 2]], atol=1e-14)
    assert_allclose(d.fisher_information("natural"), [[1, 2 * m], [2 * m, 4 * m * m + 2]], 1e-13)
    assert_allclose(d.fisher_information("expectation"), [[1 + 2 * m * m, -m], [-m, 0.5]], 1e-13)


def test_cross_entropy_matches_scipy():
    expected = stats.gamma(2, scale=1 / 3).expect(lambda x: -stats.gamma.logpdf(x, 5))
    assert_allclose(ef.cross_entropy(ef.Gamma(2.0, 3.0), ef.Gamma(5.0, 1.0)), expected, 1e-8)


def test_entropy_of_a_batch_larger_than_a_chunk_matches_scipy():
    rates = np.linspace(0.1, 30, 600).reshape(2, 300)
    assert_allclose(
        ef.Poisson(rates).entropy()[:, ::60], stats.poisson(rates[:, ::60]).entropy(), 1e-9
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: ef.Gamma([1.0, -2.0], 1.0),
            r"concentration must lie in \(0, inf\), but is -2. at index 1",
        ),
        (lambda: ef.Normal(np.nan, 1.0), "loc must lie in"),
        (lambda: ef.Normal(0.0, 0.0), "scale must lie in"),
        (lambda: ef.Bernoulli(1.2), "probs must lie in"),
        (lambda: ef.Bernoulli(logits=np.nan), "logits is outside"),
        (lambda: ef.Binomial(2.5, 0.5), "total_count must lie in"),
        (lambda: ef.Categorical([0.5, 0.6]), "sum to 1"),
        (lambda: ef.Categorical(logits=[-np.inf] * 2), "logits is outside"),
        (lambda: ef.Dirichlet(1.0), "must be a vector"),
        (lambda: ef.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: ef.MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: ef.MultivariateNormal([0, 0], np.eye(3)), "dimension 3"),
        (lambda: ef.Gamma([1, 2], [1, 2, 3]), "do not broadcast"),
        (lambda: ef.Gamma([1, 2], 1).log_prob([1, 2, 3]), "do not broadcast"),
        (lambda: ef.Gamma.from_natural((1.0, 1.0)), "natural domain"),
        (lambda: ef.Gamma.from_natural(1.0), "structured like T"),
        (lambda: ef.Dirichlet([1, 2]).log_prob([0.2, 0.3, 0.5]), "must end in axes"),
        (lambda: ef.kl_divergence(ef.Poisson(1), ef.Exponential(1)), "one family"),
        (lambda: ef.Binomial(2, 0.5) * ef.Binomial(3, 0.5), "same total_count"),
        (lambda: ef.Poisson(1).fisher_information("mean"), "coordinates must be"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_wrong_parameter_names_raise():
    with pytest.raises(TypeError, match="takes concentration, rate"):
        ef.Gamma(shape=1.0, rate=1.0)
    with pytest.raises(TypeError, match="no parameter 'scale'"):
        ef.Gamma.given(scale=1.0)


def test_invalid_parameters_under_jit_affect_only_their_element(dtype):
    def log_prob(x):
        return ef.Gamma(jnp.array([-0.5, 2.0]) + 0 * jax.lax.stop_gradient(x), 1.0).log_prob(x)

    assert_allclose(jax.jit(log_prob)(1.0), [np.nan, -1], 1e-6)
    assert_allclose(jax.jit(jax.grad(lambda x: log_prob(x)[1]))(2.0), -0.5, 1e-6)


def test_overlapping_chunks_count_once_in_a_gradient(rng):
    """A long batch of odd length is evaluated in chunks that overlap."""
    x, rate = rng.uniform(1, 2, (2, 40_009))

    def compute_log_density(shape, rate):
        return ef.Gamma(shape, rate).log_prob(x)

    assert_allclose(compute_log_density(2.0, rate), np.log(rate**2 * x) - rate * x, 1e-13)
    shape_gradient, rate_gradient = jax.grad(
        lambda *args: compute_log_density(*args).sum(), (0, 1)
    )(1.0, rate)
    assert_allclose(shape_gradient, np.sum(np.log(rate * x) + np.euler_gamma), 1e-12)
    assert_allclose(rate_gradient, 1 / rate - x, 1e-11, 1e-15)
