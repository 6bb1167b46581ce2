"""A regression's rows, and sums over them in chunks."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import broadcast_map
from ...backend.branches import unvmap_any
from ...backend.chunking import map_in_chunks, map_row_chunks
from ...backend.event_ndims import EventNdim, Matrices, Vectors
from ...backend.jaxprs import differentiate_as
from ...backend.platforms import get_tuning
from ...backend.summation import SlicedChunks, sum_in_chunks
from ...backend.trees import Tree
from ...backend.tuning import Tuning
from ...domains.symmetries import Values

# A fixed parameter of this name counts trials, and the link then acts on the mean of one trial.
TRIALS = "total_count"
# The fixed parameters hold the precision weights under this name, which no family receives.
PRECISION_WEIGHTS = "precision_weights"
# Counts below this have their own entry in `ValueCounts`.
_SMALL_COUNT_LIMIT = 48


class Layout(NamedTuple):
    """How a batch of regressions is divided and summed. It is static under `jit`."""

    has_intercept: bool
    chunk_size: int  # The number of rows in a chunk, or 0 to take all rows at once.
    batch_size: int  # The number of fits that are solved together.
    uses_pair_products: bool  # Whether Hessians come from the products of each pair of columns.
    sample_stride: int  # A sample of one chunk in this many gives the start.
    is_sharded: bool
    # The start and stop of coordinates among which a Hessian is usually diagonal.
    diagonal_block: tuple[int, int] | None = None


def choose_layout(
    tuning: Tuning,
    shape: tuple[int, int, int],
    has_intercept: bool,
    is_sharded: bool,
    shared_fit_count: int = 0,
) -> Layout:
    """`shape` counts the rows, the columns with the intercept's, and the classes.

    `shared_fit_count` is the number of fits if they share one design, and otherwise 0.
    """
    row_count, width, class_count = shape
    chunk_size = max(tuning.product_entries // (class_count**2 * max(width, 1)), 64)
    chunk_size = min(tuning.product_rows, chunk_size)
    if is_single_chunk := is_sharded or row_count <= 2 * chunk_size:
        chunk_size = row_count
    # The products are formed once, and one matrix product then gives every fit's Hessian.
    is_amortized = shared_fit_count * class_count**2 >= width
    max_pair_entries = tuning.shared_pair_entries if is_amortized else tuning.pair_entries
    uses_pairs = shared_fit_count > 0 and chunk_size * width * (width + 1) // 2 <= max_pair_entries
    row_entries = class_count**2 * (1 if uses_pairs else max(width // 4, 1))
    fit_entries = chunk_size * row_entries + (class_count * width) ** 2
    batch_size = max(tuning.regression_entries // fit_entries, 1)
    if uses_pairs:
        min_batch_size = min(tuning.shared_pair_entries // row_count, tuning.min_pair_fits)
        batch_size = max(batch_size, min_batch_size)
    if is_single_chunk:
        return Layout(has_intercept, 0, batch_size, uses_pairs, 1, is_sharded)
    stride = min(16, row_count // max(8 * chunk_size, 200 * class_count * width))
    return Layout(
        has_intercept, chunk_size, batch_size, uses_pairs, stride if stride >= 4 else 1, is_sharded
    )


def choose_refit_layout(tuning: Tuning, shape: tuple[int, int, int], layout: Layout) -> Layout:
    """The layout for fits that each have their own standardised columns, and use every row."""
    row_count, width, _ = shape
    layout = choose_layout(tuning, shape, layout.has_intercept, layout.is_sharded)
    # Under `vmap` the whole batch holds its columns at once, so a chunk is kept near y's size.
    chunk_size = max(tuning.refit_chunk_ratio * row_count // width, 4 * tuning.refit_chunk_ratio)
    if not layout.is_sharded and 2 * chunk_size < (layout.chunk_size or row_count):
        layout = layout._replace(chunk_size=chunk_size)
    return layout._replace(sample_stride=1)


class PredictorData(NamedTuple):
    """The columns and the offset of one linear predictor."""

    x: Matrices
    offset: Vectors | None


class RegressionData(NamedTuple):
    """Each array has its batch axes, then an axis of rows, which may have length 1.

    The context of `get_event_ndims` is the response's `FamilySpec`.
    """

    x: Matrices
    y: Annotated[Tree, EventNdim(lambda _, spec: 1 + spec.static_support.ndim)]
    weights: Vectors  # Zero for an excluded row.
    offset: Vectors | None  # Of the first predictor.
    fixed_params: Annotated[Values, EventNdim(1)]
    later: tuple[PredictorData, ...] = ()  # Of the predictors after the first, if they have any.
    clusters: Vectors | None = None  # The code of each row's cluster.

    def get_predictor_data(self, index: int) -> PredictorData:
        """A predictor with no data of its own has the first one's columns, and no offset."""
        if 0 < index <= len(self.later):
            return self.later[index - 1]
        return PredictorData(self.x, None if index else self.offset)

    def exclude_empty_rows(self) -> RegressionData:
        """One fit's data, with a weight of 0 for each row that has no trials and no successes."""
        if TRIALS not in self.fixed_params or self.y is None:
            return self
        is_empty = (self.fixed_params[TRIALS] == 0) & (self.y == 0).reshape(len(self.y), -1).all(1)
        return self._replace(weights=jnp.where(is_empty & (self.weights > 0), 0, self.weights))

    def sum_chunks(
        self, function: Callable[[RegressionData], Tree], layout: Layout, stride: Array | int = 1
    ) -> Tree:
        """`sum_weighted_chunks`, for a `function` of a chunk of these data."""

        def sum_chunk(weights: Array, x: Array, chunk: RegressionData) -> Tree:
            return function(chunk._replace(x=x, weights=weights))

        others = self._replace(x=None, weights=None)  # type: ignore[arg-type]
        return sum_weighted_chunks(sum_chunk, layout, self.weights, self.x, others, stride=stride)


