"""The base class of predictive distributions, which maps their methods over a batch."""

import abc
import functools
from collections.abc import Callable, Hashable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape, get_batch_shape
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.precision import get_result_dtype, jit_in_float64
from ..backend.trees import Tree, fill_nan_unless, is_traced, pytree, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution, is_valid
from ..derived import cumulative
from ..derived.censoring import CensoredValue, compute_row_terms
from ..derived.density import SumWithMagnitude
from ..derived.evaluation import call_with_fallbacks, trace_with_fallbacks
from ..distributions.censored import Censored
from ..distributions.distribution import Distribution, read_censored_points
from ..distributions.family import Family
from ..distributions.scalar_tails import ScalarTails
from ..domains.supports import Circle
from ..inputs.conversion import DataLike, as_numbers, as_shape, check_key
from ..inputs.labels import align_value
from ..inputs.validation import check_broadcast, read_probability
from ..numerics.tail_probabilities import Tail
from .quantiles import search_quantile


@pytree
class Predictive(ScalarTails):
    """The distribution of a new observation, averaged over each posterior of a batch.

    >>> import expfam_jax as ef
    >>> visits = ef.posterior(ef.Poisson, [3, 1, 4], prior=ef.Gamma(2.0, 1.0)).predictive()
    >>> round(float(visits.variance()), 5), visits.icdf([0.05, 0.95]).tolist()
    (3.125, [0.0, 6.0])

    Attributes:
        family: the family of the observations.
    """

    family: Family
    # Whether an eager call first compiles a program without its fallbacks.
    _defers_fallbacks: ClassVar[bool] = False

    @abc.abstractmethod
    def _compute_element_log_prob(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _compute_element_mean(self) -> Array: ...

    @abc.abstractmethod
    def _compute_element_variance(self) -> Array: ...

    @abc.abstractmethod
    def _draw_distributions(self, key: Array, shape: Shape) -> Distribution:
        """Distributions whose parameters are drawn from the posterior."""

    @abc.abstractmethod
    def _get_chunk_size(self, is_integral: bool) -> int | None:
        """The number of log-densities to compute at once, or of moments and tails."""

    def _create_typical_distribution(self) -> BoundDistribution:
        """For a scalar x, a distribution in the posterior's bulk. It is invalid if that is."""
        raise NotImplementedError

    def _compute_interior_tail(self, x: Array) -> Tail:
        """One element's tail, at a scalar x between the ends of the support."""
        raise NotImplementedError

    def _compute_interior_quantile(self, below: Array, above: Array, slack: Array) -> Array:
        typical = lax.stop_gradient(self._create_typical_distribution())
        compute_tail = functools.partial(
            cumulative.extend_tails, typical, compute_interior=self._compute_interior_tail
        )
        return search_quantile(compute_tail, typical, below, above, slack)

    def _get_result_dtype(self, *x: Array) -> np.dtype:
        return get_result_dtype(self, *x)

    def _prepare_log_prob(self) -> Predictive:
        """Return a copy that holds just the fields that `_compute_element_log_prob` reads."""
        return self

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of posteriors."""
        return get_batch_shape(self, get_event_ndims(self, self.family._bound))

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return self.family.spec.static_support.get_public_shape(self.family.event_size)

    def __repr__(self) -> str:
        return f"Predictive({self.family!r})"

    def log_prob(self, x: DataLike | Censored) -> Array:
        """The log-density of one new observation.

        Args:
            x: observations, whose leading axes broadcast against `batch_shape`. For `ef.Censored`
                data, the result is each row's log-probability, given that it lies in its window.

        Returns:
            An array of the broadcast shape, which is −inf outside the support.
        """
        points = read_censored_points(self.family._bound, self._align_argument(x, "x"))
        if isinstance(points, CensoredValue):
            self._check_has_cdf()
            return self._evaluate_batch(_compute_censored_log_prob, points)
        function = type(self)._compute_element_log_prob
        return self._prepare_log_prob()._evaluate_batch(
            function, points, is_integral=False, dtype=self._get_result_dtype(points)
        )

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Independent draws, each with its own draw of the parameters.

        Args:
            key: a JAX random key.
            shape: the number of draws, or the shape of an array of them.

        Returns:
            An array of shape `shape + batch_shape + event_shape`.
        """
        check_key(key, "sample")
        parameter_key, observation_key = jax.random.split(key)
        return self._draw_distributions(parameter_key, as_shape(shape)).sample(observation_key)

    def mean(self) -> Array:
        """E[x], of shape `batch_shape + event_shape`.

        It is infinite where the integral diverges, or NaN if it may diverge in both tails.
        """
        mean = self._evaluate_batch(type(self)._compute_element_mean)
        return self.family.spec.static_support.decode_value(mean)

    def variance(self) -> Array:
        """E|x − E x|² for each entry of x, of shape `batch_shape + event_shape`.

        It is infinite where the integral diverges, and NaN where `mean` is.
        """
        variance = self._evaluate_batch(type(self)._compute_element_variance)
        if not self.family.spec.static_support.is_complex:
            return variance
        return variance.reshape(*self.batch_shape, *self.event_shape, 2).sum(-1)

    def stddev(self) -> Array:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance())

    def _align_argument(self, value: object, name: str) -> object:
        return align_value(value, len(self.event_shape), self.family._axis_labels, name)

    def _check_has_cdf(self) -> None:
        support = self.family.spec.static_support
        if support.ndim or isinstance(support, Circle):
            raise ValueError(
                f"A predictive cdf needs a real scalar x, and {self.family.spec.name}'s lies in "
                f"{support.description}. Take quantiles of draws instead."
            )

    def _evaluate_tails(self, x: DataLike) -> tuple[Array, Array, Array]:
        self._check_has_cdf()
        return self._evaluate_batch(_compute_tails, as_numbers(self._align_argument(x, "x"), "x"))

    def _evaluate_cdf(self, x: DataLike) -> Array:
        return self._evaluate_tails(x)[0]

    def _evaluate_log_tail(self, x: DataLike, is_upper: bool) -> Array:
        _, lower, upper = self._evaluate_tails(x)
        return upper if is_upper else lower

    def _evaluate_quantile(self, q: DataLike, is_upper: bool) -> Array:
        self._check_has_cdf()
        probabilities, rounding = read_probability(self._align_argument(q, "q"))
        return self._evaluate_batch(
            _compute_quantile, probabilities, is_upper=is_upper, rounding=rounding
        )

    def _evaluate_batch(
        self,
        function: Callable[..., Tree],
        *x: Array | CensoredValue,
        is_integral: bool = True,
        dtype: np.dtype | None = None,
        **options: Hashable,
    ) -> Tree:
        """Map `function(element, *x, **options)` over the batch."""
        compiled = functools.partial(
            _map_elements,
            self,
            x,
            function=function,
            is_integral=is_integral,
            options=tuple(options.items()),
            dtype=self._get_result_dtype(*jax.tree.leaves(x)) if dtype is None else dtype,
        )
        return call_with_fallbacks(compiled, self._defers_fallbacks and not is_traced((self, x)))


