"""A finite mixture of distributions from one family."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import Shape, broadcast_batch, index_batch
from ...backend.event_ndims import EventNdim, get_event_ndims
from ...backend.precision import get_result_dtype, jit_in_float64
from ...backend.trees import Tree, is_traced, static_field
from ...data.dataset import read_dataset
from ...derived.censoring import CensoredValue, has_point_masses
from ...derived.padded_calls import get_integer_dtype
from ...distributions.base import BaseDistribution
from ...distributions.distribution import Distribution, decode_outcomes, read_censored_points
from ...distributions.product import DistributionLike, get_factor_labels, get_factors, join_factors
from ...distributions.scalar_tails import ScalarTails
from ...distributions.support_sets import UnionSupport
from ...domains.supports import Circle
from ...inputs.conversion import DataLike, RowsLike, as_numbers, as_shape, check_key
from ...inputs.dataframes import is_unlabelled
from ...inputs.label_indexing import resolve_labels
from ...inputs.labels import AxisLabels, align_value, index_labels, select_columns
from ...inputs.relabelling import get_labels
from ...inputs.validation import format_array, read_probability
from ...solver.objective import BOUNDARY_OFFSET
from . import derived, draws, missing
from .censoring import split_window
from .densities import compute_density_terms
from .mixing import Logits, Mixing, Terms, Weights
from .modes import can_search_mode, compute_mixture_modes


def _list_component_ndims(mixture: Mixture, _: object) -> list[int]:
    """These hold once `_broadcast_components` has given every leaf an axis of components."""
    return [ndim + 1 for ndim in get_event_ndims(mixture.components)]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, repr=False, eq=False)
class Mixture(BaseDistribution, ScalarTails):
    """A batch of finite mixtures, which draw from component j with probability `weights[..., j]`.

    In each method, `x` has shape `(..., *event_shape)`, and its leading axes broadcast against
    `batch_shape`. The columns of a frame are matched by name.

    >>> import expfam_jax as ef
    >>> m = ef.Mixture([0.25, 0.75], ef.Poisson([1.0, 5.0]))
    >>> float(m.mean()), round(float(m.responsibilities(0)[0]), 3)
    (4.0, 0.948)
    >>> ef.Mixture(logits=[3.0, 3.0], components=m.components).weights.tolist()
    [0.5, 0.5]

    Args:
        weights: probabilities of shape `(..., k)`, which sum to 1 along the last axis.
        components: a distribution, or a product of them, whose last batch axis has length k.
        logits: in place of `weights`, their logs, up to a common constant.
    """

    _mixing: Mixing
    components: Annotated[DistributionLike, EventNdim(_list_component_ndims)]
    """One distribution, whose last batch axis runs along the components."""
    # The factors that are Multinomials fitted with no total, which each observation then supplies.
    _free_total_factors: tuple[int, ...] = static_field()

    def __init__(
        self,
        weights: DataLike | None = None,
        components: DistributionLike | None = None,
        *,
        logits: DataLike | None = None,
    ) -> None:
        if not isinstance(components, DistributionLike):
            raise TypeError(
                "components must be one distribution with a batch axis, such as "
                f"ef.Normal([0.0, 5.0], 1.0), not {components!r}."
            )
        if (weights is None) == (logits is None):
            raise TypeError("Mixture takes exactly one of weights and logits.")
        form: type[Mixing] = Weights if logits is None else Logits
        values = weights if logits is None else logits
        values = align_value(values, 0, get_labels(components), form.name)
        mixing, batch = form.read_argument(values, form.name), components.batch_shape
        if (shape := mixing.values.shape)[-1:] != batch[-1:]:
            raise ValueError(
                f"{form.name} has shape {shape} and the components' batch {batch}, but both "
                "must end in an axis with one entry for each component."
            )
        np.broadcast_shapes(shape, batch)
        self._mixing, self.components, self._free_total_factors = mixing, components, ()

    def tree_flatten(self) -> tuple[Tree, tuple[int, ...]]:
        return (self._mixing, self.components), self._free_total_factors

    @classmethod
    def tree_unflatten(cls, free_total_factors: tuple[int, ...], children: Tree) -> Mixture:
        mixture = object.__new__(cls)
        mixture._mixing, mixture.components = children
        mixture._free_total_factors = free_total_factors
        return mixture

    @property
    def weights(self) -> Array:
        """Each component's probability, along a last axis."""
        return self._mixing.get_weights()

    @property
    def logits(self) -> Array:
        """The logits that were given, or else the logs of the weights."""
        return self._mixing.get_logits()

    @property
    def component_count(self) -> int:
        """The number of components."""
        return self._mixing.values.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of mixtures, without the axis of components."""
        return np.broadcast_shapes(self._mixing.values.shape, self.components.batch_shape)[:-1]

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return self.components.event_shape

    @property
    def params(self) -> dict[str, Array]:
        """The weights, and the components' parameters, by name."""
        return {"weights": self.weights, **self.components.params}

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels along the last axis of x, from a fitted frame or from the components."""
        if self.event_shape:
            return self.components.column_names
        names = self._get_labels().get_batch_names(-1)
        return None if names is None else tuple(names)

    @property
    def support(self) -> UnionSupport:
        """The union of the components' supports."""
        return UnionSupport(self.components.support, len(self.event_shape))

    @property
    def _is_reparameterized(self) -> bool:
        return False

    def _get_labels(self) -> AxisLabels:
        """The components' labels, without the axis of components."""
        labels = get_labels(self.components) or AxisLabels()
        return labels._replace(batch=labels.batch[:-1])

    def _align_argument(self, value: object, name: str) -> Any:
        """A frame, a dict of columns or a series, in the order of this mixture's labels."""
        if is_unlabelled(value):
            return value
        if self.event_shape:
            return select_columns(value, self.column_names, name)
        return align_value(value, 0, self._get_labels(), name)

    def _with_mixing(self, mixing: Mixing) -> Mixture:
        return Mixture.tree_unflatten(self._free_total_factors, (mixing, self.components))

    def _with_factors(self, factors: Iterable[Distribution]) -> Mixture:
        components = join_factors(get_factor_labels(self.components), factors)
        return Mixture.tree_unflatten(self._free_total_factors, (self._mixing, components))

    def drop_labels(self) -> Mixture:
        """Return the same mixture without its labels, so that it matches columns by position."""
        return self._with_factors(f.drop_labels() for f in get_factors(self.components))

    def _split_parameters(self) -> tuple[Array, DistributionLike]:
        """The log-weights from which EM starts, and the components."""
        return jnp.maximum(self._mixing.to_terms().logs, math.log(BOUNDARY_OFFSET)), self.components

    def _broadcast_components(self) -> Mixture:
        """The same mixture, with an axis of components in every leaf."""
        leaves, structure = jax.tree.flatten(self)
        pairs = zip(leaves, [0, *get_event_ndims(self.components)], strict=True)
        count = self.component_count
        full = (broadcast_batch(a, [n], (*a.shape[: a.ndim - n][:-1], count)) for a, n in pairs)
        return jax.tree.unflatten(structure, full)

    def __getitem__(self, index: object) -> Mixture:
        """Index the batch axes. For a component, index `components`."""
        labels = get_mixture_labels(get_factors(self.components)[0]._axis_labels)
        index = resolve_labels(index, labels, self.batch_shape)
        indexed = index_batch(self._broadcast_components(), get_event_ndims(self), index)
        shape = (*self.batch_shape, self.component_count)
        return indexed._with_factors(
            f._with_labels(index_component_labels(f._axis_labels, shape, index))
            for f in get_factors(indexed.components)
        )

    def __repr__(self) -> str:
        values = self._mixing.values
        is_concrete = isinstance(values, jax.Array) and not is_traced(values)
        text = format_array(values) if is_concrete else values
        return f"Mixture({self._mixing.name}={text}, components={self.components!r})"

    def _read_columns(self, x: object, where: object) -> missing.FactorColumns:
        """Convert arguments whose columns are already in this mixture's order."""
        if where is not None:
            data = read_dataset(None, x, where=where)
            x, where = data.x, data.mask
        columns, masks, row_mask = missing.split_observed(self.components.family, x, where)
        pairs = zip(get_factors(self.components), columns, strict=True)
        columns = [read_censored_points(factor.family._bound, column) for factor, column in pairs]
        return missing.FactorColumns(columns, masks, row_mask)

    def _evaluate_joint(
        self, x: object, where: object, function: Callable[..., Array], *args: Tree
    ) -> Array:
        """`function(terms, *args)` in float64, for the `Terms` weight × density at x."""
        x, where = self._align_argument(x, "x"), self._align_argument(where, "where")
        columns, masks, row_mask = self._read_columns(x, where)
        if row_mask is not None:
            raise ValueError(
                "where marks the observed entries of vectors, so it must have the shape of x."
            )
        dtype = get_result_dtype(self, columns)
        return _reduce_joint(
            self.drop_labels(), columns, masks, args, function=function, dtype=dtype
        )

    def log_prob(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Compute the log-density, with missing columns of a product or a Gaussian integrated out.

        Args:
            x: the observations, which may be `ef.Censored`. A column is missing where it is NaN.
            where: a mask shaped like `x`, which is false where a column is missing.

        Returns:
            The log-densities, with the broadcast batch shape.
        """
        return self._evaluate_joint(x, where, Terms.compute_log_total)

    def _compute_fast_log_prob(self, x: RowsLike) -> Array:
        # In a vector, NaN marks a missing entry.
        if self.event_shape or not (isinstance(x, Array | np.ndarray) and is_traced((self, x))):
            return self.log_prob(x)
        logs, logits = self.components._compute_fast_log_prob(x[..., None]), self.logits
        terms = jnp.where(logits == -jnp.inf, -jnp.inf, logs + logits)
        return jax.nn.logsumexp(terms, -1) - jax.nn.logsumexp(logits, -1)

    def responsibilities(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Compute the probability that x came from each component.

        Args:
            x, where: as in `log_prob`.

        Returns:
            The probabilities, with the broadcast batch shape and then an axis of components.
        """
        return self._evaluate_joint(x, where, Terms.compute_shares)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draw from the mixture. The draws have no gradient in `weights`.

        Args:
            key: a JAX random key.
            shape: the number or shape of the draws from each mixture of the batch.

        Returns:
            An array of shape `shape + batch_shape + event_shape`.
        """
        check_key(key, "sample")
        return draws.draw_samples(self._mixing, self.components.drop_labels(), key, as_shape(shape))

    def sample_and_log_prob(self, key: Array, shape: int | Shape = ()) -> tuple[Array, Array]:
        """Return draws as `sample` does, and their log-densities of shape `shape + batch_shape`.

        Each density is exact for the component that gave the draw. It is for the others too if
        their family has a `statistic_sampler`; otherwise they are evaluated at the rounded draw.
        """
        check_key(key, "sample_and_log_prob")
        mixture, shape = self._broadcast_components().drop_labels(), as_shape(shape)
        args = mixture._mixing, mixture.components, key
        if draws.has_common_statistic(mixture.components):
            return draws.draw_by_statistics(*args, shape=shape, float_dtype=get_result_dtype(self))
        labels, (x, log_prob) = draws.draw_with_own_log_prob(*args, shape)
        own_terms = mixture._mixing, labels, log_prob
        return x, mixture._evaluate_joint(x, None, draws.sum_with_own_term, *own_terms)

    def mode(self) -> Array:
        """Return the x of highest density, as `Distribution.mode` does.

        For vectors it is the highest of the maxima that a search from each component's mode finds.
        A mixture of products, or of vectors of counts, raises a `NotImplementedError`.
        """
        components = self._broadcast_components().components
        if not (isinstance(components, Distribution) and can_search_mode(components.family.spec)):
            raise NotImplementedError(
                f"A mixture of {components.family!r} has no mode that a search can find. For the "
                "mode of each component, use components.mode()."
            )
        modes = compute_mixture_modes(
            self.logits, components._bound, integer_dtype=get_integer_dtype()
        )
        return decode_outcomes(components.family.spec, modes, "A mode")

    def mean(self) -> Array:
        """Return E[x], of shape `batch_shape + event_shape`."""
        return derived.compute_mean(self._mixing, self.components)

    def variance(self) -> Array:
        """Return the variance of each entry of x, of shape `batch_shape + event_shape`."""
        return derived.compute_variance(self._mixing, self.components)

    def covariance(self) -> Array:
        """Return the covariance of x, of shape `batch_shape + event_shape + event_shape`."""
        if not self.event_shape:
            return self.variance()
        return derived.compute_covariance(self._mixing, self.components)

    def _get_scalar_components(self) -> Distribution:
        """The components without their labels, if they have a cdf."""
        components = get_factors(self.components)[0]
        if self.event_shape or components.family.spec.static_support.is_complex:
            raise ValueError(
                "A cdf needs a real scalar x, unlike this mixture's. Mix one column instead."
            )
        return components.drop_labels()

    def _compute_tail(self, x: DataLike, *, upper: bool, is_log: bool) -> Array:
        components = self._get_scalar_components()
        x = as_numbers(self._align_argument(x, "x"), "x")
        dtype = get_result_dtype(self, x)
        return derived.compute_tail(
            self._mixing, components, x, upper=upper, is_log=is_log, dtype=dtype
        )

    def _evaluate_cdf(self, x: DataLike) -> Array:
        return self._compute_tail(x, upper=False, is_log=False)

    def _evaluate_log_tail(self, x: DataLike, is_upper: bool) -> Array:
        return self._compute_tail(x, upper=is_upper, is_log=True)

    def _evaluate_quantile(self, q: DataLike, is_upper: bool) -> Array:
        components = self._get_scalar_components()
        if isinstance(components.family.spec.static_observed_support, Circle):
            raise ValueError("A mixture of angles has no quantiles, since its circle has no start.")
        q, rounding = read_probability(self._align_argument(q, "q"))
        dtype = get_result_dtype(self, q)
        return derived.compute_quantile(
            self._mixing, components._bound, q, upper=is_upper, rounding=rounding, dtype=dtype
        )


def get_mixture_labels(labels: AxisLabels | None) -> AxisLabels | None:
    """The labels of the mixtures' batch axes, from those of their components."""
    return labels and AxisLabels(labels.batch[:-1])


def index_component_labels(
    labels: AxisLabels | None, shape: Shape, index: object
) -> AxisLabels | None:
    """The labels of components of batch `shape`, once `index` is applied to the mixtures' axes."""
    return index_labels(
        labels, shape, (*(index if isinstance(index, tuple) else (index,)), slice(None))
    )


@jit_in_float64
def _reduce_joint(
    mixture: Mixture,
    columns: list[Tree],
    masks: list[Array | None],
    args: Tree,
    *,
    function: Callable[..., Array],
) -> Array:
    factors = get_factors(mixture.components)

    def compute_terms(columns: dict[int, Tree]) -> Terms:
        terms = compute_density_terms(
            mixture.components, columns, masks, mixture._free_total_factors
        )
        return terms.apply_weights(mixture._mixing.to_terms())

    values, windows = dict(enumerate(columns)), {}
    for i, x in enumerate(columns):
        if isinstance(x, CensoredValue) and x.window is not None:
            values[i], windows[i] = split_window(x, has_point_masses(factors[i].family._bound))
    terms = compute_terms(values)
    if windows:
        # The whole mixture is conditioned on the window, and not each component.
        log_window = compute_terms(windows).compute_log_total()
        terms = terms.multiply_terms(Terms.from_logs(-log_window[..., None]))
    return function(terms, *args)
