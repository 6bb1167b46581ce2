"""Statuses for data that were clamped to the range of their float type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef

EXPECTED_STATUS = [ef.Status.NOT_CONVERGED, ef.Status.CONVERGED]
SHIFTED_GAMMA = ef.Gamma.transformed(lambda y: y + 3, lambda x: x - 3)


def draw_gamma(rng, shapes, dtype=np.float64):
    x = rng.gamma(shapes, size=(1000, len(shapes)))
    return np.maximum(x, np.finfo(dtype).tiny).astype(dtype)


def test_gamma_data_at_the_float_floor_are_flagged(rng):
    x = draw_gamma(rng, [1e-3, 0.02])
    with pytest.warns(ef.FitWarning, match="1 of 2 fits have status NOT_CONVERGED"):
        assert_array_equal(ef.fit(ef.Gamma, x).status, EXPECTED_STATUS)
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        assert_array_equal(ef.fit(ef.Gamma, ef.summarize(ef.Gamma, x)).status, EXPECTED_STATUS)
    assert_array_equal(jax.jit(lambda x: ef.fit(ef.Gamma, x).status)(x), EXPECTED_STATUS)


def test_floor_is_that_of_the_data_type(rng):
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        fit = ef.fit(ef.Gamma, draw_gamma(rng, [0.02, 0.1], np.float32))
    assert_array_equal(fit.status, EXPECTED_STATUS)


def test_fixed_shape_is_not_flagged(rng):
    x = draw_gamma(rng, [1e-3])
    fit = ef.fit(ef.Gamma.given(concentration=1e-3), x)
    assert fit.converged.all()
    assert_allclose(fit.params["rate"], 1e-3 / x.mean(), 1e-12)
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        ef.fit(ef.Gamma.given(rate=1.0), x)


@pytest.mark.slow
def test_data_at_the_float_ceiling_are_flagged(rng):
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.fit(ef.InverseGamma, 1 / draw_gamma(rng, [1e-3, 0.05]))
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
def test_beta_is_flagged_only_if_many_draws_round_to_one(rng):
    x = np.minimum(rng.beta([2.0, 0.1], [0.01, 0.1], (500, 2)), np.nextafter(1, 0))
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        assert_array_equal(ef.fit(ef.Beta, x).status, EXPECTED_STATUS)


@pytest.mark.slow
def test_dirichlet_with_one_underflowing_part_is_flagged(rng):
    parts = draw_gamma(rng, [3.0, 1e-3, 2.0, 3.0, 0.05, 2.0]).reshape(-1, 2, 3)
    x = np.maximum(parts / parts.sum(-1, keepdims=True), np.finfo(float).tiny)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        assert_array_equal(ef.fit(ef.Dirichlet, x).status, EXPECTED_STATUS)


@pytest.mark.slow
@pytest.mark.parametrize("family", [ef.Wishart, ef.InverseWishart], ids=repr)
def test_matrices_that_are_singular_to_rounding_are_flagged(family):
    x = family(np.array([1.05, 2.0]), 1e-30 * np.eye(2)).sample(jax.random.key(0), 1000)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        assert_array_equal(ef.fit(family, x).status, EXPECTED_STATUS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dist",
    [
        lambda: ef.Pareto(2.0, np.array([1e-3, 0.5])),
        lambda: SHIFTED_GAMMA(np.array([0.02, 0.5]), 1.0),
        lambda: ef.NormalInverseGamma(0.0, 1.0, np.array([1e-3, 0.5]), 1.0),
        lambda: ef.NormalInverseWishart(np.zeros(2), 1.0, np.array([1.05, 2.0]), np.eye(2)),
    ],
    ids=["Pareto", "ShiftedGamma", "NormalInverseGamma", "NormalInverseWishart"],
)
def test_clamped_draws_are_flagged_at_any_end_of_a_support(dist):
    family = ef.Pareto if dist().family.spec is ef.Pareto.spec else dist().family
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.fit(family, dist().sample(jax.random.key(0), 1000))
    assert_array_equal(fit.status, EXPECTED_STATUS)


def test_posteriors_from_clamped_data_are_flagged(rng):
    prior = ef.conjugate_prior(ef.Gamma, (-1.0, 1.0), 1.0)
    with pytest.warns(ef.FitWarning, match="1 of 2 .* underflowed"):
        posterior = ef.posterior(ef.Gamma, draw_gamma(rng, [1e-3, 0.02]), prior=prior)
    assert_array_equal(posterior.status, EXPECTED_STATUS)
    x = np.exp(np.minimum(rng.exponential([1e3, 1.0], (1000, 2)), 709.0))
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        posterior = ef.posterior(ef.Pareto.given(scale=1.0), x, prior=ef.Gamma(1.0, 1.0))
    assert_array_equal(posterior.status, EXPECTED_STATUS)
    fixed_shape = ef.Gamma.given(concentration=1e-3)
    posterior = ef.posterior(fixed_shape, draw_gamma(rng, [1e-3]), prior=ef.Gamma(1.0, 1.0))
    assert posterior.status == ef.Status.CONVERGED


@pytest.mark.slow
def test_mixture_with_a_clamped_component_is_flagged(rng):
    x = np.concatenate([draw_gamma(rng, [1e-3, 0.05]), draw_gamma(rng, [300.0, 300.0])])
    init = ef.Mixture([0.5, 0.5], ef.Gamma([0.05, 300.0], 1.0))
    with pytest.warns(ef.FitWarning, match="1 of 2 .* underflowed"):
        fit = ef.fit_mixture(jax.random.key(0), ef.Gamma, x, init=init)
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
def test_regression_is_flagged_only_if_it_reads_the_clamped_logarithms(rng):
    X, y = rng.normal(size=(1000, 1)), draw_gamma(rng, [1e-3, 0.02])
    assert ef.glm(ef.Gamma, X, y, link="log").converged.all()
    with pytest.warns(ef.FitWarning, match="1 of 2 .* underflowed"):
        fit = ef.glm(ef.Gamma, X, y, link="log", prior=ef.Normal(0.0, 1.0))
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_regression_is_flagged_if_its_responses_round_to_one(dtype, rng):
    y = np.minimum(rng.beta(1.0, [0.02, 0.5], (1000, 2)).astype(dtype), 1 - np.finfo(dtype).epsneg)
    X = rng.normal(size=(1000, 1)).astype(dtype)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.glm(ef.Beta.given(concentration1=1.0), X, y)
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
def test_regression_is_flagged_if_float32_responses_underflow(rng):
    y = np.maximum(rng.gamma([0.01, 0.5], size=(1000, 2)), np.finfo(np.float32).tiny)
    X = rng.normal(size=(1000, 1))
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.glm(ef.Gamma, X, y.astype(np.float32), link="log", prior=ef.Normal(0.0, 1.0))
    assert_array_equal(fit.status, EXPECTED_STATUS)


def clamp_above(y, end, dtype):
    """Round `y` to `dtype`, and keep it above `end`."""
    return np.maximum(y.astype(dtype), np.nextafter(np.asarray(end, dtype), dtype(np.inf)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_regression_is_flagged_at_an_end_that_each_row_fixes(dtype, rng):
    scale = rng.uniform(1, 5, (1000, 1)).astype(dtype)
    alpha = np.array([1 / np.finfo(dtype).eps, 3.0])
    y = clamp_above(scale * (1 + rng.pareto(alpha, (1000, 2))), scale, dtype)
    X = rng.normal(size=(1000, 1)).astype(dtype)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.glm(ef.Pareto.given(scale=scale), X, y, link="log")
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_regression_is_flagged_at_an_end_that_a_transform_sets(dtype, rng):
    family = ef.Normal.transformed(lambda y: 3 + jax.numpy.exp(y), lambda x: jax.numpy.log(x - 3))
    y = clamp_above(3 + np.exp(rng.normal([-25.0, 0.0], [20.0, 1.0], (1000, 2))), 3, dtype)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.glm(family, rng.normal(size=(1000, 1)), y)
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
def test_regression_of_shifted_responses_is_flagged_only_if_it_reads_their_logarithms(rng):
    y, X = clamp_above(3 + draw_gamma(rng, [0.02, 0.5]), 3, np.float64), rng.normal(size=(1000, 1))
    assert ef.glm(SHIFTED_GAMMA, X, y, link="log").converged.all()
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.glm(SHIFTED_GAMMA, X, y, link="log", prior=ef.Normal(0.0, 1.0))
    assert_array_equal(fit.status, EXPECTED_STATUS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_student_fit_is_accurate_or_fails_at_any_small_df(dtype):
    df = np.array([1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3], dtype)
    x = ef.StudentT(df, dtype(1), dtype(2)).sample(jax.random.key(0), 1000)
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        fit = ef.fit(ef.StudentT, x)
    assert_array_equal(fit.status[:3], ef.Status.NOT_CONVERGED)
    is_usable = fit.status <= ef.Status.BOUNDARY
    assert is_usable[-1]
    assert_allclose(fit.params["df"][is_usable], df[is_usable], 0.2)


@pytest.mark.slow
def test_student_mixture_of_overflowed_draws_fails():
    x = ef.StudentT(np.float32(0.01)).sample(jax.random.key(0), 200)
    with pytest.warns(ef.FitWarning, match="1 of 1"):
        fit = ef.fit_mixture(jax.random.key(0), ef.StudentT, x, 1)
    assert fit.status in (ef.Status.NOT_CONVERGED, ef.Status.NO_MLE)


def compute_complex_log_det(x):
    """For the real form of a Hermitian matrix, which has each eigenvalue twice, halved."""
    return jnp.linalg.slogdet(2 * x)[1] / 2


def create_complex_wishart(power):
    """The family of Wᵖ, for a 2 × 2 complex Wishart W of identity scale, with `power` p = ±1."""
    return ef.Family(
        log_partition=lambda n: gammaln(n) + gammaln(n - 1) + jnp.log(jnp.pi),
        sufficient_statistic=lambda x: power * compute_complex_log_det(x),
        log_base_measure=lambda x: (
            -2 * compute_complex_log_det(x) - jnp.trace(jnp.linalg.matrix_power(2 * x, power)) / 2
        ),
        support=ef.support.hermitian,
    )


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, -1])
def test_hermitian_matrices_that_are_singular_to_rounding_are_flagged(power, rng):
    # By Bartlett's decomposition, these diagonal matrices have the Wishart's determinants.
    n = np.array([1.02, 3.0])
    diagonals = np.maximum(rng.gamma(np.stack([n, n - 1], 1), size=(1000, 2, 2)), 1e-16)
    x = diagonals[..., None] ** power * np.eye(2, dtype=complex)
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.fit(create_complex_wishart(power), x)
    assert_array_equal(fit.status, EXPECTED_STATUS)
    assert_allclose(fit.dist.natural()[1], 3.0, 0.05)
