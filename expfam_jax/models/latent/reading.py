"""From the arguments of a latent-state fit to `LatentData`, with limits on their sizes."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...backend.event_ndims import get_event_ndims
from ...backend.placement import AnyArray, get_array_module
from ...backend.platforms import find_platform
from ...backend.trees import Tree, is_traced
from ...core.bound_family import BoundFamily
from ...data.dataset import Dataset, read_dataset
from ...data.diagnosis import Diagnosis, describe_invalid_data
from ...data.observations import (
    Observations,
    align_row_array,
    mask_weights,
    move_rows_last,
    pad_rows,
)
from ...derived.censoring import CensoredValue, has_point_masses
from ...distributions.distribution import Distribution
from ...distributions.family import Family, wrap_family
from ...distributions.product import (
    FactorLabels,
    FamilyLike,
    get_factor_labels,
    get_factors,
    join_factors,
    split_column_names,
    split_parameters,
)
from ...estimation.fitting import check_shape_parameter
from ...estimation.summarizing import check_estimable
from ...inputs.conversion import read_count
from ...inputs.dataframes import has_index, is_frame, take_indices
from ...inputs.labels import AxisLabels, Names, match_rows, select_columns
from ...inputs.relabelling import align_parameters
from ...inputs.validation import check_broadcast
from ...priors.prior import read_prior
from .censoring import CensoredEmission, expand_windows
from .distribution import Mixture
from .emissions import Emission, choose_emission_type
from .missing import bind_total, split_observed
from .mixing import Mixing
from .model import LatentData
from .states import IndependentStates, ObservedStates

# Larger sizes would exhaust memory. They are refused before any allocation or compilation.
_MAX_RESTARTS, _MAX_STEPS, MAX_COMPONENTS = 10_000, 10_000_000, 2**16
# Every restart stores its objective at every step. This is 2 GB of float64.
_MAX_TRACE_ENTRIES = 2**28
# Each number of components compiles a program.
_MAX_CANDIDATES = 256
# With fewer rows than columns there is no estimate without a prior. Up to here a status says so.
_MAX_SINGULAR_DIMENSION = 64
# Of all the runs' matrices, of which EM keeps tens of copies.
_MAX_MATRIX_ENTRIES = 2**26


def read_bounded_count(value: int, name: str, limit: int = MAX_COMPONENTS) -> int:
    if isinstance(value, str):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be from 1 to {limit:,}, but is {value}.")
    if value > limit:
        raise ValueError(f"{name} must be at most {limit:,}, but is {value:,.0f}.")
    return read_count(value, name)


def read_run_counts(restarts: int, max_steps: int) -> tuple[int, int]:
    restarts = read_bounded_count(restarts, "restarts", _MAX_RESTARTS)
    max_steps = read_bounded_count(max_steps, "max_steps", _MAX_STEPS)
    if restarts * max_steps > _MAX_TRACE_ENTRIES:
        raise ValueError(
            f"restarts × max_steps must be at most {_MAX_TRACE_ENTRIES:,}, since each restart "
            f"records every step, but is {restarts:,} × {max_steps:,}. Lower either."
        )
    return restarts, max_steps


def read_component_counts(components: Any, name: str, limit: int) -> tuple[list[int], bool]:
    """The distinct numbers to try, in increasing order, and whether `components` lists them."""
    is_listed = isinstance(components, Iterable) and getattr(components, "ndim", 1) > 0
    # A long `range` is not expanded.
    counts = list(itertools.islice(components if is_listed else [components], _MAX_CANDIDATES + 1))
    if not 1 <= len(counts) <= _MAX_CANDIDATES:
        raise ValueError(
            f"{name} must list from 1 to {_MAX_CANDIDATES} numbers, since each is a separate "
            f"fit, but lists {'more' if counts else 'none'}. Try a range such as range(1, 10)."
        )
    return sorted({read_bounded_count(count, name, limit) for count in counts}), is_listed


class MixtureLabels(NamedTuple):
    """What `LatentData` omits of the family and the data, and a fitted mixture gets back."""

    factor_labels: FactorLabels | None  # None unless the family is a product.
    axis_labels: tuple[AxisLabels | None, ...]  # Of each factor's components.


class ParsedInputs(NamedTuple):
    data: LatentData
    labels: MixtureLabels
    row_count: int  # Before any padding.
    describe_invalid_data: Callable[[], str]

    def check_orientation(self, estimate_count: int) -> None:
        """Refuse transposed data, where each of `estimate_count` estimates is a huge matrix."""
        for emission in self.data.emissions:
            family, size = emission.family, emission.family.event_size or 0
            if size <= max(self.row_count, _MAX_SINGULAR_DIMENSION):
                continue
            if all(leaf.size < size**2 for leaf in jax.tree.leaves(family.get_natural_shapes())):
                continue
            may_have_estimate = emission.prior or family.fixed_params or len(family.event_shape) > 1
            if not may_have_estimate or estimate_count * size**2 > _MAX_MATRIX_ENTRIES:
                raise ValueError(
                    f"x has {self.row_count:,} observations of dimension {size:,}, too few to "
                    f"estimate a square matrix for each component of {family!r}. If each column is "
                    "an observation, transpose the data: pass x.T. Otherwise use ef.DiagonalNormal."
                )


class Factor(NamedTuple):
    """One factor of the family, at the data's dimension, with its columns."""

    family: Family
    prior: object
    rows: Observations
    axis: int
    mask: AnyArray | None
    axis_labels: AxisLabels | None
    emission_type: type[Emission]

    def get_columns(self) -> tuple[Tree, Tree]:
        """x and `mask`, with the batch axes first and then the rows."""
        x, mask, event_ndim = self.rows.x, self.mask, len(self.family._bound.event_shape)
        if mask is not None:
            mask_ndim = self.emission_type.has_missing_entries
            shape = x.shape[: x.ndim - event_ndim + mask_ndim]
            mask = get_array_module(mask).broadcast_to(mask, shape)
            mask = move_rows_last(mask, self.axis, mask_ndim)
        return move_rows_last(x, self.axis, event_ndim), mask

    def find_invalid_data(self) -> Diagnosis:
        family, rows, mask = self.family._bound, self.rows, self.mask
        if mask is not None and self.emission_type.has_missing_entries:
            rows = rows._replace(x=np.where(mask, rows.x, 0.0))
        elif mask is not None:
            rows = rows._replace(mask=mask if rows.mask is None else mask & rows.mask)
        if not self.emission_type.has_free_total:
            return describe_invalid_data(family, rows, self.axis)
        return describe_invalid_data(bind_total(family, np.sum(rows.x, -1)), rows, None)


