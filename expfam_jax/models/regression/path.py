"""`fit_lasso_path`: from its arguments to a `LassoPath`."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import get_batch_shape
from ...backend.event_ndims import get_event_ndims
from ...backend.placement import AnyArray
from ...backend.precision import get_result_dtype, jit_in_float64
from ...backend.readback import is_readable
from ...backend.trees import Tree, is_traced
from ...distributions.family import Family
from ...inputs import dataframes
from ...inputs.conversion import DataLike, as_numbers, check_key, read_count
from ...inputs.labels import Names, select_columns
from ...solver.status import Status, check_status, read_failures, warn_about_failures
from .fitting import check_family, check_offset, describe_inputs, read_inputs
from .folds import Folds, GivenFolds, pool_folds, shuffle_folds
from .links import Link
from .path_result import LassoPath, PathOutput
from .path_search import FoldPath, PathInputs, PathSettings, PenaltyShape, fit_fold_paths
from .planning import GlmModel
from .reading import ParsedInputs, RowArguments, check_size
from .response_variants import create_response

# The default ratio of the last scale to the first, if there are more rows than slopes and if not.
_TALL_SCALE_RATIO, _WIDE_SCALE_RATIO = 1e4, 1e2
# A path stores no covariance, so it takes more coefficients than `glm`.
_MAX_COEFFICIENTS = 2**20
# The coefficients of the paths of all the folds then take 8 GB.
_MAX_PATH_ENTRIES = 2**30
_MAX_SCALE_COUNT = 100_000

_REMEDIES = {
    Status.NO_MLE: (
        "there are no rows, or an unpenalised coefficient is infinite, as when every response is "
        "0 or a class is unobserved"
    ),
    Status.NOT_CONVERGED: (
        "the solver stopped before convergence, or found no coefficients that keep every mean in "
        "range; try another link, a larger max_steps or smaller scales"
    ),
}
_FOLD_REMEDIES = {
    code: f"cv_deviance is NaN at those scales, since without one of the folds {remedy}"
    for code, remedy in _REMEDIES.items()
}


def fit_lasso_path(
    family: Family,
    X: DataLike | str,
    y: DataLike | Mapping[str, DataLike],
    fold_count: int | None = 10,
    *,
    link: str | Link | Callable[[Array], Array] | None = None,
    intercept: bool = True,
    offset: DataLike | str | None = None,
    weights: DataLike | str | None = None,
    precision_weights: DataLike | str | None = None,
    where: DataLike | str | None = None,
    axis: int = 0,
    scales: DataLike | None = None,
    scale_count: int = 100,
    scale_ratio: float | None = None,
    penalty_weights: DataLike | None = None,
    standardize: bool = False,
    l1_ratio: float = 1.0,
    folds: object = None,
    key: Array | None = None,
    max_steps: int = 200,
) -> LassoPath:
    """Fit the lasso at a sequence of penalties, and choose one by cross-validation.

    The point at `scale` is `glm` with `prior=ef.Laplace(0, scale)`, so its penalty is ‖β‖₁/scale.
    A family's free dispersion is held at 1, as by `dispersion="pearson"` in `glm`, since a joint
    mode need not exist for wide data. The result is differentiable, as that of `glm` is.

    >>> import numpy as np
    >>> import expfam_jax as ef
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(60, 8))
    >>> path = ef.fit_lasso_path(ef.Poisson, X, rng.poisson(np.exp(X[:, 2])), scale_count=20)
    >>> path.coef.shape, path.cv_deviance.shape
    ((20, 9), (20,))
    >>> np.flatnonzero(path.coef[1, 1:]).tolist()  # The first slope to enter
    [2]

    Args:
        family, X, y: as in `glm`. X may have more columns than rows.
        fold_count: the number of folds, or None or 0 for no cross-validation. A fold is fitted
            with the same penalty for each observation as the whole data.
        link, intercept, offset, weights, precision_weights, where, axis: as in `glm`.
        scales: the positive scales of the Laplace prior, along the last axis. By default they are
            a geometric sequence from the largest scale at which every penalised slope is 0.
        scale_count: the length of that sequence.
        scale_ratio: its last scale divided by its first. The default is 10,000 if X has more rows
            than columns, and otherwise 100.
        penalty_weights: a factor of each slope's penalty, which may be 0. A series or a dict is
            matched by name, and a slope that a dict omits has a weight of 1.
        standardize: whether to penalise each slope times its column's standard deviation, which
            makes the path independent of the columns' units. `coef` keeps those units.
        l1_ratio: a value α in (0, 1]. Below 1, the elastic net's term (1 − α)/α · β²/2 is added to
            each slope's |β|.
        folds: a label for each row, or after a formula a column name. The rows with one label are
            held out together. Traced labels must have `fold_count` distinct values.
        key: a PRNG key that shuffles the default folds. Without one, every call has the same.
        max_steps: the maximum number of passes over the data in one search.

    Returns:
        A `LassoPath` whose batch shape is the broadcast of those of X, y, `scales` and
        `penalty_weights`.

    Raises:
        ValueError: if the data are invalid. Under a JAX transformation the status reports that.
    """
    check_family(family)
    arguments = RowArguments(offset, weights, where, axis, precision_weights, folds=folds)
    inputs = read_inputs(family, X, y, bool(intercept), arguments, _MAX_COEFFICIENTS)
    if not inputs.data.x.shape[-1]:
        raise ValueError("A lasso path needs at least one column besides the intercept's.")
    response = create_response(inputs.family, link, False)
    if response.has_free_dispersion:
        response = create_response(inputs.family, link, True)
    check_offset(inputs, response)
    model = GlmModel(response, inputs.has_intercept, read_count(max_steps, "max_steps"))
    dtype = get_result_dtype(inputs.data)
    factors: Tree = _read_penalty_weights(penalty_weights, inputs), _read_ridge(l1_ratio, dtype)
    shape = PenaltyShape(*factors)
    grid: Tree = (
        _create_grid(scale_count, scale_ratio, inputs) if scales is None else _read_scales(scales)
    )
    assignment, fold_count = _read_folds(inputs, fold_count, key)

    data = inputs.data._replace(clusters=None)
    path_inputs = PathInputs(data, shape, grid, assignment)
    plan = model.plan_fit(data, path_inputs._replace(data=None), fold_count + 1)  # type: ignore[arg-type]
    batch_shape = get_batch_shape(path_inputs, get_event_ndims(path_inputs, response.spec))
    coef_count = (data.x.shape[-1] + inputs.has_intercept) * math.prod(response.class_shape)
    _check_path_size(math.prod(batch_shape), fold_count, grid.shape[-1], coef_count)
    if shape.ridge_variance is not None:
        check_size(coef_count, 1)  # An elastic net's working set may hold every column.
    fold_index: Tree = np.arange(-1, fold_count, dtype=np.int32).reshape(
        -1, *[1] * len(batch_shape)
    )
    settings = PathSettings(plan.settings, scales is None, bool(standardize))
    paths = fit_fold_paths(
        fold_index, path_inputs._replace(data=plan.data), settings, plan.precision
    )
    output = _combine_folds(paths, has_intercept=inputs.has_intercept, dtype=dtype)

    failures = check_status(output.path.status, inputs.describe_invalid_data)
    warn_about_failures(failures, _REMEDIES)
    if output.validation is not None and not failures:
        warn_about_failures(read_failures(output.validation.status), _FOLD_REMEDIES)
    return LassoPath(data, output, model, describe_inputs(inputs, True))


def _check_path_size(fit_count: int, fold_count: int, scale_count: int, coef_count: int) -> None:
    if fit_count * (fold_count + 1) * scale_count * coef_count > _MAX_PATH_ENTRIES:
        raise ValueError(
            f"{fit_count:,} paths with {fold_count:,} folds, {scale_count:,} scales and "
            f"{coef_count:,} coefficients have over {_MAX_PATH_ENTRIES:,} entries. Use fewer folds "
            "or scales, or split the batch."
        )


def _read_scales(scales: DataLike) -> AnyArray:
    values = as_numbers(scales, "scales")
    values = np.atleast_1d(values) if not is_traced(values) else jnp.atleast_1d(values)
    if not values.shape[-1]:
        raise ValueError("scales must have at least one entry.")
    if is_readable(values) and not np.all((values > 0) & (values < np.inf)):
        raise ValueError("scales must be positive and finite. Each is 1 / the penalty.")
    return values


def _create_grid(scale_count: int, scale_ratio: float | None, inputs: ParsedInputs) -> AnyArray:
    """The multiples of the first scale."""
    if scale_ratio is None:
        is_tall = inputs.row_count > inputs.data.x.shape[-1]
        scale_ratio = _TALL_SCALE_RATIO if is_tall else _WIDE_SCALE_RATIO
    if is_readable(scale_ratio) and not 1 < scale_ratio < math.inf:
        raise ValueError(f"scale_ratio must be finite and greater than 1, but is {scale_ratio}.")
    if (scale_count := read_count(scale_count, "scale_count")) > _MAX_SCALE_COUNT:
        raise ValueError(f"scale_count must be at most {_MAX_SCALE_COUNT:,}, not {scale_count:,}.")
    return scale_ratio ** np.linspace(0.0, 1.0, scale_count)


def _read_penalty_weights(weights: DataLike | None, inputs: ParsedInputs) -> AnyArray:
    names = inputs.columns.names
    if weights is None:
        return np.ones(len(names))
    if dataframes.is_series(weights) and inputs.columns.from_frame:
        weights = select_columns(weights, Names(names), "penalty_weights")
    elif isinstance(weights, Mapping):
        if unknown := [name for name in weights if name not in set(names)]:
            raise ValueError(
                f"penalty_weights names {unknown[0]!r}, which is not in {Names(names)}."
            )
        weights = [weights.get(name, 1.0) for name in names]
    values = as_numbers(weights, "penalty_weights")
    if np.shape(values)[-1:] != (len(names),):
        raise ValueError(
            f"penalty_weights needs an entry for each of the {len(names):,} slopes, but has shape "
            f"{np.shape(values)}."
        )
    if is_readable(values):
        entries = np.asarray(values)
        if not (np.all((entries >= 0) & (entries < np.inf)) and entries.any(-1).all()):
            raise ValueError("penalty_weights must be finite and at least 0, and not all 0.")
    return values


def _read_ridge(l1_ratio: float, dtype: np.dtype) -> AnyArray | None:
    """The variance of the normal prior that accompanies a Laplace prior of scale 1."""
    if is_traced(l1_ratio) or np.ndim(l1_ratio):
        raise TypeError("l1_ratio must be one number, and cannot be traced.")
    if not 0 < l1_ratio <= 1:
        raise ValueError(f"l1_ratio must be greater than 0 and at most 1, but is {l1_ratio}.")
    return None if l1_ratio == 1 else np.asarray(l1_ratio / (1 - l1_ratio), dtype)


def _read_folds(
    inputs: ParsedInputs, fold_count: int | None, key: Array | None
) -> tuple[Folds | None, int]:
    """The assignment of the rows to folds, and the number of folds."""
    if (codes := inputs.data.clusters) is not None and not is_traced(codes):
        return GivenFolds(codes), inputs.cluster_bound
    if not fold_count:
        if codes is not None:
            raise ValueError("Traced folds need fold_count, the number of their distinct labels.")
        return None, 0
    if not 2 <= (fold_count := read_count(fold_count, "fold_count")) <= inputs.row_count:
        raise ValueError(
            f"fold_count must be from 2 to the number of rows, {inputs.row_count:,}, but is "
            f"{fold_count:,}. For no cross-validation, pass fold_count=None."
        )
    if codes is not None:
        _, ranks = jnp.unique(codes, return_inverse=True, size=fold_count)
        return GivenFolds(ranks % fold_count), fold_count
    if key is not None:
        check_key(key, "fit_lasso_path")
    return shuffle_folds(key, inputs.data.x.shape[-2], fold_count), fold_count


@jit_in_float64
def _combine_folds(paths: FoldPath, *, has_intercept: bool) -> PathOutput:
    """The first entry along the first axis is the path of all the rows."""

    def combine_element(paths: FoldPath) -> PathOutput:
        whole, folds = (jax.tree.map(lambda a, i=i: a[i], paths) for i in (0, slice(1, None)))
        is_nonzero = jnp.abs(whole.coef[..., int(has_intercept) :]) > 0
        nonzero_count = is_nonzero.reshape(len(is_nonzero), -1).sum(1, dtype=jnp.int32)
        if not len(folds.weight):
            return PathOutput(whole, nonzero_count, None)
        validation = pool_folds(whole.scales, folds.deviance, folds.weight, folds.status)
        return PathOutput(whole, nonzero_count, validation)

    function = combine_element
    for _ in range(paths.weight.ndim - 1):
        function = jax.vmap(function, 1)
    return function(paths)
