"""A summary's statistics in the units of the data: reading, scaling and creating them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import Float64Value, jit_in_float64
from ..backend.reductions import compute_dot, is_true_for_all
from ..backend.trees import Tree, fill_nan_unless, isolate_derivative
from ..core.bound_family import BoundFamily
from ..core.curved import is_curved
from ..core.inspection import find_statistic_leaves, has_flat_base
from ..core.parameterization import restrict_expectation
from ..data.statistics import divide_totals
from ..derived.embeddings import expand_in_probes
from ..derived.observation_terms import compute_base_exponents
from ..distributions.family import get_natural_event_ndims
from ..domains.symmetries import Standardization
from ..solver.likelihood import MeanStatistics


def convert_standardization(
    family: BoundFamily, summary: MeanStatistics, standardization: Standardization
) -> MeanStatistics:
    """The statistics of the same data in another standardization.

    A symmetry moves T by an affine map, whose linear part is the transpose of its map of η.
    """
    if not jax.tree.leaves(old := summary.standardization):
        return summary
    if modifier := family.spec.variant.zero_modifier:
        # The zeros do not move, so only the parent's statistics of the other rows are converted.
        parent, share = modifier.get_parent_family(family), family.get_density_share(summary.mean)
        totals, zero_fraction = modifier.split_components(parent, summary.mean)
        divisor = jnp.where(share > 0, share, 1.0)
        mean, log_base = jax.tree.map(lambda total: total / divisor, (totals, summary.log_base))
        nonzero = summary._replace(mean=mean, log_base=log_base)
        nonzero = convert_standardization(parent, nonzero, standardization)
        totals, log_base = jax.tree.map(lambda mean: share * mean, (nonzero.mean, nonzero.log_base))
        mean = modifier.join_components(totals, zero_fraction)
        return nonzero._replace(mean=mean, log_base=log_base)
    # This is the old standardization in the coordinates of the new one.
    relative = Standardization(
        None if old.shift is None else standardization.to_standard(old.shift),
        None if old.scale is None else standardization._replace(shift=None).to_standard(old.scale),
    )
    symmetry, names = family.spec.symmetry, family.spec.estimable_names
    if (mean := symmetry.unstandardize_mean(relative, summary.mean)) is not None:
        return summary._replace(mean=mean, standardization=standardization)
    if is_curved(family):
        # The map of η is known only along the curve, so it would convert only part of T.
        points, weights = expand_in_probes(family, summary.mean)

        def compute_terms(old_x: Array) -> Tree:
            new_x = symmetry.unstandardize_observation(relative, old_x)
            change = family.compute_log_base(new_x) - family.compute_log_base(old_x)
            return family.compute_statistic(new_x), change

        terms = jax.vmap(compute_terms)(points)
        mean, change = jax.tree.map(lambda term: jnp.tensordot(weights, term, 1), terms)
        return MeanStatistics(summary.weight, mean, summary.log_base + change, standardization)

    def transform_natural(eta: Tree) -> Tree:
        values = family.to_parameters(eta)
        return symmetry.to_standardized_natural(relative, values, family.to_natural)

    example = {name: family.get_domain(name).get_example(family.event_size) for name in names}
    _, transpose = jax.vjp(transform_natural, family.to_natural(example))
    old_x = family.support.untruncated.get_example(family.event_size)
    new_x = symmetry.unstandardize_observation(relative, old_x)
    (offset,) = transpose(jax.tree.map(jnp.subtract, summary.mean, family.compute_statistic(old_x)))
    mean = jax.tree.map(jnp.add, family.compute_statistic(new_x), offset)
    log_base = summary.log_base + (family.compute_log_base(new_x) - family.compute_log_base(old_x))
    return MeanStatistics(summary.weight, mean, log_base, standardization)


@jit_in_float64
def compute_mean_statistics(family: BoundFamily, summary: MeanStatistics) -> Tree:
    def compute_element(family: BoundFamily, summary: MeanStatistics) -> Tree:
        mean = convert_standardization(family, summary, Standardization()).mean
        mean = restrict_expectation(family, mean)
        return jax.tree.map(lambda leaf: jnp.where(summary.weight == 0, 0.0, leaf), mean)

    args = family, summary
    return broadcast_map(compute_element, args, get_event_ndims(args, family))


def _is_valid_count(count: Array) -> Array:
    return jnp.isfinite(count) & (count >= 0)


@jit_in_float64
def scale_statistics(
    family: BoundFamily, summary: MeanStatistics, scale: Array
) -> tuple[Float64Value, Array]:
    """Multiply the weight by `scale`. The means are NaN where that is invalid, as is flagged."""

    def scale_element(summary: MeanStatistics, scale: Array) -> tuple[MeanStatistics, Array]:
        is_valid, weight = _is_valid_count(scale), summary.weight * scale
        # At a weight of 0 the means carry the derivative of the totals, which is scaled too.
        factor = lax.stop_gradient(jnp.where(weight == 0, scale, 1.0))
        means = jax.tree.map(
            lambda mean: lax.stop_gradient(mean) + isolate_derivative(factor * mean),
            (summary.mean, summary.log_base),
        )
        mean, log_base = fill_nan_unless(is_valid, means)
        return MeanStatistics(weight, mean, log_base, summary.standardization), is_valid

    ndims = [*get_event_ndims(summary, family), 0]
    scaled, is_valid = broadcast_map(scale_element, (summary, scale.astype(float)), ndims)
    return Float64Value(scaled), is_valid


def _is_above_lower_bound(family: BoundFamily, total: Tree) -> Array:
    """False if a total of x, or of the indicators of categories, is less than any data give."""
    if family.spec.symmetry.is_shift_invariant:
        return is_true_for_all(lambda leaf: leaf >= 0, total)
    index, support = find_statistic_leaves(family).identity, family.support
    if index is None or support.ndim > 1:
        return jnp.array(True)
    return ~((support.low >= 0) & jnp.any(jax.tree.leaves(total)[index] < 0))


def _create_element(
    family: BoundFamily, total: Tree, count: Array, log_base: Array | None
) -> tuple[MeanStatistics, Array]:
    is_valid = _is_valid_count(count) & is_true_for_all(jnp.isfinite, (total, log_base))
    is_valid &= _is_above_lower_bound(family, total)
    is_valid &= (count > 0) | is_true_for_all(lambda leaf: leaf == 0, total)
    example = lax.stop_gradient(family.support.untruncated.get_example(family.event_size))
    mean, log_base = divide_totals(count, (total, log_base))
    if log_base is not None:
        log_base -= compute_dot(compute_base_exponents(family), mean)
    elif has_flat_base(family):
        log_base = jnp.where(count > 0, family.compute_log_base(example), 0.0)
    else:
        log_base = jnp.zeros(())
    # Sums and posteriors need a standardization with the structure that data give.
    standardization = family.spec.symmetry.estimate_standardization(
        lambda function: function(example), family.spec.parameters
    )
    shift, scale = standardization
    identity = Standardization(
        None if shift is None else jnp.zeros_like(shift),
        None if scale is None else jnp.ones_like(scale),
    )
    mean, log_base = fill_nan_unless(is_valid, (mean, log_base))
    return MeanStatistics(count, mean, log_base, identity), is_valid


@jit_in_float64
def create_statistics(
    family: BoundFamily, total: Tree, count: Array, log_base: Array | None
) -> tuple[Float64Value, Array]:
    """The statistics with these totals of T and log h, and whether each element is valid."""
    scalars = jax.tree.map(lambda leaf: leaf.astype(float), (count, log_base))
    ndims = get_natural_event_ndims(family) + [0] * len(jax.tree.leaves(scalars))
    summary, is_valid = broadcast_map(_create_element, (family, total, *scalars), ndims)
    return Float64Value(summary), is_valid
