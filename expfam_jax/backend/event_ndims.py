"""Declaring, on each field of a pytree class, how many trailing axes are not batch axes."""

import dataclasses
import functools
import typing
from annotationlib import Format
from collections.abc import Callable
from types import NoneType
from typing import Annotated, Any

from jax import Array
from jax.tree_util import tree_flatten, tree_leaves

from .precision import Float64Value, get_float64_event_ndims
from .trees import Tree

type _Declaration = int | Callable[..., Tree]


@dataclasses.dataclass(frozen=True)
class EventNdim:
    """Annotates a field of a `pytree` class or a named tuple: `Annotated[Array, EventNdim(1)]`.

    Attributes:
        value: the number of event axes of every leaf of the field; or a function from the field's
            owner and the `context` of `get_event_ndims` to either a flat list with one such number
            for each leaf, or a tree prefix of dicts and tuples.
    """

    value: _Declaration


# A batch of scalars, vectors or matrices; or a pytree whose every leaf is such a batch.
Scalars = Annotated[Array, EventNdim(0)]
Vectors = Annotated[Array, EventNdim(1)]
Matrices = Annotated[Array, EventNdim(2)]


def _find_declaration(annotation: object) -> _Declaration | None:
    if isinstance(annotation, EventNdim):
        return annotation.value
    declarations = map(_find_declaration, typing.get_args(annotation))
    return next((value for value in declarations if value is not None), None)


@functools.cache
def _list_fields(cls: type) -> tuple[tuple[str, _Declaration | None], ...] | None:
    """List the fields that hold leaves, in pytree order; None for a plain container or an array."""
    if dataclasses.is_dataclass(cls):
        names = [f.name for f in dataclasses.fields(cls) if not f.metadata.get("static")]
    elif hasattr(cls, "_fields"):
        names = list(cls._fields)
    else:
        return None
    annotations = typing.get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
    return tuple((name, _find_declaration(annotations[name])) for name in names)


def _broadcast_prefix(prefix: Tree, tree: Tree) -> list[int]:
    if type(tree) is Float64Value:
        return get_float64_event_ndims(tree, _broadcast_prefix(prefix, tree.value))
    if type(prefix) is int:
        return [prefix] * len(tree_leaves(tree))
    if type(prefix) is list:
        return prefix
    # `jax.tree.broadcast` does the same in several times as long.
    structure: Any
    values, structure = tree_flatten(prefix)
    pairs = zip(values, structure.flatten_up_to(tree), strict=True)
    return [ndim for value, subtree in pairs for ndim in _broadcast_prefix(int(value), subtree)]


def get_event_ndims(tree: Tree, context: object = None) -> list[int]:
    """For each leaf of `tree`, count its trailing axes that are not batch axes.

    A field with no `EventNdim` must hold pytrees that declare their own. `context` is passed to the
    declarations that are functions, such as those that need a family. Every eager call runs this,
    so each class is inspected only once.
    """
    cls: type = type(tree)
    if cls is Float64Value:
        return get_float64_event_ndims(tree, get_event_ndims(tree.value, context))
    if (fields := _list_fields(cls)) is None:
        if isinstance(tree, dict):
            tree = [tree[key] for key in sorted(tree)]
        if not isinstance(tree, (list, tuple, NoneType)):
            raise TypeError(f"No field declares an EventNdim for this {cls.__name__}.")
        return [ndim for child in tree or () for ndim in get_event_ndims(child, context)]
    ndims = []
    for name, declaration in fields:
        if (child := getattr(tree, name)) is None:
            continue
        if declaration is None:
            ndims += get_event_ndims(child, context)
        else:
            prefix = declaration(tree, context) if callable(declaration) else declaration
            ndims += _broadcast_prefix(prefix, child)
    return ndims
