"""The covariance of an estimate, from the objective's Hessian, and its confidence intervals."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtri

from ..backend.chunking import apply_to_each, map_unit_arrays
from ..backend.host import jit_unless_small
from ..backend.reductions import mark_argmax
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, is_traced, select_tree
from ..core.bound_family import BoundFamily
from ..domains.supports import Domain, map_to_line
from ..domains.symmetries import Values
from ..numerics import hessian_solvers
from ..solver.objective import Problem
from ..solver.solve import SolverResult
from ..solver.status import Status

# Beyond this magnitude, or below its inverse, an estimate's variance may leave float64's range.
_MAX_SQUARABLE = 1e130
# The distance inside a boundary at which the likelihood's gradient is measured.
_BOUNDARY_DISTANCE = 1e-9
# The distance is larger where other parameters leave rounding error in that gradient.
_COUPLED_BOUNDARY_DISTANCE = 1e-6


def _build_covariance_product(result: SolverResult) -> Callable[[Values], Values]:
    """v ↦ J H⁻¹ Jᵀ v, for the Hessian H per observation and the Jacobian J of the parameters."""
    parameterization, solve = result.problem.parameterization, result.build_inverse_hessian()

    def compute_params(point: Tree) -> Values:
        return parameterization.unstandardize_parameters(parameterization.to_values(point))

    _, jvp = jax.linearize(compute_params, result.point)
    vjp = jax.linear_transpose(jvp, result.point)
    return lambda v: jvp(solve(vjp({name: v[name] for name in result.values})[0]))


def flatten_params(family: BoundFamily, values: Values) -> tuple[Array, Callable[[Array], Values]]:
    """The free parameters as one vector, ordered like a covariance's rows, and the inverse map."""
    names = family.free_names
    vector, unravel = ravel_pytree([values[name] for name in names])
    return vector, lambda entries: dict(zip(names, unravel(entries), strict=True))


class _FlatCovariance(NamedTuple):
    """The covariance per observation as an operator on the flattened free parameters."""

    multiply: Callable[[Array], Array]
    vector: Array  # The flattened estimate.
    unflatten: Callable[[Array], Values]


def _build_flat_covariance(result: SolverResult) -> _FlatCovariance:
    family, multiply = result.problem.family, _build_covariance_product(result)
    vector, unflatten = flatten_params(family, result.values)

    def multiply_vector(vector: Array) -> Array:
        image = multiply(unflatten(vector))
        return concatenate_leaves([image[name] for name in family.free_names])

    return _FlatCovariance(multiply_vector, vector, unflatten)


def _compute_isotropic_variances(
    multiply: Callable[[Values], Values], values: Values, name: str
) -> Array:
    """The variances of a vector v whose covariance is a·I + b·vvᵀ."""
    zeros, value = jax.tree.map(jnp.zeros_like, values), values[name]
    if not value.ndim:
        return multiply(zeros | {name: jnp.ones(())})[name]
    unit = 1.0 * mark_argmax(-jnp.abs(value))
    images = apply_to_each(lambda v: multiply(zeros | {name: v})[name], [unit, value])
    # These are a + b·v² at the smallest entry, and |v|²(a + b|v|²).
    entry_variance, radial_variance = images[0] @ unit, images[1] @ value
    squares, square_norm = value**2, value @ value
    square_norm, min_square = jnp.where(square_norm > 0, square_norm, 1.0), squares @ unit
    b = (radial_variance / square_norm - entry_variance) / (square_norm - min_square)
    return entry_variance + b * (squares - min_square) * jnp.any(value != 0)


def _compute_variances(result: SolverResult) -> Values:
    """The diagonal of the covariance per observation, from as few products as its form allows."""
    problem, values, solver = result.problem, result.values, result.problem.hessian_solver
    symmetry = problem.family.spec.symmetry
    if not values:
        return {}
    if solver is hessian_solvers.ConjugateGradientSolver:
        params = problem.parameterization.unstandardize_parameters(values)
        multiply = _build_covariance_product(result)
        all_params = problem.family.fixed_params | params
        if (variances := symmetry.compute_variances(all_params, multiply, values)) is not None:
            return variances
        return {name: _compute_isotropic_variances(multiply, params, name) for name in values}
    if issubclass(solver, hessian_solvers.UnrolledSolver):
        multiply, pack = _build_covariance_product(result), solver.pack_tree

        def multiply_entries(entries: Tree) -> Tree:
            return pack(multiply(solver.unpack_vector(entries, values)))

        diagonal = [
            hessian_solvers.compute_column(multiply_entries, pack(values), i)[i]
            for i in range(len(pack(values)))
        ]
        return solver.unpack_vector(diagonal, values)
    flat = _build_flat_covariance(result)
    if solver is hessian_solvers.DiagonalPlusRankOneSolver:
        return flat.unflatten(hessian_solvers.extract_rank_one(flat.multiply, flat.vector)[0])
    return flat.unflatten(map_unit_arrays(lambda u: flat.multiply(u) @ u, flat.vector.shape))