def read_arguments(
    family: FamilyLike,
    x: Any,
    axis: int,
    weights: object,
    where: object,
    *,
    labels: object = None,
    start: Mixture | None = None,
) -> Dataset:
    """The data arguments in one order, with the columns that a labelled `start` has."""
    check_estimable(family)
    for label, factor in zip(get_factor_labels(family) or (), get_factors(family), strict=False):
        if not factor.free_names:
            raise ValueError(
                f"Factor {label!r}, {factor!r}, has no parameter left to estimate, so it cannot "
                "tell the components apart. Leave out that factor and its column."
            )
    if start is not None and (names := start.column_names) is not None:
        if has_index(x) and is_frame(x) and axis in (1, -1):
            x = take_indices(x, match_rows(Names(x.index), Names(names), "x", "the mixture"), 0)
        elif is_frame(x) or isinstance(x, Mapping):
            x = select_columns(x, names, "x")
    dataset = read_dataset(family, x, axis, weights, where, extras={"labels": labels})
    return dataset._replace(column_names=Names(x)) if isinstance(x, Mapping) else dataset


def _read_factor(family: Family, dataset: Dataset, mask: AnyArray | None, prior: object) -> Factor:
    names, labels = dataset.column_names, dataset.get_axis_labels(family)
    family = align_parameters(family, [names], names, name="A fixed parameter")
    # This comes first, since sizing the family fills in a default `total_count`.
    has_free_total = callable(family.spec.defaults.get("total_count")) and not family.fixed_params
    family, rows, axis = dataset.read_observations(family)
    # The axis of components follows those of the batch.
    labels = labels and labels._replace(batch=(*labels.batch, None)).to_canonical()
    prior = align_parameters(prior, [names], names)
    emission_type = choose_emission_type(
        family._bound, has_mask=mask is not None, has_free_total=has_free_total
    )
    if isinstance(rows.x, CensoredValue):
        emission_type = CensoredEmission
    return Factor(family, prior, rows, axis, mask, labels, emission_type)


