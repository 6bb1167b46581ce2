"""What the results of all regressions share: coefficients, their Wald inference and their table."""

import abc
import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol, override

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from ...backend.host import jit_unless_small
from ...backend.trees import Tree
from ...core.spec import FamilySpec
from ...estimation.formatting import FrameContents, format_spread_table, format_table
from ...estimation.interval_methods import WALD, describe_interval_method
from ...estimation.model_result import ModelOutput, ModelResult
from ...estimation.significance import TermTests, Test
from ...families.student import StudentT
from ...inputs.conversion import DataLike
from ...inputs.labels import Names
from ...numerics import student
from ...numerics.tail_probabilities import compute_normal_tails
from ...solver.status import Status, is_usable_status
from .data import RegressionData
from .multiple_testing import compute_adjusted_pvalues
from .profile import check_profile_size
from .wald import Estimates, Moments, MomentSource, Term, run_contrast_test, run_term_tests

MAX_PRINTED_ROWS = 60
# A larger test statistic would overflow in a tail probability.
_MAX_STATISTIC = 1e300


class RegressionOutput(ModelOutput, Protocol):
    """The coefficients are one array, which has an axis for each of the result's `_get_levels`."""

    @property
    def coef(self) -> Array: ...
    @property
    def stderr(self) -> Array: ...


