"""A mixture's moments, tails and quantiles, derived from those of its components.

A component of weight 0 adds nothing, even if its own moments diverge.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_batch
from ...backend.event_ndims import get_event_ndims
from ...backend.modes import use_engine_modes
from ...backend.precision import jit_in_float64
from ...backend.trees import Tree, fill_nan_unless, is_float, is_traced, stop_gradient_unless
from ...core.bound_distribution import BoundDistribution
from ...derived import cumulative
from ...derived.evaluation import evaluate_batch
from ...distributions.distribution import Distribution
from ...distributions.product import DistributionLike, get_factor_labels, get_factors, join_factors
from ...numerics.elementary import TINY
from ...numerics.implicit import attach_root_jvp
from ...numerics.roots import find_least_float
from .mixing import Mixing, Terms, factor_logs

# The relative rounding error allowed in a tail probability that is inverted to find its outcome.
_TAIL_TOLERANCE = 1e-9


@jit_in_float64
def _average_reals(mixing: Mixing, values: Array, *, event_ndim: int) -> Array:
    weights, terms = mixing.normalize_weights(), mixing.to_terms()
    weights, is_present, factor = (
        jnp.expand_dims(jnp.broadcast_to(array, weights.shape), range(-event_ndim, 0))
        for array in (weights, terms.logs != -jnp.inf, terms.factor)
    )
    frozen = lax.stop_gradient(values)
    # An infinite value with a weight of 0 adds nothing, but has an infinite derivative in it.
    zeros = Terms(frozen, jnp.where(jnp.isinf(frozen), jnp.inf, -jnp.inf), factor)
    limit = zeros.compute_zero_terms(jnp.zeros(())) * jnp.where(frozen < 0, -1.0, 1.0)
    is_finite = jnp.isfinite(values)
    products = weights * jnp.where(is_finite, values, 0.0)
    return (products + jnp.where(is_present & ~is_finite, frozen, limit)).sum(-1 - event_ndim)


def _compute_average(mixing: Mixing, values: Array, event_ndim: int) -> Array:
    """The weighted mean of `values`, whose axis of components precedes `event_ndim` others."""
    if jnp.iscomplexobj(values):
        parts = (values.real, values.imag)
        return lax.complex(*(_average_reals(mixing, p, event_ndim=event_ndim) for p in parts))
    return _average_reals(mixing, values, event_ndim=event_ndim)


def _mask_derivative(leaf: Array, is_kept: Array) -> Array:
    """`leaf`, with no derivative in the batch elements that are not kept."""
    return stop_gradient_unless(jnp.expand_dims(is_kept, range(is_kept.ndim, leaf.ndim)), leaf)


def _compute_moments(components: DistributionLike, name: str) -> Array:
    """Each component's moment `name`. If it diverges, no NaN reaches a shared parameter."""
    if not is_traced(components):
        return getattr(components, name)()
    batch = components.batch_shape

    def mask_factor(factor: Distribution) -> Distribution:
        factor = broadcast_batch(factor, get_event_ndims(factor), batch)
        values = getattr(lax.stop_gradient(factor), name)()
        is_finite = jnp.isfinite(values).any(tuple(range(len(batch), values.ndim)))
        return jax.tree.map(lambda a: _mask_derivative(a, is_finite) if is_float(a) else a, factor)

    factors = map(mask_factor, get_factors(components))
    return getattr(join_factors(get_factor_labels(components), factors), name)()


def compute_mean(mixing: Mixing, components: DistributionLike) -> Array:
    means = _compute_moments(components, "mean")
    return _compute_average(mixing, means, len(components.event_shape))


def _compute_offsets(mixing: Mixing, components: DistributionLike) -> Array:
    """Each component's mean, less the mixture's."""
    means, ndim = _compute_moments(components, "mean"), len(components.event_shape)
    is_absent = jnp.expand_dims(mixing.get_logits() == -jnp.inf, range(-ndim, 0))
    means = jnp.where(is_absent & ~jnp.isfinite(means), 0, means)
    return means - jnp.expand_dims(_compute_average(mixing, means, ndim), -1 - ndim)


def _add_variances(mixing: Mixing, within: Array, between: Array, ndim: int) -> Array:
    return _compute_average(mixing, jnp.where(jnp.isinf(within), within, within + between), ndim)


@use_engine_modes()
def compute_variance(mixing: Mixing, components: DistributionLike) -> Array:
    offsets, within = _compute_offsets(mixing, components), _compute_moments(components, "variance")
    between = (offsets * offsets.conj()).real
    return _add_variances(mixing, within, between, len(components.event_shape))


@use_engine_modes()
def compute_covariance(mixing: Mixing, components: DistributionLike) -> Array:
    offsets, ndim = _compute_offsets(mixing, components), len(components.event_shape)
    within = _compute_moments(components, "covariance")
    left, right = (jnp.expand_dims(offsets, range(-n, ndim - n)) for n in (ndim, 2 * ndim))
    return _add_variances(mixing, within, left * right.conj(), 2 * ndim)


