"""Compiled functions that compute in float64, whatever the caller's precision.

The `float64_call` primitive hides such a function from JAX's transformations until it is lowered:

- JAX differentiates, transposes and batches a program after `enable_x64` has been left, and then
  truncates its types. Each rule here re-enters x64, and leaves any strict promotion mode.
- Inside `shard_map` it hides which values vary by device, so that loops need not declare that.
- On a GPU the program is rewritten when it is lowered, after every transformation.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from .eviction import jit_with_eviction
from .jaxprs import Primitive, create_array_view, evaluate_jaxpr, trace_function
from .modes import has_strict_modes, use_engine_modes, use_float64_engine
from .placement import call_on_automatic_axes, get_varying_axes, is_sharded, set_varying_axes
from .platforms import Platform, find_data_platform, get_platform, use_platform
from .program_store import program_store
from .threads import can_use_threads
from .trees import Tree, attach_derivative, is_float, is_traced

EPSILON = float(np.finfo(np.float64).eps)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# A carrier of derivatives stays in this range, so that its float32 tangents remain finite.
_MIN_CARRIER, _MAX_CARRIER = 1e-30, 1e30

_float64_call = Primitive("float64_call")
_float64_call.multiple_results = True
FlatFunction = Callable[..., Sequence[Array]]


def call_opaquely(function: Callable[..., Tree], leaves: Sequence[Array]) -> Tree:
    """Emit `function(*leaves)` as one equation, whose derivatives are such equations too."""
    types = _clear_varying_axes(map(jax.typeof, leaves))
    with use_float64_engine():
        jaxpr, captured, structure = trace_function(function, *types)
    traced = [i for i, value in enumerate(captured) if is_traced(value)]
    static_args = _replace_items(captured, traced, [None] * len(traced))

    def run_flat(*inputs: Array) -> Sequence[Array]:
        values = _replace_items(static_args, traced, inputs[: len(traced)])
        return evaluate_jaxpr(jaxpr, values, inputs[len(traced) :])

    inputs = [*(captured[i] for i in traced), *leaves]
    if axes := get_varying_axes(*map(jax.typeof, inputs)):
        # The transpose of this cast sums a shared input's gradient over the devices.
        missing = (tuple(axes - get_varying_axes(jax.typeof(value))) for value in inputs)
        cast = functools.partial(jax.lax.pcast, to="varying")
        inputs = list(map(cast, inputs, missing, strict=True))
    return jax.tree.unflatten(structure, _float64_call.bind(*inputs, function=run_flat))


def _clear_varying_axes(types: Iterable[Tree]) -> list[ShapedArray]:
    return [set_varying_axes(aval, frozenset()) for aval in types]


def _replace_items(values: Sequence[Tree], indices: Sequence[int], new: Tree) -> list[Tree]:
    replacements = dict(zip(indices, new, strict=True))
    return [replacements.get(i, value) for i, value in enumerate(values)]


def _evaluate_call(*inputs: Array, function: FlatFunction) -> Sequence[Array]:
    with use_float64_engine():
        return function(*inputs)


def _infer_types(*inputs: ShapedArray, function: FlatFunction) -> list[ShapedArray]:
    with use_float64_engine():
        types = jax.make_jaxpr(function)(*_clear_varying_axes(inputs)).out_avals
    return [set_varying_axes(aval, get_varying_axes(*inputs)) for aval in types]


def _lower_call(context: mlir.LoweringRuleContext, *inputs: object, function: FlatFunction) -> Tree:
    context = context.replace(avals_in=_clear_varying_axes(context.avals_in))
    platform = get_platform(context.module_context.platforms[0])
    with use_float64_engine(), use_platform(platform):

        def run_rewritten(*inputs: Array) -> Sequence[Array]:
            if is_sharded(inputs):
                return function(*inputs)
            return platform.rewrite_program(function, *inputs)

        return mlir.lower_fun(run_rewritten, multiple_results=True)(context, *inputs)


def _batch_call(_: object, inputs: Sequence[Array], axes: Tree, *, function: FlatFunction) -> Tree:
    batched = any(axis is not None for axis in axes)
    mapped = jax.vmap(function, in_axes=tuple(axes)) if batched else function
    outputs = _float64_call.bind(*inputs, function=mapped)
    return outputs, [0 if batched else None] * len(outputs)


def _compute_jvp(primals: Sequence[Array], tangents: Tree, *, function: FlatFunction) -> Tree:
    outputs = _float64_call.bind(*primals, function=function)
    perturbed = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and is_float(t)]
    float_outputs = [i for i, output in enumerate(outputs) if is_float(output)]
    count = len(primals)

    def push_tangents(*inputs: Array) -> Sequence[Array]:
        def apply_to_subset(*values: Array) -> list[Array]:
            results = function(*_replace_items(inputs[:count], perturbed, values))
            return [results[i] for i in float_outputs]

        return jax.jvp(apply_to_subset, tuple(inputs[i] for i in perturbed), inputs[count:])[1]

    pushed = _float64_call.bind(*primals, *(tangents[i] for i in perturbed), function=push_tangents)
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, _replace_items(zeros, float_outputs, pushed)


def _transpose_call(cotangents: Tree, *inputs: Tree, function: FlatFunction) -> list[Tree]:
    linear = [i for i, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    residuals = [i for i in range(len(inputs)) if i not in linear]
    nonzero = [i for i, value in enumerate(cotangents) if not isinstance(value, ad.Zero)]
    placeholders, avals = [None] * len(inputs), [inputs[i].aval for i in linear]

    def pull_cotangents(*values: Array) -> Sequence[Array]:
        def apply_to_subset(*linear_inputs: Array) -> tuple[Array, ...]:
            inputs = values[: len(residuals)] + linear_inputs
            results = function(*_replace_items(placeholders, residuals + linear, inputs))
            return tuple(results[i] for i in nonzero)

        origin = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
        return jax.vjp(apply_to_subset, *origin)[1](values[len(residuals) :])

    operands = [inputs[i] for i in residuals] + [cotangents[i] for i in nonzero]
    pulled = _float64_call.bind(*operands, function=pull_cotangents)
    return _replace_items(placeholders, linear, pulled)


_float64_call.def_impl(_evaluate_call)
_float64_call.def_abstract_eval(_infer_types)
mlir.register_lowering(_float64_call, _lower_call)
batching.fancy_primitive_batchers[_float64_call] = _batch_call
ad.primitive_jvps[_float64_call] = _compute_jvp
ad.primitive_transposes[_float64_call] = _transpose_call


class Float64Value(NamedTuple):
    """Marks a result that keeps its float64 digits between `jit_in_float64` functions.

    In a float32 program it is stored as its bits, beside a float32 value that carries derivatives.
    """

    value: Tree
    bits: Tree = None


def get_float64_event_ndims(node: Float64Value, ndims: list[int]) -> list[int]:
    """Extend the `ndims` of `node.value` to its bits, which have one more trailing axis."""
    return ndims if node.bits is None else [*ndims, *(ndim + 1 for ndim in ndims)]


def find_float_dtype(*trees: Tree) -> np.dtype | None:
    """Find the widest float dtype of the leaves that are not weakly typed."""
    widths = [
        leaf.dtype.itemsize
        for leaf in jax.tree.leaves(trees)
        if hasattr(leaf, "dtype") and not getattr(leaf, "weak_type", False) and is_float(leaf)
    ]
    return (FLOAT32 if max(widths) < 8 else FLOAT64) if widths else None


def get_result_dtype(*trees: Tree) -> np.dtype:
    """Return the float dtype of a result: that of the inputs, or else JAX's default."""
    return FLOAT32 if not jax.enable_x64.value or find_float_dtype(trees) is FLOAT32 else FLOAT64


