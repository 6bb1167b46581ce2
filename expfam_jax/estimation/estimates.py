"""The compiled solver over a batch of summaries, and the checks of its rounding error.

At a shape or count m, the terms of a summary's log-likelihood cancel to about 1/m of their size.
`refine_estimates` then takes a second pass over the data, in double-double arithmetic.
"""

import functools
from types import ModuleType
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import broadcast_map
from ..backend.event_ndims import EventNdim, Matrices, Scalars, get_event_ndims
from ..backend.precision import EPSILON, FLOAT32, FLOAT64, jit_in_float64, round_to_float32
from ..backend.readback import is_readable, read_reduction
from ..backend.reductions import is_true_for_all
from ..backend.trees import fill_nan_unless, select_tree
from ..core.bound_distribution import BoundDistribution, compute_named_values, is_valid
from ..core.bound_family import BoundFamily
from ..core.parameter_forms import is_probability_preserved, round_values
from ..data.clamping import is_clamped
from ..data.observations import Observations
from ..data.statistics import FitData, RowLayout, sum_over_rows
from ..derived.boundary import can_lie_on_boundary, differentiate_one_sided
from ..derived.cancellation import (
    MAX_ROUNDING_ERROR,
    can_cancel,
    compute_interior_log_prob,
    discard_inaccurate,
)
from ..derived.censoring import compute_row_log_likelihood
from ..distributions.rounding import MAX_ROUNDING_SHIFT
from ..domains.symmetries import Values
from ..numerics.extended import evaluate_extended
from ..numerics.hessian_solvers import (
    MAX_DENSE_SIZE,
    JacobiConjugateGradientSolver,
    count_entries,
)
from ..priors.prior import Prior
from ..solver.likelihood import (
    MeanStatistics,
    Rows,
    SummaryLikelihood,
)
from ..solver.objective import Problem, choose_hessian_solver
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult
from ..solver.status import Status
from .solutions import map_solutions
from .uncertainty import compute_covariance, compute_standard_errors, flatten_params

# Rounding may move a posterior by this many of its own standard deviations.
MAX_POSTERIOR_SHIFT = 0.1
# Float32 data have already been rounded as much as their estimate will be, so it may move further.
_MAX_FLOAT32_DATA_SHIFT = 0.1
# A value below this magnitude does not overflow when it is rounded to float32.
_MAX_FLOAT32_MAGNITUDE = 1e38
# A fit with a larger relative rounding error is refined.
_REFINEMENT_THRESHOLDS = {FLOAT64: 1e-9, FLOAT32: 1e-7}
# Each step squares an error that starts below 1e-2, as far as the Hessian is accurate.
_MAX_REFINEMENT_STEPS = 5


def _get_value_ndims(output: FitOutput, _: object) -> list[int]:
    return [leaf.ndim - output.status.ndim for leaf in jax.tree.leaves(output.values)]


class FitOutput(NamedTuple):
    """The arrays that the compiled solver returns for every fit.

    Attributes:
        stderr: None if each entry would take a linear solve of its own.
        log_likelihood_remainder: the part that rounding to float32 removes; None in float64.
        covariance: the sandwich covariance. Any other is computed when it is read.
        rounding_error: the relative error of the estimate or the log-likelihood; None if the
            summary's terms cannot cancel.
    """

    values: Annotated[Values, EventNdim(_get_value_ndims)]
    stderr: Annotated[Values | None, EventNdim(_get_value_ndims)]
    log_likelihood: Scalars
    observation_count: Scalars
    degrees_of_freedom: Scalars
    status: Scalars
    log_likelihood_remainder: Scalars | None
    covariance: Matrices | None = None
    rounding_error: Scalars | None = None

    def replace_errors(self, stderr: Values, covariance: Array) -> FitOutput:
        """Use sandwich errors, except for entries that are infinite or have no effect."""
        if self.stderr is not None:
            stderr = _keep_infinite_errors(self.stderr, stderr)
        return self._replace(stderr=stderr, covariance=covariance)


@jax.jit
def _keep_infinite_errors(model_stderr: Values, stderr: Values) -> Values:
    return jax.tree.map(lambda old, new: jnp.where(jnp.isinf(old), old, new), model_stderr, stderr)


