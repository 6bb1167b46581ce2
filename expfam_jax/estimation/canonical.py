"""The canonical parameter φ of the exponential family that is tangent to a likelihood.

φ(θ) is the covariance, at the estimate, of the log-likelihood at θ with the score (Skovgaard,
1996). In a full exponential family it is an affine function of η, which makes r* exact to third
order.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution
from ..domains.symmetries import Values
from ..solver.likelihood import RowLikelihood, SummaryLikelihood
from ..solver.objective import Problem


class Pairing(NamedTuple):
    """φ(θ) = ⟨`compute_left`(θ), ∂`compute_right`/∂θ at the estimate⟩, of standardised values."""

    compute_left: Callable[[Values], Tree]
    compute_right: Callable[[Values], Tree]


@functools.singledispatch
def create_pairing(likelihood: object, problem: Problem, estimate: Values) -> Pairing:
    raise TypeError(f"Adjusted intervals are not defined for a {type(likelihood).__name__}.")


@create_pairing.register(SummaryLikelihood)
def _pair_natural(_: SummaryLikelihood, problem: Problem, estimate: Values) -> Pairing:
    """η against the expected total of T."""
    family = problem.family.with_standardization(problem.standardization)
    to_natural = problem.parameterization.to_natural
    compute_total = jax.grad(lambda eta: problem.divisor * family.compute_log_partition(eta))
    return Pairing(to_natural, lambda values: compute_total(to_natural(values)))


@create_pairing.register(RowLikelihood)
def _pair_rows(likelihood: RowLikelihood, problem: Problem, estimate: Values) -> Pairing:
    """Severini's (1999) empirical covariance, which needs no model of how rows are censored."""
    x, weights = likelihood.rows

    def compute_terms(x: Tree, values: Values) -> Array:
        params = problem.parameterization.unstandardize_parameters(values)
        distribution = BoundDistribution(problem.family, params)
        return jax.vmap(likelihood.compute_row_term, (None, 0))(distribution, x)

    # A row of weight 0 may hold anything. A valid one stays, for the derivative in its weight.
    is_kept = (weights != 0) | jnp.isfinite(compute_terms(*lax.stop_gradient((x, estimate))))
    replace_rows = jax.vmap(jnp.where, (0, 0, None))
    x = jax.tree.map(lambda leaf: replace_rows(is_kept, leaf, leaf[jnp.argmax(weights)]), x)
    return Pairing(functools.partial(compute_terms, x), lambda v: weights * compute_terms(x, v))
