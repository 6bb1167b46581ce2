"""Tracing, inspecting and evaluating jaxprs, and converting closures to explicit arguments."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import (
    DropVar,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    primitives,
)
from jax.extend.linear_util import WrappedFun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from .trees import Tree, is_traced

__all__ = ["Jaxpr", "JaxprEqn", "Literal", "Primitive", "Var", "WrappedFun"]

# XLA repeats these in each loop that needs their results.
_CHEAP_PRIMITIVES = {
    *("abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "copy", "eq"),
    *("floor", "ge", "gt", "integer_pow", "is_finite", "le", "lt", "max", "min", "mul", "ne"),
    *("neg", "not", "or", "reduce_precision", "round", "select_n", "shift_left", "sign"),
    *("shift_right_arithmetic", "shift_right_logical", "square", "sub", "xor"),
}
_ELEMENTWISE_PRIMITIVES = {
    *_CHEAP_PRIMITIVES,
    *("atan2", "cos", "div", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic"),
    *("pow", "rem", "rsqrt", "sin", "sinh", "sqrt", "store", "tanh"),
}
# The parameter that holds the programs of each kind of control flow.
_BODY_PARAMETERS = {"while": "body_jaxpr", "scan": "jaxpr", "cond": "branches"}
_CALL_PARAMETERS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# The nested programs whose constants are already private copies.
_isolated_programs: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def register_elementwise(name: str) -> None:
    _ELEMENTWISE_PRIMITIVES.add(name)


def is_elementwise_equation(equation: JaxprEqn) -> bool:
    if equation.primitive is primitives.bitcast_convert_type_p:
        return get_type(equation.invars[0]).shape == get_type(equation.outvars[0]).shape
    return equation.primitive.name in _ELEMENTWISE_PRIMITIVES


def is_cheap_equation(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _CHEAP_PRIMITIVES


def get_body_parameter(equation: JaxprEqn) -> str | None:
    """Return the name of the parameter that holds a loop's body or a conditional's branches."""
    return _BODY_PARAMETERS.get(equation.primitive.name)


def bind_equation(equation: JaxprEqn, inputs: Sequence[Array]) -> Sequence[Array]:
    """Apply the equation's primitive to these inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def get_called_program(equation: JaxprEqn) -> Jaxpr | None:
    """Return the program that `equation` calls, or None if it is not a plain call."""
    parameter = _CALL_PARAMETERS.get(equation.primitive.name)
    return None if parameter is None else equation.params[parameter]


def remove_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Remove the equations that no output needs, and keep every input."""
    live, _ = dce_jaxpr(jaxpr.with_consts([]), True, instantiate=True)
    return live.with_consts(jaxpr.consts)


def walk_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation, including those of nested programs."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk_equations(inner)


def get_type(variable: Var | Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, variable.aval)


def bind_inputs[Value](jaxpr: Jaxpr, inputs: Sequence[Value]) -> dict[Var, Value]:
    """Create the environment of an interpreter, which maps each variable to its value."""
    return dict(zip(jaxpr.all_invars, [*jaxpr.consts, *inputs], strict=True))


def read_atoms[Value](atoms: Sequence[Var | Literal], environment: dict[Var, Value]) -> list[Value]:
    return [atom.val if isinstance(atom, Literal) else environment[atom] for atom in atoms]


def list_variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def list_results(equation: JaxprEqn) -> list[Var]:
    """List the output variables of `equation` that are not dropped."""
    return [variable for variable in equation.outvars if not isinstance(variable, DropVar)]


def list_operations(function: Callable[[], Tree]) -> list[tuple[str, int]]:
    """List the primitive's name and the result's size, for each operation that `function` needs.

    A loop that is fully unrolled counts as the operations in it.
    """
    jaxpr = remove_dead_code(jax.make_jaxpr(function)())
    return [
        (equation.primitive.name, get_type(variable).size)
        for equation in walk_equations(jaxpr)
        if not _is_unrolled_scan(equation)
        for variable in equation.outvars
    ]


def _is_unrolled_scan(equation: JaxprEqn) -> bool:
    params = equation.params
    return equation.primitive.name == "scan" and params["unroll"] >= params["length"]


def create_array_view(value: Array | np.ndarray) -> Array | np.ndarray:
    """Give a NumPy array a new identity, without copying it.

    JAX caches each array's converted form by identity, whatever the x64 setting was. Our float64
    conversion would otherwise appear in the user's float32 programs.
    """
    return np.asarray(value).view() if isinstance(value, np.ndarray) else value


def _restore_dtype(program: Jaxpr, variable: Var) -> np.dtype:
    """Set the dtype of the input `variable` to the one that its first use needs, and return it.

    The cache that `create_array_view` describes may have given a float64 operation the float32 form
    of a NumPy array.
    """
    dtype = get_type(variable).dtype
    uses = ((e, i) for e in program.eqns for i, v in enumerate(e.invars) if v is variable)
    equation, index = next(uses, (None, 0))
    if equation is None or equation.primitive is primitives.convert_element_type_p:
        return dtype
    # The last operands of a call or a loop are the inputs of its body.
    params, index = equation.params, index - len(equation.invars)
    bodies = [params["body_jaxpr"]] if "body_jaxpr" in params else [*jaxprs_in_params(params)]
    if equation.primitive is primitives.jit_p:
        dtype = bodies[0].in_avals[index].dtype
    elif not bodies and dtype == np.float32:
        if any(get_type(v).dtype == np.float64 for v in (*equation.invars, *equation.outvars)):
            dtype = np.dtype(np.float64)
    else:
        inputs = [(body, body.invars[index]) for body in bodies if -index <= len(body.invars)]
        dtype = np.result_type(dtype, *itertools.starmap(_restore_dtype, inputs))
    variable.aval = get_type(variable).update(dtype=dtype)
    return dtype


def _copy_constant(program: Jaxpr, variable: Var, value: Tree) -> Tree:
    """Copy a NumPy array that a function closed over, in the dtype that `program` needs."""
    is_numpy = isinstance(value, np.ndarray)
    return np.array(value, _restore_dtype(program, variable)) if is_numpy else value


def _copy_nested_constants(program: Jaxpr) -> None:
    """Apply `_copy_constant` to the constants of every `jit` call inside `program`.

    JAX's trace cache shares those programs, and would keep the converted arrays alive for as long
    as the user's jitted function. Only a replacement in place releases them.
    """
    for equation in program.eqns:
        for inner in jaxprs_in_params(equation.params):
            if inner in _isolated_programs:
                continue
            _isolated_programs.add(inner)
            _copy_nested_constants(inner)
            for index, variable in enumerate(inner.constvars):
                if isinstance(value := inner.consts[index], np.ndarray):
                    # JAX's subclass of ndarray keeps its dtype under either x64 setting.
                    inner.consts[index] = _copy_constant(inner, variable, value).view(type(value))


def trace_function(
    function: Callable[..., Tree], *args: Tree
) -> tuple[Jaxpr, list[Array], PyTreeDef]:
    """Return the program of `function`, the arrays that it closes over, and its result's structure.

    The program takes those arrays as its first inputs.
    """
    # A new lambda defeats JAX's trace cache, which would keep stale values of globals.
    jaxpr, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    _copy_nested_constants(jaxpr)
    constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
    captured = [_copy_constant(jaxpr, *constant) for constant in constants]
    return jaxpr.with_consts([]), captured, jax.tree.structure(shapes)


def convert_closure(
    function: Callable[..., Tree], *args: Tree
) -> tuple[Callable[..., Tree], list[Array]]:
    """Trace `function` once, and lift out the arrays that it closes over.

    Returns `converted` and `captured`, with `converted(captured, *args) == function(*args)`. Custom
    derivative rules need this, since they see only explicit arguments.
    """
    program, captured, structure = trace_function(function, *args)

    def call_converted(captured: list[Array], *args: Tree) -> Tree:
        return jax.tree.unflatten(structure, evaluate_jaxpr(program, captured, args))

    return call_converted, captured


def call_traced(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Call a user's function, and keep no reference to the NumPy arrays that it closes over."""
    converted, captured = convert_closure(function, *args)
    return converted(captured, *args)


