"""Plots match weights by index, and columns by name."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import expfam_jax as ef

FRAME = pd.DataFrame({"a": [0.0, 1, 2, 4], "b": [10.0, 13, 11, 9], "w": [4.0, 1, 9, 2]})


def test_rootogram_weights_follow_the_index_of_x():
    ax = ef.plot.rootogram(
        ef.Poisson(2.0), FRAME["a"][::-1], weights=FRAME["w"], ax=Figure().subplots()
    )
    assert_allclose([bar.get_height() for bar in ax.patches[:3]], [2, 1, 3])


def test_rootogram_aligns_a_response_with_the_regression():
    weights = FRAME["w"] * [1, 0, 1, 1]
    regression = ef.glm(ef.Poisson, FRAME["b"], FRAME["a"], weights=weights)
    ax = ef.plot.rootogram(
        regression, FRAME["a"][::-1], weights=weights[::-1], ax=Figure().subplots()
    )
    assert_allclose([bar.get_height() for bar in ax.patches[:3]], [2, 0, 3])
    with pytest.raises(ValueError, match="another order"):
        ef.plot.rootogram(regression, FRAME["a"].to_numpy()[::-1], weights=weights)


def test_mixture_plot_selects_columns_by_name():
    loc = pd.DataFrame({"a": [0.0, 3], "b": [10.0, 12]})
    mixture = ef.Mixture([0.5, 0.5], ef.DiagonalNormal(loc, np.ones(2)))
    ax = ef.plot.mixture(mixture, pa.table(FRAME[["w", "b", "a"]]), ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    assert_allclose(ax.collections[0].get_offsets(), FRAME[["a", "b"]])
