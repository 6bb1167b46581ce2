"""The estimate of any function of a fitted distribution."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import index_batch
from ..backend.event_ndims import get_event_ndims
from ..backend.host import jit_unless_small
from ..backend.traced_functions import TracedFunction
from ..backend.trees import Tree, is_traced, pytree, static_field
from ..data.groups import GroupedBatch
from ..distributions.product import DistributionLike, get_factors
from ..solver.status import Status
from . import formatting
from .distribution_functions import trace_distribution_function
from .formatting import FrameContents, NamedIntervals
from .interval_methods import INTERVAL_METHODS, PROFILE, WALD, describe_interval_method
from .likelihood_intervals import (
    IntervalInputs,
    QuantityEstimate,
    QuantityInputs,
    QuantityIntervals,
    can_be_irregular,
    compute_quantity_covariance,
    compute_quantity_estimate,
)
from .model_result import ModelOutput, ModelResult
from .uncertainty import compute_critical_value

if TYPE_CHECKING:
    from .results import FamilyFit

# The name of a quantity whose function returns one array.
_VALUE = "value"

_is_valid = jit_unless_small(lambda status: status != Status.INVALID_DATA.value)


@jit_unless_small
def _find_irregular(is_regular: list[Array], status: Array) -> tuple[Array, Array]:
    """Whether each fit has an entry without a Wald interval, and whether any fit does."""
    flags = (~flag.all(tuple(range(status.ndim, flag.ndim))) for flag in is_regular)
    is_irregular = functools.reduce(jnp.logical_or, flags)
    return is_irregular, is_irregular.any()


@jit_unless_small
def _compute_wald_ends(estimate: QuantityEstimate, profile_ends: Tree, level: Array) -> Tree:
    z = compute_critical_value(level)
    ends = [
        jax.tree.map(lambda v, e, s=sign: v + s * z * e, estimate.value, estimate.stderr)
        for sign in (-1, 1)
    ]
    if profile_ends is None:
        return ends
    return jax.tree.map(jnp.where, [estimate.is_regular] * 2, ends, profile_ends)


def _build_inputs(fit: FamilyFit, function: TracedFunction) -> QuantityInputs:
    estimates = [factor._bound for factor in get_factors(fit.dist)]
    return QuantityInputs(function, estimates, fit._get_sandwich_covariance())


def estimate_quantity(fit: FamilyFit, function: Callable[[Any], Tree]) -> Quantity:
    names: list[str] = []

    def name_arrays(result: Tree) -> list[Array]:
        """A list keeps the user's order, where JAX would sort a dict."""
        if isinstance(result, Mapping):
            names.extend(result)
        entries = result.values() if isinstance(result, Mapping) else [result]
        try:
            return [jnp.asarray(entry) for entry in entries]
        except (TypeError, ValueError) as error:
            raise TypeError(
                "function must return a real array, or a dict of real arrays. Return arrays of "
                "different shapes in a dict that is not nested."
            ) from error

    def call_in_order(dist: DistributionLike) -> Tree:
        result = function(dist)
        return OrderedDict(result) if isinstance(result, Mapping) else result

    traced = trace_distribution_function(
        call_in_order if callable(function) else function, fit.dist, "function", name_arrays
    )
    estimate = fit._compute_from_solutions(compute_quantity_estimate, _build_inputs(fit, traced))
    return Quantity(fit, traced, estimate, tuple(names), fit._interval_method)


