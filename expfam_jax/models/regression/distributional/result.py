"""The result of `fit_regression`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Annotated, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.batching import broadcast_map
from ....backend.event_ndims import EventNdim, get_event_ndims
from ....backend.host import jit_unless_small
from ....backend.precision import FLOAT64
from ....backend.readback import is_readable
from ....backend.trees import Tree, pytree, static_field
from ....core.spec import FamilySpec
from ....data.groups import GroupLabels
from ....derived.censoring import CensoredValue
from ....distributions.distribution import Distribution
from ....distributions.family import wrap_family
from ....domains.symmetries import Values
from ....estimation.formatting import DataFrame, NamedIntervals, format_label, iterate_entries
from ....estimation.interval_methods import PROFILE, WALD
from ....estimation.uncertainty import check_level
from ....inputs.conversion import DataLike, RowsLike
from ....inputs.labels import AxisLabels, Names, index_labels
from ....solver.status import Status
from ..base import BaseRegression, check_kind, compute_critical_value
from ..columns import Columns
from ..data import RegressionData
from ..new_rows import NewRows, RowLayout
from ..wald import Moments, MomentSource, Term, list_column_terms
from . import measures
from .estimates import Estimate, FitOutputs, Penalties, Report, Settings
from .intervals import compute_profile_intervals
from .parameters import check_names
from .reading import read_new_rows

type _NewDesigns = RowsLike | Mapping[str, RowsLike] | None
type _Offsets = Mapping[str, DataLike | str] | None


class Description(NamedTuple):
    """What a result keeps of its call's labels and layout."""

    family_name: str
    columns: tuple[Columns, ...]  # For each parameter.
    class_labels: GroupLabels | None
    response_names: Names | None
    row_index: Names | None
    row_count: int
    axis: int


class _CenteredEstimate(NamedTuple):
    """A batch's float64 estimates, which a program receives without their wrapper."""

    estimate: Tree

    def compute_moments(self) -> Moments:
        def uncenter_estimate(estimate: Estimate) -> Moments:
            coef = estimate.uncenter(jnp.concatenate([p.coef for p in estimate.predictors]))
            return Moments(coef, estimate.compute_raw_covariance())

        return broadcast_map(uncenter_estimate, (self.estimate,), get_event_ndims(self.estimate))


def _get_data_ndims(result: DistributionalRegression, _: object) -> list[int]:
    return get_event_ndims(result._data, result._get_spec())


