"""Primitives that are implemented by JAX functions, and substituting them for JAX's own.

A primitive is traced once however often autodiff uses it, and its implementation sees the whole
batch under `vmap`.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching, mlir

from .jaxprs import evaluate_jaxpr, get_type, list_results, register_elementwise, trace_function
from .placement import get_varying_axes, set_varying_axes
from .platforms import ElementwiseKernel, get_platform, use_platform
from .precision import FLOAT64
from .reductions import is_unrolled, sum_entries
from .trees import Tree, sum_terms

# Maps (axis size, inputs, their batch axes, **params) to the result and its batch axis.
type BatchingRule = Callable[..., tuple[Array, int | None]]
# For each of JAX's primitives, its replacement and the replacement's parameters.
type Replacements = dict[Primitive, tuple[Primitive, dict[str, int]]]


def create_primitive(
    name: str,
    function: Callable[..., Array],
    infer_type: Callable[..., jax.core.AbstractValue],
    batching_rule: BatchingRule,
    jvp_rules: Sequence[Callable[..., Array]] = (),
) -> Primitive:
    """Create a primitive with one result. `function` is traced for the platform that compiles it.

    `jvp_rules` has a rule for each input, from `(tangent, *inputs, **params)` to a tangent.
    """

    def lower_call(context: mlir.LoweringRuleContext, *inputs: object, **params: object) -> Tree:
        with use_platform(get_platform(context.module_context.platforms[0])):
            return mlir.lower_fun(function, multiple_results=False)(context, *inputs, **params)

    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(infer_type)
    mlir.register_lowering(primitive, lower_call)
    batching.fancy_primitive_batchers[primitive] = lambda axis_data, *args, **params: batching_rule(
        axis_data.size, *args, **params
    )
    if jvp_rules:
        ad.defjvp(primitive, *jvp_rules)
    return primitive


def move_batch_axis(array: Array, axis: int | None, size: int) -> Array:
    """Move the batch `axis` to the front, or broadcast to `size` if there is none."""
    return batching.bdim_at_front(array, axis, size)


def create_elementwise_primitive(
    function: Callable[..., Array],
    *jvp_rules: Callable[..., Array],
    cpu_function: Callable[..., Array] | None = None,
    short_row_function: Callable[..., Array] | None = None,
    is_expensive: bool = False,
) -> Primitive:
    """Create a primitive on arrays of one shape. `ElementwiseKernel` describes the keywords."""
    cpu_function = cpu_function or function
    kernel = ElementwiseKernel(
        function, cpu_function, short_row_function or cpu_function, is_expensive
    )

    def apply_kernel(*inputs: Array, **params: object) -> Array:
        return get_platform().apply_kernel(kernel, *inputs, **params)

    def infer_type(*types: jax.core.ShapedArray, **_: object) -> jax.core.ShapedArray:
        return set_varying_axes(types[0], get_varying_axes(*types))

    def batch_call(
        size: int, inputs: Tree, axes: Tree, **params: object
    ) -> tuple[Array, int | None]:
        if len(set(axes)) == 1:
            return primitive.bind(*inputs, **params), axes[0]
        aligned = (move_batch_axis(a, axis, size) for a, axis in zip(inputs, axes, strict=True))
        return primitive.bind(*aligned, **params), 0

    name = function.__name__.lstrip("_")
    register_elementwise(name)
    primitive = create_primitive(name, apply_kernel, infer_type, batch_call, jvp_rules)
    return primitive


def _is_short_sum(equation: JaxprEqn) -> bool:
    return (
        equation.primitive is lax.reduce_sum_p
        and not get_type(equation.outvars[0]).shape
        and is_unrolled(get_type(equation.invars[0]).size)
    )


def substitute_primitives(
    function: Callable[[Tree], Tree], argument: Tree, replacements: Replacements
) -> tuple[Tree, Array]:
    """Compute `function(argument)`, and replace each float64 use of a primitive in `replacements`.

    Also returns the summed magnitude of those uses' results, which may have cancelled in the value.
    """

    def is_replaced(equation: JaxprEqn) -> bool:
        return equation.primitive in replacements and get_type(equation.outvars[0]).dtype == FLOAT64

    def substitute_in_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
        return jaxpr.replace(eqns=[substitute_in_equation(equation) for equation in jaxpr.eqns])

    def substitute_in_equation(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is jit_p:
            body = substitute_in_jaxpr(equation.params["jaxpr"])
            return equation.replace(params={**equation.params, "jaxpr": body})
        if is_replaced(equation):
            primitive, params = replacements[equation.primitive]
            return equation.replace(primitive=primitive, params=params)
        if _is_short_sum(equation):
            call = jax.make_jaxpr(jax.jit(sum_entries))(equation.invars[0].aval).eqns[0]
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        return equation

    jaxpr, captured, structure = trace_function(function, argument)
    uses = [v for equation in jaxpr.eqns if is_replaced(equation) for v in list_results(equation)]
    rewritten = substitute_in_jaxpr(jaxpr).replace(outvars=[*uses, *jaxpr.outvars])
    outputs = evaluate_jaxpr(rewritten, captured, argument)
    magnitude = sum_terms([0.0, *(sum_entries(jnp.abs(result)) for result in outputs[: len(uses)])])
    return jax.tree.unflatten(structure, outputs[len(uses) :]), magnitude