def cast_to_float(tree: Tree) -> Tree:
    """Convert each array or design matrix to float64. A sparse matrix keeps its indices."""
    return jax.tree.map(
        lambda array: jax.tree.map(jnp.asarray, array).astype(float),
        tree,
        is_leaf=lambda node: hasattr(node, "astype"),
    )


def sum_weighted_chunks(
    function: Callable[..., Tree],
    layout: Layout,
    weights: Array,
    x: Array,
    *others: Tree,
    stride: Array | int = 1,
) -> Tree:
    """Sum `function(weights, x, *others)` in float64, over one chunk of rows in every `stride`.

    `function` must ignore the rows whose weight is 0.
    """

    def sum_chunk(arrays: Tree, row_mask: Array | bool = True) -> Tree:
        weights, x, *others = cast_to_float(arrays)
        return function(jnp.broadcast_to(jnp.where(row_mask, weights, 0.0), len(x)), x, *others)

    def sum_slices(arrays: Tree) -> Tree:
        chunks = SlicedChunks(arrays, 0, len(x), layout.chunk_size, stride=stride)
        return sum_in_chunks(sum_chunk, chunks)

    if not layout.chunk_size:
        return sum_chunk((weights, x, *others))
    # Reverse mode through the loop would take quadratic time.
    return differentiate_as(sum_slices, sum_chunk, (weights, x, *others))


