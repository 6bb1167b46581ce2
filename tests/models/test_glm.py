"""Regressions against statsmodels, scikit-learn and exact answers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from sklearn import linear_model

import expfam_jax as ef

FAMILIES, LINKS = sm.families, sm.families.links
RNG = np.random.default_rng(1)
X = RNG.normal(size=(60, 3))
DESIGN, Z = sm.add_constant(X), 0.5 + X @ [0.5, -0.3, 0.0]
COUNTS, FLAGS = 1.0 * RNG.poisson(np.exp(Z)), 1.0 * (RNG.random(60) < special.expit(Z))
SIZES, TRIALS = RNG.gamma(8, np.exp(Z / 3) / 8), RNG.integers(1, 9, 60)
WEIGHTS, OFFSET = 1.0 * RNG.integers(1, 4, 60), RNG.normal(size=60) / 10
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")


def fit_without_warnings(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ef.FitWarning)
        return ef.glm(*args, **options)


def fit_statsmodels(y, family, design=DESIGN, **options):
    uses_t = not isinstance(
        family, FAMILIES.Binomial | FAMILIES.Poisson | FAMILIES.NegativeBinomial
    )
    model = sm.GLM(y, design, family, **options)
    return model.fit(tol=1e-13, tol_criterion="params", maxiter=300, use_t=uses_t)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "link", "y", "peer_family"),
    [
        (ef.Normal, "log", SIZES, lambda: FAMILIES.Gaussian(LINKS.Log())),
        (ef.Poisson, "sqrt", COUNTS + 1, lambda: FAMILIES.Poisson(LINKS.Sqrt())),
        (ef.Bernoulli, "cloglog", FLAGS, lambda: FAMILIES.Binomial(LINKS.CLogLog())),
        (ef.Gamma, None, SIZES, FAMILIES.Gamma),
        (ef.InverseGaussian, None, SIZES, FAMILIES.InverseGaussian),
    ],
)
def test_link_matches_statsmodels(family, link, y, peer_family):
    fit = ef.glm(family, X, y, link, offset=OFFSET, weights=WEIGHTS)
    expected = fit_statsmodels(y, peer_family(), offset=OFFSET, freq_weights=WEIGHTS)
    assert fit.converged
    assert_allclose(fit.coef, expected.params, 1e-9)
    assert_allclose(fit.stderr, expected.bse, 1e-9)
    assert_allclose(fit.deviance, expected.deviance, 1e-10)


@pytest.mark.slow
def test_linear_model_results_match_statsmodels():
    fit, expected = ef.glm(ef.Normal, X, SIZES), sm.OLS(SIZES, DESIGN).fit()
    assert_allclose(fit.covariance, expected.cov_params(), 1e-10)
    assert_allclose(fit.pvalues, expected.pvalues, 1e-9)
    assert_allclose(np.transpose(fit.confint(0.9)), expected.conf_int(0.1), 1e-10)
    assert_allclose([fit.log_likelihood, fit.aic], [expected.llf, expected.aic + 2], 1e-12)
    assert_allclose(
        [fit.null_deviance, fit.params["scale"] ** 2], [expected.centered_tss, expected.scale]
    )
    bands = expected.get_prediction(DESIGN[:5]).conf_int(obs=True)
    assert_allclose(np.transpose(fit.predict_interval(X[:5], kind="observation")), bands, 1e-10)
    assert_allclose(fit.distribution(X[:5]).loc, expected.fittedvalues[:5], 1e-12)


def test_binomial_results_match_statsmodels():
    y = np.random.default_rng(0).binomial(TRIALS, special.ndtr(Z))
    family, peer_family = ef.Binomial.given(total_count=TRIALS), FAMILIES.Binomial(LINKS.Probit())
    fit = ef.glm(family, X, y, "probit", offset=OFFSET)
    expected = fit_statsmodels(np.c_[y, TRIALS - y], peer_family, offset=OFFSET)
    null = fit_statsmodels(np.c_[y, TRIALS - y], peer_family, DESIGN[:, :1], offset=OFFSET)
    assert_allclose(fit.pvalues, expected.pvalues, 1e-8)
    assert_allclose([fit.null_deviance, fit.aic], [null.deviance, expected.aic], 1e-10)
    for kind in ("deviance", "pearson"):
        assert_allclose(fit.residuals(kind), getattr(expected, f"resid_{kind}"), 1e-8)
    assert_allclose(fit.predict(), expected.fittedvalues, 1e-9)
    bands = expected.get_prediction(DESIGN[:5], offset=OFFSET[:5]).conf_int()
    assert_allclose(np.transpose(fit.predict_interval(X[:5], offset=OFFSET[:5])), bands, 1e-9)
    with pytest.raises(ValueError, match="pass total_count="):
        fit.distribution(X[:5], offset=0)


def test_sandwich_errors_count_weights_as_frequencies():
    fit = ef.glm(ef.Gamma, X, SIZES, "log", weights=WEIGHTS, errors="sandwich")
    rows = np.repeat(np.arange(60), WEIGHTS.astype(int))
    model = sm.GLM(SIZES[rows], DESIGN[rows], FAMILIES.Gamma(LINKS.Log()))
    bread = np.linalg.inv(model.hessian(np.asarray(fit.coef), scale=1.0, observed=True))
    scores = model.score_obs(np.asarray(fit.coef), scale=1.0)
    assert_allclose(fit.covariance, bread @ scores.T @ scores @ bread, 1e-9)


@pytest.mark.slow
def test_custom_family_and_link_match_statsmodels():
    """Both need a root finder: only the forward link is given, and A has no hints."""
    family = ef.Family(
        lambda eta: -jnp.log1p(-jnp.exp(eta)), lambda x: x, support=ef.support.counts
    )
    fit = ef.glm(family, X, COUNTS, lambda mean: jnp.log(mean))
    expected = fit_statsmodels(COUNTS, FAMILIES.NegativeBinomial(alpha=1.0))
    assert_allclose([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-9)
    assert_allclose(fit.deviance, expected.deviance, 1e-10)


def test_custom_family_is_linear_in_eta():
    family = ef.Family(lambda eta: -jnp.log(-2 * eta), jnp.square, jnp.log, ef.support.positive)
    expected = fit_statsmodels(SIZES**2, FAMILIES.Gamma())
    assert_allclose(ef.glm(family, X, SIZES).coef, -expected.params, 1e-9)


@pytest.mark.slow
def test_softmax_matches_statsmodels_and_scikit_learn():
    labels = np.array(["a", "b", "c"])[COUNTS.astype(int) % 3]
    fit, expected = ef.glm(ef.Categorical, X, labels), sm.MNLogit(COUNTS % 3, DESIGN).fit(disp=0)
    assert list(fit.classes) == ["a", "b", "c"]
    assert_array_equal(fit.coef[0], 0)
    assert_allclose([fit.coef[1:], fit.stderr[1:]], [expected.params.T, expected.bse.T], 1e-8)
    assert_allclose(
        [fit.deviance, fit.null_deviance], [-2 * expected.llf, -2 * expected.llnull], 1e-7
    )
    assert_allclose(fit.predict(X), expected.predict(DESIGN), 1e-9)
    ridge = ef.glm(ef.Categorical, X, labels, prior=ef.Normal(0.0, 0.5))
    peer = linear_model.LogisticRegression(alpha=4, tol=1e-12, solver="newton-cg").fit(X, labels)
    assert_allclose(ridge.predict(X), peer.predict_proba(X), 1e-7)


@pytest.mark.slow
def test_negative_binomials_are_as_likely_as_statsmodels_finds(rng):
    size = 10 ** rng.uniform(-1, 2.5, 150)
    mean = np.exp(rng.uniform(-1, 4, 150) + X @ rng.normal(0, 0.4, (3, 150)))
    y = rng.negative_binomial(size, size / (size + mean))
    y[:, 0] = 0
    fit = fit_without_warnings(ef.NegativeBinomial, X, y)
    status, likelihood = np.asarray(fit.status), np.asarray(fit.log_likelihood)
    assert status[0] == ef.Status.NO_MLE and set(status[1:]) == {0, 1}
    assert_array_equal(np.isinf(fit.params["concentration"]), status == ef.Status.BOUNDARY)
    for i in range(1, 150):
        if status[i] == ef.Status.BOUNDARY:
            assert_allclose(
                fit.coef[i], fit_statsmodels(y[:, i], FAMILIES.Poisson()).params, 0, 1e-8
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            *coef, alpha = sm.NegativeBinomial(y[:, i], DESIGN).fit(disp=0).params
        k, mu = 1 / max(alpha, 1e-5), np.exp(DESIGN @ coef)
        assert not stats.nbinom.logpmf(y[:, i], k, k / (k + mu)).sum() > likelihood[i] + 1e-7


@pytest.mark.slow
def test_link_with_domain_constraints_reaches_the_optimum():
    fit = ef.glm(ef.Gamma, np.arange(5), [1, 2, 4, 50, 2])
    assert_allclose(fit.coef, [0.2015994779218, -0.04103791188921], 1e-11)
    assert_allclose(fit.deviance, 9.399648426494, 1e-11)
    assert np.isposinf(fit.predict_interval([4.0])[1])


def test_start_is_inside_the_domain_despite_an_offset():
    offset = -8 * (X[:, 0] - X[:, 0].min())
    fit = ef.glm(ef.Gamma, X, SIZES, offset=offset)
    assert_allclose(
        DESIGN @ fit.coef + offset, DESIGN @ fit_statsmodels(SIZES, FAMILIES.Gamma()).params
    )


def test_rate_of_zero_has_boundary_status():
    x, y = np.arange(6.0), np.array([0, 0, 0, 2, 5, 9])
    fit = ef.glm(ef.Poisson, x, y, "identity")
    assert fit.status == ef.Status.BOUNDARY
    assert_allclose(fit.coef, [0, y.sum() / x.sum()], 0, 1e-8)


@pytest.mark.slow
def test_fits_on_domain_constraints_are_the_constrained_optimum(rng):
    x = rng.normal(size=(100, 25, 2))
    y = rng.poisson(2 * np.exp(x @ [0.8, -0.5]))
    fit = ef.glm(ef.Poisson, x, y, "identity", axis=1)
    assert set(fit.status.tolist()) == {0, 1}
    for rows, counts, rate in zip(x, y, np.asarray(fit.predict()), strict=True):
        # The score must be a nonnegative combination of the active constraints.
        design, is_active = sm.add_constant(rows), rate < 1e-4
        constraints = np.c_[design[is_active].T, np.zeros(3)]
        assert optimize.nnls(constraints, (1 - counts / rate) @ design)[1] < 1e-4


@pytest.mark.slow
def test_negative_binomial_has_an_infinite_limit_and_a_deviance_gradient():
    with jax.enable_x64(False):
        fit = ef.glm(ef.NegativeBinomial, np.zeros((6, 0)), [2, 3, 3, 3, 4, 3])
        assert fit.params["concentration"] == np.inf
        assert_allclose(fit.log_likelihood, -9.263217691794, 1e-6)
    deviance = jax.jit(lambda x: ef.glm(ef.NegativeBinomial, x, [0, 3, 0, 9, 1, 14]).deviance)
    x, step = np.arange(6.0), 1e-6 * np.eye(6)[1]
    assert_allclose(
        jax.grad(deviance)(x)[1], (deviance(x + step) - deviance(x - step)) / 2e-6, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separation_does_not_affect_other_fits(link):
    spacing = 1e-7
    x = np.array(
        [[1, 2, 3, 3, 4, 5], [1, 2, 3, 4, 5, 6], [1, 2, 3, 3 + spacing, 4, 5], [1, 2, 3, 4, 5, 6]]
    )
    y = np.array([[0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1], [0] * 6])
    with pytest.warns(ef.FitWarning, match="3 of 4 fits have status NO_MLE"):
        fit = ef.glm(ef.Bernoulli, x[..., None], y, link, axis=1)
    assert fit.status.tolist() == [2, 2, 0, 2]
    assert_array_equal(fit.coef[:2], [[-np.inf, np.inf]] * 2)
    assert_allclose(fit.predict()[:2], [[0, 0, 0.5, 0.5, 1, 1], y[1]], 1e-10)
    assert_array_equal(fit.predict()[3], 0)
    if link == "logit":
        # The slope's score is 2·exp(−b) from the outer rows, and −spacing/2 from the inner pair.
        assert_allclose(fit.coef[2, 1], np.log(4 / spacing), 1e-5)


@pytest.mark.slow
def test_separation_agrees_with_a_linear_programme(rng):
    x = rng.integers(-2, 3, (300, 14, 3)) * [1.0, 1e4, 1e-3]
    y = rng.random((300, 14)) < special.expit(x[..., 0])
    status = fit_without_warnings(ef.Bernoulli, x, y, axis=1).status
    for rows, flags, code in zip(x / [1, 1e4, 1e-3], y, np.asarray(status), strict=True):
        signed = np.where(flags, 1, -1)[:, None] * sm.add_constant(rows)
        best = optimize.linprog(-signed.sum(0), -signed, np.zeros(14), bounds=(-1, 1))
        assert code == (ef.Status.NO_MLE if best.fun < -1e-6 else ef.Status.CONVERGED)


def test_exact_fit_is_not_separation():
    fit = ef.glm(ef.Poisson, [0, 1], [3, 12])
    assert fit.converged
    assert_allclose([*fit.coef, fit.deviance], [np.log(3), np.log(4), 0], 1e-13, 1e-13)


@pytest.mark.slow
def test_collinear_columns_have_nan_coefficients(dtype):
    a = np.array([0, 0, 0, 1, 1, 1])
    # The third is a combination of the others only to the float type's rounding.
    x = np.c_[a, 1 - a, 100.1 + 0.3 * a].astype(dtype)
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        fit = ef.glm(ef.Poisson, x, [1, 2, 2, 5, 4, 9])
    assert np.isnan(fit.coef).tolist() == [False, False, True, True]
    tolerance = 1e-11 if dtype is np.float64 else 1e-6
    assert_allclose(fit.predict(x), np.where(a, 6, 5 / 3), tolerance)
    assert_allclose([fit.deviance, fit.df_residual], [2.66835671996, 4], tolerance)


def test_longley_matches_certified_values():
    """The expected values are NIST's."""
    data = sm.datasets.longley.load_pandas()
    fit = ef.glm(ef.Normal, data.exog, data.endog)
    assert_allclose(fit.coef[:3], [-3482258.63459582, 15.0618722713733, -0.035819179292591], 1e-11)
    assert_allclose(fit.stderr[:3], [890420.383607373, 84.9149257747669, 0.0334910077722432], 1e-11)


