"""Regressions on sparse designs, against statsmodels and NumPy on the dense columns.

Most tests use one design, so that they share compiled programs.
"""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax

import expfam_jax as ef
from expfam_jax.models.regression.sparse.matrix import SparseMatrix

pytestmark = pytest.mark.slow

ROW_COUNT, FORMULA = 3000, "y ~ x + site + day"
_rng = np.random.default_rng(0)
SITES, DAYS = _rng.integers(0, 50, ROW_COUNT), _rng.integers(0, 6, ROW_COUNT)
FRAME = pd.DataFrame({"x": _rng.normal(3, 1, ROW_COUNT), "site": np.char.mod("s%02d", SITES)})
FRAME["day"] = pd.Categorical(DAYS)
X = np.c_[FRAME["x"], SITES[:, None] == np.arange(1, 50), DAYS[:, None] == np.arange(1, 6)]
DESIGN, CSR = np.c_[np.ones(ROW_COUNT), X], sparse.csr_array(X)
MEAN = np.exp(X @ _rng.normal(0.2, 0.2, X.shape[1]))
FRAME["y"] = Y = 1.0 * _rng.poisson(MEAN)
WEIGHTS = np.full(ROW_COUNT, 0.1)


def fit_poisson_oracle(y=Y, design=DESIGN, **options):
    return sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-12, **options)


def assert_estimates_match(model, oracle, selection=slice(None)):
    assert_allclose(np.asarray(model.coef)[selection], oracle.params, 1e-7, 1e-8)
    assert_allclose(np.asarray(model.stderr)[selection], oracle.bse, 1e-6)


def test_formula_stays_sparse_and_matches_statsmodels():
    model, oracle = ef.glm(ef.Poisson, FORMULA, FRAME), fit_poisson_oracle()
    assert isinstance(model._data.x, SparseMatrix)
    assert_estimates_match(model, oracle)
    assert_allclose(model.covariance, oracle.cov_params(), 1e-5, 1e-10)
    assert_allclose(model.deviance, oracle.deviance)
    assert_allclose(model.null_deviance, oracle.null_deviance)
    assert_allclose(model.log_likelihood, oracle.llf)
    assert_allclose(model.residuals(), oracle.resid_deviance, atol=1e-6)
    assert_allclose(model.leverage(), oracle.get_hat_matrix_diag(), 1e-6)
    assert "site[T.s49]" in str(model)


@pytest.mark.parametrize("format_name", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csr_matrix])
def test_every_scipy_format_gives_the_same_fit(container, format_name):
    model = ef.glm(ef.Poisson, container(X).asformat(format_name), Y)
    assert_array_equal(model.coef, ef.glm(ef.Poisson, FORMULA, FRAME).coef)


def test_categorical_columns_of_a_frame_are_factors():
    expected = ef.glm(ef.Poisson, FORMULA, FRAME)
    frame = FRAME[["x", "site", "day"]].astype({"site": "category"})
    polars_frame = pl.DataFrame({"x": X[:, 0], "site": list(FRAME["site"]), "day": DAYS})
    polars_frame = polars_frame.with_columns(pl.col("day").cast(str).cast(pl.Categorical))
    for columns, y in [(frame, FRAME["y"][::-1]), (polars_frame, Y)]:
        model = ef.glm(ef.Poisson, columns, y)
        assert model.names == expected.names
        assert_array_equal(model.coef, expected.coef)
        assert_array_equal(model.predict(columns[:3]), expected.predict(FRAME[:3]))


def test_pandas_sparse_frame_keeps_its_names():
    frame = pd.DataFrame(X).add_prefix("c").astype(pd.SparseDtype(float, 0))
    model = ef.glm(ef.Poisson, frame, Y)
    assert isinstance(model._data.x, SparseMatrix)
    assert model.names[1:] == tuple(frame.columns)
    assert_estimates_match(model, fit_poisson_oracle())


def test_new_rows_may_be_sparse_or_dense_whatever_the_fit_was():
    bounds = fit_poisson_oracle().get_prediction(DESIGN).conf_int().T
    models = ef.glm(ef.Poisson, CSR, Y), ef.glm(ef.Poisson, X, Y)
    for model, rows in [(models[0], CSR), (models[0], X), (models[1], CSR)]:
        assert_allclose(model.predict_interval(rows), bounds, 1e-6)
    frame = FRAME.assign(x=FRAME["x"].mask(FRAME.index == 1))
    assert np.flatnonzero(np.isnan(ef.glm(ef.Poisson, FORMULA, FRAME).predict(frame))) == [1]


