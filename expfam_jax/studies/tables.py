"""The rows of a study's frames and printed tables."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ..backend.batching import Shape
from ..backend.trees import Tree
from ..estimation.formatting import format_table, iterate_entries
from .estimators import Parameter

MAX_PRINTED_ROWS = 60
# A parameter with more entries, such as a large matrix, gets no columns.
_MAX_SCENARIO_ENTRIES = 64
# If more entries than this vary, a printed table shows only each scenario's index.
_MAX_PRINTED_SCENARIO_COLUMNS = 3
_TITLES = {
    "mse": "MSE",
    "interval_width": "width",
    "cramer_rao_ratio": "variance/CRB",
    "rejection_rate": "rejection rate",
}
# A scenario's parameter with one of these names has the column "scenario_" + name.
_RESERVED_COLUMNS = {
    *("estimator", "parameter", "n", "scenario", "truth", "failures", "count", "mean", "bias"),
    *("variance", "coverage", "median_bias", *_TITLES),
}

type Row = dict[str, object]


def _convert_column(values: np.ndarray) -> np.ndarray:
    """Widen a float32 by its decimal digits, so that a row can be selected by `== 0.1`."""
    return values.astype(str).astype(float) if values.dtype == np.float32 else values


class Grid(NamedTuple):
    """The sample sizes and scenarios of a study."""

    n: int | tuple[int, ...]
    batch_shape: Shape
    scenarios: Mapping[str, Tree]

    @property
    def shape(self) -> Shape:
        return np.shape(self.n) + self.batch_shape

    def list_columns(self) -> dict[str, np.ndarray]:
        """List each scalar entry of the scenarios' parameters, as an array of `batch_shape`."""
        ndim = len(self.batch_shape)
        small = {
            f"scenario_{name}" if name in _RESERVED_COLUMNS else name: value
            for name, value in self.scenarios.items()
            if sum(math.prod(a.shape[ndim:]) for a in jax.tree.leaves(value))
            <= _MAX_SCENARIO_ENTRIES
        }
        return {name: _convert_column(a) for name, a in iterate_entries(small, ndim, None)}

    def list_varying_columns(self) -> list[str]:
        return [name for name, values in self.list_columns().items() if len(np.unique(values)) > 1]

    def iterate_rows(
        self, parameter: Parameter, columns: Mapping[str, Tree], limit: int | None = None
    ) -> Iterator[tuple[Shape, Row]]:
        """Yield the index and the row of each entry of `parameter`, n and scenario.

        Each of `columns` is shaped like the parameter, after the axes of the grid.
        """
        size_ndim, scenario_columns = np.ndim(self.n), self.list_columns()
        entries = (parameter.iterate_entries(v, len(self.shape), limit) for v in columns.values())
        for cells in zip(*entries, strict=True):
            for index in np.ndindex(self.shape):
                row: Row = {
                    "parameter": cells[0][0],
                    "n": np.asarray(self.n)[index[:size_ndim]].item(),
                }
                if scenario := index[size_ndim:]:
                    row["scenario"] = scenario if len(scenario) > 1 else scenario[0]
                row |= {name: values[scenario].item() for name, values in scenario_columns.items()}
                pairs = zip(columns, cells, strict=True)
                yield index, row | {name: float(cell[index]) for name, (_, cell) in pairs}

    def format_rows(
        self, rows: Iterable[Row], keys: Mapping[str, str], measures: Iterable[str], count: str
    ) -> list[str]:
        """Format the columns `keys` under their titles, the grid, the measures, and `count`.

        A measure is shown with its standard error, and omitted if it is NaN in every row.
        """
        shown = list(itertools.islice(rows, MAX_PRINTED_ROWS + 1))
        if not shown:
            return []
        varying = self.list_varying_columns()
        if not 0 < len(varying) <= _MAX_PRINTED_SCENARIO_COLUMNS:
            varying = ["scenario"] * bool(self.batch_shape)
        names = [*keys, "n", *varying, *["truth"] * ("truth" in shown[0])]
        measures = [m for m in measures if any(row.get(m) == row.get(m, np.nan) for row in shown)]

        def format_key(value: object) -> str:
            return f"{value:.6g}" if isinstance(value, float) else str(value)

        def format_measure(row: Row, name: str) -> str:
            is_missing = row.get(name) != row.get(name, np.nan)
            return "" if is_missing else f"{row[name]:.4g} ± {row[f'{name}_stderr']:.1g}"

        body = [
            [
                *(format_key(row[name]) for name in names),
                *(format_measure(row, name) for name in measures),
                f"{row[count]:,}",
            ]
            for row in shown[:MAX_PRINTED_ROWS]
        ]
        header = [*(keys.get(n, n) for n in names), *(_TITLES.get(m, m) for m in measures), count]
        footer = ["... and more rows, which to_frame() has"] * (len(shown) > MAX_PRINTED_ROWS)
        return [*format_table(header, body, 0), *footer]
