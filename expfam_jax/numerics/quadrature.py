"""Quadrature rules of bounded size, for expectations under a normalised density.

The trapezoid rule needs 32 to 512 nodes, and reports when the density is not smooth and unimodal.
`build_line_rule` and `build_integer_rule` are its fallback. The `integral` package does the other
job: adaptive totals of an unnormalised integrand, which may diverge.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.branches import unvmap_any
from ..backend.precision import EPSILON
from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree, add_scaled, select_tree
from .roots import Bracket, bisect_interval

LogDensity = Callable[[Array], Array]
# Nodes and weights.
type ConstantRule = tuple[np.ndarray, np.ndarray]

# The largest t for which eᵗ is safely inside float64's range.
MAX_EXPONENT = 700.0
# A total mass this close to 1 shows that no part of the density was missed.
MASS_TOLERANCE = 256 * EPSILON

_PANEL_SIZE = 32
# Each zoom of the mode search narrows the bracket by 8, so 18 zooms reach float64's resolution.
_ZOOM_NODE_COUNT, _ZOOM_COUNT = 17, 18
# The number of strides in the graded rule, and the number of terms in any rule on the integers.
_LEVEL_COUNT = 14
_TERM_COUNT = 104 * _LEVEL_COUNT
# Each decay is a decrease in the log-density from its mode. The first sets the width of the bulk.
# The second is large because a power of x may make the tails significant again.
_BULK_DECAY, _TAIL_DECAY = 0.5, 600
# Terms beyond the first decay are negligible. A support that ends before the second truncates.
_SUM_DECAY, _TRUNCATION_DECAY = 45, 20

_TRAPEZOID_INDICES = np.arange(32.0)
# Each pass shifts the nodes by this fraction of a step. After 2ᵏ passes they are evenly spaced.
_TRAPEZOID_SHIFTS = np.array([0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15]) / 16
# The decays that set the range of the trapezoid rule, and the width of its evenly spaced part.
_TRAPEZOID_DECAY, _TRAPEZOID_BULK_DECAY = 50.0, 4.0
# Halving the step squares the error, so a relative change this small leaves only rounding.
_TRAPEZOID_TOLERANCE = 1e-9

_get_legendre_rule = functools.cache(np.polynomial.legendre.leggauss)


def build_gauss_rule(node_count: int, panel_count: int = 1) -> ConstantRule:
    """A composite Gauss-Legendre rule on [0, 1], with `node_count` nodes in each panel."""
    roots, weights = _get_legendre_rule(node_count)
    nodes = (np.arange(panel_count)[:, None] + (roots + 1) / 2).ravel()
    return nodes / panel_count, np.tile(weights, panel_count) / (2 * panel_count)


def compute_mean_from_zero(
    function: Callable[[Array], Tree], end: Array, rule: ConstantRule, unroll: int = 1
) -> Tree:
    """The mean of an elementwise `function` from 0 to `end`. It stores no term of the sum."""

    @jax.checkpoint
    def add_node(total: Tree, row: tuple[Array, Array]) -> tuple[Tree, None]:
        node, weight = row
        return add_scaled(total, weight, function(node * end)), None

    zeros = jax.tree.map(lambda _: jnp.zeros_like(end), jax.eval_shape(function, end))
    return lax.scan(add_node, zeros, rule, unroll=unroll)[0]


def compute_log_odds(log_density: LogDensity, x: Array, low: Array, high: Array) -> Array:
    """The log of the mass from `low` to x over that from x to `high`, for a smooth density."""
    lengths, height = jnp.stack([low - x, high - x]), lax.stop_gradient(log_density(x))
    below, above = jnp.abs(lengths) * compute_mean_from_zero(
        lambda t: jnp.exp(log_density(x + t) - height), lengths, build_gauss_rule(_PANEL_SIZE, 2)
    )
    return jnp.log(below / above)


def compute_sinh_cosh(s: Array) -> tuple[Array, Array]:
    """sinh s and cosh s from one exponential: the coordinate map that follows a slow tail."""
    growth = jnp.exp(s)
    return (growth - 1 / growth) / 2, (growth + 1 / growth) / 2


def snap_cancelled_sum(total: Array, size: Array) -> Array:
    """`total`, or 0 if it is only the rounding error of terms whose magnitudes sum to `size`."""
    return total - lax.stop_gradient(jnp.where(jnp.abs(total) < 8 * EPSILON * size, total, 0.0))


class Mode(NamedTuple):
    location: Array
    log_density: Array


def _evaluate_on_grid(log_density: LogDensity, grid: Array) -> Array:
    values = jax.vmap(log_density)(grid)
    return jnp.where(values < jnp.inf, values, -jnp.inf)


def find_mode(log_density: LogDensity, grid: Array, is_integer: bool = False) -> Mode:
    """The highest point, by repeatedly refining `grid` between the best node's neighbours."""

    def search_grid(grid: Array, best: Mode) -> tuple[Bracket, Mode]:
        values = _evaluate_on_grid(log_density, grid)
        i = jnp.argmax(values)
        location = jnp.where(values[i] > best.log_density, grid[i], best.location)
        best = Mode(location, jnp.maximum(values[i], best.log_density))
        return Bracket(grid[jnp.maximum(i - 1, 0)], grid[jnp.minimum(i + 1, len(grid) - 1)]), best

    def refine_grid(_: int, state: tuple[Bracket, Mode]) -> tuple[Bracket, Mode]:
        (low, high), best = state
        grid = jnp.linspace(low, high, _ZOOM_NODE_COUNT)
        return search_grid(jnp.round(grid) if is_integer else grid, best)

    initial = search_grid(grid, Mode(grid[0], jnp.asarray(-jnp.inf, float)))
    return lax.fori_loop(0, _ZOOM_COUNT, refine_grid, initial)[1]


