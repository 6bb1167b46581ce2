"""Labels that outlive a fit: groups, columns and rows; and arguments that cannot be aligned."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from expfam_jax.data.dataset import read_dataset
from expfam_jax.inputs.conversion import as_numbers
from expfam_jax.inputs.labels import LabelError

COUNTS = np.array([4.0, 6.0, 1.0, 2.0])
FRAME = pd.DataFrame({"x": [0.0, 1, 2, 3], "y": COUNTS, "z": [1.0, 3, 8, 20]})
GROUP_LABELS = pytest.mark.parametrize(("first", "second"), ["ab", (0, 1), (10, 20)])


def fit_groups(first, second, categories=None, family=ef.Poisson):
    groups = pd.Categorical([first, first, second, second], categories)
    return ef.fit(family, COUNTS, groups=pd.Series(groups))


@GROUP_LABELS
def test_grouped_distribution_aligns_by_group_label(first, second):
    fit, reordered = fit_groups(first, second), fit_groups(first, second, [second, first])
    x = pd.Series({second: 1.0, first: 5.0})
    assert_allclose(fit.dist.log_prob(x), stats.poisson.logpmf([5, 1], [5, 1.5]), 1e-5)
    assert_allclose(fit.dist.drop_labels().log_prob(x), fit.dist.log_prob(x.to_numpy()))
    expected = stats.poisson.logpmf(COUNTS.reshape(2, 2), [[5], [1]]).sum(1)
    assert_allclose(fit.log_likelihood_at(ef.Poisson(x)), expected, 1e-5)
    assert_allclose(ef.kl_divergence(fit.dist, reordered.dist), 0, atol=1e-6)
    assert_allclose(ef.kl_divergence(reordered.dist, fit.dist), 0, atol=1e-6)


@GROUP_LABELS
def test_distribution_indexed_by_codes_matches_rows_by_position(first, second):
    dist = fit_groups(first, second).dist[np.array([0, 0, 1, 1])]
    expected = stats.poisson.logpmf(COUNTS, [5, 5, 1.5, 1.5])
    assert_allclose(dist.log_prob(pd.Series(COUNTS, [7, 5, 3, 1])), expected, 1e-5)


def test_default_group_labels_are_not_pytree_structure():
    dist = fit_groups(0, 1).dist
    assert jax.tree.structure(dist) == jax.tree.structure(dist.drop_labels())


@GROUP_LABELS
def test_predictive_aligns_by_group_label(first, second):
    groups, prior = [first, first, second, second], ef.Gamma(2.0, 1.0)
    predictive = ef.posterior(ef.Poisson, COUNTS, groups=groups, prior=prior).predictive()
    expected = stats.nbinom.logpmf([5, 0], [12, 5], 0.75)
    assert_allclose(predictive.log_prob(pd.Series({second: 0, first: 5})), expected, 1e-5)


def test_grouped_product_aligns_rows_by_group_label():
    family = ef.product(y=ef.Poisson, z=ef.Poisson)
    dist = ef.fit(family, FRAME, groups=list("aabb")).dist
    x = FRAME[:2].set_axis(["a", "b"])
    expected = stats.poisson.logpmf(x[["y", "z"]], [[5, 2], [1.5, 14]]).sum(1)
    assert_allclose(dist.log_prob(x[::-1]), expected, 1e-5)


def test_likelihood_ratio_test_aligns_columns():
    values, null_family = FRAME[["y", "z"]], ef.Normal.given(loc=-5.0)
    alternative = ef.fit(ef.Normal, values)
    test = ef.likelihood_ratio_test(ef.fit(null_family, values[["z", "y"]]), alternative)
    expected = 4 * np.log(((values + 5) ** 2).mean() / values.var(ddof=0))
    assert_allclose(test.statistic, expected, 1e-5)
    with pytest.raises(LabelError, match="null has no column 'z'"):
        ef.likelihood_ratio_test(ef.fit(null_family, FRAME[["x", "y"]]), alternative)


@GROUP_LABELS
def test_likelihood_ratio_test_aligns_groups(first, second):
    null = fit_groups(first, second, [second, first], ef.Normal.given(loc=0.0))
    test = ef.likelihood_ratio_test(null, fit_groups(first, second, family=ef.Normal))
    assert_allclose(test.statistic, 2 * np.log([26, 10]), 1e-5)


def test_regression_results_align_by_response_name():
    null = ef.glm(ef.Poisson, "z + y ~ 0 + x", FRAME)
    alternative = ef.glm(ef.Poisson, "y + z ~ x", FRAME)
    expected = 2 * (alternative.log_likelihood - null.log_likelihood[::-1])
    for null_fit in (null, null[::-1]):
        assert_allclose(ef.likelihood_ratio_test(null_fit, alternative).statistic, expected, 1e-4)
    expected = stats.poisson.logpmf(FRAME[["y", "z"]], alternative.predict())
    assert_allclose(alternative.distribution().log_prob(FRAME[["z", "y"]][::-1]), expected, 1e-5)


@pytest.mark.parametrize("index", [range(4), [7, 3, 5, 1], list("pqrs")])
def test_regression_distribution_aligns_by_row_index(index):
    frame = FRAME.set_axis(index)
    fit = ef.glm(ef.Poisson, "y ~ x", frame)
    expected = stats.poisson.logpmf(COUNTS, fit.predict())
    for dist in (fit.distribution(), fit.distribution(frame)):
        assert_allclose(dist.log_prob(frame.y[::-1]), expected, 1e-5)
    assert_allclose(fit.distribution(frame[::-1]).log_prob(frame.y), expected[::-1], 1e-5)


def test_default_row_index_is_not_pytree_structure():
    dist = ef.glm(ef.Poisson, "y ~ x", FRAME).distribution()
    assert jax.tree.structure(dist) == jax.tree.structure(dist.drop_labels())


@pytest.mark.parametrize("rows", [FRAME[:0], np.zeros((0, 1))])
def test_prediction_for_no_rows_is_empty(rows):
    fit = ef.glm(ef.Poisson, "y ~ x", FRAME)
    assert fit.predict(rows).shape == fit.distribution(rows).batch_shape == (0,)


@pytest.mark.parametrize("frame", [FRAME.sort_values("y"), FRAME.set_index([list("pqrs"), "z"])])
def test_arrow_index_columns_are_not_data(frame):
    table = pa.Table.from_pandas(frame)
    for value in (table, table.to_batches()[0], table.select(list(frame))):
        assert list(read_dataset(None, value).column_names) == list(frame)
        assert_allclose(as_numbers(value, "x"), frame)
    assert ef.glm(ef.Poisson, "y ~ .", table.select([0, 1, len(frame.columns)])).names == (
        "intercept",
        "x",
    )


def test_conflicting_indexes_beside_unlabelled_data_are_rejected():
    weights, groups = FRAME.z[::-1], pd.Series(list("aabb"))
    with pytest.raises(LabelError, match=r"groups differ from those of weights.*to_numpy"):
        ef.fit(ef.Poisson, COUNTS, weights=weights, groups=groups)
    with pytest.raises(LabelError, match="total_count differ"):
        ef.glm(ef.Binomial.given(total_count=FRAME.z + 6), COUNTS, COUNTS, weights=weights)
    with pytest.raises(LabelError, match="where differ"):
        read_dataset(None, FRAME.to_numpy(), weights=FRAME, where=FRAME.iloc[:, ::-1] > 0)
    dataset = read_dataset(None, COUNTS, weights=weights, groups=groups[::-1])
    assert dataset.groups.codes.tolist() == [1, 1, 0, 0]
