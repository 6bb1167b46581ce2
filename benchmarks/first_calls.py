"""Time first calls, each in a new process, with tracing and compilation included."""

import subprocess
import sys
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from benchmarks.fit import rng, run_fit, simulate_data
from benchmarks.peers import EFAX_FITS
from benchmarks.timing import (
    COMPARISON_HEADER,
    format_duration,
    print_comparison,
    print_header,
    print_row,
    run_in_fresh_process,
    time_once,
)


class Inputs(NamedTuple):
    key: jax.Array
    x: np.ndarray
    columns: np.ndarray
    counts: np.ndarray


RANKED = [ef.Gamma, ef.LogNormal, ef.Weibull, ef.Normal, ef.InverseGaussian]
FIRST_CALLS = {
    "Print a Gamma fit": lambda a: str(ef.fit(ef.Gamma, a.x)),
    "Fit a Weibull": lambda a: ef.fit(ef.Weibull, a.x).params,
    "Fit a Gaussian, d = 3": lambda a: ef.fit(ef.MultivariateNormal, a.columns).params,
    "Fit a truncated Gamma": lambda a: ef.fit(ef.Gamma.truncated(0.01, 30.0), a.x).params,
    "Rank five families": lambda a: ef.rank(RANKED, a.x).scores,
    "Print a Poisson regression": lambda a: str(ef.glm(ef.Poisson, a.columns, a.counts)),
    "Fit a mixture of two Normals": lambda a: ef.fit_mixture(a.key, ef.Normal, a.x, 2).params,
    "A Gamma study": lambda a: ef.monte_carlo(a.key, ef.Gamma(2.0, 1.0), 20, 1000).mse,
    "A Gamma bootstrap": lambda a: ef.bootstrap(a.key, ef.Gamma, a.x).confint(),
}


def time_import():
    script = "import jax, time; t = time.time(); import expfam_jax; print(time.time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def time_first_batch(uses_efax):
    jnp.zeros(1).block_until_ready()  # This excludes the initialisation of JAX's backend.
    x = jnp.asarray(simulate_data("Gamma", 100_000)).block_until_ready()
    return time_once(lambda: EFAX_FITS["Gamma"](x) if uses_efax else run_fit(ef.Gamma, x))


def time_first_lengths():
    jnp.zeros(1).block_until_ready()
    columns = [rng.gamma(3.0, size=n) for n in np.geomspace(20, 200_000, 60).astype(int)]
    return time_once(lambda: [run_fit(ef.Gamma, x) for x in columns])


def time_first_call(name, cache_directory=None):
    if cache_directory:
        ef.enable_compilation_cache(cache_directory)
    x, columns = rng.gamma(3.0, size=230), rng.normal(size=(230, 3))
    counts, key = rng.poisson(x * np.exp(0.3 * columns[:, 0])), jax.random.key(0)
    return time_once(lambda: FIRST_CALLS[name](Inputs(key, x, columns, counts)))


def time_small_first_calls():
    print_header("First call, n = 230", "Time", "Time in a later process, with the cache")
    for name in FIRST_CALLS:
        with tempfile.TemporaryDirectory() as directory:
            cold, _, cached = (
                run_in_fresh_process(time_first_call, name, path)
                for path in (None, directory, directory)
            )
        print_row(name, format_duration(cold), format_duration(cached))


def time_first_calls():
    def time_best_of_three(uses_efax):
        return min(run_in_fresh_process(time_first_batch, uses_efax) for _ in range(3))

    print_header(*COMPARISON_HEADER)
    print_comparison("`import expfam_jax`, after JAX", min(time_import() for _ in range(3)))
    peers = {"EFAX": EFAX_FITS["Gamma"] and time_best_of_three(uses_efax=True)}
    print_comparison("First call, 100,000 Gamma fits", time_best_of_three(uses_efax=False), peers)
    seconds = run_in_fresh_process(time_first_lengths)
    print_comparison("First 60 Gamma fits, with 60 lengths from 20 to 200,000", seconds)
    time_small_first_calls()
