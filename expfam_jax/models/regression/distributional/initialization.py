"""The objective of a regression, in the units of the fit that has only intercepts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....backend.trees import Tree, select_tree
from ....core.bound_family import BoundFamily
from ....data.censoring import impute_value
from ....data.statistics import bind_widest_support, classify_observation
from ....derived.censoring import CensoredValue
from ....derived.density import compute_log_prob
from ....domains.symmetries import Values
from ....estimation.likelihoods import solve_data
from ....numerics.implicit import evaluate_with_slope
from ....solver.likelihood import Rows
from ....solver.search import SolverOptions
from ....solver.solve import get_generic_shape_params
from ..data import Layout, RegressionData, cast_to_float, map_rows
from ..design import Design
from ..objective import ColumnPredictor, Objective, Row
from ..penalty import Penalty
from .parameters import Model, Parameter
from .response import DistributionResponse, ScaledInterceptPredictor

# A search starts at least this far inside a boundary, where a parameter still has a gradient.
_START_DISTANCE = 0.1
# The intercept-only fit gives only a start.
_NULL_OPTIONS = SolverOptions(max_steps=20, is_differentiable=False, uses_shape_grid=False)


class NullModel(NamedTuple):
    """The start of a search and the units of its coordinates. It has no derivatives."""

    centers: tuple[Array, ...]  # The predictors of the intercept-only fit.
    units: tuple[Array, ...]
    weight: Array
    fixed_params: Values  # Those of one valid row.
    y: Tree  # That row's.
    is_valid: Array  # Whether the data are.


def _get_row(tree: Tree, index: Array) -> Tree:
    return jax.tree.map(lambda array: array[index if len(array) > 1 else 0], tree)


def _create_example_row(family: BoundFamily, template: Tree) -> Tree:
    """A valid response with the structure of `template`."""
    y = family.bind_fixed_params(get_generic_shape_params(family)).get_example()
    if not isinstance(template, CensoredValue):
        return y
    window = template.window and type(template.window)(*jnp.array([-jnp.inf, jnp.inf]))
    open_side = None if template.open_side is None else jnp.zeros(())
    return CensoredValue(type(template.bounds)(y, y), window, open_side)


def _impute_rows(family: BoundFamily, y: Tree, weights: Array) -> Rows:
    """Exact values that represent `y`, with a weight of 0 where `family` cannot take them."""
    if isinstance(y, CensoredValue):
        y, is_informative = jax.vmap(impute_value, (None, 0))(bind_widest_support(family), y)
        weights = jnp.where(is_informative, weights, 0.0)
    is_used = (weights > 0) & jax.vmap(classify_observation, (None, 0))(family, y)[1]
    y = jax.vmap(jnp.where, (0, 0, None))(is_used, y, _create_example_row(family, None))
    return Rows(y, jnp.where(is_used, weights, 0.0))


def _choose_center(parameter: Parameter, value: Array, example: Array, is_optional: bool) -> Array:
    """The predictor of `value`, moved off its boundary; or if that fails, of `example`."""
    domain = parameter.domain
    if is_optional:
        low, high = (domain.move_inside(value, side, _START_DISTANCE) for side in (-1, 1))
        value = jnp.maximum(value, low) if domain.bounded[0] else value
        value = jnp.minimum(value, high) if domain.closed[1] or domain.bounded[1] else value
    value = domain.move_inside(value, domain.get_boundary_side(value), _START_DISTANCE)
    center = parameter.compute_predictor(value)
    is_usable = jnp.isfinite(center) & domain.contains_value(value)
    return jnp.where(is_usable, center, parameter.compute_predictor(example))


def _choose_unit(
    model: Model, index: int, centers: tuple[Array, ...], fixed_params: Values, rows: Rows
) -> Array:
    """A change in one predictor that changes the distribution materially."""
    parameter, center = model.parameters[index], centers[index]
    domain = parameter.domain
    if any(domain.bounded):
        _, unit = evaluate_with_slope(
            lambda u: parameter.compute_predictor(domain.from_unconstrained(u)),
            domain.to_unconstrained(parameter.compute_value(center)),
        )
        return jnp.abs(unit).mean()

    def compute_total(z: Array) -> Array:
        predictors = (*centers[:index], z, *centers[index + 1 :])
        distribution = model.create_distribution(fixed_params, predictors)
        return rows.weights @ jax.vmap(compute_log_prob, (None, 0))(distribution, rows.x)

    # An unbounded parameter has the data's units, which the observed information reveals.
    _, curvature = evaluate_with_slope(lambda z: evaluate_with_slope(compute_total, z)[1], center)
    unit = lax.rsqrt(jnp.abs(curvature) / rows.weights.sum())
    return jnp.where((unit > 0) & (unit < jnp.inf), unit, 1.0)


def _find_valid_rows(model: Model, data: RegressionData) -> Array:
    def is_valid_row(fixed_params: Values, y: Tree) -> Array:
        family = model.bind_family(fixed_params)
        return family.is_valid({}) & classify_observation(family, y)[1]

    is_valid = map_rows(is_valid_row, data.fixed_params, data.y)
    for index in range(len(model.parameters)):
        if (offset := data.get_predictor_data(index).offset) is not None:
            is_valid &= jnp.isfinite(offset)
    return is_valid & (data.weights > 0) & (data.weights < jnp.inf)


def fit_null_model(model: Model, data: RegressionData) -> NullModel:
    """It ignores the offsets, and gives all rows the fixed parameters of the first valid one."""
    data = cast_to_float(lax.stop_gradient(data))
    is_valid_row, weights = (
        _find_valid_rows(model, data),
        jnp.broadcast_to(data.weights, len(data.y)),
    )
    fixed_params, y = _get_row((data.fixed_params, data.y), jnp.argmax(is_valid_row))
    # A failed fit is still evaluated at this row, and must give the batch no NaN derivatives.
    examples = {name: model.spec.domains[name].get_example(model.size) for name in fixed_params}
    is_kept = model.bind_family(fixed_params).is_valid({})
    family = model.bind_family(fixed_params := select_tree(is_kept, fixed_params, examples))
    y = select_tree(is_valid_row.any(), y, _create_example_row(family, y))

    rows = _impute_rows(family, data.y, jnp.where(is_valid_row, weights, 0.0))
    values = solve_data(rows, family, None, options=_NULL_OPTIONS).compute_params()
    centers = tuple(
        _choose_center(p, values[p.name], p.get_example(), index in model.optional_indices)
        for index, p in enumerate(model.parameters)
    )
    units = tuple(_choose_unit(model, i, centers, fixed_params, rows) for i in range(len(centers)))
    is_valid = (is_valid_row | (weights == 0)).all()
    return lax.stop_gradient(NullModel(centers, units, weights.sum(), fixed_params, y, is_valid))


def _find_offset_level(parameter: Parameter, center: Array, offset: Array, weights: Array) -> Array:
    """The mean offset; or an extreme one, if only that keeps every row's start in the domain."""
    offset, weights = jnp.broadcast_arrays(*lax.stop_gradient(cast_to_float((offset, weights))))
    is_used = (weights > 0) & jnp.isfinite(offset)
    level = jnp.nan_to_num(jnp.where(is_used, weights * offset, 0.0).sum() / weights.sum())
    if parameter.is_unconstrained:
        return level
    low = jnp.minimum(jnp.where(is_used, offset, jnp.inf).min(), level)
    high = jnp.maximum(jnp.where(is_used, offset, -jnp.inf).max(), level)
    is_low_valid, is_high_valid = (
        parameter.domain.contains_value(parameter.compute_value(center + end - level))
        for end in (low, high)
    )
    return jnp.where(~is_low_valid, low, jnp.where(~is_high_valid, high, level))


