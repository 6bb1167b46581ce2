"""The objective of a GLM in the units of its null model, and a start inside its domain."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.trees import Tree
from ...domains.symmetries import Values
from ...numerics.linalg import invert_free_block
from ...solver.solve import get_generic_shape_params
from .data import Layout, RegressionData, count_values, map_rows
from .design import Design
from .dispersion import ProfiledObjective
from .links import LOG
from .objective import ColumnPredictor, InterceptPredictor, Objective, Row
from .penalty import Penalty
from .responses import GlmResponse

_MAX_REPAIR_STEPS = 100
# Keeps the least-squares problem of a repair definite, relative to the total weight.
_REPAIR_RIDGE = 1e-10


class NullModel(NamedTuple):
    """The model with only a mean, which gives a GLM its units and its start."""

    response: GlmResponse  # With the arrays that depend on the data.
    mean: Array
    center: Array  # The predictor of `mean`.
    origin: Array
    scale: Array
    divisor: Array
    weight: Array
    safe_row: Row  # Its later predictors are the start's.
    is_valid: Array  # Whether the data are.
    is_interior: Array  # Whether a distribution has this `mean`, and not only a limit.


def fit_null_model(response: GlmResponse, data: RegressionData, layout: Layout) -> NullModel:
    y, weights, offset, fixed_params = jax.tree.map(
        lambda array: lax.stop_gradient(array).astype(float),
        (data.y, data.weights, data.offset, data.fixed_params),
    )
    weights = jnp.broadcast_to(weights, len(y))
    is_used, weight = weights != 0, weights.sum()
    shape_params = get_generic_shape_params(response.bind_params(fixed_params).family)

    def map_responses(function: Callable[[GlmResponse, Array], Tree]) -> Tree:
        return map_rows(
            lambda params, y: function(response.bind_params(params | shape_params), y),
            fixed_params,
            y,
        )

    def compute_average(values: Tree) -> Tree:
        def mask_row(is_used: Array, row: Tree) -> Tree:
            return jax.tree.map(lambda value: jnp.where(is_used, value, 0.0), row)

        return jax.tree.map(lambda v: weights @ v / weight, map_rows(mask_row, is_used, values))

    def compute_totals(bound: GlmResponse, y: Array) -> tuple[Array, Array | float]:
        return bound.precision * bound.compute_statistic(y), bound.precision * bound.trial_count

    def compute_square(bound: GlmResponse, y: Array) -> Array:
        return bound.precision * (bound.compute_statistic(y) - bound.trial_count * mean) ** 2

    is_valid = map_responses(GlmResponse.is_valid_response) & (weights > 0) & (weights < jnp.inf)
    is_valid &= True if offset is None else jnp.isfinite(offset)
    statistic, trial_count = compute_average(map_responses(compute_totals))
    mean = statistic / trial_count
    # The fixed parameters of the first valid row represent those of all rows.
    typical_params: Values = {
        name: value[jnp.argmax(is_valid) if len(value) > 1 else 0]
        for name, value in fixed_params.items()
    }
    response, shape_start = response.initialize_shape(
        typical_params, mean, lambda function: compute_average(map_rows(function, y))
    )
    shape_params = response.to_shape_params(shape_start)
    typical = response.bind_params(typical_params | shape_params)
    # A root finder gives a finite η for a mean on the boundary, so the range is checked too.
    low, high = typical.with_one_trial().mean_range
    is_interior = (~jnp.isinf(typical.to_natural(mean)) & (mean != low) & (mean != high)).all()
    center, example = typical.compute_predictor(mean), typical.get_example_predictor()
    center = jnp.where(jnp.isfinite(center).all() & is_interior, center, example)
    variance = compute_average(map_responses(compute_square)) / trial_count
    origin, scale, curvature = typical.compute_units(center, variance)
    if offset is not None:
        origin -= (mean_offset := compute_average(offset))
        if response.link is LOG:
            exposure = compute_average(jnp.exp(offset - mean_offset))
            origin -= jnp.nan_to_num(jnp.log(exposure), posinf=0.0)
    if response.needs_barrier:
        interior_mean = jnp.nan_to_num(typical.compute_mean(center))
        response = dataclasses.replace(response, interior_mean=interior_mean)
    return NullModel(
        response=response,
        mean=mean,
        center=center,
        origin=origin * layout.has_intercept,
        scale=scale,
        divisor=weight * trial_count * curvature,
        weight=weight,
        safe_row=Row(typical_params, typical.family.get_example(), (example, *shape_start)),
        is_valid=jnp.all(is_valid | ~is_used),
        is_interior=is_interior,
    )


def create_objective(
    data: RegressionData, design: Design, null: NullModel, penalty: Penalty | None, layout: Layout
) -> Objective:
    response, support = null.response, null.response.spec.static_support
    shape_predictors = [InterceptPredictor() for _ in response.shape_names]
    can_merge_rows = shape_predictors and support.is_integer and support.low == 0
    is_profiled = penalty is not None and response.has_free_dispersion and not response.uses_pearson
    return (ProfiledObjective if is_profiled else Objective)(
        data=data,
        response=response,
        predictors=(ColumnPredictor(design, null.origin, null.scale), *shape_predictors),
        safe_row=null.safe_row,
        divisor=null.divisor,
        weight=null.weight,
        layout=layout,
        penalty=penalty,
        value_counts=count_values(data, layout) if can_merge_rows else None,
    ).cache_columns()


class _RepairState(NamedTuple):
    point: Array
    step_count: Array | int
    is_running: Array | bool


def find_start(objective: Objective, null: NullModel, free: Array) -> Array:
    """A point with predictors near `null.center`, to which rows outside the domain are moved."""
    response, layout, data = null.response, objective.layout, objective.data
    size, weight = objective.main.size, objective.weight
    start = jnp.hstack([jnp.zeros(size), *null.safe_row.predictors[1:]])
    is_uniform = data.offset is None and all(len(v) == 1 for v in data.fixed_params.values())
    is_safe = not response.has_domain_constraints and (layout.has_intercept or objective.penalty)
    if response.class_shape or is_safe or (layout.has_intercept and is_uniform):
        return start

    def take_repair_step(state: _RepairState) -> _RepairState:
        def sum_chunk(data: RegressionData) -> Tree:
            chunk = objective.evaluate_chunk(data, state.point)
            is_moved = ~map_rows(response.is_valid_row, chunk.rows)
            is_moved |= (state.step_count == 0) & (not layout.has_intercept)
            weights = jnp.where(is_moved, data.weights, 0.0)
            columns = chunk.predictors[0].get_columns()
            grams = [columns.sum_gram(w, layout) for w in (weights, data.weights)]
            distances = null.center - chunk.rows.predictors[0]
            return weights.sum(), (weights * distances) @ columns, *grams

        moved_weight, target, moved_gram, gram = data.sum_chunks(sum_chunk, layout)
        # The other rows have little weight in the step, however many they are.
        damping = moved_weight / weight * (gram / 4 + _REPAIR_RIDGE * jnp.eye(size) * weight)
        step = invert_free_block(moved_gram + damping, free[:size]) @ target / null.scale
        step *= jnp.where(moved_weight >= weight, 1.25, 1.0)
        point = state.point + jnp.pad(
            jnp.where(moved_weight > 0, step, 0.0), (0, len(start) - size)
        )
        step_count = state.step_count + 1
        return _RepairState(
            point, step_count, (moved_weight > 0) & (step_count < _MAX_REPAIR_STEPS)
        )

    initial = _RepairState(start, 0, True)
    return lax.while_loop(lambda state: state.is_running, take_repair_step, initial).point
