"""What differs between the CPU and the GPU beyond the tuning table, and which of them is in use.

`Platform` is what a GPU does. `Cpu` overrides it with workarounds that make XLA vectorise and fuse
well there. None of them changes a result.
"""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .accumulators import Accumulator, FusedAccumulator, RowAccumulator
from .elementwise_kernel import store_p
from .kernel_fusion import fuse_kernels
from .placement import AnyArray, pad_axis, put_on_device
from .rewriting import fuse_reductions
from .trees import Tree
from .tuning import (
    CPU_TUNING,
    DEFAULT_MEMORY_BUDGET,
    MEMORY_BUDGET_FRACTION,
    Tuning,
    create_gpu_tuning,
)


class SumPlan(NamedTuple):
    """Each iteration of a sum's loop adds `unroll` chunks, of `row_count` rows each."""

    row_count: int
    accumulator: Accumulator
    unroll: int = 1


class ElementwiseKernel(NamedTuple):
    """The implementations of one elementwise function."""

    function: Callable[..., Array]
    cpu_function: Callable[..., Array]
    short_row_function: Callable[..., Array]  # For a last axis too short to vectorise.
    is_expensive: bool  # Whether recomputing it for each use costs more than storing it.


@dataclasses.dataclass(frozen=True, eq=False)
class Platform:
    """A GPU, for which most of these hooks do nothing."""

    tuning: Tuning
    # Whether a traced call stays opaque until it is lowered, so that it is rewritten too.
    rewrites_traced_calls: ClassVar[bool] = True

    def rewrite_program(self, function: Callable[..., Tree], *inputs: Array) -> Tree:
        """Evaluate `function(*inputs)` in the form that compiles best. It has no derivative."""
        return fuse_reductions(function, self.tuning, *inputs)

    def get_thread_count(self) -> int:
        """Return the number of threads among which an eager call splits its batch."""
        return 1

    def load_host_array(self, array: np.ndarray) -> AnyArray:
        """Make a private copy, from which a compiled program reads at full speed."""
        # The caller may overwrite its buffer. Earlier work on the device continues meanwhile.
        # A CPU device shares an aligned buffer despite `may_alias`, so the transfer is no copy.
        with jax.enable_x64(True):
            return put_on_device(array).copy().block_until_ready()

    def prevent_recompute(self, value: Array) -> Array:
        return value

    def insert_barrier(self, value: Tree) -> Tree:
        return value

    def store_together(self, arrays: Tree) -> Tree:
        return jax.lax.optimization_barrier(arrays)

    def prevent_fusion(self, index: Array, function: jax.stages.Wrapped, argument: Tree) -> Tree:
        return function(argument)

    def apply_kernel(self, kernel: ElementwiseKernel, *inputs: Array, **params: object) -> Array:
        return kernel.function(*inputs, **params)

    def round_chunk_size(self, size: int) -> int:
        return size

    def split_uneven_batch(self, size: int, list_primitives: Callable[[], set[str]]) -> int:
        """Choose the chunk size for a batch that is within the chunk limit."""
        return size

    def plan_sum(self, length: int, width: int, stored_width: int) -> SumPlan:
        """Plan `width` sums of `length` terms. Each row stores `stored_width` entries."""
        row_count = self.tuning.sum_entries // stored_width if stored_width else length
        return SumPlan(max(row_count, 1), FusedAccumulator())


# Even without vector instructions, these cost less than copying chunks would.
PLAIN_PRIMITIVES = frozenset((
    "abs", "add", "add_any", "and", "broadcast_in_dim", "convert_element_type", "custom_jvp_call",
    "div", "eq", "floor", "ge", "gt", "integer_pow", "is_finite", "jit", "le", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "select_n", "sign", "stop_gradient", "store", "sub",
))  # fmt: skip


def count_cores() -> int:
    return os.process_cpu_count() or 1


