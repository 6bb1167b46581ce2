"""Associative scans of logarithmic depth, and the linear recursions that a GPU runs by them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.chunking import stack_chunks
from ..backend.platforms import get_tuning
from ..backend.scans import scan_steps
from ..backend.trees import Tree, select_tree


def is_scanned_in_parallel(length: int) -> bool:
    return length >= get_tuning().min_parallel_scan_length


def scan_prefixes(combine: Callable[[Tree, Tree], Tree], elements: Tree) -> Tree:
    """Return every prefix of `elements` along axis 0, under the associative `combine(a, b)`.

    Blocks of log T elements are scanned side by side, and their totals by repeated doubling, so
    the work is O(T) and the depth O(log T). `combine` is compiled three times, whereas
    `lax.associative_scan` compiles it twice for each level.
    """
    length = len(jax.tree.leaves(elements)[0])
    block_length = length.bit_length()
    blocks = jax.tree.map(lambda a: stack_chunks(a, block_length).swapaxes(0, 1), elements)
    index = jnp.arange(-(-length // block_length))

    @jax.jit
    @jax.vmap
    def combine_if(is_used: Array, earlier: Tree, later: Tree) -> Tree:
        return select_tree(is_used, combine(earlier, later), later)

    def extend_blocks(totals: Tree, inputs: tuple[Array, Tree]) -> tuple[Tree, Tree]:
        totals = combine_if(jnp.broadcast_to(inputs[0] > 0, index.shape), totals, inputs[1])
        return totals, totals

    def shift_blocks(totals: Tree, shift: Array | int) -> Tree:
        return jax.tree.map(lambda a: jnp.roll(a, shift, 0), totals)

    def double_range(totals: Tree, shift: Array) -> tuple[Tree, None]:
        return combine_if(index >= shift, shift_blocks(totals, shift), totals), None

    first = jax.tree.map(lambda a: a[0], blocks)
    totals, partial = lax.scan(extend_blocks, first, (jnp.arange(block_length), blocks))
    totals, _ = lax.scan(double_range, totals, 2 ** jnp.arange((len(index) - 1).bit_length()))
    prefixes = jax.vmap(combine_if, (None, None, 0), 1)(index > 0, shift_blocks(totals, 1), partial)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:length], prefixes)


def _apply_matrix(matrix: Array, value: Array) -> Array:
    return matrix @ value if value.ndim == 1 else matrix @ value @ matrix.T


def run_linear_recursion(
    initial: Array, matrices: Array, offsets: Array, *, reverse: bool = False
) -> Array:
    """Return the T + 1 values of x ← A x + c for a vector, or of X ← A X Aᵀ + C for a matrix.

    `offsets` has a first axis of T steps, which `matrices` may lack. The result starts with
    `initial`, or with `reverse` ends with it.
    """
    if reverse:
        matrices = matrices[::-1] if matrices.ndim > 2 else matrices
        return run_linear_recursion(initial, matrices, offsets[::-1])[::-1]

    def run_step(value: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        value = _apply_matrix(step[0], value) + step[1]
        return value, value

    def compose_steps(first: tuple[Array, Array], second: tuple[Array, Array]) -> Tree:
        return second[0] @ first[0], run_step(first[1], second)[0]

    if not is_scanned_in_parallel(len(offsets)):
        values = scan_steps(run_step, initial, (matrices, offsets), [2, initial.ndim])
        return jnp.concatenate([initial[None], values])
    matrices = jnp.broadcast_to(matrices, (len(offsets), *matrices.shape[-2:]))
    matrices = jnp.concatenate([jnp.zeros_like(matrices[:1]), matrices])
    return scan_prefixes(compose_steps, (matrices, jnp.concatenate([initial[None], offsets])))[1]
