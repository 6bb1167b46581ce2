"""The centred or standardised columns of a sparse design."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import override

import jax.numpy as jnp
from jax import Array

from ....backend.trees import pytree, sum_terms
from ..data import Layout
from ..operators import DenseOperator, LinearOperator
from .blocks import RowBlock


@pytree
class SparseOperator(LinearOperator):
    """Z = DL + S: a few dense columns D, their loadings L, and a sparse matrix S.

    L puts each dense column in its position. The first column of D is constant, so L also centres
    the sparse columns without filling them in.
    """

    dense: Array  # (n, d)
    loadings: Array  # (d, p)
    blocks: tuple[RowBlock, ...]  # The nonzero entries of a row of S are all in one block.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense), self.loadings.shape[1]

    def _multiply_sparse(self, matrix: Array) -> Array:
        """S times a (p, ...) array."""
        flat = matrix.reshape(len(matrix), -1)
        totals = jnp.zeros((self.shape[0], flat.shape[1]))
        for block in self.blocks:
            totals = block.add_rows(totals, block.multiply_matrix(flat))
        return totals.reshape(len(totals), *matrix.shape[1:])

    def _sum_sparse(self, weights: Array) -> Array:
        """A (..., n) array times S."""
        flat, column_count = _flatten_weights(weights), self.shape[1]
        totals = sum_terms(b.sum_rows(b.gather_rows(flat), column_count) for b in self.blocks)
        return totals.T.reshape(*weights.shape[:-1], column_count)

    def _align_blocks(self, other: SparseOperator) -> Iterator[tuple[RowBlock, RowBlock]]:
        """Each pair of blocks of the two matrices, on the rows of the one that has fewer."""
        for left, right in itertools.product(self.blocks, other.blocks):
            if right.rows is None or len(left.indices) < len(right.indices):
                yield left, right.take_rows(left.rows)
            else:
                yield left.take_rows(right.rows), right

    @override
    def __matmul__(self, matrix: Array) -> Array:
        return self.dense @ (self.loadings @ matrix) + self._multiply_sparse(jnp.asarray(matrix))

    @override
    def __rmatmul__(self, values: Array) -> Array:
        return values @ self.dense @ self.loadings + self._sum_sparse(jnp.asarray(values))

    @override
    def bound_magnitudes(self) -> SparseOperator:
        blocks = tuple(block._replace(values=jnp.abs(block.values)) for block in self.blocks)
        return SparseOperator(jnp.abs(self.dense), jnp.abs(self.loadings), blocks)

    @override
    def divide_rows(self, divisors: Array) -> SparseOperator:
        divisors = divisors[:, None]
        blocks = tuple(b._replace(values=b.values / b.gather_rows(divisors)) for b in self.blocks)
        return SparseOperator(self.dense / divisors, self.loadings, blocks)

    @override
    def select_columns(self, indices: Array) -> SparseOperator:
        destinations = jnp.full(self.shape[1], -1, jnp.int32)
        destinations = destinations.at[indices].set(jnp.arange(len(indices), dtype=jnp.int32))
        blocks = tuple(block.move_columns(destinations) for block in self.blocks)
        return SparseOperator(self.dense, self.loadings[:, indices], blocks)

    @override
    def sum_squares(self, weights: Array) -> Array:
        weighted = weights * self.dense.T
        cross = weighted @ self.dense @ self.loadings + 2 * self._sum_sparse(weighted)
        blocks = tuple(block._replace(values=block.values**2) for block in self.blocks)
        squares = dataclasses.replace(self, blocks=blocks)._sum_sparse(weights)
        return (self.loadings * cross).sum(0) + squares

    @override
    def sum_gram(self, weights: Array, layout: Layout) -> Array:
        flat, size = weights.reshape(len(weights), -1), self.shape[1]
        weighted = flat.T[:, None] * self.dense.T
        cross = weighted @ self.dense @ self.loadings / 2 + self._sum_sparse(weighted)
        sparse = (b.sum_products(b.gather_rows(flat), None, (size, size)) for b in self.blocks)
        half = self.loadings.T @ cross + jnp.moveaxis(sum_terms(sparse), -1, 0)
        class_count = weights.shape[1] if weights.ndim > 1 else 1
        gram = (half + half.mT).reshape(class_count, class_count, size, size).swapaxes(1, 2)
        return gram.reshape(class_count * size, class_count * size)

    @override
    def sum_cross(self, weights: Array, other: LinearOperator) -> Array:
        if not isinstance(other, SparseOperator):
            return other.sum_cross(weights, self).mT
        flat, shape = _flatten_weights(weights), (self.shape[1], other.shape[1])
        sparse = sum_terms(
            left.sum_products(left.gather_rows(flat), right, shape)
            for left, right in self._align_blocks(other)
        )
        return (
            self.loadings.T @ DenseOperator(self.dense).sum_cross(weights, other)
            + self._sum_sparse(weights[..., None, :] * other.dense.T).mT @ other.loadings
            + jnp.moveaxis(sparse, -1, 0).reshape(*weights.shape[:-1], *shape)
        )

    @override
    def sum_groups(self, values: Array, codes: Array, group_count: int) -> Array:
        flat, shape = values.reshape(len(values), -1), (group_count, self.shape[1])
        is_included = ((codes >= 0) & (codes < group_count))[:, None]
        groups = RowBlock(jnp.where(is_included, codes[:, None], 0), 1.0 * is_included, None)
        sparse = sum_terms(
            groups.take_rows(block.rows).sum_products(block.gather_rows(flat), block, shape)
            for block in self.blocks
        )
        dense = DenseOperator(self.dense).sum_groups(values, codes, group_count) @ self.loadings
        return dense + sparse.mT.reshape(dense.shape)

    @override
    def compute_quadratic_forms(self, matrix: Array, other: LinearOperator | None = None) -> Array:
        def sum_cross_terms(operator: SparseOperator, matrix: Array, dense: Array) -> Array:
            products = operator._multiply_sparse(jnp.moveaxis(matrix, -2, 0))
            return jnp.einsum("n...d,nd->n...", products, dense)

        right, dense = other or self, DenseOperator(self.dense)
        if not isinstance(right, SparseOperator):
            forms = dense.compute_quadratic_forms(self.loadings @ matrix, right)
            return forms + sum_cross_terms(self, matrix, right.to_dense())
        left_loaded, right_loaded = self.loadings @ matrix, matrix @ right.loadings.T
        forms = (
            dense.compute_quadratic_forms(self.loadings @ right_loaded, DenseOperator(right.dense))
            + sum_cross_terms(self, right_loaded, right.dense)
            + sum_cross_terms(right, left_loaded.mT, self.dense)
        )
        flat = jnp.moveaxis(matrix.reshape(-1, *matrix.shape[-2:]), 0, -1)
        pairs = self._align_blocks(right) if other else [(block, None) for block in self.blocks]
        for block, other_block in pairs:
            terms = block.compute_forms(flat, other_block)
            forms = block.add_rows(forms, terms.reshape(len(terms), *matrix.shape[:-2]))
        return forms

    @override
    def take_rows(self, indices: Array) -> Array:
        blocks = (block.take_rows(indices[:, None]) for block in self.blocks)
        sparse = sum_terms(block.to_dense(self.shape[1]) for block in blocks)
        return self.dense[indices] @ self.loadings + sparse

    @override
    def to_dense(self) -> Array:
        return self.take_rows(jnp.arange(self.shape[0]))


def _flatten_weights(weights: Array) -> Array:
    """Convert the shape (..., n) to (n, c)."""
    return weights.reshape(-1, weights.shape[-1]).T
