"""Profile-likelihood intervals for the free entries."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.chunking import map_in_chunks
from ....backend.event_ndims import get_event_ndims
from ....backend.precision import FLOAT64, jit_in_float64
from ....backend.trees import fill_nan_unless, stop_gradient_unless
from ....estimation.uncertainty import compute_critical_value
from ....numerics import profile
from ....numerics.linalg import get_diagonal
from ....solver.status import is_usable_status
from .blocks import Block, find_nearest_bounds
from .curvature import decompose_hessian
from .objective import Objective, Sequences
from .parameters import FreeParameters, Params
from .starts import create_problem

# A coordinate has no gradient on its bound, so it starts this many standard errors inside, and at
# most this many units.
_INTERIOR_ERRORS, _MAX_INTERIOR_DISTANCE = 0.3, 0.3


def _list_bounds(blocks: tuple[Block, ...]) -> np.ndarray:
    """The lower and the upper bound of each free entry, stacked."""
    parts = [
        [b.get_entries(np.broadcast_to(end, b.shape)) for end in b.get_bounds()] for b in blocks
    ]
    return np.concatenate(parts, axis=1)


def _create_optimum(objective: Objective, point: Array, rounding_error: Array) -> profile.Optimum:
    expansion, count = objective.expand_loss(point), objective.entry_count
    value, (expansion, center) = expansion.value, lax.stop_gradient((expansion, point))
    spectrum = decompose_hessian(expansion, center, jnp.ones(len(point), bool))
    hessian = count * spectrum.regularize_hessian(expansion.hessian)
    distance = jnp.fmin(_INTERIOR_ERRORS / jnp.sqrt(get_diagonal(hessian)), _MAX_INTERIOR_DISTANCE)
    is_on_bound = center == find_nearest_bounds(center, objective.parameters.get_kinds())
    start = jnp.where(is_on_bound, center + distance, center)
    return profile.Optimum(
        [start], count * value, [[hessian]], [spectrum.is_active], count * rounding_error
    )


def _profile_element(
    parameters: FreeParameters, sequences: Sequences, point: Array, status: Array, level: Array
) -> tuple[Params, Params]:
    objective, starts, _ = create_problem(*lax.stop_gradient((parameters, sequences)))
    is_solved, objective = (
        is_usable_status(status),
        objective._replace(parameters=parameters, sequences=sequences),
    )
    objective, point = stop_gradient_unless(is_solved, (objective, point))
    optimum = _create_optimum(objective, point, starts.rounding_error)
    loss = optimum.value / objective.entry_count
    shift, _ = objective.find_reportable_shift(point, loss, FLOAT64)
    reported = parameters.get_reported()

    def expand_total(vector: list[Array]) -> profile.Expansion:
        expansion = objective.expand_loss(*vector)
        value, gradient, hessian = (objective.entry_count * part for part in expansion[:3])
        return profile.Expansion(value, [gradient], [[hessian]], optimum.rounding_error)

    (low, high), _ = profile.find_profile_intervals(
        expand_total,
        lambda vector: objective.report_entries(vector[0], shift),
        optimum._replace(value=fill_nan_unless(is_solved, optimum.value)),
        compute_critical_value(level),
        estimates=objective.report_entries(point, shift),
        bounds=jnp.asarray(_list_bounds(reported.blocks)),
    )
    return reported.to_params(low), reported.to_params(high)


@jit_in_float64
def compute_profile_intervals(
    parameters: FreeParameters,
    sequences: Sequences,
    point: Array,
    status: Array,
    level: Array,
    *,
    chunk_size: int,
) -> tuple[Params, Params]:
    """The lower and the upper ends, for each fit of a batch. They are NaN unless it is usable."""
    event_ndims = [*get_event_ndims((parameters, sequences)), 1, 0]
    profile_element = functools.partial(_profile_element, level=level)
    return map_in_chunks(
        profile_element, (parameters, sequences, point, status), event_ndims, chunk_size
    )
