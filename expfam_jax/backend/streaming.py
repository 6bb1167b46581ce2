"""Mapping plain arithmetic over a large batch in one pass, where chunks would only add copies."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .batching import broadcast_map, get_batch_shape, map_leaves
from .jaxprs import list_operations
from .placement import is_sharded
from .platforms import PLAIN_PRIMITIVES, get_platform
from .trees import Tree

# XLA fuses these into their consumers.
_FUSED_PRIMITIVES = PLAIN_PRIMITIVES | {"reshape", "slice", "squeeze", "transpose", "unstack"}


def can_stream(function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int]) -> bool:
    """Whether the batch is a long vector, and `function` needs no array larger than an input.

    This traces `function`, so pass a jitted one.
    """
    batch, leaves = get_batch_shape(args, event_ndims), jax.tree.leaves(args)
    if len(batch) != 1 or batch[0] <= get_platform().tuning.min_streamed_size or is_sharded(leaves):
        return False
    max_entries = max(map(np.size, leaves))
    return all(
        entries < batch[0] or (name in _FUSED_PRIMITIVES and entries <= max_entries)
        for name, entries in list_operations(lambda: broadcast_map(function, args, event_ndims))
    )


def map_in_one_pass(function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int]) -> Tree:
    """Like `broadcast_map`, for a batch that `can_stream` accepts.

    XLA does not vectorise a loop that its threads cannot share equally, so the remainder is a
    second operand of a concatenation.
    """
    (length,) = batch = get_batch_shape(args, event_ndims)
    if not (remainder := length % get_platform().get_thread_count()):
        return broadcast_map(function, args, event_ndims)

    def map_rows(rows: slice) -> Tree:
        def slice_leaf(leaf: Array, event_ndim: int) -> Array:
            return leaf[rows] if get_batch_shape(leaf, [event_ndim]) == batch else leaf

        return broadcast_map(function, map_leaves(slice_leaf, args, event_ndims), event_ndims)

    parts = map_rows(slice(-remainder)), map_rows(slice(-remainder, None))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
