"""The result of a regression."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from types import ModuleType
from typing import Annotated, NamedTuple, Self, override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import Shape, broadcast_map
from ...backend.branches import checkpoint_if_any
from ...backend.event_ndims import EventNdim, get_event_ndims
from ...backend.host import jit_unless_small
from ...backend.readback import is_readable, read_reduction
from ...backend.trees import Tree, pytree, static_field
from ...core.bound_family import BoundFamily
from ...core.spec import FamilySpec
from ...data.groups import GroupLabels
from ...derived.cancellation import can_cancel, compute_accurate_log_prob, mark_cancelled_log_prob
from ...distributions.distribution import Distribution
from ...distributions.family import wrap_family
from ...domains.symmetries import Values
from ...estimation.formatting import format_label
from ...estimation.interval_methods import PROFILE, WALD
from ...estimation.uncertainty import check_level
from ...inputs.conversion import DataLike, RowsLike
from ...inputs.labels import AxisLabels, Names, index_labels
from . import measures
from .base import BaseRegression, check_kind, compute_critical_value
from .columns import Columns
from .data import PRECISION_WEIGHTS, TRIALS, PredictorData, RegressionData
from .design import uncenter_coef
from .estimates import Estimate, FitOutputs, Report, Settings
from .intervals import compute_profile_intervals
from .links import IDENTITY
from .new_rows import NewRows, RowLayout
from .penalty import Penalty
from .responses import GlmResponse
from .wald import Moments, MomentSource, Term, list_column_terms


class Description(NamedTuple):
    """What a result keeps of its call's labels and layout."""

    family_name: str
    columns: Columns
    class_labels: GroupLabels | None
    row_count: int
    axis: int
    has_prior: bool

    def list_names(self, has_intercept: bool) -> tuple[Hashable, ...]:
        return ("intercept",) * has_intercept + self.columns.names

    def get_levels(self, response: GlmResponse, has_intercept: bool) -> dict[str, Tree]:
        """The labels along each event axis of the coefficients."""
        terms = {"term": self.list_names(has_intercept)}
        if not response.class_shape:
            return terms
        labels = self.class_labels
        return {"class": range(*response.class_shape) if labels is None else labels.values} | terms

    def get_batch_labels(self) -> AxisLabels:
        return AxisLabels((self.columns.response_names,))

    def index_responses(self, batch_shape: Shape, index: object) -> Description:
        """The description of the fits at `index`."""
        if self.columns.response_names is None:
            return self
        labels = index_labels(self.get_batch_labels(), batch_shape, index)
        names = labels.get_batch_names(-1) if labels else None
        return self._replace(columns=self.columns._replace(response_names=names))


@pytree
class _CenteredEstimate:
    """A batch's float64 estimates, which a program receives without their wrappers."""

    center: Tree
    estimate: Tree
    has_intercept: bool = static_field()

    def compute_moments(self) -> Moments:
        def uncenter_estimate(center: Array, estimate: Estimate) -> Moments:
            coef = uncenter_coef(estimate.coef, center, self.has_intercept)
            return Moments(
                coef.ravel(), estimate.compute_raw_covariance(center, self.has_intercept)
            )

        args = (self.center, self.estimate)
        return broadcast_map(uncenter_estimate, args, [1, *get_event_ndims(self.estimate)])


def _get_data_ndims(result: Regression, _: object) -> list[int]:
    return get_event_ndims(result._data, result._settings.response.spec)


