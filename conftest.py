"""Tests run in float64 unless they ask for `dtype`. Doctests run with JAX's defaults."""

import contextlib
import gc
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from expfam_jax.backend.platforms import use_platform
from tests.platforms import PLATFORMS

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
jax.config.update("jax_enable_x64", True)
# The suite's time goes to compiling, so workers and later runs share what has been compiled.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).with_name(".jax_cache")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 100)
collect_ignore = ["tests/on_devices.py"]


def pytest_addoption(parser):
    parser.addoption("--platform", choices=list(PLATFORMS), help="force a row of the tuning table")
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from index I")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]


@pytest.fixture(autouse=True)
def _force_platform(request):
    name = request.config.getoption("--platform")
    with use_platform(PLATFORMS[name]) if name else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _doctest_precision(request):
    with jax.enable_x64(not isinstance(request.node, pytest.DoctestItem)):
        yield


@pytest.fixture(params=[np.float64, np.float32], ids=["float64", "float32"])
def dtype(request, _doctest_precision):
    """Runs the test with x64 on, and again with it off."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
