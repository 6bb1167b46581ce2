"""The results of `glm` and `shrink_dispersion`."""

import math
from typing import Any, ClassVar, override

import numpy as np

from ..data.storage import from_host_float64, to_host_float64
from ..models.regression.estimates import Estimate, FitOutputs, Report, Settings
from ..models.regression.estimators import Estimator, FirthEstimator
from ..models.regression.links import read_link
from ..models.regression.response_variants import create_response
from ..models.regression.result import Description, Regression
from ..models.regression.separation import Limit
from ..models.regression.shrinkage import Shrinkage, ShrunkRegression
from .archive import Node
from .codec import Codec, Reader, Writer
from .columns import read_columns, write_columns
from .families import read_params, write_params
from .labels import read_groups
from .links import read_stored_link, write_link
from .loaded.regressions import LoadedRegression, LoadedShrunkRegression, Measures
from .regressions import read_shared_fields, write_shared_fields


def _write_centered(outputs: FitOutputs, writer: Writer) -> Node:
    center, estimate = to_host_float64((outputs.center, outputs.estimate))
    return {"shape_params": write_params(estimate.shape_params, writer)} | writer.write_arrays(
        center=center,
        coef=estimate.coef,
        unit_covariance=estimate.unit_covariance,
        robust_covariance=estimate.robust_covariance,
        dispersion=estimate.dispersion,
        has_estimate=estimate.has_values > 0,
        null_vector=estimate.null_vector,
        direction=estimate.limit.direction,
        limit_predictors=estimate.limit.predictors,
    )


def _read_centered(node: Node, reader: Reader) -> tuple[Any, Any]:
    """Return the `center` and the `estimate` of `FitOutputs`."""

    def read_field(key: str) -> Any:
        return reader.read_host_array(node[key])

    estimate = Estimate(
        coef=read_field("coef"),
        unit_covariance=read_field("unit_covariance"),
        dispersion=read_field("dispersion"),
        shape_params={n: reader.read_host_array(v) for n, v in node["shape_params"].items()},
        has_values=read_field("has_estimate").astype(float),
        null_vector=read_field("null_vector"),
        # Only the log-likelihood, which the file holds, depends on the excess.
        limit=Limit._make(
            [
                read_field("direction"),
                read_field("limit_predictors"),
                np.zeros_like(read_field("dispersion")),
            ]
        ),
        robust_covariance=read_field("robust_covariance"),
    )
    return from_host_float64(read_field("center")), from_host_float64(estimate)


class GlmCodec(Codec[Regression]):
    kind = "glm"
    types: ClassVar[tuple[type, ...]] = Regression, LoadedRegression

    @override
    def encode(self, value: Regression, writer: Writer) -> dict[str, Node]:
        response = value._settings.response
        return write_shared_fields(value, response.size, writer) | {
            "columns": write_columns(value._description.columns, writer),
            "has_intercept": value._settings.layout.has_intercept,
            "link": write_link(response.link, writer),
            "uses_pearson": response.uses_pearson,
            "bias_reduction": value.is_bias_reduced,
            "params": write_params(value.params, writer),
            "params_stderr": write_params(value.params_stderr, writer),
            **writer.write_arrays(deviance=value.deviance, null_deviance=value.null_deviance),
            "centered": _write_centered(value._outputs, writer),
        }

    def read_arguments(self, node: Node, reader: Reader) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments of a `LoadedRegression`."""
        columns, has_intercept = read_columns(node["columns"], reader), node["has_intercept"]
        shared = read_shared_fields(node, len(columns.names), reader)
        family, coef, has_prior = shared.family, shared.report["coef"], node["has_prior"]
        link = read_stored_link(node["link"], [read_link(family.spec.link)], reader)
        response = create_response(family, link or "canonical", node["uses_pearson"], has_prior)
        batch_shape, width = shared.report["status"].shape, len(columns.names) + has_intercept
        if coef.shape != (expected := (*batch_shape, *response.class_shape, width)):
            raise ValueError(f"coef has shape {coef.shape}, and not {expected}")
        stderr = read_params(node["params_stderr"], family, reader)
        unused: Any = None
        report = Report(
            **shared.report, shape_stderr=stderr, is_ill_conditioned=unused, is_shifted=unused
        )
        settings = Settings(
            response,
            shared.choose_layout(has_intercept, math.prod(response.class_shape)),
            shared.covariance,
            max_steps=0,
            dtype=np.dtype(coef.dtype),
            estimator=FirthEstimator() if node["bias_reduction"] else Estimator(),
        )
        classes = read_groups(node["classes"], reader)
        description = Description(
            node["printed_family"], columns, classes, 0, node["axis"], has_prior
        )
        measures = Measures(
            deviance=reader.read_array(node["deviance"]),
            null_deviance=reader.read_array(node["null_deviance"]),
            log_likelihood=reader.read_array(node["log_likelihood"]),
            params=read_params(node["params"], family, reader),
        )
        outputs = FitOutputs(*_read_centered(node["centered"], reader), report)
        options = shared.options | {"_measures": measures}
        return (shared.data, outputs, settings, description), options

    @override
    def decode(self, node: Node, reader: Reader) -> Regression:
        arguments, options = self.read_arguments(node, reader)
        return LoadedRegression(*arguments, **options)


class ShrunkGlmCodec(GlmCodec):
    kind, types = "shrunk_glm", (ShrunkRegression, LoadedShrunkRegression)

    @override
    def encode(self, value: Any, writer: Writer) -> dict[str, Node]:
        return super().encode(value, writer) | writer.write_arrays(
            response_mean=value.response_mean,
            trend_concentration=value.trend_concentration,
            unshrunk_concentration=value.unshrunk_concentration,
            prior_scale=value.prior_scale,
        )

    @override
    def decode(self, node: Node, reader: Reader) -> Regression:
        arguments, options = self.read_arguments(node, reader)
        ((name, concentration),) = options["_measures"].params.items()
        mean, trend, unshrunk, scale = (
            reader.read_array(node[key])
            for key in (
                "response_mean",
                "trend_concentration",
                "unshrunk_concentration",
                "prior_scale",
            )
        )
        options |= {
            "_shrinkage": Shrinkage(mean, trend, concentration),
            "_prior_scale": scale,
            "_shape_name": name,
            "_unshrunk_concentration": unshrunk,
        }
        return LoadedShrunkRegression(*arguments, **options)
