"""Matching the labels of fixed parameters and priors to the columns and groups of a fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..data.groups import GroupLabels
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..distributions.product import DistributionLike, get_factors, merge_parameters
from ..inputs.labels import AxisLabels, Names
from ..inputs.relabelling import get_labels, reorder_parameters
from ..priors.conjugate import ConjugatePrior
from ..priors.conjugate_pairs import find_entry_pair
from ..priors.prior import ConjugatePairPrior
from .formatting import EntryLabels


def get_group_labels(groups: GroupLabels | None, batch_ndim: int) -> AxisLabels:
    """The labels of a batch whose first axis is `groups`, if there are any."""
    if groups is None or not batch_ndim:
        return AxisLabels()
    return AxisLabels((groups, *[None] * (batch_ndim - 1)))


def merge_group_labels(
    labels: AxisLabels | None, groups: GroupLabels | None, batch_ndim: int
) -> AxisLabels:
    """`labels`, with any `groups` along the first batch axis."""
    return (labels or AxisLabels()).merge_with(get_group_labels(groups, batch_ndim))


def get_entry_labels(dist: DistributionLike) -> EntryLabels:
    """The column names along each axis of a named parameter that has an entry for each column."""

    def label_factor(factor: Distribution) -> EntryLabels:
        family, names = factor.family._bound, (factor._axis_labels or AxisLabels()).event
        if names is None or not factor.event_shape:
            return {}
        shapes = {n: d.get_public_shape(family.event_size) for n, d in family.free_domains.items()}
        return {
            name: tuple(names if size == len(names) else None for size in shape)
            for name, shape in shapes.items()
        }

    return merge_parameters(dist.family, [*map(label_factor, get_factors(dist))])


class FitAxes(NamedTuple):
    """The labels of the axes of a batch of fits.

    Attributes:
        labels: the labels that come from the columns of the data.
        groups: the labels of the first batch axis, if the data are grouped.
    """

    labels: AxisLabels | None
    groups: GroupLabels | None
    batch_ndim: int

    def get_labels(self, family: Family) -> AxisLabels:
        """The labels of every batch axis, and of the entries of a vector parameter."""
        labels = merge_group_labels(self.labels, self.groups, self.batch_ndim)
        if family.spec.static_support.get_public_shape(1):
            return labels
        has_classes = family.spec.dimension and family.event_size
        return AxisLabels(
            labels.batch, Names(range(family.event_size or 0)) if has_classes else None
        )

    def get_posterior_labels(
        self, family: Family, prior: AxisLabels | None, is_traced: bool
    ) -> AxisLabels | None:
        """The labels that let a posterior be the prior of data with reordered columns or groups.

        A traced update adds no labels for groups, so that its result can be a `scan` carry.
        """
        prior, groups = prior or AxisLabels(), self.groups
        if groups and not prior.batch and (is_traced or groups.is_default):
            groups = None
        labels = self._replace(groups=groups).get_labels(family)
        if not (family._bound.event_shape or prior.event):
            labels = AxisLabels(labels.batch)
        return labels.merge_with(prior).to_canonical()


def label_posterior[Prior: (Distribution, ConjugatePrior)](
    dist: Prior, labels: AxisLabels | None
) -> Prior:
    """Attach `labels` to a `Distribution` or a `ConjugatePrior`."""
    if isinstance(dist, ConjugatePrior):
        return dataclasses.replace(dist, family=dist.family._with_labels(labels))
    return dist._with_labels(labels)


def align_fixed_params(family: Family, axes: FitAxes) -> Family:
    """`family`, with its fixed parameters in the order of the data, and without their labels."""
    unlabelled = family._with_labels(None)
    if (actual := get_labels(family)) is None or not family.fixed_params:
        return unlabelled
    name = f"The known parameter {' or '.join(family.fixed_params)}"
    return reorder_parameters(unlabelled, actual, axes.get_labels(family), name, allow_extra=True)


def align_prior[T](family: Family, prior: T, axes: FitAxes) -> T:
    """`prior`, with its parameters in the order of the data, and without their labels.

    Along an axis where the data have no labels, the factors follow the first that has them.
    """
    factors = prior.values() if isinstance(prior, Mapping) else [prior]
    if prior is None or all(get_prior_labels(factor) is None for factor in factors):
        return prior
    expected = axes.get_labels(family)

    def align_factor(parameter: str | None, factor: Any) -> Any:
        nonlocal expected
        if isinstance(factor, Mapping):
            return {name: align_factor(name, value) for name, value in factor.items()}
        if (actual := get_prior_labels(factor)) is None:
            return factor
        # A scalar distribution over a vector parameter has a batch axis along its entries.
        is_scalar = getattr(factor, "event_shape", None) == ()
        entry_ndim = _get_parameter_ndim(family, parameter) if parameter and is_scalar else 0
        entry_ndim = 1 if find_entry_pair(family._bound, factor) else entry_ndim
        if entry_ndim:
            actual_entries = AxisLabels(actual.batch[:-entry_ndim], actual.get_batch_names(-1))
            expected = expected.merge_with(actual_entries)
            target = AxisLabels((*expected.batch, *[expected.event] * entry_ndim))
        else:
            target = expected = expected.merge_with(actual)
        name = f"The prior for {parameter}" if parameter else "The prior"
        if isinstance(factor, ConjugatePairPrior):
            return ConjugatePairPrior(align_factor(None, factor.dist))
        unlabelled = factor if isinstance(factor, ConjugatePrior) else factor.drop_labels()
        return reorder_parameters(unlabelled, actual, target, name, allow_extra=True)

    return align_factor(family.free_names[0] if len(family.free_names) == 1 else None, prior)


def _get_parameter_ndim(family: Family, name: str) -> int:
    if name == family.spec.natural_name:
        return getattr(family._bound.get_natural_shapes(), "ndim", 0)
    domain = family.spec.domains.get(name)
    return 0 if domain is None else len(domain.get_public_shape(1))


def get_prior_labels(prior: object) -> AxisLabels | None:
    if isinstance(prior, ConjugatePrior):
        return prior.family._axis_labels
    return get_labels(prior.dist if isinstance(prior, ConjugatePairPrior) else prior)
