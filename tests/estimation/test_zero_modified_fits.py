"""Fits of zero-inflated and hurdle families, on their boundaries too."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from statsmodels.discrete.count_model import ZeroInflatedNegativeBinomialP

import expfam_jax as ef
from expfam_jax import Status

ROW_COUNT, RNG = 60, np.random.default_rng(0)
IS_ZERO = np.arange(ROW_COUNT) < 15
POSITIVE = RNG.gamma(3.0, size=ROW_COUNT)
COLUMNS = {
    "inflated": RNG.poisson(3.0, ROW_COUNT) * ~IS_ZERO,
    "no zeros": RNG.poisson(3.0, ROW_COUNT) + 1,
    "too few zeros": np.arange(ROW_COUNT) % 20 // 19 * -2 + 2,
    "only zeros": np.zeros(ROW_COUNT),
    "zeros and ones": ~IS_ZERO,
    "huge": RNG.poisson(1e8, ROW_COUNT) * ~IS_ZERO,
    "overdispersed": RNG.negative_binomial(2, 0.2, ROW_COUNT) * ~IS_ZERO,
    "logarithmic": np.resize([0, 1, 1, 1, 1, 2, 2, 3, 9, 60], ROW_COUNT),
}
COUNTS = np.stack(list(COLUMNS.values()), 1).astype(float)
ZERO_FRACTIONS = (COUNTS == 0).mean(0)


def solve_truncated_poisson(x):
    """The rate at which a nonzero count has the mean of those in x."""
    mean = x[x > 0].mean() if x.any() else 1.0
    return 0.0 if mean == 1 else mean + special.lambertw(-mean * np.exp(-mean)).real


def test_hurdle_poisson_matches_closed_form():
    result = ef.fit(ef.Poisson.hurdle(), COUNTS)
    has_counts, expected = COUNTS.any(0), np.apply_along_axis(solve_truncated_poisson, 0, COUNTS)
    assert_allclose(result.params["rate"][has_counts], expected[has_counts], 1e-10)
    assert_allclose(result.params["zero_probs"], ZERO_FRACTIONS, 1e-10)
    binomial_errors = np.sqrt(ZERO_FRACTIONS * (1 - ZERO_FRACTIONS) / ROW_COUNT)
    assert_allclose(result.stderr["zero_probs"], binomial_errors, 1e-4)
    assert_array_equal(np.isinf(result.stderr["rate"]), ~has_counts)
    is_boundary = (expected == 0) | (ZERO_FRACTIONS == 0)
    assert_array_equal(result.status, np.where(is_boundary, Status.BOUNDARY, Status.CONVERGED))
    assert_allclose(result.log_likelihood, result.dist.log_prob(COUNTS).sum(0), 1e-9)


def test_zero_inflated_poisson_is_the_poisson_without_extra_zeros():
    result = ef.fit(ef.Poisson.zero_inflated(), COUNTS)
    rates, has_counts = np.apply_along_axis(solve_truncated_poisson, 0, COUNTS), COUNTS.any(0)
    is_inflated = np.exp(-rates) < ZERO_FRACTIONS
    rates = np.where(is_inflated, rates, COUNTS.mean(0))
    assert_allclose(result.params["rate"][has_counts], rates[has_counts], 1e-10)
    expected = 1 - COUNTS.mean(0) / np.where(has_counts, rates, 1.0)
    assert_allclose(result.params["zero_probs"], expected, 1e-9)
    assert_array_equal(result.status, np.where(is_inflated, Status.CONVERGED, Status.BOUNDARY))


@pytest.mark.slow
def test_zero_inflated_negative_binomial_matches_statsmodels():
    result = ef.fit(ef.NegativeBinomial.zero_inflated(), COUNTS)
    ones = np.ones((ROW_COUNT, 1))
    peer = ZeroInflatedNegativeBinomialP(COLUMNS["overdispersed"], ones, ones)
    peer = peer.fit(method="bfgs", gtol=1e-8, maxiter=500, disp=False)
    zero_logit, log_loc, dispersion = peer.params
    expected = {
        "loc": np.exp(log_loc),
        "concentration": 1 / dispersion,
        "zero_probs": special.expit(zero_logit),
    }
    for name, value in expected.items():
        assert_allclose(result.params[name][6], value, 1e-5)
    assert_allclose(result.log_likelihood[6], peer.llf, 1e-10)
    assert_array_equal(result.params["concentration"][np.array([2, 4])], np.inf)
    assert_array_equal(result.params["zero_probs"][np.array([1, 2, 4, 7])], 0)


@pytest.mark.slow
def test_hurdle_negative_binomial_reaches_its_logarithmic_limit():
    result, x = ef.fit(ef.NegativeBinomial.hurdle(), COUNTS), COLUMNS["logarithmic"]
    limit = optimize.minimize_scalar(
        lambda p: -stats.logser.logpmf(x[x > 0], p).sum(), bounds=(0, 1), options={"xatol": 1e-10}
    )
    expected = stats.bernoulli.logpmf(x == 0, ZERO_FRACTIONS[7]).sum() - limit.fun
    assert result.status[7] == Status.BOUNDARY
    assert_allclose(result.log_likelihood[7], expected, 1e-9)
    assert_allclose(result.dist.log_prob(COUNTS)[:, 7].sum(), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "x"),
    [
        (ef.Weibull, 1e80 * POSITIVE),
        (ef.LogNormal, np.exp(1 + 1e-9 * POSITIVE)),
        (ef.Pareto, np.exp(POSITIVE)),
        (ef.StudentT, RNG.standard_t(2, ROW_COUNT)),
    ],
    ids=["scale", "transformed", "minimum", "scale mixture"],
)
def test_continuous_parent_is_fitted_to_the_nonzero_rows(parent, x):
    result = ef.fit(parent.hurdle(), np.where(IS_ZERO, 0.0, x))
    expected = ef.fit(parent, x[~IS_ZERO])
    assert result.status == Status.CONVERGED
    for name, value in expected.params.items():
        assert_allclose(result.params[name], value, 1e-7)
        assert_allclose(result.stderr[name], expected.stderr[name], 1e-6)
    zeros = stats.bernoulli.logpmf(IS_ZERO, 0.25).sum()
    assert_allclose(result.log_likelihood, expected.log_likelihood + zeros, 1e-9)


@pytest.mark.slow
def test_users_family_gets_a_parameter_for_eta():
    poisson = ef.Family(jnp.exp, lambda x: x, lambda x: -jax.lax.lgamma(x + 1), ef.support.counts)
    result, x = ef.fit(poisson.hurdle(), COLUMNS["inflated"]), COLUMNS["inflated"]
    assert_allclose(result.params["eta"], np.log(solve_truncated_poisson(x)), 1e-10)


def test_merged_summaries_ignore_a_part_with_only_zeros():
    family, x = ef.Normal.hurdle(), np.where(IS_ZERO, 0.0, 1e9 + POSITIVE)
    parts = [ef.summarize(family, part) for part in np.split(x, 4)]
    result = ef.fit(family, pickle.loads(pickle.dumps(sum(parts[1:], parts[0]))))
    assert_allclose(result.params["scale"], x[~IS_ZERO].std(), 1e-9)
    assert_allclose(result.log_likelihood, result.dist.log_prob(x).sum(), 1e-9)


@pytest.mark.slow
def test_weight_of_a_zero_moves_a_hurdle_off_its_boundary():
    def estimate_zero_probs(weight, family):
        x, weights = jnp.array([0.0, 1.0, 2.0, 4.0]), jnp.array([weight, 1.0, 1.0, 1.0])
        return ef.fit(family, x, weights=weights).params["zero_probs"]

    assert_allclose(jax.grad(estimate_zero_probs)(0.0, ef.Exponential.hurdle()), 1 / 3, 1e-6)
    # A Poisson explains the first zeros itself.
    assert_allclose(jax.grad(estimate_zero_probs)(0.0, ef.Poisson.zero_inflated()), 0, 0, 1e-8)


def test_rank_refuses_a_density_beside_a_point_mass():
    with pytest.raises(ValueError, match="point mass at 0"):
        ef.rank([ef.Exponential, ef.Gamma.hurdle()], np.where(IS_ZERO, 0.0, POSITIVE))


@pytest.mark.slow
def test_mixture_scores_give_the_atom_no_jacobian():
    x = np.where(IS_ZERO, 0.0, 1e3 * np.exp(POSITIVE + 20 * (np.arange(ROW_COUNT) % 2)))
    result = ef.fit_mixture(jax.random.key(0), ef.LogNormal.hurdle(), x, 2, restarts=2)
    assert_allclose(result.log_likelihood, result.dist.log_prob(x).sum(), 1e-10)
    expected = [np.log(x[~IS_ZERO][start::2]).mean() for start in (1, 0)]
    assert_allclose(np.sort(result.params["loc"]), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::statsmodels")
def test_regressions_are_at_least_as_likely_as_statsmodels():
    rng, problem_count = np.random.default_rng(1), 6
    x = rng.normal(size=(100, problem_count, 1))
    means = np.exp(rng.uniform(1, 2.5, problem_count) + 0.5 * x[..., 0])
    is_kept = rng.random(means.shape) > special.expit(x[..., 0] - 1)
    y = rng.negative_binomial(2, 2 / (2 + means)) * is_kept
    result = ef.fit_regression(ef.NegativeBinomial.zero_inflated(), y, {"loc": x, "zero_probs": x})
    for index in range(problem_count):
        design = np.c_[np.ones(len(x)), x[:, index]]
        peer = ZeroInflatedNegativeBinomialP(y[:, index], design, design)
        expected = peer.fit(maxiter=200, disp=False, skip_hessian=True).llf
        assert expected - 1e-6 < result.log_likelihood[index] < expected + 1e-2
