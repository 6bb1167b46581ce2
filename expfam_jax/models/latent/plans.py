"""The EM runs that a fit's arguments ask for, and the choice among their results."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
from jax import Array

from ...backend.batching import get_batch_shape
from ...backend.event_ndims import get_event_ndims
from ...backend.trees import is_traced
from ...inputs.conversion import check_key
from ...solver.status import Status, check_status, warn_about_failures
from . import reading
from .estimates import LatentSettings
from .result import LatentFit, choose_by_bic


class ModelKind(NamedTuple):
    """The names that a fit's messages use, and its largest number of states."""

    function_name: str
    argument_name: str  # Of the number of components or states.
    noun: str
    max_count: int


class FitPlan(NamedTuple):
    kind: ModelKind
    key: Array
    counts: list[int]  # The numbers of states to try, in increasing order.
    is_selection: bool
    restart_count: int
    max_steps: int
    accelerate: bool

    def fit_candidates[Fit: LatentFit](
        self, fit_count: Callable[[LatentSettings], Fit], inputs: reading.ParsedInputs, limit: int
    ) -> Fit:
        """Fit each number of states up to `limit`, choose by BIC, and report any failure."""
        data, noun = inputs.data, self.kind.noun
        if self.is_selection and (is_traced(data) or get_batch_shape(data, get_event_ndims(data))):
            raise ValueError(
                f"Choosing the number of {noun}s needs one data set, outside jit. Otherwise fit "
                "each number, and compare their bic."
            )
        fits = {
            count: fit_count(self._create_settings(count))
            for count in self.counts
            if count <= limit
        }
        result = choose_by_bic(fits) if self.is_selection else fits[self.counts[0]]
        remedies = {
            Status.NO_MLE: (
                f"in every restart a {noun} collapsed onto too few points or emptied, so the "
                f"parameters are the last finite ones, if any; use fewer {noun}s, more restarts, "
                "or a prior"
            ),
            Status.NOT_CONVERGED: (
                "EM had not converged, the data underflowed, or rounding error is too large; raise "
                "max_steps, enable x64, or shift the data"
            ),
        }
        warn_about_failures(check_status(result.status, inputs.describe_invalid_data), remedies)
        return result

    def _create_settings(self, count: int) -> LatentSettings:
        restart_count = self.restart_count if count > 1 else 1
        return LatentSettings(count, restart_count, self.max_steps, self.accelerate)


def read_plan(
    kind: ModelKind,
    key: Array,
    count: int | Iterable[int] | None,
    init_count: int | None,
    restarts: int,
    max_steps: int,
    accelerate: bool,
) -> FitPlan:
    """`init_count` is the number of states in the argument `init`, if there is one."""
    if init_count is None or isinstance(key, jax.Array):
        check_key(key, kind.function_name)
    if init_count is not None:
        if count not in (None, init_count):
            raise ValueError(f"{kind.argument_name} is {count}, but init has {init_count}.")
        count, restarts, key = init_count, 1, jax.random.key(0)
    if count is None:
        raise TypeError(f"{kind.function_name} needs the number of {kind.noun}s, or an init.")
    counts = reading.read_component_counts(count, kind.argument_name, kind.max_count)
    return FitPlan(
        kind, key, *counts, *reading.read_run_counts(restarts, max_steps), bool(accelerate)
    )
