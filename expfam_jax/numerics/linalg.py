"""Factorisations and inverses of one matrix, which stay fast when mapped over many small ones."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ..backend.platforms import get_tuning
from ..backend.precision import EPSILON
from ..backend.primitives import Primitive, create_primitive
from ..backend.reductions import sum_entries
from ..backend.trees import Tree, sum_terms

# A row is linearly dependent if a smaller fraction of its norm is orthogonal to the earlier rows.
_RANK_TOLERANCE = 1e-14


def get_diagonal(matrix: Array) -> Array:
    """As a strided slice, which XLA fuses with its uses. `jnp.diag` compiles a gather."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def compute_cholesky(matrix: Array) -> Array:
    """The lower factor of the symmetric part. It contains NaN unless that is positive definite."""
    size = len(matrix)
    if size > get_tuning().unrolled_matrix_size:
        return jnp.linalg.cholesky(matrix)
    rest, columns = (matrix + matrix.T) / 2, []
    for j in range(size):
        columns.append(jnp.where(jnp.arange(size) >= j, rest[j], 0.0) / jnp.sqrt(rest[j, j]))
        rest = rest - jnp.outer(columns[-1], columns[-1])
    return jnp.stack(columns, axis=1)


def factorize_gram_matrix(rows: Array) -> Array:
    """The Cholesky factor of rows · rowsᵀ, which is never formed. NaN if the rows are dependent."""
    upper = jnp.linalg.qr(rows.T, mode="r")
    diagonal = jnp.diag(upper)
    is_independent = jnp.abs(diagonal) > _RANK_TOLERANCE * jnp.linalg.norm(rows, axis=1)
    return jnp.tril(upper.T * jnp.where(is_independent, jnp.sign(diagonal), jnp.nan))


def solve_lower(factor: Array, target: Array) -> Array:
    """L⁻¹b, for a vector or a matrix b."""
    if len(factor) > get_tuning().unrolled_matrix_size:
        return solve_triangular(factor, target, lower=True)
    rows: list[Array] = []
    for i in range(len(factor)):
        rows.append((target[i] - sum(factor[i, j] * rows[j] for j in range(i))) / factor[i, i])
    return jnp.stack(rows)


def compute_whitening(matrix: Array) -> Array:
    """The upper triangular W with WᵀMW = I. It contains NaN unless M is positive definite."""
    size, tuning = len(matrix), get_tuning()
    if size > tuning.eliminated_whitening_size:
        return solve_lower(compute_cholesky(matrix), jnp.eye(size)).T
    index = jnp.arange(size)

    def eliminate_column(j: Array, table: Array) -> Array:
        """The column operations that turn M into its Cholesky factor turn I into W."""
        column = lax.dynamic_index_in_dim(table, j, 1, False, allow_negative_indices=False)
        column /= jnp.sqrt(lax.dynamic_index_in_dim(column, j, allow_negative_indices=False))
        reduced = jnp.where(index > j, table - column[:, None] * column[:size], table)
        return jnp.where(index == j, column[:, None], reduced)

    return lax.fori_loop(0, size, eliminate_column, jnp.vstack([matrix, jnp.eye(size)]))[size:]


def compute_lower_whitening(matrix: Array) -> Array:
    """The lower triangular W with WᵀMW = I, which is the Cholesky factor of M⁻¹."""
    inverse = solve_lower(compute_cholesky(matrix[::-1, ::-1]), jnp.eye(len(matrix)))
    return inverse.T[::-1, ::-1]


def multiply_vector(matrix: Array, vector: Array) -> Array:
    if len(vector) > get_tuning().unrolled_matrix_size:
        return matrix @ vector
    return sum_terms(matrix[:, j] * vector[j] for j in range(len(vector)))


def whiten_matrix(factor: Array, matrix: Array) -> Array:
    """L⁻¹ M L⁻ᵀ, for a symmetric M."""
    return solve_lower(factor, solve_lower(factor, matrix).T)


def compute_triangular_log_det(factor: Array) -> Array:
    return sum_entries(jnp.log(get_diagonal(factor)))


def multiply_by_i(x: Array) -> Array:
    """i · x, where the first axis of `x` alternates real and imaginary parts."""
    return jnp.stack([-x[1::2], x[::2]], 1).reshape(x.shape)


def extract_circular_part(matrix: Array) -> Array:
    """The part of a real `matrix` that commutes with `multiply_by_i`."""
    return (matrix + multiply_by_i(multiply_by_i(matrix).T).T) / 2


