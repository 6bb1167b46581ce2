"""The search for a grid on which the trapezoid rule is accurate.

Each level halves the spacing along the axes that are not yet resolved, and drops the tiles that
hold no mass. It decides that from f, which is resolved long before exp f is.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.platforms import insert_barrier
from ...backend.trees import Tree, concatenate_leaves
from ..integral import Integrand
from ..starting_points import generate_irregular_values
from .charts import MIN_LOG_VALUE, Chart, Nodes
from .tiles import (
    MAX_TILE_COUNT,
    TILE_LENGTH,
    Tiles,
    bound_cell_changes,
    expand_grid,
    find_tile_maxima,
    get_chunk_size,
    loop_over_chunks,
    measure_curvatures,
    to_grid,
)

# The largest relative Fourier coefficient of the integrand at half the sampling frequency. The
# rule's error is the one at that frequency itself, which for a Gaussian is its fourth power.
TOLERANCE = 1e-6
# The phase can make that real coefficient vanish, so a complex one is tested at 3/8.
_COMPLEX_TOLERANCE = 1e-3
# The largest error from a peak between the nodes, as estimated from its curvature.
_PEAK_TOLERANCE = 1e-8
# A tile is dropped if the log-mass of each of its cells is this far below the total's.
_LOG_MASS_RANGE = 36.0
# A tile is kept if f exceeds its bound by this much at a probe, since f itself is then aliased.
_MAX_PROBE_EXCESS = 0.1
# The tiles along each axis of the first grid, in one, two and three dimensions.
_INITIAL_TILE_COUNTS = (32, 8, 4)
# The positions of tiles must fit in 32 bits.
_MAX_LEVEL_COUNT = 25

_PHASES = 2 * math.pi * np.arange(TILE_LENGTH)
_FOURIER_BASIS = np.stack(
    [np.ones(TILE_LENGTH), np.cos(_PHASES / 2), np.cos(_PHASES * 3 / 8), np.sin(_PHASES * 3 / 8)]
)


class Rule(NamedTuple):
    tiles: Tiles
    log_maximum: Array  # Of the integrand on the cube, over the nodes.
    mode: Array  # The point at that node.
    total: Array  # The sum over the nodes, in units of that maximum.
    is_accurate: Array


class _Level(NamedTuple):
    """What one grid has shown so far. The integrand's sums are in units of its maximum."""

    kept: Tiles
    log_maximum: Array
    mode: Array
    # The sums over the tiles at each node of a tile: of the mass, and of any factor times it.
    sums: Array
    magnitudes: Array  # The same sums of absolute values, over all nodes.
    min_log_total: Array  # An estimate of the integral that errs on the low side.
    log_peak_errors: Array  # For each axis.


class _Search(NamedTuple):
    level: _Level
    splits: Array  # For each axis, 1 if the next level halves its spacing, and otherwise 0.
    level_count: Array
    is_running: Array


def _select_children(parents: Tiles, splits: Array, numbers: Array) -> Array:
    """Return the positions of the next level's tiles that have these consecutive `numbers`."""
    positions = parents.indices.at[:, numbers >> splits.sum(dtype=np.int32)].get(mode="clip")
    splits = splits[:, None]
    return (positions << splits) + ((numbers >> (jnp.cumsum(splits, 0) - splits)) & splits)


def _list_nodes_and_probes(tiles: Tiles, chart: Chart, indices: Array) -> Nodes:
    """Return each tile's grid, and then an irregular point in each cell on its diagonal."""
    shifts = generate_irregular_values(chart.axis_count * TILE_LENGTH).reshape(-1, TILE_LENGTH)
    shifts = np.hstack([np.full_like(shifts, 0.5), 4 * shifts % 1])
    axes = tiles.map_offsets(chart, indices, np.tile(np.arange(TILE_LENGTH), 2) + shifts)
    nodes = expand_grid(chart, jax.tree.map(lambda term: term[:TILE_LENGTH], axes))
    probes = chart.combine_axes(jax.tree.map(lambda term: term[TILE_LENGTH:], axes))
    return insert_barrier(jax.tree.map(functools.partial(jnp.append, axis=-1), nodes, probes))