@pytest.mark.slow
def test_fit_is_equivariant_in_column_units(dtype):
    x = np.round(X * 64).astype(dtype)
    scale, shift = np.array([2.0**40, 1, 2.0**-40], dtype), np.array([0, 2.0**22, 0], dtype)
    original, rescaled = (
        ef.glm(ef.Bernoulli, design, FLAGS > 0) for design in (x, x * scale + shift)
    )
    assert rescaled.converged and rescaled.coef.dtype == dtype
    tolerance = 8 * np.finfo(np.float32).eps if dtype is np.float32 else 1e-11
    assert_allclose(rescaled.coef[1:] * scale, original.coef[1:], tolerance)
    assert_allclose(rescaled.stderr[1:] * scale, original.stderr[1:], tolerance)
    assert_allclose(rescaled.predict(x * scale + shift), original.predict(x), tolerance)


@pytest.mark.slow
def test_fit_is_equivariant_in_response_units():
    y = np.c_[SIZES, 1e-100 * SIZES, 1e100 * SIZES, 1e9 + SIZES, 0 * SIZES + 3]
    fit = ef.glm(ef.Normal, X, y)
    assert fit.converged.all()
    for part in (fit.coef[:, 1:], fit.stderr, np.sqrt(fit.deviance)[:, None]):
        expected = np.outer([1, 1e-100, 1e100, 1], part[0])
        assert_allclose(part[:4], expected, 1e-4)
        assert_allclose(part[:3], expected[:3], 1e-11)
        assert_allclose(part[4], 0, 0, 1e-14)


