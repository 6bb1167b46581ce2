"""The objective of a fit: a likelihood's loss minus a log-prior, in unconstrained coordinates."""

import copy
import functools
from typing import Protocol

import jax
from jax import Array

from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree
from ..core.bound_family import BoundFamily
from ..core.parameterization import (
    NamedParameterization,
    Parameterization,
    create_parameterization,
)
from ..core.spec import ENTRYWISE, RANK_ONE
from ..core.variants import ZERO_PROBS
from ..derived.cancellation import discard_inaccurate
from ..derived.density import SumWithMagnitude
from ..domains.symmetries import Values
from ..numerics import hessian_solvers
from ..numerics.starting_points import generate_irregular_values
from .l1_penalty import L1Penalty
from .likelihood import FitContext, Likelihood, MeanStatistics

# Entries on a boundary are held this far inside it while the solver moves the others.
BOUNDARY_OFFSET = 1e-30
# Each column of a scale mixture's Hessian takes a pass over the rows, so few are affordable.
_MAX_DENSE_ROW_SIZE = 32


class LogPrior(Protocol):
    """What the solver requires of a prior. `priors.prior.Prior` implements it."""

    @property
    def l1_names(self) -> tuple[str, ...]:
        """The parameters that have a Laplace prior."""

    @property
    def mode_guesses(self) -> Values:
        """Further starts for each parameter, along a leading axis."""

    @property
    def is_conjugate_pair(self) -> bool: ...

    @property
    def preserves_rank_one_hessian(self) -> bool: ...

    def is_valid(self) -> Array: ...

    def uses_parameter(self, name: str) -> bool: ...

    def can_add_mode(self, family: BoundFamily) -> bool: ...

    def get_l1_terms(self) -> dict[str, tuple[Array, Array]]:
        """The location and rate of each Laplace prior."""

    def get_example_values(self, like: Values) -> Values:
        """Values inside the prior's support."""

    def compute_start(self, family: BoundFamily, summary: MeanStatistics) -> Values | None:
        """A point near the posterior's mode, if one is known in closed form."""

    def compute_log_density(
        self, family: BoundFamily, values: Values, sides: Values | None = None
    ) -> Array:
        """`sides` says on which side of its L1 breakpoint each entry lies."""


def is_interior(boundary: Values) -> Array:
    """Whether no entry is held on a boundary."""
    return is_true_for_all(lambda side: side == 0, boundary)


def move_off_boundary(family: BoundFamily, values: Values) -> Values:
    """Move each entry that is on a boundary to where derivatives are finite."""
    domains = {n: domain for n, domain in family.free_domains.items() if domain.has_boundary}
    return values | {
        name: domain.move_inside(
            values[name], domain.get_boundary_side(values[name]), BOUNDARY_OFFSET
        )
        for name, domain in domains.items()
    }


def choose_hessian_solver(
    family: BoundFamily, prior: LogPrior | None
) -> type[hessian_solvers.HessianSolver]:
    spec, max_dense_size = family.spec, hessian_solvers.MAX_DENSE_SIZE
    size = family.count_free_entries()
    if prior is not None and prior.l1_names:
        return hessian_solvers.DenseSolver
    if size <= hessian_solvers.MAX_UNROLLED_SIZE:
        return hessian_solvers.UnrolledSolver
    if spec.is_scale_mixture:
        max_dense_size = _MAX_DENSE_ROW_SIZE
    elif spec.hessian == RANK_ONE and (prior is None or prior.preserves_rank_one_hessian):
        return hessian_solvers.DiagonalPlusRankOneSolver
    elif spec.hessian == ENTRYWISE and prior is None:
        return hessian_solvers.EntrywiseSolver
    elif family.is_isotropic and prior is None:
        return hessian_solvers.ConjugateGradientSolver
    if size <= max_dense_size:
        return hessian_solvers.DenseSolver
    return hessian_solvers.JacobiConjugateGradientSolver


