"""The parametric and the nonparametric bootstrap: drawing the replicates and refitting them."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.precision import jit_in_float64
from ..data.observations import Observations
from ..distributions.family import Family
from ..domains.supports import Circle
from ..domains.symmetries import Values
from ..estimation.distribution_functions import trace_distribution_function
from ..estimation.results import Fit
from ..inputs.conversion import DataLike, check_key
from ..numerics.hessian_solvers import count_entries
from ..solver.status import is_usable_status
from .bootstrap_results import Bootstrap, StatisticBootstrap
from .bootstrap_statistic import StatisticFunction, evaluate_statistic
from .censoring_designs import CensoringDesign, identify_design
from .replicates import (
    Chunk,
    ObservedFit,
    Schedule,
    check_entries,
    count_chunk_threads,
    fit_observed_data,
    read_replications,
    refit_family,
    resample_replicates,
    simulate_replicates,
)
from .sample_minimum import find_sample_minimum


def bootstrap(
    key: Array,
    family: Family,
    x: DataLike,
    replications: int = 2000,
    *,
    statistic: StatisticFunction | None = None,
    parametric: bool = False,
    axis: int = 0,
    weights: DataLike | None = None,
    where: DataLike | None = None,
    prior: object = None,
    bias_reduction: bool | str = False,
    progress: bool = True,
) -> Bootstrap:
    """Refit a family to resamples of each data set in a batch.

    >>> import jax, expfam_jax as ef
    >>> result = ef.bootstrap(jax.random.key(0), ef.Poisson, [3, 1, 4, 1, 5, 9, 2, 6, 5, 3])
    >>> low, high = result.confint(0.95)["rate"]
    >>> bool(2 < low < 3.9 < high < 6)
    True

    Args:
        key: one PRNG key.
        family: the family to fit. It cannot be a product.
        x: the observations, of shape `(n, *batch, *event_shape)` if `axis` is 0.
        replications: the number of resamples of each data set.
        statistic: a JAX function of one fitted distribution, such as `lambda d: d.icdf(0.99)`, to
            bootstrap in place of the parameters. It returns an array or a dict of arrays.
        parametric: whether to draw from the fitted distribution, and not from the data. Draws
            for `Censored` data are censored and truncated as those rows were.
        axis: the axis of `x` along which the observations lie.
        weights: the frequency of each observation, as for `fit`.
        where: a mask of the observations to use, as for `fit`.
        prior: a prior for every fit, as for `fit`.
        bias_reduction: the adjustment of every fit, as for `fit`.
        progress: whether a run of over three seconds shows a progress bar.

    Returns:
        A `Bootstrap`, with the estimates of the refits, their standard errors and intervals.
    """
    check_key(key, "bootstrap")
    replications = read_replications(replications)
    observed = fit_observed_data(family, x, axis, weights, where, prior, bias_reduction)
    fit, (draw_count, design) = observed.fit, _plan_draws(observed) if parametric else (0, None)
    entry_count, function = count_entries(fit.dist._values), None
    if statistic is not None:
        function = trace_distribution_function(statistic, fit.dist, "statistic")
        entry_count += fit.status.size * count_entries(function.program.output_types)
    check_entries(
        replications * entry_count,
        f"replications={replications:,}",
        "Reduce replications, or pass fewer data sets in each call.",
    )
    length = observed.choose_chunk_length(replications, max(draw_count, observed.row_count), None)
    schedule = Schedule(key, replications, length, "bootstrap", progress, count_chunk_threads(fit))
    refit = functools.partial(_refit_chunk, draw_count=draw_count, dtype=fit.log_likelihood.dtype)
    estimates, status, pivots = schedule.concatenate_chunks(
        lambda c: refit(c, fit, observed.data, design)
    )
    fields = fit, status, estimates, pivots, observed.data, key, draw_count
    if function is None:
        return Bootstrap(*fields)
    args = function, fit.dist._bound, fit.status, estimates, status
    return StatisticBootstrap(*fields, evaluate_statistic(*args, dtype=fit.log_likelihood.dtype))


def _plan_draws(observed: ObservedFit) -> tuple[int, CensoringDesign | None]:
    """The length of a parametric replicate, and how its draws are censored."""
    if (count := observed.draw_count) is None:
        raise ValueError(
            "With parametric=True the number of draws is the total of weights, so weights cannot "
            "be traced."
        )
    design, fit = None, observed.fit
    if observed.is_censored:
        design = identify_design(fit.family._bound, *observed.source, fit.status.shape, count)
        count = design.row_count
    check_entries(
        count * fit.status.size * math.prod(fit.family._bound.event_shape),
        f"A parametric replicate of {count:,} observations, the total of weights,",
        "Pass parametric=False, which resamples the weights themselves.",
    )
    return count, design


@jit_in_float64
def _refit_chunk(
    chunk: Chunk, fit: Fit, data: Observations, design: CensoringDesign | None, *, draw_count: int
) -> tuple[Values, Array, Array | None]:
    """Compute the estimates, the statuses and any pivots of a chunk of replicates."""
    family, original = fit.family._bound, fit.dist._values
    if design is not None:
        keys, batch = chunk.derive_keys(), fit.status.shape
        replicates = design.simulate_replicates(keys, fit.dist._bound, data, batch)
    elif draw_count:
        replicates = simulate_replicates(chunk, fit.dist, data, draw_count)
    else:
        replicates = resample_replicates(chunk, data)
    result = refit_family(family, replicates, fit.prior, fit._options.adjustment)

    def mask_failures(value: Array) -> Array:
        return jnp.where(is_usable_status(result.status).T, value.T, jnp.nan).T

    values, pivots = jax.tree.map(mask_failures, result.values), None
    if (angle := family.spec.symmetry.angle) in values:
        values[angle] = original[angle] + Circle().wrap_angle(values[angle] - original[angle])
    if draw_count and (minimum := find_sample_minimum(family)):
        assert result.stderr is not None
        name = minimum.name
        pivots = minimum.compute_pivot(values[name], result.stderr[name], original[name])
    return values, result.status, pivots
