"""`fit_regression` against SciPy likelihoods, statsmodels and `glm`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from statsmodels.othermod.betareg import BetaModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import expfam_jax as ef

Status = ef.Status
RNG, ROW_COUNT = np.random.default_rng(7), 200
GROUP = 1.0 * (np.arange(ROW_COUNT) % 4 == 0)
X = np.column_stack([RNG.normal(size=ROW_COUNT), GROUP])
Z = RNG.normal(size=(ROW_COUNT, 1))
X1, Z1 = sm.add_constant(X), sm.add_constant(Z)
Y = RNG.normal(X1 @ [1.0, 0.7, -0.5], np.exp(Z1 @ [-0.3, 0.4]))
FRAME = pd.DataFrame({"a": X[:, 0], "g": np.where(GROUP, "v", "u"), "z": Z[:, 0], "y": Y})


def concatenate_coefficients(coefficients):
    return np.concatenate([np.ravel(values) for values in coefficients.values()])


def assert_maximum(result, compute_terms, tolerance=1e-5):
    """Compare with the differences of an independent log-likelihood of each row."""
    coef = concatenate_coefficients(result.coef)

    def compute_total(coef):
        return compute_terms(coef).sum()

    assert result.status == Status.CONVERGED
    assert_allclose(result.log_likelihood, compute_total(coef), 1e-11)
    covariance = np.linalg.inv(-approx_hess3(coef, compute_total))
    step = covariance @ approx_fprime(coef, compute_total, centered=True)
    assert_allclose(step, 0, 0, 1e-7)
    assert_allclose(result.covariance, covariance, 0, tolerance * covariance.max())
    assert_allclose(
        concatenate_coefficients(result.stderr), np.sqrt(np.diag(covariance)), tolerance
    )


def fit_normal(y=Y, x=X, **options):
    return ef.fit_regression(ef.Normal, y, {"loc": x, "scale": Z}, **options)


def compute_normal_terms(coef):
    return stats.norm.logpdf(Y, X1 @ coef[:3], np.exp(Z1 @ coef[3:]))


class TestNormal:
    """These tests share one compiled fit."""

    pytestmark = pytest.mark.slow

    def test_estimate_maximises_the_likelihood(self):
        result = fit_normal()
        assert_maximum(result, compute_normal_terms)
        assert result.degrees_of_freedom == 5
        low, high = result.confint(0.9)["scale"]
        assert_allclose(high - low, 2 * stats.norm.ppf(0.95) * result.stderr["scale"])

    @pytest.mark.parametrize("scale", [1e-100, 1e100])
    def test_estimate_follows_the_scale_of_y(self, scale):
        actual, expected = fit_normal(scale * Y), fit_normal()
        assert_allclose(actual.coef["loc"], scale * expected.coef["loc"], 1e-10)
        assert_allclose(actual.stderr["scale"], expected.stderr["scale"], 1e-10)

    def test_huge_offset_of_y_costs_no_digits(self):
        y = Y + 2.0**40
        actual, expected = fit_normal(y), fit_normal(y - 2.0**40)
        assert_allclose(
            concatenate_coefficients(actual.coef)[1:],
            concatenate_coefficients(expected.coef)[1:],
            1e-10,
        )

    def test_nearly_exact_columns_leave_the_scale_right(self):
        actual, expected = fit_normal(Y + 1e9 * X[:, 0]), fit_normal()
        assert actual.status == Status.CONVERGED
        assert_allclose(actual.coef["scale"], expected.coef["scale"], 0, 1e-6)

    @pytest.mark.parametrize("y", [0 * Y, 2 * X[:, 0]], ids=["constant", "linear"])
    def test_exact_fit_has_no_estimate(self, y):
        with pytest.warns(ef.FitWarning, match="unbounded"):
            assert fit_normal(y).status == Status.NO_MLE

    def test_aliased_column_is_nan_and_leaves_the_others(self):
        with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
            result = fit_normal(x=X[:, [0, 0]] * [1, 2])
        coef = concatenate_coefficients(result.coef)
        assert_array_equal(np.isnan(coef), [0, 0, 1, 0, 0])
        wls = sm.WLS(Y, X1[:, :2], np.exp(-2 * Z1 @ coef[3:])).fit()
        assert_allclose(coef[:2], wls.params, 1e-9)
        new = {"loc": [[1.0, 2.0], [1.0, 0.0]], "scale": [0.0, 0.0]}
        assert_allclose(result.predict(new, kind="link")["loc"], [coef[:2].sum(), np.nan])

    def test_weights_repeat_rows_and_excluded_rows_may_hold_anything(self):
        weights = np.arange(ROW_COUNT) % 3
        y, x = np.where(weights, Y, np.nan), np.where(weights[:, None], X, np.inf)
        actual = fit_normal(y, x, weights=weights + 7 * (weights == 0), where=weights > 0)
        rows = np.repeat(np.arange(ROW_COUNT), weights)
        expected = ef.fit_regression(ef.Normal, Y[rows], {"loc": X[rows], "scale": Z[rows]})
        assert_allclose(
            concatenate_coefficients(actual.coef), concatenate_coefficients(expected.coef), 1e-10
        )
        assert_allclose(actual.covariance, expected.covariance, 0, 1e-12)
        assert_array_equal(np.isnan(actual.residuals()), weights == 0)

    def test_formulas_and_shuffled_frames_give_the_fit_to_arrays(self):
        expected, shuffled = fit_normal(), FRAME.sample(frac=1, random_state=0)
        designs = {"loc": pd.DataFrame(X, columns=["a", "b"])[::-1], "scale": shuffled.z}
        results = [
            ef.fit_regression(ef.Normal, "y", {"scale": "z", "loc": "a + g"}, data=FRAME),
            ef.fit_regression(
                ef.Normal, "I(2 * y / 2)", {"loc": "~ . - z", "scale": "z"}, data=FRAME
            ),
            ef.fit_regression(ef.Normal, shuffled.y, {"loc": "a + g", "scale": Z}, data=FRAME),
            ef.fit_regression(ef.Normal, "y", {"loc": ". - z", "scale": shuffled.z}, data=FRAME),
            ef.fit_regression(ef.Normal, FRAME.y, designs),
        ]
        for result in results:
            assert_allclose(
                concatenate_coefficients(result.coef),
                concatenate_coefficients(expected.coef),
                1e-10,
            )
        assert results[0].names["loc"] == ("intercept", "a", "g[T.v]")
        actual = results[0].distribution(shuffled).params["scale"]
        assert_allclose(actual, expected.distribution().params["scale"][shuffled.index.values])

    def test_predictions_and_residuals_follow_the_coefficients(self):
        result = fit_normal()
        loc, log_scale = X1 @ result.coef["loc"], Z1 @ result.coef["scale"]
        assert_allclose(result.predict({"loc": X[:3], "scale": Z[:3]}), loc[:3])
        assert_allclose(result.residuals("response"), Y - loc)
        for kind in ("quantile", "pearson"):
            assert_allclose(result.residuals(kind), (Y - loc) / np.exp(log_scale), 1e-9)
        width = stats.norm.ppf(0.975) * np.sqrt((Z1 @ result.covariance[3:, 3:] * Z1).sum(1))
        assert_allclose(
            result.predict_interval()["scale"], np.exp([log_scale - width, log_scale + width])
        )
        with pytest.raises(ValueError, match="has no 'scale'"):
            result.distribution({"loc": X})
        with pytest.raises(ValueError, match="3 rows for one predictor and 2"):
            result.distribution({"loc": X[:3], "scale": Z[:2]})

    def test_quantile_residual_is_finite_where_the_tail_underflows(self):
        y, weights = np.append(100.0, Y[1:]), np.append(1e-12, np.ones(ROW_COUNT - 1))
        result = fit_normal(y, weights=weights)
        expected = result.residuals("pearson")[0] * 1e6
        assert expected > 40
        assert_allclose(result.residuals()[0], expected, 1e-9)

    def test_table_and_frame_name_each_parameter(self):
        result = fit_normal()
        frame = result.to_frame()
        assert [*frame.parameter] == ["loc"] * 3 + ["scale"] * 2
        assert [*frame.term[3:]] == ["intercept", "x0"]
        assert_allclose(frame.pvalue, 2 * stats.norm.sf(abs(frame.coef / frame.stderr)))
        assert "scale: x0" in repr(result)

    def test_likelihood_ratio_test_takes_a_glm_as_its_null(self):
        result = fit_normal()
        test = ef.likelihood_ratio_test(ef.glm(ef.Normal, X, Y), result)
        assert test.df == 1
        assert_allclose(test.statistic, 2 * (result.log_likelihood - sm.OLS(Y, X1).fit().llf))

    def test_invalid_entry_is_named(self):
        with pytest.raises(ValueError, match=r"predictor of loc: X is nan at index \(5, 0\)"):
            fit_normal(x=np.where(np.arange(ROW_COUNT)[:, None] == 5, np.nan, X))
        with pytest.raises(ValueError, match="at index 3 is NaN"):
            fit_normal(np.where(np.arange(ROW_COUNT) == 3, np.nan, Y))

    def test_float32_result_is_rounded_or_flagged(self):
        expected = fit_normal()
        with jax.enable_x64(False):
            actual = fit_normal()
            assert actual.coef["loc"].dtype == np.float32
            assert_allclose(
                concatenate_coefficients(actual.coef), concatenate_coefficients(expected.coef), 1e-6
            )
            with pytest.warns(ef.FitWarning, match="float32"):
                assert fit_normal(Y + 1e9 + 20).status == Status.NOT_CONVERGED


@pytest.mark.slow
def test_censored_weibull_with_delayed_entry():
    rng = np.random.default_rng(0)
    entry = rng.uniform(0, 0.3, ROW_COUNT)
    lifetime = entry + np.exp(X1 @ [1.0, 0.5, 0.3]) * rng.weibull(1.5, ROW_COUNT)
    time, event = np.minimum(lifetime, 4.0), lifetime < 4.0
    events = pd.DataFrame({"all": event, "level": event & (GROUP == 0), "none": False})
    y = ef.Censored.from_events(time[:, None], events, (entry[:, None], np.inf))
    with pytest.warns(ef.FitWarning, match="1 of 3 fits have status NO_MLE"):
        result = ef.fit_regression(ef.Weibull, y, {"scale": X})

    def compute_terms(coef):
        oracle = stats.weibull_min(np.exp(coef[3]), scale=np.exp(X1 @ coef[:3]))
        return np.where(event, oracle.logpdf(time), oracle.logsf(time)) - oracle.logsf(entry)

    assert_maximum(result[0], compute_terms)
    assert_allclose(result[0].params["concentration"], np.exp(result.coef["concentration"][0, 0]))
    assert_array_equal(result.status, [Status.CONVERGED, Status.BOUNDARY, Status.NO_MLE])
    assert_array_equal(result.count, len(time))

    # A level with no events has an infinite scale, and says nothing about the other rows.
    coef = concatenate_coefficients(result[1].coef)
    assert coef[2] == np.inf
    finite = np.array([0, 1, 3])

    def compute_rest(coef):
        return compute_terms(np.insert(coef, 2, 0.0))[GROUP == 0].sum()

    assert_allclose(approx_fprime(coef[finite], compute_rest, centered=True), 0, 0, 1e-6)
    expected = np.sqrt(np.diag(np.linalg.inv(-approx_hess3(coef[finite], compute_rest))))
    assert_allclose(concatenate_coefficients(result[1].stderr)[finite], expected, 1e-5)

    dist, residuals = result[0].distribution(), result.residuals(key=jax.random.key(1))[:, 0]
    bound = stats.norm.isf((1 - dist.cdf(time)) / (1 - dist.cdf(entry)))
    assert_allclose(residuals[event], bound[event], 1e-8)
    assert (residuals[~event] > bound[~event]).all()
    with pytest.raises(ValueError, match="no pearson residuals"):
        result.residuals("pearson")


@pytest.fixture(scope="module")
def count_fits():
    rng, loc = np.random.default_rng(1), np.exp(X1 @ [1.5, 0.3, 0.2])
    inflated = rng.negative_binomial(3, 3 / (3 + loc))
    inflated *= rng.random(ROW_COUNT) > special.expit(Z1 @ [-0.5, 1.0])
    underdispersed = 1 + rng.binomial(12, loc / 16)
    columns = {
        "inflated": inflated,
        "underdispersed": underdispersed,
        "zero level": inflated * (1 - GROUP),
        "separated": underdispersed * (Z[:, 0] < 1.5),
    }
    y = pd.DataFrame(columns)
    return y, ef.fit_regression(ef.NegativeBinomial.zero_inflated(), y, {"loc": X, "zero_probs": Z})


class TestZeroInflated:
    pytestmark = pytest.mark.slow

    def test_interior_maximum_matches_statsmodels(self, count_fits):
        y, result = count_fits[0].inflated.values, count_fits[1][0]
        model = sm.ZeroInflatedNegativeBinomialP(y, X1, Z1)
        assert_maximum(result, lambda c: model.loglikeobs(np.r_[c[4:], c[:3], np.exp(-c[3])]), 1e-4)
        assert stats.kstest(result.residuals(), "norm").pvalue > 0.05

    @pytest.mark.parametrize("index", [1, 3], ids=["no zeros", "separated zeros"])
    def test_limit_leaves_the_poisson_regression_of_the_other_rows(self, count_fits, index):
        y, result = count_fits[0].values[:, index], count_fits[1][index]
        expected = sm.Poisson(y[y > 0], X1[y > 0]).fit(disp=0)
        assert result.status == Status.BOUNDARY
        assert_allclose(result.coef["loc"], expected.params, 1e-8)
        assert_allclose(result.stderr["loc"], expected.bse, 1e-7)
        assert_allclose(result.log_likelihood, expected.llf, 1e-10)
        assert_array_equal(result.coef["zero_probs"], [-np.inf, np.inf if index == 3 else np.nan])
        assert result.params["concentration"] == np.inf
        assert_array_equal(result.predict(kind="params")["zero_probs"], y == 0)

    def test_level_of_zeros_has_a_mean_of_zero(self, count_fits):
        y, result = count_fits[0]["zero level"].values, count_fits[1][2]
        rest = GROUP == 0
        model = sm.ZeroInflatedNegativeBinomialP(y[rest], X1[rest, :2], Z1[rest])
        coef = concatenate_coefficients(result.coef)
        assert result.status == Status.BOUNDARY
        assert coef[2] == -np.inf
        coef = np.r_[coef[4:], coef[:2], np.exp(-coef[3])]
        assert_allclose(result.log_likelihood, model.loglike(coef), 1e-10)
        assert_allclose(approx_fprime(coef, model.loglike, centered=True), 0, 0, 1e-6)
        assert_array_equal(result.predict()[~rest], 0)

    def test_plots_show_the_residuals_and_the_expected_zeros(self, count_fits):
        y, result = count_fits[0].inflated.values, count_fits[1][0]
        points = ef.plot.residuals(result, ax=Figure().subplots()).collections[0].get_offsets()
        assert_allclose(np.sort(points[:, 1]), np.sort(result.residuals()))
        curve = ef.plot.rootogram(result, y, ax=Figure().subplots()).lines[0].get_ydata()
        assert_allclose(curve[0] ** 2, np.exp(result.distribution().log_prob(0)).sum())

    def test_batch_prints_and_keeps_its_labels(self, count_fits):
        y, result = count_fits
        assert "1 CONVERGED, 3 BOUNDARY" in repr(result)
        assert len(result.to_frame()) == 4 * 6
        actual = result.distribution().log_prob(y.iloc[:, ::-1]).sum(0)
        assert_allclose(np.sort(actual), np.sort(result.log_likelihood), 1e-9)


@pytest.mark.slow
def test_fixed_trials_link_offset_and_expected_errors_match_statsmodels():
    trials = 1 + np.arange(ROW_COUNT) % 9
    y = np.random.default_rng(2).binomial(trials, stats.norm.cdf(X1 @ [0.2, 0.5, -0.4] + Z[:, 0]))
    result = ef.fit_regression(
        ef.Binomial.given(total_count=trials),
        y,
        {"probs": "a + g"},
        data=FRAME,
        links={"probs": "probit"},
        offsets={"probs": "z"},
        errors="expected",
    )
    family = sm.families.Binomial(sm.families.links.Probit())
    expected = sm.GLM(np.c_[y, trials - y], X1, family, offset=Z[:, 0]).fit(tol=1e-14)
    assert_allclose(result.coef["probs"], expected.params, 1e-7)
    assert_allclose(result.stderr["probs"], expected.bse, 1e-7)
    assert_allclose(result.predict(FRAME[:3], total_count=10), 10 * expected.fittedvalues[:3], 1e-7)
    with pytest.raises(ValueError, match="pass total_count="):
        result.predict(FRAME[:3])
    with pytest.raises(ValueError, match="had an offset"):
        result.predict(FRAME[["a", "g"]], total_count=1)


@pytest.mark.slow
def test_beta_regression_on_a_sparse_design_has_the_clustered_errors_of_statsmodels():
    loc, precision = special.expit(X1 @ [0.3, 0.5, -0.4]), np.exp(Z1 @ [2.5, 0.4])
    y = np.random.default_rng(3).beta(loc * precision, (1 - loc) * precision)
    labels, predictors = np.arange(ROW_COUNT) % 20, {"loc": sparse.csr_array(X), "concentration": Z}
    result = ef.fit_regression(ef.BetaProportion, y, predictors, clusters=labels)
    coef, model = concatenate_coefficients(result.coef), BetaModel(y, X1, Z1)
    assert_allclose(model.score(coef), 0, 0, 1e-8)
    totals = pd.DataFrame(model.score_obs(coef)).groupby(labels).sum().values
    influence = totals @ np.linalg.inv(model.hessian(coef))
    assert_allclose(result.covariance, 20 / 19 * influence.T @ influence, 1e-6)


@pytest.mark.slow
def test_each_predictor_has_its_own_prior_and_offset():
    prior = {"loc": ef.Laplace(0.0, 0.02), "scale": ef.Normal(0.1, 0.05)}
    result = fit_normal(prior=prior, offsets={"scale": 50 + 0.1 * GROUP})

    def compute_smooth_part(coef):
        scale = np.exp(Z1 @ coef[3:] + 50 + 0.1 * GROUP)
        terms = stats.norm.logpdf(Y, X1 @ coef[:3], scale)
        return terms.sum() + stats.norm.logpdf(coef[4], 0.1, 0.05)

    coef = concatenate_coefficients(result.coef)
    gradient = approx_fprime(coef, compute_smooth_part, 1e-6, centered=True)
    assert result.status == Status.CONVERGED
    assert coef[2] == 0
    assert abs(gradient[2]) < 50
    assert_allclose(np.delete(gradient, 2), [0, 50, 0, 0], 0, 1e-5)
    assert 3 < result.degrees_of_freedom < 4


@pytest.mark.slow
def test_gradient_matches_differences_beside_an_invalid_fit():
    y = np.random.default_rng(4).gamma(np.exp(1 + 0.3 * Z[:, 0]), np.exp(0.3 * X[:, 0]))
    invalid = np.append(-1.0, y[1:])

    @jax.jit
    @jax.value_and_grad
    def compute_measure(shift):
        responses = jnp.column_stack([y + shift * GROUP, invalid])
        predictors = {"rate": X + shift * Z, "concentration": Z}
        result = ef.fit_regression(ef.Gamma, responses, predictors, weights=1 + shift * GROUP)
        first = result[0]
        measure = first.coef["rate"][1] + first.stderr["concentration"][1] + first.log_likelihood
        return measure + first.predict()[0] + (result.status[1] != Status.INVALID_DATA) * 1e300

    (high, _), (low, _), (_, actual) = map(compute_measure, (0.1 + 1e-5, 0.1 - 1e-5, 0.1))
    assert_allclose(actual, (high - low) / 2e-5, 1e-6)


@pytest.mark.slow
def test_vector_parameter_has_coefficients_for_each_entry():
    y = np.random.default_rng(5).gamma(np.exp(Z1 @ [[1.0, 0.5, 1.5], [0.3, -0.2, 0.0]]))
    y /= y.sum(1, keepdims=True)
    result = ef.fit_regression(ef.Dirichlet, y, {"concentration": Z})

    def compute_terms(coef):
        alpha = np.exp(Z1 @ coef.reshape(3, 2).T)
        terms = (alpha - 1) * np.log(y) - special.gammaln(alpha)
        return special.gammaln(alpha.sum(1)) + terms.sum(1)

    assert_maximum(result, compute_terms)
    low, high = result.predict_interval(Z[:2])["concentration"]
    assert_allclose(np.sqrt(low * high), np.exp(Z1[:2] @ result.coef["concentration"].T))
    assert "concentration[2]: x0" in repr(result)


@pytest.mark.slow
def test_users_family_in_chunks_finds_a_level_with_one_row_of_zero():
    family = ef.Family(jnp.exp, lambda x: x, lambda x: -jax.lax.lgamma(x + 1), ef.support.counts)
    rng = np.random.default_rng(6)
    x = np.column_stack([rng.normal(size=100_000), np.arange(100_000) == 0])
    y = rng.poisson(np.exp(0.5 * x[:, 0])) * (1 - x[:, 1])
    result = ef.fit_regression(family, y, {"eta": x})
    expected = sm.Poisson(y[1:], sm.add_constant(x[1:, 0])).fit(disp=0)
    assert result.status == Status.BOUNDARY
    assert_allclose(result.coef["eta"], [*expected.params, -np.inf], 0, 1e-9)
    assert_allclose(result.stderr["eta"], [*expected.bse, np.nan], 1e-7)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (ef.Normal, {"predictors": X}, "must be a dict"),
        (ef.Normal, {"predictors": {"mean": X}}, "free parameters are 'loc', 'scale'"),
        (ef.Normal.given(scale=1.0), {"links": {"scale": "log"}}, "is fixed"),
        (ef.Normal, {"links": {"loc": "exp"}}, "link must be one of"),
        (ef.Normal, {"predictors": {"loc": "a"}}, "needs a data frame"),
        (ef.Normal, {"predictors": {"loc": "y ~ a"}, "data": FRAME}, "right-hand side"),
        (ef.Normal, {"predictors": {"loc": "0 + a"}, "data": FRAME}, "has an intercept"),
        (ef.Normal, {"predictors": {"loc": X[1:]}}, "X has shape"),
        (ef.Normal, {"prior": {"scale": ef.Normal(0.0, 1.0)}}, "only an intercept"),
        (ef.Normal, {"errors": "robust"}, "errors must be"),
        (ef.Laplace, {}, "not smooth in loc"),
        (ef.Categorical, {}, "use ef.glm"),
    ],
)
def test_bad_argument_is_refused(family, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.fit_regression(family, Y, **options)


def test_glm_refers_a_censored_response_to_fit_regression():
    with pytest.raises(TypeError, match="fit_regression"):
        ef.glm(ef.Normal, X, ef.Censored.from_events(Y, GROUP))
