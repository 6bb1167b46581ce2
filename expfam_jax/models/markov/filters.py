"""The log-partition function of a Markov chain over its paths, and the posterior from its gradient.

A filter first runs the forward recursion for its values alone. With the normalisers of that run
held constant, the recursion is linear, and so gives the derivatives of any order.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.jaxprs import call_unless_differentiated
from ...backend.platforms import insert_barrier
from ...backend.trees import Tree, attach_derivative, is_traced
from ...numerics.elementary import log
from ...numerics.implicit import attach_implicit_jvp
from ...numerics.recursions import Schedule, solve_linear_recursion
from ..latent.states import reduce_first_axis
from .chain import MAX_LOG_GAIN, Chain, Potentials
from .semirings import (
    ForwardPass,
    ForwardRecursion,
    LogRecursion,
    ProbabilityRecursion,
    replace_infinite,
)

# A product of three such numbers does not underflow, and each one dwarfs anything that does. With
# no smaller transition, no predicted probability is smaller either.
_MIN_SCALED_PROBABILITY = 1e-100


class Filtering(NamedTuple):
    log_normalizer: Array
    probs: Array  # Of shape (states, steps).
    is_possible: Array  # False at a step that has no probability, given the earlier ones.


class Smoothing(NamedTuple):
    log_normalizer: Array
    probs: Array  # Of shape (states, steps).
    transition_counts: Array


class _Run(NamedTuple):
    """The forward recursion's values."""

    chain: Chain  # The largest evidence at each step is 1.
    schedule: Schedule
    recursion: ForwardRecursion
    forward: ForwardPass
    increments: Array  # Each step's term of the log-normaliser.


class _Linearization(NamedTuple):
    """A recursion x[t + 1] = apply(shared, x[t], inputs[t]), and its solution."""

    states: Array
    shared: Tree
    inputs: Tree
    gains: Array  # The filtered weights are `gains * states`.
    bounds: Array | None


def _sum_steps(array: Array) -> Array:
    # A CPU runs a product faster than a reduction.
    return array @ jnp.ones(len(array))


class Filter(abc.ABC):
    """A way to evaluate the forward recursion."""

    @abc.abstractmethod
    def filter_chain(self, chain: Chain, schedule: Schedule) -> Filtering:
        """The result has derivatives of any order."""

    @abc.abstractmethod
    def smooth_chain(self, chain: Chain, schedule: Schedule) -> Smoothing:
        """The gradient of the log-normaliser in the log-potentials, with no further derivative."""

    def refine_schedule(self, schedule: Schedule, length: int) -> Schedule:
        """The fastest for `smooth_chain`, where the cost of interleaving columns is amortised."""
        return schedule

    def differentiate_chain(self, chain: Chain, schedule: Schedule) -> Smoothing:
        """The result of `smooth_chain`, in a slower form that has derivatives."""

        def compute_log_normalizer(evidence: Array, transitions: Array) -> Array:
            tilted = chain._replace(
                transitions=chain.transitions._replace(log_scale=transitions),
                evidence=chain.evidence._replace(log_scale=evidence),
            )
            return self.filter_chain(tilted, schedule).log_normalizer

        differentiate = jax.value_and_grad(compute_log_normalizer, (0, 1))
        value, gradients = differentiate(chain.evidence.log_scale, chain.transitions.log_scale)
        return Smoothing(value, *gradients)


