"""A regression's labelled arguments are matched by index and by name, or raise an error."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax.models.regression.reading import RowArguments, read_arrays, read_formula

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "a": RNG.normal(size=20),
        "b": RNG.normal(size=20),
        "y": RNG.poisson(4, 20),
        "z": RNG.poisson(2, 20),
        "trials": RNG.integers(15, 30, 20),
        "log_days": RNG.uniform(size=20),
        "weight": RNG.integers(1, 4, 20),
        "is_valid": np.arange(20) % 4 > 0,
    },
    index=RNG.permutation(20) + 100,
)
X, SHUFFLED = FRAME[["a", "b"]], FRAME.sort_values("y")


def parse_inputs(family, X, y, offset=None, weights=None, where=None):
    arguments = RowArguments(offset, weights, where, 0)
    if isinstance(X, str):
        return read_formula(family, X, y, True, arguments, {})
    return read_arrays(family, X, y, True, arguments)


@pytest.mark.parametrize("data", [(X, SHUFFLED.y), ("y ~ a + b", FRAME)], ids=["frame", "formula"])
def test_arguments_are_aligned_by_index(data):
    family = ef.Binomial.given(total_count=FRAME.trials.sort_values())
    others = FRAME.log_days[::-1], SHUFFLED.weight, FRAME.is_valid.sort_index()
    parsed = parse_inputs(family, *data, *others).data
    assert_array_equal(parsed.x[:20], X)
    assert_array_equal(parsed.y[:20], FRAME.y)
    assert_array_equal(parsed.offset[:20], FRAME.log_days)
    assert_array_equal(parsed.weights[:20], FRAME.weight * FRAME.is_valid)
    assert_array_equal(parsed.fixed_params["total_count"][:20], FRAME.trials)


def test_formula_transforms_see_the_aligned_mask():
    parsed = parse_inputs(ef.Poisson, "y ~ center(a)", FRAME, where=SHUFFLED.is_valid).data
    assert_allclose(parsed.x[:20, 0], FRAME.a - FRAME.a[FRAME.is_valid].mean())


@pytest.mark.parametrize("name", ["y", "offset", "weights", "where"])
def test_unrelated_index_raises(name):
    arguments = {"y": FRAME.y, name: FRAME.is_valid.reset_index(drop=True)}
    with pytest.raises(ValueError, match=f"index of {name} differs"):
        ef.glm(ef.Poisson, X, **arguments)


@pytest.mark.parametrize("family", [ef.Bernoulli, ef.Categorical])
@pytest.mark.parametrize("labels", [["no", "yes", "no", "yes"], [0, 1, 0, 1]])
def test_masked_label_is_missing(family, labels):
    y = np.ma.array(labels, mask=[0, 0, 0, 1])
    assert_array_equal(parse_inputs(family, np.arange(4.0), y).data.y[:4], [0, 1, 0, np.nan])


def test_classes_are_those_of_the_included_rows():
    inputs = parse_inputs(ef.Categorical, np.arange(4.0), [0, 1, 999, 0.5], weights=[1, 1, 0, 0])
    assert inputs.family.event_size == 2
    inputs = parse_inputs(ef.Categorical, np.arange(3.0), [10**9, 5, 5])
    assert inputs.class_labels.values.tolist() == [5, 10**9]


def test_only_one_of_two_categories_is_still_the_success():
    inputs = parse_inputs(ef.Bernoulli, [0.0, 1], pd.Categorical(["yes", "yes"], ["no", "yes"]))
    assert_array_equal(inputs.data.y[:2], [1, 1])
    with pytest.raises(ValueError, match="what a success is"):
        ef.glm(ef.Bernoulli, [0.0, 1], ["yes", "yes"])


@pytest.mark.parametrize("y", [RNG.normal(size=5000) * 1e5, np.arange(5000), np.arange(5000) // 2])
def test_continuous_class_labels_raise(y):
    with pytest.raises(ValueError, match="y has"):
        ef.glm(ef.Categorical, np.zeros((5000, 3)), y)


@pytest.mark.parametrize("data", [(X, FRAME.y), ("y ~ a + b", FRAME)], ids=["frame", "formula"])
def test_new_rows_are_read_by_name(data):
    columns, reordered = parse_inputs(ef.Poisson, *data).columns, FRAME[["y", "b", "a"]]
    as_dict = reordered.to_dict("list")
    for frame in (reordered, pl.DataFrame(as_dict), pa.table(as_dict), as_dict):
        assert_array_equal(columns.read_rows(frame, None, {})[0], X)
    for row in (FRAME.iloc[3, ::-1], {"b": X.b.iloc[3], "a": X.a.iloc[3]}):
        assert_array_equal(columns.read_rows(row, None, {})[0], X[3:4])
    with pytest.raises(ValueError, match="no column 'b'"):
        columns.read_rows(FRAME[["a", "y"]], None, {})
    with pytest.raises(ValueError, match="X is a series"):
        columns.read_rows(FRAME.a, None, {})


def test_series_is_the_only_column_of_a_formula():
    columns = parse_inputs(ef.Poisson, "y ~ exp(a)", FRAME).columns
    assert_allclose(columns.read_rows(FRAME.a, None, {})[0][:, 0], np.exp(FRAME.a))
    with pytest.raises(ValueError, match="no column 'a'"):
        columns.read_rows(FRAME.b, None, {})


def test_offset_and_fixed_parameters_are_aligned_with_new_rows():
    columns = parse_inputs(ef.Poisson, X, FRAME[["y", "z"]]).columns
    offset = SHUFFLED[["z", "y"]]
    _, offset, fixed_params, _ = columns.read_rows(X, offset, {"total_count": SHUFFLED.trials})
    assert_array_equal(offset, FRAME[["y", "z"]])
    assert_array_equal(fixed_params["total_count"], FRAME.trials)


@pytest.mark.slow
def test_new_rows_keep_the_offset_of_the_fit():
    named = ef.glm(ef.Poisson, "y ~ a + b", FRAME, offset="log_days", max_steps=1e9)
    unnamed = ef.glm(ef.Poisson, X, SHUFFLED.y, offset=SHUFFLED.log_days, max_steps=10**9)
    rates = np.exp(named.coef[0] + X.to_numpy() @ named.coef[1:])
    means = rates * np.exp(FRAME.log_days.to_numpy())
    assert_allclose(means.sum(), FRAME.y.sum())
    assert_allclose([named.predict(FRAME), unnamed.predict(X, SHUFFLED.log_days)], [means] * 2)
    for result in (named, unnamed):
        assert_allclose(result.predict(X, offset=0), rates)
        for method in (result.predict, result.predict_interval, result.distribution):
            for rows in (X, X.to_numpy()):
                with pytest.raises(ValueError, match="offset"):
                    method(rows)


@pytest.mark.slow
def test_series_in_a_prior_is_matched_by_coefficient_name():
    loc, scale = pd.Series({"b": 1.0, "a": -2.0}), pd.Series({"b": 0.1, "a": 3.0})
    design, precision = np.c_[np.ones(20), X], np.diag([0, 3.0**-2, 0.1**-2])
    expected = np.linalg.solve(
        design.T @ design + precision, design.T @ FRAME.y + precision @ [0, -2, 1]
    )
    family = ef.Normal.given(scale=1.0)
    for prior in (ef.Normal(loc, scale), {"coef": ef.Normal(loc.sort_index(), scale)}):
        assert_allclose(ef.glm(family, X, 1.0 * FRAME.y, prior=prior).coef, expected)
        assert_allclose(ef.glm(family, "y ~ a + b", FRAME, prior=[prior]).coef, expected)


def test_vector_prior_is_matched_by_coefficient_name():
    prior = ef.DiagonalNormal(pd.Series({"b": 1.0, "a": -2.0}), np.array([0.1, 3.0]))
    aligned = parse_inputs(ef.Poisson, X, FRAME.y).columns.align_prior(prior)
    assert_array_equal([aligned.loc, aligned.scale], [[-2, 1], [3, 0.1]])


@pytest.mark.parametrize("scale", [{"a": 1.0}, {"a": 1.0, "c": 1.0}])
def test_prior_with_other_names_raises(scale):
    with pytest.raises(ValueError, match="prior has no column 'b'"):
        ef.glm(ef.Poisson, X, FRAME.y, prior=ef.Normal(0.0, pd.Series(scale)))


@pytest.mark.slow
@pytest.mark.parametrize("names", [["{0}", "%s $a$"], ["007", "1e3"], [("a", 1), ("a", 2)]])
def test_column_names_reach_printouts_and_frames_unchanged(names):
    result = ef.glm(ef.Poisson, X.set_axis(names, axis=1), FRAME.y)
    assert result.to_frame().term.tolist() == ["intercept", *names]
    assert all(str(name) in str(result) for name in names)
