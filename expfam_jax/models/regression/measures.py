"""What a fitted regression computes on request: deviances, residuals and predictions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import compute_if_any
from ...backend.chunking import map_in_chunks
from ...backend.event_ndims import get_event_ndims
from ...backend.host import jit_unless_small
from ...backend.precision import cast_to_float64
from ...backend.trees import Tree, fill_nan_unless, stop_gradient_unless
from ...derived.cancellation import compute_bregman_divergence
from ...derived.density import compute_log_density, compute_log_prob
from ...domains.symmetries import Values
from ...estimation.uncertainty import compute_safe_sqrt
from ...numerics.implicit import evaluate_with_slope
from ...solver.status import Status
from .data import PRECISION_WEIGHTS, TRIALS, RegressionData, map_chunks, map_rows
from .design import Design, center_columns, is_estimable
from .estimates import Estimate, Settings, solve_glm
from .estimators import Estimator
from .initialization import fit_null_model
from .matrices import as_matrix
from .objective import Row
from .operators import LinearOperator
from .responses import GlmResponse, has_quasi_likelihood, transform_response

# A row at an infinite predictor is evaluated at a finite one, which leaves terms below this for 0.
_LIMIT_ROUNDING = 1e-9
# The null model's probability of a class with no observations, whose logit must be finite.
_MIN_PROBABILITY = 1e-100

# A function of one row's response, y and predictor.
type RowFunction = Callable[[GlmResponse, Array, Array], Array]


class PredictorValues(NamedTuple):
    z: Array
    is_limit: Array  # For each row, whether a finite `z` substitutes for an infinite one.


class FittedModel(NamedTuple):
    """One element of a batch. For new rows, `data` has no y and no weights."""

    data: RegressionData
    center: Array
    estimate: Estimate
    settings: Settings

    @property
    def response(self) -> GlmResponse:
        return self.settings.response

    def center_columns(self, x: Array) -> LinearOperator:
        return center_columns(x, self.center, self.settings.layout.has_intercept)

    def compute_finite_predictor(self, data: RegressionData) -> Array:
        z = self.center_columns(data.x) @ self.estimate.coef.T
        return z if data.offset is None else z + data.offset

    def compute_predictor(self, data: RegressionData, is_extreme: bool = False) -> PredictorValues:
        """The predictors, with the substitutes that `Limit.predictors` describes."""
        z, limit = self.compute_finite_predictor(data), self.estimate.limit

        def apply_limit() -> PredictorValues:
            sides = limit.compute_sides(self.center_columns(data.x))
            substituted = limit.substitute_predictors(z, sides, is_extreme=is_extreme)
            return PredictorValues(substituted, (sides != 0).reshape(len(z), -1).any(1))

        finite = PredictorValues(z, jnp.zeros(len(z), bool))
        return compute_if_any((limit.direction != 0).any(), apply_limit, finite)

    def map_observations(
        self,
        function: Callable[[GlmResponse, Array, Array, Array], Array],
        data: RegressionData,
        predictor: PredictorValues,
        fill_value: float,
    ) -> Array:
        """`function(response, y, z, weight)` for each included row, or else `fill_value`."""

        def evaluate_row(is_limit: Array, weight: Array, params: Values, *row: Array) -> Array:
            is_used = (weight > 0) & (self.estimate.has_values > 0)
            params, y, z, guarded_weight = stop_gradient_unless(
                is_used, (params | self.estimate.shape_params, *row, weight)
            )
            value = function(self.response.bind_params(params), y, z, guarded_weight)
            is_zero = is_limit & (jnp.abs(value) < _LIMIT_ROUNDING * jnp.minimum(weight, 1.0))
            if self.response.spec.static_support.has_atom:
                # An atom's probability may tend to 1 too slowly for any finite predictor.
                is_zero |= is_limit & (y == 0)
            return jnp.where(is_used, jnp.where(is_zero, 0.0, value), fill_value)

        rows = (data.weights, data.fixed_params, data.y, predictor.z)
        rows = jax.tree.map(lambda array: jnp.asarray(array, float), rows)
        return map_rows(evaluate_row, predictor.is_limit, *rows)

    def sum_observations(
        self, function: RowFunction, compute_predictor: Callable[[RegressionData], PredictorValues]
    ) -> Array:
        def compute_term(response: GlmResponse, y: Array, z: Array, weight: Array) -> Array:
            return weight * function(response, y, z)

        def sum_chunk(data: RegressionData) -> Array:
            return self.map_observations(compute_term, data, compute_predictor(data), 0.0).sum()

        return self.data.sum_chunks(sum_chunk, self.settings.layout)

    def _is_determined(self) -> Array:
        """For each row, whether it has no missing value, and collinearity leaves one predictor."""
        data, null_vector = self.data, self.estimate.null_vector

        def check_span() -> Array:
            is_fitted = False if data.weights is None else data.weights > 0
            return is_fitted | is_estimable(self.center_columns(data.x), null_vector)

        is_in_span = compute_if_any(
            (null_vector != 0).any(), check_span, jnp.ones(len(data.x), bool)
        )
        return is_in_span & as_matrix(data.x).find_finite_rows()

    def map_predictions(
        self, function: Callable[..., Tree], predictor: PredictorValues, *others: Array
    ) -> Tree:
        """`function(response, z, *others)` for each row; NaN for one that is not determined."""
        params = {name: jnp.asarray(value, float) for name, value in self.data.fixed_params.items()}
        params |= {name: value[None] for name, value in self.estimate.shape_params.items()}

        def evaluate_row(is_determined: Array, is_limit: Array, *row: Tree) -> Tree:
            # The other classes of a row keep their gradients where one has a probability of 0.
            is_smooth = (self.estimate.has_values > 0) & (
                bool(self.response.class_shape) | ~is_limit
            )
            params, *args = stop_gradient_unless(is_determined & is_smooth, row)
            value = function(self.response.bind_params(params), *args)
            return fill_nan_unless(is_determined, value)

        flags = (self._is_determined(), predictor.is_limit)
        return map_rows(evaluate_row, *flags, params, predictor.z, *others)


def _evaluate_batch(
    data: RegressionData,
    center: Array,
    estimate: Estimate,
    *others: Array,
    settings: Settings,
    function: Callable[..., Tree],
    **options: object,
) -> Tree:
    """`function(fit, *others, **options)` for each fit. Each of `others` has the batch's shape."""

    def evaluate_fit(data: RegressionData, estimate: Estimate, center: Array, *args: Array) -> Tree:
        has_values = estimate.has_values > 0
        estimate = stop_gradient_unless(has_values, estimate)
        fit = FittedModel(data.exclude_empty_rows(), center, estimate, settings)
        return fill_nan_unless(has_values, function(fit, *args, **options))

    args = (data, estimate, center, *cast_to_float64(others))
    event_ndims = [
        *get_event_ndims((data, estimate), settings.response.spec),
        1,
        *[0] * len(others),
    ]
    return map_in_chunks(evaluate_fit, args, event_ndims, settings.layout.batch_size)


