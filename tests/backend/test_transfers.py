"""Device data stay on their device, and large host data reach it in chunks."""

import contextlib
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.backend import platforms
from expfam_jax.backend.platforms import Cpu
from expfam_jax.estimation import summarizing
from tests.platforms import PLATFORMS, use_tuning


@contextlib.contextmanager
def record_host_reads():
    """The sizes of the JAX arrays that are converted by NumPy, or to a Python scalar."""
    sizes, array_type, convert = [], type(jnp.zeros(())), np.asarray

    def record_size(array):
        if isinstance(array, array_type):
            sizes.append(array.size)
        return array

    value = array_type._value.fget
    with (
        mock.patch.object(array_type, "_value", property(lambda a: value(record_size(a)))),
        mock.patch("numpy.asarray", lambda a, *args, **kw: convert(record_size(a), *args, **kw)),
    ):
        yield sizes


@use_tuning(readback_entries=1)
def test_eager_calls_read_only_scalars_from_the_device(rng):
    x = jnp.asarray(rng.gamma(3.0, size=(50, 40)))
    calls = [
        lambda: ef.fit(ef.Gamma, x, weights=x[:, 0]),
        lambda: ef.fit(ef.Categorical, x > 3),
        lambda: ef.glm(ef.Normal, x[:, :2], x[:, 2:], weights=x[:, 0]),
        lambda: ef.Poisson(x).entropy(),
        lambda: ef.Exponential(x).icdf(x / 100),
    ]
    for call in calls:
        call()
        with record_host_reads() as sizes:
            call()
        assert sizes and max(sizes) <= 2


@use_tuning(readback_entries=1)
def test_failures_are_counted_on_the_device(rng):
    x = jnp.asarray(rng.gamma(3.0, size=(50, 4, 10))).at[:, 1:3, 7].set(2.0)
    with (
        pytest.warns(ef.FitWarning, match=r"2 of 40 fits .* first at index \(1, 7\)"),
        record_host_reads() as sizes,
    ):
        ef.fit(ef.Gamma, x)
    assert set(sizes) == {1}


@pytest.mark.parametrize("name", ["cpu", "gpu"])
@pytest.mark.filterwarnings("ignore:.*does not fit the float type")  # In float32, `loc` does not.
def test_large_host_data_are_summarized_in_chunks(name, rng, dtype):
    x, weights = 1e9 + rng.normal(size=(1001, 3)), rng.uniform(size=1001)
    with (
        platforms.use_platform(PLATFORMS[name]),
        use_tuning(transfer_entries=800, padded_entries=256),
        mock.patch.object(
            summarizing, "reduce_observations", wraps=summarizing.reduce_observations
        ) as reduce_mock,
    ):
        fit = ef.fit(ef.Normal, x, weights=weights)
        assert max(call.args[1].x.size for call in reduce_mock.call_args_list) <= 800
        x[900, 1] = np.nan
        with pytest.raises(ValueError, match=r"at index \(900, 1\) is NaN"):
            ef.fit(ef.Normal, x, weights=weights)
    assert_allclose(
        fit.params["scale"][0], np.cov(x[:, 0], aweights=weights, bias=True) ** 0.5, 1e-6
    )


def test_batch_of_host_regressions_is_sent_in_chunks(rng):
    x, y = rng.normal(size=(64, 2)), rng.normal(size=(64, 21))
    with platforms.use_platform(PLATFORMS["gpu"]), use_tuning(transfer_entries=400):
        with mock.patch("jax.device_put", wraps=jax.device_put) as device_put:
            fit = ef.glm(ef.Normal, x, y)
        assert 0 < max(call.args[0].size for call in device_put.call_args_list) <= 400
    assert_allclose(fit.coef, np.linalg.lstsq(np.c_[np.ones(64), x], y)[0].T, 1e-10)


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_stream_may_reuse_its_buffer(name, rng):
    x, memory = rng.gamma(3.0, size=(5, 512)), np.empty(520)
    # JAX shares a buffer only if it is aligned to 64 bytes.
    buffer = memory[-memory.ctypes.data % 64 // 8 :][:512]

    def generate_chunks():
        for row in x:
            buffer[:] = row
            yield buffer

    with platforms.use_platform(PLATFORMS[name]), use_tuning(padded_entries=256):
        rate = ef.fit(ef.Exponential, generate_chunks()).params["rate"]
        chex.assert_trees_all_close(rate, 1 / x.mean(), rtol=1e-13)
        x[2, 17] = -1
        with pytest.raises(ValueError, match=r"In chunk 2: The observation -1\. at index 17"):
            ef.fit(ef.Exponential, generate_chunks())


@pytest.fixture
def _without_override():
    with platforms._override(None):
        yield


@pytest.mark.usefixtures("_without_override")
def test_platform_follows_committed_data():
    committed = jax.device_put(np.ones(3), jax.devices("cpu")[0])
    with mock.patch("jax.default_backend", lambda: "gpu"):
        assert not isinstance(platforms.find_platform([np.ones(3)]), Cpu)
        assert isinstance(platforms.find_platform([np.ones(3), committed]), Cpu)
        with jax.default_device(jax.devices("cpu")[0]):
            assert isinstance(platforms.find_platform([np.ones(3)]), Cpu)


@pytest.mark.usefixtures("_without_override")
@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_device_without_float64_is_rejected(platform):
    committed = jax.device_put(np.arange(1.0, 4.0), jax.devices("cpu")[0])
    with mock.patch("jax.default_backend", lambda: platform):
        for call in (lambda: ef.Gamma(1.0, 2.0), lambda: ef.fit(ef.Gamma, [1.0, 2.0])):
            with pytest.raises(RuntimeError, match=rf"float64.*{platform}.*JAX_PLATFORMS=cpu"):
                call()
        assert ef.fit(ef.Gamma, committed).converged
