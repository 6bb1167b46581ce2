"""Masks, nulls and dtypes of each container, and data that would exhaust memory."""

import datetime
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax.data.groups import read_class_labels, read_groups
from expfam_jax.inputs import dataframes
from expfam_jax.inputs.conversion import NonNumericError, as_numbers

MASKED = np.ma.array([1, 0, 1000], mask=[0, 0, 1])
DECIMALS = [Decimal("1.00"), Decimal("0.00"), None]
DATES = [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]


@pytest.mark.parametrize(
    "column",
    [
        MASKED,
        MASKED.astype(object),
        list(MASKED),
        pa.array([1, 0, None]),
        pa.array([1, 0, None]).dictionary_encode(),
        pa.chunked_array([[True], [False, None]]),
        pa.chunked_array([DECIMALS]),
        pd.Series([True, False, None], dtype="bool[pyarrow]"),
        pd.Series(DECIMALS, dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
        pd.Series([1, 0, None], dtype="UInt8"),
        pl.Series(DECIMALS),
        pl.Series([True, False, None]),
        pl.Series([1, 0, None], dtype=pl.Int8),
        pl.Series([1, 0, None], dtype=pl.Int128),
    ],
)
def test_nulls_and_masks_are_missing(column):
    assert_array_equal(as_numbers(column, "x"), np.array([1, 0, np.nan]), strict=True)
    assert read_groups(column, None).codes.tolist() == [1, 0, -1]


@pytest.mark.parametrize("build", [pl.DataFrame, pa.table, pa.record_batch, pd.DataFrame])
def test_frames_of_mixed_dtypes_are_converted_exactly(build):
    frame = build({"a": DECIMALS, "b": [True, None, False], "c": [2**24 + 1, 2, 3]})
    expected = [[1, 1, 2**24 + 1], [0, np.nan, 2], [np.nan, 0, 3]]
    assert_array_equal(as_numbers(frame, "x"), expected)
    with pytest.raises(NonNumericError, match=r"Column 'day'.*Convert dates") as error:
        ef.fit(ef.Poisson, build({"a": [1, 2], "day": DATES}))
    assert error.value.column == "day"


@pytest.mark.parametrize(
    "groups",
    [
        pa.array(["b", "a", None]),
        pa.chunked_array([pa.array(["b", "a", None]).dictionary_encode()]),
        pd.Series(["b", "a", None], dtype=pd.ArrowDtype(pa.string())),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["b", "a", None]).dictionary_encode())),
        pd.Series(["b", "a", None], dtype="string[pyarrow]"),
        pl.Series(["b", "a", None], dtype=pl.Categorical),
        np.ma.array(["b", "a", "a"], mask=[0, 0, 1]),
    ],
)
def test_missing_text_label_belongs_to_no_group(groups):
    with pytest.raises(ValueError, match="groups at index 2 is missing"):
        ef.fit(ef.Poisson, [1, 2, 9], groups=groups)
    fit = ef.fit(ef.Poisson, [1, 2, 9], groups=groups, where=[True, True, False])
    assert fit.groups.tolist() == ["a", "b"]
    assert_allclose(fit.params["rate"], [2, 1])


@pytest.mark.parametrize(
    "build",
    [
        list,
        np.array,
        lambda labels: np.array(labels, "T"),
        lambda labels: np.array(labels, object),
        lambda labels: pd.Series(labels, dtype="str"),
        lambda labels: pd.Series(labels, dtype="string[python]"),
        lambda labels: pd.Index(labels, dtype="str"),
        lambda labels: pa.chunked_array([labels[:7], [], labels[7:]], pa.string()),
        lambda labels: pa.array([*labels, "unused"]).dictionary_encode()[:-1],
        pl.Series,
        lambda labels: pl.Series([*labels, "unused"], dtype=pl.Categorical)[:-1],
    ],
)
def test_text_labels_are_sorted_in_every_container(build, rng):
    names = np.array(["", "Z", "é", "😀", "\uffff", *(f"g{i}" for i in range(30_000))])
    labels = np.concatenate([rng.choice(names, 140_000), names[:5]])
    expected_labels, expected_codes = np.unique(labels, return_inverse=True)
    grouping = read_groups(build(labels.tolist()), None)
    assert grouping.labels.values.tolist() == expected_labels.tolist()
    assert_array_equal(grouping.codes, expected_codes)


