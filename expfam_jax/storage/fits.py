"""The results of `fit`.

Sufficient statistics and a prior of distributions restore a whole `Fit`. For any other, the errors
and the printed intervals are computed when it is saved.
"""

from collections.abc import Sequence
from typing import Any, override

import numpy as np

from ..backend.precision import Float64Value
from ..core.bound_family import BoundFamily
from ..distributions.product import FactorLabels
from ..estimation.bias_reduction import read_bias_reduction
from ..estimation.estimates import FitOutput
from ..estimation.interval_methods import INTERVAL_METHODS, WALD
from ..estimation.ragged import RaggedFit
from ..estimation.results import Fit, ProductFit
from ..numerics.hessian_solvers import MAX_DENSE_SIZE
from ..solver.likelihood import MeanStatistics
from ..solver.search import SolverOptions
from ..solver.status import Status
from .archive import Node
from .codec import Codec, Reader, Writer, look_up
from .containers import ProductCodec
from .distributions import read_free_params
from .families import read_params, write_params
from .labels import read_axis_labels, read_groups, write_axis_labels, write_names
from .loaded.errors import PRINTED_LEVEL, ROWS
from .loaded.fits import LoadedFit, LoadedProductFit
from .priors import is_storable, read_fit_prior, write_fit_prior
from .summaries import read_statistics, write_statistics

# What a file may omit of a fit's inputs, and how an error message describes that.
_REQUIREMENTS = {"rows": ROWS, "prior": "the prior's function", "optimizer": "the optimizer"}
_BIAS_REDUCTIONS = (False, True, "natural")


def read_interval_method(node: Node) -> str:
    methods = {method: method for method in INTERVAL_METHODS}
    return look_up(methods, node["interval_method"], "interval method")


def find_omitted_input(fit: Fit) -> str | None:
    """Return a key of `_REQUIREMENTS`, or None if the loaded fit can be solved again."""
    if isinstance(fit, LoadedFit):
        return next(key for key, text in _REQUIREMENTS.items() if text == fit._requirement)
    if not isinstance(fit._summary.value, MeanStatistics):
        return "rows"
    if not is_storable(fit.prior):
        return "prior"
    return None if fit._options.optimizer is None else "optimizer"


def _complete_output(fit: Fit, writer: Writer) -> FitOutput:
    """Return the output, with what a fit computes from its inputs when that is first read."""
    output = fit._output._replace(stderr=fit._get_stderr())
    is_small = fit.family._bound.count_free_entries() <= MAX_DENSE_SIZE
    if writer.precomputes and is_small and not isinstance(fit, LoadedFit):
        return output._replace(covariance=fit.covariance)
    return output


def _compute_interval_inputs(fit: Fit, method: str) -> tuple[Any, dict[str, Any]]:
    """Return the `_boundary_gradients` and the `_intervals` of a `LoadedFit`."""
    if isinstance(fit, LoadedFit):
        return fit._boundary_gradients, fit._intervals
    gradients, methods = {}, [method] * (method != WALD)
    if fit.family._bound.has_boundary_parameter and Status.BOUNDARY in np.asarray(fit.status):
        if fit._needs_boundary_profile:
            return None, {name: fit.confint(PRINTED_LEVEL, name) for name in [WALD, *methods]}
        gradients = fit._compute_boundary_gradients()
    return gradients, {name: fit.confint(PRINTED_LEVEL, name) for name in methods}


def _write_omitted(fit: Fit, omitted_input: str, method: str, writer: Writer) -> Node:
    gradients, intervals = _compute_interval_inputs(fit, method)
    return {
        "input": omitted_input,
        "boundary_slopes": write_params(gradients, writer),
        "intervals": {
            name: {n: [*map(writer.write_tree, pair)] for n, pair in ends.items()}
            for name, ends in intervals.items()
        },
    }


def _read_omitted(node: Node, family: BoundFamily, reader: Reader) -> dict[str, Any]:
    """Return the keyword arguments of a `LoadedFit`."""
    slopes = node["boundary_slopes"]

    def read_pair(pair: Node) -> tuple[Any, ...]:
        return tuple(reader.read_tree(end, family.get_natural_shapes) for end in pair)

    return {
        "_requirement": look_up(_REQUIREMENTS, node["input"], "omitted input"),
        "_boundary_gradients": None if slopes is None else read_params(slopes, family, reader),
        "_intervals": {
            method: {name: read_pair(pair) for name, pair in ends.items()}
            for method, ends in node["intervals"].items()
        },
    }


