"""Operations that give another distribution of the same family, in the same parameter forms.

Products and powers of densities are sums and multiples of η. The marginals, conditionals and affine
images of a Gaussian use its Cholesky factor, which loses no digits to squaring.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, is_traced
from ..core.bound_distribution import (
    BoundDistribution,
    compute_exact_natural,
    compute_standard_form,
    compute_standardized_natural,
    standardize_distribution,
)
from ..core.bound_family import BoundFamily
from ..core.curved import to_attainable_parameters
from ..core.inspection import has_flat_base
from ..core.parameter_forms import match_form
from ..domains.matrix_symmetries import FACTOR
from ..domains.supports import Interval
from ..domains.symmetries import Standardization, Values
from ..numerics import linalg
from ..numerics.covariance_factors import Factor
from ..numerics.gaussian_updates import (
    Covariance,
    compute_definite_cholesky,
    create_covariance,
    make_definite,
)
from ..numerics.starting_points import generate_irregular_values
from .anchoring import StandardForm
from .information import has_equal_constants

# log h is linear in T if a least-squares fit leaves a smaller relative residual. A coefficient of
# that fit below the second number is rounding error.
_LINEARITY_TOLERANCE, _MIN_COEFFICIENT = 1e-10, 1e-11


def add_exponents(eta: Array, power: Array | float, other: Array, offset: Tree = 0.0) -> Array:
    """η + power · (other + offset), where an outcome that both exclude stays excluded."""
    return jnp.where(jnp.isinf(eta) & (eta == other), eta, eta + power * (other + offset))


def scale_exponents(power: Array, eta: Array) -> Array:
    """power · η, where an excluded outcome stays excluded unless `power` is 0."""
    finite = power * jnp.where(jnp.isinf(eta), 0.0, eta)
    return jnp.where(jnp.isinf(eta) & (power != 0), eta, finite)


def to_stored_values(family: BoundFamily, eta: Tree) -> Values:
    """Every parameter that the full η determines, or η itself if the family has a name for it."""
    name = family.spec.natural_name
    return {name: eta} if name else to_attainable_parameters(family, eta)


def _combine_natural(
    p: BoundDistribution,
    q: BoundDistribution,
    combine: Callable[[StandardForm, Tree], Tree],
    float_dtype: np.dtype,
) -> tuple[Values, Values]:
    """The fixed and free parameters at `combine(p's form, q's η in the same coordinates)`."""
    form, spec = StandardForm(*standardize_distribution(p)), p.family.spec
    if spec.natural_name or spec.symmetry.is_discrete:
        form = StandardForm(Standardization(), compute_exact_natural(p), p.bound_family)
    if spec.natural_name:
        other = compute_exact_natural(q)
    else:
        other = compute_standardized_natural(form.standardization, q)
    values = to_stored_values(form.family, combine(form, other))
    if not spec.natural_name:
        values = spec.symmetry.unstandardize_parameters(form.standardization, values)
    is_equal = has_equal_constants(p, q, spec.constants)
    return fill_nan_unless(is_equal, match_form(p, values, p.family.event_size, float_dtype))


def multiply_densities(
    p: BoundDistribution, q: BoundDistribution, power: Array, *, float_dtype: np.dtype
) -> tuple[Values, Values]:
    """The fixed and free parameters of the distribution ∝ p · q ** power."""

    def add_natural(form: StandardForm, other: Tree) -> Tree:
        trees = form.eta, other, find_base_exponents(form)
        return jax.tree.map(lambda eta, *terms: add_exponents(eta, power, *terms), *trees)

    return _combine_natural(p, q, add_natural, float_dtype)


def blend_densities(
    p: BoundDistribution, q: BoundDistribution, share: Array, *, float_dtype: np.dtype
) -> tuple[Values, Values]:
    """The fixed and free parameters at the average of two η in which q's has this `share`."""

    def average_natural(form: StandardForm, other: Tree) -> Tree:
        return jax.tree.map(
            lambda a, b: scale_exponents(1 - share, a) + scale_exponents(share, b), form.eta, other
        )

    return _combine_natural(p, q, average_natural, float_dtype)


