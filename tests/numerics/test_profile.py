"""The endpoint search, on objectives whose intervals are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.numerics.profile import Optimum, expand_function, find_profile_intervals, pack_point


def find_ends(compute_loss, compute_quantity, minimizer, critical, **options):
    point, unpack = pack_point(minimizer)

    def expand_objective(point):
        return expand_function(lambda p: (compute_loss(unpack(p)), 1e-16), point)

    value, _, hessian, error = expand_objective(point)
    optimum = Optimum(point, value, hessian, [jnp.ones(p.shape, bool) for p in point], error)
    return find_profile_intervals(
        expand_objective, lambda p: compute_quantity(unpack(p)), optimum, critical, **options
    ).ends


@pytest.mark.parametrize("size", [2, 6])
def test_ends_and_their_derivatives_on_a_curved_ridge(size):
    def compute_loss(p):
        return (p[0] ** 2 + 25 * (p[1] - p[0] ** 2) ** 2 + jnp.sum(p[2:] ** 2)) / 2

    def compute_upper_end(critical):
        return find_ends(compute_loss, lambda p: jnp.exp(p[:1]), jnp.zeros(size), critical)[1, 0]

    value, slope = jax.jit(jax.value_and_grad(compute_upper_end))(2.0)
    assert_allclose([value, slope], np.exp(2.0), 1e-8)


def test_end_without_a_root_is_the_limit_or_the_extremum_of_the_quantity():
    def compute_quantity(p):
        return jnp.stack([p[0], jnp.exp(-p[0]), -((p[0] + 0.2) ** 2), 1.0])

    ends = jax.jit(find_ends, static_argnums=(0, 1))(
        lambda p: jnp.expm1(-p[0]) ** 2 / 2, compute_quantity, jnp.zeros(1), 2.0
    )
    expected = [[-np.log(3), 0, -np.inf, 1], [np.inf, 3, 0, 1]]
    assert_allclose(ends, expected, 1e-8, 1e-8)


@pytest.mark.slow
def test_second_ridge_is_found_among_many_coordinates():
    def compute_loss(p):
        ridges = p[0] ** 2 + p[1] ** 2, 2 + p[0] ** 2 / 9 + (p[1] - 4) ** 2
        return (jnp.minimum(*ridges) + jnp.sum(p[2:] ** 2)) / 2

    def compute_ends(critical):
        start = jnp.zeros(66)
        return find_ends(
            compute_loss, lambda p: p[::9], start, critical, may_have_several_ridges=True
        )

    ends, slopes = jax.jit(lambda critical: jax.jvp(compute_ends, (critical,), (1.0,)))(2.0)
    root = np.sqrt(2)
    assert_allclose(ends, [[-3 * root, *[-2] * 7], [3 * root, *[2] * 7]], 1e-8)
    assert_allclose(slopes, [[-3 * root, *[-1] * 7], [3 * root, *[1] * 7]], 1e-8)
