import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

KEY = jax.random.key(0)
X = np.random.default_rng(0).gamma(2.0, size=60)


@pytest.mark.slow
def test_quantile_intervals_match_scipy(rng):
    def compute_quantile(x, axis):
        return stats.norm.ppf(0.99, x.mean(axis), x.std(axis))

    result = ef.bootstrap(KEY, ef.Normal, X, 40_000, statistic=lambda dist: dist.icdf(0.99))
    assert_allclose(result.value, compute_quantile(X, 0), 1e-12)
    for method in ("bca", "percentile"):
        expected = stats.bootstrap(
            (X,), compute_quantile, n_resamples=40_000, method=method, rng=rng
        )
        assert_allclose(result.confint(0.95, method), expected.confidence_interval, 1e-2)
    assert_allclose(result.stderr, expected.standard_error, 3e-2)
    assert repr(result).splitlines()[2].split()[:2] == ["statistic", f"{result.value:.6g}"]


@pytest.mark.slow
def test_dict_statistic_of_a_batch_equals_the_transformed_parameter():
    def compute_statistic(dist):
        return {"rate": dist.rate, "multiples": dist.rate * jnp.array([-1, 2, 3])}

    x = X.reshape(30, 2)
    result = ef.bootstrap(KEY, ef.Exponential, x, 200, statistic=compute_statistic)
    expected = ef.bootstrap(KEY, ef.Exponential, x, 200)
    low, high = expected.confint()["rate"]
    assert_allclose(result.confint()["rate"], (low, high))
    assert_allclose(result.confint()["multiples"][0], np.stack([-high, 2 * low, 3 * low], 1))
    assert_allclose(result.bias["multiples"], np.outer(expected.bias["rate"], [-1, 2, 3]))
    assert result.estimates["multiples"].shape == (200, 2, 3)


@pytest.mark.slow
def test_statistic_of_a_sample_minimum_gets_the_pivotal_interval():
    result = ef.bootstrap(KEY, ef.Pareto, 1 + X, 200, statistic=lambda dist: -2 * dist.scale)
    expected = ef.bootstrap(KEY, ef.Pareto, 1 + X, 200)
    low, high = expected.confint(0.9, "percentile")["scale"]
    assert_allclose(result.confint(0.9, "percentile"), (-2 * high, -2 * low))
    assert_allclose(result.bias, -2 * expected.bias["scale"])
    assert_allclose(result.stderr, 2 * expected.stderr["scale"])


@pytest.mark.slow
def test_statistic_reads_column_names_and_omits_failed_refits():
    frame = pd.DataFrame(X[:8].reshape(4, 2), columns=["a", "b"])
    result = ef.bootstrap(
        KEY, ef.MultivariateNormal, frame, 50, statistic=lambda dist: dist.marginal(["b"]).mean()
    )
    assert_allclose(result.value, [frame["b"].mean()])
    assert 0 < result.failures == np.sum(result.status > ef.Status.BOUNDARY)
    assert_allclose(result.stderr, np.nanstd(result.estimates, 0, ddof=1))


@pytest.mark.slow
def test_statistic_is_differentiable_in_a_traced_closure(dtype):
    def compute_stderr(factor):
        x = X.astype(dtype)
        return ef.bootstrap(KEY, ef.Exponential, x, 20, statistic=lambda d: factor / d.rate).stderr

    value, gradient = jax.jit(jax.value_and_grad(compute_stderr))(dtype(2))
    assert value.dtype == dtype
    assert_allclose(gradient, value / 2, 1e-5)


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ("mean", "must be a function"),
        (lambda dist: np.log(dist.rate), "cannot pass"),
        (lambda dist: None, "real array"),
    ],
)
def test_invalid_statistic_is_rejected(statistic, message):
    with pytest.raises(TypeError, match=message):
        ef.bootstrap(KEY, ef.Exponential, X, statistic=statistic)
