"""Time mixtures against scikit-learn and SciPy, and Student's t fits against SciPy."""

import warnings

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

import expfam_jax as ef
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

rng, KEY = np.random.default_rng(0), jax.random.key(0)
SKLEARN_TOLERANCES = (1e-3, 1e-6)


def simulate_clusters(n, d, cluster_count, separation):
    centres = rng.normal(0, separation, (cluster_count, d))
    scale_matrices = np.eye(d) + rng.normal(0, 0.3 / d**0.5, (cluster_count, d, d))
    clusters = [
        centre + rng.normal(size=(n // cluster_count, d)) @ scale_matrix
        for centre, scale_matrix in zip(centres, scale_matrices, strict=True)
    ]
    return rng.permutation(np.vstack(clusters)), centres


def build_sklearn_mixture(component_count, **options):
    return GaussianMixture(component_count, reg_covar=0, random_state=0, **options)


def time_em_steps(n, d, is_full):
    x, centres = simulate_clusters(n, d, 8, 2 / d**0.5)
    unit_scales = np.tile(np.eye(d), (8, 1, 1)) if is_full else np.ones((8, d))
    family, weights = ef.MultivariateNormal if is_full else ef.DiagonalNormal, np.full(8, 1 / 8)
    init = ef.Mixture(weights, family(centres, unit_scales))

    def run_em():
        fit = ef.fit_mixture(KEY, family, x, init=init, max_steps=20, accelerate=False)
        return fit.params["loc"], fit.steps

    model = build_sklearn_mixture(
        8,
        covariance_type="full" if is_full else "diag",
        tol=0,
        max_iter=20,
        init_params="random_from_data",
        weights_init=weights,
        means_init=centres,
        precisions_init=unit_scales,
    )
    first_seconds = time_once(run_em)
    peers = {"scikit-learn": time_once(lambda: model.fit(x).means_)}
    loc, step_count = run_em()
    assert_allclose(loc, model.means_, 0, 1e-7)
    # `fit_mixture` stops early if it converges, so its time is scaled to 20 steps.
    seconds = time_warm(run_em) * 20 / int(step_count)
    workload = f"20 EM steps, {n:,} × {d}, 8 {'full' if is_full else 'diagonal'} Gaussians"
    print_comparison(workload, seconds, peers)
    print_comparison("… first call", first_seconds)


def time_restarts():
    x, _ = simulate_clusters(20_000, 4, 5, 1.2)

    def run_fit():
        return ef.fit_mixture(KEY, ef.MultivariateNormal, x, 5).log_likelihood

    seconds, peers = time_warm(run_fit), {}
    for tol in SKLEARN_TOLERANCES:
        model = build_sklearn_mixture(5, n_init=10, tol=tol, max_iter=5000)
        peer_seconds = time_once(lambda: model.fit(x).means_)
        difference = run_fit() - model.score(x) * len(x)
        peers[f"scikit-learn, `tol={tol:g}`, log-likelihood {difference:.3g} lower"] = peer_seconds
    print_comparison("10 restarts, 20,000 × 4, 5 overlapping Gaussians", seconds, peers)


def time_batches(fit_count=1000, n=300, loop_count=40):
    """The loop is timed on `loop_count` data sets and scaled."""
    shape = n, fit_count
    x = np.where(rng.random(shape) < 0.4, rng.normal(0, 1, shape), rng.normal(3.5, 0.8, shape))
    columns = x.T[:loop_count, :, None]
    for restarts in (1, 10):

        def run_fit():
            return ef.fit_mixture(KEY, ef.Normal, x, 2, restarts).log_likelihood

        seconds, peers = time_warm(run_fit), {}
        for tol in SKLEARN_TOLERANCES:
            model = build_sklearn_mixture(2, n_init=restarts, tol=tol, max_iter=5000)
            loop_seconds = time_warm(lambda: [model.fit(column).means_ for column in columns])
            peers[f"scikit-learn loop, `tol={tol:g}`"] = loop_seconds * fit_count / loop_count
            expected = np.array([n * model.fit(column).score(column) for column in columns])
            assert np.all(run_fit()[:loop_count] > expected - 1e-8)
        workload = f"{fit_count:,} mixtures of 2, n = {n}, `restarts={restarts}`"
        print_comparison(workload, seconds, peers)


def time_first_call():
    x = rng.gamma(3.0, size=230)

    def run_fit():
        return ef.fit_mixture(KEY, ef.Normal, x, 2).log_likelihood

    model = build_sklearn_mixture(2, n_init=10, tol=1e-6, max_iter=5000)
    seconds, peer_seconds = time_once(run_fit), time_once(lambda: model.fit(x[:, None]).means_)
    assert 0 <= run_fit() - len(x) * model.score(x[:, None]) < 0.01
    workload = "First call: a mixture of 2 Normals, n = 230"
    print_comparison(workload, seconds, {"scikit-learn, `tol=1e-06`": peer_seconds})


def time_row_mixture(family, create_reference, parameters, n=5000):
    """`parameters` has a row per argument of `create_reference`, and a column per component."""
    draws = create_reference(*parameters).rvs((n, 2), random_state=rng)
    x = np.where(rng.random(n) < 0.4, *draws.T)

    def run_fit():
        return ef.fit_mixture(KEY, family, x, 2).log_likelihood

    def compute_loss(point):
        log_probs = create_reference(*np.exp(point[1:]).reshape(-1, 2)).logpdf(x[:, None])
        return -special.logsumexp(log_probs + special.log_expit([point[0], -point[0]]), 1).mean()

    start, results = np.append(special.logit(0.4), np.log(parameters)), []
    peer_seconds = time_once(
        lambda: results.append(optimize.minimize(compute_loss, start, tol=1e-7))
    )
    assert_allclose(run_fit(), -n * results[0].fun, 1e-9)
    peers = {"SciPy BFGS, one start at the truth": peer_seconds}
    print_comparison(f"10 restarts, n = {n:,}, 2 × {family!r}", time_warm(run_fit), peers)


def time_student_fits(fit_count=10_000, loop_count=50):
    """The loop is timed on `loop_count` data sets and scaled."""
    x = 1 + 2 * rng.standard_t(rng.uniform(2, 15, fit_count), (200, fit_count))

    def run_fit():
        return ef.fit(ef.StudentT, x).log_likelihood

    columns, estimates = x.T[:loop_count], []
    loop_seconds = time_once(lambda: estimates.extend(map(stats.t.fit, columns)))
    expected = stats.t.logpdf(columns.T, *np.transpose(estimates)).sum(0)
    assert np.all(run_fit()[:loop_count] > expected - 1e-8)
    peers = {"SciPy loop": loop_seconds * fit_count / loop_count}
    print_comparison(f"{fit_count:,} Student's t fits, n = 200", time_warm(run_fit), peers)


def time_mixtures():
    warnings.simplefilter("ignore")
    print_header(*COMPARISON_HEADER)
    time_first_call()
    time_em_steps(200_000, 8, is_full=True)
    time_em_steps(200_000, 8, is_full=False)
    time_em_steps(50_000, 64, is_full=True)
    time_restarts()
    time_batches()
    time_row_mixture(ef.Weibull, lambda c, s: stats.weibull_min(c, 0, s), [[1.5, 4], [1, 4]])
    time_row_mixture(ef.StudentT, stats.t, [[4, 6], [5, 10], [1, 1.5]])
    time_student_fits()
