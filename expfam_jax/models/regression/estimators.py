"""The estimating equations of a GLM: those of its likelihood or posterior, or Firth's."""

import dataclasses
from typing import ClassVar, override

from jax import Array

from .firth import FirthObjective, solve_adjusted_score
from .objective import Objective
from .responses import GlmResponse
from .solver import Solution, solve_objective


@dataclasses.dataclass(frozen=True)
class Estimator:
    """The mode of the likelihood, or of the posterior. It is static under `jit`."""

    # If not, separation leaves the estimate finite, and no fit needs the second program.
    is_mode: ClassVar[bool] = True

    def check_model(self, response: GlmResponse, has_prior: bool) -> None:
        """Raise if the estimator has no meaning for this model."""

    def solve(
        self,
        objective: Objective,
        start: Array,
        max_steps: int,
        is_valid: Array,
        has_estimate: Array,
    ) -> Solution:
        return solve_objective(objective, start, max_steps, is_valid, has_estimate)

    def adjust_objective(self, objective: Objective, estimate: Array) -> Objective:
        """The objective whose minimum is at `estimate`."""
        return objective


@dataclasses.dataclass(frozen=True)
class FirthEstimator(Estimator):
    is_mode = False

    @override
    def check_model(self, response: GlmResponse, has_prior: bool) -> None:
        if has_prior:
            raise ValueError(
                "bias_reduction adjusts the maximum-likelihood estimate, so it takes no prior. A "
                "prior alone also keeps the slopes finite."
            )
        if not response.has_orthogonal_predictors:
            name = response.shape_names[0]
            raise ValueError(
                f"With bias_reduction and the canonical link, the mean depends on {name}. Use "
                f'another link, such as "log", or fix {name} with given({name}=...).'
            )

    @override
    def solve(
        self,
        objective: Objective,
        start: Array,
        max_steps: int,
        is_valid: Array,
        has_estimate: Array,
    ) -> Solution:
        # Responses that are all on one boundary have an estimate too.
        return solve_adjusted_score(objective, start, max_steps, is_valid, objective.weight > 0)

    @override
    def adjust_objective(self, objective: Objective, estimate: Array) -> Objective:
        return FirthObjective.create(objective, estimate, needs_whole_hessian=True).move_anchor(
            estimate
        )