class BaseRegression[Coefficients, Intervals](ModelResult[Intervals]):
    """A batch of fitted regressions. `Coefficients` is the type of `coef`.

    The shared methods work on the arrays of `_get_output`, and arrange only their results.
    """

    _data: RegressionData

    @abc.abstractmethod
    def _get_output(self) -> RegressionOutput: ...

    @abc.abstractmethod
    def _arrange_coefficients(self, values: Array) -> Coefficients:
        """Convert an array that is shaped like the output's coefficients to the form of `coef`."""

    @abc.abstractmethod
    def _arrange_intervals(self, low: Array, high: Array) -> Intervals:
        """Convert two such arrays to the result of `confint`."""

    @abc.abstractmethod
    def _compute_raw_covariance(self) -> Array:
        """`covariance`, with finite entries for the coefficients that have no standard error."""

    @abc.abstractmethod
    def _get_levels(self) -> dict[str, Tree]:
        """The labels along each event axis of the output's coefficients."""

    @abc.abstractmethod
    def _get_spec(self) -> FamilySpec:
        """The specification of the response's family."""

    @abc.abstractmethod
    def _get_response_names(self) -> Names | None:
        """The labels along the batch of responses, if y was a frame."""

    @abc.abstractmethod
    def _format_footer(self) -> list[str]:
        """The printed lines of a single fit, after its table."""

    def _get_fitted_data(self) -> RegressionData:
        """The training rows, which a loaded regression does not have."""
        return self._data

    def _get_statistic_df(self) -> Array | None:
        """The degrees of freedom of `statistic`, or None for a z statistic."""
        return None

    def _get_moment_source(self) -> MomentSource:
        """What the Wald tests read. An override keeps float64 digits in a float32 result."""
        coef = self._get_output().coef
        return Moments(coef.reshape(*self.status.shape, -1), self._compute_raw_covariance())

    def _list_terms(self) -> list[Term]:
        """The hypotheses of `test_terms`."""
        return [Term(label, (index,)) for index, label in enumerate(self._label_coefficients())]

    def _compute_profile_ends(self, critical: Array) -> tuple[Array, Array]:
        """Ends that are shaped like the output's coefficients, from `find_profile_ends`."""
        raise NotImplementedError

    @property
    def _is_lasso(self) -> bool:
        """Whether an L1 penalty selected the columns, which invalidates tests."""
        return False

    @property
    def _is_quasi_likelihood(self) -> bool:
        """Whether the errors use a dispersion that the family's likelihood does not have."""
        return False

    @property
    def _has_robust_errors(self) -> bool:
        return False

    @property
    def coef(self) -> Coefficients:
        """The coefficients, the intercept first."""
        return self._arrange_coefficients(self._get_output().coef)

    @property
    def stderr(self) -> Coefficients:
        """The standard errors of `coef`; NaN where that is infinite, aliased or a lasso's zero."""
        return self._arrange_coefficients(self._get_output().stderr)

    @property
    def covariance(self) -> Array:
        """The covariance of the m flattened coefficients, of shape (..., m, m)."""
        return _mask_covariance(self._compute_raw_covariance(), self._get_output().stderr)

    @property
    def statistic(self) -> Coefficients:
        """`coef / stderr`: a t statistic if a dispersion was estimated, and otherwise a z."""
        return self._arrange_coefficients(self._compute_statistics())

    @property
    def pvalues(self) -> Coefficients:
        """The two-sided p-value for each coefficient being zero."""
        return self._arrange_coefficients(self._compute_pvalues())

    def test_contrast(
        self, matrix: DataLike | str | Mapping | Sequence, value: DataLike = 0.0
    ) -> Test:
        """Test the linear hypothesis `matrix @ coef == value`, by Wald's statistic.

        The test uses `covariance`. It is an F test where `statistic` is a t, and otherwise a χ².

        >>> import expfam_jax as ef
        >>> X = [[0, 0], [0, 0], [1, 0], [1, 0], [0, 1], [0, 1]]
        >>> g = ef.glm(ef.Poisson, X, [2, 4, 10, 14, 5, 7])
        >>> g.test_contrast({"x0": 1, "x1": -1})
        Wald χ² test: statistic 3.844, df 1, p-value 0.04994

        Args:
            matrix: an array of shape (q, m) or (m,), for the m flattened coefficients. A row may
                instead be a dict from printed names to weights, or one name, and a data frame
                may have names as its columns. Rows that depend on earlier ones are ignored.
            value: the hypothesised values: one number, or an array of shape (..., q).

        Returns:
            A `Test` with the batch's shape, whose `estimate` and `stderr` have the shape (..., q).
            It is NaN if the hypothesis involves an infinite or an aliased coefficient.
        """
        estimates, labels = self._read_estimates("test_contrast"), self._label_coefficients()
        return run_contrast_test(estimates, labels, self.status.shape, matrix, value)

    def test_terms(self) -> TermTests:
        """Test each term but the intercept for being 0, given all the others.

        A term is a column, or all the columns of a formula's term, for every class. The tests are
        those of `test_contrast`, without any aliased columns.

        >>> import expfam_jax as ef
        >>> tests = ef.glm(ef.Normal, [0, 1, 2, 3, 4], [1.0, 3.0, 2.0, 5.0, 6.0]).test_terms()
        >>> tests["x0"]
        Wald F test: statistic 15.43, df 1, denominator df 3, p-value 0.02937

        Returns:
            A `Test` whose arrays have a last axis for its `terms`. It has `to_frame()`, and
            indexing it with a label gives that term's test.
        """
        return run_term_tests(self._read_estimates("test_terms"), self._list_terms())

    def _check_not_lasso(self, feature: str) -> None:
        if self._is_lasso:
            raise ValueError(
                f"{feature} is not valid for a lasso, which has selected its columns with the "
                "same data. Fit the selected columns to other rows, without the Laplace prior."
            )

    def _read_estimates(self, feature: str) -> Estimates:
        self._check_not_lasso(feature)
        output, df = self._get_output(), self._get_statistic_df()
        return Estimates(self._get_moment_source(), output.coef, output.stderr, df)

    @property
    def adjusted_pvalues(self) -> Coefficients:
        """Each coefficient's `pvalues`, adjusted across the batch by `ef.adjust_pvalues`."""
        axes = tuple(range(self.status.ndim))
        return self._arrange_coefficients(
            compute_adjusted_pvalues(self._compute_pvalues(), axes=axes)
        )

    def _compute_statistics(self) -> Array:
        output = self._get_output()
        return _divide(output.coef, output.stderr)

    def _compute_pvalues(self) -> Array:
        statistic, df = self._compute_statistics(), self._get_statistic_df()
        return _compute_two_sided_tails(statistic, df, event_ndim=statistic.ndim - self.status.ndim)

    def _compute_ends(self, level: float, method: str) -> tuple[Array, Array]:
        output = self._get_output()
        critical = compute_critical_value(level, self._get_statistic_df(), dtype=output.coef.dtype)
        if method == WALD:
            return _compute_interval_ends(output.coef, output.stderr, critical)
        self._check_not_lasso("A profile interval")
        if self._has_robust_errors:
            raise ValueError(
                "A profile interval relies on the likelihood, and so would ignore errors= and "
                'clusters=. Use method="wald", or fit without them.'
            )
        check_profile_size(len(self._label_coefficients()))
        return self._compute_profile_ends(critical)

    def _label_coefficients(self) -> list[str]:
        """The label of each of one fit's flattened coefficients."""
        return [": ".join(map(str, row)) for row in itertools.product(*self._get_levels().values())]

    def _find_printed_indices(self) -> np.ndarray:
        """The indices of the flattened coefficients that a table shows, if it has room."""
        return np.arange(len(self._label_coefficients()))

    def _select_printed(self, *arrays: Array | np.ndarray) -> tuple[list[Tree], int]:
        """For each printed coefficient, its label and its flattened entries of `arrays`, which are
        shaped like the output's coefficients; and the number that do not fit in the table.
        """
        labels, indices = self._label_coefficients(), self._find_printed_indices()
        columns = [np.asarray(array).reshape(-1, len(labels)) for array in arrays]
        entries = [(labels[i], *(a[:, i] for a in columns)) for i in indices[:MAX_PRINTED_ROWS]]
        return entries, len(indices) - MAX_PRINTED_ROWS

    @override
    def _compute_intervals(self, level: float) -> Intervals:
        return self._arrange_intervals(*self._compute_ends(level, WALD))

    @override
    def _compute_likelihood_intervals(self, level: float, method: str) -> Intervals:
        return self._arrange_intervals(*self._compute_ends(level, method))

    @override
    def _get_frame_contents(self) -> FrameContents:
        output, tests = self._get_output(), (self._compute_statistics(), self._compute_pvalues())
        columns = (
            output.coef,
            output.stderr,
            *tests,
            *self._compute_ends(0.95, self._interval_method),
        )
        names = ("coef", "stderr", "statistic", "pvalue", "low", "high")
        contents = FrameContents(self._get_levels(), dict(zip(names, columns, strict=True)))
        responses = self._get_response_names()
        is_labelled = responses is not None and self.status.shape[-1:] == (len(responses),)
        return contents._replace(column_names=responses if is_labelled else None)

    @override
    def _format_batch_estimates(self) -> list[str]:
        output = self._get_output()
        entries, hidden_count = self._select_printed(output.coef, output.stderr)
        status = np.asarray(self.status).ravel()
        is_usable = is_usable_status(status) | (status == Status.NOT_IDENTIFIED)
        return format_spread_table(entries, is_usable, hidden_count)

    @override
    def _format_estimates(self) -> list[str]:
        if np.isnan(np.asarray(self._get_output().coef)).all():
            return []
        statistic = "z" if self._get_statistic_df() is None else "t"
        low = f"{describe_interval_method(self._interval_method)}2.5%"
        digits = {"estimate": 6, "std. error": 6, statistic: 4, "p-value": 3, low: 6, "97.5%": 6}
        # A lasso has selected its columns, so it has no valid tests or intervals.
        headers = [*digits][: 2 if self._is_lasso else None]
        entries, hidden_count = self._select_printed(*self._get_frame_contents().columns.values())
        rows = [
            [label, *(f"{v[0]:.{digits[name]}g}" for name, v in zip(headers, values, strict=False))]
            for label, *values in entries
        ]
        return [*format_table(["", *headers], rows, hidden_count), *self._format_footer()]


