"""The data arguments of `fit_regression`. Each predictor is read as the only one of `glm` is."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....backend.batching import Shape
from ....core.bound_family import BoundFamily
from ....data.dataset import RowAligner
from ....data.diagnosis import describe_invalid_data
from ....distributions.censored import list_source_names
from ....distributions.family import Family
from ....inputs import dataframes
from ....inputs.labels import Names, align_mapping
from ..columns import Columns, get_named_column, is_table, list_table_names
from ..data import PredictorData, RegressionData
from ..new_rows import NewRows, RowLayout
from ..penalty import COEF, Penalty, read_penalty
from ..reading import ParsedInputs, RowArguments, check_table, read_arrays, read_formula
from .parameters import check_names


class RegressionInputs(NamedTuple):
    """The data arguments, ready for the solver."""

    primary: ParsedInputs  # It supplies y, and the other arrays that the predictors share.
    predictors: Mapping[str, ParsedInputs]  # Of the parameters with columns or an offset.

    @property
    def family(self) -> BoundFamily:
        return self.primary.family

    def list_columns(self) -> tuple[Columns, ...]:
        """For each free parameter."""
        empty = Columns((), frame_axis=self.primary.columns.frame_axis)
        return tuple(
            self.predictors[name].columns if name in self.predictors else empty
            for name in self.family.free_names
        )

    def build_data(self) -> RegressionData:
        empty = PredictorData._make([np.zeros((self.primary.row_count, 0), bool), None])
        blocks = [
            self.predictors[name].rows.get_predictor_data() if name in self.predictors else empty
            for name in self.family.free_names
        ]
        return self.primary.rows.build_data(blocks)

    def describe_invalid_data(self) -> str:
        """Why a fit has the status INVALID_DATA."""
        for name, inputs in self.predictors.items():
            if (cause := inputs.describe_invalid_predictor()) is not None:
                return f"In the predictor of {name}: {cause}"
        rows = self.primary.rows
        return describe_invalid_data(rows.get_row_family(), rows.observations, None).message


def _align_designs(
    aligner: RowAligner, frame: Any, designs: Mapping[str, object]
) -> dict[str, object]:
    """Put the rows of each design in the order of `frame`, or else of the first labelled design."""
    for column in align_mapping(frame).values() if isinstance(frame, Mapping) else [frame]:
        aligner.align_rows(column, "data")
    return {name: aligner.align_rows(X, f"predictors[{name!r}]") for name, X in designs.items()}


def read_inputs(
    family: Family,
    y: object,
    predictors: Mapping[str, object],
    offsets: Mapping[str, object],
    frame: object,
    arguments: RowArguments,
    scope: Mapping[str, object],
) -> RegressionInputs:
    """`scope` has the caller's functions and values, which a formula may name."""
    predictors = {name: X for name, X in predictors.items() if X is not None}
    values = (y, *predictors.values(), *offsets.values(), *arguments)
    if frame is not None or any(isinstance(value, str) for value in values):
        check_table(frame, "A formula or a column's name needs a data frame, as data=")
    # A name stays a name for a formula, whose `.` leaves that column out.
    names = [value for value in (y, *offsets.values(), *arguments) if isinstance(value, str)]
    names += map(str, list_source_names(y))
    is_expression = isinstance(y, str) and y not in list_table_names(frame)
    if is_expression and not all(isinstance(X, str) for X in predictors.values()):
        get_named_column(frame, y, "y")

    aligner = RowAligner(int(arguments.axis in (1, -1)))
    predictors = _align_designs(aligner, frame, predictors)
    y = y if is_expression else aligner.align(get_named_column(frame, y, "y"), "y")
    aligner.finalize_order()
    pairs = arguments.read_named_columns(frame)._asdict().items()
    arguments = RowArguments._make(aligner.align(value, name) for name, value in pairs)

    def read_predictor(name: str, row_count: int | None) -> ParsedInputs:
        X, offset = predictors.get(name), offsets.get(name)
        aligned = aligner.align(get_named_column(frame, offset, "offset"), f"offsets[{name!r}]")
        row_arguments = arguments._replace(offset=aligned)
        if isinstance(X, str) or is_expression:
            inputs = _read_formula(family, y, name, X or "1", frame, row_arguments, scope, names)
        else:
            if X is None:
                X = np.zeros((row_count or _count_rows(y, arguments.axis), 0), bool)
            inputs = read_arrays(family, X, y, True, row_arguments)
        columns = inputs.columns._replace(offset=offset if isinstance(offset, str) else None)
        return dataclasses.replace(inputs, columns=columns)

    parsed: dict[str, ParsedInputs] = {}
    for name in {**predictors, **offsets} or family._bound.free_names[:1]:
        parsed[name] = read_predictor(name, next((p.row_count for p in parsed.values()), None))
    primary = max(parsed.values(), key=lambda p: (p.rows.x.ndim, p.columns.row_index is not None))
    return RegressionInputs(primary, parsed)


