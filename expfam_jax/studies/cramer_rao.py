"""The Cramér-Rao bounds of a study's targets."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless
from ..core.bound_distribution import compute_named_values
from ..core.parameterization import NamedParameterization
from ..derived.geometry import compute_fisher_params
from ..distributions.distribution import Distribution
from ..distributions.product import (
    DistributionLike,
    get_factor_labels,
    get_factors,
    merge_parameters,
)
from ..domains.symmetries import Standardization
from ..numerics.hessian_solvers import MAX_DENSE_SIZE, count_entries
from ..numerics.linalg import invert_by_sweeping

# A smaller relative pivot of the Fisher information is rounding error in a singular matrix.
_PIVOT_THRESHOLD = 1e-13

# Maps one scenario to true values.
type TargetEvaluator = Callable[[Tree], Tree]


def _compute_element_bounds(
    truth: Distribution, evaluate_targets: TargetEvaluator
) -> dict[str, Tree]:
    family, values = truth.family, compute_named_values(truth._bound)
    if count_entries(values) > MAX_DENSE_SIZE:
        return {}
    if is_named := family.spec.has_named_parameters:
        parameterization = NamedParameterization(family._bound, Standardization())
        point = parameterization.to_point(values)
        # A sample minimum converges at a faster rate, and has no such bound.
        masks = parameterization.get_independent_mask(point)
        masks = {
            name: mask & (name != family._bound.minimum_parameter) for name, mask in masks.items()
        }
    else:
        point, masks = values, jax.tree.map(lambda value: jnp.ones(value.shape, bool), values)
    vector, unravel = ravel_pytree(point)

    def compute_params_and_targets(vector: Array) -> Tree:
        values = parameterization.to_values(unravel(vector)) if is_named else unravel(vector)
        params = concatenate_leaves([values[name] for name in family.free_names])
        return params, evaluate_targets(Distribution(family, values))

    jacobian, gradients = jax.jacfwd(compute_params_and_targets)(vector)
    fisher = jacobian.T @ compute_fisher_params(truth._bound) @ jacobian
    inverse = invert_by_sweeping(fisher, concatenate_leaves(masks), threshold=_PIVOT_THRESHOLD)[0]
    bounds = jax.tree.map(lambda g: jnp.sum(g @ inverse * g, -1), gradients)
    return jax.tree.map(lambda bound: fill_nan_unless(bound > 0, bound), bounds)


def compute_cramer_rao_bounds(
    grid: DistributionLike,
    evaluators: Mapping[str, TargetEvaluator | None],
    get_target: Callable[[Tree, str], Tree],
) -> dict[str, Tree]:
    """Compute the bounds for one observation, for each distribution in `grid`.

    `get_target` evaluates the targets that have no evaluator. Those with no bound may be omitted.
    """

    def evaluate_targets(truth: Distribution) -> dict[str, Tree]:
        return {name: f(truth) if f else get_target(truth, name) for name, f in evaluators.items()}

    if get_factor_labels(grid) is None:
        compute = functools.partial(_compute_element_bounds, evaluate_targets=evaluate_targets)
        return map_in_chunks(compute, (grid,), get_event_ndims(grid), get_tuning().integral_count)
    # Of a product's targets, only the parameters of its factors have a bound.
    factor_bounds = [
        compute_cramer_rao_bounds(factor, dict.fromkeys(factor.family.free_names), get_target)
        for factor in get_factors(grid)
    ]
    bounds = merge_parameters(grid.family, factor_bounds)
    return {name: bounds[name] for name, f in evaluators.items() if not f and name in bounds}
