"""Rewriting a program for a GPU, so that the sums over one array share one pass over it.

This runs when a program is lowered, after autodiff and `vmap`. So a value, its gradient and its
Hessian, for a whole batch, become one kernel that stores no terms.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import Shape
from .fused_reduction import Dataflow, Reduction, emit_reductions, find_reduced_axis, plan_reduction
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Var,
    bind_equation,
    bind_inputs,
    evaluate_jaxpr,
    get_body_parameter,
    get_called_program,
    get_type,
    read_atoms,
    remove_dead_code,
    walk_equations,
)
from .trees import sum_terms
from .tuning import Tuning

# The results of each distinct equation, and its operands.
type _EquationCache = dict[Hashable, tuple[Sequence[Array], list[Array]]]
# A loop's scalars as one vector, and the rest of its state by index.
type _PackedState = tuple[Array, dict[int, Array]]


def fuse_reductions(
    function: Callable[..., Sequence[Array]], tuning: Tuning, *inputs: Array
) -> Sequence[Array]:
    """Evaluate the rewritten `function(*inputs)`, which takes and returns flat arrays."""
    jaxpr = _Rewriter(tuning).transform_jaxpr(jax.make_jaxpr(function)(*inputs))
    return evaluate_jaxpr(jaxpr, [], inputs)


class _Rewriter:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.transform_jaxpr = functools.cache(self._transform_jaxpr)

    def _transform_jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if not any(map(self._is_candidate, walk_equations(jaxpr))):
            return jaxpr
        inline = functools.partial(self._evaluate_inlined, jaxpr, {})
        flat = remove_dead_code(jax.make_jaxpr(inline)(*jaxpr.in_avals))
        return jax.make_jaxpr(functools.partial(self._evaluate_by_level, flat))(*jaxpr.in_avals)

    def _is_candidate(self, equation: JaxprEqn) -> bool:
        if equation.primitive is lax.while_p:
            return len(_list_scalars(equation)) > 1
        return _is_contraction(equation) or find_reduced_axis(equation, self.tuning) is not None

    def _evaluate_inlined(self, jaxpr: Jaxpr, cache: _EquationCache, *inputs: Array) -> list[Array]:
        """Evaluate without calls or narrow matrix products, and each distinct equation once."""
        values = bind_inputs(jaxpr, inputs)
        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, read_atoms(equation.invars, values)
            results: Sequence[Array]
            if (called := get_called_program(equation)) is not None:
                results = self._evaluate_inlined(called, cache, *operands)
            elif name == "stop_gradient":
                results = operands
            elif equation.effects:
                results = self._evaluate_equation(equation, operands)
            else:
                key = equation.primitive, *equation.params.items(), *map(_create_key, operands)
                if key not in cache:
                    # Keeping the operands alive keeps their identities distinct.
                    cache[key] = self._evaluate_equation(equation, operands), operands
                results = cache[key][0]
            values.update(zip(equation.outvars, results, strict=True))
        return read_atoms(jaxpr.outvars, values)

    def _evaluate_equation(self, equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if name := get_body_parameter(equation):
            bodies = jax.tree.map(self.transform_jaxpr, equation.params[name])
            equation = equation.replace(params={**equation.params, name: bodies})
            if equation.primitive is lax.while_p:
                return _pack_loop_scalars(equation, operands)
        elif _is_contraction(equation):
            product = _expand_product(equation, operands, self.tuning)
            if product is not None:
                return [product]
            # jaxlib 0.12.2 crashes if it fuses a slice of one entry into a matrix product.
            return lax.optimization_barrier(bind_equation(equation, operands))
        return bind_equation(equation, operands)

    def _evaluate_by_level(self, jaxpr: Jaxpr, *inputs: Array) -> list[Array]:
        """Evaluate level by level. A level counts the reductions that a value must wait for."""
        values = bind_inputs(jaxpr, inputs)
        dataflow = Dataflow(jaxpr, self.tuning.unrolled_axis_length)
        levels: dict[Var, int] = {}
        equations = collections.defaultdict(list)
        reductions: dict[int, dict[Shape, list[Reduction]]] = collections.defaultdict(dict)
        effect_level = 0
        for equation in jaxpr.eqns:
            sources = (levels.get(v, 0) for v in equation.invars if isinstance(v, Var))
            level, axis = max(sources, default=0), find_reduced_axis(equation, self.tuning)
            if equation.effects:
                level = effect_level = max(level, effect_level)
            if axis is None:
                equations[level].append(equation)
            else:
                reduction = plan_reduction(equation, axis, dataflow, self.tuning)
                reductions[level].setdefault(reduction.loop_shape, []).append(reduction)
            levels.update(dict.fromkeys(equation.outvars, level + (axis is not None)))
        for level in sorted({*equations, *reductions}):
            for equation in equations[level]:
                results = bind_equation(equation, read_atoms(equation.invars, values))
                values.update(zip(equation.outvars, results, strict=True))
            for group in reductions[level].values():
                results = emit_reductions(group, dataflow, values, self.tuning)
                values.update(zip((r.equation.outvars[0] for r in group), results, strict=True))
        return read_atoms(jaxpr.outvars, values)


def _is_contraction(equation: JaxprEqn) -> bool:
    """Whether it is a matrix product. XLA makes an outer product elementwise."""
    is_product = equation.primitive is lax.dot_general_p
    return is_product and bool(equation.params["dimension_numbers"][0][0])


def _expand_product(equation: JaxprEqn, operands: Sequence[Array], tuning: Tuning) -> Array | None:
    """Write a narrow `dot_general` as products and sums, which a GPU fuses with their terms.

    Returns None if a library call is faster.
    """
    (left, right), (contracted, batched) = operands, equation.params["dimension_numbers"]
    if len(contracted[0]) != 1 or not (left.dtype == right.dtype == np.float64):
        return None

    def reorder_axes(side: int, array: Array) -> Array:
        """Put the batch axes first, then the free axes, then the contracted axis."""
        free = (i for i in range(array.ndim) if i not in (*batched[side], *contracted[side]))
        return jnp.transpose(array, (*batched[side], *free, *contracted[side]))

    left, right, depth = reorder_axes(0, left), reorder_axes(1, right), len(batched[0])
    free_shapes = left.shape[depth:-1], right.shape[depth:-1]
    shape = left.shape[:-1] + free_shapes[1]
    if 0 < left.shape[-1] <= tuning.unrolled_axis_length:
        left_axes = [*range(left.ndim - 1)]
        right_axes = [*range(depth), *range(left.ndim - 1, len(shape))]
        return sum_terms(
            lax.broadcast_in_dim(a, shape, left_axes) * lax.broadcast_in_dim(b, shape, right_axes)
            for a, b in zip(jnp.unstack(left, axis=-1), jnp.unstack(right, axis=-1), strict=True)
        )
    if max(left.size, right.size) < tuning.min_fused_entries:
        return None
    widths = [math.prod(free_shape) for free_shape in free_shapes]
    is_batch = min(widths) <= tuning.fused_totals and max(widths) >= tuning.min_fused_width
    if not min(widths) or not (is_batch or min(widths) <= tuning.unrolled_matrix_size):
        return None
    is_left_narrow = widths[0] < widths[1]
    narrow, wide = (left, right) if is_left_narrow else (right, left)
    columns = narrow.reshape(*narrow.shape[:depth], min(widths), narrow.shape[-1])
    vectors = [columns.squeeze(depth)] if min(widths) == 1 else jnp.unstack(columns, axis=depth)
    sums = [(wide * jnp.expand_dims(v, range(depth, wide.ndim - 1))).sum(-1) for v in vectors]
    return jnp.stack(sums, depth if is_left_narrow else -1).reshape(shape)


def _list_scalars(loop: JaxprEqn) -> list[int]:
    """List the indices of the float64 scalars in a loop's state."""
    types = enumerate(map(get_type, loop.outvars))
    return [i for i, aval in types if not aval.shape and aval.dtype == np.float64]


