"""The stored form of a summary: plain arrays, and the identity of its family.

A family's functions cannot be pickled. So the reader finds the family among those that it has
defined, by its name and by the values of T and log h at a few points.
"""

from typing import NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.precision import FLOAT64, Float64Value, jit_in_float64, round_to_result_dtype
from ..backend.trees import Tree, concatenate_leaves
from ..core.bound_family import BoundFamily, create_example_family
from ..core.spec import FamilySpec
from ..core.zero_modified import find_modified_specs
from ..distributions.family import Family, wrap_family
from ..domains.symmetries import Standardization
from ..inputs.labels import AxisLabels, as_names
from ..numerics.starting_points import generate_irregular_values
from ..solver.likelihood import MeanStatistics
from .groups import GroupLabels

# Raise this with any change to `StoredSummary`, and keep reading the older versions.
VERSION = 2
# Stored fingerprints were computed at these points, so they must not change.
_PROBE_POINTS = np.array([-0.7, 0.4, 1.3])
# Another platform or release may round T and log h differently.
_FINGERPRINT_RTOL, _FINGERPRINT_ATOL = 1e-9, 1e-12


class StoredSummary(TypedDict):
    """The pickled dict. Its keys are part of the file format."""

    version: int
    family: str
    fingerprint: np.ndarray
    size: int | None
    known: dict[str, np.ndarray]  # The fixed parameters.
    weight: Array
    mean: Tree
    log_base: Array
    frame: tuple[Array | None, ...]  # The standardization.
    precision: str | None
    groups: np.ndarray | None
    # Version 1 stored no axis labels.
    batch_names: NotRequired[list[list[object] | None]]
    event_names: NotRequired[list[object] | None]


class SummaryFields(NamedTuple):
    """The fields of a `Summary`, in order."""

    family: Family
    statistics: Float64Value
    data_dtype: np.dtype | None
    group_labels: GroupLabels | None
    axis_labels: AxisLabels | None


def pack_summary(summary: SummaryFields) -> StoredSummary:
    family, labels = summary.family, summary.axis_labels or AxisLabels()
    statistics = to_host_float64(summary.statistics)
    return {
        "version": VERSION,
        "family": family.spec.name,
        "fingerprint": _compute_fingerprint(family.spec, family.event_size),
        "size": family.event_size,
        "known": jax.tree.map(np.asarray, family.fixed_params),
        "weight": statistics.weight,
        "mean": statistics.mean,
        "log_base": statistics.log_base,
        "frame": tuple(statistics.standardization),
        "precision": None if summary.data_dtype is None else summary.data_dtype.name,
        "groups": None if summary.group_labels is None else summary.group_labels.values,
        "batch_names": [None if names is None else [*names] for names in labels.batch],
        "event_names": [*labels.event] if labels.event else None,
    }


def unpack_summary(state: StoredSummary) -> SummaryFields:
    if state["version"] > VERSION:
        raise ValueError(
            "This summary was stored by a newer release of expfam_jax. Upgrade to read it."
        )
    spec, fixed_params = _find_spec(state), jax.tree.map(jnp.asarray, state["known"])
    standardization = Standardization(*state["frame"])
    statistics = MeanStatistics(state["weight"], state["mean"], state["log_base"], standardization)
    batch_names = tuple(map(as_names, state.get("batch_names", ())))
    return SummaryFields(
        wrap_family(BoundFamily(spec, state["size"], fixed_params)),
        from_host_float64(statistics),
        None if state["precision"] is None else np.dtype(state["precision"]),
        None if state["groups"] is None else GroupLabels(state["groups"]),
        AxisLabels(batch_names, as_names(state.get("event_names"))).to_canonical(),
    )


def _find_spec(state: StoredSummary) -> FamilySpec:
    for spec in find_modified_specs(state["family"]):
        if _is_same_family(spec, state):
            return spec
    raise ValueError(
        f"This summary is for a family named {state['family']!r}, and none with its T and h is "
        "defined here. Define that family before you load the summary."
    )


def _is_same_family(spec: FamilySpec, state: StoredSummary) -> bool:
    fixed_names, needs_size = state["known"].keys(), spec.static_support.ndim or spec.dimension
    is_truncated_alike = ("low" in fixed_names) == ("low" in spec.constants)
    if not (is_truncated_alike and set(spec.constants) <= fixed_names):
        return False
    if needs_size and state["size"] is None:
        return False
    actual, expected = _compute_fingerprint(spec, state["size"]), state["fingerprint"]
    return actual.shape == expected.shape and np.allclose(
        actual, expected, _FINGERPRINT_RTOL, _FINGERPRINT_ATOL, equal_nan=True
    )


def _compute_fingerprint(spec: FamilySpec, size: int | None) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_evaluate_probes(_PROBE_POINTS, spec=spec, size=size))


@jit_in_float64
def _evaluate_probes(points: Array, *, spec: FamilySpec, size: int | None) -> Array:
    family = create_example_family(spec, size)

    def evaluate_probe(point: Array) -> Array:
        y = family.support.untruncated.get_probe_value(point, size)
        terms = concatenate_leaves(
            (family.compute_statistic(y), family.compute_log_base(y), family.transform_forward(y))
        )
        return terms @ generate_irregular_values(len(terms))

    return jax.vmap(evaluate_probe)(points)


def to_host_float64(tree: Tree) -> Tree:
    """Replace each `Float64Value` by its contents, as NumPy arrays with all their digits."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, round_to_result_dtype(tree, dtype=FLOAT64))


@jit_in_float64
def from_host_float64(tree: Tree) -> Float64Value:
    return Float64Value(tree)
