import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import expfam_jax as ef

KEY = jax.random.key(0)
COUNTS, REALS = np.array([1, 0, 3, 1]), np.array([0.7, 2.2, 1.1, 0.4])
BETA, GAMMA = (ef.Beta(2.0, 3.0), stats.beta(2, 3)), (ef.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5))
# The family, the data, SciPy's distribution at θ, the prior, and its SciPy equivalent.
SCALAR = {
    "Bernoulli": (ef.Bernoulli, COUNTS > 0, stats.bernoulli, *BETA),
    "Binomial": (ef.Binomial.given(total_count=5), COUNTS, lambda p: stats.binom(5, p), *BETA),
    "Geometric": (ef.Geometric, COUNTS, lambda p: stats.geom(p, -1), *BETA),
    "Poisson": (ef.Poisson, COUNTS, stats.poisson, *GAMMA),
    "Exponential": (ef.Exponential, REALS, lambda r: stats.expon(0, 1 / r), *GAMMA),
    "Gamma": (
        ef.Gamma.given(concentration=2.5),
        REALS,
        lambda r: stats.gamma(2.5, 0, 1 / r),
        *GAMMA,
    ),
    "mean": (
        ef.Normal.given(scale=2.0),
        REALS,
        lambda m: stats.norm(m, 2),
        ef.Normal(3.0, 0.5),
        stats.norm(3, 0.5),
    ),
    "variance": (
        ef.Normal.given(loc=0.5),
        REALS,
        lambda v: stats.norm(0.5, v**0.5),
        ef.InverseGamma(3.0, 2.0),
        stats.invgamma(3, scale=2),
    ),
    "LogNormal": (
        ef.LogNormal.given(scale=0.5),
        REALS,
        lambda m: stats.lognorm(0.5, scale=np.exp(m)),
        ef.Normal(0.0, 1.0),
        stats.norm(),
    ),
}


def compute_density(reference, x):
    return reference.pmf(x) if hasattr(reference.dist, "pmf") else reference.pdf(x)


def create_legendre_rule(low, high, count=400):
    roots, weights = special.roots_legendre(count)
    return low + (high - low) * (roots + 1) / 2, weights * (high - low) / 2


@pytest.mark.slow
@pytest.mark.parametrize("pair", SCALAR)
def test_scalar_pairs_agree_with_integration(pair):
    family, x, reference, prior, reference_prior = SCALAR[pair]
    if pair == "variance":
        logs, weights = create_legendre_rule(-5, 12)
        theta, weights = np.exp(logs), weights * np.exp(logs)
    else:
        theta, weights = create_legendre_rule(
            reference_prior.ppf(1e-20), reference_prior.isf(1e-20)
        )
    joint = (
        weights
        * reference_prior.pdf(theta)
        * compute_density(reference(theta), 1 * x[:, None]).prod(0)
    )
    post, probabilities = ef.posterior(family, x, prior=prior), joint / joint.sum()
    predictive = post.predictive()
    assert post.exact and post.dist.family == prior.family
    assert_allclose(post.log_evidence, np.log(joint.sum()), 1e-10)
    assert_allclose(post.dist.mean(), probabilities @ theta, 1e-10)
    assert_allclose(
        predictive.log_prob([1, np.inf]),
        [np.log(probabilities @ compute_density(reference(theta), 1)), -np.inf],
        1e-10,
    )
    assert_allclose(predictive.mean(), probabilities @ reference(theta).mean(), 1e-10)


