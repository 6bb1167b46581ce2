"""The exact posterior of a diagonal Gaussian, whose entries are a batch of scalar Gaussians."""

from collections.abc import Callable
from typing import Annotated, Self, cast, override

import jax.numpy as jnp
from jax import Array

from ..backend.batching import Shape, broadcast_map, index_batch
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.precision import FLOAT64, Float64Value, jit_in_float64
from ..backend.trees import Tree, pytree
from ..core.bound_family import BoundFamily
from ..data.dataset import Dataset
from ..distributions.distribution import Distribution
from ..distributions.family import Family, wrap_family
from ..estimation.summaries import Summary
from ..families.normal import DiagonalNormal, Normal
from ..inputs.labels import AxisLabels
from ..inputs.relabelling import get_labels
from ..priors.conjugate_pairs import find_entry_family, find_entry_pair, split_entries
from ..priors.prior import check_entry_count, get_entry_ndims
from ..solver.status import Status
from .base import Posterior
from .exact import summarize_data, update_summary
from .expectations import Expectations, ExpectedTerms
from .pair_predictive import REMEDY
from .predictive import Predictive
from .updates import restrict_to_support

_split_summary = jit_in_float64(lambda summary: Float64Value(split_entries(summary)))


def _to_entry_labels(labels: AxisLabels | None) -> AxisLabels | None:
    return labels and AxisLabels((*labels.batch, labels.event)).to_canonical()


def _to_vector_labels(labels: AxisLabels | None) -> AxisLabels | None:
    return labels and AxisLabels(labels.batch[:-1], labels.get_batch_names(-1)).to_canonical()


def _is_vector_prior(prior: object) -> bool:
    return isinstance(prior, Distribution) and prior.family.spec is DiagonalNormal.spec


def _to_entry_prior(prior: Tree) -> Tree:
    if not _is_vector_prior(prior):
        return prior
    return Distribution(Normal, prior.params, _to_entry_labels(get_labels(prior)))


def is_entrywise_conjugate(family: BoundFamily, prior: object) -> bool:
    entry_prior = Distribution(Normal, {}) if _is_vector_prior(prior) else prior
    return find_entry_pair(family, entry_prior) is not None


def compute_posterior(family: Family, data: Dataset, prior: Distribution) -> Posterior:
    """Update a prior that `is_entrywise_conjugate`."""
    summary, describe_failure = summarize_data(family, data)
    family, entry_prior = summary.family, _to_entry_prior(prior)
    check_entry_count(family._bound, entry_prior)
    entry_family = find_entry_family(family._bound)
    assert entry_family is not None
    entry_summary = Summary(
        wrap_family(entry_family),
        _split_summary(summary._statistics, dtype=FLOAT64),
        summary._data_dtype,
        summary._group_labels,
        _to_entry_labels(summary._axis_labels),
    )
    entries = update_summary(entry_summary, entry_prior, describe_failure)
    return _join_entries(family, entries, _is_vector_prior(prior))


def _join_entries(family: Family, entries: Posterior, is_vector: bool) -> DiagonalPosterior:
    dist = entries.dist
    if is_vector:
        vector_family = DiagonalNormal._with_event_size(family.event_size or 0, "The data")
        dist = Distribution(vector_family, dist._values, _to_vector_labels(dist._axis_labels))
    is_invalid = (entries.status == Status.INVALID_DATA.value).any(-1)
    status = jnp.where(is_invalid, Status.INVALID_DATA.value, entries.status.max(-1))
    labels = entries._labels, _to_vector_labels(entries._axis_labels)
    return DiagonalPosterior(
        family, dist, status, None, *labels, entries.log_evidence.sum(-1), entries
    )


def _get_dist_ndims(posterior: DiagonalPosterior, _: object) -> list[int]:
    return (get_event_ndims if _is_vector_prior(posterior.dist) else get_entry_ndims)(
        posterior.dist
    )


@pytree
class DiagonalPosterior(Posterior):
    """`entries` is the posterior of a Normal, whose last batch axis runs along the entries."""

    dist: Annotated[Distribution, EventNdim(_get_dist_ndims)]
    entries: Annotated[Posterior, EventNdim(lambda post, _: get_entry_ndims(post.entries))]

    @override
    def __getitem__(self, index: object) -> Self:
        index = self._resolve_index(index)
        parts = index if isinstance(index, tuple) else (index,)
        entries = self.entries[(*parts, slice(None))]
        ndims = [*get_event_ndims(self.family), 0]
        family, _ = index_batch((self.family, self.status), ndims, index)
        return cast(Self, _join_entries(family, entries, _is_vector_prior(self.dist)))

    @override
    def _create_predictive(self, family: Family) -> Predictive:
        return DiagonalPredictive(family, self.entries.predictive())

    @override
    def _create_expectations(self) -> Expectations:
        return DiagonalExpectations(self.family, self.entries._create_expectations())

    @override
    def compute_kl_divergence(self, prior: Tree) -> Array:
        return self.entries.compute_kl_divergence(_to_entry_prior(self._unwrap_prior(prior))).sum(
            -1
        )


@pytree
class DiagonalExpectations(Expectations):
    entries: Annotated[Expectations, EventNdim(lambda e, _: get_entry_ndims(e.entries))]

    @override
    def compute_element_terms(self) -> ExpectedTerms:
        terms = self.entries.compute_terms()
        return terms._replace(constant=terms.constant.sum())


@pytree
class DiagonalPredictive(Predictive):
    """`entries` is the predictive of each entry before any transformation, and has quantiles."""

    entries: Annotated[Predictive, EventNdim(lambda p, _: get_entry_ndims(p.entries))]
    _defers_fallbacks = True

    def _map_entries(self, function: Callable[..., Array], *x: Array) -> Array:
        ndims = get_event_ndims(self.entries) + [0] * len(x)
        return broadcast_map(function, (self.entries, *x), ndims)

    def _map_moment(self, function: Callable[..., Array]) -> Array:
        if self.family.spec.is_transformed:
            raise NotImplementedError(f"This needs a multidimensional integral. {REMEDY}")
        return self._map_entries(function)

    @override
    def _get_chunk_size(self, is_integral: bool) -> int | None:
        return None

    @override
    def _draw_distributions(self, key: Array, shape: Shape) -> Distribution:
        return Distribution(self.family, self.entries._draw_distributions(key, shape)._values)

    @override
    def _compute_element_log_prob(self, x: Array) -> Array:
        y, log_jacobian, is_inside = self.family._bound.transform_inverse(x)
        compute_entry = type(self.entries)._compute_element_log_prob
        log_probs = self._map_entries(compute_entry, jnp.where(is_inside, y, 0.0))
        return restrict_to_support(log_probs.sum() - log_jacobian, x, is_inside)

    @override
    def _compute_element_mean(self) -> Array:
        return self._map_moment(type(self.entries)._compute_element_mean)

    @override
    def _compute_element_variance(self) -> Array:
        return self._map_moment(type(self.entries)._compute_element_variance)
