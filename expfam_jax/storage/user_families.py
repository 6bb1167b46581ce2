"""Identifying a user's family, whose functions a file cannot hold, by their values at probes."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.host import evaluate_on_host
from ..backend.trees import concatenate_leaves
from ..core.bound_family import BoundFamily
from ..core.spec import FamilySpec
from ..core.variants import BOUNDS
from ..domains.symmetries import Values
from .archive import Node
from .codec import LoadError, Reader, Writer
from .sizes import read_size, write_size

# The file holds the inputs that these give, so they may change.
_POINT_PROBES, _CONSTANT_PROBE, _PARAMETER_PROBE = (-2.1, -0.7, 0.1, 0.4, 1.3), 1.3, 0.37
_DEFAULT_DIMENSION = 3
# A user's function may close over arrays that are float32 in one process and float64 in another.
_PROBE_RTOL, _PROBE_ATOL = 1e-5, 1e-7
_DESCRIPTIONS = {
    "support": "its support",
    "observations": "its transform",
    "sufficient_statistic": "its sufficient statistic",
    "log_base_measure": "its base measure",
    "natural": "its map from the parameters to η",
}


def matches_probe(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether a function of the caller gives the values that were saved."""
    return actual.shape == expected.shape and np.allclose(
        actual, expected, _PROBE_RTOL, _PROBE_ATOL, equal_nan=True
    )


def _choose_inputs(*, spec: FamilySpec, size: int) -> tuple[Values, Array]:
    params = {
        name: domain.get_probe_value(_PARAMETER_PROBE * (index + 1), size)
        for index, (name, domain) in enumerate(spec.parameters.items())
    }
    for name in spec.constants:
        domain, is_bound = spec.parameters[name], spec.is_truncated and name in BOUNDS
        params[name] = (
            domain.get_example(size) if is_bound else domain.get_probe_value(_CONSTANT_PROBE, size)
        )
    support = _bind_constants(params, spec, size).support.untruncated
    return params, jnp.stack([support.get_probe_value(u, size) for u in _POINT_PROBES])


def _bind_constants(params: Values, spec: FamilySpec, size: int) -> BoundFamily:
    return BoundFamily(spec, size, {name: params[name] for name in spec.constants})


def _compute_outputs(params: Values, points: Array, *, spec: FamilySpec, size: int) -> Values:
    family = _bind_constants(params, spec, size)
    support = family.support.untruncated
    has_natural = spec.has_named_parameters
    return {
        "support": concatenate_leaves([jnp.asarray(e, float) for e in (support.low, support.high)]),
        "observations": jax.vmap(family.transform_forward)(points),
        "sufficient_statistic": jax.vmap(
            lambda point: concatenate_leaves(family.compute_statistic(point))
        )(points),
        "log_base_measure": jax.vmap(family.compute_log_base)(points),
        "natural": concatenate_leaves(family.to_natural(params)) if has_natural else jnp.zeros(0),
    }


def write_family_check(spec: FamilySpec, size: int | None, writer: Writer) -> Node:
    size = size or _DEFAULT_DIMENSION
    params, points = evaluate_on_host(_choose_inputs, spec=spec, size=size)
    outputs = evaluate_on_host(_compute_outputs, params, points, spec=spec, size=size)
    return {
        "dimension": write_size(size),
        "params": {name: writer.write_array(params[name]) for name in spec.parameters},
        "points": writer.write_array(points),
        "outputs": writer.write_arrays(**outputs),
    }


def find_user_spec(
    name: str, check: Node, candidates: Iterable[FamilySpec], reader: Reader
) -> FamilySpec:
    """Find the one of `candidates` that has this name, and reproduces the stored `check`."""
    remedy = "Pass the family that was saved, as in ef.load(path, families=[family])."
    message = f"The file uses the family {name!r}, which is not in the catalogue."
    for spec in candidates:
        if spec.name == name:
            if (difference := _find_difference(spec, check, reader)) is None:
                return spec
            message = (
                f"The family {name!r} in families= differs from the saved one in {difference}."
            )
    raise LoadError(f"{message} {remedy}")


def _find_difference(spec: FamilySpec, check: Node, reader: Reader) -> str | None:
    params = {name: reader.read_host_array(node) for name, node in check["params"].items()}
    if [*params] != [*spec.parameters]:
        return f"its parameters, which were {', '.join(params) or 'unnamed'}"
    points, size = reader.read_host_array(check["points"]), read_size(check["dimension"])
    try:
        outputs = evaluate_on_host(_compute_outputs, params, points, spec=spec, size=size)
    except TypeError, ValueError, IndexError:
        return "the shapes of its arguments"
    for key, description in _DESCRIPTIONS.items():
        if not matches_probe(outputs[key], reader.read_host_array(check["outputs"][key])):
            return description
    return None
