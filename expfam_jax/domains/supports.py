"""The interface of a set of observations or parameters, and the scalar and finite sets."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from ..backend.batching import Shape
from ..backend.reductions import reduce_all
from ..backend.trees import is_traced
from ..numerics import quadrature
from ..numerics.quadrature import LogDensity
from ..numerics.special import softplus
from ..numerics.starting_points import generate_irregular_values

# An angle in float32 may exceed π, and an arc 2π, by this relative error.
ANGLE_TOLERANCE = 1e-6
# After a long sum, a probability this close to 1 cannot be distinguished from it.
_UPPER_TOLERANCE = 2.0**-46
# A log-density on the circle whose maximum exceeds its value at 0 by less is centred at 0.
_FLAT_LOG_DENSITY = 1e-6
# The points at which a density on the circle is evaluated, to bracket its mode.
_CIRCLE_GRID_SIZE = 129
# Up to this many outcomes, comparing with all of them is faster than a binary search.
_MAX_SCANNED_OUTCOMES = 256
_MAX_FLOAT = float(np.finfo(np.float64).max)

# The nodes and weights of a quadrature.
Rule = tuple[Array, Array]
type Endpoint = float | Array


class Support(abc.ABC):
    """A set of values. The methods take one value in float64, and `size` is the family's."""

    description: str
    ndim = 0
    event_size: int | None = None  # The event size, if the set determines it.
    is_discrete = False
    is_integer = False  # Whether every entry is an integer.
    is_complex = False
    has_atom = False  # Whether the set is continuous, apart from a point mass at 0.
    has_boundary = False  # Whether a parameter may lie on its boundary.
    low: Endpoint = -math.inf
    high: Endpoint = math.inf

    @property
    def untruncated(self) -> Support:
        """The set that this one was truncated from, or else itself."""
        return self

    @property
    def without_atom(self) -> Support:
        """The continuous part of a set that `has_atom`, or else the set itself."""
        return self

    @functools.cached_property
    def signs(self) -> tuple[int, ...]:
        """The signs that a value may have."""
        return (-1, 1) if is_traced(self.low) or self.low < 0 else (1,)

    def get_shape(self, size: int | None) -> Shape:
        return (size or 0,) * self.ndim

    def infer_event_size(self, shape: Shape) -> int | None:
        """Return the family's size, if a value of this shape determines it."""
        return shape[-1] if self.ndim else None

    def with_event_size(self, size: int | None) -> Support:
        """Return the set at this size, if its bounds depend on that."""
        return self

    def encode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        """Convert a batch of values from the user's form to the engine's real arrays."""
        return value

    def decode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        """Invert `encode_value`."""
        return value

    def get_public_shape(self, size: int | None) -> Shape:
        """Return the shape of one decoded value."""
        return self.get_shape(size)

    @abc.abstractmethod
    def contains_value(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def get_example(self, size: int | None) -> Array:
        """Return a value well inside the set."""

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        """Return a generic value in the set, which varies with a number u near 0."""
        return self.get_example(size)

    def contains_in_closure(self, x: Array) -> Array:
        """Return whether x is in the set or on its boundary, where a density may have a value."""
        return self.contains_value(x)

    def has_mass(self) -> Array:
        """Return whether a distribution on the set exists."""
        return jnp.array(True)

    def to_argument(self, x: Array) -> Array:
        """Return x in the form that a family's functions receive."""
        return x

    def repair_rounding(self, values: Array, epsilon: float) -> Array:
        """Restore, in a batch of values, any constraint that a relative error `epsilon` broke."""
        return values

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        """Move a draw far enough from the boundary that rounding to `dtype` keeps it inside."""
        return x

    def list_outcomes(self) -> Array | None:
        """List the values in increasing order, if they are a static, finite set of scalars."""
        return None

    def build_quadrature_rule(
        self, log_density: LogDensity, cuts: Sequence[Array] = ()
    ) -> Rule | None:
        """Build a rule that suits this density, if the set is finite or one-dimensional.

        The integrand need not be differentiable at the `cuts`.
        """
        return None


class Domain(Support):
    """A set with unconstrained coordinates, which can hold an estimated parameter."""

    @abc.abstractmethod
    def from_unconstrained(self, u: Array) -> Array: ...

    @abc.abstractmethod
    def to_unconstrained(self, x: Array) -> Array: ...

    def get_example(self, size: int | None) -> Array:
        return self.from_unconstrained(jnp.zeros(self.get_shape(size)))

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        shape = self.get_shape(size)
        return self.from_unconstrained(
            jnp.asarray(u * generate_irregular_values(math.prod(shape)).reshape(shape))
        )

    def get_independent_mask(self, u: Array) -> Array:
        """Return which coordinates are independent. The solver keeps the others fixed."""
        return jnp.ones(u.shape, bool)

    def get_bounds(self, size: int | None) -> tuple[ArrayLike, ArrayLike]:
        """Return the lower and upper bound of each entry."""
        return self.low, self.high

    def get_boundary_side(self, x: Array) -> Array:
        """Return −1 for each entry on its lower boundary, +1 on its upper, and otherwise 0."""
        return jnp.zeros(x.shape)

    def find_nearest_boundary(self, x: Array) -> Array:
        """Return the side to which each entry could move while the others stay valid."""
        return jnp.where(x - self.low <= self.high - x, -1.0, 1.0)

    def move_inside(self, x: Array, side: Array | float, distance: Array | float) -> Array:
        """Put each entry with a nonzero `side` at `distance` from that boundary."""
        if not self.has_boundary:
            return x
        if _is_finite_end(self.high):
            upper = self.high - jnp.where(
                distance > 0, jnp.maximum(distance, _UPPER_TOLERANCE), 0.0
            )
        else:
            upper = 1 / jnp.asarray(distance)
        return jnp.where(side < 0, self.low + distance, jnp.where(side > 0, upper, x))


def _is_finite_end(end: ArrayLike) -> bool | np.ndarray:
    """Return whether `end` is finite. A traced end is assumed to be."""
    return is_traced(end) or np.isfinite(np.asarray(end))


class Line(Support):
    """A continuous one-dimensional set, as an increasing function of a real t."""

    @abc.abstractmethod
    def from_line(self, t: Array) -> tuple[Array, Array]:
        """Return x, and log dx/dt."""

    @abc.abstractmethod
    def to_line(self, x: Array) -> Array:
        """Return the t of this x."""

    def transform_log_density(self, log_density: LogDensity) -> LogDensity:
        """Return the log-density of t."""

        def compute_log_density(t: Array) -> Array:
            x, log_jacobian = self.from_line(t)
            return log_density(x) + log_jacobian

        return compute_log_density

    def build_quadrature_rule(
        self, log_density: LogDensity, cuts: Sequence[Array] = ()
    ) -> Rule | None:
        if self.ndim:
            return None
        nodes, weights = quadrature.build_line_rule(
            self.transform_log_density(log_density), [*map(self.to_line, cuts)]
        )
        x, log_jacobians = self.from_line(nodes)
        return x, weights * jnp.exp(log_jacobians)


class Interval(Domain, Line):
    """The reals between two bounds, which may be traced.

    `closed` says whether each end is included. By default the finite ends are.
    """

    def __init__(
        self,
        low: Endpoint,
        high: Endpoint,
        description: str = "",
        *,
        closed: tuple[bool, bool] | None = None,
        ndim: int = 0,
    ) -> None:
        self.low, self.high = (end if is_traced(end) else float(end) for end in (low, high))
        self.bounded, self.ndim = (bool(_is_finite_end(low)), bool(_is_finite_end(high))), ndim
        self.closed = closed or self.bounded
        self.has_boundary, self.description = any(self.closed), description
        if not is_traced((low, high)):
            if not low < high:
                raise ValueError(f"An interval needs low < high, but got {low} and {high}.")
            left, right = "[" if self.closed[0] else "(", "]" if self.closed[1] else ")"
            self.description = description or f"{left}{self.low:g}, {self.high:g}{right}"

    def contains_value(self, x: Array) -> Array:
        # A CPU compares with the largest float in half the time that a strict test for ∞ takes.
        low, high = (
            self.low if self.bounded[0] else -_MAX_FLOAT,
            self.high if self.bounded[1] else _MAX_FLOAT,
        )
        is_above = x >= self.low if self.closed[0] else x > low if self.bounded[0] else x >= low
        is_below = x <= self.high if self.closed[1] else x < high if self.bounded[1] else x <= high
        return reduce_all(is_above & is_below)

    def contains_in_closure(self, x: Array) -> Array:
        low, high = self.low if self.bounded[0] else -_MAX_FLOAT, self.high
        return reduce_all((x >= low) & (x <= (high if self.bounded[1] else _MAX_FLOAT)))

    def from_unconstrained(self, u: Array) -> Array:
        if all(self.bounded):
            return self.low + (self.high - self.low) * jax.nn.sigmoid(u)
        if self.bounded[0]:
            return self.low + jnp.exp(u)
        return self.high - jnp.exp(-u) if self.bounded[1] else u

    def to_unconstrained(self, x: Array) -> Array:
        return map_to_line(x, self.low, self.high)

    def from_line(self, t: Array) -> tuple[Array, Array]:
        if not any(self.bounded):
            return jnp.sinh(t), jnp.log(jnp.cosh(t))
        if all(self.bounded):
            return self.from_unconstrained(t), jnp.log(self.high - self.low) + t - 2 * softplus(t)
        return self.from_unconstrained(t), t if self.bounded[0] else -t

    def to_line(self, x: Array) -> Array:
        return self.to_unconstrained(x) if any(self.bounded) else jnp.arcsinh(x)

    def get_boundary_side(self, x: Array) -> Array:
        if not self.has_boundary:
            return super().get_boundary_side(x)
        is_upper = self.closed[1] & (x >= self.high - _UPPER_TOLERANCE)
        is_upper &= x <= self.high + _UPPER_TOLERANCE
        return jnp.where(self.closed[0] & (x == self.low), -1.0, 1.0 * is_upper)

    def find_nearest_boundary(self, x: Array) -> Array:
        closer = super().find_nearest_boundary(x)
        return closer if all(self.closed) else jnp.full_like(x, self.closed[1] - self.closed[0])

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        return clip_to_interior(x, self.low, self.high, dtype)


class ShorterVector(Interval):
    """Vectors with one entry fewer than the family's size."""

    def get_shape(self, size: int | None) -> Shape:
        return ((size or 1) - 1,)

    def infer_event_size(self, shape: Shape) -> int:
        return shape[-1] + 1


class DegreesOfFreedom(Interval):
    """The numbers above d − 1, where d is the family's size."""

    def with_event_size(self, size: int | None) -> Interval:
        return Interval((size or 1) - 1, math.inf, closed=(False, False))


def clip_to_interior(x: Array, low: Endpoint, high: Endpoint, dtype: np.dtype) -> Array:
    """Clip x to the numbers of type `dtype` that lie strictly between `low` and `high`."""

    def get_next_float(end: Endpoint, other: Endpoint) -> Array:
        end, other = (jax.lax.stop_gradient(jnp.asarray(e, dtype)) for e in (end, other))
        # XLA reads subnormal numbers as zero.
        tiny = jnp.sign(other) * np.finfo(dtype).tiny
        return jnp.where(end == 0, tiny, jnp.nextafter(end, other))

    return jnp.clip(x, get_next_float(low, high), get_next_float(high, low))


def map_to_line(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Return the log of the distance to one finite bound, or the logit between two."""
    has_low, has_high = _is_finite_end(low), _is_finite_end(high)
    if not np.any(has_low | has_high):
        return x
    if np.all(has_low) and not np.any(has_high):
        return jnp.log(x - low)
    u = jnp.log(jnp.where(has_low, x - low, 1.0)) - jnp.log(jnp.where(has_high, high - x, 1.0))
    return jnp.where(has_low | has_high, u, x)


class Integers(Support):
    """The integers from `low` to `high`, which may be traced."""

    is_discrete = is_integer = True

    def __init__(self, low: Endpoint, high: Endpoint, description: str = "") -> None:
        self.low, self.high = low, high
        self.description = description or f"the whole numbers from {low} to {high}"

    def contains_value(self, x: Array) -> Array:
        return (x >= self.low) & (x <= self.high) & (x - jnp.floor(x) == 0)

    def get_example(self, size: int | None) -> Array:
        return jnp.asarray(
            jnp.where(self.low > -math.inf, self.low, jnp.minimum(self.high, 0)), float
        )

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        return jnp.minimum(self.get_example(size) + jnp.round(2 * jnp.abs(u)), self.high)

    def list_outcomes(self) -> Array | None:
        if isinstance(self.low, int) and isinstance(self.high, int):
            return jnp.arange(self.low, self.high + 1, dtype=float)
        return None

    def build_quadrature_rule(self, log_density: LogDensity, cuts: Sequence[Array] = ()) -> Rule:
        if (values := self.list_outcomes()) is not None:
            return values, jnp.ones_like(values)
        low, high = (jnp.asarray(end, float) for end in (self.low, self.high))
        return quadrature.build_integer_rule(log_density, low, high)


class Circle(Line):
    """Angles in radians, in any range. As a `Line` it is the interval from −π to π."""

    description = "the finite angles"
    low, high = -math.pi, math.pi

    def contains_value(self, x: Array) -> Array:
        return jnp.isfinite(x)

    def get_example(self, size: int | None) -> Array:
        return jnp.zeros(())

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        return jnp.asarray(u)

    def from_line(self, t: Array) -> tuple[Array, Array]:
        return math.pi * jnp.tanh(t / 2), math.log(2 * math.pi) + t - 2 * softplus(t)

    def to_line(self, x: Array) -> Array:
        return map_to_line(x, self.low, self.high)

    def wrap_angle(self, x: Array) -> Array:
        """Wrap x into [−π, π]. An angle that only rounding took outside is not moved."""
        is_inside = jnp.abs(x) < math.pi * (1 + ANGLE_TOLERANCE)
        turns = jnp.where(is_inside, 0.0, jnp.round(x / (2 * math.pi)))
        return x - 2 * math.pi * turns

    def build_quadrature_rule(self, log_density: LogDensity, cuts: Sequence[Array] = ()) -> Rule:
        grid = jnp.linspace(-math.pi, math.pi, _CIRCLE_GRID_SIZE)
        mode, maximum = quadrature.find_mode(log_density, grid)
        mode = jnp.where(log_density(0 * mode) >= maximum - _FLAT_LOG_DENSITY, 0.0, mode)
        rule = super().build_quadrature_rule(lambda x: log_density(mode + x))
        assert rule is not None
        return mode + rule[0], rule[1]


def _hash_outcome[A: (Array, np.ndarray)](entries: Iterable[A], to_bits: Callable[[A], A]) -> A:
    """Hash an outcome's entries in order, with the same result in NumPy and in JAX."""
    key: Any = np.uint64(0)
    for entry in entries:
        key = (key ^ to_bits(entry)) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return key


def _compute_sorted_keys(values: np.ndarray) -> np.ndarray:
    columns = values.reshape(len(values), -1).T
    return np.sort(
        _hash_outcome(columns, lambda column: (column.astype(float) + 0.0).view(np.uint64))
    )


class Finite(Support):
    """A list of outcomes, one in each row. Membership is tested by hash."""

    is_discrete = True

    def __init__(self, values: npt.ArrayLike) -> None:
        self.values = np.array(values)
        if self.values.dtype.kind not in "biuf" or not self.values.size or not self.values.ndim:
            raise ValueError("A finite support needs an array of numbers, one row per outcome.")
        self.ndim, self.is_integer = self.values.ndim - 1, self.values.dtype.kind != "f"
        self.event_size = self.values.shape[-1] if self.ndim else None
        self.low, self.high = float(self.values.min()), float(self.values.max())
        self.description = f"the {len(self.values)} listed outcomes"
        keys = _compute_sorted_keys(self.values)
        if not (np.diff(keys).all() and np.isfinite(self.high - self.low)):
            raise ValueError("A finite support must list each outcome once, in finite numbers.")
        if not self.is_integer:
            # An observation may have been rounded to float32.
            keys = np.union1d(keys, _compute_sorted_keys(self.values.astype(np.float32)))
        elif max(-self.low, self.high) < 128:
            self.values = self.values.astype(np.int8)  # Compiled programs hold a copy.
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            self.table, self._keys = jnp.asarray(self.values), jnp.asarray(keys)

    def get_shape(self, size: int | None) -> Shape:
        return self.values.shape[1:]

    def contains_value(self, x: Array) -> Array:
        entries = jnp.where(x == 0, 0.0, x).ravel()
        key = _hash_outcome(entries, lambda entry: jax.lax.bitcast_convert_type(entry, np.uint64))
        if len(self._keys) <= _MAX_SCANNED_OUTCOMES:
            return jnp.any(self._keys == key)
        return self._keys[jnp.searchsorted(self._keys, key)] == key

    def get_example(self, size: int | None) -> Array:
        return jnp.asarray(self.values[0], float)

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        return self.table[(jnp.abs(u) * 0.7 * len(self.values)).astype(int)].astype(float)

    def to_argument(self, x: Array) -> Array:
        return x.astype(int) if self.is_integer else x

    def list_outcomes(self) -> Array | None:
        return None if self.ndim else jnp.asarray(np.sort(self.values), float)

    def build_quadrature_rule(self, log_density: LogDensity, cuts: Sequence[Array] = ()) -> Rule:
        return self.table.astype(float), jnp.ones(len(self.values))
