"""The prior of a fit, as the distributions that were passed for it."""

from ..core.bound_family import BoundFamily
from ..distributions.distribution import Distribution
from ..distributions.family import wrap_family
from ..priors.prior import ConjugatePairPrior, EntrywisePairPrior, Prior, read_prior
from .archive import Node
from .codec import Reader, Writer, look_up

_PAIR_FORMS = {"pair": ConjugatePairPrior, "entrywise_pair": EntrywisePairPrior}


def is_storable(prior: Prior | None) -> bool:
    """False if any part of the prior is a function, or another library's distribution."""
    return prior is None or prior.program is None


def write_fit_prior(prior: Prior | None, writer: Writer) -> Node:
    if prior is None or not is_storable(prior):
        return None
    if isinstance(joint := prior.joint, ConjugatePairPrior):
        form = "entrywise_pair" if isinstance(joint, EntrywisePairPrior) else "pair"
        return {"form": form, "dist": writer.write_result(joint.dist)}
    if joint is not None:
        return {"form": "natural", "dist": writer.write_result(joint.prior)}
    factors = {n: Distribution(wrap_family(f.family), f.values) for n, f in prior.factors.items()}
    params = {name: writer.write_result(factor) for name, factor in factors.items()}
    return {"form": "params", "params": params}


def read_fit_prior(node: Node, family: BoundFamily, reader: Reader) -> Prior | None:
    if node is None:
        return None
    if node["form"] == "params":
        factors = {n: reader.read_result(f, "distribution") for n, f in node["params"].items()}
        return read_prior(family, factors)
    if node["form"] == "natural":
        return read_prior(family, reader.read_result(node["dist"], "conjugate_prior"))
    pair_class = look_up(_PAIR_FORMS, node["form"], "form of prior")
    return read_prior(family, pair_class(reader.read_result(node["dist"], "distribution")))
