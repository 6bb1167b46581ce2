"""The chunked sum: a long sum in one pass, with no intermediate array as large as the data."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
from jax import Array, lax

from .accumulators import Accumulator, MaskAccumulator, ScatterAccumulator
from .platforms import SumPlan, get_tuning
from .trees import Tree

# A replica of a group's totals is worth zeroing and reducing only if it gets this many rows.
_MIN_REPLICA_ROWS = 8


class Chunks(abc.ABC):
    """Arrays that are split into chunks of rows."""

    @property
    @abc.abstractmethod
    def has_one_chunk(self) -> bool: ...

    @abc.abstractmethod
    def apply_to_first(self, function: Callable[..., Tree]) -> Tree: ...

    @abc.abstractmethod
    def compute_totals(self, function: Callable[..., Tree], accumulator: Accumulator) -> Tree: ...


def sum_in_chunks(
    function: Callable[..., Tree], chunks: Chunks, accumulator: Accumulator = Accumulator()
) -> Tree:
    """Sum the terms that `function` returns for each of the chunks."""
    if chunks.has_one_chunk:
        totals = accumulator.reduce_chunk(chunks.apply_to_first(function))
    else:
        totals = chunks.compute_totals(function, accumulator)
    return accumulator.finalize_totals(totals)


def _create_zeros(traced: jax.stages.Wrapped, argument: Tree, accumulator: Accumulator) -> Tree:
    shapes = jax.eval_shape(accumulator.reduce_chunk, jax.eval_shape(traced, argument))
    return jax.tree.map(jnp.zeros_like, shapes)


@dataclasses.dataclass(frozen=True)
class SlicedChunks(Chunks):
    """The first `length` rows along `axis`, read in place. Arrays with one row are broadcast.

    A function of them takes the arrays' slices, with `axis` moved to the front, and a row mask.
    Its terms must be zero where that mask is false. Reverse mode in the arrays takes quadratic
    time.
    """

    arrays: Tree
    axis: int
    length: int | Array
    row_count: int
    unroll: int = 1
    stride: int | Array = 1  # One chunk in this many is read, as a sample.

    @property
    def _capacity(self) -> int:
        return max(array.shape[self.axis] for array in jax.tree.leaves(self.arrays))

    @property
    @override
    def has_one_chunk(self) -> bool:
        return self.row_count >= self._capacity

    def _apply_at_row(self, function: Callable[..., Tree], first_row: Array) -> Tree:
        row_count = min(self.row_count, self._capacity)
        # The last chunk overlaps the one before, rather than running past the end.
        start = jnp.minimum(first_row, self._capacity - row_count)

        def slice_rows(array: Array) -> Array:
            if array.shape[self.axis] not in (1, row_count):
                array = lax.dynamic_slice_in_dim(array, start, row_count, self.axis)
            return jnp.moveaxis(array, self.axis, 0)

        index = start + jnp.arange(row_count)
        row_mask = (index >= first_row) & (index < self.length)
        if self.has_one_chunk and isinstance(self.length, int) and self.length == row_count:
            row_mask = jnp.ones(row_count, bool)  # A constant, which XLA removes.
        return function(jax.tree.map(slice_rows, self.arrays), row_mask)

    @override
    def apply_to_first(self, function: Callable[..., Tree]) -> Tree:
        return self._apply_at_row(function, jnp.asarray(0, int))

    @override
    def compute_totals(self, function: Callable[..., Tree], accumulator: Accumulator) -> Tree:
        traced, zero = jax.jit(functools.partial(self._apply_at_row, function)), jnp.asarray(0, int)
        step = self.row_count * self.stride

        def add_chunks(index: Array, totals: Tree) -> Tree:
            terms = [traced((index * self.unroll + i) * step) for i in range(self.unroll)]
            return accumulator.add_chunks(totals, terms)

        count = jnp.asarray(-(-self.length // (step * self.unroll)), int)
        return lax.fori_loop(zero, count, add_chunks, _create_zeros(traced, zero, accumulator))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedChunks(Chunks):
    """Arrays with a first axis of chunks, from `stack_chunks`. Reverse mode takes linear time.

    A function of them takes one chunk of each, and returns its terms and any outputs to keep. The
    sum then gives the totals and the stacked outputs.
    """

    stacks: Tree

    @property
    @override
    def has_one_chunk(self) -> bool:
        return len(jax.tree.leaves(self.stacks)[0]) == 1

    def _get_first(self) -> Tree:
        return jax.tree.map(lambda stack: stack[0], self.stacks)

    @override
    def apply_to_first(self, function: Callable[..., Tree]) -> Tree:
        terms, outputs = function(self._get_first())
        return terms, jax.tree.map(lambda output: output[None], outputs)

    @override
    def compute_totals(self, function: Callable[..., Tree], accumulator: Accumulator) -> Tree:
        traced = jax.jit(function)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add_chunk(totals: Tree, chunk: Tree) -> Tree:
            terms, outputs = traced(chunk)
            return accumulator.add_chunks(totals, [terms]), outputs

        return lax.scan(
            add_chunk, _create_zeros(traced, self._get_first(), accumulator)[0], self.stacks
        )


def plan_grouped_sum(length: int, width: int, group_count: int) -> SumPlan:
    """Plan `width` sums in each group, over `length` rows."""
    tuning = get_tuning()
    row_count = max(tuning.scatter_entries // max(width, 1), 1)
    if group_count * width <= tuning.masked_totals:
        return SumPlan(row_count, MaskAccumulator(group_count))
    limit = min(tuning.scatter_totals // width, length // _MIN_REPLICA_ROWS) // group_count
    replica_count = 1 << max(limit, 1).bit_length() - 1
    return SumPlan(row_count, ScatterAccumulator(group_count, replica_count))
