"""The same computations in other libraries."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import digamma, polygamma

from benchmarks.timing import import_optional

efax, numpyro_distributions = import_optional("efax"), import_optional("numpyro.distributions")


class EfaxEstimator(NamedTuple):
    """EFAX's maximum-likelihood estimate under `jit`, and the log-likelihood that checks it."""

    estimate: Callable
    compute_log_likelihood: Callable


def build_efax_estimator(class_name, transform=lambda x: x):
    """Return the estimator for an EFAX class of `transform(x)`, or None without EFAX."""
    if not efax:
        return None
    natural_class = getattr(efax, class_name)

    @jax.jit
    def estimate_natural(x):
        statistics = natural_class.sufficient_statistics(transform(x))
        return efax.parameter_mean(statistics, axis=0).to_nat()

    return EfaxEstimator(
        estimate_natural, lambda x: estimate_natural(x).log_pdf(transform(x)).sum(0)
    )


EFAX_ESTIMATORS = {
    name: build_efax_estimator(f"{name}NP")
    for name in (
        *("Bernoulli", "Beta", "Chi", "Exponential", "Gamma", "Geometric", "InverseGamma"),
        *("InverseGaussian", "Logarithmic", "LogNormal", "Normal", "Poisson", "Rayleigh"),
        "SoftplusNormal",
    )
} | {
    "ChiSquared": build_efax_estimator("ChiSquareNP"),
    "VonMises": build_efax_estimator(
        "VonMisesFisherNP", lambda x: jnp.stack([jnp.cos(x), jnp.sin(x)], -1)
    ),
}


def check_efax_estimator(estimator, x, expected_log_likelihood):
    errors = np.abs(estimator.compute_log_likelihood(x) - expected_log_likelihood)
    assert np.nanmedian(errors) < 1e-4


def build_efax_fit(estimator, get_params=lambda natural: (natural.alpha_minus_one + 1,)):
    """Return a function from data to EFAX's estimate as a tuple of this library's parameters."""
    return estimator and jax.jit(lambda x: get_params(estimator.estimate(x)))


EFAX_FITS = {
    "Gamma": build_efax_fit(
        EFAX_ESTIMATORS["Gamma"], lambda eta: (eta.shape_minus_one + 1, -eta.negative_rate)
    ),
    "Beta": build_efax_fit(EFAX_ESTIMATORS["Beta"]),
    # EFAX omits the last part of a Dirichlet observation.
    "Dirichlet": build_efax_fit(build_efax_estimator("DirichletNP", lambda x: x[..., :-1])),
}


def fit_weibull_with_numpy(x):
    """Return the concentration, by five Newton steps on the profile score."""
    logs = np.log(x)
    mean_log, shape = logs.mean(0), np.pi / np.sqrt(6) / logs.std(0)
    for _ in range(5):
        powers = np.exp(shape * logs)
        total = powers.sum(0)
        first, second = ((powers * term).sum(0) / total for term in (logs, logs * logs))
        shape -= (first - 1 / shape - mean_log) / (second - first**2 + 1 / shape**2)
    return shape


def fit_gamma_with_numpy(x):
    """Return the shape and rate, by Newton's method on the shape from Minka's initial value."""
    mean = x.mean(0)
    log_ratio = np.log(mean) - np.log(x).mean(0)
    shape = (3 - log_ratio + np.sqrt((log_ratio - 3) ** 2 + 24 * log_ratio)) / (12 * log_ratio)
    for _ in range(20):
        step = (np.log(shape) - digamma(shape) - log_ratio) / (1 / shape - polygamma(1, shape))
        shape -= step
        if np.max(np.abs(step / shape)) < 1e-7:
            break
    return shape, shape / mean


