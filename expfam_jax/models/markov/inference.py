"""The compiled methods of a hidden Markov model, over a batch of models and of sequences."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import Shape, broadcast_map
from ...backend.chunking import map_in_chunks
from ...backend.jaxprs import call_unless_differentiated
from ...backend.platforms import get_tuning
from ...backend.precision import jit_in_float64
from ...backend.trees import Tree, fill_nan_unless
from ...core.bound_family import BoundFamily
from ...data.observations import insert_batch_axes
from ...distributions.product import get_factors
from ...numerics import random
from ...numerics.recursions import Schedule
from ...numerics.schedules import choose_schedule
from ..latent.densities import compute_density_terms
from ..latent.distribution import Mixture
from ..latent.draws import draw_by_labels
from ..latent.missing import supports_missing_entries
from ..latent.mixing import Weights
from . import paths
from .chain import Chain, Potentials, create_chain, create_links, mark_active_steps
from .filters import Filter, Smoothing

# 2 to this power is more steps than a chain needs to take a transition of probability 1e-30.
_SQUARING_COUNT = 128


class Series(NamedTuple):
    """Each factor's observations and mask, with time first; and any masks of whole steps."""

    columns: list[Tree]
    masks: list[Tree]
    step_masks: list[Tree]


@dataclasses.dataclass(frozen=True)
class Element:
    """One model and one sequence."""

    method: Filter
    initial: Potentials
    transitions: Potentials
    evidence: Potentials
    is_observed: Array
    seeds: Array | None

    def _create_chain(self, is_active: Array) -> tuple[Chain, Schedule]:
        state_count, length = self.evidence.log_scale.shape
        links = create_links(jnp.arange(length) == 0, is_active)
        chain = create_chain(self.initial, self.transitions, self.evidence, links)
        return chain, choose_schedule(state_count, length)

    def _create_whole_chain(self) -> tuple[Chain, Schedule]:
        return self._create_chain(jnp.ones_like(self.is_observed))

    def _create_trimmed_chain(self) -> tuple[Chain, Schedule]:
        """Without the transitions after the last observation."""
        return self._create_chain(mark_active_steps(self.is_observed))

    def compute_log_prob(self) -> Array:
        return self.method.filter_chain(*self._create_trimmed_chain()).log_normalizer

    def filter_states(self) -> Array:
        _, probs, is_possible = self.method.filter_chain(*self._create_whole_chain())
        return fill_nan_unless(~mark_active_steps(~is_possible[::-1])[::-1], probs).T

    def _smooth_chain(self, chain: Chain, schedule: Schedule) -> Smoothing:
        methods = self.method.smooth_chain, self.method.differentiate_chain
        functions = (functools.partial(method, schedule=schedule) for method in methods)
        result = call_unless_differentiated(*functions, chain)
        return fill_nan_unless(result.log_normalizer > -jnp.inf, result)

    def smooth_states(self) -> Array:
        probs = self._smooth_chain(*self._create_whole_chain()).probs
        # The rounding errors of a long sequence accumulate in a factor that the states share.
        return (probs / (jnp.ones(len(probs)) @ probs)).T

    def count_transitions(self) -> Array:
        return self._smooth_chain(*self._create_trimmed_chain()).transition_counts

    def decode_states(self) -> Array:
        path = paths.decode_path(*self._create_trimmed_chain())
        return jnp.where(mark_active_steps(self.is_observed), path, paths.NO_STATE)

    def draw_paths(self) -> Array:
        draw = functools.partial(paths.draw_posterior_path, *self._create_whole_chain())
        return jnp.moveaxis(broadcast_map(draw, (self.seeds,), [0]), -1, 0)


def _convert_probs(probs: Array) -> Potentials:
    return Potentials.from_terms(Weights(probs).to_terms())


def _is_valid_chain(initial: Array, matrix: Array) -> Array:
    """Traced probabilities have not been checked."""
    return jnp.all(Weights.is_valid(matrix)) & Weights.is_valid(initial)


def _mask_factor(
    family: BoundFamily, x: Tree, mask: Array | None, is_observed: Array | None, batch_ndim: int
) -> tuple[Tree, Array | None]:
    """With all the batch axes, and so that no excluded value reaches a derivative."""
    is_entrywise = supports_missing_entries(family.spec)
    x = insert_batch_axes(x, batch_ndim, len(family.event_shape))
    mask = None if mask is None else insert_batch_axes(mask, batch_ndim, is_entrywise)
    if is_observed is None:
        return x, mask
    if is_entrywise:
        # A Gaussian's mask is costly, and any finite value is in its support.
        return jnp.where(is_observed[..., None], x, 0), mask
    return x, is_observed if mask is None else mask & is_observed


