"""Selecting from a batch by label, and grouping by several columns."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef

FRAME = pd.DataFrame(
    {
        "site": list("abcabcab"),
        "member": [True, False, True, False, False, True, True, True],
        "visits": [3, 1, 4, 1, 5, 9, 2, 6],
        "calls": [2, 7, 1, 8, 2, 8, 1, 8],
    },
    index=list("stuvwxyz"),
)
COUNTS = FRAME[["visits", "calls"]]
MEANS = COUNTS.groupby(FRAME["site"]).mean()


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("b", MEANS.loc["b"]),
        ("calls", MEANS["calls"]),
        (("c", "visits"), MEANS.loc["c", "visits"]),
        ((1, "calls"), MEANS.loc["b", "calls"]),
        ((..., "calls"), MEANS["calls"]),
        ((None, "a"), MEANS.loc[["a"]]),
        (["c", "a"], MEANS.loc[["c", "a"]]),
        (MEANS.columns[::-1], MEANS[["calls", "visits"]]),
        (FRAME["site"], MEANS.loc[FRAME["site"]]),
    ],
)
def test_labels_select_groups_and_columns(index, expected):
    summary = ef.summarize(ef.Poisson, COUNTS, groups=FRAME["site"])
    fit = ef.fit(ef.Poisson, summary)
    posterior = ef.posterior(ef.Poisson, summary, prior=ef.Gamma(1e-20, 1e-20))
    for actual in (
        summary[index].mean_statistic,
        fit[index].params["rate"],
        fit.dist[index].rate,
        posterior[index].dist.mean(),
    ):
        assert actual.shape == np.shape(expected)
        assert_allclose(actual, expected, rtol=1e-6)


def test_selection_keeps_the_remaining_labels():
    fit = ef.fit(ef.Poisson, COUNTS, groups=FRAME["site"])
    assert_array_equal(fit[["c", "a"]].groups, ["c", "a"])
    assert_array_equal(fit[["calls", "visits"]].groups, ["a", "b", "c"])
    assert_allclose(fit["calls"]["b"].params["rate"], MEANS.loc["b", "calls"])


def test_text_selects_a_date():
    days = np.array(["2020-01-02", "2020-01-01"] * 4, "M8[ns]")
    fit = ef.fit(ef.Poisson, FRAME["visits"], groups=days)
    assert_allclose(fit["2020-01-02"].params["rate"], 3.5)
    with pytest.raises(KeyError, match="'Monday'"):
        fit["Monday"]


def test_unknown_and_repeated_labels_are_named():
    fit = ef.fit(ef.Poisson, COUNTS, groups=FRAME["site"])
    with pytest.raises(KeyError, match=r"label 'd'.*\['a', 'b', 'c'\] and \['visits', 'calls'\]"):
        fit[["a", "d"]]
    with pytest.raises(KeyError, match=r"label 'visits'\. The labels are \['a', 'b', 'c'\]\."):
        fit["visits", "a"]
    with pytest.raises(KeyError, match="have no labels"):
        ef.Poisson([1.0, 2.0])["a"]
    with pytest.raises(ValueError, match="'a' is repeated"):
        ef.Poisson(pd.Series([1.0, 2.0], ["a", "a"]))["a"]


def test_labels_select_responses():
    x, prior = np.arange(8.0), ef.Normal(0.0, 1e6)
    expected = np.polyfit(x, FRAME["calls"], 1)[::-1]
    assert_allclose(ef.glm(ef.Normal, x, COUNTS)["calls"].coef, expected, rtol=1e-6)
    posterior = ef.fit_linear_posterior(x, COUNTS, prior, noise_scale=1.0)
    assert_allclose(posterior["calls"].coef, expected, rtol=1e-6)


@pytest.mark.slow
def test_labels_select_mixtures_paths_and_distributional_regressions():
    x, mean = np.arange(8.0), FRAME["calls"].mean()
    mixtures = ef.fit_mixture(jax.random.key(0), ef.Poisson, COUNTS, 2)
    assert_allclose([mixtures["calls"].dist.mean(), mixtures.dist["calls"].mean()], mean, 1e-5)
    regressions = ef.fit_regression(ef.Poisson, COUNTS, {"rate": x})
    assert_allclose(regressions["calls"].predict().mean(), mean, rtol=1e-5)
    paths = ef.fit_lasso_path(ef.Poisson, x, COUNTS, scale_count=2, fold_count=None)
    assert_allclose(paths["calls"].coef[0, 0], np.log(mean), rtol=1e-5)


@pytest.mark.parametrize(
    "groups",
    [
        FRAME[["site", "member"]][::-1],
        [FRAME["site"][::-1], FRAME["member"].astype("boolean")],
        pl.DataFrame(FRAME[["site", "member"]].to_dict("list")),
    ],
)
def test_several_columns_give_a_group_for_each_combination(groups):
    expected = FRAME.groupby(["site", "member"])["visits"].mean()
    file = io.BytesIO()
    ef.save(file, ef.fit(ef.Poisson, FRAME["visits"], groups=groups))
    fit = ef.load(io.BytesIO(file.getvalue()))
    assert fit.groups.tolist() == expected.index.tolist()
    assert fit.to_frame()["group"].tolist() == expected.index.tolist()
    assert_allclose(fit.params["rate"], expected)
    assert_allclose(fit.get_group(("b", False)).params["rate"], 3)
    assert_allclose(fit.dist.log_prob(0 * expected[::-1]), -expected, rtol=1e-6)


def test_combined_labels_are_printed_as_plain_text():
    days = pd.to_datetime(FRAME["member"].astype(int), unit="D")
    fit = ef.fit(ef.Poisson, FRAME["visits"], groups=[FRAME["site"], days])
    assert str(fit).splitlines()[2].startswith("(a, 1970-01-01)")


def test_a_row_with_one_missing_label_must_be_excluded():
    groups = FRAME[["site", "member"]].assign(site=FRAME["site"].where(FRAME["visits"] != 9))
    with pytest.raises(ValueError, match="groups at index 5 is missing"):
        ef.fit(ef.Poisson, FRAME["visits"], groups=groups)
    fit = ef.fit(ef.Poisson, FRAME["visits"], where=groups["site"].notna(), groups=groups)
    assert_allclose(fit.get_group(("c", True)).params["rate"], 4)


@pytest.mark.parametrize("keys", ["site", ["site", "member"]])
def test_grouped_summaries_pool_with_empty_chunks(keys):
    chunks = FRAME[:0], FRAME[:0], FRAME[:3], FRAME[:0], FRAME[3:]
    total = sum(ef.summarize(ef.Poisson, c["visits"], groups=c[keys]) for c in chunks)
    expected = FRAME.groupby(keys)["visits"].mean()
    assert total.groups.tolist() == expected.index.tolist()
    assert_allclose(total.mean_statistic, expected, rtol=1e-6)
