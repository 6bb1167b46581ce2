"""Linear solves with the Fisher information of η, using the structure of a fit's Hessian."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ..backend.reductions import compute_dot, mark_argmax
from ..backend.trees import Tree, concatenate_leaves
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    compute_named_values,
    create_from_natural,
)
from ..core.bound_family import BoundFamily
from ..core.parameterization import NamedParameterization
from ..derived.geometry import (
    build_restricted_log_partition,
    compute_fisher_natural,
    compute_natural_params,
    get_frozen_standardization,
)
from ..numerics import hessian_solvers
from ..numerics.implicit import build_inverse_hessian
from ..numerics.linalg import invert_by_sweeping
from .objective import choose_hessian_solver

# A relative pivot below this marks an entry of η as redundant.
_REDUNDANT_PIVOT = 1e-13


def solve_fisher(family: BoundFamily, eta: Tree, vector: Tree) -> Tree:
    """F⁻¹v. Where entries of η are redundant, it is one of the solutions."""
    distribution, solver = create_from_natural(family, eta), choose_hessian_solver(family, None)
    standardization = get_frozen_standardization(distribution)
    if standardization.scale is None:
        return _solve_in_natural(distribution, clamp_infinite(eta), vector, solver)
    # In standardised coordinates F is well conditioned, however narrow the distribution is.
    coordinates = NamedParameterization(family, standardization)
    log_partition = family.with_standardization(standardization).compute_log_partition
    values = coordinates.standardize_parameters(compute_named_values(distribution))
    point = coordinates.to_point(values)

    def to_standard_natural(point: Tree) -> Tree:
        return coordinates.to_natural(coordinates.to_values(point))

    def to_natural(point: Tree) -> Tree:
        params = coordinates.unstandardize_parameters(coordinates.to_values(point))
        return compute_natural_params(BoundDistribution(family, params))

    def compute_objective(point: Tree) -> jax.Array:
        return log_partition(to_standard_natural(point)) - compute_dot(
            to_standard_natural(point), mean
        )

    mean = jax.grad(log_partition)(to_standard_natural(point))
    _, jacobian_product = jax.linearize(to_natural, point)
    free = coordinates.get_independent_mask(point)
    solve = build_inverse_hessian(compute_objective, point, free, solver)
    return jacobian_product(solve(jax.linear_transpose(jacobian_product, point)(vector)[0]))


def _solve_in_natural(
    distribution: BoundDistribution,
    eta: Tree,
    vector: Tree,
    solver: type[hessian_solvers.HessianSolver],
) -> Tree:
    spec, size = distribution.family.spec, hessian_solvers.count_entries(eta)
    free = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), eta)
    if spec.symmetry.is_shift_invariant:
        free = ~mark_argmax(eta)
    elif not spec.has_named_parameters and size <= hessian_solvers.MAX_DENSE_SIZE:
        flat, unravel = ravel_pytree(vector)
        fisher, mask = compute_fisher_natural(distribution), concatenate_leaves(free)
        inverse = invert_by_sweeping(fisher, mask, threshold=_REDUNDANT_PIVOT)[0]
        return distribution.family.symmetrize_natural(unravel(inverse @ flat))
    log_partition = build_restricted_log_partition(distribution)
    return build_inverse_hessian(log_partition, eta, free, solver)(vector)
