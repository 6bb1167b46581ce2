"""Converting a function of small arrays to a program on scalars, with its loops unrolled.

Constants are folded, so the zeros of a triangular or block-diagonal matrix cost nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax

from .host import run_scan, translate_equation
from .inlining import inline_calls
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_equation,
    get_called_program,
    get_type,
    is_elementwise_equation,
)
from .trees import Tree

type _Scalar = Array | np.generic

_REDUCTIONS = {"reduce_and": "and", "reduce_or": "or", "reduce_sum": "add"}
_OPERATIONS = {"add": lax.add, "and": lax.bitwise_and, "mul": lax.mul, "or": lax.bitwise_or}
# The operand that leaves the other unchanged, and the one that is itself the result.
_NEUTRAL, _ABSORBING = {"add": 0, "and": 1, "mul": 1, "or": 0}, {"and": 0, "mul": 0, "or": 1}
_LAYOUT_PRIMITIVES = frozenset((
    "broadcast_in_dim", "concatenate", "reshape", "slice", "split", "squeeze", "stack",
    "transpose", "unstack",
))  # fmt: skip


def _is_constant(value: _Scalar) -> bool:
    return isinstance(value, np.generic)


def _simplify_operation(name: str, operands: Sequence[_Scalar]) -> _Scalar | None:
    """Return the operand that equals the result, if there is one. 0 times NaN counts as 0."""
    if name == "select_n" and _is_constant(operands[0]):
        return operands[1 + int(operands[0])]
    if name == "select_n" and all(map(_is_constant, operands[1:])):
        return operands[1] if len(set(operands[1:])) == 1 else None
    if name == "sub" and _is_constant(operands[1]) and operands[1] == 0:
        return operands[0]
    if name in _NEUTRAL:
        for value, other in (operands, operands[::-1]):
            if _is_constant(value) and value in (_NEUTRAL[name], _ABSORBING.get(name)):
                return other if value == _NEUTRAL[name] else value
    return None


class _Interpreter:
    """Represents each array by the indices of its entries in a table of scalars."""

    def __init__(self) -> None:
        self.scalars: list[_Scalar] = []

    def add_entries(self, entries: Sequence[_Scalar], shape: tuple[int, ...]) -> np.ndarray:
        self.scalars += entries
        return np.arange(len(self.scalars) - len(entries), len(self.scalars)).reshape(shape)

    def _add_constant(self, value: Tree, dtype: np.dtype) -> np.ndarray:
        return self.add_entries([*np.asarray(value, dtype).flat], np.shape(value))

    def run_program(self, jaxpr: Jaxpr, *inputs: np.ndarray) -> list[np.ndarray]:
        dtypes = (get_type(variable).dtype for variable in jaxpr.constvars)
        constants = map(self._add_constant, jaxpr.consts, dtypes, strict=True)
        arrays = dict(zip(jaxpr.all_invars, [*constants, *inputs], strict=True))

        def read_atom(atom: Var | Literal) -> np.ndarray:
            if isinstance(atom, Literal):
                return self._add_constant(atom.val, get_type(atom).dtype)
            return arrays[atom]

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, [*map(read_atom, equation.invars)])
            results = results if equation.primitive.multiple_results else [results]
            arrays.update(zip(equation.outvars, map(np.asarray, results), strict=True))
        return [*map(read_atom, jaxpr.outvars)]

    def _run_equation(self, equation: JaxprEqn, operands: list[np.ndarray]) -> Tree:
        name, params = equation.primitive.name, equation.params
        if (called := get_called_program(equation)) is not None:
            return self.run_program(called, *operands)
        if is_elementwise_equation(equation):
            return self._map_entries(
                name,
                lambda *scalars: bind_equation(equation, scalars)[0],
                translate_equation(equation),
                operands,
            )
        if name in _REDUCTIONS:
            return self._reduce_axes(_REDUCTIONS[name], operands[0], params["axes"])
        if name == "dot_general":
            return self._multiply_matrices(operands[0], operands[1], params["dimension_numbers"])
        if name == "iota":
            return self._add_constant(translate_equation(equation)(), params["dtype"])
        # The remaining operations only move entries, so NumPy applies them to the indices.
        on_indices = equation.replace(
            outvars=[Var(get_type(v).update(dtype=np.dtype(int))) for v in equation.outvars]
        )
        if name == "scan":
            body = functools.partial(self.run_program, params["jaxpr"])
            return run_scan(body, on_indices, *operands)
        if name == "dynamic_slice":
            starts = (self.scalars[int(start)] for start in operands[1:])
            return translate_equation(on_indices)(operands[0], *starts)
        if name not in _LAYOUT_PRIMITIVES:
            raise NotImplementedError(f"The primitive {name} cannot be unrolled.")
        return translate_equation(on_indices)(*operands)

    def _map_entries(
        self,
        name: str,
        emit: Callable[..., Array],
        fold: Callable[..., Tree],
        operands: Sequence[np.ndarray],
    ) -> np.ndarray:
        def compute_entry(indices: Tree) -> _Scalar:
            scalars = [self.scalars[index] for index in indices]
            if all(map(_is_constant, scalars)):
                return np.asarray(fold(*scalars))[()]
            simplified = _simplify_operation(name, scalars)
            return emit(*scalars) if simplified is None else simplified

        arrays = np.broadcast_arrays(*operands)
        entries = zip(*(array.flat for array in arrays), strict=True)
        return self.add_entries([*map(compute_entry, entries)], arrays[0].shape)

    def _combine_arrays(self, name: str, *operands: np.ndarray) -> np.ndarray:
        fold = {"add": np.add, "and": np.bitwise_and, "mul": np.multiply, "or": np.bitwise_or}
        return self._map_entries(name, _OPERATIONS[name], fold[name], operands)

    def _reduce_axes(self, name: str, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        terms = np.moveaxis(array, axes, range(len(axes)))
        terms = terms.reshape(math.prod(terms.shape[: len(axes)]), *terms.shape[len(axes) :])
        if not len(terms):
            zeros = np.full(terms.shape[1:], _NEUTRAL[name])
            return self._add_constant(zeros, np.dtype(float if name == "add" else bool))
        return functools.reduce(functools.partial(self._combine_arrays, name), terms)

    def _multiply_matrices(self, left: np.ndarray, right: np.ndarray, axes: Tree) -> np.ndarray:
        (left_axes, right_axes), batch_axes = axes
        if any(batch_axes) or len(left_axes) != 1:
            raise NotImplementedError("Only a product that sums one axis can be unrolled.")
        left, right = np.moveaxis(left, left_axes, -1), np.moveaxis(right, right_axes, -1)
        left = np.expand_dims(left, tuple(range(-right.ndim, -1)))
        products = self._combine_arrays("mul", left, right)
        return self._reduce_axes("add", products, [products.ndim - 1])


def unroll_program(jaxpr: Jaxpr) -> Jaxpr:
    """Return the program that has an input and an output for each entry of those of `jaxpr`.

    It may have elementwise operations, sums, layout operations, and scans that compute any index
    from constants.
    """
    types = [get_type(variable) for variable in jaxpr.invars]

    def run_unrolled(arrays: list[list[Array]]) -> list[_Scalar]:
        interpreter = _Interpreter()
        inputs = map(interpreter.add_entries, arrays, [t.shape for t in types], strict=True)
        with np.errstate(all="ignore"):
            outputs = interpreter.run_program(jaxpr, *inputs)
        return [interpreter.scalars[index] for output in outputs for index in output.flat]

    scalars = [[jax.ShapeDtypeStruct((), aval.dtype)] * aval.size for aval in types]
    return inline_calls(jax.make_jaxpr(run_unrolled)(scalars))
