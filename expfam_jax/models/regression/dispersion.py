"""The objective under a prior and a free dispersion, which weighs the data against that prior.

The log-likelihood at a precision λ is −λ·deviance/2 + n·a(λ), plus a term in y alone. So λ can be
profiled out, and the solver's coordinates remain the coefficients.
"""

import functools
import math
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.reductions import compute_absolute_dot, compute_dot
from ...backend.trees import pytree
from ...numerics.implicit import attach_root_jvp, evaluate_with_slope
from ...numerics.roots import refine_root
from .data import PRECISION_WEIGHTS, map_rows
from .objective import Chunk, Dispersion, InterceptPredictor, Loss, Objective, Predictor, Row, Sums
from .responses import GlmResponse

# Outside this range of log λ, a(λ) is extended as log(λ)/2. That is exact for a Normal, and is the
# saddlepoint approximation at large λ, where the terms of a Gamma's a(λ) cancel.
_LOG_PRECISION_RANGE = (-60.0, math.log(1e6))
# The equation for log λ has a slope between 1 and 1.2, so this many Newton steps reach rounding.
_NEWTON_STEPS = 5
# Below this relative change in the variance, quadrature is more accurate than a difference.
_NEAR_VARIANCE = 3e-3
# Floors on the mean deviance, relative to the null model's. If the columns can fit y exactly, the
# prior alone identifies some directions, and needs more weight.
_MIN_DEVIANCE, _MIN_INTERPOLATING_DEVIANCE = 1e-16, 1e-8


class _Profile(NamedTuple):
    """The likelihood of one observation at its best precision, relative to the null model's."""

    precision: Array
    precision_slope: Array  # Its derivative in the value of the likelihood's sums.
    log_normalizer: Array  # a(λ), up to a constant.
    magnitude: Array  # Of the terms that cancel in `log_normalizer`.


def _compute_half_deviance(response: GlmResponse, row: Row) -> tuple[Array, Array]:
    """Half of one row's deviance, and the magnitude of the terms that cancel in it."""
    response = response.bind_row(row)
    eta = response.compute_natural(row.predictors[0])
    saturated = response.to_natural(response.compute_statistic(row.y))
    value, magnitude, residual, variance = response.differentiate_natural_loss(row.y, eta)
    minimum, _, _, saturated_variance = response.differentiate_natural_loss(row.y, saturated)
    distance, change = eta - saturated, variance - saturated_variance
    # The integral of the residual, by the trapezoid rule with its Euler-Maclaurin correction.
    integral = distance * (residual / 2 - distance * change / 12)
    is_near = (jnp.abs(change) < _NEAR_VARIANCE * variance) & ~jnp.isnan(value)
    near_magnitude = (jnp.abs(eta) + jnp.abs(saturated)) * jnp.abs(residual)
    return (
        jnp.where(is_near, integral, value - minimum),
        jnp.where(is_near, near_magnitude, 2 * magnitude),
    )


def _compute_correction(response: GlmResponse, log_precision: Array) -> tuple[Array, Array]:
    """a(λ) − log(λ)/2, from a density at its own mean; and the magnitude of its terms."""
    family, eta = response.family, response.get_example_natural()
    statistic = family.compute_statistic(response.to_mean(eta))
    clipped = jnp.clip(log_precision, *_LOG_PRECISION_RANGE)
    scaled = jax.tree.map(lambda part: jnp.exp(clipped) * part, response.expand_natural(eta))
    value = compute_dot(scaled, statistic) - family.compute_log_partition(scaled) - clipped / 2
    return value, jnp.where(clipped == log_precision, compute_absolute_dot(scaled, statistic), 0.0)


class _Normalizer(NamedTuple):
    """The likelihood's term in λ alone. A row's precision is λ times its precision weight."""

    response: GlmResponse
    log_weights: Array | None = None  # Of the precision weights, if there are any.
    shares: Array | None = None  # Each row's fraction of the total frequency.

    def compute_correction(self, log_precision: Array) -> tuple[Array, Array]:
        """The mean of `_compute_correction` over the rows."""
        compute = functools.partial(_compute_correction, self.response)
        if self.log_weights is None or self.shares is None:
            return compute(log_precision)
        values, magnitudes = jax.vmap(compute)(log_precision + self.log_weights)
        return self.shares @ values, self.shares @ magnitudes


def _compute_residual(
    log_ratio: Array, normalizer: _Normalizer, log_unit: Array, target: Array
) -> Array:
    """The likelihood equation for log λ = `log_ratio` + `log_unit`."""
    _, (slope, _) = evaluate_with_slope(normalizer.compute_correction, log_ratio + log_unit)
    return log_ratio - jnp.log1p(2 * slope) - target


