"""One CPU kernel that computes several arrays from a scalar program.

XLA gives a loop one result, and gives each shared division or exponential a loop of its own. The
reducer of a `reduce_window` can have many results, and XLA cannot split it. Over windows of one
entry it is applied once to each entry, with the initial values as its other arguments.
"""

import collections
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from .batching import Shape
from .jaxprs import Jaxpr, Literal, Primitive, Var, get_type


def _apply_kernel(
    *inputs: Array,
    body: Jaxpr,
    input_shapes: tuple[Shape | None, ...],
    output_shapes: tuple[Shape, ...],
) -> list[Array]:
    """Map `body` over inputs that broadcast to `input_shapes`. None marks one shared scalar."""
    size = math.prod(output_shapes[0])
    arrays, scalars, results = (collections.defaultdict(list) for _ in range(3))
    for variable, value, shape in zip(body.invars, inputs, input_shapes, strict=True):
        if shape is None:
            scalars[value.dtype].append((variable, lax.reshape(value, ())))
        else:
            value = value if value.size == size else jnp.broadcast_to(value, shape)
            arrays[value.dtype].append((variable, lax.reshape(value, (size,))))
    for i, atom in enumerate(body.outvars):
        results[get_type(atom).dtype].append(i)

    # A slot has an array, an initial value and a result, all of one dtype. Any may be a filler.
    array_slots, scalar_slots, result_slots = [], [], {}
    outputs: list[Var | Literal] = []
    for dtype in dict.fromkeys([*arrays, *scalars, *results]):
        scalar_type, zero = jax.core.ShapedArray((), dtype), np.zeros((), dtype)
        # XLA would write a uniform filler with a kernel of its own, but keeps this one a constant.
        filler = arrays[dtype][0][1] if arrays[dtype] else np.eye(1, size, dtype=dtype)[0]
        for i in range(max(len(items[dtype]) for items in (arrays, scalars, results))):
            array_slots.append(_get_item(arrays[dtype], i, (Var(scalar_type), filler)))
            scalar_slots.append(_get_item(scalars[dtype], i, (Var(scalar_type), zero)))
            if (index := _get_item(results[dtype], i, None)) is not None:
                result_slots[index] = len(outputs)
            outputs.append(Literal(zero, scalar_type) if index is None else body.outvars[index])
    reducer = body.replace(invars=[v for v, _ in scalar_slots + array_slots], outvars=outputs)
    values = lax.reduce_window_p.bind(
        *(value for _, value in array_slots + scalar_slots),
        jaxpr=reducer,
        consts=(),
        window_dimensions=(1,),
        window_strides=(1,),
        padding=((0, 0),),
        base_dilation=(1,),
        window_dilation=(1,),
    )
    return [lax.reshape(values[result_slots[i]], shape) for i, shape in enumerate(output_shapes)]


def _get_item[T](items: Sequence[T], index: int, default: T) -> T:
    return items[index] if index < len(items) else default


def _infer_types(
    *_: object, body: Jaxpr, input_shapes: object, output_shapes: tuple[Shape, ...]
) -> list[jax.core.ShapedArray]:
    pairs = zip(output_shapes, body.out_avals, strict=True)
    return [jax.core.ShapedArray(shape, aval.dtype) for shape, aval in pairs]


kernel_p = Primitive("elementwise_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(_infer_types)
mlir.register_lowering(kernel_p, mlir.lower_fun(_apply_kernel))


def _divide_by_one(value: Array) -> Array:
    # XLA copies cheap arithmetic into each use, but never a division.
    if value.dtype == bool:
        return 1 / jnp.where(value, np.float32(1), np.float32(2)) == 1
    return value / jnp.where(jnp.isnan(value), 2, 1)


# The identity, whose result XLA stores. A kernel computes each value once, and so leaves it out.
store_p = Primitive("store")
store_p.def_impl(lambda value: value)
store_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(store_p, mlir.lower_fun(_divide_by_one, multiple_results=False))
batching.defvectorized(store_p)
ad.deflinear2(store_p, lambda cotangent, _: [store_p.bind(cotangent)])
