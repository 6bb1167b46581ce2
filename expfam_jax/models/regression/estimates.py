"""The compiled fit of a batch of GLMs: coefficients, their covariance, and the dispersion."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from ...backend.chunking import dispatch_in_chunks, map_in_chunks
from ...backend.event_ndims import EventNdim, Matrices, Scalars, Vectors, get_event_ndims
from ...backend.precision import Float64Value, cast_to_float64, jit_in_float64
from ...backend.trees import Tree, fill_nan_unless
from ...backend.tuning import UNLIMITED
from ...domains.symmetries import Values
from ...estimation.uncertainty import compute_safe_sqrt
from ...numerics.block_elimination import invert_definite
from ...numerics.implicit import evaluate_with_slope
from ...numerics.linalg import get_diagonal, invert_free_block
from ...solver.status import Status, is_usable_status
from .covariance import Covariance, Minimum
from .data import Layout, RegressionData, map_designs, map_rows, sum_weights
from .design import Design, build_design, uncenter_coef
from .estimators import Estimator
from .initialization import create_objective, find_start, fit_null_model
from .objective import Objective
from .penalty import Penalty
from .precision import Precision
from .responses import GlmResponse
from .separation import Limit
from .solver import Solution, regularize_hessian, sum_free_likelihood
from .working_set import invert_sparse_block, uses_working_set

# A larger variance inflation factor costs the standard errors their digits.
_MAX_INFLATION = 1e7
# A row is diverging if the last step changed its predictor by more than this, relatively.
_MAX_LAST_CHANGE = 1e-3
# Fewer residual degrees of freedom are rounding error, and leave the dispersion undefined.
_MIN_RESIDUAL_DF = 1e-9


class Settings(NamedTuple):
    """The static arguments of a regression's programs."""

    response: GlmResponse
    layout: Layout
    covariance: Covariance
    max_steps: int
    dtype: np.dtype  # Of the programs' results.
    estimator: Estimator = Estimator()


class Estimate(NamedTuple):
    """What predictions need. It refers to the centred columns, and is 0 for aliased ones."""

    coef: Annotated[Array, EventNdim(lambda self, _: self.coef.ndim - self.dispersion.ndim)]
    unit_covariance: Matrices  # The model-based covariance, at a dispersion of 1.
    dispersion: Scalars  # Pearson's, or the posterior mode; 1 if there is none to estimate.
    shape_params: Annotated[Values, EventNdim(0)]
    has_values: Scalars  # 1 or 0, since a `Float64Value` holds only floats.
    null_vector: Vectors  # As in `Design`.
    limit: Limit
    robust_covariance: Matrices | None = None

    @property
    def covariance(self) -> Array:
        robust = self.robust_covariance
        return self.dispersion * self.unit_covariance if robust is None else robust

    def _uncenter_matrix(self, matrix: Array, center: Array, has_intercept: bool) -> Array:
        def convert_rows(matrix: Array) -> Array:
            rows = matrix.reshape(len(matrix), *self.coef.shape)
            return uncenter_coef(rows, center, has_intercept).reshape(matrix.shape).T

        return convert_rows(convert_rows(matrix))

    def compute_raw_covariance(self, center: Array, has_intercept: bool) -> Array:
        """The covariance of the coefficients of the uncentred columns."""
        return self._uncenter_matrix(self.covariance, center, has_intercept)

    def move_center(self, shift: Array, has_intercept: bool) -> Estimate:
        """The same estimate, for columns whose centres have moved by `shift`."""
        convert, convert_matrix = (
            functools.partial(function, center=-shift, has_intercept=has_intercept)
            for function in (uncenter_coef, self._uncenter_matrix)
        )
        return self._replace(
            coef=convert(self.coef),
            unit_covariance=convert_matrix(self.unit_covariance),
            robust_covariance=jax.tree.map(convert_matrix, self.robust_covariance),
            null_vector=convert(self.null_vector),
            limit=self.limit._replace(direction=convert(self.limit.direction)),
        )


_Coefficients = Annotated[Array, EventNdim(lambda self, _: self.coef.ndim - self.status.ndim)]


