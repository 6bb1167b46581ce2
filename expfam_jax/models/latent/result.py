"""The result of fitting a model with latent states, and a mixture in particular."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import ClassVar, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Scalars
from ...backend.trees import Tree, pytree, static_field
from ...distributions.distribution import decode_parameters
from ...distributions.product import FamilyLike, get_factors, merge_parameters
from ...estimation import formatting
from ...estimation.labelling import get_entry_labels
from ...estimation.model_result import ModelResult
from ...estimation.uncertainty import compute_intervals
from ...families.categorical import Categorical
from ...inputs.labels import AxisLabels
from ...numerics.hessian_solvers import count_entries
from ...solver.status import Status
from .distribution import Mixture, get_mixture_labels, index_component_labels
from .estimates import MAX_DENSE_COORDINATES, LatentOutput, compute_standard_errors
from .mixing import Weights
from .model import LatentData
from .reading import MixtureLabels, assemble_mixture

# The most rows, components, and entries of one parameter that are printed.
_MAX_ROWS, _MAX_COLUMNS, _MAX_ENTRIES = 24, 8, 8


def format_component_table(
    params: Mapping[str, Tree], names: Iterable[object], labels: formatting.EntryLabels
) -> list[str]:
    """Format one mixture's parameters, with a column for each component."""
    rows = [
        [label, *(f"{value:.6g}" for value in values[:_MAX_COLUMNS])]
        for label, values in formatting.iterate_entries(params, 1, _MAX_ENTRIES, labels)
    ][:_MAX_ROWS]
    header = ["", *map(str, names)][: 1 + _MAX_COLUMNS]
    size = sum(leaf.size * (1 + np.iscomplexobj(leaf)) for leaf in jax.tree.leaves(params))
    return formatting.format_table(header, rows, size - len(rows) * (len(header) - 1))


