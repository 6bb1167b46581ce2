"""Products of independent families or distributions, and delegation to their factors."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from ..backend.batching import Shape, broadcast_batch, broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.trees import Tree, pytree, static_field, sum_terms
from ..inputs.conversion import DataLike, as_numbers, check_key
from ..inputs.dataframes import get_column, is_frame
from ..inputs.labels import (
    AxisLabels,
    LabelError,
    Names,
    align_mapping,
    align_value,
    get_axis_names,
    match_columns,
    select_columns,
)
from ..inputs.relabelling import get_alignment_labels
from .base import BaseDistribution
from .censored import Censored
from .distribution import Distribution, check_distributions
from .family import Family
from .support_sets import ProductSupport

type FactorLabels = tuple[int | str, ...]


@overload
def product(*factors: Family, **named: Family) -> Product: ...
@overload
def product(*factors: Distribution, **named: Distribution) -> ProductDistribution: ...
def product(*factors: object, **named: object) -> Product | ProductDistribution:
    """Combine families or distributions, one for each column or block of independent columns.

    A parameter is named after its factor: `rate_1` by position, or `visits_rate` by keyword.

    >>> import expfam_jax as ef
    >>> family = ef.product(height=ef.Normal, visits=ef.Poisson)
    >>> round(float(ef.fit(family, [[1.6, 2], [1.8, 5]]).params["visits_rate"]), 6)
    3.5

    Args:
        *factors: families, or distributions, of real scalars or vectors. A scalar factor takes one
            column, and a vector factor takes one for each entry.
        **named: further factors. A keyword also selects a data frame's column of that name.

    Returns:
        The family of the rows or, given distributions, their joint distribution. One observation
        is a vector with an entry for each column.
    """
    arguments, labels = (*factors, *named.values()), (*range(len(factors)), *named)
    distributions = tuple(factor for factor in arguments if isinstance(factor, Distribution))
    families = tuple(factor.family for factor in distributions) or tuple(
        factor for factor in arguments if isinstance(factor, Family)
    )
    if not arguments or len(families) < len(arguments):
        raise TypeError("product takes one or more families, or one or more distributions.")
    for family in families:
        if family.spec.static_support.ndim > 1 or family.spec.static_support.is_complex:
            raise ValueError(
                f"A factor's observations must be real scalars or vectors, unlike {family!r}'s."
            )
    return (
        ProductDistribution(labels, distributions) if distributions else Product(labels, families)
    )


def _format_product(labels: FactorLabels, factors: Sequence[object]) -> str:
    pairs = zip(labels, factors, strict=True)
    arguments = (f"{label}={f!r}" if isinstance(label, str) else repr(f) for label, f in pairs)
    return f"product({', '.join(arguments)})"


def build_block_diagonal(blocks: Sequence[Array]) -> Array:
    """Build a batch of block-diagonal matrices, from a batch for each block."""
    return broadcast_map(block_diag, tuple(blocks), [2] * len(blocks))


@pytree
class Product:
    """The family that `product` creates. Its η is a tuple, with one entry for each factor."""

    labels: FactorLabels = static_field()
    factors: tuple[Family, ...]

    def __repr__(self) -> str:
        return _format_product(self.labels, self.factors)

    def _qualify_name(self, index: int, name: str) -> str:
        label = self.labels[index]
        return f"{label}_{name}" if isinstance(label, str) else f"{name}_{label}"

    def _merge_parameters[Value](self, parts: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
        return {
            self._qualify_name(i, n): v for i, part in enumerate(parts) for n, v in part.items()
        }

    def _split_parameters[Value](self, values: Mapping[str, Value]) -> list[dict[str, Value]]:
        parts = []
        for i, factor in enumerate(self.factors):
            spec = factor.spec
            names = filter(None, [*spec.domains, spec.natural_name, spec.dimension])
            keys = {name: self._qualify_name(i, name) for name in names}
            parts.append({name: values[key] for name, key in keys.items() if key in values})
        if unknown := values.keys() - self._merge_parameters(parts).keys():
            raise TypeError(
                f"{self!r} has no parameter {min(unknown)!r}. It has: {', '.join(self.free_names)}."
            )
        return parts

    @property
    def free_names(self) -> tuple[str, ...]:
        return tuple(
            self._merge_parameters([dict.fromkeys(factor.free_names) for factor in self.factors])
        )

    @property
    def _widths(self) -> list[int]:
        """The number of columns that each factor takes, or 0 for a vector of unknown length."""
        return [(factor._bound.event_shape or (1,))[0] for factor in self.factors]

    @property
    def _selects_by_name(self) -> bool:
        """Whether a frame's columns are found by name, and not by position."""
        return isinstance(self.labels[0], str) and set(self._widths) == {1}

    def _select_columns(self, frame: object, name: str = "The data") -> Any:
        """Put the columns of a frame, or the entries of a series, in the order of the factors.

        A scalar factor with a keyword takes the column of that name, and the other factors take
        the remaining columns in order.
        """
        if not (axes := get_axis_names(frame)):
            return frame
        if self._selects_by_name:
            return select_columns(frame, self.labels, name)
        names = list(axes[-1] or ())
        pairs = zip(self.labels, self._widths, strict=True)
        named = [label for label, width in pairs if isinstance(label, str) and width == 1]
        if not (named := [label for label in named if label in names]):
            return frame
        others = (column for column in names if column not in named)
        ordered: list[Hashable] = []
        for label, width in zip(self.labels, self._get_widths((len(names),)), strict=True):
            ordered += [label] if label in named else itertools.islice(others, width)
        return select_columns(frame, ordered, name)

    def _split_columns(self, x: object, name: str = "The data") -> list[Any]:
        if isinstance(x, Mapping):
            x = align_mapping(x)
            if self._selects_by_name:
                if missing := [label for label in self.labels if label not in x]:
                    raise LabelError(f"{name} has no column {missing[0]!r}.")
                return [_read_column(x[label], f"Column {label!r}") for label in self.labels]
            x = np.stack([as_numbers(v, f"Column {key!r}") for key, v in x.items()], -1)
        x = self._select_columns(x, name)
        if self._selects_by_name and is_frame(x):
            pairs = enumerate(self.labels)
            return [as_numbers(get_column(x, i), f"Column {label!r}") for i, label in pairs]
        rows = _read_column(x, name)
        widths = self._get_widths(np.shape(rows))
        ends = itertools.accumulate(widths)
        return [
            rows[..., end - width : end] if factor.spec.static_support.ndim else rows[..., end - 1]
            for factor, width, end in zip(self.factors, widths, ends, strict=True)
        ]

    def _concatenate_columns(self, parts: Sequence[Array]) -> Array:
        pairs = zip(self.factors, parts, strict=True)
        columns = [a if f.spec.static_support.ndim else a[..., None] for f, a in pairs]
        with jax.numpy_dtype_promotion("standard"):
            return jnp.concatenate(columns, -1)

    def _split_names(self, names: Names | None) -> list[Names | None]:
        if names is None or self._selects_by_name:
            return [None] * len(self.factors)
        ends = itertools.accumulate(self._get_widths((len(names),)), initial=0)
        return [
            names.take_indices(np.arange(start, end)) for start, end in itertools.pairwise(ends)
        ]

    def _get_widths(self, shape: Shape) -> list[int]:
        """Return the number of columns that each factor takes from data of this shape."""
        widths = self._widths
        if widths.count(0) > 1:
            raise ValueError("At most one factor may be a vector of unknown length.")
        total = shape[-1] if shape else 0
        widths = [width or max(total - sum(widths), 1) for width in widths]
        if total != sum(widths):
            raise ValueError(
                f"{self!r} takes {sum(widths)} columns, but the data have shape {shape}."
            )
        return widths

    def _create_distribution(
        self, create: Callable[[Family, Tree], Distribution], parts: Sequence[Tree]
    ) -> ProductDistribution:
        if len(parts) != len(self.factors):
            raise ValueError(f"{self!r} needs a tuple with one entry for each factor.")
        return ProductDistribution(
            self.labels, tuple(map(create, self.factors, parts, strict=True))
        )

    def __call__(self, **params: object) -> ProductDistribution:
        """Create the distribution with these parameters, which have qualified names."""
        return self._create_distribution(
            lambda factor, values: factor(**values), self._split_parameters(params)
        )

    def given(self, **known: object) -> Product:
        """Fix some parameters, by their qualified names."""
        pairs = zip(self.factors, self._split_parameters(known), strict=True)
        return Product(self.labels, tuple(factor.given(**values) for factor, values in pairs))

    def from_natural(self, eta: Sequence[Tree]) -> ProductDistribution:
        """Create the distribution with one η for each factor."""
        return self._create_distribution(Family.from_natural, eta)

    def from_expectation(self, mean: Sequence[Tree]) -> ProductDistribution:
        """Create the distribution with one E[T(x)] for each factor."""
        return self._create_distribution(Family.from_expectation, mean)

    def sufficient_statistic(self, x: DataLike | Mapping[str, DataLike]) -> tuple[Tree, ...]:
        """Compute each factor's T at its columns of the rows `x`."""
        columns = self._split_columns(x, "x")
        return tuple(map(Family.sufficient_statistic, self.factors, columns, strict=True))

    def log_base_measure(self, x: DataLike | Mapping[str, DataLike]) -> Array:
        """Compute log h at the rows `x`, which is the sum over the factors."""
        columns = self._split_columns(x, "x")
        return sum_terms(map(Family.log_base_measure, self.factors, columns, strict=True))


