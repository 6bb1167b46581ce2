"""Parametric replicates of censored data, which keep the design that censored the observed rows.

The observed rows must identify that design. Bins and inspection times are known. The limit of an
exact row is not, so it is drawn as in Davison and Hinkley's (1997) conditional bootstrap.
"""

import abc
import math
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.host import evaluate_on_host
from ..backend.placement import AnyArray
from ..backend.precision import FLOAT64
from ..backend.trees import is_traced, pytree, static_field
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..data.observations import Observations, mask_weights
from ..data.statistics import bind_widest_support
from ..derived.censoring import (
    Bounds,
    CensoredValue,
    LowerBound,
    OneBound,
    TwoBounds,
    compute_row_log_likelihood,
    has_point_masses,
)
from ..derived.cumulative import compute_quantile, compute_tails
from ..derived.sampling import draw_samples
from ..domains.supports import Circle
from ..numerics import random

# A larger step of a cumulative hazard would exceed every exponential draw anyway.
_MAX_HAZARD_STEP = 50.0


class _Rows(NamedTuple):
    """Each row and window as low < X ≤ high, or for an exact row its value at both ends."""

    bounds: Bounds
    window: Bounds
    is_exact: Array
    is_right_censored: Array
    is_left_censored: Array


def _classify_rows(family: BoundFamily, x: CensoredValue) -> _Rows:
    family = bind_widest_support(family)
    ranges = CensoredValue(x.bounds, None, x.open_side).compute_ranges(family)[0]
    window = x.compute_ranges(family)[1] or LowerBound(*jnp.array([-math.inf, math.inf], float))
    support = family.observed_support
    is_left = ranges.low < support.low if has_point_masses(family) else ranges.low <= support.low
    is_left |= ranges.low == -jnp.inf
    is_right = ~x.is_exact & (ranges.high >= support.high)
    return _Rows(ranges, window, x.is_exact, is_right, ~x.is_exact & is_left & ~is_right)


def _create_value(
    family: BoundFamily, bounds: Bounds, window: Bounds | None = None
) -> CensoredValue:
    """`bounds` are as in `_Rows`, and `window` is closed."""
    open_side = jnp.where(bounds.low == bounds.high, 0.0, -1.0)
    return CensoredValue(bounds, window, open_side if has_point_masses(family) else None)


class CensoringDesign(abc.ABC):
    """How the draws of a replicate are censored. A subclass is a pytree."""

    @property
    @abc.abstractmethod
    def row_count(self) -> int:
        """The length of a replicate."""

    @abc.abstractmethod
    def simulate_element(
        self, dist: BoundDistribution, x: CensoredValue, weights: Array, key: Array
    ) -> tuple[CensoredValue, Array]:
        """The rows and the weights of one replicate of one data set."""

    def simulate_replicates(
        self, keys: Array, dist: BoundDistribution, data: Observations, batch: Shape
    ) -> Observations:
        """`data` has its rows first, as does the result, whose second axis matches `keys`."""
        weights = jnp.ones(len(data.x)) if data.weights is None else data.weights
        x, weights = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), (data.x, weights))
        args = dist, x, weights, jnp.arange(math.prod(batch), dtype=np.int32).reshape(batch)
        ndims = [*get_event_ndims(dist), *[1] * len(jax.tree.leaves((x, weights))), 0]

        def simulate_batch(key: Array) -> tuple[CensoredValue, Array]:
            return broadcast_map(
                lambda dist, x, weights, index: self.simulate_element(
                    dist, x, weights, jax.random.fold_in(key, index)
                ),
                args,
                ndims,
            )

        x, weights = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), jax.vmap(simulate_batch)(keys))
        return Observations(x, weights, None)


def _draw_limits(
    times: Array, is_censored: Array, entries: Array, weights: Array, rows: Array, u: Array
) -> Array:
    """The right-censoring limit of each of `rows`, given that it is at least that row's time.

    It follows the Kaplan-Meier estimate of the limits, whose remaining mass lies at infinity.
    """
    times, entries = (jnp.where(weights > 0, array, jnp.inf) for array in (times, entries))
    # A row that ends at a limit's time for another reason precedes it.
    order, entry_order = jnp.lexsort((is_censored, times)), jnp.argsort(entries)
    ordered_times, ordered_weights = times[order], weights[order]
    entered = jnp.append(0.0, jnp.cumsum(weights[entry_order]))
    at_risk = entered[jnp.searchsorted(entries[entry_order], ordered_times, "right")]
    at_risk -= jnp.cumsum(ordered_weights) - ordered_weights
    is_step = is_censored[order] & (ordered_weights > 0)
    fractions = jnp.where(is_step, jnp.minimum(ordered_weights / at_risk, 1.0), 0.0)
    hazards = jnp.cumsum(jnp.minimum(-jnp.log1p(-fractions), _MAX_HAZARD_STEP))
    indices = jnp.searchsorted(hazards, hazards[jnp.argsort(order)][rows] - jnp.log(u), "right")
    return jnp.where(is_censored[rows], times[rows], jnp.append(ordered_times, jnp.inf)[indices])


def _draw_in_windows(dist: BoundDistribution, window: Bounds, u: Array) -> Array:
    def invert_tails(window: Bounds, u: Array) -> Array:
        ends = jnp.stack([window.low, window.high])
        below, above = jnp.exp(jnp.stack(jax.vmap(lambda x: compute_tails(dist, x).logs)(ends)))
        fractions = jnp.stack([1 - u, u])
        return jnp.clip(compute_quantile(dist, fractions @ below, fractions @ above), *ends)

    return jax.vmap(invert_tails)(window, u)


