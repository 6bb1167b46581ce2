"""Choosing the likelihood for one element's data, and solving it.

Shape parameters in which the likelihood is smooth join the other parameters in one Newton search.
Otherwise the estimate is an order statistic, after which the fit has sufficient statistics.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree
from ..core.bound_family import BoundFamily
from ..core.zero_modified import ZeroModified
from ..data.censoring import impute_rows
from ..data.statistics import bind_widest_support, summarize_rows
from ..derived.censoring import CensoredValue
from ..domains.symmetries import Values
from ..solver.likelihood import (
    Likelihood,
    MeanStatistics,
    RowLikelihood,
    Rows,
    ShapeLikelihood,
    SummaryLikelihood,
)
from ..solver.objective import LogPrior
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult, replace_invalid_guess, solve_likelihood
from .censored_likelihood import create_censored_likelihood
from .nonsmooth import solve_nonsmooth, undo_later_maps
from .student import create_student_likelihood


@functools.singledispatch
def solve_data(
    data: object, family: BoundFamily, prior: LogPrior | None, *, options: SolverOptions
) -> SolverResult:
    """Fit one element of a batch, through the likelihood that is registered for its `data`."""
    raise TypeError(f"No likelihood is registered for {type(data).__name__}.")


@solve_data.register(MeanStatistics)
def _solve_summary(
    summary: MeanStatistics, family: BoundFamily, prior: LogPrior | None, *, options: SolverOptions
) -> SolverResult:
    return solve_likelihood(family, SummaryLikelihood(summary), prior, options=options)


@solve_data.register(Rows)
def _solve_rows(
    rows: Rows, family: BoundFamily, prior: LogPrior | None, *, options: SolverOptions
) -> SolverResult:
    def solve_smooth(family: BoundFamily, rows: Rows, prior: LogPrior | None) -> SolverResult:
        return solve_likelihood(family, create_likelihood(family, rows), prior, options=options)

    if family.nonsmooth_parameter:
        return solve_nonsmooth(solve_smooth, family, rows, prior)
    return solve_smooth(family, rows, prior)


def create_likelihood(family: BoundFamily, rows: Rows) -> Likelihood:
    """The likelihood of one element's rows, which must be smooth in each free parameter."""
    if isinstance(rows.x, CensoredValue):
        frozen, weights = lax.stop_gradient((family, rows.weights))
        values = impute_rows(bind_widest_support(frozen), rows.x, weights)
        imputed = create_likelihood(frozen, Rows(values, weights))
        return create_censored_likelihood(family, rows, imputed)
    if family.spec.is_scale_mixture and (modifier := family.spec.variant.zero_modifier):
        return _create_zero_modified_student_likelihood(family, modifier, rows)
    if family.spec.is_scale_mixture:
        return create_student_likelihood(family, rows)
    if not family.has_free_shape_parameter:
        return SummaryLikelihood(summarize_rows(family, rows))
    y = jax.vmap(lambda x: undo_later_maps(family, x))(rows.x)
    guess = guess_shape(family, y, rows.weights)
    at_guess = family.bind_fixed_params(replace_invalid_guess(family, guess))
    return ShapeLikelihood(summarize_rows(at_guess, rows), rows, guess)


def _create_zero_modified_student_likelihood(
    family: BoundFamily, modifier: ZeroModified, rows: Rows
) -> Likelihood:
    """The sum of the rows' log-densities, which starts from the parent's EM on the nonzero rows."""
    weight, nonzero = rows.weights.sum(), jnp.where(rows.x == 0, 0.0, rows.weights)
    parent = create_student_likelihood(modifier.get_parent_family(family), Rows(rows.x, nonzero))
    share = nonzero.sum() / jnp.where(weight > 0, weight, 1.0)
    totals = jax.tree.map(lambda mean: share * mean, parent.summary.mean)
    summary = parent.summary._replace(
        weight=weight, mean=modifier.join_components(totals, 1 - share)
    )
    return RowLikelihood(summary, rows, parent.start_values)


def guess_shape(family: BoundFamily, y: Array, weights: Array) -> Values:
    """The start of each free shape parameter, by name. `y` is from `undo_later_maps`."""

    def compute_mean(function: Callable[[Array], Tree]) -> Tree:
        return jax.tree.map(
            lambda terms: (jnp.moveaxis(terms, 0, -1) * weights).sum(-1) / weights.sum(),
            jax.vmap(function)(y),
        )

    return family.guess_shape_values(compute_mean)
