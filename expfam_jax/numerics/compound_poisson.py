"""The density and the tails of a sum of N Gamma variables of shape α, where N is a Poisson count.

Each is a series over the values j of N. At x, its terms peak at the `mode` m, which is the mean
of N in the Tweedie distribution whose mean is x, and their variance in j is m/(1 + α).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import fill_nan_unless, select_tree
from .elementary import compute_stirling_error, log
from .implicit import share_second_derivatives
from .integral import sum_strided
from .special import logsumexp
from .tail_probabilities import Tail, compute_gamma_tails, compute_log_gamma_kernel

# A term is negligible if its log is this far below the largest.
_NEGLIGIBLE_DECAY = 40.0
# With this many nodes in a standard deviation, a sum over every s-th term is exact to rounding.
_NODES_PER_DEVIATION = 1.5
# Up to this j the series is summed from j = 1, so that a batch shares the log-gammas.
_MAX_SHARED_INDEX = 128
# From this 1/CV², and this variance in j, the saddlepoint expansion is exact to 1e-13.
_MIN_SADDLEPOINT_PRECISION, _MIN_SADDLEPOINT_VARIANCE = 1e6, 4.0
# A tail that needs more terms is NaN. That takes α above 1e6.
_MAX_TAIL_TERM_COUNT = 2**16


class _Nodes(NamedTuple):
    first: Array
    stride: Array
    node_count: Array


def _choose_nodes(mode: Array, shape: Array, decay: Array | float, last_mode: Array) -> _Nodes:
    """Cover the j at which a Poisson with a mean from `mode` to `last_mode` is within `decay`."""
    below = jnp.minimum(jnp.ceil(jnp.sqrt(2 * decay * mode)), jnp.floor(mode) - 1)
    above = decay / 3 + jnp.sqrt(decay * (decay / 9 + 2 * jnp.maximum(last_mode, 1.0)))
    stride = jnp.floor(jnp.sqrt(mode / (1 + shape)) / _NODES_PER_DEVIATION)
    # Terms that are not yet negligible at j = 0 end abruptly there, so all of them are needed.
    stride = jnp.where(mode > _NEGLIGIBLE_DECAY, jnp.maximum(stride, 1.0), 1.0)
    width = below + (last_mode - mode) + above + 2
    return lax.stop_gradient(_Nodes(jnp.floor(mode) - below, stride, width / stride + 1))


def _compute_log_poisson(j: Array, rate: Array) -> Array:
    return compute_log_gamma_kernel(j, rate, is_integer=True) - log(j)


@share_second_derivatives
def compute_log_density_at_mean(log_mode: Array, shape: Array) -> Array:
    """log(x p(x)) for the distribution whose mean is x. It has no large terms."""
    mode = jnp.exp(log_mode)
    precision = mode * shape / (1 + shape)
    is_asymptotic = (precision > _MIN_SADDLEPOINT_PRECISION) & (
        mode > _MIN_SADDLEPOINT_VARIANCE * (1 + shape)
    )
    first, stride, count = _choose_nodes(mode, shape, _NEGLIGIBLE_DECAY / (1 + shape), mode)
    last = first + stride * count
    is_shared = last <= _MAX_SHARED_INDEX
    is_strided = ~(is_shared | is_asymptotic) & jnp.isfinite(last)
    small_mode, small_log = select_tree(is_shared, (mode, log_mode), (1.0, 0.0))
    large_mode, first, stride = select_tree(is_strided, (mode, first, stride), (1.0, 1.0, 1.0))

    def compute_shared_term(j: Array) -> Array:
        error = compute_stirling_error(j, True) + compute_stirling_error(j * shape, False)
        return (1 + shape) * (j * (small_log - log(j)) + (j - small_mode)) - error

    def compute_strided_term(j: Array) -> Array:
        log_gamma_kernel = compute_log_gamma_kernel(j * shape, large_mode * shape)
        return _compute_log_poisson(j, large_mode) + log_gamma_kernel

    shared = sum_strided(compute_shared_term, 1.0, 1.0, jnp.where(is_shared, last, 0.0))
    shared += log(shape) / 2 - math.log(2 * math.pi)
    strided = sum_strided(compute_strided_term, first, stride, jnp.where(is_strided, count, 0.0))
    precision = jnp.where(is_asymptotic, precision, 1.0)
    correction = (2 + shape) * (1 + 2 * shape) / (24 * (1 + shape) ** 2) / precision
    asymptote = log(precision / (2 * math.pi)) / 2 - correction
    return jnp.where(is_asymptotic, asymptote, jnp.where(is_shared, shared, strided))


def compute_compound_poisson_tails(rate: Array, shape: Array, x: Array) -> Tail:
    """For a Poisson mean of `rate`, and Gamma variables of rate 1, at x ≥ 0."""
    is_positive = x > 0
    x = jnp.where(is_positive, x, rate * shape)
    mode = jnp.exp((log(rate) + shape * log(x / shape)) / (1 + shape))
    # By Chernoff's bound, the lower tail is below exp(−exponent).
    exponent = rate + x - (1 + shape) * mode
    is_upper = (mode > rate) | (exponent < 1)
    # On one side of the peak, only the Poisson factor decays.
    last_mode = jnp.where(is_upper, jnp.maximum(mode, rate), mode)
    first, stride, count = _choose_nodes(mode, shape, _NEGLIGIBLE_DECAY, last_mode)
    is_feasible = count < _MAX_TAIL_TERM_COUNT

    def compute_term(j: Array) -> Array:
        lower, upper = compute_gamma_tails(j * shape, x).logs
        return _compute_log_poisson(j, rate) + jnp.where(is_upper, upper, lower)

    total = sum_strided(compute_term, first, stride, jnp.where(is_feasible, count, 0.0))
    total = jnp.where(is_upper, total, logsumexp(jnp.stack([total, -rate])))
    total = fill_nan_unless(is_feasible, total)
    return Tail(jnp.where(is_positive, total, -rate), is_upper & is_positive)
