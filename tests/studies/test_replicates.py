"""Sizes, keys, interrupts and labelled data in the functions that take replicates."""

import threading

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from expfam_jax.studies import replicates

KEY = jax.random.key(0)
X = np.array([0.3, 1.2, 0.7, 2.9, 0.1, 1.6])


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (lambda: ef.bootstrap(KEY, ef.Exponential, X, 10**9), "replications"),
        (lambda: ef.goodness_of_fit(KEY, ef.Exponential, X, 1e9), "replications"),
        (lambda: ef.monte_carlo(KEY, ef.Exponential(1.0), [5, 10**9], 10), "n="),
        (lambda: ef.monte_carlo(KEY, ef.Exponential(1.0), 5, 10**9, chunk_size=10**9), "chunk"),
        (lambda: ef.bootstrap(KEY, ef.Exponential, X, parametric=True, weights=1e9), "weights"),
    ],
)
def test_sizes_that_exhaust_memory_are_rejected(run, name):
    with pytest.raises(ValueError, match=name):
        run()


@pytest.mark.parametrize(
    "run",
    [
        lambda key: ef.bootstrap(key, ef.Exponential, X),
        lambda key: ef.goodness_of_fit(key, ef.Exponential, X),
        lambda key: ef.monte_carlo(key, ef.Exponential(1.0), 5),
        lambda key: (
            ef.posterior(ef.Poisson, [1], prior=ef.Gamma(2.0, 1.0)).predictive().sample(key)
        ),
        lambda key: ef.conjugate_prior(ef.Poisson, 2.0, 1.0).sample(key),
    ],
)
def test_batch_of_keys_is_rejected(run):
    with pytest.raises(ValueError, match="one key"):
        run(jax.random.split(KEY, 3))


def test_fractional_replications_are_rejected():
    with pytest.raises(TypeError, match=r"replications must be an integer, but is 2\.5"):
        ef.bootstrap(KEY, ef.Exponential, X, 2.5)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(replicates, "choose_chunk_length", lambda *_: 7)


@pytest.mark.slow
def test_results_are_independent_of_chunks_and_transformations(request):
    def run_replicates(key, x):
        test = ef.goodness_of_fit(
            key, ef.Exponential, x, 30, statistic=lambda x, d: x.max() * d.rate
        )
        return (
            ef.bootstrap(key, ef.Exponential, x, 30).estimates["rate"],
            test.pvalue,
            test.failures,
        )

    with jax.enable_x64(False):
        x = X.astype(np.float32)
        expected = run_replicates(KEY, x)
        request.getfixturevalue("short_chunks")
        mapped = jax.jit(jax.vmap(run_replicates, (0, None)))(KEY[None], x)
        for actual in (run_replicates(KEY, x), [leaf[0] for leaf in mapped]):
            for pair in zip(actual, expected, strict=True):
                assert_allclose(*pair, 1e-6)


@pytest.mark.usefixtures("short_chunks")
def test_interrupt_stops_a_bootstrap_that_shows_progress(monkeypatch, capsys):
    waits, block = [], jax.block_until_ready

    def raise_at_third_chunk(tree):
        if threading.current_thread() is threading.main_thread():
            waits.append(None)
            if len(waits) == 3:
                raise KeyboardInterrupt
        return block(tree)

    monkeypatch.setattr(replicates, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(jax, "block_until_ready", raise_at_third_chunk)
    with pytest.raises(KeyboardInterrupt):
        ef.bootstrap(KEY, ef.Exponential, X, 10**7)
    assert "bootstrap:" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_interval_covers_a_sample_minimum(parametric, rng):
    x = 2 * (1 + rng.pareto(3.0, (31, 1000)))
    x[0] = 0.1
    result = ef.bootstrap(KEY, ef.Pareto, x, 100, where=np.arange(31) > 0, parametric=parametric)
    low, high = result.confint(0.9, "percentile")["scale"]
    assert_array_equal(high, x[1:].min(0))
    assert stats.binomtest(int(np.sum(low <= 2)), 1000, 0.9).pvalue > 1e-3
    # The minimum of 30 is a Pareto of index 90.
    assert_allclose([result.bias["scale"].mean(), result.stderr["scale"].mean()], 2 / 89, 0.1)


@pytest.mark.slow
def test_resampling_aligns_pandas_indexes():
    frame = pd.DataFrame({"x": X, "weight": [1.0, 2, 3, 0, 5, 6]})
    shuffled = frame.sort_values("x")
    actual = ef.bootstrap(KEY, ef.Exponential, frame["x"], 20, weights=shuffled["weight"])
    expected = ef.bootstrap(KEY, ef.Exponential, X, 20, weights=frame["weight"].to_numpy())
    assert_array_equal(actual.estimates["rate"], expected.estimates["rate"])
    with pytest.raises(ValueError, match="index"):
        ef.goodness_of_fit(KEY, ef.Exponential, frame["x"], where=shuffled["x"][1:] > 0)


def test_ranking_rejects_products_of_different_columns():
    frame = pd.DataFrame({"a": X, "b": X, "c": X})
    families = [ef.product(a=ef.Normal, b=ef.Normal), ef.product(a=ef.Normal, c=ef.Normal)]
    with pytest.raises(ValueError, match="different columns"):
        ef.rank(families, frame)
