"""Monte Carlo studies: reading the arguments, planning the chunks, and assembling the result."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from ..backend.batching import Shape
from ..backend.host import jit_unless_small
from ..backend.modes import use_float64_engine
from ..backend.platforms import get_tuning
from ..backend.precision import FLOAT64, get_result_dtype, jit_in_float64
from ..backend.trees import Tree, is_transformed
from ..distributions.product import DistributionLike, FamilyLike
from ..estimation.uncertainty import check_level
from ..inputs.conversion import check_key, read_count
from ..inputs.messages import describe_argument
from ..models.latent.distribution import Mixture
from ..models.markov.distribution import HiddenMarkovModel
from .comparison import PairedRows
from .estimators import TracedEstimators, check_estimators, trace_estimators
from .layout import Layout, count_rows, create_layout
from .measures import compute_measures
from .medians import choose_window_capacity
from .moments import Estimate
from .replicates import Schedule, check_entries, choose_chunk_length, count_chunk_threads
from .scores import Replicates, Totals
from .simulation import DEVICE_AXIS, REPLICATED, Scoring, Simulation, wrap_key
from .simulators import SimulatorFunction, read_simulator
from .study import Study
from .targets import ResolvedTargets, TargetArgument, resolve_targets
from .truths import DistributionTruth, EstimatorFunction, HiddenMarkovTruth, MixtureTruth, Truth
from .user_functions import CallerPrecision

# A study whose medians would hold more order statistics than this, 128 MiB, has none.
_MAX_WINDOW_ENTRIES = 2**24
# An intermediate array of a chunk may be this many times as large as a chunk of data.
_INTERMEDIATE_RATIO = 8


def monte_carlo(
    key: Array,
    truth: DistributionLike | Mixture | HiddenMarkovModel | SimulatorFunction,
    n: int | Sequence[int] | np.ndarray,
    replications: int = 10_000,
    estimators: Mapping[str, EstimatorFunction] | None = None,
    *,
    targets: TargetArgument | None = None,
    scenarios: object = None,
    level: float = 0.95,
    keep_replicates: bool = False,
    chunk_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Study:
    """Simulate data sets from `truth`, and measure the performance of estimators and tests.

    Every estimator receives the same data, in float64. Apart from rounding, the results depend on
    `key` alone, and not on the chunks or the devices.

    >>> import jax, expfam_jax as ef
    >>> study = ef.monte_carlo(jax.random.key(0), ef.Poisson(2.0), n=10, replications=20_000)
    >>> round(float(study.mse["mle"]["rate"]), 1)
    0.2

    Args:
        key: one PRNG key.
        truth: a distribution, a mixture or a hidden Markov model, of which a batch is a grid of
            scenarios; or a JAX function `simulate(key, n)`, which returns any pytree of data.
        n: the number of observations in a data set, or a list of such numbers.
        replications: the number of data sets to draw for each n and scenario.
        estimators: by name, JAX functions of one data set, which for a distribution has the shape
            `(n, *event_shape)`. Each returns a fit, a regression, a posterior, a bootstrap, a
            `Test`, or a dict of estimates, `Interval`s and tests. One with a `key` parameter gets a
            key of its own. The default is `{"mle": ...}`, for the family of `truth`.
        targets: by the name of an estimate, its true value, or a function of one scenario's truth.
            A regression's estimate is "coef". The truth's parameters, "mean", "variance",
            "covariance" and "entropy" need none. A dict of targets under an estimator's name
            applies to that estimator alone.
        scenarios: for a simulator, a dict or a frame of columns with one entry for each scenario.
            The simulator takes a row as keyword arguments, and a target function as a dict.
        level: the nominal level of the intervals. A test rejects if its p-value is at most
            1 − `level`.
        keep_replicates: whether to keep each replicate's results, in `Study.replicates`.
        chunk_size: the number of replicates that a device computes at once.
        devices: the devices that share the work. The default is all of them.
        progress: whether a run of over three seconds shows a progress bar.

    Returns:
        A `Study`, with each estimator's bias, variance, coverage and other measures, each test's
        rejection rate, and their Monte Carlo standard errors.
    """
    check_key(key, "monte_carlo")
    source = _read_truth(truth, scenarios)
    check_estimators(estimators)
    check_level(level)
    sizes = [read_count(size, "n") for size in np.ravel(n).tolist() or [0]]
    replications = read_count(replications, "replications")
    chunk_size = chunk_size if chunk_size is None else read_count(chunk_size, "chunk_size")
    chunk_size = chunk_size and min(chunk_size, replications)
    _check_data_size(
        source.count_entries(max(sizes)) * source.scenario_count, max(sizes), chunk_size
    )
    dtype = get_result_dtype(source)
    precision, key_type = (
        CallerPrecision(dtype, jax.enable_x64.value),
        jax.eval_shape(wrap_key, key),
    )
    traced = [
        trace_estimators(estimators, source, key_type, s, float(level), precision) for s in sizes
    ]
    if any(other.estimators != traced[0].estimators for other in traced):
        raise ValueError("Each estimator must return the same names and shapes for every n.")
    layout = create_layout(traced[0].estimators)
    resolved, constants = resolve_targets(targets, traced[0], source)
    if keep_replicates:
        row_count = len(sizes) * source.scenario_count * count_rows(layout.errors + layout.others)
        remedy = "Reduce replications, or pass keep_replicates=False."
        check_entries(replications * row_count, "keep_replicates", remedy)
    # Inside another transformation, the caller decides on which devices the work runs.
    mesh = None
    if not is_transformed() and (devices or jax.device_count() > 1):
        mesh = Mesh(np.array(devices or jax.devices()), (DEVICE_AXIS,))
    options = source.scenario_count, replications, chunk_size, bool(keep_replicates), mesh
    simulations = [
        _plan_simulation(size, stages, layout, *options)
        for size, stages in zip(sizes, traced, strict=True)
    ]
    shape = np.shape(n) + source.batch_shape

    def run_study(key: Array, source: Truth, constants: Tree) -> Tree:
        described = _describe_truth(source, constants, resolved=resolved, dtype=FLOAT64)
        true_values, totals, medians, replicates = (
            resolved.group_by_estimator(described[0]),
            [],
            [],
            [],
        )
        thread_count = 1 if mesh else count_chunk_threads((key, source))
        for simulation in simulations:
            length, label = simulation.chunk_length, f"n = {simulation.n}"
            schedule = Schedule(key, replications, length, label, progress, thread_count)
            total, kept = simulation.run_replicates(schedule, source, true_values)
            with np.errstate(all="ignore"):
                medians.append(total.window and total.window.estimate_median())
            totals.append(total._replace(window=None))
            replicates.append(kept)
        args = totals, medians, *described, np.array(sizes, float)
        statics = {"layout": layout, "resolved": resolved, "batch": source.batch_shape}
        fields = _compute_fields(*args, **statics, shape=shape, dtype=dtype)
        return *fields, replicates[0] and _join_replicates(replicates, shape=shape, dtype=dtype)

    if is_transformed():
        fields = jit_in_float64(run_study)(key, source.drop_function(), constants, dtype=dtype)
    else:
        with use_float64_engine():
            fields = run_study(key, source.drop_function(), constants)
    if mesh:
        fields = jax.device_put(jax.device_get(fields), NamedSharding(mesh, REPLICATED))
    n = tuple(sizes) if np.ndim(n) else sizes[0]
    return Study(*fields, n, replications, level, source.batch_shape, layout)  # type: ignore[call-arg]


def _read_truth(truth: object, scenarios: object) -> Truth:
    if callable(truth) and not isinstance(truth, FamilyLike):
        return read_simulator(truth, scenarios)
    if not isinstance(truth, DistributionLike | Mixture | HiddenMarkovModel):
        raise TypeError(
            "truth must be a distribution, such as ef.Gamma(2.0, 1.0), a mixture, a hidden Markov "
            f"model, or a function simulate(key, n), not {describe_argument(truth)}. For a fit, "
            "pass its `dist`."
        )
    if scenarios is not None:
        raise TypeError(
            "scenarios is for a simulator. The scenarios of a distribution are its batch, as in "
            "ef.Poisson([1.0, 2.0])."
        )
    if isinstance(truth, Mixture):
        return MixtureTruth(truth._broadcast_components())
    if isinstance(truth, HiddenMarkovModel):
        return HiddenMarkovTruth(truth._with_first(truth._first._broadcast_components()))
    return DistributionTruth(truth)


def _check_data_size(data_size: int, n: int, chunk_size: int | None) -> None:
    check_entries(data_size, f"n={n:,}", "Reduce n, or the number of scenarios.")
    if chunk_size is not None:
        check_entries(chunk_size * data_size, f"chunk_size={chunk_size:,}", "Reduce it.")


def _choose_shared_length(replications: int, width: int, reduced_width: int) -> int:
    """Choose one chunk length for a wide range of `width`, so that those sizes share a program."""
    tuning = get_tuning()
    rounded_width = tuning.min_replicate_width
    while rounded_width * tuning.replicate_width_ratio < width:
        rounded_width *= tuning.replicate_width_ratio
    return choose_chunk_length(replications, max(rounded_width, reduced_width))


def _plan_simulation(
    n: int,
    traced: TracedEstimators,
    layout: Layout,
    scenario_count: int,
    replications: int,
    chunk_size: int | None,
    keeps_replicates: bool,
    mesh: Mesh | None,
) -> Simulation:
    data_size, device_count = scenario_count * traced.data_size, mesh.size if mesh else 1
    _check_data_size(data_size, n, chunk_size)
    per_device = -(-replications // device_count)
    reduced_size = sum(math.prod(array.shape) for array in traced.stages.reduced_types)
    # An estimator that resamples or draws holds far more than its data.
    reduce_size, finish_size = (w // _INTERMEDIATE_RATIO for w in traced.stages.widths)
    reduced_width = scenario_count * max(reduced_size, finish_size, layout.count_rows())
    length = chunk_size or _choose_shared_length(per_device, data_size, reduced_width)
    capacity = choose_window_capacity(replications)
    has_medians = 0 < capacity * scenario_count * count_rows(layout.errors) <= _MAX_WINDOW_ENTRIES
    capacity = capacity if has_medians else 1
    # NumPy sorts faster than XLA does on a CPU. Any other device also saves the transfer.
    device_capacity = capacity if not get_tuning().host_entries and length >= capacity else None
    scoring = Scoring(layout, keeps_replicates, has_medians, device_capacity)
    chunk_length = device_count * min(length, per_device)
    width = max(data_size, scenario_count * reduce_size)
    return Simulation(n, width, traced.stages, chunk_length, scoring, capacity, mesh)


@jit_unless_small
def _describe_truth(
    truth: Truth, constants: dict[str, Tree], *, resolved: ResolvedTargets
) -> tuple[Tree, Tree, Tree]:
    """Compute each scenario's targets, their Cramér-Rao bounds, and its parameters."""
    values = resolved.evaluate_functions(truth) | constants
    bounds = jax.tree.map(lambda value: jnp.full(value.shape, np.nan), values)
    if resolved.functions:
        bounds |= truth.compute_bounds(dict(resolved.functions))
    get_parameters = jax.vmap(truth.get_parameters, axis_size=truth.scenario_count)
    return values, bounds, get_parameters(truth.flatten_scenarios())


