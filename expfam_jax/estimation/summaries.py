"""The public `Summary`, which `fit` and `posterior` take in place of data, and sums of those."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape, broadcast_map, get_batch_shape, index_batch
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.host import jit_unless_small
from ..backend.precision import (
    FLOAT64,
    Float64Value,
    find_float_dtype,
    get_result_dtype,
    jit_in_float64,
)
from ..backend.trees import Tree, is_traced, pytree, static_field, stop_gradient_unless
from ..core.bound_family import BoundFamily
from ..data.groups import GroupedBatch, GroupLabels
from ..data.storage import StoredSummary, SummaryFields, pack_summary, unpack_summary
from ..distributions.family import Family, get_natural_event_ndims, wrap_family
from ..distributions.product import Product
from ..domains.kronecker import merge_sizes
from ..inputs.conversion import DataLike, as_numbers
from ..inputs.dataframes import is_unlabelled
from ..inputs.label_indexing import resolve_labels
from ..inputs.labels import AxisLabels, align_arguments, align_value, index_labels, match_columns
from ..inputs.messages import describe_index
from ..inputs.relabelling import check_permutable, is_exchangeable, permute_batch, permute_event
from ..inputs.validation import check_broadcast, find_first_failure
from ..solver.likelihood import MeanStatistics
from .formatting import is_printable
from .labelling import FitAxes, merge_group_labels
from .summary_statistics import (
    compute_mean_statistics,
    convert_standardization,
    create_statistics,
    scale_statistics,
)


class _Arithmetic:
    """The operators that follow from a summary's `+` and `*`."""

    # NumPy then leaves `array * summary` to `__rmul__`, and so does pandas.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def __mul__(self, scale: DataLike) -> Self:
        raise NotImplementedError

    def __rmul__(self, scale: DataLike) -> Self:
        return self * scale

    def __truediv__(self, divisor: DataLike) -> Self:
        is_labelled = not is_unlabelled(divisor)
        numbers: Any = divisor if is_labelled else as_numbers(divisor, "The divisor")
        return self * (1 / numbers)

    def __radd__(self, other: int) -> Self:
        """Let `sum` start from 0."""
        return self if isinstance(other, int) and not other else NotImplemented


def _get_statistics_ndims(summary: Summary, _: object) -> list[int]:
    return get_event_ndims(summary._statistics.value, summary.family._bound)


