"""The latent states: their distribution, their posterior given the scores, and their M-step."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol, Self, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.event_ndims import Vectors
from ...backend.platforms import get_tuning, prevent_recompute
from ...backend.reductions import mark_argmax
from ...backend.trees import Tree, pytree
from ...numerics.elementary import log
from ...numerics.special import logsumexp
from ...solver.objective import BOUNDARY_OFFSET
from .coordinates import ResolvedPoint

# A smaller probability of a state is reported as 0.
MIN_PROBABILITY = 1e-12


class StateStatistics(NamedTuple):
    """Expected counts, which add over chunks of rows."""

    counts: Array  # Each state's total responsibility.
    others: Tree = None  # Anything else that the M-step needs, such as counts of transitions.


class StatePosterior(NamedTuple):
    log_likelihood: Array
    responsibilities: Array  # Of shape (states, rows), multiplied by the rows' weights.
    statistics: StateStatistics


class StatePrior(Protocol):
    """A conjugate prior on the parameters of `LatentStates`. It is a `pytree` class."""

    def is_valid(self) -> Array: ...

    def add_counts(self, statistics: StateStatistics) -> StateStatistics: ...

    def compute_log_density(self, point: Tree) -> Array:
        """Up to a constant."""


class PosteriorSolver(Protocol):
    """Conditions the states of a chunk of rows on their scores. It is a `pytree` class."""

    def arrange_rows(self, array: Array, padding_mode: str = "edge") -> Array:
        """Put a last axis of rows in the order of `compute_posterior`, which may pad it."""
        return array

    def restore_rows(self, array: Array) -> Array:
        """The inverse of `arrange_rows`."""
        return array

    def compute_posterior(self, point: Tree, scores: Array, weights: Array) -> StatePosterior: ...


class LatentStates(Protocol):
    """The distribution of the rows' states. An implementation is a `pytree` class.

    Its leaves are data with an axis of rows, such as labels, and are chunked along with the
    observations. Its parameters are a `point`: a pytree of logits. `scores` are the log-densities
    of the rows under each state, of shape (states, rows), up to a constant in each row. Rows of
    weight 0 do not count, and may be padding.
    """

    # The restarts are seeded from a sample of runs of this many consecutive rows.
    seed_run_length: ClassVar[int] = 1

    @property
    def row_group_size(self) -> int:
        """Groups of this many rows are independent, and a chunk holds whole groups."""
        return 1

    @property
    def min_chunk_rows(self) -> int:
        """With fewer rows in a chunk, `compute_posterior` is slow."""
        return 1

    def count_extra_arrays(self, state_count: int) -> int:
        """How many more arrays shaped like `scores` the posterior holds than a mixture's does."""
        return 0

    def prepare_chunk(self, weights: Array, state_count: int) -> PosteriorSolver:
        """Do the work on one chunk that no E-step repeats."""

    def create_statistics(self, responsibilities: Array) -> StateStatistics:
        """The statistics to start from, for `responsibilities` of shape (rows, states)."""

    def estimate_point(self, statistics: StateStatistics) -> Tree:
        """The M-step."""

    def compute_expected_log_prob(self, point: Tree, statistics: StateStatistics) -> Array:
        """The expected log-probability of the states, which `estimate_point` maximises."""

    def compute_log_likelihood(self, point: Tree, row_scores: Array, weights: Array) -> Array:
        """The log-likelihood alone, for derivatives. `row_scores` has shape (rows, states)."""

    def estimate_log_weights(self, point: Tree, counts: Array) -> Array:
        """Each state's marginal log-probability, up to a common constant."""

    def resolve_point(self, point: Tree, statistics: StateStatistics) -> ResolvedPoint:
        """Its `values` are a dict of the parameters. `statistics` include any prior's counts."""

    def count_parameters(self, point: Tree) -> Array | float:
        """The number of independent parameters."""

    def permute_states(self, tree: Tree, order: Array) -> Tree:
        """Reorder a point or its statistics, in which every axis runs along the states."""
        return jax.tree.map(lambda leaf: leaf[jnp.ix_(*[order] * leaf.ndim)], tree)

    def transform_features(self, features: Array, restart: Array) -> Array:
        """The features that a restart clusters, of shape (features, rows)."""
        return features

    def mark_valid_rows(self) -> Array:
        return jnp.array(True)

    def exclude_rows(self, is_valid: Array) -> Self:
        """These states, once the rows that are not `is_valid` have been replaced."""
        return self