def _write_fit(fit: Fit, interval_method: str, writer: Writer) -> dict[str, Node]:
    """`interval_method` is the one that is printed, which for a factor is its product's."""
    omitted_input, options = find_omitted_input(fit), fit._options
    output = _complete_output(fit, writer) if omitted_input else fit._output
    has_statistics = isinstance(fit._summary.value, MeanStatistics)
    reductions = (r for r in _BIAS_REDUCTIONS if read_bias_reduction(r) is options.adjustment)
    return {
        "family": writer.write_result(fit.family),
        "params": write_params(output.values, writer),
        "stderr": write_params(output.stderr, writer),
        **writer.write_arrays(
            status=output.status,
            count=output.observation_count,
            degrees_of_freedom=output.degrees_of_freedom,
            log_likelihood=output.log_likelihood,
            log_likelihood_remainder=output.log_likelihood_remainder,
            covariance=output.covariance,
        ),
        "statistics": write_statistics(fit._summary, writer) if has_statistics else None,
        "has_prior": fit.has_prior,
        "prior": write_fit_prior(fit.prior, writer),
        "bias_reduction": next(reductions),
        "max_steps": None if options.max_steps is None else int(options.max_steps),
        "interval_method": fit._interval_method,
        "groups": write_names(fit._group_labels, writer),
        "labels": write_axis_labels(fit._axis_labels, writer),
        "omitted": omitted_input and _write_omitted(fit, omitted_input, interval_method, writer),
    }


class FitCodec(Codec[Fit]):
    kind, types = "fit", (Fit, RaggedFit, LoadedFit)

    @override
    def encode(self, value: Fit, writer: Writer) -> dict[str, Node]:
        return _write_fit(value, value._interval_method, writer)

    @override
    def decode(self, node: Node, reader: Reader) -> Fit:
        family = reader.read_result(node["family"], "family")
        bound, statistics, stderr = family._bound, node["statistics"], node["stderr"]
        output = FitOutput(
            values=read_free_params(node["params"], family, reader),
            stderr=None if stderr is None else read_params(stderr, bound, reader),
            log_likelihood=reader.read_array(node["log_likelihood"]),
            observation_count=reader.read_array(node["count"]),
            degrees_of_freedom=reader.read_array(node["degrees_of_freedom"]),
            status=reader.read_array(node["status"]),
            log_likelihood_remainder=reader.read_array(node["log_likelihood_remainder"]),
            covariance=reader.read_array(node["covariance"]),
        )
        adjustment = read_bias_reduction(node["bias_reduction"])
        fields = (
            family,
            read_statistics(statistics, bound, reader) if statistics else Float64Value(None),
            read_fit_prior(node["prior"], bound, reader),
            output,
            SolverOptions(max_steps=node["max_steps"], adjustment=adjustment),
            read_groups(node["groups"], reader),
            read_axis_labels(node["labels"], reader),
            read_interval_method(node),
        )
        if node["omitted"] is None:
            return Fit(*fields)
        omitted = _read_omitted(node["omitted"], bound, reader)
        return LoadedFit(*fields, _has_prior=node["has_prior"], **omitted)


def join_fits(labels: FactorLabels, factors: Sequence[Fit], *others: Any) -> ProductFit:
    """`others` are the later arguments of `ProductFit`."""
    cls = LoadedProductFit if any(isinstance(f, LoadedFit) for f in factors) else ProductFit
    return cls(labels, tuple(factors), *others)


class ProductFitCodec(ProductCodec):
    kind, types, factor_kinds = "product_fit", (ProductFit, LoadedProductFit), ("fit",)

    @override
    def encode(self, value: ProductFit, writer: Writer) -> dict[str, Node]:
        method = value._interval_method
        return {
            "labels": value.labels,
            "factors": [{"kind": "fit"} | _write_fit(f, method, writer) for f in value.factors],
            "covariance": writer.write_array(value._joint_covariance),
            "interval_method": method,
        }

    @override
    def decode(self, node: Node, reader: Reader) -> ProductFit:
        covariance = reader.read_array(node["covariance"])
        return join_fits(*self.read_factors(node, reader), covariance, read_interval_method(node))