@pytest.mark.slow
def test_ridge_lasso_and_elastic_net_match_scikit_learn(rng):
    """The columns are correlated, and outnumber the rows."""
    x = rng.normal(size=(80, 150)) + rng.normal(size=(80, 1))
    y = x[:, :5].sum(1) + rng.normal(size=80)
    ridge = linear_model.Ridge(4.0).fit(x, y)
    fit = ef.glm(ef.Normal.given(scale=1.0), x, y, prior=ef.Normal(0.0, 0.5))
    assert_allclose(fit.coef, [ridge.intercept_, *ridge.coef_], 0, 1e-10)
    rates, ridges = np.array([30.0, 3.0, 0.3, 3.0]), np.array([1e-18, 1e-18, 1e-18, 8.0])
    prior = [ef.Laplace(0.0, 1 / rates[:, None]), ef.Normal(0.0, ridges[:, None] ** -0.5)]
    path = ef.glm(ef.Normal.given(scale=1.0), x, y, prior=prior)
    assert path.converged.all()
    for coef, l1, l2 in zip(np.asarray(path.coef), rates, ridges, strict=True):
        peer = linear_model.ElasticNet(
            (l1 + l2) / 80, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6
        ).fit(x, y)
        assert_array_equal(coef[1:] == 0, peer.coef_ == 0)
        assert_allclose(coef, [peer.intercept_, *peer.coef_], 0, 1e-8)


