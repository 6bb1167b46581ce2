"""Timing, and printing of Markdown tables, shared by the benchmarks."""

import importlib.util
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax

COMPARISON_HEADER = ("Workload", "Time", "Peer", "Peer's time", "Speedup")


def import_optional(name):
    """Return the module, or None if its package is not installed."""
    is_installed = importlib.util.find_spec(name.partition(".")[0])
    return importlib.import_module(name) if is_installed else None


def has_gpu():
    return jax.default_backend() == "gpu"


def create_worker():
    """Return an executor with one new process."""
    # The worker must not reserve the GPU memory that this process already holds.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context)


def run_in_fresh_process(function, *args):
    """Return `function(*args)`, computed in a process that has compiled nothing yet."""
    with create_worker() as worker:
        return worker.submit(function, *args).result()


def get_peak_memory():
    """Return the peak resident memory in bytes.

    A new process inherits its parent's peak, so start it before allocating any large array.
    """
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_added_memory(function):
    """Return the number of bytes by which one call raises the peak resident memory."""
    initial_peak = get_peak_memory()
    jax.block_until_ready(function())
    return get_peak_memory() - initial_peak


def time_once(function):
    """Return the seconds that one call takes, including any compilation."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_warm(function, min_seconds=1.0):
    """Return the median seconds of at least three compiled calls that total `min_seconds`."""
    time_once(function)
    times = [time_once(function) for _ in range(3)]
    while sum(times) < min_seconds:
        times.append(time_once(function))
    return statistics.median(times)


def format_duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * size or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


def format_ratio(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print(f"{'|---' * len(titles)}|", flush=True)


def print_measurement(workload, text):
    """Print a row under `COMPARISON_HEADER` that has no peer."""
    print_row(workload, text, "", "", "")


def print_comparison(workload, seconds, peer_seconds=None):
    """Print a row under `COMPARISON_HEADER` for each peer whose time is not None."""
    first_cells = workload, format_duration(seconds)
    peer_times = {name: value for name, value in (peer_seconds or {}).items() if value}
    if not peer_times:
        print_measurement(*first_cells)
    for name, peer_time in peer_times.items():
        print_row(*first_cells, name, format_duration(peer_time), format_ratio(peer_time / seconds))
        first_cells = "", ""
