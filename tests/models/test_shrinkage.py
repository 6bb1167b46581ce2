"""Shrunk concentrations, against SciPy's likelihood and simulation; and adjusted p-values."""

import functools
import warnings

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import expfam_jax as ef

GROUP = np.repeat([0.0, 1.0], 3)
OFFSET = np.log([0.7, 1.0, 1.4, 1.2, 0.8, 1.1])
RESPONSE_COUNT = 3000
IS_CHANGED = np.arange(RESPONSE_COUNT) % 5 == 4


def compute_trend(means):
    return 0.08 + 1.5 / means


def simulate_counts(log_mean, prior_scale):
    """The counts and the dispersions."""
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(log_mean, 1.2, RESPONSE_COUNT))
    dispersion = compute_trend(means) * np.exp(prior_scale * rng.normal(size=RESPONSE_COUNT))
    means = means * np.exp(OFFSET[:, None] + np.outer(GROUP - 0.5, IS_CHANGED))
    return rng.negative_binomial(1 / dispersion, 1 / (1 + dispersion * means)), dispersion


def fit_counts(counts):
    with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
        fits = ef.glm(ef.NegativeBinomial, GROUP, counts, offset=OFFSET)
        return fits, ef.shrink_dispersion(fits)


@functools.cache
def fit_hard_counts():
    """The first responses are all 0, have a group of all 0, or are underdispersed."""
    counts = simulate_counts(4, 0.6)[0]
    counts[:, :3] = np.transpose([[0] * 6, [0, 0, 0, 50, 9, 30], [29, 40, 55, 49, 32, 45]])
    return counts, *fit_counts(counts)


def compute_adjusted_likelihood(log_dispersion, y, means, design):
    concentration = np.exp(-log_dispersion)
    information = design.T * (means / (1 + means / concentration)) @ design
    log_likelihood = stats.nbinom.logpmf(y, concentration, 1 / (1 + means / concentration)).sum()
    return log_likelihood - np.linalg.slogdet(information)[1] / 2


def bind_likelihood(counts, means, index):
    rows = means[:, index] > 0
    design = sm.add_constant(GROUP) if rows.all() else np.ones((rows.sum(), 1))
    y, means = counts[rows, index], means[rows, index]
    return functools.partial(compute_adjusted_likelihood, y=y, means=means, design=design)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_mean", "prior_scale"), [(4, 0), (4, 0.5), (4, 1), (2, 0.5), (7, 0.7)]
)
def test_null_pvalues_hold_their_level_at_six_rows(log_mean, prior_scale):
    counts, dispersion = simulate_counts(log_mean, prior_scale)
    _, shrunk = fit_counts(counts)
    is_rejected = np.asarray(shrunk.pvalues[:, 1]) < 0.05
    assert 0.03 < is_rejected[~IS_CHANGED].mean() < 0.07
    assert abs(shrunk.prior_scale - max(prior_scale, 0.25)) < 0.12
    trend = compute_trend(shrunk.response_mean)
    assert np.median(np.abs(np.log(shrunk.trend_concentration * trend))) < 0.12
    with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
        family = ef.NegativeBinomial.given(concentration=1 / dispersion)
        oracle = ef.glm(family, GROUP, counts, offset=OFFSET)
    assert is_rejected[IS_CHANGED].mean() > 0.9 * (oracle.pvalues[IS_CHANGED, 1] < 0.05).mean()


@pytest.mark.slow
def test_shrunk_dispersion_is_the_posterior_mean():
    counts, fits, shrunk = fit_hard_counts()
    means, grid = np.asarray(fits.predict()), np.linspace(-9, 4, 131)
    for index in range(1, 9):
        center = -np.log(shrunk.trend_concentration[index])
        log_density = np.vectorize(bind_likelihood(counts, means, index))(grid)
        log_density += stats.norm.logpdf(grid, center, shrunk.prior_scale)
        expected = special.softmax(log_density) @ np.exp(grid)
        assert_allclose(1 / shrunk.concentration[index], expected, 2e-3)


