"""Separation: the rows whose likelihood increases without end along one direction, and its limit.

Each row has a contrast: its predictor times the side that it favours, or for each class the logit
of an observed class less that class's logit. A direction of recession leaves the contrasts of the
other rows at 0, and makes none negative. It depends on the likelihood only through those signs.
"""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.event_ndims import EventNdim, Matrices, Scalars
from ...backend.precision import EPSILON
from ...numerics.block_elimination import Block, invert_definite, solve_definite
from ...numerics.linalg import compute_whitening, restrict_to_free
from ...numerics.starting_points import generate_irregular_values
from .data import Layout, map_chunks, sum_weighted_chunks
from .design import ALIASED_VARIANCE, Design, center_columns
from .matrices import as_matrix
from .operators import LinearOperator
from .responses import GlmResponse
from .solver import regularize_hessian

# Distances from a predictor, in its unit, at which the mean is examined for a limit.
_DISTANCES = 2.0 ** np.array([*range(50), *range(60, 481, 20)])
# A sequence has converged once a step changes it by this fraction of its total.
_CONVERGENCE_TOLERANCE = 1e-13
# A mean at its limit may have this relative error, if A is computed numerically.
_LIMIT_TOLERANCE = 1e-9
# A class whose logit is this far below another's has a probability of 0: to rounding, and exactly.
_SATURATED_LOGIT, _EXTREME_LOGIT = 100.0, 1000.0
# The squared error that centring and whitening leave in an entry of a standardised column.
_ENTRY_NOISE = 1e-20
# The ridge on the direction. A standardised margin below its square root is a tie.
_RIDGE = 1e-15
# A direction is accepted once every margin is this close to 1, or beyond it.
_MAX_SHORTFALL = 0.25
# A smaller shortfall at the optimum could come from the ridge, so a later round decides.
_MIN_SHORTFALL = 0.05
_MAX_NEWTON_STEPS = 200
# A shorter step is below the rounding error of the point.
_MIN_STEP_LENGTH = 1e-15
# Rows that count as ties have contrasts below this fraction of the direction's norm.
_TIE_TOLERANCE = 10 * ALIASED_VARIANCE**0.5
# A floor on the margin of a tie, which keeps a direction of 0 from being divided by 0.
_MIN_TIE_MARGIN = 1e-12


class Limit(NamedTuple):
    """The infinite part of a fit. A fit with a finite estimate has zeros in every field."""

    # For the centred columns. It is scaled so that a row goes to infinity if |x·direction| > 1.
    direction: Annotated[Array, EventNdim(lambda self, _: self.direction.ndim - self.excess.ndim)]
    # Finite substitutes for a predictor of −∞ and +∞, in that order. In the first row the
    # likelihood has reached its limit to rounding, and in the second the mean is nearest its own.
    predictors: Matrices
    excess: Scalars  # Infinite if the likelihood is unbounded, as an Exponential's is at y = 0.

    @staticmethod
    def create_zeros(coef: Array) -> Limit:
        return Limit(jnp.zeros_like(coef), jnp.zeros((2, 2)), jnp.zeros(()))

    def compute_sides(self, columns: LinearOperator) -> Array:
        """For each row, the sign of an infinite predictor; for each class, −1 at a probability of
        0. The other entries are 0.
        """
        scores = lax.stop_gradient(columns @ self.direction.T)
        if scores.ndim > 1:
            scores -= scores.max(1, keepdims=True)
        return jnp.where(jnp.abs(scores) > 1, jnp.sign(scores), 0.0)

    def substitute_predictors(self, z: Array, sides: Array, *, is_extreme: bool) -> Array:
        """The finite part `z`, with a substitute for each infinite predictor."""
        if z.ndim == 1:
            low, high = self.predictors[int(is_extreme)]
            return jnp.where(sides < 0, low, jnp.where(sides > 0, high, z))
        largest = jnp.where(sides < 0, -jnp.inf, z).max(1, keepdims=True)
        distance = _EXTREME_LOGIT if is_extreme else _SATURATED_LOGIT
        return jnp.where(sides < 0, largest - distance, z)


class Saturation(NamedTuple):
    """How a scalar mean behaves as its predictor goes to −∞ and to +∞. Each field has both."""

    has_limit: Array
    mean_change: Array  # The sign of the change in the mean on the way.
    predictors: Array  # As in `Limit`; infinite where the mean has no finite limit.
    is_bounded: Array  # Whether the likelihood of a response at that limit is bounded.

    def find_favored_side(self, response: GlmResponse, y: Array) -> Array:
        """−1 or 1 if one row's likelihood increases all the way to that infinity, else 0."""
        limits = jax.vmap(response.compute_mean)(self.predictors[1])
        excess = self.mean_change * (response.compute_observed_mean(y) - limits)
        below, above = self.has_limit & (excess >= -_LIMIT_TOLERANCE * jnp.abs(limits))
        return 1.0 * above - 1.0 * below


