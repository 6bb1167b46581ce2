"""The search for a valid starting point by trial, where a function's domain is unknown."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.trees import Tree, select_tree
from .hessian_solvers import count_entries

_MAX_CANDIDATE_COUNT = 256
# The first candidate is this close to zero. The others have these magnitudes.
_NEAR_ZERO, _MAGNITUDES = 1e-12, (1, 0.1, 10, 1e3, 1e-3, 1e6)


def is_square(leaf: Array) -> bool:
    return leaf.ndim == 2 and leaf.shape[0] == leaf.shape[1]


def generate_irregular_values(size: int) -> np.ndarray:
    """Distinct numbers near 1, since `maximum` and `abs` have no Hessian at ties and zeros."""
    return 1 + 0.25 * ((np.arange(size) + 1) * 0.6180339887 % 1)


def _list_sign_patterns(leaf: Array) -> list[np.ndarray]:
    if is_square(leaf):
        return [sign * np.eye(len(leaf)).ravel() for sign in (-1, 1)]
    if leaf.size <= 4:
        return [np.array(signs) for signs in itertools.product((1, -1), repeat=leaf.size)]
    ones, is_last = np.ones(leaf.size), np.arange(leaf.size) == leaf.size - 1
    return [ones, -ones, -1.0 * is_last, *(s * np.where(is_last, -1, 1) for s in (1, -1))]


def generate_candidates(like: Tree) -> Array:
    """Flattened points to try: one near zero, then sign patterns at several magnitudes."""
    size = count_entries(like)
    choices = itertools.product(*map(_list_sign_patterns, jax.tree.leaves(like)))
    signs = [*map(np.concatenate, itertools.islice(choices, _MAX_CANDIDATE_COUNT // 4))]
    rows = [magnitude * row for magnitude in _MAGNITUDES for row in signs][:_MAX_CANDIDATE_COUNT]
    table = np.array([np.full(size, _NEAR_ZERO), *rows])
    return jnp.asarray(table * generate_irregular_values(size))


class _Search(NamedTuple):
    next_index: Array | int
    score: Array  # Whether the last row was valid, or the least objective so far.
    result: Tree


def find_first_valid(
    evaluate: Callable[[Array], tuple[Array, Tree]], table: Array, first_index: Array | int
) -> tuple[Array, Tree]:
    """The first row of `table` that `evaluate` marks valid, or NaN, and its second result there."""

    def try_row(old: _Search) -> _Search:
        return _Search(old.next_index + 1, *evaluate(table[old.next_index]))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, table[0]))
    next_index, is_valid, result = lax.while_loop(
        lambda s: ~s.score & (s.next_index < len(table)), try_row, _Search(first_index, *zeros)
    )
    return lax.stop_gradient((jnp.where(is_valid, table[next_index - 1], jnp.nan), result))


def select_best_start(objective: Callable[[Tree], Array], guesses: list[Tree]) -> Tree:
    """The guess with the least `objective`, or the first valid candidate if no guess is valid."""
    unravel = ravel_pytree(guesses[0])[1]
    rows = jnp.stack([ravel_pytree(guess)[0] for guess in guesses])
    table = generate_candidates(guesses[0])

    def try_row(old: _Search) -> _Search:
        i, least, best = old
        row = jnp.where(i < len(rows), rows[i], table[jnp.maximum(i - len(rows), 0)])
        value = objective(unravel(row))
        is_better = jnp.isfinite(value) & (value < least)
        return _Search(i + 1, *select_tree(is_better, (value, row), (least, best)))

    def is_running(search: _Search) -> Array:
        i, least, _ = search
        return (i < len(rows)) | ((least == jnp.inf) & (i < len(rows) + len(table)))

    initial = _Search(0, jnp.asarray(jnp.inf, float), rows[0])
    return unravel(lax.while_loop(is_running, try_row, initial).result)
