"""Sets for a family's observations, and for its named parameters.

>>> import expfam_jax as ef
>>> ef.support.interval(0, 5).description
'[0, 5]'
"""

from math import inf

import numpy.typing as npt

from .domains import array_supports, supports
from .domains import array_supports as complex_supports
from .domains.atom_support import SupportWithAtom
from .domains.correlation import CorrelationMatrices
from .domains.kronecker import RealMatrices
from .domains.manifolds import Torus
from .domains.supports import Endpoint

__all__ = [
    "circle",
    "complex_plane",
    "complex_vector",
    "compositions",
    "correlation_matrix",
    "counts",
    "degrees_of_freedom",
    "finite",
    "hermitian",
    "integers",
    "interval",
    "lower_cholesky",
    "mean_and_covariance",
    "mean_and_variance",
    "nonnegative",
    "positive",
    "positive_definite",
    "positive_vector",
    "real",
    "real_matrix",
    "real_vector",
    "shorter_positive_vector",
    "simplex",
    "sphere",
    "torus",
    "unit_disc",
    "unit_interval",
    "with_zero",
]

_OPEN, _POSITIVE = (False, False), "the vectors of positive numbers"

real = supports.Interval(-inf, inf)
positive = supports.Interval(0, inf, closed=_OPEN)
nonnegative = supports.Interval(0, inf)
unit_interval = supports.Interval(0, 1)
degrees_of_freedom = supports.DegreesOfFreedom(0, inf, closed=_OPEN)
counts = supports.Integers(0, inf, "the whole numbers from 0")
circle = supports.Circle()
real_vector = supports.Interval(-inf, inf, "the real vectors", ndim=1)
positive_vector = supports.Interval(0, inf, _POSITIVE, closed=_OPEN, ndim=1)
shorter_positive_vector = supports.ShorterVector(0, inf, _POSITIVE, closed=_OPEN, ndim=1)
sphere = array_supports.Sphere()
torus = Torus()
simplex = array_supports.Simplex()
positive_definite = array_supports.PositiveDefinite()
correlation_matrix = CorrelationMatrices()
real_matrix = RealMatrices()
lower_cholesky = array_supports.LowerCholesky()
mean_and_variance = array_supports.MeanAndCovariance(ndim=1)
mean_and_covariance = array_supports.MeanAndCovariance(ndim=2)
complex_plane = complex_supports.Complex(is_vector=False)
complex_vector = complex_supports.Complex(is_vector=True)
unit_disc = complex_supports.Disc()
hermitian = complex_supports.Hermitian()


def interval(
    low: Endpoint,
    high: Endpoint,
    description: str = "",
    *,
    closed: tuple[bool, bool] | None = None,
) -> supports.Interval:
    """Create the set of the real numbers between two bounds.

    Args:
        low: the lower bound, a scalar that may be −inf or traced.
        high: the upper bound, a scalar that may be inf or traced.
        description: the text that error messages use for the set, in place of its bounds.
        closed: whether a parameter may equal `low`, and whether it may equal `high`. By default
            it may equal each bound that is finite.

    Returns:
        A set of scalars, for a family's `support` or `parameters`.
    """
    return supports.Interval(low, high, description, closed=closed)


def with_zero(values: supports.Interval) -> SupportWithAtom:
    """Create the set of a continuous scalar that is exactly 0 with a positive probability.

    A family's density is that probability at 0, where T and h must be finite. Its `tails` hint
    counts the probability in P(X ≤ x) for every x ≥ 0.

    >>> import expfam_jax as ef
    >>> ef.support.with_zero(ef.support.positive).description
    '0, and (0, inf)'

    Args:
        values: the interval of the other values, such as `positive`.

    Returns:
        A set of scalars, for a family's `support`.
    """
    if not isinstance(values, supports.Interval) or values.ndim:
        raise TypeError("with_zero takes an interval of scalars, such as ef.support.positive.")
    return SupportWithAtom(values)


def integers(low: Endpoint, high: Endpoint, description: str = "") -> supports.Integers:
    """Create the set of the integers between two bounds, both of which are included.

    Args:
        low: the smallest value, a scalar that may be −inf or traced.
        high: the largest value, a scalar that may be inf or traced.
        description: the text that error messages use for the set, in place of its bounds.

    Returns:
        A set of scalars, for a family's `support` or one of its constants.
    """
    return supports.Integers(low, high, description)


def compositions(total: Endpoint, description: str = "") -> array_supports.Compositions:
    """Create the set of the vectors of counts that have a given sum.

    Args:
        total: the sum of each vector, a scalar that may be traced.
        description: the text that error messages use for the set.

    Returns:
        A set of vectors of any length, for a family's `support`.
    """
    return array_supports.Compositions(total, description)


def finite(values: npt.ArrayLike) -> supports.Finite:
    """Create a set from a list of its outcomes.

    Args:
        values: distinct, finite outcomes, of shape `(outcome_count, *event_shape)`. Integers
            reach a family's functions as integers.

    Returns:
        A discrete set, for a family's `support`.
    """
    return supports.Finite(values)