@pytree
class Summary(_Arithmetic, GroupedBatch):
    """The count and the means of T and log h, for each data set in a batch.

    Adding two summaries pools their data, and `summary[index]` indexes the batch axes.
    `scale * summary` multiplies the weight of every observation by a non-negative `scale`, which
    broadcasts against the batch. A summary can be pickled.

    >>> import expfam_jax as ef
    >>> both = ef.summarize(ef.Poisson, [3, 1]) + ef.summarize(ef.Poisson, [8])
    >>> float(both.count), round(float(ef.fit(ef.Poisson, both).params["rate"]), 5)
    (3.0, 4.0)
    >>> half = 0.5 * both
    >>> float(half.count), float(half.mean_statistic)
    (1.5, 4.0)
    """

    family: Family
    """The family whose T and h were averaged."""
    _statistics: Annotated[Float64Value, EventNdim(_get_statistics_ndims)]
    _data_dtype: np.dtype | None = static_field()  # None unless the data had a float type.
    _group_labels: GroupLabels | None = static_field()
    _axis_labels: AxisLabels | None = static_field()

    @staticmethod
    def from_totals(
        family: Family, statistic: Tree, count: DataLike, log_base_measure: DataLike | None = None
    ) -> Summary:
        """Create the summary of data with these totals, which may be fractional or expected ones.

        >>> import expfam_jax as ef
        >>> summary = ef.Summary.from_totals(ef.Categorical, [0.25, 1.5], count=1.75)
        >>> ef.posterior(ef.Categorical, summary, prior=ef.Dirichlet([1.0, 1.0])).dist
        Dirichlet(concentration=[1.25, 2.5 ])

        Args:
            family: the family of the observations, with only its constants fixed.
            statistic: the sum of `family.sufficient_statistic(x)`. Leading axes are a batch.
            count: the number of observations or their total weight, which broadcasts against it.
            log_base_measure: the sum of `family.log_base_measure(x)`. Without it, a log-likelihood
                or an evidence omits any term of log h that T does not determine, such as −log x!.

        Returns:
            A summary with the broadcast batch shape.
        """
        if not isinstance(family, Family):
            raise TypeError(f"family must be a family, such as ef.Gamma, not {family!r}.")
        if family._bound.is_restricted:
            raise ValueError(
                f"A summary holds every component of T, so create it for {family.spec.name} with "
                f"its parameters free. It then also serves {family!r}."
            )
        family, total = family._read_natural(statistic, "statistic")
        arguments = {"count": count, "log_base_measure": log_base_measure}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        arguments, labels = align_arguments(
            arguments, dict.fromkeys(arguments, 0), family._axis_labels
        )
        numbers = {name: as_numbers(value, name) for name, value in arguments.items()}
        args = family._bound, total, numbers["count"], numbers.get("log_base_measure")
        ndims = get_natural_event_ndims(family._bound) + [0] * len(numbers)
        check_broadcast(args, ndims, "statistic and count")
        statistics, is_valid = create_statistics(*args)
        if (index := find_first_failure(is_valid)) is not None:
            raise ValueError(
                f"No data have these totals{describe_index(index)}. They must be finite, 0 where "
                "count is 0, and neither count nor a total of non-negative values can be negative."
            )
        return Summary(family._with_labels(None), statistics, find_float_dtype(total), None, labels)

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of data sets, with any axis of groups first."""
        return get_batch_shape(self, get_event_ndims(self))

    @property
    def count(self) -> Array:
        """The number of observations in each data set, or their total weight."""
        return _get_weight(self._statistics, dtype=self._get_result_dtype())

    @property
    def mean_statistic(self) -> Tree:
        """The mean of `family.sufficient_statistic(x)` in each data set, or 0 if that is empty."""
        dtype = self._get_result_dtype()
        return compute_mean_statistics(self.family._bound, self._statistics, dtype=dtype)

    @property
    def groups(self) -> np.ndarray | None:
        """The label of each entry along the first axis, or None if the data were not grouped."""
        return None if self._group_labels is None else self._group_labels.values

    def _get_axes(self) -> FitAxes:
        groups = self._group_labels
        return FitAxes(self._axis_labels, groups, len(self.batch_shape) if groups else 0)

    def _get_data_dtype(self) -> np.dtype:
        return FLOAT64 if self._data_dtype is None else self._data_dtype

    def _get_result_dtype(self, *others: Tree) -> np.dtype:
        """The float type of a result that is computed from this summary and `others`."""
        data = None if self._data_dtype is None else np.empty(0, self._data_dtype)
        return get_result_dtype(self.family, others, data)

    def __getitem__(self, index: object) -> Summary:
        shape = self.batch_shape
        batch_labels = merge_group_labels(self._axis_labels, self._group_labels, len(shape))
        index = resolve_labels(index, batch_labels, shape)
        groups = self._group_labels and self._group_labels.index_groups(index)
        labels = self._axis_labels and index_labels(self._axis_labels, shape, index)
        relabelled = dataclasses.replace(self, _group_labels=groups, _axis_labels=labels)
        return index_batch(relabelled, get_event_ndims(self), index)

    def __repr__(self) -> str:
        if not is_printable(self, self._statistics.value.weight):
            return f"Summary({self.family!r})"
        batch = f", in a batch of shape {self.batch_shape}" if self.batch_shape else ""
        count = np.asarray(self.count, float).sum()
        return f"Summary of {count:,.10g} observations for {self.family!r}{batch}"

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, _Arithmetic):
            return NotImplemented
        if not isinstance(other, Summary) or (self.groups is None) != (other.groups is None):
            raise ValueError("Summaries must both be of one family, and be grouped alike.")
        other, axis_labels = align_columns(other, self._axis_labels, "The second summary")
        first = convert_summary(self, other.family, is_pooling=True)
        second = convert_summary(other, self.family, is_pooling=True)
        groups = first._group_labels
        if groups is not None and not (groups and second._group_labels):
            # A chunk with no labelled rows has no groups, and so no weight.
            return dataclasses.replace(first if groups else second, _axis_labels=axis_labels)
        if groups and second._group_labels and groups != second._group_labels:
            groups = groups.merge_with(second._group_labels)
            first, second = _align_groups(first, groups), _align_groups(second, groups)
        if first.batch_shape != second.batch_shape:
            raise ValueError(
                f"Summaries must have one batch shape, not {first.batch_shape} and "
                f"{second.batch_shape}."
            )
        dtypes = [part._data_dtype for part in (self, other) if part._data_dtype is not None]
        statistics = _merge_batches(first.family._bound, first._statistics, second._statistics)
        return Summary(first.family, statistics, max(dtypes, default=None), groups, axis_labels)

    def __mul__(self, scale: DataLike) -> Summary:
        if isinstance(scale, _Arithmetic):
            return NotImplemented
        batch = self.batch_shape
        labels = merge_group_labels(self._axis_labels, self._group_labels, len(batch))
        factor = as_numbers(align_value(scale, 0, labels, "The scale"), "The scale")
        check_broadcast((self, factor), [*get_event_ndims(self), 0], "the summary and its scale")
        is_labelled = self._group_labels or any(labels.batch)
        if is_labelled and np.broadcast_shapes(batch, np.shape(factor)) != batch:
            raise ValueError(
                f"The scale has shape {np.shape(factor)}, but a summary with groups or labels must "
                f"keep its batch shape, {batch}."
            )
        statistics, is_valid = scale_statistics(self.family._bound, self._statistics, factor)
        if (index := find_first_failure(is_valid)) is not None:
            raise ValueError(
                f"A summary's scale must be finite and not negative{describe_index(index)}."
            )
        return dataclasses.replace(self, _statistics=statistics)

    def __reduce__(self) -> tuple[Callable[[StoredSummary], Summary], tuple[StoredSummary]]:
        labels = self._group_labels, self._axis_labels
        fields = SummaryFields(self.family, self._statistics, self._data_dtype, *labels)
        return _restore, (pack_summary(fields),)


def _restore(state: StoredSummary) -> Summary:
    """Pickled summaries name this function and its module, so neither may be renamed."""
    return Summary(*unpack_summary(state))


@pytree
class ProductSummary(_Arithmetic):
    """A `Summary` for each factor of a product."""

    labels: tuple[int | str, ...] = static_field()
    factors: tuple[Summary, ...]

    def __add__(self, other: ProductSummary) -> ProductSummary:
        _check_factor_labels(self, other)
        pairs = zip(self.factors, get_factor_summaries(other, self), strict=True)
        return ProductSummary(self.labels, tuple(first + second for first, second in pairs))

    def __mul__(self, scale: DataLike) -> ProductSummary:
        return ProductSummary(self.labels, tuple(factor * scale for factor in self.factors))

    @property
    def mean_statistic(self) -> tuple[Tree, ...]:
        """Each factor's mean of T."""
        return tuple(factor.mean_statistic for factor in self.factors)

    def __repr__(self) -> str:
        pairs = zip(self.labels, self.factors, strict=True)
        return "\n".join(f"{label}: {factor!r}" for label, factor in pairs)


