"""The responses of `glm` that have shape parameters, a constant dispersion, or classes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.reductions import compute_dot
from ...backend.trees import Tree, static_field
from ...core.bound_distribution import BoundDistribution
from ...core.bound_family import BoundFamily
from ...core.parameterization import (
    compute_free_parameters,
)
from ...domains.symmetries import Values
from ...numerics.implicit import differentiate_pair
from ...solver.shape_grid import ShapeGrid, create_shape_grid
from ...solver.shape_limits import is_shape_at_limit, restrict_shape_coordinate
from ...solver.solve import get_generic_shape_params
from . import links
from .links import LOGIT
from .objective import BOUNDARY_TOLERANCE, Loss, Response, Row
from .responses import (
    Average,
    GlmResponse,
    make_hashable_pytree,
    transform_response,
)

# A shape parameter that may be infinite starts at least this far from s = 0, which has no gradient.
_MIN_START_PREDICTOR = 0.5


@make_hashable_pytree
class ShapeResponse(GlmResponse):
    """Each later predictor gives a shape parameter, such as a NegativeBinomial's concentration.

    A last one that may be infinite is `shape_unit`/sinh² s, so that infinity is an ordinary
    minimum at s = 0.
    """

    free_shape_names: tuple[str, ...] = static_field(default=())
    shape_unit: Array | float = dataclasses.field(default=1.0, compare=False)
    typical_mean: Array | float = dataclasses.field(default=1.0, compare=False)

    @property
    def shape_names(self) -> tuple[str, ...]:
        return self.free_shape_names

    @property
    def is_hessian_expected(self) -> bool:
        return False

    @property
    def has_orthogonal_predictors(self) -> bool:
        """A shape parameter is orthogonal to the mean, but not to η."""
        return self.link is not None

    @property
    def has_boundary_at_zero(self) -> bool:
        return self.shape_names[-1] in self.spec.infinite_shape_names

    @override
    def drop_shape_predictors(self) -> GlmResponse:
        return GlmResponse(
            self.spec, self.size, self.structure, self.link, self.is_dispersion_fixed
        )

    def _may_be_infinite(self, name: str) -> bool:
        return self.has_boundary_at_zero and name == self.shape_names[-1]

    @override
    def to_shape_params(self, predictors: Sequence[Array] | Array) -> Values:
        def convert_predictor(name: str, s: Array) -> Array:
            domain = self.family.get_domain(name)
            if not self._may_be_infinite(name):
                return domain.from_unconstrained(restrict_shape_coordinate(domain, s))
            return domain.low + self.shape_unit / (jnp.sinh(s) ** 2 + BOUNDARY_TOLERANCE)

        return {n: convert_predictor(n, predictors[i]) for i, n in enumerate(self.shape_names)}

    @override
    def has_diverged(self, predictors: Array) -> Array | bool:
        domains = map(self.family.get_domain, self.shape_names)
        flags = (is_shape_at_limit(domain, predictors[i]) for i, domain in enumerate(domains))
        return jnp.array([*flags]).any()

    @override
    def initialize_shape(
        self, fixed_params: Values, mean: Array, average: Average
    ) -> tuple[Self, tuple[Array, ...]]:
        family = self.bind_params(fixed_params).create_family()
        generic, unit = get_generic_shape_params(family), 1 + jnp.abs(mean).max()
        bound = family.bind_fixed_params(generic)
        guesses = family.guess_shape_values(
            lambda function: average(lambda y: function(transform_response(bound, y)[0]))
        )

        def repair_guess(name: str) -> Array:
            domain, guess = family.get_domain(name), guesses[name]
            if self._may_be_infinite(name):
                largest = domain.low + unit / math.sinh(_MIN_START_PREDICTOR) ** 2
                return jnp.where(guess >= domain.low, jnp.minimum(guess, largest), largest)
            return jnp.where(domain.contains_value(guess), guess, generic[name])

        response = dataclasses.replace(self, shape_unit=unit, typical_mean=mean)
        starts = {name: repair_guess(name) for name in self.shape_names}
        return response, response.bind_params(fixed_params).to_shape_predictors(starts)

    def create_shape_grid(self, predictors: Array, count: Array) -> ShapeGrid:
        """Around the shape parameters of the later `predictors`, at the data's mean."""
        family, shapes = self.create_family(), self.to_shape_params(predictors)
        bound = self.bind_params(shapes)
        eta = bound.to_natural(jnp.asarray(self.typical_mean))
        values = compute_free_parameters(bound.family, eta)
        return create_shape_grid(family, values | shapes, count)

    def to_shape_predictors(self, shapes: Values) -> tuple[Array, ...]:
        """The inverse of `to_shape_params`."""

        def convert_shape(name: str) -> Array:
            domain = self.family.get_domain(name)
            if self._may_be_infinite(name):
                return jnp.arcsinh(jnp.sqrt(self.shape_unit / (shapes[name] - domain.low)))
            return domain.to_unconstrained(shapes[name])

        return tuple(map(convert_shape, self.shape_names))

    @override
    def differentiate_loss(self, row: Row) -> Loss:
        def compute_value(point: dict[int, Array]) -> Array:
            return self.compute_loss(row._replace(predictors=tuple(point.values())))[0]

        loss = super().differentiate_loss(row)
        later = _differentiate_in_shapes(compute_value, dict(enumerate(row.predictors)))
        return loss._replace(
            gradient=loss.gradient | later.gradient, observed=loss.observed | later.observed
        )

    def compute_log_base(self, y: Array) -> Array:
        family = self.family
        return family.compute_log_base(transform_response(family, y)[0])

    @override
    def differentiate_log_base(self, fixed_params: Values, y: Array, *later: Array) -> Loss:
        """log h, which is a constant for the other responses."""

        def compute_value(point: dict[int, Array]) -> Array:
            shape_params = self.to_shape_params([*point.values()])
            return self.bind_params(fixed_params | shape_params).compute_log_base(y)

        return _differentiate_in_shapes(compute_value, dict(enumerate(later, 1)))


