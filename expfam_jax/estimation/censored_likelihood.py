"""The likelihood of censored and truncated rows."""

import functools
from typing import ClassVar, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree, pytree, sum_terms
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..data.statistics import bind_widest_support
from ..derived.censoring import (
    CensoredValue,
    LowerBound,
    compute_row_log_likelihood,
    compute_row_terms,
    has_linear_log_survival,
    has_point_masses,
)
from ..derived.density import SumWithMagnitude
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import MAX_UNROLLED_SIZE
from ..numerics.implicit import expand_to_second_order
from ..solver.completeness import CensoredData, CompleteData
from ..solver.likelihood import ROW_MAGNITUDE, FitContext, Likelihood, RowLikelihood, Rows
from ..solver.objective import move_off_boundary


@pytree
class CensoredLikelihood(RowLikelihood):
    """`rows.x` is a `CensoredValue`, and `summary` is that of a value from each interval."""

    completeness: ClassVar[CompleteData] = CensoredData()

    @override
    def prepare_search(self) -> Likelihood:
        return _QuadraticCensoredLikelihood(self.summary, self.rows, self.start_values)

    @override
    def compute_row_term(self, distribution: BoundDistribution, row: Tree) -> Array:
        return compute_row_log_likelihood(distribution, row)

    @override
    def can_identify(self, family: BoundFamily) -> Array:
        """Without an exact row, the data determine the cdf only at the ends of the intervals."""
        x, weights = self.rows
        bound = bind_widest_support(family)
        support, ends = bound.observed_support, jnp.stack(jax.tree.leaves(x.compute_ranges(bound)))
        is_interior = (ends > support.low) | (has_point_masses(bound) & (ends == support.low))
        ends = jnp.where(is_interior & (ends < support.high) & (weights != 0), ends, jnp.inf)
        least = ends.min()
        for _ in range(min(family.count_free_entries(), MAX_UNROLLED_SIZE) - 1):
            least = jnp.where(ends > least, ends, jnp.inf).min()
        return (least < jnp.inf) | (self._sum_exact_weights() > 0)

    def _sum_exact_weights(self) -> Array:
        return (self.rows.weights * self.rows.x.is_exact).sum()

    def _sum_rows(self, context: FitContext, values: Values) -> SumWithMagnitude:
        params = context.parameterization.unstandardize_parameters(values)
        distribution = BoundDistribution(context.family, params)
        terms = jax.vmap(compute_row_terms, (None, 0))(distribution, self.rows.x)
        # A row of weight 0 may overflow. A finite one stays, for the derivative in its weight.
        is_used = ((weights := self.rows.weights) != 0) | jnp.isfinite(terms.value)
        return jax.tree.map(lambda term: jnp.where(is_used, weights * term, 0.0).sum(), terms)

    @override
    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        weight, (total, magnitude) = self.summary.weight, self._sum_rows(context, values)
        # An exact row's density has units, which the loss must not have.
        exact_weight = lax.stop_gradient(self._sum_exact_weights())
        total += exact_weight * context.family.compute_log_jacobian(context.standardization)
        divisor = jnp.where(weight > 0, weight, 1.0)
        return SumWithMagnitude(
            -total / divisor, lax.stop_gradient(magnitude / divisor) + ROW_MAGNITUDE
        )

    @override
    def compute_log_likelihood(self, context: FitContext, values: Values) -> SumWithMagnitude:
        # On a boundary, an interval and its window may both have a probability of 0.
        return self._sum_rows(context, move_off_boundary(context.family, values))


@pytree
class _ExposureLikelihood(CensoredLikelihood):
    """Right-censored rows, where the log survival is ⟨η, T⟩. Sums of T and log h then suffice."""

    @override
    def prepare_search(self) -> Likelihood:
        return _QuadraticExposureLikelihood(self.summary, self.rows, self.start_values)

    @override
    def can_identify(self, family: BoundFamily) -> Array:
        return self._sum_exact_weights() > 0

    def _sum_statistics(self, context: FitContext, shapes: Values) -> tuple[Array, Array]:
        """The total of T from each window's start to its row, and of log h over the exact rows."""
        family, standardization = context.family.bind_fixed_params(shapes), context.standardization

        def standardize_bound(x: Array) -> Array:
            is_inside = x >= family.support.low
            return standardization.to_standard(jnp.where(is_inside, x, family.support.low))

        def compute_terms(x: CensoredValue) -> tuple[Array, Array]:
            bounds, window = x.compute_ranges(family)
            statistic = family.compute_statistic(z := standardize_bound(bounds.low))
            if window is not None:
                statistic -= family.compute_statistic(standardize_bound(window.low))
            return statistic, family.compute_log_base(
                jnp.where(x.is_exact, z, family.get_example())
            )

        x, weights = self.rows
        statistic, log_base = jax.vmap(compute_terms)(x)
        return (weights * statistic).sum(), (weights * x.is_exact * log_base).sum()

    @override
    def _sum_rows(self, context: FitContext, values: Values) -> SumWithMagnitude:
        shapes = {name: values[name] for name in context.family.free_shape_names}
        statistic, log_base = self._sum_statistics(context, shapes)
        eta = context.parameterization.to_natural(values)
        log_normalizer = context.family.bind_fixed_params(shapes).compute_log_partition(eta)
        log_normalizer += context.family.compute_log_jacobian(context.standardization)
        terms = eta * statistic, log_base, -self._sum_exact_weights() * log_normalizer
        return SumWithMagnitude(sum_terms(terms), sum_terms(map(jnp.abs, terms)))


@pytree
class _QuadraticExposureLikelihood(_ExposureLikelihood):
    @override
    def _sum_statistics(self, context: FitContext, shapes: Values) -> tuple[Array, Array]:
        sum_statistics = functools.partial(super()._sum_statistics, context)
        return expand_to_second_order(sum_statistics, shapes) if shapes else sum_statistics({})


@pytree
class _QuadraticCensoredLikelihood(CensoredLikelihood):
    """Takes its derivatives in forward mode, which stores no row's terms."""

    @override
    def _sum_rows(self, context: FitContext, values: Values) -> SumWithMagnitude:
        sum_rows, domains = super()._sum_rows, context.family.free_domains
        if not domains or any(value.ndim for value in values.values()):
            return sum_rows(context, values)
        # In relative units, no derivative overflows beside a boundary.
        units = {
            name: jnp.abs(lax.stop_gradient(values[name])) if domain.low == 0 else 1.0
            for name, domain in domains.items()
        }
        center = lax.stop_gradient(values)

        def sum_shifted(shifts: Values) -> SumWithMagnitude:
            return sum_rows(context, {n: center[n] + units[n] * shifts[n] for n in shifts})

        shifts = {name: (values[name] - center[name]) / units[name] for name in values}
        return expand_to_second_order(sum_shifted, shifts)


def create_censored_likelihood(family: BoundFamily, rows: Rows, imputed: Likelihood) -> Likelihood:
    """`imputed` is the likelihood of a value from each interval."""
    x, summary = rows.x, imputed.summary._replace(weight=rows.weights.sum())
    is_right_censored = all(isinstance(b, LowerBound) for b in (x.bounds, x.window or x.bounds))
    if not (is_right_censored and has_linear_log_survival(family.spec)):
        return CensoredLikelihood(summary, rows, imputed.get_start_values())
    fraction = lax.stop_gradient((rows.weights * x.is_exact).sum() / summary.weight)
    summary = summary._replace(mean=summary.mean / jnp.where(fraction > 0, fraction, 1.0))
    return _ExposureLikelihood(summary, rows, imputed.get_start_values())
