"""Evaluation of a traced function by NumPy, for results that cost less to compute than to compile.

The function is written once, in JAX. Only the branches that are taken are ever translated.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, override

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from .batching import Shape
from .inlining import inline_calls
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_equation,
    get_type,
)
from .modes import use_float64_engine
from .placement import is_sharded
from .platforms import Cpu, ElementwiseKernel, find_platform, use_platform
from .precision import Float64Value, get_result_dtype, jit_in_float64
from .trees import Tree, is_traced
from .tuning import CPU_TUNING

# A NumPy function of an equation's inputs. It returns a list if the primitive has several results.
type Kernel = Callable[..., Tree]

_PACKAGE = __name__.partition(".")[0]
_SAME_NAMES = (
    *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil"),
    *("cos", "cosh", "exp", "exp2", "expm1", "floor", "log", "log1p", "nextafter", "pow", "sign"),
    *("sin", "sinh", "sqrt", "square", "tan", "tanh"),
)
_OPERATORS = ("add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub", "xor")
_ELEMENTWISE: dict[str, Kernel] = {
    **{name: getattr(np, name) for name in _SAME_NAMES},
    **{name: getattr(operator, name) for name in _OPERATORS},
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "copy": lambda x: x,
    "erf": lambda x: np.vectorize(math.erf, [x.dtype])(x),
    "erfc": lambda x: np.vectorize(math.erfc, [x.dtype])(x),
    "is_finite": np.isfinite,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "max": np.maximum,
    "min": np.minimum,
    "not": operator.invert,
    "or": operator.or_,
    "polynomial": lambda x, *terms: functools.reduce(lambda total, c: total * x + c, terms[::-1]),
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "shift_right_logical": lambda x, count: (
        x.view(f"u{x.itemsize}") >> count.astype(np.uint8)
    ).view(x.dtype),
    "unvmap_any": np.any,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_and": np.bitwise_and,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_or": np.bitwise_or,
    "reduce_prod": np.multiply,
    "reduce_sum": np.add,
}


class _Host(Cpu):
    """NumPy stores every intermediate array, so it needs none of the hints for XLA's fusion."""

    @override
    def prevent_recompute(self, value: Array) -> Array:
        return value

    @override
    def insert_barrier(self, value: Tree) -> Tree:
        return value

    @override
    def apply_kernel(self, kernel: ElementwiseKernel, *inputs: Array, **params: object) -> Array:
        return kernel.function(*inputs, **params)


_HOST = _Host(CPU_TUNING)


class _Step(NamedTuple):
    """One kernel, with the indices of its operands and results in the list of values."""

    kernel: Kernel
    operands: list[int]
    results: int | slice


