"""The one route from a function of single distributions to a compiled function of a batch.

Some fallbacks are rarely needed and slow to compile. An eager call first compiles the program
without them, and recompiles with them if any output is NaN.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import get_batch_shape
from ..backend.branches import defer_fallbacks
from ..backend.chunking import AUTO_CHUNK_SIZE, choose_chunk_size, map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.platforms import get_tuning, prevent_recompute
from ..backend.precision import jit_in_float64
from ..backend.readback import has_nan, is_readable
from ..backend.streaming import can_stream, map_in_one_pass
from ..backend.trees import Tree, fill_nan_unless, is_traced, is_transformed, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution, is_valid
from ..core.inspection import get_series_chunk_size
from ..inputs.validation import check_broadcast
from .boundary import can_lie_on_boundary, differentiate_one_sided
from .cancellation import refine_value

type ElementFunction = Callable[..., Tree]


class _Provisional(NamedTuple):
    """The output of a program that omits fallbacks, which is NaN where one was needed."""

    value: Tree


def trace_with_fallbacks(compute: Callable[[], Tree], defers_fallbacks: bool) -> Tree:
    """Trace the body of a compiled function that `call_with_fallbacks` calls."""
    with defer_fallbacks(defers_fallbacks) as deferred:
        value = compute()
    return _Provisional(value) if deferred else value


def call_with_fallbacks(
    compiled: Callable[..., Tree], can_defer: bool, checked_index: int | None = None
) -> Tree:
    """Call `compiled`, first with its option `defers_fallbacks` set to `can_defer`.

    With `checked_index`, only that output is searched for NaN.
    """
    result = compiled(defers_fallbacks=can_defer)
    if not isinstance(result, _Provisional):
        return result
    leaves = jax.tree.leaves(result if checked_index is None else result.value[checked_index])
    is_complete = all(map(is_readable, leaves)) and not has_nan(*leaves)
    return result.value if is_complete else compiled(defers_fallbacks=False)


def can_defer_fallbacks(dists: Sequence[BoundDistribution], args: Tree) -> bool:
    """Whether this is an eager call, whose program may first be compiled with no fallbacks."""
    # One trace of a numerical A serves every use, so it must have all its branches.
    if any(dist.family.spec.has_numerical_log_partition for dist in dists):
        return False
    return not (is_transformed() and is_traced((dists, args)))


def evaluate_batch(
    function: ElementFunction,
    dists: Sequence[BoundDistribution],
    *x: Tree,
    argument_ndims: tuple[int, ...] | None = None,
    chunk_size: int | None = None,
    one_sided: Callable[[ElementFunction], ElementFunction] = differentiate_one_sided,
    refined: ElementFunction | None = None,
    dtype: np.dtype | None = None,
    **options: Hashable,
) -> Tree:
    """Map `function(*dists, *x, **options)` over the batch. Invalid parameters give NaN.

    `argument_ndims` gives the event ndim of each x, by default that of an observation.
    `one_sided` wraps `function` if a parameter may lie on a boundary.
    `refined` is a slower form of `function`,
    which replaces each result that `function` marks with +∞.
    """
    compiled = functools.partial(
        _evaluate_batch,
        tuple(dists),
        x,
        dtype=dtype,
        function=function,
        x_ndims=argument_ndims,
        chunk_size=chunk_size,
        one_sided=one_sided,
        refined=refined,
        options=tuple(options.items()),
    )
    return call_with_fallbacks(compiled, can_defer_fallbacks(dists, x))


@jit_in_float64
def _evaluate_batch(
    dists: Sequence[BoundDistribution],
    x: Sequence[Tree],
    *,
    function: ElementFunction,
    x_ndims: tuple[int, ...] | None,
    chunk_size: int | None,
    one_sided: Callable[[ElementFunction], ElementFunction],
    refined: ElementFunction | None,
    options: tuple[tuple[str, Hashable], ...],
    defers_fallbacks: bool,
) -> Tree:
    family = dists[0].family
    x_ndims = x_ndims or (len(family.event_shape),) * len(jax.tree.leaves(x))
    ndims = [*get_event_ndims(dists), *x_ndims]
    check_broadcast((dists, x), ndims, "the parameters and x")
    if (limit := get_series_chunk_size(family)) and chunk_size in (None, AUTO_CHUNK_SIZE):
        count = max(math.prod(get_batch_shape(dist, get_event_ndims(dist))) for dist in dists)
        chunk_size = limit if count > limit else chunk_size
    chunk_size = chunk_size or (None if x else AUTO_CHUNK_SIZE)

    def evaluate_element(
        function: ElementFunction, dists: Sequence[BoundDistribution], x: Sequence[Array]
    ) -> Tree:
        function = functools.partial(function, **dict(options))
        valid = functools.reduce(jnp.logical_and, map(is_valid, dists))
        valid = prevent_recompute(valid) if family.event_size else valid
        x = [value.astype(float) for value in x]
        compute = one_sided(function) if any(map(can_lie_on_boundary, dists)) else function
        return fill_nan_unless(valid, compute(*stop_gradient_unless(valid, (*dists, *x))))

    def map_batch(function: ElementFunction, args: Tree) -> Tree:
        traced = jax.jit(functools.partial(evaluate_element, function))
        if not x and can_stream(traced, args, ndims):
            return map_in_one_pass(traced, args, ndims)
        size = choose_chunk_size(traced, args, ndims, chunk_size)
        return map_in_chunks(traced, args, ndims, size)

    def compute_outputs() -> Tree:
        if refined is None:
            return map_batch(function, (dists, x))
        if get_tuning().fuses_elementwise_fallbacks and not (
            defers_fallbacks or family.event_shape
        ):
            return map_batch(refined, (dists, x))
        # The fallback covers the whole batch, so the first pass stays one loop with one output.
        value = map_batch(function, (dists, x))
        marked, args = jax.lax.stop_gradient((value, (dists, x)))
        return refine_value(value, marked == jnp.inf, lambda: map_batch(refined, args))

    return trace_with_fallbacks(compute_outputs, defers_fallbacks)