def _select_diagonal(values: Array) -> Array:
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: (len(rows) - 1) // (TILE_LENGTH - 1)]


def _combine_factors(factor: Tree) -> tuple[Array, Array]:
    """Return 1 and a generic combination of the entries of any `factor`, and their magnitudes."""
    if not jax.tree.leaves(factor):
        return jnp.ones(1), jnp.ones(1)
    entries = concatenate_leaves(factor)
    entries *= generate_irregular_values(len(entries))
    return jnp.array([1.0, entries.sum()]), jnp.array([1.0, jnp.abs(entries).sum()])


def _add_sums(
    level: _Level, integrand: Integrand, points: Array, logs: Array, tile_count: int
) -> _Level:
    best = jnp.argmax(logs)
    log_maximum = jnp.maximum(level.log_maximum, logs[best])
    scale, masses = jnp.exp(level.log_maximum - log_maximum), jnp.exp(logs - log_maximum)
    factors = jax.vmap(lambda x: _combine_factors(integrand(x).factor), out_axes=1)(points)
    terms, magnitudes = (jnp.where(masses == 0, 0.0, masses * f) for f in factors)
    return level._replace(
        log_maximum=log_maximum,
        mode=jnp.where(logs[best] > level.log_maximum, points[best], level.mode),
        sums=scale * level.sums + terms.reshape(len(terms), -1, tile_count).sum(-1),
        magnitudes=scale * level.magnitudes + magnitudes.sum(-1),
    )


def _add_tiles(
    level: _Level, integrand: Integrand, chart: Chart, indices: Array, is_used: Array
) -> _Level:
    kept, axis_count = level.kept, chart.axis_count
    nodes = _list_nodes_and_probes(kept, chart, indices)
    logs = nodes.evaluate_logs(integrand).reshape(-1, len(is_used))
    logs = insert_barrier(jnp.where(is_used, logs, MIN_LOG_VALUE))
    logs, probed = to_grid(logs[:-TILE_LENGTH], axis_count), logs[-TILE_LENGTH:]
    level = _add_sums(level, integrand, nodes.points[: logs.size], logs.ravel(), len(is_used))

    maxima, curvatures = find_tile_maxima(logs), measure_curvatures(logs)
    log_volume = jnp.log(kept.widths / TILE_LENGTH).sum()
    # A peak that is narrower than a cell has less mass than its node does.
    log_masses = maxima + log_volume - jnp.log1p(curvatures).sum(0) / 2
    min_log_total = jnp.maximum(level.min_log_total, log_masses.max())
    # A peak exceeds its nearest node by at most d²/8 times its largest curvature.
    peaks = maxima + axis_count**2 / 6 * curvatures
    log_peak_errors = (peaks - 2 * math.pi**2 / jnp.abs(curvatures)).max(1)

    changes = bound_cell_changes(logs)
    excess = jnp.abs(probed - _select_diagonal(logs)) - _select_diagonal(changes)
    has_mass = find_tile_maxima(logs + changes) + log_volume > min_log_total - _LOG_MASS_RANGE
    is_kept = is_used & (has_mass | (excess.max(0) > _MAX_PROBE_EXCESS))
    ends = kept.length + jnp.cumsum(is_kept, dtype=np.int32)
    columns = jnp.where(is_kept, ends - 1, MAX_TILE_COUNT)
    return level._replace(
        kept=Tiles(kept.indices.at[:, columns].set(indices, mode="drop"), ends[-1], kept.widths),
        min_log_total=min_log_total,
        log_peak_errors=jnp.maximum(level.log_peak_errors, log_peak_errors),
    )


