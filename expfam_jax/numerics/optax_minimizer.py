"""Minimisation with an optax optimiser."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
lazy import optax

from ..backend.jaxprs import convert_closure
from ..backend.trees import Tree, concatenate_leaves, select_tree
from .elementary import TINY
from .hessian_solvers import MAX_DENSE_SIZE
from .linalg import restrict_to_free

_STEPS_PER_ROUND = 1000
# In whitened coordinates a gradient this small leaves only rounding in the objective.
_GRADIENT_TOLERANCE = 1e-7
# Added to the eigenvalues of the scaled Hessian, so that a singular one still gives a basis.
_RIDGE = 1e-12


class _Trial(NamedTuple):
    offset: Array  # From the start of the round, in whitened coordinates.
    value: Array
    gradient_norm: Array


class _Step(NamedTuple):
    offset: Array
    previous_offset: Array
    optimizer_state: Tree
    best: _Trial
    step_count: Array | int


class _Round(NamedTuple):
    point: Array
    is_done: Array | bool
    step_count: Array | int


def minimize_with_optax(
    objective: Callable[[Tree], Array],
    start: Tree,
    free: Tree,
    optimizer: optax.GradientTransformation,
    max_steps: int,
) -> Tree:
    """The best point that `optimizer` finds.

    It runs in rounds, each in coordinates whitened by the Hessian at the round's start, so that a
    learning rate has the same effect in any units.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    pure, captured = convert_closure(objective, start)
    captured, start = lax.stop_gradient((captured, start))
    (origin, unravel), mask = ravel_pytree(start), concatenate_leaves(free)

    def evaluate_point(point: Array) -> Array:
        return pure(captured, unravel(point))

    def run_round(outer: _Round) -> _Round:
        unwhiten = _build_whitening(evaluate_point, outer.point, mask)

        def evaluate_offset(offset: Array) -> Array:
            return evaluate_point(outer.point + unwhiten(offset))

        def take_step(old: _Step) -> _Step:
            offset, previous, state, best, step_count = old
            value, gradient = jax.value_and_grad(evaluate_offset)(offset)
            norm = jnp.linalg.norm(gradient)
            is_valid = jnp.isfinite(value + norm)
            is_better = is_valid & ((value < best.value) | (norm < _GRADIENT_TOLERANCE))
            best = select_tree(is_better, _Trial(offset, value, norm), best)
            update, new_state = optimizer.update(
                gradient, state, offset, value=value, grad=gradient, value_fn=evaluate_offset
            )
            backtracked = (offset + previous) / 2, previous, state
            following = select_tree(is_valid, (offset + update, offset, new_state), backtracked)
            return _Step._make([*following, best, step_count + 1])

        def is_running(step: _Step) -> Array:
            limit = jnp.minimum(outer.step_count + _STEPS_PER_ROUND, max_steps)
            return (step.best.gradient_norm > _GRADIENT_TOLERANCE) & (step.step_count < limit)

        zero, inf = jnp.zeros_like(outer.point), jnp.asarray(jnp.inf, float)
        step = _Step(zero, zero, optimizer.init(zero), _Trial(zero, inf, inf), outer.step_count)
        step = lax.while_loop(is_running, take_step, step)
        # Only a round that stops at its first step has measured the gradient in the right metric.
        is_done = (step.step_count == outer.step_count + 1) | (step.best.value == jnp.inf)
        return _Round(outer.point + unwhiten(step.best.offset), is_done, step.step_count)

    initial = _Round(origin, False, 0)
    final = lax.while_loop(lambda r: ~r.is_done & (r.step_count < max_steps), run_round, initial)
    return unravel(final.point)


def _build_whitening(
    objective: Callable[[Array], Array], point: Array, free: Array
) -> Callable[[Array], Array]:
    """The map from whitened coordinates to an offset from `point`."""
    if len(point) > MAX_DENSE_SIZE:
        return lambda v: jnp.where(free, v, 0.0)
    hessian = restrict_to_free(jax.hessian(objective)(point), free)
    unit = lax.rsqrt(jnp.abs(jnp.diag(hessian)) + TINY)
    values, vectors = jnp.linalg.eigh(hessian * jnp.outer(unit, unit))
    basis = (free * unit)[:, None] * vectors * lax.rsqrt(jnp.abs(values) + _RIDGE)
    return lambda v: jnp.nan_to_num(basis) @ v
