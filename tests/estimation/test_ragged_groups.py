"""Fits that need their rows, to groups of very different sizes."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import expfam_jax as ef
from expfam_jax.backend.platforms import get_platform
from expfam_jax.data import group_blocks
from expfam_jax.data.observations import Observations
from expfam_jax.estimation.ragged import RaggedFit

SIZES = np.array([6, 5, 600, *[7] * 17])


def create_labels(sizes, rng):
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))


@pytest.fixture
def small_blocks(monkeypatch):
    tuning = dataclasses.replace(get_platform().tuning, group_block_entries=0)
    monkeypatch.setattr(group_blocks, "get_tuning", lambda: tuning)


@pytest.mark.parametrize(
    ("sizes", "max_block_count"),
    [
        ([10_000] + [10] * 999, 2),
        ([10**5] + [0] * 10**5, 2),
        (10**5 // np.arange(1, 10**4), 3),
        ([100] * 10**4, 1),
    ],
)
def test_padding_is_linear_in_the_rows(sizes, max_block_count, rng):
    labels = create_labels(sizes, rng)
    data = Observations(1.0 * labels, None, None, labels)
    blocks = group_blocks.pad_groups(data, 0, len(sizes), 0)
    assert len(blocks) <= max_block_count
    assert_array_equal(np.sort(np.concatenate([b.groups for b in blocks])), range(len(sizes)))
    for groups, (x, _, mask, _) in blocks:
        assert x.size <= 4 * (len(labels) + len(sizes))
        assert_array_equal(mask.sum(1), np.take(sizes, groups))
        assert np.all((x == groups[:, None]) | ~mask)


def test_weibull_fits_match_the_profile_score(rng):
    labels = create_labels([10] * 500 + [10_000] + [10] * 499, rng)
    x = rng.weibull(2.0, len(labels))
    fit = ef.fit(ef.Weibull, x, groups=labels)
    assert sum(leaf.size for leaf in jax.tree.leaves(fit)) < 5 * len(x)
    for group in (0, 500, 999):
        y = x[labels == group]
        expected = optimize.brentq(
            lambda k, y=y: np.average(np.log(y), weights=y**k) - 1 / k - np.log(y).mean(), 0.1, 50
        )
        assert_allclose(fit.params["concentration"][group], expected, 1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_accessors_of_a_batch_with_fixed_parameters_by_group(dtype, rng):
    labels, scale = create_labels(SIZES, rng), np.linspace(1, 2, len(SIZES))[:, None]
    x = rng.laplace(size=(len(labels), 2)).astype(dtype)
    fit = ef.fit(ef.Laplace.given(scale=scale), x, groups=labels)
    assert isinstance(fit, RaggedFit)
    groups = [x[labels == group] for group in range(len(SIZES))]
    assert_allclose(fit.params["loc"], [np.median(y, 0) for y in groups], 1e-6)
    assert_allclose(fit.covariance[..., 0, 0], fit.stderr["loc"] ** 2, 1e-5)
    locs = rng.normal(size=(3, len(SIZES), 1))
    expected = np.stack(
        [
            stats.laplace.logpdf(y[:, None], locs[:, i], scale[i]).sum(0)
            for i, y in enumerate(groups)
        ],
        1,
    )
    assert_allclose(fit.log_likelihood_at(ef.Laplace(locs, scale)), expected, 1e-5)
    for index in (0, (2, 1), [5, 2, 2]):
        dist = ef.Laplace(*(np.broadcast_to(a, (len(SIZES), 2))[index] for a in (locs[0], scale)))
        assert_allclose(fit[index].log_likelihood_at(dist), expected[0][index], 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_traced_labels_give_the_same_fits_and_gradients(rng):
    sizes = [*SIZES, *[3] * 30]
    labels = create_labels(sizes, rng)
    x = 1 + rng.pareto(2.0, len(labels))

    def sum_minima(x, labels):
        fit = ef.fit(ef.Pareto, x, groups=labels, num_groups=len(sizes))
        assert isinstance(fit, RaggedFit)
        return fit.params["scale"].sum(), fit[2].count

    (total, count), gradient = jax.jit(jax.value_and_grad(sum_minima, has_aux=True))(x, labels)
    minima = [x[labels == group].min() for group in range(len(sizes))]
    assert_allclose([total, count], [sum(minima), 600])
    assert_allclose(gradient, np.isin(x, minima), atol=1e-12)


@pytest.mark.slow
def test_blocks_agree_with_one_array_for_a_prior_and_for_refinement(request, rng):
    labels = create_labels(SIZES, rng)
    x, counts = rng.weibull(2.0, len(labels)), rng.negative_binomial(20, 2e-8, len(labels))
    prior = {"scale": ef.Gamma(np.linspace(2, 3, len(SIZES)), 1.0)}
    prior["concentration"] = ef.Gamma(2.0, 1.0)

    def compute_results():
        posterior = ef.posterior(ef.Weibull, x, groups=labels, prior=prior, method="laplace")
        refined = ef.fit(ef.NegativeBinomial, counts, groups=labels)
        return posterior.log_evidence, posterior.predictive().log_prob(1.0), refined.log_likelihood

    expected = compute_results()
    request.getfixturevalue("small_blocks")
    assert_allclose(compute_results(), expected, 1e-9)
