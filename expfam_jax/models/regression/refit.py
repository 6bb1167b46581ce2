"""The refit of one regression whose search failed, because of separation or far entries in X."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from ...backend.trees import Tree, fill_nan_unless
from ...domains.symmetries import Values
from ...numerics.newton import Attempt, Outcome, run_with_restarts
from ...solver.status import Status
from .data import RegressionData, map_chunks, map_rows
from .design import (
    FAR_NORM,
    Design,
    Location,
    build_design,
    center_columns,
    compute_row_norms,
    refine_basis,
    uncenter_coef,
)
from .estimates import Estimate, OmittedRows, Report, Settings, build_report
from .initialization import NullModel, create_objective, find_start, fit_null_model
from .objective import Objective
from .penalty import Penalty
from .precision import Precision
from .responses import GlmResponse
from .separation import Contrasts, Limit, find_saturation, find_separation
from .solver import SearchResult, create_search_placeholder, finalize_search, run_search

# The name under which a gradient saves the results of the searches, and so does not repeat them.
SEARCH_RESULTS = "regression_refit"
# An entry of a null vector below this fraction of the largest is rounding error.
_NULL_TOLERANCE = 1e-9
# The offset that removes a class from one row's softmax.
_REMOVED_LOGIT = -1e200


class _Recession(NamedTuple):
    """The result of the search for separation. Masks of contrasts are (row_count, class_count)."""

    design: Design  # Of all the rows.
    limit: Limit
    is_separated: Array
    is_undetermined: Array  # For each coefficient: whether the refit fixes it at 0.
    is_infinite: Array  # For each uncentred coefficient: whether the other rows leave it free.
    signs: Array  # Of the direction, for the uncentred coefficients.
    is_consistent: Array  # Whether every separated row moves to the side that it favours.


class _Remainder(NamedTuple):
    """The fit to the rows that are not separated."""

    is_omitted: Array  # The far contrasts that are still omitted.
    basis: Array
    search: SearchResult


def _remove_contrasts(data: RegressionData, is_removed: Array) -> RegressionData:
    """The data without these rows, or without these classes of each row."""
    has_classes = is_removed.shape[1] > 1
    is_informative = (~is_removed).sum(1) > has_classes
    data = data._replace(weights=jnp.where(is_informative, data.weights, 0.0))
    return data._replace(offset=jnp.where(is_removed, _REMOVED_LOGIT, 0.0)) if has_classes else data


def _cast_responses(data: RegressionData) -> Tree:
    return jax.tree.map(lambda array: array.astype(float), (data.fixed_params, data.y))


def _create_contrasts(objective: Objective, null: NullModel, row_norms: Array) -> Contrasts:
    response, data, saturation = null.response.bind_row(null.safe_row), objective.data, None
    if response.class_shape:
        counts = map_rows(
            lambda params, y: 1.0 * response.bind_params(params).compute_statistic(y),
            *_cast_responses(data),
        )
        pivots, is_candidate = jax.nn.one_hot(jnp.argmax(counts, 1), counts.shape[1]), counts == 0
    else:
        saturation = find_saturation(response, null.center, null.scale)
        find_side = saturation.find_favored_side
        sides = map_rows(
            lambda params, y: find_side(response.bind_params(params), y), *_cast_responses(data)
        )[:, None]
        pivots, is_candidate = jnp.where(sides == 0, 1.0, sides), sides != 0
    is_candidate &= (data.weights > 0)[:, None]
    design, layout = objective.main.design, objective.layout
    return Contrasts(data.x, design, row_norms, pivots, is_candidate, saturation, layout)


def _find_recession(
    objective: Objective, contrasts: Contrasts, location: Location, rounding: Array
) -> _Recession:
    main, data, has_intercept = objective.main, objective.data, objective.layout.has_intercept
    design, saturation = main.design, contrasts.saturation
    free = objective.find_free_coordinates()[: main.size].reshape(main.coef_shape)
    if objective.penalty is not None and objective.penalty.involves_slopes:
        # Only the intercepts can be infinite, and their column has no far entries.
        free &= jnp.arange(free.shape[-1]) < has_intercept
        contrasts = contrasts._replace(row_norms=jnp.ones_like(contrasts.row_norms))
    padding = (int(has_intercept), 0)
    spread = jnp.pad(location.spread, padding, constant_values=1.0)
    squares = design.get_basis_matrix() ** 2
    noise = rounding**2 * jnp.pad(location.spread**2 + design.center**2, padding) @ squares
    is_used = jnp.broadcast_to((data.weights > 0)[:, None], contrasts.pivots.shape)
    noise = jnp.broadcast_to(noise, free.shape)
    separation = find_separation(contrasts, is_used, free.ravel(), noise.ravel())

    def to_coef(point: Array, tolerance: Array | float) -> tuple[Array, Array]:
        """The coefficients of the centred and of the raw columns, without rounding errors."""
        coef = design.apply_basis(point.reshape(main.coef_shape))
        floor = tolerance * jnp.abs(coef * spread).max() / spread
        coef = jnp.where(jnp.abs(coef) > floor, coef, 0.0)
        floor += tolerance * uncenter_coef(jnp.abs(coef), -jnp.abs(design.center), has_intercept)
        raw = uncenter_coef(coef, design.center, has_intercept)
        return coef, jnp.where(jnp.abs(raw) > floor, raw, 0.0)

    direction, raw_direction = to_coef(separation.direction, _NULL_TOLERANCE)
    limit = Limit.create_zeros(direction)._replace(direction=direction)
    sides = map_chunks(
        lambda x: limit.compute_sides(center_columns(x, design.center, has_intercept)),
        data.x,
        objective.layout,
    ).reshape(is_used.shape)
    is_separated, is_favored = is_used & (sides != 0), contrasts.is_candidate
    if saturation is not None:
        is_favored &= sides == contrasts.pivots
        is_unbounded = is_separated & ~saturation.is_bounded[(sides > 0).astype(int)]
        limit = Limit(direction, saturation.predictors, jnp.where(is_unbounded.any(), jnp.inf, 0.0))
    return _Recession(
        design=design,
        limit=limit,
        is_separated=is_separated,
        is_undetermined=separation.is_undetermined,
        is_infinite=to_coef(separation.null_vector, _NULL_TOLERANCE + 30 * rounding)[1] != 0,
        signs=jnp.sign(raw_direction),
        is_consistent=(is_favored | ~is_separated).all(),
    )


def _search_remaining_rows(
    objective: Objective,
    null: NullModel,
    free: Array,
    contrasts: Contrasts,
    is_separated: Array,
    max_steps: int,
) -> _Remainder:
    """A far row near its limit dominates the Hessian and adds nothing to the value, which stalls
    the search. So such rows are omitted, and restored if the result does not saturate them.
    """
    data, layout, penalty = objective.data, objective.layout, objective.penalty
    row_norms = contrasts.row_norms[:, None]
    is_far = contrasts.is_candidate & ~is_separated & (row_norms > FAR_NORM)
    # A restored row's predictor moves by about 1 in each step, up to the log of its norm.
    max_resume_count = 2 * jnp.log(jnp.where(is_far, row_norms, 1.0).max())

    def run_attempt(_: Array, resume_count: Array, last: _Remainder) -> Attempt:
        """`resume_count` is how many times in a row the search has resumed from its last point."""
        rows = _remove_contrasts(data, is_separated | last.is_omitted)
        design = refine_basis(objective.main.design, data.x, rows.weights, layout, penalty)
        reduced = create_objective(rows, design, null, penalty, layout)
        start = fill_nan_unless(null.weight > 0, find_start(reduced, null, free))
        start = jnp.where(resume_count > 0, last.search.solution.point[0], start)
        search = run_search(reduced, start, free, max_steps)

        point, outcome = search.solution.point[0], search.solution.outcome
        coef = jnp.atleast_2d(reduced.main.to_coef(point[: reduced.main.size]))
        z = contrasts.compute_predictors(coef, design.center)
        z += null.origin + (0.0 if data.offset is None else data.offset[:, None])
        is_omitted = last.is_omitted & contrasts.is_saturated(z) & (outcome == Outcome.MINIMUM)
        has_restored = (is_omitted != last.is_omitted).any()
        resumes = ~has_restored & (outcome == Outcome.LIMIT) & (resume_count < max_resume_count)
        result = _Remainder(is_omitted, design.basis, search)
        return Attempt(
            result, True, jnp.where(resumes, resume_count + 1, 0), has_restored | resumes
        )

    placeholder = create_search_placeholder(jnp.zeros(len(free)))
    initial = _Remainder(is_far, objective.main.design.basis, placeholder)
    return run_with_restarts(run_attempt, jnp.zeros((), int), initial)


def _search_limit(
    data: RegressionData,
    location: Location,
    penalty: Penalty | None,
    null: NullModel,
    rounding: Array,
    settings: Settings,
) -> tuple[_Recession, _Remainder, Design, Array]:
    """Both searches, the design of the rows that remain, and the free coordinates."""
    layout = settings.layout
    row_norms = compute_row_norms(data.x, location, layout)

    def standardize_rows(weights: Array) -> Objective:
        weights /= row_norms**2
        design = build_design(data.x, weights, layout=layout, rounding=rounding, penalty=penalty)
        return create_objective(data, design, null, penalty, layout)

    objective = standardize_rows(1.0 * (data.weights > 0))
    contrasts = _create_contrasts(objective, null, row_norms)
    recession = _find_recession(objective, contrasts, location, rounding)

    weights = _remove_contrasts(data, recession.is_separated).weights
    objective = standardize_rows(weights)
    is_shape_undetermined = jnp.full(len(null.response.shape_names), ~(weights > 0).any())
    is_undetermined = jnp.concatenate([recession.is_undetermined, is_shape_undetermined])
    free = objective.find_free_coordinates() & ~is_undetermined
    remainder = _search_remaining_rows(
        objective, null, free, contrasts, recession.is_separated, settings.max_steps
    )
    design = objective.main.design._replace(basis=remainder.basis, is_dense=jnp.array(True))
    return recession, remainder, design, free


def _sum_omitted_pearson(
    response: GlmResponse, data: RegressionData, recession: _Recession
) -> Array:
    """A response beyond the limit of the link's range keeps a residual there."""
    low, high = recession.limit.predictors[0]

    def compute_term(is_separated: Array, fixed_params: Values, y: Array) -> Array:
        bound = response.bind_params(fixed_params)
        y = jnp.where(is_separated, y, bound.family.get_example())
        z = jnp.where(jnp.isfinite(low), low, high)
        z = jnp.where(is_separated, z, bound.get_example_predictor())
        residual = bound.compute_observed_mean(y) - bound.compute_mean(z)
        variance = bound.compute_variance(bound.compute_natural(z))
        has_residual = is_separated & ~(bound.spec.static_support.has_atom & (y == 0))
        return jnp.where(has_residual, bound.precision * residual**2 / variance, 0.0)

    return data.weights @ map_rows(
        compute_term, recession.is_separated[:, 0], *_cast_responses(data)
    )