def _evaluate_if_valid[X](
    function: Callable[[Predictive, BoundDistribution, X], Tree],
    predictive: Predictive,
    x: X,
) -> Tree:
    typical = lax.stop_gradient(predictive._create_typical_distribution())
    valid = is_valid(typical)
    predictive, x = stop_gradient_unless(valid, (predictive, x))
    return fill_nan_unless(valid, function(predictive, typical, x))


def _compute_tails(predictive: Predictive, x: Array) -> tuple[Array, Array, Array]:
    """The cdf and the logs of both tails, which share one program."""

    def compute_values(predictive: Predictive, typical: BoundDistribution, x: Array) -> Tree:
        tail = cumulative.extend_tails(typical, x, predictive._compute_interior_tail)
        return tail.cdf, *tail.logs

    return _evaluate_if_valid(compute_values, predictive, x)


def _compute_censored_log_prob(predictive: Predictive, x: CensoredValue) -> Array:
    def compute_value(
        predictive: Predictive, typical: BoundDistribution, x: CensoredValue
    ) -> Array:
        def compute_density(_: BoundDistribution, point: Array) -> SumWithMagnitude:
            return SumWithMagnitude(predictive._compute_element_log_prob(point), jnp.zeros(()))

        compute_tail = functools.partial(
            cumulative.extend_tails, compute_interior=predictive._compute_interior_tail
        )
        return compute_row_terms(typical, x, compute_density, compute_tail).value

    return _evaluate_if_valid(compute_value, predictive, x)


def _compute_quantile(
    predictive: Predictive, q: Array, *, is_upper: bool, rounding: float
) -> Array:
    def compute_value(predictive: Predictive, typical: BoundDistribution, q: Array) -> Array:
        below, above = (1 - q, q) if is_upper else (q, 1 - q)
        solve = functools.partial(predictive._compute_interior_quantile, slack=rounding * q)
        return cumulative.extend_quantile(typical, below, above, solve)

    return _evaluate_if_valid(compute_value, predictive, q)


@jit_in_float64
def _map_elements(
    predictive: Predictive,
    x: tuple[Array | CensoredValue, ...],
    *,
    function: Callable[..., Tree],
    is_integral: bool,
    options: tuple[tuple[str, Hashable], ...],
    defers_fallbacks: bool,
) -> Tree:
    def compute_element(predictive: Predictive, *x: Array) -> Tree:
        return function(predictive, *(value.astype(float) for value in x), **dict(options))

    args, family = (predictive, *x), predictive.family._bound
    ndims = get_event_ndims(predictive, family) + [len(family.event_shape)] * len(
        jax.tree.leaves(x)
    )
    check_broadcast(args, ndims, "the posterior and x")
    chunk_size = predictive._get_chunk_size(is_integral)
    compute = functools.partial(map_in_chunks, compute_element, args, ndims, chunk_size)
    return trace_with_fallbacks(compute, defers_fallbacks)
