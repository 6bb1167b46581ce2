"""Mixtures of censored and truncated rows.

A window applies to the whole mixture, and so couples its components. EM separates them again by
imputing the observations that fell outside the window (Dempster, Laird and Rubin, 1977).
"""

import dataclasses
from typing import Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Vectors
from ...backend.placement import AnyArray, get_array_module
from ...backend.trees import Tree, pytree
from ...data.censoring import impute_value
from ...data.statistics import bind_widest_support, classify_observation
from ...derived.censoring import CensoredValue, LowerBound, OneBound, TwoBounds
from ...domains.symmetries import Values
from ...numerics.special import logsumexp
from .emissions import ShapeEmission
from .states import IndependentStates, StatePosterior, StateStatistics


@pytree
class CensoredEmission(ShapeEmission):
    """`x` is a `CensoredValue` with no window. The scores are its log-likelihoods."""

    @override
    def detect_clamping(self, values: Values, counts: Array, dtype: np.dtype) -> None:
        """An interval does not underflow."""

    @override
    def detect_overflow(self, weights: Array) -> None:
        """An interval does not overflow."""

    @override
    def check_row(self, x: Tree, mask: Array | None) -> tuple[Tree, Array]:
        return x, classify_observation(self.family, x)[1]

    @override
    def mark_kept_rows(self, is_valid: Array, is_observed: Array | bool, weights: Array) -> Array:
        # The rows that describe a window have no weight.
        return is_valid & is_observed

    @override
    def impute_row(self, x: Tree) -> Array:
        return impute_value(bind_widest_support(self.family), x)[0]


def split_window(x: CensoredValue, has_point_masses: bool) -> tuple[CensoredValue, CensoredValue]:
    """The interval of `x` within its window, and that window, as values with no window."""
    bounds, window, module = x.bounds, x.window, get_array_module(*jax.tree.leaves(x))
    assert window is not None
    low, high = module.maximum(bounds.low, window.low), module.minimum(bounds.high, window.high)
    if not has_point_masses:
        # An interval that only touches its window is not an exact value.
        low = module.where((low == high) & (bounds.low != bounds.high), np.nan, low)
    if (side := x.open_side) is not None:
        side = side * module.where(side < 0, low == bounds.low, high == bounds.high)
    kind = LowerBound if type(bounds) is type(window) is LowerBound else TwoBounds
    return CensoredValue(kind(low, high), None, side), CensoredValue(window)


@pytree
class TruncatedStates(IndependentStates):
    """Each observation has four rows: its interval, its window, and the ranges below and above."""

    has_mass: Vectors  # False for a range that is outside the support.

    @property
    @override
    def row_group_size(self) -> int:
        return 4

    @override
    def exclude_rows(self, is_valid: Array) -> Self:
        return dataclasses.replace(self, has_mass=is_valid)

    @override
    def compute_posterior(self, point: Array, scores: Array, weights: Array) -> StatePosterior:
        weights = weights[:: self.row_group_size]
        joint = (jax.nn.log_softmax(point)[:, None] + scores).reshape(len(point), len(weights), -1)
        has_mass = self.has_mass.reshape(len(weights), -1)
        is_finite = jnp.isfinite(joint[..., :2].max(0)).all(-1, keepdims=True)
        joint = jnp.where((weights[:, None] > 0) | is_finite, joint, 0.0)
        value, window = (logsumexp(joint[..., index].T) for index in range(2))
        log_totals = jnp.stack([value, jnp.full_like(value, jnp.inf), window, window], -1)
        shares = jnp.where(has_mass, jnp.exp(joint - log_totals), 0.0)
        responsibilities = (weights[:, None] * shares).reshape(len(point), -1)
        statistics = StateStatistics(responsibilities.sum(1))
        return StatePosterior(weights @ (value - window), responsibilities, statistics)

    @override
    def compute_log_likelihood(self, point: Array, row_scores: Array, weights: Array) -> Array:
        return self.compute_posterior(point, row_scores.T, weights).log_likelihood


def expand_windows(
    x: CensoredValue, weights: AnyArray, has_point_masses: bool
) -> tuple[CensoredValue, Tree, TruncatedStates]:
    """The rows and weights that `TruncatedStates` takes, along the last axis."""
    value, window = split_window(x, has_point_masses)
    module, ends = get_array_module(*jax.tree.leaves(x), weights), window.bounds

    def interleave_rows(*arrays: AnyArray | float) -> Array:
        stack = module.stack(module.broadcast_arrays(*arrays), -1)
        return stack.reshape(*stack.shape[:-2], -1)

    kind = OneBound if isinstance(value.bounds, LowerBound) else TwoBounds
    infinity = module.full_like(ends.low, np.inf)
    bounds = kind(
        interleave_rows(value.bounds.low, ends.low, -infinity, ends.high),
        interleave_rows(value.bounds.high, ends.high, ends.low, infinity),
    )
    zeros, side = module.zeros_like(ends.low), None
    if has_point_masses:
        own_side = zeros if value.open_side is None else value.open_side
        side = interleave_rows(own_side, zeros, zeros + 1, zeros - 1)
    weights = interleave_rows(weights, *[module.zeros_like(weights)] * 3)
    has_mass = module.ones(weights.shape[-1], bool)
    return CensoredValue(bounds, None, side), weights, TruncatedStates(has_mass)
