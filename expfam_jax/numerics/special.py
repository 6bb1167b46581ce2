"""Special functions whose values and derivatives stay accurate in the tails.

They broadcast their array arguments, and are elementwise unless they reduce the last axis.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.polynomial import Polynomial

from ..backend.reductions import find_maximum, mark_argmax, reduce_last_axis
from .elementary import log1mexp_p, log_beta_p, log_gamma_p, log_rising_p, series_p

__all__ = [
    "log1mexp",
    "log_beta",
    "log_binomial",
    "log_gamma",
    "log_hyp0f1",
    "log_multivariate_beta",
    "log_multivariate_gamma",
    "log_rising",
    "logit",
    "logsumexp",
    "softplus",
]

# Debye's expansion is used where √(order² + κ²) is at least this, and the power series below it.
_DEBYE_START = 24.0
_DEBYE_TERM_COUNT, _POWER_TERM_COUNT = 16, 42
# Relatively smaller coefficients affect neither a series nor its first few derivatives.
_MIN_COEFFICIENT = 1e-22


def _broadcast_floats(*values: ArrayLike) -> tuple[Array, ...]:
    dtype = jnp.result_type(*values, float)
    return jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values))


def _sum_last(x: Array) -> Array:
    return reduce_last_axis(jnp.add, x, jnp.sum)


def log_gamma(x: ArrayLike) -> Array:
    """The logarithm of the gamma function.

    Args:
        x: positive values.

    Returns:
        log Γ(x). It is NaN for a negative x, so that a finite A implies a valid η.
    """
    return log_gamma_p.bind(*_broadcast_floats(x))


def log_rising(x: ArrayLike, step: ArrayLike) -> Array:
    """The logarithm of the rising factorial, accurate for a large `x`.

    Args:
        x: positive values.
        step: values greater than −x.

    Returns:
        log Γ(x + step) − log Γ(x).
    """
    return log_rising_p.bind(*_broadcast_floats(x, step))


def log_multivariate_gamma(x: ArrayLike, size: int) -> Array:
    """The logarithm of the multivariate gamma function.

    Args:
        x: values greater than (size − 1)/2.
        size: the dimension d of the matrices, a Python integer.

    Returns:
        d(d − 1)/4 · log π + Σ log Γ(x − j/2) over j from 0 to d − 1, with the shape of `x`.
    """
    (x,) = _broadcast_floats(x)
    steps = np.arange(size, dtype=x.dtype) / 2
    return _sum_last(log_gamma(x[..., None] - steps)) + size * (size - 1) / 4 * math.log(math.pi)


def log_beta(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of the beta function, accurate when one argument is far larger than the other.

    Args:
        a: positive values.
        b: positive values.

    Returns:
        log Γ(a) + log Γ(b) − log Γ(a + b).
    """
    return log_beta_p.bind(*_broadcast_floats(a, b))


def log_multivariate_beta(alpha: ArrayLike) -> Array:
    """The logarithm of the multivariate beta function, accurate when one entry dominates.

    Args:
        alpha: positive values, of shape `(..., k)`.

    Returns:
        Σ log Γ(αᵢ) − log Γ(Σ αᵢ) over the last axis, of shape `(...)`.
    """
    (alpha,) = _broadcast_floats(alpha)
    if alpha.shape[-1] == 2:
        return log_beta(alpha[..., 0], alpha[..., 1])
    is_dominant = alpha > 0.75 * _sum_last(alpha)[..., None]
    large = _sum_last(jnp.where(is_dominant, alpha, 0))
    rest = _sum_last(jnp.where(is_dominant, 0, alpha))
    rising = log_rising_p.bind(jnp.where(large > 0, large, 1), rest)
    log_divisor = jnp.where(large > 0, rising, log_gamma(rest))
    return _sum_last(jnp.where(is_dominant, 0, log_gamma(alpha))) - log_divisor


def log_binomial(n: ArrayLike, k: ArrayLike) -> Array:
    """The logarithm of the binomial coefficient, accurate for a large `n`.

    Args:
        n: the number of items.
        k: the number chosen, from 0 to `n`.

    Returns:
        log n! − log k! − log (n − k)!.
    """
    n, k = _broadcast_floats(n, k)
    k = jnp.where(k < n - k, k, n - k)
    return log_rising_p.bind(n - k + 1, k) - log_gamma(k + 1)


def softplus(x: ArrayLike) -> Array:
    """The softplus function, with a second derivative that is accurate for either sign of `x`.

    Args:
        x: real values.

    Returns:
        log(1 + eˣ).
    """
    (x,) = _broadcast_floats(x)
    return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def logit(p: ArrayLike) -> Array:
    """The log-odds of a probability.

    Args:
        p: values from 0 to 1.

    Returns:
        log p − log(1 − p).
    """
    (p,) = _broadcast_floats(p)
    return jnp.log(p / (1 - p))


