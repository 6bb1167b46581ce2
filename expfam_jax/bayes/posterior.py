"""`posterior`, which validates its arguments and selects the exact or the approximate method."""

from collections.abc import Mapping

from ..backend.trees import Tree
from ..core.bound_family import BoundFamily
from ..data.dataset import Dataset, read_dataset
from ..data.observations import infer_dimension_from_prior
from ..distributions.family import Family
from ..distributions.product import FamilyLike, Product
from ..estimation.summarizing import FitInput, check_family, consume_stream, map_factors
from ..inputs.conversion import DataLike
from ..priors.conjugate import ConjugatePrior
from ..priors.conjugate_pairs import find_entry_family, find_pair, list_pairs
from ..priors.prior import ConjugatePairPrior
from ..priors.products import get_prior_layout, split_prior
from . import diagonal, exact, laplace, products
from .base import Posterior


def posterior(
    family: FamilyLike,
    x: FitInput,
    axis: int = 0,
    weights: DataLike | None = None,
    where: DataLike | None = None,
    groups: DataLike | None = None,
    *,
    prior: object,
    num_groups: int | None = None,
    method: str = "exact",
) -> Posterior:
    """The posterior of a family's free parameters, for each data set in a batch.

    The result is differentiable in the data, the weights and the prior.

    >>> import expfam_jax as ef
    >>> post = ef.posterior(ef.Poisson, [3, 1, 4], prior=ef.Gamma(2.0, 1.0))
    >>> post.dist, round(float(post.predictive().mean()), 5)
    (Gamma(concentration=10., rate=4.), 2.5)

    Args:
        family: the family of the observations. Parameters fixed by `given` stay fixed.
        x: the observations, in any form that `fit` accepts. The trailing axes of an array are the
            family's event axes, and every other axis but `axis` is a batch axis.
        axis: the axis of `x` along which the observations of one data set lie.
        weights: a non-negative frequency weight for each observation.
        where: a Boolean mask that is False for the observations to ignore.
        groups: a label for each observation. The groups form a first batch axis.
        prior: a conjugate distribution, such as a Gamma for a Poisson, or a `conjugate_prior`. Its
            batch shape broadcasts against that of the data. A Gamma or a Wishart for a Gaussian is
            on its precision. A DiagonalNormal takes a Normal's prior, whose last batch axis runs
            along the entries. A product takes an `ef.product`, a tuple or a dict of priors.
        num_groups: the number of groups, if `groups` holds traced integer codes.
        method: "exact", or "laplace" for a Gaussian at the mode, under any prior that `fit` takes.

    Returns:
        A `Posterior` with one element for each data set and prior.

    Raises:
        ValueError: if `method` is "exact" and `prior` is not conjugate, or if the data are invalid.
    """
    check_family(family)
    if method not in ("exact", "laplace"):
        raise ValueError(f'method must be "exact" or "laplace", not {method!r}.')
    if isinstance(prior, Posterior):
        raise TypeError("prior is a Posterior. To update an exact one, pass its `dist` as prior.")
    if not isinstance(family, Product):
        family, prior = _read_prior(family, prior)
    data = consume_stream(family, read_dataset(family, x, axis, weights, where, groups, num_groups))
    if not isinstance(family, Product):
        return _update_prior(family, data, prior, method)

    def update_factor(factor: Family, columns: Dataset, factor_prior: object) -> Posterior:
        factor, factor_prior = _read_prior(factor, factor_prior)
        return _update_prior(factor, columns, factor_prior, method)

    priors, template = split_prior(family, prior)
    factors = map_factors(update_factor, family, data, priors)
    return products.join_posteriors(family.labels, factors, get_prior_layout(template))


def _is_conjugate(family: Family, prior: object) -> bool:
    return isinstance(prior, ConjugatePrior) or find_pair(family._bound, prior) is not None


def _read_prior(family: Family, prior: Tree) -> tuple[Family, Tree]:
    """The family at the dimension of the prior, and the prior without a redundant dict."""
    if prior is None or not (names := family.free_names):
        raise ValueError("A posterior needs a prior, and a family with a free parameter.")
    if isinstance(prior, Mapping) and len(prior) == 1 and tuple(prior) == names:
        # A dict names the parameter itself, and not a function of it such as the precision.
        pair = find_pair(family._bound, named := prior[names[0]])
        prior = prior if names == ("scale",) or (pair and pair.is_reparameterized) else named
    if _is_conjugate(family, prior) and family.spec.dimension and not family.event_size:
        family = family._with_event_size(prior.family.event_size or 0, "The prior")
    return infer_dimension_from_prior(family, prior), prior


def _update_prior(family: Family, data: Dataset, prior: Tree, method: str) -> Posterior:
    if method == "laplace":
        if find_pair(family._bound, prior):
            prior = ConjugatePairPrior(prior)
        return laplace.compute_posterior(family, data, prior)
    if diagonal.is_entrywise_conjugate(family._bound, prior):
        return diagonal.compute_posterior(family, data, prior)
    if not _is_conjugate(family, prior):
        raise ValueError(_describe_conjugate_priors(family._bound))
    return exact.compute_posterior(family, data, prior)


def _describe_conjugate_priors(family: BoundFamily) -> str:
    pairs = list_pairs(find_entry_family(family) or family)
    named = "".join(f"ef.{pair.prior_family.spec.name} or " for pair in pairs)
    advice = "" if family.needs_rows else f" An exact posterior needs {named}ef.conjugate_prior."
    return (
        f"This prior is not in a form that is conjugate to {family!r}.{advice} "
        'For the Laplace approximation, pass method="laplace".'
    )
