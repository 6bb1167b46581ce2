"""One row's loss: the negated log-likelihood of the distribution that its predictors give."""

from typing import override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....backend.reductions import compute_absolute_dot, compute_dot
from ....backend.trees import Tree, pytree, static_field
from ....core.bound_distribution import is_valid
from ....data.statistics import classify_observation
from ....derived.censoring import compute_row_terms
from ....solver.likelihood import ROW_MAGNITUDE
from ..objective import InterceptPredictor, Loss, Response, Row
from .parameters import Model


@pytree
class DistributionResponse(Response):
    """y may be an observation or a `CensoredValue`.

    Attributes:
        centers: the predictors of the intercept-only model.
        shift: it is subtracted from y, and the location's predictor omits it. Far from 0, their
            difference would otherwise lose its digits.
    """

    model: Model = static_field()
    centers: tuple[Array, ...]
    shift: Array | None

    @property
    def has_domain_constraints(self) -> bool:
        spec = self.model.spec
        is_constrained = spec.domain or not spec.has_named_parameters
        return bool(is_constrained) or not all(p.is_unconstrained for p in self.model.parameters)

    def clip_predictors(self, row: Row) -> Row:
        triples = zip(self.model.parameters, row.predictors, self.centers, strict=True)
        return row._replace(predictors=tuple(p.clip_predictor(z, c) for p, z, c in triples))

    @override
    def compute_loss(self, row: Row) -> tuple[Array, Array]:
        """The predictors must be in the range of `Parameter.clip_predictor`."""
        distribution = self.model.create_distribution(row.fixed_params, row.predictors)
        y = row.y if self.shift is None else jax.tree.map(lambda end: end - self.shift, row.y)
        value, magnitude = compute_row_terms(distribution, y)
        if self.has_domain_constraints:
            value += jnp.where(is_valid(lax.stop_gradient(distribution)), 0.0, jnp.nan)
        return -value, magnitude + ROW_MAGNITUDE

    @override
    def is_valid_row(self, row: Row) -> Array:
        is_usable = classify_observation(self.model.bind_family(row.fixed_params), row.y)[1]
        return is_usable & super().is_valid_row(self.clip_predictors(row))

    @override
    def differentiate_loss(self, row: Row) -> Loss:
        """Beyond the range of a predictor, the loss is extended linearly."""
        clipped = self.clip_predictors(row)
        loss = super().differentiate_loss(clipped)
        gradient: Tree = tuple(loss.gradient.values())
        excess = jax.tree.map(jnp.subtract, row.predictors, clipped.predictors)
        return loss._replace(
            value=loss.value + compute_dot(gradient, excess),
            # The predictors have rounding errors of their own.
            magnitude=loss.magnitude + compute_absolute_dot(gradient, row.predictors),
        )


@pytree
class ScaledInterceptPredictor(InterceptPredictor):
    """origin + scale · u, for one coordinate u."""

    origin: Array
    unit: Array

    @property
    def scale(self) -> Array:  # type: ignore[override]
        return self.unit

    def to_coef(self, coordinates: Array) -> Array:
        """The intercept, without `origin`."""
        return self.unit * coordinates

    @override
    def compute_values(self, coordinates: Array) -> Array:
        return self.origin + self.unit * coordinates
