"""What a linear posterior reports. Each function takes a `LinearState` in float64."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array

from ....backend.batching import Shape, broadcast_batch, broadcast_map
from ....backend.event_ndims import get_event_ndims
from ....backend.precision import jit_in_float64
from ....backend.trees import Tree
from ....distributions.distribution import Distribution
from ....distributions.family import Family
from ....domains.symmetries import Values
from ....numerics import random
from ..data import RegressionData
from ..matrices import MAX_ENTRY
from .noise import SCALE, Noise
from .update import LinearState, add_intercept, compute_row_precisions, to_dense_design


@jit_in_float64
def evaluate_state(
    state: LinearState, *args: Tree, function: Callable[..., Tree], **options: Hashable
) -> Tree:
    return function(state, *args, **options)


def get_loc(state: LinearState) -> Array:
    return state.loc


def get_count(state: LinearState) -> Array:
    return jnp.broadcast_to(state.observation_count, state.loc.shape[:-1])


def create_marginals(state: LinearState) -> Distribution:
    return state.noise.create_marginal(state.loc, state.compute_marginal_scales())


def create_joint(state: LinearState) -> Distribution:
    return state.noise.create_joint_marginal(state.loc, state.scale_tril)


def create_noise_distribution(state: LinearState, family: Family) -> Distribution | None:
    return state.noise.create_distribution(family)


def compute_stddev(state: LinearState) -> Array:
    return jnp.where(jnp.isnan(state.loc), jnp.nan, jnp.sqrt(create_marginals(state).variance()))


def compute_covariance(state: LinearState) -> Array:
    return create_joint(state).covariance()


def _compute_ends(noise: Noise, marginal: Distribution, level: Array) -> tuple[Array, Array]:
    """The entries share their degrees of freedom, so one quantile serves them all."""
    standard = noise.create_marginal(jnp.zeros(1), jnp.ones(1))
    width = standard.inverse_survival((1 - level) / 2) / standard.scale * marginal.scale
    return marginal.loc - width, marginal.loc + width


def compute_intervals(state: LinearState, level: Array) -> tuple[Array, Array]:
    return _compute_ends(state.noise, create_marginals(state), level)


def draw_parameters(state: LinearState, key: Array, *, shape: Shape) -> Values:
    noise_key, coef_key = jax.random.split(key)
    draws = state.noise.draw_parameters(noise_key, shape)
    normals = random.draw_normal(random.create_seeds(coef_key, shape + state.loc.shape))
    offsets = broadcast_map(jnp.matmul, (state.scale_tril, normals), (2, 1))
    return {"coef": state.loc + draws.get(SCALE, jnp.ones(()))[..., None] * offsets} | draws


def _predict_design(
    x: Array, row_params: Values, scale_tril: Array, *, has_intercept: bool, has_noise: bool
) -> Array:
    variance = jnp.sum((add_intercept(x, has_intercept) @ scale_tril) ** 2, 1)
    return jnp.sqrt(variance + 1 / compute_row_precisions(row_params) if has_noise else variance)


def predict_means(state: LinearState, rows: RegressionData, *, has_intercept: bool) -> Array:
    def predict_fit(x: Array, loc: Array) -> Array:
        is_valid = (jnp.abs(x) < MAX_ENTRY).all(1)
        return jnp.where(is_valid, add_intercept(x, has_intercept) @ loc, jnp.nan)

    means = broadcast_map(predict_fit, (to_dense_design(rows.x), state.loc), (2, 1))
    return means if rows.offset is None else means + rows.offset


def predict_marginals(
    state: LinearState, rows: RegressionData, *, has_intercept: bool, has_noise: bool
) -> Distribution:
    """The distribution of each row's mean, or with `has_noise` of its response."""
    row_params = state.noise.complete_row_params(rows.fixed_params)
    args = to_dense_design(rows.x), row_params, state.scale_tril
    predict = functools.partial(_predict_design, has_intercept=has_intercept, has_noise=has_noise)
    scales = broadcast_map(predict, args, [2, *[1] * len(row_params), 2])
    means = predict_means(state, rows, has_intercept=has_intercept)
    marginal = state.noise.create_marginal(means, scales)
    return broadcast_batch(marginal, get_event_ndims(marginal), marginal.batch_shape)


def predict_intervals(
    state: LinearState, rows: RegressionData, level: Array, **options: bool
) -> tuple[Array, Array]:
    return _compute_ends(state.noise, predict_marginals(state, rows, **options), level)
