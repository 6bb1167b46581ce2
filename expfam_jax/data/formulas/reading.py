"""A formula and its frame, read as a regression's response and design matrix.

Transforms and levels are fitted to the rows that count, and are then applied to any other rows.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Factor, Operator, OrderedSet, Term, Token

from ...inputs.labels import LabelError
from ..host_matrices import HostMatrix, merge_rows, to_dense
from .columns import Variables
from .expansion import Expansion, Factors, encode_factors, plan_expansion
from .expressions import CategoricalCall, EvaluationOptions, find_names
from .factors import CategoricalFactor, FactorEvaluator, fit_factor

# formulaic colours the offending token of a syntax error.
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


class RowSelection(NamedTuple):
    """The rows that count in at least one fit, as far as the concrete arguments tell."""

    mask: np.ndarray
    has_traced_where: bool
    has_traced_weights: bool


class FormulaReader:
    """Reads the response first, since the design depends on its classes and its nulls.

    Args:
        text: the formula; or None for an intercept and every column, with no response.
        reserved_names: columns that `.` leaves out, in addition to the response's.
        max_width: the most columns that either side may have.
    """

    def __init__(
        self,
        text: str | None,
        frame: object,
        scope: Mapping[str, object],
        reserved_names: Collection[str],
        max_width: int,
    ) -> None:
        self._text, self._max_width = text, max_width
        with self._wrap_errors():
            self.variables = Variables(frame, scope)
            names = [name for name in self.variables.names if name not in reserved_names]
            self._terms = (
                _list_columns(names) if text is None else _parse_formula(text, names, max_width)
            )

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except LabelError:
            raise
        except (FormulaicError, SyntaxError, ValueError) as error:
            cause = _ANSI_ESCAPE.sub("", str(error))
            subject = "X" if self._text is None else f"The formula {self._text!r}"
            raise ValueError(f"{subject} cannot be evaluated. {cause}") from error.__cause__

    def read_response(self, rows: RowSelection) -> Any:
        """Labels or numbers for each row. It has the data's index, if they have one."""
        with self._wrap_errors():
            if (response := self._read_labels(rows)) is None:
                response = self._read_numbers(rows)
        if self.variables.indexed is not None:
            return response.set_axis(self.variables.indexed.index)
        return (
            response.array
            if isinstance(response.dtypes, pd.CategoricalDtype)
            else response.to_numpy()
        )

    def _read_labels(self, rows: RowSelection) -> pd.Series | None:
        """None unless the response is one factor that holds labels."""
        variables = self.variables
        evaluator = FactorEvaluator.compile_terms(self._terms.response_terms, variables)
        if len(evaluator.expressions) != 1:
            return None
        (text,) = evaluator.expressions
        counted, complete = _select_rows(evaluator, variables, rows.mask)
        values = evaluator.evaluate_factors(variables, counted, EvaluationOptions(self._max_width))[
            0
        ][text]
        if not isinstance(fit_factor(values, text, self._max_width), CategoricalFactor):
            return None
        if len(counted) < len(complete):
            values = evaluator.evaluate_factors(
                variables, complete, EvaluationOptions(is_lenient=True)
            )[0][text]
        if isinstance(values, CategoricalCall):
            labels = values.data.astype("category")
            values = labels if values.levels is None else labels.cat.set_categories(values.levels)
        return pd.Series(values).set_axis(complete).reindex(range(variables.row_count))

    def _read_numbers(self, rows: RowSelection) -> pd.Series | pd.DataFrame:
        # Each term is fitted separately, so that a null in one response does not reach the others.
        parts = [
            self._fit_terms([term], rows, self._max_width) for term in self._terms.response_terms
        ]
        names = [name for formula, _ in parts for name in formula.names]
        if not names:
            raise ValueError('It needs a response, as in "y ~ a + b".')
        frame = pd.DataFrame(np.hstack([to_dense(matrix) for _, matrix in parts]), columns=names)
        return frame if len(names) > 1 else frame.iloc[:, 0]

    def read_design(
        self, rows: RowSelection, response: object, intercept: bool, max_width: int
    ) -> tuple[Formula, HostMatrix]:
        """The fitted formula, and its columns without the intercept's."""
        terms = [term for term in self._terms.predictor_terms if intercept or term.degree]
        has_response = ~np.asarray(pd.isna(response)).reshape(len(rows.mask), -1).all(axis=1)
        with self._wrap_errors():
            if not (rows.has_traced_where or rows.has_traced_weights):
                self._check_nulls(FactorEvaluator.compile_terms(terms, self.variables), rows.mask)
            return self._fit_terms(terms, rows._replace(mask=rows.mask & has_response), max_width)

    def _check_nulls(self, evaluator: FactorEvaluator, row_mask: np.ndarray) -> None:
        for name, is_null in evaluator.find_nulls(self.variables).items():
            if np.any(is_null & row_mask):
                raise ValueError(
                    f"Column {name!r} is NaN or missing at index {np.argmax(is_null & row_mask)}. "
                    "Correct it, or leave its row out with where=."
                )

    def _fit_terms(
        self, terms: list[Term], rows: RowSelection, max_width: int
    ) -> tuple[Formula, HostMatrix]:
        evaluator = FactorEvaluator.compile_terms(terms, self.variables)
        result = _fit_formula(terms, evaluator, self.variables, rows.mask, max_width)
        factors = [*evaluator.stateful_factors, *result[0].row_dependent_factors]
        if rows.has_traced_where and factors:
            raise ValueError(
                f"{factors[0]} is computed from the rows that count, but where is traced. Pass a "
                "concrete where, or add the transformed column to the data first."
            )
        return result


