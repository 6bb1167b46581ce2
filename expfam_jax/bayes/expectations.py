"""Expectations of the log-likelihood under a posterior, which variational inference needs.

E[log p(x | θ)] = ⟨E[η], T(x)⟩ − E[A] + log h(x), so its terms are computed once for each posterior,
and the rows then cost one product with T. `expected_terms.py` gives the terms.
"""

import abc
import functools
import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import broadcast_map, get_batch_shape
from ..backend.chunking import map_in_chunks, map_row_chunks
from ..backend.event_ndims import EventNdim, Scalars, get_event_ndims
from ..backend.platforms import get_platform, get_tuning, prevent_recompute
from ..backend.precision import jit_in_float64
from ..backend.reductions import compute_boundary_dot, is_true_for_all, sum_entries
from ..backend.trees import Tree, pytree, stop_gradient_unless, sum_terms
from ..core.bound_family import BoundFamily
from ..core.parameterization import create_zero_natural, restrict_natural
from ..derived.cancellation import discard_inaccurate
from ..derived.density import SumWithMagnitude
from ..derived.evaluation import trace_with_fallbacks
from ..distributions.family import Family
from ..domains.symmetries import Standardization
from ..estimation.summary_statistics import convert_standardization
from ..inputs.validation import check_broadcast
from ..solver.likelihood import MeanStatistics, get_statistic_ndims


class ExpectedTerms(NamedTuple):
    """E[log p(x | θ)] = ⟨coefficients, T(x − center)⟩ + constant + the engine's log h."""

    coefficients: Annotated[Tree, EventNdim(get_statistic_ndims)]
    constant: Scalars
    center: Annotated[Array | None, EventNdim(lambda _, family: len(family.event_shape))]

    def evaluate_summary(self, family: BoundFamily, summary: MeanStatistics) -> Array:
        """The expected log-likelihood per unit weight."""
        summary = convert_standardization(family, summary, Standardization(self.center))
        return _multiply_leaves(self.coefficients, summary.mean) + self.constant + summary.log_base

    def to_natural(self, family: BoundFamily) -> tuple[Tree, Array]:
        """E[η] and E[A], in the user's terms and with no center."""
        coefficients, constant, center = self
        zeros = create_zero_natural(family)
        if center is not None:
            origin = Standardization(jnp.zeros_like(center))
            empty = MeanStatistics(jnp.ones(()), zeros, jnp.zeros(()), origin)
            constant, coefficients = jax.value_and_grad(
                lambda mean: self.evaluate_summary(family, empty._replace(mean=mean))
            )(zeros)
        eta = jax.tree.map(jnp.subtract, coefficients, family.add_offset(zeros))
        return restrict_natural(family, eta), -constant

    def evaluate_row(self, family: BoundFamily, x: Array) -> SumWithMagnitude:
        """The expected log-likelihood of an `x` in the support."""
        y, log_jacobian, _ = family.transform_inverse(x, self)
        z = Standardization(self.center).to_standard(y)
        log_base = family.compute_log_base(z) - log_jacobian
        value = _multiply_statistic(family, self.coefficients, z) + self.constant + log_base
        # If ⟨E[η], T⟩ cancels the other terms, it is no larger than they are.
        return SumWithMagnitude(value, jnp.abs(self.constant) + jnp.abs(log_base))


def _multiply_leaves(coefficients: Tree, statistic: Tree) -> Array:
    """Unlike `compute_dot`, this becomes a matrix product under `vmap`."""
    pairs = zip(*map(jax.tree.leaves, (coefficients, statistic)), strict=True)
    return sum_terms(jnp.vdot(c, t) if c.ndim else c * t for c, t in pairs)


def _evaluate_quadratic(linear: Array, matrix: Array, z: Array) -> Array:
    """(linear + matrix z)·z in scalar operations, which XLA fuses into one pass over the rows."""
    size, entries = len(z), jnp.unstack(z)
    triangle = (matrix + matrix.T - jnp.diag(jnp.diag(matrix)))[np.triu_indices(size)]
    upper = iter(jnp.unstack(prevent_recompute(triangle)))
    return sum_terms(
        entries[i] * sum_terms([start, *(next(upper) * entry for entry in entries[i:])])
        for i, start in enumerate(jnp.unstack(prevent_recompute(linear)))
    )


def _multiply_statistic(family: BoundFamily, coefficients: Tree, z: Array) -> Array:
    """⟨coefficients, T(z)⟩."""
    if family.spec.symmetry.has_outer_product and z.size <= get_tuning().unrolled_quadratic_size:
        linear, quadratic = coefficients
        return _evaluate_quadratic(linear, quadratic, z)
    if family.spec.inner is not None:
        return family.compute_inner_product(coefficients, z)
    statistic = family.compute_statistic(z)
    if family.spec.static_support.is_discrete:
        return _multiply_leaves(coefficients, statistic)
    return compute_boundary_dot(coefficients, statistic)


