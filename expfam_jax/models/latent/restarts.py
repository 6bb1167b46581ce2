"""The restarts of EM: their seeds from k-means, and a penalty that ranks spurious maxima last."""

import dataclasses
import enum
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.platforms import get_tuning
from ...backend.reductions import mark_argmax
from ...backend.trees import Tree, concatenate_leaves, sum_terms
from ...domains.manifolds import Manifold
from ...domains.supports import Circle
from ...numerics import random
from ...numerics.random.streams import draw_bits
from ...numerics.roots import TINY
from .em import EmOptions, EmResult, create_noise, run_em, start_from_statistics
from .emissions import Emission, RowEmission
from .model import LatentData, LatentModel, Point, RowChunk, Statistics
from .states import reduce_first_axis

# Seeding uses a subsample of this size, or of this multiple of the rows that the states need.
_SEED_ROW_COUNT, _SEED_ROW_MULTIPLE = 4096, 30
_LLOYD_STEPS, _CAUCHY_STEPS = 8, 10
# The relative change to the rows' weights in a start, which moves EM off a symmetric saddle point.
_WEIGHT_JITTER = 0.01
# Bounds the rescaling in one step of a Cauchy fit, where most rows are tied.
_MIN_CAUCHY_VARIANCE = 1e-6
# Keeps the log of a row's squared distance from the centre finite.
_MIN_SQUARED_RADIUS = 1e-4
# Up to this many features, distances are elementwise, so that they are fused.
_MAX_UNROLLED_FEATURES = 4
# The least initial responsibility, since EM never moves a probability or a rate off zero.
_CONTINUOUS_FLOOR, _COUNT_FLOOR, _FINITE_FLOOR = 1e-20, 1e-6, 0.02

# More observations than this multiple of the fewest that have a spread do not coincide by chance.
_CHANCE_MULTIPLE = 3
# The penalty exceeds what narrowness gains, since those observations were also selected.
_PENALTY_FACTOR = 4.0
# Closer observations are equal to rounding, and their state collapses.
_MAX_LOG_RATIO = 36.0
# Stands in for a log-density of −inf, so that its product with a responsibility of 0 is 0.
_MIN_LOG_DENSITY = -1e100


class _Method(enum.IntEnum):
    MEANS = 0  # k-means.
    ROBUST = 1  # k-means, with outliers shrunk towards the centre.
    SOFT = 2  # Overlapping clusters.
    SHELLS = 3  # Shells around the centre, for states that share it.
    SEEDS = 4  # k-means++ alone.


# The restarts take these in turn.
_SCHEDULE = "MEANS MEANS ROBUST MEANS SOFT ROBUST MEANS SHELLS SEEDS MEANS"
_METHODS = tuple(_Method[name].value for name in _SCHEDULE.split())


def _count_spanning_rows(data: LatentData) -> int:
    """The number of rows that a state needs before its covariance has full rank."""
    families = [emission.family for emission in data.emissions]
    return 1 + max((f.event_size or 1 for f in families if f.spec.symmetry.is_quadratic), default=1)


