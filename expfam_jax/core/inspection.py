"""Properties of A, T and h that can be read from their jaxprs, and so need no hint."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from ..backend.jaxprs import Jaxpr, JaxprEqn, Var, get_type, walk_equations
from ..backend.platforms import get_tuning
from ..domains.supports import Interval
from .bound_family import BoundFamily, create_example_family
from .normalizer import count_outcomes
from .spec import FamilySpec, Function

# An A whose arrays are all shorter than this costs too little memory to need chunks.
_MIN_SERIES_LENGTH = 64


class StatisticLeaves(NamedTuple):
    """The index of the leaf of T that is x, and of the one that is log x; None if there is none."""

    identity: int | None
    logarithm: int | None


class EvenLeaf(NamedTuple):
    """The leaf of T that is |x| to this `power`, which is 1 or 2."""

    leaf_index: int
    power: int


def _trace_at_observation(
    spec: FamilySpec, size: int | None, function: Function
) -> tuple[Jaxpr, Var]:
    """Return the jaxpr of a function of x, and its input variable for x."""
    shapes = {n: spec.parameters[n].get_shape(size) for n in spec.constants}
    with jax.enable_x64(True):
        constants = {n: jax.ShapeDtypeStruct(shape, float) for n, shape in shapes.items()}
        x = jax.ShapeDtypeStruct(spec.static_support.get_shape(size), float)
        argument = jax.eval_shape(spec.static_support.to_argument, x)
        trace = jax.make_jaxpr(
            lambda x, constants: BoundFamily(spec, size, constants).call_with_constants(function, x)
        )
        jaxpr = trace(argument, constants)
    return jaxpr, jaxpr.invars[0]


@functools.lru_cache(1024)
def _find_leaves(spec: FamilySpec, size: int | None) -> StatisticLeaves:
    jaxpr, x = _trace_at_observation(spec, size, spec.sufficient_statistic)
    logs = [e.outvars[0] for e in jaxpr.eqns if e.primitive is lax.log_p and e.invars[0] is x]

    def find_output(candidates: Sequence[Var]) -> int | None:
        outputs = enumerate(jaxpr.outvars)
        return next((i for i, output in outputs if any(output is c for c in candidates)), None)

    return StatisticLeaves(find_output([x]), find_output(logs))


def _get_even_power(equation: JaxprEqn) -> int | None:
    """Return k if `equation` computes |x|ᵏ from x."""
    name, operands = equation.primitive.name, equation.invars
    if name == "integer_pow":
        return None if (power := equation.params["y"]) % 2 else power
    is_square = name == "square" or (name == "mul" and operands[0] is operands[1])
    return 2 if is_square else 1 if name == "abs" else None


@functools.lru_cache(1024)
def find_even_leaf(spec: FamilySpec, size: int | None) -> EvenLeaf | None:
    """Find |x| or x² in T, if every density of the family is an even function on the real line."""
    support = spec.support
    if not isinstance(support, Interval) or support.ndim or any(support.bounded):
        return None
    if spec.has_numerical_log_partition or spec.is_scale_mixture:
        return None
    for function in filter(None, (spec.log_base_measure, spec.sufficient_statistic)):
        jaxpr, x = _trace_at_observation(spec, size, function)
        uses = (e for e in jaxpr.eqns if any(v is x for v in e.invars))
        powers = {id(equation.outvars[0]): _get_even_power(equation) for equation in uses}
        if None in powers.values() or any(output is x for output in jaxpr.outvars):
            return None
    leaves = (EvenLeaf(i, powers.get(id(output)) or 0) for i, output in enumerate(jaxpr.outvars))
    return next((leaf for leaf in leaves if leaf.power in (1, 2)), None)


@functools.lru_cache(1024)
def _is_base_flat(spec: FamilySpec, size: int | None) -> bool:
    if spec.log_base_measure is None:
        return True
    jaxpr, x = _trace_at_observation(spec, size, spec.log_base_measure)
    used = [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]
    return not any(variable is x for variable in used)


@functools.lru_cache(1024)
def _measure_series_length(spec: FamilySpec, size: int | None) -> int:
    """Return the size of the largest array in the A of a scalar family."""
    if spec.static_support.ndim or spec.dimension:
        return 1
    with jax.enable_x64(True):
        eta = BoundFamily(spec, size, {}).get_natural_shapes()
        trace = jax.make_jaxpr(
            lambda eta: create_example_family(spec, size).compute_log_partition(eta)
        )
        equations = walk_equations(trace(eta))
    return max((get_type(v).size for e in equations for v in e.outvars), default=1)


def get_series_chunk_size(family: BoundFamily) -> int | None:
    """Return how many distributions to evaluate at once, if A is itself a long sum."""
    if family.spec.has_numerical_log_partition:
        support, tuning = family.spec.static_support, get_tuning()
        width = tuning.cubature_width if support.ndim else tuning.integral_width
        length = count_outcomes(support) or width
    else:
        length = _measure_series_length(family.spec, family.event_size)
    return None if length < _MIN_SERIES_LENGTH else get_tuning().series_entries // length + 1


def find_statistic_leaves(family: BoundFamily) -> StatisticLeaves:
    if family.spec.is_scale_mixture:
        return StatisticLeaves(None, None)
    return _find_leaves(family.spec, family.event_size)


def has_flat_base(family: BoundFamily) -> bool:
    """Return whether `log_base_measure` ignores x."""
    return _is_base_flat(family.spec, family.event_size)
