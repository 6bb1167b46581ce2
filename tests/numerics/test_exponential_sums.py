import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.numerics.exponential_sums import sum_exponentials


def test_third_derivatives_match_those_of_the_plain_sum(rng):
    statistics, weights, eta = rng.normal(size=(2, 9)), rng.uniform(size=9), np.array([0.3, -0.7])
    actual, expected = (
        jax.jit(jax.jacrev(jax.hessian(function)))(eta)
        for function in (
            lambda eta: sum_exponentials(list(eta), list(statistics), weights),
            lambda eta: weights @ jnp.exp(eta @ statistics),
        )
    )
    assert_allclose(actual, expected, 1e-13)


def compute_conway_reference(rate, decay, x):
    """Return the log-probability of x, the mean and the variance."""
    with mp.workdps(40):
        terms = [mp.mpf(1)]
        while len(terms) <= x or terms[-1] > terms[x] * mp.mpf(10) ** -30:
            terms.append(terms[-1] * rate / mp.mpf(len(terms)) ** decay)
        total = mp.fsum(terms)
        mean, square = (mp.fsum(k**n * t for k, t in enumerate(terms)) / total for n in (1, 2))
        return [*map(float, (mp.log(terms[x] / total), mean, square - mean**2))]


@pytest.mark.slow
def test_conway_maxwell_poisson_is_accurate_under_each_of_its_rules():
    """The cases reach the short table, the long one, the graded rule and the strided one."""
    short, long, graded = [(1e-12, 1, 0), (3, 0.7, 5)], [(9, 0.5, 80)], [(0.99, 0, 50)]
    cases = [*short, *long, *graded, (1e200, 120, 46), (400, 1, 400), (2e4, 1, 20_000)]
    rate, decay, x = np.array(cases, float).T
    dist = ef.ConwayMaxwellPoisson(rate, decay)
    log_probs, *moments = np.transpose([compute_conway_reference(*case) for case in cases])
    # Terms that cancel to less than 2⁻²⁰ of their size are recomputed in double-double arithmetic.
    assert_allclose(dist.log_prob(x), log_probs, 2.0**20 * np.finfo(float).eps)
    assert_allclose([dist.mean(), dist.variance()], moments, 1e-12)


@pytest.mark.slow
def test_extended_precision_reaches_a_sum_inside_a_conditional():
    """With a decay of 1 this is a Poisson, whose terms cancel by 14 digits."""
    rate, x = 2**46, 2**46 + 10**7
    with mp.workdps(40):
        expected = float(x * mp.log(rate) - rate - mp.loggamma(x + 1))
    assert_allclose(ef.ConwayMaxwellPoisson(float(rate), 1.0).log_prob(float(x)), expected, 1e-12)
