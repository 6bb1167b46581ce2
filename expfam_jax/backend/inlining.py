"""Building a jaxpr that has no calls and no repeated equations, without tracing its parts again."""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util

from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_inputs,
    get_called_program,
    get_type,
    list_results,
)
from .trees import Tree

type Atom = Var | Literal

# Each distinct traceback takes time to lower and to compile.
_NO_SOURCE = source_info_util.new_source_info()


def _is_identity(equation: JaxprEqn) -> bool:
    if equation.primitive is lax.convert_element_type_p:
        return get_type(equation.invars[0]).dtype == get_type(equation.outvars[0]).dtype
    return equation.primitive.name == "stop_gradient"


def _create_key(atom: Atom) -> Hashable:
    if isinstance(atom, Var):
        return atom
    return get_type(atom).dtype, get_type(atom).shape, np.asarray(atom.val).tobytes()


class ProgramBuilder:
    """Collects the equations of programs that have no effects. The result has no derivative."""

    def __init__(self, input_types: Sequence[jax.core.AbstractValue]) -> None:
        self.inputs = [Var(aval) for aval in input_types]
        self._constants: dict[int, tuple[Var, object]] = {}
        self._equations: list[JaxprEqn] = []
        self._results: dict[Hashable, Sequence[Atom]] = {}

    def add_function(self, function: Callable[..., Tree], *operands: Atom) -> list[Atom]:
        return self.add_program(jax.make_jaxpr(function)(*map(get_type, operands)), operands)

    def add_program(self, jaxpr: Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        atoms = bind_inputs(jaxpr, operands)
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            atoms[variable] = self._constants.setdefault(id(value), (Var(variable.aval), value))[0]
        for equation in jaxpr.eqns:
            inputs = [atoms[a] if isinstance(a, Var) else a for a in equation.invars]
            atoms.update(zip(equation.outvars, self._add_equation(equation, inputs), strict=True))
        return [atoms[a] if isinstance(a, Var) else a for a in jaxpr.outvars]

    def _add_equation(self, equation: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if _is_identity(equation):
            return operands
        if equation.primitive is lax.select_n_p and isinstance(operands[0], Literal):
            return [operands[1 + int(operands[0].val)]]
        if (called := get_called_program(equation)) is not None:
            return self.add_program(called, operands)
        key = equation.primitive, *equation.params.items(), *map(_create_key, operands)
        if key not in self._results:
            self._results[key] = outputs = [Var(variable.aval) for variable in equation.outvars]
            self._equations.append(equation.replace(operands, outputs, source_info=_NO_SOURCE))
        return self._results[key]

    def build_program(self, outputs: Sequence[Atom], like: Jaxpr) -> Jaxpr:
        """Build the program that computes `outputs`, with the name of `like`."""
        return like.replace(
            constvars=[variable for variable, _ in self._constants.values()],
            consts=[value for _, value in self._constants.values()],
            invars=self.inputs,
            outvars=list(outputs),
            eqns=list_live_equations(self._equations, outputs),
        )


def list_live_equations(equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> list[JaxprEqn]:
    live_variables, live = {atom for atom in outputs if isinstance(atom, Var)}, []
    for equation in reversed(equations):
        if not live_variables.isdisjoint(list_results(equation)):
            live_variables.update(atom for atom in equation.invars if isinstance(atom, Var))
            live.append(equation)
    return live[::-1]


def inline_calls(jaxpr: Jaxpr) -> Jaxpr:
    builder = ProgramBuilder(jaxpr.in_avals)
    return builder.build_program(builder.add_program(jaxpr, builder.inputs), jaxpr)
