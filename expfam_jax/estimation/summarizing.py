"""From a `Dataset` to its `Summary`: for arrays, products, streams and memory maps."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from ..backend.batching import get_batch_shape
from ..backend.event_ndims import get_event_ndims
from ..backend.placement import is_sharded, iterate_with_lookahead
from ..backend.platforms import Platform, find_platform, get_tuning
from ..backend.precision import FLOAT64, Float64Value, find_float_dtype, jit_in_float64
from ..backend.precompilation import call_and_precompile
from ..backend.readback import is_readable
from ..backend.trees import is_traced
from ..core.bound_family import BoundFamily
from ..data.dataset import Dataset, read_dataset
from ..data.diagnosis import describe_invalid_data
from ..data.group_blocks import GroupBlock, RaggedRows, create_ragged_rows, pad_groups, take_groups
from ..data.observations import (
    Observations,
    pad_to_bucket,
    read_mask,
    slice_rows,
    split_host_data,
)
from ..data.statistics import RowLayout, needs_rows, reduce_observations
from ..distributions.family import Family
from ..distributions.product import (
    FamilyLike,
    Product,
    order_columns,
    split_column_names,
    split_columns,
)
from ..inputs.conversion import DataLike, as_numbers
from ..inputs.dataframes import get_column_names, is_frame, take_indices
from ..inputs.labels import AxisLabels, LabelError, as_names, match_columns
from ..inputs.messages import describe_argument, describe_given
from ..inputs.relabelling import get_labels
from ..inputs.validation import check_broadcast
from ..solver.likelihood import MeanStatistics
from .labelling import FitAxes, align_fixed_params
from .summaries import PairwiseSum, ProductSummary, Summary, convert_summary, get_factor_summaries

# The argument `x` of `fit`. A mapping holds columns by name, and an iterator yields chunks.
type FitInput = DataLike | Mapping[Any, object] | Iterator[object] | Summary | ProductSummary


@overload
def summarize(
    family: Family,
    x: FitInput,
    axis: int = ...,
    weights: DataLike | None = ...,
    where: DataLike | None = ...,
    groups: DataLike | None = ...,
    *,
    num_groups: int | None = ...,
) -> Summary: ...
@overload
def summarize(
    family: Product,
    x: FitInput,
    axis: int = ...,
    weights: DataLike | None = ...,
    where: DataLike | None = ...,
    groups: DataLike | None = ...,
    *,
    num_groups: int | None = ...,
) -> ProductSummary: ...
def summarize(
    family: FamilyLike,
    x: FitInput,
    axis: int = 0,
    weights: DataLike | None = None,
    where: DataLike | None = None,
    groups: DataLike | None = None,
    *,
    num_groups: int | None = None,
) -> Summary | ProductSummary:
    """Reduce data to their sufficient statistics, which `fit` and `posterior` take in their place.

    >>> import expfam_jax as ef
    >>> chunks = ([1.0 * i, i + 0.5] for i in range(3))
    >>> ef.summarize(ef.Normal, chunks)
    Summary of 6 observations for Normal

    Args:
        family: the family whose T and h are averaged. Any shape parameter must be fixed.
        x: the observations or an iterator of chunks, as for `fit`.
        axis, weights, where, groups, num_groups: as for `fit`.

    Returns:
        A `Summary` with the batch shape of the corresponding fit; for a product, one for each
        factor. Summaries can be added in any order, and keep float64's precision.

    Raises:
        ValueError: if the data are invalid.
    """
    check_family(family)
    data = consume_stream(family, read_dataset(family, x, axis, weights, where, groups, num_groups))
    pending = _start_summary(family, data)
    pending.check_data()
    return pending.summary


def check_family(family: object) -> None:
    if not isinstance(family, Family | Product):
        raise TypeError(
            "The first argument must be a family, such as ef.Gamma, not "
            f"{describe_argument(family)}."
        )


def check_estimable(family: FamilyLike) -> None:
    check_family(family)
    if not family.free_names:
        raise ValueError(f"{family!r} has no parameter left to estimate.")


def _check_has_summary(family: Family) -> None:
    if family.spec.is_scale_mixture:
        raise ValueError(f"{family!r} has no summary, so its fit needs an array in memory.")
    if names := family._bound.free_shape_names:
        raise ValueError(
            f"{family!r} needs the observations again for each trial {' and '.join(names)}, so it "
            "cannot be fitted from a summary, a stream or a memory map. Use "
            f"{describe_given(names)}, or an array in memory."
        )


def build_summary(
    family: Family, data: Dataset, precompile: Callable[[Summary], None] | None = None
) -> tuple[Summary, Callable[[], str]]:
    """The summary of `data`, and a function that describes why they are invalid, if they are.

    If the data have no sufficient statistic, the summary holds the rows themselves. While the
    reduction is being compiled, another thread may pass a summary of zeros to `precompile`.
    """
    if isinstance(data.x, ProductSummary):
        raise ValueError(f"A summary of the columns {data.x.labels} cannot serve {family!r}.")
    if isinstance(data.x, Summary):
        _check_has_summary(family)
        cause = "The summary holds invalid data, or a fixed parameter or the prior is invalid."
        return convert_summary(
            data.x, align_fixed_params(family, data.x._get_axes())
        ), lambda: cause
    family, rows, axis = data.read_observations(family)
    groups, labels = data.groups and data.groups.labels, data.get_axis_labels(family)
    if family._axis_labels is not None:
        batch_ndim = len(rows.get_outer_shape(len(family._bound.event_shape))) - (groups is None)
        param_labels = get_labels(family) if groups is None else None
        family = align_fixed_params(family, FitAxes(labels, groups, batch_ndim))
        labels = (labels or AxisLabels()).merge_with(param_labels).to_canonical()
    bound, keeps_rows = family._bound, needs_rows(family._bound, rows.x)
    if bound.fixed_params:
        _check_batch_shape(bound, rows, axis, data.group_count)
    platform, layout = find_platform(rows), RowLayout(axis, data.group_count, is_sharded(rows))
    coarse_limit = platform.tuning.padded_search_entries if keeps_rows else None

    def create_summary(statistics: Float64Value) -> Summary:
        return Summary(family, statistics, find_float_dtype(rows), groups, labels)

    def reduce_padded(padded: Observations, length: int, layout: RowLayout) -> Float64Value:
        # Small data keep their length as an argument, so that they share a program with others.
        is_static = padded.x.shape[layout.axis] == length and (
            padded.x.size > platform.tuning.padded_entries or is_traced(padded)
        )
        return reduce_observations(
            bound, padded, None if is_static else length, layout=layout, dtype=FLOAT64
        )

    def summarize_chunk(chunk: Observations, layout: RowLayout) -> Summary:
        padded = pad_to_bucket(chunk, layout.axis, platform, coarse_limit)
        return create_summary(reduce_padded(padded, chunk.x.shape[layout.axis], layout))

    def describe_rows() -> str:
        return describe_invalid_data(bound, rows, axis).message

    if groups and keeps_rows:
        blocks = pad_groups(rows, axis, len(groups), len(bound.event_shape))
        if len(blocks) == 1:
            return summarize_chunk(blocks[0].data, RowLayout(axis=1)), describe_rows
        ragged = Float64Value(_collect_blocks(bound, blocks, platform))
        return create_summary(ragged), describe_rows
    chunks = split_host_data(rows, axis, platform.tuning.transfer_entries)
    if len(chunks) > 1 and not keeps_rows:
        total: PairwiseSum[Summary] = PairwiseSum()
        for summary in iterate_with_lookahead(summarize_chunk(chunk, layout) for chunk in chunks):
            # Waiting for the previous chunk bounds how many are on the device.
            total.add_summary(jax.block_until_ready(summary))
        return total.compute_total(), describe_rows
    padded, length = pad_to_bucket(rows, axis, platform, coarse_limit), rows.x.shape[axis]

    def describe_copy() -> str:
        # By now a stream may have overwritten the original with its next chunk.
        copy = slice_rows(jax.device_get(padded), axis, 0, length)
        # Padding may have widened the values, which the message shows in their own dtype.
        copy = jax.tree.map(lambda array, original: array.astype(original.dtype), copy, rows)
        return describe_invalid_data(bound, copy, axis).message

    reduce = functools.partial(reduce_padded, padded, length, layout)
    if precompile is None:
        return create_summary(reduce()), describe_copy
    statistics = call_and_precompile(
        reduce, lambda zeros: precompile(create_summary(zeros)), (bound, padded)
    )
    return create_summary(statistics), describe_copy


def _collect_blocks(
    family: BoundFamily, blocks: list[GroupBlock], platform: Platform
) -> RaggedRows:
    batch_ndim = blocks[0].data.x.ndim - len(family.event_shape) - 1
    rows = [
        reduce_observations(
            take_groups(family, groups, batch_ndim),
            pad_to_bucket(data, 1, platform),
            data.x.shape[1],
            layout=RowLayout(axis=1),
            dtype=FLOAT64,
        )
        for groups, data in blocks
    ]
    return create_ragged_rows(rows, [block.groups for block in blocks], batch_ndim)


def _check_batch_shape(
    family: BoundFamily, data: Observations, axis: int, group_count: int
) -> None:
    """Raise unless the fixed parameters broadcast against the batch of data sets."""
    outer_shape, ndims = data.get_outer_shape(len(family.event_shape)), get_event_ndims(family)
    shape = (group_count,) * bool(group_count) + outer_shape[:axis] + outer_shape[axis + 1 :]
    for name in family.spec.constants:
        value = family.fixed_params.get(name)
        if value is not None and value.shape == outer_shape != shape and outer_shape[axis] > 1:
            raise ValueError(
                f"{name} has one value for each observation, but a fit takes one for each data "
                "set. Pool the observations, give each its own batch element, or use ef.glm."
            )
    fits = np.broadcast_to(False, shape)
    check_broadcast((fits, family), [0, *ndims], "the fits and the fixed parameters")
    if group_count and len(get_batch_shape(family, ndims)) > len(shape):
        raise ValueError(
            "With groups, fixed parameters can have no axis before that of the groups."
        )


@contextlib.contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the part of the data that caused it."""
    try:
        yield
    except ValueError as error:
        error_type = LabelError if isinstance(error, LabelError) else ValueError
        raise error_type(f"In {location}: {error}") from None


