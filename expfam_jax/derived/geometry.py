"""Natural and expectation coordinates, and the Fisher information in each."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    compute_exact_natural,
    compute_full_natural,
    compute_named_values,
    compute_standard_form,
    compute_standardized_natural,
)
from ..core.bound_family import BoundFamily
from ..core.parameterization import (
    NamedParameterization,
    embed_natural,
    restrict_natural,
)
from ..core.stand_in import compute_infinite_signs
from ..domains.symmetries import Standardization
from ..numerics.linalg import invert_by_sweeping, invert_with_log_det, restrict_to_free
from .cancellation import can_cancel, has_lost_digits
from .density import compute_log_prob
from .integration import compute_expectation

# The distribution at a vector of coordinates.
type Coordinates = Callable[[Array], BoundDistribution]

# A relative pivot below these marks a redundant entry of η: in a metric, and per row of ∇²A.
_METRIC_PIVOT_THRESHOLD, _HESSIAN_PIVOT_THRESHOLD = 1e-12, 1e-14


def compute_natural_params(dist: BoundDistribution) -> Tree:
    dist.family.spec.require_exponential_family()
    return restrict_natural(dist.bound_family, compute_exact_natural(dist))


def _compute_finite_natural(dist: BoundDistribution) -> Tree:
    """`compute_natural_params`, with a finite substitute for any infinite entry."""
    dist.family.spec.require_exponential_family()
    return clamp_infinite(restrict_natural(dist.bound_family, compute_full_natural(dist)))


def build_restricted_log_partition(dist: BoundDistribution) -> Callable[[Tree], Array]:
    """A as a function of the entries of η that the fixed parameters leave free."""
    family = dist.bound_family
    return lambda eta: family.compute_log_partition(embed_natural(family, eta))


def compute_log_partition(dist: BoundDistribution) -> Array:
    family, eta = dist.bound_family, clamp_infinite(compute_full_natural(dist))
    family.spec.require_exponential_family()
    value = family.compute_log_partition(eta)
    if not family.spec.allows_infinite_natural:
        return value
    # A is infinite if it still changes as the infinite entries grow.
    signs = compute_infinite_signs(compute_exact_natural(dist))
    family, eta, signs = lax.stop_gradient((family, eta, signs))
    slope = jax.jvp(family.compute_log_partition, (eta,), (signs,))[1]
    return jnp.where(jnp.abs(slope) > 0, slope * jnp.inf, value)


def compute_expectation_params(dist: BoundDistribution) -> Tree:
    return jax.grad(build_restricted_log_partition(dist))(_compute_finite_natural(dist))


def get_frozen_standardization(dist: BoundDistribution) -> Standardization:
    """A standardization with no derivative, in which ∇²A is well conditioned."""
    if dist.family.spec.symmetry.is_discrete:
        return Standardization()
    return lax.stop_gradient(compute_standard_form(dist)[0])


def _pull_back_hessian(
    family: BoundFamily, to_natural: Callable[[Array], Tree], vector: Array
) -> Array:
    """Jᵀ ∇²A J, where J is the Jacobian of `to_natural`."""
    eta, apply_jacobian = jax.linearize(to_natural, vector)
    _, apply_hessian = jax.linearize(jax.grad(family.compute_log_partition), clamp_infinite(eta))
    apply_transpose = jax.linear_transpose(apply_jacobian, vector)
    units = jnp.eye(len(vector))
    return jax.vmap(lambda unit: apply_transpose(apply_hessian(apply_jacobian(unit)))[0])(units)


def _compute_fisher(dist: BoundDistribution, to_dist: Coordinates, vector: Array) -> Array:
    """The Fisher information in the coordinates of `to_dist`, in which `dist` is at `vector`."""
    standardization = get_frozen_standardization(dist)
    return _pull_back_hessian(
        dist.bound_family.with_standardization(standardization),
        lambda vector: compute_standardized_natural(standardization, to_dist(vector)),
        vector,
    )


def _compute_natural_jacobian(to_dist: Coordinates, vector: Array) -> Array:
    return jax.jacfwd(lambda v: concatenate_leaves(compute_natural_params(to_dist(v))))(vector)


def compute_fisher_natural(dist: BoundDistribution) -> Array:
    vector, unravel = ravel_pytree(_compute_finite_natural(dist))
    return jax.hessian(lambda v: build_restricted_log_partition(dist)(unravel(v)))(vector)


def compute_fisher_params(dist: BoundDistribution) -> Array:
    family, names = dist.family, dist.family.free_names
    if not names:
        return jnp.zeros((0, 0))
    values = compute_named_values(dist)
    vector, unravel = ravel_pytree([values[name] for name in names])

    def to_dist(vector: Array) -> BoundDistribution:
        return BoundDistribution(family, dict(zip(names, unravel(vector), strict=True)))

    def compute_squared_score(x: Array, _: Array) -> Array:
        score = jax.jacfwd(lambda vector: compute_log_prob(to_dist(vector), x))(vector)
        return jnp.outer(score, score)

    if family.needs_rows:
        # A does not describe how T and h change with a constant.
        return compute_expectation(dist, compute_squared_score)
    return _compute_fisher(dist, to_dist, vector)


def compute_fisher_expectation(dist: BoundDistribution) -> Array:
    """The inverse of ∇²A, taken in standardized coordinates, where it is well conditioned."""
    family, standardization = dist.bound_family, get_frozen_standardization(dist)
    spec = family.spec
    if standardization.scale is None:
        matrix = compute_fisher_natural(dist)
        size, threshold = len(matrix), _HESSIAN_PIVOT_THRESHOLD * len(matrix)
        inverse = invert_by_sweeping(matrix, jnp.ones(size, bool), threshold=threshold)[0]
        if size == 1 or spec.static_support.is_discrete or not can_cancel(spec):
            return inverse
        # At a shape parameter m, the matrix has a condition number of about m.
        return fill_nan_unless(~has_lost_digits(jnp.ones(()), dist), inverse)
    parameterization = NamedParameterization(family, standardization)
    values = parameterization.standardize_parameters(compute_named_values(dist))
    vector, unravel = ravel_pytree(point := parameterization.to_point(values))

    def to_standard_natural(vector: Array) -> Tree:
        return parameterization.to_natural(parameterization.to_values(unravel(vector)))

    def to_dist(vector: Array) -> BoundDistribution:
        values = parameterization.to_values(unravel(vector))
        return BoundDistribution(family, parameterization.unstandardize_parameters(values))

    standard_family = family.with_standardization(standardization)
    matrix = _pull_back_hessian(standard_family, to_standard_natural, vector)
    is_independent = concatenate_leaves(parameterization.get_independent_mask(point))
    jacobian = _compute_natural_jacobian(to_dist, vector)
    return jacobian @ invert_by_sweeping(matrix, is_independent)[0] @ jacobian.T


def _compute_half_log_det(matrix: Array, mask: Array) -> Array:
    return invert_with_log_det(restrict_to_free(matrix, mask))[1] / 2


def _compute_log_volume(
    dist: BoundDistribution, metric: Callable[[Coordinates, Array], Array]
) -> Array:
    """½ log det of a metric, as a density over the named parameters' independent entries."""
    family, values = dist.family, compute_named_values(dist)
    if not family.spec.has_named_parameters:
        vector, unravel = ravel_pytree(values)
        matrix = metric(lambda v: BoundDistribution(family, unravel(v)), vector)
        frozen, mask = lax.stop_gradient(matrix), jnp.ones(len(vector), bool)
        pivots = invert_by_sweeping(frozen, mask, threshold=_METRIC_PIVOT_THRESHOLD)[1]
        return _compute_half_log_det(matrix, pivots > 0)
    parameterization = NamedParameterization(family, Standardization())
    vector, unravel = ravel_pytree(point := parameterization.to_point(values))

    def to_dist(vector: Array) -> BoundDistribution:
        return BoundDistribution(family, parameterization.to_values(unravel(vector)))

    mask = concatenate_leaves(parameterization.get_independent_mask(point))
    jacobian = jax.jacfwd(lambda v: concatenate_leaves(to_dist(v).values))(vector)
    log_volume = _compute_half_log_det(metric(to_dist, vector), mask)
    return log_volume - _compute_half_log_det(jacobian.T @ jacobian, mask)


def compute_log_jeffreys(dist: BoundDistribution) -> Array:
    """½ log det of the Fisher information in the named parameters."""
    return _compute_log_volume(dist, lambda to_dist, vector: _compute_fisher(dist, to_dist, vector))


def compute_natural_log_jacobian(dist: BoundDistribution) -> Array:
    """log |det ∂η/∂parameters|, which converts a density over η to one over the parameters."""

    def compute_gram_matrix(to_dist: Coordinates, vector: Array) -> Array:
        jacobian = _compute_natural_jacobian(to_dist, vector)
        return jacobian.T @ jacobian

    return _compute_log_volume(dist, compute_gram_matrix)
