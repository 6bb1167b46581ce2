"""Firth's bias reduction, against closed forms and the adjusted score written in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from tests.models.glm_data import (
    ALIASED_X,
    COUNTS,
    DESIGN,
    FLAGS,
    PRECISIONS,
    SIZES,
    X,
    Z,
    compute_difference,
)

pytestmark = pytest.mark.slow


def compute_scoring_step(design, residuals, slopes, variances, curvature_ratios, dispersion=1.0):
    """The Fisher scoring step of the adjusted score, and the inverse information."""
    weights = slopes**2 / variances
    inverse = np.linalg.inv((design.T * weights) @ design)
    leverage = weights * (design @ inverse * design).sum(1)
    scores = residuals * slopes / variances + dispersion * leverage * curvature_ratios / 2
    return inverse @ (scores @ design), inverse


def compute_binary_step(link, design, y, coef):
    z, dist = design @ coef, stats.logistic if link == "logit" else stats.norm
    ratios = 1 - 2 * special.expit(z) if link == "logit" else -z
    variances = np.maximum(dist.cdf(z) * dist.sf(z), 1e-300)
    return compute_scoring_step(design, y - dist.cdf(z), dist.pdf(z), variances, ratios)


def test_separated_probit_batch_solves_adjusted_score(rng):
    separated = X @ rng.normal(size=(3, 40)) > rng.normal(size=40)
    y = np.column_stack([FLAGS, np.zeros(60), separated])
    fit = ef.glm(ef.Bernoulli, X, y, "probit", bias_reduction=True)
    assert fit.converged.all()
    for response, coef, stderr in zip(
        y.T, np.asarray(fit.coef), np.asarray(fit.stderr), strict=True
    ):
        step, inverse = compute_binary_step("probit", DESIGN, response, coef)
        assert_allclose(step / stderr, 0, atol=1e-7)
        assert_allclose(stderr, np.sqrt(np.diag(inverse)), 1e-8)
    assert fit.null_deviance[1] == 0


def test_chunked_rows_with_rare_separated_level_solve_adjusted_score(rng):
    x = np.column_stack([rng.normal(size=(70_000, 14)), np.arange(70_000) % 9973 == 5000])
    y = (rng.random(70_000) < special.expit(x[:, 0])) * (1 - x[:, -1])
    fit = ef.glm(ef.Bernoulli, x, y, bias_reduction=True)
    step, _ = compute_binary_step("logit", np.c_[np.ones(70_000), x], y, np.asarray(fit.coef))
    assert_allclose(step / fit.stderr, 0, atol=1e-6)


def test_saturated_softmax_adds_one_half_to_each_cell():
    fit = ef.glm(ef.Categorical, [0, 0, 0, 0, 1, 1, 1], list("aabcbbc"), bias_reduction=True)
    assert_allclose(
        fit.predict([0, 1]), [np.array([2.5, 1.5, 1.5]) / 5.5, np.array([0.5, 2.5, 1.5]) / 4.5]
    )
    assert "by bias-reduced maximum likelihood" in repr(fit)
    with pytest.raises(ValueError, match="bias_reduction"):
        ef.likelihood_ratio_test(fit, fit)


def test_negative_binomial_with_aliased_column_solves_adjusted_score():
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        fit = ef.glm(ef.NegativeBinomial, ALIASED_X, COUNTS, bias_reduction=True)
    mean, size = np.asarray(fit.predict()), float(fit.params["concentration"])
    step, _ = compute_scoring_step(DESIGN[:, :3], COUNTS - mean, mean, mean + mean**2 / size, 1.0)
    assert_allclose(step, 0, atol=1e-8)
    slope = compute_difference(
        lambda k: stats.nbinom.logpmf(COUNTS, k, k / (k + mean)).sum(), size, 1
    )
    assert_allclose(slope, 0, atol=1e-6)


def test_gamma_solves_adjusted_score_and_has_its_derivative():
    def fit_gamma(y):
        fit = ef.glm(ef.Gamma, X, y, "log", precision_weights=PRECISIONS, bias_reduction=True)
        return fit.coef[1], (fit.predict(), fit.dispersion)

    gradient, (mean, dispersion) = jax.grad(fit_gamma, has_aux=True)(SIZES)
    step, _ = compute_scoring_step(
        DESIGN, SIZES - mean, mean, mean**2 / PRECISIONS, 1.0, dispersion
    )
    assert_allclose(step, 0, atol=1e-9)
    direction = Z * SIZES
    expected = compute_difference(lambda y: fit_gamma(y)[0], SIZES, direction, 1e-4)
    assert_allclose(gradient @ direction, expected, 1e-6)


def test_meaningless_combinations_are_refused():
    with pytest.raises(ValueError, match="takes no prior"):
        ef.glm(ef.Bernoulli, X, FLAGS, prior=ef.Normal(0.0, 1.0), bias_reduction=True)
    with pytest.raises(ValueError, match="depends on concentration"):
        ef.glm(ef.NegativeBinomial, X, COUNTS, "canonical", bias_reduction=True)
