"""Log-likelihoods on a CPU, in one pass that stores no states and has no derivative.

Each array has a last axis of lanes, which are sequences. It has length 1 where they share the
array. Time advances in blocks, in which the covariances give the gains and then the gains give the
means. Once a block leaves the covariances unchanged, the next one reuses its gains.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_map, get_batch_shape
from ...backend.chunking import stack_chunks
from ...backend.event_ndims import Vectors, get_event_ndims
from ...backend.lanes import Step, scan_lanes
from ...backend.platforms import get_tuning
from ...backend.trees import Tree
from ...numerics.covariance_factors import (
    Factor,
    create_zero_factor,
    transform_factor,
)
from ...numerics.elementary import log
from ...numerics.gaussian_updates import is_contradicted, measure_error_terms
from .filtering import LOG_TWO_PI
from .gains import Gains, Steps, restrict_to_unit_lower, scan_covariances_if_accurate, scan_factors
from .series import Series
from .system import LinearMap, System

# A covariance is stationary if a whole block changes it by less, relative to its own size.
_STATIONARY_TOLERANCE = 1e-13
COVARIANCE_INPUTS = ("covariance", "transition_matrix", "observation_matrix")


class _StepData(NamedTuple):
    """A shift of 0 is None."""

    targets: Vectors  # The observations minus their shifts, or 0 where they are masked out.
    transition_shift: Vectors | None
    observation_shift: Vectors | None


class SharedGains(NamedTuple):
    """What the covariances give for a whole sequence, with one lane."""

    steps: Steps
    gains: Gains
    log_det: Array  # NaN if an observed entry has variance 0.


class _Block(NamedTuple):
    """What the covariances give for one block of steps."""

    factor: Factor  # Of the predicted state after it.
    gains: Gains
    log_det: Array  # Of 2π times the covariance of its observations.
    mask: Array
    is_stationary: Array


def _advance_mean(mean: Array, inputs: tuple[Steps, _StepData, Gains]) -> tuple[Array, Array]:
    """Return the next predicted mean, and the innovations."""
    step, data, gains = inputs
    # The gains ignore the error of a missing entry.
    errors = data.targets - step.observation.matrix @ mean
    innovations = restrict_to_unit_lower(gains.whitening) @ errors
    mean = step.transition.matrix @ mean + gains.matrix @ innovations
    return mean if data.transition_shift is None else mean + data.transition_shift, innovations


def _accumulate_squares(
    state: tuple[Array, Array], inputs: tuple[Steps, _StepData, Gains], *, is_checked: bool
) -> Tree:
    (mean, total), (step, data, gains) = state, inputs
    next_mean, innovations = _advance_mean(mean, inputs)
    squares = innovations**2 * gains.precisions
    if is_checked:
        matrix, whitening = step.observation.matrix, restrict_to_unit_lower(gains.whitening)
        shift = jnp.zeros(()) if data.observation_shift is None else data.observation_shift
        magnitudes = jnp.abs(whitening) @ measure_error_terms(data.targets, shift, matrix, mean)
        is_impossible = step.mask & is_contradicted(innovations, gains.precisions, magnitudes)
        squares = jnp.where(is_impossible, jnp.inf, squares)
    return (next_mean, total + squares.sum()), None


def _is_stationary(before: Factor, after: Factor) -> Array:
    variances = jnp.sum(after.columns**2 * after.weights, 1, keepdims=True)
    changes = (after.columns - before.columns) ** 2 * after.weights
    is_close = jnp.abs(after.weights - before.weights) <= _STATIONARY_TOLERANCE * after.weights
    return jnp.all(is_close & (changes <= _STATIONARY_TOLERANCE**2 * variances))


def _read_in_lanes(
    function: Callable[..., Tree], system: System, names: list[str], *arrays: Array | None
) -> Tree:
    """Map `function` over any batch axis of the named arrays and `arrays`, which becomes last."""
    args = part, *_ = system.select_arrays(names), *arrays
    ndims = get_event_ndims(part) + [2] * len(jax.tree.leaves(arrays))
    results = broadcast_map(function, args, ndims)
    is_batched = bool(get_batch_shape(args, ndims))
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1) if is_batched else a[..., None], results)


def _move_lanes_last(array: Array) -> Array:
    # XLA transposes a matrix in one pass, but takes two for more axes.
    rows = array.reshape(-1, math.prod(array.shape[-2:]))
    return rows.T.reshape(*array.shape[-2:], -1)


def _read_steps(system: System, mask: Array) -> Steps:
    length = mask.shape[-2]

    def read_map(part: str) -> LinearMap:
        matrix, noise = f"{part}_matrix", f"{part}_covariance"
        return LinearMap(
            _read_in_lanes(lambda s: s.get_steps(matrix, length), system, [matrix]),
            _read_in_lanes(lambda s: s.build_covariance(part, length), system, [noise]),
        )

    return Steps(read_map("transition"), read_map("observation"), _move_lanes_last(mask))


def _read_data(system: System, series: Series, steps: Steps) -> tuple[_StepData, Array]:
    """Also returns the first state's mean."""

    def read_shifts(part: str) -> Array | None:
        names = [f"{part}_offset", f"{part}_input_matrix"]
        if system.values.keys().isdisjoint(names):
            return None
        inputs = series.inputs if names[1] in system.values else None
        return _read_in_lanes(
            lambda s, u: s.compute_shifts(part, series.length, u), system, names, inputs
        )

    values, shifts = _move_lanes_last(series.values), read_shifts("observation")
    targets = jnp.where(steps.mask, values if shifts is None else values - shifts, 0.0)
    mean = _read_in_lanes(lambda s: s.values["initial_loc"], system, ["initial_loc"])
    return _StepData(targets, read_shifts("transition"), shifts), mean


