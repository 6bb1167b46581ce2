"""The marginal distribution of an untransformed observation, under a conjugate pair."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core.bound_distribution import BoundDistribution, compute_named_values
from ..core.bound_family import BoundFamily, as_floats
from ..core.normalizer import compute_total
from ..derived import cumulative, moments
from ..distributions.distribution import Distribution
from ..domains.truncated_support import TruncatedSupport
from ..families.categorical import Bernoulli, Binomial, Categorical
from ..families.counts import Geometric, NegativeBinomial, Poisson
from ..families.dirichlet import Beta, BetaPrime
from ..families.multivariate_normal import MultivariateNormal
from ..families.normal import Normal
from ..families.student import MultivariateStudentT, StudentT
from ..numerics.integral import Term
from ..numerics.special import log_rising, logsumexp
from ..numerics.tail_probabilities import Tail
from ..priors.conjugate_pairs import get_pair

# Three evenly spaced values of θ that are valid for every pair, or of 1/θ.
_PROBE_VALUES = {1: (0.25, 0.5, 0.75), -1: (2.0, 3.0, 4.0)}


class ScaledDistribution(NamedTuple):
    """The distribution of `scale` times a draw from `dist`."""

    dist: BoundDistribution
    scale: Array | float = 1.0

    def compute_tail(self, x: Array) -> Tail:
        return cumulative.compute_tails(self.dist, x / self.scale)

    def compute_quantile(self, below: Array, above: Array) -> Array:
        return self.scale * cumulative.compute_quantile(self.dist, below, above)


def get_base_family(family: BoundFamily) -> BoundFamily:
    return get_base_family(family.base_family) if family.spec.is_transformed else family


def create_gaussian_marginal(family: BoundFamily, posterior: BoundDistribution) -> Distribution:
    """A Gaussian if only the location is free, and otherwise a Student's t."""
    fixed, values = as_floats(family.fixed_params), compute_named_values(posterior)
    if family.free_names == ("loc",):
        if not family.event_shape:
            return Normal(values["loc"], jnp.hypot(values["scale"], fixed["scale"]))
        covariance = values["covariance_matrix"] + fixed["covariance_matrix"]
        return MultivariateNormal(values["loc"], covariance)
    loc, concentration = (fixed | values)["loc"], values["concentration"]
    inflation = 1 + 1 / values.get("mean_concentration", jnp.inf)
    if not family.event_shape:
        return StudentT(
            2 * concentration, loc, jnp.sqrt(inflation * values["rate"] / concentration)
        )
    df = concentration - family.event_shape[0] + 1
    scatter = get_pair(family, posterior).variable.to_parameter(values["scale_matrix"])
    return MultivariateStudentT(df, loc, inflation / df * scatter)


def create_continuous_marginal(
    family: BoundFamily, posterior: BoundDistribution
) -> ScaledDistribution:
    if get_pair(family, posterior).is_gaussian:
        return ScaledDistribution(create_gaussian_marginal(family, posterior)._bound)
    # An Exponential is the Gamma whose concentration is 1.
    concentration = as_floats(family.fixed_params.get("concentration", 1.0))
    values = compute_named_values(posterior)
    shapes = dict(zip(BetaPrime.free_names, (concentration, values["concentration"]), strict=True))
    return ScaledDistribution(BoundDistribution(BetaPrime._bound, shapes), values["rate"])


def create_plugin_distribution(
    family: BoundFamily, posterior: BoundDistribution
) -> BoundDistribution:
    """The distribution at the posterior's mean of θ."""
    theta = moments.compute_mean(posterior)
    return BoundDistribution(family, get_pair(family, posterior).to_parameters(theta))


def _compute_plugin_tail(family: BoundFamily, posterior: BoundDistribution, k: Array) -> Tail:
    """For probabilities that are linear in θ."""
    return cumulative.compute_tails(create_plugin_distribution(family, posterior), k)


def _compute_poisson_tail(_: BoundFamily, posterior: BoundDistribution, k: Array) -> Tail:
    concentration = compute_named_values(posterior)["concentration"]
    marginal = NegativeBinomial(moments.compute_mean(posterior), concentration)
    return cumulative.compute_tails(marginal._bound, k)


def _get_beta_shapes(posterior: BoundDistribution) -> list[Array]:
    values = compute_named_values(posterior)
    return [values[name] for name in Beta.free_names]


