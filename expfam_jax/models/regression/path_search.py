"""The compiled lasso path: `glm`'s search at each scale, from the solution at the previous one.

Each fold of a cross-validation is one more element of the batch.
"""

import dataclasses
import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import compute_if_any
from ...backend.chunking import dispatch_in_chunks, map_in_chunks
from ...backend.event_ndims import EventNdim, Scalars, Vectors, get_event_ndims
from ...backend.precision import cast_to_float64, jit_in_float64
from ...backend.trees import Tree, fill_nan_unless, select_tree
from ...domains.symmetries import Values
from ...families.laplace import Laplace
from ...families.normal import Normal
from ...numerics.newton import Outcome
from ...solver.status import Status
from .data import Layout, RegressionData, map_designs, sum_weighted_chunks
from .design import Design, build_design, center_columns, uncenter_coef
from .estimates import Estimate, Settings
from .folds import Folds
from .initialization import create_objective, find_start, fit_null_model
from .measures import FittedModel, compute_deviance
from .objective import Objective
from .penalty import read_penalty
from .precision import Precision
from .separation import Limit
from .solver import SearchResult, Solution, finalize_search, reset_boundary_coordinate, run_search

# The first scale is less than the critical one by this fraction, which exceeds float32's rounding.
_FIRST_SCALE_MARGIN = 1e-6
# The scale of an unpenalised slope's prior. Its square is finite in float32.
_FLAT_SCALE = 1e19
# A start continues the last change in the coefficients for at most this many times its length.
_MAX_EXTRAPOLATION = 1.0
# A column whose variance is a smaller fraction of its mean square is constant.
_MIN_VARIANCE = 1e-13


class PenaltyShape(NamedTuple):
    """How the prior of each slope depends on the scale."""

    weights: Vectors  # Each slope's penalty is multiplied by its weight.
    ridge_variance: Scalars | None  # Of an elastic net's normal prior, at a scale and weight of 1.
    spreads: Vectors | None = None  # If given, the penalty is that of each slope times its spread.

    def create_prior(self, scale: Array | float) -> list[Tree]:
        """`glm`'s prior, for a `scale` with the batch's shape."""
        is_penalized, spreads = self.weights > 0, 1.0 if self.spreads is None else self.spreads
        scales = jnp.expand_dims(scale, -1) / jnp.where(is_penalized, self.weights, 1.0)
        priors = [Laplace(0.0, jnp.where(is_penalized, scales / spreads, _FLAT_SCALE))]
        if self.ridge_variance is not None:
            deviations = jnp.sqrt(self.ridge_variance[..., None] * scales) / spreads
            priors.append(Normal(0.0, jnp.where(is_penalized, deviations, _FLAT_SCALE)))
        return priors

    def select_slopes(self, indices: np.ndarray) -> PenaltyShape:
        weights, spreads = jax.tree.map(lambda a: a[..., indices], (self.weights, self.spreads))
        return self._replace(weights=weights, spreads=spreads)


class PathSettings(NamedTuple):
    regression: Settings
    is_grid_relative: bool  # Whether the grid holds multiples of the first scale, and not scales.
    standardizes: bool


class PathInputs(NamedTuple):
    data: RegressionData
    penalty_shape: PenaltyShape
    grid: Vectors
    folds: Folds | None


class FoldPath(NamedTuple):
    """The path of the rows outside one fold, or of all the rows."""

    scales: Vectors
    coef: Annotated[Array, EventNdim(lambda self, _: self.coef.ndim - self.weight.ndim)]
    shape_params: Annotated[Values, EventNdim(1)]
    status: Vectors
    deviance: Vectors  # Of the fold's rows, or of all the rows.
    weight: Scalars  # Of those rows.
    penalty_shape: PenaltyShape


def _compute_column_spreads(data: RegressionData, center: Array, layout: Layout) -> Array:
    """Each column's standard deviation, or 1 if it is constant."""

    def sum_moments(weights: Array, x: Array, center: Array) -> tuple[Array, Array, Array]:
        columns = center_columns(x, center, False)
        return weights.sum(), weights @ columns, columns.sum_squares(weights)

    sum_chunk = functools.partial(sum_moments, center=center)
    count, sums, squares = sum_weighted_chunks(sum_chunk, layout, data.weights, data.x)
    variances = squares / count - (sums / count) ** 2
    return jnp.sqrt(jnp.where(variances > _MIN_VARIANCE * squares / count, variances, 1.0))


def _compute_first_scale(objective: Objective, point: Array, is_penalized: Array) -> Array:
    """The largest scale at which the null model's `point` is the minimum; 1 if it always is."""
    gradient = objective.sum_likelihood(point, with_hessians=False).gradient
    strength = jnp.where(is_penalized, objective.compute_breakpoints().strength, 1.0)
    ratio = jnp.where(is_penalized, jnp.abs(gradient) / strength, 0.0).max()
    return (1 - _FIRST_SCALE_MARGIN) / jnp.where(ratio > 0, ratio, 1 - _FIRST_SCALE_MARGIN)


