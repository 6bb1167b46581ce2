"""A fitted formula: its columns' types, its factors with their levels, and its terms' codings."""

import pandas as pd
from scipy import sparse

from ...data.formulas.columns import (
    BooleanType,
    CategoricalType,
    ColumnType,
    NumericType,
    TextType,
)
from ...data.formulas.expansion import (
    Encoder,
    Expansion,
    LevelEncoder,
    NumericEncoder,
    TermProduct,
    create_factor_specification,
)
from ...data.formulas.factors import CategoricalFactor, FactorEvaluator, NumericFactor
from ...data.formulas.reading import Formula
from ..archive import Node
from ..codec import Reader, Writer, look_up
from ..values import read_value, write_value
from .checks import has_supplied_node, run_factor_check, write_factor_check
from .expressions import read_expression, write_expression

_COLUMN_TYPES = {
    "object": ColumnType,
    "number": NumericType,
    "boolean": BooleanType,
    "text": TextType,
}


def _write_column_type(column_type: ColumnType, writer: Writer) -> Node:
    if isinstance(column_type, CategoricalType):
        dtype = column_type.dtype
        categories = write_value(dtype.categories, writer)
        return {"type": "categorical", "categories": categories, "ordered": bool(dtype.ordered)}
    return {"type": next(name for name, cls in _COLUMN_TYPES.items() if type(column_type) is cls)}


def _read_column_type(node: Node, reader: Reader) -> ColumnType:
    if node["type"] == "categorical":
        categories = read_value(node["categories"], reader)
        return CategoricalType(pd.CategoricalDtype(categories, node["ordered"]))
    return look_up(_COLUMN_TYPES, node["type"], "type of column")()


def _write_factor(formula: Formula, text: str, writer: Writer) -> Node:
    factor, expression = formula.factors[text], None
    # A formula with such a factor refuses new rows, and so evaluates nothing.
    if not (formula.row_dependent_factors or formula.window_dependent_factors):
        expression = write_expression(formula.evaluator.expressions[text], writer)
    needs_check, levels = has_supplied_node(expression), None
    if isinstance(factor, CategoricalFactor):
        levels = [write_value(level, writer) for level in factor.levels]
    return {
        "expression": expression,
        "check": write_factor_check(formula.evaluator, text, writer) if needs_check else None,
        "levels": levels,
        "width": factor.width,
    }


def _read_factor(node: Node, reader: Reader) -> NumericFactor | CategoricalFactor:
    if node["levels"] is None:
        return NumericFactor(node["width"])
    return CategoricalFactor(tuple(read_value(level, reader) for level in node["levels"]))


def _write_encoder(encoder: Encoder, writer: Writer) -> Node:
    node = {"factor": encoder.text, "names": encoder.names}
    if isinstance(encoder, LevelEncoder):
        coding = encoder.coding
        arrays = writer.write_arrays(data=coding.data, indices=coding.indices, indptr=coding.indptr)
        return node | {"type": "levels", **arrays}
    if encoder.specification is None:
        return node | {"type": "vector"}
    if any(state for _, state in encoder.specification.encoder_state.values()):
        raise ValueError(
            f"ef.save cannot store the term {encoder.text}, whose levels a function chose. Let "
            "the function return labels, and wrap its call in C(...)."
        )
    return node | {"type": "matrix", "is_reduced": encoder.is_reduced}


def _read_encoder(node: Node, reader: Reader) -> Encoder:
    text, names = node["factor"], tuple(node["names"])
    if node["type"] == "vector":
        return NumericEncoder(text, names)
    if node["type"] == "matrix":
        return NumericEncoder(text, names, create_factor_specification(text, node["is_reduced"]))
    data, indices, indptr = (reader.read_host_array(node[k]) for k in ("data", "indices", "indptr"))
    coding = sparse.csr_array((data, indices, indptr), (len(indptr) - 1, len(names)))
    # SciPy's kernels do not check their indices.
    coding.check_format()
    return LevelEncoder(text, names, coding)


def write_formula(formula: Formula, writer: Writer) -> Node:
    types, products = formula.evaluator.column_types, formula.expansion.products
    # Each is written once, however many interactions share it.
    encoders = dict.fromkeys(encoder for product in products for encoder in product.encoders)
    indices = {encoder: index for index, encoder in enumerate(encoders)}
    return {
        "column_types": {name: _write_column_type(types[name], writer) for name in types},
        "factors": {text: _write_factor(formula, text, writer) for text in formula.factors},
        "codings": [_write_encoder(encoder, writer) for encoder in encoders],
        "blocks": [
            {"term": term, "scale": float(scale), "codings": [indices[e] for e in parts]}
            for term, scale, parts in products
        ],
        "is_sparse": formula.expansion.is_sparse,
        "has_intercept": formula.has_intercept,
        "row_dependent_factors": formula.row_dependent_factors + formula.window_dependent_factors,
    }


def read_formula(node: Node, reader: Reader) -> Formula:
    factors = node["factors"]
    evaluator = FactorEvaluator(
        {
            text: read_expression(text, factor["expression"], reader)
            for text, factor in factors.items()
            if factor["expression"] is not None
        },
        {name: _read_column_type(entry, reader) for name, entry in node["column_types"].items()},
    )
    for text, factor in factors.items():
        if factor["check"] is not None:
            run_factor_check(evaluator, text, factor["check"], reader)
    encoders = [_read_encoder(entry, reader) for entry in node["codings"]]
    products = tuple(
        TermProduct(block["term"], block["scale"], tuple(encoders[i] for i in block["codings"]))
        for block in node["blocks"]
    )
    return Formula(
        evaluator,
        {text: _read_factor(factor, reader) for text, factor in factors.items()},
        Expansion(products, node["is_sparse"]),
        node["has_intercept"],
        tuple(node["row_dependent_factors"]),
        (),
    )