def refit_glm(
    data: RegressionData,
    location: Location,
    penalty: Penalty | None,
    settings: Settings,
    precision: Precision,
) -> tuple[Estimate, Report]:
    """The supremum of the likelihood, with an estimate for columns centred on `location.median`.

    If this fails too, the estimate's `has_values` is 0.
    """
    response, layout = settings.response, settings.layout
    data = data._replace(weights=jnp.broadcast_to(data.weights, len(data.x)).astype(float))
    null = fit_null_model(response, data, layout)
    frozen = lax.stop_gradient((data, location, penalty, null))
    results = _search_limit(*frozen, precision.design_rounding, settings)
    save_result = functools.partial(checkpoint_name, name=SEARCH_RESULTS)
    recession, remainder, design, free = jax.tree.map(save_result, results)

    rows = _remove_contrasts(data, recession.is_separated | remainder.is_omitted)
    objective = create_objective(rows, design, null, penalty, layout)
    is_valid = recession.is_consistent & (remainder.search.solution.outcome == Outcome.MINIMUM)
    solution = finalize_search(objective, remainder.search, free, is_valid, jnp.array(True))
    has_residuals = response.estimates_dispersion and response.structure.dispersion_name
    omitted = OmittedRows(
        (data.weights - rows.weights).sum(),
        _sum_omitted_pearson(response, data, recession) if has_residuals else 0.0,
        recession.is_undetermined.sum(),
        data.weights > rows.weights,
    )
    estimate, report = build_report(solution, settings, precision, omitted)

    is_limit, is_aliased = recession.is_separated.any(), recession.design.is_aliased
    is_infinite = recession.is_infinite & is_limit
    infinities = jnp.where(recession.signs == 0, jnp.nan, jnp.copysign(jnp.inf, recession.signs))
    coef, stderr = report.coef, report.stderr
    if response.class_shape and penalty is None:
        # The reference class keeps its zeros in a column that the remaining rows leave aliased.
        coef, stderr = coef.at[0].set(0.0), stderr.at[0].set(0.0)
    has_no_mle = is_limit & (report.status != Status.NOT_CONVERGED)
    report = report._replace(
        coef=fill_nan_unless(~is_aliased, jnp.where(is_infinite, infinities, coef)),
        stderr=fill_nan_unless(~is_aliased & ~is_infinite, stderr),
        shape_stderr=fill_nan_unless((rows.weights > 0).any(), report.shape_stderr),
        status=jnp.where(has_no_mle, jnp.int32(Status.NO_MLE), report.status),
    )
    # The direction and the null vector belong to the design of all the rows.
    geometry = estimate._replace(limit=recession.limit, null_vector=recession.design.null_vector)
    geometry = geometry.move_center(location.median - recession.design.center, layout.has_intercept)
    estimate = estimate.move_center(location.median - design.center, layout.has_intercept)
    return estimate._replace(limit=geometry.limit, null_vector=geometry.null_vector), report
