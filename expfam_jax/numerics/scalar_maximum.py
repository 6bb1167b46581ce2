"""The global maximum of a log-density over an interval, or over the integers in one.

Grids of decreasing range bracket the highest peaks, and bisection on the slope locates each.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.jaxprs import convert_closure
from ..backend.trees import Tree, stop_gradient_unless
from .elementary import TINY
from .implicit import attach_root_jvp, evaluate_with_slope
from .quadrature import MAX_EXPONENT, LogDensity
from .roots import Bracket, find_least_float, find_least_integer

_GRID = np.linspace(0.0, 1.0, 65)
_GRID_COUNT, _PEAKS_PER_GRID = 3, 2
# Each grid spans the nodes of the previous one that are within this of its highest value.
_ZOOM_DECAY = 30.0
# Two values with a smaller relative difference are equal to rounding error.
_TIE_TOLERANCE = 1e-13
# A peak that is lower than its node by this relative amount was lost at a discontinuity.
_MAX_DECREASE = 1e-9
# A density that grows at least as this inverse power of the distance from an end is unbounded.
MIN_POLE_ORDER = 1e-9
# A maximum is a root of the slope if Newton's step is below this many standard deviations.
_MAX_ROOT_STEP = 1e-4
# From this integer on, the slope between two neighbours is more accurate than their difference.
_MIN_SMOOTH_INTEGER = 1e4
_MAX_INTEGER = 2.0**53


class Maximum(NamedTuple):
    location: Array
    side: Array  # −1 at the lower end, +1 at the upper end, and otherwise 0.


class _Peak(NamedTuple):
    node: Array
    value: Array
    bracket: Bracket


def _map_to_interval(s: Array, low: Array, high: Array) -> Array:
    """An increasing map from the real line, which reaches every magnitude within |s| < 8."""
    t, has_low, has_high = jnp.sinh(s), low > -jnp.inf, high < jnp.inf
    distance = (high - low) * jax.nn.sigmoid(-jnp.abs(t))
    between = jnp.where(t < 0, low + distance, high - distance)
    from_high = jnp.where(has_high, high - jnp.exp(-t), jnp.sinh(t))
    return jnp.where(has_low, jnp.where(has_high, between, low + jnp.exp(t)), from_high)


def _evaluate_finite(function: LogDensity, x: Array) -> Array:
    value = function(x)
    return jnp.where(value < jnp.inf, value, -jnp.inf)


def _list_peaks(
    function: LogDensity, to_node: Callable[[Array], Array], seeds: Array | None
) -> _Peak:
    """The highest local maxima of each grid, from the finest grid to the coarsest."""
    evaluate_nodes = jax.vmap(functools.partial(_evaluate_finite, function))

    def search_grid(span: Bracket, _: None) -> tuple[Bracket, _Peak]:
        grid = span.low + (span.high - span.low) * _GRID
        values = evaluate_nodes(nodes := to_node(grid))
        is_high, step = values >= values.max() - _ZOOM_DECAY, grid[1] - grid[0]
        first, last = grid.min(where=is_high, initial=jnp.inf), grid.max(where=is_high, initial=-8)
        span = Bracket(jnp.maximum(first - step, span.low), jnp.minimum(last + step, span.high))
        if seeds is not None:
            pairs = jnp.append(nodes, seeds), jnp.append(values, evaluate_nodes(seeds))
            nodes, values = lax.sort(pairs)
        padded = jnp.pad(values, 1, constant_values=-jnp.inf)
        scores, peaks = (
            jnp.where((values > padded[:-2]) & (values >= padded[2:]), values, -jnp.inf),
            [],
        )
        for _index in range(_PEAKS_PER_GRID):
            index = jnp.argmax(scores)
            node = nodes[index]
            below = jnp.where(nodes < node, nodes, nodes[0]).max()
            above = jnp.where(nodes > node, nodes, nodes[-1]).min()
            peaks.append(_Peak(node, values[index], Bracket(below, above)))
            scores = jnp.where(nodes == node, -jnp.inf, scores)
        return span, jax.tree.map(lambda *entries: jnp.stack(entries), *peaks)

    limit = jnp.asarray(math.asinh(MAX_EXPONENT))
    peaks = lax.scan(search_grid, Bracket(-limit, limit), length=_GRID_COUNT, reverse=True)[1]
    return jax.tree.map(jnp.ravel, peaks)


def _refine_peaks(
    function: LogDensity, locate: Callable[[_Peak], Array], peaks: _Peak
) -> tuple[Array, Array]:
    """The location and the value of the maximum beside each peak."""

    def refine_peak(peak: _Peak) -> tuple[Array, Array]:
        value = _evaluate_finite(function, x := locate(peak))
        is_kept = value >= peak.value - _MAX_DECREASE * (1 + jnp.abs(peak.value))
        return jnp.where(is_kept, x, peak.node), jnp.where(is_kept, value, peak.value)

    return jax.vmap(refine_peak)(peaks)


def _find_first_highest(values: Array) -> Array:
    highest = values.max()
    return jnp.argmax(values >= highest - _TIE_TOLERANCE * jnp.abs(highest))


def maximize_over_outcomes(function: LogDensity, outcomes: Array) -> Array:
    """The first row of `outcomes` with the highest value."""
    return outcomes[jnp.argmax(jax.vmap(functools.partial(_evaluate_finite, function))(outcomes))]


def maximize_over_integers(
    function: LogDensity, low: Array, high: Array, seeds: Array | None = None
) -> Array:
    """The integer in [low, high] with the highest value; of two equal neighbours, the greater.

    `function` must be smooth between large integers. `seeds` are points near narrow peaks.
    """
    pure, captured = convert_closure(function, jnp.zeros(()))
    captured, low, high, seeds = lax.stop_gradient((captured, low, high, seeds))
    function = functools.partial(pure, captured)

    def measure_decrease(k: Array) -> Array:
        points = k + jnp.array([0.0, 1.0, 0.5])
        (value, next_value, _), (*_, slope) = evaluate_with_slope(jax.vmap(function), points)
        # The slope at the midpoint of two equal neighbours is about −1/24k².
        is_falling = jnp.where(
            jnp.abs(k) < _MIN_SMOOTH_INTEGER,
            next_value < value - _TIE_TOLERANCE * jnp.abs(value),
            slope * k * k < -1 / 8,
        )
        return jnp.where(is_falling, 1.0, -1.0)

    def to_node(s: Array) -> Array:
        return jnp.clip(jnp.round(_map_to_interval(s, low, high)), -_MAX_INTEGER, _MAX_INTEGER)

    def locate_maximum(peak: _Peak) -> Array:
        return find_least_integer(measure_decrease, peak.node, *peak.bracket)

    peaks = _list_peaks(function, to_node, seeds)
    locations, values = _refine_peaks(function, locate_maximum, peaks)
    return locations[_find_first_highest(values)]


def maximize_over_interval(
    function: LogDensity, low: Array, high: Array, seeds: Array | None = None
) -> Maximum:
    """The highest point in [low, high], with its derivatives. The bounds may be infinite.

    An end at which exp(function) is unbounded is the highest, and of two the one with faster
    growth. A constant function gives an interior point. `seeds` are points near narrow peaks.
    """
    pure, captured = convert_closure(function, jnp.zeros(()))
    frozen, bounds, seeds = lax.stop_gradient((captured, jnp.array([low, high], float), seeds))
    function, outward = functools.partial(pure, frozen), jnp.array([-1.0, 1.0])
    inner = jnp.where(bounds == 0, -outward * TINY, jnp.nextafter(bounds, bounds[::-1]))
    inner = jnp.clip(inner, -1 / TINY, 1 / TINY)

    def to_node(s: Array) -> Array:
        return jnp.clip(_map_to_interval(s, *bounds), *inner)

    def locate_maximum(peak: _Peak) -> Array:
        # Near 0 a slope underflows, so an exact 0 must be tested for itself.
        def is_falling(x: Array) -> Array:
            slope = evaluate_with_slope(function, x)[1]
            return (slope < 0) | ((slope == 0) & (x >= 0))

        x = find_least_float(is_falling, *peak.bracket)
        return jnp.where(jnp.abs(x) < TINY, 0.0, x)

    peaks = _list_peaks(function, to_node, None if seeds is None else jnp.clip(seeds, *inner))
    locations, values = _refine_peaks(function, locate_maximum, peaks)
    end_values, slopes = evaluate_with_slope(jax.vmap(function), inner)
    order = jnp.where(jnp.isfinite(bounds), slopes * (bounds - inner), 0.0)
    end_values = jnp.where((outward * slopes > 0) & (end_values < jnp.inf), end_values, -jnp.inf)
    end_values = jnp.where(order > MIN_POLE_ORDER, order / TINY, end_values)
    x = jnp.append(inner, locations)[_find_first_highest(jnp.append(end_values, values))]
    middle = to_node(jnp.zeros(()))
    is_constant = jnp.all(slopes == 0) & (function(middle) >= values.max())
    x = jnp.where(is_constant, middle, x)
    side = jnp.where(x <= inner[0], -1, jnp.where(x >= inner[1], 1, 0))
    x = _attach_stationary_jvp(pure, captured, jnp.where(side == 0, x, middle), side == 0)
    return Maximum(jnp.where(side < 0, low, jnp.where(side > 0, high, x)), side)


def _attach_stationary_jvp(
    pure: Callable[[Tree, Array], Array], captured: Tree, x: Array, is_interior: Array
) -> Array:
    """x, with the derivatives that keep the slope at 0. At a corner they are 0."""

    def compute_slope(x: Array, captured: Tree) -> Array:
        return evaluate_with_slope(functools.partial(pure, captured), x)[1]

    def compute_residual(x: Array, captured: Tree, is_root: Array) -> Array:
        slope = compute_slope(*stop_gradient_unless(is_root > 0, (x, captured)))
        return jnp.where(is_root > 0, slope, x)

    slope, curvature = evaluate_with_slope(
        lambda x: compute_slope(x, lax.stop_gradient(captured)), x
    )
    is_root = is_interior & (slope**2 < -(_MAX_ROOT_STEP**2) * curvature)
    return attach_root_jvp(compute_residual, x, captured, 1.0 * is_root)
