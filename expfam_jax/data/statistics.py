"""The sufficient statistics of observations: their total weight, and the means of T and log h."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.accumulators import FusedAccumulator
from ..backend.batching import broadcast_batch, broadcast_map, get_batch_shape, map_leaves
from ..backend.branches import unvmap_any
from ..backend.event_ndims import get_event_ndims
from ..backend.jaxprs import call_unless_differentiated, differentiate_as
from ..backend.placement import AnyArray
from ..backend.platforms import SumPlan, get_platform
from ..backend.precision import Float64Value, cast_to_float64, jit_in_float64
from ..backend.reductions import is_true_for_all
from ..backend.summation import SlicedChunks, plan_grouped_sum, sum_in_chunks
from ..backend.trees import Tree, replace_if_differentiated
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..derived.censoring import CensoredValue
from ..domains.symmetries import Standardization
from ..numerics.hessian_solvers import count_entries
from ..solver.likelihood import MeanStatistics, Rows
from ..solver.solve import get_generic_shape_params
from .censoring import impute_value
from .observations import Observations, insert_batch_axes
from .shared_rows import has_shared_rows, summarize_shared_rows

# A statistic with more entries than this is summed through the `inner` hint, if there is one.
_MAX_EXPLICIT_ENTRIES = 16
# The mean of the first sixteenth of the data is within 4 standard deviations of their mean.
_CENTER_SAMPLE_RATIO = 16
# An infinite term is clipped to this magnitude, so that its product with zero is zero.
_MAX_TERM = 1e200
# The unconstrained coordinate of a lower bound that is below any observation.
_LEAST_COORDINATE = -300.0

# What a likelihood needs of the data: their statistics, or the rows if none are sufficient.
type FitData = MeanStatistics | Rows


class RowLayout(NamedTuple):
    """The static arrangement of `Observations`."""

    axis: int = 0
    group_count: int = 0  # It is 0 if the observations are not grouped.
    is_sharded: bool = False
    is_chunked: bool = True  # If false, every term is stored, and no loop is compiled.


class _Row(NamedTuple):
    """One observation of one fit. `is_used` is false for padding and for a masked row."""

    x: Array
    weight: Array
    is_used: Array


def _get_standardization_ndims(family: BoundFamily, standardization: Standardization) -> list[int]:
    if not jax.tree.leaves(standardization):
        return []
    return family.spec.symmetry.get_standardization_ndims(standardization, family.spec.parameters)


@functools.partial(jit_in_float64, widens=False)
def reduce_observations(
    family: BoundFamily, data: Observations, length: Array | None, *, layout: RowLayout
) -> Float64Value:
    """Compute the `FitData` of the first `length` observations.

    A `length` of None declares that there is no padding, which saves a mask.
    """
    row_count = data.x.shape[layout.axis] if length is None else length
    family = cast_to_float64(family)
    if needs_rows(family, data.x):
        return Float64Value(_collect_rows(family, data, row_count, layout.axis))
    return Float64Value(compute_sufficient_statistics(family, data, row_count, layout))


def needs_rows(family: BoundFamily, x: object) -> bool:
    """Whether the observations `x` have no sufficient statistic."""
    return family.needs_rows or isinstance(x, CensoredValue)


def compute_sufficient_statistics(
    family: BoundFamily, data: Observations, length: Array | int, layout: RowLayout
) -> MeanStatistics:
    """Summarise the first `length` observations. An invalid observation makes a mean NaN."""
    if layout != RowLayout() or not has_shared_rows(family, data):
        return _summarize_each_fit(family, data, length, layout)
    length = jnp.asarray(length, int)

    def summarize_each(family: BoundFamily, data: Observations, length: Array) -> MeanStatistics:
        return _summarize_each_fit(family, data, length, layout)

    def summarize_together(*args: Tree) -> MeanStatistics:
        summary, is_accurate = summarize_shared_rows(*args[1:])
        return lax.cond(unvmap_any(~is_accurate), lambda: summarize_each(*args), lambda: summary)

    return call_unless_differentiated(summarize_together, summarize_each, family, data, length)


def _summarize_each_fit(
    family: BoundFamily, data: Observations, length: Array | int, layout: RowLayout
) -> MeanStatistics:
    # Estimates do not depend on the standardization, so neither do their derivatives.
    standardization = _estimate_standardization(*lax.stop_gradient((family, data)), length, layout)
    weight, totals = _sum_statistics(family, standardization, data, length, layout)
    mean, log_base = divide_totals(weight, totals)
    log_base = jnp.zeros(()) if log_base is None else log_base
    summary = MeanStatistics(weight, mean, log_base, standardization)
    ndims = get_event_ndims(summary, family)
    return broadcast_batch(summary, ndims, get_batch_shape(summary, ndims))


def summarize_rows(family: BoundFamily, rows: Rows) -> MeanStatistics:
    """The sufficient statistics of one element's rows. Every constant of `family` must be fixed."""
    observations = Observations(rows.x, rows.weights, None)
    return compute_sufficient_statistics(
        family, observations, len(rows.x), RowLayout(is_chunked=False)
    )


