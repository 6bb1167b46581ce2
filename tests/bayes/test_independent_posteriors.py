"""The posteriors of products and of diagonal Gaussians equal those of their parts."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef

X = np.random.default_rng(0).normal([1.0, -2.0], [2.0, 0.5], (12, 2))
COUNTS = np.arange(12) % 4
PRIOR = ef.NormalGamma(0.0, 1.0, 2.0, 3.0)
MARGINAL = stats.multivariate_t(np.zeros(12), 1.5 * (np.eye(12) + 1), 4)


@pytest.mark.slow
def test_diagonal_posterior_sums_over_its_entries():
    post = ef.posterior(ef.DiagonalNormal, X, prior=PRIOR)
    assert_allclose(post.log_evidence, MARGINAL.logpdf(X.T).sum(), 1e-12)
    dist = post.dist
    expected = stats.t(16, dist.loc, np.sqrt(dist.rate / 8 * 14 / 13))
    assert_allclose(post.predictive().log_prob(X), expected.logpdf(X).sum(1), 1e-12)
    assert_allclose(post.predictive().variance(), expected.var(), 1e-12)
    bound = post.compute_expected_log_likelihood(X).sum() - post.compute_kl_divergence(PRIOR)
    assert_allclose(bound, post.log_evidence, 1e-12)


def test_diagonal_posterior_keeps_the_labels_of_columns_and_groups():
    frame, groups = pd.DataFrame(X, columns=["a", "b"]), [*"uv"] * 3
    family, prior = (
        ef.DiagonalNormal.given(scale=np.ones(2)),
        ef.DiagonalNormal(np.zeros(2), np.ones(2)),
    )
    first = ef.posterior(family, frame[:6], groups=groups, prior=prior)
    post = ef.posterior(family, frame[6:][["b", "a"]], groups=groups, prior=first.dist)["v"]
    assert post.dist.column_names == ("b", "a")
    assert_allclose(post.dist.loc, X[1::2, ::-1].sum(0) / 7, 1e-12)


def test_diagonal_prior_needs_one_value_for_each_entry():
    with pytest.raises(ValueError, match="last axis runs along the 2 entries"):
        ef.posterior(ef.DiagonalNormal, X, prior=ef.NormalGamma(np.zeros(3), 1.0, 2.0, 3.0))


@pytest.mark.slow
def test_product_posterior_is_the_prior_of_later_rows():
    family = ef.product(height=ef.Normal, visits=ef.Poisson)
    frame = pd.DataFrame({"visits": COUNTS, "height": X[:, 0]})
    prior = {"height": PRIOR, "visits_rate": ef.Gamma(1.0, 1.0)}
    first = ef.posterior(family, frame[:6], prior=prior)
    post = ef.posterior(family, frame[6:], prior=first.dist)
    assert_allclose(post.dist["visits_rate"].concentration, 19)
    visits = stats.nbinom(1, 1 / 13).logpmf(18) + stats.multinomial(18, [1 / 12] * 12).logpmf(
        COUNTS
    )
    assert_allclose(
        first.log_evidence + post.log_evidence, MARGINAL.logpdf(X[:, 0]) + visits, 1e-12
    )
    assert_allclose(post.predictive().mean(), [X[:, 0].sum() / 13, 19 / 13], 1e-12)
    assert jax.eval_shape(post.predictive().sample, jax.random.key(0)).shape == (2,)
    bound = post.compute_expected_log_likelihood(frame).sum() - post.compute_kl_divergence(prior)
    assert_allclose(bound, first.log_evidence + post.log_evidence, 1e-12)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ((PRIOR,), "has 2 factors, but the prior has 1"),
        ({"loc_0": ef.Normal(0.0, 1.0)}, "In factor 0: This prior is not in a form"),
        ({0: PRIOR}, "In factor 1: A posterior needs a prior"),
    ],
)
def test_product_needs_a_conjugate_prior_for_each_factor(prior, message):
    with pytest.raises(ValueError, match=message):
        ef.posterior(ef.product(ef.Normal, ef.Normal), X, prior=prior)
