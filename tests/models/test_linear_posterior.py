"""`fit_linear_posterior`, against the marginal Gaussian of y and exact rational arithmetic."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(3, 2))
Y = 1 + X @ [2.0, -1.0] + RNG.normal(size=12)
LOC, COVARIANCE = np.array([0.5, 0.0, -1.0]), np.array([[4.0, 1, 0], [1, 2, 0.5], [0, 0.5, 1]])
GAUSSIAN = ef.MultivariateNormal(LOC, COVARIANCE)
PRIOR = GAUSSIAN, ef.InverseGamma(2.0, 3.0)


def add_ones(x):
    return np.column_stack([np.ones(len(x)), x])


def condition_on_rows(x, y, variances=1.0, covariance=COVARIANCE):
    """The posterior's mean and covariance, and the covariance of y and its Mahalanobis distance."""
    z = add_ones(x)
    marginal = z @ covariance @ z.T + variances * np.eye(len(z))
    gain, residuals = covariance @ z.T @ np.linalg.inv(marginal), y - z @ LOC
    distance = residuals @ np.linalg.solve(marginal, residuals)
    return LOC + gain @ residuals, covariance - gain @ z @ covariance, marginal, distance


def assert_same_posterior(actual, expected):
    assert_allclose(actual.coef, expected.coef, 1e-10)
    assert_allclose(actual.covariance, expected.covariance, 1e-10, 1e-14)


def test_known_noise_matches_the_closed_form():
    scales = np.linspace(0.5, 2, 12)
    post = ef.fit_linear_posterior(X, Y, GAUSSIAN, noise_scale=scales)
    mean, covariance, marginal, _ = condition_on_rows(X, Y, scales**2)
    assert_allclose(post.coef, mean, 1e-12)
    assert_allclose(post.dist.covariance(), covariance, 1e-11)
    expected = stats.multivariate_normal(add_ones(X) @ LOC, marginal).logpdf(Y)
    assert_allclose(post.log_evidence, expected, 1e-12)
    z, predictive = add_ones(NEW), post.predictive(NEW, noise_scale=2.0)
    assert_allclose(predictive.scale**2, np.diag(z @ covariance @ z.T) + 4, 1e-11)
    assert post.noise_variance is None
    with pytest.raises(ValueError, match="noise_scale differed by row"):
        post.predictive(NEW)


def test_unknown_noise_matches_the_closed_form():
    post = ef.fit_linear_posterior(X, Y, PRIOR)
    mean, covariance, marginal, distance = condition_on_rows(X, Y)
    expected = stats.multivariate_t(add_ones(X) @ LOC, 1.5 * marginal, 4).logpdf(Y)
    assert_allclose(post.log_evidence, expected, 1e-12)
    noise, rate = post.noise_variance, 3 + distance / 2
    assert_allclose([noise.concentration, noise.rate], [8, rate], 1e-12)
    assert_allclose(post.covariance, rate / 7 * covariance, 1e-11)
    marginals = stats.t(16, mean, np.sqrt(rate / 8 * np.diag(covariance)))
    assert_allclose(post.credible_interval(0.9), marginals.interval(0.9), 1e-10)
    z = add_ones(NEW)
    rows = stats.t(16, z @ mean, np.sqrt(rate / 8 * (1 + np.diag(z @ covariance @ z.T))))
    assert_allclose(post.predict_interval(NEW, kind="observation"), rows.interval(0.95), 1e-10)
    assert_allclose(post.predictive(NEW).log_prob(1.0), rows.logpdf(1.0), 1e-11)
    draws = post.sample(jax.random.key(0), 40_000)
    assert_allclose(np.cov(draws["coef"].T), post.covariance, atol=0.03 * np.max(post.covariance))
    assert_allclose(np.mean(draws["scale"] ** 2), rate / 7, 0.01)


def test_normal_gamma_prior_is_a_diagonal_gaussian_with_a_gamma():
    concentrations = np.array([0.1, 1.0, 2.0])
    post = ef.fit_linear_posterior(X, Y, ef.NormalGamma(LOC, concentrations, 2.0, 3.0))
    assert_allclose(post.coef, condition_on_rows(X, Y, 1, np.diag(1 / concentrations))[0], 1e-12)


def test_sequential_updates_equal_one_update():
    whole, first = (
        ef.fit_linear_posterior(X, Y, PRIOR),
        ef.fit_linear_posterior(X[:2], Y[:2], PRIOR),
    )

    def add_rows(post, rows):
        post = ef.fit_linear_posterior(*rows, post)
        return post, post.log_evidence

    last, terms = jax.lax.scan(add_rows, first, (X[2:].reshape(2, 5, 2), Y[2:].reshape(2, 5)))
    assert_same_posterior(last, whole)
    assert_allclose(first.log_evidence + terms.sum(), whole.log_evidence, 1e-12)
    assert last.count == 12


