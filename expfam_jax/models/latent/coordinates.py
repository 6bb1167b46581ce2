"""The unconstrained coordinates in which EM holds the parameters of one state's distribution."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...backend.trees import Tree, attach_derivative
from ...core.bound_distribution import BoundDistribution, compute_standard_form
from ...core.bound_family import BoundFamily
from ...core.parameterization import NamedParameterization, NaturalParameterization
from ...core.spec import ETA
from ...core.zero_masses import can_be_zero
from ...domains.array_supports import Simplex
from ...domains.supports import Domain, Interval
from ...domains.symmetries import Standardization, Values
from ...numerics.hessian_solvers import count_entries
from ...solver.objective import BOUNDARY_OFFSET

# A probability or a rate this near its boundary is reported to be on it.
_DISCRETE_BOUNDARY_TOLERANCE = 1e-10
# Stands in for an infinite η. It is about −log(BOUNDARY_OFFSET).
_MAX_ETA = 69.0


class ResolvedPoint(NamedTuple):
    """A point as it is reported. The two masks have the structure of the point."""

    values: Tree  # The parameters, with those that have reached a boundary put on it.
    is_on_boundary: Tree
    is_free: Tree  # Whether a coordinate has a derivative in the data.


def _fill_mask(point: Tree, flag: bool) -> Tree:
    return jax.tree.map(lambda leaf: jnp.full(leaf.shape, flag), point)


class NamedCoordinates:
    """Each named parameter in its domain's coordinates. Those in `nonsmooth_names` are not free."""

    def __init__(self, family: BoundFamily, nonsmooth_names: tuple[str, ...]) -> None:
        self.family, self.nonsmooth_names = family, nonsmooth_names
        self.parameterization = NamedParameterization(family, Standardization())

    def count_free_parameters(self) -> int:
        return len(self.family.free_names)

    def get_shapes(self) -> Tree:
        """The structure of a point, as a tree of `ShapeDtypeStruct`."""
        return jax.eval_shape(self.parameterization.get_origin)

    def to_distribution(self, point: Tree) -> BoundDistribution:
        return BoundDistribution(self.family, self.parameterization.to_values(point))

    def to_point(self, values: Values) -> Tree:
        """A value on a boundary is moved just inside it, and keeps its one-sided derivative."""
        inside = {}
        for name, domain in self.parameterization.domains.items():
            value, side = values[name], jnp.zeros(())
            if domain.has_boundary:
                is_low = value - domain.low < BOUNDARY_OFFSET
                side = jnp.where(is_low, -1.0, domain.get_boundary_side(value))
            moved = domain.move_inside(value, side, BOUNDARY_OFFSET)
            inside[name] = attach_derivative(moved, value)
        return self.parameterization.to_point(inside)

    def perturb_point(self, point: Tree, noise: Tree) -> Tree:
        """Add `noise` in the standardization of the distribution at `point`."""
        symmetry, distribution = self.family.spec.symmetry, self.to_distribution(point)
        standardization = compute_standard_form(distribution)[0]
        values = symmetry.standardize_parameters(standardization, distribution.values)
        moved = jax.tree.map(jnp.add, self.parameterization.to_point(values), noise)
        values = self.parameterization.to_values(moved)
        return self.to_point(symmetry.unstandardize_parameters(standardization, values))

    def _mark_domains(self, point: Tree, predicate: Callable[[Domain], bool]) -> Tree:
        return {n: _fill_mask(point[n], predicate(self.family.get_domain(n))) for n in point}

    def mark_log_coordinates(self, point: Tree) -> Tree:
        def is_logarithmic(domain: Domain) -> bool:
            is_bounded = isinstance(domain, Interval) and any(domain.bounded)
            return is_bounded or isinstance(domain, Simplex)

        return self._mark_domains(point, is_logarithmic)

    def mark_boundary_coordinates(self, point: Tree) -> Tree:
        return self._mark_domains(point, lambda domain: domain.has_boundary)

    def get_independent_mask(self, point: Tree) -> Tree:
        return self.parameterization.get_independent_mask(point)

    def resolve_point(self, point: Tree) -> ResolvedPoint:
        values = self.parameterization.to_values(point)
        is_on_boundary = {name: side != 0 for name, side in self._find_sides(values).items()}
        is_free = self.get_independent_mask(point)
        for name in values:
            is_free[name] &= ~is_on_boundary[name] & (name not in self.nonsmooth_names)
        return ResolvedPoint(self.snap_to_boundary(values), is_on_boundary, is_free)

    def snap_to_boundary(self, values: Values) -> Values:
        """`values`, with those that are within rounding of a boundary put on it."""
        return {
            name: attach_derivative(
                self.family.get_domain(name).move_inside(values[name], side, 0.0), values[name]
            )
            for name, side in self._find_sides(values).items()
        }

    def _find_sides(self, values: Values) -> Values:
        """For each entry: −1 if it is near its lower boundary, +1 if near its upper, else 0."""
        sides, has_masses = {}, can_be_zero(self.family.spec)
        tolerance = _DISCRETE_BOUNDARY_TOLERANCE if has_masses else 2 * BOUNDARY_OFFSET
        for name, value in values.items():
            domain, sides[name] = self.family.get_domain(name), jnp.zeros(value.shape)
            if domain.has_boundary:
                upper_distance = jnp.where(domain.high < jnp.inf, domain.high - value, 1 / value)
                has_low, has_high = getattr(domain, "closed", (True, False))
                is_low = has_low & (value - domain.low < tolerance)
                is_high = has_high & (upper_distance < tolerance)
                sides[name] = jnp.where(is_low, -1.0, 1.0 * is_high)
        return sides


