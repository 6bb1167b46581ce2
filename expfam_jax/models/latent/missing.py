"""Which entries of the data are observed, and densities with the others integrated out."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.placement import AnyArray
from ...backend.readback import has_nan
from ...backend.reductions import compute_dot
from ...backend.trees import Tree, is_traced
from ...core.bound_distribution import (
    BoundDistribution,
    compute_standard_form,
    compute_standardized_natural,
)
from ...core.bound_family import BoundFamily
from ...core.spec import FamilySpec
from ...data.observations import read_mask
from ...derived.censoring import compute_row_log_likelihood
from ...distributions.censored import Censored
from ...distributions.product import FamilyLike, get_factor_labels, get_factors, split_columns
from ...domains.symmetries import Standardization
from ...families.normal import DiagonalNormal
from ...inputs.conversion import as_observations
from ...inputs.dataframes import is_frame
from ...numerics.elementary import log


def supports_missing_entries(spec: FamilySpec) -> bool:
    """Whether single entries of an observation can be integrated out."""
    return spec.is_gaussian_vector and not spec.search


class FactorColumns(NamedTuple):
    columns: list[Any]
    # True where a factor is observed: for each observation or, for a Gaussian, for each entry.
    masks: list[AnyArray | None]
    row_mask: Any  # The argument `where`, if it selects whole rows.


def _convert_column(spec: FamilySpec, column: object) -> Any:
    return column if isinstance(column, Censored) else as_observations(spec, column, "The data")


def split_observed(family: FamilyLike, x: object, where: Any) -> FactorColumns:
    """Split x among the factors, and mark as missing what is NaN or excluded by `where`."""
    specs, columns = [f.spec for f in get_factors(family)], split_columns(family, x)
    if get_factor_labels(family) is None and not supports_missing_entries(specs[0]):
        return FactorColumns(columns, [None], where)
    pairs = zip(get_factors(family), columns, strict=True)
    columns = [_convert_column(factor.spec, column) for factor, column in pairs]
    # A censored row is missing where its lower end is.
    values = [column.low if isinstance(column, Censored) else column for column in columns]
    masks: list[Any] = [None] * len(columns)
    row_ndim = np.ndim(values[0]) - specs[0].static_support.ndim
    if (2 if isinstance(where, Mapping) or is_frame(where) else np.ndim(where)) > row_ndim:
        masks, where = [*map(read_mask, split_columns(family, where, "where"))], None
    for i, (spec, column) in enumerate(zip(specs, values, strict=True)):
        is_entrywise = supports_missing_entries(spec)
        # A Gaussian's missing entries are costly, so traced data have them only if `where` says so.
        if not is_entrywise if is_traced(column) else has_nan(column):
            masks[i] = (column == column) & (True if masks[i] is None else masks[i])
        if masks[i] is not None and spec.static_support.ndim and not is_entrywise:
            masks[i] = masks[i].all(-1)
    return FactorColumns(columns, masks, where)


def bind_total(family: BoundFamily, total: Array) -> BoundFamily:
    """For a Multinomial that is fitted with no `total_count`."""
    return BoundFamily(family.spec, family.event_size, {"total_count": total})


def compute_log_integral(family: BoundFamily, eta: Tree, z: Array, mask: Array) -> Array:
    """log ∫ exp⟨η, T(z)⟩ over a Gaussian's missing entries. Its gradient is E[T], given the rest.

    That is A of the conditional distribution. Standard Gaussians fill the observed entries, and
    their normaliser is then subtracted.
    """
    z, (linear, quadratic) = jnp.where(mask, z, 0.0), eta
    if quadratic.ndim == 2:
        shift = (quadratic + quadratic.T) @ z
        quadratic = jnp.where(jnp.outer(~mask, ~mask), quadratic, -jnp.eye(len(z)) / 2)
    else:
        family, shift = DiagonalNormal._with_event_size(len(z), "")._bound, 2 * quadratic * z
        quadratic = jnp.where(mask, -0.5, quadratic)
    conditional = family.compute_log_partition((jnp.where(mask, 0.0, linear + shift), quadratic))
    return compute_dot(linear + shift / 2, z) + conditional - mask.sum() / 2 * math.log(2 * math.pi)


def compute_jacobian_correction(standardization: Standardization, mask: Array) -> Array | float:
    """The log-Jacobian of the observed entries, less that of all the entries."""
    scale = standardization.scale
    return 0.0 if scale is None else -jnp.where(mask, 0.0, log(scale)).sum()


def compute_log_prob(
    distribution: BoundDistribution,
    x: Array,
    mask: Array | None = None,
    *,
    has_free_total: bool = False,
    log_density: Callable[[BoundDistribution, Array], Array] = compute_row_log_likelihood,
) -> Array:
    """The log-density of x where `mask` is true. With `has_free_total`, x gives `total_count`."""
    family = distribution.bound_family
    if has_free_total:
        row_family = bind_total(family, lax.stop_gradient(x.sum()))
        distribution = BoundDistribution(row_family, distribution.values)
    if mask is None:
        return log_density(distribution, x)
    mask = mask != 0
    if not mask.ndim:
        x = jax.tree.map(lambda leaf: jnp.where(mask, leaf, family.get_example()), x)
        return jnp.where(mask, log_density(distribution, x), 0.0)
    standardization = lax.stop_gradient(compute_standard_form(distribution)[0])
    if standardization.is_matrix:
        standardization = Standardization(standardization.shift)
    eta = compute_standardized_natural(standardization, distribution)
    z = standardization.to_standard(jnp.where(mask, x, 0.0))
    value = compute_log_integral(family, eta, z, mask) - family.compute_log_partition(eta)
    value -= family.compute_log_jacobian(standardization)
    return value - compute_jacobian_correction(standardization, mask)
