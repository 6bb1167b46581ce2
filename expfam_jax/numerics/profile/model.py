"""The profile of an objective f in a quantity g, as estimated from one point near its ridge.

The ridge is the curve of minima of f at each fixed value of g. On it ∇f = λ∇g, where the
multiplier λ is the slope of the profile. The signed root is r = ±√(2(f − min f)).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.platforms import prevent_recompute
from ...backend.primitives import create_elementwise_primitive
from ...backend.reductions import compute_dot
from ...backend.trees import add_scaled, concatenate_leaves, is_float
from ..hessian_solvers import HessianSolver, Vector
from ..linalg import compute_cholesky, restrict_to_free, solve_lower
from .expansions import (
    Expansion,
    Matrix,
    compute_outer_product,
    compute_quadratic_form,
    factorize_symmetric,
    mask_vector,
)

# The Lagrangian's Hessian is definite only where g is constant. This multiple of the optimum's
# curvature, added across that surface, makes it definite without changing any step.
_AUGMENTATION = 1e3
# This multiple of the optimum's Hessian outweighs rounding error where a coordinate has no effect.
_REGULARIZATION = 1e-12
# A smaller r² is rounding error.
_MIN_SQUARED_ROOT = 1e-14
# A difference of two values of f has up to this many times the rounding error of one.
ROUNDING_MARGIN = 16


class Optimum(NamedTuple):
    """The minimum of a negative log-likelihood, from which every search starts.

    Attributes:
        point: the minimiser. For a minimum at infinity it is a finite point on the way there.
        value: the minimum, as a total over the observations.
        hessian: a positive definite matrix, which is the Hessian at a finite minimiser.
        free: a mask of the coordinates that may move.
        rounding_error: that of `value`.
    """

    point: Vector
    value: Array
    hessian: Matrix
    free: Vector
    rounding_error: Array | float = 0.0

    def compute_whitening(self) -> tuple[Array, Array]:
        """The flat Hessian's Cholesky factor, and free directions that are orthonormal in it."""
        free = concatenate_leaves(self.free)
        hessian = lax.stop_gradient(jnp.block(self.hessian).reshape(len(free), len(free)))
        factor = compute_cholesky(restrict_to_free(hessian, free))
        return factor, solve_lower(factor, jnp.eye(len(free))) * free


class Constraint(NamedTuple):
    """What an adjustment of r needs to know about a minimum at a fixed value of g."""

    normal: Vector  # ∇g
    multiplier: Array
    # The determinant of the nuisance information is proportional to `variance` · det `matrix`.
    matrix: Matrix
    variance: Array


# Computes the statistic q of r* = r + log(q/r)/r at a point of the ridge, or NaN if it has none.
type Adjustment = Callable[[Vector, Constraint], Array]


class ProfileModel(NamedTuple):
    quantity: Array
    excess: Array  # f − min f
    rounding_error: Array
    side: Array  # The sign of g minus its estimate.
    constraint: Constraint
    nuisance_gradient: Vector  # The part of ∇f that is 0 on the ridge.
    nuisance_step: Vector  # The Newton step to the ridge.
    decrement: Array  # Twice the decrease of f that `nuisance_step` predicts.
    is_definite: Array
    tangent: Vector  # The derivative of the ridge in g.
    quantity_curvature: Array  # The second derivative of g along `tangent`.
    objective_curvature: Array  # That of f.
    root: Array  # r on the ridge.
    root_slope: Array  # Its derivative in g.


def _store_value(value: Array) -> Array:
    return value


# In a large batch, this ends a loop, which stays short enough to be vectorised.
_store_p = create_elementwise_primitive(_store_value, lambda t, _: t, is_expensive=True)


def store_tree[T](tree: T) -> T:
    """Compute each array once, where XLA would copy its formula into every use."""

    def store_leaf(leaf: Array | float) -> Array | float:
        if not isinstance(leaf, Array):
            return leaf
        return _store_p.bind(leaf) if is_float(leaf) else prevent_recompute(leaf)

    return jax.tree.map(store_leaf, tree)


def _compute_excess(optimum: Optimum, point: Vector, objective: Expansion) -> Array:
    """f − min f. Close to the optimum, the corrected trapezoid rule on ∇f avoids cancellation."""
    shift, difference = add_scaled(point, -1.0, optimum.point), objective.value - optimum.value
    change = jax.tree.map(jnp.subtract, optimum.hessian, objective.hessian)
    integral = compute_dot(mask_vector(objective.gradient, optimum.free), shift) / 2
    correction = integral + compute_quadratic_form(change, shift) / 12 - difference
    is_accurate = jnp.abs(correction) < ROUNDING_MARGIN * optimum.rounding_error
    return difference + lax.stop_gradient(jnp.where(is_accurate, correction, 0.0))


def build_profile_model(
    optimum: Optimum,
    metric: HessianSolver,
    estimate: Array,
    point: Vector,
    objective: Expansion,
    quantity: Expansion,
) -> ProfileModel:
    """`metric` solves with the optimum's Hessian, and `estimate` is g at the minimum."""
    objective, quantity = store_tree((objective, quantity))
    gradient = mask_vector(objective.gradient, optimum.free)
    normal = mask_vector(quantity.gradient, optimum.free)
    wald_direction = metric.solve_linear(normal)[0]
    wald_precision = 1 / compute_dot(normal, wald_direction)
    multiplier_guess = compute_dot(gradient, wald_direction) * wald_precision
    augmentation = _AUGMENTATION * wald_precision
    matrix = jax.tree.map(
        lambda f, g, outer, initial: (
            f - multiplier_guess * g + augmentation * outer + _REGULARIZATION * initial
        ),
        objective.hessian,
        quantity.hessian,
        compute_outer_product(normal),
        optimum.hessian,
    )
    matrix = store_tree(matrix)
    solver = factorize_symmetric(matrix, optimum.free)
    direction, is_definite = solver.solve_linear(normal)
    variance = compute_dot(normal, direction)
    tangent = [entry / variance for entry in direction]
    multiplier = compute_dot(gradient, tangent)
    descent = add_scaled([-entry for entry in gradient], multiplier, normal)
    nuisance_step = solver.solve_linear(descent)[0]
    decrement = store_tree(jnp.abs(compute_dot(descent, nuisance_step)))

    excess = store_tree(_compute_excess(optimum, point, objective))
    side, square = jnp.where(quantity.value < estimate, -1.0, 1.0), 2 * excess - decrement
    root = side * jnp.sqrt(jnp.maximum(square, _MIN_SQUARED_ROOT))
    # The slope λ/r tends to the square root of the profile's curvature.
    central_slope = jnp.sqrt(jnp.maximum(1 / variance - augmentation, 0.0))
    is_central = square < decrement + _MIN_SQUARED_ROOT
    model = ProfileModel(
        quantity.value,
        excess,
        jnp.asarray(objective.rounding_error),
        side,
        Constraint(normal, multiplier, matrix, variance),
        add_scaled(gradient, -multiplier_guess, normal),
        nuisance_step,
        decrement,
        is_definite,
        tangent,
        compute_quadratic_form(quantity.hessian, tangent),
        compute_quadratic_form(objective.hessian, tangent),
        root,
        jnp.where(is_central, central_slope, multiplier / root),
    )
    return store_tree(model)


def compute_root_shift(root: Array, statistic: Array) -> Array:
    """r* − r, from the `statistic` q of an `Adjustment`."""
    return store_tree(jnp.log(store_tree(statistic / root))) / root
