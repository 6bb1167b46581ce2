"""Mixtures of censored and truncated rows."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from tests.censoring import INF, compute_row_terms, maximize_likelihood


def create_oracle(components, weight):
    weights = np.array([weight, 1 - weight]) if 0 < weight < 1 else np.full(2, np.nan)
    name = "pmf" if hasattr(components, "pmf") else "pdf"

    def mix_method(name):
        return lambda x: getattr(components, name)(np.asarray(x)[..., None]) @ weights

    methods = {key: mix_method(key) for key in ("cdf", "sf", name)}
    return SimpleNamespace(**methods, **{f"log{name}": lambda x: np.log(methods[name](x))})


def test_window_conditions_the_whole_mixture():
    x = ef.Censored([1, 2, -INF, 0.5], [1, INF, 3, 4], truncation=([0, 1, -1, 2], [5, 6, INF, INF]))
    expected = compute_row_terms(create_oracle(stats.norm([0, 3], [1, 2]), 0.3), x)
    mixture = ef.Mixture([0.3, 0.7], ef.Normal([0.0, 3.0], [1.0, 2.0]))
    assert_allclose(mixture.log_prob(x), expected, 1e-12)


@pytest.mark.slow
def test_fit_with_delayed_entry_matches_direct_maximization(rng):
    time = np.where(rng.random(500) < 0.35, rng.normal(0, 1, 500), rng.normal(4, 1.5, 500))
    entry = rng.uniform(-3, 2, 500)
    time, entry = time[time > entry], entry[time > entry]
    limit = entry + rng.uniform(0, 9, len(time))
    x = ef.Censored.from_events(np.minimum(time, limit), time < limit, truncation=(entry, INF))
    expected, log_likelihood = maximize_likelihood(
        lambda w, *p: create_oracle(stats.norm(p[:2], p[2:]), w), x, [0.65, 4, 0.1, 1.5, 1]
    )
    fit = ef.fit_mixture(jax.random.key(0), ef.Normal, x, 2)
    assert_allclose(fit.log_likelihood, log_likelihood, 1e-9)
    assert_allclose(fit.dist.components.loc, expected[1:3], atol=1e-4)
    assert fit.count == len(time)


@pytest.mark.slow
def test_fit_to_binned_counts_matches_direct_maximization(rng):
    edges = np.array([0, 1, 2, 4, 6, 9, 12, 16, INF])
    counts = np.histogram(rng.poisson(np.where(rng.random(900) < 0.7, 2, 11)), edges)[0]
    closed = ef.Censored(edges[:-1], edges[1:] - 1)
    expected, log_likelihood = maximize_likelihood(
        lambda w, *rates: create_oracle(stats.poisson(rates), w), closed, [0.7, 2, 11], counts
    )
    x = ef.Censored.from_bins(edges)
    fit = ef.fit_mixture(jax.random.key(0), ef.Poisson, x, 2, weights=counts)
    assert_allclose(fit.log_likelihood, log_likelihood, 1e-9)
    assert_allclose(fit.dist.components.rate, expected[1:], 1e-4)
