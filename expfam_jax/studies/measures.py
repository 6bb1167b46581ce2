"""The measures of a study and their Monte Carlo errors, from the totals of its replicates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.trees import Tree
from .layout import Layout, Score, find_slices
from .moments import Estimate, RunningMoments

# A dict by estimator, of dicts by parameter.
type ByEstimator = dict[str, dict[str, Array]]


class Measures(NamedTuple):
    """The measures of each estimator's performance, or their standard errors."""

    mean: ByEstimator
    bias: ByEstimator
    variance: ByEstimator
    mse: ByEstimator
    coverage: ByEstimator
    cramer_rao_ratio: ByEstimator
    median_bias: ByEstimator
    interval_width: ByEstimator
    rejection_rate: dict[str, Array]  # By test.


def _join_entries(layout: Layout, values: ByEstimator) -> Array:
    """Arrange arrays with a first axis of scenarios like the rows of the errors."""
    leaves = jax.tree.leaves([values[s.estimator][s.parameter.name] for s in layout.errors])
    return jnp.concatenate(
        [a.reshape(len(a), np.prod(a.shape[1:], dtype=int)) for a in leaves], 1, dtype=float
    )


def _measure_errors(
    moments: RunningMoments, median: Estimate | None, truth: Array, bound: Array
) -> dict[str, Estimate]:
    bias, variance = moments.estimate_mean(), moments.estimate_variance()
    missing = jnp.full_like(bias.value, np.nan)
    relative = {
        "bias": bias,
        "mse": moments.estimate_mean_square(),
        "median_bias": median or Estimate(missing, missing),
    }
    # The errors from an unknown truth were measured from 0.
    return jax.tree.map(lambda value: jnp.where(jnp.isnan(truth), np.nan, value), relative) | {
        "mean": Estimate(jnp.where(jnp.isnan(truth), 0.0, truth) + bias.value, bias.stderr),
        "variance": variance,
        "cramer_rao_ratio": Estimate(variance.value / bound, variance.stderr / bound),
    }


def compute_measures(
    layout: Layout,
    errors: RunningMoments | None,
    others: RunningMoments | None,
    median: Estimate | None,
    true_values: ByEstimator,
    bounds: ByEstimator,
    sizes: Array,
    shape: Shape,
) -> tuple[Measures, Measures]:
    """Compute the measures and their standard errors.

    The totals have axes of sizes, scenarios and rows. The first two get this `shape`.
    """
    rows: dict[str, Estimate] = {}
    if errors:
        bound = _join_entries(layout, bounds) / sizes[:, None, None]
        rows |= _measure_errors(errors, median, _join_entries(layout, true_values), bound)
    error_measures = [*rows]
    if others:
        rows |= dict.fromkeys(["coverage", "rejection_rate"], others.estimate_proportion())
        rows["interval_width"] = others.estimate_mean()
    slices = find_slices(layout.errors) | find_slices(layout.others)

    def collect_measures(arrays: dict[str, Array]) -> Measures:
        def select_entries(measure: str, score: Score) -> Tree:
            if score.key not in slices:
                return score.parameter.unflatten_entries(
                    jnp.full((*shape, score.parameter.size), np.nan)
                )
            entries = arrays[measure][..., slices[score.key]]
            return score.parameter.unflatten_entries(entries.reshape(*shape, score.parameter.size))

        def collect_measure(measure: str) -> ByEstimator:
            source = "bias" if measure in error_measures else measure
            return {
                name: {p.name: select_entries(measure, Score(source, name, p)) for p in parameters}
                for name, parameters, *_ in layout.estimators
            }

        *by_estimator, by_test = Measures._fields
        tests = (score for score in layout.others if score.measure == by_test)
        rates = {score.parameter.name: select_entries(by_test, score) for score in tests}
        return Measures._make([*map(collect_measure, by_estimator), rates])

    values, stderr = ({name: pair[index] for name, pair in rows.items()} for index in (0, 1))
    return collect_measures(values), collect_measures(stderr)
