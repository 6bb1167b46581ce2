"""A hidden Markov model with emissions from any family."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from ...backend.batching import Shape, broadcast_batch, index_batch
from ...backend.event_ndims import Matrices
from ...backend.precision import get_result_dtype
from ...backend.trees import Tree, is_traced
from ...data.observations import read_mask
from ...distributions.product import DistributionLike, get_factors
from ...inputs.conversion import DataLike, RowsLike, as_shape, check_key, read_count
from ...inputs.dataframes import check_time_order, is_series
from ...inputs.label_indexing import resolve_labels
from ...inputs.labels import AxisLabels, align_value, get_axis_names
from ...inputs.relabelling import get_labels
from ...inputs.validation import format_array
from ..latent.distribution import Mixture, get_mixture_labels
from ..latent.mixing import Weights
from . import inference
from .filters import choose_filter
from .inference import Element, Series
from .sequences import check_rectangular, mark_observed_steps
from .states import ChainArrays, convert_to_logits

# Each step costs the square of the number of states.
MAX_STATES = 4096


def _align_states(initial: object, matrix: object, emissions: DistributionLike) -> tuple[Any, Any]:
    """Order labelled probabilities like the first argument that names the states."""
    candidates = [
        (get_labels(emissions) or AxisLabels()).get_batch_names(-1),
        *get_axis_names(initial)[-1:],
        *get_axis_names(matrix)[:1],
    ]
    names = next((n for n in candidates if n is not None and not n.is_default), None)
    return (
        align_value(initial, 0, AxisLabels((names,)), "initial_probs"),
        align_value(matrix, 0, AxisLabels((names, names)), "transition_matrix"),
    )


def _format_probs(probs: object) -> object:
    return format_array(probs) if isinstance(probs, jax.Array) and not is_traced(probs) else probs


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, repr=False, eq=False)
class HiddenMarkovModel:
    """A batch of Markov chains of hidden states, each of which emits one observation at each step.

    In each method, `x` has shape `(time, *batch, *event_shape)`, and its batch axes broadcast
    against `batch_shape`. A step is missing where `x` is NaN, or where the mask `where` is false.
    That mask has shape `(time,)` or `(time, *batch)`. Shaped like `x`, it marks the observed
    columns of a product or a Gaussian. To give sequences unequal lengths, mask their last steps.

    >>> import expfam_jax as ef
    >>> h = ef.HiddenMarkovModel([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ef.Poisson([1.0, 9.0]))
    >>> h.decode_states([0, 2, 4, 1, 11, 4, 8]).tolist()
    [0, 0, 0, 0, 1, 1, 1]

    Args:
        initial_probs: the probabilities of the first state, of shape `(..., k)`.
        transition_matrix: of shape `(..., k, k)`. Row i holds the probabilities of the state that
            follows state i.
        emissions: a distribution, or a product of them, whose last batch axis has length k.
    """

    _first: Mixture  # The distribution of the first observation.
    transition_matrix: Matrices
    """The probability of moving from the state of each row to that of each column."""

    def __init__(
        self, initial_probs: DataLike, transition_matrix: DataLike, emissions: DistributionLike
    ) -> None:
        if not (isinstance(emissions, DistributionLike) and emissions.batch_shape):
            raise TypeError(
                "emissions must be one distribution whose last batch axis runs along the states, "
                f"such as ef.Normal([0.0, 5.0], 1.0), not {emissions!r}."
            )
        if (count := emissions.batch_shape[-1]) > MAX_STATES:
            raise ValueError(f"emissions has {count:,} states, but the limit is {MAX_STATES:,}.")
        initial, matrix = _align_states(initial_probs, transition_matrix, emissions)
        initial = Weights.read_argument(initial, "initial_probs")
        matrix = Weights.read_argument(matrix, "The rows of transition_matrix").values
        if initial.values.shape[-1] != count or matrix.shape[-2:] != (count, count):
            raise ValueError(
                f"emissions has {count} states, so initial_probs must end in shape ({count},) and "
                f"transition_matrix in ({count}, {count}), but their shapes are "
                f"{initial.values.shape} and {matrix.shape}."
            )
        shapes = initial.values.shape[:-1], matrix.shape[:-2], emissions.batch_shape[:-1]
        _broadcast_batches("initial_probs, transition_matrix and emissions", *shapes)
        self._first = Mixture.tree_unflatten((), (initial, emissions))
        self.transition_matrix = matrix

    def tree_flatten(self) -> tuple[Tree, None]:
        return (self._first, self.transition_matrix), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Tree) -> HiddenMarkovModel:
        model = object.__new__(cls)
        model._first, model.transition_matrix = children
        return model

    @property
    def initial_probs(self) -> Array:
        """The probability of each state at the first step, along a last axis."""
        return self._first.weights

    @property
    def emissions(self) -> DistributionLike:
        """One distribution, whose last batch axis runs along the states."""
        return self._first.components

    @property
    def state_count(self) -> int:
        """The number of hidden states."""
        return self._first.component_count

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of models."""
        return np.broadcast_shapes(self._first.batch_shape, self.transition_matrix.shape[:-2])

    @property
    def event_shape(self) -> Shape:
        """The shape of the observation at one step."""
        return self._first.event_shape

    @property
    def params(self) -> dict[str, Array]:
        """The initial and transition probabilities, and the emissions' parameters, by name."""
        chain = ChainArrays(self.initial_probs, self.transition_matrix)
        return chain._asdict() | self.emissions.params

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels along the last axis of x, from a fitted frame or from the emissions."""
        return self._first.column_names

    def _with_first(self, first: Mixture) -> HiddenMarkovModel:
        return HiddenMarkovModel.tree_unflatten(None, (first, self.transition_matrix))

    def _split_parameters(self) -> tuple[ChainArrays, DistributionLike]:
        """The logits from which EM starts, and the emissions."""
        chain = ChainArrays(self.initial_probs, self.transition_matrix)
        return jax.tree.map(convert_to_logits, chain), self.emissions

    def drop_labels(self) -> HiddenMarkovModel:
        """Return the same model without its labels, so that it matches columns by position."""
        return self._with_first(self._first.drop_labels())

    def __getitem__(self, index: object) -> HiddenMarkovModel:
        """Index the batch axes. For a state, index `emissions`."""
        labels = get_mixture_labels(get_factors(self.emissions)[0]._axis_labels)
        index = resolve_labels(index, labels, self.batch_shape)
        parts = self.initial_probs, self.transition_matrix
        initial, matrix = broadcast_batch(parts, [1, 2], self.batch_shape)
        first = self._first._with_mixing(Weights(initial))[index]
        return HiddenMarkovModel.tree_unflatten(None, (first, index_batch(matrix, [2], index)))

    def __repr__(self) -> str:
        return (
            f"HiddenMarkovModel(initial_probs={_format_probs(self.initial_probs)}, "
            f"transition_matrix={_format_probs(self.transition_matrix)}, "
            f"emissions={self.emissions!r})"
        )

    def _read_series(self, x: object, where: object) -> tuple[Series, Shape]:
        """The observations as arrays, and the batch shape of a result."""
        check_rectangular(x, "Pad them with NaN, and put time along the first axis.")
        check_time_order(x, "x")
        # The index of a series is time, whatever labels the batch has.
        x, where = (
            value if is_series(value) else self._first._align_argument(value, name)
            for value, name in ((x, "x"), (where, "where"))
        )
        columns, masks, row_mask = self._first._read_columns(x, where)
        families = [factor.family._bound for factor in get_factors(self.emissions)]
        shapes = [
            np.shape(column)[: np.ndim(column) - len(family.event_shape)]
            for family, column in zip(families, columns, strict=True)
        ]
        if not all(shape and shape[0] for shape in shapes):
            raise ValueError(
                f"x needs a first axis of time with at least one step, before the event's shape "
                f"{self.event_shape}."
            )
        candidates = mark_observed_steps(families, columns, masks), read_mask(row_mask)
        step_masks = [mask for mask in candidates if mask is not None]
        for mask in step_masks:
            if mask.shape[:1] != shapes[0][:1]:
                raise ValueError(
                    f"where has shape {mask.shape}, but needs a first axis with an entry for each "
                    f"of the {shapes[0][0]} steps of x."
                )
            shapes.append(mask.shape)
        batches = self.batch_shape, *(shape[1:] for shape in shapes)
        return Series(columns, masks, step_masks), _broadcast_batches("the model and x", *batches)

    def _evaluate_sequences(
        self,
        function: Callable[[Element], Array],
        x: object,
        where: object,
        key: Array | None = None,
        **options: object,
    ) -> Array:
        series, batch_shape = self._read_series(x, where)
        return inference.evaluate_sequences(
            self._first.drop_labels(),
            self.transition_matrix,
            series,
            key,
            function=function,
            method=choose_filter(self.transition_matrix),
            batch_shape=batch_shape,
            dtype=get_result_dtype(self, series.columns),
            **options,
        )

    def log_prob(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Return the log-density of each whole sequence, with the broadcast batch shape."""
        return self._evaluate_sequences(Element.compute_log_prob, x, where)

    def filter_states(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Compute the probability of each state, given the observations up to its step.

        Returns:
            An array of shape `(time, *batch, k)`. It is NaN from an impossible observation on.
        """
        return self._evaluate_sequences(Element.filter_states, x, where, has_time=True)

    def smooth_states(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Compute the probability of each state, given the whole sequence.

        Returns:
            An array of shape `(time, *batch, k)`. It is NaN for an impossible sequence.
        """
        return self._evaluate_sequences(Element.smooth_states, x, where, has_time=True)

    def count_transitions(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Compute the expected number of each transition, up to a sequence's last observed step.

        Returns:
            An array of shape `(*batch, k, k)`, ordered like `transition_matrix`.
        """
        return self._evaluate_sequences(Element.count_transitions, x, where)

    def decode_states(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Find the likeliest path of states, by Viterbi's algorithm.

        Returns:
            Integers of shape `(time, *batch)`. They are −1 after a sequence's last observed step,
            and throughout an impossible sequence.
        """
        return self._evaluate_sequences(Element.decode_states, x, where, has_time=True)

    def forecast_states(self, x: RowsLike, step_count: int, where: RowsLike | None = None) -> Array:
        """Compute the probability of each state in the `step_count` steps after the last row of x.

        Returns:
            An array of shape `(step_count, *batch, k)`.
        """
        step_count = read_count(step_count, "step_count")
        return self._evaluate_sequences(
            Element.filter_states, x, where, has_time=True, step_count=step_count
        )

    def forecast_observations(
        self, x: RowsLike, step_count: int, where: RowsLike | None = None
    ) -> Mixture:
        """Compute the distribution of each of the `step_count` observations that follow x.

        Returns:
            A `Mixture` of batch shape `(step_count, *batch)`.
        """
        return self._first._with_mixing(Weights(self.forecast_states(x, step_count, where)))

    def stationary_probs(self) -> Array:
        """Return each state's long-run share of the steps, of shape `(*batch_shape, k)`.

        If the chain has several stationary distributions, `initial_probs` selects this one.
        """
        return inference.compute_stationary_probs(self.initial_probs, self.transition_matrix)

    def sample(self, key: Array, length: int, shape: int | Shape = ()) -> tuple[Array, Array]:
        """Draw sequences. They have no gradient in the initial or transition probabilities.

        Args:
            key: a JAX random key.
            length: the number of time steps.
            shape: the number or shape of the draws from each model.

        Returns:
            The states, of shape `(length, *shape, *batch_shape)`, and the observations, which also
            have the event's axes.
        """
        check_key(key, "sample")
        sizes = read_count(length, "length"), as_shape(shape), self.batch_shape
        return inference.draw_sequences(
            self._first.drop_labels(), self.transition_matrix, key, *sizes
        )

    def sample_posterior(
        self, key: Array, x: RowsLike, shape: int | Shape = (), where: RowsLike | None = None
    ) -> Array:
        """Draw paths of states, given the observations.

        Args:
            key: a JAX random key.
            shape: the number or shape of the draws for each sequence.

        Returns:
            Integers of shape `(time, *shape, *batch)`. They are −1 for an impossible sequence.
        """
        check_key(key, "sample_posterior")
        options = {"draw_shape": as_shape(shape), "has_time": True}
        return self._evaluate_sequences(Element.draw_paths, x, where, key, **options)


def _broadcast_batches(name: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The batch shapes of {name} do not broadcast: {', '.join(map(str, shapes))}. Time "
            "lies along the first axis of a sequence, and states along the last of a parameter."
        ) from None
