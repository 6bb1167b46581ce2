"""A factor's values, as the numbers or the fixed levels that are expanded into columns.

New rows cannot reproduce a factor that depends on the other rows, such as `x.rank()`. Such a factor
is detected by evaluating it again on subsets of the rows.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term
from formulaic.utils.cast import as_columns
from pandas.api.types import infer_dtype

from ...inputs.dataframes import is_missing
from .columns import (
    Column,
    ColumnType,
    NumericType,
    Variables,
    factorize_column,
    find_null_rows,
    infer_column_type,
    is_labelled,
    is_numeric,
    is_scalar,
    match_levels,
    normalize_column,
    take_rows,
)
from .expressions import CategoricalCall, EvaluationOptions, Expression, compile_code, compile_name

# Above this many levels, a factor with another level in every row is taken for an identifier.
_MAX_UNIQUE_LEVELS = 1000
# The test for dependence on other rows evaluates at most this many rows at once.
_MAX_SUBSET_SIZE = 1000
# A caller's function may compute in float32, whose rounding can depend on the array's length.
_RELATIVE_TOLERANCE = 1e-6

type FactorResult = Column | FactorValues | CategoricalCall | dict[Hashable, np.ndarray]


class EncodedFactor(NamedTuple):
    values: object  # Numbers in a form that formulaic takes, or the index of each row's level.
    is_null: np.ndarray | bool = False  # By row, where `values` cannot hold a NaN.
    unknown_level: Hashable = None  # The first that the fit did not have.


@dataclasses.dataclass(frozen=True)
class NumericFactor:
    """Numbers, in one column or several, or a factor that its transform encodes itself."""

    width: int
    spans_intercept: bool = False

    def encode_values(self, values: FactorResult) -> EncodedFactor:
        if isinstance(values, FactorValues | dict | np.ndarray):
            return EncodedFactor(values)
        return EncodedFactor(NumericType().convert_values(values).to_numpy(float))


@dataclasses.dataclass(frozen=True)
class CategoricalFactor:
    levels: tuple[Hashable, ...]
    spans_intercept: bool = True
    contrasts: object = None

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode_values(self, values: FactorResult) -> EncodedFactor:
        labels: Any = values.data if isinstance(values, CategoricalCall) else values
        is_null = (codes := match_levels(labels, self.levels)) < 0
        unknown = labels[is_null].dropna()
        return EncodedFactor(np.maximum(codes, 0), is_null, next(iter(unknown), None))


def _normalize_result(result: Any, text: str, row_count: int) -> FactorResult:
    """An expression's result with `row_count` rows; a single column becomes a normalised Series."""
    if isinstance(result, CategoricalCall):
        return dataclasses.replace(result, data=_normalize_result(result.data, text, row_count))
    if is_scalar(result):
        result = np.full(row_count, result)
    if not isinstance(result, FactorValues | dict | pd.Series | pd.DataFrame | pd.Categorical):
        result = np.asarray(result)
    columns = list(result.values()) if isinstance(result, dict) else [result]
    if shapes := [np.shape(c) for c in columns if np.shape(c)[:1] != (row_count,)]:
        raise ValueError(f"{text} needs one value for each row, but has shape {shapes[0]}.")
    if isinstance(result, FactorValues):
        return result
    if isinstance(result, dict | pd.DataFrame):
        return {name: np.asarray(column, float) for name, column in result.items()}
    if result.ndim > 1:
        return result.astype(float)
    return normalize_column(pd.Series(result).reset_index(drop=True))


def fit_factor(
    values: FactorResult, text: str, max_width: int
) -> NumericFactor | CategoricalFactor:
    """Choose a factor's encoding from its normalised result on the rows that count."""
    if isinstance(values, CategoricalCall):
        levels = values.levels
        levels = _find_levels(values.data, text, max_width) if levels is None else tuple(levels)
        if len(set(levels)) < len(levels) or any(map(is_missing, levels)):
            raise ValueError(f"The levels of {text} must be distinct, and none may be missing.")
        return CategoricalFactor(levels, values.spans_intercept, values.contrasts)
    if isinstance(values, FactorValues):
        metadata = values.__formulaic_metadata__
        if metadata.kind is Factor.Kind.CATEGORICAL:
            return NumericFactor(len(np.unique(values.__wrapped__)), metadata.spans_intercept)
        return NumericFactor(_count_columns(values), metadata.spans_intercept)
    if not isinstance(values, pd.Series) or is_numeric(values):
        return NumericFactor(_count_columns(values))
    if is_labelled(values):
        return CategoricalFactor(_find_levels(values, text, max_width))
    if values.dtype.kind in "mM":
        raise ValueError(
            f"Column {text!r} holds dates or times. Convert it to numbers, or use C(...) for a "
            "factor."
        )
    raise ValueError(
        f"Column {text!r} must hold real numbers or text, but its values are "
        f"{infer_dtype(values)} ({values.dtype}). Convert it first."
    )


