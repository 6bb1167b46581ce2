"""Log tail probabilities of the normal, inverse Gaussian, gamma, beta and von Mises distributions.

The last three are integrals from x outwards, by a fixed Gauss rule in float64. That costs the same
at any shape, and is differentiable in the shapes to any order.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ..backend.branches import run_fallback
from ..backend.platforms import get_tuning, insert_barrier
from ..backend.trees import Tree, select_tree, sum_terms
from .elementary import (
    TINY,
    compute_reduced_sine,
    compute_stirling_error,
    evaluate_polynomial,
    log,
    log1p,
    log_gamma_p,
)
from .quadrature import build_gauss_rule, compute_mean_from_zero
from .special import log1mexp, log_hyp0f1

# The logs of P(X ≤ x) and P(X > x).
LogTails = tuple[Array, Array]

_NODE_COUNT = 28
# The integral stops where the log of the integrand is this far below its initial value.
_NEGLIGIBLE_DECAY = 36.0
# A small shape gives a long, thin tail, so a recurrence first raises the shape by this much.
_SHAPE_INCREMENT = 8
# Beyond this, erfc nears underflow and the asymptotic series is exact to rounding.
_ASYMPTOTIC_START = 20.0
# Below this shape, a lower tail from the integral is too near 1 to give an accurate upper tail.
_SMALL_SHAPE = 1e-3
# The terms of a Beta's series decrease at least as fast as 2⁻ⁿ.
_SERIES_TERM_COUNT = 52.0


class Tail(NamedTuple):
    """The log of P(X > x) where `is_upper`, and otherwise of P(X ≤ x)."""

    log_value: Array
    is_upper: Array | bool

    @property
    def logs(self) -> LogTails:
        value, other = self.log_value, log1mexp(jnp.where(self.log_value > 0, 0.0, self.log_value))
        return jnp.where(self.is_upper, other, value), jnp.where(self.is_upper, value, other)

    @property
    def cdf(self) -> Array:
        bounded = jnp.where(self.log_value > 0, 0.0, self.log_value)
        return jnp.where(self.is_upper, 0 - jnp.expm1(bounded), jnp.exp(bounded))

    @property
    def mirrored(self) -> Tail:
        return Tail(self.log_value, jnp.logical_not(self.is_upper))


def select_smaller_tail(lower: Array, upper: Array) -> Tail:
    return Tail(jnp.where(upper < lower, upper, lower), upper < lower)


def _compute_mills_ratio(z: Array) -> Array:
    """Mills' ratio, but without its factor of exp(z²/2) up to `_ASYMPTOTIC_START`."""
    is_far = z > _ASYMPTOTIC_START
    near, far = jnp.where(is_far, 0.0, z), jnp.where(is_far, z, _ASYMPTOTIC_START)
    coefficients = [(-1.0) ** k * math.prod(range(1, 2 * k, 2)) for k in range(10, -1, -1)]
    series = evaluate_polynomial(far**-2, coefficients) / far
    return jnp.where(is_far, series, lax.erfc(near / math.sqrt(2)) * math.sqrt(math.pi / 2))


def _compute_log_mills_ratio(z: Array) -> Array:
    """The log of the standard normal's upper tail over its density."""
    return log(_compute_mills_ratio(z)) + jnp.where(z > _ASYMPTOTIC_START, 0.0, z) ** 2 / 2


def compute_normal_log_density(z: Array) -> Array:
    return -(z * z + math.log(2 * math.pi)) / 2


def compute_normal_tails(z: Array) -> Tail:
    distance = jnp.where(z > 0, z, -z)
    return Tail(_compute_log_mills_ratio(distance) + compute_normal_log_density(z), z > 0)


def compute_half_normal_tails(z: Array) -> Tail:
    """For the absolute value of a standard normal variable."""
    is_upper = z > 1
    # This is the series of erf, since XLA's erf runs one element at a time.
    terms = [(-0.5) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(15, -1, -1)]
    series = z * evaluate_polynomial(jnp.where(is_upper, 1.0, z) ** 2, terms)
    value = log(jnp.where(is_upper, _compute_mills_ratio(z), series) * math.sqrt(2 / math.pi))
    return Tail(value - jnp.where(z > _ASYMPTOTIC_START, z * z / 2, 0.0), is_upper)


def compute_inverse_gaussian_tails(shape: Array, x: Array) -> Tail:
    """For mean 1. The formula's two normal tails share a density, which is factored out."""
    root, is_upper = jnp.sqrt(shape / x), x > 1
    near, far = root * jnp.where(is_upper, x - 1, 1 - x), root * (x + 1)
    first = _compute_log_mills_ratio(near)
    log_ratio = jnp.minimum(_compute_log_mills_ratio(far) - first, -TINY)
    correction = jnp.where(is_upper, log1mexp(log_ratio), log1p(jnp.exp(log_ratio)))
    return Tail(compute_normal_log_density(near) + first + correction, is_upper)


