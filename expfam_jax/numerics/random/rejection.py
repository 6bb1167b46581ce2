"""Rejection sampling that repeats only the rejected draws."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.chunking import map_row_chunks
from ...backend.platforms import get_tuning, insert_barrier, store_together
from ...backend.primitives import create_primitive, move_batch_axis
from ...backend.trees import Tree
from .streams import draw_bits

# From (seeds, *parameters) to draws. In a rejection sampler's attempt, NaN marks a rejected draw.
type Sampler = Callable[..., Array]

# Each group has a bit mask of its rejected draws, and retries the first of them in every round.
_GROUP_SIZE = 32
# Only NaN parameters cause this many retries.
_MAX_RETRY_COUNT = 200


class _Retries(NamedTuple):
    draws: Array  # A rejected draw holds the bits of its seed, so that no seeds are stored.
    pending: Array  # For each group, the bit mask.
    retry_count: Array  # For each group, that of its first pending draw.


def _retry_rejected(attempt: Sampler, seeds: Array, *parameters: Array) -> Array:
    draws, size = insert_barrier(attempt(seeds, *parameters)), len(seeds)
    is_rejected = jnp.isnan(draws)
    draws = jnp.where(is_rejected, seeds.view(np.float64), draws)
    draws, is_rejected = store_together((draws, is_rejected))
    groups = jnp.pad(is_rejected, (0, -size % _GROUP_SIZE)).reshape(-1, _GROUP_SIZE)
    pending = (groups << jnp.arange(_GROUP_SIZE, dtype=np.uint32)).sum(1, dtype=np.uint32)

    def retry_first(state: _Retries) -> _Retries:
        first = state.pending & -state.pending
        index = _GROUP_SIZE * jnp.arange(len(first)) + lax.population_count(first - 1)
        index = jnp.where(first != 0, index, size)
        seed, *selected = (
            a.at[index].get(mode="clip") if a.ndim else a for a in (state.draws, *parameters)
        )
        new = attempt(draw_bits(~seed.view(np.uint64), state.retry_count), *selected)
        is_done = ~jnp.isnan(new) | (state.retry_count > _MAX_RETRY_COUNT)
        return _Retries(
            state.draws.at[index].set(jnp.where(is_done, new, seed), mode="drop"),
            jnp.where(is_done, state.pending ^ first, state.pending),
            jnp.where(is_done, 0, state.retry_count + 1),
        )

    initial = _Retries(draws, pending, jnp.zeros_like(pending))
    return lax.while_loop(lambda state: state.pending.any(), retry_first, initial).draws


def _draw_in_chunks(seeds: Array, *parameters: Array, function: Sampler) -> Array:
    def draw_chunk(seeds: Array, *chunks: Array) -> Array:
        remaining = iter(chunks)
        return function(seeds, *(next(remaining) if p.ndim else p for p in parameters))

    tuning = get_tuning()
    is_split = seeds.size > tuning.min_split_size
    chunk_size = min(tuning.sampler_draws, -(-seeds.size // 2) if is_split else seeds.size)
    arrays = [seeds.ravel(), *(p.ravel() for p in parameters if p.ndim)]
    return map_row_chunks(draw_chunk, arrays, chunk_size).reshape(seeds.shape)


def _batch_draws(
    size: int, inputs: Sequence[Array], axes: Sequence[int | None], *, function: Sampler
) -> tuple[Array, int]:
    seeds = move_batch_axis(inputs[0], axes[0], size)

    def align_parameter(parameter: Array, axis: int | None) -> Array:
        if axis is None:
            return parameter
        moved = jnp.moveaxis(parameter, axis, 0)
        return moved if moved.ndim > 1 else moved.reshape(-1, *(1,) * (seeds.ndim - 1))

    return draw_batch(function, seeds, *map(align_parameter, inputs[1:], axes[1:], strict=True)), 0


# It receives the whole batch under `vmap`. A parameter is a scalar, or has the shape of the seeds.
_draw_batch_p = create_primitive(
    "each_draw",
    _draw_in_chunks,
    lambda seeds, *_, **__: seeds.update(dtype=np.dtype(float)),
    _batch_draws,
)


def draw_batch(sampler: Sampler, seeds: Array, *parameters: Array) -> Array:
    """`sampler(seeds, *parameters)` on flat chunks of the whole batch, with no derivative.

    A parameter that all draws share stays a scalar.
    """
    if not seeds.size:
        return jnp.zeros(seeds.shape)
    frozen = (lax.stop_gradient(jnp.asarray(p, float)) for p in parameters)
    full = (p.reshape(()) if p.size == 1 else jnp.broadcast_to(p, seeds.shape) for p in frozen)
    return _draw_batch_p.bind(seeds, *full, function=sampler)


def batch_unless_differentiated(sampler: Sampler) -> Sampler:
    """A decorator that runs `sampler` through `draw_batch`, except while it is differentiated."""

    @jax.custom_jvp
    def draw_values(seeds: Array, *parameters: Array) -> Array:
        return draw_batch(sampler, seeds, *parameters)

    @draw_values.defjvp
    def compute_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        return jax.jvp(functools.partial(sampler, primals[0]), primals[1:], tangents[1:])

    return functools.wraps(sampler)(lambda *args: draw_values(*args))


def draw_until_accepted(attempt: Sampler, seeds: Array, *parameters: Array) -> Array:
    """For each draw, the first `attempt(seeds, *parameters)` that is not NaN."""
    return draw_batch(functools.partial(_retry_rejected, attempt), seeds, *parameters)
