"""Means and variances that reduce to formulas, against exact arithmetic and SciPy."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from expfam_jax.backend.jaxprs import list_operations
from expfam_jax.numerics.simplification import call_simplified
from tests.catalogue import CASES
from tests.platforms import use_tuning

SLOW_PRIMITIVES = {"exp", "expm1", "log", "log1p", "log_gamma", "sqrt", "scan", "while"}
POSITIVE = [1e-100, 1e-9, 0.5, 1.0, 2.0, 2 + 1e-12, 3.5, 1e9, 1e70]
PROBABILITIES = [0.0, 1e-100, 0.3, 0.5, 0.75, 1 - 2**-53, 1.0]
# For each family: a grid for each parameter, and the mean and variance from fractions.
FORMULAS = {
    "Bernoulli": ([PROBABILITIES], lambda p: (p, p * (1 - p))),
    "Binomial": ([[0, 1, 10**9], PROBABILITIES], lambda n, p: (n * p, n * p * (1 - p))),
    "Geometric": ([PROBABILITIES[1:]], lambda p: ((1 - p) / p, (1 - p) / p**2)),
    "Poisson": ([[0.0, *POSITIVE]], lambda rate: (rate, rate)),
    "NegativeBinomial": ([[0.0, *POSITIVE], POSITIVE[:-1]], lambda m, r: (m, m + m * m / r)),
    "Beta": ([POSITIVE] * 2, lambda a, b: (a / (a + b), a * b / (a + b) ** 2 / (a + b + 1))),
    "Laplace": ([[-3.0, 0.0], POSITIVE], lambda loc, scale: (loc, 2 * scale**2)),
    "InverseGamma": (
        [POSITIVE] * 2,
        lambda a, b: (
            b / (a - 1) if a > 1 else np.inf,
            b**2 / (a - 1) ** 2 / (a - 2) if a > 2 else np.inf,
        ),
    ),
}


def compute_moments(distribution):
    return distribution.mean(), distribution.variance()


def list_primitives(function, *args):
    return {name for name, _ in list_operations(lambda: function(*args))}


@pytest.mark.parametrize("name", FORMULAS)
def test_simplified_moments_match_exact_arithmetic(name):
    grids, compute_exact = FORMULAS[name]
    params = [grid.ravel() for grid in np.meshgrid(*grids)]
    rows = zip(*(p.tolist() for p in params), strict=True)
    expected = np.array([compute_exact(*map(Fraction, row)) for row in rows], float).T
    actual = jax.jit(compute_moments)(getattr(ef, name)(*params))
    assert_allclose(actual, expected, 1e-15)
    assert not np.signbit(actual[1]).any()


@pytest.mark.parametrize("name", [*FORMULAS, "Dirichlet", "Levy", "Pareto"])
def test_rational_moments_need_no_transcendental_function(name):
    assert not SLOW_PRIMITIVES & list_primitives(compute_moments, CASES[name].create_distribution())


def test_formula_that_would_cancel_is_not_used():
    def compute_difference(a, b):
        return jnp.exp(jnp.log(a)) - b

    inputs, ranges = [jnp.asarray(5.0), jnp.asarray(2.0)], [(0.0, np.inf)] * 2
    assert "exp" in list_primitives(call_simplified, compute_difference, inputs, ranges)
    assert_allclose(call_simplified(compute_difference, inputs, ranges), 3.0, 1e-15)


def test_piecewise_formula_keeps_its_value_at_each_breakpoint():
    def select_piece(x):
        return jnp.where(x == 1, 7.0, jnp.where(x <= 2, jnp.exp(-jnp.log(x)), x * x))

    simplified = jax.vmap(lambda x: call_simplified(select_piece, [x], [(0.0, np.inf)]))
    x = jnp.array([0.5, 1.0, 2.0, 3.0])
    assert "exp" not in list_primitives(simplified, x)
    assert_array_equal(simplified(x), [2.0, 7.0, 0.5, 9.0])


def test_divergent_mean_leaves_a_shared_gradient_finite():
    gradient = jax.grad(lambda rate: ef.InverseGamma(np.array([1.0, 3.0]), rate).mean()[1])(2.0)
    assert gradient == 0.5


def test_infinite_concentration_gives_the_poisson_variance():
    assert_allclose(compute_moments(ef.NegativeBinomial(3.0, np.inf)), 3.0, 1e-15)


def test_dominant_category_keeps_its_variance():
    probs = np.array([[1e-13, 1 - 3e-13, 2e-13], [0.2, 0.3, 0.5], [0.0, 1.0, 0.0]])
    expected = 7 * probs * (np.roll(probs, 1, 1) + np.roll(probs, 2, 1))
    distribution = ef.Multinomial(7, probs)
    assert_allclose(distribution.variance(), expected, 1e-14)
    assert_allclose(jax.jit(ef.Distribution.variance)(distribution), expected, 1e-14)


def test_even_density_has_the_variance_of_its_square():
    family = ef.Family(lambda eta: -0.5 * jnp.log(-eta / np.pi), jnp.square)
    assert compute_moments(family(-0.125)) == (0.0, 4.0)
    shifted = ef.Family(
        lambda eta: -0.25 / eta - 0.5 * jnp.log(-eta / np.pi), jnp.square, lambda x: x
    )
    assert_allclose(compute_moments(shifted(-0.5)), 1.0, 1e-10)


@pytest.mark.parametrize("length", [100, 101])
@use_tuning(min_streamed_size=16)
def test_streamed_batch_marks_invalid_elements(rng, length):
    df, scale = rng.uniform(3, 9, length), np.array([[2.0, 0.6], [0.6, 0.5]])
    scales = np.tile(scale, (length, 1, 1))
    scales[3, 0, 1], scales[-1, 1, 1] = 0.7, 0.1
    actual = jax.jit(lambda *params: compute_moments(ef.Wishart(*params)))(df, scales)
    expected = np.array([(d.mean(), d.var()) for d in (stats.wishart(v, scale) for v in df)])
    expected[[3, -1]] = np.nan
    assert_allclose(actual, expected.swapaxes(0, 1), 1e-14)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_small_matrices_are_definite_if_their_eigenvalues_are_positive(rng, size):
    matrices = rng.normal(size=(300, size, size))
    matrices = matrices + matrices.mT + size * np.eye(size)
    expected = np.linalg.eigvalsh(matrices)[:, 0] > 0
    scales = 10.0 ** rng.uniform(-140, 140, (300, size, 1))
    contains = jax.jit(jax.vmap(ef.support.positive_definite.contains_value))
    assert 0 < expected.sum() < 300
    assert_array_equal(contains(scales * matrices * scales.mT), expected)