def map_factors[T](
    function: Callable[..., T], family: Product, data: Dataset, *others: Iterable[object]
) -> tuple[T, ...]:
    """Call `function(factor, its data, its item of each of others)` for each factor."""
    results, datasets = [], _split_dataset(family, data)
    for label, *args in zip(family.labels, family.factors, datasets, *others, strict=True):
        with _locate_errors(f"factor {label!r}"):
            results.append(function(*args))
    return tuple(results)


def _split_dataset(family: Product, data: Dataset) -> list[Dataset]:
    if isinstance(data.x, Summary):
        raise ValueError(f"A summary for {data.x.family!r} cannot serve {family!r}.")
    if isinstance(data.x, ProductSummary):
        return [data._replace(x=summary) for summary in get_factor_summaries(data.x, family)]
    columns, masks = split_columns(family, data.x), [data.mask] * len(family.factors)
    event_ndims = [factor.spec.static_support.ndim for factor in family.factors]
    mask_ndim = 2 if is_frame(data.mask) else np.ndim(data.mask)
    if mask_ndim > np.ndim(columns[0]) - event_ndims[0]:
        pairs = zip(
            map(read_mask, split_columns(family, data.mask, "where")), event_ndims, strict=True
        )
        masks = [mask.all(-1) if event_ndim else mask for mask, event_ndim in pairs]
    # The names are in the order in which the factors take the columns.
    names = get_column_names(order_columns(family, data.x)) if is_frame(data.x) else None
    # A scalar factor's data have lost their last axis.
    axes = [data.axis + (data.axis < -1 and not event_ndim) for event_ndim in event_ndims]
    parts = zip(columns, axes, masks, split_column_names(family, as_names(names)), strict=True)
    return [data._replace(x=x, axis=axis, mask=m, column_names=n) for x, axis, m, n in parts]


