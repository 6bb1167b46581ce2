"""Profile and adjusted intervals of parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from tests.interval_oracles import Z, compute_deviance, compute_gamma_shape_root, find_ends

HOURS = np.array([3.0, 5, 7, 18, 43, 85, 91, 98, 100, 130, 230, 487])


@pytest.mark.parametrize("method", ["profile", "adjusted"])
def test_gamma_shape_matches_scipy(method):
    def compute_root(shape):
        return compute_gamma_shape_root(HOURS, shape, method == "adjusted")

    actual = ef.fit(ef.Gamma, HOURS).confint(0.95, method)["concentration"]
    assert_allclose(actual, find_ends(compute_root, 0.05, 0.68, 5.0), 1e-6)


def test_adjusted_interval_may_exclude_the_estimate_at_a_low_level():
    fit = ef.fit(ef.Gamma, HOURS)
    # At the third level, the upper end is within 1e-3 standard errors of the estimate.
    shift = -compute_gamma_shape_root(HOURS, fit.params["concentration"] * 1.001, True)
    for critical in (0.05, 0.6, shift):
        ends = fit.confint(float(2 * stats.norm.cdf(critical) - 1), "adjusted")["concentration"]
        roots = [compute_gamma_shape_root(HOURS, float(end), True) for end in ends]
        assert_allclose(roots, [critical, -critical], atol=1e-3)


def test_large_shape_keeps_its_digits(rng):
    x = 1 + 1e-4 * rng.normal(size=12)
    fit = ef.fit(ef.Gamma, x)
    # In the limit the shape is a Gaussian's precision, whose r* has a closed form.
    ratio = np.array(fit.confint(0.95, "adjusted")["concentration"]) / fit.params["concentration"]
    root = np.sign(ratio - 1) * np.sqrt(12 * (ratio - 1 - np.log(ratio)))
    statistic = np.sqrt(6 * ratio) * (ratio - 1)
    assert_allclose(root + np.log(statistic / root) / root, [-Z, Z], 1e-4)


def test_float32_intervals_match_float64():
    expected = ef.fit(ef.Gamma, HOURS).confint(0.95, "adjusted")
    with jax.enable_x64(False):
        actual = ef.fit(ef.Gamma, HOURS.astype(np.float32)).confint(0.95, "adjusted")
    assert actual["rate"][0].dtype == np.float32
    assert_allclose(actual["rate"], expected["rate"], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "truth", [ef.Gamma(2.0, 1.0), ef.Normal(0.0, 1.0), ef.Beta(2.0, 3.0)], ids=repr
)
def test_adjusted_intervals_cover_at_eight_observations(truth):
    fit = ef.fit(truth.family, truth.sample(jax.random.key(0), (8, 10_000)))
    for name, (low, high) in fit.confint(0.95, "adjusted").items():
        assert 0.94 < np.mean((low < truth.params[name]) & (truth.params[name] < high)) < 0.96


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")
def test_gradient_matches_differences_beside_a_failed_fit():
    x = np.stack([HOURS, np.ones(12)], 1)

    def compute_end(power):
        return ef.fit(ef.Gamma, x**power).confint(0.95, "adjusted")["rate"][1]

    ends, pull_back = jax.vjp(compute_end, 1.0)
    assert np.isnan(ends[1])
    ends = [ef.fit(ef.Gamma, HOURS**p).confint(0.95, "adjusted")["rate"][1] for p in (0.999, 1.001)]
    assert_allclose(pull_back(jnp.array([1.0, 0.0]))[0], (ends[1] - ends[0]) / 2e-3, 1e-4)


@pytest.mark.slow
def test_censored_weibull_matches_scipy_and_weights_repeat_rows():
    time, event = np.minimum(HOURS, 99.0), HOURS < 99
    fit = ef.fit(ef.Weibull, ef.Censored.from_events(time, event), weights=np.ones(12))

    def compute_loss(scale, log_shape):
        weibull = stats.weibull_min(np.exp(log_shape), scale=scale)
        return -np.where(event, weibull.logpdf(time), weibull.logsf(time)).sum()

    for end in fit.confint(0.95, "profile")["scale"]:
        deviance = compute_deviance(
            lambda u, end=end: compute_loss(end, *u), [0.0], -fit.log_likelihood
        )
        assert_allclose(deviance, Z**2, 1e-7)
    merged = ef.fit(
        ef.Weibull, ef.Censored.from_events(time, event), weights=np.r_[np.ones(8), 4, 0, 0, 0]
    )
    assert_allclose(*(f.confint(0.95, "adjusted")["scale"] for f in (merged, fit)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "time",
    [[0.3, *[1.0] * 11], [3.12, 2.1, 1.99, 0.26, 1.13, 0.26, 0.1, 0.5, 3.29, 2.03, 0.4, 1.64]],
    ids=["singular covariance", "failed search"],
)
def test_single_event_without_an_adjusted_root_has_profile_ends(time):
    x = ef.Censored.from_events(time, np.arange(12) == 0)
    fit = ef.fit(ef.Weibull, x, weights=np.ones(12))
    adjusted, profile = (fit.confint(0.95, m)["concentration"] for m in ("adjusted", "profile"))
    assert_allclose(adjusted, profile, 1e-7)


@pytest.mark.slow
def test_student_profile_reaches_the_gaussian_boundary(rng):
    x = rng.uniform(size=20)
    fit = ef.fit(ef.StudentT, x)
    intervals = fit.confint(0.95, "profile")
    assert fit.status == ef.Status.BOUNDARY
    assert intervals["df"][1] == np.inf

    def compute_loss(u):
        return -stats.t.logpdf(x, float(intervals["df"][0]), u[0], np.exp(u[1])).sum()

    assert_allclose(compute_deviance(compute_loss, [0.5, -1.0], -fit.log_likelihood), Z**2, 1e-7)
    half_width = x.std() * np.sqrt(np.expm1(Z**2 / 20))
    assert_allclose(intervals["loc"], x.mean() + np.array([-1, 1]) * half_width, 1e-7)


@pytest.mark.parametrize(("method", "decrease"), [("profile", Z**2 / 2), ("adjusted", np.log(20))])
@pytest.mark.parametrize("is_named", [True, False])
def test_all_zero_counts_have_a_one_sided_interval(method, decrease, is_named):
    unnamed = ef.Family(
        log_partition=jnp.exp,
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x: -jax.scipy.special.gammaln(x + 1),
        support=ef.support.counts,
    )
    (ends,) = (
        ef.fit(ef.Poisson if is_named else unnamed, np.zeros(8)).confint(0.95, method).values()
    )
    assert_allclose(ends if is_named else np.exp(ends), [0, decrease / 8], 1e-7)


@pytest.mark.slow
def test_each_class_has_a_binomial_interval_even_if_some_are_unobserved():
    fit = ef.fit(ef.Categorical.given(num_categories=5), [0, 1, 1, 3, 1, 0, 1])
    low, high = fit.confint(0.95, "profile")["probs"]
    counts = np.array([2, 4, 0, 1, 0])
    deviances = [
        2 * (stats.binom.logpmf(counts, 7, counts / 7) - stats.binom.logpmf(counts, 7, p))
        for p in (low, high)
    ]
    assert_allclose(deviances, [Z**2 * (counts > 0), np.full(5, Z**2)], 1e-7)


def test_adjusted_interval_under_a_prior_is_a_credible_interval():
    fit = ef.fit(ef.Poisson, [3, 1, 0], prior=ef.Gamma(2.0, 1.0))
    probabilities = stats.gamma(6, scale=1 / 4).cdf(fit.confint(0.95, "adjusted")["rate"])
    assert_allclose(probabilities, [0.025, 0.975], atol=5e-4)  # The error of r* at a shape of 6.


def test_order_statistic_keeps_its_interval_beside_a_profiled_parameter():
    fit = ef.fit(ef.Pareto, HOURS)
    intervals = fit.confint(0.95, "profile")
    assert_allclose(intervals["scale"], fit.confint(0.95)["scale"], 1e-12)
    losses = [-stats.pareto.logpdf(HOURS, alpha, scale=3).sum() for alpha in intervals["alpha"]]
    assert_allclose(np.array(losses) + fit.log_likelihood, Z**2 / 2, 1e-8)


@pytest.mark.slow
def test_angle_of_nearly_uniform_data_spans_the_circle():
    fit = ef.fit(ef.VonMises, [0.1, 1.0, 2.0, 3.0, -1.2, -2.5, 0.5])
    assert_allclose(
        np.array(fit.confint(0.95, "profile")["loc"]) - fit.params["loc"], [-np.pi, np.pi]
    )


def test_printout_and_frame_name_the_method():
    fit = ef.fit(ef.Gamma, HOURS)
    adjusted = fit.with_interval_method("adjusted")
    assert "Wald 2.5%" in str(fit)
    assert "adjusted 2.5%" in str(adjusted)
    frame = fit.to_frame("adjusted")
    assert frame.equals(adjusted.to_frame())
    assert set(frame["method"]) == {"adjusted"}
    assert frame["low"][1] == fit.confint(0.95, "adjusted")["rate"][0]


def test_unsupported_intervals_name_the_cause():
    with pytest.raises(ValueError, match='"wald" or "profile" or "adjusted", not \'exact\''):
        ef.fit(ef.Gamma, HOURS).confint(0.95, "exact")
    with pytest.raises(ValueError, match="smooth prior"):
        ef.fit(ef.Poisson, [3, 1], prior=ef.Laplace(1.0, 1.0)).confint(0.95, "profile")
    with pytest.raises(ValueError, match="at most 256 parameter entries"):
        ef.fit(ef.Categorical, np.arange(300)).confint(0.95, "profile")
