"""Replicate data sets: running them a chunk at a time, drawing them from a fit, and refitting them.

An eager call loops over the chunks in Python, so that it shows progress and Ctrl-C stops it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
lazy from tqdm.auto import tqdm

from ..backend.batching import Shape
from ..backend.placement import iterate_with_lookahead
from ..backend.platforms import find_platform, get_platform, get_tuning
from ..backend.precision import FLOAT64, Float64Value, jit_in_float64
from ..backend.threads import can_use_threads, map_in_threads
from ..backend.trees import Tree, is_traced, is_transformed, pytree, static_field
from ..core.bound_family import BoundFamily
from ..core.inspection import get_series_chunk_size
from ..data.dataset import read_dataset
from ..data.observations import Observations, insert_batch_axes
from ..data.statistics import RowLayout, reduce_observations
from ..derived.censoring import CensoredValue
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..estimation.estimates import FitOutput, compute_fit_output
from ..estimation.fitting import fit
from ..estimation.results import Fit
from ..estimation.summaries import Summary
from ..inputs.conversion import DataLike, read_count
from ..inputs.messages import describe_argument, describe_index
from ..inputs.validation import find_first_failure
from ..numerics import random
from ..priors.prior import Prior
from ..solver.score_adjustments import ScoreAdjustment
from ..solver.search import SolverOptions

PROGRESS_DELAY_SECONDS = 3.0
# The limit for a bootstrap or a test. More would not change the third digit of any result.
MAX_REPLICATIONS = 10**8
# The limit on one replicate's data, and on a bootstrap's stored estimates: 4 GiB in float64.
MAX_ENTRIES = 2**29
# A chunk of at least this length is rounded up to the multiple, so that it vectorises.
_MIN_ROUNDED_LENGTH, _LENGTH_MULTIPLE = 256, 16


@pytree
class Chunk:
    """The replicates from index `first`. Those from index `end` on are padding."""

    key: Array
    first: ArrayLike
    end: ArrayLike
    length: int = static_field()

    def derive_keys(self) -> Array:
        """Derive each replicate's key from its index, so that it does not depend on the chunks."""
        indices = self.first + jnp.arange(self.length, dtype=np.int32)
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, indices)

    def get_mask(self) -> Array:
        """Flag the replicates that are not padding."""
        return jnp.arange(self.length, dtype=np.int32) < jnp.subtract(self.end, self.first)


class Schedule(NamedTuple):
    """How a run is split into chunks, and how its progress is shown."""

    key: Array
    replications: int
    chunk_length: int
    description: str
    shows_progress: bool
    thread_count: int

    @property
    def starts(self) -> range:
        return range(0, self.replications, self.chunk_length)

    def get_chunk(self, first: ArrayLike) -> Chunk:
        return Chunk(self.key, first, np.int32(self.replications), self.chunk_length)

    def iterate_results(self, compute: Callable[[Chunk], Tree]) -> Iterator[Tree]:
        """Yield `compute(chunk)` for each chunk of an eager call, and show the progress."""

        def start_chunk(first: int) -> Tree:
            result = compute(self.get_chunk(np.int32(first)))
            return jax.block_until_ready(result) if thread_count > 1 else result

        thread_count = min(self.thread_count, len(self.starts))
        # Waiting for the previous chunk keeps the bar accurate, while this one is queued.
        queued = iterate_with_lookahead(map_in_threads(start_chunk, self.starts, thread_count))
        results = map(jax.block_until_ready, queued)
        # The first chunk compiles, so the progress bar starts after it.
        yield next(results)
        if len(self.starts) == 1:
            return
        with tqdm(
            desc=self.description,
            total=self.replications,
            delay=PROGRESS_DELAY_SECONDS,
            disable=not self.shows_progress,
            unit=" replicates",
            unit_scale=True,
            leave=False,
        ) as bar:
            for result in results:
                bar.update(self.chunk_length)
                yield result

    def fold_chunks(
        self, compute: Callable[[Chunk], Tree], combine: Callable[[Tree, Tree], Tree]
    ) -> Tree:
        """Reduce the chunks' results by `combine`, whose identity is zeros.

        In an eager call it receives NumPy arrays.
        """
        if not is_transformed():
            results = map(jax.device_get, self.iterate_results(compute))
            with np.errstate(all="ignore"):
                return functools.reduce(combine, results)
        compute_chunk = jax.jit(lambda first: compute(self.get_chunk(first)))
        zeros = jax.tree.map(jnp.zeros_like, compute_chunk.eval_shape(np.int32(0)))
        starts = jnp.arange(len(self.starts), dtype=np.int32) * np.int32(self.chunk_length)
        return lax.scan(lambda total, i: (combine(total, compute_chunk(i)), None), zeros, starts)[0]

    def concatenate_chunks(self, compute: Callable[[Chunk], Tree]) -> Tree:
        """Concatenate the chunks' results along a first axis of replicates."""
        count = self.replications
        if is_transformed():
            compute_chunk = jax.checkpoint(lambda first: compute(self.get_chunk(first)))
            stacks = lax.map(compute_chunk, np.array(self.starts, np.int32))
            return jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:])[:count], stacks)

        def join_leaves(*parts: Array) -> Array:
            # A device would compile a program for each number of chunks, so the host joins them.
            joined = np.concatenate(jax.device_get(parts))[:count]
            is_committed = getattr(parts[0], "committed", False)
            return jax.device_put(joined, parts[0].sharding if is_committed else None)

        return jax.tree.map(join_leaves, *self.iterate_results(compute))


