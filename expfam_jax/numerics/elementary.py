"""Vectorised float64 kernels for log, sine, log-gamma and its derivatives, as JAX primitives.

XLA's own versions run one element at a time on a CPU. As primitives these are traced once however
often autodiff uses them, and can replace XLA's in a user's function. A primitive takes its name
from its implementation, such as `_log_gamma`, and the jaxpr interpreters dispatch on that name.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.platforms import prevent_recompute
from ..backend.primitives import Primitive, Replacements, create_elementwise_primitive

# Replaces the log of zero, so that differences and derivatives are never NaN.
LOG_ZERO = -1e300
# The log of a sum is below this only if the log of every term is `LOG_ZERO`.
LOG_ZERO_THRESHOLD = -1e290
# A positive number that replaces 0 in a divisor or a logarithm.
TINY = 1e-300

# Arguments below this are shifted up by it, where seven terms of Stirling's series suffice.
STIRLING_START = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# A Chebyshev fit of (log(1 + f) − f)/f² for 1 + f from √½ to √2.
_LOG_SERIES = (
    0.026259864395059444, -0.0594377125876568, 0.06444421108963665, -0.05669643772565927,
    0.05686585537339873, -0.062025600107261776, 0.06682375886233116, -0.07148420480023412,
    0.076916546465268, -0.0833299913609137, 0.09090921328672855, -0.10000011277649974,
    0.11111111107647632, -0.1249999978954668, 0.1428571428268799, -0.16666666668629757,
    0.2000000000003205, -0.24999999999992914, 0.3333333333333326, -0.5,
)  # fmt: skip
# π in three parts, of which the first two have exact products with an integer below 2²⁷.
_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)


def evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, highest power first, without the loop that `jnp.polyval` compiles."""
    if len(coefficients) > 9:
        # Odd and even powers form two chains, which halves the latency of dependent operations.
        even, odd = (evaluate_polynomial(x * x, coefficients[::-1][i::2][::-1]) for i in (0, 1))
        return even + x * odd
    total = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        total = (total + coefficient) * x
    return total + coefficients[-1]


def _compute_log_by_series(x: Array, excess: Array | None = None) -> Array:
    """log x for a positive normal x, from its exponent and a polynomial in its mantissa.

    It has no division, at which XLA would split the loop. `excess` is x − 1, where the caller
    has a more accurate value of that.
    """
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    f = lax.bitcast_convert_type(bits - (exponent << 52), x.dtype) - 1
    f = f if excess is None else jnp.where(exponent == 0, excess, f)
    value = exponent * math.log(2) + (f + f * f * evaluate_polynomial(f, _LOG_SERIES))
    return jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))


def _compute_log_from_bits(log_of_normal: Callable[[Array], Array], x: Array) -> Array:
    """Reading bits handles subnormal numbers, which XLA's CPU arithmetic treats as zero."""
    raw = lax.bitcast_convert_type(x, jnp.int64)
    is_subnormal = lax.bitcast_convert_type(x, jnp.uint64) < np.uint64(2**52)
    value = log_of_normal(jnp.where(is_subnormal, raw.astype(x.dtype), x))
    return value - jnp.where(is_subnormal, 1074 * math.log(2), 0.0)


def compute_reduced_sine(x: Array) -> Array:
    """sin x for |x| up to π/2."""
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10, 0, -1)]
    return x + x * (x * x) * evaluate_polynomial(x * x, series)


def _sine(x: Array, *, quarters: int = 0) -> Array:
    """sin(x + quarters · π/2). Beyond 4e8 the angle's error may be the rounding error of x."""
    turns = jnp.floor(x / math.pi + (0.5 + quarters % 2 / 2))
    for part in _PI:
        x -= (turns - quarters % 2 / 2) * part
    is_odd = turns - 2 * jnp.floor(turns / 2) != quarters // 2 % 2
    return compute_reduced_sine(jnp.clip(jnp.where(is_odd, -x, x), -1.6, 1.6))


def _logistic(x: Array) -> Array:
    return lax.logistic(x)


def _tanh(x: Array) -> Array:
    return lax.tanh(x)


