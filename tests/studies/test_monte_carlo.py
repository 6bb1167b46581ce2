import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

KEY = jax.random.key(0)


def assert_within_error(study, measure, estimator, name, expected):
    actual, error = (getattr(part, measure)[estimator][name] for part in (study, study.stderr))
    assert np.all(np.abs(actual - np.asarray(expected)) < 4 * error), (actual, expected, error)


def test_bernoulli_mse_and_coverage_match_exact_values():
    """The example's test checks the errors under a prior."""
    study = ef.monte_carlo(KEY, ef.Bernoulli(0.3), [5], 40_000)
    assert_within_error(study, "mse", "mle", "probs", 0.042)
    assert_within_error(study, "cramer_rao_ratio", "mle", "probs", 1)
    low, high = ef.fit(ef.Bernoulli, np.tri(6, 5, -1), axis=1).confint()["probs"]
    covered = stats.binom(5, 0.3).pmf(np.arange(6)) @ ((low <= 0.3) & (high >= 0.3))
    assert_within_error(study, "coverage", "mle", "probs", covered)
    assert not study.failures["mle"].any()
    assert study.to_frame().shape[0] == len(repr(study).splitlines()) - 2 == 1


@pytest.mark.slow
def test_variance_estimators_have_known_bias_on_a_grid(dtype):
    estimators = {
        "mle": lambda x: {"variance": ef.fit(ef.Normal, x).params["scale"] ** 2},
        "unbiased": lambda x: {"variance": x.var(ddof=1)},
    }
    study = ef.monte_carlo(KEY, ef.Normal([0.0, 5.0], 2.0), 5, 40_000, estimators)
    assert_within_error(study, "mean", "mle", "variance", 3.2)
    assert_within_error(study, "mean", "unbiased", "variance", 4)
    assert_within_error(study, "cramer_rao_ratio", "unbiased", "variance", 5 / 4)
    # Both saw the same data.
    assert_allclose(study.mean["mle"]["variance"], 0.8 * study.mean["unbiased"]["variance"], 1e-5)
    assert study.mse["mle"]["variance"].dtype == dtype


def estimate_first_if_positive(x):
    return {"loc": jnp.where(x[0] > 0, x[0] + 1e6, jnp.nan)}


def test_chunks_agree_on_failures_and_standard_errors():
    estimators, count = {"first": estimate_first_if_positive}, 20_001
    unchunked, chunked = (
        ef.monte_carlo(KEY, ef.Normal(0.0, 1.0), 1, count, estimators, chunk_size=size)
        for size in (None, 777)
    )
    for a, b in zip(*map(jax.tree.leaves, (unchunked, chunked)), strict=True):
        assert_allclose(a, b, 1e-7)
    success_count, reference = count - unchunked.failures["first"], stats.halfnorm()
    assert abs(success_count / count - 0.5) < 0.02
    assert_within_error(unchunked, "variance", "first", "loc", reference.var())
    errors = [
        getattr(unchunked.stderr, name)["first"]["loc"] * np.sqrt(success_count)
        for name in ("bias", "variance", "mse")
    ]
    assert_allclose(
        errors,
        [
            reference.std(),
            reference.var() * np.sqrt(reference.stats("k") + 2),
            2e6 * reference.std(),
        ],
        0.08,
    )


def test_estimate_without_a_target_is_rejected():
    with pytest.raises(ValueError, match="Say what it estimates"):
        ef.monte_carlo(KEY, ef.Poisson(1.0), 5, 10, {"mine": lambda x: {"median": jnp.median(x)}})


def test_estimator_that_uses_numpy_is_rejected():
    with pytest.raises(TypeError, match=r"'mine' is compiled.*jax\.numpy"):
        ef.monte_carlo(KEY, ef.Poisson(1.0), 5, 10, {"mine": lambda x: {"rate": np.median(x)}})


@pytest.mark.slow
def test_study_is_the_same_under_transformations(dtype):
    def compute_mse(rate):
        study = ef.monte_carlo(KEY, ef.Exponential(rate), [4, 9], 100, chunk_size=30)
        return study.mse["mle"]["rate"]

    # The estimates are proportional to the rate.
    rate = jnp.array(2.0, dtype)
    mse, slope = jax.jit(lambda rate: jax.jvp(compute_mse, (rate,), (rate,)))(rate)
    assert mse.dtype == dtype
    assert_allclose([mse, slope / 2], [compute_mse(rate)] * 2, 1e-5)
