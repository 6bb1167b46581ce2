"""Distributions, sites, and conjugate priors over η."""

import functools
from typing import override

import jax
import numpy as np

from ..backend.event_ndims import get_event_ndims
from ..data.storage import from_host_float64, to_host_float64
from ..distributions.base import Independent
from ..distributions.distribution import Distribution
from ..distributions.family import Family, get_free_natural_shapes
from ..distributions.rounding import check_distribution_rounding
from ..distributions.sites import Site
from ..domains.symmetries import Values
from ..inputs.relabelling import attach_batch_labels
from ..inputs.validation import check_broadcast
from ..priors.conjugate import ConjugatePrior
from .archive import Node
from .codec import Codec, Reader, Writer, read_float_dtype
from .families import read_checked_params, write_params
from .labels import read_axis_labels, write_axis_labels


def read_free_params(node: Node, family: Family, reader: Reader) -> Values:
    """Read one value for each free parameter of `family`, in any of its forms."""
    spec = family.spec
    names = {spec.alternatives[n].replaces if n in spec.alternatives else n for n in node}
    if names != set(family.free_names) and names != {spec.natural_name}:
        raise ValueError(f"{family!r} has the parameters {[*node]}, and not {family.free_names}")
    return read_checked_params(
        node,
        family._bound,
        reader,
        lambda values, host: check_distribution_rounding(Distribution(family, values)._bound, host),
    )


class DistributionCodec(Codec[Distribution]):
    kind, types = "distribution", (Distribution,)

    @override
    def encode(self, value: Distribution, writer: Writer) -> dict[str, Node]:
        return {
            "family": writer.write_result(value.family),
            "params": write_params(value._values, writer),
            "labels": write_axis_labels(value._axis_labels, writer),
            "alignment_labels": write_axis_labels(value._implicit_labels, writer),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Distribution:
        family = reader.read_result(node["family"], "family")
        values = read_free_params(node["params"], family, reader)
        result = Distribution(family, values, read_axis_labels(node["labels"], reader))
        check_broadcast(result, get_event_ndims(result), "the parameters")
        labels = read_axis_labels(node["alignment_labels"], reader)
        return result if labels is None else attach_batch_labels(result, labels)


class IndependentCodec(Codec[Independent]):
    kind, types = "independent", (Independent,)

    @override
    def encode(self, value: Independent, writer: Writer) -> dict[str, Node]:
        return {"base": writer.write_result(value.base), "ndim": value.ndim}

    @override
    def decode(self, node: Node, reader: Reader) -> Independent:
        return Independent(reader.read_result(node["base"]), node["ndim"])


class SiteCodec(Codec[Site]):
    kind, types = "site", (Site,)

    @override
    def encode(self, value: Site, writer: Writer) -> dict[str, Node]:
        return {
            "family": writer.write_result(value.family),
            "eta": writer.write_tree(to_host_float64(value._natural)),
            "dtype": value._dtype.name,
            "labels": write_axis_labels(value._axis_labels, writer),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> Site:
        family = reader.read_result(node["family"], "family")
        eta = reader.read_tree(node["eta"], family._bound.get_natural_shapes, on_host=True)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(read_float_dtype(node["dtype"])))
        static = dtype, read_axis_labels(node["labels"], reader)
        return Site.tree_unflatten(static, (family, from_host_float64(eta)))


class ConjugatePriorCodec(Codec[ConjugatePrior]):
    kind, types = "conjugate_prior", (ConjugatePrior,)

    @override
    def encode(self, value: ConjugatePrior, writer: Writer) -> dict[str, Node]:
        return {
            "family": writer.write_result(value.family),
            "chi": writer.write_tree(value.chi),
            "nu": writer.write_array(value.nu),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> ConjugatePrior:
        family = reader.read_result(node["family"], "family")
        get_structure = functools.partial(get_free_natural_shapes, family._bound)
        chi = reader.read_tree(node["chi"], get_structure)
        return ConjugatePrior(family, chi, reader.read_array(node["nu"]))