class Report(NamedTuple):
    """The results that are computed with the fit, in the caller's precision."""

    coef: _Coefficients
    stderr: _Coefficients
    shape_stderr: Annotated[Values, EventNdim(0)]
    observation_count: Scalars
    degrees_of_freedom: Scalars  # Of the coefficients; under a prior, the effective number.
    status: Scalars
    is_ill_conditioned: Scalars
    # Whether clamped responses or rounding to float32 change the estimate materially. A refit
    # cannot help, so this enters `status` only after any refit.
    is_shifted: Scalars
    cluster_count: Scalars | None = None


class FitOutputs(NamedTuple):
    center: Annotated[Float64Value, EventNdim(1)]  # Of the columns.
    estimate: Float64Value
    report: Report


class OmittedRows(NamedTuple):
    """Totals of the observations that a refit omits, since their means are at a limit."""

    weight: Array | float = 0.0
    pearson_sum: Array | float = 0.0
    coefficient_count: Array | int = 0  # Of those that only these rows determine.
    row_mask: Array | bool = False


def _sum_diagnostics(solution: Solution, point: Array) -> tuple[Array, Array, Array]:
    """The total weight, that of the rows which the last step still moved, and Pearson's sum."""
    objective, size = solution.objective, solution.objective.main.size
    response = objective.response
    assert isinstance(response, GlmResponse)

    def sum_chunk(data: RegressionData) -> tuple[Array, Array, Array]:
        main = objective.main.bind_rows(data.x, objective.layout)
        changes, values = (
            jnp.abs(main.apply_columns(vector[:size])).T
            for vector in lax.stop_gradient((solution.last_step, point))
        )
        is_diverging = jnp.where(changes > _MAX_LAST_CHANGE * (1 + values), 1.0, 0.0)
        pearson_sum = jnp.zeros(())
        if _uses_pearson(response, objective):
            _, weights, rows = objective.evaluate_chunk(data, point)
            pearson_sum = weights @ map_rows(response.compute_pearson_term, rows)
        return sum_weights(data.weights), (is_diverging @ data.weights).sum(), pearson_sum

    return objective.data.sum_chunks(sum_chunk, objective.layout)


def _uses_pearson(response: GlmResponse, objective: Objective) -> bool:
    return response.estimates_dispersion and not objective.has_joint_dispersion


class _Uncertainty(NamedTuple):
    unit_covariance: Array  # As in `Estimate`, but of the solver's coordinates.
    robust_covariance: Array | None
    cluster_count: Array | None
    dispersion: Array
    degrees_of_freedom: Array
    is_ill_conditioned: Array
    is_degenerate: Array  # Whether the dispersion has reached 0 by interpolation.


def _estimate_uncertainty(
    solution: Solution, point: Array, settings: Settings, totals: OmittedRows
) -> _Uncertainty:
    """The weight and Pearson's sum in `totals` are those of all the rows."""
    objective, free, size = solution.objective, solution.free, solution.objective.main.size
    likelihood = sum_free_likelihood(objective, point, free)
    sums = objective.add_prior(likelihood, point)

    def invert_block(matrix: Array, size: int) -> Array:
        # A lasso's solution need not be unique, and its tied columns then get very large errors.
        block = matrix[:size, :size]
        block = regularize_hessian(block) if objective.has_l1 else block
        if uses_working_set(objective):
            return invert_sparse_block(block, free[:size])
        return invert_definite(block, free[:size], objective.layout.diagonal_block)

    response, kind = settings.response, settings.covariance
    if response.has_orthogonal_predictors:
        information, shape_block = sums.expected, sums.observed[size:, size:]
        if len(shape_block) > 1:
            shape_inverse = invert_free_block(shape_block, free[size:])
        else:
            shape_inverse = free[size:] / jnp.where(free[size:], shape_block, 1.0)
        inverse = block_diag(invert_block(information, size), shape_inverse)
    else:
        information, inverse = sums.observed, invert_block(sums.observed, len(point))
    dispersion, precision, floor_ratio = objective.estimate_dispersion(likelihood)
    unit_covariance = precision / objective.divisor * inverse
    if kind.uses_observed_information and not objective.is_hessian_expected:
        information, inverse = sums.observed, invert_block(sums.observed, len(point))
    inflation = (get_diagonal(inverse)[:size] * get_diagonal(information)[:size]).max()

    df = 1.0 * free[:size].sum()
    if objective.penalty is not None:
        df = (
            precision
            * (invert_block(sums.expected, size) * likelihood.expected[:size, :size]).sum()
        )
    df += totals.coefficient_count
    if _uses_pearson(response, objective):
        residual_df = response.outcome_count * totals.weight - df
        has_residual_df = residual_df > _MIN_RESIDUAL_DF
        dispersion = totals.pearson_sum / jnp.where(has_residual_df, residual_df, 1.0)
        dispersion += jnp.where(has_residual_df | ~solution.has_point, 0.0, jnp.nan)
    cluster_count = kind.count_clusters(objective.data, totals.row_mask)
    return _Uncertainty(
        unit_covariance,
        kind.compute_robust(Minimum(objective, point, likelihood, inverse, cluster_count)),
        cluster_count,
        jnp.asarray(dispersion, float),
        df,
        is_ill_conditioned=~(inflation < _MAX_INFLATION),
        is_degenerate=solution.has_point & objective.is_likelihood_unbounded & (floor_ratio < 1),
    )


