"""The compiled fit of a batch of models: the estimates, their covariance and the status."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.chunking import map_in_chunks
from ....backend.event_ndims import EventNdim, Matrices, Scalars, get_event_ndims
from ....backend.jaxprs import differentiate_as
from ....backend.precision import Float64Value, jit_in_float64
from ....backend.trees import Tree, fill_nan_unless, stop_gradient_unless
from ....estimation.uncertainty import compute_safe_sqrt
from ....numerics.implicit import attach_implicit_jvp
from ....numerics.linalg import get_diagonal
from ....numerics.newton import Outcome
from ....solver.status import Status, classify_outcome, is_usable_status
from .blocks import find_nearest_bounds
from .curvature import Spectrum
from .objective import Expansion, Objective, Sequences
from .parameters import FreeParameters, Params, split_vector
from .search import Candidate, SearchOptions, find_maximum, find_saturated
from .starts import Starts, create_problem
from .units import DataScales, measure_effects

# Squared distances to a bound, in standard errors. Within the first a coordinate is on the bound.
# Within the second it is too, if the next step would leave `_CONTRACTION` of its squared distance.
_ON_BOUND_DISTANCE, _NEAR_BOUND_DISTANCE, _CONTRACTION = 1e-20, 1e-6, 0.6
# So is one that has lost its effect within this fraction of its start's distance to the bound.
_VANISHED_FRACTION = 1e-4
# An entry is unidentified if this fraction of its squared gradient lies along ridges.
_MIN_RIDGE_FRACTION = 1e-8
# So is one that changes by this fraction when the shift to a reportable point is doubled.
_MIN_SHIFT_EFFECT = 1e-6
# An argument has run to a limit if repeating its whole move would change the model by fewer units.
_MAX_LIMIT_EFFECT = 1e-6


def _declare_full_batch(field: str) -> EventNdim:
    """For a field whose leaves all have the batch axes of `status`."""

    def list_ndims(output: StateSpaceOutput, _: object) -> list[int]:
        return [a.ndim - output.status.ndim for a in jax.tree.leaves(getattr(output, field))]

    return EventNdim(list_ndims)


class StateSpaceOutput(NamedTuple):
    params: Annotated[Params, _declare_full_batch("params")]
    stderr: Annotated[Params, _declare_full_batch("stderr")]
    covariance: Matrices  # Of the free entries.
    log_likelihood: Scalars
    observation_count: Scalars
    degrees_of_freedom: Scalars
    status: Scalars
    point: Annotated[Float64Value | None, EventNdim(1)] = None  # In the objective's coordinates.
    # The model's arrays that the parameters change, until the result's model holds them.
    values: Annotated[Params | None, _declare_full_batch("values")] = None


def _snap_to_bounds(objective: Objective, best: Candidate, start: Array) -> tuple[Array, Array]:
    """Put each coordinate that has converged to a bound exactly on it. Also returns their mask."""
    bounds = find_nearest_bounds(best.point, objective.parameters.get_kinds())
    information = objective.measure_information(best.expansion)
    distance, next_distance = (
        information * (point - bounds) ** 2 for point in (best.point, best.point + best.step.change)
    )
    is_approaching = (distance < _NEAR_BOUND_DISTANCE) & (next_distance < _CONTRACTION * distance)
    is_on_bound = (distance < _ON_BOUND_DISTANCE) | is_approaching
    has_vanished = jnp.abs(best.point - bounds) < _VANISHED_FRACTION * jnp.abs(start - bounds)
    is_on_bound = jnp.where(best.spectrum.is_active, is_on_bound & (information > 0), has_vanished)
    is_on_bound &= best.is_solved
    return jnp.where(is_on_bound, bounds, best.point), is_on_bound


def _reuse_expansion(objective: Objective, point: Array, expansion: Expansion) -> Expansion:
    """The search's last `expansion`, which is computed again only for its derivatives."""
    return differentiate_as(lambda *_: expansion, Objective.expand_loss, objective, point)


def _attach_derivatives(
    objective: Objective, point: Array, expansion: Expansion, spectrum: Spectrum
) -> Array:
    def compute_gradient(args: Tree, point: Array) -> Array:
        return args[0].expand_loss(point).gradient

    def solve_linear(args: Tree, point: Array, vector: Array) -> Array:
        objective, expansion, spectrum = args
        hessian = _reuse_expansion(objective, point, expansion).hessian
        return spectrum.invert_hessian(hessian) @ vector

    args = objective, expansion, spectrum
    return attach_implicit_jvp(compute_gradient, solve_linear, point, args)


