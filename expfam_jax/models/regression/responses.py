"""The responses of `glm`: one row's loss and mean, derived from the family's A and the link."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self, dataclass_transform, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.batching import broadcast_map
from ...backend.event_ndims import get_event_ndims
from ...backend.precision import FLOAT64, jit_in_float64
from ...backend.reductions import compute_absolute_dot, compute_dot, is_true_for_all
from ...backend.trees import Tree, static_field
from ...core.bound_distribution import BoundDistribution, create_from_natural
from ...core.bound_family import BoundFamily
from ...core.inspection import find_statistic_leaves
from ...core.parameterization import (
    compute_free_parameters,
    embed_natural,
    restrict_expectation,
    restrict_natural,
)
from ...core.spec import FamilySpec
from ...domains.array_supports import Compositions
from ...domains.symmetries import Values
from ...numerics.implicit import evaluate_with_slope
from ...numerics.roots import invert_monotone
from ...solver.solve import get_generic_shape_params
from . import links
from .data import PRECISION_WEIGHTS, TRIALS
from .links import IDENTITY, INVERSE_SQUARE, LOG, LOGIT, Link, MeanStructure, apply_link
from .objective import Loss, Response, Row

# The relative rounding error that is allowed in a derivative of a user's A.
_MOMENT_TOLERANCE = 1e-10
# The rounding error of a row of float32 proportions, relative to its total.
_SUM_TOLERANCE = 1e-6
# Floors on a predictor's unit: the data's variance counts as at least this fraction of the model's,
# and the unit is at least this fraction of the predictor.
_MIN_RELATIVE_VARIANCE, _MIN_RELATIVE_SCALE = 1e-4, 1e-8

# The weighted mean over the rows of a function of y.
type Average = Callable[[Callable[[Array], Tree]], Tree]


def has_quasi_likelihood(family: BoundFamily) -> bool:
    """Whether y may be anywhere in the hull of a discrete support, which is the mean's range."""
    is_discrete = family.spec.static_support.is_discrete
    return is_discrete and find_statistic_leaves(family).identity is not None


def transform_response(family: BoundFamily, y: Array) -> tuple[Array, Array]:
    """The argument of T and h for the response `y`, and whether it is in the mean's range."""
    if not has_quasi_likelihood(family):
        argument, _, is_in_support = family.transform_inverse(y)
        return argument, is_in_support
    if family.spec.is_transformed:
        return transform_response(family.base_family, family.bijector.compute_preimage(y))
    support = family.support
    if isinstance(support, Compositions):
        matches_total = jnp.abs(y.sum() - support.high) <= _SUM_TOLERANCE * support.high
        return y, (y >= 0).all() & matches_total
    return y, support.contains_in_closure(y) | ((y >= support.low) & (y <= support.high)).all()


@jit_in_float64
def replace_valid_responses(family: BoundFamily, y: Array) -> Array:
    """Replace each valid quasi-response by a value of the support, so that a check of the support
    finds only the invalid ones. The fixed parameters broadcast against `y`.
    """

    def replace_response(family: BoundFamily, y: Array) -> Array:
        family = family.bind_fixed_params(get_generic_shape_params(family))
        return jnp.where(transform_response(family, y)[1], family.get_example(), y)

    event_ndims = [*get_event_ndims(family), len(family.event_shape)]
    return broadcast_map(replace_response, (family, y.astype(FLOAT64)), event_ndims)


def _differentiate_twice(function: Callable[[Array], Tree], x: Array) -> tuple[Tree, Tree, Tree]:
    """The value of `function` at the scalar `x`, and its first two derivatives."""
    first = functools.partial(evaluate_with_slope, function)
    (value, slope), (_, curvature) = evaluate_with_slope(first, x)
    return value, slope, curvature


