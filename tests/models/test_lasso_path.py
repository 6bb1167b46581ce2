"""Lasso paths, against scikit-learn, `glm` and the optimality conditions."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model, model_selection

import expfam_jax as ef
from expfam_jax.numerics.l1_breakpoints import L1Breakpoints, compute_l1_step

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 6)) * [1, 2, 0.5, 1, 3, 1] + RNG.normal(size=(60, 1))
SIGNAL = 0.5 * X[:, 0] - 0.3 * X[:, 1]
Y, COUNTS = SIGNAL + RNG.normal(size=60), RNG.poisson(np.exp(0.5 + SIGNAL))
FOLDS = np.arange(60) % 5
WIDE_X = RNG.normal(size=(80, 180)) + RNG.normal(size=(80, 1))
WIDE_Y = 1.0 * (RNG.random(80) < special.expit(WIDE_X[:, :4] @ [2.0, -2.0, 1.0, -1.0]))


def fit_normal_path(x=X, y=Y, **options):
    return ef.fit_lasso_path(ef.Normal, x, y, **{"folds": FOLDS, "scale_count": 12} | options)


def assert_optimal(scores, slopes, scales):
    """`scores` are the log-likelihood's derivatives in the `slopes`, for each of `scales`."""
    scaled, slopes = np.asarray(scores * scales), np.asarray(slopes)
    assert_allclose(scaled[slopes != 0], np.sign(slopes[slopes != 0]), atol=1e-6)
    assert np.abs(scaled).max() < 1 + 1e-6


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_path_and_cross_validation_match_scikit_learn():
    path = fit_normal_path()
    alphas, split = 1 / (60 * np.asarray(path.scales)), model_selection.PredefinedSplit(FOLDS)
    expected = linear_model.LassoCV(alphas=alphas, cv=split, tol=1e-14, max_iter=10**5).fit(X, Y)
    assert_allclose(path.cv_deviance, expected.mse_path_.mean(1), 1e-8)
    assert_allclose(path.cv_stderr, expected.mse_path_.std(1, ddof=1) / np.sqrt(5), 1e-7)
    assert_allclose(1 / (60 * path.best_scale), expected.alpha_)
    assert_allclose(path.best.coef, [expected.intercept_, *expected.coef_], atol=1e-8)
    slopes = linear_model.lasso_path(X - X.mean(0), Y - Y.mean(), alphas=alphas, tol=1e-14)[1]
    assert_allclose(path.coef[:, 1:], slopes.T, atol=1e-8)
    assert_allclose(alphas[0], np.abs((Y - Y.mean()) @ X).max() / 60, 2e-6)
    assert_array_equal(path.nonzero_count, np.count_nonzero(slopes, axis=0))
    limit = (path.cv_deviance + path.cv_stderr)[path.best_index]
    assert path.one_stderr_index == np.argmax(path.cv_deviance <= limit)


def test_each_point_is_glm_at_a_dispersion_of_one():
    path = fit_normal_path()
    for index in (0, 3, -1):
        prior = ef.Laplace(0.0, path.scales[index])
        expected = ef.glm(ef.Normal, X, Y, prior=prior, dispersion="pearson")
        assert_allclose(path.coef[index], expected.coef, atol=1e-10)
        assert_allclose(path.deviance[index], expected.deviance)
        assert_allclose(path.refit(index).stderr, expected.stderr)


def test_given_scales_keep_their_order():
    path, order = fit_normal_path(), np.random.default_rng(1).permutation(12)
    shuffled = fit_normal_path(scales=np.asarray(path.scales)[order])
    assert_allclose(shuffled.coef, path.coef[order], atol=1e-10)
    assert_allclose(shuffled.cv_deviance, path.cv_deviance[order])
    assert order[shuffled.one_stderr_index] == path.one_stderr_index


def test_weights_equal_repeated_rows():
    weights = np.arange(60) % 3
    path = fit_normal_path(np.where(weights[:, None] > 0, X, np.nan), weights=weights)
    x, y, folds = (np.repeat(array, weights, 0) for array in (X, Y, FOLDS))
    expected = fit_normal_path(x, y, folds=folds)
    for name in ("scales", "coef", "cv_deviance", "cv_stderr"):
        assert_allclose(getattr(path, name), getattr(expected, name), atol=1e-10)


