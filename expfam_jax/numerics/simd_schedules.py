"""Schedules that run a recursion in the SIMD lanes of a CPU, on interleaved columns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ..backend.branches import unvmap_any
from ..backend.platforms import get_tuning
from ..backend.trees import Tree
from .recursions import Recursion, Schedule, create_scan_body

# The relative error allowed in each entry of a lane's first state. It only decays from there.
_START_TOLERANCE = 1e-13


def split_lanes(columns: Tree, lane_length: int) -> Tree:
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-1], -1, lane_length), columns)


def join_lanes(lanes: Tree) -> Tree:
    return jax.tree.map(lambda a: lax.collapse(a, a.ndim - 2), lanes)


def interleave_lanes(array: Array, lane_count: int, mode: str = "edge") -> Array:
    """Pad the last axis and cut it into lanes. List the first step of each, then the second, ..."""
    if lane_count == 1:
        return array
    widths = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % lane_count)]
    lanes = jnp.pad(array, widths, mode).reshape(*array.shape[:-1], lane_count, -1)
    return join_lanes(lanes.swapaxes(-1, -2))


def deinterleave_lanes(array: Array, lane_count: int, length: int) -> Array:
    if lane_count == 1:
        return array
    return join_lanes(split_lanes(array, lane_count).swapaxes(-1, -2))[..., :length]


@custom_vmap
def _read_step(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(
        array, index, array.ndim - 2, False, allow_negative_indices=False
    )


@custom_vmap
def _write_step(array: Array, step: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(
        array, step, index, array.ndim - 2, allow_negative_indices=False
    )


def _map_leading_axis(
    function: Callable[..., Array], size: int, flags: list[bool], *args: Array
) -> tuple[Array, bool]:
    """A batch shares its index. JAX's own rule would add kernels that check a scatter's bounds."""
    *arrays, index = args
    pairs = zip(arrays, flags[:-1], strict=True)
    arrays = [a if is_batched else jnp.broadcast_to(a, (size, *a.shape)) for a, is_batched in pairs]
    return function(*arrays, index), True


_read_step.def_vmap(functools.partial(_map_leading_axis, _read_step))
_write_step.def_vmap(functools.partial(_map_leading_axis, _write_step))


class _Pass(NamedTuple):
    """The state of a loop over the steps of all the lanes."""

    states: Array
    totals: Tree
    outputs: Tree


@dataclasses.dataclass(frozen=True)
class SimdSchedule(Schedule):
    """Like `LaneSchedule`, for interleaved columns. A CPU vectorises over the lanes.

    The recursion's `run_step` must take states and columns that have a last axis of lanes. It
    should fuse to at most 8 kernels, or a CPU takes microseconds to schedule each step.
    """

    lane_count: int = dataclasses.field()

    def _run_passes(self, run_pass: Callable[..., _Pass], initial: _Pass, reverse: bool) -> _Pass:
        return run_pass(initial, 0)

    @override
    def scan_columns(
        self, recursion: Recursion, initial: Array, columns: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        lanes, run_step = split_lanes(columns, self.lane_count), create_scan_body(recursion)
        length = jax.tree.leaves(lanes)[0].shape[-2]
        # A step that reads Booleans is not vectorised.
        stored = jax.tree.map(lambda a: a.astype(float), lanes)

        def run_indexed_step(count: Array, state: _Pass) -> _Pass:
            index = length - 1 - count if reverse else count
            column = jax.tree.map(lambda a, b: _read_step(a, index).astype(b.dtype), stored, lanes)
            (states, totals), output = run_step((state.states, state.totals), column)
            outputs = jax.tree.map(lambda *a: _write_step(*a, index), state.outputs, output)
            return _Pass(states, totals, outputs)

        def run_pass(state: _Pass, first_step: Array | int) -> _Pass:
            return lax.fori_loop(first_step, length, run_indexed_step, state)

        states = jnp.repeat(initial[..., None], self.lane_count, -1)
        shapes = jax.eval_shape(jax.vmap(recursion.run_step, (None, -2), -2), states, lanes)
        outputs = jax.tree.map(jnp.zeros_like, shapes.outputs)
        totals = jax.tree.map(lambda a: jnp.zeros_like(a)[..., 0, :], shapes.terms)
        final = self._run_passes(run_pass, _Pass(states, totals, outputs), reverse)
        return join_lanes(final.outputs), jax.tree.map(lambda a: a.sum(-1), final.totals)


class SpeculativeSchedule(SimdSchedule):
    """Lanes that continue one another, repeated until each starts where the one before it ends.

    The first pass runs only the end of each lane, from a guess. If the recursion is contractive the
    second pass is then the last. Each further pass makes at least one more lane exact.
    """

    @override
    def _run_passes(self, run_pass: Callable[..., _Pass], initial: _Pass, reverse: bool) -> _Pass:
        def repeat_pass(loop_state: Tree) -> Tree:
            previous, first_step, _ = loop_state
            result = run_pass(previous._replace(totals=initial.totals), first_step)
            ends, first = result.states, initial.states[:, :1]
            starts = jnp.hstack([ends[:, 1:], first] if reverse else [first, ends[:, :-1]])
            # Rounding errors accumulate in a state's scale, where they do not decay.
            new, old = (a / a.sum(0) for a in (starts, previous.states))
            is_close = jnp.isclose(new, old, _START_TOLERANCE, 0, equal_nan=True).all()
            return result._replace(states=starts), 0, unvmap_any(~is_close) | (first_step > 0)

        length = jax.tree.leaves(initial.outputs)[0].shape[-2]
        loop_state = initial, max(length - get_tuning().warm_up_steps, 0), jnp.array(True)
        return lax.while_loop(lambda loop_state: loop_state[2], repeat_pass, loop_state)[0]
