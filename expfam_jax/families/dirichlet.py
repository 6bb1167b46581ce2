"""Proportions: the Beta and its odds, the Dirichlet families, and the continuous Bernoulli."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape
from ..backend.reductions import find_maximum
from ..distributions.family import Family
from ..domains.supports import Support
from ..numerics import random
from ..numerics.elementary import evaluate_polynomial
from ..numerics.quadrature import MAX_EXPONENT
from ..numerics.special import log_beta, log_multivariate_beta, logit, logsumexp, softplus
from ..numerics.tail_probabilities import Tail, compute_beta_tails, select_smaller_tail

# Keeps the logarithms of a draw's odds finite.
_MIN_ODDS = 1e-300
_OPEN_UNIT_INTERVAL = support.interval(0, 1, closed=(False, False))


def _estimate_concentration(mean_log: Array, deficit: Array, part_count: int) -> Array:
    """Approximately solve ψ(αᵢ) − ψ(Σα) = E[log xᵢ], given the deficit 1 − Σ exp E[log xᵢ].

    For large α the deficit is (part_count − 1)/(2Σα), and ψ⁻¹(y) is near 1/log(1 + e⁻ʸ).
    """
    return 1 / jnp.logaddexp(0.0, jnp.log(2 * deficit / (part_count - 1)) - mean_log)


def _estimate_beta(mean: tuple[Array, Array]) -> list[Array]:
    deficit = -jnp.expm1(jnp.maximum(*mean)) - jnp.exp(jnp.minimum(*mean))
    return [_estimate_concentration(mean_log, deficit, 2) for mean_log in mean]


def _sample_odds(key: Array, shape: Shape, concentration1: Array, concentration0: Array) -> Array:
    return random.draw_beta_odds(random.create_seeds(key, shape), concentration1, concentration0)


def _compute_log_fractions(odds: Array) -> tuple[Array, Array]:
    """Return log z and log(1 − z), from z/(1 − z)."""
    return -jnp.log1p(1 / odds), -jnp.log1p(odds)


def _create_beta_family(
    domain: Support, to_observation: Callable[[tuple[Array, Array]], Array], **hints: Any
) -> Family:
    """Create a family whose T is the logs of Beta variables and of their complements.

    `to_observation` gives x from T.
    """

    def sample_statistic(
        key: Array, shape: Shape, concentration1: Array, concentration0: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        seeds = random.create_seeds(key, shape + concentration1.shape[-1:] * domain.ndim)
        log_odds = random.draw_beta_log_odds(seeds, concentration1, concentration0)
        statistic = -softplus(-log_odds), -softplus(log_odds)
        return to_observation(statistic), statistic

    return Family(
        statistic_sampler=sample_statistic,
        log_partition=lambda eta: log_beta(*eta).sum(),
        parameters={"concentration1": domain, "concentration0": domain},
        to_natural=lambda concentration1, concentration0: (concentration1, concentration0),
        to_parameters=lambda eta: eta,
        start=_estimate_beta,
        **hints,
    )


Beta = _create_beta_family(
    support.positive,
    lambda t: jnp.exp(t[0]),
    name="Beta",
    sufficient_statistic=lambda x: (jnp.log(x), jnp.log1p(-x)),
    offset=(-1, -1),
    support=support.unit_interval,
    sampler=lambda key, shape, **shapes: 1 / (1 + 1 / _sample_odds(key, shape, **shapes)),
    tails=lambda x, concentration1, concentration0: compute_beta_tails(
        concentration1, concentration0, x, 1 - x
    ),
)
"""A proportion, with p(x) = x^(α − 1) (1 − x)^(β − 1)/B(α, β) for x in [0, 1].

`concentration1` is α > 0, and `concentration0` is β > 0. x and the parameters are scalars.
"""


def _estimate_beta_proportion(mean: tuple[Array, Array]) -> tuple[Array, Array]:
    first, second = _estimate_beta((mean[0] + mean[1], mean[1]))
    return first / (first + second), first + second


# With this T, η is (μφ, φ), so fixing either parameter leaves an exponential family.
BetaProportion = Family(
    name="BetaProportion",
    log_partition=lambda eta: log_beta(eta[0], eta[1] - eta[0]),
    sufficient_statistic=lambda x: (jnp.log(x) - jnp.log1p(-x), jnp.log1p(-x)),
    offset=(-1, -2),
    support=support.unit_interval,
    parameters={"loc": _OPEN_UNIT_INTERVAL, "concentration": support.positive},
    to_natural=lambda loc, concentration: (loc * concentration, concentration),
    to_parameters=lambda eta: (eta[0] / eta[1], eta[1]),
    start=_estimate_beta_proportion,
    log_observation=lambda t: t[0] + t[1],
    source=lambda loc, concentration: Beta(loc * concentration, (1 - loc) * concentration),
)
"""The Beta by its mean and precision, with p(x) ∝ x^(μφ − 1) (1 − x)^((1 − μ)φ − 1) on [0, 1].

`loc` is the mean μ, in (0, 1), and `concentration` is φ > 0, so the variance is μ(1 − μ)/(1 + φ).
x and the parameters are scalars.
"""


BetaPrime = _create_beta_family(
    support.positive,
    lambda t: jnp.exp(jnp.minimum(t[0] - t[1], MAX_EXPONENT)),
    name="BetaPrime",
    sufficient_statistic=_compute_log_fractions,
    offset=(-1, 1),
    support=support.positive,
    log_observation=lambda t: t[0] - t[1],
    sampler=_sample_odds,
    tails=lambda x, concentration1, concentration0: compute_beta_tails(
        concentration1, concentration0, x / (1 + x), 1 / (1 + x)
    ),
)
"""The odds of a Beta, with p(x) = x^(α − 1) (1 + x)^(−α − β)/B(α, β) for x > 0.

