"""Maps from the unit cube onto a sphere or a torus, under which a smooth integrand is periodic."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.platforms import insert_barrier
from ...backend.trees import pytree, static_field, sum_terms
from ..integral import Integrand
from ..starting_points import generate_irregular_values

# Functions of one coordinate, of which the last is its term of the log-Jacobian.
type AxisTerms = tuple[Array, ...]

# Replaces a lower log-integrand, so that its differences do not overflow.
MIN_LOG_VALUE = -1e150
# These shift the grid off a density's axes of symmetry, where an error estimate could vanish.
_ANGLE_OFFSET, _LATITUDE_OFFSET = 0.2718281828, 0.0141421356
# The relative variation of an angle's spacing, so that no harmonic is constant on the grid.
_ANGLE_MODULATION = 0.1
# The latitude's coordinate covers this range on each side, which ends 2e-13 from a pole.
_LATITUDE_RANGE = 4.1
# A perturbation of this relative size separates equal eigenvalues by more than rounding can.
_EIGENVALUE_SEPARATION = 1e-7
# A larger log-density is not used to orient a chart, since its square could overflow.
_MAX_ORIENTING_VALUE = 1e100


class Nodes(NamedTuple):
    entries: Array  # A column for each node, so that a loop over the nodes is vectorised.
    log_jacobians: Array

    @property
    def points(self) -> Array:
        return self.entries.T

    def evaluate_logs(self, integrand: Integrand) -> Array:
        """Return the log-integrand on the cube."""
        logs = jax.vmap(integrand)(self.points).log_value
        return jnp.maximum(logs + self.log_jacobians, MIN_LOG_VALUE)


class Chart(Protocol):
    """A map in two steps, so that a grid needs special functions only along its axes."""

    @property
    def axis_count(self) -> int:
        """The dimension of the cube."""

    @property
    def event_size(self) -> int:
        """The number of entries of a point."""

    def map_axes(self, coordinates: Array) -> list[AxisTerms]:
        """Return the terms of each row of `coordinates`, which is an axis of the cube."""

    def combine_axes(self, axes: Sequence[AxisTerms]) -> Nodes:
        """Return the flattened nodes. The arrays of the different `axes` broadcast together."""


def _map_angle(u: Array) -> tuple[Array, Array]:
    phase = 2 * math.pi * u + _ANGLE_OFFSET
    slope = 2 * math.pi * (1 + _ANGLE_MODULATION * jnp.cos(phase))
    return phase + _ANGLE_MODULATION * jnp.sin(phase), jnp.log(slope)


def _create_nodes(entries: Sequence[Array], axes: Sequence[AxisTerms]) -> Nodes:
    columns = jnp.stack(jnp.broadcast_arrays(*entries)).reshape(len(entries), -1)
    return Nodes(columns, sum_terms(terms[-1] for terms in axes).ravel())


@pytree
class TorusChart:
    """For an integrand that is periodic in each angle."""

    axis_count: int = static_field()

    @property
    def event_size(self) -> int:
        return self.axis_count

    def map_angle(self, u: Array) -> tuple[Array, Array]:
        angle, log_slope = _map_angle(u)
        return jnp.where(angle > math.pi, angle - 2 * math.pi, angle), log_slope

    def map_axes(self, coordinates: Array) -> list[AxisTerms]:
        return [*zip(*insert_barrier(self.map_angle(coordinates)), strict=True)]

    def combine_axes(self, axes: Sequence[AxisTerms]) -> Nodes:
        return _create_nodes([angle for angle, _ in axes], axes)


@pytree
class OpenTorusChart(TorusChart):
    """For an integrand that may jump at ±π, as an angle itself does.

    The slope is proportional to sin⁶ πu, which makes that jump smooth (Sidi, 1993).
    """

    @override
    def map_angle(self, u: Array) -> tuple[Array, Array]:
        sine, cosine = jnp.sin(math.pi * u), jnp.cos(math.pi * u)
        series = 2 + sine**2 * (4 / 3 + sine**2 * 16 / 15)
        log_slope = jnp.log(32 * math.pi / 5 * sine**6)
        return math.pi * (2 * u - 1) - sine * cosine * series, log_slope


def _map_latitudes(u: Array) -> AxisTerms:
    """Return each latitude's sine and cosine, and its log-Jacobian.

    Exponentials are accurate enough here, and compile much faster than hyperbolic functions.
    """
    growth = jnp.exp(_LATITUDE_RANGE * (2 * u - 1) + _LATITUDE_OFFSET)
    tangent = jnp.exp((growth - 1 / growth) / 2)
    cosine = 2 / (tangent + 1 / tangent)
    dimensions = np.arange(len(u) + 1, 1, -1).reshape(-1, *(1,) * (u.ndim - 1))
    log_slope = jnp.log(_LATITUDE_RANGE * (growth + 1 / growth))
    return (tangent - 1 / tangent) * cosine / 2, cosine, log_slope + dimensions * jnp.log(cosine)


@pytree
class SphereChart:
    """Latitudes, each with a sine of tanh sinh s, and then a longitude.

    The first columns of the orthogonal matrix `frame` are the polar axes.
    """

    frame: Array

    @property
    def axis_count(self) -> int:
        return len(self.frame) - 1

    @property
    def event_size(self) -> int:
        return len(self.frame)

    def map_axes(self, coordinates: Array) -> list[AxisTerms]:
        angle, log_slope = _map_angle(coordinates[-1])
        longitude = jnp.cos(angle), jnp.sin(angle), log_slope
        latitudes, longitude = insert_barrier((_map_latitudes(coordinates[:-1]), longitude))
        return [*zip(*latitudes, strict=True), longitude]

    def combine_axes(self, axes: Sequence[AxisTerms]) -> Nodes:
        entries, radius = [], jnp.ones(())
        for height, ratio, _ in axes:
            entries.append(radius * height)
            radius *= ratio
        entries.append(radius)
        rotated = [sum_terms(row[i] * e for i, e in enumerate(entries)) for row in self.frame]
        return _create_nodes(rotated, axes)


@functools.cache
def _build_quadratic_design(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return unit vectors, and the map from values there to b and Q in bᵀx + xᵀQx."""
    points = np.array([*itertools.product((-3.0, -1.0, 1.0, 3.0), repeat=size)])
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    products = (points[:, :, None] * points[:, None]).reshape(len(points), -1)
    return points, np.linalg.pinv(np.hstack([points, products]), rtol=1e-10)


def create_sphere_chart(integrand: Integrand, size: int) -> SphereChart:
    """Align a chart with the log-integrand's quadratic part. That affects only the cost.

    A girdle then lies along the grid, and a mode on the equator, where the nodes are closest.
    """
    points, projection = _build_quadratic_design(size)
    logs = lax.stop_gradient(jax.vmap(integrand)(jnp.asarray(points)).log_value)
    coefficients = projection @ jnp.where(jnp.abs(logs) < _MAX_ORIENTING_VALUE, logs, 0.0)
    linear, quadratic = coefficients[:size], coefficients[size:].reshape(size, size)
    matrix = quadratic + jnp.outer(linear, linear) / (1 + jnp.linalg.norm(linear))
    # Rounding must not decide the eigenvectors or their signs, since the draws depend on them.
    generic = generate_irregular_values(size)
    matrix += _EIGENVALUE_SEPARATION * (1 + jnp.abs(matrix).max()) * np.diag(generic)
    frame = jnp.linalg.eigh(matrix)[1]
    return SphereChart(jnp.where(generic @ frame < 0, -frame, frame))
