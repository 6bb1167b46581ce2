"""Scaled summaries, their mean of T, and summaries from totals."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

X, COUNTS = np.array([1.5, 4.0, 2.0, 7.0]), np.array([3, 1, 0, 8])


def test_scaled_summary_equals_weighted_data(dtype):
    blended = 0.25 * ef.summarize(ef.Normal, X) + ef.summarize(ef.Normal, X + 3) / 2
    x, weights = np.concatenate([X, X + 3]), np.repeat([0.25, 0.5], 4)
    expected = [np.average(x, weights=weights), np.average(x**2, weights=weights)]
    assert_allclose(blended.count, 3)
    assert_allclose(blended.mean_statistic, expected, rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(blended)).mean_statistic, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "family",
    [ef.Rayleigh, ef.Normal.given(loc=2.0), ef.product(ef.Normal, ef.Gamma)],
    ids=["scale", "restricted", "product"],
)
def test_mean_statistic_is_in_the_units_of_the_data(family):
    x = X if isinstance(family, ef.Family) else np.stack([X, X[::-1]], 1)
    expected = jax.tree.map(np.mean, family.sufficient_statistic(x))
    actual = (2 * ef.summarize(family, x)).mean_statistic
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), rtol=1e-12)


def test_scale_is_matched_to_groups_by_label():
    summary = ef.summarize(ef.Poisson, COUNTS, groups=["a", "a", "a", "b"])
    assert_allclose((pd.Series({"b": 0.5, "a": 2.0}) * summary).count, [6, 0.5])
    assert_allclose((np.array([0.0, 2.0]) * summary).mean_statistic, [0, 8])
    with pytest.raises(ValueError, match="keep its batch shape"):
        summary * np.ones((3, 2))


def test_invalid_scale_raises_or_spoils_only_its_element():
    summary = ef.summarize(ef.Poisson, COUNTS)
    with pytest.raises(ValueError, match="not negative"):
        -0.5 * summary
    actual = jax.jit(lambda scale: (scale * summary).mean_statistic)(np.array([-1.0, 2.0]))
    assert_allclose(actual, [np.nan, 3])


def test_derivatives_of_totals_hold_at_zero_weight():
    def compute_concentration(scale, weight):
        summary = scale * ef.summarize(ef.Poisson, COUNTS, weights=weight * np.ones(4))
        return ef.posterior(ef.Poisson, summary, prior=ef.Gamma(1.0, 1.0)).dist.concentration

    scales, weights = np.array([0.5, 0.0, 0.5]), np.array([2.0, 2.0, 0.0])
    gradients = jax.jit(jax.vmap(jax.grad(compute_concentration, (0, 1))))(scales, weights)
    assert_allclose(gradients, [12 * weights, 12 * scales], atol=1e-12)


@pytest.mark.parametrize("family", [ef.Normal, ef.Rayleigh], ids=repr)
def test_summary_from_totals_equals_that_of_the_data(family):
    totals = jax.tree.map(np.sum, family.sufficient_statistic(X))
    summary = ef.Summary.from_totals(family, totals, 4, family.log_base_measure(X).sum())
    oracle = stats.norm(X.mean(), X.std()) if family is ef.Normal else None
    oracle = oracle or stats.rayleigh(scale=np.sqrt(np.mean(X**2) / 2))
    pooled = ef.fit(family, summary + ef.summarize(family, X))
    assert_allclose(pooled.log_likelihood, 2 * oracle.logpdf(X).sum(), rtol=1e-10)


@pytest.mark.parametrize(
    ("family", "statistic", "count", "message"),
    [
        (ef.Poisson, -1.0, 1.0, "No data have these totals"),
        (ef.Poisson, 1.0, 0.0, "No data have these totals"),
        (ef.Categorical, [2.0, -1.0], 1.0, "No data have these totals"),
        (ef.Normal, 1.0, 1.0, "structured like T"),
        (ef.Normal.given(scale=1.0), 1.0, 1.0, "its parameters free"),
    ],
)
def test_impossible_totals_raise(family, statistic, count, message):
    with pytest.raises(ValueError, match=message):
        ef.Summary.from_totals(family, statistic, count)
