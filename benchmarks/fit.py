"""Time `ef.fit` against its peers, and check that the results agree.

Every timed fit is an eager call that includes input validation and standard errors.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from benchmarks.peers import EFAX_FITS, fit_gamma_with_numpy, fit_weibull_with_numpy
from benchmarks.timing import (
    COMPARISON_HEADER,
    format_duration,
    import_optional,
    measure_added_memory,
    print_comparison,
    print_header,
    print_measurement,
    print_row,
    run_in_fresh_process,
    time_warm,
)

rng, pd = np.random.default_rng(0), import_optional("pandas")

USER_GAMMA = ef.Family(
    log_partition=lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
    sufficient_statistic=lambda x: (jnp.log(x), x),
    support=ef.support.positive,
)


def run_fit(family, x, **options):
    fit = ef.fit(family, x, **options)
    return fit.params, fit.stderr, fit.status


def time_fit(family, x, min_seconds=1.0, **options):
    return time_warm(lambda: run_fit(family, x, **options), min_seconds)


def simulate_data(name, fit_count, n=50):
    def draw_shapes(*size):
        return rng.uniform(0.5, 10, size)

    size = n, fit_count
    if name == "Gamma":
        return rng.gamma(draw_shapes(fit_count), 1 / rng.uniform(0.5, 5, fit_count), size)
    if name == "Beta":
        return rng.beta(draw_shapes(fit_count) + 0.5, draw_shapes(fit_count) + 0.5, size)
    parts = rng.gamma(draw_shapes(fit_count, 12), size=(*size, 12))
    return parts / parts.sum(-1, keepdims=True)


def simulate_wide_dirichlet(part_count):
    x = rng.standard_gamma(rng.uniform(0.5, 10, part_count), size=(200, part_count))
    x /= x.sum(-1, keepdims=True)
    return x


def time_batches():
    print_header(*COMPARISON_HEADER)
    for name, fit_count in (("Gamma", 100_000), ("Beta", 100_000), ("Dirichlet", 10_000)):
        time_batch(name, fit_count)
    x = rng.weibull(rng.uniform(0.5, 5, 20_000), (50, 20_000))
    assert_allclose(ef.fit(ef.Weibull, x).params["concentration"], fit_weibull_with_numpy(x), 1e-6)
    peers = {"NumPy Newton": time_warm(lambda: fit_weibull_with_numpy(x))}
    print_comparison("20,000 Weibull fits, n = 50", time_fit(ef.Weibull, x), peers)


def time_batch(name, fit_count):
    family, efax_fit, host_x = getattr(ef, name), EFAX_FITS[name], simulate_data(name, fit_count)
    x = jnp.asarray(host_x)
    params, _, status = run_fit(family, x)
    estimates = [*params.values()]
    assert np.all(status == ef.Status.CONVERGED)
    if efax_fit:
        assert_allclose(np.stack(estimates, -1).ravel(), np.stack(efax_fit(x), -1).ravel(), 1e-4)
    peers = {"EFAX": efax_fit and time_warm(lambda: efax_fit(x))}
    if name == "Gamma":
        sum_statistics = jax.jit(lambda x: (x.sum(0), jnp.log(x).sum(0)))
        peers["Σ x and Σ log x alone"] = time_warm(lambda: sum_statistics(x))
    print_comparison(f"{fit_count:,} {name} fits, n = 50", time_fit(family, x), peers)
    peers = {"EFAX": efax_fit and time_warm(lambda: efax_fit(host_x))}
    if name == "Gamma":
        assert_allclose(estimates, fit_gamma_with_numpy(host_x), 1e-10)
        peers["NumPy Newton"] = time_warm(lambda: fit_gamma_with_numpy(host_x))
    print_comparison("… from a NumPy array", time_fit(family, host_x), peers)
    with jax.enable_x64(False):
        print_comparison("… in float32", time_fit(family, jnp.asarray(host_x.astype(np.float32))))
    print_comparison("… sufficient statistics only", time_warm(lambda: ef.summarize(family, x)))
    if name == "Gamma":
        assert_allclose(ef.fit(USER_GAMMA, x).params["eta"][1], -params["rate"], 1e-10)
        print_comparison("… with a user-defined Gamma that has no hints", time_fit(USER_GAMMA, x))
        time_gamma_gradient(x)


def time_gamma_gradient(x):
    gradient = jax.grad(lambda x: ef.fit(ef.Gamma, x).params["concentration"].sum())
    compiled = jax.jit(gradient)
    print_comparison("… gradient with respect to the data", time_warm(lambda: gradient(x)))
    print_comparison("… gradient under `jit`", time_warm(lambda: compiled(x)))
    with jax.enable_x64(False):
        x32 = x.astype(jnp.float32)
        print_comparison("… gradient under `jit`, in float32", time_warm(lambda: compiled(x32)))


def measure_peak_memory(name):
    """Return the peak memory of the largest single fit, as a multiple of its data's size."""
    family, is_dirichlet = getattr(ef, name), name == "Dirichlet"
    x = simulate_wide_dirichlet(100_000) if is_dirichlet else rng.normal(size=(100_000, 300))
    run_fit(family, x[:30] if is_dirichlet else x[:3000])  # This excludes the compiler's memory.
    return 1 + measure_added_memory(lambda: run_fit(family, x)) / x.nbytes