@pytest.mark.slow
def test_normal_inverse_wishart_batch_update_equals_sequential_updates(dtype):
    rows = np.array([[1, 2], [3, 0], [2, 4]])
    prior = ef.NormalInverseWishart([0.0, 0.0], 1.0, 4.0, [[2.0, 1.0], [1.0, 2.0]])
    batch, step, evidence = ef.posterior(ef.MultivariateNormal, rows, prior=prior), prior, 0
    tolerance = 1e-5 if dtype is np.float32 else 1e-12
    for row in rows[::-1]:
        loc, kappa, df, scale = (np.asarray(v, float) for v in step.params.values())
        student = stats.multivariate_t(loc, scale * (kappa + 1) / (kappa * (df - 1)), df - 1)
        post = ef.posterior(ef.MultivariateNormal, [row], prior=step)
        assert_allclose(post.log_evidence, student.logpdf(row), tolerance)
        step, evidence = post.dist, evidence + post.log_evidence
    assert_allclose(batch.log_evidence, evidence, tolerance)
    for dist in (batch.dist, step):
        for actual, expected in zip(
            dist.params.values(), ([1.5, 1.5], 4, 7, [[7, 2], [2, 13]]), strict=True
        ):
            assert actual.dtype == dtype
            assert_allclose(actual, expected, tolerance)


@pytest.mark.slow
def test_normal_inverse_gamma_update_is_accurate_far_from_zero():
    x, prior = 1e9 + np.array([0.0, 1.0, 2.0]), ef.NormalInverseGamma(1e9, 1.0, 2.0, 2.0)
    post = ef.posterior(ef.Normal, x, prior=prior)
    assert_allclose([*post.dist.params.values()], [1e9 + 0.75, 4, 3.5, 3.375], 1e-14)
    marginal = stats.multivariate_t(np.zeros(3), np.eye(3) + 1, 4)
    assert_allclose(post.log_evidence, marginal.logpdf(x - 1e9), 1e-13)
    student = stats.t(7, 0.75, np.sqrt(3.375 * 5 / (3.5 * 4)))
    assert_allclose(post.predictive().log_prob(1e9 + 2), student.logpdf(2), 1e-13)
    assert stats.kstest(post.predictive().sample(KEY, 20_000) - 1e9, student.cdf).pvalue > 1e-3
    # The mode in (loc, scale), where the density gains a factor 2·scale.
    assert_allclose(ef.fit(ef.Normal, x, prior=prior).params["scale"], np.sqrt(6.75 / 9), 1e-7)


@pytest.mark.slow
def test_vector_pairs_match_scipy_marginals(rng):
    alpha, counts = np.array([1.0, 2.0, 0.5, 4.0]), np.array([[2, 0, 3, 0], [1, 1, 1, 2]])
    post = ef.posterior(ef.Categorical, [0, 2, 2], prior=ef.Dirichlet(alpha))
    assert_allclose(post.dist.concentration, [2, 2, 2.5, 4])
    assert_allclose(post.predictive().log_prob(np.arange(4)), np.log([2, 2, 2.5, 4]) - np.log(10.5))
    post = ef.posterior(ef.Multinomial, counts, prior=ef.Dirichlet(alpha))
    steps = stats.dirichlet_multinomial.logpmf(counts, [alpha, alpha + counts[0]], 5)
    assert_allclose(post.log_evidence, steps.sum(), 1e-12)

    x, noise, spread = rng.normal(size=(3, 2)), np.array([[2, 1], [1, 3.0]]), np.diag([4.0, 0.5])
    family = ef.MultivariateNormal.given(covariance_matrix=noise)
    post = ef.posterior(family, x, prior=ef.MultivariateNormal([1.0, 0.0], spread))
    joint = stats.multivariate_normal(
        [1, 0] * 3, np.kron(np.eye(3), noise) + np.kron(np.ones((3, 3)), spread)
    )
    assert_allclose(post.log_evidence, joint.logpdf(x.ravel()), 1e-12)
    family = ef.MultivariateNormal.given(loc=[1.0, 0.0])
    post = ef.posterior(family, x[:1], prior=ef.InverseWishart(5.0, noise))
    assert_allclose(
        post.log_evidence, stats.multivariate_t([1, 0], noise / 4, 4).logpdf(x[0]), 1e-12
    )


def test_a_prior_that_outweighs_the_data_keeps_its_digits():
    post = ef.posterior(ef.Bernoulli, [1], prior=ef.Beta(1e12, 3e12))
    assert_allclose(post.log_evidence, np.log(0.25), 1e-10)


