"""Time GPU-sized inputs against EFAX, NumPyro, glmax, `jax.random` and one pass over the data.

On a CPU the inputs are a hundredth of the size, which only checks that the benchmark runs.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks import hidden_markov
from benchmarks.fit import run_fit
from benchmarks.peers import EFAX_FITS, numpyro_distributions
from benchmarks.regression import build_glmax_fit, run_glm
from benchmarks.state_space import time_gpu_sequences
from benchmarks.timing import (
    COMPARISON_HEADER,
    has_gpu,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

KEY, MILLION = jax.random.key(0), 10**6 if has_gpu() else 10**4
sum_entries = jax.jit(jnp.sum)


def draw_uniform(low, high, *shape):
    key = jax.random.fold_in(KEY, int(low * 10 + high * 1000) % 2**31)
    return jax.random.uniform(key, shape, minval=low, maxval=high)


def time_call(function, *args):
    return time_warm(lambda: function(*args), 0.2)


def compare_with_peers(workload, function, *args, peers):
    """Print a row for each peer's function of the same arguments, and one for the first call."""
    first_seconds, seconds = time_once(lambda: function(*args)), time_call(function, *args)
    print_comparison(
        workload, seconds, {name: peer and time_call(peer, *args) for name, peer in peers.items()}
    )
    print_comparison("… first call", first_seconds)


