"""The second program of a batch, which refits the elements that the first one cannot solve."""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_map, get_batch_shape, map_leaves
from ...backend.branches import unvmap_any
from ...backend.chunking import dispatch_in_chunks, map_in_chunks
from ...backend.event_ndims import get_event_ndims
from ...backend.precision import Float64Value, cast_to_float64, jit_in_float64
from ...backend.readback import is_readable, read_reduction
from ...backend.trees import Tree, select_tree
from ...backend.tuning import UNLIMITED
from ...solver.status import Status
from .data import Layout, RegressionData, map_designs
from .design import FAR_NORM, Location, compute_row_norms, locate_columns
from .estimates import Estimate, FitOutputs, Report, Settings
from .penalty import Penalty
from .precision import Precision
from .refit import SEARCH_RESULTS, refit_glm


def _has_any(_: ModuleType, flags: Array) -> Array:
    return flags.any()


def recover_batch(
    data: RegressionData,
    penalty: Penalty | None,
    outputs: FitOutputs,
    settings: Settings,
    precision: Precision,
) -> FitOutputs:
    """`outputs`, with a refit of each element that needs one. `settings` are for separate designs.

    An eager call compiles the refit only if some element needs it. A traced one has a conditional.
    """
    is_eager, args = is_readable(outputs.report.status), (data, penalty, *outputs)
    event_ndims = get_event_ndims((data, penalty, outputs), settings.response.spec)
    options = {"settings": settings, "dtype": settings.dtype}
    if is_eager:
        select = functools.partial(_select_compiled, **options)
        flags = dispatch_in_chunks(select, args, event_ndims, lambda _: [0], UNLIMITED)
        if not read_reduction(_has_any, flags):
            return outputs
    recover = functools.partial(
        _recover_compiled, precision, is_conditional=not is_eager, **options
    )
    return dispatch_in_chunks(recover, args, event_ndims, get_event_ndims, UNLIMITED)


def _classify_fits(
    penalty: Penalty | None, estimate: Estimate, report: Report
) -> tuple[Array, Array]:
    """Which fits need a refit, and which need one if their design has far entries."""
    status = report.status
    has_failed = (status == Status.NO_MLE) & (estimate.has_values == 0)
    has_failed |= status == Status.NOT_CONVERGED
    # A prior can leave the Hessian ill-conditioned in any units.
    has_failed |= report.is_ill_conditioned & (penalty is None)
    return has_failed, (status == Status.NOT_IDENTIFIED) | report.is_ill_conditioned


def _find_far_designs(data: RegressionData, layout: Layout) -> tuple[Location, Array]:
    """The location of each design's columns, and whether it has far entries."""

    def check_design(x: Array, weights: Array) -> tuple[Location, Array]:
        location = locate_columns(x, weights, layout)
        return location, ((compute_row_norms(x, location, layout) > FAR_NORM) & (weights > 0)).any()

    return map_designs(check_design, *lax.stop_gradient((data.x, data.weights)), layout)


def _select_fits(
    data: RegressionData,
    penalty: Penalty | None,
    _: Array,
    estimate: Estimate,
    report: Report,
    *,
    settings: Settings,
) -> Array:
    has_failed, is_doubtful = _classify_fits(penalty, estimate, report)
    return has_failed | (is_doubtful & _find_far_designs(data, settings.layout)[1])


def _map_selected(
    function: Callable[..., Tree], flags: Array, args: Tree, settings: Settings
) -> Tree:
    """`function(flag, *args)` over the batch, or the last of `args` in a chunk with no flag set."""
    event_ndims = get_event_ndims(args, settings.response.spec)
    batch, chunk_size = flags.shape, settings.layout.batch_size

    def compute_element(flag: Array, *args: Tree) -> Tree:
        return lax.cond(unvmap_any(flag), lambda: function(flag, *args), lambda: args[-1])

    if math.prod(batch) <= chunk_size or settings.layout.is_sharded:
        return map_in_chunks(compute_element, (flags, *args), [0, *event_ndims], chunk_size)

    def compute_at(flat_index: Array) -> Tree:
        index = jnp.unravel_index(flat_index, batch)

        def gather_element(leaf: Array, event_ndim: int) -> Array:
            shape = get_batch_shape(leaf, [event_ndim])
            pairs = zip(index[len(batch) - len(shape) :], shape, strict=True)
            return leaf[tuple(i if size > 1 else 0 for i, size in pairs)]

        return compute_element(flags[index], *map_leaves(gather_element, args, event_ndims))

    # Sorting puts the selected elements together, so that few chunks do any work.
    order = jnp.argsort(~flags.ravel())
    results = map_in_chunks(compute_at, (order,), [0], chunk_size)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order).reshape(batch)], results)


def _recover_fits(
    precision: Precision,
    data: RegressionData,
    penalty: Penalty | None,
    center: Array,
    estimate: Estimate,
    report: Report,
    *,
    settings: Settings,
    is_conditional: bool,
) -> FitOutputs:
    has_failed, is_doubtful = _classify_fits(penalty, estimate, report)
    report, layout = cast_to_float64(report), settings.layout

    def refit_element(
        is_selected: Array,
        data: RegressionData,
        location: Location,
        penalty: Penalty | None,
        previous: tuple[Estimate, Report],
    ) -> tuple[Estimate, Report]:
        # With no rows, an element that only shares a chunk with a selected one stops at once.
        data = data._replace(weights=jnp.where(is_selected, data.weights, 0)).exclude_empty_rows()
        estimate, report = refit_glm(data, location, cast_to_float64(penalty), settings, precision)
        is_solved = (estimate.has_values > 0) & (report.status != Status.NOT_CONVERGED)
        return select_tree(is_selected & is_solved, (estimate, report), previous)

    def refit_batch() -> tuple[Array, tuple[Estimate, Report]]:
        location, is_far = _find_far_designs(data, layout)
        # A far entry distorts the mean, so every fit of the design is centred on the median.
        recentered = broadcast_map(
            functools.partial(Estimate.move_center, has_intercept=layout.has_intercept),
            (estimate, location.median - center),
            [*get_event_ndims(estimate), 1],
        )
        flags = has_failed | (is_doubtful & is_far)
        args = (data, location, penalty, (recentered, report))
        return location.median, _map_selected(refit_element, flags, args, settings)

    if is_conditional:
        # A gradient would otherwise fill the residuals of the refit with zeros in the other branch.
        policy = jax.checkpoint_policies.save_only_these_names(SEARCH_RESULTS)
        branch = jax.checkpoint(refit_batch, prevent_cse=False, policy=policy)
        center, (estimate, report) = lax.cond(
            unvmap_any(has_failed | is_doubtful), branch, lambda: (center, (estimate, report))
        )
    else:
        center, (estimate, report) = refit_batch()
    return FitOutputs(Float64Value(center), Float64Value(estimate), report)


_select_compiled = jit_in_float64(_select_fits, widens=False)
_recover_compiled = jit_in_float64(_recover_fits, widens=False)