class _PathState(NamedTuple):
    point: Array
    slope: Array  # The change in the point for each unit of the log-scale, over the last step.
    log_scale: Array
    log_step: Array
    grid_unit: Array


class _PathProblem(NamedTuple):
    objective: Objective  # Of all the rows, at a scale of 1.
    # They have the total of all the rows' weights, so that the penalty for each row is unchanged.
    training_weights: Array
    is_penalized: Array  # For each coordinate.
    null_start: Array
    start: Array  # For use if the null model has no minimum.

    def get_objective(self, is_null: Array | bool, scale: Array) -> Objective:
        """The null model is always that of all the rows, so that the folds share their scales."""
        data = self.objective.data
        data = data._replace(weights=jnp.where(is_null, data.weights, self.training_weights))
        return dataclasses.replace(self.objective, data=data, prior_weight=1 / scale)

    def get_free_mask(self, is_null: Array | bool) -> Array:
        return self.objective.find_free_coordinates() & ~(self.is_penalized & is_null)

    def predict_start(self, state: _PathState, log_scale: Array) -> Array:
        point = state.point
        if not self.objective.response.has_domain_constraints:
            distance = jnp.clip(
                log_scale - state.log_scale, 0.0, _MAX_EXTRAPOLATION * state.log_step
            )
            predicted = point + distance * state.slope
            point = jnp.where(self.is_penalized & (predicted * point <= 0), 0.0, predicted)
        return reset_boundary_coordinate(self.objective, point, self.start)


def _search_path(problem: _PathProblem, grid: Array, settings: PathSettings) -> SearchResult:
    """The results for the null model and then for the increasing `grid`, without derivatives."""

    def search_scale(old: _PathState, inputs: tuple[Array, Array]) -> tuple[_PathState, Tree]:
        is_null, grid_value = inputs
        log_scale = jnp.log(scale := old.grid_unit * grid_value)
        start = jnp.where(is_null, problem.null_start, problem.predict_start(old, log_scale))
        objective, free = problem.get_objective(is_null, scale), problem.get_free_mask(is_null)
        result = run_search(objective, start, free, settings.regression.max_steps)
        point, log_step = result.solution.point[0], log_scale - old.log_scale
        slope = jnp.where(log_step > 0, (point - old.point) / log_step, 0.0)
        new = _PathState(point, slope, log_scale, jnp.maximum(log_step, 0.0), old.grid_unit)
        if settings.is_grid_relative:
            find_unit = functools.partial(
                _compute_first_scale, problem.objective, point, problem.is_penalized
            )
            new = new._replace(grid_unit=compute_if_any(is_null, find_unit, old.grid_unit))
        new = new._replace(log_scale=jnp.where(is_null, jnp.inf, log_scale))
        return select_tree(result.solution.outcome == Outcome.MINIMUM, new, old), result

    zero = jnp.zeros(())
    initial = _PathState(
        problem.start, jnp.zeros_like(problem.start), zero + jnp.inf, zero, 1 + zero
    )
    inputs = jnp.arange(len(grid) + 1) == 0, jnp.append(1.0, grid)
    return lax.scan(search_scale, initial, inputs)[1]


def _read_estimate(solution: Solution) -> Estimate:
    """The estimate without a covariance."""
    objective, point = solution.objective, solution.point
    main = objective.main
    coef = main.to_coef(point[: main.size])
    if objective.layout.has_intercept:
        coef = coef.at[..., 0].add(main.origin)
    shape_params = objective.response.to_shape_params(point[main.size :])
    return Estimate(
        coef,
        jnp.zeros((0, 0)),
        jnp.ones(()),
        jax.tree.map(lambda value: jnp.where(solution.free[-1], value, jnp.inf), shape_params),
        1.0 * solution.has_point,
        main.design.null_vector,
        Limit.create_zeros(coef),
    )