evaluate_batch = jit_unless_small(_evaluate_batch, widens=False)


@jax.jit  # The deviance and the null deviance share one trace.
def _compute_row_deviance(response: GlmResponse, y: Array, z: Array) -> Array:
    """Twice the divergence from the distribution whose mean is y."""
    mean = response.compute_observed_mean(y)
    # On the boundary of the mean's range η is infinite, and has no derivative.
    is_interior = jnp.isfinite(lax.stop_gradient(response).to_natural(lax.stop_gradient(mean)))
    guarded = stop_gradient_unless(is_interior.all(), response)
    saturated = guarded.to_natural(stop_gradient_unless(is_interior, mean))
    # A root finder cannot reach a boundary that the mean approaches as a power of η.
    low, high = response.with_one_trial().mean_range
    limit = jnp.where(mean == low, -jnp.inf, jnp.where(mean == high, jnp.inf, jnp.nan))
    saturated = jnp.where(jnp.isnan(saturated), limit, saturated)
    family, eta = response.family, response.compute_natural(z)
    value = compute_bregman_divergence(family, *map(response.expand_natural, (saturated, eta)))
    if family.support.has_atom:
        # A may approach its limit too slowly for the finite substitute of an infinite η.
        at_atom = -compute_log_density(family, response.expand_natural(eta), jnp.zeros(()))
        value = jnp.where(y == 0, at_atom, value)
    return jnp.where(response.trial_count > 0, 2 * response.precision * value, 0.0)