def _differentiate_in_shapes(
    function: Callable[[dict[int, Array]], Array], point: dict[int, Array]
) -> Loss:
    """The derivatives that involve a shape parameter. `point` has the predictors by index."""
    gradient, hessian = {}, {}
    for i, j in itertools.combinations_with_replacement(point, 2):
        if j:
            value, gradient[j], hessian[i, j] = differentiate_pair(function, point, j, i)
    return Loss(value, jnp.abs(value), gradient, hessian, {})


@make_hashable_pytree
class ConstantDispersionResponse(GlmResponse):
    """The dispersion is a constant of the family, as a Tweedie's is. `family` has it fixed at 1."""

    @property
    def family(self) -> BoundFamily:
        return self._bind_dispersion(1.0)

    def _bind_dispersion(self, dispersion: Array | float) -> BoundFamily:
        family, name = self.create_family(), self.structure.dispersion_name
        return family.with_spec(self.spec, family.fixed_params | {name: jnp.asarray(dispersion)})

    @property
    def is_likelihood_at_mean_deviance(self) -> bool:
        """The mean deviance is near the most likely dispersion only if few responses are 0."""
        return False

    @property
    def precision(self) -> Array | float:
        name = self.structure.dispersion_name
        is_given = name in self.fixed_params and name not in self.shape_names
        return self.precision_weight / (self.fixed_params[name] if is_given else 1.0)

    @override
    def expand_natural(self, eta: Array) -> Array:
        return eta

    @override
    def _select_mean_part(
        self, tree: Tree, restrict: Callable[[BoundFamily, Tree], Array]
    ) -> Array:
        return tree

    @override
    def create_distribution(self, z: Array, dispersion: Array) -> BoundDistribution:
        name = self.structure.dispersion_name
        values = compute_free_parameters(self.family, self.compute_natural(z))
        dispersion = self.fixed_params.get(name, dispersion) / self.precision_weight
        return BoundDistribution(self.create_family(name), values | {name: dispersion})


