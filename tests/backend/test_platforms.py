"""Every model and method gives the same results under CPU and GPU tuning, chunked or not."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from expfam_jax.backend.platforms import use_platform
from tests.platforms import PLATFORMS

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
POSITIVE, X = RNG.gamma(3.0, size=(90, 23)), RNG.normal(size=(90, 3))
WEIGHTS, ROW_MASK = RNG.uniform(0.5, 2, 90), RNG.random((90, 23)) < 0.8
COUNTS = 1.0 * RNG.poisson(POSITIVE * np.exp(X[:, :1] / 2))
VECTORS = RNG.gamma(3.0, size=(90, 7, 5)) + 10 * (np.arange(90) % 2)[:, None, None]
SIMPLICES = VECTORS / VECTORS.sum(-1, keepdims=True)
LABELS, SHAPES = np.arange(90) % 2, RNG.uniform(0.3, 20, 301)
TALL = RNG.normal(size=(6000, 17))


def get_fit_outputs(fit):
    return fit.params, fit.stderr, fit.log_likelihood, fit.status


def make_fit(family, x, **options):
    return lambda: get_fit_outputs(ef.fit(family, x, **options))


def make_glm(family, x, y, **options):
    def run_glm():
        fit = ef.glm(family, x, y, **options)
        return fit.coef, fit.stderr, fit.status, fit.deviance

    return run_glm


def make_mixture(family, x, **options):
    return lambda: get_fit_outputs(ef.fit_mixture(KEY, family, x, 2, restarts=2, **options))


def make_methods(create_distribution, create_other):
    def call_methods():
        distribution = create_distribution()
        x = distribution.sample(KEY)
        moments = (
            distribution.mean(),
            distribution.variance(),
            distribution.entropy(),
            distribution.fisher_information(),
        )
        tails = () if distribution.event_shape else (distribution.cdf(x), distribution.icdf(0.3))
        return (
            x,
            distribution.log_prob(x),
            moments,
            tails,
            ef.kl_divergence(distribution, create_other()),
        )

    return call_methods


def differentiate_fits():
    def compute_loss(x):
        return (
            ef.fit(ef.Weibull, x).params["scale"].sum() + ef.fit(ef.Normal, x).stderr["loc"].sum()
        )

    return jax.jit(jax.grad(compute_loss))(POSITIVE)


def differentiate_glm():
    return jax.jit(jax.grad(lambda x: ef.glm(ef.Poisson, x, COUNTS).coef.sum()))(X)


def differentiate_draws():
    return jax.grad(lambda a: ef.Gamma(a, 1.0).sample(KEY).sum())(SHAPES)


def differentiate_em_step():
    start = ef.Mixture([0.5, 0.5], ef.Normal([3.0, 12.0], 2.0))
    return jax.grad(lambda x: ef.em_step(start, x)[0].components.loc.sum())(VECTORS[:, :, 0])


def fit_in_float32():
    with jax.enable_x64(False), pytest.warns(ef.FitWarning, match="x64"):
        eager = ef.fit(ef.Normal, 1e9 + POSITIVE).params["scale"]
        return eager, jax.jit(jax.vmap(lambda x: ef.fit(ef.Normal, x).stderr, 1))(POSITIVE)


def update_posteriors():
    named = ef.posterior(ef.Poisson, COUNTS, prior=ef.Gamma(2.0, 1.0))
    laplace = ef.posterior(ef.Gamma, POSITIVE, prior={"rate": ef.Gamma(2.0, 1.0)}, method="laplace")
    return [(p.log_evidence, p.predictive().log_prob(2.0)) for p in (named, laplace)]


def predict_classes():
    classifier = ef.fit_classifier(ef.MultivariateNormal, VECTORS[:, 0] % 10, LABELS)
    return classifier.predict_proba(VECTORS[:, 1] % 10)


def run_studies():
    study = ef.monte_carlo(KEY, ef.Gamma(2.0, 1.0), 20, 101, progress=False)
    bootstrap = ef.bootstrap(KEY, ef.Exponential, POSITIVE[:, 0], 101)
    test = ef.goodness_of_fit(KEY, ef.Exponential, POSITIVE[:, 0], replications=51)
    return study.mse, study.coverage, bootstrap.stderr, test.statistic, test.pvalue


def compute_natural_gradient():
    distribution = ef.Dirichlet(VECTORS[:, 0])
    return ef.optim.scale_by_fisher(ef.Dirichlet).update(VECTORS[:, 1], (), distribution.natural())[
        0
    ]


FAST_CASES = {
    "fit": make_fit(ef.Normal, POSITIVE),
    "fit_weighted": make_fit(ef.Gamma, POSITIVE.T, axis=1, weights=WEIGHTS, where=ROW_MASK.T),
    "fit_few_groups": make_fit(ef.Normal, POSITIVE[:, 0], groups=LABELS),
    "fit_many_groups": make_fit(ef.Poisson, COUNTS.ravel(), groups=np.arange(2070) % 70),
    "fit_search": make_fit(ef.Weibull, POSITIVE),
    "glm": make_glm(ef.Poisson, X, COUNTS),
}
SLOW_CASES = {
    "fit_dirichlet": make_fit(ef.Dirichlet, SIMPLICES),
    "fit_gaussian": make_fit(ef.MultivariateNormal, VECTORS, weights=WEIGHTS),
    "fit_categorical": make_fit(ef.Categorical, np.arange(2070).reshape(90, 23) % 19),
    "fit_median": make_fit(ef.Laplace, POSITIVE, where=ROW_MASK),
    "fit_student": make_fit(ef.StudentT, RNG.standard_t(3, (90, 5))),
    "fit_truncated": make_fit(ef.Gamma.truncated(0.1, 20.0), POSITIVE),
    "fit_sandwich": make_fit(ef.Gamma, POSITIVE, errors="sandwich"),
    "fit_float32": fit_in_float32,
    "fit_gradients": differentiate_fits,
    "glm_searched": make_glm(ef.NegativeBinomial, X, COUNTS[:, :5], weights=WEIGHTS),
    "glm_designs": make_glm(ef.Gamma, VECTORS[..., :2], POSITIVE[:, :7], link="log"),
    "glm_softmax": make_glm(ef.Categorical, X, COUNTS[:, 0] % 3),
    "glm_lasso": make_glm(ef.Normal, X, COUNTS[:, 0], prior=ef.Laplace(0.0, 0.2)),
    "glm_tall": make_glm(ef.Bernoulli, TALL, TALL[:, 0] > RNG.logistic(size=6000)),
    "glm_gradient": differentiate_glm,
    "mixture_batch": make_mixture(ef.Normal, VECTORS[:, :, 0]),
    "mixture_gaussian": make_mixture(ef.MultivariateNormal, VECTORS[:, 0, :2]),
    "mixture_gradient": differentiate_em_step,
    "classifier": predict_classes,
    "gamma_methods": make_methods(lambda: ef.Gamma(SHAPES, 2.0), lambda: ef.Gamma(1.0, 1.0)),
    "poisson_methods": make_methods(lambda: ef.Poisson(SHAPES), lambda: ef.Poisson(3.0)),
    "vector_methods": make_methods(
        lambda: ef.Dirichlet(VECTORS[:, 0]), lambda: ef.Dirichlet(jnp.ones(5))
    ),
    "draw_gradient": differentiate_draws,
    "posteriors": update_posteriors,
    "studies": run_studies,
    "natural_gradient": compute_natural_gradient,
}


@pytest.mark.parametrize(
    "name", [*FAST_CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)]
)
def test_gpu_tuning_matches_cpu_tuning(name):
    results = {}
    for platform_name, platform in PLATFORMS.items():
        with use_platform(platform):
            results[platform_name] = jax.device_get((FAST_CASES | SLOW_CASES)[name]())
    expected = results.pop("cpu")
    assert not any(np.isnan(leaf).all() for leaf in jax.tree.leaves(expected))
    # EM stops within the square root of its tolerance, and float32 results are rounded.
    tolerance = 1e-6 if name.startswith(("mixture", "fit_float32")) else 1e-9
    for actual in results.values():
        chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
        chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance / 1000)