def compute_deviance(fit: FittedModel) -> Array:
    return fit.sum_observations(_compute_row_deviance, fit.compute_predictor)


def _fit_intercept(fit: FittedModel) -> tuple[Array, Array]:
    """The null model's intercept, and whether that is at a limit."""
    response = fit.response.drop_shape_predictors()
    settings = fit.settings._replace(response=response, estimator=Estimator())
    shape_params = {name: value[None] for name, value in fit.estimate.shape_params.items()}
    no_columns = as_matrix(fit.data.x).get_dense_columns()[0][:, :0]
    data = fit.data._replace(x=no_columns, fixed_params=fit.data.fixed_params | shape_params)
    # The deviance is stationary in the intercept, so that needs no derivative.
    null = fit_null_model(settings.response, data, settings.layout)
    if fit.response.class_shape:
        return jnp.log(null.mean + _MIN_PROBABILITY), jnp.array(False)
    row_names = {name for name, value in data.fixed_params.items() if len(value) > 1}
    if data.offset is None and row_names <= {
        TRIALS,
        PRECISION_WEIGHTS,
        response.structure.dispersion_name,
    }:
        return null.center, ~null.is_interior
    false = jnp.array(False)
    design = Design(jnp.zeros(0), jnp.ones((1, 1)), false, false[None], ~false, jnp.zeros(1))
    solution = solve_glm(data, design, None, settings)
    intercept = solution.objective.main.origin + solution.objective.main.to_coef(solution.point)[0]
    return fill_nan_unless(solution.has_point, intercept), ~null.is_interior


def compute_null_deviance(fit: FittedModel) -> Array:
    """The deviance of the intercept and the offset alone, at the estimated shape parameter."""
    intercept, is_limit = jnp.zeros(fit.response.class_shape), jnp.array(False)
    if fit.settings.layout.has_intercept:
        intercept, is_limit = _fit_intercept(fit)

    def compute_predictor(data: RegressionData) -> PredictorValues:
        z = intercept[None] if data.offset is None else intercept + data.offset
        # If every response is on one boundary, the null model is the same limit as the fit.
        limit = fit.estimate.limit
        sides = jnp.sign(limit.direction[..., 0]) * is_limit
        z = limit.substitute_predictors(z, sides, is_extreme=False)
        return PredictorValues(z, is_limit[None])

    deviance = fit.sum_observations(_compute_row_deviance, compute_predictor)
    # A bias-reduced fit is finite, and so has no limit to lend to the null model.
    return deviance if fit.settings.estimator.is_mode else jnp.where(is_limit, 0.0, deviance)


def compute_log_likelihood(
    fit: FittedModel,
    count: Array,
    *,
    has_prior: bool,
    log_function: Callable[..., Array] = compute_log_prob,
) -> Array:
    """Without a prior, a free dispersion is usually taken as the mean deviance, as in R."""
    dispersion = fit.estimate.dispersion if fit.response.has_free_dispersion else jnp.ones(())
    if fit.response.is_likelihood_at_mean_deviance and not has_prior:
        dispersion = stop_gradient_unless(
            fit.estimate.has_values > 0, compute_deviance(fit) / count
        )

    def compute_term(response: GlmResponse, y: Array, z: Array) -> Array:
        value = log_function(response.create_distribution(z, dispersion), y)
        if not has_quasi_likelihood(family := response.family):
            return value

        def compute_quasi_likelihood() -> Array:
            eta = response.expand_natural(response.compute_natural(z))
            return compute_log_density(family, eta, transform_response(family, y)[0])

        return compute_if_any(~family.transform_inverse(y)[2], compute_quasi_likelihood, value)

    def compute_weighted_term(response: GlmResponse, y: Array, z: Array) -> Array:
        """A precision weight that has no dispersion to divide multiplies the term."""
        value = compute_term(response, y, z)
        return value if response.structure.dispersion_name else response.precision_weight * value

    value = fit.sum_observations(compute_weighted_term, fit.compute_predictor)
    value += fit.estimate.limit.excess
    return jnp.where(dispersion == 0, jnp.inf, value)


