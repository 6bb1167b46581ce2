"""An estimate with an interval, as an estimator of a study returns it."""

from typing import NamedTuple

from jax.typing import ArrayLike


class Interval(NamedTuple):
    """An estimate and its interval, whose coverage and width `monte_carlo` measures.

    An estimator returns it in a dict, under the name of its target. A replicate in which any of the
    three is NaN counts as a failure.

    >>> import expfam_jax as ef
    >>> ef.Interval(0.4, 0.1, 0.7).high
    0.7

    Attributes:
        estimate: the point estimate, of any shape.
        low: the lower end, which broadcasts to that shape; −inf for a one-sided interval.
        high: the upper end, likewise. The interval includes both ends.
    """

    estimate: ArrayLike
    low: ArrayLike
    high: ArrayLike