class _ParsedFormula(NamedTuple):
    response_terms: list[Term]
    predictor_terms: list[Term]


def _list_columns(names: Iterable[str]) -> _ParsedFormula:
    factors = [
        Factor("1", eval_method="literal"),
        *(Factor(n, eval_method="lookup") for n in names),
    ]
    return _ParsedFormula([], [Term([factor]) for factor in factors])


def _parse_formula(text: str, column_names: Collection[str], max_terms: int) -> _ParsedFormula:
    """`.` stands for the `column_names` that the left-hand side does not read."""
    parser = DefaultFormulaParser(_BoundedResolver(max_terms), feature_flags={"twosided"})
    tokens = list(parser.get_tokens(text))
    left = list(itertools.takewhile(lambda token: not _is_tilde(token), tokens))
    if not left or len(left) == len(tokens):
        raise ValueError('It needs a response and a ~, as in "y ~ a + b".')
    # formulaic's own search misses the y of center(y), Q("y") and np.log(y).clip(0).
    response_names = {token.token for token in left if token.kind is Token.Kind.NAME}.union(
        *(find_names(token.token) for token in left if token.kind is Token.Kind.PYTHON)
    )
    available = [name for name in column_names if name not in response_names]
    context = {"__formulaic_variables_available__": available}
    parsed = formulaic.Formula(text, _parser=parser, _context=context)
    return _ParsedFormula(list(parsed.lhs), list(parsed.rhs))


def _is_tilde(token: Token) -> bool:
    return token.kind is Token.Kind.OPERATOR and "~" in token.token


class _BoundedResolver(DefaultOperatorResolver):
    """The standard operators, whose products stop at `max_terms`.

    formulaic would form all nᵏ products of `(...)**k` before it removes duplicates.
    """

    def __init__(self, max_terms: int) -> None:
        self.max_terms = max_terms
        super().__init__()

    @property
    def operators(self) -> list[Operator]:
        bounded = {
            ":": self._expand_interaction,
            "*": self._expand_crossing,
            "**": self._expand_power,
            "^": self._expand_power,
        }
        operators = super().operators
        for operator in operators:
            operator._to_terms = bounded.get(operator.symbol, operator._to_terms)
        return operators

    def _expand_interaction(self, left: Iterable[Term], right: Iterable[Term]) -> OrderedSet[Term]:
        products: dict[Term, None] = {}
        for first, second in itertools.product(left, right):
            products[term := first * second] = None
            if len(products) > self.max_terms:
                raise ValueError(
                    f"It expands to more than {self.max_terms:,} terms, such as {term}, and a "
                    f"regression takes at most {self.max_terms:,} coefficients."
                )
        return OrderedSet(products)

    def _expand_crossing(self, left: OrderedSet[Term], right: OrderedSet[Term]) -> OrderedSet[Term]:
        return OrderedSet([*left, *right, *self._expand_interaction(left, right)])

    def _expand_power(self, base: OrderedSet[Term], exponent: OrderedSet[Term]) -> OrderedSet[Term]:
        text = " + ".join(map(str, exponent))
        if not text.isdecimal() or not int(text):
            raise ValueError(f"The exponent of ** must be a positive integer, not {text}.")
        terms = base
        for _ in range(min(int(text), len(base)) - 1):
            terms = self._expand_interaction(terms, base)
        return terms


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A fitted formula, which builds the same columns from new data.

    Attributes:
        row_dependent_factors: the factors that depend on the other rows, such as `x.rank()`.
        window_dependent_factors: the factors whose lags depend on where the data start or end.
    """

    evaluator: FactorEvaluator
    factors: Factors
    expansion: Expansion
    has_intercept: bool
    row_dependent_factors: tuple[str, ...]
    window_dependent_factors: tuple[str, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the columns, without the intercept's."""
        return self.expansion.names

    @property
    def term_widths(self) -> dict[str, int]:
        """The number of columns of each term, in their order and without the intercept."""
        return self.expansion.term_widths

    def build_matrix(self, frame: object) -> HostMatrix:
        """The design of new rows, without the intercept. A row with a missing value has NaN."""
        if factors := self.row_dependent_factors + self.window_dependent_factors:
            raise ValueError(
                f"The term {factors[0]} depends on the other rows of the data, so it cannot be "
                "evaluated on new rows. Add it to the data as a column before the fit, or use a "
                "stateful transform such as scale(x). For the fitted rows, omit X."
            )
        variables = Variables(frame, {})
        for name in self.evaluator.column_names:
            if name not in variables.names:
                raise ValueError(f"X has no column {name!r}, which the formula reads.")
        rows = _find_complete_rows(self.evaluator, variables)
        parts = [(rows, self.build_rows(variables, rows, EvaluationOptions()))] if len(rows) else []
        return merge_rows(parts, (variables.row_count, len(self.names)), self.expansion.is_sparse)

    def build_rows(
        self, variables: Variables, rows: np.ndarray, options: EvaluationOptions
    ) -> HostMatrix:
        results, is_invalid = self.evaluator.evaluate_factors(variables, rows, options)
        values, is_null = encode_factors(self.factors, results, options)
        return self.expansion.build_matrix(values, is_invalid | is_null)