def compute_covariance(fit: FittedModel) -> Array:
    return fit.estimate.compute_raw_covariance(fit.center, fit.settings.layout.has_intercept)


def get_dispersion(fit: FittedModel) -> Array:
    return fit.estimate.dispersion


def compute_params(fit: FittedModel, status: Array, *stderr: Array) -> Values:
    """The shape parameter, or the parameter that a free dispersion determines."""
    if fit.estimate.shape_params:
        # If every row is at a limit, the data do not determine the shape parameter.
        is_determined = (status != Status.NO_MLE) | ~jnp.isnan(stderr[0])
        return fill_nan_unless(is_determined, fit.estimate.shape_params)
    if not fit.response.has_free_dispersion:
        return {}
    params = {name: jnp.asarray(value[0], float) for name, value in fit.data.fixed_params.items()}
    params.pop(PRECISION_WEIGHTS, None)
    response, name = fit.response.bind_params(params), fit.response.structure.dispersion_name
    z = response.get_example_predictor()
    return {name: response.create_distribution(z, fit.estimate.dispersion).values[name]}


def compute_residuals(fit: FittedModel, *, kind: str) -> Array:
    def compute_residual(response: GlmResponse, y: Array, z: Array, weight: Array) -> Array:
        residual = response.compute_observed_mean(y) - response.compute_mean(z)
        if kind == "response":
            return residual
        if kind == "deviance":
            sign = 1.0 if response.class_shape else jnp.sign(residual)
            return sign * compute_safe_sqrt(weight * _compute_row_deviance(response, y, z))
        variance = response.with_one_trial().compute_variance(response.compute_natural(z))
        if kind == "pearson":
            # A saturated row has neither a residual nor a variance.
            variance = jnp.where((residual == 0) & (variance == 0), 1.0, variance)
            precision = weight * response.trial_count * response.precision
            return residual * compute_safe_sqrt(precision / variance)
        if response.class_shape:
            return residual / jnp.where(residual == 0, 1.0, variance)
        # The score keeps its digits where the mean has rounded to y.
        loss = response.drop_shape_predictors().differentiate_loss(
            Row(response.fixed_params, y, (z,))
        )
        return -loss.gradient[0] / jnp.where(loss.gradient[0] == 0, 1.0, loss.expected[0, 0])

    return fit.map_observations(
        compute_residual, fit.data, fit.compute_predictor(fit.data), jnp.nan
    )


def compute_leverage(fit: FittedModel) -> Array:
    """Each row's information about its predictor, times that predictor's variance."""

    def compute_information(response: GlmResponse, y: Array, z: Array, weight: Array) -> Array:
        row = Row(response.fixed_params, y, (z,))
        loss = response.drop_shape_predictors().differentiate_loss(row)
        return weight * response.precision * loss.expected[0, 0]

    data, coef = fit.data, fit.estimate.coef
    predictor = fit.compute_predictor(data)
    information = fit.map_observations(compute_information, data, predictor, 0.0)
    covariance = jnp.moveaxis(
        fit.estimate.unit_covariance.reshape(coef.shape * 2), coef.ndim - 1, -2
    )
    variances = map_chunks(
        lambda x: fit.center_columns(x).compute_quadratic_forms(covariance),
        data.x,
        fit.settings.layout,
    )
    leverage = (information * variances).reshape(len(variances), -1).sum(1)
    return jnp.where(data.weights > 0, leverage, jnp.nan)