@pytree
class ProductDistribution(BaseDistribution):
    """A distribution from a `Product`, or a batch of them, with `Distribution`'s methods."""

    labels: FactorLabels = static_field()
    factors: tuple[Distribution, ...]

    @property
    def family(self) -> Product:
        return Product(self.labels, tuple(factor.family for factor in self.factors))

    @property
    def params(self) -> dict[str, Array]:
        return self.family._merge_parameters([factor.params for factor in self.factors])

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name in ("labels", "factors") or name not in self.params:
            raise AttributeError(f"This distribution has no attribute {name!r}.")
        return self.params[name]

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(*(factor.batch_shape for factor in self.factors))

    @property
    def event_shape(self) -> Shape:
        return (sum(self.family._widths),)

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The names of the columns, from the factors' keywords or from the fitted frame."""
        if self.family._selects_by_name:
            return self.labels
        names = [(factor._axis_labels or AxisLabels()).event or () for factor in self.factors]
        return tuple(itertools.chain(*names)) if all(names) else None

    @property
    def support(self) -> ProductSupport:
        split_columns = jax.tree_util.Partial(Product._split_columns, self.family)
        supports = tuple(factor.support for factor in self.factors)
        return ProductSupport(supports, split_columns, self.column_names)

    def drop_labels(self) -> ProductDistribution:
        """Remove the factors' labels. Their keywords still select the columns of a frame."""
        return ProductDistribution(self.labels, tuple(map(Distribution.drop_labels, self.factors)))

    def _get_factor_names(self) -> Names | None:
        if all(isinstance(label, str) for label in self.labels):
            return Names(self.labels)
        if (columns := self.column_names) is None:
            return None
        parts = [tuple(names or ()) for names in self.family._split_names(Names(columns))]
        return Names(part[0] if len(part) == 1 else frozenset(part) for part in parts)

    def _map_factors(self, method: Callable[[Distribution], Tree]) -> tuple[Tree, ...]:
        """Apply `method` to each factor, broadcast to the joint batch."""
        batch = self.batch_shape
        return tuple(
            method(f if f.batch_shape == batch else broadcast_batch(f, get_event_ndims(f), batch))
            for f in self.factors
        )

    def __getitem__(self, index: object) -> ProductDistribution:
        return ProductDistribution(self.labels, self._map_factors(lambda factor: factor[index]))

    def __repr__(self) -> str:
        return _format_product(self.labels, self.factors)

    def log_prob(self, x: DataLike | Mapping[str, DataLike]) -> Array:
        if is_frame(x) and (labels := get_alignment_labels(self.factors[0])):
            x = align_value(x, 1, AxisLabels(labels.batch), "x")
        columns = self.family._split_columns(select_columns(x, self.column_names, "x"))
        return sum_terms(map(Distribution.log_prob, self.factors, columns, strict=True))

    def _compute_fast_log_prob(self, x: DataLike | Mapping[str, DataLike]) -> Array:
        if not isinstance(x, Array | np.ndarray):
            return self.log_prob(x)
        columns = self.family._split_columns(x, "x")
        return sum_terms(
            map(Distribution._compute_fast_log_prob, self.factors, columns, strict=True)
        )

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw rows. Counts are returned as floats, unless every column is a count."""
        check_key(key, "sample")
        keys = iter(jax.random.split(key, len(self.factors)))
        return self.family._concatenate_columns(
            self._map_factors(lambda factor: factor.sample(next(keys), shape))
        )

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        check_key(key, "sample_and_log_prob")
        keys = iter(jax.random.split(key, len(self.factors)))
        pairs = self._map_factors(lambda factor: factor.sample_and_log_prob(next(keys), shape))
        columns, log_probs = zip(*pairs, strict=True)
        return self.family._concatenate_columns(columns), sum_terms(log_probs)

    def mode(self) -> Array:
        return self.family._concatenate_columns(self._map_factors(Distribution.mode))

    def mean(self) -> Array:
        return self.family._concatenate_columns(self._map_factors(Distribution.mean))

    def variance(self) -> Array:
        return self.family._concatenate_columns(self._map_factors(Distribution.variance))

    def covariance(self) -> Array:
        return build_block_diagonal(
            [
                f.covariance() if f.event_shape else f.variance()[..., None, None]
                for f in self.factors
            ]
        )

    def entropy(self) -> Array:
        return sum_terms(factor.entropy() for factor in self.factors)

    def natural(self) -> Tree:
        return self._map_factors(Distribution.natural)

    def log_partition(self) -> Array:
        return sum_terms(factor.log_partition() for factor in self.factors)

    def expectation(self) -> Tree:
        return self._map_factors(Distribution.expectation)

    def fisher_information(self, coordinates: str = "natural") -> Array:
        return build_block_diagonal(
            [factor.fisher_information(coordinates) for factor in self.factors]
        )


# The functions below treat a plain family or distribution as a product of one factor, so that
# other packages need not test for products.

FamilyLike = Family | Product
DistributionLike = Distribution | ProductDistribution


def get_factor_labels(model: FamilyLike | DistributionLike) -> FactorLabels | None:
    """Return each factor's position or keyword, or None if `model` is not a product."""
    return model.labels if isinstance(model, Product | ProductDistribution) else None


