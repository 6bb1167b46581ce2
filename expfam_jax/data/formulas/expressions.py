"""The Python code of a formula's factors, rewritten into an `Expression` and evaluated on rows.

formulaic's own evaluation keeps each column's dtype, so that products overflow, and it loses the
state of a transform that one expression calls twice.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from .columns import Column, Variables, is_scalar, take_rows

# A sum or difference of two integers below this cannot overflow int64.
_MAX_EXACT_INTEGER = 2**62
# The arguments of built-in transforms that set their number of columns.
_WIDTH_ARGUMENTS = ("degree", "df", "knots", "levels")
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_BITWISE = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.LShift, ast.RShift)
_MULTIPLICATIVE = (ast.Mult, ast.Div, ast.Pow, ast.MatMult)
# These read neighbouring rows, whether or not those count in the fit.
_LAG_METHODS = frozenset({"shift", "diff", "pct_change", "rolling"})
# The arguments of these are tables, even if one is as long as the data.
_LOOKUP_METHODS = frozenset({"isin", "map", "replace"})


@dataclasses.dataclass(frozen=True)
class CategoricalCall:
    """The arguments of `C(...)`. The levels are counted before formulaic expands them."""

    data: pd.Series
    contrasts: object = None
    levels: Iterable[Hashable] | None = dataclasses.field(default=None, kw_only=True)
    spans_intercept: bool = dataclasses.field(default=True, kw_only=True)


# formulaic's exp10 is x¹⁰.
FUNCTIONS = TRANSFORMS | {"C": CategoricalCall, "exp10": functools.partial(np.power, 10.0)}


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    max_width: float = math.inf  # The most columns that a transform may return.
    is_lenient: bool = False  # Whether a value outside a spline's bounds gives NaN.


@dataclasses.dataclass(frozen=True)
class Expression:
    """A factor's rewritten code, and what each alias in it stands for."""

    text: str
    code: str
    columns: dict[str, str]
    label_aliases: frozenset[str]  # The aliases of the columns that are read as `C(column)`.
    constants: dict[str, object]
    lags: dict[str, Expression]  # These are evaluated on all rows.
    constant_names: dict[str, str]  # The text by which the formula names each of `constants`.
    # By call: a transform's state, or the result of a reduction such as `x.mean()`.
    state: dict[int, object] = dataclasses.field(default_factory=dict)

    @property
    def column_names(self) -> list[str]:
        lagged = (name for lag in self.lags.values() for name in lag.column_names)
        return [*self.columns.values(), *lagged]

    def evaluate_lags(self, variables: Variables) -> dict[str, Column]:
        """The value of each lag, on all rows."""
        rows, results = np.arange(variables.row_count), {}
        for alias, lag in self.lags.items():
            values = {key: take_rows(variables[name], rows) for key, name in lag.columns.items()}
            results[alias] = lag.evaluate_code(
                values | lag.evaluate_lags(variables), EvaluationOptions()
            )
        return results

    def evaluate_code(self, values: Mapping[str, Column], options: EvaluationOptions) -> Any:
        """`values` has each column and lag, by alias. The first evaluation sets `state`."""
        call = functools.partial(self._call_function, options)
        namespace = {**FUNCTIONS, **_HELPERS, "_call": call, **self.constants, **values}
        try:
            # A NaN or an infinity in a row that counts is reported with its index later.
            with np.errstate(all="ignore"):
                return eval(self.code, namespace)
        except Exception as error:
            raise ValueError(f"{self.text} raised {type(error).__name__}: {error}") from error

    def _call_function(
        self,
        options: EvaluationOptions,
        key: int | None,
        is_exact: bool,
        function: Callable[..., object],
        /,
        *arguments: object,
        **keywords: object,
    ) -> object:
        convert = _choose_conversion(function, is_exact)
        arguments = tuple(map(convert, arguments))
        keywords = {name: convert(value) for name, value in keywords.items()}
        if any(function is transform for transform in _WIDE_TRANSFORMS):
            settings = inspect.signature(function).bind_partial(*arguments, **keywords).arguments
            _check_transform_width(settings, options.max_width)
        if options.is_lenient and function is FUNCTIONS["bs"]:
            keywords.setdefault("extrapolation", "na")
        if key is None:
            return function(*arguments, **keywords)
        if getattr(function, "__is_stateful_transform__", False):
            return function(*arguments, _state=self.state.setdefault(key, {}), **keywords)
        if key in self.state:
            return self.state[key]
        result = function(*arguments, **keywords)
        if is_scalar(result) and function not in (len, np.size):
            self.state[key] = result
        return result


_WIDE_TRANSFORMS = [FUNCTIONS[name] for name in ("C", "bs", "cc", "cr", "hashed", "poly")]


def _check_transform_width(settings: Mapping[str, Any], max_width: float) -> None:
    for name in _WIDTH_ARGUMENTS:
        value = settings.get(name)
        if (width := len(value) if isinstance(value, Sized) else value or 0) > max_width:
            raise ValueError(
                f"{name} asks for {width:,.0f} columns, but the regression has room for "
                f"{max_width:,} coefficients."
            )


