"""Time Poisson regressions on sparse designs against glum, with standard errors."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import sparse

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    measure_added_memory,
    print_comparison,
    print_header,
    print_measurement,
    run_in_fresh_process,
    time_once,
    time_warm,
)

LEVEL_COUNTS = {"a": 1000, "b": 50}


def prepare_glum_with_errors(x, y):
    """`x` is a sparse matrix, or a dict with the codes of each factor."""
    import glum
    import pandas as pd

    x = pd.DataFrame(x).astype("category") if isinstance(x, dict) else x

    def fit_model():
        options = {"family": "poisson", "alpha": 0, "drop_first": True, "gradient_tol": 1e-6}
        model = glum.GeneralizedLinearRegressor(**options).fit(x, y)
        stderr = model.std_errors(x, y, dispersion=1.0, robust=False, expected_information=True)
        # glum multiplies the covariance by n/(n − p).
        return model.coef_, stderr[1:] * (1 - len(stderr) / len(y)) ** 0.5

    return fit_model


def simulate_factors(row_count):
    """Return the codes of each factor, and the counts."""
    rng = np.random.default_rng(0)
    codes = {name: rng.integers(0, count, row_count) for name, count in LEVEL_COUNTS.items()}
    z = sum(rng.normal(0, 0.35, count)[codes[name]] for name, count in LEVEL_COUNTS.items())
    return codes, rng.poisson(np.exp(z))


def build_formula_fit(codes, y):
    frame = pd.DataFrame(codes).astype("category").assign(y=y)
    return lambda: run_glm("y ~ a + b", frame)


def run_glm(x, y):
    fit = ef.glm(ef.Poisson, x, y)
    return fit.coef, fit.stderr


def measure_largest_fit(row_count):
    """Return the peak bytes that a first call adds for each row, and the seconds of a second."""
    fit_model = build_formula_fit(*simulate_factors(row_count))
    return measure_added_memory(fit_model) / row_count, time_once(fit_model)


def compare_with_glum(workload, fit_model, x, y):
    first_seconds, seconds = time_once(fit_model), time_warm(fit_model, 0.5)
    peer_seconds, expected = time_external(prepare_glum_with_errors, x, y, repeat=2)
    if peer_seconds:
        assert_allclose(np.array(fit_model())[:, 1:], expected, 1e-4, 1e-4)
    print_comparison(workload, seconds, {"glum": peer_seconds})
    return first_seconds


def time_sparse_designs():
    print_header(*COMPARISON_HEADER)
    codes, y = simulate_factors(500_000)
    workload = "Poisson, 500,000 rows, factors of 1,000 and 50 levels"
    first_seconds = compare_with_glum(workload, build_formula_fit(codes, y), codes, y)
    print_comparison("… first call", first_seconds)
    codes, y = simulate_factors(50_000)
    compare_with_glum("… with 50,000 rows", build_formula_fit(codes, y), codes, y)

    rng = np.random.default_rng(0)
    x = sparse.random_array((100_000, 1000), density=0.01, rng=rng, data_sampler=rng.normal)
    x, y = sparse.csr_matrix(x), rng.poisson(np.exp(x @ rng.normal(0, 0.1, 1000)))
    workload = "Poisson, a random 100,000 × 1,000 CSR matrix with 1% nonzero"
    compare_with_glum(workload, lambda: run_glm(x, y), x, y)


def time_largest_design():
    print_header(*COMPARISON_HEADER)
    row_bytes, seconds = run_in_fresh_process(measure_largest_fit, 5_000_000)
    peer_seconds, _ = time_external(
        prepare_glum_with_errors, *simulate_factors(5_000_000), repeat=1
    )
    workload = "Poisson, 5,000,000 rows, factors of 1,000 and 50 levels"
    print_comparison(workload, seconds, {"glum": peer_seconds})
    print_measurement("… peak memory added by the first call", f"{row_bytes:.0f} bytes a row")
