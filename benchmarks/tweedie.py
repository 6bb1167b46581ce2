"""Time Tweedie regressions against statsmodels and glum, and the Tweedie's series."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

ROW_COUNT, COLUMN_COUNT, POWER = 100_000, 10, 1.5


def prepare_glum(x, y, power):
    import glum

    family = glum.TweedieDistribution(power)
    model = glum.GeneralizedLinearRegressor(family=family, link="log", alpha=0, gradient_tol=1e-6)
    return lambda: [model.fit(x, y).intercept_, *model.coef_]


def time_tweedie():
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    dist = ef.Tweedie(np.exp(0.5 + x @ rng.normal(0, 0.2, COLUMN_COUNT)), 2.0, POWER)
    y, results = np.asarray(dist.sample(jax.random.key(0))), {}

    def run_glm(family):
        fit = ef.glm(family, x, y)
        return fit.coef, fit.stderr, fit.dispersion

    def run_statsmodels():
        fit = sm.GLM(y, sm.add_constant(x), sm.families.Tweedie(var_power=POWER)).fit()
        results["statsmodels"] = fit.params, fit.bse, fit.scale

    print_header(*COMPARISON_HEADER)
    family, shape = ef.Tweedie.given(power=POWER), f"{ROW_COUNT:,} × {COLUMN_COUNT}"
    glum_seconds, glum_coef = time_external(prepare_glum, x, y, POWER)
    peer_seconds = {"statsmodels": time_once(run_statsmodels), "glum": glum_seconds}
    for actual, expected in zip(run_glm(family), results["statsmodels"], strict=True):
        assert_allclose(actual, expected, 1e-5, 1e-6)
    if glum_coef is not None:
        assert_allclose(run_glm(family)[0], glum_coef, 0, 1e-5)
    print_comparison(f"glm, given power, {shape}", time_warm(lambda: run_glm(family)), peer_seconds)
    print_comparison(f"glm, estimated power, {shape}", time_warm(lambda: run_glm(ef.Tweedie)))
    print_comparison(f"log_prob of {ROW_COUNT:,} values", time_warm(lambda: dist.log_prob(y)))
    print_comparison("cdf of 1,000 values", time_warm(lambda: dist[:1000].cdf(y[:1000])))
