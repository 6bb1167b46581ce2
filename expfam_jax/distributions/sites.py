"""Sites: factors exp⟨η, T(x)⟩ that need not be normalizable, as expectation propagation uses."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Annotated, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map, get_batch_shape, index_batch
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.precision import (
    Float64Value,
    get_result_dtype,
    jit_in_float64,
    round_to_result_dtype,
)
from ..backend.readback import is_readable
from ..backend.trees import Tree, fill_nan_unless
from ..core.bound_distribution import BoundDistribution, compute_exact_natural, is_valid
from ..core.bound_family import BoundFamily
from ..core.parameter_forms import convert_forms, match_form
from ..derived.anchoring import StandardForm
from ..derived.information import has_equal_constants
from ..derived.operations import (
    add_exponents,
    find_base_exponents,
    scale_exponents,
    to_stored_values,
)
from ..domains.symmetries import Standardization, Values
from ..inputs.conversion import DataLike, as_numbers
from ..inputs.label_indexing import resolve_labels
from ..inputs.labels import AxisLabels, LabelError, align_value, index_labels
from ..inputs.messages import describe_index
from ..inputs.relabelling import get_labels
from ..inputs.validation import check_broadcast, find_first_failure, format_tree
from ..solver.likelihood import get_statistic_ndims
from .distribution import DensityFactor, Distribution, check_same_family, create_result
from .family import Family, wrap_family

_IMPROPER = "has a total that is zero or infinite"


def _get_natural_ndims(site: Site, _: object) -> Tree:
    return get_statistic_ndims(None, site.family._bound)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, repr=False, eq=False)
class Site(DensityFactor):
    """A batch of functions ∝ exp⟨η, T(x)⟩, for any η, whose totals may be infinite.

    `site * site`, `site / site`, `site / dist` and `site ** power` are sites. `dist * site` and
    `dist / site` are distributions, with the pytree structure of `dist`. The batches broadcast.

    >>> import expfam_jax as ef
    >>> site = ef.Site(ef.Normal(0.0, 2.0)) / ef.Normal(0.0, 1.0)
    >>> bool(site.is_normalizable()), round(float((ef.Normal(0.0, 0.5) * site).variance()), 5)
    (False, 0.30769)

    Args:
        dist: the distribution to whose density the site is proportional. Any factor of h that is
            not a power of exp T is left out, since a distribution counts it once.
    """

    family: Family
    """The family of `dist`, with only its constants fixed."""
    # A quotient of near distributions would lose the digits of float32.
    _natural: Annotated[Float64Value, EventNdim(_get_natural_ndims)]
    _dtype: np.dtype = dataclasses.field(metadata={"static": True})
    _axis_labels: AxisLabels | None = dataclasses.field(metadata={"static": True})

    def __init__(self, dist: Distribution) -> None:
        if not isinstance(dist, Distribution):
            raise TypeError(
                f"Site takes a distribution, such as ef.Normal(0.0, 1.0), not {dist!r}."
            )
        dist.family.spec.require_exponential_family()
        self.family = wrap_family(_keep_constants(dist._bound.bound_family))
        self._natural = _compute_exponents(dist._bound)
        self._dtype, self._axis_labels = get_result_dtype(dist), get_labels(dist)

    def tree_flatten(self) -> tuple[Tree, Tree]:
        return (self.family, self._natural), (self._dtype, self._axis_labels)

    @classmethod
    def tree_unflatten(cls, static: Tree, children: Tree) -> Site:
        site = object.__new__(cls)
        (site.family, site._natural), (site._dtype, site._axis_labels) = children, static
        return site

    @staticmethod
    def from_natural(family: Family, eta: Tree) -> Site:
        """Create the site exp⟨η, T(x)⟩, which adds `eta` to the η of a distribution.

        Args:
            family: the family whose T it uses, with only its constants fixed.
            eta: any η, structured like T(x). Leading axes are a batch.

        Returns:
            A site with those batch axes.
        """
        if not isinstance(family, Family) or family._bound.is_restricted:
            raise TypeError(
                "family must be a family with only its constants fixed, such as ef.Normal, and "
                f"not {family!r}."
            )
        family, eta = family._read_natural(eta, "eta")
        static = get_result_dtype(eta), family._axis_labels
        natural = _broadcast_natural(family._bound, eta)
        return Site.tree_unflatten(static, (family._with_labels(None), natural))

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of sites."""
        return get_batch_shape(self, get_event_ndims(self))

    def natural(self) -> Tree:
        """Return the η that the site adds to a distribution's, which is structured like T(x)."""
        return round_to_result_dtype(self._natural, dtype=self._dtype)

    def is_normalizable(self) -> Array:
        """Return whether `to_distribution` is valid, for each element of the batch."""
        return self._normalize()[1]

    def to_distribution(self) -> Distribution:
        """Return the distribution whose density is proportional to this site.

        An element with no finite total raises `ValueError`, or is NaN under `jit`.
        """
        values, size = self._normalize()[0], self.family.event_size
        result = create_result(self.family, {}, values, size, _IMPROPER)
        return result._with_labels(self._axis_labels)

    def prod(self, axis: int = 0) -> Site:
        """Multiply the sites along one batch axis.

        Args:
            axis: the batch axis, which the result lacks.
        """
        batch = self.batch_shape
        axis = np.lib.array_utils.normalize_axis_index(axis, len(batch))
        if len(get_batch_shape(self.family, get_event_ndims(self.family))) >= len(batch) - axis:
            raise ValueError(f"The constants of {self.family!r} must not have the axis {axis}.")
        labels = self._axis_labels and index_labels(
            self._axis_labels, batch, (*[slice(None)] * axis, 0)
        )
        return self._replace(_sum_axis(self._natural, axis=axis), labels)

    def __getitem__(self, index: object) -> Site:
        """Index the batch axes."""
        index = resolve_labels(index, self._axis_labels, self.batch_shape)
        indexed = index_batch(self, get_event_ndims(self), index, share=True)
        labels = self._axis_labels and index_labels(self._axis_labels, self.batch_shape, index)
        return indexed._replace(indexed._natural, labels)

    def replace_at(self, index: object, site: Site) -> Site:
        """Return a copy in which some sites are replaced, as a sequential update needs.

        Args:
            index: an index into the batch axes, which may be traced.
            site: the new sites, whose batch broadcasts to the shape of that selection.
        """
        old = self[index]
        new = old._combine(site, _select_second)
        if new.batch_shape != old.batch_shape:
            raise ValueError(
                f"site has the batch shape {site.batch_shape}, but index selects {old.batch_shape}."
            )
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(part) if isinstance(part, list) else part for part in parts)

        def set_leaf(leaf: Array, value: Array) -> Array:
            return leaf.at[parts + (slice(None),) * (leaf.ndim - len(self.batch_shape))].set(value)

        return self._replace(jax.tree.map(set_leaf, self._natural, new._natural), self._axis_labels)

    def __repr__(self) -> str:
        if not all(map(is_readable, jax.tree.leaves(self))):
            return f"Site({self.family!r})"
        return f"Site({self.family!r}, eta={format_tree(self.natural())})"

    def __pow__(self, power: DataLike) -> Site:
        exponent = as_numbers(align_value(power, 0, self._axis_labels, "The power"), "The power")
        check_broadcast((self, exponent), [*get_event_ndims(self), 0], "the site and the power")
        natural = _raise_to_power(self.family._bound, self._natural, exponent)
        return self._replace(natural, self._axis_labels)

    @overload
    def __mul__(self, other: Site) -> Site: ...
    @overload
    def __mul__(self, other: Distribution) -> Distribution: ...
    def __mul__(self, other: Site | Distribution) -> Site | Distribution:
        if isinstance(other, Distribution):
            return self._apply_to(other, _add_second)
        return self._combine(other, _add_second)

    def __rmul__(self, other: Distribution) -> Distribution:
        return self._apply_to(other, _add_second)

    def __truediv__(self, other: Site | Distribution) -> Site:
        divisor = Site(other) if isinstance(other, Distribution) else other
        return self._combine(divisor, _subtract_second)

    def __rtruediv__(self, other: Distribution) -> Distribution:
        return self._apply_to(other, _subtract_second)

    def _replace(self, natural: Float64Value, labels: AxisLabels | None) -> Site:
        return Site.tree_unflatten((self._dtype, labels), (self.family, natural))

    def _normalize(self) -> tuple[Values, Array]:
        args = self.family._bound, self._natural
        return _normalize_sites(*args, float_dtype=self._dtype, dtype=self._dtype)

    def _combine(self, other: object, operation: Callable[[Array, Array], Array]) -> Site:
        if not isinstance(other, Site):
            raise TypeError(f"A site combines with a site or a distribution, not {other!r}.")
        labels = _check_operands(self, other, self._axis_labels, other._axis_labels)
        families = self.family._bound, other.family._bound
        natural, is_equal = _combine_sites(
            *families, self._natural, other._natural, operation=operation
        )
        _check_constants(self.family, is_equal)
        return self._replace(natural, labels)

    def _apply_to(self, dist: object, operation: Callable[[Array, Array], Array]) -> Distribution:
        if not isinstance(dist, Distribution):
            raise TypeError(f"A site combines with a site or a distribution, not {dist!r}.")
        labels = _check_operands(dist, self, get_labels(dist), self._axis_labels)
        dtype, args = get_result_dtype(dist), (dist._bound, self.family._bound, self._natural)
        forms, is_equal = _apply_sites(*args, operation=operation, float_dtype=dtype, dtype=dtype)
        _check_constants(self.family, is_equal)
        fixed_params, values = forms
        result = create_result(dist.family, fixed_params, values, dist.family.event_size, _IMPROPER)
        return result._with_labels(labels)