def _compute_log_ratio(x: Array, excess: Array, unit: Array) -> Array:
    """log(x/unit), given excess = x − unit."""
    ratio = x / unit
    # Near 1, the second term corrects the rounding error of the ratio.
    return log(ratio) + jnp.where(jnp.abs(ratio - 1) < 0.1, excess / unit - (ratio - 1), 0.0)


def compute_log_gamma_kernel(a: Array, x: Array, is_integer: bool = False) -> Array:
    """log xᵃ e⁻ˣ/Γ(a), in a form that does not cancel for a large a."""
    deviance = (x - a) - a * _compute_log_ratio(x, x - a, a)
    return (log(a) - math.log(2 * math.pi)) / 2 - deviance - compute_stirling_error(a, is_integer)


def compute_log_beta_kernel(
    a: Array, b: Array, x: Array, y: Array, is_integer: bool = False
) -> Array:
    """log xᵃ yᵇ/B(a, b), for y = 1 − x, in a form that does not cancel for large shapes."""
    total, excess = a + b, b * x - a * y
    power = a * _compute_log_ratio(total * x, excess, a)
    power += b * _compute_log_ratio(total * y, -excess, b)
    total_error, a_error, b_error = (compute_stirling_error(s, is_integer) for s in (total, a, b))
    return power + (total_error - a_error - b_error) + log(a * (b / total) / (2 * math.pi)) / 2


def _integrate_up_to(decay: Callable[[Array], Array], length: Array) -> Array:
    """∫ exp(−decay) from 0 to `length`."""
    rule, unroll = build_gauss_rule(_NODE_COUNT), get_tuning().unrolled_loop_length
    return length * compute_mean_from_zero(lambda t: jnp.exp(-decay(t)), length, rule, unroll)


def _find_tail_length(decay: Callable[[Array], Array], slope: Array, curvature: Array) -> Array:
    """The range of ∫ exp(−decay), for a convex `decay` with these derivatives at its 0."""

    def refine_length(_: int, length: Array) -> Array:
        """A Newton step for log decay as a function of log length."""
        value, rate = jax.jvp(decay, (length,), (length,))
        return lax.stop_gradient(length * jnp.exp(log(_NEGLIGIBLE_DECAY / value) * value / rate))

    root = jnp.hypot(slope, jnp.sqrt(2 * _NEGLIGIBLE_DECAY * curvature))
    guess = lax.stop_gradient(2 * _NEGLIGIBLE_DECAY / (slope + root))
    return lax.fori_loop(0, 3, refine_length, guess, unroll=get_tuning().unrolled_loop_length)


def _lower_shape(ratio: Array, a: Array, factor: Callable[[int], Array]) -> Array:
    """A lower tail over its kernel at shape `a`, from that `ratio` at the raised shape."""
    for k in reversed(range(_SHAPE_INCREMENT)):
        ratio = (1 + factor(k) * ratio) / (a + k)
    return ratio


def _integrate_digamma(start: Array, step: Array) -> Array:
    """log Γ(start + step) − log Γ(start), with a small relative error for a small `step`."""
    rule = np.transpose(build_gauss_rule(3)).tolist()
    return step * sum_terms(w * log_gamma_p.bind(start + step * node, order=1) for node, w in rule)


def _sum_power_series(a: Array, x: Array, numerator: Callable[[Array], Array]) -> Array:
    """log(xᵃ Σₙ a cₙ xⁿ/(a + n)) − log Γ(1 + a), where cₙ/cₙ₋₁ is `numerator(n)/n` and c₀ is 1.

    Each of its terms is proportional to a small a, so 1 minus its exponential is accurate.
    """

    def add_term(state: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], None]:
        term, total = state
        term = term * numerator(n) * x / n
        return (term, total + term / (a + n)), None

    initial, orders = (jnp.ones_like(x), jnp.zeros_like(x)), jnp.arange(1.0, _SERIES_TERM_COUNT)
    _, series = lax.scan(add_term, initial, orders, unroll=get_tuning().unrolled_loop_length > 1)[0]
    return a * log(x) + jnp.log1p(a * series) - _integrate_digamma(jnp.ones_like(a), a)


