"""Time profile and adjusted intervals beside the fits, and measure their coverage."""

import functools

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from benchmarks.timing import (
    format_duration,
    format_ratio,
    print_header,
    print_row,
    time_once,
    time_warm,
)

FIT_COUNT, PEER_COUNT, COVERAGE_COUNT = 100_000, 20, 20_000


def find_shape_interval(x):
    """The profile interval of a Gamma's shape, by SciPy."""
    estimate = stats.gamma.fit(x, floc=0)[0]

    def compute_profile(shape):
        return stats.gamma.logpdf(x, shape, scale=x.mean() / shape).sum()

    threshold = compute_profile(estimate) - stats.chi2.ppf(0.95, 1) / 2
    brackets = (estimate / 100, estimate), (estimate, 100 * estimate)
    return [optimize.brentq(lambda a: compute_profile(a) - threshold, *b) for b in brackets]


def time_gamma_intervals(row_count):
    x = jax.device_put(np.random.default_rng(0).gamma(2.0, size=(row_count, FIT_COUNT)))
    fit = ef.fit(ef.Gamma, x)
    fit_seconds = time_warm(lambda: ef.fit(ef.Gamma, x), 0.5)
    cells = [format_duration(fit_seconds)]
    for method in ("profile", "adjusted"):
        seconds = time_warm(functools.partial(fit.confint, 0.95, method), 0.5)
        cells.append(f"{format_duration(seconds)} ({format_ratio(seconds / fit_seconds)} the fits)")
    samples, expected = np.asarray(x[:, :PEER_COUNT]).T, []
    peer_seconds = time_once(lambda: expected.extend(map(find_shape_interval, samples)))
    actual = np.array(fit.confint(0.95, "profile")["concentration"])
    assert_allclose(actual[:, :PEER_COUNT].T, expected, 1e-7)
    print_row(f"n = {row_count}", *cells, format_duration(peer_seconds * FIT_COUNT / PEER_COUNT))


def time_intervals():
    jax.config.update("jax_enable_x64", True)
    peer = f"SciPy, the shape's profile only (scaled from {PEER_COUNT} fits)"
    print_header(f"{FIT_COUNT:,} Gamma fits", "Fits", "Profile", "Adjusted", peer)
    for row_count in (8, 30, 100):
        time_gamma_intervals(row_count)


def measure_coverage():
    jax.config.update("jax_enable_x64", True)
    print_header(f"95% intervals, n = 8, {COVERAGE_COUNT:,} samples", "Wald", "Profile", "Adjusted")
    for truth in (ef.Gamma(2.0, 1.0), ef.Normal(0.0, 1.0), ef.Beta(2.0, 3.0)):
        fit = ef.fit(truth.family, truth.sample(jax.random.key(0), (8, COVERAGE_COUNT)))
        intervals = [fit.confint(0.95, method) for method in ("wald", "profile", "adjusted")]
        for name, value in truth.params.items():
            rates = (np.mean((i[name][0] < value) & (value < i[name][1])) for i in intervals)
            print_row(f"{truth.family!r} `{name}`", *(f"{rate:.1%}" for rate in rates))
