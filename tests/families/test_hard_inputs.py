"""Boundary and extreme inputs, with expected values from mpmath or algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

RTOL = {np.float64: 1e-11, np.float32: 1e-6}


def test_zero_times_log_zero_is_zero_on_the_boundary(dtype):
    assert_allclose(ef.Beta(1.0, 3.0).log_prob(0.0), np.log(3), RTOL[dtype])
    assert_allclose(ef.Dirichlet([1.0, 2.0, 2.0]).log_prob([0, 0.5, 0.5]), np.log(6), RTOL[dtype])
    assert ef.Poisson(0.0).log_prob([0, 1]).tolist() == [0, -np.inf]
    assert_allclose(ef.Gamma([0.5, 1, 2], 2.0).log_prob(0.0), [np.inf, np.log(2), -np.inf], 1e-6)
    assert ef.Binomial(7, [[0.0], [1.0]]).log_prob([0, 7]).tolist() == [[0, -np.inf], [-np.inf, 0]]


def test_log_prob_is_minus_infinity_outside_the_support():
    assert ef.Exponential(1.0).log_prob([-1, np.inf]).tolist() == [-np.inf] * 2
    assert ef.Bernoulli(0.5).log_prob(5) == -np.inf
    assert ef.Poisson(2.0).log_prob([1.5, -1]).tolist() == [-np.inf] * 2
    assert ef.Categorical([0.5, 0.5]).log_prob([-1, 2, 0.5]).tolist() == [-np.inf] * 3
    assert ef.Dirichlet([1.0, 2.0]).log_prob([0.5, 0.6]) == -np.inf
    assert np.isnan(ef.Exponential(1.0).log_prob(np.nan))
    gradient = jax.grad(lambda a: jnp.exp(ef.Gamma(a, 1.0).log_prob(-1.0)))(2.0)
    assert gradient == 0


def test_infinite_logit_keeps_entropy_and_its_gradient_finite(dtype):
    logits = jnp.array([0, np.log(3), -np.inf], dtype)
    value, gradient = jax.value_and_grad(lambda z: ef.Categorical(logits=z).entropy())(logits)
    assert_allclose(value, 0.5623351446188, RTOL[dtype])
    assert_allclose(gradient, [0.2059898041253, -0.2059898041253, 0], RTOL[dtype])
    masked, full = ef.Categorical(logits=logits), ef.Categorical(logits=jnp.zeros(3))
    assert masked.log_prob(2) == -np.inf
    assert ef.kl_divergence(full, masked) == np.inf
    assert_allclose(ef.kl_divergence(masked, full), np.log(3) - 0.5623351446188, RTOL[dtype])


def test_gradients_are_exact_at_uniform_parameters(dtype):
    gradient = jax.grad(lambda a, b: ef.Beta(a, b).log_prob(0.2), (0, 1))(1.0, 1.0)
    assert_allclose(gradient, [-0.6094379124341, 0.7768564486858], RTOL[dtype])
    first = jax.grad(lambda z: ef.Bernoulli(logits=z).log_prob(1))
    assert_allclose([first(0.0), jax.grad(first)(0.0)], [0.5, -0.25], RTOL[dtype])


def test_gradients_on_a_boundary_are_one_sided():
    assert_allclose(jax.grad(lambda rate: ef.Poisson(rate).log_prob(0))(0.0), -1, 1e-8)
    assert_allclose(jax.grad(lambda p: ef.Bernoulli(p).log_prob(1))(1.0), 1, 1e-8)
    assert_allclose(jax.grad(lambda p: ef.Binomial(5, p).mean())(0.0), 5, 1e-8)


def test_gradients_in_x_are_finite_on_the_boundary():
    assert_allclose(jax.grad(ef.Beta(1.0, 3.0).log_prob)(0.0), -2)
    assert_allclose(jax.grad(ef.Beta(3.0, 1.0).log_prob)(1.0), 2)


def test_huge_logits_keep_their_differences():
    d = ef.Categorical(logits=[[-1e30, -1e30], [1e15, 1e15 + 1]])
    assert_allclose(d.log_prob(0), [-np.log(2), -np.log1p(np.e)], 1e-14)


def test_bernoulli_is_accurate_for_large_logits_of_either_sign(dtype):
    d = ef.Bernoulli(logits=np.array([45, -45], dtype))
    assert_allclose(d.fisher_information().ravel(), 2.862518580549e-20, RTOL[dtype])
    assert_allclose(d.log_prob([1, 0]), -2.862518580549e-20, RTOL[dtype])
    assert_allclose(d.entropy(), 46 * 2.862518580549e-20, RTOL[dtype])


def test_divergence_of_nearby_distributions_is_accurate():
    divergence = ef.kl_divergence(ef.Gamma(1e9, 1.0), ef.Gamma(1e9 + 1, 1.0))
    assert_allclose(divergence, 5.000000000833e-10, 1e-11)


def test_point_masses_have_exact_moments_and_divergences():
    degenerate, fair = ef.Bernoulli([0.0, 1.0]), ef.Bernoulli(0.5)
    assert degenerate.entropy().tolist() == degenerate.variance().tolist() == [0, 0]
    assert degenerate.mean().tolist() == [0, 1]
    assert_allclose(ef.kl_divergence(degenerate, fair), np.log(2))
    assert ef.kl_divergence(fair, degenerate).tolist() == [np.inf] * 2
    assert ef.kl_divergence(degenerate, degenerate).tolist() == [0, 0]
    assert ef.Poisson(0.0).entropy() == 0


def test_log_prob_is_accurate_for_large_counts(dtype):
    big = dtype(2**24)
    assert_allclose(ef.Poisson(big).log_prob(big), -9.236704704891, max(RTOL[dtype], 1e-8))


def test_gamma_fit_is_accurate_for_a_tiny_concentration(dtype):
    fit = ef.fit(ef.Gamma, np.array([1e-30, 1e-12, 1e-5, 0.02, 3], dtype))
    assert_allclose([*fit.params.values()], [0.04100870519715, 0.0678949824622], RTOL[dtype])


def test_a_beta_of_tiny_proportions_is_a_gamma():
    x = np.array([1e-30, 3e-25, 2e-28, 1e-24])
    assert_allclose(
        [*ef.fit(ef.Beta, x).params.values()], [*ef.fit(ef.Gamma, x).params.values()], 1e-11
    )


@pytest.mark.parametrize("family", [ef.Gamma, ef.Normal])
def test_constant_data_fail_only_their_own_fit(family, dtype):
    x = np.array([[2.5, 1.0], [2.5, 2.0], [2.5, 4.0], [2.5, 3.0]], dtype)
    with pytest.warns(ef.FitWarning, match="1 of 2 fits have status NO_MLE"):
        fit = ef.fit(family, x)
    assert fit.status.tolist() == [ef.Status.NO_MLE, ef.Status.CONVERGED]
    assert np.isnan(fit.dist.mean()[0])
    assert_allclose(fit.dist.mean()[1], 2.5, RTOL[dtype])


@pytest.mark.slow
def test_zero_concentration_is_a_boundary_estimate():
    fisher = ef.VonMisesFisher.from_natural(np.zeros(3)).fisher_information()
    assert_allclose(fisher, np.eye(3) / 3, 1e-14)
    fit = ef.fit(ef.VonMisesFisher, [[1, 0, 0], [-1, 0, 0]])
    assert (fit.status, fit.params["concentration"]) == (ef.Status.BOUNDARY, 0)
    assert np.isinf(fit.stderr["mean_direction"]).all()


def test_bessel_functions_do_not_overflow(dtype):
    rtol, pole = 1e-12 if dtype is np.float64 else 1e-6, np.eye(1000, dtype=dtype)[0]
    assert_allclose(ef.VonMises(0.0, 1000.0).log_prob(0.0), 2.534814043721, rtol)
    assert_allclose(ef.VonMisesFisher(pole, 5.0).log_prob(pole), 2037.045260412, rtol)


def test_log_survival_is_accurate_far_in_the_tail(dtype):
    rtol = 1e-14 if dtype is np.float64 else 1e-6
    assert_allclose(ef.Gamma(2.0, 1.0).log_survival(60.0), np.log(61) - 60, rtol)


def test_tied_angles_have_no_estimate():
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        fit = ef.fit(ef.VonMises, np.c_[[2.5] * 4, [0.1, 0.4, 7.0, -6.0]])
    assert fit.status.tolist() == [ef.Status.NO_MLE, ef.Status.CONVERGED]


def test_fastest_growing_term_sets_the_density_on_the_boundary():
    distributions = ef.InverseGaussian(1.0, 0.1), ef.Weibull(1.0, [0.5, 1, 2]), ef.Chi(1.0)
    actual = np.concatenate([np.ravel(d.log_prob(0.0)) for d in distributions])
    assert_allclose(actual, [-np.inf, np.inf, 0, -np.inf, np.log(2 / np.pi) / 2], 1e-14)


def test_subnormal_number_is_not_on_the_boundary():
    expected = -0.5 * np.log(1e-310) - 0.5 * np.log(np.pi)
    assert_allclose(ef.Gamma(0.5, 1.0).log_prob(np.array(1e-310)), expected, 1e-14)


@pytest.mark.slow
def test_boundary_estimates_equal_those_of_the_limiting_family():
    counts = np.c_[[0, 1, 1, 0, 1], [0, 0, 0, 1, 20]]
    fit = ef.fit(ef.ConwayMaxwellPoisson, counts)
    assert np.all(fit.status == ef.Status.BOUNDARY)
    assert_allclose([*fit.params.values()], [[1.5, 21 / 26], [np.inf, 0]], 1e-12)
    x = np.array([0.2, 2.5, 3.0, 3.1, 3.5, 4.0])
    fit, gamma = ef.fit(ef.GeneralizedInverseGaussian, x), ef.fit(ef.Gamma, x)
    assert fit.status == ef.Status.BOUNDARY
    assert_allclose([*fit.params.values()], [*gamma.params.values(), 0], 1e-10)


def test_a_multinomial_reads_its_total_from_the_data():
    fit = ef.fit(ef.Multinomial, [[1, 2, 0], [0, 3, 0], [9, 9, 9]], where=[True, True, False])
    assert_allclose(fit.params["probs"], [1 / 6, 5 / 6, 0], 1e-14)
    with pytest.raises(ValueError, match="sum to total_count"):
        ef.fit(ef.Multinomial, [[1, 2, 0], [0, 4, 0], [9, 9, 9]], where=[True, True, False])


@pytest.mark.parametrize(
    ("family", "params"),
    [
        (ef.Wishart, (1.5, np.eye(3))),
        (ef.GeneralizedInverseGaussian, (-1.0, 1.0, 0.0)),
        (ef.ComplexNormal, (0.0, 1.0, 0.8 + 0.8j)),
        (ef.VonMisesFisher, ([1.0, 1.0], 2.0)),
        (ef.Weibull, (1.0, -2.0)),
    ],
    ids=repr,
)
def test_invalid_parameters_raise_or_give_nan(family, params):
    with pytest.raises(ValueError, match=family.spec.name):
        family(*params)
    assert np.isnan(jax.jit(lambda *p: family(*p).log_partition())(*params))


def test_moments_are_infinite_at_the_critical_exponent():
    scale = np.arange(1.0, 101)
    assert np.all(ef.Pareto(scale, 1.0).mean() == np.inf)
    assert np.all(ef.Pareto(scale, 2.0).variance() == np.inf)


def test_moments_are_accurate_at_extreme_magnitudes():
    assert_allclose(ef.Beta([1, 1e-16], [1e-16, 1]).variance(), 5e-17, 1e-14)
    assert_allclose(ef.HalfNormal(1e-200).mean(), 1e-200 * np.sqrt(2 / np.pi), 1e-14)
    assert ef.InverseGamma(1e-3, 1e-3).icdf(0.6) == np.inf


@pytest.mark.slow
def test_entropy_of_nearly_all_zero_counts_matches_a_direct_sum():
    logs = stats.nbinom(1e-5, 1e-5 / (0.1 + 1e-5)).logpmf(np.arange(400_000))
    assert_allclose(ef.NegativeBinomial(0.1, 1e-5).entropy(), -np.exp(logs) @ logs, 1e-8)


def test_a_batch_with_many_axes_prints_short():
    assert repr(ef.Normal(np.zeros((10,) * 4), 1.0)) == (
        "Normal(loc=<array of shape (10, 10, 10, 10)>, scale=1.)"
    )


@pytest.mark.parametrize("trials", [None, 3])
def test_divergence_is_accurate_for_a_difference_in_a_rare_class(trials):
    p = [[0.5, 0.5, 0], [0.5, 0.5, 1e-300], [0.25, 0.25, 0.5]]
    q = [[0.501, 0.4989, 1e-4], [0.501, 0.499 - 1e-8, 1e-8], [0.25 + 2**-20, 0.25 - 2**-20, 0.5]]
    family = ef.Multinomial.given(total_count=trials) if trials else ef.Categorical
    expected = [*stats.entropy(p[:2], q[:2], axis=1), -np.log1p(-(2.0**-36)) / 4]
    assert_allclose(
        ef.kl_divergence(family(probs=p), family(probs=q)) / (trials or 1), expected, 1e-9
    )


@pytest.mark.slow
def test_variances_of_a_long_vector_are_accurate(rng):
    probs = rng.dirichlet(np.ones(100_000), 2) * [[1], [1e-12]]
    probs[:, 7] += probs[:, 5] + [0, 1 - 1e-12]
    probs[:, 5] = 0
    remainder = 1 - probs
    remainder[1, 7] = np.delete(probs[1], 7).sum()
    assert_allclose(ef.Multinomial(9, probs).variance(), 9 * probs * remainder, 1e-10)
    d = ef.VonMisesFisher([np.eye(9)[2], np.arange(9) / np.sqrt(204)], [[0.0], [3.0], [300.0]])
    assert_allclose(d.variance(), np.diagonal(d.covariance(), 0, -2, -1), 1e-9)
