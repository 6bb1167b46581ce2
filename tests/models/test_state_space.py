"""Filters, smoothers and their derivatives, against one dense Gaussian over the whole path."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.backend.platforms import Platform, use_platform
from expfam_jax.backend.precision import jit_in_float64
from expfam_jax.models.state_space.estimators import (
    filter_states,
    predict_observations,
    run_smoother,
)
from expfam_jax.models.state_space.series import Series
from tests.models.dense_gaussian import (
    compute_moments,
    create_model,
    create_params,
    differentiate_moments,
)
from tests.platforms import PLATFORMS

KEY = jax.random.key(0)
PARALLEL_GPU = Platform(copy.replace(PLATFORMS["gpu"].tuning, min_parallel_scan_length=2))
Y = np.random.default_rng(1).normal(size=(7, 2))
Y[2], Y[4, 0], Y[0, 1] = np.nan, np.nan, np.nan
TREND = np.array([[1.0, 1.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.5]])
LOADINGS = np.array([[1.0, 0.0, 1.0], [1.0, 0.0, -0.5]])
RANK_ONE = np.outer([1.0, -0.5, 0.25], [1.0, -0.5, 0.25])
DIFFUSE = {"transition_matrix": TREND, "observation_matrix": LOADINGS}
CASES = {
    "dense": {},
    "diffuse": DIFFUSE | {"initial_covariance": 1e7 * np.eye(3)},
    "singular_process": {"transition_covariance": RANK_ONE},
    "known_states": dict.fromkeys(["initial_covariance", "transition_covariance"], 0 * RANK_ONE),
    "singular_observation": {"observation_covariance": RANK_ONE[:2, :2]},
    "exact_observation": {"observation_covariance": np.zeros((2, 2))},
    "diffuse_and_singular": DIFFUSE
    | {
        "initial_covariance": np.diag([1e7, 1e7, 0.0]),
        "transition_covariance": np.diag([0.0, 0.0, 1.0]),
    },
    # The first entry is an exact function of the previous state.
    "integrated": {
        "transition_matrix": TREND,
        "transition_covariance": np.diag([0.0, 1.0, 1.0]),
        "observation_matrix": np.array([[1.0, 0.0, 0.0], [1.0, 0.0, 1.0]]),
        "observation_covariance": np.diag([0.0, 1.0]),
    },
}
EXTREME_CASES = {
    "very_diffuse": DIFFUSE | {"initial_covariance": 1e16 * np.eye(3)},
    "tiny_noise": DIFFUSE
    | {
        "initial_covariance": 1e7 * np.eye(3),
        "transition_covariance": np.diag([1e-14, 1e-20, 1.0]),
    },
}


def get_params(case):
    return create_params() | (CASES | EXTREME_CASES)[case]


@functools.cache
def get_oracle(case):
    return compute_moments(get_params(case), Y)


def assert_moments(mean, covariance, expected, tolerance=1e-9):
    """Each error is relative to the standard deviations, or to 1 if those are smaller."""
    expected_mean, expected_covariance = (array.astype(float) for array in expected)
    scales = np.sqrt(np.maximum(np.diagonal(expected_covariance, axis1=1, axis2=2), 1))
    assert_allclose((mean - expected_mean) / scales, 0, atol=tolerance)
    errors = (covariance - expected_covariance) / scales[:, None] / scales[:, :, None]
    assert_allclose(errors, 0, atol=tolerance)


def assert_distribution(dist, expected, tolerance=1e-9):
    assert_moments(np.asarray(dist.loc), np.asarray(dist.covariance_matrix), expected, tolerance)


@pytest.mark.parametrize("case", CASES | EXTREME_CASES)
def test_filter_matches_dense_gaussian(case):
    model, oracle = create_model(get_params(case)), get_oracle(case)
    assert_allclose(model.log_prob(Y), float(oracle.log_prob), rtol=1e-11)
    assert_distribution(model.filter_states(Y), oracle.filtered)
    assert_distribution(model.predict_observations(Y), oracle.predicted_observations)


@pytest.mark.parametrize("case", CASES | EXTREME_CASES)
def test_smoother_matches_dense_gaussian(case):
    smoothed = create_model(get_params(case)).smooth_states(Y)
    assert_distribution(smoothed, get_oracle(case).smoothed)
    assert np.isfinite(np.linalg.cholesky(smoothed.covariance_matrix)).all()
    assert_allclose(smoothed.mean(), smoothed.loc)


def test_forecasts_continue_the_sequence():
    model = create_model(params := get_params("dense"))
    oracle = compute_moments(params, np.vstack([Y, np.full((2, 2), np.nan)]))
    expected = [array[7:] for array in oracle.predicted_observations]
    assert_distribution(model.forecast_observations(Y, 2), expected)
    assert_distribution(model.forecast_states(Y, 2), [array[7:] for array in oracle.predicted])


def test_determined_observation_adds_nothing_unless_contradicted():
    params = get_params("exact_observation")
    params["observation_matrix"] = np.array([[0.3, 0.7, -1.1], [0.6, 1.4, -2.2]])
    model, y = create_model(params), Y[:, :1] * [1, 2]
    assert_allclose(model.log_prob(y), float(compute_moments(params, y).log_prob), rtol=1e-11)
    assert model.log_prob(y * [1, 1.001]) == -np.inf


def test_moving_average_smoother_stays_accurate_as_its_covariance_vanishes():
    params = get_params("exact_observation") | {
        "transition_matrix": np.eye(3, k=1),
        "transition_covariance": np.outer([1, 2**-6, 0], [1, 2**-6, 0]),
        "observation_matrix": np.eye(2, 3),
    }
    y = np.random.default_rng(2).normal(size=(14, 2)) * [1, np.nan]
    assert_distribution(create_model(params).smooth_states(y), compute_moments(params, y).smoothed)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["diffuse_and_singular", "exact_observation"])
def test_float32_program_keeps_its_digits(case):
    params = {name: np.float32(array) for name, array in get_params(case).items()}
    oracle = compute_moments({name: np.float64(a) for name, a in params.items()}, np.float32(Y))
    with jax.enable_x64(False):
        model = create_model(params)
        log_prob, smoothed = evaluate_in_jit(model, np.float32(Y))
    assert log_prob.dtype == smoothed.covariance_matrix.dtype == np.float32
    assert_allclose(log_prob, float(oracle.log_prob), rtol=2e-7)
    assert_distribution(smoothed, oracle.smoothed, 1e-6)
    assert np.isfinite(np.linalg.cholesky(np.float64(smoothed.covariance_matrix))).all()


@jax.jit
def evaluate_in_jit(model, y):
    return model.log_prob(y), model.smooth_states(y)


def concatenate_outputs(log_prob, *arrays):
    module = jnp if isinstance(log_prob, jax.Array) else np
    return module.concatenate([module.ravel(array) for array in (log_prob, *arrays)])


@jax.jit
def differentiate_twice(model, direction):
    def compute_outputs(step):
        moved = jax.tree.map(lambda a, b: a + step * b, model, direction)
        args = moved._system, Series(Y)
        filtered = (array[1:] for array in filter_states(*args))
        return concatenate_outputs(moved.log_prob(Y), *run_smoother(*args), *filtered)

    def compute_first_derivative(step):
        return jax.jvp(compute_outputs, (step,), (1.0,))[1]

    return jax.jvp(compute_first_derivative, (0.0,), (1.0,))


def select_outputs(moments):
    """The first filtered state is left out, since it may still be diffuse."""
    filtered = (array[1:] for array in moments.filtered)
    smoothed = *moments.smoothed, moments.cross_covariance
    return concatenate_outputs(moments.log_prob, *smoothed, *filtered)


def compare_derivatives(params, direction):
    """Returns the derivatives of the log-likelihood, and then the oracle's."""
    actual = np.array(differentiate_twice(create_model(params), create_model(direction)))
    expected = np.array(differentiate_moments(params, direction, Y, select_outputs))
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)
    return actual[:, 0], expected[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_first_and_second_derivatives_match_dense_gaussian(case):
    compare_derivatives(get_params(case), create_params(seed=5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes"),
    [
        *[(case, {}) for case in CASES],
        ("exact_observation", {"initial_covariance": 2.0**40 * RANK_ONE}),
        ("exact_observation", {"initial_covariance": np.diag([1e12, 1.0, 1e5])}),
        ("dense", {"initial_loc": np.full(3, 1e6)}),
    ],
)
def test_derivatives_are_exact_after_a_diffuse_start(case, changes):
    initial_covariance = 1e13 * create_params()["initial_covariance"]
    params = get_params(case) | {"initial_covariance": initial_covariance} | changes
    assert_allclose(*compare_derivatives(params, create_params(seed=5)), rtol=1e-8)


@pytest.mark.slow
def test_reverse_gradient_is_exact_at_zero_variances():
    params, direction = get_params("diffuse_and_singular"), create_params(seed=5)
    gradient = jax.jit(jax.grad(lambda model: model.log_prob(Y)))(create_model(params))
    actual = sum(np.vdot(gradient.params[name], change) for name, change in direction.items())
    expected, _ = differentiate_moments(params, direction, Y, lambda moments: moments.log_prob)
    assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.slow
def test_reverse_gradient_of_a_diffuse_prediction_includes_the_shifts():
    """Also runs the recursion of the diffuse coefficients by an associative scan."""
    shifts = {"transition_offset": np.arange(3.0), "observation_offset": np.array([2.0, -1.0])}
    params = create_params() | shifts | {"initial_covariance": 1e13 * np.eye(3)}
    direction = create_params(seed=5) | shifts

    def sum_last_moments(system):
        return sum(array[-1].sum() for array in predict_observations(system, Series(Y)))

    with use_platform(PARALLEL_GPU):
        gradient = jax.jit(jax.grad(sum_last_moments))(create_model(params)._system)
    actual = sum(np.vdot(gradient.values[name], change) for name, change in direction.items())
    expected, _ = differentiate_moments(
        params, direction, Y, lambda m: sum(a[-1].sum() for a in m.predicted_observations)
    )
    assert_allclose(actual, expected, rtol=1e-8)


@jit_in_float64
def smooth_sequence(system, y):
    return run_smoother(system, Series(y))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES | EXTREME_CASES)
def test_associative_scan_matches_dense_gaussian(case):
    system = create_model(get_params(case))._system
    with use_platform(PARALLEL_GPU):
        mean, covariance, _ = smooth_sequence(system, Y)
    assert_moments(mean, covariance, get_oracle(case).smoothed)


@pytest.mark.slow
def test_time_varying_model_with_inputs_matches_dense_gaussian(rng):
    steps = [create_params(seed) for seed in range(9)]
    names = "transition_matrix", "transition_covariance", "observation_matrix"
    params = steps[0] | {name: np.stack([step[name] for step in steps]) for name in names}
    params |= {
        "transition_offset": rng.normal(size=3),
        "observation_offset": rng.normal(size=(9, 2)),
        "transition_input_matrix": rng.normal(size=(3, 4)),
        "observation_input_matrix": rng.normal(size=(9, 2, 4)),
    }
    names, inputs = (*names, "observation_offset", "observation_input_matrix"), rng.random((9, 4))
    model = create_model(params, time_varying=names)
    oracle = compute_moments(params, np.vstack([Y, np.full((2, 2), np.nan)]), inputs, names)
    assert_allclose(model.log_prob(Y, inputs=inputs[:7]), float(oracle.log_prob), rtol=1e-11)
    smoothed = model.smooth_states(Y, inputs=inputs[:7])
    assert_distribution(smoothed, [array[:7] for array in oracle.smoothed])
    forecast = model.forecast_observations(Y, 2, inputs=inputs)
    assert_distribution(forecast, [array[7:] for array in oracle.predicted_observations])


def assert_draws(draws, expected):
    """Allow 5 standard errors."""
    mean, count = draws.mean(1), draws.shape[1]
    covariance = np.einsum("tdi,tdj->tij", *[draws - mean[:, None]] * 2) / count
    assert_moments(mean, covariance, expected, 5 * (2 / count) ** 0.5)


def test_draws_have_the_moments_of_the_model():
    params = get_params("singular_process") | {"transition_offset": np.arange(3.0)}
    states, observations = map(np.asarray, create_model(params).sample(KEY, 7, 20000))
    oracle = compute_moments(params, np.nan * Y)
    assert_draws(states, oracle.predicted)
    assert_draws(observations, oracle.predicted_observations)


@pytest.mark.slow
def test_posterior_draws_have_the_joint_moments_of_the_smoother():
    params = get_params("diffuse_and_singular") | {"transition_offset": np.arange(3.0)}
    paths = np.asarray(create_model(params).sample_posterior(KEY, Y, 20000))
    oracle = compute_moments(params, Y)
    assert_draws(paths, oracle.smoothed)
    errors = paths - paths.mean(1, keepdims=True)
    cross = np.einsum("tdi,tdj->tij", errors[1:], errors[:-1]) / 20000
    assert_allclose(cross, oracle.cross_covariance.astype(float), atol=0.05)
    assert_allclose(np.diff(paths[..., 1], axis=0), 1, atol=1e-9)
