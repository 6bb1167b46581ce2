"""A small program as a graph of operations on scalars, with no calls and no layout operations."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    get_called_program,
    get_type,
    is_elementwise_equation,
)
from .trees import Tree, is_traced

# The entries of a larger array are unknown.
_MAX_ARRAY_SIZE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An elementwise primitive by name; or a "constant" or an "input", which has a `value`."""

    name: str
    operands: Sequence[Node] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    value: float = 0


UNKNOWN = Node("unknown")


def _fill_unknown(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.array(UNKNOWN), shape)


def create_constants(array: Tree) -> np.ndarray:
    """Create a node for each entry of `array`, which is unknown if it is traced or large."""
    if is_traced(array) or np.size(array) > _MAX_ARRAY_SIZE or np.iscomplexobj(array):
        return _fill_unknown(np.shape(array))
    create_node = np.frompyfunc(lambda value: Node("constant", value=float(value)), 1, 1)
    return np.asarray(create_node(np.asarray(array)))


def _map_entries(name: str, *operands: np.ndarray, **params: object) -> np.ndarray:
    return np.frompyfunc(lambda *nodes: Node(name, nodes, params), len(operands), 1)(*operands)


def _reduce_axes(name: str, array: np.ndarray, *, axes: Sequence[int], **_: object) -> np.ndarray:
    combine = np.frompyfunc(lambda *nodes: Node(name, nodes), 2, 1)
    for axis in sorted(axes, reverse=True):
        array = combine.reduce(array, axis)
    return array


def _broadcast_array(array: np.ndarray, *, shape: Tree, **params: Any) -> np.ndarray:
    new_axes = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(array, new_axes), shape)


def _slice_array(array: np.ndarray, **params: Any) -> np.ndarray:
    strides = params["strides"] or [1] * array.ndim
    return array[
        *map(slice, params["start_indices"], params["limit_indices"], strides, strict=True)
    ]


# Each rule maps arrays of nodes, and the primitive's parameters, to its results.
_RULES: dict[str, Callable[..., Tree]] = {
    "broadcast_in_dim": _broadcast_array,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "iota": lambda shape, dimension, **_: create_constants(np.indices(shape)[dimension]),
    "reduce_and": functools.partial(_reduce_axes, "and"),
    "reduce_or": functools.partial(_reduce_axes, "or"),
    "reduce_sum": functools.partial(_reduce_axes, "add"),
    "reshape": lambda a, new_sizes, dimensions, **_: (
        a if dimensions is None else a.transpose(dimensions)
    ).reshape(new_sizes),
    "slice": _slice_array,
    "squeeze": lambda array, dimensions: array.squeeze(dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "stop_gradient": lambda array: array,
    "transpose": lambda array, permutation: array.transpose(permutation),
    "unstack": lambda array, axis: list(np.moveaxis(array, axis, 0)),
    "unvmap_any": lambda flags: _reduce_axes("or", flags.ravel(), axes=[0]),
}


def build_graph(jaxpr: Jaxpr, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return an array of nodes for each output, given one for each input.

    A loop's results are unknown, as are those of a conditional's second branch.
    """
    constants = map(create_constants, jaxpr.consts)
    arrays = dict(zip(jaxpr.all_invars, [*constants, *inputs], strict=True))

    def read_arrays(atoms: Tree) -> list[np.ndarray]:
        return [create_constants(a.val) if isinstance(a, Literal) else arrays[a] for a in atoms]

    for equation in jaxpr.eqns:
        results = _build_equation(equation, read_arrays(equation.invars))
        arrays.update(zip(equation.outvars, map(np.asarray, results), strict=True))
    return read_arrays(jaxpr.outvars)


def _build_equation(equation: JaxprEqn, operands: list[np.ndarray]) -> Sequence[Tree]:
    name, params = equation.primitive.name, equation.params
    if (called := get_called_program(equation)) is not None:
        return build_graph(called, operands)
    if name == "cond" and len(params["branches"]) == 2:
        results = build_graph(params["branches"][0], operands[1:])
        select = functools.partial(_map_entries, "select_n", operands[0])
        return [a if a.size > _MAX_ARRAY_SIZE else select(a, np.array(UNKNOWN)) for a in results]
    unknown = [_fill_unknown(get_type(variable).shape) for variable in equation.outvars]
    if not all(0 < array.size <= _MAX_ARRAY_SIZE for array in (*operands, *unknown)):
        return unknown
    if name in _RULES:
        results = _RULES[name](*operands, **params)
        return results if equation.primitive.multiple_results else [results]
    if is_elementwise_equation(equation):
        dtype = get_type(equation.outvars[0]).dtype
        return [_map_entries(name, *operands, **params | {"result_dtype": dtype})]
    return unknown
