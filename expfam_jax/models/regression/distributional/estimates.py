"""The compiled fit of a batch of regressions: the coefficients, their covariance and the status."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.chunking import dispatch_in_chunks, map_in_chunks
from ....backend.event_ndims import Matrices, Scalars, Vectors, get_event_ndims
from ....backend.jaxprs import differentiate_as
from ....backend.precision import Float64Value, cast_to_float64, jit_in_float64
from ....backend.trees import Tree, fill_nan_unless
from ....backend.tuning import UNLIMITED
from ....derived.censoring import CensoredValue
from ....estimation.estimates import flag_rounding, is_shifted_by_float32
from ....estimation.uncertainty import compute_safe_sqrt
from ....numerics.linalg import get_diagonal, invert_free_block
from ....solver.status import Status, is_usable_status
from ..covariance import Covariance, Minimum
from ..data import Layout, RegressionData, cast_to_float, map_designs
from ..design import Design, build_design, uncenter_coef
from ..objective import Objective, Sums
from ..penalty import Penalty
from ..precision import Precision
from ..solver import Solution, finalize_search, regularize_hessian
from .information import sum_fisher_information
from .initialization import create_problem, fit_null_model
from .limits import PredictorLimit, Recession, describe_limit
from .parameters import Model
from .search import find_supremum

type Penalties = tuple[Penalty | None, ...]


class Settings(NamedTuple):
    """The static arguments of a regression's programs."""

    model: Model
    layout: Layout
    covariance: Covariance
    uses_expected_information: bool
    max_steps: int
    dtype: np.dtype  # Of the programs' results.


class PredictorEstimate(NamedTuple):
    """One predictor's flattened coefficients, for the centred columns."""

    coef: Vectors  # Finite. At a limit, the fitted rows have reached that to rounding.
    direction: Vectors  # As in `PredictorLimit`.
    center: Vectors  # As in `Design`.
    null_vector: Vectors  # As in `Design`.


class Estimate(NamedTuple):
    """What predictions need."""

    predictors: tuple[PredictorEstimate, ...]
    covariance: Matrices  # Of all the coefficients of the centred columns.
    has_values: Scalars  # 1 or 0, since a `Float64Value` holds only floats.

    def uncenter(self, vector: Array) -> Array:
        """Convert all the coefficients from the centred columns to the raw ones."""
        parts = jnp.split(vector, np.cumsum([len(p.coef) for p in self.predictors[:-1]], dtype=int))
        return jnp.concatenate(
            [
                uncenter_coef(part.reshape(-1, len(p.center) + 1), p.center, True).ravel()
                for part, p in zip(parts, self.predictors, strict=True)
            ]
        )

    def compute_raw_covariance(self) -> Array:
        convert_rows = jax.vmap(self.uncenter, out_axes=1)
        return convert_rows(convert_rows(self.covariance))


class Report(NamedTuple):
    """The results that are computed with the fit. The predictors' coefficients are concatenated."""

    coef: Vectors
    stderr: Vectors
    log_likelihood: Scalars
    observation_count: Scalars
    degrees_of_freedom: Scalars  # Under a prior, the effective number.
    status: Scalars
    cluster_count: Scalars | None


class FitOutputs(NamedTuple):
    estimate: Float64Value
    report: Report


class SolvedFit(NamedTuple):
    solution: Solution
    likelihood: Sums  # At the solution's point.
    recession: Recession
    designs: tuple[Design, ...]
    origins: list[Array]  # As in `Problem`.

    def to_centered_coef(self, coordinates: Array) -> list[Array]:
        """Each predictor's coefficients of the centred columns, without its origin."""
        objective: Tree = self.solution.objective
        pairs = zip(objective.predictors, objective.split_point(coordinates), strict=True)
        return [predictor.to_coef(part) for predictor, part in pairs]

    def compute_coef(self, point: Array) -> list[Array]:
        """Each predictor's coefficients of the centred columns."""
        pairs = zip(self.to_centered_coef(point), self.origins, strict=True)
        return [coef.at[..., 0].add(origin) for coef, origin in pairs]