def map_chunks(function: Callable[[Array], Array], x: Array, layout: Layout) -> Array:
    """`function(x)` in float64 and in chunks, for a `function` with one result for each row."""
    # With more chunks than `max_sliced_chunks`, x would be copied.
    chunk_size = max(layout.chunk_size or len(x), -(-len(x) // get_tuning().max_sliced_chunks))
    leaves, structure = jax.tree.flatten(x)
    return map_row_chunks(
        lambda *chunks: function(jax.tree.unflatten(structure, chunks).astype(float)),
        leaves,
        chunk_size,
    )


def map_designs(function: Callable[..., Tree], x: Array, weights: Array, layout: Layout) -> Tree:
    """`function(x, weights)` for each element of their batch. A shared design is read once."""
    event_ndims = [2] * len(jax.tree.leaves(x)) + [1]
    return map_in_chunks(function, (x, weights), event_ndims, layout.batch_size)


def map_rows(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Map over rows. An array with one row is shared, and work on it alone is done once."""
    return broadcast_map(function, args, [leaf.ndim - 1 for leaf in jax.tree.leaves(args)])


def sum_weights(weights: Array) -> Array:
    """The sum as a product, which XLA runs many times faster than a batch of sums."""
    return weights @ jnp.ones(len(weights))


def compute_gram(z: Array, weights: Array, layout: Layout) -> Array:
    """Σ w ⊗ zzᵀ over the rows, where each w is a scalar or a square matrix."""
    width, class_count = z.shape[1], math.isqrt(math.prod(weights.shape[1:]))
    aligned_width = width - width % get_tuning().product_column_multiple
    if layout.uses_pair_products:
        left, right = np.triu_indices(width)
        pair_index = np.zeros((width, width), np.int32)
        pair_index[left, right] = pair_index[right, left] = np.arange(len(left))
        sums = jnp.tensordot(weights, z[:, left] * z[:, right], (0, 0))[..., pair_index]
    elif weights.ndim == 1 and 0 < aligned_width < width:
        # On a CPU a product is twice as fast at the aligned width, so the rest is separate.
        main = (weights[:, None] * z[:, :aligned_width]).T @ z[:, :aligned_width]
        rest = (weights[:, None] * z[:, aligned_width:]).T @ z
        sums = jnp.concatenate([jnp.hstack([main, rest[:, :aligned_width].T]), rest])
    else:
        weighted = weights[..., None] * jnp.expand_dims(z, range(1, weights.ndim))
        sums = jnp.tensordot(weighted, z, (0, 0))
    sums = sums.reshape(class_count, class_count, width, width).swapaxes(1, 2)
    return sums.reshape(class_count * width, class_count * width)


class ValueCounts(NamedTuple):
    """A count response with repeats merged, so that a costly term in y has fewer evaluations.

    The entries are divided into blocks, of which the first usually holds all that are used.
    """

    y: Matrices
    weights: Matrices
    block_count: Array  # Of the blocks that are used.

    def sum_blocks(self, function: Callable[[Array, Array], Tree]) -> Tree:
        """The sum of `function(y, weights)` over the blocks. It has no reverse-mode derivative."""

        @jax.jit
        def evaluate_block(index: Array) -> Tree:
            return function(self.y[index], self.weights[index])

        def add_block(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
            index, totals = state
            return index + 1, jax.tree.map(jnp.add, totals, evaluate_block(index))

        def has_more_blocks(state: tuple[Array, Tree]) -> Array:
            return unvmap_any(state[0] < self.block_count)

        first = jnp.zeros((), jnp.uint32)
        zeros = jax.tree.map(jnp.zeros_like, evaluate_block.eval_shape(first))
        return jax.lax.while_loop(has_more_blocks, add_block, (first, zeros))[1]


def count_values(data: RegressionData, layout: Layout) -> ValueCounts | None:
    """Each small count has its own entry, and the other values take the later entries in order.

    The result is None if the rows cannot be merged, or are too few for that to save time.
    """
    row_count = len(data.y)
    has_row_params = any(len(value) > 1 for value in data.fixed_params.values())
    has_row_params |= PRECISION_WEIGHTS in data.fixed_params
    is_divided = layout.chunk_size or layout.is_sharded
    if has_row_params or is_divided or row_count < 4 * _SMALL_COUNT_LIMIT:
        return None
    y, weights = (
        jnp.broadcast_to(jax.lax.stop_gradient(array), row_count).astype(float)
        for array in (data.y, data.weights)
    )
    y = jnp.where(weights > 0, y, 0.0)
    is_small = (y >= 0) & (y < _SMALL_COUNT_LIMIT) & (y == jnp.floor(y))
    next_index = _SMALL_COUNT_LIMIT - 1 + jnp.cumsum(~is_small)
    index = jnp.where(is_small, y.astype(int), next_index)
    block_size = _SMALL_COUNT_LIMIT + row_count // 6
    size = math.ceil((_SMALL_COUNT_LIMIT + row_count) / block_size) * block_size
    return ValueCounts(
        jnp.arange(size, dtype=float).at[index].set(y).reshape(-1, block_size),
        jnp.zeros(size).at[index].add(weights).reshape(-1, block_size),
        next_index[-1] // block_size + 1,
    )