@jit_in_float64
def compute_tail(
    mixing: Mixing, components: Distribution, x: Array, *, upper: bool, is_log: bool
) -> Array:
    """P(X ≤ x), or P(X > x) if `upper`; or its logarithm."""
    x = x[..., None]
    logs = components.log_survival(x) if upper else components.log_cdf(x)
    log_function = cumulative.compute_log_survival if upper else cumulative.compute_log_cdf
    terms = factor_logs(logs, components._bound, [x], log_function, (0,))
    terms = terms.apply_weights(mixing.to_terms())
    total, limit = (terms.compute_log_total(), 0.0) if is_log else (terms.compute_total(), 1.0)
    # Only rounding exceeds the limit, so the clip must not change the derivative.
    return total - lax.stop_gradient(jnp.maximum(total - limit, 0.0))


def _compute_hull(is_present: Array, low: Array, high: Array) -> tuple[Array, Array]:
    low, high = jnp.where(is_present, low, jnp.inf), jnp.where(is_present, high, -jnp.inf)
    return low.min(-1), high.max(-1)


def _compute_log_tails(distribution: BoundDistribution, x: Array) -> tuple[Array, Array]:
    return cumulative.compute_tails(distribution, x).logs


def _compute_residual(
    x: Array,
    weights: Terms,
    components: BoundDistribution,
    q: Array,
    *,
    upper: bool,
    rounding: float,
) -> Array:
    """Increases with x, through 0 at the quantile."""
    logs = evaluate_batch(_compute_log_tails, [components], x[..., None])
    below, above = (Terms.from_logs(a).apply_weights(weights).compute_log_total() for a in logs)
    targets = (1 - q, q) if upper else (q, 1 - q)
    return cumulative.compute_cdf_excess((below, above), *targets, rounding * q)


def _find_last_outcome(distribution: BoundDistribution, x: Array) -> Array:
    below, above = map(jnp.exp, _compute_log_tails(distribution, x))
    tolerance = _TAIL_TOLERANCE * jnp.minimum(below, above)
    return cumulative.compute_quantile(distribution, below, above, tolerance)


def _snap_to_outcome(components: BoundDistribution, x: Array) -> Array:
    """For outcomes that are not integers, whose cdf steps only within rounding of them."""
    outcomes = evaluate_batch(_find_last_outcome, [components], x[..., None])
    nearest = jnp.abs(outcomes - x[..., None]).argmin(-1, keepdims=True)
    return jnp.take_along_axis(outcomes, nearest, -1)[..., 0]


def _attach_jvp_beside_atom(residual: Callable[..., Array], x: Array, *args: Tree) -> Array:
    """Inside the cdf's jump the quantile stays at 0, where `residual` has no root."""
    is_atom = jnp.abs(x) <= TINY

    def compute_residual(x: Array, is_atom: Array, args: Tree) -> Array:
        return jnp.where(is_atom, x, residual(jnp.where(is_atom, -1.0, x), *args))

    return attach_root_jvp(compute_residual, jnp.where(is_atom, 0.0, x), is_atom, args)


@jit_in_float64
def compute_quantile(
    mixing: Mixing, components: BoundDistribution, q: Array, *, upper: bool, rounding: float
) -> Array:
    """The x with probability q below it, or above it if `upper`. It lies among the components'.

    `rounding` is the relative error that q may have.
    """
    spec, weights, q = components.family.spec, mixing.to_terms(), q.astype(float)
    is_discrete, is_present = spec.static_support.is_discrete, weights.logs != -jnp.inf
    is_interior = (q > 0) & (q < 1)
    args = weights, components, jnp.where(is_interior, q, 0.5)
    residual = functools.partial(_compute_residual, upper=upper, rounding=rounding * is_discrete)

    _, frozen_components, level = frozen = lax.stop_gradient(args)
    quantiles = evaluate_batch(
        cumulative.invert_probability,
        [frozen_components],
        level[..., None],
        upper=upper,
        rounding=rounding,
    )
    bracket = _compute_hull(is_present, quantiles, quantiles)
    x = find_least_float(lambda x: residual(x, *frozen) >= 0, *bracket)
    if spec.static_support.has_atom:
        is_reached = residual(jnp.zeros_like(x), *frozen, rounding=rounding) >= 0
        x = _attach_jvp_beside_atom(residual, jnp.where(is_reached & (x > 0), 0.0, x), *args)
    elif not is_discrete:
        x = attach_root_jvp(residual, x, *args)
    elif (
        spec.hinted_spec.is_transformed or spec.is_transformed or not spec.static_support.is_integer
    ):
        x = _snap_to_outcome(frozen_components, x)

    bounds = evaluate_batch(cumulative.compute_support_bounds, [components])
    low, high = _compute_hull(is_present, *jnp.unstack(bounds, axis=-1))
    x = jnp.where(is_interior, x, jnp.where(q == float(upper), low, high))
    is_invalid = (jnp.isnan(quantiles) & is_present | jnp.isnan(weights.logs)).any(-1)
    return fill_nan_unless((q >= 0) & (q <= 1) & ~is_invalid, x)