def _fit_fold(
    fold_index: Array,
    inputs: PathInputs,
    design: Design,
    precision: Precision,
    settings: PathSettings,
) -> FoldPath:
    """A `fold_index` of −1 gives the path of all the rows."""
    data, shape = inputs.data.exclude_empty_rows(), inputs.penalty_shape
    response, layout = settings.regression.response, settings.regression.layout
    weights = jnp.broadcast_to(data.weights, len(data.x)).astype(float)
    data = data._replace(weights=weights)
    if settings.standardizes:
        shape = shape._replace(spreads=_compute_column_spreads(data, design.center, layout))
    penalty = read_penalty(shape.create_prior(1.0), len(shape.weights), response.shape_names)
    null = fit_null_model(response, data, layout)
    is_valid = (
        null.is_valid & design.is_finite & ((shape.weights >= 0) & (shape.weights < jnp.inf)).all()
    )
    is_valid &= ((inputs.grid > 0) & (inputs.grid < jnp.inf)).all()
    has_estimate = (null.weight > 0) & (null.is_interior | (not layout.has_intercept))
    # Merged rows would have the weights of all the rows.
    objective = dataclasses.replace(
        create_objective(data, design, null, penalty, layout), value_counts=None
    )

    is_held_out = jnp.zeros(len(weights), bool)
    if inputs.folds is not None:
        is_held_out = (inputs.folds.assign_rows(weights) == fold_index) & (fold_index >= 0)
    training_weights = jnp.where(is_held_out, 0.0, weights)
    has_estimate &= (training_weight := training_weights.sum()) > 0
    training_weights *= weights.sum() / jnp.where(has_estimate, training_weight, 1.0)
    scored = data._replace(weights=jnp.where(is_held_out | (fold_index < 0), weights, 0.0))

    main, free = objective.main, objective.find_free_coordinates()
    is_penalized = jnp.pad(shape.weights > 0, (int(layout.has_intercept), 0))
    is_penalized = jnp.broadcast_to(is_penalized, main.coef_shape).ravel()
    is_penalized = jnp.pad(is_penalized, (0, len(free) - main.size))
    find_masked_start = functools.partial(find_start, lax.stop_gradient(objective), null)
    starts = lax.map(find_masked_start, jnp.stack([free & ~is_penalized, free]))
    starts = fill_nan_unless(is_valid & has_estimate, starts)
    problem = _PathProblem(objective, training_weights, is_penalized, *starts)

    order = jnp.argsort(inputs.grid)
    results = _search_path(*lax.stop_gradient((problem, inputs.grid[order])), settings)

    def finalize_scale(is_null: bool, scale: Array, result: SearchResult) -> Solution:
        objective, free = problem.get_objective(is_null, scale), problem.get_free_mask(is_null)
        return finalize_search(objective, result, free, is_valid, has_estimate)

    null_solution = finalize_scale(True, jnp.ones(()), jax.tree.map(lambda a: a[0], results))
    scales = inputs.grid
    if settings.is_grid_relative:
        scales *= _compute_first_scale(null_solution.objective, null_solution.point, is_penalized)
    # Deviances at different shape parameters are not comparable, so the folds use the null model's.
    null_shape_params = _read_estimate(null_solution).shape_params

    def evaluate_scale(scale: Array, index: Array) -> Tree:
        solution = finalize_scale(False, scale, jax.tree.map(lambda a: a[index], results))
        estimate = _read_estimate(solution)
        shape_params = select_tree(fold_index < 0, estimate.shape_params, null_shape_params)
        fit = FittedModel(
            scored, design.center, estimate._replace(shape_params=shape_params), settings.regression
        )
        coef = uncenter_coef(estimate.coef, design.center, layout.has_intercept)
        status = jnp.where(precision.has_overflow(coef), Status.NOT_CONVERGED, solution.status)
        values = coef, estimate.shape_params, compute_deviance(fit)
        return *fill_nan_unless(solution.has_point, values), status.astype(jnp.int32)

    coef, shape_params, deviance, status = map_in_chunks(
        evaluate_scale, (scales, 1 + jnp.argsort(order)), [0, 0], layout.batch_size
    )
    return FoldPath(scales, coef, shape_params, status, deviance, scored.weights.sum(), shape)


def _fit_folds(
    precision: Precision, fold_index: Array, inputs: PathInputs, *, settings: PathSettings
) -> FoldPath:
    data, response, layout = inputs.data, settings.regression.response, settings.regression.layout
    inputs = cast_to_float64(inputs)._replace(data=data)
    penalty = read_penalty(Laplace(0.0, 1.0), data.x.shape[-1], response.shape_names)
    build = functools.partial(
        build_design, layout=layout, rounding=precision.design_rounding, penalty=penalty
    )
    design = map_designs(build, data.x, data.weights, layout)
    fit_fold = functools.partial(_fit_fold, precision=precision, settings=settings)
    event_ndims = [0, *get_event_ndims((inputs, design), response.spec)]
    return map_in_chunks(fit_fold, (fold_index, inputs, design), event_ndims, layout.batch_size)


_fit_compiled = jit_in_float64(_fit_folds, widens=False)


def fit_fold_paths(
    fold_index: Array, inputs: PathInputs, settings: PathSettings, precision: Precision
) -> FoldPath:
    """`fold_index` runs along a batch axis before those of `inputs`. A CPU's threads share it."""
    fit = functools.partial(
        _fit_compiled, precision, settings=settings, dtype=settings.regression.dtype
    )
    event_ndims = [0, *get_event_ndims(inputs, settings.regression.response.spec)]
    min_thread_size = settings.regression.layout.batch_size
    return dispatch_in_chunks(
        fit, (fold_index, inputs), event_ndims, get_event_ndims, min_thread_size
    )
