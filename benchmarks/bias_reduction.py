"""Measure the bias that `bias_reduction` leaves, and time it against a root search in SciPy."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special

import expfam_jax as ef
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    print_measurement,
    time_once,
    time_warm,
)

SHAPE, ROW_COUNT, FIT_COUNT, PEER_FIT_COUNT = 2.0, 20, 100_000, 1000


def solve_with_scipy(x):
    """Solve Firth's equation for a Gamma's concentration, after eliminating the rate."""
    n, spread = len(x), np.log(x.mean()) - np.log(x).mean()

    def compute_residual(shape):
        trigamma, tetragamma = special.polygamma([1, 2], shape)
        adjustment = (shape * tetragamma + trigamma) / (shape * trigamma - 1) / 2
        return np.log(shape - 1 / n) - special.digamma(shape) + adjustment / n - spread

    return optimize.brentq(compute_residual, 0.3, 1e3)


def time_bias_reduction():
    jax.config.update("jax_enable_x64", True)
    x = np.random.default_rng(0).gamma(SHAPE, size=(ROW_COUNT, FIT_COUNT))

    def fit_shapes(bias_reduction=True):
        return ef.fit(ef.Gamma, x, bias_reduction=bias_reduction).params["concentration"]

    expected = []
    peer_seconds = time_once(lambda: expected.extend(map(solve_with_scipy, x.T[:PEER_FIT_COUNT])))
    assert_allclose(fit_shapes()[:PEER_FIT_COUNT], expected, 1e-9)
    print_header(*COMPARISON_HEADER)
    print_comparison(
        f"{FIT_COUNT:,} bias-reduced Gamma fits, n = {ROW_COUNT}",
        time_warm(fit_shapes),
        {
            f"`brentq`, scaled from {PEER_FIT_COUNT:,} fits": peer_seconds
            * FIT_COUNT
            / PEER_FIT_COUNT,
            "The same fits without the adjustment": time_warm(lambda: fit_shapes(False)),
        },
    )
    for name, option in {"maximum likelihood": False, "bias reduction": True}.items():
        errors = np.asarray(fit_shapes(option)) - SHAPE
        bias = f"{errors.mean():.4f} ± {errors.std() / np.sqrt(FIT_COUNT):.4f}"
        print_measurement(f"Bias of a concentration of {SHAPE:g} by {name}", bias)