def build_report(
    solution: Solution, settings: Settings, precision: Precision, omitted: OmittedRows
) -> tuple[Estimate, Report]:
    objective, point, status = solution.objective, solution.point, solution.status
    main, has_intercept = objective.main, objective.layout.has_intercept
    design, size = main.design, main.size
    coef, is_on_breakpoint = main.to_coef(point[:size]), jnp.zeros(main.coef_shape, bool)
    if objective.penalty is not None and objective.has_l1:
        breakpoints = objective.compute_breakpoints()
        is_active = lax.stop_gradient(breakpoints).find_active_set(point)
        point = jnp.where(is_active, breakpoints.position, point)
        is_on_breakpoint = is_active[:size].reshape(coef.shape)
        location = jnp.pad(objective.penalty.get_l1_terms()[0], (int(has_intercept), 0))
        coef = jnp.where(is_on_breakpoint, location, coef)
    if has_intercept:
        coef += jnp.where(jnp.arange(coef.shape[-1]) == 0, main.origin[..., None], 0.0)

    weight, diverging_weight, pearson_sum = _sum_diagnostics(solution, point)
    count = weight + omitted.weight
    # A few rows among very many can diverge while the coordinates hardly move.
    has_diverged = (diverging_weight > 0) | settings.response.has_diverged(point[size:])
    has_diverged &= is_usable_status(status)
    has_point = solution.has_point & ~has_diverged
    status = jnp.where(has_diverged, Status.NO_MLE, status)
    totals = omitted._replace(weight=count, pearson_sum=pearson_sum + omitted.pearson_sum)
    uncertainty = _estimate_uncertainty(
        solution._replace(has_point=has_point), point, settings, totals
    )
    unit, robust, cluster_count, dispersion, df, is_ill_conditioned, is_degenerate = uncertainty

    indices = [(name, size + i) for i, name in enumerate(settings.response.shape_names)]

    def mark_boundary(values: Values) -> Values:
        return {name: jnp.where(solution.free[i], values[name], jnp.inf) for name, i in indices}

    shape_params, slopes = evaluate_with_slope(objective.response.to_shape_params, point[size:])
    shape_stderr = {
        name: jnp.abs(slopes[name])
        * compute_safe_sqrt(dispersion * unit[i, i] if robust is None else robust[i, i])
        for name, i in indices
    }
    estimated_dispersion = settings.response.get_estimated_dispersion(shape_params)
    convert_rows = jax.vmap(lambda row: main.to_coef(row).ravel(), out_axes=1)

    def convert_covariance(matrix: Array) -> Array:
        return convert_rows(convert_rows(matrix[:size, :size]))

    estimate = Estimate(
        coef=coef,
        unit_covariance=convert_covariance(unit) / estimated_dispersion,
        dispersion=dispersion * estimated_dispersion,
        shape_params=mark_boundary(shape_params),
        has_values=1.0 * has_point,
        null_vector=design.null_vector,
        limit=Limit.create_zeros(coef),
        robust_covariance=jax.tree.map(convert_covariance, robust),
    )

    is_ill_conditioned &= (status == Status.CONVERGED) & ~is_degenerate
    has_errors = has_point & (status != Status.NOT_CONVERGED) & ~is_degenerate
    variances = get_diagonal(estimate.compute_raw_covariance(design.center, has_intercept))
    stderr = compute_safe_sqrt(variances).reshape(coef.shape)
    stderr = fill_nan_unless(has_errors & ~design.is_aliased & ~is_on_breakpoint, stderr)
    coef = uncenter_coef(coef, design.center, has_intercept)
    coef = fill_nan_unless(has_point & ~design.is_aliased, coef)
    is_unidentified = is_usable_status(status) & design.is_aliased.any()
    status = jnp.where(is_unidentified, Status.NOT_IDENTIFIED, status)
    status = jnp.where(is_degenerate, Status.NO_MLE, status)
    overflows = precision.has_overflow(coef)
    is_shifted = precision.has_clamped_responses(objective, settings.response, count)
    is_shifted |= precision.has_shifted_coefficient(settings.response, coef, stderr, count)
    return estimate, Report(
        coef=coef,
        stderr=stderr,
        shape_stderr=fill_nan_unless(has_errors, mark_boundary(shape_stderr)),
        observation_count=jnp.where(solution.has_point, count, solution.weight + omitted.weight),
        degrees_of_freedom=df,
        status=jnp.where(overflows, Status.NOT_CONVERGED, status).astype(jnp.int32),
        is_ill_conditioned=is_ill_conditioned,
        is_shifted=is_shifted,
        cluster_count=cluster_count,
    )


