"""One-sided derivatives at a boundary such as rate = 0, where η is infinite."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ..backend.branches import compute_if_any, run_fallback
from ..backend.jaxprs import differentiate_as
from ..backend.reductions import is_true_for_all, sum_entries
from ..backend.trees import Tree, replace_if_differentiated
from ..core.bound_distribution import BoundDistribution
from ..core.variants import ZERO_PROBS
from .density import compute_log_prob
from .zero_mixture import find_zero_mixture

# Derivatives are evaluated this far inside a boundary. First derivatives have a relative error of
# about this size, and second derivatives one of ε divided by it.
BOUNDARY_DISTANCE = 2.0**-33
_TRIAL_DISTANCES = BOUNDARY_DISTANCE * np.array([1.0, 2.0**-10])
# Between those distances even a logarithm grows by this ratio, and by more than this allowance
# for rounding errors.
_DIVERGENCE_RATIO = 1.01
_ROUNDING_ALLOWANCE = 0.1
# The inverse square of an offset from a smaller probability would overflow.
_MIN_RELATIVE_LOG_MASS = -300.0


def can_lie_on_boundary(dist: BoundDistribution) -> bool:
    domains = dist.family.spec.domains
    return not dist.holds_natural and any(domains[n].has_boundary for n in dist.values)


def _has_boundary_parameter(arg: object) -> bool:
    return isinstance(arg, BoundDistribution) and can_lie_on_boundary(arg)


def compute_inward_offsets(
    dist: BoundDistribution, distance: float | Array = BOUNDARY_DISTANCE
) -> Tree:
    """The offsets that move the boundary entries `distance` inside, and 0 for the others."""

    def compute_offset(name: str, value: Array) -> Array:
        domain = dist.family.get_domain(name)
        if not domain.has_boundary:
            return jnp.zeros_like(value)
        is_on_boundary = ((value == domain.low) | (value == domain.high)) & jnp.isfinite(value)
        inside = domain.move_inside(value, domain.get_boundary_side(value), distance)
        return jnp.where(is_on_boundary, inside - value, 0.0)

    offsets = {n: compute_offset(n, lax.stop_gradient(value)) for n, value in dist.values.items()}
    if ZERO_PROBS in offsets and (mixture := find_zero_mixture(lax.stop_gradient(dist))):
        # The offset must be small beside the probability of 0 that it adds to.
        is_relative = mixture.log_zero > _MIN_RELATIVE_LOG_MASS
        offsets[ZERO_PROBS] *= jnp.exp(jnp.where(is_relative, mixture.log_zero, 0.0))
    return offsets


def move_inside(
    dist: BoundDistribution, distance: float | Array = BOUNDARY_DISTANCE
) -> BoundDistribution:
    """Move the boundary entries of `dist` inside by `distance`. The offset has no derivative."""
    if not can_lie_on_boundary(dist):
        return dist
    offsets = compute_inward_offsets(dist, distance)
    return BoundDistribution(dist.family, jax.tree.map(jnp.add, dist.values, offsets))


def differentiate_one_sided(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Wrap a `function` of distributions and arrays, to differentiate it inside each boundary."""

    def evaluate_inside(*args: Tree) -> Tree:
        moved = [move_inside(a) if isinstance(a, BoundDistribution) else a for a in args]
        if len(args) > 1 and isinstance(args[1], BoundDistribution):
            # In a divergence's derivative in q alone, p stays on its boundary.
            values, inside = args[0].values, moved[0].values
            values = jax.tree.map(replace_if_differentiated, values, inside, values)
            moved[0] = BoundDistribution(args[0].family, values)
        return function(*moved)

    return lambda *args: differentiate_as(function, evaluate_inside, *args)


def _is_diverging(far: Array, near: Array) -> Array:
    """Whether a quantity grows without bound, from its values at `_TRIAL_DISTANCES`."""
    return jnp.abs(near) > _DIVERGENCE_RATIO * jnp.abs(far) + _ROUNDING_ALLOWANCE


def _is_on_boundary(offsets: Tree) -> Array:
    return ~is_true_for_all(lambda offset: offset == 0, offsets)


def compute_limit(
    dist: BoundDistribution, *, quantity: Callable[[BoundDistribution], Array]
) -> Array:
    """`quantity(dist)`; on a boundary its limit from inside, whose entries may be infinite."""
    if not can_lie_on_boundary(dist):
        return quantity(dist)

    def evaluate_near_boundary() -> Array:
        far, near = lax.map(lambda d: quantity(move_inside(dist, d)), _TRIAL_DISTANCES)
        return jnp.where(_is_diverging(far, near), lax.stop_gradient(near) * jnp.inf, near)

    is_on_boundary = _is_on_boundary(compute_inward_offsets(dist))
    return run_fallback(is_on_boundary, evaluate_near_boundary, quantity(dist))


