"""Time clustered errors, HC3 errors and Firth's estimate against statsmodels and NumPy."""

import functools

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import expit

import expfam_jax as ef
from benchmarks.regression import run_glm
from benchmarks.timing import COMPARISON_HEADER, print_comparison, print_header, time_warm

ROW_COUNT, COLUMN_COUNT = 200_000, 15
MIN_SECONDS = 0.3


def compute_leverage(design, weights, inverse):
    return weights * np.einsum("ij,ij->i", design @ inverse, design)


def fit_numpy(x, y, is_logistic, uses_firth=False):
    """Newton's method. Return the design, coefficients, inverse information, weights and errors."""
    design = np.column_stack([np.ones(len(x)), x])
    coef = np.zeros(design.shape[1])
    coef[0] = np.log(y.mean() / (1 - is_logistic * y.mean()))
    while True:
        mean = expit(design @ coef) if is_logistic else np.exp(design @ coef)
        weights, residuals = mean * (1 - mean) if is_logistic else mean, y - mean
        inverse = np.linalg.inv((design.T * weights) @ design)
        if uses_firth:
            residuals += compute_leverage(design, weights, inverse) * (0.5 - mean)
        coef += (step := inverse @ (residuals @ design))
        if np.abs(step).max() < 1e-7:
            return design, coef, inverse, weights, residuals


def fit_clustered_numpy(x, y, labels):
    design, coef, inverse, _, residuals = fit_numpy(x, y, False)
    totals = np.stack([np.bincount(labels, residuals * column) for column in design.T])
    count = np.count_nonzero(np.bincount(labels))
    return coef, np.sqrt(np.diag(inverse @ (totals @ totals.T) @ inverse) * count / (count - 1))


def compute_hc3_errors(design, inverse, weights, residuals):
    scores = residuals / (1 - compute_leverage(design, weights, inverse))
    return np.sqrt(np.diag(inverse @ ((design.T * scores**2) @ design) @ inverse))


def fit_hc3_numpy(x, y):
    design, coef, *others = fit_numpy(x, y, True)
    return coef, compute_hc3_errors(design, *others)


def fit_linear_hc3_numpy(x, y):
    design = np.column_stack([np.ones(len(x)), x])
    coef = (inverse := np.linalg.inv(design.T @ design)) @ (y @ design)
    return coef, compute_hc3_errors(design, inverse, 1.0, y - design @ coef)


def fit_firth_numpy(x, y):
    _, coef, inverse, *_ = fit_numpy(x, y, True, uses_firth=True)
    return coef, np.sqrt(np.diag(inverse))


def compare_fits(workload, fit, peers):
    for peer in peers.values():
        for actual, expected in zip(fit(), peer(), strict=True):
            assert_allclose(actual, expected, rtol=1e-5, atol=1e-8)
    peer_seconds = {name: time_warm(peer, MIN_SECONDS) for name, peer in peers.items()}
    print_comparison(
        f"{workload}, {ROW_COUNT:,} × {COLUMN_COUNT}", time_warm(fit, MIN_SECONDS), peer_seconds
    )


def time_regression_inference():
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    design, z = sm.add_constant(x), x @ rng.normal(0, 0.2, COLUMN_COUNT)
    flags, values = 1.0 * (rng.random(ROW_COUNT) < expit(z - 1)), rng.normal(z, np.exp(z / 2))

    def fit_clustered_statsmodels(y, labels):
        options = {"groups": labels, "use_correction": False}
        fit = sm.Poisson(y, design).fit(disp=0, cov_type="cluster", cov_kwds=options)
        count = np.count_nonzero(np.bincount(labels))
        return fit.params, fit.bse * np.sqrt(count / (count - 1))

    def fit_hc3_statsmodels():
        fit = sm.OLS(values, design).fit(cov_type="HC3")
        return fit.params, fit.bse

    print_header(*COMPARISON_HEADER)
    for cluster_count in (500, 50_000):
        labels = rng.integers(0, cluster_count, ROW_COUNT)
        counts = 1.0 * rng.poisson(np.exp(z + rng.normal(0, 0.3, cluster_count)[labels]))
        compare_fits(
            f"Poisson, {cluster_count:,} clusters",
            functools.partial(run_glm, ef.Poisson, x, counts, clusters=labels),
            {
                "statsmodels": functools.partial(fit_clustered_statsmodels, counts, labels),
                "NumPy": functools.partial(fit_clustered_numpy, x, counts, labels),
            },
        )
    compare_fits(
        "Linear, HC3",
        lambda: run_glm(ef.Normal, x, values, errors="HC3"),
        {"statsmodels": fit_hc3_statsmodels, "NumPy": lambda: fit_linear_hc3_numpy(x, values)},
    )
    compare_fits(
        "Logistic, HC3",
        lambda: run_glm(ef.Bernoulli, x, flags, errors="HC3"),
        {"NumPy": lambda: fit_hc3_numpy(x, flags)},
    )
    compare_fits(
        "Logistic, Firth",
        lambda: run_glm(ef.Bernoulli, x, flags, bias_reduction=True),
        {"NumPy": lambda: fit_firth_numpy(x, flags)},
    )
