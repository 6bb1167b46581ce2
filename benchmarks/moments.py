"""Time `mean` and `variance` under `jit` against NumPyro, and check that they agree."""

import functools
import statistics

import jax
import numpy as np
from numpy.testing import assert_allclose

from benchmarks.operations import build_batch
from benchmarks.peers import NUMPYRO_NAMES, build_numpyro_call
from benchmarks.timing import format_duration, format_ratio, print_header, print_row, time_warm

BATCH_SIZE, ROUND_COUNT = 200_003, 3
METHODS = ("mean", "variance")
# NumPyro gives a Categorical's moments as NaN, and a VonMises's variance as the circular one.
INCOMPARABLE = {("Categorical", "mean"), ("Categorical", "variance"), ("VonMises", "variance")}


def compare_with_numpyro(name, method, distribution):
    """Return this library's time and NumPyro's, from alternating rounds."""
    call = functools.partial(jax.jit(lambda d: getattr(d, method)()), distribution)
    numpyro_call = build_numpyro_call(name, method, distribution, None, None)
    assert_allclose(call(), numpyro_call(), 1e-9, err_msg=f"{name} {method}")
    rounds = [[time_warm(f, 0.01) for f in (call, numpyro_call)] for _ in range(ROUND_COUNT)]
    return np.median(rounds, 0)


def time_moments(*family_names):
    titles = (f"`{method}`{suffix}" for method in METHODS for suffix in ("", ": speedup"))
    print_header(f"{BATCH_SIZE:,} distributions, against NumPyro", *titles)
    speedups = {method: [] for method in METHODS}
    for name in family_names or sorted(NUMPYRO_NAMES):
        distribution, cells = build_batch(name, BATCH_SIZE, np.random.default_rng(0)), []
        for method in METHODS:
            if (name, method) in INCOMPARABLE:
                cells += ["", ""]
                continue
            seconds, numpyro_seconds = compare_with_numpyro(name, method, distribution)
            speedups[method].append(numpyro_seconds / seconds)
            cells += [format_duration(seconds), format_ratio(speedups[method][-1])]
        print_row(name, *cells)
    for title, summarize in {"Median": statistics.median, "Minimum": min}.items():
        ratios = (format_ratio(summarize(values)) if values else "" for values in speedups.values())
        print_row(title, *(cell for ratio in ratios for cell in ("", ratio)))
