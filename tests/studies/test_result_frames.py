"""The pandas tables of bootstraps and rankings."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

FRAME = pd.DataFrame({"visits": [3, 1, 4, 1, 5, 9, 2, 6], "calls": [2, 7, 1, 8, 2, 8, 0, 0]})


@pytest.mark.parametrize("statistic", [None, lambda dist: dist.mean()])
def test_bootstrap_frame_summarizes_the_refits_of_each_column(statistic):
    result = ef.bootstrap(jax.random.key(0), ef.Poisson, FRAME, 401, statistic=statistic)
    refits = np.asarray(result.estimates if statistic else result.estimates["rate"])
    frame = result.to_frame("percentile")
    assert frame["column"].tolist() == ["visits", "calls"]
    assert_allclose(frame["estimate"], FRAME.mean())
    assert_allclose(frame["bias"], refits.mean(0) - FRAME.mean(), atol=1e-5)
    assert_allclose(frame["stderr"], refits.std(0, ddof=1), rtol=1e-5)
    assert_allclose(frame[["low", "high"]].T, np.quantile(refits, [0.025, 0.975], axis=0), 1e-5)


def test_ranking_frame_has_each_group_and_family():
    families = [ef.Poisson, ef.Geometric]
    frame = ef.rank(families, FRAME["calls"], groups=list("aaabbbcc")).to_frame()
    frame = frame.set_index(["group", "family"])
    expected = [stats.poisson(6).logpmf([8, 2, 8]), stats.geom(1 / 7).logpmf([9, 3, 9])]
    assert_allclose(frame.loc["b", "aic"], 2 - 2 * np.sum(expected, 1), rtol=1e-6)
    assert frame["status"].tolist() == ["CONVERGED"] * 4 + ["BOUNDARY"] * 2
    single = ef.rank(families, FRAME["calls"][3:6]).to_frame()
    assert_allclose(single["weight"], frame.loc["b", "weight"], rtol=1e-6)
