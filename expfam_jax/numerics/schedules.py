"""The orders in which a recursion's steps run: in sequence, in lanes, or by an associative scan."""

import dataclasses
import functools
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.platforms import get_tuning
from ..backend.scans import scan_in_blocks
from ..backend.trees import Tree
from .prefix_scan import is_scanned_in_parallel, scan_prefixes
from .recursions import Recursion, Schedule, Step, create_scan_body
from .simd_schedules import SpeculativeSchedule, join_lanes, split_lanes


@dataclasses.dataclass(frozen=True)
class SequentialSchedule(Schedule):
    """One step at a time."""

    @override
    def scan_columns(
        self, recursion: Recursion, initial: Array, columns: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        rows = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), columns)
        ndims = [leaf.ndim - 1 for leaf in jax.tree.leaves(rows)]
        terms = jax.eval_shape(jax.vmap(recursion.run_step, (None, 0)), initial, rows).terms
        carry = initial, jax.tree.map(lambda a: jnp.zeros(a.shape[1:]), terms)
        (_, totals), outputs = scan_in_blocks(
            create_scan_body(recursion), carry, rows, ndims, reverse
        )
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), outputs), totals

    @override
    def assume_contractive(self, length: int) -> Schedule:
        tuning = get_tuning()
        is_long = length >= tuning.min_speculative_steps
        return SpeculativeSchedule(tuning.speculative_lanes) if is_long else self


@dataclasses.dataclass(frozen=True)
class AssociativeSchedule(Schedule):
    """In a number of stages that is logarithmic in the length."""

    @override
    def scan_columns(
        self, recursion: Recursion, initial: Array, columns: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        def orient_time(tree: Tree) -> Tree:
            return jax.tree.map(lambda a: a[..., ::-1], tree) if reverse else tree

        def run_steps(previous: Array) -> Step:
            states = jnp.concatenate([initial[..., None], previous[..., :-1]], -1)
            return jax.vmap(recursion.run_step, -1, -1)(states, columns)

        columns = orient_time(columns)
        elements = jax.vmap(recursion.create_element, -1)(columns)
        prefixes = scan_prefixes(recursion.combine_elements, elements)
        states = jax.vmap(recursion.apply_element, (None, 0), -1)(initial, prefixes)
        # The first pass gives each state the scale that a sequential loop would.
        steps = run_steps(run_steps(states).state)
        return orient_time(steps.outputs), jax.tree.map(lambda a: a.sum(-1), steps.terms)

    @override
    def count_state_copies(self, state_size: int) -> int:
        return 1 + state_size

    @override
    def may_have_underflowed(self, is_visible: Array) -> Array:
        # A product of elements can underflow where no output shows it.
        return jnp.array(True)


@dataclasses.dataclass(frozen=True)
class LaneSchedule(Schedule):
    """Runs each block of `lane_length` steps from the initial state, and all the blocks at once."""

    schedule: Schedule
    lane_length: int

    @override
    def scan_columns(
        self, recursion: Recursion, initial: Array, columns: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        scan = functools.partial(self.schedule.scan_columns, recursion, initial, reverse=reverse)
        outputs, terms = jax.vmap(scan, -2, (-2, 0))(split_lanes(columns, self.lane_length))
        return join_lanes(outputs), jax.tree.map(lambda a: a.sum(0), terms)

    @override
    def count_state_copies(self, state_size: int) -> int:
        return self.schedule.count_state_copies(state_size)

    @override
    def may_have_underflowed(self, is_visible: Array) -> Array:
        return self.schedule.may_have_underflowed(is_visible)


def choose_schedule(state_size: int, lane_length: int) -> Schedule:
    """For a recursion that forgets its state after every `lane_length` steps."""
    tuning = get_tuning()
    if lane_length < tuning.min_lane_steps:
        return SequentialSchedule()
    is_parallel = (
        is_scanned_in_parallel(lane_length) and state_size <= tuning.max_associative_states
    )
    return LaneSchedule(AssociativeSchedule() if is_parallel else SequentialSchedule(), lane_length)
