"""The fields that the results of `glm` and `fit_regression` share."""

from typing import Any, NamedTuple

import numpy as np

from ..backend.host import evaluate_on_host
from ..backend.platforms import get_tuning
from ..core.bound_family import BoundFamily
from ..core.spec import FamilySpec
from ..distributions.family import wrap_family
from ..estimation.interval_methods import WALD
from ..models.regression.covariance import (
    ClusteredCovariance,
    Covariance,
    JackknifeCovariance,
    SandwichCovariance,
)
from ..models.regression.data import PRECISION_WEIGHTS, Layout, RegressionData, choose_layout
from ..models.regression.distributional.result import DistributionalRegression
from ..models.regression.result import Regression
from .archive import Node
from .codec import Reader, Writer, look_up
from .fits import read_interval_method
from .labels import write_names
from .loaded.errors import PRINTED_LEVEL

_COVARIANCES = {
    "model": Covariance(),
    "sandwich": SandwichCovariance(),
    "HC3": JackknifeCovariance(),
    "clustered": ClusteredCovariance(0),
}


def write_shared_fields(
    result: Regression | DistributionalRegression, size: int | None, writer: Writer
) -> dict[str, Node]:
    """`size` is the dimension of the response's family."""
    report, description = result._get_output(), result._description
    covariance_type, method = type(result._settings.covariance), result._interval_method
    ends = None if method == WALD else result._compute_ends(PRINTED_LEVEL, method)
    return {
        "family": writer.write_result(wrap_family(BoundFamily(result._get_spec(), size, {}))),
        "printed_family": description.family_name,
        # A parameter that differs by row is training data, and so is null.
        "fixed_params": {
            name: writer.write_array(np.asarray(value)[..., 0]) if value.shape[-1] == 1 else None
            for name, value in result._data.fixed_params.items()
        },
        "classes": write_names(description.class_labels, writer),
        "axis": description.axis,
        **writer.write_arrays(
            coef=report.coef,
            stderr=report.stderr,
            status=report.status,
            count=report.observation_count,
            effective_coef_count=report.degrees_of_freedom,
            cluster_count=report.cluster_count,
            log_likelihood=result.log_likelihood,
        ),
        "errors": next(n for n, kind in _COVARIANCES.items() if type(kind) is covariance_type),
        "has_prior": result.has_prior,
        "is_lasso": result._is_lasso,
        "interval_method": method,
        "profile_intervals": ends and [*map(writer.write_array, ends)],
    }


class SharedFields(NamedTuple):
    """The result of `read_shared_fields`.

    Attributes:
        family: the family with the fixed parameters of `data`, except for precision weights.
        report: the keyword arguments that both classes of report take.
        options: the keyword arguments that each loaded class takes.
    """

    family: BoundFamily
    data: RegressionData
    covariance: Covariance
    report: dict[str, Any]
    options: dict[str, Any]

    def choose_layout(self, has_intercept: bool, class_count: int = 1) -> Layout:
        """Size the chunks of a batch for about as many new rows as were fitted."""
        count = np.nan_to_num(np.asarray(self.report["observation_count"]), posinf=0).max(initial=1)
        shape = int(count), self.report["coef"].shape[-1], class_count
        return choose_layout(get_tuning(), shape, has_intercept, is_sharded=False)


def _read_fixed_param(name: str, node: Node, family: BoundFamily, reader: Reader) -> np.ndarray:
    """Return an array with a last axis of rows."""
    if node is not None:
        return reader.read_host_array(node)[..., None]
    # Two rows make new rows supply their own. The value is read only where it has no effect.
    return np.full(2, evaluate_on_host(_get_example, name=name, spec=family.spec))


def _get_example(*, name: str, spec: FamilySpec) -> Any:
    return 1.0 if name == PRECISION_WEIGHTS else spec.domains[name].get_probe_value(0.5, None)


def read_shared_fields(node: Node, column_count: int, reader: Reader) -> SharedFields:
    family, ends = reader.read_result(node["family"], "family")._bound, node["profile_intervals"]
    params = {n: _read_fixed_param(n, v, family, reader) for n, v in node["fixed_params"].items()}
    keys = {
        "coef": "coef",
        "stderr": "stderr",
        "status": "status",
        "observation_count": "count",
        "degrees_of_freedom": "effective_coef_count",
        "cluster_count": "cluster_count",
    }
    return SharedFields(
        family.with_spec(family.spec, {n: v for n, v in params.items() if n != PRECISION_WEIGHTS}),
        RegressionData._make(
            [np.zeros((1, column_count), bool), None, None, None, params, (), None]
        ),
        look_up(_COVARIANCES, node["errors"], "kind of errors"),
        {field: reader.read_array(node[key]) for field, key in keys.items()},
        {
            "_interval_method": read_interval_method(node),
            "_profile_ends": ends and tuple(map(reader.read_array, ends)),
            "_has_l1": node["is_lasso"],
        },
    )
