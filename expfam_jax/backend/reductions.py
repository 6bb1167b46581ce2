"""Reductions whose form depends on the length of the axis, and on the platform."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .platforms import get_tuning
from .trees import Tree, sum_terms


def is_unrolled(length: int) -> bool:
    """Whether an axis of this length is reduced by elementwise operations, which XLA fuses."""
    return 0 < length <= get_tuning().unrolled_axis_length


def reduce_last_axis(
    operation: Callable[[Array, Array], Array], x: Array, reduction: Callable[..., Array]
) -> Array:
    """Apply the binary `operation` along a short last axis, or `reduction` along a long one."""
    if not is_unrolled(x.shape[-1]):
        return reduction(x, axis=-1)
    return functools.reduce(operation, jnp.unstack(x, axis=-1))


def sum_entries(x: Array) -> Array:
    return reduce_last_axis(operator.add, jnp.ravel(x), jnp.sum) if jnp.ndim(x) else x


def reduce_all(flags: Array) -> Array:
    return reduce_last_axis(operator.and_, jnp.ravel(flags), jnp.all) if jnp.ndim(flags) else flags


def compute_dot(left: Tree, right: Tree) -> Array:
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return sum_terms(sum_entries(a * b) for a, b in pairs)


def compute_boundary_dot(exponents: Tree, statistic: Tree) -> Array:
    """`compute_dot` in which 0 · ∞ is 0, as it is for a logarithm on a boundary."""
    finite = jax.tree.map(
        lambda c, t: jnp.where((c == 0) & jnp.isinf(t), 0.0, t), exponents, statistic
    )
    return compute_dot(exponents, finite)


def compute_absolute_dot(left: Tree, right: Tree) -> Array:
    """Sum |a·b| over the entries, which bounds the rounding error of `compute_dot`."""
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return sum_terms(sum_entries(jnp.abs(a * b)) for a, b in pairs)


def is_true_for_all(predicate: Callable[[Array], Array], tree: Tree) -> Array:
    flags = (reduce_all(predicate(leaf)) for leaf in jax.tree.leaves(tree))
    return functools.reduce(operator.and_, flags, jnp.array(True))


def find_maximum(x: Array) -> Array:
    """Find the maximum along the last axis. It has no derivative."""
    return reduce_last_axis(jnp.maximum, jax.lax.stop_gradient(x), jnp.max)


def mark_argmax(x: Array) -> Array:
    """Flag the first maximum along the last axis. Two reductions are faster than `argmax`."""
    index = np.arange(x.shape[-1], dtype=np.int32)
    ties = jnp.where(x == find_maximum(x)[..., None], index, len(index))
    return index == reduce_last_axis(jnp.minimum, ties, jnp.min)[..., None]


def take_entry(vector: Array, index: Array) -> Array:
    """Return `vector[index]`. A short vector uses selects, since a gather does not vectorise."""
    if not is_unrolled(len(vector)):
        return vector[index.astype(int)]
    return sum_entries(jnp.where(index == np.arange(len(vector)), vector, 0.0))
