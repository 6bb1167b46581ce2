"""Continuous draws with their log-densities, which are those of the draws before any rounding.

The density is evaluated where the draw is made: for the base of a transformed family, in
standardized coordinates, and from T itself if the family has a `statistic_sampler`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape, broadcast_map, get_batch_shape
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import FLOAT64, get_result_dtype, jit_in_float64
from ..backend.reductions import compute_absolute_dot, compute_dot
from ..backend.trees import Tree, fill_nan_unless
from ..core.bijectors import Bijector
from ..core.bound_distribution import (
    BoundDistribution,
    compute_full_natural,
    compute_standard_form,
    find_base_distribution,
    get_hint_arguments,
)
from ..core.bound_family import BoundFamily, as_floats
from ..core.inspection import find_statistic_leaves
from ..core.zero_masses import can_be_zero
from ..core.zero_modified import ZeroModified
from ..numerics import random
from ..numerics.extended import evaluate_extended
from .cancellation import can_cancel, compute_interior_log_prob, has_cancelled, refine_value
from .density import compute_log_prob_terms
from .evaluation import call_with_fallbacks, can_defer_fallbacks, trace_with_fallbacks
from .power_tails import PowerTail, extrapolate_near_end
from .sampling import REDRAW_STREAM, ZERO_STREAM, draw_valid, replace_invalid
from .zero_mixture import find_zero_mixture

# An entry of T that rounding x changes by a smaller relative amount has kept its digits.
_STATISTIC_TOLERANCE = 1e-9
# A map of a vector is extrapolated from this log of an entry, at which its square is in range.
_MIN_LOG_ENTRY = -250.0
# Only a logarithm has a slope this large in the log of such an entry; a power has reached 0.
_MIN_LOGARITHMIC_SLOPE = 1e-10


class ScoredDraw(NamedTuple):
    x: Array
    log_prob: Array
    log_x: Array | None = None  # For a vector whose T holds it, even where an entry underflows.


def draw_with_log_prob(dist: BoundDistribution, key: Array, shape: Shape) -> tuple[Array, Array]:
    """Draws of a continuous family, and their log-densities. Invalid parameters give NaN."""
    dtype = get_result_dtype(dist)
    compiled = functools.partial(
        _draw_batch, dist, key, shape=shape, float_dtype=dtype, dtype=dtype
    )
    return call_with_fallbacks(compiled, can_defer_fallbacks([dist], key))


@jit_in_float64
def _draw_batch(
    dist: BoundDistribution,
    key: Array,
    *,
    shape: Shape,
    float_dtype: np.dtype,
    defers_fallbacks: bool,
) -> Tree:
    ndims = get_event_ndims(dist)
    dist, valid = broadcast_map(replace_invalid, (dist,), ndims)

    def finalize_draw(
        dist: BoundDistribution, draw: ScoredDraw, valid: Array
    ) -> tuple[Array, Array]:
        x = dist.bound_family.observed_support.round_inward(draw.x, float_dtype)
        return fill_nan_unless(valid, (x, draw.log_prob))

    def draw_all() -> Tree:
        draws = _draw_scored(dist, key, shape + get_batch_shape(dist, ndims))
        return _map_draws(finalize_draw, dist, draws, valid)

    return trace_with_fallbacks(draw_all, defers_fallbacks)


def _map_draws(
    function: Callable[..., Tree], dist: BoundDistribution, draws: ScoredDraw, *scalars: Array
) -> Tree:
    ndim = len(dist.event_shape)
    ndims = [*get_event_ndims(dist), ndim, 0, *[ndim] * (draws.log_x is not None)]
    return broadcast_map(function, (dist, draws, *scalars), ndims + [0] * len(scalars))


def _find_base(dist: BoundDistribution) -> tuple[BoundDistribution | None, Bijector | None]:
    # Under a shape parameter a quantile can leave the range of float64, where its source does not.
    hints = ("sampler",) if dist.family.spec.constants else ("sampler", "quantile")
    return find_base_distribution(dist, *hints) or (None, None)


def _draw_scored(dist: BoundDistribution, key: Array, shape: Shape) -> ScoredDraw:
    spec, ndims = dist.family.spec, get_event_ndims(dist)
    if (base := broadcast_map(lambda dist: _find_base(dist)[0], (dist,), ndims)) is not None:
        return _map_draws(_transform_draw, dist, _draw_scored(base, key, shape))
    if isinstance(spec.variant, ZeroModified):
        has_own_zeros = can_be_zero(spec.variant.parent)
        return (_draw_points if has_own_zeros else _draw_with_zeros)(dist, key, shape)
    draw = _draw_statistics if spec.statistic_sampler else _draw_points
    if spec.is_truncated or not (spec.symmetry.scale or spec.symmetry.covariance):
        return draw(dist, key, shape)
    return _map_draws(_unstandardize_draw, dist, draw(_create_standard(dist), key, shape))


def _create_standard(dist: BoundDistribution) -> BoundDistribution:
    """The distribution of the standardized variable, whose location and scale have no batch."""
    family, spec = dist.family, dist.family.spec
    names = spec.symmetry.parameter_names
    examples = {name: family.get_domain(name).get_example(family.event_size) for name in names}
    standard = spec.symmetry.to_standard_form(examples, lambda values: values, spec.static_support)[
        1
    ]

    def replace_values(values: dict[str, Array]) -> dict[str, Array]:
        usual = {n: spec.alternatives[n].replaces if n in spec.alternatives else n for n in values}
        return dict(
            (usual[n], standard[usual[n]]) if usual[n] in names else (n, value)
            for n, value in values.items()
        )

    family = family.with_spec(spec, replace_values(family.fixed_params))
    return BoundDistribution(family, replace_values(dist.values))


def _unstandardize_draw(dist: BoundDistribution, draw: ScoredDraw) -> ScoredDraw:
    family, standardization = dist.bound_family, compute_standard_form(dist)[0]
    x = family.spec.symmetry.unstandardize_observation(standardization, draw.x)
    return ScoredDraw(x, draw.log_prob - family.compute_log_jacobian(standardization))


def _refine_log_prob(
    dist: BoundDistribution,
    x: Array,
    value: Array,
    magnitude: Array,
    compute_correction: Callable[[], Array | float] = lambda: 0.0,
) -> Array:
    """Recompute a log-density in double-double arithmetic where its terms have cancelled."""
    if not can_cancel(dist.family.spec):
        return value

    def recompute_value() -> Array:
        extended = evaluate_extended(compute_interior_log_prob, *lax.stop_gradient((dist, x)))
        return extended + lax.stop_gradient(compute_correction())

    return refine_value(value, has_cancelled(value, magnitude), recompute_value)


def _draw_points(dist: BoundDistribution, key: Array, shape: Shape) -> ScoredDraw:
    """Score the draws of `sample`. One that is in a power tail is drawn again from that power."""

    def score_point(args: Tree) -> ScoredDraw:
        dist, x, _ = args
        return ScoredDraw(x, _refine_log_prob(dist, x, *compute_log_prob_terms(dist, x)))

    def redraw_point(tail: PowerTail, args: Tree) -> ScoredDraw:
        return ScoredDraw(*tail.draw_point(args[2]))

    def score_element(dist: BoundDistribution, x: Array, u: Array) -> ScoredDraw:
        if dist.family.spec.static_support.has_atom:
            return score_point((dist, x, u))
        return extrapolate_near_end(score_point, redraw_point, dist, x, (dist, x, u))

    u = random.draw_uniform(random.create_seeds(key, shape, REDRAW_STREAM))
    ndims = [*get_event_ndims(dist), len(dist.event_shape), 0]
    return broadcast_map(score_element, (dist, draw_valid(dist, key, shape, FLOAT64), u), ndims)


def sample_statistics(dist: BoundDistribution, key: Array, shape: Shape) -> tuple[Array, Tree]:
    """Draw x and T from the `statistic_sampler` hint. `shape` ends in the batch shape."""
    hint, ndims = dist.family.spec.statistic_sampler, get_event_ndims(dist)
    assert hint is not None
    arguments = broadcast_map(functools.partial(get_hint_arguments, hint), (dist,), ndims)
    x, statistic = map(as_floats, hint(key, shape, **arguments))
    shapes = dist.family.get_natural_shapes()
    actual, expected = (
        jax.tree.map(jnp.shape, statistic),
        jax.tree.map(lambda s: shape + s.shape, shapes),
    )
    if actual != expected:
        raise ValueError(
            f"statistic_sampler must return x and T(x), whose shapes here are {expected}, but "
            f"returned a T of shapes {actual}."
        )
    return x, statistic


def list_statistic_ndims(family: BoundFamily) -> list[int]:
    """The number of event axes of x, and then of each leaf of T."""
    leaves = jax.tree.leaves(family.get_natural_shapes())
    return [len(family.event_shape), *(leaf.ndim for leaf in leaves)]


def _draw_statistics(dist: BoundDistribution, key: Array, shape: Shape) -> ScoredDraw:
    ndims = get_event_ndims(dist) + list_statistic_ndims(dist.family)
    return broadcast_map(score_statistic, (dist, *sample_statistics(dist, key, shape)), ndims)


def score_statistic(dist: BoundDistribution, x: Array, statistic: Tree) -> ScoredDraw:
    """The log-density at the draw whose exact T is `statistic`, and whose rounded value is x."""
    family, eta = dist.bound_family, compute_full_natural(dist)
    x, exponents = family.support.round_inward(x, FLOAT64), family.add_offset(eta)
    weights, terms = (exponents, 1.0), (statistic, family.compute_log_base(x))
    value = compute_dot(weights, terms) - family.compute_log_partition(eta)

    def compute_lost_terms() -> Array:
        def subtract_leaf(exact: Array, rounded: Array) -> Array:
            is_lost = jnp.abs(exact - rounded) > _STATISTIC_TOLERANCE * (1 + jnp.abs(exact))
            return jnp.where(is_lost, exact - rounded, 0.0)

        changes = jax.tree.map(subtract_leaf, statistic, family.compute_statistic(x))
        return compute_dot(exponents, changes)

    magnitude = compute_absolute_dot(weights, terms)
    value = _refine_log_prob(dist, x, value, magnitude, compute_lost_terms)
    leaf = find_statistic_leaves(family).logarithm if x.ndim else None
    return ScoredDraw(x, value, None if leaf is None else jax.tree.leaves(statistic)[leaf])


def _draw_with_zeros(dist: BoundDistribution, key: Array, shape: Shape) -> ScoredDraw:
    def get_parent(dist: BoundDistribution) -> BoundDistribution:
        mixture = find_zero_mixture(dist)
        assert mixture is not None
        return mixture.parent

    def replace_by_zero(dist: BoundDistribution, draw: ScoredDraw, u: Array) -> ScoredDraw:
        mixture = find_zero_mixture(dist)
        assert mixture is not None
        is_zero = u < jnp.exp(mixture.shares.zero)
        nonzero = mixture.parent.bound_family.observed_support.round_inward(draw.x, FLOAT64)
        log_prob = jnp.where(is_zero, mixture.log_zero, mixture.log_weight + draw.log_prob)
        return ScoredDraw(jnp.where(is_zero, 0.0, nonzero), log_prob)

    draws = _draw_scored(broadcast_map(get_parent, (dist,), get_event_ndims(dist)), key, shape)
    u = random.draw_uniform(random.create_seeds(key, shape, ZERO_STREAM))
    return _map_draws(replace_by_zero, dist, draws, u)


def _transform_draw(dist: BoundDistribution, draw: ScoredDraw) -> ScoredDraw:
    """Map a draw of the base distribution to one of `dist`."""
    base, bijector = _find_base(dist)
    assert base is not None
    if bijector is None:
        return draw
    if draw.log_x is not None:
        return _transform_logarithms(bijector, draw.log_x, draw.log_prob)

    def get_bijector(dist: BoundDistribution) -> Bijector:
        bijector = _find_base(dist)[1]
        assert bijector is not None
        return bijector

    def apply_bijector(args: Tree) -> ScoredDraw:
        dist, (y, log_prob, _) = args
        bijector = get_bijector(dist)
        return ScoredDraw(bijector.forward(y), log_prob - bijector.compute_log_jacobian(y))

    def extrapolate_bijector(tail: PowerTail, args: Tree) -> ScoredDraw:
        dist, (y, log_prob, _) = args
        bijector = get_bijector(dist)
        rounded = lax.stop_gradient(bijector.forward(y))
        x = tail.extrapolate_image(jax.vmap(bijector.forward)(tail.nodes), log_prob, rounded)
        log_jacobians = jax.vmap(bijector.compute_log_jacobian)(tail.nodes)
        return ScoredDraw(x, log_prob - tail.extrapolate_values(log_jacobians, log_prob))

    return extrapolate_near_end(apply_bijector, extrapolate_bijector, base, draw.x, (dist, draw))


def _transform_logarithms(bijector: Bijector, log_y: Array, log_prob: Array) -> ScoredDraw:
    """Map a vector, by following the tangent in the log of each entry that is nearly 0."""

    def apply_bijector(log_y: Array) -> tuple[Array, Array]:
        return bijector.forward(y := jnp.exp(log_y)), bijector.compute_log_jacobian(y)

    clipped = jnp.where(log_y < _MIN_LOG_ENTRY, _MIN_LOG_ENTRY, log_y)
    (x, log_jacobian), (step, change) = jax.jvp(apply_bijector, (clipped,), (log_y - clipped,))
    x += jnp.where(jnp.abs(step) > _MIN_LOGARITHMIC_SLOPE, step, 0.0)
    return ScoredDraw(x, log_prob - log_jacobian - change)
