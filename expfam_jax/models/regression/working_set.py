"""A wide lasso's objective, restricted to the few columns whose coefficients may move.

The restriction is an ordinary `Objective`, so no matrix is formed for all the columns. Shapes are
static, so each size of working set is a branch of the program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, override

import jax.numpy as jnp
from jax import Array, lax

from ...backend.branches import compute_if_any, unvmap_any
from ...backend.platforms import get_tuning
from ...backend.trees import Tree, pytree
from ...domains.symmetries import Values
from ...numerics import newton
from ...numerics.linalg import invert_free_block
from ...numerics.newton import Outcome
from .data import Layout, map_chunks
from .objective import ColumnPredictor, Objective
from .penalty import Penalty

# A gradient that exceeds a coefficient's penalty by a smaller fraction is rounding error.
_VIOLATION_TOLERANCE = 1e-9
# A search's first working set has room for this many new columns. That doubles in each round.
_FIRST_ADDED_COUNT = 4
_MAX_ROUND_COUNT = 30
# A lasso has at most one nonzero slope for each row and class. This factor leaves room for ties.
_MAX_SUPPORT_RATIO, _MIN_SUPPORT_BOUND = 4, 256


@pytree
class _SubsetPredictor(ColumnPredictor):
    """The columns of `source` at `indices`, which `design` describes."""

    source: ColumnPredictor = dataclasses.field(kw_only=True)
    indices: Array = dataclasses.field(kw_only=True)

    @override
    def bind_rows(self, x: Array, layout: Layout) -> Self:
        if self.columns is not None:
            return self
        columns = self.source.bind_rows(x, layout).get_columns().select_columns(self.indices)
        return dataclasses.replace(self, columns=columns)


@pytree
class _SubsetPenalty(Penalty):
    """The penalty of the slopes at `indices`, with the others on their breakpoints."""

    indices: Array = dataclasses.field(kw_only=True)

    @override
    def get_l1_terms(self) -> tuple[Array, Array]:
        location, rate = super().get_l1_terms()
        return location[self.indices], rate[self.indices]

    @override
    def compute_smooth_part(self, slopes: Array, shape_params: Values) -> Array:
        all_slopes = jnp.tile(super().get_l1_terms()[0], (len(slopes), 1))
        return super().compute_smooth_part(all_slopes.at[:, self.indices].set(slopes), shape_params)


class WorkingSet(NamedTuple):
    objective: Objective
    indices: Array  # Of its coordinates, in a point of the whole objective.

    def expand_vector(self, values: Array, others: Array) -> Array:
        return others.at[self.indices].set(values, unique_indices=True)

    def expand_matrix(self, values: Array, size: int) -> Array:
        return jnp.zeros((size, size)).at[jnp.ix_(self.indices, self.indices)].set(values)


def _list_sizes(largest: int) -> list[int]:
    return [*(size for size in get_tuning().working_set_sizes if 1.5 * size < largest), largest]


def _switch_on_size(function: Callable[[int], Tree], sizes: list[int], count: Array) -> Tree:
    """`function` of the first of `sizes` that is at least `count` throughout the batch."""
    index = sum(unvmap_any(count > size).astype(int) for size in sizes[:-1])
    return lax.switch(index, [functools.partial(function, size) for size in sizes])


def _bound_column_count(objective: Objective) -> int:
    """The most columns that a working set may need."""
    main, width = objective.main, objective.main.coef_shape[-1]
    if objective.penalty is None or objective.penalty.has_smooth_part:
        return width
    support_bound = _MAX_SUPPORT_RATIO * len(objective.data.x) * main.origin.size
    return min(width, max(support_bound, _MIN_SUPPORT_BOUND))


def uses_working_set(objective: Objective) -> bool:
    """Whether this is a lasso so wide that its Hessian is formed only for some columns."""
    is_wide = objective.main.coef_shape[-1] > 2 * get_tuning().working_set_sizes[0]
    return objective.penalty is not None and objective.penalty.has_l1 and is_wide


def _include_fixed_columns(objective: Objective, point: Array, is_fixed: Array) -> Objective:
    """Move the terms of the `is_fixed` columns into the offset.

    Those are 0 unless a Laplace prior has a location other than 0.
    """
    main, data, layout = objective.main, objective.data, objective.layout
    coordinates = jnp.where(is_fixed, point[: main.size].reshape(main.coef_shape), 0.0)

    def compute_terms(x: Array) -> Array:
        return main.bind_rows(x, layout).apply_columns(main.scale * coordinates)

    offset = compute_if_any(
        (coordinates != 0).any(),
        lambda: map_chunks(compute_terms, data.x, layout),
        jnp.zeros((len(data.x), *main.origin.shape)),
    )
    offset += 0.0 if data.offset is None else data.offset
    return dataclasses.replace(objective, data=data._replace(offset=offset))


def _restrict_objective(objective: Objective, point: Array, columns: Array) -> WorkingSet:
    """The objective of the `columns`, of which the first is any intercept's."""
    main, penalty, layout = objective.main, objective.penalty, objective.layout
    assert penalty is not None
    width, first = main.coef_shape[-1], int(layout.has_intercept)
    objective = _include_fixed_columns(
        objective, point, jnp.ones(width, bool).at[columns].set(False)
    )
    design = main.design._replace(
        basis=main.design.basis[columns], is_aliased=main.design.is_aliased[columns]
    )
    subset = _SubsetPredictor(design, main.origin, main.scale, source=main, indices=columns)
    restricted = dataclasses.replace(
        objective,
        predictors=(subset, *objective.predictors[1:]),
        layout=layout._replace(uses_pair_products=False, diagonal_block=None),
        penalty=_SubsetPenalty(penalty.family, penalty.priors, indices=columns[first:] - first),
    )
    main_indices = width * jnp.arange(main.origin.size)[:, None] + columns
    indices = jnp.concatenate([main_indices.ravel(), jnp.arange(main.size, len(point))])
    return WorkingSet(restricted.cache_columns(), indices)


