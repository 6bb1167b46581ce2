"""The gains of a block of steps of the streaming filter, whose arrays have a last axis of lanes.

The square-root form is accurate for any model. For large matrices the covariance form is several
times as fast, but it loses digits where a variance cancels, so each of its blocks is checked.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_map
from ...backend.event_ndims import Matrices, Vectors, get_event_ndims
from ...backend.lanes import scan_lanes, select_first_lane
from ...backend.platforms import get_tuning, insert_barrier
from ...backend.scans import scan_as_kernel
from ...backend.trees import Tree
from ...numerics.covariance_factors import (
    Factor,
    get_entry,
    invert_unit_lower,
    invert_weights,
    stack_independent,
    symmetrize_matrix,
    transform_factor,
)
from ...numerics.linalg import get_diagonal
from .system import LinearMap

# The covariance form is used while no pivot is smaller than the terms that cancel in it by more.
_MAX_CANCELLATION = 1e4
_SIMD_WIDTH = 4
# Independent partial sums hide the latency of each addition.
_ACCUMULATOR_COUNT = 4


class Gains(NamedTuple):
    whitening: Matrices  # From the errors of the predicted entries to independent innovations.
    matrix: Matrices  # From those to the next mean.
    precisions: Vectors  # Of the innovations. 0 where an entry is missing or determined.


class Steps(NamedTuple):
    transition: LinearMap
    observation: LinearMap
    mask: Vectors


def restrict_to_unit_lower(matrix: Array) -> Array:
    """Write the known entries as constants, which an unrolled kernel skips."""
    return jnp.where(jnp.tri(len(matrix), k=-1, dtype=bool), matrix, jnp.eye(len(matrix)))


def _read_gains(columns: Array, precisions: Array) -> Gains:
    """`columns` are the leading ones of the factor of the observation and the next state."""
    size = precisions.shape[-1]
    return Gains(invert_unit_lower(columns[..., :size, :]), columns[..., size:, :], precisions)


def _advance_factor(factor: Factor, step: Steps) -> tuple[Factor, Gains]:
    size, observation = len(step.mask), step.observation.mask_rows(step.mask)
    matrix = jnp.concatenate([observation.matrix, step.transition.matrix])
    noise = stack_independent(observation.noise.factor, step.transition.noise.factor)
    factor = factor._replace(columns=restrict_to_unit_lower(factor.columns))
    joint = transform_factor(factor, matrix, noise)
    gains = _read_gains(joint.columns[:, :size], invert_weights(joint.weights[:size]))
    return joint.drop_leading(size), gains


def scan_factors(factor: Factor, steps: Steps, *, is_unrolled: bool) -> tuple[Factor, Gains]:
    """Return the factor of the predicted state after `steps`, and their gains."""
    ndims = get_event_ndims(steps)
    return scan_lanes(_advance_factor, factor, steps, ndims, is_unrolled=is_unrolled)


class _JointMap(NamedTuple):
    """From a state to its observation and the next state. Rows are padded to whole SIMD vectors."""

    matrix: Matrices
    transpose: Matrices
    noise: Matrices


def _join_matrices(observation: Array, transition: Array) -> tuple[Array, Array]:
    matrix = jnp.concatenate([observation, transition])
    return matrix, _pad_rows(matrix.T)


def _join_covariances(observation: Array, transition: Array) -> Array:
    return _pad_rows(jax.scipy.linalg.block_diag(observation, transition))


def _pad_rows(matrix: Array) -> Array:
    return jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % _SIMD_WIDTH)))


def _multiply_matrices(left: Array, right: Array) -> Array:
    """A sum of outer products is one vectorised loop, which beats a library call on small sizes."""
    if len(right) > get_tuning().unrolled_product_length:
        return left @ right
    terms = [left[:, k, None] * right[k] for k in range(len(right))]
    count = min(_ACCUMULATOR_COUNT, len(terms))
    totals = [functools.reduce(jnp.add, terms[start::count]) for start in range(count)]
    return functools.reduce(jnp.add, totals)


def _eliminate_rows(rows: Array, mask: Array) -> tuple[Array, Array]:
    """Reduce the leading `rows` of a symmetric matrix. Also returns the reciprocals of the pivots.

    A row outside `mask` is skipped, and has a reciprocal of 0.
    """

    def eliminate_row(rows: Array, inputs: tuple[Array, Array]) -> Tree:
        row = get_entry(rows, inputs[0])
        precision = jnp.where(inputs[1], invert_weights(get_entry(row, inputs[0])), 0.0)
        return rows - (row[: len(rows), None] * precision) * row, (row, precision)

    return lax.scan(eliminate_row, rows, (jnp.arange(len(rows)), mask))[1]


def _advance_covariance(covariance: Array, step: tuple[_JointMap, Array]) -> Tree:
    (matrix, transpose, noise), mask = step
    size, states = len(mask), slice(len(mask), len(matrix))
    # An unstable transition would amplify any asymmetry.
    covariance = insert_barrier(symmetrize_matrix(covariance))
    joint = _multiply_matrices(matrix, insert_barrier(_multiply_matrices(covariance, transpose)))
    joint += noise
    rows, precisions = _eliminate_rows(joint[:size], mask)
    columns = insert_barrier(rows[:, : len(matrix)].T * precisions)
    explained = _multiply_matrices(columns[states], rows[:, states])
    return joint[states, states] - explained, (columns, precisions, get_diagonal(covariance))


def _is_well_conditioned(weights: Array, variances: Array) -> Array:
    return jnp.all(_MAX_CANCELLATION * weights >= variances)


def _scan_covariances(factor: Factor, steps: Steps) -> tuple[tuple[Factor, Gains], Array]:
    """Like `scan_factors`, with no axis of lanes. Also returns whether the result is accurate."""
    transition, observation, mask = steps
    matrix, transpose = broadcast_map(
        _join_matrices, (observation.matrix, transition.matrix), [2, 2]
    )
    noises = observation.noise.matrix, transition.noise.matrix
    joint_map = _JointMap(matrix, transpose, broadcast_map(_join_covariances, noises, [2, 2]))
    covariance, (columns, precisions, variances) = scan_as_kernel(
        _advance_covariance, factor.compute_covariance(), (joint_map, mask), [2, 2, 2, 1]
    )
    rows, reciprocals = _eliminate_rows(covariance, jnp.ones(len(covariance), bool))
    after = Factor(restrict_to_unit_lower(rows.T * reciprocals), get_diagonal(rows))

    def measure_terms(linear_map: LinearMap, variances: Array) -> Array:
        """The factor's variances are NaN if the noise's covariance is not semidefinite."""
        noise = linear_map.noise.factor.compute_variances()
        return jnp.atleast_2d(jnp.sum(linear_map.matrix**2 * variances, -1) + noise)

    # A rounding error may persist, so each pivot is compared with the block's largest variances.
    variances = variances.max(0)
    variances = jnp.maximum(variances, measure_terms(transition, variances).max(0))
    is_accurate = _is_well_conditioned(after.weights, variances) & _is_well_conditioned(
        invert_weights(precisions), jnp.where(mask, measure_terms(observation, variances), 0.0)
    )
    return (after, _read_gains(columns, precisions)), is_accurate


def scan_covariances_if_accurate(factor: Factor, steps: Steps) -> tuple[Factor, Gains]:
    """Like `scan_factors`, for one lane."""
    (length, size, _), state_size = steps.mask.shape, len(factor.weights)
    lane = select_first_lane((factor, steps))

    def skip_block() -> Tree:
        gains = _read_gains(jnp.zeros((length, size + state_size, size)), jnp.zeros((length, size)))
        return (lane[0], gains), jnp.array(False)

    is_promising = _is_well_conditioned(lane[0].weights, lane[0].compute_variances())
    result, is_accurate = lax.cond(is_promising, lambda: _scan_covariances(*lane), skip_block)
    result = lax.cond(
        is_accurate,
        lambda: result,
        lambda: select_first_lane(scan_factors(factor, steps, is_unrolled=False)),
    )
    return jax.tree.map(lambda leaf: leaf[..., None], result)