@make_hashable_pytree
class ShapeDispersionResponse(ConstantDispersionResponse, ShapeResponse):
    """Such a dispersion, in a likelihood that estimates it or another shape parameter."""

    @override
    def get_estimated_dispersion(self, shape_params: Values) -> Array | float:
        name = self.structure.dispersion_name
        return shape_params[name] if name in self.shape_names else 1.0

    @override
    def drop_shape_predictors(self) -> GlmResponse:
        return ConstantDispersionResponse(self.spec, self.size, self.structure, self.link, True)

    @override
    def compute_natural_loss(self, y: Array, eta: Array) -> tuple[Array, Array]:
        value, magnitude = super().compute_natural_loss(y, eta)
        dispersion = self.get_estimated_dispersion(self.fixed_params)
        return value / dispersion, magnitude / dispersion

    @override
    def compute_log_base(self, y: Array) -> Array:
        """The objective multiplies this by `precision`, which here belongs inside h."""
        dispersion = self.get_estimated_dispersion(self.fixed_params) / self.precision
        return self._bind_dispersion(dispersion).compute_log_base(y) / self.precision


@make_hashable_pytree
class SoftmaxResponse(GlmResponse):
    """Each class has a predictor, which is its logit. The first class is the reference."""

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (self.size or 0,)

    @property
    def outcome_count(self) -> int:
        return self.class_shape[0] - 1

    @property
    def has_domain_constraints(self) -> bool:
        return False

    @property
    def mean_range(self) -> tuple[float, float]:
        return -math.inf, math.inf  # `to_natural` alone shows which means are on the boundary.

    @override
    def exclude_reference_class(self, free: Array, column_count: int | None) -> Array:
        return free.at[0, :column_count].set(False)

    @override
    def compute_units(self, center: Array, variance: Array) -> tuple[Array, Array, Array]:
        return center - center[0], jnp.ones(()), jnp.ones(())

    @override
    def compute_variance(self, eta: Array) -> Array:
        return jnp.diag(jax.hessian(self.compute_log_partition)(eta))

    @override
    def to_natural(self, mean: Array) -> Array:
        return jnp.log(mean)

    @override
    def _standardize_terms(self, eta: Array, statistic: Array) -> tuple[Array, Array]:
        shift = compute_dot(eta, statistic) / jnp.maximum(self.trial_count, 1)
        return eta - shift, jnp.zeros_like(statistic)

    @override
    def compute_pearson_term(self, row: Row) -> Array:
        bound = self.bind_row(row)
        means = bound.trial_count * jax.nn.softmax(row.predictors[0])
        return (
            (bound.compute_statistic(row.y) - means) ** 2 / jnp.where(means > 0, means, 1.0)
        ).sum()

    @override
    def differentiate_loss(self, row: Row) -> Loss:
        loss = Response.differentiate_loss(self, row)
        return loss._replace(observed={}, expected=loss.observed)


def create_response(
    family: BoundFamily, link: object, uses_pearson: bool = False, has_prior: bool = False
) -> GlmResponse:
    """The response of `glm` for this family, and for its arguments."""
    spec = family.spec
    structure = links.analyze_mean(spec, family.event_size, frozenset(family.fixed_params))
    if link is None and (structure.dispersion_name or not family.is_restricted):
        link = spec.link
    link = links.read_link(link)
    if spec.symmetry.is_shift_invariant:
        if link is not None and link is not LOGIT:
            raise ValueError(f"{spec.name} takes only its own link, softmax: omit link.")
        if family.has_free_shape_parameter:
            name = family.free_shape_names[0]
            raise ValueError(f"A softmax regression cannot estimate {name}: use given({name}=...).")
        return SoftmaxResponse(spec, family.event_size, structure, None, False, uses_pearson)
    if link is None and structure.slope == 1:
        link = structure.canonical_link
    name, shape_names = structure.dispersion_name, family.free_shape_names
    is_constant = name in spec.constants
    if shape_names == (name,) and (uses_pearson or not has_prior):
        shape_names = ()  # The coefficients do not depend on it, so Pearson's estimate follows.
    is_fixed = name in family.fixed_params or name in shape_names
    fields = spec, family.event_size, structure, link, is_fixed, uses_pearson
    if not shape_names:
        return (ConstantDispersionResponse if is_constant else GlmResponse)(*fields)
    response_class = ShapeDispersionResponse if is_constant else ShapeResponse
    return response_class(*fields, free_shape_names=shape_names)
