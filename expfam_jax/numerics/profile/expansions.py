"""Second-order expansions, and the algebra of their vectors and matrices.

A vector is a list of blocks: either scalars, so that a batch becomes a few elementwise loops, or
one flat array. A matrix is a list of rows of such blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.trees import Tree, sum_terms
from ..hessian_solvers import (
    MAX_UNROLLED_SIZE,
    DenseSolver,
    HessianSolver,
    UnrolledSolver,
    Vector,
    compute_column,
    count_entries,
)

type Matrix = list[Vector]


class Expansion(NamedTuple):
    """A scalar function at one point. For a flat array it is `(value, [gradient], [[hessian]])`."""

    value: Array
    gradient: Vector
    hessian: Matrix
    rounding_error: Array | float = 0.0  # Of `value`.


def _choose_solver(is_unrolled: bool) -> type[HessianSolver]:
    return UnrolledSolver if is_unrolled else DenseSolver


def pack_point(point: Tree) -> tuple[Vector, Callable[[Vector], Tree]]:
    """`point` in the kind of blocks that suits its size, and the inverse map."""
    solver = _choose_solver(count_entries(point) <= MAX_UNROLLED_SIZE)
    return solver.pack_tree(point), lambda vector: solver.unpack_vector(vector, point)


def linearize_map(function: Callable[[Vector], Tree], point: Vector) -> tuple[Vector, Matrix, Tree]:
    """The value, the Jacobian and the auxiliary output of a `function` that returns a pair."""
    value, product, auxiliary = jax.linearize(function, point, has_aux=True)
    if point[0].ndim:
        return value, [jax.vmap(product, out_axes=1)([jnp.eye(len(point[0]))])], auxiliary
    columns = [compute_column(product, point, i) for i in range(len(point))]
    return value, [list(row) for row in zip(*columns, strict=True)], auxiliary


def expand_function(function: Callable[[Vector], tuple[Array, Tree]], point: Vector) -> Expansion:
    """Differentiate a `function` that returns a value and its rounding error."""

    def compute_gradient(point: Vector) -> tuple[Vector, tuple[Array, Array]]:
        outputs, gradient = jax.value_and_grad(function, has_aux=True)(point)
        return gradient, outputs

    gradient, hessian, (value, rounding_error) = linearize_map(compute_gradient, point)
    return Expansion(value, gradient, hessian, rounding_error)


def multiply_blocks(matrix: Matrix, vector: Vector) -> Vector:
    multiply = jnp.dot if vector[0].ndim else jnp.multiply
    return [sum_terms(map(multiply, row, vector, strict=True)) for row in matrix]


def compute_quadratic_form(matrix: Matrix, vector: Vector) -> Array:
    products = map(jnp.multiply, vector, multiply_blocks(matrix, vector), strict=True)
    return sum_terms(map(jnp.sum, products))


def compute_outer_product(vector: Vector) -> Matrix:
    return [[jnp.outer(a, b) if a.ndim else a * b for b in vector] for a in vector]


def mask_vector(vector: Vector, free: Vector) -> Vector:
    return [jnp.where(mask, entry, 0.0) for mask, entry in zip(free, vector, strict=True)]


def factorize_symmetric(matrix: Matrix, free: Vector) -> HessianSolver:
    """Prepare linear solves with the `free` block of `matrix`."""
    like = [jnp.zeros(mask.shape) for mask in free]
    return _choose_solver(not free[0].ndim)(lambda v: multiply_blocks(matrix, v), like, free)