@pytree
class Quantity(ModelResult[Tree], GroupedBatch):
    """A function of each fitted distribution in a batch, from `Fit.estimate_quantity`.

    It has the status of its fit, and is indexed in the same way. `confint` returns one pair
    `(low, high)` shaped like `value`, or for a dict of arrays a dict of such pairs. A Wald interval
    is `value` ± z · `stderr`, and so may leave the quantity's range, unlike the other two kinds.

    >>> import expfam_jax as ef
    >>> fit = ef.fit(ef.Exponential, [3.0, 5.0, 7.0, 18.0, 43.0, 85.0, 91.0, 98.0])
    >>> mean = fit.estimate_quantity(lambda dist: dist.mean())
    >>> print(f"{mean.value:.2f} ± {mean.stderr:.2f}")
    43.75 ± 15.47
    >>> print(*(f"{end:.1f}" for end in mean.confint(0.95, method="adjusted")))
    24.3 101.3
    """

    _DATA_PREPOSITION = "to"
    _INTERVAL_METHODS = INTERVAL_METHODS

    fit: FamilyFit
    """The fit that the quantity was estimated from."""
    _function: TracedFunction
    _estimate: QuantityEstimate
    _names: tuple[str, ...] = static_field()  # Empty if the function returns one array.
    _interval_method: str = static_field(default=WALD)

    @property
    def value(self) -> Tree:
        """The function of each fitted distribution: the batch's axes, and then its own."""
        return self._restore_structure(self._estimate.value)

    @property
    def stderr(self) -> Tree:
        """The delta method's standard errors, shaped like `value`, of the fit's kind."""
        return self._restore_structure(self._estimate.stderr)

    @property
    def params(self) -> dict[str, Array]:
        """`value` as a dict. A single array has the name "value"."""
        return self._name_arrays(self._estimate.value)

    @property
    def covariance(self) -> Array:
        """The delta method's covariance of `value` flattened in order: shape (..., m, m)."""
        inputs = _build_inputs(self.fit, self._function)
        return self.fit._compute_from_solutions(compute_quantity_covariance, inputs)

    @property
    @override
    def groups(self) -> np.ndarray | None:
        """The labels of the fit's groups, or None."""
        return self.fit.groups

    @property
    @override
    def log_likelihood(self) -> Array:
        return self.fit.log_likelihood

    @property
    @override
    def has_prior(self) -> bool:
        return self.fit.has_prior

    @property
    @override
    def is_bias_reduced(self) -> bool:
        return self.fit.is_bias_reduced

    def _compute_named_intervals(self, level: float) -> NamedIntervals:
        intervals = self.confint(level)
        return intervals if self._names else {_VALUE: intervals}

    @override
    def __getitem__(self, index: object) -> Quantity:
        program, parts = self._function.program, (self._function, self._estimate)
        shapes = [aval.ndim for aval in program.output_types]
        ndims = [*get_event_ndims(self._function), *shapes * len(self._estimate)]
        function, estimate = index_batch(parts, ndims, self.fit._resolve_index(index), share=False)
        return dataclasses.replace(
            self, fit=self.fit[index], _function=function, _estimate=estimate
        )

    def _name_arrays[T](self, arrays: list[T]) -> dict[str, T]:
        return dict(zip(self._names or [_VALUE], arrays, strict=True))

    def _restore_structure(self, arrays: list[Tree]) -> Tree:
        return self._name_arrays(arrays) if self._names else arrays[0]

    def _compute_ends(self, level: float, method: str, is_needed: Array) -> list[list[Array]]:
        inputs = IntervalInputs(self._function, level, is_needed)  # type: ignore[arg-type]
        return self.fit._search_intervals(QuantityIntervals(method), inputs)

    @override
    def _compute_intervals(self, level: float) -> Tree:
        profile_ends = None
        if can_be_irregular(self.fit._list_inputs()):
            is_irregular, has_irregular = _find_irregular(self._estimate.is_regular, self.status)
            if is_traced(has_irregular) or has_irregular:
                profile_ends = self._compute_ends(level, PROFILE, is_irregular)
        dtype = self.log_likelihood.dtype
        ends = _compute_wald_ends(self._estimate, profile_ends, level, dtype=dtype)
        return self._restore_structure([*zip(*ends, strict=True)])

    @override
    def _compute_likelihood_intervals(self, level: float, method: str) -> Tree:
        ends = self._compute_ends(level, method, _is_valid(self.status))
        return self._restore_structure([*zip(*ends, strict=True)])

    @override
    def _get_output(self) -> ModelOutput:
        return self.fit._get_output()

    @override
    def _get_frame_contents(self) -> FrameContents:
        estimates = self.params, self._name_arrays(self._estimate.stderr)
        intervals = self._compute_named_intervals(0.95)
        contents = formatting.build_frame_contents(*estimates, intervals, self.status.ndim)
        return contents._replace(groups=self.fit.groups)

    @override
    def _describe_model(self, is_plural: bool) -> str:
        subject = "quantities of" if is_plural else "Quantity of the"
        return f"{subject} {self.fit._describe_model(is_plural)}"

    @override
    def _format_estimates(self) -> list[str]:
        columns = {"estimate": self.params, "std. error": self._name_arrays(self._estimate.stderr)}
        prefix = describe_interval_method(self._interval_method)
        return formatting.format_interval_table(
            columns, self._compute_named_intervals(0.95), prefix
        )

    @override
    def _format_batch_estimates(self) -> list[str]:
        estimates = self.params, self._name_arrays(self._estimate.stderr)
        labels = self.fit.groups, self.fit._get_column_names()
        return formatting.format_batch_table(*estimates, np.asarray(self.status), *labels)
