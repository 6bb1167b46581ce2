"""The base class of every fitted model."""

import abc
import dataclasses
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import index_batch
from ..backend.event_ndims import get_event_ndims
from ..backend.host import jit_unless_small
from ..inputs.label_indexing import resolve_labels
from ..inputs.labels import AxisLabels
from ..solver.status import Status
from . import formatting, uncertainty
from .formatting import DataFrame, FrameContents
from .interval_methods import WALD, check_interval_method

_is_converged = jit_unless_small(lambda status: status == Status.CONVERGED.value)


@jit_unless_small
def _compute_aic(log_likelihood: Array, degrees_of_freedom: Array) -> Array:
    return 2 * degrees_of_freedom - 2 * log_likelihood


@jit_unless_small
def _compute_bic(log_likelihood: Array, degrees_of_freedom: Array, count: Array) -> Array:
    return jnp.log(count) * degrees_of_freedom - 2 * log_likelihood


class ModelOutput(Protocol):
    """The pytree that a model's compiled program returns. Each array has the batch's shape."""

    @property
    def status(self) -> Array: ...
    @property
    def observation_count(self) -> Array: ...
    @property
    def degrees_of_freedom(self) -> Array: ...


class ModelResult[Intervals](abc.ABC):
    """A batch of fitted models. `Intervals` is the type that `confint` returns.

    A subclass is a `pytree` whose fields declare their `EventNdim`. It defines the abstract
    members, and may override the other private ones.
    """

    # The word before the number of observations in the first printed line.
    _DATA_PREPOSITION: ClassVar[str] = "on"
    # Whether indexing leaves an array without batch axes as it is, such as a shared design matrix.
    _SHARES_UNBATCHED_LEAVES: ClassVar[bool] = True
    # A subclass with further methods defines `_compute_likelihood_intervals`, and declares
    # `_interval_method`, the default one, as a static field.
    _INTERVAL_METHODS: ClassVar[tuple[str, ...]] = (WALD,)
    _interval_method: str = WALD

    @property
    @abc.abstractmethod
    def log_likelihood(self) -> Array:
        """The log-likelihood at the estimate, without any prior."""

    @property
    @abc.abstractmethod
    def has_prior(self) -> bool:
        """Whether the estimates are posterior modes, and not maximum-likelihood estimates."""

    @abc.abstractmethod
    def _get_output(self) -> ModelOutput:
        """The output of the compiled fit."""

    @abc.abstractmethod
    def _compute_intervals(self, level: float) -> Intervals:
        """Compute the Wald result of `confint`, for a `level` that is already checked."""

    def _compute_likelihood_intervals(self, level: float, method: str) -> Intervals:
        """Compute the result of `confint`, for any other member of `_INTERVAL_METHODS`."""
        raise NotImplementedError

    @abc.abstractmethod
    def _get_frame_contents(self) -> FrameContents:
        """The rows and columns of `to_frame`."""

    @abc.abstractmethod
    def _describe_model(self, is_plural: bool) -> str:
        """The start of the first printed line, such as "Gamma fit by maximum likelihood"."""

    @abc.abstractmethod
    def _format_estimates(self) -> list[str]:
        """The other printed lines of a single fit."""

    @property
    def status(self) -> Array:
        """An `ef.Status` code for each fit."""
        return self._get_output().status

    @property
    def is_bias_reduced(self) -> bool:
        """Whether the estimates solve adjusted score equations, and so are not maxima."""
        return False

    @property
    def converged(self) -> Array:
        """Whether each status is `CONVERGED`. It is false for an estimate on the boundary."""
        return _is_converged(self.status)

    @property
    def count(self) -> Array:
        """The number of observations in each fit, or their total weight."""
        return self._get_output().observation_count

    @property
    def degrees_of_freedom(self) -> Array:
        """The number of independent scalar parameters that each fit estimated."""
        return self._get_output().degrees_of_freedom

    @property
    def aic(self) -> Array:
        """Akaike's criterion, 2 `degrees_of_freedom` − 2 `log_likelihood`."""
        return _compute_aic(self.log_likelihood, self.degrees_of_freedom)

    @property
    def bic(self) -> Array:
        """The Bayesian criterion, `degrees_of_freedom` log(`count`) − 2 `log_likelihood`."""
        return _compute_bic(self.log_likelihood, self.degrees_of_freedom, self.count)

    def confint(self, level: float = 0.95, method: str | None = None) -> Intervals:
        """Compute confidence intervals for the estimates.

        Wald intervals are on the log or logit scale where a parameter's range is bounded, so they
        stay inside that range. For an estimate on the boundary, `ef.fit` gives a likelihood-ratio
        interval, and a mixture gives NaN at the far end.

        Args:
            level: the coverage probability, between 0 and 1.
            method: "wald"; "profile", which inverts the likelihood-ratio test; or "adjusted", which
                inverts Barndorff-Nielsen's r* and keeps its coverage in small samples. The default
                is "wald", or the argument of `with_interval_method`.

        Returns:
            A dict of `(low, high)` with the names and shapes of `params`. A regression returns one
            such pair, shaped like `coef`.
        """
        uncertainty.check_level(level)
        method = self._interval_method if method is None else method
        check_interval_method(method, self._INTERVAL_METHODS, self)
        if method == WALD:
            return self._compute_intervals(level)
        return self._compute_likelihood_intervals(level, method)

    def with_interval_method(self, method: str) -> Self:
        """Return the same fits, with another default `method` for `confint`.

        Printouts, `to_frame` and `ef.monte_carlo` use that default.
        """
        check_interval_method(method, self._INTERVAL_METHODS, self)
        if method == self._interval_method:
            return self
        return dataclasses.replace(self, _interval_method=method)  # type: ignore[type-var]

    def to_frame(self, method: str | None = None) -> DataFrame:
        """Tabulate the estimates with their standard errors and 95% intervals.

        Args:
            method: as for `confint`. Unless it is the default "wald", a column names it.

        Returns:
            A pandas frame with a row for each scalar estimate of each fit. The first columns
            identify the fit and the estimate, and the last is the fit's status.
        """
        result = self if method is None else self.with_interval_method(method)
        frame = formatting.build_long_frame(self.status, result._get_frame_contents())
        if method is not None or result._interval_method != WALD:
            frame.insert(len(frame.columns) - 1, "method", result._interval_method)
        return frame

    def __getitem__(self, index: object) -> Self:
        """Index the batch axes, as NumPy would. Strings select groups or columns by label."""
        index = self._resolve_index(index)
        event_ndims = get_event_ndims(self)
        return index_batch(
            self._index_labels(index), event_ndims, index, self._SHARES_UNBATCHED_LEAVES
        )

    def _resolve_index(self, index: object) -> object:
        """Convert labels to positions."""
        return resolve_labels(index, self._get_batch_labels(), self.status.shape)

    def _get_batch_labels(self) -> AxisLabels | None:
        return None

    def _index_labels(self, index: object) -> Self:
        """The same arrays, with the static labels that remain after indexing."""
        return self

    def __repr__(self) -> str:
        if not formatting.is_printable(self, next(iter(jax.tree.leaves(self._get_output())), None)):
            return self._format_placeholder()
        status = np.asarray(self.status)
        if status.ndim:
            statuses = formatting.describe_statuses(status)
            title = f"{status.size:,} {self._describe_model(True)}, {statuses}"
            return "\n".join([title, *self._format_batch_estimates()])
        data = f"{self._DATA_PREPOSITION} {formatting.describe_count(self.count)}"
        title = f"{self._describe_model(False)} {data}: {self._describe_status()}"
        return "\n".join([title, *self._format_estimates()])

    def _format_placeholder(self) -> str:
        """The printed form while the leaves are tracers, shapes or axes."""
        return f"{type(self).__name__}()"

    def _format_batch_estimates(self) -> list[str]:
        """The printed lines of a batch, after the first."""
        return []

    def _describe_status(self) -> str:
        return Status(int(self.status)).name

    def _describe_method(self) -> str:
        if self.has_prior:
            return "maximum a posteriori"
        return "bias-reduced " * self.is_bias_reduced + "maximum likelihood"

    def _describe_criteria(self) -> str:
        return f"log-likelihood {self.log_likelihood:.6g}, AIC {self.aic:.6g}, BIC {self.bic:.6g}"
