"""A Laplace approximation whose rows, or whose prior's function, were not saved."""

from typing import Annotated, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.event_ndims import EventNdim, Vectors
from ...backend.trees import pytree, select_tree
from ...bayes.laplace import LaplacePosterior, LaplacePredictive
from ...bayes.predictive import Predictive
from ...core.bound_distribution import BoundDistribution
from ...core.bound_family import BoundFamily
from ...distributions.family import Family
from ...domains.symmetries import Values
from ...priors.prior import Prior
from .errors import raise_missing

_Observations = Annotated[Array, EventNdim(lambda _, family: len(family.event_shape))]


class PredictiveMoments(NamedTuple):
    """Whether these exist depends on the tails of the likelihood and the prior."""

    mean: _Observations | None
    variance: _Observations | None


@pytree
class _FlatPrior(Prior):
    @override
    def compute_log_density(
        self, family: BoundFamily, values: Values, sides: Values | None = None
    ) -> Array:
        return jnp.zeros(())


@pytree
class LoadedLaplacePosterior(LaplacePosterior):
    _moments: PredictiveMoments
    # Which nodes a function prior allows, or None if it excludes none.
    _node_mask: Vectors | None

    @override
    def _create_predictive(self, family: Family) -> Predictive:
        assert self.fit is not None
        mode = BoundDistribution(family._bound, self.fit.dist._values)
        prior = self.fit.prior or _FlatPrior({}, [], None)
        fields = family, mode, self._loadings, prior, None
        return LoadedLaplacePredictive(*fields, self._moments, self._node_mask)


@pytree
class LoadedLaplacePredictive(LaplacePredictive):
    moments: PredictiveMoments
    node_mask: Vectors | None

    @override
    def _compute_components(self) -> tuple[Values, Array]:
        values, log_weights = super()._compute_components()
        if self.node_mask is None:
            return values, log_weights
        values = jax.vmap(select_tree, (0, 0, None))(self.node_mask, values, self.mode.values)
        masked = jnp.where(self.node_mask, log_weights, -jnp.inf)
        return values, masked - jax.nn.logsumexp(masked)

    @override
    def _compute_element_mean(self) -> Array:
        return _require_moment(self.moments.mean, "mean")

    @override
    def _compute_element_variance(self) -> Array:
        return _require_moment(self.moments.variance, "variance")


def _require_moment(moment: Array | None, name: str) -> Array:
    if moment is None:
        raise_missing(
            f"This predictive {name} was not saved, and computing it",
            "the training rows or the prior's function",
            "Estimate it from the draws of sample().",
        )
    return moment
