"""The compiled fit of a batch of latent-state models, with its derivatives and standard errors."""

import dataclasses
import functools
from typing import Annotated, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...backend.batching import broadcast_map
from ...backend.chunking import dispatch_in_chunks, map_in_chunks
from ...backend.event_ndims import EventNdim, Scalars, Vectors, get_event_ndims
from ...backend.host import jit_unless_small
from ...backend.jaxprs import push_forward
from ...backend.platforms import find_platform, get_tuning
from ...backend.precision import (
    FLOAT32,
    FLOAT64,
    Float64Value,
    find_float_dtype,
    get_result_dtype,
    jit_in_float64,
)
from ...backend.trees import (
    Tree,
    concatenate_leaves,
    fill_nan_unless,
    is_traced,
    stop_gradient_unless,
    sum_terms,
)
from ...core.bound_distribution import (
    BoundDistribution,
    compute_named_values,
    standardize_distribution,
)
from ...core.bound_family import BoundFamily
from ...core.parameter_forms import is_location_preserved
from ...derived.cancellation import can_cancel, discard_inaccurate, measure_terms
from ...distributions.product import DistributionLike, get_factors
from ...distributions.rounding import MAX_ROUNDING_SHIFT
from ...domains.symmetries import Values
from ...estimation.estimates import flag_rounding, is_valid_in_float32
from ...estimation.uncertainty import compute_safe_sqrt
from ...numerics import hessian_solvers, implicit, newton
from ...numerics.linalg import invert_free_block
from ...solver.status import Status, classify_outcome, is_usable_status
from .coordinates import ResolvedPoint
from .em import EmOptions, EmResult, Outcome, run_em, run_em_past_saddles, start_from_statistics
from .emissions import Emission, RowEmission
from .model import LatentData, LatentModel, Point, Statistics, create_model
from .restarts import run_restarts
from .states import MIN_PROBABILITY, ObservedStates, StateStatistics

# Up to this many coordinates the Hessian is formed.
MAX_DENSE_COORDINATES = 1024
# A larger variance inflation factor means a flat ridge, along which the errors are infinite.
_MAX_INFLATION = 1e10
# The entries that seeding or a fused E-step stores for each responsibility.
_FUSED_WIDTH = 1.4


class LatentSettings(NamedTuple):
    state_count: int
    restart_count: int
    max_steps: int
    accelerate: bool


def _list_ndims(tree: Tree, status: Array) -> list[int]:
    """The event dimensions of outputs that have the whole batch shape, as `status` does."""
    return [leaf.ndim - status.ndim for leaf in jax.tree.leaves(tree)]


class LatentOutput(NamedTuple):
    state_params: Annotated[
        dict[str, Array], EventNdim(lambda self, _: _list_ndims(self.state_params, self.status))
    ]
    state_statistics: Annotated[
        StateStatistics, EventNdim(lambda self, _: _list_ndims(self.state_statistics, self.status))
    ]
    shares: Vectors  # Of the observations, for each state.
    # For each factor.
    values: Annotated[Tree, EventNdim(lambda self, _: _list_ndims(self.values, self.status))]
    # A `Point`, which leaves the compiled program as a `Float64Value`.
    point: Annotated[Tree, EventNdim(lambda self, _: _list_ndims(self.point.value, self.status))]
    log_likelihood: Scalars
    observation_count: Scalars
    degrees_of_freedom: Scalars
    status: Scalars
    step_count: Scalars
    trace: Vectors
    penalty: Scalars  # Positive if the maximum may be spurious.


class Start(Protocol):
    """A model from which EM can start. Each leaf of its components has an axis of states."""

    def _split_parameters(self) -> tuple[Tree, DistributionLike]:
        """The point of its states, and its components."""


def convert_to_point(data: LatentData, states: Tree, components: DistributionLike) -> Point:
    factors = get_factors(components)

    def convert_factors(emission: Emission) -> Tree:
        def convert_component(component: BoundDistribution) -> Tree:
            values = component.family.fixed_params | compute_named_values(component)
            return emission.coordinates.to_point(values)

        points = [jax.vmap(convert_component)(factors[i]._bound) for i in emission.factor_indices]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *points)

    return Point(states, data.map_emissions(convert_factors))


