import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.numerics import roots
from expfam_jax.numerics.median import compute_weighted_median

INF, NAN = np.inf, np.nan


def test_bisection_brackets_each_root_or_stops_at_an_end():
    root = np.array([0.3, 39.0, -1.0, 41.0])
    low, high = roots.bisect_interval(lambda x: x < root, jnp.zeros(4), 40.0, 50)
    assert ((low < root) & (root <= high))[:2].all()
    assert_array_equal(high - low, 40 * 2.0**-50)
    assert (low[2], high[3]) == (0, 40)


def test_least_float_is_exact_at_any_magnitude():
    expected = np.array([-1e300, -1e-300, 0.1, 1e200, 3.0])
    low, high = jnp.array([-INF, -1, -1, 0, 3]), jnp.array([INF, 1, 1, INF, 3])
    assert_array_equal(roots.find_least_float(lambda x: x >= expected, low, high), expected)


def test_least_integer_is_found_from_any_guess():
    # The columns are the residual's root, the guess, the two bounds and the expected result.
    *inputs, expected = np.transpose(
        [
            (6.5, 7, 0, INF, 7),
            (1000, 0, 0, INF, 1000),
            (3, 1e18, 0, INF, 3),
            (-77.5, 5, -INF, INF, -77),
            (4, 10, 0, 10, 4),
            (12, NAN, 0, 10, 10),
            (-5, 3, 2, 10, 2),
            (1e100, 0, 0, INF, 1e100),
            (-1e20, 0, -INF, 0, -1e20),
            (INF, 0, 0, INF, INF),
            (NAN, 3, 0, INF, NAN),
        ]
    )
    search = jax.vmap(lambda root, *args: roots.find_least_integer(lambda k: k - root, *args))
    assert_allclose(jax.jit(search)(*inputs), expected, 1e-15)


def test_newton_steps_stay_inside_the_bracket():
    start, bracket = jnp.array(0.1), roots.Bracket(jnp.array(0.0), jnp.array(1.5))
    assert_allclose(roots.refine_root(lambda x: x**3 - 2, start, 6, bracket), 2 ** (1 / 3), 1e-15)


def test_monotone_inverse_handles_a_pole_and_an_unreachable_target():
    def invert_function(target):
        reciprocal = roots.invert_monotone(lambda x: -1 / x, target, jnp.array(-1.0))
        return reciprocal, roots.invert_monotone(lambda x: jnp.exp(-x), target, jnp.array(0.0))

    target = np.array([1e-30, 0.4, 1.0, 7.0, 1e12, -1.0, NAN])
    reciprocal, logarithm = jax.jit(jax.vmap(invert_function))(target)
    assert_allclose(reciprocal[:5], -1 / target[:5], 1e-14)
    assert_allclose(logarithm[:5], -np.log(target[:5]), 1e-14)
    assert np.isnan([reciprocal[5:], logarithm[5:]]).all()


def test_weighted_median_matches_the_median_of_repeated_values(rng):
    x, weights = rng.standard_cauchy((20, 15)), rng.integers(0, 4, (20, 15))
    expected = [np.median(np.repeat(*row)) for row in zip(x, weights, strict=True)]
    assert_allclose(jax.jit(jax.vmap(compute_weighted_median))(x, 1.0 * weights), expected, 1e-15)
