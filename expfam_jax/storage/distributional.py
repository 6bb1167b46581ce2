"""The result of `fit_regression`."""

from typing import override

import numpy as np

from ..data.storage import from_host_float64, to_host_float64
from ..models.regression.distributional.estimates import (
    Estimate,
    FitOutputs,
    PredictorEstimate,
    Report,
    Settings,
)
from ..models.regression.distributional.parameters import create_model
from ..models.regression.distributional.result import Description, DistributionalRegression
from .archive import Node
from .codec import Codec, Reader, Writer
from .columns import read_columns, write_columns
from .labels import read_groups, read_names, write_names
from .links import read_stored_link, write_link
from .loaded.regressions import LoadedDistributionalRegression
from .regressions import read_shared_fields, write_shared_fields


def _read_predictor_estimate(node: Node, reader: Reader) -> PredictorEstimate:
    return PredictorEstimate(
        coef=reader.read_host_array(node["coef"]),
        direction=reader.read_host_array(node["direction"]),
        center=reader.read_host_array(node["center"]),
        null_vector=reader.read_host_array(node["null_vector"]),
    )


class DistributionalRegressionCodec(Codec[DistributionalRegression]):
    kind = "distributional_regression"
    types = DistributionalRegression, LoadedDistributionalRegression

    @override
    def encode(self, value: DistributionalRegression, writer: Writer) -> dict[str, Node]:
        model, description = value._settings.model, value._description
        estimate = to_host_float64(value._outputs.estimate)
        entries = zip(model.parameters, description.columns, estimate.predictors, strict=True)
        predictors = {
            parameter.name: {
                "link": write_link(parameter.link, writer),
                "columns": write_columns(columns, writer),
                "centered": writer.write_arrays(
                    center=part.center,
                    coef=part.coef,
                    null_vector=part.null_vector,
                    direction=part.direction,
                ),
            }
            for parameter, columns, part in entries
        }
        return write_shared_fields(value, model.size, writer) | {
            "predictors": predictors,
            "responses": write_names(description.response_names, writer),
            "centered_covariance": writer.write_array(estimate.covariance),
            "has_estimate": writer.write_array(estimate.has_values > 0),
        }

    @override
    def decode(self, node: Node, reader: Reader) -> DistributionalRegression:
        predictors = node["predictors"]
        columns = tuple(read_columns(entry["columns"], reader) for entry in predictors.values())
        shared = read_shared_fields(node, len(columns[0].names), reader)
        defaults = create_model(shared.family, {})
        if defaults.names != tuple(predictors):
            raise ValueError(f"the predictors are of {[*predictors]}, and not {defaults.names}")
        links = {
            p.name: read_stored_link(predictors[p.name]["link"], [p.link], reader)
            for p in defaults.parameters
        }
        estimate = Estimate(
            tuple(_read_predictor_estimate(p["centered"], reader) for p in predictors.values()),
            reader.read_host_array(node["centered_covariance"]),
            reader.read_host_array(node["has_estimate"]).astype(float),
        )
        report = Report(**shared.report, log_likelihood=reader.read_array(node["log_likelihood"]))
        settings = Settings(
            create_model(shared.family, links),
            shared.choose_layout(has_intercept=True),
            shared.covariance,
            uses_expected_information=False,
            max_steps=0,
            dtype=np.dtype(report.coef.dtype),
        )
        description = Description(
            node["printed_family"],
            columns,
            read_groups(node["classes"], reader),
            read_names(node["responses"], reader),
            row_index=None,
            row_count=0,
            axis=node["axis"],
        )
        outputs = FitOutputs(from_host_float64(estimate), report)
        return LoadedDistributionalRegression(
            shared.data,
            (),
            outputs,
            settings,
            description,
            _has_prior=node["has_prior"],
            **shared.options,
        )
