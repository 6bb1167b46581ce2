"""Splitting a traced function of a data set into the part that reads its rows, and the rest.

The rest is then one program for every number of rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from .fingerprints import Fingerprint, compute_program_fingerprint, has_while_loop
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    bind_equation,
    bind_inputs,
    evaluate_jaxpr,
    get_called_program,
    get_type,
    list_variables,
    read_atoms,
    trace_function,
    walk_equations,
)
from .modes import use_float64_engine
from .trees import Tree, is_traced, pytree, static_field


@dataclasses.dataclass(frozen=True)
class _StaticProgram:
    fingerprint: Fingerprint
    structure: PyTreeDef  # That of the result.
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@pytree
class Stage:
    """A traced function as an argument. Those that differ only in `constants` share a program."""

    constants: list[Array]
    program: _StaticProgram = static_field()

    @property
    def has_while_loop(self) -> bool:
        return has_while_loop(self.program.jaxpr)

    def __call__(self, *args: Tree) -> Tree:
        jaxpr = self.program.jaxpr
        # `jit_in_float64` widens any float32 array that it passes on.
        inputs = [
            leaf if leaf.dtype == aval.dtype else leaf.astype(aval.dtype)
            for leaf, aval in zip(
                [*self.constants, *jax.tree.leaves(args)], jaxpr.in_avals, strict=True
            )
        ]
        return jax.tree.unflatten(self.program.structure, evaluate_jaxpr(jaxpr, [], inputs))


class Stages(NamedTuple):
    """`function(context, *data)` is `finish(context, reduce(context, *data))`."""

    reduce: Stage
    finish: Stage
    reduced_types: list[jax.ShapeDtypeStruct]
    widths: tuple[int, int]  # The size of each stage's largest intermediate array.


def _evaluate_distinct(program: Jaxpr, *inputs: Tree) -> list[Array]:
    """Evaluate `program`, and reuse the results of any call that it repeats."""
    values = bind_inputs(program, jax.tree.leaves(inputs))
    calls: dict[Hashable, Sequence[Array]] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        return (atom.aval, repr(atom.val)) if isinstance(atom, Literal) else id(values[atom])

    for equation in program.eqns:
        key: Hashable = object()
        if equation.primitive.name == "jit" and not equation.effects:
            key = get_called_program(equation), *map(describe_atom, equation.invars)
        if key not in calls:
            calls[key] = bind_equation(equation, read_atoms(equation.invars, values))
        values.update(zip(equation.outvars, calls[key], strict=True))
    return read_atoms(program.outvars, values)


def _partition_equations(
    program: Jaxpr, data: list[Var], row_count: int
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations that read rows of `data`, with those that they need; and the others."""

    def has_rows(variable: Var) -> bool:
        # Rows may be drawn from a key.
        aval = get_type(variable)
        return row_count in aval.shape or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)

    rows = set(data)
    for equation in program.eqns:
        if not rows.isdisjoint(list_variables(equation.invars)):
            rows.update(filter(has_rows, equation.outvars))
    needed: set[Var] = set()
    first, second = [], []
    for equation in reversed(program.eqns):
        inputs = list_variables(equation.invars)
        if rows.isdisjoint(inputs) and needed.isdisjoint(equation.outvars):
            second.append(equation)
        else:
            first.append(equation)
            needed.update(inputs)
    return first[::-1], second[::-1]


class _StagePlan(NamedTuple):
    """A stage without the arrays that its function closes over."""

    jaxpr: Jaxpr
    structure: PyTreeDef
    captured_indices: list[int]
    other_constants: list[Tree]
    width: int

    def create_stage(self, captured: list[Array]) -> Stage:
        values = [*(captured[index] for index in self.captured_indices), *self.other_constants]
        fingerprint = compute_program_fingerprint(self.jaxpr, values)
        return Stage(values, _StaticProgram(fingerprint, self.structure, self.jaxpr))


