"""Where arrays are stored: sharding, and transfers between the host and a device."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src import config
from jax.sharding import AxisType, PartitionSpec

from .trees import Tree

type AnyArray = Array | np.ndarray

# XLA reads a host buffer in place only if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
# Aligning a smaller buffer takes longer than the copy that it avoids.
_MIN_ALIGNED_BYTES = 2**16


def _get_partitioned_mesh(leaf: object) -> jax.sharding.AbstractMesh | None:
    if not isinstance(leaf, jax.Array):
        return None
    mesh = jax.typeof(leaf).sharding.mesh
    return mesh if mesh.size > 1 and not mesh.are_all_axes_manual else None


def is_sharded(tree: Tree) -> bool:
    return any(_get_partitioned_mesh(leaf) is not None for leaf in jax.tree.leaves(tree))


def call_on_automatic_axes(function: Callable[..., Tree], *leaves: jax.Array) -> Tree:
    """Call `function(*leaves)`, and let XLA partition it even if the mesh has explicit axes.

    Under explicit axes, `vmap` rejects inputs that are sharded differently.
    """
    types = [jax.typeof(leaf) for leaf in leaves]
    explicit = [t.sharding for t in types if AxisType.Explicit in t.sharding.mesh.axis_types]
    if not explicit:
        return function(*leaves)
    axes = (axis for t in types for axis in zip(t.shape, t.sharding.spec, strict=False))
    axis_names = {size: name for size, name in axes if name}

    def choose_partition(result: jax.ShapeDtypeStruct) -> PartitionSpec:
        """Shard a result along its first axis that is as long as a sharded input axis."""
        for axis, size in enumerate(result.shape):
            if size in axis_names:
                return PartitionSpec(*[None] * axis, axis_names[size])
        return PartitionSpec()

    with jax.sharding.use_abstract_mesh(explicit[0].mesh):
        automatic = jax.sharding.auto_axes(jax.jit(function))
        results = jax.eval_shape(
            functools.partial(automatic, out_sharding=PartitionSpec()), *leaves
        )
        return automatic(*leaves, out_sharding=jax.tree.map(choose_partition, results))


def get_varying_axes(*types: jax.core.ShapedArray) -> frozenset[str]:
    """Return the axes of an enclosing `shard_map` along which any of these arrays varies."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def set_varying_axes(aval: jax.core.ShapedArray, axes: frozenset[str]) -> jax.core.ShapedArray:
    if axes and aval.sharding.mesh.empty:
        # An output that is a constant has no mesh, and so no axes along which it could vary.
        aval = aval.update(sharding=aval.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def ignore_varying_axes() -> contextlib.AbstractContextManager[object]:
    """Return a context for tracing a closure that `call_opaquely` runs, where no value varies."""
    return config._check_vma(False)  # JAX has no public switch for this outside `shard_map`.


def get_array_module(*arrays: object) -> ModuleType:
    """Return NumPy if all are NumPy arrays, so that host data are neither moved nor rounded."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def pad_axis(array: AnyArray, axis: int, length: int, *, zero_fill: bool = False) -> AnyArray:
    """Extend `array` to `length` along `axis`, with arbitrary values unless `zero_fill`.

    A device array stays on its device. A host array is copied to aligned memory, which is several
    times faster than the copy that JAX would make.
    """
    if isinstance(array, jax.Array):
        return array if array.shape[axis] == length else _pad_on_device(array, axis, length)
    shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
    if (byte_count := math.prod(shape) * array.dtype.itemsize) < _MIN_ALIGNED_BYTES or zero_fill:
        padded = np.zeros(shape, array.dtype)
    else:
        memory = np.empty(byte_count + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        padded = memory[start : start + byte_count].view(array.dtype).reshape(shape)
    padded[(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    return padded


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pad_on_device(array: Array, axis: int, length: int) -> Array:
    widths = [(0, length - size if i == axis else 0) for i, size in enumerate(array.shape)]
    return jnp.pad(array, widths)


def iterate_with_lookahead[T](items: Iterable[T]) -> Iterator[T]:
    """Yield each item only once the next has been produced.

    JAX transfers and computes asynchronously, so the work on consecutive items then overlaps.
    """
    pending: collections.deque[T] = collections.deque()
    for item in items:
        pending.append(item)
        if len(pending) > 1:
            yield pending.popleft()
    yield from pending


def put_on_device(array: np.ndarray) -> Array:
    """Start a transfer. Float64 data keep their digits in a float32 program too."""
    with jax.enable_x64(True):
        return jax.device_put(array, may_alias=False)


def put_on_same_devices(array: np.ndarray, original: object) -> AnyArray:
    """Transfer `array` to the devices to which `original` is committed, if there are any."""
    if isinstance(original, jax.Array) and original.committed:
        with jax.core.eval_context():
            return jax.device_put(array, original.sharding)
    return array


def prefetch_chunks(chunks: Iterable[Tree]) -> Iterator[Tree]:
    """Yield the chunks with their host arrays on the device, transferred one chunk ahead."""
    return iterate_with_lookahead(
        jax.tree.map(lambda a: put_on_device(a) if isinstance(a, np.ndarray) else a, chunk)
        for chunk in chunks
    )
