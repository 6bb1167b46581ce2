"""A scan of many small recursions side by side on a CPU, with one of them in each SIMD lane."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .elementwise_kernel import kernel_p
from .jaxprs import Jaxpr, Literal, list_variables
from .trees import Tree
from .unrolling import unroll_program

type Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


def select_first_lane(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[..., 0], tree)


def _split_entries(tree: Tree) -> list[Array]:
    """List the vectors of lanes, one for each entry of each leaf."""
    rows = (leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(tree))
    return [entry for row in rows for entry in jnp.unstack(row)]


def _join_entries(entries: Sequence[Array], types: Tree) -> Tree:
    remaining = iter(entries)

    def join_leaf(aval: jax.ShapeDtypeStruct) -> Array:
        rows = jnp.stack([*itertools.islice(remaining, math.prod(aval.shape))])
        return rows.reshape(*aval.shape, -1)

    return jax.tree.map(join_leaf, types)


def _apply_to_lanes(program: Jaxpr, entries: Sequence[Array], lane_count: int) -> list[Array]:
    """Evaluate a program on scalars as one kernel. An entry of length 1 serves every lane."""
    values = dict(zip(program.invars, entries, strict=True))
    used = {v for equation in program.eqns for v in list_variables(equation.invars)}
    inputs = [variable for variable in program.invars if variable in used]
    outputs = [v for v in dict.fromkeys(list_variables(program.outvars)) if v not in values]
    results = kernel_p.bind(
        *(values[variable] for variable in inputs),
        body=program.replace(invars=inputs, outvars=outputs),
        input_shapes=tuple((lane_count,) if len(values[v]) == lane_count else None for v in inputs),
        output_shapes=((lane_count,),) * len(outputs),
    )
    values.update(zip(outputs, results, strict=True))
    results = (atom.val if isinstance(atom, Literal) else values[atom] for atom in program.outvars)
    return [jnp.broadcast_to(result, lane_count) for result in results]


def scan_lanes(
    function: Step, initial: Tree, inputs: Tree, event_ndims: Sequence[int], *, is_unrolled: bool
) -> tuple[Tree, Tree]:
    """`lax.scan` of a `function` of one lane, where each leaf has a last axis of lanes.

    An input whose last axis has length 1 serves every lane, and one with no axis before its
    `event_ndims` serves every step. With `is_unrolled`, a step is one kernel of scalar operations,
    which runs several times as fast but whose compile time limits it to small arrays.
    """
    leaves, structure = jax.tree.flatten(inputs)
    scanned = {i: leaf for i, leaf in enumerate(leaves) if leaf.ndim > event_ndims[i] + 1}
    lane_count = jax.tree.leaves(initial)[0].shape[-1]

    def run_mapped(state: Tree, rows: dict[int, Array]) -> tuple[Tree, Tree]:
        step = [rows.get(i, leaf) for i, leaf in enumerate(leaves)]
        axes = [-1 if leaf.shape[-1] > 1 else None for leaf in step]
        step = [leaf if axis else leaf[..., 0] for leaf, axis in zip(step, axes, strict=True)]
        mapped = jax.vmap(run_flat, (-1, axes), -1)
        if lane_count > 1:
            return mapped(state, step)
        return jax.tree.map(lambda leaf: leaf[..., None], run_flat(select_first_lane(state), step))

    def run_flat(state: Tree, step: list[Array]) -> tuple[Tree, Tree]:
        return function(state, jax.tree.unflatten(structure, step))

    if not is_unrolled:
        return lax.scan(run_mapped, initial, scanned)
    step_types = [
        jax.ShapeDtypeStruct(leaf.shape[leaf.ndim - 1 - ndim : -1], leaf.dtype)
        for leaf, ndim in zip(leaves, event_ndims, strict=True)
    ]
    trace = jax.make_jaxpr(run_flat, return_shape=True)
    jaxpr, (state_types, output_types) = trace(
        jax.eval_shape(select_first_lane, initial), step_types
    )
    program = unroll_program(jaxpr)
    shared = {i: _split_entries(leaf) for i, leaf in enumerate(leaves) if i not in scanned}

    def run_kernel(state: list[Array], rows: dict[int, Array]) -> tuple[list[Array], Tree]:
        step = (_split_entries(rows[i]) if i in rows else shared[i] for i in range(len(leaves)))
        results = _apply_to_lanes(program, [*state, *itertools.chain(*step)], lane_count)
        return results[: len(state)], _join_entries(results[len(state) :], output_types)

    state, outputs = lax.scan(run_kernel, _split_entries(initial), scanned)
    return _join_entries(state, state_types), outputs