def _plan_stage(
    program: Jaxpr,
    captured: list[Var],
    equations: list[JaxprEqn],
    inputs: list[Var],
    outputs: Sequence[Var | Literal],
    structure: PyTreeDef,
) -> _StagePlan:
    # An operand such as n − 1 becomes a constant too. Those of a call stay, and are folded.
    operands = [atom for e in equations if not get_called_program(e) for atom in e.invars]
    literals = {id(atom): atom for atom in operands if isinstance(atom, Literal)}
    used = {id(atom) for atoms in (outputs, *(e.invars for e in equations)) for atom in atoms}
    indices = [index for index, variable in enumerate(captured) if id(variable) in used]
    pairs = zip(program.all_invars, program.consts, strict=False)
    constants = {variable: value for variable, value in pairs if id(variable) in used}
    parameters: list[Var | Literal] = [
        *(captured[i] for i in indices),
        *constants,
        *literals.values(),
        *inputs,
    ]

    def evaluate_equations(*args: Array) -> list[Array]:
        values = dict(zip(map(id, parameters), args, strict=True))

        def read_atom(atom: Tree) -> Array:
            is_folded = isinstance(atom, Literal) and id(atom) not in values
            return atom.val if is_folded else values[id(atom)]

        for equation in equations:
            results = bind_equation(equation, [*map(read_atom, equation.invars)])
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return [jnp.asarray(read_atom(atom)) for atom in outputs]

    jaxpr = jax.make_jaxpr(evaluate_equations)(*map(get_type, parameters))
    numbers = (np.array(atom.val, get_type(atom).dtype) for atom in literals.values())
    results = (get_type(v) for equation in walk_equations(jaxpr) for v in equation.outvars)
    width = max((getattr(aval, "size", 1) for aval in results), default=1)
    return _StagePlan(jaxpr, structure, indices, [*constants.values(), *numbers], max(width, 1))


@functools.lru_cache(64)
def _plan_stages(
    traced: _StaticProgram, captured_count: int, data_count: int, row_count: int
) -> tuple[_StagePlan, _StagePlan, list[jax.ShapeDtypeStruct]]:
    program = jax.make_jaxpr(lambda *a: _evaluate_distinct(traced.jaxpr, *a))(
        *traced.jaxpr.in_avals
    )
    captured, rows = program.invars[:captured_count], program.invars[-data_count:]
    context = program.invars[captured_count:-data_count]
    first, second = _partition_equations(program, rows, row_count)
    computed = {*rows, *(variable for equation in first for variable in equation.outvars)}
    atoms = [*(atom for equation in second for atom in equation.invars), *program.outvars]
    reduced = [v for v in dict.fromkeys(list_variables(atoms)) if v in computed]
    plan_stage = functools.partial(_plan_stage, program, captured)
    return (
        plan_stage(first, [*context, *rows], reduced, jax.tree.structure([0] * len(reduced))),
        plan_stage(second, [*context, *reduced], program.outvars, traced.structure),
        [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(get_type, reduced)],
    )


@use_float64_engine()
def split_stages(
    function: Callable[..., Tree], context: Tree, data: Sequence[Tree], row_count: int
) -> Stages:
    """Trace `function(context, *data)` in float64 for these types.

    Each of `data` is an array of `row_count` rows, or a PRNG key.
    """
    program, captured, structure = trace_function(function, context, *data)
    traced = _StaticProgram(compute_program_fingerprint(program, captured), structure, program)
    # A derivative rule in the program may hold a tracer, which a cache must not keep.
    plan_stages = _plan_stages.__wrapped__ if is_traced(captured) else _plan_stages
    reduce, finish, reduced_types = plan_stages(traced, len(captured), len(data), row_count)
    stages = reduce.create_stage(captured), finish.create_stage(captured)
    return Stages(*stages, reduced_types, (reduce.width, finish.width))
