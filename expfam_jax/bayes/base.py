"""The base class of posteriors.

`exact.py` implements it for a conjugate pair, `natural.py` for `conjugate_prior`, and `laplace.py`
for the Laplace approximation. `diagonal.py` and `products.py` combine independent posteriors.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import index_batch
from ..backend.event_ndims import Scalars, get_event_ndims
from ..backend.precision import get_result_dtype
from ..backend.readback import is_readable
from ..backend.trees import Tree, is_traced, pytree, static_field
from ..core.bound_family import BoundFamily
from ..data.groups import GroupedBatch, GroupLabels
from ..derived.evaluation import call_with_fallbacks
from ..distributions.distribution import read_points
from ..distributions.divergences import kl_divergence
from ..distributions.family import Family
from ..estimation.estimates import MAX_POSTERIOR_SHIFT
from ..estimation.formatting import format_label_line
from ..estimation.labelling import get_prior_labels, label_posterior, merge_group_labels
from ..estimation.results import Fit
from ..estimation.summaries import Summary, align_columns, convert_summary
from ..inputs.conversion import DataLike
from ..inputs.label_indexing import resolve_labels
from ..inputs.labels import AxisLabels, align_value, index_labels
from ..inputs.validation import format_array
from ..solver.likelihood import MeanStatistics
from ..solver.status import Status
from .expectations import (
    Expectations,
    compute_expected_natural,
    compute_row_expectations,
    compute_summary_expectations,
)
from .predictive import Predictive

ROUNDING_ADVICE = {
    Status.NOT_CONVERGED: "the data underflowed, or rounding to float32 moves the posterior by "
    f"over {MAX_POSTERIOR_SHIFT} of its standard deviation; set "
    "jax.config.update('jax_enable_x64', True) and pass float64 inputs, or shift or rescale the "
    "data"
}
# In a log evidence, a count is multiplied by the log of a ratio of counts, which is below this.
_MAX_LOG_RATIO = 32.0


def measure_summary_rounding(family: BoundFamily, summary: MeanStatistics) -> Array:
    """The magnitude of the terms of a log evidence that `summary` has irreversibly rounded."""
    magnitude = jnp.abs(summary.log_base)
    if family.spec.static_support.is_discrete:
        # A mean of 1 is exact, as when every trial succeeds.
        means = jax.tree.leaves(summary.mean)
        magnitude += _MAX_LOG_RATIO * sum(jnp.sum(jnp.abs(m), where=m != 1) for m in means)
    return summary.weight * magnitude


@pytree
class Posterior(GroupedBatch):
    """A batch of posteriors. `dist` can be the prior of a later update.

    Attributes:
        family: the family of the observations.
        dist: the distribution of its free parameters; a `ConjugatePrior` if the prior was one.
        status: for each element, `CONVERGED`; `NOT_CONVERGED` if rounding to float32 moves `dist`
            materially; or else the reason why its results are NaN.
        fit: under the Laplace approximation, the MAP fit; otherwise None.
    """

    family: Family
    dist: Tree
    status: Scalars
    fit: Fit | None
    _labels: GroupLabels | None = static_field()
    _axis_labels: AxisLabels | None = static_field()
    _log_evidence: Scalars | None  # None if it is computed on demand.

    # A subclass defines these two, unless it overrides every method that calls them.

    def _create_predictive(self, family: Family) -> Predictive:
        raise NotImplementedError

    def _create_expectations(self) -> Expectations:
        raise NotImplementedError

    @property
    def exact(self) -> bool:
        """False for the Laplace approximation."""
        return self.fit is None

    @property
    def groups(self) -> np.ndarray | None:
        """The label of each posterior along the first axis, if the data were grouped."""
        return None if self._labels is None else self._labels.values

    @property
    def log_evidence(self) -> Array:
        """log p(data), with the batch's shape. It is NaN where rounding makes it inaccurate."""
        assert self._log_evidence is not None
        return self._log_evidence

    def predictive(self) -> Predictive:
        """The distribution of a new observation, with its density, draws, moments and quantiles."""
        return self._create_predictive(self.family._with_labels(self._get_observation_labels()))

    def compute_expected_log_likelihood(self, x: DataLike | Summary) -> Array:
        """Compute E[log p(x | θ)] = ⟨E[η], T(x)⟩ − E[A(η)] + log h(x), for θ from this posterior.

        >>> import expfam_jax as ef
        >>> post = ef.posterior(ef.Bernoulli, [1], prior=ef.Beta(1.0, 1.0))
        >>> [round(float(value), 5) for value in post.compute_expected_log_likelihood([0, 1])]
        [-1.5, -0.5]

        Args:
            x: observations, whose leading axes broadcast against the batch of posteriors, so that
                `x[:, None]` scores every row under every posterior; or a `Summary`, for the total
                over each of its data sets.

        Returns:
            An array of the broadcast shape, which is −inf outside the support.
        """
        expectations, bound = self._create_expectations(), self.family._bound
        if isinstance(x, Summary):
            summary = self._read_summary(x)
            dtype = summary._get_result_dtype(self.dist)
            return compute_summary_expectations(expectations, summary._statistics, dtype=dtype)
        ndim = len(bound.spec.static_support.get_public_shape(bound.event_size))
        points = read_points(bound, align_value(x, ndim, self._get_observation_labels(), "x"))
        dtype = get_result_dtype(self.dist, points)
        compiled = functools.partial(compute_row_expectations, expectations, points, dtype=dtype)
        return call_with_fallbacks(compiled, self.exact and not is_traced((expectations, points)))

    def compute_expected_natural(self) -> Tree:
        """Compute E[η], which is structured like `natural()` after the batch's axes."""
        return self._compute_expected_terms()[0]

    def compute_expected_log_partition(self) -> Array:
        """Compute E[A(η)], with the batch's shape."""
        return self._compute_expected_terms()[1]

    def compute_kl_divergence(self, prior: Tree) -> Array:
        """Compute KL(posterior ‖ prior), which an evidence lower bound subtracts.

        Args:
            prior: a conjugate prior of the same kind as `dist`, whose batch broadcasts against it.

        Returns:
            The divergence in nats, with the broadcast batch shape.
        """
        return kl_divergence(self.dist, self._unwrap_prior(prior))

    def _unwrap_prior(self, prior: Tree) -> Tree:
        if isinstance(prior, Mapping) and tuple(prior) == self.family.free_names[:1]:
            (prior,) = prior.values()
        return prior

    def _compute_expected_terms(self) -> tuple[Tree, Array]:
        dtype = get_result_dtype(self.dist)
        return compute_expected_natural(self._create_expectations(), dtype=dtype)

    def _get_observation_labels(self) -> AxisLabels | None:
        labels = merge_group_labels(self._axis_labels, self._labels, self.status.ndim)
        return labels.restrict_to_batch(self.status.shape).to_canonical()

    def _read_summary(self, summary: Summary) -> Summary:
        if self._labels and summary._group_labels and self._labels != summary._group_labels:
            raise ValueError(
                f"The summary has the groups {summary.groups}, but the posterior has {self.groups}."
            )
        summary = align_columns(summary, self._axis_labels, "The summary")[0]
        return convert_summary(summary, self.family)

    def _resolve_index(self, index: object) -> object:
        return resolve_labels(index, self._get_observation_labels(), self.status.shape)

    def __getitem__(self, index: object) -> Self:
        """Index the batch axes. Every leaf of the result has them all, as `vmap` requires."""
        index, shape = self._resolve_index(index), self.status.shape
        without_fit = dataclasses.replace(self, fit=None)
        indexed = index_batch(without_fit, get_event_ndims(without_fit, self.family._bound), index)
        dist_labels = index_labels(get_prior_labels(self.dist), shape, index)
        return dataclasses.replace(
            indexed,
            dist=label_posterior(indexed.dist, dist_labels),
            _axis_labels=index_labels(self._axis_labels, shape, index),
            fit=self.fit and self.fit[index],
            _labels=self._labels and self._labels.index_groups(index),
        )

    def _format_estimates(self) -> list[str]:
        """The printed lines before the evidence. The first continues the title."""
        labels = self._axis_labels or AxisLabels()
        names = labels.event if self.family._bound.event_shape else labels.get_batch_names(-1)
        return [
            f"'s {', '.join(self.family.free_names)}: {self.dist!r}",
            *format_label_line("groups", self.groups),
            *format_label_line("columns", names),
        ]

    def __repr__(self) -> str:
        kind = "Exact posterior" if self.exact else "Laplace approximation to the posterior"
        lines = self._format_estimates()
        if isinstance(evidence := self._log_evidence, Array) and is_readable(evidence):
            lines.append(f"log evidence {format_array(evidence)}")
        return f"{kind} of {self.family!r}" + "\n".join(lines)
