"""Zero-inflated and hurdle families, which give x = 0 a probability of its own.

Each has P(X = 0) = q, and w times its parent's density elsewhere. That is the exponential family
with T = (T(x)·1{x ≠ 0}, 1{x = 0}) and η = (η, log(q/w) + A(η)), in terms of the parent's T, η and
A. The two variants differ only in how `zero_probs` determines q and w.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, override

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.precision import EPSILON
from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree, is_traced, select_tree
from ..domains.atom_support import SupportWithAtom
from ..domains.atom_symmetry import AtomSymmetry, exclude_from_average
from ..domains.supports import Integers, Interval, Support
from ..domains.symmetries import Average, Symmetry, Values
from ..numerics.hessian_solvers import count_entries
from ..numerics.special import logit
from .bound_distribution import clamp_infinite
from .bound_family import STANDARDIZATION, BoundFamily
from .parameterization import NaturalParameterization
from .spec import (
    DISTRIBUTION_HINTS,
    ETA,
    Alternative,
    FamilySpec,
    Function,
    SupportSource,
    call_with_keywords,
    find_specs,
    get_argument_names,
    resolve_support,
)
from .stand_in import replace_infinite
from .variants import ZERO_LOGITS, ZERO_PROBS, Variant
from .zero_masses import (
    ZeroMasses,
    add_logs,
    can_be_zero,
    compute_zero_masses,
    find_zero_argument,
)

_REAL, _UNIT_INTERVAL = Interval(-jnp.inf, jnp.inf), Interval(0, 1)
# T and h take this argument at x = 0 if a map or a shift could take another observation to 0.
_DISTANT_ATOM = 2.0**1000
# Replaces an infinite entry of the parent's η. A larger one would absorb the digits of log(q/w).
_MAX_PARENT_ETA = 512.0
# A hurdle's parent is evaluated this far inside a boundary on which it has no mass beside 0.
_LIMIT_DISTANCE = 1e-50
# A zero-inflated start gives its parent up to this share of zeros, and `zero_probs` at least this
# fraction of the data's.
_PARENT_ZERO_SHARE, _MIN_INFLATION = 0.01, 0.1
# A shape parameter whose guess lies on a boundary starts this far inside it.
_SHAPE_DISTANCE = 0.05
# Odds that are negative by less than this fraction of their terms are 0 to rounding.
_ODDS_TOLERANCE = 1e-12


def _add_atom(support: Support, atom: float) -> Support:
    is_static = isinstance(support, Integers) and not is_traced(support.low)
    has_atom = is_static and support.low == atom
    return support if has_atom else SupportWithAtom(support.without_atom, atom)


def _add_atom_to_source(source: SupportSource, atom: float) -> SupportSource:
    if isinstance(source, Support):
        return _add_atom(source, atom)
    return lambda **constants: _add_atom(resolve_support(source, constants), atom)


@dataclasses.dataclass(frozen=True, eq=False)
class ZeroModified(Variant, abc.ABC):
    """The family `parent`, with the probability of 0 set by the parameter `zero_probs`."""

    parent: FamilySpec

    prefix: ClassVar[str]
    # Whether a draw from the parent is conditional on not being 0.
    is_conditional: ClassVar[bool]

    @abc.abstractmethod
    def compute_log_weights(self, shares: ZeroMasses, masses: ZeroMasses) -> tuple[Array, Array]:
        """log q and log w, from the logs of `zero_probs` and its complement, and the parent's."""

    @abc.abstractmethod
    def _compute_odds(self, log_ratio: Array, masses: ZeroMasses) -> Array:
        """The odds of `zero_probs`, from log(q/w)."""

    @abc.abstractmethod
    def _choose_parent_mean(self, parent: BoundFamily, mean: Tree, zero_fraction: Array) -> Tree:
        """The mean of T to start the parent from, given its `mean` over the nonzero counts."""

    def move_from_limit(self, parent: BoundFamily, values: Values) -> tuple[Values, Array | bool]:
        """The parent's values at which to evaluate it, and whether they differ from `values`."""
        return values, False

    # The interface of a variant

    @property
    @override
    def is_truncated(self) -> bool:
        return self.parent.is_truncated

    @property
    @override
    def zero_modifier(self) -> ZeroModified:
        return self

    @override
    def get_constructor(self, spec: FamilySpec) -> tuple[Function, tuple[object, ...]] | None:
        arguments = self.parent, type(self)
        return (modify_zeros, arguments) if modify_zeros(*arguments) is spec else None

    @override
    def get_observed_source(self, spec: FamilySpec) -> SupportSource | None:
        source = self.parent.variant.get_observed_source(self.parent)
        return source and _add_atom_to_source(source, 0.0)

    @override
    def has_moving_boundary(self, spec: FamilySpec) -> bool:
        return self.parent.has_moving_boundary

    @override
    def get_support(self, family: BoundFamily) -> Support:
        return _add_atom(self.get_parent_family(family).unstandardized_support, self.atom)

    @override
    def get_observed_support(self, family: BoundFamily) -> Support:
        return _add_atom(self.get_parent_family(family).observed_support, 0.0)

    @override
    def transform_forward(self, family: BoundFamily, y: Array) -> Array:
        parent, is_zero = self.get_parent_family(family), y == self.atom
        x = parent.transform_forward(jnp.where(is_zero, self._get_example(parent), y))
        return jnp.where(is_zero, 0.0, x)

    @override
    def transform_inverse(
        self, family: BoundFamily, x: Array, values: Tree
    ) -> tuple[Array, Array | float, Array]:
        parent, is_zero = self.get_parent_family(family), x == 0
        y, log_jacobian, is_inside = parent.transform_inverse(
            jnp.where(is_zero, parent.get_example(), x), values
        )
        y, log_jacobian = select_tree(is_zero, (self.atom, 0.0), (y, log_jacobian))
        return y, log_jacobian, is_zero | is_inside

    # The parent's parameters and η

    @functools.cached_property
    def atom(self) -> float:
        """The argument of T and h at x = 0."""
        return _DISTANT_ATOM if self.parent.is_transformed or self.parent.symmetry.location else 0.0

    @functools.cached_property
    def _natural_names(self) -> tuple[str, ...]:
        """A parameter for each entry of the parent's η, if it has no named ones."""
        if self.parent.has_named_parameters:
            return ()
        shapes = BoundFamily(self.parent, None, {}).get_natural_shapes()
        if isinstance(shapes, jax.ShapeDtypeStruct) and not shapes.ndim:
            return (ETA,)
        return tuple(f"{ETA}_{index}" for index in range(count_entries(shapes)))

    def get_parent_family(self, family: BoundFamily) -> BoundFamily:
        names = self.parent.parameters
        fixed_params = {name: value for name, value in family.fixed_params.items() if name in names}
        return family.with_spec(self.parent, fixed_params)

    def to_parent_values(self, parent: BoundFamily, values: Values) -> Values:
        """Select the values of `parent` from this family's, with the fixed ones among those."""
        if self._natural_names:
            zeros = jax.tree.map(jnp.zeros_like, parent.get_natural_shapes())
            entries = jnp.stack([values[name] for name in self._natural_names])
            return {ETA: ravel_pytree(zeros)[1](entries)}
        excluded = {ZERO_PROBS, ZERO_LOGITS, *parent.fixed_params}
        return {name: value for name, value in values.items() if name not in excluded}

    def _from_parent_values(self, values: Values) -> Values:
        if not self._natural_names:
            return values
        return dict(zip(self._natural_names, ravel_pytree(values[ETA])[0], strict=True))

    def _compute_parent_natural(self, parent: BoundFamily, values: Values) -> Tree:
        values = self.move_from_limit(parent, self.to_parent_values(parent, values))[0]
        eta = parent.to_natural(values)
        is_finite = not self.parent.allows_infinite_natural
        return eta if is_finite else replace_infinite(eta, _MAX_PARENT_ETA)

    def _bind_parent(self, constants: dict[str, Tree]) -> BoundFamily:
        fixed_params = {name: constants[name] for name in self.parent.constants}
        parent = BoundFamily(self.parent, constants.get(self.parent.dimension or ""), fixed_params)
        standardization = constants.get(STANDARDIZATION)
        return parent if standardization is None else parent.with_standardization(standardization)

    def _get_example(self, parent: BoundFamily) -> Array:
        return lax.stop_gradient(parent.support.untruncated.get_example(parent.event_size))

    def split_components(self, parent: BoundFamily, tree: Tree) -> tuple[Tree, Array]:
        """Split a tree that is structured like T into the parent's part and that of 1{x = 0}."""
        is_tuple = isinstance(parent.get_natural_shapes(), tuple)
        return tuple(tree[:-1]) if is_tuple else tree[0], tree[-1]

    def join_components(self, tree: Tree, last: Array | float) -> Tree:
        return (*tree, last) if isinstance(tree, tuple) else (tree, last)

    # The functions of the specification, which take its constants by name

    def _compute_log_partition(self, eta: Tree, **constants: Tree) -> Array:
        parent = self._bind_parent(constants)
        eta, zero_eta = self.split_components(parent, clamp_infinite(eta))
        log_rest = parent.compute_log_partition(eta) + compute_zero_masses(parent, eta).nonzero
        return add_logs(zero_eta, log_rest)

    def _evaluate_unless_zero(self, parent: BoundFamily, function: Function, y: Array) -> Tree:
        terms = function(jnp.where(y == self.atom, self._get_example(parent), y))
        return jax.tree.map(lambda term: jnp.where(y == self.atom, 0.0, term), terms)

    def _compute_statistic(self, y: Array, **constants: Tree) -> Tree:
        parent = self._bind_parent(constants)
        statistic = self._evaluate_unless_zero(parent, parent.compute_statistic, y)
        return self.join_components(statistic, 1.0 * (y == self.atom))

    def _compute_log_base(self, y: Array, **constants: Tree) -> Array:
        parent = self._bind_parent(constants)
        log_base = self._evaluate_unless_zero(parent, parent.compute_log_base, y)
        if not (self.parent.is_transformed and can_be_zero(self.parent)):
            return log_base
        # The atom replaces the parent's own outcome 0, which a sum over the support must skip.
        argument, is_inside = find_zero_argument(parent)
        return jnp.where(is_inside & (y == argument), -jnp.inf, log_base)

    def _compute_offset(self, **constants: Tree) -> Tree:
        parent = self._bind_parent(constants)
        zeros = jax.tree.map(jnp.zeros_like, parent.get_natural_shapes())
        return self.join_components(parent.add_offset(zeros), 0.0)

    def _to_natural(self, **arguments: Tree) -> Tree:
        parent, probs = self._bind_parent(arguments), arguments[ZERO_PROBS]
        names = self._natural_names or self.parent.estimable_names
        eta = self._compute_parent_natural(parent, {name: arguments[name] for name in names})
        masses = compute_zero_masses(parent, eta)
        log_zero, log_weight = self.compute_log_weights(split_probability(probs), masses)
        return self.join_components(eta, log_zero - log_weight + parent.compute_log_partition(eta))

    def _to_zero_probs(self, log_ratio: Array, masses: ZeroMasses) -> Array:
        odds = self._compute_odds(log_ratio, masses)
        return jnp.where(odds == jnp.inf, 1.0, odds / (1 + odds))

    def _to_parameters(self, eta: Tree, **constants: Tree) -> Values:
        parent = self._bind_parent(constants)
        eta, zero_eta = self.split_components(parent, eta)
        finite = replace_infinite(parent.replace_infinite(eta), _MAX_PARENT_ETA)
        log_ratio = zero_eta - parent.compute_log_partition(finite)
        probs = self._to_zero_probs(log_ratio, compute_zero_masses(parent, finite))
        return self._from_parent_values(parent.to_parameters(eta)) | {ZERO_PROBS: probs}

    def _is_in_domain(self, eta: Tree, **constants: Tree) -> Array:
        parent = self._bind_parent(constants)
        eta = self.split_components(parent, eta)[0]
        is_valid = parent.is_in_domain(eta)
        if self._natural_names or self.parent.has_numerical_log_partition:
            is_valid &= jnp.isfinite(parent.compute_log_partition(eta))
        return is_valid

    def _compute_start(self, mean: Tree, **constants: Tree) -> Values:
        parent = self._bind_parent(constants)
        return self.estimate_start(parent, mean, parent.compute_start_hint)

    def estimate_start(
        self, parent: BoundFamily, mean: Tree, estimate_parent: Callable[[Tree], Values]
    ) -> Values:
        """Estimate the parameters from a mean of T, given such an estimator for the parent's.

        For a continuous parent this is as exact as that estimator.
        """
        totals, fraction = self.split_components(parent, mean)
        fraction = jnp.clip(fraction, 0.0, 1.0)
        mean = jax.tree.map(lambda total: total / (1 - fraction), totals)
        if can_be_zero(self.parent):
            mean = self._choose_parent_mean(parent, mean, fraction)
        values = self._from_parent_values(estimate_parent(mean))
        # Data that are all 0 say nothing about the parent.
        values = select_tree(fraction == 1, self._get_default_values(parent), values)
        if not can_be_zero(self.parent):
            return values | {ZERO_PROBS: fraction}
        masses = compute_zero_masses(parent, self._compute_parent_natural(parent, values))
        probs = self._to_zero_probs(logit(fraction) + masses.nonzero, masses)
        return values | {ZERO_PROBS: jnp.fmax(probs, _MIN_INFLATION * fraction)}

    def _get_default_values(self, parent: BoundFamily) -> Values:
        if self._natural_names:
            coordinates = NaturalParameterization(parent)
            return self._from_parent_values(coordinates.to_values(coordinates.get_origin()))
        names, size = self.parent.estimable_names, parent.event_size
        return {name: parent.get_domain(name).get_example(size) for name in names}

    def _guess_shapes(self, average: Average, **fixed_params: Array) -> Values:
        """The parent's guess from the nonzero observations."""
        parent, is_zero_only = BoundFamily(self.parent, None, fixed_params), average(self._is_atom)
        nonzero_average = exclude_from_average(average, self.atom, 1.0)
        guesses = fixed_params | parent.guess_shape_values(nonzero_average)
        # Without its zeros, a count's guess can tell a boundary only if the rest are all 1.
        is_exact = not can_be_zero(self.parent) or nonzero_average(lambda y: 1.0 * (y != 1)) == 0
        for name in parent.free_shape_names:
            domain, guess = parent.get_domain(name), guesses[name]
            side = jnp.where(is_exact, 0.0, domain.get_boundary_side(guess))
            guess = domain.move_inside(guess, side, _SHAPE_DISTANCE)
            guesses[name] = jnp.where(is_zero_only == 1, domain.get_example(None), guess)
        return guesses

    def _is_atom(self, y: Array) -> Array:
        return 1.0 * (y == self.atom)

    def _list_alternatives(self) -> dict[str, Alternative]:
        parent, forms = self.parent, dict(self.parent.alternatives)
        if parent.natural_name and (to_natural := parent.to_natural) and parent.to_parameters:
            # The parent's η is only a part of this family's, so it becomes an alternative form.
            name, *others = parent.estimable_names
            if not others and get_argument_names(to_natural) == {name}:
                forms[parent.natural_name] = Alternative(
                    name,
                    Interval(-jnp.inf, jnp.inf, ndim=parent.parameters[name].ndim),
                    parent.to_parameters,
                    lambda value: call_with_keywords(to_natural, {name: value}),
                )
        return forms | {ZERO_LOGITS: Alternative(ZERO_PROBS, _REAL, jax.nn.sigmoid, logit)}

    def create_spec(self) -> FamilySpec:
        parent, search = self.parent, self.parent.search
        has_symmetry = bool(parent.symmetry.parameter_names)
        is_constrained = parent.domain or self._natural_names
        natural_domains = dict.fromkeys(self._natural_names, _REAL)
        hints = ("natural_name", "inner", "log_observation", "marginals")
        removed: dict[str, Tree] = dict.fromkeys((*hints, *DISTRIBUTION_HINTS))
        return dataclasses.replace(
            parent,
            name=self.prefix + parent.name,
            log_partition=self._compute_log_partition,
            sufficient_statistic=self._compute_statistic,
            log_base_measure=self._compute_log_base,
            support=_add_atom_to_source(parent.support, self.atom),
            parameters=parent.parameters | natural_domains | {ZERO_PROBS: _UNIT_INTERVAL},
            to_natural=self._to_natural,
            to_parameters=self._to_parameters,
            domain=self._is_in_domain if is_constrained else None,
            start=self._compute_start if parent.start else None,
            symmetry=AtomSymmetry(parent.symmetry, self.atom) if has_symmetry else Symmetry(),
            offset=None if parent.offset is None else self._compute_offset,
            alternatives=self._list_alternatives(),
            search=(search[0], self._guess_shapes, *search[2:])
            if search and parent.shape_guess
            else search,
            variant=self,
            **removed,
        )


