"""Comparing a chunk of replicates with the truth, and the totals that the chunks accumulate."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.trees import Tree
from ..domains.supports import Circle
from .estimators import Estimator, Parameter
from .layout import Layout
from .matching import find_best_order
from .medians import MedianWindow, concatenate_trees
from .moments import RunningMoments
from .outputs import Estimates


class Totals(NamedTuple):
    """A summary of some replicates. Each array has an axis of scenarios, and then one of rows.

    A field is None if it has no rows. Zeros summarise no replicates.
    """

    errors: RunningMoments | None
    others: RunningMoments | None
    differences: RunningMoments | None
    window: MedianWindow | None  # Of the errors.
    failures: Array  # With a row for each estimator.


def merge_totals(stacks: Sequence[Totals], capacity: int) -> Totals:
    """Merge totals that lie along first axes. `capacity` is the length of the merged window."""
    stack = concatenate_trees([totals._replace(window=None) for totals in stacks])
    errors, others, differences = (moments and moments.merge_stack() for moments in stack[:3])
    windows = [totals.window for totals in stacks if totals.window]
    window = MedianWindow.merge_stacks(windows, capacity) if windows else None
    return Totals(errors, others, differences, window, stack.failures.sum(0))


class Replicates(NamedTuple):
    """The results that `keep_replicates` keeps, by estimator or test. A failure is NaN."""

    values: dict[str, dict[str, Tree]]
    intervals: dict[str, dict[str, tuple[Tree, Tree]]]


def _flatten_rows(tree: Tree) -> Array:
    """Convert arrays with a first axis of replicates to a matrix with a column for each."""
    leaves = jax.tree.leaves(tree)
    return jnp.concatenate([leaf.astype(float).reshape(len(leaf), -1).T for leaf in leaves])


def _check_shapes(estimator: str, parameter: Parameter, truth: Tree) -> None:
    shapes = [array.shape for array in parameter.arrays]
    if shapes != (true_shapes := [jnp.shape(leaf) for leaf in jax.tree.leaves(truth)]):
        actual, expected = (", ".join(map(str, s)) for s in (shapes, true_shapes))
        raise ValueError(
            f"The estimator {estimator!r} gives {parameter.name} the shape {actual}, "
            f"but its true value has {expected}."
        )


def _subtract_values(first: Array, second: Array) -> Array:
    """Equal infinities differ by 0."""
    return jnp.where(jnp.isinf(first) & (first == second), 0.0, first - second)


def _match_components(estimator: Estimator, estimates: Estimates, true_values: Tree) -> Estimates:
    """Permute one fit's components, to minimise their errors in units of the intervals' widths."""
    matcher, scaled_errors = estimator.matcher, []
    assert matcher is not None
    for parameter in estimator.parameters:
        name = parameter.name
        trees = estimates.params[name], true_values[name], *estimates.intervals[name]
        estimate, truth, low, high = (
            jnp.hstack([matcher.select_entries(name, leaf) for leaf in jax.tree.leaves(tree)])
            for tree in trees
        )
        errors = estimate[:, None] - truth
        errors = Circle().wrap_angle(errors) if parameter.is_angle else errors
        scaled_errors.append(errors / (high - low)[:, None])
    order = find_best_order(jnp.concatenate(scaled_errors, -1))
    return estimates._replace(
        params=matcher.permute_estimates(estimates.params, order),
        intervals=matcher.permute_estimates(estimates.intervals, order),
    )


def align_estimates(
    layout: Layout, results: dict[str, Estimates], true_values: Tree
) -> dict[str, Estimates]:
    """Put a fit's components in the order of the truth, and check each estimate's shape."""
    aligned = dict(results)
    for estimator in layout.estimators:
        name = estimator.name
        for parameter in estimator.parameters:
            _check_shapes(name, parameter, true_values[name][parameter.name])
        if estimator.matcher:
            match = jax.vmap(lambda *args, e=estimator: _match_components(e, *args), (0, None))
            aligned[name] = match(results[name], true_values[name])
    return aligned


def _score_parameter(parameter: Parameter, estimates: Estimates, truth: Array) -> dict[str, Array]:
    """Where the truth is unknown, the error is measured from 0."""
    estimate = _flatten_rows(estimates.params[parameter.name])
    errors = _subtract_values(estimate, jnp.where(jnp.isnan(truth), 0.0, truth))
    if parameter.is_angle:
        errors = Circle().wrap_angle(errors)
    scores = {"bias": errors, "mse": jnp.where(jnp.isnan(truth), np.nan, errors**2)}
    if not parameter.has_interval:
        return scores
    low, high = map(_flatten_rows, estimates.intervals[parameter.name])
    target = estimate - errors if parameter.is_angle else truth
    coverage = jnp.where(jnp.isnan(truth), np.nan, (low <= target) & (target <= high))
    width = jnp.maximum(_subtract_values(high, low), 0.0)
    return scores | {"coverage": coverage, "interval_width": width}


def summarize_replicates(
    layout: Layout, results: dict[str, Estimates], true_values: Tree, mask: Array
) -> Totals:
    """Summarise one scenario's replicates, of which `mask` flags those that are not padding."""
    rows: dict[Hashable, Array] = {}
    failures = []
    for name, parameters, tests, _ in layout.estimators:
        estimates = results[name]
        scores = {
            ("rejection_rate", t.name): _flatten_rows(estimates.tests[t.name].is_rejected)
            for t in tests
        }
        for parameter in parameters:
            truth = _flatten_rows(
                jax.tree.map(lambda a: a[None], true_values[name][parameter.name])
            )
            by_measure = _score_parameter(parameter, estimates, truth)
            scores |= {(measure, parameter.name): score for measure, score in by_measure.items()}
        is_used = mask & estimates.is_usable
        rows |= {
            (m, name, p): jnp.where(is_used, score, np.nan) for (m, p), score in scores.items()
        }
        failures.append(mask & ~estimates.is_usable)

    def summarize_rows(matrices: list[Array], max_power: int) -> RunningMoments | None:
        return (
            RunningMoments.from_values(jnp.concatenate(matrices), max_power) if matrices else None
        )

    errors, others = ([rows[s.key] for s in group] for group in (layout.errors, layout.others))
    differences = []
    if layout.pairs:
        squares = [rows[score._replace(measure="mse").key] for score in layout.errors]
        operands, indices = jnp.concatenate([*errors, *others, *squares]), layout.find_pair_rows()
        differences = [_subtract_values(operands[indices[0]], operands[indices[1]])]
    return Totals(
        summarize_rows(errors, 4),
        summarize_rows(others, 2),
        summarize_rows(differences, 2),
        MedianWindow.from_values(jnp.concatenate(errors)) if errors else None,
        jnp.stack(failures).sum(1, dtype=float),
    )


def record_replicates(results: dict[str, Estimates]) -> Replicates:
    """Select the results to keep, for one replicate."""
    values: dict[str, dict[str, Tree]] = {}
    intervals = {}
    for name, estimates in results.items():
        tests = {
            n: {"statistic": t.statistic, "pvalue": t.pvalue} for n, t in estimates.tests.items()
        }
        params, intervals[name], tests = jax.tree.map(
            lambda leaf, is_usable=estimates.is_usable: jnp.where(
                is_usable, leaf.astype(float), np.nan
            ),
            (estimates.params, estimates.intervals, tests),
        )
        values |= {name: params} | tests
    return Replicates(values, intervals)
