"""Truncated families at parameters that the untruncated family does not allow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, special

import expfam_jax as ef

pytestmark = pytest.mark.slow

LEVELS = (np.arange(40) + 0.5) / 40
OwnGamma = ef.Family(
    lambda eta: gammaln(eta[0]) - eta[0] * jnp.log(-eta[1]),
    lambda x: (jnp.log(x), x),
    lambda x: -jnp.log(x),
    ef.support.positive,
    parameters={"shape": ef.support.positive, "scale": ef.support.positive},
    to_natural=lambda shape, scale: (shape, -1 / scale),
    to_parameters=lambda eta: (eta[0], -1 / eta[1]),
)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (ef.Gamma, {"concentration": (-np.inf, np.inf), "rate": (-np.inf, np.inf)}),
        (ef.Pareto, {"alpha": (-np.inf, np.inf)}),
        (ef.Geometric, {"probs": (-np.inf, 1)}),
        (ef.Logarithmic, {"probs": (0, np.inf)}),
        (OwnGamma, {"shape": (-np.inf, np.inf)}),
        *((family, {}) for family in (ef.Normal, ef.Weibull, ef.Nakagami, ef.Poisson)),
    ],
    ids=lambda value: getattr(getattr(value, "spec", None), "name", ""),
)
def test_range_extends_only_where_parameters_still_describe_eta(family, expected):
    domains = family.truncated(1.0, 3.0)._bound.extended_domains
    assert {name: (domain.low, domain.high) for name, domain in domains.items()} == expected


@pytest.mark.parametrize(
    ("family", "params", "is_valid"),
    [
        (ef.Exponential.truncated(high=2.0), (0.0,), True),
        (ef.Exponential.truncated(low=2.0), (0.0,), False),
        (ef.Gamma.truncated(low=0.5), (-3.0, 1.0), True),
        (ef.Gamma.truncated(low=0.5), (-0.1, 0.0), True),
        (ef.Gamma.truncated(low=0.5), (0.0, 0.0), False),
        (ef.Gamma.truncated(high=2.0), (0.0, 1.0), False),
        (ef.Gamma.truncated(high=2.0), (0.01, -1.0), True),
        (ef.Beta.truncated(low=0.1), (-2.0, 0.5), True),
        (ef.Beta.truncated(low=0.1), (2.0, 0.0), False),
        (ef.Pareto.truncated(low=2.0), (1.0, -1.0), False),
        (ef.Geometric.truncated(high=9), (-0.5,), True),
        (ef.Geometric.truncated(low=9), (0.0,), False),
        (ef.ConwayMaxwellPoisson.truncated(high=9), (2.0, 0.0), True),
    ],
)
def test_parameters_are_valid_where_the_total_converges(family, params, is_valid):
    if is_valid:
        assert family(*params).batch_shape == ()
        return
    with pytest.raises(ValueError, match="total mass is zero or infinite"):
        family(*params)


def integrate_moments(compute_kernel, low, high, functions):
    def integrate_product(function):
        return integrate.quad(lambda x: function(x) * compute_kernel(x), low, high, epsabs=1e-14)[0]

    total = integrate_product(np.ones_like)
    return total, np.array([*map(integrate_product, functions)]) / total


def test_methods_match_quadrature_at_a_negative_concentration():
    def compute_kernel(x):
        return x**-2.5 * np.exp(-x / 2)

    d = ef.Gamma.truncated(low=0.5)(-1.5, 0.5)
    total, (mean, square) = integrate_moments(compute_kernel, 0.5, np.inf, [abs, np.square])
    assert_allclose(d.log_prob(1.0), np.log(compute_kernel(1.0) / total), 1e-10)
    assert_allclose([d.mean(), d.variance()], [mean, square - mean**2], 1e-10)
    assert_allclose(integrate.quad(compute_kernel, 0.5, d.icdf(0.7))[0] / total, 0.7, 1e-9)
    draws = d.sample(jax.random.key(0), 4000)
    assert abs(draws.mean() - mean) < 4 * np.sqrt((square - mean**2) / 4000)


def test_power_tail_has_only_its_lower_moments():
    d = ef.Gamma.truncated(low=0.5)(np.array([-0.5, -2.0, -4.0]), 0.0)
    assert_allclose(d.mean(), [np.inf, 1.0, 2 / 3], 1e-9)
    assert_allclose(d.variance(), [np.inf, np.inf, 1 / 18], 1e-9)


def compute_unit_mean(rate):
    """The mean of a truncated Exponential on [0, 1]."""
    return 1 / rate - 1 / np.expm1(rate)


def test_exponential_fit_finds_rates_of_either_sign():
    x = np.stack([LEVELS**2, LEVELS, LEVELS**0.3, np.ones(40)], 1)
    with pytest.warns(ef.FitWarning, match="1 of 4 fits have status NO_MLE"):
        fit = ef.fit(ef.Exponential.truncated(0.0, 1.0), x)
    rates, errors = np.asarray(fit.params["rate"]), np.asarray(fit.stderr["rate"])
    assert_array_equal(fit.converged, [True, True, True, False])
    assert_allclose(compute_unit_mean(rates[[0, 2]]), x.mean(0)[[0, 2]], 1e-12)
    assert_allclose([rates[1], errors[1]], [0, np.sqrt(12 / 40)], 1e-12, 1e-12)
    low, high = np.asarray(fit.confint()["rate"])
    width = special.ndtri(0.975) * errors
    assert_allclose([low[0], high[0]], rates[0] * np.exp(np.array([-1, 1]) * width[0] / rates[0]))
    assert_allclose([low[2], high[2]], [rates[2] - width[2], rates[2] + width[2]])


def test_negative_estimate_has_a_gradient():
    def estimate_rate(x):
        return ef.fit(ef.Exponential.truncated(0.0, 1.0), x).params["rate"]

    rate, gradient = jax.value_and_grad(estimate_rate)(LEVELS**0.3)
    variance = 1 / rate**2 - np.exp(rate) / np.expm1(rate) ** 2
    assert_allclose(gradient, np.full(40, -1 / (40 * variance)), 1e-9)


@pytest.mark.parametrize(
    ("x", "low", "high"),
    [
        (np.minimum(LEVELS**-0.5, 4.0), 1.0, np.inf),
        (2 * LEVELS ** (1 - LEVELS) * LEVELS**0.1, 0.0, 2.0),
        (1 + np.sin(np.pi * LEVELS / 2) ** 2, 1.0, 2.0),
    ],
    ids=["concentration", "rate", "both"],
)
def test_gamma_fit_matches_the_moments_of_its_statistic(x, low, high):
    fit = ef.fit(ef.Gamma.truncated(low, high), x)
    a, b = (float(fit.params[name]) for name in ("concentration", "rate"))
    _, means = integrate_moments(lambda x: x ** (a - 1) * np.exp(-b * x), low, high, [np.log, abs])
    assert min(a, b) < 0
    assert_allclose(means, [np.log(x).mean(), x.mean()], 1e-9)


def test_heavy_tail_gives_a_rate_of_zero():
    x = 1 - np.log(LEVELS) * (1 + LEVELS**-0.3) / 8
    fit, alpha = ef.fit(ef.Gamma.truncated(1.0, np.inf), x), 1 / np.log(x).mean()
    assert fit.status == ef.Status.BOUNDARY
    assert_allclose([*fit.params.values()], [-alpha, 0], 1e-10)
    assert_allclose([*fit.stderr.values()], [alpha / np.sqrt(40), 0], 1e-9, 1e-9)
    assert_allclose(fit.log_likelihood, 40 * (np.log(alpha) - 1 - 1 / alpha), 1e-11)


def test_fit_starts_outside_the_domain_if_a_fixed_parameter_requires_it():
    x = LEVELS**-0.5
    fit = ef.fit(ef.Gamma.truncated(low=1.0).given(rate=0.0), x)
    assert_allclose(fit.params["concentration"], -1 / np.log(x).mean(), 1e-10)


def test_geometric_fit_finds_increasing_probabilities():
    x, counts = np.floor(6 * LEVELS**0.6), np.arange(6)
    eta = optimize.brentq(
        lambda e: special.softmax(e * counts) @ counts - x.mean(), -5, 5, xtol=1e-14
    )
    fit = ef.fit(ef.Geometric.truncated(high=5), x)
    assert_allclose(fit.params["probs"], -np.expm1(eta), 1e-10)


def test_domain_hint_gives_way_to_the_truncated_integral():
    family = ef.Family(
        lambda eta: -jnp.log(jnp.abs(eta)),
        lambda x: x,
        support=ef.support.nonnegative,
        domain=lambda eta: eta < 0,
    )
    x = LEVELS**0.3
    eta = ef.fit(family.truncated(high=1.0), x).params["eta"]
    assert_allclose(compute_unit_mean(-float(eta)), x.mean(), 1e-12)


def test_profile_interval_of_a_negative_estimate_is_in_the_wider_range():
    x = LEVELS**0.3
    fit = ef.fit(ef.Exponential.truncated(0.0, 1.0), x)
    ends = np.array(fit.confint(method="profile")["rate"])
    log_likelihoods = 40 * (np.log(ends / -np.expm1(-ends)) - ends * x.mean())
    assert ends[0] < ends[1]
    assert_allclose(2 * (fit.log_likelihood - log_likelihoods), special.ndtri(0.975) ** 2, 1e-7)
