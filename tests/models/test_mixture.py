"""Mixtures against SciPy, scikit-learn and exact answers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import expfam_jax as ef

KEY, (IRIS, _) = jax.random.key(0), load_iris(return_X_y=True)
SIX = np.array([-1, 0, 1, 99, 100, 101.0])
NOTICES = np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1.0])


def fit_without_warnings(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ef.FitWarning)
        return ef.fit_mixture(KEY, *args, **options)


@pytest.mark.slow
def test_densities_tails_moments_and_draws_match_scipy():
    weights = np.array([[0.2, 0.8], [1.0, 0.0]])
    loc = np.array([-1.0, 3.0])
    x = np.array([[0.5], [40]])
    mixture, parts = ef.Mixture(weights, ef.Normal(loc, 2.0)), stats.norm(loc, 2)
    joint = weights * parts.pdf(x[..., None])
    assert_allclose(mixture.log_prob(x), np.log(joint.sum(-1)), 1e-13)
    assert_allclose(mixture.responsibilities(x), joint / joint.sum(-1, keepdims=True), 1e-12)
    assert_allclose(mixture.cdf(x), (weights * parts.cdf(x[..., None])).sum(-1), 1e-13)
    assert_allclose(
        mixture.log_survival(x), np.log((weights * parts.sf(x[..., None])).sum(-1)), 1e-12
    )
    assert_allclose([mixture.mean(), mixture.variance()], [[2.2, -1], [4 + 0.16 * 16, 4]])
    draws = mixture.sample(KEY, 4000)
    for i in range(2):
        assert stats.kstest(draws[:, i], mixture[i].cdf).pvalue > 0.01
    assert ef.Mixture([0.5, 0.5], ef.Poisson([1.0, 2.0])).log_prob(-1) == -np.inf


@pytest.mark.slow
def test_continuous_quantiles_invert_the_survival_function():
    weights, loc = np.array([[0.2, 0.8], [1.0, 0.0]]), np.array([-1.0, 3.0])
    q, parts = np.array([[1e-300], [0.1], [0.9], [0.0], [1.0]]), stats.norm(loc, 2)

    def compute_quantiles(loc):
        x = ef.Mixture(weights, ef.Normal(loc, 2.0)).inverse_survival(q)
        return x[1, 0], x

    gradient, x = jax.jit(jax.grad(compute_quantiles, has_aux=True))(loc)
    assert_allclose((weights * parts.sf(x[..., None])).sum(-1), np.tile(q, 2), 1e-11)
    assert (x[3] == np.inf).all() and (x[4] == -np.inf).all()
    densities = weights[0] * parts.pdf(x[1, 0])
    assert_allclose(gradient, densities / densities.sum(), 1e-10)


def test_discrete_quantiles_step_at_the_cdf_values():
    weights, probs, k = np.array([0.3, 0.7]), np.array([0.5, 0.1]), np.arange(30)
    mixture = ef.Mixture(weights, ef.Geometric(probs))
    steps = stats.geom(probs, -1).cdf(k[:, None]) @ weights
    actual = mixture.icdf(np.r_[steps, steps + 1e-9, 0, 1, np.nan])
    np.testing.assert_array_equal(actual, np.r_[k, k + 1, 0, np.inf, np.nan])
    with pytest.raises(ValueError, match=r"is 1\.5 at index 1"):
        mixture.icdf([0.5, 1.5])


@pytest.mark.slow
def test_missing_gaussian_entries_are_integrated_out():
    loc, sigma = np.array([[0.0, 1, 2], [3, 1, -2]]), np.eye(3) + 0.5
    mixture = ef.Mixture([0.3, 0.7], ef.MultivariateNormal(loc, sigma))
    assert_allclose(mixture.covariance(), sigma + 0.21 * np.outer(*[loc[0] - loc[1]] * 2))
    parts = [stats.multivariate_normal(m[::2], sigma[::2, ::2]).pdf([1, 0.5]) for m in loc]
    x = np.array([[1, np.nan, 0.5], [np.nan] * 3])
    assert_allclose(mixture.log_prob(x), [np.log(np.dot([0.3, 0.7], parts)), 0], 1e-13, 1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_plain_steps_match_scikit_learn(kind):
    weights, loc, full = np.array([0.2, 0.3, 0.5]), IRIS[[0, 60, 120]], kind == "full"
    spread = np.tile(np.eye(4), (3, 1, 1)) if full else np.ones((3, 4))
    family = ef.MultivariateNormal if full else ef.DiagonalNormal
    start = ef.Mixture(weights, family(loc, spread))
    reference = GaussianMixture(
        3,
        covariance_type=kind,
        tol=0,
        reg_covar=0,
        max_iter=7,
        weights_init=weights,
        means_init=loc,
        precisions_init=spread,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reference.fit(IRIS)
    fit = fit_without_warnings(family, IRIS, init=start, max_steps=7, accelerate=False)
    assert fit.status == ef.Status.NOT_CONVERGED and fit.steps == 7
    actual = list(fit.params.values())
    for estimate, expected in zip(
        [*actual[:2], actual[2] ** (2 - full)],
        (reference.weights_, reference.means_, reference.covariances_),
        strict=True,
    ):
        assert_allclose(estimate, expected, 1e-10)
    assert_allclose(fit.bic, reference.bic(IRIS), 1e-12)
    if not full:
        after, before = ef.em_step(start, IRIS)
        assert_allclose([before, after.log_prob(IRIS).sum()], fit.trace[:2], 1e-12)


@pytest.mark.slow
def test_the_best_regular_optimum_is_found_in_any_units():
    """The likeliest local maximum here has a spurious component of six points."""
    units = np.array([1e-8, 1, 1e8, 1])
    fit = ef.fit_mixture(KEY, ef.MultivariateNormal, IRIS * units + [0, 1e4, 0, 0], 3)
    assert fit.converged
    assert_allclose(fit.log_likelihood, -180.1854771313, 1e-10)
    assert np.diff(fit.trace).min() > -1e-9


@pytest.mark.slow
def test_slow_progress_does_not_end_the_search():
    """Plain EM takes thousands of steps on Hasselblad's death notices."""
    fit = ef.fit_mixture(KEY, ef.Poisson, np.arange(10), 2, weights=NOTICES)

    def compute_loss(u):
        masses = stats.poisson.pmf(np.arange(10)[:, None], u[1:]) @ [u[0], 1 - u[0]]
        return -NOTICES @ np.log(masses)

    assert fit.converged and fit.steps < 100
    assert_allclose(fit.log_likelihood, -1989.9458598830, 1e-12)
    actual = np.array([fit.params["weights"][0], *fit.params["rate"]])
    steps = 1e-4 * np.eye(3)
    hessian = [
        [
            compute_loss(actual + a + b)
            - compute_loss(actual + a - b)
            - compute_loss(actual - a + b)
            + compute_loss(actual - a - b)
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 4e-8)))
    assert_allclose([fit.stderr["weights"][0], *fit.stderr["rate"]], errors, 2e-3)
    low, high = fit.confint()["weights"]
    assert np.all((low > 0) & (low < fit.params["weights"]) & (high < 1))


