"""Differences of a scalar function, for cases where subtracting its values would cancel.

`compute_forward_differences` differences a traced program term by term. `compute_increment`
integrates the derivative of any smooth function.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..backend import jaxprs
from ..backend.branches import compute_if_any
from ..backend.jaxprs import Jaxpr, JaxprEqn, Literal, Var, get_type
from ..backend.precision import EPSILON
from ..backend.primitives import substitute_primitives
from ..backend.trees import Tree, select_tree
from .elementary import SIGMOIDS, log1p
from .implicit import evaluate_with_slope
from .quadrature import build_gauss_rule
from .special import log_rising

_LAYOUT_PRIMITIVES = {
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "rev", "slice", "split"),
    *("squeeze", "transpose", "unstack"),
}
_SUM_PRIMITIVES = {"add", "add_any", "neg", "sub"}
_LINEAR_PRIMITIVES = {"concatenate", "cumsum", "pad", "reduce_sum", "select_n", "stack"}
# Enough nodes for a slope that changes by a factor of e¹⁰⁰ along the step.
_INCREMENT_NODE_COUNT = 32


class ForwardDifferences(NamedTuple):
    """How f changes from 0 to 1 to 2. A field that needs a point outside f's domain is NaN."""

    first: Array  # f(1) − f(0).
    # exp(first) is ratio · exp(exponent), which may need no transcendental function.
    ratio: Array
    exponent: Array
    excess: Array  # exp(f(2) − 2f(1) + f(0)) − 1.
    size: Array  # The magnitude of the terms that cancel in `excess`.


class _Quadratic(NamedTuple):
    """The coefficients of t and t² in a value that depends on the argument t."""

    slope: Array
    quadratic: Array | None = None


class _Unsupported(NamedTuple):
    """Any other dependence on t."""


# None marks a constant.
type _Change = ForwardDifferences | _Quadratic | _Unsupported | None


def compute_forward_differences(
    function: Callable[[Array], Array], has_fixed_slopes: bool = False
) -> ForwardDifferences | None:
    """The differences, or None if `function` does not have the supported form.

    That is a quadratic, plus multiples of the log and the log-gamma of linear functions. With
    `has_fixed_slopes`, the result has no derivative in the slopes of log-gamma's arguments.
    """
    zero = jnp.zeros(())
    program, captured, _ = jaxprs.trace_function(function, zero)
    changes: list[_Change] = [*[None] * len(captured), _Quadratic(zero + 1)]
    (result,) = _transform_program(program, [*captured, zero], changes, has_fixed_slopes)
    return None if isinstance(result, _Unsupported) else _to_differences(result)


def _transform_program(
    program: Jaxpr, inputs: list[Array], changes: list[_Change], has_fixed_slopes: bool
) -> list[_Change]:
    """The change in each output, from the `changes` in the `inputs`."""
    variables = [v for equation in program.eqns for v in jaxprs.list_results(equation)]
    results = jaxprs.evaluate_jaxpr(program.replace(outvars=variables), inputs, ())
    values = dict(zip([*program.invars, *variables], [*inputs, *results], strict=True))
    variable_changes = dict(zip(program.invars, changes, strict=True))

    def get_change(variable: Var | Literal) -> _Change:
        return None if isinstance(variable, Literal) else variable_changes.get(variable)

    for equation in program.eqns:
        changes = [*map(get_change, equation.invars)]
        if all(change is None for change in changes):
            continue
        inputs = jaxprs.read_atoms(equation.invars, values)
        if equation.primitive.name == "jit" and not equation.params["jaxpr"].constvars:
            outputs = _transform_program(
                equation.params["jaxpr"], inputs, changes, has_fixed_slopes
            )
        else:
            outputs = _transform_equation(equation, inputs, changes, has_fixed_slopes)
        for variable, output in zip(equation.outvars, outputs, strict=True):
            broadcast = functools.partial(jnp.broadcast_to, shape=get_type(variable).shape)
            variable_changes[variable] = jax.tree.map(broadcast, output)
    return [*map(get_change, program.outvars)]