def test_elastic_net_with_standardized_penalties_matches_scikit_learn():
    path = fit_normal_path(l1_ratio=0.4, standardize=True, folds=None, fold_count=None)
    alphas, spreads = 1 / (60 * 0.4 * np.asarray(path.scales)), X.std(0)
    for alpha, coef in zip(alphas, np.asarray(path.coef), strict=True):
        model = linear_model.ElasticNet(alpha, l1_ratio=0.4, tol=1e-14).fit(X / spreads, Y)
        assert_allclose(coef[1:], model.coef_ / spreads, atol=1e-8)
    with pytest.raises(ValueError, match="no cross-validation"):
        _ = path.best
    assert "cv_deviance" not in str(path)


def test_formula_reads_folds_and_penalty_weights_by_name():
    frame = pd.DataFrame(X, columns=[*"abcde", "$f$"]).assign(y=Y, fold=np.array([*"vwxyz"])[FOLDS])
    options = {"folds": "fold", "scale_count": 12, "penalty_weights": {"c": 0, "a": 2}}
    path = ef.fit_lasso_path(ef.Normal, "y ~ .", frame.sample(frac=1, random_state=0), **options)
    expected = fit_normal_path(penalty_weights=[2, 1, 0, 1, 1, 1])
    assert_allclose(path.cv_deviance, expected.cv_deviance)
    assert_allclose(path.best.predict(frame), expected.best.predict(X))
    assert_allclose(np.asarray(path.coef)[0, [3, 0]], np.polyfit(X[:, 2], Y, 1))
    assert path.nonzero_count[0] == 1
    table = path.to_frame().pivot(index="scale_index", columns="term", values="coef")
    assert_array_equal(table[list(path.names)], path.coef)
    assert any(line.endswith("best") for line in str(path).splitlines())
    labels = get_legend_labels(ef.plot.lasso_path(path, ax=Figure().subplots()))
    assert labels[0] == "c"
    assert set(labels[:6]) == set(path.names[1:])
    ax = ef.plot.cross_validation(path, ax=Figure().subplots())
    assert_array_equal(ax.lines[0].get_ydata(), path.cv_deviance)


def test_wide_logistic_path_is_optimal_and_equals_glm():
    path = ef.fit_lasso_path(ef.Bernoulli, WIDE_X, WIDE_Y, None, scale_count=15, scale_ratio=1e6)
    coef = np.asarray(path.coef)
    residuals = WIDE_Y - special.expit(coef[:, :1] + coef[:, 1:] @ WIDE_X.T)
    assert_optimal(residuals @ WIDE_X, coef[:, 1:], path.scales[:, None])
    assert_array_equal(path.status, ef.Status.CONVERGED)
    assert_allclose(path.refit(7).coef, coef[7], atol=1e-9)


def test_wide_lasso_with_a_location_matches_scikit_learn():
    """The columns outside the working set have nonzero coefficients."""
    location, y = np.linspace(-0.1, 0.1, 180), WIDE_X[:, 0] + WIDE_Y
    for scale in (0.1, 10.0):
        fit = ef.glm(ef.Normal.given(scale=1.0), WIDE_X, y, prior=ef.Laplace(location, scale))
        model = linear_model.Lasso(1 / (80 * scale), tol=1e-14, max_iter=10**6)
        assert_allclose(
            fit.coef[1:], location + model.fit(WIDE_X, y - WIDE_X @ location).coef_, atol=1e-7
        )


def test_sparse_design_may_be_wider_than_glm_allows():
    x = sparse.random_array((60, 9000), density=0.1, rng=np.random.default_rng(0), format="csr")
    y = 5 * x[:, [7]].toarray()[:, 0] + Y / 10
    path = ef.fit_lasso_path(ef.Normal, x, y, None, scale_count=4, scale_ratio=5)
    coef = np.asarray(path.coef)
    predictions = coef[:, :1] + coef[:, 1:] @ x.T
    assert_optimal((y - predictions) @ x, coef[:, 1:], path.scales[:, None])
    refit = path.refit(3)
    assert refit.names[1:] == tuple(f"x{i}" for i in np.flatnonzero(coef[3, 1:]))
    assert_allclose(refit.predict(x), predictions[3], atol=1e-9)


def test_failed_response_and_failed_fold_spoil_nothing_else():
    offset, single = X[:, 5] / 5, np.eye(60)[3]
    with pytest.warns(ef.FitWarning, match="8 of 24 fits have status NO_MLE"):
        y = np.column_stack([COUNTS, np.zeros(60), single])
        path = ef.fit_lasso_path(ef.Poisson, X, y, 4, offset=offset, scale_count=8, scale_ratio=9)
    coef = np.asarray(path[0].coef)
    residuals = COUNTS - np.exp(coef[:, :1] + coef[:, 1:] @ X.T + offset)
    assert_optimal(residuals @ X, coef[:, 1:], path.scales[0, :, None])
    assert_array_equal(np.isfinite(path.cv_deviance).all(1), [True, False, True])
    assert "3 Poisson lasso paths" in str(path)


