"""Mapping a function of one element over a broadcast batch.

`event_ndims` gives, for each leaf of a pytree, how many of its trailing axes are not batch axes.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .trees import Tree, is_traced

Shape = tuple[int, ...]


def _get_leaf_batch_shape(leaf: Array, event_ndim: int) -> Shape:
    shape = np.shape(leaf)
    return shape[: max(len(shape) - event_ndim, 0)]


def get_batch_shape(tree: Tree, event_ndims: Sequence[int]) -> Shape:
    """Broadcast the batch shapes of the leaves."""
    leaves = jax.tree.leaves(tree)
    return np.broadcast_shapes(*map(_get_leaf_batch_shape, leaves, event_ndims, strict=True))


def map_leaves(function: Callable[[Array, int], Tree], tree: Tree, ndims: Sequence[int]) -> Tree:
    """Replace each leaf with `function(leaf, event_ndim)`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(function, leaves, ndims, strict=True))


def broadcast_batch(tree: Tree, event_ndims: Sequence[int], batch_shape: Shape) -> Tree:
    def broadcast_leaf(leaf: Array, event_ndim: int) -> Array:
        return jnp.broadcast_to(leaf, batch_shape + leaf.shape[max(leaf.ndim - event_ndim, 0) :])

    return map_leaves(broadcast_leaf, tree, event_ndims)


def index_batch(tree: Tree, event_ndims: Sequence[int], index: object, share: bool = False) -> Tree:
    """Broadcast every leaf to the whole batch, and index that as NumPy would.

    With `share`, a leaf with no batch axes is left unchanged.
    """
    parts: Tree = index if isinstance(index, tuple) else (index,)
    batch_shape = get_batch_shape(tree, event_ndims)
    if not is_traced(parts):
        np.broadcast_to(False, batch_shape)[parts]  # Raises where JAX would clamp the index.
    parts = tuple(np.asarray(part) if isinstance(part, list) else part for part in parts)

    def index_leaf(leaf: Array, event_ndim: int) -> Array:
        if share and leaf.ndim == event_ndim:
            return leaf
        leaf = broadcast_batch(leaf, [event_ndim], batch_shape)
        return leaf[parts + (slice(None),) * (leaf.ndim - len(batch_shape))]

    return map_leaves(index_leaf, tree, event_ndims)


def broadcast_map(function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int]) -> Tree:
    """Apply `function(*args)` to each element of the batch.

    Work that depends only on shared inputs is done once.
    """
    leaves, structure = jax.tree.flatten(args)
    leaf_shapes = list(map(_get_leaf_batch_shape, leaves, event_ndims, strict=True))
    batch_shape = np.broadcast_shapes(*leaf_shapes)

    def call_flat(*leaves: Array) -> Tree:
        return function(*jax.tree.unflatten(structure, leaves))

    def drop_unit_axes(leaf: Array, shape: Shape) -> Array:
        axes = tuple(i for i, size in enumerate(shape) if size == 1)
        return jnp.squeeze(leaf, axes) if axes else leaf

    mapped = call_flat
    for depth in range(1, len(batch_shape) + 1):
        in_axes = tuple(0 if len(s) >= depth and s[-depth] != 1 else None for s in leaf_shapes)
        mapped = jax.vmap(mapped, in_axes=in_axes, axis_size=batch_shape[-depth])
    return mapped(*map(drop_unit_axes, leaves, leaf_shapes, strict=True))
