"""Running the replicates of one sample size, in compiled chunks, on any number of devices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from ..backend.chunking import map_row_chunks
from ..backend.platforms import get_tuning
from ..backend.precision import FLOAT64, jit_in_float64
from ..backend.precompilation import call_and_precompile, compile_first_program
from ..backend.stages import Stage, Stages
from ..backend.trees import Tree, is_transformed
from ..numerics.hessian_solvers import count_entries
from .layout import Layout
from .medians import MedianWindow, concatenate_trees
from .replicates import Chunk, Schedule
from .scores import (
    Replicates,
    Totals,
    align_estimates,
    merge_totals,
    record_replicates,
    summarize_replicates,
)
from .truths import Truth

DEVICE_AXIS = "replicates"
REPLICATED = PartitionSpec()
# Reduced data sets have an axis of scenarios, and then one of replicates.
_BY_REPLICATE = PartitionSpec(None, DEVICE_AXIS)
# An eager call merges up to this many small chunks at once.
_MAX_GROUP_LENGTH = 32

# The totals have a first axis of parts that are yet to be merged.
type _ChunkResult = tuple[Totals, Replicates | None]
type _ChunkFunction = Callable[[Chunk], _ChunkResult]


class Scoring(NamedTuple):
    """The static options of the program that summarises a chunk."""

    layout: Layout
    keeps_replicates: bool
    has_medians: bool
    # The length to which the device cuts its `MedianWindow`, unless the host does that.
    device_capacity: int | None


class _Draws(NamedTuple):
    """The static options of the program that draws and reduces a chunk."""

    n: int
    width: int  # The entries that a replicate of every scenario counts as, in this program.


class Simulation(NamedTuple):
    """A study at one sample size."""

    n: int
    width: int
    stages: Stages
    chunk_length: int
    scoring: Scoring
    capacity: int  # The length of a merged `MedianWindow`.
    mesh: Mesh | None

    def run_replicates(self, schedule: Schedule, truth: Truth, true_values: Tree) -> _ChunkResult:
        """Run the replicates of `schedule`. The totals are merged, and have no first axis."""
        simulate = functools.partial(self._simulate_chunk, truth=truth, true_values=true_values)
        run = self._scan_chunks if is_transformed() else self._iterate_chunks
        totals, replicates = run(schedule, simulate)
        return _get_first(totals), jax.tree.map(lambda a: a[: schedule.replications], replicates)

    @property
    def _min_group_length(self) -> int:
        """A merge sorts the whole window, so it waits for enough chunks to fill one."""
        return -(-self.capacity // self.chunk_length)

    def _iterate_chunks(self, schedule: Schedule, simulate: _ChunkFunction) -> _ChunkResult:
        """Merge on the host, where each merge costs about as much as a chunk of quick fits."""
        results = map(jax.device_get, schedule.iterate_results(simulate))
        first = next(results)
        fitting_count = get_tuning().replicate_entries // max(count_entries(first), 1)
        length = max(self._min_group_length, min(fitting_count, _MAX_GROUP_LENGTH))
        merged: list[Totals] = []
        kept = []
        for group in itertools.batched(itertools.chain([first], results), length, strict=False):
            totals, replicates = concatenate_trees(group)
            with np.errstate(all="ignore"):
                merged = [_add_first_axis(merge_totals([*merged, totals], self.capacity))]
            kept += [replicates] if replicates else []
        return merged[0], concatenate_trees(kept) if kept else None

    def _scan_chunks(self, schedule: Schedule, simulate: _ChunkFunction) -> _ChunkResult:
        chunk_count = len(schedule.starts)
        group_count = max(chunk_count // self._min_group_length, 1)
        indices = np.arange(chunk_count + -chunk_count % group_count, dtype=np.int32)
        starts = np.int32(self.chunk_length) * indices.reshape(group_count, -1)

        @jax.jit
        def simulate_group(starts: Array) -> _ChunkResult:
            if len(starts) == 1:
                return simulate(schedule.get_chunk(starts[0]))
            results = lax.map(lambda start: simulate(schedule.get_chunk(start)), starts)
            return jax.tree.map(_merge_leading_axes, results)

        def add_group(merged: Totals, starts: Array) -> _ChunkResult:
            totals, replicates = simulate_group(starts)
            return _add_first_axis(merge_totals([merged, totals], self.capacity)), replicates

        types = simulate_group.eval_shape(starts[0])[0]
        zeros = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[1:]), leaf.dtype), types)
        if window := zeros.window:
            values = jnp.zeros((*window.values.shape[:-1], self.capacity))
            zeros = zeros._replace(window=window._replace(values=values))
        merged, replicates = lax.scan(add_group, zeros, jnp.asarray(starts))
        return merged, jax.tree.map(_merge_leading_axes, replicates)

    def _simulate_chunk(self, chunk: Chunk, truth: Truth, true_values: Tree) -> _ChunkResult:
        """Each device of the mesh takes an equal part of the chunk."""
        (reduce, finish, *_), draws = self.stages, _Draws(self.n, self.width)
        if self.mesh is None:

            def summarize_reduced(reduced: list[Array]) -> _ChunkResult:
                args = chunk, truth, finish, true_values, reduced
                return _finish_and_summarize(*args, scoring=self.scoring, dtype=FLOAT64)

            reduced = call_and_precompile(
                lambda: _draw_and_reduce(chunk, truth, reduce, draws=draws, dtype=FLOAT64),
                lambda zeros: compile_first_program(lambda: summarize_reduced(zeros)),
                (chunk, truth, reduce),
            )
            return summarize_reduced(reduced)
        reduced = _reduce_parts(chunk, (truth, reduce), draws, self.mesh)
        return _summarize_parts(
            chunk, (truth, finish, true_values), reduced, self.scoring, self.mesh
        )


def _get_first(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _add_first_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def _merge_leading_axes(leaf: Array) -> Array:
    return leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])


def _get_device_part(chunk: Chunk, mesh: Mesh) -> Chunk:
    length = chunk.length // mesh.size
    first = chunk.first + lax.axis_index(DEVICE_AXIS) * length
    return dataclasses.replace(chunk, first=first, length=length)


@jax.jit(static_argnums=(2, 3))
def _reduce_parts(chunk: Chunk, args: Tree, draws: _Draws, mesh: Mesh) -> list[Array]:
    @jax.shard_map(mesh=mesh, in_specs=REPLICATED, out_specs=_BY_REPLICATE, check_vma=False)
    def reduce_part(chunk: Chunk, args: Tree) -> list[Array]:
        return _draw_and_reduce(_get_device_part(chunk, mesh), *args, draws=draws, dtype=FLOAT64)

    return reduce_part(chunk, args)


@jax.jit(static_argnums=(3, 4))
def _summarize_parts(
    chunk: Chunk, args: Tree, reduced: list[Array], scoring: Scoring, mesh: Mesh
) -> _ChunkResult:
    partitions = REPLICATED, REPLICATED, _BY_REPLICATE

    @jax.shard_map(mesh=mesh, in_specs=partitions, out_specs=REPLICATED, check_vma=False)
    def summarize_part(chunk: Chunk, args: Tree, reduced: list[Array]) -> _ChunkResult:
        part = _get_device_part(chunk, mesh)
        result = _finish_and_summarize(part, *args, reduced, scoring=scoring, dtype=FLOAT64)
        return lax.all_gather(result, DEVICE_AXIS, tiled=True)

    return summarize_part(chunk, args, reduced)


def _derive_keys(chunk: Chunk, *path: int) -> Array:
    key = wrap_key(chunk.key)
    for index in path:
        key = jax.random.fold_in(key, index)
    return dataclasses.replace(chunk, key=key).derive_keys()


def wrap_key(key: Array) -> Array:
    """Convert a raw uint32 key to a typed one."""
    return jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key


@jit_in_float64
def _draw_and_reduce(chunk: Chunk, truth: Truth, reduce: Stage, *, draws: _Draws) -> list[Array]:
    # No sample size is 0, so an estimator's key differs from any that a simulator derives.
    keys = [_derive_keys(chunk, draws.n), _derive_keys(chunk, 0, draws.n)]
    tuning = get_tuning()
    length = tuning.replicate_entries // max(draws.width, 1)
    if reduce.has_while_loop:
        # A search reads its rows at every iteration, so they must stay in the cache.
        length = min(length, tuning.regression_entries // max(draws.n * truth.scenario_count, 1))
    length = max(length, 1)
    reduce_chunk = functools.partial(truth.reduce_replicates, reduce, n=draws.n)
    reduced = map_row_chunks(reduce_chunk, keys, length)
    return [array.swapaxes(0, 1) for array in reduced]


@jit_in_float64
def _finish_and_summarize(
    chunk: Chunk,
    truth: Truth,
    finish: Stage,
    true_values: Tree,
    reduced: list[Array],
    *,
    scoring: Scoring,
) -> _ChunkResult:
    layout, mask = scoring.layout, chunk.get_mask()

    def summarize_scenario(scenario: Tree, true_values: Tree, reduced: Tree) -> _ChunkResult:
        results = jax.vmap(finish, (None, 0), axis_size=chunk.length)(scenario, reduced)
        results = align_estimates(layout, results, true_values)
        replicates = jax.vmap(record_replicates)(results) if scoring.keeps_replicates else None
        return summarize_replicates(layout, results, true_values, mask), replicates

    summarize = jax.vmap(summarize_scenario, out_axes=(0, 1), axis_size=truth.scenario_count)
    totals, replicates = summarize(truth.flatten_scenarios(), true_values, reduced)
    window = totals.window if scoring.has_medians else None
    if window and scoring.device_capacity:
        window = MedianWindow.merge_stacks([_add_first_axis(window)], scoring.device_capacity)
    return _add_first_axis(totals._replace(window=window)), replicates
