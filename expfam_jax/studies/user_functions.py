"""Tracing a study's simulator and estimators: their precision, and the parts that are constant."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ..backend.fingerprints import has_callback
from ..backend.jaxprs import Jaxpr, evaluate_jaxpr, trace_function
from ..backend.precision import FLOAT32, FLOAT64
from ..backend.trees import Tree, is_traced


class CallerPrecision(NamedTuple):
    """The settings that a user's function was written for."""

    dtype: np.dtype
    has_x64: bool

    def narrow_array(self, array: Array) -> Array:
        if array.dtype == FLOAT64:
            return array.astype(FLOAT32)
        return array.astype(np.int32) if array.dtype == np.int64 and not self.has_x64 else array


class ConstantLeaves(NamedTuple):
    """A pytree without its tracers. A fixed design or a label reaches an estimator as it is."""

    structure: PyTreeDef
    leaves: dict[int, object]

    def insert_tracers(self, tracers: list[Array]) -> Tree:
        remaining, indices = iter(tracers), range(self.structure.num_leaves)
        leaves = [self.leaves[i] if i in self.leaves else next(remaining) for i in indices]
        return jax.tree.unflatten(self.structure, leaves)


def _split_tracers(tree: Tree) -> tuple[list[Array], ConstantLeaves]:
    leaves, structure = jax.tree.flatten(tree)
    constants = {index: leaf for index, leaf in enumerate(leaves) if not is_traced(leaf)}
    return [*filter(is_traced, leaves)], ConstantLeaves(structure, constants)


class TracedCall(NamedTuple):
    """A call of a user's function. `program` takes `captured`, and then the traced arguments."""

    result: Tree
    program: Jaxpr
    captured: list[Array]


def call_user_function(
    function: Callable[..., Tree], args: tuple[Tree, ...], precision: CallerPrecision
) -> TracedCall:
    """Call `function` in float64, or in the caller's precision if it cannot accept that."""
    tracers, constant_args = _split_tracers(args)
    constant_results: list[ConstantLeaves] = []

    def call_flat(*tracers: Array) -> list[Array]:
        results, constants = _split_tracers(function(*constant_args.insert_tracers([*tracers])))
        constant_results.append(constants)
        return results

    def evaluate_program(program: Jaxpr, captured: list[Array], tracers: list[Array]) -> TracedCall:
        result = constant_results[-1].insert_tracers(evaluate_jaxpr(program, captured, tracers))
        return TracedCall(result, program, captured)

    # A function that was written for float32 may fix that dtype, in a loop or a callback.
    try:
        program, captured, _ = trace_function(call_flat, *tracers)
        if precision.dtype is not FLOAT32 or not has_callback(program):
            return evaluate_program(program, captured, tracers)
    except TypeError, ValueError:
        if precision.dtype is not FLOAT32:
            raise
    tracers = [*map(precision.narrow_array, tracers)]
    with jax.enable_x64(precision.has_x64):
        program, captured, _ = trace_function(call_flat, *tracers)
        return evaluate_program(program, captured, tracers)
