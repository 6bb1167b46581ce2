"""The filter's covariances, which depend on which entries are observed but not on their values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_batch, broadcast_map
from ...backend.branches import unvmap_any
from ...backend.event_ndims import Matrices, get_event_ndims
from ...backend.jaxprs import push_forward
from ...backend.scans import scan_steps
from ...backend.trees import Tree
from ...numerics.covariance_factors import (
    Factor,
    invert_unit_lower,
    invert_weights,
    transform_factor,
)
from ...numerics.gaussian_updates import (
    Covariance,
    Gain,
    compute_gain,
    factorize_joint,
)
from ...numerics.prefix_scan import is_scanned_in_parallel, run_linear_recursion, scan_prefixes
from .system import LinearMap


class Factors(NamedTuple):
    """At each step, given the earlier observations."""

    state: Factor
    joint: Factor  # Of the observation, followed by the state.


class _Segment(NamedTuple):
    """A run of steps, as a function of the state x before it (Särkkä and García-Fernández, 2021).

    Given x and the run's observations, its last state is `matrix @ x + noise` plus a constant.
    """

    matrix: Matrices
    noise: Factor
    information: Factor  # The Fisher information of those observations about x.


def _scan_sequentially(initial: Factor, transition: LinearMap, observation: LinearMap) -> Factors:
    def run_step(state: Factor, maps: tuple[LinearMap, LinearMap]) -> tuple[Factor, Factors]:
        transition, observation = maps
        joint = factorize_joint(state, observation.matrix, observation.noise.factor)
        filtered = joint.drop_leading(len(observation.matrix))
        predicted = transform_factor(filtered, transition.matrix, transition.noise.factor)
        return predicted, Factors(state, joint)

    maps = transition, observation
    return scan_steps(run_step, initial, maps, get_event_ndims(maps))


def _observe_segment(segment: _Segment, matrix: Array, noise: Factor) -> tuple[_Segment, Array]:
    """Condition on `matrix @ last state + noise`. Also flags an exact constraint on x."""
    size, joint = len(matrix), factorize_joint(segment.noise, matrix, noise)
    rows = invert_unit_lower(joint.columns[:size, :size]) @ matrix @ segment.matrix
    errors = Factor(jnp.eye(size), invert_weights(joint.weights[:size]))
    result = _Segment(
        segment.matrix - joint.columns[size:, :size] @ rows,
        joint.drop_leading(size),
        transform_factor(errors, rows.T, segment.information),
    )
    return result, jnp.any((joint.weights[:size, None] == 0) & (rows != 0))


def _join_segments(first: _Segment, second: _Segment) -> _Segment:
    rows = second.information.compute_square_root().T
    first, _ = _observe_segment(first, rows, Factor(jnp.eye(len(rows)), jnp.ones(len(rows))))
    noise = transform_factor(first.noise, second.matrix, second.noise)
    return _Segment(second.matrix @ first.matrix, noise, first.information)


def _scan_in_parallel(initial: Factor, transition: LinearMap, observation: LinearMap) -> Factors:
    length, size = len(observation.matrix), len(initial.weights)
    # Step t starts with transition t − 1, and the first step with the initial distribution.
    arrivals = jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest[:-1]]),
        (jnp.zeros((size, size)), initial),
        broadcast_batch((transition.matrix, transition.noise.factor), [2, 2, 1], (length,)),
    )

    def create_segment(matrix: Array, noise: Factor, observation: LinearMap) -> Tree:
        segment = _Segment(matrix, noise, Factor(jnp.eye(size), jnp.zeros(size)))
        return _observe_segment(segment, observation.matrix, observation.noise.factor)

    def factorize_step(previous: Factor, matrix: Array, noise: Factor, last: LinearMap) -> Factors:
        state = transform_factor(previous, matrix, noise)
        return Factors(state, factorize_joint(state, last.matrix, last.noise.factor))

    ndims = [2, 2, 1, *get_event_ndims(observation)]
    segments, is_constraint = broadcast_map(create_segment, (*arrivals, observation), ndims)

    def scan_segments() -> Factors:
        filtered = scan_prefixes(_join_segments, segments).noise
        previous = jax.tree.map(
            lambda a: jnp.concatenate([jnp.zeros_like(a[:1]), a[:-1]]), filtered
        )
        return broadcast_map(factorize_step, (previous, *arrivals, observation), [2, 1, *ndims])

    # An observation that is an exact function of the previous state has infinite information.
    return lax.cond(
        unvmap_any(is_constraint),
        lambda: _scan_sequentially(initial, transition, observation),
        scan_segments,
    )


def compute_factors(initial: Factor, transition: LinearMap, observation: LinearMap) -> Factors:
    """`observation` is masked, and so has a time axis."""
    is_parallel = is_scanned_in_parallel(len(observation.matrix))
    scan = _scan_in_parallel if is_parallel else _scan_sequentially
    return scan(*lax.stop_gradient((initial, transition, observation)))


def compute_step_gains(predicted: Array, observation: LinearMap, factors: Factors) -> Gain:
    return compute_gain(predicted, observation.matrix, observation.noise.matrix, factors.joint)


def compute_error_transitions(transition: LinearMap, observation: LinearMap, gain: Gain) -> Array:
    """F (I − K H), which maps the error of one predicted state to that of the next."""
    return transition.matrix - transition.matrix @ gain.matrix @ observation.matrix


@jax.custom_jvp
def compute_predicted_covariances(
    initial: Covariance, transition: LinearMap, observation: LinearMap, factors: Factors
) -> Array:
    """Multiply out `factors.state`. The other arguments only give the result derivatives."""
    return factors.state.compute_covariance()


def _differentiate_covariances(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """The tangent is a linear recursion, to which each step adds the effect of its own matrices."""
    predicted, factors = compute_predicted_covariances(*primals), primals[3]

    def compute_sources(initial: Covariance, transition: LinearMap, last: LinearMap) -> Tree:
        gain = compute_step_gains(predicted, last, factors)
        propagated = transition.matrix @ gain.covariance @ transition.matrix.mT
        return initial.matrix, propagated + transition.noise.matrix

    first, sources = push_forward(compute_sources, primals[:3], tangents[:3])
    gain = compute_step_gains(predicted, primals[2], factors)
    matrices = compute_error_transitions(primals[1], primals[2], gain)
    return predicted, run_linear_recursion(first, matrices, sources)[:-1]


compute_predicted_covariances.defjvp(_differentiate_covariances, symbolic_zeros=True)
