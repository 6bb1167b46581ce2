"""One distribution of a family: its parameters, its η, and its standardised form."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.event_ndims import EventNdim
from ..backend.trees import Tree, pytree
from ..domains.symmetries import Standardization, Values
from .bijectors import Bijector
from .bound_family import BoundFamily, as_floats
from .parameterization import compute_free_parameters
from .spec import Function, get_argument_names
from .stand_in import replace_infinite, restore_infinite

# Replaces an infinite entry of η, so that 0 · ∞ is 0. Products with a power of two are exact.
_MAX_ETA = 2.0**200


@jax.tree_util.register_static
class _StaticSize(int):
    """An integer that stays one when a function that returns it is mapped over a batch."""


def clamp_infinite(eta: Tree) -> Tree:
    return replace_infinite(eta, _MAX_ETA)


def clamp_natural(family: BoundFamily, eta: Tree) -> Tree:
    """`clamp_infinite`, at no cost in a family whose η is always finite."""
    return clamp_infinite(eta) if family.spec.allows_infinite_natural else eta


def restore_infinity(value: Array, *etas: Tree) -> Array:
    """Undo `clamp_infinite` in a value that was computed from `etas`."""
    return restore_infinite(value, _MAX_ETA**0.5, etas)


def get_value_ndims(family: BoundFamily, values: Values) -> list[int]:
    ndims = []
    for name in sorted(values):
        if name == family.spec.natural_name:
            ndims += [shape.ndim for shape in jax.tree.leaves(family.get_natural_shapes())]
        else:
            ndims.append(family.spec.domains[name].ndim)
    return ndims


@pytree
class BoundDistribution:
    """A family, and values for its free parameters: named, in an alternative form, or as η.

    The leaves stay in the form that the user gave, since converting them could lose digits.
    """

    family: BoundFamily
    values: Annotated[Values, EventNdim(lambda d, _: get_value_ndims(d.family, d.values))]

    @property
    def bound_family(self) -> BoundFamily:
        """The family, with every constant fixed."""
        return self.family.bind_fixed_params(self.values)

    @property
    def event_shape(self) -> Shape:
        return self.family.event_shape

    @property
    def holds_natural(self) -> bool:
        return self.family.spec.natural_name in self.values


def create_from_natural(family: BoundFamily, eta: Tree) -> BoundDistribution:
    """Create the distribution at `eta`, which has only the family's free components."""
    if (name := family.spec.natural_name) and not family.is_restricted:
        return BoundDistribution(family, {name: eta})
    return BoundDistribution(family, compute_free_parameters(family, eta))


def _collect_values(distribution: BoundDistribution) -> Values:
    """Return the fixed and free values, with the usual form beside any alternative form."""
    values = {**distribution.family.fixed_params, **distribution.values}
    for name, alternative in distribution.family.spec.alternatives.items():
        if name in values:
            values[alternative.replaces] = alternative.to_usual(values[name])
    return values


def compute_full_natural(distribution: BoundDistribution) -> Tree:
    """Return every component of η, including those that fixed parameters own."""
    return distribution.bound_family.to_natural(_collect_values(distribution))


def compute_exact_natural(distribution: BoundDistribution) -> Tree:
    """`compute_full_natural`, with no stand-in for an infinite entry."""
    return distribution.bound_family.to_exact_natural(_collect_values(distribution))


def restore_limit(value: Array, distribution: BoundDistribution) -> Array:
    """Undo any replacement of an infinite η in a log-probability."""
    family = distribution.bound_family
    if not family.spec.allows_infinite_natural:
        return value
    restore = family.restore_limit if family.needs_stand_in else restore_infinity
    return restore(value, compute_exact_natural(distribution))


def compute_named_values(distribution: BoundDistribution) -> Values:
    """Return the free parameters under their usual names."""
    values, family = _collect_values(distribution), distribution.family
    if distribution.holds_natural:
        eta = family.spec.symmetry.normalize_natural(compute_exact_natural(distribution))
        values |= distribution.bound_family.to_parameters(eta)
    return {name: values[name] for name in family.free_names}


def compute_parameter(distribution: BoundDistribution, name: str) -> Tree:
    """Return a parameter, η or an alternative form, converting only if it is not stored."""
    spec = distribution.family.spec
    stored = {**distribution.family.fixed_params, **distribution.values}
    if name in spec.constants:
        return distribution.bound_family.get_constants()[name]
    if name in stored:
        return as_floats(stored[name])
    if name == spec.natural_name:
        return compute_exact_natural(distribution)
    if (alternative := spec.alternatives.get(name)) is not None:
        return alternative.from_usual(compute_parameter(distribution, alternative.replaces))
    return compute_named_values(distribution)[name]