def _estimate_standardization(
    family: BoundFamily, data: Observations, length: Array | int, layout: RowLayout
) -> Standardization:
    symmetry = family.spec.symmetry
    if symmetry.has_center and not jax.tree.leaves(data.row_arrays):
        length = _get_sample_length(length)
        if not layout.is_sharded:
            capacity = _get_sample_length(data.x.shape[layout.axis])
            data = data._replace(x=lax.slice_in_dim(data.x, 0, int(capacity), 1, layout.axis))

    def compute_mean(function: Callable[[Array], Tree]) -> Tree:
        def compute_terms(family: BoundFamily, _: Standardization, row: _Row) -> Tree:
            y = family.transform_inverse(row.x)[0]
            return _apply_weight(row.weight, row.is_used & (row.weight != 0), function(y))

        plan = _choose_plan(family, data, layout, uses_inner=False)
        sums = _sum_terms(compute_terms, family, Standardization(), data, length, layout, plan)
        return divide_totals(*sums)

    return symmetry.estimate_standardization(compute_mean, family.spec.parameters)


def _get_sample_length(length: Array | int) -> Array | int:
    sample_length = length // _CENTER_SAMPLE_RATIO + 2
    if isinstance(length, int):
        return min(length, int(sample_length))
    return jnp.minimum(length, sample_length)


def _sum_statistics(
    family: BoundFamily,
    standardization: Standardization,
    data: Observations,
    length: Array | int,
    layout: RowLayout,
) -> tuple[Array, Tree]:
    """The total weight, and the weighted totals of T and log h."""
    uses_inner = _has_large_statistic(family) and not layout.group_count

    def build_sum(compute_terms: Callable[..., Tree], plan: SumPlan) -> Callable[..., Tree]:
        def sum_rows(inputs: Tree, traced_length: Array | None) -> Tree:
            row_count = length if traced_length is None else traced_length
            terms = functools.partial(compute_terms, uses_inner=uses_inner)
            family, standardization, data = inputs
            return _sum_terms(
                terms, family, standardization, data, row_count, layout, plan, uses_inner
            )

        return sum_rows

    # Derivatives take all rows at once, since reverse mode through the loop takes quadratic time.
    # Recomputing the terms is faster than storing several arrays as large as the data.
    plan = _choose_plan(family, data, layout, uses_inner)
    unchunked = plan._replace(row_count=data.x.shape[layout.axis])
    smooth = jax.checkpoint(build_sum(_compute_safe_terms, unchunked), prevent_cse=False)
    checked = build_sum(_compute_checked_terms, plan)
    args = (family, standardization, data), None if isinstance(length, int) else length
    return call_unless_differentiated(
        checked, functools.partial(differentiate_as, checked, smooth), *args
    )


def divide_totals(weight: Array, totals: Tree) -> Tree:
    def divide_total(total: Array) -> Array:
        divisor = weight.reshape(weight.shape + (1,) * (total.ndim - weight.ndim))
        # The select keeps NaN totals out of the derivative of a weight that the batch shares.
        return total / jnp.where((divisor > 0) & jnp.isfinite(total), divisor, 1.0)

    return jax.tree.map(divide_total, totals)