class ZeroInflated(ZeroModified):
    """x is 0 with the probability `zero_probs`, and is otherwise drawn from the parent."""

    prefix, is_conditional = "ZeroInflated", False

    @override
    def compute_log_weights(self, shares: ZeroMasses, masses: ZeroMasses) -> tuple[Array, Array]:
        # Near q = 1 its complement has more digits than a sum does.
        complement = jnp.exp(shares.nonzero) * -jnp.expm1(masses.zero)
        near_one = jnp.log1p(-jnp.where(complement < 0.5, complement, 0.0))
        total = add_logs(shares.zero, shares.nonzero + masses.zero)
        return jnp.where(complement < 0.5, near_one, total), shares.nonzero

    @override
    def _compute_odds(self, log_ratio: Array, masses: ZeroMasses) -> Array:
        odds = jnp.exp(log_ratio) - jnp.exp(masses.zero)
        is_rounding = (odds < 0) & (odds > -_ODDS_TOLERANCE * jnp.exp(masses.zero))
        return odds - lax.stop_gradient(jnp.where(is_rounding, odds, 0.0))

    @override
    def _choose_parent_mean(self, parent: BoundFamily, mean: Tree, zero_fraction: Array) -> Tree:
        # Without any zeros the parent might have no estimate, or one on a boundary.
        argument, is_inside = find_zero_argument(parent)
        share = jnp.minimum(zero_fraction, _PARENT_ZERO_SHARE) * is_inside
        at_zero = parent.compute_statistic(argument)
        return jax.tree.map(lambda m, t: m + share * (t - m), mean, at_zero)


