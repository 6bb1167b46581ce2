"""Sums over a range of integers, whose ends may be infinite.

The significant terms are added one by one. If there are too many, only those near the ends are, and
the Euler-Maclaurin formula turns the rest into an integral. The integrand receives only integers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import compute_if_any, run_fallback
from ...backend.trees import Tree, fill_nan_unless, select_tree, stop_gradient_unless
from ..elementary import LOG_ZERO
from ..quadrature import LogDensity
from ..special import logsumexp
from . import intervals, panels, totals
from .intervals import BOTH_SIDES, Sides
from .totals import Integrand, PureIntegrand, Summand, Term, Total

_BLOCK = np.arange(64.0)
# A range with more significant terms than the first is integrated, except for the second number
# of terms at each end.
_MAX_TERM_COUNT, _END_TERM_COUNT = 2**16, 4096
# Up to this, float64 holds every integer and half-integer.
_MAX_INDEX = 2.0**52

_TAIL_BLOCK, _TAIL_BLOCK_COUNT = np.arange(32.0), 16
# A tail has converged when the logs of this many final terms are this far below that of its sum.
_FINAL_TERM_COUNT, _NEGLIGIBLE_DECAY = 8, 41.0


def sum_both_tails(log_term: LogDensity, k: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The logs of the sums from `low` to k and from k + 1 to `high`, and whether both converged.

    This fast path misses a second mode beyond negligible terms, so the caller must check the total.
    """

    def extend_sums(sums: Array, start: Array) -> tuple[Array, Array]:
        nodes = k + jnp.stack([-start - _TAIL_BLOCK, start + _TAIL_BLOCK + 1])
        is_inside = (nodes >= low) & (nodes <= high)
        logs = jnp.vectorize(log_term)(jnp.where(is_inside, nodes, k))
        logs = jnp.where(is_inside & ~(logs < LOG_ZERO), logs, LOG_ZERO)
        sums = logsumexp(jnp.stack([sums, logsumexp(logs)], -1))
        return sums, jnp.all(logs[:, -_FINAL_TERM_COUNT:].max(-1) <= sums - _NEGLIGIBLE_DECAY)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_block(state: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        sums, has_converged = state
        return compute_if_any(~has_converged, lambda: extend_sums(sums, start), state), None

    initial = jnp.full(2, LOG_ZERO), jnp.array(False)
    return lax.scan(add_block, initial, len(_TAIL_BLOCK) * np.arange(float(_TAIL_BLOCK_COUNT)))[0]


class _Side(NamedTuple):
    """The significant indices j on one side of zero, where the integers are j itself or −1 − j."""

    first: Array
    last: Array
    peak: Array
    end: Array  # The last index of all.
    diverges: Array
    far_factor: Tree

    @property
    def is_wide(self) -> Array:
        is_too_far = (self.last > _MAX_INDEX) & (self.last >= self.first)
        return (self.last - self.first > _MAX_TERM_COUNT) | is_too_far

    @property
    def end_ranges(self) -> Array:
        """The first and the last indices of the two ranges that are summed term by term."""
        near_last = jnp.where(self.is_wide, self.first + _END_TERM_COUNT, self.last)
        has_far_end = self.is_wide & (self.end < _MAX_INDEX)
        far = select_tree(has_far_end, (self.end - _END_TERM_COUNT, self.end), (0.0, -1.0))
        return jnp.array([[self.first, far[0]], [near_last, far[1]]])

    @property
    def middle_range(self) -> tuple[Array, Array]:
        """The interval that is integrated, which is empty unless the side is wide."""
        stop = jnp.where(self.is_wide, self.end - _END_TERM_COUNT + 0.5, 0.0)
        return self.first + _END_TERM_COUNT - 0.5, stop


def _measure_side(
    pure: PureIntegrand, captured: Tree, low: Array | float, high: Array | float, sign: Array
) -> _Side:
    def evaluate_floor(captured: Tree, x: Array) -> Term:
        return pure(captured, jnp.floor(x))

    captured, piece = lax.stop_gradient((captured, intervals.create_piece(low, high + 1, sign)))
    profile = intervals.create_profile(evaluate_floor, captured, piece)
    bulk = panels.find_bulk(profile, piece.compute_window())
    x = piece.compute_x(jnp.sinh(jnp.stack([bulk.start, bulk.end, bulk.peak])))[0]
    indices = jnp.floor(jnp.abs(x)) + np.array([-1, 1, 0])
    first, last, peak = jnp.clip(indices, piece.near, piece.far - 1)
    terms = piece.evaluate_probes(evaluate_floor, captured)
    outer = piece.estimate_remainders(terms, bulk.threshold).total
    diverges = (outer.log_value[1] == jnp.inf) & (piece.far == jnp.inf)
    diverges |= (bulk.threshold > -LOG_ZERO / 2) & ~piece.is_empty
    last = jnp.where(piece.is_empty | (bulk.threshold <= LOG_ZERO) | diverges, -2.0, last)
    far_factor = jax.tree.map(lambda f: f[1], outer.factor)
    return _Side(first, last, peak, piece.far - 1, diverges, far_factor)


def _index_integrand(pure: PureIntegrand) -> PureIntegrand:
    """The integrand as a function of j, with (captured, sign) as its parameters."""
    return lambda parameters, j: pure(parameters[0], jnp.where(parameters[1] > 0, j, -1 - j))


def _has_terms(start: Array, last: Array) -> Array:
    return (start <= last) & (start < 2 * _MAX_INDEX)


class _SumState(NamedTuple):
    start: Array
    shift: Array | float
    sums: Tree  # In units of exp(shift).


def _sum_range(
    term: PureIntegrand, parameters: Tree, first: Array, last: Array, junction: Array, peak: Array
) -> Total:
    """The sum over j from `first` to `last`.

    `junction` is 1 if an integral follows `last`, −1 if one precedes `first`, and otherwise 0. The
    two terms next to an integral carry the Euler-Maclaurin correction.
    """

    def sum_blocks(summand: Summand, parameters: Tree, fixed: Tree) -> tuple[Tree, Array | float]:
        first, last, junction, peak = fixed

        def add_block(old: _SumState) -> _SumState:
            j = jnp.minimum(old.start + _BLOCK, last)
            distance = jnp.where(junction > 0, last - j, j - first)
            weights = jnp.where((junction != 0) & (distance < 2), (1 + 22 * distance) / 24, 1.0)
            logs = jax.vmap(functools.partial(term, parameters))(j).log_value
            shift = jnp.maximum(old.shift, logs.max())
            masses = weights * (old.start + _BLOCK <= last) * jnp.exp(logs - shift)
            terms = summand(parameters, j, masses, peak)
            sums = jax.tree.map(lambda a, b: jnp.exp(old.shift - shift) * a + b, old.sums, terms)
            return _SumState(old.start + len(_BLOCK), shift, sums)

        state = _SumState(first, LOG_ZERO, totals.create_zero_sums(summand, parameters, _BLOCK))
        state = lax.while_loop(lambda state: _has_terms(state.start, last), add_block, state)
        return state.sums, state.shift

    summand, fixed = totals.create_summand(term), (first, last, junction, peak)
    sums, shift = totals.run_differentiable_loop(sum_blocks, summand, parameters, fixed)
    total = totals.finalize_total(term(parameters, peak).log_value, shift, sums)
    return total._replace(log_value=jnp.where(shift < jnp.inf, total.log_value, shift))


def _interpolate_terms(term: PureIntegrand, parameters: Tree, j: Array) -> Term:
    """The cubic through the four terms nearest to a real j."""
    base = lax.stop_gradient(jnp.floor(j))
    s, terms = j - base, jax.vmap(functools.partial(term, parameters))(base + np.arange(-1, 3))
    cubics = [-s * (s - 1) * (s - 2), 0 * s, -3 * (s + 1) * s * (s - 2), (s + 1) * s * (s - 1)]
    weights = jnp.stack(cubics) / 6

    def interpolate_leaf(values: Array) -> Array:
        change = jnp.moveaxis(values - values[1], 0, -1)
        return values[1] + jnp.where(jnp.isfinite(change), change * weights, 0.0).sum(-1)

    return jax.tree.map(interpolate_leaf, terms)


def _sum_parts(term: PureIntegrand, captured: Tree, sign: Array, side: _Side) -> Total:
    """The totals of the two `end_ranges` of `side`, and of the integral between them."""
    parameters = stop_gradient_unless(side.last >= side.first, captured), sign
    sum_range = functools.partial(_sum_range, term, parameters, peak=side.peak)
    firsts, lasts = side.end_ranges
    end_sums = jax.vmap(sum_range)(firsts, lasts, side.is_wide * np.array([1.0, -1.0]))

    def integrate_middle() -> Total:
        piece = intervals.create_piece(*side.middle_range, jnp.ones(()))
        interpolant = functools.partial(_interpolate_terms, term)
        return intervals.integrate_piece(interpolant, parameters, piece)

    empty = Total(jnp.array(-jnp.inf), jax.tree.map(jnp.zeros_like, side.far_factor))
    middle = run_fallback(side.is_wide, integrate_middle, empty)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), end_sums, middle)


