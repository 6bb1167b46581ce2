"""Terms that, added to the score, remove the O(1/n) bias of the estimate.

Firth's adjustment is ½ tr(i⁻¹ E[(H + U Uᵀ) U_r]), for the score U, the Hessian H and the Fisher
information i of one observation. It depends on which coordinates are to be unbiased, through H.
Each function here differentiates along lines that are straight in those coordinates.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from ..backend.chunking import map_in_chunks, map_unit_arrays
from ..backend.platforms import get_tuning
from ..backend.trees import Tree, fill_nan_unless
from ..core.bound_distribution import BoundDistribution
from ..derived.censoring import compute_row_log_likelihood
from ..derived.density import compute_log_prob
from ..derived.integration import compute_expectation
from ..domains.symmetries import Values
from ..numerics.linalg import invert_by_sweeping
from .likelihood import RowLikelihood
from .objective import BOUNDARY_OFFSET, Problem


class AdjustmentTerms(NamedTuple):
    """Both are for one observation, in the solver's flattened coordinates."""

    inverse_information: Array  # Its rows are zero for the coordinates that are not free.
    adjustment: Array


# Takes the problem, a point, and the flattened mask of its free coordinates.
type ScoreAdjustment = Callable[[Problem, Tree, Array], AdjustmentTerms]
# Maps a displacement from a point to the parameters there.
type Chart[T] = Callable[[Array], T]


def _linearize_chart(function: Callable[[Tree], Tree], point: Tree) -> Chart[Tree]:
    """The affine map that is tangent to `function` at `point`."""
    vector, unravel = ravel_pytree(point)
    value, jvp = jax.linearize(lambda vector: function(unravel(vector)), vector)
    return lambda shift: jax.tree.map(jnp.add, value, jvp(shift))


def _create_named_chart(problem: Problem, point: Tree) -> Chart[Values]:
    """Lines that are straight in the named parameters, or geodesics for one on a sphere."""
    chart = _linearize_chart(lambda at: problem.compute_values(at, BOUNDARY_OFFSET), point)
    domains = problem.family.free_domains

    def compute_values(shift: Array) -> Values:
        values = chart(shift)
        return values | {name: domain.to_argument(values[name]) for name, domain in domains.items()}

    return compute_values


def _differentiate_log_partition(
    problem: Problem, to_natural: Chart[Tree], free: Array
) -> AdjustmentTerms:
    """For an exponential family, the adjustment is ½ Jᵀ tr(i⁻¹ ∇²μ), with J = ∇η and μ = ∇A(η)."""
    family = problem.family.with_standardization(problem.standardization)
    origin = jnp.zeros(free.shape)
    _, pull_back = jax.vjp(to_natural, origin)

    def compute_mean(shift: Array) -> Tree:
        return jax.grad(family.compute_log_partition)(to_natural(shift))

    def compute_slope(shift: Array, direction: Array) -> Tree:
        return jax.jvp(compute_mean, (shift,), (direction,))[1]

    information = map_unit_arrays(lambda u: pull_back(compute_slope(origin, u))[0], free.shape)
    inverse = invert_by_sweeping(information, free)[0]

    def compute_curvature(unit: Array, row: Array) -> Tree:
        return jax.jvp(lambda shift: compute_slope(shift, unit), (origin,), (row,))[1]

    chunk_size = get_tuning().jacobian_entries // len(free)
    terms = map_in_chunks(compute_curvature, (jnp.diag(1.0 * free), inverse), [1, 1], chunk_size)
    return AdjustmentTerms(inverse, pull_back(jax.tree.map(lambda t: t.sum(0) / 2, terms))[0])


def _compute_exponential_adjustment(problem: Problem, point: Tree, free: Array) -> AdjustmentTerms:
    """Firth's adjustment in the named parameters, from three derivatives of A."""
    chart, to_natural = _create_named_chart(problem, point), problem.parameterization.to_natural
    return _differentiate_log_partition(problem, lambda shift: to_natural(chart(shift)), free)


