"""`affine` with noise and `condition_on_linear`, against the textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef

LOC, COVARIANCE = np.array([1.0, -2.0]), np.array([[2.0, 0.5], [0.5, 1.0]])
MATRIX, Y = np.array([[1.0, 2.0], [0.0, 1.0], [-1.0, 0.5]]), np.array([0.5, 1.0, -3.0])
NOISE = np.array([[1.0, 0.3, 0.0], [0.3, 2.0, 0.1], [0.0, 0.1, 0.5]])
PRIOR = ef.MultivariateNormal(LOC, COVARIANCE)


def condition_densely(matrix, noise, y):
    cross = COVARIANCE @ matrix.T
    gain = cross @ jnp.linalg.inv(matrix @ cross + noise)
    return LOC + gain @ (y - matrix @ LOC), COVARIANCE - gain @ cross.T


def assert_gaussian(dist, loc, covariance):
    assert_allclose(dist.loc, loc, atol=1e-12)
    assert_allclose(dist.covariance_matrix, covariance, atol=1e-12)


def test_affine_with_noise_may_raise_the_dimension():
    image = PRIOR.affine(MATRIX, Y, noise_covariance=NOISE)
    assert_gaussian(image, MATRIX @ LOC + Y, MATRIX @ COVARIANCE @ MATRIX.T + NOISE)


@pytest.mark.parametrize("noise", [NOISE, np.diag([0.0, 1.0, 1.0]), np.diag([0.0, 0.0, 1.0])])
def test_condition_on_linear_matches_dense_formula(noise):
    assert_gaussian(
        PRIOR.condition_on_linear(MATRIX, noise, Y), *condition_densely(MATRIX, noise, Y)
    )


def test_condition_on_linear_skips_missing_entries():
    actual = PRIOR.condition_on_linear(MATRIX, NOISE, Y * [1, np.nan, 1])
    assert_gaussian(actual, *condition_densely(MATRIX[::2], NOISE[::2, ::2], Y[::2]))


def test_condition_on_linear_keeps_the_digits_of_a_diffuse_prior():
    prior = ef.MultivariateNormal(LOC, 1e18 * COVARIANCE)
    expected = np.linalg.inv(MATRIX.T @ np.linalg.solve(NOISE, MATRIX))
    loc = expected @ MATRIX.T @ np.linalg.solve(NOISE, Y)
    assert_gaussian(prior.condition_on_linear(MATRIX, NOISE, Y), loc, expected)


def test_updates_match_frames_by_label():
    states, rows = ["a", "b"], ["u", "v", "w"]
    prior = ef.MultivariateNormal(pd.Series(LOC, states), COVARIANCE)
    matrix, noise = pd.DataFrame(MATRIX, rows, states), pd.DataFrame(NOISE, rows, rows)
    arguments = matrix[states[::-1]], noise.loc[rows[::-1], ["v", "u", "w"]]
    posterior = prior.condition_on_linear(*arguments, pd.Series(Y, rows)[::-1])
    assert_gaussian(posterior, *condition_densely(MATRIX, NOISE, Y))
    image = prior.affine(arguments[0], Y, noise_covariance=arguments[1])
    assert_gaussian(image, MATRIX @ LOC + Y, MATRIX @ COVARIANCE @ MATRIX.T + NOISE)
    assert (posterior.column_names, image.column_names) == (tuple(states), tuple(rows))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "variance"), [("covariance_matrix", 0.0), ("scale_tril", 0.5)])
def test_gradient_in_the_noise_matches_dense_formula(form, variance):
    prior = PRIOR.convert_to(form)

    def update(variance):
        posterior = prior.condition_on_linear(MATRIX[:1], variance, Y[0])
        assert jax.tree.structure(posterior) == jax.tree.structure(prior)
        return posterior.loc, posterior.covariance_matrix

    expected = jax.jacfwd(lambda v: condition_densely(MATRIX[:1], v, Y[:1]))
    actual = jax.jit(jax.jacrev(update))(variance)
    jax.tree.map(assert_allclose, actual, jax.jit(expected)(variance))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MATRIX.T, NOISE, Y), "matrix needs 2 columns"),
        ((MATRIX, NOISE[:2, :2], Y), "each of the 3 rows"),
        ((MATRIX, -1.0, Y), "positive semidefinite"),
        ((MATRIX, np.triu(NOISE), Y), "must be symmetric"),
        ((MATRIX, NOISE, 1.0), "y needs an entry"),
        ((MATRIX, NOISE, np.inf * Y), "y must be finite"),
    ],
)
def test_condition_on_linear_names_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        PRIOR.condition_on_linear(*arguments)


def test_condition_on_linear_rejects_only_a_contradicted_entry():
    matrix, y = MATRIX[:1] * [[1.0], [0.3]], Y[0] * np.array([1.0, 0.3])
    expected = condition_densely(matrix[:1], np.zeros((1, 1)), y[:1])
    assert_allclose(PRIOR.condition_on_linear(matrix, 0.0, y).loc, expected[0])
    with pytest.raises(ValueError, match="contradicts"):
        PRIOR.condition_on_linear(matrix, 0.0, y * [1, 1.001])
    compute_loc = jax.jit(lambda y: PRIOR.condition_on_linear(matrix, 0.0, y).loc)
    actual = compute_loc(y * [[1, 1], [1, 1.001]])
    assert_allclose(actual, [expected[0], np.nan * expected[0]])
