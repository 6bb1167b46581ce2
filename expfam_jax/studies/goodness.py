"""Goodness of fit, by parametric bootstrap, and the statistics that measure it."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.fingerprints import make_static
from ..backend.platforms import get_tuning
from ..backend.precision import FLOAT64, Float64Value, jit_in_float64
from ..backend.traced_functions import get_element_types
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..data.observations import Observations
from ..derived import moments
from ..derived.cumulative import compute_support_bounds, compute_tails, get_tail_chunk_size
from ..derived.density import compute_log_prob
from ..distributions.distribution import Distribution
from ..distributions.family import Family, wrap_family
from ..domains.supports import Circle
from ..domains.symmetries import Values
from ..estimation.significance import Test
from ..inputs.conversion import DataLike, check_key
from ..numerics import random
from ..numerics.hessian_solvers import count_entries
from ..solver.status import is_usable_status
from .replicates import (
    Chunk,
    ObservedFit,
    Schedule,
    count_chunk_threads,
    fit_observed_data,
    read_replications,
    refit_family,
    simulate_replicates,
)

# Statistics that agree to this relative tolerance are tied, and differ only by rounding.
_TIE_TOLERANCE = 1e-9

type StatisticFunction = Callable[[Array, Distribution], ArrayLike]


class _Statistic(NamedTuple):
    """A measure of how far one data set lies from one distribution."""

    function: Callable[[Array, Array, BoundDistribution], Array]  # Takes x, a mask of x, and it.
    is_two_sided: bool
    needs_scalars: bool = True


class _Counts(NamedTuple):
    """For each data set, how many replicates have a statistic, tie with its own, and exceed it."""

    valid: Array | np.ndarray
    tied: Array | np.ndarray
    above: Array | np.ndarray


def goodness_of_fit(
    key: Array,
    family: Family,
    x: DataLike,
    replications: int = 999,
    *,
    statistic: str | StatisticFunction | None = None,
    axis: int = 0,
    where: DataLike | None = None,
    progress: bool = True,
) -> Test:
    """Test whether each data set in a batch could come from some distribution in the family.

    The statistic is compared with its values for data sets drawn from the fit, each of which is
    refitted. Ties are broken at random, so that the p-values are uniform for counts too.

    >>> import jax, expfam_jax as ef
    >>> bool(ef.goodness_of_fit(jax.random.key(0), ef.Poisson, [39] + [0] * 9).pvalue < 0.01)
    True

    Args:
        key: one PRNG key.
        family: the family to test. It cannot be a product.
        x: the observations, of shape `(n, *batch, *event_shape)` if `axis` is 0.
        replications: the number of data sets to draw from each fit.
        statistic: "anderson_darling", "kolmogorov_smirnov", "dispersion" or "log_density_variance";
            or a JAX function of one data set and its fitted distribution, large for a poor fit.
            The default is "dispersion" for counts with one parameter, "anderson_darling" for other
            scalars, and otherwise "log_density_variance".
        axis: the axis of `x` along which the observations lie.
        where: a mask of the observations to use, as for `fit`. It needs a named `statistic`.
        progress: whether a run of over three seconds shows a progress bar.

    Returns:
        A `Test`, whose `statistic`, `pvalue` and `failures` have the batch shape.
    """
    check_key(key, "goodness_of_fit")
    replications = read_replications(replications)
    observed = fit_observed_data(family, x, axis, where=where)
    if observed.is_censored:
        raise ValueError(
            "The statistics of goodness_of_fit are not defined under censoring. Compare families "
            "with ef.rank, or plot the fit against the data."
        )
    fit, data, dtype = observed.fit, observed.data, observed.fit.log_likelihood.dtype
    if not callable(statistic):
        name = _choose_statistic_name(observed, statistic)
        chosen = _STATISTICS[name]
    elif where is None:
        name, chosen = "your statistic", _wrap_statistic(observed, statistic)
    else:
        raise ValueError(
            "A function passed as statistic receives every observation, so it cannot be combined "
            "with where."
        )
    value, reference = _measure_observed(fit.family._bound, data, statistic=chosen, dtype=dtype)
    limit = None
    if chosen.needs_scalars:
        limit = get_tuning().tail_chunk_count * get_tail_chunk_size(family.spec)
    length = observed.choose_chunk_length(replications, observed.row_count, limit)
    schedule = Schedule(
        key, replications, length, "goodness of fit", progress, count_chunk_threads(fit)
    )
    counts = schedule.fold_chunks(
        lambda chunk: _count_chunk(chunk, fit.family, data, reference, statistic=chosen),
        functools.partial(jax.tree.map, operator.add),
    )
    pvalue, failures = _compute_pvalue(
        key, value, counts, np.int32(replications), is_two_sided=chosen.is_two_sided, dtype=dtype
    )
    return Test(f"Goodness of fit of {fit.family!r}, by {name}", value, pvalue, None, failures)


def _choose_statistic_name(observed: ObservedFit, name: str | None) -> str:
    fit, support = observed.fit, observed.fit.family.spec.static_support
    if name is None:
        if support.ndim:
            return "log_density_variance"
        has_one_parameter = count_entries(fit.params) == fit.status.size
        return "dispersion" if support.is_integer and has_one_parameter else "anderson_darling"
    allowed = [key for key, s in _STATISTICS.items() if not (support.ndim and s.needs_scalars)]
    if name not in allowed:
        raise ValueError(
            f"For {fit.family!r}, statistic must be a function or one of {allowed}, not {name!r}."
        )
    return name


def _wrap_statistic(observed: ObservedFit, function: StatisticFunction) -> _Statistic:
    distribution, row_count = observed.fit.dist._bound, observed.row_count
    family = distribution.family

    def compute_statistic(x: Array, _: Array, bound: BoundDistribution) -> Array:
        fitted = Distribution(wrap_family(bound.family), bound.values)
        return jnp.asarray(function(family.spec.static_support.decode_value(x), fitted), float)

    x = jax.ShapeDtypeStruct((row_count, *family.event_shape), FLOAT64)
    mask = jax.ShapeDtypeStruct((row_count,), bool)
    static = make_static(compute_statistic, x, mask, get_element_types(distribution))
    return _Statistic(static, is_two_sided=False, needs_scalars=False)


def _refit_and_measure(
    family: BoundFamily, data: Observations, statistic: _Statistic
) -> tuple[Array, Values]:
    """Compute the statistic of each data set against its own fit. Also returns the estimates."""
    result, event_ndim = refit_family(family, data), len(family.event_shape)
    distribution = BoundDistribution(family, result.values)
    outer = data.get_outer_shape(event_ndim)
    mask = data.mask if data.weights is None else data.weights > 0
    arrays = (
        jnp.broadcast_to(data.x.astype(float), outer + family.event_shape),
        jnp.broadcast_to(True if mask is None else mask, outer),
    )
    args = (*(jnp.moveaxis(array, 0, len(outer) - 1) for array in arrays), distribution)
    event_ndims = [event_ndim + 1, 1, *get_event_ndims(distribution)]
    chunk_size = get_tail_chunk_size(family.spec) // outer[0] + 1
    values = map_in_chunks(statistic.function, args, event_ndims, chunk_size)
    return jnp.where(is_usable_status(result.status), values, jnp.nan), result.values


@jit_in_float64
def _measure_observed(
    family: BoundFamily, data: Observations, *, statistic: _Statistic
) -> tuple[Array, Float64Value]:
    value, estimates = _refit_and_measure(family, data, statistic)
    return value, Float64Value((value, estimates))


@jit_in_float64
def _count_chunk(
    chunk: Chunk,
    family: Family,
    data: Observations,
    reference: tuple[Array, Values],
    *,
    statistic: _Statistic,
) -> _Counts:
    """Count a chunk of replicates. `reference` is from `_measure_observed`."""
    observed, estimates = reference
    replicates = simulate_replicates(chunk, Distribution(family, estimates), data, len(data.x))
    values, _ = _refit_and_measure(family._bound, replicates, statistic)
    values = jnp.where(chunk.get_mask(), values.T, jnp.nan).T
    is_tied = jnp.isclose(values, observed, _TIE_TOLERANCE, 0.0)
    flags = _Counts(~jnp.isnan(values), is_tied, (values > observed) & ~is_tied)
    return jax.tree.map(lambda flag: flag.sum(0, np.int32), flags)


@jit_in_float64
def _compute_pvalue(
    key: Array, observed: Array, counts: _Counts, replications: Array, *, is_two_sided: bool
) -> tuple[Array, Array]:
    """Compute the p-value, and the number of replicates that failed."""
    valid, tied, above = (jnp.asarray(count, float) for count in counts)
    above += jnp.floor((tied + 1) * random.draw_uniform(random.create_seeds(key, observed.shape)))
    pvalue = (1 + (jnp.minimum(above, valid - above) if is_two_sided else above)) / (1 + valid)
    # If every replicate ties, as for a Bernoulli, the data cannot disagree with the family.
    pvalue = jnp.where(tied == valid, 1.0, jnp.minimum(pvalue * (1 + is_two_sided), 1.0))
    pvalue = jnp.where(jnp.isnan(observed) | (valid == 0), jnp.nan, pvalue)
    return pvalue, replications - counts.valid


def _compute_mean(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0.0).sum() / mask.sum()


def _compute_variance(values: Array, mask: Array) -> Array:
    return _compute_mean((values - _compute_mean(values, mask)) ** 2, mask)


class _Steps(NamedTuple):
    """The empirical cdf and the model's two log tails, at and just before each sorted x."""

    mask: Array
    cdf_before: Array
    cdf: Array
    log_tails_before: Array
    log_tails: Array


