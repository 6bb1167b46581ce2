"""Long sequences and batches against statsmodels, and the reading of a model's arguments."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import expfam_jax as ef
from expfam_jax.models.state_space.series import Series
from expfam_jax.models.state_space.streaming import StreamingFilter
from tests.models.dense_gaussian import create_model, create_params
from tests.platforms import use_tuning

PARAMS = create_params()
Y = np.random.default_rng(1).normal(size=(7, 2))
PEER_NAMES = {
    "transition_matrix": "transition",
    "transition_covariance": "state_cov",
    "transition_offset": "state_intercept",
    "observation_matrix": "design",
    "observation_covariance": "obs_cov",
    "observation_offset": "obs_intercept",
}


def create_peer(params, y):
    size = len(params["initial_loc"])
    arrays = {PEER_NAMES[name]: array for name, array in params.items() if name in PEER_NAMES}
    peer = KalmanSmoother(y.shape[1], size, selection=np.eye(size), tolerance=0, **arrays)
    peer.bind(np.array(y, order="C"))
    peer.initialize_known(params["initial_loc"], params["initial_covariance"])
    return peer


@pytest.mark.slow
def test_long_sequence_with_gaps_matches_statsmodels(rng):
    """The gains are reused between the gaps, and the smoother's scans take several blocks."""
    params, y = create_params(state_size=9), rng.normal(size=(1501, 2))
    y[500:503], y[900:1300:7, 0] = np.nan, np.nan
    model, peer = create_model(params), create_peer(params, y)
    assert_allclose(model.log_prob(y), peer.loglike(), rtol=1e-12)
    smoothed, expected = model.smooth_states(y), peer.smooth()
    assert_allclose(smoothed.loc, expected.smoothed_state.T, atol=1e-10)
    assert_allclose(smoothed.covariance_matrix, expected.smoothed_state_cov.T, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense", "diffuse", "unstable", "precise", "singular"])
def test_covariance_form_keeps_the_digits_of_the_square_root_form(rng, case):
    params, y = create_params(state_size=9), rng.normal(size=(5001, 2))
    y[rng.random(y.shape) < 0.1] = np.nan
    params |= {
        "diffuse": {"initial_covariance": 1e14 * np.eye(9)},
        "unstable": {"transition_matrix": 2 * params["transition_matrix"]},
        "precise": {"observation_matrix": 1e5 * np.ones((2, 9))},
        "singular": {"transition_covariance": np.diag([1.0] + [0.0] * 8)},
    }.get(case, {})
    assert_allclose(*compute_in_both_forms(create_model(params), y), rtol=1e-12)


@jax.jit
def compute_in_both_forms(model, y):
    return model.log_prob(y), StreamingFilter().compute_log_likelihoods(model._system, Series(y))[0]


@pytest.mark.slow
@pytest.mark.parametrize("has_gaps", [False, True])
def test_mapped_sequences_of_one_model_match_statsmodels(rng, has_gaps):
    params = create_params(state_size=2) | {"observation_offset": np.array([3.0, -1.0])}
    y = rng.normal(size=(2, 45, 101, 2))
    if has_gaps:
        y[1, 3, 60:], y[0, 44, ::3, 1] = np.nan, np.nan
    expected = [[create_peer(params, sequence).loglike() for sequence in row] for row in y]
    assert_allclose(map_log_prob(create_model(params), y), expected, rtol=1e-12)


@jax.jit
def map_log_prob(model, y):
    return jax.vmap(jax.vmap(model.log_prob))(y)


@pytest.mark.slow
def test_batch_of_models_with_unequal_lengths_isolates_an_invalid_element(rng):
    elements = [create_params(seed, 2, 1) for seed in range(5)]
    model = create_model({name: np.stack([e[name] for e in elements]) for name in PARAMS})
    y, lengths = rng.normal(size=(40, 5, 1)), np.array([40, 1, 17, 39, 40])

    @jax.jit
    def compute_log_probs(signs, y):
        signed = model.replace(observation_covariance=model.observation_covariance * signs)
        return signed.log_prob(y, where=np.arange(40)[:, None] < lengths)

    with use_tuning(min_unrolled_filter_steps=1, filter_lanes=3):
        actual = compute_log_probs(np.array([1, 1, 1, 1, -1]).reshape(5, 1, 1), y)
    expected = [create_peer(elements[i], y[: lengths[i], i]).loglike() for i in range(4)]
    assert_allclose(actual, [*expected, np.nan], rtol=1e-12)
    assert_array_equal(model[2].transition_matrix, elements[2]["transition_matrix"])


def test_batch_axes_follow_time(rng):
    y = rng.normal(size=(7, 3, 2))
    filtered = create_model(PARAMS).filter_states(y)
    assert (filtered.batch_shape, filtered.event_shape) == ((7, 3), (3,))
    expected = create_peer(PARAMS, y[:, 2]).filter().filtered_state.T
    assert_allclose(np.asarray(filtered.loc)[:, 2], expected, atol=1e-12)


def test_where_excludes_entries_whatever_their_values():
    model, where = create_model(PARAMS), Y > -0.5
    expected = create_peer(PARAMS, np.where(where, Y, np.nan)).loglike()
    assert_allclose(model.log_prob(np.where(where, Y, np.inf), where=where), expected)
    assert_allclose(model.log_prob(np.ma.array(Y, mask=~where)), expected)
    assert_allclose(model.log_prob(Y, where=[1, 1, 1, 0, 0, 0, 0]), model.log_prob(Y[:3]))


def test_frames_are_matched_by_name():
    states, columns, dates = ["a", "b", "c"], ["u", "v"], pd.date_range("2020-01-01", periods=7)
    plain = create_model(PARAMS)
    model = ef.LinearGaussianModel(
        ef.MultivariateNormal(pd.Series(PARAMS["initial_loc"], states), plain.initial_covariance),
        pd.DataFrame(PARAMS["transition_matrix"], states, states).iloc[::-1, [1, 0, 2]],
        PARAMS["transition_covariance"].tolist(),
        pd.DataFrame(PARAMS["observation_matrix"], columns, states).iloc[:, ::-1],
        pd.DataFrame(PARAMS["observation_covariance"], columns, columns).iloc[::-1],
    )
    frame = pd.DataFrame(Y, dates, columns)[["v", "u"]].assign(note="text")
    assert model.log_prob(frame) == plain.log_prob(Y)
    assert model.log_prob(pl.DataFrame({"v": Y[:, 1], "u": Y[:, 0]})) == plain.log_prob(Y)
    where = pd.Series(np.arange(7) < 3, dates)[::-1]
    assert model.log_prob(frame, where=where) == plain.log_prob(Y[:3])
    assert model.filter_states(frame).column_names == tuple(states)
    assert plain.forecast_observations(frame[columns], 2).column_names == tuple(columns)
    with pytest.raises(ValueError, match="sort_index"):
        model.log_prob(frame[::-1])


def test_scalar_series_needs_no_event_axis():
    model = ef.LinearGaussianModel(ef.Normal(1.0, 2.0), 1, 0.5, 1, 3, observation_offset=2)
    y = pd.Series([2, None, 5], dtype="Int64")
    expected = create_peer(jax.device_get(model.params), np.array([[2], [np.nan], [5]])).loglike()
    assert_allclose(model.log_prob(y), expected)
    with pytest.raises(ValueError, match=r"pass numpy.asarray\(y\)\[..., None\]"):
        model.log_prob(Y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition_matrix": np.eye(2)}, "transition_matrix must have shape.*state_size is 3"),
        ({"transition_matrix": np.full((3, 3), np.nan)}, "transition_matrix must be finite"),
        ({"transition_covariance": np.tri(3)}, "transition_covariance must be symmetric"),
        ({"observation_covariance": [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({"observation_covariance": [[0, 1e-9], [1e-9, 1]]}, "positive semidefinite"),
        ({"time_varying": "transition_offset"}, "must name arguments that are given"),
        ({"time_varying": "transition_matrix"}, r"must have shape \(time, "),
        ({"transition_offset": np.ones((4, 3)), "observation_offset": Y}, "do not broadcast"),
    ],
)
def test_invalid_model_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        create_model(PARAMS).replace(**changes)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"y": Y[:, 0]}, r"y must have shape \(time, ..., 2\)"),
        ({}, {"y": Y[:0]}, "at least one step"),
        ({}, {"y": np.inf * Y}, "y must be finite"),
        ({}, {"y": Y, "where": [True, False]}, "leading axes of y"),
        ({}, {"y": Y, "where": Y}, "where must hold only True and False"),
        ({}, {"y": Y, "inputs": Y}, "inputs must be given exactly if"),
        ({"observation_input_matrix": np.eye(2)}, {"y": Y, "inputs": Y[1:]}, "each of the 7 steps"),
        ({"observation_offset": Y[1:], "time_varying": "observation_offset"}, {"y": Y}, "6 steps"),
    ],
)
def test_invalid_data_names_its_cause(changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(PARAMS).replace(**changes).log_prob(**arguments)