def test_robust_errors_match_statsmodels():
    model = ef.glm(ef.Poisson, CSR, Y, errors="sandwich")
    assert_estimates_match(model, fit_poisson_oracle(cov_type="HC0"))
    clusters = np.arange(ROW_COUNT) // 10
    options = {"groups": clusters, "use_correction": False}
    oracle = fit_poisson_oracle(cov_type="cluster", cov_kwds=options)
    model = ef.glm(ef.Poisson, CSR, Y, clusters=clusters)
    assert_allclose(model.stderr, oracle.bse * np.sqrt(300 / 299), 1e-6)


@pytest.mark.parametrize("site", [7, 0], ids=["level", "reference level"])
def test_level_whose_counts_are_all_zero_has_the_limit_of_the_other_rows(site):
    is_kept = np.not_equal(SITES, site)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        model = ef.glm(ef.Poisson, CSR, Y * is_kept, weights=10 * WEIGHTS)
    columns = np.arange(DESIGN.shape[1]) != 1 + max(site, 1)
    oracle = fit_poisson_oracle(Y[is_kept], DESIGN[is_kept][:, columns])
    is_infinite = np.isinf(model.coef)
    assert np.flatnonzero(is_infinite).tolist() == ([8] if site else [0, *range(2, 51)])
    assert_allclose(model.coef[~is_infinite], oracle.params[~is_infinite[columns]], 1e-7)
    assert_allclose(model.stderr[~is_infinite], oracle.bse[~is_infinite[columns]], 1e-6)
    assert_allclose(model.predict()[is_kept], oracle.fittedvalues, 1e-7)
    assert_allclose(model.predict()[~is_kept], 0, atol=1e-100)


def test_aliased_level_is_not_identified_at_weights_that_round():
    # The rows of one site alone have the last day.
    x = X.copy()
    x[:, 50:] = np.where((SITES == 7)[:, None], np.arange(5) == 4, x[:, 50:] * (np.arange(5) < 4))
    with pytest.warns(ef.FitWarning, match="coefficients of 'x54' are NaN"):
        model = ef.glm(ef.Poisson, sparse.csr_array(x), Y, weights=WEIGHTS)
    oracle = fit_poisson_oracle(Y, np.c_[np.ones(ROW_COUNT), x[:, :-1]])
    assert_allclose(model.coef[:-1], oracle.params, 1e-7)
    assert_allclose(model.stderr[:-1], oracle.bse * np.sqrt(10), 1e-6)
    is_estimable = (SITES == 7) == (DAYS == 5)
    assert_array_equal(np.isfinite(model.predict(CSR)), is_estimable)


def test_excluded_rows_may_hold_nan_and_included_ones_are_named():
    x = X.copy()
    x[5, 1 + np.flatnonzero(X[5, 1:])[0]] = np.nan
    weights = 1.0 * (np.arange(ROW_COUNT) != 5)
    model = ef.glm(ef.Poisson, sparse.csr_array(x), Y, weights=weights)
    assert_estimates_match(model, fit_poisson_oracle(Y[weights > 0], DESIGN[weights > 0]))
    with pytest.raises(ValueError, match=rf"X is nan at index \(5, {SITES[5]}\)"):
        ef.glm(ef.Poisson, sparse.csr_array(x), Y, weights=WEIGHTS)


def test_collinear_dense_columns_keep_their_digits():
    year = X[:, 0] + 2000
    model = ef.glm(ef.Normal, sparse.csr_array(np.c_[year, year**2, X[:, 1:]]), Y)
    oracle = sm.OLS(Y, np.c_[DESIGN[:, :2], X[:, 0] ** 2, X[:, 1:]]).fit()
    assert_allclose(model.coef[2:], oracle.params[2:], 1e-6)
    assert_allclose(model.stderr[2:], oracle.bse[2:], 1e-7)