class _Program:
    """A jaxpr as a flat list of NumPy calls. It is translated at its first call."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr = jaxpr

    @functools.cached_property
    def _translation(self) -> tuple[list[Tree], list[_Step], list[int]]:
        """The initial values after the inputs, the steps, and the indices of the outputs."""
        jaxpr, steps = inline_calls(self._jaxpr), []
        input_count = len(jaxpr.in_avals)
        indices = {v: i for i, v in enumerate(jaxpr.all_invars[len(jaxpr.consts) :])}
        constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        values: list[Tree] = [None] * input_count

        def find_index(atom: Var | Literal) -> int:
            if isinstance(atom, Var) and atom in indices:
                return indices[atom]
            value = atom.val if isinstance(atom, Literal) else constants[atom]
            values.append(np.asarray(value, get_type(atom).dtype)[()])
            return len(values) - 1

        for equation in jaxpr.eqns:
            operands, start = [*map(find_index, equation.invars)], len(values)
            indices.update((v, i) for i, v in enumerate(equation.outvars, start))
            values += [None] * len(equation.outvars)
            results = slice(start, len(values)) if equation.primitive.multiple_results else start
            steps.append(_Step(translate_equation(equation), operands, results))
        outputs = [*map(find_index, jaxpr.outvars)]
        return values[input_count:], steps, outputs

    def __call__(self, *inputs: Tree) -> list[Tree]:
        constants, steps, outputs = self._translation
        values = [*inputs, *constants]
        read_value = values.__getitem__
        for kernel, operands, results in steps:
            values[results] = kernel(*map(read_value, operands))
        return [*map(read_value, outputs)]


def translate_equation(equation: JaxprEqn) -> Kernel:
    """Return the NumPy function that evaluates `equation`."""
    name, params = equation.primitive.name, equation.params
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    match name:
        case "cond":
            branches = [*map(_Program, params["branches"])]
            return lambda index, *operands: branches[int(index)](*operands)
        case "while":
            programs = _Program(params["cond_jaxpr"]), _Program(params["body_jaxpr"])
            return functools.partial(_run_while, *programs, params)
        case "sort":
            return functools.partial(_sort_arrays, params["dimension"], params["num_keys"])
        case "split":
            return lambda x: np.split(x, np.cumsum(params["sizes"][:-1], dtype=int), params["axis"])
        case "unstack":
            return lambda x: [*np.moveaxis(x, params["axis"], 0)]
        case "platform_index":
            return lambda: params["platforms"].index(None)
        case "scan":
            return functools.partial(run_scan, _Program(params["jaxpr"]), equation)
    is_array = len(equation.outvars) == 1 and not _is_key(get_type(equation.outvars[0]))
    kernel = _translate_array_operation(equation) if is_array else None
    return kernel or _translate_implementation(equation)


def _translate_array_operation(equation: JaxprEqn) -> Kernel | None:
    name, params, result = equation.primitive.name, equation.params, get_type(equation.outvars[0])
    shape, dtype = result.shape, result.dtype
    if name in _REDUCTIONS:
        reduce: Kernel = _REDUCTIONS[name].reduce
        initial = {}
        if name in ("reduce_max", "reduce_min") and dtype.kind == "f":
            initial = {"initial": -np.inf if name == "reduce_max" else np.inf}
        return lambda x: reduce(x, params["axes"], dtype, **initial)
    match name:
        case "argmax" | "argmin":
            return lambda x: getattr(np, name)(x, *params["axes"]).astype(dtype)
        case "bitcast_convert_type":
            return lambda x: np.ascontiguousarray(x).view(dtype).reshape(shape)[()]
        case "broadcast_in_dim":
            source = get_type(equation.invars[0]).shape
            sizes = dict(zip(params["broadcast_dimensions"], source, strict=True))
            expanded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            return lambda x: np.full(shape, x.reshape(expanded) if sizes else x, dtype)
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "convert_element_type":
            return lambda x: x.astype(dtype)
        case "cumsum" if not params["reverse"]:
            return lambda x: np.cumsum(x, params["axis"], dtype)
        case "div" if dtype.kind == "f":
            return operator.truediv
        case "div":
            return lambda x, y: (x - np.fmod(x, y)) // y
        case "dot_general":
            return _translate_product(equation)
        case "dynamic_slice":
            return lambda x, *starts: x[_clamp_window(x.shape, starts, shape)]
        case "dynamic_update_slice":
            return _update_slice
        case "empty":
            return lambda: np.zeros(shape, dtype)
        case "gather" if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return functools.partial(_gather_slices, params, shape)
        case "integer_pow":
            return lambda x: x ** params["y"]
        case "iota":
            return lambda: np.indices(shape, dtype)[params["dimension"]]
        case "pad" if all(min(a, b) >= 0 == gap for a, b, gap in params["padding_config"]):
            widths = [(before, after) for before, after, _ in params["padding_config"]]
            return lambda x, fill: np.pad(x, widths, constant_values=fill)
        case "population_count":
            return lambda x: np.bitwise_count(x).astype(dtype)
        case "reduce_precision" if (params["exponent_bits"], params["mantissa_bits"]) == (8, 23):
            return lambda x: x.astype(np.float32).astype(dtype)
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return lambda x: x.reshape(shape)[()]
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return np.rint
        case "scatter" if len(shape) == 1 and params["mode"] != lax.GatherScatterMode.CLIP:
            return _scatter_entries if params["dimension_numbers"].inserted_window_dims else None
        case "select_n" if len(equation.invars) == 3:
            if get_type(equation.invars[0]).shape:
                return lambda flag, if_false, if_true: np.where(flag, if_true, if_false)
            return lambda flag, if_false, if_true: if_true if flag else if_false
        case "select_n":
            return lambda index, *cases: np.choose(index, cases)
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            window = map(
                slice, params["start_indices"], params["limit_indices"], strides, strict=True
            )
            return operator.itemgetter(tuple(window))
        case "stack":
            return lambda *parts: np.stack(parts, params["axis"])
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
    return None


def _translate_product(equation: JaxprEqn) -> Kernel:
    contracted, batch = equation.params["dimension_numbers"]
    left_ndim, right_ndim = (get_type(variable).ndim for variable in equation.invars)
    left, right = [*range(left_ndim)], [*range(left_ndim, left_ndim + right_ndim)]
    for left_axes, right_axes in (contracted, batch):
        for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
            right[right_axis] = left_axis
    output = [*batch[0], *(axis for axis in left + right if (axis in left) != (axis in right))]
    dtype = get_type(equation.outvars[0]).dtype
    return lambda x, y: np.einsum(x, left, y, right, output, dtype=dtype)


def _translate_implementation(equation: JaxprEqn) -> Kernel:
    """Trace one of this package's primitives. Any other is left to JAX, which compiles it."""
    primitive = equation.primitive

    @functools.cache
    def build_program() -> _Program:
        implementation = functools.partial(primitive.impl, **equation.params)
        return _Program(jax.make_jaxpr(implementation)(*map(get_type, equation.invars)))

    def run_primitive(*inputs: Tree) -> Tree:
        if getattr(primitive.impl, "__module__", "").startswith(_PACKAGE):
            results = build_program()(*inputs)
        else:
            results = [*map(_read_value, bind_equation(equation, inputs))]
        return results if primitive.multiple_results else results[0]

    return run_primitive


