"""Scalar root finders. Only `invert_monotone` attaches a derivative to its result.

- `bisect_interval` halves an interval a fixed number of times.
- `find_least_candidate` searches an ordered discrete set exactly: integers, floats or data.
- `search_root` takes Newton or Halley steps inside a bracket. `refine_root` takes a fixed number
  of Newton steps, from a start that is known to converge.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.jaxprs import convert_closure
from ..backend.precision import EPSILON
from ..backend.trees import Tree, select_tree
from .elementary import TINY
from .implicit import attach_root_jvp, evaluate_with_slope

type ScalarFunction = Callable[[Array], Array]

_MAX_STEP_COUNT = 200
# A Newton step squares the relative error, so one more step from here leaves only rounding.
_NEWTON_TOLERANCE = 1e-9
# The search for a bracket squares x in each step, until x grows by this factor per step.
_MAX_GROWTH = 1e10
# These relative distances are at least one and at least four units in the last place.
_INTEGER_RESOLUTION, _INITIAL_STRIDE = 4e-16, 1e-15


class Bracket(NamedTuple):
    low: Array
    high: Array


def bisect_interval(
    is_below_root: ScalarFunction, low: Array, width: float, step_count: int
) -> Bracket:
    """The bracket of the root in [low, low + width] after `step_count` elementwise bisections."""

    def bisect_once(index: Array, low: Array) -> Array:
        middle = low + width / 2 * 0.5**index
        return jnp.where(is_below_root(middle), middle, low)

    low = lax.fori_loop(0, step_count, bisect_once, low)
    return Bracket(low, low + width * 0.5**step_count)


class Probe(NamedTuple):
    """A monotone predicate's value at a pivot, and the candidates adjacent to that pivot."""

    is_reached: Array
    below: Array  # The greatest candidate that does not exceed the pivot.
    above: Array  # The least candidate that exceeds it.


def find_least_candidate(probe: Callable[[Bracket], Probe], bracket: Bracket) -> Bracket:
    """Narrow `bracket`, elementwise, to the least candidate that satisfies a monotone predicate.

    `probe` evaluates the predicate at a pivot of its choice in [low, high). The predicate is
    assumed to hold at `bracket.high`. A NaN at either end stops the search.
    """

    def update_bracket(old: Bracket) -> Bracket:
        is_reached, below, above = probe(old)
        is_reached |= old.low >= old.high
        return select_tree(is_reached, Bracket(old.low, below), Bracket(above, old.high))

    return lax.while_loop(lambda old: (old.low < old.high).any(), update_bracket, bracket)