def _broadcast_lanes(tree: Tree, others: Tree) -> Tree:
    lane_count = max(leaf.shape[-1] for leaf in jax.tree.leaves((tree, others)))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lane_count)), tree)


def _choose_block_length(length: int, limit: int) -> int:
    """Choose a block length of about `limit` at most, which leaves the least padding."""
    return -(-length // -(-length // max(limit, get_tuning().min_filter_block_length)))


def _scan_blocks(function: Step, initial: Tree, inputs: Tree, block_length: int) -> Tree:
    """`lax.scan` over blocks of the leaves that have a time axis. The padding is masked out."""
    leaves, structure = jax.tree.flatten(inputs)
    blocks = {
        i: stack_chunks(leaf, block_length, jnp.zeros((), leaf.dtype))
        for i, (leaf, ndim) in enumerate(zip(leaves, get_event_ndims(inputs), strict=True))
        if leaf.ndim > ndim + 1
    }

    def run_block(state: Tree, rows: dict[int, Array]) -> Tree:
        return function(
            state, jax.tree.unflatten(structure, (dict(enumerate(leaves)) | rows).values())
        )

    return lax.scan(run_block, initial, blocks)


@dataclasses.dataclass(frozen=True)
class StreamingFilter:
    """Each argument of a method has at most one batch axis, which gives the lanes."""

    is_unrolled: bool = False

    def _scan_gains(self, factor: Factor, steps: Steps) -> tuple[Factor, Gains]:
        return scan_factors(factor, steps, is_unrolled=self.is_unrolled)

    def _prepare_blocks(self, system: System, steps: Steps) -> tuple[Step, _Block, int]:
        """Return the function from one `_Block` to the next, the first, and their length."""
        state_size, size, length = system.state_size, system.observation_size, len(steps.mask)
        can_repeat = not any(name.endswith(COVARIANCE_INPUTS) for name in system.time_varying)

        def triangularize_initial(part: System) -> Factor:
            factor = part.build_covariance("initial", 0).factor
            return transform_factor(factor, jnp.eye(state_size), create_zero_factor(state_size))

        def compute_block(factor: Factor, steps: Steps) -> _Block:
            after, gains = self._scan_gains(factor, steps)
            is_used = gains.precisions != 0
            terms = LOG_TWO_PI - log(jnp.where(is_used, gains.precisions, 1.0))
            log_det = jnp.where(is_used, terms, 0.0).sum((0, 1))
            return _Block(after, gains, log_det, steps.mask, _is_stationary(factor, after))

        def advance_block(previous: _Block, steps: Steps) -> tuple[_Block, _Block]:
            is_repeated = previous.is_stationary & jnp.all(steps.mask == previous.mask)
            compute = functools.partial(compute_block, previous.factor, steps)
            block = lax.cond(is_repeated, lambda: previous, compute) if can_repeat else compute()
            return block, block

        factor = _read_in_lanes(triangularize_initial, system, ["initial_covariance"])
        factor = _broadcast_lanes(factor, steps)
        shapes = (size, size), (state_size, size), (size,)
        lane_count = factor.weights.shape[-1]
        # Longer blocks delay the reuse of gains, and shorter ones spend more time between kernels.
        limit = get_tuning().scan_block_entries // (sum(map(math.prod, shapes)) * lane_count)
        block_length = _choose_block_length(length, min(limit, math.isqrt(2 * length) + 1))
        gains = Gains(*(jnp.zeros((block_length, *shape, lane_count)) for shape in shapes))
        mask = jnp.zeros((block_length, *steps.mask.shape[1:]), bool)
        first = _Block(factor, gains, jnp.zeros(lane_count), mask, jnp.array(False))
        return advance_block, first, block_length

    def _advance_means(
        self, mean: Array, inputs: tuple[Steps, _StepData, Gains], is_checked: bool
    ) -> tuple[Array, Array]:
        """Return the mean after a block, and the sum of its squared standardised innovations."""
        function, initial = (
            functools.partial(_accumulate_squares, is_checked=is_checked),
            (mean, jnp.zeros_like(mean[0])),
        )
        ndims = get_event_ndims(inputs)
        return scan_lanes(function, initial, inputs, ndims, is_unrolled=self.is_unrolled)[0]

    def compute_log_likelihoods(self, system: System, series: Series) -> Array:
        steps = _read_steps(system, series.mask)
        data, mean = _read_data(system, series, steps)
        advance_block, first, block_length = self._prepare_blocks(system, steps)

        def run_block(state: tuple[_Block, Array], inputs: tuple[Steps, _StepData]) -> Tree:
            block, _ = advance_block(state[0], inputs[0])
            mean, squares = self._advance_means(state[1], (*inputs, block.gains), True)
            return (block, mean), squares + block.log_det

        initial = first, _broadcast_lanes(mean, (first.factor, data))
        return -0.5 * _scan_blocks(run_block, initial, (steps, data), block_length)[1].sum(0)

    def compute_shared_gains(self, system: System, mask: Array) -> SharedGains:
        """For any sequences that have these covariances and this `mask`."""
        steps = _read_steps(system, mask)
        advance_block, first, block_length = self._prepare_blocks(system, steps)
        blocks = _scan_blocks(advance_block, first, steps, block_length)[1]
        gains = jax.tree.map(lambda a: lax.collapse(a, 0, 2)[: len(mask)], blocks.gains)
        is_determined = jnp.any(steps.mask & (gains.precisions == 0))
        return SharedGains(steps, gains, jnp.where(is_determined, jnp.nan, blocks.log_det.sum()))

    def apply_shared_gains(self, shared: SharedGains, system: System, series: Series) -> Array:
        """A faster `compute_log_likelihoods`, but NaN if an entry in the mask is NaN or exact."""
        data, mean = _read_data(system, series, shared.steps)
        limit = get_tuning().shared_block_entries // data.targets[0].size
        _, squares = _scan_blocks(
            functools.partial(self._advance_means, is_checked=False),
            _broadcast_lanes(mean, data),
            (shared.steps, data, shared.gains),
            _choose_block_length(series.length, limit),
        )
        return -0.5 * (squares.sum(0) + shared.log_det)


class CovarianceFilter(StreamingFilter):
    """Takes the covariance form wherever it is accurate. The covariances must have one lane."""

    @override
    def _scan_gains(self, factor: Factor, steps: Steps) -> tuple[Factor, Gains]:
        return scan_covariances_if_accurate(factor, steps)
