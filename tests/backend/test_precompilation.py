"""Compiling the second of two programs on another thread."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from expfam_jax.backend.precision import jit_in_float64
from expfam_jax.backend.precompilation import call_and_precompile, compile_first_program
from tests.compilations import record_compilations


def precompile_second(first, second, x):
    return call_and_precompile(
        lambda: first(x), lambda zeros: compile_first_program(lambda: second(zeros)), x
    )


@pytest.mark.parametrize("is_x64", [False, True])
def test_second_program_is_compiled_once_on_another_thread(is_x64):
    tracing_threads = []

    @jit_in_float64
    def add_one(value):
        tracing_threads.append(threading.current_thread())
        return value + 1

    with jax.enable_x64(is_x64):
        total = precompile_second(jit_in_float64(jnp.sum), add_one, np.arange(4.0))
        with record_compilations() as names:
            result = add_one(total)
    assert float(result) == 7
    assert not names
    assert len(tracing_threads) == 1
    assert tracing_threads[0] is not threading.current_thread()


def test_dry_run_does_not_execute_the_program():
    inputs = []

    @jit_in_float64
    def record_input(value):
        jax.debug.callback(inputs.append, value)
        return value

    with jax.enable_x64(True):
        total = precompile_second(jit_in_float64(jnp.sum), record_input, np.arange(4.0))
        jax.effects_barrier()
    assert float(total) == 6
    assert not inputs


def test_successor_is_skipped_for_warm_traced_and_committed_calls():
    first, calls = jit_in_float64(jnp.sum), []

    def call_first(x):
        return call_and_precompile(lambda: first(x), calls.append, x)

    call_first(np.ones(3))
    assert len(calls) == 1
    call_first(np.ones(3))
    jax.eval_shape(call_first, np.ones(4))
    call_first(jax.device_put(np.ones(5), jax.devices()[0]))
    assert len(calls) == 1


def test_error_in_the_solver_is_raised_on_the_calling_thread():
    def convert_start(mean):
        raise RuntimeError("start failed")

    family = ef.Family(
        name="Failing",
        log_partition=lambda eta: -jnp.log(-eta),
        sufficient_statistic=lambda x: x,
        support=ef.support.positive,
        parameters={"rate": ef.support.positive},
        to_natural=lambda rate: -rate,
        to_parameters=lambda eta: -eta,
        start=convert_start,
    )
    with pytest.raises(RuntimeError, match="start failed"):
        ef.fit(family, np.arange(1.0, 5.0))
