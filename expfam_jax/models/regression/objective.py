"""The objective of a regression with any number of linear predictors.

A `Response` gives one row's loss as a function of its predictors. A `Predictor` maps its own
coordinates to a value in each row. The `Objective` sums the gradient and the blocks of the Hessian
over the rows. A new kind of regression needs only a new `Response`.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import compute_if_any
from ...backend.jaxprs import call_unless_differentiated
from ...backend.trees import Tree, pytree, select_tree, static_field, sum_terms
from ...domains.symmetries import Values
from ...numerics.l1_breakpoints import L1Breakpoints
from ...numerics.linalg import get_diagonal
from .data import Layout, RegressionData, ValueCounts, map_rows, sum_weights
from .design import Design
from .operators import LinearOperator
from .penalty import Penalty

# A row with a larger loss is treated as outside the domain, since its derivatives may overflow.
_MAX_LOSS = 1e100
# A smaller squared coordinate is on the boundary at 0. Derivatives still keep their digits there.
BOUNDARY_TOLERANCE = 1e-9

# The blocks (i, j), with i ≤ j, of a symmetric matrix over the predictors. An absent block is 0.
type Blocks = dict[tuple[int, int], Array]


class Row(NamedTuple):
    """One observation; or several, along the first axis of each array."""

    fixed_params: Values
    y: Tree
    predictors: tuple[Array, ...]


class Loss(NamedTuple):
    """A negative log-likelihood with its derivatives, keyed by the indices of the predictors."""

    value: Array
    magnitude: Array  # Of the terms that cancel in `value`.
    gradient: dict[int, Array]
    observed: Blocks  # The Hessian. A block that equals the one in `expected` may be absent.
    # The Fisher information. An absent diagonal block is replaced by the Hessian's, made definite.
    expected: Blocks


class Response(abc.ABC):
    """A model for one row's y, given its predictors. Only `compute_loss` is required.

    A subclass is a pytree, whose leaves are the arrays that all rows share.
    """

    @abc.abstractmethod
    def compute_loss(self, row: Row) -> tuple[Array, Array]:
        """The negative log-likelihood, and the magnitude of the terms that cancel in it.

        The loss is NaN or infinite for predictors that are outside the domain.
        """

    def differentiate_loss(self, row: Row) -> Loss:
        def compute_gradient(predictors: Tree) -> tuple[Tree, Tree]:
            values, gradient = jax.value_and_grad(
                lambda z: self.compute_loss(row._replace(predictors=z)), has_aux=True
            )(predictors)
            return gradient, (*values, dict(enumerate(gradient)))

        hessian, lower_orders = jax.jacfwd(compute_gradient, has_aux=True)(row.predictors)
        pairs = itertools.combinations_with_replacement(range(len(hessian)), 2)
        return Loss._make([*lower_orders, {(i, j): hessian[i][j] for i, j in pairs}, {}])

    def differentiate_log_base(self, fixed_params: Values, y: Tree, *later: Array) -> Loss | None:
        """Any term of the log-likelihood that the loss omits, and that depends only on the `later`
        predictors. It is summed separately, over the objective's `value_counts` if it has any.
        """
        return None

    def compute_precision(self, fixed_params: Values) -> Array | float:
        """A factor of one row's loss that does not depend on the predictors."""
        return 1.0

    def is_valid_row(self, row: Row) -> Array:
        return jnp.abs(self.compute_loss(row)[0]) < _MAX_LOSS

    def to_shape_params(self, predictors: Sequence[Array] | Array) -> Values:
        """The parameters that a prior sees, from the intercept-only predictors after the first."""
        return {}

    def exclude_reference_class(self, free: Array, column_count: int | None) -> Array:
        """Clear the entries of the mask `free` that are redundant in the first columns."""
        return free

    def with_barrier(self, strength: Array) -> Self:
        """The response with a barrier at the constraints, if it `needs_barrier`."""
        return self

    @property
    def has_free_dispersion(self) -> bool:
        """Whether the loss is at a dispersion of 1, and the true dispersion is unknown."""
        return False

    @property
    def has_fisher_information(self) -> bool:
        """Whether `differentiate_loss` gives it. If not, the sums have the Hessian in its place."""
        return False

    @property
    def is_hessian_expected(self) -> bool:
        """Whether the Hessian equals the Fisher information."""
        return False

    @property
    def has_domain_constraints(self) -> bool:
        """Whether some predictors are outside the domain."""
        return False

    @property
    def needs_barrier(self) -> bool:
        """Whether the minimum may lie on a domain constraint, at which the loss is finite."""
        return False

    @property
    def has_boundary_at_zero(self) -> bool:
        """Whether the last predictor is an intercept, whose 0 stands for an infinite parameter."""
        return False


