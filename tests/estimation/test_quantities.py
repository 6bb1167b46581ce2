"""Functions of a fitted distribution, and the labels of a fit's covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from tests.interval_oracles import Z, compute_deviance

HOURS = np.array([3.0, 5, 7, 18, 43, 85, 91, 98, 100, 130, 230, 487])


def test_weibull_quantile_matches_the_delta_method_by_name():
    fit = ef.fit(ef.Weibull, HOURS)
    quantity = fit.estimate_quantity(lambda dist: dist.icdf(0.99))
    scale, shape = fit.params["scale"], fit.params["concentration"]
    value = stats.weibull_min.ppf(0.99, shape, scale=scale)
    gradient = {"scale": value / scale, "concentration": -value * np.log(np.log(100)) / shape**2}
    blocks, frame = fit.covariance_blocks, fit.to_covariance_frame()
    variance = sum(gradient[a] * blocks[a][b] * gradient[b] for a in gradient for b in gradient)
    assert_allclose([quantity.value, quantity.stderr**2], [value, variance], 1e-10)
    assert_allclose(quantity.confint(0.95), value + Z * np.sqrt(variance) * np.array([-1, 1]))
    assert fit.covariance_names == ("scale", "concentration") == tuple(frame.index)
    assert_allclose(frame.loc["scale", "scale"], fit.stderr["scale"] ** 2)


def test_covariance_labels_follow_vector_parameters_and_batches(rng):
    fit = ef.fit(ef.MultivariateNormal, rng.normal(size=(9, 3, 2)))
    assert fit.covariance_names[1:4] == (
        "loc[1]",
        "covariance_matrix[0, 0]",
        "covariance_matrix[0, 1]",
    )
    assert fit.covariance_blocks["loc"]["covariance_matrix"].shape == (3, 2, 2, 2)
    assert_allclose(fit.covariance_blocks["loc"]["loc"], fit.params["covariance_matrix"] / 9)
    assert_allclose(fit.to_covariance_frame().loc[2], fit.covariance[2])


def test_dict_of_quantities_keeps_its_order_groups_and_method():
    fit = ef.fit(ef.Exponential, HOURS, groups=[*"ab" * 6]).with_interval_method("adjusted")
    quantity = fit.estimate_quantity(
        lambda d: {"tail": d.icdf(jnp.array([0.5, 0.9])), "mean": d.mean()}
    )
    assert list(quantity.to_frame()["parameter"][:3]) == ["tail[0]", "tail[1]", "mean"]
    intervals = quantity.confint(0.9)
    exact = 2 * HOURS[1::2].sum() / np.array(stats.chi2.interval(0.9, 12))[::-1]
    assert_allclose(np.array(intervals["mean"])[:, 1], exact, 1e-3)
    assert_allclose(
        np.array(intervals["tail"])[..., 0], np.log(2) * np.array(intervals["mean"]), 1e-6
    )
    assert_allclose(quantity["b"].stderr["mean"], HOURS[1::2].mean() / np.sqrt(6))
    assert_allclose(quantity.covariance[:, 2, 2], quantity.stderr["mean"] ** 2)
    assert "adjusted 2.5%" in str(quantity["b"])


def test_quantity_has_derivatives_and_batches_in_a_captured_array(dtype):
    fit = ef.fit(ef.Exponential, HOURS.astype(dtype))

    def compute_end(factor):
        return fit.estimate_quantity(lambda d: factor / d.rate).confint(0.95, "profile")[1]

    factors = jnp.array([1.0, 3.0], dtype)
    ends, slopes = jax.jit(jax.vmap(jax.value_and_grad(compute_end)))(factors)
    ratio = HOURS.mean() / np.float64(ends[0])
    assert_allclose(24 * (ratio - 1 - np.log(ratio)), Z**2, 1e-5)
    assert_allclose(slopes * factors, ends, 1e-5)


def test_sandwich_error_of_the_mean_is_that_of_the_sample_mean():
    quantity = ef.fit(ef.Exponential, HOURS, errors="sandwich").estimate_quantity(
        lambda d: d.mean()
    )
    assert_allclose(quantity.stderr, HOURS.std() / np.sqrt(12))


@pytest.mark.slow
def test_difference_between_factors_is_profiled_jointly(rng):
    x = rng.normal(size=(8, 2)) * [1, 3]
    fit = ef.fit(ef.product(a=ef.Normal, b=ef.Normal), x)
    quantity = fit.estimate_quantity(lambda d: d.params["b_loc"] - d.params["a_loc"])
    assert_allclose(quantity.stderr, np.sqrt(x.var(0).sum() / 8))
    for end in quantity.confint(0.95, "profile"):

        def compute_loss(u, end=float(end)):
            return 4 * np.log(np.mean((x - u - [0, end]) ** 2, 0) / x.var(0)).sum()

        assert_allclose(compute_deviance(compute_loss, [x[:, 0].mean()], 0), Z**2, 1e-7)


@pytest.mark.slow
def test_wald_interval_of_a_step_or_on_a_boundary_is_the_profile_interval():
    fit = ef.fit(ef.Poisson, np.array([[3, 1, 0, 7, 4], [0] * 5]).T)
    quantity = fit.estimate_quantity(lambda d: [d.icdf(0.99), d.rate])
    rates = np.array(fit.confint(0.95, "profile")["rate"])
    ends = np.array(quantity.confint(0.95))
    assert_allclose(ends[..., 0], stats.poisson.ppf(0.99, rates))
    assert_allclose(ends[:, 1, 1], rates[:, 1], atol=1e-8)
    assert_allclose(ends[:, 0, 1], 3 + Z * np.sqrt(3 / 5) * np.array([-1, 1]))


@pytest.mark.slow
def test_ragged_groups_match_separate_fits(rng):
    groups = np.r_[np.zeros(3000, int), np.repeat(np.arange(1, 200), 12)]
    x = np.r_[rng.weibull(2, 3000), np.tile(HOURS, 199)]
    ragged, single = ef.fit(ef.Weibull, x, groups=groups), ef.fit(ef.Weibull, HOURS)
    assert type(ragged) is not type(single)
    actual, expected = (f.confint(0.95, "profile")["scale"] for f in (ragged, single))
    assert_allclose(np.array(actual)[:, 7], expected, 1e-8)


@pytest.mark.slow
def test_study_measures_the_coverage_of_each_method():
    def create_estimator(method):
        def estimate_mean(x):
            quantity = ef.fit(ef.Exponential, x).estimate_quantity(lambda d: {"mean": 1 / d.rate})
            return quantity.with_interval_method(method)

        return estimate_mean

    estimators = {method: create_estimator(method) for method in ("wald", "adjusted")}
    study = ef.monte_carlo(jax.random.key(0), ef.Exponential(2.0), 4, 10_000, estimators)
    wald = stats.gamma(4, scale=1 / 4).sf(1 / (1 + Z / 2))
    assert_allclose([study.coverage[name]["mean"] for name in estimators], [wald, 0.95], atol=0.012)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (0.99, "must be a function"),
        (lambda dist: float(dist.rate), "is compiled"),
        (lambda dist: "rate", "real array"),
        (lambda dist: {"a": {"b": dist.rate}}, "not nested"),
    ],
)
def test_invalid_function_names_the_cause(function, message):
    with pytest.raises(TypeError, match=message):
        ef.fit(ef.Exponential, HOURS).estimate_quantity(function)
