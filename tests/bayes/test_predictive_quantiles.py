"""The variances, tails and quantiles of predictive distributions, against SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

LEVELS = np.array([0.0, 1e-6, 0.03, 0.52, 0.9, 1 - 1e-6, 1.0])


def create_predictive(family, prior, x=(), **options):
    return ef.posterior(family, list(x), prior=prior, **options).predictive()


def assert_same_distribution(predictive, expected, rtol=1e-9):
    quantiles = np.maximum(expected.ppf(LEVELS), expected.support()[0])
    assert_allclose(predictive.icdf(LEVELS), quantiles, rtol)
    assert_allclose(predictive.cdf(quantiles), expected.cdf(quantiles), rtol)
    assert_allclose(predictive.variance(), expected.var(), rtol)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "prior", "expected"),
    [
        (ef.Poisson, ef.Gamma(3.0, 0.25), stats.nbinom(3, 0.2)),
        (ef.Binomial.given(total_count=300), ef.Beta(0.5, 0.7), stats.betabinom(300, 0.5, 0.7)),
        (ef.Geometric, ef.Beta(4.0, 3.0), stats.betanbinom(1, 4, 3)),
        (ef.Exponential, ef.Gamma(1.5, 2.0), stats.lomax(1.5, scale=2)),
        (ef.Normal, ef.NormalGamma(1.0, 0.5, 2.0, 6.0), stats.t(4, 1, 3)),
    ],
    ids=["Poisson", "Binomial", "Geometric", "Exponential", "Normal"],
)
def test_pair_predictive_matches_scipy(family, prior, expected):
    assert_same_distribution(create_predictive(family, prior), expected)


@pytest.mark.slow
def test_censored_rows_have_their_predictive_probabilities():
    predictive, expected = (
        create_predictive(ef.Exponential, ef.Gamma(1.5, 2.0)),
        stats.lomax(1.5, 0, 2),
    )
    x = ef.Censored([3, 3, 0, 2, 2], [3, np.inf, 4, 5, 2 + 2**-30], truncation=(1, np.inf))
    masses = [expected.pdf(3), expected.sf(3), *(expected.sf([1, 2]) - expected.sf([4, 5]))]
    masses.append(2**-30 * expected.pdf(2 + 2**-31))
    assert_allclose(predictive.log_prob(x), np.log(masses) - expected.logsf(1), 1e-10)


def test_student_variance_needs_more_than_two_degrees_of_freedom():
    predictive = create_predictive(ef.Normal.given(loc=0.0), ef.Gamma([0.5, 1.0, 1.5], 2.0))
    assert_allclose(predictive.variance(), [np.nan, np.inf, 4])


@pytest.mark.slow
def test_decreasing_transform_reverses_the_tails():
    family = ef.Normal.transformed(lambda y: jnp.exp(-y), lambda x: -jnp.log(x)).given(scale=0.4)
    predictive = create_predictive(family, ef.Normal(1.0, 0.3))
    assert_same_distribution(predictive, stats.lognorm(0.5, scale=np.exp(-1)))


@pytest.mark.slow
def test_laplace_predictive_is_exact_for_a_gaussian_posterior():
    predictive = create_predictive(
        ef.Normal.given(scale=1.0), ef.Normal(0.0, 1.0), [3], method="laplace"
    )
    assert_same_distribution(predictive, stats.norm(1.5, np.sqrt(1.5)))


def test_vector_predictive_has_no_cdf():
    post = ef.posterior(ef.DiagonalNormal, np.eye(12, 2), prior=ef.NormalGamma(0.0, 1.0, 2.0, 3.0))
    with pytest.raises(ValueError, match="needs a real scalar"):
        post.predictive().cdf(0.0)
