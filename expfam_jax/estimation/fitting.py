"""Maximum-likelihood and maximum a posteriori fits.

A fit reads its arguments into a `Dataset`, reduces that to a `Summary`, solves for a `FitOutput`,
and wraps that in a `Fit`.
"""

import dataclasses
import functools
import math
from typing import overload

import jax
import numpy as np

from ..backend.batching import get_batch_shape
from ..backend.branches import omit_fallbacks
from ..backend.chunking import dispatch_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.placement import is_sharded
from ..backend.platforms import find_platform
from ..backend.precision import FLOAT64, Float64Value, find_float_dtype
from ..backend.precompilation import compile_first_program
from ..backend.trees import Tree, is_traced, is_tracing
from ..core.inspection import get_series_chunk_size
from ..core.order_statistics import MEDIAN
from ..data.dataset import Dataset, read_dataset
from ..data.group_blocks import RaggedRows
from ..data.observations import Observations, infer_dimension_from_prior
from ..data.statistics import RowLayout, needs_rows
from ..derived.censoring import CensoredValue
from ..distributions.family import Family
from ..distributions.product import FamilyLike, Product
from ..inputs.conversion import DataLike
from ..inputs.messages import describe_given
from ..inputs.validation import check_broadcast
from ..priors.prior import Prior, read_prior
from ..priors.products import split_prior
from ..solver.likelihood import MeanStatistics, Rows
from ..solver.search import SolverOptions
from ..solver.status import REMEDIES, Status, check_status, read_failures, warn_about_failures
from . import sandwich
from .bias_reduction import ADJUSTED_REMEDIES, check_adjustment, read_bias_reduction
from .estimates import FitOutput, compute_fit_output, needs_refinement, refine_estimates
from .labelling import FitAxes, align_prior
from .ragged import RaggedFit
from .results import Fit, ProductFit
from .summaries import Summary
from .summarizing import FitInput, build_summary, check_estimable, consume_stream, map_factors


@overload
def fit(
    family: Family,
    x: FitInput,
    axis: int = ...,
    weights: DataLike | None = ...,
    where: DataLike | None = ...,
    groups: DataLike | None = ...,
    *,
    num_groups: int | None = ...,
    prior: object = ...,
    errors: str = ...,
    bias_reduction: bool | str = ...,
    optimizer: object = ...,
    max_steps: int | None = ...,
) -> Fit: ...
@overload
def fit(
    family: Product,
    x: FitInput,
    axis: int = ...,
    weights: DataLike | None = ...,
    where: DataLike | None = ...,
    groups: DataLike | None = ...,
    *,
    num_groups: int | None = ...,
    prior: object = ...,
    errors: str = ...,
    bias_reduction: bool | str = ...,
    optimizer: object = ...,
    max_steps: int | None = ...,
) -> ProductFit: ...
def fit(
    family: FamilyLike,
    x: FitInput,
    axis: int = 0,
    weights: DataLike | None = None,
    where: DataLike | None = None,
    groups: DataLike | None = None,
    *,
    num_groups: int | None = None,
    prior: object = None,
    errors: str = "observed",
    bias_reduction: bool | str = False,
    optimizer: object = None,
    max_steps: int | None = None,
) -> Fit | ProductFit:
    """Fit a family to each data set in a batch, by maximum likelihood or under a prior.

    The result is differentiable in the data, the weights, the fixed parameters and the prior.

    >>> import expfam_jax as ef
    >>> heads = ef.fit(ef.Bernoulli, [1, 1, 1], prior=ef.Beta(2.0, 2.0))
    >>> round(float(heads.params["probs"]), 6)
    0.8

    Args:
        family: the family to fit, such as `ef.Gamma` or `ef.Binomial.given(total_count=10)`.
        x: an array or a data frame with the observations along `axis` and the event axes last.
            Every other axis is a batch axis. It may also be a `Summary`, or an iterator of chunks.
        axis: the axis of `x` that holds the observations.
        weights: frequency weights. A 1-D array is aligned with `axis`, and any other shape
            broadcasts against `x` without its event axes.
        where: a Boolean mask of the observations to use, shaped like `weights`. The other
            observations may hold any value.
        groups: a label for each observation. Each label gets its own fit, along a first batch axis.
            A frame or a list of series gives a fit for each combination of labels that occurs.
        num_groups: declares that `groups` holds integers in `range(num_groups)`, as `jit` needs.
        prior: a distribution over the one free parameter, a conjugate distribution over all of
            them, a dict of distributions by name, or a function from `params` to a log-density.
            The estimate is then the posterior mode in the named parameters.
        errors: "observed" for standard errors from the observed information, or "sandwich" for
            ones that remain valid if the data come from outside the family.
        bias_reduction: True solves Firth's adjusted score equations, which remove the O(1/n) bias
            of the named parameters. "natural" removes that of η, and is finite for counts that are
            all 0. "observed" errors then come from the expected information at that estimate.
        optimizer: an optax optimiser to use in place of Newton's method.
        max_steps: the maximum number of steps; by default 500, or 20,000 with an `optimizer`.

    Returns:
        A `Fit` whose arrays start with the batch axes. For a product it is a result with the same
        attributes, whose `factors` holds each factor's `Fit`.

    Raises:
        ValueError: if the data are invalid. Under a JAX transformation the status reports that.
    """
    check_estimable(family)
    if max_steps is not None and max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, but is {max_steps}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be one such as optax.adam(0.05), not {optimizer!r}.")
    if errors not in ("observed", "sandwich"):
        raise ValueError(f'errors must be "observed" or "sandwich", not {errors!r}.')
    options = SolverOptions(optimizer, max_steps, adjustment=read_bias_reduction(bias_reduction))
    data = consume_stream(family, read_dataset(family, x, axis, weights, where, groups, num_groups))
    result = fit_dataset(family, data, prior, options, errors, strict=False)
    if Status.INVALID_DATA in (failures := read_failures(result.status)):
        # The strict fit raises an error that names the factor and the cause.
        fit_dataset(family, data, prior, options, errors, strict=True)
    warn_about_failures(failures, ADJUSTED_REMEDIES if options.adjustment else REMEDIES)
    return result


