"""Strategies for accumulating the terms of a chunked sum. Each term has a first axis of rows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .trees import Tree, sum_terms


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Adds the terms of each chunk to totals of the same shape."""

    def reduce_chunk(self, terms: Tree) -> Tree:
        """Compute the totals of one chunk."""
        return terms

    def add_chunks(self, totals: Tree, chunks: Sequence[Tree]) -> Tree:
        """Add the terms of these chunks to `totals`."""
        return jax.tree.map(
            lambda total, *new: total + sum_terms(new),
            totals,
            *map(self.reduce_chunk, chunks),
        )

    def finalize_totals(self, totals: Tree) -> Tree:
        return totals


class RowAccumulator(Accumulator):
    """Keeps a running total for each row of a chunk, so that the loop is elementwise.

    On a CPU, XLA's own reductions first store every term.
    """

    def finalize_totals(self, totals: Tree) -> Tree:
        return jax.tree.map(lambda total: total.sum(0), totals)


class FusedAccumulator(Accumulator):
    """Reduces each chunk at once. A GPU fuses the terms into the reduction, and stores none."""

    def reduce_chunk(self, terms: Tree) -> Tree:
        return jax.tree.map(lambda term: term.sum(0), terms)


@dataclasses.dataclass(frozen=True)
class ScatterAccumulator(Accumulator):
    """Keeps a total for each group. The terms are a pair: each row's group index, and its values.

    Consecutive rows add to different replicas of the totals, so that atomic additions to one
    address do not serialise, and less rounding error accumulates.
    """

    group_count: int
    replica_count: int

    def reduce_chunk(self, terms: Tree) -> Tree:
        length = self.replica_count * self.group_count
        zeros = jax.tree.map(lambda value: jnp.zeros((length, *value.shape[1:])), terms[1])
        return self.add_chunks(zeros, [terms])

    def add_chunks(self, totals: Tree, chunks: Sequence[Tree]) -> Tree:
        for index, values in chunks:
            if self.replica_count > 1:
                replica = lax.iota(index.dtype, len(index)) % self.replica_count
                is_valid = (index >= 0) & (index < self.group_count)
                index = jnp.where(is_valid, replica * self.group_count + index, -1)

            def scatter_values(total: Array, value: Array, index: Array = index) -> Array:
                return total.at[index].add(value, mode="drop", wrap_negative_indices=False)

            totals = jax.tree.map(scatter_values, totals, values)
        return totals

    def finalize_totals(self, totals: Tree) -> Tree:
        shape = (self.replica_count, self.group_count)
        return jax.tree.map(lambda total: total.reshape(shape + total.shape[1:]).sum(0), totals)


@dataclasses.dataclass(frozen=True)
class MaskAccumulator(Accumulator):
    """Like `ScatterAccumulator`, with one masked reduction for each group and no atomics."""

    group_count: int

    def reduce_chunk(self, terms: Tree) -> Tree:
        index, values = terms

        def sum_groups(value: Array) -> Array:
            groups = jnp.expand_dims(index, range(1, value.ndim))
            masked = (jnp.where(groups == i, value, 0.0) for i in range(self.group_count))
            return jnp.stack([part.sum(0) for part in masked])

        return jax.tree.map(sum_groups, values)
