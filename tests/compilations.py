"""Counting the programs that a call compiles."""

import contextlib

import jax


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gets the name of each program that is compiled or read from the cache."""
    names = []

    def record_event(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