@pytree
class LatentFit(ModelResult[formatting.NamedIntervals]):
    """A batch of models that were fitted by EM."""

    # The parameter that holds the probabilities of the first row's state.
    _WEIGHTS_NAME: ClassVar[str]
    _STATE_NOUN: ClassVar[str]

    _data: LatentData
    _output: LatentOutput
    _labels: MixtureLabels = static_field()
    bics: dict[int, Scalars] | None = None
    """The BIC by number of components or states; infinite where no run has a regular maximum."""

    def _build_mixture(self) -> Mixture:
        """The distribution of the first row."""
        weights = Weights(self._output.state_params[self._WEIGHTS_NAME])
        return assemble_mixture(self._data, self._labels, weights, self._output.values)

    def _count_states(self) -> int:
        return self._output.state_params[self._WEIGHTS_NAME].shape[-1]

    @property
    def family(self) -> FamilyLike:
        """The family of each component or state."""
        return self._build_mixture().components.family

    @property
    def params(self) -> dict[str, Array]:
        """The probabilities of the components or states, and the family's estimates, by name."""
        return self._merge_by_name(self._output.state_params, self._output.values)

    @property
    def stderr(self) -> dict[str, Array]:
        """The standard errors of `params`, from the observed information. Computed when read."""
        return self._merge_by_name(*self._compute_errors())

    @property
    @override
    def log_likelihood(self) -> Array:
        """The log-likelihood at the estimate, without any prior."""
        return self._output.log_likelihood

    @property
    def trace(self) -> Array:
        """The log-likelihood, plus any log-prior, at the start and after each step.

        It has `max_steps + 1` entries, of which those past `steps` repeat the last.
        """
        return self._output.trace

    @property
    def steps(self) -> Array:
        """The number of passes over the data that the chosen restart took, after its first."""
        return self._output.step_count

    @property
    @override
    def has_prior(self) -> bool:
        priors = self._data.state_prior, *(emission.prior for emission in self._data.emissions)
        return any(prior is not None for prior in priors)

    def _merge_by_name(
        self, state_params: dict[str, Array], factor_values: Tree
    ) -> dict[str, Array]:
        family = self.family
        decoded = [
            decode_parameters(factor.spec, {name: values[name] for name in factor.free_names})
            for factor, values in zip(get_factors(family), factor_values, strict=True)
        ]
        return dict(sorted(state_params.items())) | merge_parameters(family, decoded)

    def _get_entry_labels(self) -> formatting.EntryLabels:
        return get_entry_labels(self._build_mixture().components)

    def _count_coordinates(self) -> int:
        return count_entries(self._output.point.value) // max(self.status.size, 1)

    @property
    def _has_errors(self) -> bool:
        return self._count_coordinates() <= MAX_DENSE_COORDINATES

    def _compute_errors(self) -> Tree:
        if not self._has_errors:
            raise ValueError(
                f"Standard errors need the whole Hessian, of at most {MAX_DENSE_COORDINATES:,} "
                f"entries of the parameters, but this model has {self._count_coordinates():,}."
            )
        return compute_standard_errors(self._data, self._output)

    @override
    def _get_output(self) -> LatentOutput:
        return self._output

    @override
    def _compute_intervals(self, level: float) -> formatting.NamedIntervals:
        (state_errors, factor_errors), output = self._compute_errors(), self._output
        categorical, names = Categorical._with_event_size(self._count_states(), ""), [*state_errors]
        families = [*[categorical] * len(names), *get_factors(self.family)]
        values = [*({"probs": output.state_params[name]} for name in names), *output.values]
        errors = [*({"probs": state_errors[name]} for name in names), *factor_errors]
        dtype = output.log_likelihood.dtype
        ends = [
            compute_intervals(f._bound, v, e, dict.fromkeys(v, jnp.nan), level, dtype=dtype)
            for f, v, e in zip(families, values, errors, strict=True)
        ]
        low, high = (
            self._merge_by_name(
                {name: side[i]["probs"] for i, name in enumerate(names)}, side[len(names) :]
            )
            for side in zip(*ends, strict=True)
        )
        return {name: (low[name], high[name]) for name in low}

    @override
    def _get_frame_contents(self) -> formatting.FrameContents:
        estimates = self.params, self.stderr, self.confint()
        return formatting.build_frame_contents(
            *estimates, self.status.ndim, self._get_entry_labels()
        )

    @override
    def _get_batch_labels(self) -> AxisLabels | None:
        return get_mixture_labels(self._labels.axis_labels[0])

    @override
    def _index_labels(self, index: object) -> Self:
        shape, labels = (*self.status.shape, self._count_states()), self._labels
        axis_labels = tuple(index_component_labels(a, shape, index) for a in labels.axis_labels)
        return dataclasses.replace(self, _labels=labels._replace(axis_labels=axis_labels))

    @override
    def _describe_status(self) -> str:
        return f"{super()._describe_status()} after {self.steps} steps"

    def _get_printed_params(self) -> dict[str, Array]:
        """Each array's first axis runs along the columns of the printed table."""
        return self.params

    @override
    def _format_estimates(self) -> list[str]:
        lines = format_component_table(
            self._get_printed_params(), range(self._count_states()), self._get_entry_labels()
        )
        lines.append(self._describe_criteria())
        if self.bics:
            bics = ", ".join(f"{count}: {bic:.6g}" for count, bic in self.bics.items())
            lines.append(f"BIC by number of {self._STATE_NOUN}: {bics}")
        return lines


@pytree
class MixtureFit(LatentFit):
    """A batch of fitted mixtures. Parameters have the batch's axes, then an axis of components."""

    _WEIGHTS_NAME = "weights"
    _STATE_NOUN = "components"

    @property
    def dist(self) -> Mixture:
        """The fitted mixture."""
        return self._build_mixture()

    @property
    def components(self) -> int:
        """The number of mixture components."""
        return self._count_states()

    @override
    def _describe_model(self, is_plural: bool) -> str:
        noun = "mixtures" if is_plural else "Mixture"
        return f"{noun} of {self.components} × {self.family!r} by {self._describe_method()}"


def choose_by_bic[Fit: LatentFit](fits: dict[int, Fit]) -> Fit:
    """The fit with the lowest BIC, among those that do not owe it to a spurious component."""
    # On the host, so that the comparison compiles nothing.
    bics = {k: np.where(int(f.status) == Status.NO_MLE, np.inf, f.bic) for k, f in fits.items()}
    best = min(fits, key=lambda k: float(bics[k]) + 2 * float(fits[k]._output.penalty))
    bics = {k: np.where(bic < bics[best], np.inf, bic) for k, bic in bics.items()}
    return dataclasses.replace(fits[best], bics=jax.device_put(bics))
