"""How many programs a study, a bootstrap and a ranking compile."""

import collections
import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.studies import ranking

KEY = jax.random.key(0)


@pytest.fixture
def programs():
    """The number of programs of each name that have been compiled during the test."""
    counts = collections.Counter()

    def record_event(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            counts[fun_name] += 1

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield counts
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_estimators_and_sample_sizes_share_programs(programs):
    estimators = {
        "mle": lambda x: ef.fit(ef.Exponential, x),
        "unbiased": lambda x: {"rate": ef.fit(ef.Exponential, x).params["rate"] * (1 - 1 / len(x))},
        "mean": lambda x: {"mean": x.mean()},
    }
    truth, sizes = ef.Exponential(2.0), np.array([6, 30, 400])
    programs.clear()
    study = ef.monte_carlo(KEY, truth, sizes, 20_002, estimators)
    # One draws and reduces the data sets of each size, and one finishes every estimator.
    assert programs.total() == 4
    programs.clear()
    assert len(str(study).splitlines()) == len(study.to_frame()) + 2 == 11
    assert not programs
    ef.monte_carlo(KEY, truth, 11, 20_002, estimators)
    assert programs.total() == 1
    for name, expected in [("mle", 2 / (sizes - 1)), ("unbiased", 0)]:
        errors = np.abs(study.bias[name]["rate"] - expected)
        assert np.all(errors < 4 * study.stderr.bias[name]["rate"])


@pytest.mark.parametrize(
    ("family", "parametric"),
    [(ef.Exponential, False), (ef.Pareto, False), (ef.Pareto, True), (ef.Gamma, True)],
)
def test_reading_a_bootstrap_compiles_nothing(family, parametric, programs, rng):
    x = 1 + rng.pareto(3.0, 37)
    result = ef.bootstrap(KEY, family, x, 301, parametric=parametric)

    def read_results(result):
        intervals = result.confint(0.9), result.confint(0.8, "percentile")
        return result.estimates, result.bias, result.stderr, result.failures, intervals

    programs.clear()
    assert "301 replications, 0 failed" in str(result)
    on_host = read_results(result)
    assert not programs
    compiled = jax.jit(read_results)(result)
    for pair in zip(*map(jax.tree.leaves, (on_host, compiled)), strict=True):
        assert_allclose(*pair, 1e-12)


def test_ranking_compiles_only_its_fits_and_runs_them_concurrently(programs, monkeypatch, rng):
    x, families = rng.gamma(2.0, size=41), [ef.Exponential, ef.Normal]
    expected = [float(ef.fit(family, x).aic) for family in families]
    barrier, fit_dataset = threading.Barrier(2, timeout=60), ranking.fit_dataset

    def wait_and_fit(*args, **options):
        barrier.wait()
        return fit_dataset(*args, **options)

    monkeypatch.setattr(ranking, "fit_dataset", wait_and_fit)
    programs.clear()
    result = ef.rank(families, x)
    assert result.best in str(result)
    assert_allclose(np.sum(np.asarray(result.weights)), 1)
    assert not programs
    assert_allclose(result.scores, expected)
