"""Broyden's method, for estimating equations that are not the gradient of any objective.

It solves P(x) F(x) = 0, where P is an approximate inverse of the Jacobian of F, so it starts as
Fisher scoring and needs no derivative of F. Every step descends along F, which excludes the roots
that would be maxima of an objective.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import select_tree
from .newton import Outcome

# Step sizes are in the units of `Equations.unit`.
_MAX_RADIUS = 2.0
_STEP_TOLERANCE = 1e-10
# A step below this size that is no shorter than the previous one is rounding error.
_MAX_NOISE = 1e-6
# The trust radius shrinks by this factor after a point at which the equations are undefined.
_BACKTRACKING_FACTOR = 4.0


class Equations(NamedTuple):
    """A system of k equations at one point.

    Attributes:
        residual: F, of shape (k,).
        preconditioner: P, which is positive semidefinite. A coordinate with a zero row is fixed.
        unit: the distance in each coordinate over which F is roughly linear.
    """

    residual: Array
    preconditioner: Array
    unit: Array

    def compute_direction(self) -> Array:
        return jnp.sum(self.preconditioner * self.residual, -1)


class RootSearch(NamedTuple):
    """The state of the search, whose estimate is `point + step`."""

    point: Array
    step: Array
    equations: Equations  # At `point`.
    inverse_jacobian: Array  # Of P F.
    radius: Array
    size: Array  # Of the last step, before the trust radius limited it.
    displacement: Array  # The sum of the steps, each in the units at its start.
    step_count: Array
    outcome: Array


def _measure_step(step: Array, unit: Array) -> Array:
    return jnp.max(jnp.abs(step) / unit)


def _update_inverse(inverse: Array, step: Array, change: Array, unit: Array) -> Array:
    """Broyden's rank-one update, or the identity if the secant has no positive slope."""
    image, dual = jnp.sum(inverse * change, -1), step / unit**2
    slope = jnp.sum(dual * image)
    update = jnp.outer(step - image, jnp.sum(dual[:, None] * inverse, 0)) / slope
    return jnp.where(slope > 0, inverse + update, jnp.eye(len(step)))


def _accept_point(old: RootSearch, equations: Equations, max_distance: Array) -> RootSearch:
    direction, residual, unit = equations.compute_direction(), equations.residual, equations.unit
    change = direction - old.equations.compute_direction()
    inverse = _update_inverse(old.inverse_jacobian, old.step, change, unit)
    step = -jnp.sum(inverse * direction, -1)
    is_descent = jnp.sum(step * residual) < 0
    step, inverse = select_tree(is_descent, (step, inverse), (-direction, jnp.eye(len(step))))

    last_length = _measure_step(old.step, old.equations.unit)
    has_overshot = jnp.sum(old.step * (residual + old.equations.residual)) > 0
    has_overshot &= jnp.sum(old.step * residual) > 0
    radius = jnp.where(has_overshot, last_length / 2, jnp.minimum(2 * old.radius, _MAX_RADIUS))
    length = _measure_step(step, unit)
    size = jnp.maximum(length, _measure_step(direction, unit))
    displacement = old.displacement + old.step / old.equations.unit
    has_converged = (size <= _STEP_TOLERANCE) | ((size <= _MAX_NOISE) & (size >= old.size))
    outcome = jnp.where(has_converged, Outcome.MINIMUM, Outcome.RUNNING)
    outcome = jnp.where(jnp.abs(displacement).max() > max_distance, Outcome.UNBOUNDED, outcome)
    step *= jnp.where(length > radius, radius / length, 1.0)
    fields = equations, inverse, radius, size, displacement, old.step_count
    return RootSearch(old.point + old.step, step, *fields, outcome.astype(jnp.int32))


def _reject_point(old: RootSearch) -> RootSearch:
    step = old.step / _BACKTRACKING_FACTOR
    radius = _measure_step(step, old.equations.unit)
    outcome = jnp.where(radius > _STEP_TOLERANCE, Outcome.RUNNING, Outcome.NOT_CONVERGED)
    return old._replace(step=step, radius=radius, outcome=outcome.astype(jnp.int32))


def solve_equations(
    evaluate: Callable[[Array], Equations], start: Array, max_steps: int, max_distance: Array
) -> RootSearch:
    """Search for a root. The result has no derivative.

    The outcome is `MINIMUM` at a root, `UNBOUNDED` once a coordinate has moved by `max_distance`
    units, and otherwise `NOT_CONVERGED`. A point at which `evaluate` is not finite is rejected.
    """

    def advance_search(old: RootSearch) -> RootSearch:
        equations = evaluate(old.point + old.step)
        is_defined = jnp.isfinite(equations.compute_direction() / equations.unit).all()
        new = select_tree(
            is_defined, _accept_point(old, equations, max_distance), _reject_point(old)
        )
        is_exhausted = (new.outcome == Outcome.RUNNING) & (old.step_count + 1 >= max_steps)
        outcome = jnp.where(is_exhausted, Outcome.NOT_CONVERGED, new.outcome).astype(jnp.int32)
        return new._replace(step_count=old.step_count + 1, outcome=outcome)

    zeros, identity = jnp.zeros_like(start), jnp.eye(len(start))
    initial = RootSearch(
        point=start,
        step=zeros,
        equations=Equations(zeros, identity, zeros + 1),
        inverse_jacobian=identity,
        radius=jnp.full((), _MAX_RADIUS, float),
        size=jnp.full((), jnp.inf, float),
        displacement=zeros,
        step_count=jnp.int32(0),
        outcome=jnp.int32(Outcome.RUNNING),
    )
    return lax.while_loop(lambda state: state.outcome == Outcome.RUNNING, advance_search, initial)
