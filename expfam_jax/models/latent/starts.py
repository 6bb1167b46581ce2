"""Matching a user's initial model with the family and the data of a fit."""

from ...backend.event_ndims import get_event_ndims
from ...distributions.product import FamilyLike, get_factor_labels, get_factors, join_factors
from ...inputs.labels import Names, match_columns
from ...inputs.validation import check_broadcast
from .distribution import Mixture
from .model import LatentData


def match_factors(mixture: Mixture, family: FamilyLike) -> Mixture:
    """`mixture` with its factors in the order of `family`, if both have keywords for them."""
    actual, expected = get_factor_labels(mixture.components), get_factor_labels(family)
    if not (actual and expected and all(isinstance(label, str) for label in actual + expected)):
        return mixture
    if (indices := match_columns(Names(actual), Names(expected), "The mixture")) is None:
        return mixture
    factors = get_factors(mixture.components)
    free_totals = tuple(
        i for i, index in enumerate(indices) if index in mixture._free_total_factors
    )
    components = join_factors(expected, (factors[index] for index in indices))
    return Mixture.tree_unflatten(free_totals, (mixture._mixing, components))


def read_start(data: LatentData, mixture: Mixture, name: str) -> Mixture:
    """`mixture` as the compiled functions take it, if it suits `data`."""
    actual = [(f.family.spec, f.family.event_size) for f in get_factors(mixture.components)]
    expected = [(e.family.spec, e.family.event_size) for e in data.list_factor_emissions()]
    if actual != expected:
        raise ValueError(f"{name} must be of the family that is fitted, with the data's dimension.")
    mixture = mixture.drop_labels()._broadcast_components()
    check_broadcast((data, mixture), get_event_ndims((data, mixture)), f"the data sets and {name}")
    return mixture
