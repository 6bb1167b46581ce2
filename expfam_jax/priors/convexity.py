"""The priors under which a posterior is known to be unimodal."""

from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..distributions.family import Family
from ..families.chi import HalfNormal
from ..families.gamma import Exponential, Gamma, InverseGamma
from ..families.laplace import Laplace
from ..families.multivariate_normal import MultivariateNormal
from ..families.normal import DiagonalNormal, IsotropicNormal, LogNormal, Normal
from ..families.wishart import InverseWishart
from .conjugate_pairs import list_pairs

# At any parameters, the log-density is concave in x.
_CONCAVE = (
    *(Normal, DiagonalNormal, IsotropicNormal, MultivariateNormal),
    *(Laplace, Exponential, HalfNormal),
)
# At any parameters, the log-density is concave in log x.
_CONCAVE_IN_LOG = (Gamma, InverseGamma, LogNormal, Exponential, HalfNormal)


def _is_among(factor: BoundDistribution, families: tuple[Family, ...]) -> bool:
    """A truncated family counts as its parent, since truncation preserves concavity."""
    spec = factor.family.spec
    return any(spec.untruncated_spec is family.spec for family in families)


def is_log_concave(factor: BoundDistribution) -> bool:
    return _is_among(factor, _CONCAVE)


def is_posterior_unimodal(family: BoundFamily, name: str, factor: BoundDistribution) -> bool:
    """Whether the log-likelihood and this log-prior on `name` are concave in one coordinate.

    A location and a scale are not jointly concave, so the solver tries a second start for them.
    """
    spec, pair = (
        family.spec,
        next((p for p in list_pairs(family) if not p.is_reparameterized), None),
    )
    if family.needs_rows:
        return False
    if name in (spec.natural_name, spec.symmetry.location):
        return is_log_concave(factor)
    if name == spec.symmetry.scale and not spec.is_truncated:
        return _is_among(factor, _CONCAVE_IN_LOG)
    if pair is None:
        return False
    # A pair's likelihood has the form of its prior's density.
    return (
        factor.family.spec is pair.prior_family.spec
        or (pair.prior_family is not InverseWishart and is_log_concave(factor))
        or (pair.prior_family is Gamma and _is_among(factor, _CONCAVE_IN_LOG))
    )