def _get_kind(value: object) -> str:
    """The dtype's kind for an array with at least one axis, and otherwise that of an object."""
    return value.dtype.kind if isinstance(value, pd.Series | np.ndarray) and value.ndim else "O"


def _cast_array(value: Any, dtype: type) -> object:
    return value if value.dtype == dtype else value.astype(dtype)


def _cast_to_wide(value: object) -> object:
    """Cast integers to int64, and floats to float64."""
    if isinstance(value, pd.DataFrame):
        return value.apply(_cast_to_wide)
    if (kind := _get_kind(value)) in "iu":
        is_small = np.all(np.abs(np.asarray(value, float)) < _MAX_EXACT_INTEGER)
        return _cast_array(value, np.int64 if is_small else np.float64)
    return _cast_array(value, np.float64) if kind == "f" else value


def _as_number(value: object) -> object:
    """Booleans become integers too, since NumPy adds them by a logical or."""
    return _cast_array(value, np.int64) if _get_kind(value) == "b" else _cast_to_wide(value)


def _as_real(value: object) -> object:
    return _cast_array(value, np.float64) if _get_kind(value) in "biuf" else _cast_to_wide(value)


def _as_argument(value: object) -> object:
    """Booleans stay, since a function may use them as a mask."""
    return value if _get_kind(value) == "b" else _as_real(value)


def _choose_conversion(function: object, is_exact: bool) -> Callable[[object], object]:
    if function is CategoricalCall:
        return lambda value: value
    if is_exact:
        return _cast_to_wide
    if isinstance(function, np.ufunc):
        return _as_real if any(loop.startswith("d") for loop in function.types) else _cast_to_wide
    return _as_argument


_HELPERS = {
    helper.__name__: helper for helper in (_cast_to_wide, _as_number, _as_real, _as_argument)
}


def _parse_code(code: str) -> ast.expr:
    """A name in backticks becomes `Q("name")`."""
    code = _QUOTED.sub(lambda match: match[1] or f" Q({match[2]!r}) ", code)
    return ast.parse(code.strip(), mode="eval").body


def _get_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            return name
    return None


def find_names(code: str) -> set[str]:
    """Every name that the code reads as a value, quoted or not."""
    nodes = list(ast.walk(_parse_code(code)))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {name for node in nodes if node not in functions and (name := _get_name(node))}


def compile_name(name: str, variables: Variables) -> Expression:
    return _compile_tree(name, ast.Call(ast.Name("Q"), [ast.Constant(name)]), variables)


def compile_code(code: str, variables: Variables) -> Expression:
    return _compile_tree(code, _parse_code(code), variables)


def _compile_tree(text: str, tree: ast.expr, variables: Variables) -> Expression:
    compiler = _Compiler(tree, variables)
    return compiler.build_expression(text, compiler.transform_node(tree))


