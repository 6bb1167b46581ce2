"""The parametric bootstrap of censored data, and the designs that censor its draws."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from expfam_jax.data.observations import Observations
from expfam_jax.distributions.censored import read_censored
from expfam_jax.studies.censoring_designs import identify_design

pytestmark = pytest.mark.slow
KEY, INF = jax.random.key(0), np.inf
REPLICATE_COUNT = 20_000
# Four standard errors of a proportion.
TOLERANCE = 2 / REPLICATE_COUNT**0.5


def simulate_replicates(dist, x, weights):
    """The replicates of `dist`, with one row of each in the first axis."""
    family = dist.family._bound
    data = Observations(read_censored(family, x, "x"), np.array(weights, float), None)
    design = identify_design(family, data, 0, (), sum(weights))
    simulate = jax.jit(design.simulate_replicates, static_argnums=3)
    keys = jax.random.split(KEY, REPLICATE_COUNT)
    return jax.device_get(simulate(keys, dist._bound, data, ()))


def test_exact_rows_draw_limits_from_the_kaplan_meier_estimate_within_their_windows():
    entry = np.array([0, 0, 0, 2.5, 0, 0])
    x = ef.Censored.from_events([1, 2, 3, 4, 5, np.nan], [1, 0, 0, 1, 1, 1], (entry, INF))
    bounds = simulate_replicates(ef.Exponential(0.3), x, [1, 1, 1, 2, 1, 0]).x.bounds
    survival = stats.expon(scale=1 / 0.3).sf
    # Three rows are at risk at 2, and four at 3, since two enter between those times.
    limit_probs = {2: [1 / 3, 1, 0, 0, 0, 0], 3: [2 / 3 / 4, 0, 1, 0, 0, 0]}
    for limit, probs in limit_probs.items():
        actual = np.mean((bounds.low == limit) & (bounds.high == INF), 1)
        assert_allclose(actual, np.multiply(probs, survival(limit)), atol=TOLERANCE)
    assert_allclose(np.mean(bounds.low[3:5] > 4), survival(1.5), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("low", "high", "left", "right"),
    [
        ([0, 2, 3, 4], [1, 2, 3, INF], [1] * 4, [4] * 4),
        ([-INF, 2, -INF, 4], [1, INF, 3, INF], [1, 2, 3, 4], [1, 2, 3, 4]),
    ],
    ids=["common limits", "current status"],
)
def test_known_limits_are_kept(low, high, left, right):
    bounds = simulate_replicates(ef.Exponential(0.3), ef.Censored(low, high), [1] * 4).x.bounds
    oracle = stats.expon(scale=1 / 0.3)
    is_left = (bounds.low == -INF) & (bounds.high == np.c_[left])
    is_right = (bounds.low == np.c_[right]) & (bounds.high == INF)
    assert (is_left | is_right | (bounds.low == bounds.high)).all()
    assert_allclose(is_left.mean(1), oracle.cdf(left), atol=TOLERANCE)
    assert_allclose(is_right.mean(1), oracle.sf(right), atol=TOLERANCE)


def test_bins_of_counts_are_multinomial_within_their_window():
    x = ef.Censored([1, 2, 5], [1, 4, 6], truncation=(1, INF))
    counts = simulate_replicates(ef.Poisson(3.0), x, [3, 5, 2]).weights
    assert_array_equal(counts.sum(0), 10)
    masses = np.diff(stats.poisson(3).cdf([0, 1, 4, 6, INF]))
    assert_allclose(counts[counts.any(1)].mean(1) / 10, masses / masses.sum(), atol=TOLERANCE)


def test_batch_with_a_common_limit_has_the_expected_information(rng):
    lifetimes, limits = rng.exponential(size=(400, 2)), np.array([0.5, 2.0])
    x = ef.Censored.from_events(np.minimum(lifetimes, limits), lifetimes < limits)
    result = ef.bootstrap(KEY, ef.Exponential, x, parametric=True)
    rate = result.value["rate"]
    assert_allclose(result.stderr["rate"], rate / np.sqrt(-400 * np.expm1(-rate * limits)), 0.06)
    assert_allclose(result.confint()["rate"], result.fit.confint()["rate"], 0.02)


def test_overlapping_intervals_are_refused():
    with pytest.raises(ValueError, match="disjoint bins"):
        simulate_replicates(ef.Exponential(0.3), ef.Censored([1, 2, 0], [3, 4, 1]), [1] * 3)
