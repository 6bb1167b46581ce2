"""A regression's data arguments, from arrays, frames or a formula."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...backend.batching import Shape, broadcast_map
from ...backend.event_ndims import get_event_ndims
from ...backend.placement import AnyArray
from ...backend.platforms import find_platform
from ...backend.trees import Tree, is_traced
from ...core.bound_family import BoundFamily
from ...data.dataset import Dataset, read_dataset
from ...data.diagnosis import describe_invalid_data
from ...data.groups import GroupLabels, read_groups
from ...data.observations import (
    Observations,
    align_row_array,
    mask_weights,
    move_rows_last,
    pad_rows,
    read_axis,
    read_mask,
)
from ...derived.censoring import CensoredValue
from ...distributions.censored import Censored
from ...distributions.family import Family
from ...domains.symmetries import Values
from ...inputs import dataframes
from ...inputs.conversion import NonNumericError, as_numbers, as_observations, import_optional
from ...inputs.messages import describe_index, find_first_true
from ...inputs.validation import check_broadcast
from .clusters import Clusters, read_clusters
from .columns import Columns, as_design, describe_columns, get_named_column, is_table
from .data import PRECISION_WEIGHTS, TRIALS, PredictorData, RegressionData
from .matrices import as_matrix, find_invalid_entry
from .responses import has_quasi_likelihood, replace_valid_responses
lazy from ...data.formulas.reading import FormulaReader, RowSelection

# The covariance of this many coefficients takes half a gigabyte.
MAX_COEFFICIENTS = 8192
# With more classes than this, they must have two rows each on average.
_MAX_SMALL_CLASS_COUNT = 100
# The arguments that hold a label for each row.
_LABEL_NAMES = ("clusters", "folds")


@dataclasses.dataclass(frozen=True)
class ParsedInputs:
    """The data arguments of one predictor, and of the response."""

    rows: RowArrays
    columns: Columns
    class_labels: GroupLabels | None
    has_intercept: bool

    @property
    def family(self) -> BoundFamily:
        return self.rows.family

    @property
    def axis(self) -> int:
        return self.rows.axis

    @property
    def row_count(self) -> int:
        """Before padding."""
        return self.rows.row_count

    @property
    def cluster_bound(self) -> int:
        """As in `Clusters`, or 0 if there are none."""
        return 0 if self.rows.clusters is None else self.rows.clusters.bound

    @functools.cached_property
    def data(self) -> RegressionData:
        """The data of a GLM, which has only this predictor."""
        if isinstance(self.rows.observations.x, CensoredValue):
            raise TypeError("A GLM cannot take a censored y. Use ef.fit_regression.")
        return self.rows.build_data([self.rows.get_predictor_data()])

    def describe_invalid_predictor(self) -> str | None:
        names = self.columns.names if self.columns.from_frame else None
        return self.rows.describe_invalid_predictor(names)

    def describe_invalid_data(self) -> str:
        """Why a GLM has the status INVALID_DATA."""
        if (cause := self.describe_invalid_predictor()) is not None:
            return cause
        family, observations = self.rows.get_row_family(), self.rows.observations
        if has_quasi_likelihood(family):
            observations = observations._replace(x=replace_valid_responses(family, observations.x))
        return describe_invalid_data(family, observations, None).message


class RowArguments(NamedTuple):
    """The arguments of `glm` that are aligned with y."""

    offset: object
    weights: object
    where: object
    axis: int
    precision_weights: object = None
    clusters: object = None
    folds: object = None  # Of a cross-validation. They are read as clusters are, in place of those.

    def read_named_columns(self, frame: object) -> RowArguments:
        """Replace each argument that is a string by that column of `frame`."""
        return RowArguments(*(get_named_column(frame, v, n) for n, v in self._asdict().items()))

    def read_dataset(self, design: object, y: object) -> Dataset:
        extras = {
            name: getattr(self, name) for name in ("offset", PRECISION_WEIGHTS, *_LABEL_NAMES)
        }
        return read_dataset(
            None, y, self.axis, self.weights, self.where, design=design, extras=extras, name="y"
        )


def read_arrays(
    family: Family,
    X: object,
    y: object,
    intercept: bool,
    arguments: RowArguments,
    max_coefficients: int = MAX_COEFFICIENTS,
) -> ParsedInputs:
    dataset = arguments.read_dataset(X, y)
    if dataframes.has_categorical_column(X):
        return _read_categorical_frame(family, X, dataset, intercept)
    x = as_design(X)
    family, dataset, labels = _read_classes(family, dataset, x.ndim)
    # This check comes before X is copied.
    check_size(x.shape[-1] + intercept, _count_classes(family, dataset), max_coefficients)
    return _build_inputs(family, dataset, x, describe_columns(X, x.shape[-1]), labels, intercept)


def read_later_rows(
    family: Family, columns: Columns, X: object, y: object, intercept: bool, arguments: RowArguments
) -> ParsedInputs:
    """`read_arrays`, with the `columns` and the levels of an earlier fit, and a numeric y."""
    dataset = arguments.read_dataset(X, y)
    family = dataset.align_fixed_params_by_row(family)
    return _build_inputs(family, dataset, columns.read_design(X), columns, None, intercept)


def _read_categorical_frame(
    family: Family, X: Any, dataset: Dataset, intercept: bool
) -> ParsedInputs:
    """Each column of the frame or series `X` is a term, as in the formula "y ~ ."."""
    _import_formula_packages()
    if dataframes.is_series(X):
        X = {describe_columns(X, 1).names[0]: X}
    reader = FormulaReader(None, X, {}, (), MAX_COEFFICIENTS)
    rows = _select_rows(dataset, reader.variables.row_count)
    return _expand_terms(family, dataset, reader, rows, np.zeros(len(rows.mask)), intercept)


def _import_formula_packages() -> None:
    for package in ("pandas", "formulaic"):
        import_optional(package, "formulas")


def check_table(frame: object, message: str) -> None:
    if not is_table(frame):
        remedy = " Call .collect() on a lazy frame." if dataframes.is_lazy_frame(frame) else ""
        raise ValueError(f"{message}.{remedy}")


def read_formula(
    family: Family,
    text: str,
    frame: object,
    intercept: bool,
    arguments: RowArguments,
    scope: Mapping[str, object],
    y: object = None,
    used_names: Sequence[str] = (),
) -> ParsedInputs:
    """`scope` has the caller's functions and values, which the formula may name.

    A `y` replaces the formula's left-hand side. `.` leaves out the columns in `used_names`.
    """
    check_table(frame, 'A formula looks like "y ~ a + b", and is followed by a data frame')
    _import_formula_packages()
    offset, *others = arguments
    reserved_names = [name for name in others if isinstance(name, str)] + [*used_names]
    reader = FormulaReader(text, frame, scope, reserved_names, MAX_COEFFICIENTS)
    arguments = arguments.read_named_columns(frame)
    indexed = reader.variables.indexed
    rows = _select_rows(arguments.read_dataset(indexed, None), reader.variables.row_count)
    response = reader.read_response(rows) if y is None else np.zeros(len(rows.mask))
    dataset = arguments.read_dataset(indexed, response if y is None else y)
    offset_name = offset if isinstance(offset, str) else None
    return _expand_terms(family, dataset, reader, rows, response, intercept, offset_name)


def _expand_terms(
    family: Family,
    dataset: Dataset,
    reader: FormulaReader,
    rows: RowSelection,
    response: object,
    intercept: bool,
    offset_name: str | None = None,
) -> ParsedInputs:
    """Levels and transforms are fitted to the `rows` that have trials and a `response`."""
    family, dataset, labels = _read_classes(family, dataset, 2)
    check_size(1, class_count := _count_classes(family, dataset))
    rows = rows._replace(mask=rows.mask & _find_rows_with_trials(family, dataset, len(rows.mask)))
    formula, x = reader.read_design(rows, response, intercept, MAX_COEFFICIENTS // class_count)
    columns = Columns(formula.names, True, formula, offset_name)
    return _build_inputs(family, dataset, as_design(x), columns, labels, formula.has_intercept)


def check_size(column_count: int, class_count: int, limit: int = MAX_COEFFICIENTS) -> None:
    if not 0 < (size := column_count * class_count) <= limit:
        causes = [f"X has {column_count:,} columns"] * (column_count > 1)
        causes += [f"y has {class_count:,} classes"] * (class_count > 1)
        raise ValueError(
            f"A regression takes from 1 to {limit:,} coefficients, not {size:,}"
            + (f": {', and '.join(causes)}." if size else ".")
        )


def _read_concrete_value(value: Tree) -> Tree:
    """None for a traced value, except under an eager derivative, which knows its primal."""
    value = jax.lax.stop_gradient(value) if is_traced(value) else value
    return None if is_traced(value) else value


def _get_row_selectors(dataset: Dataset) -> dict[str, Tree]:
    """The arguments whose zeros exclude rows."""
    precisions = dataset.extras.get(PRECISION_WEIGHTS)
    return {"where": dataset.mask, "weights": dataset.weights, PRECISION_WEIGHTS: precisions}


def _find_included_entries(dataset: Dataset, outer_shape: Shape, axis: int) -> np.ndarray:
    """False where a concrete weight is 0 or a concrete mask is false, on `outer_shape`'s axes."""
    is_included = np.ones((1,) * len(outer_shape), bool)
    for name, value in _get_row_selectors(dataset).items():
        if (value := _read_concrete_value(value)) is not None:
            # In NumPy, since under `jit` any operation on a concrete JAX array gives a tracer.
            flags = np.asarray(as_numbers(value, name))
            flags = read_mask(flags) if name == "where" else flags != 0
            is_included = is_included & align_row_array(flags, name, outer_shape, axis)
    return is_included


