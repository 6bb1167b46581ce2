"""T(x) and log h(x) in the user's terms, so that log p(x) = ⟨η, T(x)⟩ − A(η) + log h(x).

The engine's T has every component, and its log h omits the `offset` hint. The public T has only the
components that the free η multiplies, and the public log h takes all the other terms in x.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.reductions import compute_boundary_dot, compute_dot
from ..backend.trees import Tree, fill_nan_unless
from ..core.bound_family import BoundFamily
from ..core.parameterization import create_zero_natural, restrict_expectation, restrict_natural
from ..inputs.validation import check_broadcast


def compute_base_exponents(family: BoundFamily) -> Tree:
    """The c for which the public log h is the engine's plus ⟨c, T⟩, with the engine's T."""
    zeros = create_zero_natural(family)
    offset = family.add_offset(zeros)
    if not family.is_restricted:
        return offset
    eta = family.to_natural(family.get_example_values())

    def compute_free_term(statistic: Tree) -> Array:
        return compute_dot(restrict_natural(family, eta), restrict_expectation(family, statistic))

    free_part = jax.grad(compute_free_term)(zeros)
    return jax.tree.map(lambda c, full, free: c + (full - free), offset, eta, free_part)


def _compute_statistic(family: BoundFamily, x: Array) -> Tree:
    is_valid = family.is_valid({})
    # Without a map, T keeps its formula's value outside the support, as at a fractional count.
    if family.spec.is_transformed or family.spec.variant.zero_modifier:
        x, _, is_inside = family.transform_inverse(x)
        is_valid &= is_inside
    statistic = restrict_expectation(family, family.compute_statistic(x))
    return fill_nan_unless(is_valid & ~jnp.isnan(x).any(), statistic)


def _compute_log_base(family: BoundFamily, x: Array) -> Array:
    y, log_jacobian, is_inside = family.transform_inverse(x)
    value = family.compute_log_base(y) - log_jacobian
    if family.spec.offset is not None or family.is_restricted:
        value += compute_boundary_dot(compute_base_exponents(family), family.compute_statistic(y))
    is_known = family.is_valid({}) & ~jnp.isnan(x).any()
    return fill_nan_unless(is_known, jnp.where(is_inside, value, -jnp.inf))


@jit_in_float64
def evaluate_observation_term(family: BoundFamily, x: Array, *, is_statistic: bool) -> Tree:
    """T(x), or else log h(x), over the broadcast batch of `x` and the fixed parameters."""
    args, ndims = (family, x.astype(float)), [*get_event_ndims(family), len(family.event_shape)]
    check_broadcast(args, ndims, "the fixed parameters and x")
    return broadcast_map(_compute_statistic if is_statistic else _compute_log_base, args, ndims)
