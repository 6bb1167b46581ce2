"""The subset of a scalar support between two bounds."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.trees import is_traced
from ..numerics.quadrature import LogDensity
from .supports import (
    ANGLE_TOLERANCE,
    Circle,
    Endpoint,
    Interval,
    Line,
    Rule,
    Support,
    clip_to_interior,
)

_REAL = Interval(-math.inf, math.inf)
# An example lies this fraction of a bound's magnitude inside it, so that rounding keeps it there.
_EXAMPLE_MARGIN = 1e-3


class TruncationBound(Interval):
    """The values of a lower bound, if `side` is −1, or of an upper bound, if it is +1."""

    def __init__(self, side: int) -> None:
        super().__init__(-math.inf, math.inf, closed=(side < 0, side > 0))
        self.side = side

    def get_example(self, size: int | None) -> Array:
        return jnp.asarray(self.side * math.inf, float)


class TruncatedSupport(Line):
    """The values of `support` from `low` to `high` inclusive. Those may be traced or infinite."""

    def __init__(self, support: Support, low: Endpoint, high: Endpoint) -> None:
        self.is_discrete, self.is_integer = support.is_discrete, support.is_integer
        self.description, self.signs = support.description, support.signs
        self.has_atom = support.has_atom
        self._untruncated, self._max_width = support.untruncated, math.inf
        if isinstance(support, Circle):
            # An arc may start at any angle.
            self.low = jnp.where(jnp.isinf(low), support.low, low)
            self.high = jnp.where(jnp.isinf(high), support.high, high)
            self._untruncated, self._max_width = _REAL, 2 * math.pi * (1 + ANGLE_TOLERANCE)
            return
        if support.is_integer:
            low, high = jnp.ceil(low), jnp.floor(high)
        self.low = jnp.where(low > support.low, low, support.low)
        self.high = jnp.where(high < support.high, high, support.high)

    @property
    def untruncated(self) -> Support:
        return self._untruncated

    @property
    def without_atom(self) -> Support:
        if not self.has_atom:
            return self
        return TruncatedSupport(self.untruncated.without_atom, self.low, self.high)

    def _is_within_bounds(self, x: Array) -> Array:
        return (x >= self.low) & (x <= self.high)

    def has_mass(self) -> Array:
        if (outcomes := self.list_outcomes()) is not None:
            return self._is_within_bounds(outcomes).any()
        width = self.high - self.low
        is_nonempty = width >= 0 if self.is_discrete else width > 0
        return jnp.asarray(is_nonempty & (width <= self._max_width))

    def contains_value(self, x: Array) -> Array:
        return self.untruncated.contains_value(x) & self._is_within_bounds(x)

    def contains_in_closure(self, x: Array) -> Array:
        return self.untruncated.contains_in_closure(x) & self._is_within_bounds(x)

    def get_example(self, size: int | None) -> Array:
        if (outcomes := self.list_outcomes()) is not None:
            return outcomes[jnp.argmax(self._is_within_bounds(outcomes))]
        example, low, high = lax.stop_gradient(
            (self.untruncated.get_example(size), self.low, self.high)
        )
        if self.is_discrete:
            return jnp.clip(example, low, high)
        half_width = (high - low) / 2
        step = jnp.minimum(
            half_width, 1 + _EXAMPLE_MARGIN * jnp.minimum(jnp.abs(low), jnp.abs(high))
        )
        return jnp.where(
            example <= low, low + step, jnp.where(example >= high, high - step, example)
        )

    def to_argument(self, x: Array) -> Array:
        return self.untruncated.to_argument(x)

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        inside = clip_to_interior(x, self.low, self.high, dtype)
        inside = jnp.where(x == 0, x, inside) if self.has_atom else inside
        return self.untruncated.round_inward(inside, dtype)

    def list_outcomes(self) -> Array | None:
        return self.untruncated.list_outcomes()

    def build_quadrature_rule(
        self, log_density: LogDensity, cuts: Sequence[Array] = ()
    ) -> Rule | None:
        return self.untruncated.build_quadrature_rule(log_density, cuts)

    def _get_line(self) -> Line:
        assert isinstance(self.untruncated, Line)
        return self.untruncated

    def from_line(self, t: Array) -> tuple[Array, Array]:
        return self._get_line().from_line(t)

    def to_line(self, x: Array) -> Array:
        return self._get_line().to_line(x)


class ShiftedSupport(TruncatedSupport):
    """A `TruncatedSupport` after a shift or reflection, which may leave the untruncated set."""

    def __init__(self, support: Support, low: Array, high: Array) -> None:
        super().__init__(support, low, high)
        self.low, self.high = low, high

    def contains_value(self, x: Array) -> Array:
        return self._is_within_bounds(x)

    def contains_in_closure(self, x: Array) -> Array:
        return self._is_within_bounds(x)

    def _get_line(self) -> Line:
        # A distance from a bound lies in the untruncated set only if that starts at 0.
        starts_at_zero = not is_traced(self.untruncated.low) and self.untruncated.low == 0
        return self.untruncated if starts_at_zero and isinstance(self.untruncated, Line) else _REAL
