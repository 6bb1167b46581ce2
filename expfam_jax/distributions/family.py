"""The public `Family`: defining one, and creating its distributions."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import Float64Value, jit_in_float64
from ..backend.trees import Tree, fill_nan_unless
from ..core.bound_family import BoundFamily
from ..core.curved import is_curved, keep_if_expectation_matches
from ..core.inspection import get_series_chunk_size
from ..core.normalizer import check_support
from ..core.parameterization import compute_free_parameters, embed_expectation, restrict_natural
from ..core.spec import ETA, Alternative, FamilySpec, Function, Search, SupportSource
from ..core.variants import BOUNDS, ZERO_LOGITS, ZERO_PROBS, Transformed
from ..core.zero_modified import Hurdle, ZeroInflated, ZeroModified, modify_zeros
from ..derived.observation_terms import evaluate_observation_term
from ..domains.kronecker import merge_sizes
from ..domains.supports import Circle, Interval, Support
from ..domains.symmetries import Standardization, Symmetry, Values
from ..inputs.conversion import (
    DataLike,
    as_observations,
    as_parameter,
    as_values,
    convert_to_shapes,
    list_implied_sizes,
    read_dimension,
)
from ..inputs.labels import AxisLabels, align_value
from ..inputs.messages import describe_index
from ..inputs.relabelling import align_named_parameters, align_natural_parameters
from ..inputs.validation import (
    check_bijector,
    check_bounds,
    check_broadcast,
    check_implied_size,
    check_joint_parameters,
    check_natural_parameters,
    check_parameters,
    require_event_size,
)
from ..solver.likelihood import MeanStatistics, SummaryLikelihood
from ..solver.search import SolverOptions
from ..solver.solve import solve_likelihood
from ..solver.status import Status, read_failures, warn_about_failures
from .distribution import Distribution
from .rounding import (
    HostValues,
    check_boundary_rounding,
    check_distribution_rounding,
    check_location_rounding,
    select_inexact,
)

_REAL = Interval(-np.inf, np.inf)


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Family:
    """An exponential family: p(x | η) = h(x) exp(⟨η, T(x)⟩ − A(η)).

    Write the functions for one observation and one η. T(x) is a scalar, an array or a tuple of
    them, and η has the same structure. Call the family to create a distribution, or pass it to
    `fit`. The keyword-only arguments are optional hints, which docs/families.md describes in full.

    >>> import jax.numpy as jnp, expfam_jax as ef
    >>> Rayleigh = ef.Family(
    ...     log_partition=lambda eta: -jnp.log(-2 * eta),
    ...     sufficient_statistic=lambda x: x**2,
    ...     log_base_measure=jnp.log,
    ...     support=ef.support.positive,
    ... )
    >>> round(float(ef.fit(Rayleigh, [1.0, 2.0, 1.0]).params["eta"]), 6)
    -0.5

    Args:
        log_partition: A(η), a scalar. By default it is a sum or an integral over the support.
        sufficient_statistic: T(x), which is required.
        log_base_measure: log h(x), a scalar. By default it is zero.
        support: a set from `ef.support`, or a function from constants to one.
        name: the name in printed results and error messages.
        parameters: each named parameter's set, in positional order. By default the only parameter
            is `eta`.
        to_natural: a function from the named parameters, taken by name, to η.
        to_parameters: a function from η to the named parameters other than the constants, as one
            value or a tuple.
        constants: the names of the parameters that η does not determine, such as `total_count`.
            Each of the family's functions may take them by name.
        natural_name: a keyword under which η itself may be passed, such as "logits".
        dimension: a name for the vector length, which then acts as a constant.
        domain: a function that says whether η is valid, where a finite A does not imply that.
        start: a function from the mean of T to an initial estimate of the named parameters.
        symmetry: a symmetry from `ef.symmetry`, which standardises the family's computations.
        offset: a tree c, structured like η, such that h(x) includes the factor exp⟨c, T(x)⟩; or a
            function from constants to one.
        inner: a function from η and x to ⟨η, T(x)⟩, where that is cheaper than forming T(x).
        hessian: the structure of ∇²A: "diagonal_plus_rank_one", "entrywise" or "isotropic".
        sampler: a function from a key, a shape and the parameters to draws.
        statistic_sampler: like `sampler`, but it returns x and T(x), where T keeps its digits even
            if x underflows. `sample_and_log_prob` uses it, and it is the default `sampler`.
        alternatives: other forms of the parameters, as
            `{name: (parameter, set, to_parameter, from_parameter)}`.
        defaults: values for the parameters that are not passed. For a constant, a function of one
            observation reads it from a fit's data.
        search: `(name, rule)` for a constant that `fit` estimates unless it is given. The rule is
            "median", "minimum", or a function that gives an initial estimate. For several
            constants, `name` is a tuple and the function returns one. An optional third entry
            gives a grid of further starts; see docs/families.md.
        source: a function from the parameters to a distribution that x has, or to
            `(distribution, forward, inverse)` if x is a function of its variable.
        tails: a function from x and the parameters to log P(X ≤ x) and log P(X > x).
        quantile: a function from P(X ≤ x), P(X > x) and the parameters to x.
        log_observation: log x as a linear function of T.
        marginals: a function from the parameters to the distribution of each entry of x.
        moments: a function from the parameters to the mean, variance and covariance of x.
        link: the default link of a regression, where that is not η.
    """

    _bound: BoundFamily  # The form that the engine takes.
    # The labels of fixed parameters that were given as series or frames. They are not part of the
    # pytree, so that new labels never cause a recompilation.
    _axis_labels: AxisLabels | None = dataclasses.field(metadata={"static": True})

    def __init__(
        self,
        log_partition: Function | None = None,
        sufficient_statistic: Function | None = None,
        log_base_measure: Function | None = None,
        support: SupportSource = _REAL,
        *,
        name: str = "Family",
        parameters: dict[str, Support] | None = None,
        to_natural: Function | None = None,
        to_parameters: Function | None = None,
        constants: Sequence[str] = (),
        natural_name: str | None = None,
        dimension: str | None = None,
        domain: Function | None = None,
        start: Function | None = None,
        symmetry: Symmetry | None = None,
        offset: Tree = None,
        inner: Function | None = None,
        hessian: str | None = None,
        sampler: Function | None = None,
        statistic_sampler: Function | None = None,
        alternatives: Mapping[str, tuple[object, ...]] | None = None,
        defaults: dict[str, object] | None = None,
        search: Search | None = None,
        source: Function | None = None,
        tails: Function | None = None,
        quantile: Function | None = None,
        log_observation: Function | None = None,
        marginals: Function | None = None,
        moments: Function | None = None,
        link: object = None,
    ) -> None:
        if sampler is None and statistic_sampler is not None:
            sampler = _drop_statistic(statistic_sampler)
        spec = FamilySpec.from_arguments(locals())
        bound = BoundFamily(spec, spec.static_support.event_size, {})
        vars(self).update(_bound=bound, _axis_labels=None)

    @property
    def spec(self) -> FamilySpec:
        """The arguments with which the family was defined."""
        return self._bound.spec

    @property
    def fixed_params(self) -> Values:
        """The parameters that `given` has fixed."""
        return self._bound.fixed_params

    @property
    def free_names(self) -> tuple[str, ...]:
        """The names of the parameters that a fit estimates."""
        return self._bound.free_names

    @property
    def event_size(self) -> int | None:
        """The length of every vector and matrix axis, or None until data or parameters set it."""
        return self._bound.event_size

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Family)
            and (self.spec, self.event_size, self.fixed_params.keys())
            == (other.spec, other.event_size, other.fixed_params.keys())
            and all(
                a is b or np.array_equal(a, b)
                for a, b in zip(*map(jax.tree.leaves, (self, other)), strict=True)
            )
        )

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return repr(self._bound)

    def __call__(self, *args: object, **kwargs: object) -> Distribution:
        """Create the distribution with these parameters.

        Args:
            *args: the parameters that are not fixed, in the family's order. Each has the shape of
                its set, after any batch axes. The batch axes broadcast against each other.
            **kwargs: parameters by name, in their usual form or an alternative one; or the
                family's `dimension`.

        Returns:
            A distribution, whose `batch_shape` is that of the broadcast parameters.
        """
        spec = self.spec
        if spec.dimension in kwargs:
            return self.given(**{spec.dimension: kwargs.pop(spec.dimension)})(*args, **kwargs)
        arguments, constants = _bind_arguments(self, args, kwargs)
        family = self.given(**constants) if constants else self
        if arguments.keys() == {spec.natural_name}:
            return family.from_natural(*arguments.values())
        family = family._require_constants(fitting=True)
        family, values, host_values = _read_parameters(family, arguments)
        require_event_size(spec, family.event_size is not None)
        result = Distribution(family, values)
        check_broadcast(result, get_event_ndims(result), f"{spec.name}'s parameters")
        check_bijector(family._bound)
        check_distribution_rounding(result._bound, host_values)
        if spec.domain is not None or spec.has_numerical_log_partition:
            check_joint_parameters(result._bound)
        return result._with_labels(family._axis_labels)

    def given(self, **known: object) -> Family:
        """Fix some parameters, so that a fit does not estimate them.

        >>> import expfam_jax as ef
        >>> round(float(ef.fit(ef.Binomial.given(total_count=10), [2, 3]).params["probs"]), 6)
        0.25

        Args:
            **known: parameters, or the family's `dimension`, by name. Leading axes broadcast
                against the batch of fits or distributions.

        Returns:
            The family of the remaining parameters.
        """
        spec, family = self.spec, self
        if spec.dimension in known:
            dimension: Any = known.pop(spec.dimension)
            size = read_dimension(dimension, spec.dimension)
            family = self._with_event_size(size, spec.dimension)
        if unknown := known.keys() - spec.domains.keys():
            names = ", ".join(filter(None, [*spec.parameters, spec.dimension]))
            raise TypeError(
                f"{spec.name} has no parameter {min(unknown)!r} to fix. It has: {names or 'none'}."
            )
        family, values, host_values = _read_parameters(family, known)
        check_location_rounding(family._bound, host_values)
        for name in values.keys() & spec.alternatives.keys():
            form = spec.alternatives[name]
            values[form.replaces] = _to_usual_form(values.pop(name), form=form)
        family = family._replace(fixed_params=family.fixed_params | values)
        check_broadcast(family, get_event_ndims(family), f"{spec.name}'s known parameters")
        return family

    def transformed(
        self,
        forward: Function,
        inverse: Function,
        *,
        support: SupportSource | None = None,
        log_jacobian: Function | None = None,
        name: str | None = None,
        constants: dict[str, Support] | None = None,
        defaults: dict[str, object] | None = None,
        search: Search | None = None,
    ) -> Family:
        """Create the family of `forward(y)`, where y is of this family.

        >>> import jax.numpy as jnp, expfam_jax as ef
        >>> Trials = ef.Geometric.transformed(lambda y: y + 1, lambda x: x - 1)
        >>> round(float(ef.fit(Trials, [1, 3, 8]).params["probs"]), 6)
        0.25

        Args:
            forward: a one-to-one JAX function of one observation, which keeps its shape.
            inverse: the inverse of `forward`.
            support: the set of the new observations. For a scalar it is found from `forward`.
            log_jacobian: log |det ∂forward/∂y|, as a function of y. By default it is computed by
                automatic differentiation.
            name: the name in printed results and error messages.
            constants: new parameters and their sets, which these functions may take by name.
                They come first in positional order.
            defaults: values for the parameters that are not passed, as for `Family`.
            search: `(name, rule)` for a constant that `fit` estimates, as for `Family`.

        Returns:
            A family with the same η and parameters, after any new constants.
        """
        base, constants, base_support = self.spec, constants or {}, self.spec.static_support
        if not (callable(forward) and callable(inverse)):
            raise TypeError("transformed takes two functions: the map, and its inverse.")
        if base_support.is_complex or (search and base.search) or constants.keys() & base.domains:
            raise ValueError(
                "transformed needs real observations and new names for its constants, and takes "
                "`search` only if this family has none."
            )
        if base_support.has_atom:
            raise ValueError(
                f"{base.name} has a point mass at 0, which a map cannot move. Transform a "
                "continuous family first, and then call zero_inflated()."
            )
        has_dependent_entries = base_support.ndim and not isinstance(base_support, Interval)
        if has_dependent_entries and not (log_jacobian or base_support.is_discrete):
            raise ValueError(f"A map of {base_support.description} needs its log_jacobian.")
        spec = dataclasses.replace(
            base,
            name=name or f"Transformed{base.name}",
            parameters=constants | base.parameters,
            constants=(*constants, *base.constants),
            defaults=base.defaults | (defaults or {}),
            search=search or base.search,
            variant=Transformed(base, forward, inverse, log_jacobian, support),
        )
        return self._replace(spec=spec)

    def truncated(self, low: DataLike | None = -np.inf, high: DataLike | None = np.inf) -> Family:
        """Create the family of a scalar x, conditional on low ≤ x ≤ high.

        >>> import expfam_jax as ef
        >>> round(float(ef.Normal.truncated(low=0.0)(0.0, 1.0).mean()), 5)
        0.79788

        Args:
            low: the lower bound, which is included, or None. An array is a batch of bounds.
            high: the upper bound, in the same form.

        Returns:
            A family with the same parameters.
        """
        spec, was_truncated = self.spec, self.spec.variant.parent_spec is not None
        spec.require_exponential_family()
        if spec.static_support.ndim:
            raise ValueError(
                f"Only a family of real scalars can be truncated, and {spec.name}'s x lies "
                f"in {spec.static_support.description}."
            )
        if spec.variant.zero_modifier:
            raise ValueError(
                f"{spec.name} cannot be truncated. Call truncated() first, and then "
                "zero_inflated() or hurdle()."
            )
        if not was_truncated and spec.domains.keys() & set(BOUNDS):
            raise ValueError(
                f"{spec.name} already has a `low` or a `high`. If it was truncated before "
                "it was transformed, truncate it only once."
            )
        family = (self if was_truncated else self._replace(spec=spec.truncation)).given(
            low=-np.inf if low is None else low, high=np.inf if high is None else high
        )
        if was_truncated:
            old, new = self.fixed_params, family.fixed_params
            family = family.given(
                low=jnp.maximum(old["low"], new["low"]), high=jnp.minimum(old["high"], new["high"])
            )
        check_bounds(family._bound)
        return family

    def zero_inflated(self) -> Family:
        """Create the family of a scalar that is either 0 or a draw from this family.

        x is 0 with the probability `zero_probs`. A draw may be 0 too, so P(x = 0) is at least that.
        For a continuous family this is the same as `hurdle`.

        >>> import expfam_jax as ef
        >>> round(float(ef.Poisson.zero_inflated()(rate=4.0, zero_probs=0.25).mean()), 6)
        3.0

        Returns:
            A family with the same parameters, followed by the scalar `zero_probs` in [0, 1], which
            may be passed as `zero_logits`. An unnamed η becomes the parameter `eta`, or `eta_0`,
            `eta_1` and so on if it has several entries.
        """
        return self._modify_zeros(ZeroInflated)

    def hurdle(self) -> Family:
        """Create the family of a scalar that is either 0 or a nonzero draw from this family.

        P(x = 0) is `zero_probs`, which may be smaller than it is in this family.

        >>> import expfam_jax as ef
        >>> round(float(ef.fit(ef.Gamma.hurdle(), [0.0, 1.5, 0.4, 3.0]).params["zero_probs"]), 6)
        0.25

        Returns:
            A family with the parameters that `zero_inflated` describes.
        """
        return self._modify_zeros(Hurdle)

    def _modify_zeros(self, kind: type[ZeroModified]) -> Family:
        spec, support = self.spec, self.spec.static_support
        if support.ndim or isinstance(support, Circle):
            raise ValueError(
                f"Only a family of real scalars can have extra zeros, and {spec.name}'s x lies in "
                f"{support.description}."
            )
        if names := spec.domains.keys() & {ZERO_PROBS, ZERO_LOGITS}:
            raise ValueError(f"{spec.name} already has the parameter {max(names)}.")
        check_bijector(self._bound)
        return self._replace(spec=modify_zeros(spec, kind))

    def from_natural(self, eta: Tree) -> Distribution:
        """Create the distribution with this natural parameter.

        Args:
            eta: η, structured like T(x). Leading axes are a batch.

        Returns:
            A distribution with those batch axes.
        """
        family, eta = self._read_natural(eta, "eta")
        check_bijector(family._bound)
        if (name := family.spec.natural_name) and not family._bound.is_restricted:
            result = Distribution(family, {name: eta})
        else:
            result = Distribution(family, _compute_batch_parameters(family._bound, eta))
        check_natural_parameters(result._bound)
        return result._with_labels(family._axis_labels)

    def from_expectation(self, mean: Tree) -> Distribution:
        """Create the distribution with this expectation of T.

        >>> import expfam_jax as ef
        >>> round(float(ef.Normal.from_expectation((1.0, 5.0)).scale), 6)
        2.0

        Args:
            mean: E[T(x)], structured like T(x). Leading axes are a batch.

        Returns:
            A distribution with those batch axes. Its parameters are NaN where there is none.
        """
        family, mean = self._read_natural(mean, "The expectation")
        values, status = _match_expectations(family._bound, mean)
        if invalid := (failures := read_failures(status)).get(Status.INVALID_DATA):
            raise ValueError(f"The expectation is not finite{describe_index(invalid.first_index)}.")
        warn_about_failures(failures)
        return Distribution(family, values, family._axis_labels)

    def sufficient_statistic(self, x: DataLike) -> Tree:
        """Compute T(x), for which log p(x) = ⟨η, T(x)⟩ − A(η) + log h(x).

        η and A are a distribution's `natural()` and `log_partition()`.

        >>> import expfam_jax as ef
        >>> [t.tolist() for t in ef.Normal.sufficient_statistic([2.0, 3.0])]
        [[2.0, 3.0], [4.0, 9.0]]

        Args:
            x: observations, whose leading axes broadcast against the fixed parameters.

        Returns:
            Arrays that are structured like `natural()`, after the broadcast axes. Outside the
            support they are the value of T's formula, or NaN.
        """
        return evaluate_observation_term(*self._read_observations(x), is_statistic=True)

    def log_base_measure(self, x: DataLike) -> Array:
        """Compute log h(x), the terms of the log-density in x that the free η does not multiply.

        >>> import expfam_jax as ef
        >>> round(float(ef.Poisson.log_base_measure(3)), 5)
        -1.79176

        Args:
            x: observations, whose leading axes broadcast against the fixed parameters.

        Returns:
            An array of the broadcast shape, which is −inf outside the support.
        """
        return evaluate_observation_term(*self._read_observations(x), is_statistic=False)

    def _read_observations(self, x: DataLike) -> tuple[BoundFamily, Array]:
        """Convert `x`, and fix the size and the constants that T and h need."""
        spec, support = self.spec, self.spec.static_support
        spec.require_exponential_family()
        ndim = len(support.get_public_shape(1))
        points = as_observations(spec, align_value(x, ndim, self._axis_labels, "x"), "x")
        family = self._with_shape(support, np.shape(points), "x")
        if spec.dimension and family.event_size is None:
            raise ValueError(
                f"{spec.dimension} must be known: use {spec.name}.given({spec.dimension}=...)."
            )
        defaults = {n: spec.defaults[n] for n in spec.constants if n in spec.defaults}
        defaults = {n: value for n, value in defaults.items() if n not in family.fixed_params}
        family = family.given(**{n: value for n, value in defaults.items() if not callable(value)})
        inferred = {
            name: _infer_row_constants(points, function=function, event_ndim=support.ndim)
            for name, function in defaults.items()
            if callable(function)
        }
        family = family._replace(fixed_params=family.fixed_params | inferred)._require_constants()
        check_bijector(family._bound)
        return family._bound, points

    def _replace(self, **fields: Tree) -> Family:
        return wrap_family(dataclasses.replace(self._bound, **fields), self._axis_labels)

    def _with_labels(self, labels: AxisLabels | None) -> Family:
        return self if labels is self._axis_labels else wrap_family(self._bound, labels)

    def _with_event_size(self, size: int, source: str) -> Family:
        """Set the length of the vectors and matrices. An error names `source` as its origin."""
        if size < 1 or (merged := merge_sizes(self.event_size, size)) is None:
            raise ValueError(
                f"{source} has dimension {size}, but {self!r} needs "
                f"{self.event_size or 'at least 1'}."
            )
        if self.spec.log_partition is None:
            check_support(self.spec.static_support.with_event_size(merged))
        return self if merged == self.event_size else self._replace(event_size=merged)

    def _with_shape(self, support: Support, shape: Shape, source: str) -> Family:
        """Set the size that a batch of values of `support` implies, if it has this shape."""
        if len(shape) < support.ndim:
            expected = "a vector" if support.ndim == 1 else "a matrix"
            raise ValueError(f"{source} must be {expected}, but has shape {shape}.")
        event_shape = shape[len(shape) - support.ndim :]
        size = support.infer_event_size(event_shape)
        family = self if size is None else self._with_event_size(size, source)
        if event_shape != support.get_shape(family.event_size):
            expected_shape = support.get_public_shape(family.event_size)
            raise ValueError(f"{source} must end in axes {expected_shape}, but has shape {shape}.")
        return family

    def _require_constants(self, fitting: bool = False) -> Family:
        """Fix each constant at its default, or raise. A fit may leave shape parameters free."""
        spec, family = self.spec, self
        for name in spec.constants:
            if name in self.fixed_params or (fitting and name in spec.shape_parameters):
                continue
            if name not in spec.defaults or callable(spec.defaults[name]):
                raise ValueError(f"{name} must be known: use {spec.name}.given({name}=...).")
            family = family.given(**{name: spec.defaults[name]})
        return family

    def _read_natural(self, tree: Tree, name: str) -> tuple[Family, Tree]:
        """Convert `tree` to arrays structured like T, and set the size that they imply."""
        self.spec.require_exponential_family()
        if not self.spec.estimable_names:
            raise TypeError(f"{self.spec.name} has a fixed η, so pass its named parameters.")
        family, spec = self._require_constants(), self.spec
        supports = (spec.static_support, *spec.parameters.values())
        has_size = any(support.get_shape(2) != support.get_shape(3) for support in supports)
        for size in (
            list_implied_sizes(tree, spec.static_support)
            if has_size and family.event_size is None
            else [family.event_size]
        ):
            sized_family = family._replace(event_size=size)
            shapes = get_free_natural_shapes(sized_family._bound)
            aligned, labels = align_natural_parameters(spec, shapes, tree, self._axis_labels)
            if (arrays := convert_to_shapes(shapes, aligned, name)) is not None:
                if family.event_size is None:
                    check_implied_size(sized_family._bound)
                check_broadcast(
                    (family, arrays), get_natural_event_ndims(sized_family._bound), name
                )
                return sized_family._with_labels(labels), arrays
        expected = str(jax.tree.map(lambda leaf: f"<array {leaf.shape}>", shapes)).replace("'", "")
        raise ValueError(f"{name} must be structured like T(x), after any batch axes: {expected}.")


def _drop_statistic(statistic_sampler: Function) -> Function:
    """Create a `sampler` hint, whose signature names the same parameters."""

    @functools.wraps(statistic_sampler)
    def sample_points(*args: Tree, **parameters: Tree) -> Array:
        return statistic_sampler(*args, **parameters)[0]

    return sample_points


def wrap_family(bound: BoundFamily, labels: AxisLabels | None = None) -> Family:
    """Create the public form of `bound`, with no validation."""
    family = object.__new__(Family)
    vars(family).update(_bound=bound, _axis_labels=labels)
    return family


jax.tree_util.register_pytree_with_keys(
    Family,
    lambda family: (
        [(jax.tree_util.GetAttrKey("fixed_params"), family.fixed_params)],
        (family.spec, family.event_size),
    ),
    lambda static, children: wrap_family(BoundFamily(*static, *children)),
    lambda family: ((family.fixed_params,), (family.spec, family.event_size)),
)


def _bind_arguments(
    family: Family, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[dict[str, object], dict[str, object]]:
    """Name a call's arguments and add the defaults. Return the free ones, and the constants."""
    spec, free_names = family.spec, family.free_names
    names = [
        name
        for name in dict.fromkeys((*spec.parameters, ETA))
        if (name in spec.constants or name in free_names) and name not in family.fixed_params
    ]
    usual_names = {name: form.replaces for name, form in spec.alternatives.items()}
    positional = {form.replaces: n for n, form in spec.alternatives.items() if form.positional}
    passed = dict(zip((positional.get(name, name) for name in names), args, strict=False))
    if len(args) > len(names) or passed.keys() & kwargs.keys():
        note = (
            " (all of η, as one tuple or array)"
            if ETA in names and not spec.has_named_parameters
            else ""
        )
        raise TypeError(f"{family!r} takes {', '.join(names)}{note}, but got too many arguments.")
    passed |= kwargs
    arguments = {n: v for n, v in spec.defaults.items() if n in names and not callable(v)} | passed
    has_natural = spec.natural_name in arguments
    fixed_names = [name for name in spec.constants if has_natural or name not in free_names]
    constants = {name: arguments.pop(name) for name in fixed_names if name in arguments}
    is_complete = sorted(usual_names.get(name, name) for name in arguments) == sorted(free_names)
    if not (is_complete or arguments.keys() == {spec.natural_name}):
        advice = " To leave out a default, use keywords." if spec.defaults and args else ""
        others = ", ".join(filter(None, [spec.natural_name, *usual_names]))
        raise TypeError(
            f"{family!r} takes {', '.join(names)}{f' (or {others})' if others else ''}, "
            f"but got {', '.join(passed) or 'none'}.{advice}"
        )
    return arguments, constants