def _odds(x: Array) -> Array:
    """eˣ/(1 − eˣ), which is +∞ at either zero."""
    return 1 / jnp.where(x == 0, 0.0, lax.expm1(-x))


def _log1mexp(x: Array) -> Array:
    return -lax.log1p(_odds(x))


def _series(x: Array, *, coefficients: tuple[float, ...]) -> Array:
    return prevent_recompute(
        evaluate_polynomial(x, (0.0, 0.0, *coefficients)[min(len(coefficients), 2) :])
    )


def _differentiate_polynomial(coefficients: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(c * (len(coefficients) - i) for i, c in enumerate(coefficients[:-1], 1))


def _shift_for_stirling(x: Array) -> Array:
    return jnp.where(x < STIRLING_START, x + STIRLING_START, x)


def _compute_leading_term(z: Array, order: int) -> Array:
    """The first term of Stirling's series for the derivative of log Γ of this order."""
    if order == 0:
        return (z - 0.5) * lax.log(z) - z + 0.5 * math.log(2 * math.pi)
    if order == 1:
        return lax.log(z)
    return (-1) ** order * math.factorial(order - 2) * (1 / z) ** (order - 1)


def _sum_stirling_series(inverse: Array, order: int) -> Array:
    coefficients = [
        bernoulli * math.factorial(2 * k + order - 2) / math.factorial(2 * k)
        for k, bernoulli in enumerate(_BERNOULLI, 1)
    ]
    return inverse ** (order + 1) * evaluate_polynomial(inverse * inverse, coefficients[::-1])


def compute_stirling_remainder(x: Array, order: int) -> Array:
    """The rest of the series at the shifted argument, and the recurrence back down to x."""
    inverse = 1 / _shift_for_stirling(x)
    series = _sum_stirling_series(inverse, order)
    # The recurrence's terms, paired from both ends: (x + i)(x + 9 − i).
    ends = x * (x + (STIRLING_START - 1))
    pairs = [ends, *(ends + i * (STIRLING_START - 1 - i) for i in range(1, STIRLING_START // 2))]
    if order == 0:
        return series - lax.log(
            jnp.where(x < STIRLING_START, functools.reduce(lax.mul, pairs), 1.0)
        )
    # The sum of (x + i)^-order as one fraction, since divisions dominate the cost.
    fractions = [
        (_sum_powers(2 * x + (STIRLING_START - 1), pair, order), pair**order) for pair in pairs
    ]
    numerator, denominator = functools.reduce(
        lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), fractions
    )
    steps = jnp.where(x < STIRLING_START, numerator / denominator, 0.0) + 0.5 * inverse**order
    return (-1) ** order * (series + math.factorial(order - 1) * steps)


def _sum_powers(total: Array, product: Array, order: int) -> Array:
    """aⁿ + bⁿ from a + b and ab, by Newton's identities."""
    previous: Array | float = 2.0
    current = total
    for _ in range(order - 1):
        previous, current = current, total * current - product * previous
    return current


def _log_gamma(x: Array, *, order: int = 0) -> Array:
    value = _compute_leading_term(_shift_for_stirling(x), order) + compute_stirling_remainder(
        x, order
    )
    if order == 0:
        value = jnp.where((x == 1) | (x == 2), 0.0, jnp.where(x == jnp.inf, x, value))
    return jnp.where(x >= 0, value, jnp.nan)


def _log_rising(x: Array, step: Array, *, order: int = 0) -> Array:
    """The derivative of log Γ at x + step minus that at x, without cancellation for a large x."""
    end = x + step
    if order == 0:
        leading = (x - 0.5) * jnp.log1p(step / x) + step * (lax.log(end) - 1)
    elif order == 1:
        leading = jnp.log1p(step / x)
    else:
        leading = (
            -_compute_leading_term(x, order)
            * step
            / end
            * sum((x / end) ** j for j in range(order - 1))
        )
    direct = _compute_leading_term(_shift_for_stirling(end), order) - _compute_leading_term(
        _shift_for_stirling(x), order
    )
    leading = jnp.where(jnp.minimum(x, end) < STIRLING_START, direct, leading)
    value = leading + (
        compute_stirling_remainder(end, order) - compute_stirling_remainder(x, order)
    )
    return jnp.where((x > 0) & (end > 0), value, jnp.nan)


def _log_beta(a: Array, b: Array) -> Array:
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return _log_gamma(small) - _log_rising(large, small)


# Where these are −inf their derivative is kept finite, so that a zero cotangent stays zero.
log_p = create_elementwise_primitive(
    lax.log,
    lambda t, x: t / jnp.where(x == 0, 1, x),
    cpu_function=functools.partial(_compute_log_from_bits, lax.log),
    short_row_function=functools.partial(_compute_log_from_bits, _compute_log_by_series),
)
log1p_p = create_elementwise_primitive(
    lax.log1p,
    lambda t, x: t / jnp.where(x == -1, 1, 1 + x),
    short_row_function=lambda x: _compute_log_by_series(1 + x, x),
)
sine_p: Primitive = create_elementwise_primitive(
    _sine, lambda t, x, quarters=0: t * sine_p.bind(x, quarters=quarters + 1)
)
# A long polynomial, whose derivatives are polynomials rather than ever longer programs.
series_p: Primitive = create_elementwise_primitive(
    _series,
    lambda t, x, coefficients: (
        t * series_p.bind(x, coefficients=_differentiate_polynomial(coefficients))
    ),
    is_expensive=True,
)
# JAX computes these two derivatives from the values, and so gets 0 once those round to 1.
logistic_p: Primitive = create_elementwise_primitive(
    _logistic, lambda t, x: t * logistic_p.bind(x) * logistic_p.bind(-x)
)
tanh_p = create_elementwise_primitive(
    _tanh, lambda t, x: 4 * t * logistic_p.bind(2 * x) * logistic_p.bind(-2 * x)
)
odds_p: Primitive = create_elementwise_primitive(
    _odds, lambda t, x: t * odds_p.bind(x) * (1 + odds_p.bind(x))
)
log1mexp_p = create_elementwise_primitive(_log1mexp, lambda t, x: -t * odds_p.bind(x))
log_gamma_p: Primitive = create_elementwise_primitive(
    _log_gamma, lambda t, x, order=0: t * log_gamma_p.bind(x, order=order + 1), is_expensive=True
)
log_rising_p: Primitive = create_elementwise_primitive(
    _log_rising,
    lambda t, x, step, order=0: t * log_rising_p.bind(x, step, order=order + 1),
    lambda t, x, step, order=0: t * log_gamma_p.bind(x + step, order=order + 1),
    is_expensive=True,
)
log_beta_p = create_elementwise_primitive(
    _log_beta,
    lambda t, a, b: -t * log_rising_p.bind(a, b, order=1),
    lambda t, a, b: -t * log_rising_p.bind(b, a, order=1),
)
log, log1p = log_p.bind, log1p_p.bind


def compute_stirling_error(x: Array, is_integer: bool) -> Array:
    """log Γ(x) minus the leading term of Stirling's series. `is_integer` selects a faster table."""
    error = _sum_stirling_series(1 / jnp.where(x < STIRLING_START, STIRLING_START, x), 0)
    constant = 0.5 * math.log(2 * math.pi)
    if is_integer:
        for k in range(1, STIRLING_START):
            exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - constant
            error = jnp.where(x == k, exact, error)
        return error
    small = jnp.where(x < STIRLING_START, x, STIRLING_START)
    direct = log_gamma_p.bind(small) - (small - 0.5) * log(small) + small - constant
    return jnp.where(x < STIRLING_START, direct, error)


# These replace JAX's primitives in a user's function, so that it is as fast and accurate as ours.
LOG_GAMMA: Replacements = {lax.lgamma_p: (log_gamma_p, {})}
SINES: Replacements = {lax.sin_p: (sine_p, {}), lax.cos_p: (sine_p, {"quarters": 1})}
SIGMOIDS: Replacements = {lax.logistic_p: (logistic_p, {}), lax.tanh_p: (tanh_p, {})}
ALL_KERNELS: Replacements = LOG_GAMMA | SINES | {lax.log_p: (log_p, {}), lax.log1p_p: (log1p_p, {})}
