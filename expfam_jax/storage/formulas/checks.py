"""Detecting a wrong entry of `functions=`, by evaluating its factor on synthetic rows."""

import dataclasses
import warnings

import numpy as np

from ...data.formulas.columns import NumericType, Variables
from ...data.formulas.expressions import EvaluationOptions, Expression
from ...data.formulas.factors import FactorEvaluator, take_columns
from ..archive import Node
from ..codec import LoadError, Reader, Writer
from ..user_families import matches_probe

# The first that the factor accepts is used. The file holds it, so these may change.
_PROBES = (
    np.array([-2.5, 0.3, 0.8, 1.0, 2.0, 7.0, 40.0, 300.0]),
    np.array([0.1, 0.3, 0.45, 0.8]),
)


def _evaluate_probe(evaluator: FactorEvaluator, text: str, inputs: np.ndarray) -> np.ndarray | None:
    """`inputs` has a row for each column. Returns None unless the factor gives numbers."""
    # Evaluation may add to the state.
    expression = evaluator.expressions[text]
    expression = dataclasses.replace(expression, state=dict(expression.state))
    variables = Variables(dict(zip(_list_columns(expression), inputs, strict=True)), {})
    rows, options = np.arange(variables.row_count), EvaluationOptions(is_lenient=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            results = FactorEvaluator({text: expression}).evaluate_factors(variables, rows, options)
            return np.column_stack([*take_columns(results[0][text], rows).values()]).astype(float)
    except TypeError, ValueError:
        return None


def _list_columns(expression: Expression) -> list[str]:
    return sorted(set(expression.column_names))


def has_supplied_node(node: Node) -> bool:
    if isinstance(node, dict):
        return node.get("type") == "supplied" or has_supplied_node([*node.values()])
    return isinstance(node, list) and any(map(has_supplied_node, node))


def write_factor_check(evaluator: FactorEvaluator, text: str, writer: Writer) -> Node:
    """Return None unless the factor maps numeric columns to numbers."""
    names = _list_columns(evaluator.expressions[text])
    types = (evaluator.column_types.get(name, NumericType()) for name in names)
    if not names or not all(isinstance(column_type, NumericType) for column_type in types):
        return None
    for probe in _PROBES:
        inputs = np.stack([np.roll(probe, shift) for shift in range(len(names))])
        if (outputs := _evaluate_probe(evaluator, text, inputs)) is not None:
            return writer.write_arrays(inputs=inputs, outputs=outputs)
    return None


def run_factor_check(evaluator: FactorEvaluator, text: str, node: Node, reader: Reader) -> None:
    actual = _evaluate_probe(evaluator, text, reader.read_host_array(node["inputs"]))
    if actual is None or not matches_probe(actual, reader.read_host_array(node["outputs"])):
        raise LoadError(
            f"With the entries of functions=, the term {text} does not give the values that it "
            "gave when it was saved. Pass the functions that the fit used."
        )
