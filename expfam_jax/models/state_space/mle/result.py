"""The result of fitting a linear Gaussian state-space model."""

from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....backend.host import jit_unless_small
from ....backend.trees import Tree, pytree, static_field
from ....estimation import covariance_labels, formatting
from ....estimation.formatting import DataFrame, FrameContents, NamedIntervals
from ....estimation.interval_methods import PROFILE, WALD, describe_interval_method
from ....estimation.model_result import ModelResult
from ....estimation.uncertainty import compute_critical_value, compute_interval
from ..model import LinearGaussianModel
from .blocks import Block
from .estimates import StateSpaceOutput
from .objective import Sequences
from .parameters import FreeParameters, Params
from .planning import choose_fit_count
from .profile import compute_profile_intervals


@jit_unless_small
def _compute_wald_intervals(
    params: Params, stderr: Params, level: Array, *, blocks: tuple[Block, ...]
) -> NamedIntervals:
    z, intervals = compute_critical_value(level), {}
    for block in blocks:
        value, error, bounds = params[block.name], stderr[block.name], block.get_bounds()
        ends = compute_interval(value, error, jnp.nan, z, *bounds)
        low, high = (
            jnp.where(block.get_index_map() < 0, value, jnp.where(error == jnp.inf, bound, end))
            for end, bound in zip(ends, bounds, strict=True)
        )
        intervals[block.name] = low, high
    return intervals


@pytree
class StateSpaceFit(ModelResult[NamedIntervals]):
    """A batch of models from `ef.fit_state_space`. Every array starts with the batch's axes.

    Printouts and frames list only the free entries, and of a covariance only its lower triangle.
    """

    _INTERVAL_METHODS = (WALD, PROFILE)

    dist: LinearGaussianModel
    """The fitted model. If the status is `NOT_IDENTIFIED`, it is one of the maxima."""
    covariance_names: tuple[str, ...] = static_field()
    """The label of each free entry, such as "transition_matrix[0, 1]"."""
    _output: StateSpaceOutput
    _inputs: tuple[FreeParameters, Sequences]
    _blocks: tuple[Block, ...] = static_field()
    _interval_method: str = static_field(default=WALD)

    @property
    def params(self) -> dict[str, Array]:
        """Each parameter that has a free entry, whole. An unidentified entry is NaN."""
        return self._restore_order(self._output.params)

    @property
    def stderr(self) -> dict[str, Array]:
        """The standard errors of `params`, from the observed information.

        They are 0 for a fixed entry or one on its boundary, and inf for an unidentified one.
        """
        return self._restore_order(self._output.stderr)

    @property
    def covariance(self) -> Array:
        """The covariance of the free entries, in the order of `covariance_names`: (..., k, k)."""
        return self._output.covariance

    def to_covariance_frame(self) -> DataFrame:
        """Tabulate `covariance`, with `covariance_names` as its labels.

        Returns:
            A square pandas frame. A batch stacks those of its fits, under a `MultiIndex`.
        """
        args = self.covariance, self.covariance_names, self.status
        return covariance_labels.build_covariance_frame(*args, None)

    @property
    @override
    def log_likelihood(self) -> Array:
        """The log-likelihood of every observation, with none left out as a burn-in."""
        return self._output.log_likelihood

    @property
    @override
    def has_prior(self) -> bool:
        return False

    def _restore_order[T](self, values: dict[str, T]) -> dict[str, T]:
        return {block.name: values[block.name] for block in self._blocks}

    def _select_entries(self, values: Params) -> dict[str, Tree]:
        arrays: Tree = {name: np.asarray(value) for name, value in values.items()}
        entries = (
            arrays[block.name][..., *index]
            for block in self._blocks
            for index in block.list_entry_indices()
        )
        return dict(zip(self.covariance_names, entries, strict=True))

    def _select_estimates(self) -> list[dict[str, Tree]]:
        return [self._select_entries(self.params), self._select_entries(self.stderr)]

    def _select_intervals(self) -> NamedIntervals:
        low, high = map(self._select_entries, formatting.split_intervals(self.confint()))
        return {label: (low[label], high[label]) for label in low}

    @override
    def _get_output(self) -> StateSpaceOutput:
        return self._output

    @override
    def _compute_intervals(self, level: float) -> NamedIntervals:
        args, dtype = (self.params, self.stderr, level), self.log_likelihood.dtype
        return self._restore_order(_compute_wald_intervals(*args, blocks=self._blocks, dtype=dtype))

    @override
    def _compute_likelihood_intervals(self, level: float, method: str) -> NamedIntervals:
        low, high = compute_profile_intervals(
            *self._inputs,
            self._output.point,
            self.status,
            level,
            chunk_size=choose_fit_count(self.dist, *self._inputs),
            dtype=self.log_likelihood.dtype,
        )
        return {name: (low[name], high[name]) for name in self.params}

    @override
    def _get_frame_contents(self) -> FrameContents:
        params, stderr = self._select_estimates()
        intervals = self._select_intervals()
        return formatting.build_frame_contents(params, stderr, intervals, self.status.ndim)

    @override
    def _describe_model(self, is_plural: bool) -> str:
        noun = "linear Gaussian models" if is_plural else "Linear Gaussian model"
        return f"{noun} by {self._describe_method()}"

    @override
    def _format_estimates(self) -> list[str]:
        columns = dict(zip(["estimate", "std. error"], self._select_estimates(), strict=True))
        prefix = describe_interval_method(self._interval_method)
        table = formatting.format_interval_table(columns, self._select_intervals(), prefix)
        return [*table, self._describe_criteria()]

    @override
    def _format_batch_estimates(self) -> list[str]:
        params, stderr = self._select_estimates()
        return formatting.format_batch_table(params, stderr, np.asarray(self.status), None, None)
