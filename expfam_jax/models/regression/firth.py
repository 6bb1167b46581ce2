"""Firth's adjusted score, which removes the first-order bias of a GLM's coefficients.

The adjustment is φ/2 Σ h (μ″/μ′) x, for the leverages h and the derivatives of the mean in the
predictor z. Under the canonical link it is the gradient of φ/2 log det Σ μ′η′ xxᵀ, which is the log
of Jeffreys' prior. Under another link it is no gradient at all. But at any anchor, with the values
μ₀′ and η₀′, it equals the gradient of φ log det Σ √(μ′μ₀′) η₀′ xxᵀ. The search minimises with that
penalty, and moves the anchor to the minimum until the two agree. Without the square root, the
solution could be a saddle point.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import compute_if_any, unvmap_any
from ...backend.trees import Tree, fill_nan_unless, pytree, select_tree, static_field
from ...numerics.implicit import attach_implicit_jvp, evaluate_with_slope
from ...numerics.linalg import (
    get_diagonal,
    invert_free_block,
    invert_with_log_det,
    restrict_to_free,
)
from ...numerics.newton import Attempt, Outcome, run_with_restarts
from .data import RegressionData, map_rows, sum_weights
from .objective import BOUNDARY_TOLERANCE, Chunk, Objective, Row, Sums, sum_blocks
from .operators import LinearOperator
from .responses import GlmResponse
from .solver import (
    SearchResult,
    Solution,
    create_search_placeholder,
    finalize_search,
    regularize_hessian,
    run_search,
)

# Rows with smaller leverages add too little to the Hessian to change the number of steps.
_SMALL_LEVERAGE = 0.02
# With smaller leverages, the likelihood's curvature outweighs the penalty's around the estimate.
_MIN_MULTIMODAL_LEVERAGE = 0.25
# The Hessian is corrected until that changes the Newton decrement by less than this fraction.
_CORRECTION_TOLERANCE, _MAX_CORRECTIONS = 1e-3, 8
# With more coordinates, the exact Hessian costs more than the steps that it saves.
_MAX_EXACT_SIZE = 16
# Beyond that, a profile's Hessian is exact among this many rows for each coordinate. The leverages
# sum to the number of coordinates, so those of the other rows are small.
_EXACT_ROWS_PER_COORDINATE = 4
# The step of a difference of the penalty's gradient, in standard errors.
_DIFFERENCE_STEP = 1e-4
# The anchor is the solution once a search moves it by less than this, relatively.
_ANCHOR_TOLERANCE, _MAX_ANCHOR_MOVES = 1e-9, 100
# The null model's dispersion is too large, so the first search uses this fraction of it.
_FIRST_DISPERSION_FRACTION = 1e-4
# Smaller row information has underflowed, and its row adds nothing to the penalty.
_MIN_INFORMATION, _MIN_SLOPE_PRODUCT = 1e-290, 1e-180
# Where the Hessian is indefinite, a correction removes only this fraction of the curvature.
_MAX_CURVATURE_RATIO, _INDEFINITE_RATIO = 0.999, 0.9
# The range of the factor by which a move of the anchor is extrapolated.
_RELAXATION_RANGE = 0.1, 10.0


class _Penalty(NamedTuple):
    """−φ/2 log det of the information, divided like the objective."""

    value: Array
    magnitude: Array
    gradient: Array
    curvature: Array  # A bound on the Hessian, which is exact in a saturated model.
    leverage_norm: Array  # A bound on the largest leverage.


def _compute_information(response: GlmResponse, row: Row, anchor: Row, z: Array) -> Array:
    """One row's information about its predictor `z`, or its surrogate around the `anchor`."""
    if response.is_canonical:
        return response.differentiate_loss(row._replace(predictors=(z,))).expected[0, 0]
    bound, anchor_z = response.bind_row(anchor), anchor.predictors[0]
    natural_slope = evaluate_with_slope(bound.compute_natural, anchor_z)[1]
    slope, anchor_slope = (evaluate_with_slope(bound.compute_mean, at)[1] for at in (z, anchor_z))
    # Past a pole of the link the product is negative, and the point is outside the domain.
    mean_slope = jnp.sqrt(slope * anchor_slope + _MIN_SLOPE_PRODUCT)
    return bound.trial_count * mean_slope * jnp.abs(natural_slope)