def _check_factor_labels(summary: ProductSummary, other: object) -> None:
    if not isinstance(other, Product | ProductSummary) or set(other.labels) != set(summary.labels):
        raise ValueError(f"A summary of the columns {summary.labels} cannot serve {other!r}.")


def get_factor_summaries(summary: ProductSummary, order: Product | ProductSummary) -> list[Summary]:
    """The factors of `summary`, in the order of the labels of `order`."""
    _check_factor_labels(summary, order)
    return [summary.factors[summary.labels.index(label)] for label in order.labels]


def convert_summary(summary: Summary, family: Family, is_pooling: bool = False) -> Summary:
    """`summary` for a `family` with the same T and h, and with that family's fixed parameters.

    If `is_pooling`, it keeps its own fixed parameters, and may have more classes than `family`.
    """
    source, spec, statistics = summary.family, summary.family.spec, summary._statistics
    if family.spec is not spec:
        raise ValueError(f"A summary for {source!r} cannot serve another family, {family!r}.")
    constants = {name: source.fixed_params[name] for name in spec.constants}
    for name, actual in constants.items():
        expected = family.fixed_params.get(name, actual)
        is_comparable = actual is not expected and not is_traced((actual, expected))
        if is_comparable and np.any(np.asarray(actual) != np.asarray(expected)):
            raise ValueError(f"The summary was made with another {name}: {actual}, not {expected}.")
    size = source.event_size
    if size is not None and family.event_size and merge_sizes(family.event_size, size) is None:
        if spec.static_support.ndim or (family.event_size < size and not is_pooling):
            raise ValueError(
                f"The summary has dimension {size}, but {family.event_size} is needed."
            )
        # The classes that these data did not reach have no counts.
        size = max(family.event_size, size)
        statistics = _pad_classes(statistics, size=size)
    fixed_params = source.fixed_params if is_pooling else constants | family.fixed_params
    family = wrap_family(BoundFamily(spec, size, fixed_params))
    result = dataclasses.replace(summary, family=family, _statistics=statistics)
    check_broadcast(result, get_event_ndims(result), "the summary and the fixed parameters")
    return result


def align_columns(
    summary: Summary, expected: AxisLabels | None, name: str
) -> tuple[Summary, AxisLabels | None]:
    """`summary` with its columns in the `expected` order, and the joint labels."""
    actual = summary._axis_labels
    if expected is None or actual is None or expected == actual:
        return summary, expected or actual
    for axis in range(-min(len(actual.batch), len(expected.batch)), 0):
        if (names := actual.batch[axis]) and (expected_names := expected.batch[axis]):
            indices = match_columns(names, expected_names, name)
            summary = permute_batch(summary, get_event_ndims(summary), axis, indices)
    if actual.event and expected.event:
        indices = match_columns(actual.event, expected.event, name)
        if indices is not None:
            check_permutable(is_exchangeable(summary.family._bound), name, actual, expected)
            family = permute_event(summary.family, get_event_ndims(summary.family), indices)
            statistics = _permute_entries(summary.family._bound, summary._statistics, indices)
            summary = dataclasses.replace(summary, family=family, _statistics=statistics)
    return summary, expected.merge_with(actual)


