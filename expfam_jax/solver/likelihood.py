"""Likelihoods: what the solver minimises, from sufficient statistics or from the observations."""

import functools
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.event_ndims import EventNdim, Scalars, Vectors
from ..backend.reductions import compute_absolute_dot, compute_dot
from ..backend.trees import Tree, isolate_derivative, pytree, stop_gradient_unless
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    restore_infinity,
)
from ..core.bound_family import BoundFamily
from ..core.parameterization import Parameterization
from ..core.stand_in import zero_infinite
from ..derived.density import SumWithMagnitude, compute_log_prob
from ..domains.symmetries import Standardization, Values
from ..numerics.implicit import expand_to_second_order
from .completeness import CompleteData

# A bound on the terms that cancel in a row's log-density, for each entry of x.
ROW_MAGNITUDE = 64.0


def _get_row_ndim(_: object, family: BoundFamily) -> int:
    return 1 + len(family.event_shape)


def get_statistic_ndims(_: object, family: BoundFamily) -> Tree:
    return jax.tree.map(lambda shape: shape.ndim, family.get_natural_shapes())


def _get_standardization_ndims(summary: MeanStatistics, family: BoundFamily) -> Tree:
    leaves, structure = jax.tree.flatten(standardization := summary.standardization)
    spec = family.spec
    ndims = leaves and spec.symmetry.get_standardization_ndims(standardization, spec.parameters)
    return jax.tree.unflatten(structure, ndims)


class Rows(NamedTuple):
    """Weighted observations, for a likelihood that has no sufficient statistic.

    Here and in `MeanStatistics`, `get_event_ndims` takes the family as its context.
    """

    x: Annotated[Tree, EventNdim(_get_row_ndim)]  # An array, or a `CensoredValue`.
    weights: Vectors


class MeanStatistics(NamedTuple):
    """The sufficient statistics of one data set, as means in standardised coordinates."""

    weight: Scalars  # The number of observations, or their total weight.
    # The mean of T. It is not finite if any observation is invalid.
    mean: Annotated[Tree, EventNdim(get_statistic_ndims)]
    log_base: Scalars  # The mean of log h.
    standardization: Annotated[Standardization, EventNdim(_get_standardization_ndims)]

    def split_total(self, function: Callable[[MeanStatistics], Tree]) -> tuple[Tree, Tree]:
        """`(mean, residual)`, where the total of `function` is `weight * mean + residual`.

        `function` must be affine in the means. `residual` is 0, but has a derivative where `weight`
        is 0: there the means carry the derivative of the totals, which a product would discard.
        """
        is_empty = self.weight == 0
        mean, log_base = stop_gradient_unless(~is_empty, (self.mean, self.log_base))
        frozen = function(self._replace(mean=mean, log_base=log_base))
        difference = jax.tree.map(
            lambda a, b: jnp.where(is_empty, a - b, 0.0), function(self), frozen
        )
        return frozen, jax.tree.map(isolate_derivative, difference)

    def compute_total(self, function: Callable[[MeanStatistics], Tree]) -> Tree:
        """The weighted sum over the observations of a `function` that is affine in the means."""
        return jax.tree.map(
            lambda mean, residual: self.weight * mean + residual, *self.split_total(function)
        )


class FitContext(NamedTuple):
    """The coordinates in which the solver passes `values` to a likelihood."""

    family: BoundFamily
    parameterization: Parameterization
    standardization: Standardization
    mean: Tree  # The summary's mean of T, in that standardization.
    log_base: Array  # Its mean of log h.
    residual: tuple[Tree, Array]  # Of those two means; see `MeanStatistics.split_total`.


class Likelihood(Protocol):
    """The data of one fit. An implementation is a pytree, so that the fit has derivatives in it.

    `values` are the free parameters, in the standardised coordinates of `context`.
    """

    completeness: ClassVar[CompleteData]

    @property
    def summary(self) -> MeanStatistics:
        """Exact or approximate. It gives the total weight, the standardization and the start."""

    def get_start_values(self) -> Values:
        """The start of any free parameter that `summary` says nothing about."""

    def can_identify(self, family: BoundFamily) -> Array | bool:
        """False if the data are known to leave a ridge that the summary does not show."""

    def prepare_search(self) -> Likelihood:
        """An equal likelihood, which needs two derivatives in `values` and none in the data."""

    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        """The negative log-likelihood per unit weight, up to a constant; NaN outside the domain."""

    def compute_log_likelihood(self, context: FitContext, values: Values) -> SumWithMagnitude:
        """The total log-likelihood in the data's own units. `values` may lie on a boundary."""

    def compute_zero_weight_term(self, context: FitContext, values: Values) -> Array | float:
        """0, with any derivative of the log-likelihood that a total weight of 0 would discard."""


