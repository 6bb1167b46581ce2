"""A fit to groups of very different sizes, whose rows are kept in several blocks."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.event_ndims import Scalars
from ..backend.precision import FLOAT64, Float64Value, jit_in_float64
from ..backend.trees import Tree, is_traced, pytree
from ..data.group_blocks import RaggedRows
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..inputs.relabelling import align_pair
from ..priors.prior import Prior
from ..solver.likelihood import Rows
from ..solver.solve import SolverResult
from .estimates import FitOutput
from .results import Fit
from .solutions import JointFunction

# Padded groups of this many float64 values take 2 GB.
_MAX_PADDED_ENTRIES = 2**28


class _ElementIndices(NamedTuple):
    """Each data set's index among those of all the blocks."""

    indices: Scalars


@pytree
class RaggedFit(Fit):
    """A `Fit` whose summary is `RaggedRows`. Indexing it gives a plain `Fit`."""

    @property
    def _rows(self) -> RaggedRows:
        return self._summary.value

    def _map_fits(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """Call `function(fit, *args)` for the `Fit` of each block."""

        def call_block(
            rows: Float64Value, family: Family, prior: Prior | None, output: FitOutput, *args: Tree
        ) -> Tree:
            return function(Fit(family, rows, prior, output, self._options, None, None), *args)

        family = self.family._with_labels(None)
        return self._rows.map_blocks(call_block, family, self.prior, self._output, *args)

    @override
    def _get_log_likelihood_terms(self, dist: Distribution | None = None) -> list[Array]:
        if not isinstance(dist, Distribution) or dist.family.spec is not self.family.spec:
            return super()._get_log_likelihood_terms(dist)
        dist = align_pair(self.dist, dist)[0]._with_labels(None)
        return self._map_fits(Fit._get_log_likelihood_terms, dist)

    @override
    def _compute_from_solution(self, function: Callable[[SolverResult], Tree]) -> Tree:
        return self._map_fits(lambda fit: fit._compute_from_solution(function))

    @override
    def _compute_from_solutions(
        self, function: JointFunction, extra: Tree, is_search: bool = False
    ) -> Tree:
        return self._map_fits(
            lambda fit, extra: fit._compute_from_solutions(function, extra, is_search), extra
        )

    @override
    def _pad_groups(self) -> Fit:
        return self[:]

    @override
    def __getitem__(self, index: object) -> Fit:  # type: ignore[override]
        rows, batch_ndim = self._rows, self._rows.positions.ndim
        x_shapes = [block.value.x.shape for block in rows.blocks]
        inner_shape = x_shapes[0][1:batch_ndim]
        inner_size = math.prod(inner_shape)
        elements = rows.positions * inner_size + np.arange(inner_size).reshape(1, *inner_shape)
        fit = Fit(*(getattr(self, field.name) for field in dataclasses.fields(Fit)))
        fit = dataclasses.replace(fit, _summary=Float64Value(_ElementIndices(elements)))[index]
        selected = fit._summary.value.indices
        ends = [*itertools.accumulate((s[0] * inner_size for s in x_shapes), initial=0)]
        # The blocks are in order of width, so those before the first selected one can be skipped.
        lowest = 0 if is_traced(selected) else np.asarray(selected).min(initial=ends[-1] - 1)
        first = int(np.searchsorted(ends, lowest, "right")) - 1
        if selected.size * math.prod(x_shapes[first][batch_ndim:]) > _MAX_PADDED_ENTRIES:
            raise ValueError(
                f"Indexing pads each selected group to {x_shapes[first][batch_ndim]:,} "
                f"observations, which exceeds the limit of {_MAX_PADDED_ENTRIES:,} numbers. Select "
                "fewer groups, or index the arrays of the fit."
            )
        summary = _gather_rows(
            rows.blocks[first:], selected - ends[first], batch_ndim=batch_ndim, dtype=FLOAT64
        )
        return dataclasses.replace(fit, _summary=summary)


@jit_in_float64
def _gather_rows(blocks: list[Rows], indices: Array, *, batch_ndim: int) -> Float64Value:
    """Take the data sets at `indices`, padded to the width of the first block."""
    width, result = blocks[0].weights.shape[-1], None
    for x, weights in blocks:
        row_shape: Shape = x.shape[: batch_ndim + 1]
        count, columns = math.prod(row_shape[:-1]), jnp.arange(width)
        selection = indices[..., None].clip(0, count - 1), columns.clip(max=row_shape[-1] - 1)
        x = jax.tree.map(lambda a, n=count: a.reshape(n, *a.shape[batch_ndim:]), x)[selection]
        weights = jnp.broadcast_to(weights, row_shape).reshape(count, -1)[selection]
        rows = Rows(x, jnp.where(columns < row_shape[-1], weights, 0.0))
        is_in_block = indices.T >= 0
        result = jax.tree.map(
            lambda a, b, m=is_in_block: jnp.where(m, a.T, b.T).T, rows, result or rows
        )
        indices -= count
    return Float64Value(result)
