"""The symmetry of a family of matrices under linear maps of their rows and of their columns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.trees import Tree, select_tree
from ..numerics import linalg
from .kronecker import get_matrix_shape
from .matrix_symmetries import DIFFUSE_VARIANCE, SINGULAR_VARIANCE
from .supports import Support
from .symmetries import Average, Standardization, Symmetry, ToNatural, Values, map_by_name

type _Pair = tuple[Array, Array]

# The alternating updates stop when log det(U ⊗ V) decreases by less than this. If there is no
# estimate it decreases at a constant rate, until a factor is singular to rounding.
_MIN_LOG_DET_DECREASE = 1e-7
_MAX_SWEEP_COUNT = 2000


class TwoSidedStandardization(Standardization):
    """x = shift + L z Rᵀ, where `scale` is the pair of lower triangular matrices (L, R)."""

    __slots__ = ()

    @property
    @override
    def is_matrix(self) -> bool:
        return True

    @override
    def to_standard(self, x: Array) -> Array:
        rows, columns = _split_by_axis(self)
        return columns.to_standard(rows.to_standard(Standardization(self.shift).to_standard(x)).T).T

    @override
    def apply_scale(self, z: Array) -> Array:
        rows, columns = _split_by_axis(self)
        return columns.apply_scale(rows.apply_scale(z).T).T


def _split_by_axis(standardization: Standardization) -> tuple[Standardization, Standardization]:
    """The linear maps of the rows and of the columns. A scalar `scale` belongs to the rows."""
    scale = standardization.scale
    rows, columns = scale if isinstance(scale, tuple) else (scale, None)
    return Standardization(None, rows), Standardization(None, columns)


def _factorize_covariances(shift: Array, covariances: _Pair) -> Standardization:
    factors: Tree = tuple(map(linalg.compute_cholesky, covariances))
    return TwoSidedStandardization(shift, factors)


def _map_moments(function: Callable[[Array], Array], mean: _Pair) -> _Pair:
    """E[T] of an affine `function` of x."""
    first, second = mean
    offset, apply_linear = jax.linearize(function, jnp.zeros_like(first))
    for _ in range(2):
        second = jax.vmap(apply_linear)(second.reshape(-1, *first.shape)).reshape(second.shape).T
    cross = jnp.outer(apply_linear(first) + offset / 2, offset)
    return function(first), second + cross + cross.T


def _contract_columns(second_moment: Array, column_precision: Array) -> Array:
    """E[x P xᵀ], from the `second_moment` of x with the axes (row, row, column, column)."""
    return jnp.tensordot(second_moment, column_precision)


def _arrange_by_axis(matrix: Array, shape: Shape) -> Array:
    return matrix.reshape(shape * 2).transpose(0, 2, 1, 3)


class _Sweep(NamedTuple):
    covariances: _Pair
    log_det: Array
    decrease: Array
    sweep_count: Array | int


def estimate_axis_covariances(
    covariance: Array, shape: Shape, rows: Array | None = None, columns: Array | None = None
) -> _Pair:
    """The U and V whose Kronecker product best fits `covariance`, by Gaussian likelihood.

    Each is estimated in turn, given the other (Dutilleul, 1999). `rows` fixes U, and `columns`
    fixes V. If neither is given, V₀₀ is 1.
    """
    blocks, (row_count, column_count) = _arrange_by_axis(covariance, shape), shape

    def run_sweep(old: _Sweep) -> _Sweep:
        u, v = old.covariances
        row_precision, row_log_det = linalg.invert_with_log_det(u)
        if columns is None:
            v = jnp.tensordot(row_precision, blocks) / row_count
        column_precision, column_log_det = linalg.invert_with_log_det(v)
        if rows is None:
            u = _contract_columns(blocks, column_precision) / column_count
        log_det = column_count * row_log_det + row_count * column_log_det
        return _Sweep((u, v), log_det, old.log_det - log_det, old.sweep_count + 1)

    def is_running(sweep: _Sweep) -> Array:
        return (sweep.decrease > _MIN_LOG_DET_DECREASE) & (sweep.sweep_count < _MAX_SWEEP_COUNT)

    start = (
        jnp.eye(row_count) if rows is None else rows,
        jnp.eye(column_count) if columns is None else columns,
    )
    infinity = jnp.full((), jnp.inf, float)
    u, v = lax.while_loop(is_running, run_sweep, _Sweep(start, infinity, infinity, 0)).covariances
    return (u * v[0, 0], v / v[0, 0]) if rows is None and columns is None else (u, v)


@dataclasses.dataclass(frozen=True)
class Kronecker(Symmetry):
    """A family of matrices, whose T is (x, outer(x, x)), is closed under x → a + BxCᵀ.

    Its covariance is U ⊗ V. It depends only on that product, so a fit of both factors holds the
    first entry of V fixed.

    Args:
        location: the name of the parameter that is transformed as x is.
        row_covariance: the name of U, which becomes BUBᵀ.
        column_covariance: the name of V, which becomes CVCᵀ.
    """

    location: str = dataclasses.field()
    row_covariance: str = dataclasses.field()
    column_covariance: str = dataclasses.field()

    has_center = True

    @property
    def matrix_parameter_names(self) -> set[str]:
        return {self.location, self.row_covariance, self.column_covariance}

    def _get_covariances(self, values: Values) -> _Pair:
        return values[self.row_covariance], values[self.column_covariance]

    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        loc, (u, v) = values[self.location], self._get_covariances(values)
        identities = {self.row_covariance: jnp.eye(len(u)), self.column_covariance: jnp.eye(len(v))}
        standard = values | identities | {self.location: jnp.zeros_like(loc)}
        return _factorize_covariances(loc, (u, v)), to_natural(standard)

    def standardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        rows, columns = _split_by_axis(standardization)
        functions = {
            self.location: standardization.to_standard,
            self.row_covariance: lambda u: rows.to_standard(rows.to_standard(u).T),
            self.column_covariance: lambda v: columns.to_standard(columns.to_standard(v).T),
        }
        return map_by_name(values, functions)

    def unstandardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        rows, columns = _split_by_axis(standardization)
        functions = {
            self.location: standardization.from_standard,
            self.row_covariance: rows.unstandardize_covariance,
            self.column_covariance: columns.unstandardize_covariance,
        }
        return map_by_name(values, functions)

    def unstandardize_mean(self, standardization: Standardization, mean: Tree) -> Tree:
        return _map_moments(standardization.from_standard, mean)

    def compute_log_jacobian(
        self, standardization: Standardization, event_shape: Shape
    ) -> Array | float:
        rows, columns = _split_by_axis(standardization)
        compute, (row_count, column_count) = super().compute_log_jacobian, event_shape
        by_rows, by_columns = compute(rows, (row_count,)), compute(columns, (column_count,))
        return column_count * by_rows + row_count * by_columns

    def compute_summary_loss(self, values: Values, mean: Tree) -> tuple[Array, Array]:
        # This is log |det dx/dz| + E|z|²/2. It takes (np)² operations, where A takes (np)³.
        loc, (first, second) = values[self.location], mean
        (row_precision, row_log_det), (column_precision, column_log_det) = map(
            linalg.invert_with_log_det, self._get_covariances(values)
        )
        square = _contract_columns(_arrange_by_axis(second, loc.shape), column_precision)
        terms = jnp.array(
            [
                jnp.sum(row_precision * square),
                jnp.sum((row_precision @ loc @ column_precision) * (loc - 2 * first)),
                loc.shape[1] * row_log_det,
                loc.shape[0] * column_log_det,
            ]
        )
        # The quadratic form cancels by the condition number of each precision.
        conditioning = jnp.abs(row_precision).sum() * jnp.abs(column_precision).sum()
        return terms.sum() / 2, jnp.abs(terms).sum() + conditioning * jnp.abs(second).max()

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        # `refine_standardization` whitens the summary, which costs less than whitening the data.
        center, magnitude = average(lambda x: (x, jnp.abs(x).mean()))
        return Standardization(center, jnp.where(magnitude > 0, magnitude, 1.0))

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [2, 0]

    def refine_standardization(
        self, standardization: Standardization, mean: Tree, fixed_params: Values
    ) -> tuple[Standardization, Tree, Array]:
        first, second = lax.stop_gradient(mean)
        fixed = lax.stop_gradient(self.standardize_parameters(standardization, fixed_params))
        center = fixed.get(self.location, first)
        known = [fixed.get(name) for name in (self.row_covariance, self.column_covariance)]
        covariance = second - jnp.outer(first, first) + jnp.outer(first - center, first - center)
        u, v = estimate_axis_covariances(covariance, first.shape, *known)
        # Each entry's variance, given the others, must exceed the rounding error of its square.
        by_row, by_column = (jnp.diag(linalg.invert_with_log_det(m)[0]) for m in (u, v))
        precisions = jnp.outer(by_row, by_column)
        has_full_rank = jnp.all(SINGULAR_VARIANCE * jnp.diag(second) * precisions.ravel() < 1)
        has_full_rank |= all(matrix is not None for matrix in known)
        covariances = select_tree(has_full_rank, (u, v), (jnp.eye(len(u)), jnp.eye(len(v))))
        relative = _factorize_covariances(center, covariances)
        rows, columns = _split_by_axis(relative)
        factors: Tree = standardization.apply_scale(jnp.asarray(rows.scale)), columns.scale
        refined = TwoSidedStandardization(standardization.from_standard(center), factors)
        return refined, _map_moments(relative.to_standard, mean), has_full_rank

    def remove_whitening(
        self, standardization: Standardization, mean: Tree
    ) -> tuple[Standardization, Tree]:
        factors: Tree = standardization.scale
        scales: Tree = tuple(jnp.diag(jnp.linalg.norm(factor, axis=1)) for factor in factors)
        entrywise = TwoSidedStandardization(None, scales)
        mean = _map_moments(lambda z: entrywise.to_standard(standardization.apply_scale(z)), mean)
        return standardization._replace(scale=scales), mean

    def compute_observation_mean(self, values: Values, standard_mean: Array) -> Array:
        # z is invariant under rotations, so its mean is 0, and its covariance is a multiple of I.
        return values[self.location]

    def compute_observation_variances(
        self, values: Values, compute_covariance: Callable[[int, int], Array]
    ) -> Array:
        by_row, by_column = map(linalg.get_diagonal, self._get_covariances(values))
        return compute_covariance(0, 0) * jnp.outer(by_row, by_column)

    def make_diffuse(self, values: Values) -> Values:
        return map_by_name(
            values, {self.row_covariance: lambda sigma: DIFFUSE_VARIANCE * jnp.eye(len(sigma))}
        )

    def exclude_redundant(self, masks: Values) -> Values:
        if self.row_covariance not in masks:
            return masks
        return map_by_name(masks, {self.column_covariance: lambda mask: mask.at[0, 0].set(False)})

    def implies_curved_family(self, size: int | None) -> bool:
        return min(get_matrix_shape(size)) > 1
