"""Running a traced float64 function in the caller's precision, with an exact form as a fallback.

The function and its derivative are traced in float64, where the engine's derivative rules apply.
Their equations are then bound again as plain operations, which XLA fuses with the caller's.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .branches import unvmap_any
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_equation,
    get_called_program,
    get_type,
    is_elementwise_equation,
    push_forward,
    remove_dead_code,
    trace_function,
    walk_equations,
)
from .modes import use_engine_modes, use_float64_engine
from .trees import Tree, is_float

# Beside elementwise operations, these lose no more in float32 than their inputs have.
_LAYOUT_PRIMITIVES = frozenset((
    "broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "pad", "reduce_and",
    "reduce_max", "reduce_min", "reduce_or", "reduce_sum", "reshape", "rev", "slice", "split",
    "squeeze", "stack", "stop_gradient", "transpose", "unstack",
))  # fmt: skip
# The engine's kernels that work on the bits of a float64, and their equivalents.
_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "log": lambda x, **_: lax.log(x),
    "log1p": lambda x, **_: lax.log1p(x),
    "sine": lambda x, quarters=0: (
        (-1) ** (quarters // 2) * (lax.cos if quarters % 2 else lax.sin)(x)
    ),
    "store": lambda x: x,
}


def _is_narrowable(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in ("bitcast_convert_type", "reduce_precision"):
        return False
    is_plain = is_elementwise_equation(equation) or name in _LAYOUT_PRIMITIVES
    return is_plain or get_called_program(equation) is not None


def _trace_in_float64(function: Callable[..., Tree], args: Tree) -> tuple[Jaxpr, list[Array], Tree]:
    def widen_type(leaf: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, np.float64 if is_float(leaf) else leaf.dtype)

    with use_float64_engine():
        program, captured, structure = trace_function(function, *jax.tree.map(widen_type, args))
        return remove_dead_code(program), captured, structure


def can_narrow(function: Callable[..., Tree], *args: Tree) -> bool:
    """Whether `function` has no loop, branch or matrix operation, which need float64."""
    return all(map(_is_narrowable, walk_equations(_trace_in_float64(function, args)[0])))


def _narrow_constant(value: Tree, variable: Var | Literal) -> Tree:
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(jax.dtypes.canonicalize_dtype(get_type(variable).dtype))


def _narrow_parameter(value: object) -> object:
    return jax.dtypes.canonicalize_dtype(value) if isinstance(value, np.dtype) else value


def _evaluate_narrowed(program: Jaxpr, inputs: Sequence[Array]) -> list[Array]:
    constants = map(_narrow_constant, program.consts, program.constvars, strict=True)
    values = dict(zip([*program.constvars, *program.invars], [*constants, *inputs], strict=True))

    def read_value(variable: Var | Literal) -> Array:
        if isinstance(variable, Literal):
            return _narrow_constant(variable.val, variable)
        return values[variable]

    for equation in program.eqns:
        operands = [*map(read_value, equation.invars)]
        if (body := get_called_program(equation)) is not None:
            results = _evaluate_narrowed(body, operands)
        elif (replacement := _REPLACEMENTS.get(equation.primitive.name)) is not None:
            results = [replacement(*operands, **equation.params)]
        else:
            params = {name: _narrow_parameter(value) for name, value in equation.params.items()}
            results = list(bind_equation(equation.replace(params=params), operands))
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read_value, program.outvars)]


def call_narrowed(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Compute `function(*args)` in float32, in a program without x64, if `can_narrow` allows."""
    program, captured, structure = _trace_in_float64(function, args)
    constants = map(_narrow_constant, captured, program.invars[: len(captured)], strict=True)
    outputs = _evaluate_narrowed(program, [*constants, *jax.tree.leaves(args)])
    return jax.tree.unflatten(structure, outputs)


def _split_tangents(tangents: Tree) -> tuple[dict[int, Array], Callable[..., Array]]:
    """The nonzero tangents, and `push(function, primals, those)`, which has only array inputs."""
    changes, structure = jax.tree.flatten(tangents)

    def push_tangents(function: Callable[..., Array], primals: Tree, perturbed: Tree) -> Array:
        leaves = [perturbed.get(i, change) for i, change in enumerate(changes)]
        return push_forward(function, primals, jax.tree.unflatten(structure, leaves))

    return {i: t for i, t in enumerate(changes) if not isinstance(t, SymbolicZero)}, push_tangents


def call_with_derivative(
    run: Callable[..., Array], function: Callable[..., Array], *args: Tree
) -> Array:
    """`run(function, *args)`, whose derivative is `run` applied to that of `function`."""
    call = jax.custom_jvp(functools.partial(run, function))

    def compute_jvp(primals: Tree, tangents: Tree) -> Tree:
        perturbed, push_tangents = _split_tangents(tangents)
        return call(*primals), run(functools.partial(push_tangents, function), primals, perturbed)

    call.defjvp(compute_jvp, symbolic_zeros=True)
    with use_engine_modes():
        return call(*args)


def call_with_fast_path(
    run: Callable[..., Array], fast: Callable[..., Array], exact: Callable[..., Array], *args: Tree
) -> Array:
    """`run(fast, *args)` if all of it is finite, or else `exact(*args)`, with its derivatives."""

    @jax.custom_jvp
    def call_checked(*args: Tree) -> tuple[Array, Array]:
        value = run(fast, *args)
        has_failed = unvmap_any(~jnp.isfinite(value.sum()))
        return lax.cond(has_failed, lambda: exact(*args), lambda: value), has_failed

    def compute_jvp(primals: Tree, tangents: Tree) -> Tree:
        value, has_failed = call_checked(*primals)
        perturbed, push_tangents = _split_tangents(tangents)
        # A gradient then stores only the inputs, and nothing for a branch that it does not take.
        push_exact = jax.checkpoint(functools.partial(push_tangents, exact), prevent_cse=False)
        slow = lax.cond(
            has_failed, push_exact, lambda *_: jnp.zeros_like(value), primals, perturbed
        )
        # Outside the conditional, the fast derivative shares its work with the value.
        gated = jax.tree.map(lambda change: jnp.where(has_failed, 0, change), perturbed)
        tangent = run(functools.partial(push_tangents, fast), primals, gated)
        tangent = slow + jnp.where(has_failed, 0, tangent)
        return (value, has_failed), (tangent, np.zeros((), jax.dtypes.float0))

    call_checked.defjvp(compute_jvp, symbolic_zeros=True)
    with use_engine_modes():
        return call_checked(*args)[0]
