"""`HiddenMarkovModel`, against enumeration of its paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from expfam_jax.backend.platforms import use_platform
from tests.models.markov_oracles import enumerate_paths, run_forward_backward, simulate_states
from tests.platforms import PLATFORMS

KEY, RATES = jax.random.key(0), np.array([1.0, 4.0, 9.0])
X = np.array([0.0, 5, 3, 11, 0, 7])
CHAINS = {
    "dense": ([0.2, 0.5, 0.3], [[0.7, 0.2, 0.1], [0.3, 0.4, 0.3], [0.05, 0.15, 0.8]]),
    "left_to_right": ([1.0, 0, 0], [[0.6, 0.4, 0], [0, 0.7, 0.3], [0, 0, 1.0]]),
}
CHAINS = {name: tuple(map(np.array, chain)) for name, chain in CHAINS.items()}
DENSE = CHAINS["dense"]
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


def score_counts(x, rates=RATES):
    return np.nan_to_num(stats.poisson.logpmf(x[:, None], rates), neginf=-np.inf)


def create_model(chain, rates=RATES):
    return ef.HiddenMarkovModel(*chain, ef.Poisson(rates))


@each_chain
def test_inference_matches_enumeration(chain):
    model, expected = create_model(chain), enumerate_paths(*chain, score_counts(X))
    filtered = [enumerate_paths(*chain, score_counts(X[:n])).smoothed[-1] for n in range(1, 7)]
    assert_allclose(model.log_prob(X), expected.log_prob, 1e-13)
    assert_allclose(model.filter_states(X), filtered, 1e-12)
    assert_allclose(model.smooth_states(X), expected.smoothed, 1e-12)
    assert_allclose(model.count_transitions(X), expected.transition_counts, 1e-12)
    assert_array_equal(model.decode_states(X), expected.paths[expected.path_probs.argmax()])


@each_chain
def test_missing_steps_and_unequal_lengths_match_enumeration(chain):
    x = np.stack([X, X, X, X], 1)
    x[[0, 2], 1], x[4:, 2] = np.nan, -7
    where = np.arange(6)[:, None] < [6, 6, 4, 0]
    model = create_model(chain)
    log_probs, paths = model.log_prob(x, where), model.decode_states(x, where)
    smoothed = model.smooth_states(x, where)
    for i, length in enumerate([6, 6, 4]):
        expected = enumerate_paths(*chain, score_counts(x[:length, i]))
        assert_allclose(log_probs[i], expected.log_prob, 1e-13)
        assert_allclose(smoothed[:length, i], expected.smoothed, 1e-12)
        assert_array_equal(paths[:length, i], expected.paths[expected.path_probs.argmax()])
    assert_array_equal(paths < 0, ~where)
    assert_allclose(log_probs[3], 0, atol=1e-14)
    assert_allclose(smoothed[1, 3], chain[0] @ chain[1], 1e-13)


def test_batch_of_models_broadcasts_against_one_sequence_under_jit():
    initial, matrix = map(np.stack, zip(*CHAINS.values(), strict=True))
    model = create_model((initial, matrix))
    smoothed = jax.jit(ef.HiddenMarkovModel.smooth_states)(model, X)
    for i, chain in enumerate(CHAINS.values()):
        expected = enumerate_paths(*chain, score_counts(X))
        assert_allclose(smoothed[:, i], expected.smoothed, 1e-12)
        assert_allclose(model[i].log_prob(X), expected.log_prob, 1e-13)


@each_chain
def test_gradient_is_one_sided_at_probabilities_of_zero(chain):
    def compute_log_prob(initial, matrix, rates):
        masses = jnp.exp(-rates) * jnp.stack([rates ** int(n) for n in X])
        alpha = initial * masses[0]
        for row in masses[1:]:
            alpha = alpha @ matrix * row
        return jnp.log(alpha.sum())

    args = *chain, np.array([0.5, 4.0, 0.0])
    actual = jax.jit(jax.grad(lambda args: create_model(args[:2], args[2]).log_prob(X)))(args)
    expected = jax.jit(jax.grad(lambda args: compute_log_prob(*args)))(args)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_allclose(actual_part, expected_part, 1e-11)


@pytest.mark.slow
@each_chain
def test_smoothed_probabilities_have_derivatives(chain):
    def smooth_exactly(rates):
        return enumerate_paths(*chain, score_counts(X, rates)).smoothed

    direction = np.array([0.3, -1.0, 2.0])
    _, actual = jax.jvp(
        lambda rates: create_model(chain, rates).smooth_states(X), [RATES], [direction]
    )
    expected = smooth_exactly(RATES + 1e-5 * direction) - smooth_exactly(RATES - 1e-5 * direction)
    assert_allclose(actual, expected / 2e-5, 1e-6, 1e-9)


def test_underflowed_state_recovers_and_outlier_gives_no_nan(dtype):
    """State 0 falls to exp(−2,500), and only it can explain the end, since it has no entry."""
    chain, loc = ([0.5, 0.5], [[0.9, 0.1], [0.0, 1.0]]), np.array([0.0, 10.0])
    x = np.repeat([10.0, 0.0, 1e4], [50, 1200, 1])
    model = ef.HiddenMarkovModel(*chain, ef.Normal(loc, 1.0))
    total, smoothed, _ = run_forward_backward(
        *map(np.array, chain), stats.norm.logpdf(x[:, None], loc)
    )
    assert smoothed[0, 0] > 0.99
    assert_allclose(model.log_prob(x), total, 10 * np.finfo(dtype).eps)
    assert_allclose(model.smooth_states(x), smoothed, atol=1e-6)
    gradient = jax.grad(lambda model: model.log_prob(x))(model)
    assert np.isfinite(gradient.transition_matrix).all()
    assert_allclose(gradient.emissions.loc, (smoothed * (x[:, None] - loc)).sum(0), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("matrix", [[[0.3, 0.7], [0.3, 0.7]], [[0.0, 1.0], [1.0, 0.0]]])
def test_million_steps_match_closed_forms(matrix, rng, dtype):
    x, initial = rng.poisson(3.0, 10**6), np.array([0.3, 0.7])
    scores = stats.poisson.logpmf(x[:, None], RATES[:2])
    if matrix[0][0]:
        joint = scores + np.log(initial)
        expected = np.logaddexp.reduce(joint, 1).sum()
    else:
        joint = (scores[::2] + scores[1::2, ::-1]).sum(0, keepdims=True) + np.log(initial)
        expected = np.logaddexp.reduce(joint[0])
    model = create_model((initial, matrix), RATES[:2])
    assert_allclose(model.log_prob(x), expected, max(1e-12, np.finfo(dtype).eps))
    first = np.exp(joint[0] - np.logaddexp.reduce(joint[0]))
    assert_allclose(model.smooth_states(x)[0], first, atol=1e-7)


@each_chain
def test_impossible_sequence_spoils_no_other(chain):
    x = np.stack([X, X, X, X], 1)
    x[3, 0] = -1
    model, where = create_model(chain), np.ones(x.shape, bool)
    expected = enumerate_paths(*chain, score_counts(X))
    assert_allclose(model.log_prob(x, where), [-np.inf, *[expected.log_prob] * 3], 1e-13)
    assert np.isnan(model.smooth_states(x, where)[:, 0]).all()
    assert_array_equal(np.isnan(model.filter_states(x[:, 0])).all(1), np.arange(6) >= 3)
    assert_array_equal(model.decode_states(x, where)[:, 0], -1)


def test_traced_rows_that_do_not_sum_to_one_give_nan():
    model = create_model(tuple(map(np.stack, zip(*CHAINS.values(), strict=True))))
    invalid = jax.tree.map(
        lambda a: a * np.array([1.1, 1])[:, None, None] if a.ndim == 3 else a, model
    )
    smoothed = jax.jit(ef.HiddenMarkovModel.smooth_states)(invalid, X)
    assert_array_equal(np.isnan(smoothed).any((0, 2)), [True, False])


def test_sequence_that_only_forbidden_transitions_explain_is_impossible():
    model = ef.HiddenMarkovModel([1.0, 0.0], np.eye(2), ef.Bernoulli([0.0, 1.0]))
    assert_array_equal(model.log_prob([[0, 0], [1, 0], [0, 0]]), [-np.inf, 0])


@each_chain
def test_draws_have_the_probabilities_of_their_paths(chain):
    model, count, x = create_model(chain), 20_000, X[:3]
    states, draws = model.sample(KEY, 3, count)
    cases = (states, np.zeros((3, 3))), (model.sample_posterior(KEY, x, count), score_counts(x))
    for paths, scores in cases:
        probs = enumerate_paths(*chain, scores).path_probs
        counts = np.bincount(np.array([9, 3, 1]) @ np.asarray(paths), minlength=27)
        tails = stats.binom.cdf(counts, count, probs), stats.binom.sf(counts - 1, count, probs)
        assert np.min(tails) > 1e-5
    residuals = (draws - RATES[states]) / np.sqrt(RATES[states])
    assert_allclose([residuals.mean(), residuals.std()], [0, 1], atol=0.02)


def test_forecasts_continue_the_filter_and_reach_the_stationary_distribution():
    model = create_model(DENSE)
    last = enumerate_paths(*DENSE, score_counts(X)).smoothed[-1]
    expected = np.array([last @ np.linalg.matrix_power(DENSE[1], n) for n in range(1, 101)])
    assert_allclose(model.forecast_observations(X, 100).mean(), expected @ RATES, 1e-12)
    assert_allclose(model.stationary_probs(), expected[-1], 1e-12)
    periodic = create_model(([1.0, 0, 0], [[0, 1.0, 0], [1.0, 0, 0], [0, 0, 1.0]]))
    assert_allclose(periodic.stationary_probs(), [0.5, 0.5, 0], 1e-14)


@pytest.mark.slow
def test_products_gaussians_and_censored_values_integrate_out_what_is_missing(rng):
    loc, x = np.array([-1.0, 0.0, 2.0]), rng.normal(size=(6, 2))
    x[1, 0] = x[3] = np.nan
    scores = np.nan_to_num(stats.norm.logpdf(x[:, :, None], loc))
    gaussian = ef.MultivariateNormal(loc[:, None] * np.ones(2), np.eye(2))
    product = ef.product(count=ef.Poisson(RATES), size=ef.Normal(loc, 1.0))
    frame = pd.DataFrame({"size": pd.array(x[:, 0], "Float64"), "count": X.astype(int)})
    censored = ef.Censored(X, np.where(X > 4, np.inf, X))
    tails = stats.norm.logsf(X[:, None], loc)
    cases = [
        (gaussian, x, scores.sum(1)),
        (product, frame, scores[:, 0] + score_counts(X)),
        (
            ef.Normal(loc, 1.0),
            censored,
            np.where(X[:, None] > 4, tails, stats.norm.logpdf(X[:, None], loc)),
        ),
    ]
    for emissions, data, expected in cases:
        actual = ef.HiddenMarkovModel(*DENSE, emissions).log_prob(data)
        assert_allclose(actual, enumerate_paths(*DENSE, expected).log_prob, 1e-12)


def test_labelled_probabilities_are_matched_by_state_name():
    names = ["low", "medium", "high"]
    matrix = pd.DataFrame(DENSE[1], names, names).iloc[[2, 0, 1], [1, 2, 0]]
    initial, rates = pd.Series(DENSE[0], names)[::-1], pd.Series(RATES, names)
    model = create_model((initial, matrix), rates)
    actual = model.log_prob(pd.Series(X, pd.date_range("2020", periods=6)))
    assert_allclose(actual, enumerate_paths(*DENSE, score_counts(X)).log_prob, 1e-13)


@pytest.mark.slow
@each_chain
def test_associative_scan_matches_the_sequential_oracle(chain, rng):
    x = rng.poisson(RATES[simulate_states(rng, DENSE[1], 301)]).astype(float)
    total, smoothed, _ = run_forward_backward(*chain, score_counts(x))
    model = create_model(chain)

    def run_methods():
        paths = model.decode_states(x), model.sample_posterior(KEY, x), model.sample(KEY, 301)[0]
        return paths, jax.value_and_grad(lambda r: create_model(chain, r).log_prob(x))(RATES)

    with use_platform(PLATFORMS["gpu"]):
        paths, (value, gradient) = run_methods()
        assert_allclose(model.smooth_states(x), smoothed, atol=1e-11)
        assert "length=301" not in str(jax.make_jaxpr(model.smooth_states)(x))
    assert_allclose(value, total, 1e-13)
    assert_allclose(gradient, (smoothed * (x[:, None] / RATES - 1)).sum(0), 1e-9)
    assert_array_equal(paths, run_methods()[0])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: create_model((DENSE[0], DENSE[1].T)), "rows of transition_matrix .* sum to 1"),
        (lambda: create_model(([0.5, 0.5], DENSE[1])), "emissions has 3 states"),
        (lambda: create_model(DENSE).log_prob(3.0), "first axis of time"),
        (lambda: create_model(DENSE).log_prob([]), "at least one step"),
        (lambda: create_model(DENSE).log_prob(X, [True, False]), "each of the 6 steps"),
        (lambda: create_model(DENSE).log_prob([[1, 2], [3]]), "different lengths"),
        (lambda: create_model(DENSE).log_prob(pd.Series(X)[::-1]), "index is not increasing"),
        (lambda: create_model(DENSE, [RATES, RATES]).log_prob(np.ones((4, 3))), "not broadcast"),
    ],
)
def test_invalid_argument_is_named(create, message):
    with pytest.raises(ValueError, match=message):
        create()


def test_batch_is_indexed_by_label():
    model = create_model(DENSE, pd.DataFrame([RATES, 2 * RATES], ["north", "south"]))
    assert_array_equal(model["south"].params["rate"], 2 * RATES)