def find_mode_on_line(log_density: LogDensity) -> Mode:
    grid = np.sinh(np.linspace(-1, 1, 129) * np.arcsinh(MAX_EXPONENT))
    return find_mode(log_density, jnp.asarray(grid))


def find_decay_distance(profile: LogDensity, decay: float, like: Array) -> Array:
    """The distance, at most 2% too large, at which a decreasing `profile` reaches −`decay`.

    `profile` is elementwise on arrays shaped as `like`. The distance is between 2⁻¹²⁸ and 2¹²⁸.
    """
    lowest = jnp.full_like(like, -128.0)
    return jnp.exp2(bisect_interval(lambda e: profile(jnp.exp2(e)) > -decay, lowest, 256, 13).high)


def _find_extent(log_density: LogDensity, mode: Array, offsets: Array, level: Array) -> Array:
    """The entry of `offsets` after the last one at which the log-density exceeds `level`."""
    is_above = _evaluate_on_grid(log_density, mode + offsets) > level
    index = jnp.max(is_above * jnp.arange(1, len(offsets) + 1))
    return offsets[jnp.minimum(index, len(offsets) - 1)]


def build_line_rule(log_density: LogDensity, cuts: Sequence[Array]) -> tuple[Array, Array]:
    """Nodes t and weights for ∫ dt. The integrand may be nonsmooth at the mode and at `cuts`."""
    mode, height = find_mode_on_line(log_density)

    def find_distance(side: Array, level: Array) -> Array:
        extent = _find_extent(log_density, mode, side * 2.0 ** np.arange(-60, 11), level)
        return jnp.minimum(jnp.abs(extent), jnp.maximum(MAX_EXPONENT - side * mode, 1.0))

    levels = height - jnp.array([_BULK_DECAY, _BULK_DECAY, _TAIL_DECAY, _TAIL_DECAY])
    distances = jax.vmap(find_distance)(jnp.array([-1.0, 1.0, -1.0, 1.0]), levels)
    width, first, last = distances[:2].min(), -distances[2], distances[3]
    inner = [jnp.clip(jnp.nan_to_num(cut - mode), first, last) for cut in cuts]
    ends = jnp.stack([first, 0 * mode, *inner, last])
    # Each segment gets a Gauss rule in s = asinh((t − mode)/width).
    ends = jnp.arcsinh((jnp.sort(ends) if cuts else ends) / width)[:, None]
    (nodes, weights), lengths = build_gauss_rule(_PANEL_SIZE, 12), jnp.diff(ends, axis=0)
    s = ends[:-1] + lengths * nodes
    slopes = width * jnp.cosh(s) * jnp.abs(lengths)
    return mode + width * jnp.sinh(s).ravel(), (slopes * weights).ravel()