`concentration1` is α > 0, and `concentration0` is β > 0. x and the parameters are scalars.
"""


def _compute_stick_fractions(x: Array) -> tuple[Array, Array]:
    """`(log zᵢ, log(1 − zᵢ)), zᵢ = xᵢ/(xᵢ + … + x_d)`"""
    remainder = jnp.cumsum(x[::-1])[-2::-1]
    return _compute_log_fractions(jnp.where(x[:-1] + remainder > 0, x[:-1] / remainder, 1.0))


def _compute_log_parts(log_fractions: tuple[Array, Array]) -> Array:
    """Return log x, by inverting `_compute_stick_fractions`."""
    padding = [(0, 0)] * (log_fractions[0].ndim - 1)
    return jnp.pad(log_fractions[0], [*padding, (0, 1)]) + jnp.pad(
        jnp.cumsum(log_fractions[1], -1), [*padding, (1, 0)]
    )


def _sample_generalized_dirichlet(key: Array, shape: Shape, **shapes: Array) -> Array:
    odds = _sample_odds(key, (*shape, shapes["concentration1"].shape[-1]), **shapes)
    return jnp.exp(_compute_log_parts(_compute_log_fractions(jnp.maximum(odds, _MIN_ODDS))))


GeneralizedDirichlet = _create_beta_family(
    support.shorter_positive_vector,
    lambda t: jnp.exp(_compute_log_parts(t)),
    name="GeneralizedDirichlet",
    sufficient_statistic=_compute_stick_fractions,
    offset=lambda num_parts: (-1, -jnp.arange(num_parts - 1, 0, -1)),
    support=support.simplex,
    dimension="num_parts",
    hessian="entrywise",
    log_observation=_compute_log_parts,
    sampler=_sample_generalized_dirichlet,
)
"""Proportions whose fractions zᵢ = xᵢ/(xᵢ + … + x_d) are independent, each Beta(αᵢ, βᵢ).

The density is ∏ Beta(zᵢ; αᵢ, βᵢ)/(xᵢ + … + x_d) over i < d. x has shape (d,) and sums to 1.
`concentration1` is α and `concentration0` is β, which are positive and have shape (d − 1,).
"""


def _sample_log_parts(key: Array, shape: Shape, concentration: Array) -> tuple[Array, Array]:
    seeds = random.create_seeds(key, (*shape, concentration.shape[-1]))
    logs = random.draw_log_gamma(seeds, concentration)
    # With the largest at 0, the log of a part near 1 keeps its relative accuracy.
    logs -= jax.lax.stop_gradient(find_maximum(logs))[..., None]
    logs -= logsumexp(logs)[..., None]
    return jnp.exp(logs), logs


Dirichlet = Family(
    name="Dirichlet",
    log_partition=log_multivariate_beta,
    sufficient_statistic=jnp.log,
    offset=-1,
    support=support.simplex,
    parameters={"concentration": support.positive_vector},
    to_natural=lambda concentration: concentration,
    to_parameters=lambda eta: eta,
    start=lambda mean: _estimate_concentration(mean, 1 - jnp.exp(mean).sum(), len(mean)),
    hessian="diagonal_plus_rank_one",
    sampler=lambda key, shape, concentration: random.draw_dirichlet(
        random.create_seeds(key, (*shape, concentration.shape[-1])), concentration
    ),
    statistic_sampler=_sample_log_parts,
)
"""Proportions, with p(x) = Γ(Σαᵢ) ∏ xᵢ^(αᵢ − 1)/Γ(αᵢ).

x has shape (d,) and sums to 1. `concentration` is α, which is positive and has shape (d,).
"""


def _compute_exponential_log_partition(eta: Array) -> Array:
    """`log((exp(η) − 1)/η)`, by a series where that is nearly 0/0."""
    is_small = jnp.abs(eta) < 1
    magnitude = jnp.where(is_small, 1.0, jnp.abs(eta))
    square = jnp.where(is_small, eta, 0.0) ** 2 / 4
    series = square * evaluate_polynomial(
        square, [1 / math.factorial(2 * k + 1) for k in range(8, 0, -1)]
    )
    direct = jnp.maximum(eta, 0) + jnp.log1p(-jnp.exp(-magnitude)) - jnp.log(magnitude)
    return jnp.where(is_small, eta / 2 + jnp.log1p(series), direct)


def _compute_exponential_tails(x: Array, logits: Array) -> Tail:
    lower, upper = (
        jnp.log(part)
        + _compute_exponential_log_partition(eta * part)
        - _compute_exponential_log_partition(eta)
        for part, eta in ((x, logits), (1 - x, -logits))
    )
    return select_smaller_tail(lower, upper)


ContinuousBernoulli = Family(
    name="ContinuousBernoulli",
    log_partition=_compute_exponential_log_partition,
    sufficient_statistic=lambda x: x,
    support=support.unit_interval,
    parameters={"logits": support.real},
    to_natural=lambda logits: logits,
    to_parameters=lambda eta: eta,
    alternatives={"probs": ("logits", _OPEN_UNIT_INTERVAL, logit, jax.nn.sigmoid, True)},
    start=lambda mean: (2 * mean - 1) * (2 + 1 / (mean * (1 - mean))),
    tails=_compute_exponential_tails,
)
"""An exponential density on [0, 1], with p(x) ∝ λˣ (1 − λ)¹⁻ˣ.

A positional argument is `probs`, which is λ. The parameter is `logits`, log(λ/(1 − λ)), since λ
rounds to 1 for any mean above 0.973. x and `logits` are scalars.
"""