@jax.custom_jvp
def invert_with_log_det(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the log-determinant of a positive definite matrix's symmetric part.

    Derivatives of every order are matrix products, far cheaper than those of a Cholesky factor.
    """
    factor = compute_cholesky(matrix)
    inverse_factor = solve_lower(factor, jnp.eye(len(matrix), dtype=matrix.dtype))
    return inverse_factor.T @ inverse_factor, 2 * compute_triangular_log_det(factor)


@invert_with_log_det.defjvp
def _differentiate_inverse_with_log_det(primals: tuple[Array], tangents: tuple[Array]) -> Tree:
    inverse, log_det = invert_with_log_det(*primals)
    change = (tangents[0] + tangents[0].T) / 2
    return (inverse, log_det), (-(inverse @ change @ inverse), jnp.sum(inverse * change))


def compute_log_det(matrix: Array) -> Array:
    """Of a positive definite matrix, for a caller that does not need the inverse."""
    if len(matrix) > get_tuning().eliminated_matrix_size:
        return invert_with_log_det(matrix)[1]
    # Unrolled elimination vectorises over a batch, whereas LAPACK takes one matrix at a time. Its
    # derivatives compile in half the time of a Cholesky factor's.
    log_det = jnp.zeros(())
    while len(matrix):
        pivot, column = matrix[0, 0], matrix[1:, 0]
        log_det += jnp.log(pivot)
        matrix = matrix[1:, 1:] - column[:, None] * column / pivot
    return log_det


def restrict_to_free(matrix: Array, free: Array) -> Array:
    """`matrix`, with the identity's rows and columns for the coordinates that are not `free`."""
    return jnp.where(free[:, None] & free, matrix, jnp.eye(len(free)))


def make_pivot_positive(pivot: Array, scale: Array) -> Array:
    """|pivot|, but at least the rounding error of `scale`, and never zero."""
    size = jnp.maximum(jnp.abs(pivot), EPSILON * jnp.abs(scale))
    return jnp.where(size == 0, 1.0, size)


def _apply_sweep(table: Array, column: Array, is_pivot: Array, pivot: Array) -> Array:
    """One step of Gauss-Jordan elimination on a symmetric `table`. Trailing axes are a batch."""
    scaled = jnp.where(is_pivot, -1.0, column) / pivot
    swept = jnp.where(is_pivot[:, None], scaled, table - column[:, None] * scaled)
    return jnp.where(is_pivot, scaled[:, None], swept)


def invert_by_sweeping(
    matrix: Array, free: Array, threshold: float | None = None
) -> tuple[Array, Array]:
    """The inverse of the `free` block of a symmetric matrix, and the pivots.

    A coordinate whose pivot is at most `threshold` times its diagonal entry depends on earlier
    ones. It is skipped, and its pivot is zero.
    """
    index, diagonal = jnp.arange(len(matrix)), jnp.where(free, jnp.diag(matrix), 1.0)

    def apply_pivot(table: Array, i: Array) -> tuple[Array, Array]:
        column = table[i]
        is_used = jnp.array(True) if threshold is None else column[i] > threshold * diagonal[i]
        swept = _apply_sweep(table, column, index == i, make_pivot_positive(column[i], diagonal[i]))
        return jnp.where(is_used, swept, table), jnp.where(is_used, column[i], 0.0)

    mask = jnp.outer(free, free)
    table, pivots = lax.scan(apply_pivot, jnp.where(mask, matrix, jnp.diag(diagonal)), index)
    if threshold is not None:
        mask &= jnp.outer(pivots > 0, pivots > 0)
    return jnp.where(mask, -table, 0.0), pivots


def _invert_batch(matrices: Array) -> Array:
    size, tuning = matrices.shape[-1], get_tuning()
    stack = matrices.reshape(math.prod(matrices.shape[:-2]), size, size)
    if size > tuning.eliminated_matrix_size:
        return jax.vmap(invert_with_log_det)(stack)[0].reshape(matrices.shape)
    # The elimination vectorises along the last axis, so the batch goes there.
    table, index = jnp.moveaxis(stack, 0, -1), jnp.arange(size)[:, None]

    def apply_pivot(i: Array, table: Array) -> Array:
        column = table[i]
        return _apply_sweep(table, column, index == i, jnp.where(column[i] > 0, column[i], jnp.nan))

    table = lax.fori_loop(0, size, apply_pivot, table, unroll=tuning.unrolled_loop_length)
    return jnp.moveaxis(-table, -1, 0).reshape(matrices.shape)


def _differentiate_inverse(tangent: Array, matrix: Array) -> Array:
    inverse = _inverse_p.bind(matrix)
    return -(inverse @ tangent @ inverse)


def _batch_inverse(_: int, inputs: Sequence[Array], axes: Tree) -> tuple[Array, int | None]:
    if axes[0] is None:
        return _inverse_p.bind(*inputs), None
    return _inverse_p.bind(jnp.moveaxis(inputs[0], axes[0], 0)), 0


# As a primitive, it receives the whole batch under `vmap`.
_inverse_p: Primitive = create_primitive(
    "definite_inverse", _invert_batch, lambda m: m, _batch_inverse, [_differentiate_inverse]
)


def invert_free_block(matrix: Array, free: Array) -> Array:
    """The inverse of the `free` block, padded with zeros. NaN unless it is positive definite."""
    return jnp.where(free[:, None] & free, _inverse_p.bind(restrict_to_free(matrix, free)), 0.0)