def find_saturation(response: GlmResponse, center: Array, unit: Array) -> Saturation:
    """Follow the mean outwards from the valid predictor `center`, in steps of a `unit` or more."""
    response = response.with_one_trial()

    def evaluate_mean(z: Array) -> tuple[Array, Array, Array]:
        eta = response.compute_natural(z)
        return response.compute_mean(z), eta, response.compute_log_partition(eta)

    def find_limit(side: Array) -> Saturation:
        z = center + side * unit * np.append(0.0, _DISTANCES)
        mean, eta, log_partition = jax.vmap(evaluate_mean)(z)
        change, total_change = jnp.diff(mean), mean[1:] - mean[0]
        sign = jnp.sign(total_change[0])
        # Past a pole of the link, or outside the domain, the mean is not on its first branch.
        is_monotone = jnp.cumsum(~(sign * change >= -_LIMIT_TOLERANCE * jnp.abs(mean[1:]))) == 0
        has_converged = is_monotone & jnp.isfinite(total_change) & (sign * total_change > 0)
        has_converged &= jnp.abs(change) <= _CONVERGENCE_TOLERANCE * jnp.abs(total_change)
        first, last = jnp.argmax(has_converged), len(change) - jnp.argmax(has_converged[::-1])
        loss = log_partition - eta * mean[last]
        tolerance = _CONVERGENCE_TOLERANCE + 64 * EPSILON * jnp.abs(log_partition[1:])
        is_flat = has_converged & (jnp.abs(jnp.diff(loss)) <= tolerance) & jnp.isfinite(loss[1:])
        saturated = 1 + jnp.where(is_flat.any(), jnp.argmax(is_flat), first)
        predictors = jnp.where(has_converged.any(), z[jnp.stack([saturated, last])], side * jnp.inf)
        # The likelihood of an atom is a probability, however slowly that converges.
        is_bounded = is_flat.any() | response.spec.static_support.has_atom
        return Saturation(has_converged.any(), sign, predictors, is_bounded)

    return jax.vmap(find_limit, out_axes=-1)(jnp.array([-1.0, 1.0]))


class Contrasts(NamedTuple):
    """Arrays of contrasts have shape (row_count, class_count), with one class for a scalar."""

    x: Array
    design: Design
    row_norms: Array  # Each row is divided by its norm, which changes no sign.
    pivots: Array  # The favoured side, or 1 if there is none; or an observed class's indicator.
    is_candidate: Array  # Whether the likelihood alone would make the contrast infinite.
    saturation: Saturation | None  # None for classes.
    layout: Layout

    @property
    def has_classes(self) -> bool:
        return self.pivots.shape[1] > 1

    def compute_predictors(self, coef: Array, center: Array) -> Array:
        has_intercept = self.layout.has_intercept
        return map_chunks(
            lambda x: center_columns(x, center, has_intercept) @ coef.T, self.x, self.layout
        )

    def from_predictors(self, z: Array) -> Array:
        return (self.pivots * z).sum(1, keepdims=True) - self.has_classes * z

    def is_saturated(self, z: Array) -> Array:
        """Whether each contrast of the predictors `z` leaves no likelihood to gain."""
        if self.saturation is None:
            return self.from_predictors(z) > _SATURATED_LOGIT
        low, high = self.saturation.predictors[0]
        return self.from_predictors(z) > jnp.where(self.pivots < 0, -low, high)

    def compute_margins(self, point: Array) -> Array:
        """The contrasts of the scaled rows, at a point in the solver's coordinates."""
        coef = self.design.apply_basis(point.reshape(self.pivots.shape[1], -1))
        z = self.compute_predictors(coef, self.design.center)
        return self.from_predictors(z) / self.row_norms[:, None]

    def sum_products(self, mask: Array, values: Array) -> tuple[Array, Array]:
        """CᵀC and Cᵀ`values`, for the matrix C of the contrasts in `mask`."""

        def sum_chunk(weights: Array, x: Array, *arrays: Array) -> tuple[Array, Array]:
            row_norms, pivots, mask, values = arrays
            columns = self.design.standardize_columns(x, self.layout).divide_rows(row_norms)
            mask = weights[:, None] * mask
            values = mask * values
            outer = mask.sum(1)[:, None, None] * pivots[:, None] * pivots[..., None]
            if self.has_classes:
                cross = pivots[:, None] * mask[..., None]
                outer += mask[:, None] * jnp.eye(mask.shape[1]) - cross - cross.swapaxes(1, 2)
            scores = values.sum(1, keepdims=True) * pivots - self.has_classes * values
            return columns.sum_gram(outer, self.layout), (scores.T @ columns).ravel()

        arrays = (self.x, self.row_norms, self.pivots, mask, values)
        return sum_weighted_chunks(sum_chunk, self.layout, jnp.ones(1), *arrays)