def round_to_float32(value: Array) -> Array:
    """Round a float64 value to the precision of float32, and keep its dtype."""
    return jax.lax.reduce_precision(value, 8, 23)


def cast_to_float64(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: jnp.asarray(a, FLOAT64) if is_float(a) else a, tree)


class _Signature(NamedTuple):
    """The static arguments of a call of a `jit_in_float64` function."""

    structure: PyTreeDef
    options: tuple[tuple[str, object], ...]
    dtype: np.dtype
    is_float32_program: bool


def jit_in_float64(function: Callable[..., Tree], *, widens: bool = True) -> Callable[..., Tree]:
    """Compile `function` to run in float64, under any JAX transformation.

    The result takes pytrees by position, and static options by keyword. Its `dtype` keyword sets
    the float dtype of the outputs. With `widens=False` the function receives its inputs uncast, so
    that it can cast a large one chunk by chunk.
    """

    @jit_with_eviction
    def run_transparently(signature: _Signature, *leaves: Array) -> Tree:
        def run_flat(*leaves: Array) -> Tree:
            inputs = cast_to_float64(leaves) if widens else leaves
            args = jax.tree.unflatten(signature.structure, inputs)
            args = jax.tree.map(_restore_float64, args, is_leaf=_is_float64_value)
            outputs = function(*args, **dict(signature.options))
            round_output = functools.partial(_round_output, signature)
            return jax.tree.map(round_output, outputs, is_leaf=_is_float64_value)

        return call_on_automatic_axes(run_flat, *leaves)

    @jit_with_eviction
    def run_opaquely(signature: _Signature, *leaves: Array) -> Tree:
        return call_opaquely(functools.partial(run_transparently, signature), leaves)

    @jit_with_eviction
    def run_stored(signature: _Signature, *leaves: Array) -> Tree:
        key = function, widens, signature, get_platform()
        stored = program_store.load_program(key, functools.partial(run_opaquely, signature), leaves)
        # If JAX saw the call of an exported program, it would commit the results to a device.
        return call_opaquely(stored or functools.partial(run_transparently, signature), leaves)

    def call_on_platform(platform: Platform, signature: _Signature, leaves: list[Array]) -> Tree:
        if has_strict_modes():
            with use_engine_modes():
                if is_traced(leaves):
                    return run_opaquely(signature, *leaves)
                return call_on_platform(platform, signature, leaves)
        is_float32 = signature.is_float32_program
        if is_traced(leaves):
            is_opaque = is_float32 or platform.rewrites_traced_calls
            is_opaque = is_opaque or bool(get_varying_axes(*map(jax.typeof, leaves)))
            return (run_opaquely if is_opaque else run_transparently)(signature, *leaves)
        compiled = run_stored if program_store.directory and _is_storable(leaves) else run_opaquely
        if not is_float32:
            return compiled(signature, *leaves)
        # Under x64, float64 NumPy data are not rounded when they are passed in.
        with jax.enable_x64(True):
            outputs = compiled(signature, *map(create_array_view, leaves))
        return run_opaquely(signature, *leaves) if is_traced(outputs) else outputs

    def call_compiled(*args: Tree, dtype: np.dtype | None = None, **options: object) -> Tree:
        leaves, structure = jax.tree.flatten(args)
        dtype = get_result_dtype(leaves) if dtype is None else dtype
        signature = _Signature(structure, tuple(options.items()), dtype, not jax.enable_x64.value)
        if (platform := find_data_platform(leaves)) is None:
            return call_on_platform(get_platform(), signature, leaves)
        with use_platform(platform):
            return call_on_platform(platform, signature, leaves)

    return call_compiled


