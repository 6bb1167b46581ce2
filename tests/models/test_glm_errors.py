"""Precision weights, Pearson's dispersion, clustered and HC3 errors, and leverage."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats

import expfam_jax as ef
from tests.models.glm_data import (
    ALIASED_X,
    CLASSES,
    CLUSTERS,
    COUNTS,
    DESIGN,
    FLAGS,
    FRAME,
    FREQUENCIES,
    PRECISIONS,
    SEPARATED_COUNTS,
    SEPARATED_X,
    SIZES,
    X,
    compute_difference,
    fit_statsmodels,
)

FAMILIES, LINKS = sm.families, sm.families.links
CLUSTER_OPTIONS = {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS, "use_correction": False}}
CLUSTER_FACTOR = np.sqrt(12 / 11)
pytestmark = pytest.mark.slow


def test_precision_weights_match_weighted_least_squares():
    fit = ef.glm(ef.Normal, X, SIZES, precision_weights=PRECISIONS)
    expected = sm.WLS(SIZES, DESIGN, PRECISIONS).fit()
    assert_allclose(fit.pvalues, expected.pvalues, 1e-9)
    assert_allclose(
        [fit.df_residual, fit.dispersion, fit.params["scale"] ** 2, fit.log_likelihood],
        [expected.df_resid, expected.scale, expected.scale, expected.llf],
    )
    assert_allclose(fit.null_deviance, expected.centered_tss)
    assert_allclose(fit.residuals("pearson"), expected.wresid, 1e-9)
    bands = expected.get_prediction(DESIGN[:2], weights=np.array([0.5, 4])).conf_int(obs=True)
    ends = fit.predict_interval(X[:2], kind="observation", precision_weights=[0.5, 4])
    assert_allclose(np.transpose(ends), bands, 1e-9)
    assert_allclose(fit.predict(X[:2]), expected.fittedvalues[:2])
    with pytest.raises(ValueError, match="pass precision_weights="):
        fit.distribution(X[:2])


def test_zero_precision_weight_excludes_its_row():
    y, precisions = np.r_[np.nan, SIZES[1:]], np.r_[0, PRECISIONS[1:]]
    fit = ef.glm(ef.Normal, X, y, precision_weights=precisions)
    assert fit.count == 59
    assert_allclose(fit.stderr, sm.WLS(y[1:], DESIGN[1:], precisions[1:]).fit().bse, 1e-9)


@pytest.mark.parametrize(
    ("value", "message"), [(-1.0, "negative value at index 7"), (np.nan, "is nan at index 7")]
)
def test_invalid_precision_weight_is_named(value, message):
    with pytest.raises(ValueError, match=f"precision_weights.*{message}"):
        ef.glm(ef.Normal, X, SIZES, precision_weights=np.where(np.arange(60) == 7, value, 1.0))


def test_precision_and_frequency_weights_equal_repeated_rows():
    options = {"weights": FREQUENCIES, "precision_weights": PRECISIONS, "errors": "sandwich"}
    fit = ef.glm(ef.Gamma, X, SIZES, "log", **options)
    y, design, precisions = (np.repeat(a, FREQUENCIES, 0) for a in (SIZES, DESIGN, PRECISIONS))
    family = FAMILIES.Gamma(LINKS.Log())
    expected = fit_statsmodels(y, family, design, {"cov_type": "HC0"}, var_weights=precisions)
    assert_allclose(fit.stderr, expected.bse, 1e-8)
    assert_allclose([fit.dispersion, fit.df_residual], [expected.scale, expected.df_resid])
    shape = precisions * len(y) / expected.deviance
    log_likelihood = stats.gamma.logpdf(y, shape, scale=expected.mu / shape).sum()
    assert_allclose(fit.log_likelihood, log_likelihood, 1e-10)


def test_precision_weights_enter_joint_dispersion_under_prior():
    def compute_loss(point):
        shape, mean = PRECISIONS * np.exp(point[4]), np.exp(DESIGN @ point[:4])
        prior = stats.norm.logpdf(point[1:4], 0, 0.1).sum()
        return -stats.gamma.logpdf(SIZES, shape, scale=mean / shape).sum() - prior

    expected = optimize.minimize(compute_loss, np.zeros(5), jac="3-point", tol=1e-10).x
    fit = ef.glm(ef.Gamma, X, SIZES, "log", prior=ef.Normal(0.0, 0.1), precision_weights=PRECISIONS)
    assert_allclose([*fit.coef, -np.log(fit.dispersion)], expected, 1e-5)


def test_quasi_poisson_matches_statsmodels():
    fit = ef.glm(ef.Poisson, X, COUNTS, precision_weights=PRECISIONS, dispersion="pearson")
    expected = fit_statsmodels(COUNTS, FAMILIES.Poisson(), var_weights=PRECISIONS)
    dispersion = expected.pearson_chi2 / 56
    assert_allclose([fit.dispersion, fit.log_likelihood], [dispersion, expected.llf])
    assert_allclose(fit.stderr, expected.bse * np.sqrt(dispersion), 1e-9)
    assert_allclose(fit.pvalues, 2 * stats.t.sf(np.abs(fit.statistic), 56), 1e-9)
    assert f"dispersion {dispersion:.6g}, by Pearson's method" in repr(fit)
    with pytest.raises(ValueError, match="has no likelihood"):
        ef.likelihood_ratio_test(fit, fit)


def test_softmax_dispersion_leverage_and_hc3_match_definitions():
    fit = ef.glm(ef.Categorical, X, CLASSES, dispersion="pearson", errors="HC3")
    probs, indicators = special.softmax(DESIGN @ np.asarray(fit.coef).T, 1), np.eye(3)[CLASSES]
    assert_allclose(fit.dispersion, ((indicators - probs) ** 2 / probs).sum() / (120 - 8))
    blocks = [
        np.kron(np.diag(p) - np.outer(p, p), np.outer(z, z))
        for p, z in zip(probs[:, 1:], DESIGN, strict=True)
    ]
    information = sum(blocks)
    assert_allclose(fit.leverage(), [np.trace(np.linalg.solve(information, b)) for b in blocks])
    scores = map(np.kron, (indicators - probs)[:, 1:], DESIGN, strict=True)
    steps = np.array(
        [np.linalg.solve(information - b, g) for b, g in zip(blocks, scores, strict=True)]
    )
    assert_allclose(fit.covariance[4:, 4:], steps.T @ steps, 1e-8)


def test_clustered_errors_match_statsmodels_in_batch_with_separation():
    y = np.column_stack([COUNTS, SEPARATED_COUNTS])
    # The separated rows are a cluster of their own, which still counts.
    labels = np.where(np.arange(60) < 5, 12, CLUSTERS)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        fit = ef.glm(ef.Poisson, SEPARATED_X, y, clusters=labels)
    for index, rows, width in [(0, slice(None), 4), (1, slice(5, None), 3)]:
        options = {
            "cov_type": "cluster",
            "cov_kwds": {"groups": labels[rows], "use_correction": False},
        }
        design = sm.add_constant(SEPARATED_X)[rows, :width]
        expected = fit_statsmodels(y[rows, index], FAMILIES.Poisson(), design, options)
        assert_allclose(fit.stderr[index, :width], expected.bse * np.sqrt(13 / 12), 1e-8)
    assert_allclose(fit.pvalues, 2 * stats.t.sf(np.abs(fit.statistic), 12), 1e-9)
    assert_allclose(fit.leverage().sum(0), [4, 3])


def test_clustered_negative_binomial_matches_statsmodels():
    fit = ef.glm(ef.NegativeBinomial, X, COUNTS, clusters=CLUSTERS.astype(str).tolist())
    start = np.r_[fit.coef, 1 / fit.params["concentration"]]
    expected = sm.NegativeBinomial(COUNTS, DESIGN).fit(start, "newton", disp=0, **CLUSTER_OPTIONS)
    shape_stderr = fit.params_stderr["concentration"] * start[-1] ** 2
    assert_allclose([*fit.stderr, shape_stderr], expected.bse * CLUSTER_FACTOR, 1e-6)
    assert "from 12 clusters" in repr(fit)


def test_formula_reads_clusters_and_precision_weights_by_name():
    frame = FRAME[["size", "x", "precision", "school"]]
    fit = ef.glm(ef.Normal, "size ~ .", frame, precision_weights="precision", clusters="school")
    expected = sm.WLS(SIZES, DESIGN[:, :2], PRECISIONS).fit(**CLUSTER_OPTIONS)
    assert_allclose(fit.stderr, expected.bse * CLUSTER_FACTOR, 1e-9)
    reordered = frame.iloc[::-1]
    aligned = ef.glm(
        ef.Normal,
        frame[["x"]],
        frame["size"],
        precision_weights=reordered["precision"],
        clusters=reordered["school"],
    )
    assert_allclose(aligned.stderr, fit.stderr, 1e-12)


def test_traced_clusters_have_gradients_and_ignore_excluded_clusters():
    mask = CLUSTERS != 4

    @jax.jit
    def compute_stderr(y, labels):
        return ef.glm(ef.Normal, X, y, where=mask, clusters=labels).stderr[1]

    options = {"groups": CLUSTERS[mask], "use_correction": False}

    def compute_expected(y):
        fit = sm.OLS(y[mask], DESIGN[mask]).fit(cov_type="cluster", cov_kwds=options)
        return fit.bse[1] * np.sqrt(11 / 10)

    value, gradient = jax.value_and_grad(compute_stderr)(SIZES, 1000 * CLUSTERS - 7)
    assert_allclose(value, compute_expected(SIZES), 1e-9)
    assert_allclose(gradient @ COUNTS, compute_difference(compute_expected, SIZES, COUNTS), 1e-6)


def test_clustered_errors_sum_sparse_rows_in_chunks(rng):
    x = sparse.random_array((9000, 3), density=0.3, rng=rng).tocsr()
    y, labels = rng.normal(size=9000), rng.permutation(9000) // 3
    options = {"groups": labels, "use_correction": False}
    expected = sm.OLS(y, sm.add_constant(x.toarray())).fit(cov_type="cluster", cov_kwds=options)
    fit = ef.glm(ef.Normal, x, y, clusters=labels)
    assert_allclose(fit.stderr, expected.bse * np.sqrt(3000 / 2999), 1e-9)
    assert_allclose(fit.leverage(), expected.get_influence().hat_matrix_diag, 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": CLUSTERS[:59]}, "59 labels for 60"),
        ({"clusters": ["a"] * 60}, "at least 2 distinct"),
        ({"clusters": [None, *"ab" * 29, "a"]}, "clusters at index 0 is missing"),
        ({"clusters": "school"}, "only a formula"),
        ({"clusters": CLUSTERS, "errors": "HC3"}, "With clusters"),
        ({"errors": "HC7"}, "errors must be"),
        ({"dispersion": 2.0}, "dispersion must be"),
        ({"precision_weights": PRECISIONS[:59]}, "precision_weights has shape"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(ef.Poisson, X, COUNTS, **options)


def test_hc3_matches_statsmodels_with_both_weights_and_aliasing():
    options = {"weights": FREQUENCIES, "precision_weights": PRECISIONS, "errors": "HC3"}
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        fit = ef.glm(ef.Normal, ALIASED_X, SIZES, **options)
    repeated = (np.repeat(a, FREQUENCIES, 0) for a in (SIZES, DESIGN[:, :3], PRECISIONS))
    expected = sm.WLS(*repeated).fit(cov_type="HC3", use_t=True)
    assert_allclose(fit.pvalues, [*expected.pvalues, np.nan], 1e-8)
    assert_allclose(fit.leverage().sum(), 3)

    # A row that has its own column is fitted exactly, and changes no other standard error.
    x = np.column_stack([X[:, :2], np.arange(60) == 0])
    fit = ef.glm(ef.Normal, x, SIZES, **options | {"weights": np.ones(60)})
    expected = sm.WLS(SIZES[1:], DESIGN[1:, :3], PRECISIONS[1:]).fit(cov_type="HC3")
    assert_allclose(fit.stderr[:3], expected.bse, 1e-8)


def test_probit_leverage_and_hc3_use_expected_information():
    fit = ef.glm(ef.Bernoulli, X, FLAGS, "probit", errors="HC3")
    expected = fit_statsmodels(FLAGS, FAMILIES.Binomial(LINKS.Probit()))
    leverage = expected.get_hat_matrix_diag(observed=False)
    assert_allclose(fit.leverage(), leverage, 1e-8)
    steps = (
        expected.model.score_obs(expected.params) @ expected.cov_params() / (1 - leverage[:, None])
    )
    assert_allclose(fit.covariance, steps.T @ steps, 1e-8)


def test_ridge_hc3_is_sum_of_squared_deletion_changes():
    def solve_ridge(mask):
        return np.linalg.solve(
            DESIGN[mask].T @ DESIGN[mask] + np.diag([0, 25, 25, 25]), SIZES[mask] @ DESIGN[mask]
        )

    fit = ef.glm(ef.Normal, X, SIZES, prior=ef.Normal(0.0, 0.2), dispersion="pearson", errors="HC3")
    assert_allclose(fit.coef, coef := solve_ridge(np.ones(60, bool)), 1e-9)
    steps = np.array([solve_ridge(np.arange(60) != index) - coef for index in range(60)])
    assert_allclose(fit.covariance, steps.T @ steps, 1e-8)
    assert_allclose(fit.leverage().sum(), 60 - fit.df_residual)


def test_leverage_ignores_dispersion_and_excluded_rows():
    precisions = np.r_[0.0, np.ones(59)]
    leverage = ef.glm(ef.Normal, X, np.zeros(60), precision_weights=precisions).leverage()
    assert_array_equal(np.isnan(leverage), precisions == 0)
    assert_allclose(leverage[1:], (np.linalg.qr(DESIGN[1:]).Q ** 2).sum(1))
