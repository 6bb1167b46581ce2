"""Ordering the equations of a flat program, so that many alike can run together."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from jax import lax

from .batching import Shape
from .inlining import Atom, list_live_equations
from .jaxprs import Jaxpr, JaxprEqn, Var, get_type, is_elementwise_equation, list_variables

# Where these change only axes of length 1, they leave the entries as they are.
_VIEW_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "squeeze"),
    *("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
}


def get_long_axes(atom: Atom) -> Shape:
    return tuple(size for size in get_type(atom).shape if size != 1)


class Kind(Hashable, Protocol):
    """Equations of equal kinds can be merged into one."""

    @property
    def can_chain(self) -> bool:
        """Whether a merged equation may need the result of another."""

    def merge_group(self, members: Sequence[JaxprEqn], schedule: Schedule) -> JaxprEqn | None:
        """Return the equation that replaces `members`, or None if it would gain too little."""


class Schedule:
    """Assigns each equation to a level. Those of one level and one kind form a group.

    Within a level, the equations that have no kind run first.
    """

    def __init__(self, jaxpr: Jaxpr, find_kind: Callable[[JaxprEqn], Kind | None]) -> None:
        self.jaxpr = jaxpr
        self.producers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
        # Variables that are elementwise functions of literals, which XLA can fold.
        self.constants: set[Var] = set()
        # What each view shows: one scalar, or the same entries with other axes of length 1.
        self._sources: dict[Var, Atom] = {}
        self._kinds: dict[JaxprEqn, Kind] = {}
        # The equations that read each variable, through any view. None stands for the caller.
        self.consumers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        self._steps: list[JaxprEqn] = []
        for equation in jaxpr.eqns:
            if self._is_view(equation):
                self._sources[equation.outvars[0]] = self.get_source(equation.invars[0])
                continue
            self._steps.append(equation)
            for variable in (inputs := self.list_inputs(equation.invars)):
                self.consumers[variable].append(equation)
            if (kind := find_kind(equation)) is None:
                continue
            if is_elementwise_equation(equation) and self.constants.issuperset(inputs):
                self.constants.add(equation.outvars[0])
            else:
                self._kinds[equation] = kind
        for variable in self.list_inputs(jaxpr.outvars):
            self.consumers[variable].append(None)

    def _is_view(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name not in _VIEW_PRIMITIVES:
            return False
        operand, primitive = equation.invars[0], equation.primitive
        if primitive is lax.broadcast_in_dim_p and get_type(self.get_source(operand)).size == 1:
            return True
        is_transposed = primitive is lax.reshape_p and equation.params["dimensions"] is not None
        return get_long_axes(operand) == get_long_axes(equation.outvars[0]) and not is_transposed

    def get_source(self, atom: Atom) -> Atom:
        return self._sources.get(atom, atom) if isinstance(atom, Var) else atom

    def list_inputs(self, atoms: Sequence[Atom]) -> list[Var]:
        return list_variables(map(self.get_source, atoms))

    def _get_delay(self, producer: JaxprEqn, consumer: JaxprEqn) -> bool:
        """Whether `consumer` must wait for the next level."""
        kind = self._kinds.get(producer)
        return kind is not None and not (kind.can_chain and kind == self._kinds.get(consumer))

    def _compute_levels(self) -> Mapping[JaxprEqn, int]:
        """Find the earliest levels, and then move each equation to the last group that it can."""
        levels: dict[JaxprEqn, int] = {}
        group_levels = collections.defaultdict(set)
        for step in self._steps:
            inputs = filter(None, map(self.producers.get, self.list_inputs(step.invars)))
            levels[step] = max((levels[e] + self._get_delay(e, step) for e in inputs), default=0)
            group_levels[self._kinds.get(step)].add(levels[step])
        last_level = max(levels.values(), default=0)
        for step in reversed(self._steps):
            consumers = filter(None, (e for v in step.outvars for e in self.consumers[v]))
            deadlines = (levels[e] - self._get_delay(step, e) for e in consumers)
            level = min(deadlines, default=last_level)
            if step in self._kinds:
                level = max(n for n in group_levels[self._kinds[step]] if n <= level)
            levels[step] = level
        return levels

    def merge_groups(self) -> Jaxpr:
        """Return the program with one equation for each group that gains from that."""
        levels, groups = self._compute_levels(), collections.defaultdict(list)
        for equation, kind in self._kinds.items():
            groups[levels[equation], kind].append(equation)
        replacements: dict[JaxprEqn, JaxprEqn | None] = {}
        for (_, kind), members in groups.items():
            if merged := kind.merge_group(members, self):
                replacements |= dict.fromkeys(members) | {members[0]: merged}

        def get_order(equation: JaxprEqn) -> tuple[int, bool]:
            """A view follows its source. The sort is stable, which keeps each level in order."""
            source = self.get_source(equation.outvars[0])
            producer = self.producers.get(source) if isinstance(source, Var) else None
            return (levels[producer], producer in self._kinds) if producer else (0, False)

        ordered = (replacements.get(e, e) for e in sorted(self.jaxpr.eqns, key=get_order))
        live = list_live_equations(list(filter(None, ordered)), self.jaxpr.outvars)
        return self.jaxpr.replace(eqns=live)
