"""Hidden Markov models, and their fits."""

from typing import override

from jax import Array

from ..models.latent.distribution import Mixture
from ..models.markov.distribution import HiddenMarkovModel
from ..models.markov.result import HiddenMarkovFit
from ..models.markov.states import ChainArrays
from .archive import Node
from .codec import Codec, Reader, Writer
from .loaded.mixtures import LoadedHiddenMarkovFit
from .mixtures import LatentFitCodec


class HiddenMarkovModelCodec(Codec[HiddenMarkovModel]):
    kind, types = "hidden_markov_model", (HiddenMarkovModel,)

    @override
    def encode(self, value: HiddenMarkovModel, writer: Writer) -> dict[str, Node]:
        return {
            "first_observation": writer.write_result(value._first),
            "transition_matrix": writer.write_array(value.transition_matrix),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> HiddenMarkovModel:
        first = reader.read_result(node["first_observation"], "mixture")
        matrix, count = reader.read_array(node["transition_matrix"]), first.component_count
        if matrix.shape[-2:] != (count, count):
            raise ValueError(f"a transition matrix of {count} states has shape {matrix.shape}")
        return HiddenMarkovModel.tree_unflatten(None, (first, matrix))


class HiddenMarkovFitCodec(LatentFitCodec[HiddenMarkovFit]):
    kind, types = "hidden_markov_fit", (HiddenMarkovFit, LoadedHiddenMarkovFit)

    @override
    def _read_dist(self, node: Node, reader: Reader) -> tuple[Mixture, dict[str, Array]]:
        model = reader.read_result(node, HiddenMarkovModelCodec.kind)
        return model._first, ChainArrays(model.initial_probs, model.transition_matrix)._asdict()
