"""A family's specification: three functions, a support, and optional hints."""

import dataclasses
import functools
import inspect
import math
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, SupportsIndex

lazy import cloudpickle

from ..backend.trees import Tree
from ..domains.supports import Domain, Interval, Support
from ..domains.symmetries import Symmetry
from ..domains.truncated_support import TruncationBound
from .normalizer import check_support
from .order_statistics import ORDER_STATISTICS, OrderStatistic
from .variants import BOUNDS, Variant

Function = Callable[..., Any]
type SupportSource = Support | Callable[..., Support]
# A function that guesses the shape parameters, or a key of `ORDER_STATISTICS`.
type SearchRule = Function | str
# The `search` hint: the name of a shape parameter, or the names of several; the rule; and
# optionally a function that gives a grid of further starts.
type Search = tuple[str | tuple[str, ...], SearchRule, *tuple[Function, ...]]

ETA = "eta"
RANK_ONE, ENTRYWISE, ISOTROPIC = "diagonal_plus_rank_one", "entrywise", "isotropic"
# A dispersion below this relative size is rounding error, so a `start` hint declares no estimate.
MIN_DISPERSION = 1e-13

# The hints that describe the distribution itself, and not only η and T.
DISTRIBUTION_HINTS = (
    *("hessian", "sampler", "statistic_sampler", "source"),
    *("tails", "quantile", "moments", "link"),
)

# Every specification that exists, so that unpickling finds it again.
_LIVE_SPECS: weakref.WeakValueDictionary[uuid.UUID, FamilySpec] = weakref.WeakValueDictionary()
# The built-in families by name, which `families/__init__.py` registers.
CATALOGUE: dict[str, FamilySpec] = {}


