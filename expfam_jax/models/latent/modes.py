"""The mode of a mixture, by a search that starts from the modes of its components."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.chunking import map_in_chunks
from ...backend.event_ndims import get_event_ndims
from ...backend.platforms import get_tuning
from ...backend.precision import jit_in_float64
from ...backend.trees import stop_gradient_unless
from ...core.bound_distribution import BoundDistribution, is_valid
from ...core.spec import FamilySpec
from ...derived.density import compute_log_prob
from ...derived.modes import compute_mode, maximize_over_discrete
from ...derived.sampling import mark_invalid
from ...derived.vector_maximum import maximize_over_domain
from ...domains.supports import Circle, Domain, Finite, Integers
from ...numerics.elementary import LOG_ZERO
from ...numerics.scalar_maximum import maximize_over_integers, maximize_over_interval
from ...numerics.special import logsumexp


def can_search_mode(spec: FamilySpec) -> bool:
    """Whether a mixture of this family has a support that can be searched."""
    base, declared = spec.static_support, spec.static_observed_support
    if base.is_discrete:
        return isinstance(declared, Finite) or (
            declared is not None and declared.is_integer and not base.ndim
        )
    return not base.ndim or (
        isinstance(declared, Domain) and spec.variant.get_observed_source(spec) is declared
    )


@jit_in_float64
def compute_mixture_modes(
    logits: Array, components: BoundDistribution, *, integer_dtype: np.dtype
) -> Array:
    """Every leaf of `components` has an axis of components."""
    ndims = get_event_ndims(components)

    def evaluate_element(logits: Array, components: BoundDistribution) -> Array:
        valid = jax.vmap(is_valid)(components).all() & ~jnp.isnan(logits).any()
        mode = _find_mode(*stop_gradient_unless(valid, (logits, components)))
        return mark_invalid(components.family.spec, mode, valid, integer_dtype)

    tuning = get_tuning()
    chunk_size = tuning.series_entries // (tuning.integral_width * logits.shape[-1]) + 1
    return map_in_chunks(
        evaluate_element, (logits, components), [1, *(n + 1 for n in ndims)], chunk_size
    )


def _find_mode(logits: Array, components: BoundDistribution) -> Array:
    spec, size, is_used = components.family.spec, components.family.event_size, logits > -jnp.inf
    declared = spec.static_observed_support

    def compute_log_density(x: Array) -> Array:
        terms = jnp.where(
            is_used, logits + jax.vmap(compute_log_prob, (0, None))(components, x), LOG_ZERO
        )
        return logsumexp(jnp.where(terms < LOG_ZERO, LOG_ZERO, terms))

    def get_bounds(component: BoundDistribution) -> tuple[Array, Array]:
        support = component.bound_family.observed_support
        return jnp.asarray(support.low, float), jnp.asarray(support.high, float)

    if isinstance(declared, Finite):
        return maximize_over_discrete(compute_log_density, declared)
    seeds = lax.stop_gradient(jax.vmap(compute_mode)(components))
    if isinstance(declared, Domain) and declared.ndim:
        inside = jax.vmap(lambda x: declared.round_inward(x, np.dtype(np.float32)))(seeds)
        starts = jax.vmap(declared.to_unconstrained)(inside)
        return maximize_over_domain(compute_log_density, declared, size, starts)
    lows, highs = jax.vmap(get_bounds)(components)
    low, high = jnp.where(is_used, lows, jnp.inf).min(), jnp.where(is_used, highs, -jnp.inf).max()
    if spec.static_support.is_discrete:
        if isinstance(declared, Integers) and not spec.constants:
            return maximize_over_discrete(
                compute_log_density, components.family.observed_support, seeds
            )
        return maximize_over_integers(compute_log_density, low, high, seeds)
    if isinstance(declared, Circle) and not spec.is_truncated:
        seeds = declared.wrap_angle(seeds)
    mode = maximize_over_interval(compute_log_density, low, high, seeds).location
    # A component whose mode is its point mass outweighs any density.
    return jnp.where(jnp.any(is_used & (seeds == 0)) & spec.static_support.has_atom, 0.0, mode)
