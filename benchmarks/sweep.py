"""Time a seeded sample of the combinations of a family and an operation, within a time budget.

Each combination is compared with its fastest peer or, if it has none, with one pass over its input.
The output is a summary by operation, followed by the combinations with the largest gaps.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import random
import statistics
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from benchmarks.operations import (
    FAMILIES,
    METHODS,
    MODELS,
    OPERATIONS,
    build_inputs,
    replace_values,
)
from benchmarks.peers import (
    EFAX_ESTIMATORS,
    build_numpyro_call,
    build_scipy_call,
    check_efax_estimator,
)
from benchmarks.timing import (
    create_worker,
    format_duration,
    format_ratio,
    print_header,
    print_row,
    time_once,
    time_warm,
)

SMALL_SIZE, PROBE_SIZE, MEDIUM_SIZE, LARGE_SIZE = 7, 2003, 20_031, 200_003
# Some SciPy methods loop in Python, and are timed on this many elements.
SCIPY_LOOP_SIZE = 100
REPORTED_GAP_COUNT = 15
CALL_MODES = ("eager", "jit", "vmap", "grad", "float32")
ONE_PASS = "one pass"
# The methods whose cost depends on the distribution's parameters, and not only on their argument.
PARAMETER_METHODS = METHODS.keys() - {"from_expectation", "natural_gradient"}
# An operation that does not apply, such as the cdf of a vector, raises one of these.
UNSUPPORTED_ERRORS = (TypeError, ValueError, NotImplementedError, ImportError)


def get_array_arguments(operation, inputs):
    """Return `inputs` with each distribution replaced by the dict of its free parameters."""
    d, x, q = inputs
    return d._values, x._values if operation == "kl_divergence" else x, q


def build_traced_modes(operation, d):
    """Return the functions of the array arguments that are compiled for each traced call mode."""

    def run_operation(values, x, q):
        x = replace_values(d, x) if operation == "kl_divergence" else x
        return OPERATIONS[operation](replace_values(d, values), x, q)

    def sum_outputs(values, x, q):
        outputs = jax.tree.leaves(run_operation(values, x, q))
        return sum(jnp.sum(output.real * 1.0) for output in outputs)

    def compute_gradient(values, x, q):
        if operation in PARAMETER_METHODS or operation == "monte_carlo":
            return jax.grad(sum_outputs)(values, x, q)
        return jax.grad(sum_outputs, 1)(values, jax.tree.map(lambda a: a * 1.0, x), q)

    is_step_function = operation == "goodness_of_fit" or (
        d.family.spec.static_support.is_discrete and operation in ("sample", "icdf")
    )
    modes = {"jit": run_operation, "vmap": jax.vmap(run_operation)}
    return modes if is_step_function else modes | {"grad": compute_gradient}


def time_peers(name, operation, inputs):
    """Return the time of each peer that has the operation and agrees with this library."""
    d, x, q = inputs
    if operation == "fit" and (estimator := EFAX_ESTIMATORS.get(name)):
        columns = x.T + 0
        check_efax_estimator(estimator, columns, ef.fit(d.family, columns).log_likelihood)
        return {"EFAX": time_warm(lambda: estimator.estimate(columns), 0.03)}
    times = {}
    for peer, build_call in {"NumPyro": build_numpyro_call, "SciPy": build_scipy_call}.items():
        if not (call := build_call(name, operation, *inputs)):
            continue
        size = len(q)
        if peer == "SciPy":
            short_call = build_call(name, operation, *(a[:SCIPY_LOOP_SIZE] for a in inputs))
            if time_once(short_call) > 2e-3:
                call, size = short_call, SCIPY_LOOP_SIZE
        expected = OPERATIONS[operation](*inputs)[:size]
        with contextlib.suppress(*UNSUPPORTED_ERRORS):
            if operation == "sample" or np.allclose(call(), expected, 1e-6, equal_nan=True):
                times[peer] = time_warm(call, 0.02) * len(q) / size
    return times


def time_one_pass(operation, inputs):
    """Return the time to sum the arrays that the operation reads."""
    values, x, _ = get_array_arguments(operation, inputs)
    if operation in ("log_prob", "cdf", "kl_divergence"):
        arrays = values, x
    else:
        arrays = values if operation in PARAMETER_METHODS else x
    sum_arrays = jax.jit(lambda tree: jax.tree.map(jnp.sum, tree))
    return time_warm(lambda: sum_arrays(arrays), 0.01)


def choose_size(name, operation, small_seconds):
    """Return the number of elements to time, which is smaller for a slow operation."""
    if operation in MODELS:
        return MEDIUM_SIZE if small_seconds < 3e-3 else PROBE_SIZE
    if small_seconds < (1.5e-4 if operation in METHODS else 5e-4):
        return LARGE_SIZE
    inputs = build_inputs(name, operation, PROBE_SIZE)
    seconds = time_warm(lambda: OPERATIONS[operation](*inputs), 0)
    return LARGE_SIZE if seconds < 3e-3 else MEDIUM_SIZE if seconds < 3e-2 else PROBE_SIZE


def time_other_modes(name, operation, inputs):
    """Return the times of the call modes other than "eager", and a dict of other results.

    Those are the temporary memory under `jit`, and the error message of each unsupported mode.
    """
    call, arguments = OPERATIONS[operation], get_array_arguments(operation, inputs)
    programs, errors = {}, {}
    with jax.enable_x64(False):
        inputs32 = jax.tree.map(lambda a: jnp.asarray(np.asarray(a)), inputs)
    # Each program compiles while the next is traced, and none is timed until all are compiled.
    with ThreadPoolExecutor(2) as pool:
        for mode, function in build_traced_modes(operation, inputs[0]).items():
            try:
                programs[mode] = pool.submit(jax.jit(function).lower(*arguments).compile)
            except UNSUPPORTED_ERRORS as error:
                errors[mode] = str(error)
        pool.submit(jax.enable_x64(False)(call), *inputs32)
        call(*inputs)
    times = {
        mode: time_warm(functools.partial(program.result(), *arguments), 0.02)
        for mode, program in programs.items()
    }
    with jax.enable_x64(False), contextlib.suppress(*UNSUPPORTED_ERRORS):
        times["float32"] = time_warm(lambda: call(*inputs32), 0.02)
        if numpyro_call := build_numpyro_call(name, operation, *inputs32):
            times["numpyro_float32"] = time_warm(numpyro_call, 0.02)
    memory = programs["jit"].result().memory_analysis().temp_size_in_bytes
    return times, {"memory": memory, "errors": errors}


def measure_combination(name, operation, is_eager_only):
    """Return the results for one combination, which have no "eager" time if it is unsupported."""
    warnings.simplefilter("ignore")
    call, result = OPERATIONS[operation], {"family": name, "operation": operation}
    try:
        inputs = build_inputs(name, operation, SMALL_SIZE)
        if operation == "covariance" and not inputs[0].event_shape:
            return result  # The covariance of a scalar is its variance.
        jax.clear_caches()
        result["first_call"] = time_once(lambda: call(*inputs))
    except UNSUPPORTED_ERRORS as error:
        return result | {"errors": {"eager": str(error)}}
    result["small"] = time_warm(lambda: call(*inputs), 0.01)
    size = choose_size(name, operation, result["small"])
    inputs = build_inputs(name, operation, size)
    times, details = ({}, {}) if is_eager_only else time_other_modes(name, operation, inputs)
    times["eager"] = time_warm(lambda: call(*inputs), 0.02)
    peer_times = time_peers(name, operation, inputs) or {ONE_PASS: time_one_pass(operation, inputs)}
    if "NumPyro" not in peer_times:
        times.pop("numpyro_float32", None)
    result["peer_name"] = min(peer_times, key=peer_times.get)
    times["peer"] = peer_times[result["peer_name"]]
    return result | details | {key: seconds * LARGE_SIZE / size for key, seconds in times.items()}


def measure_until_deadline(combinations, deadline, is_eager_only):
    """Yield each combination's results, and abandon the one that is running at the deadline."""
    with create_worker() as worker:
        for name, operation in combinations:
            future = worker.submit(measure_combination, name, operation, is_eager_only)
            timeout = None if math.isinf(deadline) else deadline - time.monotonic()
            if not wait([future], timeout).done:
                worker.terminate_workers()
                return
            yield future.result()


