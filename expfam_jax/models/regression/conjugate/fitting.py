"""`fit_linear_posterior`: from its arguments to a `LinearPosterior`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from ....backend.batching import get_batch_shape
from ....backend.event_ndims import get_event_ndims
from ....backend.placement import is_sharded
from ....backend.platforms import find_platform
from ....backend.precision import get_result_dtype
from ....estimation.estimates import MAX_POSTERIOR_SHIFT
from ....families.normal import Normal
from ....inputs.conversion import DataLike
from ....inputs.labels import match_columns
from ....inputs.validation import check_broadcast
from ....solver.status import Status, check_status, warn_about_failures
from ..columns import get_named_column
from ..data import RegressionData, choose_layout
from ..fitting import describe_inputs, read_inputs
from ..reading import ParsedInputs, RowArguments, check_size, read_later_rows
from .priors import read_prior
from .result import LinearPosterior
from .update import Layouts, check_dense_size, update_batch

_REMEDIES = {
    Status.NOT_CONVERGED: "rounding to float32 moves a coefficient by over "
    f"{MAX_POSTERIOR_SHIFT} of its standard deviation, or the prior is too wide for float64 to "
    "resolve collinear columns; enable x64 or centre the response, or use a narrower prior"
}


def fit_linear_posterior(
    X: DataLike | str,
    y: DataLike | Mapping[str, DataLike],
    prior: object,
    *,
    noise_scale: DataLike | str | None = None,
    intercept: bool = True,
    offset: DataLike | str | None = None,
    weights: DataLike | str | None = None,
    where: DataLike | str | None = None,
    axis: int = 0,
    precision_weights: DataLike | str | None = None,
) -> LinearPosterior:
    """Compute the exact posterior and the evidence of y = Xβ + offset + Gaussian noise.

    The result is differentiable in X, y, the weights, the offset, `noise_scale` and the prior.

    >>> import expfam_jax as ef
    >>> post = ef.fit_linear_posterior(
    ...     [1.0, 2.0], [2.0, 5.0], ef.Normal(0.0, 1.0), noise_scale=1.0, intercept=False
    ... )
    >>> round(post.coef.item(), 5), round(post.log_evidence.item(), 4)
    (2.0, -5.2338)

    Args:
        X: the design, of shape (n, p), or (n, ..., p) for a batch of designs; or a formula, as for
            `glm`.
        y: the response, of shape (n,), or (n, ...) for a batch of responses. After a formula, it
            is the data frame.
        prior: a prior over all the coefficients, the intercept first. With `noise_scale` it is a
            Gaussian of scalars or of vectors. For an unknown variance σ², it is a pair of a
            Gaussian N(m, V), which stands for β | σ² ~ N(m, σ²V), and an InverseGamma on σ² or a
            Gamma on 1/σ²; or a NormalInverseGamma or a NormalGamma, for a diagonal V. The last
            batch axis of a Normal and of those two runs along the coefficients. It may also be an
            earlier `LinearPosterior`, whose columns, levels and transforms then apply.
        noise_scale: the known standard deviation of the noise. It may differ by row or by response.
        intercept: whether to add an intercept. An earlier posterior decides that itself.
        offset, weights, where, axis, precision_weights: as for `glm`. `weights` count repeats of a
            row, and `precision_weights` divide its variance.

    Returns:
        A `LinearPosterior` whose batch shape is the broadcast of those of X, y and the prior.

    Raises:
        ValueError: if the data are invalid. Under a JAX transformation the status reports that.
    """
    text = X if isinstance(X, str) else None
    scale = get_named_column(X if text is None else y, noise_scale, "noise_scale")
    family = Normal if scale is None else Normal.given(scale=scale)
    arguments = RowArguments(offset, weights, where, axis, precision_weights)
    state: Any
    if isinstance(prior, LinearPosterior):
        prior._check_noise_scale(scale)
        columns, has_intercept = prior._description.columns, prior._has_intercept
        if text is None:
            inputs = read_later_rows(family, columns, X, y, has_intercept, arguments)
        else:
            response = read_inputs(family, _isolate_response(text, prior), y, True, arguments)
            inputs = _replace_design(response, prior, y)
        state, text = _align_responses(prior, inputs)._state, prior._formula_text
    else:
        used_names = [noise_scale] if isinstance(noise_scale, str) else []
        inputs = read_inputs(family, X, y, bool(intercept), arguments, used_names=used_names)
        state = read_prior(prior, inputs.columns, inputs.has_intercept, scale is not None)
    data, layouts = inputs.data, _choose_layouts(inputs.data, inputs.has_intercept)
    dtype = get_result_dtype(
        data, prior.log_evidence if isinstance(prior, LinearPosterior) else state
    )
    state, log_evidence, status = update_batch(
        data, state, layouts=layouts, result_dtype=dtype, dtype=dtype
    )
    warn_about_failures(check_status(status, inputs.describe_invalid_data), _REMEDIES)
    # Without the rows' number and labels, a posterior can be the carry of a `scan`.
    description = describe_inputs(inputs, True)._replace(
        family_name=repr(Normal), columns=inputs.columns._replace(row_index=None), row_count=0
    )
    return LinearPosterior(log_evidence, status, state, description, inputs.has_intercept, text)


def _isolate_response(text: str, earlier: LinearPosterior) -> str:
    """The formula of the response alone, if `text` is the formula of the `earlier` rows."""
    if earlier._formula_text is None or "".join(text.split()) != "".join(
        earlier._formula_text.split()
    ):
        source = (
            "X and y" if earlier._formula_text is None else f"the formula {earlier._formula_text!r}"
        )
        raise ValueError(f"The prior was fitted to {source}, so it cannot be updated by {text!r}.")
    return text.partition("~")[0] + "~ 1"


def _replace_design(inputs: ParsedInputs, earlier: LinearPosterior, frame: object) -> ParsedInputs:
    """`inputs`, with the columns that the `earlier` levels and transforms give for `frame`."""
    columns = earlier._description.columns
    return dataclasses.replace(
        inputs,
        rows=inputs.rows._replace(x=columns.read_design(frame)),
        columns=inputs.columns._replace(names=columns.names, formula=columns.formula),
        has_intercept=earlier._has_intercept,
    )


def _align_responses(earlier: LinearPosterior, inputs: ParsedInputs) -> LinearPosterior:
    actual, expected = earlier._get_response_names(), inputs.columns.response_names
    if actual is None or expected is None:
        return earlier
    indices = match_columns(actual, expected, "The prior")
    return earlier if indices is None else earlier[..., indices]


def _choose_layouts(data: RegressionData, has_intercept: bool) -> Layouts:
    row_count, slope_count = data.x.shape[-2:]
    check_size(width := slope_count + has_intercept, 1)
    check_dense_size(data.x)
    ndims = get_event_ndims(data, Normal.spec)
    check_broadcast(data, ndims, "the designs and the responses")
    shared_count = math.prod(get_batch_shape(data, ndims)) if data.x.ndim == 2 else 0
    tuning = find_platform(jax.tree.leaves(data)).tuning
    args = tuning, (row_count, width, 1), has_intercept, is_sharded(data)
    return Layouts(choose_layout(*args), choose_layout(*args, shared_count))
