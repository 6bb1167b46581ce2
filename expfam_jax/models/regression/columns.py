"""The names in a regression's inputs, by which it reads new rows and priors."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...backend.placement import AnyArray, get_array_module
from ...data.dataset import RowAligner
from ...distributions.distribution import Distribution
from ...inputs import dataframes
from ...inputs.conversion import NonNumericError, as_numbers
from ...inputs.labels import Names, align_mapping, match_columns, select_columns
from ...inputs.relabelling import align_parameters, get_labels
from .matrices import take_columns
from .penalty import COEF
lazy from .sparse.packing import pack_matrix

if TYPE_CHECKING:
    from ...data.formulas.reading import Formula


class Columns(NamedTuple):
    """What a regression keeps of its inputs' labels.

    Attributes:
        names: the names of the columns, without the intercept's.
        from_frame: whether `names` are a frame's or a formula's, which new frames must have.
        offset: the name of the column that held the offset.
        response_names: the labels along the batch of responses, if y was a frame.
        frame_axis: the axis of such a frame that held the rows.
        row_parameters: the fixed parameters that differed by row.
        row_index: the labels of the fitted rows, if any argument had them.
        selection: if the fit has only some of X's columns, all of those, and its indices into them.
    """

    names: tuple[Hashable, ...]
    from_frame: bool = False
    formula: Formula | None = None
    offset: str | None = None
    has_offset: bool = False
    response_names: Names | None = None
    frame_axis: int = 0
    row_parameters: tuple[str, ...] = ()
    row_index: Names | None = None
    selection: tuple[Columns, tuple[int, ...]] | None = None

    def read_rows(
        self, X: object, offset: object, fixed_params: Mapping[str, object]
    ) -> tuple[AnyArray, object, dict[str, Any], Names | None]:
        """The design, offset and fixed parameters of new rows, in one order; and their labels."""
        X = align_mapping(X) if isinstance(X, Mapping) else self._read_series(X)
        if offset is None and self.has_offset:
            offset = self._get_offset_name(X, fixed_params)
        x, aligner = self.read_design(X), RowAligner(self.frame_axis)
        aligner.column_names = self.response_names
        for column in X.values() if isinstance(X, Mapping) else [X]:
            aligner.align_rows(column, "X")
        aligner.finalize_order()

        def align_parameter(name: str, argument: object) -> object:
            value = get_named_column(X, argument, name)
            if self.response_names and dataframes.is_series(value) and len(value) != len(x):
                return select_columns(value, self.response_names, name)
            return aligner.align(value, name)

        offset = aligner.align(get_named_column(X, offset, "offset"), "offset")
        fixed_params = {name: align_parameter(name, value) for name, value in fixed_params.items()}
        return x, offset, fixed_params, aligner.row_index

    def _get_offset_name(self, X: object, fixed_params: Mapping[str, object]) -> str:
        if self.offset is not None and self.offset in list_table_names(X):
            return self.offset
        source = "" if self.offset is None else f"give X the column {self.offset!r}, or "
        others = "".join(
            f" {name} differed by row too: for a distribution, pass {name}=."
            for name in self.row_parameters
            if name not in fixed_params
        )
        raise ValueError(
            f"The fit had an offset, so new rows need one too: {source}pass offset=. For rates "
            f"without any offset, pass offset=0.{others}"
        )

    def _read_series(self, X: Any) -> object:
        """A series becomes a dict of columns: it is either one row or the only column."""
        if not (self.from_frame and dataframes.is_series(X)):
            return X
        names = self.names if self.formula is None else self.formula.evaluator.column_names
        index = Names(X.index) if dataframes.has_index(X) else Names(())
        if len(names) == 1 and not (isinstance(names[0], str) and names[0] in index.values):
            name = dataframes.get_series_name(X)
            return {names[0] if name is None else name: X}
        if not dataframes.has_index(X) or (index.has_integers and len(index) != len(names)):
            raise ValueError(
                f"X is a series, but needs the columns {Names(names)}. Pass a frame, or one row "
                "with those labels."
            )
        if not index.is_unique:
            raise ValueError(f"X is one row, but its index {index} repeats a column name.")
        return {name: [value] for name, value in X.items()}

    def select_subset(self, indices: tuple[int, ...]) -> Columns:
        """The columns at `indices`, which are taken from new rows that have all the columns."""
        return self._replace(names=tuple(self.names[i] for i in indices), selection=(self, indices))

    def read_design(self, X: object) -> AnyArray:
        """The columns of new rows, without the intercept's."""
        if self.selection is not None:
            source, indices = self.selection
            return take_columns(source.read_design(X), np.array(indices))
        if self.formula is not None and is_table(X):
            return as_design(self.formula.build_matrix(X))
        if self.from_frame or isinstance(X, Mapping) or set(self.names) <= set(list_table_names(X)):
            X = select_columns(X, self.names, "X")
        x = _stack_columns(X) if isinstance(X, Mapping) else as_design(X)
        if x.shape[-1] != len(self.names):
            raise ValueError(
                f"X needs one row for each prediction and {len(self.names)} columns, without the "
                f"intercept's, but has shape {x.shape}."
            )
        return x

    def align_prior(self, prior: object, is_on_slopes: bool = True) -> object:
        """Put a prior that has labels into the order of the coefficients and the responses."""
        if type(prior) is list or type(prior) is tuple:
            return [self.align_prior(part) for part in prior]
        if isinstance(prior, Mapping):
            return {name: self.align_prior(part, name == COEF) for name, part in prior.items()}
        if not isinstance(prior, Distribution) or (labels := get_labels(prior)) is None:
            return prior
        if not is_on_slopes:
            return align_parameters(prior, [self.response_names])
        actual = labels.event if prior.event_shape else labels.get_batch_names(-1)
        # The columns of an array have no names of their own, but a prior may use x0, x1, ...
        is_named = self.from_frame or (actual is not None and set(actual) == set(self.names))
        names = Names(self.names) if is_named else None
        if names is not None and actual is not None and len(actual) == 1 and not actual.is_default:
            match_columns(actual, names, "The prior")  # One named value does not broadcast.
        if prior.event_shape:
            return align_parameters(prior, [self.response_names], names)
        return align_parameters(prior, [self.response_names, names])