class Alternative(NamedTuple):
    """Another form in which one parameter may be passed, and is then stored."""

    replaces: str
    domain: Support
    to_usual: Function
    from_usual: Function
    positional: bool = False  # Whether an argument in that parameter's position takes this form.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FamilySpec:
    """The arguments of `Family`. Compiled code is cached by the identity of this object."""

    name: str
    log_partition: Function | None
    sufficient_statistic: Function
    log_base_measure: Function | None
    support: SupportSource
    parameters: dict[str, Support]
    constants: tuple[str, ...]
    to_natural: Function | None
    to_parameters: Function | None
    natural_name: str | None
    dimension: str | None
    domain: Function | None
    start: Function | None
    symmetry: Symmetry
    offset: Tree
    inner: Function | None
    hessian: str | None
    sampler: Function | None
    alternatives: dict[str, Alternative]
    defaults: dict[str, object]
    search: Search | None
    source: Function | None
    tails: Function | None
    quantile: Function | None
    log_observation: Function | None
    marginals: Function | None
    moments: Function | None
    link: object
    statistic_sampler: Function | None = None  # A summary of version 1 or 2 may lack it.

    variant: Variant = Variant()  # noqa: RUF009 (It has no state.)
    # Whether x is a Student's t: the Gaussian above, with a precision that is Gamma-distributed.
    is_scale_mixture: bool = False
    is_internal: bool = False  # Whether only the engine uses it.

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> FamilySpec:
        """Create a specification from the arguments of `Family`, ignoring any other key."""
        fields = {f.name: arguments[f.name] for f in dataclasses.fields(cls) if f.name in arguments}
        constants, alternatives = fields["constants"], fields["alternatives"] or {}
        fields.update(
            parameters=fields["parameters"] or {},
            constants=(constants,) if isinstance(constants, str) else tuple(constants),
            natural_name=fields["natural_name"] if fields["to_natural"] else ETA,
            symmetry=fields["symmetry"] or Symmetry(),
            alternatives={name: Alternative(*form) for name, form in alternatives.items()},
            defaults=fields["defaults"] or {},
        )
        return cls(**fields)

    def __post_init__(self) -> None:
        _check_types(self)
        _check_parameters(self)
        _check_hints(self)
        _check_log_partition(self)
        _LIVE_SPECS[self.identifier] = self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Function, tuple[object, ...]]:
        """Pickle a family of the catalogue by name, and the functions of any other by value."""
        if CATALOGUE.get(self.name) is self:
            return _get_catalogue_spec, (self.name,)
        if constructor := self.variant.get_constructor(self):
            return constructor
        base = self.variant.base_spec
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        changed = {n: v for n, v in fields.items() if base is None or v is not getattr(base, n)}
        return _restore_spec, (self.identifier, base, cloudpickle.dumps(changed))

    def __deepcopy__(self, memo: object) -> FamilySpec:
        return self

    @functools.cached_property
    def identifier(self) -> uuid.UUID:
        """An identifier that every unpickled copy shares."""
        return uuid.uuid4()

    def require_exponential_family(self) -> None:
        if self.is_scale_mixture:
            raise TypeError(f"This needs an exponential family, and {self.name} is not one.")

    # Parameters

    @property
    def has_named_parameters(self) -> bool:
        return self.to_natural is not None

    @functools.cached_property
    def domains(self) -> dict[str, Support]:
        """The sets of the parameters and of their alternative forms."""
        return self.parameters | {name: form.domain for name, form in self.alternatives.items()}

    @functools.cached_property
    def estimable_names(self) -> tuple[str, ...]:
        """The parameters that η determines."""
        names = tuple(name for name in self.parameters if name not in self.constants)
        return names if names or (self.search and self.has_named_parameters) else (ETA,)

    @functools.cached_property
    def shape_parameters(self) -> tuple[str, ...]:
        """The constants that a fit estimates unless they are given."""
        names = self.search[0] if self.search else ()
        return (names,) if isinstance(names, str) else tuple(names)

    @property
    def shape_guess(self) -> Function | None:
        """The function that guesses the shape parameters, if the likelihood is smooth in them."""
        return self.search[1] if self.search and callable(self.search[1]) else None

    @property
    def shape_grid(self) -> Function | None:
        """The function that gives further starts, if the likelihood has several maxima."""
        return next(iter(self.search[2:]), None) if self.search else None

    @property
    def order_statistic(self) -> OrderStatistic | None:
        """What estimates the only shape parameter, if the likelihood is not smooth in it."""
        rule = self.search and self.search[1]
        return ORDER_STATISTICS.get(rule) if isinstance(rule, str) else None

    @functools.cached_property
    def infinite_shape_names(self) -> tuple[str, ...]:
        """The shape parameters whose domains include +∞."""
        return tuple(
            name
            for name in self.shape_parameters
            if isinstance(domain := self.parameters[name], Interval)
            and domain.closed[1]
            and not domain.bounded[1]
        )

    @functools.cached_property
    def allows_infinite_natural(self) -> bool:
        """Whether an entry of η can be infinite."""
        return bool(self.natural_name) or any(
            self.parameters[name].has_boundary for name in self.estimable_names
        )

    @functools.cached_property
    def natural_spec(self) -> FamilySpec:
        """The same family with η as its only parameter, in which a fit is convex."""
        return dataclasses.replace(
            self,
            parameters={name: self.parameters[name] for name in self.constants},
            to_natural=None,
            to_parameters=None,
            natural_name=ETA,
            symmetry=Symmetry(),
            alternatives={},
            search=None,
            is_internal=True,
        )

    # Supports

    @property
    def _placeholder_constants(self) -> dict[str, int]:
        return dict.fromkeys((*self.constants, self.dimension or ""), 2)

    @functools.cached_property
    def static_support(self) -> Support:
        """The support at arbitrary constants, for the properties that do not depend on them."""
        return resolve_support(self.support, self._placeholder_constants)

    @functools.cached_property
    def static_observed_support(self) -> Support | None:
        """`static_support` for the observations; None if a transformed family declares none."""
        source = self.variant.get_observed_source(self)
        return source and resolve_support(source, self._placeholder_constants)

    @property
    def is_bounded(self) -> bool:
        """Whether the support, before any truncation, has two finite ends."""
        return math.isfinite(self.static_support.high - self.static_support.low)

    @functools.cached_property
    def has_moving_boundary(self) -> bool:
        """Whether a constant sets an end of a continuous support."""
        return self.variant.has_moving_boundary(self)

    @property
    def has_numerical_log_partition(self) -> bool:
        """Whether A is computed as a sum or an integral over the support."""
        if modifier := self.variant.zero_modifier:
            return modifier.parent.has_numerical_log_partition
        return self.log_partition is None

    @property
    def is_gaussian_vector(self) -> bool:
        """Whether the observation itself is a real Gaussian vector."""
        support = self.static_support
        is_excluded = self.is_transformed or self.is_scale_mixture or support.is_complex
        return not is_excluded and support.ndim == 1 and self.symmetry.has_center

    # Variants

    @property
    def is_truncated(self) -> bool:
        """Whether this family was truncated, or one that it was transformed from."""
        return self.variant.is_truncated

    @property
    def is_transformed(self) -> bool:
        return self.variant.base_spec is not None

    @property
    def inherits_search(self) -> bool:
        """Whether the shape parameter was declared by a family that this was transformed from."""
        base = self.variant.base_spec
        return base is not None and base.search is not None

    @property
    def untruncated_spec(self) -> FamilySpec:
        """The family that this one was directly truncated from, or else itself."""
        return self.variant.parent_spec or self

    @property
    def untransformed_spec(self) -> FamilySpec:
        """The family under every transformation. It keeps any truncation."""
        base = self.variant.base_spec
        return base.untransformed_spec if base else self

    @property
    def root_spec(self) -> FamilySpec:
        """The plain family under every transformation and truncation."""
        return self.untransformed_spec.untruncated_spec

    @property
    def hinted_spec(self) -> FamilySpec:
        """The family whose hints give this one's tails and draws."""
        modifier = self.variant.zero_modifier
        return modifier.parent if modifier else self

    @functools.cached_property
    def derived_specs(self) -> dict[type[Variant], FamilySpec]:
        """The zero-inflated and hurdle variants of this family that have been created."""
        return {}

    @functools.cached_property
    def truncation(self) -> FamilySpec:
        """This family between two bounds, with a numerical A."""
        bounds = dict(zip(BOUNDS, (TruncationBound(-1), TruncationBound(1)), strict=True))
        removed: dict[str, Any] = dict.fromkeys(("log_partition", *DISTRIBUTION_HINTS))
        return dataclasses.replace(
            self,
            name=f"Truncated{self.name}",
            parameters=self.parameters | bounds,
            constants=(*self.constants, *BOUNDS),
            # The bounds do not follow a reflection of the support.
            symmetry=Symmetry() if self.symmetry.is_discrete else self.symmetry,
            variant=self.variant.truncate_variant(self),
            **removed,
        )


