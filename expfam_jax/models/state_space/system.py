"""The arrays of a linear Gaussian model, in the form that the recursions take."""

from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...backend.chunking import map_in_chunks
from ...backend.event_ndims import EventNdim, Matrices
from ...backend.platforms import get_tuning
from ...backend.scans import map_steps
from ...backend.trees import Tree, pytree, static_field
from ...numerics.covariance_factors import factorize_semidefinite, symmetrize_matrix
from ...numerics.gaussian_updates import Covariance, create_covariance, mask_factor_rows

# What each event axis of each array runs along.
EVENT_AXES = {
    "initial_loc": ("state",),
    "initial_covariance": ("state", "state"),
    "transition_matrix": ("state", "state"),
    "transition_covariance": ("state", "state"),
    "observation_matrix": ("observation", "state"),
    "observation_covariance": ("observation", "observation"),
    "transition_offset": ("state",),
    "observation_offset": ("observation",),
    "transition_input_matrix": ("state", "input"),
    "observation_input_matrix": ("observation", "input"),
}
SHIFT_SUFFIXES = "offset", "input_matrix"
REQUIRED_NAMES = tuple(EVENT_AXES)[:6]
EVENT_NDIMS = {name: len(axes) for name, axes in EVENT_AXES.items()}


class LinearMap(NamedTuple):
    """`matrix @ x + noise`. Each array may have a first axis of time steps."""

    matrix: Matrices
    noise: Covariance

    def mask_rows(self, mask: Array) -> LinearMap:
        """Make the entries outside `mask` exactly 0, so that conditioning on them does nothing."""
        noise = self.noise._replace(factor=mask_factor_rows(self.noise.factor, mask))
        return LinearMap(jnp.where(mask[..., None], self.matrix, 0.0), noise)


def _list_event_ndims(system: System, _: object) -> list[int]:
    return [EVENT_NDIMS[name] + (name in system.time_varying) for name in sorted(system.values)]


@pytree
class System:
    """The arrays by name. Each has its batch axes, then any time axis, then its event axes.

    The methods that take a `length` are for one element of the batch, and read that many steps.
    """

    values: Annotated[dict[str, Array], EventNdim(_list_event_ndims)]
    time_varying: tuple[str, ...] = static_field(default=())

    @property
    def state_size(self) -> int:
        return self.values["observation_matrix"].shape[-1]

    @property
    def observation_size(self) -> int:
        return self.values["observation_matrix"].shape[-2]

    def replace(self, **values: Array) -> System:
        return System(self.values | values, self.time_varying)

    def scale_shifts(self, scale: Array | float) -> System:
        """Multiply the offsets and the input matrices by `scale`."""
        names = (name for name in self.values if name.endswith(SHIFT_SUFFIXES))
        return self.replace(**{name: scale * self.values[name] for name in names})

    def select_arrays(self, names: Iterable[str]) -> System:
        """Keep only those of the named arrays that exist."""
        return System({n: self.values[n] for n in names if n in self.values}, self.time_varying)

    def get_steps(self, name: str, length: int) -> Array:
        return self.values[name][:length] if name in self.time_varying else self.values[name]

    def build_covariance(self, part: str, length: int) -> Covariance:
        """`part` is "initial", "transition" or "observation"."""
        matrices = self.get_steps(name := f"{part}_covariance", length)
        if name not in self.time_varying:
            return create_covariance(matrices)
        factors = map_steps(factorize_semidefinite, (lax.stop_gradient(matrices),), [2])
        return Covariance(symmetrize_matrix(matrices), factors)

    def build_map(self, part: str, length: int) -> LinearMap:
        matrix = self.get_steps(f"{part}_matrix", length)
        return LinearMap(matrix, self.build_covariance(part, length))

    def compute_shifts(self, part: str, length: int, inputs: Array | None) -> Array:
        """The offset plus the effect of the inputs. It broadcasts to `(length, size)`."""
        shifts = jnp.zeros(1)
        if (name := f"{part}_offset") in self.values:
            shifts = self.get_steps(name, length)
        if (name := f"{part}_input_matrix") in self.values:
            assert inputs is not None
            shifts += jnp.matvec(self.get_steps(name, length), inputs[:length].astype(float))
        return shifts


def map_sequences(
    function: Callable[..., Tree], args: Tree, event_ndims: list[int], step_count: int
) -> Tree:
    """Map `function` over the batch. `args` starts with a `System`."""
    entries = step_count * (args[0].state_size + args[0].observation_size) ** 2
    return map_in_chunks(function, args, event_ndims, get_tuning().sequence_entries // entries)
