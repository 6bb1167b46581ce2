"""A user's function of the fitted distribution, evaluated at a fit and at each of its refits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.chunking import AUTO_CHUNK_SIZE, choose_chunk_size, map_in_chunks, map_unit_arrays
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.traced_functions import TracedFunction
from ..backend.trees import Tree, fill_nan_unless, select_tree
from ..core.bound_distribution import BoundDistribution
from ..distributions.distribution import Distribution
from ..domains.symmetries import Values
from ..estimation.uncertainty import flatten_params
from ..solver.status import is_usable_status

type StatisticFunction = Callable[[Distribution], Tree]


class StatisticValues(NamedTuple):
    """Each field has the pytree structure of the statistic.

    Attributes:
        value: at the original fit, of shape `(*batch, *shape)`.
        replicates: at each refit, of shape `(replications, *batch, *shape)`.
        jacobian: of `value` in the k flattened parameters, of shape `(*batch, *shape, k)`.
    """

    value: Tree
    replicates: Tree
    jacobian: Tree


@jit_in_float64
def evaluate_statistic(
    statistic: TracedFunction,
    dist: BoundDistribution,
    status: Array,
    estimates: Values,
    refit_status: Array,
) -> StatisticValues:
    """`dist` and `status` are the original fit's. A failed fit or refit gives NaN."""

    @jax.jit
    def evaluate_refit(dist: BoundDistribution, refit: BoundDistribution, status: Array) -> Tree:
        # A NaN parameter would give a NaN derivative in any input that the refits share.
        is_usable = is_usable_status(status)
        return fill_nan_unless(is_usable, statistic([select_tree(is_usable, refit, dist)]))

    def differentiate_fit(dist: BoundDistribution, status: Array) -> Tree:
        vector, unflatten = flatten_params(dist.family, dist.values)
        value, jvp = jax.linearize(
            lambda vector: statistic([BoundDistribution(dist.family, unflatten(vector))]), vector
        )
        columns = map_unit_arrays(jvp, vector.shape)
        jacobian = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), columns)
        return fill_nan_unless(is_usable_status(status), (value, jacobian))

    def map_batch(function: Callable[..., Tree], *args: Tree) -> Tree:
        ndims = [*get_event_ndims(args[:-1]), 0]
        size = choose_chunk_size(function, args, ndims, AUTO_CHUNK_SIZE)
        return map_in_chunks(function, args, ndims, size)

    value, jacobian = map_batch(jax.jit(differentiate_fit), dist, status)
    refits = BoundDistribution(dist.family, estimates)
    replicates = map_batch(evaluate_refit, dist, refits, refit_status)
    return StatisticValues(value, replicates, jacobian)
