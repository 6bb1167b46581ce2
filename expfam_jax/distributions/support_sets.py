"""The set in which the observations of a batch of distributions lie."""

import abc
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.host import jit_unless_small
from ..backend.trees import Tree, is_traced, pytree, static_field
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..domains.supports import Support
from ..inputs.conversion import as_numbers, as_observations
from ..inputs.labels import select_columns
from ..inputs.validation import check_broadcast, format_tree


class SupportSet(abc.ABC):
    """The possible observations of each distribution in a batch, which is its `support`.

    >>> import expfam_jax as ef
    >>> support = ef.Binomial([2, 5], 0.5).support
    >>> support.high.tolist(), support.contains_value(3).tolist()
    ([2.0, 5.0], [False, True])
    """

    @property
    @abc.abstractmethod
    def _parts(self) -> tuple[FamilySupport, ...]:
        """The supports of the families from which this set is built."""

    @abc.abstractmethod
    def _get_bounds(self) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def _get_example(self) -> Array:
        """An observation in the set, which broadcasts to `batch_shape + event_shape`."""

    @abc.abstractmethod
    def contains_value(self, x: Any) -> Array:
        """Test whether each observation lies in the set.

        Args:
            x: observations that end in `event_shape`, and broadcast against `batch_shape`.

        Returns:
            A Boolean for each observation.
        """

    @property
    def low(self) -> Array:
        """A lower bound on each entry of x, which broadcasts to `batch_shape + event_shape`."""
        return self._get_bounds()[0]

    @property
    def high(self) -> Array:
        """An upper bound on each entry of x, in the form of `low`."""
        return self._get_bounds()[1]

    @property
    def is_discrete(self) -> bool:
        """Whether the set is countable, so that a density is a probability."""
        return all(part.family.spec.static_support.is_discrete for part in self._parts)

    @property
    def has_atom(self) -> bool:
        """Whether the set is not discrete, and yet an entry has a point mass."""
        kinds = [part.family.spec.static_support for part in self._parts]
        return not self.is_discrete and any(kind.has_atom or kind.is_discrete for kind in kinds)

    @property
    def description(self) -> str:
        """The set in words."""
        return " × ".join(part.description for part in self._parts)

    def __repr__(self) -> str:
        return f"<support: {self.description}>"