def _reduce_classes(objective: Objective, values: Array) -> Array:
    """For each column of the first predictor, the largest of its coordinates' `values`."""
    main = objective.main
    return values[: main.size].reshape(-1, main.coef_shape[-1]).max(0)


def _apply_to_columns(
    function: Callable[[WorkingSet], Tree],
    objective: Objective,
    point: Array,
    priority: Array,
    count: Array,
) -> Tree:
    """`function` of a working set with at least the `count` columns of highest `priority`."""
    if objective.layout.has_intercept:
        priority = priority.at[0].set(jnp.inf)  # `top_k` breaks ties by the index.

    def apply_to_size(size: int) -> Tree:
        if size == len(priority):
            return function(WorkingSet(objective, jnp.arange(len(point))))
        # XLA selects among float32 values without sorting them all.
        _, columns = lax.top_k(priority.astype(jnp.float32), size)
        return function(_restrict_objective(objective, point, columns))

    return _switch_on_size(apply_to_size, _list_sizes(_bound_column_count(objective)), count)


def apply_to_free(
    function: Callable[[WorkingSet], Tree], objective: Objective, point: Array, free: Array
) -> Tree:
    """`function` of a working set that includes the `free` coordinates."""
    priority = _reduce_classes(objective, 1.0 * free)
    return _apply_to_columns(function, objective, point, priority, priority.sum())


def invert_sparse_block(matrix: Array, free: Array) -> Array:
    """`invert_free_block`, in a time that depends on the number of `free` coordinates."""

    def invert_subset(size: int) -> Array:
        _, indices = lax.top_k(free.astype(jnp.float32), size)
        grid = jnp.ix_(indices, indices)
        return jnp.zeros_like(matrix).at[grid].set(invert_free_block(matrix[grid], free[indices]))

    return _switch_on_size(invert_subset, _list_sizes(len(free)), free.sum())


class _SearchState(NamedTuple):
    solution: newton.Solution
    is_included: Array  # For each coordinate, whether the last working set had it.
    round_count: Array
    is_running: Array


def search_working_sets(
    search: Callable[[Objective, Array, Array], newton.Solution],
    objective: Objective,
    start: Array,
    free: Array,
) -> newton.Solution:
    """Repeat `search(objective, start, free)` on working sets, until no other column would move."""
    breakpoints = objective.compute_breakpoints()

    def search_subset(point: Array, subset: WorkingSet) -> tuple[newton.Solution, Array]:
        result = search(subset.objective, point[subset.indices], free[subset.indices])
        zeros = jnp.zeros_like(point)
        expanded = result._replace(
            point=[subset.expand_vector(result.point[0], point)],
            step=[subset.expand_vector(result.step[0], zeros)],
            gradient=[subset.expand_vector(result.gradient[0], zeros)],
        )
        return expanded, subset.expand_vector(jnp.array(True), zeros > 0)

    def run_round(old: _SearchState) -> _SearchState:
        point = old.solution.point[0]
        sums = objective.sum_likelihood(point, with_hessians=False)
        gradient = objective.add_prior(sums, point, with_hessians=False).gradient
        excess = jnp.abs(gradient) - breakpoints.strength * (1 + _VIOLATION_TOLERANCE)
        is_held = breakpoints.find_active_set(point)
        needs_search = (old.round_count == 0) | (free & ~old.is_included & (excess > 0)).any()
        priority = jnp.where(is_held, jnp.nan_to_num(excess), jnp.inf)
        priority = _reduce_classes(objective, jnp.where(free, priority, -jnp.inf))
        max_count = (priority == jnp.inf).sum() + (_FIRST_ADDED_COUNT << old.round_count)
        count = jnp.minimum((priority > 0).sum(), max_count)
        count = jnp.where(needs_search & jnp.isfinite(sums.value), count, 0)
        search_point = functools.partial(search_subset, point)
        solution, is_included = compute_if_any(
            needs_search,
            lambda: _apply_to_columns(search_point, objective, point, priority, count),
            (old.solution, old.is_included),
        )
        is_running = needs_search & (solution.outcome == Outcome.MINIMUM) & ~is_included.all()
        return _SearchState(solution, is_included, old.round_count + 1, is_running)

    initial = _SearchState(
        newton.create_placeholder([start]),
        jnp.zeros_like(free),
        jnp.zeros((), int),
        jnp.array(True),
    )
    final = lax.while_loop(
        lambda state: state.is_running & (state.round_count < _MAX_ROUND_COUNT), run_round, initial
    )
    outcome = jnp.where(final.is_running, jnp.int32(Outcome.NOT_CONVERGED), final.solution.outcome)
    return final.solution._replace(outcome=outcome)