@overload
def get_factors(model: FamilyLike) -> tuple[Family, ...]: ...
@overload
def get_factors(model: DistributionLike) -> tuple[Distribution, ...]: ...
def get_factors(model: FamilyLike | DistributionLike) -> tuple[Family | Distribution, ...]:
    return model.factors if isinstance(model, Product | ProductDistribution) else (model,)


@overload
def join_factors(labels: FactorLabels | None, factors: Iterable[Family]) -> FamilyLike: ...
@overload
def join_factors(
    labels: FactorLabels | None, factors: Iterable[Distribution]
) -> DistributionLike: ...
def join_factors(
    labels: FactorLabels | None, factors: Iterable[Any]
) -> FamilyLike | DistributionLike:
    """Invert `get_factor_labels` and `get_factors`."""
    factors = tuple(factors)
    if labels is None:
        (factor,) = factors
        return factor
    return (ProductDistribution if isinstance(factors[0], Distribution) else Product)(
        labels, factors
    )


def pair_factors(
    p: DistributionLike, q: DistributionLike
) -> Iterable[tuple[Distribution, Distribution]]:
    """Pair the factors of two distributions by their columns."""
    if not (isinstance(p, ProductDistribution) and isinstance(q, ProductDistribution)):
        return [check_distributions(p, q)]
    if len(p.factors) != len(q.factors):
        raise ValueError(
            f"Both must have as many factors, not {len(p.factors)} and {len(q.factors)}."
        )
    actual, expected, indices = q._get_factor_names(), p._get_factor_names(), None
    if actual is not None and expected is not None:
        indices = match_columns(actual, expected, "The second distribution")
    factors = q.factors if indices is None else [q.factors[index] for index in indices]
    return zip(p.factors, factors, strict=True)


