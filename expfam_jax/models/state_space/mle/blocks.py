"""The free entries of one parameter, and the coordinates in which they are searched.

An entry is quadratic in its coordinate at a bound, so an estimate on that bound is an ordinary
minimum, and Newton's method needs no constraints.
"""

import dataclasses
import enum
import math
from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.batching import Shape
from ....estimation.uncertainty import compute_safe_sqrt
from ....numerics.linalg import get_diagonal

_RIGHT_ANGLE = math.pi / 2


class Kind(enum.IntEnum):
    """What a coordinate is."""

    REAL = 0  # The entry itself.
    ROOT = 1  # The square root of the distance to a bound, or a diagonal entry of a factor.
    FACTOR = 2  # An entry below the diagonal of a Cholesky factor.
    ANGLE = 3  # On a bound at each multiple of π/2.


def find_nearest_bounds(point: Array, kinds: np.ndarray) -> Array:
    """The nearest value of each coordinate that is on a bound; NaN if there is none."""
    angles = _RIGHT_ANGLE * jnp.round(point / _RIGHT_ANGLE)
    return jnp.where(kinds == Kind.ANGLE, angles, np.where(kinds == Kind.ROOT, 0.0, np.nan))


@dataclasses.dataclass(frozen=True)
class Block:
    """Entries that may take any real value. Each has one coordinate.

    Attributes:
        shape: that of the whole parameter, without batch axes.
        indices: the index of each free entry in the flattened parameter.
    """

    name: str
    shape: Shape
    indices: tuple[int, ...]

    def get_kinds(self) -> np.ndarray:
        return np.full(len(self.indices), Kind.REAL)

    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds, which broadcast against the parameter."""
        return np.array(-math.inf), np.array(math.inf)

    def get_index_map(self) -> np.ndarray:
        """For each entry of the parameter, its index among the free entries; −1 if it is fixed."""
        index_map = np.full(math.prod(self.shape), -1)
        index_map[[*self.indices]] = np.arange(len(self.indices))
        return index_map.reshape(self.shape)

    def list_entry_indices(self) -> list[tuple[int, ...]]:
        """The index of each free entry along each axis of the parameter."""
        return [tuple(map(int, np.unravel_index(index, self.shape))) for index in self.indices]

    def get_entries[A: (Array, np.ndarray)](self, value: A) -> A:
        return value.ravel()[np.array(self.indices)]

    def set_entries(self, value: Array, entries: Array) -> Array:
        index_map = self.get_index_map()
        return jnp.where(index_map >= 0, entries[index_map], value)

    def to_entries(self, coordinates: Array, value: Array) -> Array:
        """The free entries at `coordinates`, where `value` holds the fixed ones."""
        return coordinates

    def to_coordinates(self, value: Array) -> Array:
        return self.get_entries(value)

    def convert_units(self, units: Array) -> Array:
        """The typical size of each coordinate, given that of each free entry."""
        return units


@dataclasses.dataclass(frozen=True)
class BoundedBlock(Block):
    """Entries between two bounds, of which at least one is finite."""

    low: float
    high: float

    @override
    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)


class HalfLineBlock(BoundedBlock):
    """Entries with one finite bound, such as variances."""

    def _get_bound_and_sign(self) -> tuple[float, int]:
        return (self.low, 1) if math.isfinite(self.low) else (self.high, -1)

    @override
    def get_kinds(self) -> np.ndarray:
        return np.full(len(self.indices), Kind.ROOT)

    @override
    def to_entries(self, coordinates: Array, value: Array) -> Array:
        bound, sign = self._get_bound_and_sign()
        return bound + sign * coordinates**2

    @override
    def to_coordinates(self, value: Array) -> Array:
        bound, sign = self._get_bound_and_sign()
        return jnp.sqrt(sign * (self.get_entries(value) - bound))

    @override
    def convert_units(self, units: Array) -> Array:
        return jnp.sqrt(units)


def _map_angle(angle: Array, low: Array | float, high: Array | float) -> Array:
    """low + (high − low) sin²(angle), which equals each bound exactly."""
    turn_count = jnp.round(angle / _RIGHT_ANGLE)
    distance = (high - low) * jnp.sin(angle - _RIGHT_ANGLE * turn_count) ** 2
    return jnp.where(turn_count % 2 == 0, low + distance, high - distance)


def _find_angle(entry: Array, low: Array | float, high: Array | float) -> Array:
    return jnp.arctan2(compute_safe_sqrt(entry - low), compute_safe_sqrt(high - entry))


class IntervalBlock(BoundedBlock):
    """Entries with two finite bounds."""

    @override
    def get_kinds(self) -> np.ndarray:
        return np.full(len(self.indices), Kind.ANGLE)

    @override
    def to_entries(self, coordinates: Array, value: Array) -> Array:
        return _map_angle(coordinates, self.low, self.high)

    @override
    def to_coordinates(self, value: Array) -> Array:
        return _find_angle(self.get_entries(value), self.low, self.high)

    @override
    def convert_units(self, units: Array) -> Array:
        return jnp.ones_like(units)


def _divide_by_pivot(column: Array, pivot: Array) -> Array:
    return jnp.where(pivot == 0, 0.0, column / jnp.where(pivot == 0, 1.0, pivot))


class CovarianceBlock(Block):
    """Any entries of a positive semidefinite matrix. `indices` are in its lower triangle.

    A free entry's coordinate is the same entry of a Cholesky factor, and the factor's other entries
    are solved from the fixed ones. Where a variance is fixed, its row of the factor has a fixed
    norm, so the coordinates in that row are angles.
    """

    @override
    def get_index_map(self) -> np.ndarray:
        lower = super().get_index_map()
        return np.maximum(lower, lower.T)

    @override
    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.where(np.eye(self.shape[0]), 0.0, -math.inf), np.array(math.inf)

    def _get_pivot_order(self) -> np.ndarray:
        """Fixed rows come first, so that no coordinate can make their entries infeasible."""
        is_free = self.get_index_map() >= 0
        return np.lexsort((is_free.any(1), np.diag(is_free)))

    def _locate_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of the factor that hold each coordinate."""
        order = self._get_pivot_order()
        ranks = np.argsort(order)[np.array(np.unravel_index(self.indices, self.shape))]
        return order[ranks.max(0)], ranks.min(0)

    def _find_variance_indices(self) -> np.ndarray:
        """For each coordinate, the index of its row's variance among the free entries, or −1."""
        return np.diag(self.get_index_map())[self._locate_coordinates()[0]]

    @override
    def get_kinds(self) -> np.ndarray:
        variances = self._find_variance_indices()
        conditions = [variances < 0, variances == np.arange(len(variances))]
        return np.select(conditions, [Kind.ANGLE, Kind.ROOT], Kind.FACTOR)

    def _complete_factor(self, coordinates: Array, value: Array) -> Array:
        """A factor that has these `coordinates`, and gives the fixed entries of `value`."""
        index_map, rest, columns = self.get_index_map(), value, []
        is_angle, is_remaining = np.diag(index_map) < 0, np.ones(len(value), bool)
        for j in self._get_pivot_order():
            is_free, chosen = index_map[j] >= 0, coordinates[index_map[j]]
            radii = compute_safe_sqrt(get_diagonal(rest))
            if (is_angle & is_free & is_remaining).any():
                chosen = jnp.where(is_angle, _map_angle(chosen, -radii, radii), chosen)
            solved = _divide_by_pivot(rest[j], chosen[j] if is_free[j] else radii[j])
            column = jnp.where(is_remaining, jnp.where(is_free, chosen, solved), 0.0)
            columns.append(column)
            rest -= jnp.outer(column, column)
            is_remaining = is_remaining & (np.arange(len(value)) != j)
        return jnp.stack(columns, 1)

    @override
    def to_entries(self, coordinates: Array, value: Array) -> Array:
        index_map = self.get_index_map()
        if (index_map >= 0).all():
            factor = jnp.tril(coordinates[index_map])
        else:
            factor = self._complete_factor(coordinates, value)
        return self.get_entries(factor @ factor.T)

    @override
    def to_coordinates(self, value: Array) -> Array:
        is_angle, rest, columns = np.diag(self.get_index_map()) < 0, value, []
        for j in self._get_pivot_order():
            radii = compute_safe_sqrt(get_diagonal(rest))
            column = _divide_by_pivot(rest[j], radii[j])
            columns.append(jnp.where(is_angle, _find_angle(column, -radii, radii), column))
            rest -= jnp.outer(column, column)
        return jnp.stack(columns, 1)[self._locate_coordinates()]

    @override
    def convert_units(self, units: Array) -> Array:
        variances = self._find_variance_indices()
        return jnp.where(variances < 0, 1.0, jnp.sqrt(units[variances]))


def create_block(name: str, is_free: np.ndarray, low: float, high: float) -> Block:
    """The block of the entries in the mask `is_free`, which lie between `low` and `high`."""
    fields = name, is_free.shape, tuple(np.flatnonzero(is_free).tolist())
    if not (bound_count := math.isfinite(low) + math.isfinite(high)):
        return Block(*fields)
    return (HalfLineBlock if bound_count == 1 else IntervalBlock)(*fields, low, high)


def create_covariance_block(name: str, is_free: np.ndarray) -> Block:
    return CovarianceBlock(name, is_free.shape, tuple(np.flatnonzero(np.tril(is_free)).tolist()))
