"""A mixture's weights, and sums weighted by them, with one-sided derivatives where a term is 0."""

import abc
import functools
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import support
from ...backend.batching import broadcast_map
from ...backend.branches import checkpoint_if_any
from ...backend.event_ndims import Vectors, get_event_ndims
from ...backend.jaxprs import push_forward
from ...backend.placement import AnyArray
from ...backend.precision import jit_in_float64
from ...backend.readback import read_reduction
from ...backend.trees import (
    Tree,
    concatenate_leaves,
    is_traced,
    isolate_derivative,
    pytree,
    stop_gradient_unless,
)
from ...core.bound_distribution import BoundDistribution, is_valid
from ...derived.boundary import can_lie_on_boundary, compute_inward_offsets, factor_density
from ...domains.supports import Support
from ...inputs.conversion import as_parameter, as_values
from ...inputs.messages import describe_index
from ...inputs.validation import find_first_failure, format_array
from ...numerics.elementary import log
from ...numerics.special import logsumexp

# exp(400) is finite and its square is not, so two such factors keep 0 at 0 and overflow the rest.
_MAX_HALF_LOG = 400.0
# Weights that were rounded to float32 sum to 1 within this.
_SUM_TOLERANCE = 1e-5


def _compute_log_sum(logs: Array) -> Array:
    """`logsumexp`, with no NaN in its derivative where it is infinite."""
    peak = lax.stop_gradient(logs.max(-1))
    is_infinite = jnp.isinf(peak)
    return jnp.where(is_infinite, peak, logsumexp(jnp.where(is_infinite[..., None], 0.0, logs)))


def _normalize_logs(logs: Array) -> Array:
    """`log_softmax`. A single +inf has the whole share; several, or only −inf, give NaN."""
    is_infinite = logs == jnp.inf
    is_limit = is_infinite.sum(-1, keepdims=True) == 1
    logs = jnp.where(is_limit, jnp.where(is_infinite, 0.0, -jnp.inf), logs)
    log_total = logsumexp(logs)[..., None]
    return logs - jnp.where(log_total == jnp.inf, jnp.nan, log_total)


class Terms(NamedTuple):
    """Non-negative terms along a last axis, each equal to `exp(log_scale) * factor`.

    `factor` is 1, or else it is 0 and carries the term's derivative, which `logs` cannot.
    """

    logs: Array
    log_scale: Array
    factor: Array

    @classmethod
    def from_logs(cls, logs: Array) -> Terms:
        return cls(logs, logs, jnp.ones(()))

    def multiply_terms(self, other: Terms) -> Terms:
        return Terms(
            self.logs + other.logs, self.log_scale + other.log_scale, self.factor * other.factor
        )

    def apply_weights(self, weights: Terms) -> Terms:
        """The product, in which a weight of 0 cancels even an infinite term."""
        product = self.multiply_terms(weights)
        return product._replace(logs=jnp.where(weights.logs == -jnp.inf, -jnp.inf, product.logs))

    def compute_zero_terms(self, log_unit: Array) -> Array:
        """Zeros, with the derivatives of the terms that are 0, in units of `exp(log_unit)`."""
        half_log = (self.log_scale - log_unit) / 2
        is_zero = (self.factor == 0) & ~jnp.isnan(half_log)
        half_log = jnp.where(half_log < _MAX_HALF_LOG, half_log, _MAX_HALF_LOG)
        root = jnp.exp(jnp.where(is_zero, half_log, -jnp.inf))
        return isolate_derivative(jnp.where(is_zero, self.factor, 0.0) * root * root)

    def _split_total(self) -> tuple[Array, Array]:
        """The log of the total of the nonzero terms, and the zero terms relative to that total."""
        log_total = _compute_log_sum(self.logs)
        return log_total, self.compute_zero_terms(log_total[..., None])

    def compute_log_total(self) -> Array:
        log_total, zeros = self._split_total()
        return log_total + isolate_derivative(jnp.log1p(zeros.sum(-1)))

    def compute_total(self) -> Array:
        zeros = self.compute_zero_terms(jnp.zeros(()))
        return jnp.exp(_compute_log_sum(self.logs)) + isolate_derivative(zeros.sum(-1))

    def compute_log_shares(self) -> Array:
        zeros = self._split_total()[1].sum(-1, keepdims=True)
        return _normalize_logs(self.logs) - isolate_derivative(jnp.log1p(zeros))

    def compute_shares(self) -> Array:
        shares, zeros = jnp.exp(_normalize_logs(self.logs)), self._split_total()[1]
        total = zeros.sum(-1, keepdims=True)
        return shares + isolate_derivative((zeros - shares * total) / (1 + total))


