"""Coordinates for a family's free parameters: unconstrained ones, and its free components of η."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.trees import Tree
from ..domains.symmetries import Standardization, Values
from ..numerics.elementary import TINY
from ..numerics.hessian_solvers import MAX_DENSE_SIZE, count_entries
from ..numerics.linalg import invert_by_sweeping
from ..numerics.starting_points import find_first_valid, generate_candidates
from .bound_family import BoundFamily
from .curved import to_attainable_parameters
from .extended_domains import ExtendedCoordinate
from .spec import ETA
from .variants import ZERO_PROBS

type _LogPrior = Callable[[Values], Array]


class _RankTolerances(NamedTuple):
    """What counts as zero in the Hessian of A, once that is scaled to a unit diagonal."""

    variance: float  # An entry of T is constant if its variance is below this times its mean².
    ridge: float  # This is added to the diagonal, to keep a redundant coordinate's pivot positive.
    pivot: float  # A coordinate with a smaller pivot is redundant.


_FORMULA_TOLERANCES = _RankTolerances(variance=1e-13, ridge=1e-12, pivot=1e-8)
# The Hessian of a numerical A has no cancellation, so it resolves weaker directions.
_NUMERICAL_TOLERANCES = _RankTolerances(variance=1e-26, ridge=1e-16, pivot=1e-13)


class NamedParameterization:
    """Each named parameter in its domain's unconstrained coordinates, such as the log of a rate.

    A truncated family's parameter that has an entry in `units` has an `ExtendedCoordinate`.
    """

    def __init__(
        self, family: BoundFamily, standardization: Standardization, units: Values | None = None
    ) -> None:
        self.family, self.standardization = family, standardization
        self.fixed_params = self.standardize_parameters(family.fixed_params)
        self.domains = family.free_domains
        self.extensions = {
            name: ExtendedCoordinate(self.domains[name], family.extended_domains[name], unit)
            for name, unit in (units or {}).items()
        }
        self._charts = self.domains | self.extensions

    def _scale_location(self, values: Values, power: int) -> Values:
        """Multiply a truncated family's location by a power of its scale.

        A truncated Gaussian tends to an exponential as both grow with loc/scale² fixed, so that
        ratio is the coordinate.
        """
        spec = self.family.spec
        location, scale = spec.symmetry.location, spec.symmetry.scale
        if not (spec.is_truncated and location and scale) or self.family.is_restricted:
            return values
        return values | {location: values[location] * values[scale] ** power}

    def to_values(self, point: Tree) -> Values:
        """Return the standardised free parameters at `point`."""
        values = {n: chart.from_unconstrained(point[n]) for n, chart in self._charts.items()}
        return self._scale_location(values, 2)

    def to_point(self, values: Values) -> Tree:
        values = self._scale_location(values, -2)
        return {n: chart.to_unconstrained(values[n]) for n, chart in self._charts.items()}

    def to_natural(self, values: Values) -> Tree:
        family = self.family.bind_fixed_params(values).with_standardization(self.standardization)
        return family.to_natural({**self.fixed_params, **values})

    def standardize_parameters(self, values: Values) -> Values:
        return self.family.spec.symmetry.standardize_parameters(self.standardization, values)

    def unstandardize_parameters(self, values: Values) -> Values:
        return self.family.spec.symmetry.unstandardize_parameters(self.standardization, values)

    def get_origin(self) -> Tree:
        size = self.family.event_size
        return {n: jnp.zeros(domain.get_shape(size)) for n, domain in self.domains.items()}

    def get_independent_mask(self, point: Tree) -> Tree:
        masks = {n: domain.get_independent_mask(point[n]) for n, domain in self.domains.items()}
        return self.family.spec.symmetry.exclude_redundant(masks)

    def get_identified_mask(self, point: Tree, log_prior: _LogPrior | None) -> Tree:
        """A prior on named parameters cannot depend on their redundant coordinates."""
        return self.get_independent_mask(point)


class NaturalParameterization:
    """η itself, for a family without named parameters.

    A valid reference η is found among a few candidates. The Hessian there gives each entry its
    `unit`, and shows which entries are redundant, since those are the same at every η.
    """

    def __init__(self, family: BoundFamily) -> None:
        self.family, self._frozen_family = family, lax.stop_gradient(family)
        is_numerical = family.spec.has_numerical_log_partition
        self._tolerances = _NUMERICAL_TOLERANCES if is_numerical else _FORMULA_TOLERANCES
        zeros = create_zero_natural(family)
        self._unravel = ravel_pytree(zeros)[1]
        candidates = generate_candidates(zeros)
        # The first candidate is next to zero, and is the best one if zero itself is valid.
        first_index: int | Array = 0 if family.spec.is_bounded else 1
        if not is_numerical:
            is_zero_valid = jnp.isfinite(self._compute_log_partition(0 * candidates[0]))
            first_index = jnp.where(is_zero_valid, 0, 1)
        reference, (unit, self._hessian) = find_first_valid(
            self._evaluate_candidate, candidates, first_index
        )
        self._reference, self.unit = reference / unit, self._unravel(unit)

    def _compute_log_partition(self, vector: Array) -> Array:
        family, eta = self._frozen_family, self._unravel(vector)
        return jnp.where(family.is_in_domain(eta), family.compute_log_partition(eta), jnp.nan)

    def _evaluate_candidate(self, vector: Array) -> tuple[Array, tuple[Array, Array | None]]:
        """Return whether A is finite and convex here, the units, and the Hessian in those units."""
        size = count_entries(vector)
        (value, mean), jvp = jax.linearize(jax.value_and_grad(self._compute_log_partition), vector)
        if size > MAX_DENSE_SIZE:
            return jnp.isfinite(value) & (jvp(vector)[1] @ vector >= 0), (jnp.ones(size), None)
        hessian = jax.vmap(jvp)(jnp.eye(size))[1]
        variance = jnp.abs(jnp.diag(hessian))
        is_varying = variance > self._tolerances.variance * mean**2
        unit = lax.rsqrt(jnp.where(is_varying, variance, 1.0))
        hessian *= jnp.outer(unit * is_varying, unit * is_varying)
        pivots = _compute_pivots(hessian, _FORMULA_TOLERANCES.ridge)
        is_convex = jnp.all(pivots > 0) & is_varying.any()
        return jnp.isfinite(value) & is_convex, (unit, hessian)

    def _find_independent(self, compute_extra_hessian: Callable[[], Array | float]) -> Tree:
        if self._hessian is None:
            flags = jnp.ones(len(self._reference))
        else:
            hessian = self._hessian + compute_extra_hessian()
            pivots = _compute_pivots(hessian, self._tolerances.ridge)
            flags = 1.0 * (jnp.abs(pivots) > self._tolerances.pivot)
        return jax.tree.map(lambda leaf: leaf > 0, self._unravel(flags))

    def get_independent_mask(self, point: Tree) -> Tree:
        return self._find_independent(lambda: 0.0)

    def get_identified_mask(self, point: Tree, log_prior: _LogPrior | None) -> Tree:
        """Return the mask of the independent coordinates, and of those that the prior fixes."""
        if log_prior is None:
            return self.get_independent_mask(point)

        def compute_prior_hessian() -> Array:
            function = jax.hessian(lambda v: -log_prior(self.to_values(self._unravel(v))))
            hessian = jnp.nan_to_num(function(self._reference))
            return lax.stop_gradient(hessian / (jnp.abs(hessian).max() + TINY))

        return self._find_independent(compute_prior_hessian)

    def to_values(self, point: Tree) -> Values:
        return {ETA: self.family.symmetrize_natural(jax.tree.map(jnp.multiply, point, self.unit))}

    def to_point(self, values: Values) -> Tree:
        return jax.tree.map(jnp.divide, values[ETA], self.unit)

    def to_natural(self, values: Values) -> Tree:
        return values[ETA]

    def standardize_parameters(self, values: Values) -> Values:
        return values

    def unstandardize_parameters(self, values: Values) -> Values:
        return values

    def get_origin(self) -> Tree:
        return self._unravel(self._reference)


Parameterization = NamedParameterization | NaturalParameterization


def create_parameterization(
    family: BoundFamily, standardization: Standardization
) -> Parameterization:
    if family.spec.has_named_parameters:
        return NamedParameterization(family, standardization)
    return NaturalParameterization(family)


def _compute_pivots(matrix: Array, ridge: float) -> Array:
    return invert_by_sweeping(matrix + ridge * jnp.eye(len(matrix)), jnp.ones(len(matrix), bool))[1]


def create_zero_natural(family: BoundFamily) -> Tree:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape), family.get_natural_shapes())


# In a restricted family, the i-th parameter owns the i-th component of η. Fixing some parameters
# confines η to an affine subspace, so the others form an exponential family. Its restricted η
# consists of the components that they own.


def _get_free_indices(family: BoundFamily) -> list[int]:
    names, shapes = family.spec.estimable_names, family.get_natural_shapes()
    if family.spec.variant.zero_modifier and ZERO_PROBS in family.fixed_params:
        raise NotImplementedError(
            f"With a known {ZERO_PROBS}, {family.spec.name} is a curved family, which has no "
            "natural coordinates. Leave it free, or work with the named parameters."
        )
    # An angle and a concentration share both components.
    if family.spec.symmetry.angle or not isinstance(shapes, tuple) or len(shapes) != len(names):
        raise NotImplementedError(
            "With known parameters, natural coordinates need T to be a tuple with one component "
            "for each parameter, in the same order."
        )
    return [names.index(name) for name in family.free_names if name in names]


def _replace_free_components(family: BoundFamily, full: Tree, restricted: Tree) -> Tree:
    indices = _get_free_indices(family)
    components = dict(zip(indices, restricted if len(indices) > 1 else [restricted], strict=True))
    return tuple(components.get(index, component) for index, component in enumerate(full))


def restrict_natural(family: BoundFamily, full: Tree) -> Tree:
    """Return the free components of a full η, or of any tree with its structure."""
    if not family.is_restricted:
        return full
    components = tuple(full[index] for index in _get_free_indices(family))
    return components if len(components) > 1 else components[0]


def compute_free_parameters(family: BoundFamily, eta: Tree) -> Values:
    """Return the free parameters at a restricted η."""
    if family.is_restricted:
        eta = _replace_free_components(family, family.to_natural(family.get_example_values()), eta)
    values = to_attainable_parameters(family, eta)
    return {name: values[name] for name in family.free_names}


def embed_natural(family: BoundFamily, eta: Tree) -> Tree:
    """Return the full η at a restricted η."""
    return family.to_natural(compute_free_parameters(family, eta)) if family.is_restricted else eta


def restrict_expectation(family: BoundFamily, mean: Tree) -> Tree:
    """Convert E[T] to the mean of the statistic that the restricted η multiplies."""
    if not family.is_restricted:
        return mean
    example = restrict_natural(family, family.to_natural(family.get_example_values()))
    _, pull_back = jax.vjp(lambda eta: embed_natural(family, eta), example)
    return pull_back(mean)[0]


def embed_expectation(family: BoundFamily, mean: Tree) -> Tree:
    """Return a full E[T] whose likelihood equals that of a restricted `mean`, up to a constant."""
    if not family.is_restricted:
        return mean
    return _replace_free_components(family, create_zero_natural(family), mean)
