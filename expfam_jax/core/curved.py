"""Curved families, whose named parameters reach only a lower-dimensional set of η."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.precision import FLOAT64, jit_in_float64
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import count_entries
from .bound_family import BoundFamily, create_example_family
from .spec import FamilySpec

# A smaller eigenvalue of the correlation matrix of T comes from a linear constraint on its entries.
_RANK_TOLERANCE = 1e-9
# The relative difference between two expectations that float32 inputs can cause.
_EXPECTATION_TOLERANCE = 1e-5


@jit_in_float64
def _compute_example_fisher(*, spec: FamilySpec, size: int | None) -> Array:
    family = create_example_family(spec, size)
    eta, unravel = ravel_pytree(family.to_natural(family.get_example_values()))
    return jax.hessian(lambda eta: family.compute_log_partition(unravel(eta)))(eta)


@functools.lru_cache(1024)
def _is_curved(spec: FamilySpec, size: int | None) -> bool:
    if not spec.has_named_parameters:
        return False
    if spec.symmetry.implies_curved_family(size):
        return True
    count = sum(math.prod(spec.parameters[name].get_shape(size)) for name in spec.estimable_names)
    if count >= count_entries(BoundFamily(spec, size, {}).get_natural_shapes()):
        return False
    with jax.ensure_compile_time_eval():
        fisher = np.asarray(_compute_example_fisher(spec=spec, size=size, dtype=FLOAT64))
    scale = np.sqrt(np.where(np.diag(fisher) > 0, np.diag(fisher), np.inf))
    eigenvalues = np.linalg.eigvalsh(np.nan_to_num(fisher / np.outer(scale, scale)))
    return bool(np.sum(eigenvalues > _RANK_TOLERANCE) > count)


def is_curved(family: BoundFamily) -> bool:
    """Whether T has more linearly independent entries than the named parameters have entries."""
    return _is_curved(family.spec, family.event_size)


def require_full_family(family: BoundFamily, feature: str) -> None:
    if is_curved(family):
        raise TypeError(
            f"{feature} varies every entry of η, but {family.spec.name} is a curved family. "
            "Use the full family, or work with the named parameters."
        )


def keep_if_expectation_matches(family: BoundFamily, values: Values, mean: Tree) -> Values:
    """`values`, or NaN unless their distribution has E[T] = `mean`."""
    expected = lax.stop_gradient(concatenate_leaves(mean))
    actual = concatenate_leaves(jax.grad(family.compute_log_partition)(family.to_natural(values)))
    sizes = jnp.abs(expected)
    tolerance = _EXPECTATION_TOLERANCE * jnp.maximum(sizes, _EXPECTATION_TOLERANCE * sizes.max())
    return fill_nan_unless(jnp.all(jnp.abs(actual - expected) <= tolerance), values)


def to_attainable_parameters(family: BoundFamily, eta: Tree) -> Values:
    """The named parameters at `eta`, or NaN if a curved family does not contain it."""
    values = family.to_parameters(eta)
    if family.is_restricted or not is_curved(family):
        return values
    return keep_if_expectation_matches(family, values, jax.grad(family.compute_log_partition)(eta))
