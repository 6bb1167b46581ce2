"""Replacing a scalar program by the piecewise rational function that it equals, if there is one.

A derivative of A at the η of named parameters takes exponentials of logarithms, with guards
against overflow and cancellation. In exact arithmetic those often reduce to a formula such as
p(1 − p). The program is evaluated symbolically on a box of its inputs, and the box is split
wherever a comparison changes. The formula is used only if no sum in it can cancel.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.jaxprs import evaluate_jaxpr, trace_function
from ..backend.precision import FLOAT64
from ..backend.primitives import create_elementwise_primitive
from ..backend.scalar_graph import Node, build_graph, create_constants
from ..backend.trees import stop_gradient_unless
from .rational import ONE, ZERO, Polynomial, Rational, UnsupportedFormError, find_root

# The ends of an open interval; or one point, if they are equal.
type Range = tuple[float, float]
# A constant of at least this magnitude stands for infinity.
_MIN_INFINITE = 1e290
_MAX_SPLIT_DEPTH = 4


def _cancellation_flag(flag: Array) -> Array:
    return flag


# Marks a condition under which a program repeats a computation more accurately. It is false in
# exact arithmetic.
mark_cancellation = create_elementwise_primitive(_cancellation_flag).bind


@dataclasses.dataclass(frozen=True)
class _Log:
    """The logarithm of a positive `argument` other than 1."""

    argument: Rational


# A float is infinite or NaN. A Boolean is `ZERO` or `ONE`.
type _Value = Rational | _Log | float


@dataclasses.dataclass(frozen=True)
class _Piecewise:
    """The formulas for the input at `index` below `point`, at it, and above it."""

    index: int
    point: float
    pieces: tuple[_Formula, ...]


type _Formula = Rational | float | _Piecewise


class _UndecidedSignError(Exception):
    """A sign changes inside the box. The arguments are the input's index and the point."""


def _from_number(number: float) -> Rational | float:
    if math.isnan(number):
        return math.nan  # One object, so that a tuple compares it as equal.
    is_finite = abs(number) < _MIN_INFINITE
    return Rational(Fraction(float(number))) if is_finite else math.copysign(math.inf, number)


def _to_number(value: _Value) -> float:
    if isinstance(value, _Log):
        return math.log(_to_number(value.argument))
    if isinstance(value, Rational) and value.powers:
        raise UnsupportedFormError
    return value if isinstance(value, float) else float(value.coefficient)


def _to_rational(value: _Value) -> Rational:
    return value if isinstance(value, Rational) else Rational(Fraction(_to_number(value)))


def _create_log(argument: Rational) -> _Value:
    return ZERO if argument == ONE else _Log(argument)


def _find_factor_sign(factor: Polynomial, box: Sequence[Range]) -> int:
    if (root := find_root(factor)) is None:
        # Only a sum of positive terms is certain to have one sign, and not to cancel.
        if all(c > 0 and all(box[i][0] >= 0 < box[i][1] for i in m) for m, c in factor):
            return 1
        raise UnsupportedFormError
    (low, high), point = box[root[0]], float(root[1])
    if low < point < high:
        raise _UndecidedSignError(root[0], point)
    return (high > point) - (low < point)


