"""Summaries, and the sufficient statistics that fits also hold."""

from typing import override

from ..backend.precision import Float64Value
from ..core.bound_family import BoundFamily
from ..data.storage import from_host_float64, to_host_float64
from ..domains.symmetries import Standardization
from ..estimation.summaries import Summary
from ..solver.likelihood import MeanStatistics
from .archive import Node
from .codec import Codec, LoadError, Reader, Writer, read_float_dtype
from .labels import read_axis_labels, read_groups, write_axis_labels, write_names


def write_statistics(value: Float64Value, writer: Writer) -> Node:
    statistics = to_host_float64(value)
    return {"mean": writer.write_tree(statistics.mean)} | writer.write_arrays(
        count=statistics.weight,
        log_base_measure=statistics.log_base,
        shift=statistics.standardization.shift,
        scale=statistics.standardization.scale,
    )


def read_statistics(node: Node, family: BoundFamily, reader: Reader) -> Float64Value:
    count, log_base, shift, scale = (
        reader.read_host_array(node[key]) for key in ("count", "log_base_measure", "shift", "scale")
    )
    if (node["shift"] or node["scale"]) and not family.spec.symmetry.parameter_names:
        raise LoadError(
            f"The saved statistics are standardised, but {family.spec.name} has no symmetry. Pass "
            "the family with the symmetry hint that it had when it was saved."
        )
    mean = reader.read_tree(node["mean"], family.get_natural_shapes, on_host=True)
    return from_host_float64(MeanStatistics(count, mean, log_base, Standardization(shift, scale)))


class SummaryCodec(Codec[Summary]):
    kind, types = "summary", (Summary,)

    @override
    def encode(self, value: Summary, writer: Writer) -> dict[str, Node]:
        return {
            "family": writer.write_result(value.family),
            "statistics": write_statistics(value._statistics, writer),
            "data_dtype": None if value._data_dtype is None else value._data_dtype.name,
            "groups": write_names(value._group_labels, writer),
            "labels": write_axis_labels(value._axis_labels, writer),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Summary:
        family = reader.read_result(node["family"], "family")
        return Summary(
            family,
            read_statistics(node["statistics"], family._bound, reader),
            node["data_dtype"] and read_float_dtype(node["data_dtype"]),
            read_groups(node["groups"], reader),
            read_axis_labels(node["labels"], reader),
        )
