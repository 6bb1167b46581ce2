"""Families from T and a support alone, and truncated ones."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import expfam_jax as ef
from expfam_jax.estimation import fitting

KEY, S = jax.random.key(0), ef.support


@pytest.mark.slow
def test_maximum_entropy_with_a_mean_and_variance_is_gaussian():
    family = ef.Family(sufficient_statistic=lambda x: (x, x * x))
    mean, variance = np.array([1.0, 1e3, 0, 0, 1]), np.array([4.0, 1, 1e-12, 1e12, -0.5])
    with pytest.warns(ef.FitWarning, match="1 of 5 fits have status NO_MLE"):
        first, second = family.from_expectation((mean, mean**2 + variance)).eta
    assert_allclose(-0.5 / second[:4], variance[:4], 1e-8)
    assert_allclose(first[:4] * variance[:4], mean[:4], 1e-8, 1e-8)
    assert np.isnan(second[4])
    with pytest.raises(ValueError, match="outside the natural domain"):
        family.from_natural((1.0, 0.0))


@pytest.mark.slow
def test_moment_matching_respects_a_boundary_where_log_partition_is_finite():
    """On the half-line the standard deviation is below the mean, which bounds the search."""
    family = ef.Family(sufficient_statistic=lambda x: (x, x * x), support=S.positive)
    truth = stats.truncnorm(3, np.inf, -300, 100)
    with pytest.warns(ef.FitWarning, match="NO_MLE, the first at index 1"):
        eta = family.from_expectation(([truth.mean(), 1.0], [truth.moment(2), 2.5])).eta
    assert_allclose(np.array(eta).T, [[-0.03, -5e-5], [np.nan] * 2], 1e-7)


def test_die_matches_interior_boundary_and_infeasible_means(dtype):
    faces = np.arange(1, 7)
    die = ef.Family(sufficient_statistic=lambda x: x, support=S.finite(faces))
    root = optimize.brentq(lambda e: np.average(faces, weights=np.exp(e * faces)) - 4.5, 0, 1)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        eta = die.from_expectation(np.array([4.5, 6, 6.5])).eta
    assert_allclose(eta, [root, np.inf, np.nan], 1e-6 if dtype is np.float32 else 1e-11)


def test_moments_that_violate_a_linear_constraint_on_t_give_nan():
    family = ef.Family(sufficient_statistic=lambda x: x == jnp.arange(3), support=S.integers(0, 2))
    means = np.array([[0.2, 0.3, 0.5], [0.2, 0.3, 0.4]])
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        result = family.from_expectation(means)
    assert_allclose(result.expectation(), [means[0], [np.nan] * 3], 1e-10)


@pytest.mark.slow
def test_quartic_fit_to_old_faithful_matches_quadrature():

    from plotnine.data import faithful  # Azzalini and Bowman (1990). Slow to import.

    x = stats.zscore(faithful["eruptions"].to_numpy())
    family = ef.Family(
        sufficient_statistic=lambda x: x ** jnp.arange(1, 5), support=S.interval(-5, 5)
    )
    fit, powers = ef.fit(family, x), np.arange(1, 5)
    eta = np.asarray(fit.params["eta"])

    def integrate_density(f, high=5):
        return integrate.quad_vec(lambda x: f(x) * np.exp(eta @ x**powers), -5, high, epsrel=1e-13)[
            0
        ]

    total, moments = integrate_density(np.ones_like), (x[:, None] ** powers).mean(0)
    assert fit.converged
    assert_allclose(integrate_density(lambda x: x**powers) / total, moments, 0, 1e-9)
    information = (
        integrate_density(lambda x: np.outer(x**powers - moments, x**powers - moments)) / total
    )
    assert_allclose(fit.stderr["eta"], np.sqrt(np.diag(np.linalg.inv(len(x) * information))), 1e-8)
    assert_allclose(fit.dist.mean(), moments[0], 0, 1e-9)
    points = np.array([-2.5, -0.4, 1.0])
    levels = [integrate_density(np.ones_like, point) / total for point in points]
    assert_allclose(fit.dist.icdf(levels), points, 1e-8)
    draws = np.asarray(fit.dist.sample(KEY, 40_000))
    assert_allclose((draws[:, None] < points).mean(0), levels, 0, 0.01)


def test_ising_fit_matches_enumeration(rng):
    spins = np.array(list(itertools.product([-1, 1], repeat=5)))
    rows, columns = np.triu_indices(5, 1)
    family = ef.Family(
        sufficient_statistic=lambda s: jnp.append(s, s[rows] * s[columns]), support=S.finite(spins)
    )
    x = np.where(rng.normal(size=(400, 5)) + rng.normal(size=(400, 1)) > 0.3, 1, -1)
    table, observed = (np.hstack([s, s[:, rows] * s[:, columns]]) for s in (spins, x))
    dist = ef.fit(family, x).dist
    masses = np.exp(table @ np.asarray(dist.eta))
    assert_allclose(masses @ table / masses.sum(), observed.mean(0), 0, 1e-9)
    assert_allclose(dist.entropy(), stats.entropy(masses), 1e-12)
    assert_allclose(dist.sample(KEY, 40_000).mean(0), x.mean(0), 0, 0.02)
    assert dist.log_prob([1, 1, 0, 1, 1]) == -np.inf


def test_log_prob_over_a_million_outcomes_matches_closed_form():
    bits = (np.arange(2**20)[:, None] >> np.arange(20)) & 1
    dist = ef.Family(sufficient_statistic=jnp.sum, support=S.finite(bits)).from_natural(0.3)
    expected = [0.3 * 3 - 20 * np.log1p(np.exp(0.3)), -np.inf]
    assert_allclose(dist.log_prob([bits[7], 2 * bits[7]]), expected, 1e-12)


def test_supports_that_cannot_be_summed_raise(monkeypatch):
    with pytest.raises(ValueError, match="cannot be computed over the real vectors"):
        ef.Family(sufficient_statistic=jnp.square, support=S.real_vector)
    monkeypatch.setattr("expfam_jax.core.normalizer.MAX_OUTCOMES", 8)
    with pytest.raises(ValueError, match="9 outcomes"):
        ef.Family(sufficient_statistic=jnp.square, support=S.finite(np.arange(9)))


@pytest.mark.slow
def test_truncated_normal_matches_scipy_in_far_tails_and_narrow_intervals():
    low, high = np.array([[8, np.inf], [-1e10, 1e10], [-1, 2], [0, np.inf]]).T
    loc = np.array([0, 0, 1e6, 0])
    dist, reference = (
        ef.Normal.truncated(loc + low, loc + high)(loc, 1.0),
        stats.truncnorm(low, high, loc),
    )
    x = reference.ppf(0.3)
    assert dist.params.keys() == {"loc", "scale"}
    assert_allclose(dist.log_prob([x, loc + low - 1]), [reference.logpdf(x), [-np.inf] * 4], 1e-12)
    assert_allclose(dist.variance(), reference.var(), 1e-9)
    assert_allclose(dist.cdf(x), 0.3, 1e-9)
    levels = reference.cdf(np.asarray(dist.sample(KEY, 5000)))
    assert stats.kstest(levels, "uniform").pvalue.min() > 1e-3


@pytest.mark.slow
def test_hessian_of_truncated_log_prob_matches_closed_form():
    def compute_reference(p):
        return jax.scipy.stats.norm.logpdf(1.0, *p) - log_ndtr(p[0] / p[1])

    function = jax.jit(jax.hessian(lambda p: ef.Normal.truncated(0.0)(*p).log_prob(1.0)))
    assert_allclose(
        function(np.array([0.0, 2.0])), jax.hessian(compute_reference)(jnp.array([0.0, 2.0])), 1e-10
    )


def test_truncated_gamma_fit_matches_scipy_optimum(rng):
    x = rng.gamma(3.0, size=600)
    x = x[(x > 1) & (x < 5)]

    def compute_loss(p):
        reference = stats.gamma(p[0], scale=1 / p[1])
        return len(x) * np.log(reference.cdf(5) - reference.cdf(1)) - reference.logpdf(x).sum()

    with pytest.warns(ef.FitWarning, match="1 of 3 fits have status NO_MLE"):
        # The second has a negative rate, and the third is constant.
        fit = ef.fit(ef.Gamma.truncated(1, 5), np.stack([x, 3 + 2 * np.cos(20 * x), 0 * x + 2], 1))[
            0
        ]
    best = np.array([*fit.params.values()])
    assert_allclose(fit.log_likelihood, -compute_loss(best), 1e-12)
    assert_allclose(
        best, optimize.minimize(compute_loss, [3, 1], method="Nelder-Mead", tol=1e-9).x, 1e-5
    )
    h = 1e-3 * np.eye(2)
    hessian = [
        [
            sum(i * j * compute_loss(best + i * a + j * b) for i in (-1, 1) for j in (-1, 1))
            for a in h
        ]
        for b in h
    ]
    assert_allclose([*fit.stderr.values()], np.sqrt(np.diag(np.linalg.inv(hessian))) * 2e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gamma", "Normal", "Beta"])
def test_constant_data_have_no_truncated_fit_however_their_mean_is_rounded(name, rng):
    """Each constant, and each length, rounds the means of T differently."""
    x = np.ones((1000, 1)) * rng.uniform(0.11, 0.89, 200)
    row_mask = np.arange(1000)[:, None] < rng.integers(2, 1000, 200)
    with pytest.warns(ef.FitWarning, match="200 of 200 fits have status NO_MLE"):
        ef.fit(getattr(ef, name).truncated(0.1, 0.9), x, where=row_mask)


@pytest.mark.slow
def test_empty_and_invalid_data_compile_no_fallback(monkeypatch):
    monkeypatch.setattr(fitting, "dispatch_in_chunks", lambda *_: pytest.fail("Solved again."))
    family = ef.Poisson.truncated(low=1)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        fit = ef.fit(family, [1, 2, 5], groups=[1, 1, 1], num_groups=2)
    rate = float(fit.params["rate"][1])
    assert_allclose(rate / -np.expm1(-rate), 8 / 3, 1e-10)
    with pytest.raises(ValueError, match="0 at index 1 is outside the support"):
        ef.fit(family, [2, 0, 5], groups=[0, 1, 1], num_groups=2)


@pytest.mark.slow
def test_zero_truncated_poisson_fit_solves_the_moment_equation():
    family = ef.Poisson.truncated(low=1)
    fit = ef.fit(family, [[1, 1], [1, 2], [1, 5]])
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - 8 / 3, 0.1, 5)
    assert fit.status.tolist() == [ef.Status.BOUNDARY, ef.Status.CONVERGED]
    assert_allclose(fit.params["rate"], [0, rate], 1e-10)
    # Near a rate of 0, three ones have the log-likelihood −3 rate/2.
    assert_allclose(fit.confint()["rate"][1][0], stats.chi2(1).ppf(0.95) / 3, 1e-5)
    masses = stats.poisson(2.0).pmf(np.arange(6)) * (np.arange(6) > 0) / -np.expm1(-2.0)
    assert_allclose(
        ef.Poisson.truncated(0.5, 5)(2.0).cdf(3), masses[:4].sum() / masses.sum(), 1e-12
    )


def test_truncation_through_a_decreasing_bijector_matches_scipy():
    dist, reference = (
        ef.InverseGamma.truncated(-1, 3).truncated(high=2)(3.0, 2.0),
        stats.invgamma(3, scale=2),
    )
    dist = pickle.loads(pickle.dumps(dist))
    assert (dist.low, dist.high) == (-1, 2)
    assert_allclose(
        dist.log_prob([1, 2.5]), [reference.logpdf(1) - reference.logcdf(2), -np.inf], 1e-12
    )


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ef.Gamma.truncated(2, 1), "nothing between"),
        (lambda: ef.Gamma.truncated(-2, -1), "nothing between"),
        (lambda: ef.Poisson.truncated(1.2, 1.8), "nothing between"),
        (lambda: ef.Gamma.truncated(np.nan), "low must lie"),
        (lambda: ef.Dirichlet.truncated(0, 1), "real scalars"),
    ],
)
def test_invalid_bounds_raise(create, message):
    with pytest.raises(ValueError, match=message):
        create()
