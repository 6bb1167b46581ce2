"""The chunked map: a function of each element of a batch, a bounded number of elements at a time.

`map_in_chunks` loops inside one program. `dispatch_in_chunks` splits an eager call into several.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import Shape, broadcast_map, get_batch_shape, map_leaves
from .jaxprs import list_operations
from .placement import is_sharded, prefetch_chunks
from .platforms import find_platform, get_platform, get_tuning, use_platform
from .threads import map_in_threads
from .trees import Tree, is_traced, is_tracing

# The chunk limit that tells `choose_chunk_size` to measure the widest intermediate array.
AUTO_CHUNK_SIZE = -1
# A loop holds about this many arrays as state.
_LOOP_WIDTH = 4
# A longer chunk is vectorised only if its length is a multiple of the number of SIMD lanes.
_MAX_UNALIGNED_LENGTH, _LANE_COUNT = 63, 4


def map_in_chunks(
    function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int], chunk_size: int | None
) -> Tree:
    """Like `broadcast_map`, but about `chunk_size` elements at a time. None sets no limit.

    The loop runs along the first batch axis that is longer than 1. A leaf that lacks that axis is
    never copied.
    """
    leaves, structure = jax.tree.flatten(args)
    batch = get_batch_shape(leaves, event_ndims)
    if chunk_size is None or math.prod(batch) <= max(chunk_size, 1):
        return broadcast_map(function, args, event_ndims)
    inner_batch = batch[next(i for i, size in enumerate(batch) if size > 1) :]
    depth = len(inner_batch)
    leaves = map_leaves(lambda a, ndim: a.reshape(a.shape[-ndim - depth :]), leaves, event_ndims)
    mapped = [i for i, a in enumerate(leaves) if a.ndim - event_ndims[i] == depth and len(a) > 1]

    def map_chunk(*chunks: Array) -> Tree:
        inputs = dict(enumerate(leaves)) | dict(zip(mapped, chunks, strict=True))
        # One row of the loop's axis may still hold too many elements.
        inner_size = chunk_size if len(chunks[0]) == 1 else None
        return map_in_chunks(
            function, jax.tree.unflatten(structure, inputs.values()), event_ndims, inner_size
        )

    row_count = max(chunk_size // math.prod(inner_batch[1:]), 1)
    outputs = map_row_chunks(map_chunk, [leaves[i] for i in mapped], row_count)
    return jax.tree.map(lambda output: output.reshape(batch + output.shape[depth:]), outputs)


def map_row_chunks(function: Callable[..., Tree], arrays: Sequence[Array], row_count: int) -> Tree:
    """Concatenate `function(*chunks)` over nearly equal chunks of about `row_count` rows.

    A gradient recomputes each chunk, and so never holds every chunk's intermediate arrays.
    """
    platform, length = get_platform(), len(arrays[0])
    chunk_count = -(-length // row_count)
    if chunk_count <= 1:
        return function(*arrays)
    row_count = -(-length // chunk_count)
    if chunk_count <= platform.tuning.max_sliced_chunks:
        return _map_slices(function, arrays, platform.round_chunk_size(row_count))
    # A divisor of the length avoids the padded copy.
    divisors = (size for size in range(row_count, row_count // 2, -1) if length % size == 0)
    vectorized = (n for n in divisors if n <= _MAX_UNALIGNED_LENGTH or n % _LANE_COUNT == 0)
    return _map_stack(function, arrays, next(vectorized, platform.round_chunk_size(row_count)))


def _map_slices(function: Callable[..., Tree], arrays: Sequence[Array], row_count: int) -> Tree:
    """Read and write each chunk in place. The last one overlaps the one before.

    A gradient adds a whole array for each chunk, so this suits few chunks.
    """
    platform, length = get_platform(), len(arrays[0])

    def slice_rows(start: Array) -> list[Array]:
        return [
            lax.dynamic_slice_in_dim(a, start, row_count, allow_negative_indices=False)
            for a in arrays
        ]

    # Rows of several entries are sliced outside the function, or a CPU does not vectorise it.
    is_sliced_first = any(array.ndim > 1 for array in arrays)
    prepare: Callable[[Array], Tree] = slice_rows if is_sliced_first else jnp.asarray
    traced = jax.jit(lambda part: function(*(part if is_sliced_first else slice_rows(part))))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compute_chunk(index: Array, start: Array) -> Tree:
        return platform.prevent_fusion(index, traced, prepare(start))

    def write_chunk(index: Array, outputs: Tree) -> Tree:
        start = jnp.minimum(index * row_count, length - row_count)
        return jax.tree.map(
            lambda output, chunk: lax.dynamic_update_slice_in_dim(output, chunk, start, 0),
            outputs,
            compute_chunk(index, start),
        )

    shapes = traced.eval_shape(prepare(jnp.asarray(0, int)))
    initial = jax.tree.map(lambda s: jnp.empty((length, *s.shape[1:]), s.dtype), shapes)
    return lax.fori_loop(0, -(-length // row_count), write_chunk, initial)


def stack_chunks(array: Array, row_count: int, fill: Array | float | None = None) -> Array:
    """Give `array` a first axis of chunks, padding it with `fill` or else with its last row."""
    padding_shape = (-len(array) % row_count, *array.shape[1:])
    padding = jnp.broadcast_to(array[-1] if fill is None else fill, padding_shape)
    shape = (-(-len(array) // row_count), row_count, *array.shape[1:])
    return jnp.concatenate([array, padding]).reshape(shape)


def _map_stack(function: Callable[..., Tree], arrays: Sequence[Array], row_count: int) -> Tree:
    """Scan over a padded copy, whose gradient takes linear time for any number of chunks."""
    platform, traced = get_platform(), jax.jit(lambda chunks: function(*chunks))
    stacks = [stack_chunks(array, row_count) for array in arrays]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compute_chunk(inputs: tuple[Array, list[Array]]) -> Tree:
        return platform.prevent_fusion(inputs[0], traced, inputs[1])

    return jax.tree.map(
        lambda stack: stack.reshape(len(stack) * row_count, *stack.shape[2:])[: len(arrays[0])],
        lax.map(compute_chunk, (jnp.arange(len(stacks[0])), stacks)),
    )


def choose_chunk_size(
    function: Callable[..., Tree], args: Tree, event_ndims: Sequence[int], limit: int | None
) -> int | None:
    """Choose the chunk size for `map_in_chunks`, within a `limit` that may be `AUTO_CHUNK_SIZE`.

    This may trace `function`, so pass a jitted one.
    """
    platform, leaves = get_platform(), jax.tree.leaves(args)
    tuning, batch = platform.tuning, get_batch_shape(leaves, event_ndims)
    size, has_shards = math.prod(batch), is_sharded(leaves)

    @functools.cache
    def list_batched_operations() -> list[tuple[str, int]]:
        operations = list_operations(lambda: broadcast_map(function, args, event_ndims))
        return [(name, entries // size) for name, entries in operations if entries >= size]

    def choose_limit() -> int | None:
        if size <= 4 * tuning.min_chunk_size:
            return None
        widths = (
            max(width, _LOOP_WIDTH if name in ("scan", "while") else 1)
            for name, width in list_batched_operations()
        )
        if (width := max(widths, default=1)) == 1:
            return None
        pairs = zip(leaves, event_ndims, strict=True)
        shared_sizes = (np.size(a) for a, ndim in pairs if get_batch_shape(a, [ndim]) != batch)
        min_entries = tuning.shared_input_ratio * max(shared_sizes, default=0)
        entries = max(tuning.intermediate_entries, min_entries)
        return max(
            (tuning.sharded_entries if has_shards else entries) // width, tuning.min_chunk_size
        )

    if limit == AUTO_CHUNK_SIZE:
        limit = choose_limit()
    if has_shards or len(batch) != 1 or size > (limit or size):
        return limit
    return platform.split_uneven_batch(
        size, lambda: {name for name, _ in list_batched_operations()}
    )


def map_unit_arrays(function: Callable[[Array], Tree], shape: Shape) -> Tree:
    """Apply `function` to each unit array of this shape. The results have that shape in front."""
    if not shape:
        return function(jnp.ones(()))
    index = jnp.arange(math.prod(shape))
    return map_in_chunks(
        lambda i: function((index == i).reshape(shape).astype(float)),
        (index.reshape(shape),),
        [0],
        get_tuning().jacobian_entries // len(index),
    )


def apply_to_each(function: Callable[[Tree], Tree], inputs: list[Tree]) -> list[Tree]:
    """Apply `function` to each of a few inputs of one shape, and compile it only once."""
    if len(inputs) == 1:
        return [function(inputs[0])]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs)
    is_batched = len(inputs) <= get_tuning().unrolled_loop_length
    outputs = jax.vmap(function)(stacked) if is_batched else lax.map(function, stacked)
    return [jax.tree.map(operator.itemgetter(i), outputs) for i in range(len(inputs))]


def dispatch_in_chunks(
    function: Callable[..., Tree],
    args: Tree,
    event_ndims: Sequence[int],
    get_result_ndims: Callable[[Tree], Sequence[int]],
    min_thread_size: int,
) -> Tree:
    """Call a compiled `function` of a broadcast batch, on one chunk of `args` at a time.

    Unless it is being traced, the first batch axis is split into equal chunks: one for each of a
    CPU's threads, with at least `min_thread_size` elements, or else as many as bound the host data
    that are on the device at once. `get_result_ndims` gives the event dimensions of a result.
    """
    leaves, structure = jax.tree.flatten(args)
    if not (batch := get_batch_shape(leaves, event_ndims)):
        return function(*args)

    def is_mapped(leaf: Array, event_ndim: int) -> bool:
        return np.ndim(leaf) - event_ndim == len(batch) and len(leaf) > 1

    platform, length = find_platform(leaves), batch[0]
    mapped = [i for i, leaf in enumerate(leaves) if is_mapped(leaf, event_ndims[i])]
    host_entries = sum(leaves[i].size for i in mapped if isinstance(leaves[i], np.ndarray))
    thread_count = min(platform.get_thread_count(), math.prod(batch) // min_thread_size)
    transfer_count = -(-host_entries // platform.tuning.transfer_entries)
    chunk_count = min(max(thread_count, transfer_count), length // 2)
    if chunk_count < 2 or is_tracing() or is_traced(leaves) or is_sharded(leaves):
        return function(*args)
    size = -(-length // chunk_count)
    # The last chunk overlaps the one before, so that all share one compiled program.
    starts = [min(start, length - size) for start in range(0, length, size)]

    def slice_leaves(start: int) -> list[Array]:
        return [a[start : start + size] if i in mapped else a for i, a in enumerate(leaves)]

    def compute_chunk(chunk: list[Array]) -> Tree:
        with use_platform(platform):
            return jax.block_until_ready(function(*jax.tree.unflatten(structure, chunk)))

    chunks = map(slice_leaves, starts)
    inputs = chunks if thread_count > 1 else prefetch_chunks(chunks)
    results = list(map_in_threads(compute_chunk, inputs, thread_count))
    columns = zip(get_result_ndims(results[0]), *map(jax.tree.leaves, results), strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(results[0]),
        [
            _concatenate_chunks(chunks, length) if is_mapped(chunks[0], event_ndim) else chunks[0]
            for event_ndim, *chunks in columns
        ],
    )


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_chunks(chunks: list[Array], length: int) -> Array:
    overlap = sum(map(len, chunks)) - length
    return jnp.concatenate([*chunks[:-1], chunks[-1][overlap:]])