@pytest.mark.slow
def test_offset_tiny_distant_and_degenerate_data_get_the_right_estimate_or_status(dtype):
    distant = np.r_[SIX[:3], 2.0**23 + SIX[:3]]
    x = np.c_[20000 + SIX, 1e-6 * SIX, distant, [0, 0, 0, 5, 5, 5], np.ones(6)].astype(dtype)
    with pytest.warns(ef.FitWarning, match="2 of 5 fits have status NO_MLE"):
        fit = ef.fit_mixture(KEY, ef.Normal, x, 2)
    tolerance = 1e-5 if dtype is np.float32 else 1e-11
    assert fit.status.tolist() == [0, 0, 0, 2, 2] and fit.log_likelihood.dtype == dtype
    assert_allclose(
        fit.log_likelihood[:3], [-11.45611895826, 71.43694438952, -11.45611895826], tolerance
    )
    assert_allclose(fit.params["scale"][:3:2] ** 2, 2 / 3, tolerance)
    assert_allclose(np.sort(fit[1].params["loc"]), [0, 1e-4], tolerance, 1e-12)


@pytest.mark.slow
def test_collapse_keeps_finite_parameters_and_a_prior_prevents_it():
    x = [-1.2, -0.7, -0.1, 0, 0.3, 0.8, 1.1, 40]
    fit = fit_without_warnings(ef.Normal, x, 2)
    assert fit.status == ef.Status.NO_MLE
    assert np.isfinite([*fit.params.values()]).all()
    fit = ef.fit_mixture(KEY, ef.Normal, x, 2, prior=ef.NormalInverseGamma(0.0, 1e-3, 1.0, 1.0))
    assert fit.converged
    # The mode in the scale, of one observation at 40.
    assert_allclose(fit.params["scale"][1] ** 2, (2 + 1600 * 1e-3 / 1.001) / 5, 1e-9)


