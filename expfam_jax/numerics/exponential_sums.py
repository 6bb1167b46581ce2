"""Sums of wₖ exp⟨η, tₖ⟩ over fixed nodes, for an A that is a series or a quadrature rule.

Each derivative in η is one more sum over the same terms. Autodiff would instead store and reduce
several arrays for each entry of a Hessian.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..backend.platforms import prevent_recompute
from ..backend.trees import Tree, sum_terms


def sum_exponentials(
    eta: Sequence[Array], statistics: Sequence[Array], weights: ArrayLike = 1.0
) -> Array:
    """Σₖ wₖ exp⟨η, tₖ⟩, with derivatives of any order in the scalars of `eta` only.

    `statistics` has a vector of tₖ for each entry of `eta`. They must be differences from the mode,
    so that no term overflows and no variance cancels.
    """
    frozen, statistics, weights = lax.stop_gradient((eta, statistics, weights))
    logs = sum_terms(entry * t for entry, t in zip(frozen, statistics, strict=True))
    terms = prevent_recompute(jnp.exp(logs) * weights)
    return _sum_moment((), tuple(eta), terms, statistics)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_moment(
    indices: tuple[int, ...], eta: Sequence[Array], terms: Array, statistics: Sequence[Array]
) -> Array:
    """The sum of `terms` times the statistics at `indices`. `eta` only carries derivatives."""
    products = functools.reduce(jnp.multiply, (statistics[i] for i in indices), terms)
    # The select drops an infinite statistic. It also keeps a CPU from a slow fused reduction.
    return jnp.where(terms == 0, 0.0, products).sum()


@_sum_moment.defjvp
def _differentiate_moment(
    indices: tuple[int, ...], primals: Tree, tangents: Tree
) -> tuple[Array, Array]:
    # Sorted indices make equal sums identical, so that each is computed once.
    return _sum_moment(indices, *primals), sum_terms(
        _sum_moment(tuple(sorted((*indices, i))), *primals) * tangent
        for i, tangent in enumerate(tangents[0])
    )
