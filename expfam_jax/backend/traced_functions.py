"""A user's function as a pytree: its traced program, and the arrays that it closes over."""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
import numpy as np
from jax import Array

from .batching import map_leaves
from .event_ndims import EventNdim, get_event_ndims
from .fingerprints import Fingerprint, compute_program_fingerprint
from .jaxprs import evaluate_jaxpr, trace_function
from .placement import ignore_varying_axes
from .precision import FLOAT64
from .trees import Tree, is_float, pytree, static_field

# JAX raises these if a user's function needs the value of a traced array.
TRACING_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def get_element_types(batch: Tree) -> Tree:
    """Describe one element of a batch of distributions, by shapes and the engine's dtypes."""

    def get_type(leaf: Array, event_ndim: int) -> jax.ShapeDtypeStruct:
        dtype = FLOAT64 if is_float(leaf) else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape[leaf.ndim - event_ndim :], dtype)

    return map_leaves(get_type, batch, get_event_ndims(batch))


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function. Equal programs share compiled code, even if their lambdas are distinct."""

    fingerprint: Fingerprint
    ndims: tuple[int, ...]  # The ndim of each captured array.
    output_types: Tree = dataclasses.field(compare=False)
    run: Callable[..., Tree] = dataclasses.field(compare=False)  # Takes those arrays first.


@pytree
class TracedFunction:
    """The function has derivatives in `captured`, whose leading axes may be a batch."""

    captured: Annotated[list[Array], EventNdim(lambda f, _: [*f.program.ndims])]
    program: Program = static_field()

    def __call__(self, *args: Tree) -> Tree:
        return self.program.run(self.captured, *args)


def trace_in_float64(function: Callable[..., Tree], *types: Tree) -> TracedFunction:
    """Trace at every call, since a cache by identity would miss a change to a global variable."""
    with jax.enable_x64(True), ignore_varying_axes():
        jaxpr, captured, structure = trace_function(function, *types)
    dtypes = [leaf.dtype for leaf in (*captured, *jax.tree.leaves(types))]

    def run_jaxpr(captured: list[Array], *args: Tree) -> Tree:
        leaves = zip((*captured, *jax.tree.leaves(args)), dtypes, strict=True)
        inputs = [leaf.astype(dtype) for leaf, dtype in leaves]
        return jax.tree.unflatten(structure, evaluate_jaxpr(jaxpr, inputs, ()))

    fingerprint = Fingerprint(compute_program_fingerprint(jaxpr, captured), structure)
    output_types = jax.tree.unflatten(structure, jaxpr.out_avals)
    program = Program(fingerprint, tuple(map(np.ndim, captured)), output_types, run_jaxpr)
    return TracedFunction(captured, program)