@pytest.mark.slow
def test_unshrunk_concentration_maximizes_the_adjusted_likelihood():
    counts, _, shrunk = fit_hard_counts()
    means, actual = np.asarray(shrunk.predict()), np.asarray(shrunk.unshrunk_concentration)
    assert_array_equal(actual[[0, 2]], [np.nan, np.inf])
    for index in np.flatnonzero(actual < 100)[:8]:
        function = bind_likelihood(counts, means, index)
        expected = optimize.minimize_scalar(lambda t, f=function: -f(t), (-3, -2)).x
        assert_allclose(actual[index], np.exp(-expected), 1e-5)


@pytest.mark.slow
def test_refit_matches_statsmodels_beside_degenerate_responses():
    counts, _, shrunk = fit_hard_counts()
    assert isinstance(shrunk, ef.Regression)
    assert_array_equal(shrunk.status[:3], [ef.Status.NO_MLE, ef.Status.NO_MLE, ef.Status.CONVERGED])
    for index in (2, 3, 4):
        fit = shrunk[index]
        family = sm.families.NegativeBinomial(alpha=1 / float(fit.params["concentration"]))
        model = sm.GLM(counts[:, index], sm.add_constant(GROUP), family, offset=OFFSET)
        expected = model.fit(tol=1e-13)
        assert_allclose([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-6)
    assert "trend" in str(shrunk[3])
    assert "shrunk concentration" in str(shrunk)
    pvalues, adjusted = np.asarray(shrunk.pvalues[:, 1]), np.asarray(shrunk.adjusted_pvalues[:, 1])
    is_tested = ~np.isnan(pvalues)
    assert_allclose(adjusted[is_tested], stats.false_discovery_control(pvalues[is_tested]))
    line = ef.plot.dispersion(shrunk, ax=Figure().subplots()).lines[0]
    assert_allclose(line.get_ydata()[-1], 1 / shrunk.trend_concentration[counts.sum(0).argmax()])


@pytest.mark.slow
def test_order_of_the_responses_does_not_matter():
    counts, _, shrunk = fit_hard_counts()
    assert_allclose(fit_counts(counts[:, ::-1])[1].concentration[::-1], shrunk.concentration, 1e-6)


@pytest.mark.slow
def test_poisson_counts_get_large_concentrations():
    counts = np.random.default_rng(0).poisson(200 * np.exp(OFFSET)[:, None], (6, RESPONSE_COUNT))
    _, shrunk = fit_counts(counts)
    assert shrunk.converged.all()
    assert shrunk.concentration.min() > 2000
    with pytest.raises(ValueError, match="a nonzero count"):
        fit_counts(0 * counts)


@pytest.mark.slow
def test_unsuitable_regressions_are_refused():
    _, fits, shrunk = fit_hard_counts()
    with pytest.raises(ValueError, match="pools a batch"):
        ef.shrink_dispersion(fits[3])
    with pytest.raises(ValueError, match="estimated a concentration"):
        ef.shrink_dispersion(shrunk)
    with pytest.raises(TypeError, match="not ndarray"):
        ef.shrink_dispersion(GROUP)


def test_adjusted_pvalues_match_scipy_and_omit_nan(rng):
    pvalues = rng.random((30, 4)).round(2) ** 3
    for axis in (0, -1):
        expected = stats.false_discovery_control(pvalues, axis=axis)
        assert_allclose(ef.adjust_pvalues(pvalues, axis), expected)
    pvalues[::3, 1] = np.nan
    expected, is_tested = pvalues.copy(), ~np.isnan(pvalues)
    expected[is_tested] = stats.false_discovery_control(pvalues[is_tested])
    assert_allclose(jax.jit(ef.adjust_pvalues)(pvalues), expected)
    assert_allclose(ef.adjust_pvalues(0.2), 0.2)
    assert ef.adjust_pvalues([]).shape == (0,)
    with pytest.raises(ValueError, match="between 0 and 1"):
        ef.adjust_pvalues([0.1, 1.2])
