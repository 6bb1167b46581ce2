"""Scalar draws that are too near an end of their support for float64 to resolve.

That has a non-negligible probability only where the density is a power of the distance from the
end, and then the log-density is linear in the log of that distance. Three nodes give the line.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.branches import run_fallback
from ..backend.trees import Tree, select_tree, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution
from ..core.spec import FamilySpec
from ..domains.supports import Circle
from ..numerics.quadrature import MAX_EXPONENT
from .density import compute_log_prob

# The distances of the nodes from an end at 0, whose squares are in range. An infinite end uses
# their reciprocals. The first node is the threshold beyond which a draw is extrapolated.
_ABSOLUTE_DISTANCES = 2.0 ** -np.array([300, 350, 400])
# The distances from any other end, as fractions of it.
_RELATIVE_DISTANCES = 2.0 ** -np.array([30, 40, 50])
# Three values lie on a line if their two differences agree to this relative tolerance.
_LINE_TOLERANCE = 1e-5
# With a higher power of the distance, a draw reaches the threshold with a negligible probability.
_MAX_POWER = -1e-3


def _is_linear(values: Array) -> Array:
    first, second = jnp.diff(values)
    return jnp.abs(first - second) <= _LINE_TOLERANCE * jnp.abs(second)


class PowerTail(NamedTuple):
    """The log-density at three nodes, which are `origin + direction * distances`."""

    origin: Array
    direction: Array
    distances: Array
    log_probs: Array

    @property
    def nodes(self) -> Array:
        return self.origin + self.direction * self.distances

    @property
    def power(self) -> Array:
        """The exponent of the distance in the density."""
        return jnp.diff(self.log_probs)[1] / jnp.diff(jnp.log(self.distances))[1]

    def extrapolate_values(self, values: Array, log_prob: Array) -> Array:
        """The point with this log-density, on the line through `values` at the nodes."""
        fraction = (log_prob - self.log_probs[2]) / jnp.diff(self.log_probs)[1]
        return values[2] + fraction * jnp.diff(values)[1]

    def extrapolate_image(self, images: Array, log_prob: Array, otherwise: Array) -> Array:
        """As `extrapolate_values`, for `images` that are linear or else a power of the distance."""
        logs = jnp.log(jnp.abs(jnp.where(images == 0, 1.0, images)))
        exponent = jnp.minimum(self.extrapolate_values(logs, log_prob), MAX_EXPONENT)
        power = jnp.where(_is_linear(logs), jnp.sign(images[2]) * jnp.exp(exponent), otherwise)
        return jnp.where(_is_linear(images), self.extrapolate_values(images, log_prob), power)

    def draw_point(self, u: Array) -> tuple[Array, Array]:
        """A draw beyond the first node, and its log-density. Derivatives keep its cdf fixed."""
        logs, order = jnp.log(self.distances), self.power + 1
        log_mass = self.log_probs[0] + logs[0] - jnp.log(jnp.abs(order))
        step = (lax.stop_gradient(log_mass) - log_mass + jnp.log(u)) / order
        distance = jnp.exp(jnp.minimum(logs[0] + step, MAX_EXPONENT))
        return self.origin + self.direction * distance, self.log_probs[0] + self.power * step


def can_have_power_tail(spec: FamilySpec) -> bool:
    """False for a vector, an angle, or a family whose shape is the same at all parameters."""
    root = spec.root_spec
    has_shape = not root.domains.keys() <= root.symmetry.parameter_names
    support = root.static_support
    return (has_shape or not root.has_named_parameters) and not (
        support.ndim or isinstance(support, Circle)
    )


def _locate_end(dist: BoundDistribution, y: Array) -> tuple[Array, ...]:
    """Whether y is beyond the first node of an end; and that end's origin, direction and nodes."""
    support = dist.bound_family.observed_support
    ends, inward = jnp.array([support.low, support.high], float), jnp.array([1.0, -1.0])
    is_infinite = jnp.isinf(ends)
    origins, directions = jnp.where(is_infinite, 0.0, ends), jnp.where(is_infinite, -inward, inward)
    magnitudes = lax.stop_gradient(jnp.abs(origins))[:, None]
    distances = jnp.where(magnitudes == 0, _ABSOLUTE_DISTANCES, magnitudes * _RELATIVE_DISTANCES)
    distances = jnp.where(is_infinite[:, None], 1 / _ABSOLUTE_DISTANCES, distances)
    is_near = inward * y < inward * (origins + directions * distances[:, 0])
    pairs = origins, directions, distances
    return is_near.any(), *(jnp.where(is_near[1], pair[1], pair[0]) for pair in pairs)


def _fit_power_tail(dist: BoundDistribution, y: Array) -> PowerTail:
    _, origin, direction, distances = _locate_end(dist, y)
    tail = PowerTail(origin, direction, distances, jnp.zeros(3))
    return tail._replace(log_probs=jax.vmap(compute_log_prob, (None, 0))(dist, tail.nodes))


def extrapolate_near_end(
    evaluate: Callable[[Tree], Tree],
    extrapolate: Callable[[PowerTail, Tree], Tree],
    dist: BoundDistribution,
    y: Array,
    args: Tree,
) -> Tree:
    """`evaluate(args)`; or `extrapolate(tail, args)` if the draw y of `dist` is in a power tail.

    Neither function's NaNs reach a derivative where it is not selected.
    """
    if not can_have_power_tail(dist.family.spec):
        return evaluate(args)
    frozen, y = lax.stop_gradient((dist, y))
    is_near = _locate_end(frozen, y)[0]

    def compute_near_end() -> Tree:
        trial = _fit_power_tail(frozen, y)
        is_power = _is_linear(trial.log_probs) & (trial.power < _MAX_POWER)
        tail_dist, tail_args = stop_gradient_unless(is_near & is_power, (dist, args))
        extrapolated = extrapolate(_fit_power_tail(tail_dist, y), tail_args)
        direct = evaluate(stop_gradient_unless(is_near & ~is_power, args))
        return select_tree(is_power, extrapolated, direct)

    return run_fallback(is_near, compute_near_end, evaluate(stop_gradient_unless(~is_near, args)))
