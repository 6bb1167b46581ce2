"""This library's distributions as NumPyro distributions. Only `to_numpyro` imports this module."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from numpyro.distributions import constraints, kl

from ..backend.batching import Shape, map_leaves
from ..backend.event_ndims import get_event_ndims
from ..backend.trees import is_traced
from ..domains.supports import Circle
from .base import BaseDistribution
from .divergences import UnrelatedFamiliesError, kl_divergence
from .numpyro_constraints import create_constraint
from .support_sets import evaluate_eagerly


def _align_batch_axes(distribution: BaseDistribution) -> BaseDistribution:
    """Give every leaf all the batch axes, so that NumPyro's `scan` can stack distributions."""
    batch_ndim = len(distribution.batch_shape)

    def add_axes(leaf: Array, event_ndim: int) -> Array:
        count = batch_ndim + event_ndim - leaf.ndim
        return evaluate_eagerly(lambda a: a[(None,) * count], leaf) if count else leaf

    return map_leaves(add_axes, distribution, get_event_ndims(distribution))


class NumPyroDistribution(distributions.Distribution):
    """A NumPyro distribution whose methods call those of `distribution`."""

    pytree_data_fields = ("distribution",)

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution = _align_batch_axes(distribution)
        super().__init__(distribution.batch_shape, distribution.event_shape)

    @property
    def batch_shape(self) -> Shape:
        # Under `vmap` and `scan` the leaves gain or lose axes.
        return self.distribution.batch_shape

    @property
    def support(self) -> constraints.Constraint:
        return create_constraint(self.distribution.support, len(self.event_shape))

    @property
    def is_discrete(self) -> bool:
        return self.distribution.support.is_discrete

    @property
    def has_rsample(self) -> bool:
        return self.distribution._is_reparameterized

    def _count_outcomes(self) -> int | None:
        """The number of integers from 0 that cover the support, if that is known and finite."""
        support = self.distribution.support
        declared = support._parts[0].family.spec.static_observed_support
        if self.event_shape or not getattr(declared, "is_integer", False):
            return None
        if is_traced(bounds := support._get_bounds()):
            return None
        low, high = np.min(np.asarray(bounds[0])), np.max(np.asarray(bounds[1]))
        return int(high) + 1 if low >= 0 and high < np.inf else None

    @property
    def has_enumerate_support(self) -> bool:
        return self._count_outcomes() is not None

    def enumerate_support(self, expand: bool = True) -> Array:
        """List the integers from 0, as NumPyro assumes. Some may have a probability of 0."""
        if (count := self._count_outcomes()) is None:
            raise NotImplementedError(
                "Only a scalar count with a known, finite upper bound can be enumerated."
            )
        values = jnp.arange(count).reshape(count, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(values, (count, *self.batch_shape)) if expand else values

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        x = self.distribution.sample(key, sample_shape)
        parts = self.distribution.support._parts
        if len(parts) == 1 and isinstance(parts[0]._static_set, Circle):
            return parts[0]._static_set.wrap_angle(x)
        return x

    def log_prob(self, value: Any, intermediates: object = None) -> Array:
        return self.distribution._compute_fast_log_prob(value)

    @property
    def mean(self) -> Array:
        return self.distribution.mean()

    @property
    def variance(self) -> Array:
        return self.distribution.variance()

    @property
    def mode(self) -> Array:
        return self.distribution.mode()

    def _call_method(self, name: str, *args: Any) -> Array:
        if (method := getattr(self.distribution, name, None)) is None:
            raise NotImplementedError(f"A {type(self.distribution).__name__} has no {name}.")
        return method(*args)

    def entropy(self) -> Array:
        return self._call_method("entropy")

    def cdf(self, value: Any) -> Array:
        return self._call_method("cdf", value)

    def icdf(self, q: Any) -> Array:
        return self._call_method("icdf", q)

    def __repr__(self) -> str:
        return f"{self.distribution!r}.to_numpyro()"


@kl.kl_divergence.register(NumPyroDistribution, NumPyroDistribution)
def _compute_divergence(p: NumPyroDistribution, q: NumPyroDistribution) -> Array:
    """After a `NotImplementedError`, `TraceMeanField_ELBO` estimates the divergence from draws."""
    try:
        return kl_divergence(p.distribution, q.distribution)  # type: ignore[arg-type]
    except (UnrelatedFamiliesError, TypeError) as error:
        raise NotImplementedError(str(error)) from error