@pytest.mark.slow
def test_components_that_share_a_centre_are_separated(rng):
    scales = np.array([0.01, 0.1, 1, 10])
    x = rng.normal(size=(300, 8)) * np.repeat(scales, 75)[:, None]
    truth = ef.Mixture(np.full(4, 0.25), ef.Normal(0.0, scales))
    assert np.all(ef.fit_mixture(KEY, ef.Normal, x, 4).log_likelihood > truth.log_prob(x).sum(0))


@pytest.mark.slow
def test_outliers_do_not_dominate_every_restart(rng):
    x = rng.standard_cauchy((150, 4)) + 10 * (np.arange(150) >= 100)[:, None]
    x[0] = 1e6
    fit = ef.fit_mixture(KEY, ef.StudentT.given(df=1.0), x, 2, restarts=3)
    assert_allclose(fit.params["loc"], [[0, 10]] * 4, 0, 1)


@pytest.mark.slow
def test_an_unidentified_mixture_has_infinite_errors():
    assert np.isinf(ef.fit_mixture(KEY, ef.Bernoulli, [0, 1, 1, 0, 1], 2).stderr["probs"]).all()


@pytest.mark.slow
def test_zero_rate_has_boundary_status():
    x = np.r_[np.zeros(50), np.random.default_rng(0).poisson(4, 60).clip(2)]
    fit = ef.fit_mixture(KEY, ef.Poisson, x, 2)
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - x[50:].mean(), 1, 9)
    assert fit.status == ef.Status.BOUNDARY
    assert_allclose(fit.params["rate"], [rate, 0], 1e-7)


RAYLEIGH = ef.Family(lambda eta: -jnp.log(-2 * eta), jnp.square, jnp.log, ef.support.positive)


@pytest.mark.slow
@pytest.mark.parametrize(
    "components",
    [
        lambda: ef.Gamma([2.0, 30.0], [2.0, 5.0]),
        lambda: ef.VonMises([3.1, 0.5], [8.0, 3.0]),
        lambda: ef.Weibull([1.0, 6.0], [1.5, 6.0]),
        lambda: ef.Laplace([0.0, 6.0], [1.0, 0.5]),
        lambda: RAYLEIGH([-2.0, -0.02]),
    ],
)
def test_fit_exceeds_the_true_likelihood_in_each_family(components):
    truth = ef.Mixture([0.6, 0.4], components())
    x = truth.sample(KEY, 500)
    fit = ef.fit_mixture(KEY, truth.components.family, x, 2, restarts=3)
    assert fit.converged
    assert_allclose(fit.log_likelihood, fit.dist.log_prob(x).sum(), 1e-12)
    assert 0 < fit.log_likelihood - truth.log_prob(x).sum() < 10


@pytest.mark.slow
def test_directions_in_768_dimensions_are_clustered_in_float32():
    with jax.enable_x64(False):
        poles = np.random.default_rng(0).normal(size=(4, 768))
        poles /= np.linalg.norm(poles, axis=1, keepdims=True)
        x = ef.VonMisesFisher(poles, 250.0).sample(KEY, 150).reshape(-1, 768)
        fit = ef.fit_mixture(KEY, ef.VonMisesFisher, x, 4)
        labels = fit.dist.responsibilities(x).argmax(-1)
    assert fit.converged and adjusted_rand_score(np.tile(np.arange(4), 150), labels) == 1
    assert_allclose(fit.params["concentration"], 250, 0.1)


def test_product_with_missing_columns_reaches_a_stationary_point(rng):
    label = rng.random(300) < 0.4
    x = np.c_[
        rng.normal(3 * label),
        rng.random((300, 2)) < (0.2 + 0.6 * label)[:, None],
        rng.poisson(1 + 3 * label),
    ]
    x[rng.random(x.shape) < 0.2] = np.nan
    family = ef.product(ef.Normal, ef.Bernoulli, ef.Bernoulli, ef.Poisson)
    fit = ef.fit_mixture(KEY, family, x, 2, restarts=2)

    def compute_loss(u):
        weight, (loc, scale, first, second, rate) = u[0], u[1:].reshape(5, 2, 1)
        logs = [
            stats.norm.logpdf(x[:, 0], loc, scale),
            stats.bernoulli.logpmf(x[:, 1], first),
            stats.bernoulli.logpmf(x[:, 2], second),
            stats.poisson.logpmf(x[:, 3], rate),
        ]
        return -special.logsumexp(np.nansum(logs, 0), 0, [[weight], [1 - weight]]).sum()

    actual = np.ravel([*fit.params.values()])[np.arange(12) != 1]
    assert_allclose([-compute_loss(actual), fit.dist.log_prob(x).sum()], fit.log_likelihood, 1e-12)
    assert_allclose(
        [compute_loss(actual + h) - compute_loss(actual - h) for h in 1e-6 * np.eye(11)],
        0,
        0,
        1e-10,
    )


