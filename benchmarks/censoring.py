"""Time fits to right-censored data against NumPy, SciPy and lifelines."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    format_duration,
    format_ratio,
    print_comparison,
    print_header,
    print_measurement,
    run_in_fresh_process,
    time_once,
    time_warm,
)

# A loop over a peer is timed on this many of the data sets.
LOOP_COUNT = 10


def simulate_lifetimes(shape, draw):
    """Times and events, of which about 30% are censored."""
    rng = np.random.default_rng(0)
    time = draw(rng, shape)
    limit = rng.exponential(2.6 * time.mean(), shape)
    return np.minimum(time, limit), time < limit


def draw_weibull(rng, shape):
    return 3 * rng.weibull(1.5, shape)


def fit_weibull_with_numpy(time, event):
    """Return the concentration, by Newton's method on the profile score."""
    logs = np.log(time)
    mean_log, shape = (logs * event).sum(0) / event.sum(0), np.pi / np.sqrt(6) / logs.std(0)
    for _ in range(20):
        powers = np.exp(shape * logs)
        total = powers.sum(0)
        first, second = ((powers * term).sum(0) / total for term in (logs, logs * logs))
        step = (first - 1 / shape - mean_log) / (second - first**2 + 1 / shape**2)
        shape -= step
        if np.max(np.abs(step / shape)) < 1e-7:
            break
    return shape


def prepare_lifelines(time, event):
    from lifelines import WeibullFitter

    return lambda: [WeibullFitter().fit(*row).rho_ for row in zip(time.T, event.T, strict=True)]


def fit_concentration(family, time, event):
    return ef.fit(family, ef.Censored.from_events(time, event)).params["concentration"]


def time_scipy(distribution, time, event, expected):
    """Return the seconds that a loop over every data set would take."""
    pairs = zip(time.T[:LOOP_COUNT], ~event.T, strict=False)
    data, shapes = [stats.CensoredData.right_censored(*pair) for pair in pairs], []
    seconds = time_once(lambda: shapes.extend(distribution.fit(x, floc=0)[0] for x in data))
    assert_allclose(shapes, expected[:LOOP_COUNT], 1e-3)
    return seconds * time.shape[1] / LOOP_COUNT


def time_first_fit(is_censored):
    jax.config.update("jax_enable_x64", True)
    time, event = simulate_lifetimes(100, draw_weibull)
    x = ef.Censored.from_events(time, event) if is_censored else time
    return time_once(lambda: repr(ef.fit(ef.Weibull, x)))


def time_censored_fits():
    jax.config.update("jax_enable_x64", True)
    print_header(*COMPARISON_HEADER)
    time, event = simulate_lifetimes((100, 10_000), draw_weibull)
    actual = np.asarray(fit_concentration(ef.Weibull, time, event))
    assert_allclose(actual, fit_weibull_with_numpy(time, event), 1e-9)
    peers = {"NumPy Newton": time_warm(lambda: fit_weibull_with_numpy(time, event))}
    peers["SciPy, in a loop"] = time_scipy(stats.weibull_min, time, event, actual)
    seconds, expected = time_external(
        prepare_lifelines, time[:, :LOOP_COUNT], event[:, :LOOP_COUNT]
    )
    if seconds:
        assert_allclose(actual[:LOOP_COUNT], expected, 1e-3)
        peers["lifelines, in a loop"] = seconds * time.shape[1] / LOOP_COUNT
    seconds = time_warm(lambda: fit_concentration(ef.Weibull, time, event))
    print_comparison("10,000 right-censored Weibull fits, n = 100", seconds, peers)

    time, event = simulate_lifetimes((100, 10_000), lambda rng, shape: rng.gamma(2.5, 1, shape))
    seconds = time_warm(lambda: fit_concentration(ef.Gamma, time, event))
    actual = np.asarray(fit_concentration(ef.Gamma, time, event))
    peers = {"SciPy, in a loop": time_scipy(stats.gamma, time, event, actual)}
    print_comparison("10,000 right-censored Gamma fits, n = 100", seconds, peers)

    plain, censored = (run_in_fresh_process(time_first_fit, flag) for flag in (False, True))
    text = f"{format_duration(censored)}, or {format_ratio(censored / plain)} a plain one"
    print_measurement("A first censored Weibull fit, printed", text)
