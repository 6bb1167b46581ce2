"""The forms of a product's prior, which is one independent prior for each factor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from ..backend.trees import Tree
from ..distributions.product import Product, ProductDistribution, split_parameters


class PriorLayout(NamedTuple):
    """The container of a product's prior, and the index of the factor at each of its leaves."""

    structure: PyTreeDef
    indices: tuple[int, ...]

    def join_priors(self, priors: Sequence[object]) -> Tree:
        return jax.tree.unflatten(self.structure, [priors[index] for index in self.indices])


def split_prior(family: Product, prior: object) -> tuple[list[Any], Tree]:
    """Each factor's prior, or None; and the same container, holding the factors' indices."""
    labels = family.labels
    if prior is None or isinstance(prior, Mapping):
        return _split_mapping(family, dict(prior or {}))
    if not isinstance(prior, ProductDistribution | tuple | list):
        raise TypeError(
            "A product's prior must be an ef.product or a tuple with one prior for each factor, "
            f"or a dict of priors by factor or by name among {', '.join(family.free_names)}."
        )
    priors = list(prior.factors if isinstance(prior, ProductDistribution) else prior)
    if len(priors) != len(labels):
        raise ValueError(f"{family!r} has {len(labels)} factors, but the prior has {len(priors)}.")
    if not isinstance(prior, ProductDistribution):
        return priors, (list if isinstance(prior, list) else tuple)(range(len(labels)))
    # Only a keyword says which factor a prior is for.
    keys = labels if all(isinstance(label, int) for label in prior.labels) else prior.labels
    if all(isinstance(label, int) for label in labels):
        keys = labels
    if set(keys) != set(labels):
        raise ValueError(f"The prior has the factors {keys}, but the family has {labels}.")
    indices: Any = tuple(map(labels.index, keys))
    ordered = [priors[keys.index(label)] for label in labels]
    return ordered, ProductDistribution(prior.labels, indices)


def _split_mapping(family: Product, prior: dict[Any, object]) -> tuple[list[Any], Tree]:
    by_name = split_parameters(family, {k: v for k, v in prior.items() if k not in family.labels})
    priors, template = [], {}
    for index, (label, named) in enumerate(zip(family.labels, by_name, strict=True)):
        names = [family._qualify_name(index, name) for name in named]
        if label in prior and named:
            raise ValueError(f"The prior names both the factor {label!r} and its {names[0]!r}.")
        priors.append(prior.get(label, named or None))
        template[names[0] if len(names) == 1 else label] = index
    return priors, template


def get_prior_layout(template: Tree) -> PriorLayout:
    """The layout of the second result of `split_prior`."""
    indices, structure = jax.tree.flatten(template)
    return PriorLayout(structure, tuple(indices))
