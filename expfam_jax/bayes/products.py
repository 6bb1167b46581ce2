"""The posterior of a product, whose factors are independent under the prior and the posterior."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, cast, override

import jax
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_batch
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.trees import Tree, pytree, static_field, sum_terms
from ..distributions.family import Family
from ..distributions.product import FactorLabels, Product, ProductDistribution
from ..estimation.formatting import format_label, format_label_line
from ..estimation.results import ProductFit
from ..estimation.summaries import ProductSummary, get_factor_summaries
from ..inputs.conversion import DataLike
from ..inputs.dataframes import is_frame
from ..inputs.labels import AxisLabels, align_value, select_columns
from ..priors.products import PriorLayout, split_prior
from ..solver.status import find_most_severe
from .base import Posterior
from .predictive import Predictive


def join_posteriors(
    labels: FactorLabels, factors: Sequence[Posterior], layout: PriorLayout
) -> ProductPosterior:
    shape = np.broadcast_shapes(*(factor.status.shape for factor in factors))
    factors = tuple(
        factor
        if factor.status.shape == shape
        else broadcast_batch(factor, get_event_ndims(factor, factor.family._bound), shape)
        for factor in factors
    )
    family = cast(Family, Product(labels, tuple(factor.family for factor in factors)))
    dist = layout.join_priors([factor.dist for factor in factors])
    status = find_most_severe([factor.status for factor in factors])
    fits: Any = tuple(factor.fit for factor in factors)
    fit: Any = None if factors[0].exact else ProductFit(labels, fits)
    evidences = [factor._log_evidence for factor in factors]
    log_evidence = None if any(value is None for value in evidences) else sum_terms(evidences)
    fields = family, dist, status, fit, factors[0]._labels, None, log_evidence
    return ProductPosterior(*fields, factors, layout)


def _split_columns(family: Product, axes: Sequence[AxisLabels | None], x: object) -> list[Any]:
    """Each factor's part of the rows `x`, matched by label to the fitted columns and groups."""
    labels = [factor or AxisLabels() for factor in axes]
    if is_frame(x):
        x = align_value(x, 1, AxisLabels(labels[0].batch), "x")
    if all(factor.event for factor in labels):
        x = select_columns(x, tuple(itertools.chain(*(f.event or () for f in labels))), "x")
    return family._split_columns(x, "x")


def _get_factor_ndims(owner: ProductPosterior | ProductPredictive, _: object) -> list[int]:
    return [
        ndim for factor in owner.factors for ndim in get_event_ndims(factor, factor.family._bound)
    ]


@pytree
class ProductPosterior(Posterior):
    """`factors` holds the posterior of each factor. `dist` is arranged as the prior was."""

    factors: Annotated[tuple[Posterior, ...], EventNdim(_get_factor_ndims)]
    _layout: PriorLayout = static_field()

    @property
    def _product(self) -> Product:
        return cast(Product, self.family)

    @property
    @override
    def log_evidence(self) -> Array:
        return sum_terms(factor.log_evidence for factor in self.factors)

    @override
    def compute_expected_log_likelihood(self, x: Any) -> Array:
        if isinstance(x, ProductSummary):
            parts = get_factor_summaries(x, self._product)
        else:
            parts = _split_columns(
                self._product, [f._get_observation_labels() for f in self.factors], x
            )
        pairs = zip(self.factors, parts, strict=True)
        return sum_terms(factor.compute_expected_log_likelihood(part) for factor, part in pairs)

    @override
    def _compute_expected_terms(self) -> tuple[Tree, Array]:
        etas, log_partitions = zip(
            *(f._compute_expected_terms() for f in self.factors), strict=True
        )
        return etas, sum_terms(log_partitions)

    @override
    def compute_kl_divergence(self, prior: Tree) -> Array:
        pairs = zip(self.factors, split_prior(self._product, prior)[0], strict=True)
        return sum_terms(factor.compute_kl_divergence(part) for factor, part in pairs)

    @override
    def predictive(self) -> Any:
        return ProductPredictive(self._product.labels, tuple(f.predictive() for f in self.factors))

    @override
    def __getitem__(self, index: object) -> Any:
        factors = [factor[index] for factor in self.factors]
        return join_posteriors(self._product.labels, factors, self._layout)

    @override
    def _format_estimates(self) -> list[str]:
        pairs = zip(self._product.labels, self.factors, strict=True)
        lines = [f"  {format_label(label)}: {factor.dist!r}" for label, factor in pairs]
        return [":", *lines, *format_label_line("groups", self.groups)]


@pytree
class ProductPredictive:
    """The distribution of a new row. Each of `factors` is the `Predictive` of its own columns."""

    labels: FactorLabels = static_field()
    factors: Annotated[tuple[Predictive, ...], EventNdim(_get_factor_ndims)]

    @property
    def family(self) -> Product:
        return Product(self.labels, tuple(factor.family for factor in self.factors))

    @property
    def batch_shape(self) -> Shape:
        return self.factors[0].batch_shape

    @property
    def event_shape(self) -> Shape:
        return (sum(self.family._widths),)

    def __repr__(self) -> str:
        return f"Predictive({self.family!r})"

    def _join_columns(self, method: Callable[[Predictive], Array]) -> Array:
        return self.family._concatenate_columns([method(factor) for factor in self.factors])

    def log_prob(self, x: DataLike | Mapping[str, DataLike]) -> Array:
        columns = _split_columns(self.family, [f.family._axis_labels for f in self.factors], x)
        return sum_terms(map(Predictive.log_prob, self.factors, columns, strict=True))

    def _draw_distributions(self, key: Array, shape: Shape) -> ProductDistribution:
        pairs = zip(self.factors, jax.random.split(key, len(self.factors)), strict=True)
        return ProductDistribution(
            self.labels, tuple(f._draw_distributions(k, shape) for f, k in pairs)
        )

    sample = Predictive.sample

    def mean(self) -> Array:
        return self._join_columns(Predictive.mean)

    def variance(self) -> Array:
        return self._join_columns(Predictive.variance)

    def stddev(self) -> Array:
        return self._join_columns(Predictive.stddev)