def order_bits(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order. The map is its own inverse."""
    return jnp.where(bits < 0, np.iinfo(np.int64).min - bits, bits)


def find_least_float(is_reached: ScalarFunction, low: Array, high: Array) -> Array:
    """The least float in [low, high] with `is_reached`, elementwise. It bisects the bit pattern."""

    def evaluate_middle(bracket: Bracket) -> Probe:
        middle = (bracket.low >> 1) + (bracket.high >> 1) + (bracket.low & bracket.high & 1)
        return Probe(is_reached(order_bits(middle).view(float)), middle, middle + 1)

    bits = Bracket(order_bits(low.view(int)), order_bits(high.view(int)))
    return order_bits(find_least_candidate(evaluate_middle, bits).high).view(float)


def find_least_integer(residual: ScalarFunction, guess: Array, low: Array, high: Array) -> Array:
    """The least integer in [low, high] where the increasing `residual` is not negative.

    The bounds may be infinite. The search moves away from `guess` in strides that double, and then
    bisects. A NaN residual gives NaN.
    """
    guess = jnp.clip(jnp.nan_to_num(jnp.floor(guess)), low, high)
    stride = 1 + jnp.floor(jnp.abs(guess) * _INITIAL_STRIDE)

    def evaluate_pivot(bracket: Bracket) -> Probe:
        low, high = bracket
        middle = jnp.floor(low / 2 + high / 2)
        upward = jnp.minimum((low - 1) + (low - 1 - guess + stride), middle)
        downward = jnp.maximum(high - (guess - high + stride), middle)
        k = jnp.where(low > guess, upward, jnp.where(high > guess, guess, downward))
        k = jnp.minimum(k, sys.float_info.max)
        k = jnp.where(k < high, k, low)
        above = k + jnp.maximum(1.0, jnp.floor(jnp.abs(k) * _INTEGER_RESOLUTION))
        value = residual(k)
        return Probe(value >= 0, k, jnp.where(jnp.isnan(value), value, above))

    bracket = find_least_candidate(evaluate_pivot, Bracket(low, high))
    return jnp.where(jnp.isnan(bracket.low), bracket.low, bracket.high)


def refine_root(
    residual: ScalarFunction, start: Array, step_count: int, bracket: Bracket | None = None
) -> Array:
    """Take `step_count` Newton steps on an increasing `residual`, each clipped to `bracket`."""

    def take_step(_: int, x: Array) -> Array:
        value, slope = evaluate_with_slope(residual, x)
        x -= value / jnp.maximum(slope, TINY)
        return x if bracket is None else jnp.clip(x, *bracket)

    return lax.fori_loop(0, step_count, take_step, start)


class RootStep(NamedTuple):
    """The outcome of one evaluation in `search_root`."""

    is_below_root: Array
    residual: Array
    proposal: Array  # The next point, if it is trusted and lies inside the bracket.
    is_trusted: Array
    is_final: Array  # Whether `proposal` is the result.
    carry: Tree = None


class RootSearch(NamedTuple):
    x: Array
    bracket: Bracket
    residuals: Bracket  # At each end of `bracket`, or NaN if that end has not been evaluated.
    carry: Tree
    step_count: Array
    is_final: Array  # False if the search stopped before a step was final.
    is_running: Array


def search_root(
    compute_step: Callable[[RootSearch], RootStep],
    split_bracket: Callable[[Bracket], Array],
    start: Array,
    bracket: Bracket,
    *,
    tolerance: float = 0.0,
    carry: Tree = None,
) -> RootSearch:
    """Follow the proposals of `compute_step`, or `split_bracket` where a proposal is rejected.

    The search also stops when the bracket's width relative to x is at most `tolerance`.
    """

    def take_step(old: RootSearch) -> RootSearch:
        step = compute_step(old)

        def replace_end(ends: Bracket, value: Array) -> Bracket:
            return select_tree(
                step.is_below_root, Bracket(value, ends.high), Bracket(ends.low, value)
            )

        low, high = bracket = replace_end(old.bracket, old.x)
        is_accepted = step.is_trusted & (step.proposal > low) & (step.proposal < high)
        is_exhausted = (high - low <= tolerance * abs(old.x)) | (old.step_count > _MAX_STEP_COUNT)
        fallback = jnp.where(is_exhausted, old.x, split_bracket(bracket))
        x = jnp.where(is_accepted | step.is_final, step.proposal, fallback)
        is_done = step.is_final | is_exhausted | jnp.isnan(x) | (x == old.x)
        residuals = replace_end(old.residuals, step.residual)
        return RootSearch(
            x, bracket, residuals, step.carry, old.step_count + 1, step.is_final, ~is_done
        )

    nan, false = jnp.full_like(start, jnp.nan), jnp.array(False)
    initial = RootSearch(start, bracket, Bracket(nan, nan), carry, jnp.array(0), false, ~false)
    return lax.while_loop(lambda search: search.is_running, take_step, initial)


class _Expansion(NamedTuple):
    direction: Array  # The sign of the root minus the start.
    newton_length: Array  # Of the last Newton step.
    stride: Array  # Of the last step taken while the bracket had an infinite end.


def _split_exponents(bracket: Bracket) -> Array:
    """Halve the range of exponents, so that a root of any magnitude is soon bracketed closely."""
    low, high = bracket
    signs, nonzero = jnp.sign(low) * jnp.sign(high), low + high
    mean = jnp.sign(low) * jnp.sqrt(jnp.abs(low)) * jnp.sqrt(jnp.abs(high))
    inward = jnp.sign(nonzero) * jnp.clip(nonzero**2 / 4, TINY, jnp.sqrt(jnp.abs(nonzero)) / 2)
    return jnp.where(signs > 0, mean, jnp.where(signs < 0, 0.0, inward))


def invert_monotone(function: ScalarFunction, target: Array, start: Array) -> Array:
    """The x at which `function` equals `target`, or NaN. Only `start` is known to be in its domain.

    If `target` is only a limit, the result is an x at which the function has rounded to it.
    """
    pure, captured = convert_closure(function, start)
    frozen, level, start = lax.stop_gradient((captured, target, start))

    def compute_newton_step(search: RootSearch) -> RootStep:
        x, previous = search.x, search.carry
        value, slope = evaluate_with_slope(lambda x: pure(frozen, x), x)
        error, step = jnp.abs(value - level), (level - value) / slope
        direction = jnp.where(search.step_count == 0, jnp.sign(step), previous.direction)
        length, is_upward = jnp.abs(step), direction > 0
        # Beyond a pole the function has jumped back, so its error exceeds the previous one.
        is_before_root = (step * direction > 0) & ~(error > jnp.where(is_upward, *search.residuals))
        is_exact = error <= 4 * EPSILON * jnp.abs(level)
        is_close = error <= _NEWTON_TOLERANCE * jnp.abs(level)
        is_close &= length <= _NEWTON_TOLERANCE * (1 + jnp.abs(x))
        is_final = is_exact | is_close | (length <= 4 * EPSILON * jnp.abs(x)) & jnp.isfinite(slope)
        is_contracting = length < previous.newton_length / 2
        stride = jnp.where(is_contracting, length, 2 * jnp.maximum(previous.stride, length))
        stride = jnp.minimum(stride, jnp.minimum(2 + jnp.abs(x), _MAX_GROWTH) * (2 + jnp.abs(x)))
        far_end = jnp.where(is_upward, search.bracket.high, search.bracket.low)
        is_expanding = is_before_root & jnp.isinf(far_end) & ~is_final
        return RootStep(
            is_below_root=is_before_root == is_upward,
            residual=error,
            proposal=jnp.where(is_exact, x, x + jnp.where(is_expanding, direction * stride, step)),
            is_trusted=is_expanding | is_contracting,
            is_final=is_final,
            carry=_Expansion(direction, length, stride),
        )

    zero, infinity = jnp.zeros_like(start), jnp.full_like(start, jnp.inf)
    line, carry = Bracket(-infinity, infinity), _Expansion(zero, infinity, zero)
    result = search_root(compute_newton_step, _split_exponents, start, line, carry=carry)
    root = jnp.where(result.is_final & jnp.isfinite(result.x), result.x, jnp.nan)
    return attach_root_jvp(
        lambda x, captured, target: pure(captured, x) - target, root, captured, target
    )