def test_invalid_element_has_its_own_status_and_leaves_gradients_finite():
    x = np.array([[3.0, 1.0], [1.0, -1.0], [np.nan, 0.0]])

    def compute_evidence(shape, x):
        post = ef.posterior(
            ef.Poisson, x, where=~jnp.isnan(x), prior={"rate": ef.Gamma(shape, 1.0)}
        )
        return post.log_evidence[0], post.status

    slope, status = jax.jit(jax.grad(compute_evidence, has_aux=True))(2.0, x)
    assert status.tolist() == [ef.Status.CONVERGED, ef.Status.INVALID_DATA]
    assert_allclose(slope, special.digamma(6) - special.digamma(2) - np.log(3), 1e-12)
    with pytest.raises(ValueError, match=r"-1. at index \(1, 1\) is outside"):
        ef.posterior(ef.Poisson, x[:2], prior=ef.Gamma(2.0, 1.0))
    with pytest.raises(ValueError, match=r'ef.Gamma or ef.conjugate_prior.*method="laplace"'):
        ef.posterior(ef.Poisson, [1], prior=ef.LogNormal(0.0, 1.0))


@pytest.mark.parametrize("kind", ["named", "conjugate_prior", "laplace"])
def test_indexing_selects_groups_of_every_kind_of_posterior(kind):
    prior = ef.conjugate_prior(ef.Poisson, 3.0, 2.0) if kind == "conjugate_prior" else GAMMA[0]
    method = "laplace" if kind == "laplace" else "exact"
    post = ef.posterior(ef.Poisson, COUNTS, groups=list("abcb"), prior=prior, method=method)
    rest, last = post[1:], post[-1]
    assert rest.groups.tolist() == ["b", "c"] and last.groups is None
    assert post.exact or rest.fit.groups.tolist() == ["b", "c"]
    assert last.dist.batch_shape == last.predictive().batch_shape == ()
    # The last group holds one count of 3.
    if kind == "conjugate_prior":
        assert (last.dist.chi, last.dist.nu) == (6, 3)
    else:
        assert_allclose(last.dist.mean(), 2 if post.exact else 5 / 3)
        assert last.log_evidence == post.log_evidence[2]


@pytest.mark.slow
def test_conjugate_prior_in_one_dimension_matches_quadrature():
    """For a Rayleigh, −η has a Gamma prior, whose density is positive on the boundary."""
    family = ef.Family(lambda eta: -jnp.log(-2 * eta), jnp.square, jnp.log, ef.support.positive)
    post = ef.posterior(family, REALS, prior=ef.conjugate_prior(family, 3.0, 0.5))
    reference_prior = stats.gamma(5.5, scale=1 / (3 + REALS @ REALS))
    rate, weights = create_legendre_rule(0, 12)
    reference = stats.rayleigh(scale=(2 * rate) ** -0.5)
    joint = (
        weights * stats.gamma(1.5, scale=1 / 3).pdf(rate) * reference.pdf(REALS[:, None]).prod(0)
    )
    assert_allclose(post.log_evidence, np.log(joint.sum()), 1e-10)
    assert_allclose(post.dist.mode().eta, -4.5 / (3 + REALS @ REALS), 1e-12)
    assert_allclose(post.dist.log_prob([-0.4, 0.4]), [reference_prior.logpdf(0.4), -np.inf], 1e-10)
    assert_allclose(
        post.predictive().log_prob(1.5), np.log(joint @ reference.pdf(1.5) / joint.sum()), 1e-10
    )
    assert stats.kstest(-post.dist.sample(KEY, 2000), reference_prior.cdf).pvalue > 1e-3


