"""The parts of an exact update that posteriors and predictive densities share.

The predictive density of x is the evidence of that one observation.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree, fill_nan_unless, stop_gradient_unless
from ..core.bound_distribution import (
    BoundDistribution,
    is_valid,
)
from ..core.bound_family import BoundFamily, as_floats
from ..core.parameterization import restrict_expectation
from ..data.clamping import is_clamped
from ..derived.cancellation import has_cancelled, refine_value
from ..distributions.family import match_expectation
from ..domains.symmetries import Standardization, Values
from ..estimation.estimates import flag_rounding
from ..estimation.summary_statistics import convert_standardization
from ..numerics.extended import evaluate_extended
from ..priors.conjugate_pairs import choose_origin, compute_update
from ..solver.likelihood import MeanStatistics
from ..solver.status import Status

# A larger log evidence comes from the finite substitute for an infinite η.
_MAX_LOG_EVIDENCE = 1e100


def is_summary_finite(summary: MeanStatistics) -> Array:
    return is_true_for_all(jnp.isfinite, (summary.weight, summary.mean, summary.log_base))


def get_status(valid: Array) -> Array:
    return jnp.where(valid, Status.CONVERGED, Status.INVALID_DATA).astype(jnp.int32)


def flag_clamped(
    status: Array, family: BoundFamily, summary: MeanStatistics, data_dtype: np.dtype
) -> Array:
    """Apply the test of a fit for clamped data, at an approximate maximum-likelihood estimate."""
    if family.spec.static_support.is_discrete:
        return status
    family, summary = lax.stop_gradient((family, summary))
    mean = convert_standardization(family, summary, Standardization()).mean
    if family.spec.start is None:
        values, _ = match_expectation(family, restrict_expectation(family, mean))
    else:
        hint = family.compute_start_hint(mean)
        values = {name: hint[name] for name in family.free_names}
    is_biased = is_clamped(family, values, summary.weight, data_dtype)
    return status if is_biased is None else flag_rounding(status, is_biased)


def restrict_to_support(log_evidence: Array, x: Array, is_inside: Array) -> Array:
    """The predictive log-density, from the log evidence of the one observation x."""
    is_infinite = jnp.abs(log_evidence) > _MAX_LOG_EVIDENCE
    value = jnp.where(is_infinite, jnp.sign(log_evidence) * jnp.inf, log_evidence)
    return jnp.where(is_inside, value, jnp.where(jnp.isnan(x).any(), jnp.nan, -jnp.inf))


def update_pair(
    family: BoundFamily,
    prior: BoundDistribution,
    summarize: Callable[[Tree], MeanStatistics],
    data: Tree,
) -> tuple[Array, Values, Array]:
    """The log evidence of `summarize(data)`, the posterior's parameters and a status."""
    summary = summarize(data)
    valid = is_summary_finite(summary) & family.is_valid({}) & is_valid(prior)
    family, summary, prior = stop_gradient_unless(valid, (family, summary, prior))
    origin = choose_origin(family, summary, prior)
    values, evidence = fill_nan_unless(valid, compute_update(family, summary, prior, origin))

    def compute_evidence(family: BoundFamily, data: Tree, *others: Tree) -> Array:
        return compute_update(family, summarize(data), *others)[1].value

    # The terms of a log evidence grow with the counts far faster than their sum does.
    frozen = lax.stop_gradient((family, data, prior, as_floats(origin)))
    recompute = functools.partial(evaluate_extended, compute_evidence, *frozen)
    is_inaccurate = has_cancelled(*lax.stop_gradient(evidence))
    return refine_value(evidence.value, is_inaccurate, recompute), values, get_status(valid)
