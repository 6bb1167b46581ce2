import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef

pytestmark = pytest.mark.slow
KEY, DRAW_COUNT = jax.random.key(0), 4000


def assert_mean_matches(values, expected):
    values = np.asarray(values, float)
    error = values.std(0) / np.sqrt(len(values))
    assert np.all(np.abs(values.mean(0) - expected) < 4 * error)


def test_sparse_dirichlet_gives_its_entropy_in_float32():
    concentration = np.full(3, 1e-3)
    with jax.enable_x64(False):
        x, log_prob = ef.Dirichlet(concentration).sample_and_log_prob(KEY, DRAW_COUNT)
    assert x.dtype == log_prob.dtype == np.float32 and np.all(np.asarray(x) > 0)
    assert_mean_matches(-log_prob, stats.dirichlet(concentration).entropy())


def test_beta_gives_its_entropy_where_draws_round_to_either_end():
    a, b = np.array([[1e-3, 1e-3], [5, 0.01], [2, 3]]).T
    x, log_prob = ef.Beta(a, b).sample_and_log_prob(KEY, DRAW_COUNT)
    assert_mean_matches(-log_prob, stats.beta(a, b).entropy())
    assert_allclose(log_prob[:, 2], stats.beta.logpdf(x[:, 2], 2, 3), 1e-10, 1e-12)


def test_log_of_a_gamma_that_underflows_has_exact_values_and_unbiased_derivatives():
    family, shape = ef.Gamma.transformed(jnp.log, jnp.exp), 1e-3

    @jax.jit
    def draw_with_slopes(shape):
        return jax.jvp(
            lambda a: family(a, 1.0).sample_and_log_prob(KEY, DRAW_COUNT), (shape,), (1.0,)
        )

    (x, log_prob), (x_slope, log_prob_slope) = draw_with_slopes(shape)
    assert x.min() < -5000
    assert_allclose(log_prob, stats.loggamma.logpdf(x, shape), 1e-9)
    assert_mean_matches(x_slope, special.polygamma(1, shape))
    assert_mean_matches(log_prob_slope, shape * special.polygamma(1, shape) - 1)


def test_user_family_with_a_plain_sampler_is_extrapolated():
    # The density is η x^(η − 1) on [0, 1], and −η log x is an Exponential of rate 1.
    family = ef.Family(
        lambda eta: -jnp.log(eta),
        jnp.log,
        support=ef.support.unit_interval,
        offset=-1,
        sampler=lambda key, shape, eta: jax.random.uniform(key, shape) ** (1 / eta),
    )

    def compute_log_probs(eta):
        return family(eta).sample_and_log_prob(KEY, DRAW_COUNT)[1]

    eta = 1e-3
    log_prob, slope = jax.jit(lambda eta: jax.jvp(compute_log_probs, (eta,), (1.0,)))(eta)
    assert stats.kstest((log_prob - np.log(eta)) * eta / (1 - eta), "expon").pvalue > 1e-3
    assert_mean_matches(slope, 1 / eta - 1 / eta**2)


def test_nearly_singular_wishart_gives_its_entropy():
    log_prob = ef.Wishart(1.002, np.diag([2.0, 3.0])).sample_and_log_prob(KEY, DRAW_COUNT)[1]
    assert_mean_matches(-log_prob, stats.wishart(1.002, np.diag([2.0, 3.0])).entropy())


def test_gaussian_that_rounds_to_its_mean_keeps_its_density_and_spoils_no_other():
    @jax.jit
    def draw_scored(scale):
        return ef.Normal(1.0, scale).sample_and_log_prob(KEY, DRAW_COUNT)

    x, log_prob = draw_scored(np.array([1e-30, 2.0, -1.0]))
    assert_mean_matches(-log_prob[:, 0], stats.norm.entropy(scale=1e-30))
    assert_allclose(log_prob[:, 1], stats.norm.logpdf(x[:, 1], 1, 2))
    assert np.isnan([x[:, 2], log_prob[:, 2]]).all()


def test_mixture_scores_every_component_at_the_exact_draw():
    # With identical components, an inexact term would lower the density by up to log 2.
    mixture = ef.Mixture([0.5, 0.5], ef.Gamma([1e-3, 1e-3], 1.0))
    x, log_prob = mixture.sample_and_log_prob(KEY, DRAW_COUNT)
    assert_mean_matches(-log_prob, stats.gamma(1e-3).entropy())
    is_resolved = np.asarray(x) > 1e-300
    assert_allclose(log_prob[is_resolved], stats.gamma.logpdf(x[is_resolved], 1e-3), 1e-10)


def test_product_scores_its_columns():
    product = ef.product(ef.Normal(1.0, 2.0), ef.Bernoulli(0.3))
    x, log_prob = product.sample_and_log_prob(KEY, 5)
    assert_allclose(
        log_prob, stats.norm.logpdf(x[:, 0], 1, 2) + stats.bernoulli.logpmf(x[:, 1], 0.3)
    )
