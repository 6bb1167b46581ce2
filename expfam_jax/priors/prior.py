"""Every form of prior that users pass, converted to one pytree with a log-density."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_batch, broadcast_map
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.precision import FLOAT64, jit_in_float64
from ..backend.traced_functions import Program, trace_in_float64
from ..backend.trees import Tree, is_traced, pytree, static_field, sum_terms
from ..core.bound_distribution import BoundDistribution, is_valid
from ..core.bound_family import BoundFamily
from ..core.spec import ETA, RANK_ONE, call_with_keywords
from ..derived.density import SumWithMagnitude, compute_log_prob, compute_log_prob_terms
from ..derived.geometry import compute_log_jeffreys
from ..distributions.distribution import Distribution, decode_parameters
from ..distributions.family import Family
from ..domains.supports import Interval
from ..domains.symmetries import Values
from ..families.laplace import Laplace
from ..solver.likelihood import MeanStatistics
from .conjugate import ConjugatePrior, NaturalPrior
from .conjugate_pairs import (
    choose_origin,
    compute_update,
    find_entry_family,
    find_entry_pair,
    find_pair,
    get_pair,
    split_entries,
)
from .convexity import is_log_concave, is_posterior_unimodal


def jeffreys_prior(family: Family) -> Callable[[Mapping[str, Tree]], Array]:
    """Jeffreys' prior, which is proportional to √det of the Fisher information.

    >>> import expfam_jax as ef
    >>> fit = ef.fit(ef.Poisson, [3, 1], prior=ef.jeffreys_prior(ef.Poisson))
    >>> round(float(fit.params["rate"]), 5)
    1.75

    Args:
        family: an exponential family, with any shape parameter fixed by `given`.

    Returns:
        A function from a dict of parameters to the unnormalized log-density, with their batch
        shape. Pass it to `fit`, or to `posterior` with `method="laplace"`.
    """
    if not isinstance(family, Family) or family._bound.needs_rows:
        raise TypeError(
            "jeffreys_prior takes an exponential family, such as ef.Gamma or "
            f"ef.Weibull.given(concentration=2.0), not {family!r}."
        )

    def compute_log_density(params: Mapping[str, Tree]) -> Array:
        names = (*family.spec.constants, *family.fixed_params)
        fixed_params = {n: params[n] for n in names if n in params and n not in family.free_names}
        dist = family.given(**fixed_params)(**{name: params[name] for name in family.free_names})
        return _compute_log_jeffreys(dist._bound)

    return compute_log_density


@jit_in_float64
def _compute_log_jeffreys(dist: BoundDistribution) -> Array:
    return broadcast_map(compute_log_jeffreys, (dist,), get_event_ndims(dist))


@pytree
class ConjugatePairPrior:
    """The prior of a conjugate pair, as a density over all the free parameters."""

    dist: Distribution

    def check_family(self, family: BoundFamily) -> None:
        check_joint_prior(family, self.dist)

    def is_valid(self) -> Array:
        return is_valid(self.dist._bound)

    def compute_start(self, family: BoundFamily, summary: MeanStatistics) -> Values | None:
        if (pair := get_pair(family, self.dist)).start is None:
            return None
        origin = choose_origin(family, summary, self.dist._bound)
        values, _ = compute_update(family, summary, self.dist._bound, origin)
        return dict(zip(pair.free_names, call_with_keywords(pair.start, values), strict=True))

    def compute_terms(self, family: BoundFamily, values: Values) -> SumWithMagnitude:
        theta, log_jacobian = get_pair(family, self.dist).from_parameters(values)
        value, magnitude = compute_log_prob_terms(self.dist._bound, theta)
        return SumWithMagnitude(value + log_jacobian, magnitude)


def get_entry_ndims(tree: Tree, context: object = None) -> list[int]:
    """The event ndims of `tree`, with its last batch axis counted as an event axis."""
    return [ndim + 1 for ndim in get_event_ndims(tree, context)]


@pytree
class EntrywisePairPrior(ConjugatePairPrior):
    """A pair's prior for each entry of a diagonal Gaussian, along the last batch axis of `dist`."""

    dist: Annotated[Distribution, EventNdim(lambda prior, _: get_entry_ndims(prior.dist))]

    def _map_pairs(self, function: Callable[..., Tree], family: BoundFamily, tree: Tree) -> Tree:
        """Call a method of `ConjugatePairPrior` for each entry, along the axis of `tree`."""
        args = ConjugatePairPrior(self.dist), find_entry_family(family)
        ndims = get_event_ndims(args) + [0] * len(jax.tree.leaves(tree))
        return broadcast_map(function, (*args, tree), ndims)

    @override
    def check_family(self, family: BoundFamily) -> None:
        check_entry_count(family, self.dist)

    @override
    def is_valid(self) -> Array:
        return _map_entries(is_valid, self.dist._bound).all()

    @override
    def compute_start(self, family: BoundFamily, summary: MeanStatistics) -> Values | None:
        return self._map_pairs(ConjugatePairPrior.compute_start, family, split_entries(summary))

    @override
    def compute_terms(self, family: BoundFamily, values: Values) -> SumWithMagnitude:
        free_values = {name: values[name] for name in family.free_names}
        terms = self._map_pairs(ConjugatePairPrior.compute_terms, family, free_values)
        return jax.tree.map(jnp.sum, terms)


