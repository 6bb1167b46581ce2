"""The public `LinearGaussianModel`."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import jax
import numpy as np
from jax import Array

from ...backend.batching import Shape, get_batch_shape, index_batch
from ...backend.event_ndims import get_event_ndims
from ...backend.trees import Tree
from ...data.dataset import RowAligner
from ...distributions.distribution import Distribution
from ...families.multivariate_normal import MultivariateNormal
from ...inputs.conversion import DataLike, as_shape, check_key, read_count
from ...inputs.covariances import check_finite
from ...inputs.dataframes import get_column_names
from ...inputs.labels import AxisLabels, as_names
from ...inputs.validation import check_broadcast, format_tree
from ...numerics.gaussian_updates import Gaussian
from . import estimators, evaluation
from .arguments import EntryNames, move_axis, read_initial, read_system
from .series import Series, check_observations, read_step_mask, read_steps
from .system import EVENT_AXES, EVENT_NDIMS, System


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(init=False, repr=False, eq=False)
class LinearGaussianModel:
    """A linear Gaussian state-space model, or a batch of them.

    With n states, m observed entries and k inputs u, the states x and the observations y follow

        x[t + 1] = F x[t] + b + B u[t] + N(0, Q)
        y[t]     = H x[t] + d + D u[t] + N(0, R)

    Each argument is an attribute, and may have leading batch axes. A scalar is a 1 × 1 matrix.
    Q and R may be singular or 0, and derivatives in them are exact there too.

    In each method, `y` has shape `(time, ..., m)`, or `(time,)` if m is 1, and its middle axes
    broadcast against `batch_shape`. NaN marks a missing entry. `inputs` has shape `(time, ..., k)`.
    `where` has the leading axes of `y`, and is false at missing steps or entries, and after the end
    of a shorter sequence. The columns of a frame are matched by name.

    A method that returns distributions gives one MultivariateNormal, whose first batch axis is
    time. So that a singular covariance is valid there, each variance is raised by its rounding
    error, and a variance of 0 becomes 1e-100, or 1e-38 in float32.

    >>> import expfam_jax as ef
    >>> model = ef.LinearGaussianModel(ef.Normal(0.0, 1.0), 1.0, 0.5, 1.0, 1.0)
    >>> y = [2.0, float("nan"), 3.0]
    >>> [round(x, 2) for x in model.smooth_states(y).mean()[:, 0].tolist()]
    [1.4, 1.8, 2.2]
    >>> round(float(model.log_prob(y)), 3)
    -4.443

    Args:
        initial: the Gaussian distribution of x[0], the state at the first observation.
        transition_matrix: F, of shape `(..., n, n)`.
        transition_covariance: Q, of shape `(..., n, n)`.
        observation_matrix: H, of shape `(..., m, n)`.
        observation_covariance: R, of shape `(..., m, m)`.
        transition_offset: b, of shape `(..., n)`.
        observation_offset: d, of shape `(..., m)`.
        transition_input_matrix: B, of shape `(..., n, k)`.
        observation_input_matrix: D, of shape `(..., m, k)`.
        time_varying: the names of the arguments that have a time axis before all their other
            axes. It must cover the data and any forecast, and later steps are ignored.
    """

    _system: System
    _names: EntryNames

    def __init__(
        self,
        initial: Distribution,
        transition_matrix: DataLike,
        transition_covariance: DataLike,
        observation_matrix: DataLike,
        observation_covariance: DataLike,
        *,
        transition_offset: DataLike | None = None,
        observation_offset: DataLike | None = None,
        transition_input_matrix: DataLike | None = None,
        observation_input_matrix: DataLike | None = None,
        time_varying: str | Iterable[str] = (),
    ) -> None:
        arguments, names = read_initial(initial)
        arguments |= {
            "transition_matrix": transition_matrix,
            "transition_covariance": transition_covariance,
            "observation_matrix": observation_matrix,
            "observation_covariance": observation_covariance,
            "transition_offset": transition_offset,
            "observation_offset": observation_offset,
            "transition_input_matrix": transition_input_matrix,
            "observation_input_matrix": observation_input_matrix,
        }
        self._system, self._names = read_system(arguments, time_varying, names)

    def tree_flatten(self) -> tuple[tuple[System], EntryNames]:
        return (self._system,), self._names

    @classmethod
    def tree_unflatten(cls, names: EntryNames, children: Tree) -> LinearGaussianModel:
        model = object.__new__(cls)
        (model._system,), model._names = children, names
        return model

    def _with_system(self, system: System) -> LinearGaussianModel:
        return self.tree_unflatten(self._names, (system,))

    @property
    def params(self) -> dict[str, Array]:
        """The arrays that were given, by name, with `initial_loc` and `initial_covariance`."""
        return {name: getattr(self, name) for name in EVENT_AXES if name in self._system.values}

    def __getattr__(self, name: str) -> Tree:
        if name not in EVENT_AXES:
            raise AttributeError(f"This model has no attribute {name!r}.")
        value = self._system.values.get(name)
        if value is None or name not in self.time_varying:
            return value
        return move_axis(value, -1 - EVENT_NDIMS[name], 0)

    @property
    def initial(self) -> Distribution:
        """The MultivariateNormal of the first state."""
        labels = AxisLabels((), self._names.state)
        return _create_normal(Gaussian(self.initial_loc, self.initial_covariance), labels)

    @property
    def time_varying(self) -> tuple[str, ...]:
        """The names of the arrays whose first axis is time."""
        return self._system.time_varying

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of models."""
        return get_batch_shape(self._system, get_event_ndims(self._system))

    @property
    def state_size(self) -> int:
        """The length n of a state."""
        return self._system.state_size

    @property
    def observation_size(self) -> int:
        """The length m of an observation."""
        return self._system.observation_size

    @property
    def input_size(self) -> int:
        """The length k of an input, or 0 if the model has no input matrix."""
        values = self._system.values
        return max((a.shape[-1] for name, a in values.items() if "input" in name), default=0)

    @property
    def state_names(self) -> tuple[Hashable, ...] | None:
        """The labels of a state's entries, from `initial` or from matrices given as frames."""
        return None if self._names.state is None else tuple(self._names.state)

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels of an observation's entries, from matrices given as frames."""
        return None if self._names.observation is None else tuple(self._names.observation)

    def drop_labels(self) -> LinearGaussianModel:
        """Return the same model without its labels, so that it matches columns by position."""
        return self.tree_unflatten(EntryNames(), (self._system,))

    def replace(
        self, *, time_varying: str | Iterable[str] | None = None, **arguments: object
    ) -> LinearGaussianModel:
        """Return a model with other values of some arguments, or of some entries of `params`.

        >>> import expfam_jax as ef
        >>> model = ef.LinearGaussianModel(ef.Normal(0.0, 1.0), 1.0, 0.5, 1.0, 1.0)
        >>> model.replace(transition_matrix=0.25).transition_matrix.tolist()
        [[0.25]]
        """
        names = self._names
        if "initial" in arguments:
            initial, initial_names = read_initial(arguments.pop("initial"), names.state)
            arguments, names = initial | arguments, names._replace(state=initial_names.state)
        if unknown := arguments.keys() - EVENT_AXES.keys():
            raise TypeError(
                f"replace takes initial, {', '.join(EVENT_AXES)} and time_varying, but got "
                f"{unknown.pop()!r}."
            )
        arguments = self.params | arguments
        if time_varying is None:
            time_varying = [name for name in self.time_varying if arguments[name] is not None]
        system, names = read_system(arguments, time_varying, names)
        return self.tree_unflatten(names, (system,))

    def __getitem__(self, index: object) -> LinearGaussianModel:
        """Index the batch axes."""
        return self._with_system(index_batch(self._system, get_event_ndims(self._system), index))

    def __repr__(self) -> str:
        values = self._system.values
        has_arrays = all(isinstance(value, jax.Array) for value in values.values())
        items = (self.params if has_arrays else values).items()
        arguments = [f"{name}={format_tree(value)}" for name, value in items]
        arguments += [f"time_varying={self.time_varying}"] * bool(self.time_varying)
        return f"LinearGaussianModel({', '.join(arguments)})"

    def log_prob(
        self, y: DataLike, *, inputs: DataLike | None = None, where: DataLike | None = None
    ) -> Array:
        """Return the log-likelihood of each whole sequence, with the broadcast batch shape.

        An entry that the earlier ones determine exactly adds 0, or −∞ if it contradicts them.
        """
        return evaluation.evaluate_log_prob(
            self._system, self._read_time_first(y, inputs, where)[0]
        )

    def filter_states(
        self, y: DataLike, *, inputs: DataLike | None = None, where: DataLike | None = None
    ) -> Distribution:
        """Return the distribution of each x[t] given y[0], ..., y[t]."""
        return self._compute_distributions(estimators.filter_states, y, inputs, where)

    def smooth_states(
        self, y: DataLike, *, inputs: DataLike | None = None, where: DataLike | None = None
    ) -> Distribution:
        """Return the distribution of each x[t] given the whole sequence."""
        return self._compute_distributions(estimators.smooth_states, y, inputs, where)

    def predict_states(
        self, y: DataLike, *, inputs: DataLike | None = None, where: DataLike | None = None
    ) -> Distribution:
        """Return the distribution of each x[t] given y[0], ..., y[t − 1]."""
        return self._compute_distributions(estimators.predict_states, y, inputs, where)

    def predict_observations(
        self, y: DataLike, *, inputs: DataLike | None = None, where: DataLike | None = None
    ) -> Distribution:
        """Return the distribution of each y[t] given y[0], ..., y[t − 1]."""
        return self._compute_distributions(estimators.predict_observations, y, inputs, where)

    def forecast_states(
        self,
        y: DataLike,
        step_count: int,
        *,
        inputs: DataLike | None = None,
        where: DataLike | None = None,
    ) -> Distribution:
        """Like `forecast_observations`, for the states at those steps."""
        count = read_count(step_count, "step_count")
        return self._compute_distributions(estimators.predict_states, y, inputs, where, count)

    def forecast_observations(
        self,
        y: DataLike,
        step_count: int,
        *,
        inputs: DataLike | None = None,
        where: DataLike | None = None,
    ) -> Distribution:
        """Return the distribution of each of the next observations, given the whole sequence.

        >>> import expfam_jax as ef
        >>> model = ef.LinearGaussianModel(ef.Normal(0.0, 1.0), 1.0, 0.5, 1.0, 1.0)
        >>> forecast = model.forecast_observations([2.0], 3)
        >>> forecast.loc[:, 0].tolist(), forecast.covariance_matrix[:, 0, 0].tolist()
        ([1.0, 1.0, 1.0], [2.0, 2.5, 3.0])

        Args:
            y: the observations so far. The forecast starts after the last row, even if that is
                missing.
            step_count: the number of steps to forecast.
            inputs: those of `len(y) + step_count` steps.
            where: false at the missing steps or entries of `y`.

        Returns:
            A MultivariateNormal whose first batch axis has length `step_count`.
        """
        count = read_count(step_count, "step_count")
        return self._compute_distributions(estimators.predict_observations, y, inputs, where, count)

    def sample(
        self,
        key: Array,
        length: int,
        shape: int | Sequence[int] = (),
        *,
        inputs: DataLike | None = None,
    ) -> tuple[Array, Array]:
        """Draw sequences.

        Args:
            key: a PRNG key.
            length: the number of time steps.
            shape: that of the independent draws from each model.
            inputs: those of `length` steps.

        Returns:
            The states, of shape `(length, *shape, *batch_shape, n)`, and the observations, which
            end in an axis of length m.
        """
        check_key(key, "sample")
        length = read_count(length, "length")
        controls = self._read_inputs(inputs, length)
        self._check_batches(controls)
        return evaluation.draw_paths(
            key, self._system, controls, length=length, shape=as_shape(shape)
        )

    def sample_posterior(
        self,
        key: Array,
        y: DataLike,
        shape: int | Sequence[int] = (),
        *,
        inputs: DataLike | None = None,
        where: DataLike | None = None,
    ) -> Array:
        """Draw whole paths of states given `y`, as an array of shape `(time, *shape, ..., n)`."""
        check_key(key, "sample_posterior")
        series, _ = self._read_time_first(y, inputs, where)
        return evaluation.draw_posterior_paths(key, self._system, series, shape=as_shape(shape))

    def _compute_distributions(
        self,
        estimator: evaluation.Estimator,
        y: object,
        inputs: object,
        where: object,
        step_count: int = 0,
    ) -> Distribution:
        series, labels = self._read_time_first(y, inputs, where, step_count)
        gaussian = evaluation.evaluate_estimator(estimator, self._system, series, step_count)
        rows = None if step_count else labels.batch[0]
        is_state = estimator is not estimators.predict_observations
        batch = (rows, *[None] * (gaussian.mean.ndim - 2))
        labels = AxisLabels(batch, self._names.state if is_state else labels.event)
        return _create_normal(gaussian, labels.drop_default_batch())

    def _read_inputs(self, inputs: object, length: int) -> Array | None:
        """Also checks that the time-varying arrays have `length` steps."""
        for name in self.time_varying:
            if (actual := self._system.values[name].shape[-1 - EVENT_NDIMS[name]]) < length:
                raise ValueError(
                    f"{name} varies with time, and has {actual} steps, but {length} are needed."
                )
        if (inputs is None) != (self.input_size == 0):
            raise ValueError(
                "inputs must be given exactly if the model has a transition_input_matrix or an "
                "observation_input_matrix."
            )
        if inputs is None:
            return None
        array = read_steps(inputs, self.input_size, self._names.input, "inputs")
        if len(array) != length:
            raise ValueError(
                f"inputs must have a row for each of the {length} steps, including those of any "
                f"forecast, but has {len(array)}."
            )
        check_finite(array, "inputs")
        return array

    def _check_batches(self, data: Tree) -> None:
        steps = [np.broadcast_to(0, array.shape[1:]) for array in jax.tree.leaves(data)]
        check_broadcast(
            (self._system, steps),
            get_event_ndims(self._system) + [1] * len(steps),
            "the model and the data (time_varying marks a model's time axis)",
        )

    def _read_time_first(
        self, y: object, inputs: object, where: object, step_count: int = 0
    ) -> tuple[Series, AxisLabels]:
        """Convert the data, and leave their time axes first."""
        columns, aligner = self._names.observation or as_names(get_column_names(y)), RowAligner(0)
        values = read_steps(
            aligner.align_rows(y, "y"), self.observation_size, self._names.observation, "y"
        )
        aligner.finalize_order()
        rows = aligner.row_index
        if where is not None:
            where = read_step_mask(aligner.align_rows(where, "where"), values.shape, columns)
        # A forecast's inputs have rows that y lacks.
        inputs = inputs if step_count else aligner.align_rows(inputs, "inputs")
        controls = self._read_inputs(inputs, len(values) + step_count)
        check_observations(values, where)
        self._check_batches(series := Series(values, where, controls))
        return series, AxisLabels((rows,), columns)

    def _read_series(
        self, y: object, inputs: object, where: object, step_count: int = 0
    ) -> tuple[Series, AxisLabels]:
        """Convert the data. The labels are those of the rows of `y`, and of its columns."""
        series, labels = self._read_time_first(y, inputs, where, step_count)
        return evaluation.move_time_behind_batch(series), labels


def _create_normal(gaussian: Gaussian, labels: AxisLabels) -> Distribution:
    family = MultivariateNormal._replace(event_size=gaussian.mean.shape[-1])
    values = {"loc": gaussian.mean, "covariance_matrix": gaussian.covariance}
    return Distribution(family, values, labels.to_canonical())