class _Interpreter:
    """Evaluates nodes exactly on one box. It visits only the branches that are taken."""

    def __init__(self, box: Sequence[Range]) -> None:
        self.box = box
        self.evaluate_node = functools.cache(self._evaluate_node)

    def _evaluate_node(self, node: Node) -> _Value:
        name, operands = node.name, node.operands
        if name == "input":
            return Rational.create_variable(int(node.value))
        if name in ("constant", "cancellation_flag"):
            return _from_number(node.value)
        if name == "select_n":
            return self.evaluate_node(
                operands[1 + int(_to_number(self.evaluate_node(operands[0])))]
            )
        if name in ("and", "or") and node.params.get("result_dtype", bool) == np.dtype(bool):
            first = self.evaluate_node(operands[0])
            return self.evaluate_node(operands[1]) if (first == ONE) == (name == "and") else first
        values = [*map(self.evaluate_node, operands)]
        if name in _COMPARISONS:
            return ONE if _COMPARISONS[name](self._compare_values(*values), 0) else ZERO
        dtype = np.dtype(node.params.get("result_dtype", float))
        if dtype != FLOAT64 and not (dtype.kind == "i" and name in ("add", "sub", "mul", "neg")):
            return self._apply_discrete(name, *values)
        return self._apply_operation(name, values, node.params)

    def _apply_discrete(self, name: str, value: _Value, *_: _Value) -> _Value:
        if name == "is_finite":
            return ZERO if isinstance(value, float) else ONE
        if name not in ("not", "convert_element_type") or value not in (ZERO, ONE):
            raise UnsupportedFormError
        return ONE if (value == ONE) != (name == "not") else ZERO

    def _apply_operation(self, name: str, values: list[_Value], params: Any) -> _Value:
        add, multiply, invert = self._add_values, self._multiply_values, self._invert_value
        operation: tuple[Any, ...] = name, *values
        match operation:
            case "convert_element_type" | "copy" | "store", x:
                return x
            case "add" | "add_any", x, y:
                return add(x, y)
            case "sub", x, y:
                return add(x, multiply(y, -ONE))
            case "neg", x:
                return multiply(x, -ONE)
            case "mul", x, y:
                return multiply(x, y)
            case "div", x, y:
                return multiply(x, invert(y))
            case "integer_pow" | "square", x:
                power = params.get("y", 2)
                factors: list[_Value] = [ONE, *[x if power > 0 else invert(x)] * abs(power)]
                return functools.reduce(multiply, factors)
            case "sign", x:
                return _from_number(self._find_sign(x))
            case "abs", x:
                return multiply(x, _from_number(self._find_sign(x)))
            case "min" | "max", x, y:
                order = self._compare_values(x, y)
                return math.nan if math.isnan(order) else x if (order < 0) == (name == "min") else y
            case "log", x:
                return self._compute_log(x)
            case "log1p", x:
                return self._compute_log(add(x, ONE))
            case "exp", _Log(argument):
                return argument
            case "expm1", x:
                is_log = isinstance(x, _Log)
                return add(x.argument, -ONE) if is_log else _apply_to_number(np.expm1, x)
            case "odds", _Log(argument):
                return multiply(argument, invert(ONE + -argument))
            case "logistic", _Log(argument):
                return multiply(argument, invert(ONE + argument))
            case "sine", x:
                quarters = params.get("quarters", 0)
                value = _apply_to_number(np.cos if quarters % 2 else np.sin, x)
                return multiply(value, -ONE) if quarters // 2 % 2 else value
            case "exp" | "round" | "sqrt" | "sin" | "cos", x:
                return _apply_to_number(getattr(np, name), x)
        raise UnsupportedFormError

    def _find_sign(self, value: _Value) -> float:
        if isinstance(value, float):
            return float(np.sign(value))
        if isinstance(value, _Log):
            return self._find_sign(value.argument + -ONE)
        signs = (_find_factor_sign(f, self.box) ** k for f, k in value.powers.items())
        return math.prod(signs, start=(value.coefficient > 0) - (value.coefficient < 0))

    def _compare_values(self, x: _Value, y: _Value) -> float:
        """Return the sign of x − y, or NaN if they are unordered."""
        if isinstance(x, float) and x == y:
            return 0
        return self._find_sign(self._add_values(x, self._multiply_values(y, -ONE)))

    def _add_values(self, x: _Value, y: _Value) -> _Value:
        if specials := [value for value in (x, y) if isinstance(value, float)]:
            return _from_number(sum(specials))
        if ZERO in (x, y):
            return y if x == ZERO else x
        if isinstance(x, _Log) and isinstance(y, _Log):
            return _create_log(x.argument * y.argument)
        return _to_rational(x) + _to_rational(y)

    def _multiply_values(self, x: _Value, y: _Value) -> _Value:
        if x is math.nan or y is math.nan:
            return math.nan
        if isinstance(x, float) or isinstance(y, float):
            return _from_number(self._find_sign(x) * self._find_sign(y) * math.inf)
        for log, scale in ((x, y), (y, x)):
            is_constant = isinstance(scale, Rational) and not scale.powers
            if isinstance(log, _Log) and is_constant and _to_number(scale).is_integer():
                return _create_log(log.argument ** int(_to_number(scale)))
        return _to_rational(x) * _to_rational(y)

    def _invert_value(self, x: _Value) -> _Value:
        # Division by zero raises, since the sign of a zero is not known.
        return _from_number(1 / x) if isinstance(x, float) else _to_rational(x) ** -1

    def _compute_log(self, x: _Value) -> _Value:
        if not (sign := self._find_sign(x)) > 0:
            return -math.inf if sign == 0 else math.nan
        return x if isinstance(x, float) else _create_log(_to_rational(x))


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _apply_to_number(function: Callable[[float], float], x: _Value) -> _Value:
    with np.errstate(all="ignore"):
        return _from_number(function(_to_number(x)))