def reduce_first_axis(
    operation: Callable[[Array, Array], Array], reduction: Callable[..., Array], array: Array
) -> Array:
    """`reduction(array, 0)`. A short axis is unrolled with `operation`, so that it is fused."""
    if len(array) > get_tuning().unrolled_component_count:
        return reduction(array, 0)
    return functools.reduce(operation, jnp.unstack(array))


def estimate_logits(counts: Array) -> Array:
    """The logs of the shares along a last axis. None is −inf, so that EM can raise it again."""
    return log(jnp.maximum(counts / counts.sum(-1, keepdims=True), BOUNDARY_OFFSET))


def resolve_logits(logits: Array) -> ResolvedPoint:
    """A vector of probabilities. The largest is not free, since their sum is 1."""
    probs = jax.nn.softmax(logits)
    is_zero = probs < MIN_PROBABILITY
    return ResolvedPoint(jnp.where(is_zero, 0.0, probs), is_zero, ~mark_argmax(probs) & ~is_zero)


@jax.custom_jvp
def _mask_unweighted(joint: Array, weights: Array) -> Array:
    """Zeros in the rows of weight 0. A derivative in such a weight keeps a finite row."""
    return jnp.where(weights > 0, joint, 0.0)


@_mask_unweighted.defjvp
def _mask_unweighted_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    joint, weights = primals
    is_kept = (weights > 0) | jnp.isfinite(joint.max(0))
    return jnp.where(is_kept, joint, 0.0), jnp.where(is_kept, tangents[0], 0.0)


@pytree
class IndependentStates(LatentStates, PosteriorSolver):
    """A mixture: each row's state is drawn independently. The point is the log-weights."""

    def _mask_impossible(self, joint: Array) -> Array:
        return joint

    def _marginalize_row(self, joint: Array) -> Array:
        return logsumexp(joint)

    @override
    def prepare_chunk(self, weights: Array, state_count: int) -> Self:
        return self

    @override
    def compute_posterior(self, point: Array, scores: Array, weights: Array) -> StatePosterior:
        joint = self._mask_impossible(jax.nn.log_softmax(point)[:, None] + scores)
        joint = _mask_unweighted(joint, weights)
        peak = prevent_recompute(lax.stop_gradient(reduce_first_axis(jnp.maximum, jnp.max, joint)))
        terms = jnp.exp(joint - peak)
        total = reduce_first_axis(jnp.add, jnp.sum, terms)
        scale = weights / total
        log_likelihood = weights @ (peak + log(total))
        return StatePosterior(log_likelihood, terms * scale, StateStatistics(terms @ scale))

    @override
    def create_statistics(self, responsibilities: Array) -> StateStatistics:
        return StateStatistics(responsibilities.sum(0))

    @override
    def estimate_point(self, statistics: StateStatistics) -> Array:
        return estimate_logits(statistics.counts)

    @override
    def compute_expected_log_prob(self, point: Array, statistics: StateStatistics) -> Array:
        return statistics.counts @ jax.nn.log_softmax(point)

    @override
    def compute_log_likelihood(self, point: Array, row_scores: Array, weights: Array) -> Array:
        def compute_term(states: IndependentStates, scores: Array, weight: Array) -> Array:
            value = states._marginalize_row(jax.nn.log_softmax(point) + scores)
            return weight * jnp.where(jnp.isfinite(value) | (weight > 0), value, 0.0)

        return jnp.ones(len(weights)) @ jax.vmap(compute_term)(self, row_scores, weights)

    @override
    def estimate_log_weights(self, point: Array, counts: Array) -> Array:
        return point

    @override
    def resolve_point(self, point: Array, statistics: StateStatistics) -> ResolvedPoint:
        resolved = resolve_logits(point)
        return resolved._replace(values={"weights": resolved.values})

    @override
    def count_parameters(self, point: Array) -> float:
        return len(point) - 1.0


@pytree
class ObservedStates(IndependentStates):
    """A classifier: each row's state is its label. A negative label is missing."""

    labels: Vectors

    @override
    def _mask_impossible(self, joint: Array) -> Array:
        return jnp.where(self.labels == jnp.arange(len(joint))[:, None], joint, -jnp.inf)

    @override
    def _marginalize_row(self, joint: Array) -> Array:
        return joint[self.labels.astype(int)]

    @override
    def mark_valid_rows(self) -> Array:
        return self.labels >= 0