def prepare_search(
    data: RegressionData, design: Design, penalty: Penalty | None, settings: Settings
) -> tuple[Objective, Array, Array, Array]:
    """The objective, a start, whether the data are valid, and whether they may have a mode."""
    null = fit_null_model(settings.response, data, settings.layout)
    is_valid = null.is_valid & design.is_finite & (penalty is None or penalty.is_valid())
    has_estimate = (null.weight > 0) & (null.is_interior | (not settings.layout.has_intercept))
    objective = create_objective(data, design, null, penalty, settings.layout)
    start = find_start(lax.stop_gradient(objective), null, objective.find_free_coordinates())
    return objective, start, is_valid, has_estimate


def solve_glm(
    data: RegressionData, design: Design, penalty: Penalty | None, settings: Settings
) -> Solution:
    objective, start, is_valid, has_estimate = prepare_search(data, design, penalty, settings)
    return settings.estimator.solve(objective, start, settings.max_steps, is_valid, has_estimate)


def build_designs(
    data: RegressionData, penalty: Penalty | None, layout: Layout, precision: Precision
) -> Design:
    build = functools.partial(
        build_design, layout=layout, rounding=precision.design_rounding, penalty=penalty
    )
    return map_designs(build, data.x, data.weights, layout)


def _fit_elements(
    precision: Precision, data: RegressionData, penalty: Penalty | None, *, settings: Settings
) -> FitOutputs:
    layout, penalty = settings.layout, cast_to_float64(penalty)
    design = build_designs(data, penalty, layout, precision)

    def fit_element(data: RegressionData, design: Design, penalty: Penalty | None) -> Tree:
        solution = solve_glm(data.exclude_empty_rows(), design, penalty, settings)
        return build_report(solution, settings, precision, OmittedRows())

    args = (data, design, penalty)
    event_ndims = get_event_ndims(args, settings.response.spec)
    estimate, report = map_in_chunks(fit_element, args, event_ndims, layout.batch_size)
    return FitOutputs(Float64Value(design.center), Float64Value(estimate), report)


_fit_compiled = jit_in_float64(_fit_elements, widens=False)


def fit_batch(
    data: RegressionData,
    penalty: Penalty | None,
    event_ndims: list[int],
    settings: Settings,
    precision: Precision,
) -> FitOutputs:
    """`event_ndims` are those of `data` and `penalty`."""
    fit = functools.partial(_fit_compiled, precision, settings=settings, dtype=settings.dtype)
    min_thread_size = UNLIMITED if settings.layout.chunk_size else 4 * settings.layout.batch_size
    return dispatch_in_chunks(fit, (data, penalty), event_ndims, get_event_ndims, min_thread_size)
