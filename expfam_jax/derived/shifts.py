"""Moments of x from shifts of η, where log xᵢ = c + ⟨e, T⟩: E[xᵢ] = exp(c + A(η + e) − A(η))."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..backend.branches import checkpoint_if_any, run_fallback
from ..backend.chunking import map_unit_arrays
from ..backend.jaxprs import convert_closure
from ..backend.precision import EPSILON
from ..backend.reductions import compute_absolute_dot, compute_dot, sum_entries
from ..backend.trees import Tree, is_traced
from ..core.bound_distribution import clamp_natural
from ..core.bound_family import BoundFamily
from ..core.inspection import has_flat_base
from ..core.spec import RANK_ONE
from ..domains.array_supports import Simplex
from ..numerics.differences import ForwardDifferences, compute_forward_differences
from ..numerics.simplification import call_simplified, mark_cancellation
from .cancellation import compute_bregman_divergence
from .integration import build_adaptive_integrator

# From powers of the entries of x, to the η whose density has those powers as extra factors.
type Shifter = Callable[[Array], Tree]
# log x, as an affine function of T.
type AffineLog = Callable[[Tree], Array]

# A difference of A whose relative rounding error may exceed this is computed as a divergence.
_MAX_ERROR = 2e-12
# A numerical A has an error near 1e-12, which would affect a smaller second difference.
_MIN_NUMERICAL_DIFFERENCE = 1e-2
# A relative variance below this fraction of its terms has lost digits.
_MIN_EXCESS_RATIO = 1e-3
# At most one part has a larger share of the total, whatever the rounding error.
_DOMINANT_SHARE = 0.75


def build_shifter(family: BoundFamily, eta: Tree, log_x: AffineLog) -> Shifter:
    _, transpose = jax.vjp(log_x, jax.tree.map(jnp.zeros_like, eta))
    return lambda powers: jax.tree.map(jnp.add, clamp_natural(family, eta), transpose(powers)[0])


class LogLinearMoments(NamedTuple):
    """The moments of a positive x whose log is affine in T."""

    family: BoundFamily
    eta: Tree
    log_x: AffineLog
    is_observation: bool = False  # Whether x is the observation, and not a function of it.

    def compute_mean(self) -> Array:
        return self._map_entries(_Entry.compute_mean)

    def compute_variance(self) -> Array:
        return self._map_entries(_Entry.compute_variance)

    def compute_covariance(self) -> Array:
        mean, shape = self.compute_mean(), self.family.event_shape
        if not self._can_merge_parts():
            entry = self._select_entry(jnp.zeros(shape))

            def compute_row(unit: Array) -> Array:
                return map_unit_arrays(entry._replace(unit=unit).compute_log_ratio, shape)

            return jnp.tensordot(mean, mean, 0) * jnp.expm1(map_unit_arrays(compute_row, shape))
        # The ratio is the same for every pair of parts, and cancels least for two equal halves.
        half = (self.eta + self._shape_offset).sum() / 2
        log_ratio = self._merge_parts(half, half).compute_log_ratio(jnp.eye(2)[1])
        off_diagonal = jnp.outer(mean, mean) * jnp.expm1(log_ratio)
        return jnp.where(jnp.eye(len(mean), dtype=bool), self.compute_variance(), off_diagonal)

    @property
    def _shape_offset(self) -> float:
        """η plus this exceeds each power of x by 1. Such shapes add when parts are merged."""
        return 1 + (self.family.spec.offset or 0)

    def _can_merge_parts(self) -> bool:
        """Whether parts of x can be added together without leaving the family.

        On the simplex that holds for any density that is a product of powers. An entry then needs A
        at two merged parts only, rather than at all of them.
        """
        family, spec = self.family, self.family.spec
        is_product = isinstance(spec.static_support, Simplex) and has_flat_base(family)
        is_generic = spec.hessian == RANK_ONE and isinstance(spec.offset, int | float | None)
        return self.is_observation and is_product and is_generic and (family.event_size or 0) > 1

    def _select_entry(self, unit: Array) -> _Entry:
        return _Entry(self.family, build_shifter(self.family, self.eta, self.log_x), unit)

    def _merge_parts(self, *shapes: Array) -> _Entry:
        """The first entry of the distribution that has two parts with these `shapes`."""

        def shift_eta(powers: Array) -> Array:
            return jnp.stack([s - self._shape_offset + powers[i] for i, s in enumerate(shapes)])

        family = BoundFamily(self.family.spec, 2, self.family.fixed_params)
        return _Entry(family, shift_eta, jnp.eye(2)[0])

    def _map_entries(
        self, moment: Callable[[_Entry, ForwardDifferences | None, Array], Array]
    ) -> Array:
        """`moment` also takes the differences of A's terms if they exist, and log xᵢ at T = 0."""
        zeros = jax.tree.map(jnp.zeros_like, self.eta)
        compute_log, captured = convert_closure(self.log_x, zeros)
        is_fixed, offset = not is_traced(captured), compute_log(captured, zeros)

        def compute_entry(entry: _Entry, offset: Array) -> Array:
            if self.family.spec.has_numerical_log_partition:
                return moment(entry, None, offset)
            terms = compute_forward_differences(entry.compute_log_partition, is_fixed)
            return moment(entry, terms, offset)

        def compute_unit(unit: Array) -> Array:
            return compute_entry(
                self._select_entry(unit), sum_entries(jnp.where(unit != 0, offset, 0.0))
            )

        def compute_part(*shapes: Array) -> Array:
            return compute_entry(self._merge_parts(*shapes), jnp.zeros(()))

        if not self._can_merge_parts():
            return map_unit_arrays(compute_unit, self.family.event_shape)
        shapes = self.eta + self._shape_offset
        # Subtracting a dominant shape from the total would cancel.
        is_dominant = shapes > _DOMINANT_SHARE * (total := sum_entries(shapes))
        others = sum_entries(jnp.where(is_dominant, 0.0, shapes))
        others = jnp.where(is_dominant, others, total - shapes)
        ranges = [(0.0, math.inf)] * 2
        return jax.vmap(lambda *parts: call_simplified(compute_part, parts, ranges))(shapes, others)


