"""Studies of estimators that return regressions, tests, posteriors and mixtures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.studies import credible_intervals
from expfam_jax.studies.estimators import ArrayType, Estimator, Parameter
from expfam_jax.studies.layout import create_layout
from expfam_jax.studies.matching import ComponentMatcher
from expfam_jax.studies.outputs import Estimates
from expfam_jax.studies.scores import align_estimates

KEY = jax.random.key(0)


def assert_within_error(actual, expected, stderr):
    assert np.all(np.abs(actual - np.asarray(expected)) < 4 * stderr), (actual, expected, stderr)


@pytest.mark.slow
def test_poisson_regression_covers_at_the_nominal_level():
    """The manual runs the same program."""
    dose = np.linspace(-1, 1, 50)

    def simulate(key, n, slope):
        return ef.Poisson(jnp.exp(1 + slope * dose)).sample(key)

    estimators = {
        "mle": lambda y: ef.glm(ef.Poisson, dose, y),
        "wald": lambda y: ef.glm(ef.Poisson, dose, y).test_terms()["x0"],
    }
    options = {
        "targets": {"coef": lambda scenario: {"x0": scenario["slope"], "intercept": 1}},
        "scenarios": {"slope": [0.0, 0.4]},
    }
    with jax.enable_x64(False):
        study = ef.monte_carlo(KEY, simulate, 50, 4000, estimators, **options)
    assert_within_error(study.coverage["mle"]["coef"], 0.95, study.stderr.coverage["mle"]["coef"])
    assert_allclose(study.rejection_rate["wald"][0], 1 - study.coverage["mle"]["coef"][0, 1], 1e-5)
    frame = study.to_frame()
    assert_allclose(frame.query("parameter == 'coef[x0]' and slope == 0.4")["truth"], [0.4])


@pytest.mark.slow
def test_likelihood_ratio_test_has_its_nominal_size_and_posterior_is_calibrated():
    prior = ef.Gamma(3.0, 2.0)
    estimators = {
        "test": lambda x: ef.likelihood_ratio_test(ef.Exponential(1.0), ef.fit(ef.Exponential, x)),
        "bayes": lambda x: ef.posterior(ef.Exponential, x, prior=prior),
    }
    study = ef.monte_carlo(KEY, ef.Exponential(1.0), 100, 20_000, estimators, keep_replicates=True)
    assert_within_error(study.rejection_rate["test"], 0.05, study.stderr.rejection_rate["test"])
    # The posterior is a Gamma of shape 103, so its quantiles are multiples of its mean.
    ratios = np.divide(
        study.replicate_intervals["bayes"]["rate"], study.replicates["bayes"]["rate"]
    )
    assert_allclose(ratios.T / stats.gamma(103, scale=1 / 103).ppf([0.025, 0.975]), 1, 1e-9)
    assert study.to_frame()["rate"].tolist() == [1, 1]


@pytest.mark.slow
def test_exact_credible_intervals_match_those_from_draws(monkeypatch):
    prior = ef.NormalGamma(0.0, 1.0, 2.0, 3.0)
    posterior = ef.posterior(ef.Normal, [0.0, 1, 1, 2, 2, 2, 0, 1], prior=prior)
    exact = credible_intervals.summarize_posterior(posterior, 0.8, KEY)
    monkeypatch.setattr(credible_intervals, "_find_marginals", lambda _: None)
    for name, actual in credible_intervals.summarize_posterior(posterior, 0.8, KEY).items():
        assert_allclose(actual, exact[name], atol=0.05 * np.max(actual.high - actual.low))


def test_mixture_is_sampled_but_not_compared_with_one_distribution():
    truth = ef.Mixture([0.25, 0.75], ef.Exponential([0.5, 2.0]))
    study = ef.monte_carlo(KEY, truth, 10, 2000, {"average": lambda x: {"mean": x.mean()}})
    assert_allclose(study.truth["mean"], 0.875)
    assert_within_error(study.bias["average"]["mean"], 0, study.stderr.bias["average"]["mean"])
    with pytest.raises(ValueError, match="truth is a mixture"):
        ef.monte_carlo(KEY, truth, 100, 10, {"single": lambda x: ef.fit(ef.Exponential, x)})


def test_mixture_components_are_matched_to_the_truth():
    rates, orders = np.array([20.0, 3.0, 9.0]), np.array([[1, 2, 0], [0, 2, 1]])
    fitted = jnp.asarray(rates[orders] + 0.5)
    parameter = Parameter("rate", jax.tree.structure(0), (ArrayType((3,), None),), True)
    layout = create_layout((Estimator("em", (parameter,), (), ComponentMatcher()),))
    estimates = Estimates({"rate": fitted}, {"rate": (fitted - 1, fitted + 2)}, {}, np.ones(2))
    align = jax.jit(align_estimates, static_argnums=0)
    aligned = align(layout, {"em": estimates}, {"em": {"rate": rates}})["em"]
    assert_allclose(aligned.params["rate"], [rates + 0.5] * 2)
    assert_allclose(aligned.intervals["rate"][1], [rates + 2.5] * 2)


@pytest.mark.slow
def test_censored_regression_has_measures_for_each_predictor():
    x = np.linspace(-1, 1, 30)

    def simulate(key, n):
        time = ef.Exponential(np.exp(x)).sample(key)
        return x, ef.Censored.from_events(jnp.minimum(time, 2.0), time < 2.0)

    def run_study(key):
        estimators = {"mle": lambda x, y: ef.fit_regression(ef.Exponential, y, {"rate": x})}
        return ef.monte_carlo(key, simulate, 30, 10, estimators, targets={"coef": {"rate": [0, 1]}})

    study = jax.eval_shape(run_study, KEY)
    assert study.coverage["mle"]["coef"]["rate"].shape == study.truth["coef"]["rate"].shape == (2,)


@pytest.mark.slow
def test_hidden_markov_states_are_matched_to_the_true_ones():
    # A fit lists the commonest state first, which here is the last.
    matrix = np.array([[0.5, 0.1, 0.4], [0.3, 0.6, 0.1], [0.02, 0.08, 0.9]])
    rates = np.array([[40.0, 1.0, 12.0], [2.0, 50.0, 15.0]])
    truth = ef.HiddenMarkovModel([1.0, 0, 0], matrix, ef.Poisson(rates))
    study = ef.monte_carlo(jax.random.key(0), truth, n=400, replications=12)
    assert_allclose(study.mean["mle"]["rate"], rates, 0.1)
    assert_allclose(study.mean["mle"]["transition_matrix"], [matrix] * 2, atol=0.07)
    assert np.mean(study.coverage["mle"]["transition_matrix"]) > 0.8