def _add_second(first: Array, second: Array) -> Array:
    return add_exponents(first, 1.0, second)


def _subtract_second(first: Array, second: Array) -> Array:
    return add_exponents(first, -1.0, second)


def _select_second(first: Array, second: Array) -> Array:
    return second


def _check_operands(
    first: Site | Distribution,
    second: Site,
    first_labels: AxisLabels | None,
    second_labels: AxisLabels | None,
) -> AxisLabels | None:
    """Raise unless the two can be combined, and return their joint labels."""
    check_same_family(first.family, second.family)
    check_broadcast((first, second), get_event_ndims((first, second)), "the two factors")
    left, right = first_labels or AxisLabels(), second_labels or AxisLabels()
    if (labels := left.merge_with(right)) != right.merge_with(left):
        raise LabelError(
            "A site and the other factor must have the same labels, in the same order. To match "
            "by position, call drop_labels() on the distribution."
        )
    return labels.to_canonical()


def _check_constants(family: Family, is_equal: Array) -> None:
    names = family.spec.constants
    if names and (index := find_first_failure(is_equal)) is not None:
        raise ValueError(
            f"Both must have the same {' and '.join(names)}, but differ{describe_index(index)}."
        )


def _keep_constants(family: BoundFamily) -> BoundFamily:
    constants = {name: family.fixed_params[name] for name in family.spec.constants}
    return family.with_spec(family.spec, constants)


