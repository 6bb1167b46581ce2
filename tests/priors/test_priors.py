import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from tests.catalogue import PlainDie, PlainPoisson


@pytest.mark.slow
def test_every_form_of_one_prior_gives_the_same_fit(dtype):
    priors = [
        ef.Beta(2.0, 2.0),
        {"probs": ef.Beta(2.0, 2.0)},
        lambda params: jnp.log(params["probs"] * (1 - params["probs"])),
        numpyro.Beta(2.0, 2.0),
    ]
    for prior in priors:
        fit = ef.fit(ef.Bernoulli, [1, 1, 1], prior=prior)
        assert fit.converged
        expected = [0.8, np.sqrt(0.8 * 0.2 / 5), 3 * np.log(0.8)]
        assert_allclose(
            [fit.params["probs"], fit.stderr["probs"], fit.log_likelihood], expected, 1e-6
        )


@pytest.mark.slow
def test_batch_of_priors_reports_modes_on_the_boundary():
    a = np.array([0.5, 1.0, 1.001, 2.0, 1e6])
    heads = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 1]]).T[..., None]
    fit = ef.fit(ef.Bernoulli, heads, prior=ef.Beta(a, a))
    expected = np.clip((heads.sum(0) + a - 1) / (3 + 2 * a - 2), 0, 1)
    assert_allclose(fit.params["probs"], expected, 1e-11)
    assert np.array_equal(
        fit.status, np.where(expected % 1 == 0, ef.Status.BOUNDARY, ef.Status.CONVERGED)
    )


def test_gamma_prior_on_a_rate_gives_the_closed_form_mode():
    prior = ef.Gamma([1.0, 3.0], 2.0)
    assert_allclose(ef.fit(ef.Poisson, [0, 0, 0], prior=prior).params["rate"], [0, 2 / 5], 1e-12)
    assert_allclose(ef.fit(ef.Poisson, [], prior=prior).params["rate"], [0, 1], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [4, 3000])
def test_dirichlet_prior_gives_the_closed_form_mode_and_stderr(classes):
    x, alpha = [0, 0, 1, 0, 1], np.resize([2.0, 1.0, 0.5, 4.0], classes)
    fit = ef.fit(ef.Categorical.given(num_categories=classes), x, prior=ef.Dirichlet(alpha))
    counts = np.maximum(np.bincount(x, minlength=classes) + alpha - 1, 0)
    expected = counts / counts.sum()
    assert_allclose(fit.params["probs"], expected, 1e-11)
    assert_allclose(fit.stderr["probs"], np.sqrt(expected * (1 - expected) / counts.sum()), 1e-9)


@pytest.mark.parametrize(
    ("family", "prior"),
    [
        (ef.Categorical.given(num_categories=3), ef.Dirichlet(np.ones(3))),
        (ef.Bernoulli, ef.Beta(1.0, 1.0)),
        (ef.Poisson, lambda params: 0.0),
    ],
)
def test_flat_prior_without_data_has_no_estimate(family, prior):
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ef.fit(family, [], prior=prior)


def test_prior_that_is_infinite_on_the_boundary_gives_a_boundary_estimate():
    jeffreys = ef.Beta(0.5, 0.5)
    fit = ef.fit(ef.Bernoulli, [0, 1], weights=[1, 0.2], prior=jeffreys)
    assert (fit.params["probs"], fit.status) == (0, ef.Status.BOUNDARY)
    upper = ef.fit(ef.Bernoulli, [0] * 10, prior=jeffreys).confint()["probs"][1]
    assert_allclose(upper, -np.expm1(-stats.chi2(1).ppf(0.95) / 20), 1e-6)


def test_fit_converges_from_a_start_with_no_curvature():
    assert_allclose(ef.fit(ef.Poisson, [0, 0, 0], prior=ef.Normal(5.0, 1.0)).params["rate"], 2)


@pytest.mark.slow
def test_fit_selects_the_higher_mode_when_prior_and_data_disagree():
    x, widths = np.array([99.0, 100, 101] * 10), np.array([5.0, 50.0])
    fit = ef.fit(ef.Normal, x, prior={"loc": ef.Normal(0.0, widths)})
    grid = np.linspace(0, 101, 101_001)[:, None]
    profile = -15 * np.log(x.var() + (100 - grid) ** 2) - (grid / widths) ** 2 / 2
    assert_allclose(fit.params["loc"], grid[profile.argmax(0), 0], atol=1e-3)
    fit = ef.fit(ef.MultivariateNormal, x[:, None], prior={"loc": ef.Normal(0.0, 5.0)})
    assert_allclose(fit.params["loc"], grid[profile[:, 0].argmax()], atol=1e-3)