def evaluate_eagerly(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)`, which stays concrete under `jit` if `args` are, as NumPyro needs."""
    if is_traced(args):
        return function(*args)
    with jax.ensure_compile_time_eval():
        return function(*args)


@jit_unless_small
def _map_families(family: BoundFamily, *x: Array, function: Callable[..., Tree]) -> Tree:
    ndims = [*get_event_ndims(family), *[len(family.event_shape)] * len(x)]
    check_broadcast((family, x), ndims, "the parameters and x")
    return broadcast_map(function, (family, *x), ndims)


def _compute_bounds(family: BoundFamily) -> tuple[Array, Array]:
    support, shape = family.observed_support, family.event_shape
    get_bounds = getattr(support, "get_bounds", lambda _: (support.low, support.high))
    low, high = (
        jnp.broadcast_to(jnp.asarray(b, float), shape) for b in get_bounds(family.event_size)
    )
    step = 2 if family.spec.static_support.is_complex else None
    public_shape = family.spec.static_support.get_public_shape(family.event_size)
    return (
        (low[::step].reshape(public_shape), high[::step].reshape(public_shape))
        if step
        else (low, high)
    )


def _test_membership(family: BoundFamily, x: Array) -> Array:
    is_inside = family.transform_inverse(x := x.astype(float))[2]
    # The declared set of a discrete image may be only the interval that contains it.
    if family.spec.is_transformed and family.spec.static_support.is_discrete:
        return is_inside
    return is_inside & family.observed_support.contains_value(x)


@pytree
class FamilySupport(SupportSet):
    """The support of a plain distribution. `family` holds only the constants."""

    family: BoundFamily

    @classmethod
    def from_distribution(cls, distribution: BoundDistribution) -> FamilySupport:
        family = distribution.bound_family
        constants = {name: family.fixed_params[name] for name in family.spec.constants}
        return cls(family.with_spec(family.spec, constants))

    @property
    def _parts(self) -> tuple[FamilySupport, ...]:
        return (self,)

    @property
    def _static_set(self) -> Support | None:
        """The set from `ef.support` that this is at any constants, if there is one."""
        source = self.family.spec.variant.get_observed_source(self.family.spec)
        is_static = isinstance(source, Support) and not self.family.spec.is_truncated
        return source if is_static else None  # type: ignore[return-value]

    @property
    def description(self) -> str:
        spec = self.family.spec
        if (static := self._static_set) is not None:
            return static.description
        if spec.static_support.ndim:
            declared = spec.static_observed_support
            return (
                declared.description
                if declared
                else f"an image of {spec.static_support.description}"
            )
        low, high = map(format_tree, self._get_bounds())
        values = "a discrete set" if self.is_discrete else "the real numbers"
        if getattr(spec.static_observed_support, "is_integer", False):
            values = "the whole numbers"
        return f"{values} from {low} to {high}"

    def __eq__(self, other: object) -> bool:
        """A set that depends on no constant equals its form in `ef.support`."""
        if not isinstance(other, FamilySupport):
            return other is not None and other is self._static_set
        return self is other or (self._static_set is not None and other == self._static_set)

    def __hash__(self) -> int:
        return hash(self._static_set)

    def _evaluate(self, function: Callable[..., Tree]) -> Tree:
        return evaluate_eagerly(functools.partial(_map_families, function=function), self.family)

    def _get_bounds(self) -> tuple[Array, Array]:
        return self._evaluate(_compute_bounds)

    def _get_example(self) -> Array:
        return self.family.spec.static_support.decode_value(self._evaluate(BoundFamily.get_example))

    def contains_value(self, x: Any) -> Array:
        return _map_families(self.family, read_points(self.family, x), function=_test_membership)


def read_points(family: BoundFamily, x: object) -> Array:
    """Convert the observations at which to evaluate a density, and check their event shape."""
    support, event_shape = family.spec.static_support, family.event_shape
    points = as_observations(family.spec, x, "x")
    if event_shape and np.shape(points)[-len(event_shape) :] != event_shape:
        expected = support.get_public_shape(family.event_size)
        actual = np.shape(support.decode_value(points) if np.ndim(points) else points)
        raise ValueError(f"x must end in axes of shape {expected}, but has shape {actual}.")
    return points


@pytree
class IndependentSupport(SupportSet):
    """The arrays of `shape` whose every entry lies in `base`."""

    base: SupportSet
    shape: Shape = static_field()

    @property
    def _parts(self) -> tuple[FamilySupport, ...]:
        return self.base._parts

    def _get_bounds(self) -> tuple[Array, Array]:
        return self.base._get_bounds()

    def _get_example(self) -> Array:
        return self.base._get_example()

    def contains_value(self, x: Any) -> Array:
        flags = self.base.contains_value(x)
        flags = jnp.broadcast_to(flags, np.broadcast_shapes(flags.shape, self.shape))
        return flags.all(tuple(range(-len(self.shape), 0)))


@pytree
class ProductSupport(SupportSet):
    """The rows whose every block of columns lies in the support of its factor."""

    factors: tuple[FamilySupport, ...]
    split_columns: jax.tree_util.Partial  # From rows to the columns of each factor.
    column_names: tuple[Hashable, ...] | None = static_field()

    @property
    def _parts(self) -> tuple[FamilySupport, ...]:
        return self.factors

    def _join_columns(self, *parts: Array) -> Array:
        def concatenate_parts(*parts: Array) -> Array:
            pairs = zip(self.factors, parts, strict=True)
            blocks = [a if factor.family.event_shape else a[..., None] for factor, a in pairs]
            batch = np.broadcast_shapes(*(block.shape[:-1] for block in blocks))
            return jnp.concatenate([jnp.broadcast_to(b, batch + b.shape[-1:]) for b in blocks], -1)

        return evaluate_eagerly(concatenate_parts, *parts)

    def _get_bounds(self) -> tuple[Array, Array]:
        return jax.tree.map(self._join_columns, *(factor._get_bounds() for factor in self.factors))

    def _get_example(self) -> Array:
        return self._join_columns(*(factor._get_example() for factor in self.factors))

    def contains_value(self, x: Any) -> Array:
        columns = self.split_columns(select_columns(x, self.column_names, "x"))
        flags = map(FamilySupport.contains_value, self.factors, columns, strict=True)
        return functools.reduce(operator.and_, flags)


@pytree
class UnionSupport(SupportSet):
    """The union of `base` over its last batch axis, which runs along a mixture's components."""

    base: SupportSet
    event_ndim: int = static_field()

    @property
    def _parts(self) -> tuple[FamilySupport, ...]:
        return self.base._parts

    def _reduce_components(self, reduce: Callable[..., Array], values: Array) -> Array:
        axis = -1 - self.event_ndim
        return evaluate_eagerly(lambda a: reduce(a, axis=axis) if a.ndim >= -axis else a, values)

    def _get_bounds(self) -> tuple[Array, Array]:
        low, high = self.base._get_bounds()
        return self._reduce_components(jnp.min, low), self._reduce_components(jnp.max, high)

    def _get_example(self) -> Array:
        return self._reduce_components(
            functools.partial(jnp.take, indices=0), self.base._get_example()
        )

    def contains_value(self, x: Any) -> Array:
        points = jnp.expand_dims(as_numbers(x, "x"), -1 - self.event_ndim)
        return self.base.contains_value(points).any(-1)