@jit_unless_small
def _compute_fields(
    totals: list[Totals],
    medians: list[Estimate | None],
    by_target: Tree,
    bounds: Tree,
    scenarios: Tree,
    sizes: Array,
    *,
    layout: Layout,
    resolved: ResolvedTargets,
    batch: Shape,
    shape: Shape,
) -> tuple[Tree, ...]:
    """Compute the first fields of a `Study`, whose axes of sizes and scenarios get this `shape`."""
    total, median = (jax.tree.map(lambda *parts: jnp.stack(parts), *t) for t in (totals, medians))
    true_values, bounds = map(resolved.group_by_estimator, (by_target, bounds))
    args = total.errors, total.others, median, true_values, bounds, sizes
    measures, stderr = compute_measures(layout, *args, shape)

    def reshape_grid(value: Array) -> Array:
        return value.reshape(shape + value.shape[2:])

    counts = reshape_grid(total.failures.astype(np.int32))
    failures = {e.name: counts[..., index] for index, e in enumerate(layout.estimators)}
    truth = jax.tree.map(lambda value: reshape_grid(jnp.stack([value] * len(sizes))), by_target)
    scenarios = jax.tree.map(lambda value: value.reshape(batch + value.shape[1:]), scenarios)
    moments = total.differences
    paired = moments and PairedRows(
        moments.estimate_mean(), moments.count_values().astype(np.int32)
    )
    return measures, stderr, failures, truth, scenarios, jax.tree.map(reshape_grid, paired)


@jit_unless_small
def _join_replicates(by_size: list[Replicates], *, shape: Shape) -> Replicates:
    def join_leaves(*leaves: Array) -> Array:
        return jnp.stack(leaves, 1).reshape(len(leaves[0]), *shape, *leaves[0].shape[2:])

    return jax.tree.map(join_leaves, *by_size)