def time_single_fits():
    dirichlet_memory = run_in_fresh_process(measure_peak_memory, "Dirichlet")
    gaussian_memory = run_in_fresh_process(measure_peak_memory, "MultivariateNormal")
    print_header(*COMPARISON_HEADER)
    for n in (100, 10_000_019):
        x = rng.gamma(3.0, size=n)
        expected = stats.gamma.fit(x, floc=0)[0]
        assert_allclose(ef.fit(ef.Gamma, x).params["concentration"], expected, 1e-9)
        peers = {"SciPy": time_warm(lambda: stats.gamma.fit(x, floc=0))}
        print_comparison(f"One Gamma fit, n = {n:,}", time_fit(ef.Gamma, x), peers)
        if pd and n == 100:
            print_comparison("… from a pandas column", time_fit(ef.Gamma, pd.Series(x)))
    for k in (1_000, 10_000, 100_000):
        x = simulate_wide_dirichlet(k)
        assert ef.fit(ef.Dirichlet, x).converged
        print_comparison(f"One Dirichlet fit, k = {k:,}, n = 200", time_fit(ef.Dirichlet, x))
    print_measurement("… peak memory", f"{dirichlet_memory:.1f}× the data")
    x = rng.normal(size=(100_000, 300)) @ rng.normal(size=(300, 300))
    estimate = ef.fit(ef.MultivariateNormal, x).params["covariance_matrix"]
    assert_allclose(estimate, np.cov(x, rowvar=False, bias=True), atol=1e-9)
    seconds = time_fit(ef.MultivariateNormal, x, 3)
    peers = {"`numpy.cov`": time_warm(lambda: np.cov(x, rowvar=False), 3)}
    print_comparison("One Gaussian fit, d = 300, n = 100,000", seconds, peers)
    print_measurement("… peak memory", f"{gaussian_memory:.1f}× the data")


def time_call_modes():
    print_header("Workload", "Time")
    host_x = simulate_data("Gamma", 30_011, n=137)
    x, transposed = jnp.asarray(host_x), jnp.asarray(host_x.T.copy())
    weights, mask = jnp.asarray(rng.uniform(size=137)), jnp.asarray(rng.uniform(size=x.shape) < 0.9)
    compiled = jax.jit(lambda x: run_fit(ef.Gamma, x))
    mapped = jax.vmap(lambda x: run_fit(ef.Gamma, x))
    prior = {"concentration": ef.Gamma(2.0, 0.5)}
    calls = {
        "30,011 Gamma fits, n = 137": lambda: run_fit(ef.Gamma, x),
        "… under `jit`": lambda: compiled(x),
        "… under `vmap`": lambda: mapped(transposed),
        "… with `axis=1`": lambda: run_fit(ef.Gamma, transposed, axis=1),
        "… with `weights` and `where`": lambda: run_fit(ef.Gamma, x, weights=weights, where=mask),
        "… under a prior": lambda: run_fit(ef.Gamma, x, prior=prior),
    }
    if pd:
        frame = pd.DataFrame(host_x)
        calls["… from a pandas frame"] = lambda: run_fit(ef.Gamma, frame)
    for workload, call in calls.items():
        print_row(workload, format_duration(time_warm(call)))
