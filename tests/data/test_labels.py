"""Rows are matched by index and columns by name. The oracle is NumPy on data in one order."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

FRAME = pd.DataFrame(
    {"a": [0.0, 1, 2, 4, 3], "b": [100.0, 103, 101, 99, 104], "c": [7.0, 5, 9, 6, 6]},
    index=list("vwxyz"),
)
VALUES = FRAME.to_numpy()
REORDERED = FRAME[["c", "a", "b"]]
MEANS, SCALES = VALUES.mean(0), VALUES.std(0)
COVARIANCE = np.cov(VALUES.T, bias=True)
WEIGHTS = pd.Series([3.0, 1, 0, 2, 1], FRAME.index)
GROUPS = pd.Series(list("ppqqq"), FRAME.index)


def get_rate(x, **options):
    return ef.fit(ef.Poisson, x, **options).params["rate"]


def test_weights_where_and_groups_follow_the_index_of_x():
    x = FRAME["a"].sort_values(ascending=False)
    assert_allclose(get_rate(x, weights=WEIGHTS), 12 / 7)
    assert_allclose(get_rate(x, where=WEIGHTS > 1), 2)
    assert_allclose(get_rate(x, groups=GROUPS), [0.5, 3])
    summary = ef.summarize(ef.Poisson, x, weights=WEIGHTS)
    assert_allclose(get_rate(summary), 12 / 7)
    posterior = ef.posterior(ef.Poisson, x, weights=WEIGHTS, prior=ef.Gamma(1.0, 1.0))
    assert_allclose(posterior.dist.concentration, 13)


def test_unlabelled_x_matches_labelled_arguments_by_position():
    assert_allclose(get_rate(VALUES[:, 0], weights=WEIGHTS, where=WEIGHTS > 1), 8 / 5)


@pytest.mark.parametrize("index", [list("vwxyq"), list("vvxyz"), range(5), list("vwxy")], ids=str)
def test_indexes_that_are_not_permutations_are_rejected(index):
    with pytest.raises(ValueError, match=r"index of weights .* index of x.*\.to_numpy\(\)"):
        get_rate(FRAME["a"], weights=pd.Series(1.0, index))


def test_equal_indexes_may_repeat_labels():
    x, weights = (s.set_axis([0, 0, 1, 1, 1]) for s in (FRAME["a"], WEIGHTS))
    assert_allclose(get_rate(x, weights=weights), 12 / 7)


def test_multi_index_is_aligned():
    index = pd.MultiIndex.from_arrays([GROUPS, range(5)])
    x, weights = FRAME["a"].set_axis(index), WEIGHTS.set_axis(index)
    assert_allclose(get_rate(x, weights=weights[::-1]), 12 / 7)


def test_series_runs_along_the_columns_at_axis_1():
    fit = ef.fit(ef.Poisson, FRAME.T, axis=1, weights=WEIGHTS[::-1])
    assert_allclose(fit.params["rate"], np.average(VALUES, 0, WEIGHTS))
    assert fit.dist.column_names == ("a", "b", "c")


def test_list_of_series_is_stacked_by_label():
    rows = [FRAME.iloc[0], *(REORDERED.iloc[i] for i in range(1, 5))]
    assert_allclose(get_rate(rows), MEANS)


def test_frames_of_weights_and_where_are_matched_on_both_axes():
    where = FRAME.median() < FRAME
    expected = VALUES.mean(0, where=where.to_numpy())
    shuffled = where.iloc[::-1, ::-1]
    assert_allclose(get_rate(FRAME, where=shuffled), expected)
    assert_allclose(get_rate(FRAME, weights=shuffled * 1.0), expected)
    with pytest.raises(ValueError, match="where has no column 'b'"):
        get_rate(FRAME, where=where[["a"]])


def test_single_column_of_weights_broadcasts():
    actual = get_rate(FRAME, weights=WEIGHTS[::-1].to_frame("w"))
    assert_allclose(actual, np.average(VALUES, 0, WEIGHTS))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_fitted_distribution_selects_columns_by_name(convert):
    def build_frame(frame):
        return convert(frame.reset_index(drop=True))

    expected = stats.norm.logpdf(VALUES, MEANS, SCALES)
    x = build_frame(REORDERED.assign(label="text"))
    assert_allclose(ef.fit(ef.Normal, build_frame(FRAME)).dist.log_prob(x), expected)
    dist = ef.fit(ef.DiagonalNormal, build_frame(FRAME)).dist
    assert_allclose(dist.log_prob(x), expected.sum(1))
    with pytest.raises(ValueError, match="no column 'b'"):
        dist.log_prob(build_frame(FRAME.rename(columns={"b": "d"})))


def test_series_is_one_row():
    dist = ef.fit(ef.Normal, FRAME).dist
    assert_allclose(dist.cdf(REORDERED.iloc[1]), stats.norm.cdf(VALUES[1], MEANS, SCALES))
    q = pd.Series({"c": 0.1, "a": 0.5, "b": 0.9})
    assert_allclose(dist.icdf(q), stats.norm.ppf([0.5, 0.9, 0.1], MEANS, SCALES))
    assert_allclose(dist.cdf(pd.Series(VALUES[1])), dist.cdf(VALUES[1]))


def test_fit_to_one_column_broadcasts_along_a_series():
    dist = ef.fit(ef.Poisson, FRAME[["a"]]).dist
    assert_allclose(dist.log_prob(FRAME["a"]), stats.poisson.logpmf(VALUES[:, 0], 2))


def test_names_survive_indexing_pickling_and_jit():
    fit = ef.fit(ef.Normal, FRAME)
    assert fit[::-1].dist.column_names == fit.dist[::-1].column_names == ("c", "b", "a")
    assert fit.dist[np.array([2, 0])].column_names == ("c", "a")
    assert fit[0].dist.column_names is None
    assert_allclose(fit["b"].params["loc"], MEANS[1])
    for dist in (pickle.loads(pickle.dumps(fit.dist)), jax.jit(lambda d: d)(fit.dist)):
        assert_allclose(dist.log_prob(REORDERED), fit.dist.log_prob(VALUES))


def test_new_names_compile_nothing():
    def evaluate_fit(frame):
        dist = ef.fit(ef.Normal, frame).dist
        return dist.log_prob(frame), dist.sample(jax.random.key(0))

    evaluate_fit(FRAME)
    with jax.no_tracing():
        evaluate_fit(FRAME.add_suffix("2"))


def test_gaussian_operations_keep_names():
    dist = ef.fit(ef.MultivariateNormal, FRAME).dist
    marginal = dist.marginal(["c", "a"])
    oracle = stats.multivariate_normal(MEANS[[2, 0]], COVARIANCE[np.ix_([2, 0], [2, 0])])
    assert_allclose(marginal.log_prob(FRAME), oracle.logpdf(VALUES[:, [2, 0]]))
    conditional = dist.condition([2, 0], FRAME.iloc[0])
    slopes = np.linalg.solve(oracle.cov, COVARIANCE[[2, 0], 1])
    assert conditional.column_names == ("b",)
    assert_allclose(conditional.mean(), MEANS[1] + slopes @ (VALUES[0] - MEANS)[[2, 0]])
    assert dist.affine(2 * np.eye(3)).column_names == dist.column_names
    image = dist.affine(pd.DataFrame({"c": 1.0, "b": 0.0, "a": -1.0}, ["difference"]))
    assert image.column_names == ("difference",)
    assert_allclose(image.mean(), MEANS[2] - MEANS[0])


@pytest.mark.parametrize("family", [ef.Normal, ef.MultivariateNormal])
def test_two_fits_are_compared_by_name(family):
    fit, reordered = ef.fit(family, FRAME), ef.fit(family, REORDERED).dist
    assert_allclose(ef.kl_divergence(fit.dist, reordered), 0, atol=1e-12)
    assert_allclose(fit.log_likelihood_at(reordered), fit.log_likelihood)
    with pytest.raises(ValueError, match="no column 'a'"):
        ef.kl_divergence(fit.dist, ef.fit(family, FRAME.add_suffix("2")).dist)


def test_columns_of_an_order_dependent_family_are_not_permuted():
    family = ef.DiagonalNormal.transformed(jnp.cumsum, lambda x: jnp.diff(x, prepend=0.0))
    first, second = (family(frame.mean(), frame.std()) for frame in (FRAME, REORDERED))
    with pytest.raises(ValueError, match=r"columns .* cannot be reordered"):
        ef.kl_divergence(first, second)


@pytest.mark.parametrize("family", [ef.Normal, ef.MultivariateNormal])
def test_summaries_and_chunks_are_pooled_by_name(family):
    chunks = [FRAME[:2], REORDERED[2:]]
    first, second = (pickle.loads(pickle.dumps(ef.summarize(family, c))) for c in chunks)
    for pooled in (first + second, iter(chunks)):
        dist = ef.fit(family, pooled).dist
        assert dist.column_names == ("a", "b", "c")
        assert_allclose([dist.mean(), dist.variance()], [MEANS, SCALES**2])
    with pytest.raises(ValueError, match="no column 'a'"):
        first + ef.summarize(family, FRAME[:2].add_suffix("2"))


def test_float32_summaries_are_pooled_by_name():
    with jax.enable_x64(False):
        first, second = (ef.summarize(ef.DiagonalNormal, c) for c in (FRAME[:2], REORDERED[2:]))
        assert_allclose(ef.fit(ef.DiagonalNormal, first + second).params["loc"], MEANS, 1e-6)


def test_product_matches_columns_by_name():
    family = ef.product(ef.Poisson, ef.Normal, ef.Poisson)
    dist = ef.fit(family, FRAME).dist
    assert dist.column_names == ("a", "b", "c")
    assert_allclose(dist.log_prob(REORDERED), dist.log_prob(VALUES))
    assert_allclose(ef.kl_divergence(dist, ef.fit(family, FRAME.iloc[:, ::-1]).dist), 0, atol=1e-12)
    named = ef.product(c=ef.Poisson, a=ef.Poisson)
    fit = ef.fit(named, {"a": FRAME["a"], "c": FRAME["c"][::-1]}, weights=WEIGHTS)
    assert_allclose([fit.params["a_rate"], fit.params["c_rate"]], [12 / 7, 44 / 7])
    assert_allclose(fit.dist.log_prob(FRAME.iloc[0]), fit.dist.log_prob([7, 0]))
    mixed = ef.fit(ef.product(size=ef.DiagonalNormal, a=ef.Poisson), FRAME)
    assert_allclose(mixed.params["size_loc"], MEANS[1:])


def test_series_parameters_are_aligned_with_each_other():
    dist = ef.Normal(FRAME.mean(), REORDERED.std(ddof=0))
    assert_allclose(dist.log_prob(REORDERED), stats.norm.logpdf(VALUES, MEANS, SCALES))
    dist = ef.MultivariateNormal(FRAME.mean(), REORDERED.cov(ddof=0))
    assert_allclose(dist.covariance(), COVARIANCE)
    assert_allclose(ef.Categorical(pd.Series({2: 0.5, 0: 0.3, 1: 0.2})).probs, [0.3, 0.2, 0.5])
    assert ef.Bernoulli(logits=FRAME.mean()).column_names == ("a", "b", "c")


def test_fixed_parameters_and_priors_are_matched_to_columns():
    scale = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
    ordered = np.array([1.0, 2, 3])
    for family in (ef.Normal, ef.DiagonalNormal):
        fit = ef.fit(family.given(scale=scale), FRAME, prior=ef.Normal(0.0, 1 / scale))
        assert_allclose(fit.params["loc"], 5 * MEANS / (5 + ordered**4))
    with pytest.raises(ValueError, match="known parameter scale has no column 'b'"):
        ef.fit(ef.Normal.given(scale=scale.rename({"b": "d"})), FRAME)


def test_posterior_keeps_names_for_the_next_update():
    first = ef.posterior(ef.Poisson, FRAME, prior=ef.Gamma(1.0, 1.0))
    for prior in (first.dist, first[::-1].dist):
        second = ef.posterior(ef.Poisson, REORDERED, prior=prior)
        assert_allclose(second.dist.concentration, 1 + 2 * REORDERED.sum())
    expected = stats.nbinom.logpmf(VALUES, 1 + VALUES.sum(0), 6 / 7)
    assert_allclose(first.predictive().log_prob(REORDERED), expected)


def test_priors_are_matched_to_groups():
    prior = ef.Gamma(pd.Series({"r": 1.0, "q": 20.0, "p": 10.0}), 1.0)
    posterior = ef.posterior(ef.Poisson, FRAME["a"], groups=GROUPS, prior=prior)
    assert_allclose(posterior.dist.concentration, [11, 29])
    assert_allclose(get_rate(FRAME["a"], groups=GROUPS, prior=prior), [10 / 3, 7])
    with pytest.raises(ValueError, match="no column 's'"):
        ef.posterior(ef.Poisson, [1, 2], groups=["q", "s"], prior=posterior.dist)


def test_lists_of_frames_and_of_rows_are_matched_by_name():
    fit = ef.fit(ef.Poisson, [FRAME, REORDERED], axis=1)
    assert_allclose(fit.params["rate"], [MEANS, MEANS])
    dist = ef.fit(ef.Normal, FRAME).dist
    assert_allclose(dist.log_prob([row for _, row in REORDERED.iterrows()]), dist.log_prob(VALUES))


def test_repr_names_the_columns():
    rows = repr(ef.fit(ef.Poisson, REORDERED)).splitlines()[2:]
    assert [row.split()[0] for row in rows] == ["c", "a", "b"]