def _compute_steps(x: Array, mask: Array, distribution: BoundDistribution) -> _Steps:
    if isinstance(distribution.bound_family.observed_support, Circle):
        center = compute_support_bounds(distribution).mean()
        x = center + Circle().wrap_angle(x - center)
    x = jnp.sort(jnp.where(mask, x, jnp.inf))
    index, size = jnp.arange(len(x)), mask.sum()
    log_tails = jnp.stack(jax.vmap(lambda x: compute_tails(distribution, x).logs)(x))
    support = distribution.family.spec.static_support
    if not (support.is_discrete or support.has_atom):
        return _Steps(index < size, index / size, (index + 1) / size, log_tails, log_tails)
    log_mass = jax.vmap(lambda x: compute_log_prob(distribution, x))(x)
    log_mass = jnp.where(support.is_discrete | (x == 0), log_mass, -jnp.inf)
    log_cdf, log_sf = log_tails
    lower = log_cdf + jnp.log(-jnp.expm1(jnp.minimum(log_mass - log_cdf, 0.0)))
    log_tails_before = jnp.stack([lower, jnp.logaddexp(log_sf, log_mass)])
    cdf_before, cdf = (jnp.searchsorted(x, x, side) / size for side in ("left", "right"))
    return _Steps(index < size, cdf_before, cdf, log_tails_before, log_tails)