def sum_over_integers(
    integrand: Integrand, low: Array | float, high: Array | float, sides: Sides = BOTH_SIDES
) -> Total:
    """Σ exp f from `low` to `high`, both included."""
    pure, captured = totals.convert_integrand(integrand)

    def sum_side(sign: Array) -> Total:
        side = _measure_side(pure, captured, low, high, sign)
        total = totals.sum_totals(_sum_parts(_index_integrand(pure), captured, sign, side))
        return select_tree(side.diverges, Total(jnp.array(jnp.inf), side.far_factor), total)

    return totals.sum_totals(intervals.map_sides(sides, sum_side))


class _CountState(NamedTuple):
    start: Array
    cumulative: Array | float
    offset: Array | float  # The number of terms whose cumulative mass is below the level.


def _locate_in_range(
    log_term: LogDensity, first: Array, last: Array, log_mass: Array, level: Array
) -> Array:
    """The j from `first` to `last` at which the terms reach the fraction `level` of their mass."""

    def count_block(old: _CountState) -> _CountState:
        logs = jax.vmap(log_term)(jnp.minimum(old.start + _BLOCK, last))
        cumulative = old.cumulative + jnp.cumsum(jnp.exp(logs - log_mass))
        offset = old.offset + jnp.searchsorted(cumulative, level, method="scan_unrolled")
        return _CountState(old.start + len(_BLOCK), cumulative[-1], offset)

    state = lax.while_loop(
        lambda state: _has_terms(state.start, last), count_block, _CountState(first, 0.0, 0.0)
    )
    return jnp.minimum(first + state.offset, last)


