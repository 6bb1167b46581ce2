"""A log-density for a sampler's inner loop: the plain formula, in the caller's precision.

It has none of the branches for boundaries and cancellation. If any element would need one, the
whole batch takes the exact route instead.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.narrowing import call_narrowed, call_with_derivative, call_with_fast_path, can_narrow
from ..backend.platforms import get_platform, replace_tuning, use_platform
from ..backend.precision import jit_in_float64
from ..backend.reductions import reduce_all
from ..backend.trees import Tree
from ..core.bound_distribution import (
    BoundDistribution,
    is_valid,
    standardize_distribution,
)
from ..core.bound_family import BoundFamily
from ..domains.supports import Interval
from .anchoring import StandardForm
from .cancellation import MAX_CANCELLATION, can_cancel
from .censoring import TwoBounds
from .cumulative import compute_tails
from .density import select_density, standardize_point
from .gaussians import is_gaussian
from .nesting import remove_bounds

# Terms this many times their sum leave it a relative error of about 1e-4 in float32.
_MAX_FLOAT32_CANCELLATION = 2.0**11


def has_fast_density(family: BoundFamily) -> bool:
    spec = family.spec
    if (parent := spec.variant.parent_spec) is not None:
        support = parent.static_support
        has_tails = parent.tails and isinstance(support, Interval)
        return bool(has_tails) and has_fast_density(family.with_spec(parent, {}))
    # The inverse of a map onto a bounded set may round to a bound, with no sign of that.
    can_round = spec.is_transformed and spec.is_bounded
    is_special = spec.has_numerical_log_partition or spec.variant.zero_modifier
    return not (can_round or is_special or spec.static_support.is_complex or family.needs_stand_in)


def _needs_fallback(family: BoundFamily) -> bool:
    """False for a Gaussian in standardized coordinates, which has no boundary and cannot cancel."""
    return can_cancel(family.spec) or not (family.spec.symmetry.has_center and is_gaussian(family))


def _compute_element(dist: BoundDistribution, x: Array, max_cancellation: float) -> Array:
    """The log-density, or a value that is not finite where the plain formula is inadequate."""
    if dist.family.spec.variant.parent_spec is not None:
        return _compute_truncated_element(dist, x, max_cancellation)
    form = StandardForm(*standardize_distribution(dist))
    family, spec = form.family, form.family.spec
    arguments, log_jacobian, is_inside = standardize_point(dist, form, x.astype(float))
    value, magnitude = select_density(family).compute_interior_terms(*arguments)
    is_usable = is_inside
    if can_cancel(spec):
        is_usable &= magnitude <= max_cancellation * jnp.maximum(jnp.abs(value), 1.0)
    value -= form.log_jacobian + log_jacobian
    if not _needs_fallback(dist.family):
        # With no fallback, an infinite x or z gives 0 · ∞, where the density is 0.
        has_nan = ~reduce_all(~jnp.isnan(x))
        value = jnp.where(
            is_inside & ~jnp.isnan(value), value, jnp.where(has_nan, jnp.nan, -jnp.inf)
        )
        return value + jnp.where(is_valid(dist), 0.0, jnp.nan)
    # On a bounded support every finite η is valid.
    has_free_natural = dist.holds_natural and spec.is_bounded and not spec.domain
    is_usable &= family.is_valid({}) if has_free_natural else is_valid(dist)
    return value + jnp.where(is_usable, 0.0, jnp.nan)


def _compute_truncated_element(dist: BoundDistribution, x: Array, max_cancellation: float) -> Array:
    """The parent's log-density minus the log of its mass between the bounds."""
    parent, bounds = remove_bounds(dist), TwoBounds(*dist.bound_family.get_truncation_bounds())
    tails = [compute_tails(parent, end) for end in bounds.list_ends()]
    log_mass, fraction = bounds.compute_log_mass(parent.bound_family, tails)
    is_resolved = 1 + jnp.abs(log_mass) < max_cancellation * jnp.minimum(fraction, 1.0)
    is_usable = is_resolved & (x >= bounds.low) & (x <= bounds.high)
    return (
        _compute_element(parent, x, max_cancellation)
        - log_mass
        + jnp.where(is_usable, 0.0, jnp.nan)
    )


def _compute_batch(dist: BoundDistribution, x: Array, *, max_cancellation: float) -> Array:
    function = functools.partial(_compute_element, max_cancellation=max_cancellation)
    return broadcast_map(function, (dist, x), [*get_event_ndims(dist), len(dist.event_shape)])


_compute_in_float64 = jit_in_float64(_compute_batch)


def compute_fast_log_prob(
    dist: BoundDistribution, x: Array, exact: Callable[[BoundDistribution, Array], Array]
) -> Array:
    """The log-densities of a batch, which agree with `exact` to about half the digits or more."""
    x = jnp.asarray(x)
    narrowed = functools.partial(_compute_batch, max_cancellation=_MAX_FLOAT32_CANCELLATION)
    if not jax.enable_x64.value and can_narrow(narrowed, dist, x):
        run, fast = call_narrowed, narrowed
    else:
        run, fast = (
            _call_directly,
            functools.partial(_compute_in_float64, max_cancellation=MAX_CANCELLATION),
        )
    if _needs_fallback(dist.family):
        return call_with_fast_path(run, fast, functools.partial(_call_unfused, exact), dist, x)
    return call_with_derivative(run, fast, dist, x)


def _call_unfused(function: Callable[..., Array], *args: Tree) -> Array:
    """Each operation in a fused kernel costs an allocation in every call, even if it never runs."""
    with use_platform(replace_tuning(get_platform(), fused_kernel_entries=0)):
        return function(*args)


def _call_directly(function: Callable[..., Array], *args: Tree) -> Array:
    return function(*args)
