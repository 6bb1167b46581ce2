"""Seeded random parameters over many orders of magnitude, against mpmath at 50 digits."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from tests.exact import compute_log_beta, evaluate_exactly

TOLERANCE = {np.float64: 1e-9, np.float32: 1e-6}


def draw_log_uniform(rng, low, high):
    """Draw from 10**low to 10**high. Float32 represents each value exactly."""
    return (10 ** rng.uniform(low, high, 40)).astype(np.float32)


def perturb_values(rng, value):
    return (value * np.exp(rng.choice([-1, 1], 40) * 10 ** rng.uniform(-5, 0, 40))).astype(
        np.float32
    )


def test_gamma_density_entropy_and_divergence_match_mpmath(rng, dtype):
    a, b = draw_log_uniform(rng, -3, 5), draw_log_uniform(rng, -9, 9)
    a2, b2, x = perturb_values(rng, a), perturb_values(rng, b), perturb_values(rng, a / b)
    d, tolerance = ef.Gamma(a.astype(dtype), b.astype(dtype)), TOLERANCE[dtype]
    expected = evaluate_exactly(
        lambda a, b, x: a * mp.log(b * x) - mp.log(x) - b * x - mp.loggamma(a), a, b, x
    )
    assert_allclose(d.log_prob(x), expected, tolerance, tolerance)
    expected = evaluate_exactly(
        lambda a, b: a - mp.log(b) + mp.loggamma(a) + (1 - a) * mp.digamma(a), a, b
    )
    assert_allclose(d.entropy(), expected, tolerance, tolerance)

    def compute_divergence(a, b, c, e):
        shape = (a - c) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(c)
        return shape + c * mp.log(b / e) + a * (e - b) / b

    assert_allclose(
        ef.kl_divergence(d, ef.Gamma(a2, b2)),
        evaluate_exactly(compute_divergence, a, b, a2, b2),
        tolerance,
    )


def test_beta_moments_entropy_and_divergence_match_mpmath(rng, dtype):
    a, b = draw_log_uniform(rng, -3, 5), draw_log_uniform(rng, -3, 9)
    a2, b2 = perturb_values(rng, a), perturb_values(rng, b)
    d, tolerance = ef.Beta(a.astype(dtype), b.astype(dtype)), TOLERANCE[dtype]
    assert_allclose(d.mean(), evaluate_exactly(lambda a, b: a / (a + b), a, b), tolerance)
    assert_allclose(
        d.variance(),
        evaluate_exactly(lambda a, b: a * b / (a + b) ** 2 / (a + b + 1), a, b),
        tolerance,
    )

    def compute_cross_entropy(a, b, c, e):
        digamma_total = mp.digamma(a + b)
        return (
            compute_log_beta(c, e)
            - (c - 1) * (mp.digamma(a) - digamma_total)
            - (e - 1) * (mp.digamma(b) - digamma_total)
        )

    assert_allclose(
        d.entropy(), evaluate_exactly(compute_cross_entropy, a, b, a, b), tolerance, tolerance
    )
    expected = evaluate_exactly(
        lambda a, b, c, e: compute_cross_entropy(a, b, c, e) - compute_cross_entropy(a, b, a, b),
        a,
        b,
        a2,
        b2,
    )
    assert_allclose(ef.kl_divergence(d, ef.Beta(a2, b2)), expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 300])
def test_dirichlet_moments_match_their_formulas(size, rng):
    alpha = 10 ** rng.uniform(-3, 4, (2, size))
    alpha[1, 0] = 1e9
    total = alpha.sum(1, keepdims=True)
    remainder = alpha @ (1 - np.eye(size))
    d, scale = ef.Dirichlet(alpha), total**2 * (total + 1)
    assert_allclose(d.mean(), alpha / total, 1e-10)
    assert_allclose(d.variance(), alpha * remainder / scale, 1e-9)
    expected = (
        np.where(np.eye(size), remainder[:, None], -alpha[:, None]) * (alpha / scale)[..., None]
    )
    assert_allclose(d.covariance(), expected, 1e-9)


def test_normal_is_accurate_at_a_large_location(rng, dtype):
    scale = draw_log_uniform(rng, -12, 12)
    loc = scale * draw_log_uniform(rng, -2, 6)
    x, scale2 = loc + scale * np.float32(1.5), perturb_values(rng, scale)
    d, tolerance = ef.Normal(loc.astype(dtype), scale.astype(dtype)), TOLERANCE[dtype]
    expected = evaluate_exactly(
        lambda m, s, x: -(((x - m) / s) ** 2) / 2 - mp.log(s * mp.sqrt(2 * mp.pi)), loc, scale, x
    )
    assert_allclose(d.log_prob(x), expected, tolerance, tolerance)
    expected = evaluate_exactly(lambda s, t: mp.log(t / s) + s**2 / (2 * t**2) - 0.5, scale, scale2)
    assert_allclose(ef.kl_divergence(d, ef.Normal(loc, scale2)), expected, tolerance)
    data = (loc + scale * rng.normal(size=(30, 40))).astype(dtype)
    deviations = data.astype(float) - data[0]
    assert_allclose(ef.fit(ef.Normal, data).params["scale"], deviations.std(0), tolerance)


def test_binomial_is_accurate_for_rare_successes_and_failures(rng):
    n = np.round(draw_log_uniform(rng, 3, 9)).astype(float)
    rare, few = draw_log_uniform(rng, -1, 1.5) / n, rng.integers(0, 20, 40)
    p, x = np.where(few % 2, rare, 1 - rare), np.where(few % 2, few, n - few)
    expected = evaluate_exactly(
        lambda n, p, x: mp.log(mp.binomial(n, x)) + x * mp.log(p) + (n - x) * mp.log1p(-p), n, p, x
    )
    assert_allclose(ef.Binomial(n, p).log_prob(x), expected, 1e-12)


@pytest.mark.parametrize("rate", [1e-10, 0.3, 700.0, 1e5])
def test_poisson_entropy_matches_a_direct_sum(rate, dtype):
    rate = mp.mpf(float(dtype(rate)))
    radius = int(12 * mp.sqrt(rate)) + 30
    logs = (
        k * mp.log(rate) - rate - mp.loggamma(k + 1)
        for k in range(max(int(rate) - radius, 0), int(rate) + radius)
    )
    expected = float(-mp.fsum(mp.exp(value) * value for value in logs))
    assert_allclose(ef.Poisson(dtype(rate)).entropy(), expected, TOLERANCE[dtype])


def test_ill_conditioned_gaussian_fit_is_accurate(rng):
    rotation = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    units = 10.0 ** np.arange(-6, 9, 3)
    x = (1e3 + (rng.normal(size=(200, 5)) * np.geomspace(1, 1e-4, 5)) @ rotation) * units
    fit = ef.fit(ef.MultivariateNormal, x)
    assert fit.converged
    expected = np.cov(x - x[0], rowvar=False, bias=True)
    assert_allclose(fit.params["covariance_matrix"], expected, 1e-10)
    log_det = float(mp.log(mp.det(mp.matrix(expected))))
    assert_allclose(fit.log_likelihood, -100 * (log_det + 5 + 5 * np.log(2 * np.pi)), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 40, 2000])
def test_von_mises_fisher_matches_mpmath(size, rng):
    kappa, pole = draw_log_uniform(rng, -3, 5)[:12].astype(float), np.eye(size)[0]
    other = kappa * (1 + 10 ** rng.uniform(-5, 0, 12))

    def log_partition(k):
        area = 2 * mp.pi ** (size / 2) / mp.gamma(size / 2)
        return mp.log(area * mp.hyp0f1(size / 2, k * k / 4, maxterms=10**6))

    def compute_mean_length(k):
        return (
            k
            / size
            * mp.hyp0f1(size / 2 + 1, k * k / 4, maxterms=10**6)
            / mp.hyp0f1(size / 2, k * k / 4, maxterms=10**6)
        )

    d = ef.VonMisesFisher(pole, kappa)
    assert_allclose(
        d.log_prob(pole), evaluate_exactly(lambda k: k - log_partition(k), kappa), 1e-9, 1e-9
    )
    expected = evaluate_exactly(
        lambda k, j: log_partition(j) - log_partition(k) - (j - k) * compute_mean_length(k),
        kappa,
        other,
    )
    assert_allclose(ef.kl_divergence(d, ef.VonMisesFisher(pole, other)), expected, 1e-9)
    mean_length = evaluate_exactly(compute_mean_length, kappa)[:, None]
    x = (
        mean_length * pole
        + np.sqrt(1 - mean_length**2) * np.eye(size)[1] * np.array([1, -1])[:, None, None]
    )
    assert_allclose(ef.fit(ef.VonMisesFisher, x).params["concentration"], kappa, 1e-9)


def test_wishart_and_inverse_wishart_densities_match_mpmath(rng):
    df = 2 + draw_log_uniform(rng, -3, 5)[:12].astype(float)
    root = rng.normal(size=(12, 3, 4)) * 10 ** rng.uniform(-4, 4, (12, 3, 1))
    scale = root @ root.mT
    x = scale + np.eye(3) * scale

    def log_prob(df, scale, x, sign):
        df, scale, x = mp.mpf(df), mp.matrix(scale) ** sign, mp.matrix(x)
        trace = sum((scale**-1 * x**sign)[i, i] for i in range(3))
        gamma = 1.5 * mp.log(mp.pi) + sum(mp.loggamma((df - i) / 2) for i in range(3))
        return (
            (sign * df - 4) / 2 * mp.log(mp.det(x))
            - trace / 2
            - df / 2 * mp.log(mp.det(2 * scale))
            - gamma
        )

    for family, sign in ((ef.Wishart, 1), (ef.InverseWishart, -1)):
        points = x * df[:, None, None] ** sign
        expected = np.array(
            [log_prob(*row, sign) for row in zip(df, scale, points, strict=True)], float
        )
        assert_allclose(family(df, scale).log_prob(points), expected, 1e-9, 1e-9)


def test_the_inverse_wisharts_formula_matches_the_derived_moments():
    shape = np.array([0.5, 1.5, 2.5, 40])
    matrix, scalar = ef.InverseWishart(2 * shape, [[6.0]]), ef.InverseGamma(shape, 3.0)
    assert_allclose(np.ravel(matrix.mean()), scalar.mean(), 1e-12)
    assert_allclose(np.ravel(matrix.variance()), scalar.variance(), 1e-12)


def test_normal_inverse_gamma_is_shift_invariant():
    near, far = (ef.NormalInverseGamma(loc, 2.0, 3.0, 1.0) for loc in (0.0, 2.0**30))
    x = np.round(np.asarray(near.sample(jax.random.key(0), 50)) * 2**16) / 2**16
    assert_allclose(far.log_prob(x + np.array([2**30, 0])), near.log_prob(x), 1e-12)
    first, second = (ef.fit(near.family, x + np.array([shift, 0])).params for shift in (0, 2**30))
    assert_allclose(second["mean_concentration"], first["mean_concentration"], 1e-12)