def read_factors(family: FamilyLike, dataset: Dataset, prior: object) -> Iterator[Factor]:
    """A product's `prior` is a dict by name, or else one that every factor takes."""
    columns, masks, row_mask = split_observed(family, dataset.x, dataset.mask)
    is_product, factors = get_factor_labels(family) is not None, get_factors(family)
    priors: Sequence[object] = [prior] * len(factors)
    if is_product and isinstance(prior, Mapping):
        priors = split_parameters(family, prior)
    names = split_column_names(family, dataset.column_names)
    for i, factor in enumerate(factors):
        # The data of a product's scalar factor have lost their last axis.
        has_lost_axis = is_product and not factor.spec.static_support.ndim
        axis = dataset.axis + (has_lost_axis and dataset.axis < -1)
        subset = dataset._replace(x=columns[i], axis=axis, mask=row_mask, column_names=names[i])
        yield _read_factor(factor, subset, masks[i], priors[i])


def _stack_arrays(arrays: Sequence[AnyArray], axis: int) -> Tree:
    module = get_array_module(*arrays)
    return module.expand_dims(arrays[0], axis) if len(arrays) == 1 else module.stack(arrays, axis)


def _create_emissions(family: FamilyLike, factors: list[Factor]) -> Iterator[Emission]:
    """Factors with the same family and prior share an emission."""
    groups: dict[Hashable, list[int]] = {}
    for index, (given, factor) in enumerate(zip(get_factors(family), factors, strict=True)):
        priors = factor.prior.items() if isinstance(factor.prior, Mapping) else [(0, factor.prior)]
        is_shared = not (factor.emission_type.has_free_total or given._axis_labels)
        key = (
            id(given) if is_shared else (index,),
            factor.family.event_size,
            jax.tree.structure((factor.rows.x, factor.mask)),
            tuple((name, id(prior)) for name, prior in priors),
        )
        groups.setdefault(key, []).append(index)
    for indices in groups.values():
        first = factors[indices[0]]
        bound, emission_type = first.family._bound, first.emission_type
        prior = read_prior(bound, first.prior)
        check_shape_parameter(first.family, prior, "observed")
        columns, masks = zip(*(factors[index].get_columns() for index in indices), strict=True)
        axis = -2 - len(bound.event_shape)
        x = jax.tree.map(lambda *leaves, axis=axis: _stack_arrays(leaves, axis), *columns)
        mask_axis = -2 - emission_type.has_missing_entries
        mask = None if first.mask is None else _stack_arrays(masks, mask_axis)
        yield emission_type(bound, prior, x, mask, tuple(indices))


def pad_data(data: LatentData) -> LatentData:
    """Private copies of the arrays, which are padded if they are small."""
    columns, ndims = [(e.x, e.mask) for e in data.emissions], []
    for e in data.emissions:
        ndims += [
            *[1 + len(e.family.event_shape)] * len(jax.tree.leaves(e.x)),
            *[1 + e.has_missing_entries] * (e.mask is not None),
        ]
    ndims += get_event_ndims(data.states)
    limit = find_platform(jax.tree.leaves(data)).tuning.padded_mixture_entries
    weights, (columns, states) = pad_rows(
        data.weights, (columns, data.states), ndims, data.weights.shape[-1], limit
    )
    emissions = data.map_emissions(lambda e, c: dataclasses.replace(e, x=c[0], mask=c[1]), columns)
    return data._replace(emissions=emissions, weights=weights, states=states)


def _expand_windows(data: LatentData, factor_count: int) -> LatentData:
    if factor_count > 1 or isinstance(data.states, ObservedStates):
        raise ValueError(
            "Truncation windows work in a mixture of one scalar family, and not in a product or a "
            "classifier. For a window that all rows share, use the family's truncate method."
        )
    (emission,) = data.emissions
    x, weights, states = expand_windows(emission.x, data.weights, has_point_masses(emission.family))
    return LatentData((dataclasses.replace(emission, x=x),), weights, states)


