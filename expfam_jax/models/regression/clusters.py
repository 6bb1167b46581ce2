"""A regression's argument `clusters` or `folds`, as integer codes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...backend.batching import Shape
from ...backend.placement import AnyArray
from ...backend.trees import is_traced
from ...data.groups import find_invalid_code, read_groups
from ...data.observations import align_row_array
from ...inputs.messages import describe_index


class Clusters(NamedTuple):
    codes: AnyArray  # One for each row, or −1 for a missing label.
    bound: int  # Every code is smaller.


def _encode_traced_labels(labels: object, name: str) -> Clusters:
    """The number of distinct labels is unknown, so each code is an index into the sorted rows."""
    values = jnp.asarray(labels)
    if values.ndim != 1:
        raise ValueError(
            f"{name} needs one label for each observation, but has shape {values.shape}."
        )
    codes = jnp.searchsorted(jnp.sort(values), values)
    return Clusters(jnp.where(jnp.isnan(values), -1, codes), max(len(values), 1))


def read_clusters(
    labels: object, weights: AnyArray | None, outer_shape: Shape, axis: int, name: str
) -> Clusters:
    """`weights` has an axis for each in `outer_shape`, and is 0 in the excluded rows."""
    if isinstance(labels, str):
        raise ValueError(f"{name} is {labels!r}, but only a formula has a frame to read it from.")
    if is_traced(labels[:1] if isinstance(labels, list | tuple) else labels):
        clusters = _encode_traced_labels(labels, name)
    else:
        grouping = read_groups(labels, None, name)
        assert grouping is not None
        clusters = Clusters(grouping.codes, len(grouping.labels))
    if (label_count := len(clusters.codes)) != outer_shape[axis]:
        raise ValueError(f"{name} has {label_count} labels for {outer_shape[axis]} observations.")
    if is_traced(clusters.codes):
        return clusters
    codes = align_row_array(np.asarray(clusters.codes), name, outer_shape, axis)
    if (index := find_invalid_code(codes, clusters.bound, weights)) is not None:
        raise ValueError(
            f"The label in {name}{describe_index(index[axis : axis + 1])} is missing. Correct "
            "it, or exclude its row with where=."
        )
    if clusters.bound < 2:
        raise ValueError(f"{name} needs at least 2 distinct labels, but has {clusters.bound}.")
    return clusters
