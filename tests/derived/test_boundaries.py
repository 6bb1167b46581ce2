"""Exact limits and one-sided derivatives where a parameter lies on a boundary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef

KEY = jax.random.key(0)
Die = ef.Family(sufficient_statistic=lambda x: x, support=ef.support.integers(1, 6))
Uneven = ef.Family(sufficient_statistic=lambda x: x, support=ef.support.finite([0.1, 0.1001, 0.3]))
Bits = ef.Family(
    sufficient_statistic=lambda x: x, support=ef.support.finite([[0, 0], [0, 1], [1, 0], [1, 1]])
)
POINT_MASSES = {
    "die_at_six": (lambda: ef.fit(Die, [6, 6, 6]).dist, 6, 5),
    "die_at_one": (lambda: ef.fit(Die, [1, 1, 1]).dist, 1, 2),
    "close_outcomes": (lambda: Uneven(-np.inf), 0.1, 0.1001),
    "infinite_logit": (lambda: ef.Categorical(logits=[0.0, np.inf, 1.0]), 1, 2),
    "logarithmic": (lambda: ef.Logarithmic(0.0), 1, 2),
    "zero_truncated": (lambda: ef.Poisson.truncated(low=1)(0.0), 1, 2),
    "truncated_binomial": (lambda: ef.Binomial.truncated(2, 7)(10, 1.0), 7, 6),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POINT_MASSES)
def test_infinite_natural_parameter_gives_a_point_mass(name):
    create, outcome, neighbor = POINT_MASSES[name]
    dist = create()
    assert_array_equal(dist.log_prob(np.array([outcome, neighbor])), [0.0, -np.inf])
    assert_allclose([dist.mean(), dist.variance(), dist.entropy()], [outcome, 0, 0], atol=1e-12)
    assert_array_equal(dist.sample(KEY, 20), outcome)
    assert np.isinf(dist.natural()).any()
    empty_tail = dist.log_cdf(neighbor) if neighbor < outcome else dist.log_survival(outcome)
    assert empty_tail == -np.inf


def test_infinite_entry_leaves_the_other_entries_exact():
    fit = ef.fit(Bits, [[1, 1], [1, 1], [1, 1], [0, 1]])
    assert_allclose([fit.log_likelihood, *fit.dist.mean()], [np.log(27 / 256), 0.75, 1], rtol=1e-10)
    log_probs = fit.dist.log_prob([[0, 1], [1, 1], [1, 0]])
    assert_allclose(log_probs, [np.log(0.25), np.log(0.75), -np.inf], rtol=1e-10)
    assert_allclose(fit.dist.entropy(), stats.bernoulli(0.75).entropy(), rtol=1e-10)
    assert ef.kl_divergence(Bits(np.zeros(2)), fit.dist) == np.inf


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_log_prob_has_infinite_slope_only_where_it_is_infinite(differentiate):
    slopes = differentiate(lambda rate: ef.Poisson(rate).log_prob(jnp.array([0, 1, -1])))(0.0)
    assert_allclose(slopes, [-1, np.inf, 0], rtol=1e-9)


def test_entropy_slope_diverges_in_a_zero_probability_alone():
    probs = np.array([0.0, 0.3, 0.7])
    slopes = jax.grad(lambda p: ef.Categorical(p).entropy())(probs)
    assert_allclose(slopes, [np.inf, *(-np.log(probs[1:]) - stats.entropy(probs))], rtol=1e-7)


def test_fisher_information_is_infinite_at_a_zero_rate():
    information = ef.Poisson([0.0, 4.0]).fisher_information("params")
    assert_allclose(information[:, 0, 0], [np.inf, 0.25], rtol=1e-12)


@pytest.mark.parametrize(
    ("family", "x", "prior", "expected"),
    [
        (ef.Bernoulli, [1, 1, 1, 0], None, -1 / 3),
        (ef.Bernoulli, [1, 1, 1, 0], (2.0, 1.0), -1 / 4),
        (ef.Bernoulli, [1, 1, 1, 0], (2.0, 0.5), 0.0),
        (ef.Poisson, [0, 0, 0, 6], None, 2.0),
    ],
)
def test_boundary_estimate_moves_with_a_zero_weight(family, x, prior, expected):
    def compute_estimate(weights):
        fit = ef.fit(family, x, weights=weights, prior=prior and ef.Beta(*prior))
        return next(iter(fit.params.values()))

    assert_allclose(
        jax.grad(compute_estimate)(np.array([1.0, 1, 1, 0])), [0, 0, 0, expected], atol=1e-8
    )


@pytest.mark.slow
def test_estimate_with_a_shape_parameter_has_the_derivative_of_a_zero_weight_row():
    x = np.array([0.4, 2.0, 1.1, 3.0, np.nan])

    def compute_estimate(weight):
        weights = jnp.array([1.0, 1, 1, weight, 0])
        return ef.fit(ef.Weibull, x, weights=weights).params["scale"]

    step = 1e-6
    assert_allclose(
        jax.grad(compute_estimate)(0.0),
        (compute_estimate(step) - compute_estimate(0.0)) / step,
        rtol=1e-4,
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [0.0, 1e-12])
def test_uniform_direction_draws_have_the_gradient_of_their_mean(length):
    def compute_sample_mean(eta):
        return ef.VonMisesFisher(weighted_direction=eta).sample(KEY, 20_000).mean(0)

    jacobian = jax.jacrev(compute_sample_mean)(np.array([length, 0, 0]))
    assert_allclose(jacobian, np.eye(3) / 3, atol=0.01)


@pytest.mark.slow
def test_divergence_between_different_constants_matches_direct_sum():
    sizes, probs = np.array([6, 10, 10]), np.array([0.5, 0.25, 0.0])
    actual = ef.kl_divergence(ef.Binomial(sizes, probs), ef.Binomial(8, 0.3))
    k = np.arange(7)
    first = stats.binom.pmf(k, 6, 0.5) @ (
        stats.binom.logpmf(k, 6, 0.5) - stats.binom.logpmf(k, 8, 0.3)
    )
    assert_allclose(actual, [first, np.inf, -8 * np.log(0.7)], rtol=1e-10)
    assert ef.kl_divergence(ef.Multinomial(3, [0.5, 0.5]), ef.Multinomial(4, [0.5, 0.5])) == np.inf


@pytest.mark.slow
def test_formula_that_overflows_has_its_limit():
    Coin = ef.Family(
        lambda eta: jnp.log1p(jnp.exp(eta)), lambda x: x, None, ef.support.integers(0, 1)
    )
    fit = ef.fit(Coin, [1, 1, 1])
    assert_allclose(
        [fit.log_likelihood, fit.dist.mean(), fit.dist.variance()], [0, 1, 0], atol=1e-12
    )
    assert_allclose(Coin(np.inf).log_prob([0, 1]), [-np.inf, 0], atol=1e-12)


@pytest.mark.slow
def test_second_argument_has_a_one_sided_derivative():
    divergence = jax.grad(lambda rate: ef.kl_divergence(ef.Poisson(0.0), ef.Poisson(rate)))(0.0)
    fit = ef.fit(ef.Poisson, [0, 0])
    likelihood = jax.grad(lambda rate: fit.log_likelihood_at(ef.Poisson(rate)))(0.0)
    assert_allclose([divergence, likelihood], [1, -2], rtol=1e-8)
