"""Representative values of censored rows, from which a fit takes its units and its start."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..core.bound_family import BoundFamily
from ..core.zero_modified import ZeroModified
from ..derived.censoring import CensoredValue, TwoBounds, has_point_masses
from ..domains.supports import Circle


def impute_value(family: BoundFamily, x: CensoredValue) -> tuple[Array, Array]:
    """A value in the interval of `x`, and whether that interval excludes any of the support.

    The value is NaN if the interval has no probability. Every constant of `family` must be fixed.
    """
    family, x = lax.stop_gradient((family, x))
    bounds, window = x.compute_ranges(family)
    support = family.observed_support
    if isinstance(support, Circle):
        value, is_informative = bounds.get_midpoint(), bounds.high - bounds.low < 2 * jnp.pi
        has_mass = jnp.isfinite(bounds.high - bounds.low) & (bounds.low < bounds.high)
    else:
        whole = CensoredValue(type(bounds)(*jnp.array([support.low, support.high], float)))
        whole_range = whole.compute_ranges(family)[0]
        low, high = jnp.maximum(bounds.low, whole_range.low), jnp.minimum(bounds.high, support.high)
        is_informative = (low > whole_range.low) | (high < support.high)
        value = jnp.where(
            low == -jnp.inf, high, jnp.where(high == jnp.inf, low, low / 2 + high / 2)
        )
        value, has_mass = jnp.where(is_informative, value, family.get_example()), low < high
        variant = family.spec.variant
        if isinstance(variant, ZeroModified):
            value = impute_value(variant.get_parent_family(family), x)[0]
        elif family.spec.static_support.is_discrete:
            value = _find_nearest_outcome(family, value, low, high)
        if isinstance(variant, ZeroModified) or support.has_atom:
            value = jnp.where((low < 0) & (high >= 0) & ~support.contains_value(value), 0.0, value)
    is_observable = x.is_in_window(x.bounds.low) & (window is None or window.low < window.high)
    value = jnp.where(x.is_exact, x.bounds.low, value)
    is_valid = jnp.where(x.is_exact, is_observable, has_mass) & (x.bounds.low <= x.bounds.high)
    return jnp.where(is_valid, value, jnp.nan), is_informative | x.is_exact


def _find_nearest_outcome(family: BoundFamily, x: Array, low: Array, high: Array) -> Array:
    """The outcome nearest to x that is above `low` and at most `high`; or NaN."""
    support = family.support
    if support.is_integer:
        candidates = jnp.round(family.transform_inverse(x)[0]) + jnp.arange(-1.0, 2.0)
    else:
        outcomes = support.list_outcomes()
        assert outcomes is not None
        candidates = outcomes
    outcomes = jax.vmap(family.transform_forward)(candidates)
    is_inside = (outcomes > low) & (outcomes <= high) & jax.vmap(support.contains_value)(candidates)
    nearest = outcomes[jnp.argmin(jnp.where(is_inside, jnp.abs(outcomes - x), jnp.inf))]
    return jnp.where(is_inside.any(), nearest, jnp.nan)


def impute_rows(family: BoundFamily, x: CensoredValue, weights: Array) -> Array:
    """`impute_value` for each row. One that says nothing takes the value of another."""
    values, is_informative = jax.vmap(impute_value, (None, 0))(family, x)
    is_used, is_invalid = weights != 0, jnp.isnan(values)
    values = jnp.where(is_informative, values, values[jnp.argmax(is_informative & is_used)])
    if not (has_point_masses(family) or isinstance(family.observed_support, Circle)):
        bounds = lax.stop_gradient(x.compute_ranges(family)[0])
        # Every interval reaches the range between these.
        first = jnp.where(is_used, bounds.high, jnp.inf).min()
        last = jnp.where(is_used, bounds.low, -jnp.inf).max()
        if isinstance(bounds, TwoBounds):
            # A huge number may stand for an open end.
            span = jnp.where(first < last, last - first, jnp.inf)
            values = jnp.clip(
                values, jnp.minimum(first - span, last), jnp.maximum(last + span, first)
            )
        # If one value is in every interval, there is a maximum only if constant data have one.
        common, is_informative = impute_value(family, CensoredValue(TwoBounds(last, first)))
        is_common = (last <= first) & is_informative & (common > family.observed_support.low)
        values = jnp.where(is_common & (common < family.observed_support.high), common, values)
    return jnp.where(is_invalid, jnp.nan, values)
