"""The quantiles of a predictive distribution, from its tails."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..core.bijectors import Bijector
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..derived import cumulative
from ..numerics import roots
from ..numerics.elementary import TINY
from ..numerics.tail_probabilities import Tail

type TailFunction = Callable[[Array], Tail]


def compute_preimage(family: BoundFamily, x: Array) -> Array:
    """The argument of T at an `x` between the ends of the support, which need not be an outcome."""
    for transformed in reversed(family.list_transformed_families()):
        x = transformed.bijector.compute_preimage(x)
    return x


def is_increasing(family: BoundFamily) -> Array:
    """Whether x increases with the argument of T."""
    bijector = Bijector(family.transform_forward, lambda x: compute_preimage(family, x))
    first, last = bijector.map_endpoints(family.support.low, family.support.high)
    return first < last


def search_quantile(
    compute_tail: TailFunction, typical: BoundDistribution, below: Array, above: Array, slack: Array
) -> Array:
    """As `cumulative.compute_quantile`, for tails on the support of the `typical` distribution."""

    def compute_excess(x: Array) -> Array:
        excess = cumulative.compute_cdf_excess(compute_tail(x).logs, below, above, slack)
        return lax.stop_gradient(excess)

    family = typical.bound_family
    if family.support.is_discrete:
        return _find_least_outcome(compute_excess, family)

    def compute_log_tail(x: Array) -> Array:
        return jnp.where(below < above, *compute_tail(x).logs)

    target = jnp.log(jnp.where(below < above, below, above))
    start = cumulative.compute_quantile(typical, *lax.stop_gradient((below, above)))
    if not family.support.has_atom:
        return roots.invert_monotone(compute_log_tail, target, start)
    before, after = jax.vmap(compute_excess)(jnp.array([-TINY, 0.0]))
    is_atom, example = (before < 0) & (after >= 0), family.get_example()
    start = jnp.where(start == 0, jnp.where(after < 0, example, -example), start)
    # Inside the cdf's jump there is no root, so the search gets a target that it has reached.
    start = jnp.where(is_atom, example, start)
    target = jnp.where(is_atom, lax.stop_gradient(compute_log_tail(example)), target)
    return jnp.where(is_atom, 0.0, roots.invert_monotone(compute_log_tail, target, start))


def _find_least_outcome(compute_excess: roots.ScalarFunction, family: BoundFamily) -> Array:
    support = family.support
    if not support.is_integer and (outcomes := support.list_outcomes()) is not None:
        outcomes = jnp.sort(jax.vmap(family.transform_forward)(outcomes))
        excesses = jax.vmap(compute_excess)(outcomes)
        return jnp.where(jnp.isnan(excesses).any(), jnp.nan, outcomes[jnp.argmax(excesses >= 0)])
    sign = jnp.where(is_increasing(family), 1.0, -1.0)

    def to_outcome(index: Array) -> Array:
        return family.transform_forward(sign * index + 0.0)

    low, high = jnp.sort(sign * jnp.array([support.low, support.high], float))
    index = roots.find_least_integer(
        lambda index: compute_excess(to_outcome(index)), jnp.zeros(()), low, high
    )
    return to_outcome(index)
