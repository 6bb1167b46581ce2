"""The breakpoints of Laplace priors, in the solver's coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree
from ..core.parameterization import Parameterization
from ..domains.symmetries import Values
from ..numerics.implicit import evaluate_with_slope


class L1Penalty(NamedTuple):
    parameterization: Parameterization
    # Gives the location and rate of each Laplace prior, by the name that the prior is on.
    get_terms: Callable[[], dict[str, tuple[Array, Array]]]

    def _get_parameter(self, name: str, loc: Array) -> tuple[str, Array]:
        """The free parameter that a prior on `name` penalises, and its value at the breakpoints."""
        family = self.parameterization.family
        if name in family.free_names:
            return name, loc
        return family.free_names[0], family.to_parameters(loc)[family.free_names[0]]

    def _compute_position(self, name: str, loc: Array) -> tuple[str, Array]:
        """That parameter, and its breakpoints' coordinates, which are infinite if out of range."""
        coordinates = self.parameterization
        origin = coordinates.to_values(coordinates.get_origin())
        origin = coordinates.unstandardize_parameters(origin)
        key, value = self._get_parameter(name, loc)

        def to_coordinate(value: Array) -> Array:
            values = coordinates.standardize_parameters(origin | {key: value})
            return coordinates.to_point(values)[key]

        is_inside = jnp.isfinite(to_coordinate(lax.stop_gradient(value + 0 * origin[key])))
        infinity = jnp.where(value < origin[key], -jnp.inf, jnp.inf)
        position = to_coordinate(jnp.where(is_inside, value, origin[key]))
        return key, jnp.where(is_inside, position, infinity)

    def _compute_positions(self) -> dict[str, tuple[str, Array]]:
        terms = self.get_terms()
        return {name: self._compute_position(name, loc) for name, (loc, _) in terms.items()}

    def compute_sides(self, point: Tree) -> Values:
        """The side of each breakpoint on which `point` lies. A rounded value may have crossed."""
        positions = self._compute_positions()
        return {name: jnp.sign(point[key] - at) for name, (key, at) in positions.items()}

    def compute_breakpoints(self, divisor: Array) -> tuple[Tree, Tree]:
        """Their positions, and half the jump there in the log-prior's gradient over `divisor`."""
        coordinates = self.parameterization
        positions, rates = (
            jax.tree.map(jnp.zeros_like, coordinates.get_origin()) for _ in range(2)
        )
        for name, (key, position) in self._compute_positions().items():
            is_inside = jnp.isfinite(position)
            positions[key] = jnp.where(is_inside, position, 0.0)

            def compute_penalized(coordinate: Array, name: str = name, key: str = key) -> Array:
                values = coordinates.to_values(positions | {key: coordinate})
                if name == key:
                    return coordinates.unstandardize_parameters(values)[key]
                return coordinates.to_natural(values)

            _, slope = evaluate_with_slope(compute_penalized, positions[key])
            rate = self.get_terms()[name][1] / divisor
            rates[key] = jnp.where(is_inside, rate * jnp.abs(slope), 0.0)
        return positions, rates

    def snap_point(self, point: Tree, active_set: Tree) -> Tree:
        """`point`, where each coordinate in `active_set` equals its breakpoint, derivatives too."""
        positions = self._compute_positions().values()
        return point | {key: jnp.where(active_set[key], at, point[key]) for key, at in positions}

    def snap_values(self, values: Values, active_set: Tree) -> Values:
        """`values`, where each entry in `active_set` equals its prior's location exactly."""
        pairs = (self._get_parameter(name, loc) for name, (loc, _) in self.get_terms().items())
        return values | {key: jnp.where(active_set[key], at, values[key]) for key, at in pairs}
