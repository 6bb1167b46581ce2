"""Fits that cannot be solved again, since their rows, prior or optimizer were not saved."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NoReturn, override

import jax
from jax import Array

from ...backend.batching import broadcast_map
from ...backend.event_ndims import EventNdim, get_event_ndims
from ...backend.precision import jit_in_float64
from ...backend.trees import Tree, pytree, static_field
from ...core.bound_family import BoundFamily
from ...distributions.distribution import Distribution
from ...domains.symmetries import Values
from ...estimation.formatting import NamedIntervals
from ...estimation.interval_methods import WALD
from ...estimation.likelihood_intervals import FitStatus
from ...estimation.results import FamilyFit, Fit, ProductFit
from ...estimation.solutions import JointFunction
from ...solver.solve import SolverResult
from .errors import ROWS, is_printed_level, raise_missing


@jit_in_float64
def _map_statuses(
    families: list[BoundFamily], statuses: list[FitStatus], extra: Tree, *, function: JointFunction
) -> Tree:
    args = families, statuses, extra
    return broadcast_map(function, args, get_event_ndims(args))


def _compute_from_covariance(fit: FamilyFit, function: JointFunction, extra: Tree) -> Tree:
    """Apply a function that reads only each solution's status, given the covariance in `extra`."""
    factors = fit._list_factors()
    families, statuses = [f.family._bound for f in factors], [FitStatus(f.status) for f in factors]
    dtype = factors[0].log_likelihood.dtype
    return _map_statuses(families, statuses, extra, function=function, dtype=dtype)


def _create_event_ndim(name: str) -> EventNdim:
    """For the field `name`, whose every leaf has all the batch axes."""
    return EventNdim(
        lambda fit, _: [a.ndim - fit.status.ndim for a in jax.tree.leaves(getattr(fit, name))]
    )


@pytree
class LoadedFit(Fit):
    """A `Fit` whose output holds the errors and the covariance that it would compute on demand."""

    _: dataclasses.KW_ONLY
    _has_prior: bool = static_field()
    _requirement: str = static_field()  # What solving again would need, for error messages.
    # Empty if no fit is on a boundary, and None if Wald intervals there need a profile.
    _boundary_gradients: Annotated[Values | None, _create_event_ndim("_boundary_gradients")]
    # The ends at `PRINTED_LEVEL`, by the method of each interval that needs a search.
    _intervals: Annotated[dict[str, NamedIntervals], _create_event_ndim("_intervals")]

    @property
    @override
    def has_prior(self) -> bool:
        return self._has_prior

    @property
    @override
    def _needs_boundary_profile(self) -> bool:
        return self._boundary_gradients is None

    @override
    def _get_sandwich_covariance(self) -> Array:
        return self.covariance

    @override
    def _get_log_likelihood_terms(self, dist: Distribution | None = None) -> list[Array]:
        if dist is not None and self._summary.value is None:
            raise_missing("The log-likelihood at other parameters", ROWS, "Use dist.log_prob(x).")
        return super()._get_log_likelihood_terms(dist)

    @override
    def _compute_from_solution(self, function: Callable[[SolverResult], Tree]) -> NoReturn:
        raise_missing("This covariance was not saved, and computing it", self._requirement)

    @override
    def _compute_from_solutions(
        self, function: JointFunction, extra: Tree, is_search: bool = False
    ) -> Tree:
        if is_search:
            raise_missing("This likelihood-ratio interval", self._requirement)
        return _compute_from_covariance(self, function, extra)

    @override
    def _compute_boundary_gradients(self) -> Values:
        return self._boundary_gradients or {}

    def _find_intervals(self, level: float, method: str) -> NamedIntervals | None:
        if not is_printed_level(level) or (intervals := self._intervals.get(method)) is None:
            return None
        return {name: intervals[name] for name in self.family.free_names}

    @override
    def _compute_intervals(self, level: float) -> NamedIntervals:
        return self._find_intervals(level, WALD) or super()._compute_intervals(level)

    @override
    def _compute_likelihood_intervals(self, level: float, method: str) -> NamedIntervals:
        intervals = self._find_intervals(level, method)
        return intervals or super()._compute_likelihood_intervals(level, method)


@pytree
class LoadedProductFit(ProductFit):
    """A `ProductFit` with a `LoadedFit` among its factors."""

    @override
    def _get_sandwich_covariance(self) -> Array:
        return self.covariance

    @override
    def _compute_from_solutions(
        self, function: JointFunction, extra: Tree, is_search: bool = False
    ) -> Tree:
        if is_search:
            factor = next(factor for factor in self.factors if isinstance(factor, LoadedFit))
            return factor._compute_from_solutions(function, extra, is_search)
        return _compute_from_covariance(self, function, extra)
