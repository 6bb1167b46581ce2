"""The density, entropy and tails of Student's t, for any degrees of freedom up to infinity."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from .elementary import log, log1p
from .special import log_rising
from .tail_probabilities import Tail, compute_beta_tails

# With this many degrees of freedom the distribution is Gaussian, to rounding.
MAX_DF = 1e30
# To rounding, the cdf is linear in t below the first distance, and a power beyond the second.
_LINEAR_DISTANCE, POWER_DISTANCE = 1e-6, 1e100


def compute_log_density(df: Array, squared_distance: Array, size: int = 1) -> Array:
    """The log-density in standardised coordinates and `size` dimensions."""
    df = jnp.minimum(df, MAX_DF)
    constant = log_rising(df / 2, size / 2) - size / 2 * log(math.pi * df)
    # Far enough from 0 any finite df has a power tail, under which every divergence is finite.
    exponent = (df + size) * log1p(squared_distance / df)
    return constant - jnp.where(df == MAX_DF, squared_distance, exponent) / 2


def compute_tail_intercept(df: Array) -> Array:
    """The limit of log p(t) + (df + 1) log |t| for a standardised scalar t."""
    return compute_log_density(df, 0 * df) + (df + 1) / 2 * log(df)


def compute_entropy(df: Array, size: int) -> Array:
    """In standardised coordinates. The mean of log(1 + |t|²/df) is a difference of digammas."""
    df = jnp.minimum(df, MAX_DF)
    mean_log = jax.grad(log_rising)(df / 2, size / 2)
    return (df + size) / 2 * mean_log - compute_log_density(df, 0 * df, size)


def compute_tails(df: Array, t: Array) -> Tail:
    df, distance = jnp.minimum(df, MAX_DF), jnp.where(t > 0, t, -t)
    is_near, is_far = distance < _LINEAR_DISTANCE * jnp.minimum(df, 1), distance > POWER_DISTANCE
    square = jnp.where(is_near, 1.0, jnp.where(is_far, POWER_DISTANCE, distance)) ** 2
    beta = compute_beta_tails(df / 2, 0.5 + 0 * df, df / (df + square), square / (df + square))
    tail = beta.logs[0] - math.log(2) - df * log(jnp.where(is_far, distance / POWER_DISTANCE, 1.0))
    linear = 0.5 - jnp.where(is_near, distance, 0.0) * jnp.exp(compute_log_density(df, 0 * df))
    return Tail(jnp.where(is_near, log(linear), tail), t > 0)