@pytest.mark.slow
def test_logistic_lasso_meets_its_optimality_conditions():
    fit = ef.glm(ef.Bernoulli, X, np.c_[FLAGS, X[:, 0] > 0], prior=ef.Laplace(0.0, 0.3))
    score = (np.c_[FLAGS, X[:, 0] > 0] - fit.predict(X)).T @ DESIGN
    slopes = np.asarray(fit.coef[:, 1:])
    assert fit.converged.all() and 0 < (slopes == 0).sum() < 6
    assert_allclose(score[:, 0], 0, 0, 1e-10)
    assert_allclose(score[:, 1:][slopes != 0], np.sign(slopes[slopes != 0]) / 0.3, 1e-10)
    assert (np.abs(score[:, 1:][slopes == 0]) < 1 / 0.3).all()


@pytest.mark.slow
def test_gradients_use_the_observed_hessian(rng):
    def compute_summary(x, y, weights, scale):
        prior = [ef.Normal(0.0, scale), ef.Laplace(0.1 * scale, scale)]
        fit = ef.glm(ef.Gamma, x, y, "log", weights=weights, prior=prior)
        return fit.coef @ np.arange(1.0, 5) + fit.stderr[0]

    args = (X, SIZES, WEIGHTS, 0.1)
    gradients = jax.jit(jax.grad(compute_summary, (0, 1, 2, 3)))(*args)
    value = jax.jit(compute_summary)
    for i, gradient in enumerate(gradients):
        direction = rng.normal(size=np.shape(args[i]))
        ends = [
            value(*(a + h * direction if j == i else a for j, a in enumerate(args)))
            for h in (1e-6, -1e-6)
        ]
        assert_allclose(np.sum(gradient * direction), (ends[0] - ends[1]) / 2e-6, 1e-6)