def test_batch_of_negative_binomial_responses_on_uneven_rows_matches_statsmodels(rng):
    lengths = np.minimum(rng.zipf(2.0, ROW_COUNT), 60)
    x = rng.normal(size=(ROW_COUNT, 60)) * (rng.random((ROW_COUNT, 60)) < lengths[:, None] / 60)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + x @ rng.normal(0, 0.1, (60, 2)))))
    model = ef.glm(ef.NegativeBinomial, sparse.csc_array(x), y)
    assert len(model._data.x.blocks) > 1
    for index, response in enumerate(y.T):
        start = np.append(model.coef[index], 0.3)
        oracle = sm.NegativeBinomial(response, sm.add_constant(x)).fit(start, "newton", disp=0)
        assert_allclose(model[index].coef, oracle.params[:-1], 1e-6, 1e-8)
        assert_allclose(model.params["concentration"][index], 1 / oracle.params[-1], 1e-6)


def test_softmax_without_an_intercept_matches_statsmodels(rng):
    probabilities = softmax(X @ rng.normal(0, 0.1, (X.shape[1], 3)), 1)
    y = (rng.random((ROW_COUNT, 1)) > probabilities.cumsum(1)).sum(1)
    model, oracle = ef.glm(ef.Categorical, CSR, y, intercept=False), sm.MNLogit(y, X).fit(disp=0)
    assert_allclose(model.coef[1:], oracle.params.T, 1e-6, 1e-8)
    assert_allclose(model.stderr[1:], oracle.bse.T, 1e-6)


@pytest.mark.parametrize("prior", [ef.Normal(0.0, 0.1), ef.Laplace(0.0, 0.1)], ids=["L2", "L1"])
def test_posterior_mode_satisfies_its_optimality_conditions(prior):
    coef = np.asarray(ef.glm(ef.Poisson, CSR, Y, prior=prior).coef)
    score = (Y - np.exp(DESIGN @ coef)) @ DESIGN
    slopes, is_zero = coef[1:], coef[1:] == 0
    expected = 10 * np.sign(slopes) if is_zero.any() else 100 * slopes
    assert is_zero.any() == (prior.family is ef.Laplace)
    assert_allclose(score[0], 0, atol=1e-6)
    assert_allclose(score[1:][~is_zero], expected[~is_zero], atol=1e-6)
    assert np.all(np.abs(score[1:][is_zero]) <= 10)


def test_gradient_in_the_response_matches_the_implicit_formula():
    oracle = fit_poisson_oracle()
    gradient = jax.grad(lambda y: ef.glm(ef.Poisson, CSR, y).coef[5])(Y)
    assert_allclose(gradient, DESIGN @ oracle.cov_params()[5], 1e-6, 1e-10)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (sparse.coo_array((ROW_COUNT, 9000)), "8,192 coefficients, not 9,001"),
        (sparse.coo_array((ROW_COUNT, 10**12)), "16,777,216 columns"),
        (sparse.coo_array((10**12, 20)), "268,435,456 rows"),
        (sparse.coo_array((ROW_COUNT, 2, 2)), r"needs the shape \(n, p\)"),
        (CSR[:-1], r"X has shape \(2999, 55\)"),
        (1j * CSR, "must hold real numbers"),
    ],
)
def test_invalid_sparse_input_is_rejected(x, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(ef.Poisson, x, Y)


def test_two_sparse_predictors_solve_their_likelihood_equations(rng):
    y, scale_design = rng.normal(np.log(MEAN), np.exp(0.1 * DAYS)), DESIGN[:, [0, *range(2, 56)]]
    model = ef.fit_regression(ef.Normal, y, {"loc": CSR, "scale": CSR[:, 1:]})
    scale = np.exp(scale_design @ model.coef["scale"])
    z, loc_design = (y - DESIGN @ model.coef["loc"]) / scale, DESIGN / scale[:, None]
    assert_allclose(np.r_[z @ loc_design, (z**2 - 1) @ scale_design], 0, atol=1e-6)
    cross = 2 * (loc_design.T * z) @ scale_design
    hessian = np.block(
        [[loc_design.T @ loc_design, cross], [cross.T, 2 * (scale_design.T * z**2) @ scale_design]]
    )
    assert_allclose(model.covariance, np.linalg.inv(hessian), 1e-6, 1e-10)
