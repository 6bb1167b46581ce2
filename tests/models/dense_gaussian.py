"""An oracle for state-space models: one Gaussian over the whole path, in 60-digit arithmetic."""

import itertools
from typing import NamedTuple

import mpmath
import numpy as np

import expfam_jax as ef

PRECISION = mpmath.mp.clone()
PRECISION.dps = 60
# A smaller conditional variance is the oracle's rounding error.
MIN_VARIANCE = 1e-40
to_exact = np.vectorize(PRECISION.mpf, [object])


class Moments(NamedTuple):
    """Arrays of exact numbers. Each pair is the means and the covariances along time."""

    log_prob: object
    predicted: tuple
    predicted_observations: tuple
    filtered: tuple
    smoothed: tuple
    cross_covariance: np.ndarray


def build_joint(params, length, inputs, time_varying):
    """Return the mean and the covariance of x[0], y[0], x[1], y[1], ..."""

    def get_step(name, t):
        return params[name][t] if name in time_varying else params[name]

    def compute_shift(part, t):
        shift = get_step(name, t) if (name := f"{part}_offset") in params else 0
        name = f"{part}_input_matrix"
        return shift + (get_step(name, t) @ to_exact(inputs[t]) if name in params else 0)

    size, mean, covariance = len(params["initial_loc"]), params["initial_loc"], None
    covariance, state = params["initial_covariance"], slice(0, size)
    for t in range(length):
        for part in ("observation", "transition")[: 1 + (t < length - 1)]:
            matrix = get_step(f"{part}_matrix", t)
            cross = matrix @ covariance[state]
            marginal = cross[:, state] @ matrix.T + get_step(f"{part}_covariance", t)
            mean = np.concatenate([mean, matrix @ mean[state] + compute_shift(part, t)])
            covariance = np.block([[covariance, cross.T], [cross, marginal]])
        state = slice(len(mean) - size, len(mean))
    return mean, covariance


def compute_moments(params, y, inputs=None, time_varying=()):
    """Condition the joint Gaussian on one observed entry at a time."""
    params = {name: to_exact(np.asarray(a, object)) for name, a in params.items()}
    mean, covariance = build_joint(params, len(y), inputs, time_varying)
    indices = np.arange(len(mean)).reshape(len(y), -1)
    states, observations = np.split(indices, [len(params["initial_loc"])], 1)
    log_prob, predicted, predicted_observations, filtered = 0, [], [], []

    def get_marginal(index):
        return mean[index], covariance[np.ix_(index, index)]

    for t, row in enumerate(np.asarray(y, float)):
        predicted.append(get_marginal(states[t]))
        predicted_observations.append(get_marginal(observations[t]))
        for i, value in zip(observations[t], row, strict=True):
            if np.isnan(value) or abs(variance := covariance[i, i]) < MIN_VARIANCE:
                continue
            error, gain = PRECISION.mpf(value) - mean[i], covariance[i] / variance
            log_prob -= (error**2 / variance + PRECISION.log(2 * PRECISION.pi * variance)) / 2
            mean, covariance = mean + gain * error, covariance - np.outer(gain, covariance[i])
        filtered.append(get_marginal(states[t]))
    sequences = predicted, predicted_observations, filtered, map(get_marginal, states)
    return Moments(
        log_prob,
        *(tuple(map(np.stack, zip(*pairs, strict=True))) for pairs in sequences),
        np.array([covariance[np.ix_(b, a)] for a, b in itertools.pairwise(states)]),
    )


def differentiate_moments(params, direction, y, select):
    """Return the first two derivatives of `select(moments)` along `direction`, by differences."""
    step = PRECISION.mpf("1e-18")

    def evaluate_at(multiple):
        moved = {
            name: to_exact(np.asarray(a, object)) + to_exact(direction[name]) * (multiple * step)
            for name, a in params.items()
        }
        return np.asarray(select(compute_moments(moved, y)), object)

    below, middle, above = map(evaluate_at, (-1, 0, 1))
    first, second = (above - below) / (2 * step), (above - 2 * middle + below) / step**2
    return np.asarray(first, float), np.asarray(second, float)


def create_params(seed=0, state_size=3, observation_size=2):
    generator = np.random.default_rng(seed)

    def draw_covariance(size):
        root = generator.normal(size=(size, size + 1))
        return root @ root.T / size

    return {
        "initial_loc": generator.normal(size=state_size),
        "initial_covariance": draw_covariance(state_size),
        "transition_matrix": generator.normal(size=(state_size,) * 2) * 0.7 / state_size**0.5,
        "transition_covariance": draw_covariance(state_size),
        "observation_matrix": generator.normal(size=(observation_size, state_size)),
        "observation_covariance": draw_covariance(observation_size),
    }


def create_model(params, **options):
    arrays = dict(params)
    initial = ef.MultivariateNormal(
        arrays.pop("initial_loc"), np.eye(arrays["initial_covariance"].shape[-1])
    )
    covariance = arrays.pop("initial_covariance")
    return ef.LinearGaussianModel(initial, **arrays, **options).replace(
        initial_covariance=covariance
    )
