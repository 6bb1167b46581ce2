"""NumPy's evaluation of traced functions, against XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from expfam_jax.backend.host import evaluate_on_host, jit_unless_small
from expfam_jax.backend.platforms import get_tuning
from expfam_jax.numerics import special
from expfam_jax.numerics.linalg import invert_free_block

INDEX = np.array([2, -7, 0, 9])


def apply_elementwise(x):
    names = "sign exp expm1 log log1p sqrt floor ceil round sinh tanh arctan isfinite square"
    functions = [*(getattr(jnp, name) for name in names.split()), lax.rsqrt, lax.erfc, lax.logistic]
    return [function(x) for function in functions], x**-2, x % 0.7, lax.clamp(-1.0, x, 1.0)


def apply_integer_operations(x):
    k = (10 * jnp.nan_to_num(x, posinf=0)).astype(int)
    shifts = lax.shift_right_logical(k, 60), k >> 1, k << 2
    return lax.div(k, 3), k // 3, lax.rem(k, 3), ~k & 5, k.max(0), *shifts


def apply_reductions(x):
    flags = x > 0
    empty = x[:0].max(0, initial=-jnp.inf), flags[:0].all(), flags[:0].any()
    return x.sum(0), x.max(1), x.min(), x.prod(1), flags.all(1), flags.sum(), x.argmax(1), empty


def apply_indexing(x):
    index = jnp.asarray(INDEX)
    gathered = x[index], x[:, index], jax.vmap(lambda row, i: row[i])(x, index), x[::2, 1:]
    window = lax.dynamic_slice(x, (index[3], index[0]), (2, 2))
    updated = lax.dynamic_update_slice(x, window, (index[3], index[1]))
    return gathered, updated, jnp.pad(x, ((1, 0), (0, 2))), jnp.stack([*x], 1), jnp.diag(x)


def apply_products(x):
    cube = x[:, None, :] * x[:, :3, None]
    return x @ x.T, jnp.einsum("bij,jb->bi", cube, x.T), jnp.einsum("ibj,ikj->jbk", cube, cube)


def apply_control_flow(x):
    scanned = lax.scan(lambda total, row: (total + row * x[0], total), x[1], x, reverse=True)
    doubled = lax.while_loop(lambda value: value < 50 + x[3, 0], lambda value: 2 * value, 1.0)
    return scanned, doubled, lax.switch((x[3, 0] > 0) + 1, [jnp.sin, jnp.cos, jnp.exp], x)


def apply_package_primitives(x):
    matrix = x[2:].T @ x[2:] + jnp.eye(5)
    inverse = invert_free_block(matrix, jnp.arange(5) > 0)
    digamma = jax.grad(lambda a: special.log_beta(a, 3.0).sum())(jnp.abs(x[2:]))
    return inverse, digamma, special.log1mexp(-jnp.abs(x))


def apply_untranslated_primitives(x):
    return jnp.sort(x), lax.bessel_i0e(x), x.at[INDEX].add(1.0), jnp.cumsum(x, 1)


@pytest.mark.parametrize(
    "function",
    [
        apply_elementwise,
        apply_integer_operations,
        apply_reductions,
        apply_indexing,
        apply_products,
        apply_control_flow,
        apply_package_primitives,
        apply_untranslated_primitives,
    ],
)
def test_numpy_matches_xla(function, rng):
    x = rng.normal(size=(4, 5))
    x[0, :2], x[1, 3] = (0.0, np.inf), np.nan
    actual, expected = evaluate_on_host(function, x), jax.jit(function)(x)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-12, 1e-15, strict=True), actual, expected)


def test_results_have_the_callers_dtype_at_any_size_and_under_transformations(dtype):
    compute_mean = jit_unless_small(lambda x, *, power: (x**power).mean())
    for size in (3, get_tuning().host_entries + 1):
        x = np.full(size, 2.0)
        for actual in (compute_mean(x, power=3), jax.jit(lambda x: compute_mean(x, power=3))(x)):
            assert isinstance(actual, jax.Array)
            assert_allclose(actual, dtype(8), strict=True)
    assert_allclose(jax.grad(lambda x: compute_mean(x, power=3))(2.0), 12)
