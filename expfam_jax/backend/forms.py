"""Classifying a traced function as affine, logarithmic, exponential or a power.

The expectation of such a function is a derivative or a difference of the log-partition function.
"""

import enum
from collections.abc import Callable

import jax
from jax import Array

from .jaxprs import Jaxpr, JaxprEqn, Literal, Var, walk_equations


class Form(enum.Flag):
    AFFINE = enum.auto()  # a + b·y
    LOGARITHMIC = enum.auto()  # a + b·log y
    EXPONENTIAL = enum.auto()  # a·exp(b·y)
    POWER = enum.auto()  # a·yᵇ


_SUMS, _PRODUCTS = Form.AFFINE | Form.LOGARITHMIC, Form.EXPONENTIAL | Form.POWER
_CONSTANT, _OTHER = _SUMS | _PRODUCTS, Form(0)
_LAYOUT_CHANGES = {
    "neg",
    "copy",
    "copy_p",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "transpose",
}
_POWERS = {"integer_pow", "square", "sqrt", "rsqrt", "cbrt", "abs"}
_ELEMENTWISE = _POWERS | {
    *("add", "sub", "mul", "div", "neg", "pow", "convert_element_type"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sinh", "asinh"),
}
_SATURATING = {
    *("exp", "exp2", "expm1", "pow", "sinh", "cosh"),
    *("logistic", "tanh", "erf", "erfc", "atan"),
}


def classify_form(function: Callable[[Array], Array], y: Array) -> Form:
    """Return every form that `function` certainly has, on arguments with the type of `y`."""
    return _classify_outputs(jax.make_jaxpr(function)(y), [Form.AFFINE | Form.POWER])[0]


def is_elementwise(function: Callable[[Array], Array], y: Array) -> bool:
    """Whether each entry of the result certainly depends on that entry of y alone."""
    names = {equation.primitive.name for equation in walk_equations(jax.make_jaxpr(function)(y))}
    return names <= {"jit", *_ELEMENTWISE}


def can_saturate(function: Callable[[Array], Array], y: Array) -> bool:
    """Whether `function` may overflow, underflow or round to a limit at a y within 1e±150."""
    return any(
        equation.primitive.name in _SATURATING
        or (equation.primitive.name == "integer_pow" and abs(equation.params["y"]) > 2)
        for equation in walk_equations(jax.make_jaxpr(function)(y))
    )


def _classify_outputs(program: Jaxpr, inputs: list[Form]) -> list[Form]:
    forms = dict(zip(program.invars, inputs, strict=True))

    def get_form(variable: Var | Literal) -> Form:
        return _CONSTANT if isinstance(variable, Literal) else forms.get(variable, _CONSTANT)

    for equation in program.eqns:
        operands = [get_form(variable) for variable in equation.invars]
        if all(form == _CONSTANT for form in operands):
            continue
        if equation.primitive.name == "jit":
            results = _classify_outputs(equation.params["jaxpr"], operands)
        else:
            results = [_classify_equation(equation, operands[0], operands[-1])] * len(
                equation.outvars
            )
        forms.update(zip(equation.outvars, results, strict=True))
    return [get_form(variable) for variable in program.outvars]


def _classify_equation(equation: JaxprEqn, first: Form, last: Form) -> Form:
    name, shared = equation.primitive.name, first & last
    if name == "convert_element_type":
        return first if equation.params["new_dtype"].kind == "f" else _OTHER
    if name in _LAYOUT_CHANGES or (name == "mul" and _CONSTANT in (first, last)):
        return shared
    if name in ("add", "sub", "add_any", "reduce_sum"):
        return shared & _SUMS
    if name == "dot_general" and _CONSTANT in (first, last):
        return shared & _SUMS
    if name == "div" and last == _CONSTANT:
        return first
    if name in (*_POWERS, "mul", "div") or (name == "pow" and last == _CONSTANT):
        return shared & _PRODUCTS
    pairs = {Form.AFFINE: Form.EXPONENTIAL, Form.LOGARITHMIC: Form.POWER}
    if name in ("exp", "exp2") or (name == "pow" and first == _CONSTANT):
        return Form(sum(after.value for before, after in pairs.items() if before in last))
    if name == "log":
        return Form(sum(before.value for before, after in pairs.items() if after in first))
    return _OTHER
