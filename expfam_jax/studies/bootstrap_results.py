"""The results of `bootstrap`: biases, standard errors, and percentile and BCa intervals."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from ..backend.host import jit_unless_small
from ..backend.precision import Float64Value
from ..backend.trees import Tree, pytree, static_field
from ..data.observations import Observations
from ..data.statistics import RowLayout
from ..derived.censoring import CensoredValue
from ..domains.symmetries import Values
from ..estimation.formatting import (
    DataFrame,
    EntryLabels,
    build_long_frame,
    format_batch_table,
    format_interval_table,
    is_printable,
    tabulate_entries,
)
from ..estimation.labelling import get_entry_labels
from ..estimation.results import Fit
from ..estimation.sandwich import differentiate_in_weights, unflatten_params
from ..estimation.uncertainty import check_level
from ..numerics.hessian_solvers import count_entries
from ..solver.status import is_usable_status
from .bootstrap_statistic import StatisticValues
from .sample_minimum import find_sample_minimum

# The number of draws from which the skewness of a parametric estimate's influence is measured.
_SKEWNESS_DRAW_COUNT = 2**14
# Estimates within this many standard errors are tied. Counts give ties, which rounding would break.
_TIE_TOLERANCE = 1e-6
# The BCa correction has a pole. This floor on its denominator sends an end beyond it to an extreme.
_MIN_BCA_DENOMINATOR = 1e-3


def _check_method(method: str) -> None:
    if method not in ("bca", "percentile"):
        raise ValueError(f'method must be "bca" or "percentile", not {method!r}.')


@pytree
class Bootstrap:
    """A fit, and its refits to resampled data. This is the result of `bootstrap`.

    `value`, `estimates`, `stderr` and `bias` are dicts by parameter name. If `bootstrap` was given
    a `statistic`, they have the structure of its result instead.

    Attributes:
        fit: the fit to the observed data.
        status: the status of each refit, of shape `(replications, *batch)`.
    """

    fit: Fit
    status: Array
    _estimates: Values
    _pivots: Array | None  # The studentised errors of a sample minimum, if parametric.
    _data: Tree  # The `Observations`, which are a `Float64Value` outside the engine.
    _key: Array
    _draw_count: int = static_field()  # The length of a parametric replicate; 0 for resampling.

    @property
    def value(self) -> Tree:
        """The estimate from the observed data."""
        return self.fit.params

    @property
    def estimates(self) -> Tree:
        """The estimates from the refits, along a first axis; NaN for a failed refit."""
        return self._decode_values(self._estimates)

    @property
    def failures(self) -> Array:
        """The number of refits of each data set that gave no estimate. Other results omit them."""
        return _count_failures(self)

    @property
    def stderr(self) -> Tree:
        """The standard deviation of the estimates over the refits."""
        _, stderr = _compute_bias_and_stderr(self, dtype=self.fit.log_likelihood.dtype)
        return self._decode_values(stderr)

    @property
    def bias(self) -> Tree:
        """The mean of the estimates over the refits, minus `value`."""
        bias, _ = _compute_bias_and_stderr(self, dtype=self.fit.log_likelihood.dtype)
        return self._decode_values(bias)

    def confint(self, level: float = 0.95, method: str = "bca") -> Tree:
        """Compute a confidence interval for each parameter, or for the statistic.

        Neither method is valid for a sample minimum, such as a Pareto's `scale`. Such a parameter
        always gets a pivotal interval, whose upper end is the estimate.

        Args:
            level: the coverage probability, between 0 and 1.
            method: "percentile"; or "bca", which corrects that for bias and skewness.

        Returns:
            A pair `(low, high)` in place of each array of `value`, with that array's shape.
        """
        _check_method(method)
        check_level(level)
        return self._pair_ends(*self._compute_decoded_ends(level, method))

    def to_frame(self, method: str = "bca") -> DataFrame:
        """Tabulate the estimates with their biases, standard errors and 95% intervals.

        Args:
            method: as for `confint`.

        Returns:
            A pandas frame with a row for each scalar estimate of each data set, as for a fit.
        """
        _check_method(method)
        low, high = self._compute_decoded_ends(0.95, method)
        trees = {"estimate": self.value, "bias": self.bias, "stderr": self.stderr}
        trees |= {"low": low, "high": high}
        named = {name: self._name_entries(tree) for name, tree in trees.items()}
        contents = tabulate_entries(named, self.fit.status.ndim, self._get_entry_labels())
        contents = contents._replace(column_names=self.fit._get_column_names())
        return build_long_frame(self.fit.status, contents)

    def __repr__(self) -> str:
        if not is_printable(self, self.status):
            return f"Bootstrap({self.fit.family!r})"
        kind = "Parametric bootstrap" if self._draw_count else "Bootstrap"
        counts = f"{len(self.status):,} replications, {np.asarray(self.failures).sum():,} failed"
        title = f"{kind} of {self.fit.family!r}: {counts}"
        if self.status.ndim > 1:
            title += f", in a batch of shape {self.status.shape[1:]}"
        return "\n".join([title, *self._format_estimates()])

    @property
    def _draws_influence(self) -> bool:
        """Whether the skewness comes from new draws. Censored data use their own rows."""
        data = self._data.value if isinstance(self._data, Float64Value) else self._data
        return self._draw_count > 0 and not isinstance(data.x, CensoredValue)

    def _format_estimates(self) -> list[str]:
        value, stderr = map(self._name_entries, (self.value, self.stderr))
        labels = self._get_entry_labels()
        if self.status.ndim > 1:
            status, names = np.asarray(self.fit.status), self.fit._get_column_names()
            return format_batch_table(value, stderr, status, None, names, labels)
        columns = {"estimate": value, "bias": self._name_entries(self.bias), "std. error": stderr}
        low, high = map(self._name_entries, self._compute_decoded_ends(0.95, "bca"))
        intervals = {name: (low[name], high[name]) for name in value}
        return format_interval_table(columns, intervals, "BCa ", labels)

    def _compute_decoded_ends(self, level: float, method: str) -> list[Tree]:
        acceleration = _compute_acceleration(self) if method == "bca" else None
        ends = _compute_intervals(self, level, acceleration, dtype=self.fit.log_likelihood.dtype)
        return [*map(self._decode_values, ends)]

    def _name_entries(self, tree: Tree) -> dict[str, Tree]:
        is_named = isinstance(tree, Mapping)
        return {str(key): value for key, value in tree.items()} if is_named else {"statistic": tree}

    def _get_entry_labels(self) -> EntryLabels:
        return get_entry_labels(self.fit.dist)

    def _decode_values(self, values: Tree) -> Tree:
        return self.fit._decode_values(values)

    def _pair_ends(self, low: Tree, high: Tree) -> Tree:
        return {name: (low[name], high[name]) for name in low}

    # The remaining methods run in float64, inside the compiled functions below.

    def _find_failures(self) -> Array:
        return ~is_usable_status(self.status)

    def _compute_moments(self) -> tuple[Tree, Tree]:
        """Compute the bias and the standard error."""
        family, original = self.fit.family._bound, self.fit.dist._values
        bias, stderr = _compute_replicate_moments(self._estimates, original)
        if (minimum := find_sample_minimum(family)) and not self._draw_count:
            # Most resamples repeat the minimum. An exponential's mean is its standard deviation.
            total, count = minimum.measure_spacings(family, self._data)
            bias[minimum.name] = minimum.get_unit(original[minimum.name]) * total / count
            stderr[minimum.name] = bias[minimum.name]
        return bias, stderr

    def _compute_acceleration(self, influence: Array, weights: Array) -> Tree:
        """`influence` has shape `(n, *batch, k)`, for the k flattened parameters."""
        skewness = _compute_skewness(influence, weights[..., None])
        return unflatten_params(self.fit.family._bound, self.fit.dist._values, skewness / 6)

    def _compute_ends(self, level: Array, acceleration: Tree) -> tuple[Tree, Tree]:
        family, original = self.fit.family._bound, self.fit.dist._values
        low, high = _compute_replicate_ends(level, self._estimates, original, acceleration)
        if minimum := find_sample_minimum(family):
            high[minimum.name] = estimate = original[minimum.name]
            if self._pivots is None:
                # The error over `total` exceeds c with probability (1 + c)^−count.
                total, count = minimum.measure_spacings(family, self._data)
                error = total * jnp.expm1(-jnp.log1p(-level) / count)
            else:
                unit = self.fit.stderr[minimum.name] / minimum.get_unit(estimate)
                error = unit * jnp.nanquantile(self._pivots, level, 0)
            low[minimum.name] = minimum.subtract_error(estimate, error)
        return low, high


@pytree
class StatisticBootstrap(Bootstrap):
    """The bootstrap of a function of the fitted distribution.

    The refits misrepresent the error of a sample minimum. Its linear effect on the statistic is
    therefore removed from them, and added back as an independent error of the right size.
    """

    _statistic: StatisticValues

    @property
    @override
    def value(self) -> Tree:
        return self._statistic.value

    @property
    @override
    def estimates(self) -> Tree:
        return self._statistic.replicates

    @override
    def _get_entry_labels(self) -> EntryLabels:
        return {}

    @override
    def _decode_values(self, values: Tree) -> Tree:
        return values

    @override
    def _pair_ends(self, low: Tree, high: Tree) -> Tree:
        return jax.tree.map(lambda *ends: ends, low, high)

    @override
    def _find_failures(self) -> Array:
        leaves, shape = jax.tree.leaves(self.estimates), self.status.shape
        flags = (jnp.isnan(leaf).reshape(*shape, -1).any(-1) for leaf in leaves)
        return functools.reduce(operator.or_, flags)

    def _propagate_change(self, name: str, change: Array) -> Tree:
        """The statistic's linear response to a `change` in the scalar parameter `name`."""
        names, values = self.fit.family.free_names, self.fit.dist._values
        earlier = [values[other] for other in names[: names.index(name)]]
        batch_ndim = self.fit.status.ndim
        index = sum(math.prod(leaf.shape[batch_ndim:]) for leaf in jax.tree.leaves(earlier))

        def multiply_leaf(jacobian: Array) -> Array:
            new_axes = (1,) * (jacobian.ndim - 1 - batch_ndim)
            return jacobian[..., index] * change.reshape(*change.shape, *new_axes)

        return jax.tree.map(multiply_leaf, self._statistic.jacobian)

    def _get_regular_replicates(self) -> Tree:
        """The replicates, without the effect of any sample minimum."""
        if not (name := self.fit.family._bound.minimum_parameter):
            return self.estimates
        effect = self._propagate_change(name, self._estimates[name] - self.fit.dist._values[name])
        return jax.tree.map(jnp.subtract, self.estimates, effect)

    @override
    def _compute_moments(self) -> tuple[Tree, Tree]:
        bias, stderr = _compute_replicate_moments(self._get_regular_replicates(), self.value)
        if not (name := self.fit.family._bound.minimum_parameter):
            return bias, stderr
        shift, error = (self._propagate_change(name, m[name]) for m in super()._compute_moments())
        return jax.tree.map(jnp.add, bias, shift), jax.tree.map(jnp.hypot, stderr, error)

    @override
    def _compute_acceleration(self, influence: Array, weights: Array) -> Tree:
        def compute_leaf(jacobian: Array) -> Array:
            rows = jacobian.reshape(*self.fit.status.shape, -1, jacobian.shape[-1])
            projected = jnp.einsum("n...k,...mk->n...m", influence, rows)
            return _compute_skewness(projected, weights[..., None]).reshape(jacobian.shape[:-1]) / 6

        return jax.tree.map(compute_leaf, self._statistic.jacobian)

    @override
    def _compute_ends(self, level: Array, acceleration: Tree) -> tuple[Tree, Tree]:
        value = self.value
        ends = _compute_replicate_ends(level, self._get_regular_replicates(), value, acceleration)
        if not (name := self.fit.family._bound.minimum_parameter):
            return ends
        low, high = super()._compute_ends(level, None)
        change = self._propagate_change(name, low[name] - high[name])

        def widen_end(sign: float, end: Array, value: Array, change: Array) -> Array:
            # The distances to the ends of independent errors add in quadrature.
            return value + sign * jnp.hypot(end - value, jnp.maximum(sign * change, 0.0))

        return (
            jax.tree.map(functools.partial(widen_end, -1.0), ends[0], value, change),
            jax.tree.map(functools.partial(widen_end, 1.0), ends[1], value, change),
        )


