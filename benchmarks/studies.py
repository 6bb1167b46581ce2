"""Time Monte Carlo studies, the bootstrap, groups and streams against their peers."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_raises
from scipy import stats

import expfam_jax as ef
from benchmarks.peers import EFAX_FITS, fit_gamma_with_numpy
from benchmarks.timing import (
    COMPARISON_HEADER,
    get_peak_memory,
    import_optional,
    print_comparison,
    print_header,
    print_measurement,
    run_in_fresh_process,
    time_once,
    time_warm,
)

rng, KEY, pd = np.random.default_rng(0), jax.random.key(0), import_optional("pandas")
TRUTH = ef.Gamma(3.0, 2.0)


def fit_shape_with_scipy(x):
    return stats.gamma.fit(np.asarray(x), floc=0)[0]


def time_monte_carlo(replications=50_000, n=50):
    def run_study():
        return ef.monte_carlo(KEY, TRUTH, n, replications).mse["mle"]["concentration"]

    def run_with_numpy():
        shapes, _ = fit_gamma_with_numpy(rng.gamma(3.0, 0.5, (n, replications)))
        return np.mean((shapes - 3) ** 2)

    @jax.jit
    def run_with_efax(key):
        shapes, _ = EFAX_FITS["Gamma"](jax.random.gamma(key, 3.0, (n, replications)) / 2)
        return jnp.mean((shapes - 3) ** 2)

    seconds, peer_calls, peers = time_warm(run_study, 2), {"NumPy": run_with_numpy}, {}
    if EFAX_FITS["Gamma"]:
        peer_calls["`jax.random` and EFAX"] = lambda: run_with_efax(KEY)
    for name, call in peer_calls.items():
        assert_allclose(run_study(), call(), 0.06)
        peers[name] = time_warm(call, 2)
    print_comparison(f"A Gamma study, {replications:,} replicates of n = {n}", seconds, peers)


def time_bootstrap(replications=10_000):
    x = rng.gamma(3.0, size=200)

    def run_bootstrap():
        return ef.bootstrap(KEY, ef.Gamma, x, replications).confint()["concentration"]

    def run_with_scipy():
        result = stats.bootstrap((x,), fit_shape_with_scipy, n_resamples=replications, rng=0)
        return result.confidence_interval

    assert_allclose(run_bootstrap(), run_with_scipy(), 0.02)
    print_comparison(
        f"{replications:,} Gamma refits, n = 200, with BCa intervals",
        time_warm(run_bootstrap, 2),
        {"`scipy.stats.bootstrap`": time_warm(run_with_scipy)},
    )


def time_groups(group_count=100_000, row_count=10**7):
    labels = rng.integers(0, group_count, row_count)
    x = rng.gamma(rng.uniform(1, 5, group_count)[labels])
    workload = f"Gamma fits to {group_count:,} groups in {row_count / 1e6:g} million rows"
    seconds = time_warm(lambda: ef.fit(ef.Gamma, x, groups=labels))
    if not pd:
        print_comparison(workload, seconds)
        return
    grouped, expected = pd.Series(x).groupby(labels), []
    peer_seconds = time_once(lambda: expected.append(grouped.agg(fit_shape_with_scipy)))
    assert_allclose(ef.fit(ef.Gamma, x, groups=labels).params["concentration"], expected[0], 1e-8)
    print_comparison(workload, seconds, {"`groupby` over SciPy": peer_seconds})


def time_text_labels(group_count=20_000, row_count=2 * 10**6):
    codes = rng.integers(0, group_count, row_count)
    names = np.array([f"store-{i}" for i in range(group_count)], object)[codes]
    x = pd.Series(rng.gamma(3.0, size=row_count))
    title = f"Gamma fits to {group_count:,} text labels in {row_count / 1e6:g} million rows"
    containers = {
        f"{title}, Arrow-backed": pd.Series(names, dtype="string[pyarrow]"),
        "… as Python strings": names,
        "… as NumPy strings": names.astype(str),
    }
    for workload, labels in containers.items():
        fit, means = ef.fit(ef.Gamma, x, groups=labels), x.groupby(labels).mean()
        assert fit.groups.tolist() == means.index.tolist()
        assert_allclose(fit.dist.mean(), means, 1e-10)
        print_comparison(
            workload,
            time_warm(lambda labels=labels: ef.fit(ef.Gamma, x, groups=labels)),
            {"pandas' grouped means": time_warm(lambda labels=labels: x.groupby(labels).mean())},
        )


def time_identifier_refusal(row_count=10**6):
    x, labels = rng.normal(size=row_count), [f"id-{i}" for i in rng.permutation(row_count)]

    def fit_identifiers():
        assert_raises(ValueError, ef.fit_classifier, ef.Normal, x, labels)

    workload = f"Refusing {row_count:,} distinct class labels"
    print_comparison(workload, time_warm(fit_identifiers))


def time_ragged_groups():
    for scale in (1, 10):
        sizes = [10_000 * scale] + [10] * (1000 * scale - 1)
        labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        x = rng.weibull(2.0, len(labels))

        def fit_groups(x=x, labels=labels):
            return ef.fit(ef.Weibull, x, groups=labels).params["concentration"]

        expected = [stats.weibull_min.fit(x[labels == i], floc=0)[0] for i in (0, 1)]
        assert_allclose(fit_groups()[:2], expected, 1e-3)
        workload = f"Weibull fits to one group of {sizes[0]:,} rows and {len(sizes) - 1:,} of 10"
        print_comparison(workload, time_warm(fit_groups))


def time_medians():
    for n, fit_count in ((50, 100_000), (1000, 5000)):
        x = rng.laplace(rng.normal(size=fit_count), size=(n, fit_count))
        assert_allclose(ef.fit(ef.Laplace, x).params["loc"], np.median(x, 0), 1e-12, 1e-15)
        print_comparison(
            f"{fit_count:,} Laplace fits, n = {n:,}",
            time_warm(lambda x=x: ef.fit(ef.Laplace, x)),
            {"`numpy.median`": time_warm(lambda x=x: np.median(x, 0))},
        )


def measure_first_study():
    """Return the time of a process's first study, of three estimators at three sample sizes."""
    prior = ef.Beta(2.0, 2.0)
    estimators = {
        "mle": lambda x: ef.fit(ef.Bernoulli, x).params,
        "map": lambda x: ef.fit(ef.Bernoulli, x, prior=prior).params,
        "mean": lambda x: {"probs": ef.posterior(ef.Bernoulli, x, prior=prior).dist.mean()},
    }
    truth = ef.Bernoulli(0.3)
    return time_once(lambda: ef.monte_carlo(KEY, truth, [5, 20, 200], 100_000, estimators))


