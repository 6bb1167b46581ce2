"""A finite stand-in for the infinite entries of η, in a family with a discrete support.

The limit is the distribution on the outcomes that maximise ⟨sign η, T⟩. The stand-in is large
enough that every other probability underflows, and small enough to keep the finite terms' digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.branches import compute_if_any
from ..backend.reductions import compute_absolute_dot, compute_dot, is_true_for_all
from ..backend.trees import Tree
from ..domains.supports import Support
from .normalizer import count_outcomes

# The minimum by which the stand-in lowers an excluded outcome's log-probability.
_MIN_PENALTY = 4096.0
# The stand-in's term exceeds the finite terms of a log-probability by this factor.
_DOMINANCE_FACTOR = 8
# Values of ⟨sign η, T⟩ that agree to this relative error differ only by rounding.
_TIE_TOLERANCE = 1e-13
_SHRINK_FACTORS = tuple(2.0**-k for k in range(10))
# The third derivative of a logarithm contains the cube of its argument.
_OVERFLOW_MARGIN = 3.0


class StandIn(NamedTuple):
    magnitude: Array  # A power of two, so that its products are exact.
    threshold: Array  # A log-probability of larger magnitude is infinite.


def _round_up_to_power_of_two(value: Array) -> Array:
    return jnp.ldexp(1.0, jnp.frexp(value)[1])


def compute_infinite_signs(eta: Tree) -> Tree:
    """Return the sign of each infinite entry, and 0 for the others."""
    return jax.tree.map(lambda e: jnp.where(jnp.isinf(e), jnp.sign(e), 0.0), eta)


def zero_infinite(tree: Tree) -> Tree:
    """Replace each infinite entry by 0."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isinf(leaf), 0.0, leaf), tree)


def replace_infinite(eta: Tree, magnitude: Array | float) -> Tree:
    """Replace each infinite entry by ±`magnitude`."""
    return jax.tree.map(lambda e: jnp.where(jnp.isinf(e), jnp.sign(e) * magnitude, e), eta)


def restore_infinite(value: Array, threshold: Array | float, eta: Tree) -> Array:
    """Undo `replace_infinite(eta)` in a value, which is infinite if it exceeds `threshold`."""
    is_infinite = ~is_true_for_all(jnp.isfinite, eta) & (jnp.abs(value) > threshold)
    return jnp.where(is_infinite, jnp.sign(lax.stop_gradient(value)) * jnp.inf, value)


def choose_stand_in(
    support: Support, compute_terms: Callable[[Array], tuple[Tree, Array]], eta: Tree
) -> StandIn:
    """Choose a stand-in from the spacing of T between outcomes. `compute_terms` gives T and log h.

    If the outcomes are too many to list, that spacing is assumed to be near 1.
    """
    eta = lax.stop_gradient(eta)
    signs = compute_infinite_signs(eta)
    finite_part = zero_infinite(eta)
    finite_norm = compute_absolute_dot(finite_part, jax.tree.map(jnp.ones_like, eta))
    magnitude = _round_up_to_power_of_two(_MIN_PENALTY + _DOMINANCE_FACTOR * finite_norm)
    default = StandIn(magnitude, magnitude / _DOMINANCE_FACTOR)
    if not count_outcomes(support):
        return default

    def score_outcome(x: Array) -> tuple[Array, Array]:
        statistic, log_base = lax.stop_gradient(compute_terms(x))
        score = jnp.where(support.contains_value(x), compute_dot(signs, statistic), -jnp.inf)
        return score, jnp.abs(compute_dot(finite_part, statistic) + log_base)

    def measure_outcomes() -> StandIn:
        rule = support.build_quadrature_rule(jnp.zeros_like)
        assert rule is not None
        scores, finite_terms = jax.vmap(score_outcome)(rule[0])
        deficits = scores.max() - scores
        is_excluded = jnp.isfinite(deficits) & (deficits > _TIE_TOLERANCE * jnp.abs(scores))
        spacing = jnp.where(
            is_excluded.any(), deficits.min(where=is_excluded, initial=jnp.inf), 1.0
        )
        largest_term = finite_terms.max(where=jnp.isfinite(finite_terms), initial=0)
        penalty = _MIN_PENALTY + _DOMINANCE_FACTOR * largest_term
        magnitude = _round_up_to_power_of_two(penalty / spacing)
        return StandIn(magnitude, magnitude * spacing / 2)

    return compute_if_any(~is_true_for_all(jnp.isfinite, eta), measure_outcomes, default)


def prevent_overflow(
    stand_in: StandIn, log_partition: Callable[[Tree], Array], eta: Tree
) -> StandIn:
    """Halve `stand_in` until a formula for A, and its Hessian, cannot overflow there."""
    eta = lax.stop_gradient(eta)

    def is_finite_at(factor: Array) -> Array:
        magnitude = _OVERFLOW_MARGIN * factor * stand_in.magnitude
        return jnp.isfinite(log_partition(replace_infinite(eta, magnitude)))

    def scale_down() -> StandIn:
        factors = jnp.asarray(_SHRINK_FACTORS)
        factor = factors[jnp.argmax(jax.vmap(is_finite_at)(factors))]
        return StandIn(factor * stand_in.magnitude, factor * stand_in.threshold)

    return compute_if_any(~is_true_for_all(jnp.isfinite, eta), scale_down, stand_in)
