"""Time lasso paths against glum and scikit-learn, and shrunk dispersions against PyDESeq2."""

import os
import warnings

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import expit

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    print_row,
    time_warm,
)

# PyDESeq2 is timed on `PEER_COUNT` responses, and scaled to `RESPONSE_COUNT`.
RESPONSE_COUNT, PEER_COUNT = 20_000, 2_000
# The mean and the standard deviation of the log-means, and that of the log-dispersions.
SETTINGS = {
    "typical": (4, 1.5, 0.5),
    "low counts": (2, 1, 0.5),
    "variable dispersions": (5, 1.5, 1),
}


def prepare_glum_path(x, y, alphas):
    import glum

    options = {"family": "binomial", "l1_ratio": 1, "alpha_search": True, "gradient_tol": 1e-6}
    return lambda: glum.GeneralizedLinearRegressor(alpha=alphas, **options).fit(x, y).coef_path_


def prepare_pydeseq2(group, counts, cpu_count):
    import warnings

    import pandas as pd
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    warnings.simplefilter("ignore")
    index, options = [f"row {i}" for i in range(len(group))], {"quiet": True, "n_cpus": cpu_count}
    metadata = pd.DataFrame({"group": ["b" if value else "a" for value in group]}, index)

    def compute_pvalues():
        frame = pd.DataFrame(counts, index)
        data = DeseqDataSet(counts=frame, metadata=metadata, design="~group", **options)
        data.deseq2()
        tests = DeseqStats(data, ["group", "b", "a"], **options)
        tests.summary()
        return tests.results_df["log2FoldChange"].to_numpy(), tests.results_df["pvalue"].to_numpy()

    return compute_pvalues


def time_lasso_paths():
    from sklearn.linear_model import LassoCV

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 500))
    z = x[:, :10] @ rng.normal(size=10)
    labels, y = 1.0 * (rng.random(200) < expit(z)), z + rng.normal(size=200)

    def fit_logistic(fold_count):
        return ef.fit_lasso_path(ef.Bernoulli, x, labels, fold_count, scale_count=20)

    print_header(*COMPARISON_HEADER)
    seconds, path = time_warm(lambda: fit_logistic(None).coef), fit_logistic(None)
    alphas = (1 / (200 * np.asarray(path.scales))).tolist()
    peer_seconds, expected = time_external(prepare_glum_path, x, labels, alphas, repeat=1)
    if peer_seconds:
        assert_allclose(path.coef[:, 1:], expected, 0, 1e-3)
    print_comparison(
        "Logistic lasso path, 200 × 500, 20 penalties", seconds, {"glum": peer_seconds}
    )
    print_comparison("… with 10 folds", time_warm(lambda: fit_logistic(10).cv_deviance))

    folds = np.arange(200) // 20
    path = ef.fit_lasso_path(ef.Normal, x, y, folds=folds)
    seconds = time_warm(lambda: ef.fit_lasso_path(ef.Normal, x, y, folds=folds).cv_deviance)
    model = LassoCV(alphas=1 / (200 * np.asarray(path.scales)), cv=10, tol=1e-6, max_iter=10**5)
    peers = {"scikit-learn": time_warm(lambda: model.fit(x, y).coef_)}
    assert_allclose(path.cv_deviance, model.mse_path_.mean(1), 1e-2)
    print_comparison("Normal lasso path, 200 × 500, 100 penalties, 10 folds", seconds, peers)


def simulate_counts(row_count, response_count, log_mean, mean_spread, prior_scale):
    """Return two groups' counts. A fifth of the responses differ between the groups."""
    rng = np.random.default_rng(0)
    group, is_changed = np.arange(row_count) * 2 // row_count, np.arange(response_count) % 5 == 0
    means = np.exp(rng.normal(log_mean, mean_spread, response_count))
    dispersion = (0.08 + 2 / means) * np.exp(rng.normal(0, prior_scale, response_count))
    signs = rng.choice([-1, 1], response_count)
    effects = is_changed * signs * rng.uniform(0.5, 1.5, response_count)
    means = means * np.exp(rng.normal(0, 0.2, (row_count, 1)) + np.outer(group - 0.5, effects))
    return group, rng.negative_binomial(1 / dispersion, 1 / (1 + dispersion * means)), is_changed


def analyze_counts(group, counts):
    """Return each effect and its p-value, with the size factors that PyDESeq2 estimates."""
    logs = np.log(counts[:, (counts > 0).all(0)])
    offset = np.median(logs - logs.mean(0), axis=1)
    fits = ef.shrink_dispersion(ef.glm(ef.NegativeBinomial, group, counts, offset=offset))
    return np.asarray(fits.coef)[:, 1], np.asarray(fits.pvalues)[:, 1]


def time_shrinkage():
    warnings.simplefilter("ignore", ef.FitWarning)
    group, counts, _ = simulate_counts(12, RESPONSE_COUNT, *SETTINGS["typical"])
    seconds = time_warm(lambda: analyze_counts(group, counts))
    arguments = group, counts[:, :PEER_COUNT], os.cpu_count()
    peer_seconds, expected = time_external(prepare_pydeseq2, *arguments, repeat=1)
    if peer_seconds:
        differences = analyze_counts(group, counts)[0][:PEER_COUNT] - np.log(2) * expected[0]
        # The subset has its own size factors, which shift every effect equally.
        assert np.nanquantile(np.abs(differences - np.nanmedian(differences)), 0.9) < 0.01
        peer_seconds *= RESPONSE_COUNT / PEER_COUNT
    print_header(*COMPARISON_HEADER)
    workload = f"{RESPONSE_COUNT:,} NegativeBinomial regressions, n = 12, with shrinkage"
    print_comparison(workload, seconds, {f"PyDESeq2, scaled from {PEER_COUNT:,}": peer_seconds})


def measure_error_rates():
    warnings.simplefilter("ignore", ef.FitWarning)
    titles = ("Null p < 0.05", "Power", "PyDESeq2's null p < 0.05", "PyDESeq2's power")
    print_header("1,000 responses, n = 6", *titles)
    for name, setting in SETTINGS.items():
        group, counts, is_changed = simulate_counts(6, 1000, *setting)
        _, expected = time_external(prepare_pydeseq2, group, counts, 1, repeat=1)
        rates = [
            f"{np.mean(result[1][mask] < 0.05):.1%}" if result else ""
            for result in (analyze_counts(group, counts), expected)
            for mask in (~is_changed, is_changed)
        ]
        print_row(name, *rates)
