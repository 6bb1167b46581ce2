"""Summaries, streams, memory maps and groups."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from tests.platforms import use_tuning

KEY = jax.random.key(0)
DISTRIBUTIONS = {
    "LogNormal": lambda: ef.LogNormal([3.0, -1.0], 1.0),
    "MultivariateNormal": lambda: ef.MultivariateNormal([1e6, 0.0], [[1.0, 0.5], [0.5, 1.0]]),
    "Weibull": lambda: ef.Weibull.given(concentration=3.0)(5.0),
    "Wishart": lambda: ef.Wishart(5.0, [[2.0, 1.0], [1.0, 2.0]]),
}


def assert_same_fit(first, second, tolerance=1e-10):
    for a, b in zip(
        *(jax.tree.leaves((f.params, f.stderr, f.log_likelihood)) for f in (first, second)),
        strict=True,
    ):
        assert_allclose(a, b, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_pooled_summaries_fit_as_the_data_do(name):
    distribution = DISTRIBUTIONS[name]()
    x = distribution.sample(KEY, 8)
    parts = [ef.summarize(distribution.family, x[i:j]) for i, j in [(1, 5), (0, 0), (0, 1), (5, 8)]]
    assert_same_fit(
        ef.fit(distribution.family, pickle.loads(pickle.dumps(sum(parts)))),
        ef.fit(distribution.family, x),
    )


def test_merging_loses_no_digits_in_any_order(rng):
    x = 1e9 + rng.normal(size=(50, 7))
    parts = [ef.summarize(ef.Normal, row) for row in x]
    for order in (parts, parts[::-1]):
        assert_allclose(ef.fit(ef.Normal, sum(order)).params["scale"], (x - 1e9).std(), 1e-13)


def test_billion_float32_observations_keep_their_precision(rng):
    x = rng.normal(1e3, 1.0, 1000).astype(np.float32)
    with jax.enable_x64(False):
        total = ef.summarize(ef.Normal, x)
        for _ in range(20):
            total += total
        fit = ef.fit(
            ef.Normal,
            pickle.loads(pickle.dumps(total + ef.summarize(ef.Normal, np.float32([1e5])))),
        )
    count, x64 = 1000 * 2**20, x.astype(float)
    assert_allclose(fit.params["scale"], np.sqrt(x64.var() + (1e5 - x64.mean()) ** 2 / count), 1e-6)


def test_stored_summaries_of_version_1_load():
    """The file holds format 1, and is never regenerated."""
    stored = pickle.loads((Path(__file__).parent / "summaries-1.pickle").read_bytes())
    assert_allclose([*ef.fit(ef.Normal, stored["Normal"]).params.values()], [3, np.sqrt(14 / 3)])
    fit = ef.fit(ef.Binomial, stored["Binomial"])
    assert fit.groups.tolist() == ["a", "b"]
    assert_allclose(fit.params["probs"], [0.35, 0.2])


def test_stored_summaries_of_version_2_load_with_their_labels():
    """The file holds format 2, and is never regenerated."""
    stored = pickle.loads((Path(__file__).parent / "summaries-2.pickle").read_bytes())["Normal"]
    reordered = ef.summarize(ef.Normal, pd.DataFrame({"b": [40.0], "a": [7.0]}))
    for summary in (stored, pickle.loads(pickle.dumps(stored))):
        assert_allclose(ef.fit(ef.Normal, summary + reordered).params["loc"], [4, 25])


def test_unpickling_finds_a_custom_family_by_its_statistic():
    def create_family(power):
        return ef.Family(
            lambda eta: -jnp.log(-eta), lambda x: x**power, support=ef.support.positive
        )

    family, other = create_family(1), create_family(2)
    stored = pickle.dumps(ef.summarize(family, [1.0, 3.0]))
    assert_allclose(ef.fit(family, pickle.loads(stored)).params["eta"], -0.5)
    with pytest.raises(ValueError, match="another family"):
        ef.fit(other, pickle.loads(stored))


def test_adding_incompatible_summaries_raises():
    ten, twenty = (ef.summarize(ef.Binomial.given(total_count=n), [1, 2]) for n in (10, 20))
    with pytest.raises(ValueError, match="another family"):
        ten + ef.summarize(ef.Poisson, [1, 2])
    with pytest.raises(ValueError, match="another total_count"):
        ten + twenty
    with pytest.raises(ValueError, match="batch shape"):
        ef.summarize(ef.Poisson, [1]) + ef.summarize(ef.Poisson, [[1, 2]])


@use_tuning(memory_map_entries=64)
def test_streams_and_memory_maps_fit_as_arrays_do(rng, tmp_path):
    np.save(tmp_path / "x.npy", x := rng.gamma(3.0, size=(100, 2)))
    mapped, weights = np.load(tmp_path / "x.npy", mmap_mode="r"), rng.uniform(size=100)
    assert_same_fit(ef.fit(ef.Gamma, iter(np.array_split(x, 7))), ef.fit(ef.Gamma, x))
    assert_same_fit(ef.fit(ef.Gamma, mapped, weights=weights), ef.fit(ef.Gamma, x, weights=weights))
    post = ef.posterior(ef.Categorical, iter([[0, 0], [2, 1]]), prior=ef.Dirichlet(np.ones(3)))
    assert_allclose(post.dist.concentration, [3, 2, 2])
    assert_allclose(
        ef.fit(ef.Categorical, iter([[0, 0], [2, 1]])).params["probs"], [0.5, 0.25, 0.25]
    )
    for data in (iter([x]), mapped):
        with pytest.raises(ValueError, match="needs the observations again"):
            ef.fit(ef.Weibull, data)
    with pytest.raises(ValueError, match=r"In chunk 1: The observation -1\. at index 0"):
        ef.fit(ef.Gamma, iter([[1.0, 2.0], [-1.0]]))


X, LABELS = np.array([1.0, 2, 3, 5, 4, 9, 6]), list("babacac")


@pytest.mark.parametrize("family", [ef.Normal, ef.Weibull], ids=repr)
def test_groups_fit_as_their_own_data_do(family):
    x = X + (1e9 * (np.array(LABELS) == "c") if family is ef.Normal else 0)
    fit = ef.fit(family, x, groups=LABELS)
    assert fit.groups.tolist() == ["a", "b", "c"]
    for i, label in enumerate("abc"):
        assert_same_fit(fit[i], ef.fit(family, x[np.array(LABELS) == label]))


@pytest.mark.parametrize(
    "groups",
    [pd.Series(LABELS), pd.Categorical(LABELS), pl.Series(LABELS), [7, 2, 7, 2, 10**12, 2, 10**12]],
    ids=["pandas", "categorical", "polars", "integers"],
)
def test_label_containers_give_the_same_fit(groups):
    assert_allclose(ef.fit(ef.Poisson, X, groups=groups).params["rate"], [16 / 3, 2, 5])


def test_empty_and_invalid_groups_get_their_own_status_under_jit():
    def fit_first_rate(x, groups):
        fit = ef.fit(ef.Exponential, x, groups=groups, num_groups=3)
        return fit.params["rate"][0], fit.status

    gradient, status = jax.jit(jax.grad(fit_first_rate, has_aux=True))(
        np.array([1.0, -1.0, 3.0]), np.array([0, 2, 0])
    )
    assert status.tolist() == [ef.Status.CONVERGED, ef.Status.NO_MLE, ef.Status.INVALID_DATA]
    assert_allclose(gradient, [-1 / 8, 0, -1 / 8])


def test_grouped_summaries_merge_by_label():
    parts = (
        ef.summarize(ef.Poisson, X[part], groups=LABELS[part]) for part in (slice(2), slice(2, 7))
    )
    assert_allclose(ef.fit(ef.Poisson, sum(parts)).params["rate"], [16 / 3, 2, 5])


def test_a_missing_label_is_an_error_unless_it_is_left_out():
    labels = pd.Series([None, *LABELS[1:]])
    with pytest.raises(ValueError, match="label in groups at index 0 is missing"):
        ef.fit(ef.Poisson, X, groups=labels)
    assert_allclose(
        ef.fit(ef.Poisson, X, where=labels.notna(), groups=labels).params["rate"], [16 / 3, 3, 5]
    )


def test_labels_are_never_merged_by_a_conversion():
    large = pd.Series([2**53 + 1, 2**53, None], dtype="Int64")
    fit = ef.fit(ef.Poisson, [1, 2, 3], where=[True, True, False], groups=large)
    assert fit.groups.tolist() == [2**53, 2**53 + 1] and fit[1:].groups.tolist() == [2**53 + 1]
    for labels, message in [(["a", np.nan], "is missing"), (["1", 1], "of one type")]:
        with pytest.raises(ValueError, match=message):
            ef.fit(ef.Poisson, [1, 2], groups=labels)
    with pytest.raises(ValueError, match="labelled alike"):
        ef.summarize(ef.Poisson, [3], groups=[1]) + ef.summarize(ef.Poisson, [5], groups=["1"])
    frame = pd.DataFrame({"a": [1], "b": [100]})
    with pytest.raises(ValueError, match="In chunk 1: The frame has no column 'b'"):
        ef.fit(ef.Poisson, iter([frame, frame.rename(columns={"b": "c"})]))


def test_each_group_has_its_own_total_count():
    fit = ef.fit(ef.Multinomial, [[2, 3], [1, 4], [3, 4], [6, 1]], groups=[0, 0, 1, 1])
    assert_allclose(fit.params["probs"][:, 0], [3 / 10, 9 / 14])


def test_list_of_summaries_raises():
    with pytest.raises(TypeError, match=r"sum\(summaries\)"):
        ef.fit(ef.Poisson, [ef.summarize(ef.Poisson, [1, 2])] * 2)