@pytree
class Regression(BaseRegression[Array, tuple[Array, Array]]):
    """A batch of fitted regressions. Each result starts with the batch's axes, except that those
    with one entry for each row are laid out like y. `coef` has shape (..., p), or (..., k, p) for
    k classes.

    >>> import expfam_jax as ef
    >>> print(ef.glm(ef.Poisson, [0, 1, 2, 3], [2, 3, 7, 13]))
    Poisson regression with the log link, by maximum likelihood on 4 observations: CONVERGED
               estimate  std. error      z  p-value  Wald 2.5%    97.5%
    intercept  0.579496    0.515798  1.123    0.261   -0.43145  1.59044
    x0         0.662673    0.212252  3.122   0.0018   0.246666  1.07868
    deviance 0.101507 on 2 degrees of freedom, null deviance 11.6666
    log-likelihood -6.96514, AIC 17.9303, BIC 16.7029
    """

    _data: Annotated[RegressionData, EventNdim(_get_data_ndims)]
    _outputs: FitOutputs
    _settings: Settings = static_field()
    _description: Description = static_field()
    _: dataclasses.KW_ONLY
    _penalty: Penalty | None = None
    _interval_method: str = static_field(default=WALD)

    _INTERVAL_METHODS = (WALD, PROFILE)

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The names of the coefficients: a frame's column names, or else x0, x1 and so on."""
        return self._description.list_names(self._settings.layout.has_intercept)

    @property
    def classes(self) -> np.ndarray | None:
        """The label of each class, if y held labels. Of two, the second is a success."""
        labels = self._description.class_labels
        return None if labels is None else labels.values

    @property
    def link(self) -> str:
        """The name of the link."""
        link = self._settings.response.link
        return "canonical" if link is None else link.name

    @property
    def has_prior(self) -> bool:
        """Whether the estimates are posterior modes, and not maximum-likelihood estimates."""
        return self._description.has_prior

    @property
    def is_bias_reduced(self) -> bool:
        """Whether the estimates solve Firth's adjusted score equations."""
        return not self._settings.estimator.is_mode

    @property
    def degrees_of_freedom(self) -> Array:
        """The number of estimated parameters, a dispersion included. A prior makes that fewer."""
        response = self._settings.response
        other_count = response.has_free_dispersion + len(response.shape_names)
        return _add(self._outputs.report.degrees_of_freedom, float(other_count))

    @property
    def df_residual(self) -> Array:
        """The residual degrees of freedom: `count`, less the number of coefficients."""
        return _subtract(self.count, self._outputs.report.degrees_of_freedom)

    @property
    def dispersion(self) -> Array:
        """Pearson's estimate, or under a prior the joint mode; 1 if there is none to estimate."""
        return self._evaluate_fits(measures.get_dispersion)

    @property
    def params(self) -> Values:
        """The family's parameter that was estimated with the coefficients, if any, by name."""
        stderr = self.params_stderr.values()
        return self._evaluate_fits(measures.compute_params, self.status, *stderr)

    @property
    def params_stderr(self) -> Values:
        """The standard error of a shape parameter, such as a NegativeBinomial's concentration."""
        return self._outputs.report.shape_stderr

    @property
    def deviance(self) -> Array:
        """Twice the log-likelihood ratio of a perfect fit to this one, at a dispersion of 1."""
        return self._evaluate_fits(measures.compute_deviance)

    @property
    def null_deviance(self) -> Array:
        """The deviance of the model with only the intercept and the offset."""
        return self._evaluate_fits(measures.compute_null_deviance)

    @property
    def log_likelihood(self) -> Array:
        """The log-likelihood without any prior; for `NO_MLE`, its supremum. If there is no prior,
        a free dispersion is taken as `deviance / count`, as in R.
        """
        evaluate = functools.partial(
            self._evaluate_fits,
            measures.compute_log_likelihood,
            self.count,
            has_prior=self.has_prior,
        )
        if not can_cancel(self._settings.response.spec):
            return evaluate()
        marked = evaluate(log_function=mark_cancelled_log_prob)
        recompute = functools.partial(evaluate, log_function=compute_accurate_log_prob)
        if is_readable(marked):
            return recompute() if read_reduction(_has_infinity, marked) else marked
        return checkpoint_if_any(marked == jnp.inf, recompute, marked)

    def residuals(self, kind: str = "deviance") -> Array:
        """Compute the residuals of the fitted rows.

        Args:
            kind: "deviance", "pearson", "response" or "working".

        Returns:
            An array that is laid out like y, with NaN in the excluded rows.
        """
        check_kind(kind, "deviance", "pearson", "response", "working")
        rows = self._read_rows(None, None, {})
        return self._evaluate_rows(measures.compute_residuals, rows, kind=kind)

    def leverage(self) -> Array:
        """Compute the diagonal of the hat matrix, from the expected information.

        The values sum to the number of coefficients, or under a prior to their effective number.

        >>> import expfam_jax as ef
        >>> g = ef.glm(ef.Normal, [-1.0, 0.0, 1.0], [1.0, 3.0, 2.0])
        >>> [round(value, 4) for value in g.leverage().tolist()]
        [0.8333, 0.3333, 0.8333]

        Returns:
            An array with one value for each row, laid out like y, with NaN in the excluded rows.
            A row with a frequency weight has the total of its repeats, and a separated row has 0.
        """
        return self._evaluate_rows(measures.compute_leverage, self._read_rows(None, None, {}))

    def predict(
        self,
        X: RowsLike | None = None,
        offset: DataLike | str | None = None,
        kind: str = "mean",
        **fixed_params: DataLike | str,
    ) -> Array:
        """Predict the mean or the linear predictor of each row.

        Args:
            X: new rows, with the columns of the fit. By default, the fitted rows.
            offset: the offset of the new rows, required if the fit had one. By default it is read
                from the column that the fit named. `offset=0` gives rates.
            kind: "mean", or "link" for the linear predictor.
            fixed_params: new values of the family's fixed parameters, if those differed by row.

        Returns:
            An array that is laid out like y. The mean for trials is the probability of a success.
            For classes, a last axis holds the probability of each.
        """
        check_kind(kind, "mean", "link")
        rows = self._read_rows(X, offset, fixed_params, is_for_mean=True)
        return self._evaluate_rows(measures.predict_rows, rows, kind=kind)

    def predict_interval(
        self,
        X: RowsLike | None = None,
        level: float = 0.95,
        offset: DataLike | str | None = None,
        kind: str = "mean",
        **fixed_params: DataLike | str,
    ) -> tuple[Array, Array]:
        """Compute a Wald interval around each prediction.

        Args:
            X: new rows, as in `predict`.
            level: the coverage probability, between 0 and 1.
            offset: as in `predict`.
            kind: "mean", "link", or for a linear model "observation", which covers a new y.
            fixed_params: as in `predict`.

        Returns:
            `(low, high)`, each shaped like the result of `predict`.
        """
        response = self._settings.response
        check_kind(kind, "mean", *["link"] * (not response.class_shape), "observation")
        is_linear = response.link is response.structure.canonical_link is IDENTITY
        if kind == "observation" and (not is_linear or response.spec.is_transformed):
            raise ValueError(
                "Only a Normal response with the identity link has exact intervals for a new "
                "observation. For others, take quantiles with distribution(X).icdf(q)."
            )
        rows = self._read_rows(X, offset, fixed_params, is_for_mean=kind != "observation")
        check_level(level)
        critical = compute_critical_value(level, self._get_statistic_df(), dtype=self.coef.dtype)
        if response.class_shape:
            return self._evaluate_rows(measures.predict_class_intervals, rows, critical)
        return self._evaluate_rows(measures.predict_intervals, rows, critical, kind=kind)

    def distribution(
        self,
        X: RowsLike | None = None,
        offset: DataLike | str | None = None,
        **fixed_params: DataLike | str,
    ) -> Distribution:
        """Build the fitted distribution of y in each row, ignoring the coefficients' uncertainty.

        Args:
            X: new rows, as in `predict`.
            offset: as in `predict`.
            fixed_params: as in `predict`.

        Returns:
            A distribution whose batch axes are laid out like y.
        """
        response, rows = self._settings.response, self._read_rows(X, offset, fixed_params)
        row_params, values = self._evaluate_rows(measures.predict_params, rows)
        dist = Distribution(
            wrap_family(BoundFamily(response.spec, response.size, row_params)), values
        )
        return rows.attach_labels(dist, self._get_response_names())

    def _evaluate_fits(
        self,
        function: Callable[..., Tree],
        *others: Array,
        data: RegressionData | None = None,
        **options: object,
    ) -> Tree:
        center, estimate, _ = self._outputs
        args = (self._data if data is None else data, center, estimate, *others)
        return measures.evaluate_batch(
            *args, settings=self._settings, function=function, dtype=self.coef.dtype, **options
        )

    def _evaluate_rows(
        self, function: Callable[..., Tree], rows: NewRows, *others: Array, **options: str
    ) -> Tree:
        """The result has no padding, and has its rows along the same axis as y."""
        return rows.restore_layout(
            self._evaluate_fits(function, *others, data=rows.data, **options)
        )

    def _read_rows(
        self, X: object, offset: object, params: Mapping[str, object], *, is_for_mean: bool = False
    ) -> NewRows:
        """New rows, or the fitted ones if `X` is None."""
        response, description = self._settings.response, self._description
        family = BoundFamily(response.spec, response.size, self._data.fixed_params)
        layout = RowLayout(family, description.family_name, self.status.shape, description.axis)
        if X is None:
            row_index, has_arguments = description.columns.row_index, offset is not None or params
            return layout.get_fitted_rows(
                self._get_fitted_data(), description.row_count, row_index, bool(has_arguments)
            )
        dispersion_name = response.structure.dispersion_name

        def is_needed(name: str) -> bool:
            # A mean depends on no fixed parameter under a link, and never on these.
            is_unused = response.link or name in (TRIALS, PRECISION_WEIGHTS, dispersion_name)
            if is_for_mean and is_unused:
                return False
            return name != PRECISION_WEIGHTS or bool(dispersion_name)

        x, offset, given, row_index = description.columns.read_rows(X, offset, params)
        return layout.arrange_rows([PredictorData._make([x, offset])], given, row_index, is_needed)

    @override
    def _get_statistic_df(self) -> Array | None:
        cluster_count = self._outputs.report.cluster_count
        return self._settings.covariance.choose_statistic_df(self._get_dispersion_df, cluster_count)

    def _get_dispersion_df(self) -> Array | None:
        """The degrees of freedom of an estimated dispersion."""
        response, report = self._settings.response, self._outputs.report
        if not response.estimates_dispersion:
            return None
        if not response.class_shape:
            return self.df_residual
        return response.outcome_count * self.count - report.degrees_of_freedom

    @property
    def _is_lasso(self) -> bool:
        return self._penalty is not None and self._penalty.has_l1

    @property
    def _is_quasi_likelihood(self) -> bool:
        response = self._settings.response
        return response.uses_pearson and not response.has_free_dispersion

    @property
    def _has_robust_errors(self) -> bool:
        return self._settings.covariance.is_robust

    @override
    def _get_moment_source(self) -> MomentSource:
        center, estimate, _ = self._outputs
        return _CenteredEstimate(center, estimate, self._settings.layout.has_intercept)

    @override
    def _list_terms(self) -> list[Term]:
        """Each class is compared with the first, since a prior leaves no class at 0."""
        shape, width = self._settings.response.class_shape, len(self.names)
        terms = list_column_terms(
            self._description.columns, int(self._settings.layout.has_intercept)
        )
        if not shape:
            return terms
        return [
            Term(
                label,
                tuple(k * width + column for k in range(1, shape[0]) for column in columns),
                baselines=columns * (shape[0] - 1),
            )
            for label, columns, _ in terms
        ]

    @override
    def _compute_profile_ends(self, critical: Array) -> tuple[Array, Array]:
        settings, (_, estimate, report) = self._settings, self._outputs
        args = (self._data, self._penalty, estimate, report, critical)
        return compute_profile_intervals(*args, settings=settings, dtype=self.coef.dtype)

    @override
    def _get_levels(self) -> dict[str, Tree]:
        settings = self._settings
        return self._description.get_levels(settings.response, settings.layout.has_intercept)

    @override
    def _find_printed_indices(self) -> np.ndarray:
        """A reference class has zeros, which are not printed."""
        if not self._settings.response.class_shape:
            return super()._find_printed_indices()
        is_zero = (np.asarray(self.coef) == 0) & (np.asarray(self.stderr) == 0)
        return np.flatnonzero(~is_zero.reshape(-1, len(self._label_coefficients())).any(0))

    @override
    def _arrange_coefficients(self, values: Array) -> Array:
        return values

    @override
    def _arrange_intervals(self, low: Array, high: Array) -> tuple[Array, Array]:
        return low, high

    @override
    def _compute_raw_covariance(self) -> Array:
        return self._evaluate_fits(measures.compute_covariance)

    @override
    def _get_spec(self) -> FamilySpec:
        return self._settings.response.spec

    @override
    def _get_response_names(self) -> Names | None:
        return self._description.columns.response_names

    @override
    def _get_output(self) -> Report:
        return self._outputs.report

    @override
    def _get_batch_labels(self) -> AxisLabels:
        return self._description.get_batch_labels()

    @override
    def _index_labels(self, index: object) -> Self:
        description = self._description.index_responses(self.status.shape, index)
        return dataclasses.replace(self, _description=description)

    @override
    def _format_placeholder(self) -> str:
        return f"Regression({self._description.family_name})"

    @override
    def _describe_model(self, is_plural: bool) -> str:
        title = f"{self._description.family_name} regression{'s' * is_plural}"
        if self.classes is not None and not self._settings.response.class_shape:
            title += f" for {format_label(self.classes[-1])}"
        return f"{title} with the {self.link} link, by {self._describe_method()}"

    @override
    def _format_footer(self) -> list[str]:
        return [
            *(self._describe_parameter(name, value) for name, value in self.params.items()),
            *[f"dispersion {self.dispersion:.6g}, by Pearson's method"] * self._is_quasi_likelihood,
            *self._settings.covariance.describe(self._outputs.report.cluster_count),
            f"deviance {self.deviance:.6g} on {self.df_residual:,.7g} degrees of freedom, "
            f"null deviance {self.null_deviance:.6g}",
            self._describe_criteria(),
        ]

    def _describe_parameter(self, name: str, value: Array) -> str:
        if self.params_stderr:
            return f"{name} {value:.6g} ± {self.params_stderr[name]:.3g}"
        suffix = "" if name == "dispersion" else f", dispersion {self.dispersion:.6g}"
        return f"{name} {value:.6g}{suffix}"


def _has_infinity(module: ModuleType, values: Array) -> Array:
    return module.any(values == module.inf)


_add = jit_unless_small(jnp.add)
_subtract = jit_unless_small(jnp.subtract)
