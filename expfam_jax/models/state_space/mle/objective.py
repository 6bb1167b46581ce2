"""The negative log-likelihood of one fit, in standardised coordinates."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.batching import broadcast_map
from ....backend.event_ndims import EventNdim, get_event_ndims
from ....backend.trees import Tree, pytree
from ....numerics.linalg import get_diagonal
from ..filtering import Likelihood
from ..likelihood import compute_likelihood
from ..series import Series
from ..system import System
from .parameters import FreeParameters


def _list_sequence_ndims(sequences: Sequences, _: object) -> list[int]:
    return [ndim + 1 for ndim in get_event_ndims(sequences.series)]


@pytree
class Sequences:
    """Series that share one model, along their last batch axis. That may have length 1."""

    series: Annotated[Series, EventNdim(_list_sequence_ndims)]

    @property
    def mask(self) -> Array:
        """Which entries are observed, of shape (sequence, time, entry)."""
        return self.series.mask


class Expansion(NamedTuple):
    """The loss to second order."""

    value: Array
    gradient: Array
    hessian: Array
    exact_count: Array  # Of the entries that are missing, or that the model predicts exactly.
    least_variances: Array  # For each column, the least positive variance of an innovation.


class Objective(NamedTuple):
    """The loss is a mean over the observed entries, and a point is the coordinates over `units`."""

    parameters: FreeParameters
    sequences: Sequences
    units: Array
    entry_count: Array

    def to_entries(self, point: Array) -> Array:
        return self.parameters.to_entries(self.units * point)

    def compute_likelihood(self, system: System) -> Likelihood:
        """The total over the sequences, with the innovation variances of each."""
        args = system, self.sequences.series
        terms, variances = broadcast_map(compute_likelihood, args, get_event_ndims(args))
        return Likelihood(terms.sum(), variances)

    def find_reportable_shift(
        self, point: Array, loss: Array, dtype: np.dtype
    ) -> tuple[Array, Array]:
        """As `FreeParameters.find_reportable_shift`, with no derivatives."""
        objective, point, loss = lax.stop_gradient((self, point, loss))
        return objective.parameters.find_reportable_shift(
            objective.to_entries(point),
            -objective.entry_count * loss,
            lambda system: objective.compute_likelihood(system).log_likelihood,
            dtype,
        )

    def report_entries(self, point: Array, shift: Array) -> Array:
        return self.parameters.report_entries(self.to_entries(point) + shift)

    def expand_loss(self, point: Array) -> Expansion:
        return _expand_loss(self, point)

    def measure_information(self, expansion: Expansion) -> Array:
        """The log-likelihood's negated second derivative in each coordinate."""
        return self.entry_count * get_diagonal(expansion.hessian)


# With `jit`, the searches and the derivative rules share one trace.
@jax.jit
def _expand_loss(objective: Objective, point: Array) -> Expansion:
    def compute_loss(point: Array) -> tuple[Array, Array]:
        parameters = objective.parameters
        system = parameters.build_system(parameters.to_params(objective.to_entries(point)))
        total, variances = objective.compute_likelihood(system)
        return -total / objective.entry_count, variances

    def compute_gradient(point: Array) -> tuple[Array, Tree]:
        (value, variances), gradient = jax.value_and_grad(compute_loss, has_aux=True)(point)
        return gradient, (value, gradient, variances)

    hessian, (value, gradient, variances) = jax.jacfwd(compute_gradient, has_aux=True)(point)
    least_variances = jnp.min(variances, (0, 1), where=variances > 0, initial=jnp.inf)
    return Expansion(
        value, gradient, hessian, jnp.sum(variances == 0, dtype=float), least_variances
    )
