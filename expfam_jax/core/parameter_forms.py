"""Converting among the forms of a distribution's parameters, such as `probs` and `logits`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.precision import FLOAT32, FLOAT64, round_to_float32
from ..backend.reductions import is_true_for_all
from ..backend.trees import fill_nan_unless
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import count_entries
from .bound_distribution import (
    BoundDistribution,
    compute_exact_natural,
    compute_parameter,
    compute_standard_form,
)
from .bound_family import BoundFamily

# Rounding may change a count's scalar η by this much, as it does at a probability of 1 − 1e-7.
_MAX_NATURAL_CHANGE = 0.3
# A converted distribution is NaN if rounding moves it by more standard deviations than this.
_MAX_SHIFT = 0.25


def round_values(values: Values, float_dtype: np.dtype) -> Values:
    """Round float64 values to the precision of the dtype `float_dtype`."""
    if float_dtype != FLOAT32:
        return values
    return jax.tree.map(round_to_float32, values)


def is_probability_preserved(exact: BoundDistribution, rounded: BoundDistribution) -> Array:
    """Return whether rounding has kept a probability's relative distance from 0 and 1."""
    family = exact.family
    if not family.spec.static_support.is_discrete or count_entries(family.get_natural_shapes()) > 1:
        return jnp.array(True)
    changes = jax.tree.map(jnp.subtract, *map(compute_exact_natural, (exact, rounded)))
    return is_true_for_all(lambda change: ~(jnp.abs(change) > _MAX_NATURAL_CHANGE), changes)


def is_location_preserved(
    distribution: BoundDistribution, float_dtype: np.dtype, max_shift: float
) -> Array:
    """Return whether rounding to `float_dtype` moves the location by at most `max_shift` scales."""
    standardization = compute_standard_form(distribution)[0]
    if float_dtype != FLOAT32 or standardization.shift is None or standardization.scale is None:
        return jnp.array(True)
    shift = standardization.to_standard(round_to_float32(standardization.shift))
    return is_true_for_all(lambda entry: ~(jnp.abs(entry) > max_shift), shift)


def choose_forms(family: BoundFamily, requested: Sequence[str]) -> tuple[str, ...]:
    """Return the names to store, with the `requested` forms in place of the usual ones."""
    spec, forms = family.spec, {name: name for name in family.free_names}
    usual_names = forms | {
        name: form.replaces for name, form in spec.alternatives.items() if form.replaces in forms
    }
    natural_name = (
        None if family.is_restricted or family.has_free_shape_parameter else spec.natural_name
    )
    if natural_name is not None and tuple(requested) == (natural_name,):
        return (natural_name,)
    replaced = [usual_names.get(name) for name in requested]
    if None in replaced or len(set(replaced)) < len(replaced):
        names = ", ".join(dict.fromkeys(filter(None, [*usual_names, natural_name])))
        raise ValueError(
            f"{spec.name} takes one form for each free parameter, among {names}, "
            f"but got {', '.join(map(str, requested))}."
        )
    return tuple((forms | {usual_names[name]: name for name in requested}).values())


def compute_forms(distribution: BoundDistribution, *, names: Sequence[str]) -> Values:
    """Return the distribution's parameters in the forms `names`."""
    values = distribution.values
    return {
        name: values[name] if name in values else compute_parameter(distribution, name)
        for name in names
    }


def convert_forms(
    distribution: BoundDistribution, *, names: Sequence[str], float_dtype: np.dtype
) -> Values:
    """`compute_forms`, but NaN if rounding them to `float_dtype` changes the distribution."""
    values = compute_forms(distribution, names=names)
    rounded = BoundDistribution(distribution.family, round_values(values, float_dtype))
    is_preserved = is_probability_preserved(distribution, rounded)
    is_preserved &= is_location_preserved(distribution, float_dtype, _MAX_SHIFT)
    return fill_nan_unless(is_preserved, values)


def match_form(
    template: BoundDistribution, values: Values, size: int | None, float_dtype: np.dtype = FLOAT64
) -> tuple[Values, Values]:
    """Convert `values` to the forms that `template` stores, as its fixed and its free parameters.

    `values` has every parameter that η determines. The constants are those of `template`.
    """
    family = template.bound_family
    constants = {name: family.fixed_params[name] for name in family.spec.constants}
    distribution = BoundDistribution(BoundFamily(family.spec, size, constants), values)
    fixed_names = [name for name in family.fixed_params if name not in constants]
    free_names = [name for name in template.values if name not in constants]
    free_constants = {name: value for name, value in template.values.items() if name in constants}
    converted = convert_forms(
        distribution, names=[*fixed_names, *free_names], float_dtype=float_dtype
    )
    fixed, free = ({name: converted[name] for name in names} for names in (fixed_names, free_names))
    return fixed, free | free_constants
