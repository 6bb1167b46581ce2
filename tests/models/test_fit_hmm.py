"""`fit_hmm`, against Baum-Welch in NumPy and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.tools.numdiff import approx_hess

import expfam_jax as ef
from expfam_jax.backend.platforms import use_platform
from tests.models.markov_oracles import run_baum_welch_step, run_forward_backward, simulate_states
from tests.platforms import PLATFORMS, use_tuning

KEY = jax.random.key(0)
INITIAL, MATRIX, RATES = (
    np.array([0.6, 0.4]),
    np.array([[0.9, 0.1], [0.2, 0.8]]),
    np.array([2, 7.0]),
)
NAMES = "initial_probs", "transition_matrix", "rate"
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")


def simulate_counts(rng, length):
    return rng.poisson(RATES[simulate_states(rng, MATRIX, length)]).astype(float)


def get_parameters(fit):
    return [np.asarray(fit.params[name]) for name in NAMES]


def assert_fixed_point(fit, sequences):
    parameters = get_parameters(fit)
    expected, total = run_baum_welch_step(*parameters, sequences, stats.poisson.logpmf)
    assert fit.status <= ef.Status.BOUNDARY
    assert_allclose(fit.log_likelihood, total, 1e-11)
    for actual, value in zip(parameters, expected, strict=True):
        assert_allclose(actual, value, 1e-7, 1e-10)


def assert_plain_steps(fit, parameters, sequences):
    for step in range(4):
        estimates, total = run_baum_welch_step(*parameters, sequences, stats.poisson.logpmf)
        assert_allclose(fit.trace[step], total, 1e-12)
        parameters = estimates if step < 3 else parameters
    for actual, expected in zip(get_parameters(fit), parameters, strict=True):
        assert_allclose(actual, expected, 1e-9)


@pytest.fixture(scope="module")
def counts():
    return simulate_counts(np.random.default_rng(1), 200)


@pytest.fixture(scope="module")
def fit(counts):
    return ef.fit_hmm(KEY, ef.Poisson, counts, 2)


def test_fit_is_a_fixed_point_of_baum_welch(fit, counts):
    assert_fixed_point(fit, [counts])
    assert fit.converged
    assert_allclose(fit.params["rate"], RATES, 0.15)
    assert_allclose(fit.bic, 5 * np.log(200) - 2 * fit.log_likelihood, 1e-14)
    assert "from 1 to" in repr(fit)


def test_missing_values_and_lists_of_sequences_give_fixed_points(rng):
    sequences = [simulate_counts(rng, length) for length in (120, 1, 60, 30)]
    sequences[0][[0, 50, 51]] = np.nan
    fit = ef.fit_hmm(KEY, ef.Poisson, sequences, 2, sequence_axis=0)
    assert_fixed_point(fit, sequences)
    assert fit.count == 208
    series = pd.Series(sequences[0].tolist() * 2, dtype="Int64")
    assert_fixed_point(ef.fit_hmm(KEY, ef.Poisson, series, 2), [np.tile(sequences[0], 2)])


@pytest.mark.slow
@ignore_fit_warnings
@pytest.mark.parametrize(
    ("platform", "matrix"),
    [("cpu", MATRIX), ("cpu", np.array([[0.9, 0.1], [0, 1]])), ("gpu", MATRIX)],
    ids=["simd", "simd_on_logs", "associative"],
)
def test_plain_steps_on_padded_sequences_in_several_chunks_match_baum_welch(platform, matrix, rng):
    lengths = [101, 90, 1, 0, *rng.integers(2, 102, 55)]
    x = np.stack([simulate_counts(rng, 101) for _ in lengths], 1)
    x[[0, 30], 1], x[3, 0] = np.nan, 400
    where = np.arange(101)[:, None] < lengths
    init = ef.HiddenMarkovModel(INITIAL, matrix, ef.Poisson(RATES))
    with use_platform(PLATFORMS[platform]):
        options = {"where": where, "init": init, "max_steps": 3, "accelerate": False}
        fit = ef.fit_hmm(KEY, ef.Poisson, np.where(where, x, -1), sequence_axis=1, **options)
    sequences = [x[:length, i] for i, length in enumerate(lengths) if length]
    assert_plain_steps(fit, (INITIAL, matrix, RATES), sequences)


@pytest.mark.slow
def test_zeros_of_init_stay_zero_and_are_not_parameters(rng):
    matrix = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    init = ef.HiddenMarkovModel([1.0, 0, 0], matrix, ef.Poisson([1.0, 50.0, 9.0]))
    # A transition back to state 0 would gain over 1,000 in log-likelihood.
    x = rng.poisson(np.repeat([2, 90, 2, 90, 10], [30, 100, 15, 100, 50])).astype(float)
    fit = ef.fit_hmm(KEY, ef.Poisson, x, init=init)
    assert_fixed_point(fit, [x])
    assert_array_equal(fit.params["transition_matrix"] == 0, matrix == 0)
    assert fit.converged
    assert fit.degrees_of_freedom == 5


@pytest.mark.slow
def test_standard_errors_match_a_numerical_hessian(fit, counts):
    initial, matrix, rates = get_parameters(fit)

    def compute_log_likelihood(v):
        scores = stats.poisson.logpmf(counts[:, None], v[2:])
        return run_forward_backward(
            initial, np.array([[v[0], 1 - v[0]], [v[1], 1 - v[1]]]), scores
        )[0]

    hessian = approx_hess(np.array([*matrix[:, 0], *rates]), compute_log_likelihood)
    expected = np.sqrt(np.diag(np.linalg.inv(-hessian)))
    assert_allclose(fit.stderr["transition_matrix"], expected[:2, None] * np.ones(2), 1e-4)
    assert_allclose(fit.stderr["rate"], expected[2:], 1e-4)
    frame = fit.to_frame().set_index("parameter").loc["transition_matrix[0, 1]"]
    assert 0 < frame["low"] < matrix[0, 1] < frame["high"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("length", [100, 30_000], ids=["dense_hessian", "conjugate_gradients"])
def test_gradient_of_estimates_matches_finite_differences(length, rng):
    x = np.array([0.0, 3.0])[simulate_states(rng, MATRIX, length)] + rng.normal(size=length)
    direction = rng.normal(size=length) + np.roll(x, 1)

    def compute_summary(step):
        fit = ef.fit_hmm(KEY, ef.Normal.given(scale=1.0), x + step * direction, 2, restarts=1)
        parts = fit.params["transition_matrix"][0, 0], fit.params["loc"][1]
        return sum(parts) + fit.log_likelihood / length

    evaluate = jax.jit(jax.value_and_grad(compute_summary))
    expected = (evaluate(1e-3)[0] - evaluate(-1e-3)[0]) / 2e-3
    assert_allclose(evaluate(0.0)[1], expected, 1e-4)


@pytest.mark.slow
def test_dirichlet_priors_add_to_the_expected_counts(counts):
    concentration = np.array([[30.0, 2.0], [1.0, 8.0]])
    priors = {"transition_prior": ef.Dirichlet(concentration), "prior": ef.Gamma(3.0, 1.0)}
    fit = ef.fit_hmm(KEY, ef.Poisson, counts, 2, initial_prior=ef.Dirichlet([2.0, 3.0]), **priors)
    initial, matrix, rates = get_parameters(fit)
    scores = stats.poisson.logpmf(counts[:, None], rates)
    total, smoothed, pairs = run_forward_backward(initial, matrix, scores)
    pairs += concentration - 1
    assert_allclose(fit.log_likelihood, total, 1e-12)
    assert_allclose(matrix, pairs / pairs.sum(1, keepdims=True), 1e-7)
    assert_allclose(initial, (smoothed[0] + [1, 2]) / 4, 1e-7)
    assert_allclose(rates, (counts @ smoothed + 2) / (smoothed.sum(0) + 1), 1e-7)


@pytest.mark.slow
def test_batch_of_shared_sequences_isolates_invalid_data_in_float32(rng):
    x = np.stack([simulate_counts(rng, 50) for _ in range(12)], 1).reshape(50, 4, 3)
    x[7, 2, 1], x[..., 2] = -1, np.nan
    with jax.enable_x64(False):
        fits = jax.jit(lambda x: ef.fit_hmm(KEY, ef.Poisson, x, 2, sequence_axis=1))(x)
        parameters = get_parameters(fits[0])
    assert_array_equal(fits.status[1:], [ef.Status.INVALID_DATA, ef.Status.NO_MLE])
    expected, total = run_baum_welch_step(*parameters, x[..., 0].T, stats.poisson.logpmf)
    assert_allclose(fits.log_likelihood[0], total, 1e-6)
    assert_allclose(parameters[1], expected[1], 1e-5)


@pytest.mark.slow
def test_more_states_than_outcomes_recover_a_cycle():
    fit = ef.fit_hmm(KEY, ef.Bernoulli, np.tile([True, True, False], 40), 3)
    assert fit.status == ef.Status.BOUNDARY
    assert_allclose(fit.log_likelihood, 0, atol=1e-9)


@pytest.mark.slow
def test_list_of_frames_fits_a_product_with_missing_columns(rng):
    def create_frame(length):
        states = simulate_states(rng, MATRIX, length)
        size = np.where(rng.random(length) < 0.2, np.nan, rng.weibull(3, length) * (1 + states))
        return pd.DataFrame({"size": size, "count": rng.poisson(RATES[states])})

    frames = [create_frame(150), create_frame(90)[["count", "size"]]]
    family = ef.product(count=ef.Poisson, size=ef.Weibull)
    fit = ef.fit_hmm(KEY, family, frames, 2, sequence_axis=0, restarts=2)
    assert fit.status <= ef.Status.BOUNDARY

    def compute_total(model):
        return sum(model.log_prob(frame) for frame in frames)

    total, gradient = jax.value_and_grad(compute_total)(fit.dist)
    assert_allclose(fit.log_likelihood, total, 1e-11)
    assert_allclose(jnp.stack(jax.tree.leaves(gradient.emissions)), 0, atol=1e-4)


@pytest.mark.slow
def test_list_of_censored_sequences_has_the_likelihood_of_its_model(rng):
    times = rng.exponential(RATES[simulate_states(rng, MATRIX, 120)] ** 2)
    x = ef.Censored(np.minimum(times, 50), np.where(times > 50, np.inf, times))
    fit = ef.fit_hmm(KEY, ef.Exponential, [x[:70], x[70:]], 2, sequence_axis=0, restarts=2)
    assert_allclose(
        fit.log_likelihood, fit.dist.log_prob(x[:70]) + fit.dist.log_prob(x[70:]), 1e-11
    )


@pytest.mark.slow
def test_bic_chooses_the_number_of_states(fit, counts):
    chosen = ef.fit_hmm(KEY, ef.Poisson, counts, [1, 2])
    expected = np.log(200) - 2 * stats.poisson.logpmf(counts, counts.mean()).sum()
    assert chosen.state_count == 2
    assert_allclose([chosen.bics[1], chosen.bics[2]], [expected, fit.bic], 1e-12)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([[1, 2, 3], [4, 5]], {}, "pass sequence_axis=0"),
        ([1, 2, 3], {"sequence_axis": 1}, "not an axis of sequences"),
        ([1, 2, 3], {"sequence_axis": 0}, "must be a sequence"),
        ([[1, 2, 3]], {}, "2 states need as many time steps"),
        ([[1, 2], [3]], {"sequence_axis": 0, "where": [[1], [1, 0]]}, r"where\[0\] has 1"),
        ([1, 2, 3], {"transition_prior": ef.Dirichlet([0.5, 1.0])}, "at least 1"),
        ([1, 2, 3], {"initial_prior": ef.Dirichlet([1.0, 1.0, 1.0])}, "2 states need a shape"),
        (pd.Series([1, 2, 3])[::-1], {}, "index is not increasing"),
        (np.arange(3), {"sequence_axis": 0}, "axis of sequences and then one of time"),
        ([1, 2, 3], {"state_count": 0}, "from 1 to 4,096"),
        ([1, 2, 3], {"state_count": 2000}, "state_count²"),
        ([np.nan, 1, -2] * 60, {}, "-2"),
    ],
)
def test_invalid_argument_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        ef.fit_hmm(KEY, ef.Poisson, x, **{"state_count": 2} | options)


@pytest.mark.slow
@ignore_fit_warnings
@pytest.mark.parametrize(
    ("rates", "switch_probability"),
    [(np.linspace(1, 12, 9), 0.1), (np.array([4.0, 4.001, 4.002]), 1e-9)],
    ids=["matrix_products", "no_mixing"],
)
def test_plain_steps_on_speculative_lanes_match_baum_welch(rates, switch_probability, rng):
    count = len(rates)
    matrix = (1 - switch_probability) * np.eye(count) + switch_probability / count
    parameters = np.full(count, 1 / count), matrix, rates
    sequences = [simulate_counts(rng, length) for length in (600, 1, 290)]
    sequences[0][100:450] = np.nan
    init = ef.HiddenMarkovModel(*parameters[:2], ef.Poisson(rates))
    with use_tuning(min_speculative_steps=1, speculative_lanes=7):
        options = {"init": init, "max_steps": 3, "accelerate": False}
        fit = ef.fit_hmm(KEY, ef.Poisson, sequences, sequence_axis=0, **options)
    assert_plain_steps(fit, parameters, sequences)


@pytest.mark.slow
def test_fit_that_rereads_the_rows_is_the_same_in_lanes(rng):
    x = np.array([1.0, 9.0])[simulate_states(rng, MATRIX, 300)] * rng.weibull(4, 300)
    expected = ef.fit_hmm(KEY, ef.Weibull, x, 2, restarts=1)
    with use_tuning(min_speculative_steps=1, speculative_lanes=7):
        actual = ef.fit_hmm(KEY, ef.Weibull, x, 2, restarts=1)
    for name, value in expected.params.items():
        assert_allclose(actual.params[name], value, 1e-6, 1e-10)


def test_several_states_are_refused_for_constant_data():
    with pytest.raises(ValueError, match="every observation is equal"):
        ef.fit_hmm(KEY, ef.Poisson, [3, 3, np.nan, 3, 3], 2)