def is_table(data: object) -> bool:
    """Whether `data` is a frame or a dict of columns."""
    return isinstance(data, Mapping) or dataframes.is_frame(data)


def list_table_names(data: object) -> tuple[Hashable, ...]:
    return tuple(data) if isinstance(data, Mapping) else dataframes.get_column_names(data) or ()


def get_named_column(data: object, value: object, argument: str) -> Any:
    """The column of `data` that `value` names, or else `value` itself."""
    if not isinstance(value, str):
        return value
    if (count := (names := list_table_names(data)).count(value)) != 1:
        quantity = "more than one" if count else "no"
        raise ValueError(f"{argument} is {value!r}, but the data have {quantity} column {value!r}.")
    if isinstance(data, Mapping):
        return data[value]
    return dataframes.get_column(data, names.index(value))


def _stack_columns(columns: Mapping[Hashable, object]) -> AnyArray:
    arrays = [as_numbers(column, f"Column {name!r} of X") for name, column in columns.items()]
    module = get_array_module(*(array for array in arrays if not isinstance(array, float)))
    return module.stack(module.broadcast_arrays(*map(module.atleast_1d, arrays)), axis=-1)


def as_design(X: Any) -> Any:
    """A `SparseMatrix`, or an array with at least two axes, of which the last has the columns."""
    if dataframes.is_sparse_frame(X):
        X = X.sparse.to_coo()
    if hasattr(X, "nnz") and hasattr(X, "tocsr"):
        return pack_matrix(X)
    try:
        x = as_numbers(X, "X")
    except NonNumericError as error:
        if not isinstance(error.entry, str) or error.column is None:
            raise
        raise ValueError(
            f'{error.cause}. A formula encodes labels: glm(family, "y ~ a + b", frame). So does a '
            "categorical dtype."
        ) from None
    if not np.ndim(x):
        raise ValueError("X needs one row for each observation, but is a single number.")
    return x[:, None] if x.ndim == 1 else x


def describe_columns(X: object, column_count: int) -> Columns:
    if (names := dataframes.get_column_names(X)) is not None:
        return Columns(names, from_frame=True)
    name = dataframes.get_series_name(X)
    return Columns(tuple(f"x{i}" for i in range(column_count)) if name is None else (name,))