def _differentiate_row(
    response: GlmResponse, row: Row, anchor: Row, variance: Array
) -> tuple[Array, Array, Array]:
    """One row's leverage, and its terms in the gradient and the curvature of −½ log det.

    `variance` is that of its predictor. The curvature is the Hessian at a fixed leverage.
    """
    compute_information = functools.partial(_compute_information, response, row, anchor)
    z = row.predictors[0]
    if response.class_shape:
        information, transpose = jax.vjp(compute_information, z)
        leverage, trial_count = (variance * information).sum(), response.bind_row(row).trial_count
        factor = len(z) / max(len(z) - 1, 1) / jnp.maximum(trial_count, 1)
        return leverage, -transpose(variance)[0] / 2, factor * leverage * information / 2
    differentiate = functools.partial(evaluate_with_slope, compute_information)
    (information, slope), (_, curvature) = evaluate_with_slope(differentiate, z)
    excess = slope * (slope / jnp.maximum(information, _MIN_INFORMATION)) - curvature
    return variance * information, -variance * slope / 2, jnp.maximum(variance * excess, 0.0) / 2


def _sum_row_pairs(
    columns: LinearOperator, inverse: Array, leverages: Array, slopes: Array
) -> Array:
    """The amount by which the Hessian at fixed leverages exceeds the exact one, in O(p³).

    It is ¼ Σ Hᵢⱼ² (uᵢ − uⱼ)(uᵢ − uⱼ)ᵀ, for the hat matrix H and the gradient uᵢ of row i's log
    information. Only the rows of highest leverage are summed, so an upper bound remains.
    `leverages` and `slopes` are weighted results of `_differentiate_row`.
    """
    row_count = _EXACT_ROWS_PER_COORDINATE * len(inverse)
    indices = jnp.arange(len(leverages))
    if row_count < len(leverages):
        indices = lax.top_k(leverages, row_count)[1]
    rows, leverages, slopes = columns.take_rows(indices), leverages[indices], slopes[indices]
    is_used, covariance = leverages > _MIN_INFORMATION, rows @ inverse @ rows.T
    information = jnp.where(is_used, leverages / get_diagonal(covariance), 0.0)
    squared_hat = covariance**2 * jnp.outer(information, information)
    gradients = jnp.where(is_used[:, None], (2 * slopes / leverages)[:, None] * rows, 0.0)
    return gradients.T @ (squared_hat.sum(1)[:, None] * gradients - squared_hat @ gradients) / 2


class _Correction(NamedTuple):
    hessian: Array
    step_count: Array
    is_running: Array


