"""The steps of a fit that depend on whether its summary is of the observations themselves."""

from collections.abc import Callable
from typing import Literal, override

import jax.numpy as jnp
from jax import Array


class CompleteData:
    """Every row is observed, so the summary is exact and shows where a maximum lies."""

    def infer_from_summary[T](self, predicate: Callable[[], T]) -> T | Literal[False]:
        """The result of a `predicate` on the summary, or False if the summary proves nothing."""
        return predicate()

    def get_refinable_error(self, rounding_error: Array | None) -> Array | None:
        """The part of `rounding_error` that a second pass over the rows can remove."""
        return rounding_error

    def select_adjustment[T](self, model_based: T, empirical: T) -> T:
        """Choose between two adjustments of the score."""
        return model_based

    def can_adjust_score(self, has_maximum: Array) -> Array | bool:
        """Whether the adjusted score may have a root."""
        return True

    def select_inverse_information(
        self, at_root: Array, compute_at_maximum: Callable[[], Array], has_maximum: Array
    ) -> Array:
        """The matrix that gives the standard errors of an adjusted score's root."""
        return at_root


class CensoredData(CompleteData):
    """The summary is of imputed values, so it gives only the units and the start."""

    @override
    def infer_from_summary[T](self, predicate: Callable[[], T]) -> Literal[False]:
        return False

    @override
    def get_refinable_error(self, rounding_error: Array | None) -> None:
        return None

    @override
    def select_adjustment[T](self, model_based: T, empirical: T) -> T:
        # Expectations would need a model of the censoring.
        return empirical

    @override
    def can_adjust_score(self, has_maximum: Array) -> Array:
        # An empirical adjustment corrects an estimate, and cannot supply a missing one.
        return has_maximum

    @override
    def select_inverse_information(
        self, at_root: Array, compute_at_maximum: Callable[[], Array], has_maximum: Array
    ) -> Array:
        # Away from its maximum, a heavily censored likelihood's curvature understates the errors.
        return jnp.where(has_maximum, compute_at_maximum(), at_root)