def _count_rows(y: Any, axis: int) -> int:
    shape: Shape = np.shape(y)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis={axis} is not an axis of observations in y of shape {shape}.")
    return shape[axis]


def _read_formula(
    family: Family,
    y: object,
    name: str,
    terms: Any,
    frame: object,
    arguments: RowArguments,
    scope: Mapping[str, object],
    reserved_names: list[str],
) -> ParsedInputs:
    left, tilde, right = terms.partition("~")
    if tilde and left.strip():
        raise ValueError(
            f"predictors[{name!r}] is {terms!r}, but must be only the right-hand side of a "
            f"formula, such as {right.strip()!r}. The response is the argument y."
        )
    # A response that is already read needs no left-hand side.
    text, response = (f"{y} ~ ", None) if isinstance(y, str) else ("1 ~ ", y)
    text += right if tilde else terms
    inputs = read_formula(family, text, frame, True, arguments, scope, response, reserved_names)
    if not inputs.has_intercept:
        raise ValueError(
            f"predictors[{name!r}] is {terms!r}, but every predictor has an intercept. Remove the "
            '"0 +" or "- 1".'
        )
    return inputs


def read_penalties(prior: object, inputs: RegressionInputs) -> tuple[Penalty | None, ...]:
    """A dict gives the named predictors their own priors. Any other prior is on all the slopes."""
    family = inputs.family
    pairs = dict(zip(family.free_names, inputs.list_columns(), strict=True))
    priors: Mapping[str, object] = dict.fromkeys(pairs, prior)
    if isinstance(prior, Mapping) and (set(prior) != {COEF} or COEF in pairs):
        check_names(priors := prior, family, "prior")
        for name, part in prior.items():
            if part is not None and not pairs[name].names:
                raise ValueError(
                    f"prior has the key {name!r}, but a prior is on a predictor's slopes, and "
                    f"{name} has only an intercept."
                )
    return tuple(
        read_penalty(columns.align_prior(priors.get(name)), len(columns.names), ())
        for name, columns in pairs.items()
    )


def _assign_designs(X: Any, columns: Mapping[str, Columns]) -> dict[str, object]:
    """The new rows of each predictor that has columns, or else of the first predictor."""
    names = [name for name, entry in columns.items() if entry.names] or list(columns)[:1]
    is_by_parameter = isinstance(X, Mapping) and X and X.keys() <= columns.keys()
    if is_by_parameter and not all(columns[n].formula and not is_table(X[n]) for n in X):
        if missing := [name for name in names if name not in X]:
            raise ValueError(f"X needs the new rows of each predictor, but has no {missing[0]!r}.")
        return {name: X[name] for name in names}
    return dict.fromkeys(names, X)


def read_new_rows(
    layout: RowLayout,
    columns: Mapping[str, Columns],
    X: object,
    offsets: Mapping[str, object],
    fixed_params: Mapping[str, object],
    is_for_distribution: bool,
) -> NewRows:
    """`columns` are those of each free parameter's predictor."""
    aligner, designs = RowAligner(0), _assign_designs(X, columns)
    designs = _align_designs(aligner, None, designs)
    first_name = next(iter(designs))
    blocks: list[PredictorData] = []
    given: dict[str, object] = {}
    row_index: Names | None = aligner.row_index
    for name, entry in columns.items():
        # A predictor with no columns reads its offset beside the first design.
        source = name if name in designs else first_name
        reader = columns[source]._replace(has_offset=False)
        offset, design = offsets.get(name), designs[source]
        if offset is None and entry.has_offset:
            if entry.offset not in list_table_names(design):
                raise ValueError(
                    f"The predictor of {name} had an offset, so new rows need one too: pass "
                    f"offsets={{{name!r}: ...}}, or 0 in place of an array for none."
                )
            offset = entry.offset
        if dataframes.is_series(offset) and not dataframes.has_index(design):
            offset = aligner.align_rows(offset, f"offsets[{name!r}]")
        params = fixed_params if name == first_name else {}
        x, offset, values, index = reader.read_rows(design, offset, params)
        if not entry.names:
            x = np.zeros((x.shape[0 if x.ndim == 2 else layout.axis], 0), bool)
        blocks.append(PredictorData._make([x, offset]))
        given, row_index = given | values, row_index or index
    return layout.arrange_rows(blocks, given, row_index, lambda _: is_for_distribution)