def _compute_shares(data: LatentData, point: Point, statistics: StateStatistics) -> Array:
    return jax.nn.softmax(data.states.estimate_log_weights(point.states, statistics.counts))


def _resolve_point(data: LatentData, point: Point, statistics: StateStatistics) -> ResolvedPoint:
    """Its `values` are the states' parameters and each emission's."""
    is_empty = _compute_shares(data, point, statistics) < MIN_PROBABILITY

    def resolve_emission(emission: Emission, point: Tree) -> ResolvedPoint:
        def resolve_component(point: Tree, is_empty: Array) -> ResolvedPoint:
            result = emission.coordinates.resolve_point(point)
            if emission.prior:
                return result
            # An empty component's parameters have no effect, unless a prior determines them.
            return result._replace(is_free=jax.tree.map(lambda f: f & ~is_empty, result.is_free))

        flags = jnp.tile(is_empty, (emission.factor_count, 1))
        return emission.map_states(resolve_component, point, flags)

    results = data.map_emissions(resolve_emission, point.emissions)
    values, is_on_boundary, is_free = zip(*results, strict=True)
    states = data.states.resolve_point(point.states, data.add_prior_counts(statistics))
    return ResolvedPoint(
        (states.values, values),
        Point(states.is_on_boundary, is_on_boundary),
        Point(states.is_free, is_free),
    )


def _compute_loss(data: LatentData, point: Point) -> Array:
    return -(data.compute_log_likelihood(point) + data.compute_log_prior(point))


