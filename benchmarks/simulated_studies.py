"""Time studies of regressions against sampling and fitting the same number by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks.timing import COMPARISON_HEADER, print_comparison, print_header, time_warm

KEY, REPLICATIONS = jax.random.key(0), 10_000


def time_regression_study(n, column_count):
    X = np.random.default_rng(0).normal(size=(n, column_count))
    coef = np.r_[0.5, np.full(column_count, 0.4 / np.sqrt(column_count))]
    response = ef.Poisson(np.exp(coef[0] + X @ coef[1:]))
    estimators = {"mle": lambda y: ef.glm(ef.Poisson, X, y)}

    def simulate(key, n):
        return response.sample(key)

    def run_study():
        study = ef.monte_carlo(KEY, simulate, n, REPLICATIONS, estimators, targets={"coef": coef})
        return study.coverage["mle"]["coef"], study.mse["mle"]["coef"]

    def run_by_hand():
        result = ef.glm(ef.Poisson, X, response.sample(KEY, REPLICATIONS), axis=1)
        low, high = result.confint()
        return ((low <= coef) & (coef <= high)).mean(0), jnp.mean((result.coef - coef) ** 2, 0)

    (coverage, mse), (expected_coverage, expected_mse) = run_study(), run_by_hand()
    assert_allclose(coverage, expected_coverage, atol=0.012)
    assert_allclose(mse, expected_mse, rtol=0.08)
    workload = f"A study of {REPLICATIONS:,} Poisson regressions, {n:,} × {column_count}"
    peers = {"`sample` and a batched `glm`": time_warm(run_by_hand, 0.5)}
    print_comparison(workload, time_warm(run_study, 0.5), peers)


def time_regression_studies(n=100, column_count=2):
    print_header(*COMPARISON_HEADER)
    time_regression_study(int(n), int(column_count))