def check_entry_count(family: BoundFamily, prior: Distribution) -> None:
    """Raise unless the last batch axis of `prior` broadcasts to the entries of `family`."""
    if prior.batch_shape[-1:] not in ((), (1,), family.event_shape):
        raise ValueError(
            f"The prior has batch shape {prior.batch_shape}, but its last axis runs along the "
            f"{family.event_size} entries of {family!r}. For a batch of priors that the entries "
            "share, add a last axis of length 1."
        )


def _get_factor_ndims(prior: Prior, _: object) -> list[int]:
    factors, entry_ndims = prior.factors, prior.entry_ndims
    return [ndim + extra for name, extra in entry_ndims for ndim in get_event_ndims(factors[name])]


@pytree
class Prior:
    """A sum of log-densities: `factors` over single parameters, a traced function and a `joint`."""

    factors: Annotated[dict[str, BoundDistribution], EventNdim(_get_factor_ndims)]
    # The arrays that `program` reads.
    captured: Annotated[list[Array], EventNdim(lambda p, _: [*p.program.ndims] if p.program else 0)]
    program: Program | None = static_field()
    joint: ConjugatePairPrior | NaturalPrior | None = None
    # For a parameter whose prior is a mixture, each component's center, along a first axis.
    mode_guesses: Annotated[Values, EventNdim(lambda p, _: dict(p.guess_ndims))] = (
        dataclasses.field(default_factory=dict)
    )
    guess_ndims: tuple[tuple[str, int], ...] = static_field(default=())
    # For each factor, how many of its batch axes run along the entries of its parameter.
    entry_ndims: tuple[tuple[str, int], ...] = static_field(default=())
    # The parameters whose Laplace priors have each breakpoint on one of the solver's coordinates.
    l1_names: tuple[str, ...] = static_field(default=())
    uses_natural: bool = static_field(default=False)

    @property
    def _is_separable(self) -> bool:
        return self.program is None and self.joint is None

    @property
    def preserves_rank_one_hessian(self) -> bool:
        """Whether a diagonal-plus-rank-one Hessian keeps that structure under this prior."""
        factors = [factor for factor in self.factors.values() if factor.event_shape]
        return self._is_separable and all(f.family.spec.hessian == RANK_ONE for f in factors)

    @property
    def is_conjugate_pair(self) -> bool:
        """Whether this is the prior of a conjugate pair, whose posterior is unimodal."""
        return isinstance(self.joint, ConjugatePairPrior)

    @property
    def is_log_concave(self) -> bool:
        """Whether the log-density is known to be concave in the named parameters."""
        return self._is_separable and all(map(is_log_concave, self.factors.values()))

    @property
    def has_smooth_part(self) -> bool:
        """Whether there is any term but the Laplace priors of `l1_names`."""
        return not self._is_separable or self.factors.keys() != set(self.l1_names)

    def uses_parameter(self, name: str) -> bool:
        return not self._is_separable or name in self.factors

    def can_add_mode(self, family: BoundFamily) -> bool:
        """Whether the posterior may have a mode near this prior's, besides one near the data."""
        flags = (is_posterior_unimodal(family, *item) for item in self.factors.items())
        return self.program is not None or not all(flags)

    def get_l1_terms(self) -> dict[str, tuple[Array, Array]]:
        """For each of `l1_names`, the breakpoint, and the magnitude of the slope on either side."""
        factors = {name: self.factors[name] for name in self.l1_names}
        params = {name: dist.family.fixed_params | dist.values for name, dist in factors.items()}
        return {name: (values["loc"], 1 / values["scale"]) for name, values in params.items()}

    def get_example_values(self, like: Values) -> Values:
        """For each parameter in `like` that has a factor, a value in the factor's support."""

        def get_example(factor: BoundDistribution, shape: Shape) -> Array:
            example = _map_entries(lambda dist: dist.bound_family.get_example(), factor)
            return jnp.broadcast_to(example, shape)

        return {n: get_example(f, like[n].shape) for n, f in self.factors.items() if n in like}

    def compute_start(self, family: BoundFamily, summary: MeanStatistics) -> Values | None:
        """A start near the posterior's mode, if a conjugate pair provides one."""
        if not isinstance(self.joint, ConjugatePairPrior):
            return None
        return self.joint.compute_start(family, summary)

    def is_valid(self) -> Array:
        flags = [_map_entries(is_valid, factor).all() for factor in self.factors.values()]
        return jnp.all(jnp.array(flags)) & (self.joint is None or self.joint.is_valid())

    def compute_log_density(
        self, family: BoundFamily, values: Values, sides: Values | None = None
    ) -> Array:
        """`sides` is −1, 0 or 1 for each entry that is below, on or above its L1 breakpoint."""
        values = values | {name: value.astype(float) for name, value in family.fixed_params.items()}
        if self.uses_natural and family.spec.natural_name:
            values[family.spec.natural_name] = family.bind_fixed_params(values).to_natural(values)
        terms = [] if self.program is None else [self.program.run(self.captured, values)]
        terms += [self.joint.compute_terms(family, values).value] if self.joint else []
        for name, factor in self.factors.items():
            if sides is not None and name in self.l1_names:
                loc, rate = self.get_l1_terms()[name]
                terms.append(-jnp.sum(rate * sides[name] * (values[name] - loc)))
            else:
                terms.append(_map_entries(compute_log_prob, factor, values[name]).sum())
        return sum_terms(terms)

    def measure_terms(self, family: BoundFamily, values: Values) -> Array:
        """The total magnitude of the terms that cancel in the priors of the named parameters."""
        total = self.joint.compute_terms(family, values).magnitude if self.joint else jnp.zeros(())
        for name in sorted(self.factors.keys() & values.keys()):
            terms = _map_entries(compute_log_prob_terms, self.factors[name], values[name])
            total += terms.magnitude.sum()
        return total


