"""The quantities of a zero-inflated or hurdle distribution, from those of its parent."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree, select_tree
from ..core.bound_distribution import BoundDistribution, clamp_natural, compute_full_natural
from ..core.variants import ZERO_LOGITS, ZERO_PROBS
from ..core.zero_masses import ZeroMasses, add_logs, can_be_zero, compute_zero_masses
from ..core.zero_modified import ZeroModified, split_probability
from ..domains.atom_support import step_off_zero
from ..numerics.elementary import LOG_ZERO
from ..numerics.special import log1mexp, softplus
from ..numerics.tail_probabilities import LogTails

# In a hurdle's limit all the parent's nonzero mass is on one count, so a smaller share of it is 0.
_MIN_LIMIT_LOG_SHARE = -16.0


def _subtract_logs(a: Array, b: Array) -> Array:
    """log(eᵃ − eᵇ), or −∞ with a derivative of 0 if that difference is not positive."""
    is_empty = a <= b
    log_ratio = jnp.where(is_empty, -1.0, jnp.where(b == -jnp.inf, LOG_ZERO, b - a))
    return jnp.where(is_empty, -jnp.inf, a + log1mexp(log_ratio))


def _scale_by_log(log_factor: Array, value: Array) -> Array:
    """exp(log_factor) · value, which is 0 if the factor is, even where `value` is infinite."""
    return jnp.exp(log_factor) * jnp.where(log_factor == -jnp.inf, 0.0, value)


def _compute_binary_entropy(masses: ZeroMasses) -> Array:
    return -_scale_by_log(masses.zero, masses.zero) - _scale_by_log(masses.nonzero, masses.nonzero)


def _compute_binary_divergence(p: ZeroMasses, q: ZeroMasses) -> Array:
    """Σ p log(p/q) − p + q, none of whose terms is negative."""

    def compute_term(log_p: Array, log_q: Array) -> Array:
        log_ratio = jnp.where(log_p == -jnp.inf, 0.0, log_q - log_p)
        is_near = (log_p > -jnp.inf) & (log_ratio < 1)
        near = jnp.expm1(jnp.where(is_near, log_ratio, 0.0)) - log_ratio
        far = jnp.exp(log_q) - jnp.exp(log_p) * (1 + jnp.where(is_near, 0.0, log_ratio))
        return jnp.where(is_near, jnp.exp(log_p) * near, far)

    return compute_term(p.zero, q.zero) + compute_term(p.nonzero, q.nonzero)


class ZeroMixture(NamedTuple):
    """A distribution with P(X = 0) = q, whose density elsewhere is w times that of `parent`."""

    parent: BoundDistribution
    parent_masses: ZeroMasses
    shares: ZeroMasses  # The logs of `zero_probs` and of its complement.
    log_zero: Array  # log q
    log_weight: Array  # log w
    is_limit: Array | bool  # Whether `parent` stands for a limit, as `move_from_limit` describes.

    @property
    def masses(self) -> ZeroMasses:
        return ZeroMasses(self.log_zero, self.log_weight + self.parent_masses.nonzero)

    def _scale_log_mass(self, log_mass: Array) -> Array:
        """The log-probability of a set without 0, from that under the parent."""
        if self.is_limit is not False:
            is_negligible = log_mass - self.parent_masses.nonzero < _MIN_LIMIT_LOG_SHARE
            log_mass = jnp.where(self.is_limit & is_negligible, -jnp.inf, log_mass)
        return self.log_weight + log_mass

    def get_parent_argument(self, x: Array) -> Array:
        """x, or in place of 0 a value at which the parent's density has finite derivatives."""
        return jnp.where(x == 0, self.parent.bound_family.get_example(), x)

    def compute_log_prob(self, x: Array, parent_log_prob: Array) -> Array:
        """`parent_log_prob` is that at `get_parent_argument(x)`."""
        return jnp.where(x == 0, self.log_zero, self._scale_log_mass(parent_log_prob))

    def compute_log_tails(self, x: Array, parent_logs: LogTails, is_above: Array) -> LogTails:
        """The tails at x, from the parent's at a point with the same nonzero outcomes below it.

        `is_above` says whether that point is at least 0.
        """
        near, far = select_tree(is_above, parent_logs, parent_logs[::-1])
        if can_be_zero(self.parent.family.spec):
            zero, nonzero = self.parent_masses
            # The smaller of the two probabilities leaves the smaller rounding error.
            near = _subtract_logs(*select_tree(zero < nonzero, (near, zero), (nonzero, far)))
        scaled = self._scale_log_mass(near), self._scale_log_mass(far)
        lower, upper = select_tree(is_above, scaled, scaled[::-1])
        total = add_logs(self.log_zero, jnp.where(x >= 0, lower, upper))
        return select_tree(x >= 0, (total, upper), (lower, total))

    def to_parent_probabilities(self, near: Array, far: Array) -> tuple[Array, Array]:
        """Convert the probabilities beside a nonzero x, of which `near` is on the side of 0."""
        inverse_weight = jnp.exp(-self.log_weight)
        excess = (near - jnp.exp(self.log_zero)) * inverse_weight
        return jnp.exp(self.parent_masses.zero) + excess, far * inverse_weight

    def compute_mean(self, parent_mean: Array) -> Array:
        return _scale_by_log(self.log_weight, parent_mean)

    def compute_variance(self, parent_mean: Array, parent_variance: Array) -> Array:
        square = jnp.where(parent_variance == jnp.inf, 0.0, parent_mean**2)
        spread = parent_variance - jnp.expm1(self.log_weight) * square
        variance = _scale_by_log(self.log_weight, spread)
        # A hurdle's w may exceed 1, and the terms then cancel as x becomes constant.
        is_constant = (variance < 0) | (self.is_limit & (self.log_zero == -jnp.inf))
        return variance - lax.stop_gradient(jnp.where(is_constant, variance, 0.0))

    def compute_expectation(
        self,
        integrate: Callable[[Callable[[Array, Array], Tree]], Tree],
        function: Callable[..., Tree],
    ) -> Tree:
        """E[function(x, log p)], where `integrate` takes expectations under the parent."""
        has_zero = can_be_zero(self.parent.family.spec)

        def evaluate_nonzero(x: Array, log_p: Array) -> Tree:
            if not has_zero:
                return function(step_off_zero(x), self.log_weight + log_p)
            values = function(x, self.log_weight + log_p)
            return jax.tree.map(lambda value: jnp.where(x == 0, 0.0, value), values)

        return jax.tree.map(
            lambda zero, rest: (
                _scale_by_log(self.log_zero, zero) + _scale_by_log(self.log_weight, rest)
            ),
            function(jnp.zeros(()), self.log_zero),
            integrate(evaluate_nonzero),
        )

    def compute_entropy(self, parent_entropy: Array) -> Array:
        """The entropy of 1{x = 0}, plus the share of the parent's that its other values have."""
        rest = parent_entropy - _compute_binary_entropy(self.parent_masses)
        return _compute_binary_entropy(self.masses) + _scale_by_log(self.log_weight, rest)

    def compute_kl_divergence(self, other: ZeroMixture, parent_divergence: Array) -> Array:
        """As `compute_entropy`. It is NaN if the parents' 1{x = 0} have an infinite divergence."""
        rest = parent_divergence
        if can_be_zero(self.parent.family.spec):
            rest -= _compute_binary_divergence(self.parent_masses, other.parent_masses)
            rest -= lax.stop_gradient(jnp.minimum(rest, 0.0))
        is_excluded = other.is_limit & jnp.logical_not(self.is_limit)
        value = _scale_by_log(self.log_weight, jnp.where(is_excluded, jnp.inf, rest))
        return _compute_binary_divergence(self.masses, other.masses) + value


def find_zero_mixture(dist: BoundDistribution) -> ZeroMixture | None:
    """Split a zero-inflated or hurdle distribution into its parts; None for any other."""
    if not isinstance(variant := dist.family.spec.variant, ZeroModified):
        return None
    family, values = (
        variant.get_parent_family(dist.bound_family),
        dist.family.fixed_params | dist.values,
    )
    parent_values, is_limit = variant.move_from_limit(
        family, variant.to_parent_values(family, values)
    )
    parent = BoundDistribution(family, parent_values)
    if ZERO_LOGITS in values:
        shares = ZeroMasses(-softplus(-values[ZERO_LOGITS]), -softplus(values[ZERO_LOGITS]))
    else:
        shares = split_probability(jnp.asarray(values[ZERO_PROBS], float))
    masses = compute_zero_masses(family, clamp_natural(family, compute_full_natural(parent)))
    return ZeroMixture(
        parent, masses, shares, *variant.compute_log_weights(shares, masses), is_limit
    )