@pytree
class ColumnPredictor:
    """origin + scale · Zu, for the standardised columns Z and the coordinates u.

    If `origin` has the shape (k,), this is k predictors on one design.
    """

    design: Design
    origin: Array
    scale: Array
    columns: LinearOperator | None = None  # Z, once `bind_rows` has computed it.

    @property
    def coef_shape(self) -> tuple[int, ...]:
        return (*self.origin.shape, len(self.design.basis))

    @property
    def size(self) -> int:
        return math.prod(self.coef_shape)

    def bind_rows(self, x: Array, layout: Layout) -> Self:
        if self.columns is not None:
            return self
        columns = self.design.standardize_columns(x, layout)
        return dataclasses.replace(self, columns=columns)

    def get_columns(self) -> LinearOperator:
        assert self.columns is not None
        return self.columns

    def get_free_mask(self) -> Array:
        return jnp.broadcast_to(~self.design.is_aliased, self.coef_shape)

    def to_coef(self, coordinates: Array) -> Array:
        """The coefficients of the centred columns, without `origin`."""
        return self.design.apply_basis(self.scale * coordinates.reshape(self.coef_shape))

    def apply_columns(self, coordinates: Array) -> Array:
        return self.get_columns() @ coordinates.reshape(self.coef_shape).T

    def compute_values(self, coordinates: Array) -> Array:
        return self.origin + self.apply_columns(self.scale * coordinates)

    def substitute_unused(self, is_used: Array, values: Array, safe_value: Array) -> Array:
        return map_rows(lambda flag, z: jnp.where(flag, z, safe_value), is_used, values)

    def reset_unless(self, condition: Array) -> Self:
        origin, scale = _reset_unless(condition, (self.origin, self.scale))
        return dataclasses.replace(self, origin=origin, scale=scale)

    def sum_rows(self, weights: Array, values: Array) -> Array:
        """Σ w · `values` ⊗ z."""
        return (jnp.moveaxis(values, 0, -1) * weights) @ self.get_columns()

    def sum_gram(self, weights: Array, values: Array, layout: Layout) -> Array:
        """Σ w · `values` ⊗ zzᵀ."""
        return self.get_columns().sum_gram((values.T * weights).T, layout)

    def sum_cross(self, weights: Array, values: Array, other: Predictor) -> Array:
        """Σ w · `values` ⊗ uzᵀ, for the columns u of `other`. An intercept's u has no axis."""
        return other.sum_against(jnp.moveaxis(values, 0, -1) * weights, self.get_columns())

    def sum_against(self, weights: Array, columns: LinearOperator) -> Array:
        """Σ w ⊗ zuᵀ, for the rows u of `columns` and `weights` of shape (..., n)."""
        return self.get_columns().sum_cross(weights, columns)

    def sum_groups(self, values: Array, codes: Array, group_count: int) -> Array:
        """Σ `values` ⊗ z in each group, of shape (group_count, size)."""
        return self.get_columns().sum_groups(values, codes, group_count).reshape(group_count, -1)

    def compute_quadratic_forms(self, matrix: Array, other: Predictor) -> Array:
        """Each row's zᵀMu, for the columns u of `other`. Each side with classes adds an axis."""
        if not isinstance(other, ColumnPredictor):
            return self.apply_columns(matrix)
        blocks = matrix.reshape(*self.coef_shape, *other.coef_shape)
        blocks = jnp.moveaxis(blocks, self.origin.ndim, -2)
        columns = None if other is self else other.get_columns()
        return self.get_columns().compute_quadratic_forms(blocks, columns)


