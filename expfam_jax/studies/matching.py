"""Matching a fit's components or states to the true ones, since their order is arbitrary."""

import dataclasses
from typing import override

import jax
import jax.numpy as jnp
from jax import Array
lazy import optax

from ..backend.trees import Tree

# A larger cost of matching two components would absorb the others in a sum.
_MAX_MATCHING_COST = 1e12


@dataclasses.dataclass(frozen=True)
class ComponentMatcher:
    """For a mixture, whose estimates have a first axis of components."""

    def select_entries(self, name: str, array: Array) -> Array:
        """The entries of an estimate that identify each component, in a row for each."""
        return array.astype(float).reshape(len(array), -1)

    def permute_entries(self, name: str, array: Array, order: Array) -> Array:
        return array[order]

    def permute_estimates(self, estimates: dict[str, Tree], order: Array) -> dict[str, Tree]:
        return {
            name: jax.tree.map(lambda a, name=name: self.permute_entries(name, a, order), value)
            for name, value in estimates.items()
        }


class StateMatcher(ComponentMatcher):
    """For a hidden Markov model, in whose transition matrix both axes run along the states."""

    @override
    def select_entries(self, name: str, array: Array) -> Array:
        if name == "initial_probs":
            # One sequence estimates these as 0 and 1, with intervals of no width.
            return jnp.zeros((len(array), 0))
        return super().select_entries(
            name, array.diagonal() if name == "transition_matrix" else array
        )

    @override
    def permute_entries(self, name: str, array: Array, order: Array) -> Array:
        return array[jnp.ix_(order, order)] if name == "transition_matrix" else array[order]


def find_best_order(scaled_errors: Array) -> Array:
    """The fitted component for each true one. The axes are fitted, true, and then entries."""
    costs = jnp.minimum(jnp.nan_to_num(scaled_errors**2), _MAX_MATCHING_COST).sum(-1)
    fitted, true = optax.assignment.hungarian_algorithm(jax.lax.stop_gradient(costs))
    return fitted[jnp.argsort(true)]
