"""Log-densities and entropies where ⟨η, T⟩, A and log h cancel, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.numerics.extended import evaluate_extended, evaluate_unextended

SIZES = np.array([3.0, 4e5, 1e8, 3.3e11, 1e15])
ROOTS = np.round(np.sqrt(SIZES))
OwnGamma = ef.Family(
    log_partition=lambda eta: (
        jax.scipy.special.gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1])
    ),
    sufficient_statistic=lambda x: (jnp.log(x), x),
    support=ef.support.positive,
)


@pytest.fixture(autouse=True)
def _use_sixty_digits():
    with mp.workdps(60):
        yield


def compute_gamma_log_prob(shape, x, rate=3.7):
    return shape * mp.log(rate) + (shape - 1) * mp.log(x) - rate * x - mp.loggamma(shape)


def compute_log_beta(*shapes):
    return sum(map(mp.loggamma, shapes)) - mp.loggamma(sum(shapes))


def compute_binomial_log_prob(n, k, p=0.7):
    log_choose = -compute_log_beta(k + 1, n - k + 1) - mp.log(n + 1)
    return log_choose + k * mp.log(p) + (n - k) * mp.log(1 - mp.mpf(p))


def compute_wishart_log_prob(df, shift, size):
    """At x = (df + shift)·I + shift·11ᵀ, for the identity scale."""
    log_det = (size - 1) * mp.log(df + shift) + mp.log(df + shift + size * shift)
    log_gamma = sum(mp.loggamma((df - j) / 2) for j in range(size))
    normalizer = df * size / 2 * mp.log(2) + log_gamma + size * (size - 1) * mp.log(mp.pi) / 4
    return (df - size - 1) / 2 * log_det - size * (df + 2 * shift) / 2 - normalizer


def create_wishart_case(size):
    return (
        lambda m, s: ef.Wishart(m + 20, np.eye(size)).log_prob(
            (m + 20 + s)[:, None, None] * np.eye(size) + s[:, None, None]
        ),
        ROOTS,
        lambda m, s: compute_wishart_log_prob(m + 20, s, size),
    )


# The log-density of a size and a point, the points, and the same function in mpmath.
DENSITIES = {
    "Poisson": (
        lambda m, x: ef.Poisson(m).log_prob(x),
        SIZES + ROOTS,
        lambda m, x: x * mp.log(m) - m - mp.loggamma(x + 1),
    ),
    "Gamma": (
        lambda m, x: ef.Gamma(m, 3.7).log_prob(x),
        (SIZES + ROOTS) / 3.7,
        compute_gamma_log_prob,
    ),
    "OwnGamma": (
        lambda m, x: OwnGamma((m - 1, -3.7)).log_prob(x),
        (SIZES + ROOTS) / 3.7,
        compute_gamma_log_prob,
    ),
    "InverseGamma": (
        lambda m, x: ef.InverseGamma(m, 3.7).log_prob(x),
        3.7 / (SIZES + ROOTS),
        lambda m, x: compute_gamma_log_prob(m, 1 / x) - 2 * mp.log(x),
    ),
    "Binomial": (
        lambda m, x: ef.Binomial(m, 0.7).log_prob(x),
        np.floor(0.7 * SIZES + ROOTS / 2),
        compute_binomial_log_prob,
    ),
    "Multinomial": (
        lambda m, x: ef.Multinomial(m, [0.75, 0.25]).log_prob(jnp.stack([x, m - x], -1)),
        np.floor(0.75 * SIZES + ROOTS / 4),
        lambda m, x: compute_binomial_log_prob(m, x, 0.75),
    ),
    "NegativeBinomial": (
        lambda m, x: ef.NegativeBinomial(m, 2 * m).log_prob(x),
        SIZES + ROOTS,
        lambda m, x: (
            2 * m * mp.log(2)
            - (2 * m + x) * mp.log(3)
            - compute_log_beta(2 * m, x + 1)
            - mp.log(2 * m + x)
        ),
    ),
    "Beta": (
        lambda m, x: ef.Beta(m, 2 * m).log_prob(x),
        1 / 3 + 0.3 / ROOTS,
        lambda m, x: (m - 1) * mp.log(x) + (2 * m - 1) * mp.log(1 - x) - compute_log_beta(m, 2 * m),
    ),
    "Dirichlet": (
        lambda m, x: ef.Dirichlet(m[:, None] * np.array([1, 1, 2])).log_prob(
            jnp.stack([x, 0.5 - x, 0.5 + 0 * x], -1)
        ),
        0.25 + 0.2 / ROOTS,
        lambda m, x: (
            (m - 1) * mp.log(x * (0.5 - x))
            - (2 * m - 1) * mp.log(2)
            - compute_log_beta(m, m, 2 * m)
        ),
    ),
    "InverseGaussian": (
        lambda m, x: ef.InverseGaussian(3.0, m).log_prob(x),
        3 + 1 / ROOTS,
        lambda m, x: mp.log(m / (2 * mp.pi * x**3)) / 2 - m * (x - 3) ** 2 / (18 * x),
    ),
    "VonMises": (
        lambda m, x: ef.VonMises(1.0, m).log_prob(x),
        1 + 1 / ROOTS,
        lambda m, x: m * mp.cos(x - 1) - mp.log(2 * mp.pi * mp.besseli(0, m)),
    ),
    "VonMisesFisher": (
        lambda m, x: ef.VonMisesFisher([1.0, 0, 0], m).log_prob(
            jnp.stack([jnp.cos(x), jnp.sin(x), 0 * x], -1)
        ),
        1 / ROOTS,
        lambda m, x: m * mp.cos(x) - mp.log(4 * mp.pi * mp.sinh(m) / m),
    ),
    "SmallWishart": create_wishart_case(2),
    "LargeWishart": create_wishart_case(12),
}


@pytest.mark.parametrize(
    "name", [n if n == "Poisson" else pytest.param(n, marks=pytest.mark.slow) for n in DENSITIES]
)
def test_log_prob_keeps_its_digits(name):
    compute_log_prob, points, oracle = DENSITIES[name]
    expected = [float(oracle(mp.mpf(m), mp.mpf(x))) for m, x in zip(SIZES, points, strict=True)]
    assert_allclose(jax.jit(compute_log_prob)(SIZES, points), expected, rtol=1e-9)


def test_eager_log_prob_and_its_gradient_are_accurate_at_a_huge_rate():
    rate, x = 1e15, 1e15 + 3e7
    expected = float(x * mp.log(rate) - rate - mp.loggamma(mp.mpf(x) + 1))
    assert_allclose(ef.Poisson(rate).log_prob([x, np.nan, -1]), [expected, np.nan, -np.inf], 1e-12)
    actual = jax.value_and_grad(lambda rate: ef.Poisson(rate).log_prob(x))(rate)
    assert_allclose(actual, [expected, 3e-8], rtol=1e-7)


def compute_dirichlet_entropy(*shapes):
    means = (mp.psi(0, shape) - mp.psi(0, sum(shapes)) for shape in shapes)
    return compute_log_beta(*shapes) - mp.fdot([shape - 1 for shape in shapes], means)


def compute_gaussian_entropy(variance):
    return mp.log(2 * mp.pi * mp.e * variance) / 2


# Oracles with a Gaussian term hold to O(1/m), or to O(1/m²) with a correction.
ENTROPIES = {
    "Gamma": (
        lambda m: ef.Gamma(m, 1.0),
        lambda m: m + mp.loggamma(m) + (1 - m) * mp.psi(0, m),
    ),
    "Beta": (lambda m: ef.Beta(m, 2 * m), lambda m: compute_dirichlet_entropy(m, 2 * m)),
    "Dirichlet": (
        lambda m: ef.Dirichlet(np.outer(m, [1, 2, 3])),
        lambda m: compute_dirichlet_entropy(m, 2 * m, 3 * m),
    ),
    "Poisson": (ef.Poisson, lambda m: compute_gaussian_entropy(m) - 1 / (12 * m)),
    "Binomial": (lambda m: ef.Binomial(m, 0.5), lambda m: compute_gaussian_entropy(m / 4)),
    "Multinomial": (
        lambda m: ef.Multinomial(m, [0.2, 0.3, 0.5]),
        lambda m: 2 * compute_gaussian_entropy(m) + mp.log(0.03) / 2,
    ),
    "VonMises": (lambda m: ef.VonMises(1.0, m), lambda m: compute_gaussian_entropy(1 / m)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTROPIES)
def test_entropy_keeps_its_digits(name):
    create, oracle = ENTROPIES[name]
    expected = [float(oracle(mp.mpf(m))) for m in SIZES[2:]]
    assert_allclose(create(SIZES[2:]).entropy(), expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["log", "log1p", "exp", "expm1", "sqrt"])
def test_extended_functions_hold_twenty_three_digits(name, rng):
    x = np.exp(rng.uniform(-30, 3, 200))
    exact = [getattr(mp, name)(mp.mpf(value) / 3) for value in x]
    rounded = np.array(exact, float)
    function = getattr(jnp, name)
    residuals = jax.jit(lambda x: evaluate_extended(lambda x: function(x / 3) - rounded, x))(x)
    expected = np.array([value - head for value, head in zip(exact, rounded, strict=True)], float)
    assert_allclose(residuals / rounded, expected / rounded, rtol=0, atol=1e-23)


def test_mixture_log_prob_is_accurate_at_a_huge_rate():
    rate, x = 1e15, 1e15 + 3e7
    expected = float(x * mp.log(rate) - rate - mp.loggamma(mp.mpf(x) + 1) + mp.log(0.25))
    assert_allclose(ef.Mixture([0.75, 0.25], ef.Poisson([3.0, rate])).log_prob(x), expected, 1e-12)


@pytest.mark.slow
def test_divergence_keeps_its_digits_or_is_nan():
    expected = [
        float(mp.loggamma(2 * m) - mp.loggamma(m) - m * (mp.psi(0, m) + 2 * mp.log(2) - 1))
        for m in map(mp.mpf, SIZES)
    ]
    actual = ef.kl_divergence(ef.Gamma(SIZES, SIZES), ef.Gamma(2 * SIZES, 2 * SIZES))
    assert_allclose(actual, expected, rtol=1e-9)
    assert np.isnan(ef.Gamma(1e14, 1.0).fisher_information("expectation")).all()


def test_unextended_part_of_an_extended_function_stays_in_float64():
    def compute_errors(x):
        return (x + 1e-20) - x, evaluate_unextended(lambda: x + 1e-20) - x

    assert jax.jit(lambda x: evaluate_extended(compute_errors, x))(1.0) == (1e-20, 0.0)