def _transform_equation(
    equation: JaxprEqn, inputs: list[Array], changes: list[Tree], has_fixed_slopes: bool
) -> list[_Change]:
    name, first, last, kinds = (
        equation.primitive.name,
        changes[0],
        changes[-1],
        {*map(type, changes)},
    )
    unsupported: list[_Change] = [_Unsupported()] * len(equation.outvars)
    is_float = get_type(equation.outvars[0]).dtype == float
    if _Unsupported in kinds or not is_float or equation.params.get("order"):
        return unsupported
    is_linear = name in _SUM_PRIMITIVES | _LINEAR_PRIMITIVES
    if name in _LAYOUT_PRIMITIVES or (is_linear and ForwardDifferences not in kinds):
        return _apply_to_fields(equation, inputs, changes)
    if name == "mul" and (first is None or last is None):
        return [
            _scale_change(last, inputs[0]) if first is None else _scale_change(first, inputs[1])
        ]
    if name == "div" and last is None:
        return [_scale_change(first, 1 / inputs[1])]
    if name in _SUM_PRIMITIVES:
        parts = [*map(_to_differences, changes)]
        parts[-1] = _to_negative(parts[-1]) if name in ("sub", "neg") else parts[-1]
        return [functools.reduce(_add_differences, parts)]
    if name == "reduce_sum":
        return [_from_logs(*(part.sum(equation.params["axes"]) for part in _to_logs(first)))]
    if not all(c is None or (isinstance(c, _Quadratic) and c.quadratic is None) for c in changes):
        return unsupported
    pairs = zip(inputs, changes, strict=True)
    slopes = [jnp.zeros_like(x) if change is None else change.slope for x, change in pairs]
    if name in ("mul", "square") or (name == "integer_pow" and equation.params["y"] == 2):
        return [_Quadratic(inputs[0] * slopes[-1] + inputs[-1] * slopes[0], slopes[0] * slopes[-1])]
    shift_gamma = _shift_log_gamma_by_unit if has_fixed_slopes else _shift_log_gamma
    if name == "log":
        return [_shift_log(*inputs, *slopes)]
    if name == "log_gamma":
        return [shift_gamma(*inputs, *slopes)]
    if name == "log_beta":
        divisor = _to_negative(shift_gamma(jnp.add(*inputs), jnp.add(*slopes)))
        result = functools.reduce(
            _add_differences, map(shift_gamma, inputs, slopes, strict=True), divisor
        )
        return [_refine_log_beta(result, inputs, slopes) if has_fixed_slopes else result]
    return unsupported


def _apply_to_fields(equation: JaxprEqn, inputs: list[Array], changes: list[Tree]) -> list[_Change]:
    """Apply a linear operation to each field of the `changes`."""
    kind, fields = type(next(c for c in changes if c is not None)), []
    for i in range(len(kind._fields)):
        parts = [None if change is None else change[i] for change in changes]
        if all(part is None for part in parts):
            continue
        parts = [jnp.zeros_like(x) if p is None else p for x, p in zip(inputs, parts, strict=True)]
        if equation.primitive.name == "select_n":
            parts[0] = inputs[0]
        fields.append(jax.tree.leaves(equation.primitive.bind(*parts, **equation.params)))
    return [*map(kind, *fields, strict=True)]


def _to_differences(change: ForwardDifferences | _Quadratic | None) -> ForwardDifferences:
    if isinstance(change, ForwardDifferences):
        return change
    slope, quadratic = change or _Quadratic(jnp.zeros(()))
    if quadratic is None:
        zero = jnp.zeros_like(slope)
        return ForwardDifferences(slope, zero + 1, slope, zero, zero)
    return _from_logs(slope + quadratic, 2 * quadratic, 2 * jnp.abs(quadratic))


def _to_logs(change: ForwardDifferences) -> tuple[Array, Array, Array]:
    """The first difference, the second difference, and the size of the latter's terms."""
    return change.first, log1p(change.excess), change.size / (1 + jnp.abs(change.excess))


