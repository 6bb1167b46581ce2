"""The public T and log h reproduce a log-density from `natural()` and `log_partition()`."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from tests.catalogue import COVARIANCE, LOC, SCALE, Rayleigh

POSITIVE, COUNTS = np.array([0.3, 1.0, 2.5]), np.array([0.0, 2.0, 5.0])
VECTORS, MATRICES = np.array([[0.5, -1.0], [2.0, 0.0]]), np.stack([SCALE, np.eye(3)])
VARIANTS = {
    "offset": (lambda: ef.Gamma(2.5, 4.0), POSITIVE, stats.gamma(2.5, scale=0.25).logpdf),
    "matrix": (
        lambda: ef.Wishart(5.0, SCALE),
        MATRICES,
        lambda x: stats.wishart(5, SCALE).logpdf(x.T),
    ),
    "constant": (lambda: ef.Binomial(7, 0.3), COUNTS, stats.binom(7, 0.3).logpmf),
    "fixed location": (lambda: ef.Normal.given(loc=2.0)(1.5), POSITIVE, stats.norm(2, 1.5).logpdf),
    "fixed covariance": (
        lambda: ef.MultivariateNormal.given(covariance_matrix=COVARIANCE)(LOC),
        VECTORS,
        stats.multivariate_normal(LOC, COVARIANCE).logpdf,
    ),
    "transformed": (lambda: ef.LogNormal(0.0, 0.5), POSITIVE, stats.lognorm(0.5).logpdf),
    "truncated": (
        lambda: ef.Normal.truncated(0.0, 3.0)(0.0, 1.0),
        POSITIVE,
        stats.truncnorm(0, 3).logpdf,
    ),
    "hurdle": (
        lambda: ef.LogNormal.hurdle()(0.0, 0.5, 0.2),
        COUNTS,
        lambda x: np.where(x == 0, np.log(0.2), np.log(0.8) + stats.lognorm(0.5).logpdf(x)),
    ),
    "unnamed": (lambda: Rayleigh(-0.5), POSITIVE, stats.rayleigh.logpdf),
    "product": (
        lambda: ef.product(ef.Gamma(2.5, 4.0), ef.Binomial(7, 0.3)),
        np.stack([POSITIVE, COUNTS], 1),
        lambda x: stats.gamma(2.5, scale=0.25).logpdf(x.T[0]) + stats.binom(7, 0.3).logpmf(x.T[1]),
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_terms_sum_to_the_log_density(name):
    create_distribution, x, compute_expected = VARIANTS[name]
    dist = create_distribution()
    products = jax.tree.map(
        lambda t, eta: np.tensordot(t, eta, np.ndim(eta)),
        dist.family.sufficient_statistic(x),
        dist.natural(),
    )
    actual = sum(jax.tree.leaves(products)) + dist.family.log_base_measure(x) - dist.log_partition()
    assert_allclose(actual, compute_expected(x), rtol=1e-10)


def test_log_base_measure_is_minus_infinity_outside_the_support():
    x = np.array([2.5, -1.0, np.nan])
    assert_allclose(ef.Poisson.log_base_measure(x), [-np.inf, -np.inf, np.nan])
    assert_allclose(ef.Poisson.sufficient_statistic(x), x)


def test_zero_power_of_an_infinite_statistic_is_one():
    assert_allclose(ef.Gamma.given(concentration=[1.0, 2.0]).log_base_measure(0.0), [0, -np.inf])


def test_multinomial_reads_each_total_from_its_row(dtype):
    x = np.array([[1, 2], [5, 0], [2**24 + 1, 2]])
    expected = np.log(special.comb(x.sum(1), x[:, 1]))
    assert_allclose(ef.Multinomial.log_base_measure(x), expected, rtol=1e-6, atol=1e-12)


def test_product_matches_the_columns_of_a_frame_by_name():
    family = ef.product(size=ef.Gamma, visits=ef.Poisson)
    (_, size), visits = family.sufficient_statistic(
        pd.DataFrame({"visits": COUNTS, "size": POSITIVE})
    )
    assert_allclose([size, visits], [POSITIVE, COUNTS])


@pytest.mark.parametrize(
    ("family", "error", "message"),
    [
        (ef.Categorical, ValueError, r"given\(num_categories"),
        (ef.Weibull, ValueError, r"given\(concentration"),
        (ef.MultivariateNormal, ValueError, "must be a vector"),
        (ef.StudentT, TypeError, "exponential family"),
    ],
)
def test_undetermined_statistic_raises(family, error, message):
    with pytest.raises(error, match=message):
        family.sufficient_statistic(1.0)