def _read_parameters(
    family: Family, arguments: dict[str, object]
) -> tuple[Family, Values, HostValues]:
    """Return the family at the arguments' size, their arrays, and the originals of any rounded."""
    arguments, labels = align_named_parameters(family.spec, arguments, family._axis_labels)
    family, values = family._with_labels(labels), {}
    for name, argument in arguments.items():
        domain = family.spec.domains[name]
        arguments[name] = argument if type(argument) is int else as_values(domain, argument, name)
        values[name] = as_parameter(arguments[name], name, domain.is_integer)
        family = family._with_shape(domain, values[name].shape, name)
    check_boundary_rounding(family._bound, host_values := select_inexact(arguments))
    check_parameters(family._bound, values)
    return family, values, host_values


def get_free_natural_shapes(family: BoundFamily) -> Tree:
    """Return the structure of the components of η that no fixed parameter determines."""
    return restrict_natural(family, family.get_natural_shapes())


def get_natural_event_ndims(family: BoundFamily) -> list[int]:
    """Return the event dimensions of the leaves of a family, followed by those of its η."""
    shapes = jax.tree.leaves(get_free_natural_shapes(family))
    return get_event_ndims(family) + [shape.ndim for shape in shapes]


@jit_in_float64
def _to_usual_form(value: Array, *, form: Alternative) -> Array:
    return broadcast_map(form.to_usual, (value,), [form.domain.ndim])