def factor_logs(
    logs: Array,
    distribution: BoundDistribution,
    arrays: list[Array],
    log_function: Callable[..., Array],
    event_ndims: tuple[int, ...],
) -> Terms:
    """`logs`, with the derivatives that a parameter on its boundary hides in a value of −inf.

    `logs` holds `log_function(distribution, *arrays)` over the batch. The factors are computed only
    under differentiation, since they change no value.
    """
    if not can_lie_on_boundary(distribution):
        return Terms.from_logs(logs)

    def factor_element(element: BoundDistribution, x: Array, *others: Array) -> tuple[Array, Array]:
        element, x = stop_gradient_unless(is_valid(element), (element, x.astype(float)))
        return factor_density(element, x, lambda element, x: log_function(element, x, *others))

    def is_on_boundary(element: BoundDistribution) -> Array:
        return (concatenate_leaves(compute_inward_offsets(element)) != 0).any()

    def compute_terms(logs: Array, distribution: BoundDistribution, arrays: list[Array]) -> Terms:
        ndims = get_event_ndims(distribution)
        factored = checkpoint_if_any(
            broadcast_map(is_on_boundary, (distribution,), ndims),
            lambda: broadcast_map(factor_element, (distribution, *arrays), [*ndims, *event_ndims]),
            (logs, jnp.ones(logs.shape)),
        )
        # A log of −inf may have an infinite derivative, which its share of 0 would turn into NaN.
        return Terms(jnp.where(logs == -jnp.inf, -jnp.inf, logs), *factored)

    @jax.custom_jvp
    def defer_terms(logs: Array, distribution: BoundDistribution, arrays: list[Array]) -> Terms:
        return Terms(logs, logs, jnp.ones(logs.shape))

    @functools.partial(defer_terms.defjvp, symbolic_zeros=True)
    def differentiate_terms(primals: Tree, tangents: Tree) -> Tree:
        return compute_terms(*primals), push_forward(compute_terms, primals, tangents)

    return defer_terms(logs, distribution, arrays)


@pytree
class Mixing(abc.ABC):
    """A mixture's weights along a last axis, in the form that the user gave."""

    values: Vectors
    name: ClassVar[str]
    domain: ClassVar[Support]
    requirement: ClassVar[str]

    @staticmethod
    @abc.abstractmethod
    def is_valid(values: AnyArray) -> AnyArray: ...

    @abc.abstractmethod
    def get_weights(self) -> Array: ...

    @abc.abstractmethod
    def get_logits(self) -> Array: ...

    @abc.abstractmethod
    def normalize_weights(self) -> Array: ...

    @abc.abstractmethod
    def to_terms(self) -> Terms: ...

    @classmethod
    def _is_batch_valid(cls, _: ModuleType, values: AnyArray) -> Tree:
        return cls.is_valid(values).all()

    @classmethod
    def read_argument(cls, values: object, name: str) -> Self:
        """Convert the argument `name`. Its values are validated unless they are traced."""
        array = as_parameter(as_values(cls.domain, values, name), name, False)
        if not array.ndim or not array.shape[-1]:
            raise ValueError(
                f"{name} must end in an axis with one entry for each component, but has shape "
                f"{array.shape}."
            )
        if not is_traced(array) and not read_reduction(cls._is_batch_valid, array):
            host_array = np.asarray(array, float)
            if (index := find_first_failure(cls.is_valid(host_array))) is not None:
                raise ValueError(
                    f"{name} {cls.requirement}, but are {format_array(host_array[index])}"
                    f"{describe_index(index)}."
                )
        return cls(array)


@pytree
class Weights(Mixing):
    """Probabilities. Their derivative at 0 is one-sided."""

    name = "weights"
    domain = support.simplex
    requirement = "must not be negative, and must sum to 1"

    @staticmethod
    @override
    def is_valid(values: AnyArray) -> AnyArray:
        return (values >= 0).all(-1) & (abs(values.sum(-1) - 1) < _SUM_TOLERANCE)

    @override
    def get_weights(self) -> Array:
        return self.values

    @override
    def get_logits(self) -> Array:
        return _compute_log_weights(self)

    @override
    def normalize_weights(self) -> Array:
        # In float32 the weights sum to 1 only roughly. That is no part of their derivative.
        total = jnp.where(self.is_valid(self.values), self.values.sum(-1), jnp.nan)
        return self.values / lax.stop_gradient(total)[..., None]

    @override
    def to_terms(self) -> Terms:
        weights = self.normalize_weights()
        is_zero = weights == 0
        log_scale = log(jnp.where(is_zero, 1.0, weights))
        return Terms(
            jnp.where(is_zero, -jnp.inf, log_scale), log_scale, jnp.where(is_zero, weights, 1.0)
        )


@pytree
class Logits(Mixing):
    """Log-probabilities, up to a common constant."""

    name = "logits"
    domain = support.real_vector
    requirement = "must have no NaN, at most one +inf, and an entry above -inf"

    @staticmethod
    @override
    def is_valid(values: AnyArray) -> AnyArray:
        return (values.max(-1) > -np.inf) & ((values == np.inf).sum(-1) <= 1)

    @override
    def get_weights(self) -> Array:
        return _compute_weights(self)

    @override
    def get_logits(self) -> Array:
        return self.values

    @override
    def normalize_weights(self) -> Array:
        return jnp.exp(_normalize_logs(self.values))

    @override
    def to_terms(self) -> Terms:
        return Terms.from_logs(_normalize_logs(self.values))


_compute_weights = jit_in_float64(Logits.normalize_weights)
_compute_log_weights = jit_in_float64(lambda weights: weights.to_terms().logs)
