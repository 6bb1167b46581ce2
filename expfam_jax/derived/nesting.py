"""Converting two distributions to one family, where one of theirs is nested in the other."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..core.bound_distribution import BoundDistribution, compute_named_values
from ..core.bound_family import BoundFamily
from ..core.spec import FamilySpec
from ..core.variants import BOUNDS, ZERO_PROBS
from ..core.zero_masses import can_be_zero
from ..core.zero_modified import ZeroModified
from .embeddings import find_embedding

type _Step = Callable[[BoundDistribution], BoundDistribution]


class Nesting(NamedTuple):
    """The steps that take a distribution of the inner family to the outer one, untruncated."""

    steps: tuple[_Step, ...]
    is_first_inner: bool


def remove_bounds(dist: BoundDistribution) -> BoundDistribution:
    """The distribution that `dist` was directly truncated from, or else itself."""
    family, spec = dist.family, dist.family.spec.untruncated_spec
    fixed_params = {n: value for n, value in family.fixed_params.items() if n in spec.domains}
    return BoundDistribution(family.with_spec(spec, fixed_params), dist.values)


def _add_bounds(dist: BoundDistribution, original: BoundDistribution) -> BoundDistribution:
    """Truncate `dist` to the support of `original`."""
    family, support = dist.family, original.bound_family.observed_support
    ends = (jnp.asarray(end, float) for end in (support.low, support.high))
    fixed_params = family.fixed_params | dict(zip(BOUNDS, ends, strict=True))
    return BoundDistribution(family.with_spec(family.spec.truncation, fixed_params), dist.values)


def _add_zeros(spec: FamilySpec, dist: BoundDistribution) -> BoundDistribution:
    family = dist.family.with_spec(spec, dist.family.fixed_params)
    return BoundDistribution(family, compute_named_values(dist) | {ZERO_PROBS: jnp.zeros(())})


@functools.lru_cache(1024)
def _find_steps(
    inner: FamilySpec,
    inner_size: int | None,
    outer: FamilySpec,
    outer_size: int | None,
    is_outer_truncated: bool,
) -> tuple[_Step, ...] | None:
    if inner is outer:
        return () if inner_size == outer_size else None
    variant = outer.variant
    # At `zero_probs` = 0 such a family is its parent, unless a hurdle removes the parent's zeros.
    if (
        isinstance(variant, ZeroModified)
        and variant.parent.has_named_parameters
        and not (variant.is_conditional and can_be_zero(variant.parent))
        and (steps := _find_steps(inner, inner_size, variant.parent, outer_size, False)) is not None
    ):
        return *steps, functools.partial(_add_zeros, outer)
    embedding = find_embedding(inner, inner_size, outer, outer_size, is_outer_truncated)
    return None if embedding is None else (embedding.convert_distribution,)


def find_nesting(first: BoundFamily, second: BoundFamily) -> Nesting | None:
    """How one family is nested in the other, apart from any bounds; None if neither is."""
    for inner, outer in ((first, second), (second, first)):
        specs = inner.spec.untruncated_spec, outer.spec.untruncated_spec
        is_truncated = specs[1] is not outer.spec
        steps = _find_steps(specs[0], inner.event_size, specs[1], outer.event_size, is_truncated)
        # Only an exponential family of scalars with no extra zeros can take the other's bounds.
        is_bounded = is_truncated or specs[0] is not inner.spec
        is_refused = is_bounded and (specs[1].is_scale_mixture or specs[1].variant.zero_modifier)
        if steps is not None and not is_refused:
            return Nesting(steps, inner is first)
    return None


def compare_nested(
    p: BoundDistribution, q: BoundDistribution, *, compare: Callable[..., Array], nesting: Nesting
) -> Array:
    """`compare(p, q)`, once both are distributions of the outer family."""
    originals = p, q
    pair, inner = [*map(remove_bounds, originals)], 0 if nesting.is_first_inner else 1
    for step in nesting.steps:
        pair[inner] = step(pair[inner])
    if any(dist.family.spec.variant.parent_spec for dist in originals):
        pair = [*map(_add_bounds, pair, originals, strict=True)]
    return compare(*pair)
