"""The labels of axes, groups and classes. Each function maps None to null, and back."""

from typing import Any

from ..data.groups import GroupLabels
from ..inputs.labels import AxisLabels, Names
from .archive import Node
from .codec import Reader, Writer
from .values import read_value, write_value


def write_names(names: Names | None, writer: Writer) -> Node:
    return None if names is None else write_value(names.values, writer)


def read_names(node: Node, reader: Reader) -> Names | None:
    return None if node is None else Names(read_value(node, reader))


def read_groups(node: Node, reader: Reader) -> Any:
    return None if node is None else GroupLabels(read_value(node, reader))


def write_axis_labels(labels: AxisLabels | None, writer: Writer) -> Node:
    if labels is None:
        return None
    batch = [write_names(names, writer) for names in labels.batch]
    return {"batch": batch, "event": write_names(labels.event, writer)}


def read_axis_labels(node: Node, reader: Reader) -> AxisLabels | None:
    if node is None:
        return None
    batch = tuple(read_names(axis, reader) for axis in node["batch"])
    return AxisLabels(batch, read_names(node["event"], reader))
