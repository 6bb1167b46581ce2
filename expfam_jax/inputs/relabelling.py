"""Reordering the parameters of a labelled distribution or family to match other labels."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import broadcast_map, get_batch_shape, map_leaves
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.trees import Tree, concatenate_leaves
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily, create_example_family
from ..core.spec import FamilySpec
from ..domains.matrix_symmetries import FACTOR
from ..numerics import linalg
from . import dataframes
from .labels import (
    AxisLabels,
    LabelError,
    Names,
    align_arguments,
    as_names,
    match_broadcast,
    match_rows,
)

type NameSequence = Sequence[Hashable] | Names | None

# Permuted and unpermuted values differ only by the rounding of sums in another order.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-8, 1e-10


class LabelledDistribution(Protocol):
    """The public form of a distribution, which has labels where a `BoundDistribution` has none."""

    @property
    def _implicit_labels(self) -> AxisLabels | None: ...


def permute_batch(
    tree: Tree, event_ndims: Sequence[int], axis: int, indices: np.ndarray | None
) -> Tree:
    """Take `indices` along a negative batch `axis`, in each leaf that is not broadcast there."""
    if indices is None:
        return tree

    def permute_leaf(leaf: Array, event_ndim: int) -> Array:
        leaf_axis = leaf.ndim - event_ndim + axis
        is_shared = leaf_axis < 0 or leaf.shape[leaf_axis] == 1
        return leaf if is_shared else leaf[(slice(None),) * leaf_axis + (indices,)]

    return map_leaves(permute_leaf, tree, event_ndims)


def reorder_batch(
    tree: Tree,
    event_ndims: Sequence[int],
    actual: AxisLabels,
    expected: AxisLabels,
    name: str,
    *,
    allow_extra: bool = False,
) -> Tree:
    """Reorder each batch axis of `tree` from the labels `actual` to `expected`.

    With `allow_extra`, the entries whose labels are not expected are dropped.
    """
    for axis in range(-len(actual.batch), 0):
        names = actual.batch[axis], expected.get_batch_names(axis)
        indices = match_broadcast(*names, name, allow_extra=allow_extra)
        tree = permute_batch(tree, event_ndims, axis, indices)
    return tree


def permute_event(tree: Tree, event_ndims: Sequence[int], indices: Array | np.ndarray) -> Tree:
    """Take `indices` along every event axis of the leaves."""

    def permute_leaf(path: jax.tree_util.KeyPath, leaf: Array, event_ndim: int) -> Array:
        if path[-1:] == (jax.tree_util.DictKey(FACTOR),):
            return _restore_triangular(leaf[..., indices, :])
        for axis in range(-event_ndim, 0):
            leaf = jnp.take(leaf, indices, axis)
        return leaf

    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves = (permute_leaf(*pair, ndim) for pair, ndim in zip(pairs, event_ndims, strict=True))
    return jax.tree.unflatten(structure, leaves)


def _has_event_size(tree: Tree, event_ndims: Sequence[int], size: int) -> bool:
    pairs = zip(jax.tree.leaves(tree), event_ndims, strict=True)
    return all(leaf.shape[leaf.ndim - ndim :] == (size,) * ndim for leaf, ndim in pairs)


def is_exchangeable(family: BoundFamily) -> bool:
    """Whether permuting the entries of x permutes those of T, η and the parameters alike.

    That fails for a family such as a Markov chain, where the order of the columns matters.
    """
    shapes, size = family.get_natural_shapes(), family.event_size or 0
    event_ndims = [leaf.ndim for leaf in jax.tree.leaves(shapes)]
    has_plain_axes = family.event_shape == (size,) * len(family.event_shape)
    return (
        has_plain_axes
        and _has_event_size(shapes, event_ndims, size)
        and _is_exchangeable(family.spec, size)
    )


@functools.lru_cache(1024)
def _is_exchangeable(spec: FamilySpec, size: int) -> bool:
    # A cycle and a transposition generate every permutation.
    generators = np.array([np.roll(np.arange(size), 1), [1, 0, *range(2, size)]])
    with jax.core.eval_context():
        return bool(_is_equivariant(generators, spec=spec, size=size))


@jit_in_float64
def _is_equivariant(permutations: Array, *, spec: FamilySpec, size: int) -> Array:
    family = create_example_family(spec, size)
    names = spec.estimable_names if spec.has_named_parameters else ()
    values = {name: family.get_domain(name).get_probe_value(0.7, size) for name in names}

    def evaluate_family(y: Array, values: Tree) -> Tree:
        eta = family.to_natural(values) if values else None
        x, statistic = family.transform_forward(y), family.compute_statistic(y)
        return x, statistic, family.compute_log_base(y), eta

    def is_commutative(indices: Array) -> Array:
        def permute_tree(tree: Tree) -> Tree:
            return permute_event(tree, [leaf.ndim for leaf in jax.tree.leaves(tree)], indices)

        arguments = family.support.untruncated.get_probe_value(jnp.array(-0.4), size), values
        actual = concatenate_leaves(evaluate_family(*permute_tree(arguments)))
        expected = concatenate_leaves(permute_tree(evaluate_family(*arguments)))
        return jnp.allclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)

    return jax.vmap(is_commutative)(permutations).all()


@jit_in_float64
def _restore_triangular(factor: Array) -> Array:
    return broadcast_map(linalg.factorize_gram_matrix, (factor,), [2])


def align_parameters(
    labelled: Tree,
    batch: Sequence[NameSequence] = (),
    event: NameSequence = None,
    *,
    name: str = "The prior",
) -> Tree:
    """Reorder a distribution or a family to match these labels, and remove its own.

    A list or dict of them is aligned item by item. Anything unlabelled is returned as it is.

    Args:
        batch: the labels of the last batch axes, aligned from the right.
        event: the labels of the entries of a vector, and of both axes of a matrix.
        name: the name of the argument, for error messages.
    """
    if isinstance(labelled, Mapping):
        return {key: align_parameters(v, batch, event, name=name) for key, v in labelled.items()}
    if type(labelled) in (list, tuple):
        return type(labelled)(align_parameters(v, batch, event, name=name) for v in labelled)
    if (labels := get_labels(labelled)) is None:
        return labelled
    expected = AxisLabels(tuple(map(as_names, batch)), as_names(event))
    return reorder_parameters(labelled._with_labels(None), labels, expected, name)


def reorder_parameters(
    tree: Tree, actual: AxisLabels, expected: AxisLabels, name: str, *, allow_extra: bool = False
) -> Tree:
    """Like `reorder_batch`, for the batch axes and the event axes of a pytree of parameters."""
    event_ndims = get_event_ndims(tree)
    tree = reorder_batch(tree, event_ndims, actual, expected, name, allow_extra=allow_extra)
    if (indices := match_broadcast(actual.event, expected.event, name)) is None:
        return tree
    check_permutable(_has_event_size(tree, event_ndims, len(indices)), name, actual, expected)
    return permute_event(tree, event_ndims, indices)


def check_permutable(
    is_permutable: bool, name: str, actual: AxisLabels, expected: AxisLabels
) -> None:
    if not is_permutable:
        raise LabelError(
            f"{name} has the columns {actual.event}, and in this family they cannot be reordered "
            f"to {expected.event}. Select the columns in one order before each call."
        )


def get_labels(value: object) -> AxisLabels | None:
    """Return the labels of a distribution or a family; None if it has none, or is neither."""
    labels = getattr(value, "_axis_labels", None)
    if labels is None or (bound := getattr(value, "_bound", None)) is None:
        return None
    event_ndims = get_event_ndims(bound)
    labels = labels.restrict_to_batch(get_batch_shape(bound, event_ndims))
    # A family keeps the labels of a vector only while it has such a parameter.
    has_event = isinstance(bound, BoundDistribution) or any(event_ndims)
    return labels.to_canonical() if has_event else labels.drop_event()


def attach_batch_labels(distribution: Tree, labels: AxisLabels) -> Tree:
    """Give `distribution` these `labels` along each batch axis that has none.

    The default labels 0, 1, 2, ... are stored outside the pytree, so that they align a series
    while the pytree structure stays that of an unlabelled distribution.
    """
    existing = distribution._axis_labels or AxisLabels()
    explicit = existing.merge_with(labels.drop_default_batch()).to_canonical()
    result = dataclasses.replace(distribution, _axis_labels=explicit)
    if any(names and names.is_default for names in labels.batch):
        object.__setattr__(result, "_implicit_labels", existing.merge_with(labels))
    return result


def get_alignment_labels(distribution: LabelledDistribution) -> AxisLabels | None:
    """Like `get_labels`, with the default labels that `attach_batch_labels` stores separately."""
    if (labels := distribution._implicit_labels) is None:
        return get_labels(distribution)
    batch_shape = get_batch_shape(distribution, get_event_ndims(distribution))
    return labels.restrict_to_batch(batch_shape).to_canonical()


def align_pair(first: LabelledDistribution, second: Any) -> tuple[Any, AxisLabels | None]:
    """Reorder the distribution `second` to match `first`. Also returns their joint labels."""
    if (actual := get_alignment_labels(second)) is None:
        return second, get_labels(first)
    expected = get_alignment_labels(first) or AxisLabels()
    name = "The second distribution"
    if not second.event_shape:
        actual = AxisLabels(actual.batch)  # A product matches its scalar factors itself.
    elif match_broadcast(actual.event, expected.event, name) is not None:
        check_permutable(is_exchangeable(second._bound.family), name, actual, expected)
    aligned = reorder_parameters(second.drop_labels(), actual, expected, name)
    labels = expected.merge_with(actual)
    if first._implicit_labels or second._implicit_labels:
        labels = labels.drop_default_batch()
    return aligned, labels.to_canonical()


def align_named_parameters[T](
    spec: FamilySpec, arguments: dict[str, T], labels: AxisLabels | None
) -> tuple[dict[str, T], AxisLabels | None]:
    """Put parameters that may be series or frames in one order. Also returns its labels."""
    if all(map(dataframes.is_unlabelled, arguments.values())):
        return arguments, labels
    event_ndims = {name: len(spec.domains[name].get_public_shape(1)) for name in arguments}
    return _align_family_arguments(spec, arguments, event_ndims, labels)


def align_natural_parameters(
    spec: FamilySpec, shapes: Tree, eta: Tree, labels: AxisLabels | None
) -> tuple[Tree, AxisLabels | None]:
    """Like `align_named_parameters`, for an `eta` whose parts have these `shapes`."""
    is_tuple = isinstance(shapes, tuple) and isinstance(eta, tuple | list)
    parts, part_shapes = (eta, shapes) if is_tuple else ([eta], [shapes])
    if all(map(dataframes.is_unlabelled, parts)) or len(parts) != len(part_shapes):
        return eta, labels
    arguments = {f"eta[{i}]" if is_tuple else "eta": part for i, part in enumerate(parts)}
    event_ndims = dict(zip(arguments, (getattr(s, "ndim", 0) for s in part_shapes), strict=True))
    arguments, labels = _align_family_arguments(spec, arguments, event_ndims, labels)
    return tuple(arguments.values()) if is_tuple else arguments["eta"], labels


def _align_family_arguments[T](
    spec: FamilySpec,
    arguments: dict[str, T],
    event_ndims: dict[str, int],
    labels: AxisLabels | None,
) -> tuple[dict[str, T], AxisLabels | None]:
    arguments, labels = align_arguments(arguments, event_ndims, labels)
    if spec.static_support.get_public_shape(1) or labels is None or labels.event is None:
        return arguments, labels
    # A scalar observation has no columns. A vector parameter runs along the classes 0, 1, ...
    if spec.dimension and len(labels.event) > 1:
        classes = AxisLabels((), Names(range(len(labels.event))))
        arguments, _ = align_arguments(arguments, event_ndims, classes)
    return arguments, labels.drop_event()


def permute_batch_by_index(
    labelled: Tree, axis: int, index: Names | None, name: str, reference: str
) -> Tree:
    """Reorder a negative batch `axis` of `labelled` to match the row labels `index`."""
    labels = labelled._axis_labels
    if index is None or (actual := labels.get_batch_names(axis)) is None:
        return labelled
    indices = match_rows(actual, index, name, reference)
    result = permute_batch(labelled, get_event_ndims(labelled), axis, indices)
    return result._with_labels(AxisLabels((index, *[None] * (-axis - 1))).merge_with(labels))
