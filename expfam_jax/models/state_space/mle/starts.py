"""The objective of one fit, and the points from which it is searched."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.precision import EPSILON
from .blocks import Kind, find_nearest_bounds
from .objective import Objective, Sequences
from .parameters import FreeParameters
from .units import DataScales, measure_data, measure_effects, replace_unless_positive

# The rounding error of the loss, in multiples of that of one standardised observation.
_LOSS_ROUNDING_RATIO = 16
# An innovation within this multiple of an observation's rounding error is not noise.
_DATA_ROUNDING_RATIO = 64
# A start on a bound moves this fraction of its reference inside, where the likelihood is finite.
_INTERIOR_DISTANCE = 0.3
# A start is used as it is if its largest standard deviation, over its reference, is in this range.
_PLAUSIBLE_RATIOS = (1e-2, 10.0)
# Each refinement halves the logarithm of a reference's error, and the last changes it by this.
_REFINEMENT_COUNT, _REFINEMENT_TOLERANCE = 12, 0.05


class Starts(NamedTuple):
    """What the searches start from, in the objective's coordinates."""

    point: Array  # The user's start.
    is_scale: Array  # Whether a coordinate scales noise. At 1, it alone explains the data's spread.
    is_mean: Array  # Whether it changes only means.
    step_scales: Array  # A step is at most a small multiple of this plus the coordinate.
    rounding_error: Array  # Of the loss.
    min_variances: Array  # For each column. Smaller innovations are the data's rounding error.


def _refine_reference(
    parameters: FreeParameters, reference: Array, is_scale: Array, scales: DataScales
) -> tuple[Array, Array]:
    """Correct `reference` for parameters of which a variance is a power between 0 and 4.

    Also returns `is_scale` without the others, such as a precision, for which this diverges.
    """
    if parameters.IS_LINEAR:
        return reference, is_scale
    start = parameters.compute_start_coordinates()
    is_refined = is_scale & (parameters.get_kinds() == Kind.ROOT)

    def refine_once(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        effects = measure_effects(parameters, parameters.to_entries(point := state[0]), scales)
        factor = jnp.sqrt(parameters.convert_units(1 / effects.largest) / point)
        factor = jnp.where(is_refined, factor, 1.0)
        return point * replace_unless_positive(factor, 1.0), factor

    initial = jnp.where(is_refined, reference, start), jnp.ones_like(start)
    point, factor = lax.fori_loop(0, _REFINEMENT_COUNT, refine_once, initial)
    has_converged = jnp.abs(jnp.log(factor)) < _REFINEMENT_TOLERANCE
    return jnp.where(is_refined & has_converged, point, reference), is_scale & has_converged


def _rescale_noise(point: Array, reference: Array, is_scale: Array) -> Array:
    """Scale noise that is far from the data's spread, since Newton's method would be slow to."""
    ratio = jnp.max(is_scale * jnp.abs(point) / reference)
    is_plausible = (ratio > _PLAUSIBLE_RATIOS[0]) & (ratio < _PLAUSIBLE_RATIOS[1])
    return jnp.where(is_scale & ~is_plausible, point / ratio, point)


def create_problem(
    parameters: FreeParameters, sequences: Sequences
) -> tuple[Objective, Starts, DataScales]:
    """For arguments that have no derivatives, since the units must have none.

    A coordinate's reference is the value at which it alone would explain the data's spread.
    """
    scales, kinds = measure_data(sequences), parameters.get_kinds()
    effects = measure_effects(parameters, parameters.get_start_entries(), scales)
    natural_units = replace_unless_positive(1 / effects.largest, 1.0)
    is_noise = (effects.covariances > 0) & (effects.means + effects.matrices == 0)
    is_scale = is_noise & np.isin(kinds, [Kind.ROOT, Kind.FACTOR])
    reference = parameters.convert_units(natural_units)
    reference, is_scale = _refine_reference(parameters, reference, is_scale, scales)
    point = parameters.compute_start_coordinates()
    is_on_bound = point == find_nearest_bounds(point, kinds)
    point = _rescale_noise(
        point + is_on_bound * _INTERIOR_DISTANCE * reference, reference, is_scale
    )
    point = parameters.adjust_start(point, scales.spread, scales.level)
    units = jnp.where(
        is_scale, reference, parameters.convert_units(parameters.widen_units(natural_units))
    )
    # The unit of a log-variance is far too long a step if its start is too small.
    is_nonlinear = is_noise & (kinds == Kind.REAL)
    starts = Starts(
        point=point / units,
        is_scale=is_scale,
        is_mean=(effects.means > 0) & (effects.covariances + effects.matrices == 0),
        step_scales=jnp.where(is_nonlinear, jnp.maximum(jnp.abs(point), 1.0) / units, 1.0),
        rounding_error=_LOSS_ROUNDING_RATIO * EPSILON * (scales.magnitude / scales.spread).max(),
        min_variances=(_DATA_ROUNDING_RATIO * EPSILON * scales.magnitude) ** 2,
    )
    entry_count = jnp.sum(sequences.mask, dtype=float)
    return Objective(parameters, sequences, units, entry_count), starts, scales
