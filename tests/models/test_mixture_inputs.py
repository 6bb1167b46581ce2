"""Labelled data, and arguments that are refused, in mixtures and classifiers."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
IS_HIGH = np.arange(30) >= 20
FRAME = pd.DataFrame({"a": RNG.normal(8 * IS_HIGH), "b": RNG.normal(100 - 9 * IS_HIGH, 2)})
LABELS = pd.Series(np.where(IS_HIGH, "high", "low"))
WEIGHTS = pd.Series(RNG.uniform(0.5, 2, 30))
SHUFFLED = FRAME.sample(frac=1, random_state=0)[["b", "a"]]
WIDE = RNG.normal(size=(3, 3000))


def compute_class_means(weights):
    return [np.average(FRAME[rows], 0, weights[rows]) for rows in (IS_HIGH, ~IS_HIGH)]


@pytest.fixture(scope="module")
def classifier():
    return ef.fit_classifier(ef.DiagonalNormal, FRAME, LABELS[::-1], weights=WEIGHTS.sort_values())


def test_labels_and_weights_are_aligned_by_index(classifier):
    assert_allclose(classifier.fit.params["loc"], compute_class_means(WEIGHTS), 1e-12)
    with pytest.raises(ValueError, match="index of labels"):
        ef.fit_classifier(ef.DiagonalNormal, FRAME, LABELS.set_axis(range(1, 31)))


def test_frames_and_rows_are_read_by_name(classifier):
    dist = classifier.dist
    expected = dist.log_prob(FRAME.to_numpy())
    assert dist.column_names == ("a", "b")
    assert_array_equal(dist.log_prob(FRAME[["b", "a"]]), expected)
    assert_array_equal(dist.log_prob(pa.table(FRAME[["b", "a"]])), expected)
    assert_allclose(dist.log_prob(FRAME.loc[3, ["b", "a"]]), expected[3], 1e-14)
    assert classifier.predict(FRAME.loc[25, ["b", "a"]]) == "high"
    with pytest.raises(ValueError, match="no column 'b'"):
        dist.log_prob(FRAME.rename(columns={"b": "c"}))


def test_where_frame_is_aligned_in_rows_and_columns(classifier):
    dist, where = classifier.dist, pd.DataFrame({"b": IS_HIGH, "a": True})[::-1]
    densities = stats.norm(dist.components.loc, dist.components.scale).pdf(FRAME.values[:, None])
    joint = densities[..., 0] * np.where(IS_HIGH[:, None], densities[..., 1], 1)
    assert_allclose(dist.log_prob(FRAME, where), np.log(joint @ dist.weights), 1e-12)


@pytest.mark.slow
def test_init_and_em_step_read_columns_by_name(classifier):
    start = classifier.dist
    after, objective = ef.em_step(start, SHUFFLED, weights=WEIGHTS)
    assert jax.tree.structure(after) == jax.tree.structure(start)
    assert_allclose(objective, WEIGHTS @ start.log_prob(FRAME), 1e-12)
    fit = ef.fit_mixture(KEY, ef.DiagonalNormal, SHUFFLED, init=start, weights=WEIGHTS)
    assert_allclose(fit.params["loc"], compute_class_means(WEIGHTS), 1e-9)


@pytest.mark.slow
def test_batch_of_columns_keeps_its_names():
    classifier = ef.fit_classifier(ef.Normal, FRAME, LABELS)
    dist = classifier.dist
    assert_array_equal(dist.log_prob(FRAME[["b", "a"]]), dist.log_prob(FRAME.to_numpy()))
    assert dist[::-1].column_names == classifier.fit[::-1].dist.column_names == ("b", "a")
    assert dist[0].column_names is None


@pytest.mark.parametrize(
    "convert",
    [pa.array, lambda labels: labels.astype("string[pyarrow]"), lambda labels: np.ma.array(labels)],
    ids=["pyarrow", "arrow_backed", "masked"],
)
def test_labels_are_read_from_each_container(convert):
    actual = ef.fit_classifier(ef.DiagonalNormal, pa.table(FRAME), convert(LABELS), weights=WEIGHTS)
    assert actual.classes.tolist() == ["high", "low"]
    assert_allclose(actual.fit.params["loc"], compute_class_means(WEIGHTS), 1e-12)


@pytest.mark.parametrize("num_classes", [None, 2])
def test_masked_label_is_missing(num_classes):
    labels = np.ma.array(IS_HIGH * 1, mask=np.arange(30) == 4)
    with pytest.raises(ValueError, match="label at index 4 is missing"):
        ef.fit_classifier(ef.DiagonalNormal, FRAME, labels, num_classes=num_classes)


@pytest.mark.slow
def test_mixtures_work_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        mixture = ef.Mixture(logits=np.zeros((3, 2)), components=ef.Binomial([4, 4], [0.0, 0.5]))
        assert_allclose(mixture.variance(), 1.5)
        assert mixture.sample(KEY, 5).shape == (5, 3)
        single = mixture[0].components
        gradient = jax.grad(lambda w: ef.Mixture(w, single).log_prob(2))(np.array([0.0, 1.0]))
        assert_allclose(gradient, [0, 1])
        after, _ = ef.em_step(mixture[0], [0, 2])
        assert_allclose(after.weights, [8 / 17, 9 / 17])


def fit_normal(components=2, key=KEY, **options):
    return ef.fit_mixture(key, ef.Normal, FRAME["a"], components, **options)


def make_binomials(total_count):
    return ef.Mixture([0.5, 0.5], ef.Binomial(total_count, [0.2, 0.8]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_normal(restarts=10**9), "restarts"),
        (lambda: fit_normal(max_steps=1e9), "max_steps"),
        (lambda: fit_normal(restarts=1000, max_steps=10**6), "restarts × max_steps"),
        (lambda: fit_normal(10**9), "components"),
        (lambda: fit_normal([2, 10**9]), "components"),
        (lambda: fit_normal(range(1, 10**9)), "components"),
        (lambda: fit_normal(key=jax.random.split(KEY)), "key"),
        (lambda: make_binomials(5).sample(jax.random.split(KEY)), "key"),
        (lambda: ef.em_step(make_binomials([5, 9]), [1, 4]), "total_count differs"),
        (
            lambda: ef.fit_mixture(KEY, ef.product(ef.Normal, ef.Poisson.given(rate=1)), FRAME, 2),
            "Factor 1",
        ),
        (lambda: ef.fit_mixture(KEY, ef.MultivariateNormal, WIDE, 2), r"pass x\.T"),
        (lambda: ef.fit_classifier(ef.MultivariateNormal, WIDE, [0, 1, 1]), r"pass x\.T"),
        (lambda: ef.fit_classifier(ef.Normal, WIDE[0], WIDE[1]), "labels.*continuous"),
        (lambda: ef.fit_classifier(ef.Normal, [1, 2], [0, 1], num_classes=10**9), "num_classes"),
    ],
)
def test_argument_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