@pytree
class InterceptPredictor:
    """A predictor that is its one coordinate. All rows share it, and any work on it alone."""

    size: ClassVar[int] = 1
    coef_shape: ClassVar[tuple[int, ...]] = (1,)
    scale: ClassVar[float] = 1.0

    def bind_rows(self, x: Array, layout: Layout) -> Self:
        return self

    def get_free_mask(self) -> Array:
        return jnp.ones(1, bool)

    def compute_values(self, coordinates: Array) -> Array:
        return coordinates

    def substitute_unused(self, is_used: Array, values: Array, safe_value: Array) -> Array:
        return values

    def reset_unless(self, condition: Array) -> Self:
        return self

    def sum_rows(self, weights: Array, values: Array) -> Array:
        return jnp.tensordot(weights, values, 1)

    def sum_gram(self, weights: Array, values: Array, layout: Layout) -> Array:
        return (weights @ values)[None, None]

    def sum_cross(self, weights: Array, values: Array, other: Predictor) -> Array:
        return other.sum_rows(weights, values)

    def sum_against(self, weights: Array, columns: LinearOperator) -> Array:
        return weights @ columns

    def sum_groups(self, values: Array, codes: Array, group_count: int) -> Array:
        return jax.ops.segment_sum(values, codes, group_count)[:, None]

    def compute_quadratic_forms(self, matrix: Array, other: Predictor) -> Array:
        if isinstance(other, ColumnPredictor):
            return other.compute_quadratic_forms(matrix.T, self)
        return matrix[0]


type Predictor = ColumnPredictor | InterceptPredictor
type Predictors = tuple[ColumnPredictor, *tuple[Predictor, ...]]


def _reset_unless(condition: Array, tree: Tree) -> Tree:
    return select_tree(condition, tree, jax.tree.map(jnp.ones_like, tree))


def sum_blocks(
    predictors: Sequence[Predictor], weights: Array, blocks: Blocks, layout: Layout
) -> Blocks:
    """Convert each row's blocks from the predictors to their coordinates, and sum them."""

    def sum_block(i: int, j: int, values: Array) -> Array:
        left, right = predictors[i], predictors[j]
        if i == j:
            return left.scale**2 * left.sum_gram(weights, values, layout)
        sums = left.sum_cross(weights, values, right)
        sums = sums.reshape(-1, right.size, left.coef_shape[-1]).swapaxes(1, 2)
        return left.scale * right.scale * sums.reshape(left.size, right.size)

    return {(i, j): sum_block(i, j, values) for (i, j), values in blocks.items()}


def assemble_blocks(predictors: Sequence[Predictor], blocks: Blocks) -> Array:
    def get_block(i: int, j: int) -> Array:
        if (min(i, j), max(i, j)) not in blocks:
            return jnp.zeros((predictors[i].size, predictors[j].size))
        return blocks[i, j] if i <= j else blocks[j, i].T

    indices = range(len(predictors))
    return jnp.block([[get_block(i, j) for j in indices] for i in indices])


def _subtract_entries[Key](left: dict[Key, Array], right: dict[Key, Array]) -> dict[Key, Array]:
    return left | {key: left[key] - value for key, value in right.items()}


def make_semidefinite(matrix: Array) -> Array:
    """The symmetric matrix with the absolute values of these eigenvalues."""
    if len(matrix) == 1:
        return jnp.abs(matrix)
    # The rounding error of a large entry would otherwise exceed the small eigenvalues.
    scale = jnp.sqrt(jnp.maximum(jnp.abs(get_diagonal(matrix := lax.stop_gradient(matrix))), 1.0))
    values, vectors = jnp.linalg.eigh(matrix / scale / scale[:, None])
    vectors *= scale[:, None]
    return vectors * jnp.abs(values) @ vectors.T


class Sums(NamedTuple):
    """An objective and its derivatives. Hessians that were not requested are 0."""

    value: Array
    magnitude: Array
    gradient: Array
    observed: Array
    expected: Array


class Chunk(NamedTuple):
    """Some rows, evaluated at a point. Excluded rows hold the objective's `safe_row`."""

    predictors: Predictors  # Bound to these rows.
    weights: Array  # The frequency weights, times any fixed precision.
    rows: Row


def _select_rows(is_used: Array, safe: Row, chunk: Chunk) -> tuple[Array, Row]:
    """The weights and the rows of `chunk`, with 0 and `safe` in each row that is not used."""
    fixed_params, y = map_rows(
        lambda flag, inputs: select_tree(flag, inputs, (safe.fixed_params, safe.y)),
        is_used,
        (chunk.rows.fixed_params, chunk.rows.y),
    )
    triples = zip(chunk.predictors, chunk.rows.predictors, safe.predictors, strict=True)
    values = tuple(p.substitute_unused(is_used, z, safe_z) for p, z, safe_z in triples)
    return jnp.where(is_used, chunk.weights, 0.0), Row(fixed_params, y, values)


def _select_weighted_rows(_: Response, safe: Row, chunk: Chunk) -> tuple[Array, Row]:
    return _select_rows(chunk.weights > 0, safe, chunk)