@pytest.mark.slow
def test_gaussian_with_missing_entries_matches_the_regression_estimate(rng):
    """With y missing at random, the estimate is x's own, and the regression of y on x."""
    x = rng.normal(size=(80, 2)) @ [[1, 0.8], [0, 0.6]] + 50
    is_observed = np.c_[np.ones(80, bool), x[:, 0] < 50.5]
    fit = ef.fit_mixture(KEY, ef.MultivariateNormal, x, 1, where=is_observed)
    line = stats.linregress(*x[is_observed[:, 1]].T)
    assert fit.converged
    assert_allclose(fit.params["loc"][0, 1], line.intercept + line.slope * x[:, 0].mean(), 1e-9)
    assert_allclose(
        fit.params["covariance_matrix"][0, 0], x[:, 0].var() * np.array([1, line.slope]), 1e-7
    )


@pytest.mark.slow
def test_bic_chooses_the_number_of_components(rng):
    x = rng.poisson(np.repeat([2.0, 30.0], 6000))
    fit = ef.fit_mixture(KEY, ef.Poisson, x, range(1, 4))
    assert fit.components == 2 and list(fit.bics) == [1, 2, 3]
    assert_allclose(fit.bics[1], ef.fit(ef.Poisson, x).bic, 1e-12)
    assert "BIC by number of components" in str(fit)


@pytest.mark.slow
def test_gradient_ignores_a_failed_batch_element(rng):
    x = np.c_[np.r_[rng.normal(size=40), rng.normal(3, 1, 20)], np.ones(60)]

    def sum_estimates(shift):
        fit = ef.fit_mixture(KEY, ef.Normal, x + shift[:, None], 2, restarts=2)
        return fit.params["loc"][0, 1] + fit.params["weights"][0, 0] + fit.log_likelihood[0]

    differentiate, direction = jax.jit(jax.value_and_grad(sum_estimates)), rng.normal(size=60)
    x[:, 1] = np.nan
    derivative = (differentiate(1e-4 * direction)[0] - differentiate(-1e-4 * direction)[0]) / 2e-4
    assert_allclose(differentiate(0 * direction)[1] @ direction, derivative, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ef.fit_mixture(KEY, ef.Normal, [1, 1, 2, 2], 3),
            "distinct observations, but the data have 2",
        ),
        (lambda: ef.fit_mixture(KEY, ef.Poisson, [1, 2, np.nan], 2), "index 2 is NaN.*where="),
        (lambda: ef.fit_mixture(KEY, ef.Normal, SIX, 0), "components must be from 1"),
        (
            lambda: ef.fit_mixture(KEY, ef.Gamma, SIX, init=ef.Mixture([1.0], ef.Poisson([1.0]))),
            "family",
        ),
        (lambda: ef.Mixture([0.5, 0.6], ef.Poisson([1.0, 2.0])), "sum to 1"),
        (lambda: ef.Mixture([0.5, 0.5], ef.Poisson(1.0)), "one entry for each component"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_laplace_prior_on_the_scale_leaves_a_smooth_shape_its_standard_error(rng):
    x = 3 * rng.weibull(2.0, 400)
    prior = {"scale": ef.Laplace(1.0, 100.0)}
    mixture = ef.fit_mixture(jax.random.key(0), ef.Weibull, x, 1, prior=prior)
    expected = ef.fit(ef.Weibull, x, prior=prior).stderr["concentration"]
    assert_allclose(mixture.stderr["concentration"], [expected], 1e-4)


def test_traced_weights_that_do_not_sum_to_one_give_nan_in_their_own_element():
    def evaluate_mixture(weights):
        mixture = ef.Mixture(weights, ef.Normal([0.0, 2.0], 1.0))
        return mixture.log_prob(1.0), mixture.mean(), mixture.sample(jax.random.key(0))

    log_prob, mean, draw = jax.jit(evaluate_mixture)(
        np.array([[0.25, 0.75], [1.0, 3.0], [-1.0, 2.0]])
    )
    assert_allclose(log_prob, [stats.norm.logpdf(1.0), np.nan, np.nan], 1e-14)
    assert_allclose(mean, [1.5, np.nan, np.nan], 1e-14)
    assert np.isnan(draw).tolist() == [False, True, True]
