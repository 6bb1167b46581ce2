"""Linear Gaussian state-space models, and their fits."""

from typing import Any, override

import numpy as np

from ..backend.event_ndims import get_event_ndims
from ..estimation.interval_methods import WALD
from ..inputs.validation import check_broadcast
from ..models.state_space.arguments import EntryNames, read_time_varying
from ..models.state_space.mle import blocks
from ..models.state_space.mle.estimates import StateSpaceOutput
from ..models.state_space.mle.result import StateSpaceFit
from ..models.state_space.model import LinearGaussianModel
from ..models.state_space.system import EVENT_AXES, REQUIRED_NAMES, System
from .archive import Node
from .codec import Codec, Reader, Writer, look_up
from .labels import read_names, write_names
from .loaded.errors import PRINTED_LEVEL
from .loaded.state_space import LoadedStateSpaceFit
from .values import read_value, write_value


def _check_shapes(system: System, names: EntryNames) -> None:
    """The values are not checked, since those of a failed fit are NaN."""
    if missing := [name for name in REQUIRED_NAMES if name not in system.values]:
        raise KeyError(missing[0])
    sizes = {kind: len(labels) for kind, labels in names._asdict().items() if labels is not None}
    for name, value in system.values.items():
        kinds = look_up(EVENT_AXES, name, "parameter")
        for kind, size in zip(kinds, value.shape[-len(kinds) :], strict=True):
            if sizes.setdefault(kind, size) != size:
                raise ValueError(
                    f"{name} has shape {value.shape}, but {kind}_size is {sizes[kind]}"
                )
    check_broadcast(system, get_event_ndims(system), "the model's arrays")


class LinearGaussianModelCodec(Codec[LinearGaussianModel]):
    kind, types = "linear_gaussian_model", (LinearGaussianModel,)

    @override
    def encode(self, value: LinearGaussianModel, writer: Writer) -> dict[str, Node]:
        arrays, names = value._system.values, value._names._asdict()
        return {
            "params": writer.write_arrays(**{n: arrays[n] for n in EVENT_AXES if n in arrays}),
            "time_varying": value.time_varying,
            "labels": {kind: write_names(labels, writer) for kind, labels in names.items()},
        }

    @override
    def decode(self, node: Node, reader: Reader) -> LinearGaussianModel:
        values = {name: reader.read_array(array) for name, array in node["params"].items()}
        system = System(values, read_time_varying(node["time_varying"], values))
        names = EntryNames(*(read_names(node["labels"][k], reader) for k in EntryNames._fields))
        _check_shapes(system, names)
        return LinearGaussianModel.tree_unflatten(names, (system,))


def _write_block(block: blocks.Block, writer: Writer) -> dict[str, Node]:
    is_covariance = isinstance(block, blocks.CovarianceBlock)
    bounds = None if is_covariance else [write_value(float(b), writer) for b in block.get_bounds()]
    return {"is_free": writer.write_array(block.get_index_map() >= 0), "bounds": bounds}


def _read_block(name: str, node: Node, reader: Reader) -> blocks.Block:
    is_free = np.asarray(reader.read_host_array(node["is_free"]), bool)
    if node["bounds"] is None:
        return blocks.create_covariance_block(name, is_free)
    return blocks.create_block(name, is_free, *(read_value(b, reader) for b in node["bounds"]))


class StateSpaceFitCodec(Codec[StateSpaceFit]):
    kind, types = "state_space_fit", (StateSpaceFit, LoadedStateSpaceFit)

    @override
    def encode(self, value: StateSpaceFit, writer: Writer) -> dict[str, Node]:
        intervals = None if value._interval_method == WALD else value.confint(PRINTED_LEVEL)
        return {
            "dist": writer.write_result(value.dist),
            "params": writer.write_arrays(**value.params),
            "stderr": writer.write_arrays(**value.stderr),
            "free": {block.name: _write_block(block, writer) for block in value._blocks},
            "covariance_names": value.covariance_names,
            **writer.write_arrays(
                covariance=value.covariance,
                status=value.status,
                count=value.count,
                degrees_of_freedom=value.degrees_of_freedom,
                log_likelihood=value.log_likelihood,
            ),
            "interval_method": value._interval_method,
            "profile_intervals": intervals
            and {name: [*map(writer.write_array, ends)] for name, ends in intervals.items()},
        }

    @override
    def decode(self, node: Node, reader: Reader) -> StateSpaceFit:
        free, intervals = node["free"], node["profile_intervals"]
        output = StateSpaceOutput(
            params={name: reader.read_array(node["params"][name]) for name in free},
            stderr={name: reader.read_array(node["stderr"][name]) for name in free},
            covariance=reader.read_array(node["covariance"]),
            log_likelihood=reader.read_array(node["log_likelihood"]),
            observation_count=reader.read_array(node["count"]),
            degrees_of_freedom=reader.read_array(node["degrees_of_freedom"]),
            status=reader.read_array(node["status"]),
        )
        missing: Any = None
        fit = LoadedStateSpaceFit(
            reader.read_result(node["dist"], LinearGaussianModelCodec.kind),
            tuple(node["covariance_names"]),
            output,
            missing,
            tuple(_read_block(name, block, reader) for name, block in free.items()),
            _profile_intervals=intervals
            and {name: tuple(map(reader.read_array, intervals[name])) for name in free},
        )
        return fit.with_interval_method(node["interval_method"])