def count_chunk_threads(inputs: Tree) -> int:
    """Count the chunks that an eager function of `inputs` should compute at once."""
    has_threads = can_use_threads(inputs)
    return find_platform(jax.tree.leaves(inputs)).get_thread_count() if has_threads else 1


def read_replications(value: int) -> int:
    if (count := read_count(value, "replications")) > MAX_REPLICATIONS:
        raise ValueError(f"replications must be at most {MAX_REPLICATIONS:,}, but is {count:,}.")
    return count


def check_entries(entry_count: int, cause: str, remedy: str) -> None:
    """Raise if `entry_count` numbers would exhaust memory. `cause` names the argument at fault."""
    if entry_count > MAX_ENTRIES:
        raise ValueError(
            f"{cause} needs {entry_count:,} numbers in memory at once, and the limit is "
            f"{MAX_ENTRIES:,}. {remedy}"
        )


def choose_chunk_length(replications: int, width: int, limit: int | None = None) -> int:
    """Choose the length of nearly equal chunks, for replicates of `width` numbers each."""
    max_length = min(get_tuning().replicate_entries // max(width, 1), limit or replications)
    chunk_count = -(-replications // max(max_length, 1))
    if chunk_count > 1:
        chunk_count += -chunk_count % get_platform().get_thread_count()
    length = -(-replications // chunk_count)
    return length if length < _MIN_ROUNDED_LENGTH else length + -length % _LENGTH_MULTIPLE


class ObservedFit(NamedTuple):
    """A fit, and its data in the layout of a replicate.

    Attributes:
        data: float64 `Observations`, with the axis of observations first and then one axis for each
            batch axis of the fit. Any mask is folded into the weights.
        draw_count: the length of a parametric replicate; None if it depends on traced weights.
        source: the data as they were passed, and their axis of observations.
    """

    fit: Fit
    data: Float64Value
    row_count: int
    draw_count: int | None
    source: tuple[Observations, int]

    @property
    def is_censored(self) -> bool:
        return isinstance(self.data.value.x, CensoredValue)

    def choose_chunk_length(self, replications: int, row_count: int, limit: int | None) -> int:
        """For replicates of `row_count` observations. A chunk has at most about `limit` in all."""
        family, fit_count = self.fit.family._bound, max(self.fit.status.size, 1)
        # A chunk of slow fits is short too, so that an interrupt takes effect promptly.
        limits = [(get_series_chunk_size(family) or replications * fit_count) // fit_count + 1]
        limits += [limit // (row_count * fit_count) + 1] if limit else []
        width = row_count * fit_count * math.prod(family.event_shape)
        return choose_chunk_length(replications, width, min(limits))


def fit_observed_data(
    family: Family,
    x: DataLike,
    axis: int,
    weights: DataLike | None = None,
    where: DataLike | None = None,
    prior: object = None,
    bias_reduction: bool | str = False,
) -> ObservedFit:
    if not isinstance(family, Family):
        raise TypeError(
            f"family must be one family, such as ef.Gamma, not {describe_argument(family)}. "
            "For a product, pass each factor in turn."
        )
    if isinstance(x, Summary | Iterator):
        raise TypeError("x must hold the observations themselves, and not a summary or a stream.")
    result = fit(family, x, axis, weights, where, prior=prior, bias_reduction=bias_reduction)
    _, data, axis = read_dataset(family, x, axis, weights, where).read_observations(result.family)
    if not (row_count := data.x.shape[axis]):
        raise ValueError("x has no observations.")
    draw_count: int | None = row_count
    if weights is not None:
        rounds_to_one = (result.count > 0) & (result.count < 1.5)
        if (index := find_first_failure(~rounds_to_one)) is not None:
            raise ValueError(
                "weights are frequencies, but they sum to a single observation"
                f"{describe_index(index)}. Scale them so that they sum to the sample size."
            )
        draw_count = _count_draws(data, axis, row_count)
    event_ndim = len(result.family._bound.event_shape)
    arranged = _move_rows_first(data, axis=axis, batch=result.status.shape, event_ndim=event_ndim)
    return ObservedFit(result, arranged, row_count, draw_count, (data, axis))


@jit_in_float64
def _move_rows_first(
    data: Observations, *, axis: int, batch: Shape, event_ndim: int
) -> Float64Value:
    def move_axis(array: Tree, event_ndim: int) -> Tree:
        moved = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), array)
        return insert_batch_axes(moved, len(batch), event_ndim)

    x = move_axis(data.x, event_ndim).astype(float)
    if data.weights is None and data.mask is None:
        return Float64Value(Observations(x, None, None))
    weights = 1.0 if data.weights is None else move_axis(data.weights, 0).astype(float)
    weights = weights if data.mask is None else jnp.where(move_axis(data.mask, 0), weights, 0.0)
    return Float64Value(Observations(x, jnp.broadcast_to(weights, (len(x), *batch)), None))


def _count_draws(data: Observations, axis: int, row_count: int) -> int | None:
    """Return the largest total of the weights, which are frequencies."""
    if is_traced((data.weights, data.mask)):
        return None
    weights = np.where(True if data.mask is None else data.mask, data.weights, 0)
    totals = weights.sum(axis, float) * (row_count // weights.shape[axis])
    return max(round(float(np.max(totals, initial=0, where=np.isfinite(totals)))), 1)


def simulate_replicates(
    chunk: Chunk, distribution: Distribution, data: Observations, draw_count: int
) -> Observations:
    """Draw as many observations as each data set has. Replicates lie along the second axis."""
    draws = jax.vmap(lambda key: distribution.sample(key, draw_count), out_axes=1)
    x = distribution.family.spec.static_support.encode_value(draws(chunk.derive_keys()))
    if data.weights is None:
        return Observations(x, None, None)
    indices = jnp.arange(draw_count).reshape(-1, *(1,) * data.weights.ndim)
    return Observations(x, None, indices < jnp.round(data.weights.sum(0)))


def resample_replicates(chunk: Chunk, data: Observations) -> Observations:
    """Draw from the data with replacement. Replicates lie along the second axis."""
    keys = chunk.derive_keys()
    if data.weights is None:
        seeds = jax.vmap(lambda key: random.create_seeds(key, (len(data.x),)), out_axes=1)(keys)
        indices = (random.draw_uniform(seeds) * len(data.x)).astype(jnp.int32)
        return Observations(data.x[indices], None, None)
    total = data.weights.sum(0)
    probs = jnp.moveaxis(data.weights / jnp.where(total > 0, total, 1.0), 0, -1)

    def draw_counts(key: Array) -> Array:
        seeds = random.create_seeds(key, total.shape)
        return random.draw_multinomial(seeds, jnp.round(total), probs)

    return Observations(data.x[:, None], jnp.moveaxis(jax.vmap(draw_counts)(keys), -1, 0), None)


def refit_family(
    family: BoundFamily,
    data: Observations,
    prior: Prior | None = None,
    adjustment: ScoreAdjustment | None = None,
) -> FitOutput:
    """Fit each data set in float64. The observations lie along the first axis."""
    summary = reduce_observations(family, data, len(data.x), layout=RowLayout())
    options = SolverOptions(adjustment=adjustment)
    return compute_fit_output(family, summary, prior, options=options, float_dtype=FLOAT64)
