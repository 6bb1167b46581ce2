"""A user's family on `support.with_zero`, which has no hints, against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef

ZERO_PROBS, RATE = 0.3, 2.0
ETA = (np.log(ZERO_PROBS / (1 - ZERO_PROBS) / RATE), -RATE)
DEFINITION = {
    "sufficient_statistic": lambda x: (1.0 * (x == 0), x),
    "support": ef.support.with_zero(ef.support.positive),
}
Rainfall = ef.Family(lambda eta: jnp.logaddexp(eta[0], -jnp.log(-eta[1])), **DEFINITION)


@pytest.mark.slow
def test_tails_and_quantiles_include_the_atom():
    distribution, x = Rainfall(ETA), np.array([-1.0, 0.0, 0.1, 3.0])
    expected = (x >= 0) * (ZERO_PROBS + (1 - ZERO_PROBS) * stats.expon.cdf(RATE * x))
    np.testing.assert_allclose(distribution.cdf(x), expected, rtol=1e-10)
    levels = np.array([0.1, ZERO_PROBS, *expected[2:]])
    np.testing.assert_allclose(distribution.icdf(levels), [0, 0, *x[2:]], rtol=1e-8)


@pytest.mark.slow
def test_numerical_log_partition_includes_the_atom():
    distribution = ef.Family(**DEFINITION)(ETA)
    np.testing.assert_allclose(distribution.log_prob(0.0), np.log(ZERO_PROBS), rtol=1e-10)
    draws = np.asarray(distribution.sample(jax.random.key(0), 4000))
    assert stats.binomtest(np.sum(draws == 0), len(draws), ZERO_PROBS).pvalue > 1e-3
    assert stats.kstest(RATE * draws[draws > 0], "expon").pvalue > 1e-3


@pytest.mark.slow
def test_check_family_integrates_over_the_atom():
    ef.testing.check_family(Rainfall, ETA)
    without_atom = ef.Family(lambda eta: -jnp.log(-eta[1]), **DEFINITION)
    with pytest.raises(AssertionError, match="integrate to 1"):
        ef.testing.check_family(without_atom, ETA)


def test_atom_cannot_be_transformed():
    with pytest.raises(ValueError, match="point mass at 0"):
        Rainfall.transformed(jnp.log1p, jnp.expm1)
