"""Pytree classes, arithmetic on pytrees, and control over which derivatives pass through them."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.core import trace_state_clean
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

Tree = Any


def static_field(*, default: object = dataclasses.MISSING) -> Any:
    """Mark a field of a `pytree` class as part of its structure, and not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree[Class: type](cls: Class) -> Class:
    """Make a frozen dataclass that JAX flattens natively, which matters in a 50 µs call."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False, repr=False))
    return cls


@functools.cache
def _is_float_dtype(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.floating)


def is_float(leaf: Array | np.ndarray | jax.ShapeDtypeStruct) -> bool:
    return _is_float_dtype(leaf.dtype)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree_util.tree_leaves(tree))


def is_transformed() -> bool:
    """Whether the caller is inside any JAX transformation, such as `jit` or `grad`."""
    return not trace_state_clean()


def is_tracing() -> bool:
    """Whether JAX is staging out a program, even if the caller's arrays are all constants."""
    # Outside a transformation, the probe would compile a program.
    return is_transformed() and is_traced(jnp.zeros(()))


def sum_terms(terms: Iterable[Any]) -> Array:
    """Add the terms in order. Unlike `sum`, this puts no initial zero in the program."""
    return functools.reduce(operator.add, terms)


def add_scaled(point: Tree, scale: ArrayLike, direction: Tree) -> Tree:
    """Compute point + scale · direction."""
    return jax.tree.map(lambda p, d: p + scale * d, point, direction)


def concatenate_leaves(tree: Tree) -> Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def select_tree(condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def fill_nan_unless(condition: Array, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.nan), tree)


def stop_gradient_unless(is_valid: Array, tree: Tree) -> Tree:
    """Return the same values, through which derivatives pass only if `is_valid`.

    A zero cotangent times a NaN Jacobian is NaN, and it would reach every input that the batch
    shares. A select drops it instead.
    """
    return select_tree(is_valid, tree, jax.lax.stop_gradient(tree))


@jax.custom_jvp
def substitute_safe_input(is_used: Array, value: Array, safe: Array, others: Tree) -> Array:
    """Return `value`, or `safe` where it is unused while it or `others` is differentiated.

    That keeps NaN out of a derivative, and costs nothing when no derivative is taken.
    """
    return value


@substitute_safe_input.defjvp
def _substitute_safe_input_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    is_used, value, safe, _ = primals
    return jnp.where(is_used, value, safe), jnp.where(is_used, tangents[1], 0.0)


@jax.custom_jvp
def attach_derivative(value: Tree, source: Tree) -> Tree:
    """Give `value` the derivatives of `source`, which is the same quantity computed another way."""
    return value


@attach_derivative.defjvp
def _attach_derivative_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    return attach_derivative(*primals), tangents[1]


def isolate_derivative(source: Array) -> Array:
    """Return zeros that have the derivatives of `source`."""
    # The select gives them any batch axes of `source`, as `vmap` requires of a derivative rule.
    return attach_derivative(jax.lax.select_n(False, jnp.zeros_like(source), source), source)


@jax.custom_jvp
def replace_if_differentiated(value: Array, replacement: Array, variable: Array) -> Array:
    """Return `value`, or `replacement` while a derivative in `variable` is being taken."""
    return value


def _replace_if_differentiated_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Tree]:
    if isinstance(tangents[2], SymbolicZero):
        return replace_if_differentiated(*primals), tangents[0]
    return primals[1], tangents[1]


replace_if_differentiated.defjvp(_replace_if_differentiated_jvp, symbolic_zeros=True)