def compute_gamma_tails(a: Array, x: Array) -> Tail:
    """For a Gamma of shape a and rate 1, at x > 0."""
    tail = integrate_gamma_tails(a, x)
    needs_series = (a < _SMALL_SHAPE) & jnp.logical_not(tail.is_upper)

    def sum_series() -> Array:
        shape, point = select_tree(needs_series, (a, x), (0.5, 0.5))
        return _sum_power_series(shape, point, lambda _: -jnp.ones(()))

    return tail._replace(log_value=run_fallback(needs_series, sum_series, tail.log_value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _integrate_gamma_moments(count: int, sign: Array, shape: Array, x: Array) -> list[Array]:
    """A Gamma's tail over its kernel, and its derivatives in `shape`: `count` terms in all."""

    def compute_decay(t: Array) -> Array:
        return x * insert_barrier(jnp.expm1(sign * t)) - sign * shape * t

    def compute_terms(t: Array) -> list[Array]:
        density = jnp.exp(-compute_decay(t))
        return [density * (sign * t) ** order for order in range(count)]

    length = _find_tail_length(compute_decay, sign * (x - shape), x)
    rule, unroll = build_gauss_rule(_NODE_COUNT), get_tuning().unrolled_loop_length
    return [length * mean for mean in compute_mean_from_zero(compute_terms, length, rule, unroll)]


@functools.partial(_integrate_gamma_moments.defjvp, symbolic_zeros=True)
def _differentiate_gamma_moments(count: int, primals: Tree, tangents: Tree) -> Tree:
    """Integration by parts gives the derivatives in x, so all orders take one pass."""
    sign, shape, x = primals
    shape_change, x_change = (None if isinstance(t, SymbolicZero) else t for t in tangents[1:])
    moments = _integrate_gamma_moments(count + (shape_change is not None), *primals)

    def compute_change(order: int) -> Array:
        change = jnp.zeros_like(x) if shape_change is None else moments[order + 1] * shape_change
        if x_change is None:
            return change
        remainder = order * moments[order - 1] if order else sign
        return change + ((x - shape) * moments[order] - remainder) * (x_change / x)

    return moments[:count], [*map(compute_change, range(count))]


def integrate_gamma_tails(a: Array, x: Array) -> Tail:
    """`compute_gamma_tails`, for a shape of at least `_SMALL_SHAPE`."""
    a, x = jnp.broadcast_arrays(a, x)
    is_upper = x > a + 1
    sign, shape = jnp.where(is_upper, 1.0, -1.0), jnp.where(is_upper, a, a + _SHAPE_INCREMENT)
    (ratio,) = _integrate_gamma_moments(1, sign, shape, x)
    lower = _lower_shape(ratio, a, lambda _: jnp.where(is_upper, 0.0, x))
    ratio = jnp.where(is_upper, ratio, lower)
    return Tail(compute_log_gamma_kernel(a, x) + log(ratio), is_upper)


def compute_beta_tails(a: Array, b: Array, x: Array, y: Array) -> Tail:
    """For a Beta(a, b), at 0 < x < 1. Passing y = 1 − x keeps both ends accurate."""
    tail = integrate_beta_tails(a, b, x, y)
    a, b, x = select_tree(tail.is_upper, (b, a, y), (a, b, x))
    needs_series = a < _SMALL_SHAPE

    def sum_series() -> Array:
        first, second, point = select_tree(needs_series, (a, b, x), (0.5, 0.5, 0.5))
        rising = _integrate_digamma(second + 1, first) - jnp.log1p(first / second)
        return _sum_power_series(first, point, lambda n: n - second) + rising

    return tail._replace(log_value=run_fallback(needs_series, sum_series, tail.log_value))


def integrate_beta_tails(a: Array, b: Array, x: Array, y: Array) -> Tail:
    """`compute_beta_tails`, for shapes of at least `_SMALL_SHAPE`."""
    a, b, x, y = jnp.broadcast_arrays(a, b, x, y)
    is_upper = x * (b + 1) > y * (a + 1)
    a, b, x, y = select_tree(is_upper, (b, a, y, x), (a, b, x, y))
    shape, is_mirrored = a + _SHAPE_INCREMENT, x > 0.5
    total = shape + b
    # The decay has two equivalent forms. The one in the smaller of x and y cancels less.
    small, sign = jnp.where(is_mirrored, y, x), jnp.where(is_mirrored, 1.0, -1.0)
    drift = jnp.where(is_mirrored, -b, shape)

    def compute_decay(t: Array) -> Array:
        change = insert_barrier(jnp.expm1(sign * t))
        return drift * t + total * insert_barrier(log1p(small * change))

    length = _find_tail_length(compute_decay, shape * y - b * x, total * x * y)
    ratio = _integrate_up_to(compute_decay, length)
    ratio = _lower_shape(ratio, a, lambda k: x * (a + b + k))
    return Tail(compute_log_beta_kernel(a, b, x, y) + log(ratio), is_upper)


def compute_von_mises_tails(concentration: Array, angle: Array) -> Tail:
    """For a mean direction of 0, at an angle from −π to π."""
    start = jnp.where(angle > 0, angle, -angle)
    rest, haversine = jnp.maximum(math.pi - start, TINY), compute_reduced_sine(start / 2) ** 2

    def compute_decay(t: Array) -> Array:
        middle = jnp.where(start + t / 2 < math.pi / 2, start + t / 2, rest - t / 2)
        return 2 * concentration * compute_reduced_sine(middle) * compute_reduced_sine(t / 2)

    level = lax.stop_gradient(haversine + _NEGLIGIBLE_DECAY / (2 * concentration))
    length = lax.stop_gradient(2 * jnp.arcsin(jnp.sqrt(level)) - start)
    mass = _integrate_up_to(compute_decay, jnp.where(level < 1, jnp.maximum(length, TINY), rest))
    log_total = math.log(2 * math.pi) + (log_hyp0f1(1, concentration**2 / 4) - concentration)
    return Tail(log(mass) - 2 * concentration * haversine - log_total, angle > 0)