class _PendingSummary(NamedTuple):
    """A summary that may still be computing. `check_data` waits, and raises for invalid data."""

    summary: Any  # A `Summary` or a `ProductSummary`, as the family is.
    check_data: Callable[[], None]


def _start_summary(family: FamilyLike, data: Dataset) -> _PendingSummary:
    if isinstance(family, Product):
        factors = map_factors(_start_summary, family, data)

        def check_factors() -> None:
            for label, factor in zip(family.labels, factors, strict=True):
                with _locate_errors(f"factor {label!r}"):
                    factor.check_data()

        summaries = tuple(factor.summary for factor in factors)
        return _PendingSummary(ProductSummary(family.labels, summaries), check_factors)
    _check_has_summary(family)
    summary, describe_cause = build_summary(family, data._replace(is_chunk=True))
    if not isinstance(summary._statistics.value, MeanStatistics):
        raise ValueError("Censored data have no summary. Pass them all to ef.fit at once.")
    is_finite = is_traced(summary) or _is_finite(summary._statistics)

    def check_finite() -> None:
        if is_readable(is_finite) and not is_finite:
            raise ValueError(describe_cause())

    return _PendingSummary(summary, check_finite)


@jit_in_float64
def _is_finite(summary: MeanStatistics) -> jax.Array:
    leaves = jax.tree.leaves((summary.weight, summary.mean, summary.log_base))
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]))


