"""Solving each element of a batch, and applying a function to its solution."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from ..backend.batching import get_batch_shape
from ..backend.chunking import dispatch_in_chunks, map_in_chunks
from ..backend.event_ndims import get_event_ndims
from ..backend.jaxprs import call_unless_differentiated
from ..backend.platforms import (
    NO_UNROLLING,
    find_platform,
    get_platform,
    get_tuning,
    replace_tuning,
    use_platform,
)
from ..backend.precision import jit_in_float64
from ..backend.trees import Tree
from ..core.bound_family import BoundFamily
from ..core.inspection import get_series_chunk_size
from ..data.statistics import FitData
from ..numerics.hessian_solvers import DenseSolver, count_entries
from ..priors.prior import Prior
from ..solver.likelihood import Rows
from ..solver.objective import choose_hessian_solver
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult
from .likelihoods import solve_data

# Takes each factor's family and solution, and one element of the further inputs.
type JointFunction = Callable[[list[BoundFamily], list[SolverResult], Tree], Tree]


class FitInputs(NamedTuple):
    """A batch of fits. `get_event_ndims` takes `family` as its context."""

    family: BoundFamily
    summary: FitData
    prior: Prior | None


def _list_input_ndims(factors: list[FitInputs], extra: Tree) -> list[int]:
    ndims = [ndim for factor in factors for ndim in get_event_ndims(factor, factor.family)]
    return ndims + get_event_ndims(extra)


def map_joint_solutions(
    factors: list[FitInputs],
    extra: Tree,
    *,
    options: SolverOptions,
    function: JointFunction,
    is_search: bool = False,
    is_differentiated: bool = False,
) -> Tree:
    """Solve each element of the batch to which the arguments broadcast, and apply `function`.

    `is_search` says that `function` searches for likelihood intervals, which start at the maximum
    even if the fit is bias-reduced. `is_differentiated` says that the caller always takes a
    derivative, so that the search without one need not be traced.
    """
    options = options._replace(adjustment=None) if is_search else options
    args, ndims, platform = (factors, extra), _list_input_ndims(factors, extra), get_platform()
    shapes = jax.tree.leaves([factor.family.get_natural_shapes() for factor in factors])
    fit_count, tuning = math.prod(get_batch_shape(args, ndims)), platform.tuning
    is_numerical = any(factor.family.spec.has_numerical_log_partition for factor in factors)
    keeps_hessian = is_numerical or fit_count < tuning.min_recomputed_hessians
    if any(shape.ndim > 1 for shape in shapes) and fit_count < tuning.min_unrolled_batch:
        platform = replace_tuning(platform, **NO_UNROLLING)

    def solve_batch(options: SolverOptions, factors: list[FitInputs], extra: Tree) -> Tree:
        def solve_element(factors: list[FitInputs], extra: Tree) -> Tree:
            results = [solve_data(f.summary, f.family, f.prior, options=options) for f in factors]
            return function([factor.family for factor in factors], results, extra)

        with use_platform(platform):
            size = min(_choose_chunk_size(*factor, options) for factor in factors)
            if is_search:
                entry_count = sum(factor.family.count_free_entries() for factor in factors)
                size = min(size, tuning.interval_entries // max(entry_count, 2) ** 2 + 1)
            return map_in_chunks(solve_element, (factors, extra), ndims, size)

    if is_differentiated:
        return solve_batch(options, *args)
    plain_options = options._replace(is_differentiable=False, keeps_hessian=keeps_hessian)
    return call_unless_differentiated(
        functools.partial(solve_batch, plain_options),
        functools.partial(solve_batch, options),
        *args,
    )


def map_solutions(
    family: BoundFamily,
    summary: FitData,
    prior: Prior | None,
    *,
    options: SolverOptions,
    function: Callable[[SolverResult], Tree],
    is_differentiated: bool = False,
) -> Tree:
    """`map_joint_solutions` for a function of one factor's solution alone."""
    factors = [FitInputs(family, summary, prior)]
    return map_joint_solutions(
        factors,
        None,
        options=options,
        function=lambda _, results, __: function(*results),
        is_differentiated=is_differentiated,
    )


# These solve again, for a result that is too large or too rarely read to compute with every fit.
compute_from_solution = jit_in_float64(map_solutions)
_compute_from_solutions = jit_in_float64(map_joint_solutions)


def compute_from_solutions(
    factors: list[FitInputs], extra: Tree, *, is_search: bool, **options: object
) -> Tree:
    """The compiled `map_joint_solutions`. Searches are slow enough to gain from a CPU's threads."""
    compute = functools.partial(_compute_from_solutions, is_search=is_search, **options)
    if not is_search:
        return compute(factors, extra)
    args, ndims = (factors, extra), _list_input_ndims(factors, extra)
    batch_ndim = len(get_batch_shape(args, ndims))

    def list_result_ndims(result: Tree) -> list[int]:
        return [leaf.ndim - batch_ndim for leaf in jax.tree.leaves(result)]

    min_size = find_platform(jax.tree.leaves(args)).tuning.min_dispatched_fits
    return dispatch_in_chunks(compute, args, ndims, list_result_ndims, min_size)


def _choose_chunk_size(
    family: BoundFamily, summary: FitData, prior: Prior | None, options: SolverOptions
) -> int:
    tuning = get_tuning()
    if isinstance(summary, Rows):
        row_count, event_size = summary.weights.shape[-1], math.prod(family.event_shape)
        entry_count = min(tuning.search_entries, tuning.stored_entries // (4 * event_size**2))
        return entry_count // row_count + 1
    width = count_entries(family.get_natural_shapes())
    if options.adjustment or choose_hessian_solver(family, prior) is DenseSolver:
        width *= width
    if (series_size := get_series_chunk_size(family)) is None:
        return tuning.solver_entries // width + 1
    is_numerical = family.spec.has_numerical_log_partition
    return series_size if is_numerical else min(series_size, tuning.series_fits)
