"""The covariance of a fit's estimates, by parameter name."""

import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.host import jit_unless_small
from ..backend.trees import Tree
from . import formatting
from .formatting import DataFrame, EntryLabels, FrameContents


def list_entry_names(
    values: Mapping[str, Tree], batch_ndim: int, labels: EntryLabels
) -> tuple[str, ...]:
    """The label of each scalar entry. Only the shapes and dtypes of `values` are read."""
    examples = {
        name: jax.tree.map(lambda a: np.zeros(a.shape[batch_ndim:], a.dtype), tree)
        for name, tree in values.items()
    }
    return tuple(label for label, _ in formatting.iterate_entries(examples, 0, None, labels))


@jit_unless_small
def _slice_blocks(matrix: Array, *, shapes: tuple[Shape, ...]) -> list[list[Array]]:
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    parts = [*zip(itertools.starmap(slice, itertools.pairwise(ends)), shapes, strict=True)]
    return [
        [matrix[..., rows, columns].reshape(matrix.shape[:-2] + a + b) for columns, b in parts]
        for rows, a in parts
    ]


def split_covariance(matrix: Array, values: Mapping[str, Tree]) -> dict[str, dict[str, Tree]]:
    """The blocks of `matrix`, whose rows are the entries of the real arrays in `values`."""
    leaves, structure = jax.tree.flatten([*values.values()])
    shapes = tuple(leaf.shape[matrix.ndim - 2 :] for leaf in leaves)

    def name_leaves(leaves: list[Tree]) -> dict[str, Tree]:
        return dict(zip(values, jax.tree.unflatten(structure, leaves), strict=True))

    blocks = _slice_blocks(matrix, shapes=shapes, dtype=matrix.dtype)
    return name_leaves([*map(name_leaves, blocks)])


def build_covariance_frame(
    matrix: Array, names: tuple[str, ...], status: Array, groups: np.ndarray | None
) -> DataFrame:
    """A column for each entry, and a row for each entry of each fit."""
    # Numbered columns cannot collide with those that identify a row.
    columns = {str(i): np.asarray(matrix)[..., i] for i in range(len(names))}
    frame = formatting.build_long_frame(
        status, FrameContents({"parameter": names}, columns, groups)
    )
    frame = frame.set_index([*frame.columns[: status.ndim + 1]])[[*columns]]
    return frame.set_axis(names, axis=1)
