"""Draws from a batch of distributions: by the family's sampler, from its base, or by inversion."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape, broadcast_map, get_batch_shape
from ..backend.branches import run_fallback
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.precision import FLOAT64, jit_in_float64
from ..backend.trees import fill_nan_unless, select_tree
from ..core.bijectors import Bijector
from ..core.bound_distribution import (
    BoundDistribution,
    find_base_distribution,
    get_hint_arguments,
    is_valid,
)
from ..core.inspection import get_series_chunk_size
from ..core.normalizer import count_outcomes, invert_cdf
from ..core.spec import FamilySpec
from ..core.zero_masses import can_be_zero
from ..core.zero_modified import ZeroModified
from ..domains.manifolds import can_integrate_manifold
from ..numerics import random
from ..numerics.implicit import attach_root_jvp
from . import cumulative
from .anchoring import standardize_at_anchor
from .asymptotes import find_endpoint
from .manifold_draws import draw_from_manifold
from .zero_mixture import find_zero_mixture

# No sampler uses these streams of the key.
REDRAW_STREAM, ZERO_STREAM = 7, 8


@jit_in_float64
def draw_samples(
    dist: BoundDistribution,
    key: Array,
    *,
    shape: Shape,
    float_dtype: np.dtype,
    integer_dtype: np.dtype,
) -> Array:
    """Draws for the float dtype `float_dtype`, or of the integer dtype `integer_dtype`.

    Invalid parameters give NaN, or −1 for counts, as does a count that overflows `integer_dtype`.
    """
    ndims = get_event_ndims(dist)
    dist, valid = broadcast_map(replace_invalid, (dist,), ndims)
    draws = draw_valid(dist, key, shape + get_batch_shape(dist, ndims), float_dtype)
    valid = valid.reshape(valid.shape + (1,) * len(dist.family.event_shape))
    return mark_invalid(dist.family.spec, draws, valid, integer_dtype)


def mark_invalid(spec: FamilySpec, x: Array, valid: Array, integer_dtype: np.dtype) -> Array:
    """x with NaN where it is not `valid`; or counts as integers, with −1 there and on overflow."""
    if getattr(spec.static_observed_support, "is_integer", False):
        is_representable = valid & (x <= float(np.iinfo(integer_dtype).max))
        return jnp.where(is_representable, x, -1).astype(integer_dtype)
    return fill_nan_unless(valid, x)


def replace_invalid(dist: BoundDistribution) -> tuple[BoundDistribution, Array]:
    """Replace invalid parameters, under which a rejection loop might never accept."""
    family, spec, valid = dist.family, dist.family.spec, is_valid(dist)
    examples = {
        name: family.get_domain(name).get_example(family.event_size) for name in spec.domains
    }
    fixed_params = {n: select_tree(valid, v, examples[n]) for n, v in family.fixed_params.items()}
    family = jax.tree.unflatten(jax.tree.structure(family), jax.tree.leaves(fixed_params))
    if spec.natural_name and dist.holds_natural and spec.has_named_parameters:
        examples[spec.natural_name] = family.bind_fixed_params(examples).to_natural(examples)
    values = {n: select_tree(valid, v, examples.get(n, v)) for n, v in dist.values.items()}
    return BoundDistribution(family, values), valid


def draw_valid(dist: BoundDistribution, key: Array, shape: Shape, dtype: np.dtype) -> Array:
    """Draws that stay inside the support when they are rounded to `dtype`."""
    spec, ndims = dist.family.spec, get_event_ndims(dist)

    def find_base(dist: BoundDistribution) -> tuple[BoundDistribution | None, Bijector | None]:
        return find_base_distribution(dist, "sampler", "quantile") or (None, None)

    def finalize_draw(dist: BoundDistribution, y: Array, u: Array) -> Array:
        base, bijector = find_base(dist)
        x = _transform_draw(base, bijector, y, u) if base and bijector else y
        if spec.static_support.is_discrete or spec.variant.zero_modifier:
            return x
        return dist.bound_family.observed_support.round_inward(x, dtype)

    if (base := broadcast_map(lambda dist: find_base(dist)[0], (dist,), ndims)) is not None:
        draws = draw_valid(base, key, shape, FLOAT64)
    elif isinstance(spec.variant, ZeroModified):
        draws = _draw_with_zeros(dist, spec.variant, key, shape, dtype)
    elif spec.sampler is not None:
        get_arguments = functools.partial(get_hint_arguments, spec.sampler)
        draws = spec.sampler(key, shape, **broadcast_map(get_arguments, (dist,), ndims))
        draws = draws.astype(float)
    elif can_integrate_manifold(spec.static_support.with_event_size(dist.family.event_size)):
        draws = draw_from_manifold(dist, random.create_seeds(key, shape))
    elif spec.has_numerical_log_partition:
        draws = _invert_integrals(dist, random.draw_uniform(random.create_seeds(key, shape)))
    elif not spec.static_support.ndim:
        draws = _invert_tails(dist, random.draw_uniform(random.create_seeds(key, shape)))
    else:
        raise NotImplementedError(f"{spec.name} is multivariate, so it needs a `sampler` hint.")
    u = random.draw_uniform(random.create_seeds(key, shape, REDRAW_STREAM))
    return broadcast_map(finalize_draw, (dist, draws, u), [*ndims, len(dist.family.event_shape), 0])


def _invert_tails(dist: BoundDistribution, u: Array) -> Array:
    args, chunk_size = (dist, u, 1 - u), cumulative.get_tail_chunk_size(dist.family.spec)
    ndims = [*get_event_ndims(dist), 0, 0]
    return map_in_chunks(cumulative.compute_quantile, args, ndims, chunk_size)


def _draw_with_zeros(
    dist: BoundDistribution, variant: ZeroModified, key: Array, shape: Shape, dtype: np.dtype
) -> Array:
    """0 with the probability `zero_probs`, and otherwise a draw from the parent."""
    u = random.draw_uniform(random.create_seeds(key, shape, ZERO_STREAM))
    if variant.is_conditional and can_be_zero(variant.parent):
        return _invert_tails(dist, u)

    def split_element(dist: BoundDistribution) -> tuple[BoundDistribution, Array]:
        mixture = find_zero_mixture(dist)
        assert mixture is not None
        return mixture.parent, jnp.exp(mixture.shares.zero)

    parent, probs = broadcast_map(split_element, (dist,), get_event_ndims(dist))
    return jnp.where(u < probs, 0.0, draw_valid(parent, key, shape, dtype))


def _transform_draw(base: BoundDistribution, bijector: Bijector, y: Array, u: Array) -> Array:
    """`bijector.forward(y)`. A y that has rounded to an endpoint is redrawn from the uniform u."""
    if (endpoint := find_endpoint(base, bijector, y)) is None:
        return bijector.forward(y)

    def draw_from_tail() -> Array:
        asymptote = cumulative.fit_tail_asymptote(base, bijector, endpoint)
        return asymptote.compute_x(lax.stop_gradient(asymptote.log_value) + jnp.log(u))

    x = bijector.forward(jnp.where(endpoint.is_reached, endpoint.nodes[0], y))
    return run_fallback(endpoint.is_reached, draw_from_tail, x)


def _invert_integrals(dist: BoundDistribution, u: Array) -> Array:
    """Each distribution takes all its draws together, since they share the search for its mass."""
    ndims, limit = get_event_ndims(dist), get_tuning().inversion_draws
    batch_shape = get_batch_shape(dist, ndims)
    draw_count = math.prod(u.shape[: u.ndim - len(batch_shape)])

    def draw_element(dist: BoundDistribution, u: Array) -> Array:
        # A table of outcomes is long, so it is searched for all draws at once.
        chunk_size = None if count_outcomes(dist.family.spec.static_support) else limit
        return map_in_chunks(functools.partial(_invert_integral, dist), (u,), [0], chunk_size)

    chunk_size = min(limit // max(draw_count, 1) + 1, get_series_chunk_size(dist.family) or limit)
    args = dist, jnp.moveaxis(u.reshape(draw_count, *batch_shape), 0, -1)
    draws = map_in_chunks(draw_element, args, [*ndims, 1], chunk_size)
    return jnp.moveaxis(draws, len(batch_shape), 0).reshape(u.shape + dist.family.event_shape)


def _invert_integral(dist: BoundDistribution, u: Array) -> Array:
    """The draw for a uniform u, in a family with a numerical A. It is faster than a quantile."""
    form = standardize_at_anchor(dist)
    support = form.family.support
    z = invert_cdf(support, form.family.create_integrand(form.eta), u)
    x = lax.stop_gradient(form.standardization.from_standard(z))
    if support.is_discrete:
        return x
    is_atom = (x == 0) & support.has_atom
    if support.has_atom:
        x = jnp.where(is_atom, form.family.get_example(), x)
    x = attach_root_jvp(lambda x, dist: cumulative.compute_tail_score(dist, x), x, dist)
    return jnp.where(is_atom, 0.0, x) if support.has_atom else x
