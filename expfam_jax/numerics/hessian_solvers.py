"""Linear solves with a Hessian that is given by its products with vectors.

A vector is a list of arrays. Coordinates that are not `free` are fixed at zero. If the Hessian is
indefinite, a solver uses a positive definite substitute and reports that.
"""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.reductions import compute_dot, mark_argmax
from ..backend.trees import Tree, concatenate_leaves
from .elementary import LOG_ZERO
from .linalg import invert_by_sweeping, make_pivot_positive

Vector = list[Array]
Product = Callable[[Vector], Vector]

MAX_UNROLLED_SIZE = 4
MAX_DENSE_SIZE = 256

# Conjugate gradients stop at the first squared relative residual, and fail above the second.
_CG_TOLERANCE, _CG_MAX_ERROR = 1e-26, 1e-12
_CG_MAX_STEP_COUNT = 1000


def count_entries(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _unflatten_entries(entries: Array | Vector, like: Tree) -> Tree:
    templates, structure = jax.tree.flatten(like)
    leaves, start = [], 0
    for template in templates:
        part = entries[start : start + math.prod(template.shape)]
        leaves.append(jnp.asarray(part).reshape(template.shape) if template.shape else part[0])
        start += len(part)
    return jax.tree.unflatten(structure, leaves)


class HessianSolver(abc.ABC):
    """A Hessian at one point, prepared for linear solves."""

    free: Tree

    @abc.abstractmethod
    def __init__(self, product: Product, point: Vector, free: Vector) -> None: ...

    @abc.abstractmethod
    def solve_linear(self, vector: Vector) -> tuple[Vector, Array]:
        """H⁻¹v, and whether H is positive definite."""

    def get_factors(self) -> dict[str, Tree] | None:
        """The arrays from which `from_factors` restores this solver; None if there are none."""
        return {name: value for name, value in vars(self).items() if name != "free"}

    @classmethod
    def from_factors(cls, factors: dict[str, Tree], free: Vector) -> Self:
        solver = cls.__new__(cls)
        vars(solver).update(factors, free=free)
        return solver

    def solve_tree(self, tree: Tree) -> Tree:
        """H⁻¹v, for a vector that is not packed."""
        return self.unpack_vector(self.solve_linear(self.pack_tree(tree))[0], tree)

    def estimate_noise_step(self, noise: Vector) -> Array:
        """The approximate squared length, in the Hessian's norm, of the step due to `noise`."""
        return compute_dot(noise, self.solve_linear(noise)[0])

    @classmethod
    def pack_tree(cls, tree: Tree) -> Vector:
        return [concatenate_leaves(tree)]

    @classmethod
    def unpack_vector(cls, vector: Vector, like: Tree) -> Tree:
        return _unflatten_entries(vector[0], like)


def compute_column(product: Product, like: Vector, index: int) -> Vector:
    """The product with ones in part `index`. As a derivative, it skips the work for the zeros."""

    def multiply_part(t: Array) -> Vector:
        return product([t if j == index else jnp.zeros(ones.shape) for j in range(len(like))])

    ones = jnp.ones(like[0].shape)
    return jax.jvp(multiply_part, (ones,), (ones,))[1]


class UnrolledSolver(HessianSolver):
    """LDLᵀ on separate scalars, so that a batch becomes a few elementwise loops."""

    def __init__(self, product: Product, point: Vector, free: Vector) -> None:
        self.free, self.is_convex = free, jnp.array(True)
        self.lower: dict[tuple[int, int], Array] = {}
        self.pivots: Vector = []
        for i in range(len(point)):
            row = compute_column(product, point, i)
            for j in range(i + 1):
                entry = jnp.where(free[i] & free[j], row[j], float(i == j))
                for m in range(j):
                    entry -= self.lower[i, m] * self.lower[j, m] * self.pivots[m]
                if j < i:
                    self.lower[i, j] = entry / self.pivots[j]
            self.is_convex &= jnp.all(entry > 0)
            self.pivots.append(make_pivot_positive(entry, jnp.where(free[i], row[i], 1.0)))

    def solve_linear(self, vector: Vector) -> tuple[Vector, Array]:
        result = [jnp.where(free, v, 0.0) for free, v in zip(self.free, vector, strict=True)]
        for (i, j), factor in self.lower.items():
            result[i] -= factor * result[j]
        result = [entry / pivot for entry, pivot in zip(result, self.pivots, strict=True)]
        for (i, j), factor in reversed(self.lower.items()):
            result[j] -= factor * result[i]
        return result, self.is_convex

    @classmethod
    def pack_tree(cls, tree: Tree) -> Vector:
        return [leaf[i] for leaf in jax.tree.leaves(tree) for i in np.ndindex(leaf.shape)]

    @classmethod
    def unpack_vector(cls, vector: Vector, like: Tree) -> Tree:
        return _unflatten_entries(vector, like)


class EntrywiseSolver(UnrolledSolver):
    """For arrays of one length, whose entries interact only with those at the same index."""

    @classmethod
    def pack_tree(cls, tree: Tree) -> Vector:
        return jax.tree.leaves(tree)

    @classmethod
    def unpack_vector(cls, vector: Vector, like: Tree) -> Tree:
        return jax.tree.unflatten(jax.tree.structure(like), vector)


class DenseSolver(HessianSolver):
    """The explicit inverse of the full matrix."""

    def __init__(self, product: Product, point: Vector, free: Vector) -> None:
        (self.matrix,) = jax.vmap(product)([jnp.eye(len(point[0]))])
        self.inverse, pivots = invert_by_sweeping(self.matrix, free[0])
        self.free, self.is_convex = free, jnp.all(pivots > 0)

    def is_definite(self, mask: Array) -> Array:
        """Whether the block of the coordinates in `mask` is positive definite."""
        return jnp.all(invert_by_sweeping(self.matrix, mask)[1] > 0)

    def get_definite_matrix(self) -> Array:
        """The matrix, or the positive definite substitute that `solve_linear` uses."""
        substitute = invert_by_sweeping(self.inverse, self.free[0])[0]
        return jnp.where(self.is_convex, self.matrix, substitute)

    def solve_linear(self, vector: Vector) -> tuple[Vector, Array]:
        return [(self.inverse * jnp.where(self.free[0], vector[0], 0.0)).sum(-1)], self.is_convex


def _divide_safely(numerator: Array, denominator: Array) -> Array:
    return numerator / jnp.where(denominator == 0, 1.0, denominator)


def extract_rank_one(
    product: Callable[[Array], Array], weight: Array
) -> tuple[Array, Array, Array]:
    """Recover a diagonal-plus-rank-one matrix from three products.

    Returns its diagonal, and w and c such that the rank-one part is wwᵀ/c. The products are the two
    columns of largest `weight`, and the sum of the other columns.
    """
    is_first = mark_argmax(weight)
    is_second = mark_argmax(jnp.where(is_first, -jnp.inf, weight))
    is_other = ~(is_first | is_second)
    first, second, others = (
        product(mask.astype(weight.dtype)) for mask in (is_first, is_second, is_other)
    )
    cross, first_sum, second_sum = (
        jnp.where(mask, column, 0.0).sum()
        for mask, column in [(is_second, first), (is_other, first), (is_other, second)]
    )
    diagonal = others + _divide_safely(first, cross) * (second - second_sum)
    # If only two rows are coupled, any scale reproduces them.
    scale = cross * jnp.where(second_sum == 0, 1.0, _divide_safely(first_sum, second_sum))
    diagonal = jnp.where(is_first, first, jnp.where(is_second, second, diagonal))
    return diagonal, jnp.where(is_first, scale, first), scale


class DiagonalPlusRankOneSolver(HessianSolver):
    """The Sherman-Morrison formula, in time and memory linear in the size."""

    def __init__(self, product: Product, point: Vector, free: Vector) -> None:
        def multiply_free(vector: Array) -> Array:
            return jnp.where(free[0], product([jnp.where(free[0], vector, 0.0)])[0], 0.0)

        full, column, scale = extract_rank_one(
            multiply_free, jnp.where(free[0], point[0], LOG_ZERO)
        )
        diagonal = jnp.where(free[0], full - column * _divide_safely(column, scale), 1.0)
        self.free, self.diagonal = free, make_pivot_positive(diagonal, full)
        self.column = column / self.diagonal
        determinant = 1 + _divide_safely(jnp.sum(self.column * column), scale)
        self.weight = _divide_safely(1 / make_pivot_positive(determinant, jnp.array(1.0)), scale)
        self.is_convex = jnp.all(diagonal > 0) & (determinant > 0)

    def solve_linear(self, vector: Vector) -> tuple[Vector, Array]:
        entries = jnp.where(self.free[0], vector[0], 0.0)
        correction = self.weight * jnp.sum(self.column * entries) * self.column
        return [entries / self.diagonal - correction], self.is_convex


class _CgState(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    error: Array  # The squared norm of the preconditioned residual.
    is_convex: Array | bool
    step_count: int


class ConjugateGradientSolver(HessianSolver):
    """Conjugate gradients, for coordinates in which the Hessian is near the identity."""

    def __init__(self, product: Product, point: Vector, free: Vector) -> None:
        self.free, self.product = free[0], jax.jit(product)
        self.diagonal = self._estimate_diagonal()

    def get_factors(self) -> None:
        return None

    def _estimate_diagonal(self) -> Array:
        return jnp.ones(len(self.free))

    def _multiply_free(self, vector: Array) -> Array:
        return jnp.where(self.free, self.product([jnp.where(self.free, vector, 0.0)])[0], vector)

    def _run_cg(self, multiply: Callable[[Array], Array], target: Array) -> tuple[Array, Array]:
        initial_error = jnp.sum(target * (target / self.diagonal))
        tolerance = _CG_TOLERANCE * initial_error

        def is_running(state: _CgState) -> Array:
            has_steps = state.step_count < _CG_MAX_STEP_COUNT
            return (state.error > tolerance) & state.is_convex & has_steps

        def take_step(old: _CgState) -> _CgState:
            image = multiply(old.direction)
            curvature = jnp.sum(old.direction * image)
            # Where the curvature is negative, its absolute value still gives a descent direction.
            length = old.error / jnp.abs(curvature)
            residual = old.residual - length * image
            scaled = residual / self.diagonal
            error = jnp.sum(residual * scaled)
            solution = old.solution + length * old.direction
            direction = scaled + error / old.error * old.direction
            return _CgState(solution, residual, direction, error, curvature > 0, old.step_count + 1)

        state = _CgState(
            jnp.zeros_like(target), target, target / self.diagonal, initial_error, True, 0
        )
        state = lax.while_loop(is_running, take_step, state)
        is_valid = state.is_convex & (state.error <= _CG_MAX_ERROR * initial_error)
        solution = jnp.where(jnp.isfinite(state.error), state.solution, jnp.nan)
        return solution, jnp.where(is_valid, 1.0, 0.0)

    def solve_linear(self, vector: Vector) -> tuple[Vector, Array]:
        target = jnp.where(self.free, vector[0], 0.0)
        solution, is_valid = lax.custom_linear_solve(
            self._multiply_free, target, self._run_cg, symmetric=True, has_aux=True
        )
        return [solution], is_valid > 0

    def estimate_noise_step(self, noise: Vector) -> Array:
        return jnp.zeros(())  # It is negligible for a Hessian near the identity.


class JacobiConjugateGradientSolver(ConjugateGradientSolver):
    """Conjugate gradients in any units, preconditioned by Hutchinson's estimate of the diagonal."""

    def _estimate_diagonal(self) -> Array:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (8, len(self.free)))
        products = jax.vmap(self._multiply_free)(jnp.asarray(signs))
        estimate = jnp.abs(jnp.mean(signs * products, axis=0))
        return lax.stop_gradient(jnp.where(estimate > 0, estimate, 1.0))

    def estimate_noise_step(self, noise: Vector) -> Array:
        return jnp.sum(jnp.where(self.free, noise[0], 0.0) ** 2 / self.diagonal)
