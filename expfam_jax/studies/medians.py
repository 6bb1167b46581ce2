"""The exact median of a stream of independent values, from a window of its order statistics.

The final median's rank among the first m of R values has a standard deviation of at most √R/4. A
window of a few √R ranks about the running median therefore holds it, and only the number of values
on each side of that window is needed.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.jaxprs import call_unless_differentiated
from ..backend.trees import Tree
from ..numerics.roots import order_bits
from .moments import Estimate

# In units of √R. The order statistics that are read lie over 7 standard deviations inside.
_WINDOW_WIDTH, _MIN_CAPACITY = 5, 16
# The standard error is read from the distribution-free 95% interval of the median.
_NORMAL_QUANTILE = 1.96


def choose_window_capacity(replications: int) -> int:
    return min(replications, _MIN_CAPACITY + math.ceil(_WINDOW_WIDTH * math.sqrt(replications)))


def get_array_module(array: object) -> ModuleType:
    """An eager study merges its chunks with NumPy, which compiles nothing and sorts faster."""
    return jnp if isinstance(array, jax.Array) else np


def concatenate_trees(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: get_array_module(leaves[0]).concatenate(leaves), *trees)


def _sort_bits(values: Array) -> Array:
    """XLA sorts integers several times faster than floats. A NaN of either sign goes last."""
    bits = jnp.where(jnp.isnan(values), np.nan, values).view(int)
    return order_bits(jax.lax.sort(order_bits(bits), is_stable=False)).view(float)


def _sort_values(values: Array) -> Array:
    if isinstance(values, np.ndarray):
        return np.sort(values)
    return call_unless_differentiated(_sort_bits, jnp.sort, values)


class MedianWindow(NamedTuple):
    """Consecutive order statistics along the last axis of `values`. Zeros summarise no values.

    The counts have a last axis of length 1. A window with values outside it is sorted.
    """

    values: Array
    length: Array  # The entries from this index on are padding, as is any NaN.
    below_count: Array
    above_count: Array

    @classmethod
    def from_values(cls, values: Array) -> MedianWindow:
        zeros = jnp.zeros((*values.shape[:-1], 1), np.int32)
        return cls(values, zeros + values.shape[-1], zeros, zeros)

    def _take_values(self, indices: Array) -> Array:
        """Return NaN for an index outside the window."""
        module, last = get_array_module(self.values), self.values.shape[-1] - 1
        values = module.take_along_axis(self.values, indices.clip(0, last), -1)
        return module.where((indices >= 0) & (indices < self.length), values, np.nan)

    def _count_values(self) -> Array:
        return self.below_count + self.length + self.above_count

    def _get_range(self) -> tuple[Array, Array]:
        """Return the range in which the window has every value."""
        module = get_array_module(self.values)
        first, last = self.values[..., :1], self._take_values(self.length - 1)
        low = module.where(self.below_count > 0, first, -np.inf)
        return low, module.where(self.above_count > 0, last, np.inf)

    def _join_values(self) -> Array:
        """Move the values of a stack of windows to one last axis, with NaN for padding."""
        module = get_array_module(self.values)
        is_used = module.arange(self.values.shape[-1], dtype=np.int32) < self.length
        values = module.moveaxis(module.where(is_used, self.values, np.nan), 0, -2)
        return values.reshape(*values.shape[:-2], -1)

    @classmethod
    def merge_stacks(cls, stacks: Sequence[MedianWindow], capacity: int) -> MedianWindow:
        """Merge windows that lie along first axes, and keep `capacity` values about the median."""
        module = get_array_module(stacks[0].values)

        def count_flags(flags: Array) -> Array:
            return flags.sum(-1, keepdims=True, dtype=np.int32)

        values = _sort_values(module.concatenate([stack._join_values() for stack in stacks], -1))
        summaries = [
            (*stack._get_range(), stack.below_count, stack.above_count) for stack in stacks
        ]
        lows, highs, *counts = concatenate_trees(summaries)
        below, above = (count.sum(0, dtype=np.int32) for count in counts)
        # Ranks are known only in the range that every window covers.
        lower_count, upper_count = (
            count_flags(values < lows.max(0)),
            count_flags(values <= highs.min(0)),
        )
        length = count_flags(~module.isnan(values))
        start = (below + length + above) // 2 - below - capacity // 2
        start = module.maximum(module.minimum(start, upper_count - capacity), lower_count)
        end = module.maximum(module.minimum(start + capacity, upper_count), start)
        indices = start + module.arange(capacity, dtype=np.int32)
        kept = cls(values, end, below, above)._take_values(indices)
        return cls(kept, end - start, below + start, above + length - end)

    def estimate_median(self) -> Estimate:
        """The window must be a result of `merge_stacks`. A rank outside it gives NaN."""
        module, count = get_array_module(self.values), self._count_values()
        lower_middle = (count - 1) // 2
        radius = module.round(_NORMAL_QUANTILE / 2 * module.sqrt(count)).astype(np.int32)
        outer = module.maximum(lower_middle - radius, 0)
        ranks = module.concatenate([lower_middle, count // 2, outer, count - 1 - outer], -1)
        first, second, low, high = module.moveaxis(
            self._take_values(ranks - self.below_count), -1, 0
        )
        # The spacing of order statistics estimates 1/(count · density) at the median.
        scale = module.sqrt(count) / (2 * (count - 1 - 2 * outer))
        stderr = module.where(low == high, 0.0, high - low) * scale[..., 0]
        return Estimate(first / 2 + second / 2, stderr)
