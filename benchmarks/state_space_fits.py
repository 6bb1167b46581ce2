"""Time state-space fits, with their standard errors, against statsmodels."""

import warnings

import numpy as np

import expfam_jax as ef
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

SERIES_COUNT, PEER_SERIES_COUNT, LONG_LENGTH = 500, 25, 10_000
INITIAL_LOC, INITIAL_VARIANCE = 1000.0, 1e7
FREE = ["transition_covariance", "observation_covariance"]
# statsmodels' default tolerance leaves its log-likelihood this far below the maximum.
MAX_PEER_SHORTFALL = 0.05


def fit_statsmodels(y):
    import statsmodels.api as sm

    model = sm.tsa.UnobservedComponents(y, "llevel")
    model.ssm.initialize_known(np.array([INITIAL_LOC]), np.array([[INITIAL_VARIANCE]]))
    model.loglikelihood_burn = 0
    with warnings.catch_warnings(action="ignore"):
        return model.fit(disp=False).llf


def compare_fits(workload, y):
    """`y` has a column for each series."""
    start = ef.LinearGaussianModel(ef.Normal(INITIAL_LOC, INITIAL_VARIANCE**0.5), *[1.0] * 4)
    data, columns, peer_values = y[..., None] if y.shape[1] > 1 else y, y.T[:PEER_SERIES_COUNT], []
    seconds = time_warm(lambda: ef.fit_state_space(start, data, FREE), 0.5)
    fit_statsmodels(columns[0][:50])
    peer_seconds = time_once(lambda: peer_values.extend(map(fit_statsmodels, columns)))
    actual = np.ravel(ef.fit_state_space(start, data, FREE).log_likelihood)[: len(columns)]
    shortfalls = actual - peer_values
    assert shortfalls.min() > -1e-5 and np.median(shortfalls) < MAX_PEER_SHORTFALL, shortfalls
    peer = "statsmodels" + f", scaled from {len(columns)}" * (len(columns) < y.shape[1])
    print_comparison(workload, seconds, {peer: peer_seconds * y.shape[1] / len(columns)})


def time_state_space_fits():
    import statsmodels.api as sm

    rng = np.random.default_rng(0)

    def draw_series(length, count):
        steps = rng.normal(size=(length, count)) * 10 ** rng.uniform(-1.5, 0.5, count)
        return INITIAL_LOC + steps.cumsum(0) + rng.normal(size=(length, count))

    print_header(*COMPARISON_HEADER)
    compare_fits("Local level of the Nile", sm.datasets.nile.load().data[["volume"]].to_numpy())
    compare_fits(f"{SERIES_COUNT} local levels of 100 steps", draw_series(100, SERIES_COUNT))
    compare_fits(f"One local level of {LONG_LENGTH:,} steps", draw_series(LONG_LENGTH, 1))