def _check_types(spec: FamilySpec) -> None:
    if not callable(spec.sufficient_statistic):
        raise TypeError("sufficient_statistic must be a function.")
    if not (spec.log_partition is None or callable(spec.log_partition)):
        raise TypeError("log_partition must be a function, or be left out.")
    if not (isinstance(spec.support, Support) or callable(spec.support)):
        raise TypeError("support must be a set from ef.support, such as ef.support.positive.")
    if not isinstance(spec.parameters, dict):
        raise TypeError('parameters must be a dict such as {"rate": ef.support.positive}.')
    if not isinstance(spec.symmetry, Symmetry):
        raise TypeError('symmetry must be from ef.symmetry, such as ef.symmetry.Scale("scale").')


def _check_parameters(spec: FamilySpec) -> None:
    if not spec.parameters.keys() >= set(spec.constants):
        raise ValueError("Each of `constants` must be listed in `parameters`.")
    is_given = spec.estimable_names != (ETA,), bool(spec.to_natural), bool(spec.to_parameters)
    if any(is_given) != all(is_given):
        raise ValueError(
            "Named parameters need all of `parameters`, `to_natural` and `to_parameters`."
        )
    for name, domain in spec.parameters.items():
        if not isinstance(domain, Support if name in spec.constants else Domain):
            raise TypeError(
                f"The set for {name} must be an interval (`real` for an angle), a vector "
                "set, `sphere`, `simplex` or `positive_definite`, from ef.support."
            )