def _score_steps(first: Mixture, series: Series, batch_ndim: int) -> tuple[Potentials, Array]:
    """The evidence, of shape (steps, *batch, states), and whether each step is observed."""
    step_masks = [insert_batch_axes(mask, batch_ndim) for mask in series.step_masks]
    is_observed = functools.reduce(jnp.logical_and, step_masks) if step_masks else None
    factors = zip(get_factors(first.components), series.columns, series.masks, strict=True)
    columns, masks = zip(
        *(
            _mask_factor(f.family._bound, x, mask, is_observed, batch_ndim)
            for f, x, mask in factors
        ),
        strict=True,
    )
    terms = compute_density_terms(
        first.components, dict(enumerate(columns)), [*masks], first._free_total_factors
    )
    log_scale, factor = Potentials.from_terms(terms)
    if is_observed is None:
        return Potentials(log_scale, factor), jnp.ones(len(log_scale), bool)
    is_kept = is_observed[..., None]
    evidence = Potentials(jnp.where(is_kept, log_scale, 0.0), jnp.where(is_kept, factor, 1.0))
    return evidence, is_observed


def _choose_chunk_size(state_count: int, length: int, draw_count: int = 1) -> int:
    copy_count = choose_schedule(state_count, length).count_state_copies(state_count)
    width = state_count * copy_count * max(draw_count, 1)
    return max(get_tuning().chain_entries // (width * length), 1)


@jit_in_float64
def evaluate_sequences(
    first: Mixture,
    transition_matrix: Array,
    series: Series,
    key: Array | None,
    *,
    function: Callable[[Element], Array],
    method: Filter,
    batch_shape: Shape,
    has_time: bool = False,
    step_count: int = 0,
    draw_shape: Shape = (),
) -> Array:
    """`function` of each element. If its result `has_time`, that axis and any of draws come first.

    With a `step_count`, the result is for that many missing steps after the sequence.
    """
    evidence, is_observed = _score_steps(first, series, len(batch_shape))
    state_count, length = first.component_count, len(is_observed) + step_count

    def extend_steps(array: Array, fill: float) -> Array:
        padding = jnp.full((step_count, *array.shape[1:]), fill, array.dtype)
        return jnp.moveaxis(jnp.concatenate([array, padding]), 0, -1)

    shape = (*evidence.log_scale.shape[:-1], state_count)
    evidence = Potentials(
        extend_steps(jnp.broadcast_to(evidence.log_scale, shape), 0.0),
        extend_steps(jnp.broadcast_to(evidence.factor, shape), 1.0),
    )
    seeds = None if key is None else random.create_seeds(key, (*batch_shape, *draw_shape))

    def evaluate_element(
        initial: Array, matrix: Array, evidence: Potentials, *others: Tree
    ) -> Array:
        offset = jnp.where(_is_valid_chain(initial, matrix), 0.0, jnp.nan)
        evidence = evidence._replace(log_scale=evidence.log_scale + offset)
        chain = _convert_probs(initial), _convert_probs(matrix), evidence
        return function(Element(method, *chain, *others))

    args = first.weights, transition_matrix, evidence, extend_steps(is_observed, False), seeds
    event_ndims = [1, 2, 2, 2, 1, *[len(draw_shape)] * (key is not None)]
    chunk_size = _choose_chunk_size(state_count, length, math.prod(draw_shape))
    result = map_in_chunks(evaluate_element, args, event_ndims, chunk_size)
    if not has_time:
        return result
    axes = range(1 + len(draw_shape))
    return jnp.moveaxis(result, [len(batch_shape) + axis for axis in axes], axes)[-step_count:]


@jit_in_float64
def _draw_states(initial: Array, matrix: Array, key: Array, *, length: int, shape: Shape) -> Array:
    def draw_path(initial: Array, matrix: Array, seed: Array) -> Array:
        logs = _convert_probs(initial).logs, _convert_probs(matrix).logs
        path = paths.draw_prior_path(*logs, length, choose_schedule(len(initial), length), seed)
        return jnp.where(_is_valid_chain(initial, matrix), path, paths.NO_STATE)

    args = initial, matrix, random.create_seeds(key, shape)
    chunk_size = _choose_chunk_size(initial.shape[-1], length)
    return jnp.moveaxis(map_in_chunks(draw_path, args, [1, 2, 0], chunk_size), -1, 0)


@jax.jit(static_argnums=(3, 4, 5))
def draw_sequences(
    first: Mixture, matrix: Array, key: Array, length: int, shape: Shape, batch_shape: Shape
) -> tuple[Array, Array]:
    keys = jax.random.split(key, first.component_count + 1)
    states = _draw_states(first.weights, matrix, keys[-1], length=length, shape=shape + batch_shape)
    return states, draw_by_labels(
        states,
        first.components,
        keys[:-1],
        (*batch_shape, first.component_count),
        lambda component, key: component.sample(key, (length, *shape)),
    )


@jit_in_float64
def compute_stationary_probs(initial: Array, matrix: Array) -> Array:
    """By repeated squaring, which subtracts nothing and needs no unique stationary distribution."""

    def square_matrix(_: Array, matrix: Array) -> Array:
        return (square := matrix @ matrix) / square.sum(1, keepdims=True)

    def compute_limit(initial: Array, matrix: Array) -> Array:
        # Staying half of the time removes any period, and changes no long-run share.
        lazy = (matrix + jnp.eye(len(matrix))) / 2
        limit = lax.fori_loop(0, _SQUARING_COUNT, square_matrix, lazy)
        return fill_nan_unless(_is_valid_chain(initial, matrix), initial @ limit)

    return broadcast_map(compute_limit, (initial, matrix), [1, 2])
