"""Recursions along a last axis of time, apart from the order in which their steps are evaluated.

The loops have no derivatives. `solve_linear_recursion` gives a linear one derivatives of any order,
each of which is one more such loop.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree


class Step(NamedTuple):
    state: Array  # The next one.
    outputs: Tree  # Stacked along a last axis of time.
    terms: Tree = None  # Summed over time.


class Recursion(Protocol):
    """A map from one state to the next. A `column` is the inputs of one step."""

    def run_step(self, state: Array, column: Tree) -> Step: ...

    def create_element(self, column: Tree) -> Tree:
        """The map of one step, in a form that `combine_elements` composes."""

    def combine_elements(self, earlier: Tree, later: Tree) -> Tree: ...

    def apply_element(self, state: Array, element: Tree) -> Array:
        """The state after `element`, up to any constant that `run_step` removes."""


def create_scan_body(recursion: Recursion) -> Callable[[Tree, Tree], tuple[Tree, Tree]]:
    """The body of a scan whose carry is the state and the sums of the terms."""

    def run_step(carry: tuple[Array, Tree], column: Tree) -> tuple[Tree, Tree]:
        step = recursion.run_step(carry[0], column)
        return (step.state, jax.tree.map(jnp.add, carry[1], step.terms)), step.outputs

    return run_step


class Schedule(Protocol):
    """The order in which the steps of a recursion are evaluated."""

    # The columns of `scan_columns` interleave this many lanes. With one they are in time order.
    lane_count: int = 1

    def scan_columns(
        self, recursion: Recursion, initial: Array, columns: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        """The stacked `outputs` of the steps, and the sums of their `terms`.

        The last column may be run repeatedly, so it must forget the state and have terms of 0.
        """

    def count_state_copies(self, state_size: int) -> int:
        """How many arrays of the size of a state are stored for each step."""
        return 1

    def may_have_underflowed(self, is_visible: Array) -> Array:
        """`is_visible` is whether the outputs of the steps show a risk of underflow."""
        return is_visible

    def assume_contractive(self, length: int) -> Schedule:
        """For a recursion on positive vectors, in which the effect of a state decays with time."""
        return self


class MatrixRecursion(Recursion):
    """A recursion whose next state is a linear function of a vector."""

    size: int

    @override
    def create_element(self, column: Tree) -> Array:
        return jax.vmap(self.run_step, (0, None))(jnp.eye(self.size), column).state

    @override
    def combine_elements(self, earlier: Array, later: Array) -> Array:
        return jax.vmap(self.apply_element, (0, None))(earlier, later)

    @override
    def apply_element(self, state: Array, element: Array) -> Array:
        return (state[:, None] * element).sum(0)


def _limit_entries(array: Array, bound: Array | None) -> Array:
    return array if bound is None else jnp.clip(array, -bound, bound)


@dataclasses.dataclass(frozen=True)
class _AffineRecursion(Recursion):
    """state ← apply(state, inputs) + offset. A column is `(inputs, offset, bound)`."""

    apply: Callable[[Array, Tree], Array]

    @override
    def run_step(self, state: Array, column: Tree) -> Step:
        inputs, offset, bound = column
        return Step(_limit_entries(self.apply(state, inputs) + offset, bound), state)

    @override
    def create_element(self, column: Tree) -> Tree:
        inputs, offset, bound = column
        return jax.vmap(self.apply, (0, None))(jnp.eye(len(offset)), inputs), offset, bound

    @override
    def combine_elements(self, earlier: Tree, later: Tree) -> Tree:
        matrix, _, bound = later
        product = _limit_entries((earlier[0][:, :, None] * matrix).sum(1), bound)
        return product, self.apply_element(earlier[1], later), bound

    @override
    def apply_element(self, state: Array, element: Tree) -> Array:
        matrix, offset, bound = element
        return _limit_entries((state[:, None] * matrix).sum(0) + offset, bound)


def solve_linear_recursion(
    schedule: Schedule,
    apply: Callable[[Array, Tree], Array],
    inputs: Tree,
    offsets: Array,
    bounds: Array | None = None,
) -> Array:
    """Solve x[t + 1] = apply(x[t], inputs[t]) + offsets[t] from x[0] = 0, with time last.

    `apply` is linear in x, and works on one step or on all of them. `bounds`, shaped like x, limits
    the magnitude of each entry, in this solution and in that of the transposed recursion.
    """
    origin = jnp.zeros(len(offsets))

    def apply_transpose(state: Array, inputs: Tree) -> Array:
        return jax.linear_transpose(lambda x: apply(x, inputs), origin)(state)[0]

    def solve_forward(_: object, offsets: Array) -> Array:
        columns = inputs, offsets, None if bounds is None else jnp.roll(bounds, -1, -1)
        return schedule.scan_columns(_AffineRecursion(apply), origin, columns)[0]

    def solve_backward(_: object, offsets: Array) -> Array:
        recursion = _AffineRecursion(apply_transpose)
        return schedule.scan_columns(recursion, origin, (inputs, offsets, bounds), True)[0]

    def compute_offsets(states: Array) -> Array:
        return jnp.roll(states, -1, -1) - apply(states, inputs)

    return lax.custom_linear_solve(compute_offsets, offsets, solve_forward, solve_backward)