@jit_unless_small
def _count_failures(result: Bootstrap) -> Array:
    return jnp.sum(result._find_failures(), 0)


@jit_unless_small
def _compute_bias_and_stderr(result: Bootstrap) -> tuple[Tree, Tree]:
    return result._compute_moments()


@jit_unless_small
def _compute_intervals(result: Bootstrap, level: Array, acceleration: Tree) -> tuple[Tree, Tree]:
    return result._compute_ends(level, acceleration)


def _compute_replicate_moments(replicates: Tree, original: Tree) -> tuple[Tree, Tree]:
    def compute_stderr(values: Array) -> Array:
        return jnp.where(jnp.isinf(values).any(0), jnp.inf, jnp.nanstd(values, 0, ddof=1))

    bias = jax.tree.map(lambda values, value: jnp.nanmean(values, 0) - value, replicates, original)
    return bias, jax.tree.map(compute_stderr, replicates)


def _compute_acceleration(result: Bootstrap) -> Tree:
    """Compute the BCa acceleration: a sixth of the skewness of the estimate's linear part."""
    row_count = _SKEWNESS_DRAW_COUNT if result._draws_influence else len(result._data.value.x)
    jacobian_size = row_count * count_entries(result.fit.dist._values)
    return _measure_acceleration(
        result, work_entries=jacobian_size, dtype=result.fit.log_likelihood.dtype
    )