def _from_logs(first: Array, second: Array, size: Array) -> ForwardDifferences:
    return ForwardDifferences(first, jnp.ones_like(first), first, jnp.expm1(second), size)


def _scale_change(change: ForwardDifferences | _Quadratic, factor: Array) -> _Change:
    if isinstance(change, _Quadratic):
        return jax.tree.map(lambda a: factor * a, change)
    first, second, size = _to_logs(change)
    return _from_logs(factor * first, factor * second, jnp.abs(factor) * size)


def _to_negative(a: ForwardDifferences) -> ForwardDifferences:
    excess, size = -a.excess / (1 + a.excess), a.size / (1 + a.excess)
    return ForwardDifferences(-a.first, 1 / a.ratio, -a.exponent, excess, size)


def _add_differences(a: ForwardDifferences, b: ForwardDifferences) -> ForwardDifferences:
    excess = a.excess + b.excess + a.excess * b.excess
    return ForwardDifferences(
        a.first + b.first, a.ratio * b.ratio, a.exponent + b.exponent, excess, a.size + b.size
    )


def _require_positive(x: Array) -> Array:
    return jnp.where(x > 0, x, jnp.nan)


def _shift_log(x: Array, step: Array) -> ForwardDifferences:
    middle = _require_positive(x + step)
    excess = jnp.where(x + 2 * step > 0, -((step / middle) ** 2), jnp.nan)
    # An excess near −1 has lost the digits of 1 + excess.
    size = -excess * middle**2 / (x * (x + 2 * step))
    return ForwardDifferences(log1p(step / x), middle / x, jnp.zeros_like(x), excess, size)


def _shift_log_gamma(x: Array, step: Array) -> ForwardDifferences:
    first, second = log_rising(x, step), log_rising(x + step, step)
    return _from_logs(first, second - first, 16 + jnp.abs(first) + jnp.abs(second))


def _shift_log_gamma_by_unit(x: Array, step: Array) -> ForwardDifferences:
    """By Γ(x + 1) = x Γ(x) where `step` is 1, 0 or −1, and by `_shift_log_gamma` elsewhere."""
    is_zero, downward = step == 0, 1 / _require_positive(jnp.where(step < 0, x - 1, 1.0))
    ratio = jnp.where(is_zero, 1.0, jnp.where(step > 0, x, downward))
    excess = jnp.where(is_zero, 0.0, 1 / _require_positive(jnp.where(step < 0, x - 2, x)))
    result = ForwardDifferences(jnp.log(ratio), ratio, jnp.zeros_like(ratio), excess, excess)
    return compute_if_any(~is_zero & (abs(step) != 1), lambda: _shift_log_gamma(x, step), result)


def _refine_log_beta(
    result: ForwardDifferences, inputs: list[Array], slopes: list[Array]
) -> ForwardDifferences:
    """Where only one argument increases, by 1, use a form that allows the other to be tiny."""
    is_unit_step = (slopes[0] * slopes[1] == 0) & (slopes[0] + slopes[1] == 1)
    shifted, constant = select_tree(slopes[0] == 1, inputs, inputs[::-1])
    excess = constant / shifted / (shifted + constant + 1)
    return select_tree(is_unit_step, result._replace(excess=excess, size=excess), result)


def compute_increment(function: Callable[[Array], Array], start: Array, step: Array) -> Array:
    """`function(start + step) − function(start)`, as the integral of the function's slope.

    The plain difference is returned where the two disagree by more than its rounding error.
    """

    def evaluate_function(x: Array) -> Array:
        return substitute_primitives(function, x, SIGMOIDS)[0]

    nodes, weights = build_gauss_rule(_INCREMENT_NODE_COUNT)
    slopes = jax.vmap(lambda x: evaluate_with_slope(evaluate_function, x)[1])(start + step * nodes)
    integral = step * jnp.sum(weights * slopes)
    first, last = evaluate_function(start), evaluate_function(start + step)
    error = 4 * EPSILON * (jnp.abs(first) + jnp.abs(last) + jnp.abs(start * slopes[-1]))
    return jnp.where(jnp.abs(integral - (last - first)) < error, integral, last - first)