def _compute_summary_loss(family: BoundFamily, eta: Tree, mean: Tree) -> SumWithMagnitude:
    """A(η) − ⟨η, μ⟩."""
    log_partition, magnitude = family.compute_log_partition_and_terms(eta)
    return SumWithMagnitude(
        log_partition - compute_dot(eta, mean), magnitude + compute_absolute_dot(eta, mean)
    )


def _restrict_to_domain(loss: SumWithMagnitude, family: BoundFamily, eta: Tree) -> SumWithMagnitude:
    return SumWithMagnitude(
        loss.value + jnp.where(family.is_in_domain(eta), 0.0, jnp.nan), loss.magnitude
    )


def _compute_residual(context: FitContext, exponents: Tree) -> Array:
    mean, log_base = context.residual
    return isolate_derivative(compute_dot(exponents, mean) + log_base)


def _compute_summary_total(context: FitContext, weight: Array, eta: Tree) -> SumWithMagnitude:
    """The log-likelihood from the means in `context`, whose family has every constant fixed."""
    family, log_base = context.family, context.log_base
    # On a boundary the derivative in the mean is infinite. It is reported as 0.
    mean = jax.tree.map(lambda e, m: stop_gradient_unless(jnp.isfinite(e), m), eta, context.mean)
    clamped = clamp_infinite(family.replace_infinite(eta))
    per_row = compute_dot(family.add_offset(clamped), mean) - family.compute_log_partition(clamped)
    per_row = restore_infinity(family.restore_limit(per_row, eta), eta)
    finite_eta = zero_infinite(eta)
    magnitude = lax.stop_gradient(
        weight * (compute_absolute_dot(finite_eta, mean) + jnp.abs(log_base))
    )
    log_jacobian = family.compute_log_jacobian(context.standardization)
    value = weight * (per_row + log_base - family.get_density_share(mean) * log_jacobian)
    return SumWithMagnitude(
        value + _compute_residual(context, family.add_offset(clamped)), magnitude
    )


def _bind_family(context: FitContext, values: Values) -> BoundFamily:
    return context.family.bind_fixed_params(values).with_standardization(context.standardization)


@pytree
class SummaryLikelihood:
    """The likelihood from sufficient statistics. Its cost does not depend on the row count."""

    completeness: ClassVar[CompleteData] = CompleteData()

    summary: MeanStatistics

    def get_start_values(self) -> Values:
        return {}

    def can_identify(self, family: BoundFamily) -> bool:
        return True

    def prepare_search(self) -> Likelihood:
        return self

    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        symmetry = context.family.spec.symmetry
        fixed_params = symmetry.standardize_parameters(
            context.standardization, context.family.fixed_params
        )
        if (loss := symmetry.compute_summary_loss(fixed_params | values, context.mean)) is not None:
            return SumWithMagnitude(*loss)
        eta, family = context.parameterization.to_natural(values), _bind_family(context, values)
        return _restrict_to_domain(_compute_summary_loss(family, eta, context.mean), family, eta)

    def compute_log_likelihood(self, context: FitContext, values: Values) -> SumWithMagnitude:
        eta, family = context.parameterization.to_natural(values), _bind_family(context, values)
        return _compute_summary_total(context._replace(family=family), self.summary.weight, eta)

    def compute_zero_weight_term(self, context: FitContext, values: Values) -> Array:
        return _compute_residual(context, context.parameterization.to_natural(values))