def consume_stream(family: FamilyLike, data: Dataset) -> Dataset:
    """Summarise a stream or a large memory map chunk by chunk. Return other data unchanged."""
    x = data.x
    if isinstance(x, list | tuple) and x and isinstance(x[0], Summary | ProductSummary):
        raise TypeError("The data are several summaries. Pool them first, with sum(summaries).")
    has_row_arrays = any(a is not None for a in (data.weights, data.mask, data.groups))
    if has_row_arrays and isinstance(x, Iterator | Summary | ProductSummary):
        raise ValueError(
            "A stream or a summary takes no weights, where or groups. Pass those to "
            "ef.summarize, chunk by chunk."
        )
    if isinstance(x, Iterator):
        return Dataset(_summarize_chunks(family, _iterate_stream(family, data)))
    is_large_map = isinstance(x, np.memmap) and x.size > get_tuning().memory_map_entries
    if is_large_map and not is_traced((data.weights, data.mask)):
        return Dataset(_summarize_chunks(family, _iterate_memory_map(data)))
    return data


def _summarize_chunks(
    family: FamilyLike, chunks: Iterator[tuple[str, Dataset]]
) -> Summary | ProductSummary:
    """Each chunk is checked only after the next has started, so that the device does not idle."""

    def start_chunk(location: str, chunk: Dataset) -> tuple[str, _PendingSummary]:
        with _locate_errors(location):
            return location, _start_summary(family, chunk)

    total: PairwiseSum[Any] = PairwiseSum()
    for location, pending in iterate_with_lookahead(itertools.starmap(start_chunk, chunks)):
        with _locate_errors(location):
            pending.check_data()
            total.add_summary(pending.summary)
    if total.is_empty:
        raise ValueError("The stream has no chunks. An iterator can be read only once.")
    return total.compute_total()


def _iterate_stream(family: FamilyLike, data: Dataset) -> Iterator[tuple[str, Dataset]]:
    """Yield each chunk with its location. A frame's columns are ordered like the first frame's."""
    expected = None
    for i, chunk in enumerate(data.x):
        with _locate_errors(location := f"chunk {i}"):
            dataset = read_dataset(family, chunk, data.axis)
            expected = expected or dataset.column_names
            if expected and (names := dataset.column_names):
                indices = match_columns(names, expected, "The frame")
                x = take_indices(dataset.x, indices, 0 if data.axis in (1, -1) else 1)
                dataset = dataset._replace(x=x, column_names=expected)
        yield location, dataset


def _iterate_memory_map(data: Dataset) -> Iterator[tuple[str, Dataset]]:
    axis, length = data.axis % data.x.ndim, data.x.shape[data.axis]
    row_count = max(get_tuning().memory_map_entries * length // data.x.size, 1)
    # Arrays are converted a slice at a time, since they may be memory maps too.
    weights, mask = (
        value if value is None or isinstance(value, np.ndarray) else as_numbers(value, name)
        for name, value in (("weights", data.weights), ("where", data.mask))
    )

    def slice_array(array: Any, rows: slice) -> object:
        row_axis = 0 if np.ndim(array) == 1 else axis
        has_rows = np.ndim(array) > row_axis and np.shape(array)[row_axis] == length
        return np.asanyarray(array)[(slice(None),) * row_axis + (rows,)] if has_rows else array

    for start in range(0, length, row_count):
        rows = slice(start, start + row_count)
        x, chunk_weights, chunk_mask = (slice_array(a, rows) for a in (data.x, weights, mask))
        groups = data.groups and data.groups._replace(codes=data.groups.codes[rows])
        chunk = Dataset(x, data.axis, chunk_weights, chunk_mask, groups)
        yield f"the observations from {start:,}", chunk
