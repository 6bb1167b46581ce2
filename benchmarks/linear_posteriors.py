"""Time conjugate linear regression and predictive quantiles, beside closed forms in SciPy."""

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import expfam_jax as ef
from benchmarks.timing import COMPARISON_HEADER, print_comparison, print_header, time_warm

# The numbers of rows, columns and responses.
SHAPES = (100, 5, 1), (200_000, 30, 1), (200, 10, 10_000)
CONCENTRATION, RATE, QUANTILE_COUNT, MIN_SECONDS = 2.0, 1.0, 20_000, 0.3


def compute_evidence_with_scipy(x, y):
    """The closed form under a standard Gaussian prior, by QR of the stacked rows."""
    (n, p), shape = x.shape, CONCENTRATION + len(x) / 2
    q, r = linalg.qr(np.vstack([x, np.eye(p)]), mode="economic", check_finite=False)
    rate = RATE + (np.sum(y**2, 0) - np.sum((q[:n].T @ y) ** 2, 0)) / 2
    constant = special.gammaln(shape) - special.gammaln(CONCENTRATION) - n / 2 * np.log(2 * np.pi)
    volume = np.log(np.abs(np.diag(r))).sum()
    return constant - volume + CONCENTRATION * np.log(RATE) - shape * np.log(rate)


def time_regression(row_count, column_count, response_count):
    rng, prior = np.random.default_rng(0), ef.NormalGamma(0.0, 1.0, CONCENTRATION, RATE)
    x = rng.normal(size=(row_count, column_count))
    y = x[:, :1] + rng.normal(size=(row_count, response_count))

    def compute_evidence():
        return ef.fit_linear_posterior(x, y, prior, intercept=False).log_evidence

    assert_allclose(compute_evidence(), compute_evidence_with_scipy(x, y), 1e-10)
    print_comparison(
        f"Linear evidence, n = {row_count:,}, p = {column_count}, responses: {response_count:,}",
        time_warm(compute_evidence, MIN_SECONDS),
        {"SciPy's QR": time_warm(lambda: compute_evidence_with_scipy(x, y), MIN_SECONDS)},
    )


def time_quantiles():
    counts = np.random.default_rng(0).poisson(8.0, (5, QUANTILE_COUNT))
    predictive = ef.posterior(ef.Poisson, counts, prior=ef.Gamma(CONCENTRATION, RATE)).predictive()
    peer = stats.nbinom(CONCENTRATION + counts.sum(0), 1 - 1 / (RATE + len(counts) + 1))
    assert_allclose(predictive.icdf(0.95), peer.ppf(0.95))
    print_comparison(
        f"{QUANTILE_COUNT:,} quantiles of Poisson predictives",
        time_warm(lambda: predictive.icdf(0.95), MIN_SECONDS),
        {"`scipy.stats.nbinom`": time_warm(lambda: peer.ppf(0.95), MIN_SECONDS)},
    )


def time_linear_posteriors():
    jax.config.update("jax_enable_x64", True)
    print_header(*COMPARISON_HEADER)
    for shape in SHAPES:
        time_regression(*shape)
    time_quantiles()
