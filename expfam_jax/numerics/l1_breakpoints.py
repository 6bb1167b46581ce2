"""Newton steps for a smooth function plus an L1 penalty, which end exactly on its breakpoints."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .linalg import get_diagonal, restrict_to_free

# The Hessian's diagonal is raised by this fraction, and to at least this value, so that a singular
# Hessian still gives a descent direction.
_RIDGE, _MIN_DIAGONAL = 1e-11, 1e-100
# The relative rounding errors allowed in a breakpoint's position and in the optimality condition.
_POSITION_TOLERANCE, _GRADIENT_TOLERANCE = 1e-15, 1e-10
# The fractions of a step that are tried if it crosses a breakpoint.
_STEP_LENGTHS = (1.0, 0.5, 0.1)
# A step takes at most this many rounds, and one more for each coordinate.
_MIN_ROUND_LIMIT = 100


class L1Breakpoints(NamedTuple):
    """The penalty Σ strength · |x − position|. A coordinate with no penalty has strength 0."""

    position: Array
    strength: Array

    def find_active_set(self, point: Array) -> Array:
        """A mask of the coordinates of `point` that lie on their breakpoints."""
        distance = jnp.abs(point - self.position)
        return (self.strength > 0) & (distance <= _POSITION_TOLERANCE * jnp.abs(self.position))


class _State(NamedTuple):
    x: Array  # The point minus the breakpoints' positions.
    signs: Array  # The side of its breakpoint on which each coordinate may move; 0 if it is held.
    face_minimum: Array  # The model's value at the last minimum for fixed `signs`.
    round_count: int
    is_running: Array | bool


def compute_l1_step(
    hessian: Array, gradient: Array, point: Array, breakpoints: L1Breakpoints, free: Array
) -> tuple[Array, Array]:
    """The step to the minimum of the penalised quadratic model, and the change in its linear part.

    On a breakpoint, `gradient` is the mean of the one-sided gradients. This is an active-set method
    that changes many signs in a round. Each round is one linear solve, so correlated coordinates
    do not slow it, and correct signs at `point` end it after one round.
    """
    start, strength = point - breakpoints.position, jnp.where(free, breakpoints.strength, 0.0)
    smooth = jnp.where(free, gradient - strength * jnp.sign(start), 0.0)
    diagonal = jnp.where(free, get_diagonal(hessian), 1.0)
    diagonal = jnp.maximum(diagonal * (1 + _RIDGE), _MIN_DIAGONAL)
    hessian = jnp.where(jnp.eye(len(start), dtype=bool), diagonal, restrict_to_free(hessian, free))

    def evaluate_linear_part(x: Array) -> Array:
        return (x - start) @ smooth + (jnp.abs(x) - jnp.abs(start)) @ strength

    def release_coordinates(signs: Array, gradient: Array) -> Array:
        is_violated = (strength > 0) & (jnp.abs(gradient) > strength * (1 + _GRADIENT_TOLERANCE))
        return jnp.where((signs == 0) & is_violated, -jnp.sign(gradient), signs)

    def run_round(old: _State) -> _State:
        x, signs = old.x, old.signs
        is_moving = (signs != 0) | (strength == 0)
        factor = lax.linalg.cholesky(restrict_to_free(hessian, is_moving), symmetrize_input=False)
        target = -(smooth + hessian @ (x - start) + strength * signs)
        step = cho_solve((factor, True), jnp.where(is_moving, target, 0.0))
        # The step length at which each coordinate reaches its breakpoint.
        limits = jnp.where(signs * (x + step) < 0, -x / step, jnp.inf)
        # Beyond the first breakpoint, each coordinate stops at the one that it reaches.
        lengths = jnp.append(jnp.array(_STEP_LENGTHS), 0.0)
        lengths = jnp.maximum(lengths, jnp.minimum(limits.min(), 1.0))
        trials = jnp.where(limits <= lengths[:, None], 0.0, x + lengths[:, None] * step)
        products = (trials - start) @ hessian
        values = evaluate_linear_part(trials) + (products * (trials - start)).sum(1) / 2
        best = jnp.argmin(values)
        is_face_minimum = limits.min() > 1
        released = release_coordinates(signs, smooth + products[best])
        # Without a decrease, only rounding error released the last coordinates.
        is_improvable = (released != signs).any() & (values[best] < old.face_minimum)
        return _State(
            trials[best],
            jnp.where(is_face_minimum, released, jnp.where(limits <= lengths[best], 0.0, signs)),
            jnp.where(is_face_minimum, values[best], old.face_minimum),
            old.round_count + 1,
            ~is_face_minimum | is_improvable,
        )

    signs = release_coordinates(jnp.where(strength > 0, jnp.sign(start), 0.0), smooth)
    max_round_count = _MIN_ROUND_LIMIT + len(start)
    state = lax.while_loop(
        lambda state: state.is_running & (state.round_count < max_round_count),
        run_round,
        _State(start, signs, jnp.full((), jnp.inf), 0, True),
    )
    x = jnp.where(free, state.x, start)
    return x - start, evaluate_linear_part(x)
