"""A weighted median."""

import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import attach_derivative
from .roots import Bracket, Probe, find_least_candidate, order_bits

# The relative rounding error that is allowed in a sum of weights.
_WEIGHT_TOLERANCE = 1e-13


def compute_weighted_median(x: Array, weights: Array) -> Array:
    """The midpoint of the two entries of `x` that split the weight evenly, with their gradient."""
    values, weights = lax.stop_gradient((x, weights))
    is_used, half = weights > 0, weights.sum() / 2
    # XLA sorts integers several times faster than floats, or than pairs of a value and a weight.
    ordered = lax.sort(order_bits(jnp.where(is_used, values, jnp.inf).view(int)), is_stable=False)
    middle = (is_used.sum() - 1) // 2

    def get_value(index: Array) -> Array:
        return order_bits(ordered.at[index].get(mode="clip")).view(float)

    def sum_weights(limit: Array) -> Array:
        return jnp.where(values <= limit, weights, 0.0).sum()

    def evaluate_index(bracket: Bracket) -> Probe:
        # With equal weights the search ends after `middle` and the index before it.
        low, high = bracket
        is_near = (low < middle) & (middle <= high)
        index = jnp.where(is_near, jnp.minimum(middle, high - 1), (low + high) // 2)
        return Probe(
            sum_weights(get_value(index)) >= half * (1 - _WEIGHT_TOLERANCE), index, index + 1
        )

    index = find_least_candidate(evaluate_index, Bracket(0 * middle, is_used.sum() - 1)).low
    low = get_value(index)
    above = jnp.where(is_used & (values > low), values, jnp.inf).min()
    high = jnp.where(sum_weights(low) <= half * (1 + _WEIGHT_TOLERANCE), above, low)
    first, second = (x[jnp.argmax((values == end) & is_used)] for end in (low, high))
    return attach_derivative(low / 2 + high / 2, first / 2 + second / 2)