@dataclass_transform(frozen_default=True, field_specifiers=(static_field, dataclasses.field))
def make_hashable_pytree[Class: type](cls: Class) -> Class:
    """Like `pytree`, but compared by its static fields, so that it can be a static argument."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True))
    return cls


@make_hashable_pytree
class GlmResponse(Response):
    """A family whose mean is a function of one scalar predictor z. With no `link`, z is η.

    A mean is that of T, for one trial. A loss and an η are at a dispersion of 1. The methods that
    take no row describe the one whose parameters were passed to `bind_params`.
    """

    spec: FamilySpec = static_field()
    size: int | None = static_field()
    structure: MeanStructure = static_field()
    link: Link | None = static_field()
    is_dispersion_fixed: bool = static_field()  # Whether the data or a predictor give it.
    # Whether the coefficients are fitted at a dispersion of 1, and Pearson's estimate then follows.
    uses_pearson: bool = static_field(default=False)
    fixed_params: Values = dataclasses.field(default_factory=dict, compare=False)
    # A barrier moves T towards `interior_mean`, by the fraction `barrier_strength`.
    interior_mean: Array | None = dataclasses.field(default=None, compare=False)
    barrier_strength: Array | None = dataclasses.field(default=None, compare=False)

    @property
    def class_shape(self) -> tuple[int, ...]:
        """The shape of the first predictor in one row."""
        return ()

    @property
    def shape_names(self) -> tuple[str, ...]:
        """The parameters that the other predictors give, each from only an intercept."""
        return ()

    @property
    def is_canonical(self) -> bool:
        """Whether η is proportional to the predictor."""
        return self.link is None or self.link is self.structure.canonical_link

    @property
    def has_free_dispersion(self) -> bool:
        return bool(self.structure.dispersion_name) and not self.is_dispersion_fixed

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the family has a free dispersion, or is a quasi-likelihood with one."""
        return self.has_free_dispersion or self.uses_pearson

    @property
    def is_likelihood_at_mean_deviance(self) -> bool:
        """Whether the log-likelihood takes that as the dispersion, and not Pearson's estimate."""
        return self.has_free_dispersion

    @property
    def outcome_count(self) -> int:
        """The degrees of freedom of one observation."""
        return 1

    @property
    def has_fisher_information(self) -> bool:
        return True

    @property
    def is_hessian_expected(self) -> bool:
        return self.is_canonical

    @property
    def has_orthogonal_predictors(self) -> bool:
        """Whether the Fisher information is block diagonal."""
        return True

    @property
    def has_domain_constraints(self) -> bool:
        support, link = self.spec.static_support, self.link
        if link is None or self.spec.is_truncated:
            return True
        is_unbounded = support.high == math.inf and (
            (link is LOG and support.low <= 0) or (link is IDENTITY and support.low == -math.inf)
        )
        return not (is_unbounded or (link.log_odds and self.structure.canonical_link is LOGIT))

    @property
    def needs_barrier(self) -> bool:
        is_discrete = self.spec.static_support.is_discrete
        return is_discrete and self.has_domain_constraints and not self.is_canonical

    @property
    def family(self) -> BoundFamily:
        return self.create_family(omitted_name=self.structure.dispersion_name)

    def create_family(self, omitted_name: str = "") -> BoundFamily:
        """The family with its own fixed parameters, except `omitted_name`."""
        omitted = (omitted_name, PRECISION_WEIGHTS)
        params = {name: value for name, value in self.fixed_params.items() if name not in omitted}
        return BoundFamily(self.spec, self.size, params)

    @property
    def precision_weight(self) -> Array | float:
        return self.fixed_params.get(PRECISION_WEIGHTS, 1.0)

    @property
    def trial_count(self) -> Array | float:
        return self.fixed_params.get(TRIALS, 1.0)

    @property
    def precision(self) -> Array | float:
        """The precision weight, divided by any fixed dispersion."""
        structure, family = self.structure, self.family
        if (name := structure.dispersion_name) not in self.fixed_params:
            return self.precision_weight
        eta = family.to_natural(family.get_example_values() | {name: self.fixed_params[name]})
        return self.precision_weight / structure.unit_natural * eta[1 - structure.mean_index]

    @property
    def mean_range(self) -> tuple[Array | float, Array | float]:
        """Bounds on the mean of T over all trials. They are infinite unless T is x itself."""
        family = self.family
        is_restricted = family.is_restricted and not self.structure.dispersion_name
        if is_restricted or find_statistic_leaves(family).identity is None:
            return -math.inf, math.inf
        return family.support.low, family.support.high

    def bind_params(self, fixed_params: Values) -> Self:
        return dataclasses.replace(self, fixed_params=self.fixed_params | fixed_params)

    def bind_row(self, row: Row) -> Self:
        return self.bind_params(row.fixed_params | self.to_shape_params(row.predictors[1:]))

    def with_one_trial(self) -> Self:
        return self.bind_params({TRIALS: jnp.ones(())}) if TRIALS in self.fixed_params else self

    @override
    def with_barrier(self, strength: Array) -> Self:
        return dataclasses.replace(self, barrier_strength=strength)

    def drop_shape_predictors(self) -> GlmResponse:
        """The response with one predictor, for data whose fixed parameters include the shape."""
        return self

    def get_estimated_dispersion(self, shape_params: Values) -> Array | float:
        """The dispersion, if it is one of the estimated `shape_params`; and otherwise 1."""
        return 1.0

    def has_diverged(self, predictors: Array) -> Array | bool:
        """Whether a shape parameter has run to an open end of its interval."""
        return False

    def initialize_shape(
        self, fixed_params: Values, mean: Array, average: Average
    ) -> tuple[Self, tuple[Array, ...]]:
        """The response with its units set from the data, and a start for each later predictor."""
        return self, ()

    def compute_units(self, center: Array, variance: Array) -> tuple[Array, Array, Array]:
        """The first predictor's origin and scale, and one trial's curvature in that scale.

        The scale moves the mean by the data's standard deviation, or changes the model's variance
        by a factor of e if that is less. `center` is the predictor of the data's mean.
        """
        trial = self.with_one_trial()

        def compute_variance(z: Array) -> tuple[Array, Array]:
            eta, eta_slope = evaluate_with_slope(trial.compute_natural, z)
            return trial.compute_variance(eta), eta_slope

        (model_variance, eta_slope), (growth, _) = evaluate_with_slope(compute_variance, center)
        if not self.structure.dispersion_name:
            variance = jnp.maximum(variance, model_variance * _MIN_RELATIVE_VARIANCE)
        scale = jnp.sqrt(variance) / jnp.abs(model_variance * eta_slope)
        scale = jnp.maximum(scale, _MIN_RELATIVE_SCALE * jnp.abs(center))
        scale = jnp.fmin(jnp.where(scale > 0, scale, 1.0), jnp.abs(model_variance / growth))
        return center, scale, model_variance * (eta_slope * scale) ** 2

    def expand_natural(self, eta: Array) -> Tree:
        """The family's whole η, from the part that the predictor determines."""
        if not self.structure.dispersion_name:
            return embed_natural(self.family, eta)
        other = jnp.asarray(self.structure.unit_natural)
        return (other, eta) if self.structure.mean_index else (eta, other)

    def _select_mean_part(
        self, tree: Tree, restrict: Callable[[BoundFamily, Tree], Array]
    ) -> Array:
        if self.structure.dispersion_name:
            return tree[self.structure.mean_index]
        return restrict(self.family, tree)

    def get_example_natural(self) -> Array:
        eta = links.get_example_natural(self.family)
        return jax.lax.stop_gradient(self._select_mean_part(eta, restrict_natural))

    def _get_example_mean(self) -> Array:
        """A mean that the family can have, and that links such as the log accept."""
        mean = self.to_mean(self.get_example_natural())
        return jnp.where(jnp.abs(mean) < links.MIN_EXAMPLE, 0.5, mean)

    def get_example_predictor(self) -> Array:
        if self.link is None:
            return self.get_example_natural()
        return jax.lax.stop_gradient(self.compute_predictor(self._get_example_mean()))

    def compute_log_partition(self, eta: Array) -> Array:
        family, eta = self.family, self.expand_natural(eta)
        return family.compute_log_partition(eta) + jnp.where(family.is_in_domain(eta), 0.0, jnp.nan)

    def compute_variance(self, eta: Array) -> Array:
        """The variance of T, over all trials."""
        return evaluate_with_slope(jax.grad(self.compute_log_partition), eta)[1]

    def compute_statistic(self, y: Array) -> Array:
        family = self.family
        argument = transform_response(family, y)[0]
        leaves, structure = jax.tree.flatten(family.compute_statistic(argument))
        if has_quasi_likelihood(family):
            # A finite support would cast a fractional y to an integer.
            leaves[find_statistic_leaves(family).identity or 0] = argument
        return self._select_mean_part(jax.tree.unflatten(structure, leaves), restrict_expectation)

    def compute_observed_mean(self, y: Array) -> Array:
        """T(y) for one trial."""
        return self.compute_statistic(y) / jnp.maximum(self.trial_count, 1)

    def is_valid_response(self, y: Array) -> Array:
        argument, is_in_range = transform_response(self.family, y)
        is_valid = is_in_range & self.create_family().is_valid({})
        is_valid &= (self.precision_weight > 0) & (self.precision_weight < math.inf)
        if self.class_shape:
            return is_valid
        return is_valid & is_true_for_all(jnp.isfinite, self.family.compute_statistic(argument))

    def _is_spurious(self, eta: Array) -> Array | bool:
        """Whether η gives a negative variance, or a mean or a parameter that is out of range.

        Such an η is outside the domain, even if A is finite there, as −1/η is for η > 0.
        """
        is_exempt = self.spec.has_numerical_log_partition or self.structure.dispersion_name
        if is_exempt or self.class_shape or self.structure.canonical_link in (IDENTITY, LOG, LOGIT):
            return False
        frozen, eta = jax.lax.stop_gradient((self, eta))
        mean, variance = evaluate_with_slope(jax.grad(frozen.compute_log_partition), eta)
        (low, high), slack = frozen.mean_range, _MOMENT_TOLERANCE * jnp.abs(mean)
        flags = [variance < -slack * jnp.abs(mean), mean + slack < low, mean - slack > high]
        if self.spec.has_named_parameters:
            for name, value in compute_free_parameters(frozen.family, eta).items():
                domain = frozen.family.get_domain(name)
                flags += [value < domain.low, value > domain.high]
        return jnp.array([*flags]).any()

    def to_mean(self, eta: Array) -> Array:
        trial = self.with_one_trial()
        value, mean = jax.value_and_grad(trial.compute_log_partition)(eta)
        return jnp.where(jnp.isnan(value) | trial._is_spurious(eta), jnp.nan, mean)

    def to_natural(self, mean: Array) -> Array:
        """The inverse of `to_mean`."""
        if (link := self.structure.canonical_link) is not None:
            assert link.forward is not None
            eta = self.structure.slope * link.forward(mean)
            # 1/μ² would take a negative mean for a positive one.
            return jnp.where(mean < 0, jnp.nan, eta) if link is INVERSE_SQUARE else eta
        if self.structure.has_exact_start:
            return links.compute_start_natural(self.with_one_trial().family, mean)
        return invert_monotone(self.to_mean, mean, self.get_example_natural())

    def compute_mean(self, z: Array) -> Array:
        if self.link is None:
            return self.to_mean(z)
        if self.link.inverse is not None:
            return apply_link(self.link.inverse, z)
        forward = functools.partial(apply_link, self.link.forward)
        return invert_monotone(forward, z, self._get_example_mean())

    def compute_predictor(self, mean: Array) -> Array:
        """The inverse of `compute_mean`."""
        if self.link is None:
            return self.to_natural(mean)
        if self.link.forward is not None:
            return apply_link(self.link.forward, mean)
        inverse = functools.partial(apply_link, self.link.inverse)
        return invert_monotone(inverse, mean, jnp.full((), 0.5))

    def compute_natural(self, z: Array) -> Array:
        if self.link is None:
            return z
        if self.is_canonical:
            return self.structure.slope * z
        if self.link.log_odds and self.structure.canonical_link is LOGIT:
            return self.structure.slope * self.link.log_odds(z)
        return self.to_natural(self.compute_mean(z))

    def create_distribution(self, z: Array, dispersion: Array) -> BoundDistribution:
        eta = self.compute_natural(z)
        if self.structure.dispersion_name:
            scale = self.precision / dispersion
            eta = jax.tree.map(lambda part: scale * part, self.expand_natural(eta))
        return create_from_natural(self.family, eta)

    def _standardize_terms(self, eta: Array, statistic: Array) -> tuple[Array, Array]:
        """An η and a T with the same loss, whose derivatives keep their digits as it nears 0."""
        if not (symmetry := self.spec.symmetry).is_discrete:
            return eta, statistic
        standardization, eta = symmetry.to_standard_form({}, lambda _: eta, self.family.support)
        return eta, symmetry.standardize_observation(standardization, statistic)

    def compute_natural_loss(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """A(η) − ⟨η, T(y)⟩, and the magnitude of its terms."""
        statistic = self.compute_statistic(y)
        if self.barrier_strength is not None and self.interior_mean is not None:
            statistic += self.barrier_strength * (self.trial_count * self.interior_mean - statistic)
        eta, statistic = self._standardize_terms(eta, statistic)
        log_partition = self.compute_log_partition(eta)
        if self.has_domain_constraints:
            log_partition += jnp.where(self._is_spurious(eta), jnp.nan, 0.0)
        magnitude = jnp.abs(log_partition) + compute_absolute_dot(eta, statistic)
        return log_partition - compute_dot(eta, statistic), magnitude

    def differentiate_natural_loss(self, y: Array, eta: Array) -> tuple[Array, Array, Array, Array]:
        """`compute_natural_loss`, then its first two derivatives: the residual and the variance."""
        compute_loss = functools.partial(self.compute_natural_loss, y)
        (value, magnitude), (residual, _), (variance, _) = _differentiate_twice(compute_loss, eta)
        return value, magnitude, residual, variance

    def compute_pearson_term(self, row: Row) -> Array:
        """The squared Pearson residual, at a precision of 1."""
        loss = self.differentiate_loss(row)
        score, information = loss.gradient[0], loss.expected[0, 0]
        return score**2 / jnp.where(information > 0, information, 1.0)

    @override
    def compute_precision(self, fixed_params: Values) -> Array | float:
        return self.bind_params(fixed_params).precision

    @override
    def compute_loss(self, row: Row) -> tuple[Array, Array]:
        bound = self.bind_row(row)
        return bound.compute_natural_loss(row.y, bound.compute_natural(row.predictors[0]))

    @override
    def is_valid_row(self, row: Row) -> Array:
        return self.bind_row(row).is_valid_response(row.y) & super().is_valid_row(row)

    @override
    def differentiate_loss(self, row: Row) -> Loss:
        bound, z = self.bind_row(row), row.predictors[0]
        eta, eta_slope, eta_curvature = _differentiate_twice(bound.compute_natural, z)
        value, magnitude, residual, variance = bound.differentiate_natural_loss(row.y, eta)
        expected = variance * eta_slope * eta_slope
        observed = {} if self.is_canonical else {(0, 0): expected + residual * eta_curvature}
        return Loss(value, magnitude, {0: residual * eta_slope}, observed, {(0, 0): expected})
