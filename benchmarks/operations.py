"""The operations of the sweep, and their inputs for any family."""

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from tests.catalogue import CASES, Case

ROW_COUNT, REPLICATIONS, KEY = 37, 16, jax.random.key(0)
FAMILIES = CASES | {
    "StudentT": Case(ef.StudentT, {"df": 5.0, "loc": 1.0, "scale": 2.0}, None),
    "MultivariateStudentT": Case(
        ef.MultivariateStudentT,
        {"df": 5.0, "loc": [1.0, 2.0], "scale_matrix": np.eye(2) + 0.5},
        None,
    ),
}
DESIGN = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
PRIORS = {
    **dict.fromkeys(["Bernoulli", "Binomial", "Geometric"], ef.Beta(2.0, 2.0)),
    **dict.fromkeys(["Poisson", "Exponential"], ef.Gamma(2.0, 1.0)),
    **dict.fromkeys(["Categorical", "Multinomial"], ef.Dirichlet(np.ones(6))),
    **dict.fromkeys(["Normal", "LogNormal"], ef.NormalInverseGamma(0.0, 1.0, 2.0, 2.0)),
    "MultivariateNormal": ef.NormalInverseWishart(np.zeros(2), 1.0, 5.0, np.eye(2)),
}


def replace_values(distribution, values):
    """Return a distribution of the same family with these free parameters, without validation."""
    return type(distribution)(distribution.family, values)


def scale_parameters(distribution, factor=0.9):
    """Return a nearby distribution, by scaling each parameter whose domain allows that."""
    domains = distribution.family.spec.domains

    def scale_value(name, value):
        if domains[name] is ef.support.simplex:
            return (value.T * factor + (1 - factor) / value.shape[-1]).T
        return value if domains[name] is ef.support.sphere else (value.T * factor).T

    values = {name: scale_value(name, value) for name, value in distribution._values.items()}
    return replace_values(distribution, values)


def get_row_axis(d):
    return len(d.batch_shape)


def derive_key(q):
    """Return a key that differs between the elements of a `vmap`, where `q` is a scalar."""
    return KEY if q.ndim else jax.random.fold_in(KEY, (q * 2**31).astype("uint32"))


def run_fit(d, x, q):
    fit = ef.fit(d.family, x, get_row_axis(d))
    return fit.params, fit.stderr


def compute_evidence(d, x, q):
    prior = PRIORS.get(d.family.spec.name)
    return ef.posterior(d.family, x, get_row_axis(d), prior=prior).log_evidence


def compute_natural_gradient(d, eta, q):
    scaling = ef.optim.scale_by_fisher(d.family)
    return scaling.update(eta, scaling.init(eta), eta)[0]


def fit_classifier(d, x, q):
    labels = np.arange(ROW_COUNT) % 2
    return ef.fit_classifier(d.family, x, labels, axis=get_row_axis(d), num_classes=2).dist


# Each method takes a distribution, an observation and a probability, or a batch of each.
METHODS = {
    "log_prob": lambda d, x, q: d.log_prob(x),
    "sample": lambda d, x, q: d.sample(derive_key(q)),
    "mean": lambda d, x, q: d.mean(),
    "variance": lambda d, x, q: d.variance(),
    "covariance": lambda d, x, q: d.covariance(),
    "entropy": lambda d, x, q: d.entropy(),
    "kl_divergence": lambda d, x, q: ef.kl_divergence(d, x),
    "log_partition": lambda d, x, q: d.log_partition(),
    "expectation": lambda d, x, q: d.expectation(),
    "fisher_information": lambda d, x, q: d.fisher_information(),
    "cdf": lambda d, x, q: d.cdf(x),
    "icdf": lambda d, x, q: d.icdf(q),
    "from_expectation": lambda d, x, q: d.family.from_expectation(x)._values,
    "natural_gradient": compute_natural_gradient,
}
# These methods take a function of the distribution instead of the observation.
ARGUMENTS = {
    "kl_divergence": scale_parameters,
    "from_expectation": lambda d: d.expectation(),
    "natural_gradient": lambda d: d.natural(),
}
# Fits and models take a data set instead of the observation.
FITS = {
    "summarize": lambda d, x, q: ef.summarize(d.family, x, get_row_axis(d)),
    "fit": run_fit,
    "posterior": compute_evidence,
}
MODELS = {
    "glm": lambda d, x, q: ef.glm(d.family, DESIGN, jnp.moveaxis(x, get_row_axis(d), 0)).coef,
    "fit_mixture": lambda d, x, q: (
        ef.fit_mixture(KEY, d.family, x, 2, restarts=1, axis=get_row_axis(d)).log_likelihood
    ),
    "fit_classifier": fit_classifier,
    "bootstrap": lambda d, x, q: (
        ef.bootstrap(KEY, d.family, x, REPLICATIONS, axis=get_row_axis(d)).stderr
    ),
    "goodness_of_fit": lambda d, x, q: (
        ef.goodness_of_fit(KEY, d.family, x, REPLICATIONS, axis=get_row_axis(d)).pvalue
    ),
    "monte_carlo": lambda d, x, q: ef.monte_carlo(KEY, d, ROW_COUNT, REPLICATIONS).mse,
}
OPERATIONS = METHODS | FITS | MODELS


def build_batch(name, size, rng):
    """Return a batch of `size` distributions whose parameters all differ."""
    prototype = FAMILIES[name].create_distribution()
    values = jax.tree.map(lambda a: np.repeat(a[None], size, 0), prototype._values)
    batch = scale_parameters(replace_values(prototype, values), rng.uniform(0.9, 1, size))
    return jax.tree.map(jnp.asarray, batch)


def build_inputs(name, operation, size):
    """Return the arguments `(d, x, q)` of an operation, with `size` observations in total."""
    is_method, rng = operation in METHODS, np.random.default_rng(0)
    batch_size = size if is_method else max(size // ROW_COUNT, 2)
    d = build_batch(name, batch_size, rng)
    if operation in ARGUMENTS:
        x = ARGUMENTS[operation](d)
    else:
        x = d.sample(KEY) if is_method else jnp.swapaxes(d.sample(KEY, ROW_COUNT), 0, 1)
    return d, x, jnp.asarray(rng.uniform(0.01, 0.99, batch_size))
