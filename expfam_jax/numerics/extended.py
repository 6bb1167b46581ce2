"""Evaluation of any JAX function in double-double arithmetic, which holds at least 23 digits.

Arithmetic, logarithms, exponentials, log-gamma and Cholesky factors have their own rules. Any other
operation is applied to the high parts, and its derivative to the low parts. That is exact for
operations that only move or select entries, and otherwise as accurate as float64.

XLA may fuse a product into the next sum, and may combine constants across additions. Either would
break an error-free transformation. So each rounded product passes through a bit mask, and the
operands of each rounded sum pass through a select.
"""

# `jax.jit` reads the annotations of a method before its class exists.
from __future__ import annotations

import decimal
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend import jaxprs
from ..backend.jaxprs import Jaxpr, JaxprEqn, bind_equation
from ..backend.platforms import NO_UNROLLING, get_platform, replace_tuning, use_platform
from ..backend.precision import FLOAT64
from ..backend.trees import Tree, pytree, select_tree
from .elementary import STIRLING_START, compute_stirling_remainder

_EXPONENT_MASK = 0x7FF << 52
# A product of any of these is exact. One such product is within `_NODE_RADIUS` of any mantissa.
_NODE_FACTORS = tuple(1 + 2.0**-k for k in range(1, 10))
_NODE_RADIUS = 2.0**-10
# Sums of multiples of this are exact, up to the largest logarithm of a float64.
_LOG_UNIT = 2.0**-42
# Below this x, the float64 estimate of eˣ − 1 may round to −1, which has no `log1p`.
_MIN_EXPM1_ARGUMENT = math.log(2.0**-48)


@pytree
class DoubleDouble:
    """The unevaluated sum `high + low`, where `low` is about the rounding error of `high`."""

    high: Array
    low: Array

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    @jax.jit
    def __add__(self, other: DoubleDouble) -> DoubleDouble:
        total = _add_exactly(self.high, other.high)
        return _add_exactly(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: DoubleDouble) -> DoubleDouble:
        return self + -other

    @jax.jit
    def __mul__(self, other: DoubleDouble) -> DoubleDouble:
        product, error = _multiply_exactly(self.high, other.high)
        return _attach_error(product, error + (self.high * other.low + self.low * other.high))

    @jax.jit
    def __truediv__(self, other: DoubleDouble) -> DoubleDouble:
        quotient = _round_bits(self.high / other.high, 1)
        return _attach_error(quotient, _compute_residual(self, quotient, other) / other.high)

    def __pow__(self, exponent: int) -> DoubleDouble:
        unit = _from_float(jnp.ones_like(self.high))
        power = functools.reduce(operator.mul, [self] * abs(exponent)) if exponent else unit
        return unit / power if exponent < 0 else power


# An exact value stays a plain array, until an operation with a rule needs its low part.
type Number = Array | DoubleDouble


