"""Recognising a Gaussian family by the values of its T, whatever its parameters and hints."""

import functools
import math

import jax
import numpy as np

from ..backend.host import evaluate_on_host
from ..core.bound_family import BoundFamily
from ..core.inspection import find_statistic_leaves, has_flat_base
from ..core.spec import FamilySpec
from ..domains.supports import Interval
from ..numerics.starting_points import generate_irregular_values

# The relative difference that rounding may leave between two forms of one square.
_SQUARE_TOLERANCE = 1e-12


@functools.lru_cache(1024)
def _find_square_ndim(spec: FamilySpec, size: int | None) -> int | None:
    family, support = BoundFamily(spec, size, {}), spec.support
    is_real_space = type(support) is Interval and support.ndim < 2 and not any(support.bounded)
    if not is_real_space or spec.constants or spec.is_transformed:
        return None
    if find_statistic_leaves(family).identity != 0 or not has_flat_base(family):
        return None
    count = math.prod(family.event_shape)
    x = (generate_irregular_values(count) * (-1) ** np.arange(1, count + 1)).reshape(
        family.event_shape
    )
    leaves = jax.tree.leaves(evaluate_on_host(BoundFamily.compute_statistic, family, x))
    if len(leaves) != 2 or (square := leaves[1]).shape != x.shape * square.ndim:
        return None
    expected = (np.sum(x * x), x * x, np.outer(x, x))[square.ndim]
    return square.ndim if np.allclose(square, expected, _SQUARE_TOLERANCE, 0) else None


def is_gaussian(family: BoundFamily) -> bool:
    """Whether x is a real Gaussian scalar or vector: T is x beside ‖x‖², x² or xxᵀ."""
    return _find_square_ndim(family.spec, family.event_size) is not None


def has_full_covariance(family: BoundFamily) -> bool:
    """Whether x is a Gaussian vector whose entries may be correlated."""
    return _find_square_ndim(family.spec, family.event_size) == 2