@pytree
class ProfiledObjective(Objective):
    """The likelihood's sums are those of half the deviance, until `add_prior` profiles them."""

    response: GlmResponse

    has_joint_dispersion: ClassVar[bool] = True

    @property
    def prior_divisor(self) -> Array:
        """A profiled likelihood has a curvature near 1 in each observation."""
        return self.weight if self.prior_weight is None else self.weight / self.prior_weight

    @property
    def is_likelihood_unbounded(self) -> Array:
        """With as many coefficients as rows, the likelihood's mode is at a dispersion of 0."""
        row_count, slope_count = self.data.x.shape
        used_count = jnp.broadcast_to(self.data.weights > 0, row_count).sum()
        return used_count <= slope_count + self.layout.has_intercept

    @property
    def _total_weight(self) -> Array:
        """Unlike `weight`, this has a derivative. It is 1 if there are no rows."""
        weight = jnp.broadcast_to(self.data.weights, len(self.data.x)).astype(float).sum()
        return jnp.where(weight > 0, weight, 1.0)

    def _compute_mean_deviance(self, sums: Sums) -> tuple[Array, Array]:
        """The mean deviance and its floor, in a unit near the null model's."""
        floor = jnp.where(self.is_likelihood_unbounded, _MIN_INTERPOLATING_DEVIANCE, _MIN_DEVIANCE)
        return 2 * sums.value * self.weight / self._total_weight, floor

    def _create_normalizer(self) -> _Normalizer:
        response, data = self.response.bind_params(self.safe_row.fixed_params), self.data
        if (precisions := data.fixed_params.get(PRECISION_WEIGHTS)) is None:
            return _Normalizer(response)
        weights = jnp.broadcast_to(data.weights, len(data.x)).astype(float)
        is_valid = (precisions > 0) & (precisions < jnp.inf)
        log_weights = jnp.log(jnp.where(is_valid, precisions, jnp.ones_like(weights)))
        return _Normalizer(response, log_weights, weights / self._total_weight)

    def _profile_precision(self, sums: Sums) -> _Profile:
        normalizer = self._create_normalizer()
        deviance, floor = self._compute_mean_deviance(sums)
        clipped, log_unit = jnp.maximum(deviance, floor), jnp.log(self.weight / self.divisor)
        target = -jnp.log(clipped)
        args = (normalizer, log_unit, target)
        start, frozen = lax.stop_gradient((target, args))
        log_ratio = refine_root(lambda t: _compute_residual(t, *frozen), start, _NEWTON_STEPS)
        log_ratio = attach_root_jvp(_compute_residual, log_ratio, *args)
        _, residual_slope = evaluate_with_slope(lambda t: _compute_residual(t, *args), log_ratio)
        precision = jnp.exp(log_ratio)
        slope = -2 * precision / (clipped * residual_slope) * self.weight / self._total_weight
        correction, magnitude = normalizer.compute_correction(log_ratio + log_unit)
        return _Profile(
            precision,
            jnp.where(deviance > floor, slope, 0.0),
            log_ratio / 2 + correction,
            magnitude + jnp.abs(log_ratio),
        )

    @override
    def differentiate_rows(self, rows: Row) -> Loss:
        value, magnitude = map_rows(functools.partial(_compute_half_deviance, self.response), rows)
        return super().differentiate_rows(rows)._replace(value=value, magnitude=magnitude)

    @override
    def add_prior(self, sums: Sums, point: Array, *, with_hessians: bool = True) -> Sums:
        profile, weight_ratio = self._profile_precision(sums), self._total_weight / self.weight
        scaled = jax.tree.map(lambda part: profile.precision * part, sums)
        coupling = profile.precision_slope * jnp.outer(sums.gradient, sums.gradient)
        profiled = scaled._replace(
            value=scaled.value - weight_ratio * profile.log_normalizer,
            magnitude=scaled.magnitude + weight_ratio * profile.magnitude,
            observed=scaled.observed + coupling,
        )
        return super().add_prior(profiled, point, with_hessians=with_hessians)

    @override
    def compute_scores(self, chunk: Chunk, sums: Sums) -> list[tuple[Predictor, Array]]:
        """The last score is each row's influence on the mean deviance."""
        mean = sums.value * self.divisor / self._total_weight
        if (weights := chunk.rows.fixed_params.get(PRECISION_WEIGHTS)) is not None:
            # A row's expected half deviance is a′ at its own precision.
            normalizer, log_precision = (
                self._create_normalizer(),
                -jnp.log(self.estimate_dispersion(sums).value),
            )
            slope = evaluate_with_slope(normalizer.compute_correction, log_precision)[1][0]
            compute = jax.vmap(functools.partial(_compute_correction, normalizer.response))
            slopes = evaluate_with_slope(compute, log_precision + jnp.log(weights))[1][0]
            mean *= (1 + 2 * slopes) / (1 + 2 * slope) / weights
        score = self.differentiate_rows(chunk.rows).value - mean
        return [*super().compute_scores(chunk, sums), (InterceptPredictor(), score)]

    @override
    def convert_score_products(self, products: Array, sums: Sums) -> Array:
        # A row also acts through the precision, which scales the whole gradient of the deviance.
        profile = self._profile_precision(sums)
        jacobian = jnp.column_stack(
            [
                profile.precision * jnp.eye(len(sums.gradient)),
                profile.precision_slope * sums.gradient,
            ]
        )
        return jacobian @ products @ jacobian.T

    @override
    def estimate_dispersion(self, sums: Sums) -> Dispersion:
        precision = self._profile_precision(sums).precision
        # At its floor the deviance no longer determines the precision.
        ratio = jnp.minimum(jnp.divide(*self._compute_mean_deviance(sums)), 1.0)
        return Dispersion(ratio * self.divisor / self.weight / precision, precision, ratio)
