"""The rows that a fitted regression is evaluated on, in the layout of its compiled programs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import Shape
from ...backend.trees import Tree
from ...core.bound_family import BoundFamily
from ...data.observations import align_row_array, move_rows_last
from ...distributions.distribution import Distribution
from ...distributions.family import wrap_family
from ...inputs.labels import AxisLabels, Names
from ...inputs.relabelling import attach_batch_labels
from .data import PRECISION_WEIGHTS, PredictorData, RegressionData
from .reading import align_fixed_params


class NewRows(NamedTuple):
    """New rows, whose `data` have no y and no weights; or the fitted ones."""

    data: RegressionData
    row_count: int  # Before padding.
    row_index: Names | None
    batch_ndim: int
    axis: int  # Of the rows, in a result that is laid out like y.

    def restore_layout(self, tree: Tree) -> Tree:
        """Remove the padding from a program's results, and lay them out like y."""
        with jax.debug_nans(False):  # Excluded rows hold NaN.
            return _move_rows(tree, self.batch_ndim, self.axis, self.row_count)

    def attach_labels(self, dist: Distribution, response_names: Names | None) -> Distribution:
        labels = [response_names if self.batch_ndim == 1 else None] * self.batch_ndim
        labels.insert(self.axis, self.row_index)
        return attach_batch_labels(dist, AxisLabels(tuple(labels)))


class RowLayout(NamedTuple):
    """What new rows must agree with. `family` holds the fixed parameters of the fitted rows."""

    family: BoundFamily
    family_name: str
    batch_shape: Shape
    axis: int

    def get_fitted_rows(
        self, data: RegressionData, row_count: int, row_index: Names | None, has_arguments: bool
    ) -> NewRows:
        """`has_arguments` is whether the caller passed an offset or a fixed parameter."""
        if has_arguments:
            raise ValueError("An offset or a fixed parameter needs the rows X that it is for.")
        batch_ndim = len(self.batch_shape)
        return NewRows(data, row_count, row_index, batch_ndim, min(self.axis, batch_ndim))

    def arrange_rows(
        self,
        blocks: Sequence[PredictorData],
        given: Mapping[str, Any],
        row_index: Names | None,
        is_needed: Callable[[str], bool],
    ) -> NewRows:
        """Move the rows of each predictor's arrays, and of the `given` fixed parameters.

        `is_needed` says whether the result depends on a fixed parameter.
        """
        batch_ndim = max(len(self.batch_shape), *(block.x.ndim - 2 for block in blocks))
        axis = min(self.axis, batch_ndim)
        designs = [move_rows_last(x, axis if x.ndim > 2 else 0, 1) for x, _ in blocks]
        row_count, *others = dict.fromkeys(x.shape[-2] for x in designs)
        if others:
            raise ValueError(
                f"X has {row_count} rows for one predictor and {others[0]} for another."
            )
        batch = np.broadcast_shapes(self.batch_shape, *(x.shape[:-2] for x in designs))
        outer_shape = (*batch[:axis], row_count, *batch[axis:])

        def move_rows(value: object, name: str) -> Any:
            array = align_row_array(value, name, outer_shape, axis)
            return None if array is None else move_rows_last(array, axis, 0)

        if unknown := given.keys() - self.family.fixed_params.keys():
            raise TypeError(f"{min(unknown)!r} is not a fixed parameter of {self.family_name}.")
        family = wrap_family(self.family.with_spec(self.family.spec, {}))
        family = family.given(**{n: v for n, v in given.items() if n != PRECISION_WEIGHTS})
        aligned = {**given, **align_fixed_params(family, outer_shape, axis)}
        values = {name: move_rows(v, name) for name, v in aligned.items() if v is not None}
        for name, value in self.family.fixed_params.items():
            if is_needed(name) and value.shape[-1] > 1 and name not in values:
                raise ValueError(f"{name} differed by row, so new rows need theirs: pass {name}=.")
            values.setdefault(name, value[..., :1])
        offsets = [move_rows(block.offset, "offset") for block in blocks]
        if not row_count:
            # The compiled programs divide the rows into chunks, and so need at least one.
            designs = _pad_empty_axis(designs, -2)
            offsets, values = _pad_empty_axis((offsets, values), -1)
        (x, offset), *later = map(PredictorData, designs, offsets, strict=True)
        data = RegressionData._make([x, None, None, offset, values, tuple(later), None])
        return NewRows(data, row_count, row_index, batch_ndim, axis)


def _pad_empty_axis(tree: Tree, axis: int) -> Tree:
    """Give each array one entry of ones along `axis`, if it has none."""

    def pad_array(array: Array) -> Array | np.ndarray:
        shape = list(array.shape)
        shape[axis] = 1
        return array if array.shape[axis] else np.ones(shape, array.dtype)

    return jax.tree.map(pad_array, tree)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _move_rows(tree: Tree, source: int, destination: int, row_count: int) -> Tree:
    tree = jax.tree.map(lambda array: jax.lax.slice_in_dim(array, 0, row_count, axis=source), tree)
    return jax.tree.map(lambda array: jnp.moveaxis(array, source, destination), tree)