class _SemiringFilter(Filter):
    """In the abstract methods, the largest evidence at each step is 1."""

    recursion_type: ClassVar[type[ForwardRecursion]]

    @abc.abstractmethod
    def _convert_potentials(self, potentials: Potentials) -> Array:
        """The weights in the form of `recursion_type`."""

    @abc.abstractmethod
    def _linearize_chain(self, chain: Chain, forward: ForwardPass) -> _Linearization: ...

    @abc.abstractmethod
    def _apply_step(self, shared: Tree, states: Array, inputs: Tree) -> Array:
        """For one step, or for all of them along a last axis."""

    def run_forward(self, chain: Chain, schedule: Schedule) -> _Run:
        chain, peaks = chain.remove_peaks()
        transitions, evidence, is_last = lax.stop_gradient(chain)
        recursion = self.recursion_type(self._convert_potentials(transitions))
        # An exponential that is fused with the loop's transposition is not vectorised.
        weights = insert_barrier(self._convert_potentials(evidence))
        forward = recursion.run_forward(schedule, weights, is_last)
        return _Run(
            chain, schedule, recursion, forward, recursion.to_logs(forward.normalizers) + peaks
        )

    def read_filtering(self, run: _Run) -> Filtering:
        probs = run.recursion.to_probs(run.forward.filtered)
        return Filtering(_sum_steps(run.increments), probs, run.increments > -jnp.inf)

    def read_smoothing(self, run: _Run) -> Smoothing:
        gradients = run.recursion.run_backward(run.schedule, run.forward, run.chain.is_last)
        return Smoothing(_sum_steps(run.increments), *gradients)

    @override
    def filter_chain(self, chain: Chain, schedule: Schedule) -> Filtering:
        run = self.run_forward(chain, schedule)
        linear, result = self._linearize_chain(run.chain, run.forward), self.read_filtering(run)

        def compute_residual(args: Tree, states: Array) -> Array:
            # The next state is left out, since only the derivative in `args` is taken.
            shared, inputs, _ = args
            return -self._apply_step(shared, states, inputs)

        def solve_recursion(args: Tree, _: Array, offsets: Array) -> Array:
            shared, inputs, bounds = args
            apply = functools.partial(self._apply_step, shared)
            return solve_linear_recursion(schedule, apply, inputs, offsets, bounds)

        args = linear.shared, linear.inputs, linear.bounds
        states = attach_implicit_jvp(compute_residual, solve_recursion, linear.states, args)
        totals = reduce_first_axis(jnp.add, jnp.sum, weights := linear.gains * states)
        totals = jnp.where(totals > 0, totals, 1.0)
        value, probs = attach_derivative(
            (result.log_normalizer, result.probs),
            (_sum_steps(log(jnp.where(chain.is_last, totals, 1.0))), weights / totals),
        )
        return Filtering(value, probs, result.is_possible)

    @override
    def smooth_chain(self, chain: Chain, schedule: Schedule) -> Smoothing:
        return self.read_smoothing(self.run_forward(chain, schedule))


@dataclasses.dataclass(frozen=True)
class ScaledFilter(_SemiringFilter):
    """On probabilities, which are normalised at each step. No transition may be tiny."""

    recursion_type = ProbabilityRecursion

    @override
    def refine_schedule(self, schedule: Schedule, length: int) -> Schedule:
        return schedule.assume_contractive(length)

    @override
    def _convert_potentials(self, potentials: Potentials) -> Array:
        return potentials.compute_values()

    @override
    def _linearize_chain(self, chain: Chain, forward: ForwardPass) -> _Linearization:
        gains = chain.evidence.compute_values() / forward.normalizers
        matrix, inputs = chain.transitions.compute_values(), jnp.where(chain.is_last, 0.0, gains)
        return _Linearization(forward.predicted, matrix, inputs, gains, None)

    @override
    def _apply_step(self, shared: Array, states: Array, inputs: Array) -> Array:
        return jnp.tensordot(shared, states * inputs, (0, 0))


@dataclasses.dataclass(frozen=True)
class LogFilter(_SemiringFilter):
    """On logs, for any transitions. A state of the linear recursion is 1, or 0 if unreachable."""

    recursion_type = LogRecursion

    @override
    def _convert_potentials(self, potentials: Potentials) -> Array:
        return potentials.logs

    @override
    def _linearize_chain(self, chain: Chain, forward: ForwardPass) -> _Linearization:
        transitions, evidence, is_last = chain
        is_reachable = forward.predicted > -jnp.inf
        log_scale = replace_infinite(forward.predicted) + evidence.log_scale
        gains = Potentials(log_scale - replace_infinite(forward.normalizers), evidence.factor)
        # Each step is normalised afresh, since the rounding of large logs would accumulate.
        joint = jnp.where(is_reachable, gains.logs, -jnp.inf)[:, None] + transitions.logs[..., None]
        peaks = replace_infinite(joint.max(0))
        totals = jnp.maximum(jnp.exp(joint - peaks).sum(0), 1.0)
        factor = jnp.broadcast_to(gains.factor, is_reachable.shape)
        inputs = gains.log_scale, factor, peaks, jnp.where(is_last, 0.0, 1 / totals)
        bounds = jnp.where(is_reachable, jnp.inf, np.exp(MAX_LOG_GAIN))
        states = 1.0 * is_reachable
        return _Linearization(states, transitions, inputs, gains.compute_values(), bounds)

    @override
    def _apply_step(self, shared: Potentials, states: Array, inputs: Tree) -> Array:
        log_gains, factor, peaks, scales = inputs
        log_scale, matrix_factor = (
            jnp.expand_dims(a, range(a.ndim, a.ndim + states.ndim - 1)) for a in shared
        )
        matrix = Potentials(log_gains[:, None] + log_scale - peaks, matrix_factor)
        return ((states * factor)[:, None] * matrix.compute_values()).sum(0) * scales