@pytest.mark.slow
def test_second_derivatives_match_a_closed_form():
    """With only an intercept, the coefficient is the log of the mean."""
    hessian = jax.hessian(lambda w: ef.glm(ef.Poisson, X[:4, :0], COUNTS[:4], weights=w).coef[0])
    exact = jax.hessian(lambda w: jnp.log(w @ COUNTS[:4] / w.sum()))
    weights = jnp.array([1.0, 2.0, 0.0, 1.5])
    assert_allclose(jax.jit(hessian)(weights), exact(weights), 1e-10, 1e-14)


@pytest.mark.slow
def test_failed_fits_and_masked_rows_do_not_affect_gradients():
    y = np.c_[COUNTS, 0 * COUNTS, np.r_[COUNTS[:-1], -1]]
    x, mask = X.copy(), np.arange(60) != 7
    x[7, 0] = y[7] = np.nan

    def compute_loss(x, y):
        fit = ef.glm(ef.Poisson, x, y, where=mask)
        return fit.coef[0, 1] + fit.stderr[0, 1] + fit.deviance[0], fit.status

    gradient = jax.jit(jax.grad(compute_loss, has_aux=True))
    (actual, status), (expected, _) = (
        gradient(x, y),
        gradient(np.nan_to_num(x), np.c_[(COUNTS,) * 3]),
    )
    assert status.tolist() == [ef.Status.CONVERGED, ef.Status.NO_MLE, ef.Status.INVALID_DATA]
    assert np.isfinite(actual).all()
    assert_allclose(actual, expected, 1e-10)


