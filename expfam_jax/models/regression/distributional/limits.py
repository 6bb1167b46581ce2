"""Suprema at infinity, along directions in which the likelihood has become constant.

A search follows such a direction until the rows that it moves have lost their influence. It is then
a null vector of the Hessian, and the other coordinates have an ordinary minimum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ....backend.branches import compute_if_any
from ....backend.precision import EPSILON
from ....numerics.starting_points import generate_irregular_values
from ..data import map_chunks
from ..design import center_columns, uncenter_coef
from ..objective import ColumnPredictor, Objective, Sums
from ..separation import find_null_space

# A search stalls at a curvature near the rounding error of the objective. A direction counts as
# flat up to this multiple of that error, within these bounds.
_FLAT_RATIO, _FLAT_RANGE = 1e4, (1e-10, 1e-5)
# A shorter last step has converged, however few rows it moves.
_MIN_DIVERGING_STEP = 1e-6
# A row is still diverging if the last step moved its standardised predictor by more than this.
_MIN_DIVERGING_CHANGE = 1e-2
# The objective is unbounded if its slope along a flat direction exceeds this.
_MAX_FLAT_SLOPE = 1e-4
# A search that moved this far along a flat direction was following it to infinity.
_MIN_LIMIT_DISTANCE = 8.0
# An entry of a null vector below this fraction of the largest is rounding error.
_NULL_TOLERANCE = 1e-5


class Recession(NamedTuple):
    """The flat directions at a point. Each field is 0 if there are none."""

    is_held: Array  # The coordinates that a search must hold fixed.
    direction: Array  # The part of the point that lies along them.
    null_vector: Array  # A generic combination of them.
    slope: Array  # The largest derivative of the objective along one of them.
    # Whether the search ran along them. Otherwise they are ridges, which the data do not resolve.
    is_limit: Array

    @property
    def is_unbounded(self) -> Array:
        return self.slope > _MAX_FLAT_SLOPE

    @property
    def is_stationary(self) -> Array:
        return self.slope <= _MAX_FLAT_SLOPE


def _compute_row_range(objective: Objective, index: int, coordinates: Array) -> tuple[Array, Array]:
    """The extremes, over the included rows, of the standardised values of one predictor."""
    predictor, layout = objective.predictors[index], objective.layout
    if not isinstance(predictor, ColumnPredictor):
        return coordinates[0], coordinates[0]
    coef, center = predictor.to_coef(coordinates) / predictor.scale, predictor.design.center
    x = objective.data.get_predictor_data(index).x
    values = map_chunks(lambda x: center_columns(x, center, True) @ coef.T, x, layout).T
    is_used = objective.data.weights > 0
    return jnp.where(is_used, values, jnp.inf).min(-1), jnp.where(is_used, values, -jnp.inf).max(-1)


def _measure_leverage(objective: Objective, step: Array) -> Array:
    """The squared ratio of the largest change in a row to the `step`, if that row is diverging.

    A search stalls at a curvature that is larger by this ratio, as for a level with very few rows.
    """

    def compute_leverage() -> Array:
        parts = enumerate(objective.split_point(step))
        ends = [jnp.ravel(jnp.array(_compute_row_range(objective, *part))) for part in parts]
        change = jnp.abs(jnp.concatenate(ends)).max()
        return jnp.where(change > _MIN_DIVERGING_CHANGE, change**2 / (step @ step), 1.0)

    is_moving = jnp.abs(step).max() > _MIN_DIVERGING_STEP
    return jnp.fmax(compute_if_any(is_moving, compute_leverage, jnp.ones(())), 1.0)


def find_recession(
    objective: Objective, sums: Sums, point: Array, step: Array, free: Array, previous: Array
) -> tuple[Recession, Array]:
    """The flat directions among the `free` coordinates, and the curvature that counted as flat.

    `sums` are the whole objective's at `point`. `previous` is that curvature before a search that
    held some coordinates, and otherwise 0.
    """
    tolerance = _FLAT_RATIO * EPSILON * sums.magnitude * _measure_leverage(objective, step)
    tolerance = jnp.fmax(jnp.clip(tolerance, *_FLAT_RANGE), previous)
    hessian = jnp.where(free[:, None] & free, sums.observed, 0.0)
    is_held, vectors = find_null_space(hessian, free, jnp.full(len(free), tolerance))
    direction, null_vector = vectors @ point, vectors @ generate_irregular_values(len(free))
    slopes = jnp.where(free, sums.gradient, 0.0) @ vectors / jnp.fmax(jnp.abs(vectors).max(0), 1.0)

    # On a ridge each predictor still has influence, which that of another cancels.
    parts = objective.split_point(jnp.arange(len(free)))
    owners = jnp.concatenate([jnp.full(len(part), index) for index, part in enumerate(parts)])
    own_curvature = null_vector @ jnp.where(owners[:, None] == owners, hessian, 0.0) @ null_vector
    is_saturated = jnp.abs(own_curvature) <= tolerance * (null_vector @ null_vector)
    is_limit = is_held.any() & (is_saturated | (jnp.abs(direction).max() > _MIN_LIMIT_DISTANCE))
    return Recession(is_held, direction, null_vector, jnp.abs(slopes).max(), is_limit), tolerance


class PredictorLimit(NamedTuple):
    """The infinite part of one predictor's coefficients."""

    # For the centred columns. It is scaled so that a row goes to infinity if |x·direction| > 1.
    direction: Array
    is_undetermined: Array  # For the raw columns: whether a coefficient is not finite.
    values: Array  # Of those coefficients: ±inf, or NaN for one that may take any value.


def describe_limit(objective: Objective, index: int, recession: Recession) -> PredictorLimit:
    objective, predictor = lax.stop_gradient(objective), objective.predictors[index]
    shape = predictor.coef_shape
    basis, center = jnp.ones((1, 1)), jnp.zeros(0)
    if isinstance(predictor, ColumnPredictor):
        basis, center = predictor.design.get_basis_matrix(), predictor.design.center

    def to_coef(vector: Array) -> tuple[Array, Array]:
        """The coefficients of the centred and of the raw columns, without rounding errors."""
        coef = objective.split_point(vector)[index].reshape(shape) @ basis.T
        floor = _NULL_TOLERANCE * jnp.abs(vector).max() * jnp.abs(basis).sum(1)
        coef = jnp.where(jnp.abs(coef) > floor, coef, 0.0)
        floor = _NULL_TOLERANCE * uncenter_coef(jnp.abs(coef), -jnp.abs(center), True)
        raw = uncenter_coef(coef, center, True)
        return coef, jnp.where(jnp.abs(raw) > floor, raw, 0.0)

    def compute_limit() -> PredictorLimit:
        direction = recession.direction * recession.is_limit
        coef, raw = to_coef(direction)
        # If every row goes to one side, so does the intercept, and the slopes are arbitrary.
        low, high = _compute_row_range(objective, index, objective.split_point(direction)[index])
        side = (1.0 * (low > 1) - 1.0 * (high < -1))[..., None]
        intercept = jnp.where(jnp.arange(shape[-1]) == 0, 2 * side, 0.0)
        coef, raw = (jnp.where(side == 0, values, intercept) for values in (coef, raw))
        values = jnp.where(raw == 0, jnp.nan, jnp.copysign(jnp.inf, raw))
        return PredictorLimit(coef, to_coef(recession.null_vector)[1] != 0, values)

    finite = PredictorLimit(jnp.zeros(shape), jnp.zeros(shape, bool), jnp.zeros(shape))
    return compute_if_any(recession.is_held.any(), compute_limit, finite)