@jit_in_float64
def compute_fit_output(
    family: BoundFamily,
    summary: FitData,
    prior: Prior | None,
    *,
    options: SolverOptions,
    float_dtype: np.dtype,
    data_dtype: np.dtype = FLOAT64,
) -> FitOutput:
    """Fit each element of a batch. The results are rounded to `float_dtype`, as the data were to
    `data_dtype`.
    """
    has_stderr = choose_hessian_solver(family, prior) is not JacobiConjugateGradientSolver
    max_shift = _MAX_FLOAT32_DATA_SHIFT if data_dtype == FLOAT32 else MAX_ROUNDING_SHIFT

    def build_output(result: SolverResult) -> FitOutput:
        problem, values, status = result.problem, result.compute_params(), result.status
        stderr = compute_standard_errors(result) if has_stderr else None
        count = problem.summary.weight
        has_values = result.is_usable | (status == Status.NOT_CONVERGED)
        log_likelihood, magnitude = problem.compute_log_likelihood_terms(result.values)
        rounding_error, completeness = None, problem.likelihood.completeness
        if can_cancel(family.spec):
            error = _estimate_rounding_error(values, stderr, count, magnitude)
            status = flag_rounding(status, error > MAX_ROUNDING_ERROR)
            likelihood_error = EPSILON * magnitude / jnp.maximum(jnp.abs(log_likelihood), count)
            is_refinable = result.is_usable & (count > 0)
            rounding_error = jnp.where(is_refinable, jnp.fmax(error, likelihood_error), 0.0)
        is_biased = is_clamped(problem.family, values, count, data_dtype)
        if is_biased is not None:
            status = flag_rounding(status, completeness.infer_from_summary(lambda: is_biased))
        log_likelihood = fill_nan_unless(
            has_values, discard_inaccurate(log_likelihood, magnitude, count)
        )
        return FitOutput(
            values,
            stderr,
            log_likelihood,
            count,
            1.0 * result.count_degrees_of_freedom(),
            _check_float32(problem.family, values, stderr, count, status, float_dtype, max_shift),
            _compute_remainder(log_likelihood, float_dtype),
            rounding_error=completeness.get_refinable_error(lax.stop_gradient(rounding_error)),
        )

    return map_solutions(family, summary, prior, options=options, function=build_output)


def evaluate_log_likelihood(
    family: BoundFamily, summary: FitData, distribution: BoundDistribution
) -> Array:
    """The log-likelihood of one data set; NaN if its summary was made with other constants."""
    if isinstance(summary, Rows):
        log_probs = jax.vmap(lambda x: compute_row_log_likelihood(distribution, x))(summary.x)
        return jnp.where(summary.weights != 0, summary.weights * log_probs, 0.0).sum()
    if not isinstance(summary, MeanStatistics):
        raise TypeError(f"log_likelihood_at is not defined for {type(summary).__name__} data.")
    bound_family, spec = distribution.bound_family, family.spec
    problem = Problem(bound_family, SummaryLikelihood(summary), None, boundary={})
    values = spec.symmetry.standardize_parameters(
        problem.standardization, compute_named_values(distribution)
    )
    matches = [
        jnp.all(bound_family.fixed_params[name] == family.fixed_params[name])
        for name in spec.constants
    ]
    is_comparable = jnp.all(jnp.array(matches)) & is_valid(distribution)
    return fill_nan_unless(is_comparable, problem.compute_log_likelihood(values))


@jit_in_float64
def compute_log_likelihood_terms(
    family: BoundFamily, summary: FitData, distribution: BoundDistribution, *, float_dtype: np.dtype
) -> tuple[Array, Array | None]:
    """`evaluate_log_likelihood` over a batch, and what rounding to `float_dtype` removes."""
    evaluate = evaluate_log_likelihood
    evaluate = differentiate_one_sided(evaluate) if can_lie_on_boundary(distribution) else evaluate
    args = (family, summary, distribution)
    value = broadcast_map(evaluate, args, get_event_ndims(args, family))
    return value, _compute_remainder(value, float_dtype)


def _compute_remainder(value: Array, float_dtype: np.dtype) -> Array | None:
    if float_dtype != FLOAT32:
        return None
    value = lax.stop_gradient(value)
    return jnp.where(jnp.abs(value) < _MAX_FLOAT32_MAGNITUDE, value - round_to_float32(value), 0.0)


def _estimate_rounding_error(
    values: Values, stderr: Values | None, count: Array, magnitude: Array
) -> Array:
    """The relative error of an estimate, from the `magnitude` of its log-likelihood's terms.

    Their rounding error moves it in proportion to its relative standard error for one observation.
    """
    pairs = zip(jax.tree.leaves(stderr or values), jax.tree.leaves(values), strict=True)
    ratios = (jnp.max(jnp.abs(error / value), initial=0) for error, value in pairs)
    relative_stderr = functools.reduce(jnp.fmax, ratios, jnp.zeros(()))
    return EPSILON * magnitude / count * jnp.minimum(relative_stderr * jnp.sqrt(count), 1.0)


def flag_rounding(status: Array, is_shifted: Array | bool) -> Array:
    """`status`, with NOT_CONVERGED in place of CONVERGED where `is_shifted`."""
    is_flagged = (status == Status.CONVERGED.value) & is_shifted
    return jnp.where(is_flagged, Status.NOT_CONVERGED.value, status)


def compute_float32_error(value: Array) -> Array:
    return round_to_float32(value) - value


def is_shifted_by_float32(
    value: Array, stderr: Array, count: Array, max_shift: float = MAX_ROUNDING_SHIFT
) -> Array:
    """Whether rounding exceeds `max_shift` standard errors of a single observation."""
    limit = max_shift * stderr * jnp.sqrt(jnp.maximum(count, 1))
    return (stderr > 0) & (jnp.abs(compute_float32_error(value)) > limit)


