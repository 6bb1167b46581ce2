"""The paired differences between two estimators of a study."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.batching import Shape
from ..backend.host import jit_unless_small
from ..backend.trees import Tree, pytree, static_field
from ..estimation.formatting import DataFrame, is_printable
from ..inputs.conversion import import_optional
from .estimators import Parameter
from .layout import MAX_FULLY_PAIRED, Layout, Score, list_slices
from .moments import Estimate
from .tables import MAX_PRINTED_ROWS, Grid, Row

_REJECTION_RATE = "rejection_rate"


class Differences(NamedTuple):
    """The differences in each measure, or their standard errors. The dicts are by parameter."""

    bias: dict[str, Array]
    mse: dict[str, Array]
    coverage: dict[str, Array]
    interval_width: dict[str, Array]
    rejection_rate: Array | None


class PairedRows(NamedTuple):
    """The differences of every pair of a `Layout`, along a last axis."""

    difference: Estimate
    pair_count: Array


@pytree
class Comparison:
    """One estimator's measures minus another's. This is the result of `Study.compare_estimators`.

    Each difference is a mean over the replicates in which both succeeded. The two saw the same
    data, so its standard error is usually far smaller than that of either measure.

    Attributes:
        measures: the differences, as a named tuple.
        stderr: their Monte Carlo standard errors, as in `comparison.stderr.mse["rate"]`.
        count: the number of replicates in which both succeeded.
        first: the name of the estimator or test that is the minuend.
        second: the name of the one that is subtracted.
    """

    measures: Differences
    stderr: Differences
    count: Array
    _scenarios: OrderedDict[str, Tree]
    first: str = static_field()
    second: str = static_field()
    _scores: tuple[Score, ...] = static_field()
    _n: int | tuple[int, ...] = static_field()
    _batch_shape: Shape = static_field()

    @property
    def bias(self) -> dict[str, Array]:
        """The difference in bias, for each parameter that both estimate."""
        return self.measures.bias

    @property
    def mse(self) -> dict[str, Array]:
        """The difference in mean squared error, for each parameter that both estimate."""
        return self.measures.mse

    @property
    def coverage(self) -> dict[str, Array]:
        """The difference in coverage, for each parameter for which both have an interval."""
        return self.measures.coverage

    @property
    def interval_width(self) -> dict[str, Array]:
        """The difference in mean width, for each parameter for which both have an interval."""
        return self.measures.interval_width

    @property
    def rejection_rate(self) -> Array | None:
        """The difference in size or power, if both are tests."""
        return self.measures.rejection_rate

    def _get_grid(self) -> Grid:
        return Grid(self._n, self._batch_shape, self._scenarios)

    def _iterate_rows(self, limit: int | None) -> Iterator[Row]:
        columns: dict[Parameter, dict[str, Tree]] = {}
        for measure, _, parameter in self._scores:
            for suffix, source in (("", self.measures), ("_stderr", self.stderr)):
                value = getattr(source, measure)
                value = value if measure == _REJECTION_RATE else value[parameter.name]
                columns.setdefault(parameter, {})[measure + suffix] = value
        count = jax.device_get(self.count)
        for parameter, values in columns.items():
            for index, row in self._get_grid().iterate_rows(parameter, values, limit):
                yield row | {"count": int(count[index])}

    def to_frame(self) -> DataFrame:
        """Tabulate the differences and their standard errors.

        Returns:
            A pandas frame, with a row for each parameter entry, n and scenario.
        """
        return import_optional("pandas", "frames").DataFrame(self._iterate_rows(None))

    def __repr__(self) -> str:
        if not is_printable(self, self.count):
            return "Comparison(...)"
        title = f"{self.first} minus {self.second}; ± is the Monte Carlo standard error"
        rows, keys = self._iterate_rows(MAX_PRINTED_ROWS), {"parameter": "parameter"}
        return "\n".join(
            [title, *self._get_grid().format_rows(rows, keys, Differences._fields, "count")]
        )


@jit_unless_small
def _select_differences(
    rows: PairedRows, *, selected: tuple[tuple[Score, int, int], ...]
) -> tuple[Differences, Differences, Array]:
    """`selected` gives each score with its first row and its sign."""

    def collect_differences(array: Array, is_signed: bool) -> Differences:
        fields: dict[str, Tree] = {measure: {} for measure in Differences._fields}
        for (measure, _, parameter), start, sign in selected:
            entries = array[..., start : start + parameter.size]
            entries = 0.0 - entries if is_signed and sign < 0 else entries
            fields[measure][parameter.name] = parameter.unflatten_entries(entries)
        rate = next(iter(fields.pop(_REJECTION_RATE).values()), None)
        return Differences(**fields, rejection_rate=rate)

    (values, stderr), count = rows.difference, rows.pair_count[..., selected[0][1]]
    return collect_differences(values, True), collect_differences(stderr, False), jnp.asarray(count)


def compare_estimators(
    layout: Layout, rows: PairedRows | None, grid: Grid, first: str, second: str
) -> Comparison:
    names = [name for e in layout.estimators for name in (e.name, *(t.name for t in e.tests))]
    if first not in names or second not in names or first == second:
        raise ValueError(
            f"first and second must be two different names among {[*dict.fromkeys(names)]}, not "
            f"{first!r} and {second!r}."
        )
    slices = list_slices(pair.minuend for pair in layout.pairs)
    selected = tuple(
        (pair.minuend, rows.start, 1) if pair.first == first else (pair.subtrahend, rows.start, -1)
        for pair, rows in zip(layout.pairs, slices, strict=True)
        if {pair.first, pair.second} == {first, second}
    )
    if not selected:
        raise ValueError(
            f"The study has no paired differences of {first!r} and {second!r}. They need an "
            "estimate of the same name and entries, or must both be tests of one shape. With "
            f"more than {MAX_FULLY_PAIRED} estimators or tests, each is paired only with the first."
        )
    measures, stderr, count = _select_differences(rows, selected=selected)
    scores, scenarios = tuple(score for score, *_ in selected), OrderedDict(grid.scenarios)
    return Comparison(
        measures, stderr, count, scenarios, first, second, scores, grid.n, grid.batch_shape
    )
