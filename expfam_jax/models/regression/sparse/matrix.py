"""A raw design matrix that stores only the nonzero entries of its sparse columns."""

import dataclasses
from collections.abc import Callable
from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.batching import Shape
from ....backend.event_ndims import Matrices
from ....backend.precision import EPSILON
from ....backend.trees import Tree, pytree, static_field, sum_terms
from ....backend.tuning import Tuning
from ....numerics.linalg import get_diagonal
from ..data import Layout
from ..matrices import DenseMatrix, DesignMatrix, clear_invalid_entries, find_invalid_entry
from .blocks import RowBlock
from .operator import SparseOperator

# A scatter adds its terms in sequence, and equal terms round alike, so these errors do not cancel.
_ADDITION_ERROR = EPSILON / 4
# A matrix product adds at least this many terms together before it adds them to its total.
_PRODUCT_BLOCK_SIZE = 128


@pytree
class SparseMatrix(DesignMatrix):
    """Dense columns, and blocks of rows that hold the entries of the other columns.

    The first block has every row. A row that is too long for it is 0 there, and is in one later
    block. Each leaf has two event axes, like a dense X.
    """

    dense: Matrices
    blocks: tuple[RowBlock, ...]
    dense_indices: tuple[int, ...] = static_field()  # The increasing positions of `dense` in X.
    column_count: int = static_field()
    # The start and stop of sparse columns of which no row has two, such as the levels of a factor.
    disjoint_columns: tuple[int, int] = static_field()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.dense.shape[:-1], self.column_count)

    @property
    def ndim(self) -> int:
        return self.dense.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.dense.dtype

    def __len__(self) -> int:
        return len(self.dense)

    def astype(self, dtype: type) -> SparseMatrix:
        """Convert the entries, and not their indices."""
        blocks = tuple(block._replace(values=block.values.astype(dtype)) for block in self.blocks)
        return dataclasses.replace(self, dense=self.dense.astype(dtype), blocks=blocks)

    @property
    def _positions(self) -> np.ndarray:
        return np.array(self.dense_indices, int)

    @override
    def get_dense_columns(self) -> tuple[Array, np.ndarray]:
        return self.dense, self._positions

    @override
    def adapt_layout(self, layout: Layout, tuning: Tuning, class_count: int) -> Layout:
        # A chunk of rows would cost a pass over the whole Hessian, so only the blocks use chunks.
        row_entries = class_count**2 * (len(self.dense_indices) + 1)
        fit_entries = self.shape[-2] * row_entries + (class_count * self.column_count) ** 2
        start, stop = (index + layout.has_intercept for index in self.disjoint_columns)
        return layout._replace(
            chunk_size=0,
            batch_size=max(tuning.regression_entries // fit_entries, 1),
            uses_pair_products=False,
            sample_stride=1,
            diagonal_block=(start, stop),
        )

    @override
    def bound_summation_errors(self, has_intercept: bool) -> Array:
        ones, zeros = jnp.ones(len(self)), jnp.zeros(self.column_count)
        counts = self.sum_entries(ones, lambda values: 1.0 * (values != 0), zeros)
        counts = jnp.pad(counts.at[self._positions].set(0.0), (int(has_intercept), 0))
        return _ADDITION_ERROR * (counts + len(self) / _PRODUCT_BLOCK_SIZE)

    @override
    def find_invalid_entry(self, row_mask: np.ndarray) -> tuple[float, Shape] | None:
        dense: Tree = (np.broadcast_to(self._positions, self.dense.shape), self.dense, None)
        entries = []
        for indices, values, rows in (dense, *self.blocks):
            rows = np.arange(len(self))[:, None] if rows is None else rows
            if invalid := find_invalid_entry(values, row_mask[rows]):
                value, index = invalid
                entries.append((value, (int(rows[index[0], 0]), int(indices[index]))))
        return min(entries, key=lambda entry: entry[1], default=None)

    @override
    def find_finite_rows(self) -> Array:
        counts = jnp.zeros(len(self), int)
        for block in self.blocks:
            counts = block.add_rows(counts, (~jnp.isfinite(block.values)).sum(1))
        return (counts == 0) & DenseMatrix(self.dense).find_finite_rows()

    @override
    def sum_entries(
        self, weights: Array, function: Callable[[Array], Array], center: Array
    ) -> Array:
        def sum_block(block: RowBlock) -> Array:
            block_weights = block.gather_rows(weights[:, None])
            values = jnp.where(block_weights > 0, function(block.values), 0.0)
            return block._replace(values=values).sum_rows(block_weights, self.column_count)[:, 0]

        dense = DenseMatrix(self.dense).sum_entries(weights, function, center[self._positions])
        return sum_terms(map(sum_block, self.blocks)).at[self._positions].set(dense)

    @override
    def compute_max_distances(self, center: Array, spread: Array) -> Array:
        totals, positions = jnp.zeros(len(self)), self._positions
        for block in self.blocks:
            block = block._replace(values=clear_invalid_entries(block.values))
            totals = block.add_rows(totals, jnp.abs(block.scale_columns(1 / spread).values).max(1))
        dense = DenseMatrix(self.dense).compute_max_distances(center[positions], spread[positions])
        return jnp.maximum(totals, dense)

    @override
    def center_columns(self, center: Array, has_intercept: bool) -> SparseOperator:
        first, positions = int(has_intercept), self._positions
        dense = DenseMatrix(self.dense).center_columns(center[positions], True).entries
        constants = jnp.pad(-center.at[positions].set(0.0), (first, 0), constant_values=1.0)
        indicators = positions[:, None] + first == jnp.arange(len(constants))
        blocks = tuple(
            RowBlock(jnp.asarray(indices) + first, clear_invalid_entries(values), rows)
            for indices, values, rows in self.astype(float).blocks
        )
        return SparseOperator(dense, jnp.vstack([constants, indicators]), blocks)

    @override
    def standardize_columns(
        self, center: Array, has_intercept: bool, basis: Array, is_dense: Array | None = None
    ) -> SparseOperator:
        centered, first = self.center_columns(center, has_intercept), int(has_intercept)
        scale = basis if basis.ndim == 1 else get_diagonal(basis)
        loadings, positions = centered.loadings, self._positions + first
        # The dense columns are mixed row by row, which keeps their digits if they are collinear.
        mixing = (
            (loadings * scale)[:, positions] if basis.ndim == 1 else loadings @ basis[:, positions]
        )
        constants = (loadings[0] * scale).at[positions].set(0.0)
        return SparseOperator(
            jnp.hstack([centered.dense[:, :1], centered.dense @ mixing]),
            loadings.at[0].set(constants),
            tuple(block.scale_columns(scale) for block in centered.blocks),
        )