def is_valid_in_float32(family: BoundFamily, values: Values) -> Array:
    """Whether the values are still valid, and finite, once they are rounded."""
    rounded = round_values(values, FLOAT32)
    is_in_range = family.is_in_range(rounded) & is_true_for_all(jnp.isfinite, rounded)
    return is_in_range & is_probability_preserved(
        BoundDistribution(family, values), BoundDistribution(family, rounded)
    )


def _check_float32(
    family: BoundFamily,
    values: Values,
    stderr: Values | None,
    count: Array,
    status: Array,
    float_dtype: np.dtype,
    max_shift: float = MAX_ROUNDING_SHIFT,
) -> Array:
    """`status`, but NOT_CONVERGED where rounding to `float_dtype` would change the distribution."""
    if float_dtype != FLOAT32:
        return status.astype(jnp.int32)
    is_shifted = functools.partial(is_shifted_by_float32, count=count, max_shift=max_shift)
    shifts = jax.tree.map(is_shifted, values, stderr) if stderr else {}
    is_preserved = is_valid_in_float32(family, values) & is_true_for_all(jnp.logical_not, shifts)
    return flag_rounding(status, ~is_preserved).astype(jnp.int32)


def _find_maximum(_: ModuleType, errors: Array) -> Array:
    return errors.max(initial=0)


def needs_refinement(family: BoundFamily, output: FitOutput) -> bool:
    """Whether any fit does; false if they are traced, or too large for a covariance matrix."""
    errors = output.rounding_error
    if errors is None or not is_readable(errors):
        return False
    is_inaccurate = read_reduction(_find_maximum, errors) > _REFINEMENT_THRESHOLDS[errors.dtype]
    return bool(is_inaccurate) and count_entries(family.get_natural_shapes()) <= MAX_DENSE_SIZE


class _RefinementState(NamedTuple):
    values: Values
    log_likelihood: Array


@jit_in_float64
def refine_estimates(
    family: BoundFamily,
    summary: FitData,
    data: Observations,
    output: FitOutput,
    *,
    options: SolverOptions,
    layout: RowLayout,
    float_dtype: np.dtype,
) -> FitOutput:
    """Correct the maximum-likelihood fits in `output` by Newton steps on the rows' scores.

    Of a fit with an adjusted score, only the log-likelihood is corrected.
    """

    def compute_start(result: SolverResult) -> tuple[Values, Array, Array]:
        is_interior = (result.status == Status.CONVERGED) & (options.adjustment is None)
        values = result.compute_params()
        return values, jnp.where(is_interior, compute_covariance(result), 0.0), result.status

    start, covariance, status = map_solutions(
        family, summary, None, options=options, function=compute_start
    )
    status = status if options.adjustment is None else output.status
    ndims = get_event_ndims(BoundDistribution(family, start))
    score_ndims = ndims[len(get_event_ndims(family)) :]

    def advance_state(_: Array, state: _RefinementState) -> _RefinementState:
        distribution = BoundDistribution(family, state.values)
        log_likelihood, score = sum_over_rows(_score_row, distribution, data, layout)
        args = (distribution, covariance, score)
        values = broadcast_map(_take_newton_step, args, [*ndims, 2, *score_ndims])
        return _RefinementState(values, log_likelihood)

    def update_output(
        old: FitOutput, distribution: BoundDistribution, log_likelihood: Array, status: Array
    ) -> FitOutput:
        assert old.rounding_error is not None
        family, values = distribution.family, distribution.values
        new = old._replace(
            values=values,
            log_likelihood=log_likelihood,
            log_likelihood_remainder=_compute_remainder(log_likelihood, float_dtype),
            status=_check_float32(
                family, values, old.stderr, old.observation_count, status, float_dtype
            ),
        )
        is_inaccurate = old.rounding_error > _REFINEMENT_THRESHOLDS[float_dtype]
        return select_tree(is_inaccurate & jnp.isfinite(log_likelihood), new, old)

    assert output.rounding_error is not None
    has_large_error = output.rounding_error.max() > MAX_ROUNDING_ERROR
    step_count = jnp.where(has_large_error, _MAX_REFINEMENT_STEPS, 1)
    initial_state = _RefinementState(start, jnp.zeros(status.shape))
    state = lax.fori_loop(0, step_count, advance_state, initial_state)
    args = (output, BoundDistribution(family, state.values), state.log_likelihood, status)
    return broadcast_map(update_output, args, [*get_event_ndims(output), *ndims, 0, 0])


def _score_row(distribution: BoundDistribution, x: Array) -> tuple[Array, Values]:
    """The log-density of `x`, and its gradient in the distribution's values."""

    def evaluate_log_prob(values: Values) -> Array:
        return compute_interior_log_prob(BoundDistribution(distribution.family, values), x)

    return evaluate_extended(jax.value_and_grad(evaluate_log_prob), distribution.values)


def _take_newton_step(distribution: BoundDistribution, covariance: Array, score: Values) -> Values:
    """The entries of `covariance` are in the order of the family's free parameters."""
    vector, unflatten = flatten_params(distribution.family, score)
    steps = unflatten(covariance @ vector)
    # A parameter on a boundary has no variance, and may have an infinite score.
    return jax.tree.map(
        lambda value, step: value + jnp.nan_to_num(step, posinf=0, neginf=0),
        distribution.values,
        steps,
    )
