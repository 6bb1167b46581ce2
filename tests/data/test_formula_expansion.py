"""The sparse expansion of categorical terms, against formulaic's dense one."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from expfam_jax.data.formulas.reading import FormulaReader, RowSelection

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": _rng.normal(size=300),
        "x": _rng.normal(size=300),
        "w": _rng.uniform(1, 2, 300),
        "f": np.char.mod("f%02d", np.arange(300) % 20),
        "g": _rng.choice(["a", "b", "c"], 300),
    }
)


def read_design(terms, frame=FRAME, mask=None):
    mask = np.ones(len(frame), bool) if mask is None else mask
    reader = FormulaReader(f"y ~ {terms}", frame, {}, (), 8192)
    return reader.read_design(RowSelection(mask, False, False), frame["y"], True, 8192)


@pytest.mark.parametrize(
    "terms",
    [
        "f + g + x",
        "0 + f + g",
        "f * g * x",
        "f:g + 2:x:f",
        "x + poly(x, 2):f:poly(w, 3)",
        "f * bs(x, df=4, include_intercept=True)",
        "C(f, contr.sum) * C(g, contr.helmert)",
        "C(f, Treatment('f07')) + C(f, contr.SAS):w",
        "C(f, contr.diff) + C(g, contr.poly):x",
        "f + C(g, {'first': [1, -1, 0], 'second': [1, 1, -2]}):x",
    ],
)
def test_sparse_expansion_matches_formulaic(terms):
    formula, actual = read_design(terms)
    expected = formulaic.model_matrix(terms, FRAME)
    widths = {str(term): len(indices) for term, indices in expected.model_spec.term_indices.items()}
    expected = expected.iloc[:, widths.pop("1", 0) :]
    assert sparse.issparse(actual)
    assert formula.names == tuple(expected.columns)
    assert list(formula.term_widths.values()) == list(widths.values())
    assert_allclose(actual.toarray(), expected, atol=1e-14)
    assert_allclose(formula.build_matrix(FRAME[7:9]).toarray(), expected[7:9], atol=1e-14)


def test_excluded_rows_with_a_null_or_a_new_level_hold_nan():
    frame, mask = FRAME.copy(), np.arange(300) > 2
    frame.loc[0, "x"], frame.loc[1, "f"] = None, "new"
    formula, actual = read_design("f * x", frame, mask)
    assert np.isnan(actual.toarray()).any(1).tolist() == [True, True] + [False] * 298
    assert_allclose(actual[2:].toarray(), formulaic.model_matrix("f * x", FRAME).iloc[2:, 1:])
    assert np.isnan(formula.build_matrix(frame[:1]).toarray()).any()


def test_dense_contrasts_past_the_entry_limit_are_rejected_before_expansion():
    frame = pd.DataFrame({"y": 0.0, "f": np.arange(600_000) % 500})
    with pytest.raises(ValueError, match=r"299,400,000 nonzero entries.*contr\.diff"):
        read_design("C(f, contr.diff)", frame)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(g, [[1, 0], [0, 1]])", "have 2 rows, but it has 3 levels"),
        ("C(g, levels=['a', 'b', 'c', 'a'])", "must be distinct"),
    ],
)
def test_invalid_contrasts_and_levels_are_named(terms, message):
    with pytest.raises(ValueError, match=message):
        read_design(terms)