def test_weights_repeat_rows_and_precision_weights_divide_variances():
    counts, precisions = np.arange(12) % 3, np.linspace(1, 3, 12)
    x = np.where(counts[:, None], X, np.nan)
    post = ef.fit_linear_posterior(x, Y, PRIOR, weights=counts, precision_weights=precisions)
    x, y, precisions = (np.repeat(a, counts, 0) for a in (X, Y, precisions))
    mean, _, marginal, _ = condition_on_rows(x, y, 1 / precisions)
    assert_allclose(post.coef, mean, 1e-12)
    expected = stats.multivariate_t(add_ones(x) @ LOC, 1.5 * marginal, 4).logpdf(y)
    assert_allclose(post.log_evidence, expected, 1e-12)


@pytest.mark.slow
def test_evidence_gradients_match_differences_beside_an_invalid_response():
    def compute_evidence(theta):
        y = jnp.stack([Y, np.where(np.arange(12), Y, np.nan)], 1)
        prior = ef.Normal(theta[0], theta[1]), ef.Gamma(theta[2], theta[3])
        post = ef.fit_linear_posterior(
            X * theta[4], y, prior, weights=jnp.ones(12).at[1].set(theta[5])
        )
        return post.log_evidence[0], post.status

    compute, theta = jax.jit(jax.value_and_grad(compute_evidence, has_aux=True)), np.r_[1.0:6, 0]
    (value, status), gradient = compute(theta)
    assert_array_equal(status, [ef.Status.CONVERGED, ef.Status.INVALID_DATA])
    differences = [(compute(theta + step)[0][0] - value) / 1e-7 for step in 1e-7 * np.eye(6)]
    assert_allclose(gradient, differences, 1e-4)


def test_formula_keeps_its_levels_and_transforms_in_later_updates():
    frame = pd.DataFrame({"x": X[:, 0], "g": [*"abababaaaaaa"], "u": Y, "v": -Y})
    text = "u + v ~ center(x) + g"
    first = ef.fit_linear_posterior(text, frame[:6], PRIOR)
    post = ef.fit_linear_posterior(text, frame[6:], first)
    x = np.column_stack([frame.x - frame.x[:6].mean(), frame.g == "b"])
    assert_allclose(post.coef, [condition_on_rows(x, y)[0] for y in (Y, -Y)], 1e-11)
    assert_allclose(post[1].predict(frame[["g", "x"]]), add_ones(x) @ post.coef[1], 1e-12)
    assert post.to_frame()["column"].tolist() == [*"uuuvvv"]
    assert "g[T.b]" in repr(post)
    with pytest.raises(ValueError, match="cannot be updated"):
        ef.fit_linear_posterior("u ~ x", frame, first)


def test_later_frames_are_matched_by_label():
    frame, y = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"u": Y, "v": -Y})
    first = ef.fit_linear_posterior(frame[:6], y[:6], PRIOR)
    post = ef.fit_linear_posterior(frame[6:][["b", "a"]], y[6:][::-1][["v", "u"]], first)
    assert_allclose(post.coef, [condition_on_rows(X, y)[0] for y in (-Y, Y)], 1e-11)


def test_offset_and_collinear_columns_keep_their_digits_in_float32():
    time = 1.7e9 + np.arange(12.0)
    x = np.column_stack([time, time + 1e-3 * X[:, 0]])
    with mpmath.workdps(60):
        z, y = mpmath.matrix(add_ones(x)), mpmath.matrix(Y)
        marginal = z * z.T * 2**60 + mpmath.eye(12)
        solution = mpmath.lu_solve(marginal, y)
        fitted, distance = y - solution, (y.T * solution)[0]
        evidence = -(distance + mpmath.log(mpmath.det(2 * mpmath.pi * marginal))) / 2
    with jax.enable_x64(False):
        post = ef.fit_linear_posterior(x, Y, ef.Normal(0.0, 2.0**30), noise_scale=1.0)
        predictions = post.predict(x)
    assert predictions.dtype == np.float32
    assert_allclose(post.log_evidence, float(evidence), 1e-5)
    assert_allclose(predictions, np.array(fitted.tolist(), float)[:, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("y", "prior", "options", "message"),
    [
        (Y, GAUSSIAN, {}, "says nothing about the noise"),
        (Y, PRIOR, {"noise_scale": 1.0}, "leave out noise_scale"),
        (Y, PRIOR, {"intercept": False}, "over 3 coefficients, but the model has 2"),
        (Y, ef.NormalGamma(0.0, 1.0, [1.0, 2.0, 3.0], 1.0), {}, "share one noise"),
        (Y, ef.Laplace(0.0, 1.0), {}, "prior must be a Gaussian"),
        (np.where(np.arange(12) == 4, np.nan, Y), PRIOR, {}, "nan at index 4"),
    ],
)
def test_invalid_arguments_raise(y, prior, options, message):
    with pytest.raises((ValueError, TypeError), match=f"(?i){message}"):
        ef.fit_linear_posterior(X, y, prior, **options)