def _derive_formula(output: Node, box: Sequence[Range], depth: int = 0) -> _Formula:
    try:
        if isinstance(value := _Interpreter(box).evaluate_node(output), float):
            return value
        formula = _to_rational(value)
        for factor, power in formula.powers.items():
            if (power < 0 or find_root(factor) is None) and not _find_factor_sign(factor, box):
                raise UnsupportedFormError
        return formula
    except _UndecidedSignError as error:
        index, point = error.args
    if depth == _MAX_SPLIT_DEPTH:
        raise UnsupportedFormError
    low, high = box[index]
    pieces = tuple(
        _derive_formula(output, [*box[:index], part, *box[index + 1 :]], depth + 1)
        for part in ((low, point), (point, point), (point, high))
    )
    return pieces[0] if pieces.count(pieces[0]) == 3 else _Piecewise(index, point, pieces)


def _evaluate_formula(formula: _Formula, inputs: Sequence[Array], box: Sequence[Range]) -> Array:
    if isinstance(formula, float):
        return jnp.asarray(formula)
    if isinstance(formula, Rational):
        # At the upper end of its range, x − 1 would give a zero of the wrong sign.
        roots = {factor: root for factor in formula.powers if (root := find_root(factor))}
        return formula.evaluate_at(inputs, [f for f, (i, r) in roots.items() if r >= box[i][1]])

    def select_piece(is_used: Array, piece: _Formula, otherwise: Array) -> Array:
        value = _evaluate_formula(piece, stop_gradient_unless(is_used, inputs), box)
        return jnp.where(is_used, value, otherwise)

    x, point, (below, at, above) = inputs[formula.index], formula.point, formula.pieces
    # A NaN piece equals another only by identity.
    joins_below, joins_above = (at is piece or at == piece for piece in (below, above))
    is_below = x <= point if joins_below else x < point
    is_above = x >= point if joins_above else x > point
    value = select_piece(is_below, below, select_piece(is_above, above, jnp.zeros(())))
    return value if joins_below or joins_above else select_piece(x == point, at, value)


def call_simplified(
    function: Callable[..., Array], inputs: Sequence[Array], ranges: Sequence[Range]
) -> Array:
    """Compute the scalar `function(*inputs)`, by a rational formula if it reduces to one.

    Each scalar input lies in its range. At an end of that range, a formula gives the limit.
    """
    program, captured, _ = trace_function(function, *inputs)
    variables = [np.array(Node("input", value=index)) for index in range(len(inputs))]
    (output,) = build_graph(program, [*map(create_constants, captured), *variables])
    try:
        formula = _derive_formula(output.item(), ranges)
        return _evaluate_formula(formula, [x.astype(float) for x in inputs], ranges)
    except UnsupportedFormError, ArithmeticError, RecursionError:
        return evaluate_jaxpr(program, captured, inputs)[0]