def compute_safe_sqrt(variance: Array) -> Array:
    """The square root, or 0 for a negative variance. Where it is 0 or NaN, its derivative is 0."""
    is_positive = variance > 0
    fallback = jnp.maximum(jax.lax.stop_gradient(variance), 0.0)
    return jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, variance, 1.0)), fallback)


def compute_standard_errors(result: SolverResult) -> Values:
    problem = result.problem

    def compute_error(name: str, variance: Array, value: Array) -> Array:
        is_on_boundary = problem.boundary.get(name, 0) != 0
        variance = jnp.where(is_on_boundary, 0.0, variance) / problem.divisor
        magnitude = jnp.abs(value)
        has_underflowed = (variance == 0) & (magnitude > 0) & (magnitude < 1 / _MAX_SQUARABLE)
        is_out_of_range = has_underflowed | (variance == jnp.inf)
        return compute_safe_sqrt(jnp.where(is_out_of_range, jnp.nan, variance))

    params = problem.parameterization.unstandardize_parameters(result.values)
    errors = {
        name: jax.tree.map(functools.partial(compute_error, name), variance, params[name])
        for name, variance in _compute_variances(result).items()
    }
    if not problem.family.spec.has_named_parameters:
        # At a limit η itself diverges, so its error is unbounded.
        is_limit = result.status == Status.BOUNDARY
        errors = jax.tree.map(lambda error: jnp.where(is_limit, jnp.inf, error), errors)
    elif problem.can_converge_to_boundary:
        # So is that of a parameter that is infinite, or that has no effect on this boundary.
        for name, value in result.values.items():
            is_inactive = ~result.free[name].any() & (problem.boundary.get(name, 0) == 0)
            errors[name] = jnp.where(is_inactive | jnp.isinf(value), jnp.inf, errors[name])
    for name, (_, variance, slopes) in result.order_statistics.items():
        errors |= {n: jnp.sqrt(errors[n] ** 2 + variance * s**2) for n, s in slopes.items()}
        errors[name] = jnp.sqrt(variance)
    return fill_nan_unless(result.is_usable, errors)


def compute_covariance(result: SolverResult) -> Array:
    matrix, family = jnp.zeros((0, 0)), result.problem.family
    if result.values:
        flat = _build_flat_covariance(result)
        matrix = map_unit_arrays(flat.multiply, flat.vector.shape) / result.problem.divisor
    for name, (_, variance, slopes) in result.order_statistics.items():
        order = list(family.spec.parameters)
        earlier_names = (n for n in family.free_names if order.index(n) < order.index(name))
        i = sum(result.values[n].size for n in earlier_names)
        matrix = jnp.insert(jnp.insert(matrix, i, 0.0, 0), i, 0.0, 1).at[i, i].set(variance)
        if slopes:
            column = jnp.insert(flatten_params(family, slopes)[0], i, 1.0)
            matrix = matrix.at[i, i].set(0.0) + variance * jnp.outer(column, column)
    return fill_nan_unless(result.is_usable, (matrix + matrix.T) / 2)


def check_level(level: float) -> None:
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")


def compute_critical_value(level: Array) -> Array:
    """The z for which a standard Gaussian lies within ±z with probability `level`."""
    return -ndtri((1 - level) / 2)


