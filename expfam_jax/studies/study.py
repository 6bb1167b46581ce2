"""The result of a Monte Carlo study."""

from collections import OrderedDict
from collections.abc import Iterator

import jax
from jax import Array

from ..backend.batching import Shape
from ..backend.trees import Tree, pytree, static_field
from ..estimation.formatting import DataFrame, is_printable
from ..inputs.conversion import import_optional
from .comparison import Comparison, PairedRows, compare_estimators
from .estimators import Estimator, Parameter
from .layout import Layout
from .measures import ByEstimator, Measures
from .outputs import qualify_name
from .scores import Replicates
from .tables import MAX_PRINTED_ROWS, Grid, Row

_PRINTED_MEASURES = ("bias", "variance", "mse", "coverage", "interval_width", "cramer_rao_ratio")


@pytree
class Study:
    """The performance of estimators on simulated data. This is the result of `monte_carlo`.

    Each measure but `rejection_rate` is a dict by estimator, of dicts by parameter. Its arrays have
    an axis for `n` if that was a list, then the axes of the scenarios, then the parameter's own.

    Attributes:
        measures: the measures, as a named tuple.
        stderr: their Monte Carlo standard errors, as in `study.stderr.bias["mle"]["rate"]`.
        failures: by estimator, how many replicates gave no estimate or no p-value. The measures
            omit those.
        truth: by parameter, the value that is estimated; NaN if it has no target. A target that
            applies to one estimator has a key such as `"estimator/parameter"`.
        n: the number of observations in a data set, or a tuple of such numbers.
        replications: the number of data sets that were drawn for each n and scenario.
        level: the nominal level of the intervals. A test's significance level is 1 − `level`.
        batch_shape: the shape of the batch of scenarios.
    """

    measures: Measures
    stderr: Measures
    failures: dict[str, Array]
    truth: dict[str, Array]
    _scenarios: OrderedDict[str, Tree]
    _paired_rows: PairedRows | None
    _replicates: Replicates | None
    n: int | tuple[int, ...] = static_field()
    replications: int = static_field()
    level: float = static_field()
    batch_shape: Shape = static_field()
    _layout: Layout = static_field()

    @property
    def names(self) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """Each estimator's name, paired with the names of its parameters, in order."""
        return tuple((e.name, tuple(p.name for p in e.parameters)) for e in self._layout.estimators)

    @property
    def scenarios(self) -> dict[str, Array]:
        """The parameters of the truth, or the simulator's `scenarios`, with the scenarios' axes."""
        return dict(self._scenarios)

    @property
    def mean(self) -> ByEstimator:
        """The mean of the estimates."""
        return self.measures.mean

    @property
    def bias(self) -> ByEstimator:
        """The mean of the estimates, minus the true value."""
        return self.measures.bias

    @property
    def variance(self) -> ByEstimator:
        """The variance of the estimates."""
        return self.measures.variance

    @property
    def mse(self) -> ByEstimator:
        """The mean squared error of the estimates."""
        return self.measures.mse

    @property
    def coverage(self) -> ByEstimator:
        """The fraction of intervals that contain the true value; NaN if there are no intervals."""
        return self.measures.coverage

    @property
    def cramer_rao_ratio(self) -> ByEstimator:
        """The variance of the estimates over the Cramér-Rao bound; NaN if there is no bound."""
        return self.measures.cramer_rao_ratio

    @property
    def median_bias(self) -> ByEstimator:
        """The median of the estimates, minus the true value."""
        return self.measures.median_bias

    @property
    def interval_width(self) -> ByEstimator:
        """The mean width of the intervals; NaN if there are no intervals."""
        return self.measures.interval_width

    @property
    def rejection_rate(self) -> dict[str, Array]:
        """By test, the fraction of p-values that are at most 1 − `level`: its size or its power.

        A failed replicate is in neither the numerator nor the denominator. A test has the name of
        its estimator, or `"estimator/key"` if it was returned in a dict.
        """
        return self.measures.rejection_rate

    @property
    def replicates(self) -> ByEstimator | None:
        """Under `keep_replicates`, the estimates by estimator and parameter; otherwise None.

        Each array has a first axis of replicates, then those of a measure, and is NaN for a
        failure. A test has the entries `"pvalue"` and `"statistic"`.
        """
        return self._replicates and self._replicates.values

    @property
    def replicate_intervals(self) -> dict[str, dict[str, tuple[Array, Array]]] | None:
        """Under `keep_replicates`, the ends `(low, high)` of the intervals, like `replicates`."""
        return self._replicates and self._replicates.intervals

    def compare_estimators(self, first: str, second: str) -> Comparison:
        """Compute the paired differences between two estimators, or between two tests.

        Args:
            first: the name of an estimator, or a key of `rejection_rate`.
            second: the name of the one whose measures are subtracted.

        Returns:
            A `Comparison`, with the differences in `bias`, `mse`, `coverage`, `interval_width` and
            `rejection_rate`, and their Monte Carlo errors in `stderr`.
        """
        return compare_estimators(self._layout, self._paired_rows, self._get_grid(), first, second)

    def _get_grid(self) -> Grid:
        return Grid(self.n, self.batch_shape, self._scenarios)

    def _iterate_rows(
        self,
        estimator: Estimator,
        parameter: Parameter,
        columns: dict[str, Tree],
        limit: int | None,
    ) -> Iterator[Row]:
        failures = jax.device_get(self.failures[estimator.name])
        for index, row in self._get_grid().iterate_rows(parameter, columns, limit):
            yield {"estimator": estimator.name} | row | {"failures": int(failures[index])}

    def _iterate_estimate_rows(self, limit: int | None = None) -> Iterator[Row]:
        for estimator in self._layout.estimators:
            for parameter in estimator.parameters:
                name = parameter.name
                qualified = qualify_name(estimator.name, name)
                columns = {"truth": self.truth[qualified if qualified in self.truth else name]}
                for measure in Measures._fields[:-1]:
                    columns[measure] = getattr(self.measures, measure)[estimator.name][name]
                    columns[f"{measure}_stderr"] = getattr(self.stderr, measure)[estimator.name][
                        name
                    ]
                yield from self._iterate_rows(estimator, parameter, columns, limit)

    def _iterate_test_rows(self, limit: int | None = None) -> Iterator[Row]:
        for estimator in self._layout.estimators:
            for test in estimator.tests:
                columns = {
                    "rejection_rate": self.rejection_rate[test.name],
                    "rejection_rate_stderr": self.stderr.rejection_rate[test.name],
                }
                yield from self._iterate_rows(estimator, test, columns, limit)

    def to_frame(self) -> DataFrame:
        """Tabulate the measures and their standard errors.

        Returns:
            A pandas frame, with a row for each estimator, parameter entry or test, n and scenario.
            The scenario's parameters have a column for each entry. In a test's row, `parameter`
            holds its name.
        """
        rows = [*self._iterate_estimate_rows(), *self._iterate_test_rows()]
        return import_optional("pandas", "frames").DataFrame(rows)

    def __repr__(self) -> str:
        if not is_printable(self, self.failures[self.names[0][0]]):
            return "Study(...)"
        grid, keys = self._get_grid(), {"estimator": "estimator", "parameter": "parameter"}
        rows = self._iterate_estimate_rows(MAX_PRINTED_ROWS)
        estimates = grid.format_rows(rows, keys, _PRINTED_MEASURES, "failures")
        rows = self._iterate_test_rows(MAX_PRINTED_ROWS)
        tests = grid.format_rows(rows, {"parameter": "test"}, ["rejection_rate"], "failures")
        title = [
            f"{self.replications:,} replications",
            *[f"{100 * self.level:g}% intervals"] * bool(estimates),
            *[f"tests at {100 * (1 - self.level):g}%"] * bool(tests),
            "± is the Monte Carlo standard error",
        ]
        return "\n".join(["; ".join(title), *estimates, *tests])
