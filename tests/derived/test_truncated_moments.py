"""Truncated distributions in far tails and narrow intervals, and moments of heavy tails."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import expfam_jax as ef
from tests.exact import evaluate_exactly

INF = np.inf
ROOTS, WEIGHTS = np.polynomial.legendre.leggauss(16)


class Reference(NamedTuple):
    mean: float
    variance: float
    entropy: float
    x: float  # A float near the mean.
    log_prob: float
    cdf: float


@mp.workdps(50)
def compute_reference(log_density, low, high, *params):
    """By Gauss rules on panels that shrink geometrically towards both bounds."""
    low, high, *params = map(mp.mpf, (low, high, *params))
    width = high - low if high < INF else 1e4 * (1 + abs(low))
    steps = [width * mp.mpf(2) ** -k for k in range(1, 70)]
    breakpoints = [low, low + width, *(low + s for s in steps), *(low + width - s for s in steps)]

    def build_rule(breakpoints):
        for a, b in itertools.pairwise(sorted(breakpoints)):
            for root, weight in zip(ROOTS, WEIGHTS, strict=True):
                x = a + (b - a) * (root + 1) / 2
                yield x, (b - a) * weight / 2, log_density(x, *params)

    rule = [*build_rule(breakpoints)]
    peak = max(log_p for *_, log_p in rule)
    log_total = peak + mp.log(mp.fsum(w * mp.exp(log_p - peak) for _, w, log_p in rule))
    masses = [(x, w * mp.exp(log_p - log_total), log_p - log_total) for x, w, log_p in rule]
    mean = mp.fsum(x * mass for x, mass, _ in masses) / mp.fsum(mass for _, mass, _ in masses)
    point = mp.mpf(float(mean))
    lower_rule = build_rule([point, *(bound for bound in breakpoints if bound < point)])
    values = (
        mean,
        mp.fsum((x - mean) ** 2 * mass for x, mass, _ in masses),
        -mp.fsum(mass * log_p for _, mass, log_p in masses),
        point,
        log_density(point, *params) - log_total,
        mp.fsum(w * mp.exp(log_p - log_total) for _, w, log_p in lower_rule),
    )
    return Reference(*map(float, values))


# Each row is (low, high, *parameters).
CASES = {
    "Normal": (
        lambda x, loc, scale: -(((x - loc) / scale) ** 2) / 2,
        [
            (2, 9, 3e5, 0.5),
            (0, INF, -1e9, 3),
            (1, 1 + 1e-12, -4, 2),
            (0, 1e-9, 5, 1),
            (-1, 2, 0.5, 1),
            (300, 301, 0, 1),
        ],
    ),
    "Gamma": (
        lambda x, shape, rate: (shape - 1) * mp.log(x) - rate * x,
        [
            (1e12, INF, 2.5, 1),
            (5, 5 + 1e-11, 0.5, 3),
            (0, 10, 1e8, 1),
            (0, 1e-30, 3, 1),
            (1, 5, 3, 1),
            (2000, INF, 3, 1),
        ],
    ),
    "Beta": (
        lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x),
        [
            (0.5, 1, 2, 1e9),
            (0.3, 0.3 + 1e-10, 2, 5),
            (0.1, 0.6, 1e7, 0.5),
            (1e-9, 1 - 2.0**-30, 0.5, 0.5),
            (0.2, 0.7, 2, 3),
            (0.99, 1, 2, 3),
        ],
    ),
    "LogNormal": (
        lambda x, loc, scale: -(((mp.log(x) - loc) / scale) ** 2) / 2 - mp.log(x),
        [
            (1e-9, 2e4, 0.5, 6),
            (1, 2, 3e4, 0.5),
            (1, 1 + 1e-9, 2, 1),
            (1, 50, 0, 40),
            (1, INF, -1e5, 1),
            (5, 5.001, 0, 1),
        ],
    ),
}


def build_case(name):
    log_density, rows = CASES[name]
    low, high, *params = np.array(rows, float).T
    references = [compute_reference(log_density, *row) for row in rows]
    return getattr(ef, name).truncated(low, high)(*params), Reference(*np.transpose(references))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_truncated_moments_are_accurate_in_extreme_intervals(name):
    dist, expected = build_case(name)
    mean = dist.mean()
    assert np.all((dist.low <= mean) & (mean <= dist.high))
    error = np.abs(mean - expected.mean) - 1e-14 * expected.mean
    np.testing.assert_array_less(error, 1e-9 * np.sqrt(expected.variance))
    assert_allclose(dist.variance(), expected.variance, 1e-9)


@pytest.mark.slow
def test_truncated_density_and_entropy_are_accurate_in_extreme_intervals():
    dist, expected = build_case("Gamma")
    assert_allclose(dist.log_prob(expected.x), expected.log_prob, 1e-9, 1e-9)
    assert_allclose(dist.entropy(), expected.entropy, 1e-9, 1e-9)


@pytest.mark.slow
def test_truncated_quantiles_and_draws_are_accurate_in_extreme_intervals():
    dist, expected = build_case("Gamma")
    deviation = np.sqrt(expected.variance)
    assert_allclose(dist.cdf(expected.x), expected.cdf, 1e-9)
    error = np.abs(dist.icdf(expected.cdf) - expected.x) - 2 * np.spacing(expected.x)
    np.testing.assert_array_less(error, 1e-9 * deviation)
    draws = np.asarray(dist.sample(jax.random.key(0), 4000))
    assert np.all((dist.low <= draws) & (draws <= dist.high))
    assert_allclose((draws <= expected.x).mean(0), expected.cdf, 0, 0.03)
    assert_allclose((draws - expected.x).std(0), deviation, 0.1)


@pytest.mark.slow
def test_truncated_mean_gradient_is_accurate_in_a_far_tail():
    """The derivative of the mean in loc is the variance over scale²."""
    gradient = jax.grad(lambda loc: ef.Normal.truncated(2.0, 9.0)(loc, 0.5).mean())(3e5)
    assert_allclose(gradient, 4 * 6.944861129746107e-13, 1e-9)


@pytest.mark.slow
def test_truncated_count_moments_are_accurate_in_far_tails():
    low, high, rate = np.array([[1e9, INF, 3e8], [0, 1e6, 2e6], [1, INF, 2.0]]).T
    dist, expected = ef.Poisson.truncated(low, high)(rate), []
    for start, sign, value in zip((1e9, 1e6, 1), (1, -1, 1), rate, strict=True):
        offsets = sign * np.arange(80)
        ratios = value / (start + offsets + 1) if sign > 0 else (start + offsets) / value
        masses = np.cumprod(np.append(1, ratios[:-1]))
        mean = np.average(offsets, weights=masses)
        expected.append((start + mean, np.average((offsets - mean) ** 2, weights=masses)))
    assert_allclose(dist.mean(), np.transpose(expected)[0], 1e-14)
    assert_allclose(dist.variance(), np.transpose(expected)[1], 1e-9)


@pytest.mark.slow
def test_truncated_pareto_moments_exist_only_below_a_finite_bound():
    low, high, alpha = np.array([[1, 100, 1], [2, INF, 1], [2, INF, 2], [2, INF, 2.001]]).T
    dist, mean = ef.Pareto.truncated(low, high)(1.0, alpha), np.log(100) / 0.99
    assert_allclose(dist.mean(), [mean, INF, 4, 2 * 2.001 / 1.001], 1e-10)
    variances = [100 - mean**2, INF, INF, 4 * 2.001 / 1.001**2 / (2.001 - 2)]
    assert_allclose(dist.variance(), variances, 1e-10)


@pytest.mark.slow
def test_zeta_moments_are_finite_or_infinite():
    family = ef.Family(sufficient_statistic=jnp.log, support=ef.support.integers(1, INF))
    power = np.array([4.0, 3.0, 2.5, 2.0, 1.5])
    first, second = (
        np.where(power - k > 1, special.zeta(power - k) / special.zeta(power), INF) for k in (1, 2)
    )
    assert_allclose(family(-power).mean(), first, 1e-9)
    assert_allclose(family(-power).variance(), [second[0] - first[0] ** 2, *[INF] * 4], 1e-9)


@pytest.mark.slow
def test_power_tail_moments_diverge_although_x_is_a_sufficient_statistic():
    """At η₀ = 0 this is a Pareto on the boundary of the natural domain."""
    family = ef.Family(
        sufficient_statistic=lambda x: (x, jnp.log(x)), support=ef.support.interval(1, INF)
    )
    dist = family((np.zeros(4), -1 - np.array([2.5, 2.0, 1.25, 1.0])))
    assert_allclose(dist.mean(), [2.5 / 1.5, 2, 5, INF], 1e-9)
    assert_allclose(dist.variance(), [2.5 / 1.5**2 / 0.5, INF, INF, INF], 1e-9)


@mp.workdps(40)
def compute_logit_normal_moments(loc, scale):
    """For loc ≥ 0, from 1 − x, which keeps its digits."""
    breakpoints = [loc + scale * k for k in range(-40, 17, 2)]
    breakpoints = sorted(
        {
            *breakpoints,
            *(y for y in (-60, -20, -5, 0, 5, 20, 60) if breakpoints[0] < y < breakpoints[-1]),
        }
    )

    def compute_moment(power):
        unit = mp.exp(-min(loc, max(loc - power * scale**2 / 2, 0)) * power)
        return unit * mp.quad(
            lambda y: mp.npdf(y, loc, scale) / (1 + mp.exp(y)) ** power / unit,
            breakpoints,
            method="gauss-legendre",
        )

    first = compute_moment(1)
    return float(1 - first), float(compute_moment(2) - first**2)


@pytest.mark.slow
def test_logit_normal_moments_are_accurate_with_large_scale_or_saturated_x():
    rows = [(0, 300), (40, 700), (0, 1e5), (40, 1), (100, 5), (20, 0.5), (1, 1e-9), (0.5, 0.75)]
    mean, variance = np.transpose([compute_logit_normal_moments(*row) for row in rows])
    dist = ef.LogitNormal(*np.transpose(rows))
    assert_allclose(dist.mean(), mean, 1e-10)
    assert_allclose(dist.variance(), variance, 1e-9)


@pytest.mark.slow
def test_distant_bounds_do_not_change_a_gamma_with_huge_shape():
    shape = np.array([1e6, 1e7, 1e8, 1e10, 1e12, 1e15])
    dist = ef.Gamma.truncated(np.zeros(6), np.full(6, 2.0))(shape, shape)
    expected = evaluate_exactly(lambda a: a * mp.log(a) - a - mp.loggamma(a), shape)
    assert_allclose(dist.variance(), 1 / shape, 1e-7)
    assert_allclose(dist.log_prob(np.ones(6)), expected, 0, 1e-7)
