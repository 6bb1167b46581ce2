"""The mean and variance of each entry of x, by a simplified formula where there is one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..core.bound_distribution import BoundDistribution, get_hint_arguments
from ..domains.array_supports import Compositions
from ..domains.supports import Interval
from ..numerics.simplification import call_simplified
from . import moments

type _Moment = Callable[[BoundDistribution], Array]

# A marginal's parameters have lost digits if the other entries have a smaller share of the total.
_MIN_REMAINING_SHARE = 2.0**-8


def compute_entry_means(dist: BoundDistribution) -> Array:
    if uses_marginals(dist):
        return _map_marginals(compute_entry_means, dist)
    return _simplify_moment(moments.compute_mean, dist)


def compute_entry_variances(dist: BoundDistribution) -> Array:
    """If `uses_marginals`, +∞ marks each entry that `moments.compute_variance` must replace."""
    if not uses_marginals(dist):
        return _simplify_moment(moments.compute_variance, dist)
    limit = (1 - _MIN_REMAINING_SHARE) * dist.bound_family.support.high
    mark = jnp.where(compute_entry_means(dist) > limit, jnp.inf, 0.0)
    return _map_marginals(compute_entry_variances, dist) + mark


def uses_marginals(dist: BoundDistribution) -> bool:
    """Whether x is counts with a fixed total, whose moments come from the `marginals` hint."""
    spec = dist.family.spec
    is_hinted = isinstance(spec.static_support, Compositions) and spec.marginals is not None
    return is_hinted and not (spec.is_transformed or dist.holds_natural)


def _map_marginals(moment: _Moment, dist: BoundDistribution) -> Array:
    hint = dist.family.spec.marginals
    assert hint is not None
    marginals = hint(**get_hint_arguments(hint, dist))._bound
    values = broadcast_map(moment, (marginals,), get_event_ndims(marginals))
    return jnp.broadcast_to(values, dist.event_shape)


def _simplify_moment(moment: _Moment, dist: BoundDistribution) -> Array:
    family, spec = dist.family, dist.family.spec
    if dist.holds_natural or spec.has_numerical_log_partition or spec.static_support.ndim:
        return moment(dist)
    names = [*sorted(family.fixed_params), *sorted(dist.values)]
    domains = {name: family.get_domain(name) for name in names}
    # A formula may be NaN at an infinite input. An infinite shape parameter is clamped first.
    may_be_infinite = any(
        isinstance(domain, Interval)
        and any(c and not b for c, b in zip(domain.closed, domain.bounded, strict=True))
        for name, domain in domains.items()
        if name not in spec.infinite_shape_names
    )
    if may_be_infinite or any(domain.ndim for domain in domains.values()):
        return moment(dist)
    leaves, structure = jax.tree.flatten(dist)
    ranges = [(float(domains[name].low), float(domains[name].high)) for name in names]
    return call_simplified(lambda *a: moment(jax.tree.unflatten(structure, a)), leaves, ranges)