@pytree
class FirthObjective(Objective):
    """The negative log-likelihood plus Firth's penalty, which `sum_likelihood` includes."""

    response: GlmResponse
    _: dataclasses.KW_ONLY
    anchor: Array
    dispersion: Array
    is_estimated: Array  # Which of the first predictor's coordinates enter the determinant.
    # A search along a profile needs the Hessian in every direction, and not only along its steps.
    needs_whole_hessian: bool = static_field(default=False)

    @staticmethod
    def create(
        objective: Objective, anchor: Array, needs_whole_hessian: bool = False
    ) -> FirthObjective:
        """Add the penalty to `objective`, at a dispersion of 1."""
        return FirthObjective(
            **_get_fields(objective),
            anchor=anchor,
            dispersion=jnp.ones(()),
            is_estimated=objective.find_free_coordinates()[: objective.main.size],
            needs_whole_hessian=needs_whole_hessian,
        )

    @property
    def is_hessian_expected(self) -> bool:
        return False

    @property
    def _has_row_pairs(self) -> bool:
        """Whether the penalty's curvature includes the terms of `_sum_row_pairs`."""
        return self.needs_whole_hessian and not self.response.class_shape

    @override
    def may_have_several_modes(self, point: Array) -> Array:
        """The determinant has a term for each subset of the rows, which may have its own mode."""
        return self._sum_penalty(point, None).leverage_norm > _MIN_MULTIMODAL_LEVERAGE

    def remove_penalty(self) -> Objective:
        return Objective(**_get_fields(self))

    def move_anchor(self, anchor: Array) -> Self:
        """With η′, and Pearson's estimate of any free dispersion, taken at `anchor`."""
        moved = dataclasses.replace(self, anchor=anchor)
        if not self.response.has_free_dispersion:
            return moved

        def sum_chunk(data: RegressionData) -> tuple[Array, Array]:
            _, weights, rows = self.evaluate_chunk(data, anchor)
            terms = map_rows(self.response.compute_pearson_term, rows)
            return sum_weights(data.weights), weights @ terms

        count, total = self.data.sum_chunks(sum_chunk, self.layout)
        df = count - self.is_estimated.sum()
        return dataclasses.replace(moved, dispersion=total / jnp.where(df > 0, df, 1.0))

    def _sum_rows(
        self, function: Callable[[Chunk, Row], Tree], point: Array, stride: Array | None
    ) -> Tree:
        """The sum of `function(chunk, anchor_rows)`, or its estimate from a sample of the rows."""

        def sum_chunk(data: RegressionData) -> tuple[Array, Tree]:
            chunk = self.evaluate_chunk(data, point)
            if self.response.is_canonical:
                return sum_weights(data.weights), function(chunk, chunk.rows)
            bound = dataclasses.replace(self, predictors=chunk.predictors)
            anchor = bound.evaluate_chunk(data, self.anchor).rows
            return sum_weights(data.weights), function(chunk, anchor)

        weight, totals = self.data.sum_chunks(
            sum_chunk, self.layout, 1 if stride is None else stride
        )
        return (
            totals if stride is None else jax.tree.map(lambda t: t * self.weight / weight, totals)
        )

    def _sum_information(self, point: Array, stride: Array | None) -> Array:
        def sum_chunk(chunk: Chunk, anchor: Row) -> Array:
            compute = functools.partial(_compute_information, self.response)
            values = map_rows(compute, chunk.rows, anchor, chunk.rows.predictors[0])
            return sum_blocks(chunk.predictors, chunk.weights, {(0, 0): values}, self.layout)[0, 0]

        return self._sum_rows(sum_chunk, point, stride) / self.divisor

    def _sum_penalty(
        self,
        point: Array,
        stride: Array | None,
        *,
        with_hessians: bool = False,
        information: Array | None = None,
    ) -> _Penalty:
        information = self._sum_information(point, stride) if information is None else information
        information = restrict_to_free(information, is_estimated := self.is_estimated)
        inverse, log_det = invert_with_log_det(information)
        inflation = get_diagonal(inverse) @ get_diagonal(information)
        inverse = jnp.where(is_estimated[:, None] & is_estimated, inverse / self.divisor, 0.0)

        def sum_chunk(chunk: Chunk, anchor: Row) -> tuple[Array, Array, Array]:
            main, weights = chunk.predictors[0], chunk.weights
            variances = main.scale**2 * main.compute_quadratic_forms(inverse, main)
            differentiate = functools.partial(_differentiate_row, self.response)
            leverage, slopes, curvatures = map_rows(differentiate, chunk.rows, anchor, variances)
            gradient = main.scale * main.sum_rows(weights, slopes).ravel()
            moment, curvature = (
                weights @ ((weights * leverage) ** 3 * leverage),
                jnp.zeros_like(inverse),
            )
            if with_hessians:
                curvature = compute_if_any(
                    moment > _SMALL_LEVERAGE**4,
                    lambda: main.scale**2 * main.sum_gram(weights, curvatures, self.layout),
                    curvature,
                )
            if with_hessians and self._has_row_pairs:
                terms = inverse, weights * leverage, weights * slopes
                curvature = compute_if_any(
                    moment > _SMALL_LEVERAGE**4,
                    lambda: curvature - main.scale**2 * _sum_row_pairs(main.get_columns(), *terms),
                    curvature,
                )
            return gradient, curvature, moment

        gradient, curvature, leverage_moment = self._sum_rows(sum_chunk, point, stride)
        factor = (1 if self.response.is_canonical else 2) * self.dispersion / self.divisor
        padding = (0, len(point) - len(gradient))
        return _Penalty(
            -factor * log_det / 2,
            factor * (jnp.abs(log_det) + inflation),
            factor * jnp.pad(gradient, padding),
            factor * jnp.pad(curvature, padding),
            leverage_moment**0.25,
        )

    def _compute_hessian(
        self, point: Array, stride: Array | None, likelihood: Sums, penalty: _Penalty
    ) -> Array:
        """The objective's Hessian, at least as far as the Newton step depends on it.

        All of it costs O(np³). So this starts from the bound, and makes it exact along each
        successive step with a symmetric rank-one update.
        """
        if (
            self.needs_whole_hessian
            and len(point) <= _MAX_EXACT_SIZE
            and not self.layout.chunk_size
        ):
            return likelihood.observed + jax.jacfwd(
                lambda p: self._sum_penalty(p, stride).gradient
            )(point)
        bound = likelihood.observed + penalty.curvature
        if self._has_row_pairs:
            return bound
        free, gradient = self.find_free_coordinates(), likelihood.gradient + penalty.gradient
        gradient = jnp.where(free, gradient, 0.0)

        def correct_along_step(state: _Correction) -> _Correction:
            inverse = invert_free_block(regularize_hessian(state.hessian), free)
            step = inverse @ gradient
            decrement = gradient @ step
            length = _DIFFERENCE_STEP * jnp.sqrt(self.dispersion / self.divisor / decrement)
            change = self._sum_penalty(point + length * step, stride).gradient - penalty.gradient
            error = (state.hessian - likelihood.observed) @ step - change / length
            is_needed = state.is_running & (error @ step > _CORRECTION_TOLERANCE * decrement)
            ratio = error @ inverse @ error / (error @ step)
            is_definite = ratio < _MAX_CURVATURE_RATIO
            fraction = jnp.where(is_definite, 1.0, _INDEFINITE_RATIO / ratio)
            corrected = state.hessian - fraction * jnp.outer(error, error) / (error @ step)
            return _Correction(
                select_tree(is_needed, corrected, state.hessian),
                state.step_count + 1,
                is_needed & is_definite,
            )

        def is_unfinished(state: _Correction) -> Array:
            return unvmap_any(state.is_running) & (state.step_count < _MAX_CORRECTIONS)

        is_needed = penalty.leverage_norm > _SMALL_LEVERAGE
        initial = _Correction(bound, jnp.zeros((), int), is_needed)
        return lax.while_loop(is_unfinished, correct_along_step, initial).hessian

    @override
    def sum_likelihood(
        self, point: Array, *, stride: Array | None = None, with_hessians: bool = True
    ) -> Sums:
        is_canonical = self.response.is_canonical
        sums = self.remove_penalty().sum_likelihood(
            point, stride=stride, with_hessians=with_hessians or is_canonical
        )
        information = sums.expected if is_canonical else None
        penalty = self._sum_penalty(
            point, stride, with_hessians=with_hessians, information=information
        )
        observed = sums.observed
        if with_hessians:
            observed = FirthObjective._compute_hessian(
                *lax.stop_gradient((self, point, stride, sums, penalty))
            )
        return Sums(
            sums.value + penalty.value,
            sums.magnitude + penalty.magnitude,
            sums.gradient + penalty.gradient,
            observed,
            sums.expected + penalty.curvature,
        )


