"""The interface of a codec, and the writer and reader through which codecs reach arrays."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from ..backend.padding import wrap_host_array
from ..backend.precision import FLOAT32, FLOAT64
from ..backend.trees import Tree, is_traced
from ..inputs.messages import describe_index, find_first_true
from .archive import Node


class LoadError(ValueError):
    """A well-formed file cannot be loaded. The message names the cause and the remedy."""


class Codec[T](abc.ABC):
    """Converts one kind of result to and from its JSON object.

    `kind` and the object's keys are part of the file format, and so must never change.
    """

    kind: ClassVar[str]
    # Matched exactly, so that a new subclass is never saved without its additions.
    types: ClassVar[tuple[type, ...]]

    @abc.abstractmethod
    def encode(self, value: T, writer: Writer) -> dict[str, Node]: ...

    @abc.abstractmethod
    def decode(self, node: Node, reader: Reader) -> T: ...


class Writer:
    """Collects the arrays of one file. Each `write_` method maps None to JSON's null.

    Attributes:
        precomputes: the argument `precompute` of `save`.
    """

    def __init__(self, codecs: Iterable[Codec], precomputes: bool) -> None:
        self._codecs = {cls: codec for codec in codecs for cls in codec.types}
        self.precomputes = precomputes
        self.arrays: list[np.ndarray] = []

    def write_result(self, value: object) -> Node:
        if value is None:
            return None
        if (codec := self._codecs.get(type(value))) is None:
            raise TypeError(
                f"ef.save cannot store a {type(value).__name__}. It takes a family, distribution, "
                "summary, fit, posterior, regression, mixture, classifier or sequence model, or a "
                "list or dict of them."
            )
        if not isinstance(value, dict) and is_traced(value):
            raise TypeError("ef.save needs concrete arrays, so call it outside jit, vmap and grad.")
        return {"kind": codec.kind} | codec.encode(value, self)

    def write_array(self, array: Any) -> Node:
        if array is None:
            return None
        self.arrays.append(np.asarray(array))
        is_weak = getattr(array, "weak_type", False)
        return {"array": len(self.arrays) - 1} | ({"weak": True} if is_weak else {})

    def write_arrays(self, **arrays: Any) -> dict[str, Node]:
        return {name: self.write_array(array) for name, array in arrays.items()}

    def write_tree(self, tree: Tree) -> Node:
        """Write one array, or the list of the arrays of a tree that is structured like η."""
        if tree is None or jax.tree_util.all_leaves([tree]):
            return self.write_array(tree)
        return [*map(self.write_array, jax.tree.leaves(tree))]


class Reader:
    """Holds one file's arrays, and the caller's code. Each `read_` method maps null to None.

    Attributes:
        families, links, functions: the arguments of `load`.
    """

    def __init__(
        self,
        codecs: Iterable[Codec],
        arrays: list[np.ndarray],
        families: list[Any],
        links: list[Any],
        functions: Mapping[str, object],
    ) -> None:
        self._codecs, self._arrays = {codec.kind: codec for codec in codecs}, arrays
        self.families, self.links, self.functions = families, links, functions

    def read_result(self, node: Node, *kinds: str) -> Any:
        """Decode a result, which must be of one of `kinds` if any are given."""
        if node is None:
            return None
        codec = look_up(self._codecs, node["kind"], "kind of result")
        if kinds and codec.kind not in kinds:
            raise ValueError(f"a {codec.kind} is in the position of a {' or '.join(kinds)}")
        return codec.decode(node, self)

    def read_host_array(self, node: Node) -> Any:
        """Return a NumPy array of the stored dtype."""
        return None if node is None else self._arrays[node["array"]]

    def read_array(self, node: Node) -> Any:
        """Return a JAX array, which is narrowed to 32 bits unless x64 is enabled."""
        if node is None:
            return None
        return _copy_to_device(self.read_host_array(node), node.get("weak", False))

    def read_tree(
        self, node: Node, get_structure: Callable[[], Tree], *, on_host: bool = False
    ) -> Tree:
        """Invert `write_tree`. `get_structure` returns a tree that is structured like η."""
        read = self.read_host_array if on_host else self.read_array
        if not isinstance(node, list):
            return read(node)
        return jax.tree.unflatten(jax.tree.structure(get_structure()), map(read, node))


def look_up[T](table: Mapping[str, T], name: str, description: str) -> T:
    """Find a name from the file in one of this release's tables."""
    if name not in table:
        raise LoadError(
            f"The file has the {description} {name!r}, which this release does not know. If a "
            "newer release of expfam_jax wrote the file, upgrade to load it."
        )
    return table[name]


def read_float_dtype(name: str) -> np.dtype:
    dtypes: dict[str, np.dtype] = {"float32": FLOAT32, "float64": FLOAT64}
    return look_up(dtypes, name, "dtype")


def _copy_to_device(array: np.ndarray, is_weak: bool) -> Array:
    with np.errstate(over="ignore"):
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if narrowed.dtype != array.dtype:
        is_integer = array.dtype.kind in "iu"
        is_lost = narrowed != array if is_integer else np.isinf(narrowed) & np.isfinite(array)
        if is_lost.any():
            index = find_first_true(np.asarray(is_lost))
            raise LoadError(
                f"An array of the file has {array[index]}{describe_index(index)}, which overflows "
                f"{narrowed.dtype}. Set jax.config.update('jax_enable_x64', True) to load it."
            )
    return wrap_host_array(narrowed, is_weak)