def merge_parameters[Value](
    family: FamilyLike, parts: Sequence[Mapping[str, Value]]
) -> dict[str, Value]:
    """Merge one mapping for each factor into one by qualified parameter name."""
    return family._merge_parameters(parts) if isinstance(family, Product) else dict(parts[0])


def split_parameters[Value](
    family: FamilyLike, values: Mapping[str, Value]
) -> list[dict[str, Value]]:
    """Invert `merge_parameters`."""
    return family._split_parameters(values) if isinstance(family, Product) else [dict(values)]


def order_columns(family: FamilyLike | None, x: object) -> Any:
    """Put a frame's columns in the order of the factors, and return any other x unchanged."""
    return family._select_columns(x) if isinstance(family, Product) else x


def _read_column(x: object, name: str) -> Any:
    return x if isinstance(x, Censored) else as_numbers(x, name)


def split_columns(family: FamilyLike, x: object, name: str = "The data") -> list[Any]:
    """Return each factor's part of x. A plain family's part is x itself, unconverted."""
    return family._split_columns(x, name) if isinstance(family, Product) else [x]


def split_column_names(family: FamilyLike, names: Names | None) -> list[Names | None]:
    """Return each factor's part of the column names of data that `order_columns` has ordered."""
    return family._split_names(names) if isinstance(family, Product) else [names]
