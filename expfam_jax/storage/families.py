"""Families: a name, the modifiers that were applied to it, and the fixed parameters."""

import functools
from collections.abc import Callable
from typing import override

from ..core.bound_family import BoundFamily
from ..core.spec import CATALOGUE, FamilySpec
from ..core.zero_modified import Hurdle, ZeroInflated, modify_zeros
from ..distributions.family import Family, wrap_family
from ..distributions.product import get_factors
from ..distributions.rounding import (
    HostValues,
    check_boundary_rounding,
    check_location_rounding,
    select_inexact,
)
from ..domains.symmetries import Values
from .archive import Node
from .codec import Codec, LoadError, Reader, Writer, look_up
from .labels import read_axis_labels, write_axis_labels
from .sizes import read_size, write_size
from .user_families import find_user_spec, write_family_check

# Each returns one object for all callers, by which a modified specification is recognised.
_MODIFIERS: dict[str, Callable[[FamilySpec], FamilySpec]] = {
    "truncated": lambda spec: spec.truncation,
    "zero_inflated": functools.partial(modify_zeros, kind=ZeroInflated),
    "hurdle": functools.partial(modify_zeros, kind=Hurdle),
}
_ZERO_MODIFIERS: dict[type, str] = {ZeroInflated: "zero_inflated", Hurdle: "hurdle"}


def _split_modifiers(spec: FamilySpec) -> tuple[FamilySpec, list[str]]:
    """Return the family that `spec` was derived from, and the modifiers in their order."""
    parent = getattr(spec.variant, "parent", None)
    modifier = _ZERO_MODIFIERS.get(type(spec.variant), "truncated")
    if (
        parent is None
        or CATALOGUE.get(spec.name) is spec
        or _MODIFIERS[modifier](parent) is not spec
    ):
        return spec, []
    root, modifiers = _split_modifiers(parent)
    return root, [*modifiers, modifier]


def _read_spec(node: Node, reader: Reader) -> FamilySpec:
    if node["check"] is None:
        spec = look_up(CATALOGUE, node["name"], "family")
    else:
        factors = (factor for family in reader.families for factor in get_factors(family))
        candidates = [_split_modifiers(factor.spec)[0] for factor in factors]
        spec = find_user_spec(node["name"], node["check"], candidates, reader)
    for modifier in node["modifiers"]:
        spec = look_up(_MODIFIERS, modifier, "modifier")(spec)
    return spec


def write_params(values: Values | None, writer: Writer) -> Node:
    return None if values is None else {n: writer.write_tree(v) for n, v in values.items()}


def read_params(node: Node, family: BoundFamily, reader: Reader) -> Values:
    """Read arrays by parameter name. Only η may consist of several."""
    return {name: reader.read_tree(part, family.get_natural_shapes) for name, part in node.items()}


def read_checked_params(
    node: Node,
    family: BoundFamily,
    reader: Reader,
    check_rounding: Callable[[Values, HostValues], None],
) -> Values:
    """`read_params`, for values that must have their domains' shapes and must survive float32."""
    values, domains = read_params(node, family, reader), family.spec.domains
    stored = {n: reader.read_host_array(node[n]) for n in node if n != family.spec.natural_name}
    for name, array in stored.items():
        expected = domains[name].get_shape(family.event_size)
        if array.shape[max(array.ndim - len(expected), 0) :] != expected:
            raise ValueError(f"{name} has shape {array.shape}, which must end in {expected}")
    host_values = select_inexact({n: a for n, a in stored.items() if a.dtype != values[n].dtype})
    try:
        check_boundary_rounding(family, host_values)
        check_rounding(values, host_values)
    except ValueError as error:
        raise LoadError(f"The file was saved with x64 enabled. {error}") from None
    return values


class FamilyCodec(Codec[Family]):
    kind, types = "family", (Family,)

    @override
    def encode(self, value: Family, writer: Writer) -> dict[str, Node]:
        root, modifiers = _split_modifiers(value.spec)
        is_built_in = CATALOGUE.get(root.name) is root
        return {
            "name": root.name,
            "check": None if is_built_in else write_family_check(root, value.event_size, writer),
            "modifiers": modifiers,
            "dimension": write_size(value.event_size),
            "fixed_params": write_params(value.fixed_params, writer),
            "labels": write_axis_labels(value._axis_labels, writer),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Family:
        free = BoundFamily(spec := _read_spec(node, reader), read_size(node["dimension"]), {})
        fixed_params = read_checked_params(
            node["fixed_params"], free, reader, lambda _, host: check_location_rounding(free, host)
        )
        labels = read_axis_labels(node["labels"], reader)
        return wrap_family(free.with_spec(spec, fixed_params), labels)
