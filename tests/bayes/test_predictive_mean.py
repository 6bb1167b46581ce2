"""A predictive's mean is infinite or NaN exactly where its integral diverges."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef

PARETO = ef.Pareto.given(scale=1.0)
# So many observations that the posterior's mass where the mean diverges is below 1e-300.
PARETO_DATA = stats.pareto(5).ppf(np.linspace(0, 1, 2002)[1:-1])


def compute_mean(family, x, prior, **options):
    return ef.posterior(family, x, prior=prior, **options).predictive().mean()


def test_student_predictive_needs_more_than_one_degree_of_freedom():
    prior = ef.InverseGamma([0.5, 0.6], 1.0)
    assert_allclose(compute_mean(ef.Normal.given(loc=2.0), [], prior), [np.nan, 2])


@pytest.mark.slow
def test_multivariate_student_predictive_needs_more_than_one_degree_of_freedom():
    family, prior = (
        ef.MultivariateNormal.given(loc=np.ones(2)),
        ef.InverseWishart([2, 2.5], np.eye(2)),
    )
    assert_allclose(compute_mean(family, np.zeros((0, 2)), prior), [[np.nan] * 2, [1, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "prior"),
    [
        (PARETO, ef.Gamma(2.0, 1.0)),
        (PARETO, ef.conjugate_prior(PARETO, 1.0, 2.0)),
        (ef.LogNormal, ef.NormalInverseGamma(0.0, 1.0, 2.0, 1.0)),
    ],
)
def test_mean_diverges_where_the_posterior_has_almost_no_mass(family, prior):
    assert compute_mean(family, PARETO_DATA, prior) == np.inf


@pytest.mark.slow
def test_transformed_mean_averages_over_both_location_and_variance():
    prior = ef.NormalInverseGamma(1.0, 0.5, 2.0, 1.0)
    expected = stats.t(4, 1, np.sqrt(1.5)).expect(special.expit)
    assert_allclose(compute_mean(ef.LogitNormal, [], prior), expected, 1e-7)


@pytest.mark.slow
def test_laplace_predictive_has_a_mean_only_if_the_priors_tail_is_light_enough():
    """The mean exp(scale²/2) is integrable under a HalfNormal prior of scale below 1."""
    prior = ef.HalfNormal([1.2, 0.8])
    mean = jax.jit(lambda x: compute_mean(ef.LogNormal.given(loc=0.0), x, prior, method="laplace"))(
        PARETO_DATA
    )
    assert_allclose(mean, [np.inf, np.exp(np.mean(np.log(PARETO_DATA) ** 2) / 2)], 1e-3)