def _count_columns(values: FactorResult) -> int:
    columns = as_columns(values)
    return len(columns) if isinstance(columns, dict) else 1


def _find_levels(values: pd.Series, text: str, max_width: int) -> tuple[Hashable, ...]:
    """The levels that occur: in a categorical's own order, and otherwise sorted."""
    if not isinstance(values, pd.Series):
        raise ValueError(f"{text} must be a single column.")
    labels = factorize_column(values)[1]
    if len(labels) > max_width or len(values) == len(labels) > _MAX_UNIQUE_LEVELS:
        cause = (
            f"the regression has room for {max_width:,} coefficients"
            if len(labels) > max_width
            else "each would need a coefficient of its own"
        )
        raise ValueError(
            f"Column {text!r} has {len(labels):,} levels in {len(values):,} rows, and {cause}. "
            "If it is an identifier, leave it out; if it holds numbers, read it as numbers."
        )
    if isinstance(values.dtype, pd.CategoricalDtype):
        return tuple(labels)
    return tuple(pd.Categorical(labels).categories)


@dataclasses.dataclass(frozen=True)
class FactorEvaluator:
    """The expressions of some terms, and the type that each of their columns had at the fit."""

    expressions: dict[str, Expression]
    column_types: dict[str, ColumnType] = dataclasses.field(default_factory=dict)

    @classmethod
    def compile_terms(cls, terms: Iterable[Term], variables: Variables) -> FactorEvaluator:
        compilers = {Factor.EvalMethod.LOOKUP: compile_name, Factor.EvalMethod.PYTHON: compile_code}
        factors = {f.expr: f for term in terms for f in term.factors if f.eval_method in compilers}
        return cls({text: compilers[f.eval_method](text, variables) for text, f in factors.items()})

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(n for e in self.expressions.values() for n in e.column_names))

    @property
    def stateful_factors(self) -> list[str]:
        return [text for text, expression in self.expressions.items() if expression.state]

    def find_nulls(self, variables: Variables) -> dict[str, np.ndarray]:
        """The null rows of each column that has any. A lag's null shows in its result instead."""
        names = dict.fromkeys(n for e in self.expressions.values() for n in e.columns.values())
        nulls = {name: find_null_rows(variables[name]) for name in names}
        return {name: is_null for name, is_null in nulls.items() if is_null.any()}

    def evaluate_factors(
        self, variables: Variables, rows: np.ndarray, options: EvaluationOptions
    ) -> tuple[dict[str, FactorResult], np.ndarray]:
        """Each factor on `rows`, which hold no nulls, and which rows were not of the fit's types.

        The first evaluation sets the types and the transforms' state.
        """
        taken: dict[str, Column] = {}
        converted: dict[str, pd.Series] = {}
        results, is_invalid = {}, np.zeros(len(rows), bool)
        for text, expression in self.expressions.items():
            lags = expression.evaluate_lags(variables)
            values = {alias: take_rows(lag, rows) for alias, lag in lags.items()}
            for alias, name in expression.columns.items():
                if name not in taken:
                    taken[name] = take_rows(variables[name], rows)
                if alias in expression.label_aliases or taken[name].ndim > 1:
                    values[alias] = taken[name]
                    continue
                if name not in converted:
                    converted[name] = self._convert_column(name, taken[name], rows, options)
                    is_invalid |= find_null_rows(converted[name])
                values[alias] = converted[name]
            results[text] = _normalize_result(
                expression.evaluate_code(values, options), text, len(rows)
            )
        return results, is_invalid

    def find_row_dependent_factors(
        self, variables: Variables, rows: np.ndarray, results: Mapping[str, FactorResult]
    ) -> tuple[str, ...]:
        """The factors whose `results` on `rows` change with the other rows, except by a lag."""

        def evaluate_subset(text: str, indices: np.ndarray) -> FactorResult:
            return self._evaluate_factor(text, variables, rows[indices])

        return tuple(
            text
            for text, expression in self.expressions.items()
            if expression.code not in expression.columns
            and _is_row_dependent(
                results[text], functools.partial(evaluate_subset, text), len(rows)
            )
        )

    def find_window_dependent_factors(
        self, variables: Variables, rows: np.ndarray, results: Mapping[str, FactorResult]
    ) -> tuple[str, ...]:
        """The factors with a lag that gives another value, and not NaN, without the other rows."""

        def evaluate_window(text: str, indices: np.ndarray) -> FactorResult:
            window = np.arange(rows[indices].min(), rows[indices].max() + 1)
            names = self.expressions[text].column_names
            columns = {name: take_rows(variables[name], window) for name in names}
            return self._evaluate_factor(text, Variables(columns, {}), rows[indices] - window[0])

        return tuple(
            text
            for text, expression in self.expressions.items()
            if expression.lags
            and _is_row_dependent(
                results[text], functools.partial(evaluate_window, text), len(rows), allow_null=True
            )
        )

    def _evaluate_factor(self, text: str, variables: Variables, rows: np.ndarray) -> FactorResult:
        # The state is copied, since a call on one row may return a scalar, which is cached.
        expression = self.expressions[text]
        expression = dataclasses.replace(expression, state=dict(expression.state))
        evaluator = FactorEvaluator({text: expression}, self.column_types)
        return evaluator.evaluate_factors(variables, rows, EvaluationOptions())[0][text]

    def _convert_column(
        self, name: str, values: pd.Series, rows: np.ndarray, options: EvaluationOptions
    ) -> pd.Series:
        if name not in self.column_types:
            self.column_types[name] = infer_column_type(values)
            return values
        converted = self.column_types[name].convert_values(values)
        if converted.hasnans and not options.is_lenient:
            index = int(np.argmax(converted.isna()))
            raise ValueError(
                f"Column {name!r} has {values.tolist()[index]!r} at index {rows[index]}, but at "
                f"the fit it held {self.column_types[name].description}."
            )
        return converted