@pytree
class RowLikelihood:
    """The likelihood as a weighted sum over rows.

    A subclass overrides `compute_row_term` to say what a row contributes, or `compute_loss` to
    evaluate the same sum faster or more accurately.
    """

    completeness: ClassVar[CompleteData] = CompleteData()

    summary: MeanStatistics
    rows: Rows
    start_values: Values

    def get_start_values(self) -> Values:
        return self.start_values

    def can_identify(self, family: BoundFamily) -> Array | bool:
        return True

    def prepare_search(self) -> Likelihood:
        return self

    def compute_row_term(self, distribution: BoundDistribution, row: Array) -> Array:
        """The log-likelihood of one row of `rows.x`. Both arguments are in the data's units."""
        return compute_log_prob(distribution, row)

    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        params = context.parameterization.unstandardize_parameters(values)
        distribution = BoundDistribution(context.family, params)
        compute_terms, (x, weights) = jax.vmap(self.compute_row_term, (None, 0)), self.rows
        # A row of weight 0 may hold anything. A valid one stays, for the derivative in its weight.
        is_kept = (weights != 0) | jnp.isfinite(
            compute_terms(*lax.stop_gradient((distribution, x)))
        )
        x = jax.vmap(jnp.where, (0, 0, None))(is_kept, x, lax.stop_gradient(x[jnp.argmax(weights)]))
        terms, fractions = compute_terms(distribution, x), weights / self.summary.weight
        # Without the Jacobian the loss is that of the standardised data, as the other losses are.
        loss = -fractions @ terms - context.family.compute_log_jacobian(context.standardization)
        magnitude = lax.stop_gradient(fractions @ jnp.abs(terms))
        return SumWithMagnitude(loss, magnitude + ROW_MAGNITUDE * (context.family.event_size or 1))

    def compute_log_likelihood(self, context: FitContext, values: Values) -> SumWithMagnitude:
        loss = self.compute_loss(context, values).value
        log_jacobian = context.family.compute_log_jacobian(context.standardization)
        value = -self.summary.weight * (loss + log_jacobian)
        return SumWithMagnitude(value, jnp.abs(value))

    def compute_zero_weight_term(self, context: FitContext, values: Values) -> float:
        return 0.0


@pytree
class ShapeLikelihood(RowLikelihood):
    """Rows whose T and h depend on shape parameters. Each evaluation averages them again."""

    def prepare_search(self) -> Likelihood:
        return _QuadraticShapeLikelihood(self.summary, self.rows, self.start_values)

    def _compute_means(self, context: FitContext, values: Values) -> Tree:
        """The means of T and log h."""
        family, rows = _bind_family(context, values), self.rows

        def compute_terms(x: Array) -> Tree:
            y, log_slope, _ = family.transform_inverse(x)
            z = family.standardize_observation(context.standardization, y)
            return family.compute_statistic(z), family.compute_log_base(z) - log_slope

        def compute_mean(term: Array) -> Array:
            return jnp.sum(jnp.moveaxis(term, 0, -1) * rows.weights, -1) / self.summary.weight

        return jax.tree.map(compute_mean, jax.vmap(compute_terms)(rows.x))

    def _average_rows(self, context: FitContext, values: Values) -> FitContext:
        mean, log_base = self._compute_means(context, values)
        return context._replace(family=_bind_family(context, values), mean=mean, log_base=log_base)

    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        eta = context.parameterization.to_natural(values)
        context = self._average_rows(context, values)
        family, mean, log_base = context.family, context.mean, context.log_base
        value, magnitude = _compute_summary_loss(family, eta, mean)
        offset = family.add_offset(jax.tree.map(jnp.zeros_like, eta))
        loss = SumWithMagnitude(
            value - log_base - compute_dot(offset, mean), magnitude + jnp.abs(log_base)
        )
        return _restrict_to_domain(loss, family, eta)

    def compute_log_likelihood(self, context: FitContext, values: Values) -> SumWithMagnitude:
        eta = context.parameterization.to_natural(values)
        return _compute_summary_total(self._average_rows(context, values), self.summary.weight, eta)


@pytree
class _QuadraticShapeLikelihood(ShapeLikelihood):
    """Replaces the means with their Taylor polynomials about the current shape parameters.

    One pass over the rows then gives the value, the gradient and the Hessian in every parameter.
    """

    def _compute_means(self, context: FitContext, values: Values) -> Tree:
        compute_means = functools.partial(super()._compute_means, context)
        shapes = {name: values[name] for name in context.family.free_shape_names}
        return expand_to_second_order(compute_means, shapes)