class NaturalCoordinates:
    """η itself, for a family without named parameters. It has the methods of `NamedCoordinates`."""

    def __init__(self, family: BoundFamily) -> None:
        self.family = family

    def count_free_parameters(self) -> int:
        return count_entries(self.family.get_natural_shapes())

    def get_shapes(self) -> Tree:
        return {ETA: self.family.get_natural_shapes()}

    def to_distribution(self, point: Tree) -> BoundDistribution:
        return BoundDistribution(self.family, point)

    def to_point(self, values: Values) -> Tree:
        return jax.tree.map(
            lambda eta: jnp.nan_to_num(eta, nan=jnp.nan, posinf=_MAX_ETA, neginf=-_MAX_ETA), values
        )

    def perturb_point(self, point: Tree, noise: Tree) -> Tree:
        units = NaturalParameterization(self.family).unit
        step = jax.tree.map(
            lambda eta, unit, n: n * jnp.where(eta == 0, unit, eta), point[ETA], units, noise[ETA]
        )
        return {ETA: jax.tree.map(jnp.add, point[ETA], self.family.symmetrize_natural(step))}

    def mark_log_coordinates(self, point: Tree) -> Tree:
        return _fill_mask(point, False)

    def mark_boundary_coordinates(self, point: Tree) -> Tree:
        return _fill_mask(point, self.family.spec.static_support.is_discrete)

    def get_independent_mask(self, point: Tree) -> Tree:
        return {ETA: NaturalParameterization(self.family).get_independent_mask(point)}

    def resolve_point(self, point: Tree) -> ResolvedPoint:
        return ResolvedPoint(point, _fill_mask(point, False), self.get_independent_mask(point))

    def snap_to_boundary(self, values: Values) -> Values:
        return values


type Coordinates = NamedCoordinates | NaturalCoordinates


def create_coordinates(family: BoundFamily, nonsmooth_names: tuple[str, ...]) -> Coordinates:
    if family.spec.has_named_parameters:
        return NamedCoordinates(family, nonsmooth_names)
    return NaturalCoordinates(family)
