"""The choices that a GLM's data determine before it is compiled: its layout and its dtypes."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ...backend.batching import get_batch_shape
from ...backend.event_ndims import get_event_ndims
from ...backend.placement import is_sharded
from ...backend.platforms import find_platform
from ...backend.precision import FLOAT32, get_result_dtype
from ...backend.trees import Tree
from ...inputs.validation import check_broadcast
from .covariance import Covariance
from .data import Layout, RegressionData, choose_layout, choose_refit_layout
from .estimates import Settings
from .estimators import Estimator
from .matrices import as_matrix
from .precision import Precision, widen_data
from .responses import GlmResponse


class Plan(NamedTuple):
    data: RegressionData  # As the program takes them.
    event_ndims: list[int]  # Of `data` and the prior.
    settings: Settings
    refit_layout: Layout
    precision: Precision
    dtype: np.dtype  # Of the caller's results, which may be narrower than the program's.


class GlmModel(NamedTuple):
    """The part of `Settings` that does not depend on the data's shape or dtype."""

    response: GlmResponse
    has_intercept: bool
    max_steps: int
    covariance: Covariance = Covariance()
    estimator: Estimator = Estimator()

    @classmethod
    def from_settings(cls, settings: Settings) -> GlmModel:
        response, layout = settings.response, settings.layout
        return cls(
            response,
            layout.has_intercept,
            settings.max_steps,
            settings.covariance,
            settings.estimator,
        )

    def plan_fit(self, data: RegressionData, prior: Tree, repeat_count: int = 1) -> Plan:
        """`prior` is any batched pytree. The program fits each element `repeat_count` times."""
        response, (row_count, slope_count) = self.response, data.x.shape[-2:]
        event_ndims = get_event_ndims((data, prior), response.spec)
        check_broadcast((data, prior), event_ndims, "the designs, the responses and the prior")
        fit_count = repeat_count * math.prod(get_batch_shape((data, prior), event_ndims))
        shared_fit_count = fit_count if data.x.ndim + data.weights.ndim == 3 else 0
        tuning, class_count = (
            find_platform(jax.tree.leaves(data)).tuning,
            math.prod(response.class_shape),
        )
        shape = (row_count, slope_count + self.has_intercept, class_count)

        def adapt_layout(layout: Layout) -> Layout:
            return as_matrix(data.x).adapt_layout(layout, tuning, class_count)

        layout = adapt_layout(
            choose_layout(tuning, shape, self.has_intercept, is_sharded(data), shared_fit_count)
        )
        dtype, wide_data = get_result_dtype(data, prior), widen_data(data, prior, tuning)
        program_dtype = get_result_dtype(wide_data, prior)
        return Plan(
            wide_data,
            event_ndims,
            Settings(
                response, layout, self.covariance, self.max_steps, program_dtype, self.estimator
            ),
            adapt_layout(choose_refit_layout(tuning, shape, layout)),
            Precision(data.x.dtype == FLOAT32, data.y.dtype == FLOAT32, dtype == FLOAT32),
            dtype,
        )
