"""Wald tests of contrasts and of terms, and profile intervals, for both kinds of regression."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import expfam_jax as ef
from tests.models.glm_data import (
    ALIASED_X,
    CLASSES,
    CLUSTERS,
    COUNTS,
    DESIGN,
    FRAME,
    SEPARATED_COUNTS,
    SEPARATED_X,
    SIZES,
    X,
    compute_difference,
)

CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def linear_fit():
    return ef.glm(ef.Normal, X, SIZES)


@pytest.mark.parametrize(
    ("matrix", "value"),
    [
        ([[0, 1, -1, 0], [0, 0, 0, 1]], [0.1, 0]),
        ([{"x0": 1, "x1": -1}, "x2"], [0.1, 0]),
        ([pd.Series({"x1": -1, "x0": 1}), [0, 0, 0, 1]], [0.1, 0]),
        (pd.DataFrame({"x2": [0, 1], "x0": [1, 0], "x1": [-1, 0]}), [0.1, 0]),
        ([[0, 1, -1, 0], [0, 0, 0, 1], [0, 2, -2, 5]], [0.1, 0, 0.2]),
    ],
)
def test_each_form_of_contrast_matches_f_test(linear_fit, matrix, value):
    test = linear_fit.test_contrast(matrix, value)
    expected = sm.OLS(SIZES, DESIGN).fit().f_test(([[0, 1, -1, 0], [0, 0, 0, 1]], [0.1, 0]))
    assert isinstance(test, ef.Test)
    assert_allclose(
        [test.statistic, test.pvalue, test.df, test.denominator_df],
        [expected.fvalue, expected.pvalue, 2, 56],
        1e-9,
    )
    assert_allclose([test.estimate[1], test.stderr[1]], [linear_fit.coef[3], linear_fit.stderr[3]])


@pytest.mark.parametrize(
    ("matrix", "value", "message"),
    [
        ([1, 0, 0], 0, "a column for each of the 4"),
        ("age", 0, "No coefficient has the name 'age'"),
        ([0, 0, 0, 0], 0, "an entry that is not 0"),
        ([0, np.nan, 0, 1], 0, "must be finite"),
        (["x0", "x1"], [1, 2, 3], "each of the 2 rows"),
        (["x0", "x0"], [1, 2], "contradicts itself"),
    ],
)
def test_invalid_contrast_is_named(linear_fit, matrix, value, message):
    with pytest.raises(ValueError, match=message):
        linear_fit.test_contrast(matrix, value)


def test_contrast_is_differentiable_under_jit(linear_fit):
    def compute_pvalue(value):
        return linear_fit.test_contrast("x0", value).pvalue

    expected = compute_difference(compute_pvalue, 0.1, 1.0)
    assert_allclose(jax.jit(jax.grad(compute_pvalue))(0.1), expected, 1e-6)


def test_contrast_keeps_its_digits_in_float32():
    x, y = np.float32(X + 2000), np.float32(SIZES)
    expected = (
        sm.OLS(np.float64(y), sm.add_constant(np.float64(x))).fit().f_test([1, 2000, 2000, 2000])
    )
    with jax.enable_x64(False):
        test = ef.glm(ef.Normal, x, y).test_contrast([1, 2000, 2000, 2000])
    assert test.statistic.dtype == np.float32
    assert_allclose(test.statistic, expected.fvalue, 1e-6)


def test_formula_terms_match_statsmodels():
    tests = ef.glm(ef.Poisson, "count ~ x * site", FRAME).test_terms()
    model = smf.glm("count ~ x * site", FRAME, family=sm.families.Poisson())
    expected = (
        model.fit(tol=1e-13, tol_criterion="params")
        .wald_test_terms(scalar=True)
        .table.loc[list(tests.terms)]
    )
    assert tests.terms == ("x", "site", "x:site")
    assert_allclose(tests.to_frame()[["statistic", "pvalue", "df"]], expected.astype(float), 1e-8)
    assert tests["site"].pvalue == tests.pvalue[1]
    assert repr(tests).splitlines()[3].split()[:3] == ["site", f"{tests.statistic[1]:.4g}", "2"]


def test_softmax_terms_and_contrasts_cover_every_class():
    fit = ef.glm(ef.Categorical, X, CLASSES)
    expected = sm.MNLogit(CLASSES, DESIGN).fit(disp=0)
    coef, covariance = expected.params[1], expected.cov_params()[1::4, 1::4]
    statistic = coef @ np.linalg.solve(covariance, coef)
    for test in (fit.test_terms()["x0"], fit.test_contrast(["0: x0", "1: x0", {(2, "x0"): 1}])):
        assert_allclose([test.statistic, test.df], [statistic, 2], 1e-7)


def test_aliased_and_infinite_coefficients_affect_only_their_own_tests():
    x, y = np.stack([SEPARATED_X, ALIASED_X], 1), np.column_stack([SEPARATED_COUNTS, COUNTS])
    with pytest.warns(ef.FitWarning):
        fit = ef.glm(ef.Poisson, x, y)
    assert_allclose(fit.test_terms().pvalue, fit.pvalues[:, 1:], 1e-9)
    assert_allclose(fit.test_contrast("x0").pvalue, fit.pvalues[:, 1], 1e-9, equal_nan=False)
    assert np.isnan(fit.test_contrast(["x0", "x2"]).pvalue).all()

    ends = np.array(fit.confint(method="profile"))
    assert ends[0, 0, 3] == -np.inf
    assert np.isnan(ends[:, 1, 3]).all()
    for index, width in enumerate([4, 3]):
        design = sm.add_constant(x[:, index])[:, :width]

        def compute_loss(coef, design=design, y=y[:, index]):
            return -stats.poisson.logpmf(y, np.exp(design @ coef)).sum()

        check_profile_ends(
            compute_loss, np.maximum(fit.coef[index, :width], -40), ends[:, index, :width]
        )


def test_too_few_clusters_give_no_joint_test():
    fit = ef.glm(ef.Normal, X, SIZES, clusters=CLUSTERS % 3)
    assert np.isnan(fit.test_contrast(["x0", "x1", "x2"]).pvalue)
    assert_allclose(fit.test_terms().pvalue, fit.pvalues[1:], 1e-9, equal_nan=False)
    with pytest.raises(ValueError, match="would ignore errors="):
        fit.confint(method="profile")


def test_lasso_has_no_tests():
    fit = ef.glm(ef.Poisson, X, COUNTS, prior=ef.Laplace(0.0, 0.05))
    assert repr(fit).splitlines()[1].split() == ["estimate", "std.", "error"]
    for call in (
        fit.test_terms,
        lambda: fit.test_contrast("x0"),
        lambda: fit.confint(method="profile"),
    ):
        with pytest.raises(ValueError, match="not valid for a lasso"):
            call()


def check_profile_ends(compute_loss, estimate, ends, offsets=(0,)):
    """Each finite end must raise the minimum over the other parameters by the critical amount.

    Each of those parameters starts at each of `offsets` from its estimate.
    """
    estimate, ends = np.asarray(estimate), np.asarray(ends)
    assert (ends[0] < ends[1]).all()
    for side, index in np.argwhere(np.isfinite(ends)):
        minimum = min(
            optimize.minimize(
                lambda others, index=index, end=ends[side, index]: compute_loss(
                    np.insert(others, index, end)
                ),
                np.delete(estimate, index) + shifts,
                jac="3-point",
            ).fun
            for shifts in itertools.product(offsets, repeat=len(estimate) - 1)
        )
        assert_allclose(2 * (minimum - compute_loss(estimate)), CRITICAL_DEVIANCE, 1e-6)


def test_linear_profile_intervals_are_exact(linear_fit):
    expected = sm.OLS(SIZES, DESIGN).fit().conf_int(0.1).T
    assert_allclose(linear_fit.confint(0.9, method="profile"), expected, 1e-8)
    assert "profile 2.5%" in repr(linear_fit.with_interval_method("profile"))


def test_negative_binomial_profile_under_prior_maximises_over_concentration():
    # The second response has an infinite concentration, which its profile may leave.
    y = np.column_stack([COUNTS, np.random.default_rng(1).poisson(3.0, 60)])
    fit = ef.glm(ef.NegativeBinomial, X, y, prior=ef.Normal(0.0, 0.5))
    assert_array_equal(fit.status, [ef.Status.CONVERGED, ef.Status.BOUNDARY])
    ends = np.array(fit.confint(method="profile"))

    def compute_loss(point):
        size, mean = np.exp(point[4]), np.exp(DESIGN @ point[:4])
        return (
            2 * point[1:4] @ point[1:4]
            - stats.nbinom.logpmf(COUNTS, size, size / (size + mean)).sum()
        )

    check_profile_ends(
        compute_loss, [*fit.coef[0], np.log(fit.params["concentration"][0])], ends[:, 0]
    )
    assert_allclose(ends[:, 1], np.array(fit.confint())[:, 1], atol=0.02)


def test_firth_profile_is_that_of_penalised_likelihood():
    # These rows are completely separated, so the penalised likelihood has several ridges.
    x = np.random.default_rng(0).normal(size=(13, 12, 2))[-1]
    y, design = 1.0 * (x @ [8.5, -4.9] > 0.4), sm.add_constant(x)
    fit = ef.glm(ef.Bernoulli, x, y, bias_reduction=True)

    def compute_loss(coef):
        z = design @ coef
        log_det = np.linalg.slogdet((design.T * stats.logistic.pdf(z)) @ design)[1]
        return -special.log_expit((2 * y - 1) * z).sum() - log_det / 2

    ends = fit.confint(method="profile")
    assert np.isfinite(ends).all()
    check_profile_ends(compute_loss, fit.coef, ends, offsets=(-8, 0, 8))


@pytest.mark.slow
def test_firth_profile_of_many_separated_columns_has_every_end():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 23))
    y, design = 1.0 * (x @ rng.normal(size=23) > 0), sm.add_constant(x)
    fit = ef.glm(ef.Bernoulli, x, y, bias_reduction=True)
    ends, coef, index = np.array(fit.confint(method="profile")), np.array(fit.coef), 10
    assert np.isfinite(ends).all()

    def compute_loss(others, value):
        z = design @ np.insert(others, index, value)
        information = (design.T * (weights := stats.logistic.pdf(z))) @ design
        leverages = weights * (design * np.linalg.solve(information, design.T).T).sum(1)
        gradient = (special.expit(z) * (1 + leverages) - y - leverages / 2) @ design
        loss = -special.log_expit((2 * y - 1) * z).sum() - np.linalg.slogdet(information)[1] / 2
        return loss, np.delete(gradient, index)

    start = np.delete(coef, index)
    minimum = min(
        optimize.minimize(compute_loss, scale * start, (ends[0, index],), jac=True).fun
        for scale in (1, 1.5, 2, 3)
    )
    excess = minimum - compute_loss(start, coef[index])[0]
    assert_allclose(2 * excess, CRITICAL_DEVIANCE, 1e-6)


def test_distributional_regression_has_tests_and_profile_intervals():
    fit = ef.fit_regression(ef.Normal, "size", {"loc": "site", "scale": "x"}, data=FRAME)
    tests = fit.test_terms()
    assert tests.terms == ("loc: site", "scale: x")
    contrast = fit.test_contrast(["loc: site[T.b]", "loc: site[T.c]"])
    assert_allclose(tests.pvalue, [contrast.pvalue, fit.pvalues["scale"][1]], 1e-9)
    levels = sm.add_constant(pd.get_dummies(FRAME["site"], drop_first=True).to_numpy(float))

    def compute_loss(coef):
        return -stats.norm.logpdf(SIZES, levels @ coef[:3], np.exp(DESIGN[:, :2] @ coef[3:])).sum()

    ends = np.hstack([*fit.confint(method="profile").values()])
    check_profile_ends(compute_loss, np.hstack([*fit.coef.values()]), ends)