@pytest.mark.slow
def test_conjugate_prior_in_two_dimensions_matches_quadrature():
    """With the rate integrated out by hand, the Gamma's leaves one dimension for SciPy."""

    def compute_log_normalizer(logs, total, nu):
        def compute_integrand(a):
            rest = special.gammaln(nu * a + 1) - (nu * a + 1) * np.log(total)
            return np.exp(a * logs - nu * special.gammaln(a) + rest)

        return np.log(integrate.quad(compute_integrand, 0, np.inf, epsabs=0, epsrel=1e-12)[0])

    post = ef.posterior(ef.Gamma, REALS, prior=ef.conjugate_prior(ef.Gamma, (0.0, 1.5), 1.0))
    logs = np.log(REALS).sum()
    expected = (
        compute_log_normalizer(logs, 1.5 + REALS.sum(), 5)
        - compute_log_normalizer(0, 1.5, 1)
        - logs
    )
    assert_allclose(post.log_evidence, expected, 1e-9)
    with pytest.raises(ValueError, match="no normaliser"):
        ef.conjugate_prior(ef.Gamma, (1.0, 1.5), 1.0).log_normalizer()
    with pytest.raises(ValueError, match="the limit is 2"):
        ef.conjugate_prior(ef.Dirichlet, -np.ones(3) * 2, 1.0).log_normalizer()


@pytest.mark.slow
def test_conjugate_prior_with_a_fixed_parameter_matches_the_named_pair():
    family = ef.Normal.given(scale=2.0)
    named = ef.posterior(family, REALS, prior=ef.Normal(3.0, 1.0))
    assert_allclose(
        ef.posterior(family, REALS, prior=ef.conjugate_prior(family, 12.0, 4.0)).log_evidence,
        named.log_evidence,
        1e-10,
    )


@pytest.mark.slow
def test_laplace_approximation_is_near_the_integrated_posterior(rng):
    x = rng.poisson(4.0, 200)
    post = ef.posterior(ef.Poisson, x, prior=ef.LogNormal(0.0, 1.0), method="laplace")
    rate, weights = create_legendre_rule(2, 7)
    joint = weights * np.exp(
        stats.lognorm(1).logpdf(rate) + stats.poisson(rate).logpmf(x[:, None]).sum(0)
    )
    probabilities, predictive = joint / joint.sum(), post.predictive()
    assert not post.exact and "Laplace" in repr(post)
    assert_allclose(post.log_evidence, np.log(joint.sum()), 0, 1e-3)
    assert_allclose(post.dist.variance(), probabilities @ (rate - probabilities @ rate) ** 2, 1e-2)
    assert_allclose(
        np.exp(predictive.log_prob(3)), probabilities @ stats.poisson(rate).pmf(3), 2e-3
    )
    assert_allclose(
        [predictive.mean(), predictive.sample(KEY, 50_000).mean()], probabilities @ rate, 1e-2
    )


def test_laplace_predictive_near_a_boundary_matches_its_truncated_gaussian():
    post = ef.posterior(ef.Poisson, [0, 0, 0], prior=ef.Gamma(1.01, 1.0), method="laplace")
    inside = stats.truncnorm(-0.1, np.inf, 0.0025, 0.025)
    assert_allclose([post.dist.loc, post.dist.scale], [0.0025, 0.025], 1e-10)
    assert_allclose(post.predictive().mean(), inside.mean(), 0.1)


@pytest.mark.slow
def test_jeffreys_prior_matches_closed_form():
    fit = ef.fit(ef.Bernoulli, [1, 1, 0, 1], prior=ef.jeffreys_prior(ef.Bernoulli))
    assert_allclose(fit.params["probs"], 2.5 / 3, 1e-10)
    probs = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
    log_prior = ef.jeffreys_prior(ef.Categorical)
    assert_allclose(np.diff(log_prior({"probs": probs})), np.diff(-np.log(probs).sum(1) / 2), 1e-12)


@pytest.mark.slow
def test_indexed_conjugate_prior_posterior_keeps_its_evidence(dtype):
    """A Poisson's conjugate prior over η is a Gamma over its rate."""
    priors = ef.conjugate_prior(ef.Poisson, 3.0, 2.0), GAMMA[0]
    actual, expected = (
        ef.posterior(ef.Poisson, COUNTS, groups=list("abcb"), prior=prior)[1:] for prior in priors
    )
    tolerance = 1e-6 if dtype is np.float32 else 1e-10
    assert_allclose(actual.log_evidence, expected.log_evidence, tolerance)
    assert_allclose(actual.predictive().log_prob(2), expected.predictive().log_prob(2), tolerance)