class Problem(NamedTuple):
    objective: Objective
    origins: list[Array]  # The intercepts at the point 0, for the centred columns.


def create_problem(
    model: Model,
    data: RegressionData,
    designs: Sequence[Design],
    penalties: Sequence[Penalty | None],
    null: NullModel,
    layout: Layout,
) -> Problem:
    """Each offset and the location are centred, so that a large constant costs them no digits."""
    centers, origins, shift = list(null.centers), list(null.centers), None
    if (location_index := model.location_index) is not None:
        shift, centers[location_index] = centers[location_index], 0 * centers[location_index]
    predictors: Tree = []
    blocks = []
    for index, (parameter, design) in enumerate(zip(model.parameters, designs, strict=True)):
        x, offset = block = data.get_predictor_data(index)
        if offset is not None:
            level = _find_offset_level(parameter, origins[index], offset, data.weights)
            block, origins[index] = block._replace(offset=offset - level), origins[index] - level
        blocks.append(block)
        if x.shape[-1] or offset is not None or parameter.shape:
            predictors.append(ColumnPredictor(design, centers[index], null.units[index]))
        else:
            predictors.append(ScaledInterceptPredictor(centers[index], null.units[index]))
    objective = Objective(
        data=data._replace(offset=blocks[0].offset, later=tuple(blocks[1:])),
        response=DistributionResponse(model, tuple(centers), shift),
        predictors=tuple(predictors),
        safe_row=Row(null.fixed_params, null.y, tuple(centers)),
        divisor=null.weight,
        weight=null.weight,
        layout=layout,
        penalty=penalties[0],
        later_penalties=tuple(penalties[1:]),
    )
    return Problem(objective.cache_columns(), origins)