def fit_dataset(
    family: FamilyLike,
    data: Dataset,
    prior: object,
    options: SolverOptions,
    errors: str = "observed",
    strict: bool = True,
) -> Fit | ProductFit:
    """Fit the result of `consume_stream`. Unless `strict`, invalid data give only a status."""
    if not isinstance(family, Product):
        return fit_family(family, data, prior, options, errors, strict)
    fit_factor = functools.partial(fit_family, options=options, errors=errors, strict=strict)
    priors, _ = split_prior(family, prior)
    result = ProductFit(family.labels, map_factors(fit_factor, family, data, priors))
    return _with_joint_covariance(result, data) if errors == "sandwich" else result


def fit_family(
    family: Family,
    data: Dataset,
    prior: object,
    options: SolverOptions,
    errors: str = "observed",
    strict: bool = True,
) -> Fit:
    """`fit_dataset` for a family that is not a product."""

    def read_checked_prior(summary: Summary, axes: FitAxes) -> Prior | None:
        family = summary.family
        parsed = read_prior(family._bound, align_prior(family, prior, axes))
        check_shape_parameter(family, parsed, errors)
        check_adjustment(options.adjustment, family._bound, parsed, summary._statistics.value)
        return parsed

    def precompile_solver(summary: Summary) -> None:
        parsed = read_checked_prior(summary, summary._get_axes())
        compile_first_program(lambda: _solve_summary(summary, parsed, options))

    family = infer_dimension_from_prior(family, prior)
    summary, describe_cause = build_summary(family, data, precompile_solver)
    family, axes = summary.family, summary._get_axes()
    bound, prior = family._bound, read_checked_prior(summary, axes)
    is_ragged = isinstance(summary._statistics.value, RaggedRows)
    output = (_solve_blocks if is_ragged else _solve_summary)(summary, prior, options)
    if strict and not is_traced(output.log_likelihood):
        check_status(output.status, describe_cause)

    has_rows = not isinstance(data.x, Summary)
    if errors == "sandwich" and not has_rows:
        raise ValueError("Sandwich errors need the observations, and not a summary or a stream.")
    if prior is None and has_rows and not is_ragged and needs_refinement(bound, output):
        output = _refine_output(summary, output, options, *_read_rows(family, data))
    fields = family, summary._statistics, prior, output, options, axes.groups, axes.labels
    result = RaggedFit(*fields) if is_ragged else Fit(*fields)
    if errors != "sandwich":
        return result
    if isinstance(summary._statistics.value, MeanStatistics):
        rows = _read_rows(family, data)
        output = sandwich.with_sandwich_errors(output, bound, prior, *rows, options.adjustment)
    else:
        output = output.replace_errors(
            *result._compute_from_solution(sandwich.compute_row_sandwich)
        )
    return dataclasses.replace(result, _output=output)


def fit_data(family: Family, data: Tree, prior: object, options: SolverOptions) -> Fit:
    """Fit a batch of data of any type that is registered with `likelihoods.solve_data`.

    `data` is a pytree of arrays whose fields declare their `EventNdim`, with the family as the
    context. As in `fit`, an eager call raises for invalid data and warns about other failures.
    """
    summary = Summary(family, Float64Value(data), find_float_dtype(data), None, None)
    prior = read_prior(family._bound, prior)
    output = _solve_summary(summary, prior, options)
    cause = f"The {type(data).__name__}, a fixed parameter or the prior is invalid."
    warn_about_failures(check_status(output.status, lambda: cause))
    return Fit(family, summary._statistics, prior, output, options, None, None)


def _check_prior_shape(summary: Summary, prior: Prior | None) -> None:
    if prior:
        names = "the fits, the fixed parameters and the prior"
        check_broadcast((summary, prior), get_event_ndims((summary, prior)), names)


