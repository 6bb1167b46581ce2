"""The precision of a regression's inputs and results, and the checks that depend on it.

It is an argument of the compiled programs, so that inputs of every dtype can share them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.forms import Form, classify_form
from ...backend.placement import AnyArray
from ...backend.precision import EPSILON, FLOAT32, FLOAT64
from ...backend.trees import Tree, is_traced, is_tracing
from ...backend.tuning import Tuning
from ...core.bound_family import BoundFamily, create_example_family
from ...core.inspection import find_statistic_leaves
from ...core.spec import FamilySpec
from ...data.clamping import MAX_NONZERO_END_BIAS, exceeds_clamping_limit, measure_clamping
from ...derived.censoring import CensoredValue
from ...domains.symmetries import Values
from ...estimation.estimates import is_shifted_by_float32
from ...solver.solve import get_generic_shape_params
from .data import RegressionData, map_rows
from .matrices import DesignMatrix
from .objective import Objective
from .responses import GlmResponse

_FLOAT32_LIMITS = np.finfo(FLOAT32)
# Relative residuals below these are the rounding error of the solver, or of a float32 response.
_FLOAT64_RESIDUAL = 1e3 * EPSILON
_FLOAT32_RESIDUAL = 2 * float(_FLOAT32_LIMITS.eps)

# Maps one row's fixed parameters to its family.
type _BindFamily = Callable[[Values], BoundFamily]


class Precision(NamedTuple):
    """Which of the caller's arrays are in float32."""

    is_design_float32: Array | bool
    is_response_float32: Array | bool
    is_result_float32: Array | bool

    @property
    def design_rounding(self) -> Array:
        """The relative error of the entries of X."""
        return jnp.where(self.is_design_float32, float(_FLOAT32_LIMITS.eps), EPSILON)

    def has_overflow(self, coef: Array) -> Array:
        limit = jnp.where(self.is_result_float32, float(_FLOAT32_LIMITS.max), np.finfo(FLOAT64).max)
        return (jnp.abs(coef) > limit).any()

    def has_shifted_coefficient(
        self, response: GlmResponse, coef: Array, stderr: Array, count: Array
    ) -> Array:
        """Whether float32 shifts a coefficient, unless the fit is exact to the data's precision."""
        is_shifted = is_shifted_by_float32(coef, stderr, count).any() & self.is_result_float32
        if not response.has_free_dispersion:
            return is_shifted
        resolution = jnp.where(self.is_response_float32, _FLOAT32_RESIDUAL, _FLOAT64_RESIDUAL)
        return is_shifted & ~(stderr * jnp.sqrt(count) < resolution * jnp.abs(coef)).any()

    def has_clamped_responses(
        self, objective: Objective, response: GlmResponse, count: Array
    ) -> Array:
        """Whether clamped responses bias the fit. They cannot if the loss is linear in y."""
        is_linear = not (objective.has_joint_dispersion or response.shape_names)
        is_linear = is_linear and _has_linear_statistic(response)
        if is_linear:
            return jnp.array(False)
        return self.has_clamped_rows(
            objective, response.spec, lambda p: response.bind_params(p).create_family(), count
        )

    def has_clamped_rows(
        self, objective: Objective, spec: FamilySpec, bind_family: _BindFamily, count: Array
    ) -> Array:
        """Whether too many responses are the last float of their support."""
        if spec.static_support.is_discrete or isinstance(objective.data.y, CensoredValue):
            return jnp.array(False)

        def sum_chunk(data: RegressionData) -> Array:
            measure = functools.partial(_measure_clamping, spec, bind_family, data)
            single, double = measure(FLOAT32), measure(FLOAT64)
            return jnp.where(self.is_response_float32, single, double) @ data.weights

        total_score = jax.lax.stop_gradient(objective.data).sum_chunks(sum_chunk, objective.layout)
        return exceeds_clamping_limit(total_score, count)


def _has_linear_statistic(response: GlmResponse) -> bool:
    """Whether a leaf of T is an affine function of the observation."""
    family = create_example_family(response.spec, response.size)
    return find_statistic_leaves(family).identity is not None and all(
        Form.AFFINE in classify_form(transformed.bijector.inverse, jnp.ones(family.event_shape))
        for transformed in family.list_transformed_families()
    )


def _measure_clamping(
    spec: FamilySpec, bind_family: _BindFamily, data: RegressionData, dtype: np.dtype
) -> Array:
    """`measure_clamping`, also at the ends that a row's fixed parameters or a transform set."""
    scores = measure_clamping(spec, data.y.ravel(), dtype).reshape(len(data.y), -1).max(1)
    if spec.static_observed_support is not None and not spec.has_moving_boundary:
        return scores

    def is_last_float(fixed_params: Values, y: Array) -> Array:
        family = bind_family(fixed_params)
        support = family.bind_fixed_params(get_generic_shape_params(family)).observed_support
        ends = jnp.array([support.low, support.high]).astype(dtype)
        return ((y == jnp.nextafter(ends, ends[::-1])) & jnp.isfinite(ends) & (ends != 0)).any()

    return jnp.maximum(
        scores, map_rows(is_last_float, data.fixed_params, data.y) / MAX_NONZERO_END_BIAS
    )


def widen_data(data: RegressionData, others: Tree, tuning: Tuning) -> RegressionData:
    """Convert the small host arrays of an eager call to float64. `others` are its other inputs.

    A large array is instead converted chunk by chunk, in a program that is specific to its dtype.
    """

    def widen_array(array: AnyArray) -> AnyArray:
        is_on_host = isinstance(array, np.ndarray) or (
            array.size <= tuning.readback_entries and not array.committed
        )
        is_small = array.size <= tuning.widened_entries
        return np.asarray(array, FLOAT64) if is_on_host and is_small else array

    # A float32 program that is being traced would round a large integer once it is a float.
    if is_traced((data, others)) or (not jax.enable_x64.value and is_tracing()):
        return data
    return jax.tree.map(
        lambda node: node if isinstance(node, DesignMatrix) else widen_array(node),
        data,
        is_leaf=lambda node: isinstance(node, DesignMatrix),
    )