def _has_large_statistic(family: BoundFamily) -> bool:
    has_hint = family.spec.inner is not None
    return has_hint and count_entries(family.get_natural_shapes()) > _MAX_EXPLICIT_ENTRIES


def _apply_weight(weight: Array, is_used: Array, terms: Tree) -> Tree:
    return jax.tree.map(lambda term: jnp.where(is_used, weight * term, 0.0), terms)


def _compute_terms(
    family: BoundFamily, standardization: Standardization, row: _Row, uses_inner: bool
) -> Tree:
    """The weighted T and log h. With `uses_inner`, the observation and its weight replace T."""
    x, weight, is_used = row
    y, log_jacobian, _ = family.transform_inverse(x)
    z, log_base = family.standardize_observation(standardization, y), None
    if family.spec.log_base_measure or family.spec.is_transformed:
        log_base = _apply_weight(weight, is_used, family.compute_log_base(z) - log_jacobian)
    if not uses_inner:
        return _apply_weight(weight, is_used, family.compute_statistic(z)), log_base
    z = jnp.where(is_used, z, family.support.get_example(family.event_size))
    return (z, jnp.where(is_used, weight, 0.0)), jnp.zeros(()) if log_base is None else log_base


def _compute_checked_terms(
    family: BoundFamily, standardization: Standardization, row: _Row, uses_inner: bool
) -> Tree:
    """An invalid observation or weight makes a term NaN, which saves a second pass."""
    row = row._replace(is_used=row.is_used & (row.weight != 0))
    statistic, log_base = _compute_terms(family, standardization, row, uses_inner)
    is_invalid = row.is_used & ~(family.transform_inverse(row.x)[2] & (row.weight >= 0))
    if uses_inner:
        # Marking log h leaves weights of 1 constant, so that no weighted copy of z is stored.
        z, weight = statistic
        z = jnp.where(is_invalid, family.support.get_example(family.event_size), z)
        return (z, weight), jnp.where(is_invalid, jnp.nan, log_base)
    (*others, last), structure = jax.tree.flatten(statistic)
    return jax.tree.unflatten(structure, [*others, jnp.where(is_invalid, jnp.nan, last)]), log_base


def _compute_safe_terms(
    family: BoundFamily, standardization: Standardization, row: _Row, uses_inner: bool
) -> Tree:
    """Unusable observations are replaced first, so that no NaN enters a derivative."""
    standardization = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 1.0), standardization)
    is_used = row.is_used & (_is_usable(family, standardization, row.x) & jnp.isfinite(row.weight))
    x = jnp.where(is_used, row.x, family.get_example())
    row = _Row(x, jnp.where(is_used, row.weight, 0.0), is_used)
    return _compute_terms(family, standardization, row, uses_inner)


def _sum_by_inner_product(family: BoundFamily, z: Array, weights: Array) -> Tree:
    """Σ w T(z) as the gradient in η of Σ w ⟨η, T(z)⟩, which is a matrix product or a scatter."""

    def sum_products(eta: Tree) -> Array:
        return weights @ jax.vmap(family.compute_inner_product, (None, 0))(eta, z)

    return jax.grad(sum_products)(jax.tree.map(jnp.zeros_like, family.get_natural_shapes()))


def _is_usable(family: BoundFamily, standardization: Standardization, x: Array) -> Array:
    """Whether `x` is in the support, and not on a boundary where T or log h is infinite."""
    y, log_jacobian, is_inside = family.transform_inverse(x)
    z = family.standardize_observation(standardization, y)
    statistic = None if _has_large_statistic(family) else family.compute_statistic(z)
    terms = (statistic, family.compute_log_base(z), log_jacobian)
    return is_inside & is_true_for_all(jnp.isfinite, terms)


def bind_widest_support(family: BoundFamily) -> BoundFamily:
    """`family`, at shape parameters whose support holds that of any others."""
    values = get_generic_shape_params(family)
    if name := family.minimum_parameter:
        values[name] = family.get_domain(name).from_unconstrained(jnp.array(_LEAST_COORDINATE))
    return family.bind_fixed_params(values)


