"""The variational examples, and the summary of shared rows that the mixture relies on."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_variational_mixture_matches_scikit_learn():
    mixture = pytest.importorskip("sklearn.mixture")
    result = runpy.run_path(str(EXAMPLES / "variational_mixture.py"), run_name="__main__")

    class StartedMixture(mixture.BayesianGaussianMixture):
        def _initialize_parameters(self, x, *_, **__):
            self._initialize(x, result["start"])

    expected = StartedMixture(
        n_components=6,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=0.01,
        reg_covar=0.0,
        tol=0.0,
        max_iter=499,
    ).fit(result["x"])
    dist = result["components"]
    assert np.sum(expected.weights_ > 0.01) == 3
    assert_allclose(result["weights"].mean(), expected.weights_, rtol=1e-8)
    assert_allclose(dist.loc, expected.means_, rtol=1e-8)
    covariances = dist.scale_matrix / dist.concentration[:, None, None]
    assert_allclose(covariances, expected.covariances_, rtol=1e-8)


def test_topic_model_recovers_the_topics():
    with jax.enable_x64(False):
        result = runpy.run_path(str(EXAMPLES / "topic_model.py"))
    assert result["distances"].max() < 0.05


@pytest.mark.parametrize("case", ["near", "distant", "unused NaN", "negative weight"])
def test_shared_rows_give_each_column_its_own_moments(rng, case):
    x, weights = rng.normal(size=(20_001, 3)), rng.uniform(size=(20_001, 3))
    weights[:, 2] = 0
    if case == "distant":
        x[1::2] += 1e7
        weights[::2, 0] = weights[1::2, 1] = 0
    if case == "negative weight":
        weights[5, 1] = -1
        with pytest.raises(ValueError, match="negative"):
            ef.summarize(ef.MultivariateNormal, x[:, None], weights=weights)
        return
    rows = x.copy()
    if case == "unused NaN":
        rows[7], weights[7] = np.nan, 0
    summary = ef.summarize(ef.MultivariateNormal, rows[:, None], weights=weights)
    assert_allclose(summary.count, weights.sum(0), rtol=1e-12)
    first, second = summary._statistics.value.mean
    actual = second - first[:, None] * first[..., None]
    expected = [np.cov(x.T, aweights=column, ddof=0) for column in weights.T[:2]]
    assert_allclose(actual[:2], expected, atol=1e-11)