def compute_speedup(result):
    """Return the peer's time divided by the shorter of the eager and `jit` times."""
    return result["peer"] / min(result["eager"], result.get("jit", math.inf))


def print_summary(results):
    print_header(
        *("Operation", "Families", "First call: median", "First call: maximum"),
        *("First calls over 3 s", "Large batch: median", "Families with a peer"),
        *("Speedup: median", "Speedup: minimum", "Speedups below 0.5"),
    )
    for operation in OPERATIONS:
        if not (rows := [row for row in results if row["operation"] == operation]):
            continue
        first_calls = [row["first_call"] for row in rows]
        speedups = {r["family"]: compute_speedup(r) for r in rows if r["peer_name"] != ONE_PASS}
        speedup_cells = "", "", ""
        if speedups:
            slowest = min(speedups, key=speedups.get)
            speedup_cells = (
                format_ratio(statistics.median(speedups.values())),
                f"{format_ratio(speedups[slowest])} ({slowest})",
                sum(speedup < 0.5 for speedup in speedups.values()),
            )
        print_row(
            f"`{operation}`",
            len(rows),
            format_duration(statistics.median(first_calls)),
            format_duration(max(first_calls)),
            sum(seconds > 3 for seconds in first_calls),
            format_duration(statistics.median(row["eager"] for row in rows)),
            len(speedups),
            *speedup_cells,
        )