def _is_key(array: Tree) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def _read_value(array: Tree) -> Tree:
    """NumPy has no type for a random key, which therefore stays a JAX array."""
    return array if _is_key(array) else np.asarray(array)[()]


def _sort_arrays(axis: int, key_count: int, *arrays: np.ndarray) -> list[np.ndarray]:
    if len(arrays) == 1:
        return [np.sort(arrays[0], axis)]
    order = np.lexsort(arrays[:key_count][::-1], axis)
    return [np.take_along_axis(array, order, axis) for array in arrays]


def _clamp_window(shape: Shape, starts: Tree, sizes: Shape) -> tuple[slice, ...]:
    starts = np.clip(starts, 0, np.subtract(shape, sizes)).astype(int)
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _update_slice(x: np.ndarray, update: np.ndarray, *starts: Tree) -> np.ndarray:
    x = x.copy()
    x[_clamp_window(x.shape, starts, update.shape)] = update
    return x


def _scatter_entries(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Set entries of a vector, and drop any whose index is out of range."""
    x, indices = x.copy(), indices[..., 0]
    is_inside = (indices >= 0) & (indices < len(x))
    x[indices[is_inside]] = updates[is_inside]
    return x


def _gather_slices(params: Tree, shape: Shape, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """XLA's gather, which clamps each slice to the operand."""
    numbers, grid = params["dimension_numbers"], np.indices(shape, sparse=True)
    batch_index = [index for axis, index in enumerate(grid) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    offsets = (grid[axis] for axis in numbers.offset_dims)
    index = [0 if axis in dropped else next(offsets) for axis in range(x.ndim)]
    batching_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    for axis, source in zip(*batching_axes, strict=True):
        index[axis] = batch_index[source]
    for component, axis in enumerate(numbers.start_index_map):
        start = starts[..., component][tuple(batch_index)]
        index[axis] = index[axis] + np.clip(start, 0, x.shape[axis] - params["slice_sizes"][axis])
    return np.broadcast_to(x[tuple(index)], shape)[()]


def _run_while(condition: _Program, body: _Program, params: Tree, *inputs: Tree) -> Sequence[Tree]:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    state: Sequence[Tree] = inputs[end:]
    while (is_active := condition(*inputs[:middle], *state)[0]).any():
        updated = body(*inputs[middle:end], *state)
        if is_active.ndim:
            # Under `vmap` the condition has the leading axes. A finished element keeps its state.
            pairs = zip(updated, state, strict=True)
            updated = [np.where(is_active.T, new.T, old.T).T for new, old in pairs]
        state = updated
    return state


def run_scan(body: Kernel, equation: JaxprEqn, *inputs: Tree) -> Sequence[Tree]:
    params = equation.params
    constants, state, sequences = map(tuple, params["ft_in"].update(inputs).unpack())
    state_count = len(state)
    stacks = [np.empty(t.shape, t.dtype) for t in map(get_type, equation.outvars[state_count:])]
    for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
        outputs = body(*constants, *state, *(sequence[index] for sequence in sequences))
        state = tuple(outputs[:state_count])
        for stack, output in zip(stacks, outputs[state_count:], strict=True):
            stack[index] = output
    return [*state, *stacks]


@functools.lru_cache(256)
def _trace_program(
    function: Callable[..., Tree],
    structure: PyTreeDef,
    types: tuple[tuple[Shape, np.dtype], ...],
    options: tuple[tuple[str, object], ...],
) -> tuple[_Program, PyTreeDef]:
    def call_flat(*leaves: Array) -> Tree:
        return function(*jax.tree.unflatten(structure, leaves), **dict(options))

    trace = jax.make_jaxpr(call_flat, return_shape=True)
    jaxpr, shapes = trace(*(ShapedArray(shape, dtype) for shape, dtype in types))
    return _Program(jaxpr), jax.tree.structure(shapes)


def evaluate_on_host(function: Callable[..., Tree], /, *args: Tree, **options: object) -> Tree:
    """Compute `function(*args, **options)` with x64 enabled, as NumPy arrays.

    `args` are pytrees of concrete arrays. The trace is cached by their types, by the static
    `options`, and by the identity of `function`.
    """
    leaves, structure = jax.tree.flatten(args)
    leaves = [*map(_read_value, leaves)]
    types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with (
        jax.core.eval_context(),
        use_float64_engine(),
        use_platform(_HOST),
        np.errstate(all="ignore"),
    ):
        program, output_structure = _trace_program(function, structure, types, (*options.items(),))
        return jax.tree.unflatten(output_structure, map(np.asarray, program(*leaves)))


def _read_float64(node: Tree) -> Tree:
    """With no derivative to carry, a `Float64Value` is its bits."""
    if type(node) is not Float64Value or node.bits is None:
        return node
    return jax.tree.map(lambda bits: np.ascontiguousarray(bits).view(float)[..., 0], node.bits)


def jit_unless_small(function: Callable[..., Tree], *, widens: bool = True) -> Callable[..., Tree]:
    """Like `jit_in_float64`, but NumPy evaluates an eager call on small arrays.

    The results are JAX arrays either way, and differ only by rounding error. They must not include
    a `Float64Value`. Pass `work_entries` if an intermediate array is much larger than the inputs.
    """
    compiled = jit_in_float64(function, widens=widens)

    def call_function(
        *args: Tree, dtype: np.dtype | None = None, work_entries: int = 1, **options: object
    ) -> Tree:
        leaves = jax.tree.leaves(args)
        size = max([work_entries, *(getattr(leaf, "size", 1) for leaf in leaves)])
        if (
            is_traced(leaves)
            or size >= find_platform(leaves).tuning.host_entries
            or is_sharded(leaves)
        ):
            return compiled(*args, dtype=dtype, **options)
        dtype = get_result_dtype(leaves) if dtype is None else dtype
        args = jax.tree.map(_read_float64, args, is_leaf=lambda node: type(node) is Float64Value)
        outputs = evaluate_on_host(compiled, *args, dtype=dtype, **options)
        devices = (
            next(iter(leaf.devices())) for leaf in leaves if getattr(leaf, "committed", False)
        )
        with jax.core.eval_context():
            return jax.device_put(outputs, next(devices, None))

    return call_function