def _find_unidentified(jacobian: Array, spectrum: Spectrum, is_flat: Array) -> Array:
    """Which entries change along a ridge. One that only rotates a singular factor changes none."""
    gradients = jacobian * spectrum.is_active * spectrum.scale
    along_ridges = jnp.sum((gradients @ spectrum.find_null_vectors()) ** 2, 1)
    is_on_ridge = along_ridges > _MIN_RIDGE_FRACTION * jnp.sum(gradients**2, 1)
    return is_on_ridge | ((jacobian != 0) & is_flat).any(1)


def _find_limits(
    objective: Objective, best: Candidate, starts: Starts, scales: DataScales
) -> Array:
    """Which coordinates have run to where they no longer change the model, as a logarithm can."""
    parameters = objective.parameters
    if parameters.IS_LINEAR:
        return jnp.zeros(len(best.point), bool)
    entries = objective.to_entries(best.point)
    changes = jnp.maximum(jnp.abs(entries - parameters.get_start_entries()), 1.0)
    effects = changes * measure_effects(parameters, entries, scales).largest
    return find_saturated(objective, best, starts) & (effects < _MAX_LIMIT_EFFECT)


def _fit_element(
    options: SearchOptions, float_dtype: np.dtype, parameters: FreeParameters, sequences: Sequences
) -> StateSpaceOutput:
    objective, starts, scales = create_problem(*lax.stop_gradient((parameters, sequences)))
    best = find_maximum(objective, starts, options)
    point, is_on_bound = _snap_to_bounds(objective, best, starts.point)
    is_limit = _find_limits(objective, best, starts, scales) & ~is_on_bound
    spectrum = best.spectrum

    has_data = objective.entry_count > 0
    status = classify_outcome(
        best.outcome,
        is_valid=(best.outcome != Outcome.NO_START) | ~has_data,
        has_estimate=has_data,
        is_on_boundary=(is_on_bound | is_limit).any(),
    )
    is_solved = is_usable_status(status)
    has_point = is_solved | (status == Status.NOT_CONVERGED)

    objective = objective._replace(parameters=parameters, sequences=sequences)
    objective = stop_gradient_unless(is_solved, objective)
    point = _attach_derivatives(objective, point, best.expansion, spectrum)
    expansion = _reuse_expansion(objective, point, best.expansion)
    shift, likelihood_loss = objective.find_reportable_shift(point, expansion.value, float_dtype)
    entries = objective.report_entries(point, shift)
    jacobian = jax.jacfwd(objective.report_entries)(point, shift)
    covariance = jacobian @ spectrum.invert_hessian(expansion.hessian) @ jacobian.T
    covariance /= objective.entry_count

    is_flat = ~(spectrum.is_active | is_limit | is_on_bound)
    is_unidentified = _find_unidentified(jacobian, spectrum, is_flat)
    # The length of the shift is arbitrary, and so is each entry that depends on it.
    shift_effects = jnp.abs(entries - objective.report_entries(point, 2 * shift))
    is_unidentified |= shift_effects > _MIN_SHIFT_EFFECT * jnp.abs(entries)
    is_unidentified &= is_solved
    status = jnp.where(is_unidentified.any(), Status.NOT_IDENTIFIED, status)
    null_count = jnp.sum(is_flat) + jnp.sum(spectrum.find_null_vectors() ** 2).round()

    is_limit = is_limit[: len(entries)]
    is_finite = ~(is_unidentified | is_limit)
    stderr = jnp.where(is_finite, compute_safe_sqrt(get_diagonal(covariance)), jnp.inf)
    parameters = objective.parameters.get_reported()
    log_likelihood = -objective.entry_count * expansion.value - likelihood_loss
    return StateSpaceOutput(
        params=parameters.to_params(fill_nan_unless(has_point & ~is_unidentified, entries)),
        stderr={
            block.name: block.set_entries(jnp.zeros(block.shape), part)
            for block, part in split_vector(parameters.blocks, fill_nan_unless(is_solved, stderr))
        },
        covariance=fill_nan_unless(is_solved & is_finite & is_finite[:, None], covariance),
        log_likelihood=fill_nan_unless(has_point, log_likelihood),
        observation_count=jnp.sum(sequences.mask.any(-1), dtype=float),
        degrees_of_freedom=jnp.where(is_unidentified.any(), len(point) - null_count, len(entries)),
        status=status.astype(jnp.int32),
        point=Float64Value(point),
        values=fill_nan_unless(
            has_point, parameters.build_changed_values(parameters.to_params(entries))
        ),
    )


@jit_in_float64
def fit_batch(
    options: SearchOptions,
    parameters: FreeParameters,
    sequences: Sequences,
    *,
    chunk_size: int,
    float_dtype: np.dtype,
) -> StateSpaceOutput:
    fit_element, args = (
        functools.partial(_fit_element, options, float_dtype),
        (parameters, sequences),
    )
    return map_in_chunks(fit_element, args, get_event_ndims(args), chunk_size)