def _find_base_exponents(family: BoundFamily, eta: Tree) -> Tree:
    return find_base_exponents(StandardForm(Standardization(), eta, family))


def _map_sites(function: Callable[..., Tree], family: BoundFamily, *args: Tree) -> Tree:
    """Map `function(family, *args)`, where each argument is a pytree class or else a full η."""
    natural = jax.tree.leaves(get_statistic_ndims(None, family))
    is_declared = BoundFamily | BoundDistribution
    ndims = (get_event_ndims(a) if isinstance(a, is_declared) else natural for a in (family, *args))
    return broadcast_map(function, (family, *args), list(itertools.chain(*ndims)))


@jit_in_float64
def _compute_exponents(dist: BoundDistribution) -> Float64Value:
    def compute_element(dist: BoundDistribution) -> Tree:
        eta = compute_exact_natural(dist)
        total = jax.tree.map(jnp.add, eta, _find_base_exponents(dist.bound_family, eta))
        return fill_nan_unless(is_valid(dist), total)

    return Float64Value(broadcast_map(compute_element, (dist,), get_event_ndims(dist)))


@jit_in_float64
def _broadcast_natural(family: BoundFamily, eta: Tree) -> Float64Value:
    return Float64Value(_map_sites(lambda _, eta: eta, family, eta))


@jit_in_float64
def _sum_axis(eta: Tree, *, axis: int) -> Float64Value:
    return Float64Value(jax.tree.map(lambda leaf: leaf.sum(axis), eta))


@jit_in_float64
def _raise_to_power(family: BoundFamily, eta: Tree, power: Array) -> Float64Value:
    def scale_element(eta: Tree, power: Array) -> Tree:
        return jax.tree.map(functools.partial(scale_exponents, power.astype(float)), eta)

    ndims = [*jax.tree.leaves(get_statistic_ndims(None, family)), 0]
    return Float64Value(broadcast_map(scale_element, (eta, power), ndims))


def _compare_constants(first: BoundFamily, second: BoundFamily) -> Array:
    distributions = BoundDistribution(first, {}), BoundDistribution(second, {})
    return has_equal_constants(*distributions, first.spec.constants)


@jit_in_float64
def _combine_sites(*args: Tree, operation: Callable[..., Array]) -> tuple[Float64Value, Array]:
    def combine_element(first: BoundFamily, second: BoundFamily, *etas: Tree) -> Tree:
        is_equal = _compare_constants(first, second)
        return fill_nan_unless(is_equal, jax.tree.map(operation, *etas)), is_equal

    natural, is_equal = _map_sites(combine_element, *args)
    return Float64Value(natural), is_equal


@jit_in_float64
def _apply_sites(
    dist: BoundDistribution,
    family: BoundFamily,
    eta: Tree,
    *,
    operation: Callable[..., Array],
    float_dtype: np.dtype,
) -> tuple[tuple[Values, Values], Array]:
    """The fixed and free parameters of the result, and whether the constants are equal."""

    def apply_element(family: BoundFamily, dist: BoundDistribution, eta: Tree) -> Tree:
        values = to_stored_values(family, jax.tree.map(operation, compute_exact_natural(dist), eta))
        is_equal = _compare_constants(family, dist.bound_family)
        valid = is_equal & is_valid(dist) & is_valid(BoundDistribution(family, values))
        forms = match_form(dist, values, family.event_size, float_dtype)
        return fill_nan_unless(valid, forms), is_equal

    return _map_sites(apply_element, family, dist, eta)


@jit_in_float64
def _normalize_sites(family: BoundFamily, eta: Tree, *, float_dtype: np.dtype) -> Tree:
    """The parameters of each site's distribution, and whether it has one."""

    def normalize_element(family: BoundFamily, eta: Tree) -> tuple[Values, Array]:
        eta = jax.tree.map(jnp.subtract, eta, _find_base_exponents(family, eta))
        dist = BoundDistribution(family, to_stored_values(family, eta))
        values = convert_forms(dist, names=tuple(dist.values), float_dtype=float_dtype)
        return fill_nan_unless(valid := is_valid(dist), values), valid

    return _map_sites(normalize_element, family, eta)
