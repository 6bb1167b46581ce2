"""Detecting data that were clamped to the range of their float type, and so bias an estimate."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.placement import AnyArray
from ..backend.reductions import compute_dot
from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution, compute_full_natural
from ..core.bound_family import BoundFamily
from ..core.spec import FamilySpec
from ..derived.zero_mixture import find_zero_mixture
from ..domains.array_supports import MeanAndCovariance, PositiveDefinite, Simplex
from ..domains.supports import Interval
from ..domains.symmetries import Values

# Clamping may bias an estimate by this many of its standard errors.
_MAX_BIAS = 0.25
# Floats are so sparse beside an end such as 1 that ordinary data reach it, so its limit is looser.
# A Beta(0.1, 0.1) has a bias of about 0.3 in 500 draws, and its intervals keep their coverage.
MAX_NONZERO_END_BIAS = 2.0
# A tail's exponent is measured between these multiples of its smallest distance from the boundary.
_PROBES = np.array([2.0**4, 2.0**14])
# A matrix is probed at this eigenvalue, so that the result does not depend on the data's units.
_PROBE_EIGENVALUE = 1e-150
# An exponent that the free parameters change by a smaller fraction is fixed by the others.
_MIN_EXPONENT_SENSITIVITY = 1e-6


class _Tail(NamedTuple):
    """An end of the support that floats can approach only to the distance `floor`.

    Attributes:
        points: two observations, at distances in the ratio of `_PROBES`.
        volume_exponent: the power of the distance in the volume element of its logarithm.
    """

    points: AnyArray
    floor: AnyArray | float
    volume_exponent: AnyArray | float = 1
    max_bias: AnyArray | float = _MAX_BIAS


def is_clamped(family: BoundFamily, values: Values, count: Array, dtype: np.dtype) -> Array | None:
    """Whether an estimate implies that its data were clamped to the range of `dtype`.

    Near a boundary the probability within a distance d is about dᵃ, for an exponent a that follows
    from η, T and h. The data cannot show the part beyond the last float. That biases the estimate
    by about that probability times √`count`, in standard errors. The test reads no observation, so
    it costs the same for any amount of data. It gives None if the support has no such boundary.
    """
    family, values, count = lax.stop_gradient((family, values, count))
    if (mixture := find_zero_mixture(BoundDistribution(family, values))) is not None:
        parent, nonzero_count = mixture.parent, count * jnp.exp(mixture.masses.nonzero)
        return is_clamped(parent.family, parent.values, nonzero_count, dtype)
    flags = []
    for tail in _list_tails(BoundDistribution(family, values), dtype):

        def compute_exponent(values: Values, tail: _Tail = tail) -> Array:
            return _compute_tail_exponent(BoundDistribution(family, values), tail)

        if family.is_restricted:
            # A fixed exponent, such as a known shape, takes nothing from the clamped logarithms.
            exponent, change = jax.jvp(compute_exponent, (values,), (values,))
            is_free = jnp.abs(change) > _MIN_EXPONENT_SENSITIVITY * jnp.abs(exponent)
            exponent = jnp.where(is_free, exponent, jnp.nan)
        else:
            exponent = compute_exponent(values)
        max_exponent = (jnp.log(count) / 2 - jnp.log(tail.max_bias)) / -jnp.log(tail.floor)
        flags.append(jnp.abs(exponent) < max_exponent)
    return functools.reduce(jnp.logical_or, flags) if flags else None


def measure_clamping(spec: FamilySpec, x: Array, dtype: np.dtype) -> Array:
    """For each scalar that is the last `dtype` float at an end, 1 / that end's limit; else 0."""
    limits = np.finfo(dtype)
    scores = ((x > 0) & ((x <= float(limits.tiny)) | (x >= float(limits.max)))) / _MAX_BIAS
    if (support := spec.static_observed_support) is None:
        return scores
    ends = jnp.array([support.low, support.high], dtype)
    is_last = (x[:, None] == jnp.nextafter(ends, ends[::-1])) & jnp.isfinite(ends) & (ends != 0)
    return scores + is_last.any(1) / MAX_NONZERO_END_BIAS


def exceeds_clamping_limit(total_score: Array, count: Array) -> Array:
    """The criterion of `is_clamped`, from the weighted sum of `measure_clamping` over the rows."""
    return total_score > jnp.sqrt(count)


def has_overflowed(x: Array, weights: Array) -> Array:
    """Whether too many rows of `x` have an entry that is the largest float32 or float64.

    Where such rows dominate a fit, its estimate has light tails, which `is_clamped` would accept.
    """
    magnitudes = jnp.abs(x).reshape(len(x), -1)
    is_largest = (magnitudes == float(np.finfo(np.float32).max)) | (
        magnitudes == np.finfo(float).max
    )
    return exceeds_clamping_limit(weights @ is_largest.any(1) / _MAX_BIAS, weights.sum())