round_to_result_dtype = jit_in_float64(lambda tree: tree)


def _is_storable(leaves: list[Array]) -> bool:
    """A stored program is for the default device, and cannot be transformed."""
    is_committed = any(getattr(leaf, "committed", False) for leaf in leaves)
    return not is_committed and jax.default_device.value is None and can_use_threads(leaves)


def _is_float64_value(node: object) -> bool:
    return isinstance(node, Float64Value)


def _choose_divisor(number: Array) -> Array:
    """Choose a divisor that brings `number` well within the range of float32."""
    size = jnp.abs(jax.lax.stop_gradient(number))
    is_in_range = (size > _MIN_CARRIER) & (size < _MAX_CARRIER)
    return jnp.where(is_in_range | (size == 0) | ~jnp.isfinite(size), 1.0, size)


def _restore_float64(node: Tree) -> Tree:
    def restore_leaf(carrier: Array, bits: Array) -> Array:
        number = jax.lax.bitcast_convert_type(bits, FLOAT64)
        carrier = jnp.where(jnp.isinf(number), 0.0, carrier)
        number = jnp.where(jnp.isnan(carrier), jnp.nan, number)
        return attach_derivative(number, _choose_divisor(number) * carrier)

    if not _is_float64_value(node):
        return node
    return node.value if node.bits is None else jax.tree.map(restore_leaf, *node)


def _round_output(signature: _Signature, node: Tree) -> Tree:
    is_float32 = signature.is_float32_program
    if not _is_float64_value(node):
        if is_float(node):
            return node.astype(signature.dtype)
        return node.astype(np.int32) if is_float32 and node.dtype == np.int64 else node
    if not is_float32:
        return node
    frozen = jax.lax.stop_gradient(node.value)
    return Float64Value(
        jax.tree.map(lambda a: (a / _choose_divisor(a)).astype(FLOAT32), node.value),
        jax.tree.map(lambda a: jax.lax.bitcast_convert_type(a, np.uint32), frozen),
    )