def _select_valid_rows(response: Response, safe: Row, chunk: Chunk) -> tuple[Array, Row]:
    """This also keeps a valid row with a weight of 0, since it has a derivative in that weight."""
    response, rows = lax.stop_gradient((response, chunk.rows))
    is_used = chunk.weights > 0
    is_used = compute_if_any(~is_used, lambda: map_rows(response.is_valid_row, rows), is_used)
    return _select_rows(is_used, safe, chunk)


class Dispersion(NamedTuple):
    """The dispersion that an objective estimates together with the coefficients."""

    value: Array | float = 1.0
    precision: Array | float = 1.0  # The factor of the likelihood's sums in the objective.
    floor_ratio: Array | float = 1.0  # The deviance divided by its floor, if that is less than 1.


@pytree
class Objective:
    """The negative log-posterior of one fit, divided by `divisor`.

    A point holds the coordinates of each predictor in turn.
    """

    data: RegressionData
    response: Response
    predictors: Predictors
    safe_row: Row  # A valid row, which replaces each excluded one.
    divisor: Array  # It gives the objective a curvature near 1.
    weight: Array  # The total of the weights, without a derivative.
    layout: Layout = static_field()
    penalty: Penalty | None = None  # On the first predictor's slopes, and any shape parameters.
    value_counts: ValueCounts | None = None
    prior_weight: Array | None = None  # Multiplies the log-prior, in the search for another mode.
    later_penalties: tuple[Penalty | None, ...] = ()  # On the slopes of the other predictors.

    has_joint_dispersion: ClassVar[bool] = False

    @property
    def main(self) -> ColumnPredictor:
        return self.predictors[0]

    @property
    def penalties(self) -> dict[int, Penalty]:
        """The penalties, by the index of their predictor."""
        pairs = enumerate((self.penalty, *self.later_penalties))
        return {index: penalty for index, penalty in pairs if penalty is not None}

    @property
    def has_l1(self) -> bool:
        return any(penalty.has_l1 for penalty in self.penalties.values())

    @property
    def is_hessian_expected(self) -> bool:
        """Whether the two Hessians of the whole objective are equal."""
        return self.response.is_hessian_expected and not self.penalties

    @property
    def prior_divisor(self) -> Array:
        return self.divisor if self.prior_weight is None else self.divisor / self.prior_weight

    @property
    def is_likelihood_unbounded(self) -> Array | bool:
        """Whether the likelihood alone is known to have no mode."""
        return False

    @property
    def has_log_concave_prior(self) -> bool:
        return all(penalty.is_log_concave for penalty in self.penalties.values())

    def may_have_several_modes(self, point: Array) -> Array | bool:
        """Whether a penalty can add modes, overall or at a fixed coefficient, near `point`."""
        return not self.has_log_concave_prior

    def _bind_predictors(self, data: RegressionData) -> Tree:
        return tuple(
            predictor.bind_rows(data.get_predictor_data(index).x, self.layout)
            for index, predictor in enumerate(self.predictors)
        )

    def cache_columns(self) -> Self:
        """Standardise the columns once, unless the rows are summed in chunks."""
        if self.layout.chunk_size:
            return self
        return dataclasses.replace(self, predictors=self._bind_predictors(self.data))

    def clear_unless(self, is_valid: Array) -> Self:
        """With no rows unless `is_valid`, so that a failed fit gives shared inputs no NaN."""
        weights = jnp.where(is_valid, self.data.weights, jnp.zeros_like(self.data.weights))
        predictors: Tree = tuple(predictor.reset_unless(is_valid) for predictor in self.predictors)
        return dataclasses.replace(
            self,
            data=self.data._replace(weights=weights),
            response=_reset_unless(is_valid, self.response),
            predictors=predictors,
            divisor=_reset_unless(is_valid, self.divisor),
            weight=_reset_unless(is_valid, self.weight),
        )

    def split_point(self, point: Array) -> list[Array]:
        bounds = itertools.accumulate((p.size for p in self.predictors), initial=0)
        return [point[start:stop] for start, stop in itertools.pairwise(bounds)]

    def find_free_coordinates(self) -> Array:
        masks = [predictor.get_free_mask() for predictor in self.predictors]
        # A prior on the slopes identifies every column but the intercept's.
        column_count = int(self.layout.has_intercept) if self.penalty else None
        masks[0] = self.response.exclude_reference_class(masks[0], column_count)
        return jnp.concatenate([mask.ravel() for mask in masks])

    def evaluate_chunk(self, data: RegressionData, point: Array) -> Chunk:
        predictors = self._bind_predictors(data)
        pairs = zip(predictors, self.split_point(point), strict=True)
        values = [predictor.compute_values(coordinates) for predictor, coordinates in pairs]
        for index in range(len(values)):
            if (offset := data.get_predictor_data(index).offset) is not None:
                values[index] += offset
        chunk = Chunk(predictors, data.weights, Row(data.fixed_params, data.y, tuple(values)))
        weights, rows = call_unless_differentiated(
            _select_weighted_rows, _select_valid_rows, self.response, self.safe_row, chunk
        )
        return Chunk(predictors, weights * self.compute_precisions(rows), rows)

    def compute_precisions(self, rows: Row) -> Array:
        return map_rows(self.response.compute_precision, rows.fixed_params)

    def differentiate_rows(self, rows: Row) -> Loss:
        return map_rows(self.response.differentiate_loss, rows)

    def _differentiate_base(self, rows: Row) -> Loss | None:
        function = self.response.differentiate_log_base
        return map_rows(function, rows.fixed_params, rows.y, *rows.predictors[1:])

    def _sum_loss(self, chunk: Chunk, loss: Loss, with_hessians: bool) -> Loss:
        predictors, weights, _ = chunk
        gradient = {
            i: predictors[i].scale * predictors[i].sum_rows(weights, scores).ravel()
            for i, scores in loss.gradient.items()
        }
        observed, expected = (
            sum_blocks(predictors, weights, blocks if with_hessians else {}, self.layout)
            for blocks in (loss.observed, loss.expected)
        )
        # These are products, since XLA runs a sum slowly once it has fused arithmetic into that.
        return Loss(weights @ loss.value, weights @ loss.magnitude, gradient, observed, expected)

    def _sum_base_by_row(self, chunk: Chunk, with_hessians: bool) -> Loss | None:
        loss = self._differentiate_base(chunk.rows)
        return None if loss is None else self._sum_loss(chunk, loss, with_hessians)

    def _sum_base_by_value(self, chunk: Chunk, with_hessians: bool) -> Loss | None:
        assert self.value_counts is not None
        # The rows were merged only if they share their fixed parameters.
        fixed_params = {name: value[None] for name, value in self.safe_row.fixed_params.items()}

        def sum_block(y: Array, weights: Array) -> Loss | None:
            y = jnp.where(weights > 0, y, self.safe_row.y)
            rows = Row(fixed_params, y, chunk.rows.predictors)
            return self._sum_base_by_row(Chunk(chunk.predictors, weights, rows), with_hessians)

        return self.value_counts.sum_blocks(sum_block)

    def _sum_log_base(self, chunk: Chunk, with_hessians: bool) -> Loss | None:
        sum_by_row, sum_by_value = (
            functools.partial(method, with_hessians=with_hessians)
            for method in (Objective._sum_base_by_row, Objective._sum_base_by_value)
        )
        if self.value_counts is None:
            return sum_by_row(self, chunk)
        # Merged rows have no derivatives in y or the weights.
        return call_unless_differentiated(sum_by_value, sum_by_row, self, chunk)

    def sum_likelihood(
        self, point: Array, *, stride: Array | None = None, with_hessians: bool = True
    ) -> Sums:
        """The data's part of the objective; with a `stride`, its estimate from a sample of rows."""
        likelihood = dataclasses.replace(self, penalty=None, prior_weight=None, later_penalties=())
        return likelihood._sum_likelihood(point, stride, with_hessians)

    # The search, the standard errors and the implicit rule share one trace.
    @functools.partial(jax.jit, static_argnums=3)
    def _sum_likelihood(self, point: Array, stride: Array | None, with_hessians: bool) -> Sums:
        def sum_chunk(data: RegressionData) -> tuple[Array, Loss]:
            chunk = self.evaluate_chunk(data, point)
            loss = self._sum_loss(chunk, self.differentiate_rows(chunk.rows), with_hessians)
            if (base := self._sum_log_base(chunk, with_hessians)) is not None:
                loss = loss._replace(
                    value=loss.value - base.value,
                    magnitude=loss.magnitude + base.magnitude,
                    gradient=_subtract_entries(loss.gradient, base.gradient),
                    observed=_subtract_entries(loss.observed, base.observed),
                )
            return sum_weights(data.weights), loss

        weight, loss = self.data.sum_chunks(sum_chunk, self.layout, 1 if stride is None else stride)
        divisor = self.divisor * (1 if stride is None else weight / self.weight)
        loss = jax.tree.map(lambda part: part / divisor, loss)
        substitutes = loss.observed
        if self.response.has_fisher_information:
            substitutes = {
                (i, j): make_semidefinite(block)
                for (i, j), block in loss.observed.items()
                if i == j and (i, j) not in loss.expected
            }
        return Sums(
            loss.value,
            loss.magnitude,
            jnp.concatenate(jax.tree.leaves(loss.gradient)),
            assemble_blocks(self.predictors, loss.expected | loss.observed),
            assemble_blocks(self.predictors, loss.expected | substitutes),
        )

    def compute_scores(self, chunk: Chunk, sums: Sums) -> list[tuple[Predictor, Array]]:
        """Each predictor, with the derivative of each row's loss in it."""
        scores = self.differentiate_rows(chunk.rows).gradient
        if (base := self._differentiate_base(chunk.rows)) is not None:
            scores = _subtract_entries(scores, base.gradient)
        return [(predictor, scores[i]) for i, predictor in enumerate(chunk.predictors)]

    def compute_row_information(self, chunk: Chunk) -> Blocks:
        """Each row's information about its leading predictors: Fisher's, where that is known."""
        loss = self.differentiate_rows(chunk.rows)
        return loss.expected or loss.observed

    def convert_score_products(self, products: Array, sums: Sums) -> Array:
        """The covariance of the whole objective's gradient, from that of `compute_scores`."""
        return products

    def estimate_dispersion(self, sums: Sums) -> Dispersion:
        return Dispersion()

    def get_column_predictor(self, index: int) -> ColumnPredictor:
        predictor = self.predictors[index]
        assert isinstance(predictor, ColumnPredictor)
        return predictor

    def compute_breakpoints(self) -> L1Breakpoints:
        first = int(self.layout.has_intercept)

        def compute_part(index: int) -> L1Breakpoints:
            if (penalty := self.penalties.get(index)) is None or not penalty.has_l1:
                return L1Breakpoints(*jnp.zeros((2, self.predictors[index].size)))
            (location, rate), predictor = penalty.get_l1_terms(), self.get_column_predictor(index)
            unit = predictor.scale * predictor.design.basis[first:]
            return L1Breakpoints._make(
                jnp.broadcast_to(jnp.pad(values, (first, 0)), predictor.coef_shape).ravel()
                for values in (location / unit, rate * unit / self.prior_divisor)
            )

        parts = map(compute_part, range(len(self.predictors)))
        return L1Breakpoints._make(map(jnp.concatenate, zip(*parts, strict=True)))

    def _compute_prior(self, point: Array) -> Array:
        shape_params = self.response.to_shape_params(point[self.main.size :])

        def compute_part(index: int, penalty: Penalty) -> Array:
            coef = self.get_column_predictor(index).to_coef(self.split_point(point)[index])
            slopes = jnp.atleast_2d(coef)[:, int(self.layout.has_intercept) :]
            return penalty.compute_smooth_part(slopes, shape_params)

        parts = itertools.starmap(compute_part, self.penalties.items())
        value = sum_terms(parts) / self.prior_divisor
        if not self.has_l1:
            return value
        position, strength = self.compute_breakpoints()
        return value + strength @ (jnp.sign(point - position) * (point - position))

    def add_prior(self, sums: Sums, point: Array, *, with_hessians: bool = True) -> Sums:
        """The whole objective, from the likelihood's `sums`."""
        if not self.penalties:
            return sums
        value, gradient = jax.value_and_grad(self._compute_prior)(point)
        sums = sums._replace(
            value=sums.value + value,
            magnitude=sums.magnitude + jnp.abs(value),
            gradient=sums.gradient + gradient,
        )
        if not (with_hessians and any(p.has_smooth_part for p in self.penalties.values())):
            return sums
        hessian = jax.hessian(self._compute_prior)(point)
        # The expected Hessian must be definite, so it omits a prior where that is not concave.
        is_convex = get_diagonal(hessian) >= 0
        convex = jnp.where(is_convex[:, None] & is_convex, hessian, 0.0)
        return sums._replace(observed=sums.observed + hessian, expected=sums.expected + convex)

    def compute_value(self, point: Array) -> Array:
        """The whole objective, without its derivatives."""
        sums = self.sum_likelihood(point, with_hessians=False)
        return self.add_prior(sums, point, with_hessians=False).value