class Hurdle(ZeroModified):
    """x is 0 with the probability `zero_probs`, and is otherwise a nonzero draw from the parent."""

    prefix, is_conditional = "Hurdle", True

    @override
    def compute_log_weights(self, shares: ZeroMasses, masses: ZeroMasses) -> tuple[Array, Array]:
        return shares.zero, shares.nonzero - masses.nonzero

    @override
    def _compute_odds(self, log_ratio: Array, masses: ZeroMasses) -> Array:
        return jnp.exp(log_ratio - masses.nonzero)

    @override
    def _choose_parent_mean(self, parent: BoundFamily, mean: Tree, zero_fraction: Array) -> Tree:
        support = parent.support
        if self.parent.is_transformed or not (support.is_integer and parent.has_boundary_parameter):
            return mean
        # If every nonzero count is 1, the estimate is the limit in which the parent is always 0.
        at_zero, at_one = (parent.compute_statistic(jnp.array(k)) for k in (0.0, 1.0))
        errors = jax.tree.map(
            lambda m, t: (1 - zero_fraction) * jnp.abs(m - t) - 4 * EPSILON * jnp.abs(t),
            mean,
            at_one,
        )
        is_limit = is_true_for_all(lambda error: error <= 0, errors) & (support.low == 0)
        return select_tree(is_limit, at_zero, mean)

    @override
    def move_from_limit(self, parent: BoundFamily, values: Values) -> tuple[Values, Array | bool]:
        """At a rate of 0, for example, the nonzero counts are defined only as a limit."""
        domains = {n: d for n, d in parent.free_domains.items() if n in values and not d.ndim}
        domains = {name: domain for name, domain in domains.items() if domain.has_boundary}
        if not (domains and can_be_zero(self.parent)):
            return values, False
        frozen = lax.stop_gradient(values)
        eta = lax.stop_gradient(parent).to_exact_natural(frozen)
        is_limit = ~is_true_for_all(lambda entry: entry > -jnp.inf, eta)
        offsets = {}
        for name, domain in domains.items():
            side = domain.get_boundary_side(frozen[name]) * is_limit
            offset = domain.move_inside(frozen[name], side, _LIMIT_DISTANCE) - frozen[name]
            offsets[name] = jnp.where(jnp.isfinite(frozen[name]), offset, 0.0)
        is_moved = ~is_true_for_all(lambda offset: offset == 0, offsets)
        return values | {name: values[name] + offsets[name] for name in offsets}, is_moved


def split_probability(probs: Array) -> ZeroMasses:
    """The logs of `probs` and of its complement. An infinite one has a derivative of 0."""
    zero = jnp.log(jnp.where(probs == 0, 1.0, probs))
    nonzero = jnp.log1p(-jnp.where(probs == 1, 0.0, probs))
    return ZeroMasses(
        jnp.where(probs == 0, -jnp.inf, zero), jnp.where(probs == 1, -jnp.inf, nonzero)
    )


def modify_zeros(parent: FamilySpec, kind: type[ZeroModified]) -> FamilySpec:
    """The specification of this variant of `parent`, which is one object for all callers."""
    if (spec := parent.derived_specs.get(kind)) is None:
        spec = parent.derived_specs.setdefault(kind, kind(parent).create_spec())
    return spec


def find_modified_specs(name: str) -> list[FamilySpec]:
    """`find_specs`, and the families of this name that modifying the zeros of one would create."""
    kinds = [kind for kind in (ZeroInflated, Hurdle) if name.startswith(kind.prefix)]
    return find_specs(name) + [
        modify_zeros(parent, kind)
        for kind in kinds
        for parent in find_specs(name.removeprefix(kind.prefix))
        if not parent.static_support.ndim
    ]