def solve_fit(
    data: RegressionData, designs: tuple[Design, ...], penalties: Penalties, settings: Settings
) -> SolvedFit:
    """Fit one element of a batch."""
    if not isinstance(data.y, CensoredValue):
        data = data.exclude_empty_rows()
    model, null = settings.model, fit_null_model(settings.model, data)
    objective, origins = create_problem(model, data, designs, penalties, null, settings.layout)
    flags = [null.is_valid, *(design.is_finite for design in designs)]
    flags += [penalty.is_valid() for penalty in objective.penalties.values()]
    is_valid, has_rows = jnp.all(jnp.array(flags)), null.weight > 0

    free = objective.find_free_coordinates()
    start = fill_nan_unless(is_valid & has_rows, jnp.zeros(len(free)))
    best = find_supremum(lax.stop_gradient(objective), model, start, free, settings.max_steps)
    free &= ~best.recession.is_held
    # A diverging sequence of densities has no density as its limit.
    has_estimate = has_rows & (free.any() | model.spec.static_support.is_discrete)
    solution = finalize_search(objective, best.search, free, is_valid, has_estimate)
    # The search has already summed the rows at this point.
    likelihood = differentiate_as(
        lambda *_: best.likelihood, Objective.sum_likelihood, solution.objective, solution.point
    )
    return SolvedFit(solution, likelihood, best.recession, designs, origins)


def _estimate_uncertainty(fit: SolvedFit, settings: Settings) -> tuple[Array, Array, Array | None]:
    """The covariance of the coordinates, the degrees of freedom, and the number of clusters."""
    (objective, point, free, *_), likelihood, kind = (
        fit.solution,
        fit.likelihood,
        settings.covariance,
    )
    if settings.uses_expected_information:
        likelihood = likelihood._replace(observed=sum_fisher_information(objective, point))
    hessian = objective.add_prior(likelihood, point).observed
    # A lasso's solution need not be unique, and its tied columns then get very large errors.
    inverse = invert_free_block(regularize_hessian(hessian) if objective.has_l1 else hessian, free)
    df = 1.0 * free.sum()
    if objective.penalties:
        df = (inverse * jnp.where(free[:, None] & free, likelihood.observed, 0.0)).sum()
    df += fit.recession.is_held.sum() * fit.recession.is_limit
    cluster_count = kind.count_clusters(objective.data)
    covariance = kind.compute_robust(Minimum(objective, point, likelihood, inverse, cluster_count))
    return inverse / objective.divisor if covariance is None else covariance, df, cluster_count


def _snap_to_breakpoints(objective: Objective, point: Array, coef: list[Array]) -> Array:
    """Give each slope on its prior's L1 breakpoint exactly that value, and return their mask."""
    if not objective.has_l1:
        return jnp.zeros(len(point), bool)
    is_active = lax.stop_gradient(objective).compute_breakpoints().find_active_set(point)
    for index, penalty in objective.penalties.items():
        if penalty.has_l1:
            mask = objective.split_point(is_active)[index].reshape(coef[index].shape)
            coef[index] = jnp.where(mask, jnp.pad(penalty.get_l1_terms()[0], (1, 0)), coef[index])
    return is_active


def _concatenate(arrays: Tree) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _build_estimate(
    fit: SolvedFit, coef: list[Array], limits: list[PredictorLimit], covariance: Array
) -> Estimate:
    convert_rows = jax.vmap(lambda row: _concatenate(fit.to_centered_coef(row)), out_axes=1)
    predictors = tuple(
        PredictorEstimate(
            values.ravel(), limit.direction.ravel(), design.center, design.null_vector
        )
        for values, limit, design in zip(coef, limits, fit.designs, strict=True)
    )
    return Estimate(
        predictors, convert_rows(convert_rows(covariance)), 1.0 * fit.solution.has_point
    )


