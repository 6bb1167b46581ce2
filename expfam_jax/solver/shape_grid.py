"""Further searches from a grid of shape parameters, where the likelihood has several maxima."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree, fill_nan_unless, select_tree
from ..core.bound_family import BoundFamily
from ..core.spec import call_with_keywords
from ..domains.symmetries import Values
from ..numerics.newton import Attempt, Solution, run_with_restarts

# The grid, or one of its rows, is skipped if its log-likelihood is this far below the best maximum.
_MAX_DEFICIT = 8.0
# A row's spacing may lose this much more for each observation.
_MAX_GRID_ERROR = 0.05
# A later maximum replaces the best one if its log-likelihood per observation is higher by this.
_MIN_IMPROVEMENT = 1e-9


class ShapeGrid(NamedTuple):
    """Both fields hold the free shape parameters."""

    probe: Values  # Scalars, at which the likelihood is low unless it may have further maxima.
    starts: Values  # Matrices. A search starts from the most likely entry of each row.


def create_shape_grid(family: BoundFamily, estimate: Values, count: Array) -> ShapeGrid:
    """The `search` hint's grid around an `estimate` from `count` observations."""
    function, fixed_params = family.spec.shape_grid, family.fixed_params
    assert function is not None
    parts = call_with_keywords(function, fixed_params, fixed_params | estimate, count)
    return ShapeGrid(*({name: part[name] for name in family.free_shape_names} for part in parts))


class _Result(Protocol):
    @property
    def solution(self) -> Solution: ...


class GridPerturbation:
    """Further passes over a row of the grid, in which other coordinates move. This has none."""

    def count_passes(self) -> Array | int:
        return 1

    def perturb_point(self, point: Tree, row: Values, index: Array) -> Tree:
        """The point for evaluation `index` of a `row` of the grid."""
        return point


class _Scan(NamedTuple):
    next_index: Array
    least_value: Array
    point: Tree
    is_needed: Array


class GridSearch(NamedTuple):
    """The parts of one objective that the searches need.

    Attributes:
        divisor: the objective is the negative log-likelihood divided by this.
        create_grid: takes the best point so far.
        replace_shapes: maps a point and shape parameters to a point.
        perturbation: moves the coordinates that have several maxima, and that the grid lacks.
    """

    compute_value: Callable[[Tree], Array]
    divisor: Array
    create_grid: Callable[[Tree], ShapeGrid]
    replace_shapes: Callable[[Tree, Values], Tree]
    perturbation: GridPerturbation = GridPerturbation()

    def find_minimum[Result: _Result](
        self, search: Callable[[Tree], Result], start: Tree
    ) -> Result:
        """The lowest result of `search`, from `start` and from each row of the grid."""
        search = jax.jit(search)  # The placeholder and the loop share one trace.
        max_deficit = _MAX_DEFICIT / self.divisor + _MAX_GRID_ERROR

        def run_attempt(index: Array, start: Tree, best: Result) -> Attempt[Result, Tree]:
            result = search(start)
            is_better = result.solution.value < best.solution.value - _MIN_IMPROVEMENT
            center = select_tree((index == 0) | is_better, result.solution, best.solution)
            scan = self._scan_row(center, index)
            is_promising = scan.least_value < center.value + max_deficit
            # A search from NaN stops at once.
            start = fill_nan_unless(is_promising, scan.point)
            return Attempt(result, is_better, start, scan.is_needed)

        placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(search, start))
        return run_with_restarts(run_attempt, start, placeholder)

    def _scan_row(self, center: Solution, row_index: Array) -> _Scan:
        """The probe is the first entry of the loop, so that the objective is compiled once."""
        probe, starts = self.create_grid(center.point)
        row_count, row_length = jax.tree.leaves(starts)[0].shape
        row = {name: values[row_index] for name, values in starts.items()}
        entry_count = row_length * self.perturbation.count_passes()

        def try_entry(scan: _Scan) -> _Scan:
            is_probe, index = scan.next_index == 0, scan.next_index - 1
            shapes = {name: values[index % row_length] for name, values in row.items()}
            point = self.replace_shapes(center.point, select_tree(is_probe, probe, shapes))
            value = self.compute_value(point := self.perturbation.perturb_point(point, row, index))
            is_likely = self.divisor * (value - center.value) < _MAX_DEFICIT
            is_least = ~is_probe & (value < scan.least_value)
            value, point = select_tree(is_least, (value, point), (scan.least_value, scan.point))
            return _Scan(scan.next_index + 1, value, point, ~is_probe | is_likely)

        first_index, infinity = jnp.int32(row_index > 0), jnp.full((), jnp.inf, float)
        return lax.while_loop(
            lambda scan: scan.is_needed & (scan.next_index <= entry_count),
            try_entry,
            _Scan(first_index, infinity, center.point, row_index < row_count),
        )