def _get_fields(objective: Objective) -> dict[str, Tree]:
    return {field.name: getattr(objective, field.name) for field in dataclasses.fields(Objective)}


class _AnchorState(NamedTuple):
    anchor: Array
    residual: Array  # The last minimum less its anchor.
    relaxation: Array  # The multiple of that by which the anchor moved.

    def advance_anchor(self, minimum: Array, has_history: Array) -> _AnchorState:
        """Aitken's relaxation removes the slowest mode of the error, or damps an oscillation."""
        change = (residual := minimum - self.anchor) - self.residual
        relaxation = jnp.clip(
            -self.relaxation * (self.residual @ change) / (change @ change), *_RELAXATION_RANGE
        )
        is_contracting = self.residual @ change < 0
        relaxation = jnp.where(has_history & is_contracting, relaxation, 1.0)
        return _AnchorState(self.anchor + relaxation * residual, residual, relaxation)


def _search_fixed_point(
    objective: FirthObjective, start: Array, free: Array, max_steps: int
) -> SearchResult:
    response, size = objective.response, objective.main.size
    if response.is_canonical and not response.has_free_dispersion:
        return run_search(objective, start, free, max_steps)

    def run_attempt(index: Array, state: _AnchorState, _: SearchResult) -> Attempt:
        anchor = state.anchor
        anchored, is_first = objective.move_anchor(anchor), index == 0
        if response.has_free_dispersion:
            dispersion = anchored.dispersion * jnp.where(is_first, _FIRST_DISPERSION_FRACTION, 1.0)
            anchored = dataclasses.replace(anchored, dispersion=dispersion)
        point = anchor
        if response.has_boundary_at_zero:
            # A coordinate has no gradient on its boundary.
            is_on_boundary = anchor[-1] ** 2 < BOUNDARY_TOLERANCE
            point = anchor.at[-1].set(jnp.where(is_on_boundary, start[-1], anchor[-1]))
        search = run_search(anchored, point, free, max_steps)
        point, outcome = search.solution.point[0], search.solution.outcome
        change = (jnp.abs(point - anchor) / (1 + jnp.abs(point)))[:size].max()
        is_moving = (outcome == Outcome.MINIMUM) & (is_first | (change > _ANCHOR_TOLERANCE))
        outcome = jnp.where(is_moving, jnp.int32(Outcome.NOT_CONVERGED), outcome)
        search = search._replace(solution=search.solution._replace(outcome=outcome))
        return Attempt(
            search,
            True,
            state.advance_anchor(point, index > 1),
            is_moving & (index < _MAX_ANCHOR_MOVES),
        )

    initial = _AnchorState(start, start, jnp.ones(()))
    return run_with_restarts(run_attempt, initial, create_search_placeholder(start))


