"""Several reductions along one axis, and the elementwise code before them, as one GPU kernel.

XLA gives each reduction a kernel of its own, and stores the terms that they share. Here the terms
are computed inside the reducer of one `reduce_window`, which XLA cannot split. Each thread then
loops over its rows with all the totals in registers.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .batching import Shape
from .jaxprs import Jaxpr, JaxprEqn, Literal, Var, bind_equation, get_type, is_elementwise_equation
from .tuning import Tuning


class Monoid(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: np.ndarray


MONOIDS = {
    "reduce_sum": Monoid(lax.add, np.array(0.0)),
    "reduce_max": Monoid(lax.max, np.array(-math.inf)),
    "reduce_min": Monoid(lax.min, np.array(math.inf)),
    "reduce_and": Monoid(lax.bitwise_and, np.array(True)),
    "reduce_or": Monoid(lax.bitwise_or, np.array(False)),
}
_AXIS_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
# These read other entries along an axis, so they need a fixed index there.
_INDEXERS = {"concatenate", "slice", "stack", "unstack", *MONOIDS}
# One of XLA's own reductions keeps this many float64 totals within 48 KB of shared memory.
_SHARED_TOTALS = 5
# A flag that tells whether the slots hold one row's inputs or totals, and those slots.
type _Partial = tuple[Array, list[Array]]


class LoopAxis(NamedTuple):
    """An item of an index that stands for the counter of this loop axis."""

    axis: int


type Index = tuple[int | LoopAxis, ...]


class Entry(NamedTuple):
    """One entry of a variable, for each iteration of a loop."""

    variable: Var
    indices: Index

    @property
    def loop_axes(self) -> list[int]:
        return [i.axis for i in self.indices if isinstance(i, LoopAxis)]


def create_entry(atom: Var | Literal, indices: Sequence[int | LoopAxis]) -> Entry | Literal:
    """Index `atom`, and broadcast it if it is a scalar or has an axis of length 1."""
    if isinstance(atom, Literal):
        return atom
    pairs = zip(indices, get_type(atom).shape, strict=False)
    return Entry(atom, tuple(i if size > 1 else 0 for i, size in pairs))


class Dataflow:
    """Records which equation defines each variable of a program."""

    def __init__(self, jaxpr: Jaxpr, max_unrolled: int) -> None:
        self.max_unrolled = max_unrolled
        self.producers = {v: (i, e) for i, e in enumerate(jaxpr.eqns) for v in e.outvars}
        self._widest: dict[Var, int] = {}
        self._constants: set[Var] = set()
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            is_short = name not in MONOIDS or _count_reduced(equation) <= max_unrolled
            if is_elementwise_equation(equation) or (name in _AXIS_MOVES | _INDEXERS and is_short):
                variables = (v for v in equation.invars if isinstance(v, Var))
                widest = max(map(self.get_widest_source, variables), default=0)
                self._widest.update(dict.fromkeys(equation.outvars, widest))
                if all(isinstance(v, Literal) or v in self._constants for v in equation.invars):
                    self._constants.update(equation.outvars)

    def is_free(self, variable: Var) -> bool:
        """Whether it costs nothing in a loop, as a constant or as another array with moved axes."""
        name = self.producers[variable][1].primitive.name if variable in self.producers else None
        return variable in self._constants or name in _AXIS_MOVES

    def get_widest_source(self, variable: Var) -> int:
        """Return the size of the largest array from which a region could compute `variable`."""
        return max(self._widest.get(variable, 0), get_type(variable).size)

    def find_sources(self, entry: Entry, follows_indexers: bool) -> list[Entry | Literal] | None:
        """List the entries from which `entry` is computed; None if a region cannot compute it."""
        if entry.variable not in self._widest:
            return None
        equation = self.producers[entry.variable][1]
        if is_elementwise_equation(equation):
            return [create_entry(atom, entry.indices) for atom in equation.invars]
        if equation.primitive.name in _AXIS_MOVES:
            indices = _invert_axis_move(equation, entry.indices)
            return None if indices is None else [create_entry(equation.invars[0], indices)]
        return _invert_indexer(equation, entry) if follows_indexers else None


def _count_reduced(equation: JaxprEqn) -> int:
    return math.prod(get_type(equation.invars[0]).shape[axis] for axis in equation.params["axes"])


def _invert_axis_move(equation: JaxprEqn, indices: Index) -> Sequence[int | LoopAxis] | None:
    name, params = equation.primitive.name, equation.params
    if name == "transpose":
        return [indices[i] for i in np.argsort(params["permutation"])]
    if name == "broadcast_in_dim":
        return [indices[i] for i in params["broadcast_dimensions"]]
    before, after = (get_type(v).shape for v in (equation.invars[0], equation.outvars[0]))
    is_transposed = name == "reshape" and params["dimensions"] is not None
    if is_transposed or [n for n in before if n > 1] != [n for n in after if n > 1]:
        return None
    long_axes = (i for i, size in zip(indices, after, strict=True) if size > 1)
    return [next(long_axes) if size > 1 else 0 for size in before]


def _invert_indexer(equation: JaxprEqn, entry: Entry) -> list[Entry | Literal] | None:
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    shape, indices = get_type(operands[0]).shape, list(entry.indices)
    if name == "unstack":
        indices.insert(params["axis"], equation.outvars.index(entry.variable))
        return [create_entry(operands[0], indices)]
    if name == "slice":
        sizes = get_type(entry.variable).shape
        for axis, i in enumerate(indices):
            if isinstance(i, int) and params["strides"] is None:
                indices[axis] = i + params["start_indices"][axis]
            elif sizes[axis] != shape[axis]:
                return None
        return [create_entry(operands[0], indices)]
    if name in MONOIDS:
        axes, sources = sorted(params["axes"]), []
        for offsets in np.ndindex(*(shape[axis] for axis in axes)):
            indices = list(entry.indices)
            for axis, offset in zip(axes, offsets, strict=True):
                indices.insert(axis, offset)
            sources.append(create_entry(operands[0], indices))
        return sources or None
    axis = params["axis" if name == "stack" else "dimension"]
    if not isinstance(offset := indices[axis], int):
        return None
    if name == "stack":
        return [create_entry(operands[offset], indices[:axis] + indices[axis + 1 :])]
    for operand in operands:
        if offset < (length := get_type(operand).shape[axis]):
            break
        offset -= length
    return [create_entry(operand, [*indices[:axis], offset, *indices[axis + 1 :]])]


class Region:
    """Computes `roots` from `leaves`, within one iteration of a loop.

    An entry that is the same along some axis of the loop is a leaf, so that it is computed once.
    """

    def __init__(self, roots: Sequence[Entry], dataflow: Dataflow, follows_indexers: bool) -> None:
        self.roots = roots
        sources: dict[Entry, list[Entry | Literal] | None] = {}
        pending, loop_ndim = list(roots), len(roots[0].loop_axes)
        while pending:
            if (entry := pending.pop()) not in sources:
                is_inside = len(entry.loop_axes) == loop_ndim or dataflow.is_free(entry.variable)
                sources[entry] = (
                    dataflow.find_sources(entry, follows_indexers) if is_inside else None
                )
                pending += (source for source in sources[entry] or () if isinstance(source, Entry))
        self.leaves = [entry for entry, inputs in sources.items() if inputs is None]
        steps = ((*dataflow.producers[e.variable], e, s) for e, s in sources.items() if s)
        self._steps = sorted(steps, key=lambda step: step[0])

    def evaluate_roots(self, scalars: Sequence[Array]) -> list[Array]:
        """Compute the values of the roots from those of the leaves."""
        values = dict(zip(self.leaves, scalars, strict=True))
        for _, equation, entry, sources in self._steps:
            inputs = [values[s] if isinstance(s, Entry) else s.val for s in sources]
            if is_elementwise_equation(equation):
                values[entry] = bind_equation(equation, inputs)[0]
            elif monoid := MONOIDS.get(equation.primitive.name):
                values[entry] = functools.reduce(monoid.combine, inputs)
            else:
                values[entry] = inputs[0]
        return [values[root] for root in self.roots]


class Reduction(NamedTuple):
    """A reduction as a loop. The axes of its operand are the loop's, unrolled, or of length 1."""

    equation: JaxprEqn
    loop_axes: list[int]  # The reduced axis is first.
    unrolled_axes: list[int]

    @property
    def _shape(self) -> Shape:
        return get_type(self.equation.invars[0]).shape

    @property
    def loop_shape(self) -> Shape:
        return tuple(self._shape[axis] for axis in self.loop_axes)

    def list_terms(self) -> list[Entry]:
        """List one entry of the operand for each total that a thread keeps."""
        loop = {axis: LoopAxis(i) for i, axis in enumerate(self.loop_axes)}
        choices = (
            loop | dict(zip(self.unrolled_axes, offsets, strict=True))
            for offsets in np.ndindex(*(self._shape[axis] for axis in self.unrolled_axes))
        )
        axes, operand = range(len(self._shape)), self.equation.invars[0]
        return [cast(Entry, create_entry(operand, [p.get(i, 0) for i in axes])) for p in choices]

    def assemble_result(self, totals: Sequence[Array]) -> Array:
        """Build the equation's result from the totals of `list_terms`."""
        axes = [*self.unrolled_axes, *self.loop_axes[1:]]
        stack = jnp.stack(totals).reshape([self._shape[axis] for axis in axes])
        return stack.transpose(np.argsort(axes)).reshape(get_type(self.equation.outvars[0]).shape)