def classify_observation(family: BoundFamily, x: Array | CensoredValue) -> tuple[Array, Array]:
    """Whether an observation is in the support, and whether a fit can use it."""
    if isinstance(x, CensoredValue):
        x = impute_value(bind_widest_support(family), x)[0]
    values = get_generic_shape_params(family)
    if name := family.minimum_parameter:
        values[name] = jnp.where(family.get_domain(name).contains_value(x), x, values[name])
    family = family.bind_fixed_params(values)
    y, _, is_inside = family.transform_inverse(x)
    is_inside |= family.observed_support.contains_in_closure(x) & jnp.isinf(y).any()
    return is_inside, _is_usable(family, Standardization(), x)


def summarize_observation(
    family: BoundFamily, x: Array, is_centered: bool
) -> tuple[MeanStatistics, Array]:
    """The statistics of one observation, centred on it or not, and whether it is valid."""
    y, log_jacobian, is_inside = family.transform_inverse(x)
    y = jnp.where(is_inside, y, family.support.get_example(family.event_size))
    standardization = Standardization(lax.stop_gradient(y)) if is_centered else Standardization()
    z = standardization.to_standard(y)
    terms = family.compute_statistic(z), family.compute_log_base(z) - log_jacobian
    mean, log_base = jax.tree.map(lambda term: jnp.clip(term, -_MAX_TERM, _MAX_TERM), terms)
    return MeanStatistics(jnp.ones(()), mean, log_base, standardization), is_inside


def _collect_rows(family: BoundFamily, data: Observations, length: Array | int, axis: int) -> Rows:
    """The observations of each fit. An unused one is replaced by one that is used."""
    event_ndim = len(family.event_shape)
    outer_shape = data.get_outer_shape(event_ndim)
    # Weights that the fits share keep a length of 1 along the batch's axes.
    row_shape = [size if i == axis else 1 for i, size in enumerate(outer_shape)]
    row_mask = lax.broadcasted_iota(int, row_shape, axis) < length
    row_mask &= True if data.mask is None else data.mask
    weights = jnp.where(row_mask, 1.0 if data.weights is None else data.weights.astype(float), 0.0)
    shape = outer_shape + family.event_shape
    x = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf.astype(float), shape), data.x)

    def fill_unused(family: BoundFamily, x: Tree, weights: Array, mask: Array) -> Tree:
        def keep_rows(is_kept: Array, leaf: Array) -> Array:
            substitute = lax.stop_gradient(leaf[jnp.argmax(weights != 0)])
            return jax.vmap(jnp.where, (0, 0, None))(is_kept, leaf, substitute)

        filled = jax.tree.map(functools.partial(keep_rows, weights != 0), x)
        if data.weights is None:
            return filled
        # The derivative in a weight of 0 needs that row's own value.
        is_usable = mask & jax.vmap(lambda row: classify_observation(family, row)[1])(x)
        return jax.tree.map(
            lambda value, leaf: replace_if_differentiated(
                value, keep_rows(is_usable | (weights != 0), leaf), weights
            ),
            filled,
            x,
        )

    args = jax.tree.map(
        lambda a: jnp.moveaxis(a, axis, len(outer_shape) - 1), (x, weights, row_mask)
    )
    ndims = [*get_event_ndims(family), *[1 + event_ndim] * len(jax.tree.leaves(x)), 1, 1]
    return Rows(broadcast_map(fill_unused, (family, *args), ndims), args[1])


