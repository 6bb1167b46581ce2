"""The statistics q of Barndorff-Nielsen's r* = r + log(q/r)/r, in any coordinates."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...backend.reductions import compute_dot
from ...backend.trees import add_scaled, fill_nan_unless, sum_terms
from ..hessian_solvers import Vector
from ..linalg import restrict_to_free
from .expansions import Matrix, expand_function, linearize_map, mask_vector
from .model import Adjustment, Constraint, Optimum, store_tree

# The Jacobian of φ is singular if its determinant is a smaller fraction of the information's.
_MIN_DETERMINANT_RATIO = 1e-10


class _Determinant(NamedTuple):
    """`factor` · exp(`log_scale`). A small matrix needs no logarithm, and a large one no factor."""

    factor: Array
    log_scale: Array | float


def _multiply_powers(*terms: tuple[_Determinant, float]) -> Array:
    """The product of determinants, each to a power of ±1 or ±½."""
    product = jnp.exp(sum_terms(power * term.log_scale for term, power in terms))
    for term, power in terms:
        factor = term.factor if abs(power) == 1 else jnp.sqrt(term.factor)
        product = product * factor if power > 0 else product / factor
    return product


def _solve_with_determinant(
    matrix: Matrix, vector: Vector, free: Vector
) -> tuple[Vector, _Determinant]:
    """Solve with the `free` block, which need not be symmetric."""
    vector, size = mask_vector(vector, free), len(free)
    if free[0].ndim:
        block = restrict_to_free(matrix[0][0], free[0])
        return [jnp.linalg.solve(block, vector[0])], _Determinant(*jnp.linalg.slogdet(block))
    rows = [
        [*(jnp.where(free[i] & free[j], row[j], float(i == j)) for j in range(size)), vector[i]]
        for i, row in enumerate(matrix)
    ]
    determinant = jnp.ones(())
    for i in range(size):
        determinant *= rows[i][i]
        rows[i] = [entry / rows[i][i] for entry in rows[i]]
        for j in itertools.chain(range(i), range(i + 1, size)):
            rows[j] = add_scaled(rows[j], -rows[j][i], rows[i])
    return [row[-1] for row in rows], _Determinant(determinant, 0.0)


def _compute_determinant(matrix: Matrix, free: Vector) -> _Determinant:
    return _solve_with_determinant(matrix, [jnp.zeros(mask.shape) for mask in free], free)[1]


def _compute_nuisance_determinant(constraint: Constraint, free: Vector) -> _Determinant:
    factor, log_scale = _compute_determinant(constraint.matrix, free)
    return _Determinant(store_tree(factor * constraint.variance), log_scale)


def create_tangent_adjustment(
    canonical: Callable[[Vector], Vector], optimum: Optimum
) -> Adjustment:
    """The q of Fraser, Reid and Wu (1999), for which Φ(r*) approximates a p-value.

    `canonical` is the canonical parameter φ of the tangent exponential model, with one entry for
    each coordinate. It must be 0 at the optimum, where its Jacobian must estimate the information.
    If that is singular, as it is with no more distinct rows than coordinates, q is NaN.
    """

    def linearize_canonical(point: Vector) -> tuple[Vector, Matrix]:
        return linearize_map(lambda p: (canonical(p), None), point)[:2]

    information = store_tree(_compute_determinant(optimum.hessian, optimum.free))
    initial = store_tree(_compute_determinant(linearize_canonical(optimum.point)[1], optimum.free))
    is_regular = _multiply_powers((initial, 1), (information, -1)) > _MIN_DETERMINANT_RATIO
    initial = initial._replace(factor=fill_nan_unless(is_regular, initial.factor))

    def compute_statistic(point: Vector, constraint: Constraint) -> Array:
        value, jacobian = store_tree(linearize_canonical(point))
        shift, determinant = store_tree(_solve_with_determinant(jacobian, value, optimum.free))
        nuisance = _compute_nuisance_determinant(constraint, optimum.free)
        scale = _multiply_powers(
            (information, 0.5), (initial, -1), (determinant, 1), (nuisance, -0.5)
        )
        return scale * compute_dot(constraint.normal, shift)

    return compute_statistic


def create_posterior_adjustment(embed: Callable[[Vector], Array], optimum: Optimum) -> Adjustment:
    """The q of DiCiccio and Martin (1991), for which Φ(r*) approximates a marginal posterior cdf.

    The objective is the negative log-density of the flat array `embed(point)`.
    """

    def compute_gram_determinant(point: Vector) -> _Determinant:
        center = embed(point)
        gram = expand_function(lambda p: (jnp.sum((embed(p) - center) ** 2) / 2, 0.0), point)
        return _compute_determinant(gram.hessian, optimum.free)

    information = store_tree(_compute_determinant(optimum.hessian, optimum.free))
    initial = compute_gram_determinant(optimum.point)

    def compute_statistic(point: Vector, constraint: Constraint) -> Array:
        nuisance = _compute_nuisance_determinant(constraint, optimum.free)
        gram = compute_gram_determinant(point)
        scale = _multiply_powers((information, -0.5), (initial, 0.5), (gram, -0.5), (nuisance, 0.5))
        return scale * constraint.multiplier

    return compute_statistic
