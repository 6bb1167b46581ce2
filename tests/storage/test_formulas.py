"""Stored formulas build the same columns, and a file can run only the permitted operations."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import expfam_jax as ef
from expfam_jax.data.formulas.reading import FormulaReader, RowSelection
from expfam_jax.data.host_matrices import to_dense
from expfam_jax.storage.codec import Reader, Writer
from expfam_jax.storage.formulas.terms import read_formula, write_formula
from tests.storage.cases import USER_CODE, create_frame, get_fixture_path, soften
from tests.storage.roundtrip import edit_document, load_bytes

SCOPE = {
    "soften": soften,
    "special": special,
    "pd": pd,
    "math": math,
    "knots": [1.5, 2.5],
    "table": pd.Series({"x": 1.0, "y": 4.0, "z": 9.0}),
    "abs": np.square,
}
FUNCTIONS = {"soften": soften, "special.expit": special.expit, "pd.cut": pd.cut, "abs": np.square}


def create_rows(row_count, seed):
    frame = create_frame(row_count, seed)
    return frame.assign(
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(row_count) % 4, "D"),
        grade=pd.Categorical(frame["site"], ["z", "y", "x", "w"], ordered=True),
        flag=frame["b"] > 0,
        **{"body mass": frame["a"] ** 2},
    )


def fit_formula(terms):
    frame = create_rows(200, 0)
    reader = FormulaReader(f"visits ~ {terms}", frame, SCOPE, (), 1000)
    rows = RowSelection(np.arange(len(frame)) > 0, False, False)
    return reader.read_design(rows, frame["visits"], True, 1000)[0]


def reload_formula(formula, functions=FUNCTIONS):
    text = json.dumps(write_formula(formula, writer := Writer((), True)))
    return read_formula(json.loads(text), Reader((), writer.arrays, [], [], functions))


@pytest.mark.parametrize(
    "terms",
    [
        "0 + a * site + flag + `body mass` + grade:b",
        "C(site, Treatment('y')) + C(trials, contr.helmert) + C(day) + C(grade, contr.poly)",
        "C(site, levels=['z', 'y', 'x', 'w']):C(trials) + 2:a",
        "center(a) + scale(b) + poly(a, 3) + standardize(np.log(a)) + I(center(a) * center(b))",
        "bs(a, knots=knots, include_intercept=True) + cr(b, df=4, constraints='center')",
        "hashed(site, 5) + hashed(trials, 3, spans_intercept=True)",
        "I(a - a.mean()) + I(-trials**2 // 3) + I(~flag & (grade >= 'y')) + I(trials & 1)",
        "I((day - day.min()).dt.days) + day.dt.day_of_week.astype(float) + site.str.upper()",
        "site.map(table) + site.map({'x': 1, 'y': 2, 'z': 5}) + site.isin(['x']) + site.str[:1]",
        "np.where(a > 2, np.pi, math.e) + a.clip(upper=2) + np.maximum(a, b)",
        "lag(a, 1) + center(a.diff())",
        "soften(b) + special.expit(a) + pd.cut(a, [0, 2, 4]) + abs(b) + a.map(soften)",
    ],
)
def test_a_loaded_formula_builds_the_same_columns(terms):
    original, rows = fit_formula(terms), create_rows(200, 0)[8:40:3]
    rows.loc[rows.index[2], "b"] = np.nan
    loaded = reload_formula(reload_formula(original))
    assert (loaded.names, loaded.term_widths) == (original.names, original.term_widths)
    assert_array_equal(*(to_dense(formula.build_matrix(rows)) for formula in (loaded, original)))


def test_a_loaded_formula_refuses_what_the_original_refuses():
    with pytest.raises(ValueError, match="has the level 'w'"):
        reload_formula(fit_formula("site")).build_matrix({"site": ["w"]})
    with pytest.raises(ValueError, match="depends on the other rows"):
        reload_formula(fit_formula("a.rank()")).build_matrix({"a": [1.0]})


@pytest.mark.parametrize(
    ("terms", "functions", "message"),
    [
        ("soften(a)", {}, r"uses soften.*functions=\{'soften': soften\}"),
        ("np.sinc(a)", {}, "uses np.sinc"),
        ("bs(soften(a), df=4)", {"soften": np.abs}, "does not give the values"),
        ("I(a * soften(b))", {"soften": 2.0}, "does not give the values"),
    ],
)
def test_a_missing_or_wrong_function_is_reported(terms, functions, message):
    with pytest.raises(ValueError, match=message):
        reload_formula(fit_formula(terms), functions)


@pytest.mark.parametrize(
    "terms", ["a.map(lambda v: v + 1)", "I([v for v in a])", "a.combine(b, max)"]
)
def test_a_term_with_other_code_is_refused(terms):
    with pytest.raises(ValueError, match=r"cannot store the term.*Move that code into a function"):
        reload_formula(fit_formula(terms))


COLUMN = {"type": "column", "name": "b", "as_labels": False}
CALL = {"type": "call", "function": COLUMN, "arguments": [], "keeps_integers": False}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ({"type": "builtin", "name": "print"}, "built-in function 'print'"),
        ({"type": "builtin", "name": "np.load"}, "built-in function 'np.load'"),
        ({"type": "supplied", "name": "soften.__name__"}, "which a file cannot hold"),
        ({"type": "attribute", "owner": COLUMN, "name": "to_csv"}, "attribute 'to_csv'"),
        ({"type": "attribute", "owner": COLUMN, "name": "__class__"}, "attribute '__class__'"),
        ({"type": "operator", "symbol": "; 1 +", "operands": [COLUMN] * 2}, "operator"),
        (CALL | {"keywords": {"x=1, y": COLUMN}}, "has the keyword"),
        ("b + 1", "invalid contents"),
    ],
)
def test_an_expression_outside_the_format_is_refused(expression, message):
    def replace_expression(document):
        factors = document["content"]["columns"]["formula"]["factors"]
        factors["center(b)"]["expression"] = expression

    data = edit_document(get_fixture_path("formula").read_bytes(), replace_expression)
    with pytest.raises(ValueError, match=message):
        load_bytes(data, **USER_CODE)


def test_the_text_of_a_term_is_never_evaluated():
    def rename_factor(document):
        document.update(json.loads(json.dumps(document).replace("center(b)", "1 / 0")))

    path, rows = get_fixture_path("formula"), create_frame()[:3]
    renamed = load_bytes(edit_document(path.read_bytes(), rename_factor), **USER_CODE)
    assert "1 / 0" in renamed.names
    assert_array_equal(renamed.predict(rows), ef.load(path, **USER_CODE).predict(rows))
