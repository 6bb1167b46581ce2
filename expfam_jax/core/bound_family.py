"""A specification's functions, bound to its fixed parameters."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.event_ndims import EventNdim
from ..backend.jaxprs import call_traced
from ..backend.platforms import prevent_recompute
from ..backend.precision import FLOAT64
from ..backend.primitives import substitute_primitives
from ..backend.reductions import compute_absolute_dot, compute_dot, is_true_for_all, is_unrolled
from ..backend.traced_functions import TRACING_ERRORS
from ..backend.trees import Tree, fill_nan_unless, is_traced, pytree, static_field, sum_terms
from ..domains.supports import Domain, Interval, Support
from ..domains.symmetries import Average, Standardization, Values
from ..domains.truncated_support import TruncatedSupport
from ..numerics.elementary import ALL_KERNELS, LOG_GAMMA, SINES
from ..numerics.extended import evaluate_unextended
from ..numerics.hessian_solvers import count_entries
from ..numerics.integral import Integrand, Term
from ..numerics.starting_points import generate_irregular_values, is_square
from . import normalizer, stand_in
from .bijectors import Bijector
from .convergence import has_finite_total
from .extended_domains import find_extended_domains
from .order_statistics import MINIMUM
from .spec import (
    ETA,
    ISOTROPIC,
    FamilySpec,
    Function,
    SupportSource,
    call_with_keywords,
    resolve_support,
)
from .variants import BOUNDS

# Replaces an infinite shape parameter. The distribution then equals its limit to rounding error.
_MAX_CONSTANT = 1e30
# The name under which a zero-modified family's functions receive the coordinates of its bounds.
STANDARDIZATION = "_standardization"


def as_floats(tree: Tree) -> Tree:
    """Convert every leaf to float64, and an outermost list to a tuple."""
    if isinstance(tree, list):
        tree = tuple(tree)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, FLOAT64), tree)


def _as_scalar(value: Array, function_name: str) -> Array:
    if jnp.size(value) != 1:
        raise ValueError(
            f"{function_name} must return a scalar, but returned shape {jnp.shape(value)}. "
            "Write it for one observation and one η, structured like T(x)."
        )
    return as_floats(value).reshape(())


def _name_values(names: Sequence[str], values: Tree) -> Values:
    """Name the result of a hint: one value, a sequence in the order of `names`, or a dict."""
    if not isinstance(values, dict):
        values = dict(zip(names, [values] if len(names) == 1 else values, strict=True))
    return {name: as_floats(values[name]) for name in names}


def _get_fixed_ndims(family: BoundFamily, context: object) -> list[int]:
    return [family.spec.parameters[name].ndim for name in sorted(family.fixed_params)]


@pytree
class BoundFamily:
    """A specification with its fixed parameters. The methods work on one element, in float64.

    `event_size` is the length of every vector and matrix axis of the observations and parameters.
    """

    spec: FamilySpec = static_field()
    event_size: int | None = static_field()
    fixed_params: Annotated[Values, EventNdim(_get_fixed_ndims)]

    def __repr__(self) -> str:
        arguments = [
            f"{name}={value:g}"
            if isinstance(value, jax.Array) and not value.ndim and not is_traced(value)
            else name
            for name, value in self.fixed_params.items()
        ]
        if self.spec.dimension and self.event_size:
            arguments.append(f"{self.spec.dimension}={self.event_size}")
        return self.spec.name + (f".given({', '.join(arguments)})" if arguments else "")

    # Parameters

    @property
    def free_names(self) -> tuple[str, ...]:
        """The names of the parameters that a fit estimates."""
        spec = self.spec
        names = spec.parameters if spec.search else spec.estimable_names
        fitted = (*spec.estimable_names, *spec.shape_parameters)
        return tuple(name for name in names if name in fitted and name not in self.fixed_params)

    @property
    def is_restricted(self) -> bool:
        """Whether fixed parameters confine η to a subset of its domain."""
        return any(name in self.fixed_params for name in self.spec.estimable_names)

    @property
    def free_shape_names(self) -> tuple[str, ...]:
        """The constants that a fit estimates."""
        return tuple(name for name in self.spec.shape_parameters if name not in self.fixed_params)

    @property
    def has_free_shape_parameter(self) -> bool:
        return bool(self.free_shape_names)

    @property
    def minimum_parameter(self) -> str:
        """The free shape parameter, if the smallest observation estimates it; otherwise empty."""
        return self.nonsmooth_parameter if self.spec.order_statistic is MINIMUM else ""

    @property
    def nonsmooth_parameter(self) -> str:
        """The free shape parameter, if an order statistic estimates it; otherwise empty."""
        is_nonsmooth = self.has_free_shape_parameter and self.spec.order_statistic
        return self.free_shape_names[0] if is_nonsmooth else ""

    @property
    def free_domains(self) -> dict[str, Domain]:
        """The set of each free named parameter. It is empty if the only parameter is η."""
        return {n: self.get_domain(n) for n in self.free_names if n in self.spec.parameters}

    def count_free_entries(self) -> int:
        """The number of coordinates that a fit has, redundant ones included."""
        if not self.spec.has_named_parameters:
            return count_entries(self.get_natural_shapes())
        return sum(math.prod(d.get_shape(self.event_size)) for d in self.free_domains.values())

    @property
    def has_boundary_parameter(self) -> bool:
        """Whether a free named parameter may lie on the boundary of its domain."""
        spec = self.spec
        return spec.has_named_parameters and any(
            spec.parameters[name].has_boundary for name in self.free_names
        )

    @property
    def needs_rows(self) -> bool:
        """Whether no summary is sufficient for a fit."""
        return self.has_free_shape_parameter or self.spec.is_scale_mixture

    @property
    def is_isotropic(self) -> bool:
        """Whether the Hessian at the estimate has only a few distinct eigenvalues."""
        return self.spec.symmetry.is_isotropic(self.free_names, self.spec.hessian == ISOTROPIC)

    def with_spec(self, spec: FamilySpec, fixed_params: Values) -> BoundFamily:
        """Return a related family of the same size."""
        return BoundFamily(spec, self.event_size, fixed_params)

    def bind_fixed_params(self, values: Values) -> BoundFamily:
        """Return this family with each free shape parameter fixed at its entry in `values`."""
        if not self.has_free_shape_parameter:
            return self
        shapes = {name: values[name] for name in self.free_shape_names}
        return self.with_spec(self.spec, self.fixed_params | shapes)

    def guess_shape_values(self, average: Average) -> Values:
        """Return the `search` hint's initial estimate of each free shape parameter."""
        names, function = self.spec.shape_parameters, self.spec.shape_guess
        assert function is not None
        guesses = _name_values(names, call_with_keywords(function, self.fixed_params, average))
        return lax.stop_gradient({name: guesses[name] for name in self.free_shape_names})

    def get_domain(self, name: str) -> Domain:
        """Return a parameter's set. For a constant or an alternative it may be any `Support`."""
        return cast(Domain, self.spec.domains[name].with_event_size(self.event_size))

    @property
    def extended_domains(self) -> dict[str, Interval]:
        """The wider set of each parameter that truncation lets pass an end of its domain."""
        return _find_extended_domains(self.spec) if self.spec.is_truncated else {}

    def get_range(self, name: str) -> Domain:
        """Return the values that a parameter may take: its domain, or its extension."""
        return self.extended_domains.get(name) or self.get_domain(name)

    def get_example_values(self) -> Values:
        """Return free named parameters that lie well inside their domains."""
        return {
            name: self.get_domain(name).get_example(self.event_size) for name in self.free_names
        }

    def get_constants(self) -> dict[str, Tree]:
        """Return what each of the specification's functions may take by name."""
        spec = self.spec
        values = {name: as_floats(self.fixed_params[name]) for name in spec.constants}
        for name in spec.infinite_shape_names:
            values[name] = jnp.minimum(values[name], _MAX_CONSTANT)
        return {**values, spec.dimension: self.event_size} if spec.dimension else values

    def _bind_constants(self, function: Function) -> Function:
        constants = self.get_constants()

        def call_function(*args: Tree) -> Tree:
            try:
                return call_with_keywords(function, constants, *args)
            except TRACING_ERRORS as error:
                raise TypeError(
                    f"The functions of {self.spec.name} are compiled, so they cannot pass their "
                    "arguments to NumPy, SciPy, math, float() or `if`. Write them with jax.numpy "
                    "and jax.scipy, and branch with jnp.where."
                ) from error

        return call_function

    def call_with_constants(self, function: Function | None, *args: Tree) -> Tree:
        """Call one of the specification's functions, with the constants that it names."""
        assert function is not None
        return call_traced(self._bind_constants(function), *args)

    def to_natural(self, values: Values) -> Tree:
        """`to_exact_natural`, with a stand-in for infinite entries if the family needs one."""
        return self.replace_infinite(self.to_exact_natural(values))

    def to_exact_natural(self, values: Values) -> Tree:
        """Return η from the free parameters, or from η under its own name."""
        spec = self.spec
        if spec.natural_name in values:
            return values[spec.natural_name]
        assert spec.to_natural is not None
        values = {**self.fixed_params, **values}
        arguments = {name: values[name] for name in spec.estimable_names} | self.get_constants()
        function = functools.partial(call_with_keywords, spec.to_natural)
        return as_floats(substitute_primitives(function, arguments, SINES)[0])

    def to_named_values(self, values: Tree) -> Values:
        """Name the result of a hint that returns the parameters which η determines."""
        return _name_values(self.spec.estimable_names, values)

    def compute_start_hint(self, mean: Tree) -> Values:
        """Return the named parameters that the `start` hint estimates from a mean of T."""
        return self.to_named_values(self.call_with_constants(self.spec.start, mean))

    def to_parameters(self, eta: Tree) -> Values:
        if not self.spec.has_named_parameters:
            return {ETA: eta}
        return self.to_named_values(self.call_with_constants(self.spec.to_parameters, eta))

    def is_valid(self, values: Values) -> Array:
        """`is_in_range`, with `values` in the domains that they have without truncation."""
        is_valid = self.is_in_range(values)
        for name in self.extended_domains:
            if name in values:
                is_valid &= self.get_domain(name).contains_value(as_floats(values[name]))
        return is_valid

    def is_in_range(self, values: Values) -> Array:
        """Return whether the fixed parameters and these named ones each lie in their range."""
        is_valid = jnp.array(True)
        for name, value in {**self.fixed_params, **values}.items():
            if name in self.spec.domains:
                is_valid &= self.get_range(name).contains_value(as_floats(value))
        if self.spec.is_truncated and not self.has_free_shape_parameter:
            is_valid &= self.unstandardized_support.has_mass()
        return is_valid

    def is_in_domain(self, eta: Tree) -> Array:
        """Return whether the `domain` hint, if there is one, or a truncation allows η."""
        spec = self.spec
        if spec.domain is None:
            return jnp.array(True)
        is_allowed = jnp.all(jnp.asarray(self.call_with_constants(spec.domain, eta)))
        # The hint says where a formula for A holds. Beside a numerical A it is a restriction.
        if spec.is_truncated and not spec.root_spec.has_numerical_log_partition:
            is_allowed |= self.has_finite_mass(eta)
        return is_allowed

    def has_finite_mass(self, eta: Tree) -> Array:
        """Return whether a scalar family's A is finite, at much less cost than computing it."""
        family, eta = lax.stop_gradient((self, eta))
        return has_finite_total(family.support, family.create_integrand(eta))

    # Supports and transformations, which `variants.py` implements

    @property
    def event_shape(self) -> Shape:
        return self.spec.static_support.get_shape(self.event_size)

    @property
    def support(self) -> Support:
        """The set on which T and h are defined."""
        return self.unstandardized_support

    @property
    def unstandardized_support(self) -> Support:
        """`support`, with any bounds as they were before `with_standardization`."""
        return self.spec.variant.get_support(self)

    @property
    def observed_support(self) -> Support:
        """The set of the observations, or a superset of it."""
        return self.spec.variant.get_observed_support(self)

    def resolve_support(self, source: SupportSource) -> Support:
        return resolve_support(source, self.get_constants()).with_event_size(self.event_size)

    def get_truncation_bounds(self) -> Sequence[Array]:
        return [as_floats(self.fixed_params[name]) for name in BOUNDS]

    def get_example(self) -> Array:
        """Return an observation well inside the support."""
        y = self.unstandardized_support.get_example(self.event_size)
        return lax.stop_gradient(self.transform_forward(y))

    @property
    def base_family(self) -> BoundFamily:
        """The family that this one was transformed from."""
        return self.spec.variant.get_base_family(self)

    @property
    def bijector(self) -> Bijector:
        """The map from the base family's variable to this one's."""
        return self.spec.variant.create_bijector(self)

    def list_transformed_families(self) -> list[BoundFamily]:
        """List the families whose `bijector`s lead in turn from the argument of T to x."""
        if not self.spec.is_transformed:
            return []
        return [*self.base_family.list_transformed_families(), self]

    def transform_forward(self, y: Array) -> Array:
        """Return the observation at which T and h take the argument y."""
        return self.spec.variant.transform_forward(self, y)

    def transform_inverse(
        self, x: Array, values: Tree = None
    ) -> tuple[Array, Array | float, Array]:
        """Return the argument y of T and h at x, log |dx/dy|, and whether x is in the support.

        An x outside the support leaves no NaN in a derivative in x, the constants or `values`.
        """
        return self.spec.variant.transform_inverse(self, x, values)

    # Standardisation

    def with_standardization(self, standardization: Standardization) -> BoundFamily:
        """Return the family of the standardised variable. Only truncation bounds change."""
        if not self.spec.is_truncated:
            return self
        return StandardizedFamily(self.spec, self.event_size, self.fixed_params, standardization)

    def standardize_observation(self, standardization: Standardization, y: Array) -> Array:
        return self.spec.symmetry.standardize_observation(standardization, y)

    def compute_log_jacobian(self, standardization: Standardization) -> Array | float:
        return self.spec.symmetry.compute_log_jacobian(standardization, self.event_shape)

    def get_density_share(self, statistic: Tree) -> Array | float:
        """Return the share of a mean of T that is not at an atom, and so has a Jacobian."""
        return 1 - statistic[-1] if self.spec.variant.zero_modifier else 1.0

    # A, T and h

    def get_natural_shapes(self) -> Tree:
        """Return the structure of T and η, as a tree of `ShapeDtypeStruct`."""
        return _infer_natural_shapes(self.spec, self.event_size)

    def compute_log_partition(self, eta: Tree) -> Array:
        return self.compute_log_partition_and_terms(eta)[0]

    def compute_log_partition_and_terms(self, eta: Tree) -> tuple[Array, Array | float]:
        """Return A(η), and the magnitude of the terms that cancel in it, such as `gammaln`s."""
        if self.spec.log_partition is None:
            return _integrate_log_partition(self, eta), 1.0
        function = self._bind_constants(self.spec.log_partition)
        value, terms = substitute_primitives(function, self.symmetrize_natural(eta), LOG_GAMMA)
        return _as_scalar(value, "log_partition"), terms

    def _evaluate_at_observation(self, function: Function, x: Array) -> Tree:
        x = self.spec.static_support.to_argument(x)
        return as_floats(substitute_primitives(self._bind_constants(function), x, ALL_KERNELS)[0])

    def compute_statistic(self, x: Array) -> Tree:
        return self._evaluate_at_observation(self.spec.sufficient_statistic, x)

    def compute_log_base(self, x: Array) -> Array:
        """Return log h(x), without the term that the `offset` hint carries."""
        if self.spec.log_base_measure is None:
            return jnp.zeros(())
        value = self._evaluate_at_observation(self.spec.log_base_measure, x)
        return _as_scalar(value, "log_base_measure")

    def compute_inner_product(self, eta: Tree, x: Array) -> Array:
        """Return ⟨η, T(x)⟩ by the `inner` hint, which the family must have."""
        argument = self.spec.static_support.to_argument(x)
        return self.call_with_constants(self.spec.inner, eta, argument)

    def add_offset(self, eta: Tree) -> Tree:
        """Return η plus the `offset` hint, which is what multiplies T in the log-density."""
        offset = self.spec.offset
        offset = call_with_keywords(offset, self.get_constants()) if callable(offset) else offset
        return eta if offset is None else jax.tree.map(jnp.add, eta, offset)

    def create_integrand(self, eta: Tree) -> Integrand:
        """Return x ↦ log h(x) + ⟨η, T(x)⟩, whose exponential integrates to exp A(η)."""
        exponents = self.add_offset(eta)

        def compute_term(x: Array) -> Term:
            log_base = self.compute_log_base(x)
            if self.spec.inner is not None:
                value = self.compute_inner_product(exponents, x)
                return Term(value + log_base, jnp.abs(value) + jnp.abs(log_base))
            statistic = jax.tree.map(prevent_recompute, self.compute_statistic(x))
            # Over many outcomes, `vdot` becomes one matrix product.
            pairs = zip(*map(jax.tree.leaves, (exponents, statistic)), strict=True)
            value = sum_terms(
                compute_dot(e, t) if is_unrolled(t.size) else jnp.vdot(e, t) for e, t in pairs
            )
            return Term(
                value + log_base, compute_absolute_dot(exponents, statistic) + jnp.abs(log_base)
            )

        return compute_term

    def symmetrize_natural(self, eta: Tree) -> Tree:
        """Make η symmetric where T is, since A may be written for symmetric matrices only."""
        if not any(map(is_square, jax.tree.leaves(eta))):
            return eta
        if self.spec.symmetry.is_quadratic:
            return self.spec.symmetry.project_statistic(eta)

        def compute_probe_statistic() -> Tree:
            """T at an x whose entries all differ, apart from a matrix's own symmetry."""
            x = self.support.get_example(self.event_size)
            x = x + generate_irregular_values(x.size).reshape(x.shape) / (8 * x.size)
            is_symmetric = is_square(x) and not isinstance(self.support, Interval)
            return self.compute_statistic((x + x.T) / 2 if is_symmetric else x)

        statistic = lax.stop_gradient(evaluate_unextended(compute_probe_statistic))

        def symmetrize_leaf(t: Array, e: Array) -> Array:
            return jnp.where(jnp.allclose(t, t.T, atol=0), (e + e.T) / 2, e) if is_square(e) else e

        return jax.tree.map(symmetrize_leaf, statistic, eta)

    # Infinite entries of η

    @property
    def needs_stand_in(self) -> bool:
        """Whether η can be infinite, and clamping it would lose the finite terms of A."""
        spec = self.spec
        if not (spec.allows_infinite_natural and spec.static_support.is_discrete):
            return False
        if spec.variant.zero_modifier:
            return False  # The parent's part of η is finite, and A allows any value of the rest.
        if spec.has_numerical_log_partition:
            return True
        if count_entries(self.get_natural_shapes()) > 1:
            return not spec.symmetry.is_shift_invariant
        # A formula such as log(1 + exp(η)) would overflow at a clamped η.
        return not spec.has_named_parameters and spec.is_bounded

    def _choose_stand_in(self, eta: Tree) -> stand_in.StandIn:
        choice = stand_in.choose_stand_in(
            self.support, lambda x: (self.compute_statistic(x), self.compute_log_base(x)), eta
        )
        if self.spec.has_numerical_log_partition or self.spec.has_named_parameters:
            return choice
        return stand_in.prevent_overflow(choice, lax.stop_gradient(self).compute_log_partition, eta)

    def replace_infinite(self, eta: Tree) -> Tree:
        if not self.needs_stand_in:
            return eta
        return stand_in.replace_infinite(eta, self._choose_stand_in(eta).magnitude)

    def restore_limit(self, value: Array, eta: Tree) -> Array:
        """Undo `replace_infinite(eta)` in a log-probability."""
        if not self.needs_stand_in:
            return value
        return stand_in.restore_infinite(value, self._choose_stand_in(eta).threshold, eta)


