"""Compiled programs are evicted before the process runs out of memory maps."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import expfam_jax as ef
from expfam_jax.backend import eviction

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists memory maps")
MAP_LIMIT = 60


@pytest.fixture
def cache(monkeypatch):
    """An empty cache, in a process that may have only `MAP_LIMIT` memory maps."""
    jax.jit(lambda x: x * 2)(1.0)
    gc.collect()
    client = jax.devices()[0].client
    initial_count = len(client.live_executables())
    # Unrelated allocations change the true count by more than these few programs do.
    monkeypatch.setattr(
        eviction, "count_memory_maps", lambda: 3 * (len(client.live_executables()) - initial_count)
    )
    monkeypatch.setattr(eviction, "read_map_limit", lambda: MAP_LIMIT)
    gc.freeze()  # The collections then skip the objects of earlier tests.
    yield eviction.ProgramCache()
    gc.unfreeze()


def create_scaler(jit, traces):
    """Compile a product with a static factor, which each trace appends to `traces`."""

    def scale(factor, x):
        traces.append(factor)
        return factor * x

    return jit(scale)


def test_eviction_keeps_recent_programs_and_those_of_the_user(cache):
    traces, user_traces = [], []
    scale = create_scaler(cache.jit, traces)
    user_scale = create_scaler(jax.jit(static_argnums=0), user_traces)
    for factor in range(2, 30):
        assert (scale(factor, 1.5), scale(1, 1.5), user_scale(1, 1.5)) == (1.5 * factor, 1.5, 1.5)
        assert eviction.count_memory_maps() < MAP_LIMIT
    assert traces.count(1) == len(user_traces) == 1
    assert scale(2, 1.5) == 3 and traces.count(2) == 2


def test_many_shapes_of_one_program_are_evicted(cache):
    scale = create_scaler(cache.jit, [])
    for length in range(1, 25):
        assert np.sum(np.asarray(scale(2, np.ones(length)))) == 2 * length
        assert eviction.count_memory_maps() < MAP_LIMIT


def test_threads_share_the_cache_during_evictions(cache):
    scale = create_scaler(cache.jit, [])
    factors = [*range(24)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda factor: float(scale(factor, 2.0)), factors))
    assert results == [2.0 * factor for factor in factors]
    assert eviction.count_memory_maps() < MAP_LIMIT


def test_all_caches_are_cleared_only_as_a_last_resort(cache, monkeypatch):
    traces, clearings = [], []
    scale = create_scaler(cache.jit, traces)
    monkeypatch.setattr(jax, "clear_caches", lambda: clearings.append(None))
    monkeypatch.setattr(eviction, "count_memory_maps", lambda: MAP_LIMIT - 5)
    for factor in [1, 2, 3, 2, 3]:
        scale(factor, 1.0)
    assert len(clearings) == 1 and traces == [1, 2, 3]


def test_eviction_frees_the_memory_maps_of_a_fit(monkeypatch):
    family = ef.Exponential.transformed(lambda y: 2 * y, lambda x: x / 2)
    x, cache = np.array([1.0, 2.0, 5.0]), eviction.jit_with_eviction.__self__
    monkeypatch.setattr(cache, "_entries", {})
    expected = float(ef.fit(family, x).params["rate"])
    gc.collect()
    map_count = eviction.count_memory_maps()
    while cache._entries:
        cache._evict_older_half()
    assert eviction.count_memory_maps() < map_count
    assert float(ef.fit(family, x).params["rate"]) == expected == pytest.approx(0.75)


def test_warm_calls_do_not_count_memory_maps(monkeypatch):
    distribution = ef.Exponential(2.0)
    distribution.mean()
    monkeypatch.setattr(eviction, "count_memory_maps", pytest.fail)
    assert distribution.mean() == 0.5


def test_memory_maps_are_counted_less_often_far_from_the_limit(cache, monkeypatch):
    counted_at, traces = [], []
    scale = create_scaler(cache.jit, traces)
    monkeypatch.setattr(eviction, "read_map_limit", lambda: 65_530)
    monkeypatch.setattr(eviction, "count_memory_maps", lambda: counted_at.append(len(traces)) or 0)
    for factor in range(16):
        scale(factor, 1.0)
    assert counted_at == [1, 8, 15]
