"""A Markov chain with its evidence, as potentials whose product is a path's weight."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.platforms import prevent_recompute
from ..latent.mixing import Terms
from ..latent.states import reduce_first_axis

# The derivative in a probability of exactly 0 can grow exponentially with the length. Each of its
# factors is limited to exp of this, so that it is finite even in float32.
MAX_LOG_GAIN = 30.0


class Potentials(NamedTuple):
    """Non-negative numbers, `exp(log_scale) * factor`. A factor is 1, or 0 with a derivative."""

    log_scale: Array
    factor: Array

    @classmethod
    def from_terms(cls, terms: Terms) -> Potentials:
        is_zero = terms.factor == 0
        log_scale = jnp.where(jnp.isnan(terms.log_scale), -jnp.inf, terms.log_scale)
        return cls(jnp.where(is_zero, log_scale, terms.logs), jnp.where(is_zero, terms.factor, 1.0))

    @classmethod
    def from_logs(cls, logs: Array) -> Potentials:
        return cls(logs, jnp.ones(()))

    @property
    def logs(self) -> Array:
        return lax.stop_gradient(jnp.where(self.factor == 0, -jnp.inf, self.log_scale))

    def compute_values(self) -> Array:
        return jnp.exp(jnp.minimum(self.log_scale, MAX_LOG_GAIN)) * self.factor


class Chain(NamedTuple):
    """The probability of a path is proportional to the product of its potentials."""

    transitions: Potentials  # From the state of a row to that of a column.
    evidence: Potentials  # Of shape (states, steps). It includes the initial probabilities.
    is_last: Array  # Whether a step ends its sequence, so that no transition follows it.

    def remove_peaks(self) -> tuple[Chain, Array]:
        """Divide each step's evidence by its largest entry, and return the logs of those.

        A step whose peak is not finite becomes harmless to the recursion and its derivatives.
        """
        (log_scale, factor), logs = self.evidence, self.evidence.logs
        peaks = prevent_recompute(reduce_first_axis(jnp.maximum, jnp.max, logs))
        is_replaced = ~jnp.isfinite(peaks) & ~(logs < peaks)
        log_scale = jnp.where(is_replaced, 0.0, log_scale - peaks)
        factor = jnp.where(is_replaced, 1.0, factor) if factor.ndim else factor
        return self._replace(evidence=Potentials(log_scale, factor)), peaks


class Links(NamedTuple):
    """Where each sequence starts and ends. Each step of padding is a sequence of its own."""

    is_first: Array  # False in the padding.
    is_last: Array
    is_active: Array  # False in the padding.


def create_links(is_first: Array, is_active: Array) -> Links:
    return Links(is_first & is_active, ~jnp.roll(~is_first & is_active, -1, -1), is_active)


def create_chain(
    initial: Potentials, transitions: Potentials, evidence: Potentials, links: Links
) -> Chain:
    """A step of padding must have evidence 1. Its potentials then sum to 1."""
    is_first, is_last, is_active = links
    offsets = jnp.where(is_active, 0.0, -np.log(len(initial.log_scale)))
    log_scale = evidence.log_scale + jnp.where(is_first, initial.log_scale[:, None], offsets)
    factor = evidence.factor
    if initial.factor.ndim:
        factor *= jnp.where(is_first, initial.factor[:, None], 1.0)
    return Chain(transitions, Potentials(log_scale, factor), is_last)


def mark_active_steps(is_observed: Array) -> Array:
    """The steps up to the last observed one, along a last axis."""
    index = jnp.arange(is_observed.shape[-1])
    return index <= jnp.where(is_observed, index, -1).max(-1, keepdims=True)
