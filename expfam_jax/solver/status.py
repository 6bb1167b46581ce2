"""The outcome of each fit in a batch."""

import enum
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.host import jit_unless_small
from ..backend.readback import is_readable, read_reduction
from ..inputs.messages import describe_index
from ..numerics.newton import Outcome

# A warning points at the first caller outside this directory.
PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
# The severity of each code.
_STATUS_SEVERITY = np.array([0, 1, 4, 3, 5, 2], np.int32)


class Status(enum.IntEnum):
    """Compare with `fit.status`, an integer array: `fit.status == ef.Status.NO_MLE`."""

    CONVERGED = 0
    """The estimate solves its equations to rounding."""
    BOUNDARY = 1
    """The best fit is a limit, such as a probability of 1. The parameters are that limit."""
    NO_MLE = 2
    """There is no finite estimate. The parameters are NaN."""
    NOT_IDENTIFIED = 3
    """The data cannot tell some parameters apart. Those are NaN."""
    INVALID_DATA = 4
    """An observation, weight or fixed parameter is invalid. The parameters are NaN."""
    NOT_CONVERGED = 5
    """The solver failed, or rounding error is too large. The parameters are the last iterate."""


def is_usable_status[T: (Array, np.ndarray)](status: T) -> T:
    """Whether the estimate is a maximum, in the interior or on a boundary."""
    return status <= Status.BOUNDARY.value


def classify_outcome(
    outcome: Array,
    *,
    is_valid: Array,
    has_estimate: Array,
    is_on_boundary: Array | bool = False,
    limit_status: Status = Status.NO_MLE,
) -> Array:
    """The status of a Newton search.

    Args:
        outcome: the search's `Outcome`.
        is_valid: whether the data, fixed parameters and prior are valid.
        has_estimate: False where it is known, without the search, that there is no estimate.
        is_on_boundary: whether the search held an entry on a boundary.
        limit_status: the status where the infimum is approached along a path to infinity.
    """
    status = jnp.where(is_on_boundary, Status.BOUNDARY, Status.CONVERGED)
    status = jnp.where(outcome == Outcome.MINIMUM, status, Status.NOT_CONVERGED)
    status = jnp.where(outcome == Outcome.LIMIT, limit_status, status)
    status = jnp.where(~has_estimate | (outcome == Outcome.UNBOUNDED), Status.NO_MLE, status)
    return jnp.where(is_valid, status, Status.INVALID_DATA).astype(jnp.int32)


class FitWarning(UserWarning):
    """Some fits in a batch have no usable estimate."""


REMEDIES = {
    Status.NO_MLE: (
        "no estimate exists, as with too few data, data that are constant to rounding, or moments "
        "that no parameters in range give; a prior can help"
    ),
    Status.NOT_CONVERGED: (
        "the solver did not converge, the data underflowed, rounding left under six digits, or the "
        "estimate does not fit the float type; "
        "try x64, a larger max_steps or rescaled data, and check any family or prior of your own"
    ),
}


class Failure(NamedTuple):
    """The fits of a batch that have one status."""

    fit_count: int
    batch_size: int
    first_index: tuple[int, ...]


_FAILED = [status for status in Status if status > Status.BOUNDARY]


def _find_most_severe(_: ModuleType, status: Array) -> Array:
    return status.max(initial=0)


def _count_failures(module: ModuleType, status: Array) -> list[tuple[Array, Array]]:
    masks = (status == code.value for code in _FAILED)
    return [(module.sum(mask), module.argmax(mask)) for mask in masks]


def read_failures(status: Array) -> dict[Status, Failure]:
    """The failures by status; none if the statuses are being traced, or are on another host.

    A device reduces the batch, so that one scalar is read if no fit has failed.
    """
    if not is_readable(status):
        return {}
    if read_reduction(_find_most_severe, status) <= Status.BOUNDARY:
        return {}
    counts = read_reduction(_count_failures, status)
    return {
        code: Failure(int(count), status.size, tuple(map(int, np.unravel_index(i, status.shape))))
        for code, (count, i) in zip(_FAILED, counts, strict=True)
        if count
    }


def warn_about_failures(
    failures: dict[Status, Failure], remedies: dict[Status, str] = REMEDIES
) -> None:
    """Give one warning that counts the failures, if there are any."""
    parts = []
    for code, remedy in remedies.items():
        if code in failures:
            count, total, index = failures[code]
            first = f", the first{describe_index(index)}" if index else ""
            parts.append(f"{count} of {total} fits have status {code.name}{first}: {remedy}.")
    if parts:
        emit_fit_warning(" ".join(parts))


def emit_fit_warning(message: str) -> None:
    warnings.warn(message, FitWarning, skip_file_prefixes=(PACKAGE_PREFIX,))


def check_status(status: Array, describe_cause: Callable[[], str]) -> dict[Status, Failure]:
    """Raise for invalid data, and otherwise return the failures."""
    if Status.INVALID_DATA in (failures := read_failures(status)):
        raise ValueError(describe_cause())
    return failures


@jit_unless_small
def find_most_severe(statuses: list[Array]) -> Array:
    """The status of a model whose independent parts have these `statuses`."""
    severity = jnp.array(_STATUS_SEVERITY)
    return functools.reduce(lambda a, b: jnp.where(severity[a] >= severity[b], a, b), statuses)
