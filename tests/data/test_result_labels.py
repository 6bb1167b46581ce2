"""Selecting a group by its label, and the column names in printouts and frames."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

COUNTS = np.array([3.0, 1.0, 4.0, 1.0])
FRAME = pd.DataFrame(np.random.default_rng(0).gamma(2.0, size=(30, 2)), columns=["height", "$m$"])
DATES = pd.to_datetime(["2021-03-01", "2020-01-01"] * 2)


def get_row_labels(result):
    return [line.split("  ")[0] for line in str(result).splitlines()[2:]]


@pytest.mark.parametrize(
    ("groups", "label"),
    [
        ([1, 2020, 1, 2020], 1),
        ([-1, 5, -1, 5], jax.device_put(np.int32(-1))),
        (["b", "a", "b", "a"], "b"),
        ([False, True, False, True], False),
        (np.float32([0.1, 0.2, 0.1, 0.2]), 0.1),
        (pd.Categorical([0, 1, 0, 1], categories=[1, 0]), 0),
        (pd.Series([(1, "a"), (0, "b")] * 2), (1, "a")),
        (pd.Series(DATES), DATES[0]),
        (pd.Series(DATES), "2021-03-01"),
        (pd.Series(DATES.tz_localize("Asia/Tokyo")), DATES.tz_localize("Asia/Tokyo")[0]),
        (pl.Series(DATES.date.tolist()), datetime.date(2021, 3, 1)),
        (pd.Series(DATES - DATES[1]), DATES[0] - DATES[1]),
    ],
)
def test_group_is_selected_by_a_label_of_any_type(groups, label):
    fit = ef.fit(ef.Poisson, COUNTS, groups=groups)
    assert_allclose(fit.get_group(label).params["rate"], 3.5)
    assert_allclose(fit.get_group(fit.groups[1]).params["rate"], fit.params["rate"][1])


def test_products_summaries_and_posteriors_select_groups():
    groups = [1, 2020, 1, 2020]
    fit = ef.fit(ef.product(a=ef.Poisson, b=ef.Poisson), np.c_[COUNTS, 2 * COUNTS], groups=groups)
    assert_allclose(fit.get_group(1).params["b_rate"], 7)
    summary = ef.summarize(ef.Poisson, COUNTS, groups=groups)
    assert_allclose(ef.fit(ef.Poisson, summary.get_group(1)).params["rate"], 3.5)
    posterior = ef.posterior(ef.Poisson, summary, prior=ef.Gamma(1.0, 1.0))
    assert_allclose(posterior.get_group(1).dist.concentration, 8)


def test_unknown_label_raises_and_a_traced_one_needs_numbered_groups():
    fit = ef.fit(ef.Poisson, COUNTS, groups=[1, 2020, 1, 2020])
    for label in (0, "1", [1, 2020], None):
        with pytest.raises(KeyError, match=r"labels are \[1, 2020\]"):
            fit.get_group(label)
    with pytest.raises(KeyError, match="no groups"):
        fit.get_group(1).get_group(1)
    with pytest.raises(TypeError, match="numbered from 0"):
        jax.jit(fit.get_group)(1)
    numbered = ef.fit(ef.Poisson, COUNTS, groups=[0, 1, 0, 1])
    assert_allclose(jax.jit(numbered.get_group)(0).params["rate"], 3.5)


@pytest.mark.slow
def test_entries_of_vector_parameters_have_column_names():
    fit = ef.fit(ef.MultivariateNormal, FRAME)
    expected = ["loc[height]", "loc[$m$]", "covariance_matrix[height, height]"]
    assert get_row_labels(fit)[:3] == expected == list(fit.covariance_names[:3])
    estimates = fit.to_frame().set_index("parameter")["estimate"]
    assert_allclose(estimates["covariance_matrix[$m$, $m$]"], FRAME["$m$"].var(ddof=0))
    classifier = ef.fit_classifier(ef.DiagonalNormal, FRAME, np.arange(30) % 2)
    assert get_row_labels(classifier)[1:3] == expected[:2]
    assert classifier.to_frame()["parameter"][3] == "loc[0, $m$]"


def test_batches_and_numbered_factors_list_their_columns():
    frame = ef.fit(ef.Exponential, FRAME, groups=np.arange(30) % 2).to_frame()
    assert_allclose(
        frame.set_index(["group", "column"])["estimate"][1, "$m$"], 1 / FRAME["$m$"][1::2].mean()
    )
    product = ef.fit(ef.product(ef.Exponential, ef.Exponential), FRAME)
    posterior = ef.posterior(ef.Exponential, FRAME, prior=ef.Gamma(1.0, 1.0))
    many = ef.fit(ef.Exponential, FRAME, groups=np.arange(30) % 10)
    for result in (product, posterior, many):
        assert "columns height, $m$" in str(result).splitlines()