def log1mexp(x: ArrayLike) -> Array:
    """The logarithm of a probability's complement, from the logarithm of that probability.

    Args:
        x: values of at most 0.

    Returns:
        log(1 − eˣ).
    """
    return log1mexp_p.bind(*_broadcast_floats(x))


def logsumexp(x: ArrayLike) -> Array:
    """The logarithm of a sum of exponentials, with an accurate Hessian when one term dominates.

    Args:
        x: values of shape `(..., k)`.

    Returns:
        log Σ eˣ over the last axis, of shape `(...)`.
    """
    return _compute_logsumexp(*_broadcast_floats(x))


@jax.custom_jvp
def _compute_logsumexp(x: Array) -> Array:
    maximum = find_maximum(x)
    is_maximum = x == maximum[..., None]
    rest = _sum_last(jnp.where(is_maximum, 0, jnp.exp(x - maximum[..., None])))
    return maximum + jnp.log1p(rest + (_sum_last(is_maximum.astype(x.dtype)) - 1))


@_compute_logsumexp.defjvp
def _differentiate_logsumexp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _compute_logsumexp(*primals), _sum_last(_compute_softmax(*primals) * tangents[0])


@jax.custom_jvp
def _compute_softmax(x: Array) -> Array:
    terms = jnp.exp(x - find_maximum(x)[..., None])
    return terms / _sum_last(terms)[..., None]


@_compute_softmax.defjvp
def _differentiate_softmax(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The tangent is taken relative to the largest entry, whose probability may round to 1."""
    probs, (change,) = _compute_softmax(*primals), tangents
    is_argmax = mark_argmax(*primals)
    change = jnp.where(is_argmax, 0, change - _sum_last(jnp.where(is_argmax, change, 0))[..., None])
    return probs, probs * (change - _sum_last(probs * change)[..., None])


def log_hyp0f1(b: float, x: ArrayLike) -> Array:
    """The logarithm of the hypergeometric function ₀F₁, a Bessel function that is smooth at 0.

    Args:
        b: a positive Python number.
        x: values of at least 0.

    Returns:
        log ₀F₁(; b; x), which is log Γ(b) + log I_{b−1}(κ) − (b − 1) log(κ/2) at x = κ²/4.
    """
    order, (x,) = float(b) - 1, _broadcast_floats(x)
    if order >= _DEBYE_START:
        return _evaluate_debye(order, x) - math.log1p(math.fsum(_compute_debye_coefficients(order)))
    limit = (_DEBYE_START**2 - order**2) / 4
    is_near = x < limit
    # The series is in x/limit, so that no coefficient underflows in float32.
    terms = np.cumprod([limit / (k * (order + k)) for k in range(1, _POWER_TERM_COUNT)])
    coefficients = (*map(float, terms[terms > _MIN_COEFFICIENT * terms.max()][::-1]), 0.0)
    series = jnp.log1p(series_p.bind(jnp.where(is_near, x, 0) / limit, coefficients=coefficients))
    expansion = _evaluate_debye(order, jnp.where(is_near, limit, x)) + math.lgamma(b)
    return jnp.where(is_near, series, expansion)


@functools.cache
def _compute_debye_coefficients(order: float) -> tuple[float, ...]:
    """Σ uₖ(ν/ρ)/νᵏ − 1 (DLMF 10.41), as a polynomial in max(ν, _DEBYE_START)/ρ."""
    p, u, total = Polynomial([0, 1]), Polynomial([1]), np.zeros(3 * _DEBYE_TERM_COUNT + 1)
    unit = max(order, _DEBYE_START)
    for k in range(1, _DEBYE_TERM_COUNT + 1):
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
        total[k : 3 * k + 1] += (
            np.asarray(u.coef[k:], float) * (order / unit) ** np.arange(2 * k + 1) * unit**-k
        )
    degree = np.flatnonzero(np.abs(total) > _MIN_COEFFICIENT)[-1]
    return tuple(map(float, total[degree::-1]))


def _evaluate_debye(order: float, x: Array) -> Array:
    """log I_ν(κ) − ν log(κ/2) at x = κ²/4, without the terms that are constant for a large ν."""
    radius, unit = jnp.sqrt(order**2 + 4 * x), max(order, _DEBYE_START)
    coefficients = _compute_debye_coefficients(order)
    correction = jnp.log1p(series_p.bind(unit / radius, coefficients=coefficients))
    if order < _DEBYE_START:
        leading = radius - order * jnp.log((order + radius) / 2)
        return leading - jnp.log(2 * math.pi * radius) / 2 + correction
    # ρ − ν, with the accuracy of a quotient and the stable derivatives of a difference.
    excess = lax.stop_gradient(4 * x / (radius + order)) + (radius - lax.stop_gradient(radius))
    leading = excess - order * jnp.log1p(excess / (2 * order))
    return leading - jnp.log1p(excess / order) / 2 + correction
