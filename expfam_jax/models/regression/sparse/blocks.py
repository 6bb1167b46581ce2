"""Rows of a sparse matrix that are padded to one length, and their gathers and scatters."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.accumulators import Accumulator
from ....backend.chunking import map_row_chunks
from ....backend.event_ndims import Matrices
from ....backend.jaxprs import differentiate_as
from ....backend.platforms import get_platform, get_tuning
from ....backend.reductions import reduce_last_axis
from ....backend.summation import SlicedChunks, plan_grouped_sum, sum_in_chunks
from ....backend.trees import Tree, pytree, static_field


class RowBlock(NamedTuple):
    """m of a matrix's n rows, each padded with zeros to k entries (the ELLPACK format).

    The methods take and return c values at once, along a last axis.
    """

    indices: Matrices  # (m, k): the column of each entry.
    values: Matrices  # (m, k)
    rows: Matrices | None  # (m, 1): the increasing indices of the rows. None if they are all n.

    @property
    def width(self) -> int:
        return self.indices.shape[-1]

    def gather_rows(self, array: Array) -> Array:
        """The block's m rows of an array with n."""
        return array if self.rows is None else _gather(array, self.rows[:, 0])

    def add_rows(self, totals: Array, terms: Array) -> Array:
        """Add m rows of `terms` to their rows among the n of `totals`."""
        return totals + terms if self.rows is None else totals.at[self.rows[:, 0]].add(terms)

    def take_rows(self, rows: Array | None) -> RowBlock:
        """A block with these `rows` of the matrix, each of which is 0 unless this block has it."""
        if rows is None:
            assert self.rows is None
            return self
        if self.rows is None:
            return RowBlock(
                _gather(self.indices, rows[:, 0]), _gather(self.values, rows[:, 0]), rows
            )
        index = jnp.searchsorted(self.rows[:, 0], rows[:, 0])
        indices, values, actual = (_gather(array, index) for array in (*self[:2], self.rows))
        return RowBlock(indices, jnp.where(actual == rows, values, 0.0), rows)

    def scale_columns(self, scale: Array) -> RowBlock:
        return self._replace(values=self.values * _gather(scale, self.indices))

    def move_columns(self, destinations: Array) -> RowBlock:
        """Move each column to its entry of `destinations`, or clear it if that is negative."""
        indices = _gather(destinations, self.indices)
        return RowBlock(
            jnp.maximum(indices, 0), jnp.where(indices < 0, 0.0, self.values), self.rows
        )

    def to_dense(self, column_count: int) -> Array:
        rows = jnp.arange(len(self.indices))[:, None]
        return jnp.zeros((len(rows), column_count)).at[rows, self.indices].add(self.values)

    def multiply_matrix(self, matrix: Array) -> Array:
        """The (m, c) product with a (p, c) matrix."""
        return _sum_entries(_gather(matrix, self.indices) * self.values[..., None], 1)

    def sum_rows(self, weights: Array, column_count: int) -> Array:
        """Σ z ⊗ w, of shape (p, c), for `weights` of shape (m, c)."""

        def list_terms(weights: Array, indices: Array, values: Array) -> tuple[Array, Array]:
            return indices, values[..., None] * weights[:, None]

        return _scatter_terms(list_terms, weights, self[:2], self.width, column_count)

    def sum_products(self, weights: Array, other: RowBlock | None, shape: tuple[int, int]) -> Array:
        """Σ zuᵀ ⊗ w, of shape (p, q, c), for the rows u of an `other` block with the same rows.

        Without `other`, it is a matrix whose sum with its transpose is Σ zzᵀ ⊗ w.
        """
        pairs = _Pairs(self, other, shape)

        def list_terms(weights: Array, pairs: _Pairs) -> tuple[Array, Array]:
            indices, products = pairs.list_products()
            return indices, products[..., None] * weights

        def sum_dense_rows(weights: Array, pairs: _Pairs) -> Array:
            left, right = pairs.to_dense()
            return jnp.einsum("mp,mqc->pqc", left, right[..., None] * weights[:, None])

        if pairs.is_dense:
            chunk_size = pairs.choose_dense_chunk_size(weights.shape[1])
            return _sum_chunks(sum_dense_rows, weights, (pairs,), chunk_size, Accumulator())
        totals = _scatter_terms(list_terms, weights, (pairs,), pairs.count, shape[0] * shape[1])
        return totals.reshape(*shape, weights.shape[1])

    def compute_forms(self, matrix: Array, other: RowBlock | None) -> Array:
        """Each row's zᵀMu, of shape (m, c), for a (p, q, c) matrix and `other` as above."""
        pairs = _Pairs(self, other, (matrix.shape[0], matrix.shape[1]))
        leaves, structure = jax.tree.flatten(pairs)
        matrix = matrix + matrix.swapaxes(0, 1) if other is None else matrix

        def compute_chunk(*leaves: Array) -> Array:
            chunk = jax.tree.unflatten(structure, leaves)
            if pairs.is_dense:
                left, right = chunk.to_dense()
                return (jnp.tensordot(left, matrix, 1) * right[..., None]).sum(1)
            indices, products = chunk.list_products()
            entries = _gather(matrix.reshape(-1, matrix.shape[2]), indices)
            return _sum_entries(entries * products[..., None], 0)

        chunk_size = max(get_tuning().product_entries // (pairs.count * matrix.shape[2]), 1)
        if pairs.is_dense:
            chunk_size = pairs.choose_dense_chunk_size(matrix.shape[2])
        return map_row_chunks(compute_chunk, leaves, chunk_size)


@pytree
class _Pairs:
    """The products of the entries in each row of two blocks with the same rows.

    If `right` is None, they are half of those of `left` with itself.
    """

    left: RowBlock
    right: RowBlock | None
    shape: tuple[int, int] = static_field()  # The numbers of columns of the two matrices.

    @property
    def count(self) -> int:
        """The number of products in a row."""
        width = self.left.width
        return width * (width + 1) // 2 if self.right is None else width * self.right.width

    @property
    def is_dense(self) -> bool:
        """Whether a product of dense rows takes less time than this many scattered terms."""
        return self.count * get_tuning().scatter_cost > self.shape[0] * self.shape[1]

    def choose_dense_chunk_size(self, value_count: int) -> int:
        tuning = get_tuning()
        row_count = tuning.product_entries // (max(self.shape) * value_count)
        return min(max(row_count, 1), tuning.product_rows)

    def list_products(self) -> tuple[Array, Array]:
        """Each product's index in a flat matrix of `shape`, and its value, as (count, m) arrays."""
        left, right = self.left, self.left if self.right is None else self.right
        if self.right is None:
            first, second = np.triu_indices(left.width)
            factors = np.where(first == second, 0.5, 1.0)
        else:
            (first, second), factors = np.divmod(np.arange(self.count), right.width), np.ones(1)
        # With the rows along the last axis, the products are vectorised.
        left_indices, left_values, right_indices, right_values = get_platform().insert_barrier(
            [array.T for array in (*left[:2], *right[:2])]
        )
        indices = left_indices[first] * self.shape[1] + right_indices[second]
        return indices, left_values[first] * right_values[second] * factors[:, None]

    def to_dense(self) -> tuple[Array, Array]:
        left = self.left.to_dense(self.shape[0])
        return left, left / 2 if self.right is None else self.right.to_dense(self.shape[1])


def _gather(array: Array, indices: Array) -> Array:
    """A row that pads the data may hold any index, so that is clipped."""
    return jnp.take(array, indices, axis=0, mode="clip")


def _sum_entries(terms: Array, axis: int) -> Array:
    return reduce_last_axis(operator.add, jnp.moveaxis(terms, axis, -1), jnp.sum)


def _sum_chunks(
    function: Callable[..., Tree],
    weights: Array,
    arrays: Tree,
    chunk_size: int,
    accumulator: Accumulator,
) -> Array:
    """Accumulate `function(weights, *arrays)` over chunks of rows. It is linear in `weights`."""

    def compute_terms(inputs: Tree, row_mask: Array) -> Tree:
        weights, *arrays = inputs
        return function(jnp.where(row_mask[:, None], weights, 0.0), *arrays)

    def sum_slices(inputs: Tree, chunk_size: int = chunk_size) -> Array:
        chunks = SlicedChunks(inputs, 0, len(weights), chunk_size)
        return sum_in_chunks(compute_terms, chunks, accumulator)

    if len(weights) <= chunk_size:
        return sum_slices((weights, *arrays))
    # Reverse mode through the loop would take quadratic time.
    return differentiate_as(
        sum_slices, lambda inputs: sum_slices(inputs, len(weights)), (weights, *arrays)
    )


def _scatter_terms(
    list_terms: Callable[..., tuple[Array, Array]],
    weights: Array,
    arrays: Tree,
    term_count: int,
    total_count: int,
) -> Array:
    """Add each row's `term_count` terms to their totals, in an array of shape (total_count, c).

    `list_terms(weights, *arrays)` gives their indices, and their values with a last axis of c.
    """
    row_count, value_count = weights.shape
    plan = plan_grouped_sum(row_count * term_count, value_count, total_count)

    def flatten_terms(*inputs: Tree) -> tuple[Array, Array]:
        indices, terms = list_terms(*inputs)
        return indices.ravel(), terms.reshape(-1, value_count)

    chunk_size = max(plan.row_count // term_count, 1)
    return _sum_chunks(flatten_terms, weights, arrays, chunk_size, plan.accumulator)