@pytree
class Expectations(abc.ABC):
    """A batch of distributions over the free parameters of `family`."""

    family: Family

    @abc.abstractmethod
    def compute_element_terms(self) -> ExpectedTerms:
        """The terms of one element, about a center at which they do not cancel."""

    def get_chunk_size(self) -> int | None:
        """The number of elements whose terms are computed at once."""
        return None

    def refine_element_value(self, result: SumWithMagnitude, x: Array) -> Array:
        """The value at `x`, replaced if its terms have cancelled."""
        return discard_inaccurate(*result)

    def compute_terms(self) -> ExpectedTerms:
        compute, ndims = type(self).compute_element_terms, self._get_event_ndims()
        return map_in_chunks(compute, (self,), ndims, self.get_chunk_size())

    def evaluate_rows(self, x: Array) -> Array:
        """The expected log-likelihood of each observation in `x`, over the broadcast batch."""
        family = self.family._bound
        posteriors = self, get_platform().insert_barrier(self.compute_terms())
        ndims, event_ndim = get_event_ndims(posteriors, family), len(family.event_shape)
        batch_ndim = x.ndim - event_ndim
        if batch_ndim <= len(get_batch_shape(posteriors, ndims)):
            chunk_size = get_tuning().density_entries // math.prod(family.event_shape)
            args = *posteriors, x.astype(float)
            return map_in_chunks(_evaluate_element, args, [*ndims, event_ndim], chunk_size)

        def evaluate_chunk(rows: Array) -> Array:
            # Every posterior scores these rows. A CPU vectorizes along them if their axis is last.
            insert_barrier = get_platform().insert_barrier
            columns = insert_barrier(jnp.moveaxis(rows.astype(float), 0, -1))
            evaluate = jax.vmap(_evaluate_element, (None, None, -1))
            values = broadcast_map(evaluate, (*posteriors, columns), [*ndims, event_ndim + 1])
            return jnp.moveaxis(insert_barrier(values), -1, 0)

        row_size = math.prod(get_batch_shape((posteriors, x[:1]), [*ndims, event_ndim]))
        row_entries = max(row_size * math.prod(family.event_shape), 1)
        return map_row_chunks(
            evaluate_chunk, [x], max(get_tuning().score_entries // row_entries, 1)
        )

    def _get_event_ndims(self) -> list[int]:
        return get_event_ndims(self, self.family._bound)


def _evaluate_element(expectations: Expectations, terms: ExpectedTerms, x: Array) -> Array:
    family = expectations.family._bound
    result = terms.evaluate_row(family, x)
    is_centered = terms.center is not None
    value = result.value if is_centered else expectations.refine_element_value(result, x)
    # This is NaN if x or the posterior is, and otherwise −∞.
    outside = sum_entries(jnp.minimum(x, -jnp.inf)) + jnp.minimum(terms.constant, -jnp.inf)
    return jnp.where(family.transform_inverse(x)[2], value, lax.stop_gradient(outside))


@jit_in_float64
def compute_row_expectations(
    expectations: Expectations, x: Array, *, defers_fallbacks: bool
) -> Tree:
    ndims = [*expectations._get_event_ndims(), len(expectations.family._bound.event_shape)]
    check_broadcast((expectations, x), ndims, "the posterior and x")
    compute = functools.partial(expectations.evaluate_rows, jnp.asarray(x))
    return trace_with_fallbacks(compute, defers_fallbacks)


@jit_in_float64
def compute_summary_expectations(expectations: Expectations, summary: MeanStatistics) -> Array:
    """The expected log-likelihood of all the observations in each summary."""

    def evaluate_element(family: BoundFamily, terms: ExpectedTerms, summary: Tree) -> Array:
        is_valid = is_true_for_all(jnp.isfinite, (summary.mean, summary.log_base))
        summary = stop_gradient_unless(is_valid, summary)
        total = summary.compute_total(functools.partial(terms.evaluate_summary, family))
        magnitude = summary.weight * (jnp.abs(terms.constant) + jnp.abs(summary.log_base))
        return discard_inaccurate(total, magnitude)

    family = expectations.family._bound
    pair = expectations, summary
    check_broadcast(pair, get_event_ndims(pair, family), "the posterior and the summary")
    args = family, expectations.compute_terms(), summary
    return broadcast_map(evaluate_element, args, get_event_ndims(args, family))


@jit_in_float64
def compute_expected_natural(expectations: Expectations) -> tuple[Tree, Array]:
    """E[η], structured like `natural()`, and E[A]."""
    family = expectations.family._bound
    args = expectations.compute_terms(), family
    return broadcast_map(ExpectedTerms.to_natural, args, get_event_ndims(args, family))