def evaluate_extended(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)` with double-double intermediates, rounded to float64; no derivative."""
    # XLA takes exponential time to fuse an unrolled factorisation of such long operations.
    with use_platform(replace_tuning(get_platform(), **NO_UNROLLING)):
        program, captured, structure = jaxprs.trace_function(function, *args)
    inputs = lax.stop_gradient([*captured, *jax.tree.leaves(args)])
    outputs = _evaluate_program(jaxprs.remove_dead_code(program), inputs)
    rounded = [x.high + x.low if isinstance(x, DoubleDouble) else x for x in outputs]
    return jax.tree.unflatten(structure, rounded)


def evaluate_unextended(function: Callable[[], Tree]) -> Tree:
    """`function()`, which stays in float64 inside `evaluate_extended`, and so compiles faster."""

    def call_unextended() -> Tree:
        return function()

    return jax.jit(call_unextended)()


def _evaluate_program(program: Jaxpr, inputs: Sequence[Number]) -> list[Number]:
    values = jaxprs.bind_inputs(program, inputs)
    for equation in program.eqns:
        outputs = _evaluate_equation(equation, jaxprs.read_atoms(equation.invars, values))
        values.update(zip(equation.outvars, outputs, strict=True))
    return jaxprs.read_atoms(program.outvars, values)


def _evaluate_branch(program: Jaxpr, inputs: Sequence[Number]) -> list[Number]:
    """Every float64 result is a pair, so that all branches of a conditional have one structure."""
    return [
        x if isinstance(x, DoubleDouble) or jnp.result_type(x) != FLOAT64 else _from_float(x)
        for x in _evaluate_program(program, inputs)
    ]


def _evaluate_equation(equation: JaxprEqn, inputs: list[Number]) -> Sequence[Number]:
    called = jaxprs.get_called_program(equation)
    if called is not None and equation.params.get("name") != "call_unextended":
        return _evaluate_program(called, inputs)
    if equation.primitive is lax.cond_p:
        branches = [functools.partial(_evaluate_branch, b) for b in equation.params["branches"]]
        return lax.switch(inputs[0], branches, inputs[1:])
    types = [jaxprs.get_type(variable).dtype for variable in (*equation.invars, *equation.outvars)]
    if (rule := _RULES.get(equation.primitive.name)) and set(types) == {FLOAT64}:
        pairs = [x if isinstance(x, DoubleDouble) else _from_float(x) for x in inputs]
        return [rule(equation, *pairs)]
    highs = [x.high if isinstance(x, DoubleDouble) else x for x in inputs]
    lows = {i: x.low for i, x in enumerate(inputs) if isinstance(x, DoubleDouble)}
    if not lows or FLOAT64 not in types[len(inputs) :] or equation.primitive.name == "while":
        return bind_equation(equation, highs)

    def apply_to_inexact(values: dict[int, Array]) -> Sequence[Array]:
        return bind_equation(equation, [values.get(i, high) for i, high in enumerate(highs)])

    outputs = jax.jvp(apply_to_inexact, ({i: highs[i] for i in lows},), (lows,))
    return [
        _attach_error(high, low) if high.dtype == FLOAT64 else high
        for high, low in zip(*outputs, strict=True)
    ]


def _from_float(value: Array | float) -> DoubleDouble:
    high = jnp.asarray(value, float)
    return DoubleDouble(high, jnp.zeros_like(high))


def _round_bits(value: Array, bit_count: int) -> Array:
    """`value`, rounded so that its last `bit_count` bits are zero."""
    bits = lax.bitcast_convert_type(value, np.int64) + (1 << bit_count >> 1)
    return lax.bitcast_convert_type(bits & -(1 << bit_count), np.float64)


def _attach_error(estimate: Array, error: Array) -> DoubleDouble:
    """An infinite `estimate` makes its `error` NaN, which must not propagate."""
    return DoubleDouble(estimate, jnp.where(jnp.isfinite(error), error, 0.0))


def _add_exactly(a: Array, b: Array) -> DoubleDouble:
    is_larger = jnp.abs(a) > jnp.abs(b)
    large, small = jnp.where(is_larger, a, b), jnp.where(is_larger, b, a)
    total = large + small
    return _attach_error(total, small - (total - large))


def _multiply_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's product (1971) and its error. The partial products have at most 53 bits."""
    a_head, b_head, product = _round_bits(a, 27), _round_bits(b, 27), _round_bits(a * b, 1)
    a_tail, b_tail = a - a_head, b - b_head
    return product, a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail


def _compute_residual(target: DoubleDouble, estimate: Array, factor: DoubleDouble) -> Array:
    """target − estimate · factor, where the two nearly cancel."""
    product, error = _multiply_exactly(estimate, factor.high)
    return (target.high - product) + (target.low - error - estimate * factor.low)


@jax.jit
def _compute_sqrt(x: DoubleDouble) -> DoubleDouble:
    root = jnp.sqrt(x.high)
    return _attach_error(root, _compute_residual(x, root, _from_float(root)) / (2 * root))


@functools.cache
def _split_log(constant: float) -> tuple[float, float]:
    """The log of a constant, as a multiple of `_LOG_UNIT` and a remainder."""
    with decimal.localcontext(prec=40):
        exact = decimal.Decimal(constant).ln()
        head = round(float(exact) / _LOG_UNIT) * _LOG_UNIT
        return head, float(exact - decimal.Decimal(head))


def _find_log_node(x: Array) -> tuple[Array, DoubleDouble]:
    """A number within `_NODE_RADIUS` of x, and its log. A table would need a gather."""
    limit = x * (1 + _NODE_RADIUS)
    bits = lax.bitcast_convert_type(limit, np.int64) & _EXPONENT_MASK
    node, exponent = lax.bitcast_convert_type(bits, np.float64), ((bits >> 52) - 1023).astype(float)
    head, tail = (exponent * part for part in _split_log(2.0))
    for factor in _NODE_FACTORS:
        is_used, (factor_head, factor_tail) = node * factor <= limit, _split_log(factor)
        node = jnp.where(is_used, node * factor, node)
        head += jnp.where(is_used, factor_head, 0.0)
        tail += jnp.where(is_used, factor_tail, 0.0)
    return node, DoubleDouble(head, tail)


@jax.jit
def _compute_log(x: DoubleDouble, excess: DoubleDouble | None = None) -> DoubleDouble:
    """log c + 2 atanh((x − c)/(x + c)), for a node c. `excess` is x − 1."""
    node, log_node = _find_log_node(x.high)
    difference = _add_exactly(x.high - node, x.low)
    if excess is not None:
        difference = select_tree(node == 1, excess, difference)
    total = _add_exactly(x.high, node)
    s = difference / DoubleDouble(total.high, total.low + x.low)
    square = s.high * s.high
    rest = s.low + square * (s.low + s.high * (1 / 3 + square * (1 / 5 + square / 7)))
    result = log_node + DoubleDouble(2 * s.high, 2 * rest)
    limit = jnp.where(x.high == 0, -jnp.inf, jnp.where(x.high > 0, jnp.inf, jnp.nan))
    return select_tree((x.high > 0) & (x.high < jnp.inf), result, _from_float(limit))


def _compute_log1p(x: DoubleDouble) -> DoubleDouble:
    return _compute_log(x + _from_float(1.0), x)


@jax.jit
def _compute_exp(x: DoubleDouble) -> DoubleDouble:
    """One Newton step on the logarithm, from the float64 estimate."""
    estimate = _round_bits(jnp.exp(x.high), 1)
    log = _compute_log(_from_float(estimate))
    return _attach_error(estimate, estimate * ((x.high - log.high) + (x.low - log.low)))


@jax.jit
def _compute_expm1(x: DoubleDouble) -> DoubleDouble:
    estimate = _round_bits(jnp.expm1(x.high), 1)
    log = _compute_log1p(_from_float(estimate))
    step = (1 + estimate) * jnp.expm1((x.high - log.high) + (x.low - log.low))
    limit = DoubleDouble(jnp.full_like(estimate, -1.0), jnp.exp(x.high))
    return select_tree(x.high < _MIN_EXPM1_ARGUMENT, limit, _attach_error(estimate, step))


def _sum_axes(x: DoubleDouble, axes: Sequence[int]) -> DoubleDouble:
    """Even a short sum is one reduction, since XLA would compile x again for each of its slices."""
    zero = cast(Array, np.float64(0))  # A traced initial value would have no batching rule.
    return lax.reduce(x, DoubleDouble(zero, zero), operator.add, axes)


def _multiply_matrices(
    x: DoubleDouble, y: DoubleDouble, dimensions: lax.DotDimensionNumbers
) -> DoubleDouble:
    """A loop over the contracted entries, which stores nothing larger than the result."""
    contracted, batch = dimensions

    def move_axes(array: Array, side: int) -> Array:
        axes = (*contracted[side], *batch[side])
        array = jnp.moveaxis(array, axes, range(len(axes)))
        return array.reshape(-1, *array.shape[len(contracted[side]) :])

    x, y = (jax.tree.map(functools.partial(move_axes, side=i), z) for i, z in enumerate((x, y)))
    batch_ndim, x_ndim, y_ndim = len(batch[0]) + 1, x.high.ndim, y.high.ndim
    x = jax.tree.map(lambda a: a.reshape(a.shape + (1,) * (y_ndim - batch_ndim)), x)
    y = jax.tree.map(lambda a: jnp.expand_dims(a, range(batch_ndim, x_ndim)), y)
    zero = _from_float(jnp.zeros(np.broadcast_shapes(x.high.shape, y.high.shape)[1:]))
    return lax.scan(lambda total, pair: (total + operator.mul(*pair), None), zero, (x, y))[0]


def _refine_cholesky(equation: JaxprEqn, matrix: DoubleDouble) -> DoubleDouble:
    """One Newton step, from the residual of the float64 factor."""

    def factorize_matrix(matrix: Array) -> Array:
        return bind_equation(equation, [matrix])[0]

    factor = _from_float(jnp.tril(factorize_matrix(matrix.high)))
    batch, last = tuple(range(matrix.high.ndim - 2)), (matrix.high.ndim - 1,)
    residual = matrix - _multiply_matrices(factor, factor, ((last, last), (batch, batch)))
    return _attach_error(*jax.jvp(factorize_matrix, (matrix.high,), (residual.high,)))


def _compute_sine(x: DoubleDouble, quarters: int = 0) -> DoubleDouble:
    """A cosine keeps the digits of its distance from 1, which a concentration multiplies."""
    sign = -1.0 if quarters % 4 > 1 else 1.0
    if quarters % 2 == 0:
        return _from_float(sign * (jnp.sin(x.high) + jnp.cos(x.high) * x.low))
    versine = 2 * jnp.sin(x.high / 2) ** 2 + jnp.sin(x.high) * x.low
    return _from_float(sign) + _from_float(-sign * versine)


def _shift_for_stirling(x: DoubleDouble) -> DoubleDouble:
    return x + _from_float(jnp.where(x.high < STIRLING_START, STIRLING_START, 0.0))


@functools.partial(jax.jit, static_argnames="order")
def _compute_log_gamma(x: DoubleDouble, order: int = 0) -> DoubleDouble:
    """Only the first term of Stirling's series is large enough to need more than float64."""
    z, rest = _shift_for_stirling(x), compute_stirling_remainder(x.high, order)
    if order == 0:
        leading = (z + _from_float(-0.5)) * _compute_log(z) - z
        rest += 0.5 * math.log(2 * math.pi)
    elif order == 1:
        leading = _compute_log(z)
    else:
        leading = _from_float((-1) ** order * math.factorial(order - 2)) * z ** (1 - order)
    return leading + _from_float(rest)


@functools.partial(jax.jit, static_argnames="order")
def _compute_log_rising(x: DoubleDouble, step: DoubleDouble, order: int = 0) -> DoubleDouble:
    """By the log of a ratio, so that x may be the 1e30 that represents an infinite constant."""
    end = x + step
    if order > 1:
        return _compute_log_gamma(end, order) - _compute_log_gamma(x, order)
    first, last = _shift_for_stirling(x), _shift_for_stirling(end)
    leading = _compute_log1p((difference := last - first) / first)
    if order == 0:
        leading = (first + _from_float(-0.5)) * leading
        leading += difference * (_compute_log(last) + _from_float(-1.0))
    end_rest, start_rest = (compute_stirling_remainder(z.high, order) for z in (end, x))
    return leading + _from_float(end_rest - start_rest)


def _compute_log_beta(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    small, large = select_tree(a.high < b.high, (a, b), (b, a))
    return _compute_log_gamma(small) - _compute_log_rising(large, small)


def _create_rule(function: Callable[..., DoubleDouble], *names: str) -> Callable[..., DoubleDouble]:
    """A rule that passes those of the named parameters that an equation has, after its inputs."""
    return lambda equation, *inputs: function(
        *inputs, *(equation.params[name] for name in names if name in equation.params)
    )


_RULES: dict[str, Callable[..., DoubleDouble]] = {
    "add": _create_rule(operator.add),
    "add_any": _create_rule(operator.add),
    "cholesky": _refine_cholesky,
    "cos": _create_rule(functools.partial(_compute_sine, quarters=1)),
    "digamma": _create_rule(functools.partial(_compute_log_gamma, order=1)),
    "div": _create_rule(operator.truediv),
    "dot_general": _create_rule(_multiply_matrices, "dimension_numbers"),
    "exp": _create_rule(_compute_exp),
    "expm1": _create_rule(_compute_expm1),
    "integer_pow": _create_rule(operator.pow, "y"),
    "lgamma": _create_rule(_compute_log_gamma),
    "log": _create_rule(_compute_log),
    "log1mexp": _create_rule(lambda x: -_compute_log1p(_compute_expm1(-x) ** -1)),
    "log1p": _create_rule(_compute_log1p),
    "log_beta": _create_rule(_compute_log_beta),
    "log_gamma": _create_rule(_compute_log_gamma, "order"),
    "log_rising": _create_rule(_compute_log_rising, "order"),
    "logistic": _create_rule(lambda x: (_compute_exp(-x) + _from_float(1.0)) ** -1),
    "mul": _create_rule(operator.mul),
    "odds": _create_rule(lambda x: _compute_expm1(-x) ** -1),
    "reduce_sum": _create_rule(_sum_axes, "axes"),
    "rsqrt": _create_rule(lambda x: _compute_sqrt(x) ** -1),
    "sine": _create_rule(_compute_sine, "quarters"),
    "sqrt": _create_rule(_compute_sqrt),
    "square": _create_rule(lambda x: x**2),
    "stop_gradient": _create_rule(lambda x: x),
    "sub": _create_rule(operator.sub),
}