def find_reduced_axis(equation: JaxprEqn, tuning: Tuning) -> int | None:
    """Return the axis of a reduction that is worth fusing, or None for any other equation."""
    if (monoid := MONOIDS.get(equation.primitive.name)) is None:
        return None
    operand = get_type(equation.invars[0])
    axes = [axis for axis in equation.params["axes"] if operand.shape[axis] > 1]
    if len(axes) != 1 or operand.dtype != monoid.identity.dtype:
        return None
    is_long = operand.shape[axes[0]] > tuning.unrolled_axis_length
    return axes[0] if is_long and operand.size >= tuning.min_fused_entries else None


def plan_reduction(equation: JaxprEqn, axis: int, dataflow: Dataflow, tuning: Tuning) -> Reduction:
    """A short axis is unrolled if a term depends on its neighbours there, as in a softmax."""
    shape = get_type(equation.invars[0]).shape
    # Sorted, so that reductions over transposed arrays have one loop shape.
    others = sorted((i for i, n in enumerate(shape) if n > 1 and i != axis), key=shape.__getitem__)
    reduction = Reduction(equation, [axis, *others], [])
    while True:
        options = []
        for leaf in Region(reduction.list_terms(), dataflow, True).leaves:
            is_reduced = dataflow.get_widest_source(leaf.variable) > get_type(leaf.variable).size
            missing = [a for i, a in enumerate(reduction.loop_axes) if i not in leaf.loop_axes]
            if is_reduced and missing and axis not in missing:
                remaining = [a for a in reduction.loop_axes if a not in missing]
                options.append(Reduction(equation, remaining, reduction.unrolled_axes + missing))
        unrolled = max(options, key=lambda option: math.prod(option.loop_shape), default=None)
        if (
            unrolled is None
            or math.prod(shape) > math.prod(unrolled.loop_shape) * dataflow.max_unrolled
        ):
            return reduction
        if len(Region(unrolled.list_terms(), dataflow, True).leaves) > tuning.fused_inputs:
            return reduction
        reduction = unrolled


