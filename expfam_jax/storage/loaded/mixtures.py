"""A fitted mixture or hidden Markov model without its rows."""

import dataclasses
from typing import Annotated, override

import jax

from ...backend.event_ndims import EventNdim, get_event_ndims
from ...backend.trees import Tree, pytree, static_field
from ...distributions.distribution import Distribution
from ...distributions.family import Family
from ...distributions.product import join_factors
from ...models.latent.distribution import Mixture
from ...models.latent.mixing import Weights
from ...models.latent.result import LatentFit, MixtureFit
from ...models.markov.result import HiddenMarkovFit
from .errors import raise_missing


def _list_family_ndims(fit: LoadedLatentFit, _: object) -> list[int]:
    return [ndim + 1 for ndim in get_event_ndims(fit._families)]


def _list_error_ndims(fit: LoadedLatentFit, _: object) -> list[int]:
    return [leaf.ndim - fit.status.ndim for leaf in jax.tree.leaves(fit._errors)]


@pytree
class LoadedLatentFit(LatentFit):
    """A `LatentFit` whose `_data` is None."""

    _: dataclasses.KW_ONLY
    # Of each factor. The fixed parameters have an axis of components.
    _families: Annotated[tuple[Family, ...], EventNdim(_list_family_ndims)]
    _errors: Annotated[Tree, EventNdim(_list_error_ndims)]  # None if they were not saved.
    _free_total_factors: tuple[int, ...] = static_field()
    _has_prior: bool = static_field()

    @override
    def _build_mixture(self) -> Mixture:
        labels, output = self._labels, self._output
        factors = map(Distribution, self._families, output.values, labels.axis_labels, strict=True)
        weights = Weights(output.state_params[self._WEIGHTS_NAME])
        children = weights, join_factors(labels.factor_labels, factors)
        return Mixture.tree_unflatten(self._free_total_factors, children)

    @property
    @override
    def has_prior(self) -> bool:
        return self._has_prior

    @property
    @override
    def _has_errors(self) -> bool:
        return self._errors is not None

    @override
    def _compute_errors(self) -> Tree:
        if self._errors is None:
            raise_missing("This model's stderr was not saved, and computing it")
        return self._errors


@pytree
class LoadedMixtureFit(LoadedLatentFit, MixtureFit):
    pass


@pytree
class LoadedHiddenMarkovFit(LoadedLatentFit, HiddenMarkovFit):
    pass
