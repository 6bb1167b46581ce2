"""A fitted state-space model without its observations."""

import dataclasses
from typing import Annotated, override

from ...backend.event_ndims import EventNdim
from ...backend.trees import pytree
from ...estimation.formatting import NamedIntervals
from ...models.state_space.mle.parameters import get_block_ndims
from ...models.state_space.mle.result import StateSpaceFit
from .errors import is_printed_level, raise_missing


@pytree
class LoadedStateSpaceFit(StateSpaceFit):
    """A `StateSpaceFit` whose `_inputs` is None."""

    _: dataclasses.KW_ONLY
    # At `PRINTED_LEVEL`, if those are the default.
    _profile_intervals: Annotated[
        NamedIntervals | None, EventNdim(lambda fit, _: get_block_ndims(fit._blocks))
    ]

    @override
    def _compute_likelihood_intervals(self, level: float, method: str) -> NamedIntervals:
        if self._profile_intervals is None or not is_printed_level(level):
            raise_missing("A profile interval", remedy='Use method="wald", or fit the model again.')
        return self._restore_order(self._profile_intervals)
