"""The free parameters of a family, each with the link from its values to its linear predictor."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .... import support
from ....backend.batching import Shape
from ....core.bound_distribution import BoundDistribution
from ....core.bound_family import BoundFamily
from ....core.spec import FamilySpec
from ....domains.supports import Interval
from ....domains.symmetries import Values
from ....numerics.roots import invert_monotone
from ..links import IDENTITY, LOG, LOGIT, Link, ScalarFunction, apply_link, read_link

# Three derivatives of a logarithm are finite within this distance of 0, on the log scale.
_MAX_LOG_DISTANCE = 150.0
# At a larger logit, a value rounds to the end of its interval.
_MAX_LOGIT = 34.0


class Parameter(NamedTuple):
    """A free parameter. The link acts on each entry of a vector separately."""

    name: str
    domain: Interval
    shape: Shape
    link: Link
    logits_name: str  # The family's form of this parameter that takes log-odds, if the link does.

    @property
    def is_unconstrained(self) -> bool:
        """Whether every predictor gives a value in the domain."""
        is_probability = bool(self.link.log_odds) and (self.domain.low, self.domain.high) == (0, 1)
        return is_probability or self.link is choose_default_link(self.domain)

    def _apply(self, function: ScalarFunction, values: Array) -> Array:
        return jax.vmap(function)(values) if self.shape else function(values)

    def compute_value(self, z: Array) -> Array:
        """The inverse of the link."""
        if self.link.inverse is not None:
            return self._apply(functools.partial(apply_link, self.link.inverse), z)
        forward, start = (
            functools.partial(apply_link, self.link.forward),
            self._get_scalar_example(),
        )
        return self._apply(lambda z: invert_monotone(forward, z, start), z)

    def compute_predictor(self, value: Array) -> Array:
        if self.link.forward is not None:
            return self._apply(functools.partial(apply_link, self.link.forward), value)
        inverse, start = functools.partial(apply_link, self.link.inverse), jnp.full((), 0.5)
        return self._apply(lambda value: invert_monotone(inverse, value, start), value)

    def compute_argument(self, z: Array) -> Values:
        """The value by name, in the form that keeps the most digits."""
        if self.logits_name:
            return {self.logits_name: apply_link(self.link.log_odds, z)}
        return {self.name: self.compute_value(z)}

    def _get_scalar_example(self) -> Array:
        return self.domain.from_unconstrained(jnp.full((), 0.5))

    def get_example(self) -> Array:
        """A value well inside the domain, which links such as the log accept."""
        return jnp.full(self.shape, self._get_scalar_example())

    def clip_predictor(self, z: Array, center: Array) -> Array:
        """Limit z to the range in which the value neither overflows nor rounds to a bound."""
        bound_count = sum(self.domain.bounded)
        if not (bound_count and self.is_unconstrained) or self.logits_name:
            return z
        if bound_count == 1:
            low, high = center - _MAX_LOG_DISTANCE, center + _MAX_LOG_DISTANCE
        else:
            logits = -_MAX_LOGIT if self.domain.low else -_MAX_LOG_DISTANCE, _MAX_LOGIT
            low, high = (
                self.compute_predictor(self.domain.from_unconstrained(jnp.full(self.shape, logit)))
                for logit in logits
            )
        return jnp.where(z < low, low, jnp.where(z > high, high, z))


class Model(NamedTuple):
    """A family with a link for each of its free parameters. It is static under `jit`."""

    spec: FamilySpec
    size: int | None
    parameters: tuple[Parameter, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    @property
    def location_index(self) -> int | None:
        """The predictor to which y → y + a adds a, if there is one."""
        spec = self.spec
        if spec.is_transformed or spec.is_truncated or spec.symmetry.center not in self.names:
            return None
        index = self.names.index(spec.symmetry.center)
        return index if self.parameters[index].link is IDENTITY else None

    @property
    def optional_indices(self) -> tuple[int, ...]:
        """The parameters that vanish from the model on their boundary, such as `zero_probs`.

        Each can explain the same excess variation as another parameter, which gives several modes.
        """
        return tuple(
            index
            for index, (name, domain, *_) in enumerate(self.parameters)
            if name in self.spec.infinite_shape_names or (index and domain.has_boundary)
        )

    def bind_family(self, fixed_params: Values) -> BoundFamily:
        return BoundFamily(self.spec, self.size, fixed_params)

    def create_distribution(
        self, fixed_params: Values, predictors: tuple[Array, ...]
    ) -> BoundDistribution:
        values: Values = {}
        for parameter, z in zip(self.parameters, predictors, strict=True):
            values |= parameter.compute_argument(z)
        return BoundDistribution(self.bind_family(fixed_params), values)


def choose_default_link(domain: Interval) -> Link:
    return _create_default_link(domain.low, domain.high)


@functools.cache
def _create_default_link(low: float, high: float) -> Link:
    named = {(-math.inf, math.inf): IDENTITY, (0, math.inf): LOG, (0, 1): LOGIT}
    if (low, high) in named:
        return named[low, high]
    domain = Interval(low, high)
    name = "scaled logit" if all(domain.bounded) else "shifted log"
    return Link(domain.to_unconstrained, domain.from_unconstrained, name)


def check_family(family: BoundFamily) -> None:
    """Raise unless the likelihood is smooth in each free parameter, and that has no classes."""
    spec = family.spec
    if not family.free_names:
        raise ValueError(f"Every parameter of {family!r} is fixed, so there is nothing to fit.")
    if name := family.nonsmooth_parameter:
        raise ValueError(
            f"The likelihood of {spec.name} is not smooth in {name}, so a regression needs "
            f"{spec.name}.given({name}=...)."
        )
    if spec.symmetry.is_shift_invariant:
        raise ValueError(f"{spec.name} has one predictor for each class: use ef.glm.")


def _get_domains(family: BoundFamily) -> Mapping[str, Interval]:
    """Raises unless a link can act on each entry of each free parameter."""
    spec = family.spec
    if not spec.has_named_parameters:
        if getattr(family.get_natural_shapes(), "shape", None) != ():
            raise ValueError(
                f"The η of {spec.name} has several entries, so a regression needs names for them: "
                "give the family `parameters`, `to_natural` and `to_parameters`."
            )
        return dict.fromkeys(family.free_names, support.real)
    domains = {}
    for name, domain in family.free_domains.items():
        if not isinstance(domain, Interval) or domain.ndim > 1:
            raise ValueError(
                f"The parameter {name} of {spec.name} lies in {domain.description}, but a link "
                f"needs each entry to range over an interval. Fix it with given({name}=...)."
            )
        domains[name] = domain
    return domains


def check_names(names: object, family: BoundFamily, argument: str) -> Mapping[str, Any]:
    """Return `names`, or raise unless it is a mapping from free parameters of `family`."""
    choices = ", ".join(map(repr, family.free_names))
    if not isinstance(names, Mapping):
        raise TypeError(
            f"{argument} must be a dict whose keys are parameters of {family!r} ({choices}), and "
            f"not a {type(names).__name__}."
        )
    for name in names:
        if name not in family.free_names:
            cause = "is fixed" if name in family.fixed_params else "is not a free parameter"
            raise ValueError(
                f"{argument} has the key {name!r}, which {cause} in {family!r}. The free "
                f"parameters are {choices}."
            )
    return names


def create_model(family: BoundFamily, links: Mapping[str, object]) -> Model:
    def create_parameter(name: str, domain: Interval) -> Parameter:
        link = choose_default_link(domain) if links.get(name) is None else read_link(links[name])
        if link is None:
            raise ValueError(f'The link of {name} cannot be "canonical", which only ef.glm takes.')
        if link.log_odds and not (domain.low < 1 and domain.high > 0):
            raise ValueError(f"The {link.name} link gives no {name} in {domain.description}.")
        logits_names = [
            form
            for form, alternative in family.spec.alternatives.items()
            if alternative.replaces == name and form.endswith("logits") and not domain.ndim
        ]
        logits_name = logits_names[0] if logits_names and link.log_odds else ""
        return Parameter(name, domain, domain.get_shape(family.event_size), link, logits_name)

    parameters = tuple(create_parameter(*pair) for pair in _get_domains(family).items())
    return Model(family.spec, family.event_size, parameters)
