"""Solves and inverses for a large definite matrix, of which one principal block may be diagonal.

Eliminating a diagonal block first leaves a Schur complement of size r, so a solve takes O(pr²)
operations and an inverse O(p²r), instead of O(p³). The block is given by its start and stop. It is
only a hint: a matrix that is not diagonal there is factorised whole.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..backend.branches import unvmap_any
from ..backend.platforms import get_tuning
from ..backend.trees import Tree
from .linalg import compute_whitening, get_diagonal, invert_free_block, restrict_to_free
from .starting_points import generate_irregular_values

type Block = tuple[int, int] | None


class _InverseFactors(NamedTuple):
    """The inverse is diag(`diagonal`) + `factor` · `factor`ᵀ."""

    diagonal: Array
    factor: Array


def _eliminate_block(matrix: Array, start: int, stop: int) -> _InverseFactors:
    rest = np.r_[:start, stop : len(matrix)]
    pivots = get_diagonal(matrix)[start:stop]
    pivots = jnp.where(pivots > 0, pivots, jnp.nan)
    columns = jnp.hstack([matrix[:, :start], matrix[:, stop:]])
    multipliers = columns[start:stop] / pivots[:, None]
    whitening = compute_whitening(columns[rest] - columns[start:stop].T @ multipliers)
    factor = jnp.vstack([whitening[:start], -multipliers @ whitening, whitening[start:]])
    return _InverseFactors(jnp.pad(1 / pivots, (start, len(matrix) - stop)), factor)


def _apply_if_diagonal(
    function: Callable[[_InverseFactors], Tree],
    otherwise: Callable[[], Tree],
    matrix: Array,
    block: Block,
) -> Tree:
    if block is None:
        return otherwise()
    # The Schur complement needs at least one coordinate.
    start, stop = block[0], min(block[1], block[0] + len(matrix) - 1, len(matrix))
    if stop - start <= get_tuning().eliminated_matrix_size:
        return otherwise()
    is_coupled = (matrix[start:stop, start:stop] != 0) & ~jnp.eye(stop - start, dtype=bool)
    return lax.cond(
        unvmap_any(is_coupled), otherwise, lambda: function(_eliminate_block(matrix, start, stop))
    )


def solve_definite(matrix: Array, free: Array, target: Array, block: Block) -> tuple[Array, Array]:
    """Solve among the `free` coordinates, and bound the inverse's diagonal from below.

    Both are NaN unless the matrix is positive definite there, and 0 at the other coordinates. If
    the matrix is nearly singular, the largest entries of the bound are nearly exact.
    """
    target = jnp.where(free, target, 0.0)
    if block is None and len(matrix) <= get_tuning().inverted_matrix_size:
        inverse = invert_free_block(matrix, free)
        return inverse @ target, get_diagonal(inverse)
    matrix = restrict_to_free(matrix, free)

    def solve_by_factors(factors: _InverseFactors) -> tuple[Array, Array]:
        diagonal, factor = factors
        return diagonal * target + factor @ (target @ factor), diagonal + (factor**2).sum(1)

    def solve_by_cholesky() -> tuple[Array, Array]:
        factor = jnp.linalg.cholesky(matrix)
        probe = generate_irregular_values(len(matrix)) * jnp.sqrt(get_diagonal(matrix))
        solution, image = cho_solve((factor, True), jnp.stack([target, probe], 1)).T
        # By the Cauchy-Schwarz inequality, (M⁻¹v)ⱼ² ≤ M⁻¹ⱼⱼ · vᵀM⁻¹v.
        return solution, jnp.maximum(image**2 / (probe @ image), get_diagonal(factor) ** -2)

    solution, bound = _apply_if_diagonal(solve_by_factors, solve_by_cholesky, matrix, block)
    return jnp.where(free, solution, 0.0), jnp.where(free, bound, 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _invert_matrix(matrix: Array, block: Block) -> Array:
    return _apply_if_diagonal(
        lambda factors: jnp.diag(factors.diagonal) + factors.factor @ factors.factor.T,
        lambda: invert_free_block(matrix, jnp.ones(len(matrix), bool)),
        matrix,
        block,
    )


@_invert_matrix.defjvp
def _differentiate_inverse(block: Block, primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    inverse = _invert_matrix(*primals, block)
    return inverse, -(inverse @ tangents[0] @ inverse)


def invert_definite(matrix: Array, free: Array, block: Block) -> Array:
    """`invert_free_block`, with the hint that `block` is diagonal."""
    if block is None:
        return invert_free_block(matrix, free)
    inverse = _invert_matrix(restrict_to_free(matrix, free), block)
    return jnp.where(free[:, None] & free, inverse, 0.0)