def _build_report(fit: SolvedFit, settings: Settings, precision: Precision) -> Tree:
    (objective, point, *_, status, has_point), recession = fit.solution, fit.recession
    centered = fit.compute_coef(point)
    is_on_breakpoint = _snap_to_breakpoints(objective, point, centered)
    covariance, df, cluster_count = _estimate_uncertainty(fit, settings)
    limits = [describe_limit(objective, index, recession) for index in range(len(centered))]
    estimate = _build_estimate(fit, centered, limits, covariance)

    is_solved, is_aliased = is_usable_status(status), ~objective.find_free_coordinates()
    is_undetermined = is_solved & _concatenate(limit.is_undetermined for limit in limits)
    coef = estimate.uncenter(_concatenate(centered))
    stderr = compute_safe_sqrt(get_diagonal(estimate.compute_raw_covariance()))
    stderr = fill_nan_unless(is_solved & ~(is_aliased | is_undetermined | is_on_breakpoint), stderr)
    count = jnp.broadcast_to(cast_to_float(objective.data.weights), len(objective.data.x)).sum()
    overflows = precision.has_overflow(jnp.where(is_undetermined, 0.0, coef))
    is_shifted = precision.is_result_float32 & is_shifted_by_float32(coef, stderr, count).any()
    is_shifted |= precision.has_clamped_rows(
        objective, settings.model.spec, settings.model.bind_family, count
    )
    coef = jnp.where(is_undetermined, _concatenate(limit.values for limit in limits), coef)

    is_unidentified = is_aliased.any() | (recession.is_held.any() & ~recession.is_limit)
    status = jnp.where(is_solved & recession.is_limit, Status.BOUNDARY, status)
    status = jnp.where(is_solved & is_unidentified, Status.NOT_IDENTIFIED, status)
    status = jnp.where(
        has_point & overflows, Status.NOT_CONVERGED, flag_rounding(status, is_shifted)
    )
    return estimate, Report(
        coef=fill_nan_unless(has_point & ~is_aliased, coef),
        stderr=stderr,
        log_likelihood=fill_nan_unless(has_point, -objective.divisor * fit.likelihood.value),
        observation_count=jnp.where(has_point, count, fit.solution.weight),
        degrees_of_freedom=df,
        status=status.astype(jnp.int32),
        cluster_count=cluster_count,
    )


def build_designs(
    data: RegressionData, penalties: Penalties, precision: Precision, layout: Layout
) -> tuple[Design, ...]:
    """Each predictor's, with only the batch axes of its columns and the weights."""

    def build_batch(index: int, penalty: Penalty | None) -> Design:
        build = functools.partial(
            build_design, layout=layout, rounding=precision.design_rounding, penalty=penalty
        )
        return map_designs(build, data.get_predictor_data(index).x, data.weights, layout)

    return tuple(build_batch(*pair) for pair in enumerate(penalties))


def _fit_elements(
    precision: Precision, data: RegressionData, penalties: Penalties, *, settings: Settings
) -> FitOutputs:
    def fit_element(data: RegressionData, designs: Tree, penalties: Penalties) -> Tree:
        return _build_report(solve_fit(data, designs, penalties, settings), settings, precision)

    penalties = cast_to_float64(penalties)
    args = (data, build_designs(data, penalties, precision, settings.layout), penalties)
    event_ndims = get_event_ndims(args, settings.model.spec)
    estimate, report = map_in_chunks(fit_element, args, event_ndims, settings.layout.batch_size)
    return FitOutputs(Float64Value(estimate), report)


_fit_compiled = jit_in_float64(_fit_elements, widens=False)


def fit_batch(
    data: RegressionData, penalties: Penalties, settings: Settings, precision: Precision
) -> FitOutputs:
    fit = functools.partial(_fit_compiled, precision, settings=settings, dtype=settings.dtype)
    event_ndims = get_event_ndims((data, penalties), settings.model.spec)
    min_thread_size = UNLIMITED if settings.layout.chunk_size else 4 * settings.layout.batch_size
    return dispatch_in_chunks(fit, (data, penalties), event_ndims, get_event_ndims, min_thread_size)