def _compute_adjusted_score(args: tuple[FirthObjective, Array], point: Array) -> Array:
    objective, free = args
    objective = dataclasses.replace(objective, is_estimated=free[: objective.main.size])
    sums = objective.move_anchor(point).sum_likelihood(point, with_hessians=False)
    return jnp.where(free, sums.gradient, 0.0)


def _solve_jacobian(args: tuple[FirthObjective, Array], point: Array, vector: Array) -> Array:
    """The adjusted score need not be a gradient, so its Jacobian need not be symmetric."""
    multiply = jax.linearize(functools.partial(_compute_adjusted_score, args), point)[1]
    jacobian = lax.map(multiply, jnp.eye(len(point))).T
    return jnp.linalg.inv(restrict_to_free(jacobian, args[1])) @ vector


def solve_adjusted_score(
    objective: Objective, start: Array, max_steps: int, is_valid: Array, has_rows: Array
) -> Solution:
    """The root of the adjusted score. The solution holds the objective without the penalty."""
    start, free = lax.stop_gradient(start), objective.find_free_coordinates()
    penalized = FirthObjective.create(objective, start)
    start = fill_nan_unless(is_valid & has_rows, start)
    result = _search_fixed_point(lax.stop_gradient(penalized), start, free, max_steps)
    attach = functools.partial(attach_implicit_jvp, _compute_adjusted_score, _solve_jacobian)
    solution = finalize_search(penalized, result, free, is_valid, has_rows, attach)
    assert isinstance(solution.objective, FirthObjective)
    return solution._replace(objective=solution.objective.remove_penalty())