class _Entry(NamedTuple):
    """The entry xᵢ that the array `unit` selects. Its moments lie on the line η + power · e."""

    family: BoundFamily
    shift_eta: Shifter
    unit: Array

    def compute_eta(self, power: ArrayLike) -> Tree:
        return self.shift_eta(jnp.multiply(power, self.unit))

    def compute_log_partition(self, power: ArrayLike) -> Array:
        return self.family.compute_log_partition(self.compute_eta(power))

    def compute_mean(self, terms: ForwardDifferences | None, offset: Array) -> Array:
        ratio, exponent = self._compute_ratio(terms)
        return jnp.where(jnp.isinf(ratio), ratio, ratio * jnp.exp(offset + exponent))

    def compute_variance(self, terms: ForwardDifferences | None, offset: Array) -> Array:
        ratio = self._compute_relative_variance(terms)
        return jnp.where(jnp.isinf(ratio), ratio, self.compute_mean(terms, offset) ** 2 * ratio)

    def _compute_ratio(self, terms: ForwardDifferences | None) -> tuple[Array, Array]:
        """exp(A(η + e) − A(η)), as a factor and an exponent."""
        if terms is not None:
            exists = ~jnp.isnan(terms.ratio) & ~jnp.isnan(terms.exponent)
            exists &= self.family.is_in_domain(self.shift_eta(self.unit))
            exponent = jnp.where(jnp.isnan(terms.exponent), 0.0, terms.exponent)
            return jnp.where(exists, terms.ratio, jnp.inf), exponent
        if self.family.spec.has_numerical_log_partition:
            start, end = jax.vmap(self.compute_log_partition)(np.arange(2.0))
            return jnp.ones(()), end - start
        difference, _, magnitude = self._compute_differences()
        difference = self._mark_divergence(difference, self.shift_eta(self.unit))
        cancels = (EPSILON * magnitude > _MAX_ERROR) & (difference < jnp.inf)
        return jnp.ones(()), run_fallback(cancels, self._compute_accurate_difference, difference)

    def _compute_relative_variance(self, terms: ForwardDifferences | None) -> Array:
        """Var[xᵢ] / E[xᵢ]²."""

        def compute_accurately() -> Array:
            return self._compute_second_difference(self.unit, self.unit)

        if terms is not None:
            exists = ~jnp.isnan(terms.excess) & self.family.is_in_domain(self.compute_eta(2))
            cancels = exists & (terms.excess < _MIN_EXCESS_RATIO * terms.size)
            excess = jnp.where(exists, terms.excess, jnp.inf)
            return checkpoint_if_any(
                mark_cancellation(cancels), lambda: jnp.expm1(compute_accurately()), excess
            )
        if self.family.spec.has_numerical_log_partition:
            return self._integrate_relative_variance()
        _, second, magnitude = self._compute_differences()
        second = self._mark_divergence(second, self.compute_eta(2))
        cancels = (EPSILON * magnitude > _MAX_ERROR * jnp.minimum(second, 1.0)) & (second < jnp.inf)
        return jnp.expm1(run_fallback(cancels, compute_accurately, second))

    def compute_log_ratio(self, other: Array) -> Array:
        """log E[xᵢxⱼ] − log E[xᵢ] − log E[xⱼ], where the unit array `other` selects xⱼ."""
        halves = jnp.stack([self.unit + other, self.unit - other]) / 2
        plus, minus = jax.vmap(lambda h: self._compute_second_difference(halves[0], h))(halves)
        return plus - minus

    def _mark_divergence(self, value: Array, eta: Tree) -> Array:
        """A moment is infinite where its shifted η is outside the domain."""
        is_finite = jnp.isfinite(self.family.compute_log_partition(eta))
        return jnp.where(is_finite & self.family.is_in_domain(eta), value, jnp.inf)

    def _compute_differences(self) -> tuple[Array, Array, Array]:
        """A(η + e) − A(η), the second difference of A, and the magnitude of their terms."""
        evaluate, eta = self.family.compute_log_partition_and_terms, self.compute_eta(0)
        (start, magnitude), mean = jax.value_and_grad(evaluate, has_aux=True)(eta)
        middle, end = map(self.compute_log_partition, (1, 2))
        magnitude += 1 + jnp.abs(start) + jnp.abs(middle) + compute_absolute_dot(eta, mean)
        return middle - start, (end - middle) - (middle - start), lax.stop_gradient(magnitude)

    def _compute_accurate_difference(self) -> Array:
        """A(η + e) − A(η), as E[log xᵢ] plus a divergence."""
        family, shift_eta, unit = self
        log_partition, mean_log = jax.jvp(
            lambda powers: family.compute_log_partition(shift_eta(powers)), (0 * unit,), (unit,)
        )
        divergence = compute_bregman_divergence(family, self.compute_eta(0), end := shift_eta(unit))
        # A small xᵢ has a large negative mean log, which the divergence would have to cancel.
        direct = family.compute_log_partition(end) - log_partition
        return self._mark_divergence(jnp.where(divergence < 1, mean_log + divergence, direct), end)

    def _compute_second_difference(self, middle: Array, half: Array) -> Array:
        """A(m + h) − 2A(m) + A(m − h), as two divergences, so that it does not cancel."""

        def compute_divergence(sign: Array) -> Array:
            start, end = self.shift_eta(middle), self.shift_eta(middle + sign * half)
            return compute_bregman_divergence(self.family, start, end)

        return jax.vmap(compute_divergence)(jnp.array([-1.0, 1.0])).sum()

    def _integrate_relative_variance(self) -> Array:
        """For a numerical A, which is +∞ where it diverges, and NaN where its integral fails."""
        start, middle, end = jax.vmap(self.compute_log_partition)(np.arange(3.0))
        second = jnp.where(end == jnp.inf, jnp.inf, (end - middle) - (middle - start))

        def integrate_deviations() -> Array:
            eta, step = jax.jvp(self.shift_eta, (0 * self.unit,), (self.unit,))

            def compute_square(z: Array, _: Array) -> Array:
                log_x = compute_dot(step, self.family.compute_statistic(z))
                return jnp.expm1(log_x - (middle - start)) ** 2

            return build_adaptive_integrator(self.family, eta, jnp.zeros(()))(compute_square)

        # The error of A also grows with its magnitude.
        cancels = second < _MIN_NUMERICAL_DIFFERENCE * (1 + 1e-3 * jnp.abs(start))
        return checkpoint_if_any(cancels, integrate_deviations, jnp.expm1(second))