def get_hint_arguments(function: Function, distribution: BoundDistribution) -> Values:
    """Return the parameter forms that a hint names, or the usual ones if it takes any keyword."""
    spec, names = distribution.family.spec, get_argument_names(function)
    usual = {*spec.parameters, *spec.estimable_names}
    forms = usual if names is None else names & {*spec.domains, spec.natural_name}
    arguments: dict[str, Tree] = {name: compute_parameter(distribution, name) for name in forms}
    if spec.dimension and spec.dimension in (names or ()):
        arguments[spec.dimension] = _StaticSize(distribution.family.event_size or 0)
    return arguments


def compute_standard_form(distribution: BoundDistribution) -> tuple[Standardization, Tree]:
    """Return the standardisation that makes the distribution standard, and η under it."""
    family = distribution.bound_family
    values = _collect_values(distribution)
    spec = family.spec
    standardization, eta = spec.symmetry.to_standard_form(values, family.to_natural, family.support)
    if spec.is_truncated and spec.variant.zero_modifier:
        eta = compute_standardized_natural(standardization, distribution)
    return standardization, eta


def standardize_distribution(
    distribution: BoundDistribution,
) -> tuple[Standardization, Tree, BoundFamily]:
    """`compute_standard_form`, and the family of the standardised variable."""
    standardization, eta = compute_standard_form(distribution)
    return standardization, eta, distribution.bound_family.with_standardization(standardization)


def compute_standardized_natural(
    standardization: Standardization, distribution: BoundDistribution
) -> Tree:
    family = distribution.bound_family.with_standardization(standardization)
    values = _collect_values(distribution)
    return family.spec.symmetry.to_standardized_natural(standardization, values, family.to_natural)


def _is_usual_or_integrable(distribution: BoundDistribution) -> Array:
    """Parameters outside their usual domains need bounds that make the total mass finite."""
    values = _collect_values(distribution)
    _, eta, family = standardize_distribution(distribution)
    flags = [family.get_domain(n).contains_value(values[n]) for n in family.extended_domains]
    return jnp.array(flags).all() | family.has_finite_mass(clamp_natural(family, eta))


def is_valid(distribution: BoundDistribution) -> Array:
    """Return whether the parameters define a distribution."""
    family = distribution.bound_family
    spec = family.spec
    if not distribution.holds_natural:
        result = family.is_in_range(distribution.values)
        if family.extended_domains:
            result &= _is_usual_or_integrable(distribution)
        if spec.has_numerical_log_partition and not spec.is_truncated:
            result &= jnp.isfinite(family.compute_log_partition(compute_full_natural(distribution)))
        if spec.domain:
            result &= family.is_in_domain(compute_full_natural(distribution))
        return result
    eta = compute_full_natural(distribution)
    if spec.symmetry.is_shift_invariant:
        # The density needs this A too, but not the named parameters.
        value = family.compute_log_partition(clamp_infinite(compute_standard_form(distribution)[1]))
        return family.is_valid({}) & family.is_in_domain(eta) & jnp.isfinite(value)
    result = family.is_in_range(compute_named_values(distribution)) & family.is_in_domain(eta)
    return result & jnp.isfinite(family.compute_log_partition(clamp_infinite(eta)))


def find_base_distribution(
    distribution: BoundDistribution, *hints: str
) -> tuple[BoundDistribution, Bijector | None] | None:
    """Find the distribution that this one was transformed from, or names as its `source`.

    Return it with the bijector from its variable to x, if there is one. The `source` is ignored if
    the family has any of `hints` itself.
    """
    family = distribution.bound_family
    spec = family.spec
    if spec.is_transformed:
        values = {n: v for n, v in distribution.values.items() if n not in family.fixed_params}
        return BoundDistribution(family.base_family, values), family.bijector
    if spec.source is None or any(getattr(spec, hint) for hint in hints):
        return None
    source = spec.source(**get_hint_arguments(spec.source, distribution))
    # A hint returns the public form of a distribution.
    if isinstance(source, tuple | list):
        return source[0]._bound, Bijector(*source[1:])
    return source._bound, None


def clip_to_bounds(distribution: BoundDistribution, x: Array) -> Array:
    """Move an x that rounding took outside a truncation's bounds back, and keep its derivative."""
    if distribution.family.spec.variant.parent_spec is None:
        return x
    support = lax.stop_gradient(distribution.bound_family).observed_support
    value = lax.stop_gradient(x)
    is_outside = (value < support.low) | (value > support.high)
    return jnp.where(is_outside, jnp.clip(value, support.low, support.high) + (x - value), x)