@functools.cache
def _build_spectral_tests(axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return products of `_FOURIER_BASIS` over their tolerances, and the axes that each varies."""
    rows = np.indices((len(_FOURIER_BASIS),) * axis_count).reshape(axis_count, -1)
    tolerances = np.where(rows.max(0) > 1, _COMPLEX_TOLERANCE, TOLERANCE)
    return functools.reduce(np.kron, [_FOURIER_BASIS] * axis_count).T / tolerances, rows > 0


def _find_unresolved_axes(level: _Level) -> Array:
    tests, varies = _build_spectral_tests(len(level.kept.widths))
    fails = ~(jnp.abs(level.sums @ tests) <= level.magnitudes[:, None]).all(0)
    max_log_error = level.log_maximum + jnp.log(_PEAK_TOLERANCE * level.magnitudes[0])
    return (fails & varies).any(1) | (level.log_peak_errors > max_log_error)


def _can_refine(level: _Level) -> Array:
    is_finite = jnp.isfinite(level.magnitudes).all() & (level.log_maximum > MIN_LOG_VALUE)
    return is_finite & (level.kept.length <= MAX_TILE_COUNT)


def _create_empty_level(like: _Level, kept: Tiles) -> _Level:
    return like._replace(
        kept=kept,
        log_maximum=jnp.full_like(like.log_maximum, MIN_LOG_VALUE),
        sums=jnp.zeros_like(like.sums),
        magnitudes=jnp.zeros_like(like.magnitudes),
        log_peak_errors=jnp.full_like(like.log_peak_errors, -jnp.inf),
    )


def _evaluate_next_level(integrand: Integrand, chart: Chart, search: _Search) -> _Search:
    parents, splits = search.level.kept, search.splits
    # Under `vmap` this also runs for a search that has ended, which must then cost nothing.
    child_count = jnp.where(search.is_running, parents.length << splits.sum(dtype=np.int32), 0)

    def add_chunk(start: Array, level: _Level) -> _Level:
        numbers = start + jnp.arange(get_chunk_size(chart.axis_count), dtype=np.int32)
        indices = _select_children(parents, splits, numbers)
        return _add_tiles(level, integrand, chart, indices, numbers < child_count)

    def count_tiles(level: _Level) -> Array:
        return jnp.where(level.kept.length > MAX_TILE_COUNT, 0, child_count)

    children = Tiles(jnp.zeros_like(parents.indices), jnp.int32(0), parents.widths / (1 + splits))
    level = _create_empty_level(search.level, children)
    level = loop_over_chunks(chart.axis_count, count_tiles, add_chunk, level)
    is_unresolved, level_count = _find_unresolved_axes(level), search.level_count + 1
    is_running = is_unresolved.any() & _can_refine(level) & (level_count < _MAX_LEVEL_COUNT)
    return _Search(level, is_unresolved.astype(np.int32), level_count, is_running)


def _create_first_level(integrand: Integrand, chart: Chart) -> _Level:
    axis_count, length = chart.axis_count, _INITIAL_TILE_COUNTS[chart.axis_count - 1]
    indices = np.indices((length,) * axis_count, np.int32).reshape(axis_count, -1)
    padded = jnp.pad(indices, [(0, 0), (0, MAX_TILE_COUNT - indices.shape[1])])
    tiles = Tiles(padded, jnp.int32(indices.shape[1]), jnp.full(axis_count, 1 / length, float))
    point = jnp.zeros(chart.event_size)
    magnitudes = jnp.zeros_like(_combine_factors(integrand(point).factor)[1])
    sums = jnp.zeros((len(magnitudes), TILE_LENGTH**axis_count))
    lowest = jnp.full((), MIN_LOG_VALUE, float)
    return _Level(tiles, lowest, point, sums, magnitudes, lowest, jnp.zeros(axis_count))


def find_rule(integrand: Integrand, chart: Chart) -> Rule:
    """Find the tiles that hold the mass of `integrand`, which must have no derivatives."""
    splits = jnp.zeros(chart.axis_count, np.int32)
    level, splits, _, _ = lax.while_loop(
        lambda search: search.is_running,
        functools.partial(_evaluate_next_level, integrand, chart),
        _Search(_create_first_level(integrand, chart), splits, jnp.int32(0), jnp.array(True)),
    )
    is_accurate = _can_refine(level) & ~splits.any()
    tiles = level.kept._replace(length=jnp.where(is_accurate, level.kept.length, 0))
    return Rule(tiles, level.log_maximum, level.mode, level.magnitudes[0], is_accurate)