@functools.cache
def build_graded_rule() -> ConstantRule:
    """A rule for Σ f(k) over k ≥ 0, where f varies ever more slowly as k grows.

    A smooth partition of unity splits the range into levels. Level j takes every 4ʲ-th term, which
    is exact to rounding for a smooth summand that decays at both ends.
    """
    strides = 4.0 ** np.arange(_LEVEL_COUNT)[:, None]
    nodes = strides * np.arange(_TERM_COUNT // _LEVEL_COUNT)

    def compute_taper(strides: np.ndarray) -> np.ndarray:
        return np.vectorize(math.erfc)((nodes / strides - 56) / 8) / 2

    partition = compute_taper(strides) - np.where(strides > 1, compute_taper(strides / 4), 0.0)
    return nodes.ravel(), np.maximum(strides * partition, 0.0).ravel()


def build_integer_rule(log_density: LogDensity, low: Array, high: Array) -> tuple[Array, Array]:
    """Nodes and weights for a sum. A wide, smooth density needs only every `stride`-th term."""
    powers = 2.0 ** np.arange(54)
    grid, offsets = jnp.minimum(low + np.append(0.0, powers), high), jnp.asarray(powers)
    mode, height = find_mode(log_density, grid, is_integer=True)
    first = jnp.maximum(mode + _find_extent(log_density, mode, -offsets, height - _SUM_DECAY), low)
    last = jnp.minimum(mode + _find_extent(log_density, mode, offsets, height - _SUM_DECAY), high)
    graded_nodes, graded_weights = build_graded_rule()
    stride = jnp.ceil((last - first + 1) / _TERM_COUNT)
    # A wide density that has mass at `low` is not smooth there, so an even stride is inaccurate.
    at_low = _evaluate_on_grid(log_density, jnp.stack([low, low + stride])).max()
    is_truncated = (stride > 1) & (at_low > height - _TRUNCATION_DECAY)
    nodes = jnp.where(is_truncated, low + graded_nodes, first + stride * jnp.arange(_TERM_COUNT))
    return nodes, jnp.where(is_truncated, graded_weights, stride)


class Grid(NamedTuple):
    """Even steps in s. A node is s on the integers, and otherwise center + width · sinh s."""

    first: Array
    step: Array
    is_integer: bool
    center: Array | float = 0.0
    width: Array | float = 1.0

    def compute_nodes(self, indices: Array) -> tuple[Array, Array]:
        """The nodes and their weights at `indices`, which may be fractional."""
        s = self.first + self.step * indices
        if self.is_integer:
            return s, self.step
        sinh, cosh = compute_sinh_cosh(s)
        return self.center + self.width * sinh, self.step * self.width * cosh

    def compute_spacing(self, t: Array) -> Array:
        """The distance between the first pass's nodes near t, or 0 if t lies beyond them."""
        first, last = self.compute_nodes(jnp.array([0.0, _TRAPEZOID_INDICES[-1]]))[0]
        spacing = self.step * jnp.hypot(self.width, t - self.center)
        return jnp.where((t > first) & (t < last), spacing, 0.0)


def _measure_decays(
    log_density: LogDensity, center: Array, decays: list[float], is_integer: bool = False
) -> Array:
    """The distance from `center` at which each of `decays` is reached. Its sign gives the side."""
    height = log_density(center)

    def find_distance(decay: Array) -> Array:
        def compute_profile(distance: Array) -> Array:
            offset = jnp.sign(decay) * (jnp.ceil(distance) if is_integer else distance)
            return (log_density(center + offset) - height) / jnp.abs(decay)

        return find_decay_distance(compute_profile, 1.0, height)

    return lax.map(find_distance, jnp.array(decays))


def create_integer_grid(log_density: LogDensity, center: Array) -> Grid:
    """A grid that covers the mass around the integer `center`, with a power of 2 as its step."""
    decays = [-_TRAPEZOID_DECAY, _TRAPEZOID_DECAY]
    below, above = jnp.floor(_measure_decays(log_density, center, decays, is_integer=True)) + 1
    step = jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum((below + above) / _TRAPEZOID_INDICES[-1], 1.0))))
    return Grid(center - below, jnp.round(step), True)