def _sample_rows(data: LatentData, key: Array, state_count: int) -> LatentData:
    """Enough rows to seed from, drawn in proportion to their weights."""
    count = max(_SEED_ROW_COUNT, _SEED_ROW_MULTIPLE * state_count * _count_spanning_rows(data))
    if len(data.weights) <= 2 * count or any(isinstance(e, RowEmission) for e in data.emissions):
        return data
    cumulative, run_length = jnp.cumsum(data.weights), data.states.seed_run_length
    run_count = -(-count // run_length)
    offsets = random.draw_uniform(random.create_seeds(key, (run_count,), 1))
    levels = (jnp.arange(run_count) + offsets) / run_count
    index = jnp.searchsorted(cumulative, levels * cumulative[-1])[:, None] + jnp.arange(run_length)
    index = index.ravel() % len(cumulative)
    emissions = tuple(
        dataclasses.replace(e, x=e.x[:, index], mask=None if e.mask is None else e.mask[:, index])
        for e in data.emissions
    )
    states = jax.tree.map(lambda leaf: leaf[index], data.states)
    is_counted = data.weights[index] > 0
    weights = is_counted * cumulative[-1] / is_counted.sum()
    return data._replace(emissions=emissions, weights=weights, states=states)


def _is_bounded(emission: Emission) -> bool:
    support = emission.family.spec.static_support
    is_finite = support.is_discrete and math.isfinite(support.high)
    return is_finite or isinstance(support, Circle | Manifold)


def _compute_features(emission: Emission, weights: Array, restart: Array) -> Array:
    """Of shape (features, rows), centred, and independent of each column's unit."""
    family, spec = emission.bound_family, emission.family.spec
    support = spec.hinted_spec.static_support
    # Directions and vectors of counts have no units, so their entries share one scale.
    is_direction = isinstance(support, Circle | Manifold)
    has_shared_scale = is_direction or (support.is_discrete and family.event_size is not None)

    def transform_row(row: Tree) -> Array:
        x = emission.impute_row(row)
        if family.spec.dimension and not support.ndim:
            return concatenate_leaves(family.compute_statistic(x))
        y = emission.compute_features(x)
        if isinstance(support, Manifold):
            # T identifies the points that no density separates, such as x and −x in a Bingham.
            return concatenate_leaves(family.compute_statistic(y))
        if isinstance(support, Circle):
            return jnp.stack([jnp.cos(y), jnp.sin(y)])
        if not support.ndim and support.low >= 0 and support.high == math.inf:
            # The variance grows with the mean, and restarts alternate two ways to stabilise it.
            log_y = jnp.log1p(y) if support.is_discrete else jnp.log(y + TINY)
            # An atom at 0 has no logarithm.
            y = jnp.where((restart % 2 == 0) & (not support.has_atom), log_y, jnp.sqrt(y))
        return y.ravel()

    def standardize_factor(x: Array, mask: Array | None) -> Array:
        features = jax.vmap(transform_row, out_axes=1)(x)
        entry_weights = weights * (True if mask is None else mask.T)
        if spec.variant.zero_modifier:
            # A zero says nothing about the parent, so it counts as missing.
            entry_weights *= x != 0
        entry_weights = jnp.broadcast_to(entry_weights, features.shape)
        total = jnp.maximum(entry_weights.sum(1, keepdims=True), TINY)
        mean = (entry_weights * features).sum(1, keepdims=True) / total
        features = jnp.where(entry_weights > 0, features - mean, 0.0)
        if not has_shared_scale:
            features /= jnp.maximum(jnp.abs(features).max(1, keepdims=True), TINY)
        variance = (entry_weights * features**2).sum(1, keepdims=True) / total
        variance = variance.sum() if has_shared_scale else variance
        return features * lax.rsqrt(jnp.where(variance > 0, variance, 1.0))

    features = emission.map_factors(standardize_factor, emission.x, emission.mask)
    return features.reshape(-1, features.shape[-1])


def _transform_features(features: Array, weights: Array, method: Array) -> Array:
    """The features that `method` clusters, from a Cauchy fit that outliers do not stretch."""

    def refine_fit(_: int, z: Array) -> Array:
        robust_weights = weights / (1 + z * z)
        z -= (jnp.einsum("fn,fn->f", robust_weights, z) / robust_weights.sum(1))[:, None]
        variance = jnp.einsum("fn,fn->f", robust_weights, z * z) / robust_weights.sum(1)
        return z * lax.rsqrt(jnp.maximum(variance, _MIN_CAUCHY_VARIANCE))[:, None]

    z = lax.fori_loop(0, _CAUCHY_STEPS, refine_fit, features)
    shrunk = jnp.arcsinh(jnp.arcsinh(z / 2))
    shrunk -= (shrunk @ weights / weights.sum())[:, None]
    shrunk *= lax.rsqrt(shrunk**2 @ weights / weights.sum() + TINY)[:, None]
    log_radius = jnp.log((z * z).sum(0) + _MIN_SQUARED_RADIUS)
    shells = jnp.where(jnp.arange(len(z))[:, None] == 0, log_radius, 0.0)
    is_robust = (method == _Method.ROBUST) | (method == _Method.SEEDS)
    return jnp.where(method == _Method.SHELLS, shells, jnp.where(is_robust, shrunk, features))


def _compute_squared_distances(centers: Array, features: Array) -> Array:
    if len(features) <= _MAX_UNROLLED_FEATURES:
        return sum_terms((centers[:, j, None] - row) ** 2 for j, row in enumerate(features))
    squares = (centers**2).sum(1)[:, None] + jnp.ones(len(features)) @ features**2
    return jnp.maximum(squares - 2 * centers @ features, 0.0)


def _choose_centers(
    seed: Array, features: Array, weights: Array, count: int
) -> tuple[Array, Array]:
    """Greedy k-means++. Also returns whether there are `count` distinct rows."""
    shape = (count, 2 + int(math.log(count)), len(weights))
    index = lax.iota(np.uint64, math.prod(shape)).reshape(shape)
    exponentials = random.draw_exponential(draw_bits(seed, index))

    def add_center(nearest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Tree]:
        is_first, exponentials = inputs
        rates = weights * jnp.where(is_first, 1.0, nearest)
        candidates = features[:, jnp.argmax(rates / exponentials, 1)].T
        distances = jnp.minimum(nearest, _compute_squared_distances(candidates, features))
        center = candidates[jnp.where(is_first, 0, jnp.argmin(distances @ weights))]
        # Recomputed, since indexing `distances` would store it.
        nearest = jnp.minimum(nearest, _compute_squared_distances(center[None], features)[0])
        return nearest, (center, rates.max() > 0)

    inputs = jnp.arange(count) == 0, exponentials
    _, (centers, is_distinct) = lax.scan(add_center, jnp.full(len(weights), jnp.inf), inputs)
    return centers, is_distinct.all()


def _assign_nearest(distances: Array) -> Array:
    return 1.0 * (distances == reduce_first_axis(jnp.minimum, jnp.min, distances))


def _get_responsibility_floor(emission: Emission) -> float:
    support = emission.family.spec.static_support
    if not support.is_discrete:
        return _CONTINUOUS_FLOOR
    return _COUNT_FLOOR if support.high == math.inf else _FINITE_FLOOR


def _create_start(
    data: LatentData, seed: Array, restart: Array, state_count: int
) -> tuple[Statistics, Array]:
    """The statistics that one restart starts from, and whether there are enough distinct rows."""
    weights, method = data.weights, jnp.array(_METHODS)[restart % len(_METHODS)]
    features = jnp.concatenate([_compute_features(e, weights, restart) for e in data.emissions])
    if not all(map(_is_bounded, data.emissions)):
        features = _transform_features(features, weights, method)
    features = data.states.transform_features(features, restart)
    centers, is_distinct = _choose_centers(seed, features, weights, state_count)

    def update_centers(_: int, centers: Array) -> Array:
        assignments = _assign_nearest(_compute_squared_distances(centers, features))
        counts = (assignments @ weights)[:, None]
        is_moved = (counts > 0) & (method != _Method.SEEDS) & (method != _Method.SOFT)
        return jnp.where(is_moved, assignments @ (features * weights).T / counts, centers)

    centers = lax.fori_loop(0, _LLOYD_STEPS, update_centers, centers)
    distances = _compute_squared_distances(centers, features)
    # Unequal widths let states that share a centre separate.
    variance = weights @ distances.min(0) / weights.sum() + TINY
    widths = variance * 2.0 ** jnp.linspace(0, 3, state_count)
    soft = jax.nn.softmax(-distances / widths[:, None], 0)
    shares = jnp.where(method == _Method.SOFT, soft, _assign_nearest(distances))
    # A cluster of too few rows has no spread, so it gets a share of every row.
    floor, is_counted = max(map(_get_responsibility_floor, data.emissions)), 1.0 * (weights > 0)
    is_small = shares @ is_counted < _count_spanning_rows(data) + 1
    shares += jnp.where(is_small, 1 / is_counted.sum(), floor)[:, None]
    weights *= 1 + _WEIGHT_JITTER * create_noise(len(weights))
    return data.summarize_rows((shares / shares.sum(0) * weights).T), is_distinct


@dataclasses.dataclass(frozen=True)
class _SpuriousPenalty:
    """A `Penalty` for spurious maxima, in units of log-likelihood.

    Where the likelihood is unbounded, a few observations that happen to be close together give a
    true local maximum. Its state is far narrower than the one that would otherwise explain them,
    and lies within that one's range. A real cluster is either not narrow or isolated, however small
    it is. Widths are compared by mean log-density, so no unit or family enters.
    """

    data: LatentData

    def _compute_unit_weight(self) -> Array:
        """The weight of one observation, which is below 1 if the weights are normalised."""
        return jnp.minimum(self.data.weights.sum() / (self.data.weights > 0).sum(), 1.0)

    def _compute_chance_weights(self, counts: Array) -> Array:
        """How much of each state's weight `counts` may be a coincidence; 0 for a large one."""
        limit = _CHANCE_MULTIPLE * _count_spanning_rows(self.data) * self._compute_unit_weight()
        return jnp.clip(limit - counts, 0.0, counts)

    def estimate_max(self, statistics: Statistics) -> Array:
        chance_weights = self._compute_chance_weights(statistics.states.counts)
        return _PENALTY_FACTOR * _MAX_LOG_RATIO * chance_weights.sum(-1)

    def compute_value(self, point: Point, statistics: Statistics) -> Array:
        data, counts = self.data, statistics.states.counts
        log_weights = data.states.estimate_log_weights(point.states, counts)
        row_counts = jnp.maximum(counts / self._compute_unit_weight(), 1.0)
        log_counts = jnp.log(row_counts)
        # Outlying points near a plane are narrow in one direction and wide in the others, which the
        # mean log-density hides. Akaike's p/n, the optimism of that mean, is added for it.
        optimism = data.count_emission_parameters(point) / len(counts) / row_counts

        def score_row(mean: Array, log_probs: Array, weight: Array) -> tuple[Array, Array]:
            log_probs = jnp.where(weight > 0, jnp.maximum(log_probs, _MIN_LOG_DENSITY), 0.0)
            joint = log_weights + log_probs
            # Among n observations the lowest log-density is about log n below the mean.
            limit = mean + jnp.maximum(mean - log_probs - log_counts, 0.0)
            # Each state is compared with the likeliest of the others for this row.
            is_first = mark_argmax(joint)
            is_second = mark_argmax(jnp.where(is_first, -jnp.inf, joint))
            first, second = (jnp.where(mask, limit, 0.0).sum() for mask in (is_first, is_second))
            excess = mean + optimism - jnp.where(is_first, second, first)
            shares = weight * jax.nn.softmax(joint) / jnp.maximum(counts, TINY)
            return shares * log_probs, shares * jnp.maximum(excess, 0.0)

        def average_rows(_: int, averages: tuple[Array, Array]) -> tuple[Array, Array]:
            mean_log_probs, _excess = averages

            def sum_chunk(log_probs: Array, chunk: RowChunk) -> tuple[Array, Array]:
                terms = jax.vmap(score_row, (None, 0, 0))(mean_log_probs, log_probs, chunk.weights)
                return jax.tree.map(lambda term: jnp.ones(len(term)) @ term, terms)

            return data.sum_over_log_probs(sum_chunk, point)

        # The first pass finds the mean log-densities, and the second uses them.
        _, excess = lax.fori_loop(0, 2, average_rows, (jnp.zeros_like(counts),) * 2)
        return _PENALTY_FACTOR * self._compute_chance_weights(counts) @ excess


def _can_be_spurious(emission: Emission) -> bool:
    """Whether a state's likelihood can grow without bound as it narrows."""
    is_bounded = emission.prior or emission.family.spec.static_support.is_discrete
    return not is_bounded and emission.coordinates.count_free_parameters() > 1


def run_restarts(
    model: LatentModel,
    key: Array,
    state_count: int,
    restart_count: int,
    is_viable: Array,
    options: EmOptions,
) -> EmResult:
    """Run EM from `restart_count` seeds, and return the best result that is not spurious."""
    data, subsample = model.data, _sample_rows(model.data, key, state_count)
    inputs = random.create_seeds(key, (restart_count,)), jnp.arange(restart_count)
    create_start = functools.partial(_create_start, subsample, state_count=state_count)
    # In sequence, a CPU keeps one restart's arrays in its cache.
    batch_size = None if get_tuning().runs_restarts_in_sequence else restart_count
    statistics, is_distinct = lax.map(lambda a: create_start(*a), inputs, batch_size=batch_size)
    is_viable &= is_distinct | (subsample is not data)
    penalty = _SpuriousPenalty(data) if any(map(_can_be_spurious, data.emissions)) else None
    starts = start_from_statistics(model, statistics, options)
    return run_em(model, starts, is_viable, options, penalty)
