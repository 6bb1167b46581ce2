"""The predictive distribution under a conjugate pair."""

import functools
from typing import override

import jax.numpy as jnp
from jax import Array

from ..backend.batching import Shape, broadcast_map
from ..backend.platforms import get_tuning
from ..backend.trees import fill_nan_unless, pytree, select_tree, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution, compute_named_values, is_valid
from ..core.bound_family import BoundFamily
from ..data.statistics import summarize_observation
from ..derived import cumulative
from ..derived.density import compute_log_prob
from ..derived.integration import compute_expectation
from ..derived.moments import compute_mean
from ..distributions.distribution import Distribution
from ..domains.symmetries import Values
from ..families.gamma import InverseGamma
from ..numerics.tail_probabilities import Tail
from ..priors.conjugate_pairs import get_pair
from ..solver.likelihood import MeanStatistics
from . import marginals
from .compound import Compound, Moment
from .predictive import Predictive
from .quantiles import compute_preimage, is_increasing
from .updates import restrict_to_support, update_pair

REMEDY = "Average draws from the predictive distribution instead."


@pytree
class PairPredictive(Predictive):
    posterior: Distribution
    _defers_fallbacks = True

    @override
    def _get_chunk_size(self, is_integral: bool) -> int | None:
        spec = self.family.spec
        has_integral = spec.is_transformed or "total_count" in spec.constants
        if not is_integral:
            return None
        return get_tuning().integral_count if has_integral else get_tuning().hinted_tail_count

    @override
    def _draw_distributions(self, key: Array, shape: Shape) -> Distribution:
        theta, ndim = self.posterior.sample(key, shape), len(self.posterior.event_shape)
        pair = get_pair(self.family._bound, self.posterior)
        return Distribution(self.family, broadcast_map(pair.to_parameters, (theta,), [ndim]))

    @override
    def _compute_element_log_prob(self, x: Array) -> Array:
        family, posterior = self.family._bound, self.posterior._bound

        def summarize_point(data: tuple[BoundFamily, Array]) -> MeanStatistics:
            return summarize_observation(*data, get_pair(family, posterior).is_gaussian)[0]

        log_evidence, _, _ = update_pair(family, posterior, summarize_point, (family, x))
        return restrict_to_support(log_evidence, x, family.transform_inverse(x)[2])

    def _is_valid(self) -> Array:
        return is_valid(self.posterior._bound) & self.family._bound.is_valid({})

    @override
    def _compute_element_mean(self) -> Array:
        valid = self._is_valid()
        args = stop_gradient_unless(valid, (self.family._bound, self.posterior._bound))
        if self.family.spec.is_transformed:
            return fill_nan_unless(valid, _create_compound(*args).compute_mean())
        return fill_nan_unless(valid, marginals.compute_marginal_mean(*args))

    @override
    def _compute_element_variance(self) -> Array:
        valid = self._is_valid()
        args = stop_gradient_unless(valid, (self.family._bound, self.posterior._bound))
        if self.family.spec.is_transformed:
            return fill_nan_unless(valid, _create_compound(*args).compute_variance())
        return fill_nan_unless(valid, marginals.compute_marginal_variance(*args))

    @override
    def _create_typical_distribution(self) -> BoundDistribution:
        # No search starts from it, so only its support matters.
        family = self.family._bound
        values = fill_nan_unless(self._is_valid(), family.get_example_values())
        return BoundDistribution(family, values)

    @override
    def _compute_interior_tail(self, x: Array) -> Tail:
        family, posterior = self.family._bound, self.posterior._bound
        if not family.spec.is_transformed:
            return marginals.compute_marginal_tail(family, posterior, x)
        base, y = marginals.get_base_family(family), compute_preimage(family, x)
        keeps_order = is_increasing(family)
        if base.support.is_discrete:
            # A decreasing map takes X ≤ x to Y ≥ y, which includes any mass at y.
            y = jnp.where(keeps_order, y, cumulative.exclude_outcome(base, y))
        log_tail, is_upper = marginals.compute_marginal_tail(base, posterior, y)
        return Tail(log_tail, is_upper == keeps_order)

    @override
    def _compute_interior_quantile(self, below: Array, above: Array, slack: Array) -> Array:
        family = self.family._bound
        if family.support.is_discrete:
            return Predictive._compute_interior_quantile(self, below, above, slack)
        base = marginals.get_base_family(family)
        marginal = marginals.create_continuous_marginal(base, self.posterior._bound)
        sides = select_tree(is_increasing(family), (below, above), (above, below))
        return family.transform_forward(marginal.compute_quantile(*sides))


def _create_compound(family: BoundFamily, posterior: BoundDistribution) -> Compound:
    """A transformed family's predictive, as an integral over one scalar θ."""
    pair, values = get_pair(family, posterior), compute_named_values(posterior)
    if is_variance := family.free_names[-1] == "scale":
        # A Gamma precision and an InverseGamma variance have the same parameters.
        shapes = {name: values[name] for name in InverseGamma.free_names}
        posterior = BoundDistribution(InverseGamma._bound, shapes)

    def to_parameters(theta: Array) -> Values:
        if not is_variance:
            return pair.to_parameters(theta)
        # Given the variance, the location's own variance only adds to that of x.
        inflation = 1 + 1 / values.get("mean_concentration", jnp.inf)
        parameters = values | {"scale": jnp.sqrt(inflation * theta)}
        return {name: parameters[name] for name in family.free_names}

    def create_dist(theta: Array) -> BoundDistribution:
        return BoundDistribution(family, to_parameters(theta))

    def average_moment(moment: Moment) -> Array:
        return compute_expectation(posterior, lambda theta, _: moment(create_dist(theta)), REMEDY)

    center = 1 / compute_mean(posterior, jnp.reciprocal) if is_variance else compute_mean(posterior)
    log_density = functools.partial(compute_log_prob, posterior)
    return Compound(average_moment, create_dist, log_density, center, values.get("scale", 0.0))
