"""Outcomes of trials with two or more categories, and their counts over several trials."""

import jax
import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.reductions import sum_entries, take_entry
from ..distributions.family import Family
from ..numerics import random
from ..numerics.special import log_binomial, log_gamma, logit, logsumexp, softplus
from ..numerics.tail_probabilities import Tail, integrate_beta_tails
from ..symmetry import CommonShift, Reflection

Bernoulli = Family(
    name="Bernoulli",
    log_partition=softplus,
    sufficient_statistic=lambda x: x,
    support=support.integers(0, 1),
    parameters={"probs": support.unit_interval},
    to_natural=lambda probs: logit(probs),
    to_parameters=jax.nn.sigmoid,
    natural_name="logits",
    start=lambda mean: mean,
    symmetry=Reflection(),
    sampler=lambda key, shape, probs: random.draw_uniform(random.create_seeds(key, shape)) < probs,
    tails=lambda x, logits: Tail(-softplus(jnp.where(logits < 0, -logits, logits)), logits < 0),
)
"""One trial, with P(x) = pˣ (1 − p)¹⁻ˣ for x in {0, 1}.

The scalar `probs` is p, in [0, 1]. It may be passed as `logits`, which is log(p/(1 − p)).
"""


Binomial = Family(
    name="Binomial",
    log_partition=lambda eta, total_count: total_count * softplus(eta),
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x, total_count: log_binomial(total_count, x),
    support=lambda total_count: support.integers(
        0, total_count, "the whole numbers from 0 to total_count"
    ),
    parameters={"total_count": support.counts, "probs": support.unit_interval},
    constants=["total_count"],
    to_natural=lambda probs: logit(probs),
    to_parameters=jax.nn.sigmoid,
    natural_name="logits",
    start=lambda mean, total_count: mean / total_count,
    symmetry=Reflection(),
    sampler=lambda key, shape, total_count, probs: random.draw_binomial(
        random.create_seeds(key, shape), total_count, probs, 1 - probs
    ),
    tails=lambda x, total_count, logits: integrate_beta_tails(
        jnp.maximum(total_count - x, 1), x + 1, jax.nn.sigmoid(-logits), jax.nn.sigmoid(logits)
    ),
)
"""The successes in n trials, with P(x) = C(n, x) pˣ (1 − p)ⁿ⁻ˣ for x = 0, …, n.

The constant `total_count` is n. `probs` is p, in [0, 1], and may be passed as `logits`. x and the
parameters are scalars.
"""


def _to_natural(probs: Array) -> Array:
    """`log(probs)`"""
    return jnp.log(probs / sum_entries(probs))


Categorical = Family(
    name="Categorical",
    log_partition=logsumexp,
    sufficient_statistic=lambda x, num_categories: x == jnp.arange(num_categories),
    support=lambda num_categories: support.integers(
        0, num_categories - 1, "the whole numbers below num_categories"
    ),
    parameters={"probs": support.simplex},
    to_natural=_to_natural,
    to_parameters=jax.nn.softmax,
    natural_name="logits",
    dimension="num_categories",
    start=lambda mean: mean,
    symmetry=CommonShift(normalized=True),
    inner=lambda eta, x: take_entry(eta, x),
    hessian="diagonal_plus_rank_one",
    sampler=lambda key, shape, probs: random.draw_categorical(
        random.create_seeds(key, shape), probs
    ),
)
"""One of k categories, with P(x) = pₓ for a scalar x = 0, …, k − 1.

`probs` is p, a vector of shape (k,) that sums to 1. It may be passed as `logits`. A fit reads k
from the data, unless `num_categories` is given.
"""


Multinomial = Family(
    name="Multinomial",
    log_partition=lambda eta, total_count: total_count * logsumexp(eta),
    sufficient_statistic=lambda x: x,
    log_base_measure=lambda x, total_count: log_gamma(total_count + 1) - log_gamma(x + 1).sum(),
    support=lambda total_count: support.compositions(
        total_count, "the vectors of counts that sum to total_count"
    ),
    parameters={"total_count": support.counts, "probs": support.simplex},
    constants=["total_count"],
    defaults={"total_count": jnp.sum},
    to_natural=_to_natural,
    to_parameters=jax.nn.softmax,
    natural_name="logits",
    start=lambda mean, total_count: mean / total_count,
    symmetry=CommonShift(normalized=True),
    hessian="diagonal_plus_rank_one",
    marginals=lambda total_count, probs: Binomial(total_count, probs * (1 / sum_entries(probs))),
    sampler=lambda key, shape, total_count, probs: random.draw_multinomial(
        random.create_seeds(key, shape), total_count, probs
    ),
)
"""The counts of k categories in n trials, with P(x) = n! ∏ pᵢ^xᵢ / xᵢ!.

x and `probs` have shape (k,), and sum to n and 1. `probs` may be passed as `logits`. The scalar
constant `total_count` is n, which a fit reads from the data unless it is given.
"""
