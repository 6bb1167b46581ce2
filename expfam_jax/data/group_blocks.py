"""Groups as padded arrays, for the families whose fits need the rows.

Groups of very different sizes go into separate blocks, so that padding stays linear in the rows.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import get_batch_shape, map_leaves
from ..backend.event_ndims import EventNdim, Scalars, get_event_ndims
from ..backend.placement import AnyArray, get_array_module
from ..backend.platforms import get_tuning
from ..backend.precision import Float64Value
from ..backend.threads import call_concurrently
from ..backend.trees import Tree, is_traced, pytree
from .observations import Observations

# A block holds at most this multiple of the rows, so the next one is narrower by this factor.
_MAX_PADDING_RATIO = 4
# Traced labels need blocks for the worst case, and each block compiles the solver again.
_MAX_TRACED_PADDING_RATIO = 16


class GroupBlock(NamedTuple):
    """Some groups along the first axis, and their observations along the second."""

    groups: AnyArray
    data: Observations


def _plan_blocks(sizes: np.ndarray, max_rows: int) -> list[tuple[slice, int]]:
    """Split descending group `sizes` into runs, each with its width and at most `max_rows`."""
    blocks, first = [], 0
    while first < len(sizes):
        width = max(int(sizes[first]), 1)
        count = max_rows // width
        if first + count < len(sizes):
            # Groups that fit the next block move there. Powers of 2 let data sets share programs.
            wide_count = int(np.sum(sizes[first:] > sizes[first + count]))
            count = min(count, 1 << (wide_count - 1).bit_length())
        blocks.append((slice(first, first + count), width))
        first += count
    return blocks


def pad_groups(
    data: Observations, axis: int, group_count: int, event_ndim: int
) -> list[GroupBlock]:
    """Arrange the groups in a few blocks. A single block has them in their own order."""
    data = jax.tree.map(lambda array: get_array_module(array).moveaxis(array, axis, 0), data)
    length, has_traced_codes = data.groups.size, is_traced(data.groups)
    module = jnp if has_traced_codes else np
    codes = module.asarray(data.groups).ravel().astype(int)
    codes = module.where((codes >= 0) & (codes < group_count), codes, group_count)
    sizes: AnyArray
    if has_traced_codes:
        sizes = jnp.bincount(codes, length=group_count + 1)[:-1]
        # The k-th largest group has at most 1/k of the rows.
        bounds, ratio = length // np.arange(1, group_count + 1), _MAX_TRACED_PADDING_RATIO
    else:
        sizes = np.bincount(codes, minlength=group_count + 1)[:-1]
        bounds, ratio = np.sort(sizes)[::-1], _MAX_PADDING_RATIO
    min_rows = get_tuning().group_block_entries * length // max(data.x.size, 1)
    plan = _plan_blocks(bounds, max(ratio * (length + group_count), min_rows))
    by_size = module.argsort(-sizes, stable=True) if len(plan) > 1 else np.arange(group_count)
    order, starts = module.argsort(codes, stable=True), module.cumsum(sizes) - sizes

    def gather_block(groups: AnyArray, width: int) -> GroupBlock:
        offsets = np.arange(width)
        indices = order[module.minimum(starts[groups, None] + offsets, length - 1)]
        x, weights, mask = jax.tree.map(
            lambda a: (
                get_array_module(a, indices).take(a, indices, 0) if len(a) == length else a[None]
            ),
            (data.x, data.weights, data.mask),
        )
        is_in_group = offsets < sizes[groups, None]
        is_in_group = is_in_group.reshape(is_in_group.shape + (1,) * (x.ndim - event_ndim - 2))
        mask = is_in_group if mask is None else is_in_group & mask
        return GroupBlock(groups, Observations(x, weights, mask))

    return [gather_block(by_size[ranks], width) for ranks, width in plan]


def take_groups[T](tree: T, groups: AnyArray, batch_ndim: int) -> T:
    """Index each leaf that varies along the groups, which are the first of `batch_ndim` axes."""

    def take_values(leaf: Array, event_ndim: int) -> Array:
        axis = np.ndim(leaf) - event_ndim - batch_ndim
        if axis < 0 or leaf.shape[axis] == 1:
            return leaf
        return get_array_module(leaf, groups).take(leaf, groups, axis)

    return map_leaves(take_values, tree, get_event_ndims(tree))


def _get_unbatched_ndims(name: str) -> EventNdim:
    return EventNdim(lambda owner, _: [a.ndim for a in jax.tree.leaves(getattr(owner, name))])


@pytree
class RaggedRows:
    """The `Rows` of each block, with the indices of its groups.

    Attributes:
        positions: each group's index among those of all the blocks. It has an axis of length 1 for
            each further batch axis of the data.
    """

    blocks: Annotated[list[Float64Value], _get_unbatched_ndims("blocks")]
    groups: Annotated[list[AnyArray], _get_unbatched_ndims("groups")]
    positions: Scalars

    def map_blocks(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """Call `function(rows, *args)` on each block and its groups' `args`; join the results."""
        batch_ndim = self.positions.ndim

        def bind_block(rows: Float64Value, groups: AnyArray) -> Callable[[], Tree]:
            return lambda: function(rows, *take_groups(args, groups, batch_ndim))

        calls = map(bind_block, self.blocks, self.groups, strict=True)
        axis = max(len(get_batch_shape(args, get_event_ndims(args))) - batch_ndim, 0)
        return _join_blocks(call_concurrently(calls, (self, args)), self.positions, axis)


def create_ragged_rows(
    blocks: list[Float64Value], groups: list[AnyArray], batch_ndim: int
) -> RaggedRows:
    module = get_array_module(*groups)
    positions = module.argsort(module.concatenate(groups))
    return RaggedRows(blocks, groups, positions.reshape(-1, *(1,) * (batch_ndim - 1)))


@jax.jit(static_argnums=2)
def _join_blocks(results: list[Tree], positions: Array, axis: int) -> Tree:
    return jax.tree.map(
        lambda *parts: jnp.concatenate(parts, axis).take(positions.ravel(), axis, mode="clip"),
        *results,
    )
