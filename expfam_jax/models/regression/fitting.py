"""`glm`: from its arguments to a `Regression`, with a warning for the fits that failed."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np
from jax import Array

from ...backend.host import jit_unless_small
from ...backend.readback import is_readable, read_reduction
from ...distributions.family import Family
from ...estimation.estimates import flag_rounding
from ...inputs.conversion import DataLike, read_count
from ...inputs.messages import describe_given
from ...solver.status import Status, check_status, read_failures, warn_about_failures
from .covariance import check_errors, create_covariance
from .data import RegressionData
from .estimates import fit_batch
from .estimators import Estimator, FirthEstimator
from .links import Link
from .penalty import Penalty, read_penalty
from .planning import GlmModel
from .reading import (
    MAX_COEFFICIENTS,
    ParsedInputs,
    RowArguments,
    check_size,
    read_arrays,
    read_formula,
)
from .recovery import recover_batch
from .response_variants import create_response
from .responses import GlmResponse
from .result import Description, Regression

# The most coefficients that a warning names.
_MAX_LISTED_TERMS = 8

_SEPARATION = (
    "as when the columns separate the classes, or when a group's counts are all zero; a prior such "
    "as ef.Normal(0.0, 2.5), or bias_reduction=True, keeps the slopes finite"
)
_INTERPOLATION = (
    "the columns can fit y exactly, so the posterior has no mode at a positive dispersion; fix the "
    "dispersion, as in ef.Normal.given(scale=1.0), or use a tighter prior"
)
_NOT_CONVERGED = (
    "the solver stopped before convergence, or found no coefficients that keep every mean in "
    "range; try another link or a larger max_steps. If a coefficient overflows float32, or loses "
    "digits that its standard error needs, or if responses underflowed, enable x64, or centre the "
    "response"
)


def glm(
    family: Family,
    X: DataLike | str,
    y: DataLike | Mapping[str, DataLike],
    link: str | Link | Callable[[Array], Array] | None = None,
    intercept: bool = True,
    offset: DataLike | str | None = None,
    weights: DataLike | str | None = None,
    prior: object = None,
    *,
    where: DataLike | str | None = None,
    axis: int = 0,
    precision_weights: DataLike | str | None = None,
    dispersion: str | None = None,
    errors: str | None = None,
    clusters: object = None,
    bias_reduction: bool = False,
    max_steps: int = 200,
) -> Regression:
    """Fit link(E[y]) = Xβ + offset to each response, by maximum likelihood or under a prior.

    The result is differentiable in X, y, the weights, the offset and the prior. pandas arguments
    are matched by their indexes, and a series in a prior by the names of the coefficients.

    >>> import expfam_jax as ef
    >>> g = ef.glm(ef.Poisson, [0, 1], [3, 12])
    >>> [round(mean, 4) for mean in g.predict([0, 1, 2]).tolist()]
    [3.0, 12.0, 48.0]

    Args:
        family: the family of the response. Its fixed parameters may differ by row, as in
            `ef.Binomial.given(total_count=trials)`.
        X: the design, of shape (n, p), or (n, ..., p) for a batch of designs. It may instead be a
            formula such as "y ~ a + b", which is evaluated as Python and so must be trusted text.
            A `scipy.sparse` matrix stays sparse, as does each categorical column of a frame.
        y: the response, of shape (n,), or (n, ...) for a batch of responses. After a formula, it
            is the data frame. A discrete family also takes non-integers in the range of its mean,
            as a quasi-likelihood.
        link: a name such as "log", a function from the mean to the predictor, or an `ef.Link`.
            The default is the family's customary link, or else its natural parameter.
        intercept: whether to add an intercept. It is the first coefficient, and has no prior.
        offset: a term that is added to the predictor. A 1-D array is aligned with the rows, and
            other shapes broadcast against y. After a formula, it may be a column name.
        weights: frequency weights, in any of the forms of `offset`.
        prior: a prior on the slopes. An `ef.Normal` gives ridge, an `ef.Laplace` the lasso, and a
            list of both the elastic net. Any other prior that `fit` takes sees them as "coef".
            A free dispersion is estimated jointly; `ef.Normal.given(scale=1.0)` fixes it.
        where: a mask of the rows to include, in any of the forms of `offset`. The other rows may
            hold anything.
        axis: the axis of y, and of a batch of designs, that indexes the rows.
        precision_weights: divisors of each row's variance, in any of the forms of `offset`. They
            are R's prior weights: a row counts as one observation, unless its weight is 0.
        dispersion: "pearson" multiplies any family's variance by Pearson's estimate, as in a
            quasi-Poisson model. The coefficients are those at a dispersion of 1.
        errors: "expected", for standard errors from the Fisher information; "sandwich", for HC0
            errors; or "HC3". The default is "expected", or with `clusters` "sandwich".
        clusters: a label for each row, or after a formula a column name. The standard errors then
            allow any dependence among the rows with one label.
        bias_reduction: whether to solve Firth's adjusted score, which removes the coefficients'
            first-order bias, and keeps them finite under separation. It takes no prior.
        max_steps: the maximum number of passes over the data in one search.

    Returns:
        A `Regression` whose batch shape is the broadcast of those of X, y and the prior.

    Raises:
        ValueError: if the data are invalid. Under a JAX transformation the status reports that.
    """
    check_family(family)
    check_errors(errors, clusters is not None)
    if dispersion is not None and not (isinstance(dispersion, str) and dispersion == "pearson"):
        raise ValueError(
            f'dispersion must be "pearson" or None, not {dispersion!r}. To fix a dispersion, use '
            "given, as in ef.Normal.given(scale=1.0)."
        )
    estimator = FirthEstimator() if bias_reduction else Estimator()
    max_steps = read_count(max_steps, "max_steps")
    arguments = RowArguments(offset, weights, where, axis, precision_weights, clusters)
    inputs = read_inputs(family, X, y, bool(intercept), arguments)
    prior = inputs.columns.align_prior(prior)
    response = create_response(inputs.family, link, dispersion is not None, prior is not None)
    slope_count, class_count = inputs.data.x.shape[-1], math.prod(response.class_shape)
    check_size(width := slope_count + inputs.has_intercept, class_count)
    check_offset(inputs, response)
    penalty = read_penalty(prior, slope_count, response.shape_names)
    estimator.check_model(response, penalty is not None)
    covariance = create_covariance(errors, inputs.cluster_bound, width * class_count)
    model = GlmModel(response, inputs.has_intercept, max_steps, covariance, estimator)
    description = describe_inputs(inputs, penalty is not None)
    return fit_model(model, inputs.data, penalty, description, inputs.describe_invalid_data)


def check_family(family: object) -> None:
    if not isinstance(family, Family):
        raise TypeError(f"The first argument must be a family, such as ef.Poisson, not {family!r}.")


def read_inputs(
    family: Family,
    X: object,
    y: object,
    intercept: bool,
    arguments: RowArguments,
    max_coefficients: int = MAX_COEFFICIENTS,
    used_names: Sequence[str] = (),
) -> ParsedInputs:
    """A public function calls this directly, so that a formula sees the names of its caller.

    `max_coefficients` applies to a numeric X. A formula's `.` leaves out `used_names`.
    """
    if not isinstance(X, str):
        return read_arrays(family, X, y, intercept, arguments, max_coefficients)
    caller = sys._getframe(2)
    scope = caller.f_globals | dict(caller.f_locals)
    return read_formula(family, X, y, intercept, arguments, scope, used_names=used_names)


def check_offset(inputs: ParsedInputs, response: GlmResponse) -> None:
    if response.class_shape and inputs.data.offset is not None:
        raise ValueError(
            f"An offset would be the same for each class of {inputs.family!r}, and cancel."
        )


def describe_inputs(inputs: ParsedInputs, has_prior: bool) -> Description:
    labels = inputs.columns, inputs.class_labels
    return Description(repr(inputs.family), *labels, inputs.row_count, inputs.axis, has_prior)


def _needs_review(
    module: ModuleType, status: Array, is_ill_conditioned: Array, is_shifted: Array
) -> Array:
    """Whether any fit of the batch may need a refit or another status. It is a `Reduction`."""
    return module.any((status > Status.BOUNDARY.value) | is_ill_conditioned | is_shifted)


round_report = jit_unless_small(lambda report: report)


def fit_model(
    model: GlmModel,
    data: RegressionData,
    penalty: Penalty | None,
    description: Description,
    describe_invalid_data: Callable[[], str] | None = None,
) -> Regression:
    """Without `describe_invalid_data`, only the status reports invalid data."""
    plan = model.plan_fit(data, penalty)
    settings, precision = plan.settings, plan.precision
    outputs, failures = fit_batch(plan.data, penalty, plan.event_ndims, settings, precision), {}
    status, report = outputs.report.status, outputs.report
    flags = (status, report.is_ill_conditioned, report.is_shifted)
    if not is_readable(status) or read_reduction(_needs_review, *flags):
        if describe_invalid_data is not None:
            check_status(status, describe_invalid_data)
        if model.estimator.is_mode:
            refit_settings = settings._replace(layout=plan.refit_layout)
            outputs = recover_batch(plan.data, penalty, outputs, refit_settings, precision)
        status = flag_rounding(outputs.report.status, outputs.report.is_shifted)
        outputs = outputs._replace(report=outputs.report._replace(status=status))
        failures = read_failures(status)
    if settings.dtype != plan.dtype:
        outputs = outputs._replace(report=round_report(outputs.report, dtype=plan.dtype))
    result = Regression(
        data, outputs, settings._replace(dtype=plan.dtype), description, _penalty=penalty
    )
    if failures:
        warn_about_failures(failures, _describe_failures(result))
    return result


def _find_failed_terms(module: ModuleType, status: Array, coef: Array) -> tuple[Array, ...]:
    """Which coefficients are infinite in some fit, and which are aliased; and whether some fit has
    no estimate although its coefficients are finite.
    """
    status, coef = status.reshape(-1, 1), coef.reshape(status.size, -1)
    is_aliased = module.isnan(coef) & (status == Status.NOT_IDENTIFIED.value)
    is_degenerate = module.isfinite(coef).all(1) & (status[:, 0] == Status.NO_MLE.value)
    is_infinite = module.isinf(coef) & (status == Status.NO_MLE.value)
    return is_infinite.any(0), is_aliased.any(0), is_degenerate.any()


def _list_terms(labels: Sequence[str], flags: np.ndarray) -> str:
    names = [repr(labels[index]) for index in np.flatnonzero(flags).tolist()]
    hidden_count = len(names) - _MAX_LISTED_TERMS
    return ", ".join(names[:_MAX_LISTED_TERMS]) + f" and {hidden_count:,} more" * (hidden_count > 0)


def _describe_failures(result: Regression) -> dict[Status, str]:
    """The cause and the remedy for each status."""
    infinite, aliased, is_degenerate = "", "", False
    if is_readable(result.coef):
        *flags, is_degenerate = read_reduction(_find_failed_terms, result.status, result.coef)
        infinite, aliased = (_list_terms(result._label_coefficients(), part) for part in flags)
    no_mle = f"there are no rows, or some coefficients diverge to infinity, {_SEPARATION}"
    response = result._settings.response
    if names := [n for n in response.shape_names if n not in response.spec.infinite_shape_names]:
        no_mle += (
            f". Or {' or '.join(names)} tends to an end of its range, as a Tweedie's power does "
            f"to 2 if no response is 0; use {describe_given(names[-1:])} or another family"
        )
    if infinite:
        no_mle = (
            f"the likelihood's supremum has infinite coefficients for {infinite}, {_SEPARATION}. "
            "The other coefficients, the predictions and the log-likelihood are at that limit"
        )
    elif is_degenerate:
        no_mle = _INTERPOLATION
    return {
        Status.NO_MLE: no_mle,
        Status.NOT_IDENTIFIED: (
            "some columns are combinations of earlier ones or of the intercept, so the "
            f"coefficients of {aliased or 'those'} are NaN, as are predictions that need them"
        ),
        Status.NOT_CONVERGED: _NOT_CONVERGED,
    }