def compute_natural_adjustment(problem: Problem, point: Tree, free: Array) -> AdjustmentTerms:
    """Firth's adjustment in η, which is the gradient of the log of Jeffreys' prior."""

    def to_natural(point: Tree) -> Tree:
        return problem.parameterization.to_natural(problem.compute_values(point, BOUNDARY_OFFSET))

    return _differentiate_log_partition(problem, _linearize_chart(to_natural, point), free)


def _differentiate_twice(function: Chart[Array], origin: Array) -> tuple[Array, Array]:
    """The gradient and the Hessian of `function`, in one forward pass."""
    hessian, gradient = jax.jacfwd(lambda at: (jax.jacfwd(function)(at),) * 2, has_aux=True)(origin)
    return gradient, hessian


def _compute_integrated_adjustment(problem: Problem, point: Tree, free: Array) -> AdjustmentTerms:
    """Firth's adjustment by quadrature over a scalar x, for a density that A does not describe."""
    chart, origin = _create_named_chart(problem, point), jnp.zeros(free.shape)
    family, coordinates = problem.family, problem.parameterization

    def to_distribution(shift: Array) -> BoundDistribution:
        if family.spec.is_truncated:
            return BoundDistribution(family, coordinates.unstandardize_parameters(chart(shift)))
        # The cumulants are the same in standardised coordinates, where x loses no digits.
        fixed_params = coordinates.standardize_parameters(family.fixed_params)
        return BoundDistribution(family.with_spec(family.spec, fixed_params), chart(shift))

    def compute_products(x: Array, _: Array) -> tuple[Array, Array]:
        score, hessian = _differentiate_twice(
            lambda shift: compute_log_prob(to_distribution(shift), x), origin
        )
        score, hessian = jnp.where(free, score, 0.0), jnp.where(jnp.outer(free, free), hessian, 0.0)
        square = jnp.outer(score, score)
        return square, score[:, None, None] * (hessian + square)

    information, cumulants = compute_expectation(to_distribution(origin), compute_products)
    inverse = invert_by_sweeping(information, free)[0]
    return AdjustmentTerms(inverse, jnp.sum(cumulants * inverse, (1, 2)) / 2)


def _compute_empirical_adjustment(problem: Problem, point: Tree, free: Array) -> AdjustmentTerms:
    """Kosmidis and Lunardon's adjustment, which needs no model of the censoring and no integral.

    It is the gradient of −½ tr(j⁻¹e), for the rows' mean j of −H and their mean e of U Uᵀ.
    """
    assert isinstance(problem.likelihood, RowLikelihood)
    chart, (x, weights) = _create_named_chart(problem, point), problem.likelihood.rows
    fractions = weights / problem.divisor

    def compute_term(shift: Array, row: Tree) -> Array:
        params = problem.parameterization.unstandardize_parameters(chart(shift))
        return compute_row_log_likelihood(BoundDistribution(problem.family, params), row)

    def compute_scores(shift: Array) -> tuple[Array, Array]:
        scores = jnp.where(free, jax.vmap(jax.grad(compute_term), (None, 0))(shift, x), 0.0)
        return -fractions @ scores, scores.T * fractions @ scores

    differentiate = jax.jacfwd(compute_scores, has_aux=True)
    (information, meat), pull_back = jax.vjp(differentiate, jnp.zeros(free.shape))
    inverse, pivots = invert_by_sweeping(information, free)
    (adjustment,) = pull_back((inverse @ meat @ inverse / 2, -inverse / 2))
    return AdjustmentTerms(inverse, fill_nan_unless(jnp.all(pivots > 0), adjustment))


def compute_named_adjustment(problem: Problem, point: Tree, free: Array) -> AdjustmentTerms:
    """The adjustment that removes the bias of the named parameters."""
    if not isinstance(problem.likelihood, RowLikelihood):
        return _compute_exponential_adjustment(problem, point, free)
    if problem.family.event_shape:
        return _compute_empirical_adjustment(problem, point, free)
    compute_adjustment = problem.likelihood.completeness.select_adjustment(
        _compute_integrated_adjustment, _compute_empirical_adjustment
    )
    return compute_adjustment(problem, point, free)