def locate_in_sum(
    integrand: Integrand,
    low: Array | float,
    high: Array | float,
    level: Array,
    sides: Sides = BOTH_SIDES,
) -> Array:
    """The integer of a draw from exp f, for a uniform `level`. It has no derivative.

    Where the sum is an integral, a draw from its integrand is rounded. Under `vmap` over `level`,
    all draws share the evaluations of f.
    """
    pure, captured = totals.convert_integrand(integrand)
    term, (captured, low, high) = _index_integrand(pure), lax.stop_gradient((captured, low, high))

    def measure_parts(sign: Array) -> tuple[Array, _Side, Array]:
        side = _measure_side(pure, captured, low, high, sign)
        return sign, side, _sum_parts(term, captured, sign, side).log_value

    signs, measured, log_masses = intervals.map_sides(sides, measure_parts)
    mask, level = intervals.choose_part(log_masses.ravel(), level)

    def search_parts(sign: Array, side: _Side, log_masses: Array) -> Array:
        def locate_in_middle() -> Array:
            interpolant = functools.partial(_interpolate_terms, term, (captured, sign))
            j = intervals.locate_in_integral(interpolant, *side.middle_range, level, (1,))
            return jnp.round(j)

        # The integral includes the term of each end range that is adjacent to it.
        firsts, lasts = side.end_ranges + side.is_wide * np.array([[0, 1], [-1, 0]])
        locate = functools.partial(
            _locate_in_range, lambda j: term((captured, sign), j).log_value, level=level
        )
        middle = run_fallback(side.is_wide, locate_in_middle, jnp.zeros(()))
        j = jnp.append(jax.vmap(locate)(firsts, lasts, log_masses[:2]), middle)
        return jnp.where(sign > 0, j, -1 - j)

    draws = jax.vmap(search_parts)(signs, measured, log_masses)
    return fill_nan_unless(
        jnp.isfinite(log_masses.max()), intervals.select_row(mask, draws.ravel())
    )