@pytest.mark.slow
def test_batches_match_single_fits(rng):
    y, mask = 1.0 * rng.poisson(3, (60, 2, 3)), rng.random((60, 1, 3)) < 0.8
    designs = rng.normal(size=(60, 2, 1, 3))
    fit = ef.glm(ef.Poisson, designs, y, where=mask)
    assert fit.coef.shape == (2, 3, 4) and fit.predict(X[:7]).shape == (7, 2, 3)
    row_mask = mask[:, 0, 2]
    expected = fit_statsmodels(
        y[row_mask, 1, 2], FAMILIES.Poisson(), sm.add_constant(designs[row_mask, 1, 0])
    )
    assert_allclose(fit.coef[1, 2], expected.params, 1e-9)
    assert_allclose(fit[1, 2].residuals("response")[row_mask], expected.resid_response, 1e-9)
    mapped = jax.vmap(lambda y: ef.glm(ef.Poisson, X, y), 1)(y[:, 0])
    assert_allclose(mapped.deviance[1], fit_statsmodels(y[:, 0, 1], FAMILIES.Poisson()).deviance)


@pytest.mark.slow
def test_batch_split_among_threads_matches_least_squares(rng, dtype):
    y = rng.normal(size=(60, 2501))
    y[:, 7] *= 1e60
    fit = fit_without_warnings(ef.Normal, X, y)
    assert np.flatnonzero(~fit.converged).tolist() == [7] * (dtype is np.float32)
    expected, squares = np.linalg.lstsq(DESIGN, y)[:2]
    assert_allclose(fit.coef[8:], expected.T[8:], 0, 1e-7)
    assert_allclose(fit.deviance[8:], squares[8:], 1e-6)


@pytest.mark.slow
def test_large_fit_and_its_gradient_match_statsmodels(rng):
    """The last steps reuse a Hessian. A weight's influence is its row's score through that."""
    x = rng.normal(size=(4500, 18))
    design, y = sm.add_constant(x), rng.poisson(np.exp(x[:, 0] / 2))
    expected = fit_statsmodels(y, FAMILIES.Poisson(), design)
    slope = jax.value_and_grad(lambda w: ef.glm(ef.Poisson, x, y, weights=w).coef[1])
    value, influence = slope(np.ones(4500))
    assert_allclose(value, expected.params[1], 1e-10)
    assert_allclose(
        influence, design @ expected.cov_params()[1] * expected.resid_response, 1e-7, 1e-13
    )


@pytest.mark.slow
def test_fit_in_row_chunks_matches_statsmodels(rng):
    """The start comes from a sample, which misses the rare column's rows."""
    x = np.c_[rng.normal(size=(70_001, 2)), np.zeros(70_001)]
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    x[3000:3002, 2] = 1
    y = 1.0 * (rng.random((70_001, 2)) < special.expit(x[:, :1]))
    y[3000:3002] = [[0, 1], [1, 1]]
    fit = fit_without_warnings(ef.Bernoulli, x, y)
    expected = sm.Logit(y[:, 0], sm.add_constant(x)).fit(disp=0, tol=1e-10)
    assert fit.status.tolist() == [ef.Status.CONVERGED, ef.Status.NO_MLE]
    assert_allclose([fit.coef[0], fit.stderr[0]], [expected.params, expected.bse], 1e-5)
    assert_allclose(fit.log_likelihood[0], expected.llf, 1e-12)
