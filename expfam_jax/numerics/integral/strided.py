"""Sums over evenly spaced nodes, where the caller knows which terms matter."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.trees import Tree
from ..elementary import LOG_ZERO
from ..quadrature import LogDensity
from . import totals

_BLOCK = np.arange(8.0)


class _SumState(NamedTuple):
    term_count: Array | float
    shift: Array | float
    sums: Tree  # In units of exp(shift).


def sum_strided(
    log_term: LogDensity, first: Array | float, stride: Array | float, count: Array
) -> Array:
    """log(stride · Σ exp log_term(first + k · stride)) over at least `count` terms from k = 0.

    Derivatives are in the arrays that `log_term` closes over. Under `vmap`, every element takes
    the largest `count`, so later terms must be finite and negligible. If `first` and `stride` are
    not batched, then the work that depends only on the node is done once for the batch.
    """
    pure, captured = totals.convert_integrand(lambda j: totals.Term(log_term(j), jnp.zeros(())))

    def sum_blocks(summand: totals.Summand, parameters: Tree, fixed: Tree) -> Tree:
        first, stride, count = fixed

        def add_block(old: _SumState) -> _SumState:
            nodes = first + stride * (old.term_count + _BLOCK)
            logs = jax.vmap(functools.partial(pure, parameters))(nodes).log_value
            shift = jnp.maximum(old.shift, logs.max())
            terms = summand(parameters, nodes, stride * jnp.exp(logs - shift), None)
            sums = jax.tree.map(lambda a, b: jnp.exp(old.shift - shift) * a + b, old.sums, terms)
            return _SumState(old.term_count + len(_BLOCK), shift, sums)

        state = _SumState(0.0, LOG_ZERO, totals.create_zero_sums(summand, parameters, _BLOCK))
        state = lax.while_loop(lambda state: unvmap_any(state.term_count < count), add_block, state)
        return state.sums, state.shift

    summand, fixed = totals.create_summand(pure), (first, stride, count)
    sums, shift = totals.run_differentiable_loop(sum_blocks, summand, captured, fixed)
    return jnp.where(shift < jnp.inf, totals.finalize_total(0.0, shift, sums).log_value, shift)