@pytest.mark.parametrize("column", [pa.array([None], pa.string()), pl.Series([None], dtype=str)])
def test_text_column_of_nulls_has_no_labels(column):
    codes, labels = read_groups(column, None)
    assert (codes.tolist(), len(labels)) == ([-1], 0)


@pytest.mark.parametrize(
    ("family", "x", "options", "message"),
    [
        (ef.Poisson, [MASKED, MASKED], {"axis": 1}, r"\(0, 2\) is NaN or missing"),
        (ef.Poisson, ([MASKED], [MASKED]), {"axis": 2}, "NaN or missing"),
        (ef.ComplexNormal, MASKED * 1j, {}, "index 2 is NaN or missing"),
        (ef.Poisson, [1, 2, 3], {"weights": MASKED}, "weights .* nan at index 2"),
        (ef.Poisson, [1, 2, 3], {"where": MASKED > 0}, "where .* masked"),
        (ef.product(ef.Poisson), [[1], [2], [3]], {"where": MASKED[:, None] > 0}, "masked"),
        (ef.Poisson, [1, 2, 3], {"groups": MASKED % 2, "num_groups": 2}, "index 2 is missing"),
    ],
)
def test_masked_entries_are_never_used(family, x, options, message):
    with pytest.raises(ValueError, match=message):
        ef.fit(family, x, **options)


def test_lazy_frame_is_rejected():
    with pytest.raises(TypeError, match="collect"):
        ef.fit(ef.Poisson, pl.LazyFrame({"a": [1]}))


def test_arrays_never_reach_narwhals(monkeypatch):
    monkeypatch.setattr(dataframes, "nw", None)
    monkeypatch.setattr(dataframes, "dependencies", None)
    x = np.array([1, 2, 9])
    fit = ef.fit(ef.Poisson, x, groups=np.array([1, 0, 0]), where=x < 9)
    assert np.isfinite(fit.dist.log_prob(1)).all()


@pytest.mark.parametrize(
    ("family", "x", "options", "message"),
    [
        (ef.MultivariateNormal, np.ones((3, 100_000)), {}, r"x has shape .* transpose"),
        (ef.MultivariateNormal, np.ones((3, 1000)), {}, "transpose"),
        (ef.MultivariateStudentT, np.ones((3, 100_000)), {}, "transpose"),
        (ef.product(ef.Normal, ef.MultivariateNormal), np.ones((1, 100_000)), {}, "transpose"),
        (ef.Wishart, np.ones((3, 3, 100_000)), {}, "must end in axes"),
        (ef.Poisson, [1], {"groups": [0], "num_groups": 10**9}, "num_groups must be at most"),
        (ef.Poisson, [1], {"groups": [0], "num_groups": 1e9}, "num_groups must be at most"),
        (ef.Categorical, [10**9], {}, "num_categories"),
        (ef.Categorical, np.arange(10**5), {"groups": np.arange(10**5)}, "groups has 100,000"),
    ],
)
def test_oversized_problem_is_rejected(family, x, options, message):
    with pytest.raises(ValueError, match=message):
        ef.fit(family, x, **options)


def test_oversized_num_categories_is_rejected():
    with pytest.raises(ValueError, match="num_categories must be at most"):
        ef.Categorical.given(num_categories=10**9)


def test_wide_data_are_accepted_without_a_matrix_statistic(rng):
    x = rng.normal(size=(3, 5000))
    assert_allclose(ef.fit(ef.DiagonalNormal, x).params["loc"], x.mean(0))


def test_short_chunk_of_long_vectors_is_summarized():
    summary = jax.eval_shape(lambda x: ef.summarize(ef.MultivariateNormal, x), np.ones((3, 1000)))
    assert summary.family.event_size == 1000


def test_continuous_class_labels_are_rejected(rng):
    for labels in (rng.normal(size=20), rng.normal(size=10**5).round(2), np.arange(10**5)):
        with pytest.raises(ValueError, match=r"labels has .* continuous"):
            read_class_labels(labels)
    assert len(read_class_labels([0.5, 1.5, 0.5]).labels) == 2