def join_inputs(family: FamilyLike, factors: list[Factor]) -> ParsedInputs:
    """The factors' rows, with independent states and no padding."""
    rows, axis, factor_labels = factors[-1].rows, factors[-1].axis, get_factor_labels(family)
    row_count = rows.x.shape[axis]
    weights: Any = mask_weights(rows.weights, rows.mask)
    weights = np.ones(row_count, bool) if weights is None else move_rows_last(weights, axis, 0)
    weights = get_array_module(weights).broadcast_to(weights, (*weights.shape[:-1], row_count))
    data = LatentData(tuple(_create_emissions(family, factors)), weights, IndependentStates())

    def describe_first_invalid() -> str:
        for index, factor in enumerate(factors):
            if (diagnosis := factor.find_invalid_data()).first_index is not None:
                prefix = "" if factor_labels is None else f"In factor {factor_labels[index]!r}: "
                return prefix + diagnosis.message
        return diagnosis.message

    labels = MixtureLabels(factor_labels, tuple(factor.axis_labels for factor in factors))
    return ParsedInputs(data, labels, row_count, describe_first_invalid)


def check_batches(data: LatentData) -> None:
    check_broadcast(
        data, get_event_ndims(data), "the data sets, the fixed parameters and the prior"
    )


def read_inputs(
    family: FamilyLike, dataset: Dataset, prior: object, codes: AnyArray | None = None
) -> ParsedInputs:
    """`dataset` comes from `read_arguments`. `codes` gives each row's state, if it is observed."""
    factors = [*read_factors(family, dataset, prior)]
    data = (inputs := join_inputs(family, factors)).data
    if codes is not None:
        rows, axis = factors[-1].rows, factors[-1].axis
        outer_shape = rows.get_outer_shape(len(factors[-1].family._bound.event_shape))
        aligned = align_row_array(codes, "labels", outer_shape, axis)
        data = data._replace(states=ObservedStates(move_rows_last(aligned, axis, 0)))
    if any(isinstance(f.rows.x, CensoredValue) and f.rows.x.window for f in factors):
        data = _expand_windows(data, len(factors))
    check_batches(data)
    return inputs._replace(data=pad_data(data))


def count_distinct_rows(data: LatentData, limit: int) -> int | None:
    """Counting may stop at `limit`. The result is None for traced data, or a batch of data sets."""
    is_batch = any(e.x.ndim > 2 + len(e.family.event_shape) for e in data.emissions)
    if is_traced(data) or data.weights.ndim > 1 or is_batch:
        return None
    # The first rows usually suffice, so that the data are not copied to the host.
    for rows in (slice(8 * limit), slice(512 * limit), slice(None)):
        with jax.core.eval_context():
            weights, columns = (
                data.weights[rows],
                jax.tree.leaves([e.x[:, rows] for e in data.emissions]),
            )
        table = np.hstack([np.asarray(x).swapaxes(0, 1).reshape(len(weights), -1) for x in columns])
        if (count := len(np.unique(table[np.asarray(weights) != 0], axis=0))) >= limit:
            break
    return count


def _insert_component_axis(family: BoundFamily) -> BoundFamily:
    """A batch of fixed parameters runs along the data sets, and not along the components."""
    leaves, structure = jax.tree.flatten(family)
    pairs = zip(leaves, get_event_ndims(family), strict=True)
    leaves = [jnp.expand_dims(a, a.ndim - ndim) if a.ndim > ndim else a for a, ndim in pairs]
    return jax.tree.unflatten(structure, leaves)


def assemble_mixture(
    data: LatentData, labels: MixtureLabels, mixing: Mixing, values: Tree
) -> Mixture:
    """The inverse of reading: the user's mixture, with these `values` for each factor."""
    factors: dict[int, Distribution] = {}
    for emission in data.emissions:
        family = wrap_family(_insert_component_axis(emission.family))
        for i in emission.factor_indices:
            factors[i] = Distribution(family, values[i], labels.axis_labels[i])
    components = join_factors(labels.factor_labels, (factors[i] for i in sorted(factors)))
    free_totals = tuple(i for e in data.emissions if e.has_free_total for i in e.factor_indices)
    return Mixture.tree_unflatten(free_totals, (mixing, components))