def find_base_exponents(form: StandardForm) -> Tree:
    """The c for which the density is exp⟨η + c, T⟩ times the simplest remaining base measure."""
    family, zeros = form.family, jax.tree.map(jnp.zeros_like, form.eta)
    offset, support = family.add_offset(zeros), family.support.untruncated
    bijectors = [transformed.bijector for transformed in family.list_transformed_families()]
    is_flat = has_flat_base(family) and not bijectors
    if is_flat or support.ndim or not isinstance(support, Interval):
        return offset

    def compute_row(u: Array) -> tuple[Array, Array]:
        z = support.from_unconstrained(u)
        y, log_jacobian = form.from_standard(z), 0 * u
        for bijector in bijectors:
            y, log_jacobian = bijector.forward(y), log_jacobian + bijector.compute_log_jacobian(y)
        row = jnp.append(concatenate_leaves(family.compute_statistic(z)), 1.0)
        return row, family.compute_log_base(z) - log_jacobian

    # log h may be linear in T although the family declares no `offset`.
    count = len(concatenate_leaves(zeros)) + 4
    design, logs = jax.vmap(compute_row)(
        np.linspace(-1, 1, count) * generate_irregular_values(count)
    )
    powers = jnp.linalg.lstsq(lax.stop_gradient(design), logs)[0]
    residual = jnp.abs(design @ powers - logs).max()
    is_linear = residual < _LINEARITY_TOLERANCE * (1 + jnp.abs(logs).max())
    powers = jnp.where(is_linear & (jnp.abs(powers) > _MIN_COEFFICIENT), powers, 0.0)[:-1]
    return jax.tree.map(jnp.add, offset, ravel_pytree(zeros)[1](powers))


def read_indices(indices: Tree, size: int) -> Array | np.ndarray:
    """Convert any NumPy index into `size` entries to distinct, non-negative integers."""
    if is_traced(indices):
        return jnp.atleast_1d(jnp.asarray(indices)) % size
    try:
        selected = np.arange(size)[list(indices) if isinstance(indices, tuple) else indices]
    except IndexError as error:
        raise ValueError(f"indices must select among {size} entries, but are {indices}.") from error
    selected = np.atleast_1d(selected)
    if selected.ndim > 1 or not 0 < len(np.unique(selected)) == len(selected):
        raise ValueError(f"indices must list one or more distinct entries, but are {indices}.")
    return selected


def apply_gaussian_operation(
    dist: BoundDistribution,
    *args: Array,
    operation: Callable[..., tuple[Array, Array]],
    float_dtype: np.dtype,
) -> tuple[Values, Values]:
    """The fixed and free parameters that `operation(loc, factor, *args)` gives."""
    loc, factor = operation(*compute_standard_form(dist)[0], *args)
    values = {dist.family.spec.symmetry.location: loc, FACTOR: factor}
    return match_form(dist, values, len(loc), float_dtype)


def marginalize_gaussian(loc: Array, factor: Array, indices: Array) -> tuple[Array, Array]:
    indices = indices.astype(int)
    return loc[indices], linalg.factorize_gram_matrix(factor[indices])


def condition_gaussian(loc: Array, factor: Array, indices: Array, x: Array) -> tuple[Array, Array]:
    """With the observed entries first, the factor's last block is that of the conditional."""
    count, indices = len(indices), indices.astype(int)
    others = jnp.argsort(jnp.zeros(len(loc)).at[indices].set(1.0), stable=True)[:-count]
    factor = linalg.factorize_gram_matrix(factor[jnp.concatenate([indices, others])])
    noise = linalg.solve_lower(factor[:count, :count], x - loc[indices])
    return loc[others] + factor[count:, :count] @ noise, factor[count:, count:]


def transform_gaussian(
    loc: Array, factor: Array, matrix: Array, shift: Array
) -> tuple[Array, Array]:
    return matrix @ loc + shift, linalg.factorize_gram_matrix(matrix @ factor)


def apply_gaussian_update(
    dist: BoundDistribution,
    matrix: Array,
    vector: Array,
    noise_covariance: Array,
    *,
    operation: Callable[..., tuple[Array, Covariance]],
    float_dtype: np.dtype,
) -> tuple[Values, Values]:
    """Like `apply_gaussian_operation`, for an update of `numerics/gaussian_updates.py`."""
    spec, (loc, lower) = dist.family.spec, compute_standard_form(dist)[0]
    assert loc is not None and lower is not None
    prior = Covariance(lower @ lower.T, Factor(lax.stop_gradient(lower), jnp.ones(len(loc))))
    if not noise_covariance.ndim:
        noise_covariance *= jnp.eye(len(matrix))
    loc, covariance = operation(loc, prior, matrix, vector, create_covariance(noise_covariance))
    # A Cholesky factor has no derivative where the covariance is singular.
    if (name := spec.alternatives[FACTOR].replaces) in dist.values | dist.family.fixed_params:
        scale = make_definite(covariance.matrix, float_dtype)
    else:
        name, scale = FACTOR, compute_definite_cholesky(covariance, float_dtype)
    return match_form(dist, {spec.symmetry.location: loc, name: scale}, len(loc))