class Cpu(Platform):
    """The CPU, where chunks are sized for the cache and XLA's fusion must be steered."""

    rewrites_traced_calls = False

    @override
    def rewrite_program(self, function: Callable[..., Tree], *inputs: Array) -> Tree:
        return fuse_kernels(function, self.tuning, *inputs)

    @override
    def get_thread_count(self) -> int:
        # XLA runs a loop over cache-sized chunks on little more than one core.
        return count_cores()

    @override
    def load_host_array(self, array: np.ndarray) -> AnyArray:
        return pad_axis(array, 0, len(array))

    @override
    def prevent_recompute(self, value: Array) -> Array:
        return store_p.bind(value)

    @override
    def insert_barrier(self, value: Tree) -> Tree:
        return lax.optimization_barrier(value)

    @override
    def store_together(self, arrays: Tree) -> Tree:
        return arrays

    @override
    def prevent_fusion(self, index: Array, function: jax.stages.Wrapped, argument: Tree) -> Tree:
        # XLA fuses nothing across a conditional, even one that every iteration takes.
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, argument))
        return lax.cond(index >= 0, function, lambda _: zeros, argument)

    @override
    def apply_kernel(self, kernel: ElementwiseKernel, *inputs: Array, **params: object) -> Array:
        shape, is_large = inputs[0].shape, inputs[0].size >= self.tuning.min_barrier_entries
        # XLA vectorises only along the last axis.
        has_short_rows = len(shape) > 1 and 1 < shape[-1] < self.tuning.min_vectorized_length
        if is_large and has_short_rows:
            flat = self.insert_barrier([array.ravel() for array in inputs])
            return self.insert_barrier(kernel.cpu_function(*flat, **params)).reshape(shape)
        function = kernel.short_row_function if has_short_rows else kernel.cpu_function
        value = function(*inputs, **params)
        return self.insert_barrier(value) if is_large and kernel.is_expensive else value

    @override
    def round_chunk_size(self, size: int) -> int:
        # XLA does not vectorise a loop that its threads cannot share equally.
        multiple = math.lcm(self.tuning.chunk_size_multiple, self.get_thread_count())
        return size if size < 16 * multiple else -(-size // multiple) * multiple

    @override
    def split_uneven_batch(self, size: int, list_primitives: Callable[[], set[str]]) -> int:
        is_uneven = size % self.get_thread_count() and size > 2 * self.tuning.min_split_size
        if not is_uneven or list_primitives() <= PLAIN_PRIMITIVES:
            return size
        return -(-size // min(2 * size // self.tuning.intermediate_entries + 2, 8))

    @override
    def plan_sum(self, length: int, width: int, stored_width: int) -> SumPlan:
        accumulator, width = RowAccumulator(), max(width, 1)
        if length * width <= self.tuning.inline_sum_entries:
            # A loop over such short chunks runs on the calling thread, and wakes no other.
            return SumPlan(max(8 // width, 1), accumulator)
        if length <= (limit := self.tuning.sum_entries // width):
            return SumPlan(length, accumulator)
        row_count = max(min(limit, length // 4), -(-length // (4 * self.tuning.max_additions)), 1)
        unroll = min((5, 4), key=lambda count: -length % (count * row_count))
        return SumPlan(row_count, accumulator, unroll)


# For `replace_tuning`. These leave each reduction and factorisation as one operation.
NO_UNROLLING = {"unrolled_axis_length": 0, "unrolled_matrix_size": 0}
_NEGLIGIBLE = 1e-300  # Above the subnormal range, which XLA would flush to equal zeros.
_PLATFORMS_WITHOUT_FLOAT64 = frozenset(("tpu", "metal", "mps", "neuron"))
_CPU = Cpu(CPU_TUNING)
# Part of JAX's cache key, so that a function that was traced for one platform is not reused.
_override = jax.make_user_context(None)


class UnsupportedPlatformError(RuntimeError):
    """The device has no float64 arithmetic."""


@functools.cache
def _create_gpu(memory_budget: int) -> Platform:
    return Platform(create_gpu_tuning(memory_budget))


@functools.cache
def _look_up_platform(name: str, device: Any = None) -> Platform:
    """The memory budget of a GPU comes from `device`, by default the first local one."""
    if name == "cpu":
        return _CPU
    if name.lower() in _PLATFORMS_WITHOUT_FLOAT64:
        raise UnsupportedPlatformError(
            f"expfam_jax computes in float64, which the {name!r} platform does not support. Use "
            "a CPU or a GPU that has float64: set JAX_PLATFORMS=cpu, or move the data with "
            "jax.device_put(x, jax.devices('cpu')[0])."
        )
    memory_limit = ((device or jax.local_devices()[0]).memory_stats() or {}).get("bytes_limit")
    return _create_gpu(
        int(memory_limit * MEMORY_BUDGET_FRACTION) if memory_limit else DEFAULT_MEMORY_BUDGET
    )


@functools.lru_cache(256)
def _look_up_sharding(sharding: jax.sharding.Sharding) -> Platform:
    device: Any = next(iter(sharding.addressable_devices))
    return _look_up_platform(device.platform, device)


def get_platform(name: str | None = None) -> Platform:
    """Return the platform set by `use_platform`, else the named one, else the default device's."""
    default = name or jax.default_device.value or jax.default_backend()
    return _override.value or _look_up_platform(getattr(default, "platform", default))


def get_tuning() -> Tuning:
    return get_platform().tuning


def find_data_platform(leaves: Iterable[Tree]) -> Platform | None:
    """Find the platform to which these arrays are committed, unless `use_platform` overrides that.

    Under `jit`, an array shows its device only if it has a mesh.
    """
    if _override.value is None:
        for leaf in leaves:
            if isinstance(leaf, jax.core.Tracer):
                if abstract_device := jax.typeof(leaf).sharding.mesh.abstract_device:
                    return _look_up_platform(abstract_device.platform)
                leaf = leaf.to_concrete_value()
            if getattr(leaf, "committed", False):
                return _look_up_sharding(leaf.sharding)
    return None


def find_platform(leaves: Iterable[Tree]) -> Platform:
    """Find the platform on which JAX runs a function of these arrays."""
    return find_data_platform(leaves) or get_platform()


def use_platform(platform: Platform) -> contextlib.AbstractContextManager[object]:
    """Return a context in which functions are traced for `platform`, wherever they then run."""
    # An unchanged cache key lets derivative rules, which are traced later, share their traces.
    with contextlib.suppress(UnsupportedPlatformError):
        if platform is get_platform():
            return contextlib.nullcontext()
    return _override(platform)


@functools.cache
def replace_tuning(platform: Platform, **fields: Any) -> Platform:
    """Return a copy of `platform` with these `fields` of its `Tuning` replaced.

    Equal arguments give the same object, since a platform's identity keys JAX's caches.
    """
    return dataclasses.replace(platform, tuning=dataclasses.replace(platform.tuning, **fields))


def prevent_recompute(value: Array) -> Array:
    """Compute `value` once, rather than once for each use."""
    return get_platform().prevent_recompute(value)


def insert_barrier(value: Tree) -> Tree:
    """Store `value` between two loops.

    One long chain of special functions runs at half the speed of several short ones.
    """
    return get_platform().insert_barrier(value)


def create_distinct_zeros(like: list[Array], anchor: Array) -> list[Array]:
    """Create negligible numbers that all differ, to initialise a loop's state.

    XLA writes each constant array, or copies it, with a kernel of its own. These depend on the
    scalar `anchor`, so the kernel that computes that writes them all.
    """
    is_nan = jnp.isnan(anchor)
    constants = (jnp.full_like(array, (i + 1) * _NEGLIGIBLE) for i, array in enumerate(like))
    return [jnp.where(is_nan, 0.0, constant) for constant in constants]


def store_together(arrays: Tree) -> Tree:
    """Write these arrays before any use, so that one GPU kernel computes them all."""
    return get_platform().store_together(arrays)