def test_negative_binomial_path_estimates_its_concentration():
    counts = np.random.default_rng(1).negative_binomial(2, 2 / (2 + np.exp(1 + SIGNAL)))
    path = ef.fit_lasso_path(ef.NegativeBinomial, X, counts, 3, scale_count=5)
    coef, concentration = np.asarray(path.coef), np.asarray(path.params["concentration"])[:, None]
    means = np.exp(coef[:, :1] + coef[:, 1:] @ X.T)
    scores = (counts - means) / (1 + means / concentration)
    assert_optimal(scores @ X, coef[:, 1:], path.scales[:, None])
    shape_scores = special.digamma(counts + concentration) - special.digamma(concentration)
    shape_scores -= np.log1p(means / concentration) + scores / concentration
    assert_allclose(shape_scores.sum(1), 0, atol=1e-8)
    assert path.best_index > 0


def test_softmax_path_is_optimal():
    labels = np.digitize(Y, [-0.5, 0.5])
    path = ef.fit_lasso_path(ef.Categorical, X, np.array([*"abc"])[labels], None, scale_count=5)
    coef = np.asarray(path.coef)
    residuals = np.eye(3)[labels].T - special.softmax(coef[..., :1] + coef[..., 1:] @ X.T, 1)
    assert_optimal(residuals @ X, coef[..., 1:], path.scales[:, None, None])
    assert set(path.to_frame()["class"]) == set("abc")


def test_traced_cross_validation_has_the_gradient_of_finite_differences():
    def compute_loss(y, folds):
        path = fit_normal_path(y=y, folds=folds, fold_count=5)
        return path.cv_deviance[3] + path.coef[2, 1]

    direction = np.cos(np.arange(60.0))
    high, low = (compute_loss(Y + step * direction, FOLDS) for step in (1e-6, -1e-6))
    gradient = jax.jit(jax.grad(compute_loss))(Y, FOLDS)
    assert_allclose(gradient @ direction, (high - low) / 2e-6, 1e-6)


def test_float32_path_is_the_rounded_float64_path():
    expected = fit_normal_path()
    with jax.enable_x64(False):
        path = fit_normal_path()
    assert path.coef.dtype == np.float32
    assert_allclose(path.coef, expected.coef, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold_count": 1}, "from 2 to the number of rows"),
        ({"fold_count": 61}, "from 2 to the number of rows"),
        ({"folds": FOLDS[:9]}, "folds has 9 labels"),
        ({"scales": [1.0, 0.0]}, "positive and finite"),
        ({"scale_ratio": 0.01}, "greater than 1"),
        ({"scale_count": 10**8}, "at most 100,000"),
        ({"scales": np.ones((5000, 1000)), "fold_count": 60}, "Use fewer folds"),
        ({"l1_ratio": 0}, "l1_ratio must be"),
        ({"penalty_weights": [1, 2]}, "each of the 6 slopes"),
        ({"penalty_weights": np.zeros(6)}, "not all 0"),
        ({"penalty_weights": {"z": 1}}, "names 'z'"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ef.fit_lasso_path(ef.Normal, X, Y, **options)


def test_l1_step_is_optimal_for_singular_and_correlated_hessians():
    rng, compute_step = np.random.default_rng(2), jax.jit(compute_l1_step)
    for row_count, correlation, strength in np.ndindex(3, 3, 4):
        x = rng.normal(size=(10 * 3**row_count, 40))
        x += 10.0 ** (correlation - 1) * rng.normal(size=(len(x), 1))
        x[:, 1] = x[:, 0]
        y, start, scale = (
            rng.normal(size=len(x)),
            rng.normal(size=40).round(),
            10.0 ** (strength - 1),
        )
        gradient = x.T @ (x @ start - y) + np.sign(start) / scale
        breakpoints = L1Breakpoints(np.zeros(40), np.full(40, 1 / scale))
        step, _ = compute_step(x.T @ x, gradient, start, breakpoints, np.ones(40, bool))
        # The step minimises a model whose diagonal is raised by 1e-11 of itself.
        scores = x.T @ (y - x @ (start + step)) - 1e-11 * (x * x).sum(0) * step
        assert_optimal(scores, start + step, scale)