def _pack_loop_scalars(loop: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    """Run `loop` with its scalars in one vector. Each would need a kernel or a copy of its own."""
    # Under `vmap` the condition may be an array.
    if len(indices := _list_scalars(loop)) < 2 or loop.params["cond_jaxpr"].out_avals[0].shape:
        return bind_equation(loop, operands)
    body_start = loop.params["cond_nconsts"]
    state_start = body_start + loop.params["body_nconsts"]

    def pack_state(state: Sequence[Array]) -> _PackedState:
        others = {i: value for i, value in enumerate(state) if i not in indices}
        return jnp.stack([state[i] for i in indices]), others

    def unpack_state(packed: _PackedState) -> list[Array]:
        state = packed[1] | dict(zip(indices, jnp.unstack(packed[0]), strict=True))
        return [state[i] for i in range(len(state))]

    def should_continue(packed: _PackedState) -> Array:
        return evaluate_jaxpr(
            loop.params["cond_jaxpr"], operands[:body_start], unpack_state(packed)
        )[0]

    def update_state(packed: _PackedState) -> _PackedState:
        constants = operands[body_start:state_start]
        return pack_state(
            evaluate_jaxpr(loop.params["body_jaxpr"], constants, unpack_state(packed))
        )

    return unpack_state(
        lax.while_loop(should_continue, update_state, pack_state(operands[state_start:]))
    )


def _create_key(value: Array) -> Hashable:
    """Create a key that is equal only for values that are certainly the same."""
    if isinstance(value, jax.Array) or np.ndim(value):
        return id(value)
    return jax.typeof(value), np.asarray(value).tobytes()
