"""The public `Distribution`."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape, broadcast_map, get_batch_shape, index_batch
from ..backend.chunking import AUTO_CHUNK_SIZE
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.padding import wrap_host_array
from ..backend.precision import get_result_dtype, jit_in_float64
from ..backend.trees import Tree, is_traced, pytree, static_field
from ..core.bound_distribution import (
    BoundDistribution,
    compute_named_values,
    compute_parameter,
    get_value_ndims,
)
from ..core.bound_family import BoundFamily
from ..core.curved import is_curved
from ..core.parameter_forms import choose_forms, convert_forms
from ..core.spec import FamilySpec
from ..core.variants import BOUNDS
from ..derived import cumulative, density, entrywise, geometry, information, moments, operations
from ..derived.boundary import (
    compute_limit,
    differentiate_information,
    differentiate_log_probability,
)
from ..derived.cancellation import can_cancel, compute_accurate_log_prob, mark_cancelled_log_prob
from ..derived.censoring import CensoredValue, compute_censored_log_prob
from ..derived.evaluation import evaluate_batch
from ..derived.fast_density import compute_fast_log_prob, has_fast_density
from ..derived.modes import compute_modes
from ..derived.padded_calls import draw_padded, evaluate_points, get_integer_dtype
from ..derived.scored_draws import draw_with_log_prob
from ..domains.array_supports import to_complex_covariance
from ..domains.matrix_symmetries import FACTOR
from ..domains.symmetries import Values
from ..inputs.conversion import DataLike, as_numbers, as_shape, check_key
from ..inputs.label_indexing import resolve_labels
from ..inputs.labels import (
    AxisLabels,
    align_value,
    find_column_indices,
    index_labels,
    take_event_labels,
)
from ..inputs.linear_maps import read_affine_map, read_linear_observation, read_noise_covariance
from ..inputs.messages import describe_index
from ..inputs.relabelling import align_pair, get_alignment_labels, get_labels
from ..inputs.validation import (
    check_broadcast,
    find_first_failure,
    find_invalid_distribution,
    format_tree,
    read_probability,
)
from ..numerics import gaussian_updates
from .base import BaseDistribution
from .censored import Censored, convert_scipy_data, read_censored
from .scalar_tails import ScalarTails
from .support_sets import FamilySupport, read_points

if TYPE_CHECKING:
    from .family import Family

_FISHER = {
    "natural": geometry.compute_fisher_natural,
    "expectation": geometry.compute_fisher_expectation,
    "params": geometry.compute_fisher_params,
}


class DensityFactor:
    """A factor of a density that is no distribution. It implements `*` and `/` with one itself."""


@pytree
class Distribution(BaseDistribution, ScalarTails):
    """A distribution from a family, or a batch of them. Call a family to create one.

    Each parameter is an attribute. A result has the axes of `batch_shape`, followed by its own.

    >>> import expfam_jax as ef
    >>> d = ef.Gamma(concentration=[2.0, 6.0], rate=4.0)
    >>> d.batch_shape, d.mean().tolist()
    ((2,), [0.5, 1.5])

    Attributes:
        family: the family, with any parameters that `given` fixed.
    """

    family: Family
    _values: Annotated[Values, EventNdim(lambda d, _: get_value_ndims(d.family._bound, d._values))]
    _axis_labels: AxisLabels | None = static_field(default=None)
    _implicit_labels: ClassVar[AxisLabels | None] = None  # Set by `attach_batch_labels`.

    @property
    def _bound(self) -> BoundDistribution:
        """The form that the engine takes. It has no labels, which would be part of a cache key."""
        return BoundDistribution(self.family._bound, self._values)

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, to which the parameters' leading axes broadcast."""
        return get_batch_shape(self, get_event_ndims(self))

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return self.family.spec.static_support.get_public_shape(self.family.event_size)

    @property
    def support(self) -> FamilySupport:
        """The set of the possible observations, with their bounds and a test of membership."""
        return FamilySupport.from_distribution(self._bound)

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels along the last axis of x, if a frame was fitted or a parameter had labels."""
        labels = get_labels(self) or AxisLabels()
        names = labels.event if self.event_shape else labels.get_batch_names(-1)
        return None if names is None else tuple(names)

    @property
    def params(self) -> dict[str, Array]:
        """The named parameters in their usual forms, including the fixed ones."""
        spec, values = self.family.spec, self._values
        if values.keys() != set(self.family.free_names):
            values = evaluate_batch(compute_named_values, [self._bound])
        values = self.family.fixed_params | values
        names = [n for n in (*spec.parameters, *values) if not (spec.is_truncated and n in BOUNDS)]
        return decode_parameters(spec, {name: values[name] for name in names})

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "family":
            spec = self.family.spec
            if name == spec.natural_name or name in spec.alternatives:
                if (value := self._values.get(name)) is not None:
                    return value
                return evaluate_batch(compute_parameter, [self._bound], name=name)
            if spec.is_truncated and name in BOUNDS:
                return self.family.fixed_params[name]
            if name in spec.parameters:
                return self.params[name]
            if name == spec.dimension:
                return self.family.event_size
        raise AttributeError(f"This distribution has no attribute {name!r}.")

    def __getitem__(self, index: object) -> Distribution:
        """Index the batch axes. Every leaf of the result has all of them, as `vmap` needs."""
        labels, shape = self._axis_labels, self.batch_shape
        index = resolve_labels(index, labels, shape)
        result = index_batch(self, get_event_ndims(self), index)
        return result._with_labels(labels and index_labels(labels, shape, index))

    def __iter__(self) -> Iterator[Distribution]:
        if not self.batch_shape:
            raise TypeError("This distribution has no batch axis to iterate over.")
        return (self[index] for index in range(self.batch_shape[0]))

    def __repr__(self) -> str:
        spec, values = self.family.spec, self.family.fixed_params | self._values
        if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
            is_decoded_on_host = spec.static_support.is_complex and not is_traced(values)
            values = decode_parameters(
                spec, jax.device_get(values) if is_decoded_on_host else values
            )
        names = [name for name in {**spec.parameters, **values} if name in values]
        arguments = (f"{name}={format_tree(values[name])}" for name in names)
        return f"{spec.name}({', '.join(arguments)})"

    def __mul__(self, other: Distribution) -> Distribution:
        """Return the distribution whose density is proportional to the product of the two.

        `p / q` and `p ** power` are defined in the same way. The batches broadcast.

        >>> import expfam_jax as ef
        >>> float((ef.Gamma(2.0, 1.0) * ef.Gamma(3.0, 1.0)).concentration)
        4.0
        """
        if isinstance(other, DensityFactor):
            return NotImplemented
        return _combine_densities(self, other, operations.multiply_densities, 1.0)

    def __truediv__(self, other: Distribution) -> Distribution:
        if isinstance(other, DensityFactor):
            return NotImplemented
        return _combine_densities(self, other, operations.multiply_densities, -1.0)

    def __pow__(self, power: DataLike) -> Distribution:
        exponent = as_numbers(self._align_argument(power, "The power"), "The power")
        return _combine_densities(self, self, operations.multiply_densities, exponent - 1.0)

    def blend_with(self, other: Distribution, step_size: DataLike) -> Distribution:
        """Return the distribution at (1 − `step_size`) · η + `step_size` · `other`'s η.

        >>> import expfam_jax as ef
        >>> ef.Gamma(2.0, 1.0).blend_with(ef.Gamma(6.0, 5.0), 0.25)
        Gamma(concentration=3., rate=2.)

        Args:
            other: a distribution of the same family.
            step_size: its weight, usually in [0, 1]. The three batch shapes broadcast.

        Returns:
            A distribution with the pytree structure of this one.
        """
        share = as_numbers(self._align_argument(step_size, "step_size"), "step_size")
        return _combine_densities(self, other, operations.blend_densities, share)

    def drop_labels(self) -> Distribution:
        """Return the same distribution without labels, so that it matches columns by position."""
        return self._with_labels(None)

    def convert_to(self, *forms: str) -> Distribution:
        """Return the same distribution, with other forms of its parameters as its pytree leaves.

        >>> import expfam_jax as ef
        >>> ef.Bernoulli(logits=0.0).convert_to("probs")
        Bernoulli(probs=0.5)

        Args:
            forms: names such as "logits", "scale_tril" or "precision_matrix". A free parameter
                that none of them replaces takes its usual form, as in `params`.
        """
        names = choose_forms(self.family._bound, forms)
        if set(names) == self._values.keys():
            return self
        values = evaluate_batch(
            convert_forms, [self._bound], names=names, float_dtype=get_result_dtype(self)
        )
        result = Distribution(self.family, values)
        _check_result(result, "has no valid parameters")
        return result._with_labels(self._axis_labels)

    def log_prob(self, x: DataLike | Censored) -> Array:
        """Compute the log-density, or for a discrete family the log-probability.

        Args:
            x: observations whose shape ends in `event_shape`. The leading axes broadcast against
                `batch_shape`. For `ef.Censored` data, the result is each row's log-likelihood.

        Returns:
            An array of the broadcast shape, which is −inf outside the support.
        """
        points = read_censored_points(self.family._bound, self._align_argument(x))
        if isinstance(points, CensoredValue):
            return evaluate_batch(
                compute_censored_log_prob,
                [self._bound],
                points,
                chunk_size=AUTO_CHUNK_SIZE,
                one_sided=differentiate_log_probability,
            )
        return _compute_log_prob(self._bound, points)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw independent samples.

        Continuous draws are differentiable in the parameters, except on a sphere or a torus in a
        family with no `sampler`. Those have no gradient, like discrete draws.

        Args:
            key: a JAX random key.
            shape: the leading axes of the result.

        Returns:
            An array of shape `shape + batch_shape + event_shape`.
        """
        check_key(key, "sample")
        draws = draw_padded(self._bound, key, as_shape(shape))
        return wrap_host_array(decode_outcomes(self.family.spec, draws, "A draw"))

    def sample_and_log_prob(
        self, key: Array, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """Draw samples with their log-densities, both differentiable in the parameters.

        Each log-density is that of the exact draw, even if x underflows or rounds to a boundary.

        >>> import jax, expfam_jax as ef
        >>> x, log_prob = ef.Gamma(1e-4, 1.0).sample_and_log_prob(jax.random.key(0), 1000)
        >>> bool(log_prob.mean() > 9000)
        True

        Args:
            key: a JAX random key. The draws need not be those that `sample` gives for it.
            shape: the leading axes of the results.

        Returns:
            The draws, shaped as in `sample`, and log-densities of shape `shape + batch_shape`.
        """
        support = self.family.spec.static_support
        check_key(key, "sample_and_log_prob")
        if support.is_discrete:
            return (x := self.sample(key, shape)), self.log_prob(x)
        x, log_prob = draw_with_log_prob(self._bound, key, as_shape(shape))
        return support.decode_value(x), log_prob

    def mode(self) -> Array:
        """Return the x of highest density, of shape `batch_shape + event_shape`.

        If the density is unbounded at a boundary, the mode lies there. Of several equal maxima it
        is any one. It has the dtype of a draw, and a continuous mode is differentiable.

        >>> import expfam_jax as ef
        >>> ef.Gamma([0.5, 3.0], 2.0).mode().tolist()
        [0.0, 1.0]
        """
        modes = compute_modes(self._bound, integer_dtype=get_integer_dtype())
        return decode_outcomes(self.family.spec, modes, "A mode")

    def mean(self) -> Array:
        """Return E[x], of shape `batch_shape + event_shape`. A divergent mean is infinite."""
        mean = evaluate_batch(entrywise.compute_entry_means, [self._bound])
        return self.family.spec.static_support.decode_value(mean)

    def variance(self) -> Array:
        """Return E|x − E x|² for each entry of x, of shape `batch_shape + event_shape`."""
        refined = moments.compute_variance if entrywise.uses_marginals(self._bound) else None
        result = evaluate_batch(entrywise.compute_entry_variances, [self._bound], refined=refined)
        if not self.family.spec.static_support.is_complex:
            return result
        return (result[..., ::2] + result[..., 1::2]).reshape(self.batch_shape + self.event_shape)

    def covariance(self) -> Array:
        """Return the covariance of x, of shape `batch_shape + event_shape + event_shape`."""
        result = evaluate_batch(moments.compute_covariance, [self._bound])
        if not self.family.spec.static_support.is_complex:
            return result
        return to_complex_covariance(result).reshape(self.batch_shape + 2 * self.event_shape)

    def entropy(self) -> Array:
        """Return −E[log p(x)] in nats, of shape `batch_shape`."""
        return evaluate_batch(
            information.compute_entropy, [self._bound], one_sided=differentiate_information
        )

    def natural(self) -> Tree:
        """Return η, which is structured like T(x) after the axes of `batch_shape`."""
        return evaluate_batch(geometry.compute_natural_params, [self._bound])

    def log_partition(self) -> Array:
        """Return A(η), of shape `batch_shape`."""
        return evaluate_batch(geometry.compute_log_partition, [self._bound])

    def expectation(self) -> Tree:
        """Return ∇A(η) = E[T(x)], which is structured like T(x) after the axes of `batch_shape`."""
        return evaluate_batch(geometry.compute_expectation_params, [self._bound])

    def fisher_information(self, coordinates: str = "natural") -> Array:
        """Compute the Fisher information of one observation.

        Dependent entries, such as probabilities that sum to 1, are all listed, so the matrix may
        be singular. "expectation" then gives a generalised inverse of "natural".

        Args:
            coordinates: "natural", "expectation" or "params".

        Returns:
            An array of shape `batch_shape + (k, k)`. Its rows follow the k entries of η, or of the
            free parameters, flattened in order.
        """
        if coordinates not in _FISHER:
            raise ValueError(f"coordinates must be one of {list(_FISHER)}, not {coordinates!r}.")
        return evaluate_batch(compute_limit, [self._bound], quantity=_FISHER[coordinates])

    def marginal(self, indices: DataLike | Hashable) -> Distribution:
        """For a MultivariateNormal, compute the distribution of some entries.

        Args:
            indices: the positions or labels of the entries, or a slice.

        Returns:
            A MultivariateNormal over those entries, in that order.
        """
        labels = get_labels(self)
        entries = find_column_indices(indices, labels)
        entries = operations.read_indices(entries, _get_gaussian_size(self))
        result = _apply_gaussian_operation(self, operations.marginalize_gaussian, (entries,), (1,))
        return result._with_labels(take_event_labels(labels, entries))

    def condition(self, indices: DataLike | Hashable, values: DataLike) -> Distribution:
        """For a MultivariateNormal, compute the distribution of the other entries given some.

        >>> import expfam_jax as ef
        >>> d = ef.MultivariateNormal([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]])
        >>> d.condition([0], [2.0]).mean().tolist()
        [1.0]

        Args:
            indices: the positions or labels of the k observed entries, or a slice.
            values: their values, of shape `(..., k)`, or `(...)` for a single index. The leading
                axes broadcast against `batch_shape`.

        Returns:
            A MultivariateNormal over the other entries.
        """
        size, labels = _get_gaussian_size(self), get_labels(self)
        is_scalar = not isinstance(indices, slice) and not np.ndim(indices)  # type: ignore[arg-type]
        entries = operations.read_indices(find_column_indices(indices, labels), size)
        x = align_value(values, int(not is_scalar), take_event_labels(labels, entries), "values")
        x = as_numbers(x, "values")
        x = jnp.expand_dims(x, -1) if is_scalar else x
        if len(entries) == size or np.shape(x)[-1:] != entries.shape:
            raise ValueError(
                f"condition takes fewer than {size} indices, and values that end in an axis of as "
                f"many, but got {len(entries)} and shape {np.shape(x)}."
            )
        result = _apply_gaussian_operation(
            self, operations.condition_gaussian, (entries, x), (1, 1)
        )
        return result._with_labels(take_event_labels(labels, entries, complement=True))

    def affine(
        self, matrix: DataLike, shift: DataLike = 0.0, *, noise_covariance: DataLike | None = None
    ) -> Distribution:
        """For a MultivariateNormal of dimension d, compute the distribution of an affine map of x.

        >>> import expfam_jax as ef
        >>> d = ef.MultivariateNormal([1.0], [[4.0]])
        >>> d.affine([[0.5]], noise_covariance=[[2.0]]).covariance_matrix.tolist()
        [[3.0]]

        Args:
            matrix: an array of shape `(..., k, d)`. Without noise, its rows must be linearly
                independent.
            shift: a scalar, or an array of shape `(..., k)`.
            noise_covariance: that of independent Gaussian noise, of shape `(..., k, k)`. It may be
                singular. A scalar is the variance of each entry.

        Returns:
            The MultivariateNormal of `matrix @ x + shift + noise`.
        """
        size = _get_gaussian_size(self)
        *arrays, labels = read_affine_map(matrix, shift, size, get_labels(self))
        if noise_covariance is not None:
            noise = read_noise_covariance(noise_covariance, arrays[0].shape[-2], labels)
            update = gaussian_updates.transform_with_noise
            return _apply_gaussian_update(self, update, *arrays, noise)._with_labels(labels)
        if (shape := arrays[0].shape)[-2] > size:
            raise ValueError(
                f"matrix needs {size} columns and at most as many rows, unless there is a "
                f"noise_covariance, but has shape {shape}."
            )
        event_ndims = 2, min(np.ndim(arrays[1]), 1)
        result = _apply_gaussian_operation(self, operations.transform_gaussian, arrays, event_ndims)
        return result._with_labels(labels)

    def condition_on_linear(
        self, matrix: DataLike, noise_covariance: DataLike, y: DataLike
    ) -> Distribution:
        """For a MultivariateNormal of dimension d, condition on y = `matrix @ x + noise`.

        This is the update of a Kalman filter, whose prediction is `affine`.

        >>> import expfam_jax as ef
        >>> d = ef.MultivariateNormal([0.0], [[1.0]]).condition_on_linear([[1.0]], [[1.0]], [3.0])
        >>> d.loc.tolist(), d.covariance_matrix.tolist()
        ([1.5], [[0.5]])

        Args:
            matrix: an array of shape `(..., k, d)`.
            noise_covariance: that of the independent Gaussian noise, of shape `(..., k, k)`. It may
                be singular. A scalar is the variance of each entry.
            y: the observation, of shape `(..., k)`. An entry is ignored if it is NaN, or if the
                earlier entries determine it exactly.

        Returns:
            The MultivariateNormal of x given y. Where that is singular, each variance is raised by
            its rounding error, or from 0 to a tiny number.

        Raises:
            ValueError: if an entry of y contradicts those that determine it. Under `jit`, the
                result's mean is NaN instead.
        """
        size, labels = _get_gaussian_size(self), get_labels(self)
        arrays = read_linear_observation(matrix, noise_covariance, y, size, labels)
        result = _apply_gaussian_update(self, gaussian_updates.condition_on_linear, *arrays)
        return result._with_labels(labels)

    def _compute_fast_log_prob(self, x: DataLike | Censored) -> Array:
        is_array = isinstance(x, Array | np.ndarray | float | int)
        if not (is_array and is_traced((self, x)) and has_fast_density(self.family._bound)):
            return self.log_prob(x)
        return compute_fast_log_prob(
            self._bound, read_points(self.family._bound, x), _compute_log_prob
        )

    def _with_labels(self, labels: AxisLabels | None) -> Distribution:
        if labels is self._axis_labels and self._implicit_labels is None:
            return self
        return Distribution(self.family, self._values, labels)

    def _align_argument(self, x: object, name: str = "x") -> object:
        """Put a labelled argument in the order of this distribution's labels."""
        if not (self._axis_labels or self._implicit_labels) or isinstance(x, Array | np.ndarray):
            return x
        return align_value(x, len(self.event_shape), get_alignment_labels(self), name)

    def _read_scalars(self, x: DataLike) -> Array:
        return as_numbers(self._align_argument(x), "x")

    def _evaluate_cdf(self, x: DataLike) -> Array:
        return _evaluate_scalar(self, cumulative.compute_cdf, self._read_scalars(x))

    def _evaluate_log_tail(self, x: DataLike, is_upper: bool) -> Array:
        function = cumulative.compute_log_survival if is_upper else cumulative.compute_log_cdf
        points = self._read_scalars(x)
        return _evaluate_scalar(self, function, points, one_sided=differentiate_log_probability)

    def _evaluate_quantile(self, q: DataLike, is_upper: bool) -> Array:
        probabilities, rounding = read_probability(self._align_argument(q, "q"))
        return _evaluate_scalar(
            self, cumulative.invert_probability, probabilities, upper=is_upper, rounding=rounding
        )


def read_censored_points(family: BoundFamily, x: object) -> Array | CensoredValue:
    """`read_points`, for an argument that may be censored."""
    if isinstance(x := convert_scipy_data(x), Censored):
        return read_censored(family, x, "x")
    return read_points(family, x)


def decode_outcomes[A: (Array, np.ndarray)](spec: FamilySpec, x: A, name: str) -> A:
    """Convert draws or modes to the user's form. An eager call raises if a count has overflowed."""
    support = spec.static_support
    can_overflow = x.dtype == np.int32 and support.low == 0
    if can_overflow and find_first_failure(x >= 0) is not None:
        raise ValueError(
            f"{name} does not fit int32, or its parameters are NaN. For counts past 2³¹, set "
            "jax.config.update('jax_enable_x64', True)."
        )
    return support.decode_value(x)


def decode_parameters(spec: FamilySpec, values: Values) -> Values:
    """Convert parameters from the engine's real arrays to the user's form."""
    return {
        name: spec.domains[name].decode_value(value) if name in spec.domains else value
        for name, value in values.items()
    }


def _compute_log_prob(distribution: BoundDistribution, points: Array) -> Array:
    is_refined = can_cancel(distribution.family.spec)
    return evaluate_points(
        mark_cancelled_log_prob if is_refined else density.compute_log_prob,
        distribution,
        points,
        is_padded=True,
        one_sided=differentiate_log_probability,
        refined=compute_accurate_log_prob if is_refined else None,
    )


def _evaluate_scalar(
    distribution: Distribution, function: Callable[..., Array], x: Array, **options: Any
) -> Array:
    """Evaluate a function that is defined only for a real scalar variable."""
    spec = distribution.family.spec
    if (support := spec.static_support).ndim:
        raise ValueError(
            f"A cdf needs a real scalar x, and {spec.name}'s lies in {support.description}."
        )
    hinted = spec.hinted_spec
    is_fast = bool(hinted.tails or hinted.source) and not spec.has_numerical_log_partition
    return evaluate_points(function, distribution._bound, x, is_padded=is_fast, **options)


def create_result(
    family: Family, fixed_params: Values, values: Values, size: int | None, problem: str
) -> Distribution:
    """Create an unlabelled distribution from computed parameters, and check it."""
    family = family._with_labels(None)._replace(
        event_size=size, fixed_params=family.fixed_params | fixed_params
    )
    _check_result(result := Distribution(family, values), problem)
    return result


def _check_result(result: Distribution, problem: str) -> None:
    if (index := find_invalid_distribution(result._bound)) is not None:
        raise ValueError(
            f"The resulting {result.family.spec.name}{describe_index(index)} {problem}, or "
            f"rounding its {' and '.join(result._values)} would change it. In that case enable "
            'x64, or hold another form, as with convert_to("logits") or convert_to("scale_tril").'
        )


def _get_gaussian_size(distribution: Distribution) -> int:
    spec = distribution.family.spec
    is_gaussian = spec.symmetry.has_outer_product and FACTOR in spec.alternatives
    if not is_gaussian or spec.is_transformed or spec.is_scale_mixture:
        raise TypeError(f"This is a method of MultivariateNormal, and not of {spec.name}.")
    return distribution.event_shape[0]


def _apply_gaussian_operation(
    distribution: Distribution,
    operation: Callable[..., Tree],
    arguments: Tree,
    event_ndims: tuple[int, ...],
    apply: Callable[..., Tree] = operations.apply_gaussian_operation,
    problem: str = "has a singular covariance (a matrix needs independent rows)",
) -> Distribution:
    fixed_params, values = evaluate_batch(
        apply,
        [distribution._bound],
        *arguments,
        argument_ndims=event_ndims,
        operation=operation,
        float_dtype=get_result_dtype(distribution, arguments),
    )
    family = distribution.family
    size = (fixed_params | values)[family.spec.symmetry.location].shape[-1]
    return create_result(family, fixed_params, values, size or family.event_size, problem)


def _apply_gaussian_update(
    distribution: Distribution, update: Callable[..., Tree], *arrays: Array
) -> Distribution:
    """`arrays` are a matrix, a vector or a scalar, and the covariance of the noise."""
    event_ndims = 2, min(np.ndim(arrays[1]), 1), min(np.ndim(arrays[2]), 2)
    apply = operations.apply_gaussian_update
    problem = "is undefined (as when an entry of y has no noise and contradicts the earlier ones)"
    return _apply_gaussian_operation(distribution, update, arrays, event_ndims, apply, problem)


def _combine_densities(
    p: Distribution, q: Distribution, operation: Callable[..., Tree], power: Any
) -> Distribution:
    """Apply an `operation` on the η of p and of q, in which q's density has this `power`."""
    q, labels = read_pair(p, q)
    family = p.family
    family.spec.require_exponential_family()
    check_equal_constants(p, q, family.spec.constants)
    dtype = get_result_dtype(p, q, power)
    fixed_params, values = evaluate_batch(
        operation,
        [p._bound, q._bound],
        power,
        argument_ndims=(0,),
        float_dtype=dtype,
    )
    problem = "has a total that is zero or infinite (which needs an ef.Site)"
    problem += ", or is not on the family's curve" if is_curved(family._bound) else ""
    return create_result(family, fixed_params, values, family.event_size, problem)._with_labels(
        labels
    )


def check_distributions(p: object, q: object) -> tuple[Distribution, Distribution]:
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        raise TypeError("Both arguments must be distributions, such as ef.Normal(0.0, 1.0).")
    return p, q


def check_same_family(first: Family, second: Family) -> None:
    spec, other = first.spec, second.spec
    if spec is not other:
        raise ValueError(f"Both must be of one family, but they are {spec.name} and {other.name}.")
    if first.event_size != second.event_size:
        raise ValueError(
            f"Both must have one dimension, not {first.event_size} and {second.event_size}."
        )


def read_pair(p: Distribution, q: Distribution) -> tuple[Distribution, AxisLabels | None]:
    """Check that p and q are comparable. Return q in p's order, and their joint labels."""
    check_distributions(p, q)
    check_same_family(p.family, q.family)
    aligned, labels = align_pair(p, q)
    pair = p.drop_labels(), aligned
    check_broadcast(pair, get_event_ndims(pair), "the two distributions")
    return aligned, labels


@jit_in_float64
def _compare_constants(
    p: BoundDistribution, q: BoundDistribution, *, names: tuple[str, ...]
) -> Array:
    function = functools.partial(information.has_equal_constants, names=names)
    return broadcast_map(function, (p, q), get_event_ndims((p, q)))


def check_equal_constants(p: Distribution, q: Distribution, names: Sequence[str]) -> None:
    if not names:
        return
    if (
        index := find_first_failure(_compare_constants(p._bound, q._bound, names=tuple(names)))
    ) is not None:
        raise ValueError(
            f"Both must have the same {' and '.join(names)}, but differ{describe_index(index)}."
        )
