"""Draws by rejection from an envelope whose logarithm is linear on each tile of a rule."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.platforms import get_tuning
from ...backend.trees import sum_terms
from ..integral import Integrand
from ..random import draw_exponential, draw_uniform
from ..random.streams import draw_bits
from .charts import Chart, Nodes
from .refinement import find_rule
from .tiles import (
    MAX_TILE_COUNT,
    TILE_LENGTH,
    Tiles,
    bound_cell_changes,
    find_tile_maxima,
    loop_over_chunks,
    to_grid,
)
from .totals import separate_parameters

# An envelope does not follow f further than this below its maximum in a tile.
_MAX_DEPTH = 8.0
# Added to an envelope's logarithm, for a saddle's mixed derivatives.
_MARGIN = 0.1
# Replaces a smaller slope, by which the inverse cdf divides.
_MIN_SLOPE = 1e-4
# Each round makes this many proposals for each draw, and no fewer than the second number in all.
_PROPOSALS_PER_DRAW, _MIN_PROPOSAL_COUNT = 2, 32
# The draws that are still missing after this many proposals for each one are NaN.
_MAX_PROPOSALS_PER_DRAW = 10**4


class _Progress(NamedTuple):
    draws: Array
    draw_count: Array
    proposal_count: Array


class Envelope(NamedTuple):
    """On each tile it is exp(intercept + ⟨slopes, v⟩), where v lies in the unit cube."""

    integrand: Integrand
    chart: Chart
    tiles: Tiles
    intercepts: Array
    slopes: Array
    cumulative_masses: Array
    log_total: Array

    @property
    def is_valid(self) -> Array:
        return self.tiles.length > 0

    def _propose_nodes(self, seeds: Array) -> tuple[Nodes, Array]:
        """Return draws from the envelope, and its logarithm at each."""
        levels = draw_uniform(seeds, 1) * self.cumulative_masses[-1]
        columns = jnp.searchsorted(self.cumulative_masses, levels)
        slopes = self.slopes[:, columns]
        uniforms = jnp.stack([draw_uniform(seeds, 2 + axis) for axis in range(len(slopes))])
        rises = jnp.log1p(uniforms * jnp.expm1(slopes))
        coordinates = (self.tiles.indices[:, columns] + rises / slopes) * self.tiles.widths[:, None]
        nodes = self.chart.combine_axes(self.chart.map_axes(coordinates))
        return nodes, self.intercepts[columns] + rises.sum(0)

    def draw_weighted_points(self, seeds: Array) -> tuple[Array, Array]:
        """Return a draw from the envelope for each of `seeds`, and minus its log-density."""
        nodes, log_values = self._propose_nodes(seeds)
        return nodes.points, nodes.log_jacobians + self.log_total - log_values

    def draw_points(self, seed: Array, count: int) -> Array:
        """Return the first `count` proposals that are accepted, from the stream of one `seed`."""
        size = max(_PROPOSALS_PER_DRAW * count, _MIN_PROPOSAL_COUNT)
        size = min(size, get_tuning().inversion_draws)

        def add_proposals(progress: _Progress) -> _Progress:
            seeds = draw_bits(seed, progress.proposal_count + jnp.arange(size))
            nodes, log_values = self._propose_nodes(seeds)
            is_accepted = log_values - nodes.evaluate_logs(self.integrand) < draw_exponential(seeds)
            ends = progress.draw_count + jnp.cumsum(is_accepted)
            rows = jnp.where(is_accepted & self.is_valid, ends - 1, count)
            draws = progress.draws.at[rows].set(nodes.points, mode="drop")
            return _Progress(draws, ends[-1], progress.proposal_count + size)

        def is_running(progress: _Progress) -> Array:
            is_allowed = progress.proposal_count < _MAX_PROPOSALS_PER_DRAW * count
            return unvmap_any(self.is_valid & (progress.draw_count < count)) & is_allowed

        zero = jnp.zeros((), int)
        initial = _Progress(jnp.full((count, self.chart.event_size), jnp.nan, float), zero, zero)
        return lax.while_loop(is_running, add_proposals, initial).draws


def _fit_planes(logs: Array) -> Array:
    """Return the intercept and the slopes of a plane above `logs` on each tile, as rows."""
    axes = range(logs.ndim - 1)
    logs = jnp.maximum(logs, find_tile_maxima(logs) - _MAX_DEPTH)
    slopes = jnp.stack([TILE_LENGTH * jnp.diff(logs, axis=axis).mean(tuple(axes)) for axis in axes])
    slopes = jnp.where(jnp.abs(slopes) < _MIN_SLOPE, _MIN_SLOPE, slopes)
    positions = [(i + 0.5) / TILE_LENGTH for i in np.indices(logs.shape, sparse=True)]
    residuals = logs - sum_terms(positions[axis] * slopes[axis] for axis in axes)
    intercepts = find_tile_maxima(residuals + bound_cell_changes(residuals)) + _MARGIN
    return jnp.vstack([intercepts, slopes])


def build_envelope(integrand: Integrand, chart: Chart) -> Envelope:
    """Bound `integrand` wherever it has mass. Nothing that the envelope returns has derivatives."""
    pure, parameters = separate_parameters(integrand, chart)
    frozen = functools.partial(pure, lax.stop_gradient(parameters))
    tiles, log_maximum, *_ = find_rule(frozen, chart)

    def add_chunk(start: Array, table: Array) -> Array:
        indices, is_used = tiles.slice_chunk(start)
        logs = tiles.list_nodes(chart, indices).evaluate_logs(frozen)
        planes = _fit_planes(to_grid(logs, chart.axis_count))
        shares = jnp.expm1(planes[1:]) / planes[1:]
        masses = jnp.where(is_used, jnp.exp(planes[0] - log_maximum) * shares.prod(0), 0.0)
        return lax.dynamic_update_slice_in_dim(table, jnp.vstack([masses, planes]), start, 1)

    table = jnp.zeros((chart.axis_count + 2, MAX_TILE_COUNT))
    table = loop_over_chunks(chart.axis_count, lambda _: tiles.length, add_chunk, table)
    cumulative = jnp.cumsum(table[0])
    log_total = log_maximum + jnp.log(cumulative[-1] * tiles.widths.prod())
    return Envelope(frozen, chart, tiles, table[1], table[2:], cumulative, log_total)