@jax.jit
def _integrate_log_partition(family: BoundFamily, eta: Tree) -> Array:
    """Compute a numerical A. It is slow to trace and a fit uses it many times, hence the `jit`."""
    return normalizer.compute_total(family.support, family.create_integrand(eta)).log_value


@pytree
class StandardizedFamily(BoundFamily):
    """A truncated family whose bounds are in standardised coordinates."""

    standardization: Standardization

    def get_constants(self) -> dict[str, Tree]:
        # The η of a zero-modified family contains its parent's A, which depends on the bounds.
        extra = {STANDARDIZATION: self.standardization} if self.spec.variant.zero_modifier else {}
        return super().get_constants() | extra

    @property
    def support(self) -> Support:
        support = self.unstandardized_support

        def standardize_bound(bound: Array | float) -> Array:
            # An infinite bound would give an undefined derivative in the standardisation.
            is_finite = jnp.isfinite(bound)
            z = self.standardize_observation(self.standardization, jnp.where(is_finite, bound, 0.0))
            return jnp.where(is_finite, z, bound)

        bounds = map(standardize_bound, (support.low, support.high))
        return TruncatedSupport(support.untruncated, *bounds)


def create_example_family(spec: FamilySpec, size: int | None) -> BoundFamily:
    """Bind a specification to arbitrary valid constants."""
    constants = {name: spec.parameters[name].get_example(size) for name in spec.constants}
    return BoundFamily(spec, size, constants)


@functools.lru_cache(1024)
def _find_extended_domains(spec: FamilySpec) -> dict[str, Interval]:
    has_vectors = spec.dimension or any(domain.ndim for domain in spec.parameters.values())
    if has_vectors or not spec.has_named_parameters:
        return {}

    def recover_values(values: Values) -> Values:
        family = BoundFamily(spec, None, {name: values[name] for name in spec.constants})
        eta = family.to_exact_natural(values)
        return fill_nan_unless(is_true_for_all(jnp.isfinite, eta), family.to_parameters(eta))

    return find_extended_domains(spec.parameters, spec.estimable_names, recover_values)


@functools.lru_cache(1024)
def _infer_natural_shapes(spec: FamilySpec, size: int | None) -> Tree:
    def compute_example_statistic() -> Tree:
        family = create_example_family(spec, size)
        return family.compute_statistic(family.support.get_example(size))

    with jax.enable_x64(True):
        shapes = jax.eval_shape(compute_example_statistic)
        # This drops the current mesh, which must not reach later callers through the cache.
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