def _compute_geometric_tail(_: BoundFamily, posterior: BoundDistribution, k: Array) -> Tail:
    """The evidence of k + 1 failures. It is symmetric in that count and the successes."""
    (successes, failures), count = _get_beta_shapes(posterior), k + 1
    # The smaller step leaves the smaller terms to cancel.
    step, shift = (
        jnp.where(count < successes, *pair) for pair in [(count, successes), (successes, count)]
    )
    return Tail(log_rising(failures, step) - log_rising(failures + shift, step), True)


def _compute_binomial_tail(family: BoundFamily, posterior: BoundDistribution, k: Array) -> Tail:
    """The evidence of each count, summed on either side of k."""
    (successes, failures), support = _get_beta_shapes(posterior), family.support

    def compute_term(count: Array) -> Term:
        eta = successes + count, failures + (support.high - count)
        value, magnitude = posterior.family.compute_log_partition_and_terms(eta)
        log_base = family.compute_log_base(count)
        return Term(value + log_base, jnp.abs(value) + magnitude + jnp.abs(log_base))

    def sum_interval(bounds: Array) -> Array:
        return compute_total(TruncatedSupport(support, *bounds), compute_term).log_value

    logs = jax.vmap(sum_interval)(jnp.array([[-jnp.inf, k], [k + 1, jnp.inf]]))
    return cumulative.select_tail(*(logs - logsumexp(logs)))


_COUNT_TAILS: dict[object, Callable[[BoundFamily, BoundDistribution, Array], Tail]] = {
    Bernoulli.spec: _compute_plugin_tail,
    Categorical.spec: _compute_plugin_tail,
    Poisson.spec: _compute_poisson_tail,
    Geometric.spec: _compute_geometric_tail,
    Binomial.spec: _compute_binomial_tail,
}


def compute_marginal_tail(family: BoundFamily, posterior: BoundDistribution, x: Array) -> Tail:
    """The tail at an `x` between the ends of the support."""
    if family.support.is_discrete:
        return _COUNT_TAILS[family.spec](family, posterior, jnp.floor(x))
    return create_continuous_marginal(family, posterior).compute_tail(x)


def _evaluate_at_mean(
    moment: Callable[[BoundDistribution], Array], family: BoundFamily, posterior: BoundDistribution
) -> Array:
    """A `moment` where the power of θ in which E[x] is affine has its posterior mean."""
    pair = get_pair(family, posterior)
    if pair.power == 1:
        return moment(create_plugin_distribution(family, posterior))
    is_infinite = jnp.isinf(inverse := moments.compute_mean(posterior, jnp.reciprocal))
    theta = 1 / jnp.where(is_infinite, 2.0, inverse)
    value = moment(BoundDistribution(family, pair.to_parameters(theta)))
    return jnp.where(is_infinite, jnp.inf, value)


def compute_marginal_mean(family: BoundFamily, posterior: BoundDistribution) -> Array:
    if get_pair(family, posterior).is_gaussian:
        return moments.compute_mean(create_gaussian_marginal(family, posterior)._bound)
    return _evaluate_at_mean(moments.compute_mean, family, posterior)


def compute_marginal_variance(family: BoundFamily, posterior: BoundDistribution) -> Array:
    """E[x² | θ] is quadratic in a power of θ, whose variance adds to the plug-in variance."""
    pair = get_pair(family, posterior)
    if pair.is_gaussian:
        return moments.compute_variance(create_gaussian_marginal(family, posterior)._bound)
    variance = _evaluate_at_mean(moments.compute_variance, family, posterior)
    if posterior.event_shape != family.event_shape:
        return variance  # The probability of a class is linear in θ.

    def compute_second_moment(power: Array) -> Array:
        theta = power**pair.power
        if family.event_shape:
            # Each entry depends on its own probability alone, so the first stands for all.
            other_count = family.event_shape[0] - 1
            theta = jnp.append(theta, jnp.full(other_count, (1 - theta) / other_count))
        dist = BoundDistribution(family, pair.to_parameters(theta))
        return (moments.compute_variance(dist) + moments.compute_mean(dist) ** 2).ravel()[0]

    probes = _PROBE_VALUES[pair.power]
    second_difference = jnp.diff(jax.vmap(compute_second_moment)(jnp.array(probes)), 2)[0]
    coefficient = second_difference / (2 * (probes[1] - probes[0]) ** 2)
    spread = moments.compute_variance(posterior, None if pair.power == 1 else jnp.reciprocal)
    is_infinite = jnp.isinf(spread) | jnp.isinf(variance)
    total = variance + coefficient * jnp.where(is_infinite, 0.0, spread)
    return jnp.where(is_infinite, jnp.inf, total)
