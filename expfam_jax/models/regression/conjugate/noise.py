"""The noise of a linear model: a known scale, or a precision τ with a Gamma distribution."""

import abc
import math
from typing import override

import jax.numpy as jnp
from jax import Array

from ....backend.batching import Shape
from ....backend.event_ndims import Scalars
from ....backend.trees import pytree
from ....distributions.distribution import Distribution
from ....distributions.family import Family
from ....domains.symmetries import Values
from ....families.gamma import Gamma
from ....families.multivariate_normal import MultivariateNormal
from ....families.normal import Normal
from ....families.student import MultivariateStudentT, StudentT
from ....numerics.special import log_rising

# The rows' fixed parameters hold a known scale under this name.
SCALE = "scale"


class Noise(abc.ABC):
    """Given τ, the coefficients and each row have a variance proportional to 1/τ."""

    @abc.abstractmethod
    def is_valid(self) -> Array: ...

    @abc.abstractmethod
    def add_residuals(self, count: Array, squared_sum: Array) -> tuple[Noise, Array]:
        """The posterior after `count` standardised residuals, and their log evidence."""

    @abc.abstractmethod
    def create_marginal(self, loc: Array, scale: Array) -> Distribution:
        """The marginal of each entry of a vector that has this `loc` and `scale` at τ = 1."""

    @abc.abstractmethod
    def create_joint_marginal(self, loc: Array, scale_tril: Array) -> Distribution:
        """The marginal of a Gaussian vector that has these parameters at τ = 1."""

    def draw_parameters(self, key: Array, shape: Shape) -> Values:
        """Draws of the scale 1/√τ, if it is unknown."""
        return {}

    def create_distribution(self, family: Family) -> Distribution | None:
        """The Gamma of τ or the InverseGamma of 1/τ, if it is unknown."""
        return None

    def complete_row_params(self, row_params: Values) -> Values:
        """`row_params`, with any known scale as the default."""
        return row_params

    def adopt_scale(self, row_params: Values) -> Noise:
        """The noise that later rows have by default."""
        return self


def _compute_log_constant(count: Array) -> Array:
    return -count / 2 * math.log(2 * math.pi)


@pytree
class KnownNoise(Noise):
    """τ is 1, and the scale divides each row."""

    scale: Scalars

    @override
    def is_valid(self) -> Array:
        return jnp.array(True)  # The scale is checked with each row that uses it.

    @override
    def add_residuals(self, count: Array, squared_sum: Array) -> tuple[Noise, Array]:
        return self, _compute_log_constant(count) - squared_sum / 2

    @override
    def create_marginal(self, loc: Array, scale: Array) -> Distribution:
        return Distribution(Normal, {"loc": loc, "scale": scale})

    @override
    def create_joint_marginal(self, loc: Array, scale_tril: Array) -> Distribution:
        return MultivariateNormal(loc, scale_tril=scale_tril)

    @override
    def complete_row_params(self, row_params: Values) -> Values:
        return {SCALE: self.scale[..., None]} | row_params

    @override
    def adopt_scale(self, row_params: Values) -> Noise:
        return KnownNoise(row_params[SCALE][..., 0].astype(float))


@pytree
class GammaNoise(Noise):
    concentration: Scalars
    rate: Scalars

    @property
    def _values(self) -> Values:
        return {"concentration": self.concentration, "rate": self.rate}

    @override
    def is_valid(self) -> Array:
        return Gamma._bound.is_valid(self._values)

    @override
    def add_residuals(self, count: Array, squared_sum: Array) -> tuple[Noise, Array]:
        posterior = GammaNoise(self.concentration + count / 2, self.rate + squared_sum / 2)
        # The difference of the Gamma's A, term by term, so that a strong prior does not cancel.
        difference = log_rising(self.concentration, count / 2) - count / 2 * jnp.log(posterior.rate)
        difference -= self.concentration * jnp.log1p(squared_sum / (2 * self.rate))
        return posterior, _compute_log_constant(count) + difference

    def _compute_shape(self) -> tuple[Array, Array]:
        """A Student's degrees of freedom, and the factor in its scale."""
        return 2 * self.concentration, jnp.sqrt(self.rate / self.concentration)

    @override
    def create_marginal(self, loc: Array, scale: Array) -> Distribution:
        df, factor = (value[..., None] for value in self._compute_shape())
        return Distribution(StudentT, {"df": df, "loc": loc, "scale": factor * scale})

    @override
    def create_joint_marginal(self, loc: Array, scale_tril: Array) -> Distribution:
        df, factor = self._compute_shape()
        return MultivariateStudentT(df, loc, scale_tril=factor[..., None, None] * scale_tril)

    @override
    def draw_parameters(self, key: Array, shape: Shape) -> Values:
        return {SCALE: Distribution(Gamma, self._values).sample(key, shape) ** -0.5}

    @override
    def create_distribution(self, family: Family) -> Distribution | None:
        return Distribution(family, self._values)