@pytest.mark.slow
def test_a_prior_determines_redundant_entries():
    counts = np.array([4, 1, 1, 0, 2, 1])
    eta = ef.fit(PlainDie, np.repeat(np.arange(6), counts), prior=ef.Normal(0.0, 1.0)).params["eta"]
    assert_allclose(counts - 9 * jax.nn.softmax(eta), eta, atol=1e-12)
    with pytest.raises(ValueError, match="up to a constant"):
        ef.fit(ef.Categorical, [0, 1], prior={"logits": ef.Normal(0.0, 1.0)})


@pytest.mark.slow
def test_priors_on_two_parameters_are_accurate_at_a_large_location(rng):
    x = 1e6 + 3 * rng.normal(size=8)
    fit = ef.fit(ef.Normal, x, prior={"loc": ef.Normal(1e6 + 4, 2.0), "scale": ef.Gamma(3.0, 2.0)})
    z = x - 1e6

    def compute_score(p):
        m, s = p
        return [(z - m).sum() / s**2 + (4 - m) / 4, ((z - m) ** 2).sum() / s**3 - 6 / s - 2]

    expected = optimize.fsolve(compute_score, [0, 2], xtol=1e-13)
    assert_allclose([fit.params["loc"] - 1e6, fit.params["scale"]], expected, 1e-8)
    assert_allclose(
        fit.covariance, np.linalg.inv(-optimize.approx_fprime(expected, compute_score)), 1e-5
    )


def test_prior_gives_an_estimate_for_constant_data():
    fit = ef.fit(ef.Gamma, [2.5] * 4, prior={"concentration": ef.Gamma(2.0, 1.0)})

    def compute_loss(a):
        return -4 * stats.gamma.logpdf(2.5, a, scale=2.5 / a) - stats.gamma.logpdf(a, 2)

    assert_allclose(
        fit.params["concentration"],
        optimize.minimize_scalar(compute_loss, (1, 5), tol=1e-12).x,
        1e-6,
    )


@pytest.mark.slow
def test_normal_prior_on_a_mean_vector_matches_closed_form(rng):
    x, sigma = rng.normal(size=(5, 6)), np.eye(6) + 0.5
    family = ef.MultivariateNormal.given(covariance_matrix=sigma)
    posterior = np.linalg.inv(5 * np.linalg.inv(sigma) + np.eye(6) / 4)
    for prior in (ef.Normal(0.0, 2.0), ef.MultivariateNormal(np.zeros(6), 4 * np.eye(6))):
        fit = ef.fit(family, x, prior=prior)
        assert_allclose(fit.params["loc"], posterior @ np.linalg.solve(sigma, x.sum(0)), 1e-10)
        assert_allclose(fit.stderr["loc"], np.sqrt(np.diag(posterior)), 1e-10)


@pytest.mark.slow
def test_function_prior_regularizes_a_singular_covariance(rng):
    x = rng.normal(size=(2, 3))

    def compute_log_prior(params):
        sigma = params["covariance_matrix"]
        return -4.5 * jnp.linalg.slogdet(sigma)[1] - 0.5 * jnp.trace(jnp.linalg.inv(sigma))

    fit = ef.fit(ef.MultivariateNormal, x, prior=compute_log_prior)
    assert_allclose(
        fit.params["covariance_matrix"], (2 * np.cov(x.T, bias=True) + np.eye(3)) / 11, 1e-9
    )


def test_priors_on_natural_parameters_solve_the_score_equation():
    expected = optimize.brentq(lambda z: 3 / (1 + np.exp(z)) - z, 0, 3)
    fit = ef.fit(ef.Bernoulli, [1, 1, 1], prior={"logits": ef.Normal(0.0, 1.0)})
    assert_allclose(fit.dist.logits, expected, 1e-10)
    expected = optimize.brentq(lambda z: 2 * np.exp(z) + z, -3, 0)
    assert_allclose(
        ef.fit(PlainPoisson, [0, 0], prior=ef.Normal(0.0, 1.0)).params["eta"], expected, 1e-10
    )


