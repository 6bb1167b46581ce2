"""The influence of each observation on an estimate, and the sandwich covariance that follows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..backend.batching import broadcast_map, get_batch_shape
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import FLOAT64, Float64Value, jit_in_float64
from ..backend.trees import concatenate_leaves
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..data.observations import Observations, insert_batch_axes
from ..data.statistics import RowLayout, needs_rows, reduce_observations
from ..derived.censoring import compute_row_log_likelihood
from ..domains.symmetries import Values
from ..priors.prior import Prior
from ..solver.likelihood import RowLikelihood
from ..solver.objective import BOUNDARY_OFFSET
from ..solver.score_adjustments import ScoreAdjustment
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult
from ..solver.status import is_usable_status
from .estimates import FitOutput
from .solutions import compute_from_solution
from .uncertainty import compute_covariance, compute_safe_sqrt, flatten_params


class Influence(NamedTuple):
    """How a batch of estimates depends on the weights. The shapes omit any axis of groups.

    Attributes:
        jacobian: the derivative of each flattened entry in each weight, of shape (n, *batch, k).
        weights: of shape (n, *batch), with zeros where the mask is false.
        values: the estimates.
    """

    jacobian: Array
    weights: Array
    values: Values


def _get_estimate(result: SolverResult) -> tuple[Values, Array]:
    return result.compute_params(), result.status


def differentiate_in_weights(
    family: BoundFamily,
    data: Observations,
    prior: Prior | None,
    layout: RowLayout,
    adjustment: ScoreAdjustment | None,
) -> Influence:
    event_ndim, group_ndim = len(family.event_shape), int(bool(layout.group_count))
    data = jax.tree.map(lambda array: jnp.moveaxis(array, layout.axis, 0), data)
    layout, row_count = layout._replace(axis=0), len(data.x)
    batch = jnp.broadcast_shapes(
        (1,) * group_ndim + data.get_outer_shape(event_ndim)[1:],
        get_batch_shape((family, prior), get_event_ndims((family, prior))),
    )[group_ndim:]
    data = Observations(
        insert_batch_axes(data.x, len(batch), event_ndim),
        *jax.tree.map(lambda array: insert_batch_axes(array, len(batch)), data.row_arrays),
    )
    weights = 1.0 if data.weights is None else data.weights.astype(float)
    weights = jnp.broadcast_to(weights, (row_count, *batch))
    if needs_rows(family, data.x) and data.weights is not None:
        # A row of weight 0 may hold any value, at which the likelihood could overflow.
        data = data._replace(mask=(weights != 0) & (True if data.mask is None else data.mask))

    def estimate_entries(weights: Array) -> tuple[Array, Values]:
        weighted = data._replace(weights=weights)
        summary = reduce_observations(family, weighted, row_count, layout=layout)
        options = SolverOptions(adjustment=adjustment)
        values, status = compute_from_solution(
            family, summary, prior, options=options, function=_get_estimate, is_differentiated=True
        )
        params = [values[name] for name in family.free_names]
        ndims = [leaf.ndim - status.ndim for leaf in jax.tree.leaves(params)]
        entries = broadcast_map(concatenate_leaves, (params,), ndims)
        # Each weight affects only one fit, so a sum over the batch loses no derivative.
        return entries.reshape(-1, entries.shape[-1]).sum(0), values

    jacobian, values = jax.jacrev(estimate_entries, has_aux=True)(weights)
    jacobian, mask = jnp.moveaxis(jacobian, 0, -1), True if data.mask is None else data.mask
    return Influence(jacobian, jnp.where(mask, weights, 0.0), values)


def unflatten_params(family: BoundFamily, values: Values, entries: Array) -> Values:
    """Split the last axis of `entries` into arrays with the names and shapes of `values`."""
    params = [values[name] for name in family.free_names]
    ndims = [leaf.ndim - entries.ndim + 1 for leaf in jax.tree.leaves(params)]
    arrays = broadcast_map(
        lambda example, vector: ravel_pytree(example)[1](vector), (params, entries), [*ndims, 1]
    )
    return dict(zip(family.free_names, arrays, strict=True))


@jit_in_float64
def compute_influence(
    family: BoundFamily,
    data: Observations,
    prior: Prior | None,
    *,
    layout: RowLayout,
    adjustment: ScoreAdjustment | None,
) -> Float64Value:
    """An `Influence` whose Jacobian is zero for the observations that have no weight."""
    influence = differentiate_in_weights(family, data, prior, layout, adjustment)
    jacobian = jnp.where(influence.weights[..., None] > 0, influence.jacobian, 0.0)
    return Float64Value(influence._replace(jacobian=jacobian))


def _sum_outer_products(
    parts: Sequence[Influence], statuses: Sequence[Array], codes: Array | None, *, group_count: int
) -> Array:
    """The covariance of all the entries of several estimates from the same observations.

    `codes` holds each observation's group. The entries of a failed estimate are NaN.
    """
    batch = jnp.broadcast_shapes(*(part.weights.shape[1:] for part in parts))

    def concatenate_entries(arrays: list[Array]) -> Array:
        aligned = (insert_batch_axes(array, len(batch), 1) for array in arrays)
        return jnp.concatenate(
            [jnp.broadcast_to(a, (len(a), *batch, a.shape[-1])) for a in aligned], -1
        )

    jacobian = concatenate_entries([part.jacobian for part in parts])
    weighted = concatenate_entries([part.weights[..., None] * part.jacobian for part in parts])
    if codes is None:
        matrix = jnp.einsum("n...i,n...j->...ij", weighted, jacobian)
    else:
        products = weighted[..., None] * jacobian[..., None, :]
        matrix = jax.ops.segment_sum(products, codes.ravel().astype(int), group_count)
    entry_statuses = [
        jnp.broadcast_to(status[..., None], (*matrix.shape[:-2], part.jacobian.shape[-1]))
        for status, part in zip(statuses, parts, strict=True)
    ]
    is_usable = is_usable_status(jnp.concatenate(entry_statuses, -1))
    return jnp.where(is_usable[..., None] & is_usable[..., None, :], matrix, jnp.nan)


compute_joint_covariance = jit_in_float64(_sum_outer_products)


def _compute_errors(
    family: BoundFamily,
    influence: Influence,
    status: Array,
    codes: Array | None,
    *,
    group_count: int,
) -> tuple[Values, Array]:
    matrix = _sum_outer_products([influence], [status], codes, group_count=group_count)
    stderr = compute_safe_sqrt(jnp.diagonal(matrix, 0, -2, -1))
    return unflatten_params(family, influence.values, stderr), matrix


_compute_batch_errors = jit_in_float64(_compute_errors)


def compute_row_sandwich(result: SolverResult) -> tuple[Values, Array]:
    """The standard errors and the covariance of a fit that keeps its rows, from their scores."""
    problem, family = result.problem, result.problem.family
    assert isinstance(problem.likelihood, RowLikelihood)
    x, weights = problem.likelihood.rows
    values = problem.compute_values(result.point, BOUNDARY_OFFSET)
    params = problem.parameterization.unstandardize_parameters(values)
    vector, unflatten = flatten_params(family, params)

    def compute_term(entries: Array, row: Array) -> Array:
        return compute_row_log_likelihood(BoundDistribution(family, unflatten(entries)), row)

    scores = jax.vmap(jax.grad(compute_term), (None, 0))(vector, x)
    # Outside the family, the expected information of an adjusted fit is not the score's slope.
    covariance = compute_covariance(result._replace(inverse_information=None))
    # An entry on a boundary has no variance, and may have an infinite score.
    is_used = (weights[:, None] != 0) & (jnp.diag(covariance) > 0)
    influence = Influence(jnp.where(is_used, scores, 0.0) @ covariance, weights, params)
    return _compute_errors(family, influence, result.status, None, group_count=0)


def with_sandwich_errors(
    output: FitOutput,
    family: BoundFamily,
    prior: Prior | None,
    data: Observations,
    layout: RowLayout,
    adjustment: ScoreAdjustment | None,
) -> FitOutput:
    """`output`, with errors that remain valid if the data come from outside the family."""
    influence = compute_influence(
        family, data, prior, layout=layout, adjustment=adjustment, dtype=FLOAT64
    )
    args, dtype = (family, influence, output.status, data.groups), output.log_likelihood.dtype
    stderr, covariance = _compute_batch_errors(*args, group_count=layout.group_count, dtype=dtype)
    return output.replace_errors(stderr, covariance)
