import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import betaln, gammaincc, gammaln, ndtr, polygamma, zeta

from expfam_jax.backend.branches import defer_fallbacks
from expfam_jax.backend.platforms import get_tuning
from expfam_jax.numerics.integral import Term, integrate_interval, locate_in_sum, sum_over_integers
from expfam_jax.numerics.special import log_gamma

INF = np.inf


def build_log_total(statistic, low, high, integrate=integrate_interval):
    def compute_log_total(eta):
        def evaluate_term(x):
            parts = eta * jnp.array(statistic(x))
            return Term(parts.sum(), jnp.abs(parts).sum())

        return integrate(evaluate_term, low, high, (-1, 1) if low < 0 else (1,)).log_value

    return compute_log_total


# For each integrand: T, its range, values of η, the exact log-integral, and η where it diverges.
CASES = {
    "any location and width": (
        lambda x: (x, x * x),
        (-INF, INF),
        [(0, -0.5), (1e3, -0.5), (-1e8, -5e3), (0, -1e80), (0, -1e-80)],
        lambda a, b: -a * a / (4 * b) - np.log(-b / np.pi) / 2,
        [(1, 0), (-1, 1e-20), (0, 0)],
    ),
    "mass beyond float64": (
        lambda x: (jnp.log(x), x),
        (0.0, INF),
        [(2, -3), (-0.999, -1), (1e6, -1e-3), (0.5, -1e30)],
        lambda a, b: gammaln(a + 1) - (a + 1) * np.log(-b),
        [(-1, -1), (-1.001, -1), (-2, 0)],
    ),
    "singular ends": (
        lambda x: (jnp.log(x), jnp.log1p(-x)),
        (0.0, 1.0),
        [(0, 0), (-0.9, -0.5), (1e6, 1e6), (1e6, 0)],
        lambda a, b: betaln(a + 1, b + 1),
        [(3, -1), (3, -1.5)],
    ),
    "a corner and a discontinuity": (
        lambda x: (jnp.abs(x - 1.3), x > 1.3),
        (-1e3, 1e3),
        [(-1, 0), (-1, 2), (-1e6, 1)],
        lambda a, b: np.log((1 + np.exp(b)) / -a),
        [],
    ),
    "two narrow modes": (
        lambda x: ((x - 10) ** 2 * (x - 11) ** 2, 0.0),
        (-INF, INF),
        [(-1e7, 0), (-1e8, 0)],
        lambda a, b: np.log(2 * np.sqrt(np.pi / -a)) - 3 / a,
        [(1, 0)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_integral_is_accurate_or_reports_divergence(case):
    statistic, ends, finite, exact, divergent = CASES[case]
    actual = jax.jit(jax.vmap(build_log_total(statistic, *ends)))(
        np.array(finite + divergent, float)
    )
    assert_allclose(actual[: len(finite)], exact(*np.array(finite, float).T), 1e-10, 1e-10)
    assert not np.isfinite(actual[len(finite) :]).any()


def compute_gamma_log_mass(a, b, low, high):
    mass = gammaincc(a + 1, -b * low) - gammaincc(a + 1, -b * high)
    return gammaln(a + 1) - (a + 1) * np.log(-b) + np.log(mass)


def compute_normal_log_mass(a, b, low, high):
    loc, scale = -a / (2 * b), np.sqrt(-0.5 / b)
    mass = ndtr((loc - low) / scale) - ndtr((loc - high) / scale)
    return a * loc / 2 + np.log(np.sqrt(2 * np.pi) * scale * mass)


@pytest.mark.parametrize(
    ("statistic", "ends", "exact"),
    [
        (lambda x: (jnp.log(x), x), (0.5, INF), compute_gamma_log_mass),
        (lambda x: (jnp.log(x), x), (1e-3, 1e6), compute_gamma_log_mass),
        (lambda x: (x, x * x), (-1.0, INF), compute_normal_log_mass),
        (lambda x: (x, x * x), (-INF, INF), compute_normal_log_mass),
    ],
)
def test_smooth_integrand_needs_no_adaptive_fallback(statistic, ends, exact):
    if get_tuning().window_passes == 1:
        pytest.skip("This platform tries only the first panel.")
    eta = np.array([(-0.5, -1), (2.3, -1.5), (0, -1e-3), (99, -4)])
    with defer_fallbacks(True):
        actual = jax.jit(jax.vmap(build_log_total(statistic, *ends)))(eta)
    assert_allclose(actual, exact(*eta.T, *ends), 1e-13, 1e-13)


def test_trimming_keeps_both_wells_of_a_quartic():
    """The log-density is −k(x − a)²(x − b)², and the scan is too coarse to resolve either well."""
    k, a, b = np.array([(0.29, 6.5, 18.4), (3, -7.4, -12.3), (7, 9, 5.5), (2.6, -18.2, -10.4)]).T
    eta = np.stack([2 * k * a * b * (a + b), -k * ((a + b) ** 2 + 2 * a * b), 2 * k * (a + b), -k])
    total = build_log_total(lambda x: (x, x**2, x**3, x**4), -INF, INF)
    x, step = np.linspace(-30, 30, 60_001, retstep=True)
    masses = step * np.exp(-k * ((x[:, None] - a) * (x[:, None] - b)) ** 2).sum(0)
    assert_allclose(jax.jit(jax.vmap(total))(eta.T), np.log(masses) + k * (a * b) ** 2, 1e-12)


def test_integral_includes_both_deep_wells_of_a_quartic_at_any_scale():
    """The log-density is −k(x − a)²(x − b)², with wells so deep that Laplace's method is exact."""
    rng = np.random.default_rng(0)
    a, b = rng.choice([-1, 1], (2, 300)) * 10 ** rng.uniform(-2, 4, (2, 300))
    b[:50] = a[:50] * rng.uniform(1.01, 1.2, 50)
    k, limit = 1e9 / (a - b) ** 4, rng.choice([3e4, INF], 300)

    def compute_log_total(k, a, b, limit):
        def evaluate_term(x):
            return Term(-k * ((x - a) * (x - b)) ** 2, 1.0)

        return integrate_interval(evaluate_term, -limit, limit).log_value

    expected = np.log(2 * np.sqrt(np.pi / k) / np.abs(a - b))
    assert_allclose(jax.jit(jax.vmap(compute_log_total))(k, a, b, limit), expected, 0, 1e-7)


def test_sum_includes_both_wells_of_a_quartic():
    k, a, b = np.array([(1e-3, 20, 45), (1e-5, 3, 300), (1e-4, 900, 1000), (1e-7, 60, 2500)]).T

    def compute_log_total(k, a, b):
        def evaluate_term(x):
            return Term(-k * ((x - a) * (x - b)) ** 2, 1.0)

        return sum_over_integers(evaluate_term, 0.0, INF, (1,)).log_value

    x = np.arange(5000.0)[:, None]
    expected = np.log(np.exp(-k * ((x - a) * (x - b)) ** 2).sum(0))
    assert_allclose(jax.jit(jax.vmap(compute_log_total))(k, a, b), expected, 1e-12)


def test_integral_includes_a_spike_between_the_nodes_of_a_trimmed_window():
    """A standard normal kernel, plus one of equal mass and of width 0.015 at `center`."""
    if get_tuning().window_passes == 1:
        pytest.skip("This platform tries only the first panel.")

    def compute_log_total(center):
        def evaluate_term(x):
            spike = -(((x - center) / 0.015) ** 2) / 2 - np.log(0.015)
            return Term(jnp.logaddexp(-x * x / 2, spike), 1.0)

        return integrate_interval(evaluate_term, -INF, INF).log_value

    actual = jax.jit(jax.vmap(compute_log_total))(np.linspace(-6, 6, 100))
    assert_allclose(actual, np.log(2 * np.sqrt(2 * np.pi)), 1e-11)


def test_gradient_is_finite_where_t_is_singular_at_the_center_of_the_mass():
    total = build_log_total(lambda x: (jnp.log(jnp.abs(x)), x * x), -9.0, 9.0)
    actual = jax.jit(jax.grad(total))(np.array([40.0, -4.0]))
    assert_allclose(actual, [(polygamma(0, 20.5) - np.log(4)) / 2, 20.5 / 4], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("high", [INF, 1e6])
def test_heavy_tailed_draws_invert_the_cdf_within_each_part_of_the_sum(high):
    """The parts are the first 4,096 terms, the integral, and the last 4,096 of a finite range."""
    power, counts = 1.2, np.array([1, 2, 70, 4096, 4097, 4098, 1e5, 1e6 - 4096, 1e6 - 4095, 1e12])
    counts = np.minimum(counts, high)

    def locate_level(level):
        return locate_in_sum(lambda k: Term(-power * jnp.log(k), 1.0), 1.0, high, level, (1,))

    levels = (np.arange(20_000) + 0.5) / 20_000
    draws = np.asarray(jax.jit(jax.vmap(locate_level))(levels))
    beyond = 0.0 if high == INF else zeta(power, high + 1)
    tails = (zeta(power, counts + 1) - beyond) / (zeta(power) - beyond)
    assert np.all((draws == np.round(draws)) & (draws >= 1) & (draws <= high))
    # Evenly spaced levels miss the mass of a range by at most 1 for each part that it meets.
    assert_allclose((draws[:, None] > counts).sum(0), len(levels) * tails, 0, 3)


@pytest.mark.slow
def test_second_derivatives_include_the_mass_beyond_float64():
    hessian = jax.jit(jax.vmap(jax.hessian(build_log_total(lambda x: (jnp.log(x), x), 0.0, INF))))
    shape = np.array([3.0, 2.0**-10])
    expected = np.array([[polygamma(1, shape), [0.5, 0.5]], [[0.5, 0.5], shape / 4]])
    assert_allclose(hessian(np.stack([shape - 1, [-2.0, -2.0]], 1)), expected.T, 1e-9)


@pytest.mark.slow
def test_sum_is_accurate_for_short_long_distant_and_heavy_tailed_series():
    total = build_log_total(lambda k: (k, jnp.log(k), log_gamma(k)), 1.0, INF, sum_over_integers)
    cases = {
        (-1, 0, 0): -np.log(np.expm1(1)),
        (-1e-4, 0, 0): -np.log(np.expm1(1e-4)),
        (-1e-12, 0, 0): -np.log(np.expm1(1e-12)),
        (0, -2, 0): np.log(zeta(2)),
        (0, -1.01, 0): np.log(zeta(1.01)),
        (14, 0, -1): np.exp(14) + 14,
        (25, 0, -1): np.exp(25) + 25,
        (0, -1, 0): INF,
        (1e-9, 0, 0): INF,
    }
    assert_allclose(jax.jit(jax.vmap(total))(np.array([*cases], float)), [*cases.values()], 1e-12)
