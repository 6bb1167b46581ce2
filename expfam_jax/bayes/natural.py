"""The posterior and the predictive distribution under `conjugate_prior`, which need integrals."""

import dataclasses
import functools
from typing import Annotated, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import EventNdim, Scalars, get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.precision import Float64Value, get_result_dtype, jit_in_float64
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, fill_nan_unless, pytree, stop_gradient_unless
from ..core.bound_distribution import (
    BoundDistribution,
    compute_named_values,
    create_from_natural,
)
from ..core.inspection import find_statistic_leaves
from ..core.parameterization import restrict_expectation, restrict_natural
from ..data.statistics import summarize_observation
from ..derived import cumulative
from ..derived.cancellation import discard_inaccurate
from ..derived.density import SumWithMagnitude
from ..derived.moments import compute_mean
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..domains.symmetries import Standardization, Values
from ..estimation.labelling import FitAxes, align_prior, label_posterior
from ..estimation.summary_statistics import convert_standardization
from ..inputs.validation import check_broadcast
from ..numerics.elementary import LOG_ZERO
from ..numerics.special import logsumexp
from ..numerics.tail_probabilities import Tail
from ..priors import conjugate
from ..priors.conjugate import ConjugatePrior, NaturalPrior, WhitenedPrior, whiten_prior
from ..priors.prior import check_joint_prior
from ..solver.likelihood import MeanStatistics
from .base import Posterior
from .compound import Compound, Moment
from .expectations import Expectations
from .expected_terms import NaturalExpectations, compute_natural_divergence
from .predictive import Predictive
from .updates import flag_clamped, get_status, is_summary_finite, restrict_to_support

# A mean by quadrature equals χ/ν if it is within this tolerance, relative to |χ/ν| plus the floor.
_MEAN_TOLERANCE, _MEAN_FLOOR = 1e-5, 1e-3


class NaturalUpdate(NamedTuple):
    chi: Annotated[Tree, EventNdim(lambda _, family: conjugate.get_natural_ndims(family))]
    nu: Scalars
    remainder: Scalars  # The part of the log-likelihood that is the same at every η.

    def compute_evidence(self, family: Family, prior_normalizer: SumWithMagnitude) -> Array:
        updated = whiten_prior(ConjugatePrior(family, self.chi, self.nu)).compute_normalizer()
        magnitude = updated.magnitude + prior_normalizer.magnitude + jnp.abs(self.remainder)
        value = updated.value - prior_normalizer.value + self.remainder
        return discard_inaccurate(value, magnitude)


@pytree
class NaturalPosterior(Posterior):
    """Its evidence needs two integrals, so it is computed on demand, from a float64 `_update`."""

    _prior: ConjugatePrior
    _update: Float64Value

    @staticmethod
    def _update_prior(
        family: Family, summary: Tree, prior: ConjugatePrior, dtype: np.dtype, data_dtype: np.dtype
    ) -> Tree:
        chi, nu, update, status = _update_natural_batch(
            summary, prior, data_dtype=data_dtype, dtype=dtype
        )
        return ConjugatePrior(prior.family, chi, nu), status, None, prior, update

    @property
    def log_evidence(self) -> Array:
        args = self._prior.family, conjugate.compute_normalizers(self._prior), self._update
        return _compute_natural_evidence(*args, dtype=self.dist.nu.dtype)

    @override
    def _create_predictive(self, family: Family) -> Predictive:
        posterior = label_posterior(self.dist, family._axis_labels)
        return NaturalPredictive(posterior.family, posterior)

    @override
    def _create_expectations(self) -> Expectations:
        return NaturalExpectations(self.dist.family, self.dist)

    @override
    def compute_kl_divergence(self, prior: Tree) -> Array:
        if not isinstance(prior, ConjugatePrior):
            raise TypeError(f"prior must come from ef.conjugate_prior, unlike {prior!r}.")
        pair = (
            self.dist,
            align_prior(
                self.family, prior, FitAxes(self._axis_labels, self._labels, self.status.ndim)
            ),
        )
        check_joint_prior(self.dist.family._bound, prior)
        check_broadcast(pair, get_event_ndims(pair), "the posterior and the prior")
        normalizers = tuple(map(conjugate.compute_normalizers, pair))
        return compute_natural_divergence(*pair, normalizers, dtype=get_result_dtype(pair))


def _update_natural(summary: MeanStatistics, prior: ConjugatePrior) -> tuple[NaturalUpdate, Array]:
    """Add the totals of `summary` to χ and ν, and return a status too."""
    valid = is_summary_finite(summary) & NaturalPrior(prior).is_valid()
    summary, prior = stop_gradient_unless(valid, (summary, prior))
    family = prior.family._bound

    def compute_means(summary: MeanStatistics) -> tuple[Tree, Array]:
        summary = convert_standardization(family, summary, Standardization())
        mean, kept = summary.mean, restrict_expectation(family, summary.mean)
        offset = family.add_offset(jax.tree.map(jnp.zeros_like, mean))
        remainder = compute_dot(offset, mean) + summary.log_base
        if family.is_restricted:
            eta = family.to_natural(family.get_example_values())
            remainder += compute_dot(eta, mean) - compute_dot(restrict_natural(family, eta), kept)
        return kept, remainder

    statistic, remainder = summary.compute_total(compute_means)
    chi, nu = jax.tree.map(jnp.add, (prior.chi, prior.nu), (statistic, summary.weight))
    return fill_nan_unless(valid, NaturalUpdate(chi, nu, remainder)), get_status(valid)


