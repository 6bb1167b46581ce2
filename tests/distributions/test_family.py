"""Families as users define them, and families with fixed parameters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, i0e, multigammaln
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef
from tests import catalogue as plain

SPINS = np.array(list(itertools.product((-1, 1), repeat=3)))
ISING = ef.Family(
    lambda eta: jax.nn.logsumexp(jnp.einsum("si,ij,sj->s", SPINS, eta, SPINS)),
    lambda s: jnp.outer(s, s),
    support=ef.support.finite(SPINS),
)
WISHART = ef.Family(
    lambda eta: multigammaln(eta[1] + 1.5, 2) - (eta[1] + 1.5) * jnp.linalg.slogdet(-eta[0])[1],
    lambda x: (x, jnp.linalg.slogdet(x)[1]),
    support=ef.support.positive_definite,
)


def draw_log_uniform(rng, low, high, size=500):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


@pytest.mark.slow
def test_quadrature_moments_match_scipy_at_any_scale(dtype):
    scale = np.array([1e-9, 1.0, 1e9])
    d, oracle = plain.Rayleigh.from_natural(-0.5 / scale**2), stats.rayleigh(scale=scale)
    rtol = 1e-10 if dtype is np.float64 else 1e-6
    assert_allclose(d.mean(), oracle.mean(), rtol)
    assert_allclose(d.variance(), oracle.var(), rtol)
    assert_allclose(d.entropy(), oracle.entropy(), rtol)


@pytest.mark.slow
def test_quadrature_is_differentiable():
    gradient = jax.grad(lambda s: plain.Rayleigh.from_natural(-0.5 / s**2).mean())(2.0)
    assert_allclose(gradient, np.sqrt(np.pi / 2), 1e-10)


@pytest.mark.slow
def test_a_moment_that_diverges_is_infinite():
    pareto = ef.Family(
        lambda eta: -jnp.log(-eta - 1),
        lambda x: 2 * jnp.log(x) / 2,
        support=ef.support.interval(1, np.inf),
    )
    assert_allclose(pareto.from_natural([-4.0, -1.5]).mean(), [1.5, np.inf], 1e-9)


@pytest.mark.slow
def test_plain_gamma_converges_at_every_shape_and_scale(rng):
    x = rng.gamma(draw_log_uniform(rng, 0.01, 1e4), draw_log_uniform(rng, 1e-6, 1e6), (50, 500))
    x = np.maximum(x, 5e-324)
    fit = ef.fit(plain.PlainGamma, x)
    assert fit.converged.all()
    log_ratios = np.log(x.mean(0)) - np.log(x).mean(0)
    expected = [
        optimize.brentq(lambda a, g=g: np.log(a) - special.digamma(a) - g, 1e-4, 1e6, rtol=1e-14)
        for g in log_ratios
    ]
    assert_allclose(fit.params["eta"][0] + 1, expected, 1e-9)
    assert_allclose(ef.fit(ef.Gamma, x).params["concentration"], expected, 1e-9)


@pytest.mark.slow
def test_plain_beta_converges_at_every_shape(rng):
    x = rng.beta(draw_log_uniform(rng, 0.01, 1e4), draw_log_uniform(rng, 0.01, 1e4), (50, 500))
    x = np.clip(x, 1e-300, 1 - 1e-16)
    with pytest.warns(ef.FitWarning, match="underflowed"):
        fit, named = ef.fit(plain.PlainBeta, x), ef.fit(ef.Beta, x)
    # The score equation below holds for every fit, but those to mostly clipped data are flagged.
    clipped_fraction = np.mean(x == 1 - 1e-16, axis=0)
    assert fit.converged[clipped_fraction < 0.3].all()
    a, b = fit.params["eta"].T
    assert_allclose(special.digamma(a) - special.digamma(a + b), np.log(x).mean(0), 1e-11, 1e-14)
    assert_allclose(fit.params["eta"].T, [*named.params.values()], 1e-7)


@pytest.mark.parametrize(
    "family", [plain.PlainGamma, plain.PlainBeta, plain.PlainNormal, ef.Gamma, ef.Beta, ef.Normal]
)
def test_constant_data_never_converge(family, rng):
    x = np.ones((50, 1)) * draw_log_uniform(rng, 1e-6, 0.999)
    with pytest.warns(ef.FitWarning):
        assert np.all(ef.fit(family, x).status == ef.Status.NO_MLE)


def test_limits_are_found_without_hints():
    fit = ef.fit(plain.PlainPoisson, [[0, 10**12], [0, 3 * 10**12]])
    assert fit.status.tolist() == [ef.Status.BOUNDARY, ef.Status.CONVERGED]
    assert_allclose(fit.params["eta"], [-np.inf, np.log(2e12)])
    assert fit.log_likelihood[0] == 0
    assert [end[0] for end in fit.confint()["eta"]] == [-np.inf, np.inf]


@pytest.mark.slow
def test_redundant_statistics_are_fitted(rng):
    rolls = np.array([[0, 1, 2, 3, 4, 5, 5, 5], [0, 0, 1, 1, 2, 2, 3, 3]]).T
    fit = ef.fit(plain.PlainDie, rolls)
    assert fit.status.tolist() == [ef.Status.CONVERGED, ef.Status.BOUNDARY]
    assert_allclose(
        8 * fit.dist.expectation(), [[1, 1, 1, 1, 1, 3], [2, 2, 2, 2, 0, 0]], atol=1e-11
    )
    assert_allclose(fit.aic, 10 - 2 * fit.log_likelihood)
    x = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 2)) + 5
    assert_allclose(ef.fit(plain.PlainGaussian, x).dist.covariance(), np.cov(x.T, bias=True), 1e-9)


@pytest.mark.slow
def test_long_dirichlet_without_hints_matches_the_catalogue(rng):
    x = rng.dirichlet(draw_log_uniform(rng, 0.1, 100, 400), 60)
    fit, built_in = ef.fit(plain.PlainDirichlet, x), ef.fit(ef.Dirichlet, x)
    assert fit.converged
    assert_allclose(fit.params["eta"] + 1, built_in.params["concentration"], 1e-9)
    assert_allclose(fit.stderr["eta"], built_in.stderr["concentration"], 1e-7)


def test_named_parameters_are_fitted_without_a_start_hint(rng):
    family = ef.Family(
        plain.PlainNormal.spec.log_partition,
        lambda x: (x, x**2),
        parameters={"mean": ef.support.real, "variance": ef.support.positive},
        to_natural=lambda mean, variance: (mean / variance, -0.5 / variance),
        to_parameters=lambda eta: (-0.5 * eta[0] / eta[1], -0.5 / eta[1]),
    )
    x = draw_log_uniform(rng, 1e-6, 1e6) * (
        rng.normal(size=(50, 500)) + draw_log_uniform(rng, 0.1, 100)
    )
    assert_allclose([*ef.fit(family, x).params.values()], [x.mean(0), x.var(0)], 1e-9)


def test_fit_is_differentiable_in_a_closed_over_value(dtype):
    x = np.array([0.5, 1.0, 2.5])

    def fit_eta(power):
        weibull = ef.Family(
            lambda eta: -jnp.log(-eta), lambda x: x**power, support=ef.support.positive
        )
        return ef.fit(weibull, x).params["eta"]

    assert_allclose(jax.grad(fit_eta)(2.0), (x**2 * np.log(x)).mean() / (x**2).mean() ** 2, 1e-6)


def test_an_invalid_eta_with_a_finite_gammaln_is_refused():
    with pytest.raises(ValueError, match="natural domain"):
        plain.PlainGamma.from_natural((-1.5, -1.0))


def test_log_partition_for_symmetric_matrices_gives_the_variance():
    assert_allclose(WISHART((-0.5 * np.eye(2), 1.0)).variance(), stats.wishart(5, np.eye(2)).var())


@pytest.mark.slow
def test_entropy_of_widely_dispersed_counts_matches_a_direct_sum():
    r, p = np.array([[1.0], [3.0], [5.0], [40.0]]), np.array([0.05, 1e-3, 1e-4])
    family = ef.Family(
        lambda eta, r: -r * jnp.log(-jnp.expm1(eta)),
        lambda x: x,
        lambda x, r: gammaln(x + r) - gammaln(x + 1) - gammaln(r),
        ef.support.counts,
        parameters={"r": ef.support.positive},
        constants=["r"],
    )
    expected = special.entr(stats.nbinom.pmf(np.arange(10**6)[:, None, None], r, p)).sum(0)
    assert_allclose(family(r, np.log1p(-p)).entropy(), expected, 1e-9)


@pytest.mark.slow
def test_fit_converges_in_parameters_where_the_likelihood_is_not_concave(rng):
    family = ef.Family(
        lambda eta: jnp.log(2 * jnp.pi * i0e(jnp.linalg.norm(eta))) + jnp.linalg.norm(eta),
        lambda x: jnp.array([jnp.cos(x), jnp.sin(x)]),
        support=ef.support.circle,
        parameters={"loc": ef.support.real, "kappa": ef.support.positive},
        to_natural=lambda loc, kappa: kappa * jnp.array([jnp.cos(loc), jnp.sin(loc)]),
        to_parameters=lambda eta: (jnp.arctan2(eta[1], eta[0]), jnp.linalg.norm(eta)),
    )
    x = rng.vonmises(np.linspace(-3, 3, 7), 5.0, (100, 7))
    expected = np.array([stats.vonmises.fit(column, fscale=1)[1::-1] for column in x.T])
    assert_allclose([*ef.fit(family, x).params.values()], expected.T, 1e-8)


def test_boundary_estimate_is_found_without_a_start_hint():
    geometric = ef.Family(
        lambda eta: -jnp.log1p(-jnp.exp(eta)),
        lambda x: x,
        support=ef.support.counts,
        parameters={"p": ef.support.unit_interval},
        to_natural=lambda p: jnp.log1p(-p),
        to_parameters=lambda eta: -jnp.expm1(eta),
    )
    fit = ef.fit(geometric, [[0, 1], [0, 5]])
    assert fit.status.tolist() == [ef.Status.BOUNDARY, ef.Status.CONVERGED]
    assert_allclose(fit.params["p"], [1, 0.25], 1e-13)


def test_fit_handles_statistics_beyond_the_range_of_float32(dtype):
    weibull = ef.Family(
        lambda eta: -jnp.log(-eta),
        lambda x: x**10,
        support=ef.support.positive,
        parameters={"scale": ef.support.positive},
        to_natural=lambda scale: -(scale**-10),
        to_parameters=lambda eta: (-eta) ** -0.1,
    )
    x = jnp.array([[1.0], [1.2], [0.7]]) * jnp.array([3e-5, 3e4])
    value, gradient = jax.vmap(jax.value_and_grad(lambda x: ef.fit(weibull, x).params["scale"]), 1)(
        x
    )
    expected = (np.asarray(x, float) ** 10).mean(0) ** 0.1
    assert_allclose(value, expected, 1e-6)
    assert_allclose(gradient, (x / expected).T ** 9 / 3, 1e-5)


def test_a_concave_log_partition_never_converges():
    wrong = ef.Family(lambda eta: jnp.log(-eta), lambda x: x, support=ef.support.positive)
    with pytest.warns(ef.FitWarning, match="check any family"):
        assert np.isnan(ef.fit(wrong, [1.0, 2.0]).params["eta"])


def test_unattainable_expectation_gives_nan():
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        d = ef.Normal.from_expectation(([1.0, 2.0], [5.0, 3.0]))
    assert_allclose(d.scale, [2, np.nan])


def test_fixed_parameters_give_the_textbook_estimates(rng):
    x = rng.gamma(3.0, size=40)
    shapes = np.array([0.5, 3.0, 1e4])
    fit = ef.fit(ef.Gamma.given(concentration=shapes), x)
    assert_allclose(fit.params["rate"], shapes / x.mean(), 1e-12)
    assert_allclose(fit.stderr["rate"], np.sqrt(shapes / 40) / x.mean(), 1e-12)
    assert_allclose(fit.dist.concentration, shapes)
    assert_allclose(
        ef.fit(ef.Normal.given(loc=-1.0), x).params["scale"] ** 2, np.mean((x + 1) ** 2), 1e-12
    )
    fit = ef.fit(ef.Normal.given(scale=2.0), [2.5] * 4)
    assert_allclose([fit.params["loc"], fit.stderr["loc"]], [2.5, 1])


@pytest.mark.slow
def test_gaussian_with_one_fixed_parameter_gives_the_textbook_estimate(rng):
    x, loc, sigma = rng.normal(size=(3, 3)), np.array([1.0, 2.0, 3.0]), np.eye(3) + 1
    fit = ef.fit(ef.MultivariateNormal.given(loc=loc), x)
    expected = (x - loc).T @ (x - loc) / 3
    assert_allclose(fit.params["covariance_matrix"], expected, 1e-9)
    assert_allclose(
        3 * fit.stderr["covariance_matrix"] ** 2,
        np.outer(*[np.diag(expected)] * 2) + expected**2,
        1e-9,
    )
    fit = ef.fit(ef.MultivariateNormal.given(covariance_matrix=sigma), x[:2])
    assert_allclose([fit.params["loc"], fit.stderr["loc"]], [x[:2].mean(0), np.ones(3)], 1e-12)


def test_a_restricted_family_has_its_own_natural_coordinates():
    d = ef.Normal.given(scale=2.0)(loc=6.0)
    assert_allclose([d.natural(), d.expectation(), d.fisher_information()[0, 0]], [1.5, 6, 4])
    assert_allclose(ef.kl_divergence(d, ef.Normal(8.0, 2.0)), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (plain.Rayleigh, -0.3),
        (plain.PlainBeta, [2.0, 3.0]),
        (plain.PlainDie, np.arange(6.0) / 3),
        (ef.Normal.given(loc=2.0), -0.3),
        (ef.Gamma.given(rate=2.0), 3.0),
        (
            ef.Family(
                lambda eta: jnp.log(2 * jnp.pi * jax.scipy.special.i0(eta)),
                jnp.cos,
                support=ef.support.circle,
            ),
            -4.0,
        ),
        (
            ef.Family(
                lambda eta: jnp.log(4 * jnp.pi * jnp.sinh(eta) / eta),
                lambda x: x[0],
                support=ef.support.sphere,
                dimension="length",
            ).given(length=3),
            2.0,
        ),
        (
            ef.Family(
                lambda eta: -jnp.log(-jnp.expm1(eta)), lambda x: x, support=ef.support.counts
            ),
            -1e-4,
        ),
        (ISING, np.full((3, 3), 0.1)),
        (WISHART, (-0.5 * np.eye(2), 1.0)),
        (ef.Exponential, ef.Exponential(2.0)),
    ],
)
def test_check_family_accepts_a_correct_family(family, eta):
    ef.testing.check_family(family, eta)


def create_exponential(**changes):
    arguments = {
        "log_partition": lambda eta: -jnp.log(-eta),
        "sufficient_statistic": lambda x: x,
        "support": ef.support.positive,
        "parameters": {"rate": ef.support.positive},
        "to_natural": lambda rate: -rate,
        "to_parameters": lambda eta: -eta,
    }
    return ef.Family(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_base_measure": lambda x: 0.001}, "integrate to 1"),
        ({"log_partition": lambda eta: -2 * jnp.log(-eta)}, "mean of T"),
        ({"log_partition": lambda eta: -jnp.log(-eta) + (eta + 1) ** 2}, "covariance of T"),
        ({"to_parameters": lambda eta: -2 * eta}, "invert to_parameters"),
        ({"to_natural": lambda rate: -rate[None]}, "shapes of T"),
        ({"inner": lambda eta, x: 2 * eta * x}, "inner"),
        ({"start": lambda mean: -mean}, "from_expectation"),
        (
            {"sampler": lambda key, shape, rate: jax.random.exponential(key, shape) / rate * 1.1},
            "draws' mean",
        ),
    ],
)
def test_check_family_rejects_an_inconsistent_family(changes, message):
    with pytest.raises(AssertionError, match=message):
        ef.testing.check_family(create_exponential(**changes), -1.0)


def test_incomplete_specifications_raise():
    with pytest.raises(ValueError, match="Named parameters need"):
        create_exponential(to_parameters=None)
    with pytest.raises(NotImplementedError, match="sampler"):
        plain.PlainDirichlet.from_natural([1.0, 2.0]).sample(jax.random.key(0))
    with pytest.raises(ValueError, match="must return a scalar"):
        ef.fit(ef.Family(jnp.exp, lambda x: jnp.stack([x, x * x])), [1.0, 2.0])
