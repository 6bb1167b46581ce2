"""Rewrites of a `while` loop that a CPU's compiler does not make."""

import jax.numpy as jnp
from jax import Array, lax

from .inlining import ProgramBuilder, inline_calls, list_live_equations
from .jaxprs import (
    JaxprEqn,
    Var,
    get_type,
    is_cheap_equation,
    is_elementwise_equation,
    list_variables,
)


def unbatch_condition(loop: JaxprEqn) -> JaxprEqn:
    """Move into the body the selects that keep a finished element's state, so that they fuse."""
    condition, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    if not condition.out_avals[0].shape:
        return loop
    body_start = loop.params["cond_nconsts"]
    state_start = body_start + loop.params["body_nconsts"]

    def select_states(is_running: Array, *values: Array) -> list[Array]:
        pairs = zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True)
        axes = range(is_running.ndim)
        return [lax.select(lax.broadcast_in_dim(is_running, a.shape, axes), a, b) for a, b in pairs]

    builder = ProgramBuilder([*condition.in_avals[:body_start], *body.in_avals])
    state = builder.inputs[state_start:]
    flags = builder.add_program(condition, [*builder.inputs[:body_start], *state])
    updated = builder.add_program(body, builder.inputs[body_start:])
    outputs = builder.add_function(select_states, *flags, *updated, *state)
    body = builder.build_program(outputs, body)
    builder = ProgramBuilder(condition.in_avals)
    outputs = builder.add_function(jnp.any, *builder.add_program(condition, builder.inputs))
    params = {"cond_jaxpr": builder.build_program(outputs, condition), "body_jaxpr": body}
    return loop.replace(
        invars=[*loop.invars[:body_start], *loop.invars],
        params={**loop.params, **params, "body_nconsts": state_start},
    )


def hoist_invariants(loop: JaxprEqn) -> list[JaxprEqn]:
    """Compute once, before the loop, each costly function of an array that does not change in it.

    An example is the logarithm of the data. Returns those equations, and then the loop.
    """
    body, start = inline_calls(loop.params["body_jaxpr"]), loop.params["cond_nconsts"]
    constants = body.invars[: loop.params["body_nconsts"]]
    invariants, equations = set(constants), []
    for equation in body.eqns:
        if invariants.issuperset(list_variables(equation.invars)):
            invariants.update(equation.outvars)
            equations.append(equation)
    costly = [e for e in equations if is_elementwise_equation(e) and not is_cheap_equation(e)]
    hoisted = {e.outvars[0] for e in costly if get_type(e.outvars[0]).size > 1}
    inside = list_live_equations(
        [e for e in body.eqns if e.outvars[0] not in hoisted], body.outvars
    )
    reads = [*(atom for equation in inside for atom in equation.invars), *body.outvars]
    results = [variable for variable in dict.fromkeys(list_variables(reads)) if variable in hoisted]
    outer = dict(zip(constants, loop.invars[start:], strict=False))
    before = [
        equation.replace([outer.get(a, a) if isinstance(a, Var) else a for a in equation.invars])
        for equation in list_live_equations(equations, results)
    ]
    params = {
        "body_jaxpr": body.replace(invars=[*results, *body.invars], eqns=inside),
        "body_nconsts": len(results) + len(constants),
    }
    operands = [*loop.invars[:start], *results, *loop.invars[start:]]
    return [*before, loop.replace(operands, params={**loop.params, **params})]