def _find_complete_rows(evaluator: FactorEvaluator, variables: Variables) -> np.ndarray:
    is_null = np.zeros(variables.row_count, bool)
    return np.flatnonzero(~np.any([is_null, *evaluator.find_nulls(variables).values()], axis=0))


def _select_rows(
    evaluator: FactorEvaluator, variables: Variables, row_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the complete rows that are in `row_mask`, and of all complete rows."""
    if not len(complete := _find_complete_rows(evaluator, variables)):
        raise ValueError(f"No row has a value in each of the columns {evaluator.column_names}.")
    # A fit to no rows has a status, and so it still needs its columns.
    counted = complete[row_mask[complete]]
    return counted if len(counted) else complete, complete


def _fit_formula(
    terms: list[Term],
    evaluator: FactorEvaluator,
    variables: Variables,
    row_mask: np.ndarray,
    max_width: int,
) -> tuple[Formula, HostMatrix]:
    """The formula as fitted to the complete rows in `row_mask`, and the matrix of all rows.

    Another row is NaN if it has a null, a new level, or a value that a transform rejects; or if a
    factor is row-dependent.
    """
    (rows, complete), options = (
        _select_rows(evaluator, variables, row_mask),
        EvaluationOptions(max_width),
    )
    results = evaluator.evaluate_factors(variables, rows, options)[0]
    factors = {text: fit_factor(values, text, max_width) for text, values in results.items()}
    _check_width(terms, factors, max_width)
    values, is_null = encode_factors(factors, results, options)
    expansion = plan_expansion(terms, factors, values, len(rows))
    parts = [(rows, expansion.build_matrix(values, np.broadcast_to(is_null, len(rows))))]
    formula = Formula(
        evaluator,
        factors,
        expansion,
        any(term.degree == 0 for term in terms),
        evaluator.find_row_dependent_factors(variables, rows, results),
        evaluator.find_window_dependent_factors(variables, rows, results),
    )
    if len(rows) < len(complete) and not formula.row_dependent_factors:
        others, options = complete[~row_mask[complete]], EvaluationOptions(is_lenient=True)
        # These may hold anything, so an error in them only costs their predictions.
        with contextlib.suppress(TypeError, ValueError):
            parts.append((others, formula.build_rows(variables, others, options)))
    shape = (variables.row_count, len(formula.names))
    return formula, merge_rows(parts, shape, expansion.is_sparse)


def _check_width(terms: list[Term], factors: Factors, max_width: int) -> None:
    """Count the columns of the full-rank expansion, without building any."""
    spanned: set[frozenset[str]] = set()
    widths = dict.fromkeys(terms, 0)
    total = 0
    for term in terms:
        parts = {f.expr: factors[f.expr] for f in term.factors if f.expr in factors}
        # With its margins, a term spans every combination of its factors' columns.
        widths[term] = math.prod(part.width for part in parts.values())
        required = [text for text, part in parts.items() if not part.spans_intercept]
        optional = [[(text,), ()] for text, part in parts.items() if part.spans_intercept]
        for choice in itertools.product(*optional) if widths[term] <= max_width else ():
            if (subset := frozenset(required).union(*choice)) not in spanned:
                spanned.add(subset)
                total += math.prod(parts[t].width - parts[t].spans_intercept for t in subset)
        if (count := max(total, widths[term])) > max_width:
            widest = max(widths, key=widths.__getitem__)
            raise ValueError(
                f"It has at least {count:,} columns, but the regression has room for "
                f"{max_width:,} coefficients. Its widest term is {widest}, with "
                f"{widths[widest]:,}. Leave out terms, or merge levels."
            )
