"""Paths of states: the likeliest one, and draws."""

import dataclasses
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.batching import Shape
from ...backend.trees import Tree
from ...numerics import random
from ...numerics.elementary import log
from ...numerics.recursions import Recursion, Schedule, Step
from .chain import Chain
from .semirings import ForwardRecursion, LogRecursion, MaxRecursion

# The state of a step that has none.
NO_STATE = -1


@dataclasses.dataclass(frozen=True)
class _ChoiceRecursion(Recursion):
    """Chooses the state of highest score, given the adjacent state.

    A column holds the scores, and whether `table[adjacent]` is left out of them.
    """

    table: Array

    @override
    def run_step(self, state: Array, column: Tree) -> Step:
        scores, is_unlinked = column
        row = jax.lax.dynamic_index_in_dim(
            self.table, state, 0, False, allow_negative_indices=False
        )
        state = jnp.argmax(scores + jnp.where(is_unlinked, 0.0, row))
        return Step(state, state)

    @override
    def create_element(self, column: Tree) -> Array:
        return jax.vmap(self.run_step, (0, None))(jnp.arange(len(self.table)), column).state

    @override
    def combine_elements(self, earlier: Array, later: Array) -> Array:
        return later[earlier]

    @override
    def apply_element(self, state: Array, element: Array) -> Array:
        return element[state]

    def choose_states(self, schedule: Schedule, columns: Tree, *, reverse: bool) -> Array:
        return schedule.scan_columns(self, jnp.zeros((), int), columns, reverse)[0]


def _draw_gumbel(seed: Array, shape: Shape) -> Array:
    """Of shape (states, steps). A step's noise does not depend on the length."""
    index = jnp.arange(shape[1]) * shape[0] + jnp.arange(shape[0])[:, None]
    return -log(random.draw_exponential(random.streams.draw_bits(seed, index)))


def _trace_back(
    recursion_type: type[ForwardRecursion], chain: Chain, schedule: Schedule, noise: Array | float
) -> Array:
    """`NO_STATE` throughout, if the chain has no possible path."""
    (transitions, evidence, is_last), peaks = chain.remove_peaks()
    forward = recursion_type(transitions.logs).run_forward(schedule, evidence.logs, is_last)
    columns = forward.filtered + noise, is_last
    path = _ChoiceRecursion(transitions.logs.T).choose_states(schedule, columns, reverse=True)
    return jnp.where(jnp.all(forward.normalizers + peaks > -jnp.inf), path, NO_STATE)


def decode_path(chain: Chain, schedule: Schedule) -> Array:
    """Viterbi's path."""
    return _trace_back(MaxRecursion, chain, schedule, 0.0)


def draw_posterior_path(chain: Chain, schedule: Schedule, seed: Array) -> Array:
    """Filter forwards, and draw backwards."""
    noise = _draw_gumbel(seed, chain.evidence.log_scale.shape)
    return _trace_back(LogRecursion, chain, schedule, noise)


def draw_prior_path(
    log_initial: Array, log_transitions: Array, length: int, schedule: Schedule, seed: Array
) -> Array:
    is_first = jnp.arange(length) == 0
    scores = _draw_gumbel(seed, (len(log_initial), length))
    scores += jnp.where(is_first, log_initial[:, None], 0.0)
    recursion = _ChoiceRecursion(log_transitions)
    return recursion.choose_states(schedule, (scores, is_first), reverse=False)