class _Compiler:
    """Replaces names by aliases, and wraps operands and calls in the functions in `_HELPERS`."""

    def __init__(self, tree: ast.expr, variables: Variables) -> None:
        self.variables = variables
        self.columns: dict[str, str] = {}
        self.constants: dict[str, object] = {}
        self.constant_names: dict[str, str] = {}
        self.lags: dict[str, Expression] = {}
        self.label_aliases: set[str] = set()
        self.local_names = {
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.arg)
            or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        self.call_count = 0

    def build_expression(self, text: str, tree: ast.expr) -> Expression:
        tables = self.constants, self.lags, self.constant_names
        labels = frozenset(self.label_aliases)
        return Expression(text, ast.unparse(tree), self.columns, labels, *tables)

    def transform_node(self, node: Any, is_exact: bool = False, is_table: bool = False) -> Any:
        """Integers stay integers where `is_exact`: in levels, indices and bit operations.

        Where `is_table`, a vector from the caller's scope is not one value for each row.
        """
        if (reference := self._transform_reference(node, is_table)) is not None:
            return reference
        match node:
            case ast.Call():
                return self._transform_call(node, is_exact, is_table)
            case ast.BinOp(left, operator, right):
                is_bitwise = isinstance(operator, _BITWISE)
                is_real = isinstance(operator, _MULTIPLICATIVE) and not is_exact
                helper = "_cast_to_wide" if is_bitwise else "_as_real" if is_real else "_as_number"
                left, right = (
                    _wrap_in_call(
                        helper, self.transform_node(side, is_exact or is_bitwise, is_table)
                    )
                    for side in (left, right)
                )
                return ast.BinOp(left, operator, right)
            case ast.UnaryOp(ast.USub() as operator, operand):
                operand = self.transform_node(operand, is_exact, is_table)
                return ast.UnaryOp(operator, _wrap_in_call("_as_number", operand))
            case ast.Subscript(value, index):
                is_lookup = is_table or self._uses_column(index)
                return ast.Subscript(
                    self.transform_node(value, is_exact, is_lookup),
                    self.transform_node(index, True, is_table),
                )
            case ast.Lambda():
                is_table = True
        for field, child in ast.iter_fields(node):
            if isinstance(child, ast.AST):
                setattr(node, field, self.transform_node(child, is_exact, is_table))
            elif isinstance(child, list):
                setattr(
                    node, field, [c and self.transform_node(c, is_exact, is_table) for c in child]
                )
        return node

    def _uses_local(self, node: ast.AST) -> bool:
        """Whether it names a variable of a lambda or a comprehension."""
        return any(_get_name(part) in self.local_names for part in ast.walk(node))

    def _uses_column(self, node: ast.AST) -> bool:
        is_read = any(_get_name(part) in self.variables.names for part in ast.walk(node))
        return is_read or self._uses_local(node)

    def _transform_reference(self, node: ast.AST, is_table: bool) -> ast.expr | None:
        """The alias of a column, or of a scope variable with its attributes and subscripts."""
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        name, scope = _get_name(root), self.variables.scope
        if name is None or name in self.local_names:
            return None
        if name in self.variables.names:
            return self._add_column(name) if node is root else None
        if name not in scope or name in FUNCTIONS:
            if isinstance(root, ast.Name) and (name in FUNCTIONS or hasattr(builtins, name)):
                return None
            raise ValueError(f"The data have no column {name!r}.")
        if self._uses_column(node):
            return None
        text = name if node is root else ast.unparse(node)
        value = scope[name] if node is root else _evaluate_reference(text, scope)
        if not is_table and self.variables.add_vector(text, value):
            return self._add_column(text)
        if not is_table and isinstance(node, ast.Attribute) and callable(value):
            owner = _evaluate_reference(ast.unparse(node.value), scope)
            if self.variables.is_vector(owner):
                return None
        return self._add_constant(text, value)

    def _add_column(self, name: str) -> ast.Name:
        return self._add_alias(self.columns, name)

    def _add_constant(self, name: str, value: object) -> ast.Name:
        alias = self._add_alias(self.constants, value)
        self.constant_names[alias.id] = name
        return alias

    def _add_alias[T](self, table: dict[str, T], value: T) -> ast.Name:
        alias = f"_v{len(self.columns) + len(self.constants) + len(self.lags)}"
        table[alias] = value
        return ast.Name(alias)

    def _transform_call(self, node: ast.Call, is_exact: bool, is_table: bool) -> ast.expr:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        chain = {part.attr for part in ast.walk(node.func) if isinstance(part, ast.Attribute)}
        if (name == "lag" or chain & _LAG_METHODS) and not self._uses_local(node):
            compiler, text = _Compiler(node, self.variables), ast.unparse(node)
            lag = compiler.build_expression(text, compiler._wrap_call(node, is_exact, False))
            return self._add_alias(self.lags, lag)
        is_exact = is_exact or name in ("C", "hashed") or method == "astype"
        return self._wrap_call(node, is_exact, is_table)

    def _wrap_call(self, node: ast.Call, is_exact: bool, is_table: bool) -> ast.expr:
        is_local = self._uses_local(node)
        column_count = len(self.columns) + len(self.lags)
        name = node.func.id if isinstance(node.func, ast.Name) else None
        is_lookup = isinstance(node.func, ast.Attribute) and node.func.attr in _LOOKUP_METHODS
        function = self._transform_function(node.func, is_exact, is_table)
        # A built-in transform takes its data first, and then its settings.
        has_settings = is_table or is_lookup or name in FUNCTIONS
        arguments = [
            self.transform_node(
                argument, is_exact, has_settings if index else is_table or is_lookup
            )
            for index, argument in enumerate(node.args)
        ]
        keywords = [
            self.transform_node(keyword, is_exact, has_settings) for keyword in node.keywords
        ]
        if name == "C" and arguments and isinstance(arguments[0], ast.Name):
            self.label_aliases.add(arguments[0].id)
        # A call that runs many times, as in a lambda, or that reads no rows, has no state.
        has_state = not is_local and len(self.columns) + len(self.lags) > column_count
        self.call_count += 1
        header = [ast.Constant(self.call_count if has_state else None), ast.Constant(is_exact)]
        return ast.Call(ast.Name("_call"), [*header, function, *arguments], keywords)

    def _transform_function(self, node: ast.expr, is_exact: bool, is_table: bool) -> ast.expr:
        """A column is never a function, so it does not hide one of the same name."""
        if isinstance(node, ast.Name) and node.id not in self.local_names:
            if node.id not in FUNCTIONS and callable(self.variables.scope.get(node.id)):
                return self._add_constant(node.id, self.variables.scope[node.id])
            if node.id in FUNCTIONS or hasattr(builtins, node.id):
                return node
            hint = " Pass an offset as offset=." if node.id == "offset" else ""
            raise ValueError(f"There is no function {node.id!r}.{hint}")
        function = self.transform_node(node, is_exact, is_table)
        if isinstance(function, ast.Attribute) and not is_exact:
            function.value = _wrap_in_call("_as_argument", function.value)
        return function


def _wrap_in_call(helper: str, node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(helper), [node])


def _evaluate_reference(code: str, scope: Mapping[str, object]) -> object:
    return eval(code, {}, scope)
