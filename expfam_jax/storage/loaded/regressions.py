"""Regressions without their rows. `_data` holds only the fixed parameters and one blank row."""

import dataclasses
from typing import Annotated, Any, NamedTuple, NoReturn, override

from jax import Array

from ...backend.event_ndims import EventNdim, Scalars
from ...backend.trees import pytree, static_field
from ...domains.symmetries import Values
from ...estimation.interval_methods import WALD
from ...models.regression.base import BaseRegression
from ...models.regression.distributional.result import DistributionalRegression
from ...models.regression.result import Regression
from ...models.regression.shrinkage import ShrunkRegression
from .errors import is_printed_level, raise_missing


def _get_coefficient_ndim(result: BaseRegression, _: object) -> int:
    return result._get_output().coef.ndim - result.status.ndim


# The ends of the profile intervals at `PRINTED_LEVEL`, if those are the default.
_ProfileEnds = Annotated[tuple[Array, Array] | None, EventNdim(_get_coefficient_ndim)]


class _WithoutRows(BaseRegression[Any, Any]):
    _profile_ends: _ProfileEnds
    _has_l1: bool

    @property
    @override
    def _is_lasso(self) -> bool:
        return self._has_l1

    @override
    def _get_fitted_data(self) -> NoReturn:
        raise_missing("This operation", remedy="Pass new rows as X, or fit the model again.")

    @override
    def _compute_ends(self, level: float, method: str) -> tuple[Array, Array]:
        if method != WALD and self._profile_ends is not None and is_printed_level(level):
            return self._profile_ends
        return super()._compute_ends(level, method)

    @override
    def _compute_profile_ends(self, critical: Array) -> NoReturn:
        raise_missing("A profile interval", remedy='Use method="wald", or fit the model again.')


class Measures(NamedTuple):
    """What a `Regression` computes from its rows."""

    deviance: Scalars
    null_deviance: Scalars
    log_likelihood: Scalars
    params: Annotated[Values, EventNdim(0)]


class _GlmWithoutRows(_WithoutRows):
    _measures: Measures

    @property
    def deviance(self) -> Array:
        return self._measures.deviance

    @property
    def null_deviance(self) -> Array:
        return self._measures.null_deviance

    @property
    @override
    def log_likelihood(self) -> Array:
        return self._measures.log_likelihood

    @property
    def params(self) -> Values:
        return dict(self._measures.params)


@pytree
class LoadedRegression(_GlmWithoutRows, Regression):
    _: dataclasses.KW_ONLY
    _measures: Measures
    _profile_ends: _ProfileEnds
    _has_l1: bool = static_field()


@pytree
class LoadedShrunkRegression(_GlmWithoutRows, ShrunkRegression):
    _: dataclasses.KW_ONLY
    _measures: Measures
    _profile_ends: _ProfileEnds
    _has_l1: bool = static_field()
    _unshrunk_concentration: Scalars

    @property
    @override
    def unshrunk_concentration(self) -> Array:
        return self._unshrunk_concentration


@pytree
class LoadedDistributionalRegression(_WithoutRows, DistributionalRegression):
    _: dataclasses.KW_ONLY
    _profile_ends: _ProfileEnds
    _has_l1: bool = static_field()
    _has_prior: bool = static_field()

    @property
    @override
    def has_prior(self) -> bool:
        return self._has_prior
