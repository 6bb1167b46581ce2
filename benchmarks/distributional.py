"""Time `fit_regression` against lifelines and statsmodels, with standard errors."""

import warnings

import jax
import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.othermod.betareg import BetaModel

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

rng = np.random.default_rng(0)


def run_regression(family, y, predictors):
    fit = ef.fit_regression(family, y, predictors)
    return fit.log_likelihood, fit.coef, fit.stderr


def simulate_predictor(x, intercept, norm):
    return intercept + x @ rng.normal(0, norm / np.sqrt(x.shape[1]), x.shape[1])


def prepare_lifelines(x, time, event):
    import lifelines
    import pandas

    frame = pandas.DataFrame(x).rename(columns=str).assign(time=time, event=event)

    def fit_weibull():
        fit = lifelines.WeibullAFTFitter().fit(frame, "time", "event")
        return float(fit.log_likelihood_), fit.params_["rho_"].to_numpy()

    return fit_weibull


def fit_weibull_in_numpy(x, time, event):
    """Newton's method on the concave likelihood of (−kβ, k), for the concentration k."""
    columns = np.column_stack([np.ones(len(x)), x, np.log(time)])
    event_totals, event_count = event @ columns, event.sum()
    point = np.r_[np.log(event_count / time.sum()), np.zeros(x.shape[1]), 1.0]
    while True:
        hazards = np.exp(columns @ point)
        gradient, hessian = event_totals - hazards @ columns, (columns.T * hazards) @ columns
        gradient[-1] += event_count / point[-1]
        hessian[-1, -1] += event_count / point[-1] ** 2
        step = (covariance := np.linalg.inv(hessian)) @ gradient
        if gradient @ step < 1e-10:
            value = event_totals @ point - hazards.sum() - event_totals[-1]
            return value + event_count * np.log(point[-1]), np.log(point[-1:]), covariance
        point += step


def check_agreement(log_likelihood, coef, peer_log_likelihood, peer_coef):
    """The peers stop short of the maximum."""
    assert -1e-6 < log_likelihood - peer_log_likelihood < 1e-2
    assert_allclose(coef, peer_coef, 0, 1e-3)


def start_table():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_header(*COMPARISON_HEADER)


def time_censored_weibull():
    start_table()
    x = rng.normal(size=(200_000, 15))
    lifetime = np.exp(simulate_predictor(x, 2.0, 0.7)) * rng.weibull(1.5, len(x))
    follow_up = rng.exponential(15.0, len(x))
    time, event = np.minimum(lifetime, follow_up), lifetime <= follow_up

    def fit_weibull():
        return run_regression(ef.Weibull, ef.Censored.from_events(time, event), {"scale": x})

    seconds, (log_likelihood, coef, _) = time_warm(fit_weibull), fit_weibull()
    peer_seconds, peer_result = time_external(prepare_lifelines, x, time, event, repeat=1)
    if peer_result is not None:
        check_agreement(log_likelihood, coef["concentration"], *peer_result)
    check_agreement(
        log_likelihood, coef["concentration"], *fit_weibull_in_numpy(x, time, event)[:2]
    )
    numpy_seconds = time_warm(lambda: fit_weibull_in_numpy(x, time, event))
    peers = {"lifelines": peer_seconds, "NumPy Newton": numpy_seconds}
    print_comparison("Censored Weibull, 200,000 × 15", seconds, peers)


def compare_with_statsmodels(workload, family, y, predictors, model):
    """`predictors` are in the order of the coefficients of `model`."""
    seconds = time_warm(lambda: run_regression(family, y, predictors))
    log_likelihood, coef, _ = run_regression(family, y, predictors)
    results = []

    def fit_peer():
        fit = model().fit(maxiter=1000, disp=0)
        results.extend([fit.llf, fit.params, fit.bse])

    peer_seconds = time_once(fit_peer)
    check_agreement(log_likelihood, np.hstack([coef[name] for name in predictors]), *results[:2])
    print_comparison(workload, seconds, {"statsmodels": peer_seconds})


def time_zero_inflated_poisson():
    start_table()
    x = rng.normal(size=(150_000, 10))
    design = sm.add_constant(x)
    is_zero = rng.random(len(x)) < expit(simulate_predictor(x, -0.8, 0.7))
    counts = np.where(is_zero, 0.0, rng.poisson(np.exp(simulate_predictor(x, 1.0, 0.5))))
    compare_with_statsmodels(
        "Zero-inflated Poisson, 150,000 × 10 in both predictors",
        ef.Poisson.zero_inflated(),
        counts,
        {"zero_probs": x, "rate": x},
        lambda: sm.ZeroInflatedPoisson(counts, design, design),
    )


def time_beta():
    start_table()
    x = rng.normal(size=(150_000, 10))
    design = sm.add_constant(x)
    loc, precision = expit(simulate_predictor(x, 0.3, 0.5)), np.exp(simulate_predictor(x, 3.0, 0.3))
    shares = rng.beta(loc * precision, (1 - loc) * precision)
    compare_with_statsmodels(
        "Beta, 150,000 × 10 in both predictors",
        ef.BetaProportion,
        shares,
        {"loc": x, "concentration": x},
        lambda: BetaModel(shares, design, design),
    )
