"""The results of `posterior`."""

import contextlib
import dataclasses
import functools
from typing import Any, ClassVar, override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..bayes.base import Posterior
from ..bayes.diagonal import DiagonalPosterior
from ..bayes.exact import PairPosterior
from ..bayes.laplace import LaplacePosterior, LaplacePredictive
from ..bayes.natural import NaturalPosterior, NaturalUpdate
from ..bayes.products import ProductPosterior, join_posteriors
from ..data.storage import from_host_float64, to_host_float64
from ..distributions.family import get_free_natural_shapes
from ..distributions.product import Product
from ..priors.products import get_prior_layout, split_prior
from .archive import Node
from .codec import Codec, Reader, Writer
from .containers import ProductCodec
from .fits import find_omitted_input, join_fits
from .labels import read_axis_labels, read_groups, write_axis_labels, write_names
from .loaded.posteriors import LoadedLaplacePosterior, PredictiveMoments
from .priors import is_storable


class PosteriorCodec(Codec[Any]):
    """The fields of every posterior, which are all that a conjugate pair's has."""

    kind = "posterior"
    types: ClassVar[tuple[type, ...]] = (PairPosterior,)

    @override
    def encode(self, value: Posterior, writer: Writer) -> dict[str, Node]:
        return {
            "family": writer.write_result(value.family),
            "dist": writer.write_result(value.dist),
            "fit": writer.write_result(value.fit),
            **writer.write_arrays(status=value.status, log_evidence=value._log_evidence),
            "groups": write_names(value._labels, writer),
            "labels": write_axis_labels(value._axis_labels, writer),
        }

    def read_fields(self, node: Node, reader: Reader) -> tuple[Any, ...]:
        """Return the arguments of `Posterior`."""
        return (
            reader.read_result(node["family"], "family"),
            reader.read_result(node["dist"], "distribution", "conjugate_prior"),
            reader.read_array(node["status"]),
            reader.read_result(node["fit"], "fit"),
            read_groups(node["groups"], reader),
            read_axis_labels(node["labels"], reader),
            reader.read_array(node["log_evidence"]),
        )

    @override
    def decode(self, node: Node, reader: Reader) -> Posterior:
        return PairPosterior(*self.read_fields(node, reader))


class NaturalPosteriorCodec(PosteriorCodec):
    kind, types = "natural_posterior", (NaturalPosterior,)

    @override
    def encode(self, value: Any, writer: Writer) -> dict[str, Node]:
        update = to_host_float64(value._update)
        return super().encode(value, writer) | {
            "prior": writer.write_result(value._prior),
            "chi": writer.write_tree(update.chi),
            **writer.write_arrays(nu=update.nu, log_likelihood_constant=update.remainder),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Posterior:
        prior = reader.read_result(node["prior"], "conjugate_prior")
        get_structure = functools.partial(get_free_natural_shapes, prior.family._bound)
        update = NaturalUpdate(
            reader.read_tree(node["chi"], get_structure, on_host=True),
            reader.read_host_array(node["nu"]),
            reader.read_host_array(node["log_likelihood_constant"]),
        )
        arguments = *self.read_fields(node, reader), prior, from_host_float64(update)
        return NaturalPosterior(*arguments)


class DiagonalPosteriorCodec(PosteriorCodec):
    kind, types = "diagonal_posterior", (DiagonalPosterior,)

    @override
    def encode(self, value: Any, writer: Writer) -> dict[str, Node]:
        return super().encode(value, writer) | {"entries": writer.write_result(value.entries)}

    @override
    def decode(self, node: Node, reader: Reader) -> Posterior:
        arguments = (
            *self.read_fields(node, reader),
            reader.read_result(node["entries"], "posterior"),
        )
        return DiagonalPosterior(*arguments)


def _find_allowed_nodes(predictive: LaplacePredictive) -> Array:
    return predictive._compute_components()[1] > -jnp.inf


def _compute_node_mask(predictive: LaplacePredictive) -> Array | None:
    if is_storable(predictive.prior):
        return None
    mask = predictive._prepare_log_prob()._evaluate_batch(_find_allowed_nodes)
    return None if np.asarray(mask).all() else mask


def _compute_moments(predictive: LaplacePredictive, writer: Writer) -> PredictiveMoments:
    functions = LaplacePredictive._compute_element_mean, LaplacePredictive._compute_element_variance
    moments: list[Array | None] = [None, None]
    for index, function in enumerate(functions if writer.precomputes else ()):
        # Some families have no such moment.
        with contextlib.suppress(NotImplementedError):
            moments[index] = predictive._evaluate_batch(function)
    return PredictiveMoments(*moments)


class LaplacePosteriorCodec(PosteriorCodec):
    kind, types = "laplace_posterior", (LaplacePosterior, LoadedLaplacePosterior)

    @override
    def encode(self, value: Any, writer: Writer) -> dict[str, Node]:
        node = super().encode(value, writer) | {"loadings": writer.write_array(value._loadings)}
        if find_omitted_input(value.fit) is None:
            return node | {"predictive": None}
        if isinstance(value, LoadedLaplacePosterior):
            (mean, variance), mask = value._moments, value._node_mask
        else:
            predictive = value.predictive()
            mean, variance = _compute_moments(predictive, writer)
            mask = _compute_node_mask(predictive)
        return node | {"predictive": writer.write_arrays(mean=mean, variance=variance, mask=mask)}

    @override
    def decode(self, node: Node, reader: Reader) -> Posterior:
        arguments = *self.read_fields(node, reader), reader.read_array(node["loadings"])
        if (entry := node["predictive"]) is None:
            return LaplacePosterior(*arguments)
        mean, variance, mask = (reader.read_array(entry[k]) for k in ("mean", "variance", "mask"))
        arguments += PredictiveMoments(mean, variance), mask
        return LoadedLaplacePosterior(*arguments)


class ProductPosteriorCodec(ProductCodec):
    kind, types = "product_posterior", (ProductPosterior,)
    factor_kinds = "posterior", "natural_posterior", "diagonal_posterior", "laplace_posterior"

    @override
    def encode(self, value: ProductPosterior, writer: Writer) -> dict[str, Node]:
        return {
            "labels": value._product.labels,
            "factors": [*map(writer.write_result, value.factors)],
            "dist": writer.write_result(value.dist),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Posterior:
        labels, factors = self.read_factors(node, reader)
        family = Product(labels, tuple(factor.family for factor in factors))
        template = split_prior(family, reader.read_result(node["dist"]))[1]
        result = join_posteriors(labels, factors, get_prior_layout(template))
        fit: Any = result.fit and join_fits(labels, result.fit._list_factors())
        return dataclasses.replace(result, fit=fit)