def _count_lanes(length: int, output_count: int, is_contiguous: bool, tuning: Tuning) -> int:
    """Count the threads that share each reduction. Lane i reads rows i, i + lane_count, ..."""
    lane_count = tuning.fused_thread_count // output_count
    if is_contiguous:
        lane_count = max(lane_count, tuning.coalesced_lane_count)
    lane_count = 1 << (max(min(lane_count, length // tuning.min_lane_length), 1).bit_length() - 1)
    return lane_count * -(-length // (lane_count * tuning.max_additions))


def emit_reductions(
    reductions: Sequence[Reduction], dataflow: Dataflow, values: Mapping[Var, Array], tuning: Tuning
) -> list[Array]:
    """Compute the results of reductions that have one loop shape."""
    terms = [reduction.list_terms() for reduction in reductions]
    sums = (
        (term, MONOIDS[reduction.equation.primitive.name])
        for reduction, entries in zip(reductions, terms, strict=True)
        for term in entries
    )
    totals: list[Array] = []
    first, shape = reductions[0].equation, reductions[0].loop_shape
    if sum(map(len, terms)) == 1 and math.prod(shape[1:]) < tuning.min_fused_width:
        # XLA's own kernel suits one long sum, and can also store the terms for another use.
        return list(bind_equation(first, [values[terms[0][0].variable]]))
    for group in itertools.batched(sums, tuning.fused_totals, strict=False):
        roots, monoids = zip(*group, strict=True)
        if len((region := Region(roots, dataflow, True)).leaves) > tuning.fused_inputs:
            region = Region(roots, dataflow, False)
        totals += _emit_loop(region, monoids, shape, values, tuning)
    remaining = iter(totals)
    return [
        reduction.assemble_result([next(remaining) for _ in entries])
        for reduction, entries in zip(reductions, terms, strict=True)
    ]


def _emit_loop(
    region: Region,
    monoids: Sequence[Monoid],
    shape: Shape,
    values: Mapping[Var, Array],
    tuning: Tuning,
) -> list[Array]:
    largest = max(region.leaves, key=lambda leaf: get_type(leaf.variable).size, default=None)
    stored_order = largest.loop_axes if largest else []
    # Neighbouring threads should read neighbouring entries. They take different lanes if the
    # largest input's rows are long and contiguous, and otherwise different outputs.
    is_contiguous = stored_order[-1:] == [0] and shape[0] >= tuning.min_coalesced_length
    outer = [axis for axis in dict.fromkeys([*stored_order, *range(len(shape))]) if axis]
    order = [*outer, 0] if is_contiguous else [0, *outer]
    loop_shape, row_axis = tuple(shape[axis] for axis in order), order.index(0)

    def broadcast_leaf(leaf: Entry) -> Array:
        index = tuple(slice(None) if isinstance(i, LoopAxis) else i for i in leaf.indices)
        axes = [order.index(axis) for axis in leaf.loop_axes]
        array = jnp.asarray(values[leaf.variable])[index].transpose(np.argsort(axes))
        return lax.broadcast_in_dim(array, loop_shape, sorted(axes))

    lane_count = _count_lanes(shape[0], math.prod(shape[1:]), is_contiguous, tuning)
    inputs = list(map(broadcast_leaf, region.leaves))
    lane_totals = _reduce_rows(
        region.evaluate_roots, inputs, monoids, loop_shape, row_axis, lane_count
    )
    totals = _reduce_lanes([jnp.moveaxis(total, row_axis, 0) for total in lane_totals], monoids)
    # The barrier keeps the layout that a consumer prefers from spreading to the inputs.
    return [total.transpose(np.argsort(outer)) for total in lax.optimization_barrier(totals)]


def _reduce_rows(
    compute_terms: Callable[[Sequence[Array]], list[Array]],
    inputs: Sequence[Array],
    monoids: Sequence[Monoid],
    shape: Shape,
    axis: int,
    lane_count: int,
) -> list[Array]:
    """Compute each lane's totals along `axis`. `compute_terms` takes a scalar of each input.

    The reducer's arguments are slots that hold either one row's inputs or totals, and a flag that
    says which. That makes it associative, as XLA requires. The compiler sees that the flag of the
    running totals is always false, so each row is evaluated once.
    """
    slots = list(inputs)
    initial = [np.zeros((), array.dtype) for array in inputs]
    # Every slot is written out, so a total shares the slot of an input where it can.
    total_slots: list[int] = []
    for monoid in monoids:
        unused = (i for i, slot in enumerate(slots) if i not in total_slots)
        index = next((i for i in unused if slots[i].dtype == monoid.identity.dtype), len(slots))
        if index == len(slots):
            slots.append(jnp.broadcast_to(monoid.identity, shape))
            initial.append(monoid.identity)
        initial[index] = monoid.identity
        total_slots.append(index)

    def get_totals(is_row: Array, scalars: list[Array]) -> list[Array]:
        pairs = zip(compute_terms(scalars[: len(inputs)]), total_slots, strict=True)
        return [jnp.where(is_row, term, scalars[index]) for term, index in pairs]

    def combine_slots(left: _Partial, right: _Partial) -> _Partial:
        scalars = list(map(jnp.asarray, initial))
        for index, monoid, *pair in zip(
            total_slots, monoids, get_totals(*left), get_totals(*right), strict=True
        ):
            scalars[index] = monoid.combine(*pair)
        return jnp.asarray(False), scalars

    def set_axis[T](value: T, default: T) -> list[T]:
        return [value if i == axis else default for i in range(len(shape))]

    _, results = lax.reduce_window(
        (jnp.ones(shape, bool), slots),
        (np.False_, initial),
        combine_slots,
        window_dimensions=set_axis(-(-shape[axis] // lane_count), 1),
        padding=set_axis((0, -shape[axis] % lane_count), (0, 0)),
        window_dilation=set_axis(lane_count, 1),
    )
    return [results[index] for index in total_slots]


def _reduce_lanes(lane_totals: Sequence[Array], monoids: Sequence[Monoid]) -> list[Array]:
    if len(lane_totals[0]) == 1:
        return [totals[0] for totals in lane_totals]

    def reduce_group(totals: list[Array], monoids: Sequence[Monoid]) -> list[Array]:
        def combine_totals(left: list[Array], right: list[Array]) -> list[Array]:
            return [m.combine(a, b) for m, a, b in zip(monoids, left, right, strict=True)]

        return lax.reduce(totals, [monoid.identity for monoid in monoids], combine_totals, [0])

    groups = (slice(i, i + _SHARED_TOTALS) for i in range(0, len(monoids), _SHARED_TOTALS))
    return [t for group in groups for t in reduce_group(list(lane_totals[group]), monoids[group])]
