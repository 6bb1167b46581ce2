"""The methods that plain distributions, products and mixtures share; and `Independent`."""

import abc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.precision import jit_in_float64
from ..backend.trees import pytree, static_field
from ..derived.manifold_draws import is_drawn_by_rejection
from ..inputs.conversion import as_shape, import_optional
from .support_sets import IndependentSupport, SupportSet

if TYPE_CHECKING:
    from .numpyro_adapter import NumPyroDistribution


class BaseDistribution(abc.ABC):
    """A batch of distributions."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape: ...

    @property
    @abc.abstractmethod
    def event_shape(self) -> Shape: ...

    @property
    @abc.abstractmethod
    def params(self) -> dict[str, Array]: ...

    @property
    @abc.abstractmethod
    def support(self) -> SupportSet: ...

    @property
    def _is_reparameterized(self) -> bool:
        """Whether the derivatives of the draws give those of an expectation."""
        support = self.support
        uses_rejection = any(is_drawn_by_rejection(part.family.spec) for part in support._parts)
        return not (support.is_discrete or support.has_atom or uses_rejection)

    @abc.abstractmethod
    def __getitem__(self, index: object) -> BaseDistribution: ...

    @abc.abstractmethod
    def drop_labels(self) -> BaseDistribution: ...

    @abc.abstractmethod
    def log_prob(self, x: Any) -> Array: ...

    @abc.abstractmethod
    def sample(self, key: Array, shape: int | Shape = ()) -> Array: ...

    @abc.abstractmethod
    def sample_and_log_prob(self, key: Array, shape: int | Shape = ()) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def mean(self) -> Array: ...

    @abc.abstractmethod
    def mode(self) -> Array: ...

    @abc.abstractmethod
    def variance(self) -> Array: ...

    @abc.abstractmethod
    def covariance(self) -> Array: ...

    def _compute_fast_log_prob(self, x: Any) -> Array:
        """`log_prob`, in the form that is fastest in the traced inner loop of a sampler."""
        return self.log_prob(x)

    def stddev(self) -> Array:
        """Return the square root of `variance`, even where the variance would overflow float32.

        >>> import expfam_jax as ef
        >>> float(ef.Poisson(9.0).stddev())
        3.0
        """
        return _compute_stddev(self.drop_labels())

    def to_independent(self, ndim: int = 1) -> Independent:
        """Treat the last batch axes as independent entries of one observation.

        >>> import expfam_jax as ef
        >>> d = ef.Bernoulli(probs=[[0.5, 0.5, 0.5], [0.1, 0.2, 0.3]]).to_independent(1)
        >>> d.batch_shape, d.event_shape, d.log_prob([1, 0, 0]).shape
        ((2,), (3,), (2,))

        Args:
            ndim: the number of batch axes that move to the front of `event_shape`.

        Returns:
            A distribution whose log-density, entropy and divergences are sums over those axes.
        """
        if isinstance(ndim, bool) or not isinstance(ndim, int | np.integer):
            raise TypeError(f"ndim must be an integer, not {ndim!r}.")
        if not 0 <= ndim <= len(self.batch_shape):
            raise ValueError(
                f"ndim must be from 0 to {len(self.batch_shape)}, since batch_shape is "
                f"{self.batch_shape}, but is {ndim}."
            )
        return Independent(self, int(ndim))

    def to_numpyro(self) -> NumPyroDistribution:
        """Return a NumPyro distribution, for a latent or an observed site of `numpyro.sample`.

        It has the same batch and event shapes, and no labels. It needs the extra `numpyro`.

        >>> import expfam_jax as ef
        >>> ef.Gamma([2.0, 3.0], 1.0).to_numpyro().to_event(1).event_shape
        (2,)
        """
        import_optional("numpyro", "numpyro")
        from .numpyro_adapter import NumPyroDistribution

        return NumPyroDistribution(self.drop_labels())


@jit_in_float64
def _compute_stddev(distribution: BaseDistribution) -> Array:
    return jnp.sqrt(distribution.variance())


def _list_event_ndims(distribution: Independent, _: object) -> list[int]:
    return [ndim + distribution.ndim for ndim in get_event_ndims(distribution.base)]


@pytree
class Independent(BaseDistribution):
    """The joint distribution of a batch of independent variables, from `to_independent`.

    The methods are those of `Distribution`. Each parameter is an attribute.

    >>> import expfam_jax as ef
    >>> ef.Poisson([1.5, 4.5]).to_independent(1).mode().tolist()
    [1, 4]

    Attributes:
        base: the distribution of each variable.
        ndim: the number of its batch axes that belong to one observation.
    """

    base: Annotated[BaseDistribution, EventNdim(_list_event_ndims)]
    ndim: int = static_field()

    @property
    def batch_shape(self) -> Shape:
        """The batch shape of `base`, without its last `ndim` axes."""
        shape = self.base.batch_shape
        return shape[: len(shape) - self.ndim]

    @property
    def event_shape(self) -> Shape:
        """Those axes, followed by the event shape of `base`."""
        return self._entry_shape + self.base.event_shape

    @property
    def _entry_shape(self) -> Shape:
        return self.base.batch_shape[len(self.batch_shape) :]

    @property
    def params(self) -> dict[str, Array]:
        """The parameters of `base`."""
        return self.base.params

    @property
    def support(self) -> SupportSet:
        """The set of the observations whose every entry lies in the support of `base`."""
        return IndependentSupport(self.base.support, self._entry_shape)

    @property
    def _is_reparameterized(self) -> bool:
        return self.base._is_reparameterized

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name in ("base", "ndim") or name not in self.params:
            raise AttributeError(f"This distribution has no attribute {name!r}.")
        return self.params[name]

    def __getitem__(self, index: object) -> Independent:
        parts = index if isinstance(index, tuple) else (index,)
        return Independent(self.base[(*parts, *[slice(None)] * self.ndim)], self.ndim)

    def __repr__(self) -> str:
        return f"{self.base!r}.to_independent({self.ndim})"

    def _sum_entries(self, values: Array) -> Array:
        """Sum a result of `base` over the axes of one observation."""
        return jnp.sum(values, tuple(range(-self.ndim, 0)))

    def drop_labels(self) -> Independent:
        """Return the same distribution without labels, so that it matches columns by position."""
        return Independent(self.base.drop_labels(), self.ndim)

    def to_independent(self, ndim: int = 1) -> Independent:
        """Move `ndim` more batch axes to the front of `event_shape`."""
        return Independent(self.base, self.ndim + super().to_independent(ndim).ndim)

    def log_prob(self, x: Any) -> Array:
        """Return the sum of the entries' log-densities, for an x that ends in `event_shape`."""
        return self._sum_log_probs(self.base.log_prob(x))

    def _compute_fast_log_prob(self, x: Any) -> Array:
        return self._sum_log_probs(self.base._compute_fast_log_prob(x))

    def _sum_log_probs(self, values: Array) -> Array:
        if (shape := values.shape[values.ndim - self.ndim :]) != self._entry_shape:
            raise ValueError(
                f"x must end in axes of shape {self.event_shape}, but ends in "
                f"{shape + self.base.event_shape}."
            )
        return self._sum_entries(values)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Return draws of shape `shape + batch_shape + event_shape`."""
        return self.base.sample(key, as_shape(shape))

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """Return draws, and their log-densities of shape `shape + batch_shape`."""
        x, log_prob = self.base.sample_and_log_prob(key, as_shape(shape))
        return x, self._sum_entries(log_prob)

    def mean(self) -> Array:
        """Return E[x], of shape `batch_shape + event_shape`."""
        return self.base.mean()

    def mode(self) -> Array:
        """Return the mode of each entry, of shape `batch_shape + event_shape`."""
        return self.base.mode()

    def variance(self) -> Array:
        """Return the variance of each entry, of shape `batch_shape + event_shape`."""
        return self.base.variance()

    def covariance(self) -> Array:
        """Return the block-diagonal covariance, of shape `batch_shape + 2 * event_shape`."""
        count, size = math.prod(self._entry_shape), math.prod(self.base.event_shape)
        blocks = self.base.covariance().reshape(*self.batch_shape, count, size, 1, size)
        is_diagonal = np.broadcast_to(
            np.eye(count, dtype=bool)[:, None, :, None], (count, size) * 2
        )
        shape = (*self.batch_shape, *is_diagonal.shape)
        matrix = jnp.where(np.broadcast_to(is_diagonal, shape), jnp.broadcast_to(blocks, shape), 0)
        return matrix.reshape(self.batch_shape + 2 * self.event_shape)

    def entropy(self) -> Array:
        """Return the sum of the entries' entropies, of shape `batch_shape`."""
        if (compute := getattr(self.base, "entropy", None)) is None:
            raise TypeError(f"A {type(self.base).__name__} has no entropy in closed form.")
        return self._sum_entries(compute())
