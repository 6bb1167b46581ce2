"""The folds of a cross-validation, and the mean of their held-out deviances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Scalars, Vectors
from ...backend.trees import Tree
from ...estimation.uncertainty import compute_safe_sqrt
from ...solver.status import Status, is_usable_status


class GivenFolds(NamedTuple):
    codes: Vectors  # The fold of each row.

    def assign_rows(self, weights: Array) -> Array:
        return self.codes


class ShuffledFolds(NamedTuple):
    """Each run of `fold_count` included rows has one row of every fold, in a random order.

    The folds are then equal in size, and each spans any order in which the rows were sorted.
    """

    codes: Vectors  # The fold of the first included row, of the second, and so on.

    def assign_rows(self, weights: Array) -> Array:
        return self.codes[jnp.cumsum(weights > 0) - 1]


type Folds = GivenFolds | ShuffledFolds


def shuffle_folds(key: Array | None, row_count: int, fold_count: int) -> ShuffledFolds:
    """Without a `key`, the order is the same at every call."""
    runs: Tree = np.tile(np.arange(fold_count, dtype=np.int32), (-(-row_count // fold_count), 1))
    if key is None:
        runs = np.random.default_rng(0).permuted(runs, axis=1)
    else:
        runs = jax.random.permutation(key, runs, axis=1, independent=True)
    return ShuffledFolds(runs.ravel()[:row_count])


class CrossValidation(NamedTuple):
    mean: Vectors  # The held-out deviance of one observation, at each scale.
    stderr: Vectors
    best_index: Scalars
    one_stderr_index: Scalars
    status: Vectors  # The highest code among the folds, where one of them has no fit.


def pool_folds(scales: Array, deviances: Array, weights: Array, status: Array) -> CrossValidation:
    """The arrays other than `scales` have a first axis of folds.

    A fold that has no fit at any scale is omitted, as when it holds every success.
    """
    is_solved = is_usable_status(status)
    is_used = (weights > 0) & is_solved.any(1)
    weights = jnp.where(is_used, weights, 0.0)
    is_complete = (is_solved | ~is_used[:, None]).all(0) & is_used.any()
    # A held-out row whose mean is out of range has a deviance of NaN, and no likelihood.
    is_finite = (jnp.isfinite(deviances) | ~is_used[:, None]).all(0) & is_complete
    deviances = jnp.where(is_used[:, None] & is_finite, deviances, 0.0)
    total = jnp.where(is_used.any(), weights.sum(), 1.0)
    mean = deviances.sum(0) / total
    squares = weights @ (deviances / jnp.where(is_used, weights, 1.0)[:, None] - mean) ** 2
    stderr = compute_safe_sqrt(squares / total / jnp.maximum(is_used.sum() - 1, 1))
    scores = jnp.where(is_finite, mean, jnp.inf)

    def find_smallest_scale(limit: Array) -> Array:
        return jnp.argmin(jnp.where(scores <= limit, scales, jnp.inf)).astype(jnp.int32)

    best_index = find_smallest_scale(scores.min())
    return CrossValidation(
        jnp.where(is_complete, scores, jnp.nan),
        jnp.where(is_finite & (is_used.sum() > 1), stderr, jnp.nan),
        best_index,
        find_smallest_scale(scores.min() + stderr[best_index]),
        jnp.where(is_complete, Status.CONVERGED.value, status.max(0)),
    )
