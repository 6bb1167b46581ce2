"""`fit_regression`: from its arguments to its result, with a warning for the fits that failed."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array

from ....backend.batching import get_batch_shape
from ....backend.event_ndims import get_event_ndims
from ....backend.placement import is_sharded
from ....backend.platforms import find_platform
from ....backend.precision import FLOAT32, get_result_dtype
from ....backend.tuning import Tuning
from ....derived.censoring import CensoredValue
from ....distributions.censored import Censored
from ....distributions.family import Family
from ....inputs.conversion import DataLike, RowsLike, read_count
from ....inputs.validation import check_broadcast
from ....solver.status import Status, check_status, warn_about_failures
from ..covariance import create_covariance
from ..data import Layout, RegressionData, choose_layout
from ..fitting import round_report
from ..links import Link
from ..matrices import as_matrix
from ..precision import Precision, widen_data
from ..reading import RowArguments, check_size
from .estimates import Settings, fit_batch
from .parameters import Model, check_family, check_names, create_model
from .reading import RegressionInputs, read_inputs, read_penalties
from .result import Description, DistributionalRegression

_REMEDIES = {
    Status.NO_MLE: (
        "there are no informative rows, or the likelihood is unbounded, as when the columns can "
        "fit some rows exactly and their scale then shrinks to 0; use fewer columns, or a prior "
        "such as ef.Normal(0.0, 2.5)"
    ),
    Status.NOT_IDENTIFIED: (
        "some columns are combinations of earlier ones or of the intercept, or the data cannot "
        "tell two parameters apart, so some coefficients are NaN"
    ),
    Status.NOT_CONVERGED: (
        "the solver stopped before convergence, or found no coefficients that keep every parameter "
        "in its domain; try the default links or a larger max_steps. If a coefficient overflows "
        "float32, or loses digits that its standard error needs, or if responses underflowed, "
        "enable x64, or centre the response"
    ),
}


def fit_regression(
    family: Family,
    y: DataLike | Censored | str,
    predictors: Mapping[str, DataLike | str] | None = None,
    *,
    data: RowsLike | None = None,
    links: Mapping[str, str | Link | Callable[[Array], Array]] | None = None,
    offsets: Mapping[str, DataLike | str] | None = None,
    weights: DataLike | str | None = None,
    where: DataLike | str | None = None,
    prior: object = None,
    axis: int = 0,
    errors: str | None = None,
    clusters: DataLike | str | None = None,
    max_steps: int = 200,
) -> DistributionalRegression:
    """Fit link(θ) = Xβ + offset for each free parameter θ of a family, each with its own X and β.

    The result is differentiable in y, each X, the weights, the offsets and the prior. pandas
    arguments are matched by their indexes.

    >>> import expfam_jax as ef
    >>> group, y = [0, 0, 1, 1], [1.0, 3.0, 2.0, 10.0]
    >>> r = ef.fit_regression(ef.Normal, y, {"loc": group, "scale": group})
    >>> [round(scale, 4) for scale in r.distribution([0, 1]).params["scale"].tolist()]
    [1.0, 4.0]

    Args:
        family: the family of the response. Its fixed parameters may differ by row, as in
            `ef.Binomial.given(total_count=trials)`.
        y: the response, of shape (n,), or (n, ...) for a batch of responses. It may be `Censored`.
            With `data`, it may be a column's name, or the left-hand side of a formula.
        predictors: the design of each parameter by name, of shape (n, p), or (n, ..., p) for a
            batch of designs. With `data`, it may be the right-hand side of a formula, such as
            "a + b", which is evaluated as Python and so must be trusted text. Every predictor has
            an intercept, and that of a parameter which is not named has nothing else.
        data: the data frame, or dict of columns, that names and formulas refer to.
        links: the link of any parameter by name, in the forms that `glm` takes. The default is the
            identity for a real parameter, the log for a positive one, and the logit for a
            probability.
        offsets: a term that is added to any predictor, by name. A 1-D array is aligned with the
            rows, and other shapes broadcast against y. With `data`, it may be a column's name.
        weights: frequency weights, in any of the forms of an offset.
        where: a mask of the rows to include, in any of the forms of an offset. The other rows may
            hold anything.
        prior: a prior on the slopes of every predictor, in the forms that `glm` takes; or a dict
            with such a prior for any predictor by name.
        axis: the axis of y, and of a batch of designs, that indexes the rows.
        errors: "observed", the default, for standard errors from the observed information;
            "expected" for those from the Fisher information, if y is not censored; "sandwich"; or
            "HC3".
        clusters: a label for each row, for sandwich errors that allow dependence within a cluster.
        max_steps: the maximum number of passes over the data in one search.

    Returns:
        A `DistributionalRegression` whose batch shape is the broadcast of those of y, the designs
        and the prior.

    Raises:
        ValueError: if the data are invalid. Under a JAX transformation the status reports that.
    """
    if not isinstance(family, Family):
        raise TypeError(f"The first argument must be a family, such as ef.Weibull, not {family!r}.")
    errors = _read_errors(errors, clusters is not None)
    max_steps = read_count(max_steps, "max_steps")
    check_family(family._bound)
    predictors, links, offsets = (
        check_names({} if value is None else value, family._bound, name)
        for name, value in {"predictors": predictors, "links": links, "offsets": offsets}.items()
    )
    caller = sys._getframe(1)
    scope = {} if data is None else caller.f_globals | dict(caller.f_locals)
    arguments = RowArguments(None, weights, where, axis, clusters=clusters)
    inputs = read_inputs(family, y, predictors, offsets, data, arguments, scope)
    return _fit_inputs(inputs, create_model(inputs.family, links), prior, errors, max_steps)


def _read_errors(errors: object, has_clusters: bool) -> str:
    if errors is None:
        return "sandwich" if has_clusters else "observed"
    choices = ["sandwich"] if has_clusters else ["observed", "expected", "sandwich", "HC3"]
    if not isinstance(errors, str) or errors not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(
            f"{'With clusters, ' * has_clusters}errors must be {listed}, not {errors!r}."
        )
    return errors


def _check_model(model: Model, data: RegressionData, errors: str) -> None:
    if errors == "expected" and isinstance(data.y, CensoredValue):
        raise ValueError(
            'The expected information depends on how y was censored. Use errors="observed".'
        )
    for index, parameter in enumerate(model.parameters):
        if parameter.shape and data.get_predictor_data(index).offset is not None:
            raise ValueError(f"{parameter.name} is a vector, so its predictor takes no offset.")


def _choose_layout(
    model: Model, data: RegressionData, designs: Sequence[Array], fit_count: int, tuning: Tuning
) -> Layout:
    is_shared = data.weights.ndim == 1 and all(x.ndim == 2 for x in designs)
    if model.optional_indices:
        tuning = dataclasses.replace(
            tuning, regression_entries=tuning.restarted_regression_entries, min_pair_fits=1
        )
    entry_count = max(math.prod(parameter.shape) for parameter in model.parameters)
    shape = (data.x.shape[-2], sum(x.shape[-1] + 1 for x in designs), entry_count)
    layout = choose_layout(tuning, shape, True, is_sharded(data), fit_count * is_shared)
    for x in designs:
        layout = as_matrix(x).adapt_layout(layout, tuning, entry_count)
    return layout._replace(diagonal_block=None)  # It would describe only one of the designs.


def _fit_inputs(
    inputs: RegressionInputs, model: Model, prior: object, errors: str, max_steps: int
) -> DistributionalRegression:
    primary, columns = inputs.primary, inputs.list_columns()
    pairs = zip(columns, model.parameters, strict=True)
    check_size(size := sum((len(c.names) + 1) * math.prod(p.shape) for c, p in pairs), 1)
    data, penalties = inputs.build_data(), read_penalties(prior, inputs)
    _check_model(model, data, errors)
    event_ndims = get_event_ndims((data, penalties), model.spec)
    check_broadcast((data, penalties), event_ndims, "the designs, the responses and the prior")

    tuning = find_platform(jax.tree.leaves(data)).tuning
    designs = [data.get_predictor_data(index).x for index in range(len(columns))]
    batch_shape = get_batch_shape((data, penalties), event_ndims)
    layout = _choose_layout(model, data, designs, math.prod(batch_shape), tuning)
    dtype, wide_data = get_result_dtype(data, penalties), widen_data(data, penalties, tuning)
    precision = Precision(
        any(x.dtype == FLOAT32 for x in designs),
        jax.tree.leaves(data.y)[0].dtype == FLOAT32,
        dtype == FLOAT32,
    )
    kind = None if errors == "observed" else errors
    settings = Settings(
        model,
        layout,
        create_covariance(kind, primary.cluster_bound, size),
        errors == "expected",
        max_steps,
        get_result_dtype(wide_data, penalties),
    )

    outputs = fit_batch(wide_data, penalties, settings, precision)
    failures = check_status(outputs.report.status, inputs.describe_invalid_data)
    if settings.dtype != dtype:
        outputs = outputs._replace(report=round_report(outputs.report, dtype=dtype))
    warn_about_failures(failures, _REMEDIES)
    description = Description(
        repr(inputs.family),
        columns,
        primary.class_labels,
        primary.columns.response_names,
        primary.columns.row_index,
        primary.row_count,
        primary.axis,
    )
    settings = settings._replace(dtype=dtype)
    return DistributionalRegression(data, penalties, outputs, settings, description)
