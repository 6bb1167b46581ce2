"""`fit_state_space`."""

import functools
import operator
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from ....backend.chunking import dispatch_in_chunks
from ....backend.event_ndims import get_event_ndims
from ....backend.precision import get_result_dtype
from ....domains.supports import Support
from ....inputs.conversion import DataLike, read_count
from ....inputs.dataframes import get_column_names
from ....inputs.labels import Names, as_names
from ....inputs.validation import check_broadcast
from ....solver.status import Status, check_status, warn_about_failures
from ..arguments import EntryNames, move_axis
from ..model import LinearGaussianModel
from .estimates import StateSpaceOutput, fit_batch
from .objective import Sequences
from .parameters import FreeParameters
from .planning import choose_fit_count, pad_series
from .reading import Free, ModelFunction, read_function_arguments, read_model_entries
from .result import StateSpaceFit
from .search import SearchOptions

_REMEDIES = {
    Status.NO_MLE: (
        "y has no observations, or the model can reproduce it with no noise, as when a column is "
        "constant or repeats another; fix a variance, or drop that column"
    ),
    Status.NOT_IDENTIFIED: (
        "different values of the entries whose stderr is inf have the same likelihood, so dist is "
        "only one of the maxima; fix some of those entries"
    ),
    Status.NOT_CONVERGED: (
        "the search did not converge, as when the free entries can rescale or rotate the states; "
        "fix some of them, or try another start or a larger max_steps"
    ),
}


def fit_state_space(
    model: LinearGaussianModel | ModelFunction,
    y: DataLike,
    free: Free | None = None,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    domains: Mapping[str, Support] | None = None,
    inputs: DataLike | None = None,
    where: DataLike | None = None,
    sequence_axis: int | None = None,
    multistart: bool = True,
    max_steps: int = 200,
) -> StateSpaceFit:
    """Estimate parameters of a linear Gaussian state-space model by maximum likelihood.

    >>> import numpy as np, expfam_jax as ef
    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(0, 1, 100).cumsum() + rng.normal(0, 2, 100)
    >>> start = ef.LinearGaussianModel(ef.Normal(0.0, 1e3), 1.0, 1.0, 1.0, 1.0)
    >>> fit = ef.fit_state_space(start, y, ["transition_covariance", "observation_covariance"])
    >>> print(*(f"{value[0, 0]:.2f}" for value in fit.params.values()))
    0.69 3.93

    Args:
        model: a `LinearGaussianModel`, which holds the fixed entries and the start of the free
            ones. Or a JAX function from a dict of your own parameters to one model, which can tie
            or reparameterise entries.
        y: observations of shape `(time, *batch, observation_size)`, or `(time,)` if that size is
            1. NaN is missing. Each element of the batch is a separate fit.
        free: for a model, the parameters to estimate, from the names in `model.params`. Either a
            list of names, or a dict from a name to True, "diagonal" or a Boolean mask. A free entry
            of a covariance frees its mirror image too.
        init: for a function, the starting value of each of its parameters, by name.
        domains: for a function, the range of any of its parameters that is not the real line: an
            interval such as `ef.support.positive`, which applies to each entry, or
            `ef.support.positive_definite`. An estimate may lie on the boundary of either.
        inputs: the model's inputs, of shape `(time, *batch, input_size)`.
        where: which observations count, of shape `(time,)`, `(time, *batch)` or that of y.
        sequence_axis: a batch axis of y along which sequences share one model. The model's batch
            axes broadcast against the others.
        multistart: whether to search again from other variances, unless the first search
            determines each of them to within about 20%. The best maximum is kept.
        max_steps: the maximum number of Newton steps from each start.

    Returns:
        A `StateSpaceFit`. A variance of 0, or a singular covariance, has the status `BOUNDARY`.

    Raises:
        ValueError: if an eager call's likelihood is not finite at any start.
    """
    parameters, model = _read_parameters(model, free, init, domains)
    options = SearchOptions(np.int32(read_count(max_steps, "max_steps")), np.bool_(multistart))
    sequences = _read_sequences(model, y, inputs, where, sequence_axis)
    dtype = get_result_dtype(model, sequences)
    sequences = Sequences(pad_series(model, parameters, sequences.series))
    output = _fit_in_chunks(parameters, sequences, model, options, dtype)
    warn_about_failures(check_status(output.status, _describe_invalid_start), _REMEDIES)
    names, reported = _add_column_names(model._names, y, inputs), parameters.get_reported()
    return StateSpaceFit(
        LinearGaussianModel.tree_unflatten(names, (model._system.replace(**output.values or {}),)),
        reported.list_labels(names),
        output._replace(values=None),
        (parameters, sequences),
        reported.blocks,
    )


