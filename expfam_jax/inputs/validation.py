"""Errors for invalid parameters in eager calls. Under `jit`, the results are NaN instead."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import broadcast_map, get_batch_shape
from ..backend.event_ndims import get_event_ndims
from ..backend.host import evaluate_on_host
from ..backend.padding import can_use_host
from ..backend.placement import AnyArray
from ..backend.platforms import get_tuning
from ..backend.precision import get_result_dtype, jit_in_float64
from ..backend.readback import find_first_false, read_reduction
from ..backend.trees import Tree, is_traced, is_transformed
from ..core.bound_distribution import BoundDistribution, is_valid
from ..core.bound_family import BoundFamily, create_example_family
from ..core.curved import is_curved
from ..core.spec import FamilySpec
from ..domains.manifolds import Manifold
from ..domains.supports import Support
from ..domains.symmetries import Values
from .conversion import as_numbers
from .messages import describe_index

# An array is printed in full only if NumPy's abbreviation has at most this many entries.
_MAX_PRINTED_ENTRIES = 36
# A correct inverse passes these even if it is computed by a few iterations, or in float32.
_INVERSE_RELATIVE_TOLERANCE, _INVERSE_ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def _compile_check(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Like `jit_in_float64`, but NumPy evaluates a small eager call, and returns the flags."""
    compiled = jit_in_float64(function)

    def run_check(*args: Tree, **options: object) -> Tree:
        leaves = jax.tree.leaves(args)
        if can_use_host(leaves) and all(
            np.size(leaf) < get_tuning().host_entries for leaf in leaves
        ):
            return evaluate_on_host(function, *jax.tree.map(_read_as_xla, args), **options)
        return compiled(*args, **options)

    return run_check


def _read_as_xla(leaf: Array) -> np.ndarray:
    """Widen a float array, and replace its subnormal numbers by zero as XLA does."""
    if (array := np.asarray(leaf)).dtype.kind != "f":
        return array
    return np.where(abs(array) < np.finfo(array.dtype).tiny, np.float64(0), array)


@_compile_check
def _are_in_domains(*values: Array, domains: tuple[Support, ...], size: int | None) -> list[Array]:
    def test_value(value: Array, domain: Support) -> Array:
        contains = domain.with_event_size(size).contains_value
        return broadcast_map(lambda v: contains(v.astype(float)), (value,), [domain.ndim])

    return [*map(test_value, values, domains, strict=True)]


def _is_each_valid(distribution: BoundDistribution) -> Array:
    return broadcast_map(is_valid, (distribution,), get_event_ndims(distribution))


_check_on_host, _check_compiled = _compile_check(_is_each_valid), jit_in_float64(_is_each_valid)


def find_first_failure(flags: AnyArray | bool) -> tuple[int, ...] | None:
    """Return the index of the first false flag; None if there is none, or if they are traced."""
    return None if is_traced(flags) else find_first_false(flags)


def format_array(value: object) -> str:
    """Format an array on one short line."""
    array = np.asarray(value)
    if math.prod(min(length, 6) for length in array.shape) > _MAX_PRINTED_ENTRIES:
        return f"<array of shape {array.shape}>"
    return " ".join(np.array2string(array, threshold=8, separator=", ").split())


def format_tree(tree: Tree) -> str:
    """Format a pytree on one line. Its leaves may be arrays, tracers or placeholders."""

    def format_leaf(leaf: object) -> str:
        is_concrete = isinstance(leaf, jax.Array | np.ndarray) and not is_traced(leaf)
        return format_array(leaf) if is_concrete else repr(leaf)

    return str(jax.tree.map(format_leaf, tree)).replace("'", "")


def _is_in_unit_interval(module: ModuleType, q: AnyArray) -> AnyArray:
    return (module.min(q) >= 0) & (module.max(q) <= 1)


def read_probability(value: object) -> tuple[Any, float]:
    """Convert the argument `q` to an array. Also returns its relative rounding error."""
    q = as_numbers(value, "q")
    rounding = float(np.finfo(get_result_dtype(q)).eps) / 2
    if is_traced(q) or not np.size(q) or read_reduction(_is_in_unit_interval, q):
        return q, rounding
    host = np.asarray(q)
    if (index := find_first_failure(~((host < 0) | (host > 1)))) is not None:
        raise ValueError(f"q must lie in [0, 1], but is {host[index]}{describe_index(index)}.")
    return q, rounding


def check_parameters(family: BoundFamily, values: Values) -> None:
    """Raise for the first concrete value that is outside its domain."""
    if not (values := {name: value for name, value in values.items() if not is_traced(value)}):
        return
    ranges = family.spec.domains | family.extended_domains
    domains = tuple(ranges[name] for name in values)
    flags = _are_in_domains(*values.values(), domains=domains, size=family.event_size)
    for (name, value), domain, is_inside in zip(values.items(), domains, flags, strict=True):
        if (index := find_first_failure(is_inside)) is not None:
            entry = format_array(domain.decode_value(np.asarray(value)[index]))
            raise ValueError(
                f"{family.spec.name}'s {name} must lie in {family.get_range(name).description}, "
                f"but is {entry}{describe_index(index)}."
            )