def predict_rows(fit: FittedModel, *, kind: str) -> Array:
    if kind == "mean":
        predictor = fit.compute_predictor(fit.data, is_extreme=True)
        return fit.map_predictions(lambda response, z: response.compute_mean(z), predictor)
    scores = lax.stop_gradient(fit.center_columns(fit.data.x) @ fit.estimate.limit.direction.T)
    z = fit.compute_finite_predictor(fit.data)
    z = jnp.where(jnp.abs(scores) > 1, jnp.copysign(jnp.inf, scores), z)
    return fit.map_predictions(lambda _, z: z, PredictorValues(z, jnp.zeros(len(z), bool)))


def predict_params(fit: FittedModel) -> tuple[Values, Values]:
    """The fixed parameters and the other parameters of each row's distribution."""

    def predict_row(response: GlmResponse, z: Array) -> tuple[Values, Values]:
        distribution = response.create_distribution(z, fit.estimate.dispersion)
        return distribution.family.fixed_params, distribution.values

    return fit.map_predictions(predict_row, fit.compute_predictor(fit.data, is_extreme=True))


def predict_intervals(fit: FittedModel, critical: Array, *, kind: str) -> tuple[Array, Array]:
    """Wald intervals on the predictor's scale. None exists around an infinite predictor."""
    columns, predictor = fit.center_columns(fit.data.x), fit.compute_predictor(fit.data)
    covariance = fit.estimate.covariance.reshape(fit.estimate.coef.shape * 2)

    def compute_interval(response: GlmResponse, z: Array, variance: Array) -> tuple[Array, Array]:
        if kind == "observation":
            variance += fit.estimate.dispersion / response.precision
        width = critical * compute_safe_sqrt(variance)
        if kind != "mean":
            return z - width, z + width
        mean, slope = evaluate_with_slope(response.compute_mean, z)
        step = jnp.where(slope < 0, -width, width)
        low, high = response.compute_mean(z - step), response.compute_mean(z + step)
        minimum, maximum = response.with_one_trial().mean_range
        # An end that has passed a pole of the link, or left its domain, is the end of the range.
        low = jnp.maximum(jnp.where(low <= mean, low, minimum), minimum)
        high = jnp.minimum(jnp.where(high >= mean, high, maximum), maximum)
        return fill_nan_unless(~jnp.isnan(width + mean), (low, high))

    variances = columns.compute_quadratic_forms(covariance)
    ends = fit.map_predictions(compute_interval, predictor, variances)
    return fill_nan_unless(~predictor.is_limit, ends)


def predict_class_intervals(fit: FittedModel, critical: Array) -> tuple[Array, Array]:
    """Wald intervals on the scale of each class's log-odds, where those are finite."""
    columns, predictor = fit.center_columns(fit.data.x), fit.compute_predictor(fit.data)
    covariance = fit.estimate.covariance.reshape(fit.estimate.coef.shape * 2)

    def compute_interval(_: GlmResponse, z: Array, covariance: Array) -> tuple[Array, Array]:
        others = jnp.where(jnp.eye(len(z), dtype=bool), -jnp.inf, z)
        odds, slopes = z - jax.nn.logsumexp(others, 1), jnp.eye(len(z)) - jax.nn.softmax(others)
        width = critical * compute_safe_sqrt((slopes @ covariance * slopes).sum(1))
        return jax.nn.sigmoid(odds - width), jax.nn.sigmoid(odds + width)

    covariances = columns.compute_quadratic_forms(covariance.swapaxes(1, 2))
    ends = fit.map_predictions(compute_interval, predictor, covariances)
    is_positive = ~(fit.estimate.limit.compute_sides(columns) < 0)
    return fill_nan_unless(is_positive & (is_positive.sum(1, keepdims=True) > 1), ends)
