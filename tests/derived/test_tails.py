import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from tests import catalogue


def test_cdf_and_icdf_handle_endpoints_boundaries_and_invalid_inputs():
    dist, x = ef.Poisson([0.0, 3.0]), np.array([[-1], [0], [2.5], [np.inf], [np.nan]])
    assert_allclose(dist.cdf(x), stats.poisson([0, 3]).cdf(x), 1e-13)
    assert_allclose(dist.icdf([[0], [0.3]]), [[0, 0], [0, 2]])
    with pytest.raises(ValueError, match=r"1\.5 at index 1"):
        dist.icdf([0.5, 1.5])
    with pytest.raises(ValueError, match="real scalar"):
        ef.Dirichlet([1.0, 2.0]).cdf(0.5)


def test_quantiles_of_counts_invert_the_cdf(dtype):
    for dist, k in (
        (ef.Binomial(12, 0.4), np.arange(13)),
        (ef.Categorical([0.2, 0, 0.7, 0.1]), [0, 2, 3]),
    ):
        assert dist.icdf(dist.cdf(k)).tolist() == list(k)


@pytest.mark.slow
def test_family_without_hints_has_accurate_tails_quantiles_and_draws():
    dist, oracle = catalogue.PlainGamma.from_natural((1.5, -4.0)), stats.gamma(2.5, scale=0.25)
    x = np.array([1e-20, 0.3, 1.0, 150.0])
    assert_allclose(dist.log_survival(x), oracle.logsf(x), 1e-11)
    assert_allclose(dist.icdf([1e-50, 0.4]), oracle.ppf([1e-50, 0.4]), 1e-11)
    assert stats.kstest(dist.sample(jax.random.key(0), 500), oracle.cdf).pvalue > 1e-4


def test_a_quantile_that_underflows_is_zero():
    assert ef.Gamma(1e-3, 1.0).icdf(0.1) == 0


@pytest.mark.slow
def test_log_cdf_of_large_counts_matches_scipy():
    dist, x = catalogue.PlainPoisson.from_natural(np.log(1e5)), np.array([0, 9.5e4, 1e5, 1.05e5])
    expected = stats.poisson(1e5)
    assert_allclose(
        dist.log_cdf(x[1:]),
        np.where(x[1:] > 1e5, -expected.sf(x[1:]), expected.logcdf(x[1:])),
        1e-8,
    )
    assert_allclose(dist.log_cdf(x[:1]), -1e5, 1e-13)


@pytest.mark.slow
def test_derivatives_in_shape_parameters_match_finite_differences():
    def compute_differences(function, at, h=1e-3):
        values = function(at + h * np.arange(-2, 3))
        return values @ [1, -8, 0, 8, -1] / (12 * h), values @ [-1, 16, -30, 16, -1] / (12 * h * h)

    pairs = [
        (lambda a: ef.Gamma(a, 1.0).icdf(0.3), lambda a: special.gammaincinv(a, 0.3)),
        (lambda a: ef.Beta(3.0, a).cdf(0.7), lambda a: special.betainc(3, a, 0.7)),
    ]
    for function, reference in pairs:
        actual = jax.jit(lambda a, f=function: jax.jvp(jax.grad(f), (a,), (1.0,)))(2.0)
        assert_allclose(actual, compute_differences(reference, 2.0), 1e-7)


def test_points_outside_the_support_leave_gradients_finite():
    x = jnp.array([-1, 0, 1, jnp.inf])
    slope = jax.jit(jax.grad(lambda m: ef.LogNormal(m, 1.0).cdf(x).sum()))(0.0)
    assert_allclose(slope, -stats.norm.pdf(0), 1e-13)


def test_extreme_quantiles_are_accurate_or_round_to_a_bound():
    dist, q = ef.InverseGaussian(58.0, 0.0037), 1e-150
    x = dist.inverse_survival(q)
    # There the tail is the density over its exponential rate, to about 1.5/340.
    rate = 0.0037 / (2 * 58.0**2)
    expected = stats.invgauss(58.0 / 0.0037, scale=0.0037).logpdf(x) - np.log(rate)
    assert_allclose(expected, np.log(q), 0, 0.01)
    assert ef.Gamma(0.2, 1e-4).icdf(1e-150) == 0
    assert ef.StudentT(0.25, 0.0, 150.0).icdf(1e-150) == -np.inf


@pytest.mark.slow
def test_cdf_of_reflected_family_without_a_hint_matches_scipy():
    family = ef.Family(
        log_partition=lambda eta, n: n * ef.special.softplus(eta),
        sufficient_statistic=lambda x: x,
        log_base_measure=lambda x, n: ef.special.log_binomial(n, x),
        support=lambda n: ef.support.integers(0, n),
        parameters={"n": ef.support.counts, "p": ef.support.unit_interval},
        constants=["n"],
        to_natural=lambda p: ef.special.logit(p),
        to_parameters=jax.nn.sigmoid,
        symmetry=ef.symmetry.Reflection(),
    )
    n, p, x = np.array([[12, 0.8, 8.5], [12_000, 0.8, 9500.5], [12_000, 0.2, 2500]]).T
    assert_allclose(family(n, p).cdf(x), stats.binom(n, p).cdf(x), 1e-10)


@pytest.mark.slow
def test_derivative_of_summed_tail_matches_closed_form():
    """The upper tail is ∫₀ᵖ tᵏ/(1 − t) dt over −log(1 − p)."""
    p, k = 0.6, np.array([1, 4, 30])
    slope = jax.jacrev(lambda p: ef.Logarithmic(p).log_survival(k))(p)
    tail = stats.logser(p).pmf(k[:, None] + np.arange(1, 200)).sum(1)
    assert_allclose(slope, (p**k / tail - 1) / ((p - 1) * np.log1p(-p)), 1e-11)


def test_both_tails_of_two_outcomes_keep_their_digits():
    logits = np.array([-900, -40, -0.3, 0, 40, 900])
    dist = ef.Bernoulli.from_natural(logits)
    assert_allclose(dist.log_cdf(0.5), special.log_expit(-logits), 1e-14)
    assert_allclose(dist.log_survival(0), special.log_expit(logits), 1e-14)
    assert_allclose(dist.inverse_survival(1e-20), [0, 1, 1, 1, 1, 1])
    p = np.linspace(0.01, 0.99, 99)
    for dist in ef.Bernoulli(p), ef.Categorical(np.stack([1 - p, p], -1)):
        assert not dist.icdf(1 - p).any()
        assert dist.icdf(1 - p + 1e-6).all()