def _map_entries(function: Callable[..., Tree], factor: BoundDistribution, *x: Array) -> Tree:
    ndims = get_event_ndims(factor) + [len(factor.family.event_shape)] * len(x)
    return broadcast_map(function, (factor, *x), ndims)


def read_prior(family: BoundFamily, prior: object) -> Prior | None:
    """Validate the user's `prior`, and convert it to a `Prior`."""
    if prior is None or (isinstance(prior, Mapping) and not prior):
        return None
    # A pair's prior is a factor, unless it is over a variance, a precision or several parameters.
    if isinstance(prior, Distribution) and (pair := find_pair(family, prior)):
        prior = ConjugatePairPrior(prior) if pair.is_reparameterized else prior
    elif isinstance(prior, Distribution) and (pair := find_entry_pair(family, prior)):
        prior = EntrywisePairPrior(prior) if pair.is_reparameterized else prior
    if isinstance(prior, ConjugatePairPrior):
        prior.check_family(family)
        return Prior({}, [], None, prior)
    if isinstance(prior, ConjugatePrior):
        check_joint_prior(family, prior)
        return Prior({}, [], None, NaturalPrior(prior))
    if hasattr(prior, "log_prob"):
        if len(names := family.free_names) != 1:
            example = ", ".join(f"{name!r}: ..." for name in names)
            raise ValueError(
                f"{family!r} has {len(names)} free parameters, so say which one the prior is for: "
                f"prior={{{example}}}."
            )
        prior = {names[0]: prior}
    if isinstance(prior, Mapping):
        return _read_factors(family, prior)
    if isinstance(prior, Family) or not callable(prior):
        raise TypeError(
            "prior must be a JAX distribution such as ef.Beta(2.0, 2.0), a dict of them by "
            f"parameter name, or a function from the parameters to a log-density, not {prior!r}."
        )
    return Prior({}, *_trace_log_density(family, prior, _get_parameter_shapes(family, False)))


