"""The containers that `ef.fit` accepts, and the errors for invalid data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

COUNTS = [1, 0, 1, 1]


@pytest.mark.parametrize(
    "x",
    [
        COUNTS,
        tuple(COUNTS),
        np.array(COUNTS, bool),
        np.array(COUNTS, np.uint8),
        np.array(COUNTS, ">f8"),
        np.array(COUNTS, np.float16),
        np.array(COUNTS, object),
        jnp.array(COUNTS, jnp.bfloat16),
        pd.Series(COUNTS, dtype="Int64"),
        pd.Series(COUNTS, dtype="boolean"),
        pd.Series(COUNTS, dtype="category"),
        pd.DataFrame({"a": pd.array(COUNTS, "Int64"), "b": np.array(COUNTS, bool)}),
        pl.Series(COUNTS),
        pl.DataFrame({"a": COUNTS, "b": [True, False, True, True]}),
    ],
)
def test_containers_give_the_same_fit(x):
    assert_allclose(ef.fit(ef.Bernoulli, x).params["probs"], 0.75)


@pytest.mark.parametrize(
    "x",
    [
        [1, None, 3],
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, pd.NA, 3], dtype=object),
        pl.Series([1, None, 3]),
        np.ma.array([1, 9, 3], mask=[0, 1, 0]),
    ],
)
def test_missing_values_point_to_where(x):
    with pytest.raises(ValueError, match=r"at index 1 is NaN or missing.*where="):
        ef.fit(ef.Poisson, x)
    assert_allclose(ef.fit(ef.Poisson, x, where=pd.Series([True, False, True])).params["rate"], 2)


@pytest.mark.parametrize(
    ("family", "x", "options", "message"),
    [
        (ef.Gamma, [[1, 2], [3, -4]], {}, r"-4 at index \(1, 1\) is outside the support of Gamma"),
        (ef.Gamma, [1, 0], {}, "at index 1 makes Gamma's statistic or base measure infinite"),
        (ef.Gamma, [1, np.inf], {}, "inf at index 1 is outside"),
        (ef.Beta, [0.5, 1.0], {}, "boundary of its support"),
        (ef.Poisson, [1, 2.5], {}, "whole numbers"),
        (ef.Dirichlet, [[0.5, 0.5], [0.5, 0.6]], {}, "at index 1 is outside.*sum to 1"),
        (ef.Categorical.given(num_categories=20), [1, 20], {}, "20 at index 1 is outside"),
        (ef.Categorical, [1, 10**9], {}, "Number them from 0"),
        (ef.Binomial.given(total_count=[5, 2]), [1, 2, 3], {}, "3 at index 2 is outside"),
        (ef.MultivariateNormal, [[0] * 5, [1, 2, np.nan, 4, 5]], {}, "at index 1 is NaN"),
        (
            ef.Gamma,
            [1, 2],
            {"weights": [1, -1]},
            "weights must be finite and not negative.*index 1",
        ),
        (ef.Gamma, [1, 2], {"weights": [1, np.nan]}, "weights must be finite"),
        (ef.Gamma, [1, 2], {"weights": [1, 1, 1]}, r"weights has shape \(3,\)"),
        (ef.Gamma, [1, 2], {"where": [0, 2]}, "only True and False"),
        (ef.Dirichlet, [[0.5, 0.5]] * 3, {"where": np.ones((3, 2), bool)}, "where has shape"),
        (ef.Gamma, [1, 2], {"axis": 1}, "axis=1"),
        (ef.Dirichlet, [[0.5, 0.5]], {"axis": -1}, "axis=-1"),
        (ef.Gamma, 1.0, {}, "axis of observations"),
        (ef.Dirichlet, [0.5, 0.5], {}, "axis of observations"),
        (ef.Gamma, [[1, 2], [3]], {}, "different lengths"),
        (ef.Gamma, [1j], {}, "real numbers"),
        (ef.Gamma, ["1", "2"], {}, "must hold numbers, but has '1'"),
        (ef.Gamma, pd.DataFrame({"a": [1.0], "city": ["Oslo"]}), {}, "Column 'city'"),
        (ef.Gamma, pl.DataFrame({"a": [1.0], "city": ["Oslo"]}), {}, "Column 'city'"),
        (ef.Binomial, [1, 2], {}, r"given\(total_count"),
        (ef.Binomial.given(total_count=[5, 6]), [1, 2], {}, "one value for each observation"),
        (ef.Gamma.given(rate=[1, 2, 3]), np.ones((4, 2)), {}, "do not broadcast"),
        (ef.Poisson.given(rate=1.0), [1], {}, "no parameter left"),
    ],
)
def test_error_for_invalid_input_names_its_cause(family, x, options, message):
    with pytest.raises(ValueError, match=message):
        ef.fit(family, x, **options)


def test_class_count_must_be_fixed_under_jit():
    with pytest.raises(ValueError, match="num_categories"):
        jax.jit(lambda x: ef.fit(ef.Categorical, x))(jnp.arange(3))


def test_empty_batch_gives_empty_estimates():
    assert ef.fit(ef.Gamma, np.ones((5, 0))).params["rate"].shape == (0,)


def test_labels_index_their_fits_and_are_printed_escaped():
    labels = ["a\nb", "\x1b[31m" + "x" * 300, "日本"]
    fit = ef.fit(ef.Poisson, [1, 2, 4, 5], groups=[*labels, "日本"])
    assert_allclose(fit["日本"].params["rate"], 4.5)
    with pytest.raises(KeyError, match="'c'"):
        fit["c"]
    frame = fit.to_frame().set_index("group")
    assert_allclose(frame.loc[labels, ["estimate", "stderr"]], [[1, 1], [2, 2**0.5], [4.5, 1.5]])
    _, header, *rows = repr(fit).split("\n")
    assert [len(header) - len(row) for row in rows] == [0, 0, 2]
    assert len(header) < 100
    assert all(row.isprintable() for row in rows)