def evaluate_jaxpr(program: Jaxpr, captured: Sequence[Array], args: Tree) -> list[Array]:
    """Evaluate `program`, whose inputs are `captured` and then the leaves of `args`."""
    return jaxpr_as_fun(program)(*captured, *jax.tree.leaves(args))


def evaluate_with_tangents(
    function: Callable[..., Tree], primals: Tree, tangents: Tree
) -> tuple[Tree, Tree]:
    """Compute `function(*primals)` and its tangent, with no work for symbolic zeros."""
    leaves, structure = jax.tree.flatten(primals)
    perturbed = dict(enumerate(jax.tree.leaves(tangents)))
    perturbed = {i: t for i, t in perturbed.items() if not isinstance(t, SymbolicZero)}

    def apply_to_perturbed(values: dict[int, Array]) -> Tree:
        return function(
            *jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    return jax.jvp(apply_to_perturbed, ({i: leaves[i] for i in perturbed},), (perturbed,))


def push_forward(function: Callable[..., Tree], primals: Tree, tangents: Tree) -> Tree:
    return evaluate_with_tangents(function, primals, tangents)[1]


def call_unless_differentiated(
    function: Callable[..., Tree], differentiable: Callable[..., Tree], *args: Tree
) -> Tree:
    """Compute `function(*args)`, or its equal `differentiable(*args)` while a derivative is taken.

    Only then is `differentiable` traced. It may close over no tracer that `function` does not read.
    """
    # With `jit`, the converted function is one equation, which is quick to evaluate again.
    converted, captured = convert_closure(jax.jit(lambda *a: function(*a)), *args)
    if is_traced(captured):
        return differentiable(*args)
    call = jax.custom_jvp(lambda *a: converted(captured, *a))
    call.defjvp(functools.partial(evaluate_with_tangents, differentiable), symbolic_zeros=True)
    return call(*args)


def differentiate_as(
    function: Callable[..., Tree], smooth: Callable[..., Tree], *args: Tree
) -> Tree:
    """Compute `function(*args)`, with the derivatives of `smooth(*args)`, to any order."""
    converted, captured = convert_closure(function, *args)
    value = converted(*jax.lax.stop_gradient((captured, *args)))
    converted_smooth, captured = convert_closure(smooth, *args)

    @jax.custom_jvp
    def attach_jvp(value: Tree, inputs: Tree) -> Tree:
        return value

    def compute_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        return attach_jvp(*primals), push_forward(converted_smooth, primals[1], tangents[1])

    attach_jvp.defjvp(compute_jvp, symbolic_zeros=True)
    return attach_jvp(value, (captured, *args))
