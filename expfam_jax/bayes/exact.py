"""Exact posteriors: their shared update, and the result under the prior of a conjugate pair."""

import functools
from collections.abc import Callable
from typing import override

import jax
import numpy as np
from jax import Array, lax

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import FLOAT32, jit_in_float64
from ..backend.trees import Tree, is_traced, pytree
from ..core.bound_distribution import (
    BoundDistribution,
    compute_named_values,
)
from ..core.bound_family import BoundFamily
from ..core.parameter_forms import compute_forms
from ..data.dataset import Dataset
from ..derived.cancellation import discard_inaccurate
from ..derived.evaluation import call_with_fallbacks, trace_with_fallbacks
from ..distributions.distribution import Distribution
from ..distributions.family import Family, wrap_family
from ..domains.symmetries import Values
from ..estimation.estimates import MAX_POSTERIOR_SHIFT, compute_float32_error, flag_rounding
from ..estimation.labelling import align_prior, get_prior_labels, label_posterior
from ..estimation.summaries import Summary
from ..estimation.summarizing import build_summary
from ..inputs.validation import check_broadcast
from ..priors.conjugate import ConjugatePrior
from ..priors.conjugate_pairs import shift_location
from ..priors.prior import check_joint_prior
from ..solver.likelihood import MeanStatistics
from ..solver.status import check_status, warn_about_failures
from .base import ROUNDING_ADVICE, Posterior, measure_summary_rounding
from .expectations import Expectations
from .expected_terms import PairExpectations
from .natural import NaturalPosterior
from .pair_predictive import PairPredictive
from .predictive import Predictive
from .updates import flag_clamped, update_pair


def compute_posterior(family: Family, data: Dataset, prior: Tree) -> Posterior:
    """Update the user's `prior`, which is a `ConjugatePrior` or the `Distribution` of a pair."""
    summary, describe_failure = summarize_data(family, data)
    return update_summary(summary, prior, describe_failure)


def summarize_data(family: Family, data: Dataset) -> tuple[Summary, Callable[[], str]]:
    """`build_summary`, for data that must have sufficient statistics."""
    summary, describe_failure = build_summary(family, data)
    if not isinstance(summary._statistics.value, MeanStatistics):
        raise ValueError('No prior is conjugate to censored data. Pass method="laplace".')
    return summary, describe_failure


def update_summary(summary: Summary, prior: Tree, describe_failure: Callable[[], str]) -> Posterior:
    axes, prior_labels = summary._get_axes(), get_prior_labels(prior)
    prior = align_prior(summary.family, prior, axes)
    family, dtype = summary.family, summary._get_result_dtype(prior)
    check_joint_prior(family._bound, prior)
    check_broadcast((summary, prior), get_event_ndims((summary, prior)), "the data and the prior")
    cls = NaturalPosterior if isinstance(prior, ConjugatePrior) else PairPosterior
    dist, status, *evidence = cls._update_prior(
        family, summary._statistics, prior, dtype, summary._get_data_dtype()
    )
    if not is_traced(dist):
        warn_about_failures(check_status(status, describe_failure), ROUNDING_ADVICE)
    dist = label_posterior(dist, axes.get_posterior_labels(family, prior_labels, is_traced(dist)))
    return cls(family, dist, status, None, axes.groups, axes.labels, *evidence)


@pytree
class PairPosterior(Posterior):
    @staticmethod
    def _update_prior(
        family: Family, summary: Tree, prior: Distribution, dtype: np.dtype, data_dtype: np.dtype
    ) -> Tree:
        args = family._bound, summary, prior._bound
        compiled = functools.partial(
            _update_pair_batch, *args, result_dtype=dtype, data_dtype=data_dtype, dtype=dtype
        )
        log_evidence, values, status = call_with_fallbacks(compiled, not is_traced(args), 0)
        prior_family = wrap_family(BoundFamily(prior.family.spec, prior.family.event_size, {}))
        return Distribution(prior_family, values), status, log_evidence

    @override
    def _create_predictive(self, family: Family) -> Predictive:
        return PairPredictive(family, self.dist.drop_labels())

    @override
    def _create_expectations(self) -> Expectations:
        return PairExpectations(self.family, self.dist.drop_labels())


def _measure_float32_shift(family: BoundFamily, values: Values) -> Array:
    """The squared distance by which float32 moves a distribution, in its Fisher metric.

    For a location, that is the square of the rounding error in standard deviations.
    """

    def to_natural(values: Values) -> Tree:
        return family.to_natural(compute_named_values(BoundDistribution(family, values)))

    values = lax.stop_gradient(values)
    # At a location of 0, the terms of A do not cancel.
    centered = shift_location(values, -values.get("loc", 0.0))
    eta, step = jax.jvp(to_natural, (centered,), (jax.tree.map(compute_float32_error, values),))

    def compute_slope(eta: Tree) -> Array:
        return jax.jvp(family.compute_log_partition, (eta,), (step,))[1]

    return jax.jvp(compute_slope, (eta,), (step,))[1]


@jit_in_float64
def _update_pair_batch(
    family: BoundFamily,
    summary: MeanStatistics,
    prior: BoundDistribution,
    *,
    result_dtype: np.dtype,
    data_dtype: np.dtype,
    defers_fallbacks: bool,
) -> Tree:
    """The log evidence, the posterior's parameters in the forms of `prior`, and a status."""
    prior_family = BoundFamily(prior.family.spec, prior.family.event_size, {})

    def update_element(family: BoundFamily, summary: Tree, prior: BoundDistribution) -> Tree:
        log_evidence, values, status = update_pair(family, prior, lambda data: data, summary)
        names = [*prior.family.fixed_params, *prior.values]
        values = compute_forms(BoundDistribution(prior_family, values), names=names)
        if result_dtype == FLOAT32:
            is_accurate = _measure_float32_shift(prior_family, values) <= MAX_POSTERIOR_SHIFT**2
            status = flag_rounding(status, ~is_accurate)
        status = flag_clamped(status, family, summary, data_dtype)
        magnitude = measure_summary_rounding(family, summary)
        return discard_inaccurate(log_evidence, magnitude), values, status

    args = family, summary, prior
    compute = functools.partial(broadcast_map, update_element, args, get_event_ndims(args, family))
    return trace_with_fallbacks(compute, defers_fallbacks)
