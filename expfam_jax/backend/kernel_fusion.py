"""Rewriting a program for a CPU, so that each run of operations on small arrays is one kernel.

Compile time is nearly proportional to the number of kernels. This runs when a program is lowered,
after autodiff and `vmap`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array, lax

from .batching import Shape
from .elementwise_kernel import kernel_p, store_p
from .inlining import Atom, inline_calls
from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    evaluate_jaxpr,
    get_body_parameter,
    get_type,
    is_cheap_equation,
    is_elementwise_equation,
    remove_dead_code,
)
from .loop_rewriting import hoist_invariants, unbatch_condition
from .scheduling import Kind, Schedule, get_long_axes
from .tuning import Tuning

# XLA computes the results of these inside the loops that read them.
_INDEXING_PRIMITIVES = {"dynamic_slice", "iota", "reshape", "slice", "transpose", "unstack"}
# Merged sums add this many terms at a time, as XLA's own do, to limit the rounding error.
_SUM_BLOCK_LENGTH = 32


def fuse_kernels(
    function: Callable[..., Sequence[Array]], tuning: Tuning, *inputs: Array
) -> Sequence[Array]:
    """Evaluate the rewritten `function(*inputs)`, which takes and returns flat arrays."""
    jaxpr = jax.make_jaxpr(function)(*inputs)
    if jaxpr.effects:
        return evaluate_jaxpr(jaxpr, [], inputs)

    @functools.cache
    def rewrite_program(jaxpr: Jaxpr) -> Jaxpr:
        flat = inline_calls(jaxpr)
        equations = list(itertools.chain.from_iterable(map(rewrite_loop, flat.eqns)))
        is_hoisted = len(equations) > len(flat.eqns)
        flat = flat.replace(eqns=list(map(rewrite_bodies, equations)))
        # Work that left a loop may also be done outside it.
        flat = inline_calls(flat) if is_hoisted else flat
        return Schedule(flat, functools.partial(_find_kind, tuning=tuning)).merge_groups()

    def rewrite_loop(equation: JaxprEqn) -> list[JaxprEqn]:
        is_loop = equation.primitive is lax.while_p
        return hoist_invariants(unbatch_condition(equation)) if is_loop else [equation]

    def rewrite_bodies(equation: JaxprEqn) -> JaxprEqn:
        if (name := get_body_parameter(equation)) is None:
            return equation
        bodies = jax.tree.map(rewrite_program, equation.params[name])
        return equation.replace(params={**equation.params, name: bodies})

    return evaluate_jaxpr(rewrite_program(remove_dead_code(jaxpr)), [], inputs)


def _find_kind(equation: JaxprEqn, tuning: Tuning) -> Kind | None:
    is_sum = equation.primitive is lax.reduce_sum_p and len(equation.params["axes"]) == 1
    if not (is_sum or is_elementwise_equation(equation)):
        return None
    types = list(map(get_type, (*equation.invars, *equation.outvars)))
    if not all(0 < aval.size <= tuning.fused_kernel_entries and _is_real(aval) for aval in types):
        return None
    if not is_sum:
        return _Elementwise(get_long_axes(equation.outvars[0]), tuning.min_saved_loops)
    shape, (axis,) = types[0].shape, equation.params["axes"]
    has_blocks = shape[axis] <= 2 * _SUM_BLOCK_LENGTH or not shape[axis] % _SUM_BLOCK_LENGTH
    return _SmallSum(shape, axis) if has_blocks and types[0].dtype == np.float64 else None


def _is_real(aval: jax.core.ShapedArray) -> bool:
    return isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biuf"


@dataclasses.dataclass(frozen=True)
class _SmallSum:
    """XLA gives each sum one or two kernels, but one reduction of several arrays shares them."""

    shape: Shape
    axis: int
    can_chain = False

    def merge_group(self, members: Sequence[JaxprEqn], schedule: Schedule) -> JaxprEqn | None:
        if len(members) < 2:
            return None
        operands = [equation.invars[0] for equation in members]
        call = jax.make_jaxpr(jax.jit(self._sum_together))(*map(get_type, operands)).eqns[0]
        return call.replace(operands, [equation.outvars[0] for equation in members])

    def _sum_together(self, *terms: Array) -> Sequence[Array]:
        def reduce_axis(arrays: list[Array], axis: int) -> list[Array]:
            zeros = [np.zeros(())] * len(arrays)
            return lax.reduce(arrays, zeros, functools.partial(jax.tree.map, lax.add), [axis])

        shape, axis = self.shape, self.axis
        if shape[axis] <= 2 * _SUM_BLOCK_LENGTH:
            return reduce_axis(list(terms), axis)
        blocks = (*shape[:axis], _SUM_BLOCK_LENGTH, -1, *shape[axis + 1 :])
        return reduce_axis(reduce_axis([array.reshape(blocks) for array in terms], axis), axis)


@dataclasses.dataclass(frozen=True)
class _Elementwise:
    """Elementwise equations whose results have these axes, apart from any of length 1."""

    shape: Shape
    min_saved_loops: int
    can_chain = True

    def merge_group(self, members: Sequence[JaxprEqn], schedule: Schedule) -> JaxprEqn | None:
        inside, results = set(members), (equation.outvars[0] for equation in members)
        outputs = [v for v in results if not inside.issuperset(schedule.consumers[v])]
        if self._count_saved_loops(members, outputs, schedule) < self.min_saved_loops:
            return None
        kernel = _KernelBuilder(self.shape, schedule)
        for equation in members:
            kernel.add_equation(equation)
        return kernel.build_equation(outputs)

    def _count_saved_loops(
        self, members: Sequence[JaxprEqn], outputs: list[Var], schedule: Schedule
    ) -> int:
        """Estimate how many more loops XLA would need for these equations than a kernel does."""
        costly = (equation.outvars[0] for equation in members if not is_cheap_equation(equation))
        stored = {*outputs, *(v for v in costly if len(schedule.consumers[v]) > 1)}

        def needs_copy(variable: Var) -> bool:
            """A kernel cannot slice or broadcast as it reads."""
            producer = schedule.producers.get(variable)
            is_indexed = producer is not None and producer.primitive.name in _INDEXING_PRIMITIVES
            return is_indexed or get_long_axes(variable) not in (self.shape, ())

        inputs = {v for equation in members for v in schedule.list_inputs(equation.invars)}
        return len(stored) - sum(map(needs_copy, inputs - schedule.constants)) - 1


class _KernelBuilder:
    """Converts elementwise equations on arrays to the scalar body of one kernel."""

    def __init__(self, shape: Shape, schedule: Schedule) -> None:
        self._shape, self._schedule = shape, schedule
        self._scalars: dict[Var, Atom] = {}
        # By array and by the shape to which it is broadcast, which is None for a shared scalar.
        self._inputs: dict[tuple[Var, Shape | None], Var] = {}
        self._equations: list[JaxprEqn] = []

    def add_equation(self, equation: JaxprEqn) -> None:
        (result,) = equation.outvars
        operands = [self._read_operand(atom, get_type(result).shape) for atom in equation.invars]
        if equation.primitive is store_p:
            self._scalars[result] = operands[0]
        else:
            self._scalars[result] = scalar = _create_scalar(result)
            self._equations.append(equation.replace(operands, [scalar]))

    def _read_operand(self, atom: Atom, result_shape: Shape) -> Atom:
        if isinstance(source := self._schedule.get_source(atom), Literal):
            return source
        if source in self._schedule.constants and source not in self._scalars:
            self.add_equation(self._schedule.producers[source])
        if source in self._scalars:
            return self._scalars[source]
        key: tuple[Var, Shape | None] = source, self._shape
        if get_long_axes(source) != self._shape:
            key = (source, None) if get_type(source).size == 1 else (cast(Var, atom), result_shape)
        return self._inputs.setdefault(key, _create_scalar(source))

    def build_equation(self, outputs: list[Var]) -> JaxprEqn:
        body = self._schedule.jaxpr.replace(
            constvars=[],
            invars=list(self._inputs.values()),
            outvars=[self._scalars[variable] for variable in outputs],
            eqns=self._equations,
            is_high=False,  # Unlike the whole program, it has no primitive that JAX must expand.
        )
        params = {
            "body": body,
            "input_shapes": tuple(shape for _, shape in self._inputs),
            "output_shapes": tuple(get_type(variable).shape for variable in outputs),
        }
        inputs: list[Atom] = [variable for variable, _ in self._inputs]
        return self._schedule.producers[outputs[0]].replace(inputs, outputs, kernel_p, params)


def _create_scalar(like: Atom) -> Var:
    return Var(jax.core.ShapedArray((), get_type(like).dtype))
