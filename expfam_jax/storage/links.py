"""Links: a built-in one by name, and a user's by its name and its values at probes."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from ..backend.host import evaluate_on_host
from ..models.regression.links import LINKS, Link, ScalarFunction, apply_link
from .archive import Node
from .codec import LoadError, Reader, Writer, look_up
from .user_families import matches_probe

# Means or predictors. The file holds them, so they may change.
_PROBES = np.array([-1.3, 0.2, 0.45, 0.8, 1.9])


def _map_link(points: Array, *, function: ScalarFunction | None) -> Array:
    return jax.vmap(lambda point: apply_link(function, point))(points)


def write_link(link: Link | None, writer: Writer) -> Node:
    if link is None:
        return None
    if LINKS.get(link.name) is link:
        return {"name": link.name, "check": None}
    outputs = evaluate_on_host(_map_link, _PROBES, function=link.inverse or link.forward)
    pair = _PROBES[np.isfinite(outputs)], outputs[np.isfinite(outputs)]
    predictors, means = pair if link.inverse else pair[::-1]
    return {"name": link.name, "check": writer.write_arrays(means=means, predictors=predictors)}


def _matches_check(link: Link, means: np.ndarray, predictors: np.ndarray) -> bool:
    """Either direction suffices, since the other may not be one-to-one at every probe."""
    directions = (link.inverse, predictors, means), (link.forward, means, predictors)
    return any(
        matches_probe(evaluate_on_host(_map_link, inputs, function=function), expected)
        for function, inputs, expected in directions
        if function is not None
    )


def read_stored_link(node: Node, defaults: Iterable[Link | None], reader: Reader) -> Link | None:
    """`defaults` are the links that the family supplies, which the caller need not pass."""
    if node is None:
        return None
    name, check = node["name"], node["check"]
    if check is None:
        return look_up(LINKS, name, "link")
    means, predictors = (reader.read_host_array(check[key]) for key in ("means", "predictors"))
    for link in [*(link for link in defaults if link and link.name == name), *reader.links]:
        if _matches_check(link, means, predictors):
            return link if link.name == name else dataclasses.replace(link, name=name)
    cause = "no entry of links= gives its saved values" if reader.links else "is not built in"
    raise LoadError(
        f"The file uses the link {name!r}, {'and' if reader.links else 'which'} {cause}. Pass the "
        "link that was saved, as in ef.load(path, links=[link])."
    )