def create_line_grid(log_density: LogDensity, center: Array) -> Grid:
    """A grid on the real line that covers the mass around `center`."""
    decays = [-_TRAPEZOID_DECAY, _TRAPEZOID_DECAY, -_TRAPEZOID_BULK_DECAY, _TRAPEZOID_BULK_DECAY]
    distances = _measure_decays(log_density, center, decays)
    width = distances[2:].min()
    below, above = jnp.arcsinh(distances[:2] / width)
    return Grid(-below, (below + above) / _TRAPEZOID_INDICES[-1], False, center, width)


class _TrapezoidState(NamedTuple):
    """Each tree is a pair: for the mass, and for the mass times the values."""

    totals: Tree
    sizes: Tree  # The sums of the terms' magnitudes.
    estimates: Tree  # From the last pass that left the nodes evenly spaced.
    has_converged: Array
    has_failed: Array


def compute_trapezoid_mean(
    term: Callable[[Array], tuple[Array, Tree]], grid: Grid, noise: Array
) -> tuple[Tree, Array]:
    """The mean of the values, and whether it is accurate. `term` returns the density and values.

    The density must integrate to 1, and `noise` is its relative error.
    """

    @jax.jit
    def compute_terms(shift: Array) -> Tree:
        nodes, weights = grid.compute_nodes(_TRAPEZOID_INDICES + shift)
        density, values = jax.vmap(term, out_axes=-1)(nodes)
        mass = weights * density
        return mass, jax.tree.map(lambda v: jnp.where(mass == 0, 0.0, v) * mass, values)

    def is_small(errors: Tree, tolerance: Array | float, sizes: Tree) -> Array:
        flags = jax.tree.map(lambda error, size: jnp.abs(error) <= tolerance * size, errors, sizes)
        return is_true_for_all(lambda flag: flag, flags)

    def add_pass(old: _TrapezoidState, count: Array, shift: Array) -> _TrapezoidState:
        terms, is_even = compute_terms(shift), count & (count - 1) == 0
        totals = jax.tree.map(lambda total, a: total + a.sum(-1), old.totals, terms)
        terms, estimates = lax.stop_gradient((terms, jax.tree.map(lambda a: a / count, totals)))
        sizes = jax.tree.map(lambda size, a: size + jnp.abs(a).sum(-1), old.sizes, terms)
        change = jax.tree.map(jnp.subtract, estimates, old.estimates)
        ends = jax.tree.map(lambda a: jnp.abs(a[..., 0]) + jnp.abs(a[..., -1]), terms)
        is_truncated = (count == 1) & ~is_small(ends, 16 * EPSILON, sizes)
        is_exact = grid.is_integer & (grid.step == count)
        is_stable = is_small(change, (_TRAPEZOID_TOLERANCE + noise) / count, sizes) & (count > 1)
        has_converged = is_even & (is_stable | is_exact)
        has_converged &= jnp.abs(estimates[0] - 1) < MASS_TOLERANCE + noise
        estimates = select_tree(is_even, estimates, old.estimates)
        has_failed = is_truncated | is_exact & ~has_converged
        new = _TrapezoidState(totals, sizes, estimates, has_converged, has_failed)
        return select_tree(old.has_converged | old.has_failed, old, new)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_pass_if_running(old: _TrapezoidState, row: Tree) -> tuple[_TrapezoidState, None]:
        is_running = unvmap_any(~(old.has_converged | old.has_failed))
        return lax.cond(is_running, lambda: add_pass(old, *row), lambda: old), None

    shapes = compute_terms.eval_shape(_TRAPEZOID_SHIFTS[0])
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape[:-1]), shapes)
    initial = _TrapezoidState(zeros, zeros, zeros, jnp.array(False), jnp.array(False))
    passes = np.arange(len(_TRAPEZOID_SHIFTS)) + 1, _TRAPEZOID_SHIFTS
    final = lax.scan(add_pass_if_running, initial, passes)[0]
    mass, totals = final.totals
    means = jax.tree.map(lambda *sums: snap_cancelled_sum(*sums) / mass, totals, final.sizes[1])
    return means, final.has_converged & ~final.has_failed
