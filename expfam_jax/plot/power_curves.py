"""The power curves of a study's tests."""

import numpy as np

from ..studies.study import Study
from ..studies.tables import Row
from . import canvas
from .canvas import Axes
from .reading import choose_parameter
from .studies import Curve, check_study, draw_curve, set_size_ticks

_MAX_CURVE_COUNT = 40


def power(study: Study, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot each test's rejection rate against a scenario's parameter, or against n.

    There is a curve for each test and each value of the other parameters and of n. The error bars
    are ± 1.96 Monte Carlo standard errors, and a dashed line marks the significance level.

    Args:
        study: the result of `ef.monte_carlo`, with an estimator that returns an `ef.Test`.
        parameter: the x axis: a parameter of the scenarios, or "n". The default is the first
            parameter that varies, or else "n".
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    check_study(study)
    if not (rows := [*study._iterate_test_rows()]):
        raise ValueError("The study has no test. Pass an estimator that returns an ef.Test.")
    grid = study._get_grid()
    varying = [*grid.list_varying_columns(), "n"]
    parameter = choose_parameter(parameter, [*dict.fromkeys([*varying, *grid.list_columns()])])
    groups = _group_rows(rows, parameter, varying)
    if len(groups) > _MAX_CURVE_COUNT:
        raise ValueError(
            f"The study has {len(groups):,} curves against {parameter}, and a plot shows at most "
            f"{_MAX_CURVE_COUNT}. Select rows of study.to_frame(), and plot those."
        )
    ax, entries = canvas.get_axes(ax), []
    for index, (label, group) in enumerate(groups.items()):
        x, rates, errors, failures = (
            np.array([row[name] for row in group], float)
            for name in (parameter, "rejection_rate", "rejection_rate_stderr", "failures")
        )
        curve, failure_rate = Curve(rates, errors), failures.max() / study.replications
        entries.append(draw_curve(ax, x, curve, index, label, failure_rate))
    if parameter == "n":
        set_size_ticks(ax, np.atleast_1d(study.n))
    nominal = ax.axhline(1 - study.level, color=canvas.GUIDE_COLOR, lw=1, ls="--")
    entries.append((nominal, f"nominal {100 * (1 - study.level):g}%"))
    ax.set_ylim(0, 1.02)
    x_label = "sample size n" if parameter == "n" else parameter
    return canvas.label_axes(ax, x_label, "rejection rate", entries)


def _group_rows(rows: list[Row], parameter: str, columns: list[str]) -> dict[str, list[Row]]:
    """Split the rows into curves, by test and by those `columns` that the x axis leaves free."""

    def count_distinct(names: list[str]) -> int:
        return len({tuple(row[name] for name in names) for row in rows})

    keys = [parameter]
    for name in columns:
        keys += [name] * (count_distinct([*keys, name]) > count_distinct(keys))
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["parameter"], *(row[name] for name in keys[1:])), []).append(row)
    return {
        ", ".join([str(test), *map("{} = {}".format, keys[1:], values, strict=True)]): group
        for (test, *values), group in groups.items()
    }