@jit_in_float64
def _update_natural_batch(
    summary: MeanStatistics, prior: ConjugatePrior, *, data_dtype: np.dtype
) -> Tree:
    def update_element(summary: MeanStatistics, prior: ConjugatePrior) -> Tree:
        update, status = _update_natural(summary, prior)
        return update, flag_clamped(status, prior.family._bound, summary, data_dtype)

    args = summary, prior
    update, status = broadcast_map(update_element, args, get_event_ndims(args, prior.family._bound))
    return update.chi, update.nu, Float64Value(update), status


@jit_in_float64
def _compute_natural_evidence(
    family: Family, normalizer: SumWithMagnitude, update: NaturalUpdate
) -> Array:
    args, chunk_size = (update, family, normalizer), get_tuning().nested_integral_count
    ndims = get_event_ndims(args, family._bound)
    return map_in_chunks(NaturalUpdate.compute_evidence, args, ndims, chunk_size)


@pytree
class NaturalPredictive(Predictive):
    posterior: ConjugatePrior
    # A `SumWithMagnitude` in a `Float64Value`, which `jit_in_float64` unwraps.
    normalizer: Tree = None

    @override
    def _get_chunk_size(self, is_integral: bool) -> int | None:
        return get_tuning().nested_integral_count

    @override
    def _draw_distributions(self, key: Array, shape: Shape) -> Distribution:
        return self.family.from_natural(self.posterior.sample(key, shape))

    @override
    def _prepare_log_prob(self) -> Predictive:
        return dataclasses.replace(self, normalizer=conjugate.compute_normalizers(self.posterior))

    @override
    def _compute_element_log_prob(self, x: Array) -> Array:
        family = self.family
        summary, is_inside = summarize_observation(family._bound, x, False)
        update, _ = _update_natural(summary, self.posterior)
        return restrict_to_support(update.compute_evidence(family, self.normalizer), x, is_inside)

    def _create_compound(self, whitened: WhitenedPrior, log_normalizer: Array) -> Compound:
        family = self.family._bound

        def average_moment(moment: Moment) -> Array:
            log_scale, factor = whitened.integrate_function(
                lambda eta: moment(create_from_natural(family, eta))
            )
            return jnp.exp(log_scale - log_normalizer) * factor

        def to_values(z: Array) -> Values:
            return compute_named_values(create_from_natural(family, whitened.to_natural(z)))

        def compute_log_density(values: Values) -> Array:
            return NaturalPrior(self.posterior).compute_terms(family, values).value

        origin = jnp.zeros(whitened.size)
        spread = jax.tree.map(lambda a: jnp.linalg.norm(a, axis=-1), jax.jacfwd(to_values)(origin))
        create_dist = functools.partial(BoundDistribution, family)
        return Compound(average_moment, create_dist, compute_log_density, to_values(origin), spread)

    @override
    def _compute_element_mean(self) -> Array:
        family, whitened = self.family._bound, whiten_prior(self.posterior)
        log_normalizer = whitened.compute_normalizer().value
        compound = self._create_compound(whitened, log_normalizer)
        leaf = find_statistic_leaves(family).identity
        if leaf is None or family.is_restricted or family.spec.is_transformed:
            return compound.compute_mean()
        # E[T] is exactly χ/ν, unless the density is positive at the end of the domain.
        mean = compound.average_moment(compute_mean)
        exact = jax.tree.leaves(self.posterior.chi)[leaf] / self.posterior.nu
        tolerance = _MEAN_TOLERANCE * (jnp.abs(exact) + _MEAN_FLOOR)
        differs = jnp.isfinite(mean) & (jnp.abs(mean - exact) > tolerance)
        return jnp.where(differs | jnp.isnan(log_normalizer), mean, exact)

    @override
    def _compute_element_variance(self) -> Array:
        whitened = whiten_prior(self.posterior)
        compound = self._create_compound(whitened, whitened.compute_normalizer().value)
        return compound.compute_variance()

    @override
    def _create_typical_distribution(self) -> BoundDistribution:
        whitened = whiten_prior(self.posterior)
        mode = whitened.to_natural(jnp.zeros(whitened.size))
        return create_from_natural(self.family._bound, mode)

    @override
    def _compute_interior_tail(self, x: Array) -> Tail:
        whitened = whiten_prior(self.posterior)

        def integrate_tail(is_upper: Array) -> Array:
            def compute_log_tail(eta: Tree) -> Array:
                logs = cumulative.compute_tails(
                    create_from_natural(self.family._bound, eta), x
                ).logs
                return jnp.maximum(jnp.where(is_upper, *logs[::-1]), LOG_ZERO)

            return whitened.integrate_function(lambda _: (), compute_log_tail)[0]

        logs = jax.vmap(integrate_tail)(jnp.array([False, True]))
        return cumulative.select_tail(*(logs - logsumexp(logs)))