def print_largest_gaps(title, results):
    if not results:
        return
    print_header(
        *(title, "Peer", "Speedup", "Speedup over NumPyro in float32"),
        *("First call", "Small batch", *CALL_MODES, "Temporary memory"),
    )
    for result in sorted(results, key=compute_speedup)[:REPORTED_GAP_COUNT]:
        numpyro_seconds = result.get("numpyro_float32")
        print_row(
            f"{result['family']} `{result['operation']}`",
            result["peer_name"],
            format_ratio(compute_speedup(result)),
            format_ratio(numpyro_seconds / result["float32"]) if numpyro_seconds else "",
            *(
                format_duration(result[key]) if key in result else ""
                for key in ("first_call", "small", *CALL_MODES)
            ),
            f"{result['memory'] / 1e6:,.0f} MB" if "memory" in result else "",
        )


def parse_options(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks sweep", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        choices=[*FAMILIES, *OPERATIONS],
        metavar="NAME",
        help="families and operations to sample from (default: all)",
    )
    parser.add_argument("--minutes", type=float, default=20, help="budget, or inf (default: 20)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the sample (default: 0)")
    parser.add_argument("--results", type=Path, help="JSON Lines file to append to and resume from")
    parser.add_argument("--eager", action="store_true", help="time only eager calls in float64")
    return parser.parse_args(arguments)


def run_sweep(*arguments):
    options = parse_options(arguments)
    deadline, path = time.monotonic() + 60 * options.minutes, options.results

    def select_names(names):
        return [name for name in names if name in options.names] or names

    combinations = list(itertools.product(select_names(FAMILIES), select_names(OPERATIONS)))
    random.Random(options.seed).shuffle(combinations)
    results = [*map(json.loads, path.read_text().splitlines())] if path and path.exists() else []
    completed = {(result["family"], result["operation"]) for result in results}
    pending = [combination for combination in combinations if combination not in completed]
    for result in measure_until_deadline(pending, deadline, options.eager):
        results.append(result)
        if path:
            with path.open("a") as file:
                print(json.dumps(result), file=file)
    timed = [result for result in results if "eager" in result]
    print(
        f"\nTimed {len(timed)} of {len(combinations)} combinations, with seed {options.seed}. "
        f"Another {len(results) - len(timed)} in the sample are unsupported."
    )
    print_summary(timed)
    print_largest_gaps("Slowest against a peer", [r for r in timed if r["peer_name"] != ONE_PASS])
    print_largest_gaps("Slowest without a peer", [r for r in timed if r["peer_name"] == ONE_PASS])


if __name__ == "__main__":
    run_sweep(*sys.argv[1:])
