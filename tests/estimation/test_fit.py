"""Estimates, standard errors, statuses and printouts of `ef.fit`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.datasets import load_iris

import expfam_jax as ef
from tests.catalogue import PlainGamma


def stack_estimates(fit):
    return np.array([*fit.params.values()])


def test_poisson_fit_matches_closed_forms():
    counts = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
    fit = ef.fit(ef.Poisson, counts)
    log_likelihood = stats.poisson(3.9).logpmf(counts).sum()
    assert_allclose([fit.params["rate"], fit.log_likelihood], [3.9, log_likelihood], 1e-14)
    assert_allclose([fit.aic, fit.bic], np.array([2, np.log(10)]) - 2 * log_likelihood)
    assert_allclose(ef.fit(ef.Poisson, [1, 2, 3, 3, 4, 5]).stderr["rate"], np.sqrt(3 / 6), 1e-14)
    width = stats.norm.ppf(0.95) / np.sqrt(39)
    assert_allclose(fit.confint(0.9)["rate"], 3.9 * np.exp([-width, width]))


@pytest.mark.slow
def test_boundary_estimates_have_likelihood_ratio_intervals(dtype):
    heads = ef.fit(ef.Bernoulli, [1, 1, 1])
    assert (heads.params["probs"], heads.status, heads.log_likelihood) == (1, ef.Status.BOUNDARY, 0)
    assert not heads.converged
    decrease = stats.chi2(1).ppf(0.95) / 2
    assert_allclose(heads.confint()["probs"], [np.exp(-decrease / 3), 1], 1e-6)
    zeros = ef.fit(ef.Poisson, [0, 0])
    assert (zeros.params["rate"], zeros.status) == (0, ef.Status.BOUNDARY)
    assert_allclose(zeros.confint()["rate"], [0, decrease / 2], 1e-6)
    full = ef.fit(ef.Binomial.given(total_count=7), [7, 7, 7], weights=[0.1, 0.7, 0.3])
    assert (full.params["probs"], full.status) == (1, ef.Status.BOUNDARY)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 7, 5000])
def test_unseen_classes_have_probability_zero_and_valid_intervals(classes):
    x = np.array([[1, 2, 2, 2], [2, 2, 2, 2], [0, 1, 2, 2]]).T
    fit = ef.fit(ef.Categorical.given(num_categories=classes), x)
    expected = np.array([np.bincount(column, minlength=classes) / 4 for column in x.T])
    assert_allclose(fit.params["probs"], expected, 1e-14)
    assert_allclose(fit.stderr["probs"], np.sqrt(expected * (1 - expected) / 4), 1e-12, 1e-14)
    assert np.array_equal(fit.status == ef.Status.BOUNDARY, (expected == 0).any(1))
    low, high = fit.confint()["probs"]
    assert np.all((low >= 0) & (low <= expected) & (expected <= high) & (high <= 1) & (low < high))
    assert_allclose(low[1, 2], np.exp(-stats.chi2(1).ppf(0.95) / 8), 1e-6)


def test_iris_fits_match_scipy():
    x = load_iris().data
    fit = ef.fit(ef.MultivariateNormal, x)
    sigma = np.cov(x.T, bias=True)
    assert_allclose(fit.params["covariance_matrix"], sigma, 1e-12)
    assert_allclose(fit.log_likelihood, stats.multivariate_normal(x.mean(0), sigma).logpdf(x).sum())
    columns = ef.fit(ef.Gamma, x)
    for column, shape, rate in zip(x.T, *stack_estimates(columns), strict=True):
        assert_allclose([shape, 0, 1 / rate], stats.gamma.fit(column, floc=0), 1e-9)
    a, b = stack_estimates(columns)[:, 0]
    information = 150 * np.array([[special.polygamma(1, a), -1 / b], [-1 / b, a / b**2]])
    assert_allclose(columns.covariance[0], np.linalg.inv(information), 1e-10)


@pytest.mark.slow
@given(st.integers(2, 3000), st.floats(-100, 100), st.integers(0, 2**16))
def test_estimates_are_equivariant_under_scaling(length, exponent, seed):
    x, scale = np.random.default_rng(seed).gamma(2.0, size=length), 10.0**exponent
    assert_allclose(
        stack_estimates(ef.fit(ef.Gamma, scale * x)) * [1, scale],
        stack_estimates(ef.fit(ef.Gamma, x)),
        1e-8,
    )
    assert_allclose(
        stack_estimates(ef.fit(ef.Normal, scale * x)) / scale, [x.mean(), x.std()], 1e-11
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axis_weights_and_where_match_repeated_rows(axis, rng):
    x = rng.normal(size=(6, 37, 9))
    length, shape = x.shape[axis], np.ones(3, int)
    shape[axis] = length
    weights, mask = rng.integers(1, 4, length), rng.uniform(size=x.shape) < 0.95
    fit = ef.fit(ef.Normal, np.where(mask, x, np.nan), axis=axis, weights=weights, where=mask)
    repeated = np.repeat(np.where(mask, x, np.nan), weights, axis)
    assert_allclose(
        stack_estimates(fit), [np.nanmean(repeated, axis), np.nanstd(repeated, axis)], 1e-12
    )
    count = np.isfinite(repeated).sum(axis)
    assert_allclose(fit.count, count)
    assert_allclose(fit.stderr["loc"], np.nanstd(repeated, axis) / np.sqrt(count), 1e-12)


def test_weights_broadcast_to_a_batch_of_fits(rng):
    x, responsibilities = rng.normal(size=(50, 1)), rng.dirichlet(np.ones(3), 50)
    fit = ef.fit(ef.Normal, x, weights=responsibilities)
    assert_allclose(fit.params["loc"], (x * responsibilities).sum(0) / responsibilities.sum(0))


@pytest.mark.slow
def test_a_batch_of_fits_can_be_indexed_and_mapped(rng):
    x, scales = rng.integers(0, 3, (20, 4)), np.ones(3)
    with jax.enable_x64(False):
        fit = ef.fit(ef.Poisson, x)
        assert_allclose(jax.vmap(lambda element: element.aic)(fit), fit.aic)
        for prior in (ef.Gamma(2.0, 0.5), lambda p: -p["probs"] @ scales):
            fit = ef.fit(ef.Categorical, x, prior=prior)
            assert_allclose(np.diag(fit[1].covariance), fit.stderr["probs"][1] ** 2, 1e-6)


@pytest.mark.slow
def test_weighted_vector_batches_match_numpy_covariance(rng):
    x, weights = rng.normal(size=(2, 5000, 6)), rng.uniform(size=(2, 5000))
    x[0, 17], weights[0, 17] = np.nan, 0
    fit = ef.fit(ef.MultivariateNormal, x, axis=-2, weights=weights)
    for i in range(2):
        expected = np.cov(np.nan_to_num(x[i]).T, aweights=weights[i], bias=True)
        assert_allclose(fit.params["covariance_matrix"][i], expected, atol=1e-13)


def test_long_float32_sums_keep_their_precision(rng):
    x = (1000 + rng.normal(size=3_000_017)).astype(np.float32)
    with jax.enable_x64(False):
        assert_allclose(
            stack_estimates(ef.fit(ef.Normal, x)), [x.mean(dtype=float), x.std(dtype=float)], 1e-7
        )


def test_float64_data_keep_their_digits_in_a_float32_program(rng):
    x = 1.7e9 + rng.normal(size=100)
    with jax.enable_x64(False):
        with pytest.warns(ef.FitWarning, match="x64"):  # float32 cannot hold `loc`.
            assert_allclose(ef.fit(ef.Normal, x).params["scale"], x.std(), 1e-6)
        with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
            assert not ef.fit(ef.Gamma, 1e-65 * (1 + 1e-3 * rng.normal(size=9))).converged


def test_high_dimensional_dirichlet_solves_its_likelihood_equations(rng):
    x = rng.dirichlet(rng.uniform(0.2, 20, 10_000), 30)
    fit = ef.fit(ef.Dirichlet, x)
    alpha = np.asarray(fit.params["concentration"])
    assert_allclose(special.digamma(alpha) - special.digamma(alpha.sum()), np.log(x).mean(0), 1e-13)
    inverse = 1 / special.polygamma(1, alpha)
    variance = inverse + inverse**2 / (1 / special.polygamma(1, alpha.sum()) - inverse.sum())
    assert_allclose(fit.stderr["concentration"], np.sqrt(variance / 30), 1e-9)


@pytest.mark.slow
def test_degenerate_data_have_no_estimate(rng):
    points = rng.normal(size=(30, 2))
    cases = [
        (ef.MultivariateNormal, np.c_[points, points.sum(1)]),
        (ef.MultivariateNormal, rng.normal(size=(3, 3))),
        (ef.Dirichlet, np.tile([0.1, 0.2, 0.3, 0.15, 0.25], (7, 1))),
        (ef.Exponential, [0.0, 0.0]),
        (ef.Normal.given(loc=2.5), [2.5, 2.5]),
        (ef.Normal, [1.0]),
        (ef.Poisson, []),
    ]
    for family, x in cases:
        with pytest.warns(ef.FitWarning, match="NO_MLE"):
            fit = ef.fit(family, x)
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves((fit.params, fit.stderr)))


def test_each_element_has_its_own_status_under_jit(dtype):
    x = jnp.array(
        [[1, 2, 4], [1, np.nan, 4], [1, -2, 4], [0, 2, 4], [3, 3, 3], [1, 2, 4], [1, 2, 4]], dtype
    )
    weights = jnp.ones_like(x).at[5, 0].set(-1).at[6].set(0)
    fit = jax.jit(lambda x, w: ef.fit(ef.Gamma, x, axis=1, weights=w))(x, weights)
    names = ["CONVERGED", *["INVALID_DATA"] * 3, "NO_MLE", "INVALID_DATA", "NO_MLE"]
    assert [ef.Status(int(code)).name for code in fit.status] == names
    assert np.isnan(stack_estimates(fit)[:, 1:]).all()
    assert_allclose(fit.params["concentration"][0], stats.gamma.fit([1, 2, 4], floc=0)[0], 1e-6)


def test_reaching_max_steps_warns_and_keeps_the_last_iterate():
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        fit = ef.fit(PlainGamma, [1e5, 3e5, 9e5], max_steps=3)
    assert np.isfinite(fit.params["eta"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.05), optax.sgd(0.3), optax.lbfgs()], ids=["adam", "sgd", "lbfgs"]
)
def test_optax_reaches_the_same_estimates(optimizer, rng):
    x = rng.gamma([0.3, 4.0, 300.0], [1e-3, 1.0, 1e3], (40, 3))
    fit = ef.fit(PlainGamma, x, optimizer=optimizer)
    assert fit.converged.all()
    assert_allclose(fit.params["eta"], ef.fit(PlainGamma, x).params["eta"], 1e-9)


@pytest.mark.slow
def test_optax_finds_posterior_modes_inside_and_on_the_boundary():
    fit = ef.fit(
        ef.Bernoulli, [1, 1, 1], prior=ef.Beta([2.0, 1.0], [2.0, 1.0]), optimizer=optax.adam(0.1)
    )
    assert_allclose(fit.params["probs"], [0.8, 1], 1e-12)


def test_optimizer_with_zero_updates_does_not_converge():
    with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
        ef.fit(PlainGamma, [1e5, 3e5, 9e5], optimizer=optax.set_to_zero(), max_steps=10)


@pytest.mark.slow
def test_printouts_stay_short(rng):
    with pytest.warns(ef.FitWarning):
        text = str(ef.fit(ef.Normal, np.c_[rng.normal(size=(5, 1999)), np.ones(5)]))
    assert "1,999 CONVERGED, 1 NO_MLE" in text
    assert len(text.splitlines()) == 4
    assert "[1]  5.5 ± 0.354" in str(ef.fit(ef.Normal, [[1.0, 5.0], [2.0, 6.0]]))
    text = str(ef.fit(ef.Categorical, np.arange(100)))
    assert "probs[0]" in text
    assert "84 more" in text
    assert "eta[1]" in str(ef.fit(PlainGamma, [1.0, 2.0, 4.0]))


def test_new_lengths_rarely_compile(rng):
    family = ef.Family(
        lambda eta: -jnp.log(-eta), lambda x: statistic(x), support=ef.support.positive
    )
    statistic = jnp.asarray
    ef.fit(family, rng.uniform(size=5))
    statistic = chex.assert_max_traces(lambda x: x, n=0)
    for length in range(6, 1000, 17):
        x = rng.uniform(size=length)
        assert_allclose(ef.fit(family, jnp.asarray(x)).params["eta"], -1 / x.mean(), 1e-13)


@pytest.mark.slow
def test_product_sandwich_includes_the_correlation_between_factors(rng):
    x = rng.poisson(rng.gamma(3.0, size=(40, 1)), (40, 2)) + np.array([0.0, 0.5])
    weights, mask = rng.integers(0, 4, 40), rng.random((40, 2)) > 0.2
    labels = np.repeat(["a", "b"], 20)
    family, data = ef.product(ef.Poisson, ef.Normal.given(scale=1.0)), np.where(mask, x, np.nan)
    fit = ef.fit(family, data, weights=weights, where=mask, groups=labels, errors="sandwich")
    rows = labels == "b"
    row_weights = (weights[:, None] * mask)[rows]
    influence = mask[rows] * (x[rows] - np.average(x[rows], 0, row_weights)) / row_weights.sum(0)
    expected = influence.T @ (weights[rows, None] * influence)
    assert expected[0, 1] > 0.1 * expected[0, 0]
    assert_allclose(fit["b"].covariance, expected, 1e-10)
    assert_allclose([*fit["b"].stderr.values()], np.sqrt(np.diag(expected)), 1e-10)
