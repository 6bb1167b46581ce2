"""The map from a family into one that contains it.

The inner family is nested in the outer one if they have one support, and both its T and the ratio
of their log h are affine in the outer T. That is decided once, by least squares at probe points.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ..backend.host import evaluate_on_host
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, concatenate_leaves
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    compute_exact_natural,
    restore_infinity,
)
from ..core.bound_family import BoundFamily
from ..core.curved import is_curved
from ..core.spec import FamilySpec
from ..domains.supports import Domain, Finite, Support
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import count_entries

# The values at which an outer family's constant may reduce it to an inner one.
_SPECIAL_CONSTANTS = (1.0, 2.0, 0.0, math.inf)
# The relation must hold at two settings of the inner constants, which these numbers select.
_CONSTANT_PROBES = (0.4, 0.7)
_INTEGER_PROBE_SCALE = 10
# The relation is a dense matrix, so neither T may have more entries than this.
MAX_STATISTIC_SIZE = 1024
_EXTRA_PROBE_COUNT = 24
# The relative residual of an exact relation, and the distance of a coefficient from a half-integer.
_RESIDUAL_TOLERANCE = _COEFFICIENT_TOLERANCE = 1e-9


@dataclasses.dataclass(frozen=True, eq=False)
class Embedding:
    """The outer η as `matrix @ η + shift`, over the flattened entries."""

    outer: BoundFamily  # With the constants that it does not take from the inner family.
    matrix: np.ndarray
    shift: np.ndarray

    def convert_distribution(self, dist: BoundDistribution) -> BoundDistribution:
        """The same distribution, as one of the outer family."""
        family = _bind_shared_constants(self.outer, dist.bound_family)
        exact = compute_exact_natural(dist)
        entries = self.matrix @ concatenate_leaves(clamp_infinite(exact)) + self.shift
        if dist.family.spec.allows_infinite_natural:
            entries = restore_infinity(entries, exact)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), family.get_natural_shapes())
        eta, name = ravel_pytree(zeros)[1](entries), family.spec.natural_name
        return BoundDistribution(family, {name: eta} if name else family.to_parameters(eta))


def _bind_shared_constants(outer: BoundFamily, inner: BoundFamily) -> BoundFamily:
    names = (name for name in outer.spec.constants if name not in outer.fixed_params)
    shared = {name: inner.fixed_params[name] for name in names}
    return outer.with_spec(outer.spec, outer.fixed_params | shared)


class _Terms(NamedTuple):
    statistics: np.ndarray
    log_bases: np.ndarray  # With the offset and any Jacobian.
    is_inside: np.ndarray
    bounds: np.ndarray


def _compute_terms(family: BoundFamily, points: Array) -> Tree:
    def evaluate_point(x: Array) -> tuple[Array, Array, Array]:
        y, log_jacobian, is_inside = family.transform_inverse(x)
        statistic = family.compute_statistic(y)
        offset = family.add_offset(jax.tree.map(jnp.zeros_like, statistic))
        log_base = family.compute_log_base(y) + compute_dot(offset, statistic) - log_jacobian
        return concatenate_leaves(statistic), log_base, is_inside

    support = family.observed_support
    return *jax.vmap(evaluate_point)(points), jnp.array([support.low, support.high], float)


def _generate_base_points(support: Support, noise: Array) -> Array:
    """Generic points of `support`, from standard Gaussian `noise` of the same shape."""
    continuous = support.without_atom
    if isinstance(support, Finite):
        points = support.table.astype(float)
    elif support.is_discrete:
        counts = jnp.arange(len(noise), dtype=float) - (support.low < 0) * (len(noise) // 2)
        points = jnp.clip(support.get_example(None) + counts, support.low, support.high)
    elif isinstance(continuous, Domain):
        points = jax.vmap(continuous.from_unconstrained)(noise)
    else:
        points = noise
    return points


def _generate_points(family: BoundFamily, noise: Array) -> Array:
    """Generic observations, from standard Gaussian `noise` of the same shape."""
    support = family.support.untruncated
    points = jax.vmap(family.transform_forward)(_generate_base_points(support, noise))
    return points.at[0].set(0.0) if support.has_atom else points


def expand_in_probes(family: BoundFamily, mean: Tree) -> tuple[Array, Array]:
    """Values of the base variable, and weights that sum to 1, whose weighted T is `mean`.

    The weights may be negative. They give the mean of any function that is affine in T.
    """
    support = family.support.untruncated
    shape = count_entries(mean) + _EXTRA_PROBE_COUNT, *support.get_shape(family.event_size)
    points = _generate_base_points(
        support, jnp.asarray(np.random.default_rng(0).normal(size=shape))
    )
    statistics = jax.vmap(
        lambda y: concatenate_leaves((jnp.ones(()), family.compute_statistic(y)))
    )(points)
    scales = jnp.abs(statistics).max(0)
    scales = jnp.where(scales > 0, scales, 1.0)
    weights = (concatenate_leaves((jnp.ones(()), mean)) / scales) @ jnp.linalg.pinv(
        statistics / scales
    )
    return points, weights


def _create_probe_family(family: BoundFamily, u: Array) -> BoundFamily:
    def choose_value(index: int, domain: Support) -> Array:
        scale = _INTEGER_PROBE_SCALE if domain.is_integer else 1
        return domain.get_probe_value(scale * u / index, family.event_size)

    names = enumerate(family.spec.constants, 1)
    values = {name: choose_value(index, family.get_domain(name)) for index, name in names}
    return family.with_spec(family.spec, values)


def _contains_constant(family: BoundFamily, value: Array, *, name: str) -> Array:
    return family.get_domain(name).contains_value(value)


def _list_outer_constants(inner: BoundFamily, outer: BoundFamily) -> Iterator[Values]:
    """Each choice of the outer constants. One that a choice omits is that of the inner family."""

    def list_values(name: str) -> list[float | None]:
        if outer.spec.parameters[name].ndim:
            special = []
        elif outer.spec.is_scale_mixture:
            special = [math.inf]
        else:
            special = list(_SPECIAL_CONSTANTS)
        is_allowed = functools.partial(evaluate_on_host, _contains_constant, outer, name=name)
        return [None] * (name in inner.spec.constants) + [*filter(is_allowed, special)]

    names = outer.spec.constants
    for values in itertools.product(*map(list_values, names)):
        pairs = zip(names, values, strict=True)
        yield {name: np.float64(value) for name, value in pairs if value is not None}  # type: ignore[misc]


def _fit_relation(pairs: list[tuple[_Terms, _Terms]]) -> np.ndarray | None:
    """Regress the inner T, and then the ratio of the log h, on the outer T; None if inexact."""

    def center_rows(rows: np.ndarray) -> np.ndarray:
        return rows - rows.mean(0)

    targets = [np.column_stack([a.statistics, a.log_bases - b.log_bases]) for a, b in pairs]
    design = np.concatenate([center_rows(outer.statistics) for _, outer in pairs])
    centered = np.concatenate([*map(center_rows, targets)])
    if not (np.isfinite(design).all() and np.isfinite(centered).all()):
        return None
    norms = np.linalg.norm(design, axis=0)
    norms = np.where(norms > 0, norms, 1.0)
    relation = np.linalg.lstsq(design / norms, centered)[0] / norms[:, None]
    magnitudes = np.maximum(np.abs(np.concatenate(targets)).max(0), 1.0)
    if np.any(np.abs(design @ relation - centered) > _RESIDUAL_TOLERANCE * magnitudes):
        return None
    # An inexact 0 would let a large entry of η leak into a small one.
    halves = np.round(2 * relation) / 2
    return np.where(np.abs(relation - halves) < _COEFFICIENT_TOLERANCE, halves, relation)


def _is_example_in_range(inner: BoundFamily, *, embedding: Embedding) -> Array:
    outer = embedding.convert_distribution(BoundDistribution(inner, inner.get_example_values()))
    is_in_domain = outer.family.is_in_domain(compute_exact_natural(outer))
    return outer.family.is_in_range(outer.values) & is_in_domain


def _are_comparable(inner: BoundFamily, outer: BoundFamily) -> bool:
    """Whether both have one kind of measure, and a relation between them can be probed."""
    first, second = (family.spec.static_support for family in (inner, outer))
    measures = [
        (family.event_shape, support.is_discrete, support.has_atom, support.is_complex)
        for family, support in ((inner, first), (outer, second))
    ]
    is_probed = not first.ndim or (
        type(first) is type(second) and isinstance(first, Domain | Finite)
    )
    is_excluded = inner.spec.is_scale_mixture or (outer.spec.is_scale_mixture and first.ndim)
    return measures[0] == measures[1] and is_probed and not is_excluded


@functools.lru_cache(1024)
def find_embedding(
    inner_spec: FamilySpec,
    inner_size: int | None,
    outer_spec: FamilySpec,
    outer_size: int | None,
    allows_subset: bool,
) -> Embedding | None:
    """The embedding, if there is one. With `allows_subset` the outer support may be the larger."""
    inner, outer = BoundFamily(inner_spec, inner_size, {}), BoundFamily(outer_spec, outer_size, {})
    size = max(count_entries(family.get_natural_shapes()) for family in (inner, outer))
    if not _are_comparable(inner, outer) or size > MAX_STATISTIC_SIZE or is_curved(outer):
        return None
    noise = np.random.default_rng(0).normal(size=(size + _EXTRA_PROBE_COUNT, *inner.event_shape))
    settings = [evaluate_on_host(_create_probe_family, inner, u) for u in _CONSTANT_PROBES]
    points = [evaluate_on_host(_generate_points, family, noise) for family in settings]

    def evaluate_terms(family: BoundFamily, x: np.ndarray) -> _Terms:
        return _Terms(*evaluate_on_host(_compute_terms, family, x))

    def has_common_support(first: _Terms, second: _Terms) -> bool:
        inward = (first.bounds > second.bounds)[0], (first.bounds < second.bounds)[1]
        is_matched = (first.bounds == second.bounds) | (np.array(inward) & allows_subset)
        return bool(is_matched.all() and np.array_equal(first.is_inside, second.is_inside))

    inner_terms = [*map(evaluate_terms, settings, points, strict=True)]
    for constants in _list_outer_constants(inner, outer):
        candidate = outer.with_spec(outer_spec, constants)
        families = [_bind_shared_constants(candidate, family) for family in settings]
        pairs = [*zip(inner_terms, map(evaluate_terms, families, points, strict=True), strict=True)]
        if not all(itertools.starmap(has_common_support, pairs)):
            continue
        if (relation := _fit_relation(pairs)) is None:
            continue
        embedding = Embedding(candidate, relation[:, :-1], relation[:, -1])
        if not inner_spec.has_named_parameters or evaluate_on_host(
            _is_example_in_range, settings[0], embedding=embedding
        ):
            return embedding
    return None