def _solve_summary(summary: Summary, prior: Prior | None, options: SolverOptions) -> FitOutput:
    family = summary.family._bound
    args = family, summary._statistics, prior
    _check_prior_shape(summary, prior)
    dtype = summary._get_result_dtype(prior and (prior.factors, prior.joint))
    data_dtype = summary._get_data_dtype()
    solve = functools.partial(
        compute_fit_output, options=options, float_dtype=dtype, data_dtype=data_dtype, dtype=dtype
    )
    is_numerical = family.spec.has_numerical_log_partition
    has_rows = isinstance(summary._statistics.value, Rows)
    if not (has_rows or is_numerical or get_series_chunk_size(family)):
        return solve(*args)
    tuning = find_platform(jax.tree.leaves(summary)).tuning
    ndims = get_event_ndims((summary, prior))
    is_small = math.prod(get_batch_shape(args, ndims)) <= tuning.integral_count
    has_fallbacks = is_numerical or (
        has_rows and isinstance(summary._statistics.value.x, CensoredValue)
    )
    if has_fallbacks and is_small and prior is None and not (is_tracing() or is_traced(args)):
        # The fallbacks of A and of the tails are most of the compile time. Without them a result
        # is NaN wherever it needs one, so a search that converges has found the same estimate.
        with omit_fallbacks(True):
            output = solve(*args)
        if not _needs_fallbacks(output):
            return output
    # These fits are slow enough to gain from a CPU's threads.
    return dispatch_in_chunks(solve, args, ndims, get_event_ndims, tuning.min_dispatched_fits)


def _needs_fallbacks(output: FitOutput) -> bool:
    """Whether a fallback could change a fit. None changes one to invalid data, or to no data."""
    status, log_likelihood, count = jax.device_get(
        (output.status, output.log_likelihood, output.observation_count)
    )
    has_converged = (status == Status.CONVERGED) & ~np.isnan(log_likelihood)
    return not np.all(has_converged | (status == Status.INVALID_DATA) | (count == 0))


def _solve_blocks(summary: Summary, prior: Prior | None, options: SolverOptions) -> FitOutput:
    """Solve and refine each block of a summary that holds `RaggedRows`."""
    ragged = summary._statistics.value
    _check_prior_shape(summary, prior)

    def solve_block(rows: Float64Value, family: Family, prior: Prior | None) -> FitOutput:
        block = Summary(family, rows, summary._data_dtype, None, None)
        output = _solve_summary(block, prior, options)
        if prior is not None or not needs_refinement(family._bound, output):
            return output
        data = Float64Value(*(part and Observations(part.x, part.weights, None) for part in rows))
        return _refine_output(block, output, options, data, RowLayout(ragged.positions.ndim))

    return ragged.map_blocks(solve_block, summary.family, prior)


def _refine_output(
    summary: Summary, output: FitOutput, options: SolverOptions, rows: Tree, layout: RowLayout
) -> FitOutput:
    args = summary.family._bound, summary._statistics, rows, output
    dtype = output.log_likelihood.dtype
    return refine_estimates(*args, options=options, layout=layout, float_dtype=dtype, dtype=dtype)


def _read_rows(family: Family, data: Dataset) -> tuple[Observations, RowLayout]:
    """Read the observations again, for a second pass."""
    _, rows, axis = data.read_observations(family)
    return rows, RowLayout(axis, data.group_count, is_sharded(rows))


def _with_joint_covariance(result: ProductFit, data: Dataset) -> ProductFit:
    """`result`, with a sandwich covariance that is valid even if its columns are dependent."""

    def compute_influence(_: Family, column: Dataset, fit: Fit) -> Float64Value:
        rows, layout = _read_rows(fit.family, column)
        if data.groups and needs_rows(fit.family._bound, rows.x):
            raise ValueError(
                "With groups, a product's sandwich errors need uncensored data, and each shape "
                "parameter fixed with given()."
            )
        return sandwich.compute_influence(
            fit.family._bound,
            rows,
            fit.prior,
            layout=layout,
            adjustment=fit._options.adjustment,
            dtype=FLOAT64,
        )

    covariance = sandwich.compute_joint_covariance(
        map_factors(compute_influence, result.family, data, result.factors),
        [fit.status for fit in result.factors],
        data.groups.codes if data.groups else None,
        group_count=data.group_count,
        dtype=result.factors[0].log_likelihood.dtype,
    )
    return dataclasses.replace(result, _joint_covariance=covariance)


def check_shape_parameter(family: Family, prior: Prior | None, errors: str) -> None:
    """Raise for the options that do not work while the shape parameter is free."""
    if not (names := family._bound.free_shape_names):
        return
    name, rule = " and ".join(names), family.spec.order_statistic
    remedy = f"Fix {'it' if len(names) == 1 else 'them'} with {describe_given(names)}"
    if prior and rule and prior.uses_parameter(name):
        raise ValueError(
            f"The likelihood is not smooth in {name}, so {name} can have no prior. {remedy}, or "
            "pass a dict of priors for the other parameters."
        )
    if rule is MEDIAN and family.spec.is_truncated:
        raise ValueError(f"After truncation the estimate of {name} is not the median. {remedy}.")
    if errors == "sandwich" and rule:
        raise ValueError(f"These sandwich errors need a known {name}. {remedy}.")
