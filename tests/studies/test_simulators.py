"""Studies of simulators, against their kept replicates and against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import ndtr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from tests.test_plot import create_axes, get_legend_labels

KEY = jax.random.key(0)
SHIFTS, SIZE, COUNT, Z = np.array([0.0, 0.3, 0.6]), 16, 4001, stats.norm.ppf(0.975)


def simulate_shift(key, n, shift):
    return {"x": shift + jax.random.normal(key, (n,)), "label": "text"}


def estimate_with_interval(x):
    radius = Z * x.std(ddof=1) / np.sqrt(len(x))
    return {"shift": ef.Interval(x.mean(), x.mean() - radius, x.mean() + radius), "first": x[0]}


def run_z_test(x):
    statistic = x.mean() * np.sqrt(len(x))
    return ef.Test("z test", statistic, 2 * ndtr(-jnp.abs(statistic)))


def fail_at_random(data, key):
    x = data["x"]
    return {"z": run_z_test(jnp.where(jax.random.uniform(key) < 0.5, np.nan, x))}


ESTIMATORS = {
    "all": lambda data: estimate_with_interval(data["x"]),
    "half": lambda x, label: estimate_with_interval(x[: len(x) // 2]),
    "z $1$": lambda data: run_z_test(data["x"]),
    "failing": fail_at_random,
}


@functools.cache
def run_shift_study(**options):
    arguments = KEY, simulate_shift, SIZE, COUNT, ESTIMATORS
    return ef.monte_carlo(*arguments, scenarios=pd.DataFrame({"shift": SHIFTS}), **options)


@pytest.fixture
def study():
    return run_shift_study(keep_replicates=True)


def compute_stderr(values):
    return stats.sem(values, nan_policy="omit")


def test_measures_match_the_kept_replicates(study):
    estimates = np.asarray(study.replicates["all"]["shift"])
    low, high = map(np.asarray, study.replicate_intervals["all"]["shift"])
    assert estimates.shape == (COUNT, 3)
    errors = estimates - SHIFTS
    assert_allclose(study.median_bias["all"]["shift"], np.median(errors, 0), 1e-12)
    assert_allclose(
        study.stderr.median_bias["all"]["shift"], np.sqrt(np.pi / 2 / SIZE / COUNT), 0.3
    )
    for measure, values in [("bias", errors), ("mse", errors**2), ("interval_width", high - low)]:
        assert_allclose(getattr(study, measure)["all"]["shift"], values.mean(0), 1e-9)
        assert_allclose(
            getattr(study.stderr, measure)["all"]["shift"], compute_stderr(values), 1e-9
        )
    assert_allclose(study.coverage["all"]["shift"], ((low <= SHIFTS) & (high >= SHIFTS)).mean(0))


def test_estimate_without_a_target_has_a_mean_but_no_bias(study):
    assert_allclose(study.mean["all"]["first"], np.mean(study.replicates["all"]["first"], 0), 1e-9)
    for measure in (study.bias, study.mse, study.median_bias, study.interval_width):
        assert np.isnan(measure["all"]["first"]).all()


def test_power_matches_the_closed_form_and_omits_failures(study):
    noncentrality = SHIFTS * np.sqrt(SIZE)
    expected = stats.norm.sf(Z - noncentrality) + stats.norm.cdf(-Z - noncentrality)
    for name, estimator in [("z $1$", "z $1$"), ("failing/z", "failing")]:
        pvalues = np.asarray(study.replicates[name]["pvalue"])
        counts, rate = np.isfinite(pvalues).sum(0), study.rejection_rate[name]
        assert_array_equal(study.failures[estimator], COUNT - counts)
        assert_allclose(rate, (pvalues <= 0.05).sum(0) / counts)
        assert_allclose(study.stderr.rejection_rate[name], np.sqrt(rate * (1 - rate) / counts))
        assert np.all(np.abs(rate - expected) < 4 * study.stderr.rejection_rate[name])
    assert_allclose(study.failures["failing"], COUNT / 2, 0.06)


def test_differences_are_paired(study):
    first, second = (np.asarray(study.replicates[n]["shift"]) - SHIFTS for n in ("half", "all"))
    comparison = study.compare_estimators("half", "all")
    for measure, values in [("bias", first - second), ("mse", first**2 - second**2)]:
        assert_allclose(getattr(comparison, measure)["shift"], values.mean(0), 1e-9)
        assert_allclose(getattr(comparison.stderr, measure)["shift"], compute_stderr(values), 1e-9)
    for measure in ("coverage", "interval_width"):
        half, whole = (getattr(study, measure)[name]["shift"] for name in ("half", "all"))
        assert_allclose(getattr(comparison, measure)["shift"], half - whole, 1e-9)
    assert_allclose(comparison.to_frame()["mse"][:3], comparison.mse["shift"])
    assert str(comparison).startswith("half minus all")
    tests = study.compare_estimators("failing/z", "z $1$")
    assert_array_equal([tests.rejection_rate, tests.stderr.rejection_rate], 0)
    assert_array_equal(tests.count, COUNT - study.failures["failing"])
    assert len(str(tests).splitlines()) == 5
    with pytest.raises(ValueError, match="no paired differences"):
        study.compare_estimators("all", "z $1$")
    with pytest.raises(ValueError, match="two different names"):
        study.compare_estimators("all", "other")


def test_results_do_not_depend_on_the_chunks(study):
    chunked = run_shift_study(chunk_size=97)
    assert chunked.replicates is None
    expected, actual = (s.to_frame().select_dtypes("number") for s in (study, chunked))
    assert_allclose(actual, expected, 1e-9)


def test_frame_has_the_scenarios_parameters(study):
    frame = study.to_frame()
    assert_array_equal(frame["shift"], np.tile(SHIFTS, 6))
    assert_allclose(
        frame.query("parameter == 'failing/z'")["rejection_rate"], study.rejection_rate["failing/z"]
    )
    assert len(str(study).splitlines()) == len(frame) + 3


def test_power_curves_match_the_study(study):
    ax = ef.plot.power(study, ax=create_axes())
    assert_allclose(
        np.asarray(ax.lines[0].get_data(), float), [SHIFTS, study.rejection_rate["z $1$"]]
    )
    assert_allclose(ax.lines[-1].get_ydata(), 0.05)
    first, second, _ = get_legend_labels(ax)
    assert (first, ax.get_xlabel()) == ("z $1$", "shift")
    assert second.endswith("% failed)")
    with pytest.raises(ValueError, match="parameter must be one of 'shift', 'n'"):
        ef.plot.power(study, "slope")


def draw_normal(key, n):
    return jax.random.normal(key, (n,))


MEAN = {"mean": lambda x: {"loc": x.mean()}}


def test_each_estimator_has_a_key_of_its_own():
    estimators = {
        "data": lambda x, key="not a key": {"loc": x[0]},
        "first": lambda key, x: {"loc": draw_normal(key, 1)[0]},
        "second": lambda x, *, key: {"loc": draw_normal(key, 1)[0]},
    }
    arguments = jax.random.PRNGKey(0), draw_normal, 1, 2000, estimators
    study = ef.monte_carlo(*arguments, targets={"loc": 0}, keep_replicates=True)
    draws = [study.replicates[name]["loc"] for name in estimators]
    assert_allclose(np.cov(draws), np.eye(3), atol=0.12)


@pytest.mark.parametrize(
    ("simulate", "error", "message"),
    [
        (lambda key, n: np.random.default_rng(key).normal(size=n), TypeError, "is traced"),
        (lambda key, n: np.sort(draw_normal(key, n)), TypeError, "is traced"),
        (lambda key, n: (x := draw_normal(key, n))[x > 0], TypeError, "return a mask"),
        (lambda key, n: np.random.default_rng().normal(size=n), ValueError, "depends on its key"),
        (
            lambda key, n: draw_normal(key, n) + np.random.default_rng().normal(size=n),
            ValueError,
            "Two calls",
        ),
        (lambda key: draw_normal(key, 5), TypeError, r"simulate\(key, n\)"),
        (ef.Normal, TypeError, "truth must be"),
    ],
)
def test_invalid_simulator_is_rejected(simulate, error, message):
    with pytest.raises(error, match=message):
        ef.monte_carlo(KEY, simulate, 5, 10, MEAN, targets={"loc": 0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": None}, "Say what it estimates"),
        ({"targets": {"loc": [0, 1]}}, r"has the shape \(2,\)"),
        ({"targets": {"other": {"loc": 0}}}, "no estimator has that name"),
        ({"estimators": None}, "no default estimator"),
        ({"estimators": {"mean": lambda x: x.mean()}}, "must return a fit"),
        ({"estimators": {"mean": lambda x: {"loc": ef.Interval(x[0], x, x)}}}, "whose ends"),
        ({"scenarios": {"a": [1, 2], "b": [1, 2, 3]}}, "one entry for each scenario"),
        ({"scenarios": {"a": ["low", "high"]}}, r"scenarios\['a'\]"),
        ({"replications": 10**9, "keep_replicates": True}, "keep_replicates needs"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    defaults = {"replications": 10, "estimators": MEAN, "targets": {"loc": 0}}
    with pytest.raises((TypeError, ValueError), match=message):
        ef.monte_carlo(KEY, draw_normal, 5, **defaults | options)


@pytest.mark.slow
def test_study_is_differentiable_in_what_its_simulator_closes_over():
    def run_study(scale):
        def simulate(key, n):
            return scale * draw_normal(key, n)

        study = ef.monte_carlo(KEY, simulate, 4, 300, MEAN, targets={"loc": 0}, chunk_size=40)
        return study.mse["mean"]["loc"] + study.median_bias["mean"]["loc"] ** 2

    # The result is proportional to the square of the scale.
    with jax.enable_x64(False):
        value, gradient = jax.jit(jax.value_and_grad(run_study))(2.0)
    assert_allclose(gradient, value, 1e-5)
    assert_allclose(value, 1, 0.3)


def test_negative_pvalues_and_reversed_intervals_are_failures():
    estimators = {
        "test": lambda x: ef.Test("swapped", x.mean(), x.mean() - 7),
        "interval": lambda x: {"loc": ef.Interval(x.mean(), x.mean() + 1, x.mean() - 1)},
    }
    study = ef.monte_carlo(KEY, draw_normal, 5, 10, estimators, targets={"loc": 0})
    assert study.failures == {"test": 10, "interval": 10}


def test_misspelled_target_gives_a_warning():
    with pytest.warns(UserWarning, match="Did you mean 'loc'"):
        ef.monte_carlo(KEY, ef.Normal(0.0, 1.0), 5, 10, MEAN, targets={"lock": 3.0})