def _add_column_names(names: EntryNames, y: object, inputs: object) -> EntryNames:
    """The fitted model matches later frames to those of the fit by name."""

    def read_names(value: object) -> Names | None:
        columns = as_names(get_column_names(value))
        return None if columns is None or columns.is_default else columns

    return names._replace(
        observation=names.observation or read_names(y), input=names.input or read_names(inputs)
    )


def _read_parameters(
    model: LinearGaussianModel | ModelFunction,
    free: Free | None,
    init: Mapping[str, ArrayLike] | None,
    domains: Mapping[str, Support] | None,
) -> tuple[FreeParameters, LinearGaussianModel]:
    if isinstance(model, LinearGaussianModel):
        if init is not None or domains is not None:
            raise TypeError(
                "init and domains apply only to a function that builds the model. A "
                "LinearGaussianModel holds its own start, and free= selects its entries."
            )
        return read_model_entries(model, free), model
    if not callable(model):
        raise TypeError(
            "model must be an ef.LinearGaussianModel, or a function that returns one, not a "
            f"{type(model).__name__}."
        )
    if free is not None:
        raise TypeError("free applies only to a model. A function's parameters are those of init=.")
    return read_function_arguments(model, init, domains)


def _read_sequences(
    model: LinearGaussianModel,
    y: DataLike,
    inputs: DataLike | None,
    where: DataLike | None,
    sequence_axis: int | None,
) -> Sequences:
    if sequence_axis is None:
        series, _ = model._read_series(y, inputs, where)
        return Sequences(jax.tree.map(lambda leaf: leaf[..., None, :, :], series))
    # The model's batch broadcasts only against the axes that remain.
    element = model[(0,) * len(model.batch_shape)] if model.batch_shape else model
    series, _ = element._read_series(y, inputs, where)
    ndim, axis = series.values.ndim, operator.index(sequence_axis)
    if not 1 <= (axis := axis + ndim * (axis < 0)) <= ndim - 2:
        raise ValueError(
            "sequence_axis must be a batch axis of y, whose shape is (time, *batch, "
            f"observation_size), but is {sequence_axis} and y has {ndim - 2} batch axes."
        )

    def move_sequence_axis(leaf: jax.Array) -> jax.Array:
        return move_axis(leaf[(None,) * (ndim - leaf.ndim)], axis - 1 - ndim, -3)

    return Sequences(jax.tree.map(move_sequence_axis, series))


def _fit_in_chunks(
    parameters: FreeParameters,
    sequences: Sequences,
    model: LinearGaussianModel,
    options: SearchOptions,
    dtype: np.dtype,
) -> StateSpaceOutput:
    args = parameters, sequences
    event_ndims, chunk_size = get_event_ndims(args), choose_fit_count(model, *args)
    check_broadcast(args, event_ndims, "the model and y, without its sequence_axis")
    fit_chunk = functools.partial(
        fit_batch, options, chunk_size=chunk_size, float_dtype=dtype, dtype=dtype
    )
    return dispatch_in_chunks(fit_chunk, args, event_ndims, get_event_ndims, 2 * chunk_size)


def _describe_invalid_start() -> str:
    return (
        "The log-likelihood is not finite at the start. Check that y and inputs have no infinite "
        "values, that each covariance is positive semidefinite, and that the fixed variances of 0 "
        "do not make an observation impossible."
    )
