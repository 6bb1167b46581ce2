"""Adjustment of p-values for the number of tests."""

import math
from collections.abc import Sequence
from types import ModuleType

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from ...backend.precision import jit_in_float64
from ...backend.readback import is_readable, read_reduction
from ...inputs.conversion import DataLike, as_numbers


@jit_in_float64
def compute_adjusted_pvalues(pvalues: Array, *, axes: tuple[int, ...]) -> Array:
    """The tests along `axes` are adjusted together. An entry outside [0, 1] counts as NaN."""
    last_axes = range(-len(axes), 0)
    moved = jnp.moveaxis(pvalues.astype(float), axes, last_axes)
    batch_ndim = moved.ndim - len(axes)
    rows = moved.reshape(*moved.shape[:batch_ndim], math.prod(moved.shape[batch_ndim:]))
    is_tested = (rows >= 0) & (rows <= 1)
    # Any value above 1 sorts after the tests, and is never the minimum.
    keys = jnp.where(is_tested, rows, 2.0)
    order, test_count = jnp.argsort(keys), is_tested.sum(-1, keepdims=True)
    ordered, ranks = jnp.take_along_axis(keys, order, -1), 1 + jnp.arange(rows.shape[-1])
    scaled = jnp.where(ranks <= test_count, ordered * test_count / ranks, ordered)
    minima = lax.cummin(scaled, axis=batch_ndim, reverse=True)
    adjusted = jnp.put_along_axis(keys, order, minima, -1, inplace=False)
    adjusted = jnp.where(is_tested, adjusted, jnp.nan)
    return jnp.moveaxis(adjusted.reshape(moved.shape), last_axes, axes)


def _has_invalid_pvalue(module: ModuleType, pvalues: Array) -> Array:
    return module.any((pvalues < 0) | (pvalues > 1))


def adjust_pvalues(pvalues: DataLike, axis: int | Sequence[int] | None = None) -> Array:
    """Adjust p-values for multiple testing, by the method of Benjamini and Hochberg.

    Rejecting the tests whose adjusted p-value is at most q keeps the expected fraction of false
    discoveries at or below q, if the tests are independent or positively dependent.

    >>> import expfam_jax as ef
    >>> print(ef.adjust_pvalues([0.01, 0.04, float("nan"), 0.03, 0.5]).round(4))
    [0.04   0.0533    nan 0.0533 0.5   ]

    Args:
        pvalues: an array of any shape, such as the `pvalue` of a batch of `ef.Test`. A NaN does
            not count as a test.
        axis: the axis or axes along which the tests are adjusted together. By default, all.

    Returns:
        An array of the shape of `pvalues`, with NaN where that has NaN.

    Raises:
        ValueError: if a p-value is outside [0, 1]. Under a JAX transformation it counts as NaN.
    """
    values = as_numbers(pvalues, "pvalues")
    values = jnp.asarray(values) if isinstance(values, float | int) else values
    if is_readable(values) and read_reduction(_has_invalid_pvalue, values):
        raise ValueError("pvalues must be between 0 and 1, or NaN for a missing test.")
    axes = normalize_axis_tuple(range(values.ndim) if axis is None else axis, values.ndim, "axis")
    return compute_adjusted_pvalues(values, axes=axes)