def compute_boundary_gradients(result: SolverResult) -> Values:
    """The rate at which the log-likelihood decreases as each entry leaves its boundary.

    It is infinite for an entry that is not on a boundary, and NaN if the fit has failed.
    """
    problem, family, rates = result.problem, result.problem.family, {}
    is_coupled = problem.can_converge_to_boundary
    distance = _COUPLED_BOUNDARY_DISTANCE if is_coupled else _BOUNDARY_DISTANCE
    distance /= family.event_size or 1
    likelihood = Problem(family, problem.likelihood, None, boundary={})
    point = problem.parameterization.to_point(problem.compute_values(result.point, distance))
    gradient = jax.grad(likelihood.compute_value)(point)
    for name, side in problem.boundary.items():
        rate = jnp.abs(gradient[name]) * likelihood.divisor / distance
        rate = jnp.where(side != 0, rate, jnp.inf)
        if family.spec.parameters[name].ndim:
            # A class that has all the probability leaves 1 as another leaves 0.
            rate = jnp.where(result.values[name] == 1, rate.min(), rate)
        rates[name] = jax.lax.stop_gradient(rate)
    return fill_nan_unless(result.is_usable, rates)


@jit_unless_small
def compute_intervals(
    family: BoundFamily, values: Values, stderr: Values, boundary_gradients: Values, level: Array
) -> tuple[Values, Values]:
    """The lower and upper ends of intervals that stay inside each parameter's range."""
    z, lower, upper = compute_critical_value(level), {}, {}

    def compute_ends(name: str, domain: Domain | None) -> Tree:
        bounds = domain.get_bounds(family.event_size) if domain else (-math.inf, math.inf)
        low, high = map(np.asarray, bounds)
        if name == family.minimum_parameter:
            compute = functools.partial(_compute_minimum_interval, level=level, low=low)
        else:
            # On an end that only truncation makes attainable, the slope is not known.
            is_extended = name in family.extended_domains
            gradient = boundary_gradients.get(name, jnp.nan if is_extended else jnp.inf)
            compute = functools.partial(
                compute_interval, gradient=gradient, z=z, low=low, high=high
            )
        return jax.tree.map(compute, values[name], stderr[name])

    for name in family.free_names:
        pairs = compute_ends(name, domain := family.free_domains.get(name))
        if domain and (extended := family.extended_domains.get(name)):
            is_usual = jnp.vectorize(domain.contains_in_closure)(values[name])
            pairs = select_tree(is_usual, pairs, compute_ends(name, extended))
        lower[name], upper[name] = jax.tree.transpose(jax.tree.structure(values[name]), None, pairs)
    return lower, upper


def _compute_minimum_interval(
    value: Array, stderr: Array, level: Array, low: np.ndarray
) -> tuple[Array, Array]:
    """The least observation lies an exponential distance above the bound that it estimates."""
    offset = jnp.log1p(-level) * stderr
    if np.isfinite(low):
        return (value - low) * jnp.exp(offset / (value - low)) + low, value
    return value + offset, value


def compute_interval(
    value: Array,
    stderr: Array,
    gradient: Array | float,
    z: Array,
    low: np.ndarray,
    high: np.ndarray,
) -> tuple[Array, Array]:
    """A Wald interval on the log or logit scale, or on a boundary a likelihood-ratio interval."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    has_both, has_only_low = has_low & has_high, has_low & ~has_high
    start, end = np.where(has_low, low, 0.0), np.where(has_high, high, 0.0)

    def from_line(u: Array) -> Array:
        exponent = jnp.where(has_only_low, u, jnp.where(has_high & ~has_low, -u, 0.0))
        one_sided = jnp.where(has_low, start + jnp.exp(exponent), end - jnp.exp(exponent))
        bounded = jnp.where(has_both, start + (end - start) * jax.nn.sigmoid(u), one_sided)
        return jnp.where(has_low | has_high, bounded, u)

    is_on_boundary = (value == low) | (value == high)
    interior = jnp.where(is_on_boundary, from_line(jnp.zeros(())), value)
    center, radius = jax.jvp(lambda x: map_to_line(x, low, high), (interior,), (z * stderr,))
    # The log-likelihood is linear in a rate near 0, and in log(1 − p) for a probability.
    width = z**2 / (2 * gradient)
    width = jnp.maximum(jnp.where(has_both, -jnp.expm1(-width), width), z * stderr)
    # Near an infinite boundary it is linear in the reciprocal.
    below_high = jnp.where(
        has_only_low,
        start + 2 * gradient / z**2,
        jnp.where(jnp.isinf(value), -jnp.inf, end - width),
    )
    width = jnp.where(jnp.isinf(value), jnp.inf, width)
    lower = jnp.where(
        is_on_boundary, jnp.where(value == low, low, below_high), from_line(center - radius)
    )
    upper = jnp.where(
        is_on_boundary, jnp.where(value == high, high, start + width), from_line(center + radius)
    )
    return lower, upper