def test_fit_converges_when_the_prior_excludes_the_mle():
    fit = ef.fit(ef.Poisson, [5, 7], prior=ef.Beta(2.0, 2.0))
    assert_allclose(
        fit.params["rate"], optimize.brentq(lambda r: 13 / r - 2 - 1 / (1 - r), 0.1, 0.999)
    )


def test_fit_converges_when_the_prior_excludes_the_sample_mean():
    fit = ef.fit(ef.Normal.given(scale=1.0), [30.0, 31.0], prior=ef.Beta(2.0, 2.0))
    expected = optimize.brentq(lambda m: 61 - 2 * m + 1 / m - 1 / (1 - m), 0.1, 0.9999)
    assert_allclose(fit.params["loc"], expected)


@pytest.mark.slow
def test_function_prior_reads_the_current_value_of_a_captured_variable():
    state = {}

    def compute_log_prior(params):
        return -state["penalty"] * params["rate"]

    for state["penalty"] in (1.0, 3.0, np.array(5.0), np.array(7.0)):
        assert_allclose(
            ef.fit(ef.Poisson, [4], prior=compute_log_prior).params["rate"],
            4 / (1 + state["penalty"]),
        )


def test_invalid_prior_under_jit_gives_invalid_data_status():
    fit = jax.jit(lambda a: ef.fit(ef.Poisson, [4], prior=ef.Gamma(a, 1.0)))(jnp.array([-1.0, 1.0]))
    assert fit.status.tolist() == [ef.Status.INVALID_DATA, ef.Status.CONVERGED]


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (ef.Gamma(1.0, 1.0), "say which one"),
        ({"scale": ef.Gamma(1.0, 1.0)}, "estimates concentration, rate"),
        ({"rate": ef.Dirichlet([1.0, 1.0])}, "has shape"),
        ({"rate": ef.Poisson(1.0)}, "continuous"),
        ({"rate": 2.0}, "must be a distribution"),
        (ef.Gamma, "prior must be"),
        (lambda params: params["rate"] * jnp.ones(2), "one log-density"),
    ],
)
def test_invalid_priors_raise(prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.fit(ef.Gamma, [1.0, 2.0], prior=prior)


@pytest.mark.slow
def test_a_laplace_prior_soft_thresholds_a_mean():
    x = np.array([[-3.0], [0.2], [0.9], [4.0]]) + np.array([-1.0, 0.0, 1.0])

    def compute_estimate(x, center):
        fit = ef.fit(ef.Normal.given(scale=1.0), x, axis=1, prior=ef.Laplace(center, 0.5))
        return fit.params["loc"], fit

    (by_data, by_centre), fit = jax.jacobian(compute_estimate, (0, 1), has_aux=True)(x, 0.3)
    assert fit.converged.all()
    assert fit.params["loc"][1:3].tolist() == [0.3, 0.3]
    assert_allclose(fit.params["loc"][::3], [-3 + 2 / 3, 4 - 2 / 3], 1e-13)
    assert_allclose([by_data.sum((1, 2)), by_centre], [[1, 0, 0, 1], [0, 1, 1, 0]], 0, 1e-12)


@pytest.mark.slow
def test_laplace_prior_reaches_its_breakpoint_in_any_coordinates(rng):
    heads = np.arange(10) < np.array([[6], [9], [10]])
    fit = ef.fit(ef.Bernoulli, heads, axis=1, prior={"logits": ef.Laplace(0.0, 0.5)})
    assert fit.converged.all() and fit.params["probs"][0] == 0.5
    assert_allclose(fit.params["probs"][1:], [0.7, 0.8], 1e-12)
    x = rng.gamma(2.1, 1.0, 40)
    fit = ef.fit(ef.Gamma, x, prior={"concentration": ef.Laplace(2.0, 0.05)})
    assert fit.converged and fit.params["concentration"] == 2
    assert_allclose(fit.params["rate"], 2 / x.mean(), 1e-12)
    x = rng.normal(size=(50, 3)) @ np.tri(3) + [0, 5, 0]
    fit = ef.fit(ef.MultivariateNormal, x, prior={"loc": ef.Laplace(0.0, 0.1)})
    loc, sigma = fit.params.values()
    score = np.linalg.solve(sigma, (x - loc).sum(0))
    assert fit.converged and 0 < (loc == 0).sum() < 3
    assert_allclose(np.where(loc == 0, np.maximum(np.abs(score), 10), score * np.sign(loc)), 10)