NUMPYRO_NAMES = {"ChiSquared": "Chi2", "NegativeBinomial": "NegativeBinomial2"} | {
    name: name
    for name in (
        *("Bernoulli", "Beta", "Binomial", "Categorical", "Dirichlet", "Exponential", "Gamma"),
        *("Geometric", "HalfNormal", "InverseGamma", "InverseWishart", "Laplace", "Levy"),
        *("LogNormal", "Multinomial", "MultivariateNormal", "Normal", "Pareto", "Poisson"),
        *("StudentT", "VonMises", "Weibull", "Wishart"),
    )
}
NUMPYRO_CALLS = {
    "log_prob": lambda d, x, q: d.log_prob(x),
    "sample": lambda d, x, q: d.sample(jax.random.key(0)),
    "mean": lambda d, x, q: d.mean,
    "variance": lambda d, x, q: d.variance,
    "entropy": lambda d, x, q: d.entropy(),
    "kl_divergence": lambda d, x, q: numpyro_distributions.kl_divergence(d, x),
    "cdf": lambda d, x, q: d.cdf(x),
    "icdf": lambda d, x, q: d.icdf(q),
}
SCIPY_DISTRIBUTIONS = {
    "Bernoulli": stats.bernoulli,
    "Beta": stats.beta,
    "BetaPrime": stats.betaprime,
    "Binomial": stats.binom,
    "Chi": stats.chi,
    "ChiSquared": stats.chi2,
    "Gamma": lambda a, rate: stats.gamma(a, scale=1 / rate),
    "GeneralizedInverseGaussian": lambda p, a, b: stats.geninvgauss(
        p, 2 * np.sqrt(a * b), scale=np.sqrt(b / a)
    ),
    "Geometric": lambda probs: stats.geom(probs, -1),
    "InverseGamma": lambda a, rate: stats.invgamma(a, scale=rate),
    "InverseGaussian": lambda loc, shape: stats.invgauss(loc / shape, scale=shape),
    "Logarithmic": stats.logser,
    "Maxwell": lambda scale: stats.maxwell(scale=scale),
    "Nakagami": lambda shape, spread: stats.nakagami(shape, scale=np.sqrt(spread)),
    "NegativeBinomial": lambda loc, k: stats.nbinom(k, k / (k + loc)),
    "Normal": stats.norm,
    "Poisson": stats.poisson,
    "Rayleigh": lambda scale: stats.rayleigh(scale=scale),
    "StudentT": stats.t,
    "VonMises": lambda loc, k: stats.vonmises(k, loc),
    "Weibull": lambda scale, k: stats.weibull_min(k, scale=scale),
}
SCIPY_CALLS = {
    "log_prob": lambda d, x, q: d.logpmf(x) if hasattr(d.dist, "logpmf") else d.logpdf(x),
    "sample": lambda d, x, q: d.rvs(len(q)),
    "mean": lambda d, x, q: d.mean(),
    "variance": lambda d, x, q: d.var(),
    "entropy": lambda d, x, q: d.entropy(),
    "cdf": lambda d, x, q: d.cdf(x),
    "icdf": lambda d, x, q: d.ppf(q),
}


def build_numpyro_call(name, operation, distribution, x, q):
    """Return the operation under `jit` and without validation, or None if NumPyro lacks it."""
    if not numpyro_distributions or name not in NUMPYRO_NAMES or operation not in NUMPYRO_CALLS:
        return None
    counts = [int(p) for p in distribution.params.values() if p.dtype.kind == "i"]
    numpyro_class = getattr(numpyro_distributions, NUMPYRO_NAMES[name])
    constructor = functools.partial(numpyro_class, *counts, validate_args=False)

    def get_real_params(distribution):
        return [p for p in distribution.params.values() if p.dtype.kind != "i"]

    @jax.jit
    def run_operation(params, x, q):
        x = constructor(*x) if isinstance(x, list) else x
        return NUMPYRO_CALLS[operation](constructor(*params), x, q)

    x = get_real_params(x) if operation == "kl_divergence" else x
    return functools.partial(run_operation, get_real_params(distribution), x, q)


def build_scipy_call(name, operation, distribution, x, q):
    """Return the operation on a frozen SciPy distribution, or None if SciPy lacks it."""
    if name not in SCIPY_DISTRIBUTIONS or operation not in SCIPY_CALLS:
        return None
    frozen = SCIPY_DISTRIBUTIONS[name](*map(np.asarray, distribution.params.values()))
    return functools.partial(SCIPY_CALLS[operation], frozen, np.asarray(x), np.asarray(q))
