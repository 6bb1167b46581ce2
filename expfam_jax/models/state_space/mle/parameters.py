"""The map from a vector of coordinates to the free parameters, and from those to a model."""

import abc
import itertools
from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.event_ndims import EventNdim
from ....backend.precision import cast_to_float64
from ....backend.traced_functions import TracedFunction
from ....backend.trees import pytree, static_field
from ....estimation.formatting import format_subscript
from ....inputs.labels import Names
from ..arguments import EntryNames
from ..system import EVENT_AXES, System
from .blocks import Block

type Params = dict[str, Array]


def split_vector(blocks: tuple[Block, ...], vector: Array) -> Iterator[tuple[Block, Array]]:
    """Pair each block with its part of the last axis of `vector`."""
    ends = itertools.accumulate((len(block.indices) for block in blocks), initial=0)
    parts = (vector[..., start:stop] for start, stop in itertools.pairwise(ends))
    return zip(blocks, parts, strict=True)


class FreeParameters(abc.ABC):
    """The free entries of all the blocks form one vector, as do their coordinates."""

    # Whether the model is known to be linear in the free entries.
    IS_LINEAR: ClassVar[bool] = False
    blocks: tuple[Block, ...]

    def can_refute_maximum(self, is_unfinished: Array) -> Array:
        """Whether a search that `is_unfinished` at a higher likelihood outranks a maximum."""
        return is_unfinished

    @abc.abstractmethod
    def get_start(self) -> Params:
        """The starting value of each block's parameter, which also holds its fixed entries."""

    @abc.abstractmethod
    def build_system(self, params: Params) -> System: ...

    @abc.abstractmethod
    def build_changed_values(self, params: Params) -> Params:
        """The values of `build_system` that may depend on `params`."""

    @abc.abstractmethod
    def widen_units(self, units: Array) -> Array:
        """The typical size of each free entry, given the change that alters the model by 1 unit.

        A unit that is too large is harmless, whereas one that is too small makes its entry look
        unidentified.
        """

    def adjust_start(self, coordinates: Array, spread: Array, level: Array) -> Array:
        """Improve the start of the search, given each column's `spread` and first `level`."""
        return coordinates

    def get_reported(self) -> FreeParameters:
        """The parameters that the result lists, without any that only the search uses."""
        return self

    def report_entries(self, entries: Array) -> Array:
        """The free entries of `get_reported()` that give the same likelihood as `entries`."""
        return entries

    def find_reportable_shift(
        self,
        entries: Array,
        log_likelihood: Array,
        compute_log_likelihood: Callable[[System], Array],
        dtype: np.dtype,
    ) -> tuple[Array, Array]:
        """A change of `entries` that makes `report_entries` representable in `dtype`.

        Also returns the resulting decrease from `log_likelihood`, which is that at `entries`.
        """
        return jnp.zeros_like(entries), jnp.zeros(())

    def get_axis_names(self, name: str, names: EntryNames) -> tuple[Names | None, ...]:
        """The labels along the last axes of a parameter, given the model's."""
        return ()

    def list_labels(self, names: EntryNames) -> tuple[str, ...]:
        return tuple(
            block.name + format_subscript(index, self.get_axis_names(block.name, names))
            for block in self.blocks
            for index in block.list_entry_indices()
        )

    def get_kinds(self) -> np.ndarray:
        return np.concatenate([block.get_kinds() for block in self.blocks])

    def _join_blocks(self, function: Callable[[Block, Array], Array]) -> Array:
        start = self.get_start()
        return jnp.concatenate([function(block, start[block.name]) for block in self.blocks])

    def get_start_entries(self) -> Array:
        return self._join_blocks(lambda block, value: block.get_entries(value))

    def compute_start_coordinates(self) -> Array:
        return self._join_blocks(lambda block, value: block.to_coordinates(value))

    def to_entries(self, coordinates: Array) -> Array:
        parts = dict(split_vector(self.blocks, coordinates))
        return self._join_blocks(lambda block, value: block.to_entries(parts[block], value))

    def to_params(self, entries: Array) -> Params:
        start, pairs = self.get_start(), split_vector(self.blocks, entries)
        return {block.name: block.set_entries(start[block.name], part) for block, part in pairs}

    def convert_units(self, units: Array) -> Array:
        """The typical size of each coordinate, given that of each free entry."""
        pairs = split_vector(self.blocks, units)
        return jnp.concatenate([block.convert_units(part) for block, part in pairs])


@pytree
class ModelEntries(FreeParameters):
    """Entries of the model's own arrays."""

    IS_LINEAR = True

    system: System
    blocks: tuple[Block, ...] = static_field()

    @override
    def get_start(self) -> Params:
        return {block.name: self.system.values[block.name] for block in self.blocks}

    @override
    def build_system(self, params: Params) -> System:
        return self.system.replace(**params)

    @override
    def build_changed_values(self, params: Params) -> Params:
        return params

    @override
    def widen_units(self, units: Array) -> Array:
        return units

    @override
    def get_axis_names(self, name: str, names: EntryNames) -> tuple[Names | None, ...]:
        return tuple(getattr(names, kind) for kind in EVENT_AXES[name])


def get_block_ndims(blocks: tuple[Block, ...]) -> dict[str, int]:
    return {block.name: len(block.shape) for block in blocks}


@pytree
class FunctionArguments(FreeParameters):
    """The arguments of a user's function that returns a `System`."""

    function: TracedFunction
    start: Annotated[Params, EventNdim(lambda self, _: get_block_ndims(self.blocks))]
    blocks: tuple[Block, ...] = static_field()

    @override
    def get_start(self) -> Params:
        return self.start

    @override
    def build_system(self, params: Params) -> System:
        # The function may close over arrays of the caller's precision.
        return cast_to_float64(self.function(params))

    @override
    def build_changed_values(self, params: Params) -> Params:
        return self.build_system(params).values

    @override
    def widen_units(self, units: Array) -> Array:
        # The function may be far from linear, as it is in a log-variance.
        return jnp.maximum(jnp.maximum(units, jnp.abs(self.get_start_entries())), 1.0)
