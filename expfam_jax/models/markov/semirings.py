"""The forward recursion, on probabilities, on their logs or on maxima; and its reverse-mode sweep.

These give values only. `filters.py` attaches the derivatives.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.platforms import get_tuning
from ...backend.trees import Tree
from ...numerics.elementary import log
from ...numerics.recursions import MatrixRecursion, Recursion, Schedule, Step
from ..latent.states import reduce_first_axis


class ForwardPass(NamedTuple):
    """Weights of shape (states, steps), and a number for each step, in the recursion's own form."""

    predicted: Array  # Before the step's evidence.
    filtered: Array  # After it, divided by the step's normaliser.
    normalizers: Array
    following: Array  # The next step's `predicted`.


def replace_infinite(peak: Array) -> Array:
    """0 in place of −inf, so that subtracting `peak` from logs that are all −inf gives no NaN."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


@dataclasses.dataclass(frozen=True)
class ForwardRecursion(Recursion):
    """From the predicted weights of the states at one step to those at the next.

    A column holds the step's evidence for each state, and whether it is the last of its sequence.
    After a last step every weight is `one`. The default form of a weight is its log.
    """

    transitions: Array
    one: ClassVar[float] = 0.0

    @abc.abstractmethod
    def sum_first_axis(self, array: Array) -> Array: ...

    def multiply_entries(self, left: Array, right: Array) -> Array:
        return left + right

    def divide_entries(self, array: Array, total: Array) -> Array:
        return array - replace_infinite(total)

    def to_logs(self, weights: Array) -> Array:
        return weights

    def to_probs(self, weights: Array) -> Array:
        return jnp.exp(weights)

    def scale_weights(self, weights: Array, factors: Array) -> Array:
        """Multiply by `factors`, which are plain numbers."""
        return weights + jnp.log(factors)

    def apply_matrix(self, vector: Array, matrix: Array) -> Array:
        return self.apply_element(vector, matrix)

    def expand_transitions(self, state: Array) -> Array:
        """With any axis of lanes that `state` has."""
        return jnp.expand_dims(self.transitions, range(2, state.ndim + 1))

    def create_transition_factors(self, state: Array) -> Array:
        """Ones, whose gradient is the expected transitions in each lane, or in all of them."""
        return jnp.ones((len(state), *state.shape))

    def run_forward(self, schedule: Schedule, evidence: Array, is_last: Array) -> ForwardPass:
        initial = jnp.full(len(evidence), self.one)
        return schedule.scan_columns(self, initial, (evidence, is_last))[0]

    def run_backward(self, schedule: Schedule, forward: ForwardPass, is_last: Array) -> Tree:
        """The gradients of the log-normaliser in the logs of the evidence and the transitions."""
        initial = jnp.zeros(len(self.transitions)).at[0].set(1.0)
        columns = forward.filtered, is_last
        return schedule.scan_columns(_BackwardRecursion(self), initial, columns, True)

    @override
    def run_step(self, state: Array, column: Tree) -> Step:
        evidence, is_last = column
        joint = self.multiply_entries(state, evidence)
        filtered = self.divide_entries(joint, total := self.sum_first_axis(joint))
        following = self.apply_matrix(filtered, self.expand_transitions(state))
        following = jnp.where(is_last, self.one, following)
        return Step(following, ForwardPass(state, filtered, total, following))

    @override
    def create_element(self, column: Tree) -> Array:
        evidence, is_last = column
        matrix = jnp.where(is_last, self.one, self.transitions)
        return self.multiply_entries(evidence[:, None], matrix)

    @override
    def combine_elements(self, earlier: Array, later: Array) -> Array:
        product = jax.vmap(self.apply_element, (0, None))(earlier, later)
        return self.divide_entries(product, product.max())

    @override
    def apply_element(self, state: Array, element: Array) -> Array:
        return self.sum_first_axis(self.multiply_entries(state[:, None], element))


class MaxRecursion(ForwardRecursion):
    """The likeliest path to each state takes the place of the sum over paths."""

    @override
    def sum_first_axis(self, array: Array) -> Array:
        return array.max(0)


class LogRecursion(ForwardRecursion):
    """No state underflows, however unlikely it is."""

    @override
    def sum_first_axis(self, array: Array) -> Array:
        peak = jax.lax.stop_gradient(array.max(0))
        total = jnp.exp(array - replace_infinite(peak)).sum(0)
        return peak + jnp.log(jnp.where(total > 0, total, 1.0))


class ProbabilityRecursion(ForwardRecursion):
    one = 1.0

    @override
    def sum_first_axis(self, array: Array) -> Array:
        # Unrolled, the sum is fused with its uses, which keeps a loop's body short.
        return reduce_first_axis(jnp.add, jnp.sum, array) if array.ndim == 2 else array.sum(0)

    @override
    def multiply_entries(self, left: Array, right: Array) -> Array:
        return left * right

    @override
    def divide_entries(self, array: Array, total: Array) -> Array:
        return array / total

    @override
    def to_logs(self, weights: Array) -> Array:
        # An unreachable state has no gradient to pass on.
        return jnp.where(weights == 0, -jnp.inf, log(jnp.where(weights == 0, 1.0, weights)))

    @override
    def to_probs(self, weights: Array) -> Array:
        return weights

    @override
    def scale_weights(self, weights: Array, factors: Array) -> Array:
        return weights * factors

    @override
    def apply_matrix(self, vector: Array, matrix: Array) -> Array:
        if not self._is_product(vector):
            return self.apply_element(vector, matrix)
        return jnp.tensordot(matrix.reshape(self.transitions.shape), vector, (0, 0))

    @override
    def create_transition_factors(self, state: Array) -> Array:
        if self._is_product(state):
            return jnp.ones_like(self.expand_transitions(state))
        return super().create_transition_factors(state)

    def _is_product(self, state: Array) -> bool:
        """Whether a call of a matrix product is faster than a fused reduction."""
        tuning = get_tuning()
        limit = tuning.unrolled_axis_length if state.ndim == 1 else tuning.unrolled_lane_states
        return len(state) > limit


class _BackwardRecursion(MatrixRecursion):
    """Pulls a gradient back through each forward step, from the last step to the first.

    The gradient in a step's log-evidence is its smoothed probabilities, and that in the logs of the
    transitions is their expected counts. It sums to 1 at every step, so it cannot overflow.
    """

    def __init__(self, forward: ForwardRecursion) -> None:
        self.forward, self.size = forward, len(forward.transitions)

    @override
    def run_step(self, state: Array, column: Tree) -> Step:
        (filtered, is_last), forward = column, self.forward

        def predict_states(state_factors: Array, transition_factors: Array) -> Array:
            vector = forward.scale_weights(filtered, state_factors)
            matrix = forward.scale_weights(forward.expand_transitions(state), transition_factors)
            return forward.apply_matrix(vector, matrix)

        ones = jnp.ones(state.shape), forward.create_transition_factors(state)
        following, pull_back = jax.vjp(predict_states, *ones)
        gradient = jax.vjp(forward.to_logs, following)[1](jnp.where(is_last, 0.0, state))
        probs, counts = pull_back(*gradient)
        probs = jnp.where(is_last, forward.to_probs(filtered), probs)
        return Step(probs, probs, counts)
