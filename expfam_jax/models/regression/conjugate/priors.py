"""The forms of a linear model's conjugate prior, each of which converts to a `LinearState`."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from ....distributions.distribution import Distribution
from ....distributions.family import Family
from ....families.gamma import Gamma, InverseGamma
from ....families.multivariate_normal import MultivariateNormal
from ....families.normal import DiagonalNormal, IsotropicNormal, Normal
from ....families.normal_wishart import NormalGamma, NormalInverseGamma
from ....inputs.labels import Names
from ....inputs.relabelling import align_parameters
from ..columns import Columns
from .noise import GammaNoise, KnownNoise, Noise
from .update import LinearPrior, LinearState

_GAUSSIANS = Normal, DiagonalNormal, IsotropicNormal, MultivariateNormal
_NOISE_FAMILIES = {"variance": InverseGamma, "precision": Gamma}
_FORMS = (
    "prior must be a Gaussian, with noise_scale; a NormalInverseGamma or a NormalGamma; a pair of "
    "a Gaussian and an InverseGamma or a Gamma; or an earlier result of fit_linear_posterior"
)


def _is_among(prior: object, *families: Family) -> bool:
    return isinstance(prior, Distribution) and any(prior.family.spec is f.spec for f in families)


def _create_state(loc: Array, scale_tril: Array, noise: Noise) -> LinearState:
    loc = jnp.broadcast_to(loc, (*loc.shape[:-1], scale_tril.shape[-1]))
    return LinearState(loc, scale_tril, noise, jnp.zeros(()))


def _create_diagonal(scale: Array, size: int) -> Array:
    return jnp.where(jnp.eye(size, dtype=bool), jnp.atleast_1d(scale)[..., None], 0.0)


class GaussianPrior(NamedTuple):
    """With a `noise` prior, the covariance of `coef` is in units of the noise's variance."""

    coef: Distribution
    noise: Distribution | None

    def to_state(self, size: int) -> LinearState:
        coef, noise = self
        if _is_among(coef, MultivariateNormal):
            scale_tril = coef.scale_tril
        else:
            is_isotropic = _is_among(coef, IsotropicNormal)
            scale_tril = _create_diagonal(
                coef.scale[..., None] if is_isotropic else coef.scale, size
            )
        # The rows have the known scale, which replaces this one.
        noise_model = KnownNoise(jnp.ones(())) if noise is None else GammaNoise(**noise.params)
        return _create_state(coef.loc, scale_tril, noise_model)


class JointPrior(NamedTuple):
    """A NormalInverseGamma or a NormalGamma, whose last batch axis runs along the coefficients."""

    dist: Distribution

    def to_state(self, size: int) -> LinearState:
        values = self.dist.params
        shapes = (jnp.atleast_1d(values[name])[..., 0] for name in Gamma.free_names)
        scale_tril = _create_diagonal(values["mean_concentration"] ** -0.5, size)
        return _create_state(values["loc"], scale_tril, GammaNoise(*shapes))


def _check_size(shape: tuple[int, ...], columns: Columns, has_intercept: bool) -> None:
    if shape and shape != (size := len(columns.names),):
        remedy = ", which include the intercept. To leave that out, pass intercept=False"
        raise ValueError(
            f"The prior is over {shape[0]} coefficients, but the model has {size}"
            f"{remedy * has_intercept}."
        )


def _get_entry_shape(prior: Distribution) -> tuple[int, ...]:
    """The last batch axis, unless it broadcasts."""
    return tuple(size for size in prior.batch_shape[-1:] if size != 1)


def _read_joint_prior(prior: Distribution, columns: Columns, has_intercept: bool) -> JointPrior:
    _check_size(_get_entry_shape(prior), columns, has_intercept)
    for name in Gamma.free_names:
        if (shape := prior.params[name].shape)[-1:] not in ((), (1,)):
            raise ValueError(
                f"The prior's {name} has shape {shape}, but its last axis runs along the "
                "coefficients, which share one noise. For a batch, add a last axis of length 1."
            )
    return JointPrior(align_parameters(prior, [columns.response_names, Names(columns.names)]))


def _split_parts(prior: object) -> tuple[object, object]:
    """The prior on the coefficients, and any prior on the noise."""
    if isinstance(prior, tuple | list) and len(prior) == 2 and prior[1] is not None:
        return prior[0], prior[1]
    if not isinstance(prior, Mapping):
        return prior, None
    for name, family in _NOISE_FAMILIES.items():
        if prior.keys() == {"coef", name} and _is_among(prior[name], family):
            return prior["coef"], prior[name]
    if prior.keys() != {"coef"}:
        raise ValueError(
            'A dict of priors takes a Gaussian for "coef", and either an InverseGamma for '
            f'"variance" or a Gamma for "precision", but got {prior!r}.'
        )
    return prior["coef"], None


def read_prior(
    prior: object, columns: Columns, has_intercept: bool, is_noise_known: bool
) -> LinearPrior:
    """Validate the user's `prior`, and order it by the labels of the columns and the responses."""
    columns = columns._replace(names=("intercept",) * has_intercept + columns.names)
    if isinstance(prior, Distribution) and _is_among(prior, NormalInverseGamma, NormalGamma):
        check_noise(True, is_noise_known)
        return _read_joint_prior(prior, columns, has_intercept)
    coef, noise = _split_parts(prior)
    is_noise_conjugate = noise is None or _is_among(noise, *_NOISE_FAMILIES.values())
    if not (isinstance(coef, Distribution) and _is_among(coef, *_GAUSSIANS) and is_noise_conjugate):
        raise TypeError(f"{_FORMS}. It is {prior!r}. For the mode under another prior, use ef.glm.")
    check_noise(noise is not None, is_noise_known)
    _check_size(coef.event_shape or _get_entry_shape(coef), columns, has_intercept)
    aligned = cast(Distribution, columns.align_prior(coef))
    return GaussianPrior(aligned, align_parameters(noise, [columns.response_names]))


def check_noise(has_noise_prior: bool, is_noise_known: bool) -> None:
    if has_noise_prior and is_noise_known:
        raise ValueError("The prior makes the noise's scale unknown, so leave out noise_scale.")
    if not (has_noise_prior or is_noise_known):
        raise ValueError(
            "The prior says nothing about the noise. Pass its standard deviation as noise_scale, "
            "or give it a prior, as in prior=(gaussian, ef.InverseGamma(2.0, 1.0))."
        )
