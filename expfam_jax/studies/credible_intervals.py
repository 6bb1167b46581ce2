"""The posterior mean and the equal-tailed credible interval of each parameter."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from ..bayes.base import Posterior
from ..bayes.diagonal import DiagonalPosterior
from ..bayes.products import ProductPosterior
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..distributions.product import merge_parameters
from ..families.dirichlet import Beta, Dirichlet
from ..families.gamma import InverseGamma
from ..families.normal import Normal
from ..families.student import StudentT
from ..priors.conjugate_pairs import find_pair
from .interval import Interval

# With 1,999 draws, each usual tail probability is a whole number of the 2,000 gaps between them.
_DRAW_COUNT = 1999


@functools.cache
def get_scale_family() -> Family:
    """The family of a scale whose square is InverseGamma, and so whose precision is Gamma."""
    return InverseGamma.transformed(jnp.sqrt, jnp.square)


def _find_marginals(posterior: Posterior) -> dict[str, Distribution] | None:
    """Find a batch of scalar distributions for each parameter, if those have a closed form."""
    if fit := posterior.fit:
        return {name: Normal(value, fit.stderr[name]) for name, value in fit.params.items()}
    dist, family = posterior.dist, posterior.family
    if not (pair := find_pair(family._bound, dist)):
        return None
    if "scale" in family.free_names:
        shape, rate = dist.concentration, dist.rate
        scale = {"scale": get_scale_family()(shape, rate)}
        if "loc" not in family.free_names:
            return scale
        spread = jnp.sqrt(rate / (shape * dist.mean_concentration))
        return {"loc": StudentT(2 * shape, dist.loc, spread)} | scale
    if pair.is_reparameterized or len(dist.event_shape) > 1:
        return None
    if pair.prior_family is Dirichlet:
        dist = Beta(
            dist.concentration, dist.concentration.sum(-1, keepdims=True) - dist.concentration
        )
    elif dist.family.spec.is_gaussian_vector:
        dist = Normal(dist.mean(), jnp.sqrt(dist.variance()))
    return {family.free_names[0]: dist}


@functools.singledispatch
def summarize_posterior(posterior: Posterior, level: float, key: Array) -> dict[str, Interval]:
    """A posterior whose marginals have no closed form is summarised by draws with `key`."""
    tail = (1 - level) / 2
    if marginals := _find_marginals(posterior):
        return {
            name: Interval(dist.mean(), dist.icdf(tail), dist.inverse_survival(tail))
            for name, dist in marginals.items()
        }
    params = posterior.predictive()._draw_distributions(key, (_DRAW_COUNT,)).params
    # The k-th of m draws has a mean cdf of k/(m + 1).
    levels = (jnp.array([tail, 1 - tail]) * (_DRAW_COUNT + 1) - 1) / (_DRAW_COUNT - 1)

    def summarize_draws(name: str) -> Interval:
        means = jax.tree.map(lambda draws: draws.mean(0), params[name])
        ends = jax.tree.map(lambda draws: jnp.quantile(draws, levels.clip(0, 1), 0), params[name])
        return Interval(means, *(jax.tree.map(lambda pair, i=i: pair[i], ends) for i in (0, 1)))

    return {name: summarize_draws(name) for name in posterior.family.free_names}


@summarize_posterior.register
def _summarize_product(
    posterior: ProductPosterior, level: float, key: Array
) -> dict[str, Interval]:
    pairs = zip(posterior.factors, jax.random.split(key, len(posterior.factors)), strict=True)
    return merge_parameters(posterior.family, [summarize_posterior(f, level, k) for f, k in pairs])


@summarize_posterior.register
def _summarize_diagonal(
    posterior: DiagonalPosterior, level: float, key: Array
) -> dict[str, Interval]:
    return summarize_posterior(posterior.entries, level, key)
