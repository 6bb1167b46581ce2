"""The result of fitting a hidden Markov model."""

from typing import override

import numpy as np
from jax import Array

from ...backend.trees import pytree
from ..latent.result import LatentFit
from .distribution import HiddenMarkovModel


@pytree
class HiddenMarkovFit(LatentFit):
    """A batch of fitted hidden Markov models. Parameters have the batch's axes, then the states'.

    Initial probabilities of 0, which one sequence always gives, do not make the status `BOUNDARY`.
    """

    _WEIGHTS_NAME = "initial_probs"
    _STATE_NOUN = "states"

    @property
    def dist(self) -> HiddenMarkovModel:
        """The fitted model."""
        parts = self._build_mixture(), self._output.state_params["transition_matrix"]
        return HiddenMarkovModel.tree_unflatten(None, parts)

    @property
    def state_count(self) -> int:
        """The number of hidden states."""
        return self._count_states()

    @override
    def _get_printed_params(self) -> dict[str, Array]:
        params = self.params
        matrix = np.asarray(params.pop("transition_matrix"))
        return params | {f"from {state} to": row for state, row in enumerate(matrix)}

    @override
    def _describe_model(self, is_plural: bool) -> str:
        noun = "hidden Markov models" if is_plural else "Hidden Markov model"
        return f"{noun} of {self.state_count} × {self.family!r} by {self._describe_method()}"