class Problem:
    """One element's objective, as a function of a point in unconstrained coordinates.

    `boundary` has −1 or +1 for each entry that is held on its lower or upper boundary, and 0 for
    the other entries.
    """

    def __init__(
        self,
        family: BoundFamily,
        likelihood: Likelihood,
        prior: LogPrior | None,
        *,
        boundary: Values,
        parameterization: Parameterization | None = None,
    ) -> None:
        self.family, self.likelihood, self.prior = family, likelihood, prior
        self.boundary = boundary
        self.summary = summary = likelihood.summary
        standardization, mean, self.has_full_rank = family.spec.symmetry.refine_standardization(
            summary.standardization, summary.mean, family.fixed_params
        )
        if prior is not None and prior.l1_names:
            # Every L1 breakpoint must lie on a single coordinate.
            standardization, mean = family.spec.symmetry.remove_whitening(standardization, mean)
        (mean, log_base), residual = summary._replace(mean=mean).split_total(
            lambda part: (part.mean, part.log_base)
        )
        self.standardization = standardization
        self.parameterization = parameterization or create_parameterization(family, standardization)
        self.context = FitContext(
            family, self.parameterization, standardization, mean, log_base, residual
        )
        l1_terms = prior.get_l1_terms if prior is not None else dict
        self.l1_penalty = L1Penalty(self.parameterization, l1_terms)
        self.hessian_solver = choose_hessian_solver(family, prior)
        # Dividing by this keeps the objective's curvature near 1, with or without data.
        self.divisor = summary.weight if prior is None else summary.weight + 1
        self.likelihood_weight = summary.weight

    @property
    def is_hint_approximate(self) -> bool:
        """Whether the family's `start` hint, even with no prior, solves another problem."""
        is_untruncated = not self.family.spec.is_truncated
        return not self.likelihood.completeness.infer_from_summary(lambda: is_untruncated)

    @property
    def can_converge_to_boundary(self) -> bool:
        """Whether a parameter has a boundary, and only the search can show if it is reached."""
        family = self.family
        is_coupled = len(family.spec.estimable_names) + len(family.free_shape_names) > 1
        return (is_coupled or self.is_hint_approximate) and family.has_boundary_parameter

    def with_boundary(self, boundary: Values) -> Problem:
        other = copy.copy(self)
        other.boundary = boundary
        return other

    def with_extended_ranges(self, units: Values | None) -> Problem:
        """The same problem in other coordinates; see `NamedParameterization`."""
        if not units:
            return self
        other = copy.copy(self)
        other.parameterization = NamedParameterization(self.family, self.standardization, units)
        other.context = self.context._replace(parameterization=other.parameterization)
        return other

    def with_tempered_likelihood(self, power: Array) -> Problem:
        """The same problem, with the likelihood raised to `power` beside the prior."""
        other = copy.copy(self)
        other.likelihood_weight = power * self.summary.weight
        return other

    def compute_values(self, point: Tree, distance: Array | float) -> Values:
        """The standardised free parameters, with held entries at `distance` from their boundary."""
        values = self.parameterization.to_values(point)
        return values | {
            name: self.family.get_domain(name).move_inside(values[name], side, distance)
            for name, side in self.boundary.items()
        }

    def evaluate_objective(self, point: Tree) -> tuple[Array, Array]:
        """The objective, and the magnitude of the terms that cancel in it."""
        values = self.compute_values(point, BOUNDARY_OFFSET)
        value, magnitude = self.likelihood.compute_loss(self.context, values)
        if self.prior is None:
            return value, magnitude
        fraction = self.likelihood_weight / self.divisor
        sides = self.l1_penalty.compute_sides(point)
        log_prior = self.prior.compute_log_density(
            self.family, self.parameterization.unstandardize_parameters(values), sides
        )
        log_prior += self.likelihood.compute_zero_weight_term(self.context, values)
        return fraction * value - log_prior / self.divisor, fraction * magnitude

    def compute_value(self, point: Tree) -> Array:
        return self.evaluate_objective(point)[0]

    def find_free_coordinates(self, point: Tree) -> Tree:
        """A mask of the coordinates that are neither redundant nor held on a boundary."""
        log_prior = None
        if self.prior is not None:
            log_prior = functools.partial(self.prior.compute_log_density, self.family)
        free = self.parameterization.get_identified_mask(point, log_prior)
        if self.can_converge_to_boundary:
            free = {name: mask & self._is_identified(point, name) for name, mask in free.items()}
        if not self.boundary:
            return free
        return free | {name: free[name] & (side == 0) for name, side in self.boundary.items()}

    def _is_identified(self, point: Tree, name: str) -> Array:
        """False if η ignores `name` on this boundary, as it does a direction at concentration 0."""

        def compute_natural(entry: Array) -> Tree:
            return self.parameterization.to_natural(self.compute_values(point | {name: entry}, 0.0))

        direction = generate_irregular_values(point[name].size).reshape(point[name].shape)
        _, change = jax.jvp(compute_natural, (point[name],), (direction,))
        has_effect = ~is_true_for_all(lambda entry: entry == 0, change)
        if not (self.family.spec.variant.zero_modifier and ZERO_PROBS in self.boundary):
            return has_effect | is_interior(self.boundary)
        # At a `zero_probs` of 1, only a prior can determine the other parameters.
        others = {n: side for n, side in self.boundary.items() if n != ZERO_PROBS}
        has_prior = self.prior is not None and self.prior.uses_parameter(name)
        return (has_effect | is_interior(others)) & ((self.boundary[ZERO_PROBS] <= 0) | has_prior)

    def compute_log_likelihood(self, values: Values) -> Array:
        """The log-likelihood, or NaN where its terms cancel to fewer than six digits."""
        return discard_inaccurate(*self.compute_log_likelihood_terms(values), self.summary.weight)

    def compute_log_likelihood_terms(self, values: Values) -> SumWithMagnitude:
        return self.likelihood.compute_log_likelihood(self.context, values)
