"""A sequential scan over time steps, in the form that each platform runs fastest."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call

from .batching import broadcast_map
from .chunking import stack_chunks
from .platforms import get_tuning
from .trees import Tree


def scan_in_blocks(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    initial: Tree,
    inputs: Tree,
    event_ndims: Sequence[int],
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Like `lax.scan`, but the step with the last inputs may be repeated, to fill a block.

    A leaf with only its event axes serves every step.

    On a CPU, XLA compiles a loop to one kernel only if its arrays are small. A long scan is
    therefore a loop over blocks of steps, which is several times as fast.
    """
    leaves, structure = jax.tree.flatten(inputs)
    scanned = {i: leaf for i, leaf in enumerate(leaves) if leaf.ndim > event_ndims[i]}
    (length,) = set(map(len, scanned.values()))

    @jax.jit
    def run_step(state: Tree, rows: dict[int, Array], shared: list[Array]) -> tuple[Tree, Tree]:
        values = [rows.get(i, leaf) for i, leaf in enumerate(shared)]
        return function(state, jax.tree.unflatten(structure, values))

    shared = [None if i in scanned else leaf for i, leaf in enumerate(leaves)]

    def run_block(state: Tree, block: dict[int, Array]) -> tuple[Tree, Tree]:
        step = functools.partial(run_step, shared=shared)
        return lax.scan(step, state, block, reverse=reverse)

    first = {i: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for i, leaf in scanned.items()}
    outputs = run_step.eval_shape(initial, first, shared)[1]
    width = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves((first, outputs)))
    block_count = -(-length // max(get_tuning().scan_block_entries // width, 1))
    if block_count in (1, length):
        return run_block(initial, scanned)
    blocks = {i: stack_chunks(leaf, -(-length // block_count)) for i, leaf in scanned.items()}
    final, stacks = lax.scan(run_block, initial, blocks, reverse=reverse)
    return final, jax.tree.map(lambda stack: lax.collapse(stack, 0, 2)[:length], stacks)


def scan_steps(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    initial: Tree,
    inputs: Tree,
    event_ndims: Sequence[int],
) -> Tree:
    """Return the stacked outputs of `scan_in_blocks`."""
    return scan_in_blocks(function, initial, inputs, event_ndims)[1]


def scan_as_kernel(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    initial: Tree,
    inputs: Tree,
    event_ndims: Sequence[int],
) -> tuple[Tree, Tree]:
    """`scan_steps` with its final state, as one CPU kernel however large the step is.

    `function` may make no library call other than a matrix product. XLA ignores the request if it
    gives such a product to a library.
    """
    leaves, structure = jax.tree.flatten(inputs)

    # XLA itself gives these attributes only to a loop that reads little memory.
    @xla_metadata_call(xla_cpu_small_call=True, inlineable=False)
    def run_loop(initial: Tree, leaves: list[Array]) -> tuple[Tree, Tree]:
        def run_step(state: Tree, rows: dict[int, Array]) -> tuple[Tree, Tree]:
            values = [rows.get(i, leaf) for i, leaf in enumerate(leaves)]
            return function(state, jax.tree.unflatten(structure, values))

        scanned = {i: leaf for i, leaf in enumerate(leaves) if leaf.ndim > event_ndims[i]}
        return lax.scan(run_step, initial, scanned)

    return run_loop(initial, leaves)


def map_steps(function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int]) -> Tree:
    """Like `broadcast_map` over a time axis, for a function that loops over small arrays."""
    if not get_tuning().maps_steps_in_sequence:
        return broadcast_map(function, args, event_ndims)
    return scan_steps(lambda _, step: (None, function(*step)), None, args, event_ndims)
