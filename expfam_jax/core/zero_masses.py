"""How a scalar distribution divides its probability between 0 and its other values."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree
from ..domains.truncated_support import TruncatedSupport
from ..numerics.elementary import LOG_ZERO
from ..numerics.special import log1mexp, softplus
from .bound_family import BoundFamily
from .normalizer import compute_total
from .spec import FamilySpec

# The second derivative of the log of a smaller probability could overflow.
_MIN_NONZERO_MASS = 1e-140


class ZeroMasses(NamedTuple):
    """log P(X = 0) and log P(X ≠ 0)."""

    zero: Array
    nonzero: Array


def add_logs(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ), with accurate derivatives where one term dominates or is −∞."""
    larger, smaller = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return larger + jnp.log1p(jnp.exp(jnp.where(smaller == -jnp.inf, smaller, smaller - larger)))


def can_be_zero(spec: FamilySpec) -> bool:
    """Whether a distribution of this family may give 0 a positive probability."""
    return spec.static_support.is_discrete or spec.static_support.has_atom


def find_zero_argument(family: BoundFamily) -> tuple[Array, Array]:
    """The argument of T and h at x = 0, or another valid one; and whether 0 is in the support."""
    y, _, is_inside = lax.stop_gradient(family).transform_inverse(jnp.zeros(()))
    return jnp.where(is_inside, y, family.support.get_example(family.event_size)), is_inside


def _counts_from_zero(spec: FamilySpec) -> bool:
    return spec.static_support.is_integer and bool(spec.static_support.low == 0)


def compute_zero_masses(family: BoundFamily, eta: Tree) -> ZeroMasses:
    """Both keep their digits where the other is near 0. Each entry of `eta` must be finite."""
    spec = family.spec
    if not can_be_zero(spec):
        return ZeroMasses(jnp.full((), -jnp.inf), jnp.zeros(()))
    integrand, (y, is_inside) = family.create_integrand(eta), find_zero_argument(family)
    log_term = integrand(y).log_value
    if spec.has_numerical_log_partition and _counts_from_zero(spec) and not spec.is_transformed:
        # A numerical A has too few digits to subtract the term at 0 from it.
        positives = TruncatedSupport(family.support, 1.0, jnp.inf)
        log_odds = log_term - jnp.maximum(compute_total(positives, integrand).log_value, LOG_ZERO)
        zero, nonzero = -softplus(-log_odds), -softplus(log_odds)
    else:
        zero = log_term - family.compute_log_partition(eta)
        is_certain = zero > -_MIN_NONZERO_MASS
        # The next outcome then holds all the remaining probability, to rounding.
        rest = integrand(y + 1).log_value - log_term if _counts_from_zero(spec) else LOG_ZERO
        nonzero = jnp.where(is_certain, rest, log1mexp(jnp.where(is_certain, -1.0, zero)))
    return ZeroMasses(jnp.where(is_inside, zero, -jnp.inf), jnp.where(is_inside, nonzero, 0.0))
