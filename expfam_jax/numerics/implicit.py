"""Derivatives of a minimiser or a root, from the implicit function theorem."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.jaxprs import convert_closure, push_forward
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, attach_derivative, isolate_derivative, sum_terms
from .hessian_solvers import HessianSolver


def evaluate_with_slope(function: Callable[[Array], Tree], x: Array) -> tuple[Tree, Tree]:
    """The value and the derivative of an elementwise function, in forward mode."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def differentiate_pair[Key](
    function: Callable[[dict[Key, Array]], Tree], point: dict[Key, Array], first: Key, second: Key
) -> tuple[Tree, Tree, Tree]:
    """The value, its derivative in the scalar `point[first]`, and that one's in `point[second]`."""

    def differentiate_in(key: Key, inner: Callable[[dict[Key, Array]], Tree]) -> Tree:
        return lambda at: evaluate_with_slope(lambda entry: inner(at | {key: entry}), at[key])

    differentiate = differentiate_in(second, differentiate_in(first, function))
    (value, slope), (_, curvature) = differentiate(point)
    return value, slope, curvature


def _add_jacobian(function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """A function that returns the Jacobian, in forward mode, and then the value."""
    return jax.jacfwd(lambda point: (function(point),) * 2, has_aux=True)


def expand_to_second_order(
    function: Callable[[dict[str, Array]], Tree], point: dict[str, Array]
) -> Tree:
    """`function(point)`, with the derivatives of its second-order Taylor polynomial at `point`.

    The entries of `point` are scalars. Forward mode gives the coefficients, so differentiating the
    result in any mode does not trace `function` again.
    """
    center = lax.stop_gradient(point)
    shifts = {name: isolate_derivative(value) for name, value in point.items()}
    if len(point) == 1:
        (name,) = point
        value, slope, curvature = differentiate_pair(function, center, name, name)
        gradient, hessian = (jax.tree.map(lambda a: {name: a}, t) for t in (slope, curvature))
        hessian = jax.tree.map(lambda a: {name: a}, hessian)
    else:
        # One trace gives every derivative, so that a loop in `function` runs only once.
        (hessian, _), (gradient, value) = _add_jacobian(_add_jacobian(function))(center)

    def attach_polynomial(value: Array, slopes: Tree, curvatures: Tree) -> Array:
        changes = {
            name: sum_terms(row[n] * shifts[n] for n in row) for name, row in curvatures.items()
        }
        terms = (shifts[name] * (slopes[name] + changes[name] / 2) for name in point)
        return attach_derivative(value, sum_terms(terms))

    return jax.tree.map(attach_polynomial, value, gradient, hessian)


def share_second_derivatives(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a function of scalars, so that all its second derivatives at a point are one call.

    A program that takes several of them then traces, compiles and runs that call once.
    """

    def compute_value(point: Sequence[Array]) -> Array:
        return function(*point)

    evaluate_first = jax.custom_jvp(jax.jit(_add_jacobian(compute_value)))
    evaluate_second = jax.jit(_add_jacobian(_add_jacobian(compute_value)))
    evaluate_value = jax.custom_jvp(jax.jit(compute_value))

    @evaluate_first.defjvp
    def differentiate_gradient(primals: Tree, tangents: Tree) -> Tree:
        (hessian, _), (gradient, value) = evaluate_second(*primals)
        changes = tuple(compute_dot(row, tangents[0]) for row in hessian)
        return (gradient, value), (changes, compute_dot(gradient, tangents[0]))

    @evaluate_value.defjvp
    def differentiate_value(primals: Tree, tangents: Tree) -> Tree:
        gradient, value = evaluate_first(*primals)
        return value, compute_dot(gradient, tangents[0])

    return functools.wraps(function)(lambda *point: evaluate_value(point))


def build_inverse_hessian(
    objective: Callable[[Tree], Array], point: Tree, free: Tree, solver: type[HessianSolver]
) -> Callable[[Tree], Tree]:
    """The map v → H⁻¹v at `point`, over the `free` coordinates."""
    vector = solver.pack_tree(point)
    gradient = jax.grad(lambda v: objective(solver.unpack_vector(v, point)))
    hessian = solver(jax.linearize(gradient, vector)[1], vector, solver.pack_tree(free))
    return hessian.solve_tree


def attach_implicit_jvp(
    residual: Callable[[Tree, Tree], Tree],
    solve: Callable[[Tree, Tree, Tree], Tree],
    point: Tree,
    args: Tree,
) -> Tree:
    """`point`, with the derivatives in `args` that keep `residual(args, point)` constant.

    `solve(args, point, v)` is J⁻¹v, where J is the Jacobian of `residual` in the point.
    """

    @jax.custom_jvp
    def get_point(point: Tree, args: Tree) -> Tree:
        return point

    def compute_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        # Calling `get_point` again makes the higher-order derivatives correct.
        point, args = get_point(*primals), primals[1]
        shift = push_forward(lambda args: residual(args, point), [args], [tangents[1]])
        return point, jax.tree.map(lambda entry: -entry, solve(args, point, shift))

    get_point.defjvp(compute_jvp, symbolic_zeros=True)
    return get_point(point, args)


def attach_minimizer_jvp(
    objective: Callable[[Tree], Array], minimizer: Tree, free: Tree, solver: type[HessianSolver]
) -> Tree:
    """`minimizer`, with derivatives of any order in the arrays that `objective` closes over."""
    pure, captured = convert_closure(objective, minimizer)

    def solve_linear(args: Tree, point: Tree, vector: Tree) -> Tree:
        return build_inverse_hessian(lambda p: pure(args[0], p), point, args[1], solver)(vector)

    return attach_implicit_jvp(
        lambda args, p: jax.grad(pure, 1)(args[0], p), solve_linear, minimizer, (captured, free)
    )


def attach_root_jvp(function: Callable[..., Array], root: Array, *args: Tree) -> Array:
    """`root`, with the derivatives that keep the elementwise `function(root, *args)` constant."""

    def divide_by_slope(args: Tree, root: Array, shift: Array) -> Array:
        return shift / evaluate_with_slope(lambda x: function(x, *args), root)[1]

    return attach_implicit_jvp(
        lambda args, x: function(x, *args), divide_by_slope, lax.stop_gradient(root), args
    )
