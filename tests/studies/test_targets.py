"""What a study's estimates are compared with, and the precision and caching of its estimators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("truth", "family"),
    [
        (ef.Gamma(3.0, 2.0), ef.Exponential),
        (ef.LogNormal(0.0, 1.0), ef.Normal),
        (ef.product(ef.Poisson(1.0), ef.Poisson(1.0)), ef.product(ef.Poisson, ef.Exponential)),
    ],
)
def test_parameters_of_different_families_are_not_matched_by_name(truth, family):
    with pytest.raises(ValueError, match=r"not comparable.*targets=\{'mine'"):
        ef.monte_carlo(KEY, truth, 5, 10, {"mine": lambda x: ef.fit(family, x)})


@pytest.mark.slow
def test_target_under_an_estimators_name_applies_to_that_estimator_alone():
    estimators = {
        "exponential": lambda x: ef.fit(ef.Exponential, x),
        "gamma": lambda x: ef.fit(ef.Gamma.given(concentration=3.0), x),
    }
    targets = {"exponential": {"rate": lambda truth: 1 / truth.mean()}}
    study = ef.monte_carlo(KEY, ef.Gamma(3.0, 2.0), 200, 2000, estimators, targets=targets)
    frame = study.to_frame()
    assert_allclose(frame["truth"], [2 / 3, 2])
    # The reciprocal of a Gamma variable of shape 600 is too large by a factor 600/599.
    assert np.all(np.abs(frame["bias"] - frame["truth"] / 599) < 4 * frame["bias_stderr"])


@pytest.mark.slow
def test_float32_study_draws_in_float64():
    with jax.enable_x64(False):
        study = ef.monte_carlo(KEY, ef.Beta(0.2, 0.2), 100, 2000)
    for coverage in study.coverage["mle"].values():
        assert coverage.dtype == np.float32
        assert abs(coverage - 0.95) < 0.02


@pytest.mark.slow
def test_estimators_that_fix_float32_run_beside_float64_ones():
    coefficients = np.full(4, 0.25)

    def estimate_by_scan(x):
        total, _ = jax.lax.scan(lambda total, y: (total + y, None), jnp.zeros((), np.float32), x)
        return {"loc": total / 4}

    def estimate_by_callback(x):
        result = jax.ShapeDtypeStruct((), x.dtype)
        return {"loc": jax.pure_callback(np.mean, result, x, vmap_method="sequential")}

    estimators = {
        "plain": jax.jit(lambda x: {"loc": jnp.sum(x * coefficients), "variance": x.var(ddof=1)}),
        "scan": estimate_by_scan,
        "callback": estimate_by_callback,
    }
    with jax.enable_x64(False):
        study = ef.monte_carlo(KEY, ef.Normal(1e6, 1e-3), 4, 500, estimators)
        assert jax.jit(lambda x: jnp.sum(x * coefficients))(1.0) == 1
    assert_allclose(study.mean["plain"]["variance"], 1e-6, 0.15)
    assert_allclose([study.mean[name]["loc"] for name in estimators], 1e6, 1e-6)


@pytest.mark.slow
def test_study_reads_the_current_values_of_its_functions_globals():
    state = {}
    estimators = {"constant": lambda x: {"offset": state["offset"].sum() + 0 * x[0]}}
    targets = {"offset": lambda truth: state["target"] * truth.scale}
    for offset, state["target"] in [(1.0, 2.0), (5.0, 3.0)]:
        state["offset"] = jnp.full(300, offset)
        study = ef.monte_carlo(KEY, ef.Normal(0.0, 1.0), 1, 2, estimators, targets=targets)
        assert_allclose(study.bias["constant"]["offset"], 300 * offset - state["target"])