def check_kind(kind: str, *kinds: str) -> None:
    if kind not in kinds:
        raise ValueError(f"kind must be one of {', '.join(map(repr, kinds))}, not {kind!r}.")


_divide = jit_unless_small(jnp.divide)


@jit_unless_small
def _mask_covariance(matrix: Array, stderr: Array) -> Array:
    has_stderr = ~jnp.isnan(stderr.reshape(matrix.shape[:-1]))
    return jnp.where(has_stderr[..., None] & has_stderr[..., None, :], matrix, jnp.nan)


@jit_unless_small
def _compute_interval_ends(coef: Array, stderr: Array, critical: Array) -> tuple[Array, Array]:
    width = stderr * jnp.expand_dims(critical, range(critical.ndim, coef.ndim))
    return coef - width, coef + width


@jit_unless_small
def _compute_two_sided_tails(statistic: Array, df: Array | None, *, event_ndim: int) -> Array:
    lower = -jnp.minimum(jnp.abs(statistic), _MAX_STATISTIC)
    if df is None:
        return 2 * compute_normal_tails(lower).cdf
    return 2 * student.compute_tails(df.reshape(df.shape + (1,) * event_ndim), lower).cdf


@jit_unless_small
def compute_critical_value(level: Array, df: Array | None) -> Array:
    if df is None:
        return -ndtri((1 - level) / 2)
    return StudentT(df).inverse_survival((1 - level) / 2)
