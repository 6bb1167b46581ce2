"""The result of `fit_linear_posterior`."""

from typing import override

from ..data.storage import from_host_float64, to_host_float64
from ..models.regression.conjugate.noise import GammaNoise, KnownNoise, Noise
from ..models.regression.conjugate.result import LinearPosterior
from ..models.regression.conjugate.update import LinearState
from ..models.regression.result import Description
from .archive import Node
from .codec import Codec, Reader, Writer
from .columns import read_columns, write_columns


def _write_noise(noise: GammaNoise | KnownNoise, writer: Writer) -> Node:
    if isinstance(noise, KnownNoise):
        return writer.write_arrays(scale=noise.scale)
    return writer.write_arrays(concentration=noise.concentration, rate=noise.rate)


def _read_noise(node: Node, reader: Reader) -> Noise:
    if "scale" in node:
        return KnownNoise(reader.read_host_array(node["scale"]))
    return GammaNoise(*(reader.read_host_array(node[key]) for key in ("concentration", "rate")))


class LinearPosteriorCodec(Codec[LinearPosterior]):
    kind, types = "linear_posterior", (LinearPosterior,)

    @override
    def encode(self, value: LinearPosterior, writer: Writer) -> dict[str, Node]:
        state, description = to_host_float64(value._state), value._description
        return {
            **writer.write_arrays(
                coef=state.loc,
                scale_tril=state.scale_tril,
                count=state.observation_count,
                log_evidence=value.log_evidence,
                status=value.status,
            ),
            "noise": _write_noise(state.noise, writer),
            "columns": write_columns(description.columns, writer),
            "has_intercept": value._has_intercept,
            "axis": description.axis,
            "formula_text": value._formula_text,
        }

    @override
    def decode(self, node: Node, reader: Reader) -> LinearPosterior:
        state = LinearState(
            loc=reader.read_host_array(node["coef"]),
            scale_tril=reader.read_host_array(node["scale_tril"]),
            noise=_read_noise(node["noise"], reader),
            observation_count=reader.read_host_array(node["count"]),
        )
        columns = read_columns(node["columns"], reader)
        return LinearPosterior(
            reader.read_array(node["log_evidence"]),
            reader.read_array(node["status"]),
            from_host_float64(state),
            Description("Normal", columns, None, 0, node["axis"], has_prior=True),
            node["has_intercept"],
            node["formula_text"],
        )