@pytree
class LimitDesign(CensoringDesign):
    """Each row is exact between two limits. With no exact rows, its limits are one inspection time.

    A row of weight w is drawn w times. One with two finite ends makes its replicates invalid.
    """

    draw_count: int = static_field()

    @property
    @override
    def row_count(self) -> int:
        return self.draw_count

    @override
    def simulate_element(
        self, dist: BoundDistribution, x: CensoredValue, weights: Array, key: Array
    ) -> tuple[CensoredValue, Array]:
        bounds, window, is_exact, is_right, is_left = _classify_rows(dist.family, x)
        totals, counts = jnp.cumsum(weights), jnp.arange(self.draw_count) + 0.5
        is_used = counts < totals[-1]
        rows = jnp.searchsorted(totals, jnp.where(is_used, counts, 0.5))
        value_key, limit_key = jax.random.split(key)
        u = random.draw_uniform(random.create_seeds(limit_key, (3, self.draw_count)))
        if x.window is None:
            dtypes = {"dtype": FLOAT64, "float_dtype": FLOAT64, "integer_dtype": np.dtype(np.int64)}
            values = draw_samples(dist, value_key, shape=(self.draw_count,), **dtypes).astype(float)
        else:
            values = _draw_in_windows(dist, jax.tree.map(lambda end: end[rows], window), u[0])

        times, has_exact = jnp.where(is_right, bounds.low, bounds.high), weights @ is_exact > 0
        right = _draw_limits(times, is_right, window.low, weights, rows, u[1])
        kind: type[LowerBound | OneBound] = LowerBound
        left = jnp.full(self.draw_count, -jnp.inf)
        if not isinstance(x.bounds, LowerBound):
            kind, left = OneBound, -_draw_limits(-times, is_left, -window.high, weights, rows, u[2])
            left, right = (jnp.where(has_exact, limits, times[rows]) for limits in (left, right))
        values = jnp.where((is_exact | is_right | is_left)[rows], values, jnp.nan)
        low = jnp.where(values > right, right, jnp.where(values <= left, -jnp.inf, values))
        high = jnp.where(values > right, jnp.inf, jnp.where(values <= left, left, values))
        return _create_value(dist.family, kind(low, high), x[rows].window), 1.0 * is_used


@pytree
class BinDesign(CensoringDesign):
    """The counts of the bins between `edges` are multinomial. Every row has the same window."""

    edges: AnyArray

    @property
    @override
    def row_count(self) -> int:
        return len(self.edges) - 1

    @override
    def simulate_element(
        self, dist: BoundDistribution, x: CensoredValue, weights: Array, key: Array
    ) -> tuple[CensoredValue, Array]:
        window = x[jnp.full(self.row_count, jnp.argmax(weights))].window
        edges = jnp.asarray(self.edges)
        bins = _create_value(dist.family, TwoBounds(edges[:-1], edges[1:]), window)
        ranges = bins.compute_ranges(dist.family)[0]
        log_probs = jax.vmap(compute_row_log_likelihood, (None, 0))(dist, bins)
        probs = jax.nn.softmax(log_probs, where=ranges.low < ranges.high)
        seeds = random.create_seeds(key, ())
        return bins, random.draw_multinomial(seeds, jnp.round(weights.sum()), probs)


def _find_edges(rows: _Rows, is_circular: bool) -> np.ndarray | None:
    """The edges of bins that cover every value, if each of the 1-D `rows` is one of them."""
    low, high = rows.bounds.low, rows.bounds.high
    edges = np.union1d(low, high)
    if np.any(np.searchsorted(edges, high) - np.searchsorted(edges, low) != 1):
        return None
    if not is_circular:
        return np.union1d(edges, [-np.inf, np.inf])
    end = edges[0] + 2 * np.pi
    if np.isclose(edges[-1], end):
        return edges
    return np.append(edges, end) if edges[-1] < end else None


def identify_design(
    family: BoundFamily, data: Observations, axis: int, batch: Shape, draw_count: int
) -> CensoringDesign:
    """Raise if the rows, which lie along `axis`, do not show how new draws would be censored."""
    if isinstance(data.x.bounds, LowerBound) or is_traced((family, data)):
        return LimitDesign(draw_count)

    def move_rows_first(array: AnyArray) -> np.ndarray:
        moved = np.moveaxis(np.asarray(array, float), axis, 0)
        return np.expand_dims(moved, tuple(range(1, 2 + len(batch) - moved.ndim)))

    x, weights = jax.tree.map(move_rows_first, (data.x, mask_weights(data.weights, data.mask)))
    is_used = np.broadcast_to(True if weights is None else weights > 0, (len(x), *batch))
    rows = jax.tree.map(
        lambda leaf: np.broadcast_to(leaf, is_used.shape)[is_used],
        evaluate_on_host(_classify_rows, family, x),
    )
    is_circular = isinstance(family.spec.static_observed_support, Circle)
    has_limits = np.all(rows.is_exact | rows.is_right_censored | rows.is_left_censored)
    has_limits &= not is_circular
    if has_limits and rows.is_exact.any():
        return LimitDesign(draw_count)
    edges = _find_edges(rows, is_circular)
    has_one_window = all(np.all(end == end[:1]) for end in jax.tree.leaves(rows.window))
    if edges is not None and has_one_window:
        return BinDesign(edges)
    if has_limits:
        return LimitDesign(draw_count)
    raise ValueError(
        "With parametric=True, each censored row must have one open end, or the rows must be "
        "disjoint bins with one truncation window. Other intervals do not say how new draws would "
        "be censored. Pass parametric=False, which resamples the rows."
    )