def find_invalid_distribution(distribution: BoundDistribution) -> tuple[int, ...] | None:
    """Return the index of the first invalid element; None if there is none, or if it is traced."""
    if is_traced(distribution):
        return None
    family, spec = distribution.family, distribution.family.spec
    # A truncated family's named parameters are checked without its A.
    is_integrated = spec.has_numerical_log_partition and (
        distribution.holds_natural or not spec.is_truncated
    )
    needs_compilation = is_integrated or family.needs_stand_in
    return find_first_failure(
        (_check_compiled if needs_compilation else _check_on_host)(distribution)
    )


def require_event_size(spec: FamilySpec, is_known: bool) -> None:
    """Raise if the family needs a size that neither its parameters nor its η can give."""
    support = spec.static_support
    if is_known:
        return
    if spec.dimension:
        raise ValueError(
            f"{spec.dimension} must be known: use {spec.name}.given({spec.dimension}=...)."
        )
    if isinstance(support, Manifold):
        raise ValueError(
            f"{spec.name}'s parameters do not show how many entries x has. Give that number "
            f"in its definition, as in support=ef.support.{support.name}(3)."
        )


def check_implied_size(family: BoundFamily) -> None:
    """Raise if `event_size` was read from an η that would have the same shapes at another size."""
    spec, size = family.spec, family.event_size or 0
    if not (spec.dimension or isinstance(spec.static_support, Manifold)):
        return
    try:
        shapes = BoundFamily(spec, size + 1, {}).get_natural_shapes()
    except IndexError, TypeError, ValueError:
        return  # T accepts no other size.
    require_event_size(spec, shapes != family.get_natural_shapes())


def _describe_cubature_limit(spec: FamilySpec) -> str:
    support = spec.static_support
    if not (spec.has_numerical_log_partition and isinstance(support, Manifold)):
        return ""
    return (
        f" Or else the integral over the {support.name} did not converge, because the density is "
        "too concentrated or is not smooth."
    )


def check_natural_parameters(distribution: BoundDistribution) -> None:
    if (index := find_invalid_distribution(distribution)) is not None:
        spec = distribution.family.spec
        raise ValueError(
            f"{spec.natural_name or 'eta'}{describe_index(index)} is outside the natural "
            f"domain of {spec.name}, where the log-partition function is finite"
            f"{', or is not on its curve' if is_curved(distribution.family) else ''}."
            f"{_describe_cubature_limit(spec)}"
        )


def check_joint_parameters(distribution: BoundDistribution) -> None:
    """Parameters that are each valid may still not define a distribution together."""
    if (index := find_invalid_distribution(distribution)) is not None:
        spec = distribution.family.spec
        raise ValueError(
            f"{spec.name}'s parameters{describe_index(index)} give a density "
            f"whose total mass is zero or infinite.{_describe_cubature_limit(spec)}"
        )


@_compile_check
def _has_valid_bounds(family: BoundFamily) -> Array:
    def is_element_valid(family: BoundFamily) -> Array:
        names = family.spec.constants
        examples = {name: family.get_domain(name).get_example(family.event_size) for name in names}
        params = examples | family.fixed_params
        is_ordered = params["low"] <= params["high"]
        if len(family.fixed_params) < len(names):
            return is_ordered  # The support depends on a constant that is not fixed yet.
        return is_ordered & family.with_spec(family.spec, params).support.has_mass()

    return broadcast_map(is_element_valid, (family,), get_event_ndims(family))


def check_bounds(family: BoundFamily) -> None:
    if (
        not is_traced(family)
        and (index := find_first_failure(_has_valid_bounds(family))) is not None
    ):
        raise ValueError(
            f"{family.spec.name} has nothing between low and high{describe_index(index)}. "
            "They need low < high, to overlap the support, and on a circle to span at most 2π."
        )


def check_bijector(family: BoundFamily) -> None:
    spec = family.spec.untruncated_spec
    # The support is unknown until the data give the number of classes.
    if spec.is_transformed and (family.event_size or not spec.dimension):
        _check_inverse(spec, family.event_size)


@functools.lru_cache(1024)
def _check_inverse(spec: FamilySpec, size: int | None) -> None:
    with jax.ensure_compile_time_eval() if is_transformed() else contextlib.nullcontext():
        is_correct = _is_inverse_correct(np.array([-1.3, -0.2, 0.4, 1.1]), spec=spec, size=size)
    if find_first_failure(is_correct) is not None:
        raise ValueError(
            f"{spec.name}'s `inverse` does not undo its `forward`. The map must be "
            "one-to-one on the whole support of the family that it transforms."
        )


@_compile_check
def _is_inverse_correct(probes: Array, *, spec: FamilySpec, size: int | None) -> Array:
    family = create_example_family(spec, size)

    def is_recovered(u: Array) -> Array:
        y = family.support.untruncated.get_probe_value(u, size)
        recovered = family.transform_inverse(family.transform_forward(y))[0]
        return jnp.allclose(recovered, y, _INVERSE_RELATIVE_TOLERANCE, _INVERSE_ABSOLUTE_TOLERANCE)

    return jax.vmap(is_recovered)(probes)


def check_broadcast(tree: Tree, event_ndims: Sequence[int], description: str) -> None:
    try:
        get_batch_shape(tree, event_ndims)
    except ValueError:
        pairs = zip(jax.tree.leaves(tree), event_ndims, strict=True)
        shapes = dict.fromkeys(str(get_batch_shape(leaf, [ndim])) for leaf, ndim in pairs)
        raise ValueError(
            f"The batch axes of {description} do not broadcast: shapes {', '.join(shapes)}."
        ) from None
