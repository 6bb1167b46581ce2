"""Tracing a user's function of a fitted distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.traced_functions import (
    TRACING_ERRORS,
    TracedFunction,
    get_element_types,
    trace_in_float64,
)
from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution
from ..distributions.distribution import Distribution
from ..distributions.family import wrap_family
from ..distributions.product import (
    DistributionLike,
    ProductDistribution,
    get_factor_labels,
    get_factors,
)
from ..inputs.labels import AxisLabels


def _read_result(result: object, name: str) -> Tree:
    """Convert the leaves to float arrays."""
    message = f"{name} must return a real array, or a dict of real arrays"
    try:
        arrays = jax.tree.map(jnp.asarray, result)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{message}, not {result!r}.") from error
    leaves: list[Array] = jax.tree.leaves(arrays)
    if not sum(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
        raise TypeError(f"{message}.")
    return jax.tree.map(lambda leaf: leaf.astype(float), arrays)


def trace_distribution_function(
    function: Callable[..., Tree],
    dist: DistributionLike,
    name: str,
    convert: Callable[[Tree], Tree] = lambda result: result,
) -> TracedFunction:
    """Trace `function` for one element of `dist`, and apply `convert` to what it returns.

    The result takes a list with the `BoundDistribution` of each factor. `name` is the argument
    that error messages name.
    """
    if not callable(function):
        raise TypeError(
            f"{name} must be a function of the fitted distribution, such as "
            f"lambda dist: dist.icdf(0.99), not {function!r}."
        )
    factors, factor_labels = get_factors(dist), get_factor_labels(dist)
    labels = [
        f._axis_labels and AxisLabels((), f._axis_labels.event).to_canonical() for f in factors
    ]

    def call_function(parts: list[BoundDistribution]) -> Tree:
        pairs = zip(parts, labels, strict=True)
        dists = tuple(Distribution(wrap_family(p.family), p.values, axes) for p, axes in pairs)
        whole = dists[0] if factor_labels is None else ProductDistribution(factor_labels, dists)
        return convert(_read_result(function(whole), name))

    try:
        return trace_in_float64(call_function, get_element_types([f._bound for f in factors]))
    except TRACING_ERRORS as error:
        raise TypeError(
            f"{name} is compiled, so it cannot pass the distribution's parameters to NumPy, "
            "SciPy, float() or `if`. Write it with jax.numpy, and branch with jnp.where."
        ) from error
