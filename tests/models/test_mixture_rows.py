"""Mixtures of families that need rows, whose M-steps are partial, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import expfam_jax as ef

pytestmark = pytest.mark.slow
KEY, ROW_COUNT = jax.random.key(0), 250


def draw_mixture(rng, reference):
    return np.where(rng.random(ROW_COUNT) < 0.4, *reference.rvs((ROW_COUNT, 2), rng).T)


def maximize_likelihood(create_reference, parameters, x):
    """The log-likelihood that BFGS reaches from the positive `parameters`."""

    def compute_loss(point):
        log_probs = create_reference(*np.exp(point[1:]).reshape(-1, 2)).logpdf(x[:, None])
        return -special.logsumexp(log_probs + special.log_expit([point[0], -point[0]]), 1).sum()

    return -optimize.minimize(compute_loss, np.append(0.0, np.log(parameters))).fun


@pytest.mark.parametrize(
    ("family", "create_reference", "parameters"),
    [
        (ef.Weibull, lambda c, scale: stats.weibull_min(c, 0, scale), [[1.5, 6], [1, 5]]),
        (ef.StudentT, stats.t, [[2, 3], [10, 20], [1, 1.5]]),
    ],
    ids=["Weibull", "StudentT"],
)
def test_partial_steps_reach_the_maximum(family, create_reference, parameters, rng):
    x = draw_mixture(rng, create_reference(*parameters))
    fit = ef.fit_mixture(KEY, family, x, 2)
    assert fit.converged and np.all(np.diff(fit.trace) > -1e-9)
    assert_allclose(fit.log_likelihood, maximize_likelihood(create_reference, parameters, x), 1e-10)


def test_light_tailed_components_reach_an_infinite_df(rng):
    x = draw_mixture(rng, stats.uniform([0, 50], [1, 2]))
    fit, clusters = ef.fit_mixture(KEY, ef.StudentT, x, 2), (x[x > 25], x[x < 25])
    assert fit.status == ef.Status.BOUNDARY
    assert_array_equal(fit.params["df"], np.inf)
    assert_allclose(fit.params["scale"], [cluster.std() for cluster in clusters], 1e-9)


def test_collapse_onto_ties_fails(rng):
    x = np.where(np.arange(ROW_COUNT) < 100, 7.0, rng.weibull(2.0, ROW_COUNT))
    with pytest.warns(ef.FitWarning, match="NO_MLE|NOT_CONVERGED"):
        ef.fit_mixture(KEY, ef.Weibull, x, 2)


def test_fit_does_not_depend_on_the_other_data_sets(rng):
    references = stats.weibull_min([1.5, 6], 0, [1, 5]), stats.weibull_min([1, 2], 0, [1, 2])
    x = np.stack([draw_mixture(rng, reference) for reference in references])
    batch = ef.fit_mixture(KEY, ef.Weibull, x, 2, axis=1)
    expected = [ef.fit_mixture(KEY, ef.Weibull, rows, 2).log_likelihood for rows in x]
    assert_allclose(batch.log_likelihood, expected, 1e-12)


@pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")
def test_component_that_collapses_onto_an_outlier_never_converges(rng):
    x = rng.standard_cauchy((150, 4)) + 10 * (np.arange(150) >= 100)[:, None]
    x[0] = 1e6
    for key in jax.random.split(KEY, 40):
        fit = ef.fit_mixture(key, ef.StudentT.given(df=1.0), x, 2, restarts=3)
        assert np.all(fit.params["scale"][fit.converged] > 0.1)
