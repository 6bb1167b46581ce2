"""The compiled functions of a batch of models and sequences, whose arrays have time first.

A small eager call is padded with missing steps, so that most lengths share one program.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import Shape, get_batch_shape
from ...backend.event_ndims import get_event_ndims
from ...backend.padding import can_use_host, choose_capacity, wrap_host_array
from ...backend.placement import pad_axis
from ...backend.platforms import get_tuning
from ...backend.precision import get_result_dtype, jit_in_float64
from ...backend.trees import Tree
from ...numerics import random
from ...numerics.gaussian_updates import Gaussian, make_definite
from . import draws
from .arguments import move_axis
from .likelihood import compute_log_likelihoods
from .series import Series
from .system import System, map_sequences

type Estimator = Callable[[System, Series], Gaussian]

# Padding may multiply the deviation of an unstable state by this much, far short of overflow.
_MAX_PADDING_GROWTH = 1e20


def _pad_series(system: System, series: Series, length: int) -> Series | None:
    """Pad to at least `length` steps on the host. Returns None unless that costs little."""
    if system.time_varying or not can_use_host(jax.tree.leaves((system, series))):
        return None
    capacity, tuning = choose_capacity((length,)), get_tuning()
    ndims = get_event_ndims(system) + [1] * len(steps := jax.tree.leaves(series))
    batch_shape = get_batch_shape((system, [np.asarray(array)[0] for array in steps]), ndims)
    step_entries = math.prod(batch_shape) * (system.state_size + system.observation_size) ** 2
    if not 0 < capacity * step_entries <= tuning.padded_search_entries:
        return None
    matrices = np.nan_to_num(np.asarray(system.values["transition_matrix"], float))
    radius = max(np.abs(np.linalg.eigvals(matrices)).max(), 1)
    if (capacity - length) * math.log(radius) > math.log(_MAX_PADDING_GROWTH):
        return None
    if series.is_observed is None:
        shape = (len(series.values), *[1] * (series.values.ndim - 2), system.observation_size)
        series = series._replace(is_observed=np.ones(shape, bool))  # type: ignore[arg-type]
    return jax.tree.map(lambda a: pad_axis(np.asarray(a), 0, capacity, zero_fill=True), series)


def evaluate_log_prob(system: System, series: Series) -> Array:
    return _compute_log_prob(system, _pad_series(system, series, len(series.values)) or series)


def evaluate_estimator(
    estimator: Estimator, system: System, series: Series, step_count: int
) -> Gaussian:
    """The result at each step of `series`, or else at the `step_count` steps after it."""
    length = len(series.values)
    options = {"estimator": estimator, "float_dtype": get_result_dtype(system, series)}
    if (padded := _pad_series(system, series, length + step_count)) is None:
        return _compute_gaussians(system, series, step_count=step_count, **options)
    steps = slice(length, length + step_count) if step_count else slice(length)
    gaussian = _compute_gaussians(system, padded, step_count=0, **options)
    return jax.tree.map(lambda array: wrap_host_array(np.asarray(array)[steps]), gaussian)


def move_time_behind_batch(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: move_axis(array, 0, -2), tree)


@jit_in_float64
def _compute_log_prob(system: System, series: Series) -> Array:
    return compute_log_likelihoods(system, move_time_behind_batch(series))


@jit_in_float64
def _compute_gaussians(
    system: System, series: Series, *, estimator: Estimator, step_count: int, float_dtype: np.dtype
) -> Gaussian:
    def estimate_sequence(system: System, series: Series) -> Gaussian:
        gaussian = estimator(system, series.append_missing(step_count) if step_count else series)
        mean, covariance = (array[-step_count:] for array in gaussian)
        return Gaussian(mean, make_definite(covariance, float_dtype))

    args, length = (system, move_time_behind_batch(series)), len(series.values) + step_count
    mean, covariance = map_sequences(estimate_sequence, args, get_event_ndims(args), length)
    return Gaussian(jnp.moveaxis(mean, -2, 0), jnp.moveaxis(covariance, -3, 0))


def _map_draws(
    function: Callable[..., Tree], key: Array, args: Tree, length: int, shape: Shape
) -> Tree:
    """Call `function(*args, noise)` for each element of the batch, with independent noise."""
    system, ndims = args[0], get_event_ndims(args[0]) + [2] * len(jax.tree.leaves(args[1]))
    batch_shape, count = get_batch_shape(args, ndims), math.prod(shape)
    size = system.state_size + system.observation_size
    noise = random.draw_normal(random.create_seeds(key, (*batch_shape, count, length, size)))
    paths = map_sequences(function, (*args, noise), [*ndims, 3], max(count, 1) * length)

    def order_axes(array: Array) -> Array:
        array = jnp.moveaxis(array, (-2, -3), (0, 1))
        return array.reshape(length, *shape, *array.shape[2:])

    return jax.tree.map(order_axes, paths)


@jit_in_float64
def draw_paths(
    key: Array, system: System, inputs: Array | None, *, length: int, shape: Shape
) -> tuple[Array, Array]:
    args = system, move_time_behind_batch(inputs)
    return _map_draws(draws.draw_paths, key, args, length, shape)


@jit_in_float64
def draw_posterior_paths(key: Array, system: System, series: Series, *, shape: Shape) -> Array:
    args = system, move_time_behind_batch(series)
    return _map_draws(draws.draw_posterior_paths, key, args, len(series.values), shape)
