"""Eager calls share programs among lengths and dtypes, and constructors compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from tests.catalogue import CASES
from tests.compilations import record_compilations
from tests.platforms import use_tuning

KEY = jax.random.key(0)
# The samplers that lay out their seeds in different ways, and one family that inverts its cdf.
SAMPLED = ["Gamma", "Poisson", "Multinomial", "Wishart", "ComplexNormal", "Laplace"]


@pytest.fixture(autouse=True)
def _enable_padding():
    with use_tuning(padded_batch_entries=2**21, host_entries=2**17, readback_entries=2**17):
        yield


def test_new_lengths_and_dtypes_of_x_compile_nothing(rng, dtype):
    distribution = ef.Poisson(3.5)
    counts = [rng.poisson(3.0, length) for length in (65, 66, 100, 128)]
    inputs = [x.astype(t) for x in counts for t in (float, np.float32, int, np.uint8, bool)]
    inputs += [jnp.asarray(x) for x in inputs[:5]]
    distribution.log_prob(np.ones(70)), distribution.cdf(np.ones(70))
    with record_compilations() as compilations:
        results = [(distribution.log_prob(x), distribution.cdf(x)) for x in inputs]
    assert not compilations
    for x, (log_prob, cdf) in zip(inputs, results, strict=True):
        assert isinstance(log_prob, jax.Array) and not log_prob.committed
        assert log_prob.dtype == cdf.dtype == (np.float32 if x.dtype == np.float32 else dtype)
        values, tolerance = np.asarray(x, float), 100 * np.finfo(cdf.dtype).eps
        assert_allclose(log_prob, stats.poisson.logpmf(values, 3.5), tolerance)
        assert_allclose(cdf, stats.poisson.cdf(values, 3.5), tolerance)


@pytest.mark.parametrize("lengths", [(9, 10, 13), (9000, 9001, 10_007)])
def test_new_batch_lengths_compile_nothing(rng, lengths):
    locs, x = [rng.normal(size=(length, 1)) for length in lengths], rng.normal(size=3)
    ef.Normal(locs[0], 2.0).log_prob(x), ef.Normal(locs[0], 2.0).sample(KEY)
    with record_compilations() as compilations:
        results = [(d.log_prob(x), d.sample(KEY)) for d in (ef.Normal(loc, 2.0) for loc in locs)]
    assert not compilations
    for loc, (log_prob, draws) in zip(locs, results, strict=True):
        assert_allclose(log_prob, stats.norm.logpdf(x, loc, 2.0), 1e-14)
        assert draws.shape == loc.shape
    assert_allclose(results[-1][1], jax.jit(ef.Normal(locs[-1], 2.0).sample)(KEY), 0, 1e-14)


@pytest.mark.parametrize("name", SAMPLED)
def test_padded_draws_match_those_under_jit(name):
    distribution = CASES[name].create_distribution()
    distribution.sample(KEY, (17, 2))
    with record_compilations() as compilations:
        draws = distribution.sample(KEY, (23, 2))
    expected = jax.jit(lambda d: d.sample(KEY, (23, 2)))(distribution)
    assert not compilations and draws.dtype == expected.dtype
    assert_allclose(draws, expected, 1e-13)


def test_users_sampler_receives_the_requested_shape():
    family = ef.Family(
        lambda eta: -jnp.log(-eta),
        lambda x: x,
        support=ef.support.positive,
        sampler=lambda key, shape, eta: jnp.full(shape, shape[0]) / -eta,
    )
    assert_array_equal(family(-1.0).sample(KEY, 5), np.full(5, 5.0))


def test_empty_and_mismatched_batches_are_not_padded():
    assert ef.Normal(0.0, 1.0).log_prob(np.zeros(0)).shape == (0,)
    assert ef.Normal(0.0, 1.0).sample(KEY, 0).shape == (0,)
    with pytest.raises(ValueError, match=r"\(3,\), \(\), \(5,\)"):
        ef.Normal(np.zeros(3), 1.0).log_prob(np.zeros(5))


def test_constructing_and_printing_compile_nothing():

    with record_compilations() as compilations:
        for case in CASES.values():
            if not case.family._bound.spec.domain:
                assert case.family.spec.name in repr(case.family(**case.params))
        assert repr(ef.Bernoulli(logits=2)) == "Bernoulli(logits=2.)"
        assert "low=0." in repr(ef.Normal.truncated(0, 2)(0.0, 1.0))
    assert not compilations


def test_parameters_do_not_alias_the_callers_array():
    rate = np.ones(64)
    distribution = ef.Poisson(rate)
    rate[:] = 2
    assert_array_equal(distribution.rate, 1.0)


def test_subnormal_scale_is_rejected():
    with pytest.raises(ValueError, match="scale must lie in"):
        ef.Normal(0.0, 1e-320)