def check_joint_prior(family: BoundFamily, prior: Distribution | ConjugatePrior) -> None:
    """Raise if a prior over all the free parameters was created for another family or dimension."""
    other = prior.family
    if isinstance(prior, ConjugatePrior):
        if other.spec is not family.spec or other.fixed_params.keys() != family.fixed_params.keys():
            raise ValueError(f"The prior is conjugate to {other!r}, and not to {family!r}.")
        pairs = zip(*map(jax.tree.leaves, (other, family)), strict=True)
        # NumPy compares concrete arrays at once, whereas JAX would stage that under `jit`.
        if not is_traced((other, family)) and not all(np.equal(a, b).all() for a, b in pairs):
            raise ValueError(
                f"The prior's family, {other!r}, has other fixed values than {family!r}."
            )
    if other.event_size != family.event_size:
        raise ValueError(
            f"The prior has dimension {other.event_size}, but the data have {family.event_size}."
        )


def _get_parameter_shapes(family: BoundFamily, includes_natural: bool) -> dict[str, Tree]:
    spec = family.spec
    shapes = {
        name: jax.ShapeDtypeStruct(domain.get_shape(family.event_size), FLOAT64)
        for name, domain in spec.parameters.items()
    }
    if spec.natural_name and (includes_natural or not spec.has_named_parameters):
        shapes[spec.natural_name] = family.get_natural_shapes()
    return shapes


def _check_factor(family: BoundFamily, name: str, factor: object, shapes: dict[str, Tree]) -> Shape:
    """Validate the prior for `name`. Return the parameter's axes that it treats as a batch."""
    spec, free_names = family.spec, family.free_names
    if name not in (*free_names, spec.natural_name):
        estimated = ", ".join(free_names)
        raise ValueError(f"The prior names {name!r}, but {family!r} estimates {estimated}.")
    if not hasattr(factor, "log_prob"):
        raise TypeError(
            f"The prior for {name} must be a distribution with a JAX log_prob, such as "
            f"ef.Normal(0.0, 1.0), not {factor!r}."
        )
    if not hasattr(shapes[name], "shape"):
        raise ValueError(f"{name} consists of several arrays, so its prior must be a function.")
    if name == spec.natural_name and spec.symmetry.is_shift_invariant:
        raise ValueError(
            f"{name} are only defined up to a constant, so put the prior on {free_names[0]}."
        )
    shape, batch = shapes[name].shape, tuple(getattr(factor, "batch_shape", ()))
    event = tuple(getattr(factor, "event_shape", ()))
    event = factor.family._bound.event_shape if isinstance(factor, Distribution) else event
    entries = shape[: max(len(shape) - len(event), 0)]
    broadcasts = all(a in (1, b) for a, b in zip(batch[::-1], entries[::-1], strict=False))
    if entries + event != shape or not broadcasts:
        raise ValueError(
            f"The prior for {name} is over shape {batch + event}, but {name} has shape {shape}."
            + (f" Set that with given({spec.dimension}=...)." if spec.dimension else "")
        )
    if isinstance(factor, Distribution):
        if factor.family.spec.static_support.is_discrete:
            raise ValueError(f"The prior for {name} must be a continuous distribution.")
    elif len(batch) > len(entries):
        raise ValueError(f"A batch of priors for {name} needs an ef.Distribution, or jax.vmap.")
    return entries


