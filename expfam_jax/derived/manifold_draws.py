"""Draws from a density on a sphere or a torus that has no sampler of its own."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import get_batch_shape
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.platforms import get_tuning
from ..core.bound_distribution import BoundDistribution, standardize_distribution
from ..core.spec import FamilySpec
from ..domains.manifolds import Manifold


def is_drawn_by_rejection(spec: FamilySpec) -> bool:
    """Whether the draws come from `draw_from_manifold`, and so are not reparameterized."""
    return isinstance(spec.static_support, Manifold) and not (spec.sampler or spec.source)


def draw_from_manifold(dist: BoundDistribution, seeds: Array) -> Array:
    """A draw for each of `seeds`, whose last axes are the batch of `dist`. It has no derivative."""
    ndims, tuning = get_event_ndims(dist), get_tuning()
    batch_shape = get_batch_shape(dist, ndims)
    shape = seeds.shape + dist.family.event_shape
    if not seeds.size:
        return jnp.zeros(shape)
    draw_count = seeds.size // math.prod(batch_shape)

    def draw_element(dist: BoundDistribution, seed: Array) -> Array:
        standardization, eta, family = standardize_distribution(dist)
        assert isinstance(family.support, Manifold)
        envelope = family.support.build_envelope(family.create_integrand(eta))
        return standardization.from_standard(envelope.draw_points(seed, draw_count))

    # Each distribution takes all its draws from one stream, since they share an envelope.
    args = lax.stop_gradient(dist), seeds.reshape(draw_count, *batch_shape)[0]
    chunk_size = tuning.series_entries // tuning.cubature_width + 1
    draws = map_in_chunks(draw_element, args, [*ndims, 0], chunk_size)
    return jnp.moveaxis(draws, len(batch_shape), 0).reshape(shape)
