"""The part of an integral that lies beyond a rule's last usable node, and so beyond float64.

There the integrand is taken to be exponential in a coordinate v. That is d or |log d|, where d is
|z| or the distance to a finite bound. The model is multiplied by a Gaussian cdf which rises before
the last node. The product has a known integral and is smooth, so the error of the rule on that
product is the remainder.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from ..backend.branches import run_fallback
from ..backend.precision import EPSILON
from ..backend.trees import select_tree, stop_gradient_unless

# The model is fitted at the nodes with these index offsets from the last one.
_FIT_OFFSETS = np.array([0, 8, 16])
# It holds if the two decay rates between those nodes agree within this relative tolerance.
_RATE_TOLERANCE = 1e-8
# A smaller log-decay over the whole tail is rounding, and a smaller relative term is negligible.
_TAIL_TOLERANCE = 1e-9
# The mean and the standard deviation of the cdf, as fractions of v at the last node.
_TAPER_CENTER, _TAPER_WIDTH = 0.65, 0.05
# Below this v the nodes end too early, as rounding makes them at a nonzero bound. Above this
# log-decay the remainder is negligible.
_MIN_EXTENT, _MAX_LOG_DECAY = 40.0, 50.0
# Nodes that are closer than this in log |z| lie in a tail that is lighter than any power.
_MAX_LIGHT_SPACING = 1.0


class LineRule(NamedTuple):
    """Nodes z in increasing order, their weights for ∫ dz, and which of them are usable."""

    nodes: Array
    weights: Array
    mask: Array
    bounds: Array  # The lower and the upper end of the support.


class _Coordinate(NamedTuple):
    values: Array  # v at each node.
    log_weights: Array  # Of the rule for ∫ dv.

    def fit_rates(self, log_terms: Array, indices: Array) -> Array:
        """The decay rates of the integrand in v between the nodes at `indices`, outer first."""
        return -jnp.diff(log_terms - self.log_weights[indices]) / jnp.diff(self.values[indices])

    def is_exponential(self, log_terms: Array, indices: Array) -> Array:
        outer, inner = self.fit_rates(log_terms, indices)
        extent = self.values[indices[0]]
        tolerance = _RATE_TOLERANCE * jnp.abs(outer) + _TAIL_TOLERANCE / extent
        return (jnp.abs(outer - inner) < tolerance) & (extent > _MIN_EXTENT)


def _integrate_model(
    coordinate: _Coordinate, mask: Array, index: Array, term: Array, rate: Array
) -> Array:
    """The remainder of an integrand that decays at `rate` from the node at `index`."""
    extent, log_weight = coordinate.values[index], coordinate.log_weights[index]
    center, width = _TAPER_CENTER * extent, _TAPER_WIDTH * extent
    values = jnp.where(mask, coordinate.values, extent)
    log_terms = jnp.where(mask, coordinate.log_weights, 0.0) + rate * (extent - values)
    covered = jnp.where(mask, jnp.exp(log_terms) * ndtr((values - center) / width), 0.0).sum()
    total = jnp.exp(rate * (extent - center) + (rate * width) ** 2 / 2) / rate
    return term * jnp.exp(-log_weight) * (total - covered)


def _compute_remainder(rule: LineRule, terms: Array, index: Array, inward: Array) -> Array:
    """Beyond the node at `index`. It is infinite if the terms grow, and NaN if it is unknown."""
    bound = jnp.where(inward > 0, rule.bounds[0], rule.bounds[1])
    offsets = rule.nodes - jnp.where(jnp.isfinite(bound), bound, 0.0)
    indices, distances = index + inward * _FIT_OFFSETS, jnp.abs(offsets)
    log_distances, log_weights = jnp.log(distances), jnp.log(rule.weights)
    power = _Coordinate(log_distances * jnp.sign(log_distances[index]), log_weights - log_distances)
    linear = _Coordinate(distances, log_weights)
    frozen = lax.stop_gradient(terms)
    log_terms = jnp.log(jnp.abs(frozen[indices]))
    is_power, is_linear = (c.is_exponential(log_terms, indices) for c in (power, linear))
    coordinate = select_tree(is_linear & ~is_power, linear, power)
    outer_rate, inner_rate = coordinate.fit_rates(log_terms, indices)
    log_decay = outer_rate * coordinate.values[index]

    is_modelled = is_power | is_linear
    has_remainder = is_modelled & (log_decay > _TAIL_TOLERANCE) & (log_decay < _MAX_LOG_DECAY)
    safe_terms = jnp.where(has_remainder, terms[indices], 1.0)
    rate = coordinate.fit_rates(jnp.log(jnp.abs(safe_terms)), indices)[0]
    is_in_tail = (jnp.sign(offsets) == jnp.sign(offsets[index])) & (coordinate.values > 0)
    mask = rule.mask & is_in_tail & has_remainder
    remainder = _integrate_model(coordinate, mask, index, safe_terms[0], rate)

    # A power times a decreasing exponential may still be rising at the last node.
    is_light = jnp.abs(log_distances[index] - log_distances[index + inward]) < _MAX_LIGHT_SPACING
    may_turn = ~is_modelled & is_light & jnp.isinf(bound) & (outer_rate > inner_rate)
    is_divergent = (outer_rate < _TAIL_TOLERANCE) & ~may_turn
    is_negligible = jnp.abs(frozen[index]) <= _TAIL_TOLERANCE * jnp.abs(frozen).sum()
    limit = jnp.where(is_divergent, frozen[index] * jnp.inf, jnp.nan)
    return jnp.where(has_remainder, remainder, jnp.where(is_negligible, 0.0, limit))


def add_remainders(total: Array, terms: Array, rule: LineRule) -> Array:
    """Add both tails to the `total` of `terms`, whose first axis runs along the nodes of `rule`."""
    # A node at 0, such as an atom, is in no tail.
    rule = lax.stop_gradient(rule._replace(mask=rule.mask & (rule.nodes != 0)))
    ends = jnp.array([jnp.argmax(rule.mask), len(terms) - 1 - jnp.argmax(rule.mask[::-1])])
    magnitude = jnp.abs(terms).sum(0)
    has_tail = (jnp.abs(terms[ends]).sum(0) > EPSILON * magnitude) & rule.mask.any()

    def sum_remainders(terms: Array) -> Array:
        compute = jax.vmap(_compute_remainder, (None, None, 0, 0))
        return compute(rule, terms, ends, jnp.array([1, -1])).sum()

    def compute_total() -> Array:
        compute = jnp.vectorize(sum_remainders, signature="(n)->()")
        remainder = compute(jnp.moveaxis(terms, 0, -1))
        return remainder + stop_gradient_unless(jnp.isfinite(remainder), total)

    return run_fallback(has_tail, compute_total, total)
