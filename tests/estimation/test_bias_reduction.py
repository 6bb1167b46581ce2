"""Bias-reduced fits, against closed forms and independent solutions of the adjusted equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import expfam_jax as ef

KEY = jax.random.key(0)
X = np.random.default_rng(0).gamma(2.0, size=20)
BINARY = np.array([[0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 1, 0, 0]], float).T


def fit_reduced(family, x, **options):
    return ef.fit(family, x, bias_reduction=True, **options)


def solve_gamma_equations(x):
    """The rate is (nα − 1)/Σx, which leaves one equation in the concentration α."""
    n, spread = len(x), np.log(x.mean()) - np.log(x).mean()

    def compute_residual(shape):
        trigamma, tetragamma = special.polygamma([1, 2], shape)
        adjustment = (shape * tetragamma + trigamma) / (shape * trigamma - 1) / 2
        return np.log(shape - 1 / n) - special.digamma(shape) + adjustment / n - spread

    shape = optimize.brentq(compute_residual, 0.3, 1e3, xtol=1e-14)
    return shape, (n * shape - 1) / x.sum()


def test_gamma_solves_its_equations_and_uses_the_expected_information(dtype):
    fit = fit_reduced(ef.Gamma, X.astype(dtype))
    shape, rate = solve_gamma_equations(X)
    tolerance = 1e-10 if dtype is np.float64 else 1e-6
    assert fit.params["rate"].dtype == dtype
    assert_allclose([*fit.params.values()], [shape, rate], tolerance)
    information = 20 * np.array(
        [[special.polygamma(1, shape), -1 / rate], [-1 / rate, shape / rate**2]]
    )
    assert_allclose([*fit.stderr.values()], np.diag(np.linalg.inv(information)) ** 0.5, 1e-6)
    assert_allclose(fit.log_likelihood, stats.gamma.logpdf(X, shape, 0, 1 / rate).sum(), tolerance)
    assert str(fit).startswith("Gamma fit by bias-reduced maximum likelihood to 20 observations")


@pytest.mark.slow
def test_study_finds_under_a_fifth_of_the_gamma_bias():
    estimators = {"mle": lambda x: ef.fit(ef.Gamma, x), "firth": lambda x: fit_reduced(ef.Gamma, x)}
    study = ef.monte_carlo(KEY, ef.Gamma(2.0, 1.0), 20, 20_000, estimators)
    assert study.failures["firth"] == 0
    assert abs(study.bias["firth"]["concentration"]) < study.bias["mle"]["concentration"] / 5


@pytest.mark.slow
def test_weights_groups_summaries_and_products_give_the_closed_forms():
    weights, groups = np.arange(20) % 3, np.arange(20) % 2
    family = ef.product(a=ef.Exponential, b=ef.LogNormal)
    summary = ef.summarize(family, np.c_[X, X], weights=weights, groups=groups)
    fit = fit_reduced(family, summary)
    for group in (0, 1):
        x = X[groups == group].repeat(weights[groups == group])
        expected = (len(x) - 1) / x.sum(), np.log(x).mean(), np.log(x).std(ddof=1.5)
        assert_allclose([value[group] for value in fit.params.values()], expected, 1e-10)
    assert "bias-reduced" in str(fit)


@pytest.mark.slow
def test_covariance_matrix_gets_bessels_correction():
    x = 1e6 + X.reshape(10, 2)
    fit = fit_reduced(ef.MultivariateNormal, x)
    assert_allclose(fit.params["covariance_matrix"], np.cov(x.T), 1e-8)
    assert_allclose(fit.stderr["loc"], stats.sem(x), 1e-8)


def test_unbiased_estimate_stays_on_its_boundary():
    fit = fit_reduced(ef.Bernoulli, BINARY)
    assert_allclose(fit.params["probs"], [0, 1, 0.4])
    assert_array_equal(fit.status, [ef.Status.BOUNDARY, ef.Status.BOUNDARY, ef.Status.CONVERGED])


def test_natural_adjustment_adds_half_a_count():
    fit = ef.fit(ef.Bernoulli, BINARY, bias_reduction="natural")
    assert_allclose(fit.params["probs"], (BINARY.sum(0) + 0.5) / 6, 1e-10)
    assert fit.converged.all()


@pytest.mark.slow
def test_family_without_named_parameters_gets_a_finite_estimate():
    family = ef.Family(
        log_partition=jnp.exp,
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: -jax.scipy.special.gammaln(x + 1),
        support=ef.support.counts,
    )
    (eta,) = fit_reduced(family, BINARY).params.values()
    assert_allclose(eta, np.log((BINARY.sum(0) + 0.5) / 5), 1e-10)


@pytest.mark.slow
def test_concentration_without_a_root_is_on_its_boundary():
    x = np.stack([np.arange(20) * np.pi / 10.1, X / 3], 1)
    fit = fit_reduced(ef.VonMises, x)
    assert_array_equal(fit.status, [ef.Status.BOUNDARY, ef.Status.CONVERGED])
    zero, concentration = np.asarray(fit.params["concentration"])
    # Here A′ is the mean resultant length, and the direction contributes −1/(2κ).
    mean = special.i1(concentration) / special.i0(concentration)
    slope = 1 - mean / concentration - mean**2
    curvature = mean / concentration**2 - slope / concentration - 2 * mean * slope
    score = 20 * (abs(np.exp(1j * x[:, 1]).mean()) - mean)
    assert zero == 0
    assert_allclose(score, 1 / (2 * concentration) - curvature / (2 * slope), 1e-8)


@pytest.mark.slow
def test_weibull_step_is_the_cox_snell_bias():
    fit = fit_reduced(ef.Weibull, X)
    scale, k = map(float, fit.params.values())
    logs = np.log(X / scale)
    score = (k / scale * np.expm1(k * logs)).sum(), (1 / k - logs * np.expm1(k * logs)).sum()
    c = 1 - np.euler_gamma
    information = np.array(
        [[k**2 / scale**2, -c / scale], [-c / scale, (c**2 + np.pi**2 / 6) / k**2]]
    )
    bias = scale * (0.5543324 - 0.3698145 * k) / k**2, 1.3795307 * k
    assert_allclose(np.linalg.solve(information, score), bias, atol=1e-6)
    assert_allclose([*fit.stderr.values()], np.diag(np.linalg.inv(20 * information)) ** 0.5, 1e-8)


@pytest.mark.slow
def test_underdispersed_counts_get_a_finite_concentration():
    x = np.array([3, 4, 5, 4, 6, 2, 4, 5, 3, 4, 7, 1])
    fit = fit_reduced(ef.NegativeBinomial, x)
    assert fit.converged
    assert_allclose(fit.params["loc"], mean := x.mean())
    k, y = float(fit.params["concentration"]), np.arange(200)
    masses = stats.nbinom.pmf(y, k, k / (k + mean))
    loc_score = k * (y - mean) / (mean * (k + mean))
    loc_hessian = (y + k) / (k + mean) ** 2 - y / mean**2
    score = (
        special.digamma(y + k) - special.digamma(k) - np.log1p(mean / k) + (mean - y) / (k + mean)
    )
    hessian = special.polygamma(1, y + k) - special.polygamma(1, k) + 1 / k - 1 / (k + mean)
    hessian -= (mean - y) / (k + mean) ** 2
    pairs = (score, hessian), (loc_score, loc_hessian)
    adjustment = sum(masses @ (score * (h + u**2)) / (masses @ u**2) for u, h in pairs) / 2
    assert_allclose(score[x].sum(), -adjustment, 1e-6)


@pytest.mark.slow
def test_censored_rate_solves_the_empirically_adjusted_equation():
    time, event = np.minimum(X, 2.0), X < 2
    count = event.sum()

    def compute_residual(rate):
        return count / rate - time.sum() + time @ (event - rate * time) / count

    fit = fit_reduced(ef.Exponential, ef.Censored.from_events(time, event))
    assert_allclose(fit.params["rate"], optimize.brentq(compute_residual, 0.01, 10), 1e-9)


@pytest.mark.slow
def test_derivatives_match_the_closed_form_beside_a_failed_fit():
    def sum_estimates(weights):
        fit = fit_reduced(ef.Exponential, np.c_[X, -X], weights=weights)
        return fit.params["rate"][0] + fit.stderr["rate"][0]

    def sum_expected(weights):
        return (weights.sum() - 1) / (weights @ X) * (1 + weights.sum() ** -0.5)

    for differentiate in (jax.grad, jax.hessian):
        actual = jax.jit(differentiate(sum_estimates))(jnp.ones(20))
        assert_allclose(actual, differentiate(sum_expected)(jnp.ones(20)), 1e-8)


@pytest.mark.slow
def test_bootstrap_and_sandwich_use_the_adjusted_estimator():
    reduced = ef.bootstrap(KEY, ef.Exponential, X, 50, bias_reduction=True)
    plain = ef.bootstrap(KEY, ef.Exponential, X, 50)
    assert_allclose(reduced.estimates["rate"], plain.estimates["rate"] * 19 / 20)
    influence = (1 - 19 * X / X.sum()) / X.sum()
    fit = fit_reduced(ef.Exponential, X, errors="sandwich")
    assert_allclose(fit.stderr["rate"], np.linalg.norm(influence))


def test_missing_root_gives_a_status_and_a_warning():
    with pytest.warns(ef.FitWarning, match="adjusted score has no root"):
        fit = fit_reduced(ef.Gamma, X[:3])
    assert fit.status == ef.Status.NO_MLE and np.isnan(fit.params["rate"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_reduced(ef.Exponential, X, prior=ef.Gamma(1.0, 1.0)), "a prior"),
        (lambda: fit_reduced(ef.Pareto, X), r"given\(scale"),
        (lambda: fit_reduced(ef.Categorical, [0, 2000]), "at most 1,024"),
        (lambda: ef.fit(ef.Weibull, X, bias_reduction="natural"), "shape parameter fixed"),
        (lambda: ef.fit(ef.Gamma, X, bias_reduction="firth"), "must be False, True"),
        (lambda: ef.likelihood_ratio_test(ef.Gamma(1, 1), fit_reduced(ef.Gamma, X)), "bias_red"),
    ],
)
def test_unsupported_combination_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_truncated_rate_solves_its_equation():
    rate = float(fit_reduced(ef.Exponential.truncated(0.0, 10.0), X).params["rate"])
    # The rate is −η, so the adjustment is the third cumulant over twice the variance.
    mean, variance, skewness = stats.truncexpon.stats(10 * rate, 0, 1 / rate, "mvs")
    assert_allclose(20 * (mean - X.mean()), skewness * np.sqrt(variance) / 2, 1e-7)


@pytest.mark.slow
def test_gradient_lets_an_estimate_leave_its_boundary():
    def fit_probs(weights):
        return fit_reduced(ef.Bernoulli, [0.0, 1.0], weights=weights).params["probs"]

    assert_allclose(jax.grad(fit_probs)(jnp.array([5.0, 0.0])), [0, 0.2], atol=1e-6)