def _count_hessian_columns(data: LatentData, point: Point) -> int:
    """How many to compute at once. Each takes memory for a group of rows, which no chunk splits."""
    state_count = jax.tree.leaves(point.emissions)[0].shape[1]
    return max(get_tuning().chain_hessian_entries // (state_count * data.states.row_group_size), 1)


def _attach_point_jvp(data: LatentData, point: Point, is_free: Point) -> Point:
    """`point`, with its derivatives in `data` from the implicit function theorem."""
    column_limit = min(MAX_DENSE_COORDINATES, _count_hessian_columns(data, point))
    is_dense = hessian_solvers.count_entries(point) <= column_limit
    solver = (
        hessian_solvers.DenseSolver if is_dense else hessian_solvers.JacobiConjugateGradientSolver
    )

    def compute_gradient(args: tuple[LatentData, Point], point: Point) -> Point:
        return jax.grad(_compute_loss, 1)(args[0], point)

    def solve_hessian(args: tuple[LatentData, Point], point: Point, vector: Point) -> Point:
        data, is_free = args
        loss = functools.partial(_compute_loss, data)
        return implicit.build_inverse_hessian(loss, point, is_free, solver)(vector)

    return implicit.attach_implicit_jvp(compute_gradient, solve_hessian, point, (data, is_free))


@jax.custom_jvp
def _attach_likelihood_jvp(value: Array, data: LatentData, point: Point) -> Array:
    """The log-likelihood `value`, which EM has already computed, with its derivatives."""
    return value


@functools.partial(_attach_likelihood_jvp.defjvp, symbolic_zeros=True)
def _differentiate_likelihood(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    tangent = push_forward(LatentData.compute_log_likelihood, primals[1:], tangents[1:])
    return _attach_likelihood_jvp(*primals), tangent


def _summarize_classes(data: LatentData, count: int) -> Statistics:
    """The statistics where each row's component is known: it is labelled, or there is only one."""
    states, zeros = data.states, jnp.zeros(len(data.weights), int)
    labels = states.labels if isinstance(states, ObservedStates) else zeros
    is_member = labels[:, None] == jnp.arange(count)
    return data.summarize_rows(jnp.where(is_member, data.weights[:, None], 0.0))


@jax.custom_jvp
def _attach_m_step_jvp(values: tuple[Values, ...], data: LatentData) -> tuple[Values, ...]:
    """`values`, with the derivatives of one M-step, which are one-sided at a boundary."""
    return values


@functools.partial(_attach_m_step_jvp.defjvp, symbolic_zeros=True)
def _differentiate_m_step(primals: Tree, tangents: Tree) -> Tree:
    values, data = primals
    count = jax.tree.leaves(values)[0].shape[1]

    def estimate_classes(data: LatentData) -> tuple[Values, ...]:
        return data.estimate_values(_summarize_classes(data, count))

    return _attach_m_step_jvp(*primals), push_forward(estimate_classes, [data], [tangents[1]])


def _search_maximum(
    model: LatentModel,
    init: Start | None,
    key: Array,
    is_viable: Array,
    settings: LatentSettings,
) -> EmResult:
    """Run EM from `init`, from the labels, or else from seeds, whose components are then sorted."""
    data, count = model.data, settings.state_count
    options = EmOptions(settings.max_steps, settings.accelerate)
    if init is not None:
        start = convert_to_point(data, *init._split_parameters())
        return run_em_past_saddles(model, start, is_viable, options)
    if isinstance(data.states, ObservedStates):
        statistics = jax.tree.map(lambda leaf: leaf[None], _summarize_classes(data, count))
        starts = start_from_statistics(model, statistics, options)
        return run_em(model, starts, is_viable[None], options)
    result = run_restarts(model, key, count, settings.restart_count, is_viable, options)
    if data.state_prior is not None:
        # Such a prior can tell the states apart.
        return result
    point, statistics = result.point, result.statistics.states
    order = jnp.argsort(-data.states.estimate_log_weights(point.states, statistics.counts))
    states, statistics = data.states.permute_states((point.states, statistics), order)
    emissions = jax.tree.map(lambda leaf: leaf[:, order], point.emissions)
    return result._replace(point=Point(states, emissions), statistics=Statistics(statistics, ()))


def _measure_cancellation(data: LatentData, point: Point) -> Array:
    """For each state, the magnitude of the terms that cancel in one observation's log-density."""

    def measure_component(emission: Emission, point: Tree) -> Array:
        _, eta, family = standardize_distribution(emission.coordinates.to_distribution(point))
        return jnp.nan_to_num(measure_terms(family, eta), posinf=0.0)

    return sum_terms(
        emission.map_states(functools.partial(measure_component, emission), coordinates).sum(0)
        for emission, coordinates in zip(data.emissions, point.emissions, strict=True)
        if can_cancel(emission.family.spec)
    )


def _flag_unrepresentable(data: LatentData, output: LatentOutput) -> Array:
    """The status, once each component is tested for staying valid and located in float32."""

    def is_representable(family: BoundFamily, values: Values) -> Array:
        distribution = BoundDistribution(family, values)
        is_located = is_location_preserved(distribution, FLOAT32, MAX_ROUNDING_SHIFT)
        return is_valid_in_float32(family, values) & is_located

    flags = [
        jax.vmap(functools.partial(is_representable, emission.bound_family))(values)
        for emission, values in zip(data.list_factor_emissions(), output.values, strict=True)
    ]
    return flag_rounding(output.status, ~concatenate_leaves(flags).all())


def _flag_clamped(data: LatentData, output: LatentOutput, data_dtype: np.dtype) -> Array:
    """The status, once each component is tested for implying that its rows were clamped."""
    counts, flags = output.observation_count * output.shares, []
    for emission, values in zip(data.list_factor_emissions(), output.values, strict=True):
        flags += jax.tree.leaves(emission.detect_clamping(values, counts, data_dtype))
    return flag_rounding(output.status, concatenate_leaves(flags).any()) if flags else output.status


def _flag_overflowed(data: LatentData, status: Array) -> Array:
    """The status, where a free df could have been fitted to rows that overflowed."""
    for emission in data.emissions:
        if (is_biased := emission.detect_overflow(data.weights)) is not None:
            status = _flag_inaccurate(status, is_biased)
    return status


def _flag_inaccurate(status: Array, is_inaccurate: Array) -> Array:
    return jnp.where(is_usable_status(status) & is_inaccurate, Status.NOT_CONVERGED.value, status)


def _fit_element(
    data: LatentData, init: Start | None, *, key: Array, settings: LatentSettings
) -> LatentOutput:
    count = settings.state_count
    data, is_valid = data.clean_rows()
    frozen = lax.stop_gradient(data)
    model = create_model(frozen, count, settings.restart_count)
    total_weight = model.total_weight
    is_viable = is_valid & (total_weight > 0)
    result = _search_maximum(model, lax.stop_gradient(init), key, is_viable, settings)

    statistics, has_converged = result.statistics.states, result.outcome == Outcome.CONVERGED
    resolved = _resolve_point(frozen, result.point, statistics)
    shares = _compute_shares(frozen, result.point, statistics)
    status = classify_outcome(
        jnp.where(has_converged, newton.Outcome.MINIMUM, newton.Outcome.NOT_CONVERGED),
        is_valid=is_valid,
        has_estimate=result.outcome != Outcome.COLLAPSED,
        is_on_boundary=concatenate_leaves(resolved.is_on_boundary).any(),
    )
    data = stop_gradient_unless(is_usable_status(status), data)
    point = _attach_point_jvp(data, result.point, resolved.is_free)
    log_likelihood = result.value * total_weight - frozen.compute_log_prior(result.point)
    log_likelihood = _attach_likelihood_jvp(log_likelihood, data, point)
    state_params, values = _resolve_point(frozen, point, statistics).values
    has_known_states = isinstance(data.states, ObservedStates) or count == 1
    if has_known_states and all(e.is_smooth and not e.has_missing_entries for e in data.emissions):
        values = _attach_m_step_jvp(lax.stop_gradient(values), data)

    status = _flag_overflowed(frozen, status)
    if any(can_cancel(emission.family.spec) for emission in frozen.emissions):
        magnitude = total_weight * _measure_cancellation(frozen, result.point) @ shares
        log_likelihood = discard_inaccurate(log_likelihood, magnitude, total_weight)
        status = _flag_inaccurate(status, jnp.isnan(log_likelihood))
    state_params, values, log_likelihood, trace = fill_nan_unless(
        jnp.isfinite(result.value),
        (state_params, data.split_by_factor(values), log_likelihood, result.trace * total_weight),
    )
    state_parameter_count = data.states.count_parameters(result.point.states)
    return LatentOutput(
        state_params=state_params,
        state_statistics=statistics,
        shares=shares,
        values=values,
        point=point,
        log_likelihood=log_likelihood,
        observation_count=data.weights.sum(),
        degrees_of_freedom=frozen.count_emission_parameters(point) + state_parameter_count,
        status=status,
        step_count=result.step_count,
        trace=trace,
        penalty=result.penalty,
    )


def _check_precision(
    data: LatentData, output: LatentOutput, data_dtype: np.dtype, is_float32: bool
) -> LatentOutput:
    """Flag a fit that the range of `data_dtype` biases, or that float32 results cannot hold."""
    data, frozen = lax.stop_gradient((data, output._replace(point=None)))
    frozen = frozen._replace(status=_flag_clamped(data, frozen, data_dtype))
    return output._replace(
        status=_flag_unrepresentable(data, frozen) if is_float32 else frozen.status
    )


def _choose_chunk_size(data: LatentData, settings: LatentSettings) -> int:
    """The number of data sets to fit at once."""
    tuning = find_platform(jax.tree.leaves(data)).tuning
    row_size = sum(emission.row_size for emission in data.emissions)
    is_fused = row_size == 1 and not isinstance(data.emissions[0], RowEmission)
    width = _FUSED_WIDTH if is_fused else 2 * row_size + 2
    width += data.states.count_extra_arrays(settings.state_count)
    entry_count = min(tuning.mixture_entries, int(tuning.stored_entries / width))
    scored_count = data.weights.shape[-1] * settings.state_count * settings.restart_count
    return max(entry_count // scored_count, 1)


@jit_in_float64
def _fit_chunks(
    data: LatentData,
    init: Start | None,
    key: Array,
    *,
    settings: LatentSettings,
    is_float32: bool,
) -> LatentOutput:
    def fit_element(data: LatentData, init: Start | None) -> LatentOutput:
        output = _fit_element(data, init, key=key, settings=settings)
        return _check_precision(data, output, FLOAT64, is_float32)

    args, chunk_size = (data, init), _choose_chunk_size(data, settings)
    output = map_in_chunks(fit_element, args, get_event_ndims(args), chunk_size)
    return output._replace(point=Float64Value(output.point))


@jit_unless_small
def _narrow_output(
    data: LatentData, output: LatentOutput, *, data_dtype: np.dtype, is_float32: bool
) -> LatentOutput:
    check = functools.partial(_check_precision, data_dtype=data_dtype, is_float32=is_float32)
    ndims = [*get_event_ndims(data), *_list_ndims(output, output.status)]
    return broadcast_map(check, (data, output), ndims)


def _widen_data(data: LatentData) -> LatentData:
    """`data` with float64 rows and weights, so that every input dtype shares one program."""

    def widen_array(array: Array) -> Array:
        with jax.enable_x64(True):
            return array if is_traced(array) or array.dtype == FLOAT64 else array.astype(FLOAT64)

    emissions = data.map_emissions(
        lambda e: dataclasses.replace(e, x=jax.tree.map(widen_array, e.x))
    )
    return data._replace(emissions=emissions, weights=widen_array(data.weights))


def fit_batch(
    data: LatentData, init: Start | None, key: Array, settings: LatentSettings
) -> LatentOutput:
    """Every data set uses the same key, so that its fit does not depend on the batch."""
    dtype, widest_dtype = get_result_dtype(data), get_result_dtype()
    fit_chunks = functools.partial(
        _fit_chunks, settings=settings, is_float32=widest_dtype == FLOAT32, dtype=widest_dtype
    )
    output = dispatch_in_chunks(
        fit_chunks,
        (_widen_data(data), init, key),
        [*get_event_ndims((data, init)), key.ndim],
        get_event_ndims,
        4 * _choose_chunk_size(data, settings),
    )
    has_float32_rows = find_float_dtype([emission.x for emission in data.emissions]) is FLOAT32
    if dtype == widest_dtype and not has_float32_rows:
        return output
    narrowed = _narrow_output(
        data,
        output._replace(point=None),
        data_dtype=FLOAT32 if has_float32_rows else FLOAT64,
        is_float32=dtype != widest_dtype,
        dtype=dtype,
    )
    return narrowed._replace(point=output.point)


def _compute_covariance(data: LatentData, point: Point, is_free: Point) -> tuple[Array, Array]:
    """The covariance of the flattened point; and false at a saddle, or on a flat ridge."""
    (vector, unravel), mask = ravel_pytree(point), concatenate_leaves(is_free)
    gradient = jax.grad(lambda vector: _compute_loss(data, unravel(vector)))
    product, chunk_size = jax.linearize(gradient, vector)[1], _count_hessian_columns(data, point)
    hessian = map_in_chunks(product, (jnp.eye(len(vector)),), [1], chunk_size)
    covariance = invert_free_block(hessian, mask)
    inflation = jnp.diag(covariance) * jnp.where(mask, jnp.diag(hessian), 0.0)
    return covariance, inflation.max() < _MAX_INFLATION


def _compute_element_errors(
    data: LatentData, point: Point, statistics: StateStatistics, status: Array
) -> Tree:
    data, _ = data.clean_rows()
    resolve_point = functools.partial(_resolve_point, data, statistics=statistics)
    resolved = resolve_point(point)
    vector, unravel = ravel_pytree(resolved.values)
    _, jvp = jax.linearize(lambda p: concatenate_leaves(resolve_point(p).values), point)
    vjp = jax.linear_transpose(jvp, point)
    covariance, is_regular = _compute_covariance(data, point, resolved.is_free)
    jacobian = jax.vmap(lambda unit: concatenate_leaves(vjp(unit)))(jnp.eye(len(vector)))
    errors = compute_safe_sqrt((jacobian @ covariance * jacobian).sum(1))
    states, emissions = unravel(jnp.where(is_regular & ~jnp.isinf(vector), errors, jnp.inf))
    for emission, values in zip(data.emissions, emissions, strict=True):
        for name in emission.nonsmooth_names:
            values[name] *= jnp.nan
    return fill_nan_unless(is_usable_status(status), (states, data.split_by_factor(emissions)))


@jit_in_float64
def _compute_batch_errors(
    data: LatentData, point: Point, statistics: StateStatistics, status: Array
) -> Tree:
    args = data, point, statistics, status
    event_ndims = [*get_event_ndims(data), *_list_ndims(args[1:], status)]
    chunk_size = get_tuning().mixture_hessian_rows // data.weights.shape[-1]
    return map_in_chunks(_compute_element_errors, args, event_ndims, chunk_size)


def compute_standard_errors(data: LatentData, output: LatentOutput) -> Tree:
    """Those of the states' parameters, and of each factor's, from the observed information."""
    dtype = output.log_likelihood.dtype
    args = output.point, output.state_statistics, output.status
    return _compute_batch_errors(_widen_data(data), *args, dtype=dtype)
