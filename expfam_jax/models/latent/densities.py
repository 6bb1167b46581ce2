"""The densities of observations under every component, with their derivatives on a boundary."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.platforms import get_tuning
from ...backend.trees import Tree
from ...derived.cancellation import can_cancel, compute_accurate_log_prob, mark_cancelled_log_prob
from ...derived.censoring import CensoredValue
from ...derived.evaluation import evaluate_batch
from ...distributions.distribution import Distribution
from ...distributions.product import DistributionLike, get_factors
from . import missing
from .mixing import Terms, factor_logs

# Compiled programs are cached by the identity of these functions.
_mark_cancelled = functools.partial(missing.compute_log_prob, log_density=mark_cancelled_log_prob)
_recompute = functools.partial(missing.compute_log_prob, log_density=compute_accurate_log_prob)


def _compute_factor_terms(
    factor: Distribution, x: Tree, mask: Array | None, has_free_total: bool
) -> Terms:
    component_count = math.prod(factor.batch_shape[-1:])
    spec, event_shape = factor.family.spec, factor.event_shape
    has_missing_entries = mask is not None and missing.supports_missing_entries(spec)
    arrays = [jax.tree.map(lambda leaf: jnp.expand_dims(leaf, -1 - len(event_shape)), x)]
    event_ndims = (len(event_shape),) * len(jax.tree.leaves(x))
    if mask is not None:
        arrays.append(jnp.expand_dims(mask, -1 - has_missing_entries))
        event_ndims += (int(has_missing_entries),)
    is_refined = can_cancel(spec) and not isinstance(x, CensoredValue)
    size = get_tuning().density_entries // math.prod(event_shape) ** (1 + has_missing_entries)
    logs = evaluate_batch(
        _mark_cancelled if is_refined else missing.compute_log_prob,
        [factor._bound],
        *arrays,
        argument_ndims=event_ndims,
        chunk_size=max(size, 64 * component_count) if event_shape else None,
        refined=_recompute if is_refined else None,
        has_free_total=has_free_total,
    )
    log_function = functools.partial(missing.compute_log_prob, has_free_total=has_free_total)
    return factor_logs(logs, factor._bound, arrays, log_function, event_ndims)


def compute_density_terms(
    components: DistributionLike,
    columns: dict[int, Tree],
    masks: list[Array | None],
    free_total_factors: tuple[int, ...],
) -> Terms:
    """The product over the factors that have `columns`, with a last axis of components."""
    factors = get_factors(components)
    densities = (
        _compute_factor_terms(factors[i], x, masks[i], i in free_total_factors)
        for i, x in columns.items()
    )
    return functools.reduce(Terms.multiply_terms, densities)