def _read_factors(family: BoundFamily, prior: Mapping[str, Tree]) -> Prior:
    spec = family.spec
    uses_natural = spec.natural_name in prior and spec.natural_name != ETA
    shapes, factors, foreign, entry_ndims = _get_parameter_shapes(family, uses_natural), {}, {}, []
    for name, factor in sorted(prior.items()):
        if type(factor).__name__ == "Laplace" and hasattr(factor, "log_prob"):
            # Tracing another library's Laplace would hide its breakpoint from the solver.
            factor = Laplace(factor.loc, factor.scale)
        entries = _check_factor(family, name, factor, shapes)
        if not isinstance(factor, Distribution):
            foreign[name] = factor
            continue
        shape = np.broadcast_shapes(factor.batch_shape, entries)
        bound = factor._bound
        factors[name] = broadcast_batch(bound, get_event_ndims(bound), shape) if entries else bound
        entry_ndims.append((name, len(entries)))

    def compute_log_density(values: Values) -> Array:
        return sum_terms(jnp.sum(factor.log_prob(values[name])) for name, factor in foreign.items())

    def is_solver_coordinate(name: str) -> bool:
        is_scalar_natural = name == spec.natural_name and not shapes[name].ndim
        return name == ETA or is_scalar_natural or isinstance(spec.parameters.get(name), Interval)

    captured, program = (
        _trace_log_density(family, compute_log_density, shapes) if foreign else ([], None)
    )
    laplace_names = [name for name, factor in factors.items() if factor.family.spec is Laplace.spec]
    guesses = {
        name: _locate_components(components, shapes[name].shape)
        for name in family.free_names
        if isinstance(components := getattr(foreign.get(name), "components", None), Distribution)
    }
    return Prior(
        factors,
        captured,
        program,
        mode_guesses=guesses,
        guess_ndims=tuple((name, guess.ndim) for name, guess in guesses.items()),
        entry_ndims=tuple(entry_ndims),
        l1_names=tuple(filter(is_solver_coordinate, laplace_names)),
        uses_natural=uses_natural,
    )


def _locate_components(components: Distribution, shape: Shape) -> Array:
    """The center of each component of the user's mixture, as a parameter of this `shape`."""
    has_location = "loc" in components.params and not components.family.spec.is_transformed
    centers = components[...].params["loc"] if has_location else components.mean()
    centers = jnp.moveaxis(centers, len(components.batch_shape) - 1, 0)
    return jax.vmap(lambda center: jnp.broadcast_to(center, shape))(centers)


def _trace_log_density(
    family: BoundFamily, function: Callable[[Values], Array], shapes: dict[str, Tree]
) -> tuple[list[Array], Program]:
    def compute_scalar(values: Values) -> Array:
        result = jnp.asarray(function(decode_parameters(family.spec, values)), float)
        if result.size != 1:
            raise ValueError(
                f"The prior function must return one log-density for one fit's parameters, but "
                f"returned shape {result.shape}. Sum it, or use jax.vmap for a batch of priors."
            )
        return result.reshape(())

    traced = trace_in_float64(compute_scalar, shapes)
    return traced.captured, traced.program