def time_statistics():
    """A copy reads and writes each byte, so half its time is one read at the copy bandwidth."""
    size = 224 * MILLION
    x = draw_uniform(0.1, 10, size)
    read_time = time_call(jax.jit(jnp.negative), x) / 2
    print_comparison(f"reading {x.nbytes / 1e9:.2f} GB at the copy bandwidth", read_time)
    baseline = {"that read": read_time}
    print_comparison("one pass: Σ x", time_call(sum_entries, x), baseline)
    print_comparison(
        "one pass: Σ log x", time_call(jax.jit(lambda x: jnp.log(x).sum()), x), baseline
    )
    for shape, axis in (((size,), 0), ((56, size // 56), 0), ((size // 500, 500), 1)):
        for family in (ef.Normal, ef.Gamma):
            summarize = jax.jit(lambda x: ef.summarize(family, x, axis))
            workload = f"{family!r} statistics, shape {shape}, axis {axis}"
            print_comparison(workload, time_call(summarize, x.reshape(shape)), baseline)
    for count in (4, 100, 100_000):
        labels = jax.random.randint(KEY, (size,), 0, count, jnp.int32)
        summarize = jax.jit(lambda x, g: ef.summarize(ef.Gamma, x, groups=g, num_groups=count))
        time = time_call(summarize, x, labels)
        print_comparison(
            f"Gamma statistics in {count:,} groups", time, {"reading x and labels": 1.5 * read_time}
        )


def time_fits():
    count = 4 * MILLION
    distributions = {
        "Gamma": ef.Gamma(draw_uniform(0.5, 10, count), draw_uniform(0.5, 5, count)),
        "Beta": ef.Beta(draw_uniform(1, 10, count), draw_uniform(1, 9, count)),
        "Dirichlet": ef.Dirichlet(draw_uniform(0.5, 10, count // 20, 12)),
    }
    for name, distribution in distributions.items():
        x, peer = distribution.sample(KEY, 56), EFAX_FITS[name]
        fit = functools.partial(run_fit, distribution.family)
        workload = f"{distribution.batch_shape[0]:,} {name} fits, n = 56"
        compare_with_peers(workload, fit, x, peers={"EFAX": peer, "one pass": sum_entries})
        params, _, status = fit(x)
        assert not status.any()
        if peer:
            estimates = jnp.stack([*params.values()], -1)
            assert_allclose(estimates.ravel(), jnp.stack(peer(x), -1).ravel(), 1e-3)
    x = ef.Weibull(2.0, draw_uniform(0.5, 5, MILLION // 10)).sample(KEY, 100)
    workload = f"{x.shape[1]:,} Weibull fits, n = 100"
    fit = functools.partial(run_fit, ef.Weibull)
    compare_with_peers(workload, fit, x, peers={"one pass": sum_entries})


def time_densities():
    args = [draw_uniform(0.5, high, 32 * MILLION) for high in (10, 5, 8)]

    def compute_log_prob(constructor, a, b, x):
        return constructor(a, b).log_prob(x)

    operations = {
        "`log_prob`": compute_log_prob,
        "gradient of `log_prob`": jax.grad(lambda *a: compute_log_prob(*a).sum(), (1, 2)),
        "`cdf`": lambda constructor, a, b, x: constructor(a, b).cdf(x),
    }
    for name, operation in operations.items():
        function = jax.jit(lambda *a: operation(ef.Gamma, *a))
        peer = numpyro_distributions and jax.jit(
            lambda *a: operation(numpyro_distributions.Gamma, *a)
        )
        compare_with_peers(
            f"Gamma {name}, {len(args[0]):,} values", function, *args, peers={"NumPyro": peer}
        )
        if peer:
            assert_allclose(*(np.ravel(f(*args))[::1000] for f in (function, peer)), 1e-8, 1e-10)


def time_draws():
    cases = {
        "Gamma, shape 0.1 to 10": (lambda a: ef.Gamma(a, 1.0), jax.random.gamma, 0.1, 10),
        "Poisson, rate 0 to 30": (ef.Poisson, jax.random.poisson, 0, 30),
        "Poisson, rate 10 to 1,000": (ef.Poisson, jax.random.poisson, 10, 1000),
    }
    for name, (create_distribution, sample, low, high) in cases.items():
        mean = draw_uniform(low, high, 32 * MILLION)
        function = jax.jit(lambda a: create_distribution(a).sample(KEY))
        peer = jax.jit(lambda a: sample(KEY, a))
        compare_with_peers(
            f"{len(mean):,} draws: {name}", function, mean, peers={"`jax.random`": peer}
        )
        assert_allclose(function(mean).mean(), mean.mean(), 1e-2)


def time_regressions():
    def build_peer(family_name):
        fit = build_glmax_fit(family_name)
        return fit and jax.jit(
            lambda x, y: fit(jnp.pad(x, ((0, 0), (1, 0)), constant_values=1), y.T)
        )

    count, x = 9 * MILLION // 100, jax.random.normal(KEY, (160, 5))
    z = draw_uniform(0, 1, count) + x @ draw_uniform(-0.4, 0.4, 5, count)
    distributions = {
        "Poisson": ef.Poisson(jnp.exp(z)),
        "Bernoulli": ef.Bernoulli(jax.nn.sigmoid(z)),
    }
    for name, distribution in distributions.items():
        y, function = (
            1.0 * distribution.sample(KEY),
            functools.partial(run_glm, distribution.family),
        )
        peer = build_peer(name)
        workload = f"{count:,} {distribution.family!r} regressions, 160 × 5"
        compare_with_peers(workload, function, x, y, peers={"glmax under `vmap`": peer})
        if peer:
            assert_allclose(function(x, y), peer(x, y), 0, 1e-2)
    x = jax.random.normal(KEY, (2 * MILLION, 48))
    y = 1.0 * ef.Poisson(jnp.exp(x @ draw_uniform(-0.1, 0.1, 48))).sample(KEY)
    peer = build_peer("Poisson")
    peers = {
        "glmax": peer and (lambda x, y: peer(x, y[:, None])),
        "one pass": lambda x, _: sum_entries(x),
    }
    workload = f"one Poisson regression, {len(x):,} × 48"
    compare_with_peers(workload, functools.partial(run_glm, ef.Poisson), x, y, peers=peers)


def time_mixtures():
    def fit_batch(x):
        return ef.fit_mixture(KEY, ef.Normal, x, 2).params

    def run_em(x):
        start = ef.Mixture(jnp.full(9, 1 / 9), ef.MultivariateNormal(x[:9], jnp.eye(7)))
        return ef.fit_mixture(KEY, ef.MultivariateNormal, x, init=start, max_steps=20).params

    truth = ef.Mixture([0.4, 0.6], ef.Normal(jnp.array([0, 3.5]), jnp.array([1, 0.8])))
    x = truth.sample(KEY, (300, MILLION // 100))
    workload = f"{x.shape[1]:,} mixtures of 2, n = 300, 10 restarts"
    compare_with_peers(workload, fit_batch, x, peers={"one pass": sum_entries})
    x = jax.random.normal(KEY, (2 * MILLION, 7)) + jnp.floor(draw_uniform(0, 9, 2 * MILLION, 1))
    with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
        workload = f"20 EM steps, {len(x):,} × 7, 9 full Gaussians"
        compare_with_peers(workload, run_em, x, peers={"one pass": sum_entries})


def time_hidden_markov():
    start = hidden_markov.create_parameters(5, 0.5, 3.0)
    for length, count in ((1000, MILLION // 500), (2 * MILLION, 1)):
        x = jnp.asarray(hidden_markov.simulate_counts(5, length, count))
        workload = f"20 EM steps, 5 Poisson states, {count:,} × {length:,}"
        run_em = functools.partial(hidden_markov.run_em, start=start)
        compare_with_peers(workload, run_em, x, peers={"one pass": sum_entries})


def time_host_input():
    x = np.asarray(draw_uniform(0.1, 10, 250 * MILLION)).copy()
    fit = functools.partial(run_fit, ef.Gamma)
    workload = f"one Gamma fit, n = {len(x):,}, from NumPy"
    compare_with_peers(workload, fit, x, peers={"`jax.device_put`": jax.device_put})
    workload = "… as a stream of 10 chunks"
    print_comparison(
        workload, time_call(lambda: fit(iter(np.split(x, 10)))), {"the array": time_call(fit, x)}
    )


SECTIONS = {
    "statistics": time_statistics,
    "fits": time_fits,
    "densities": time_densities,
    "draws": time_draws,
    "regressions": time_regressions,
    "mixtures": time_mixtures,
    "hidden-markov": time_hidden_markov,
    "state-space": time_gpu_sequences,
    "host-input": time_host_input,
}


def time_sections(*names):
    """Run the named entries of `SECTIONS`, or all of them."""
    print_header(*COMPARISON_HEADER)
    for name in names or SECTIONS:
        SECTIONS[name]()