@jit_in_float64
def _infer_row_constants(x: Array, *, function: Function, event_ndim: int) -> Float64Value:
    return Float64Value(broadcast_map(function, (x.astype(float),), [event_ndim]))


@jit_in_float64
def _compute_batch_parameters(family: BoundFamily, eta: Tree) -> Values:
    return broadcast_map(compute_free_parameters, (family, eta), get_natural_event_ndims(family))


def match_expectation(family: BoundFamily, mean: Tree) -> tuple[Values, Array]:
    """Solve for the parameters of the distribution with this expectation, and add a status."""
    summary = MeanStatistics(
        jnp.ones(()), embed_expectation(family, mean), jnp.zeros(()), Standardization()
    )
    result = solve_likelihood(family, SummaryLikelihood(summary), None, options=SolverOptions())
    values = fill_nan_unless(result.is_usable, result.compute_params())
    if family.is_restricted or not is_curved(family):
        return values, result.status
    # The solver finds the nearest point of the curve, whatever its expectation.
    values = keep_if_expectation_matches(family, values, mean)
    is_off_curve = result.is_usable & ~family.is_in_range(values)
    return values, jnp.where(is_off_curve, Status.NO_MLE, result.status)


@jit_in_float64
def _match_expectations(family: BoundFamily, mean: Tree) -> tuple[Values, Array]:
    return map_in_chunks(
        match_expectation,
        (family, mean),
        get_natural_event_ndims(family),
        get_series_chunk_size(family),
    )
