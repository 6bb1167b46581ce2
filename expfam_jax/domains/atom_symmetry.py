"""The symmetry of a family with a point mass, which moves every other observation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.trees import Tree, select_tree
from .supports import Support
from .symmetries import Average, Standardization, Symmetry, ToNatural, Values


def exclude_from_average(average: Average, atom: float, substitute: Array | float) -> Average:
    """The average over the observations other than `atom`, or 0 if there are none.

    `substitute` is any valid observation, at which a function is evaluated in place of `atom`.
    """

    def compute_mean(function: Callable[[Array], Tree]) -> Tree:
        def compute_terms(y: Array) -> Tree:
            terms = 1.0, function(jnp.where(y == atom, substitute, y))
            return jax.tree.map(lambda term: jnp.where(y == atom, 0.0, term), terms)

        share, totals = average(compute_terms)
        return jax.tree.map(lambda total: total / jnp.where(share > 0, share, 1.0), totals)

    return compute_mean


@dataclasses.dataclass(frozen=True)
class AtomSymmetry(Symmetry):
    """The symmetry `base` of a family of scalars, which leaves the value `atom` where it is.

    `has_center` is false, since the first rows of the data may all be at the atom.
    """

    base: Symmetry
    atom: float

    def __post_init__(self) -> None:
        vars(self).update(location=self.base.location, scale=self.base.scale)

    @property
    @override
    def center(self) -> str:
        return self.base.center

    def _map_others(self, function: Callable[[Array], Array], y: Array) -> Array:
        return select_tree(y == self.atom, y, function(jnp.where(y == self.atom, 1.0, y)))

    @override
    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        return self.base.to_standard_form(values, to_natural, support)

    @override
    def standardize_observation(self, standardization: Standardization, x: Array) -> Array:
        return self._map_others(lambda x: self.base.standardize_observation(standardization, x), x)

    @override
    def unstandardize_observation(self, standardization: Standardization, z: Array) -> Array:
        return self._map_others(standardization.from_standard, z)

    @override
    def standardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        return self.base.standardize_parameters(standardization, values)

    @override
    def unstandardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        return self.base.unstandardize_parameters(standardization, values)

    @override
    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        average = exclude_from_average(average, self.atom, 1.0)
        return self.base.estimate_standardization(average, parameters)

    @override
    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return self.base.get_standardization_ndims(standardization, parameters)

    @override
    def make_diffuse(self, values: Values) -> Values:
        return self.base.make_diffuse(values)