def _select_rows(dataset: Dataset, row_count: int) -> RowSelection:
    selectors = _get_row_selectors(dataset).values()
    batch = np.broadcast_shapes(*(np.shape(a)[1:] for a in selectors))
    is_included = _find_included_entries(dataset, (row_count, *batch), 0)
    mask = np.broadcast_to(is_included.any(axis=tuple(range(1, is_included.ndim))), row_count)
    is_unknown = [is_traced(a) and _read_concrete_value(a) is None for a in selectors]
    return RowSelection(mask, is_unknown[0], any(is_unknown[1:]))


def _find_rows_with_trials(family: Family, dataset: Dataset, row_count: int) -> np.ndarray | bool:
    """A row with no trials is not an observation."""
    trials = _read_concrete_value(family.fixed_params.get(TRIALS))
    if trials is None and TRIALS in family.spec.defaults and np.ndim(dataset.x) == 2:
        trials = as_numbers(dataset.x, "y")
    if np.shape(trials)[:1] != (row_count,):
        return True
    return np.asarray(trials).reshape(row_count, -1).any(axis=1)


def _expand_response(y: AnyArray, event_ndim: int, design_ndim: int, axis: int) -> AnyArray:
    """Give one response for a batch of designs their batch axes, each of length 1."""
    if design_ndim <= 2 or np.ndim(y) != event_ndim + 1:
        return y
    row_axis = axis + design_ndim if axis < 0 else axis
    outer_shape = [len(y) if i == row_axis else 1 for i in range(design_ndim - 1)]
    return y.reshape(*outer_shape, *y.shape[1:])