def _check_hints(spec: FamilySpec) -> None:
    if not (spec.symmetry.is_trivial or spec.has_named_parameters):
        raise ValueError("A `symmetry` needs named parameters.")
    has_atom = isinstance(spec.support, Support) and spec.support.has_atom
    if has_atom and not (spec.symmetry.is_trivial or spec.variant.zero_modifier):
        raise ValueError("A support from `with_zero` cannot go with a `symmetry`.")
    if spec.natural_name and spec.symmetry.parameter_names:
        raise ValueError("A `symmetry` that names parameters cannot go with `natural_name`.")
    if spec.hessian not in (None, RANK_ONE, ENTRYWISE, ISOTROPIC):
        raise ValueError(f"hessian must be {RANK_ONE!r}, {ENTRYWISE!r} or {ISOTROPIC!r}.")
    if spec.search:
        _check_search(spec)


def _check_search(spec: FamilySpec) -> None:
    names = spec.shape_parameters
    domains = [spec.parameters[name] for name in set(names) & set(spec.constants)]
    if not (
        0 < len(names) == len(domains)
        and all(isinstance(domain, Interval) and not domain.ndim for domain in domains)
        and spec.has_named_parameters
        and (spec.shape_grid is None or (spec.shape_guess and callable(spec.shape_grid)))
        and (spec.shape_guess or (spec.order_statistic and len(names) == 1))
    ):
        raise ValueError(
            "`search` needs named parameters, and must pair a constant in an interval with a "
            "function, 'median' or 'minimum'; or a tuple of such constants with a function. A "
            "third entry must be a function, and follow one."
        )


def _check_log_partition(spec: FamilySpec) -> None:
    if spec.log_partition is None:
        check_support(spec.static_support)
        return
    arguments = inspect.signature(spec.log_partition).parameters.values()
    required = [
        argument.name
        for argument in arguments
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    if extra := set(required[1:]) - {*spec.constants, spec.dimension}:
        raise TypeError(
            f"log_partition takes all of η as its first argument, and then only `constants`, "
            f"but it needs {min(extra)!r}."
        )


def register_catalogue(specs: Iterable[FamilySpec]) -> None:
    """Record the built-in families, which are pickled by name."""
    CATALOGUE.update({spec.name: spec for spec in specs})


def _get_catalogue_spec(name: str) -> FamilySpec:
    return CATALOGUE[name]


def find_specs(name: str) -> list[FamilySpec]:
    """List the families of this name that exist, or that truncating one would create.

    A family of the catalogue comes first, and then the others from the newest to the oldest.
    """
    live_specs = [*_LIVE_SPECS.values()][::-1]
    matches = [spec for spec in live_specs if spec.name == name] + [
        spec.truncation
        for spec in live_specs
        if f"Truncated{spec.name}" == name and not (spec.static_support.ndim or spec.is_truncated)
    ]
    built_in = [CATALOGUE[name]] if name in CATALOGUE else []
    return built_in + [spec for spec in matches if not spec.is_internal]


def _restore_spec(
    identifier: uuid.UUID, base: FamilySpec | None, pickled_fields: bytes
) -> FamilySpec:
    """Unpickle all copies as one object, so that they compare equal and share compiled code."""
    if (spec := _LIVE_SPECS.get(identifier)) is None:
        fields = pickle.loads(pickled_fields)
        spec = dataclasses.replace(base, **fields) if base else FamilySpec(**fields)
        del _LIVE_SPECS[spec.identifier]
        vars(spec)["identifier"] = identifier
        _LIVE_SPECS[identifier] = spec
    return spec


def resolve_support(source: SupportSource, constants: Mapping[str, object]) -> Support:
    return source if isinstance(source, Support) else call_with_keywords(source, constants)


@functools.lru_cache(1024)
def get_argument_names(function: Function) -> frozenset[str] | None:
    """Return the names of a function's arguments, or None if it takes any keyword."""
    arguments = inspect.signature(function).parameters
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return None if takes_any else frozenset(arguments)


def call_with_keywords[Result](
    function: Callable[..., Result], values: Mapping[str, object], *args: object
) -> Result:
    """Call `function` with `args`, and with those of `values` that it takes by name."""
    names = get_argument_names(function) if values else ()
    return function(*args, **{n: v for n, v in values.items() if names is None or n in names})