class Separation(NamedTuple):
    """The vectors are in the solver's coordinates."""

    direction: Array  # Scaled so that a contrast is separated if it exceeds 1. Zero if none is.
    is_undetermined: Array  # The coordinates that the other contrasts do not determine.
    null_vector: Array  # A generic combination of the directions that they do not determine.


def find_null_space(
    gram: Array, free: Array, noise: Array, block: Block = None
) -> tuple[Array, Array]:
    """Which `free` coordinates depend on earlier ones, and a matrix with a null vector for each."""
    scale = lax.rsqrt(jnp.diag(gram) + noise)
    gram, noise = gram * scale * scale[:, None], ALIASED_VARIANCE + noise * scale**2
    whitening = compute_whitening(restrict_to_free(gram + jnp.diag(noise), free))
    is_dependent = free & ~(noise @ whitening**2 < 0.5)
    vectors = jnp.eye(len(free)) - invert_definite(gram, free & ~is_dependent, block) @ gram
    return is_dependent, jnp.where(is_dependent, scale[:, None] * vectors / scale, 0.0)


class _HingeState(NamedTuple):
    point: Array
    shortfalls: Array  # 1 − margin.
    step_count: Array
    is_running: Array


def _minimize_hinge(
    contrasts: Contrasts, mask: Array, vectors: Array, has_vector: Array, ridge: Array
) -> _HingeState:
    """Minimise Σ max(1 − margin, 0)² over `mask`, within the span of `vectors`."""

    def compute_loss(point: Array, shortfalls: Array) -> Array:
        return (jnp.maximum(shortfalls, 0.0) ** 2).sum() + ridge @ point**2

    def take_newton_step(state: _HingeState) -> _HingeState:
        point, shortfalls = state.point, state.shortfalls
        gram, target = contrasts.sum_products(mask & (shortfalls > 0), shortfalls)
        hessian = regularize_hessian(vectors.T @ (gram + jnp.diag(ridge)) @ vectors)
        descent = (target - ridge * point) @ vectors
        step = vectors @ solve_definite(hessian, has_vector, descent, None)[0]
        change = jnp.where(mask, contrasts.compute_margins(step), 0.0)
        value = compute_loss(point, shortfalls)

        def compute_decrease(length: Array) -> Array:
            return value - compute_loss(point + length * step, shortfalls - length * change)

        length = lax.while_loop(
            lambda length: (compute_decrease(length) < 0) & (length > _MIN_STEP_LENGTH),
            lambda length: length / 2,
            jnp.ones(()),
        )
        remaining = shortfalls - length * change
        is_running = compute_decrease(length) > _CONVERGENCE_TOLERANCE * value
        is_running &= (remaining.max() > _MAX_SHORTFALL) & (state.step_count < _MAX_NEWTON_STEPS)
        return _HingeState(point + length * step, remaining, state.step_count + 1, is_running)

    initial = _HingeState(jnp.zeros(len(ridge)), 1.0 * mask, jnp.zeros((), int), mask.any())
    return lax.while_loop(lambda state: state.is_running, take_newton_step, initial)


class _Round(NamedTuple):
    is_candidate: Array
    separation: Separation
    is_running: Array


def find_separation(contrasts: Contrasts, is_used: Array, free: Array, noise: Array) -> Separation:
    """Find a direction in which the used contrasts that are not candidates stay 0.

    If no direction gives every candidate a margin of 1, the shortfalls at the least-squares optimum
    weight a combination of contrasts that is always 0. None of those can be positive, by Gordan's
    theorem, so they stop being candidates. `noise` is the squared rounding error of each column.
    """
    layout = contrasts.layout
    summation_errors = as_matrix(contrasts.x).bound_summation_errors(layout.has_intercept)

    def run_round(state: _Round) -> _Round:
        is_tied = is_used & ~state.is_candidate
        gram = contrasts.sum_products(is_tied, jnp.zeros(is_tied.shape))[0]
        total_noise = (noise + _ENTRY_NOISE) * (1 + is_tied.sum())
        total_noise += jnp.resize(summation_errors, free.shape) * jnp.diag(gram)
        is_dependent, vectors = find_null_space(gram, free, total_noise, layout.diagonal_block)
        hinge = _minimize_hinge(
            contrasts, state.is_candidate, vectors, is_dependent, _RIDGE + 4 * noise
        )
        tie_margin = jnp.sqrt((_TIE_TOLERANCE**2 + 100 * noise) @ hinge.point**2)
        direction = hinge.point / jnp.clip(tie_margin, _MIN_TIE_MARGIN, _MAX_SHORTFALL)
        return _Round(
            state.is_candidate & (hinge.shortfalls < _MIN_SHORTFALL),
            Separation(direction, is_dependent, vectors @ generate_irregular_values(len(free))),
            hinge.shortfalls.max() > _MAX_SHORTFALL,
        )

    zeros = jnp.zeros(len(free))
    initial = _Round(contrasts.is_candidate, Separation(zeros, free, zeros), jnp.array(True))
    return lax.while_loop(lambda state: state.is_running, run_round, initial).separation