def _choose_plan(
    family: BoundFamily, data: Observations, layout: RowLayout, uses_inner: bool
) -> SumPlan:
    platform, length = get_platform(), data.x.shape[layout.axis]
    width = max(array.size for array in jax.tree.leaves(data)) // length
    if layout.group_count:
        entry_count = count_entries(family.get_natural_shapes())
        statistic_width = entry_count * width // math.prod(family.event_shape)
        plan = plan_grouped_sum(length, statistic_width, layout.group_count)
    elif uses_inner:
        # The standardised observations are stored, and again with weights or a chunk's mask.
        is_one_chunk = length * width <= platform.tuning.stored_entries
        stored_width = width * (1 if is_one_chunk and not jax.tree.leaves(data.row_arrays) else 2)
        row_limit = max(platform.tuning.stored_entries // max(stored_width, 1), 1)
        plan = SumPlan(min(platform.tuning.product_rows, row_limit), FusedAccumulator())
    elif not layout.is_chunked:
        plan = SumPlan(length, FusedAccumulator())
    else:
        # A scalar's terms are elementwise. A vector's may store a few entries for each row.
        plan = platform.plan_sum(length, width, width if family.event_shape else 0)
    # A slice would gather the data. A plain sum is taken on each device, and then among them.
    return plan._replace(row_count=length) if layout.is_sharded else plan


def take_group_values(tree: Tree, ndims: list[int], batch_ndim: int, codes: AnyArray) -> Tree:
    """Index by group `codes` each leaf that has an axis of groups before `batch_ndim` others."""

    def take_values(leaf: Array, event_ndim: int) -> Array:
        is_grouped = leaf.ndim - event_ndim > batch_ndim and len(leaf) > 1
        return jnp.take(leaf, codes, 0, mode="clip") if is_grouped else leaf

    return map_leaves(take_values, tree, ndims)


def _sum_terms[Model: BoundFamily | BoundDistribution](
    compute_terms: Callable[[Model, Standardization, _Row], Tree],
    model: Model,
    standardization: Standardization,
    data: Observations,
    length: Array | int,
    layout: RowLayout,
    plan: SumPlan,
    uses_inner: bool = False,
) -> tuple[Array, Tree]:
    """The total weight, and the totals of each row's terms, for every element of the batch."""
    family = model.family if isinstance(model, BoundDistribution) else model
    event_ndim, model_ndims = len(family.event_shape), get_event_ndims(model)
    ndims = model_ndims + _get_standardization_ndims(family, standardization)
    batch_ndim = max(
        len(get_batch_shape(model, model_ndims)) - bool(layout.group_count),
        data.x.ndim - event_ndim - 1,
    )

    def compute_chunk_terms(chunk: Observations, row_mask: Array) -> tuple[Array, Tree]:
        weights = jnp.ones(1) if chunk.weights is None else chunk.weights.astype(float)
        weights, is_used = (insert_batch_axes(a, batch_ndim) for a in (weights, row_mask))
        is_used &= True if chunk.mask is None else insert_batch_axes(chunk.mask, batch_ndim)
        args = (model, standardization)
        if layout.group_count:
            args = take_group_values(args, ndims, batch_ndim, chunk.groups.ravel().astype(int))
        rows = _Row(
            insert_batch_axes(chunk.x.astype(float), batch_ndim, event_ndim), weights, is_used
        )
        terms = broadcast_map(compute_terms, (*args, rows), [*ndims, event_ndim, 0, 0])
        if uses_inner:
            weighted_rows, log_base = terms
            inputs = (model, *(jnp.moveaxis(array, 0, batch_ndim) for array in weighted_rows))
            totals = broadcast_map(_sum_by_inner_product, inputs, [*model_ndims, event_ndim + 1, 1])
            terms = jax.tree.map(lambda total: total[None], totals), log_base
        return jnp.where(is_used, weights, 0.0), terms

    def compute_grouped_terms(chunk: Observations, row_mask: Array) -> tuple[Array, Tree]:
        codes = jnp.broadcast_to(chunk.groups.ravel().astype(int), row_mask.shape)
        return codes, compute_chunk_terms(chunk, row_mask)

    chunks = SlicedChunks(data, layout.axis, length, plan.row_count, plan.unroll)
    function = compute_grouped_terms if layout.group_count else compute_chunk_terms
    return sum_in_chunks(function, chunks, plan.accumulator)


def sum_over_rows(
    function: Callable[[BoundDistribution, Array], Tree],
    distribution: BoundDistribution,
    data: Observations,
    layout: RowLayout,
) -> Tree:
    """The weighted sum of `function(distribution, x)` over each fit's observations."""

    def compute_terms(distribution: BoundDistribution, _: Standardization, row: _Row) -> Tree:
        is_used = row.is_used & (row.weight != 0)
        return _apply_weight(row.weight, is_used, function(distribution, row.x))

    plan = _choose_plan(distribution.family, data, layout, uses_inner=False)
    length = data.x.shape[layout.axis]
    return _sum_terms(compute_terms, distribution, Standardization(), data, length, layout, plan)[1]
