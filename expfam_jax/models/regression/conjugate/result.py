"""`LinearPosterior`, the result of `fit_linear_posterior`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.batching import Shape, index_batch
from ....backend.event_ndims import Scalars, get_event_ndims
from ....backend.precision import Float64Value
from ....backend.trees import Tree, pytree, static_field
from ....core.bound_family import BoundFamily
from ....distributions.distribution import Distribution
from ....distributions.family import Family
from ....domains.symmetries import Values
from ....estimation import formatting
from ....estimation.formatting import DataFrame, FrameContents
from ....estimation.uncertainty import check_level
from ....families.gamma import Gamma, InverseGamma
from ....families.normal import Normal
from ....inputs.conversion import DataLike, RowsLike, as_shape, check_key
from ....inputs.label_indexing import resolve_labels
from ....inputs.labels import AxisLabels, Names
from ....solver.status import Status
from ..base import MAX_PRINTED_ROWS, check_kind
from ..data import PRECISION_WEIGHTS, PredictorData
from ..new_rows import NewRows, RowLayout
from ..result import Description
from . import measures
from .noise import SCALE, GammaNoise
from .priors import check_noise
from .update import check_dense_size


@pytree
class LinearPosterior:
    """The posterior of a linear model, or a batch of them. It can be the prior of later rows.

    It keeps no rows, and holds its parameters in float64 whatever the dtype of its results. Each
    result starts with the batch's axes, except that predictions are laid out like y.

    >>> import expfam_jax as ef
    >>> prior = ef.NormalInverseGamma(0.0, 0.01, 2.0, 1.0)
    >>> post = ef.fit_linear_posterior([0, 1, 2, 3], [1.1, 2.9, 5.2, 6.8], prior)
    >>> [round(end.item(), 2) for end in post.predict_interval([4.0], kind="observation")]
    [6.97, 10.73]

    Attributes:
        log_evidence: log p(y | X) for the rows of this update, given any earlier ones.
        status: `CONVERGED`; `INVALID_DATA`, with NaN results; or `NOT_CONVERGED` if rounding moves
            the posterior materially.
    """

    log_evidence: Scalars
    status: Scalars
    _state: Float64Value  # Of a `LinearState`.
    _description: Description = static_field()
    _has_intercept: bool = static_field()
    _formula_text: str | None = static_field()

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The names of the p coefficients, the intercept first."""
        return self._description.list_names(self._has_intercept)

    @property
    def count(self) -> Array:
        """The total weight of the observations, including those of earlier updates."""
        return self._evaluate(measures.get_count)

    @property
    def coef(self) -> Array:
        """The posterior's mode, median and mean, of shape (..., p)."""
        return self._evaluate(measures.get_loc)

    @property
    def stddev(self) -> Array:
        """The standard deviation of each coefficient. It is infinite for a df in (1, 2]."""
        return self._evaluate(measures.compute_stddev)

    @property
    def covariance(self) -> Array:
        """The covariance of the coefficients, of shape (..., p, p)."""
        return self._evaluate(measures.compute_covariance)

    @property
    def dist(self) -> Distribution:
        """The coefficients' MultivariateNormal, or for unknown noise their MultivariateStudentT."""
        event = Names(self.names) if self._description.columns.from_frame else None
        labels = AxisLabels((self._get_response_names(),), event).to_canonical()
        return self._evaluate(measures.create_joint)._with_labels(labels)

    @property
    def noise_variance(self) -> Distribution | None:
        """The InverseGamma of the noise's variance, or None if that was known."""
        return self._create_noise_distribution(InverseGamma)

    @property
    def noise_precision(self) -> Distribution | None:
        """The Gamma of the noise's precision, or None if that was known."""
        return self._create_noise_distribution(Gamma)

    def credible_interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Compute the central interval of each coefficient's marginal posterior.

        Args:
            level: the probability inside the interval, between 0 and 1.

        Returns:
            `(low, high)`, each shaped like `coef`.
        """
        check_level(level)
        return self._evaluate(measures.compute_intervals, level)

    def sample(self, key: Array, shape: int | Shape = ()) -> Values:
        """Draw the parameters from their joint posterior.

        Args:
            key: a JAX random key.
            shape: the number of draws, or the shape of an array of them.

        Returns:
            A dict with "coef", of shape `shape + coef.shape`. If the noise is unknown, "scale" has
            its standard deviation in each draw.
        """
        check_key(key, "sample")
        return self._evaluate(measures.draw_parameters, key, shape=as_shape(shape))

    def predict(self, X: RowsLike, offset: DataLike | str | None = None) -> Array:
        """Compute Xβ + offset at `coef`, which is the centre of each row's predictive distribution.

        Args:
            X: new rows, with the columns of the fit.
            offset: the offset of the new rows, required if the fit had one. By default it is read
                from the column that the fit named.

        Returns:
            An array that is laid out like y.
        """
        rows = self._read_rows(X, offset, {})
        return self._evaluate_rows(measures.predict_means, rows)

    def predictive(
        self,
        X: RowsLike,
        offset: DataLike | str | None = None,
        kind: str = "observation",
        *,
        noise_scale: DataLike | str | None = None,
        precision_weights: DataLike | str | None = None,
    ) -> Distribution:
        """Build the marginal distribution of each new row, averaged over the posterior.

        The rows share their parameters, so they are not independent. Use `sample` for joint draws.

        Args:
            X: new rows, as in `predict`.
            offset: as in `predict`.
            kind: "observation" for a new y, or "mean" for Xβ + offset.
            noise_scale: the known scale of the new rows. By default it is that of the fit.
            precision_weights: divisors of the new rows' variances, which are 1 by default.

        Returns:
            A Normal, or for unknown noise a StudentT, whose batch axes are laid out like y.
        """
        rows, has_noise = self._read_noisy_rows(X, offset, kind, noise_scale, precision_weights)
        dist = self._evaluate_rows(measures.predict_marginals, rows, has_noise=has_noise)
        return rows.attach_labels(dist, self._get_response_names())

    def predict_interval(
        self,
        X: RowsLike,
        level: float = 0.95,
        offset: DataLike | str | None = None,
        kind: str = "mean",
        *,
        noise_scale: DataLike | str | None = None,
        precision_weights: DataLike | str | None = None,
    ) -> tuple[Array, Array]:
        """Compute the central interval of each row's `predictive`.

        Args:
            X: new rows, as in `predict`.
            level: the probability inside the interval, between 0 and 1.
            offset: as in `predict`.
            kind: "mean" for Xβ + offset, or "observation" for a new y.
            noise_scale, precision_weights: as in `predictive`.

        Returns:
            `(low, high)`, each shaped like the result of `predict`.
        """
        check_level(level)
        rows, has_noise = self._read_noisy_rows(X, offset, kind, noise_scale, precision_weights)
        return self._evaluate_rows(measures.predict_intervals, rows, level, has_noise=has_noise)

    def to_frame(self) -> DataFrame:
        """Tabulate the coefficients with their standard deviations and 95% credible intervals.

        Returns:
            A pandas frame with a row for each coefficient of each posterior.
        """
        contents = FrameContents({"term": self.names}, self._list_columns())
        contents = contents._replace(column_names=self._get_response_names())
        return formatting.build_long_frame(self.status, contents)

    def __getitem__(self, index: object) -> Self:
        """Index the batch axes, as NumPy would. Strings select responses by name."""
        index = resolve_labels(index, self._description.get_batch_labels(), self.status.shape)
        description = self._description.index_responses(self.status.shape, index)
        relabelled = dataclasses.replace(self, _description=description)
        return index_batch(relabelled, get_event_ndims(self), index, share=True)

    def __repr__(self) -> str:
        if not formatting.is_printable(self, self.status):
            return "LinearPosterior()"
        noise = f"with {'unknown' if self._has_noise_prior else 'known'} noise"
        status, names = np.asarray(self.status), self.names[:MAX_PRINTED_ROWS]
        columns = [np.reshape(a, (-1, len(self.names))).T for a in self._list_columns().values()]
        hidden_count = len(self.names) - len(names)
        if status.ndim:
            title = f"{status.size:,} linear posteriors {noise}"
            entries = [*zip(map(str, names), *columns[:2], strict=False)]
            is_usable = status.ravel() != Status.INVALID_DATA
            table = formatting.format_spread_table(entries, is_usable, hidden_count)
            return "\n".join([f"{title}, {formatting.describe_statuses(status)}", *table])
        count = formatting.describe_count(self.count)
        rows = [
            [str(name), *(f"{value[0]:.6g}" for value in values)]
            for name, *values in zip(names, *columns, strict=False)
        ]
        lines = [
            f"Linear posterior {noise}, on {count}: {Status(int(status)).name}",
            *formatting.format_table(
                ["", "mean", "std. dev.", "2.5%", "97.5%"], rows, hidden_count
            ),
            *[f"noise variance {self.noise_variance!r}"] * self._has_noise_prior,
            f"log evidence {self.log_evidence:.6g}",
        ]
        return "\n".join(lines)

    @property
    def _has_noise_prior(self) -> bool:
        return isinstance(self._state.value.noise, GammaNoise)

    def _check_noise_scale(self, noise_scale: object) -> None:
        """Validate the `noise_scale` of new rows."""
        if self._has_noise_prior:
            check_noise(True, noise_scale is not None)
        elif noise_scale is None and SCALE in self._description.columns.row_parameters:
            raise ValueError(
                "noise_scale differed by row, so new rows need theirs: pass noise_scale=."
            )

    def _get_response_names(self) -> Names | None:
        names = self._description.columns.response_names
        return names if names is not None and self.status.shape[-1:] == (len(names),) else None

    def _list_columns(self) -> dict[str, Array | np.ndarray]:
        low, high = self.credible_interval()
        return {"coef": self.coef, "stddev": self.stddev, "low": low, "high": high}

    def _create_noise_distribution(self, family: Family) -> Distribution | None:
        dist = self._evaluate(measures.create_noise_distribution, family)
        labels = AxisLabels((self._get_response_names(),)).to_canonical()
        return None if dist is None else dist._with_labels(labels)

    def _evaluate(self, function: Callable[..., Tree], *args: Tree, **options: Hashable) -> Tree:
        dtype = self.log_evidence.dtype
        return measures.evaluate_state(
            self._state, *args, function=function, dtype=dtype, **options
        )

    def _evaluate_rows(
        self, function: Callable[..., Tree], rows: NewRows, *args: Tree, **options: Hashable
    ) -> Tree:
        options["has_intercept"] = self._has_intercept
        return rows.restore_layout(self._evaluate(function, rows.data, *args, **options))

    def _read_noisy_rows(
        self, X: object, offset: object, kind: str, noise_scale: object, precision_weights: object
    ) -> tuple[NewRows, bool]:
        """The rows, and whether their `kind` includes the noise."""
        check_kind(kind, "mean", "observation")
        if kind == "mean":
            return self._read_rows(X, offset, {}), False
        self._check_noise_scale(noise_scale)
        row_params = {SCALE: noise_scale, PRECISION_WEIGHTS: precision_weights}
        return self._read_rows(
            X, offset, {n: v for n, v in row_params.items() if v is not None}
        ), True

    def _read_rows(self, X: object, offset: object, row_params: dict[str, object]) -> NewRows:
        description = self._description
        x, offset, given, row_index = description.columns.read_rows(X, offset, row_params)
        check_dense_size(x)
        family = BoundFamily(Normal.spec, None, dict.fromkeys(given, jnp.ones(1)))
        layout = RowLayout(family, description.family_name, self.status.shape, description.axis)
        blocks = [PredictorData._make([x, offset])]
        return layout.arrange_rows(blocks, given, row_index, lambda _: False)
