import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import expfam_jax as ef

pytestmark = pytest.mark.slow
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])


def test_beta_mode_lies_inside_or_on_the_steeper_pole():
    a, b = np.array([[2, 3], [0.5, 2], [0.5, 0.3], [1, 1], [1, 3], [1e9 + 1, 3e9 + 1]]).T
    assert_allclose(ef.Beta(a, b).mode(), [1 / 3, 0, 1, 0.5, 0, 0.25], 1e-12)


def test_transformed_mode_and_its_derivative_include_the_jacobian():
    loc, scale = np.array([0.0, 1.0]), np.array([1.0, 0.1])
    mode, slope = jax.jvp(lambda scale: ef.LogNormal(loc, scale).mode(), (scale,), (np.ones(2),))
    expected = np.exp(loc - scale**2)
    assert_allclose([mode, slope], [expected, -2 * scale * expected], 1e-10)


def test_mode_of_a_bimodal_user_family_is_the_global_one():
    family = ef.Family(lambda eta: 0 * eta[0], lambda x: (x, x**2, x**4))
    roots = np.sort(np.roots([-4, 0, 6, 0.1]).real)
    assert_allclose(family((np.array([0.1, -0.1]), 3.0, -1.0)).mode(), [roots[2], -roots[2]])


def test_count_modes_are_integers_at_any_rate():
    mode = ef.Poisson([0, 1, 3, 4.5, 1e9 + 0.5]).mode()
    assert mode.dtype.kind == "i"
    assert_array_equal(mode, [0, 1, 3, 4, 10**9])
    assert_array_equal(ef.Categorical([[0.1, 0.6, 0.3, 0], [0, 0, 0, 1]]).mode(), [1, 3])
    assert_array_equal(ef.Poisson.hurdle()([4.5, 4.5, 0.3], [0.05, 0.4, 0.1]).mode(), [4, 0, 1])


def test_multinomial_mode_matches_enumeration(rng):
    probs = np.vstack([rng.dirichlet(np.full(4, 0.5), 200), [0.3, 0, 0.7, 0]])
    outcomes = np.array([x for x in itertools.product(range(6), repeat=4) if sum(x) == 5])
    highest = stats.multinomial.pmf(outcomes[:, None], 5, probs).max(0)
    assert_allclose(stats.multinomial.pmf(ef.Multinomial(5, probs).mode(), 5, probs), highest)


def test_vector_and_matrix_modes_match_closed_forms():
    modes = ef.Dirichlet([[2, 3, 4], [0.5, 3, 2], [0.2, 0.5, 0.3]]).mode()
    assert_allclose(modes, [[1 / 6, 2 / 6, 3 / 6], [0, 2 / 3, 1 / 3], [0, 1, 0]])
    assert_allclose(ef.Wishart([7.0, 2.5], COVARIANCE).mode(), [4 * COVARIANCE, 0 * COVARIANCE])
    assert_allclose(ef.VonMisesFisher([0.6, 0.8, 0], 3.0).mode(), [0.6, 0.8, 0])
    assert_allclose(ef.ComplexNormal(1 + 2j, 1.0).mode(), 1 + 2j)


def test_searched_mode_on_the_simplex_reaches_its_faces():
    # The density is x₁^(a − 1) x₂² x₃³ (1 − x₁)⁻¹, whose last two parts have the ratio 2 : 3.
    modes = ef.GeneralizedDirichlet([[2, 3.0], [0.5, 3], [1, 3]], [6.0, 4]).mode()
    assert_allclose(modes, [[0.2, 0.32, 0.48], [0, 0.4, 0.6], [0, 0.4, 0.6]], 1e-9)


def test_mixture_mode_finds_a_merged_peak_and_a_narrow_one():
    mixture = ef.Mixture([[0.4, 0.6], [0.99, 0.01]], ef.Normal([0, 1.0], [[1, 1], [1, 1e-5]]))
    merged = optimize.brentq(
        lambda x: 0.4 * x * stats.norm.pdf(x) + 0.6 * (x - 1) * stats.norm.pdf(x - 1), 0, 1
    )
    assert_allclose(mixture.mode(), [merged, 1], 1e-9)
    with pytest.raises(NotImplementedError, match=r"components\.mode"):
        ef.Mixture([0.5, 0.5], ef.Multinomial(3, np.full((2, 2), 0.5))).mode()


def test_support_follows_each_element_of_a_batch():
    assert ef.Gamma(2.0, 1.0).support == ef.support.positive != ef.Normal(0.0, 1.0).support
    support = ef.Binomial([2, 5], 0.5).support
    assert_array_equal(support.contains_value([[3], [0.5]]), [[False, True], [False, False]])
    truncated = ef.LogNormal.truncated([-1.0, 2.0], 5.0)(0.0, 1.0).support
    assert_array_equal(jnp.broadcast_arrays(truncated.low, truncated.high), [[0, 2], [5, 5]])
    mixture = ef.Mixture([0.5, 0.5], ef.Pareto([2.0, 3.0], 1.0)).support
    assert (mixture.low, mixture.high) == (2, np.inf)
    assert_array_equal(mixture.contains_value([1.0, 2.5]), [False, True])
    product = ef.product(a=ef.Normal(0.0, 1.0), b=ef.Poisson(1.0)).support
    assert_array_equal(product.contains_value({"b": [1, 0.5], "a": [-0.5, 1]}), [True, False])
    assert_array_equal(product.low, [-np.inf, 0])


def test_stddev_stays_in_range_where_the_variance_leaves_float32():
    with jax.enable_x64(False):
        assert_allclose(ef.Normal(0.0, [1e-30, 1e30]).stddev(), [1e-30, 1e30], 1e-6)


def test_independent_sums_over_its_axes(rng):
    loc, x = rng.normal(size=(4, 2)), rng.normal(size=2)
    distribution = ef.Normal(loc, 2.0).to_independent(1)
    assert (distribution.batch_shape, distribution.event_shape) == ((4,), (2,))
    expected = stats.norm.logpdf(x, loc, 2).sum(1)
    assert_allclose(distribution.log_prob(x), expected)
    assert_allclose(jax.vmap(lambda d: d.log_prob(x))(distribution[:]), expected)
    assert_allclose(distribution.to_independent(1).entropy(), 8 * stats.norm.entropy(scale=2))
    assert_allclose(distribution[0].covariance(), 4 * np.eye(2))
    with pytest.raises(ValueError, match="from 0 to 1"):
        distribution.to_independent(2)
    with pytest.raises(ValueError, match="must end in axes"):
        ef.Normal([0.0], 2.0).to_independent(1).log_prob(x)
