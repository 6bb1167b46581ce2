"""The result of `fit_lasso_path`."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import index_batch
from ...backend.event_ndims import EventNdim, Vectors, get_event_ndims
from ...backend.host import jit_unless_small
from ...backend.placement import AnyArray
from ...backend.readback import is_readable
from ...backend.trees import Tree, is_transformed, pytree, static_field
from ...domains.symmetries import Values
from ...estimation import formatting
from ...estimation.formatting import DataFrame, FrameContents
from ...inputs.label_indexing import resolve_labels
from ...solver.status import Status
from .data import RegressionData
from .fitting import fit_model
from .folds import CrossValidation
from .matrices import take_columns
from .path_search import FoldPath
from .penalty import read_penalty
from .planning import GlmModel
from .reading import MAX_COEFFICIENTS, check_size
from .result import Description, Regression

# A printout shows this many evenly spaced scales, besides those that cross-validation chose.
_PRINTED_SCALE_COUNT = 10


class PathOutput(NamedTuple):
    path: FoldPath  # Of all the rows.
    nonzero_count: Vectors
    validation: CrossValidation | None


def _get_data_ndims(path: LassoPath, _: object) -> list[int]:
    return get_event_ndims(path._data, path._model.response.spec)


@jit_unless_small
def _select_entries(values: Array, index: Array) -> Array:
    """The entry at `index` along the last axis, for each element of the batch."""
    length = values.shape[-1]
    return jnp.where(jnp.arange(length) == index[..., None] % length, values, 0).sum(-1)


@pytree
class LassoPath:
    """A batch of lasso paths. Each array has the batch's axes, and then an axis of the scales.

    `path[index]` indexes the batch's axes.

    >>> import numpy as np
    >>> import expfam_jax as ef
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(60, 8))
    >>> path = ef.fit_lasso_path(ef.Poisson, X, rng.poisson(np.exp(X[:, 2])), scale_count=20)
    >>> bool(path.best_scale == path.scales[path.cv_deviance.argmin()])
    True
    >>> path.best.predict(X[:3]).shape
    (3,)
    """

    _data: Annotated[RegressionData, EventNdim(_get_data_ndims)]
    _output: PathOutput
    _model: GlmModel = static_field()
    _description: Description = static_field()

    @property
    def scales(self) -> Array:
        """The scale of the Laplace prior at each point, which is 1 / the penalty."""
        return self._output.path.scales

    @property
    def coef(self) -> Array:
        """The coefficients, the intercept first: shape (..., scale, p), or (..., scale, k, p)."""
        return self._output.path.coef

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The names of the coefficients."""
        return self._description.list_names(self._model.has_intercept)

    @property
    def params(self) -> Values:
        """Any shape parameter at each scale, such as a NegativeBinomial's concentration."""
        return self._output.path.shape_params

    @property
    def status(self) -> Array:
        """An `ef.Status` code for each point."""
        return self._output.path.status

    @property
    def nonzero_count(self) -> Array:
        """The number of nonzero slopes at each scale."""
        return self._output.nonzero_count

    @property
    def deviance(self) -> Array:
        """The deviance of all the rows at each scale."""
        return self._output.path.deviance

    @property
    def cv_deviance(self) -> Array:
        """The mean deviance of a held-out observation at each scale.

        It is infinite if a held-out mean is out of range, and NaN if the fit of a fold failed.
        """
        return self._get_validation().mean

    @property
    def cv_stderr(self) -> Array:
        """The standard error of `cv_deviance`, from its variation among the folds."""
        return self._get_validation().stderr

    @property
    def best_index(self) -> Array:
        """The index of the scale with the least `cv_deviance`."""
        return self._get_validation().best_index

    @property
    def one_stderr_index(self) -> Array:
        """The index of the smallest scale whose `cv_deviance` is within one error of the least."""
        return self._get_validation().one_stderr_index

    @property
    def best_scale(self) -> Array:
        """The scale at `best_index`."""
        return _select_entries(self.scales, self.best_index)

    @property
    def best(self) -> Regression:
        """The regression at `best_index`, which is fitted when it is first read."""
        if is_transformed():
            return self.refit(self.best_index)
        if "best" not in vars(self):
            vars(self)["best"] = self.refit(self.best_index)
        return vars(self)["best"]

    def refit(self, index: int | Array) -> Regression:
        """Fit the regression at one scale, with its standard errors and predictions.

        Args:
            index: the index of the scale, or an array with one for each path of the batch.

        Returns:
            The result of `glm` under that scale's prior. If X has more columns than `glm` takes,
            the result has only those with a nonzero slope, though it predicts from all of X.
        """
        indices = index if isinstance(index, Array) else np.asarray(index)
        scale_count = self.scales.shape[-1]
        if indices.dtype.kind not in "iu":
            raise TypeError(f"index must be an integer index into scales, not {index!r}.")
        if is_readable(indices) and np.any((indices < -scale_count) | (indices >= scale_count)):
            raise IndexError(f"index is {index}, but the path has {scale_count} scales.")
        data, description = self._data, self._description
        shape = self._output.path.penalty_shape
        if math.prod(self.coef.shape[self.status.ndim :]) > MAX_COEFFICIENTS:
            columns = self._find_selected_columns(indices)
            data = data._replace(x=take_columns(data.x, columns))
            shape = shape.select_slopes(columns)
            subset = description.columns.select_subset(tuple(columns.tolist()))
            description = description._replace(columns=subset)
        prior = shape.create_prior(_select_entries(self.scales, indices))
        penalty = read_penalty(prior, data.x.shape[-1], self._model.response.shape_names)
        return fit_model(self._model, data, penalty, description)

    def _find_selected_columns(self, indices: AnyArray) -> np.ndarray:
        """The columns with a nonzero slope at `indices` in any path; at least one."""
        if not (is_readable(self.coef) and is_readable(indices)):
            raise ValueError(
                f"With over {MAX_COEFFICIENTS:,} coefficients, a refit has only the selected "
                "columns, so it cannot be traced. Index coef instead."
            )
        slopes = np.asarray(self.coef)[..., int(self._model.has_intercept) :]
        scale_count, event_shape = self.status.shape[-1], slopes.shape[self.status.ndim :]
        is_chosen = np.arange(scale_count) == np.asarray(indices)[..., None] % scale_count
        shape = np.broadcast_shapes(is_chosen.shape, self.status.shape)
        chosen = np.broadcast_to(slopes, shape + event_shape)[np.broadcast_to(is_chosen, shape)]
        is_selected = (np.abs(chosen) > 0).reshape(-1, event_shape[-1]).any(0)
        is_selected[0] |= not is_selected.any()
        check_size(int(is_selected.sum()) + self._model.has_intercept, math.prod(event_shape[:-1]))
        return np.flatnonzero(is_selected)

    def to_frame(self) -> DataFrame:
        """Tabulate the path.

        Returns:
            A pandas frame with a row for each coefficient at each scale of each path. It has the
            columns `scale_index`, `term`, `coef`, `scale`, `nonzero_count`, `deviance` and
            `status`, and after cross-validation `cv_deviance` and `cv_stderr`.
        """
        coef, by_scale = np.asarray(self.coef), self._get_scale_columns()
        axes = tuple(range(self.status.ndim, coef.ndim))
        columns = {"coef": coef} | {
            name: np.broadcast_to(np.expand_dims(values, axes), coef.shape)
            for name, values in by_scale.items()
        }
        frame = formatting.build_long_frame(self.status, FrameContents(self._get_levels(), columns))
        return frame.rename(columns={f"batch_{self.status.ndim - 1}": "scale_index"})

    def __getitem__(self, index: object) -> LassoPath:
        """Index the batch axes, as NumPy would. Strings select responses by name."""
        index = resolve_labels(index, self._description.get_batch_labels(), self.status.shape[:-1])
        description = self._description.index_responses(self.status.shape[:-1], index)
        labelled = dataclasses.replace(self, _description=description)
        return index_batch(labelled, get_event_ndims(self), index, share=True)

    def _get_validation(self) -> CrossValidation:
        if self._output.validation is None:
            raise ValueError(
                "This path has no cross-validation. Pass fold_count=10, or choose a scale with "
                "refit(index)."
            )
        return self._output.validation

    def _get_levels(self) -> dict[str, Tree]:
        return self._description.get_levels(self._model.response, self._model.has_intercept)

    def _get_scale_columns(self) -> dict[str, np.ndarray]:
        columns = {"scale": self.scales, "nonzero_count": self.nonzero_count}
        columns["deviance"] = self.deviance
        if self._output.validation is not None:
            columns |= {"cv_deviance": self.cv_deviance, "cv_stderr": self.cv_stderr}
        return {name: np.asarray(values) for name, values in columns.items()}

    def __repr__(self) -> str:
        family_name = self._description.family_name
        if not formatting.is_printable(self, self.status):
            return f"LassoPath({family_name})"
        status, link = np.asarray(self.status), self._model.response.link
        kind = "lasso" if self._output.path.penalty_shape.ridge_variance is None else "elastic-net"
        title = f"{family_name} {kind} path{'s' * (status.ndim > 1)}"
        title += f" with the {'canonical' if link is None else link.name} link"
        counts = zip(*np.unique(status, return_counts=True), strict=True)
        statuses = ", ".join(f"{count:,} {Status(code).name}" for code, count in counts)
        if status.ndim > 1:
            title = f"{status[..., 0].size:,} {title}, in a batch of shape {status.shape[:-1]}"
            return "\n".join([f"{title}: {statuses}", *self._format_batch()])
        title += f", on {formatting.describe_count(self._output.path.weight)}: {statuses}"
        return "\n".join([title, *self._format_scales()])

    def _get_choices(self) -> dict[str, int]:
        """The indices that any cross-validation of one path chose, by their labels."""
        if self._output.validation is None or not np.isfinite(np.asarray(self.cv_deviance)).any():
            return {}
        return {"best": int(self.best_index), "within 1 error": int(self.one_stderr_index)}

    def _format_scales(self) -> list[str]:
        columns = self._get_scale_columns()
        notes = {index: label for label, index in reversed(self._get_choices().items())}
        spaced = np.linspace(0, len(self.scales) - 1, _PRINTED_SCALE_COUNT).round().astype(int)
        rows = [
            [str(i), *(f"{values[i]:.6g}" for values in columns.values()), notes.get(i, "")]
            for i in sorted({*spaced.tolist(), *notes})
        ]
        return [line.rstrip() for line in formatting.format_table(["index", *columns, ""], rows)]

    def _format_batch(self) -> list[str]:
        if self._output.validation is None or not self.status.size:
            return []
        index = np.asarray(self.best_index)[..., None]
        rows = []
        for name, values in self._get_scale_columns().items():
            chosen = np.take_along_axis(values, index, -1)
            chosen = chosen[~np.isnan(chosen)]
            spread = (
                np.quantile(chosen, [0, 0.5, 1], method="lower") if chosen.size else [np.nan] * 3
            )
            rows.append([name, *(f"{value:.6g}" for value in spread)])
        return formatting.format_table(["at the best scale", "min", "median", "max"], rows)
