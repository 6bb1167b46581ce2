"""Further starts for an endpoint's search, where the objective may have several ridges."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...backend.reductions import compute_dot
from ...backend.trees import add_scaled
from ..hessian_solvers import Vector
from .expansions import multiply_blocks
from .model import Optimum

# The range of a start's distance from the endpoint, in standard errors. Most nearer starts return
# to the same ridge.
_DISTANCE_RANGE = 10.0, 40.0
_RESTART_COUNT = 32
# Until some search finds a second ridge, an endpoint's count times the squared number of
# coordinates is at most the first of these, unless that leaves fewer restarts than the second.
_MAX_TRIAL_WORK, _MIN_TRIAL_COUNT = 2**13, 4


class Restarts(NamedTuple):
    """Pseudorandom steps, in opposite pairs, that are isotropic in the optimum's Hessian."""

    optimum: Optimum
    steps: Array  # One flattened step in each row.
    step_count: Array  # The number of rows to use.
    first_index: Array | int = 0

    @property
    def trial_count(self) -> int:
        """The number of restarts for each endpoint, while only one ridge is known."""
        count = _MAX_TRIAL_WORK // self.steps.shape[1] ** 2 // 2 * 2
        return min(max(count, _MIN_TRIAL_COUNT), _RESTART_COUNT)

    def select_trial(self, end_index: Array, is_complete: Array) -> Restarts:
        """Only `trial_count` steps unless `is_complete`. Each endpoint tries different ones."""
        trial_count = jnp.minimum(self.step_count, self.trial_count)
        return self._replace(
            step_count=jnp.where(is_complete, self.step_count, trial_count),
            first_index=end_index * self.trial_count,
        )

    def compute_step(self, index: Array, wald_direction: Vector) -> Vector:
        """Step `index`, less its part along the unit `wald_direction`, so that it keeps g."""
        step = ravel_pytree(self.optimum.point)[1](
            self.steps[(self.first_index + index) % len(self.steps)]
        )
        part = compute_dot(step, multiply_blocks(self.optimum.hessian, wald_direction))
        return add_scaled(step, -part, wald_direction)


def plan_restarts(optimum: Optimum, is_needed: Array | bool) -> Restarts | None:
    """None if it is known, while tracing, that there are no restarts."""
    size = sum(block.size for block in optimum.point)
    if is_needed is False or size == 1:
        return None
    pair_count = _RESTART_COUNT // 2
    noise = np.random.default_rng(0).normal(size=(pair_count, size))
    noise *= (np.geomspace(*_DISTANCE_RANGE, pair_count) / np.linalg.norm(noise, axis=1))[:, None]
    optimum = lax.stop_gradient(optimum)
    standard_steps = np.stack([noise, -noise], 1).reshape(-1, size)
    steps = jnp.matmul(standard_steps, optimum.compute_whitening()[1])
    return Restarts(optimum, steps, jnp.where(is_needed, len(steps), 0))