def measure_scaling(is_stream):
    """Return the times for a tenth of the workload and for all of it, and the peak memory."""
    chunk = rng.gamma(3.0, size=10**6)

    def run_workload(size):
        if is_stream:
            return ef.fit(ef.Gamma, (chunk for _ in range(size)))
        return ef.monte_carlo(KEY, TRUTH, 10, size * 10**5, chunk_size=50_000, progress=False)

    time_once(lambda: run_workload(2))
    times = [time_once(lambda: run_workload(size)) for size in (100, 1000)]
    return *times, get_peak_memory()


def time_studies():
    scaling_results = {
        "100 million replicates of n = 10": run_in_fresh_process(measure_scaling, False),
        "A stream of 1e9 observations": run_in_fresh_process(measure_scaling, True),
    }
    print_header(*COMPARISON_HEADER)
    time_monte_carlo()
    first_seconds = run_in_fresh_process(measure_first_study)
    print_comparison("A first study of three estimators at three sample sizes", first_seconds)
    time_bootstrap()
    time_groups()
    if pd and import_optional("pyarrow"):
        time_text_labels()
    time_identifier_refusal()
    time_ragged_groups()
    time_medians()
    for workload, (tenth_seconds, seconds, peak_memory) in scaling_results.items():
        print_comparison(workload, seconds)
        print_comparison("… a tenth of that size", tenth_seconds)
        print_measurement("… peak memory", f"{peak_memory / 2**20:.0f} MB")