def _compute_gradients(
    function: Callable[..., Array], args: Sequence[Tree], distance: float | Array
) -> list[Tree]:
    """The gradient in the values of each distribution, at `distance` inside its boundary."""
    indices = [i for i, arg in enumerate(args) if _has_boundary_parameter(arg)]

    def evaluate_at(values: dict[int, Tree]) -> Array:
        moved = {i: BoundDistribution(args[i].family, v) for i, v in values.items()}
        return function(*(moved.get(i, arg) for i, arg in enumerate(args)))

    inside = {i: move_inside(args[i], distance).values for i in indices}
    return list(jax.grad(evaluate_at)(inside).values())


def _find_poles(function: Callable[..., Array], args: Sequence[Tree], offsets: Tree) -> Tree:
    """The sign of each derivative that grows as the inverse of the distance, or 0."""
    return jax.tree.map(
        lambda slope, offset: jnp.where(jnp.abs(slope * offset) > 0.5, jnp.sign(slope), 0.0),
        _compute_gradients(function, args, BOUNDARY_DISTANCE),
        offsets,
    )


def _find_divergences(function: Callable[..., Array], args: Sequence[Tree], offsets: Tree) -> Tree:
    """The sign of each derivative that grows even as the log of the distance, or 0."""

    def compare_slopes(slopes: Array, offset: Array) -> Array:
        return jnp.where(_is_diverging(*slopes) & (offset != 0), jnp.sign(slopes[1]), 0.0)

    def find_signs() -> Tree:
        slopes = lax.map(functools.partial(_compute_gradients, function, args), _TRIAL_DISTANCES)
        return jax.tree.map(compare_slopes, slopes, offsets)

    zeros = jax.tree.map(jnp.zeros_like, offsets)
    return compute_if_any(_is_on_boundary(offsets), find_signs, zeros)


def _attach_infinite_slopes(
    find_signs: Callable[..., Tree], function: Callable[..., Array]
) -> Callable[..., Array]:
    """`differentiate_one_sided`, for a scalar whose derivative may be infinite at a boundary."""

    @jax.custom_jvp
    def add_infinite_slopes(value: Array, args: Sequence[Tree]) -> Array:
        return value

    def compute_tangent(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        (value, args), (tangent, changes) = primals, tangents
        offsets = [compute_inward_offsets(arg) for arg in args if _has_boundary_parameter(arg)]
        signs = find_signs(function, lax.stop_gradient(args), offsets)
        changes = [change.values for change in changes if _has_boundary_parameter(change)]
        tangent = jnp.zeros(()) if isinstance(tangent, SymbolicZero) else tangent
        for sign, change in zip(*map(jax.tree.leaves, (signs, changes)), strict=True):
            if not isinstance(change, SymbolicZero):
                # Overflow replaces a factor of ∞, so that a zero tangent stays zero.
                scale = sign * np.finfo(float).max
                tangent += sum_entries(jnp.where(sign != 0, change, 0.0) * scale * jnp.abs(scale))
        return add_infinite_slopes(value, args), tangent

    add_infinite_slopes.defjvp(compute_tangent, symbolic_zeros=True)
    return lambda *args: add_infinite_slopes(differentiate_one_sided(function)(*args), args)


differentiate_log_probability = functools.partial(_attach_infinite_slopes, _find_poles)
differentiate_information = functools.partial(_attach_infinite_slopes, _find_divergences)


def factor_density(
    dist: BoundDistribution,
    x: Array,
    log_function: Callable[[BoundDistribution, Array], Array] = compute_log_prob,
) -> tuple[Array, Array]:
    """The density at x as `exp(log_scale) * factor`, with one-sided derivatives in both.

    `factor` is 1 and `log_scale` is the log-density, except where a boundary value makes the
    density 0. There `factor` is 0 and carries the density's derivative, which its log cannot.
    Another `log_function`, such as the log of a tail, is factored in the same way.
    """
    if not can_lie_on_boundary(dist):
        return log_function(dist, x), jnp.ones(())
    value = differentiate_one_sided(log_function)(dist, x)
    inside, offsets = move_inside(dist), compute_inward_offsets(dist)
    frozen = lax.stop_gradient(inside)
    # Near the boundary the density is proportional to the distance to the power `order`.
    inner_value, order = jax.jvp(
        lambda values: log_function(BoundDistribution(frozen.family, values), lax.stop_gradient(x)),
        (frozen.values,),
        (offsets,),
    )
    is_linear = _is_on_boundary(offsets) & (value == -jnp.inf) & (jnp.abs(order - 1) < 0.5)
    change = jnp.where(
        is_linear, log_function(inside, x) - jnp.where(is_linear, inner_value, 0.0), 0.0
    )
    growth = jnp.expm1(change)
    factor = jnp.where(is_linear, BOUNDARY_DISTANCE * (growth - lax.stop_gradient(growth)), 1.0)
    return jnp.where(is_linear, inner_value - jnp.log(BOUNDARY_DISTANCE), value), factor
