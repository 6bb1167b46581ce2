"""What a fitted regression computes on request: its parameters in each row, and residuals."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from ....backend.branches import compute_if_any
from ....backend.chunking import map_in_chunks
from ....backend.event_ndims import get_event_ndims
from ....backend.host import jit_unless_small
from ....backend.precision import Float64Value, cast_to_float64
from ....backend.trees import Tree, fill_nan_unless, select_tree, stop_gradient_unless
from ....core.bound_distribution import BoundDistribution
from ....derived.censoring import CensoredValue, TwoBounds, compute_interval_log_prob
from ....domains.symmetries import Values
from ....estimation.uncertainty import compute_safe_sqrt
from ....numerics.implicit import evaluate_with_slope
from ....numerics.roots import refine_root
from ....numerics.tail_probabilities import compute_normal_tails
from ..data import RegressionData, cast_to_float, map_rows
from ..design import center_columns, is_estimable
from ..matrices import as_matrix
from ..operators import LinearOperator
from .estimates import Estimate, Settings
from .parameters import Model, Parameter

# A probability with a smaller logarithm underflows, so its normal quantile needs a root finder.
_MIN_LOG_PROBABILITY, _QUANTILE_STEPS = -700.0, 5
# A mean that still changes by this fraction along a diverging direction tends to 0 or infinity.
_MIN_CHANGE = 0.1


class PredictorValues(NamedTuple):
    """One predictor in each row."""

    z: Array  # Finite, or NaN in a row that the fit does not determine.
    side: Array  # The sign of the infinity that `z` stands for, or 0.

    def get_limit(self) -> Array:
        return jnp.where((self.side == 0) | jnp.isnan(self.z), self.z, self.side * jnp.inf)


class FittedModel(NamedTuple):
    """One element of a batch. For new rows, `data` has no y and no weights."""

    data: RegressionData
    estimate: Estimate
    model: Model

    def center_columns(self, index: int) -> LinearOperator:
        center = self.estimate.predictors[index].center
        return center_columns(self.data.get_predictor_data(index).x, center, True)

    def compute_predictor(self, index: int) -> PredictorValues:
        (x, offset), estimate = self.data.get_predictor_data(index), self.estimate.predictors[index]
        columns, shape = self.center_columns(index), (*self.model.parameters[index].shape, -1)
        z = columns @ estimate.coef.reshape(shape).T
        scores = lax.stop_gradient(columns @ estimate.direction.reshape(shape).T)

        def check_span() -> Array:
            is_fitted = False if self.data.weights is None else self.data.weights > 0
            return is_fitted | is_estimable(columns, estimate.null_vector)

        is_determined = jnp.ones(len(z), bool)
        is_determined = compute_if_any((estimate.null_vector != 0).any(), check_span, is_determined)
        is_determined &= as_matrix(x).find_finite_rows()
        z = fill_nan_unless(is_determined, (z if offset is None else z + offset).T).T
        return PredictorValues(z, jnp.where(jnp.abs(scores) > 1, jnp.sign(scores), 0.0))

    def map_parameters(self, function: Callable[[int, Parameter], Tree]) -> dict[str, Tree]:
        return {p.name: function(index, p) for index, p in enumerate(self.model.parameters)}

    def get_covariance(self, index: int) -> Array:
        """Of one predictor's coefficients, with a (p, p) matrix for each entry of the parameter."""
        bounds = np.cumsum([0, *(len(p.coef) for p in self.estimate.predictors)])
        part, shape = slice(*bounds[index : index + 2]), self.model.parameters[index].shape
        matrix = self.estimate.covariance[part, part]
        if not shape:
            return matrix
        return jnp.einsum("apaq->apq", matrix.reshape((*shape, len(matrix) // shape[0]) * 2))


def _evaluate_batch(
    data: RegressionData,
    estimate: Estimate,
    *others: Array,
    settings: Settings,
    function: Callable[..., Tree],
    other_ndim: int = 0,
) -> Tree:
    """`function(fit, *others)` for each fit. Each of `others` has `other_ndim` event axes."""

    def evaluate_fit(data: RegressionData, estimate: Estimate, *args: Array) -> Tree:
        has_values = estimate.has_values > 0
        data, estimate = cast_to_float(data), stop_gradient_unless(has_values, estimate)
        result = function(FittedModel(data, estimate, settings.model), *args)
        return fill_nan_unless(has_values, result)

    event_ndims = get_event_ndims((data, estimate), settings.model.spec)
    event_ndims += [other_ndim] * len(others)
    args = (data, estimate, *cast_to_float64(others))
    return map_in_chunks(evaluate_fit, args, event_ndims, settings.layout.batch_size)


evaluate_batch = jit_unless_small(_evaluate_batch, widens=False)


def compute_covariance(fit: FittedModel) -> Array:
    return fit.estimate.compute_raw_covariance()


def _compute_values(model: Model, predictors: Sequence[PredictorValues]) -> Values:
    """The parameters of one row. They are its limits, if each of those is in its domain.

    Otherwise they are all near their limits, since their ratios may determine the distribution.
    """
    values, limits, is_attained = {}, {}, jnp.array(True)
    for parameter, predictor in zip(model.parameters, predictors, strict=True):
        name, domain, is_known = parameter.name, parameter.domain, ~jnp.isnan(predictor.z)
        value = parameter.compute_value(stop_gradient_unless(is_known, predictor.z))
        values[name] = fill_nan_unless(is_known, value)
        limit = lax.stop_gradient(parameter.compute_value(predictor.get_limit()))
        limits[name] = jnp.where(predictor.side == 0, values[name], limit)
        is_closed = domain.closed[0] & (limit == domain.low)
        is_closed |= domain.closed[1] & (limit == domain.high)
        is_attained &= (is_closed | (predictor.side == 0)).all()
    return select_tree(is_attained, limits, values)


@jit_unless_small
def advance_limits(estimate: Estimate) -> Float64Value:
    """The estimate, further along each direction in which it diverges."""
    predictors = tuple(p._replace(coef=p.coef + p.direction) for p in estimate.predictors)
    return Float64Value(estimate._replace(predictors=predictors))


@jit_unless_small
def extrapolate_mean(mean: Array, next_mean: Array, links: Values) -> Array:
    """The limit of each row's mean, from its values before and after `advance_limits`."""
    flags = (jnp.isinf(z).any(tuple(range(mean.ndim, z.ndim))) for z in links.values())
    change = lax.stop_gradient(next_mean - mean)
    is_moving = functools.reduce(jnp.logical_or, flags) & (abs(change) > _MIN_CHANGE * abs(mean))
    limit = jnp.where(abs(next_mean) < abs(mean) / 2, 0.0, jnp.copysign(jnp.inf, change))
    return jnp.where(is_moving, limit, mean)


def predict_links(fit: FittedModel) -> Values:
    return fit.map_parameters(lambda index, _: fit.compute_predictor(index).get_limit())


def predict_params(fit: FittedModel) -> tuple[Values, Values]:
    """The fixed parameters and the free parameters of each row."""
    predictors = [fit.compute_predictor(index) for index in range(len(fit.model.parameters))]
    values = jax.vmap(functools.partial(_compute_values, fit.model))(predictors)
    row_count = len(fit.data.x)
    return {n: jnp.broadcast_to(v, row_count) for n, v in fit.data.fixed_params.items()}, values


def compute_constant_params(fit: FittedModel) -> tuple[Values, Values]:
    """Each parameter at its intercept alone, and its standard error by the delta method."""

    def compute_pair(index: int, parameter: Parameter) -> tuple[Array, Array]:
        estimate, shape = fit.estimate.predictors[index], (*parameter.shape, -1)
        z, score = (array.reshape(shape)[..., 0] for array in (estimate.coef, estimate.direction))
        side = jnp.where(jnp.abs(score) > 1, jnp.sign(score), 0.0)
        slope = evaluate_with_slope(parameter.compute_value, z)[1]
        stderr = jnp.abs(slope) * compute_safe_sqrt(fit.get_covariance(index)[..., 0, 0])
        limit = parameter.compute_value(PredictorValues(z, side).get_limit())
        return limit, fill_nan_unless(side == 0, stderr)

    pairs = fit.map_parameters(compute_pair)
    return {n: pair[0] for n, pair in pairs.items()}, {n: pair[1] for n, pair in pairs.items()}


def predict_intervals(fit: FittedModel, critical: Array) -> dict[str, tuple[Array, Array]]:
    """Wald intervals for each parameter, from its predictor's. None exists at a limit."""

    def compute_intervals(index: int, parameter: Parameter) -> tuple[Array, Array]:
        def compute_interval(z: Array, variance: Array) -> tuple[Array, Array]:
            value, slope = evaluate_with_slope(parameter.compute_value, z)
            step = critical * compute_safe_sqrt(variance) * jnp.sign(slope)
            low, high = parameter.compute_value(z - step), parameter.compute_value(z + step)
            # An end that has passed a pole of the link, or left its domain, is the domain's end.
            low = jnp.maximum(jnp.where(low <= value, low, -jnp.inf), parameter.domain.low)
            high = jnp.minimum(jnp.where(high >= value, high, jnp.inf), parameter.domain.high)
            return fill_nan_unless(~jnp.isnan(value + step), (low, high))

        z, side = fit.compute_predictor(index)
        variances = fit.center_columns(index).compute_quadratic_forms(fit.get_covariance(index))
        return fill_nan_unless(side == 0, jax.vmap(compute_interval)(z, variances))

    return fit.map_parameters(compute_intervals)


def _compute_normal_quantile(log_probability: Array) -> Array:
    is_far = (log_probability < _MIN_LOG_PROBABILITY) & (log_probability > -jnp.inf)
    far = jnp.where(is_far, log_probability, _MIN_LOG_PROBABILITY)

    def solve_far_tail() -> Array:
        return refine_root(
            lambda z: compute_normal_tails(z).log_value - far, -jnp.sqrt(-2 * far), _QUANTILE_STEPS
        )

    return compute_if_any(is_far, solve_far_tail, ndtri(jnp.exp(log_probability)))


def _compute_quantile_residual(distribution: BoundDistribution, y: Tree, uniform: Array) -> Array:
    """The normal quantile of a point in the range of the cdf that the row's value spans."""
    y = y if isinstance(y, CensoredValue) else CensoredValue(TwoBounds(y, y))
    bounds, window = y.compute_ranges(distribution.bound_family)
    outer = (-jnp.inf, jnp.inf) if window is None else (window.low, window.high)
    cuts = jnp.array([outer[0], bounds.low, bounds.high, outer[1]])
    masses = jax.vmap(lambda *ends: compute_interval_log_prob(distribution, TwoBounds(*ends)))
    below, inside, above = jnp.where(cuts[:-1] < cuts[1:], masses(cuts[:-1], cuts[1:]), -jnp.inf)
    below = jnp.logaddexp(below, inside + jnp.log(uniform))
    above = jnp.logaddexp(above, inside + jnp.log1p(-uniform))
    quantile = _compute_normal_quantile(jnp.minimum(below, above) - jnp.logaddexp(below, above))
    return jnp.where(below < above, quantile, -quantile)


def compute_quantile_residuals(fit: FittedModel, uniforms: Array) -> Array:
    def compute_residual(weight: Array, fixed_params: Values, values: Values, *row: Tree) -> Array:
        is_used = weight > 0
        fixed_params, values, row = stop_gradient_unless(is_used, (fixed_params, values, row))
        distribution = BoundDistribution(fit.model.bind_family(fixed_params), values)
        return fill_nan_unless(is_used, _compute_quantile_residual(distribution, *row))

    data, values = fit.data, predict_params(fit)[1]
    return map_rows(compute_residual, data.weights, data.fixed_params, values, data.y, uniforms)


def get_responses(fit: FittedModel) -> tuple[Array, Array]:
    """Each row's y and weight, or NaN in an excluded row."""
    y, weights = fit.data.y, jnp.broadcast_to(fit.data.weights, len(fit.data.y))
    return jax.vmap(fill_nan_unless)(weights > 0, (y, weights))