def align_fixed_params(family: Family, outer_shape: Shape, axis: int) -> Values:
    """A vector is aligned with the rows if it is as long as they are, and else with the fits."""
    aligned, batch_ndim = {}, len(outer_shape) - 1
    for name, value in family.fixed_params.items():
        if value.ndim == 1 and len(value) != outer_shape[axis] and batch_ndim:
            value = jnp.expand_dims(value.reshape((1,) * (batch_ndim - 1) + value.shape), axis)
        aligned[name] = align_row_array(value, name, outer_shape, axis)
    return aligned


def _count_classes(family: Family, dataset: Dataset) -> int:
    """The number of coefficients for each column."""
    if not family.spec.symmetry.is_shift_invariant:
        return 1
    is_vector = family.spec.static_support.ndim and np.ndim(dataset.x) > 1
    return (np.shape(dataset.x)[-1] if is_vector else family.event_size) or 1


def _read_classes(
    family: Family, dataset: Dataset, design_ndim: int
) -> tuple[Family, Dataset, GroupLabels | None]:
    """Encode the labels of the included rows as 0, 1, ..., sorted or in their categories' order."""
    family = dataset.align_fixed_params_by_row(family)
    support, has_size = family.spec.static_support, bool(family.spec.dimension)
    is_binary = support.is_discrete and support.high == 1 and not has_size
    if not (is_binary or (has_size and not support.ndim)) or is_traced(dataset.x):
        return family, dataset, None
    y, labels = _encode_labels(dataset.x)
    if labels is None and (is_binary or family.event_size or is_traced(dataset.mask)):
        return family, dataset, None
    y = np.asarray(_expand_response(np.asarray(y), 0, design_ndim, dataset.axis))
    axis = read_axis(family, y.shape, dataset.axis)
    values, is_included = np.broadcast_arrays(y, _find_included_entries(dataset, y.shape, axis))
    is_included = is_included & np.isfinite(values)
    if np.any(is_fractional := is_included & (values != np.floor(values * 1.0))):
        index = find_first_true(is_fractional)
        raise ValueError(
            f"y has the value {values[index]}{describe_index(index)}, but {family!r} needs class "
            "labels: integers, text or a categorical column. Bin continuous values, or choose a "
            "continuous family."
        )
    used = np.unique(values[is_included & (values >= 0)])
    if labels is not None and is_binary:
        used = _select_two_labels(family, used, labels)
    elif not len(used):
        return family, dataset if labels is None else dataset._replace(x=y), labels
    elif len(used) > max(y.shape[axis] // 2, _MAX_SMALL_CLASS_COUNT):
        raise ValueError(
            f"y has {len(used):,} distinct values in {y.shape[axis]:,} rows, so it holds "
            "continuous values or identifiers, and not class labels. Bin the values, or choose a "
            "continuous family."
        )
    else:
        family = family._with_event_size(len(used), "y")
    if labels is None and len(used) == used[-1] + 1:
        return family, dataset, None
    # A negative code stays, to be reported as outside the support.
    codes = np.where(np.isin(y, used), np.searchsorted(used, y), np.where(y < 0, y, np.nan))
    classes = used.astype(int) if labels is None else labels.values[used.astype(int)]
    return family, dataset._replace(x=codes), GroupLabels(classes)


def _encode_labels(y: Tree) -> tuple[AnyArray, GroupLabels | None]:
    """Numbers are unchanged. Otherwise each label becomes a code, and a missing one NaN."""
    if dataframes.read_categories(y) is None:
        with contextlib.suppress(NonNumericError):
            return as_numbers(y, "y"), None
    shape = np.shape(y)
    grouping = read_groups(y if len(shape) == 1 else np.ma.array(y, object).ravel(), None, "y")
    assert grouping is not None
    return np.where(grouping.codes < 0, np.nan, grouping.codes).reshape(shape), grouping.labels


def _select_two_labels(family: Family, used: np.ndarray, labels: GroupLabels) -> np.ndarray:
    if len(labels) == 2:
        return np.arange(2)
    if len(used) > 2:
        raise ValueError(
            f"y has {len(used):,} labels, but {family!r} takes two. Use ef.Categorical."
        )
    if len(used) < 2:
        raise ValueError(
            f"y has only the labels {labels.values[used.astype(int)].tolist()}, which do not say "
            "what a success is. Pass Booleans, or a categorical column with two categories."
        )
    return used


class RowArrays(NamedTuple):
    """The data in the caller's layout: each array but a 2-D `x` has its rows along `axis`."""

    family: BoundFamily
    x: AnyArray
    observations: Observations
    offset: AnyArray | None
    fixed_params: Values
    axis: int
    precision_weights: AnyArray | None = None
    clusters: Clusters | None = None

    @property
    def row_count(self) -> int:
        return self.observations.x.shape[self.axis]

    def _move_rows(self, array: AnyArray) -> AnyArray:
        """An array that all the fits share loses its batch axes."""
        array = move_rows_last(array, self.axis, 0)
        return array.reshape(-1) if set(array.shape[:-1]) == {1} else array

    def get_predictor_data(self) -> PredictorData:
        """The columns and the offset, with the rows after the batch axes."""
        x = move_rows_last(self.x, self.axis if self.x.ndim > 2 else 0, 1)
        return PredictorData._make([x, jax.tree.map(self._move_rows, self.offset)])

    def build_data(self, predictors: Sequence[PredictorData]) -> RegressionData:
        """The data with the rows after the batch axes, and padded."""
        spec, observations = self.family.spec, self.observations
        weights = mask_weights(observations.weights, observations.mask)
        weights = np.ones(1, bool) if weights is None else self._move_rows(weights)
        event_ndim = spec.static_support.ndim
        y = jax.tree.map(lambda leaf: move_rows_last(leaf, self.axis, event_ndim), observations.x)
        fixed_params = {name: self._move_rows(value) for name, value in self.fixed_params.items()}
        if self.precision_weights is not None:
            fixed_params[PRECISION_WEIGHTS] = self._move_rows(self.precision_weights)
        codes = None if self.clusters is None else self.clusters.codes
        (x, offset), *later = predictors
        data = RegressionData._make([x, y, None, offset, fixed_params, tuple(later), codes])
        tuning = find_platform([*jax.tree.leaves(data), weights]).tuning
        weights, data = pad_rows(
            weights,
            data,
            get_event_ndims(data, spec),
            self.row_count,
            tuning.padded_regression_entries,
        )
        return data._replace(weights=weights)

    def get_row_family(self) -> BoundFamily:
        """The family, with fixed parameters that broadcast against y."""
        return self.family.with_spec(self.family.spec, self.fixed_params)

    def describe_invalid_predictor(self, column_names: Sequence[Hashable] | None) -> str | None:
        """Why a fit has the status INVALID_DATA, unless the cause is y or a frequency weight."""
        spec, observations = self.family.spec, self.observations
        weights = mask_weights(observations.weights, observations.mask)
        is_included = np.broadcast_to(
            True if weights is None else np.asarray(weights) != 0,
            observations.get_outer_shape(spec.static_support.ndim),
        )
        batch_axes = tuple(set(range(is_included.ndim)) - {self.axis})
        row_mask = np.asarray(is_included if self.x.ndim > 2 else is_included.any(batch_axes))
        if invalid := as_matrix(self.x).find_invalid_entry(row_mask):
            value, index = invalid
            if column_names is None:
                return _describe_entry("X", value, index)
            return _describe_entry(f"Column {column_names[index[-1]]!r}", value, index[:-1])
        if self.offset is not None and (invalid := find_invalid_entry(self.offset, is_included)):
            return _describe_entry("offset", *invalid)
        if (precisions := self.precision_weights) is not None:
            if invalid := find_invalid_entry(precisions, is_included):
                return _describe_entry(PRECISION_WEIGHTS, *invalid)
            if np.any(is_negative := (np.asarray(precisions) < 0) & is_included):
                at = describe_index(find_first_true(is_negative))
                return f"precision_weights must not be negative, but has a negative value{at}."
        return None


def _describe_entry(name: str, value: float, index: Shape) -> str:
    return (
        f"{name} is {value}{describe_index(index)}. Correct a missing or infinite value, or "
        "exclude its row with where=."
    )


def _exclude_zeros(observations: Observations, precisions: AnyArray) -> Observations:
    """A row with a precision weight of 0 is not an observation."""
    check_broadcast(
        (*observations.row_arrays, precisions),
        [0] * (1 + len(jax.tree.leaves(observations.row_arrays))),
        "weights, where and precision_weights",
    )
    is_positive = precisions != 0
    if isinstance(is_positive, np.ndarray) and is_positive.all():
        return observations  # The fits of a batch can then still share their design.
    return observations._replace(mask=mask_weights(observations.mask, is_positive) != 0)


def _read_row_arrays(family: Family, dataset: Dataset, x: AnyArray) -> RowArrays:
    """`dataset` holds y, and the offset among its extras."""
    spec, event_ndim = family.spec, family.spec.static_support.ndim
    y = dataset.x if isinstance(dataset.x, Censored) else as_observations(spec, dataset.x, "y")
    y = jax.tree.map(lambda leaf: _expand_response(leaf, event_ndim, x.ndim, dataset.axis), y)
    for name, default in spec.defaults.items():
        if callable(default) and name not in family.fixed_params:
            implied = broadcast_map(default, (jnp.asarray(y),), [event_ndim])
            family = family.given(**{name: jnp.round(jnp.nan_to_num(implied)).astype(int)})
    family, observations, axis = dataset._replace(x=y).read_observations(family)
    outer_shape = observations.get_outer_shape(event_ndim)
    is_broadcastable = x.ndim == 2 or (
        x.ndim == len(outer_shape) + 1
        and all(1 in (a, b) or a == b for a, b in zip(x.shape, outer_shape, strict=False))
    )
    if not is_broadcastable or x.shape[axis if x.ndim > 2 else 0] != y.shape[axis]:
        raise ValueError(
            f"X has shape {x.shape}, and y {np.shape(y)}. Both need their rows along axis {axis}: "
            "(n, p) with (n,) or (n, b); or for a batch of designs (n, b, p) with (n, b), or "
            "(b, n, p) with (b, n) and axis=1."
        )
    offset = align_row_array(dataset.extras["offset"], "offset", outer_shape, axis)
    fixed_params = align_fixed_params(family, outer_shape, axis)
    precisions = align_row_array(
        dataset.extras.get(PRECISION_WEIGHTS), PRECISION_WEIGHTS, outer_shape, axis
    )
    if precisions is not None:
        observations = _exclude_zeros(observations, precisions)
    clusters = None
    for name in _LABEL_NAMES:
        if (labels := dataset.extras.get(name)) is not None:
            weights = mask_weights(observations.weights, observations.mask)
            clusters = read_clusters(labels, weights, outer_shape, axis, name)
    return RowArrays(
        family._bound, x, observations, offset, fixed_params, axis, precisions, clusters
    )


def _build_inputs(
    family: Family,
    dataset: Dataset,
    x: AnyArray,
    columns: Columns,
    labels: GroupLabels | None,
    intercept: bool,
) -> ParsedInputs:
    rows = _read_row_arrays(family, dataset, x)
    axis = rows.axis
    columns = columns._replace(
        has_offset=rows.offset is not None,
        response_names=None if family.spec.static_support.ndim else dataset.column_names,
        row_index=dataset.row_index,
        frame_axis=int(dataset.axis in (1, -1)),
        row_parameters=tuple(n for n, value in rows.fixed_params.items() if value.shape[axis] > 1),
    )
    return ParsedInputs(rows, columns, labels, intercept)