@pytree
class DistributionalRegression(BaseRegression[Values, NamedIntervals]):
    """A batch of results of `ef.fit_regression`. Each array starts with the batch's axes, except
    that those with one entry for each row are laid out like y.

    `coef`, `stderr`, `statistic`, `pvalues` and `confint` give dicts by parameter. A parameter's
    coefficients have shape (..., p), or (..., k, p) for a vector of k entries. `covariance` has
    them all, in the order of the family's parameters.

    >>> import expfam_jax as ef
    >>> print(ef.fit_regression(ef.Normal, [1, 3, 2, 10], {"loc": [0, 0, 1, 1]}))
    Normal regression by maximum likelihood on 4 observations: CONVERGED
                      estimate  std. error       z  p-value  Wald 2.5%    97.5%
    loc: intercept           2     2.06155  0.9701    0.332   -2.04057  6.04057
    loc: x0                  4     2.91548   1.372     0.17   -1.71423  9.71423
    scale: intercept   1.07003    0.353553   3.027  0.00247   0.377081  1.76298
    links: identity for loc, log for scale
    scale 2.91548 ± 1.03
    log-likelihood -9.95589, AIC 25.9118, BIC 24.0707
    """

    _data: Annotated[RegressionData, EventNdim(_get_data_ndims)]
    _penalties: Penalties
    _outputs: FitOutputs
    _settings: Settings = static_field()
    _description: Description = static_field()
    _interval_method: str = static_field(default=WALD)

    _INTERVAL_METHODS = (WALD, PROFILE)

    @property
    def names(self) -> dict[str, tuple[Hashable, ...]]:
        """The names of each parameter's coefficients, the intercept first."""
        return {name: ("intercept", *entry.names) for name, entry in self._get_columns().items()}

    @property
    def links(self) -> dict[str, str]:
        """The name of each parameter's link."""
        return {p.name: p.link.name for p in self._settings.model.parameters}

    @property
    def classes(self) -> np.ndarray | None:
        """The label of a failure and that of a success, if a binary y held labels."""
        labels = self._description.class_labels
        return None if labels is None else labels.values

    @property
    def has_prior(self) -> bool:
        """Whether the estimates are posterior modes, and not maximum-likelihood estimates."""
        return any(penalty is not None for penalty in self._penalties)

    @property
    def log_likelihood(self) -> Array:
        """The log-likelihood without any prior; for `BOUNDARY`, its supremum."""
        return self._outputs.report.log_likelihood

    @property
    def params(self) -> Values:
        """The value of each parameter whose predictor has only an intercept."""
        return self._compute_constant_params()[0]

    @property
    def params_stderr(self) -> Values:
        """The standard errors of `params`, by the delta method."""
        return self._compute_constant_params()[1]

    def distribution(
        self, X: _NewDesigns = None, offsets: _Offsets = None, **fixed_params: DataLike | str
    ) -> Distribution:
        """Build the fitted distribution of y in each row, ignoring the coefficients' uncertainty.

        Args:
            X: the new rows of each predictor by name; or one frame or array, from which every
                predictor reads its columns. By default, the fitted rows.
            offsets: the offsets of the new rows by name, required for each predictor that had one.
                By default they are read from the columns that the fit named.
            fixed_params: new values of the family's fixed parameters, if those differed by row.

        Returns:
            A distribution whose batch axes are laid out like y.
        """
        rows = self._read_rows(X, offsets, fixed_params, is_for_distribution=True)
        row_params, values = self._evaluate_rows(measures.predict_params, rows)
        dist = Distribution(wrap_family(self._settings.model.bind_family(row_params)), values)
        return rows.attach_labels(dist, self._get_response_names())

    def predict(
        self,
        X: _NewDesigns = None,
        offsets: _Offsets = None,
        kind: str = "mean",
        **fixed_params: DataLike | str,
    ) -> Array | Values:
        """Predict the mean of y, the parameters or the linear predictors in each row.

        Args:
            X: new rows, as in `distribution`.
            offsets: as in `distribution`.
            kind: "mean"; "params", for a dict of the free parameters; or "link", for a dict of
                their linear predictors.
            fixed_params: as in `distribution`.

        Returns:
            An array that is laid out like y, or a dict of them.
        """
        check_kind(kind, "mean", "params", "link")
        if kind == "mean":
            return self._predict_mean(X, offsets, fixed_params)
        rows = self._read_rows(X, offsets, fixed_params)
        if kind == "link":
            return self._order(self._evaluate_rows(measures.predict_links, rows))
        return self._order(self._evaluate_rows(measures.predict_params, rows)[1])

    def _predict_mean(self, X: _NewDesigns, offsets: _Offsets, fixed_params: Tree) -> Array:
        """A limit outside the domain has no distribution, so its mean is extrapolated."""
        mean = (dist := self.distribution(X, offsets, **fixed_params)).mean()
        is_interior = is_readable(self.status) and Status.BOUNDARY not in np.asarray(self.status)
        if dist.event_shape or is_interior:
            return mean
        estimate = measures.advance_limits(self._outputs.estimate, dtype=FLOAT64)
        farther = dataclasses.replace(self, _outputs=self._outputs._replace(estimate=estimate))
        links = self.predict(X, offsets, "link", **fixed_params)
        next_mean = farther.distribution(X, offsets, **fixed_params).mean()
        return measures.extrapolate_mean(mean, next_mean, links)

    def predict_interval(
        self, X: _NewDesigns = None, level: float = 0.95, offsets: _Offsets = None
    ) -> NamedIntervals:
        """Compute a Wald interval for each parameter in each row, on the scale of its link.

        For an interval that covers a new y, take quantiles with `distribution(X).icdf(q)`.

        Args:
            X: new rows, as in `distribution`.
            level: the coverage probability, between 0 and 1.
            offsets: as in `distribution`.

        Returns:
            A dict of `(low, high)` by parameter, each laid out like y.
        """
        check_level(level)
        critical = compute_critical_value(level, self._get_statistic_df(), dtype=self._get_dtype())
        rows = self._read_rows(X, offsets, {})
        return self._order(self._evaluate_rows(measures.predict_intervals, rows, critical))

    def residuals(self, kind: str = "quantile", key: Array | None = None) -> Array:
        """Compute the residuals of the fitted rows.

        Args:
            kind: "quantile", for Φ⁻¹(F(y)), which is standard normal under the model; or, if y is
                not censored, "pearson" or "response".
            key: for a count or a censored y, F(y) is a range, from which a quantile residual takes
                a uniform draw with this key. The default is `jax.random.key(0)`.

        Returns:
            An array that is laid out like y, with NaN in the excluded rows.
        """
        check_kind(kind, "quantile", "pearson", "response")
        rows = self._read_rows(None, None, {})
        if kind != "quantile":
            if isinstance(self._data.y, CensoredValue):
                raise ValueError(f'A censored y has no {kind} residuals. Use kind="quantile".')
            return self._compute_moment_residuals(rows, kind)
        if self._get_spec().static_support.ndim:
            raise ValueError('Quantile residuals need a scalar y. Use kind="pearson".')
        uniforms = _draw_uniforms(
            jax.random.key(0) if key is None else key, (*self.status.shape, rows.data.x.shape[-2])
        )
        return self._evaluate_rows(
            measures.compute_quantile_residuals, rows, uniforms, other_ndim=1
        )

    @override
    def to_frame(self, method: str | None = None) -> DataFrame:
        """Tabulate the coefficients with their standard errors, tests and 95% intervals.

        Args:
            method: as for `confint`. Unless it is the default "wald", a column names it.

        Returns:
            A pandas frame with a row for each coefficient of each fit. The first columns identify
            the fit, the parameter and the term, and the last is the fit's status.
        """
        frame, (parameters, terms) = (
            super().to_frame(method),
            zip(*self._list_labels(), strict=True),
        )
        frame["term"] = [*terms] * self.status.size
        frame.insert(self.status.ndim, "parameter", [*parameters] * self.status.size)
        return frame

    def _compute_moment_residuals(self, rows: NewRows, kind: str) -> Array:
        dist, (y, weights) = self.distribution(), self._evaluate_rows(measures.get_responses, rows)
        if kind == "response":
            return _subtract(y, dist.mean())
        return _standardize_residuals(y, weights, dist.mean(), dist.variance())

    def _compute_constant_params(self) -> tuple[Values, Values]:
        columns = self._get_columns()
        names = [name for name, entry in columns.items() if not (entry.names or entry.has_offset)]
        values, stderr = self._evaluate_fits(measures.compute_constant_params, self._data)
        return {name: values[name] for name in names}, {name: stderr[name] for name in names}

    def _get_dtype(self) -> np.dtype:
        return self._outputs.report.coef.dtype

    def _get_columns(self) -> dict[str, Columns]:
        return dict(zip(self._settings.model.names, self._description.columns, strict=True))

    def _order[T](self, values: Mapping[str, T]) -> dict[str, T]:
        """JAX sorts the keys of a dict, and this restores the order of the parameters."""
        return {name: values[name] for name in self._settings.model.names}

    def _evaluate_fits(
        self, function: Callable[..., Tree], data: RegressionData, *others: Array, **options: int
    ) -> Tree:
        args = (data, self._outputs.estimate, *others)
        return measures.evaluate_batch(
            *args, settings=self._settings, function=function, dtype=self._get_dtype(), **options
        )

    def _evaluate_rows(
        self, function: Callable[..., Tree], rows: NewRows, *others: Array, **options: int
    ) -> Tree:
        return rows.restore_layout(self._evaluate_fits(function, rows.data, *others, **options))

    def _read_rows(
        self,
        X: object,
        offsets: _Offsets,
        fixed_params: Mapping[str, object],
        *,
        is_for_distribution: bool = False,
    ) -> NewRows:
        """New rows, or the fitted ones if `X` is None."""
        description = self._description
        family = self._settings.model.bind_family(self._data.fixed_params)
        layout = RowLayout(family, description.family_name, self.status.shape, description.axis)
        if X is None:
            has_arguments = offsets is not None or bool(fixed_params)
            return layout.get_fitted_rows(
                self._get_fitted_data(), description.row_count, description.row_index, has_arguments
            )
        offsets = check_names({} if offsets is None else offsets, family, "offsets")
        names = description.response_names
        columns = {n: c._replace(response_names=names) for n, c in self._get_columns().items()}
        return read_new_rows(layout, columns, X, offsets, fixed_params, is_for_distribution)

    def _list_labels(self) -> Iterator[tuple[str, Hashable]]:
        """The parameter and the term of each of one fit's flattened coefficients."""
        for parameter, terms in zip(
            self._settings.model.parameters, self.names.values(), strict=True
        ):
            for index in np.ndindex(parameter.shape):
                label = parameter.name + (str(list(index)) if index else "")
                yield from ((label, term) for term in terms)

    @override
    def _get_output(self) -> Report:
        return self._outputs.report

    @override
    def _get_spec(self) -> FamilySpec:
        return self._settings.model.spec

    @override
    def _get_response_names(self) -> Names | None:
        return self._description.response_names

    @override
    def _get_levels(self) -> dict[str, Tree]:
        return {"term": [f"{parameter}: {term}" for parameter, term in self._list_labels()]}

    @override
    def _get_statistic_df(self) -> Array | None:
        cluster_count = self._outputs.report.cluster_count
        return self._settings.covariance.choose_statistic_df(lambda: None, cluster_count)

    @property
    def _is_lasso(self) -> bool:
        return any(penalty is not None and penalty.has_l1 for penalty in self._penalties)

    @property
    def _has_robust_errors(self) -> bool:
        return self._settings.covariance.is_robust

    @override
    def _get_moment_source(self) -> MomentSource:
        return _CenteredEstimate(self._outputs.estimate)

    @override
    def _list_terms(self) -> list[Term]:
        """A term of a vector parameter has coefficients for each of its entries."""
        terms, start = [], 0
        for parameter, columns in zip(
            self._settings.model.parameters, self._description.columns, strict=True
        ):
            width = 1 + len(columns.names)
            starts = range(start, start := start + width * math.prod(parameter.shape), width)
            terms += [
                Term(
                    f"{parameter.name}: {label}",
                    tuple(first + i for first in starts for i in indices),
                )
                for label, indices, _ in list_column_terms(columns, 1)
            ]
        return terms

    @override
    def _compute_profile_ends(self, critical: Array) -> tuple[Array, Array]:
        coef = self._outputs.report.coef
        args = (self._data, self._penalties, coef, critical)
        return compute_profile_intervals(*args, settings=self._settings, dtype=coef.dtype)

    @override
    def _arrange_coefficients(self, values: Array) -> Values:
        pairs = zip(self._settings.model.parameters, self.names.values(), strict=True)
        shapes = tuple((*parameter.shape, len(terms)) for parameter, terms in pairs)
        return dict(zip(self.names, _split_coefficients(values, shapes=shapes), strict=True))

    @override
    def _arrange_intervals(self, low: Array, high: Array) -> NamedIntervals:
        lows, highs = map(self._arrange_coefficients, (low, high))
        return {name: (lows[name], highs[name]) for name in lows}

    @override
    def _compute_raw_covariance(self) -> Array:
        return self._evaluate_fits(measures.compute_covariance, self._data)

    @override
    def _get_batch_labels(self) -> AxisLabels:
        return AxisLabels((self._description.response_names,))

    @override
    def _index_labels(self, index: object) -> Self:
        if self._description.response_names is None:
            return self
        labels = index_labels(self._get_batch_labels(), self.status.shape, index)
        names = labels.get_batch_names(-1) if labels else None
        return dataclasses.replace(
            self, _description=self._description._replace(response_names=names)
        )

    @override
    def _format_placeholder(self) -> str:
        return f"DistributionalRegression({self._description.family_name})"

    @override
    def _describe_model(self, is_plural: bool) -> str:
        title = f"{self._description.family_name} regression{'s' * is_plural}"
        if self.classes is not None:
            title += f" for {format_label(self.classes[-1])}"
        return f"{title} by {self._describe_method()}"

    @override
    def _format_footer(self) -> list[str]:
        links = ", ".join(f"{link} for {name}" for name, link in self.links.items())
        entries = (iterate_entries(part, 0) for part in self._compute_constant_params())
        return [
            f"links: {links}",
            *(
                f"{label} {value:.6g}" + f" ± {stderr:.3g}" * bool(np.isfinite(stderr))
                for (label, value), (_, stderr) in zip(*entries, strict=True)
            ),
            *self._settings.covariance.describe(self._outputs.report.cluster_count),
            self._describe_criteria(),
        ]


_subtract = jit_unless_small(jnp.subtract)


@jit_unless_small
def _split_coefficients(values: Array, *, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    parts = jnp.split(values, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int), -1)
    return [a.reshape(a.shape[:-1] + shape) for a, shape in zip(parts, shapes, strict=True)]


@jit_unless_small
def _standardize_residuals(y: Array, weights: Array, mean: Array, variance: Array) -> Array:
    """A row at a limit has neither a residual nor a variance."""
    weights = jnp.expand_dims(weights, range(weights.ndim, y.ndim))
    return (y - mean) * jnp.sqrt(weights / jnp.where((y == mean) & (variance == 0), 1.0, variance))


@functools.partial(jax.jit, static_argnums=1)
def _draw_uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """In the open unit interval."""
    return jax.random.uniform(key, shape, minval=np.finfo(np.float32).tiny)
