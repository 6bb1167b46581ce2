import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.derived.nesting import find_nesting
from tests.catalogue import CASES, PlainGamma

pytestmark = pytest.mark.slow
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])


def compute_gaussian_divergence(loc, covariance, other_loc, other_covariance):
    ratio, offset = np.linalg.solve(other_covariance, covariance), other_loc - loc
    distance = offset @ np.linalg.solve(other_covariance, offset)
    return (np.trace(ratio) + distance - len(loc) - np.linalg.slogdet(ratio)[1]) / 2


def test_gaussians_of_each_structure_match_the_closed_form():
    loc, other, scale = np.array([1.0, -2.0]), np.array([0.0, 0.5]), np.array([0.5, 3.0])
    full = ef.MultivariateNormal(loc, COVARIANCE), (loc, COVARIANCE)
    diagonal = ef.DiagonalNormal(other, scale), (other, np.diag(scale**2))
    isotropic = ef.IsotropicNormal(loc, 2.0), (loc, 4 * np.eye(2))
    independent = ef.Normal(other, scale).to_independent(1), diagonal[1]
    for (p, first), (q, second) in [(full, diagonal), (independent, full), (isotropic, diagonal)]:
        assert_allclose(ef.kl_divergence(p, q), compute_gaussian_divergence(*first, *second))


def test_exponential_is_a_gamma_in_both_directions_and_at_any_scale():
    rate = np.array([0.5, 1e15])
    exponential, gamma = ef.Exponential(rate), ef.Gamma(3.0, 2 * rate)
    forward = 1 + special.gammaln(3) - 3 * np.log(2) + 2 * np.euler_gamma
    assert_allclose(ef.kl_divergence(exponential, gamma), [forward] * 2, 1e-11)
    backward = 1.5 - stats.gamma(3, scale=0.5).entropy()
    assert_allclose(ef.kl_divergence(gamma, exponential), [backward] * 2, 1e-11)


def test_nested_divergence_keeps_boundaries_and_derivatives():
    def compute_divergences(probs):
        return ef.kl_divergence(ef.Categorical([0.25, 0.75]), ef.Bernoulli(probs))

    value, slope = jax.jvp(compute_divergences, (np.array([0.5, 1.0]),), (np.array([1.0, 0.0]),))
    assert_allclose(value, [stats.entropy([0.25, 0.75], [0.5, 0.5]), np.inf])
    assert_allclose(slope[0], 0.25 / 0.5 - 0.75 / 0.5)


@pytest.mark.parametrize(
    ("first", "second", "is_nested"),
    [
        ("ChiSquared", "Gamma", True),
        ("Rayleigh", "Weibull", True),
        ("InverseGamma", "GeneralizedInverseGaussian", True),
        ("Geometric", "NegativeBinomial", True),
        ("Bernoulli", "Binomial", True),
        ("Normal", "StudentT", True),
        ("Exponential", "Normal", False),
        ("LogNormal", "Gamma", False),
        ("Weibull", "Gamma", False),
        ("Poisson", "Geometric", False),
    ],
)
def test_nesting_is_decided_from_the_statistics(first, second, is_nested):
    inner, outer = (getattr(ef, name)._bound for name in (first, second))
    nesting = find_nesting(outer, inner)
    assert (nesting is not None and not nesting.is_first_inner) if is_nested else nesting is None


def test_user_family_and_independent_entries_are_compared():
    plain = PlainGamma((np.array([1.5, 1.5]), -4.0)).to_independent(1)
    gamma = ef.Gamma([2.5, 2.5], 4.0).to_independent(1)
    assert_allclose(ef.cross_entropy(gamma, plain), 2 * CASES["Gamma"].oracle.entropy())


def test_unrelated_families_are_named_in_the_error():
    with pytest.raises(ValueError, match=r"special case.*LogNormal and Gamma"):
        ef.kl_divergence(ef.LogNormal(0.0, 1.0), ef.Gamma(1.0, 1.0))
    with pytest.raises(ValueError, match="one event shape"):
        ef.kl_divergence(
            ef.DiagonalNormal([0.0] * 3, [1.0] * 3), ef.IsotropicNormal([0.0] * 2, 1.0)
        )
    with pytest.raises(ValueError, match="same ndim"):
        ef.kl_divergence(ef.Poisson([1.0, 2.0]).to_independent(1), ef.Poisson([1.0, 2.0]))


def test_divergence_of_students_t_from_a_gaussian_follows_its_variance():
    df = np.array([1.0, 1.9, 2.0, 2.01, 2.1, 5.0, 9.0])
    square = np.where(df > 2, stats.t(df, scale=2).var(), np.inf) + 1
    expected = square / 18 + np.log(18 * np.pi) / 2 - stats.t(df, scale=2).entropy()
    assert_allclose(
        ef.kl_divergence(ef.StudentT(df, 1.0, 2.0), ef.Normal(0.0, 3.0)), expected, 1e-9
    )


def test_students_variance_is_undefined_up_to_one_degree_of_freedom():
    variance = ef.StudentT(np.array([0.5, 1.0, 1.5, 2.0, 4.0])).variance()
    assert_allclose(variance, [np.nan, np.nan, np.inf, np.inf, 2.0])
