"""Formula terms whose value in one row depends on the other rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.data.test_formulas import FRAME, MASK, get_design, parse_formula

SCOPE = {"pd": pd, "stats": stats}


@pytest.mark.parametrize(
    "term",
    [
        "I(x / len(x))",
        "I(x / x.size)",
        "x.rank()",
        "I(x - x.iloc[0])",
        "I(x - x.iloc[20])",
        "x.cumsum()",
        "pd.qcut(x, 3)",
        "C(pd.qcut(x, 3, labels=False))",
        "stats.zscore(x)",
        "I(x.groupby(site).transform('mean'))",
        "center(x.rank())",
        "I(x.shift().fillna(0))",
        "I(x.rolling(3, min_periods=1).mean())",
    ],
)
def test_row_dependent_term_is_rejected_on_new_rows(term):
    formula = parse_formula(f"y ~ p + {term}", scope=SCOPE).columns.formula
    with pytest.raises(ValueError, match="depends on the other rows") as error:
        formula.build_matrix(FRAME[4:])
    assert term in str(error.value)


@pytest.mark.parametrize(
    "term",
    [
        "np.log(x) + I(x / x.max()) + I(x > 2) + C(k) + site.str.upper()",
        "scale(x) + poly(x, 3) + bs(x, df=4) + cr(x, df=3) + hashed(site, levels=3)",
        "pd.cut(x, [0, 2, 3, 6]) + np.column_stack([x, p]) + I(x * np.ones(len(x)))",
    ],
)
def test_row_independent_term_is_reproduced_on_new_rows(term):
    inputs = parse_formula(f"y ~ {term}", scope=SCOPE)
    actual = inputs.columns.formula.build_matrix(FRAME[4:])
    assert_allclose(actual, get_design(inputs)[4:], atol=1e-12)


def test_lag_is_nan_without_its_source_row():
    actual = parse_formula("y ~ lag(x)", where=MASK).columns.formula.build_matrix(FRAME[4:])
    assert_allclose(actual[:, 0], FRAME.x[4:].shift())


def test_row_dependent_term_is_nan_in_excluded_rows():
    assert np.isnan(get_design(parse_formula("y ~ x.rank()", where=MASK))[~MASK]).all()
    design = get_design(parse_formula("y ~ I(x.shift().fillna(0))", where=MASK))
    assert_allclose(design[:, 0], FRAME.x.shift().fillna(0))


def test_syntax_error_has_no_ansi_escape_codes():
    with pytest.raises(ValueError, match="cannot be evaluated") as error:
        parse_formula("y ~ x + * p")
    assert "\x1b" not in str(error.value)
