"""JAX's checking and debugging modes accept valid input, and leave the results unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

X = np.array([0.6, 1.9, 1.1, 3.2, 0.8, 7.5, 6.4, 8.1, 7.0])
COUNTS = np.array([0, 2, 1, 3, 0, 9, 4, 12, 5])
ROWS = np.c_[X, np.sin(X)]
MODES = {
    "dtype": lambda: jax.numpy_dtype_promotion("strict"),
    "rank": lambda: jax.numpy_rank_promotion("raise"),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
}


def call_distribution_methods(key):
    dist = ef.Gamma([2, 3], 1.5)
    gradient = jax.grad(lambda rate: ef.Poisson(rate).log_prob(COUNTS).sum())(2.0)
    product = ef.product(ef.Normal(0.0, 1.0), ef.Poisson(2.0))
    return (
        dist.log_prob(X[:, None]), dist.cdf(1), dist.icdf(0.3), dist[0].sample(key, 3), gradient,
        (dist**2).entropy(), product.sample(key, 2), ef.Binomial(4, 0.3).sample(key, 2),
        ef.Normal.truncated(0, 2).truncated(high=1.0)(0.0, 1.0).mean(),
    )  # fmt: skip


def call_fit(key):
    fit = ef.fit(ef.Gamma, X, weights=COUNTS + 1, groups=X > 5)
    gaussian = ef.fit(ef.MultivariateNormal, ROWS)
    gradient = jax.jit(jax.grad(lambda x: ef.fit(ef.Gamma, x).params["rate"]))(X)
    str(fit), fit.to_frame()
    return (
        fit.confint(), fit.aic, fit.bic, fit.converged, fit.covariance, gradient,
        gaussian.dist.condition([0], [1]).mean(),
    )  # fmt: skip


def call_posterior(key):
    posterior = ef.posterior(ef.Poisson, COUNTS, prior=ef.Gamma(2.0, 1.0))
    return posterior.log_evidence, posterior.predictive().log_prob(2), posterior.predictive().mean()


def call_regression(key):
    result = ef.glm(ef.Poisson, X, COUNTS, weights=COUNTS + 1, offset=np.sin(X))
    test = ef.likelihood_ratio_test(ef.glm(ef.Poisson, X, COUNTS), ef.glm(ef.Poisson, ROWS, COUNTS))
    str(result)
    return (
        result.coef,
        result.confint(),
        result.predict(),
        result.aic,
        result.residuals(),
        test.pvalue,
    )


def call_mixture(key):
    fit = ef.fit_mixture(key, ef.Normal, X, 2)
    classifier = ef.fit_classifier(ef.Normal, X, X > 5)
    str(fit)
    return fit.bic, fit.dist.log_prob(X), fit.dist.sample(key, 2), classifier.predict_proba(X)


def call_studies(key):
    study = ef.monte_carlo(key, ef.Exponential(2.0), 9, 50)
    return study.bias, ef.bootstrap(key, ef.Exponential, X, 50).confint()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        call_distribution_methods,
        call_fit,
        call_posterior,
        call_regression,
        call_mixture,
        call_studies,
    ],
)
def test_checking_modes_give_the_same_results(call):
    key = jax.random.key(0)
    expected = jax.tree.leaves(call(key))
    for create_mode in MODES.values():
        with create_mode():
            actual = jax.tree.leaves(call(key))
        for pair in zip(actual, expected, strict=True):
            assert_allclose(*pair, rtol=1e-9)


def test_strict_modes_in_a_float32_gradient():
    with jax.enable_x64(False), MODES["dtype"](), MODES["rank"]():
        gradient = jax.grad(lambda rate: ef.Poisson(rate).log_prob(jnp.arange(3)).sum())(2.0)
    assert_allclose(gradient, -1.5, rtol=1e-6)