def _compute_anderson_darling(x: Array, mask: Array, distribution: BoundDistribution) -> Array:
    """Tied counts are placed at the midpoint of their step."""
    steps = _compute_steps(x, mask, distribution)
    midpoint = (steps.cdf_before + steps.cdf) / 2
    lower, upper = jnp.logaddexp(steps.log_tails, steps.log_tails_before) - jnp.log(2.0)
    terms = midpoint * lower + (1 - midpoint) * upper
    return -steps.mask.sum() * (1 + 2 * _compute_mean(terms, steps.mask))


def _compute_kolmogorov_smirnov(x: Array, mask: Array, distribution: BoundDistribution) -> Array:
    steps = _compute_steps(x, mask, distribution)
    excess = steps.cdf - jnp.exp(steps.log_tails[0])
    deficit = jnp.exp(steps.log_tails_before[0]) - steps.cdf_before
    return jnp.where(steps.mask, jnp.maximum(excess, deficit), 0.0).max()


def _compute_dispersion(x: Array, mask: Array, distribution: BoundDistribution) -> Array:
    """Divide the sample variance by the model's. The ratio is 1 if both are zero."""
    actual, expected = _compute_variance(x, mask), moments.compute_variance(distribution)
    return jnp.where((actual == 0) & (expected == 0), 1.0, actual / expected)


def _compute_log_prob_variance(x: Array, mask: Array, distribution: BoundDistribution) -> Array:
    return _compute_variance(jax.vmap(lambda x: compute_log_prob(distribution, x))(x), mask)


_STATISTICS = {
    "anderson_darling": _Statistic(_compute_anderson_darling, is_two_sided=False),
    "kolmogorov_smirnov": _Statistic(_compute_kolmogorov_smirnov, is_two_sided=False),
    "dispersion": _Statistic(_compute_dispersion, is_two_sided=True),
    "log_density_variance": _Statistic(_compute_log_prob_variance, True, needs_scalars=False),
}