def _is_zero_or_large(logs: Array) -> Array:
    return (logs == -jnp.inf) | (logs >= np.log(_MIN_SCALED_PROBABILITY))


def _has_tiny_transition(chain: Chain) -> Array:
    return (chain.transitions.logs < np.log(_MIN_SCALED_PROBABILITY)).any()


def _shows_underflow_risk(run: _Run) -> Array:
    """False if each step's predictions dwarf any underflow, or come from products that had none."""
    transitions, evidence, _ = run.chain
    following = run.forward.following
    is_large = following >= _MIN_SCALED_PROBABILITY
    is_exact = (is_large | (following == 0)) & _is_zero_or_large(evidence.logs)
    is_large, is_exact = (
        reduce_first_axis(jnp.logical_and, jnp.all, a) for a in (is_large, is_exact)
    )
    is_exact &= _is_zero_or_large(transitions.logs).all()
    return ~jnp.all((is_large | is_exact) & (run.forward.normalizers >= _MIN_SCALED_PROBABILITY))


@dataclasses.dataclass(frozen=True)
class AdaptiveFilter(Filter):
    """Uses probabilities, and repeats the work on logs if those may have been inaccurate."""

    def _run_checked(
        self, chain: Chain, schedule: Schedule, finish: Callable[[_SemiringFilter, _Run], Tree]
    ) -> Tree:
        def run_on_logs() -> Tree:
            return finish(LogFilter(), LogFilter().run_forward(chain, schedule))

        run = ScaledFilter().run_forward(chain, schedule)
        is_doubtful = _has_tiny_transition(chain)
        is_doubtful &= schedule.may_have_underflowed(_shows_underflow_risk(run))
        return lax.cond(unvmap_any(is_doubtful), run_on_logs, lambda: finish(ScaledFilter(), run))

    @override
    def filter_chain(self, chain: Chain, schedule: Schedule) -> Filtering:
        def compute_values(chain: Chain) -> Filtering:
            return self._run_checked(chain, schedule, _SemiringFilter.read_filtering)

        def compute_with_derivatives(chain: Chain) -> Filtering:
            # Only logs bound the derivative in a probability of 0. Without the checkpoint, their
            # residuals would be filled whichever branch runs.
            run_on_logs = jax.checkpoint(
                lambda: LogFilter().filter_chain(chain, schedule), prevent_cse=False
            )
            run_scaled = functools.partial(ScaledFilter().filter_chain, chain, schedule)
            return lax.cond(unvmap_any(_has_tiny_transition(chain)), run_on_logs, run_scaled)

        return call_unless_differentiated(compute_values, compute_with_derivatives, chain)

    @override
    def smooth_chain(self, chain: Chain, schedule: Schedule) -> Smoothing:
        return self._run_checked(chain, schedule, _SemiringFilter.read_smoothing)


def choose_filter(transition_matrix: Array) -> Filter:
    """The filter that compiles fastest, of those that are exact for this batch of matrices."""
    if is_traced(transition_matrix):
        return AdaptiveFilter()
    is_tiny = np.asarray(transition_matrix, float) < _MIN_SCALED_PROBABILITY
    return AdaptiveFilter() if is_tiny.any() else ScaledFilter()
