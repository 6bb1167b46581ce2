"""Tiles of a regular grid on the unit cube, and bounds on a function within them.

An array of values has an axis of nodes for each axis of the cube, and then an axis of tiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.platforms import get_tuning, insert_barrier
from ...backend.trees import sum_terms
from .charts import AxisTerms, Chart, Nodes

MAX_AXIS_COUNT = 3
# The nodes along each axis of a tile. Each node has a cell around it.
TILE_LENGTH = 8
# An integral that needs more tiles is NaN.
MAX_TILE_COUNT = 2**14
# A concave or convex function changes by at most half a step within a cell. This adds a margin.
_MAX_STEP_FRACTION = 0.6


class Tiles(NamedTuple):
    """The first `length` columns of `indices` are the integer positions of tiles."""

    indices: Array
    length: Array
    widths: Array  # A tile's extent along each axis.

    def slice_chunk(self, start: Array) -> tuple[Array, Array]:
        """Return the positions of a chunk of tiles, and which of them are in use."""
        size = get_chunk_size(len(self.widths))
        indices = lax.dynamic_slice_in_dim(self.indices, start, size, 1)
        return indices, start + jnp.arange(size) < self.length

    def map_offsets(self, chart: Chart, indices: Array, offsets: np.ndarray) -> list[AxisTerms]:
        """Map the coordinates at `offsets`, in cells, from the corner of each tile.

        `offsets` has a row for each axis, or one row for all of them.
        """
        positions = indices[:, None] + offsets[..., None] / TILE_LENGTH
        return chart.map_axes(positions * self.widths[:, None, None])

    def list_nodes(self, chart: Chart, indices: Array, cell_offset: float = 0.5) -> Nodes:
        """Return each tile's grid, whose nodes lie at `cell_offset` within their cells."""
        axes = self.map_offsets(chart, indices, np.arange(TILE_LENGTH) + cell_offset)
        return insert_barrier(expand_grid(chart, axes))


def expand_grid(chart: Chart, axes: list[AxisTerms]) -> Nodes:
    """Return the nodes of each tile, from the terms along its edges."""

    def align_terms(axis: int) -> AxisTerms:
        others = [other for other in range(len(axes)) if other != axis]
        return tuple(jnp.expand_dims(term, others) for term in axes[axis])

    return chart.combine_axes([*map(align_terms, range(len(axes)))])


def get_chunk_size(axis_count: int) -> int:
    """Return the number of tiles that are evaluated at once, which divides `MAX_TILE_COUNT`."""
    return get_tuning().cubature_nodes[axis_count - 1] // TILE_LENGTH**axis_count


def loop_over_chunks[State](
    axis_count: int,
    count_tiles: Callable[[State], Array],
    update: Callable[[Array, State], State],
    state: State,
) -> State:
    """Apply `update(start, state)` to each chunk. Under `vmap` it also gets unused chunks."""
    size = get_chunk_size(axis_count)
    return lax.while_loop(
        lambda loop: unvmap_any(loop[0] < count_tiles(loop[1])),
        lambda loop: (loop[0] + size, update(*loop)),
        (jnp.int32(0), state),
    )[1]


def to_grid(values: Array, axis_count: int) -> Array:
    return values.reshape(*(TILE_LENGTH,) * axis_count, -1)


def find_tile_maxima(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1]).max(0)


def _list_neighbours(values: Array, axis: int) -> tuple[Array, Array]:
    return lax.slice_in_dim(values, 0, -1, axis=axis), lax.slice_in_dim(values, 1, None, axis=axis)


def bound_cell_changes(values: Array) -> Array:
    """Bound how far a smooth function is from its value at each node, within that node's cell."""

    def bound_along(axis: int) -> Array:
        padding = [(int(other == axis),) * 2 for other in range(values.ndim)]
        steps = jnp.pad(jnp.diff(values, axis=axis), padding, "reflect", reflect_type="odd")
        return jnp.maximum(*_list_neighbours(jnp.abs(steps), axis))

    return _MAX_STEP_FRACTION * sum_terms(map(bound_along, range(values.ndim - 1)))


def measure_curvatures(values: Array) -> Array:
    """Return each tile's largest negative second difference along each axis.

    It must hold at two adjacent nodes, which it does not at a logarithmic singularity.
    """

    def measure_along(axis: int) -> Array:
        differences = -jnp.diff(values, 2, axis)
        return find_tile_maxima(jnp.minimum(*_list_neighbours(differences, axis)))

    return jnp.maximum(jnp.stack([*map(measure_along, range(values.ndim - 1))]), 0.0)