def _create_end_tail(end: AnyArray | float, direction: int, limits: np.finfo) -> _Tail:
    """For the end of an interval, from which the interval extends in `direction`."""
    module, tiny = jnp if isinstance(end, Array) else np, float(limits.tiny)
    is_finite = module.isfinite(end)
    is_nonzero = is_finite & (end != 0)
    spacing = module.abs(module.where(is_nonzero, end, 0.0)) * float(limits.epsneg)
    near_points = module.where(is_finite, end, 0.0) + direction * (spacing + tiny) * _PROBES
    return _Tail(
        points=module.where(is_finite, near_points, -direction / (tiny * _PROBES)),
        floor=module.where(is_nonzero, float(limits.epsneg), tiny),
        volume_exponent=module.where(is_finite, 1, -1),
        max_bias=module.where(is_nonzero, MAX_NONZERO_END_BIAS, _MAX_BIAS),
    )


def _list_matrix_tails(size: int, limits: np.finfo, is_complex: bool = False) -> list[_Tail]:
    """The tails of the smallest and of the largest eigenvalue."""
    # The floor is relative: the ratio of eigenvalues at which a matrix is singular to rounding.
    floor = size * float(limits.eps) if size > 1 else float(limits.tiny)
    identity, is_last = np.eye(size), np.arange(size) == size - 1
    diagonals = np.where(is_last, _PROBE_EIGENVALUE * _PROBES[:, None], 1.0)[:, None]
    # The largest eigenvalue's distance from each other one is a factor of the volume element. In a
    # complex matrix that factor is squared.
    volume_exponent = -1 - (size - 1) * (1 + is_complex)
    return [_Tail(identity * diagonals, floor), _Tail(identity / diagonals, floor, volume_exponent)]


def _list_tails(distribution: BoundDistribution, dtype: np.dtype) -> list[_Tail]:
    family, limits = distribution.bound_family, np.finfo(dtype)
    spec, size = family.spec, family.event_size or 1
    support = spec.static_observed_support
    if isinstance(spec.static_support, Interval) and not (
        spec.static_support.ndim or spec.static_support.is_discrete or spec.is_scale_mixture
    ):
        # The image of an interval, or a constant, may put an end anywhere.
        if support is None or (spec.has_moving_boundary and not spec.is_truncated):
            support = family.observed_support
        elif (support.low, support.high) == (-math.inf, math.inf):
            return []
        ends = (support.low, 1), (support.high, -1)
        return [_create_end_tail(end, direction, limits) for end, direction in ends]
    if isinstance(support, Simplex) and size > 1:
        # The entry with the smallest gradient at the centre has the most mass near 0.
        gradient = jax.grad(_compute_log_kernel, 1)(distribution, support.get_example(size))
        is_probed, tiny = jnp.arange(size) == jnp.argmin(gradient), float(limits.tiny)
        return [_Tail(jnp.where(is_probed, tiny * _PROBES[:, None], 1 / (size - 1)), tiny)]
    if isinstance(support, PositiveDefinite):
        tails = _list_matrix_tails(size, limits, support.is_complex)
        return [
            tail._replace(points=support.encode_value(np.asarray(tail.points))) for tail in tails
        ]
    if isinstance(support, MeanAndCovariance):
        _, tail = _list_matrix_tails(size, limits)
        points = np.pad(tail.points, ((0, 0), (1, 0), (0, 0))).reshape(2, *family.event_shape)
        # The mean's range grows as the square root of the largest eigenvalue.
        return [tail._replace(points=points, volume_exponent=tail.volume_exponent - 0.5)]
    return []


def _compute_log_terms(family: BoundFamily, x: Array) -> tuple[Tree, Array]:
    """T and log h at an observation. The latter is NaN outside the support."""
    y, log_jacobian, is_inside = family.transform_inverse(x)
    log_base = jnp.where(is_inside, family.compute_log_base(y) - log_jacobian, jnp.nan)
    return family.compute_statistic(y), log_base


def _compute_log_kernel(distribution: BoundDistribution, x: Array) -> Array:
    """The log-density, without A."""
    statistic, log_base = _compute_log_terms(family := distribution.bound_family, x)
    return compute_dot(family.add_offset(compute_full_natural(distribution)), statistic) + log_base


def _compute_tail_exponent(distribution: BoundDistribution, tail: _Tail) -> Array:
    family, log_ratio = distribution.bound_family, math.log(_PROBES[1] / _PROBES[0])
    terms = jax.vmap(functools.partial(_compute_log_terms, family))(jnp.asarray(tail.points))
    # These differences do not depend on the estimate, so a batch shares them.
    statistic, log_base = jax.tree.map(lambda pair: (pair[1] - pair[0]) / log_ratio, terms)
    eta = family.add_offset(compute_full_natural(distribution))
    return compute_dot(eta, statistic) + (log_base + tail.volume_exponent)