def _align_groups(summary: Summary, expected: GroupLabels) -> Summary:
    """`summary` with the `expected` groups. Those that it lacks get a weight of 0."""
    actual = np.asarray(summary.groups)
    order = np.argsort(actual)
    indices = order[np.searchsorted(actual, expected.values, sorter=order) % len(order)]
    statistics = _take_groups(summary._statistics, indices, actual[indices] == expected.values)
    return dataclasses.replace(summary, _statistics=statistics, _group_labels=expected)


class PairwiseSum[T: (Summary, ProductSummary)]:
    """A running sum of summaries. Pairing limits rounding error, and holds few of them at once."""

    def __init__(self) -> None:
        self._partial_sums: list[tuple[int, T]] = []  # Each with its number of terms.

    @property
    def is_empty(self) -> bool:
        return not self._partial_sums

    def add_summary(self, summary: T) -> None:
        count = 1
        while self._partial_sums and self._partial_sums[-1][0] == count:
            count, summary = 2 * count, self._partial_sums.pop()[1] + summary
        self._partial_sums.append((count, summary))

    def compute_total(self) -> T:
        return functools.reduce(operator.add, (total for _, total in self._partial_sums[::-1]))


def _compute_average(first_share: Array, second_share: Array, a: Array, b: Array) -> Array:
    """Starting from the heavier side keeps equal values, and a value beside no data, exact."""
    return jnp.where(second_share < 0.5, a + second_share * (b - a), b + first_share * (a - b))


def _merge_statistics(
    family: BoundFamily, first: MeanStatistics, second: MeanStatistics
) -> MeanStatistics:
    """The statistics of both data sets, about their joint centre."""
    weight = first.weight + second.weight
    divisor = jnp.where(weight > 0, weight, 1.0)
    compute_average = functools.partial(
        _compute_average, first.weight / divisor, second.weight / divisor
    )

    def convert_means(summary: MeanStatistics) -> tuple[Tree, Array]:
        converted = convert_standardization(family, summary, standardization)
        # The standardization of no data is arbitrary, and T may overflow at that distance.
        return jax.tree.map(
            lambda mean: jnp.where((summary.weight != 0) | jnp.isfinite(mean), mean, 0.0),
            (converted.mean, converted.log_base),
        )

    # Observations at an atom have no location or scale to contribute.
    counts = [part.weight * family.get_density_share(part.mean) for part in (first, second)]
    shares = [count / jnp.where(sum(counts) > 0, sum(counts), 1.0) for count in counts]
    compute_center = functools.partial(_compute_average, *shares)
    standardization = lax.stop_gradient(
        jax.tree.map(compute_center, first.standardization, second.standardization)
    )
    first_means, first_residual = first.split_total(convert_means)
    second_means, second_residual = second.split_total(convert_means)
    means = jax.tree.map(compute_average, first_means, second_means)
    residual = jax.tree.map(lambda a, b: (a + b) / divisor, first_residual, second_residual)
    mean, log_base = jax.tree.map(jnp.add, means, residual)
    return MeanStatistics(weight, mean, log_base, standardization)


@jit_in_float64
def _merge_batches(
    family: BoundFamily, first: MeanStatistics, second: MeanStatistics
) -> Float64Value:
    args = family, first, second
    return Float64Value(broadcast_map(_merge_statistics, args, get_event_ndims(args, family)))


@jit_unless_small
def _get_weight(summary: MeanStatistics) -> Array:
    return summary.weight


@jit_in_float64
def _take_groups(summary: MeanStatistics, indices: Array, is_present: Array) -> Float64Value:
    summary = jax.tree.map(lambda leaf: leaf[indices], summary)
    # An absent group has a copy of another's means, whose derivatives would count as its totals'.
    summary = jax.vmap(stop_gradient_unless)(is_present, summary)
    return Float64Value(summary._replace(weight=(summary.weight.T * is_present).T))


@jit_in_float64
def _permute_entries(family: BoundFamily, summary: MeanStatistics, indices: Array) -> Float64Value:
    return Float64Value(permute_event(summary, get_event_ndims(summary, family), indices))


@jit_in_float64
def _pad_classes(summary: MeanStatistics, *, size: int) -> Float64Value:
    padding = [(0, 0)] * summary.weight.ndim + [(0, size - summary.mean.shape[-1])]
    return Float64Value(summary._replace(mean=jnp.pad(summary.mean, padding)))
