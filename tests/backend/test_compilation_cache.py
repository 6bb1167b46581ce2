import subprocess
import sys

import numpy as np
import pytest

from expfam_jax.backend.branches import omit_fallbacks
from expfam_jax.backend.program_store import program_store

SCRIPT = """
import collections, sys
import jax, expfam_jax as ef
jax.jit(lambda x: x + 1)(1.0)  # The cache must also work after a first compilation.
print(ef.enable_compilation_cache(sys.argv[1]))
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
from expfam_jax.solver import solve
find_minimum = solve.find_minimum
solve.find_minimum = lambda *args: events.update(["traces"]) or find_minimum(*args)
rate = ef.fit(ef.Exponential, [1.0, 3.0]).params["rate"]
print(float(rate), rate.committed, rate.dtype)
print(events["cache_hits"], events["cache_misses"], events["traces"])

def compute_statistic(x):
    return int(sys.argv[2]) * x

family = ef.Family(
    log_partition=lambda eta: -jax.numpy.log(-eta),
    sufficient_statistic=compute_statistic,
    support=ef.support.positive,
)
print(float(ef.fit(family, [1.0, 3.0]).params["eta"]))
print(float(jax.grad(lambda x: ef.fit(ef.Exponential, x).params["rate"])(jax.numpy.ones(2))[0]))
"""


@pytest.mark.slow
def test_second_process_traces_and_compiles_only_what_changed(tmp_path):
    directory = tmp_path.resolve() / "new" / "cache"
    command = [sys.executable, "-c", SCRIPT, str(directory)]
    first, second = (
        subprocess.check_output([*command, factor], text=True).splitlines() for factor in "12"
    )
    assert first[:2] == second[:2] == [str(directory), "0.5 False float32"]
    hit_count, miss_count, trace_count = map(int, first[2].split())
    assert hit_count == 0 < min(miss_count, trace_count)
    assert second[2] == f"{miss_count} 0 0"
    # A user's function may have been edited, so its program is never found by name.
    assert (first[3], second[3]) == ("-0.5", "-0.25")
    assert first[4] == second[4] == "-0.5"


def test_stored_program_depends_on_the_trace_context(tmp_path, monkeypatch):
    monkeypatch.setattr(program_store, "directory", tmp_path)

    def load_and_call(x):
        def compute_flag(x):
            return x + omit_fallbacks.value

        return program_store.load_program("one key", compute_flag, (x,))(x)

    with omit_fallbacks(True):
        assert load_and_call(np.zeros(())) == 1
    assert load_and_call(np.zeros(())) == 0
    assert len([*tmp_path.iterdir()]) == 2


def test_truncated_or_unwritable_entry_stops_no_call(tmp_path, monkeypatch):
    def load_and_call():
        x = np.float64(2)
        return program_store.load_program("one key", lambda x: 3 * x, (x,))(x)

    monkeypatch.setattr(program_store, "directory", tmp_path)
    assert load_and_call() == 6
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:50])
    assert load_and_call() == 6
    assert path.stat().st_size > 50
    monkeypatch.setattr(program_store, "directory", tmp_path / "deleted")
    assert load_and_call() == 6
