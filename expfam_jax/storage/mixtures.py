"""Mixtures, their fits, and classifiers."""

import abc
from typing import Any, override

from jax import Array

from ..backend.trees import Tree
from ..distributions.product import get_factor_labels, get_factors
from ..models.latent.classifier import Classifier
from ..models.latent.distribution import Mixture
from ..models.latent.estimates import LatentOutput
from ..models.latent.mixing import Logits, Mixing, Weights
from ..models.latent.reading import MixtureLabels
from ..models.latent.result import LatentFit, MixtureFit
from ..models.markov.result import HiddenMarkovFit
from .archive import Node
from .codec import Codec, Reader, Writer, look_up
from .families import read_params, write_params
from .labels import read_groups, write_names
from .loaded.mixtures import LoadedLatentFit, LoadedMixtureFit

_MIXINGS: dict[str, Any] = {"weights": Weights, "logits": Logits}


def _write_mixing(mixing: Mixing | None, writer: Writer) -> Node:
    if mixing is None:
        return None
    form = next(name for name, cls in _MIXINGS.items() if type(mixing) is cls)
    return {"form": form, "values": writer.write_array(mixing.values)}


def _read_mixing(node: Node, reader: Reader) -> Mixing | None:
    return node and look_up(_MIXINGS, node["form"], "form")(reader.read_array(node["values"]))


class MixtureCodec(Codec[Mixture]):
    kind, types = "mixture", (Mixture,)

    @override
    def encode(self, value: Mixture, writer: Writer) -> dict[str, Node]:
        return {
            "weights": _write_mixing(value._mixing, writer),
            "components": writer.write_result(value.components),
            "free_total_factors": value._free_total_factors,
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Mixture:
        children = _read_mixing(node["weights"], reader), reader.read_result(node["components"])
        return Mixture.tree_unflatten(tuple(node["free_total_factors"]), children)


def _write_errors(fit: LatentFit, writer: Writer) -> Node:
    if not (fit._has_errors and (writer.precomputes or isinstance(fit, LoadedLatentFit))):
        return None
    states, factors = fit._compute_errors()
    return {
        **writer.write_arrays(**dict(sorted(states.items()))),
        "factors": [write_params(errors, writer) for errors in factors],
    }


def _read_errors(node: Node, mixture: Mixture, names: list[str], reader: Reader) -> Tree:
    if node is None:
        return None
    pairs = zip(node["factors"], get_factors(mixture.components), strict=True)
    factors = [read_params(errors, factor.family._bound, reader) for errors, factor in pairs]
    return {name: reader.read_array(node[name]) for name in names}, factors


class LatentFitCodec[Fit: (MixtureFit, HiddenMarkovFit)](Codec[Fit]):
    """The last of `types` is the loaded class."""

    @abc.abstractmethod
    def _read_dist(self, node: Node, reader: Reader) -> tuple[Mixture, dict[str, Array]]:
        """The distribution of the first row, and the states' own parameters."""

    @override
    def encode(self, value: Fit, writer: Writer) -> dict[str, Node]:
        return {
            "dist": writer.write_result(value.dist),
            "stderr": _write_errors(value, writer),
            **writer.write_arrays(
                status=value.status,
                count=value.count,
                degrees_of_freedom=value.degrees_of_freedom,
                log_likelihood=value.log_likelihood,
                steps=value.steps,
                trace=value.trace,
            ),
            "bics": value.bics and [[k, writer.write_array(bic)] for k, bic in value.bics.items()],
            "has_prior": value.has_prior,
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Fit:
        state_params: dict[str, Array]
        mixture, state_params = self._read_dist(node["dist"], reader)
        factors = get_factors(mixture.components)
        missing: Any = None
        output = LatentOutput(
            state_params=state_params,
            state_statistics=missing,
            shares=missing,
            values=[factor._values for factor in factors],
            point=missing,
            log_likelihood=reader.read_array(node["log_likelihood"]),
            observation_count=reader.read_array(node["count"]),
            degrees_of_freedom=reader.read_array(node["degrees_of_freedom"]),
            status=reader.read_array(node["status"]),
            step_count=reader.read_array(node["steps"]),
            trace=reader.read_array(node["trace"]),
            penalty=missing,
        )
        axis_labels = tuple(factor._axis_labels for factor in factors)
        return self.types[-1](
            missing,
            output,
            MixtureLabels(get_factor_labels(mixture.components), axis_labels),
            node["bics"] and {count: reader.read_array(bic) for count, bic in node["bics"]},
            _families=tuple(factor.family for factor in factors),
            _errors=_read_errors(node["stderr"], mixture, [*state_params], reader),
            _free_total_factors=mixture._free_total_factors,
            _has_prior=node["has_prior"],
        )


class MixtureFitCodec(LatentFitCodec[MixtureFit]):
    kind, types = "mixture_fit", (MixtureFit, LoadedMixtureFit)

    @override
    def _read_dist(self, node: Node, reader: Reader) -> tuple[Mixture, dict[str, Array]]:
        mixture = reader.read_result(node, "mixture")
        return mixture, {"weights": mixture.weights}


class ClassifierCodec(Codec[Classifier]):
    kind, types = "classifier", (Classifier,)

    @override
    def encode(self, value: Classifier, writer: Writer) -> dict[str, Node]:
        return {
            "fit": writer.write_result(value.fit),
            "classes": write_names(value._classes, writer),
            "class_prior": _write_mixing(value._class_prior, writer),
            "loss": writer.write_array(value.loss),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Classifier:
        return Classifier(
            reader.read_result(node["fit"], "mixture_fit"),
            _read_mixing(node["class_prior"], reader),
            reader.read_array(node["loss"]),
            read_groups(node["classes"], reader),
        )
