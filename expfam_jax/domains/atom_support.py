"""A scalar support with one more point, which has a probability of its own."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.trees import is_traced
from ..numerics.elementary import TINY
from ..numerics.quadrature import LogDensity
from .supports import Line, Rule, Support


def step_off_zero(x: Array) -> Array:
    """Move a node at exactly 0 aside, so that an integrand gives its density and not its atom."""
    return jnp.where(x == 0, TINY, x)


class SupportWithAtom(Line):
    """The values of `base`, and `atom`.

    The measure is that of `base` plus a unit mass at `atom`, so a density there is a probability.
    A discrete `base` may already contain the point, which then counts once.
    """

    def __init__(self, base: Support, atom: float = 0.0) -> None:
        self.base, self.atom, self.signs = base, atom, base.signs
        self.is_discrete, self.is_integer = base.is_discrete, base.is_integer
        self.has_atom = not base.is_discrete
        self.description = f"0, and {base.description}"
        if is_traced((base.low, base.high)):
            self.low, self.high = jnp.minimum(base.low, atom), jnp.maximum(base.high, atom)
        else:
            self.low, self.high = min(float(base.low), atom), max(float(base.high), atom)

    @property
    def without_atom(self) -> Support:
        return self.base

    def is_atom(self, x: Array) -> Array:
        return x == self.atom

    def has_mass(self) -> Array:
        return self.base.has_mass()

    def contains_value(self, x: Array) -> Array:
        return self.is_atom(x) | self.base.contains_value(x)

    def contains_in_closure(self, x: Array) -> Array:
        return self.is_atom(x) | self.base.contains_in_closure(x)

    def get_example(self, size: int | None) -> Array:
        example = self.base.get_example(size)
        if self.is_discrete:
            return example
        return jnp.where(self.is_atom(example), jnp.minimum(self.base.high / 2, 1.0), example)

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        return self.base.get_probe_value(u, size)

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        return jnp.where(self.is_atom(x), x, self.base.round_inward(x, dtype))

    def build_quadrature_rule(
        self, log_density: LogDensity, cuts: Sequence[Array] = ()
    ) -> Rule | None:
        """The rule of `base`, followed by a node at the atom."""
        move_node = step_off_zero if self.has_atom else jnp.asarray
        rule = self.base.build_quadrature_rule(lambda x: log_density(move_node(x)), cuts)
        if rule is None:
            return None
        nodes = move_node(rule[0])
        weights = jnp.where(self.is_atom(nodes), 0.0, rule[1])
        return jnp.append(nodes, self.atom), jnp.append(weights, 1.0)

    def _get_line(self) -> Line:
        assert isinstance(self.base, Line)
        return self.base

    def from_line(self, t: Array) -> tuple[Array, Array]:
        return self._get_line().from_line(t)

    def to_line(self, x: Array) -> Array:
        return self._get_line().to_line(x)