def _is_row_dependent(
    result: FactorResult,
    evaluate: Callable[[np.ndarray], FactorResult],
    row_count: int,
    *,
    allow_null: bool = False,
) -> bool:
    """Whether `evaluate(indices)` differs from those rows of `result`, or raises for every subset.

    With `allow_null`, a null is no difference: a lag has one where its source row is absent.
    """
    matches = []
    for indices in _generate_subsets(row_count):
        try:
            with warnings.catch_warnings(action="ignore"):
                actual = take_columns(evaluate(indices), np.arange(len(indices)))
        except ValueError:
            continue
        expected = take_columns(result, indices)
        matches.append(
            actual.keys() == expected.keys()
            and all(_is_equal(actual[key], expected[key], allow_null) for key in expected)
        )
    return row_count > 1 and not (matches and all(matches))


def _generate_subsets(row_count: int) -> Iterator[np.ndarray]:
    """The first rows, the last rows in reverse, and two single rows."""
    if size := min(row_count // 2, _MAX_SUBSET_SIZE):
        yield np.arange(size)
        yield row_count - 1 - np.arange(size)
        yield np.array([row_count // 2])
        yield np.array([row_count - 1])


def take_columns(result: Any, indices: np.ndarray) -> dict[Hashable, np.ndarray]:
    """The rows `indices` of each column of a normalised result."""
    values = result.data if isinstance(result, CategoricalCall) else result
    values = getattr(values, "__wrapped__", values)
    columns = values.items() if isinstance(values, dict) else [(None, values)]
    return {key: np.asarray(column.take(indices, axis=0)) for key, column in columns}


def _is_equal(actual: np.ndarray, expected: np.ndarray, allow_null: bool) -> bool:
    if actual.shape != expected.shape:
        return False
    is_null = pd.isna(actual)
    if not allow_null and not np.array_equal(is_null, pd.isna(expected)):
        return False
    actual, expected = actual[~is_null], expected[~is_null]
    if actual.dtype.kind != "f" or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, _RELATIVE_TOLERANCE, _RELATIVE_TOLERANCE**2 * scale)