@jit_unless_small
def _measure_acceleration(result: Bootstrap) -> Tree:
    fit, data = result.fit, result._data
    if result._draws_influence:
        draws = fit.dist.sample(result._key, _SKEWNESS_DRAW_COUNT)
        data = Observations(fit.family.spec.static_support.encode_value(draws), None, None)
    influence, weights, _ = differentiate_in_weights(
        fit.family._bound, data, fit.prior, RowLayout(), fit._options.adjustment
    )
    if result._draws_influence:
        # The skewness of a sum depends on its number of terms, which is that of the data.
        weights *= fit.count / _SKEWNESS_DRAW_COUNT
    return result._compute_acceleration(influence, weights)


def _compute_skewness(influence: Array, weights: Array) -> Array:
    """The skewness of the weighted sum of `influence` along its first axis; 0 if undefined."""
    influence = jnp.where(weights > 0, influence, 0.0)
    influence -= (weights * influence).sum(0) / weights.sum(0)
    influence /= jnp.abs(influence).max(0)
    return jnp.nan_to_num((weights * influence**3).sum(0) / (weights * influence**2).sum(0) ** 1.5)


def _compute_interval(
    level: Array, estimates: Array, original: Array, acceleration: Array | None = None
) -> Array:
    """Stack the two ends of a BCa interval, or without `acceleration` of a percentile interval."""
    count, ordered = jnp.sum(~jnp.isnan(estimates), 0), jnp.sort(estimates, 0)
    z = ndtri((1 + level) / 2) * np.array([-1.0, 1.0]).reshape(2, *(1,) * original.ndim)
    if acceleration is not None:
        tolerance = _TIE_TOLERANCE * jnp.nan_to_num(jnp.nanstd(estimates, 0))
        is_tied = (jnp.abs(estimates - original) <= tolerance) | (estimates == original)
        below_count = jnp.sum(jnp.where(is_tied, 0.5, estimates < original), 0)
        bias = ndtri(jnp.clip(below_count, 0.5, count - 0.5) / count)
        z = bias + (bias + z) / jnp.maximum(1 - acceleration * (bias + z), _MIN_BCA_DENOMINATOR)
    index = ndtr(z) * (count - 1)
    below, above = (
        jnp.take_along_axis(ordered, f(index).astype(int), 0, mode="clip")
        for f in (jnp.floor, jnp.ceil)
    )
    ends = jnp.where(below == above, below, below + (index - jnp.floor(index)) * (above - below))
    return jnp.where(jnp.isnan(original), jnp.nan, jnp.where(jnp.isinf(below), below, ends))


def _compute_replicate_ends(
    level: Array, replicates: Tree, original: Tree, acceleration: Tree
) -> tuple[Tree, Tree]:
    trees = [replicates, original, *([] if acceleration is None else [acceleration])]
    intervals = jax.tree.map(functools.partial(_compute_interval, level), *trees)
    low, high = (jax.tree.map(operator.itemgetter(end), intervals) for end in (0, 1))
    return low, high
